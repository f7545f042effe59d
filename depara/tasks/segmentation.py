"""Semantic segmentation: one class per pixel."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from depara.core.arrays import Floats, Integers, Mask
from depara.stats.resampling import Jackknife
from depara.tasks.base import LabelArray
from depara.tasks.dense import (
    DenseTask,
    LabeledPoints,
    compute_cell_centers,
    compute_class_statistics,
    compute_mean_iou,
    compute_overlaps,
    find_best_thresholds,
    resize_bilinear,
    sample_systematic,
)
from depara_probes import IGNORED, Sample

if TYPE_CHECKING:
    from torch import Tensor

MASK_SIZE = 192
"""Masks are compared at this resolution, regardless of the model's input size."""
_LOSS_STRIDE = 3


class Segmentation(DenseTask):
    """Semantic segmentation. Labels are (n, MASK_SIZE, MASK_SIZE) class indices."""

    name = "segmentation"
    metric = heading = "mean IoU"
    labels_name = "masks"

    @property
    def estimate_note(self) -> str:
        return (
            "The estimate is the cross-validated mean IoU of a closed-form head on that layer's "
            "grid. A trained decoder usually does better."
        )

    @property
    def output_count(self) -> int:
        return len(self.classes)

    @property
    def point_class_count(self) -> int:
        return len(self.classes)

    def encode_sample(self, sample: Sample) -> LabelArray:
        masks = [_resize_nearest(np.asarray(mask), MASK_SIZE) for mask in sample.annotations]
        return np.array(masks, np.int16).reshape(-1, MASK_SIZE, MASK_SIZE)

    def compute_class_presence(self, values: LabelArray) -> Mask:
        counts = [
            np.bincount(mask[mask != IGNORED], minlength=self.output_count) for mask in values
        ]
        return np.array(counts, bool).reshape(-1, self.output_count)

    def sample_points(self, values: LabelArray, count: int, seeds: Sequence[int]) -> LabeledPoints:
        """Sample half of the points uniformly, and half equally among the image's classes."""
        pixels = np.zeros((len(values), count), int)
        areas = np.zeros((len(values), count))
        masks = values.reshape(len(values), -1)
        for row, (mask, seed) in enumerate(zip(masks, seeds, strict=True)):
            by_class = np.argsort(mask, kind="stable")[(mask == IGNORED).sum() :]
            if not len(by_class):
                continue
            rng = np.random.default_rng(seed)
            sizes = np.bincount(mask[by_class])
            sizes = sizes[sizes > 0]
            fractions = (sizes / sizes.sum() + 1 / len(sizes)) / 2
            sampled_classes = np.searchsorted(
                fractions.cumsum()[:-1], sample_systematic(count, rng)
            )
            pixels[row] = by_class[
                (sizes.cumsum() - sizes)[sampled_classes] + rng.integers(sizes[sampled_classes])
            ]
            areas[row] = (sizes / fractions)[sampled_classes] / count / MASK_SIZE**2
        coordinates = compute_cell_centers(MASK_SIZE)[
            np.stack([pixels % MASK_SIZE, pixels // MASK_SIZE], axis=-1)
        ]
        classes = np.take_along_axis(masks, pixels, axis=1).clip(min=0).astype(int)
        return LabeledPoints(coordinates, classes, areas, np.zeros((*pixels.shape, 0)))

    def compute_point_weights(self, points: LabeledPoints) -> Floats:
        """Give every class the same total weight, unless it occurs in very few images."""
        areas, reliability = compute_class_statistics(points, self.output_count)
        return np.asarray(points.areas * (reliability / areas.clip(min=1e-12))[points.classes])

    def classify_points(
        self, outputs: Floats, known: Floats, points: LabeledPoints
    ) -> tuple[Integers, Floats]:
        """Pick the class with the largest margin: a balanced fit overpredicts small classes."""
        margins = outputs - find_best_thresholds(known, points.classes, points.areas)
        return margins.argmax(axis=1), margins.max(axis=1)

    def score_points(self, classes: Integers, confidences: Floats, points: LabeledPoints) -> Floats:
        class_offsets = (
            np.arange(len(classes))[:, None] * self.output_count
        )  # one bincount for all images
        predicted = (classes + class_offsets).ravel()
        ground_truth = (points.classes + class_offsets).ravel()
        totals = compute_overlaps(
            predicted, ground_truth, points.areas.ravel(), len(classes) * self.output_count
        )
        return totals.reshape(3, len(classes), -1).swapaxes(0, 1).astype(np.float32)

    def rasterize_labels(self, values: LabelArray, grid_size: int) -> Integers:
        return np.array([_resize_nearest(mask, grid_size) for mask in values])

    def compute_image_scores(self, predictions: Floats, values: LabelArray) -> Floats:
        """Return each image's `compute_overlaps`: (n, 3, classes)."""
        scores = []
        for logits, mask in zip(predictions, values, strict=True):
            is_labeled = mask != IGNORED
            predicted = resize_bilinear(logits, MASK_SIZE).argmax(axis=-1)[is_labeled]
            scores.append(compute_overlaps(predicted, mask[is_labeled], None, self.output_count))
        return np.array(scores)

    def compute_estimates(
        self, image_scores: Floats, weights: Floats, jackknife: Jackknife
    ) -> Floats:
        return compute_mean_iou(np.tensordot(jackknife.subsets.astype(float), image_scores, axes=1))

    def transform_labels(self, values: Tensor, shifts: Tensor, mirrored: Tensor) -> Tensor:
        """Shift and flip the masks. Pixels that a shift uncovers become `IGNORED`."""
        import torch

        steps = torch.arange(MASK_SIZE, device=values.device)
        columns, rows = (steps - (shifts * MASK_SIZE).round().long()[..., None]).unbind(1)
        rows = rows[:, :, None]
        columns = columns[:, None, :]
        images = torch.arange(len(values), device=values.device)[:, None, None]
        masks = values[images, rows.clamp(0, MASK_SIZE - 1), columns.clamp(0, MASK_SIZE - 1)]
        masks = masks.masked_fill(
            (rows % MASK_SIZE != rows) | (columns % MASK_SIZE != columns), IGNORED
        )
        return torch.where(mirrored[:, None, None], masks.flip(-1), masks)

    def compute_losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        """Compute cross-entropy plus the batch's Dice loss, which weights all classes equally."""
        import torch
        from torch.nn import functional

        masks = values[:, None, 1::_LOSS_STRIDE, 1::_LOSS_STRIDE]
        logits = functional.interpolate(outputs.contiguous(), masks.shape[2:], mode="bilinear")
        truth = (
            masks == torch.arange(self.output_count, device=masks.device)[:, None, None]
        ).float()
        log_probabilities = logits.log_softmax(dim=1)
        predicted = log_probabilities.exp() * (masks != IGNORED)
        axes = (0, 2, 3)
        sizes = truth.sum(axes)
        dice = 2 * (predicted * truth).sum(axes) / (predicted.sum(axes) + sizes + 1)
        entropy = -(log_probabilities * truth).sum((1, 2, 3)) * len(truth) / (sizes.sum() + 1)
        return entropy + 1 - dice.sum() / (sizes > 0).sum().clamp(min=1)


def _resize_nearest(mask: Integers, grid_size: int) -> Integers:
    nearest = (compute_cell_centers(grid_size) * len(mask)).astype(int)
    return np.asarray(mask.take(nearest, axis=0).take(nearest, axis=1))
