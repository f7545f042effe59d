"""The ``Task`` interface. Only this package contains code that depends on the task type."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from depara.core.arrays import Floats, Integers
from depara.stats.resampling import Jackknife
from depara_probes import ImageRecord, Sample

if TYPE_CHECKING:
    from torch import Tensor

    from depara.tasks.image_level import ImageLevelTask

type LabelArray = NDArray[Any]
"""The encoded labels of n images: (n, ...)."""
TASKS: dict[str, type[Task]] = {}
"""The registry of task types. A subclass of :class:`Task` that defines ``name`` is added to it."""


@dataclass(frozen=True)
class Task(ABC):
    """A task type: its label encoding, loss, metric, and the metric's formatting.

    In the methods, ``values`` holds the encoded labels of n images, from :meth:`encode_sample`.
    """

    classes: tuple[str, ...] = ()

    name: ClassVar[str]
    metric: ClassVar[str]
    heading: ClassVar[str]
    """The metric's name as a column heading."""
    is_exclusive: ClassVar[bool] = False
    """Whether each image has exactly one class, which is then its stratum."""
    is_dense: ClassVar[bool] = False
    """Whether labels are spatial (masks or boxes), so that a layer's stride matters."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    @classmethod
    def from_entries(cls, entries: Sequence[ImageRecord]) -> Self:
        """Create the task whose classes are those of ``entries``."""
        return cls()

    def fit_encoding(self, entries: Sequence[ImageRecord]) -> Self:
        """Return the task with its label encoding fitted on the training ``entries``.

        The returned task encodes the labels of all other images in the same way.
        """
        return self

    def with_classes(self, classes: Sequence[str]) -> Self:
        """Return the task with ``classes`` added, so that absent classes are reported."""
        return replace(self, classes=tuple(sorted({*self.classes, *classes})))

    @abstractmethod
    def require_image_labels(self, what: str) -> ImageLevelTask:
        """Return this task if its labels are image-level, or else raise ``UsageError``.

        Args:
            what: The feature that needs image-level labels, as the subject of the message.
        """

    @property
    def ranked_metric(self) -> str:
        """The metric that a ranking estimates, if a closed-form head cannot give ``metric``."""
        return self.metric

    @property
    def ranked_heading(self) -> str:
        """``ranked_metric`` as a column heading."""
        return self.heading

    @property
    def estimate_note(self) -> str:
        """A sentence that defines a ranking's estimate."""
        return f"The estimate is the cross-validated {self.metric} of a linear head on that layer."

    @property
    @abstractmethod
    def chance(self) -> float:
        """The metric of a head that ignores its input."""

    def compute_chance(self, untested_count: int) -> float:
        """Compute :attr:`chance` for a metric that leaves out ``untested_count`` classes."""
        return self.chance

    @property
    @abstractmethod
    def output_count(self) -> int:
        """The number of outputs of a head."""

    @abstractmethod
    def encode_sample(self, sample: Sample) -> LabelArray:
        """Encode the labels of decoded images. Masks and boxes need the image geometry."""

    @abstractmethod
    def compute_strata(self, values: LabelArray) -> Integers:
        """Return each image's stratum, for stratified sampling and folds: (n,)."""

    def compute_weights(self, values: LabelArray) -> Floats:
        """Return each image's unnormalized weight in the metric. Strata have equal totals."""
        strata = self.compute_strata(values)
        return np.asarray(1 / np.bincount(strata)[strata])

    def count_groups_per_class(self, values: LabelArray, groups: Integers) -> Integers:
        """Count the groups that contain each class: (classes,).

        Args:
            values: The encoded labels.
            groups: Each image's group index: (n,).
        """
        strata = np.unique(np.c_[self.compute_strata(values), groups], axis=0)[:, 0]
        return np.bincount(strata, minlength=len(self.classes))[: len(self.classes)]

    @abstractmethod
    def compute_image_scores(self, predictions: Floats, values: LabelArray) -> Floats:
        """Compute per-image scores whose weighted mean is the metric: (n, outputs) → (n,)."""

    def compute_estimates(
        self, image_scores: Floats, weights: Floats, jackknife: Jackknife
    ) -> Floats:
        """Compute the metric on all images, and then with each fold left out: (1 + folds,).

        Args:
            image_scores: The result of :meth:`compute_image_scores`.
            weights: Each image's weight: (n,).
            jackknife: The folds to leave out.
        """
        return jackknife.mean(image_scores, weights)

    def aggregate_scores(self, image_scores: Floats, weights: Floats | None = None) -> float:
        """Reduce ``image_scores`` to the metric. ``weights`` defaults to uniform."""
        ones = np.ones(len(image_scores))
        single_fold = Jackknife(np.zeros(len(ones), int))
        return float(
            self.compute_estimates(image_scores, ones if weights is None else weights, single_fold)[
                0
            ]
        )

    @abstractmethod
    def compute_interval(self, estimates: Floats, count: float) -> tuple[float, float]:
        """Compute the metric's 95% confidence interval.

        Args:
            estimates: The result of :meth:`compute_estimates`.
            count: The effective number of independent observations.
        """

    def transform_labels(self, values: Tensor, shifts: Tensor, mirrored: Tensor) -> Tensor:
        """Transform labels to match augmented images, which are shifted and then flipped.

        Args:
            values: The encoded labels.
            shifts: Each image's translation, as a fraction of the image size: (n, 2).
            mirrored: Whether each image is flipped horizontally: (n,).
        """
        return values

    @abstractmethod
    def compute_losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        """Compute each image's training loss: (n, outputs) → (n,)."""

    @abstractmethod
    def describe_labels(self, source: str) -> str:
        """Describe the labels of the dataset named ``source``, as a noun phrase."""

    def format_metric(self, value: float) -> str:
        """Format a value of the metric, by default as a percentage."""
        return f"{value:.1%}"

    def format_estimate(self, value: float, interval: tuple[float, float]) -> str:
        """Format a value of the metric with its confidence interval, for a table cell."""
        return f"{value:.0%} ({100 * interval[0]:.0f}–{100 * interval[1]:.0f})"

    def format_difference(self, difference: float) -> str:
        """Format a difference between two values of the metric."""
        return f"{100 * difference:.1f} points"
