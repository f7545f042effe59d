"""Conformance tests that run on every registered score."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

import depara
from depara.engine.requests import LayerOutput
from depara.scores import SCORES
from depara.scores.base import Probe, Target
from depara.scores.registry import SCORE_CLASSES, create_score
from depara.tasks import Classification
from depara.tasks.labels import Labels
from depara_probes import ImageRecord, Sample
from tests.factories import get_row_scores, make_classification_pairs, make_images, make_model_spec


class MeanCorrelation(depara.FeatureScore):
    """A user's own score."""

    def estimates(self, features, target):
        both = np.hstack([features, target.values]) + np.arange(len(features))[:, None] * 1e-9
        parts = (np.corrcoef(both[rows].T) for rows in target.probe.jackknife.subsets)
        return np.array(
            [abs(part[: features.shape[1], features.shape[1] :]).mean() for part in parts]
        )


def parametrize_methods(target):
    applicable = [name for name, x in SCORE_CLASSES.items() if x.required_target in (None, target)]
    return pytest.mark.parametrize(
        "method", [*applicable, pytest.param(MeanCorrelation(), id="own")]
    )


def get_best_row(method, data, **options):
    return depara.select_layer(
        make_model_spec(), target_data=data, method=method, **options
    ).ranking[0]


def test_every_score_has_help():
    assert SCORES.keys() == SCORE_CLASSES.keys()


@pytest.mark.parametrize(
    ("parameters", "has_target", "expected"),
    [
        ({}, True, ("aligned", "aligned", None, 10)),
        ({"z_score": False}, False, ("abs", "pooled", False, 40)),
        ({"nodes": "abs", "edges": "flat", "lambda_": 2}, True, ("abs", "flat", True, 2)),
        ({"preset": "paper", "nodes": "abs"}, False, ("abs", "flat", False, 1)),
        ({"preset": "paper", "edges": "aligned"}, True, ("signed", "aligned", None, 1)),
    ],
)
def test_graph_parameters_imply_defaults(parameters, has_target, expected):
    score = create_score("depara", parameters, has_target=has_target)
    assert (score.nodes, score.edges, score.z_score, score.lambda_) == expected


@parametrize_methods("labels")
def test_true_classes_score_above_shuffled_ones(method):
    images, labels = zip(*make_classification_pairs(12), strict=True)
    shuffled = np.random.default_rng(0).permutation(labels)
    true, noise = (
        get_best_row(method, list(zip(images, y, strict=True))) for y in (labels, shuffled)
    )
    assert true.accuracy > 0.9 > 0.6 > noise.accuracy
    assert true.score > noise.score or method == "nodes-only"  # maps barely depend on labels


@parametrize_methods("labels")
def test_true_regression_targets_score_above_shuffled_ones(method):
    images = make_images(48)
    targets = images[..., 0].mean(axis=(1, 2))
    true, noise = (
        get_best_row(method, list(zip(images, y, strict=True)), task="regression")
        for y in (targets, np.random.default_rng(0).permutation(targets))
    )
    assert true.accuracy > 0.8 > 0.2 > noise.accuracy
    assert true.score > noise.score or method == "nodes-only"


@parametrize_methods("model")
def test_perturbed_target_scores_above_an_unrelated_model(method):
    perturbed = make_model_spec(0, name="twin")
    unrelated = make_model_spec(1)
    perturbed.module.stem.weight.data += 0.002 * torch.randn_like(perturbed.module.stem.weight)
    unrelated.module.stem.weight.data[:, 1:] = 0  # uses only the red channel
    options = {
        "target": make_model_spec(0, layer="blocks.1"),
        "probe": make_images(40),
        "layers": "last",
    }
    report = depara.rank_models([unrelated, perturbed], method=method, **options)
    assert [row.model for row in report.ranking] == ["twin", "net1"]


@parametrize_methods("labels")
def test_a_score_has_an_interval_and_ignores_the_order_of_the_images_and_the_cache(method):
    data = make_classification_pairs(6, signal=0.1)
    first = depara.select_layer(make_model_spec(), target_data=data, method=method)
    assert all(row.interval[0] <= row.score <= row.interval[1] for row in first.ranking)
    assert any(row.interval[0] < row.interval[1] for row in first.ranking)
    for cache in (True, False):
        again = depara.select_layer(
            make_model_spec(), target_data=data[::-1], method=method, cache=cache
        )
        assert get_row_scores(again) == pytest.approx(get_row_scores(first))


@pytest.mark.parametrize("method", ["ridge", "knn", "readout"])
def test_a_held_out_score_holds_out_whole_groups(method):
    """The members of a group have one feature vector and one arbitrary target."""
    rng = np.random.default_rng(0)
    groups = np.arange(120) // 6
    entries = [ImageRecord("", "", f"c{group % 4}", str(group)) for group in groups]
    labels = Labels.from_entries(entries, Classification.from_entries(entries))
    probe = Probe(Sample(tuple(entries), (), tuple(map(str, range(120)))), "", labels)
    metadata = Mock(head=None)
    candidate_layer, target_layer = (
        LayerOutput(metadata, "x", {probe.pooled: rng.normal(size=(20, 50))[groups]}) for _ in "ab"
    )
    score = create_score(method, {})
    target = Target(
        probe, target_layer if score.required_target == "model" else labels, engine=None
    )
    assert score.make_scorer(target).evaluate(candidate_layer).estimates[0] < 0.5
