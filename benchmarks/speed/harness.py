"""Inputs for the speed benchmarks, and the measurement of a whole process."""

import compileall
import csv
import functools
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import WORK
from depara.tasks.splits import select_training_images
from depara_probes import list_labeled_images

_GPU_ID = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0] or "0"
_GPU_SAMPLER = [
    "nvidia-smi",
    f"--id={_GPU_ID}",
    "--query-gpu=utilization.gpu",
    "--format=csv,noheader,nounits",
]


def generate_images(class_count: int, images_per_class: int) -> Path:
    """Write class directories of 224 px JPEGs. Each class is a coarse pattern plus noise."""
    root = WORK / f"generated-{class_count}-{images_per_class}"
    rng = np.random.default_rng(0)
    for class_index in range(0 if root.exists() else class_count):
        directory = root / f"class{class_index}"
        directory.mkdir(parents=True)
        pattern = rng.normal(128, 20, (12, 12, 3))
        for index in range(images_per_class):
            pixels = rng.normal(pattern, 50).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((224, 224)).save(directory / f"{index}.jpg")
    return root


def write_table(data_directory: Path, image_count: int, offset: int = 0) -> Path:
    """Write a table of shuffled JPEGs from ``offset``, labeled by their directories.

    All are in the training split. Otherwise depara would hold out those under a ``test/``
    directory, and do less work than the plain loop.
    """
    paths = sorted(data_directory.resolve().rglob("*.jpg"))
    indices = np.random.default_rng(0).permutation(len(paths))[offset : offset + image_count]
    table = WORK / f"{data_directory.name}-{offset}-{image_count}.csv"
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="") as file:
        rows = [(paths[index], paths[index].parent.name, "train") for index in indices]
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    assert len(select_training_images(list_labeled_images(table)).entries) == image_count
    return table


@functools.cache
def compile_packages() -> None:
    """Write depara's bytecode, as an installation does. The plain loops' libraries have theirs."""
    for name in ("depara", "depara_cli", "depara_probes"):
        compileall.compile_dir(Path(find_spec(name).origin).parent, quiet=1)


def measure_process(*arguments: object, cache: str | None = None, gpu: bool = False) -> dict:
    """Run ``python ARGUMENTS``, and return its seconds, peak memory and output.

    Args:
        *arguments: The interpreter's arguments.
        cache: depara's cache directory. The default is an empty one.
        gpu: Whether to add ``gpu_busy``, the mean GPU utilization in percent.
    """
    with tempfile.TemporaryDirectory() as empty_cache, tempfile.TemporaryFile("w+") as errors:
        sampler = gpu and subprocess.Popen([*_GPU_SAMPLER, "-lms", "100"], stdout=subprocess.PIPE)
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"DEPARA_CACHE_DIR": cache or empty_cache},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        result = {
            "seconds": time.perf_counter() - start_time,
            "gigabytes": usage.ru_maxrss * 1024 / 1e9,
            "output": output[-1000:],
        }
        if sampler:
            sampler.terminate()
            result["gpu_busy"] = np.mean([int(x) for x in sampler.communicate()[0].split()])
        if status:
            errors.seek(0)
            raise RuntimeError(errors.read())
    return result


def measure_command(*arguments: object, **options: object) -> dict:
    """Run :func:`measure_process` on a depara command."""
    compile_packages()
    return measure_process("-m", "depara_cli", *arguments, **options)
