"""Run and time ONNX models in ONNX Runtime, an optional dependency. This imports no torch."""

import math
import time
import timeit
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from depara.core.arrays import Floats
from depara.errors import DeparaError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

INPUT_NAME = "images"
_TIMING_BLOCK_SECONDS = 0.1  # several ticks of the coarsest CPU clock, which is Windows's
TIMING_BLOCK_COUNT = 5


def can_write_onnx() -> bool:
    """Return whether the ``onnx`` extra is installed."""
    return all(map(find_spec, ("onnxruntime", "onnxscript")))


def require_onnx_extra(alternative: str) -> None:
    """Raise ``DeparaError`` without the ``onnx`` extra. ``alternative`` ends the message."""
    if not can_write_onnx():
        raise DeparaError(
            "ONNX needs depara's onnx extra: pip install onnx onnxruntime onnxscript\n"
            f"If your Python has no onnxruntime yet, use Python 3.14, or {alternative}."
        )


def open_session(content: bytes, thread_count: int = 1) -> InferenceSession:
    """Load the serialized model ``content`` on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4  # errors are raised, so do not also log them
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def measure_run_time(
    session: InferenceSession, inputs: Mapping[str, Floats], block_count: int = TIMING_BLOCK_COUNT
) -> float:
    """Measure the milliseconds of one run of a single-threaded ``session``.

    The clock is the calling thread's CPU time, which stops while other processes or threads run.
    Of several blocks of runs, the fastest is the one that they disturbed least through the caches.
    """

    def run_session() -> None:
        session.run(None, inputs)

    run_session()  # the first run allocates memory
    run_count = math.ceil(_TIMING_BLOCK_SECONDS / timeit.timeit(run_session, number=1))
    timer = timeit.Timer(run_session, timer=time.thread_time)
    return 1000 * min(timer.repeat(block_count, run_count)) / run_count


def measure_image_latency(
    session: InferenceSession, height: int, width: int, block_count: int = TIMING_BLOCK_COUNT
) -> float:
    """Measure the milliseconds that an exported model takes for one image."""
    image = np.random.default_rng(0).random((1, 3, height, width), np.float32)
    return round(measure_run_time(session, {INPUT_NAME: image}, block_count), 2)
