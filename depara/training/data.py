"""Decode a run's images once, and split them into training, validation and test sets."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from depara.core.arrays import Integers, Mask, Pixels
from depara.core.cache import Cache, compute_key
from depara.core.deadline import Deadline
from depara.core.model_metadata import Lineage, merge_lineages
from depara.engine.preprocessing import resize_to_array
from depara.errors import DeparaError
from depara.options.base import Progress
from depara.storage.manifests import TrainManifest
from depara.tasks import Task
from depara.tasks.labels import Labels, require_trainable_labels
from depara.tasks.splits import (
    DataSplit,
    assign_folds,
    build_duplicate_index,
    finalize_test_images,
    finalize_training_images,
    find_unseen_rows,
    select_holdout,
)
from depara.training.datasets import ImageDataset
from depara_probes import DatasetIndex, DuplicateIndex, ResizeConfig, Sample, stream_images

MAX_IN_MEMORY_BYTES = 4e9
"""Decoded images above this size are memory-mapped from a file in the cache directory."""
MIN_GROUPS_FOR_FROZEN_HEAD = 2
_TEST_DIVISOR = 5
_SELECTION_DIVISOR = 7
_CALIBRATION_DIVISOR = 10
_TARGET_VALIDATION_COUNT = 1000
_MAX_BOUNDARY_OFFSET = 20  # this many training digests ascend with probability 1 / 20!


@dataclass(frozen=True)
class Subset:
    """The images on one side of a split."""

    examples: ImageDataset
    sample: Sample
    """Their records and signatures, without pixels."""

    @classmethod
    def from_sample(cls, sample: Sample, pixels: Pixels, task: Task) -> Subset:
        """Pair ``sample`` with its resized ``pixels``, and encode its labels."""
        labels = Labels.from_entries(sample.entries, task)
        return cls(ImageDataset(pixels, labels, sample.digests), sample)

    @property
    def labels(self) -> Labels:
        """The encoded labels."""
        return self.examples.labels

    def select_rows(self, rows: Integers) -> Subset:
        """Copy the images at the indices ``rows``."""
        pixels = copy_pixels([self.examples.pixels[row] for row in rows])
        return Subset.from_sample(self.sample.select_rows(rows), pixels, self.labels.task)


@dataclass(frozen=True)
class TrainingData:
    """The images of a training run. No group or near-duplicate is in two subsets."""

    train: Subset
    validation: Subset | None
    """Chooses the classifier to keep, and calibrates it. No gradient is computed on it."""
    test: Subset | None
    """Measures the reported metric."""
    full_sample: Sample
    """All of the training data, with every skipped file."""
    is_test_split: bool
    """Whether ``test`` is the user's test set, whose labels must decide nothing."""
    overlaps_lineage: bool
    """Whether the initial weights were already trained on some of the training images."""

    @property
    def calibration(self) -> Subset | None:
        """The images that calibrate a trained head."""
        return self.validation or (None if self.is_test_split else self.test)

    @property
    def fitted_sample(self) -> Sample:
        """The training and validation images, which no later evaluation may count."""
        return self.train.sample + self.validation.sample if self.validation else self.train.sample


@dataclass(frozen=True)
class ImageReader:
    """Decodes images, and resizes them into one array for a model."""

    resize_config: ResizeConfig
    image_size: int
    progress: Progress
    deadline: Deadline

    def stream(
        self, dataset: DatasetIndex, excluded: DuplicateIndex, title: str, *, distinct: bool
    ) -> Iterable[Sample]:
        """Yield chunks of decoded images, without those that ``excluded`` matches."""
        done_count = 0
        for chunk in stream_images(
            dataset, self.resize_config, distinct=distinct, trained_on=excluded
        ):
            self.progress(title, done_count, len(dataset.entries))
            self.deadline.check()
            done_count += len(chunk) + len(chunk.skipped)
            yield chunk

    def read(self, dataset: DatasetIndex, excluded: DuplicateIndex) -> tuple[Sample, Pixels]:
        """Return the distinct images of ``dataset``, and their pixels: (n, size, size, 3)."""
        pixels = allocate_pixels(len(dataset.entries), self.image_size)
        sample = Sample((), (), ())
        for chunk in self.stream(dataset, excluded, "reading images", distinct=True):
            if len(chunk):
                rows = slice(len(sample), len(sample) + len(chunk))
                pixels[rows] = resize_to_array(chunk.pixels, self.image_size)
            sample += replace(chunk, pixels=())
        return sample, pixels[: len(sample)]


