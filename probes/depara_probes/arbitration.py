"""Read a directory or a label file with every reader, and keep the reading that explains most.

A reading is a `DatasetIndex`. It explains its images and the files that it claims.
"""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from depara_probes.annotations.common import AnnotationRequest
from depara_probes.annotations.discovery import index_annotation_directory, index_annotation_file
from depara_probes.dataset import DENSE_TASKS, DatasetIndex, TaskName
from depara_probes.discovery import (
    METADATA_DIRECTORY_PATTERN,
    File,
    ImageLocator,
    Inventory,
    is_ignored,
    list_files,
    list_nearby_documents,
)
from depara_probes.errors import (
    AmbiguousLayoutError,
    NoLabelsError,
    ProbeError,
    format_truncated_list,
)
from depara_probes.label_values import LabelReading, get_spelling_key
from depara_probes.labels.class_directories import DIRECTORY_LABEL_COLUMN
from depara_probes.labels.class_evidence import find_paired_classes
from depara_probes.labels.directories import read_directory_labels
from depara_probes.labels.exports import read_label_table
from depara_probes.labels.nearby_groups import apply_nearby_groups
from depara_probes.labels.tables import (
    LabelReadOptions,
    find_column_roles,
    index_image_labels,
    read_table_labels,
)
from depara_probes.paths import WRAPPER_DIRECTORY_PATTERN, find_split_in_name, parse_list_split
from depara_probes.split_files import apply_split_files
from depara_probes.tables import UNSUPPORTED_LABEL_SUFFIXES, infer_file_split
from depara_probes.unclaimed import list_explained_paths, record_unclaimed_files

_IMAGE_DIRECTORY_CLASS_PATTERN = re.compile(
    r"(jpeg|png)?(images?|imgs?)([ _-]?\d*|t[rs])|(train|val)\d{4}", re.IGNORECASE
)
_CAMEL_CASE_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])")
_MIN_ALTERNATIVE_FRACTION = 0.1
type _Outcome = DatasetIndex | ProbeError | None


def index_directory(inventory: Inventory, request: AnnotationRequest) -> DatasetIndex:
    """Index the labeled images of a directory, with its split files and its unclaimed files."""
    dataset = _choose_reading(
        request,
        inventory.origin,
        lambda options: read_directory_labels(inventory, options, request.image_root),
        lambda dense_request: index_annotation_directory(inventory, dense_request),
        inventory,
    )
    explained = list_explained_paths(dataset)
    documents = [file for file in inventory.dataset_documents if file.path not in explained]
    root = inventory.root
    if any(
        pattern.fullmatch(root.name)
        for pattern in (WRAPPER_DIRECTORY_PATTERN, METADATA_DIRECTORY_PATTERN)
    ):
        documents += [
            File(f"../{file.name}", file.path)
            for file in list_nearby_documents(root.parent)
            if file.path not in explained
            and not Path(file.path).is_relative_to(root)
            and not is_ignored(file.name, inventory.ignore_patterns)
        ]
    if documents:
        images = {os.path.normpath(file.path): file for file in inventory.non_mask_images}
        for file in _list_image_files(dataset):
            images.setdefault(os.path.normpath(file.path), file)
        dataset = apply_split_files(dataset, documents, list(images.values()))
    return record_unclaimed_files(dataset, inventory, has_explicit_task=request.task is not None)


def index_label_file(
    path: Path, origin: str, request: AnnotationRequest, ignore_patterns: tuple[str, ...]
) -> DatasetIndex:
    """Index the labeled images of a table or an annotation file, with the split files beside it.

    A table without groups takes them from the tables beside it.

    Args:
        origin: The file's display name in error messages.
        ignore_patterns: The glob patterns of `--ignore-files`.
    """
    split = infer_file_split(path)
    is_in_metadata = METADATA_DIRECTORY_PATTERN.fullmatch(path.parent.name)
    documents = [
        file
        for file in list_nearby_documents(path.parents[1] if is_in_metadata else path.parent)
        if file.path != str(path) and not is_ignored(file.name, ignore_patterns)
    ]

    def read_labels(options: LabelReadOptions) -> LabelReading:
        locator = ImageLocator(request.image_root or path.parent, split)
        table = read_label_table(path, origin, locator)
        reading = read_table_labels(table, find_column_roles(table, options), locator, options)
        own_documents = [x for x in documents if parse_list_split(x.stem) in (None, split)]
        apply_nearby_groups(reading, own_documents, locator, options)
        return reading

    dataset = _choose_reading(
        request,
        origin,
        read_labels,
        lambda dense_request: index_annotation_file(path, origin, dense_request, ignore_patterns),
        None,
    )
    entries = [entry for entry in dataset.entries if not is_ignored(entry.name, ignore_patterns)]
    dataset = replace(dataset, entries=entries)
    if split or any(entry.split for entry in entries):
        return dataset
    # The ids in a test.csv refer to other images than those of a train/ directory.
    images = [
        file for file in _list_image_files(dataset) if not find_split_in_name(_get_parent(file))
    ]
    return apply_split_files(dataset, documents, images)


