"""``depara verify``: compare a ranking with measured or user-supplied transfer accuracies."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from depara.commands.verify_report import Outcome, VerifyReport, VerifySettings, compute_agreement
from depara.commands.verify_transfer import (
    ImageScores,
    TransferEvaluator,
    VerificationDataset,
    sample_verification_dataset,
)
from depara.core.files import resolve_path
from depara.core.model_metadata import ModelMetadata, deduplicate_specs, get_model_label
from depara.core.model_spec import RANDOM_WEIGHTS, ModelLike, ModelSpec, model_spec
from depara.core.overwrite import check_inputs_not_overwritten
from depara.engine.pipeline import Engine, open_engine
from depara.engine.requests import Job
from depara.errors import DeparaError, ModelError, UsageError, format_suggestions
from depara.options.base import get_declared_options, to_flag
from depara.options.commands import VerifyOptions
from depara.options.common import LabelOptions
from depara.options.training import RecipeOptions
from depara.ranking.comparison import record_model_failure
from depara.ranking.records import Row, find_model_rows
from depara.ranking.report import RankingReport, read_ranking
from depara.reports.base import get_run_info, relativize_paths
from depara.reports.provenance import DataInfo, Failure, ProbeInfo
from depara.scores.accuracy import estimate_metric
from depara.stats.resampling import is_significantly_greater
from depara.tasks import TASKS
from depara.tasks.splits import read_labeled_dataset
from depara_probes import DatasetIndex, read_table

_SCRATCH_LABEL = "the row from scratch"
_OutcomeFields = dict[tuple[str, str], dict[str, Any]]
"""The measured fields of each row's :class:`Outcome`, by its model and layer."""


def read_accuracies(path: Path, rows: Sequence[Row]) -> dict[tuple[str, str], float]:
    """Read accuracies by (model, layer) from a CSV file, as fractions.

    Args:
        path: A table with an ``accuracy`` column, and a ``model`` or ``layer`` column or both.
        rows: The ranking's rows. Each line of the table must match exactly one.
    """
    table = read_table(path, "accuracy")
    columns = table.find_column("model"), table.find_column("layer")
    if columns == (None, None):
        raise DeparaError(f"{path} needs a 'model' or a 'layer' column beside 'accuracy'.")
    names = {row.model for row in rows} | {row.layer for row in rows}
    accuracies: dict[tuple[str, str], float] = {}
    for line in table.rows:
        model, layer = (line.get_cell(column) for column in columns)
        matching_rows = [row for row in find_model_rows(rows, model) if layer in ("", row.layer)]
        if len(matching_rows) != 1:
            candidate_name = " ".join(filter(None, (model, layer)))
            problem = (
                "matches several rows of the report" if matching_rows else "is not in the report"
            )
            hint = (
                " Give its model and layer."
                if matching_rows
                else format_suggestions(candidate_name, names)
            )
            raise DeparaError(f"{table.format_location(line)}: '{candidate_name}' {problem}.{hint}")
        key = matching_rows[0].model, matching_rows[0].layer
        if key in accuracies:
            raise DeparaError(
                f"{table.format_location(line)}: {' '.join(key)} has a second accuracy."
            )
        accuracies[key] = _parse_accuracy(
            line.get_cell(table.key_column), table.format_location(line)
        )
    if len(accuracies) < 2:
        raise DeparaError(f"{path} needs the accuracies of at least 2 of the report's rows.")
    if max(accuracies.values()) > 1:  # percentages
        fractional_names = [" ".join(key) for key, value in accuracies.items() if 0 < value < 1]
        if fractional_names:
            raise DeparaError(
                f"{path} mixes percentages with fractions, such as for {fractional_names[0]}."
            )
        return {key: value / 100 for key, value in accuracies.items()}
    return accuracies


def _parse_accuracy(text: str, location: str) -> float:
    try:
        value = float(text.replace(",", ".").removesuffix("%"))
    except ValueError:
        value = math.nan
    if not -100 <= value <= 100:
        raise DeparaError(f"{location}: the accuracy must be like 0.85 or 85%, but is '{text}'.")
    return value / 100 if text.endswith("%") else value