def load_training_data(
    split: DataSplit,
    reader: ImageReader,
    lineage: Lineage,
    *,
    is_selecting: bool,
    requires_test: bool,
    competitor_lineage: Lineage,
    resumed: TrainManifest | None = None,
) -> TrainingData:
    """Decode the images, and split them.

    Args:
        split: The training data, and any held-out data.
        reader: Decodes and resizes the images.
        lineage: The model's earlier training images, which are never held out.
        is_selecting: Whether a validation set must choose among candidates. If not, there is one
            only to keep a test split out of the calibration.
        requires_test: Whether to hold out a fifth of each class if ``split`` has no test images.
        competitor_lineage: Further images that must not be in the validation set.
        resumed: An unfinished run of format version 1 to 3, whose split is reproduced.
    """
    sample, pixels = reader.read(split.train, DuplicateIndex.from_samples())
    sample, kept_rows = finalize_training_images(sample)
    images = Subset.from_sample(sample, _compact_pixels(pixels, kept_rows), split.task)
    labels = images.labels
    require_trainable_labels(labels, 2, "Add images, or remove the class.")
    stored_split = resumed and _find_stored_split(resumed, images.examples, lineage)
    if stored_split:
        is_train, is_validation = stored_split
        is_test = ~np.isin(labels.groups, labels.groups[is_train | is_validation])
    else:
        is_test = np.zeros(len(sample), bool)
        if requires_test and not split.test:
            is_test = _select_test_images(labels, sample.digests)
        is_validation = np.zeros(len(sample), bool)
        if is_selecting or split.is_test:
            divisor = _SELECTION_DIVISOR if is_selecting else _CALIBRATION_DIVISOR
            excluded = merge_lineages([lineage, competitor_lineage])
            is_validation[_select_validation_rows(images, ~is_test, divisor, excluded)] = True
        is_train = ~(is_test | is_validation)
    labels.select_rows(np.flatnonzero(is_train)).require_min_groups(
        1, "The count is after the holdout split. Add images of that class."
    )

    order = np.argsort(sample.digests)  # so that the subsets are independent of the file order
    validation = images.select_rows(order[is_validation[order]]) if is_validation.any() else None
    test = None
    if split.test:
        test_sample, test_pixels = reader.read(split.test, build_duplicate_index(lineage, sample))
        test_sample, kept_rows = finalize_test_images(test_sample)
        test = Subset.from_sample(test_sample, _compact_pixels(test_pixels, kept_rows), split.task)
        sample = replace(sample, skipped=sample.skipped + test_sample.skipped)
    elif requires_test:
        rows = order[is_test[order]]
        test = images.select_rows(rows[find_unseen_rows(sample.select_rows(rows), lineage)])
    train_rows = np.flatnonzero(is_train)
    train_pixels = _compact_pixels(images.examples.pixels, train_rows)
    train = Subset.from_sample(sample.select_rows(train_rows), train_pixels, split.task)
    overlaps_lineage = bool(lineage.seen) and (
        len(find_unseen_rows(train.sample, lineage, allow_empty=True)) < len(train_rows)
    )
    return TrainingData(train, validation, test, sample, split.is_test, overlaps_lineage)


def hash_inputs(lineage: Lineage, digests: Sequence[str], labels: Labels) -> str:
    """Hash the initial weights, the training images and their labels.

    Manifests store this hash of a ``repr``. Pass only built-in values, and keep their types and
    nesting, or saved runs will not resume.
    """
    return compute_key(lineage.ancestors, (tuple(digests), labels.values.tolist()))


