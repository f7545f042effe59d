"""The residual operator against explicit refits by scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from depara.stats.ridge import (
    center_kernels,
    compute_residual_operators,
    predict_from_operators,
)

GROUPS = np.r_[np.arange(12), np.repeat([12, 13, 14], 2), np.repeat([15, 16], 6)]


def refit_without_each_group(features, targets, groups, alpha):
    predictions = np.empty_like(targets)
    for group in np.unique(groups):
        is_held_out = groups == group
        model = Ridge(alpha).fit(features[~is_held_out], targets[~is_held_out])
        predictions[is_held_out] = model.predict(features[is_held_out])
    return predictions


@pytest.mark.parametrize("to_array", [np.asarray, torch.asarray])
@pytest.mark.parametrize("width", [3, 80])
@pytest.mark.parametrize("excluded_groups", [[], [0, 5, 13, 16]])
def test_held_out_predictions_equal_refits(to_array, width, excluded_groups):
    rng = np.random.default_rng(0)
    features = rng.normal(2, 1, (2, len(GROUPS), width))
    targets = rng.normal(1, 1, (len(GROUPS), 2))
    is_kept = ~np.isin(GROUPS, excluded_groups)

    kernels, _ = center_kernels(to_array((features @ features.mT).astype(np.float32)))
    operators = compute_residual_operators(kernels, 0.1)
    kept_targets = to_array(targets[is_kept].astype(np.float32))
    actual = predict_from_operators(operators, kept_targets, GROUPS[is_kept], ~is_kept)

    for layer, predictions in zip(features, actual, strict=True):
        alpha = 0.1 * layer.var(axis=0).sum()
        expected = refit_without_each_group(
            layer[is_kept], targets[is_kept], GROUPS[is_kept], alpha
        )
        np.testing.assert_allclose(predictions, expected, atol=2e-3)
