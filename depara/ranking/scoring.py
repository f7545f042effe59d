"""Score one model's extracted features: layer by layer, or under the multi-layer head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from depara.core.arrays import Floats, Mask
from depara.core.deadline import Deadline, DeadlineExceededError
from depara.core.model_metadata import Layer, ModelMetadata, get_model_label
from depara.core.model_spec import ModelSpec
from depara.engine.requests import ExtractionResult, Request
from depara.errors import ModelError
from depara.fewshot.classifier import (
    BackboneFeatures,
    FittedClassifier,
    build_feature_request,
    fit_classifier,
)
from depara.fewshot.cross_validation import HeadScore, ScoredLayers, score_head, score_layers
from depara.fewshot.kernel_ridge import HeadCost, count_head_cost
from depara.ranking.budget import BudgetFilter, OverBudgetError, Trial
from depara.ranking.plan import RankingPlan
from depara.ranking.records import TargetInfo
from depara.scores.accuracy import NestedFit
from depara.scores.base import Probe, Score, Scorer, ScoreResult, Target
from depara.scores.ridge import Head, create_head
from depara.tasks.labels import Labels

_PRUNED_PENALTY = 1e6  # finite, so that the model's own layers keep their order


@dataclass(frozen=True)
class Candidate:
    """One layer of one model, with its score. For a classifier, it is the deepest layer read."""

    model: str
    layer: Layer
    """For a classifier, its costs include the head."""
    depth: int
    score: ScoreResult
    head: NestedFit | None
    """The cross-validated fit of the head. None without labels."""
    is_related: bool = False
    """Whether the model shares pretrained weights with the target."""
    latency_ms: float | None = None
    stride: int | None = None


def get_sort_key(candidate: Candidate) -> tuple[float, int, int, str]:
    """Return a key that sorts by decreasing score, then by increasing cost."""
    return -candidate.score.estimates[0], candidate.layer.macs, candidate.depth, candidate.model


@dataclass(frozen=True)
class ScoredModel:
    """A trial's scores on one set of images.

    Models are compared several times: comparison 0 uses all the images, and comparison k + 1
    excludes outer fold k. A model is selected for fold k by that comparison alone, so that the
    accuracy of the selection is free of selection bias.
    """

    label: str
    trial: Trial
    probe: Probe
    extraction: ExtractionResult
    candidates: Sequence[Candidate]
    """Its layers by depth, or its one classifier. Empty if it has the target's own weights."""
    head: HeadScore | None = None
    """The cross-validated multi-layer head. None in a ranking of single layers."""
    scored_layers: ScoredLayers | None = None
    """The head's input. None once the features have been released."""
    layer_estimates: dict[str, list[float]] = field(default_factory=dict)
    count_head_cost: Callable[[int], HeadCost] | None = None
    """Counts the cost of :attr:`head` for a number of training images."""
    prior: float = math.inf
    """Its prior accuracy; infinite if it has none."""
    active: Mask = field(default_factory=lambda: np.ones(1, bool))
    """The comparisons in which it has not been pruned."""

    @property
    def spec(self) -> ModelSpec:
        """The model at this trial's input size, without ``layer=``."""
        return replace(self.trial.spec, layer=None)

    @property
    def metadata(self) -> ModelMetadata:
        """The model's identity, preprocessing and layers."""
        return self.extraction.metadata

    @property
    def best(self) -> Candidate:
        """The candidate with the highest score."""
        return min(self.candidates, key=get_sort_key)

    @property
    def estimates(self) -> Floats:
        """The estimates of the best candidate's score."""
        return self.best.score.estimates

    @property
    def cut_layer(self) -> Layer:
        """The best layer, or the deepest that the head reads. Its costs exclude the head."""
        return self.metadata.layers[self.best.layer.name]

    def add_head_cost(self, training_count: int) -> Layer:
        """Return :attr:`cut_layer` with the costs of a head on ``training_count`` images."""
        assert self.count_head_cost
        return _add_cost(self.cut_layer, self.count_head_cost(training_count))

    @property
    def max_layer(self) -> Layer:
        """The deepest layer that ``layer=`` and the budget allow."""
        name = self.scored_layers.layers[-1] if self.scored_layers else self.extraction.layers[-1]
        return self.metadata.layers[name]

    @property
    def has_all_layers(self) -> bool:
        """False if the deadline left some extracted layers without a score."""
        return len(self.layer_estimates or self.candidates) == len(self.extraction.layers)

    @property
    def head_score(self) -> HeadScore:
        """:attr:`head`, in a ranking of classifiers."""
        assert self.head
        return self.head

    @property
    def head_input(self) -> ScoredLayers:
        """:attr:`scored_layers`, of a model that still holds its features."""
        assert self.scored_layers
        return self.scored_layers

    @property
    def comparison_scores(self) -> Floats:
        """The best candidate's score in each comparison: (1 + fold_count,)."""
        scores = [
            np.r_[candidate.score.estimates[0], candidate.head.inner_scores]
            if candidate.head
            else candidate.score.estimates
            for candidate in self.candidates
        ]
        return np.asarray(np.max(scores, axis=0))

    def restrict_comparisons(self, active: Mask) -> ScoredModel:
        """Return a copy that only the folds whose comparison is true in ``active`` can select."""
        penalty = _PRUNED_PENALTY * np.subtract(self.active, active, dtype=float)[1:]
        candidates = [
            replace(x, head=replace(x.head, inner_scores=x.head.inner_scores - penalty))
            if x.head
            else x
            for x in self.candidates
        ]
        return replace(self, candidates=candidates, active=active)

    def release_features(self) -> ScoredModel:
        """Return a copy that holds scores only."""
        return replace(self, extraction=replace(self.extraction, values={}), scored_layers=None)


