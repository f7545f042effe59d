"""What the benchmarks share: their work directory, and results that survive an interruption."""

import json
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from depara.core.cache import compute_key
from depara.core.files import write_bytes
from depara.core.records import get_versions

WORK = Path(__file__).parent / "work"
_VECTOR_FLAGS = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}


def use_benchmark_cache() -> None:
    """Keep features beside the results, in a cache large enough for all of them."""
    os.environ |= {"DEPARA_CACHE_DIR": str(WORK / "cache"), "DEPARA_CACHE_GB": "30"}


@cache
def get_results_directory() -> Path:
    """Return a directory that is specific to this code, these libraries and this machine."""
    root = Path(__file__).parents[1]
    directories = ("depara", "cli", "probes", "benchmarks")
    files = sorted(path for name in directories for path in (root / name).rglob("*.py"))
    code = [path.read_bytes() for path in files if WORK not in path.parents]
    return (
        WORK
        / "results"
        / compute_key(code, get_versions(), platform.node(), describe_hardware())[:12]
    )


def load_or_compute(name: str, compute: Callable[[], Any]) -> Any:
    """Load the stored JSON result ``name``, calling ``compute`` first if there is none."""
    path = get_results_directory() / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())


def describe_hardware() -> str:
    """Describe the processor and the Python version in one line."""
    info = Path("/proc/cpuinfo")
    flags = set(info.read_text().split()) if info.exists() else set()
    architecture = " ".join([platform.machine(), *sorted(flags & _VECTOR_FLAGS)])
    return f"{os.cpu_count()} cores, {architecture}, Python {platform.python_version()}"


def print_table(title: str, header: list[str], rows: list[list[object]]) -> None:
    """Print a Markdown table."""
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
