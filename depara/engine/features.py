"""Batched forward passes: pooled, grid, point and modulated features, and Gram matrices."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from depara.core.arrays import Floats, Pixels
from depara.core.deadline import Deadline
from depara.core.model_metadata import IMAGENET_MEAN, Layer
from depara.engine.devices import (
    choose_batch_size,
    copy_to_device,
    get_memory_budget,
    get_widest_float_dtype,
    is_out_of_memory,
)
from depara.engine.preprocessing import InputNormalizer, resize_batch
from depara.engine.requests import MODULATION_CURVE
from depara.errors import ModelError
from depara.models.hooks import capture_outputs, pool_features, pool_statistics, to_feature_grid
from depara.models.optimization import fold_batch_norms, replace_convolutions
from depara.models.traced_model import TracedModel
from depara.options.base import Precision, Progress
from depara.stats.kernels import Centering, compute_gram, remove_row_means

MAX_FLAT_BYTES = 4.4e9
"""The maximum memory for raw outputs. Larger outputs take several forward passes."""
_MAX_GRID_SIZE = 28
_BLOCK_COLUMNS = 8192  # small enough for accurate float32 sums, and for the CPU cache
# The maximum number of features from a point, and from its neighborhood.
_MAX_POINT_WIDTH = 384
_MAX_CONTEXT_WIDTH = 128
_CONTEXT_CELLS = 3
_MAX_BLUR_FRACTION = 1 / 224  # σ at the curve's peak, as a fraction of the image size
_MAX_ZOOM_FRACTION = 0.25  # the fraction of the image size that is cropped at the peak


@dataclass(frozen=True)
class FeatureExtractor:
    """A model prepared for inference at selected layers on one device."""

    module: nn.Module
    normalize: InputNormalizer
    layers: dict[str, Layer]
    size: int
    device: torch.device
    activations: int
    """An upper bound on the number of values that one image's forward pass produces."""
    progress: Progress
    precision: Precision = "float32"
    deadline: Deadline = field(default_factory=Deadline)

    @classmethod
    def from_model(
        cls, network: TracedModel, layers: Sequence[str], device: torch.device, progress: Progress
    ) -> FeatureExtractor:
        """Optimize ``network`` in place for extracting ``layers``, and move it to ``device``."""
        metadata = network.metadata
        normalize = InputNormalizer(network)
        fold_batch_norms(network.module, network.batch_norm_folds, preserved_layers=layers)
        replace_convolutions(network.module, network.replacements if device.type == "cpu" else {})
        normalize.move_with_module(network.module, device)
        return cls(
            network.module,
            normalize,
            {name: metadata.layers[name] for name in layers},
            metadata.preprocessing.size,
            device,
            metadata.activation_count,
            progress,
        )

    @cached_property
    def baseline(self) -> Tensor:
        """The attribution baseline, which is the same color for every model: (3, 1, 1)."""
        return torch.tensor(IMAGENET_MEAN, device=self.device).view(3, 1, 1)

    @torch.no_grad()
    def reduce_layers(
        self, label: str, pixels: Sequence[Pixels], reduce: Callable[[Tensor, Layer], Tensor]
    ) -> dict[str, Tensor]:
        """Apply ``reduce`` to each layer's output, in one forward pass over ``pixels``.

        Args:
            label: The step's name in progress updates.
            pixels: Square images.
            reduce: Maps a batch's output and its layer to a new tensor, which must not be a view.
        """

        def process_batch(_: slice, images: Tensor) -> dict[str, Tensor]:
            return capture_outputs(
                self.module,
                self.normalize(images),
                self.layers,
                lambda name, output: reduce(output, self.layers[name]),
            )

        return self.collect_batches(label, pixels, process_batch)

    def collect_batches(
        self,
        label: str,
        pixels: Sequence[Pixels],
        process_batch: Callable[[slice, Tensor], Mapping[str, Tensor]],
    ) -> dict[str, Tensor]:
        """Run ``process_batch`` on all batches, and concatenate its results by layer name.

        Each result is allocated once: small per-batch tensors would fragment the heap, and memory
        would grow with the image count. Results with more than one vector per image, such as maps,
        go to the CPU.

        Args:
            label: The step's name in progress updates.
            pixels: Square images.
            process_batch: Maps a row slice and its images in 0..1 to tensors by layer name.
        """
        results: dict[str, Tensor] = {}

        def store_batch(rows: slice, images: Tensor) -> None:
            for name, values in process_batch(rows, images).items():
                if name not in results:
                    result_device = values.device if values.ndim <= 2 else "cpu"
                    results[name] = values.new_empty(
                        len(pixels), *values.shape[1:], device=result_device
                    )
                results[name][rows].copy_(values)

        self.run_batches(label, pixels, store_batch)
        return results

    def run_batches(
        self, label: str, pixels: Sequence[Pixels], process_batch: Callable[[slice, Tensor], None]
    ) -> None:
        """Resize ``pixels`` in batches, and call ``process_batch`` on each.

        Args:
            label: The step's name in progress updates.
            pixels: Square images.
            process_batch: Takes a row slice and its images in 0..1. It must be idempotent, because
                the last batches may overlap, and one that runs out of memory is halved and retried.

        Raises:
            ModelError: If a single image does not fit in memory.
            DeadlineExceededError: If :attr:`deadline` expires before the last batch starts.
        """
        batch_count = math.ceil(len(pixels) / choose_batch_size(self.device, self.activations))
        batch_length = math.ceil(len(pixels) / max(1, batch_count))
        start = 0
        while start < len(pixels):
            if self.device.type != "cpu":  # repeating a few rows costs less than a new batch shape
                start = min(start, len(pixels) - batch_length)
            self.deadline.check()
            self.progress(label, start, len(pixels))
            rows = slice(start, min(start + batch_length, len(pixels)))
            try:
                process_batch(
                    rows, copy_to_device(resize_batch(pixels[rows], self.size), self.device) / 255
                )
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if batch_length == 1:
                    raise ModelError(
                        f"Out of memory on {self.device} with one image of size={self.size}. "
                        "Reduce the model's size=, or use another --device."
                    ) from error
                batch_length = max(1, (rows.stop - start) // 2)
            else:
                start = rows.stop


def extract_pooled_features(
    extractor: FeatureExtractor, pixels: Sequence[Pixels]
) -> dict[str, Tensor]:
    """Extract each layer's pooled features, (n, d), in one forward pass."""
    return extractor.reduce_layers(
        "features", pixels, lambda output, layer: pool_features(output, layer).clone()
    )


def extract_pooled_statistics(
    extractor: FeatureExtractor, pixels: Sequence[Pixels]
) -> dict[str, Tensor]:
    """Extract each layer's :func:`pool_statistics`, (n, d), in one forward pass."""
    return extractor.reduce_layers("features", pixels, pool_statistics)


def extract_feature_grids(
    extractor: FeatureExtractor, pixels: Sequence[Pixels]
) -> dict[str, Tensor]:
    """Extract (n, size, size, channels) features at each layer, which must be spatial."""

    def pool_grid(output: Tensor, layer: Layer) -> Tensor:
        grid = to_feature_grid(output, layer).float()
        grid_size = min(grid.shape[-1], _MAX_GRID_SIZE)
        return functional.adaptive_avg_pool2d(grid, grid_size).permute(0, 2, 3, 1)

    return extractor.reduce_layers("features by position", pixels, pool_grid)


@torch.no_grad()
def compute_flat_grams(
    extractor: FeatureExtractor, pixels: Sequence[Pixels], centering: Centering
) -> dict[str, Tensor]:
    """Compute the Gram matrix of each layer's flattened output: (n, n), on the CPU."""
    image_count = len(pixels)
    widths = {name: math.prod(layer.shape) for name, layer in extractor.layers.items()}
    # Beside the outputs, the device holds a Gram matrix in float64, and its next term.
    budget = get_memory_budget(extractor.device, MAX_FLAT_BYTES) - 2 * 8 * image_count**2
    capacity = min(sum(widths.values()), max(_BLOCK_COLUMNS, int(budget / (4 * image_count))))
    buffer = torch.empty(image_count, capacity, device=extractor.device)
    grams = {name: torch.zeros(image_count, image_count, dtype=torch.float64) for name in widths}
    sums = {name: torch.zeros(image_count, dtype=torch.float64) for name in widths}
    # An image's mean is over all blocks, so it is removed from their total.
    compute_block_gram = partial(
        compute_gram, centering="units" if centering == "units" else "none"
    )
    for spans in _plan_passes(widths, capacity):
        for name, columns in _fill_columns(buffer, spans, extractor, pixels).items():
            grams[name] += _sum_over_blocks(columns, compute_block_gram)
            if centering == "images":
                sums[name] += _sum_over_blocks(columns, lambda block: block.sum(1))
    if centering != "images":
        return grams
    return {name: remove_row_means(grams.pop(name), sums[name], widths[name]) for name in widths}


def _sum_over_blocks(columns: Tensor, compute_term: Callable[[Tensor], Tensor]) -> Tensor:
    """Sum ``compute_term`` over blocks of ``columns``, and return the total on the CPU."""
    first, *others = torch.split(columns, _BLOCK_COLUMNS, dim=1)
    total = compute_term(first).to(get_widest_float_dtype(columns.device))
    for block in others:
        total += compute_term(block)
    return total.cpu()


def _plan_passes(widths: Mapping[str, int], capacity: int) -> Iterator[dict[str, range]]:
    """Yield each forward pass's column ranges by layer, at most ``capacity`` columns in all.

    The deepest layers come first, so that later passes can stop early.
    """
    spans: dict[str, range] = {}
    for name, width in reversed(list(widths.items())):
        start = 0
        while start < width:
            free_columns = capacity - sum(map(len, spans.values()))
            spans[name] = range(start, min(width, start + free_columns))
            start = spans[name].stop
            if len(spans[name]) == free_columns:
                yield spans
                spans = {}
    if spans:
        yield spans


def _fill_columns(
    buffer: Tensor,
    spans: Mapping[str, range],
    extractor: FeatureExtractor,
    pixels: Sequence[Pixels],
) -> dict[str, Tensor]:
    """Run all images, copy each layer's ``spans`` columns to ``buffer``, and return the views."""
    sizes = [len(span) for span in spans.values()]
    views = dict(zip(spans, torch.split(buffer[:, : sum(sizes)], sizes, dim=1), strict=True))

    def process_batch(rows: slice, images: Tensor) -> None:
        def read_output(name: str, output: Tensor) -> None:
            if extractor.layers[name].layout == "channels-first":
                output = output.permute(0, 2, 3, 1)  # matches the memory layout, so no copy
            span = spans[name]
            views[name][rows] = output.reshape(len(output), -1)[:, span.start : span.stop]

        capture_outputs(extractor.module, extractor.normalize(images), spans, read_output)

    extractor.run_batches("flat edges", pixels, process_batch)
    return views


@torch.no_grad()
def extract_point_features(
    extractor: FeatureExtractor, pixels: Sequence[Pixels], coordinates: Floats
) -> dict[str, Tensor]:
    """Extract each layer's features at k points per image, without storing whole grids.

    Args:
        extractor: The prepared model.
        pixels: Square images.
        coordinates: Each point's x and y, from 0 to 1: (n, k, 2).

    Returns:
        (n, k, d) by layer name: the features at a point, then the mean of its neighborhood.
    """
    for layer in extractor.layers.values():
        layer.require_grid()

    def process_batch(rows: slice, images: Tensor) -> dict[str, Tensor]:
        batch_coordinates = copy_to_device(
            torch.tensor(coordinates[rows], dtype=torch.float32), extractor.device
        )

        def read_output(name: str, output: Tensor) -> Tensor:
            grid = to_feature_grid(output, extractor.layers[name])
            local = interpolate_at_points(grid, batch_coordinates)
            context = _interpolate_context(grid, batch_coordinates)
            return torch.cat(
                [
                    _apply_count_sketch(local, _MAX_POINT_WIDTH),
                    _apply_count_sketch(context, _MAX_CONTEXT_WIDTH),
                ],
                dim=-1,
            )

        return capture_outputs(
            extractor.module, extractor.normalize(images), extractor.layers, read_output
        )

    return extractor.collect_batches("features at points", pixels, process_batch)


def interpolate_at_points(grid: Tensor, coordinates: Tensor) -> Tensor:
    """Bilinearly sample ``grid`` (n, channels, size, size) at ``coordinates`` (n, k, 2).

    Returns:
        (n, k, channels).
    """
    image_count, channels, grid_size, _ = grid.shape
    cells = grid.permute(0, 2, 3, 1).reshape(-1, channels)  # selecting whole rows is fastest
    positions = (coordinates * grid_size - 0.5).clamp(0, grid_size - 1)
    corners = positions.floor().clamp(max=grid_size - 2)
    x, y = corners.long().unbind(-1)
    right, down = (positions - corners).view(-1, 2, 1).unbind(1)
    first = (
        (torch.arange(image_count, device=grid.device)[:, None] * grid_size + y) * grid_size + x
    ).flatten()
    upper, lower = (
        cells.index_select(0, left).lerp_(cells.index_select(0, left + 1), right)
        for left in (first, first + grid_size)
    )
    return upper.lerp_(lower, down).view(image_count, -1, channels)


def _interpolate_context(grid: Tensor, coordinates: Tensor) -> Tensor:
    """Sample an average-pooled ``grid``, whose last cells may extend past the edge."""
    kernel_size = min(_CONTEXT_CELLS, grid.shape[-1] // 2)
    coarse = functional.avg_pool2d(grid, kernel_size, ceil_mode=True)
    return interpolate_at_points(
        coarse, coordinates * (grid.shape[-1] / kernel_size / coarse.shape[-1])
    )


def _apply_count_sketch(features: Tensor, width: int) -> Tensor:
    """Sum channels into ``width`` with fixed random signs, which preserves inner products."""
    channels = features.shape[-1]
    if channels <= width:
        return features
    signs = torch.randint(2, (channels,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    padded = functional.pad(
        features * copy_to_device(signs, features.device), [0, -channels % width]
    )
    return padded.view(*features.shape[:-1], -1, width).sum(dim=-2)


def modulate_images(images: Tensor, strength: float) -> Tensor:
    """Zoom, translate and blur ``images`` (n, 3, size, size) by one ``strength`` in 0..1."""
    if strength == 0:
        return images
    from torchvision.transforms.v2.functional import gaussian_blur  # slow to import

    image_size = images.shape[-1]
    crop_size = round(image_size * (1 - _MAX_ZOOM_FRACTION * strength))
    top = (image_size - crop_size) // 2
    left = round((image_size - crop_size) * strength)
    cropped = images[..., top : top + crop_size, left : left + crop_size]
    scaled = functional.interpolate(cropped, (image_size, image_size), mode="bilinear")
    sigma = _MAX_BLUR_FRACTION * image_size * strength
    blurred: Tensor = gaussian_blur(scaled, 2 * round(2 * sigma) + 1, sigma)
    return blurred


@torch.no_grad()
def extract_modulated_units(
    extractor: FeatureExtractor, pixels: Sequence[Pixels], steps: int, *, pooled: bool
) -> dict[str, Tensor]:
    """Extract each layer's activations on modulated images: (n, steps, units), on the CPU.

    Args:
        extractor: The prepared model.
        pixels: Square images.
        steps: The number of leading ``MODULATION_CURVE`` values to use.
        pooled: Whether to pool over positions instead of flattening the output.
    """

    def read_output(name: str, output: Tensor) -> Tensor:
        values = pool_features(output, extractor.layers[name]) if pooled else output.flatten(1)
        return values.to("cpu", copy=True)

    def process_batch(_: slice, images: Tensor) -> dict[str, Tensor]:
        modulated_batches = (
            extractor.normalize(modulate_images(images, float(strength_value)))
            for strength_value in MODULATION_CURVE[:steps]
        )
        passes = [
            capture_outputs(extractor.module, inputs, extractor.layers, read_output)
            for inputs in modulated_batches
        ]
        return {
            name: torch.stack([outputs[name] for outputs in passes], dim=1)
            for name in extractor.layers
        }

    return extractor.collect_batches("modulations", pixels, process_batch)
