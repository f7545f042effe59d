"""Training sets: images that stay on the device, their batches, and augmentation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depara.core.arrays import Floats, Integers, Pixels
from depara.engine.devices import copy_to_device, get_memory_budget
from depara.storage.manifests import Recipe
from depara.tasks.labels import Labels
from depara.tasks.splits import select_stratified_indices

type BatchLoader = Callable[[slice], tuple[Tensor, Tensor]]
"""Maps a slice of an epoch's sample order to its inputs and targets."""
_MAX_SHIFT_FRACTION = 1 / 8  # of the image size: the standard 4 pixels at size 32
_DEFAULT_RESIDENT_BYTES = 1e9  # for a device that does not report its free memory


@dataclass(frozen=True)
class ShiftAugmentation:
    """A random shift and flip for each image. The task applies them to masks and boxes too."""

    max_shift: int
    """The largest shift, in pixels."""
    shift_y: Tensor
    shift_x: Tensor
    """Each image's shift in pixels, positive down and to the right: (n,)."""
    is_flipped: Tensor
    """Whether each image is flipped horizontally after its shift: (n,)."""

    @classmethod
    def sample(
        cls, image_count: int, image_size: int, *, flip: bool, device: torch.device | str = "cpu"
    ) -> ShiftAugmentation:
        """Sample shifts for square images and, if ``flip``, flips with probability 0.5."""
        max_shift = int(image_size * _MAX_SHIFT_FRACTION)
        shift_y, shift_x = max_shift - torch.randint(2 * max_shift + 1, (2, image_count))
        is_flipped = (
            torch.rand(image_count) < 0.5 if flip else torch.zeros(image_count, dtype=torch.bool)
        )
        return cls(max_shift, shift_y.to(device), shift_x.to(device), is_flipped.to(device))

    def __getitem__(self, rows: slice) -> ShiftAugmentation:
        return ShiftAugmentation(
            self.max_shift, self.shift_y[rows], self.shift_x[rows], self.is_flipped[rows]
        )

    def compute_relative_shifts(self, image_size: int) -> Tensor:
        """Return the (x, y) shifts as fractions of ``image_size``: (n, 2)."""
        return torch.stack([self.shift_x, self.shift_y], dim=1) / image_size

    def __call__(self, images: Tensor) -> Tensor:
        """Shift and flip (n, channels, size, size) images, with reflection padding."""
        image_size = images.shape[-1]
        device = images.device
        padded = functional.pad(images, [self.max_shift] * 4, mode="reflect")
        tops = self.max_shift - self.shift_y
        lefts = self.max_shift - self.shift_x
        windows = padded.unfold(2, image_size, 1).unfold(3, image_size, 1)
        crops = windows[torch.arange(len(images), device=device), :, tops, lefts]
        return torch.where(self.is_flipped.view(-1, 1, 1, 1), crops.flip(-1), crops)


class TrainingSet(Protocol):
    """A data set for training or testing: images, or their feature maps at a frozen layer."""

    @property
    def labels(self) -> Labels:
        """The label of each example."""

    def make_input_loader(self, order: Tensor, device: torch.device) -> Callable[[slice], Tensor]:
        """Return a function from a slice of the permutation ``order`` to unaugmented inputs."""

    def make_batch_loader(self, order: Tensor, device: torch.device, recipe: Recipe) -> BatchLoader:
        """Return a function from a slice of ``order`` to augmented inputs and their targets."""


def gather_targets(labels: Labels, order: Tensor, device: torch.device) -> Tensor:
    """Return the label values at the indices ``order``, as a loss tensor on ``device``."""
    targets = torch.tensor(labels.values)[order]
    return (targets.float() if targets.is_floating_point() else targets).to(device)


@dataclass(frozen=True)
class ImageDataset:
    """Images that are decoded and resized once, for all epochs."""

    pixels: Pixels
    """(n, size, size, 3)"""
    labels: Labels
    digests: tuple[str, ...]
    soft_targets: Floats | None = None
    """A teacher's targets, which the loss uses in place of the labels: (n, outputs)."""
    _resident: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.digests)

    def sample_rows(self, max_count: int) -> Integers:
        """Sample at most ``max_count`` rows, stratified, independently of the file order."""
        rows = np.argsort(self.digests)
        return np.asarray(rows[select_stratified_indices(self.labels.strata[rows], max_count)])

    def make_input_loader(self, order: Tensor, device: torch.device) -> Callable[[slice], Tensor]:
        """Return a loader of images in [0, 1]. A small data set is cached on ``device``."""
        fits_on_device = (
            self.pixels.nbytes <= get_memory_budget(device, 2 * _DEFAULT_RESIDENT_BYTES) / 2
        )
        if device.type != "cpu" and fits_on_device and device not in self._resident:
            self._resident[device] = torch.tensor(self.pixels, device=device)
        resident = self._resident.get(device)
        rows = order.to(device)

        def load_inputs(span: slice) -> Tensor:
            if resident is None:
                pixels = copy_to_device(torch.from_numpy(self.pixels[order[span].numpy()]), device)
            else:
                pixels = resident[rows[span]]
            return pixels.permute(0, 3, 1, 2) / 255

        return load_inputs

    def make_batch_loader(self, order: Tensor, device: torch.device, recipe: Recipe) -> BatchLoader:
        """Return a loader of shifted and optionally flipped images, with matching targets."""
        image_size = self.pixels.shape[1]
        task = self.labels.task
        load_inputs = self.make_input_loader(order, device)
        targets = (
            gather_targets(self.labels, order, device)
            if self.soft_targets is None
            else torch.tensor(self.soft_targets)[order].to(device)
        )
        shifts = ShiftAugmentation.sample(len(order), image_size, flip=recipe.flip, device=device)
        offsets = shifts.compute_relative_shifts(image_size)
        return lambda span: (
            shifts[span](load_inputs(span)),
            task.transform_labels(targets[span], offsets[span], shifts.is_flipped[span]),
        )