def run_verification(options: VerifyOptions) -> VerifyReport:
    """Implement :func:`depara.verify`."""
    start_time = time.perf_counter()
    ranking = read_ranking(options.report)
    if len(ranking.ranking) < 2:
        raise DeparaError("The report ranks fewer than 2 candidates, so it has no order to verify.")
    if (options.data is None) == (options.accuracies is None):
        raise UsageError("Give either --data to measure accuracies, or --accuracies that you have.")
    if options.data is None:
        inapplicable = options.explicit_options & VerifySettings.model_fields.keys()
        if inapplicable:
            raise UsageError(f"{to_flag(min(inapplicable))} has no effect with --accuracies.")
        accuracies = read_accuracies(Path(str(options.accuracies)), ranking.ranking)
        best = max(accuracies.values())
        return _build_report(
            ranking,
            {
                key: {"accuracy": accuracy, "tied": accuracy == best}
                for key, accuracy in accuracies.items()
            },
            start_time,
        )

    return _measure_transfer(options, ranking, start_time)


def _measure_transfer(
    options: VerifyOptions, ranking: RankingReport, start_time: float
) -> VerifyReport:
    """Train and test every row of ``ranking`` on ``options.data``."""
    dataset_index, label_options = _read_dataset(options, ranking)
    assert dataset_index.task
    settings = VerifySettings(
        mode=options.mode or ranking.settings.intent or "linear",
        task=dataset_index.task,
        images=options.images,
        epochs=options.epochs,
        precision=options.precision,
    )
    is_dense = TASKS[settings.task].is_dense
    if is_dense and settings.mode == "few-shot":
        raise UsageError(
            f"--mode few-shot needs image-level labels, but the task is {settings.task}."
        )
    is_closed_form = settings.mode in ("few-shot", "linear") and not is_dense
    if is_closed_form and settings.epochs:
        raise UsageError(f"--epochs has no effect on --mode {settings.mode}.")
    if settings.mode == "finetune" and len({row.model for row in ranking.ranking}) < 2:
        raise UsageError("--mode finetune compares models. For one model's layers, use freeze.")
    specs = _resolve_specs(ranking, options.models)
    with open_engine(options, cache=options.cache) as engine:
        metadata_by_label, failed = _load_metadata(ranking, specs, engine)
        lineages = [metadata.lineage for metadata in metadata_by_label.values()]
        dataset = sample_verification_dataset(
            dataset_index, ranking, settings.images, lineages, single_split=not is_closed_form
        )
        recipe = RecipeOptions(epochs=settings.epochs, seed=ranking.settings.seed)
        has_budget = bool(ranking.settings.budget)
        is_truncated = settings.mode == "finetune" and (has_budget or ranking.race is not None)
        evaluator = TransferEvaluator(
            settings.mode, dataset, recipe, engine, is_truncated, has_budget
        )
        layers = {
            label: [r.layer for r in ranking.ranking if r.model == label]
            for label in metadata_by_label
        }
        image_scores = evaluator.compute_image_scores(
            {m: (specs[m], layers[m]) for m in metadata_by_label}, failed
        )
        if len(image_scores) < 2:
            raise DeparaError(f"Too few candidates are left. {failed[0].model}: {failed[0].reason}")
        scratch = _evaluate_from_scratch(ranking, specs, image_scores, evaluator, failed)
        chance = evaluator.estimate_chance()
    return _build_report(
        ranking,
        _summarize_scores(image_scores, dataset),
        start_time,
        scratch,
        settings=settings,
        data=DataInfo.from_dataset(
            dataset_index, dataset.sample, ranking.settings.fit, label_options
        ),
        trained=len(dataset.splits[0][0]),
        probe=ProbeInfo.from_sample(dataset.sample, dataset_index.origin),
        tested=len(dataset.test_labels.values),
        chance=chance,
        failed=failed,
    )


def _read_dataset(
    options: VerifyOptions, ranking: RankingReport
) -> tuple[DatasetIndex, LabelOptions]:
    """Index ``options.data``, and return it with the label options that it was read with.

    The ranking's own dataset is read with the ranking's options, to preserve its groups. It is
    recognized by its path or, if it has moved, by the names of the ranked images.
    """
    data = options.data
    assert data is not None

    def read_with_options(inherited: dict[str, Any]) -> tuple[DatasetIndex, LabelOptions]:
        values = dict.fromkeys(get_declared_options(LabelOptions)) | inherited
        label_options = LabelOptions(**values | options.get_label_options())
        task_name = options.task or ranking.settings.task
        return read_labeled_dataset(data, label_options, task_name), label_options

    stored = ranking.data.options if ranking.data else {}
    if not (stored and isinstance(data, str | Path)):
        return read_with_options({})
    if resolve_path(data) == resolve_path(ranking.probe.source):
        return read_with_options(stored)
    with suppress(DeparaError):  # another dataset may lack the ranking's columns
        portable = {key: x for key, x in stored.items() if key not in ("masks", "image_root")}
        dataset, label_options = read_with_options(portable)
        names = {PurePath(entry.name).name for entry in dataset.entries}
        if names >= {PurePath(image.path).name for image in ranking.probe.images}:
            return dataset, label_options
    return read_with_options({})


