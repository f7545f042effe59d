"""Read the groups of unlabeled images from a table, so that related images can be excluded."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from depara_probes.columnar import Columns
from depara_probes.dataset import DatasetIndex, ImageRecord
from depara_probes.discovery import ImageLocator
from depara_probes.errors import ProbeError
from depara_probes.label_values import get_source_key
from depara_probes.labels import columns
from depara_probes.labels.tables import ColumnRoles, ImageSources, read_row_groups
from depara_probes.tables import CsvTable


def index_unlabeled_columns(
    source: Columns, origin: str, root: Path, group_column: str | None
) -> DatasetIndex:
    """Index a record for each row of `source`. Relative paths start from `root`."""
    locator = ImageLocator(root)
    table = source.to_table(origin, locator)
    embedded = source.build_row_sources(origin) if source.loaders else {}
    entries = [ImageRecord(*item) for item in embedded.items()] or [
        ImageRecord(*locator.locate(row.get_cell(table.key_column), table.format_location(row)))
        for row in table.rows
    ]
    dataset = DatasetIndex(entries, origin)
    return apply_table_groups(dataset, [(table, embedded or locator)], group_column)


def apply_table_groups(
    dataset: DatasetIndex, tables: Iterable[tuple[CsvTable, ImageSources]], group_column: str | None
) -> DatasetIndex:
    """Return `dataset` with the groups in `tables`, each given with the sources of its images.

    An ambiguous column is recorded in `group_error`, since prediction needs no groups.

    Args:
        group_column: The value of `--group-column`. A table that lacks it is read as without it.
    """
    if group_column == "none":
        return replace(dataset, group_source="none")
    groups: dict[object, str | None] = {}
    try:
        for table, sources in tables:
            groups |= _read_groups_by_source(table, sources, group_column)
    except ProbeError as error:
        return replace(dataset, group_error=str(error))
    if not groups:
        return dataset
    entries = [replace(e, group=groups.get(get_source_key(e.source))) for e in dataset.entries]
    return replace(dataset, entries=entries, group_source="column")


def _read_groups_by_source(
    table: CsvTable, sources: ImageSources, group_column: str | None
) -> dict[object, str | None]:
    roles = ColumnRoles((), _find_group_columns(table, group_column), ())
    groups: dict[object, str | None] = {}
    references = table.get_cells(table.key_column)
    for reference, group in zip(references, read_row_groups(table, roles), strict=True):
        if group and isinstance(sources, ImageLocator):
            groups |= {os.path.normpath(file.path): group for file in sources.find(reference)}
        elif group and isinstance(sources, Mapping):
            groups[sources[reference]] = group
    return groups


def _find_group_columns(table: CsvTable, group_column: str | None) -> list[int]:
    if group_column is not None:
        with suppress(ProbeError):
            return columns.resolve_columns(table, group_column, "--group-column")
    unused = columns.find_unused_columns(table)
    label: list[int] = []
    with suppress(ProbeError):
        label = columns.find_named_label_columns(table, "classification", unused)
    class_count = len(set(zip(*map(table.get_cells, label), strict=True))) or 1
    unused = [column for column in unused if column not in label]
    # Even a single patient, or one image of each, may be in another dataset.
    return (
        columns.find_group_columns(table, unused, class_count)
        or [column for column in unused if columns.has_group_title(table, column)][:1]
    )
