"""``--method capm``: class-aware portfolios of units (Li et al., 2022).

Each class prunes the units, builds a portfolio for each remaining unit, and attention fuses the
classes' features. In shapes, n counts images, m modulation steps, u units and K classes."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace

from depara.core.arrays import Arrays, Floats, Integers, Mask
from depara.engine.requests import MODULATION_CURVE
from depara.fewshot.cross_validation import fit_head, select_best_layer, select_rows
from depara.fewshot.kernel_ridge import KernelHead, compute_feature_scales
from depara.options.base import Progress
from depara.stats.kernels import standardize_columns
from depara.stats.ridge import Array
from depara.tasks.labels import Labels
from depara.tasks.splits import iter_folds

_STABILITY_STD_MULTIPLE = 5
# MacKinnon (2010), two variables and a constant, at 5%: the terms in 1, 1/T and 1/T².
_ENGLE_GRANGER_COEFFICIENTS = (-3.33613, -6.1101, -6.823)
MARKET_SIZE = 32
"""The number of highest-return units from which a portfolio's assets are chosen."""
_PARTNERS_PER_EXTREME = 5
_SHRINKAGE = 0.5  # an 11 × 11 covariance from few images is noisy, and may be singular
_MAX_LEVERAGE = 3
_THREAD_COUNT = 4
FOLD_COUNT = 5
ATTENTION_SCALE = 3  # attention logits are this multiple of a cosine similarity


def compute_wasserstein_distance(first: Floats, second: Floats, axis: int) -> Floats:
    """Compute the 1-D Wasserstein distance between equal-sized samples sorted along ``axis``."""
    return np.asarray(abs(first - second).mean(axis))


def is_stable(responses: Floats) -> Mask:
    """Test whether distances between a unit's successive steps vary little: (n, m, u) → (u,)."""
    sorted_responses = np.sort(responses, axis=0)
    distance_std = compute_wasserstein_distance(
        sorted_responses[:, :-1], sorted_responses[:, 1:], axis=0
    ).std(axis=0)
    is_active: Mask = distance_std > 0
    if not is_active.any():
        return is_active
    lower_half = distance_std[is_active & (distance_std <= np.median(distance_std[is_active]))]
    return np.asarray(
        is_active & (distance_std <= lower_half.mean() + _STABILITY_STD_MULTIPLE * lower_half.std())
    )


def compute_engle_granger_statistic(series: Floats, regressor: Floats) -> Floats:
    """Compute the Dickey-Fuller t of each column's regression residuals: (T, u), (T,) → (u,).

    The statistic is −∞ for a column that ``regressor`` explains exactly, and 0 for a constant one.
    """
    regressor = regressor - regressor.mean()
    series = series - series.mean(axis=0, dtype=float)
    residuals = series - np.outer(regressor, regressor @ series / (regressor @ regressor))
    lagged = residuals[:-1]
    differences = np.diff(residuals, axis=0)
    lagged_sum_squares = (lagged**2).sum(axis=0)
    is_exact = lagged_sum_squares <= 1e-14 * (series**2).sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        slope = (lagged * differences).sum(axis=0) / lagged_sum_squares
        error_variance = ((differences - slope * lagged) ** 2).sum(axis=0) / (len(differences) - 1)
        statistic = slope / np.sqrt(error_variance / lagged_sum_squares)
    return np.asarray(np.where(is_exact, np.where(series.any(axis=0), -np.inf, 0), statistic))


def is_cointegrated(responses: Floats, curve: Floats) -> Mask:
    """Test each unit for cointegration with ``curve`` at the 5% level: (n, m, u), (m,) → (u,).

    One image's m steps give the test no power, so the series concatenates all the class's images,
    each centered on its own mean.
    """
    series = (responses - responses.mean(axis=1, keepdims=True)).reshape(-1, responses.shape[2])
    critical_value = np.polynomial.polynomial.polyval(
        1 / (len(series) - 1), _ENGLE_GRANGER_COEFFICIENTS
    )
    return np.asarray(
        compute_engle_granger_statistic(series, np.tile(curve, len(responses))) < critical_value
    )


