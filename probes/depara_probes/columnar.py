"""Read column-oriented datasets: DataFrames, Hugging Face datasets, Parquet, Arrow and `.npz`."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from depara_probes.dataset import Split
from depara_probes.discovery import File, ImageLocator
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.memory import list_memory_entries
from depara_probes.paths import find_split_in_name, normalize_name
from depara_probes.tables import CsvRow, CsvTable, build_record_table, format_cell

COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".npz")
_IMAGE_TITLE_PATTERN = re.compile(r"image|img|pixel_?values|photo|picture", re.IGNORECASE)
_MASK_TITLE_PATTERN = re.compile(r"mask|annot|label|seg|target", re.IGNORECASE)
_IMAGE_TYPE_PATTERN = re.compile(r"(struct<(path: \w+, )?bytes: )?(large_)?binary")
_ARRAY_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "x", "data"), "image"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target", "masks", "mask"), "label"),
    **dict.fromkeys(("groups", "group"), "group"),
}
_MAX_CACHED_BYTES = 2**30
type _Loader = Callable[[], object]


class LazyColumn:
    """A sequence that calls `loaders[index]` for each item."""

    def __init__(self, loaders: Sequence[_Loader]) -> None:
        self._loaders = loaders

    def __len__(self) -> int:
        return len(self._loaders)

    def __getitem__(self, index: int) -> object:
        return self._loaders[index]()


@dataclass
class Columns:
    """The columns of a dataset by title, with an item for each of the rows in `names`.

    Attributes:
        values: The columns that are held in memory, such as labels and paths.
        loaders: The columns of embedded images, which are decoded on demand.
    """

    names: list[str] = field(default_factory=list)
    values: dict[str, list[Any]] = field(default_factory=dict)
    loaders: dict[str, list[_Loader]] = field(default_factory=dict)

    def extend(self, other: Columns, split: Split | None) -> None:
        """Append the rows of `other`. Its `split` becomes a column, unless it has one."""
        if self.names and self.loaders.keys() != other.loaders.keys():
            raise ProbeError(
                f"{self.names[0]} and {other.names[0]} have different image columns. Pass one file."
            )
        values = ({"split": [split] * len(other.names)} if split else {}) | other.values
        for title in {**self.values, **values}:
            column = self.values.setdefault(title, [None] * len(self.names))
            column += values.get(title, [None] * len(other.names))
        for title, loaders in other.loaders.items():
            self.loaders.setdefault(title, []).extend(loaders)
        self.names += other.names

    def find_image_title(self, origin: str) -> str:
        """Return the title of the column of embedded images that are not masks."""
        titles = [t for t in self.loaders if not _MASK_TITLE_PATTERN.search(t)] or [*self.loaders]
        titles = list(filter(_IMAGE_TITLE_PATTERN.fullmatch, titles)) or titles
        if len(titles) > 1:
            raise ProbeError(
                f"{origin}: several columns could hold the images: "
                f"{format_truncated_list(titles)}. Rename the intended one to 'image'."
            )
        return titles[0]

    def find_dense_labels(self, image_title: str, label_column: str | None) -> Any:
        """Return the column of masks or of objects, or None if there is none."""
        candidates: dict[str, Any] = {
            title: LazyColumn(loaders)
            for title, loaders in self.loaders.items()
            if title != image_title and (label_column or _MASK_TITLE_PATTERN.search(title))
        }
        for title, values in self.values.items():
            example = next(filter(lambda x: isinstance(x, Mapping | list) and x, values), None)
            example = example[0] if isinstance(example, list) else example
            if isinstance(example, Mapping) and {"bbox", "boxes"} & example.keys():
                candidates[title] = [_convert_to_object_columns(value, example) for value in values]
        if label_column:
            return candidates.get(label_column)
        return next(iter(candidates.values()), None)

    def build_row_sources(self, origin: str) -> dict[str, Any]:
        """Map each row's name to the function that returns its embedded image."""
        entries = list_memory_entries(LazyColumn(self.loaders[self.find_image_title(origin)]))
        return {name: entry.source for name, entry in zip(self.names, entries, strict=True)}

    def to_table(self, origin: str, locator: ImageLocator) -> CsvTable:
        """Convert the columns to a table, whose key is a path column or else the row's name."""
        if not self.loaders:
            rows = zip(*self.values.values(), strict=True)
            records = [dict(zip(self.values, row, strict=True)) for row in rows]
            return replace(build_record_table(records, origin, locator), row_noun="row")
        cell_rows = zip(
            self.names, *(map(format_cell, column) for column in self.values.values()), strict=True
        )
        return CsvTable(
            origin,
            ",",
            [self.find_image_title(origin), *self.values],
            [CsvRow(index, cells) for index, cells in enumerate(cell_rows, start=1)],
            key_column=0,
            row_noun="row",
        )


