"""The latency of a model on one image, up to each of its layers, in ONNX Runtime or PyTorch.

An ONNX export takes seconds, so a cost model estimates every cut, and only finalists are measured.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from depara.core.model_metadata import ModelMetadata
from depara.core.model_spec import ModelSpec
from depara.exporting.onnx_runtime import (
    TIMING_BLOCK_COUNT,
    can_write_onnx,
    measure_image_latency,
    measure_run_time,
    open_session,
    require_onnx_extra,
)
from depara.options.base import Progress, Runtime, RuntimeChoice
from depara_probes import ResizeConfig

if TYPE_CHECKING:
    from depara.exporting.encoder import Encoder


# Costs in multiply-accumulates of the reference matrix product. They are a least-squares fit to
# ONNX Runtime's latencies for convolutional networks and transformers of 64 to 224 pixels.
_MAC_COST = 0.8
_ACTIVATION_COST = 18
_PARAMETER_COST = 12
_OPERATOR_COST = 2.4e5
_RESIZE_COST = 1.2e7
_RESIZE_PIXEL_COST = 450
_REFERENCE_SIZE = 384

WHOLE_MODEL = ""
"""In place of a layer's name: the whole encoder, with any head."""
_MIN_PASSES = 9
_MAX_PASSES = 50
_TARGET_DURATION_MS = 400
_MAX_LIMIT_MULTIPLE = 3  # a layer slower than this multiple of the limit is timed only once


def resolve_runtime(choice: RuntimeChoice) -> Runtime:
    """Resolve ``--runtime``. ``auto`` is ONNX Runtime if it is installed."""
    if choice == "auto":
        return "onnx" if can_write_onnx() else "torch"
    if choice == "onnx":
        require_onnx_extra("give --runtime torch")
    return choice


def estimate_onnx_latencies(metadata: ModelMetadata) -> dict[str, float]:
    """Estimate the milliseconds of the default ONNX file that ends at each layer.

    The estimate is linear in the MACs and parameters up to the layer, and in the count and output
    sizes of the operators that multiply. One matrix product, timed on this CPU, sets the scale.
    """
    overhead = _RESIZE_COST + _RESIZE_PIXEL_COST * metadata.preprocessing.size**2
    previous_macs = 0
    latencies = {}
    for name, layer in metadata.layers.items():
        if layer.macs > previous_macs:
            overhead += _OPERATOR_COST + _ACTIVATION_COST * math.prod(layer.shape)
            previous_macs = layer.macs
        cost = overhead + _MAC_COST * layer.macs + _PARAMETER_COST * layer.parameters
        latencies[name] = cost * _get_reference_product().mac_ms
    return latencies


def estimate_head_latency(head_macs: int) -> float:
    """Estimate the milliseconds of a head, which reads one weight for each of its ``head_macs``."""
    return (_MAC_COST + _PARAMETER_COST) * head_macs * _get_reference_product().mac_ms


class _ReferenceProduct:
    """A square matrix product in ONNX Runtime, whose time gives this CPU's current speed."""

    def __init__(self) -> None:
        from onnx import parser  # an optional dependency

        matrix_type = f"float[{_REFERENCE_SIZE}, {_REFERENCE_SIZE}]"
        model = parser.parse_model(
            '<ir_version: 9, opset_import: ["": 18]>'
            f"square ({matrix_type} x) => ({matrix_type} y) {{ y = MatMul(x, x) }}"
        )
        self._session = open_session(model.SerializeToString())
        self.mac_ms = self._measure_mac_time(TIMING_BLOCK_COUNT)
        """The fewest milliseconds per multiply-accumulate so far."""

    def measure_without_load(self, measure_block: Callable[[], float]) -> float:
        """Scale the milliseconds of ``measure_block`` to the CPU's highest speed so far.

        Load on another hardware thread of the same core doubles even the CPU time, for seconds on
        end. Each block is therefore divided by a timing of the product that directly follows it.
        """
        ratios = []
        for _ in range(TIMING_BLOCK_COUNT):
            latency_ms = measure_block()
            mac_ms = self._measure_mac_time(block_count=1)
            ratios.append(latency_ms / mac_ms)
            self.mac_ms = min(self.mac_ms, mac_ms)
        return round(statistics.median(ratios) * self.mac_ms, 2)

    def _measure_mac_time(self, block_count: int) -> float:
        inputs = {"x": np.ones((_REFERENCE_SIZE, _REFERENCE_SIZE), np.float32)}
        return measure_run_time(self._session, inputs, block_count) / _REFERENCE_SIZE**3


