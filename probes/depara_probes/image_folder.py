"""Find the files behind torchvision's `ImageFolder`, without importing torch."""

import os
from bisect import bisect_right
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from depara_probes.dataset import DatasetIndex, ImageRecord
from depara_probes.groups import infer_groups
from depara_probes.paths import strip_common_directories


def infer_file_groups(dataset: DatasetIndex, images: Any) -> DatasetIndex:
    """Give the items of an `ImageFolder` the groups that its directory has.

    Args:
        dataset: The index of `images`, with a record for each item.
    """
    files = []
    for index in range(len(images)):
        file = _find_file(images, index)
        if file is None:
            return dataset
        files.append(file)
    if len(files) != len(dataset.entries):
        return dataset
    paths, labels = zip(*files, strict=True)
    records = [
        ImageRecord(name, path, label)
        for name, path, label in zip(strip_common_directories(paths), paths, labels, strict=True)
    ]
    grouped = infer_groups(replace(dataset, entries=records, task="classification"))
    pairs = zip(dataset.entries, grouped.entries, strict=True)
    entries = [replace(entry, group=record.group) for entry, record in pairs]
    return replace(grouped, entries=entries, task=dataset.task)


def _find_file(images: Any, index: int) -> tuple[str, str] | None:
    """Return an `ImageFolder` item's path and class directory, also through torch's wrappers."""
    match get_item_implementation(images):
        case "Subset":
            return _find_file(images.dataset, int(images.indices[index]) % len(images.dataset))
        case "ConcatDataset":
            part = bisect_right(images.cumulative_sizes, index)
            start = images.cumulative_sizes[part - 1] if part else 0
            return _find_file(images.datasets[part], index - start)
        case "DatasetFolder":
            path = os.fspath(images.samples[index][0])
            return path, PurePath(path.removeprefix(os.fspath(images.root)).lstrip("/\\")).parts[0]
    return None


def get_item_implementation(images: object) -> str:
    """Return the name of the torch class whose `__getitem__` `images` has, or "" for other code."""
    method = getattr(type(images), "__getitem__", None)
    is_torch = getattr(method, "__module__", "").startswith(("torch.", "torchvision."))
    return str(getattr(method, "__qualname__", "")).partition(".")[0] if is_torch else ""
