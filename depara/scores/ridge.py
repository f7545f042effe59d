"""The ``ridge`` score, and its closed-form heads on pooled features and on grid points."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from depara.core.arrays import Floats, Integers, Mask
from depara.engine.requests import AtPoints, LayerOutput, LayerSelection, Pooled
from depara.options.base import Intent
from depara.scores.accuracy import (
    NestedFit,
    estimate_metric,
    fit_nested,
    fit_ridge,
    get_outer_folds,
)
from depara.scores.base import Probe, Score, Scorer, ScoreResult, Target
from depara.stats.kernels import compute_principal_components
from depara.stats.ridge import PointRidge
from depara.tasks.dense import DenseTask, LabeledPoints, compute_position_features
from depara.tasks.labels import Labels

_TOTAL_POINT_BUDGET = 16_384
_MIN_POINTS_PER_IMAGE = 8
_MAX_POINTS_PER_IMAGE = 128
FREEZE_PENALTY = 0.5
"""The penalty for freezing the whole encoder, in the units of the score."""


def choose_point_count(image_count: int) -> int:
    """Choose the points per image so that a layer's features take about constant memory."""
    return int(
        np.clip(
            2 ** int(np.log2(_TOTAL_POINT_BUDGET / image_count)),
            _MIN_POINTS_PER_IMAGE,
            _MAX_POINTS_PER_IMAGE,
        )
    )


@dataclass(frozen=True)
class PointHead:
    """A ridge head on grid points, scored by the task's metric on held-out images.

    If points also have geometry targets, as for boxes, the score is the mean of that metric and the
    geometry's R². It is scaled down if the layer's grid is too coarse for the objects.
    """

    probe: Probe
    labels: Labels
    task: DenseTask

    def restrict_layers(self, selection: LayerSelection) -> LayerSelection:
        """Restrict ``selection`` to the layers that have a spatial grid."""
        return (
            "grids"
            if selection == "candidates"
            else "last grid"
            if selection == "last"
            else selection
        )

    @cached_property
    def points(self) -> LabeledPoints:
        """The sampled points, which are the same for every candidate and probe subset."""
        point_count = choose_point_count(self.probe.parent_size or len(self.probe.sample))
        seeds = [int(digest, 16) for digest in self.probe.sample.digests]
        return self.task.sample_points(self.labels.values, point_count, seeds)

    @cached_property
    def request(self) -> AtPoints:
        """The request to extract at each layer."""
        return AtPoints(self.probe.images, self.points.coordinates)

    @property
    def chance(self) -> float:
        """The upper 95% bound of this head's metric on point coordinates alone."""
        outputs = self.fit_point_ridge(
            compute_position_features(self.points.coordinates)
        ).predict_held_out()
        scores = self._select_out_of_fold(self._compute_image_scores(outputs))
        return estimate_metric(scores, self.labels, self.probe.jackknife)[1][1]

    def evaluate(self, layer: LayerOutput) -> ScoreResult:
        """Compute the layer's score and its nested fit."""
        outputs = self.fit_point_ridge(layer[self.request]).predict_held_out()
        jackknife = self.probe.jackknife
        scores = self._compute_image_scores(outputs)
        is_training = self.folds != np.arange(len(outputs))[:, None]
        estimates = self.labels.compute_estimates(self._select_out_of_fold(scores), jackknife)
        inner_scores = np.array(
            [
                self.task.aggregate_scores(x[rows])
                for x, rows in zip(scores, is_training, strict=True)
            ]
        )
        if self.points.geometry.size:
            errors = self._compute_geometry_errors(outputs[..., self.task.point_class_count :])
            estimates = (
                estimates
                + self._compute_r_squared(jackknife.subsets, self._select_out_of_fold(errors))
            ) / 2
            inner_scores = (inner_scores + self._compute_r_squared(is_training, errors)) / 2
        resolved_fraction = self.task.compute_resolved_fraction(
            self.labels.values, layer.metadata.layers[layer.name].grid_size or 1
        )
        return ScoreResult(
            resolved_fraction * estimates,
            head=NestedFit(resolved_fraction * inner_scores, self._select_out_of_fold(scores)),
        )

    def fit_point_ridge(self, features: Floats) -> PointRidge:
        """Create the ridge heads on a layer's point ``features``, (n, k, d)."""
        return PointRidge(features, self._targets, self._weights, self.folds)

    def predict_classes(
        self, outputs: Floats, held_out: Floats, fold: int
    ) -> tuple[Integers, Floats]:
        """Convert outputs to classes and confidences, with thresholds fitted without ``fold``.

        Args:
            outputs: The head's outputs at any m points, (m, outputs).
            held_out: The result of ``PointRidge.predict_held_out``, (fold_count, n, k, outputs).
            fold: The outer fold to exclude.
        """
        is_training = self.folds != fold
        classes = self.task.point_class_count
        training_outputs = held_out[fold, is_training, :, :classes]
        return self.task.classify_points(
            outputs[:, :classes], training_outputs, self.points.select_images(is_training)
        )

    @cached_property
    def folds(self) -> Integers:
        """Each image's outer fold."""
        return get_outer_folds(self.probe.jackknife)

    def _compute_image_scores(self, held_out: Floats) -> Floats:
        """Score every image with each fold excluded in turn: (fold_count, n, ...)."""
        scores = []
        for fold, outputs in enumerate(held_out):
            classes, confidences = self.predict_classes(
                outputs.reshape(self._weights.size, -1), held_out, fold
            )
            by_image = classes.reshape(len(outputs), -1), confidences.reshape(len(outputs), -1)
            scores.append(self.task.score_points(*by_image, self.points))
        return np.array(scores)

    def _select_out_of_fold(self, by_fold: Floats) -> Floats:
        """Select each image's out-of-fold value: (fold_count, n, ...) → (n, ...)."""
        return np.asarray(by_fold[self.folds, np.arange(len(self.folds))])

    @cached_property
    def _weights(self) -> Floats:
        return self.task.compute_point_weights(self.points)

    @cached_property
    def _targets(self) -> Floats:
        one_hot = self.points.classes[..., None] == np.arange(self.task.point_class_count)
        return np.concatenate([one_hot, self.points.geometry], axis=-1, dtype=np.float32)

    def _compute_geometry_errors(self, geometry: Floats) -> Floats:
        """Compute each image's weighted squared error: (..., n, k, columns) → (..., n)."""
        squares = ((geometry - self.points.geometry) ** 2).sum(axis=-1)
        return np.asarray((squares * self._weights).sum(axis=-1))

    def _compute_r_squared(self, subsets: Mask, errors: Floats) -> Floats:
        """Compute the geometry's R² on each of ``subsets``, from per-image ``errors``."""
        mean = np.tensordot(self._weights / self._weights.sum(), self.points.geometry, axes=2)
        variation = (subsets @ self._compute_geometry_errors(mean)).clip(min=1e-12)
        return np.asarray(1 - (subsets * errors).sum(axis=1) / variation)