@dataclass(frozen=True)
class LayerScorer:
    """Scores each layer by itself. The target is extracted on first use."""

    probe: Probe
    score: Score
    build_target: Callable[[Probe, Score], tuple[Target, TargetInfo]]

    @cached_property
    def _target(self) -> tuple[Target, TargetInfo]:
        return self.build_target(self.probe, self.score)

    @property
    def target_info(self) -> TargetInfo:
        """The report's description of the target."""
        return self._target[1]

    @cached_property
    def _scorer(self) -> Scorer:
        return self.score.make_scorer(self._target[0])

    @cached_property
    def _head(self) -> Head | None:
        return create_head(self.probe, self.probe.labels) if self.probe.labels else None

    @property
    def requests(self) -> tuple[Request, ...]:
        """The arrays to extract from each model."""
        head_requests = (self._head.request,) if self._head else ()
        return tuple(dict.fromkeys(head_requests + self._scorer.requests))

    def score_model(
        self, trial: Trial, extraction: ExtractionResult, deadline: Deadline, *, is_required: bool
    ) -> ScoredModel:
        """Score each extracted layer.

        Args:
            trial: The model, and its latencies.
            extraction: Its arrays for :attr:`requests`.
            deadline: Checked before each layer.
            is_required: Whether to return the deepest layers, at least one, at the deadline.

        Raises:
            ModelError: If a layer's score is NaN or infinite.
        """
        target = self._target[0]
        metadata = extraction.metadata
        label = get_model_label(trial.spec, metadata)
        source = target.source
        is_related = not isinstance(source, Labels) and metadata.is_related_to(source.metadata)
        candidates: list[Candidate] = []
        for depth, name in reversed(list(enumerate(extraction.layers, start=1))):
            if not is_required:
                deadline.check()
            elif candidates and deadline.is_expired:
                break
            target.engine.progress(f"{label}: scoring", len(candidates), len(extraction.layers))
            output = extraction.get_layer(name)
            result = self._scorer.evaluate(output)
            if not np.isfinite(result.estimates).all():
                raise ModelError(f"The score of the layer '{name}' is not a finite number.")
            layer = metadata.layers[name]
            candidate = Candidate(
                model=label,
                layer=layer,
                depth=depth,
                score=result,
                head=result.head or (self._head.evaluate(output).head if self._head else None),
                is_related=is_related,
                latency_ms=trial.latencies.get(name),
                stride=layer.compute_stride(metadata.preprocessing.size),
            )
            candidates.insert(0, candidate)
        return ScoredModel(label, trial, self.probe, extraction, candidates)


