"""Read tables that give a mask path per image, or a box or run-length encoding per object."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from depara_probes.annotations.coco import BOX_KEYS, parse_objects
from depara_probes.annotations.common import (
    AnnotationRequest,
    Size,
    parse_class_name,
    parse_number,
    read_file_header,
    wrap_parse_errors,
)
from depara_probes.annotations.shapes import (
    AnnotationExport,
    ExportedImage,
    ImageShapes,
    RunLengths,
    Shape,
    make_box_from_center,
    make_box_from_corners,
    make_box_from_xywh,
    parse_size,
)
from depara_probes.dataset import Split, TableColumns
from depara_probes.discovery import File, ImageLocator
from depara_probes.errors import ProbeError
from depara_probes.label_values import BOOLEAN_CELLS, is_missing, is_number, strip_zero_decimals
from depara_probes.labels import columns
from depara_probes.labels.columns import find_object_columns, find_split_columns, read_row_splits
from depara_probes.labels.tables import ColumnRoles, read_row_groups
from depara_probes.mask_detection import LABEL_HINT_PATTERN, is_mask_file_name
from depara_probes.resizing import Box
from depara_probes.tables import CsvRow, CsvTable, read_image_table

_CLASS_COLUMN = re.compile(
    r"(class|label|category)(name)?|name|(class|label|category)id|labels|classes|categories"
)
_CENTER_BOX_TITLES = tuple(
    (x, y, *size)
    for x, y in (("xcenter", "ycenter"), ("centerx", "centery"), ("cx", "cy"), ("xc", "yc"))
    for size in (("width", "height"), ("w", "h"))
)
_CROWD_TITLES = ("iscrowd", "isgroupof", "difficult", "ignore")
_ROTATION_TITLES = ("angle", "rotation", "theta")
_SIZE_TITLE = re.compile(r"(image|img)?(width|height)")
_BOX_CONSTRUCTORS = {
    "corners": make_box_from_corners,
    "sized": make_box_from_xywh,
    "centered": make_box_from_center,
}
_GEOMETRY_HINT = re.compile(
    rb"(?<![a-z])(x|cx|xc|xmin|xtl|left|xcenter|centerx|bbox\w*|boxes|objects|encoded.?pixels)(?![a-z])"
    rb"|\.[a-z]{3,4}\b[^\n]*\.(png|tiff?|bmp|gif|jpe?g|npy)\b",
    re.IGNORECASE,
)


class AnnotationTable(NamedTuple):
    """A table whose `roles.label` columns hold mask paths, run-length encodings or boxes."""

    file: File
    table: CsvTable
    roles: ColumnRoles
    encoding: str
    """`masks`, `runs`, `nested` (lists or mappings in a cell), or a key of `_BOX_CONSTRUCTORS`."""

    @property
    def used_columns(self) -> TableColumns:
        """The table's column roles, as reports record them."""
        return self.roles.to_table_columns(self.table)

    def iter_rows(self) -> Iterator[tuple[CsvRow, str | None, Split | None]]:
        """Iterate over the rows, each with its group and split."""
        groups = read_row_groups(self.table, self.roles)
        splits = read_row_splits(self.table, self.roles.split)
        return zip(self.table.rows, groups, splits, strict=True)


def may_contain_annotations(file: File) -> bool:
    """Return whether a table starts with a geometry title, or with two image paths in a row."""
    return bool(_GEOMETRY_HINT.search(read_file_header(file)))


def read_annotation_table(file: File, request: AnnotationRequest) -> AnnotationTable | None:
    """Read `file` as a mask or object table. Return None if it holds other labels."""
    path = Path(file.path)
    table = read_image_table(path, file.name, ImageLocator(request.image_root or path.parent))
    table, encoding, label_columns = (
        _find_mask_column(table, request) or _find_shape_columns(table, request) or (table, "", [])
    )
    if not encoding:
        return None
    group = []
    if request.group_column is None:
        group = columns.find_group_columns(
            table,
            columns.find_unused_columns(table, label_columns),
            len(table.rows),
            for_training=request.for_training,
        )
    elif request.group_column != "none":
        group = columns.resolve_columns(table, request.group_column, "--group-column")
    split = find_split_columns(table, columns.find_unused_columns(table, label_columns + group))
    return AnnotationTable(file, table, ColumnRoles(label_columns, group, split), encoding)


