"""Index in-memory images: a list, an array, a tensor or a dataset."""

import io
import json
import math
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from numbers import Number
from typing import Any, Protocol

import numpy as np
from PIL import ExifTags, Image

from depara_probes.dataset import ImageRecord, TaskName
from depara_probes.errors import NoLabelsError, ProbeError
from depara_probes.image_folder import get_item_implementation
from depara_probes.image_io import convert_array, get_exif_orientation, get_oriented_size
from depara_probes.label_values import (
    LabeledImage,
    LabelReading,
    is_missing,
    reject_fractional_labels,
    strip_zero_decimals,
)
from depara_probes.paths import is_image_name, normalize_name
from depara_probes.tables import format_cell

_CHECKED_ITEM_COUNT = 8


class ImageSequence(Protocol):
    """An indexable sequence of Pillow images, paths, arrays or (image, label) pairs."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def to_positional(sequence: Any) -> Any:
    """Return `sequence` indexed by position. A pandas Series is indexed by its row labels."""
    return sequence.to_list() if hasattr(sequence, "to_list") else sequence


@dataclass(frozen=True)
class LabeledSequence:
    """Parallel sequences, viewed as a dataset of (image, label) pairs with torchvision's fields."""

    images: Any
    targets: Any
    groups: Any = None
    classes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[object, object]:
        return _unpack_item(self.images[index])[0], self.targets[index]


def get_unlabeled_sequence(images: ImageSequence) -> Any:
    """Return the `X` of `(X, y)`, or else `images` itself."""
    return images.images if isinstance(images, LabeledSequence) else images


def to_image_sequence(source: Any) -> Any:
    """Convert `(X, y)`, `(X, y, groups)` or (image, label, group) triples to a `LabeledSequence`.

    Any other `source` is only made indexable by position.
    """
    source = to_positional(source)
    if isinstance(source, np.ndarray) and source.dtype.kind in "OU":
        return list(source)
    if _is_parallel_tuple(source):
        images, labels, *groups = source
        classes = tuple(map(str, getattr(labels, "columns", ())))
        sequences = [
            to_image_sequence(images),
            *(x.to_numpy() if hasattr(x, "columns") else x for x in (labels, *groups)),
        ]
        sequences = [to_positional(sequence) for sequence in sequences if sequence is not None]
        if len(set(lengths := [len(sequence) for sequence in sequences])) > 1:
            raise ProbeError(f"Images, labels and groups must have one length, but have {lengths}.")
        group_sequence = sequences[2] if len(sequences) > 2 else None
        return LabeledSequence(
            sequences[0], sequences[1], group_sequence, classes if len(classes) > 1 else ()
        )
    if isinstance(source, list | tuple) and source and all(map(_is_triple, source)):
        images, labels, groups = map(list, zip(*source, strict=True))
        return LabeledSequence(images, labels, groups)
    return source


