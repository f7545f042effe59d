"""Read COCO JSON, and the COCO-style `objects` of Hugging Face and torchvision datasets."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from depara_probes.annotations.common import parse_class_name, parse_number
from depara_probes.annotations.shapes import (
    AnnotationExport,
    ExportedImage,
    ImageShapes,
    Polygon,
    RunLengths,
    Shape,
    make_box_from_center,
    make_box_from_corners,
    make_box_from_xywh,
    make_polygon,
    parse_size,
    rotate_box,
)
from depara_probes.discovery import File
from depara_probes.errors import format_truncated_list
from depara_probes.resizing import Box

# Detectron2's BoxMode, by value and by name.
_BOX_CONSTRUCTORS = {
    "0": make_box_from_corners,
    "XYXY_ABS": make_box_from_corners,
    "1": make_box_from_xywh,
    "XYWH_ABS": make_box_from_xywh,
    "CXCYWH_ABS": make_box_from_center,
}
BOX_KEYS = ("boxes", "bbox", "bboxes")
"""The keys of an image's boxes. Those of `boxes` are corners, and the others are as in COCO."""
_CLASS_KEYS = (
    *("labels", "label", "categories", "category", "classes", "class", "names", "name"),
    *("category_id", "category_ids", "class_id", "class_ids"),
)
_CROWD_KEYS = ("iscrowd", "is_crowd", "ignore", "difficult")


class _CocoObject(NamedTuple):
    """An annotation record. The name of its shape is the category id."""

    image_id: str
    shape: Shape


def convert_coco_annotation(record: dict[str, Any]) -> Any:
    """Convert a COCO annotation to a compact object, and return other records unchanged.

    This is a JSON object hook: as Python lists, COCO's polygons take gigabytes.
    """
    if "category_id" not in record or "image_id" not in record:
        return record
    shape = _parse_object(record, str(record["category_id"]))
    return _CocoObject(str(record["image_id"]), shape)


def _parse_object(record: Mapping[str, Any], name: str) -> Shape:
    outline = _parse_segmentation(record.get("segmentation"))
    # CVAT, which writes `occluded`, sets `iscrowd` on every brush mask.
    is_brush_mask = isinstance(outline, RunLengths) and "occluded" in _get_attributes(record)
    is_crowd = not is_brush_mask and any(record.get(key) in (1, "1") for key in _CROWD_KEYS)
    return Shape(name, _parse_box(record), outline, is_crowd)


def _get_attributes(record: Mapping[str, Any]) -> Mapping[str, Any]:
    attributes = record.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _parse_box(record: Mapping[str, Any]) -> Box | None:
    """Parse `bbox`, with Detectron2's `bbox_mode` and CVAT's rotation in degrees."""
    values = record.get("bbox") or ()
    if not any(values):
        return None
    if len(values) != 4:
        raise ValueError(f"the bbox {values} must have the 4 values x, y, width and height")
    mode = str(record.get("bbox_mode", 1)).removeprefix("BoxMode.")
    if mode not in _BOX_CONSTRUCTORS:
        raise ValueError(f"bbox_mode is {mode}, but only XYXY_ABS and XYWH_ABS are supported")
    rotation = _get_attributes(record).get("rotation")
    return rotate_box(_BOX_CONSTRUCTORS[mode](*values), parse_number(rotation or 0))


def _parse_segmentation(segmentation: Any) -> list[Polygon] | RunLengths:
    if not segmentation:
        return []
    if isinstance(segmentation, dict):
        height, width = segmentation["size"]
        counts = segmentation["counts"]
        counts = counts if isinstance(counts, str) else [int(count) for count in counts]
        return RunLengths(counts, (int(height), int(width)))
    # One polygon may be given without the enclosing list, as numbers or as (x, y) pairs.
    is_single = not isinstance(segmentation[0], list) or all(
        np.shape(item[:3]) == (2,) for item in segmentation
    )
    polygons = [make_polygon(points) for points in ([segmentation] if is_single else segmentation)]
    return [polygon for polygon in polygons if len(polygon) > 2]


