"""Ridge regression with closed-form held-out predictions, per image and per point.

A ridge fit with an unpenalized intercept has residuals R Y, where R = I − H is its *residual
operator*. A group g's held-out residuals are (R_gg)⁻¹ (R Y)_g, and a Schur complement of R is the
operator of the fit without a fold. One factorization therefore serves all groups and folds.

The functions that take an ``Array`` follow the Array API, and run on NumPy and on CUDA.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_numpy_array

from depara.core.arrays import Floats, Integers, Mask
from depara.stats.kernels import compute_standardization

type Array = Any
"""A NumPy array or a torch tensor."""
POINT_RIDGE_PENALTY = 0.03
"""Relative to unit-variance features. It is fixed, so that no image influences it."""
_MIN_INPUT_WIDTH = 256
RIDGE_PENALTIES = np.logspace(-2, 2, 9)
"""Relative to a kernel whose diagonal has mean 1."""
_MIN_KERNEL_VARIANCE = 1e-6  # a smaller one is the rounding error of a constant kernel


def center_kernels(kernels: Array) -> tuple[Array, Array]:
    """Center each of ``kernels``, (..., n, n), and scale its diagonal to a mean of 1.

    Returns:
        The new kernels, and the divisor of each: (..., 1, 1).
    """
    xp = array_namespace(kernels)
    means = xp.mean(kernels, axis=-1, keepdims=True)
    centered = kernels - means
    centered -= (means - xp.mean(means, axis=-2, keepdims=True)).mT
    variances = xp.mean(xp.linalg.diagonal(centered), axis=-1)[..., None, None]
    divisors = xp.where(variances > _MIN_KERNEL_VARIANCE, variances, xp.ones_like(variances))
    centered /= divisors
    return centered, divisors


def compute_residual_operators(kernels: Array, penalty: float) -> Array:
    """Compute R = α (K + α I)⁻¹ − 1/n for centered ``kernels`` K: (..., n, n) → (..., n, n)."""
    xp = array_namespace(kernels)
    image_count = kernels.shape[-1]
    systems = kernels / penalty
    systems += xp.eye(image_count, dtype=kernels.dtype, device=kernels.device)
    if is_numpy_array(systems):
        from scipy.linalg import inv  # NumPy's own uses LU in float64, at 5 times the cost

        inverses = inv(systems, assume_a="pos", overwrite_a=True, check_finite=False)
    else:
        inverses = xp.linalg.inv(systems)
    inverses -= 1 / image_count
    return inverses


def predict_from_operators(
    operators: Array, targets: Array, groups: Integers, is_excluded: Mask
) -> Array:
    """Predict each of m images with a ridge head fitted without its group and the excluded images.

    The fit on the included images T has the operator R_TT − R_TF (R_FF)⁻¹ R_FT, where F is the
    excluded images. Only its diagonal blocks and its product with the targets are computed.

    Args:
        operators: The residual operators of the fits on all images: (..., n, n).
        targets: The regression targets of the included images: (m, outputs).
        groups: The group index of each included image: (m,). There must be at least 2 groups.
        is_excluded: The mask of F: (n,).

    Returns:
        The predictions: (..., m, outputs).
    """
    xp = array_namespace(operators)
    included = np.flatnonzero(~is_excluded)
    excluded = np.flatnonzero(is_excluded)
    excluded_rows = _take_indices(operators, excluded, axis=-2)
    cross_blocks = _take_indices(excluded_rows, included, axis=-1).mT
    corrections = cross_blocks @ xp.linalg.inv(_take_indices(excluded_rows, excluded, axis=-1))

    centered = targets - xp.mean(targets, axis=0)
    padded = xp.zeros(
        (len(is_excluded), targets.shape[1]), dtype=targets.dtype, device=targets.device
    )
    padded[included] = centered
    fit_residuals = _take_indices(operators @ padded, included, axis=-2)
    fit_residuals -= corrections @ (cross_blocks.mT @ centered)
    diagonals = _take_indices(xp.linalg.diagonal(operators), included, axis=-1)
    diagonals -= xp.sum(corrections * cross_blocks, axis=-1)
    residuals = fit_residuals / diagonals[..., None]
    for rows in _iter_groups_by_size(groups):
        blocks = operators[..., included[rows][:, :, None], included[rows][:, None, :]]
        blocks -= corrections[..., rows, :] @ cross_blocks[..., rows, :].mT
        residuals[..., rows, :] = xp.linalg.solve(blocks, fit_residuals[..., rows, :])
    return targets - residuals


def _take_indices(array: Array, indices: Integers, axis: int) -> Array:
    xp = array_namespace(array)
    return xp.take(array, xp.asarray(indices, device=array.device), axis=axis)


def _iter_groups_by_size(groups: Integers) -> Iterator[Integers]:
    """Yield the row indices of the groups of each size above 1: (group_count, size)."""
    sizes = np.bincount(groups)[groups]
    by_group = np.argsort(groups, kind="stable")
    for size in np.unique(sizes[sizes > 1]):
        yield by_group[sizes[by_group] == size].reshape(-1, size)


@dataclass(frozen=True, eq=False)
class PointRidge:
    """Weighted ridge heads on one layer's point features, each fitted without some folds.

    Each fold's sufficient statistics are computed once, and shared by all heads.
    """

    features: Floats
    """The features at k points of each image: (n, k, d)."""
    targets: Floats
    """Each point's targets: (n, k, outputs)."""
    weights: Floats
    """Each point's weight: (n, k)."""
    folds: Integers
    """Each image's fold index: (n,)."""

    def predict_held_out(self) -> Floats:
        """Predict each point with its own fold and each fold in turn excluded.

        Returns:
            (fold_count, n, k, outputs). At an image's own fold index, only that fold is excluded.
        """
        fold_count = self.folds.max() + 1
        heads = {
            (a, b): self._solve_without_folds(a, b) for a in range(fold_count) for b in range(a + 1)
        }
        outputs = np.empty((fold_count, *self.targets.shape), np.float32)
        for own_fold in range(fold_count):
            rows = self.folds == own_fold
            stacked_heads = np.hstack(
                [heads[max(own_fold, x), min(own_fold, x)] for x in range(fold_count)]
            )
            predictions = _flatten_points(self._inputs[rows]) @ stacked_heads
            by_head = predictions.reshape(
                *self.weights[rows].shape, fold_count, self.targets.shape[-1]
            )
            outputs[:, rows] = np.moveaxis(by_head, 2, 0)
        return outputs

    def predict(self, features: Floats, fold: int) -> Floats:
        """Predict any points with the head fitted without ``fold``: (m, d) → (m, outputs)."""
        return np.asarray(self.build_inputs(features) @ self._solve_without_folds(fold, fold))

    def _solve_without_folds(self, *excluded_folds: int) -> Floats:
        gram, moments = (
            np.delete(parts, excluded_folds, axis=0).sum(axis=0) for parts in self._sums
        )
        penalties = np.full(len(gram), POINT_RIDGE_PENALTY * gram[-1, -1] + 1e-9)
        penalties[-1] = 1e-9  # the intercept is not penalized
        return _solve_normal_equations(gram, moments, penalties).astype(np.float32)

    @cached_property
    def _sums(self) -> tuple[Floats, Floats]:
        grams = []
        moments = []
        sqrt_weights = np.sqrt(self.weights / (self.weights.mean() or 1), dtype=np.float32)[
            ..., None
        ]
        for fold in range(self.folds.max() + 1):
            rows = self.folds == fold
            inputs, targets = (
                _flatten_points(x[rows] * sqrt_weights[rows]) for x in (self._inputs, self.targets)
            )
            grams.append(inputs.T @ inputs)
            moments.append(inputs.T @ targets)
        return np.array(grams, float), np.array(moments, float)

    @cached_property
    def _inputs(self) -> Floats:
        return self.build_inputs(self.features)

    @cached_property
    def _scales(self) -> tuple[Floats, Floats]:
        return compute_standardization(_flatten_points(self.features))

    def build_inputs(self, features: Floats) -> Floats:
        """Build the design matrix: standardized features, any random ReLU units, and a 1.

        A decoder gains most over a linear head on a narrow layer, and the random units compensate
        for that.
        """
        mean, scale = self._scales
        width = features.shape[-1]
        inputs = np.ones((*features.shape[:-1], max(width, _MIN_INPUT_WIDTH) + 1), np.float32)
        standardized = _flatten_points(inputs)[:, :width]
        random_units = _flatten_points(inputs)[:, width:-1]
        np.multiply(_flatten_points(features) - mean, scale, out=standardized)
        projection = np.random.default_rng(0).standard_normal(
            (width, random_units.shape[1]), np.float32
        )
        np.maximum(
            standardized @ (projection * (3 / width) ** 0.5), 0, out=random_units
        )  # of variance about 1
        return inputs


