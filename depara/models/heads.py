"""Trainable heads on a backbone: a linear classifier, and a decoder for masks and boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from depara.core.model_metadata import Layer, ModelMetadata
from depara.models.hooks import (
    capture_outputs,
    compute_layer_output,
    pool_features,
    to_feature_grid,
)
from depara.models.traced_model import TracedModel, fork_seeded_rng

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DECODER_CHANNELS = 48
MAX_DECODER_GRID_SIZE = 64
"""Larger grids are average-pooled to at most this height and width."""
MIN_DECODER_GRID_SIZE = 16
"""Smaller grids are upsampled to this height and width."""


class Classifier(nn.Module):
    """Maps normalized images to one output per class, or to one value for regression.

    Args:
        model: The backbone. Its linear and convolutional modules after ``layer`` are removed in
            place.
        layer: The layer whose pooled output the head reads.
        output_count: The number of outputs.
        feature_count: How many of the pooled features the head reads, from the first. By default
            that is all of them, or only the class token where timm's own head reads just that.
    """

    def __init__(
        self, model: TracedModel, layer: str, output_count: int, feature_count: int | None = None
    ) -> None:
        super().__init__()
        self.backbone = model.module
        self.cut: Layer = model.metadata.layers[layer]
        self.calls = model.call_order
        names = list(model.metadata.layers)
        self.order = names[: names.index(layer) + 1]
        for name in names[len(self.order) :]:
            if isinstance(self.backbone.get_submodule(name), nn.Linear | nn.Conv2d):
                self.backbone.set_submodule(name, nn.Identity())  # unused, such as the old head
        self.feature_count = feature_count or _count_head_features(model, self.cut)
        # Standardized features let one learning rate suit the head of every model.
        self.standardise = nn.BatchNorm1d(self.feature_count, affine=False)
        with fork_seeded_rng(0):
            self.head = nn.Linear(self.feature_count, output_count)
            nn.init.normal_(self.head.weight, std=1e-3)
            nn.init.zeros_(self.head.bias)
        self.frozen: list[str] = []
        self.requires_grad_(True)

    def freeze_to(self, layer: str) -> None:
        """Freeze every weight and batch-norm statistic up to and including ``layer``."""
        layer = layer if layer in self.order else self.cut.name
        earlier_modules = set(self.calls[: self.calls.index(layer) + 1])
        later_modules = {
            name for name in self.calls if name not in earlier_modules
        } - _get_ancestor_paths(layer)
        # A module that is never called may still be read, as a position embedding often is.
        trainable_modules = later_modules.union(*map(_get_ancestor_paths, {layer, *later_modules}))
        self.frozen = [
            name
            for name, _ in self.backbone.named_modules()
            if name in earlier_modules
            or (
                name not in trainable_modules
                and later_modules.isdisjoint(_get_ancestor_paths(name))
            )
        ]
        for name in self.frozen:
            self.backbone.get_submodule(name).requires_grad_(False)
        for name, ancestor in self.backbone.named_modules():
            if not name or layer.startswith(f"{name}."):  # such as a position embedding's owner
                for weight in ancestor.parameters(recurse=False):
                    weight.requires_grad_(False)

    def train(self, mode: bool = True) -> Classifier:
        """Set the training mode. Frozen layers stay in eval mode."""
        super().train(mode)
        for name in self.frozen:
            self.backbone.get_submodule(name).eval()
        return self

    def extract_features(self, images: Tensor) -> Tensor:
        """Compute the head's input: (n, 3, size, size) → (n, d)."""
        output = compute_layer_output(self.backbone, images, self.cut.name)
        return pool_features(output, self.cut)[:, : self.feature_count]

    def forward(self, images: Tensor) -> Tensor:
        """Compute the outputs: (n, 3, size, size) → (n, output_count)."""
        # A class token is a strided view, and batch norm on MPS is incorrect for strided input.
        outputs: Tensor = self.head(self.standardise(self.extract_features(images).contiguous()))
        return outputs


def _count_head_features(model: TracedModel, layer: Layer) -> int:
    is_timm_head_input = hasattr(model.module, "pretrained_cfg") and (
        layer.name == get_default_layer(model)
    )
    if layer.prefix_token_count and is_timm_head_input:
        return layer.shape[-1]
    return pool_features(torch.zeros(1, *layer.shape), layer).shape[1]


