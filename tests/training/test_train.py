import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import depara
from depara.training import data as loading
from tests.factories import (
    RESNET,
    VIT,
    dump_without_timing,
    make_classification_pairs,
    make_model_spec,
    make_network,
    write_classes,
)

DATA = make_classification_pairs(10)
TEST = make_classification_pairs(4, seed=1)
SHORT_RUN = {"epochs": 3, "batch_size": 8}


def get_weights_file(directory):
    (path,) = directory.glob("*.safetensors")
    return path


def make_interrupting_callback(epochs):
    def progress(title, *_):
        if title.startswith(f"epoch {epochs + 1}/"):
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("model", [RESNET, VIT])
def test_trained_directory_predicts_and_serves_as_candidate_and_target(tmp_path, model):
    report = depara.train(model, DATA, tmp_path, test=TEST, epochs=12, batch_size=8)
    predictions = depara.predict(tmp_path, TEST).predictions
    is_correct = [row.label == label for row, (_, label) in zip(predictions, TEST, strict=True)]
    assert 0.8 < report.accuracy == pytest.approx(np.mean(is_correct))

    target_ranking = depara.rank_models(
        [model, make_model_spec()], target=str(tmp_path), probe=TEST
    )
    assert target_ranking.target.layer == "head"
    assert {row.model: row.related for row in target_ranking.ranking} == {
        model: True,
        "net0": False,
    }
    ranked = depara.rank_models([str(tmp_path)], target_data=DATA + TEST)
    assert (ranked.models[str(tmp_path)].seen, ranked.probe.count) == (0, len(TEST))


@pytest.mark.sweep
def test_exported_classifier_uses_training_resize_config(tmp_path):
    depara.train(RESNET, DATA, tmp_path, fit="pad", **SHORT_RUN)
    assert depara.export(f"{tmp_path},layer=head", tmp_path / "net.pt2").fit == "pad"
    wide = TEST[0][0][:16]
    logits = torch.export.load(tmp_path / "net.pt2").module()(
        torch.tensor(np.stack([wide, wide])).permute(0, 3, 1, 2) / 255
    )
    temperature = json.loads((tmp_path / "depara.json").read_bytes())["temperature"]
    (row,) = depara.predict(tmp_path, [wide]).predictions
    assert row.probabilities == pytest.approx(
        (logits[0] / temperature).softmax(0).tolist(), abs=1e-3
    )
    assert depara.load_encoder(str(tmp_path), fit="crop").fit == "crop"


def test_frozen_layers_are_unchanged_by_grafting(tmp_path):
    depara.train(
        make_model_spec(), DATA, tmp_path, freeze_to="blocks.0", graft=2, keep="tuned", **SHORT_RUN
    )
    after = safetensors.torch.load_file(get_weights_file(tmp_path))
    before = {f"backbone.{key}": value for key, value in make_network().state_dict().items()}
    changed_modules = {
        key[9:17] for key in before.keys() & after if not torch.equal(before[key], after[key])
    }
    assert changed_modules == {"blocks.1"}


@pytest.mark.parametrize(
    "options", [{}, {"graft": 3}, {"scion": "noise", "threshold": 3}, {"scion": "internal"}]
)
@pytest.mark.parametrize(
    "model",
    [pytest.param(RESNET, marks=pytest.mark.sweep), make_model_spec()],
    ids=["sgd", "adamw"],
)
def test_interrupted_run_resumes_to_identical_weights(tmp_path, model, options):
    uninterrupted = depara.train(model, DATA, tmp_path / "whole", **SHORT_RUN, **options)
    with pytest.raises(KeyboardInterrupt):
        depara.train(
            model,
            DATA,
            tmp_path / "part",
            progress=make_interrupting_callback(2),
            **SHORT_RUN,
            **options,
        )
    with pytest.raises(depara.DeparaError, match="other settings"):
        depara.train(model, DATA, tmp_path / "part", seed=1, **SHORT_RUN, **options)
    resumed = depara.train(model, DATA, tmp_path / "part", **SHORT_RUN, **options)
    assert resumed.history == uninterrupted.history
    assert get_weights_file(tmp_path / "part").name == get_weights_file(tmp_path / "whole").name


