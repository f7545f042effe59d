"""Resizing and normalization of decoded square images for a model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from depara.core.arrays import Pixels
from depara.engine.devices import supports_channels_last
from depara.engine.requests import ImageBatch
from depara.models.traced_model import TracedModel

_MAX_CACHED_BYTES = 2e8  # for each size: 1,300 images of 224 px
_MAX_CACHED_SIZES = 3


def _resize_square(square: Pixels, size: int) -> Pixels:
    """Resize one square image to (size, size, 3). One of that size is returned as it is."""
    if len(square) == size:
        return square
    image = torch.tensor(square)[None].permute(0, 3, 1, 2)
    resized = functional.interpolate(image, (size, size), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def _resize_squares(pixels: Sequence[Pixels], size: int) -> Sequence[Pixels]:
    """Apply :func:`_resize_square` in threads, because the uint8 kernel is serial."""
    if all(len(square) == size for square in pixels):
        return pixels
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(partial(_resize_square, size=size), pixels))


def resize_to_array(pixels: Sequence[Pixels], size: int) -> Pixels:
    """Resize one or more square images to one uint8 array, (n, size, size, 3)."""
    batch = np.empty((len(pixels), size, size, 3), np.uint8)
    return np.stack(_resize_squares(pixels, size), out=batch)


def resize_batch(pixels: Sequence[Pixels], size: int) -> Tensor:
    """Resize square images to one channels-last uint8 batch, (n, 3, size, size)."""
    return torch.from_numpy(resize_to_array(pixels, size)).permute(0, 3, 1, 2)


def resize_cached(images: ImageBatch, size: int) -> ImageBatch:
    """Resize ``images`` through their ``resize_cache``, which other passes and models reuse.

    A batch that would exceed ``_MAX_CACHED_BYTES`` is returned unresized.
    """
    if 3 * size**2 * len(images.pixels) > _MAX_CACHED_BYTES:
        return images
    cached = images.resize_cache[size] = images.resize_cache.pop(size, {})  # most recently used
    for evicted_size in list(images.resize_cache)[:-_MAX_CACHED_SIZES]:
        del images.resize_cache[evicted_size]
    squares = dict(zip(images.digests, images.pixels, strict=True))
    missing = list(squares.keys() - cached.keys())
    resized = _resize_squares([squares[digest] for digest in missing], size)
    cached.update(zip(missing, resized, strict=True))
    return ImageBatch(tuple(cached[digest] for digest in images.digests), images.digests)


class InputNormalizer(nn.Module):
    """Normalizes images in 0..1 with a model's mean and standard deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: TracedModel) -> None:
        super().__init__()
        preprocessing = network.metadata.preprocessing
        # Broadcasting (3, 1, 1) over channels-last images loops over 3 values at a time, which is
        # ten times slower than looping over a whole row.
        for name, values in {"mean": preprocessing.mean, "std": preprocessing.std}.items():
            row = torch.tensor(values).repeat(1, preprocessing.size, 1)
            self.register_buffer(name, row.permute(2, 0, 1))
        self.channels_last = network.channels_last

    def move_with_module(self, module: nn.Module, device: torch.device) -> None:
        """Move this and ``module`` to ``device``, with weights in the images' memory format."""
        self.to(device)
        module.to(device)
        for weight in module.parameters():
            if weight.ndim == 4:
                weight.data = self._apply_memory_format(weight.data)

    def forward(self, images: Tensor) -> Tensor:
        """Normalize ``images``, (n, 3, size, size)."""
        return self._apply_memory_format((images - self.mean) / self.std)

    def _apply_memory_format(self, tensor: Tensor) -> Tensor:
        use_channels_last = self.channels_last and supports_channels_last(tensor.device)
        memory_format = torch.channels_last if use_channels_last else torch.contiguous_format
        return tensor.contiguous(memory_format=memory_format)
