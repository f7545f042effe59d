"""Read the labeled images of a table, and build the index of any image-level reading."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

from depara_probes.dataset import (
    ColumnTitles,
    Conflict,
    DatasetIndex,
    ImageRecord,
    Split,
    TableColumns,
    TaskName,
)
from depara_probes.discovery import ImageLocator
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.label_values import (
    BOOLEAN_CELLS,
    LabeledImage,
    LabelReading,
    build_labeled_entries,
    escape_label,
    get_source_key,
    is_missing,
    normalize_label_spellings,
    reject_ambiguous_separator,
    reject_fractional_labels,
    strip_thousands_separators,
    strip_zero_decimals,
    unescape_label,
)
from depara_probes.labels import columns
from depara_probes.labels.columns import (
    find_split_columns,
    has_object_rows,
    infer_path_splits,
    read_row_splits,
)
from depara_probes.labels.multilabel import (
    MultilabelTableError,
    build_multilabel_entries,
    find_multilabel_columns,
    is_multilabel_table,
    read_label_lists,
    require_class_columns,
)
from depara_probes.paths import is_image_name, normalize_name
from depara_probes.tables import MAX_INVALID_FRACTION, CsvRow, CsvTable

_MAX_LISTED_PROBLEMS = 5
_UNLABELED_TITLE = "Unlabeled"  # Roboflow's one-hot column of the images without a class
_GARBLED_WORD_PATTERN = re.compile(r"(?<!\w)[\xa1-\xff]{4,}(?!\w)")  # no Western word is one
_NESTED_CELL_PATTERN = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:|\[\s*\[""")
type ImageSources = ImageLocator | Mapping[str, Callable[[], object]]
"""Resolves a table's key column: to files, or to embedded images by row name."""


@dataclass(frozen=True)
class LabelReadOptions:
    """The task type and the values of `--label-column` and `--group-column`."""

    task: TaskName
    label_column: str | None = None
    group_column: str | None = None
    infer_task: bool = False
    """Whether `task` is only a default, which the files may override."""
    for_training: bool = True
    column_titles: ColumnTitles = field(default_factory=dict)


@dataclass(frozen=True)
class ColumnRoles:
    """Column indices by role. Multiple label columns are boolean."""

    label: Sequence[int]
    group: Sequence[int]
    split: Sequence[int]
    presence: Sequence[int] = ()
    """The column that marks the rows whose label is absent from the image."""

    def to_table_columns(self, table: CsvTable) -> TableColumns:
        """Return the roles by column title, with the unused columns."""
        roles = {"path": [table.key_column], **vars(self)}
        used = {
            role: tuple(map(table.get_title, indices)) for role, indices in roles.items() if indices
        }
        unused = columns.find_unused_columns(
            table, [*self.label, *self.group, *self.split, *self.presence]
        )
        return TableColumns(table.origin, used, tuple(map(table.get_title, unused)))


def find_column_roles(
    table: CsvTable, options: LabelReadOptions, *, require_labels: bool = True
) -> ColumnRoles:
    """Assign the label, group and split columns of `table`.

    Args:
        require_labels: Infer a label column, or raise, even if none has a conventional title.

    Raises:
        MultilabelTableError: The task type was not specified, and the table is multilabel.
        ProbeError: A role is missing or ambiguous.
    """
    inherited_label, inherited_group = (
        columns.find_titled_columns(table, options.column_titles.get(role, ()))
        for role in ("label", "group")
    )
    group = inherited_group if options.group_column is None else []
    if options.group_column not in (None, "none"):
        group = columns.resolve_columns(table, str(options.group_column), "--group-column")
    if options.infer_task and require_labels and has_object_rows(table):
        raise ProbeError(f"{table.origin} has a row for each object.")
    if (
        options.infer_task
        and require_labels
        and is_multilabel_table(table, options.label_column, group)
    ):
        raise MultilabelTableError(f"{table.origin} has several labels for an image.")
    if options.label_column is not None:
        label = columns.resolve_columns(table, options.label_column, "--label-column")
    elif len(inherited_label) == 1:
        label = inherited_label
    elif options.task == "multilabel":
        label = find_multilabel_columns(table, group)
    else:
        label = columns.find_named_label_columns(
            table, options.task, columns.find_unused_columns(table, group)
        )
        if len(label) > 1 and find_split_columns(table, label) == label:  # is_train and is_test
            label = []
    split = find_split_columns(table, columns.find_unused_columns(table, label + group))
    if require_labels and not label:
        label = columns.infer_label_column(
            table, options.task, columns.find_unused_columns(table, split + group)
        )
    if label and not split:
        columns.reject_invalid_split_flags(table, columns.find_unused_columns(table, label + group))
    if options.group_column is None and not group:
        has_classes = label and options.task == "classification"
        class_count = len(set(zip(*map(table.get_cells, label), strict=True))) if has_classes else 1
        group = columns.find_group_columns(
            table,
            columns.find_unused_columns(table, label + split),
            class_count,
            for_training=options.for_training,
        )
    presence = []
    if len(label) == 1 and options.task != "regression":
        unused_columns = columns.find_unused_columns(table, label + split + group)
        presence = columns.find_presence_column(table, label[0], unused_columns)
    if presence and options.infer_task and require_labels:
        references = table.get_cells(table.key_column)
        if len(set(references)) < len(references):
            raise MultilabelTableError(f"{table.origin} has a row for each image and label.")
    return ColumnRoles(label, group, split, presence)


