"""CAPM's steps against SciPy, statsmodels and closed forms."""

import numpy as np
import pytest
from scipy.stats import wasserstein_distance
from statsmodels.tsa.stattools import coint

from depara.engine.requests import MODULATION_CURVE, MODULATION_STEP_COUNT
from depara.fewshot.capm import (
    build_portfolios,
    compute_class_distances,
    compute_engle_granger_statistic,
    compute_sharpe_weights,
    cross_validate_capm,
    fit_capm,
    is_cointegrated,
    is_stable,
    select_contending_layers,
)
from depara.options.base import ignore_progress
from depara.tasks import Classification
from depara.tasks.labels import Labels


def make_rng():
    return np.random.default_rng(0)


def test_class_distances_match_scipy():
    responses, negatives = make_rng().normal(size=(2, 4, MODULATION_STEP_COUNT, 3))
    reference = np.sort(responses, axis=1).mean(axis=0)
    for actual, images in zip(
        compute_class_distances(responses, negatives), (responses, negatives), strict=True
    ):
        for image, unit in np.ndindex(4, 3):
            expected = wasserstein_distance(images[image, :, unit], reference[:, unit])
            assert actual[image, unit] == pytest.approx(expected)


def test_stability_matches_scipy_reference():
    responses = make_rng().normal(size=(8, MODULATION_STEP_COUNT, 40))
    responses[:, ::5, :6] *= 30
    distance_std = np.array(
        [
            np.std(
                [wasserstein_distance(*unit[t : t + 2]) for t in range(MODULATION_STEP_COUNT - 1)]
            )
            for unit in responses.T
        ]
    )
    lower_half = distance_std[distance_std <= np.median(distance_std)]
    assert (
        is_stable(responses).tolist()
        == (distance_std <= lower_half.mean() + 5 * lower_half.std()).tolist()
    )
    assert not is_stable(responses)[:6].any()


def test_cointegration_matches_statsmodels():
    noise = make_rng().normal(size=(3, MODULATION_STEP_COUNT, 30))
    responses = np.where(
        np.arange(30) < 15, noise + MODULATION_CURVE[:, None], noise.cumsum(1).cumsum(1)
    )
    series = (responses - responses.mean(axis=1, keepdims=True)).reshape(-1, 30)
    tests = [coint(unit, np.tile(MODULATION_CURVE, 3), maxlag=0, autolag=None) for unit in series.T]
    np.testing.assert_allclose(
        compute_engle_granger_statistic(series, np.tile(MODULATION_CURVE, 3)), [t[0] for t in tests]
    )
    verdicts = is_cointegrated(responses, MODULATION_CURVE)
    assert verdicts.tolist() == [statistic < critical[1] for statistic, _, critical in tests]
    assert 15 <= verdicts.sum() < 30


def test_uncorrelated_equal_variance_assets_are_weighted_by_return():
    deviations = np.array([[1.0, -1, 1, -1], [1, 1, -1, -1]])
    means = np.array([[3, 1], [1, -1], [2, 2]])[..., None]
    weights = compute_sharpe_weights(np.stack([deviations, deviations, 0 * deviations]) + means)
    np.testing.assert_allclose(weights, [[0.75, 0.25], [1, 0], [0.5, 0.5]])


def test_retained_units_have_ten_partners_and_unit_weight_sum():
    within_distances, between_distances = (
        make_rng().random((2, 12, 80)) + np.array([0, 2])[:, None, None]
    )
    unit_mask = np.arange(80) % 4 > 0
    actual = build_portfolios(within_distances, between_distances, unit_mask)
    assert unit_mask[actual.market_indices].all()
    assert (actual.market_weights != 0).sum(axis=0).tolist() == (10 * unit_mask).tolist()
    np.testing.assert_allclose(
        actual.self_weights + actual.market_weights.sum(axis=0), unit_mask, atol=1e-5
    )
    assert actual.sharpe_gain > 0


@pytest.mark.parametrize("width", [2, 60])
def test_fit_handles_constant_duplicate_and_fully_pruned_units(width):
    strata = np.arange(18) % 3
    units = (
        make_rng().normal(size=(18, MODULATION_STEP_COUNT, width))
        + 9 * np.eye(3, width)[strata][:, None]
    )
    units[strata == 2] = -5
    units = np.concatenate([units, units, 0 * units], axis=2).astype(np.float32)
    classifier = fit_capm(
        {"x": units}, Labels(Classification(("a", "b", "c")), strata, np.arange(18))
    )
    assert classifier({"x": units}).argmax(axis=1).tolist() == strata.tolist()


def test_modulating_only_contending_layers_preserves_held_out_outputs():
    strata = np.arange(30) % 3
    labels = Labels(Classification(("a", "b", "c")), strata, np.arange(30))
    signal = np.eye(3, 8)[strata][:, None]
    noise = make_rng().normal(size=(4, 30, MODULATION_STEP_COUNT, 8))
    noise[2] = noise[0] + 0.3 * noise[2]  # similar enough that folds select different layers
    layers = {f"x{i}": noise[i] + (i != 1) * 1.5 * signal for i in range(4)}
    contending = select_contending_layers({name: x[:, 0] for name, x in layers.items()}, labels)
    assert len(contending) > 1
    assert "x1" not in contending
    assert fit_capm(layers, labels).layer in contending
    np.testing.assert_array_equal(
        cross_validate_capm({name: layers[name] for name in contending}, labels, ignore_progress),
        cross_validate_capm(layers, labels, ignore_progress),
    )
