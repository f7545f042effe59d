"""Discover the masks or boxes of a directory, a file or an in-memory dataset, and index them."""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from depara_probes.annotations.coco import has_objects, parse_objects
from depara_probes.annotations.common import (
    CSV_ALTERNATIVE,
    AnnotatedImage,
    AnnotationRequest,
    ImageFinder,
    read_file_header,
    wrap_parse_errors,
)
from depara_probes.annotations.mask_legends import read_legends
from depara_probes.annotations.mask_pairing import (
    MaskPairing,
    pair_masks_by_name,
    pair_masks_by_table,
)
from depara_probes.annotations.masks import MaskPair, index_masks
from depara_probes.annotations.shape_detection import find_export_files, find_shapes
from depara_probes.annotations.shape_index import index_shapes
from depara_probes.annotations.shapes import ImageShapes, ShapeDataset, ShapeSource
from depara_probes.annotations.tables import (
    AnnotationTable,
    may_contain_annotations,
    read_annotation_table,
)
from depara_probes.annotations.yolo_config import YAML_SUFFIXES, find_yolo_root
from depara_probes.dataset import DatasetIndex, ImageRecord, Split, TaskName
from depara_probes.discovery import File, Inventory
from depara_probes.errors import AmbiguousLayoutError, ProbeError
from depara_probes.image_lists import read_image_list
from depara_probes.mask_detection import (
    LABEL_HINT_PATTERN,
    MASK_DIRECTORY_PATTERN,
    SPLIT_MASK_DIRECTORY_PATTERN,
    find_possible_mask_directory,
    strip_stem_affixes,
)
from depara_probes.memory import ImageSequence, fetch_item, get_item_label, list_memory_entries
from depara_probes.paths import IMAGE_DIRECTORY_PATTERN, parse_split_name, strip_common_directories
from depara_probes.tables import (
    PREDICTION_FILE_PATTERN,
    NoImageColumnError,
    is_table,
)

ANNOTATION_SUFFIXES = (".json", ".xml", *YAML_SUFFIXES)
_MAX_EMPTY_LABELS = 1000
_MAX_PARENT_LEVELS = 2
_IMAGE_DIRECTORY = re.compile(r"leftimg8bit|pngimages|photos|frames|imagest[rs]", re.IGNORECASE)
_LABEL_DIRECTORY = re.compile(
    r"xmls?|[a-z]*masks?|masks?_[a-z]+|imagesets|labelst[rs]", re.IGNORECASE
)
_NNUNET_SPLITS: dict[str, Split] = {"imagesTr": "train", "imagesVa": "val", "imagesTs": "test"}
_BINARY_LABEL_SUFFIX = re.compile(r"\.(mat|nii|nii\.gz|nrrd|mh[ad]|h5|hdf5|npz|pkl|roi|geojson)$")
_TEXT_LABEL_SUFFIX = re.compile(r"\.(txt|json|xml|csv)$")
_KITTI_ROW = re.compile(rb"\s*[A-Za-z_]+( +-?[\d.]+){14}")


def index_annotation_directory(
    inventory: Inventory, request: AnnotationRequest
) -> DatasetIndex | None:
    """Index the annotations in a directory, or return None if it has none.

    If it holds only images or only labels, sibling directories are searched too.
    """
    if request.image_root:
        return _index_inventory(_replace_images(inventory, request.image_root), request)
    if inventory.images and (dataset := _index_inventory(inventory, request)):
        return dataset
    lacks_images = _is_label_directory(inventory.root.name)
    allow_any_name = lacks_images or bool(request.task)
    for parent in _iter_parent_inventories(inventory, lacks_images, allow_any_name=allow_any_name):
        image_directory = None if lacks_images else inventory.root
        if dataset := _index_inventory(parent, request, image_directory=image_directory):
            return dataset if dataset.entries else None
    return None if inventory.images else _index_inventory(inventory, request)


