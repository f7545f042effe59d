"""The pipeline of ``rank-models`` and ``select-layer``, from a plan to the report."""

from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

from depara.core.deadline import Deadline
from depara.engine.pipeline import open_engine
from depara.models.catalog import get_licenses
from depara.options.base import Progress
from depara.options.ranking import RankModelsOptions, SelectLayerOptions
from depara.ranking.classifiers import FrozenRanking
from depara.ranking.plan import RankingPlan, plan_layer_ranking, plan_model_ranking
from depara.ranking.records import SavedClassifier, Settings
from depara.ranking.report import RankingReport
from depara.ranking.rows import (
    compute_pareto_front,
    estimate_best_accuracy,
    rank_layers,
    select_best_per_stride,
)
from depara.ranking.runs import start_runs
from depara.ranking.scoring import ScoredModel
from depara.ranking.search import Search
from depara.ranking.visualization import compute_visualizations
from depara.reports.base import get_run_info
from depara.reports.provenance import DataInfo, ModelInfo, ProbeInfo
from depara.scores.base import Probe

if TYPE_CHECKING:
    from depara.ranking.finetune import FinetuneResult

# The search's fraction of --time-limit. The rest is for training, or for pairs and saving.
_SEARCH_TIME_FRACTIONS = {"finetune": 0.4, "few-shot": 0.9}


def rank_models(options: RankModelsOptions) -> RankingReport:
    """Rank models against a target. :func:`depara.rank_models` documents the options."""
    return run_ranking(plan_model_ranking(options))


def select_layer(options: SelectLayerOptions) -> RankingReport:
    """Rank one model's layers. :func:`depara.select_layer` documents the options."""
    return run_ranking(plan_layer_ranking(options))


def run_ranking(plan: RankingPlan) -> RankingReport:
    """Sample the images; load, extract and score each model; deliver the winner; and report.

    The search decides what runs next. Its stages are: every candidate on the first images, any
    finalists whose latency had to be measured, and the models that tie on all the images.
    """
    options = plan.options
    progress = _show_remaining_time(options.progress, plan.deadline)
    with open_engine(replace(options, progress=progress), cache=options.cache) as engine:
        plan.prefetch_first_models(engine)
        probe, is_truncated = plan.sample_images()
        deadline = plan.deadline.allocate_fraction(_SEARCH_TIME_FRACTIONS.get(plan.intent or "", 1))
        search = Search(plan, probe, engine, deadline)
        for stage in search.iter_stages():
            for run in start_runs(stage, engine):
                with search.track_run(run):
                    for scorer in search.iter_rounds(run):
                        extraction = run.extract_features(scorer, engine)
                        model = scorer.score_model(
                            run.trial, extraction, run.deadline, is_required=run.is_required
                        )
                        run.scored.append(model)

        frozen = None
        finetuned = None
        saved = None
        if plan.ranks_classifiers and search.results.first_round:
            assert isinstance(options, RankModelsOptions)
            frozen = FrozenRanking.from_search(search)
            if plan.intent == "finetune":
                from depara.ranking.finetune import finetune_ranking  # imports torch

                finetuned = finetune_ranking(frozen, options, engine, plan.deadline)
            elif plan.writer:
                saved = frozen.save_winner(plan.writer, str(options.out))
        return build_report(search, frozen, finetuned, saved, is_truncated=is_truncated)


def build_report(
    search: Search,
    frozen: FrozenRanking | None,
    finetuned: FinetuneResult | None,
    saved: SavedClassifier | None,
    *,
    is_truncated: bool,
) -> RankingReport:
    """Build the report of a completed search.

    Args:
        search: The scored, dropped and failed models.
        frozen: The ranking of classifiers, or None if single layers were ranked.
        finetuned: The result of ``--intent finetune``.
        saved: The frozen classifier in ``--out``.
        is_truncated: Whether the deadline stopped the decoding of the sample.
    """
    plan = search.plan
    options = plan.options
    models = search.results.first_round | search.results.finalists | search.references
    specs = {label: model.trial.spec for label, model in models.items()}
    candidates = [model.candidates for model in models.values() if model.candidates]
    probe = frozen.probe if frozen else search.scorer.probe
    if frozen:
        rows = finetuned.rows if finetuned else frozen.rows
        front_rows = frozen.rows if plan.budget else []
    else:
        is_linear = plan.intent != "freeze"
        rows = rank_layers(
            candidates, probe, every_layer=plan.layer_mode == "all", is_linear=is_linear
        )
        front_rows = rank_layers(
            candidates if plan.budget else [], probe, every_layer=True, is_linear=is_linear
        )
    target = search.scorer.target_info
    pictures = None
    if options.pictures and rows:
        pictures = compute_visualizations(
            rows, specs, target, plan.target, search.scorer.probe, search.engine
        )
    first_count = options.images if is_truncated else len(search.first_probe.sample)
    is_first_round_partial = len(probe.sample) < first_count
    is_winner_partial = any(not models[row.model].has_all_layers for row in rows[:1])
    is_dense = probe.labels and probe.labels.task.is_dense
    failed = [*search.failed, *(finetuned.failed if finetuned else ())]
    return RankingReport(
        command="select-layer" if plan.is_single_model else "rank-models",
        target=target,
        data=DataInfo.from_dataset(plan.dataset, probe.sample, plan.resize_config.fit, options),
        probe=ProbeInfo.from_sample(probe.sample, probe.origin),
        settings=Settings.from_options(
            plan.method,
            plan.score,
            plan.resize_config,
            options,
            images=plan.max_image_count,
            intent=plan.intent,
            layers=plan.layer_mode,
            task=plan.dataset.task,
            budget=plan.budget or None,
            runtime=plan.runtime,
        ),
        ranking=rows,
        linear_accuracy=frozen.ranking.accuracy
        if frozen
        else estimate_best_accuracy(candidates, probe),
        baseline=frozen.baseline if frozen else None,
        pair=frozen.pair.record if frozen and frozen.pair else None,
        unconstrained=frozen.budget_cost if frozen else None,
        out=saved,
        race=finetuned.race if finetuned else None,
        reference=list(search.references),
        dropped=search.dropped,
        front=compute_pareto_front(front_rows, plan.budget),
        strides=select_best_per_stride(candidates) if is_dense else [],
        licenses=get_licenses(specs, plan.catalog),
        is_fit_explicit=options.fit is not None,
        is_task_explicit=options.task is not None,
        cut_short=is_first_round_partial or is_winner_partial,
        has_unused_images=is_truncated or probe is not search.probe,
        failed=failed if rows else [*failed, *search.skipped],
        skipped=search.skipped if rows else [],
        models={label: _describe_model(model, probe) for label, model in models.items()},
        pictures=pictures,
        **get_run_info(plan.start_time),
    ).with_specs(specs)


def _describe_model(model: ScoredModel, probe: Probe) -> ModelInfo:
    extraction = model.extraction
    return ModelInfo.from_metadata(
        model.spec, model.metadata, extraction.device, extraction.precision, probe.sample
    )


def _show_remaining_time(progress: Progress, deadline: Deadline) -> Progress:
    def report_progress(step: str, done: int, total: int) -> None:
        progress(
            f"{timedelta(seconds=round(deadline.remaining_seconds))} left, {step}", done, total
        )

    return report_progress if deadline.is_set else progress
