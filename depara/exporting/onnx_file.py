"""Convert an encoder to an ONNX file, and verify and time that file in ONNX Runtime."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.onnx import ONNXProgram

from depara.errors import ModelError
from depara.exporting.encoder import ClassifierEncoder, Encoder
from depara.exporting.onnx_runtime import INPUT_NAME, measure_image_latency, open_session
from depara.exporting.program import VerifiableEncoder, capture_program, verify_outputs
from depara.exporting.report import ExportReport

_OPSET = 18
_MAX_BYTES = 2**31  # the size limit of a protocol buffer
_FULL_HD_SHAPE = 1080, 1920


def serialize_onnx(encoder: Encoder, report: ExportReport) -> tuple[bytes, ExportReport]:
    """Return the ONNX file's bytes, and ``report`` with its error and latency in ONNX Runtime."""
    from onnx_ir.passes import common as passes  # an optional dependency

    fixed_size = report.fixed_size is not None
    program = convert_to_onnx(encoder, fixed_size=fixed_size)
    difference = _verify_program(encoder, program, fixed_size=fixed_size)
    if isinstance(encoder, ClassifierEncoder):
        program.model.graph.outputs.pop()
        passes.RemoveUnusedNodesPass()(program.model)
    passes.ClearMetadataAndDocStringPass()(program.model)  # node metadata contains stack traces
    program.model.metadata_props.update(report.to_metadata())
    content = program.model_proto.SerializeToString()
    latencies = measure_file_latencies(content, encoder.input_size, fixed_size=fixed_size)
    return content, report.model_copy(update={"difference": difference, **latencies})


def _verify_program(encoder: Encoder, program: ONNXProgram, *, fixed_size: bool) -> float:
    session = open_session(program.model_proto.SerializeToString())
    return verify_outputs(
        encoder,
        lambda images: session.run(None, {INPUT_NAME: images.numpy()})[-2:],
        fixed_size=fixed_size,
    )


def measure_file_latencies(
    content: bytes, image_size: int, *, fixed_size: bool
) -> dict[str, float]:
    """Measure the latency fields of an ``ExportReport``, for the ONNX file ``content``."""
    session = open_session(content)
    latencies = {"latency_ms": measure_image_latency(session, image_size, image_size)}
    if not fixed_size:
        latencies["latency_1080p_ms"] = measure_image_latency(session, *_FULL_HD_SHAPE)
    return latencies


def convert_to_onnx(encoder: Encoder, *, fixed_size: bool) -> ONNXProgram:
    """Convert ``encoder``. A classifier's last output is its head's inputs, for verification."""
    output_names = ["features"]
    if isinstance(encoder, ClassifierEncoder):
        output_names[:0] = encoder.decoder.build_onnx_outputs(torch.zeros(1, 1))
    module = VerifiableEncoder(encoder, has_decoded_outputs=True)
    program = capture_program(module, encoder.input_size, fixed_size=fixed_size)
    if sum(weight.nbytes for weight in program.state_dict.values()) >= _MAX_BYTES:
        raise ModelError("The weights exceed ONNX's file size limit of 2 GB. Write a .pt2 file.")
    axis_names = {0: "batch"} if fixed_size else {0: "batch", 2: "height", 3: "width"}
    with suppress_exporter_warnings():
        converted = torch.onnx.export(
            program,
            input_names=[INPUT_NAME],
            output_names=output_names,
            dynamic_shapes=(axis_names,),
            opset_version=_OPSET,
            verbose=False,
        )
    assert converted is not None
    return converted


@contextmanager
def suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the ONNX tools' logs and warnings about their own internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
