"""ONNX and safetensors exports, and the guarantees common to all formats."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors import safe_open
from torch import nn

import depara
from tests import factories
from tests.factories import (
    EFFICIENTNET,
    NEEDS_ONNX,
    RESNET,
    VIT,
    make_classification_pairs,
    make_network,
    open_onnx_session,
    to_input_tensor,
)

DATA = make_classification_pairs(6, signal=0.25)
TEST_IMAGES = [image for image, _ in make_classification_pairs(2, seed=1, signal=0.25)]
CONVNEXT = "test_convnext,weights=random,size=32"


def predict_probabilities(directory, images=TEST_IMAGES, **options):
    return np.array(
        [row.probabilities for row in depara.predict(directory, images, **options).predictions]
    )


@NEEDS_ONNX
def test_trained_onnx_classifier_matches_predict_without_torch(cli):
    depara.train(RESNET, DATA, "run", epochs=2, fit="pad")
    stdout = cli("export", "--model", "run,layer=head", "--out", "model.onnx").stdout
    assert "kB" in stdout or "MB" in stdout
    assert "1080p" in stdout
    landscape_images = [image[:20] for image in TEST_IMAGES]
    np.save("in.npy", to_input_tensor(landscape_images).numpy())
    script = (
        "import sys; sys.modules['torch'] = sys.modules['depara'] = None;"
        "import numpy, onnxruntime; model = onnxruntime.InferenceSession('model.onnx');"
        "print(model.get_inputs()[0].shape, model.get_modelmeta().custom_metadata_map['classes']);"
        "numpy.save('out.npy', model.run(None, {'images': numpy.load('in.npy')})[0])"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.strip() == """['batch', 3, 'height', 'width'] ["c0", "c1", "c2"]""", (
        process.stderr
    )
    np.testing.assert_allclose(
        np.load("out.npy"), predict_probabilities("run", landscape_images), atol=1e-3
    )


@pytest.mark.parametrize(
    ("model", "options", "file_name"),
    [
        pytest.param(VIT, {}, "model.onnx", marks=[NEEDS_ONNX, pytest.mark.sweep]),
        pytest.param(f"{RESNET},layer=layer1", {"method": "capm"}, "model.onnx", marks=NEEDS_ONNX),
        pytest.param(
            RESNET, {"method": "capm", "units": "unpooled"}, "model.pt2", marks=pytest.mark.sweep
        ),
    ],
)
def test_exported_few_shot_classifier_matches_predict(model, options, file_name, tmp_path):
    depara.few_shot(model, DATA, tmp_path, **options)
    report = depara.export(f"{tmp_path},layer=head", tmp_path / file_name)
    if report.format == "onnx":
        session = open_onnx_session(tmp_path / file_name)
        actual = session.run(None, {"images": to_input_tensor(TEST_IMAGES).numpy()})[0]
    else:
        extra_files = {"depara.json": ""}
        logits = torch.export.load(tmp_path / file_name, extra_files=extra_files).module()(
            to_input_tensor(TEST_IMAGES)
        )
        metadata = json.loads(extra_files["depara.json"])
        assert metadata["classes"] == ["c0", "c1", "c2"]
        actual = (logits / metadata["temperature"]).softmax(dim=1)
    np.testing.assert_allclose(actual, predict_probabilities(tmp_path), atol=2e-3)
    with pytest.raises(depara.UsageError, match="name its backbone"):
        depara.export(f"{tmp_path},layer=stem", tmp_path / "cut.pt2")


@pytest.mark.parametrize("model", [RESNET, EFFICIENTNET, VIT, CONVNEXT])
def test_safetensors_load_with_plain_timm(model, tmp_path):
    depara.train(model, DATA, tmp_path, epochs=2)
    depara.export(tmp_path, tmp_path / "model.safetensors")
    size = {"img_size": 32} if model == VIT else {}
    timm_model = timm.create_model(
        model.partition(",")[0],
        num_classes=3,
        checkpoint_path=tmp_path / "model.safetensors",
        **size,
    ).eval()
    mean, std = (
        torch.tensor(timm_model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )
    metadata = safe_open(tmp_path / "model.safetensors", "pt").metadata()
    with torch.no_grad():
        logits = timm_model((to_input_tensor(TEST_IMAGES) - mean) / std)
    assert json.loads(metadata["classes"]) == ["c0", "c1", "c2"]
    actual = (logits / float(metadata["temperature"])).softmax(dim=1)
    np.testing.assert_allclose(actual, predict_probabilities(tmp_path), atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "deit_tiny_distilled_patch16_224",
        pytest.param("pit_ti_distilled_224", marks=pytest.mark.sweep),
        pytest.param("levit_128s", marks=pytest.mark.sweep),
        pytest.param("repvit_m0_9", marks=pytest.mark.sweep),
        pytest.param("crossvit_tiny_240", marks=pytest.mark.sweep),
    ],
)
def test_safetensors_of_a_model_with_two_heads_load_with_plain_timm(name, tmp_path):
    size = {"levit_128s": 224, "crossvit_tiny_240": 240}.get(name, 64)
    depara.train(f"{name},weights=random,size={size}", DATA[:12], tmp_path, epochs=1)
    path = tmp_path / "model.safetensors"
    report = depara.export(tmp_path, path)
    timm_model = timm.create_model(name, checkpoint_path=path, **report.timm.options).eval()
    encoder = depara.load_encoder(tmp_path, "head")
    images = torch.rand(2, 3, size, size)
    torch.testing.assert_close(
        timm_model(encoder.preprocess(images)), encoder(images), atol=1e-4, rtol=1e-3
    )


def test_safetensors_report_the_linear_head_that_replaces_a_multi_layer_head(tmp_path):
    test = make_classification_pairs(6, seed=1, signal=0.25)
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "start.pt")
    model = f"test_resnet,size=32,weights={tmp_path}/start.pt"
    data = make_classification_pairs(12, signal=0.25)
    trained = depara.train(model, data, tmp_path, test=test, epochs=1)
    path = tmp_path / "model.safetensors"
    report = depara.export(tmp_path, path)
    assert report.replaces_head
    encoder = depara.load_encoder(tmp_path, "head")
    timm_model = timm.create_model("test_resnet", num_classes=3, checkpoint_path=path).eval()
    images = to_input_tensor([image for image, _ in test])
    labels = torch.tensor([int(label[1]) for _, label in test])
    for logits, expected in [
        (timm_model(encoder.preprocess(images)), report.accuracy),
        (encoder(images), trained.accuracy),
    ]:
        assert float((logits.argmax(dim=1) == labels).float().mean()) == pytest.approx(expected)


def test_safetensors_carry_the_training_images(tmp_path):
    depara.train(RESNET, DATA, tmp_path / "run", epochs=1)
    path = tmp_path / "model.safetensors"
    depara.export(tmp_path / "run", path)
    lineage = depara.load_encoder(f"test_resnet,size=32,weights={path}").metadata.lineage
    assert lineage.seen
    assert lineage == depara.load_encoder(tmp_path / "run").metadata.lineage


def test_encoder_holds_only_the_layers_up_to_the_cut():
    encoder = depara.load_encoder(RESNET, "layer2")
    assert sum(weight.numel() for weight in encoder.parameters()) == encoder.output.parameters


def test_safetensors_export_rejects_heads_incompatible_with_timm(cli):
    depara.train(f"{VIT},layer=blocks.1", DATA, "early", epochs=1)
    depara.train(f"{CONVNEXT},layer=stages.3", DATA, "unnormalised", epochs=1)
    for directory in ("early", "unnormalised"):
        stderr = cli("export", "--model", directory, "--out", "x.safetensors", code=1).stderr
        assert "without layer=" in stderr
    assert "train wrote" in cli("export", "--model", VIT, "--out", "x.safetensors", code=2).stderr
    assert not Path("x.safetensors").exists()


@pytest.mark.parametrize("name", ["model.pt", "model.tflite", "model"])
def test_unsupported_extension_is_rejected(cli, name):
    assert ".onnx, .pt2 or" in cli("export", "--model", RESNET, "--out", name, code=2).stderr
    assert not Path(name).exists()


def test_onnx_is_rejected_and_not_suggested_without_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "onnx extra" in cli("export", "--model", RESNET, "--out", "x.onnx", code=1).stderr
    depara.few_shot(RESNET, DATA, "run")
    assert (
        depara.evaluate("run", make_classification_pairs(4, seed=1, signal=0.9))
        .export_command()
        .endswith(".pt2")
    )


class DiffersWhenExported(nn.Module):
    def forward(self, x):
        return x.relu() + torch.compiler.is_exporting()


@pytest.mark.parametrize("name", [pytest.param("model.onnx", marks=NEEDS_ONNX), "model.pt2"])
def test_a_file_that_differs_from_the_model_is_not_written(name, tmp_path):
    model = depara.model_spec(
        nn.Sequential(nn.Conv2d(3, 4, 3), DiffersWhenExported()), size=8, layer="1"
    )
    with pytest.raises(depara.ModelError, match="would differ"):
        depara.export(model, tmp_path / name)
    assert not list(tmp_path.iterdir())


@NEEDS_ONNX
def test_exported_files_contain_no_absolute_paths(tmp_path):
    torch.save(make_network().state_dict(), tmp_path / "best.pt")
    factory = f"py:{factories.__file__}:make_network,size=32"
    code_spec = f"{factory},weights={tmp_path}/best.pt"
    depara.few_shot(f"{code_spec},layer=act", DATA, tmp_path / "quick")
    depara.train(RESNET, DATA, tmp_path / "tuned", epochs=1)
    for model, name in [
        (f"{code_spec},layer=act", "cut.pt2"),
        (f"{factory},weights={tmp_path}/quick", "quick.onnx"),
        (tmp_path / "tuned", "tuned.safetensors"),
    ]:
        depara.export(model, tmp_path / name)
        content = (tmp_path / name).read_bytes()
        assert b"depara.json" in content
        for directory in (tmp_path, Path(factories.__file__).parents[1], sys.prefix):
            assert str(directory).encode() not in content