def _find_mask_column(
    table: CsvTable, request: AnnotationRequest
) -> tuple[CsvTable, str, list[int]] | None:
    """Among two or more image path columns, find the one whose title or paths indicate masks."""
    image_columns = [
        column
        for column in range(len(table.titles))
        if column == table.key_column or any(map(is_mask_file_name, table.get_cells(column)))
    ]
    if len(image_columns) < 2:
        return None
    if request.label_column is not None:
        mask_columns = columns.resolve_columns(table, request.label_column, "--label-column")
    else:
        mask_columns = [
            column for column in image_columns if LABEL_HINT_PATTERN.search(table.titles[column])
        ]
        mask_columns = mask_columns or [
            column
            for column in image_columns[1:]
            if LABEL_HINT_PATTERN.search(max(table.get_cells(column)))
        ]
        is_pair = len(image_columns) == 2 and (request.task or len(table.titles) == 2)
        mask_columns = mask_columns or (image_columns[1:] if is_pair else [])
    if not mask_columns or not {*mask_columns} < {*image_columns}:
        return None
    if len(mask_columns) > 1:
        raise ProbeError(
            f"{table.origin}: several columns could hold the masks: "
            f"{table.format_titles(mask_columns)}. "
            "Choose one with --label-column."
        )
    key = (
        table.key_column
        if table.key_column not in mask_columns
        else min({*image_columns} - {*mask_columns})
    )
    return (
        CsvTable(table.origin, table.delimiter, table.titles, table.rows, key),
        "masks",
        mask_columns,
    )


def _find_shape_columns(
    table: CsvTable, request: AnnotationRequest
) -> tuple[CsvTable, str, list[int]] | None:
    """Find the geometry columns, followed by the class column if there is one."""
    encoding, geometry_columns = _find_geometry_columns(table)
    if not encoding:
        return None
    unused_columns = columns.find_unused_columns(table, geometry_columns)
    other_columns = [column for column in range(len(table.titles)) if column != table.key_column]
    if request.label_column == "none" or table.header[geometry_columns[0]] == "objects":
        class_columns = []
    elif request.label_column is not None:
        class_columns = columns.resolve_columns(table, request.label_column, "--label-column")
    else:
        class_columns = sorted(
            (column for column in other_columns if _CLASS_COLUMN.fullmatch(table.header[column])),
            key=lambda column: (
                column not in unused_columns,
                table.header[column] == "name",
                table.header[column].endswith("id"),
            ),
        )
        if not class_columns:
            _reject_unknown_class_columns(table, unused_columns, geometry_columns[0])
    return table, encoding, [*geometry_columns, *class_columns[:1]]


def _find_geometry_columns(table: CsvTable) -> tuple[str, list[int]]:
    """Return the encoding and the columns of the geometry, or ("", [])."""
    encoding, geometry_columns = find_object_columns(table)
    if encoding:
        return encoding, geometry_columns
    for titles in _CENTER_BOX_TITLES:
        if {*titles} <= {*table.header}:
            return "centered", list(map(table.header.index, titles))
    for column, title in enumerate(table.header):
        cells = table.get_cells(column)
        is_nested = title in BOX_KEYS and any(cell.startswith(("[", "(")) for cell in cells)
        if is_nested or (title == "objects" and any("box" in cell for cell in cells)):
            return "nested", [column]
    return "", []


def _reject_unknown_class_columns(
    table: CsvTable, unused_columns: Sequence[int], geometry_column: int
) -> None:
    """Raise `ProbeError` if a table without a known class column has a categorical one."""
    rows = [row for row in table.rows if not is_missing(row.get_cell(geometry_column))]
    known_columns = find_split_columns(table, unused_columns)
    candidates = [
        column
        for column in columns.find_label_candidates(table, "classification", unused_columns)
        if column not in known_columns
        and table.header[column] not in (*_CROWD_TITLES, *_ROTATION_TITLES)
        and not _SIZE_TITLE.fullmatch(table.header[column])
        and 2 <= len({row.get_cell(column) for row in rows}) <= len(rows) / 2
    ]
    if candidates:
        raise ProbeError(
            f"{table.origin}: the class of each object could be in "
            f"{table.format_titles(candidates)}. Choose a column with --label-column, or pass "
            "--label-column none for a single class."
        )


