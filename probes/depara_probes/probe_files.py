"""Write a sample's file list for `--save-probe`, and read it back."""

import csv
import io
import json
import os
from dataclasses import replace
from pathlib import Path

from depara_probes.dataset import DatasetIndex, ImageRecord
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.label_values import FORMULA_PREFIXES, escape_label, unescape_label
from depara_probes.samples import Sample
from depara_probes.tables import is_table, normalize_title, read_table, read_text

_LABEL_SOURCE_COLUMN = "labels_from"
_PATH_OPTIONS = ("source", "masks", "image_root")
_TEXT_OPTIONS = ("task", "ignore_value", "label_column", "group_column", "ignore_files")


def format_probe_file(
    sample: Sample, destination: Path, dataset: DatasetIndex | None = None
) -> str:
    """Format `sample` as a list of paths, or as a CSV if it has labels.

    Args:
        destination: The output file. Paths are written relative to its directory.
        dataset: The source index. Masks and boxes are not copied: the CSV records this index's
            `read_options` instead.
    """
    directory = destination.expanduser().absolute().parent
    paths = [_format_entry_path(entry, directory) for entry in sample.entries]
    # Write the dataset's own groups: near-duplicate groups are recomputed on reading.
    groups = [image.group for image in sample.signatures or sample.entries]
    columns = {
        "path": paths,
        "label": [_format_cell(label) for label in sample.labels],
        "group": [_format_cell(group) for group in groups],
        "split": [_format_cell(entry.split) for entry in sample.entries],
    }
    if dataset and dataset.read_options:
        columns = {"path": paths}
        for key, value in dataset.read_options.items():
            cell = (
                _format_path(Path(value), value, directory)
                if key in _PATH_OPTIONS
                else escape_label(value)
            )
            columns[_LABEL_SOURCE_COLUMN if key == "source" else key] = [cell] * len(paths)
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    if not ({"label", _LABEL_SOURCE_COLUMN} & {*columns} or is_table(destination)):
        return "".join(f"{path}\n" for path in paths)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()


def read_probe_file(file: Path, origin: str) -> tuple[dict[str, str], list[str]] | None:
    """Read a `--save-probe` CSV of a segmentation or detection dataset.

    Returns:
        The dataset's read options and the resolved image paths, or None for any other file.
    """
    if (
        file.suffix.lower() in (".json", ".xml", ".yaml", ".yml")
        or _LABEL_SOURCE_COLUMN not in read_text(file, origin)[:1000]
    ):
        return None
    table = read_table(file, normalize_title(_LABEL_SOURCE_COLUMN))
    if not table.rows or (path_column := table.find_column("path")) is None:
        raise ProbeError(f"{origin} lists no images. Write it again with --save-probe.")

    def resolve_path(relative_path: str) -> str:
        return os.path.realpath(file.parent / relative_path.replace("\\", "/"))

    read_options = {}
    for key in (*_PATH_OPTIONS, *_TEXT_OPTIONS):
        column = table.key_column if key == "source" else table.find_column(normalize_title(key))
        if cell := table.rows[0].get_cell(column):
            read_options[key] = resolve_path(cell) if key in _PATH_OPTIONS else unescape_label(cell)
    return read_options, list(map(resolve_path, table.get_cells(path_column)))


def select_probe_entries(dataset: DatasetIndex, paths: list[str], origin: str) -> DatasetIndex:
    """Restrict `dataset` to the resolved `paths` read from the probe file named `origin`."""
    entries = {os.path.realpath(str(entry.source)): entry for entry in dataset.entries}
    if missing := [path for path in paths if path not in entries]:
        raise ProbeError(
            f"{origin}: {format_truncated_list(missing)} can no longer be "
            f"found with labels in {dataset.origin}. "
            "Remove those lines, or write the file again with --save-probe."
        )
    selected = [entries[path] for path in dict.fromkeys(paths)]
    notes = (f"They are a part of {dataset.origin}, which was read whole.", *dataset.notes)
    return replace(dataset, entries=selected, origin=origin, notes=notes)


def _format_cell(value: str | float | tuple[str, ...] | None) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple):
        return json.dumps(value, ensure_ascii=False)
    return escape_label(value) if isinstance(value, str) else repr(value)


def _get_relative_path(directory: Path, image: Path) -> Path:
    try:
        relative = Path(os.path.relpath(image, directory))
        if (directory / relative).resolve() == image.resolve():  # `..` may cross a symlink
            return relative
        return Path(os.path.relpath(image.parent.resolve() / image.name, directory.resolve()))
    except ValueError:  # on Windows, paths on different drives have no relative form
        return image


def _format_entry_path(entry: ImageRecord, directory: Path) -> str:
    if not isinstance(entry.source, str):
        raise ProbeError(
            "--save-probe has no files to list: built-in and in-memory images are not files. "
            "The same --images and --seed already give the same sample of them."
        )
    return _format_path(Path(entry.source), entry.name, directory)


def _format_path(path: Path, name: str, directory: Path) -> str:
    text = _get_relative_path(directory, path).as_posix()
    if any(character in "\r\n" or "\ud800" <= character <= "\udfff" for character in text):
        raise ProbeError(
            f"--save-probe cannot list {name!r}: its path has a line break or is not "
            "UTF-8. Rename it."
        )
    return (
        f"./{text}" if text.startswith((*FORMULA_PREFIXES, "#", '"')) or text[0].isspace() else text
    )
