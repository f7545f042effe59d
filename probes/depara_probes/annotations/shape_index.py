"""Index images with their shapes, and convert the shapes to resized boxes or masks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from depara_probes.annotation_types import IGNORED, Annotation, Boxes, ImageTransform, Mask
from depara_probes.annotations.common import (
    CSV_ALTERNATIVE,
    OrientationResolver,
    Size,
    format_partial_scan_note,
    format_skipped_note,
    order_by_name_hash,
)
from depara_probes.annotations.shapes import (
    HOLE_LABEL,
    IGNORE_LABEL,
    MAX_NORMALIZED_COORDINATE,
    ImageShapes,
    RunLengths,
    Shape,
    ShapeDataset,
    ShapeSource,
    decode_run_lengths,
    make_box_from_corners,
    make_polygon,
    rasterize_shape,
)
from depara_probes.dataset import DatasetIndex, ImageRecord, TaskName
from depara_probes.decoding import read_image_size
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.image_io import apply_orientation, get_oriented_size
from depara_probes.label_values import get_spelling_key
from depara_probes.paths import normalize_name
from depara_probes.resizing import Box

EMPTY = "is empty"
OUTSIDE = "lies outside its image"
OUT_OF_BOUNDS = "reaches beyond its image"
_BOUNDS_TOLERANCE = 0.02  # fraction of the image size; covers rounding and imprecise clicks
BACKGROUND = "background"
_MAX_SCANNED_FILES = 5000
_MAX_MEASURED_IMAGES = 50
_MAX_OVERFLOW_FRACTION = 0.1
_FRACTION_REMARK = "Coordinates between 0 and 1 were read as fractions of the image size"


def compute_bounding_box(shape: Shape, size: Size | None = None) -> Box | None:
    """Return the shape's box, or else the bounding box of its outline.

    Args:
        size: The image's width and height. Without it, a run-length encoding gives None.
    """
    if shape.box is not None:
        return shape.box
    if isinstance(shape.outline, RunLengths):
        return decode_run_lengths(shape.outline, size).getbbox() or (0, 0, 0, 0) if size else None
    corners = np.concatenate([*shape.outline, np.empty((0, 2))])
    return (*corners.min(0).tolist(), *corners.max(0).tolist()) if len(corners) else (0, 0, 0, 0)


def validate_box(box: Box, size: Size | None) -> str | None:
    """Return `EMPTY`, `OUTSIDE`, `OUT_OF_BOUNDS` (which can be clipped), or None for a valid box.

    Args:
        size: The image's width and height. Without it, only emptiness is checked.
    """
    left, top, right, bottom = box
    if right <= left or bottom <= top:
        return EMPTY
    if size is None:
        return None
    if right <= 0 or bottom <= 0 or left >= size[0] or top >= size[1]:
        return OUTSIDE
    x_overflow = max(-left, right - size[0]) / size[0]
    y_overflow = max(-top, bottom - size[1]) / size[1]
    return OUT_OF_BOUNDS if max(x_overflow, y_overflow) > _BOUNDS_TOLERANCE else None


def read_shapes(source: ShapeSource) -> ImageShapes:
    """Read `source`, converting coordinates that should be pixels but are fractions."""
    image_shapes = source.read()
    if image_shapes.is_normalized:
        return image_shapes
    shapes = image_shapes.shapes
    boxes = [shape.box for shape in shapes if shape.box]
    polygons = [
        polygon
        for shape in shapes
        if not isinstance(shape.outline, RunLengths)
        for polygon in shape.outline
    ]
    has_fractional_boxes = _are_fractions(boxes)
    has_fractional_polygons = _are_fractions(polygons)
    if not (has_fractional_boxes or has_fractional_polygons):
        return image_shapes
    remarks = (*image_shapes.remarks, _FRACTION_REMARK)
    size = image_shapes.size
    if size is None:
        return image_shapes._replace(is_normalized=True, remarks=remarks)

    def scale_shape(shape: Shape) -> Shape:
        if shape.box and has_fractional_boxes:
            shape = shape._replace(box=make_box_from_corners(*np.multiply(shape.box, size * 2)))
        if has_fractional_polygons and not isinstance(shape.outline, RunLengths):
            shape = shape._replace(outline=[make_polygon(item * size) for item in shape.outline])
        return shape

    return image_shapes._replace(shapes=[*map(scale_shape, shapes)], remarks=remarks)


def _are_fractions(geometries: Sequence[Any]) -> bool:
    """Return whether all coordinates are within about one pixel, and some are not integers."""
    if not geometries or np.max(geometries[0], initial=0) > MAX_NORMALIZED_COORDINATE:
        return False
    values = np.concatenate(geometries, axis=None)
    return bool(values.max(initial=0) <= MAX_NORMALIZED_COORDINATE and (values % 1).any())


@dataclass(frozen=True, eq=False, slots=True)
class ShapeAnnotation(Annotation):
    """Shapes that are read as boxes, or rasterized to a mask whose class 0 is the background."""

    shape_source: ShapeSource
    as_mask: bool
    is_checked: bool
    """Whether indexing has already reported this annotation's invalid boxes."""
    indices: Mapping[str, int] = field(repr=False)
    orientation_resolver: OrientationResolver = field(repr=False)

    def read(self, transform: ImageTransform, notes: list[str]) -> Mask | Boxes:
        """See `Annotation.read`."""
        image_shapes = read_shapes(self.shape_source)
        name = self.shape_source.name
        orientation = 1
        size = (1, 1) if image_shapes.is_normalized else image_shapes.size or transform.size
        if image_shapes.size:
            orientation = self.orientation_resolver.resolve(size, transform, name, notes)
        unknown = sorted({shape.name for shape in image_shapes.shapes} - self.indices.keys() - {""})
        if unknown and not self.is_checked:
            notes.append(f"{name} has other classes: {format_truncated_list(unknown)}.")
        valid_shapes = []
        for shape in image_shapes.shapes:
            box = compute_bounding_box(shape, size) or (0, 0, 0, 0)
            problem = validate_box(box, size)
            if problem and not self.is_checked:
                notes.append(f"{name} has a box that {problem}.")
            if problem in (None, OUT_OF_BOUNDS) and (self.as_mask or shape.name in self.indices):
                valid_shapes.append(shape._replace(box=box))
        image_shapes = ImageShapes(valid_shapes, size)
        return (self._make_mask if self.as_mask else self._make_boxes)(
            image_shapes, size, orientation, transform
        )

    def _make_boxes(
        self, image_shapes: ImageShapes, size: Size, orientation: int, transform: ImageTransform
    ) -> Boxes:
        geometry = transform.geometry
        shapes = image_shapes.shapes
        points = np.reshape([shape.box for shape in shapes], (-1, 2, 2)) / size
        points = np.sort(_rotate_points(points, orientation), axis=1) * transform.size
        resized = [geometry.map_box(box) for box in points.reshape(-1, 4).tolist()]
        corners = (np.reshape(resized, (-1, 4)) / geometry.side).astype(np.float32)
        is_visible = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        classes = np.array([self.indices[shape.name] for shape in shapes], np.int64)
        crowd = np.array([shape.is_crowd for shape in shapes], bool)
        left, top, right, bottom = (edge / geometry.side for edge in geometry.target)
        return Boxes(
            corners[is_visible], classes[is_visible], crowd[is_visible], (left, top, right, bottom)
        )

    def _make_mask(
        self, image_shapes: ImageShapes, size: Size, orientation: int, transform: ImageTransform
    ) -> Mask:
        """Rasterize crowds, then objects by decreasing area, so none hides a smaller one."""
        geometry = transform.geometry
        (left, top, right, bottom) = geometry.target
        source = geometry.source
        scale = (right - left) / (source[2] - source[0]), (bottom - top) / (source[3] - source[1])
        scaled_size = round(transform.size[0] * scale[0]), round(transform.size[1] * scale[1])
        canvas = Image.new("I", get_oriented_size(scaled_size, orientation))
        for shape in sorted(image_shapes.shapes, key=_get_drawing_order):
            is_known = shape.outline and not shape.is_crowd
            index = self.indices.get(shape.name, IGNORED) if is_known else IGNORED
            canvas.paste(index, mask=rasterize_shape(shape, size, canvas.size))
        x = round(source[0] * scale[0])
        y = round(source[1] * scale[1])
        mask = np.full((geometry.side, geometry.side), IGNORED, np.int16)
        cropped = apply_orientation(canvas, orientation).crop(
            (x, y, x + right - left, y + bottom - top)
        )
        mask[top:bottom, left:right] = np.asarray(cropped)
        return mask