def _select_test_images(labels: Labels, digests: Sequence[str]) -> Mask:
    """Select a fifth of each class, but none of a class that the frozen head could then not fit.

    That exception applies only if two classes remain to test.
    """
    is_test = select_holdout(labels, _TEST_DIVISOR, digests)
    if not labels.task.is_exclusive:
        return is_test
    group_counts = np.array(labels.select_rows(np.flatnonzero(~is_test)).group_counts)
    is_rare_class = group_counts[labels.strata] < MIN_GROUPS_FOR_FROZEN_HEAD
    is_selected = is_test & ~np.isin(labels.groups, labels.groups[is_rare_class])
    return is_selected if len(np.unique(labels.strata[is_selected])) > 1 else is_test


def _select_validation_rows(
    images: Subset, is_available: Mask, divisor: int, lineage: Lineage
) -> Integers:
    """Select about 1 / ``divisor`` of the available images, or none if they could test nothing.

    Unlike the test set, this does not take an image of every class, which would be a third of a
    data set with 3 images a class.
    """
    order = np.argsort(images.sample.digests)
    rows = order[is_available[order]]
    labels = images.labels.select_rows(rows)
    fold_count = max(divisor, len(rows) // _TARGET_VALIDATION_COUNT)
    is_selected = assign_folds(labels.groups, labels.strata, fold_count) == 0
    is_selected &= np.isin(np.arange(len(rows)), labels.testable_rows)
    is_last_of_class = ~np.isin(labels.strata, labels.strata[~is_selected])
    is_selected &= ~np.isin(labels.groups, labels.groups[is_last_of_class])
    rows = rows[is_selected]
    rows = rows[find_unseen_rows(images.sample.select_rows(rows), lineage, allow_empty=True)]
    return np.asarray(rows if images.labels.select_rows(rows).has_distinct_values else rows[:0])


def _find_stored_split(
    manifest: TrainManifest, images: ImageDataset, lineage: Lineage
) -> tuple[Mask, Mask] | None:
    """Return the masks of a stored run's training and calibration images, if all are in ``images``.

    Its lineage lists the training images in file order, then the calibration images sorted by
    digest. The boundary is where the training images give the stored hash.
    """
    seen = manifest.lineage.seen[len(lineage.seen) :]
    row_by_digest = {digest: row for row, digest in enumerate(images.digests)}
    if not seen or not row_by_digest.keys() >= set(seen):
        return None
    rows = np.array([row_by_digest[digest] for digest in seen])
    start = max((i for i in range(1, len(seen)) if seen[i - 1] > seen[i]), default=1)
    for count in (len(seen), *range(start, min(start + _MAX_BOUNDARY_OFFSET, len(seen)))):
        labels = images.labels.select_rows(rows[:count])
        if hash_inputs(lineage, seen[:count], labels) == manifest.inputs:
            all_rows = np.arange(len(images))
            return np.isin(all_rows, rows[:count]), np.isin(all_rows, rows[count:])
    return None


def allocate_pixels(image_count: int, image_size: int) -> Pixels:
    """Allocate (image_count, image_size, image_size, 3) bytes, on disk if they are many.

    The system's temporary directory is often in memory, so the file is in the cache directory. It
    has no name, and disappears with the process.
    """
    shape = (image_count, image_size, image_size, 3)
    byte_count = image_count * image_size**2 * 3
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.empty(shape, np.uint8)
    directory = Cache.from_environment().directory
    message = (
        f"Cannot store {byte_count / 1e9:.1f} GB of decoded images in {directory}: {{}}. "
        "Set DEPARA_CACHE_DIR to another disk, or reduce the model's size=."
    )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(directory).free < byte_count:  # a write would raise SIGBUS
            raise DeparaError(message.replace("{}", "too little free space"))
        with tempfile.TemporaryFile(dir=directory) as file:
            return np.memmap(file, np.uint8, "w+", shape=shape)
    except OSError as error:
        raise DeparaError(message.replace("{}", str(error.strerror))) from error


def copy_pixels(images: Sequence[Pixels]) -> Pixels:
    """Stack one or more (size, size, 3) images into an array from :func:`allocate_pixels`."""
    return np.stack(images, out=allocate_pixels(len(images), len(images[0])))


def _compact_pixels(pixels: Pixels, rows: Integers) -> Pixels:
    """Move the ascending ``rows`` to the start of ``pixels`` in place, and return that view."""
    for index, row in enumerate(rows):
        if index != row:
            pixels[index] = pixels[row]
    return pixels[: len(rows)]
