"""The files that a model needs: find them in the cache, or download them now or in a thread."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from depara.core.cache import Cache, compute_key
from depara.core.files import is_directory, is_file
from depara.core.model_spec import ModelSpec
from depara.core.records import get_versions
from depara.errors import DownloadError, ModelError
from depara.models.catalog import (
    SAFETENSORS_FILENAMES,
    Catalog,
    PretrainedModel,
    find_catalog_entry,
)
from depara.models.imports import import_timm
from depara.models.transfers import Download as Download
from depara.models.transfers import fetch_hub_file, fetch_url, needs_network

CONFIG_FILENAME = "config.json"
ADAPTER_CONFIG_FILENAME = "adapter_config.json"
PROCESSOR_FILENAMES = ("preprocessor_config.json", "processor_config.json")
ADAPTER_FILENAMES = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_FILENAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def start_download(spec: ModelSpec, catalog: Catalog) -> Download | None:
    """Start downloading the model's files in a thread, or return None if all are on disk."""
    if not is_download_needed(spec, catalog):
        return None
    return Download(spec.model, partial(_fetch_model_files, spec, catalog))


def is_download_needed(spec: ModelSpec, catalog: Catalog) -> bool:
    """Return whether loading the model would send a network request."""
    return needs_network(partial(_fetch_model_files, spec, catalog))


def find_missing_weights(spec: ModelSpec, catalog: Catalog) -> PretrainedModel | None:
    """Return the catalog entry for ``spec`` if it needs timm weights that are not yet cached."""
    model = find_catalog_entry(spec, catalog)
    return model if model and is_download_needed(spec, catalog) else None


def describe_downloads(specs: Sequence[ModelSpec], catalog: Catalog) -> str:
    """Summarize, as in "12 models, with about 1.4 GB to download". Only timm's sizes are known."""
    missing = set(filter(None, (find_missing_weights(spec, catalog) for spec in specs)))
    gigabytes = sum(model.download_bytes for model in missing) / 1e9
    amount = f"about {max(gigabytes, 0.1):.1f} GB" if missing else "none of timm's weights"
    noun = "model" if len(specs) == 1 else "models"
    return f"{len(specs)} {noun}, with {amount} to download"


def _fetch_model_files(spec: ModelSpec, catalog: Catalog) -> None:
    """Fetch what the builder of ``spec`` will read. An unknown name is left for it to report."""
    if spec.source == "hf":
        resolve_base_directory(spec, resolve_hub_directory(spec))
    elif spec.weights:
        return
    elif spec.source == "torchvision":
        _fetch_torchvision_weights(spec.model)
    elif model := find_catalog_entry(spec, catalog):
        fetch_catalog_weights(model, spec.revision)


def fetch_catalog_weights(model: PretrainedModel, revision: str | None) -> Path:
    """Return the path of a catalog entry's weights, at ``revision`` if they are on the hub."""
    if model.url:
        return fetch_url(model.url)
    return fetch_timm_weights(model.hub_file or f"timm/{model.name}/model.safetensors", revision)


def _fetch_torchvision_weights(name: str) -> None:
    """Fetch the weights, and cache their path, so that a later check need not import torch."""
    cache = Cache.from_environment()
    entry_path = cache.get_entry_path(compute_key("torchvision weights", name, get_versions()))
    stored = cache.load_entry(entry_path, ["path"])
    if stored and is_file(str(stored["path"])):
        return
    import_timm()
    from torchvision.models import get_model_weights

    architecture, _, tag = name.partition(".")
    with suppress(KeyError, ValueError):
        weights = get_model_weights(architecture)[tag.upper() or "DEFAULT"]
        path = fetch_url(weights.url, verify_checksum=True)
        cache.save_entry(entry_path, {"path": np.array(str(path))})


