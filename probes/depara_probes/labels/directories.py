"""Read a directory's labels from its class subdirectories, its tables, or both."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from depara_probes.dataset import HOLDOUT_ORDER, Split, get_column_titles
from depara_probes.discovery import File, ImageLocator, Inventory, list_files, select_subtree
from depara_probes.errors import ProbeError
from depara_probes.groups import is_subject_name
from depara_probes.label_values import (
    BOOLEAN_CELLS,
    LabeledImage,
    LabelReading,
    get_spelling_key,
    is_number,
)
from depara_probes.labels.class_directories import (
    DIRECTORY_LABEL_COLUMN,
    SUBDIRECTORY_LABEL_COLUMN,
    read_class_directories,
)
from depara_probes.labels.columns import (
    AmbiguousGroupsError,
    find_label_candidates,
    find_split_columns,
    find_unused_columns,
    is_categorical,
    is_group_title,
    read_row_splits,
)
from depara_probes.labels.exports import LABEL_TABLE_SUFFIXES, read_label_table
from depara_probes.labels.tables import (
    ColumnRoles,
    LabelReadOptions,
    find_column_roles,
    read_row_groups,
    read_table_labels,
)
from depara_probes.paths import DOCUMENTATION_FILE_PATTERN, find_split_in_name, parse_list_split
from depara_probes.tables import (
    CsvTable,
    NoImageColumnError,
    is_output_file,
    normalize_title,
)

_LABEL_FILE_PATTERN = re.compile(r"meta|label|classes|annot|ground.?truth", re.IGNORECASE)
_DIRECTORY_LEVELS = (DIRECTORY_LABEL_COLUMN, SUBDIRECTORY_LABEL_COLUMN)


class LabelFile(NamedTuple):
    """A table found in the dataset directory, with the context needed to resolve its paths."""

    file: File
    table: CsvTable
    locator: ImageLocator
    directory: str
    """The base directory of its paths, relative to the dataset root: empty, or such as `train/`."""
    split: Split | None


def read_directory_labels(
    inventory: Inventory, options: LabelReadOptions, image_root: Path | None
) -> LabelReading:
    """Read the image-level labels of a directory.

    Args:
        image_root: The base directory of the tables' paths. Defaults to each table's directory.
    """
    files = list(iter_label_files(inventory, image_root))
    if len(files) == 1 and _is_titled_table_of_all_images(files[0], inventory):
        files = [files[0]._replace(split=files[0].file.split)]
    label_files = _select_label_files(files, options)
    reading: LabelReading | None
    if options.label_column in _DIRECTORY_LEVELS:
        tree = inventory.without_masks[0]
        reading = read_class_directories(tree, inventory.origin, options.label_column)
        _apply_metadata_files(reading, files, replace(options, label_column=None), is_explicit=True)
        return reading
    reading = _read_directories_unless_overridden(inventory, files, label_files, options)
    if reading is not None:
        label_files = [file for file in label_files if _has_held_out_labels(file, reading, options)]
    if reading is None or label_files:
        directory_reading = _read_training_directories(inventory, label_files)
        reading = _merge_label_files(label_files, options, directory_reading)
        label_paths = {file.file.path for file in label_files}
        files = [file for file in files if file.file.path not in label_paths]
    _apply_metadata_files(
        reading, files, replace(options, label_column=None), is_explicit=bool(options.label_column)
    )
    return reading


def _is_titled_table_of_all_images(file: LabelFile, inventory: Inventory) -> bool:
    """Return whether a split's word is only part of a title, as in `Field test 2024.csv`."""
    return " " in file.file.stem and len(file.table.rows) >= len(inventory.non_mask_images)


