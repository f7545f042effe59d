"""The state of a search: which model to run next, on which images, and every outcome so far."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from depara.core.arrays import Mask
from depara.core.deadline import Deadline, DeadlineExceededError
from depara.core.model_metadata import get_model_label
from depara.core.model_spec import ModelSpec
from depara.engine.pipeline import Engine
from depara.engine.requests import Job, ModelHandle
from depara.errors import DeparaError, DownloadError, ModelError
from depara.models.downloads import describe_downloads, find_missing_weights
from depara.ranking.budget import Budget, BudgetFilter, OverBudgetError, Trial
from depara.ranking.plan import RankingPlan
from depara.ranking.records import Dropped
from depara.ranking.rounds import (
    Pruner,
    create_comparison_mask,
    create_scorers,
    find_baseline,
    is_baseline,
)
from depara.ranking.rows import (
    compute_posterior_scores,
    select_distinct_weights,
    select_finalists,
)
from depara.ranking.runs import ModelRun, Results
from depara.ranking.scheduler import Scheduler
from depara.ranking.scoring import ModelScorer, ScoredModel
from depara.ranking.timing import FinalistTimer
from depara.reports.provenance import Failure
from depara.scores.base import Probe
from depara.scores.ridge import create_head

_UNCONSTRAINED_MODEL_COUNT = 3
_MAX_UNCONSTRAINED_COST = Budget(parameters=1e8, macs=2.5e10)  # about ViT-B
_FIRST_ROUND_TIME_FRACTION = 0.6  # if other stages follow
_MODELS_IN_MEMORY = 6  # the best classifiers keep their features; the others have the disk cache
_RUNNER_UP_MARGIN = 0.03  # of the score: how far a model may trail if the second best is needed


class Search:
    """Plans the runs of a ranking in stages, each of which depends on the results before it."""

    def __init__(self, plan: RankingPlan, probe: Probe, engine: Engine, deadline: Deadline) -> None:
        self.plan = plan
        self.probe = probe
        self.engine = engine
        self._timer = FinalistTimer(plan, deadline)
        self.deadline = self._timer.scoring_deadline
        self.results = Results()
        self.unconstrained = Results()
        """Under a budget, the most promising models without it."""
        self.references: dict[str, ScoredModel] = {}
        """The candidates that have the target's own weights, and are not ranked."""
        self.dropped: list[Dropped] = []
        self.failed: list[Failure] = []
        self.skipped: list[Failure] = []
        layer_choice = plan.layer_choice
        if probe.labels:
            layer_choice = create_head(probe, probe.labels).restrict_layers(layer_choice)
        self.budget_filter = BudgetFilter(
            plan.budget,
            plan.runtime,
            layer_choice,
            engine,
            allows_smaller_sizes=not plan.is_single_model,
            includes_earlier_layers=plan.ranks_classifiers,
        )
        self.early_scorers, self.scorer = create_scorers(plan, probe, self.budget_filter)
        has_later_stages = self.scorer.probe is not probe or plan.budget
        self.first_probe = self.scorer.probe
        """The images of a complete first round. :attr:`scorer` has fewer if none was complete."""
        self.scheduler = Scheduler(
            plan.catalog,
            self.budget_filter,
            self.deadline.allocate_fraction(_FIRST_ROUND_TIME_FRACTION if has_later_stages else 1),
            len(self.scorer.probe.sample),
            self.record_errors,
            has_result=lambda: bool(self.results.first_round or self._interrupted),
        )
        needs_runner_up = plan.backbone_count > 1 or plan.intent == "finetune"
        self._pruner = Pruner(_RUNNER_UP_MARGIN if needs_runner_up else 0)
        self._interrupted: ScoredModel | None = None
        """The last complete round of the first model, if the deadline interrupted it."""
        self._largest: dict[ModelSpec, tuple[int, Mask]] = {}
        """For each set of weights: the largest input size tried, and its active comparisons."""
        self._pruned: dict[ModelSpec, Trial] = {}
        self._over_budget: list[Dropped] = []
        self._reference_digest: str | None = None
        self._is_unconstrained = False
        """Whether the stages without the budget have started."""

    def iter_stages(self) -> Iterator[Iterable[ModelRun]]:
        """Yield the runs of each stage. The caller completes a stage before it takes the next.

        Raises:
            DeparaError: If no model fits the budget.
        """
        yield self._iter_first_runs()
        for spec in list(self.scheduler.pending):
            self._drop_model(spec, "The time limit left no room for it.")
        first_round = self.results.first_round
        if self._interrupted and not first_round:
            self.scorer = replace(self.scorer, probe=self._interrupted.probe)
            yield [self._create_rerun(self._interrupted, self.scorer, first_round, Deadline())]
        yield from self._iter_deciding_stages()
        while self.early_scorers and self._pruner.has_lost_best(first_round.values()):
            yield self._iter_repeated_runs()
            yield from self._iter_deciding_stages()
        if self._over_budget and not (first_round or self.references or self.failed):
            first = self._over_budget[0]
            raise DeparaError(
                f"Nothing fits the budget of {self.plan.budget}. {first.model}: {first.reason}"
            )
        self.dropped += self._over_budget
        if first_round and self.plan.ranks_classifiers and self.plan.budget:
            yield self._iter_unconstrained_runs()
            yield from self._iter_final_stages(self.unconstrained)

    def iter_rounds(self, run: ModelRun) -> Iterator[ModelScorer]:
        """Yield the scorer of each round until the model is pruned, and then store its result.

        The caller appends each round's result to ``run.scored``.
        """
        for round_index, scorer in enumerate(run.scorers):
            yield scorer
            model = run.scored[-1]
            if not model.candidates:
                self.references[model.label] = model.release_features()
                return
            if scorer is not run.scorers[-1] and self._prune_model(run, model, round_index):
                return
        self._store_result(run)

    @contextmanager
    def track_run(self, run: ModelRun) -> Iterator[None]:
        """Record the duration or the failure of ``run``, and release its model."""
        spec = run.trial.spec
        scheduler = self.scheduler
        start_time = time.perf_counter()
        try:
            with self.record_errors(spec):
                yield
        except DeadlineExceededError:
            if run.is_first_pass and run.scored and not run.results:
                self._interrupted = run.scored[-1]
                scheduler.pending.pop(spec, None)
        else:
            scheduler.pending.pop(spec, None)
            if run.is_first_pass and run.scored:
                scheduler.throughput.record_duration(
                    scheduler.get_catalog_entry(spec),
                    len(run.scored[-1].probe.sample),
                    time.perf_counter() - start_time,
                )
        finally:
            if run.job.model:
                run.job.model.release()

    @contextmanager
    def record_errors(self, spec: ModelSpec) -> Iterator[None]:
        """Suppress a ``ModelError``, and record ``spec`` as over budget, skipped or failed."""
        try:
            yield
        except ModelError as error:
            self.scheduler.pending.pop(spec, None)
            (self.unconstrained if self._is_unconstrained else self.results).remove(spec)
            label = get_model_label(spec)
            if isinstance(error, OverBudgetError):
                self._over_budget.append(Dropped(model=label, reason=str(error)))
            elif isinstance(error, DownloadError) and self._may_skip(spec):
                label = get_model_label(replace(spec, size=None))
                if all(failure.model != label for failure in self.skipped):
                    self.skipped.append(Failure(model=label, reason=str(error)))
            else:
                self.failed.append(Failure(model=label, reason=str(error)))

    def _may_skip(self, spec: ModelSpec) -> bool:
        zoo_keys = map(_get_weights_key, self.plan.zoo_members)
        return self._is_unconstrained or _get_weights_key(spec) in zoo_keys

    def _iter_first_runs(self) -> Iterator[ModelRun]:
        """Yield a run for each trial, in order of prior accuracy if any may be skipped."""
        plan = self.plan
        specs = list(plan.models)
        is_pruning = any(plan.models.values())
        if is_pruning or self.deadline.is_set:
            specs.sort(key=lambda spec: -plan.get_prior(spec, plan.budget))
        if is_pruning or any(find_missing_weights(spec, plan.catalog) for spec in specs):
            logging.getLogger(__name__).info("%s.", describe_downloads(specs, plan.catalog))
        scorers = (*self.early_scorers, self.scorer)
        if plan.is_single_model and not plan.budget:  # a bad name fails before the target runs
            self.engine.validate_job(Job(specs[0], self.budget_filter.layer_choice))
        target = scorers[0].target_info.provenance
        self._reference_digest = target.digest if target and not plan.is_single_model else None
        for trial in self.scheduler.iter_trials(specs):
            run = self._create_run(
                trial, scorers, self.results.first_round, self.scheduler.deadline
            )
            larger_size, active = self._largest.get(_get_weights_key(trial.spec), (0, run.active))
            is_smaller = (trial.spec.size or larger_size) < larger_size
            # Under a budget, a smaller size admits deeper layers, so it starts afresh.
            if is_smaller and plan.models[trial.original_spec] and not plan.budget:
                run.active = active
            if run.active.any():
                run.is_first_pass = True
                yield run
            else:
                self._drop_model(
                    trial.spec, f"It fell behind at the larger size of {larger_size} px."
                )

    def _iter_deciding_stages(self) -> Iterator[Iterable[ModelRun]]:
        """Yield the stages that measure the leaders' latencies, and score them on all images."""
        while model := self._timer.find_estimated_finalist(list(self.results.first_round.values())):
            yield self._iter_calibrated_runs(model)
        if self.plan.ranks_classifiers:
            yield from self._iter_final_stages(self.results)
            while winner := self._find_untimed_winner():
                yield self._iter_timed_runs(winner)
                yield from self._iter_final_stages(self.results)  # in case the winner did not fit

    def _iter_repeated_runs(self) -> Iterator[ModelRun]:
        """Repeat the first round, since the model that pruned others has been cut or has failed."""
        self._pruner = Pruner(self._pruner.margin)
        first_round = self.results.first_round
        models = sorted(first_round.values(), key=lambda model: -model.estimates[0])
        scorers = (*self.early_scorers, self.scorer)
        for trial in [*(model.trial for model in models), *self._pruned.values()]:
            if self.deadline.is_expired and first_round:
                return
            run = self._create_run(trial, scorers, first_round, self.deadline)
            yield replace(run, is_first_pass=True)

    def _iter_final_stages(self, results: Results) -> Iterator[Iterable[ModelRun]]:
        """Yield the stage of the finalists, and repeat it for the successors of any that fail."""
        model_count = 0
        while model_count != len(results.first_round):
            model_count = len(results.first_round)
            yield self._iter_final_runs(results)
        if results.first_round and not (winner := results.rank().models[0]).scored_layers:
            # The deadline allowed no finalist, and a cut has promoted a model without features.
            yield [self._create_rerun(winner, self.scorer, results.first_round, Deadline())]

    def _find_untimed_winner(self) -> ScoredModel | None:
        if not (self.results.first_round and self.plan.runtime):
            return None
        winner = self.results.rank().models[0]
        return winner if self._timer.needs_timing(winner) else None

    def _iter_timed_runs(self, model: ScoredModel) -> Iterator[ModelRun]:
        """Time the whole classifier, and yield the runs that cut it again if it is too slow."""
        trial = None
        with self.record_errors(model.trial.spec):
            trial = self._timer.time_classifier(model, self.engine)
        # The first round selects the finalists, so it needs the new cut too.
        for results in (self.results.first_round, self.results.finalists):
            if trial and (scored := results.get(model.label)):
                scorer = replace(self.scorer, probe=scored.probe)
                yield self._create_rerun(replace(scored, trial=trial), scorer, results, Deadline())

    def _iter_calibrated_runs(self, model: ScoredModel) -> Iterator[ModelRun]:
        """Measure the latency of ``model``, and score it again on the layers that really fit."""
        del self.results.first_round[model.label]
        trial = None
        with self.record_errors(model.trial.spec):
            trial = self.budget_filter.calibrate_latencies(model.trial)
        if trial:
            if trial.layer_choice != model.trial.layer_choice:
                model = model.release_features()
            model = replace(model, trial=trial)
            yield self._create_rerun(model, self.scorer, self.results.first_round, Deadline())

    def _iter_unconstrained_runs(self) -> Iterator[ModelRun]:
        """Yield the runs of the most promising models, without the budget."""
        plan = self.plan
        unusable = {failure.model for failure in (*self.failed, *self.skipped)}
        self._is_unconstrained = True

        def is_eligible(spec: ModelSpec) -> bool:
            entry = self.scheduler.get_catalog_entry(spec)
            if entry and _MAX_UNCONSTRAINED_COST.describe_excess(entry.parameters, entry.macs):
                return False
            return unusable.isdisjoint(map(get_model_label, (spec, replace(spec, size=None))))

        specs = sorted(filter(is_eligible, plan.models), key=lambda x: -plan.get_prior(x, Budget()))
        scheduler = replace(
            self.scheduler,
            budget_filter=replace(self.budget_filter, budget=Budget(), runtime=None),
            deadline=self.deadline,
            pending={},
        )
        results = self.unconstrained.first_round
        for trial in scheduler.iter_trials(specs):
            unconstrained_trial = replace(trial, is_unconstrained=True)
            yield self._create_run(unconstrained_trial, [self.scorer], results, self.deadline)
            if len(results) >= _UNCONSTRAINED_MODEL_COUNT:
                return

    def _iter_final_runs(self, results: Results) -> Iterator[ModelRun]:
        """Yield the runs of the models that tie, and of the baseline, on all the images."""
        models = list(results.first_round.values())
        if not models:
            return
        is_teacher = results is self.unconstrained and self.plan.intent == "finetune"
        needs_pair = is_teacher or not self.plan.budget
        finalists = select_finalists(models, min_count=2 if needs_pair else 1)
        extras = []
        if self.plan.backbone_count > 1:  # the best two may be two sizes of one model
            extras = select_finalists(select_distinct_weights(models), min_count=2)
        if (baseline := find_baseline(models)) and results is self.results:
            extras.append((baseline, baseline.active))
        for extra in extras:
            if all(model is not extra[0] for model, _ in finalists):
                finalists.append(extra)
        has_more_images = self.scorer.probe is not self.probe
        scorer = replace(self.scorer, probe=self.probe)
        for model, active in finalists:  # a cut or a failure may have admitted it to more folds
            if scored := results.finalists.get(model.label):
                results.finalists[model.label] = scored.restrict_comparisons(scored.active | active)
        finalists = [entry for entry in finalists if entry[0].label not in results.finalists]
        for index, (model, active) in enumerate(finalists):
            if has_more_images:
                if self.deadline.is_expired:
                    return
                for next_model, _ in finalists[index + 1 : index + 2]:
                    self.engine.prefetch(next_model.spec)
                rerun = self._create_rerun(model, scorer, results.finalists, self.deadline)
                yield replace(rerun, active=active)
            elif not model.scored_layers:
                yield self._create_rerun(model, scorer, results.finalists, Deadline())

    def _create_run(
        self,
        trial: Trial,
        scorers: Sequence[ModelScorer],
        results: dict[str, ScoredModel],
        deadline: Deadline,
    ) -> ModelRun:
        spec = replace(trial.spec, layer=None) if self.plan.ranks_classifiers else trial.spec
        job = Job(spec, trial.layer_choice, reference=self._reference_digest, model=ModelHandle())
        active = create_comparison_mask(self.scorer.probe)
        return ModelRun(trial, scorers, deadline, job, active, results)

    def _create_rerun(
        self,
        model: ScoredModel,
        scorer: ModelScorer,
        results: dict[str, ScoredModel],
        deadline: Deadline,
    ) -> ModelRun:
        """Create a run that scores ``model`` again, reusing the features that it still holds."""
        run = self._create_run(model.trial, [scorer], results, deadline)
        return replace(run, extraction=model.extraction, active=run.active & model.active)

    def _prune_model(self, run: ModelRun, model: ScoredModel, round_index: int) -> bool:
        """Compare an early round with the leader's, and return whether the model was dropped."""
        trial = run.trial
        has_baseline = any(map(is_baseline, run.results.values()))
        is_exempt = model.label in run.results or (is_baseline(model) and not has_baseline)
        if is_exempt or not self.plan.models[trial.original_spec]:
            return False
        run.active = run.active & self._pruner.compare_with_best(
            model.comparison_scores, round_index
        )
        size = model.metadata.preprocessing.size
        weights_key = _get_weights_key(trial.spec)
        if size >= self._largest.get(weights_key, (0, run.active))[0]:
            self._largest[weights_key] = size, run.active
        if run.active.any():
            return False
        image_count = len(model.probe.sample)
        self._restore_pruned_model(trial.spec)
        self._pruned[trial.spec] = trial
        self._drop_model(
            trial.spec, f"It fell behind {self._pruner.best_label} on {image_count} images."
        )
        return True

    def _store_result(self, run: ModelRun) -> None:
        """Store the last round of ``run``, and release the features that will not be needed.

        Raises:
            ModelError: If a different model already has the same label.
        """
        budget = Budget() if run.trial.is_unconstrained else self.plan.budget
        model = replace(run.scored[-1], prior=self.plan.get_prior(run.trial.spec, budget))
        existing = run.results.get(model.label, model)
        if existing.metadata != model.metadata:
            raise ModelError(f"Another model has the label '{model.label}'. Set a unique name=.")
        model = model.restrict_comparisons(run.active)
        if run.is_first_pass:
            self._restore_pruned_model(run.trial.spec)
            scores = [scored.comparison_scores for scored in (*run.scored[:-1], model)]
            self._pruner.update_best(model.label, scores, run.active)
        if not self.plan.ranks_classifiers:
            run.results[model.label] = model.release_features()
            return
        run.results[model.label] = model
        models = list(run.results.values())
        if any(run.results is x.first_round for x in (self.results, self.unconstrained)):
            order = (-compute_posterior_scores(models)[:, 0]).argsort()
            for other in (models[index] for index in order[_MODELS_IN_MEMORY:]):
                if not is_baseline(other):
                    run.results[other.label] = other.release_features()

    def _restore_pruned_model(self, spec: ModelSpec) -> None:
        """Forget that an earlier pass of the first round pruned ``spec``, if it did."""
        if self._pruned.pop(spec, None):
            label = get_model_label(spec)
            self.dropped = [entry for entry in self.dropped if entry.model != label]

    def _drop_model(self, spec: ModelSpec, reason: str) -> None:
        self.dropped.append(Dropped(model=get_model_label(spec), reason=reason))
        self.scheduler.pending.pop(spec, None)


def _get_weights_key(spec: ModelSpec) -> ModelSpec:
    return replace(spec, size=None, name=None)
