"""Extraction of one job's requests, in this process or on a Ray worker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from depara.core.arrays import Floats
from depara.core.model_metadata import ModelMetadata
from depara.engine.attribution import ReadoutWeights, compute_attribution_maps, compute_node_cosines
from depara.engine.cache import PartialResult
from depara.engine.devices import (
    inspect_hardware,
    resolve_device,
    use_deterministic_float32,
)
from depara.engine.features import (
    FeatureExtractor,
    compute_flat_grams,
    extract_feature_grids,
    extract_modulated_units,
    extract_point_features,
    extract_pooled_features,
    extract_pooled_statistics,
)
from depara.engine.precision import apply_precision
from depara.engine.preprocessing import resize_cached
from depara.engine.requests import (
    AtPoints,
    ExtractionResult,
    FlatGrams,
    ImageBatch,
    Job,
    LayerOutput,
    MapCosines,
    Maps,
    ModelHandle,
    Modulated,
    Pooled,
    PooledStatistics,
    Positions,
    Request,
)
from depara.errors import DeparaError, ModelError, summarize_error
from depara.models.loading import load_model
from depara.models.traced_model import TracedModel, fork_seeded_rng
from depara.options.base import Precision, PrecisionChoice, Progress, ignore_progress


@dataclass(frozen=True)
class ExtractionTask:
    """A job, with the device and precision to run it in."""

    job: Job
    device: str
    precision: PrecisionChoice
    handle: ModelHandle
    """Holds the model if it is loaded. A worker loads it by name otherwise."""
    dependencies: Mapping[Request, PartialResult]
    """The cached rows of each request that another depends on. The job computes the rest."""


def run_extraction(task: ExtractionTask, progress: Progress) -> ExtractionResult:
    """Compute every request of ``task.job`` at each of its layers."""
    device = resolve_device(task.device)
    hardware = inspect_hardware(task.device)
    task.job.deadline.check()
    handle = task.handle
    handle.model = handle.model or load_model(task.job.spec)
    network = handle.model
    layers = task.job.resolve_layers(network.metadata)

    def report_progress(step: str, done: int, total: int) -> None:
        progress(f"{task.job.spec.name or network.metadata.model}: {step}", done, total)

    if not (layers and task.job.requests):
        return ExtractionResult(network.metadata, hardware.device, layers, {})
    precision = hardware.resolve_inference_precision(task.precision, network.metadata)

    def prepare_extractor() -> FeatureExtractor:
        return apply_precision(
            FeatureExtractor.from_model(network, layers, device, report_progress),
            network.metadata,
            precision,
        )

    with enter_model_context(device):
        handle.extractor = handle.extractor or prepare_extractor()
        feature_extractor = replace(handle.extractor, deadline=task.job.deadline)
        values: dict[Request, dict[str, Floats]] = {}
        for request in task.job.requests:
            weights = _compute_readout_weights(request, task, values, network.metadata)
            values[request] = _to_finite_arrays(
                compute_request(feature_extractor, request, weights)
            )
    return ExtractionResult(
        network.metadata, hardware.device, layers, values, feature_extractor.precision
    )


def make_extraction_function(
    network: TracedModel,
    layers: Sequence[str],
    make_request: Callable[[ImageBatch], Request],
    device: str | torch.device,
    precision: Precision = "float32",
) -> Callable[[ImageBatch], dict[str, Floats]]:
    """Move ``network`` to ``device``, and return a function that extracts from image batches.

    Args:
        network: The model, which is optimized in place and stays on the device.
        layers: The names of the layers to extract.
        make_request: Creates the request for a batch.
        device: A device name, or ``auto``.
        precision: The inference precision.

    Returns:
        A function from a batch to arrays by layer name. They may contain NaN.
    """
    resolved_device = resolve_device(device)
    with enter_model_context(resolved_device):
        feature_extractor = apply_precision(
            FeatureExtractor.from_model(network, layers, resolved_device, ignore_progress),
            network.metadata,
            precision,
        )

    def extract_batch(images: ImageBatch) -> dict[str, Floats]:
        with enter_model_context(resolved_device):
            return {
                name: x.cpu().numpy()
                for name, x in compute_request(feature_extractor, make_request(images)).items()
            }

    return extract_batch


@contextmanager
def enter_model_context(device: torch.device) -> Iterator[None]:
    """Run model code seeded and in IEEE float32, and convert its exceptions to ``ModelError``."""
    try:
        with fork_seeded_rng(0, device), use_deterministic_float32(device):
            yield
    except DeparaError:
        raise
    except Exception as error:
        raise ModelError(f"It fails on these images ({summarize_error(error)}).") from error


def compute_request(
    feature_extractor: FeatureExtractor, request: Request, weights: ReadoutWeights = None
) -> dict[str, Tensor]:
    """Compute ``request`` at each layer. ``weights`` is the readout for attribution maps."""
    request = replace(request, images=resize_cached(request.images, feature_extractor.size))
    match request:
        case Pooled(images):
            return extract_pooled_features(feature_extractor, images.pixels)
        case PooledStatistics(images):
            return extract_pooled_statistics(feature_extractor, images.pixels)
        case Positions(images):
            return extract_feature_grids(feature_extractor, images.pixels)
        case AtPoints(images, coordinates):
            return extract_point_features(feature_extractor, images.pixels, coordinates)
        case Modulated(images, steps, pooled):
            return extract_modulated_units(feature_extractor, images.pixels, steps, pooled=pooled)
        case FlatGrams(images, centering):
            return compute_flat_grams(feature_extractor, images.pixels, centering)
        case MapCosines(target=target):
            return compute_attribution_maps(
                feature_extractor,
                request,
                weights,
                _make_cosine_function(target, feature_extractor.device),
            )
        case Maps():
            return compute_attribution_maps(
                feature_extractor, request, weights, lambda _, nodes: nodes
            )
    raise NotImplementedError(type(request))


def _compute_readout_weights(
    request: Request,
    task: ExtractionTask,
    computed: Mapping[Request, dict[str, Floats]],
    metadata: ModelMetadata,
) -> ReadoutWeights:
    """Fit the request's readout, if it has one, on the cached and newly computed features."""
    readout = request.readout if isinstance(request, Maps) else None
    if not readout:
        return None
    pooled = readout.features
    features = deepcopy(task.dependencies[pooled])
    if features.missing_rows:
        features.fill_rows(
            features.missing_rows, computed[pooled.select_rows(features.missing_rows)]
        )
    row_by_digest = {digest: row for row, digest in enumerate(pooled.images.digests)}
    rows = [row_by_digest[digest] for digest in request.images.digests]
    return {
        name: readout.compute_weights(LayerOutput(metadata, name, {pooled: values}), rows)
        for name, values in features.values.items()
    }


def _make_cosine_function(
    target: Floats, device: torch.device
) -> Callable[[slice, Tensor], Tensor]:
    @lru_cache(maxsize=1)  # every layer of a batch is compared with the same maps
    def load_target(rows: slice) -> Tensor:
        return torch.tensor(target[rows], device=device)

    return lambda rows, nodes: compute_node_cosines(nodes, load_target(rows))


def _to_finite_arrays(values: dict[str, Tensor]) -> dict[str, Floats]:
    """Convert tensors to arrays, and raise ``ModelError`` if one contains NaN or infinity."""
    for layer, value in values.items():
        if not torch.stack(torch.aminmax(value)).isfinite().all():  # allocates no mask
            raise ModelError(f"The layer '{layer}' outputs NaN or infinity. Check the weights.")
    return {layer: value.contiguous().cpu().numpy() for layer, value in values.items()}
