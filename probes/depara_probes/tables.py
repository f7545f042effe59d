"""Read CSV, TSV, JSON Lines and plain-text files that list images."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile, islice, zip_longest
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

from depara_probes.dataset import Split
from depara_probes.discovery import ImageLocator
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.paths import find_split_in_name, is_image_name

DELIMITERS = ",;\t|"
MAX_INVALID_FRACTION = 0.1
"""Up to this fraction of a table's images are left out if invalid. More suggest a misreading."""
LOOKAHEAD_ROWS = 50
"""The number of rows searched for the header and the first image."""
_MAX_LISTED_TITLES = 12
PREDICTION_FILE_PATTERN = re.compile(r"submission|predict", re.IGNORECASE)
"""Matches the name of a table that contains predictions instead of labels."""
_OUTPUT_START_PATTERN = re.compile(
    r'\{\s*"(schema_version|predictions)"|path,label,probability|\W*(?i:epoch|step|iteration)[\s,;"]'
)
_NUMERIC_TEXT_PATTERN = re.compile(r"[-\d.\s]*")
_FILE_START_BYTES = 65_536
UNSUPPORTED_LABEL_SUFFIXES = (
    *(".mat", ".h5", ".hdf5", ".pkl", ".pickle", ".npy", ".tfrecord", ".tfrecords", ".arrow"),
    *(".feather", ".rec", ".lmdb", ".mdb", ".db", ".sqlite", ".rds", ".xlsx", ".xls", ".ods"),
)
"""The suffixes of binary files that often hold labels, and that no reader parses."""
_PATH_TITLE_PATTERN = re.compile(r"(image|img|file)?(path|name|file)|image|img")
_ID_TITLE_PATTERN = re.compile(r"(image|img|file|photo|picture)(id|name)?|id")


