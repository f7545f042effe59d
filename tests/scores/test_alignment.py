"""The aligned graph's readout, compared with explicit refits and on unrelated targets."""

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Ridge

from depara.engine.requests import ImageBatch, Pooled
from depara.scores.readout import ALIGNMENT_PENALTY, Alignment
from depara.stats.kernels import make_kernel_alignment
from depara.stats.resampling import Jackknife
from tests import oracle

GROUPS = np.array([0, 0, 0, 1, 1, *range(2, 17)])


def make_alignment(values, groups=GROUPS):
    return Alignment(Pooled(ImageBatch((), ())), groups, values)


def make_layer_output(alignment, features):
    return {alignment.features: features}


@pytest.mark.parametrize("width", [6, 50])
def test_each_image_is_read_out_by_a_fit_without_its_group(width):
    rng = np.random.default_rng(0)
    features = rng.normal(3, rng.uniform(0.1, 9, width), (20, width))
    alignment = make_alignment(features[:, :3] + rng.normal(size=(20, 3)))
    outputs, standardized = alignment.outputs, stats.zscore(features)
    weights = alignment.compute_weights(make_layer_output(alignment, features), range(20))
    centered_predictions = []
    for row, group in enumerate(GROUPS):
        others = group != GROUPS
        head = Ridge(ALIGNMENT_PENALTY * width).fit(standardized[others], outputs[others])
        centered_predictions.append(
            head.predict(standardized[[row]])[0] - outputs[others].mean(axis=0)
        )
        expected = outputs[row] @ head.coef_ / features.std(axis=0)
        assert weights[row] == pytest.approx(ALIGNMENT_PENALTY * width * expected)
    products = centered_predictions @ outputs.T
    assert alignment.compute_edges(make_layer_output(alignment, features)) == pytest.approx(
        (products + products.T) / 2
    )


def compute_edge_term(features, values, groups):
    alignment = make_alignment(values, groups)
    compare = make_kernel_alignment(alignment.target_edges, np.ones((1, len(values)), bool))
    return compare(alignment.compute_edges(make_layer_output(alignment, features)))[0]


@pytest.mark.parametrize("width", [2, 300])
def test_an_unrelated_target_scores_no_more_than_zero_on_average(width):
    rng = np.random.default_rng(0)
    edge_terms = [
        compute_edge_term(rng.normal(size=(40, width)), rng.normal(size=(40, 4)), np.arange(40))
        for _ in range(200)
    ]
    assert -0.08 < np.mean(edge_terms) < 0.02


def test_grouping_duplicates_prevents_leakage():
    rng = np.random.default_rng(0)
    features, values = (rng.normal(size=(40, d)).repeat(3, axis=0) for d in (300, 16))
    assert compute_edge_term(features, values, np.arange(120)) > 0.7
    assert abs(compute_edge_term(features, values, np.arange(120) // 3)) < 0.15


def test_constant_target_scores_zero():
    features = np.random.default_rng(0).normal(size=(20, 5))
    assert compute_edge_term(features, np.ones((20, 3)), GROUPS) == 0


def test_digest_depends_on_target_and_groups():
    values = np.arange(20.0)[:, None]
    others = make_alignment(-values), make_alignment(values, np.arange(20)), make_alignment(None)
    assert make_alignment(values).digest == make_alignment(values.copy()).digest
    assert len({each.digest for each in (make_alignment(values), *others)}) == 4


def test_each_replicate_is_centered_separately():
    first, second = (x @ x.T for x in np.random.default_rng(0).normal(50, 1, (2, 15, 4)))
    subsets = Jackknife(np.arange(15) % 4).subsets
    expected = [
        oracle.compute_alignment(first[np.ix_(s, s)], second[np.ix_(s, s)]) for s in subsets
    ]
    assert make_kernel_alignment(first, subsets)(second) == pytest.approx(expected)
