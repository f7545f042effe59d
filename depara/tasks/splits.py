"""The split policy of every command: held-out images, data leakage checks, and grouped folds.

The held-out images are the user's test set, else the test split, else the validation split. All
others are training images, and only those are ranked on, fitted on or distilled on. A held-out
image is left out if it is a training image, a near-duplicate of one, or in a training group. Within
the training images, every fold and holdout keeps groups whole.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from depara.core.arrays import Integers, Mask
from depara.core.deadline import Deadline
from depara.core.model_metadata import Lineage
from depara.core.overwrite import check_inputs_not_overwritten
from depara.errors import DeparaError, DeparaWarning, format_truncated_list
from depara.options.base import HeadTask
from depara.options.common import LabelOptions
from depara.tasks.base import TASKS, Task
from depara_probes import (
    LEAKAGE_REASONS,
    DatasetIndex,
    DuplicateIndex,
    ProbeError,
    ResizeConfig,
    Sample,
    Skipped,
    Source,
    Split,
    TaskName,
    compute_fingerprints,
    group_duplicates,
    list_images,
    list_labeled_images,
    sample_images,
)
from depara_probes.dataset import ColumnTitles, get_column_titles
from depara_probes.duplicates.fingerprints import DIGEST_PREFIX
from depara_probes.duplicates.index import find_leaked_groups, list_sample_groups
from depara_probes.groups import SALT_LENGTH, hash_groups
from depara_probes.label_values import get_spelling_key
from depara_probes.sampling import LEAKAGE_REMEDY, drop_conflicts, skip_leaked_images

if TYPE_CHECKING:
    from depara.tasks.labels import Labels

_MIN_UNTESTABLE_IMAGES = 3  # a smaller class is too small to fit, whatever its groups


def read_labeled_dataset(
    source: Source,
    options: LabelOptions,
    task: TaskName | None = "classification",
    *,
    to_learn: bool = True,
    column_titles: ColumnTitles | None = None,
) -> DatasetIndex:
    """Index a labeled dataset, and protect its label files from being overwritten.

    Args:
        source: A directory, a table, or images in memory.
        options: The options that select columns and annotations.
        task: The task type, or None to infer it from the files.
        to_learn: Whether the labels must be sufficient for training, not only for testing.
        column_titles: Those of the training table, which a test table must be read by.
    """
    dataset = list_labeled_images(
        source,
        task,
        for_training=to_learn,
        column_titles=column_titles,
        **options.get_label_options(),
    )
    check_inputs_not_overwritten([*(table.file for table in dataset.tables), *dataset.documents])
    return dataset


def read_unlabeled_dataset(source: Source, options: LabelOptions) -> DatasetIndex:
    """Index the images that a teacher labels, with the ``options`` that need no labels.

    ``image_root`` may be meant for the labeled table alone, so a list's own directory comes first.
    """
    list_source = partial(
        list_images, source, ignore_files=options.ignore_files, group_column=options.group_column
    )
    if options.image_root is not None:
        with suppress(ProbeError):
            return list_source()
    return list_source(image_root=options.image_root)


@dataclass(frozen=True)
class DataSplit:
    """The training images and, if the user provided any, the held-out images."""

    task: Task
    data: DatasetIndex
    """The whole dataset, before splitting."""
    train: DatasetIndex
    test: DatasetIndex | None
    is_test: bool
    """Whether ``test`` is a test split, as opposed to a validation split."""


def select_held_out_images(dataset: DatasetIndex) -> tuple[DatasetIndex, Split | None]:
    """Return the images to evaluate on, and their split: test, else val, else all and None."""
    splits = {entry.split for entry in dataset.entries}
    if "test" in splits:
        return dataset.select_splits("test"), "test"
    if "val" in splits:
        return dataset.select_splits("val"), "val"
    return dataset, None


def select_training_images(dataset: DatasetIndex) -> DatasetIndex:
    """Return the images that may be ranked on or trained on: all but the held-out split.

    A validation split is not held out if there is a test split, or no other image.
    """
    if not dataset.task:
        return dataset
    splits = {entry.split for entry in dataset.entries}
    if "test" in splits or splits == {"val"}:
        return dataset.select_splits(None, "train", "val")
    return dataset.select_splits(None, "train")


def resolve_test_classes(test: DatasetIndex, task: Task, message_prefix: str) -> DatasetIndex:
    """Return ``test`` with the classes spelled as in ``task``.

    Args:
        test: The test images.
        task: The trained model's task.
        message_prefix: The start of the message, which the unknown classes follow.

    Raises:
        DeparaError: If ``test`` has classes that ``task`` lacks. Multi-label data only gets a
            warning, provided that some of its classes can be tested.
    """
    if not set(task.from_entries(test.entries).classes) <= set(task.classes):
        resolve_label = _make_label_resolver(task.classes)
        test = replace(
            test, entries=[replace(x, label=resolve_label(x.label)) for x in test.entries]
        )
    present = set(task.from_entries(test.entries).classes)
    unknown = sorted(present - set(task.classes))
    if unknown:
        message = f"{message_prefix}: {format_truncated_list(unknown)}."
        if task.is_exclusive or len(unknown) == len(present):
            raise DeparaError(
                f"{message} The known classes are {format_truncated_list(task.classes)}."
            )
        warnings.warn(f"{message} The metrics exclude them.", DeparaWarning, stacklevel=2)
    return test


def _make_label_resolver(classes: Sequence[str]) -> Callable[[Any], Any]:
    """Return a function that converts a class, or a tuple of them, to the spelling of ``classes``.

    A table in which no image has two labels cannot show that ``sea lion`` is one class, so the
    words of a class are joined again.
    """
    keys = {name: get_spelling_key(name) for name in classes}
    key_counts = Counter(keys.values())
    by_key = {key: name for name, key in keys.items() if key_counts[key] == 1}
    by_words = {frozenset(key.split()): name for key, name in by_key.items()}

    def resolve_name(name: str) -> str:
        return name if name in keys else by_key.get(get_spelling_key(name), name)

    @cache
    def resolve_label(label: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if isinstance(label, str):
            return resolve_name(label)
        names = set(map(resolve_name, label))
        joined = by_words.get(frozenset(map(get_spelling_key, label)))
        return (joined,) if joined and not names <= keys.keys() else tuple(sorted(names))

    return resolve_label


def split_data(
    data: Source, test: Source | None, options: LabelOptions, task_name: HeadTask | None
) -> DataSplit:
    """Read a labeled dataset, and apply :func:`split_dataset`.

    Args:
        data: The labeled dataset.
        test: A separate test dataset.
        options: The options that select columns and annotations.
        task_name: The task type, or None to infer it from the files.
    """
    dataset = read_labeled_dataset(data, options, task_name)
    if test is None or dataset.task not in get_args(HeadTask):
        return split_dataset(dataset)
    titles = get_column_titles(dataset.tables)
    held_out = read_labeled_dataset(
        test, options, dataset.task, to_learn=False, column_titles=titles
    )
    return split_dataset(dataset, held_out)


def split_dataset(dataset: DatasetIndex, test: DatasetIndex | None = None) -> DataSplit:
    """Split ``dataset`` into training and held-out images.

    Args:
        dataset: A dataset with image-level labels.
        test: A separate test dataset. If it has a held-out split, only that is used.
    """
    if dataset.task not in get_args(HeadTask):
        raise DeparaError(
            f"{dataset.origin} is a {dataset.task} set, and depara trains no such model. Choose a "
            "backbone with rank-models, and train it in a library for that task."
        )
    held_out: DatasetIndex | None
    if test is None:
        train = select_training_images(dataset)
        held_out, split = select_held_out_images(dataset)
        held_out = held_out if len(train.entries) < len(dataset.entries) else None
        is_test = split == "test"
    else:
        train = dataset.select_splits(None, "train", "val")
        held_out = select_held_out_images(test)[0]
        is_test = True
    task = TASKS[str(dataset.task)].from_entries(train.entries).fit_encoding(train.entries)
    if task.is_exclusive and task.output_count < 2:
        raise DeparaError(f"{dataset.origin} needs at least 2 classes among its training images.")
    if held_out:
        message_prefix = "The test images have classes that training lacks"
        held_out = resolve_test_classes(held_out, task, message_prefix)
    return DataSplit(task, dataset, train, held_out, is_test)


def sample_training_images(
    dataset: DatasetIndex,
    count: int,
    *,
    seed: int,
    resize_config: ResizeConfig,
    exclude: Lineage = Lineage(),  # noqa: B008 (it is frozen)
    deadline: Deadline = Deadline(),  # noqa: B008 (it is frozen)
    min_count: int = 0,
) -> Sample:
    """Decode a stratified sample of up to ``count`` images, for fitting and cross-validation.

    Args:
        dataset: Training images only.
        count: The sample size.
        seed: The sampling seed.
        resize_config: How the images are decoded.
        exclude: Its training images, their near-duplicates and their groups are not sampled.
        deadline: Ends the sample early, but not before it has ``min_count`` images.
        min_count: See ``deadline``.
    """
    sample = sample_images(
        dataset,
        count,
        seed=seed,
        resize_config=resize_config,
        exclude=build_duplicate_index(exclude),
        is_expired=lambda: deadline.is_expired,
        min_count=min_count,
    )
    return _mark_untestable_classes(sample)


def finalize_training_images(sample: Sample) -> tuple[Sample, Integers]:
    """Drop images with several labels from streamed training images, and group the rest.

    Returns:
        The remaining images, and their ascending indices in ``sample``.
    """
    kept, rows = drop_conflicts(sample)
    return _mark_untestable_classes(group_duplicates(kept)), np.array(rows, dtype=int)


def finalize_test_images(sample: Sample) -> tuple[Sample, Integers]:
    """Drop the streamed test images that only the whole set reveals as unusable; group the rest.

    These are the images with several labels, and the other members of each group in which a
    training image was found, whatever the group was called in training.

    Returns:
        The remaining images, and their ascending indices in ``sample``.
    """
    remaining, rows = drop_conflicts(sample)
    training_groups = find_leaked_groups(
        (image.entry.group, image.cause) for image in sample.skipped if image.entry
    )
    is_leaked = np.array(
        [entry.group in training_groups for entry in remaining.entries], dtype=bool
    )
    remaining = skip_leaked_images(
        remaining, ["same group" if leaked else None for leaked in is_leaked]
    )
    if not len(remaining):
        raise DeparaError(
            "Every test image is in a training group or has several labels. Test on other images. "
            f"{LEAKAGE_REMEDY}"
        )
    return group_duplicates(remaining), np.array(rows, dtype=int)[~is_leaked]


def count_leaked_images(skipped: Iterable[Skipped]) -> dict[str, int]:
    """Count the ``skipped`` test images by their relation to the training images."""
    counts = Counter(image.cause for image in skipped)
    return {cause: counts[cause] for cause in LEAKAGE_REASONS if counts[cause]}


def _mark_untestable_classes(sample: Sample) -> Sample:
    """Clear ``is_testable`` in each class that is a single group, such as one video."""
    groups_by_class: dict[object, list[str | None]] = defaultdict(list)
    for entry in sample.entries:
        groups_by_class[entry.label if isinstance(entry.label, str) else None].append(entry.group)
    untestable = {
        label
        for label, groups in groups_by_class.items()
        if label and len(groups) >= _MIN_UNTESTABLE_IMAGES and groups[0] and len(set(groups)) == 1
    }
    entries = (
        replace(entry, is_testable=False)
        if isinstance(entry.label, str) and entry.label in untestable
        else entry
        for entry in sample.entries
    )
    return replace(sample, entries=tuple(entries))


def build_duplicate_index(lineage: Lineage, *samples: Sample) -> DuplicateIndex:
    """Index the training images and groups in ``lineage``, and those of ``samples``."""
    return DuplicateIndex.from_samples(
        *samples, digests=lineage.seen, fingerprints=lineage.fingerprints, groups=lineage.groups
    )


def extend_lineage(lineage: Lineage, sample: Sample) -> Lineage:
    """Return ``lineage`` with ``sample`` added to its training images and groups."""
    salt = sample.digest[:SALT_LENGTH]  # differs between training sets, and repeats in a rerun
    return Lineage(
        ancestors=lineage.ancestors,
        seen=lineage.seen + sample.digests,
        fingerprints=lineage.fingerprints + compute_fingerprints(sample),
        groups=(*lineage.groups, *sorted(hash_groups(list_sample_groups(sample), salt))),
    )


def record_near_duplicates(lineage: Lineage, skipped: Iterable[Skipped]) -> Lineage:
    """Record the ``skipped`` test images that are near-duplicates of training images.

    Training detects them by thumbnails. A later evaluation has only fingerprints, and would
    otherwise miss some.
    """
    digests = (f"{DIGEST_PREFIX}{image.digest}" for image in skipped if image.cause == "near-copy")
    return lineage.model_copy(update={"fingerprints": (*lineage.fingerprints, *digests)})


def find_unseen_rows(sample: Sample, lineage: Lineage, *, allow_empty: bool = False) -> Integers:
    """Return the indices of the images in ``sample`` outside ``lineage``'s images and groups.

    Raises:
        DeparaError: If there are none, unless ``allow_empty`` is set.
    """
    rows = np.flatnonzero(np.logical_not(build_duplicate_index(lineage).mark_related(sample)))
    if not (len(rows) or allow_empty):
        raise DeparaError(
            "The model was trained on all the images that could be held out, so testing on them "
            "would be data leakage. Pass other images with --test."
        )
    return rows


def assign_folds(
    groups: Integers, strata: Integers, folds: int, *, restart: bool = False
) -> Integers:
    """Assign each image to a stratified fold, without splitting any group.

    A group that spans several strata is assigned by its rarest stratum.

    Args:
        groups: Each image's group index: (n,).
        strata: Each image's stratum: (n,).
        folds: The maximum number of folds.
        restart: Start every stratum at fold 0, so that fold 0 contains all strata.

    Returns:
        Each image's fold index: (n,).
    """
    rarest_first = np.lexsort((strata, np.bincount(strata)[strata]))
    _, first_indices = np.unique(groups[rarest_first], return_index=True)
    representatives = np.sort(rarest_first[first_indices])
    representatives = representatives[np.argsort(strata[representatives], kind="stable")]
    ranks = (
        compute_stratum_ranks(strata[representatives])
        if restart
        else np.arange(len(representatives))
    )
    fold_of_group = np.empty(groups.max() + 1, dtype=int)
    fold_of_group[groups[representatives]] = ranks % folds
    return fold_of_group[groups]


def iter_folds(labels: Labels, fold_count: int) -> Iterator[tuple[Integers, Integers]]:
    """Yield the training and held-out row indices of each grouped, stratified fold."""
    folds = assign_folds(labels.groups, labels.strata, fold_count)
    for fold in np.unique(folds):
        yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def select_holdout(labels: Labels, divisor: int, digests: Sequence[str] | None = None) -> Mask:
    """Select about one in ``divisor`` groups of each stratum, as a mask of the images: (n,).

    Every class keeps a group for training, and an untestable image is never selected.

    Args:
        labels: The labels and groups of the images.
        divisor: The inverse of the fraction to select.
        digests: The images' digests, which make the result independent of their order.

    Raises:
        DeparaError: If every class is a single group.
    """
    labels.require_testable_images()
    order = np.arange(len(labels.groups)) if digests is None else np.argsort(digests)
    is_held_out = np.zeros(len(order), dtype=bool)
    folds = assign_folds(labels.groups[order], labels.strata[order], divisor, restart=True)
    is_held_out[order] = folds == 0
    is_held_out &= labels.testable_mask
    if labels.task.is_exclusive:
        for stratum in np.setdiff1d(labels.strata, labels.strata[~is_held_out]):
            first_row = order[labels.strata[order] == stratum][0]
            is_held_out[labels.groups == labels.groups[first_row]] = False
    return is_held_out


def compute_stratum_ranks(strata: Integers) -> Integers:
    """Number the images of each stratum from 0, in order: (n,)."""
    order = np.argsort(strata, kind="stable")
    ranks = np.empty(len(strata), dtype=int)
    ranks[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
    return ranks


def select_stratified_indices(strata: Integers, count: int) -> Integers:
    """Select at most ``count`` row indices, round-robin over the strata."""
    return np.argsort(compute_stratum_ranks(strata), kind="stable")[:count]
