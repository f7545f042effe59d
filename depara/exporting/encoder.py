"""A model truncated at a layer, or a saved classifier, with its preprocessing, as one module."""

from typing import Any

import torch
from torch import Tensor, nn

from depara.core.model_metadata import Layer
from depara.engine.preprocessing import InputNormalizer
from depara.errors import UsageError
from depara.fewshot.saved import LoadedClassifier
from depara.models.hooks import (
    capture_outputs,
    compute_layer_output,
    pool_features,
    pool_statistics,
)
from depara.models.traced_model import TracedModel
from depara.options.base import Units
from depara.storage.manifests import Decoding, Pooling
from depara.tasks.evaluation import create_decoder
from depara_probes import BACKGROUND, Fit, ResizeConfig, get_range_bounds

_BLOCK_ROWS = 16
"""The output rows per matrix product. Each block reads only a window of the input's rows, so the
cost is about 20 multiplications per input pixel, where one dense matrix would need ``size``."""
_KERNEL_RADIUS = 2

HEAD_LAYER = "head"
"""The layer name that selects a saved classifier's output."""


def pool_head_features(
    output: Tensor, layer: Layer, pooling: Pooling = "statistics", units: Units | None = None
) -> Tensor:
    """Compute what ``build_feature_request`` extracts, as a new tensor: (n, ...) → (n, d)."""
    if units == "unpooled":
        return output.flatten(1).clone()
    if units or pooling == "mean":
        return pool_features(output, layer).clone()
    return pool_statistics(output, layer)


def resize_to_square(images: Tensor, size: int, fit: Fit, background: float) -> Tensor:
    """Crop, pad or stretch ``images`` to a square, and resize it like ``interpolate``.

    Args:
        images: (n, channels, height, width). The height and width may be symbolic.
        size: The height and width of the result.
        fit: How the images become square.
        background: The pixel value of the padding.

    Returns:
        (n, channels, size, size)
    """
    height, width = images.shape[2:]
    if isinstance(height, int) and height == width == size:  # comparing symbols would fix them
        return images
    lengths: list[Any] = [height, width]
    if fit != "stretch":
        lengths = [(torch.sym_min if fit == "crop" else torch.sym_max)(height, width)] * 2
    images, row_coverage = _resize_rows(images, lengths[0], size)
    images, column_coverage = _resize_rows(images.transpose(2, 3), lengths[1], size)
    images = images.transpose(2, 3)
    if fit == "pad":
        images = images + background * (1 - row_coverage[:, None] * column_coverage)
    return images


