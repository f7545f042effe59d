"""Read the native formats of Pascal VOC, LabelMe, CVAT and Label Studio.

Every shape is either converted, counted in a remark, or rejected with an error that names its type.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from depara_probes.annotations.common import (
    format_skipped_note,
    parse_class_name,
    parse_number,
    read_json,
    read_xml,
    wrap_parse_errors,
)
from depara_probes.annotations.shapes import (
    IGNORE_LABEL,
    KEYPOINT_REMARK,
    LINE_WIDTH,
    AnnotationExport,
    ExportedImage,
    ImageShapes,
    Shape,
    compute_polygon_box,
    convert_box_to_polygon,
    make_box_from_center,
    make_box_from_corners,
    make_box_from_xywh,
    make_ellipse,
    make_polygon,
    make_stroke,
    parse_size,
    rotate_box,
    rotate_polygon,
)
from depara_probes.discovery import File
from depara_probes.paths import parse_split_name
from depara_probes.resizing import Box

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_UPLOAD_HASH_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_LINE_REMARK = f"Lines were drawn {LINE_WIDTH} pixels wide"
_IMAGE_LABEL_REMARK = "Image-level labels are not used"
_UNSUPPORTED_SHAPE = "shapes of the type {!r} are not supported; export them as COCO or PNG masks"
_LABEL_STUDIO_GEOMETRY_KEYS = frozenset({"x", "points", "rle", "vertices", "imageDataURL"})


def read_voc(file: File) -> ImageShapes:
    """Read a Pascal VOC file. Difficult objects are treated as crowds, as in VOC's evaluation."""
    root = read_xml(file)
    with wrap_parse_errors(file, "Pascal VOC's XML"):
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        width, height = (
            (root.findtext(f"size/{key}") or "").strip() for key in ("width", "height")
        )
        shapes = [_parse_voc_object(item) for item in root.iterfind("object")]
        remarks = [] if root.find("object/part") is None else ["Parts of objects are not used"]
        return ImageShapes(shapes, parse_size(width, height), remarks=remarks)


def _parse_voc_object(item: Element) -> Shape:
    name = parse_class_name(item.findtext("name"))
    is_difficult = (item.findtext("difficult") or "").strip().lower() in ("1", "true")
    corners = [corner.text for corner in item.iterfind("polygon/*") if not len(corner)]
    corners = corners or [corner.text for corner in item.xpath("polygon/pt/x | polygon/pt/y")]  # type: ignore[union-attr]
    outline = [make_polygon(corners)] if len(corners) > 5 else []
    box = None if outline and item.find("bndbox") is None else _parse_voc_box(item)
    return Shape(name, box, outline, is_difficult)


