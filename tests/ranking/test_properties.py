"""Invariants of every ranking."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import depara
from depara.engine import features as runner
from tests.factories import (
    RESNET,
    SIZE,
    VIT,
    dump_without_timing,
    get_row_scores,
    make_images,
    make_model_spec,
    make_network,
)

PICTURES = make_images(24)


def rank_against_target(*models, **options):
    options = {"target": make_model_spec(9), "probe": PICTURES, "cache": False, **options}
    return depara.rank_models(models, **options)


@pytest.mark.parametrize("preset", [None, "paper"])
def test_score_is_independent_of_batch_size_other_models_and_image_order(preset, monkeypatch):
    together = get_row_scores(
        rank_against_target(
            make_model_spec(0), VIT, make_model_spec(1), layers="all", preset=preset
        )
    )
    monkeypatch.setattr(runner, "choose_batch_size", lambda *_: 5)
    alone = get_row_scores(
        rank_against_target(make_model_spec(1), layers="all", preset=preset, probe=PICTURES[::-1])
    )
    assert alone == pytest.approx({key: together[key] for key in alone}, abs=1e-3)


def test_the_same_inputs_give_the_same_report():
    assert dump_without_timing(
        rank_against_target(RESNET, make_model_spec())
    ) == dump_without_timing(rank_against_target(RESNET, make_model_spec()))


@pytest.mark.parametrize(("edges", "error"), [("pooled", 1e-6), ("aligned", 0.1)])
def test_a_graph_matches_itself(edges, error):
    """Aligned edges are held-out predictions, so they match even their own layer only roughly."""
    target = make_model_spec(layer="blocks.0")
    best = depara.select_layer(
        make_model_spec(), target=target, probe=PICTURES, edges=edges
    ).ranking[0]
    assert (best.layer, best.node) == ("blocks.0", pytest.approx(1))
    assert (best.edge, best.score) == pytest.approx((1, 1), abs=error)


def test_aligned_maps_are_independent_of_cache_contents(computed_requests):
    def run_ranking(**options):
        computed_requests.clear()
        return get_row_scores(
            rank_against_target(make_model_spec(), layers="all", **options)
        ), list(computed_requests)

    expected, _ = run_ranking()
    run_ranking(cache=True, probe=PICTURES[:10])
    assert run_ranking(cache=True) == (
        pytest.approx(expected, abs=1e-4),
        ["Pooled", "Maps", "Pooled", "MapCosines"],
    )
    assert run_ranking(cache=True) == (pytest.approx(expected, abs=1e-4), [])
    other, request_types = run_ranking(cache=True, target=make_model_spec(8))
    assert request_types == ["Pooled", "Maps", "MapCosines"]
    assert other == pytest.approx(run_ranking(target=make_model_spec(8))[0], abs=1e-4)


def test_each_layer_mode():
    all_rows = rank_against_target(make_model_spec(0), make_model_spec(1), layers="all").ranking
    assert [row.score for row in all_rows] == sorted((row.score for row in all_rows), reverse=True)
    assert [row.rank for row in all_rows] == [1, 2, 3, 4, 5, 6]
    for row in rank_against_target(make_model_spec(0), make_model_spec(1)).ranking:
        assert row.score == max(other.score for other in all_rows if other.model == row.model)
    assert {
        row.layer
        for row in rank_against_target(
            make_model_spec(0), make_model_spec(1), layers="last"
        ).ranking
    } == {"blocks.1"}
    assert [row.layer for row in rank_against_target(make_model_spec(layer="act")).ranking] == [
        "act"
    ]


def test_the_interval_includes_the_error_of_sampling_nodes():
    def get_interval_width(node_images):
        low, high = (
            rank_against_target(make_model_spec(), method="nodes-only", node_images=node_images)
            .ranking[0]
            .interval
        )
        return high - low

    assert get_interval_width(4) > 1.3 * get_interval_width("all") > 0


def test_ties_come_from_paired_differences():
    perturbed = make_network(9)
    perturbed.stem.weight.data *= 1.001
    same_backbone = copy.deepcopy(perturbed)
    same_backbone.fc.bias.data += 1
    specs = [depara.model_spec(net, size=SIZE) for net in (perturbed, same_backbone)]
    rows = rank_against_target(
        *specs, make_model_spec(), target=make_model_spec(9, layer="blocks.1")
    ).ranking
    assert [(row.tied, row.related) for row in rows] == [(True, True), (True, True), (False, False)]


def test_the_targets_own_weights_are_the_reference_and_unranked():
    report = rank_against_target(make_model_spec(0), make_model_spec(9, name="same"))
    assert ([row.model for row in report.ranking], report.reference) == (["net0"], ["same"])


@pytest.mark.parametrize(
    ("target", "options", "layer"),
    [
        (make_model_spec(9), {}, "fc"),
        (make_model_spec(9), {"preset": "paper"}, "blocks.1"),
        (RESNET, {}, "layer4"),
    ],
)
def test_target_layer_is_the_head_only_if_it_is_trained(target, options, layer):
    assert rank_against_target(make_model_spec(), target=target, **options).target.layer == layer


@pytest.mark.parametrize("preset", [None, "paper"])
def test_a_dead_layer_scores_zero_rather_than_nan(preset):
    dead = make_network()
    nn.init.constant_(dead.stem.bias, -1e4)
    (row,) = rank_against_target(
        depara.model_spec(dead, size=SIZE, layer="act"), preset=preset
    ).ranking
    assert (row.score, row.interval) == (0, (0, 0))


def test_overflow_in_one_model_does_not_fail_the_others():
    huge = make_network()
    huge.stem.weight.data *= 1e38
    report = rank_against_target(
        depara.model_spec(huge, size=SIZE, name="huge"), make_model_spec(1)
    )
    assert [row.model for row in report.ranking] == ["net1"]
    assert "NaN or infinity" in report.failed[0].reason


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_in_memory_module_is_not_modified(mode):
    net = make_network().train().double()
    before = copy.deepcopy(net.state_dict())
    target = make_model_spec(9)
    random_state = torch.get_rng_state()
    with mode():
        report = rank_against_target(depara.model_spec(net, size=SIZE, name="net0"), target=target)
    assert torch.equal(random_state, torch.get_rng_state())
    assert get_row_scores(report) == pytest.approx(
        get_row_scores(rank_against_target(make_model_spec()))
    )
    assert all(m.training and not m._forward_hooks for m in net.modules())
    assert all(p.requires_grad and p.grad is None for p in net.parameters())
    assert all(torch.equal(value, net.state_dict()[key]) for key, value in before.items())


def test_the_batch_shrinks_when_memory_runs_out():
    class MemoryLimited(nn.Module):
        def forward(self, x):
            if len(x) > 3:
                raise torch.OutOfMemoryError("out of memory")
            return x

    net = make_network()
    net.act = nn.Sequential(MemoryLimited(), net.act)
    limited_report = rank_against_target(
        depara.model_spec(net, size=SIZE, name="net0"), layers="last"
    )
    assert get_row_scores(limited_report) == pytest.approx(
        get_row_scores(rank_against_target(make_model_spec(), layers="last")), abs=1e-3
    )


def test_tensors_and_data_sets_are_probes():
    tensor = torch.tensor(PICTURES).permute(0, 3, 1, 2) / 255
    expected = rank_against_target(make_model_spec()).probe.digest
    for probe in (tensor, torch.utils.data.TensorDataset(tensor, torch.arange(24))):
        assert rank_against_target(make_model_spec(), probe=probe).probe.digest == expected


def test_custom_score_function():
    def score_by_width(features, target):
        return features.shape[1] + len(target) / 100

    report = rank_against_target(make_model_spec(), RESNET, method=score_by_width, layers="last")
    assert [row.score for row in report.ranking] == pytest.approx([96.24, 12.24])
    assert report.settings.method == "custom"


def test_a_graph_names_the_image_of_each_row():
    graph = depara.build_graph(make_model_spec(), probe=PICTURES, method="depara", z_score=False)
    rows = [int(name.removeprefix("item ")) for name in graph.images]
    features = depara.extract_features(make_model_spec(), PICTURES)[rows]
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    np.testing.assert_allclose(graph.edges, features @ features.T, atol=1e-5)


def test_build_graph_returns_nodes_and_edges():
    graph = depara.build_graph(make_model_spec(), probe=PICTURES, preset="paper")
    assert (graph.nodes.shape, graph.edges.shape) == ((24, 3, SIZE, SIZE), (24, 24))
    assert graph.edges.diagonal() == pytest.approx(1)
