"""Select the multi-layer head's layer weights and penalty, fit it, and cross-validate all of that.

The cross-validation is nested. For each outer fold, the layer weights and the penalty are selected
without that fold. Each of the fold's images is then predicted, in closed form, by a head fitted on
all other groups. No label affects its own image's output, and the heads use nearly all images.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
from array_api_compat import array_namespace, to_device

from depara.core.arrays import Floats, Integers, Mask
from depara.core.deadline import Deadline
from depara.fewshot.kernel_ridge import (
    HeadCost,
    KernelHead,
    LinearRidgeHead,
    MultiLayerRidge,
    apply_signed_sqrt,
    compute_feature_scales,
    concatenate_layers,
    count_head_cost,
)
from depara.scores.accuracy import NestedFit, get_outer_folds
from depara.stats.resampling import Jackknife
from depara.stats.ridge import (
    Array,
    center_kernels,
    compute_out_of_group_means,
    compute_residual_operators,
    predict_from_operators,
)
from depara.tasks.evaluation import apply_bias_correction
from depara.tasks.labels import Labels
from depara.tasks.splits import select_stratified_indices

type Features = Mapping[str, Floats]
"""Each layer's features, (n, d), by layer name in execution order."""
SELECTION_IMAGE_LIMIT = 400
"""The most images on which layers and penalties are compared. The cost is cubic in this count."""
_MIN_SELECTION_IMAGES_PER_CLASS = 4
_LAYER_PENALTY = 1.0
_LAYER_WEIGHT_TEMPERATURE = 0.05  # a score this far below the best gives 1/e of its weight
_MIN_RELATIVE_WEIGHT = 0.05  # relative to the best layer's weight
_PENALTY_FACTORS = (1, 5, 25)  # multiples of the head's default penalty
_MIN_PENALTY_GAIN = 0.01  # a smaller gain over the default penalty is usually sampling error
_PEAK_MATRIX_COUNT = 16  # of (n, n) each: a pair's Gram matrices by fold, and temporaries
_ROUNDING_TOLERANCE = 1e-4  # of float32 predictions of targets with about unit scale


@dataclass(frozen=True, eq=False)
class ScoredLayers:
    """One backbone's features, and the held-out score of a linear ridge head on each layer."""

    features: Features
    labels: Labels
    jackknife: Jackknife
    device: str
    estimates: dict[str, Floats]
    """Each layer's score, then its jackknife replicates: (1 + fold_count,)."""
    inner_scores: dict[str, Floats]
    """Each layer's score without each outer fold: (outer_fold_count,)."""
    _fold_grams: list[Floats] = field(default_factory=list, init=False, repr=False)

    @property
    def layers(self) -> tuple[str, ...]:
        """The layer names, in execution order."""
        return tuple(self.features)

    @property
    def scores(self) -> dict[str, float]:
        """Each layer's score: a smooth surrogate of the task's metric."""
        return {layer: float(self.estimates[layer][0]) for layer in self.features}

    @cached_property
    def layer_weights(self) -> dict[str, float]:
        """The weights of the layers that the head on all images reads."""
        return compute_layer_weights(self.scores)

    def compute_fold_weights(self, fold: int) -> dict[str, float]:
        """Compute the layer weights that are selected without the outer fold ``fold``."""
        return compute_layer_weights({x: self.inner_scores[x][fold] for x in self.features})

    def compute_fold_grams(self, deadline: Deadline, *, is_reused: bool) -> list[Array]:
        """Sum the layers' Gram matrices, (n, n), with each outer fold's layer weights.

        If ``is_reused``, the sums are cached, unless they are larger than the features.
        """
        if self._fold_grams:  # CUDA may have been initialized since they were computed
            return [_move_to_device(gram, self.device) for gram in self._fold_grams]
        fold_count = get_outer_folds(self.jackknife).max() + 1
        fold_weights = [self.compute_fold_weights(fold) for fold in range(fold_count)]
        grams: list[Array] = [0] * fold_count
        for layer, features in self.features.items():
            folds = [fold for fold, weights in enumerate(fold_weights) if layer in weights]
            if not folds:
                continue
            deadline.check()
            gram = _compute_layer_gram(_move_to_device(features, self.device))
            for fold in folds:
                grams[fold] += gram * fold_weights[fold][layer]
        feature_bytes = sum(x.nbytes for x in self.features.values())
        if is_reused and sum(x.nbytes for x in grams) <= feature_bytes:
            self._fold_grams.extend(map(_move_to_host, grams))
        return grams

    def truncate_at(self, layer: str) -> ScoredLayers:
        """Return the layers up to and including ``layer``."""
        layers = self.layers[: self.layers.index(layer) + 1]
        return replace(self, features={name: self.features[name] for name in layers})