def _read_directories_unless_overridden(
    inventory: Inventory,
    files: Sequence[LabelFile],
    label_files: Sequence[LabelFile],
    options: LabelReadOptions,
) -> LabelReading | None:
    """Read the class directories, or return None if `label_files` hold the labels instead.

    Args:
        files: All tables of the directory.
    """
    try:
        reading = read_class_directories(inventory.without_masks[0], inventory.origin, None)
    except ProbeError:
        if not label_files:
            raise
        return None
    has_column_option = options.label_column or options.group_column not in (None, "none")
    if has_column_option and not files:
        raise ProbeError(
            f"{inventory.origin} holds no table of its images, so there is no column for "
            "--label-column or --group-column. Pass the table itself, with this directory as "
            "--image-root."
        )
    has_classes = len({image.label for image in reading.images}) > 1
    if label_files and (options.label_column or not has_classes):
        return None
    index_by_path = build_path_index(reading.images) if label_files else {}
    is_overridden = any(
        _has_other_labels(file, reading, match_table_rows(index_by_path, file), options)
        for file in label_files
        if _has_conventional_name(file.file)
    )
    if is_overridden:
        return None
    for file in label_files:
        if not _has_conventional_name(file.file):
            _reject_unnamed_label_column(
                file, reading, match_table_rows(index_by_path, file), options
            )
    return reading


def _reject_unnamed_label_column(
    file: LabelFile, reading: LabelReading, rows: dict[int, int], options: LabelReadOptions
) -> None:
    """Raise `ProbeError` if a table of any name may label images whose directories are sources.

    That is so if it has a single other column, or if the directories are named like `patient_07`.
    """
    if 2 * len(rows) <= len(reading.images):
        return
    has_subjects = all(map(is_subject_name, {image.label for image in reading.images}))
    titles = [file.table.header[column] for column in find_unused_columns(file.table)]
    is_only_column = len(titles) == 1 and not (
        is_group_title(titles[0]) or re.search("fold|date|time", titles[0])
    )
    if has_subjects or is_only_column:
        _has_other_labels(file, reading, rows, options)


def _has_held_out_labels(file: LabelFile, reading: LabelReading, options: LabelReadOptions) -> bool:
    """Return whether `file` gives the classes of `reading` to held-out images that it lacks.

    A single class could be a placeholder.
    """
    if file.split not in ("val", "test") or match_table_rows(
        build_path_index(reading.images), file
    ):
        return False
    columns = find_column_roles(file.table, options, require_labels=False).label
    cells = {get_spelling_key(x) for column in columns for x in file.table.get_cells(column) if x}
    return len(cells) > 1 and cells <= {get_spelling_key(x.label) for x in reading.images}


def _apply_metadata_files(
    reading: LabelReading,
    files: Sequence[LabelFile],
    options: LabelReadOptions,
    *,
    is_explicit: bool,
) -> None:
    """Apply the groups and splits of `files`. A table with other labels stays unclaimed.

    Args:
        is_explicit: Whether the user chose the source of the labels, so that others are irrelevant.
    """
    index_by_path = build_path_index(reading.images) if files else {}
    for file in files:
        rows = match_table_rows(index_by_path, file)
        try:
            roles = find_column_roles(file.table, options, require_labels=False)
            if is_explicit or not roles.label or _has_same_labels(file, roles.label, reading, rows):
                apply_table_metadata(reading, file, roles, rows, options)
        except ProbeError as error:
            hides_groups = rows and isinstance(error, AmbiguousGroupsError)
            if hides_groups or _has_conventional_name(file.file):
                raise


def build_path_index(images: Sequence[LabeledImage]) -> dict[str, int]:
    """Map each image's normalized path to its index."""
    return {os.path.normpath(str(image.source)): index for index, image in enumerate(images)}


def _has_conventional_name(file: File) -> bool:
    return bool(_LABEL_FILE_PATTERN.search(file.stem) or parse_list_split(file.stem))


