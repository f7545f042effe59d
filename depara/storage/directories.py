"""Read and write the directory of a saved classifier.

The tensors are written first, under a new filename. The manifest, which names that file, is then
replaced atomically. The directory is therefore always consistent, and other files are not modified.
"""

import hashlib
import os
import re
import shutil
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.numpy
from pydantic import TypeAdapter

from depara.core.arrays import Arrays
from depara.core.files import (
    check_writable,
    exists,
    expand_user,
    is_file,
    resolve_path,
    write_bytes,
)
from depara.core.model_spec import MANIFEST_FILENAME, ModelLike, ModelSpec, model_spec, parse_spec
from depara.core.overwrite import check_inputs_not_overwritten
from depara.errors import DeparaError, DeparaWarning, UsageError
from depara.storage.manifests import (
    FORMAT_VERSION,
    Backbone,
    FewShotManifest,
    Manifest,
    StoredModel,
    TrainManifest,
)
from depara.storage.migrations import migrate_manifest

_WEIGHTS_FILE_PATTERN = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_PARTIAL_FILE_PATTERN = re.compile(
    rf"({_WEIGHTS_FILE_PATTERN.pattern}|depara\.json)\.[0-9a-f]{{8}}\.partial"
)


class ClassifierWriter:
    """Writes a classifier into a directory, which is validated before any computation starts.

    Args:
        output_directory: The directory, which the first write creates.
        model: The source model. A classifier that it is loaded from is never overwritten.
        overwrite: Whether an existing classifier may be replaced.
    """

    def __init__(self, output_directory: str | Path, model: ModelSpec, *, overwrite: bool) -> None:
        self.directory = directory = expand_user(output_directory)
        self._expected_manifest = self._read_manifest_bytes()
        sources = [model.run_directory] if model.run_directory else []
        if model.checkpoint:  # a link may point into a run, or out of one
            files = model.checkpoint, resolve_path(model.checkpoint)
            sources += [file.parent for file in files if self._is_replaced(file)]
        if self._expected_manifest and resolve_path(directory) in map(resolve_path, sources):
            raise UsageError("--out holds the model that this run reads. Give another directory.")
        if self._expected_manifest is not None and not overwrite:
            raise DeparaError(
                f"{directory} already holds a classifier. Give another --out, or --overwrite."
            )
        existing_ancestor = next(
            path for path in (directory, *directory.absolute().parents) if exists(path)
        )
        if not existing_ancestor.is_dir():
            raise DeparaError(f"Cannot write into {directory}: {existing_ancestor.name} is a file.")
        check_writable(existing_ancestor / MANIFEST_FILENAME)

    def write(self, manifest: Manifest, tensors: Arrays) -> None:
        """Replace the saved classifier atomically.

        Raises:
            DeparaError: If another process has changed the manifest, or the write fails.
        """
        from filelock import SoftFileLease  # slow to import, and ranking never writes a classifier

        content = safetensors.numpy.save({key: value.copy("C") for key, value in tensors.items()})
        weights_filename = _format_weights_filename(content)
        manifest_json = manifest.model_validate(
            dict(manifest) | {"weights": weights_filename}
        ).model_dump_json(indent=2)
        lock_path = self.directory / f".{MANIFEST_FILENAME}.lock"
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            # Unlike flock, exclusive file creation also works on NFS without a lock daemon.
            with SoftFileLease(lock_path):
                self._replace_files(weights_filename, content, manifest_json)
        except OSError as error:
            raise DeparaError(f"Cannot write into {self.directory}: {error.strerror}.") from error

    def _replace_files(self, weights_filename: str, content: bytes, manifest_json: str) -> None:
        if self._read_manifest_bytes() != self._expected_manifest:
            raise DeparaError(
                f"Another run has written to {self.directory}. Give each its own --out."
            )
        previous_files = list(filter(self._is_replaced, self.directory.iterdir()))
        write_bytes(self.directory / weights_filename, content)
        for path in previous_files:
            with suppress(OSError):  # the file system may have no permission bits
                shutil.copymode(path, self.directory / weights_filename)
        self._expected_manifest = f"{manifest_json}\n".encode()
        write_bytes(self.directory / MANIFEST_FILENAME, self._expected_manifest)
        for path in self.directory.iterdir():
            is_stale = path in previous_files or _PARTIAL_FILE_PATTERN.fullmatch(path.name)
            if is_stale and path.name != weights_filename:
                path.unlink(missing_ok=True)

    def _is_replaced(self, path: Path) -> bool:
        """Return whether ``path`` has the name of the weights in the manifest that is replaced."""
        is_weights = _WEIGHTS_FILE_PATTERN.fullmatch(path.name)
        return bool(is_weights) and path.name.encode() in (self._expected_manifest or b"")

    def _read_manifest_bytes(self) -> bytes | None:
        path = self.directory / MANIFEST_FILENAME
        return path.read_bytes() if is_file(path) else None