def index_annotation_file(
    path: Path, origin: str, request: AnnotationRequest, ignore_patterns: tuple[str, ...] = ()
) -> DatasetIndex | None:
    """Index a JSON, XML, YAML or CSV file whose images are in its directory tree or a sibling.

    If `request.task` is set, the file may also be a plain list of images that have annotations.

    Args:
        origin: The dataset's name in messages.
        ignore_patterns: The glob patterns of `--ignore-files`.
    """
    file = File(path.name, str(path))
    table = read_annotation_table(file, request) if is_table(path) else None
    if not (table or file.basename.endswith(ANNOTATION_SUFFIXES)):
        return _index_listed_images(path, origin, request) if request.task else None
    root = find_yolo_root(file) if file.basename.endswith(YAML_SUFFIXES) else None
    inventory = Inventory.from_directory(root or path.parent, origin).remove_files(ignore_patterns)
    if request.image_root:
        inventory = _replace_images(inventory, request.image_root)
    elif not inventory.non_mask_images:
        parents = _iter_parent_inventories(inventory, lacks_images=True, allow_any_name=True)
        inventory = next(parents, inventory)
    return _index_inventory(inventory, request, file, table)


def _index_inventory(
    inventory: Inventory,
    request: AnnotationRequest,
    explicit_file: File | None = None,
    explicit_table: AnnotationTable | None = None,
    image_directory: Path | None = None,
) -> DatasetIndex | None:
    """Index the masks or boxes of `inventory`. If it has both, use the type that more images have.

    Args:
        explicit_file: The annotation file that the user passed, if any.
        explicit_table: Its contents, if it is a table.
        image_directory: If set, only the images below it are indexed.

    Returns:
        The dataset index, or None if there are neither masks nor boxes.
    """
    prefix = f"{image_directory}{os.sep}" if image_directory else ""
    images = [image for image in inventory.non_mask_images if image.path.startswith(prefix)]
    if explicit_file:
        tables = [explicit_table] if explicit_table else []
    else:
        tables = list(_find_annotation_tables(inventory, request))
    mask_tables = [table for table in tables if table.encoding == "masks"]
    masks = MaskPairing()
    if request.task != "detection" and mask_tables:
        masks = pair_masks_by_table(inventory, mask_tables, request.masks)
    elif request.task != "detection" and (request.masks or not explicit_file):
        masks = pair_masks_by_name(inventory, request.masks)
    shapes = None
    if not (masks.pairs and (request.task or mask_tables)):
        shape_tables = [table for table in tables if table.encoding != "masks"]
        if shape_tables or (not explicit_table and (explicit_file or inventory.documents)):
            shapes = find_shapes(inventory, request, shape_tables, images, explicit_file)
    if masks.pairs and not (shapes and len(shapes.sources) > len(masks.pairs)):
        legends = list(read_legends(inventory))
        dataset = index_masks(masks.pairs, legends, request.ignore_value, inventory.origin)
        hints = ["It also has boxes. For those, pass --task detection."] if shapes else []
        dataset = replace(
            dataset,
            tables=tuple(table.used_columns for table in mask_tables),
            notes=(*dataset.notes, *masks.notes, *hints),
            claimed=dataset.claimed | {table.file.path for table in mask_tables},
            excluded={**dataset.excluded, **masks.excluded},
        )
    elif shapes:
        if request.ignore_value is not None:
            raise ProbeError(f"--ignore-value is for masks, and has no effect on {shapes.title}.")
        if shapes.sources and not inventory.is_complete and not explicit_file:
            shapes = replace(shapes, unmatched=())
        dataset = index_shapes(shapes, request.task, inventory.origin)
        hints = ["It also has masks. For those, pass --task segmentation."] if masks.pairs else []
        dataset = replace(dataset, notes=(*dataset.notes, *hints))
    else:
        if explicit_file is None and inventory.is_complete:
            _reject_unsupported_labels(inventory)
            _reject_possible_masks(inventory)
        return None
    entries = [e for e in _assign_directory_splits(dataset) if str(e.source).startswith(prefix)]
    dataset = replace(dataset, entries=entries)
    return dataset if explicit_file else _exclude_other_annotations(dataset, inventory, tables)


def _assign_directory_splits(dataset: DatasetIndex) -> Iterator[ImageRecord]:
    """Yield the entries, with the split of their directory where they have none.

    A directory that holds all images must be named as a split exactly, unlike `blood_test/`.
    """
    names = strip_common_directories(entry.name for entry in dataset.entries)
    for entry, name in zip(dataset.entries, names, strict=True):
        exact_splits = (
            parse_split_name(part) or _NNUNET_SPLITS.get(part)
            for part in File(entry.name, "").directory_parts
        )
        split = entry.split or File(name, "").split or next(filter(None, exact_splits), None)
        yield replace(entry, split=split)