def _parse_voc_box(item: Element) -> Box:
    """Parse `bndbox` with CVAT's rotation in degrees, or roLabelImg's `robndbox` in radians."""
    if item.find("bndbox") is None and item.find("robndbox") is not None:
        *values, angle = (
            item.findtext(f"robndbox/{key}") for key in ("cx", "cy", "w", "h", "angle")
        )
        return rotate_box(make_box_from_center(*values), math.degrees(parse_number(angle)))
    box = make_box_from_corners(
        *(item.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
    )
    left, top, right, bottom = box
    # Integers are 1-based, inclusive pixel indices. Equal edges are a stray click, and stay empty.
    if all(edge.is_integer() and edge >= 1 for edge in box) and left < right and top < bottom:
        box = (left - 1, top - 1, right, bottom)
    rotation = item.findtext("attributes/attribute[name='rotation']/value")
    return rotate_box(box, parse_number(rotation or 0))


def read_labelme(file: File) -> ImageShapes:
    """Read a LabelMe file. Outlines with the same label and `group_id` are one object."""
    data = read_json(file)
    objects: dict[object, Shape] = {}
    remarks = []
    with wrap_parse_errors(file, "LabelMe's JSON"):
        for index, item in enumerate(data["shapes"]):
            shape_type = item.get("shape_type") or "polygon"
            if shape_type == "point":
                remarks.append(KEYPOINT_REMARK)
                continue
            if shape_type in ("line", "linestrip"):
                remarks.append(_LINE_REMARK)
            shape = _parse_labelme_shape(item, shape_type)
            is_grouped = shape.box is None and item.get("group_id") is not None
            key = (shape.name, item["group_id"]) if is_grouped else index
            if key in objects:
                shape = shape._replace(outline=[*objects[key].outline, *shape.outline])
            objects[key] = shape
        size = parse_size(data.get("imageWidth"), data.get("imageHeight"))
        return ImageShapes(list(objects.values()), size, remarks=remarks)


def _parse_labelme_shape(item: Mapping[str, Any], shape_type: str) -> Shape:
    name = parse_class_name(item["label"])
    points = make_polygon(item["points"])
    box = None
    match shape_type:
        case "rectangle":
            box = compute_polygon_box(points)
            outline = [convert_box_to_polygon(box)]
        case "oriented_rectangle" | "rotation" if len(points) == 4:
            box = compute_polygon_box(points)
            outline = [points]
        case "circle":
            radius = math.dist(*points)
            outline = [make_ellipse(points[0, 0], points[0, 1], radius, radius)]
        case "polygon":
            outline = [points]
        case "line" | "linestrip":
            outline = make_stroke(points)
        case _:
            raise ValueError(_UNSUPPORTED_SHAPE.format(shape_type))
    return Shape(name, box, outline, is_crowd=name == IGNORE_LABEL)


def read_cvat_export(file: File, root: Element) -> AnnotationExport | None:
    """Read CVAT's XML for images. Return None for other XML, or if it has only image-level tags."""
    if root.tag != "annotations":
        return None
    if root.find("track") is not None:
        raise ValueError(_UNSUPPORTED_SHAPE.format("track"))
    if all(item.tag == "tag" for item in root.iterfind("image/*")):
        return None
    images = [
        ExportedImage(
            str(image.attrib["name"]),
            _parse_cvat_image(image),
            split=parse_split_name(image.get("subset", "")),
        )
        for image in root.iterfind("image")
    ]
    names = [(name.text or "").strip() for name in root.iterfind("meta//labels/label/name")]
    return AnnotationExport(file, images, list(filter(None, names)))


def _parse_cvat_image(image: Element) -> ImageShapes:
    shapes = []
    remarks = []
    for item in image.iterfind("*"):
        name = parse_class_name(item.get("label"))
        angle = parse_number(item.get("rotation", 0))
        coordinates = re.split("[,;]", item.get("points", ""))
        match item.tag:
            case "box":
                box = make_box_from_corners(*map(item.get, ("xtl", "ytl", "xbr", "ybr")))
                shapes.append(Shape(name, rotate_box(box, angle)))
            case "polygon":
                shapes.append(Shape(name, None, [make_polygon(coordinates)]))
            case "polyline":
                shapes.append(Shape(name, None, make_stroke(make_polygon(coordinates))))
                remarks.append(_LINE_REMARK)
            case "ellipse":
                ellipse = make_ellipse(*map(parse_number, map(item.get, ("cx", "cy", "rx", "ry"))))
                shapes.append(Shape(name, None, [rotate_polygon(ellipse, angle)]))
            case "points" | "skeleton":
                remarks.append(KEYPOINT_REMARK)
            case "tag":
                remarks.append(_IMAGE_LABEL_REMARK)
            case _:
                raise ValueError(_UNSUPPORTED_SHAPE.format(item.tag))
    return ImageShapes(shapes, parse_size(image.get("width"), image.get("height")), remarks=remarks)


def read_label_studio_export(file: File, data: Any) -> AnnotationExport | None:
    """Read Label Studio's JSON or JSON-MIN export, using each task's last completed annotation.

    Returns:
        None for other JSON, and for exports without regions.
    """
    if not (isinstance(data, list) and data and all(isinstance(task, dict) for task in data)):
        return None
    if not {"data", "annotations"} <= data[0].keys():
        data = _expand_minimal_tasks(data)
    results_by_task = [
        [item["result"] for item in task["annotations"] if not item.get("was_cancelled")]
        for task in data
    ]
    results = [
        result for annotations in results_by_task for items in annotations[-1:] for result in items
    ]
    if not any(map(_is_region, results)):
        return None
    has_names = any(map(_get_region_names, results))
    images = []
    unannotated = []
    for task, annotations in zip(data, results_by_task, strict=True):
        url = task["data"].get("image") or next(iter(task["data"].values()))
        path = unquote(url.rpartition("?d=")[2].partition("?")[0])
        file_name = path.rpartition("/")[2]
        if not annotations:
            unannotated.append(file_name)
            continue
        image_shapes = _parse_label_studio_results(annotations[-1], has_names=has_names)
        if len(annotations) > 1:
            remarks = (*image_shapes.remarks, "Of several annotations, the last is used")
            image_shapes = image_shapes._replace(remarks=remarks)
        # Label Studio prefixes uploaded file names with a hash.
        original_name = _UPLOAD_HASH_PREFIX.sub("", file_name) if "/upload/" in path else None
        images.append(ExportedImage(path, image_shapes, original_name=original_name))
    notes = format_skipped_note(unannotated, "tasks with no annotation")
    return AnnotationExport(file, images, notes=notes)


def _expand_minimal_tasks(records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Convert the JSON-MIN export: a record per annotation, with a list of values per tag."""
    tasks: dict[str, dict[str, Any]] = {}
    for index, record in enumerate(x for x in records if "annotation_id" in x):
        results = [
            {**value, "value": value}
            for values in record.values()
            if isinstance(values, list)
            for value in values
            if isinstance(value, dict)
        ]
        task = tasks.setdefault(str(record.get("id", index)), {"data": record, "annotations": []})
        task["annotations"].append({"result": results})
    return list(tasks.values())


def _is_region(result: Mapping[str, Any]) -> bool:
    return not _LABEL_STUDIO_GEOMETRY_KEYS.isdisjoint(result.get("value", ()))


def _get_region_names(result: Mapping[str, Any]) -> list[str]:
    """Return the classes of a result such as `rectanglelabels` or `labels`."""
    value = result.get("value", {})
    return [
        parse_class_name(name) for key in value if key.endswith("labels") for name in value[key]
    ]


def _parse_label_studio_results(
    results: Sequence[Mapping[str, Any]], *, has_names: bool
) -> ImageShapes:
    """Parse one annotation. Results with the same `id` describe one region.

    Args:
        has_names: Whether any region of the export has a label. If not, a region is named by its
            choices, or else `object`.
    """
    regions = defaultdict(list)
    for index, result in enumerate(results):
        regions[result.get("id") or index].append(result)
    shapes = []
    remarks = []
    for region in regions.values():
        geometry = next(filter(_is_region, region), None)
        if geometry is None:
            remarks.append(
                _IMAGE_LABEL_REMARK if "value" in region[0] else "Relations are not used"
            )
            continue
        shape = _parse_label_studio_region(geometry)
        if shape is None:
            remarks.append(KEYPOINT_REMARK)
            continue
        names = [name for result in region for name in _get_region_names(result)]
        if not has_names:
            choices = (result["value"].get("choices", ()) for result in region)
            names = [parse_class_name(name) for items in choices for name in items] or ["object"]
        if not names:
            remarks.append("Regions without a label are not used")
            shapes.append(shape._replace(is_crowd=True))
        shapes += [shape._replace(name=name) for name in dict.fromkeys(names)]
    return ImageShapes(shapes, is_normalized=True, remarks=remarks)


def _parse_label_studio_region(result: Mapping[str, Any]) -> Shape | None:
    """Convert a region in percent to an unnamed shape in fractions. A keypoint gives None."""
    value = result["value"]
    if "points" in value:
        return Shape("", None, [make_polygon(np.divide(value["points"], 100))])
    if "x" not in value:
        raise ValueError(_UNSUPPORTED_SHAPE.format(result.get("type", "brush")))
    is_ellipse = "radiusX" in value
    if not is_ellipse and "height" not in value:
        return None
    keys = ("x", "y", "radiusX", "radiusY") if is_ellipse else ("x", "y", "width", "height")
    values = [parse_number(value[key]) / 100 for key in keys]
    if is_ellipse:
        polygon = make_ellipse(*values)
    else:
        polygon = convert_box_to_polygon(make_box_from_xywh(*values))
    if angle := parse_number(value.get("rotation") or 0):  # in pixels, around (x, y)
        size = make_polygon([result["original_width"], result["original_height"]])
        polygon = rotate_polygon(polygon * size, angle, make_polygon(values[:2]) * size) / size
    return Shape("", None, [polygon]) if is_ellipse else Shape("", compute_polygon_box(polygon))