def _resize_rows(images: Tensor, source_length: int, size: int) -> tuple[Tensor, Tensor]:
    """Resample the ``source_length`` central rows to ``size``. Rows beyond the images are 0.

    Positions are integers in units of 1 / (2 · size) input rows, so that they stay exact in a
    runtime that computes in half precision.

    Returns:
        The images, (n, channels, size, width), and each output row's total weight on rows inside
        the images: (size,).
    """
    block_count = -(-size // _BLOCK_ROWS)
    # When downscaling, the kernel widens by the scale factor, which is the antialiasing.
    kernel_length = torch.sym_max(source_length, size)
    window = ((_BLOCK_ROWS - 1) * source_length + 2 * _KERNEL_RADIUS * kernel_length) // size + 2

    rows = torch.arange(block_count * _BLOCK_ROWS, device=images.device).clamp(max=size - 1)
    source_count = rows.new_full((), source_length)
    image_count = rows.new_full((), images.shape[2])
    kernel_unit = 2 * rows.new_full((), kernel_length)
    centers = (2 * rows.view(block_count, _BLOCK_ROWS, 1) + 1) * source_count
    support_starts = (centers[:, :1] - _KERNEL_RADIUS * kernel_unit).clamp(min=0)
    starts = support_starts.div(2 * size, rounding_mode="trunc")
    positions = starts + torch.arange(window, device=images.device)  # (blocks, 1, window)

    distances = ((2 * positions + 1) * size - centers).abs().minimum(_KERNEL_RADIUS * kernel_unit)
    weights = _compute_cubic_weights(distances.to(images.dtype) / kernel_unit.to(images.dtype))
    weights = weights * (positions < source_count).to(images.dtype)
    weights = weights / weights.sum(dim=2, keepdim=True)

    indices = positions + (image_count - source_count).div(2, rounding_mode="trunc")
    clamped_indices = indices.clamp(min=0).minimum(image_count - 1)
    weights = weights * (indices == clamped_indices).to(images.dtype)
    gathered = images.index_select(2, clamped_indices.flatten())
    windows = torch.unflatten(gathered, 2, (block_count, window))
    return (weights @ windows).flatten(2, 3)[:, :, :size], weights.sum(dim=2).flatten()[:size]


def _compute_cubic_weights(distances: Tensor) -> Tensor:
    """Evaluate Keys' cubic kernel with a = −0.5, as Pillow does, at ``distances`` from 0 to 2."""
    inner = (1.5 * distances - 2.5) * distances * distances + 1
    outer = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    return torch.where(distances < 1, inner, outer)


class Encoder(nn.Module):
    """A model up to a layer, with its preprocessing.

    The input is float RGB images, (n, 3, height, width), with values from ``black`` to ``white``.
    The output is the layer's unpooled activation.

    Args:
        network: The model.
        layer: The last layer to run. None is the encoder's output.
        resize_config: How images become square, and their range of values.
    """

    def __init__(
        self, network: TracedModel, layer: str | None, resize_config: ResizeConfig
    ) -> None:
        super().__init__()
        self.metadata = network.metadata
        self.layer = self.metadata.find_layer(layer) if layer else self.metadata.candidates[-1]
        self.output = self.metadata.layers[self.layer]
        self.input_size = self.metadata.preprocessing.size
        self.fit = resize_config.fit
        self.black, self.white = map(float, get_range_bounds(resize_config.pixel_range or 1))
        # A range such as a CT window excludes values, which decoding clips before it resizes.
        self.clips_input = resize_config.pixel_range is not None
        self.normalize = InputNormalizer(network)
        self.model = network.module

    def forward(self, images: Tensor) -> Tensor:
        """Preprocess ``images``, and run the model up to the layer."""
        return compute_layer_output(self.model, self.preprocess(images), self.layer)

    def preprocess(self, images: Tensor) -> Tensor:
        """Crop or pad, resize and normalize ``images``."""
        if not images.is_floating_point():
            raise UsageError(
                f"The images must be floats from {self.black:g} to {self.white:g}, "
                f"but got {images.dtype}."
            )
        if self.clips_input:
            images = images.clamp(self.black, self.white)
        value_range = self.white - self.black
        background = self.black + value_range * BACKGROUND[0] / 255
        squares = resize_to_square(images, self.metadata.preprocessing.size, self.fit, background)
        normalized: Tensor = self.normalize(((squares - self.black) / value_range).clamp(0, 1))
        return normalized


class ClassifierEncoder(Encoder):
    """A saved classifier. The output is logits, or values in the targets' units: (n, outputs).

    Args:
        classifier: The backbones and the head. This module itself encodes with the first backbone.
        decoding: The head's calibration.
        resize_config: How images become square, and their range of values.
    """

    def __init__(
        self, classifier: LoadedClassifier, decoding: Decoding, resize_config: ResizeConfig
    ) -> None:
        first, *others = classifier.backbones
        super().__init__(first.network, first.layers[-1], resize_config)
        self.other_encoders = nn.ModuleList(
            Encoder(other.network, other.layers[-1], resize_config) for other in others
        )
        self.head_layers = [backbone.layers for backbone in classifier.backbones]
        self.pooling = classifier.pooling
        self.units = classifier.units
        self.build_head = classifier.build_head
        self.head = nn.Module()
        for name, array in classifier.head_tensors.items():
            dtype = torch.int64 if array.dtype.kind == "i" else torch.float32
            self.head.register_buffer(name, torch.tensor(array, dtype=dtype))
        self.decoder = create_decoder(decoding)
        slopes, offsets = self.decoder.get_affine_parameters()
        self.slopes = nn.Buffer(torch.tensor(slopes, dtype=torch.float32))
        self.offsets = nn.Buffer(torch.tensor(offsets, dtype=torch.float32))

        encoders = self._list_encoders()
        tensors = classifier.head_tensors.values()
        self.input_size = max(encoder.input_size for encoder in encoders)
        self.output = Layer(
            name=HEAD_LAYER,
            shape=(decoding.output_count,),
            layout="vector",
            parameters=sum(encoder.output.parameters for encoder in encoders)
            + sum(array.size for array in tensors),
            macs=sum(encoder.output.macs for encoder in encoders)
            + sum(array.size for array in tensors if array.ndim > 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Preprocess ``images``, and run the backbones and the head."""
        return self.apply_head(self.extract_features(images))

    def apply_head(self, features: list[dict[str, Tensor]]) -> Tensor:
        """Apply the head and the affine calibration to the result of :meth:`extract_features`."""
        outputs = self.build_head(dict(self.head.named_buffers()))(*features)
        return self.decoder.apply_inverse_link(outputs * self.slopes + self.offsets)

    def extract_features(self, images: Tensor) -> list[dict[str, Tensor]]:
        """Compute the head's inputs: for each backbone, (n, d) features by layer name."""

        def extract_layers(encoder: Encoder, layers: tuple[str, ...]) -> dict[str, Tensor]:
            def pool_output(name: str, output: Tensor) -> Tensor:
                layer = encoder.metadata.layers[name]
                return pool_head_features(output, layer, self.pooling, self.units)

            return capture_outputs(encoder.model, encoder.preprocess(images), layers, pool_output)

        pairs = zip(self._list_encoders(), self.head_layers, strict=True)
        return [extract_layers(encoder, layers) for encoder, layers in pairs]

    def _list_encoders(self) -> list[Encoder]:
        return [self, *(other for other in self.other_encoders if isinstance(other, Encoder))]