def read_table_labels(
    table: CsvTable, roles: ColumnRoles, sources: ImageSources, options: LabelReadOptions
) -> LabelReading:
    """Read one labeled image per distinct row. Unlabeled test rows are omitted.

    A few rows with a missing file or label are left out, with a note.

    Raises:
        ProbeError: Many rows are invalid, or a class of the training table has no column.
    """
    references = table.get_cells(table.key_column)
    task = options.task
    is_multilabel = task == "multilabel"
    if is_multilabel and options.label_column is None:
        require_class_columns(table, options.column_titles.get("label", ()))
    labels = _read_row_labels(table, roles, task)
    splits = (
        read_row_splits(table, roles.split)
        if roles.split
        else infer_path_splits(references, labels)
    )
    pairs = set(zip(labels, splits, strict=True))
    if {pair for pair in pairs if pair[0] == "-1" or pair[1] == "test"} == {("-1", "test")}:
        labels = ["" if label == "-1" else label for label in labels]  # a placeholder
    has_test_labels = any(x and split == "test" for x, split in zip(labels, splits, strict=True))
    rows: dict[tuple[object, ...], int] = {}
    for index, key in enumerate(zip(references, labels, splits, strict=True)):
        rows.setdefault(key, index)
    reading = LabelReading(tables=[roles.to_table_columns(table)])
    groups = read_row_groups(table, roles)
    problems = []
    unannotated = []
    allows_unlabeled = (
        table.has_unlabeled_rows or roles.presence or _UNLABELED_TITLE in table.titles
    )
    for index in rows.values():
        row = table.rows[index]
        location = table.format_location(row)
        reference = references[index]
        label = labels[index]
        split = splits[index]
        is_annotated_split = split != "test" or has_test_labels
        cell = row.get_cell(roles.label[0]) if len(roles.label) == 1 else ""
        is_unknown = table.has_unlabeled_rows or (cell and is_missing(cell))
        if label or (is_multilabel and is_annotated_split and not is_unknown):
            try:
                name, source = _locate_image(sources, reference, location, label, split)
            except ProbeError as error:
                problems.append(str(error))
            else:
                image = LabeledImage(name, source, label, location, groups[index], split)
                reading.images.append(image)
        elif allows_unlabeled or split == "test":
            unannotated.append(reference)  # competitions publish their test images without labels
        else:
            problems.append(
                f"{location}: '{reference}' has no label{f', only {cell!r}' if cell else ''}. "
                "Add one, remove the row, or choose another column with --label-column."
            )
    if len(problems) > MAX_INVALID_FRACTION * len(rows):
        raise ProbeError(_format_problems(problems, len(rows)))
    if problems:
        causes = format_truncated_list([problem.partition(". ")[0] for problem in problems])
        reading.notes.append(f"Left out invalid rows ({len(problems)}): {causes}.")
    if roles.group and (ungrouped_count := sum(not image.group for image in reading.images)):
        reading.notes.append(f"Images with no group count as independent ({ungrouped_count}).")
    if unannotated:
        names = format_truncated_list(unannotated)
        reading.notes.append(f"Left out rows with no label ({len(unannotated)}): {names}.")
    images = reading.images
    if not roles.split and not any(splits):  # the rows may omit their directories
        splits = infer_path_splits(
            [image.name for image in images], [image.label for image in images]
        )
        images = [image._replace(split=split) for image, split in zip(images, splits, strict=True)]
    reading.images = images if is_multilabel else _normalize_table_labels(images, table, task)
    return reading


