"""Infer which table columns hold the labels, groups, splits and bounding boxes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from depara_probes.dataset import Split, TaskName
from depara_probes.errors import NoLabelsError, ProbeError
from depara_probes.label_values import BOOLEAN_CELLS, is_missing, is_number
from depara_probes.paths import find_split_in_name, parse_split_name, strip_common_directories
from depara_probes.tables import CsvTable, normalize_title

_SPLIT_TITLE_PATTERN = re.compile(r"(data)?(split|set|subset|partition)(name|type)?")
_SPLIT_FLAG_PATTERN = re.compile(r"(?:is|in|for)?(.*?)(?:image|img)?")
_LABEL_TITLES: dict[TaskName, tuple[tuple[str, ...], ...]] = {
    "classification": (
        ("label",),
        ("labels", "target", "class", "classname", "category"),
        ("labelname", "classlabel", "categoryname", "choice"),
        ("labelid", "classid", "categoryid"),
    ),
    "regression": (("label",), ("labels", "target", "value", "score")),
    "multilabel": (("labels", "tags", "classes", "categories", "findinglabels"),),
}
_GROUP_WORDS = "group|patient|video|participant|specimen"
_GROUP_ID_WORDS = "subject|lesion|case|study|series|slide|session|sequence|clip|scene"
_PERSON_TITLE_PATTERN = re.compile(
    r"(id)?(patient|participant)|ptid|mrn|.*subject(u?id|no|nr|num|number)"
    r"|.*(patient(en)?|participant)(u?id|no|nr|num|number|nummer|code|key)"
)
_GROUP_TITLE_PATTERN = re.compile(
    rf"{_GROUP_WORDS}|.*({_GROUP_WORDS}|{_GROUP_ID_WORDS})(u?id|no|nr|num|number)"
    rf"|(patient|video)name|{_PERSON_TITLE_PATTERN.pattern}"
)
# These may also be labels or attributes, so they are groups only if their values are numbered.
_WEAK_PERSON_TITLE_PATTERN = re.compile(r"case|pid|(subject|person|donor|individual)(id|code|key)?")
_WEAK_GROUP_TITLE_PATTERN = re.compile(
    rf"({_GROUP_ID_WORDS}|person|donor|individual)(name|instanceuid)?"
    rf"|{_WEAK_PERSON_TITLE_PATTERN.pattern}"
)
_ID_COLUMN_PATTERN = re.compile(r"(?i:(.*[\W_])?u?id|index|unnamed.*)|.*[a-z]I[dD]")
_CLASS_ID_PATTERN = re.compile(
    r"(label|class|category|target|type|species|taxon|breed|variety|disease|diagnosis|defect"
    r"|grade|landmark|brand|style|genre)id"
)
_PREFIXED_ID_PATTERN = re.compile(r"id[\W_](?!date|conf|score).+", re.IGNORECASE)  # `id_animal`
_ATTRIBUTE_TITLES = ("sex", "gender", "date", "notes", "comment")  # `group` may be the label then
_PRESENCE_TITLE_PATTERN = re.compile(r"confidence|(is)?(presen(t|ce)|positive)")
_MIN_ONE_HOT_FRACTION = 0.8
_MIN_TEST_FRACTION = 0.05  # fewer cells that say "test" are remarks
_BOX_LIST_TITLES = ("bbox", "bboxes", "box", "boxes")
_CORNER_BOX_TITLES = (
    "xmin ymin xmax ymax",
    "x1 y1 x2 y2",
    "left top right bottom",
    "xtl ytl xbr ybr",
)
_SIZED_BOX_TITLES = (
    "x y w h",
    "x y width height",
    "bboxx bboxy bboxwidth bboxheight",
    "left top width height",
)


class AmbiguousGroupsError(ProbeError):
    """A table's groups are unclear, as when none of several group columns contains the others."""


def find_split_columns(table: CsvTable, unused_columns: Sequence[int]) -> list[int]:
    """Return the column of split names, or else the boolean split columns, such as `is_valid`."""
    matches = [column for column in unused_columns if table.header[column] == "split"]
    matches = matches or [column for column in unused_columns if _is_split_column(table, column)]
    if len({tuple(map(parse_split_name, table.get_cells(column))) for column in matches}) > 1:
        raise ProbeError(
            f"{table.origin}: several columns could hold the splits: "
            f"{table.format_titles(matches)}. "
            "Rename the intended one to 'split'."
        )
    return (
        matches[:1]
        or [column for column in unused_columns if _get_flag_split(table, column)]
        or [column for column in unused_columns if _is_imperfect_split_column(table, column)][:1]
    )