def _get_parent(file: File) -> str:
    return os.path.basename(os.path.dirname(file.path))  # noqa: PTH119, PTH120 (pathlib is slow)


def _list_image_files(dataset: DatasetIndex) -> list[File]:
    return [File(e.name, e.source) for e in dataset.entries if isinstance(e.source, str)]


def build_label_options(request: AnnotationRequest) -> LabelReadOptions:
    """Build the options for image-level labels. A `request.task` of None is inferred."""
    return LabelReadOptions(
        request.task or "classification",
        request.label_column,
        request.group_column,
        request.task is None,
        request.for_training,
        request.column_titles,
    )


def _choose_reading(
    request: AnnotationRequest,
    origin: str,
    read_labels: Callable[[LabelReadOptions], LabelReading],
    read_annotations: Callable[[AnnotationRequest], DatasetIndex | None],
    inventory: Inventory | None,
) -> DatasetIndex:
    """Return the image-level reading or the reading of masks or boxes.

    Args:
        inventory: The files of a directory, or None if the source is a label file.
    """
    if request.task in DENSE_TASKS:
        if dense_reading := read_annotations(request):
            return dense_reading
        raise _build_no_annotations_error(origin, request.task)
    options = build_label_options(request)
    labeled = _capture_error(lambda: index_image_labels(read_labels, options, origin))
    if isinstance(labeled, DatasetIndex) and not labeled.entries:
        labeled = NoLabelsError(
            f"{origin}: found no labeled images. Pass a directory with a subdirectory of images "
            "for each class, or a CSV with the columns path and label."
        )
    if isinstance(labeled, DatasetIndex) and (request.task or request.label_column):
        return labeled
    annotated = _capture_error(lambda: read_annotations(replace(request, task=None)))
    if isinstance(labeled, DatasetIndex):
        return _compare_readings(labeled, annotated, inventory)
    assert labeled is not None
    if isinstance(annotated, DatasetIndex):
        if request.task:
            raise ProbeError(
                f"{origin} is a {annotated.task} set, and has no labels for {request.task}. "
                f"{labeled}"
            )
        image_count = len(inventory.non_mask_images) if inventory else 0
        is_partial = 2 * len(annotated.entries) < image_count
        if not (is_partial and isinstance(labeled, AmbiguousLayoutError)):
            return annotated
    if isinstance(annotated, ProbeError) and not isinstance(labeled, AmbiguousLayoutError):
        raise annotated
    unsupported = inventory.find_by_suffix(*UNSUPPORTED_LABEL_SUFFIXES) if inventory else []
    if unsupported:
        raise ProbeError(
            f"{labeled} The format of {format_truncated_list([file.name for file in unsupported])} "
            "is not supported: convert any labels there to a CSV with the columns path and label."
        ) from labeled
    if inventory and isinstance(labeled, NoLabelsError):
        sidecars = sorted(set(list_files(inventory.documents)) - set(inventory.dataset_documents))
        if sidecars:
            raise NoLabelsError(
                f"{labeled} Files such as {sidecars[0].name} are in no supported format."
            ) from labeled
    raise labeled


def _capture_error(read: Callable[[], DatasetIndex | None]) -> _Outcome:
    try:
        return read()
    except ProbeError as error:
        return error


