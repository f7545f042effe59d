"""Take the groups of a table that is passed directly from the tables beside it."""

import re
from collections.abc import Sequence
from pathlib import Path

from depara_probes.dataset import DatasetIndex, ImageRecord
from depara_probes.discovery import File, ImageLocator
from depara_probes.errors import ProbeError
from depara_probes.groups import infer_groups
from depara_probes.label_values import LabelReading
from depara_probes.labels.columns import (
    find_group_columns,
    find_unused_columns,
    has_group_title,
    is_group_title,
)
from depara_probes.labels.directories import (
    LabelFile,
    apply_table_metadata,
    build_path_index,
    match_table_rows,
)
from depara_probes.labels.exports import read_label_table
from depara_probes.labels.tables import ColumnRoles, LabelReadOptions
from depara_probes.tables import (
    DELIMITERS,
    LOOKAHEAD_ROWS,
    is_output_file,
    normalize_title,
    read_file_start,
)


def apply_nearby_groups(
    reading: LabelReading,
    documents: Sequence[File],
    locator: ImageLocator,
    options: LabelReadOptions,
) -> None:
    """Give a table's images the groups in a CSV or TSV file, if it and their names have none.

    Args:
        documents: The files beside the table. One counts if it lists most of the images.
        locator: That of the table of `reading`.
    """
    if options.group_column is not None or any(image.group for image in reading.images):
        return
    class_count = len({x.label for x in reading.images}) if options.task == "classification" else 1
    for document in filter(_is_group_table_candidate, documents):
        try:
            table = read_label_table(Path(document.path), document.name, locator)
        except ProbeError:
            continue
        file = LabelFile(document, table, locator, "", None)
        rows = match_table_rows(build_path_index(reading.images), file)
        if 2 * len(rows) <= len(reading.images):
            continue
        if _has_name_groups(reading, options):
            return
        # Another id may be an annotator's, and a column of few values may hold the classes.
        titled_columns = [
            column
            for column in find_unused_columns(table)
            if has_group_title(table, column) and len(set(table.get_cells(column))) > class_count
        ]
        if group := find_group_columns(table, titled_columns, class_count):
            apply_table_metadata(reading, file, ColumnRoles((), group, ()), rows, options)


def _is_group_table_candidate(file: File) -> bool:
    """Return whether `file` starts with a group's title, and is not from `--save-probe`."""
    if not file.basename.endswith((".csv", ".tsv")) or is_output_file(Path(file.path)):
        return False
    lines = read_file_start(Path(file.path)).splitlines()[:LOOKAHEAD_ROWS]
    cells = (cell for line in lines for cell in re.split(f"[{DELIMITERS}]", line))
    is_saved_probe = bool(lines) and lines[0].startswith("path,label,group")
    return not is_saved_probe and any(is_group_title(normalize_title(cell)) for cell in cells)


def _has_name_groups(reading: LabelReading, options: LabelReadOptions) -> bool:
    has_classes = options.task == "classification"
    entries = [
        ImageRecord(x.name, x.source, x.label if has_classes else None) for x in reading.images
    ]
    return infer_groups(DatasetIndex(entries, "", options.task)).group_source is not None