def read_text(file: Path, origin: str) -> str:
    r"""Decode a text file, and normalize its line endings to `\n`.

    Args:
        origin: The file's display name in error messages.

    Raises:
        ProbeError: `file` is a workbook, an archive or another binary file.
    """
    from bs4 import UnicodeDammit

    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ProbeError(f"{origin} is a workbook. Save its sheet as CSV, and pass that file.")
    if file.suffix.lower() in UNSUPPORTED_LABEL_SUFFIXES:
        raise ProbeError(
            f"{origin}: the {file.suffix} format is not supported. Save the images as files, and "
            "pass a CSV with the columns path and label. NumPy arrays can be passed as an .npz "
            "file with 'images' and 'labels'."
        )
    if zipfile.is_zipfile(file):
        raise ProbeError(f"{origin} is a zip archive. Extract it, and pass the directory.")
    content = file.read_bytes()
    if not content:  # UnicodeDammit logs a warning for it
        return ""
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup
    if text is None or "\0" in text:
        raise ProbeError(
            f"{origin} is not a text file. Pass an image directory, a list or a CSV. "
            "If it is an archive, extract it."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_file_start(file: Path) -> str:
    """Return the first 64 kB of `file` for format detection, which looks only for ASCII."""
    with file.open("rb") as stream:
        return stream.read(_FILE_START_BYTES).replace(b"\0", b"").decode("ascii", "ignore")


def is_output_file(file: Path) -> bool:
    """Return whether `file` holds predictions, a training log or a depara report, not labels."""
    return bool(
        PREDICTION_FILE_PATTERN.search(file.stem)
        or file.name == "depara.json"
        or _OUTPUT_START_PATTERN.match(read_file_start(file))
    )


class CsvRow(NamedTuple):
    """The stripped cells of a non-blank row, and its first line number."""

    line: int
    cells: Sequence[str]

    def get_cell(self, column: int | None) -> str:
        """Return the text in `column`, or "" if `column` is None or out of range."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    @property
    def names(self) -> list[str]:
        """The cells as normalized column titles."""
        return [normalize_title(cell) for cell in self.cells]


@dataclass(frozen=True)
class CsvTable:
    """A table's data rows. `titles` are the raw header cells, or empty strings without a header."""

    origin: str
    delimiter: str
    titles: Sequence[str]
    rows: Sequence[CsvRow]
    key_column: int
    """The column that identified the header; in an image table, the path column."""
    row_noun: str = "line"
    """The word for `CsvRow.line` in error messages."""
    has_unlabeled_rows: bool = False
    """Whether the format also lists the images that were not annotated."""

    @cached_property
    def header(self) -> Sequence[str]:
        """The normalized titles: lowercase, without separators."""
        return [normalize_title(title) for title in self.titles]

    def find_column(self, *names: str) -> int | None:
        """Return the index of the column whose normalized title is in `names`, or None.

        Raises:
            ProbeError: Several columns match.
        """
        matches = [column for column, name in enumerate(self.header) if name in names]
        if len(matches) > 1:
            raise ProbeError(
                f"{self.origin}: both {self.header[matches[0]]!r} and {self.header[matches[1]]!r} "
                "could be the column meant. Rename or remove one."
            )
        return matches[0] if matches else None

    def get_cells(self, column: int) -> Sequence[str]:
        """Return the text of `column` in every row."""
        return self._columns[column] if column < len(self._columns) else [""] * len(self.rows)

    def get_title(self, column: int) -> str:
        """Return the title of `column`, or its 1-based number if it has none."""
        return CsvRow(0, self.titles).get_cell(column) or str(column + 1)

    def format_titles(self, columns: Sequence[int]) -> str:
        """Format the titles of `columns` as a truncated list, for error messages."""
        return format_truncated_list(
            [repr(self.get_title(column)) for column in columns], _MAX_LISTED_TITLES
        )

    def format_location(self, row: CsvRow) -> str:
        """Format the file and line number of `row`, for error messages."""
        return f"{self.origin}, {self.row_noun} {row.line}"

    @cached_property
    def _columns(self) -> list[tuple[str, ...]]:
        return list(zip_longest(*(row.cells for row in self.rows), fillvalue=""))


def read_table(file: Path, column: str) -> CsvTable:
    """Read a table whose header is the first row that contains the normalized title `column`."""
    origin = str(file)
    try:
        text = read_text(file, origin)
    except OSError as error:
        raise ProbeError(f"Cannot read {origin}: {error.strerror}.") from error

    def is_header(row: CsvRow) -> bool:
        return column in row.names and sum(map(bool, row.names)) > 1

    for delimiter in DELIMITERS:
        if any(map(is_header, split_first_rows(text, delimiter))):
            rows = dropwhile(lambda row: not is_header(row), iter_csv_rows(text, delimiter, origin))
            if header := next(rows, None):
                key_column = header.names.index(column)
                return validate_row_widths(
                    CsvTable(origin, delimiter, header.cells, list(rows), key_column)
                )
    raise ProbeError(f"{origin} has no header with a column called '{column}'.")


def validate_row_widths(table: CsvTable) -> CsvTable:
    """Return `table`, or raise `ProbeError` if a row has more cells than the header."""
    for row in table.rows:
        if any(row.cells[len(table.titles) :]):
            raise ProbeError(
                f"{table.format_location(row)}: this row has more cells than the header. "
                f"Put quotes around any value that contains {table.delimiter!r}."
            )
    return table


def iter_csv_rows(text: str, delimiter: str, origin: str) -> Iterator[CsvRow]:
    """Yield the non-blank rows of `text`. `origin` names the file in error messages."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield CsvRow(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ProbeError(f"{origin}, line {line}: {error}. Check its quotation marks.") from error


def split_first_rows(text: str, delimiter: str) -> list[CsvRow]:
    """Split the first `LOOKAHEAD_ROWS` lines, ignoring quoting, to test a candidate `delimiter`."""
    lines = islice(filter(str.strip, text.split("\n", 20 * LOOKAHEAD_ROWS)), LOOKAHEAD_ROWS)
    return [CsvRow(0, [cell.strip('" ') for cell in line.split(delimiter)]) for line in lines]


def normalize_title(title: str) -> str:
    """Return `title` in lowercase, without separators."""
    return re.sub(r"[\W_]", "", title).lower()


class NoImageColumnError(ProbeError):
    """A file, named `origin`, in which no column refers to images."""

    def __init__(self, origin: str) -> None:
        super().__init__(
            f"{origin} has no column of image files. It needs a header such as 'path,label', and "
            "rows such as 'photos/1.jpg,cat'. If it has ids, pass the image directory as "
            "--image-root."
        )


def is_table(file: Path) -> bool:
    """Return whether `file` has a table extension."""
    return file.suffix.lower() in (".csv", ".tsv", ".jsonl")


def infer_file_split(file: Path) -> Split | None:
    """Return the split in a file name such as `train.csv` or `val_labels.txt`, or None."""
    return find_split_in_name(file.stem)


def read_image_table(file: Path, origin: str, locator: ImageLocator) -> CsvTable:
    """Read a CSV, JSON Lines or `path label` file in which one column refers to images.

    Rows above the header are ignored.

    Args:
        origin: The file's display name in error messages.
        locator: Identifies a column of ids. Its search mode is configured for that column.

    Raises:
        NoImageColumnError: No column refers to images.
    """
    text = read_text(file, origin)
    if file.suffix.lower() == ".jsonl":
        delimiter = ","
        rows = _parse_json_lines(text, origin)
    elif (delimiter := _detect_delimiter(text)) != " ":
        rows = list(iter_csv_rows(text, delimiter, origin))
    else:
        rows = _split_space_delimited(text)
        lines = list_numbered_lines(text)
        has_paths = any(is_image_name(row.cells[0]) for row in rows[:LOOKAHEAD_ROWS])
        if not has_paths and all(locator.find(line) for _, line in lines[1:LOOKAHEAD_ROWS]):
            rows = [CsvRow(number, [line]) for number, line in lines]  # ids that contain spaces
    return _build_image_table(rows, delimiter, origin, locator)


def build_record_table(
    records: Sequence[Mapping[str, Any]], origin: str, locator: ImageLocator
) -> CsvTable:
    """Convert `records` to a table, as `read_image_table` converts the rows of a file."""
    rows = _format_records(dict(enumerate(records, start=1)))
    return replace(_build_image_table(rows, ",", origin, locator), row_noun="record")


def format_cell(value: Any) -> str:
    """Format a Python or NumPy value as a CSV file would hold it. Collections become JSON."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set):
        items = [int(x) if isinstance(x, float) and x.is_integer() else x for x in value]
        return json.dumps(items, ensure_ascii=False, default=str)
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return (
        "" if value is None or (isinstance(value, float) and isnan(value)) else str(value).strip()
    )


def _build_image_table(
    rows: list[CsvRow], delimiter: str, origin: str, locator: ImageLocator
) -> CsvTable:
    """Find the header and the path column of `rows`."""
    first_row, columns = _find_first_image_row(rows[:LOOKAHEAD_ROWS], locator, origin)
    header_row = _find_header_index(rows[:first_row])
    titles = [""] * len(rows[first_row].cells) if header_row is None else rows[header_row].cells
    data_rows = rows[first_row if header_row is None else header_row + 1 :]

    def score_path_column(column: int) -> tuple[object, ...]:
        name = normalize_title(CsvRow(0, titles).get_cell(column))
        cells = {row.get_cell(column) for row in data_rows[:LOOKAHEAD_ROWS]}
        return _is_path_title(name), bool(_ID_TITLE_PATTERN.fullmatch(name)), len(cells), bool(name)

    column = max(columns, key=score_path_column)
    locator.configure_search(row.get_cell(column) for row in data_rows[:LOOKAHEAD_ROWS])
    return validate_row_widths(CsvTable(origin, delimiter, titles, data_rows, column))


def list_numbered_lines(text: str) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each line that is not blank or a comment."""
    lines = enumerate(map(str.strip, text.split("\n")), start=1)
    return [(line_number, line) for line_number, line in lines if line and not line.startswith("#")]


def split_path_line(line: str) -> list[str]:
    """Split `line` into a path, which may contain spaces, and one label or several numbers."""
    ends = (gap.start() for gap in re.finditer(r"\s+|$", line))
    end = next((end for end in ends if is_image_name(line[:end].strip('"'))), None)
    if end is None:
        return line.split()
    path = line[:end].strip('"')
    remainder = line[end:].strip()
    return (
        [path, *remainder.split()]
        if _NUMERIC_TEXT_PATTERN.fullmatch(remainder)
        else [path, remainder.strip('"')]
    )


def _parse_json_lines(text: str, origin: str) -> list[CsvRow]:
    """Parse JSON Lines into a header row of all keys, followed by one row per line."""
    records = {}
    for line_number, line in list_numbered_lines(text):
        try:
            records[line_number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise ProbeError(
                f"{origin}, line {line_number}: this is not a JSON object such as "
                '{"file_name": "1.jpg", "label": "cat"}.'
            ) from error
    return _format_records(records)


def _format_records(records: Mapping[int, Mapping[str, Any]]) -> list[CsvRow]:
    """Return a header row of all keys, followed by a row for each of the numbered `records`."""
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = (
        CsvRow(number, [format_cell(record.get(key)) for key in keys])
        for number, record in records.items()
    )
    return [CsvRow(0, keys), *rows]


def _split_space_delimited(text: str) -> list[CsvRow]:
    """Split lines such as `path label`, in which both may contain spaces.

    The text after the path is several columns if they are aligned by runs of spaces, if the header
    has a title for each word, or if every line has a number in the same position.
    """
    lines = list_numbered_lines(text)
    rows = [CsvRow(number, split_path_line(line)) for number, line in lines]
    remainders = {
        index: line.partition(row.cells[0])[2].removeprefix('"').strip()
        for index, (row, (_, line)) in enumerate(zip(rows, lines, strict=True))
        if is_image_name(row.cells[0])
    }
    header_index = min(remainders, default=0) - 1
    header = lines[header_index][1] if header_index >= 0 else ""
    for separator in (r"\s{2,}", r"\s+"):
        cells = {index: re.split(separator, rest) for index, rest in remainders.items()}
        widths = set(map(len, cells.values()))
        if len(widths) != 1 or widths == {1} or any('"' in rest for rest in remainders.values()):
            continue
        titles = re.split(separator, header)
        has_titles = len(titles) == 1 + min(widths)
        columns = [set(column) for column in zip(*cells.values(), strict=True)]
        has_numbers = any(all(map(_NUMERIC_TEXT_PATTERN.fullmatch, c)) for c in columns)
        # `grade 1` and `grade 2` are labels, since their first word is constant.
        if separator != r"\s+" or has_titles or (has_numbers and min(map(len, columns)) > 1):
            for index, row_cells in cells.items():
                rows[index] = CsvRow(rows[index].line, [rows[index].cells[0], *row_cells])
            if has_titles:
                rows[header_index] = CsvRow(rows[header_index].line, titles)
            break
    return rows


def _detect_delimiter(text: str) -> str:
    """Choose the delimiter that most often isolates a path, or else gives equal row widths."""

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = [row.cells for row in split_first_rows(text, delimiter) if len(row.cells) > 1]
        path_row_count = sum(
            any(is_image_name(cell) or _is_path_title(normalize_title(cell)) for cell in row)
            for row in rows
        )
        return path_row_count, max(Counter(map(len, rows)).values(), default=0)

    best = max(DELIMITERS, key=score_delimiter)
    path_row_count, equal_width_count = score_delimiter(best)
    lines = [split_path_line(row.cells[0]) for row in split_first_rows(text, "\n")]
    is_space_delimited = any(len(words) > 1 and is_image_name(words[0]) for words in lines)
    return (
        best
        if path_row_count or (2 * equal_width_count > len(lines) and not is_space_delimited)
        else " "
    )


def _find_first_image_row(
    rows: list[CsvRow], locator: ImageLocator, origin: str
) -> tuple[int, list[int]]:
    """Return the index of the first row with an image path or id, and the candidate columns."""
    for is_image_reference in (is_image_name, locator.find):
        image_columns = [
            [c for c, cell in enumerate(row.cells) if cell and is_image_reference(cell)]
            for row in rows
        ]
        if counts := Counter(column for columns in image_columns for column in columns):
            columns = [c for c in sorted(counts) if 2 * counts[c] > max(counts.values())]
            return next(i for i, row in enumerate(image_columns) if {*row} & {*columns}), columns
    raise NoImageColumnError(origin)


def _find_header_index(rows: list[CsvRow]) -> int | None:
    """Return the last of `rows` with a path or id title, or else with several cells."""
    for pattern in (_PATH_TITLE_PATTERN, _ID_TITLE_PATTERN):
        matches = [i for i, row in enumerate(rows) if any(map(pattern.fullmatch, row.names))]
        if matches:
            return matches[-1]
    return max((i for i, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), default=None)


def _is_path_title(name: str) -> bool:
    return bool(_PATH_TITLE_PATTERN.fullmatch(name))