def _exclude_other_annotations(
    dataset: DatasetIndex, inventory: Inventory, tables: Sequence[AnnotationTable]
) -> DatasetIndex:
    """Record the annotation files that `dataset` does not use, such as boxes beside its masks."""
    finder = ImageFinder(inventory.non_mask_images)
    files = [
        *filter(finder.has_image_for, inventory.find_by_suffix(".xml", ".json", ".txt")),
        *find_export_files(inventory, finder),
        *(table.file for table in tables),
    ]
    used = {*dataset.claimed, *dataset.documents}
    paths = tuple(file.path for file in files if file.path not in used)
    excluded = {"annotation files of another type or format": paths, **dataset.excluded}
    return replace(dataset, excluded={reason: paths for reason, paths in excluded.items() if paths})


def _reject_unsupported_labels(inventory: Inventory) -> None:
    """Raise `ProbeError` if most images have a label file in a format that no reader supports."""
    candidates = [
        (file, match)
        for file in inventory.find_by_suffix("")
        if (
            match := _BINARY_LABEL_SUFFIX.search(file.basename)
            or _TEXT_LABEL_SUFFIX.search(file.basename)
        )
    ]
    if 2 * len(candidates) < len(inventory.non_mask_images):
        return
    stems = {strip_stem_affixes(image.stem) for image in inventory.non_mask_images}
    sidecars = [
        (file, match[0])
        for file, match in candidates
        if strip_stem_affixes(file.basename[: match.start()]) in stems
    ]
    for suffix, count in Counter(suffix for _, suffix in sidecars).most_common(1):
        file = next(file for file, other_suffix in sidecars if other_suffix == suffix)
        is_kitti = suffix == ".txt" and _KITTI_ROW.match(read_file_header(file))
        is_named_as_label = LABEL_HINT_PATTERN.search(file.name)
        if 2 * count >= len(stems) and (is_kitti or is_named_as_label or suffix == ".mat"):
            format_name = "KITTI's text format" if is_kitti else f"an unknown {suffix} format"
            raise ProbeError(
                f"{inventory.origin}: {count} label files, such as {file.name}, are in "
                f"{format_name}, which is not supported. {CSV_ALTERNATIVE} If they are not labels, "
                "exclude them with --ignore-files."
            )


def _reject_possible_masks(inventory: Inventory) -> None:
    """Raise `AmbiguousLayoutError` if two directories could be classes, or images and masks."""
    if directories := find_possible_mask_directory(inventory.without_masks[0]):
        mask_directory, image_directory = directories
        raise AmbiguousLayoutError(
            f"{inventory.origin}: {mask_directory}/ could be a class, or hold the masks of "
            f"{image_directory}/. Pass it as --masks, or pass --task classification."
        )


def _find_annotation_tables(
    inventory: Inventory, request: AnnotationRequest
) -> Iterator[AnnotationTable]:
    """Yield the mask and object tables in the root, and in split and annotation directories."""
    for file in inventory.find_by_suffix(".csv", ".tsv", ".jsonl") if request.masks is None else ():
        parts = file.directory_parts
        is_split_table = len(parts) <= 2 and parts and parse_split_name(parts[-1])
        is_top_level = not parts or (
            len(parts) == 1 and (file.split or _is_label_directory(parts[0]))
        )
        is_candidate = is_top_level or is_split_table or file.stem == "metadata"
        if (
            is_candidate
            and not PREDICTION_FILE_PATTERN.search(file.stem)
            and may_contain_annotations(file)
        ):
            with suppress(NoImageColumnError):
                yield from filter(None, [read_annotation_table(file, request)])


def _index_listed_images(
    path: Path, origin: str, request: AnnotationRequest
) -> DatasetIndex | None:
    """Index the annotations of the images that the file at `path` lists."""
    root = request.image_root or path.parent
    listed_paths = {
        os.path.realpath(str(entry.source)) for entry in read_image_list(path, origin, root)
    }
    inventory = Inventory.from_directory(root, origin)
    dataset = index_annotation_directory(inventory, replace(request, image_root=None))
    if dataset is None:
        return None
    entries = [e for e in dataset.entries if os.path.realpath(str(e.source)) in listed_paths]
    return replace(dataset, entries=entries)


