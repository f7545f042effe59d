"""Grafting against values derived from its equations."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import depara
from depara.training.grafting import compute_weight_entropy, graft_internal, graft_noise


def make_network(filters, fill_value=0.0):
    net = nn.Sequential(nn.Conv2d(1, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Linear(4, 2))
    for tensor in net.state_dict().values():
        tensor.fill_(fill_value)
    net[0].weight.data = torch.tensor(filters).view(4, 1, 1, 1)
    return net


def get_filters(net):
    return net[0].weight.flatten().tolist()


def compute_alpha(information, neighbor_information):
    return 0.4 / math.pi * math.atan(500 * (information - neighbor_information)) + 0.5


WEIGHTS = [[0.0, 1, 2, 3], [0.0, 0, 1, 1], [0.0, 0, 0, 4]]
ENTROPIES = [math.log(4), math.log(2), math.log(4) - 0.75 * math.log(3)]


def test_entropy():
    assert [compute_weight_entropy(torch.tensor(w)) for w in WEIGHTS] == pytest.approx(ENTROPIES)
    assert compute_weight_entropy(torch.ones(5)) == 0


def test_entropy_is_exact_beyond_float32_counts():
    weight = torch.zeros(3 * 2**23 + 2**21)
    weight[: 2**21] = 1
    assert compute_weight_entropy(weight) == pytest.approx(
        np.log(13) - 12 / 13 * np.log(12), rel=1e-9
    )


@pytest.mark.parametrize(("criterion", "information"), [("entropy", ENTROPIES), ("l1", [6, 2, 4])])
def test_graft_mixes_weights_from_before_the_round(criterion, information):
    fill_values = [1, 20, 300]
    ring = [
        make_network(weights, fill_value)
        for weights, fill_value in zip(WEIGHTS, fill_values, strict=True)
    ]
    depara.graft(ring, criterion=criterion)
    for k, net in enumerate(ring):
        alpha = compute_alpha(information[k], information[k - 1])
        mixed = [
            alpha * x + (1 - alpha) * y for x, y in zip(WEIGHTS[k], WEIGHTS[k - 1], strict=True)
        ]
        assert get_filters(net) == pytest.approx(mixed)
        other_values = [net[1].running_var[0].item(), net[2].weight[0, 0].item()]
        assert other_values == pytest.approx(
            [alpha * fill_values[k] + (1 - alpha) * fill_values[k - 1]] * 2
        )
        assert net[1].num_batches_tracked == fill_values[k]


@pytest.mark.parametrize("layer_type", [nn.Conv1d, nn.Conv3d])
def test_every_type_of_convolution_has_its_own_alpha(layer_type):
    def graft_first_weight(layer_type):
        networks = [layer_type(1, 4, 1) for _ in WEIGHTS]
        for network, values in zip(networks, WEIGHTS, strict=True):
            network.weight.data.view(-1).copy_(torch.tensor(values))
        depara.graft(networks)
        return networks[0].weight.flatten()

    assert torch.equal(graft_first_weight(layer_type), graft_first_weight(nn.Conv2d))


def test_graft_changes_nothing_if_a_weight_is_not_finite():
    class StatefulSequential(nn.Sequential):
        def get_extra_state(self):
            return {"step": 1}

    networks = [StatefulSequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 4, 1)) for _ in range(2)]
    networks[1][1].weight.data[0] = torch.nan
    expected = networks[0][0].weight.clone()
    with pytest.raises(depara.UsageError, match="not finite"):
        depara.graft(networks)
    assert torch.equal(networks[0][0].weight, expected)


def test_graft_rejects_different_architectures():
    with pytest.raises(depara.UsageError, match="same architecture"):
        depara.graft([make_network(WEIGHTS[0]), nn.Linear(2, 2)])


def test_internal_scion_adds_largest_filter_to_smallest():
    net = make_network([0.05, -3, 0.01, 2])
    graft_internal(net, threshold=0.1)
    assert get_filters(net) == pytest.approx([2.05, -3, -2.99, 2])


def test_noise_affects_only_invalid_filters_and_decays():
    net = nn.Conv2d(5000, 2, 1)
    net.weight.data = torch.tensor([0.0, 1]).view(2, 1, 1, 1).repeat(1, 5000, 1, 1)
    graft_noise(net, epoch=10, threshold=0.1)
    assert net.weight[0].std().item() == pytest.approx(0.9**10, rel=0.05)
    assert (net.weight[1] == 1).all()


def test_filters_counts_invalid_filters():
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    net[0].weight.data = (
        torch.tensor([0.09, 0.009, -0.0009, 1]).view(4, 1, 1, 1).repeat(1, 3, 1, 1) / 3
    )
    (model_filters,) = depara.filters(net).models
    assert (model_filters.filters, model_filters.invalid) == (4, [0.75, 0.5, 0.25])