def find_presence_column(table: CsvTable, label_column: int, columns: Sequence[int]) -> list[int]:
    """Return the one of `columns` in which 0 means that the row's label is absent, or [].

    Open Images calls it `Confidence`.

    Raises:
        ProbeError: Images have several rows, which differ in a boolean column of unknown meaning.
    """
    if len(set(table.get_cells(label_column))) < 2 or _is_boolean_column(table, label_column):
        return []
    references = table.get_cells(table.key_column)
    image_count = len(set(references))
    unknown_columns = []
    for column in columns:
        cells = table.get_cells(column)
        if not any(map(is_negative, set(cells))):
            continue
        if _PRESENCE_TITLE_PATTERN.fullmatch(table.header[column]):
            return [column]
        is_flag = {cell.lower() for cell in cells} <= {*BOOLEAN_CELLS, "-1"}
        if is_flag and len(set(zip(references, cells, strict=True))) > image_count:
            unknown_columns.append(column)
    label_count = len(set(table.get_cells(label_column)))
    unknown_columns = [  # a column that encodes the class is redundant
        column
        for column in unknown_columns
        if len(set(zip(*map(table.get_cells, (label_column, column)), strict=True))) > label_count
    ]
    if unknown_columns and not find_object_columns(table)[0]:
        raise ProbeError(
            f"{table.origin}: {table.format_titles(unknown_columns)} differs between the rows of "
            "an image. If 0 means that the row's label is absent, rename it to 'present'. "
            "Otherwise remove it."
        )
    return []


def is_negative(cell: str) -> bool:
    """Return whether `cell` is 0, -1, false or no."""
    return cell == "-1" or (bool(cell) and BOOLEAN_CELLS.get(cell.lower()) is False)


def read_row_splits(table: CsvTable, columns: Sequence[int]) -> list[Split | None]:
    """Return each row's split, from the `columns` that `find_split_columns` returned."""
    flags = {column: split for column in columns if (split := _get_flag_split(table, column))}
    if flags:
        default_split: Split = "test" if "train" in flags.values() else "train"
        return [
            next(
                (
                    split
                    for column, split in flags.items()
                    if BOOLEAN_CELLS[row.get_cell(column).lower()]
                ),
                default_split,
            )
            for row in table.rows
        ]
    if not columns:
        return [None] * len(table.rows)
    cells = table.get_cells(columns[0])
    splits = {cell: parse_split_name(cell) for cell in set(cells)}
    for row, cell in zip(table.rows, cells, strict=True):
        if cell and not splits[cell]:
            raise ProbeError(
                f"{table.format_location(row)}: the split {cell!r} must "
                "be train, val or test. Correct it, "
                f"or rename the column {table.get_title(columns[0])!r} if it holds no splits."
            )
    return [splits[cell] for cell in cells]


def infer_path_splits(names: Sequence[str], labels: Sequence[str]) -> list[Split | None]:
    """Infer each path's split from its directories, or all None unless there are several splits.

    Args:
        labels: Each path's label. A directory of that name is a class and not a split.
    """
    directories = [path.rpartition("/")[0] for path in strip_common_directories(names)]
    keys = list(zip(directories, labels, strict=True))
    splits = {key: _infer_directory_split(*key) for key in set(keys)}
    distinct_splits = set(splits.values())
    test_labels = {label for (_, label), split in splits.items() if split == "test"}
    has_splits = len(distinct_splits - {None}) > 1 or (
        None in distinct_splits and len(test_labels) > 1
    )
    return [splits[key] if has_splits else None for key in keys]


def _infer_directory_split(directory: str, label: str) -> Split | None:
    parts = directory.lower().split("/")[::-1]
    if label.lower() in parts:
        parts.remove(label.lower())
    return next(filter(None, map(find_split_in_name, reversed(parts))), None)


def _is_split_column(table: CsvTable, column: int) -> bool:
    values = set(table.get_cells(column)) - {""}
    splits = set(map(parse_split_name, values))
    if _SPLIT_TITLE_PATTERN.fullmatch(table.header[column]):  # numeric codes are rejected later
        return splits != {None} or values in ({"0", "1"}, {"0", "1", "2"}, {"1", "2", "3"})
    return None not in splits and len(splits) > 1