def _is_triple(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 3


def _is_single_image(item: Any) -> bool:
    is_path = isinstance(item, os.PathLike) or (isinstance(item, str) and is_image_name(item))
    return is_path or isinstance(item, Image.Image | bytes) or len(getattr(item, "shape", ())) > 1


def _is_parallel_tuple(source: Any) -> bool:
    """Return whether `source` is `(X, y)` or `(X, y, groups)`, unlike two images or two pairs."""
    if not (isinstance(source, tuple) and len(source) in (2, 3)):
        return False
    images, labels = source[:2]
    if any(isinstance(x, str | bytes) or not hasattr(x, "__len__") for x in (images, labels)):
        return False
    shapes = [tuple(getattr(sequence, "shape", ())) for sequence in (images, labels)]
    if shapes[0]:  # N×H×W is a batch only if its labels are not images too
        return len(shapes[0]) in (1, 4) or (len(shapes[0]) == 3 and len(shapes[1]) < 2)
    is_item = isinstance(images, tuple) and len(images) in (2, 3)
    return not (is_item and isinstance(labels, tuple) and labels and _is_single_image(labels[0]))


def list_memory_entries(images: ImageSequence) -> list[ImageRecord]:
    """Return a lazily fetched record for each item. A lock serializes access to `images`."""
    if not (hasattr(images, "__len__") and hasattr(images, "__getitem__")):
        raise ProbeError(
            "Images must be a path, or a list, array or data set that has a length and can be "
            f"indexed, not a {type(images).__name__}."
        )
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 3 and (shape[2] <= 4 or shape[0] == min(shape) == 3):
        raise ProbeError(f"An array of shape {shape} is one image. Give N×C×H×W or N×H×W×C.")
    lock = threading.Lock()
    return [
        ImageRecord(_get_item_name(images, index), partial(fetch_item, images, index, lock))
        for index in range(len(images))
    ]


def read_memory_labels(images: ImageSequence, task: TaskName) -> LabelReading:
    """Read the (image, label) pairs of `images`, with the labels as text."""
    items = zip(list_memory_entries(images), _read_item_labels(images, task), strict=True)
    labeled = [LabeledImage(entry.name, entry.source, label, entry.name) for entry, label in items]
    if task == "classification":
        reject_fractional_labels(labeled)
    return LabelReading(labeled)


def read_memory_groups(images: ImageSequence) -> list[str | None] | None:
    """Return each item's group as text, or None if `images` has no groups."""
    if not isinstance(images, LabeledSequence) or images.groups is None:
        return None
    cells = map(format_cell, images.groups)
    return [None if is_missing(cell) else strip_zero_decimals(cell) for cell in cells]


def get_item_label(images: ImageSequence, index: int) -> object:
    """Return the label of the item at `index`, or None if the item is not a pair."""
    if isinstance(images, LabeledSequence):
        return images.targets[index]
    return _unpack_item(images[index])[1]


def _unpack_item(item: object) -> tuple[object, object]:
    return (item[0], item[1]) if isinstance(item, tuple | list) and len(item) == 2 else (item, None)


def _get_item_name(images: ImageSequence, index: int) -> str:
    images = get_unlabeled_sequence(images)
    image = _unpack_item(images[index])[0] if isinstance(images, list | tuple) else None
    return (
        normalize_name(os.fspath(image))
        if isinstance(image, str | os.PathLike)
        else f"item {index}"
    )


def _list_checked_indices(images: ImageSequence) -> range:
    """Return the indices of a few items of a dataset whose own code produces them."""
    count = 0 if isinstance(images, list | tuple) or hasattr(images, "shape") else len(images)
    return range(0, count, 1 + count // _CHECKED_ITEM_COUNT)


def reject_random_items(images: ImageSequence) -> None:
    """Raise `ProbeError` if fetching an item twice gives different pixels.

    A training image could then not be recognized among the test images.
    """

    def fetch_pixels(index: int) -> bytes | None:
        with suppress(Exception):  # decoding reports it
            item = fetch_item(images, index, threading.Lock())
            return (item if isinstance(item, Image.Image) else convert_array(item)).tobytes()
        return None

    images = get_unlabeled_sequence(images)
    for index in _list_checked_indices(images):
        if fetch_pixels(index) != fetch_pixels(index):
            raise ProbeError(
                f"Item {index} has other pixels each time that it is fetched. Remove the dataset's "
                "random transforms; train applies its own."
            )


def fetch_item(
    images: ImageSequence,
    index: int,
    lock: threading.Lock,
    element: int = 0,
    *,
    ignore_orientation: bool = False,
) -> object:
    """Return the image (`element` 0) or label (`element` 1) of an item, while holding `lock`.

    Args:
        ignore_orientation: Disable the EXIF orientation of a Pillow image, whose mask or boxes
            refer to the pixels that it holds, unless the mask's shape shows otherwise.
    """
    with lock:  # datasets and Pillow's lazy loading are not thread-safe
        item = _unpack_item(images[index])
        value = item[element]
        if ignore_orientation and isinstance(value, Image.Image) and _has_stored_labels(*item):
            value = value.copy()
            value.getexif()[ExifTags.Base.Orientation] = 1
        if isinstance(value, Mapping) and "bytes" in value:  # an undecoded Hugging Face image
            value = value["bytes"] or value["path"]
        if isinstance(value, bytes | bytearray | memoryview):
            value = Image.open(io.BytesIO(value))
        if isinstance(value, Image.Image):
            value.load()
    return value


def _has_stored_labels(image: object, label: Any) -> bool:
    """Return whether `image` has an EXIF orientation, and `label` is no mask of its rotation."""
    if not isinstance(image, Image.Image) or (orientation := get_exif_orientation(image)) == 1:
        return False
    size = label.size if isinstance(label, Image.Image) else getattr(label, "shape", ())[:-3:-1]
    return tuple(size) == image.size or tuple(size) != get_oriented_size(image.size, orientation)


def _read_item_labels(images: ImageSequence, task: TaskName) -> list[str]:
    """Return each label as text, using torchvision's `targets` and `classes` if present."""
    if task == "multilabel":
        return _read_item_label_lists(images)
    targets = to_positional(getattr(images, "targets", ()))
    if get_item_implementation(images) == "DatasetFolder":  # code that filters may leave `targets`
        targets = [target for _, target in getattr(images, "samples", ())]
    is_declared = len(targets) == len(images) and not getattr(images, "target_transform", None)
    if not is_declared or _has_other_labels(images, targets):
        return [_format_label(get_item_label(images, index), index) for index in range(len(images))]
    labels = [_format_label(target, index) for index, target in enumerate(targets)]
    classes = list(getattr(images, "classes", ()))
    # Numbers in `classes` are the targets themselves, which need not start at 0.
    names = {str(i): str(name) for i, name in enumerate(classes) if not isinstance(name, Number)}
    are_unique = len(set(names.values())) == len(names)
    if task == "regression" or not are_unique or not names.keys() >= set(labels) - {"-1"}:
        return labels
    return [names.get(label, label) for label in labels]


def _has_other_labels(images: ImageSequence, targets: Any) -> bool:
    """Return whether one of a few items has a label of its target's type, but of another value."""
    for index in _list_checked_indices(images):
        with suppress(Exception):  # the item is unreadable, or its label is no scalar
            (actual,) = _flatten_label(get_item_label(images, index))
            (declared,) = _flatten_label(targets[index])
            is_close = isinstance(actual, float) and math.isclose(actual, declared, rel_tol=1e-6)
            if type(actual) is type(declared) and actual != declared and not is_close:
                return True
    return False


def _read_item_label_lists(images: ImageSequence) -> list[str]:
    """Return each item's classes as a JSON list. Multi-hot vectors select classes by index."""
    labels = (_flatten_label(get_item_label(images, index)) for index in range(len(images)))
    lists = [
        [None if is_null(x) else x for x in row] if any(map(is_null, {*row})) else row
        for row in labels
    ]
    width = len(lists[0]) if lists else 0
    if width > 1 and all(len(row) == width and {*row} <= {0, 1, None} for row in lists):
        names = getattr(images, "classes", ())
        names = names if len(names) == width else range(width)
        lists = [list(compress(names, row)) for row in lists]
    return [json.dumps([normalize_name(str(x)) for x in row if x is not None]) for row in lists]


def is_null(value: object) -> bool:
    """Return whether `value` is None, NaN or pandas' NA."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ == "NAType"


def _flatten_label(label: Any) -> list[Any]:
    native = label.tolist() if hasattr(label, "tolist") else label
    return list(np.array(list(native) if isinstance(native, set) else native, dtype=object).ravel())


def _format_label(label: Any, index: int) -> str:
    values = _flatten_label(label)
    if len(values) > 1:
        raise ProbeError(
            f"Item {index} has {len(values)} values as its label; provide one, or pass "
            "--task multilabel."
        )
    if not values or is_null(values[0]) or not str(values[0]).strip():
        raise (ProbeError if index else NoLabelsError)(
            f"Item {index} has no label. Give (image, label) pairs."
        )
    return normalize_name(str(values[0]))
