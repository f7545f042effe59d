"""``--intent finetune``: train the best frozen candidates, and keep one only if it is better."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from depara.core.arrays import Floats
from depara.core.cache import compute_key
from depara.core.deadline import Deadline, DeadlineExceededError
from depara.core.model_metadata import Lineage, merge_lineages
from depara.core.model_spec import ModelSpec
from depara.core.records import get_versions
from depara.engine.cache import COMPUTATION_VERSION
from depara.engine.pipeline import Engine
from depara.engine.predictor import Predictor
from depara.errors import DeparaError
from depara.fewshot.classifier import FittedClassifier, build_engine_predictor
from depara.options.base import get_declared_options
from depara.options.ranking import RankModelsOptions
from depara.options.training import TrainOptions
from depara.ranking.classifiers import FrozenRanking
from depara.ranking.plan import compute_resume_key, find_resumable_output
from depara.ranking.records import Estimate, RaceInfo, Row, TrainedDirectory
from depara.ranking.scoring import ScoredModel
from depara.reports.provenance import Failure
from depara.stats.resampling import compute_margin_of_error
from depara.storage.directories import read_manifest
from depara.storage.manifests import CandidateName, TrainManifest
from depara.tasks.labels import Labels
from depara.tasks.splits import DataSplit, extend_lineage, select_stratified_indices, split_dataset
from depara.training.candidates import select_best_indices
from depara.training.finetuning import FineTuning, TrainingResult
from depara.training.plan import BACKBONE_PREFIX, RunContext, TrainingPlan, plan_training
from depara.training.report import describe_choice
from depara.training.train import compare_with_frozen, compute_test_metrics

_MAX_TRAINED_MODELS = 2
_MAX_DEFAULT_SAMPLE_SIZE = 1000  # without --out, training only informs the ranking
_MIN_FORWARD_PASSES = 10  # per image: the cost of two epochs, and of fitting both heads


@dataclass(frozen=True)
class FinetuneResult:
    """The ranking after training, and the models whose training failed."""

    rows: list[Row]
    race: RaceInfo
    failed: list[Failure]


@dataclass(frozen=True)
class _TrainedModel:
    """One model's completed training."""

    label: str
    epochs: int
    planned_epochs: int
    training_count: int
    labels: Labels | None
    """Those of the validation images, which all models share."""
    outputs: Mapping[str, Floats]
    """The validation outputs by candidate name. The frozen candidate is first."""
    default_choice: CandidateName
    """The candidate that is kept without validation images."""


def finetune_ranking(
    frozen: FrozenRanking, options: RankModelsOptions, engine: Engine, deadline: Deadline
) -> FinetuneResult:
    """Save the frozen winner, train the leading models, and rank them on validation images.

    Args:
        frozen: The ranking of frozen classifiers.
        options: The command's options.
        engine: Executes the training.
        deadline: When it expires, ``--out`` keeps the best classifier so far.
    """
    runner = _FinetuneRunner(frozen, options, engine, deadline)
    models = runner.select_models()
    runner.save_frozen_winner()
    with suppress(DeadlineExceededError):
        runner.train_models(models)
    runner.save_best()
    rows = build_rows(frozen.rows, runner.trained)
    winner = next(model for model in frozen.models if model.label == rows[0].model)
    first = runner.trained[0] if runner.trained else None
    accuracy = _get_estimate(rows[0]) if first else None
    unlabeled_index = frozen.plan.unlabeled_index
    info = RaceInfo(
        trained=first.training_count if first else len(frozen.probe.sample),
        validated=len(first.labels.groups) if first and first.labels else 0,
        accuracy=accuracy,
        layer=runner.get_training_spec(winner).layer,
        kept=_select_winner(runner.trained)[1] if first else "frozen",
        out=runner.describe_output(accuracy),
        teachers=tuple(None if x.source == "module" else str(x) for x in runner.teacher_specs),
        unlabeled_source=unlabeled_index.origin if unlabeled_index else None,
    )
    return FinetuneResult(rows, info, runner.failed)