def get_default_layer(model: TracedModel) -> str:
    """Return the layer for a new head: the input of timm's head, else the encoder's output.

    A transformer's head reads the class token, and ConvNeXt's reads a normalized mean. A new head
    with the same input lets timm load the trained model.
    """
    metadata = model.metadata
    last_layer = metadata.layers[metadata.candidates[-1]]
    if not hasattr(model.module, "pretrained_cfg"):
        return last_layer.name
    final_layers = [layer for layer in metadata.layers.values() if layer.macs == last_layer.macs]
    vector_layers = [layer for layer in final_layers if layer.layout == "vector"]
    if not vector_layers:  # distilled PiT normalizes its class tokens after the last candidate
        has_token_norm = (
            final_layers[-1].layout == "tokens"
            and final_layers[-1].parameters > last_layer.parameters
        )
        return final_layers[-1].name if has_token_norm else last_layer.name
    is_plain_mean = (
        last_layer.layout != "tokens" and vector_layers[-1].parameters == last_layer.parameters
    )
    return last_layer.name if is_plain_mean else vector_layers[-1].name


def _get_ancestor_paths(name: str) -> set[str]:
    """Return the paths of the ancestors of module ``name``, including the root's empty path."""
    parts = name.split(".")
    return {".".join(parts[:depth]) for depth in range(len(parts))}


def to_decoder_grid(output: Tensor, layer: Layer) -> Tensor:
    """Convert the ``output`` of ``layer`` to decoder input: (n, channels, grid_size, grid_size)."""
    grid = to_feature_grid(output, layer)
    factor = -(-grid.shape[-1] // MAX_DECODER_GRID_SIZE)
    return functional.avg_pool2d(grid, factor, ceil_mode=True) if factor > 1 else grid.clone()


def select_pyramid_layers(metadata: ModelMetadata) -> list[str]:
    """Select the last layer at each stride of 4 or more, as a U-Net or an FPN does."""
    layer_by_stride = {
        metadata.layers[name].compute_stride(metadata.preprocessing.size) or 0: name
        for name in metadata.grid_layers
    }
    return [name for stride, name in layer_by_stride.items() if stride >= 4] or [
        metadata.grid_layers[-1]
    ]


class Decoder(nn.Module):
    """A 1×1 convolution of each grid, their sum on the finest, and two 3×3 convolutions."""

    def __init__(self, layers: Sequence[Layer], output_count: int) -> None:
        super().__init__()
        channel_counts = [
            to_decoder_grid(torch.zeros(1, *layer.shape), layer).shape[1] for layer in layers
        ]
        self.laterals = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channel_count, affine=False), *_make_conv_block(channel_count, 1)
            )
            for channel_count in channel_counts
        )
        self.context = _make_conv_block(DECODER_CHANNELS, 3, dilation=2)
        self.detail = _make_conv_block(DECODER_CHANNELS, 3)
        self.output = nn.Conv2d(DECODER_CHANNELS, output_count, 1)

    def forward(self, *grids: Tensor) -> Tensor:
        """Decode one (n, channels, h, h) grid per layer to (n, output_count, size, size)."""
        grid_size = max(grid.shape[-1] for grid in grids)
        projections = [
            _resize_grid(lateral(grid), grid_size)
            for lateral, grid in zip(self.laterals, grids, strict=True)
        ]
        features = sum(projections[1:], projections[0])
        features = _resize_grid(
            features + self.context(features), max(grid_size, MIN_DECODER_GRID_SIZE)
        )
        outputs: Tensor = self.output(features + self.detail(features))
        return outputs


class DensePredictor(Classifier):
    """Maps normalized images to a decoder's outputs, from the last layer at each stride."""

    def __init__(self, model: TracedModel, output_count: int) -> None:
        self.taps = {
            name: model.metadata.layers[name] for name in select_pyramid_layers(model.metadata)
        }
        super().__init__(model, model.metadata.grid_layers[-1], output_count)
        del self.standardise
        with fork_seeded_rng(0):
            self.add_module("head", Decoder(list(self.taps.values()), output_count))

    def forward(self, images: Tensor) -> Tensor:
        """Compute the outputs: (n, 3, size, size) → (n, output_count, grid_size, grid_size)."""
        grids = capture_outputs(
            self.backbone, images, self.taps, lambda name, x: to_decoder_grid(x, self.taps[name])
        )
        # Token grids are channels-last in memory, for which batch norm has wrong gradients on MPS.
        outputs: Tensor = self.head(*(grids[name].contiguous() for name in self.taps))
        return outputs


def _make_conv_block(in_channels: int, kernel_size: int, dilation: int = 1) -> nn.Sequential:
    padding = kernel_size // 2 * dilation
    convolution = nn.Conv2d(
        in_channels, DECODER_CHANNELS, kernel_size, 1, padding, dilation, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(DECODER_CHANNELS), nn.ReLU(inplace=True))


def _resize_grid(grid: Tensor, size: int) -> Tensor:
    return grid if grid.shape[-1] == size else functional.interpolate(grid, size, mode="bilinear")