def _format_problems(problems: Sequence[str], row_count: int) -> str:
    """Join the messages of the first invalid rows, with each remedy stated once."""
    if len(problems) == 1:
        return problems[0]
    causes, _, remedies = zip(*(problem.partition(". ") for problem in problems), strict=True)
    return (
        f"{len(problems)} of {row_count} rows are invalid: "
        f"{format_truncated_list(causes, _MAX_LISTED_PROBLEMS)}. "
        f"{' '.join(list(dict.fromkeys(remedies))[:_MAX_LISTED_PROBLEMS])}"
    )


def _locate_image(
    sources: ImageSources, reference: str, location: str, label: str, split: Split | None
) -> tuple[str, str | Callable[[], object]]:
    if isinstance(sources, ImageLocator):
        return sources.locate(reference, location, label, split)
    return reference, sources[reference]


def _read_row_labels(table: CsvTable, roles: ColumnRoles, task: TaskName) -> list[str]:
    """Return each row's raw label or label list, or "" if it is missing."""
    if task == "multilabel":
        labels = read_label_lists(table, roles.label)
    else:
        labels = _read_label_cells(table, roles.label)
    if any(map(_NESTED_CELL_PATTERN.match, set(labels))):
        raise ProbeError(
            f"{table.origin}: the column {table.format_titles(roles.label)} holds nested objects, "
            "not labels. Choose another with --label-column."
        )
    if garbled := sorted(filter(_GARBLED_WORD_PATTERN.search, set(labels))):
        raise ProbeError(
            f"{table.origin}: the label {garbled[0]!r} looks like text in another code page than "
            "Windows-1252. Save the table as CSV UTF-8."
        )
    if not roles.presence:
        return labels
    absent_label = "[]" if task == "multilabel" else ""
    flags = table.get_cells(roles.presence[0])
    return [
        absent_label
        if columns.is_negative(flag)
        else json.dumps([label])
        if task == "multilabel" and label
        else label
        for label, flag in zip(labels, flags, strict=True)
    ]


def read_row_groups(table: CsvTable, roles: ColumnRoles) -> list[str | None]:
    """Return each row's group, joining multiple group columns with "/".

    Raises:
        AmbiguousGroupsError: The column looks like a spreadsheet's merged cells.
    """

    @cache
    def format_group(*cells: str) -> str | None:
        return (
            None
            if all(map(is_missing, cells))
            else "/".join(map(_parse_cell_text, map(strip_zero_decimals, cells)))
        )

    groups = [format_group(*map(row.get_cell, roles.group)) for row in table.rows]
    if len(roles.group) == 1 and _has_merged_cells(table, roles.group[0]):
        raise columns.AmbiguousGroupsError(
            f"{table.origin}: {table.format_titles(roles.group)} names each group once, above "
            "empty cells, as merged cells do. Fill it in every row, or give --group-column none."
        )
    return groups


def _has_merged_cells(table: CsvTable, column: int) -> bool:
    """Return whether each value of `column` occurs once, and empty cells follow most of them."""
    if table.titles[column] == "group":  # a sample of `--save-probe` may have one image of each
        return False
    cells = table.get_cells(column)
    names = list(filter(None, cells))
    block_count = sum(bool(cell) and not below for cell, below in pairwise(cells))
    is_unique = len(names) == len(set(names))
    return bool(cells[0]) and is_unique and block_count > max(2, len(names) / 2)


def _read_label_cells(table: CsvTable, label_columns: Sequence[int]) -> list[str]:
    """Return each row's raw label, or "" if it is missing."""
    if len(label_columns) > 1:
        return [_decode_one_hot_row(table, row, label_columns) for row in table.rows]
    cells = table.get_cells(label_columns[0])
    values = set(cells)
    missing = set(filter(is_missing, values))
    others = values - missing - {"NA"}
    if len(others) < 2 or not all(cell.isdecimal() and str(int(cell)) == cell for cell in others):
        missing.discard("NA")  # it may be North America, or sodium
    return ["" if cell in missing else cell for cell in cells]