@dataclass
class _FinetuneRunner:
    """Trains models one after another on the same split, and holds the best result."""

    frozen: FrozenRanking
    options: RankModelsOptions
    engine: Engine
    deadline: Deadline
    trained: list[_TrainedModel] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    teacher_specs: list[ModelSpec] = field(default_factory=list)
    _interrupted: TrainManifest | None = None
    _teacher: Predictor | None = None
    _teacher_lineage: Lineage = field(default_factory=Lineage)
    _best: TrainingResult | None = None

    def select_models(self) -> list[ScoredModel]:
        """Select the winner and a runner-up that ties with it, or all with ``--exhaustive``.

        A model whose run in ``--out`` is unfinished comes first, unless it is now clearly worse.
        """
        frozen = self.frozen
        is_winner_only = frozen.budget.latency_ms and frozen.writer  # no other latency is measured
        eligible = frozen.models[:1] if is_winner_only else frozen.models
        pairs = zip(eligible, frozen.rows, strict=False)
        tied_models = [model for model, row in pairs if row.rank == 1 or row.tied]
        models = eligible if self.options.exhaustive else tied_models
        manifest = frozen.writer and find_resumable_output(frozen.writer.directory, frozen.dataset)
        if isinstance(manifest, TrainManifest):
            is_old_run = manifest.has_earlier_format and not self.options.overwrite
            resumed = [
                model
                for model in (eligible if is_old_run else tied_models)
                if self._is_run_of_model(manifest, model)
            ]
            if resumed or is_old_run:  # an old run that does not match is refused, not replaced
                self._interrupted = manifest
                labels = {model.label for model in resumed}
                others = [model for model in models if model.label not in labels]
                models = resumed if resumed and is_old_run else [*resumed, *others]
        count = 1 if frozen.budget else _MAX_TRAINED_MODELS
        return models if self.options.exhaustive else models[:count]

    def _is_run_of_model(self, manifest: TrainManifest, model: ScoredModel) -> bool:
        """Return whether ``manifest`` trains ``model``, with the cut and head of any budget."""
        budget = self.frozen.budget
        has_same_cut = model.cut_layer.name in (manifest.layer, BACKBONE_PREFIX + manifest.layer)
        has_same_cost = manifest.has_earlier_format or (
            manifest.is_linear == bool(budget) and (not budget or has_same_cut)
        )
        return (
            has_same_cost
            and model.metadata.digest in manifest.lineage.ancestors[-1:]
            and model.metadata.preprocessing == manifest.preprocessing
        )

    def save_frozen_winner(self) -> None:
        """Make ``--out`` usable before any training, unless it holds a run to resume."""
        writer = self.frozen.writer
        if writer and not self._interrupted:
            fitted = self.frozen.fit_winner()
            update = {"resume_key": compute_resume_key(self.frozen.dataset)}
            replace(fitted, manifest=fitted.manifest.model_copy(update=update)).save(writer)

    def train_models(self, models: Sequence[ScoredModel]) -> None:
        """Train ``models`` in order, while the time that the previous one took remains."""
        self.deadline.check()
        needs_teacher = self.frozen.writer or "probe" in self.options.explicit_options
        fitted = self.frozen.fit_teacher() if needs_teacher else None
        if fitted:
            self._set_teacher(fitted)
        split = self._split_data(models[0])
        seconds = 0.0
        for model in models:
            if self.deadline.remaining_seconds <= seconds:
                return
            start_time = time.perf_counter()
            try:
                self._train_model(model, models, split)
            except DeadlineExceededError:
                raise
            except DeparaError as error:
                self.failed.append(Failure(model=model.label, reason=f"Training failed. {error}"))
                if not self.trained:  # the others would lack the frozen winner to compare with
                    return
            if not self.trained[0].labels:
                return
            seconds = time.perf_counter() - start_time

    def _set_teacher(self, fitted: FittedClassifier) -> None:
        """Separate the images of the head, which can be refitted, from those of the backbones."""
        assert self.frozen.unconstrained
        backbones = [x for x in self.frozen.unconstrained.models if x.spec in fitted.specs]
        self.teacher_specs = [model.trial.spec for model in backbones]
        lineage = merge_lineages(model.metadata.lineage for model in backbones)
        self._teacher_lineage = lineage.model_copy(update={"ancestors": ()})
        head_lineage = extend_lineage(Lineage(), self.frozen.probe.sample)
        manifest = fitted.manifest.model_copy(update={"lineage": head_lineage})
        self._teacher = build_engine_predictor(
            fitted.classifier, manifest, fitted.specs, self.engine, self.deadline
        )

    def save_best(self) -> None:
        """Replace the contents of ``--out`` with the best classifier, if any training finished."""
        if self._best and self.frozen.writer:
            self._best.save(self.frozen.writer)

    def get_training_spec(self, model: ScoredModel) -> ModelSpec:
        """Return the model to train: cut at its row's layer under a budget, else as named."""
        layer = model.cut_layer.name if self.frozen.budget else model.trial.spec.layer
        return replace(model.spec, layer=layer)

    def describe_output(self, validation_estimate: Estimate | None) -> TrainedDirectory | None:
        """Describe ``--out``. Its accuracy is from the test split, or else the given estimate."""
        writer = self.frozen.writer
        result = self._best
        if not writer:
            return None
        if not result:
            manifest = read_manifest(writer.directory)
            return TrainedDirectory(
                folder=str(self.options.out),
                epochs=len(manifest.history) if isinstance(manifest, TrainManifest) else 0,
                is_finished=False,
                accuracy=None,
                verdict="",
            )
        trained = _select_winner(self.trained)[0]
        validation = result.data.validation
        verdict = describe_choice(result.kept.name, len(validation.sample) if validation else 0)
        accuracy = validation_estimate
        if result.data.test:
            metrics = compute_test_metrics(result)
            accuracy = Estimate(value=metrics.accuracy, interval=metrics.accuracy_interval)
            comparison = compare_with_frozen(result)
            if comparison and result.kept.name != "frozen":
                verdict += f" {comparison.format_comparison(metrics.task_definition)}"
        is_shortened = trained.epochs < trained.planned_epochs
        return TrainedDirectory(
            folder=str(self.options.out),
            epochs=trained.epochs,
            usual_epochs=trained.planned_epochs if is_shortened else None,
            is_finished=True,
            accuracy=accuracy,
            verdict=verdict,
        )

    def _train_model(
        self, model: ScoredModel, competitors: Sequence[ScoredModel], split: DataSplit
    ) -> None:
        frozen = self.frozen
        is_first = not self.trained
        context = RunContext(
            interrupted=self._interrupted if is_first else None,
            teacher=self._teacher,
            teacher_lineage=self._teacher_lineage,
            unlabeled_index=frozen.plan.unlabeled_index,
            deadline=self.deadline,
            resize_config=frozen.resize_config,
            is_linear=bool(frozen.budget),
            layer_weights=model.head_score.layer_weights[0],
            lineage=merge_lineages([other.metadata.lineage for other in competitors]),
            resume_key=compute_resume_key(frozen.dataset),
        )
        self.engine.progress(f"{model.label}: loading", 0, 0)
        options = self._build_training_options(self.get_training_spec(model))
        plan = plan_training(options, split, context)
        planned_epochs = plan.manifest.settings.recipe.epochs
        cache = None if frozen.writer else self.engine.cache
        entry = cache and cache.get_entry_path(self._compute_cache_key(plan))
        outputs = cache.load_entry(entry) if cache and entry else None
        result = None
        epochs = planned_epochs
        if not outputs:
            writer = frozen.writer if is_first else None
            result = FineTuning(plan, self.engine, writer, f"{model.label}: ").run()
            epochs = len(result.manifest.history)
            outputs = {
                candidate.name: candidate.validation_outputs
                for candidate in result.candidates
                if candidate.validation_outputs is not None
            }
            # These cannot win on all the images, but each fold must repeat the choice of head.
            outputs |= {
                f"{candidate.name}, rejected head": candidate.rejected_outputs
                for candidate in result.candidates
                if candidate.rejected_outputs is not None
            }
            if cache and entry and epochs == planned_epochs:
                cache.save_entry(entry, outputs)
        is_selecting = plan.manifest.settings.keep == "best"  # false for a run of an old format
        labels = plan.data.validation.labels if is_selecting and plan.data.validation else None
        training_count = len(plan.data.train.sample)
        trained = _TrainedModel(
            model.label,
            epochs,
            planned_epochs,
            training_count,
            labels,
            outputs,
            "frozen" if is_selecting else "tuned",
        )
        self.trained.append(trained)
        winner, name = _select_winner(self.trained)
        if winner is trained and result:  # its own run may have preferred its frozen candidate
            self._best = result.with_candidate(name) if labels else result

    def _build_training_options(self, spec: ModelSpec) -> TrainOptions:
        options = self.options
        assert options.target_data is not None
        keys = options.explicit_options & get_declared_options(TrainOptions).keys()
        values = {key: getattr(options, key) for key in keys}
        # The directory is this command's own, so a run with other settings is replaced.
        is_old_run = self._interrupted and self._interrupted.has_earlier_format
        values |= {"out": options.out or ".", "overwrite": options.overwrite or not is_old_run}
        values["progress"] = self.engine.progress
        return TrainOptions(model=spec, data=options.target_data, **values)

    def _split_data(self, model: ScoredModel) -> DataSplit:
        """Return all the images for ``--out``, and otherwise a sample of the ranked ones.

        If the time limit allows too little training on all, ``--out`` gets the ranked images.
        """
        frozen = self.frozen
        split = split_dataset(frozen.dataset)
        entries = frozen.probe.sample.entries
        if frozen.writer:
            pass_count = _MIN_FORWARD_PASSES * len(split.train.entries)
            seconds = frozen.throughput.estimate_seconds(model.cut_layer, pass_count)
            is_resuming_on_all = self._interrupted and (
                len(self._interrupted.lineage.seen) > len(entries) and self._interrupted.history
            )
            if is_resuming_on_all or seconds <= self.deadline.remaining_seconds:
                return split
        else:
            if not (self._teacher and frozen.plan.unlabeled_index):  # it may hold test images
                split = replace(split, test=None, is_test=False)
            labels = frozen.probe.labels
            assert labels
            if "images" not in self.options.explicit_options and not self._teacher:
                count = max(_MAX_DEFAULT_SAMPLE_SIZE, 3 * labels.task.output_count)
                rows = select_stratified_indices(labels.strata, count)
                entries = tuple(entries[row] for row in rows)
        names = {entry.name for entry in entries}
        train = replace(split.train, entries=[x for x in split.train.entries if x.name in names])
        return replace(split, train=train)

    def _compute_cache_key(self, plan: TrainingPlan) -> str:
        return compute_key(
            "validation outputs",
            COMPUTATION_VERSION,
            get_versions(),
            plan.network.compute_fingerprint(),
            plan.manifest.model_dump_json(),
            plan.data.validation and plan.data.validation.sample.digests,
            plan.layer_weights,
            self._teacher and self._teacher.manifest.model_dump_json(),
            self.engine.hardware,
            self.engine.precision,
        )