@dataclass(frozen=True, eq=False)
class HeadScore:
    """The nested cross-validation of a multi-layer head."""

    outputs: Floats
    """Each image's out-of-fold outputs, before calibration: (n, outputs)."""
    nested: NestedFit
    """The image scores, and the smooth score without each outer fold, for selecting a model."""
    estimates: Floats
    """The task's metric, then its jackknife replicates: (1 + fold_count,)."""
    smooth_estimates: Floats
    """The same for a smooth surrogate of the metric, which has a lower variance."""
    layer_weights: tuple[dict[str, float], ...]
    """For each backbone, the layer weights of the head on all images."""
    cost: HeadCost

    @property
    def image_scores(self) -> Floats:
        """Each image's term of the task's metric: (n,)."""
        return self.nested.image_scores

    @property
    def last_layers(self) -> tuple[str, ...]:
        """The deepest layer that the head reads in each backbone."""
        return tuple(list(weights)[-1] for weights in self.layer_weights)


def score_layers(
    features: Features,
    labels: Labels,
    jackknife: Jackknife,
    device: str = "cpu",
    deadline: Deadline = Deadline(),  # noqa: B008 (it is frozen)
) -> ScoredLayers:
    """Score all of a backbone's layers as one batch, on all images and without each outer fold.

    Args:
        features: The backbone's features, with a row for each image of ``labels``.
        labels: The image-level labels.
        jackknife: The folds that all candidates share.
        device: The ``--device`` option. A GPU is used only if this process already uses CUDA.
        deadline: Checked between layers and between folds.
    """
    rows, subset = select_scoring_subset(labels)
    grams = []
    for values in features.values():
        deadline.check()
        grams.append(_compute_layer_gram(_move_to_device(values[rows], device)))
    kernels, _ = center_kernels(array_namespace(*grams).stack(grams))
    operators = compute_residual_operators(kernels, _LAYER_PENALTY)

    smooth_scores = np.zeros((len(labels.groups), len(features)))
    smooth_scores[rows] = _compute_smooth_scores(operators, subset)
    weights = np.zeros(len(labels.groups))
    weights[rows] = subset.metric_weights
    estimates = jackknife.mean(smooth_scores, weights)

    folds = get_outer_folds(jackknife)
    inner_scores = np.zeros((folds.max() + 1, len(features)))
    for fold in range(folds.max() + 1):
        deadline.check()
        inner_scores[fold] = _score_without_fold(operators, subset, folds[rows], fold)
    return ScoredLayers(
        features,
        labels,
        jackknife,
        device,
        estimates=dict(zip(features, estimates.T, strict=True)),
        inner_scores=dict(zip(features, inner_scores.T, strict=True)),
    )


