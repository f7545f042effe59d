"""The label scores against scikit-learn and SciPy, and the properties that they share."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from depara.scores.accuracy import estimate_metric, fit_nested, fit_ridge, select_nested_scores
from depara.scores.knn import compute_knn_score
from depara.scores.logme import compute_logme
from depara.stats.kernels import compute_principal_components
from depara.stats.resampling import Jackknife
from depara.stats.ridge import RIDGE_PENALTIES, predict_leave_one_group_out
from depara.tasks import Classification
from depara.tasks.labels import Labels
from depara.tasks.splits import assign_folds


def compute_ridge_score(features, labels, jackknife):
    return fit_ridge(compute_principal_components(features), labels, jackknife).estimates


def make_problem(count, width, classes=3, seed=0, signal=1.0, group_size=1):
    rng = np.random.default_rng(seed)
    strata = np.arange(count) // group_size % classes
    features = rng.normal(size=(count, width)) + signal * rng.normal(size=(classes, width))[strata]
    labels = Labels(Classification(tuple(range(classes))), strata, np.arange(count) // group_size)
    return features, labels, Jackknife(assign_folds(labels.groups, strata, 5))


@pytest.mark.parametrize("width", [5, 60])
@pytest.mark.parametrize("group_size", [1, 3])
def test_ridge_predictions_equal_refitting_without_each_group(width, group_size):
    features, labels, _ = make_problem(18, width, group_size=group_size)
    actual = predict_leave_one_group_out(
        compute_principal_components(features), labels.targets, labels.groups
    )
    scaled = stats.zscore(features) / np.sqrt(width)
    for index, penalty in enumerate(RIDGE_PENALTIES):
        folds = LeaveOneGroupOut().split(scaled, groups=labels.groups)
        expected = cross_val_predict(Ridge(penalty), scaled, labels.targets, cv=folds)
        np.testing.assert_allclose(actual[:, index], expected, atol=1e-8)


@pytest.mark.parametrize("width", [4, 50])
def test_logme_is_the_maximised_evidence(width):
    features, labels, jackknife = make_problem(21, width, signal=0.6)

    def compute_evidence(logs, column, rows):
        kernel = (features @ features.T)[np.ix_(rows, rows)]
        covariance = kernel * np.exp(logs[0]) + np.eye(rows.sum()) * np.exp(logs[1])
        return stats.multivariate_normal.logpdf(column[rows], cov=covariance) / rows.sum()

    def maximize_evidence(column):
        def compute_loss(logs):
            return -compute_evidence(logs, column, jackknife.subsets[0])

        return optimize.minimize(compute_loss, [-4, -2], bounds=[(-18, 5)] * 2).x

    fits = [(maximize_evidence(column), column) for column in labels.targets.T]
    expected = [
        np.mean([compute_evidence(*fit, rows) for fit in fits]) for rows in jackknife.subsets
    ]
    np.testing.assert_allclose(compute_logme(features, labels, jackknife), expected, atol=2e-3)


def test_knn_is_leave_one_out_accuracy():
    features, labels, jackknife = make_problem(40, 6, classes=2, signal=0.4)
    classifier = KNeighborsClassifier(5, metric="cosine")
    predicted = cross_val_predict(classifier, features, labels.strata, cv=LeaveOneOut())
    assert compute_knn_score(features, labels, jackknife)[0] == pytest.approx(
        (predicted == labels.strata).mean()
    )


def test_knn_does_not_count_a_class_that_is_one_group():
    features, labels, jackknife = make_problem(120, 6, signal=0)
    is_testable = labels.strata != 2
    features[~is_testable, 0] += 100
    labels = replace(labels, is_testable=is_testable)
    assert compute_knn_score(features, labels, jackknife)[0] == pytest.approx(0.5, abs=0.12)


def estimate_best_noise_layer(count, classes, layers, seed):
    """Return the estimate and interval of the best of ``layers`` random feature sets."""
    _, labels, folds = make_problem(count, 1, classes)
    features = np.random.default_rng(seed).normal(size=(layers, count, 30))
    fits = [
        fit_nested(fit_ridge(compute_principal_components(x), labels, folds), labels, folds)
        for x in features
    ]
    return estimate_metric(select_nested_scores(fits, folds), labels, folds)


@pytest.mark.parametrize(
    ("count", "classes", "layers"),
    [(20, 2, 10), *(pytest.param(*x, marks=pytest.mark.sweep) for x in [(20, 10, 2), (40, 4, 5)])],
)
def test_the_best_of_many_is_at_chance_on_noise(count, classes, layers):
    values, intervals = zip(
        *(estimate_best_noise_layer(count, classes, layers, s) for s in range(250)), strict=True
    )
    assert np.mean(values) == pytest.approx(1 / classes, abs=0.02)
    assert 0 < np.mean([not low <= 1 / classes <= high for low, high in intervals]) <= 0.05


def test_outer_fold_labels_do_not_affect_its_selection():
    features, labels, folds = make_problem(30, 40, signal=0.2)
    changed = replace(labels, values=np.where(folds.folds == 2, 0, labels.values))
    first, second = (
        fit_nested(
            fit_ridge(compute_principal_components(features), y, folds), y, folds
        ).inner_scores
        for y in (labels, changed)
    )
    assert (first == second).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("score", [compute_ridge_score, compute_logme, compute_knn_score])
@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(6, 30), st.integers(2, 40), st.integers(0, 99), st.floats(1e-3, 1e3))
def test_scale_order_and_dead_units_do_not_matter(score, count, width, seed, scale):
    features, labels, jackknife = make_problem(count, width, seed=seed)
    order = np.random.default_rng(seed).permutation(count)
    changed = np.pad(scale * features, [(0, 0), (0, 3)])[order]
    expected = score(features, labels, jackknife)
    changed_score = score(changed, labels.select_rows(order), Jackknife(jackknife.folds[order]))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(changed_score, expected, atol=1e-6)


@pytest.mark.parametrize("score", [compute_ridge_score, compute_logme, compute_knn_score])
def test_constant_features_give_a_finite_low_score(score):
    features, labels, jackknife = make_problem(12, 8, signal=3)
    for constant in (np.zeros_like(features), np.full_like(features, 0.1)):
        assert score(constant, labels, jackknife)[0] < score(features, labels, jackknife)[0]
