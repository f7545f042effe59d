"""Read multilabel tables: boolean columns, or delimited lists in one cell."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from depara_probes.dataset import ImageRecord
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.label_values import (
    BOOLEAN_CELLS,
    LabeledImage,
    get_source_key,
    is_missing,
    normalize_label_spellings,
)
from depara_probes.labels import columns
from depara_probes.labels.columns import find_split_columns
from depara_probes.paths import normalize_name
from depara_probes.tables import CsvTable, normalize_title

_LABEL_SEPARATORS = (";", "|", "\n", ",", "+", " ")
_PUNCTUATION_PATTERN = re.compile(r"\s*[;|,\n]\s*")
_UNAMBIGUOUS_SEPARATORS = (";", "|")  # the others also occur within class names
_BRACKETED_PATTERN = re.compile(r"\[.*\]|\(.*,.*\)|\{.*\}", re.DOTALL)
_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?\d+,\d+")
_FLOAT_ITEM_PATTERN = re.compile(r"[\[(, ]\d+\.\d+[]), ]")
_MAX_LITERAL_LENGTH = 10_000
_SIGNED_BOOLEAN_CELLS = {"1": True, "-1": False}  # CelebA's encoding
_MIN_REPEATED_FRACTION = 0.1  # of the rows; fewer are corrections to a table of lists
_MAX_ERROR_FRACTION = 0.02  # up to this fraction of non-one-hot rows counts as typos


def are_label_lists(cells: Collection[str]) -> bool:
    """Return whether distinct `cells` are label lists, unlike names such as `sea lion`."""
    cells = [cell for cell in cells if cell]
    if cells and all(_BRACKETED_PATTERN.fullmatch(cell) for cell in cells):
        return not any(map(_FLOAT_ITEM_PATTERN.search, cells))
    if all(_DECIMAL_COMMA_PATTERN.fullmatch(cell) or cell.isdecimal() for cell in cells):
        return False
    return any(_is_label_separator(separator, cells) for separator in _LABEL_SEPARATORS)


def split_cells(cells: Collection[str], *, has_row_per_label: bool) -> dict[str, list[str]]:
    """Map each distinct cell to its labels, using one separator for all `cells`.

    Multi-hot vectors such as `[0, 1, 1]` give class indices.

    Args:
        has_row_per_label: Whether images recur, so that a space separates only on clear evidence.
    """
    literals = {cell: _parse_list_literal(cell) for cell in cells}
    unparsed = {cell: cell.strip("[]") for cell, labels in literals.items() if labels is None}
    texts = list(unparsed.values())
    present = [
        candidate for candidate in _LABEL_SEPARATORS if any(candidate in text for text in texts)
    ]
    separator = next(
        (
            candidate
            for candidate in present
            if candidate in _UNAMBIGUOUS_SEPARATORS or _is_label_separator(candidate, texts)
        ),
        None,
    )
    name_characters = "+ " if has_row_per_label else "+"
    separator = separator or next((x for x in present if x not in name_characters), ";")
    parts = _split_mixed_separators({x: _split_cell(unparsed[x], separator) for x in unparsed})
    lists = {cell: parts[cell] if labels is None else labels for cell, labels in literals.items()}
    widths = {len(labels) for labels in lists.values()} - {0}
    if len(widths) == 1 and min(widths) > 2 and set().union(*lists.values()) == {"0", "1"}:
        return {
            cell: [str(index) for index, flag in enumerate(flags) if flag == "1"]
            for cell, flags in lists.items()
        }
    return lists


def _split_mixed_separators(lists: dict[str, list[str]]) -> dict[str, list[str]]:
    """Split each label that is only other labels with punctuation between them."""
    names = set[str]().union(*lists.values())
    parts_by_name = {name: _PUNCTUATION_PATTERN.split(name) for name in names}
    parts_by_name = {x: parts if names >= {*parts} else [x] for x, parts in parts_by_name.items()}
    return {
        cell: [part for name in labels for part in parts_by_name[name]]
        for cell, labels in lists.items()
    }


def _is_label_separator(separator: str, cells: Collection[str]) -> bool:
    """Return whether the split parts behave as labels: they recur, in varying count or order."""
    lists = [_split_cell(cell, separator) for cell in cells]
    counts = Counter(part for parts in lists for part in set(parts))
    positions = {(part, position) for parts in lists for position, part in enumerate(parts)}
    multi_part = [parts for parts in lists if len(parts) > 1]
    if not multi_part or (len(set(map(len, lists))) == 1 and len(positions) == len(counts)):
        return False
    if separator in _UNAMBIGUOUS_SEPARATORS:
        return max(counts.values()) > 1
    standalone = {parts[0] for parts in lists if len(parts) == 1}
    if 2 * sum(standalone.issuperset(parts) for parts in multi_part) > len(multi_part):
        return True
    return len(lists) > (2 if separator == " " else 1) * len(counts)


def _split_cell(cell: str, separator: str) -> list[str]:
    return [name for part in cell.split(separator) if (name := part.strip().strip("'\""))]


def _parse_list_literal(cell: str) -> list[str] | None:
    """Parse a JSON or Python list literal. Return None otherwise, as for NumPy's `['a' 'b']`."""
    if _BRACKETED_PATTERN.fullmatch(cell) and len(cell) < _MAX_LITERAL_LENGTH and "' '" not in cell:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                items = parse(cell)
                is_list = isinstance(items, list | tuple | set)
                if is_list and all(isinstance(item, str | int) for item in items):
                    return [name for item in items if (name := str(item).strip())]
    return None


