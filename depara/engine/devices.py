"""Device selection, and the behavior that differs between device types."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from depara.engine.hardware import Hardware
from depara.errors import DeparaError, DeparaWarning, summarize_error
from depara.options.base import Progress, ignore_progress

ACCELERATORS: tuple[str, ...] = ("cuda", "mps")
"""Device types, in the order in which ``auto`` tries them."""
_CPU_BATCH_BYTES = 1e9
_MAX_BATCH_SIZE = 256
# A CPU gains nothing from larger batches, unless the model is so small that reading its weights
# takes much of each batch's time.
_CPU_BATCH_SIZE = 32
_CPU_BATCH_ACTIVATIONS = 200_000_000
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",  # MPS
    "can't allocate memory",  # the CPU on Linux and macOS
    "not enough memory",  # the CPU on Windows
    "bad_alloc",  # the C++ exception
    "bad allocation",  # the C++ exception on Windows
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
)


@cache
def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device ``name``; for ``auto``, the first working accelerator or else the CPU.

    Raises:
        DeparaError: If an explicitly named device is missing or fails a test computation.
    """
    if name != "auto":
        device = torch.device(name)
        if not _is_device_present(device):
            raise DeparaError(
                f"There is no device '{name}' on this machine. Omit --device to select one."
            )
        error_message = _get_device_error(device)
        if error_message:
            raise DeparaError(f"{error_message} Or use --device cpu.")
        return device
    for device in filter(_is_device_present, map(torch.device, ACCELERATORS)):
        error_message = _get_device_error(device)
        if not error_message:
            return device
        warnings.warn(f"{error_message} The CPU is used instead.", DeparaWarning, stacklevel=1)
    return torch.device("cpu")


def _is_device_present(device: torch.device) -> bool:
    backend: Any = torch.get_device_module(device)
    return bool((device.index or 0) < backend.device_count())


def _get_device_error(device: torch.device) -> str | None:
    """Run a test computation on ``device``, and return an error message if it fails.

    torch also counts GPUs that its build or the driver cannot use.
    """
    try:
        ones = torch.ones(2, 2, 2, 2, device=device)
        (functional.conv2d(ones, ones) @ ones[..., :1, :]).cpu()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return (
            f"The device '{device}' cannot run a small test ({summarize_error(error)}). "
            "Check that it is free, and that this torch build supports it and its driver."
        )
    return None


def inspect_hardware(name: str | torch.device, _: Progress = ignore_progress) -> Hardware:
    """Resolve the device ``name`` in this process, and describe its capabilities."""
    device = resolve_device(name)
    if device.type != "cuda":
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return Hardware(device=device.type, has_bfloat16=has_bfloat16)
    with torch.cuda.device(device):
        return Hardware(
            device=f"cuda ({torch.cuda.get_device_name()})",
            has_bfloat16=torch.cuda.is_bf16_supported(including_emulation=False),
        )


def supports_channels_last(device: torch.device) -> bool:
    """Return whether ``device`` is safe with the channels-last memory format.

    On MPS, batch norm has wrong gradients in that format (pytorch#175189).
    """
    return device.type in ("cpu", "cuda")


def get_widest_float_dtype(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device without it, such as MPS."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy ``tensor`` to ``device``, asynchronously where that is safe.

    CUDA keeps pinned memory alive until the copy completes. MPS may read a temporary that has been
    freed (pytorch#139550).
    """
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def get_memory_budget(device: torch.device, default: float) -> float:
    """Return half the free bytes of a CUDA device, or ``default`` for any other device type."""
    if device.type != "cuda":
        return default
    # The driver counts torch's cache of freed blocks as used.
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached_bytes) / 2


def choose_batch_size(device: torch.device, activation_count: int) -> int:
    """Choose a batch size that fits in memory even if all activations are kept for backward.

    Args:
        device: The device that runs the model.
        activation_count: The number of float32 values that one image's forward pass produces.
    """
    batch_size = _MAX_BATCH_SIZE
    if device.type != "cuda":
        batch_size = min(
            batch_size, max(_CPU_BATCH_SIZE, _CPU_BATCH_ACTIVATIONS // activation_count)
        )
    fitting_size = int(get_memory_budget(device, _CPU_BATCH_BYTES) / (4 * activation_count))
    return max(1, min(batch_size, fitting_size))


def is_out_of_memory(error: Exception) -> bool:
    """Return whether ``error`` is an allocation failure, by its type or else by its message."""
    has_error_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return has_error_type or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


@contextmanager
def use_deterministic_float32(device: torch.device) -> Iterator[None]:
    """Use IEEE float32 without a caller's autocast, and deterministic convolutions on CUDA.

    By default, CUDA convolutions round to TF32, and their summation order varies between runs.
    The backward passes of attention and of bilinear interpolation remain nondeterministic.
    """
    backends: Any = torch.backends
    cuda_settings = (
        (backends.cudnn.conv, "fp32_precision", "ieee"),
        (backends.cudnn.rnn, "fp32_precision", "ieee"),
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.cudnn, "deterministic", True),
        (backends.cudnn, "benchmark", False),
    )
    with ExitStack() as stack, torch.autocast(device.type, enabled=False):
        if device.type == "cuda":  # some operations create a context on the current device
            stack.enter_context(torch.cuda.device(device))
        for owner, name, value in cuda_settings if device.type == "cuda" else ():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def enable_recurrent_gradients(module: nn.Module) -> Iterator[None]:
    """Disable cuDNN if ``module`` has an RNN, for which it has no backward pass in eval mode."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        if any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield
