"""Quantize an ONNX classifier to int8, and compare its held-out metric with the float file's."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import torch

from depara.core.arrays import Floats, Pixels
from depara.engine.predictor import Predictor
from depara.engine.preprocessing import resize_batch
from depara.engine.requests import ImageBatch
from depara.errors import DeparaError, DeparaWarning, ModelError, format_truncated_list
from depara.exporting.encoder import ClassifierEncoder
from depara.exporting.onnx_file import measure_file_latencies, suppress_exporter_warnings
from depara.exporting.onnx_runtime import INPUT_NAME, open_session
from depara.exporting.report import ExportReport, FloatFile
from depara.options.base import ignore_progress
from depara.storage.manifests import Manifest
from depara.tasks.metrics import MIN_TESTED_IMAGES, HeldOutOutputs
from depara.tasks.splits import select_held_out_images, select_holdout, select_training_images
from depara_probes import LEAKAGE_REASONS, DatasetIndex, sample_images

if TYPE_CHECKING:
    from onnx import GraphProto

MAX_METRIC_LOSS = 0.01
_CALIBRATION_IMAGE_COUNT = 128
_MIN_CALIBRATION_IMAGES = 10
_CALIBRATION_DIVISOR = 4
_BATCH_SIZE = 8


def quantize_classifier(
    content: bytes,
    report: ExportReport,
    encoder: ClassifierEncoder,
    manifest: Manifest,
    dataset: DatasetIndex,
) -> tuple[bytes, ExportReport]:
    """Quantize the ONNX file ``content``, and return it with its report.

    Args:
        content: The float file.
        report: The float file's report.
        encoder: The classifier that the file was exported from.
        manifest: Its manifest, whose lineage identifies the training images.
        dataset: Labeled images, both to calibrate on and to test on.

    Raises:
        DeparaError: If the metric falls by more than ``MAX_METRIC_LOSS``.
    """
    test_images, split = select_held_out_images(dataset)
    held_out = _predict_held_out(content, encoder, manifest, test_images)
    if split:
        calibration_entries = list(select_training_images(dataset).entries)
    else:
        calibration_entries = [
            image.entry
            for image in held_out.sample.skipped
            if image.entry and image.cause in LEAKAGE_REASONS
        ]
    tested_names = {entry.name for entry in held_out.sample.entries}
    calibration_entries = [entry for entry in calibration_entries if entry.name not in tested_names]
    if len(calibration_entries) < _MIN_CALIBRATION_IMAGES:  # reserve some held-out images too
        is_reserved = select_holdout(held_out.labels, _CALIBRATION_DIVISOR)
        calibration_entries += held_out.sample.select_rows(np.flatnonzero(is_reserved)).entries
        held_out = held_out.select_rows(np.flatnonzero(~is_reserved))
    if not calibration_entries or len(held_out.sample) < MIN_TESTED_IMAGES:
        raise DeparaError(
            f"{dataset.origin} has too few images to both calibrate and test on. "
            f"The test needs {MIN_TESTED_IMAGES}, and has {len(held_out.sample)}."
        )
    if untested := held_out.labels.absent_classes:
        message = f"The int8 file is not tested on {format_truncated_list(untested)}."
        warnings.warn(message, DeparaWarning, stacklevel=1)
    calibration = sample_images(
        replace(dataset, entries=calibration_entries),
        _CALIBRATION_IMAGE_COUNT,
        resize_config=manifest.framing,
    )

    stored_report = report.model_copy(
        update={"quantization": "int8", "difference": None}
        | dict.fromkeys(["latency_ms", "latency_1080p_ms"])
    )
    quantized = _quantize(content, _iter_batches(calibration.pixels, encoder), stored_report)
    tested_images = replace(test_images, entries=list(held_out.sample.entries))
    quantized_held_out = _predict_held_out(quantized, encoder, manifest, tested_images)
    if len(quantized_held_out.sample) != len(held_out.sample):
        raise ModelError("The int8 file outputs NaN or infinity. Export without --quantize.")
    float_accuracy = held_out.labels.compute_metric(held_out.outputs)
    accuracy = quantized_held_out.labels.compute_metric(quantized_held_out.outputs)
    task = held_out.task
    if round(float_accuracy - accuracy, 9) > MAX_METRIC_LOSS:
        raise DeparaError(
            f"int8 quantization lowers the {task.metric} from {task.format_metric(float_accuracy)} "
            f"to {task.format_metric(accuracy)} on {len(held_out.sample)} held-out images. The "
            f"limit is {task.format_difference(MAX_METRIC_LOSS)}, so no file was written. "
            "Export without --quantize."
        )
    float_file = FloatFile(
        bytes=len(content), latency_ms=report.latency_ms, accuracy=float_accuracy
    )
    latencies = measure_file_latencies(
        quantized, encoder.input_size, fixed_size=report.fixed_size is not None
    )
    measurements = {"accuracy": accuracy, "tested": len(held_out.sample), "float_file": float_file}
    return quantized, stored_report.model_copy(update=measurements | latencies)


def _iter_batches(
    pixels: Sequence[Pixels], encoder: ClassifierEncoder
) -> Iterator[dict[str, Floats]]:
    """Yield decoded images as the file's inputs, at its size and in its range of values."""
    for start in range(0, len(pixels), _BATCH_SIZE):
        images = resize_batch(pixels[start : start + _BATCH_SIZE], encoder.input_size) / 255
        images = encoder.black + (encoder.white - encoder.black) * images
        yield {INPUT_NAME: images.contiguous().numpy()}


