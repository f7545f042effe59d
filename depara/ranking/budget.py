"""Limits on parameters, MACs and latency, and the layers and input sizes that satisfy them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Self

from depara.core.arguments import COUNT, MILLISECONDS
from depara.core.model_metadata import Layer, ModelMetadata
from depara.core.model_spec import ModelSpec
from depara.core.records import Record
from depara.engine.pipeline import Engine
from depara.engine.requests import Job, LayerSelection
from depara.errors import ModelError
from depara.fewshot.classifier import select_head_layers
from depara.models.catalog import PretrainedModel
from depara.options.base import Runtime
from depara.options.ranking import CountBudgetOptions
from depara.reports.view import format_count

SMALLER_SIZES = (320, 224, 192, 160, 128, 96, 64)
_SIZE_REFINEMENT = 16  # half of the step between those sizes
_LATENCY_HEADROOM = 1.05  # a second timing of the same ONNX file differs by a few percent
_SAFE_ESTIMATE_FRACTION = 2 / 3  # of the limit: an estimate above it may prove too slow
_REMEASURE_FRACTION = 0.8  # of the limit: a calibrated estimate above it is measured too


class OverBudgetError(ModelError):
    """No layer of a model fits the budget."""


class Budget(Record):
    """Cost limits for inference on one image. Null means unlimited."""

    parameters: float | None = None
    macs: float | None = None
    latency_ms: float | None = None

    @classmethod
    def from_options(cls, options: CountBudgetOptions, latency: str | float | None = None) -> Self:
        """Parse ``max_params`` and ``max_macs``, and ``latency`` (such as ``"10ms"``)."""
        return cls(
            parameters=COUNT.parse("max_params", options.max_params),
            macs=COUNT.parse("max_macs", options.max_macs),
            latency_ms=MILLISECONDS.parse("max_latency", latency),
        )

    def __bool__(self) -> bool:
        return any([self.parameters, self.macs, self.latency_ms])

    def __str__(self) -> str:
        return _format_costs(self.parameters, self.macs, self.latency_ms)

    def describe_excess(self, parameters: float, macs: float, latency_ms: float = 0) -> str:
        """Format the costs that exceed their limits. Return "" if all are within them."""
        pairs = (parameters, self.parameters), (macs, self.macs), (latency_ms, self.latency_ms)
        return _format_costs(*(cost if limit and cost > limit else None for cost, limit in pairs))


def _format_costs(parameters: float | None, macs: float | None, latency_ms: float | None) -> str:
    parts = (
        parameters and f"{format_count(round(parameters))} parameters",
        macs and f"{format_count(round(macs))} MACs",
        latency_ms and f"{latency_ms:.3g} ms",
    )
    return " and ".join(part for part in parts if part)


@dataclass(frozen=True)
class Trial:
    """A model at one input size, with the layers to score."""

    spec: ModelSpec
    original_spec: ModelSpec
    """The spec as it was listed, before an input size was chosen."""
    layer_choice: LayerSelection
    latencies: dict[str, float] = field(default_factory=dict)
    """Under a latency limit, the milliseconds up to each layer that fits the other limits."""
    is_estimated: bool = False
    """Whether ``latencies`` come from a cost model that no measurement has calibrated."""
    is_unconstrained: bool = False
    """Whether the trial ignores the budget, to measure the accuracy that the budget costs."""


@dataclass(frozen=True)
class _BudgetCheck:
    """The result of checking a model against the budget at one input size."""

    trial: Trial
    size: int
    macs: int
    """Up to the last layer that was checked."""
    excess: str
    """The formatted costs of the first layer that exceeds the budget."""
    needs_smaller_size: bool
    """Whether a smaller size may admit more layers, now or after the latency is measured."""


@dataclass(frozen=True)
class BudgetFilter:
    """Restricts each model to the layers and input sizes that fit a budget."""

    budget: Budget
    runtime: Runtime | None
    """What the latency limit applies to. None without such a limit."""
    layer_choice: LayerSelection
    engine: Engine
    allows_smaller_sizes: bool
    """Whether to try ``SMALLER_SIZES`` for a model whose spec sets no size."""
    includes_earlier_layers: bool
    """Whether ``layer=`` selects all the layers up to it, as for the multi-layer head."""

    def build_trials(self, spec: ModelSpec, model: PretrainedModel | None) -> list[Trial]:
        """Build a trial for each input size at which all layers fit, or more than at larger sizes.

        Args:
            spec: The model as it was listed.
            model: Its catalog entry, which avoids tracing if the whole model is known to fit.

        Raises:
            OverBudgetError: If no layer fits at any size.
        """
        budget = self.budget
        has_catalog_costs = model and not (spec.size or spec.weights or budget.latency_ms)
        if not budget or (
            model and has_catalog_costs and not budget.describe_excess(model.parameters, model.macs)
        ):
            if spec.layer and self.includes_earlier_layers:
                metadata = self.engine.validate_job(Job(replace(spec, layer=None), "candidates"))
                return [Trial(spec, spec, self._resolve_layers(spec, metadata))]
            return [Trial(spec, spec, self.layer_choice)]
        trials = []
        max_layer_count = 0
        for check in self._check_sizes(spec):
            if not check.excess or len(check.trial.layer_choice) > max_layer_count:
                trials.append(replace(check.trial, original_spec=spec))
                max_layer_count = len(check.trial.layer_choice)
        if not trials:
            raise OverBudgetError(
                f"It is over the budget, with at least {check.excess} at {check.size} px."
            )
        return trials

    def calibrate_latencies(self, trial: Trial) -> Trial:
        """Time the ONNX file of a trial's deepest layer, and select its layers again.

        The estimates of the other layers are scaled by the same factor, since their error is nearly
        constant within a model. If that changes the deepest layer, and it is close to the limit, it
        is timed too.

        Raises:
            OverBudgetError: If no layer fits after all.
        """
        from depara.ranking.latency import measure_onnx_latency

        limit = self.budget.latency_ms or 0
        latencies = trial.latencies
        layers = tuple(trial.layer_choice)
        measured: dict[str, float] = {}
        while not measured or (
            layers[-1] not in measured and latencies[layers[-1]] > _REMEASURE_FRACTION * limit
        ):
            self.engine.progress(f"{trial.spec.name or trial.spec.model}: timing", 0, 0)
            layer = layers[-1]
            measured[layer] = measure_onnx_latency(replace(trial.spec, layer=None), layer)
            factor = measured[layer] / latencies[layer]
            latencies = {name: factor * ms for name, ms in latencies.items()} | measured
            layers = self._select_fast_layers(latencies)
            if not layers:
                excess = _format_costs(None, None, min(latencies.values()))
                raise OverBudgetError(f"It is over the budget, with at least {excess}.")
        return replace(trial, layer_choice=layers, latencies=latencies, is_estimated=False)

    @staticmethod
    def correct_latencies(trial: Trial, layer: str, error_ms: float) -> Trial:
        """Scale a trial's latencies so that the one up to ``layer`` changes by ``error_ms``.

        Deeper layers never get faster, so a cut that was rejected stays rejected.
        """
        factor = 1 + error_ms / trial.latencies[layer]
        depth = list(trial.latencies).index(layer)
        latencies = {
            name: ms * (factor if index <= depth else max(1, factor))
            for index, (name, ms) in enumerate(trial.latencies.items())
        }
        return replace(trial, latencies=latencies, is_estimated=False)

    def compute_latency(self, trial: Trial, layer: Layer, head_macs: int) -> float | None:
        """Return the milliseconds up to ``layer`` plus a head's; None without a latency limit."""
        latency = trial.latencies.get(layer.name)
        if latency is None:
            return None
        if self.runtime == "torch":
            return latency * (1 + head_macs / max(layer.macs, head_macs))
        from depara.ranking.latency import estimate_head_latency

        return latency + estimate_head_latency(head_macs)

    def is_within_budget(self, parameters: int, macs: int, latency_ms: float | None) -> bool:
        """Return whether the costs fit, with headroom for the timing error of an ONNX file."""
        headroom = _LATENCY_HEADROOM if self.runtime == "onnx" else 1
        return not self.budget.describe_excess(parameters, macs, headroom * (latency_ms or 0))

    def _resolve_layers(self, spec: ModelSpec, metadata: ModelMetadata) -> tuple[str, ...]:
        if self.includes_earlier_layers:
            return select_head_layers(metadata, spec.layer)
        return Job(spec, self.layer_choice).resolve_layers(metadata)

    def _select_fast_layers(self, latencies: dict[str, float]) -> tuple[str, ...]:
        return tuple(
            takewhile(lambda name: self.is_within_budget(0, 0, latencies[name]), latencies)
        )

    def _check_sizes(self, spec: ModelSpec) -> Iterator[_BudgetCheck]:
        """Check the model at decreasing sizes, until all of it safely fits."""
        check = self._check_layers(spec)
        yield check
        for size in SMALLER_SIZES if self.allows_smaller_sizes and not spec.size else ():
            if not (check.needs_smaller_size and size < check.size):
                continue
            if smaller := self._check_size(spec, size):
                check = smaller
                yield check if check.excess else self._refine_size(spec, check)

    def _refine_size(self, spec: ModelSpec, check: _BudgetCheck) -> _BudgetCheck:
        """Enlarge the input of a model that fits whole by ``_SIZE_REFINEMENT``, if it still fits.

        Latency estimates are too coarse for that. If the MACs stay the same, the model's patches
        would not cover the added pixels.
        """
        if self.budget.latency_ms:
            return check
        refined = self._check_size(spec, check.size + _SIZE_REFINEMENT)
        return refined if refined and not refined.excess and refined.macs > check.macs else check

    def _check_size(self, spec: ModelSpec, size: int) -> _BudgetCheck | None:
        """Check the model at ``size``. Return None if its architecture rejects that size."""
        name = spec.name and f"{spec.name} at {size} px"
        with suppress(ModelError):
            return self._check_layers(replace(spec, size=size, name=name))
        return None

    def _check_layers(self, spec: ModelSpec) -> _BudgetCheck:
        self.engine.progress(f"{spec.name or spec.model}: counting its cost", 0, 0)
        budget = self.budget
        metadata = self.engine.infer_metadata(spec)
        layers = [metadata.layers[name] for name in self._resolve_layers(spec, metadata)]
        names = tuple(
            layer.name for layer in layers if self.is_within_budget(layer.parameters, layer.macs, 0)
        )
        latencies: dict[str, float] = {}
        if names and budget.latency_ms:
            latencies = self._get_latencies(spec, metadata, names, budget.latency_ms)
            names = self._select_fast_layers(latencies)
        trial = Trial(spec, spec, names, latencies, is_estimated=self.runtime == "onnx")
        size = metadata.preprocessing.size
        if len(names) == len(layers):
            safe_latency = _SAFE_ESTIMATE_FRACTION * (budget.latency_ms or 0)
            is_marginal = trial.is_estimated and latencies[names[-1]] > safe_latency
            return _BudgetCheck(trial, size, layers[-1].macs, "", needs_smaller_size=is_marginal)
        excluded = next(layer for layer in layers if layer.name not in names)
        latency = latencies.get(excluded.name, 0)
        excess = budget.describe_excess(excluded.parameters, excluded.macs, latency)
        return _BudgetCheck(
            trial,
            size,
            layers[-1].macs,
            excess or _format_costs(None, None, latency),
            needs_smaller_size=not budget.describe_excess(excluded.parameters, 0),
        )

    def _get_latencies(
        self, spec: ModelSpec, metadata: ModelMetadata, layers: tuple[str, ...], limit_ms: float
    ) -> dict[str, float]:
        """Estimate the latencies of ``layers`` in ONNX Runtime, or measure them in PyTorch."""
        from depara.ranking.latency import (
            LatencyTask,
            estimate_onnx_latencies,
            load_timed_encoder,
            measure_latencies,
        )

        if self.runtime == "onnx":
            latencies = estimate_onnx_latencies(metadata)
        else:
            encoder = load_timed_encoder(spec, layers[-1])
            task = LatencyTask(encoder, layers, self.engine.device, limit_ms)
            latencies = self.engine.executor.start(measure_latencies, task)()
        return {name: latencies[name] for name in layers}