def read_table_export(annotation_table: AnnotationTable) -> AnnotationExport:
    """Read a table of objects. A row without geometry is an image without objects."""
    file, table, roles, encoding = annotation_table
    geometry_column_count = 4 if encoding in _BOX_CONSTRUCTORS else 1
    geometry_columns = roles.label[:geometry_column_count]
    class_column = next(iter(roles.label[geometry_column_count:]), None)
    size_columns = [
        table.find_column(f"image{dimension}", f"img{dimension}")
        if table.find_column(dimension) in geometry_columns
        else table.find_column(dimension, f"image{dimension}", f"img{dimension}")
        for dimension in ("width", "height")
    ]
    crowd_columns = [i for i, title in enumerate(table.header) if title in _CROWD_TITLES]
    _reject_rotations(table)
    shapes: dict[tuple[str, Split | None], list[Shape]] = defaultdict(list)
    are_box_sizes = True  # whether `size_columns` describe each box, and not its image
    images = {}
    for row, group, split in annotation_table.iter_rows():
        raw_path = row.get_cell(table.key_column)
        cells = [row.get_cell(column) for column in geometry_columns]
        name = "object" if class_column is None else strip_zero_decimals(row.get_cell(class_column))
        image_objects = shapes[raw_path, split]
        with wrap_parse_errors(file._replace(name=f"{table.format_location(row)},"), "an object"):
            if all(map(is_missing, cells)) or cells == ["-1"]:
                row_shapes = []
            elif encoding == "nested":
                row_shapes = _parse_nested_cell(table.header[geometry_columns[0]], cells[0], name)
            else:
                row_shapes = [_parse_row_shape(parse_class_name(name), encoding, cells)]
            if any(BOOLEAN_CELLS.get(row.get_cell(column).lower()) for column in crowd_columns):
                row_shapes = [shape._replace(is_crowd=True) for shape in row_shapes]
            image_objects += row_shapes
            size = parse_size(*map(row.get_cell, size_columns))
        if are_box_sizes:
            are_box_sizes = all(_is_box_size(size or (0, 0), shape.box) for shape in row_shapes)
        images[raw_path, split] = ExportedImage(
            raw_path, ImageShapes(image_objects, size), group, split
        )
    records = list(images.values())
    boxes = (shape.box for items in shapes.values() for shape in items if shape.box)
    # If every box starts at the origin, it may be the whole image.
    if are_box_sizes and any(max(box[:2]) > 1 for box in boxes):
        records = [x._replace(image_shapes=ImageShapes(x.image_shapes.shapes)) for x in records]
    return AnnotationExport(file, records)


def _is_box_size(size: Size, box: Box | None) -> bool:
    """Return whether `size` is that of `box`, within the pixel that inclusive corners add."""
    left, top, right, bottom = box or (0, 0, 0, 0)
    return max(abs(right - left - size[0]), abs(bottom - top - size[1])) <= 1


def _reject_rotations(table: CsvTable) -> None:
    """Raise `ProbeError` for a non-zero angle, since a table states neither its unit nor pivot."""
    for column, title in enumerate(table.header):
        cells = {*table.get_cells(column)} if title in _ROTATION_TITLES else ()
        if any(is_number(cell) and parse_number(cell) for cell in cells):
            raise ProbeError(
                f"{table.origin}: the column {table.get_title(column)!r} makes the boxes rotated, "
                "which a table cannot describe. Write the upright bounding boxes without that "
                "column, or export YOLO's oriented boxes."
            )


def _parse_nested_cell(title: str, cell: str, class_cell: str) -> list[Shape]:
    """Parse a cell that holds one box, a list of boxes, or the objects of `parse_objects`.

    Args:
        title: The normalized title of the cell's column.
        class_cell: One class name for all boxes, or a list with one name per box.
    """
    value = _parse_literal(cell)
    if isinstance(value, dict) or not value or isinstance(value[0], dict):
        return parse_objects(value)
    boxes = value if isinstance(value[0], list | tuple) else [value]
    names = _parse_literal(class_cell) if class_cell.startswith("[") else [class_cell] * len(boxes)
    return parse_objects({title: boxes, "labels": names})


def _parse_literal(cell: str) -> Any:
    """Parse a list or mapping as Python prints it, or as JSON."""
    constants = {"true": "True", "false": "False", "null": "None"}
    text = re.sub(
        r"(?<=[\s:,\[])(true|false|null)(?=\s*[,\]}])", lambda match: constants[match[0]], cell
    )
    try:
        return ast.literal_eval(text)
    except SyntaxError as error:
        raise ValueError(f"{cell[:40]} is not a list or a mapping") from error


def _parse_row_shape(name: str, encoding: str, cells: Sequence[str]) -> Shape:
    """Parse a box, or a run-length encoding in Kaggle's format."""
    if encoding != "runs":
        return Shape(name, _BOX_CONSTRUCTORS[encoding](*cells))
    values = [int(parse_number(token)) for token in cells[0].split()]
    pairs = zip(values[::2], values[1::2], strict=True)  # (1-based start, length)
    ends = [end for start, length in pairs for end in accumulate((start - 1, length))]
    return Shape(name, None, RunLengths([end - start for start, end in pairwise([0, *ends])], None))