def fetch_timm_weights(hub_file: str, revision: str | None) -> Path:
    """Return the path of ``owner/repository/file``, or of its ``.bin`` form if only that exists."""
    owner, name, filename = hub_file.split("/", 2)
    name, _, default_revision = name.partition("@")
    older_names = [old for old, new in SAFETENSORS_FILENAMES.items() if new == filename]
    path = fetch_hub_file(
        f"{owner}/{name}", [filename, *older_names], revision or default_revision or None
    )
    if path is None:
        raise DownloadError(f"Cannot download {owner}/{name}: it has no file {filename}.")
    return path


def resolve_hub_directory(spec: ModelSpec) -> Path:
    """Return the directory of an ``hf:`` model, and download the files that it lacks.

    The name of a downloaded directory is its commit. With ``weights=``, only configs are fetched.
    """
    if spec.local_directory and spec.revision:
        raise ModelError(f"revision= needs a hub repository, but {spec.model} is a directory.")
    directory = spec.local_directory or _fetch_snapshot(spec)
    if not (directory and find_file(directory, (CONFIG_FILENAME, ADAPTER_CONFIG_FILENAME))):
        raise ModelError(f"{spec.model} has no config.json, so it is not a Hugging Face model.")
    return directory


def _fetch_snapshot(spec: ModelSpec) -> Path | None:
    config_path = fetch_hub_file(
        spec.model, (CONFIG_FILENAME, ADAPTER_CONFIG_FILENAME), spec.revision
    )
    if config_path is None:
        return None
    directory = config_path.parent
    fetch = partial(fetch_hub_file, spec.model, revision=directory.name)
    if not is_timm_config(read_json(config_path)):
        fetch(PROCESSOR_FILENAMES, is_optional=True)
    if spec.weights:
        return directory
    # A cached model causes no request, so an adapter is looked for before the weights arrive.
    if (directory / ADAPTER_CONFIG_FILENAME).exists() or (
        not find_file(directory, _WEIGHT_FILENAMES)
        and fetch([ADAPTER_CONFIG_FILENAME], is_optional=True)
    ):
        fetch(ADAPTER_FILENAMES)
    if config_path.name == CONFIG_FILENAME and fetch(_WEIGHT_FILENAMES):
        for path in list_weight_files(directory):
            fetch([path.name])
    return directory


def resolve_base_directory(spec: ModelSpec, directory: Path) -> Path:
    """Return ``directory``, or its base model's directory if it holds only a PEFT adapter."""
    if (directory / CONFIG_FILENAME).exists() and (
        list_weight_files(directory) or not (directory / ADAPTER_CONFIG_FILENAME).exists()
    ):
        return directory
    adapter_config = read_json(directory / ADAPTER_CONFIG_FILENAME)
    base_name = adapter_config.get("base_model_name_or_path")
    if not base_name:
        raise ModelError(
            f"{spec.model} holds only an adapter, and {ADAPTER_CONFIG_FILENAME} has no "
            "base_model_name_or_path. Set it to the base model's repository or directory."
        )
    # A relative path starts from the directory in which training ran, most often the parent.
    if not is_directory(base_name) and is_directory(directory.parent / base_name):
        base_name = str(directory.parent / base_name)
    revision = None if is_directory(base_name) else adapter_config.get("revision")
    return resolve_hub_directory(replace(spec, model=base_name, revision=revision))


def list_weight_files(directory: Path) -> list[Path]:
    """List the weights file in a model's directory, or the shards that its index names."""
    path = find_file(directory, _WEIGHT_FILENAMES)
    if path and path.suffix == ".json":
        return [directory / name for name in sorted(set(read_json(path)["weight_map"].values()))]
    return [path] if path else []


def find_file(directory: Path, filenames: Sequence[str]) -> Path | None:
    """Return the path of the first of ``filenames`` that exists in ``directory``."""
    return next((directory / name for name in filenames if (directory / name).is_file()), None)


def read_json(path: Path) -> dict[str, Any]:
    """Read a model's config file, or raise :class:`ModelError`."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"Cannot read {path.name}: {error}") from error


def is_timm_config(config: dict[str, Any]) -> bool:
    """Return whether timm, rather than transformers, reads the ``config.json`` in ``config``."""
    return "architecture" in config and ("pretrained_cfg" in config or "model_type" not in config)
