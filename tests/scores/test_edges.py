"""Affinity comparisons and their jackknife intervals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from depara.stats.kernels import compute_cosines, make_kernel_alignment, make_spearman_comparison
from depara.stats.resampling import JACKKNIFE_FOLD_COUNT, Jackknife, compute_margin_of_error
from depara.tasks.splits import assign_folds

deterministic = settings(max_examples=25, derandomize=True, deadline=None)


def make_affinities(count, width, seed):
    features = np.random.default_rng(seed).normal(size=(count, width))
    return compute_cosines(features @ features.T)


def make_jackknife(count):
    return Jackknife(np.arange(count) % JACKKNIFE_FOLD_COUNT)


@deterministic
@given(st.integers(8, 30), st.integers(0, 99))
def test_every_replicate_is_scipys_spearman_with_ties(count, seed):
    first, second = (make_affinities(count, 3, s).round(1) for s in (seed, seed + 1))
    subsets = make_jackknife(count).subsets
    for actual, rows in zip(make_spearman_comparison(first, subsets)(second), subsets, strict=True):
        pairs = (m[np.ix_(rows, rows)][np.triu_indices(rows.sum(), 1)] for m in (first, second))
        assert actual == pytest.approx(stats.spearmanr(*pairs).statistic, abs=1e-6)


@pytest.mark.parametrize("compare", [make_spearman_comparison, make_kernel_alignment])
@deterministic
@given(st.integers(6, 25), st.integers(2, 9), st.integers(0, 99))
def test_comparisons_are_symmetric_bounded_and_one_for_a_graph_itself(compare, count, width, seed):
    first, second = make_affinities(count, width, seed), make_affinities(count, 4, seed + 1)
    subsets = make_jackknife(count).subsets
    forward = compare(first, subsets)(second)
    np.testing.assert_allclose(forward, compare(second, subsets)(first), atol=1e-6)
    np.testing.assert_allclose(compare(first, subsets)(first), 1, atol=1e-6)
    assert (abs(forward) <= 1 + 1e-6).all()


def test_debiased_cka_of_wide_independent_noise_is_near_zero():
    first, second = (make_affinities(40, 5000, seed) for seed in (0, 1))
    assert abs(make_kernel_alignment(first, make_jackknife(40).subsets)(second)[0]) < 0.1


@pytest.mark.parametrize("count", range(2, JACKKNIFE_FOLD_COUNT + 1))
def test_interval_of_a_mean_matches_students_t(count):
    values = np.random.default_rng(0).normal(size=count)
    margin = compute_margin_of_error(Jackknife(np.arange(count)).mean(values)[1:])
    assert margin == pytest.approx(stats.t.ppf(0.975, count - 1) * stats.sem(values), rel=1e-3)


def test_edge_term_interval_has_about_95_percent_coverage():
    rng = np.random.default_rng(0)
    subsets = make_jackknife(60).subsets

    def sample_estimates():
        features = rng.normal(size=(60, 6))
        first, second = features[:, :4], features[:, 1:]
        return make_spearman_comparison(compute_cosines(first @ first.T), subsets)(
            compute_cosines(second @ second.T)
        )

    runs = [sample_estimates() for _ in range(200)]
    true_value = np.mean([run[0] for run in runs])
    assert (
        0.9
        < np.mean([abs(run[0] - true_value) < compute_margin_of_error(run[1:]) for run in runs])
        < 0.995
    )


def test_rare_class_in_mixed_groups_is_stratified():
    strata = np.isin(np.arange(30), [1, 11, 21]).astype(int)
    assert len(set(assign_folds(np.arange(30) // 2, strata, 5)[strata == 1])) == 3


def test_folds_are_grouped_and_stratified():
    groups = np.arange(24) // 2
    assigned = assign_folds(groups, groups % 2, 3)
    assert (assigned[::2] == assigned[1::2]).all()
    assert [np.bincount(assigned[groups % 2 == c]).tolist() for c in (0, 1)] == [[4, 4, 4]] * 2