def _is_imperfect_split_column(table: CsvTable, column: int) -> bool:
    """Return whether `column` marks only the test images, or has a few cells that name no split.

    Those cells are reported later. Ignoring the column would train on its test images.
    """
    counts = Counter(table.get_cells(column))
    splits: Counter[Split | None] = Counter()
    for cell, count in counts.items():
        if not is_missing(cell):
            splits[parse_split_name(cell)] += count
    if splits.keys() == {"test"}:
        return _MIN_TEST_FRACTION <= splits["test"] / len(table.rows) <= 1 / 2
    return len(splits.keys() - {None}) > 1 and 2 * splits[None] < splits.total()


def _get_flag_split(table: CsvTable, column: int) -> Split | None:
    """Return the split that a boolean `column` marks, or None."""
    match = _SPLIT_FLAG_PATTERN.fullmatch(table.header[column])
    split = parse_split_name(match[1]) if match else None
    return (
        split
        if split and {cell.lower() for cell in table.get_cells(column)} <= set(BOOLEAN_CELLS)
        else None
    )


def reject_invalid_split_flags(table: CsvTable, columns: Sequence[int]) -> None:
    """Raise `ProbeError` if one of `columns` is titled like `is_test`, and is not boolean."""
    for column in columns:
        title = table.header[column]
        if title.startswith("is") and parse_split_name(title.removeprefix("is")):
            require_boolean_cells(table, column, "rename the column if it holds no split")


def require_boolean_cells(table: CsvTable, column: int, remedy: str) -> None:
    """Raise `ProbeError` at the first cell of `column` that is not boolean.

    Args:
        remedy: The alternative to correcting that cell, for the message.
    """
    for row in table.rows:
        if row.get_cell(column).lower() not in BOOLEAN_CELLS:
            raise ProbeError(
                f"{table.format_location(row)}: {table.get_title(column)!r} must be 0 or 1, "
                f"not {row.get_cell(column)!r}. Correct it, or {remedy}."
            )


def find_unused_columns(table: CsvTable, used_columns: Sequence[int] = ()) -> list[int]:
    """Return the non-empty columns, excluding paths, an untitled index and `used_columns`."""
    return [
        column
        for column, title in enumerate(table.titles)
        if column not in (table.key_column, *used_columns)
        and (title or not any(table.titles))
        and any(table.get_cells(column))
    ]


def find_named_label_columns(
    table: CsvTable, task: TaskName, unused_columns: Sequence[int]
) -> list[int]:
    """Return the column with a conventional label title, or else the one-hot columns, or []."""
    one_hot = _find_one_hot_columns(table, unused_columns) if task == "classification" else []
    for names in _LABEL_TITLES[task]:
        matches = [column for column in unused_columns if table.header[column] in names]
        if matches and len(one_hot) > 2 and set(matches) <= set(one_hot):
            return one_hot  # a class whose name is also a label title
        if len(matches) > 1:
            first, second, *_ = map(table.get_title, matches)
            raise ProbeError(
                f"{table.origin}: both {first!r} and {second!r} could hold the labels. "
                "Choose one with --label-column."
            )
        if matches:
            return matches
    others = [
        column
        for column in find_label_candidates(table, task, unused_columns)
        if column not in one_hot
    ]
    alternatives = set(others) - set(find_split_columns(table, others))
    return [] if any(is_categorical(table, column) for column in alternatives) else one_hot


def infer_label_column(table: CsvTable, task: TaskName, unused_columns: Sequence[int]) -> list[int]:
    """Return the only label candidate among `unused_columns`, or raise `ProbeError`."""
    candidates = find_label_candidates(table, task, unused_columns)
    if len(candidates) == 1:
        return candidates
    if not candidates:
        hint = (
            f" If they are in {table.format_titles(unused_columns)}, pass --label-column."
            if unused_columns
            else ""
        )
        raise NoLabelsError(
            f"{table.origin}: there are no labels. Add a column called 'label'.{hint}"
        )
    boolean_columns = [column for column in candidates if _is_boolean_column(table, column)]
    hint = (
        " For all of them at once, give --task multilabel." if boolean_columns == candidates else ""
    )
    raise ProbeError(
        f"{table.origin}: several columns could hold the labels: "
        f"{table.format_titles(candidates)}. "
        f"Choose one with --label-column.{hint}"
    )