def score_head(
    backbones: Sequence[ScoredLayers],
    is_linear: bool = False,
    deadline: Deadline = Deadline(),  # noqa: B008 (it is frozen)
) -> HeadScore:
    """Cross-validate the multi-layer head, with its selection of layer weights and penalty.

    Args:
        backbones: One or two backbones, scored on the same labels and folds.
        is_linear: Whether to use the linear head, whose size is bounded, or the kernel head.
        deadline: Checked between layers and between folds.
    """
    labels = backbones[0].labels
    jackknife = backbones[0].jackknife
    head_type = LinearRidgeHead if is_linear else KernelHead
    folds = get_outer_folds(jackknife)
    predictions = np.empty(labels.targets.shape)
    inner_scores = np.zeros(folds.max() + 1)
    # Pairs read the sums again, and they always have the kernel head.
    grams_by_backbone = [x.compute_fold_grams(deadline, is_reused=not is_linear) for x in backbones]
    for fold, grams in enumerate(zip(*grams_by_backbone, strict=True)):
        deadline.check()
        kernel, _ = center_kernels(head_type.compute_kernel(sum(grams) / len(grams)))
        penalty = _select_penalty(
            kernel, labels, np.flatnonzero(folds != fold), head_type.default_penalty
        )
        operators = compute_residual_operators(kernel[None], penalty)
        predictions[folds == fold] = _predict_targets(operators, labels)[folds == fold, 0]
        (inner_scores[fold],) = _score_without_fold(operators, labels, folds, fold)

    outputs = _convert_to_outputs(predictions, labels)
    image_scores = labels.task.compute_image_scores(
        apply_bias_correction(outputs, labels), labels.values
    )
    smooth_scores = _score_predictions(predictions[:, None], labels)[:, 0]
    feature_count = sum(
        backbone.features[layer].shape[1]
        for backbone in backbones
        for layer in backbone.layer_weights
    )
    return HeadScore(
        outputs=outputs,
        nested=NestedFit(inner_scores, image_scores),
        estimates=labels.compute_estimates(image_scores, jackknife),
        smooth_estimates=jackknife.mean(smooth_scores, labels.metric_weights),
        layer_weights=tuple(backbone.layer_weights for backbone in backbones),
        cost=count_head_cost(feature_count, labels.task.output_count, len(outputs), is_linear),
    )


def fit_multi_layer_ridge(
    features: Features,
    labels: Labels,
    layer_weights: dict[str, float] | None = None,
    is_linear: bool = False,
    device: str = "cpu",
    deadline: Deadline = Deadline(),  # noqa: B008 (it is frozen)
) -> tuple[MultiLayerRidge, Floats]:
    """Fit the multi-layer head on one backbone.

    Args:
        features: The backbone's features, with a row for each image of ``labels``.
        labels: The image-level labels.
        layer_weights: The weights of an earlier fit, or None to select them on ``features``.
        is_linear: Whether to fit the linear head, whose size is bounded, or the kernel head.
        device: As for :func:`score_layers`.
        deadline: Checked while the layers are scored, and before the fit.

    Returns:
        The head, and its leave-one-group-out outputs: (n, outputs). They are not nested, so a
        metric on them is optimistic.
    """
    if layer_weights is None:
        scored = score_layers(features, labels, labels.build_jackknife(), device, deadline)
        layer_weights = scored.layer_weights
    deadline.check()
    return fit_weighted_layers([features], [layer_weights], labels, is_linear, device)


def fit_weighted_layers(
    features: Sequence[Features],
    layer_weights: Sequence[dict[str, float]],
    labels: Labels,
    is_linear: bool,
    device: str,
) -> tuple[MultiLayerRidge, Floats]:
    """Do :func:`fit_multi_layer_ridge` with ``features`` and ``layer_weights`` by backbone."""
    scales = [
        compute_feature_scales(apply_signed_sqrt(by_layer[layer]))[1]
        * (weight / len(features)) ** 0.5
        for by_layer, weights in zip(features, layer_weights, strict=True)
        for layer, weight in weights.items()
    ]
    head_type: type[KernelHead | LinearRidgeHead] = LinearRidgeHead if is_linear else KernelHead
    inputs = concatenate_layers(features, layer_weights)
    head, outputs = fit_head(head_type, inputs, np.concatenate(scales), labels, device)
    return MultiLayerRidge(tuple(layer_weights), head), outputs


