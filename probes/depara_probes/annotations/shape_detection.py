"""Find the formats in which a dataset has boxes or outlines, and choose among them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from depara_probes.annotations.coco import convert_coco_annotation, read_coco_export
from depara_probes.annotations.common import (
    AnnotatedImage,
    AnnotationRequest,
    ImageFinder,
    read_file_header,
    read_json,
    read_xml,
    wrap_parse_errors,
)
from depara_probes.annotations.labeling_tools import (
    read_cvat_export,
    read_label_studio_export,
    read_labelme,
    read_voc,
)
from depara_probes.annotations.shapes import (
    AnnotationExport,
    ImageShapes,
    ShapeDataset,
    ShapeSource,
    match_exports,
    match_sidecars,
)
from depara_probes.annotations.tables import AnnotationTable, read_table_export
from depara_probes.annotations.yolo import read_yolo
from depara_probes.annotations.yolo_config import YAML_SUFFIXES
from depara_probes.discovery import File, Inventory
from depara_probes.errors import ProbeError

_OTHER_COCO_TASKS = re.compile(r"(captions|person_keypoints|panoptic|stuff|image_info)_.*")
_EXPORT_MARKER = re.compile(
    rb'<annotations|"(images|annotations|categories|licenses|info|annotation_id|\w+labels)"'
)
_MAX_SNIFFED_SIDECARS = 20
_MAX_UNCOVERED_FRACTION = 0.1


def find_shapes(
    inventory: Inventory,
    request: AnnotationRequest,
    tables: Sequence[AnnotationTable],
    images: Sequence[File],
    explicit_file: File | None = None,
) -> ShapeDataset | None:
    """Read the shapes of `explicit_file`, or else of the format that labels the most images.

    Args:
        tables: The object tables. They often summarize another format, which then comes first.
        images: The images that the user asked for, which may be a subset of the inventory's.

    Raises:
        ProbeError: If another format labels many images that the chosen one does not.
    """
    finder = ImageFinder(inventory.non_mask_images, allow_external=request.image_root is None)
    if explicit_file and explicit_file.basename.endswith(YAML_SUFFIXES):
        return read_yolo(inventory, images, explicit_file, request.task)
    if explicit_file:
        candidates = (
            [_read_tables(tables, finder)] if tables else _read_exports([explicit_file], finder)
        )
        return next(iter(candidates), None)
    documents = find_export_files(inventory, finder)
    preferred = [file for file in documents if not _OTHER_COCO_TASKS.fullmatch(file.stem)]
    xml_files = inventory.find_by_suffix(".xml")
    json_files = inventory.find_by_suffix(".json")
    candidates = [
        *_read_exports(preferred or documents, finder),
        _read_sidecars(xml_files, finder, b"<annotation", "Pascal VOC's XML", read_voc),
        read_yolo(inventory, images, None, request.task),
        _read_sidecars(json_files, finder, b'"shapes"', "LabelMe's JSON", read_labelme),
    ]
    datasets = list(filter(None, candidates)) or list(filter(None, [_read_tables(tables, finder)]))
    return _select_dataset(datasets, inventory.origin) if datasets else None


def find_export_files(inventory: Inventory, finder: ImageFinder) -> list[File]:
    """Return the JSON and XML files whose header has a key of an export of many images."""
    return [
        file
        for file in inventory.find_by_suffix(".json", ".xml")
        if not finder.has_image_for(file) and _EXPORT_MARKER.search(read_file_header(file))
    ]


def _get_labeled_paths(dataset: ShapeDataset) -> set[str]:
    """Return the images that `dataset` has an annotation for, or leaves out on purpose."""
    paths = {str(source.image_info.source) for source in dataset.sources} - dataset.assumed_empty
    return paths.union(*dataset.excluded.values())


def _select_dataset(datasets: Sequence[ShapeDataset], origin: str) -> ShapeDataset:
    """Select the first dataset that labels the most images."""
    best = max(datasets, key=lambda dataset: len(_get_labeled_paths(dataset)))
    labeled_paths = _get_labeled_paths(best)
    uncovered_paths = set()
    for other in datasets:
        uncovered = [
            source
            for source in other.sources
            if source.image_info.source not in labeled_paths and source.read().shapes
        ]
        if len(uncovered) > _MAX_UNCOVERED_FRACTION * len(labeled_paths):
            raise ProbeError(
                f"{origin} has labels in both {best.title} and {other.title}, and only the latter "
                f"has those of {len(uncovered)} images, such as {uncovered[0].image_info.name}. "
                "Convert them to one format, or exclude one with --ignore-files."
            )
        uncovered_paths |= {source.image_info.source for source in uncovered}
    sources = [source for source in best.sources if source.image_info.source not in uncovered_paths]
    return replace(best, sources=sources)


def _read_tables(tables: Sequence[AnnotationTable], finder: ImageFinder) -> ShapeDataset | None:
    dataset = match_exports("a table", list(map(read_table_export, tables)), finder)
    return dataset and replace(dataset, tables=[table.used_columns for table in tables])


def _read_exports(files: Sequence[File], finder: ImageFinder) -> list[ShapeDataset | None]:
    """Read one dataset for each export format among `files`."""
    exports = defaultdict(list)
    for file in files:
        for format_name, export in _iter_exports(file):
            if export:
                exports[format_name].append(export)
    return [match_exports(name, exports[name], finder) for name in sorted(exports)]


def _iter_exports(file: File) -> Iterator[tuple[str, AnnotationExport | None]]:
    """Yield each format that `file` could be in, with the result of reading it as such."""
    if file.basename.endswith(".xml"):
        root = read_xml(file)
        readers = {"CVAT's XML": partial(read_cvat_export, file, root)}
    else:
        data = read_json(file, convert_coco_annotation)
        readers = {
            "COCO's JSON": partial(read_coco_export, file, data),
            "Label Studio's JSON": partial(read_label_studio_export, file, data),
        }
    for format_name, read in readers.items():
        with wrap_parse_errors(file, format_name):
            export = read()
        yield format_name, export


def _read_sidecars(
    files: Sequence[File],
    finder: ImageFinder,
    marker: bytes,
    title: str,
    read: Callable[[File], ImageShapes],
) -> ShapeDataset | None:
    """Read per-image annotation files, if `marker` occurs in the header of one of the first few.

    Args:
        title: The format's name in messages.
        read: Parses one file. It is called lazily.
    """
    first_files = islice(filter(finder.has_image_for, files), _MAX_SNIFFED_SIDECARS)
    if not any(marker in read_file_header(file) for file in first_files):
        return None
    sidecars, unmatched = match_sidecars(files, finder)
    unmatched_labels = [file for file in unmatched if marker in read_file_header(file)]
    return ShapeDataset(
        title,
        [
            ShapeSource(AnnotatedImage(*image), file.name, partial(read, file))
            for image, file in sidecars.items()
        ],
        unmatched=[file.name for file in unmatched_labels],
        claimed=[file.path for file in (*sidecars.values(), *unmatched_labels)],
    )
