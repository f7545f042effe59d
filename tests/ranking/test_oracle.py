"""End-to-end scores, compared with independent implementations."""

import numpy as np
import pytest
import timm
import torch
from captum.attr import InputXGradient, IntegratedGradients, Saliency
from scipy import stats
from scipy.spatial.distance import squareform
from scipy.special import softmax
from sklearn.linear_model import Ridge, RidgeCV

import depara
from depara.engine import features
from depara.stats.ridge import RIDGE_PENALTIES
from tests import oracle
from tests.factories import SIZE, make_images, make_model_spec, make_network

PICTURES = make_images(14)
TARGET_LAYER = "blocks.1"


def build_vit():
    torch.manual_seed(0)
    return timm.create_model("test_vit", img_size=SIZE, patch_size=8).eval()


def rank_layers(model, **options):
    return depara.select_layer(model, target=make_model_spec(1), probe=PICTURES, **options).ranking


@pytest.mark.parametrize(
    ("net", "layers", "normalization"),
    [
        (make_network(), (), {}),
        # A later in-place operation overwrites each of these, and folding would change the first.
        (make_network(), ("stem", "blocks.0.conv1", "blocks.0.bn1", "blocks.1.bn2"), {}),
        (make_network(width=128), (), {}),  # wide enough for Winograd's convolutions
        (build_vit(), ("blocks.0", "blocks.5"), {"mean": 0.5, "std": 0.5}),
    ],
)
def test_paper_preset_matches_the_published_equations(net, layers, normalization):
    rows = rank_layers(
        depara.model_spec(net, size=SIZE, **normalization), layers=layers, preset="paper"
    )
    target_maps = oracle.compute_maps(make_network(1), TARGET_LAYER, PICTURES)
    target_edges = oracle.compute_edges(
        oracle.compute_flat_features(make_network(1), TARGET_LAYER, PICTURES)
    )
    assert len(rows) == (len(layers) or 3)
    for row in rows:
        node = oracle.compute_node_term(
            oracle.compute_maps(net, row.layer, PICTURES, **normalization), target_maps
        )
        edges = oracle.compute_edges(
            oracle.compute_flat_features(net, row.layer, PICTURES, **normalization)
        )
        edge = stats.spearmanr(edges, target_edges).statistic
        assert (row.node, row.edge, row.score) == pytest.approx((node, edge, node + edge), abs=1e-4)


@pytest.mark.parametrize(
    ("attribution", "explain"),
    [
        ("saliency", lambda f, x: Saliency(f).attribute(x)),
        ("integrated-gradients", lambda f, x: IntegratedGradients(f).attribute(x, n_steps=32)),
    ],
)
def test_absolute_nodes_by_other_attributions(attribution, explain):
    def compute_maps(net, layer):
        return oracle.compute_maps(net, layer, PICTURES, explain).abs().mean(dim=1)

    options = {"preset": "paper", "nodes": "abs", "attribution": attribution}
    for row in rank_layers(make_model_spec(), method="nodes-only", **options):
        expected = oracle.compute_node_term(
            compute_maps(make_network(), row.layer), compute_maps(make_network(1), TARGET_LAYER)
        )
        assert (row.score, row.edge) == (pytest.approx(expected, abs=1e-4), None)


def standardize(values):
    nonconstant = values[:, values.std(axis=0) > 0]
    return stats.zscore(nonconstant)


def compute_rsa(first, second):
    upper = np.triu_indices(len(first), 1)
    return stats.spearmanr(np.corrcoef(first)[upper], np.corrcoef(second)[upper]).statistic


def compute_dds(first, second):
    return oracle.compute_alignment(
        *(squareform(oracle.compute_edges(standardize(x))) for x in (first, second))
    )


def compute_cka(first, second):
    return oracle.compute_alignment(first @ first.T, second @ second.T)


@pytest.mark.parametrize(
    "reference_score", [compute_rsa, compute_dds, compute_cka], ids=["rsa", "dds", "cka"]
)
@pytest.mark.parametrize("memory", [features.MAX_FLAT_BYTES, 1], ids=["one pass", "several passes"])
def test_similarity_scores_match_reference_implementations(reference_score, memory, monkeypatch):
    monkeypatch.setattr(features, "MAX_FLAT_BYTES", memory)
    monkeypatch.setattr(features, "_BLOCK_COLUMNS", 2000)
    target = oracle.compute_flat_features(make_network(1), "fc", PICTURES)
    for row in rank_layers(
        make_model_spec(), method=reference_score.__name__.removeprefix("compute_")
    ):
        expected = reference_score(
            oracle.compute_flat_features(make_network(), row.layer, PICTURES), target
        )
        assert (row.score, row.node, row.edge) == (pytest.approx(expected, abs=1e-4), None, None)