def _compare_readings(
    labeled: DatasetIndex, annotated: _Outcome, inventory: Inventory | None
) -> DatasetIndex:
    """Return the reading that explains more files. A tie goes to `annotated`.

    Raises:
        ProbeError: The masks or boxes of many images would be left out, or are invalid.
    """
    is_plausible = _has_plausible_labels(labeled)
    if annotated is None:
        if not labeled.tables and any(
            map(_IMAGE_DIRECTORY_CLASS_PATTERN.fullmatch, labeled.classes)
        ):
            raise AmbiguousLayoutError(
                f"{labeled.origin}: the directories {format_truncated_list(labeled.classes)} do "
                "not look like classes. Pass the directory of the masks as --masks, a CSV with the "
                f"columns path and label, or --label-column {DIRECTORY_LABEL_COLUMN}."
            )
        if not labeled.tables and (names := find_paired_classes(labeled)):
            raise AmbiguousLayoutError(
                f"{labeled.origin}: the files of {names[0]}/ and {names[1]}/ pair up by name, so "
                "they could be versions of the same images, not classes. If they are classes, pass "
                f"--label-column {DIRECTORY_LABEL_COLUMN}. Otherwise pass masks as --masks, or a "
                "CSV with the columns path and label."
            )
        return labeled
    explained = list_explained_paths(labeled)
    remedy = f"For the image-level labels, pass --task {labeled.task}."
    if isinstance(annotated, ProbeError):
        if not is_plausible or isinstance(annotated, AmbiguousLayoutError):
            raise annotated
        if inventory and _count_annotation_files(inventory, explained) > (
            _MIN_ALTERNATIVE_FRACTION * len(labeled.entries)
        ):
            raise ProbeError(f"{annotated} {remedy}") from annotated
        return labeled
    if not is_plausible:
        return annotated
    if _covers_annotations(labeled, annotated, inventory):
        note = f"It also has {annotated.task} labels. For those, pass --task {annotated.task}."
        other_files = list_explained_paths(annotated) - {
            os.path.normpath(file.path) for file in _list_image_files(annotated)
        }
        return replace(labeled, claimed=labeled.claimed | other_files, notes=(*labeled.notes, note))
    paths = {file.path for file in inventory.files} if inventory else explained
    if len(list_explained_paths(annotated) & paths) >= len(explained & paths):
        return replace(annotated, notes=(remedy, *annotated.notes))
    if len(annotated.entries) > _MIN_ALTERNATIVE_FRACTION * len(labeled.entries):
        is_all_test = all(entry.split == "test" for entry in annotated.entries)
        detail = " (all in the test split)" if is_all_test else ""
        raise AmbiguousLayoutError(
            f"{labeled.origin} has {labeled.task} labels for {len(labeled.entries)} images, and "
            f"{annotated.task} labels for {len(annotated.entries)}{detail}. Choose with "
            f"--task {labeled.task} or --task {annotated.task}."
        )
    return labeled


def _count_annotation_files(inventory: Inventory, explained: set[str]) -> int:
    """Count the masks and sidecar files of `inventory` whose paths are not in `explained`."""
    others = {*inventory.non_mask_images, *inventory.dataset_documents}
    return sum(file not in others and file.path not in explained for file in inventory.files)


def _covers_annotations(
    labeled: DatasetIndex, annotated: DatasetIndex, inventory: Inventory | None
) -> bool:
    """Return whether the image-level labels describe the same images and objects as `annotated`.

    That holds for a label column of all its images, and for directories named after its classes.
    """
    if labeled.tables and labeled.tables[0].used.get("label"):
        is_export = Path(labeled.tables[0].file).suffix in (".json", ".xml")
        return len(labeled.entries) >= len(annotated.entries) and not is_export
    if inventory and inventory.without_masks[1]:
        return False
    object_names = [get_spelling_key(name) for name in annotated.classes if not name.isdecimal()]
    # `TomatoBlight` and `blackbird` end a word with the object's name, unlike `carpark`.
    directory_names = (get_spelling_key(_CAMEL_CASE_PATTERN.sub(" ", x)) for x in labeled.classes)
    patterns = [re.compile(" ?".join(map(re.escape, x)) + "(e?s)?(?![a-z])") for x in object_names]
    match_count = sum(any(x.search(name) for x in patterns) for name in directory_names)
    return 2 * match_count >= len(labeled.classes)


def _has_plausible_labels(dataset: DatasetIndex) -> bool:
    """Return False for a single class, mostly unique classes, or structural directory names."""
    names = dataset.classes
    if dataset.task != "classification":
        return True
    if dataset.tables:
        return 1 < len(names) <= len(dataset.entries) / 2
    return len(names) > 1 and not (
        all(map(find_split_in_name, names))
        or any(map(_IMAGE_DIRECTORY_CLASS_PATTERN.fullmatch, names))
    )


def _build_no_annotations_error(origin: str, task: TaskName | None) -> ProbeError:
    mask_hint = "masks named as their images (in a directory such as masks/, or in --masks), or "
    return ProbeError(
        f"{origin}: found no labels for {task}. It needs "
        f"{mask_hint if task == 'segmentation' else ''}the files of COCO, YOLO, Pascal VOC, CVAT, "
        "LabelMe or Label Studio. If the images are elsewhere, pass their directory as "
        "--image-root."
    )