@cache
def _get_reference_product() -> _ReferenceProduct:
    return _ReferenceProduct()


def load_timed_encoder(spec: ModelSpec, layer: str | None = None) -> Encoder:
    """Load the module whose latency counts, with its preprocessing.

    Args:
        spec: A backbone, whose weights are not downloaded, or a saved classifier's directory.
        layer: The layer to cut at. None keeps all of a saved classifier, with its head.
    """
    from depara.exporting.encoder import HEAD_LAYER, Encoder
    from depara.exporting.export import load_encoder
    from depara.models.loading import load_without_download
    from depara.options.deployment import EncoderOptions

    if spec.run_directory and layer is None:
        return load_encoder(EncoderOptions(replace(spec, layer=HEAD_LAYER)))
    return Encoder(load_without_download(spec), layer, ResizeConfig("stretch")).eval()


def measure_onnx_latency(spec: ModelSpec, layer: str | None = None) -> float:
    """Export :func:`load_timed_encoder`'s module in memory, and time the ONNX file without load.

    Raises:
        ModelError: If the model cannot be exported.
    """
    from depara.exporting.export import convert_export_errors
    from depara.exporting.onnx_file import convert_to_onnx

    encoder = load_timed_encoder(spec, layer)
    with convert_export_errors(spec, "onnx"):
        model = convert_to_onnx(encoder, fixed_size=False).model_proto
        session = open_session(model.SerializeToString())
        size = encoder.input_size
        return _get_reference_product().measure_without_load(
            lambda: measure_image_latency(session, size, size, block_count=1)
        )


@dataclass(frozen=True)
class LatencyTask:
    """The model and layers to time, the device, and the latency limit."""

    encoder: Encoder
    layers: Sequence[str]
    """Layers of the encoder's model, or ``WHOLE_MODEL``."""
    device: str
    limit_ms: float


def measure_latencies(task: LatencyTask, progress: Progress) -> dict[str, float]:
    """Return the median milliseconds that PyTorch takes up to each layer, with preprocessing.

    Layers far above ``task.limit_ms`` are timed only once.
    """
    import torch

    from depara.engine.devices import resolve_device
    from depara.engine.extraction import enter_model_context
    from depara.models.hooks import capture_outputs

    device = resolve_device(task.device)
    image_size = task.encoder.input_size
    with enter_model_context(device), torch.no_grad():
        encoder = task.encoder.to(device)
        image = torch.rand(1, 3, image_size, image_size).to(device)

        def get_time_ms(*_: object) -> float:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            return 1000 * time.perf_counter()

        def measure_pass(layers: Sequence[str]) -> dict[str, float]:
            progress(f"{encoder.metadata.model}: timing", 0, 0)
            paths = {name: name and f"model.{name}" for name in layers}
            start = get_time_ms()
            end_times = capture_outputs(encoder, image, list(paths.values()), get_time_ms)
            return {name: end_times[path] - start for name, path in paths.items()}

        measure_pass(task.layers)  # warm-up: selects kernels and allocates memory
        initial_latencies = measure_pass(task.layers)
        layers = [
            name
            for name, ms in initial_latencies.items()
            if ms <= _MAX_LIMIT_MULTIPLE * task.limit_ms
        ]
        passes: list[dict[str, float]] = []
        end = get_time_ms() + _TARGET_DURATION_MS
        while layers and len(passes) < (_MAX_PASSES if get_time_ms() < end else _MIN_PASSES):
            passes.append(measure_pass(layers))
    return initial_latencies | {
        name: statistics.median(ms[name] for ms in passes) for name in layers
    }
