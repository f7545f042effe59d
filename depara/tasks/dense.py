"""The base class of segmentation and detection, with point sampling and IoU computations."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NoReturn, Self

import numpy as np

from depara.core.arrays import Floats, Integers, Mask
from depara.errors import UsageError
from depara.stats.resampling import compute_margin_of_error
from depara.tasks.base import LabelArray, Task
from depara_probes import Annotation, ImageRecord

_RBF_GRID_SIZE = 8  # basis functions per axis
_THRESHOLD_BIN_COUNT = 64


@dataclass(frozen=True, eq=False)
class LabeledPoints:
    """k labeled points in each of n images. Small objects are oversampled and down-weighted."""

    coordinates: Floats
    """x and y, from 0 to 1: (n, k, 2)."""
    classes: Integers
    """(n, k)"""
    areas: Floats
    """The image fraction that each point represents, so that weighted sums are unbiased: (n, k)."""
    geometry: Floats
    """Regression targets for each point's position in its object, if any: (n, k, columns)."""

    def select_images(self, images: Mask) -> LabeledPoints:
        """Select the points of the images where the boolean mask `images` is True."""
        return LabeledPoints(*(array[images] for array in vars(self).values()))


def compute_cell_centers(grid_size: int) -> Floats:
    """Compute the cell centers along one axis of a grid, in [0, 1]: (grid_size,)."""
    return (np.arange(grid_size) + 0.5) / grid_size


def make_grid_coordinates(grid_size: int) -> Floats:
    """Return the x and y of every cell center, in row-major order: (grid_size², 2)."""
    return np.stack(np.meshgrid(*[compute_cell_centers(grid_size)] * 2), axis=-1).reshape(-1, 2)


def sample_systematic(count: int, rng: np.random.Generator) -> Floats:
    """Return evenly spaced values in [0, 1) with a random offset: (count,)."""
    return (np.arange(count) + rng.random()) / count


def compute_position_features(coordinates: Floats) -> Floats:
    """Encode positions as Gaussian RBFs, for a position-only baseline: (..., 2) → (..., 64)."""
    basis = np.exp(
        -(((coordinates[..., None] - compute_cell_centers(_RBF_GRID_SIZE)) * _RBF_GRID_SIZE) ** 2)
    )
    features = basis[..., 0, None, :] * basis[..., 1, :, None]
    return np.asarray(features.reshape(*coordinates.shape[:-1], -1), dtype=np.float32)


class DenseTask(Task):
    """A task with spatial labels. Heads read a layer's grid: fitted at points, or trained densely.

    A trained head's outputs are (n, outputs, grid_size, grid_size), for any grid size. An image's
    score is a table of counts, and the metric is computed from the tables of many images.
    """

    is_dense = True
    labels_name: ClassVar[str]

    @classmethod
    def from_entries(cls, entries: Sequence[ImageRecord]) -> Self:
        class_lists = (
            entry.label.classes for entry in entries if isinstance(entry.label, Annotation)
        )
        return cls(next(class_lists, ()))

    def with_classes(self, classes: Sequence[str]) -> Self:
        """Return the task unchanged, because its labels are indices into its own classes."""
        return self

    @property
    def chance(self) -> float:
        """A lower bound. Reports measure the chance level, because it depends on the labels."""
        return 0.0

    @property
    @abstractmethod
    def point_class_count(self) -> int:
        """The number of classes that a point can have."""

    @abstractmethod
    def compute_class_presence(self, values: LabelArray) -> Mask:
        """Return which classes occur in each image: (n, classes)."""

    @abstractmethod
    def sample_points(self, values: LabelArray, count: int, seeds: Sequence[int]) -> LabeledPoints:
        """Sample `count` points per image, determined only by its labels and its seed."""

    @abstractmethod
    def compute_point_weights(self, points: LabeledPoints) -> Floats:
        """Compute each point's weight in a closed-form fit: (n, k)."""

    @abstractmethod
    def classify_points(
        self, outputs: Floats, known: Floats, points: LabeledPoints
    ) -> tuple[Integers, Floats]:
        """Convert a closed-form head's outputs to classes and confidences, both (m,).

        Args:
            outputs: The outputs to classify: (m, classes).
            known: Held-out outputs at `points`, for fitting the thresholds: (n, k, classes).
            points: Labeled points of other images.
        """

    @abstractmethod
    def score_points(self, classes: Integers, confidences: Floats, points: LabeledPoints) -> Floats:
        """Compute each image's count table from the (n, k) predictions at `points`: (n, ...)."""

    @abstractmethod
    def rasterize_labels(self, values: LabelArray, grid_size: int) -> Integers:
        """Return each grid cell's true class, or -1 for none: (n, grid_size, grid_size)."""

    def compute_resolved_fraction(self, values: LabelArray, grid_size: int) -> float:
        """Return the fraction of the labels that a grid can resolve, which point metrics omit."""
        return 1.0

    def select_display_classes(self, classes: Integers, confidences: Floats) -> Integers:
        """Return the classes to display for these predictions, with -1 for none."""
        return classes

    def compute_strata(self, values: LabelArray) -> Integers:
        """Return the rarest class in each image."""
        presence = np.c_[self.compute_class_presence(values), np.ones(len(values), bool)]
        return np.asarray(np.where(presence, presence.sum(axis=0), np.inf).argmin(axis=1))

    def compute_weights(self, values: LabelArray) -> Floats:
        return np.ones(len(values))

    def count_groups_per_class(self, values: LabelArray, groups: Integers) -> Integers:
        return np.array(
            [len(set(groups[presence])) for presence in self.compute_class_presence(values).T]
        )

    def compute_interval(self, estimates: Floats, count: float) -> tuple[float, float]:
        """Return the jackknife confidence interval, clipped to [0, 1]."""
        value = float(estimates[0])
        margin = compute_margin_of_error(estimates[1:])
        return max(0.0, value - margin), min(1.0, value + margin)

    def require_image_labels(self, what: str) -> NoReturn:
        raise UsageError(
            f"{what} needs a label for each whole image, and these have {self.labels_name}. "
            f"For {self.name}, run rank-models or select-layer with the default --method and "
            "--intent, and then train in a library for that task."
        )

    def describe_labels(self, source: str) -> str:
        return f"the {self.labels_name} of {len(self.classes)} classes in {source}"