def read_coco_export(file: File, data: Any) -> AnnotationExport | None:
    """Read JSON that was parsed with `convert_coco_annotation`.

    Returns:
        None for other JSON, and for files without boxes or outlines, such as captions.
    """
    if not (isinstance(data, dict) and "images" in data and data.get("annotations")):
        return None
    objects = [item for item in data["annotations"] if isinstance(item, _CocoObject)]
    if not any(item.shape.box or item.shape.outline for item in objects):
        return None
    if len(objects) < len(data["annotations"]):
        raise ValueError("an annotation lacks its image_id or category_id")
    names, notes = _name_categories(data["categories"], {item.shape.name for item in objects})
    shapes = defaultdict(list)
    for image_id, shape in objects:
        if shape.name not in names:
            raise ValueError(f"the category_id {shape.name} is not among its categories")
        shapes[image_id].append(shape._replace(name=names[shape.name]))
    image_ids = {str(image["id"]) for image in data["images"]}
    if len(image_ids) < len(data["images"]):
        raise ValueError("two of its images have the same id")
    if image_ids.isdisjoint(shapes):
        raise ValueError("no annotation's image_id is among its images")
    if unknown_ids := sorted(shapes.keys() - image_ids):
        notes.append(
            f"Left out the annotations of {file.name} whose image_id is not among its images: "
            f"{format_truncated_list(unknown_ids)}."
        )
    images = [
        ExportedImage(
            str(image.get("file_name") or image.get("coco_url") or image["file_name"]),
            ImageShapes(
                shapes[str(image["id"])], parse_size(image.get("width"), image.get("height"))
            ),
            None if image.get("video_id") is None else f"{file.stem}/{image['video_id']}",
        )
        for image in data["images"]
    ]
    return AnnotationExport(file, images, list(dict.fromkeys(names.values())), notes)


def _name_categories(
    categories: Sequence[Mapping[str, Any]], used_ids: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the class name of each category id, and notes on categories that were merged.

    A category without a name is named by its id. Categories that share a name are qualified by
    their supercategories, if those differ.
    """
    pairs: dict[str, tuple[str, Any]] = {}
    for item in categories:
        category_id = str(item["id"])
        name = "" if item["name"] is None else str(item["name"]).strip()
        if category_id in pairs and pairs[category_id][0] != name:
            raise ValueError(f"two of its categories have the id {category_id}")
        pairs[category_id] = name or f"class_{category_id}", item.get("supercategory")
    # Roboflow adds an unused parent category, which may have the name of its child.
    distinct_pairs = {pair for key, pair in pairs.items() if key in used_ids or pair[1] != "none"}
    name_counts = Counter(name for name, _ in distinct_pairs)
    names = {
        key: f"{name} ({supercategory})" if name_counts[name] > 1 and supercategory else name
        for key, (name, supercategory) in pairs.items()
    }
    id_counts = Counter(name for key, name in names.items() if key in used_ids)
    merged = [name for name, count in id_counts.items() if count > 1]
    note = f"Categories that have the same name are one class: {format_truncated_list(merged)}."
    return names, [note] if merged else []


def has_objects(target: object) -> bool:
    """Return whether `target` has a form that `parse_objects` reads."""
    first = target[0] if isinstance(target, list) and target else target
    return isinstance(first, Mapping) and any(key in first for key in BOX_KEYS)


def parse_objects(target: Any) -> list[Shape]:
    """Parse the objects of one image.

    Args:
        target: A list of COCO annotations, or a mapping of parallel sequences such as
            `{"bbox": [[x, y, width, height]], "category": [3]}`. Boxes without classes are all of
            the class `object`.
    """
    records = _convert_to_box_records(target) if isinstance(target, Mapping) else target
    shapes = []
    for record in records:
        class_key = next((key for key in _CLASS_KEYS if key in record), None)
        if class_key is None and (other_keys := record.keys() - {*BOX_KEYS, *_CROWD_KEYS}):
            unknown_keys = sorted(
                other_keys - {"id", "area", "segmentation", "image_id", "bbox_mode"}
            )
            if unknown_keys:
                raise ValueError(f"the classes must be under 'category', not {unknown_keys}")
        name = parse_class_name(record[class_key]) if class_key else "object"
        box_key = next((key for key in BOX_KEYS if key in record), "bbox")
        box_mode = record.get("bbox_mode", "XYXY_ABS" if box_key == "boxes" else "XYWH_ABS")
        shapes.append(
            _parse_object({**record, "bbox": record[box_key], "bbox_mode": box_mode}, name)
        )
    return shapes


def _convert_to_box_records(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Convert parallel lists, arrays or tensors to one record per box."""
    box_key = next((key for key in BOX_KEYS if key in columns), "bbox")
    box_count = len(columns[box_key])
    lists = {}
    for key, values in columns.items():
        is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        if key in _CLASS_KEYS and is_sequence and len(values) != box_count:
            raise ValueError(f"it has {box_count} boxes, but {len(values)} values in {key!r}")
        if key != "masks" and is_sequence and len(values) == box_count:
            lists[key] = [item.tolist() if hasattr(item, "tolist") else item for item in values]
    if box_format := getattr(columns[box_key], "format", None):  # torchvision's BoundingBoxes
        lists["bbox_mode"] = [f"{box_format.name}_ABS"] * box_count
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