def _flatten_points(points: Floats) -> Floats:
    return points.reshape(-1, points.shape[-1])


def predict_leave_one_group_out(
    components: Floats, targets: Floats, groups: Integers, penalties: Floats = RIDGE_PENALTIES
) -> Floats:
    """Predict each image with a ridge head fitted without its group, at several penalties.

    This is :func:`predict_from_operators` in the eigenbasis, which all penalties share. For
    centered components W with squared norms s, H = 1/n + W diag(1 / (s + α)) Wᵀ.

    Args:
        components: Centered principal components, (n, rank).
        targets: The regression targets, (n, outputs).
        groups: Each image's group index, (n,).
        penalties: The values of α, relative to a kernel whose diagonal has mean 1.

    Returns:
        The predictions, (n, penalties, outputs).
    """
    image_count = len(targets)
    squares = components**2
    inverse = _invert_spectrum(components, penalties)
    centered = targets - targets.mean(axis=0)
    fitted = centered - components @ (inverse[:, :, None] * (components.T @ centered))
    residuals = fitted / (1 - 1 / image_count - inverse @ squares.T)[:, :, None]
    for rows in _iter_groups_by_size(groups):
        members = components[rows]
        for penalty, scales in enumerate(inverse):
            hat = 1 / image_count + (members * scales) @ members.swapaxes(1, 2)
            residuals[penalty, rows] = np.linalg.solve(
                np.eye(rows.shape[1]) - hat, fitted[penalty, rows]
            )
    predictions: Floats = (targets - residuals).swapaxes(0, 1)
    return predictions