def _predict_held_out(
    content: bytes, encoder: ClassifierEncoder, manifest: Manifest, test_images: DatasetIndex
) -> HeldOutOutputs:
    session = open_session(content, torch.get_num_threads())

    def run_file(images: ImageBatch) -> Floats:
        batches = _iter_batches(images.pixels, encoder)
        return np.concatenate([session.run(None, inputs)[-1] for inputs in batches])

    predictor = Predictor(run_file, encoder.decoder.encode_exported, manifest, ignore_progress)
    return predictor.predict_held_out(test_images)


def _quantize(content: bytes, batches: Iterator[dict[str, Floats]], report: ExportReport) -> bytes:
    """Quantize statically, in the QDQ format, with activation ranges from ``batches``."""
    import onnx  # an optional dependency
    from onnxruntime import quantization
    from onnxscript import optimizer

    class BatchReader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Floats] | None:
            return next(batches, None)

    # A kernel head's matrix is a transposed weight, which must be a constant to be quantized.
    model = optimizer.optimize(
        onnx.load_from_string(content),
        input_size_limit=len(content),
        output_size_limit=len(content),
    )
    node_names = _select_nodes(model.graph)
    if not node_names:
        raise ModelError("The model has no layer to quantize. Export without --quantize.")
    with TemporaryDirectory() as directory, suppress_exporter_warnings():
        path = Path(directory, "int8.onnx")
        quantization.quantize_static(
            model,
            path,
            BatchReader(),
            op_types_to_quantize=["Conv", "MatMul", "Relu"],
            nodes_to_quantize=node_names,
            per_channel=True,
            reduce_range=True,  # 8-bit weights overflow on x86 CPUs without VNNI
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
        quantized = onnx.load(path)
    onnx.helper.set_model_props(quantized, report.to_metadata())
    serialized: bytes = quantized.SerializeToString()
    return serialized


def _select_nodes(graph: GraphProto) -> list[str]:
    """Select the dense layers, with their ReLUs.

    Depthwise convolutions, the first third of the others, and the product of a kernel with its dual
    coefficients stay in float: they have few weights, and cause most of the error. So does the
    resize, whose matrices are not weights.
    """
    shapes = {weight.name: weight.dims for weight in graph.initializer}
    kernels = {node.output[0] for node in graph.node if node.op_type == "Exp"}
    layers = [
        node
        for node in graph.node
        if node.op_type in ("Conv", "MatMul")
        and node.input[1] in shapes
        and node.input[0] not in kernels
    ]
    convolutions = [
        node for node in layers if node.op_type == "Conv" and shapes[node.input[1]][1] > 1
    ]
    selected = convolutions[max(1, len(convolutions) // 3) :]
    outputs = {node.output[0] for node in selected}
    selected += [node for node in graph.node if node.op_type == "Relu" and node.input[0] in outputs]
    selected += [node for node in layers if node.op_type == "MatMul"]
    return [node.name for node in selected]
