"""Load a model from its spec or from a training run, or infer its metadata without weights."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from depara.core.cache import Cache
from depara.core.files import is_file
from depara.core.model_metadata import ModelMetadata
from depara.core.model_spec import MANIFEST_FILENAME, RANDOM_WEIGHTS, ModelSpec
from depara.errors import DeparaError, ModelError
from depara.models.base import BuiltModel
from depara.models.checkpoints import find_unexpected_keys, load_weights
from depara.models.conversions import match_final_norm
from depara.models.heads import Classifier
from depara.models.imports import import_timm
from depara.models.initialization import DeferredInitializationMode
from depara.models.sources import build_model
from depara.models.traced_model import TracedModel, create_traced_model, guard_model_build
from depara.storage.directories import (
    read_manifest,
    read_tensors,
    resolve_backbone_spec,
    warn_if_unfinished,
)
from depara.storage.manifests import TRAINING_STATE_PREFIX, TrainManifest


def build_trained_model(spec: ModelSpec) -> BuiltModel:
    """Build a training run's classifier, untrained if ``spec`` has ``weights=random``."""
    directory, manifest, architecture = open_training_run(spec)
    if spec.weights == RANDOM_WEIGHTS:
        classifier, _ = build_untrained_classifier(manifest, architecture)
        return BuiltModel(classifier, spec.model, manifest.preprocessing)
    classifier, _ = load_classifier(directory, manifest, architecture)
    return BuiltModel(
        classifier,
        spec.model,
        manifest.preprocessing,
        manifest.lineage,
        is_multilabel=manifest.task == "multilabel",
    )


def open_training_run(spec: ModelSpec) -> tuple[Path, TrainManifest, ModelSpec]:
    """Return the directory, the manifest and the backbone spec of the run that ``spec`` names."""
    directory = spec.run_directory or Path(spec.model)
    try:
        manifest = read_manifest(directory)
        if not isinstance(manifest, TrainManifest):
            raise ModelError(
                "The directory contains a few-shot head, not a network. Name its backbone instead."
            )
        if spec.checkpoint or spec.size not in (None, manifest.preprocessing.size):
            raise ModelError(
                "A training run has its own weights and size. Remove weights= and size=."
            )
        return (
            directory,
            manifest,
            resolve_backbone_spec(directory, manifest, spec if spec.is_user_code else None),
        )
    except DeparaError as error:
        hint = " Name a Hugging Face model as hf:NAME, and a checkpoint as NAME,weights=FILE."
        raise ModelError(
            f"{error}{'' if is_file(directory / MANIFEST_FILENAME) else hint}"
        ) from error


def load_classifier(
    directory: Path, manifest: TrainManifest, architecture: ModelSpec
) -> tuple[Classifier, TracedModel]:
    """Load the classifier in a training run's ``directory``, and return it with its backbone.

    Warns if the run is unfinished.

    Raises:
        ModelError: The weights cannot be read, or do not match ``architecture``.
    """
    warn_if_unfinished(directory, manifest)
    try:
        tensors = read_tensors(directory, manifest)
    except DeparaError as error:
        raise ModelError(f"The weights in {directory} cannot be loaded. {error}") from error
    state = {
        key: torch.from_numpy(tensor)
        for key, tensor in tensors.items()
        if not key.startswith(TRAINING_STATE_PREFIX)
    }
    backbone_state = {
        key.removeprefix("backbone."): tensor
        for key, tensor in state.items()
        if key.startswith("backbone.")
    }
    mismatch_error = ModelError(
        f"The weights in {directory} cannot be loaded: they do not match {architecture.model}."
    )
    spec = replace(architecture, weights=RANDOM_WEIGHTS)
    with guard_model_build(spec):
        built = build_model(spec)
        match_final_norm(built.module, backbone_state)
        # Load the weights before the first forward pass, which may cache tensors derived from them.
        with suppress(RuntimeError):  # shape mismatches are reported below
            load_weights(built.module, backbone_state)
        model = create_traced_model(built, spec)
    if manifest.layer not in model.metadata.layers or find_unexpected_keys(
        model.module, backbone_state
    ):
        raise mismatch_error
    head_weight = state.get("head.weight", torch.empty(0, 0))
    classifier = Classifier(model, manifest.layer, manifest.output_count, head_weight.shape[-1])
    expected_state = classifier.state_dict()
    if any(
        key not in state or state[key].shape != expected_state[key].shape for key in expected_state
    ):
        raise mismatch_error
    load_weights(classifier, state)
    return classifier, model


def build_untrained_classifier(
    manifest: TrainManifest, architecture: ModelSpec
) -> tuple[Classifier, TracedModel]:
    """Build the classifier that ``manifest`` describes, and its backbone, with random weights."""
    spec = replace(architecture, weights=RANDOM_WEIGHTS)  # avoids downloading weights
    with guard_model_build(spec):
        model = create_traced_model(build_model(spec), spec)
    return Classifier(
        model, model.metadata.find_layer(manifest.layer), manifest.output_count
    ), model


def load_model(spec: ModelSpec, cache: Cache | None = None) -> TracedModel:
    """Build, load and trace the model that ``spec`` names.

    If ``spec.is_thread_safe``, this may run in a thread while another model runs.

    Args:
        spec: The model.
        cache: Stores the trace and the digest of published and random weights.

    Raises:
        DownloadError: The model's files are not cached, and cannot be downloaded.
        ModelError: Any other failure.
    """
    if spec.checkpoint and not is_file(spec.checkpoint):
        raise ModelError(f"weights={spec.weights} is not a file. Give a checkpoint, or 'random'.")
    if spec.key and not spec.checkpoint and spec.weights != RANDOM_WEIGHTS:
        raise ModelError("key= chooses a copy of the model in a checkpoint. Give weights=FILE too.")
    builder = build_trained_model if spec.run_directory else build_model
    with guard_model_build(spec):
        return create_traced_model(builder(spec), spec, cache)


def load_without_download(spec: ModelSpec) -> TracedModel:
    """Load a model, with random weights in place of any that would be downloaded."""
    is_local = spec.weights or spec.is_user_code or spec.local_directory
    return load_model(spec if is_local else replace(spec, weights=RANDOM_WEIGHTS))


def infer_metadata(spec: ModelSpec) -> ModelMetadata:
    """Infer a model's layers and costs. The weight-dependent fields are not meaningful.

    The weights of timm and torchvision models are neither downloaded nor allocated.
    """
    if spec.source not in ("timm", "torchvision") or spec.checkpoint:
        return load_without_download(spec).metadata
    spec = replace(spec, weights=RANDOM_WEIGHTS)
    import_timm()  # the mode must not apply to module-level code
    with guard_model_build(spec):
        with DeferredInitializationMode():
            built = build_model(spec)
        return create_traced_model(built, spec, reads_weights=False).metadata