@dataclass(frozen=True)
class PooledHead:
    """A ridge head on pooled features, for image-level labels."""

    probe: Probe
    labels: Labels

    def restrict_layers(self, selection: LayerSelection) -> LayerSelection:
        """Return ``selection`` unchanged, because every layer can be pooled."""
        return selection

    @property
    def request(self) -> Pooled:
        """The request to extract at each layer."""
        return self.probe.pooled

    @property
    def chance(self) -> float:
        """The metric of a head that ignores the image."""
        return self.labels.chance

    def evaluate(self, layer: LayerOutput) -> ScoreResult:
        """Compute the layer's score and its nested fit."""
        jackknife = self.probe.jackknife
        fit = fit_ridge(compute_principal_components(layer[self.request]), self.labels, jackknife)
        return ScoreResult(fit.estimates, head=fit_nested(fit, self.labels, jackknife))


type Head = PooledHead | PointHead


def create_head(probe: Probe, labels: Labels) -> Head:
    """Create a ``PointHead`` for masks and boxes, and a ``PooledHead`` for other labels."""
    task = labels.task
    return (
        PointHead(probe, labels, task) if isinstance(task, DenseTask) else PooledHead(probe, labels)
    )


@dataclass(frozen=True)
class Ridge(Score):
    """The held-out performance of a ridge head on the layer.

    With ``intent="freeze"``, a penalty proportional to the frozen fraction of the MACs is
    subtracted.
    """

    intent: Intent | None = None

    required_target = "labels"

    def make_scorer(self, target: Target) -> Scorer:
        head = create_head(target.probe, target.labels)

        def evaluate(layer: LayerOutput) -> ScoreResult:
            result = head.evaluate(layer)
            if self.intent != "freeze":
                return result
            macs = (
                layer.metadata.layers[x].macs for x in (layer.name, layer.metadata.candidates[-1])
            )
            return replace(result, estimates=result.estimates - compute_freeze_penalty(*macs))

        return Scorer((head.request,), evaluate)


def compute_freeze_penalty(macs: int, total_macs: int) -> float:
    """Compute the score penalty for freezing the first ``macs`` of an encoder's ``total_macs``."""
    return FREEZE_PENALTY * min(1, macs / max(1, total_macs))