def find_label_candidates(
    table: CsvTable, task: TaskName, unused_columns: Sequence[int]
) -> list[int]:
    """Filter `unused_columns`: drop groups and ids and, for regression, non-numeric columns."""
    candidates = [
        column
        for column in unused_columns
        if not _GROUP_TITLE_PATTERN.fullmatch(table.header[column])
    ]
    named = [x for x in candidates if not _ID_COLUMN_PATTERN.fullmatch(table.titles[x])]
    class_ids = [  # `species_id` is redundant only beside a column of the same classes
        column
        for column in candidates
        if task != "regression"
        and _CLASS_ID_PATTERN.fullmatch(table.header[column])
        and is_categorical(table, column)
        and not any(
            _is_nested_in(table, column, other) and _is_nested_in(table, other, column)
            for other in named
        )
    ]
    candidates = sorted({*named, *class_ids}) or candidates
    if candidates and all(table.header[column] in _ATTRIBUTE_TITLES for column in candidates):
        candidates += [
            column
            for column in unused_columns
            if table.header[column] == "group" and not _is_numbered(table.get_cells(column))
        ]
    if task == "regression":
        return [
            column for column in candidates if any(map(is_number, set(table.get_cells(column))))
        ] or candidates
    return candidates


def is_categorical(table: CsvTable, column: int) -> bool:
    """Return whether `column` has at least 2 distinct values, with at least 2 rows per value."""
    return 2 <= len(set(table.get_cells(column))) <= len(table.rows) / 2


def resolve_columns(table: CsvTable, names: str, option: str) -> list[int]:
    """Resolve comma-separated titles or 1-based numbers to column indices.

    Args:
        option: The flag that supplied `names`, for error messages.
    """

    def find_column(name: str) -> int | None:
        for titles, key in ((table.titles, name.strip()), (table.header, normalize_title(name))):
            if key and key in titles:
                return titles.index(key)
        is_number = name.strip().isdecimal() and 0 < int(name) <= len(table.titles)
        return int(name) - 1 if is_number else None

    columns = [
        find_column(name)
        for name in ([names] if find_column(names) is not None else names.split(","))
    ]
    if None in columns:
        raise ProbeError(
            f"{table.origin} has no column {names!r} for {option}. "
            f"Its columns are {table.format_titles(range(len(table.titles)))}."
        )
    return [column for column in columns if column is not None]


def find_titled_columns(table: CsvTable, titles: Sequence[str]) -> list[int]:
    """Return the columns of `titles`, in any letter case, or [] if one is missing or empty."""
    unused = {table.header[column]: column for column in reversed(find_unused_columns(table))}
    keys = list(map(normalize_title, titles))
    return [unused[key] for key in keys] if unused.keys() >= set(keys) else []


def find_group_columns(
    table: CsvTable, unused_columns: Sequence[int], class_count: int, *, for_training: bool = True
) -> list[int]:
    """Return the group column as a list of length 0 or 1.

    Of nested columns, such as patient and lesion, the outermost is chosen. Without a conventional
    title, an id column qualifies if its values repeat and outnumber `class_count`.

    Args:
        for_training: Whether the table is to be split, which needs several groups. Otherwise a
            single group counts too, since it may also be in the training set.
    """
    boolean_columns = [column for column in unused_columns if _is_boolean_column(table, column)]
    values = {
        column: {cell for cell in set(table.get_cells(column)) if not is_missing(cell)}
        for column in unused_columns
        if len(boolean_columns) < 2 or column not in boolean_columns  # these are attributes
    }

    def is_repeated(column: int) -> bool:
        cells = (cell in values[column] for cell in table.get_cells(column))
        return class_count < len(values[column]) < sum(cells)

    def is_repeated_id(column: int) -> bool:
        is_id = bool(_ID_COLUMN_PATTERN.fullmatch(table.titles[column]))
        if not is_id and _WEAK_GROUP_TITLE_PATTERN.fullmatch(table.header[column]):
            is_id = _is_numbered(values[column])
        return is_id and is_repeated(column)

    def select_titled(pattern: re.Pattern[str]) -> list[int]:
        return [x for x in values if pattern.fullmatch(table.header[x]) and len(values[x]) > 1]

    id_columns = list(filter(is_repeated_id, values)) or [
        column
        for column in values
        if _PREFIXED_ID_PATTERN.fullmatch(table.titles[column])
        and is_repeated(column)
        and _is_numbered(values[column])
    ]
    person_columns = select_titled(_PERSON_TITLE_PATTERN) or [
        column
        for column in id_columns
        if _WEAK_PERSON_TITLE_PATTERN.fullmatch(table.header[column])
    ]
    for column in (column for column in values if table.header[column] == "group"):
        if all(_is_nested_in(table, inner, column) for inner in person_columns):
            return [column]
    titled_columns = select_titled(_GROUP_TITLE_PATTERN)
    columns = sorted({*titled_columns, *person_columns}) if titled_columns else id_columns
    for outer in sorted(columns, key=lambda column: len(values[column])):
        if all(_is_nested_in(table, inner, outer) for inner in columns):
            return [outer]
    if columns:
        raise AmbiguousGroupsError(
            f"{table.origin}: several columns could hold the groups: "
            f"{table.format_titles(columns)}. "
            "Choose one with --group-column, or give --group-column none."
        )
    if for_training:
        return []
    return [
        column for column in values if has_group_title(table, column) and len(values[column]) == 1
    ][:1]