class MultilabelTableError(ProbeError):
    """A table that was read as classification but is multilabel."""


def is_multilabel_table(
    table: CsvTable, label_column: str | None, used_columns: Sequence[int]
) -> bool:
    """Return whether `table` is unambiguously multilabel.

    Args:
        label_column: The value of `--label-column`, if any.
        used_columns: Columns that already have another role.
    """
    if label_column is not None:
        label_columns = columns.resolve_columns(table, label_column, "--label-column")
    else:
        label_columns = find_multilabel_columns(table, used_columns)
    if len(label_columns) == 1:
        return are_label_lists(set(table.get_cells(label_columns[0])))
    if not label_columns or (
        label_column and not all(_get_boolean_mapping(table, column) for column in label_columns)
    ):
        return False
    if label_column is None:
        candidates = _find_multilabel_candidates(table, used_columns)
        alternatives = [
            column
            for column in candidates
            if column not in label_columns and columns.is_categorical(table, column)
        ]
        one_hot = columns.find_named_label_columns(
            table, "classification", columns.find_unused_columns(table, used_columns)
        )
        if len(label_columns) <= 2 * len(alternatives) or (one_hot and one_hot != label_columns):
            return False
    counts = [len(json.loads(text)) for text in read_label_lists(table, label_columns) if text]
    return len(counts) - counts.count(1) >= max(2, _MAX_ERROR_FRACTION * len(counts))


def find_multilabel_columns(table: CsvTable, used_columns: Sequence[int]) -> list[int]:
    """Return a column such as `labels`, or else the boolean columns, or else the list column."""
    candidates = _find_multilabel_candidates(table, used_columns)
    boolean_columns = [column for column in candidates if _is_mostly_boolean(table, column)]
    other_columns = [
        column
        for column in candidates
        if column not in boolean_columns and "box" not in table.header[column]
    ]
    for task in ("multilabel", "classification"):
        with suppress(ProbeError):  # of two such columns, at most one holds lists
            if matches := columns.find_named_label_columns(table, task, other_columns):
                return matches
    list_columns = [
        column for column in other_columns if are_label_lists(set(table.get_cells(column)))
    ]
    valid_count = sum(bool(_get_boolean_mapping(table, column)) for column in boolean_columns)
    if len(list_columns) == 1 and valid_count < 2:
        return list_columns
    return boolean_columns if len(boolean_columns) > 1 else []