def test_resumed_run_keeps_recipe_when_defaults_change(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("depara.training.recipes._HEAD_LR", 0.05)
        uninterrupted = depara.train(RESNET, DATA, tmp_path / "whole", **SHORT_RUN)
        with pytest.raises(KeyboardInterrupt):
            depara.train(
                RESNET, DATA, tmp_path / "part", progress=make_interrupting_callback(1), **SHORT_RUN
            )
    resumed = depara.train(RESNET, DATA, tmp_path / "part", **SHORT_RUN)
    assert (resumed.settings, resumed.history) == (uninterrupted.settings, uninterrupted.history)


@pytest.mark.sweep
def test_wide_head_is_stable_from_scratch(tmp_path):
    model = "mobilenetv2_035,weights=random,size=32"
    data = make_classification_pairs(60, signal=0.15)
    report = depara.train(model, data, tmp_path, epochs=4, batch_size=16)
    assert max(epoch.loss for epoch in report.history) < 2 * np.log(
        3
    )  # twice the chance-level loss


@pytest.mark.sweep
def test_run_killed_between_writes_resumes_and_is_not_overwritten(cli, tmp_path):
    write_classes(tmp_path / "data", DATA)
    command = "train", "--model", RESNET, "--data", "data", "--epochs", "3", "--out"
    script = (
        "import os, signal, depara.storage.directories as f\n"
        "write, calls = f.write_bytes, []\n"
        "def write_then_kill(*arguments):\n"
        "    calls.append(write(*arguments))\n"
        "    if len(calls) == 3: os.kill(os.getpid(), signal.SIGKILL)\n"
        "f.write_bytes = write_then_kill\n"
        "from depara_cli.main import main; main()"
    )
    killed = subprocess.run([sys.executable, "-c", script, *command, "part"], check=False)
    assert killed.returncode == -signal.SIGKILL
    cli(*command, "part")
    assert json.loads(cli(*command, "whole", "--json", "-").stdout)["tested"] == 6
    assert get_weights_file(tmp_path / "part").name == get_weights_file(tmp_path / "whole").name
    assert "--overwrite" in cli(*command, "part", code=1).stderr
    assert "B <0.1" in cli("filters", "--model", RESNET, "--model", "part").stdout


def test_diverged_run_keeps_last_valid_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "depara.storage.manifests.Recipe.compute_lr_factor", lambda _, epoch: 1e38 ** (epoch > 1)
    )
    with pytest.raises(depara.DeparaError, match=r"diverged in epoch 2.*keeps the previous epoch"):
        depara.train(RESNET, DATA, tmp_path, **SHORT_RUN)
    with pytest.warns(UserWarning, match="1 of 3"):
        assert len(depara.predict(tmp_path, TEST).predictions) == 12


def test_continued_training_is_independent_of_source_directory(tmp_path):
    depara.train(RESNET, DATA, tmp_path / "first", **SHORT_RUN)
    depara.train(
        str(tmp_path / "first"), TEST, tmp_path / "second", freeze_to="layer2", **SHORT_RUN
    )
    get_weights_file(tmp_path / "first").unlink()
    assert len(depara.predict(tmp_path / "second", TEST).predictions) == 12


def test_memory_mapped_images_give_identical_run(tmp_path, monkeypatch):
    expected = depara.train(RESNET, DATA, tmp_path / "a", **SHORT_RUN).history
    monkeypatch.setattr(loading, "MAX_IN_MEMORY_BYTES", 0)
    assert depara.train(RESNET, DATA, tmp_path / "b", **SHORT_RUN).history == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graft": 2, "scion": "noise"}, "graft=2 or more"),
        ({"criterion": "l1"}, "no effect without grafting"),
        ({"graft": 2, "threshold": 1}, "no effect on scion='external'"),
        ({"epochs": 0}, "epochs= should be"),
        ({"epoch": 1}, "Did you mean epochs"),
    ],
)
def test_invalid_options_raise_usage_error(tmp_path, options, message):
    with pytest.raises(depara.UsageError, match=message):
        depara.train(RESNET, DATA, tmp_path, **options)


def test_earlier_training_images_are_never_held_out(tmp_path):
    run = str(tmp_path / "run")
    depara.train(RESNET, DATA, run, test=TEST, **SHORT_RUN)
    with pytest.raises(depara.DeparaError, match="would be data leakage"):
        depara.train(run, DATA, tmp_path / "again", **SHORT_RUN)
    assert depara.few_shot(run, DATA + TEST, tmp_path / "head").tested == len(TEST)
    ranking = depara.select_layer(run, target_data=make_classification_pairs(2, seed=2))
    report = depara.verify(ranking, DATA + TEST)
    assert (report.tested, report.failed, report.scratch_model) == (len(TEST), [], run)


def test_directory_is_not_overwritten_by_derived_or_concurrent_run(tmp_path):
    def train_concurrently(*_):
        if not (tmp_path / "depara.json").exists():
            depara.train(RESNET, DATA, tmp_path, epochs=1)

    with pytest.raises(depara.DeparaError, match="Another run"):
        depara.train(RESNET, DATA, tmp_path, progress=train_concurrently, **SHORT_RUN)
    with pytest.raises(depara.UsageError, match="another directory"):
        depara.few_shot(str(tmp_path), DATA, tmp_path, overwrite=True)


def test_divergence_raises_error(tmp_path):
    with pytest.raises(depara.DeparaError, match="diverged"):
        depara.train(RESNET, DATA, tmp_path, epochs=2, lr=1e3)


