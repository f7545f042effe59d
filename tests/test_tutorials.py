"""The tutorials' own commands and code run, on generated images and with tiny models."""

import json
import re
import shlex
from pathlib import Path

import pytest
import timm
import torch
from markdown_it import MarkdownIt
from PIL import Image

from tests.factories import (
    EFFICIENTNET,
    NEEDS_ONNX,
    RESNET,
    VIT,
    make_classification_pairs,
    make_images,
    write_classes,
    write_images,
)
from tests.tasks.dense.factories import write_dense_dataset

TUTORIALS = Path(__file__).parents[1] / "docs/tutorials"


@pytest.fixture
def run_tutorial(cli, capsys):
    """Return a function that runs a tutorial with substitute models and returns each step's output.

    Training is limited to two epochs.
    """

    def run_command(arguments, code=0):
        if arguments[0] == "mkdir":
            return Path(*arguments[1:]).mkdir()
        assert arguments[0] == "depara"
        epoch_flags = ["--epochs", 2] if arguments[1] in ("train", "verify") else []
        return cli(*arguments[1:], *epoch_flags, code=code).stdout

    def run(name, models, only=slice(None), code=0):
        text = (TUTORIALS / f"{name}.md").read_text(encoding="utf-8")
        text, count = re.subn("|".join(map(re.escape, models)), lambda x: models[x[0]], text)
        assert count >= len(models)
        outputs = []
        for block in [x for x in MarkdownIt().parse(text) if x.info in ("sh", "python")][only]:
            if block.info == "python":
                exec(block.content, {})
                outputs.append(capsys.readouterr().out)
            else:
                *lines, last = map(shlex.split, block.content.replace("\\\n", "").splitlines())
                outputs += [*map(run_command, lines), run_command(last, code)]
        return outputs

    return run


@pytest.fixture
def birds(tmp_path):
    names = {"c0": "wren", "c1": "robin"}
    for seed, (split, count) in enumerate({"train": 10, "test": 5}.items()):
        pairs = [
            (image, names[label])
            for image, label in make_classification_pairs(count, 2, seed, signal=0.8)
        ]
        write_classes(tmp_path / "birds" / split, pairs)


def test_every_tutorial_has_a_test():
    assert all(f"test_{page.stem}" in globals() for page in TUTORIALS.glob("*.md"))


@pytest.mark.usefixtures("birds")
@pytest.mark.sweep
@NEEDS_ONNX
def test_deploy(run_tutorial, tmp_path):
    Image.open(tmp_path / "birds/test/wren/000.png").resize((64, 48)).save(tmp_path / "photo.jpg")
    models = {"mobilenetv3_large_100 efficientnet_b0 resnet18": RESNET, "10ms": "10000ms"}
    ranking, evaluation, exported, answer = run_tutorial("deploy", models)
    assert "runs/birds" in ranking
    assert "100.0%" in evaluation
    assert " ms" in exported
    assert answer.startswith("wren ")


@pytest.mark.sweep
def test_segmentation(run_tutorial, tmp_path):
    write_dense_dataset(tmp_path / "pets", "segmentation", count=120)
    models = {"mobilenetv3_large_100": VIT, "efficientnet_b0": EFFICIENTNET, "resnet18": RESNET}
    ranking, layers, verified, shape = run_tutorial("segmentation", models)
    assert "mean IoU" in ranking
    assert "at each stride" in layers
    assert "convolutional head" in verified
    assert shape == "torch.Size([2, 3, 300, 400])\n"


@pytest.mark.usefixtures("birds")
def test_backbone_gate(run_tutorial, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    (tmp_path / "models").mkdir()
    torch.save(weights, tmp_path / "models/best.pt")
    models = {"resnet18": "test_resnet,size=32"}
    assert "Passed" in run_tutorial("../ci", models, only=slice(2))[-1]
    torch.save({key: 0 * value for key, value in weights.items()}, tmp_path / "models/best.pt")
    assert "dropped" in run_tutorial("../ci", models, only=slice(1, 2), code=3)[-1]


@pytest.mark.usefixtures("birds")
@pytest.mark.sweep
def test_paper(run_tutorial, tmp_path):
    write_images(tmp_path / "photos", make_images(12, seed=7))
    *_, first, _, second = run_tutorial("paper", {"vgg19": RESNET, "resnet18": EFFICIENTNET})
    rows = json.loads((tmp_path / "layers.json").read_text())["ranking"]
    assert [row["score"] for row in rows] == pytest.approx([x["node"] + x["edge"] for x in rows])
    assert all("freezing up to the layer" in output for output in (first, second))
