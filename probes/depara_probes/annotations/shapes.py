"""Format-independent boxes, polygons and run-length encodings: matching and rasterization."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from depara_probes.annotations.common import (
    AnnotatedImage,
    ExcludedFiles,
    ImageFinder,
    Size,
    infer_file_split,
    parse_number,
)
from depara_probes.dataset import Split, TableColumns
from depara_probes.discovery import File
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.image_io import MAX_PIXELS, TOO_LARGE_REASON
from depara_probes.paths import strip_common_directories
from depara_probes.resizing import Box

type Polygon = NDArray[np.float32]
"""The vertices: (n, 2)."""
_EXPORT_SPLIT_ORDER = {"test": 0, "val": 1, "train": 2, None: 3}
_MAX_RUN_LENGTH_BITS = 40
_ELLIPSE_ANGLES = np.linspace(0, 2 * math.pi, 48, endpoint=False)
LINE_WIDTH = 10
"""The width of a polyline in pixels, as LabelMe draws it."""
MAX_NORMALIZED_COORDINATE = 1.5
KEYPOINT_REMARK = "Keypoints are not used"
HOLE_LABEL = "_background_"
"""LabelMe's label for an outline that cuts a hole in an object."""
IGNORE_LABEL = "__ignore__"
"""LabelMe's label for a region to ignore, which may lie inside an object."""


class RunLengths(NamedTuple):
    """A COCO run-length encoding in column-major order: a list, or its compressed string."""

    counts: str | Sequence[int]
    size: tuple[int, int] | None
    """Height and width, if they are given."""


class Shape(NamedTuple):
    """One annotated object: its class name and its box, outline or both."""

    name: str
    box: Box | None = None
    outline: Sequence[Polygon] | RunLengths = ()
    is_crowd: bool = False


class ImageShapes(NamedTuple):
    """The objects of an image, in pixels of `size`, or normalized to the upright image."""

    shapes: Sequence[Shape]
    size: tuple[int, int] | None = None
    is_normalized: bool = False
    remarks: Sequence[str] = ()
    """What the reader omitted or assumed, as sentences without a period. Indexing counts them."""


class ShapeSource(NamedTuple):
    """An image, the name of its annotation in messages, and its shapes or their loader."""

    image_info: AnnotatedImage
    name: str
    image_shapes: ImageShapes | Callable[[], ImageShapes]

    def read(self) -> ImageShapes:
        """Return the shapes, loading them if necessary."""
        return (
            self.image_shapes if isinstance(self.image_shapes, ImageShapes) else self.image_shapes()
        )


@dataclass(frozen=True)
class ShapeDataset:
    """All annotations of a dataset in one format, and its declared classes in order."""

    title: str
    sources: Sequence[ShapeSource]
    declared_classes: Sequence[str] = ()
    unmatched: Sequence[str] = ()
    """The annotations whose image was not found."""
    documents: Sequence[str] = ()
    tables: Sequence[TableColumns] = ()
    notes: Sequence[str] = ()
    claimed: Sequence[str] = ()
    """The paths of the other files that the reader explains, such as per-image label files."""
    excluded: ExcludedFiles = field(default_factory=dict)
    assumed_empty: frozenset[str] = frozenset()
    """The paths of the images that count as empty because they have no label file."""


def make_box_from_corners(*corners: Any) -> Box:
    """Make a box from x and y of two opposite corners, in either order."""
    x1, y1, x2, y2 = map(parse_number, corners)
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def make_box_from_xywh(*values: Any) -> Box:
    """Make a box from left, top, width and height."""
    left, top, width, height = map(parse_number, values)
    return make_box_from_corners(left, top, left + width, top + height)


def make_box_from_center(*values: Any) -> Box:
    """Make a box from the x and y of its center, its width and its height."""
    x, y, width, height = map(parse_number, values)
    return make_box_from_xywh(x - width / 2, y - height / 2, width, height)


def make_polygon(points: Any) -> Polygon:
    """Make a polygon from a flat or nested sequence of x and y pairs."""
    polygon = np.array(points, np.float32).reshape(-1, 2)
    if not np.isfinite(polygon).all():
        raise ValueError("a polygon has a corner that is not a finite number")
    return polygon


def convert_box_to_polygon(box: Box) -> Polygon:
    """Return the four corners of `box` as a polygon."""
    left, top, right, bottom = box
    return make_polygon([left, top, right, top, right, bottom, left, bottom])


