"""Checkpoints of self-supervised runs and other libraries, against the models that wrote them."""

import collections
import functools
import os
import random
import re
from dataclasses import replace
from zipfile import ZipFile

import numpy as np
import pytest
import timm
import torch
import torchvision
from timm.layers import build_sincos2d_pos_embed, resample_abs_pos_embed
from torch import nn

import depara
from depara.models.checkpoint_reader import read_checkpoint
from depara.models.loading import load_model
from tests.factories import make_model_spec, make_network
from tests.models.round_trip import (
    assert_relatively_close,
    assert_training_round_trip,
    capture_module_output,
    make_image_batch,
)

BATCH = make_image_batch(32)[1]
IDENTITY_PREPROCESSING = {"size": 32, "mean": 0, "std": 1}


class History(list):
    pass


class Slotted:
    __slots__ = ("step",)

    def __init__(self):
        self.step = 3


@pytest.fixture
def save_checkpoint(tmp_path):
    def write(content, **options):
        torch.save(content, tmp_path / "weights.pth", **options)
        return tmp_path / "weights.pth"

    return write


def get_prefixed_state(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def build_vit(**options):
    torch.manual_seed(1)
    model = timm.create_model("test_vit", **{"img_size": 32} | options).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def assert_loads(name, path, model, layer=None, batch=BATCH, **options):
    spec = depara.model_spec(name, weights=path, **IDENTITY_PREPROCESSING | options)
    encoder = depara.load_encoder(spec, layer)
    expected = capture_module_output(
        model.eval().get_submodule(encoder.layer), lambda: model(batch)
    )
    assert_relatively_close(encoder(batch), expected)
    return encoder


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_tensors_are_read_exactly_and_other_objects_are_ignored(save_checkpoint, options):
    base = torch.arange(24.0).view(4, 6)
    tensors = {
        "view": base[1:, ::2].T,
        "parameter": nn.Parameter(base),
        "bfloat16": base.bfloat16(),
        "flags": base > 5,
        "count": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    other_objects = [
        *(
            collections.deque([0.9]),
            History([1, 2]),
            Slotted(),
            {Slotted(): 1},
            {1, 2},
            cyclic_list,
        ),
        *(random.Random(0), np.random.default_rng(0), re.compile("a"), os.stat_result(range(10))),
        *(functools.partial(max, 1), nn.CrossEntropyLoss(torch.ones(2)), torch.device("cpu")),
    ]
    actual = read_checkpoint(
        save_checkpoint(
            {"a": collections.defaultdict(list, tensors), "b": other_objects}, **options
        )
    )
    assert list(actual) == [f"a.{key}" for key in tensors]
    for key, tensor in tensors.items():
        torch.testing.assert_close(actual[f"a.{key}"], tensor.detach(), rtol=0, atol=0)


def test_torchscript_archive_is_rejected(tmp_path):
    torch.save({}, tmp_path / "traced.pt")
    with ZipFile(tmp_path / "traced.pt", "a") as archive:  # PyTorch no longer writes TorchScript
        archive.writestr("traced/constants.pkl", b"")
    with pytest.raises(depara.ModelError, match="TorchScript"):
        load_model(make_model_spec(weights=tmp_path / "traced.pt"))


@pytest.mark.parametrize(
    ("prefixes", "keys"),
    [
        (("student.module.backbone.", "teacher.backbone."), ("student", "teacher")),
        (("state_dict.encoder_q.", "state_dict.encoder_k."), ("encoder_q", "encoder_k")),
        (("backbone.", "teacher.backbone."), ("backbone", "teacher.backbone")),
        (("", "momentum."), (".", "momentum")),
    ],
)
def test_ambiguous_checkpoint_error_lists_keys(save_checkpoint, prefixes, keys):
    models = make_network(1), make_network(2)[:-1]  # only one has a head
    path = save_checkpoint(
        get_prefixed_state(prefixes[0], models[0]) | get_prefixed_state(prefixes[1], models[1])
    )
    for invalid_options in ({}, {"key": "pupil"}):
        with pytest.raises(depara.ModelError, match=re.escape(f"key={keys[0]} or key={keys[1]}.")):
            load_model(make_model_spec(weights=path, **invalid_options))
    for key, model in zip(keys, models, strict=True):
        assert_loads(make_model_spec(), path, model, key=key)


def test_key_selects_ema_weights_and_requires_a_checkpoint(save_checkpoint):
    path = save_checkpoint(
        {"model": make_network(1).state_dict(), "model_ema": make_network(2).state_dict()}
    )
    assert_loads(make_model_spec(), path, make_network(2), key="model_ema")
    with pytest.raises(depara.ModelError, match="weights=FILE"):
        load_model(make_model_spec(key="teacher"))


def test_teacher_with_different_architecture_is_ignored(save_checkpoint):
    path = save_checkpoint(
        get_prefixed_state("student.", make_network(1))
        | get_prefixed_state("teacher.", make_network(2, width=8))
    )
    assert_loads(make_model_spec(), path, make_network(1))


@pytest.mark.parametrize("prefix", ["backbone.", "0."])  # lightly and fastai
def test_children_saved_as_sequential_load(save_checkpoint, prefix):
    model = timm.create_model("test_convnext")
    body = nn.Sequential(*list(model.children())[:-1])  # the head goes with its norm
    encoder = assert_loads(
        "test_convnext",
        save_checkpoint(get_prefixed_state(prefix, body)),
        model,
        batch=make_image_batch(64)[1],
        size=64,
    )
    assert "head.norm" in encoder.metadata.untappable


def test_submodule_state_dict_loads(save_checkpoint):
    model = torchvision.models.squeezenet1_1()
    assert_loads("torchvision:squeezenet1_1", save_checkpoint(model.features.state_dict()), model)


def test_grayscale_stem_receives_luma(save_checkpoint):
    grayscale_model = timm.create_model("test_resnet", in_chans=1).eval()
    spec = depara.model_spec(
        "test_resnet",
        weights=save_checkpoint(grayscale_model.state_dict()),
        **IDENTITY_PREPROCESSING,
    )
    expected = grayscale_model.forward_features(
        torchvision.transforms.functional.rgb_to_grayscale(BATCH)
    )
    assert_relatively_close(depara.load_encoder(spec)(BATCH), expected)


def test_shape_mismatch_error_gives_both_shapes(save_checkpoint):
    path = save_checkpoint(timm.create_model("test_resnet", in_chans=4).state_dict())
    with pytest.raises(depara.ModelError, match="16×4×3×3 in the file and 16×3×3×3 in the model"):
        depara.load_encoder(f"test_resnet,weights={path},size=32")


def test_extra_mask_token_is_ignored_but_register_token_is_rejected(save_checkpoint):
    state = build_vit().state_dict() | {
        "mask_token": torch.ones(8),
        "decoder_pos_embed": torch.ones(8),
    }
    assert_loads("test_vit", save_checkpoint(state), build_vit())
    with pytest.raises(depara.ModelError, match="not in the model: reg_token"):
        assert_loads(
            "test_vit", save_checkpoint(state | {"reg_token": torch.ones(1, 4, 64)}), build_vit()
        )


def test_different_patch_size_is_rejected(save_checkpoint):
    with pytest.raises(depara.ModelError, match=r"patch_embed\.proj\.weight is 64×3×8×8"):
        assert_loads("test_vit", save_checkpoint(build_vit(patch_size=8).state_dict()), build_vit())


def test_original_release_keys_are_converted(save_checkpoint):
    """DeiT III's layer scales, in the chunks of blocks that DINOv2's training saves."""
    state = {
        re.sub(r"ls(\d)\.gamma", r"gamma_\1", key.replace("blocks.", "blocks.0.")): value
        for key, value in get_prefixed_state("teacher.backbone.", build_vit(init_values=1)).items()
    }
    assert any("gamma_1" in key for key in state)
    built = timm.create_model("test_vit", img_size=32, init_values=1)
    assert_loads(built, save_checkpoint(state), build_vit(init_values=1))


def test_final_norm_after_pooling_loads(save_checkpoint, tmp_path):
    model = build_vit(global_pool="avg", num_classes=5)
    path = save_checkpoint(model.state_dict())
    assert assert_loads("test_vit", path, model, "head").metadata.head == "head"
    assert_training_round_trip(f"test_vit,weights={path},size=32", tmp_path / "run")


@pytest.mark.parametrize("grid", [[8, 4], [4, 8], [16, 4], [6, 6], [6, 8]])
def test_position_grid_shape_is_inferred_from_values(save_checkpoint, grid):
    positions = torch.cat([torch.zeros(1, 64), build_sincos2d_pos_embed(grid, 64, 10.0)])[None]
    path = save_checkpoint(build_vit().state_dict() | {"pos_embed": positions})
    network = load_model(depara.model_spec("test_vit", weights=path, size=48))
    assert_relatively_close(
        network.module.pos_embed, resample_abs_pos_embed(positions, [3, 3], grid)
    )


def test_normalization_is_assumed_only_for_custom_weights_without_mean_and_std(save_checkpoint):
    path = save_checkpoint(make_network().state_dict())
    specs = (
        make_model_spec(weights=path),
        make_model_spec(),
        make_model_spec(weights=path, **IDENTITY_PREPROCESSING),
        make_model_spec(weights="random"),
    )
    assumed = [load_model(spec).metadata.assumed_normalisation for spec in specs]
    assert assumed == [True, True, False, False]


def test_a_wrapped_copy_does_not_replace_the_model(save_checkpoint):
    path = save_checkpoint(
        make_network(1).state_dict() | get_prefixed_state("module.", make_network(2))
    )
    with pytest.raises(depara.ModelError, match="several copies"):
        load_model(make_model_spec(weights=path))


def test_torchvision_model_with_a_replaced_classifier_loads(save_checkpoint):
    model = torchvision.models.mobilenet_v3_small()
    model.classifier = nn.Linear(576, 3)
    assert_loads("torchvision:mobilenet_v3_small", save_checkpoint(model.state_dict()), model)


class CachedScale(nn.Module):
    """Caches a function of its weights in ``eval()``, as the original LeViT and loralib do."""

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def train(self, mode=True):
        self.scale = None if mode else self.log_scale.exp().item()
        return super().train(mode)

    def forward(self, images):
        return images * (self.log_scale.exp() if self.training else self.scale)


def test_values_that_eval_derives_come_from_the_checkpoint(save_checkpoint):
    model = nn.Sequential(CachedScale(), make_network())
    path = save_checkpoint(model.state_dict() | {"0.log_scale": torch.tensor(2.0).log()})
    spec = depara.model_spec(model, size=32, weights=path)
    assert load_model(spec).module[0].scale == pytest.approx(2)
    assert load_model(replace(spec, built_as=5)).module[0].scale == 1


def test_a_module_may_hold_the_losses_of_its_training():
    model = make_network()
    model.outputs = {"losses": [model(BATCH).sum()]}
    module = load_model(depara.model_spec(model, size=32)).module
    assert_relatively_close(module(BATCH), model(BATCH))


def test_fingerprint_sees_features_behind_a_constant_head():
    model = nn.Sequential(CachedScale(), make_network())
    nn.init.zeros_(model[1].fc.weight)
    traced = load_model(depara.model_spec(model, size=32))
    fingerprint = traced.compute_fingerprint()
    traced.module[0].scale = 0.25
    assert traced.compute_fingerprint() != fingerprint
