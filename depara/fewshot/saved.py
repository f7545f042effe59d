"""Load any saved classifier as its backbones and a head, for inference or for export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import safe_open

from depara.core.arrays import Arrays, Floats
from depara.core.cache import Cache, compute_key
from depara.core.model_spec import ModelLike, ModelSpec
from depara.core.records import get_versions
from depara.engine.cache import COMPUTATION_VERSION, ModelCache
from depara.engine.extraction import make_extraction_function
from depara.engine.predictor import Predictor
from depara.engine.requests import ExtractionResult, ImageBatch, Request
from depara.errors import ModelError, prefix_model_errors
from depara.fewshot.classifier import build_classifier, build_feature_request
from depara.fewshot.kernel_ridge import MultiLayerRidge
from depara.models.loading import load_classifier, load_model
from depara.models.traced_model import TracedModel, truncate_model
from depara.options.base import Precision, Progress, Units, ignore_progress
from depara.storage.directories import (
    read_manifest,
    read_tensors,
    resolve_backbone_spec,
    resolve_backbone_specs,
)
from depara.storage.manifests import (
    MULTI_LAYER_PREFIX,
    FewShotManifest,
    Manifest,
    Pooling,
    TrainManifest,
)
from depara_probes import PixelRange

if TYPE_CHECKING:
    import torch

type Head = Callable[..., Any]
"""Maps each backbone's (n, d) features by layer name to (n, outputs), in NumPy or in torch."""
type ExtractionFunction = Callable[[ImageBatch], Mapping[str, Floats]]


@dataclass(frozen=True)
class LoadedBackbone:
    """A backbone, truncated after the last of the layers that the head reads."""

    network: TracedModel
    layers: tuple[str, ...]
    """In execution order."""
    precision: Precision
    weights_digest: str

    @classmethod
    def from_network(
        cls, network: TracedModel, layers: Sequence[str], precision: Precision, weights_digest: str
    ) -> LoadedBackbone:
        """Truncate ``network`` in place, after the last of ``layers``."""
        ordered = network.metadata.select_layers(layers)
        return cls(truncate_model(network, ordered[-1]), ordered, precision, weights_digest)


@dataclass(frozen=True)
class LoadedClassifier:
    """What every kind of saved classifier consists of: one or two backbones, and a head."""

    manifest: Manifest
    backbones: tuple[LoadedBackbone, ...]
    head_tensors: Arrays
    build_head: Callable[[Mapping[str, Any]], Head]
    """Builds the head from ``head_tensors``, or from their copies as torch tensors."""
    pooling: Pooling
    units: Units | None = None


def load_saved_classifier(directory: Path, model: ModelLike | None = None) -> LoadedClassifier:
    """Load the classifier that ``rank-models``, ``few-shot`` or ``train`` saved in ``directory``.

    Args:
        directory: The classifier's directory.
        model: The backbone that code builds, or whose checkpoint has moved.
    """
    manifest = read_manifest(directory)
    if not isinstance(manifest, FewShotManifest):
        return load_trained_classifier(directory, manifest, model)
    specs = resolve_backbone_specs(directory, manifest, model)
    return load_few_shot_classifier(manifest, specs, read_tensors(directory, manifest))


def load_few_shot_classifier(
    manifest: FewShotManifest, specs: Sequence[ModelSpec], head_tensors: Arrays
) -> LoadedClassifier:
    """Load the backbones that ``specs`` names, for the head of ``manifest``.

    Raises:
        ModelError: If a model's weight digest differs from that of its backbone in ``manifest``.
    """
    backbones = []
    for backbone, spec in zip(manifest.backbones, specs, strict=True):
        with prefix_model_errors(spec.model):
            network = load_model(spec)
            if network.metadata.digest != backbone.digest:
                raise ModelError(
                    "Its weights are not those that the classifier was fitted on. Name those with "
                    "--model, or fit again."
                )
        layers = list(backbone.layers)
        backbones.append(
            LoadedBackbone.from_network(network, layers, backbone.precision, backbone.digest)
        )
    build_head = partial(build_classifier, manifest)
    return LoadedClassifier(
        manifest, tuple(backbones), head_tensors, build_head, manifest.pooling, manifest.units
    )


