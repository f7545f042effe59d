"""Sample or stream distinct, decodable images from a dataset index."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, product

from depara_probes.annotation_types import Annotation
from depara_probes.dataset import (
    BUILT_IN,
    MULTI_CLASS_PER_IMAGE_TASKS,
    DatasetIndex,
    ImageRecord,
    compute_digest,
)
from depara_probes.decoding import open_batch_decoder, read_image_size, suppress_decoder_warnings
from depara_probes.duplicates.grouping import group_duplicates
from depara_probes.duplicates.index import EMPTY_INDEX, DuplicateIndex, find_leaked_groups
from depara_probes.errors import ProbeError
from depara_probes.paths import strip_common_directories
from depara_probes.resizing import DEFAULT_SIDE, Fit, ResizeConfig
from depara_probes.samples import LeakageCause, Sample, Skipped, format_label

_TARGET_IMAGES_PER_CLASS = 10
_ASPECT_SAMPLE_SIZE = 128
_MAX_SQUARE_ASPECT_RATIO = 1.02  # a crop then removes at most 1% at each edge
_CHUNK = 256  # images per chunk at the default side
_MIN_ATTEMPTS_BEFORE_ABORT = 20  # a smaller sample may be mostly unreadable by chance
LEAKAGE_REASONS: dict[LeakageCause, str] = {
    "exact copy": "it is also a training image",
    "near-copy": "it is a near-duplicate of a training image",
    "same group": "it is in the same group as a training image",
}
LEAKAGE_REMEDY = (
    "If the images are independent, give --group-column none to ignore their groups, or "
    "--duplicates exact to ignore their similarity."
)


class StratifiedSampler:
    """Yields entries in a seeded order, always from the stratum with the fewest accepted.

    Args:
        count: The target sample size, which bounds the share reserved for rare classes.
    """

    def __init__(self, dataset: DatasetIndex, seed: int, count: int) -> None:
        self._task = dataset.task
        self._seed = seed
        self._accepted_counts: Counter[str] = Counter()
        self._strata: dict[str, list[ImageRecord]] = defaultdict(list)
        for entry in shuffle_entries(dataset.entries, seed):
            self._strata[self._get_stratum(entry)].append(entry)
        if self._task:
            self._strata = {
                name: _interleave_groups(entries) for name, entries in self._strata.items()
            }
        if self._task in MULTI_CLASS_PER_IMAGE_TASKS:
            self._strata = {"": _prioritize_rare_classes(self._strata[""], count)}

    def pop_entries(self, count: int) -> list[ImageRecord]:
        """Remove and return up to `count` entries."""
        queue = sorted(
            (self._accepted_counts[stratum], compute_sort_key(self._seed, stratum), stratum)
            for stratum, entries in self._strata.items()
            if entries
        )
        batch: list[ImageRecord] = []
        while queue and len(batch) < count:
            sample_count, key, stratum = heapq.heappop(queue)
            batch.append(self._strata[stratum].pop())
            if self._strata[stratum]:
                heapq.heappush(queue, (sample_count + 1, key, stratum))
        return batch

    def accept(self, entry: ImageRecord) -> None:
        """Count a successfully decoded `entry` toward its stratum."""
        self._accepted_counts[self._get_stratum(entry)] += 1

    def _get_stratum(self, entry: ImageRecord) -> str:
        """Return the class, the group if unlabeled, or "" for an unstratified task type."""
        if self._task in ("regression", *MULTI_CLASS_PER_IMAGE_TASKS):
            return ""
        return str(entry.label if self._task else entry.group)


def shuffle_entries(entries: Sequence[ImageRecord], seed: int) -> list[ImageRecord]:
    """Sort `entries` by a seeded hash of their names, without the common parent directories.

    The result is independent of input order and dataset location, and adding a file displaces at
    most one entry of any prefix.
    """
    keys = [
        compute_sort_key(seed, name)
        for name in strip_common_directories(entry.name for entry in entries)
    ]
    return [entries[i] for i in sorted(range(len(entries)), key=keys.__getitem__)]


def _interleave_groups(entries: list[ImageRecord]) -> list[ImageRecord]:
    """Reorder `entries` so that popping from the end visits the groups round-robin."""
    group_counts: Counter[str | None] = Counter()
    ranks_in_group = []
    for entry in reversed(entries):
        ranks_in_group.append(0 if entry.group is None else group_counts[entry.group])
        group_counts[entry.group] += 1
    return [entries[-1 - i] for i in sorted(range(len(entries)), key=ranks_in_group.__getitem__)][
        ::-1
    ]


def _prioritize_rare_classes(entries: list[ImageRecord], count: int) -> list[ImageRecord]:
    """Reorder `entries` so that the first `count` popped from the end cover every class.

    At most `count / 2` entries are selected for coverage. The remainder is a uniform sample, so
    empty images and common classes keep their frequency and their false-positive opportunities.
    """
    entries = entries[::-1]
    rows_by_class = defaultdict(list)
    for row, entry in enumerate(entries):
        for name in entry.classes:
            rows_by_class[name].append(row)
    rarest_first = sorted(rows_by_class, key=lambda name: (len(rows_by_class[name]), name))
    selected: dict[int, None] = {}
    class_counts: Counter[str] = Counter()
    for target_count, name in product(range(1, _TARGET_IMAGES_PER_CLASS + 1), rarest_first):
        if (
            class_counts[name] < min(target_count, len(rows_by_class[name]))
            and 2 * len(selected) < count
        ):
            row = next(row for row in rows_by_class[name] if row not in selected)
            selected[row] = None
            class_counts.update(entries[row].classes)
    return [entries[row] for row in selected | dict.fromkeys(range(len(entries)))][::-1]


def compute_sort_key(seed: int, text: str) -> str:
    """Hash `seed` and `text` to a sort key that is stable across machines and Python versions."""
    return compute_digest(f"{seed}:{text}".encode())


def choose_fit(dataset: DatasetIndex) -> Fit:
    """Return `crop` if that removes nothing because the images are square, or else `stretch`.

    Only the headers of a fixed subset are read. Multilabel, segmentation and detection labels may
    refer to any region, so those images are never cropped.
    """
    if dataset.task in MULTI_CLASS_PER_IMAGE_TASKS:
        return "stretch"
    entries = shuffle_entries(dataset.entries, 0)[:_ASPECT_SAMPLE_SIZE]
    with suppress_decoder_warnings():
        sizes = filter(None, map(read_image_size, entries))
        are_square = all(max(size) <= _MAX_SQUARE_ASPECT_RATIO * min(size) for size in sizes)
    return "crop" if are_square else "stretch"


def sample_images(
    dataset: DatasetIndex,
    count: int,
    *,
    seed: int = 0,
    resize_config: ResizeConfig = ResizeConfig(),  # noqa: B008 (it is frozen)
    exclude: DuplicateIndex = EMPTY_INDEX,
    is_expired: Callable[[], bool] = lambda: False,
    min_count: int = 0,
) -> Sample:
    """Decode up to `count` distinct images, stratified by class.

    Unreadable files, exact duplicates and images with several labels are recorded in
    `Sample.skipped` and replaced. Near-duplicates within the sample share a group.

    Args:
        seed: With the pixels, fully determines the order of the result.
        exclude: These images, their near-duplicates and the members of their groups are replaced
            without being recorded.
        is_expired: Polled after each image. Once it returns True, the sample so far is returned.
        min_count: The number of images to decode regardless of `is_expired`.

    Raises:
        ProbeError: `dataset` is empty, most images are unreadable, or the pixel range does not fit.
    """
    if count < 1:
        raise ProbeError(f"--images must be at least 1, not {count}.")
    if not dataset.entries:
        raise ProbeError(f"{dataset.origin} has no images outside its held-out split.")
    in_excluded_group = zip(dataset.entries, exclude.mark_group_members(dataset), strict=True)
    candidates = [entry for entry, is_member in in_excluded_group if not is_member]
    sampler = StratifiedSampler(replace(dataset, entries=candidates), seed, count)
    sample = Sample((), (), ())
    distinct = _DistinctImages()
    leaked_groups: set[str] = set()
    with open_batch_decoder(dataset, resize_config) as decoder:
        while len(sample) < min_count or not is_expired():
            batch = sampler.pop_entries(count - len(sample))
            if not batch:
                break
            images = decoder.collect(decoder.submit(batch), is_expired, min_count - len(sample))
            causes = exclude.classify_duplicates(images)
            groups = [entry.group for entry in images.entries]
            leaked_groups |= find_leaked_groups(zip(groups, causes, strict=True))
            images = distinct.select(images.select_rows(i for i, x in enumerate(causes) if not x))
            for entry in images.entries:
                sampler.accept(entry)
            sample += images
            if not leaked_groups.isdisjoint(groups):
                rows = (i for i, x in enumerate(sample.entries) if x.group not in leaked_groups)
                sample = sample.select_rows(rows)
            if any(image.cause == "conflict" for image in images.skipped):
                sample = drop_conflicts(sample)[0]
            decoder.check_failure_rate(min_attempts=_MIN_ATTEMPTS_BEFORE_ABORT)
    decoder.check_failure_rate()
    sample = drop_conflicts(sample)[0]  # a conflict's later copies were skipped as duplicates
    sample = sample.select_rows(
        sorted(range(len(sample)), key=lambda row: compute_sort_key(seed, sample.digests[row]))
    )
    # The built-in images contain no near-duplicates.
    return sample if dataset.origin == BUILT_IN else group_duplicates(sample)


def stream_images(
    dataset: DatasetIndex,
    resize_config: ResizeConfig,
    *,
    distinct: bool = False,
    trained_on: DuplicateIndex = EMPTY_INDEX,
    is_expired: Callable[[], bool] = lambda: False,
) -> Iterator[Sample]:
    """Decode every image in index order, and yield one `Sample` per chunk.

    The next chunk is decoded while the caller processes this one. Unreadable files are recorded in
    `Sample.skipped`.

    Args:
        distinct: Treat the images as a training or test set: skip exact duplicates, and raise
            `ProbeError` if most images are unreadable or none remains. The first copy of an image
            with several labels is still yielded; `drop_conflicts` removes it.
        trained_on: These images, their near-duplicates and the members of their groups are skipped.
        is_expired: Polled after each image. Once it returns True, the stream ends early.
    """
    in_training_group = zip(dataset.entries, trained_on.mark_group_members(dataset), strict=True)
    group_members = {entry.name for entry, is_member in in_training_group if is_member}
    chunk_size = max(1, _CHUNK * DEFAULT_SIDE**2 // max(DEFAULT_SIDE, resize_config.side) ** 2)
    chunks = batched(dataset.entries, chunk_size, strict=False)
    distinct_images = _DistinctImages()
    kept_count = 0
    with open_batch_decoder(dataset, resize_config) as decoder:
        pending = decoder.submit(next(chunks, ()))
        while pending:
            images = decoder.collect(pending, is_expired)
            is_stopped = is_expired()
            pending = [] if is_stopped else decoder.submit(next(chunks, ()))
            causes = [
                cause or ("same group" if entry.name in group_members else None)
                for entry, cause in zip(
                    images.entries, trained_on.classify_duplicates(images), strict=True
                )
            ]
            images = skip_leaked_images(images, causes)
            images = distinct_images.select(images) if distinct else images
            kept_count += len(images)
            yield images
            if is_stopped:
                return
    if distinct:
        decoder.check_failure_rate()
        if not kept_count:
            raise ProbeError(
                f"Every test image in {dataset.origin} is a training image, a near-duplicate of "
                f"one, or in a training group. Test on other images. {LEAKAGE_REMEDY}"
            )


def scan_images(
    dataset: DatasetIndex,
    resize_config: ResizeConfig = ResizeConfig("stretch"),  # noqa: B008 (it is frozen)
) -> Sample:
    """Decode every image, and return the distinct ones, grouped and without their pixels."""
    distinct = _DistinctImages()
    sample = Sample((), (), ())
    for chunk in stream_images(dataset, resize_config):
        sample += replace(distinct.select(chunk), pixels=(), annotations=())
    return group_duplicates(drop_conflicts(sample)[0])


def skip_leaked_images(sample: Sample, causes: Sequence[LeakageCause | None]) -> Sample:
    """Move each image whose item in `causes` is not None to `Sample.skipped`."""
    leaked = (
        Skipped(entry.name, LEAKAGE_REASONS[cause], cause, entry, digest)
        for entry, digest, cause in zip(sample.entries, sample.digests, causes, strict=True)
        if cause
    )
    remaining = sample.select_rows(row for row, cause in enumerate(causes) if not cause)
    return replace(remaining, skipped=(*sample.skipped, *leaked))


def drop_conflicts(sample: Sample) -> tuple[Sample, list[int]]:
    """Skip every copy of each image that `sample.skipped` lists under another label.

    Returns:
        The remaining images, and their indices in `sample`.
    """
    digests = {image.digest for image in sample.skipped if image.cause == "conflict"}
    rows = [row for row, digest in enumerate(sample.digests) if digest not in digests]
    if not digests:
        return sample, rows
    copies: dict[str | None, list[ImageRecord]] = defaultdict(list)
    skipped = []
    for entry, digest in zip(sample.entries, sample.digests, strict=True):
        if digest in digests:
            copies[digest].append(entry)
    for image in sample.skipped:
        if image.entry and image.digest in digests:
            copies[image.digest].append(image.entry)
        else:
            skipped.append(image)
    skipped += [
        _skip_conflict(entry, next(x for x in entries if x.label != entry.label), str(key))
        for key, entries in copies.items()
        for entry in entries
    ]
    return replace(sample.select_rows(rows), skipped=tuple(skipped)), rows


class _DistinctImages:
    """Keeps the first copy of each image over a sequence of batches."""

    def __init__(self) -> None:
        self._first_entries: dict[str, ImageRecord] = {}

    def select(self, batch: Sample) -> Sample:
        """Return `batch` with each repeated image moved to `Sample.skipped`."""
        rows = []
        skipped = list(batch.skipped)
        for row, (entry, digest) in enumerate(zip(batch.entries, batch.digests, strict=True)):
            first = self._first_entries.setdefault(digest, entry)
            if first is entry:
                rows.append(row)
            # Independent annotations of one image always differ slightly, so the first is kept.
            elif entry.label == first.label or isinstance(entry.label, Annotation):
                reason = f"duplicate of {first.name}"
                skipped.append(Skipped(entry.name, reason, "duplicate", entry, digest))
            else:
                skipped.append(_skip_conflict(entry, first, digest))
        return replace(batch.select_rows(rows), skipped=tuple(skipped))


def _skip_conflict(entry: ImageRecord, other: ImageRecord, digest: str) -> Skipped:
    reason = f"the same image is labeled '{format_label(other)}' as {other.name}"
    return Skipped(entry.name, reason, "conflict", entry, digest)
