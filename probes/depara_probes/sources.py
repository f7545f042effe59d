"""Index a directory, a file or in-memory images without decoding, and infer the task type."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast, get_args

from PIL import Image

from depara_probes.annotations.common import AnnotationRequest
from depara_probes.annotations.discovery import index_in_memory_annotations, infer_in_memory_task
from depara_probes.arbitration import build_label_options, index_directory, index_label_file
from depara_probes.columnar import (
    COLUMNAR_SUFFIXES,
    Columns,
    LazyColumn,
    read_columnar_files,
    to_columns,
)
from depara_probes.dataset import (
    BUILT_IN,
    DENSE_TASKS,
    HOLDOUT_ORDER,
    ColumnTitles,
    DatasetIndex,
    ImageRecord,
    TaskName,
)
from depara_probes.discovery import File, ImageLocator, Inventory
from depara_probes.errors import NoLabelsError, ProbeError, format_truncated_list
from depara_probes.groups import infer_groups
from depara_probes.image_folder import infer_file_groups
from depara_probes.image_lists import read_image_list
from depara_probes.label_values import LabelReading, get_source_key, reject_continuous_labels
from depara_probes.labels.columns import read_row_splits
from depara_probes.labels.directories import iter_label_files
from depara_probes.labels.tables import (
    ImageSources,
    LabelReadOptions,
    find_column_roles,
    index_image_labels,
    read_row_groups,
    read_table_labels,
)
from depara_probes.memory import (
    ImageSequence,
    LabeledSequence,
    get_unlabeled_sequence,
    list_memory_entries,
    read_memory_groups,
    read_memory_labels,
    reject_random_items,
    to_image_sequence,
)
from depara_probes.name_splits import infer_name_splits
from depara_probes.paths import is_image_name, is_test_split_path, normalize_name
from depara_probes.probe_files import read_probe_file, select_probe_entries
from depara_probes.tables import (
    infer_file_split,
    is_output_file,
    is_table,
    read_image_table,
)
from depara_probes.unclaimed import (
    describe_unclaimed,
    record_unclaimed_files,
    reject_blocking_files,
)
from depara_probes.unlabeled import apply_table_groups, index_unlabeled_columns

BUILT_IN_IMAGE_COUNT = 200
_BUILT_IN_DIRECTORY = Path(__file__).with_name("photos")
_PathLike = str | os.PathLike[str]
type Source = _PathLike | ImageSequence
"""A directory, a file that lists or contains images, or in-memory images."""
_IN_MEMORY = "in memory"
_MAX_FIGURE_COUNT = 100  # a directory with more image files is not read from Parquet or .npz


def list_builtin_entries() -> list[ImageRecord]:
    """Return a record for each built-in image, without exposing the installation path."""
    return [
        ImageRecord(path.name, partial(_load_builtin_image, path))
        for path in sorted(_BUILT_IN_DIRECTORY.glob("*.jpg"))
    ]


def _load_builtin_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.copy()


def list_images(
    source: Source | None,
    *,
    image_root: _PathLike | None = None,
    ignore_files: str | None = None,
    group_column: str | None = None,
) -> DatasetIndex:
    """Index unlabeled images without decoding them, with the groups of their table.

    Args:
        source: A directory, a list file, one image, in-memory images, or None for the built-in
            probe.
        image_root: The base directory of a list's paths. Defaults to the list's directory.
        ignore_files: Comma-separated glob patterns of the files of a directory to ignore.
        group_column: As for `list_labeled_images`.
    """
    if source is None:
        return DatasetIndex(list_builtin_entries(), BUILT_IN)
    root = _resolve_directory(image_root, "--image-root")
    if not isinstance(source, str | os.PathLike):
        if columns := to_columns(source):
            return index_unlabeled_columns(columns, _IN_MEMORY, root or Path.cwd(), group_column)
        return _build_unlabeled_index(list_memory_entries(to_image_sequence(source)), _IN_MEMORY)
    with _open_source(source) as (path, origin):
        inventory = _build_inventory(path, origin, _parse_patterns(ignore_files))
        if columns := _read_embedded_images(path, origin, inventory)[0]:
            return index_unlabeled_columns(columns, origin, root or path.parent, group_column)
        if inventory:
            entries = [ImageRecord(*image) for image in inventory.non_mask_images]
            dataset = _build_unlabeled_index(entries, origin)
            tables = ((file.table, file.locator) for file in iter_label_files(inventory, root))
            dataset = apply_table_groups(dataset, tables, group_column)
            return record_unclaimed_files(dataset, inventory, has_explicit_task=False)
        if is_image_name(path.name):
            return _build_unlabeled_index([ImageRecord(origin, str(path))], origin)
        root = root or path.parent
        dataset = _build_unlabeled_index(read_image_list(path, origin, root), origin)
        locator = ImageLocator(root, infer_file_split(path))
        own_table = [(read_image_table(path, origin, locator), locator)] if is_table(path) else []
        return apply_table_groups(dataset, own_table, group_column)


def list_labeled_images(
    source: Source,
    task: TaskName | None = None,
    *,
    for_training: bool = True,
    allow_unclaimed: bool = False,
    label_column: str | None = None,
    group_column: str | None = None,
    image_root: _PathLike | None = None,
    masks: _PathLike | None = None,
    ignore_value: int | str | None = None,
    ignore_files: str | None = None,
    duplicates: str = "auto",
    column_titles: ColumnTitles | None = None,
) -> DatasetIndex:
    """Index labeled images without decoding them.

    Args:
        source: A directory, a label file, or labeled images in memory.
        task: None infers the task type from the files; numeric labels are then classes.
        for_training: Apply `require_trainable`. A test set may have a single label.
        allow_unclaimed: Do not raise for unclaimed files that could change labels or splits.
        label_column: Comma-separated titles or 1-based numbers; `folder` and `subfolder` select a
            directory level.
        group_column: Comma-separated titles or 1-based numbers; `none` disables groups.
        image_root: The base directory of a table's paths. Defaults to the table's directory.
        masks: The directory of the segmentation masks.
        ignore_value: The mask value that belongs to no class, or `none`.
        ignore_files: Comma-separated glob patterns of the files to ignore.
        duplicates: `exact` turns off the detection of near-duplicates.
        column_titles: Those of the training set. A table that has such columns uses them.
    """
    if task not in (None, *get_args(TaskName)):
        raise ProbeError(
            f"--task must be one of {format_truncated_list(get_args(TaskName), 9)}, not {task!r}."
        )
    if masks is not None or ignore_value is not None:
        if task not in (None, "segmentation"):
            raise ProbeError(f"--masks and --ignore-value have no effect on {task}.")
        task = "segmentation"
    request = AnnotationRequest(
        task,
        _resolve_directory(masks, "--masks"),
        None if ignore_value is None else str(ignore_value),
        label_column,
        group_column,
        _resolve_directory(image_root, "--image-root"),
        for_training,
        column_titles or {},
    )
    images = None
    if isinstance(source, str | os.PathLike):
        dataset = _index_path(source, request, ignore_files)
    elif columns := to_columns(source):
        dataset = _index_columns(columns, request, _IN_MEMORY, Path.cwd())
    else:
        images = to_image_sequence(source)
        dataset = _index_memory(images, request, _IN_MEMORY)
        reject_random_items(images)
    dataset = infer_name_splits(_require_entries(dataset))
    dataset = _resolve_splits(dataset, for_training=for_training)
    if dataset.task == "segmentation" and len(dataset.classes) < 2:
        raise ProbeError(
            f"{dataset.origin}: the masks need at least two classes, but have "
            f"{len(dataset.classes)}. Check them, and --ignore-value."
        )
    if not allow_unclaimed:
        reject_blocking_files(dataset)
    if for_training:
        require_trainable(dataset)
    notes = (*describe_unclaimed(dataset), *dataset.notes)
    dataset = infer_groups(replace(dataset, notes=notes, duplicates=duplicates), group_column)
    if images is None or dataset.group_source:
        return dataset
    return infer_file_groups(dataset, get_unlabeled_sequence(images))


def require_trainable(dataset: DatasetIndex) -> None:
    """Raise `ProbeError` unless `dataset` has two distinct labels outside its test split."""
    origin = dataset.origin
    entries = [entry for entry in dataset.entries if entry.split != "test"]
    if not entries:
        raise ProbeError(
            f"{origin}: all {len(dataset.entries)} labeled images are in the test split, which is "
            "never used for ranking or training. Label other images, or pass the test directory "
            "itself."
        )
    if dataset.task in DENSE_TASKS:
        return
    if dataset.tables and dataset.task == "classification":
        reject_continuous_labels(dataset.entries, origin)
    if len({entry.label for entry in entries}) > 1:
        return
    if dataset.task == "multilabel":
        raise ProbeError(f"{origin}: all images have the same labels. Some must differ.")
    noun = "value" if dataset.task == "regression" else "class"
    scope = " outside the test split" if len(entries) < len(dataset.entries) else ""
    raise ProbeError(
        f"{origin}: there is only one {noun}, {entries[0].label!r}{scope}. At least 2 are "
        "required: pass the parent of the class directories, or a CSV with distinct labels. "
        "If these images have masks, pass their directory as --masks."
    )


def _resolve_splits(dataset: DatasetIndex, *, for_training: bool) -> DatasetIndex:
    """Keep a repeated file only in its most held-out split, and drop one that holds out all images.

    A test split is only dropped if it is for training and the source's own path names it.
    """
    splits = {entry.split for entry in dataset.entries}
    if len(splits) > 1:
        entry_by_source: dict[object, ImageRecord] = {}
        for entry in dataset.entries:
            key = get_source_key(entry.source)
            other = entry_by_source.setdefault(key, entry)
            if HOLDOUT_ORDER.index(entry.split) > HOLDOUT_ORDER.index(other.split):
                entry_by_source[key] = entry
        return replace(dataset, entries=list(entry_by_source.values()))
    is_explicit_test = for_training and is_test_split_path(dataset.origin)
    is_kept = splits == {"train"} and dataset.task not in DENSE_TASKS
    if is_kept or splits == {None} or (splits == {"test"} and not is_explicit_test):
        return dataset
    return replace(dataset, entries=[replace(entry, split=None) for entry in dataset.entries])


def _index_path(
    source: _PathLike, request: AnnotationRequest, ignore_files: str | None
) -> DatasetIndex:
    """Index the labeled images of a directory or a file."""
    patterns = _parse_patterns(ignore_files)
    with _open_source(source) as (path, origin):
        path = Path(os.path.normpath(path)) if path.name == ".." else path
        inventory = _build_inventory(path, origin, patterns)
        columns, files = _read_embedded_images(path, origin, inventory)
        if columns:
            dataset = _index_columns(columns, request, origin, path.parent)
            paths = tuple(file.path for file in files)
            dataset = replace(dataset, claimed=frozenset(paths), documents=paths)
            if inventory:
                return record_unclaimed_files(
                    dataset, inventory, has_explicit_task=bool(request.task)
                )
            return dataset
        if is_image_name(path.name) and not inventory:
            raise NoLabelsError(f"{origin} is one image. Pass a directory or a label file.")
        if inventory:
            dataset = index_directory(inventory, request)
        elif probe := read_probe_file(path, origin):
            return _index_probe_file(*probe, origin, request)
        else:
            dataset = index_label_file(path, origin, request, patterns)
    if dataset.task not in DENSE_TASKS:
        return dataset
    options = {"source": path, **vars(request), "task": dataset.task, "ignore_files": ignore_files}
    return replace(dataset, read_options={key: str(x) for key, x in options.items() if x})


def _parse_patterns(ignore_files: str | None) -> tuple[str, ...]:
    patterns = (pattern.strip().replace("\\", "/") for pattern in (ignore_files or "").split(","))
    return tuple(pattern.removeprefix("./").rstrip("/") for pattern in patterns if pattern)


def _build_inventory(path: Path, origin: str, patterns: tuple[str, ...]) -> Inventory | None:
    """List the files of `path` that match none of `patterns`, or return None for a file."""
    return Inventory.from_directory(path, origin).remove_files(patterns) if path.is_dir() else None


def _read_embedded_images(
    path: Path, origin: str, inventory: Inventory | None
) -> tuple[Columns | None, list[File]]:
    """Read a Parquet, Arrow or `.npz` file, or a directory's if they hold most of its images.

    Returns:
        The columns or None, and the files that were read.
    """
    if inventory is None:
        is_columnar = path.suffix.lower() in COLUMNAR_SUFFIXES
        return read_columnar_files([(origin, path)]) if is_columnar else None, []
    files = [
        file
        for file in inventory.dataset_documents
        if file.basename.endswith(COLUMNAR_SUFFIXES)
        and not (file.basename.startswith("cache-") or is_output_file(Path(file.path)))
    ]
    image_count = sum(map(len, inventory.images.values()))
    if not files or image_count > _MAX_FIGURE_COUNT:
        return None, []
    subsets = {
        file.name if file.basename.endswith(".npz") else "/".join(file.directory_parts)
        for file in files
        if not file.split
    }
    if len(subsets) > 1 and not image_count:
        raise ProbeError(
            f"{origin} holds several datasets: {format_truncated_list(sorted(subsets))}. Pass one."
        )
    try:
        columns = read_columnar_files([(file.name, Path(file.path)) for file in files])
    except ProbeError:
        if not image_count:
            raise
        return None, []
    is_dataset = len(subsets) < 2 and columns.loaders and len(columns.names) > image_count
    return (columns, files) if is_dataset else (None, [])


def _index_columns(
    columns: Columns, request: AnnotationRequest, origin: str, root: Path
) -> DatasetIndex:
    """Index `columns` as a table. Relative paths start from `--image-root`, or else `root`."""
    locator = ImageLocator(request.image_root or root)
    table = columns.to_table(origin, locator)
    options = build_label_options(request)
    image_title = table.titles[table.key_column]
    dense_labels = columns.find_dense_labels(image_title, request.label_column)
    if columns.loaders and dense_labels is not None and request.task in (None, *DENSE_TASKS):
        images = LabeledSequence(LazyColumn(columns.loaders[image_title]), dense_labels)
        dataset = _index_memory(images, request, origin)
        roles = find_column_roles(table, replace(options, label_column=None), require_labels=False)
        rows = zip(
            columns.names,
            read_row_groups(table, roles),
            read_row_splits(table, roles.split),
            strict=True,
        )
        fields = {f"item {index}": row for index, row in enumerate(rows)}
        entries = []
        for entry in dataset.entries:
            name, group, split = fields[entry.name]
            entries.append(replace(entry, name=name, group=group, split=split))
        return replace(dataset, entries=entries)
    if request.task in DENSE_TASKS:
        raise ProbeError(f"{origin} has no column of embedded masks or objects for {request.task}.")
    sources: ImageSources = columns.build_row_sources(origin) if columns.loaders else locator

    def read_labels(options: LabelReadOptions) -> LabelReading:
        return read_table_labels(table, find_column_roles(table, options), sources, options)

    return index_image_labels(read_labels, options, origin)


def _index_memory(images: ImageSequence, request: AnnotationRequest, origin: str) -> DatasetIndex:
    """Index in-memory (image, label) pairs, with the groups of a `LabeledSequence`."""
    task = request.task or infer_in_memory_task(images)
    if task in DENSE_TASKS:
        dataset = index_in_memory_annotations(images, replace(request, task=task), origin)
    else:
        dataset = index_image_labels(
            lambda _: read_memory_labels(images, task), LabelReadOptions(task), origin
        )
    groups = read_memory_groups(images)
    if groups is None or request.group_column == "none":
        return dataset
    names = (entry.name for entry in list_memory_entries(images))
    group_by_name = dict(zip(names, groups, strict=True))
    entries = [replace(entry, group=group_by_name[entry.name]) for entry in dataset.entries]
    return replace(dataset, entries=entries)


def _index_probe_file(
    read_options: dict[str, str], paths: list[str], origin: str, request: AnnotationRequest
) -> DatasetIndex:
    """Index the images of a `--save-probe` file, with the `read_options` that it recorded."""
    task = request.task or cast(TaskName | None, read_options.get("task"))
    if task not in DENSE_TASKS or "source" not in read_options:
        raise ProbeError(f"{origin} lists masks or boxes, and must say where they are.")
    request = AnnotationRequest(
        task,
        request.masks or _resolve_directory(read_options.get("masks"), "--masks"),
        request.ignore_value or read_options.get("ignore_value"),
        read_options.get("label_column"),
        request.group_column or read_options.get("group_column"),
        _resolve_directory(read_options.get("image_root"), "--image-root"),
    )
    dataset = _index_path(read_options["source"], request, read_options.get("ignore_files"))
    return select_probe_entries(dataset, paths, origin)


def _resolve_directory(path: _PathLike | None, option: str) -> Path | None:
    """Return `path` as an absolute directory. `option` names its flag in error messages."""
    if path is None:
        return None
    directory = Path(path).expanduser().absolute()
    if not directory.is_dir():
        raise ProbeError(f"{option} must be a directory, and '{path}' is not one.")
    return directory


@contextmanager
def _open_source(source: _PathLike) -> Iterator[tuple[Path, str]]:
    """Yield the absolute path and display name of `source`; convert `OSError` to `ProbeError`."""
    origin = normalize_name(os.fspath(source))
    path = Path(source).expanduser().absolute()
    try:
        if not origin or not path.exists():
            raise ProbeError(f"There is no directory or file '{origin}'. Check the path.")
        yield path, origin
    except OSError as error:
        failed_path = normalize_name(str(error.filename or origin))
        raise ProbeError(f"Cannot read {failed_path}: {error.strerror}.") from error


def _build_unlabeled_index(entries: list[ImageRecord], origin: str) -> DatasetIndex:
    return _require_entries(DatasetIndex(entries, origin))


def _require_entries(dataset: DatasetIndex) -> DatasetIndex:
    if not dataset.entries:
        raise ProbeError(
            f"{dataset.origin}: found no {'labeled ' if dataset.task else ''}images. "
            "Give JPEG, PNG, WebP, BMP, TIFF, GIF or AVIF images."
        )
    return dataset