def test_every_class_is_tested_or_reported_untested(tmp_path):
    assert (
        depara.train(
            RESNET, make_classification_pairs(2, classes=9), tmp_path / "a", epochs=1
        ).tested
        == 9
    )
    report = depara.train(RESNET, DATA, tmp_path / "b", test=TEST[::3], epochs=1)
    assert report.untested == ("c1", "c2")


def test_directory_trained_from_code_loads_with_that_code(tmp_path):
    name = "py:tests.factories:make_network,size=32"
    depara.train(f"{name},layer=blocks.0", DATA, tmp_path / "a", **SHORT_RUN)
    trained = f"{name},weights={tmp_path}/a"
    best = depara.select_layer(trained, target=trained, probe=TEST).ranking[0].layer
    depara.train(trained, DATA, tmp_path / "b", freeze_to=best, **SHORT_RUN)
    assert len(depara.predict(tmp_path / "b", TEST, model=name).predictions) == 12


def test_run_stopped_after_its_last_epoch_does_not_train_again(tmp_path):
    def interrupt_choice(title, *_):
        if title.startswith("choosing"):
            raise KeyboardInterrupt

    expected = depara.train(make_model_spec(), DATA, tmp_path / "whole", **SHORT_RUN)
    with pytest.raises(KeyboardInterrupt):
        depara.train(make_model_spec(), DATA, tmp_path, progress=interrupt_choice, **SHORT_RUN)
    titles = []
    resumed = depara.train(
        make_model_spec(), DATA, tmp_path, progress=lambda x, *_: titles.append(x), **SHORT_RUN
    )
    assert dump_without_timing(resumed) == dump_without_timing(expected)
    assert not any("epoch" in title for title in titles)


def test_chunk_of_only_skipped_images_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("depara_probes.sampling._CHUNK", len(DATA))
    report = depara.train(RESNET, [*DATA, DATA[0]], tmp_path / "a", epochs=1)
    assert (report.images + report.tested, len(report.skipped)) == (len(DATA), 1)
    with pytest.raises(depara.DeparaError):
        depara.train(RESNET, DATA, tmp_path / "b", test=DATA, epochs=1)


@pytest.mark.parametrize("step", ["frozen features", "epoch 1", "testing"])
def test_out_of_memory_is_a_model_error(tmp_path, step):
    def run_out_of_memory(title, *_):
        if title.startswith(step):
            raise torch.OutOfMemoryError

    with pytest.raises(depara.ModelError, match="batch_size=8"):
        depara.train(make_model_spec(), DATA, tmp_path, progress=run_out_of_memory, **SHORT_RUN)


def test_each_data_set_is_shared_with_workers_once(tmp_path, monkeypatch):
    shared_sizes = []

    def share(_, examples):
        shared_sizes.append(len(examples))
        return lambda: examples

    monkeypatch.setattr("depara.engine.executors.SerialExecutor.share", share)
    report = depara.train(RESNET, DATA, tmp_path, graft=2, flip=False, **SHORT_RUN)
    assert shared_sizes == [report.images, report.tested]


def test_version_3_run_resumes_on_its_stored_calibration_split(tmp_path, monkeypatch):
    options = {"test": TEST, "keep": "tuned", **SHORT_RUN}
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_CALIBRATION_DIVISOR", 4)  # stands for an earlier split policy
        expected = depara.train(make_model_spec(), DATA, tmp_path / "whole", **options)
        with pytest.raises(KeyboardInterrupt):
            depara.train(
                make_model_spec(), DATA, tmp_path, progress=make_interrupting_callback(1), **options
            )
    manifest = json.loads((tmp_path / "depara.json").read_bytes())
    (tmp_path / "depara.json").write_text(json.dumps(manifest | {"format_version": 3}))
    resumed = depara.train(make_model_spec(), DATA, tmp_path, test=TEST, **SHORT_RUN)
    assert (resumed.validated, resumed.history) == (8, expected.history)


def test_a_callers_autocast_does_not_change_training(tmp_path):
    pairs = make_classification_pairs(5)
    options = {"epochs": 1, "precision": "float32", "device": "cpu"}
    depara.train(make_model_spec(), pairs, tmp_path / "plain", **options)
    with torch.autocast("cpu"):
        depara.train(make_model_spec(), pairs, tmp_path / "autocast", **options)
    plain, autocast = (next(tmp_path.glob(f"{x}/*.safetensors")) for x in ("plain", "autocast"))
    assert plain.read_bytes() == autocast.read_bytes()


def test_a_model_with_an_empty_parameter_trains(tmp_path):
    network = make_network()
    network.registers = torch.nn.Parameter(torch.empty(1, 0, 8))
    spec = depara.model_spec(network, size=32)
    assert len(depara.train(spec, make_classification_pairs(5), tmp_path, epochs=1).history) == 1