def make_ellipse(x: float, y: float, x_radius: float, y_radius: float) -> Polygon:
    """Approximate the axis-aligned ellipse with center (`x`, `y`) by a polygon."""
    xs = x + x_radius * np.cos(_ELLIPSE_ANGLES)
    ys = y + y_radius * np.sin(_ELLIPSE_ANGLES)
    return make_polygon(np.stack([xs, ys], axis=1))


def make_stroke(points: Polygon) -> list[Polygon]:
    """Convert a polyline to one rectangle of `LINE_WIDTH` per segment, with square caps."""
    rectangles = []
    for start, end in pairwise(points):
        if length := math.dist(start, end):
            along = (end - start) * (LINE_WIDTH / 2 / length)
            across = np.array([-along[1], along[0]])
            first = start - along
            last = end + along
            corners = [first - across, last - across, last + across, first + across]
            rectangles.append(make_polygon(corners))
    return rectangles


def rotate_polygon(polygon: Polygon, degrees: float, pivot: Polygon | None = None) -> Polygon:
    """Rotate `polygon` clockwise in image coordinates, around `pivot` or else its mean vertex."""
    center = polygon.mean(axis=0) if pivot is None else pivot
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return make_polygon((polygon - center) @ np.array([[cos, sin], [-sin, cos]]) + center)


def compute_polygon_box(polygon: Polygon) -> Box:
    """Return the axis-aligned bounding box of `polygon`."""
    return make_box_from_corners(*polygon.min(axis=0), *polygon.max(axis=0))