@dataclass(frozen=True)
class Portfolios:
    """One class's vector: ``x * self_weights + x[market_indices] @ market_weights``."""

    self_weights: Floats
    """(units,)"""
    market_indices: Integers
    """(MARKET_SIZE,)"""
    market_weights: Floats
    """(MARKET_SIZE, units)"""
    sharpe_gain: float
    """The portfolios' mean Sharpe ratio minus that of the individual units."""


def compute_class_distances(responses: Floats, negatives: Floats) -> tuple[Floats, Floats]:
    """Compute W_in and W_out, the distances from each image's m values to the class reference.

    The reference is the class's Wasserstein barycenter, the mean of its images' sorted values.

    Args:
        responses: The modulated units of the class's images: (n, m, u).
        negatives: Those of images from other classes: (n, m, u).

    Returns:
        W_in and W_out, each (n, u).
    """
    responses = np.sort(responses, axis=1)
    negatives = np.sort(negatives, axis=1)
    reference = responses.mean(axis=0, keepdims=True)
    return compute_wasserstein_distance(responses, reference, axis=1), compute_wasserstein_distance(
        negatives, reference, axis=1
    )


def compute_sharpe_weights(returns: Floats) -> Floats:
    """Compute w ∝ V⁻¹ E[R], summing to 1: (portfolios, assets, n) → (portfolios, assets).

    If the sum is near zero or negative, normalization would inflate or invert the weights, so that
    portfolio holds only its first asset.
    """
    mean = returns.mean(axis=2, keepdims=True)
    covariance = (returns - mean) @ (returns - mean).swapaxes(1, 2) / returns.shape[2]
    identity = np.eye(returns.shape[1])
    mean_variance = np.trace(covariance, axis1=1, axis2=2)[:, None, None] / len(identity)
    weights = np.linalg.solve(covariance + (_SHRINKAGE * mean_variance + 1e-9) * identity, mean)[
        ..., 0
    ]
    total = weights.sum(axis=1, keepdims=True)
    is_bounded = _MAX_LEVERAGE * total > abs(weights).sum(axis=1, keepdims=True)
    return np.where(is_bounded, weights / np.where(is_bounded, total, 1), identity[0])


