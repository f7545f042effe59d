"""A model's entries in the disk cache: its key, its metadata and its rows of features."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np

from depara.core.arrays import Floats
from depara.core.cache import Cache, compute_key
from depara.core.model_metadata import ModelMetadata
from depara.core.model_spec import ModelSpec
from depara.engine.hardware import Hardware
from depara.engine.requests import ExtractionResult, Request
from depara.models.catalog import find_catalog_entry, load_bundled_catalog
from depara.models.downloads import (
    ADAPTER_CONFIG_FILENAME,
    fetch_catalog_weights,
    resolve_base_directory,
    resolve_hub_directory,
)
from depara.models.provenance import read_checkpoint_lineage
from depara.options.base import PrecisionChoice

COMPUTATION_VERSION = 7
"""Part of every cache key. Increment it when extraction or training results change."""
_MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".bin", ".pth", ".pt")


def compute_model_key(spec: ModelSpec) -> str:
    """Compute a model's cache key from its name and its files' contents, without loading it.

    Published timm and torchvision weights never change under their tagged name. A hub repository's
    or a branch's can, so the key includes the commit, which names the snapshot directory.
    """
    key_parts: list[object] = [spec.built_as]
    if spec.checkpoint:
        # The cached metadata holds the lineage, which a manifest beside the file may supply.
        key_parts += [_hash_file(spec.checkpoint), read_checkpoint_lineage(spec.checkpoint)]
        spec = replace(spec, weights="checkpoint")
    if spec.local_directory:
        key_parts += [(x.name, _hash_file(x)) for x in _list_model_files(spec.local_directory)]
    if spec.source == "timm" and spec.revision and not spec.weights:
        model = find_catalog_entry(spec, load_bundled_catalog())
        if model and not model.url:
            key_parts.append(fetch_catalog_weights(model, spec.revision).parent.name)
    if spec.source == "hf":
        directory = resolve_hub_directory(spec)
        if not spec.local_directory:
            key_parts.append(directory.name)
        if (directory / ADAPTER_CONFIG_FILENAME).exists():
            key_parts += _identify_base_model(resolve_base_directory(spec, directory))
    return compute_key(str(spec.strip_layer_and_name()), key_parts)


def _identify_base_model(directory: Path) -> list[object]:
    """Identify the model in ``directory`` that a PEFT adapter modifies, without reading it."""
    stats = {path.name: path.stat() for path in _list_model_files(directory)}
    return [directory.name, *((name, x.st_size, x.st_mtime_ns) for name, x in stats.items())]


def _list_model_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix in _MODEL_FILE_SUFFIXES)


def _hash_file(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # loading the model reports the error
        return None


class PartialResult:
    """A request's result, assembled from cached and newly computed rows."""

    def __init__(self, request: Request) -> None:
        self.values: dict[str, Floats] = {}
        self.missing_rows = list(range(len(request.row_keys)))
        self._keys = request.row_keys

    def fill_matching_rows(self, keys: Sequence[str], values: Mapping[str, Floats]) -> None:
        """Fill the missing rows whose keys are in ``keys``.

        Args:
            keys: The row key of each row of ``values``.
            values: Arrays by layer name.
        """
        index_by_key = {key: index for index, key in enumerate(keys)}
        rows = [row for row in self.missing_rows if self._keys[row] in index_by_key]
        if rows:
            source_rows = [index_by_key[self._keys[row]] for row in rows]
            self.fill_rows(rows, {layer: array[source_rows] for layer, array in values.items()})

    def fill_rows(self, rows: Sequence[int], values: Mapping[str, Floats]) -> None:
        """Write ``values``, which are arrays by layer name, to the missing indices ``rows``."""
        filled = set(rows)
        self.missing_rows = [row for row in self.missing_rows if row not in filled]
        for layer, array in values.items():
            if layer in self.values:
                self.values[layer][rows] = array
            elif self.missing_rows:
                shape = len(rows) + len(self.missing_rows), *array.shape[1:]
                self.values[layer] = np.empty(shape, array.dtype)
                self.values[layer][rows] = array
            else:
                self.values[layer] = array


@dataclass(frozen=True)
class ModelCache:
    """One model's cache entries. Each holds the rows that one run added, at all its layers."""

    cache: Cache
    key: str
    _row_keys_by_path: dict[Path, list[str]] = field(default_factory=dict, compare=False)
    """The entries' indices, which a stream of requests would otherwise read once each."""

    def load_metadata(self) -> ModelMetadata | None:
        """Load the model's cached metadata, or return None."""
        stored = self.cache.load_entry(self.cache.get_entry_path(self.key), ["card"])
        return ModelMetadata.model_validate_json(stored["card"].tobytes()) if stored else None

    def load_auto_precision(self, hardware: Hardware) -> PrecisionChoice:
        """Load the precision that ``auto`` resolved to on ``hardware``; ``auto`` if unknown."""
        stored = self.cache.load_entry(self._get_precision_path(hardware), ["precision"])
        return cast(PrecisionChoice, str(stored["precision"])) if stored else "auto"

    def save_auto_precision(self, hardware: Hardware, precision: PrecisionChoice) -> None:
        """Save what ``auto`` resolved to, so that later runs need not load the model."""
        self.cache.save_entry(
            self._get_precision_path(hardware), {"precision": np.array(precision)}
        )

    def load_features(
        self, request: Request, layers: Sequence[str], device: str, precision: PrecisionChoice
    ) -> PartialResult:
        """Load the rows of ``request`` that are cached at all of ``layers``."""
        partial_result = PartialResult(request)
        missing_keys = set(request.row_keys)
        request_key = self._compute_request_key(request, device, precision)
        for entry_path in self.cache.list_entry_paths(request_key):
            keys = self._read_row_keys(entry_path) if missing_keys else []
            if missing_keys.isdisjoint(keys):
                continue
            if stored := self.cache.load_entry(entry_path, map(_get_array_name, layers)):
                values = {layer: stored[_get_array_name(layer)] for layer in layers}
                partial_result.fill_matching_rows(keys, values)
                missing_keys.difference_update(keys)
        return partial_result

    def save_features(self, result: ExtractionResult) -> None:
        """Save a job's arrays and the model's metadata."""
        for request, by_layer in result.values.items():
            part_key = compute_key(request.row_keys, result.layers)
            key = self._compute_request_key(request, result.device, result.precision)
            entry_path = self.cache.get_entry_path(key, part_key)
            arrays = {_get_array_name(layer): values for layer, values in by_layer.items()}
            self.cache.save_entry(entry_path, {"rows": np.array(request.row_keys), **arrays})
        self.save_metadata(result.metadata)

    def save_metadata(self, metadata: ModelMetadata) -> None:
        """Save the model's metadata."""
        metadata_json = np.frombuffer(metadata.model_dump_json().encode(), np.uint8)
        self.cache.save_entry(self.cache.get_entry_path(self.key), {"card": metadata_json})

    def _read_row_keys(self, entry_path: Path) -> list[str]:
        if entry_path not in self._row_keys_by_path:
            index = self.cache.read_entry(entry_path, ["rows"])
            if not index:
                return []
            self._row_keys_by_path[entry_path] = index["rows"].tolist()
        return self._row_keys_by_path[entry_path]

    def _compute_request_key(self, request: Request, device: str, precision: str | None) -> str:
        return compute_key(self.key, device, precision, request.key)

    def _get_precision_path(self, hardware: Hardware) -> Path:
        return self.cache.get_entry_path(self.key, hardware.model_dump_json())


def _get_array_name(layer: str) -> str:
    return f"layer {layer}"
