"""Wide 3 × 3 convolutions by Winograd's F(4 × 4, 3 × 3), on the CPU.

It needs a quarter of the multiplications (Lavin and Gray, 2016). cuDNN has it built in, and
PyTorch's CPU kernels do not. Results differ from the direct form by a few 1e-5 of their size.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TILES_PER_CHUNK = 1000  # large enough for efficient matmuls, small enough for the CPU cache
# Training benefits on smaller layers than inference: the weight gradient has the largest speedup.
_MIN_CHANNELS = 64
_MIN_GRID_SIZE = 7
_MIN_POSITIONS = 1000


def is_winograd_faster() -> bool:
    """Return whether Winograd is faster on this CPU. With AVX-512, direct convolution is faster."""
    return torch.backends.cpu.get_cpu_capability() != "AVX512"


def _make_2d_transform(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


_INPUT_TRANSFORM = _make_2d_transform(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_FILTER_TRANSFORM = _make_2d_transform(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_OUTPUT_TRANSFORM = _make_2d_transform(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def _transform_filters(weight: Tensor) -> Tensor:
    """Transform filters to the Winograd domain: (out, in, 3, 3) → (36, in, out)."""
    return (_FILTER_TRANSFORM @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(
        36, weight.shape[1], -1
    )


def _transform_backward_filters(weight: Tensor) -> Tensor:
    """Transform the flipped filters that map an output gradient to the input gradient."""
    return _transform_filters(weight.flip(2, 3).transpose(0, 1))


def _compute_tiling(images: Tensor) -> tuple[int, int, int]:
    """Return the tile rows and tile columns per image, and the number of images per chunk."""
    rows, columns = (-(-length // 4) for length in images.shape[2:])
    return rows, columns, max(1, _TILES_PER_CHUNK // (rows * columns))


def _transform_tiles(images: Tensor, transform: Tensor) -> Tensor:
    """Apply ``transform`` to 4 × 4 tiles, or overlapping 6 × 6 tiles: (36, tiles, channels)."""
    rows, columns, _ = _compute_tiling(images)
    channels, height, width = images.shape[1:]
    tile_size = math.isqrt(transform.shape[1])
    overlap = (tile_size - 4) // 2
    padding = 0, 0, overlap, 4 * columns + overlap - width, overlap, 4 * rows + overlap - height
    padded = functional.pad(images.permute(0, 2, 3, 1), padding)
    tiles = padded.unfold(1, tile_size, 4).unfold(2, tile_size, 4).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(tile_size * tile_size, -1)).view(36, -1, channels)


def _convolve(images: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve with padding 1: (n, in, h, w) → (n, out, h, w), channels-last in memory."""
    batch_size, _, height, width = images.shape
    rows, columns, chunk_size = _compute_tiling(images)
    result = images.new_empty(batch_size, rows, 4, columns, 4, filters.shape[2])
    for chunk, output_chunk in zip(
        torch.split(images, chunk_size), torch.split(result, chunk_size), strict=True
    ):
        products = _transform_tiles(chunk, _INPUT_TRANSFORM) @ filters
        values = (_OUTPUT_TRANSFORM @ products.view(36, -1)).view(
            4, 4, len(chunk), rows, columns, -1
        )
        torch.add(values.permute(2, 3, 0, 4, 1, 5), 0 if bias is None else bias, out=output_chunk)
    cropped = result.view(batch_size, 4 * rows, 4 * columns, -1)[:, :height, :width]
    return cropped.contiguous().permute(0, 3, 1, 2).detach()


def _compute_weight_gradient(images: Tensor, gradient: Tensor) -> Tensor:
    """Compute the weight gradient, (out, in, 3, 3), from the input and the output gradient."""
    total = images.new_zeros(36, images.shape[1], gradient.shape[1])
    *_, chunk_size = _compute_tiling(images)
    for image_chunk, gradient_chunk in zip(
        torch.split(images, chunk_size), torch.split(gradient, chunk_size), strict=True
    ):
        total.baddbmm_(
            _transform_tiles(image_chunk, _INPUT_TRANSFORM).mT,
            _transform_tiles(gradient_chunk, _OUTPUT_TRANSFORM.T),
        )
    return (
        (_FILTER_TRANSFORM.T @ total.view(36, -1)).view(3, 3, *total.shape[1:]).permute(3, 2, 0, 1)
    )


class _FrozenConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, module: WinogradConv2d) -> Tensor:
        ctx.module = module
        return _convolve(images, module.filters, module.offset)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _convolve(gradients[0], ctx.module.reversed_filters), None


class WinogradConv2d(nn.Module):
    """Replaces a frozen 3 × 3 convolution with stride 1 and padding 1."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        tensors = original.state_dict()
        self.weight = tensors["weight"]
        self.offset = tensors.get("bias")
        self.filters = _transform_filters(self.weight)

    @cached_property
    def reversed_filters(self) -> Tensor:
        """The filters for the backward pass, computed lazily because most runs have none."""
        return _transform_backward_filters(self.weight)

    def forward(self, images: Tensor) -> Tensor:
        """(n, in, h, w) → (n, out, h, w)."""
        if torch.is_autocast_enabled("cpu"):  # in bfloat16, Winograd has ten times the error
            return functional.conv2d(images, self.weight, self.offset, padding=1)
        apply: Any = _FrozenConvolution.apply
        outputs: Tensor = apply(images, self)
        return outputs


class _TrainableConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(images, weight)
        return _convolve(images, _transform_filters(weight), bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        images, weight = ctx.saved_tensors
        (gradient,) = gradients
        needs_gradient = ctx.needs_input_grad
        return (
            _convolve(gradient, _transform_backward_filters(weight)) if needs_gradient[0] else None,
            _compute_weight_gradient(images, gradient) if needs_gradient[1] else None,
            gradient.sum(dim=(0, 2, 3)) if needs_gradient[2] else None,
        )


class WinogradTrainingMode(TorchFunctionMode):
    """A context that computes eligible trainable convolutions with Winograd's algorithm.

    It intercepts calls rather than replacing modules, so saving and grafting are unaffected.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            func is torch.conv2d
            and args[3:] == ((1, 1), (1, 1), (1, 1), 1)
            and _should_use_winograd(*args[:2])
        ):
            apply: Any = _TrainableConvolution.apply
            return apply(*args[:3])
        return func(*args, **(kwargs or {}))


def _should_use_winograd(images: Tensor, weight: Tensor) -> bool:
    return (
        images.is_cpu
        and images.is_contiguous(memory_format=torch.channels_last)
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= _MIN_CHANNELS
        and min(images.shape[2:]) >= _MIN_GRID_SIZE
        and images.numel() >= _MIN_POSITIONS * images.shape[1]
    )