def compute_fit_residuals(components: Floats, targets: Floats, penalty: float) -> Floats:
    """Compute the residuals of a ridge fit with no intercept, which are α × its dual solution.

    Args:
        components: Centered principal components, (n, rank).
        targets: The regression targets, (n, outputs).
        penalty: α, relative to a kernel whose diagonal has mean 1.
    """
    (inverse,) = _invert_spectrum(components, np.array([penalty]))
    return np.asarray(targets - (components * inverse) @ (components.T @ targets))


def _invert_spectrum(components: Floats, penalties: Floats) -> Floats:
    """Compute 1 / (s + α) for the squared column norms s: (penalties, rank)."""
    spectrum = (components**2).sum(axis=0)
    mean_diagonal = spectrum.sum() / len(components) or 1
    return np.asarray(1 / (spectrum + penalties[:, None] * mean_diagonal))


def fit_primal_ridge(features: Floats, targets: Floats, penalty: float) -> tuple[Floats, Floats]:
    """Fit ridge regression on the centered ``targets``, (n, outputs), as a linear layer.

    Args:
        features: The inputs, (n, d).
        targets: The regression targets, (n, outputs).
        penalty: Relative to each feature's variance.

    Returns:
        The weight, (outputs, d), and the bias.
    """
    mean = features.mean(axis=0, dtype=float)
    covariance = np.cov(features, rowvar=False, bias=True)
    penalties = penalty * (np.diag(covariance) + 1e-9)
    weight = _solve_normal_equations(
        covariance, (features - mean).T @ targets / len(features), penalties
    ).T
    return weight, -weight @ mean


def _solve_normal_equations(gram: Floats, moments: Floats, penalties: Floats) -> Floats:
    return np.linalg.solve(gram + np.diag(penalties), moments)


def compute_out_of_group_means(targets: Floats, groups: Integers) -> Floats:
    """Compute the mean of ``targets`` outside each image's group: (n, outputs)."""
    group_sums = np.zeros((groups.max() + 1, targets.shape[1]))
    np.add.at(group_sums, groups, targets)
    outside_counts = (len(groups) - np.bincount(groups)).clip(min=1)[:, None]
    return np.asarray(((targets.sum(axis=0) - group_sums) / outside_counts)[groups])