def require_class_columns(table: CsvTable, titles: Sequence[str]) -> None:
    """Raise `ProbeError` if `table` has only some of a training table's class columns, `titles`.

    A missing column could mean that no image has the class, or that it was not annotated.
    """
    missing = [title for title in titles if normalize_title(title) not in table.header]
    if 0 < len(missing) < len(titles):
        raise ProbeError(
            f"{table.origin} has no column for {format_truncated_list(list(map(repr, missing)))}, "
            "which the training table has. Add it, with 0 for each image without that class."
        )


def read_label_lists(table: CsvTable, label_columns: Sequence[int]) -> list[str]:
    """Return each row's raw cell, or a JSON list of its set boolean columns; "" if blank."""
    if len(label_columns) == 1:
        return ["" if is_missing(cell) else cell for cell in table.get_cells(label_columns[0])]
    titles = list(map(table.get_title, label_columns))
    mappings = [_get_boolean_mapping(table, column) for column in label_columns]
    for column, mapping in zip(label_columns, mappings, strict=True):
        if not mapping:
            columns.require_boolean_cells(table, column, "leave the column out of --label-column")

    def format_label_list(cells: tuple[str, ...]) -> str:
        is_set = (mapping[cell.lower()] for mapping, cell in zip(mappings, cells, strict=True))
        return json.dumps(
            [title for title, selected in zip(titles, is_set, strict=True) if selected]
        )

    rows = list(zip(*map(table.get_cells, label_columns), strict=True))
    texts = {cells: format_label_list(cells) if any(cells) else "" for cells in set(rows)}
    return [texts[cells] for cells in rows]


def build_multilabel_entries(images: Sequence[LabeledImage]) -> list[ImageRecord]:
    """Return one record per image and split, with the union of the labels of its rows."""
    keys = [(get_source_key(image.source), image.split) for image in images]
    has_row_per_label = len(set(keys)) < (1 - _MIN_REPEATED_FRACTION) * len(keys)
    lists = split_cells({image.label for image in images}, has_row_per_label=has_row_per_label)
    single_label_images = [
        image._replace(label=name) for image in images for name in lists[image.label]
    ]
    names = {
        raw.label: normalize_name(normalized.label)
        for raw, normalized in zip(
            single_label_images, normalize_label_spellings(single_label_images), strict=True
        )
    }
    merged: dict[object, tuple[LabeledImage, set[str]]] = {}
    for image, key in zip(images, keys, strict=True):
        _, labels = merged.setdefault(key, (image, set()))
        labels.update(names[name] for name in lists[image.label])
    return [
        ImageRecord(image.name, image.source, tuple(sorted(labels)), image.group, image.split)
        for image, labels in merged.values()
    ]


def _find_multilabel_candidates(table: CsvTable, used_columns: Sequence[int]) -> list[int]:
    candidates = columns.find_label_candidates(
        table, "multilabel", columns.find_unused_columns(table, used_columns)
    )
    splits = find_split_columns(table, candidates)
    boolean_columns = [column for column in candidates if _get_boolean_mapping(table, column)]
    # Among many boolean columns, `train` is a class and not a split.
    is_class = len(boolean_columns) > 4 and [table.header[column] for column in splits] == ["train"]
    return [column for column in candidates if is_class or column not in splits]


def _is_mostly_boolean(table: CsvTable, column: int) -> bool:
    """Tolerate typos, `NA` and -1 (uncertain), so they are reported and the column is not lost."""
    cells = list(filter(None, table.get_cells(column)))
    invalid = [cell for cell in cells if cell.lower() not in BOOLEAN_CELLS]
    if {*invalid} <= {"-1", "-1.0"}:
        return True
    typo_count = sum(not is_missing(cell) for cell in invalid)
    max_typos = max(len(table.rows) > 4, _MAX_ERROR_FRACTION * len(table.rows))
    return len(invalid) < len(cells) and typo_count <= max_typos


def _get_boolean_mapping(table: CsvTable, column: int) -> dict[str, bool]:
    """Return the cell-to-bool mapping of a boolean `column`, or {} for any other column."""
    cells = {cell.lower() for cell in set(table.get_cells(column))}
    return next(
        (
            mappings
            for mappings in (BOOLEAN_CELLS, _SIGNED_BOOLEAN_CELLS)
            if cells <= mappings.keys()
        ),
        {},
    )