def test_readout_is_the_held_out_r2_of_the_targets_class_probabilities():
    target = softmax(oracle.compute_flat_features(make_network(1), "fc", PICTURES), axis=1)
    for row in rank_layers(make_model_spec(), method="readout"):
        pooled = (
            oracle.compute_flat_features(make_network(), row.layer, PICTURES)
            .reshape(14, 12, -1)
            .mean(axis=2)
        )
        scaled = standardize(pooled) / np.sqrt(standardize(pooled).shape[1])
        head = RidgeCV(RIDGE_PENALTIES).fit(scaled, target)
        assert row.score == pytest.approx(
            1 + head.best_score_ / target.var(axis=0).mean(), abs=1e-3
        )


def test_pooled_edges_are_cosines_of_z_scored_pooled_features():
    target = oracle.compute_edges(
        standardize(oracle.compute_flat_features(make_network(1), "fc", PICTURES))
    )
    for row in rank_layers(make_model_spec(), nodes="abs", edges="pooled"):
        pooled = (
            oracle.compute_flat_features(make_network(), row.layer, PICTURES)
            .reshape(14, 12, -1)
            .mean(axis=2)
        )
        expected = stats.spearmanr(oracle.compute_edges(standardize(pooled)), target).statistic
        assert row.edge == pytest.approx(expected, abs=1e-4)
        assert row.score == pytest.approx(row.node + 40 * row.edge)


def compute_aligned_graph(net, layer, outputs, explain):
    """Compute each image's prediction and map with a leave-one-out ridge readout."""

    def pool_output(inputs):
        output = oracle.compute_layer_output(net, layer, inputs)
        return output.reshape(len(output), output.shape[1], -1).mean(dim=2)

    features = pool_output(oracle.center_images(PICTURES)).detach().double().numpy()
    deviation = np.where(features.std(axis=0) > 0, features.std(axis=0), np.inf)
    standardized = (features - features.mean(axis=0)) / deviation
    predictions = []
    maps = []
    for row in range(len(PICTURES)):
        others = np.arange(len(PICTURES)) != row
        head = Ridge(2 * standardized.var(axis=0).sum()).fit(standardized[others], outputs[others])
        predictions.append(head.predict(standardized[[row]])[0] - outputs[others].mean(axis=0))
        weights = torch.tensor(outputs[row] @ head.coef_ / deviation).float()
        image = oracle.center_images(PICTURES[[row]]).requires_grad_()
        summed = explain(lambda x, w=weights: pool_output(x) @ w, image).detach().sum(dim=1)
        maps.append(summed - summed.mean())
    return np.array(predictions), torch.cat(maps)


@pytest.mark.parametrize(
    ("attribution", "explain"),
    [
        (None, lambda f, x: InputXGradient(f).attribute(x)),
        ("integrated-gradients", lambda f, x: IntegratedGradients(f).attribute(x, n_steps=32)),
    ],
)
def test_the_default_is_the_graph_of_a_held_out_readout(attribution, explain):
    probabilities = softmax(oracle.compute_flat_features(make_network(1), "fc", PICTURES), axis=1)
    basis, lengths, _ = np.linalg.svd(probabilities - probabilities.mean(axis=0), False)
    outputs = basis * np.sqrt(lengths)
    target_maps = compute_aligned_graph(make_network(1), "fc", outputs, explain)[1]
    for row in rank_layers(
        make_model_spec(), node_images="all", attribution=attribution, layers=["act", "blocks.1"]
    ):
        predictions, maps = compute_aligned_graph(make_network(), row.layer, outputs, explain)
        node = oracle.compute_node_term(maps, target_maps)
        products = predictions @ outputs.T
        edge = oracle.compute_alignment(products + products.T, outputs @ outputs.T)
        expected = node, edge, (node + 10 * edge) / 11
        assert (row.node, row.edge, row.score) == pytest.approx(expected, abs=1e-3)
