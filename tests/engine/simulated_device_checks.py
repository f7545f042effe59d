"""Every command on a simulated accelerator. `test_simulated_device.py` runs this file."""

import gc
import json

import pytest
import torch
from torch import nn

import depara
from depara.engine import devices, extraction, features
from depara.training.learner import Learner
from depara_cli.main import main
from tests.engine.simulated_device import DEVICE_TYPE, LIVE_TENSORS, SimulatedDevice
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    VIT,
    make_classification_pairs,
    make_model_spec,
    write_classes,
)
from tests.tasks.dense.factories import write_dense_dataset

MODEL = f"--model {RESNET}"
DATA = "--data {0}/data"
PROBE = f"--target {EFFICIENTNET} --images 6"
FIT = f"{MODEL} {DATA} --out out --overwrite"
COMMANDS = [
    f"rank-models {RESNET} {VIT} --target-data {{0}}/data",
    f"select-layer {MODEL} {PROBE} --preset paper",
    f"train {FIT} --epochs 2 --graft 2",
    "predict {0}/few-shot {0}/test",
    "evaluate {0}/trained --data {0}/test",
]
SWEEP_COMMANDS = [
    f"rank-models {RESNET} {VIT} {PROBE} --pictures --html page.html",
    f"similarity {RESNET} {VIT} --images 6 --attribution saliency",
    f"verify {{0}}/ranking.json {DATA}",
    f"few-shot {FIT} --method capm --test {{0}}/test",
    "predict {0}/trained {0}/test",
    f"rank-models {RESNET} --target-data {{0}}/data --method depara --layers last",
    f"rank-models {RESNET} --target-data {{0}}/data --intent finetune",
    f"verify {{0}}/ranking.json {DATA} --mode freeze --epochs 1",
    f"select-layer {MODEL} --target-data {{0}}/segmentation --pictures --html page.html",
    "verify {0}/segmentation.json --data {0}/segmentation --epochs 1",
    "verify {0}/segmentation.json --data {0}/segmentation --epochs 1 --mode finetune",
    "verify {0}/detection.json --data {0}/detection --epochs 1 --mode finetune",
    f"train {FIT} --epochs 2 --scion noise --threshold 5",
    f"train {FIT} --epochs 2 --scion internal --threshold 5",
]


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("material")
    data = write_classes(directory / "data", make_classification_pairs(10, classes=2))
    write_classes(directory / "test", make_classification_pairs(2, classes=2, seed=1))
    options = {"device": "cpu", "cache": False}
    ranking = depara.rank_models([RESNET, VIT], target_data=data, images=8, **options)
    (directory / "ranking.json").write_text(ranking.to_json())
    for task in "segmentation", "detection":
        dense = write_dense_dataset(directory / task, task, 20)
        ranking = depara.rank_models([RESNET, VIT], target_data=dense, images=8, **options)
        (directory / f"{task}.json").write_text(ranking.to_json())
    depara.few_shot(RESNET, data, directory / "few-shot", **options)
    depara.train(VIT, data, directory / "trained", epochs=1, device="cpu")
    return directory


@pytest.fixture
def simulated_device(monkeypatch):
    """A simulated device that ``auto`` selects while it is attached."""
    monkeypatch.setattr(devices, "ACCELERATORS", (DEVICE_TYPE,))
    return SimulatedDevice()


def collect_floats(value):
    """Collect a report's floats, except timings. For a training run, only those of its history."""
    if isinstance(value, dict):
        value = value.get("history") or [part for key, part in value.items() if key != "timing"]
    if isinstance(value, list):
        return [number for part in value for number in collect_floats(part)]
    return [value] if isinstance(value, float) else []


def test_every_command_that_takes_a_device_is_listed():
    device_commands = {
        n for n, c in main.commands.items() if any(p.name == "device" for p in c.params)
    }
    assert device_commands == {command.split()[0] for command in COMMANDS + SWEEP_COMMANDS}


@pytest.mark.parametrize(
    "command", [*COMMANDS, *(pytest.param(x, marks=pytest.mark.sweep) for x in SWEEP_COMMANDS)]
)
def test_command_results_match_the_cpu(cli, artifacts, simulated_device, command):
    arguments = [*(argument.format(artifacts) for argument in command.split()), "--json", "-"]
    expected = collect_floats(json.loads(cli(*arguments, "--device", "cpu").stdout))
    with simulated_device.attached():
        actual = collect_floats(json.loads(cli(*arguments).stdout))
    assert simulated_device.operations > 50
    assert actual == pytest.approx(expected, rel=0.01, abs=0.01)


def test_injected_cpu_tensor_is_detected(cli, simulated_device, monkeypatch):
    monkeypatch.setattr(features.FeatureExtractor, "baseline", torch.zeros(3, 1, 1))
    with simulated_device.attached():
        result = cli("select-layer", *MODEL.split(), *PROBE.split(), code=1)
    assert "two devices" in result.stderr


class WithPlainTensor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))
        self.gain = torch.full((3, 1, 1), 2.0)

    def forward(self, images):
        return super().forward(images * self.gain)


def test_a_plain_tensor_moves_with_its_module(simulated_device, tmp_path):
    spec, data = depara.model_spec(WithPlainTensor(), size=32), make_classification_pairs(5)
    with simulated_device.attached():
        assert depara.select_layer(spec, target_data=data).models.popitem()[1].device == DEVICE_TYPE
        assert depara.train(spec, data, tmp_path, epochs=1).history


def test_training_copies_nothing_in_a_step_and_no_network_between_epochs(
    simulated_device, tmp_path, monkeypatch
):
    copies = []
    train_epoch = Learner.train_epoch

    def train_counted_epoch(learner, examples, recipe, title, _progress):
        simulated_device.uploads.clear()
        simulated_device.downloads.clear()
        copy_counts = []

        def count_copies(*_):
            copy_counts.append(len(simulated_device.uploads + simulated_device.downloads))

        train_epoch(learner, examples, recipe, title, count_copies)
        copies.append((copy_counts, max(simulated_device.uploads + simulated_device.downloads)))

    monkeypatch.setattr(Learner, "train_epoch", train_counted_epoch)
    with simulated_device.attached():
        report = depara.train(
            make_model_spec(), make_classification_pairs(10), tmp_path, epochs=2, batch_size=8
        )
    _, (copy_counts, largest) = copies
    assert copy_counts == copy_counts[:1] * 2
    assert largest == report.images


def test_failed_model_is_freed_before_the_next_is_loaded(simulated_device, monkeypatch):
    live_tensor_counts = []
    extract = extraction.run_extraction

    def extract_and_count(task, progress):
        live_tensor_counts.append(len(LIVE_TENSORS))
        return extract(task, progress)

    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(extraction, "run_extraction", extract_and_count)
    monkeypatch.setattr(features, "resize_batch", fail)
    gc.collect()
    with simulated_device.attached():
        report = depara.rank_models([RESNET, VIT], target_data=make_classification_pairs(4))
    assert (len(report.failed), live_tensor_counts[1]) == (2, live_tensor_counts[0])
