"""Parse YOLO label files, whose rows are boxes, poses, oriented boxes or polygons.

A row does not state its type, and may end in a confidence and a track id, as Ultralytics writes
them. So the type is inferred once, from the rows of many files.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from depara_probes.annotations.common import parse_number, wrap_parse_errors
from depara_probes.annotations.shapes import (
    KEYPOINT_REMARK,
    ImageShapes,
    Shape,
    compute_polygon_box,
    make_box_from_center,
    make_polygon,
)
from depara_probes.dataset import TaskName
from depara_probes.discovery import File
from depara_probes.errors import ProbeError
from depara_probes.tables import read_text

_BOX_VALUE_COUNT = 4
_MIN_POLYGON_VALUE_COUNT = 6
_CORNER_VALUE_COUNT = 8
_MIN_AGREEING_FRACTION = 0.9
_MIN_ROWS_FOR_GEOMETRY = 5
_TOLERANCE = 0.02  # fraction of the image size
_MAX_DIAGONAL_OFFSET = 0.05  # between the midpoints of an oriented box's diagonals, by its extent
_MIN_CONFIDENCE = 0.1  # detectors discard lower ones, and Ultralytics those below 0.25
_ANGLE_LIMITS = (89, 90, 179, 180, 359, 360)
_TRAILING_REMARK = "Confidences and track ids are not used"


class ClassList(NamedTuple):
    """The class name of each index, and the file that defines them."""

    file: File
    names: Mapping[int, str]


class _Row(NamedTuple):
    location: File
    class_token: str
    values: Sequence[float]


@dataclass(frozen=True)
class RowFormat:
    """How to read the values that follow a row's class index.

    Attributes:
        keypoint_value_count: The number of keypoint values after the box. 0 if there are none.
        has_track_ids: Whether rows of an even length above 4 end in a confidence and a track id.
        is_oriented: Whether rows of four corners are oriented boxes rather than only outlines.
    """

    keypoint_value_count: int = 0
    has_track_ids: bool = False
    is_oriented: bool = False

    def count_geometry_values(self, values: Sequence[float]) -> int:
        """Return how many of `values` are coordinates, as opposed to trailing values."""
        count = len(values)
        if self.keypoint_value_count and count > _BOX_VALUE_COUNT:
            return _BOX_VALUE_COUNT + self.keypoint_value_count
        if count % 2:
            return count - 1
        has_track_id = self.has_track_ids or (_ends_in_track_id(values) and values[-1] > 1)
        return count - 2 if has_track_id and count > _BOX_VALUE_COUNT else count


def read_label_file(file: File, class_list: ClassList | None, row_format: RowFormat) -> ImageShapes:
    """Read the objects of one image. Without `class_list`, classes are named by their indices."""
    shapes = []
    remarks = []
    for location, class_token, values in _iter_rows(file):
        with wrap_parse_errors(location, "YOLO's text"):
            name = _get_class_name(class_token, class_list)
            count = row_format.count_geometry_values(values)
            if count > len(values) or not _are_trailing_values(values[count:]):
                raise ValueError(
                    f"it has {len(values)} numbers after the class. Expected {count} coordinates, "
                    "and then at most a confidence and a track id"
                )
            if count < len(values):
                remarks.append(_TRAILING_REMARK)
            if count == _BOX_VALUE_COUNT or row_format.keypoint_value_count:
                shapes.append(Shape(name, make_box_from_center(*values[:_BOX_VALUE_COUNT])))
                remarks += [KEYPOINT_REMARK] if count > _BOX_VALUE_COUNT else []
            else:
                polygon = make_polygon(values[:count])
                box = compute_polygon_box(polygon) if row_format.is_oriented else None
                shapes.append(Shape(name, box, [polygon]))
    return ImageShapes(shapes, is_normalized=True, remarks=remarks)


def split_row(line: str) -> list[str]:
    """Split a row at whitespace or semicolons, or else at commas, which may be decimal commas."""
    separator = r"[\s;]" if re.search(r"[\s;]", line.strip()) else ","
    return [stripped for token in re.split(separator, line) if (stripped := token.strip('",\n '))]


def _iter_rows(file: File) -> Iterator[_Row]:
    for line_number, line in enumerate(read_text(Path(file.path), file.name).split("\n"), start=1):
        tokens = split_row(line)
        if not tokens or tokens[0].startswith("#"):
            continue
        location = file._replace(name=f"{file.name}, line {line_number},")
        with wrap_parse_errors(location, "YOLO's text"):
            values = [parse_number(token) for token in tokens[1:]]
            if len(values) < _BOX_VALUE_COUNT:
                raise ValueError("it needs a class and at least four numbers")
        yield _Row(location, tokens[0], values)


def _get_class_name(token: str, class_list: ClassList | None) -> str:
    index = parse_number(token)
    if not index.is_integer() or index < 0 or (class_list and index not in class_list.names):
        location = f" in {class_list.file.name}" if class_list else ""
        raise ValueError(f"there is no class {token}{location}")
    return class_list.names[int(index)] if class_list else str(int(index))


def _ends_in_track_id(values: Sequence[float]) -> bool:
    return 0 <= values[-2] <= 1 and values[-1] >= 0 and values[-1].is_integer()


def _are_trailing_values(values: Sequence[float]) -> bool:
    """Return whether `values` are empty, or are a confidence, a track id, or both."""
    if len(values) == 1:
        return 0 <= values[0] <= 1 or (values[0] > 0 and values[0].is_integer())
    return not values or (len(values) == 2 and _ends_in_track_id(values))


def infer_row_format(files: Sequence[File], task: TaskName | None) -> RowFormat:
    """Infer the format of a dataset that has no `kpt_shape`, from a sample of its label `files`.

    Raises:
        ProbeError: If rows could be poses or polygons, or end in angles, unless `task` decides.
    """
    rows_by_file = [list(_iter_rows(file)) for file in files]
    _reject_possible_angles(rows_by_file, task)
    rows = [row for row in chain(*rows_by_file) if len(row.values) >= _MIN_POLYGON_VALUE_COUNT]
    if not rows:
        return RowFormat()
    lengths = {len(row.values) for row in rows}
    even_rows = [row.values for row in rows if len(row.values) % 2 == 0]
    # A polygon's last y may be exactly 0 or 1, but not in every triangle of a dataset.
    has_track_ids = (
        bool(even_rows)
        and all(map(_ends_in_track_id, even_rows))
        and (lengths == {_MIN_POLYGON_VALUE_COUNT} or any(row[-1] > 1 for row in even_rows))
    )
    values = np.array([row.values for row in rows]) if len(lengths) == 1 else np.empty((0, 0))
    extra_count = values.shape[1] - _BOX_VALUE_COUNT
    if extra_count > 0 and extra_count % 3 == 0 and np.isin(values[:, 6::3], (0, 1, 2)).all():
        return RowFormat(keypoint_value_count=extra_count)  # x, y and visibility
    row_format = RowFormat(has_track_ids=has_track_ids)
    coordinates = [row.values[: row_format.count_geometry_values(row.values)] for row in rows]
    if all(len(row) == _CORNER_VALUE_COUNT for row in coordinates):
        corners = np.reshape(coordinates, (-1, 4, 2))
        if _are_parallelograms(corners):
            return RowFormat(has_track_ids=has_track_ids, is_oriented=_has_rotation(corners))
    could_be_poses = extra_count > 0 and extra_count % 2 == 0 and not has_track_ids
    if could_be_poses and task != "segmentation" and _boxes_contain_keypoints(values):
        if task is None:
            raise ProbeError(
                f"{rows[0].location.name} could be a polygon, or a box with {extra_count // 2} "
                "keypoints. Pass --task segmentation or --task detection, or add kpt_shape to "
                "data.yaml."
            )
        return RowFormat(keypoint_value_count=extra_count)
    return row_format


def _reject_possible_angles(rows_by_file: Sequence[Sequence[_Row]], task: TaskName | None) -> None:
    """Raise `ProbeError` unless the values that follow boxes behave as confidences or track ids.

    An explicit `task` accepts any values in their ranges.
    """
    files = [[x for x in rows if len(x.values) == _BOX_VALUE_COUNT + 1] for rows in rows_by_file]
    columns = [[row.values[-1] for row in rows] for rows in files]
    values = set(chain(*columns))
    if values <= {0, 1}:
        return
    could_be_confidences = min(values) >= 0 and max(values) <= 1
    could_be_track_ids = all(value >= 0 and value.is_integer() for value in values)
    if could_be_confidences:  # detectors write them in descending order
        sequences = [column for column in columns if len(set(column)) > 1]
        is_confirmed = min(values) >= _MIN_CONFIDENCE or (
            len(sequences) >= _MIN_ROWS_FOR_GEOMETRY
            and all(column == sorted(column, reverse=True) for column in sequences)
        )
    else:  # trackers count upward, and never repeat an id within an image
        is_confirmed = (
            could_be_track_ids
            and all(len(set(column)) == len(column) for column in columns)
            and max(values) not in _ANGLE_LIMITS
            and (max(values) > max(_ANGLE_LIMITS) or 2 * len(values) >= max(values))
        )
    is_in_range = could_be_confidences or could_be_track_ids
    if is_confirmed or (task and is_in_range):
        return
    remedy = " If it is a confidence or a track id, pass --task detection." if is_in_range else ""
    raise ProbeError(
        f"{next(chain(*files)).location.name} has 5 numbers after the class. The last ranges from "
        f"{min(values):g} to {max(values):g} in the dataset, and could be an angle. Write rotated "
        f"boxes as four corners, as in Ultralytics' OBB format.{remedy}"
    )


def _are_parallelograms(corners: NDArray[np.float64]) -> bool:
    """Return whether most quadrilaterals (n, 4, 2) are parallelograms, as scaled rectangles are."""
    offsets = abs(corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3]).max(axis=1) / 2
    extents = np.ptp(corners, axis=1).max(axis=1)
    return bool(np.mean(offsets <= _MAX_DIAGONAL_OFFSET * extents) >= _MIN_AGREEING_FRACTION)


def _has_rotation(corners: NDArray[np.float64]) -> bool:
    """Return whether the first edge of any quadrilateral (n, 4, 2) is oblique."""
    return bool((abs(corners[:, 1] - corners[:, 0]).min(axis=1) > 1e-3).any())


def _boxes_contain_keypoints(values: NDArray[np.float64]) -> bool:
    """Return whether most rows (n, 4 + 2k) are a valid box, followed by k points inside it."""
    centers = values[:, None, :2]
    radii = values[:, None, 2:4] / 2
    points = values[:, _BOX_VALUE_COUNT:].reshape(len(values), -1, 2)
    is_in_image = abs(centers - 0.5) + radii <= 0.5 + _TOLERANCE
    is_in_box = (abs(points - centers) <= radii + _TOLERANCE) | (points <= 0)  # or not visible
    fraction = np.mean((is_in_image & is_in_box).all(axis=(1, 2)))
    return len(values) >= _MIN_ROWS_FOR_GEOMETRY and bool(fraction >= _MIN_AGREEING_FRACTION)
