"""Read the lineage of a checkpoint that depara wrote. This module does not import torch."""

from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from depara.core.files import resolve_path
from depara.core.model_metadata import Lineage
from depara.storage.directories import find_manifest

LINEAGE_METADATA_KEY = "depara_lineage"
"""The key of an export's lineage, as JSON, in the metadata of its safetensors file."""


def read_checkpoint_lineage(path: Path) -> Lineage:
    """Read the lineage of an export, or of a training run's weights file.

    Any other file has an empty lineage, and so has an unreadable one, which the loader reports.
    """
    for file in (path, resolve_path(path)):  # a link may point into a run, or out of one
        manifest = find_manifest(file.parent)
        if manifest and manifest.weights == file.name:
            return manifest.lineage
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return Lineage.model_validate_json((file.metadata() or {}).get(LINEAGE_METADATA_KEY, "{}"))
    return Lineage()