def load_trained_classifier(
    directory: Path, manifest: TrainManifest, model: ModelLike | None
) -> LoadedClassifier:
    """Load a training run. It has the linear head if ``manifest.layers`` is empty."""
    spec = resolve_backbone_spec(directory, manifest, model)
    classifier, network = load_classifier(directory, manifest, spec)  # verifies the checksum
    classifier.requires_grad_(False).eval()
    layers = list(manifest.layers) or [manifest.layer]
    backbones = (LoadedBackbone.from_network(network, layers, "float32", manifest.weights),)
    if not manifest.layers:
        norm = classifier.standardise
        assert norm.running_mean is not None and norm.running_var is not None  # noqa: PT018
        tensors = {
            "mean": norm.running_mean.numpy(),
            "weight": (classifier.head.weight / (norm.running_var + norm.eps).sqrt()).numpy(),
            "bias": classifier.head.bias.numpy(),
        }
        return LoadedClassifier(manifest, backbones, tensors, _build_linear_head, "mean")
    with safe_open(directory / manifest.weights, "numpy") as file:
        tensors = {
            key.removeprefix(MULTI_LAYER_PREFIX): file.get_tensor(key)
            for key in file.keys()  # noqa: SIM118
            if key.startswith(MULTI_LAYER_PREFIX)
        }
    build_head = partial(MultiLayerRidge.from_tensors, (manifest.layers,))
    return LoadedClassifier(manifest, backbones, tensors, build_head, manifest.pooling)


def _build_linear_head(tensors: Mapping[str, Any]) -> Head:
    def compute_outputs(features: Mapping[str, Any]) -> Any:
        (pooled,) = features.values()
        inputs = pooled[:, : tensors["mean"].shape[0]]  # a head may read only the class token
        return (inputs - tensors["mean"]) @ tensors["weight"].T + tensors["bias"]

    return compute_outputs


def build_predictor(
    saved: LoadedClassifier,
    *,
    pixel_range: PixelRange | None = None,
    device: str | torch.device = "auto",
    progress: Progress = ignore_progress,
    cache: Cache | None = None,
) -> Predictor:
    """Build a predictor that runs the backbones of ``saved`` in this process.

    Args:
        saved: The classifier. Its backbones are optimized in place.
        pixel_range: The images' range of values, in place of the training images' range.
        device: The device that runs the backbones.
        progress: The progress callback.
        cache: The cache to read features from and to add them to.
    """
    manifest = saved.manifest
    if pixel_range is not None:
        framing = replace(manifest.framing, pixel_range=pixel_range)
        manifest = manifest.model_copy(update={"framing": framing})

    def build_request(images: ImageBatch) -> Request:
        return build_feature_request(images, saved.pooling, saved.units)

    extractors = []
    for backbone in saved.backbones:
        extract: ExtractionFunction = make_extraction_function(
            backbone.network, backbone.layers, build_request, device, backbone.precision
        )
        extractors.append(_add_cache(extract, build_request, backbone, cache) if cache else extract)
    head = saved.build_head(saved.head_tensors)
    return Predictor(
        lambda images: [extract(images) for extract in extractors],
        lambda features: head(*features),
        manifest,
        progress,
    )


def _add_cache(
    extract: ExtractionFunction,
    build_request: Callable[[ImageBatch], Request],
    backbone: LoadedBackbone,
    cache: Cache,
) -> ExtractionFunction:
    """Wrap ``extract``, so that it computes only the images that ``cache`` lacks.

    The key includes the features of a fixed image. They change with all that the weights do not
    determine: the model's code, its preprocessing, the layers, the device and the precision.
    """
    metadata = backbone.network.metadata
    size = metadata.preprocessing.size
    pixels = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
    signature = [
        values.tobytes().hex() for values in extract(ImageBatch((pixels,), ("",))).values()
    ]
    key = compute_key(COMPUTATION_VERSION, get_versions(), backbone.weights_digest, signature)
    store = ModelCache(cache, key)

    def extract_cached(images: ImageBatch) -> Mapping[str, Floats]:
        request = build_request(images)
        features = store.load_features(request, backbone.layers, "", backbone.precision)
        if features.missing_rows:
            missing = request.select_rows(features.missing_rows)
            values = dict(extract(missing.images))
            store.save_features(
                ExtractionResult(
                    metadata, "", backbone.layers, {missing: values}, backbone.precision
                )
            )
            features.fill_rows(features.missing_rows, values)
        return features.values

    return extract_cached