def _decode_one_hot_row(table: CsvTable, row: CsvRow, one_hot: Sequence[int]) -> str:
    """Return the title of the one column set in `row`, or "". Any non-false value counts as set."""
    set_columns = [
        column for column in one_hot if BOOLEAN_CELLS.get(row.get_cell(column).lower(), True)
    ]
    if len(set_columns) > 1:
        raise ProbeError(
            f"{table.format_location(row)}: this image has several labels, "
            f"{table.format_titles(set_columns)}, "
            "and can have only one class. Correct the row, choose one column with --label-column, "
            "or pass --task multilabel."
        )
    title = table.get_title(set_columns[0]) if set_columns else ""
    return "" if title in ("", _UNLABELED_TITLE) else escape_label(title)


def _parse_cell_text(cell: str) -> str:
    return normalize_name(unescape_label(cell))


def _normalize_table_labels(
    images: list[LabeledImage], table: CsvTable, task: TaskName
) -> list[LabeledImage]:
    """Normalize the label text, and raise `ProbeError` on invalid labels."""
    if images and all(is_image_name(image.label) for image in images):
        raise ProbeError(
            f"{images[0].location}: the label {images[0].label} is an image, so this is a "
            "segmentation set."
        )
    if task == "classification":
        reject_fractional_labels(images)
    else:
        images = strip_thousands_separators(images)
        # Where spreadsheets use semicolons, 1.234 is often 1234. In any locale they can use tabs.
        has_integers = any(image.label.isdecimal() and len(image.label) == 3 for image in images)
        if table.delimiter == ";" or (table.delimiter == "\t" and has_integers):
            reject_ambiguous_separator(images, ".")
    return [image._replace(label=_parse_cell_text(image.label)) for image in images]


def index_image_labels(
    read_labels: Callable[[LabelReadOptions], LabelReading], options: LabelReadOptions, origin: str
) -> DatasetIndex:
    """Index the result of `read_labels`, which is called again if its table is multilabel.

    Args:
        origin: The dataset's display name in error messages.
    """
    try:
        reading = read_labels(options)
    except MultilabelTableError:
        options = replace(options, task="multilabel", infer_task=False)
        reading = read_labels(options)
    images = reading.images
    conflicts: list[Conflict] = []
    if options.task == "multilabel":
        entries = build_multilabel_entries(images)
    else:
        if options.task == "classification":
            images = normalize_label_spellings(images)
        entries = build_labeled_entries(images, options.task)
        if reading.tables:
            entries, conflicts = _remove_conflicts(entries, images, reading)
    return DatasetIndex(
        entries,
        origin,
        options.task,
        tuple(reading.tables),
        tuple(sorted({name for entry in entries for name in entry.classes})),
        tuple(dict.fromkeys(reading.notes)),
        claimed=frozenset(reading.claimed),
        excluded={reason: tuple(paths) for reason, paths in reading.excluded.items()},
        conflicts=tuple(conflicts),
    )


def _remove_conflicts(
    entries: list[ImageRecord], images: Sequence[LabeledImage], reading: LabelReading
) -> tuple[list[ImageRecord], list[Conflict]]:
    """Separate the files that have several labels, and record them in `reading.excluded`.

    Args:
        images: The rows from which `entries` were built, in the same order.

    Raises:
        ProbeError: So many files have several labels that the table may be multilabel.
    """
    indices_by_source = defaultdict(list)
    for index, entry in enumerate(entries):
        indices_by_source[get_source_key(entry.source)].append(index)
    clusters = [
        indices
        for indices in indices_by_source.values()
        if len(indices) > 1 and len({entries[index].label for index in indices}) > 1
    ]
    if len(clusters) > MAX_INVALID_FRACTION * len(indices_by_source):
        first = images[clusters[0][0]]
        second = next(images[i] for i in clusters[0] if images[i].label != first.label)
        raise ProbeError(
            f"{second.location}: {second.name} has the label {second.label!r}, but "
            f"{first.label!r} in {first.location}. In all, {len(clusters)} of "
            f"{len(indices_by_source)} images have several labels. Keep one label for each image, "
            "or pass --task multilabel."
        )
    conflicts = [
        Conflict(tuple(images[i].name for i in indices), tuple(images[i].label for i in indices))
        for indices in clusters
    ]
    first_entries = (entries[indices[0]] for indices in clusters)
    reading.exclude("images with several labels", ((e.name, str(e.source)) for e in first_entries))
    removed = {index for indices in clusters for index in indices}
    return [entry for index, entry in enumerate(entries) if index not in removed], conflicts
