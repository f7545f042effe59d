"""Every image model of torchvision, as published. CI runs a few; `make sweep` runs the rest.

The download is mocked with random weights, so the architecture is that of the pretrained model.
"""

from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torchvision import models

import depara
from tests.models.round_trip import (
    assert_relatively_close,
    assert_training_round_trip,
    calibrate_batch_norms,
    capture_module_output,
    make_image_batch,
)

MODEL_NAMES = [
    name
    for family in (models, models.segmentation, models.detection)
    for name in models.list_models(family)
]
CI_MODELS = ["mnasnet0_5"]
SIZES = {"inception_v3": 96, "maxvit_t": 224, "ssd300_vgg16": 300, "vit_b_32": 224}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in CI_MODELS else pytest.mark.sweep) for n in MODEL_NAMES],
)
def test_a_model_matches_its_own_forward_pass_and_survives_training(name, tmp_path, monkeypatch):
    weights = models.get_model_weights(name).DEFAULT
    if weights.meta["num_params"] > 62e6 and name not in ("vgg11", "vgg11_bn", "vit_b_32"):
        pytest.skip("large, and a smaller model of its family is tested")
    size = SIZES.get(name, 64)
    _, batch = make_image_batch(size)
    with monkeypatch.context() as patch:
        patch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: {})
        patch.setattr(nn.Module, "load_state_dict", lambda *_, **__: None)
        torch.manual_seed(0)
        model = models.get_model(name, weights=weights).eval()
    if hasattr(model, "transform"):
        model.transform.min_size = (size,)
        model.transform.fixed_size = (size, size)
        inputs = list(batch)
    else:
        transform = weights.transforms()
        inputs = (batch - torch.tensor(transform.mean).view(3, 1, 1)) / torch.tensor(
            transform.std
        ).view(3, 1, 1)
    for norm in model.modules():  # a small variance exposes a wrong epsilon
        if type(norm).__name__ == "FrozenBatchNorm2d":
            norm.running_var.fill_(1e-4)
            norm.weight.fill_(0.007)
    calibrate_batch_norms(model, lambda: model(inputs))
    state = model.state_dict()
    if name == "googlenet":  # whose file has auxiliary heads that the model drops
        state = models.googlenet(init_weights=False).state_dict() | state
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    monkeypatch.setattr("depara.models.sources.torchvision_models.fetch_url", Mock())

    spec = f"torchvision:{name},size={size}"
    encoder = depara.load_encoder(spec)
    assert_relatively_close(
        encoder(batch),
        capture_module_output(model.get_submodule(encoder.layer), lambda: model(inputs)),
    )
    assert_training_round_trip(spec, tmp_path)
