"""The encoded labels and groups of a set of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from depara.core.arrays import Floats, Integers, Mask
from depara.errors import DeparaError, format_truncated_list
from depara.stats.resampling import JACKKNIFE_FOLD_COUNT, Jackknife
from depara.tasks.base import LabelArray, Task
from depara.tasks.splits import assign_folds
from depara_probes import ImageRecord, Sample, assign_group_ids
from depara_probes.sampling import LEAKAGE_REMEDY

if TYPE_CHECKING:
    from depara.tasks.image_level import ImageLevelTask

_MIN_GROUPS = 10
_MIN_GROUPS_PER_CLASS = 2  # one to fit on, and one to test on


def compute_group_indices(entries: Sequence[ImageRecord]) -> Integers:
    """Return each image's group index, numbered from 0: (n,).

    An untestable image is its own group, so that every fold can fit its class.
    """
    groups = (entry.group if entry.is_testable else None for entry in entries)
    return np.array(assign_group_ids(groups), dtype=int)


@dataclass(frozen=True)
class Labels:
    """The encoded labels of n images, (n, ...), with their task and group indices, (n,)."""

    task: Task
    values: LabelArray
    groups: Integers
    is_testable: Mask | None = None
    """False for the images of a class that is a single group, which no metric counts: (n,)."""

    @classmethod
    def from_entries(cls, entries: Sequence[ImageRecord], task: Task) -> Labels:
        """Encode the image-level labels of ``entries``."""
        values = task.require_image_labels("This command").encode(entries)
        return cls._from_values(values, entries, task)

    @classmethod
    def from_sample(cls, sample: Sample, task: Task) -> Labels:
        """Encode the labels of decoded images, which may be masks or boxes."""
        return cls._from_values(task.encode_sample(sample), sample.entries, task)

    @classmethod
    def _from_values(cls, values: LabelArray, entries: Sequence[ImageRecord], task: Task) -> Labels:
        is_testable = np.array([entry.is_testable for entry in entries], dtype=bool)
        return cls(task, values, compute_group_indices(entries), is_testable)

    def select_rows(self, rows: Integers) -> Labels:
        """Return the labels at the indices ``rows``, with the same encoding."""
        groups = np.unique(self.groups[rows], return_inverse=True)[1]
        return Labels(self.task, self.values[rows], groups, self.testable_mask[rows])

    @property
    def image_task(self) -> ImageLevelTask:
        """The task, for code that needs image-level labels. Masks and boxes are a usage error."""
        return self.task.require_image_labels("This --method")

    @property
    def testable_mask(self) -> Mask:
        """Whether a held-out metric may count each image: (n,)."""
        return np.ones(len(self.groups), bool) if self.is_testable is None else self.is_testable

    @property
    def testable_rows(self) -> Integers:
        """The indices of the images that a held-out metric may count."""
        return np.flatnonzero(self.testable_mask)

    @property
    def has_distinct_values(self) -> bool:
        """Whether some labels differ. A subset of mostly zero regression targets may have none."""
        return len(np.unique(self.values, axis=0)) > 1

    def require_testable_images(self) -> None:
        """Raise ``DeparaError`` if every class is a single group."""
        if not self.testable_mask.any():
            raise DeparaError(
                "Each class is a single group of related images, such as one video, so no accuracy "
                f"can be measured. Add a second group of each class, or --test. {LEAKAGE_REMEDY}"
            )

    @cached_property
    def strata(self) -> Integers:
        """Each image's stratum: (n,)."""
        return self.task.compute_strata(self.values)

    @cached_property
    def targets(self) -> Floats:
        """The targets of a closed-form head: (n, outputs). Training avoids this large array."""
        return self.image_task.compute_targets(self.values)

    @cached_property
    def weights(self) -> Floats:
        """Each image's weight in a fit, normalized to sum to 1: (n,)."""
        weights = self.task.compute_weights(self.values)
        return np.asarray(weights / weights.sum())

    @cached_property
    def metric_weights(self) -> Floats:
        """Each image's weight in a reported metric, which is 0 if it is untestable: (n,).

        If no image is testable, these are :attr:`weights`: a head still tunes itself on them.
        """
        weights = self.weights * self.testable_mask
        return np.asarray(weights / weights.sum()) if weights.any() else self.weights

    @property
    def effective_count(self) -> float:
        """Kish's effective sample size, with each group as one observation."""
        return 1 / float((np.bincount(self.groups, self.metric_weights) ** 2).sum())

    def build_jackknife(self) -> Jackknife:
        """Build the folds for standard errors. A single group is split by image."""
        groups = self.groups if self.groups.max() else np.arange(len(self.groups))
        return Jackknife(assign_folds(groups, self.strata, JACKKNIFE_FOLD_COUNT))

    def compute_metric(self, predictions: Floats) -> float:
        """Compute the task's metric from ``predictions``: (n, outputs)."""
        scores = self.task.compute_image_scores(predictions, self.values)
        return min(1.0, self.task.aggregate_scores(scores, self.metric_weights))

    def compute_estimates(self, image_scores: Floats, jackknife: Jackknife) -> Floats:
        """Compute the metric on all images, and then with each fold left out: (1 + folds,)."""
        return self.task.compute_estimates(image_scores, self.metric_weights, jackknife)

    @property
    def absent_classes(self) -> tuple[str, ...]:
        """The classes that these images cannot test."""
        testable = self.select_rows(self.testable_rows)
        counts = zip(self.task.classes, testable.group_counts, strict=True)
        return tuple(name for name, count in counts if not count)

    @property
    def chance(self) -> float:
        """The metric of a head that ignores its input, over the classes that can be tested."""
        return self.task.compute_chance(len(self.absent_classes) if self.task.is_exclusive else 0)

    @property
    def group_counts(self) -> list[int]:
        """The number of groups that contain each class."""
        return [int(count) for count in self.task.count_groups_per_class(self.values, self.groups)]

    def describe_rare_classes(self, min_groups: int) -> list[str]:
        """Describe each class with fewer than ``min_groups`` groups, as ``'owl' has 0``.

        Rare classes are normal in multi-label data, so there the result is empty if any class has
        enough groups.
        """
        counts = zip(self.task.classes, self.group_counts, strict=True)
        rare = [f"'{name}' has {count}" for name, count in counts if count < min_groups]
        return rare if self.task.is_exclusive or len(rare) == len(self.task.classes) else []

    def require_min_groups(self, min_groups: int, remedy: str) -> None:
        """Raise ``DeparaError`` if :meth:`describe_rare_classes` finds any class.

        Args:
            min_groups: The minimum number of groups per class.
            remedy: The last sentence of the error message.
        """
        rare = self.describe_rare_classes(min_groups)
        if rare:
            has_groups = self.groups.max(initial=-1) + 1 < len(self.groups)
            hint = f" {LEAKAGE_REMEDY}" if has_groups else ""
            unit = "groups of related images" if has_groups else "distinct images"
            raise DeparaError(
                f"Each class needs at least {min_groups} {unit}, but "
                f"{format_truncated_list(rare)}. {remedy}{hint}"
            )


def require_trainable_labels(labels: Labels, min_images: int, remedy: str) -> None:
    """Raise ``DeparaError`` unless there are enough groups to train on and to hold out.

    Args:
        labels: The training labels.
        min_images: The minimum number of images per class. They must form at least 2 groups.
        remedy: The last sentence of the error message for a class that is too small.
    """
    Labels(labels.task, labels.values, np.arange(len(labels.groups))).require_min_groups(
        min_images, remedy
    )
    labels.require_min_groups(min(min_images, _MIN_GROUPS_PER_CLASS), remedy)
    group_count = labels.groups.max() + 1
    if not labels.task.is_exclusive and group_count < _MIN_GROUPS:
        hint = f" {LEAKAGE_REMEDY}" if group_count < len(labels.groups) else ""
        raise DeparaError(
            f"At least {_MIN_GROUPS} distinct images, or groups of them, are needed for "
            f"training and testing, but there are {group_count}.{hint}"
        )
