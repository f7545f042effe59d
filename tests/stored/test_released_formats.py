"""Samples of every released format, which all later releases must open. Never regenerate one."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import torch

import depara
from tests.factories import (
    NEEDS_ONNX,
    make_classification_pairs,
    make_multilabel_pairs,
    make_regression_pairs,
    open_onnx_session,
)
from tests.stored.backbones import write_backbone

SAMPLES = Path(__file__).parent / "1"
NET = "py:tests.material:small_net,size=32"
BACKBONE = f"{NET},weights={SAMPLES}/backbone.safetensors"
TEST = make_classification_pairs(2, seed=1)


@pytest.fixture(params=["1", "2"])
def samples(request):
    """Return the sample directory of one format version."""
    return SAMPLES.with_name(request.param)


@pytest.mark.parametrize(
    "name", ["1/rank-models", "1/select-layer", "2/rank-models", "2/select-layer", "2/race"]
)
def test_reports_load_without_loss(name):
    path = SAMPLES.parent / f"{name}.json"
    stored = json.loads(path.read_bytes())
    jsonschema.validate(stored, json.loads((files("depara.reports") / "schema.json").read_bytes()))
    report = depara.read_ranking(path)
    assert report.model_dump(mode="json", exclude_unset=True) == stored
    assert {change.verdict for change in depara.check(report, baseline=report).changes} == {"same"}


def test_baseline_with_outdated_score_explains_regeneration():
    report = depara.select_layer(BACKBONE, target=NET, images=8)
    with pytest.raises(depara.DeparaError, match=r"from depara 0\.\d.* run the same select-layer"):
        depara.check(report, baseline=SAMPLES / "select-layer.json")


@pytest.mark.parametrize("name", ["ridge", "capm", "trained"])
def test_classifiers_reproduce_stored_predictions(samples, name):
    expected = json.loads((samples / "probabilities.json").read_bytes())[name]
    actual = depara.predict(samples / name, TEST, model=BACKBONE).predictions
    assert [row.probabilities[0] for row in actual] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", sorted(path.name for path in (SAMPLES / "backbones").glob("*-*")))
def test_classifiers_on_version_1_backbones_reproduce_predictions(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_backbone(name.partition("-")[0])
    shutil.copytree(SAMPLES / "backbones" / name, name)
    expected = json.loads((SAMPLES / "backbones/probabilities.json").read_bytes())[name]
    actual = depara.predict(name, make_classification_pairs(2, seed=1, signal=0.2)).predictions
    assert [row.probabilities[0] for row in actual] == pytest.approx(expected, abs=1e-3)
    if name.endswith("train"):
        depara.train(Path(name), make_classification_pairs(4, seed=2), "further", epochs=1)
        assert len(depara.predict("further", TEST).predictions) == len(TEST)


def test_unfinished_run_resumes(samples, tmp_path):
    directory = shutil.copytree(samples / "unfinished", tmp_path / "run")
    (stored_epoch,) = json.loads((directory / "depara.json").read_bytes())["history"]
    report = depara.train(BACKBONE, make_classification_pairs(5), directory, epochs=2, graft=2)
    assert (len(report.history), report.history[0].model_dump()) == (2, stored_epoch)


@pytest.mark.parametrize("version", ["2", "3"])
def test_run_with_layerwise_learning_rates_resumes_to_stored_losses(version, tmp_path):
    sample = SAMPLES.with_name(version) / "rates-by-layer"
    directory = shutil.copytree(sample, tmp_path / "run")
    report = depara.train(BACKBONE, make_classification_pairs(5), directory, epochs=3)
    expected = json.loads(sample.with_suffix(".json").read_bytes())["history"]
    assert [epoch.loss for epoch in report.history] == pytest.approx(
        [epoch["loss"] for epoch in expected], 1e-3
    )


@pytest.mark.parametrize("name", ["ridge", "capm", "linear", "trained", "tuned"])
def test_version_4_classifiers_reproduce_stored_predictions(name):
    check_version_4_predictions(SAMPLES.with_name("4") / name, model=BACKBONE)


def test_pair_reproduces_stored_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_backbone("siglip")
    write_backbone("mobilevit")
    check_version_4_predictions(shutil.copytree(SAMPLES.with_name("4") / "pair", Path("pair")))


def check_version_4_predictions(directory, **options):
    stored = json.loads((SAMPLES.with_name("4") / "probabilities.json").read_bytes())
    images = make_classification_pairs(2, seed=1, signal=0.2)
    actual = [
        row.probabilities[0] for row in depara.predict(directory, images, **options).predictions
    ]
    assert actual == pytest.approx(stored[directory.name], abs=1e-3)


def test_version_4_run_resumes_to_stored_losses(tmp_path):
    sample = SAMPLES.with_name("4") / "unfinished"
    directory = shutil.copytree(sample, tmp_path / "run")
    titles = set()
    report = depara.train(
        BACKBONE,
        make_classification_pairs(6, signal=0.2),
        directory,
        epochs=3,
        progress=lambda title, *_: titles.add(title),
    )
    expected = json.loads(sample.with_suffix(".json").read_bytes())["history"]
    assert not any(title.startswith("epoch 1/") for title in titles)
    assert [epoch.loss for epoch in report.history] == pytest.approx(
        [epoch["loss"] for epoch in expected], rel=1e-3, abs=1e-4
    )


def test_export_loads_with_metadata(samples):
    extra = {"depara.json": ""}
    program = torch.export.load(samples / "encoder.pt2", extra_files=extra).module()
    images = torch.rand(2, 3, 40, 50)
    expected = depara.load_encoder(BACKBONE, json.loads(extra["depara.json"])["layer"]["name"])
    torch.testing.assert_close(program(images), expected(images), atol=1e-4, rtol=1e-4)


def test_stored_evaluation_serves_as_baseline():
    samples = SAMPLES.with_name("2")
    report = depara.evaluate(samples / "ridge", TEST, model=BACKBONE)
    stored = json.loads((samples / "evaluate.json").read_bytes())
    assert json.loads(report.to_json())["confusion"] == stored["confusion"]
    changes = depara.check(report, baseline=samples / "evaluate.json").changes
    assert {change.verdict for change in changes} == {"same"}


@NEEDS_ONNX
def test_onnx_file_runs_and_has_metadata():
    session = open_onnx_session(SAMPLES.with_name("2") / "encoder.onnx")
    layer = json.loads(session.get_modelmeta().custom_metadata_map["depara.json"])["layer"]["name"]
    images = torch.rand(2, 3, 40, 50)
    (actual,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    assert actual == pytest.approx(depara.load_encoder(BACKBONE, layer)(images).numpy(), abs=1e-3)


@pytest.mark.parametrize("command", ["few-shot", "train"])
@pytest.mark.parametrize(
    ("task", "make"), [("regression", make_regression_pairs), ("multilabel", make_multilabel_pairs)]
)
def test_regression_and_multilabel_models_reproduce_predictions(task, make, command):
    samples = SAMPLES.with_name("2")
    stored = json.loads((samples / f"{task}-{command}.json").read_bytes())["results"]
    report = depara.evaluate(samples / f"{task}-{command}", make(8, seed=1), model=BACKBONE)
    for stored_row, row in zip(stored, report.results, strict=True):
        actual = row.probabilities or row.predicted
        assert actual == pytest.approx(
            stored_row["probabilities"] or stored_row["predicted"], rel=1e-3, abs=1e-3
        )
    changes = depara.check(report, baseline=samples / f"{task}-{command}.json").changes
    assert {change.verdict for change in changes} == {"same"}
