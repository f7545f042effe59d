"""The scripts in examples/ run as their docstrings say."""

import runpy
from pathlib import Path

import pytest
import timm
import torch

from tests.factories import EFFICIENTNET, RESNET, make_classification_pairs, write_classes

EXAMPLES = Path(__file__).parents[1] / "examples"
ARCHITECTURE = "test_resnet,size=32"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "data", make_classification_pairs(10))
    weights = timm.create_model("test_resnet").state_dict()
    torch.save(weights, "good.pt")
    torch.save({key: 0 * value for key, value in weights.items()}, "dead.pt")

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, "data", *arguments])
        runpy.run_path(f"{EXAMPLES}/{name}.py", run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.sweep
def test_choose_backbone(run_example):
    assert "Wrote classifier.pt2" in run_example("choose_backbone", RESNET, EFFICIENTNET)
    assert len(torch.export.load("classifier.pt2").module()(torch.rand(2, 3, 40, 50))) == 2


def test_choose_layer(run_example):
    assert "loses 0.0%" in run_example("choose_layer", RESNET, "12")


def test_compare_checkpoints(run_example):
    assert "Best: good.pt" in run_example("compare_checkpoints", ARCHITECTURE, "dead.pt", "good.pt")


def test_gate_ci(run_example):
    for checkpoint, code in [("good.pt", 0), ("good.pt", 0), ("dead.pt", 3)]:
        with pytest.raises(SystemExit, match=str(code)):
            run_example("gate_ci", ARCHITECTURE, checkpoint)