def build_portfolios(
    within_distances: Floats, between_distances: Floats, unit_mask: Mask
) -> Portfolios:
    """Combine each retained unit with its 5 most and 5 least correlated market units.

    Args:
        within_distances: W_in: (n, u).
        between_distances: W_out: (n, u). A unit's return is W_out − W_in.
        unit_mask: Which units the class retains: (u,).
    """
    returns = (between_distances - within_distances).T
    units = np.flatnonzero(unit_mask)
    market_indices = np.argsort(np.where(unit_mask, -returns.mean(axis=1), np.inf), kind="stable")[
        :MARKET_SIZE
    ]
    self_weights = unit_mask.astype(np.float32)
    market_weights = np.zeros((len(market_indices), len(unit_mask)), np.float32)
    market_size = min(len(market_indices), len(units))
    partner_count = min(_PARTNERS_PER_EXTREME, (market_size - 1) // 2)
    if partner_count < 1:
        return Portfolios(self_weights, market_indices, market_weights, sharpe_gain=0)

    standardized = standardize_columns(within_distances)
    correlations = standardized[:, units].T @ standardized[:, market_indices[:market_size]]
    is_self = units[:, None] == market_indices[:market_size]
    order = np.argsort(np.where(is_self, np.inf, correlations), axis=1)
    top_ranks = market_size - is_self.any(axis=1, keepdims=True) - np.arange(1, partner_count + 1)
    partners = np.hstack([np.take_along_axis(order, top_ranks, axis=1), order[:, :partner_count]])
    assets = returns[np.hstack([units[:, None], market_indices[partners]])]
    weights = compute_sharpe_weights(assets)
    self_weights[units] = weights[:, 0]
    market_weights[partners, units[:, None]] = weights[:, 1:]
    sharpe_gain = _compute_mean_sharpe_ratio(
        np.einsum("pa,pan->pn", weights, assets)
    ) - _compute_mean_sharpe_ratio(assets[:, 0])
    return Portfolios(self_weights, market_indices, market_weights, sharpe_gain)


def _compute_mean_sharpe_ratio(returns: Floats) -> float:
    return float((returns.mean(axis=1) / (returns.std(axis=1) + 1e-6)).mean())


@dataclass(frozen=True)
class Fusion:
    """The map from u units to fused features, for K classes."""

    mean: Floats
    scale: Floats
    unit_mask: Mask
    """Which units each class retains: (K, u)."""
    keys: Floats
    """Each class's mean, l2-normalized: (K, u)."""
    self_weights: Floats
    market_indices: Integers
    market_weights: Floats
    """This and the two preceding fields stack the classes' :class:`Portfolios`."""

    @staticmethod
    def from_tensors(tensors: Arrays) -> Fusion:
        """Rebuild a fusion from the output of :meth:`to_tensors`."""
        return Fusion(
            mean=tensors["mean"],
            scale=tensors["scale"],
            unit_mask=tensors["kept"],
            keys=tensors["keys"],
            self_weights=tensors["own"],
            market_indices=tensors["market"],
            market_weights=tensors["mix"],
        )

    def to_tensors(self) -> Arrays:
        """Return the arrays by storage key. The keys are part of the stored format."""
        return {
            "mean": self.mean,
            "scale": self.scale,
            "kept": self.unit_mask,
            "keys": self.keys,
            "own": self.self_weights,
            "market": self.market_indices,
            "mix": self.market_weights,
        }

    def standardize(self, units: Array) -> Array:
        """Center and scale the units: (..., u) → (..., u)."""
        return (units - self.mean) * self.scale

    def __call__(self, values: Array, similarities: Array | None = None) -> Array:
        """Compute Σ_c α_c (unit_mask_c ⊙ x + vector_c(x)), where α is the attention over classes.

        Args:
            values: The standardized units x: (n, u).
            similarities: Cosine similarities to the class keys: (n, K). Computed if omitted.
        """
        xp = array_namespace(values)
        if similarities is None:
            similarities = _normalize_rows(values) @ self.keys.T
        attention = xp.exp(ATTENTION_SCALE * similarities)
        attention = attention / xp.sum(attention, axis=1, keepdims=True)
        market_weights = xp.reshape(self.market_weights, (-1, values.shape[1]))
        holdings = attention[:, :, None] * values[:, self.market_indices]
        mixed = xp.reshape(holdings, (-1, market_weights.shape[0])) @ market_weights
        return values * (attention @ (self.unit_mask + self.self_weights)) + mixed


@dataclass(frozen=True)
class Capm:
    """A fitted CAPM classifier on one layer."""

    layer: str
    fusion: Fusion
    head: KernelHead
    sharpe_gains: Floats
    """For each class, how much its portfolios raise the Sharpe ratio of the returns."""

    @property
    def layer_weights(self) -> tuple[dict[str, float]]:
        """The layer's weight, in the form of :attr:`MultiLayerRidge.layer_weights`."""
        return ({self.layer: 1.0},)

    @staticmethod
    def from_tensors(layer: str, tensors: Arrays) -> Capm:
        """Rebuild a classifier on ``layer`` from the output of :meth:`to_tensors`."""
        fusion = Fusion.from_tensors(tensors)
        return Capm(layer, fusion, KernelHead.from_tensors(tensors), tensors["gain"])

    def to_tensors(self) -> Arrays:
        """Return the arrays by storage key. The keys are part of the stored format."""
        return {**self.head.to_tensors(), **self.fusion.to_tensors(), "gain": self.sharpe_gains}

    def __call__(self, *features: Mapping[str, Array]) -> Array:
        """Compute outputs from the backbone's units by layer name: (n, u) or (n, m, u) → (n, K).

        Of modulated units, only the unmodulated step is used.
        """
        units = features[0][self.layer]
        unmodulated = units[:, 0] if units.ndim == 3 else units
        return self.head(self.fusion(self.fusion.standardize(unmodulated)))


def fit_capm(features: Mapping[str, Floats], labels: Labels) -> Capm:
    """Fit CAPM on the layer with the best ridge score.

    Args:
        features: Modulated units by layer name, each (n, m, u). Step 0 is the original image.
        labels: The classes of the n images.
    """
    layer = select_best_layer({name: units[:, 0] for name, units in features.items()}, labels)
    units = features[layer]
    unmodulated = features[layer][:, 0]
    mean, scale = compute_feature_scales(unmodulated)
    scale *= unmodulated.shape[1] ** 0.5

    def analyze_class(class_index: int) -> tuple[Mask, Portfolios]:
        is_member = labels.strata == class_index
        negative_rows = np.random.default_rng(class_index).choice(
            np.flatnonzero(~is_member), is_member.sum()
        )
        responses = (units[is_member] - mean) * scale
        unit_mask = _select_units(responses)
        returns = compute_class_distances(responses, (units[negative_rows] - mean) * scale)
        return unit_mask, build_portfolios(*returns, unit_mask)

    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        results = executor.map(analyze_class, range(labels.task.output_count))
        unit_mask, portfolios = zip(*results, strict=True)

    values = (unmodulated - mean) * scale
    class_sums = (labels.targets.T @ values).astype(np.float32) * unit_mask
    fusion = Fusion(
        mean,
        scale,
        np.stack(unit_mask),
        keys=_normalize_rows(class_sums),
        self_weights=np.stack([portfolio.self_weights for portfolio in portfolios]),
        market_indices=np.stack([portfolio.market_indices for portfolio in portfolios]),
        market_weights=np.stack([portfolio.market_weights for portfolio in portfolios]),
    )
    similarities = _normalize_rows(values) @ fusion.keys.T
    # Exclude each image from its class key, as at inference.
    leave_one_out_sums = class_sums[labels.strata] - values * fusion.unit_mask[labels.strata]
    similarities[labels.targets > 0] = (
        _normalize_rows(values) * _normalize_rows(leave_one_out_sums)
    ).sum(axis=1)
    fused = fusion(values, similarities)
    uniform_scales = np.full(len(mean), 1 / (np.linalg.norm(fused.std(axis=0)) or 1), np.float32)
    sharpe_gains = np.array([portfolio.sharpe_gain for portfolio in portfolios])
    head, _ = fit_head(KernelHead, fused, uniform_scales, labels)
    return Capm(layer, fusion, head, sharpe_gains)


def cross_validate_capm(
    features: Mapping[str, Floats], labels: Labels, progress: Progress
) -> Floats:
    """Compute each image's outputs from a fit that excludes its fold and their modulations."""
    outputs = np.zeros_like(labels.targets)
    for fold, (rows, held_out) in enumerate(iter_folds(labels, FOLD_COUNT)):
        progress("cross-validating", fold, FOLD_COUNT)
        training_labels = labels.select_rows(rows)
        training_labels.require_min_groups(
            1, "The count is for one cross-validation fold. Add groups of that class."
        )
        classifier = fit_capm(select_rows(features, rows), training_labels)
        outputs[held_out] = classifier(select_rows(features, held_out))
    return outputs


def select_contending_layers(features: Mapping[str, Floats], labels: Labels) -> tuple[str, ...]:
    """Select the layers that score best on all images or on some fold's training rows.

    Only these layers need modulations. No held-out image affects its own fold's choice.
    """
    best_layers = {
        select_best_layer(select_rows(features, rows), labels.select_rows(rows))
        for rows, _ in iter_folds(labels, FOLD_COUNT)
    }
    best_layers.add(select_best_layer(features, labels))
    return tuple(layer for layer in features if layer in best_layers)


def _select_units(responses: Floats) -> Mask:
    """Prune one class's units: (n, m, u) → (u,). A test that would remove all is skipped."""
    unit_mask = np.ones(responses.shape[2], dtype=bool)
    for passed in (is_stable(responses), is_cointegrated(responses, MODULATION_CURVE)):
        if (unit_mask & passed).any():
            unit_mask &= passed
    return unit_mask


def _normalize_rows(rows: Array) -> Array:
    xp = array_namespace(rows)
    return rows / (xp.sum(rows * rows, axis=1, keepdims=True) ** 0.5 + 1e-12)