def fit_head[Head: KernelHead | LinearRidgeHead](
    head_type: type[Head], inputs: Floats, scales: Floats, labels: Labels, device: str = "cpu"
) -> tuple[Head, Floats]:
    """Fit a head at the penalty with the best held-out score.

    Args:
        head_type: The head's class.
        inputs: The head's inputs: (n, d).
        scales: The factor applied to each centered column: (d,).
        labels: The labels of the n images.
        device: As for :func:`score_layers`.

    Returns:
        The head, and its leave-one-group-out outputs: (n, outputs).
    """
    center = inputs.mean(axis=0)
    support = ((inputs - center) * scales).astype(np.float32, copy=False)
    device_support = _move_to_device(support, device)
    kernel = head_type.compute_kernel(device_support @ device_support.T)
    centered_kernel, divisor = center_kernels(kernel)
    penalty = _select_penalty(
        centered_kernel, labels, np.arange(len(inputs)), head_type.default_penalty
    )
    operators = compute_residual_operators(centered_kernel[None], penalty)

    targets = labels.image_task.compute_head_targets(labels.values).astype(np.float32)
    residuals = _move_to_host(operators[0]) @ (targets - targets.mean(axis=0))
    coefficients = residuals / (penalty * _move_to_host(divisor))
    bias = targets.mean(axis=0) - _move_to_host(kernel).mean(axis=0) @ coefficients
    head = cast(Head, head_type.from_dual_solution(center, scales, support, coefficients, bias))
    return head, _convert_to_outputs(_predict_targets(operators, labels)[:, 0], labels)


def select_best_layer(features: Features, labels: Labels) -> str:
    """Return the name of the layer with the highest score."""
    if len(features) == 1:
        return next(iter(features))
    scores = score_layers(features, labels, labels.build_jackknife()).scores
    return max(scores, key=scores.__getitem__)


def select_rows(features: Features, rows: Integers) -> dict[str, Floats]:
    """Index every layer's features by ``rows``."""
    return {layer: values[rows] for layer, values in features.items()}


def compute_layer_weights(scores: Mapping[str, float]) -> dict[str, float]:
    """Convert the layers' ``scores`` to a softmax, without the layers of negligible weight."""
    values = np.array(list(scores.values()))
    weights = np.exp((values - values.max()) / _LAYER_WEIGHT_TEMPERATURE)
    weights[weights < _MIN_RELATIVE_WEIGHT] = 0
    weights /= weights.sum()
    return {layer: float(weight) for layer, weight in zip(scores, weights, strict=True) if weight}


