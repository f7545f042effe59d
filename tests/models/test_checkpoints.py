"""Checkpoints in the formats that training scripts commonly save."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision

import depara
from depara.models.loading import load_model
from tests.factories import get_row_scores, make_images, make_model_spec, make_network

# Exact in half precision, so that every format below contains the same values.
REFERENCE_STATE = {
    key: value.bfloat16().half().float() if value.is_floating_point() else value
    for key, value in make_network(3).state_dict().items()
}
HEADLESS_STATE = {key: value for key, value in REFERENCE_STATE.items() if not key.startswith("fc.")}


class Hyperparameters(dict):
    """A class that is defined only in the training script."""

    class Optimizer:
        """A nested class, which pickle stores as a call of ``getattr``."""


def add_prefix(prefix):
    return {prefix + key: value for key, value in REFERENCE_STATE.items()}


def cast_state(dtype):
    return {key: v.to(dtype) if v.is_floating_point() else v for key, v in REFERENCE_STATE.items()}


CHECKPOINT_FORMATS = {
    "DataParallel": add_prefix("module."),
    "compiled": add_prefix("module._orig_mod."),
    "timm": {
        "state_dict": REFERENCE_STATE,
        "state_dict_ema": make_network(4).state_dict(),
        "args": argparse.Namespace(lr=np.float64(0.1), output=Path("runs")),
        "metric": np.arange(3.0),
        "version": torch.__version__,
        "optimizer": {"state": {0: {"momentum": torch.ones(3)}}},
    },
    "Lightning": {
        "state_dict": add_prefix("net.") | {"loss.weight": torch.ones(5)},
        "hyper_parameters": Hyperparameters(lr=0.1, optimizer=Hyperparameters.Optimizer()),
    },
    "averaged, in a list": [add_prefix("module.") | {"n_averaged": torch.tensor(3)}, {"epoch": 3}],
    "half": cast_state(torch.half),
    "bfloat16": {"model": cast_state(torch.bfloat16)},
    "double": cast_state(torch.double),
    "no head": HEADLESS_STATE,
    "another head": HEADLESS_STATE | {"fc.weight": torch.ones(2, 12), "fc.bias": torch.ones(2)},
    "deeper head": HEADLESS_STATE
    | {"fc.0.weight": torch.ones(7, 12), "fc.2.weight": torch.ones(2, 7)},
}


@pytest.fixture
def save_checkpoint(tmp_path):
    def save(content, name="weights.ckpt"):
        torch.save(content, tmp_path / name)
        return make_model_spec(weights=tmp_path / name)

    return save


def compute_scores(spec):
    return get_row_scores(
        depara.select_layer(spec, target=make_model_spec(1), probe=make_images(8))
    )


@pytest.mark.parametrize("form", CHECKPOINT_FORMATS)
def test_every_format_gives_the_reference_scores(save_checkpoint, form):
    assert (
        compute_scores(save_checkpoint(CHECKPOINT_FORMATS[form]))
        == compute_scores(save_checkpoint(REFERENCE_STATE))
        != compute_scores(make_model_spec())
    )


def test_safetensors_and_legacy_formats_load(save_checkpoint, tmp_path):
    safetensors.torch.save_file(REFERENCE_STATE, tmp_path / "a.SafeTensors")
    torch.save(
        CHECKPOINT_FORMATS["timm"], tmp_path / "old.pth", _use_new_zipfile_serialization=False
    )
    for name in ("a.SafeTensors", "old.pth"):
        assert compute_scores(make_model_spec(weights=tmp_path / name)) == compute_scores(
            save_checkpoint(REFERENCE_STATE)
        )


def test_head_is_trained_only_if_checkpoint_contains_it(save_checkpoint):
    assert load_model(save_checkpoint(CHECKPOINT_FORMATS["another head"])).metadata.layers[
        "fc"
    ].shape == (2,)
    assert load_model(save_checkpoint(CHECKPOINT_FORMATS["another head"])).metadata.head == "fc"
    headless = load_model(save_checkpoint(HEADLESS_STATE)).metadata
    assert headless.head is None
    with pytest.raises(depara.ModelError, match="has no weights"):
        headless.find_layer("fc")


@pytest.mark.parametrize("name", ["mobilenet_v2", "squeezenet1_1"])
def test_checkpoint_with_replaced_classifier_loads(tmp_path, name):
    model = torchvision.models.get_model(name, num_classes=5)
    if name == "mobilenet_v2":
        model.classifier = model.classifier[1]
    torch.save(model.state_dict(), tmp_path / "own.pt")
    loaded = load_model(
        depara.model_spec(f"torchvision:{name}", weights=tmp_path / "own.pt", size=32)
    )
    assert torch.equal(next(loaded.module.parameters()), next(model.parameters()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({k: v for k, v in REFERENCE_STATE.items() if k != "stem.bias"}, "missing: stem.bias"),
        (make_network(width=8).state_dict(), "another shape: stem.weight"),
        (
            REFERENCE_STATE | {"blocks.2.conv1.weight": torch.ones(1)},
            "not in the model: blocks.2.conv1",
        ),
        ({"other.kernel": torch.ones(1)}, "No weight .* other.kernel"),
        (add_prefix("student.") | add_prefix("teacher."), "several copies.*student"),
        (REFERENCE_STATE | {"stem.bias": torch.full([12], torch.nan)}, "NaN.*stem.bias"),
        (make_network(), "state_dict"),
    ],
)
def test_mismatched_checkpoint_is_rejected(save_checkpoint, content, message):
    with pytest.raises(depara.ModelError, match=message):
        load_model(save_checkpoint(content))


def test_truncated_checkpoint_is_rejected(save_checkpoint):
    spec = save_checkpoint(REFERENCE_STATE)
    spec.checkpoint.write_bytes(spec.checkpoint.read_bytes()[:999])
    with pytest.raises(depara.ModelError, match="damaged"):
        load_model(spec)


@pytest.mark.parametrize("function", [os.mkdir, Path.mkdir])
def test_loading_runs_no_code(save_checkpoint, tmp_path, function):
    class Payload:
        def __reduce__(self):
            return function, (tmp_path / "ran",)

    depara.rank_models(
        [save_checkpoint({"model": REFERENCE_STATE, "x": Payload()})],
        target=make_model_spec(1),
        probe=make_images(4),
    )
    assert not (tmp_path / "ran").exists()


def test_position_embeddings_are_resampled_to_size(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pt")
    metadata = [
        load_model(depara.model_spec("test_vit", weights=tmp_path / "vit.pt", size=size)).metadata
        for size in (160, 48)
    ]
    assert [card.layers["norm"].shape[0] for card in metadata] == [101, 10]
    assert metadata[0].digest == metadata[1].digest


def test_a_boolean_buffer_is_loaded_unless_a_classifier_was_fitted_without_it(tmp_path):
    network = make_network()
    network.stem.mask = torch.nn.Buffer(torch.ones(12, dtype=torch.bool))
    mask = torch.arange(12) % 2 == 0
    torch.save(network.state_dict() | {"stem.mask": mask}, tmp_path / "sparse.pt")
    spec = depara.model_spec(network, size=32, weights=str(tmp_path / "sparse.pt"))
    assert torch.equal(load_model(spec).module.stem.mask, mask)
    assert load_model(replace(spec, built_as=4)).module.stem.mask.all()
