"""Decide which leading models to time, and correct their estimated latencies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from depara.core.deadline import Deadline
from depara.core.model_spec import model_spec
from depara.engine.pipeline import Engine
from depara.ranking.budget import BudgetFilter, Trial
from depara.ranking.plan import RankingPlan
from depara.ranking.rows import select_finalists
from depara.ranking.scoring import ScoredModel, fit_scored_models
from depara.storage.directories import ClassifierWriter

_EXPORT_SECONDS = 12  # an ONNX export of a small model on a slow core, which cannot be interrupted
_MIN_MEASURED_LATENCY_FRACTION = 0.5  # of the limit: a finalist estimated below it surely fits


@dataclass
class FinalistTimer:
    """An ONNX timing needs an export, so it is limited to the models that could decide the ranking.

    Attributes:
        plan: With PyTorch as its runtime, the layers are already timed, but not the head.
        deadline: The end of the search, including the timing of its winner.
    """

    plan: RankingPlan
    deadline: Deadline
    scoring_deadline: Deadline = field(init=False)
    """The earlier deadline that leaves time to export the winner."""
    _timed_classifiers: set[tuple[str, ...]] = field(default_factory=set)

    def __post_init__(self) -> None:
        exports_winner = self.plan.runtime == "onnx" and self.plan.ranks_classifiers
        self.scoring_deadline = self.deadline.reserve_seconds(
            _EXPORT_SECONDS if exports_winner else 0
        )

    def find_estimated_finalist(self, models: Sequence[ScoredModel]) -> ScoredModel | None:
        """Return a leading one of ``models`` whose latency is an estimate, if time remains."""
        plan = self.plan
        has_time = self.scoring_deadline.remaining_seconds > _EXPORT_SECONDS
        if not (models and plan.runtime == "onnx" and has_time):
            return None
        if plan.ranks_classifiers:
            min_latency = _MIN_MEASURED_LATENCY_FRACTION * (plan.budget.latency_ms or 0)
            finalists = [
                model
                for model, _ in select_finalists(models, 1)
                if model.trial.latencies[model.max_layer.name] > min_latency
            ]
        else:
            finalists = [max(models, key=lambda model: model.estimates[0])]
        return next((model for model in finalists if model.trial.is_estimated), None)

    def needs_timing(self, winner: ScoredModel) -> bool:
        """Return whether ``winner``, with its head, must still be timed."""
        if self.deadline.remaining_seconds > _EXPORT_SECONDS / 2:
            return _get_classifier_key(winner) not in self._timed_classifiers
        # Out of time. A saved model is still timed, but an earlier cut of it is only rescaled.
        is_timed = any(label == winner.label for label, *_ in self._timed_classifiers)
        return bool(self.plan.writer) and not is_timed

    def time_classifier(self, model: ScoredModel, engine: Engine) -> Trial:
        """Time the whole classifier of ``model``, and return its trial with corrected latencies.

        Raises:
            ModelError: If the classifier cannot be exported.
        """
        from depara.ranking.latency import (
            WHOLE_MODEL,
            LatencyTask,
            load_timed_encoder,
            measure_latencies,
            measure_onnx_latency,
        )

        self._timed_classifiers.add(_get_classifier_key(model))
        self.plan.options.progress(f"{model.label}: timing", 0, 0)
        fitted = fit_scored_models(self.plan, [model], model.head_score, is_linear=True)
        with TemporaryDirectory() as directory:
            fitted.save(ClassifierWriter(directory, model.spec, overwrite=False))
            spec = model_spec(Path(directory))
            if model.spec.is_user_code:  # a directory never runs code, so the code is named
                spec = replace(model.spec, weights=directory, key=None, layer="head")
            if self.plan.runtime == "onnx":
                latency_ms = measure_onnx_latency(spec)
            else:
                task = LatencyTask(load_timed_encoder(spec), [WHOLE_MODEL], engine.device, math.inf)
                latency_ms = engine.executor.start(measure_latencies, task)()[WHOLE_MODEL]
        error_ms = latency_ms - (model.best.latency_ms or 0)
        return BudgetFilter.correct_latencies(model.trial, model.cut_layer.name, error_ms)


def _get_classifier_key(model: ScoredModel) -> tuple[str, ...]:
    """Return the model's label and the layers that its head reads, which decide its latency."""
    return model.label, *model.head_score.layer_weights[0]