def _resolve_specs(ranking: RankingReport, models: Iterable[ModelLike]) -> dict[str, ModelSpec]:
    """Return the model spec by label. Models built by code must be passed again in ``models``."""
    explicit = {
        key: spec
        for spec in deduplicate_specs(models)
        for name in (get_model_label(spec), str(spec.strip_layer_and_name()))
        for key in (name, relativize_paths(name))  # a saved report has the second form
    }
    specs = {}
    for label in dict.fromkeys(row.model for row in ranking.ranking):
        name = ranking.models[label].spec
        spec = explicit.get(name or label)
        if spec is None and (name is None or model_spec(name).is_user_code):
            remedy = f"--model {name}" if name else "models=[...], as for the ranking"
            raise UsageError(
                f"'{label}' is built by code, which a report cannot run. Give {remedy}."
            )
        specs[label] = (spec or model_spec(str(name))).strip_layer_and_name()
    check_inputs_not_overwritten(specs.values())
    return specs


def _load_metadata(
    ranking: RankingReport, specs: Mapping[str, ModelSpec], engine: Engine
) -> tuple[dict[str, ModelMetadata], list[Failure]]:
    """Return the metadata of models that match the report, and failures for the rest."""
    metadata_by_label = {}
    failed = list[Failure]()
    for label, spec in specs.items():
        with record_model_failure(label, failed):
            metadata = engine.extract(Job(spec, "last")).metadata
            if metadata.digest != ranking.models[label].digest:
                raise ModelError("Its weights differ from the ranked weights. Rank again.")
            ranked = ranking.models[label].preprocessing
            if metadata.preprocessing != ranked:
                raise ModelError(
                    f"It was ranked with other preprocessing ({ranked}). Rank again, or give those "
                    "values."
                )
            metadata_by_label[label] = metadata
    return metadata_by_label, failed


def _evaluate_from_scratch(
    ranking: RankingReport,
    specs: Mapping[str, ModelSpec],
    image_scores: ImageScores,
    evaluator: TransferEvaluator,
    failed: list[Failure],
) -> tuple[str, float] | None:
    """Return the top model's label and its accuracy with random weights, or None on failure.

    In freeze mode, the whole randomly initialized model is trained.
    """
    top_row = next(row for row in ranking.ranking if (row.model, row.layer) in image_scores)
    if evaluator.mode == "freeze":
        evaluator = replace(evaluator, mode="finetune")
    spec = replace(specs[top_row.model], weights=RANDOM_WEIGHTS, key=None)
    scratch_scores = evaluator.compute_image_scores(
        {_SCRATCH_LABEL: (spec, [top_row.layer])}, failed
    )
    if not scratch_scores:
        return None
    summary = _summarize_scores(scratch_scores, evaluator.dataset)
    return top_row.model, summary[_SCRATCH_LABEL, top_row.layer]["accuracy"]


def _summarize_scores(image_scores: ImageScores, dataset: VerificationDataset) -> _OutcomeFields:
    labels = dataset.test_labels
    jackknife = dataset.jackknife
    means = {
        key: labels.compute_estimates(scores, jackknife) for key, scores in image_scores.items()
    }
    best = max(means.values(), key=lambda estimates: estimates[0])
    outcome_fields = {}
    for key, scores in image_scores.items():
        value, interval = estimate_metric(scores, labels, jackknife)
        tied = not is_significantly_greater(best, means[key])
        outcome_fields[key] = {"accuracy": value, "accuracy_interval": interval, "tied": tied}
    return outcome_fields


def _build_report(
    ranking: RankingReport,
    outcome_fields: _OutcomeFields,
    start_time: float,
    scratch: tuple[str, float] | None = None,
    **transfer_fields: Any,
) -> VerifyReport:
    rows = [
        Outcome(
            rank=row.rank,
            model=row.model,
            layer=row.layer,
            score=row.score,
            negative_transfer=scratch and fields["accuracy"] < scratch[1],
            **fields,
        )
        for row in ranking.ranking
        if (fields := outcome_fields.get((row.model, row.layer)))
    ]
    scores, accuracies = np.array([(row.score, row.accuracy) for row in rows]).T
    return VerifyReport(
        method=ranking.settings.method,
        rows=rows,
        scratch_model=scratch[0] if scratch else None,
        scratch_accuracy=scratch[1] if scratch else None,
        agreement=compute_agreement(scores, accuracies),
        **transfer_fields,
        **get_run_info(start_time),
    )
