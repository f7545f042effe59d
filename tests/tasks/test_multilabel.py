"""The multi-label task's metric, and ranking scores on multi-label data."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import depara
from depara.engine.pipeline import open_engine
from depara.engine.requests import ImageBatch, Job, Pooled
from depara.options.common import ClusterOptions
from depara.scores.accuracy import estimate_metric, fit_nested, fit_ridge, select_nested_scores
from depara.scores.knn import compute_knn_score
from depara.scores.logme import compute_logme
from depara.scores.readout import make_pseudo_labels
from depara.stats.kernels import compute_principal_components
from depara.stats.resampling import JACKKNIFE_FOLD_COUNT, Jackknife
from depara.tasks import Multilabel
from depara.tasks.labels import Labels
from depara.tasks.splits import assign_folds
from tests.factories import RESNET, make_images, make_multilabel_pairs


def make_labels_and_folds(values):
    task = Multilabel(tuple(map(str, range(values.shape[1]))))
    labels = Labels(task, values.astype(float), np.arange(len(values)))
    return labels, Jackknife(assign_folds(labels.groups, labels.strata, JACKKNIFE_FOLD_COUNT))


def estimate_best_candidate(candidates, values):
    labels, folds = make_labels_and_folds(values)
    fits = [
        fit_nested(fit_ridge(compute_principal_components(features), labels, folds), labels, folds)
        for features in candidates
    ]
    return estimate_metric(select_nested_scores(fits, folds), labels, folds)


def test_auc_counts_ties_as_half_and_ignores_constant_classes():
    rng = np.random.default_rng(0)
    values = rng.random((40, 4)) < [0.5, 0.1, 0, 1]
    outputs = (values + rng.normal(size=values.shape)).round()
    labels, _ = make_labels_and_folds(values)
    assert labels.compute_metric(outputs) == pytest.approx(
        roc_auc_score(values[:, :2], outputs[:, :2])
    )
    assert labels.absent_classes == ("2", "3")


def test_the_best_of_many_layers_is_at_chance_on_shuffled_labels():
    rng = np.random.default_rng(0)
    estimates = []
    for _ in range(40):
        values = rng.random((50, 3)) < [0.5, 0.2, 0.06]
        estimates.append(estimate_best_candidate(rng.normal(size=(8, 50, 6)), values))
    assert np.mean([value for value, _ in estimates]) == pytest.approx(0.5, abs=0.03)
    assert sum(low > 0.5 for _, (low, _) in estimates) <= 1


def test_rare_and_common_classes_have_equal_weight():
    rng = np.random.default_rng(0)
    values = rng.random((200, 2)) < [0.5, 0.05]
    noise = rng.normal(0, 0.05, (200, 1))
    common, rare = (
        estimate_best_candidate([values[:, [column]] + noise], values)[0] for column in (0, 1)
    )
    assert 0.6 < common < 0.85
    assert 0.6 < rare < 0.85
    assert estimate_best_candidate([values + noise], values)[0] > 0.97


@pytest.mark.parametrize("score", [compute_logme, compute_knn_score])
def test_other_scores_accept_classes_with_one_or_no_positives(score):
    rng = np.random.default_rng(0)
    values = np.c_[rng.random(40) < 0.5, np.arange(40) == 0, np.zeros(40)]
    noise = rng.normal(size=(40, 3))
    assert (
        score(values + 0.2 * noise, *make_labels_and_folds(values))[0]
        > score(noise, *make_labels_and_folds(values))[0]
    )


def test_a_multilabel_run_as_target_gives_independent_probabilities(tmp_path):
    depara.train(RESNET, make_multilabel_pairs(40), tmp_path / "run", epochs=1)
    request = Pooled(ImageBatch(tuple(make_images(8)), tuple("abcdefgh")))
    with open_engine(ClusterOptions(), cache=False) as engine:
        result = engine.extract(Job(depara.model_spec(tmp_path / "run"), "head", (request,)))
    layer = result.get_layer(result.layers[0])
    expected = torch.tensor(layer[request]).double().sigmoid().numpy()
    expected -= expected.mean(axis=0)
    labels = make_pseudo_labels(layer, request, np.arange(8))
    np.testing.assert_allclose(labels.values, expected / expected.std(), atol=1e-6)