def _rotate_points(points: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Apply an EXIF orientation to (..., 2) points with coordinates in [0, 1]."""
    x, y = np.moveaxis(points[..., ::-1] if orientation > 4 else points, -1, 0)
    return np.stack(
        [1 - x if orientation in (2, 3, 6, 7) else x, 1 - y if orientation in (3, 4, 7, 8) else y],
        -1,
    )


def _get_drawing_order(shape: Shape) -> tuple[bool, float]:
    """Return a key that sorts crowds first, and then shapes by decreasing box area."""
    left, top, right, bottom = shape.box or (0, 0, 0, 0)
    return not shape.is_crowd or shape.name == IGNORE_LABEL, -(right - left) * (bottom - top)


@dataclass
class _ShapeStatistics:
    """What indexing finds in the annotations that it opens.

    Attributes:
        objects: The (class name, has outline) pairs of each opened source, by its index.
        problems: The annotation name of each shape, by the result of `validate_box`.
        checked: The indices of the sources whose boxes were checked against a known size.
        remarks: The annotation names that have each remark.
    """

    objects: dict[int, set[tuple[str, bool]]] = field(default_factory=dict)
    problems: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    checked: set[int] = field(default_factory=set)
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    box_count: int = 0
    outline_count: int = 0

    def add(self, index: int, name: str, image_shapes: ImageShapes) -> None:
        """Count the shapes of the source at `index`, whose name in messages is `name`."""
        size = (1, 1) if image_shapes.is_normalized else image_shapes.size
        self.objects[index] = set()
        if size:
            self.checked.add(index)
        for remark in dict.fromkeys(image_shapes.remarks):
            self.remarks[remark].append(name)
        for shape in image_shapes.shapes:
            box = compute_bounding_box(shape)
            problem = box and validate_box(box, size)
            self.problems[problem].append(name)
            self.box_count += bool(shape.box)
            self.outline_count += bool(shape.outline)
            if problem in (None, OUT_OF_BOUNDS) and not shape.is_crowd and shape.name != HOLE_LABEL:
                self.objects[index].add((shape.name, bool(shape.outline)))


def index_shapes(dataset: ShapeDataset, task: TaskName | None, origin: str) -> DatasetIndex:
    """Index images with their shapes.

    Args:
        task: If None, it is detection, unless the shapes have only outlines.
        origin: The dataset's name in messages.

    Raises:
        ProbeError: If no image matches, most boxes are invalid, or `task` lacks its labels.
    """
    statistics = _scan_shapes(dataset)
    _validate_shapes(dataset, statistics, origin)
    hints = []
    if task is None and statistics.outline_count:
        has_boxes = statistics.box_count > 0
        hints.append(
            "For the outlines, pass --task segmentation."
            if has_boxes
            else "For boxes, pass --task detection."
        )
    task = task or ("detection" if statistics.box_count else "segmentation")
    as_mask = task == "segmentation"
    if as_mask and not statistics.outline_count:
        raise ProbeError(
            f"{origin} has boxes, but no outlines or masks. Pass --task detection, or the mask "
            "directory as --masks."
        )
    names = {
        index: {name for name, has_outline in pairs if has_outline or not as_mask}
        for index, pairs in statistics.objects.items()
    }
    counts = Counter(name for image_classes in names.values() for name in image_classes)
    is_complete = len(names) == len(dataset.sources)
    unused = [name for name in dataset.declared_classes if is_complete and name not in counts]
    leading_classes = [BACKGROUND] if as_mask else []
    leading_classes += [name for name in dataset.declared_classes if name not in unused]
    classes, indices = _merge_class_names(leading_classes, counts)
    if not classes:
        raise ProbeError(
            f"{origin}: every object of {dataset.title} is marked as a crowd, difficult or "
            "ignored. Remove that flag from the objects to detect."
        )
    indices |= {HOLE_LABEL: 0} if as_mask else {}
    orientation_resolver = OrientationResolver(
        [
            (str(source.image_info.source), partial(_read_label_size, source))
            for source in dataset.sources
        ]
    )
    entries = []
    for index, source in enumerate(dataset.sources):
        present = None
        if index in names:
            present = frozenset(
                [*map(indices.__getitem__, names[index]), *([0] if as_mask else [])]
            )
        is_checked = index in statistics.checked
        label = ShapeAnnotation(
            classes, present, source, as_mask, is_checked, indices, orientation_resolver
        )
        name, image_source, group, split = source.image_info
        entries.append(ImageRecord(name, image_source, label, group, split))
    boxed_only = {name for pairs in statistics.objects.values() for name, _ in pairs} - {*counts}
    empty_image_count = sum(not image_classes for image_classes in names.values())
    notes = (
        *_format_notes(dataset, statistics, empty_image_count),
        *format_skipped_note(
            [name for name in unused if name not in boxed_only], "classes that no image has"
        ),
        *format_skipped_note(sorted(boxed_only), "classes that have boxes but no outlines"),
        *hints,
    )
    return DatasetIndex(
        entries,
        origin,
        task,
        tuple(dataset.tables),
        classes,
        notes,
        tuple(dataset.documents),
        claimed=frozenset(dataset.claimed),
        excluded=dataset.excluded,
    )


def _format_notes(
    dataset: ShapeDataset, statistics: _ShapeStatistics, empty_image_count: int
) -> Iterator[str]:
    """Yield notes on what was read, assumed and left out."""
    problems = statistics.problems
    object_count = len(problems[None]) + len(problems[OUT_OF_BOUNDS])
    suffix = f" Images with none: {empty_image_count}." if empty_image_count else ""
    yield f"Read {object_count} objects from {dataset.title}.{suffix}"
    yield from format_partial_scan_note(
        len(statistics.objects), len(dataset.sources), "label files"
    )
    yield from dataset.notes
    for remark, names in statistics.remarks.items():
        yield f"{remark}: {format_truncated_list(names, 1)}."
    yield from format_skipped_note(problems[EMPTY], "empty boxes")
    yield from format_skipped_note(problems[OUTSIDE], "boxes that lie outside their image")
    if clipped := problems[OUT_OF_BOUNDS]:
        yield f"Clipped boxes that reach beyond their image: {format_truncated_list(clipped)}."
    yield from format_skipped_note(dataset.unmatched, "labels whose image is missing")


def _merge_class_names(
    leading_classes: Sequence[str], counts: Counter[str]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names and each spelling's index. `Cat` and `cat` are one class."""
    canonical_names: dict[str, str] = {}
    names = {name: name for name in leading_classes}
    for name in sorted(counts.keys() - names.keys(), key=lambda name: (-counts[name], name)):
        names[name] = (
            canonical_names.setdefault(get_spelling_key(normalize_name(name)), name)
            if name[2:]
            else name
        )
    classes = {
        name: i for i, name in enumerate(dict.fromkeys([*leading_classes, *sorted(names.values())]))
    }
    return tuple(map(normalize_name, classes)), {name: classes[names[name]] for name in names}


def _scan_shapes(dataset: ShapeDataset) -> _ShapeStatistics:
    """Count the shapes of all loaded sources, and of up to `_MAX_SCANNED_FILES` files."""
    sources = dataset.sources
    files = [index for index, source in enumerate(sources) if callable(source.image_shapes)]
    order = order_by_name_hash([sources[index].name for index in files])
    unopened = {files[position] for position in order[_MAX_SCANNED_FILES:]}
    statistics = _ShapeStatistics()
    for index, source in enumerate(sources):
        if index not in unopened:
            statistics.add(index, source.name, read_shapes(source))
    return statistics


def _validate_shapes(dataset: ShapeDataset, statistics: _ShapeStatistics, origin: str) -> None:
    """Raise `ProbeError` if there are no usable shapes, or their coordinates were misread."""
    if not dataset.sources:
        raise ProbeError(
            f"{origin}: none of the images of {dataset.title} exists, such as "
            f"{format_truncated_list(dataset.unmatched)}. Pass the image directory as --image-root."
        )
    problems = statistics.problems
    shape_count = sum(map(len, problems.values()))
    if not shape_count:
        remarks = "".join(f" {remark}." for remark in statistics.remarks)
        raise ProbeError(f"{origin}: there are no boxes or outlines in {dataset.title}.{remarks}")
    invalid = problems[EMPTY] + problems[OUTSIDE] + problems[OUT_OF_BOUNDS]
    if 2 * len(invalid) <= shape_count:
        invalid = _find_overflowing_boxes(dataset, statistics)
    if invalid:
        raise ProbeError(
            f"{origin}: most boxes of {dataset.title} are empty or exceed their image, as in "
            f"{invalid[0]}. Check the order of their coordinates, and whether those are in pixels. "
            f"{CSV_ALTERNATIVE}"
        )
    fractional = {*statistics.remarks.get(_FRACTION_REMARK, ())}
    overflowing = [name for name in problems[OUT_OF_BOUNDS] if name in fractional]
    if len(overflowing) > _MAX_OVERFLOW_FRACTION * shape_count:
        raise ProbeError(
            f"{origin}: the boxes of {dataset.title} are fractions of the image size, and "
            f"{len(overflowing)} of {shape_count} exceed it, as in {overflowing[0]}. If x and y "
            "are the center, use a CSV file with the columns x_center,y_center,width,height."
        )


def _find_overflowing_boxes(dataset: ShapeDataset, statistics: _ShapeStatistics) -> list[str]:
    """Check annotations that state no size against a sample of their images' headers.

    Returns:
        The annotation name of each box that exceeds its image, if most do, and else an empty list.
    """
    unchecked = sorted(statistics.objects.keys() - statistics.checked)
    if 2 * len(unchecked) <= len(statistics.objects):
        return []
    overflowing = []
    box_count = 0
    for index in unchecked[:: 1 + len(unchecked) // _MAX_MEASURED_IMAGES]:
        source = dataset.sources[index]
        size = read_image_size(ImageRecord(*source.image_info[:2]))
        if size is None:
            continue
        boxes = [shape.box for shape in source.read().shapes if shape.box]
        box_count += len(boxes)
        # The header's size is before EXIF rotation, so either orientation may be meant.
        overflow_count = min(
            sum(validate_box(box, oriented_size) is not None for box in boxes)
            for oriented_size in (size, (size[1], size[0]))
        )
        overflowing += [source.name] * overflow_count
    return overflowing if 2 * len(overflowing) > box_count else []


def _read_label_size(shape_source: ShapeSource) -> Size | None:
    return shape_source.read().size