def find_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in ``directory``, or None if it has no readable one."""
    with suppress(DeparaError):
        return read_manifest(directory)
    return None


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest in ``directory``."""
    try:
        content = TypeAdapter(dict[str, Any]).validate_json(
            (directory / MANIFEST_FILENAME).read_bytes()
        )
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DeparaError(
                f"{directory} has format version {version}. Upgrade depara to read it."
            )
        return TypeAdapter(Manifest).validate_python(migrate_manifest(content))
    except OSError as error:
        raise DeparaError(
            f"{directory} holds no saved classifier: it has no readable {MANIFEST_FILENAME}."
        ) from error
    except ValueError as error:
        raise DeparaError(f"{directory / MANIFEST_FILENAME} is damaged.") from error


def warn_if_unfinished(directory: Path, manifest: Manifest | None) -> None:
    """Warn if ``manifest`` is that of a training run which has not reached its last epoch."""
    if isinstance(manifest, TrainManifest) and not manifest.is_finished:
        progress = f"{len(manifest.history)} of {manifest.settings.recipe.epochs}"
        warnings.warn(
            f"{directory} is unfinished: it has {progress} epochs.", DeparaWarning, stacklevel=1
        )


def read_tensors(directory: Path, manifest: Manifest) -> Arrays:
    """Read the tensors that ``manifest`` names, and verify their checksum."""
    path = directory / manifest.weights
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DeparaError(f"Cannot read {path}: {error.strerror}.") from error
    if _format_weights_filename(content) != manifest.weights:
        raise DeparaError(f"{path} is damaged: its SHA-256 does not match its filename.")
    return safetensors.numpy.load(content)


def format_stored_model_name(spec: ModelSpec, directory: Path) -> str | None:
    """Format ``spec`` with paths relative to ``directory``. Return None for an in-memory module."""
    if spec.source == "module":
        return None

    def make_relative(path: str) -> str:
        try:
            return Path(os.path.relpath(resolve_path(path), directory.resolve())).as_posix()
        except ValueError:  # on Windows, no relative path leads to another drive
            return resolve_path(path).as_posix()

    return str(spec.strip_layer_and_name().map_paths(make_relative))


def resolve_backbone_spec(
    directory: Path, manifest: StoredModel, override: ModelLike | None
) -> ModelSpec:
    """Resolve the backbone of a saved classifier, with its stored preprocessing.

    Args:
        directory: The classifier's directory, which stored paths are relative to.
        manifest: The classifier's manifest, or its record of a second backbone.
        override: A model to use instead of ``manifest.model``.

    Raises:
        UsageError: If code builds the backbone and ``override`` is None. A manifest is data, and
            never causes code to run.
    """
    if override is not None:
        spec = model_spec(override)
    else:
        stored_spec = None if manifest.model is None else parse_spec(manifest.model, directory)
        if stored_spec is None or stored_spec.is_user_code:
            raise UsageError(
                f"The model in {directory} is built by code "
                f"({manifest.model or 'a live module'}), which is never executed implicitly. "
                "Specify it with --model for predict, or else as "
                f"py:FILE.py:FUNCTION,weights={directory}."
            )
        # The commit takes precedence over a stored branch name, which may have moved since.
        revision = manifest.revision or stored_spec.revision
        spec = replace(stored_spec.resolve_paths(directory), revision=revision)
    check_inputs_not_overwritten([spec])
    return model_spec(
        replace(spec.strip_layer_and_name(), built_as=manifest.built_as),
        **dict(manifest.preprocessing),
    )


def resolve_backbone_specs(
    directory: Path, manifest: FewShotManifest, override: ModelLike | None
) -> tuple[ModelSpec, ...]:
    """Resolve each of ``manifest.backbones`` as :func:`resolve_backbone_spec` does.

    Args:
        directory: The classifier's directory, which stored paths are relative to.
        manifest: The classifier's manifest.
        override: A model to use instead of the backbone that :func:`find_missing_backbone` finds.
    """
    missing = find_missing_backbone(directory, manifest)
    return tuple(
        resolve_backbone_spec(directory, backbone, override if backbone == missing else None)
        for backbone in manifest.backbones
    )


def find_missing_backbone(directory: Path, manifest: FewShotManifest) -> Backbone:
    """Return the first backbone that is built by code or has a moved checkpoint, else the first."""

    def is_missing(backbone: Backbone) -> bool:
        if backbone.model is None:
            return True
        spec = parse_spec(backbone.model, directory).resolve_paths(directory)
        return spec.is_user_code or bool(spec.checkpoint and not is_file(spec.checkpoint))

    return next(filter(is_missing, manifest.backbones), manifest.backbones[0])


def _format_weights_filename(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