def rotate_box(box: Box, degrees: float) -> Box:
    """Return the bounding box of `box` after a rotation around its center."""
    if not degrees:
        return box
    return compute_polygon_box(rotate_polygon(convert_box_to_polygon(box), degrees))


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Parse a width and height. Return None if either is missing or 0."""
    size = round(parse_number(width or 0)), round(parse_number(height or 0))
    return size if min(size) > 0 else None


class ExportedImage(NamedTuple):
    """An image record in an annotation file, before its path is resolved."""

    raw_path: str
    image_shapes: ImageShapes
    group: str | None = None
    split: Split | None = None
    original_name: str | None = None
    """The file name before the tool renamed it, which is tried if `raw_path` matches no image."""


class AnnotationExport(NamedTuple):
    """An annotation file with the objects of many images, and its declared classes."""

    file: File
    images: Sequence[ExportedImage]
    classes: Sequence[str] = ()
    notes: Sequence[str] = ()


def match_sidecars(
    files: Iterable[File], finder: ImageFinder
) -> tuple[dict[File, File], list[File]]:
    """Return the annotation file of each image that has one, and the files that match no image."""
    sidecars: dict[File, File] = {}
    unmatched = []
    for file in files:
        # Some tools add their extension to the image's own: 1.jpg.xml.
        image = finder.find_for_sidecar(file) or finder.find_for_sidecar(
            file, File(file.stem, "").stem
        )
        if image is None:
            unmatched.append(file)
        elif sidecars.setdefault(image, file) != file:
            raise ProbeError(
                f"Both {sidecars[image].name} and {file.name} could hold the labels of "
                f"{image.name}. Exclude one of them with --ignore-files."
            )
    return dict(sorted(sidecars.items())), unmatched


def match_exports(
    format_name: str, exports: Sequence[AnnotationExport], finder: ImageFinder
) -> ShapeDataset | None:
    """Match the records of `exports` to images. Return None if there are no exports.

    There may be one export per split, and one more that covers all images.

    Raises:
        ProbeError: If two exports of one split annotate the same image, or if two records resolve
            to the same image.
    """
    if not exports:
        return None
    sources: dict[File, tuple[ShapeSource, File]] = {}
    unmatched = []
    for export in sorted(
        exports, key=lambda item: _EXPORT_SPLIT_ORDER[infer_file_split(item.file)]
    ):
        file = export.file
        file_split = infer_file_split(file)
        for record in export.images:
            split = record.split or file_split
            image = finder.find_by_path(record.raw_path, file, split)
            if not image and record.original_name:
                image = finder.find_by_path(record.original_name, file, split)
            if not image:
                unmatched.append(record.raw_path)
                continue
            source = ShapeSource(
                AnnotatedImage(*image, record.group, split),
                f"{record.raw_path} in {file.name}",
                record.image_shapes,
            )
            if image not in sources:
                sources[image] = source, file
                continue
            first, first_file = sources[image]
            if first_file == file:
                if first.name != source.name:
                    raise ProbeError(
                        f"{image.name} is the only image for both {first.name} and {source.name}. "
                        "Pass the image directory as --image-root."
                    )
                sources[image] = _merge_records(first, source), file
            elif infer_file_split(first_file) == file_split:
                raise ProbeError(
                    f"Both {first_file.name} and {file.name} hold labels of {image.name}. "
                    "Pass one of these files instead of the directory."
                )
            elif file_split and (
                not image.split or first.name == f"{image.name} in {first_file.name}"
            ):
                # Both files mean this image, as if a table of objects was split by row.
                sources[image] = _merge_records(first, source), first_file
            elif image.split == file_split:  # first_file meant another split's image
                sources[image] = source, file
    external = [image for image in sources if not finder.contains(image)]
    relative_names = strip_common_directories(image.name for image in external)
    for image, name in zip(external, relative_names, strict=True):
        source, file = sources[image]
        sources[image] = source._replace(image_info=source.image_info._replace(name=name)), file
    return ShapeDataset(
        f"{format_name} ({format_truncated_list([export.file.name for export in exports])})",
        [sources[image][0] for image in sorted(sources)],
        list(dict.fromkeys(name for export in exports for name in export.classes)),
        unmatched,
        [export.file.path for export in exports],
        notes=list(dict.fromkeys(note for export in exports for note in export.notes)),
    )


def _merge_records(first: ShapeSource, second: ShapeSource) -> ShapeSource:
    """Add the shapes of `second` to `first`, a record of the same image. Repeats count once."""

    def get_key(shape: Shape) -> tuple[str, object]:
        return shape.name, shape.box or repr(shape.outline)

    merged = first.read()
    keys = set(map(get_key, merged.shapes))
    added = [shape for shape in second.read().shapes if get_key(shape) not in keys]
    remarks = (*merged.remarks, "Several records of one image were merged")
    return first._replace(
        image_shapes=merged._replace(shapes=[*merged.shapes, *added], remarks=remarks)
    )


def rasterize_shape(shape: Shape, size: Size, canvas_size: Size) -> Image.Image:
    """Rasterize `shape` to a binary image. A shape without an outline fills its box.

    Args:
        size: The width and height to which the shape's coordinates refer.
        canvas_size: The width and height of the result.
    """
    from pycocotools import mask as coco

    if isinstance(shape.outline, RunLengths):
        return decode_run_lengths(shape.outline, size).resize(canvas_size, Image.Resampling.NEAREST)
    polygons: Sequence[Polygon] = [polygon for polygon in shape.outline if len(polygon) > 2]
    polygons = polygons or [convert_box_to_polygon(shape.box or (0, 0, 0, 0))]
    flat = [((polygon / size).clip(-1, 2) * canvas_size).ravel().tolist() for polygon in polygons]
    runs = coco.merge(coco.frPyObjects(flat, canvas_size[1], canvas_size[0]))
    return decode_run_lengths(RunLengths(runs["counts"].decode(), None), canvas_size)


def decode_run_lengths(runs: RunLengths, size: Size) -> Image.Image:
    """Decode `runs` to a binary image of width and height `size`.

    pycocotools is not used, because it pads short encodings with uninitialized memory.
    """
    counts = list(
        _decompress_run_lengths(runs.counts) if isinstance(runs.counts, str) else runs.counts
    )
    width, height = size
    if width * height > MAX_PIXELS:
        raise ProbeError(TOO_LARGE_REASON)
    remainder = width * height - sum(counts)
    is_complete = runs.size is None or (runs.size == (height, width) and not remainder)
    if not is_complete or min([remainder, *counts]) < 0:
        raise ProbeError(f"its run lengths do not match the image size of {width}×{height} pixels")
    flat = np.repeat([*(np.arange(len(counts)) % 2 == 1), False], [*counts, remainder])
    return Image.fromarray(flat.reshape(width, height).T)


def _decompress_run_lengths(text: str) -> Iterator[int]:
    """Decode signed integers of 5 bits per character. From index 3, value i adds to value i - 2."""
    count = 0
    recent = (0, 0)
    value = 0
    bits = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or bits > _MAX_RUN_LENGTH_BITS:
            raise ProbeError("its compressed run lengths are malformed")
        value = value + (code % 32 << bits)
        bits = bits + 5
        if code < 32:
            value += (recent[0] if count > 2 else 0) - (1 << bits if code >= 16 else 0)
            yield value
            count = count + 1
            recent = (recent[1], value)
            value = 0
            bits = 0