def _convert_to_object_columns(objects: object, keys: Iterable[str]) -> object:
    """Convert a list with a mapping for each object to a mapping with a list for each of `keys`."""
    return (
        {key: [x[key] for x in objects] for key in keys} if isinstance(objects, list) else objects
    )


def to_columns(source: Any) -> Columns | None:
    """Convert a DataFrame, a Hugging Face dataset, or its rows or columns; or return None."""
    if hasattr(source, "column_names") and hasattr(source, "features"):
        return _read_hugging_face_dataset(source)
    if hasattr(source, "columns") and hasattr(source, "shape"):
        return _split_columns({str(title): source[title].to_list() for title in source.columns})
    if isinstance(source, Mapping) and source and all(isinstance(key, str) for key in source):
        parts = {name: to_columns(part) for name, part in source.items()}
        if not all(parts.values()) or not any(map(find_split_in_name, parts)):
            return _split_columns({title: list(column) for title, column in source.items()})
        columns = Columns()
        for name, part in parts.items():
            if not (part and (split := find_split_in_name(name))):
                raise ProbeError(f"The split {name!r} is not train, val or test. Remove it.")
            columns.extend(replace(part, names=[f"{name} {row}" for row in part.names]), split)
        return columns
    if isinstance(source, list | tuple) and source and isinstance(source[0], Mapping):
        if _is_embedded_image(source[0]) or not all(isinstance(row, Mapping) for row in source):
            return None
        titles = dict.fromkeys(title for row in source for title in row)
        return _split_columns({str(title): [row.get(title) for row in source] for title in titles})
    return None


def _is_embedded_image(value: object) -> bool:
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, Image.Image | bytes) or len(getattr(value, "shape", ())) > 1


def _generate_row_names(row_count: int, prefix: str = "") -> list[str]:
    return [f"{prefix}item {index}" for index in range(row_count)]


def _split_columns(values: dict[str, list[Any]]) -> Columns:
    """Separate the columns of embedded images in `values` from the others."""
    lengths = {len(column) for column in values.values()}
    if len(lengths) != 1 or lengths == {0}:
        raise ProbeError(f"The columns must have one length above 0, but have {sorted(lengths)}.")
    columns = Columns(_generate_row_names(min(lengths)))
    for title, column in values.items():
        if _is_embedded_image(next((value for value in column if value is not None), None)):
            columns.loaders[title] = [partial(column.__getitem__, i) for i in range(len(column))]
        else:
            columns.values[title] = column
    return columns


def _read_hugging_face_dataset(dataset: Any) -> Columns:
    def load_cell(index: int, title: str) -> object:
        return dataset[index][title]

    if not hasattr(dataset, "__len__"):
        raise ProbeError("A streaming dataset has no length. Load it with streaming=False.")
    if not len(dataset):
        raise ProbeError("The dataset has no rows.")
    if getattr(dataset, "format", {}).get("type") not in (None, "custom"):
        dataset = dataset.with_format(None)
    is_transformed = getattr(dataset, "format", {}).get("type") == "custom"
    # Reading a row decodes its images, which may be damaged or missing.
    image_titles = [t for t, x in dataset.features.items() if type(x).__name__ == "Image"]
    plain = dataset.remove_columns(image_titles) if image_titles and not is_transformed else dataset
    first_row = plain[0] if plain.column_names else {}
    columns = Columns(_generate_row_names(len(dataset)))
    for title in first_row if is_transformed else dataset.column_names:
        if title not in first_row or _is_embedded_image(first_row[title]):
            columns.loaders[title] = [partial(load_cell, i, title) for i in range(len(dataset))]
    stored = dataset.with_format(None) if is_transformed else dataset
    for title in dict.fromkeys([*first_row, *stored.column_names]):
        if title in columns.loaders or title in image_titles:
            continue
        values = (dataset if title in first_row else stored)[title]
        columns.values[title] = _decode_class_labels(values, dataset.features.get(title))
    return columns


