"""examples/build_pyramid.py builds a torchvision feature pyramid from the selected layers."""

import runpy
from pathlib import Path

import pytest

from tests.factories import RESNET


@pytest.mark.sweep
@pytest.mark.parametrize("model", [RESNET, "test_vit,weights=random"])
def test_the_pyramid_has_the_chosen_strides_and_trains(data, model, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(data), model])
    namespace = runpy.run_path(str(Path(__file__).parents[3] / "examples/build_pyramid.py"))
    grids = namespace["pyramid"](namespace["images"])
    strides = {name: namespace["size"] // grid.shape[-1] for name, grid in grids.items()}
    assert strides == {
        choice.layer: choice.stride for choice in namespace["report"].strides if choice.stride >= 4
    }
    assert next(namespace["body"].parameters()).grad.abs().sum() > 0
