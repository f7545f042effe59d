"""Run an exported ONNX file in each supported runtime."""

import sys

import pytest

from tests.factories import open_onnx_session


def run_onnx_runtime(path, images):
    return open_onnx_session(path).run(None, {"images": images.numpy()})[0]


def run_openvino(path, images):
    sys.modules["openvino_telemetry"] = None  # importing OpenVINO would report usage to Intel
    openvino = pytest.importorskip("openvino")
    config = {"INFERENCE_PRECISION_HINT": "f32"}  # its default is half precision on some CPUs
    return openvino.Core().compile_model(path, "CPU", config)(images.contiguous().numpy())[0]


RUNTIMES = (run_onnx_runtime, run_openvino)