def compute_class_statistics(points: LabeledPoints, class_count: int) -> tuple[Floats, Floats]:
    """Compute each class's total area, and a reliability in [0, 1) from its image count."""
    areas = np.zeros((len(points.classes), class_count))
    np.add.at(areas, (np.arange(len(areas))[:, None], points.classes), points.areas)
    image_counts = (areas > 0).sum(axis=0)
    return areas.sum(axis=0), image_counts / (image_counts + 3)


def compute_overlaps(
    predicted: Integers, ground_truth: Integers, areas: Floats | None, class_count: int
) -> Floats:
    """Compute each class's intersection, predicted and true area: (3, class_count).

    Args:
        predicted: The predicted class of each point. `ground_truth` has the same shape.
        areas: The weight of each point, or None for equal weights.
    """
    hits = (predicted == ground_truth) * (1.0 if areas is None else areas)
    terms = (ground_truth, hits), (predicted, areas), (ground_truth, areas)
    return np.array(
        [np.bincount(labels, weights, class_count) for labels, weights in terms], dtype=float
    )


def compute_mean_iou(totals: Floats) -> Floats:
    """Average the IoU over the classes in the ground truth: (..., 3, classes) → (...)."""
    intersection, predicted, ground_truth = np.moveaxis(totals, -2, 0)
    ious = intersection / (predicted + ground_truth - intersection).clip(min=1e-12)
    return np.asarray(ious.sum(axis=-1) / (ground_truth > 0).sum(axis=-1).clip(min=1))


def find_best_thresholds(outputs: Floats, ground_truth: Integers, areas: Floats) -> Floats:
    """Find the threshold in [0, 1] that maximizes each class's IoU: (n, k, classes) → (classes,).

    A class that is absent from `ground_truth` gets an unreachable threshold.
    """
    class_count = outputs.shape[-1]
    levels = (outputs * _THRESHOLD_BIN_COUNT).astype(np.int32).clip(0, _THRESHOLD_BIN_COUNT - 1)
    levels += np.arange(class_count, dtype=np.int32) * _THRESHOLD_BIN_COUNT
    true_class_levels = np.take_along_axis(levels, ground_truth[..., None], axis=-1)

    def sum_above_thresholds(bins: Integers, weights: Floats) -> Floats:
        counts = np.bincount(bins.ravel(), weights.ravel(), class_count * _THRESHOLD_BIN_COUNT)
        return counts.reshape(class_count, _THRESHOLD_BIN_COUNT)[:, ::-1].cumsum(axis=1)[:, ::-1]

    intersection = sum_above_thresholds(true_class_levels, areas)
    predicted = sum_above_thresholds(levels, np.repeat(areas, class_count))
    ious = intersection / (predicted + intersection[:, :1] - intersection).clip(min=1e-12)
    return np.where(intersection[:, 0] > 0, ious.argmax(axis=1) / _THRESHOLD_BIN_COUNT, 1e6)


def resize_bilinear(grid: Floats, size: int) -> Floats:
    """Resize by bilinear interpolation: (channels, g, g) → (size, size, channels)."""
    cells = grid.shape[-1]
    sources = (compute_cell_centers(size) * cells - 0.5).clip(0, cells - 1)
    weights = (1 - abs(sources[:, None] - np.arange(cells))).clip(min=0).astype(grid.dtype)
    return np.asarray(weights @ np.tensordot(weights, grid.transpose(1, 2, 0), axes=1))
