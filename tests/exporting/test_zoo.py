"""ONNX exports of the default zoo, at layers of every layout."""

import numpy as np
import pytest
import torch

import depara
from depara.errors import DownloadError
from depara.ranking.zoo import DEFAULT_ZOO
from tests.exporting.runtimes import RUNTIMES, run_onnx_runtime
from tests.factories import (
    NEEDS_ONNX,
    make_classification_pairs,
    make_images,
    to_input_tensor,
)

pytestmark = [pytest.mark.download, pytest.mark.sweep, NEEDS_ONNX]
ZOO = [f"{name.partition(',')[0]},size=112" for name in DEFAULT_ZOO]


@pytest.fixture(autouse=True)
def skip_without_weights(model):
    try:
        depara.load_encoder(model)
    except DownloadError as error:
        pytest.skip(str(error))


def select_representative_layers(model):
    """Select each layout's first candidate, the last one, a layer inside a block, and the head."""
    metadata = depara.load_encoder(model).metadata
    names = list(metadata.layers)
    by_layout = {metadata.layers[name].layout: name for name in reversed(metadata.candidates)}
    nested_layer = max(names[: len(names) // 4], key=lambda name: name.count("."))
    return {*by_layout.values(), metadata.candidates[-1], nested_layer, names[-1]}


def assert_same_features(model, layer, path):
    depara.export(f"{model},layer={layer}", path, overwrite=True)
    images = to_input_tensor(make_images(2, size=150))[:, :, :90]
    expected = depara.load_encoder(model, layer)(images)
    tolerance = 1e-3 * float(expected.abs().max())
    torch.testing.assert_close(
        torch.tensor(run_onnx_runtime(path, images)), expected, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("model", ZOO)
def test_export_matches_encoder_for_every_layout(model, tmp_path):
    for layer in select_representative_layers(model):
        assert_same_features(model, layer, tmp_path / "cut.onnx")


@pytest.mark.parametrize("model", ZOO)
@pytest.mark.parametrize("fixed_size", [False, True])
def test_few_shot_export_matches_in_every_runtime(model, fixed_size, tmp_path):
    depara.few_shot(model, make_classification_pairs(4, signal=0.2), tmp_path)
    report = depara.export(tmp_path, tmp_path / "model.onnx", fixed_size=fixed_size)
    images = make_images(4, seed=1, size=report.fixed_size or 400)[:, :300]
    logits = depara.load_encoder(tmp_path)(to_input_tensor(images))
    expected = (logits / report.temperature).softmax(dim=1)
    for run_file in RUNTIMES:
        actual = run_file(tmp_path / "model.onnx", to_input_tensor(images))
        np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("model", ZOO)
def test_trained_exports_match_predict(model, tmp_path):
    depara.train(model, make_classification_pairs(4, signal=0.2), tmp_path, epochs=1)
    depara.export(tmp_path, tmp_path / "tuned.safetensors")
    report = depara.export(f"{tmp_path},layer=head", tmp_path / "model.onnx")
    images = make_images(4, seed=1, size=report.preprocessing.size)
    expected = [row.probabilities for row in depara.predict(tmp_path, list(images)).predictions]
    actual = run_onnx_runtime(tmp_path / "model.onnx", to_input_tensor(images))
    np.testing.assert_allclose(actual, expected, atol=5e-3)