def _iter_parent_inventories(
    inventory: Inventory, lacks_images: bool, *, allow_any_name: bool
) -> Iterator[Inventory]:
    """Yield the parent directories, restricted to `inventory` and its counterpart directories.

    Args:
        lacks_images: Whether to look for image directories rather than label directories.
        allow_any_name: Whether to ascend even if the root is not named like an image directory.
    """
    is_counterpart = _is_image_directory if lacks_images else _is_label_directory
    for directory in (inventory.root, *inventory.root.parents)[:_MAX_PARENT_LEVELS]:
        if not (allow_any_name or _is_image_directory(directory.name)):
            return
        allow_any_name = False

        def should_enter(name: str, current_name: str = directory.name) -> bool:
            return name == current_name or is_counterpart(name) or name.lower() == "imagesets"

        parent = Inventory.from_directory(directory.parent, inventory.origin, should_enter)
        yield replace(parent.remove_files(inventory.ignore_patterns), is_complete=False)


def _is_image_directory(name: str) -> bool:
    return bool(
        _IMAGE_DIRECTORY.fullmatch(name)
        or IMAGE_DIRECTORY_PATTERN.fullmatch(name)
        or parse_split_name(name)
    )


def _is_label_directory(name: str) -> bool:
    return any(
        pattern.fullmatch(name)
        for pattern in (MASK_DIRECTORY_PATTERN, SPLIT_MASK_DIRECTORY_PATTERN, _LABEL_DIRECTORY)
    )


def _replace_images(inventory: Inventory, image_root: Path) -> Inventory:
    images = Inventory.from_directory(image_root, inventory.origin).images
    return replace(inventory, images=images).remove_files(inventory.ignore_patterns)


def infer_in_memory_task(images: ImageSequence) -> TaskName:
    """Infer the task from the first non-empty label: a mask, boxes, names, or a class."""
    targets: Any = getattr(images, "targets", ())  # avoids decoding an image
    has_classes = len(targets) and isinstance(targets[0], int | np.integer)
    item_count = 0 if has_classes else min(len(list_memory_entries(images)), _MAX_EMPTY_LABELS)
    label = None
    for index in range(item_count):
        label = get_item_label(images, index)
        if not (isinstance(label, list) and not label):  # an empty list has objects or names
            break
    if has_objects(label):
        return "detection"
    shape = getattr(label, "shape", ())
    is_encoded = isinstance(label, Mapping) and "bytes" in label
    if is_encoded or isinstance(label, Image.Image) or sum(length > 1 for length in shape) > 1:
        return "segmentation"
    is_list = isinstance(label, list | tuple | set) and all(isinstance(x, str) for x in label)
    return "multilabel" if is_list else "classification"


def index_in_memory_annotations(
    images: ImageSequence, request: AnnotationRequest, origin: str
) -> DatasetIndex:
    """Index pairs of an image and its mask, or its objects in a form that `parse_objects` reads.

    Args:
        origin: The dataset's name in messages.
    """
    lock = threading.Lock()
    fetch = partial(fetch_item, images, ignore_orientation=True)
    image_infos = [
        AnnotatedImage(entry.name, partial(fetch, index, lock))
        for index, entry in enumerate(list_memory_entries(images))
    ]
    labels = [partial(fetch, index, lock, 1) for index in range(len(images))]
    pairs = list(zip(image_infos, labels, strict=True))
    if request.task == "segmentation":
        masks = [MaskPair(image, f"of {image.name}", (label,)) for image, label in pairs]
        return index_masks(masks, (), request.ignore_value, origin)
    sources = [
        ShapeSource(image, image.name, partial(_parse_in_memory_shapes, label, image.name))
        for image, label in pairs
    ]
    return index_shapes(ShapeDataset("the labels in memory", sources), "detection", origin)


def _parse_in_memory_shapes(load_label: Callable[[], object], image_name: str) -> ImageShapes:
    with wrap_parse_errors(File(f"The label of {image_name}", ""), "boxes and labels"):
        return ImageShapes(parse_objects(load_label()))