def iter_label_files(inventory: Inventory, image_root: Path | None) -> Iterator[LabelFile]:
    """Yield the documents that are tables of the images."""
    tree, mask_evidence = inventory.without_masks
    is_flat = len(tree) == 1 and not mask_evidence
    image_directories = {parts[:depth] for parts in tree for depth in range(len(parts) + 1)}

    def list_images_below(parts: tuple[str, ...]) -> list[File]:
        return list_files(select_subtree(tree, parts))

    for file in inventory.dataset_documents:
        is_list = file.basename.endswith(".txt")
        if (
            not file.basename.endswith(LABEL_TABLE_SUFFIXES)
            or (is_list and not (_has_conventional_name(file) or is_flat))
            or DOCUMENTATION_FILE_PATTERN.search(file.stem)
            or "imagesets" in map(str.lower, file.directory_parts)
            or is_output_file(Path(file.path))
        ):
            continue
        # The paths in meta/labels.csv start from the nearest directory that has images.
        base_parts = file.directory_parts
        while base_parts and base_parts not in image_directories:
            base_parts = base_parts[:-1]
        name_split = parse_list_split(file.stem)
        base = Path(file.path).parents[len(file.directory_parts) - len(base_parts)]
        locator = (
            ImageLocator(image_root, name_split)
            if image_root
            else ImageLocator(base, name_split, partial(list_images_below, base_parts))
        )
        try:
            table = read_label_table(
                Path(file.path), str(Path(inventory.origin, file.name)), locator
            )
        except NoImageColumnError:
            continue
        except ProbeError:
            if _has_conventional_name(file) and not is_list:
                raise
            continue  # it stays unclaimed
        if is_list and not _has_conventional_name(file) and not _is_class_list(table):
            continue
        if file.basename == "val_annotations.txt":  # Tiny ImageNet's, with a box after the label
            table = replace(table, titles=["", "label", *table.titles[2:]])
        directory = "".join(f"{part}/" for part in base_parts)
        yield LabelFile(file, table, locator, directory, file.split or name_split)


def _is_class_list(table: CsvTable) -> bool:
    return len(table.titles) == 2 and is_categorical(table, 1 - table.key_column)


def _select_label_files(files: Sequence[LabelFile], options: LabelReadOptions) -> list[LabelFile]:
    """Return the `files` that most likely hold labels, by their columns and then by their names."""

    def has_other_column(file: LabelFile) -> bool:
        columns = find_unused_columns(file.table)
        return len(columns) > len(find_split_columns(file.table, columns))

    def has_label_column(file: LabelFile) -> bool:
        column_options = replace(options, group_column="none")
        try:
            roles = find_column_roles(file.table, column_options, require_labels=False)
        except ProbeError:
            return options.label_column is None  # reading it will report the ambiguity
        return bool(roles.label)

    def is_labeled_or_only_table(file: LabelFile) -> bool:
        """Also accept a split's table without a label title, if no other of that split has one."""
        if has_label_column(file):
            return True
        return bool(file.split) and not any(
            has_label_column(other) for other in selected if other.split == file.split
        )

    selected = list(files)
    for predicate in (
        has_other_column,
        is_labeled_or_only_table if options.label_column else bool,
        lambda file: _has_conventional_name(file.file),
        is_labeled_or_only_table,
    ):
        selected = list(filter(predicate, selected)) or selected
    stems = {file.file.stem for file in selected}
    # A trainval list repeats the train and val lists beside it.
    return [
        file
        for file in selected
        if "trainval" not in file.file.stem
        or file.file.stem.replace("trainval", "train") not in stems
    ]


def _read_training_directories(inventory: Inventory, files: Sequence[LabelFile]) -> LabelReading:
    """Label by class directory if `files` cover only val and test, as in Tiny ImageNet."""
    splits = {file.split for file in files}
    if not splits <= {"val", "test"}:
        return LabelReading()
    remaining = {
        parts: images
        for parts, images in inventory.without_masks[0].items()
        if not splits & set(map(find_split_in_name, parts[:2]))
    }
    return read_class_directories(remaining, inventory.origin, None)


def _merge_label_files(
    files: Sequence[LabelFile], options: LabelReadOptions, reading: LabelReading
) -> LabelReading:
    """Read one table per split or directory, and add its images to `reading`."""
    for index, file in enumerate(files):
        for other in files[:index]:
            is_disjoint = not (
                file.directory.startswith(other.directory)
                or other.directory.startswith(file.directory)
            )
            if not is_disjoint and (file.split == other.split or None in (file.split, other.split)):
                raise ProbeError(
                    f"Both {other.table.origin} and {file.table.origin} could hold the labels. "
                    "Pass the intended file instead of the directory, or exclude the other with "
                    "--ignore-files."
                )
    for document, table, locator, directory, split in sorted(
        files, key=lambda file: HOLDOUT_ORDER.index(file.split)
    ):
        if split in ("val", "test") and reading.tables:
            options = replace(options, column_titles=get_column_titles(reading.tables))
        try:
            roles = find_column_roles(table, options)
        except ProbeError:
            if split != "test" or not reading.images:
                raise
            continue  # competitions publish their test images without labels
        if split == "test" and reading.tables and not _has_training_labels(table, roles, reading):
            continue
        table_reading = read_table_labels(table, roles, locator, options)
        reading.images += [
            image._replace(name=directory + image.name, split=image.split or split)
            for image in table_reading.images
        ]
        reading.tables += table_reading.tables
        reading.notes += table_reading.notes
        reading.claimed.add(document.path)
    return reading


