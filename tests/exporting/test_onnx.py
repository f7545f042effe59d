"""ONNX files: portable resizing, pairs of backbones, quantization and latency."""

import json

import numpy as np
import pytest
import timm
import torch
from torch.nn import functional

import depara
from depara.exporting import quantization
from depara.exporting.encoder import Encoder, resize_to_square
from depara.ranking.latency import estimate_onnx_latencies, measure_onnx_latency
from tests import factories
from tests.exporting.runtimes import RUNTIMES, run_onnx_runtime
from tests.factories import (
    NEEDS_ONNX,
    RESNET,
    make_classification_pairs,
    make_images,
    make_regression_pairs,
    open_onnx_session,
    to_input_tensor,
    write_classes,
)

pytestmark = NEEDS_ONNX
DATA = make_classification_pairs(8, signal=0.7)
TEST = make_classification_pairs(8, seed=1, signal=0.7)
NETWORK = f"py:{factories.__file__}:make_network,size=32"


def predict_probabilities(directory, images):
    return [row.probabilities for row in depara.predict(directory, list(images)).predictions]


@pytest.mark.parametrize("shape", [(37, 91), (300, 200), (8, 5), (24, 25), (1, 1)])
def test_resize_equals_antialiased_bicubic_interpolation(shape):
    images = torch.rand(2, 3, *shape)
    expected = functional.interpolate(images, (24, 24), mode="bicubic", antialias=True)
    torch.testing.assert_close(resize_to_square(images, 24, "stretch", 0.5), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("fixed_size", [False, True])
def test_pair_of_backbones_is_one_file_for_every_runtime(fixed_size, tmp_path):
    import onnx

    models = [f"{RESNET},layer=layer1", "test_vit,weights=random,size=48,layer=blocks.0"]
    depara.rank_models(models, target_data=DATA, out=tmp_path, backbones=2, fit="pad")
    path = tmp_path / "pair.onnx"
    report = depara.export(tmp_path, path, fixed_size=fixed_size)
    assert report.fixed_size == (48 if fixed_size else None)
    assert (report.latency_1080p_ms is None) == fixed_size
    assert "Resize" not in {node.op_type for node in onnx.load(path).graph.node}
    assert depara.evaluate(tmp_path, TEST).accuracy > 0.9

    images = make_images(3, seed=2, size=48 if fixed_size else 150)[:, :110]
    expected = depara.load_encoder(tmp_path)(to_input_tensor(images)) / report.temperature
    for run_file in RUNTIMES:
        actual = run_file(path, to_input_tensor(images))
        np.testing.assert_allclose(actual, expected.softmax(dim=1), atol=1e-3)
        np.testing.assert_allclose(actual, predict_probabilities(tmp_path, images), atol=0.1)


@pytest.mark.sweep
def test_export_inherits_the_pixel_range(tmp_path):
    data = [(image.astype(np.int16) * 8 - 1000, label) for image, label in DATA]
    depara.few_shot(f"{RESNET},layer=layer1", data, tmp_path, pixel_range="-600:420")
    report = depara.export(tmp_path, tmp_path / "model.onnx", fixed_size=True)
    assert (report.black, report.white) == (-600, 420)
    images = make_images(4, seed=2).astype(np.int16) * 8 - 1000
    actual = run_onnx_runtime(tmp_path / "model.onnx", 255 * to_input_tensor(images))
    np.testing.assert_allclose(actual, predict_probabilities(tmp_path, images), atol=0.05)


@pytest.mark.sweep
def test_quantization_uses_the_given_pixel_range_and_enough_images(tmp_path, monkeypatch):
    def scale_images(pairs, factor):
        return [(image.astype(np.uint16) * factor, label) for image, label in pairs]

    image_counts = []
    iter_batches = quantization._iter_batches
    monkeypatch.setattr(
        quantization,
        "_iter_batches",
        lambda pixels, encoder: image_counts.append(len(pixels)) or iter_batches(pixels, encoder),
    )
    depara.few_shot(f"{RESNET},layer=layer1", scale_images(DATA, 16), tmp_path, pixel_range=4080)
    data = scale_images([*TEST, DATA[0]], 64)
    options = {"pixel_range": 16320, "quantize": "int8", "fixed_size": True}
    report = depara.export(tmp_path, tmp_path / "model.onnx", data=data, **options)
    assert report.pixel_range == report.white == 16320
    assert report.accuracy > 0.9
    assert image_counts == [len(TEST), 7, 18]  # float32, calibration and int8


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_wrong_features_are_refused_where_the_kernel_is_zero(tmp_path, monkeypatch, name):
    flat_images = [(image // 32, label) for image, label in DATA]
    depara.few_shot(f"{RESNET},layer=layer1", flat_images, tmp_path)
    encoder = depara.load_encoder(tmp_path)
    assert encoder(torch.rand(2, 3, 32, 32)).diff(dim=0).abs().max() < 1e-6
    preprocess = Encoder.preprocess
    monkeypatch.setattr(
        Encoder,
        "preprocess",
        lambda self, x: preprocess(self, x.flip(1) if torch.compiler.is_exporting() else x),
    )
    with pytest.raises(depara.ModelError, match="would differ"):
        depara.export(tmp_path, tmp_path / name, fixed_size=True)


def test_a_frozen_classifier_loads_with_a_moved_checkpoint(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "old.pt")
    depara.few_shot(f"test_resnet,size=32,weights={tmp_path / 'old.pt'}", DATA, tmp_path / "run")
    images = to_input_tensor(make_images(2))
    expected = depara.load_encoder(tmp_path / "run")(images)
    checkpoint = (tmp_path / "old.pt").rename(tmp_path / "new.pt")
    report = depara.evaluate(tmp_path / "run", TEST, model=f"test_resnet,weights={checkpoint}")
    torch.testing.assert_close(depara.load_encoder(report.model)(images), expected)


def test_quantized_file_reports_its_held_out_accuracy(cli, tmp_path):
    write_classes(tmp_path / "data/train", DATA)
    write_classes(tmp_path / "data/test", TEST)
    depara.train("resnet10t,weights=random,size=32,layer=layer2", "data", "run", epochs=4)
    path = tmp_path / "model.onnx"
    report = depara.export("run,layer=head", path, quantize="int8", data="data", fixed_size=True)
    assert report.tested == len(TEST)
    assert report.bytes == path.stat().st_size < 0.5 * report.float_file.bytes
    assert report.float_file.accuracy == pytest.approx(depara.evaluate("run", "data").accuracy)
    labels = [int(label[1]) for _, label in TEST]
    for run_file in RUNTIMES:
        probabilities = run_file(path, to_input_tensor([image for image, _ in TEST]))
        assert np.mean(probabilities.argmax(axis=1) == labels) == pytest.approx(report.accuracy)
    metadata = open_onnx_session(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["depara.json"])["quantization"] == "int8"
    assert "int8" in str(report)


def test_quantized_file_that_loses_accuracy_is_not_written(tmp_path, monkeypatch):
    depara.few_shot(
        NETWORK + ",layer=blocks.0", make_regression_pairs(30), tmp_path, task="regression"
    )
    quantize = quantization._quantize
    monkeypatch.setattr(
        quantization,
        "_quantize",
        lambda content, batches, report: quantize(corrupt_weights(content), batches, report),
    )
    with pytest.raises(depara.DeparaError, match=r"lowers the R² from (0\.[5-9]|1\.0)"):
        depara.export(
            f"{NETWORK},weights={tmp_path}",
            tmp_path / "model.onnx",
            quantize="int8",
            data=make_regression_pairs(24, seed=1),
            fixed_size=True,
        )
    assert not (tmp_path / "model.onnx").exists()


def corrupt_weights(content):
    import onnx

    model = onnx.load_from_string(content)
    for weight in model.graph.initializer:
        if len(weight.dims) == 4:
            values = -onnx.numpy_helper.to_array(weight)
            weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    return model.SerializeToString()


@pytest.mark.parametrize(
    "arguments",
    [
        "--model run --out x.onnx --quantize int8",
        "--model run --out x.onnx --data run",
        "--model run --out x.pt2 --quantize int8 --data run",
        f"--model {RESNET} --out x.onnx --quantize int8 --data run",
    ],
)
def test_incomplete_quantization_options_are_rejected(cli, arguments):
    depara.few_shot(f"{RESNET},layer=layer1", DATA, "run")
    assert "--quantize" in cli("export", *arguments.split(), code=2).stderr


@pytest.mark.sweep
def test_latency_estimates_grow_with_depth_and_size():
    small, large = (
        estimate_onnx_latencies(
            depara.load_encoder(f"test_resnet,weights=random,size={size}").metadata
        )
        for size in (32, 64)
    )
    assert 0 < small["layer1"] < small["layer4"] < large["layer4"]
    assert measure_onnx_latency(depara.model_spec(RESNET), "conv1") > 0
