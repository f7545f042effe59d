"""A surrogate target model, fitted on labeled images, that provides the labels' graph nodes.

It is a seeded random convolutional network with a ridge head. It shares no pretraining with any
candidate, so it favors none.
"""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn

from depara.core.arrays import Floats
from depara.core.model_spec import model_spec
from depara.engine.pipeline import Engine
from depara.engine.requests import Job, Maps
from depara.models.traced_model import fork_seeded_rng
from depara.scores.base import Probe
from depara.stats.ridge import fit_primal_ridge
from depara.tasks.labels import Labels

_IMAGE_SIZE = 112
_WIDTHS = (3, 32, 64, 128, 256)
_PENALTY = 0.1


def compute_surrogate_maps(probe: Probe, labels: Labels, maps: Maps, engine: Engine) -> Floats:
    """Compute the surrogate's attribution maps for the request ``maps``.

    Aligned maps attribute the request's readout. Other maps attribute a ridge head fitted on
    ``labels``.
    """
    network = _build_surrogate(output_count=labels.targets.shape[1])
    spec = model_spec(network, size=_IMAGE_SIZE, name="target from the labels")
    if maps.dependency:
        aligned = engine.extract(Job(spec, "last", (maps.dependency, maps)))
        return aligned.get_layer(aligned.layers[0])[maps]
    encoded = engine.extract(Job(spec, "last", (probe.pooled,)))
    weight, bias = fit_primal_ridge(
        encoded.get_layer(encoded.layers[0])[probe.pooled], labels.targets, _PENALTY
    )
    network.get_submodule("head").load_state_dict(
        {"weight": torch.tensor(weight), "bias": torch.tensor(bias)}
    )
    return engine.extract(Job(spec, ("head",), (maps,))).get_layer("head")[maps]


def _build_surrogate(output_count: int) -> nn.Module:
    with fork_seeded_rng(0):
        stages = []
        for in_channels, out_channels in pairwise(_WIDTHS):
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            stages += [convolution, nn.ReLU()]
        modules = {
            "features": nn.Sequential(*stages),
            "pool": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            "head": nn.Linear(_WIDTHS[-1], output_count),
        }
    return nn.Sequential(OrderedDict(modules))