def _has_training_labels(table: CsvTable, roles: ColumnRoles, reading: LabelReading) -> bool:
    """Return whether a test table's label columns have the titles or the classes of `reading`."""
    titles = set(map(normalize_title, reading.tables[0].used["label"]))
    if titles & {normalize_title(table.get_title(column)) for column in roles.label}:
        return True
    cells = set(map(get_spelling_key, table.get_cells(roles.label[0]))) - {""}
    classes = {get_spelling_key(image.label) for image in reading.images}
    # Numbers and flags could be any attribute, and a single class could be a placeholder.
    names = {cell for cell in cells if not (is_number(cell) or cell in BOOLEAN_CELLS)}
    return len(names) > 1 and cells <= classes


def _has_other_labels(
    file: LabelFile, reading: LabelReading, rows: dict[int, int], options: LabelReadOptions
) -> bool:
    """Return whether the table's labels differ from the class directories of `reading`.

    Args:
        rows: The table's row index for each index of `reading.images` that it lists.

    Raises:
        ProbeError: It is ambiguous which of the two holds the labels.
    """
    table = file.table
    roles = find_column_roles(table, options, require_labels=False)
    if roles.label:
        return not _has_same_labels(file, roles.label, reading, rows)
    candidates = find_label_candidates(
        table, options.task, find_unused_columns(table, [*roles.split, *roles.group])
    )
    if options.task == "classification":
        candidates = [column for column in candidates if is_categorical(table, column)]
    if candidates and not any(_has_same_labels(file, [x], reading, rows) for x in candidates):
        raise ProbeError(
            f"{table.origin}: the labels could be the directory names, or in "
            f"{table.format_titles(candidates)}. Choose a column with --label-column, or pass "
            f"--label-column {DIRECTORY_LABEL_COLUMN}."
        )
    return False


def _has_same_labels(
    file: LabelFile, columns: Sequence[int], reading: LabelReading, rows: dict[int, int]
) -> bool:
    """Return whether the values of `columns` correspond one-to-one to the labels of `reading`."""
    pairs = {
        (tuple(map(file.table.rows[row].get_cell, columns)), reading.images[index].label)
        for index, row in rows.items()
    }
    return len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})


def apply_table_metadata(
    reading: LabelReading,
    file: LabelFile,
    roles: ColumnRoles,
    rows: dict[int, int],
    options: LabelReadOptions,
) -> None:
    """Set the groups and splits of `reading` from the table's `rows`, and claim the table.

    A file such as `test.csv` stays unclaimed, so that it is applied as a split file.
    """
    is_partial = not _has_conventional_name(file.file) and 2 * len(rows) < len(reading.images)
    if is_partial and options.group_column is None:  # such as the output of --save-probe
        roles = replace(roles, group=())
    groups = read_row_groups(file.table, roles)
    splits = read_row_splits(file.table, roles.split)
    for index, row in rows.items():
        image = reading.images[index]
        split = "test" if image.split == "test" else splits[row] or image.split
        reading.images[index] = image._replace(group=groups[row] or image.group, split=split)
    if rows and (roles.group or roles.split or _has_conventional_name(file.file)):
        reading.tables.append(replace(roles, label=()).to_table_columns(file.table))
    has_splits = roles.split or not re.search("split|fold|partition", file.file.stem)
    if rows and has_splits and not parse_list_split(file.file.stem):
        reading.claimed.add(file.file.path)


def match_table_rows(index_by_path: dict[str, int], file: LabelFile) -> dict[int, int]:
    """Map the index of each image that `file` lists to the index of its row."""
    rows = {}
    for row, reference in enumerate(file.table.get_cells(file.table.key_column)):
        matches = file.locator.find(reference)
        if len(matches) > 1:  # one name in several class directories
            matches = [
                match
                for match in matches
                if Path(match.path).parent.name in file.table.rows[row].cells
            ]
        if len(matches) == 1 and (path := os.path.normpath(matches[0].path)) in index_by_path:
            rows[index_by_path[path]] = row
    return rows