@dataclass(frozen=True)
class ClassifierScorer:
    """Scores a model by the head of ``few-shot``, on its layers together."""

    probe: Probe
    budget_filter: BudgetFilter
    training_count: int
    """The number of images that the saved head is fitted on, which decides its cost."""
    target_info: TargetInfo

    @cached_property
    def requests(self) -> tuple[Request, ...]:
        """The arrays to extract from each model."""
        return (build_feature_request(self.probe.images),)

    def score_model(
        self, trial: Trial, extraction: ExtractionResult, deadline: Deadline, *, is_required: bool
    ) -> ScoredModel:
        """Cross-validate the head on the deepest cut that fits the budget together with it.

        Args:
            trial: The model, and its latencies.
            extraction: Its arrays for :attr:`requests`.
            deadline: Checked between layers and folds.
            is_required: Whether to score only the deepest layer that fits, if the deadline expires.

        Raises:
            OverBudgetError: If the head does not fit the budget at any cut.
        """
        labels = self.probe.labels
        assert labels
        jackknife = self.probe.jackknife
        engine = self.budget_filter.engine
        metadata = extraction.metadata
        label = get_model_label(trial.spec, metadata)
        engine.progress(f"{label}: scoring", 0, 0)
        features = extraction.values[self.requests[0]]
        is_linear = bool(self.budget_filter.budget) and not trial.is_unconstrained
        try:
            scored = score_layers(features, labels, jackknife, engine.device, deadline=deadline)
        except DeadlineExceededError:
            if not is_required:
                raise
            fitting_layers = [
                name
                for name, values in features.items()
                if self._add_head_costs(trial, metadata.layers[name], values.shape[1], is_linear)
            ]
            last_layer = (fitting_layers or extraction.layers)[-1]
            scored = score_layers({last_layer: features[last_layer]}, labels, jackknife)
        layer_estimates = {name: values.tolist() for name, values in scored.estimates.items()}
        scored, layer, latency_ms = self._select_cut(trial, metadata, scored, is_linear=is_linear)
        head = score_head(
            [scored], is_linear=is_linear, deadline=Deadline() if is_required else deadline
        )
        candidate = Candidate(
            model=label,
            layer=layer,
            depth=extraction.layers.index(layer.name) + 1,
            score=ScoreResult(head.smooth_estimates),
            head=head.nested,
            latency_ms=latency_ms,
            stride=layer.compute_stride(metadata.preprocessing.size),
        )
        count_cost = partial(
            count_head_cost, _count_features(scored), labels.task.output_count, is_linear=is_linear
        )
        return ScoredModel(
            label,
            trial,
            self.probe,
            extraction,
            [candidate],
            head,
            scored,
            layer_estimates,
            count_cost,
        )

    def _select_cut(
        self, trial: Trial, metadata: ModelMetadata, scored: ScoredLayers, *, is_linear: bool
    ) -> tuple[ScoredLayers, Layer, float | None]:
        """Return the deepest cut within the budget, and its costs and latency with the head."""
        for name in reversed(scored.layers):
            cut = scored.truncate_at(name)
            last_layer = metadata.layers[list(cut.layer_weights)[-1]]
            if costs := self._add_head_costs(trial, last_layer, _count_features(cut), is_linear):
                return cut, *costs
        raise OverBudgetError("It is over the budget with its head, at every layer.")

    def _add_head_costs(
        self, trial: Trial, layer: Layer, feature_count: int, is_linear: bool
    ) -> tuple[Layer, float | None] | None:
        """Return ``layer`` with a head's costs added, and their latency; None if over budget."""
        assert self.probe.labels
        output_count = self.probe.labels.task.output_count
        head_cost = count_head_cost(feature_count, output_count, self.training_count, is_linear)
        total = _add_cost(layer, head_cost)
        latency_ms = self.budget_filter.compute_latency(trial, layer, head_cost.macs)
        fits = self.budget_filter.is_within_budget(total.parameters, total.macs, latency_ms)
        return (total, latency_ms) if fits or not is_linear else None


def _count_features(scored: ScoredLayers) -> int:
    return sum(scored.features[layer].shape[1] for layer in scored.layer_weights)


def _add_cost(layer: Layer, cost: HeadCost) -> Layer:
    update = {"parameters": layer.parameters + cost.parameters, "macs": layer.macs + cost.macs}
    return layer.model_copy(update=update)


type ModelScorer = LayerScorer | ClassifierScorer


def fit_scored_models(
    plan: RankingPlan, models: Sequence[ScoredModel], head: HeadScore, *, is_linear: bool
) -> FittedClassifier:
    """Fit one head on one or two ``models``, on the images that they were scored on.

    Args:
        plan: Supplies the precision and the resize configuration.
        models: Models that still hold their features.
        head: The cross-validation of that head, whose outputs calibrate it.
        is_linear: Whether to fit the linear head of a budget, or the kernel head.
    """
    # With --precision auto, bfloat16 was used only where it barely changes the features. The
    # classifier then predicts in float32, which is fast on every machine, as its export does.
    precision = "float32" if plan.options.precision == "auto" else plan.options.precision
    backbones = [
        BackboneFeatures(model.spec, model.metadata, precision, model.head_input)
        for model in models
    ]
    probe = models[0].probe
    assert probe.labels
    return fit_classifier(
        backbones, probe.labels, probe.sample, plan.resize_config, is_linear, head
    )