def select_scoring_subset(labels: Labels) -> tuple[Integers, Labels]:
    """Select at most ``SELECTION_IMAGE_LIMIT`` images, evenly from the classes.

    With more classes than the limit has room for, only some classes are selected.

    Returns:
        The row indices, and their labels.
    """
    rows = np.arange(len(labels.groups))
    if len(rows) > SELECTION_IMAGE_LIMIT:
        strata = np.unique(labels.strata)
        class_count = min(len(strata), SELECTION_IMAGE_LIMIT // _MIN_SELECTION_IMAGES_PER_CLASS)
        selected_strata = strata[np.arange(class_count) * len(strata) // class_count]
        rows = rows[np.isin(labels.strata, selected_strata)]
        rows = np.sort(rows[select_stratified_indices(labels.strata[rows], SELECTION_IMAGE_LIMIT)])
    subset = labels.select_rows(rows)
    task, values = labels.image_task.drop_absent_classes(subset.values)
    return rows, replace(subset, task=task, values=values)


def _compute_layer_gram(features: Array) -> Array:
    """Compute the Gram matrix of a layer as the head reads it: (n, d) → (n, n)."""
    inputs = apply_signed_sqrt(features)
    center, scales = compute_feature_scales(inputs)
    inputs -= center
    inputs *= scales
    return inputs @ inputs.T


def _select_penalty(kernel: Array, labels: Labels, rows: Integers, default: float) -> float:
    """Select the penalty for a centered ``kernel``, (n, n), from the labels at ``rows`` alone."""
    subset_rows, subset = select_scoring_subset(labels.select_rows(rows))
    rows = rows[subset_rows]
    subset_kernel, _ = center_kernels(kernel[rows][:, rows])
    penalties = [default * factor for factor in _PENALTY_FACTORS]
    operators = array_namespace(kernel).stack(
        [compute_residual_operators(subset_kernel, penalty) for penalty in penalties]
    )
    scores = subset.weights @ _compute_smooth_scores(operators, subset)
    scores[0] += _MIN_PENALTY_GAIN
    return penalties[int(scores.argmax())]


def _score_without_fold(operators: Array, labels: Labels, folds: Integers, fold: int) -> Floats:
    """Score heads on the images outside ``fold``, without its labels: (heads, n, n) → (heads,)."""
    is_excluded = folds == fold
    if is_excluded.all():
        return np.zeros(len(operators))
    subset = labels.select_rows(np.flatnonzero(~is_excluded))
    scores = _compute_smooth_scores(operators, subset, is_excluded)
    return np.asarray(subset.metric_weights @ scores)


def _compute_smooth_scores(
    operators: Array, labels: Labels, is_excluded: Mask | None = None
) -> Floats:
    """Compute the smooth scores of :func:`_predict_targets`: (m, heads)."""
    return _score_predictions(_predict_targets(operators, labels, is_excluded), labels)


def _score_predictions(predictions: Floats, labels: Labels) -> Floats:
    priors = compute_out_of_group_means(labels.targets, labels.groups)
    return labels.image_task.compute_ridge_scores(predictions, labels.values, priors)[1]


def _predict_targets(operators: Array, labels: Labels, is_excluded: Mask | None = None) -> Floats:
    """Predict ``labels.targets`` without each group: (heads, n, n) → (m, heads, outputs).

    ``labels`` are those of the m images that the mask ``is_excluded``, (n,), leaves.
    """
    is_excluded = np.zeros(len(labels.groups), bool) if is_excluded is None else is_excluded
    priors = compute_out_of_group_means(labels.targets, labels.groups)[:, None]
    if not labels.groups.max():  # with one group, nothing can be held out
        return priors.repeat(len(operators), axis=1)
    xp = array_namespace(operators)
    targets = xp.asarray(labels.targets, dtype=operators.dtype, device=operators.device)
    predictions = _move_to_host(
        predict_from_operators(operators, targets, labels.groups, is_excluded)
    )
    deviations = predictions.swapaxes(0, 1) - priors
    # A constant layer deviates from the prior by rounding error, which depends on the label.
    deviations[:, abs(deviations).max(axis=(0, 2)) < _ROUNDING_TOLERANCE] = 0
    return np.asarray(priors + deviations)


def _convert_to_outputs(predictions: Floats, labels: Labels) -> Floats:
    """Convert held-out predictions of ``labels.targets`` to the scale of a saved head's outputs.

    Holding an image out shifts the prior away from its label, so that shift is removed.
    """
    priors = compute_out_of_group_means(labels.targets, labels.groups)
    if labels.task.is_exclusive:  # the head's targets are (one_hot − prior) / √prior
        return np.asarray((predictions - priors) / np.sqrt(np.where(priors > 0, priors, np.inf)))
    head_targets = labels.image_task.compute_head_targets(labels.values)
    return np.asarray(predictions - priors + head_targets.mean(axis=0))


def _move_to_device(values: Floats, device: str) -> Array:
    """Move ``values`` to the GPU if this process uses ``device``, or else convert them to float32.

    A run with cached features has not imported torch, and a Ray driver may have no GPU. The GPU
    computes in float64, which the caller's TF32 and autocast settings do not round.

    A GPU with too little memory is not used. That depends only on its total memory and on the row
    count, so that all arrays of a computation are on one device.
    """
    values = values.astype(np.float32, copy=False)
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", bool)  # another thread may be importing it
    if not (device.startswith(("auto", "cuda")) and is_initialized()):
        return values
    import torch

    from depara.engine.devices import resolve_device

    resolved = resolve_device(device)  # the CPU, if the GPU failed its test after CUDA initialized
    peak_bytes = _PEAK_MATRIX_COUNT * 8 * len(values) ** 2
    if (
        resolved.type != "cuda"
        or peak_bytes > torch.cuda.get_device_properties(resolved).total_memory / 2
    ):
        return values
    return torch.tensor(values, device=resolved).double()


def _move_to_host(values: Array) -> Floats:
    return np.asarray(to_device(values, "cpu"), np.float32)
