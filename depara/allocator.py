"""Process-wide memory and thread settings. The CLI applies them; the library never does."""

import ctypes
import gc
import os
import platform
import sys

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MALLOC_THRESHOLD_BYTES = 1 << 30
_GC_THRESHOLD = 20_000
_SWITCH_INTERVAL_SECONDS = 2e-4


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks, which speeds up CPU inference for the rest of the process.

    By default glibc returns large blocks to the system immediately, so every layer of every batch
    incurs page faults on new memory.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _MALLOC_THRESHOLD_BYTES)


def raise_gc_threshold() -> None:
    """Run the garbage collector less often.

    Importing torch creates a million long-lived objects, and scanning them is slow.
    """
    gc.set_threshold(_GC_THRESHOLD)


def shorten_blas_spin_wait() -> None:
    """Make idle OpenBLAS threads sleep at once. This must precede the import of NumPy.

    NumPy and SciPy each have a pool, whose threads otherwise spin for milliseconds after a call,
    and take the cores from the other pool and from PyTorch.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # 2⁴ cycles, the minimum


def shorten_gil_switch_interval() -> None:
    """Make a thread that runs Python code yield the GIL sooner.

    Each tensor operation and each step of decoding releases the GIL. While a background thread
    imports torch or builds a model, they would wait the default 5 ms to get it back.
    """
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