def build_rows(frozen_rows: Sequence[Row], trained: Sequence[_TrainedModel]) -> list[Row]:
    """Add each trained model's gain to its frozen accuracy, and put the winner first.

    The frozen accuracy is cross-validated on all the images, and the gain is paired, so their sum
    is more precise than an accuracy on the validation images alone. Each model's own gain is
    selected without the images that measure it. The winner's gain also includes the selection among
    models, and bounds the other rows.
    """
    trained_by_label = {model.label: model for model in trained}
    rows = {}
    for row in frozen_rows:
        model = trained_by_label.get(row.model)
        update = {
            "basis": "measured" if model else "forecast",
            "epochs": model and model.epochs,
            "frozen_accuracy": row.accuracy,
        }
        rows[row.model] = _add_gain(row, row, [model] if model else []).model_copy(update=update)
    if not trained:
        return list(rows.values())
    reference = next(row for row in frozen_rows if row.model == trained[0].label)
    winner = _add_gain(rows.pop(_select_winner(trained)[0].label), reference, trained)
    # The score orders the rows, so a winner from a lower rank takes the leader's.
    leader_scores = frozen_rows[0].model_dump(include={"score", "interval", "replicates"})
    ranked = [winner.model_copy(update=leader_scores)]
    for row in rows.values():
        is_above = (row.accuracy or 0) > (ranked[-1].accuracy or 0)
        cap = ranked[-1].model_dump(include={"accuracy", "accuracy_interval"})
        ranked.append(row.model_copy(update=cap) if is_above else row)
    return [row.model_copy(update={"rank": rank}) for rank, row in enumerate(ranked, start=1)]


def _list_candidates(trained: Sequence[_TrainedModel]) -> list[tuple[_TrainedModel, str]]:
    """List the first model's frozen classifier, then every trained one.

    The ranking has already compared the frozen classifiers, on more images.
    """
    return [
        (model, name)
        for model in trained
        for name in model.outputs
        if name != "frozen" or model is trained[0]
    ]


def _select_winner(trained: Sequence[_TrainedModel]) -> tuple[_TrainedModel, CandidateName]:
    candidates = _list_candidates(trained)
    labels = trained[0].labels
    if not labels:
        return trained[0], trained[0].default_choice
    outputs = [model.outputs[name] for model, name in candidates]
    model, name = candidates[select_best_indices(outputs, labels)[0]]
    return model, cast(CandidateName, name)


def _add_gain(row: Row, reference: Row, trained: Sequence[_TrainedModel]) -> Row:
    """Give ``row`` the accuracy of ``reference`` plus the gain of selecting from ``trained``.

    Each fold of the validation images is scored by the candidate that is best on the other folds.
    ``reference`` is the frozen row of the first of ``trained``.
    """
    labels = trained[0].labels if trained else None
    estimate = _get_estimate(reference)
    if not labels or _select_winner(trained)[1] == "frozen":
        return row
    outputs = [model.outputs[name] for model, name in _list_candidates(trained)]
    jackknife = labels.build_jackknife()
    selected = select_best_indices(outputs, labels)[1:][jackknife.folds]
    scores = np.array([labels.task.compute_image_scores(x, labels.values) for x in outputs])
    selected_scores = np.take_along_axis(scores, selected[None], axis=0)[0]
    frozen_estimates = labels.compute_estimates(scores[0], jackknife)
    gains = labels.compute_estimates(selected_scores, jackknife) - frozen_estimates
    # Validation images that are harder than the others have more error to remove.
    gains *= min(1, (1 - estimate.value) / max(1 - frozen_estimates[0], 1e-9))
    margin = compute_margin_of_error(gains[1:])
    low, high = estimate.interval
    value = float(np.clip(estimate.value + _shrink_gain(gains[0], margin / 2), min(0, low), 1))
    interval = (
        max(min(0, low), value - math.hypot(estimate.value - low, margin)),
        min(1.0, value + math.hypot(high - estimate.value, margin)),
    )
    return row.model_copy(update={"accuracy": value, "accuracy_interval": interval})


def _shrink_gain(gain: float, standard_error: float) -> float:
    """Shrink ``gain`` toward 0 by James and Stein's factor, 1 − (standard_error / gain)².

    A gain is reported only if a trained candidate won, so sampling error would bias it upward.
    """
    return gain * (1 - (standard_error / gain) ** 2) if abs(gain) > standard_error else 0


def _get_estimate(row: Row) -> Estimate:
    assert row.accuracy is not None and row.accuracy_interval  # noqa: PT018
    return Estimate(value=row.accuracy, interval=row.accuracy_interval)