def has_group_title(table: CsvTable, column: int) -> bool:
    """Return whether `column` is titled like groups, whatever its values."""
    return is_group_title(table.header[column])


def is_group_title(title: str) -> bool:
    """Return whether the normalized `title` may be that of a group column."""
    return any(x.fullmatch(title) for x in (_GROUP_TITLE_PATTERN, _WEAK_GROUP_TITLE_PATTERN))


def _is_numbered(cells: Iterable[str]) -> bool:
    return all(any(map(str.isdigit, cell)) for cell in cells)


def _is_nested_in(table: CsvTable, inner: int, outer: int) -> bool:
    """Return whether each value of column `inner` occurs with only one value of column `outer`."""
    pairs = set(zip(table.get_cells(inner), table.get_cells(outer), strict=True))
    inner_values = [inner_value for inner_value, _ in pairs if not is_missing(inner_value)]
    return len(inner_values) == len(set(inner_values))


def _is_boolean_column(table: CsvTable, column: int) -> bool:
    return all(cell.lower() in BOOLEAN_CELLS for cell in set(table.get_cells(column)))


def _find_one_hot_columns(table: CsvTable, unused_columns: Sequence[int]) -> list[int]:
    """Return adjacent boolean columns of which exactly one is set in all, or most, rows."""
    boolean_columns = [column for column in unused_columns if _is_boolean_column(table, column)]
    cells = zip(*map(table.get_cells, boolean_columns), strict=True)
    rows = [
        [i for i, cell in enumerate(row) if BOOLEAN_CELLS[cell.lower()]]
        for row in cells
        if any(row)
    ]
    patterns = set(map(tuple, rows))
    # Other flags, such as is_valid, may be at either end.
    trim_counts = range(min(len(boolean_columns), 4))
    runs = sorted(
        (
            range(start, len(boolean_columns) - end_trim)
            for start in trim_counts
            for end_trim in trim_counts
        ),
        key=len,
        reverse=True,
    )
    for run in runs:
        if len(run) > 1 and all(sum(i in run for i in row) == 1 for row in patterns):
            return [boolean_columns[i] for i in run]
    sizes = [len(row) for row in rows]
    is_nearly_one_hot = len(boolean_columns) > 2 and sizes.count(1) >= _MIN_ONE_HOT_FRACTION * max(
        1, len(sizes) - sizes.count(0)
    )
    return boolean_columns if is_nearly_one_hot else []


def find_object_columns(table: CsvTable) -> tuple[str, list[int]]:
    """Return the encoding and the columns of a table's object geometry, or ("", []).

    The encoding is `corners` (xyxy), `sized` (xywh) or `runs` (Kaggle's run-length masks).
    """
    for encoding, title_sets in (
        ("corners", _CORNER_BOX_TITLES),
        ("sized", _SIZED_BOX_TITLES),
        ("runs", ["encodedpixels"]),
    ):
        for titles in map(str.split, title_sets):
            if {*titles} <= {*table.header}:
                return encoding, list(map(table.header.index, titles))
    return "", []


def has_object_rows(table: CsvTable) -> bool:
    """Return whether rows are objects. One box per image may be a classification table."""
    encoding, _ = find_object_columns(table)
    box_columns = [i for i, title in enumerate(table.header) if title in _BOX_LIST_TITLES]
    box_cells = [cell for column in box_columns for cell in table.get_cells(column)]
    if encoding == "runs" or any(cell.startswith("[[") for cell in box_cells):
        return True
    has_boxes = encoding or any(box_cells) or {*table.header} & {"xcenter", "centerx", "cx"}
    return bool(has_boxes) and len({*table.get_cells(table.key_column)}) < len(table.rows)
