"""Read the classification exports of annotation tools, and JSON or Parquet records, as tables."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from depara_probes.columnar import read_parquet_columns
from depara_probes.discovery import ImageLocator
from depara_probes.errors import ProbeError
from depara_probes.paths import is_image_name
from depara_probes.tables import (
    CsvRow,
    CsvTable,
    NoImageColumnError,
    build_record_table,
    read_file_start,
    read_image_table,
    read_text,
)

LABEL_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".json", ".xml", ".parquet")
_JSON_TABLE_PATTERN = re.compile(
    r'\s*\[\s*\{|\s*\{\s*"([^"]+\.\w{3,4}"\s*:|(classes|labels)")|.*"label_id"', re.DOTALL
)
_LABEL_STUDIO_TYPES = ("choices", "taxonomy", "rating", "number")
_LABEL_STUDIO_TITLES = {"annotationid", "leadtime"}
_LABEL_STUDIO_METADATA = ("annotator", "leadtime", "createdat", "updatedat", "agreement")
type _Record = dict[str, Any]


def read_label_table(file: Path, origin: str, locator: ImageLocator) -> CsvTable:
    """Read a file of image-level labels in any supported format.

    Args:
        origin: The file's display name in error messages.
        locator: Identifies a column of image ids.

    Raises:
        NoImageColumnError: The file is not a table of images.
    """
    match file.suffix.lower():
        case ".json":
            table = _read_json_table(file, origin, locator)
        case ".xml":
            table = _build_export_table(_read_cvat_tags(file, origin), origin, locator)
        case ".parquet":
            table = read_parquet_columns([(origin, file)]).to_table(origin, locator)
        case _:
            table = read_image_table(file, origin, locator)
    return _clean_label_studio_table(table) if set(table.header) >= _LABEL_STUDIO_TITLES else table


def _read_json_table(file: Path, origin: str, locator: ImageLocator) -> CsvTable:
    # A COCO file can have hundreds of megabytes, so it is not parsed here.
    if not _JSON_TABLE_PATTERN.match(read_file_start(file)):
        raise NoImageColumnError(origin)
    try:
        match json.loads(read_text(file, origin)):
            case [{"data": dict(), "annotations": list()}, *_] as tasks:
                records = [record for task in tasks for record in _iter_label_studio_records(task)]
                return _build_export_table(records, origin, locator)
            case {"items": items, "categories": {"label": {"labels": labels}}}:
                records = [_convert_datumaro_item(item, labels) for item in items]
                return _build_export_table(records, origin, locator)
            case {"labels": dict(labels)} as content:  # FiftyOne
                classes = dict(enumerate(content.get("classes") or ()))
                records = [
                    {"image": name, "label": classes.get(x, x) if isinstance(x, int) else x}
                    for name, x in labels.items()
                ]
            case dict(labels) if all(map(is_image_name, labels)):
                records = [
                    {"image": name} | (value if isinstance(value, dict) else {"label": value})
                    for name, value in labels.items()
                ]
            case list(items):
                records = [{**item} for item in items]
            case _:
                raise NoImageColumnError(origin)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ProbeError(
            f"{origin} cannot be read as JSON labels: {error}. Export it again, or pass a CSV "
            "with the columns path and label."
        ) from error
    return build_record_table(records, origin, locator)


def _iter_label_studio_records(task: _Record) -> Iterator[_Record]:
    """Yield a record for each annotation of a Label Studio task, with a list for each control."""
    texts = [value for value in task["data"].values() if isinstance(value, str)]
    path = task["data"].get("image") or max(texts, key=is_image_name, default="")
    metadata = {
        key: value
        for key, value in task["data"].items()
        if value != path and isinstance(value, str | int | float)
    }
    annotations = [item for item in task["annotations"] if not item.get("was_cancelled")]
    ground_truth = [item for item in annotations if item.get("ground_truth")]
    for annotation in ground_truth or annotations or [{"result": []}]:
        record = {"image": path, **metadata}
        for result in annotation["result"]:
            result_type = result.get("type")
            # A result with the image's size describes a region.
            if result_type in _LABEL_STUDIO_TYPES and "original_width" not in result:
                value = result["value"][result_type]
                if result_type == "taxonomy":
                    value = ["/".join(levels) for levels in value]
                record[result["from_name"]] = value if isinstance(value, list) else [value]
        yield record


def _convert_datumaro_item(item: _Record, labels: list[_Record]) -> _Record:
    names = [
        labels[annotation["label_id"]]["name"]
        for annotation in item.get("annotations", ())
        if annotation["type"] == "label"
    ]
    return {"image": item["id"], "label": names}


def _read_cvat_tags(file: Path, origin: str) -> list[_Record]:
    """Read the `<tag>` elements of a "CVAT for images" export."""
    from lxml import etree

    if "<annotations" not in read_file_start(file):
        raise NoImageColumnError(origin)
    parser = etree.XMLParser(resolve_entities=False, no_network=True)
    try:
        root = etree.fromstring(file.read_bytes().strip(), parser)
    except etree.LxmlError as error:
        raise ProbeError(f"{origin} cannot be read as XML: {error}. Export it again.") from error
    return [
        {
            "image": image.get("name"),
            "label": [tag.get("label") for tag in image.iterfind("tag")],
            "subset": image.get("subset"),
        }
        for image in root.iterfind("image")
    ]


def _build_export_table(records: list[_Record], origin: str, locator: ImageLocator) -> CsvTable:
    """Build a table from `records` whose labels are lists. Lists of at most 1 item are classes."""
    titles = {
        title
        for record in records
        for title, value in record.items()
        if value and isinstance(value, list)
    }
    if not titles:
        raise NoImageColumnError(origin)
    for title in titles:
        lists = [record.get(title) or [] for record in records]
        is_multilabel = any(len(labels) > 1 for labels in lists)
        for record, labels in zip(records, lists, strict=True):
            record.pop(title, None)
            if labels:
                value = labels if is_multilabel else labels[0]
                record["label" if len(titles) == 1 else title] = value
            elif len(titles) == 1:
                record.pop("label", None)
    return replace(build_record_table(records, origin, locator), has_unlabeled_rows=True)


def _clean_label_studio_table(table: CsvTable) -> CsvTable:
    """Blank the bookkeeping columns of a CSV or JSON-MIN export, and unwrap multiple choices."""
    columns = []
    for column, title in enumerate(table.header):
        cells = table.get_cells(column)
        if title in _LABEL_STUDIO_METADATA:
            cells = [""] * len(cells)
        elif any(cell.startswith('{"choices"') for cell in cells):
            cells = list(map(_format_choices, cells))
        columns.append(cells)
    rows = [
        CsvRow(row.line, cells)
        for row, cells in zip(table.rows, zip(*columns, strict=True), strict=True)
    ]
    return replace(table, rows=rows, has_unlabeled_rows=True)


def _format_choices(cell: str) -> str:
    """Convert `a` or `{"choices": ["a", "b"]}` to a JSON list."""
    if match := re.fullmatch(r'\{"choices":\s*(\[.*\])\}', cell):
        return match[1]
    return json.dumps([cell]) if cell else ""