def _decode_class_labels(values: Iterable[Any], feature: Any) -> list[Any]:
    """Replace the indices of a Hugging Face `ClassLabel` by its names, and -1 by None.

    Args:
        feature: The column's feature, as an object or as the JSON in a Parquet file's metadata.
            The `ClassLabel` may be nested in lists and mappings.
    """

    def get_field(container: Any, name: str) -> Any:
        is_mapping = isinstance(container, Mapping)
        return container.get(name) if is_mapping else getattr(container, name, None)

    def decode(value: Any, feature: Any) -> Any:
        feature = feature[0] if isinstance(feature, list) else feature
        feature = get_field(feature, "feature") or feature
        if isinstance(value, list):
            return [decode(item, feature) for item in value]
        if isinstance(value, Mapping):
            return {key: decode(item, get_field(feature, key)) for key, item in value.items()}
        names = get_field(feature, "names")
        if not isinstance(names, list):
            return value
        if hasattr(value, "tolist"):
            return decode(value.tolist(), feature)
        return names[value] if isinstance(value, int) and 0 <= value < len(names) else None

    return [decode(value, feature) for value in values]


def read_columnar_files(files: Sequence[tuple[str, Path]]) -> Columns:
    """Read one `.npz` file, or Parquet or Arrow shards, given as (display name, path)."""
    name, path = files[0]
    return _read_npz(name, path) if path.suffix.lower() == ".npz" else read_parquet_columns(files)


def read_parquet_columns(files: Sequence[tuple[str, Path]]) -> Columns:
    """Read the Parquet or Arrow shards `files`, as (display name, path). Names give the splits."""
    import pyarrow as pa

    row_groups = _RowGroupCache()
    columns = Columns()
    for name, path in files:
        is_arrow = path.suffix.lower() == ".arrow"
        try:
            table, loaders = _read_arrow(path) if is_arrow else _read_parquet(path, row_groups)
            metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        except (pa.ArrowException, ValueError) as error:
            raise ProbeError(
                f"{name} cannot be read as {'Arrow' if is_arrow else 'Parquet'}: {error} "
                "Download or export it again."
            ) from error
        features = metadata.get("info", {}).get("features", {})
        names = _generate_row_names(table.num_rows, f"{name if len(files) > 1 else path.name}, ")
        shard = Columns(names, loaders=loaders)
        for title, values in table.to_pydict().items():
            shard.values[title] = _decode_class_labels(values, features.get(title))
        split = (find_split_in_name(path.stem) or File(name, "").split) if len(files) > 1 else None
        if names:
            columns.extend(shard, split)
    if not columns.names:
        raise ProbeError(f"{files[0][0]} has no rows.")
    return columns


def _list_image_titles(schema: Any) -> list[str]:
    return [column.name for column in schema if _IMAGE_TYPE_PATTERN.match(str(column.type))]


def _read_parquet(path: Path, row_groups: _RowGroupCache) -> tuple[Any, dict[str, list[_Loader]]]:
    """Return a table without the image columns, and the loaders of those."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        titles = _list_image_titles(file.schema_arrow)
        table = file.read([title for title in file.schema_arrow.names if title not in titles])
        rows = [
            (group, row)
            for group in range(file.num_row_groups)
            for row in range(file.metadata.row_group(group).num_rows)
        ]
    return table, {t: [partial(row_groups.load_cell, path, t, *r) for r in rows] for t in titles}


def _read_arrow(path: Path) -> tuple[Any, dict[str, list[_Loader]]]:
    """Memory-map a shard of `save_to_disk`. The result is as for `_read_parquet`."""
    import pyarrow as pa

    with pa.memory_map(os.fspath(path)) as file:
        table = pa.ipc.open_stream(file).read_all()
    titles = _list_image_titles(table.schema)
    columns = {title: table[title] for title in titles}
    return table.drop_columns(titles), {
        title: [partial(_load_cell, column, row, path) for row in range(table.num_rows)]
        for title, column in columns.items()
    }


def _load_cell(column: Any, row: int, path: Path) -> object:
    """Return the encoded image in `row` of `column`, or its path, resolved beside `path`."""
    cell = column[row].as_py()
    if isinstance(cell, dict) and not cell["bytes"] and cell.get("path"):
        return os.fspath(path.parent / cell["path"])
    return cell


class _RowGroupCache:
    """Reads Parquet cells, and keeps the latest row groups up to `_MAX_CACHED_BYTES`."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[Path, str, int], Any] = {}
        self._byte_count = 0

    def load_cell(self, path: Path, title: str, group: int, row: int) -> object:
        """Return the encoded image, or its path, in `row` of row group `group`."""
        import pyarrow.parquet as pq

        key = path, title, group
        if key not in self._chunks:
            while self._byte_count > _MAX_CACHED_BYTES:
                self._byte_count -= self._chunks.pop(next(iter(self._chunks))).nbytes
            with pq.ParquetFile(path) as file:
                self._chunks[key] = file.read_row_group(group, [title]).column(0)
            self._byte_count += self._chunks[key].nbytes
        return _load_cell(self._chunks[key], row, path)


def _read_npz(name: str, path: Path) -> Columns:
    """Read arrays named as MedMNIST's `train_images` and `train_labels`, or as `x` and `y`."""

    @cache
    def load_array(key: str) -> Any:
        try:
            with np.load(path) as archive:
                return archive[key]
        except (ValueError, zipfile.BadZipFile, EOFError) as error:
            raise ProbeError(f"{name}: the NumPy array {key!r} is unreadable: {error}") from error

    def load_item(key: str, index: int) -> object:
        return load_array(key)[index]

    shapes = _read_array_shapes(name, path)
    keys_by_split: dict[Split | None, dict[str, str]] = {}
    for key in shapes:
        for word in re.split(r"[ _-]", key.lower()):
            if word in _ARRAY_ROLES:
                roles = keys_by_split.setdefault(find_split_in_name(key), {})
                if roles.setdefault(_ARRAY_ROLES[word], key) != key:
                    raise ProbeError(
                        f"{name}: both of the NumPy arrays {roles[_ARRAY_ROLES[word]]!r} and "
                        f"{key!r} could be the {_ARRAY_ROLES[word]}s. Remove one."
                    )
    columns = Columns()
    for split, keys in keys_by_split.items():
        shape = shapes.get(keys.get("image", ""), ())
        if len(shape) not in (3, 4) or any(shapes[key][:1] != shape[:1] for key in keys.values()):
            columns = Columns()
            break
        part = Columns(_generate_row_names(shape[0], f"{normalize_name(keys['image'])} "))
        for role, key in keys.items():
            if len(shapes[key]) > 2:
                part.loaders[role] = [partial(load_item, key, i) for i in range(shape[0])]
            else:
                part.values[role] = _convert_label_array(load_array(key))
        columns.extend(part, split if len(keys_by_split) > 1 else None)
    if not columns.names:
        arrays = format_truncated_list([f"{key} {shape}" for key, shape in shapes.items()], 6)
        raise ProbeError(
            f"{name} has the NumPy arrays {arrays}. It needs 'images', N×H×W or N×H×W×C, and N "
            "'labels', or such pairs for each split: 'train_images' and 'train_labels'."
        )
    if all(isinstance(x, list) and len(x) == 1 for x in columns.values.get("label", [None])):
        columns.values["label"] = [label for (label,) in columns.values["label"]]  # one-hot
    return columns


def _read_array_shapes(name: str, path: Path) -> dict[str, tuple[int, ...]]:
    """Read the shape of each array of an `.npz` file from its header, without the data."""
    shapes = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                with archive.open(member) as stream:
                    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
                    read_header = (
                        np.lib.format.read_array_header_1_0
                        if is_version_1
                        else np.lib.format.read_array_header_2_0
                    )
                    shapes[member.removesuffix(".npy")] = read_header(stream)[0]
    except (ValueError, zipfile.BadZipFile) as error:
        raise ProbeError(f"{name} cannot be read as NumPy arrays: {error}.") from error
    return shapes


def _convert_label_array(array: Any) -> list[Any]:
    """Convert (n,) or (n, 1) to scalars, and multi-hot (n, classes) to lists of class indices."""
    if array.ndim == 1 or array.shape[1] == 1:
        return list((array.astype(str) if array.dtype.kind == "S" else array).ravel().tolist())
    if np.isin(array, (0, 1)).all():
        return [np.flatnonzero(row).tolist() for row in array]
    return list(array.tolist())
