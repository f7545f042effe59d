"""Group near-duplicate images, with thresholds that are calibrated on the set itself.

Distinct images from a fixed camera, of one form or of one digit are as similar as copies of a
photograph. Three signs show that a class is like that: its images match across labels, one cluster
covers most of it, or many of its images narrowly fail to match. Its matches must then be confirmed
at a higher resolution. The frames of a video show the same signs, but match in name order.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from depara_probes.annotation_types import Annotation
from depara_probes.dataset import ImageRecord
from depara_probes.duplicates.matching import DuplicateMatcher, Match, compute_source_key
from depara_probes.samples import (
    DETAIL_THRESHOLD,
    NEAR_DUPLICATE_THRESHOLD,
    ImageSignature,
    Sample,
)

type IndexPair = tuple[int, int]

_MIN_EVIDENCE_COUNT = 3  # images of a class that must show a sign
_MIN_CROSS_LABEL_FRACTION = 0.1  # of a class's matched images
_MIN_NEAR_MISS_FRACTION = 0.25
_MIN_NOISY_MATCH_FRACTION = 0.1
_MAX_CLASS_FRACTION = 0.6
_MAX_TRUSTED_CLUSTER_SIZE = 12  # this many versions of one image are plausible in any set
_MAX_TRUSTED_CLASS_CLUSTER_SIZE = 4  # and this many even where they are most of a class
_MAX_LINKED_GROUPS = 2  # by the exact duplicates of one image, besides its own
_STRICT_SIMILARITY = 0.95
_STRICT_DETAIL = 0.98
_MIN_SEQUENCE_LENGTH = 8
_SEQUENCE_WINDOW = 5
_MIN_SEQUENCE_FRACTION = 0.8


def group_duplicates(sample: Sample) -> Sample:
    """Assign near-duplicates the same `group`, merging any groups that they already have.

    The images and their order are unchanged. Pixels are not needed.
    """
    signatures = sample.signatures
    matches = []
    if any(signature.is_matchable for signature in signatures):
        matches = list(DuplicateMatcher(signatures).find_matches())
        signatures = _calibrate_thresholds(sample, matches)
    duplicate_pairs = [
        match[:2]
        for match in matches
        if match.is_duplicate(signatures[match.query], signatures[match.known])
    ]
    duplicate_pairs += _link_equal_keys(
        compute_source_key(entry) if signature.is_matchable else None
        for entry, signature in zip(sample.entries, sample.signatures, strict=True)
    )
    originals = list(sample.digests)
    for indices in _find_clusters(len(sample), duplicate_pairs):
        original = min(originals[index] for index in indices)
        for index in indices:
            originals[index] = original
    entries = list(sample.entries)
    group_pairs = _link_equal_keys(entry.group for entry in entries)
    group_pairs += _link_groups_of_exact_duplicates(sample)
    for indices in _find_clusters(len(sample), duplicate_pairs + group_pairs):
        groups = [group for index in indices if (group := entries[index].group) is not None]
        name = min(groups, default=f"copies-{originals[indices[0]]}")
        for index in indices:
            entries[index] = replace(entries[index], group=name)
    marked = (
        replace(signature, original=original)
        for signature, original in zip(signatures, originals, strict=True)
    )
    return replace(sample, entries=tuple(entries), signatures=tuple(marked))


def _link_groups_of_exact_duplicates(sample: Sample) -> list[IndexPair]:
    """Pair each image with a member of every group in which an exact duplicate was skipped.

    An image that is in many groups is a blank or a placeholder, and links none.
    """
    rows_by_group = {signature.group: row for row, signature in enumerate(sample.signatures)}
    groups_by_digest = defaultdict(set)
    for image in sample.skipped:
        if image.cause == "duplicate" and image.entry and image.entry.group is not None:
            groups_by_digest[image.digest].add(image.entry.group)
    return [
        (row, rows_by_group[group])
        for row, digest in enumerate(sample.digests)
        if len(groups_by_digest[digest]) <= _MAX_LINKED_GROUPS
        for group in groups_by_digest[digest] & rows_by_group.keys()
    ]


def ensure_grouped(sample: Sample) -> Sample:
    """Apply `group_duplicates` to `sample`, unless it has been applied already."""
    is_grouped = all(signature.original for signature in sample.signatures)
    return sample if is_grouped else group_duplicates(sample)


def have_different_labels(first: ImageRecord, second: ImageRecord) -> bool:
    """Return whether both images have an image-level label, and these differ."""
    labels = first.label, second.label
    is_comparable = not any(label is None or isinstance(label, Annotation) for label in labels)
    return is_comparable and first.label != second.label


def _calibrate_thresholds(sample: Sample, matches: Sequence[Match]) -> tuple[ImageSignature, ...]:
    """Return the signatures, with raised thresholds in each class of look-alike images."""
    entries = sample.entries
    classes = [entry.label if isinstance(entry.label, str) else None for entry in entries]
    class_sizes = Counter(classes)
    name_ranks = _rank_names(entries)
    close = [match for match in matches if match.similarity >= NEAR_DUPLICATE_THRESHOLD]
    clusters = _find_clusters(len(sample), [match[:2] for match in close])
    frames: set[int] = set()
    for indices in clusters:
        if _is_sequence(
            [sample.signatures[i] for i in sorted(indices, key=name_ranks.__getitem__)]
        ):
            frames.update(indices)
    close = [match for match in close if match.query not in frames]

    def count_images(subset: Iterable[Match]) -> Counter[str | None]:
        return Counter(classes[index] for index in {i for match in subset for i in match[:2]})

    def find_classes(
        evidence: Iterable[Match], totals: Counter[str | None], min_fraction: float
    ) -> set[str | None]:
        return {
            name
            for name, count in count_images(evidence).items()
            if count >= max(_MIN_EVIDENCE_COUNT, min_fraction * totals[name])
        }

    def find_covered_classes(subset: Iterable[Match], max_cluster_size: int) -> set[str | None]:
        return {
            name
            for indices in _find_clusters(len(sample), [match[:2] for match in subset])
            for name, count in Counter(classes[index] for index in indices).items()
            if count > max(max_cluster_size, _MAX_CLASS_FRACTION * class_sizes[name])
        }

    cluster_ids = {index: indices[0] for indices in clusters for index in indices}
    near_misses = (
        match
        for match in matches
        if cluster_ids.get(match.query, match.query) != cluster_ids.get(match.known, match.known)
        and abs(name_ranks[match.query] - name_ranks[match.known]) > 1
        and not _share_group(sample.signatures[match.query], sample.signatures[match.known])
    )
    cross_label = (
        match
        for match in close
        if match.detail < DETAIL_THRESHOLD
        and have_different_labels(entries[match.query], entries[match.known])
    )
    has_classes = None not in class_sizes
    similar = find_classes(near_misses, class_sizes, _MIN_NEAR_MISS_FRACTION)
    look_alike = find_classes(cross_label, count_images(close), _MIN_CROSS_LABEL_FRACTION)
    look_alike |= find_covered_classes(
        close, _MAX_TRUSTED_CLASS_CLUSTER_SIZE if has_classes else _MAX_TRUSTED_CLUSTER_SIZE
    )
    # Where distinct images differ only by faint noise, or not at all, confirmation fails too.
    noisy_matches = (match for match in close if DETAIL_THRESHOLD <= match.detail < _STRICT_DETAIL)
    noisy = look_alike & find_classes(noisy_matches, class_sizes, _MIN_NOISY_MATCH_FRACTION)
    identical = find_covered_classes(
        (match for match in close if match.detail >= _STRICT_DETAIL), _MAX_TRUSTED_CLUSTER_SIZE
    )
    min_similarity = dict.fromkeys(similar, _STRICT_SIMILARITY) | dict.fromkeys(
        look_alike, math.inf
    )
    min_detail = dict.fromkeys(noisy, _STRICT_DETAIL) | dict.fromkeys(identical, math.inf)
    return tuple(
        signature
        if index in frames or name not in min_similarity
        else replace(
            signature,
            min_similarity=max(signature.min_similarity, min_similarity[name]),
            min_detail=max(signature.min_detail, min_detail.get(name, 0)),
        )
        for index, (name, signature) in enumerate(zip(classes, sample.signatures, strict=True))
    )


def _is_sequence(signatures: Sequence[ImageSignature]) -> bool:
    """Return whether most consecutive images are closer than those a few positions apart."""
    if len(signatures) < _MIN_SEQUENCE_LENGTH:
        return False
    lumas = np.array([signature.luma.ravel() for signature in signatures], np.float32)
    distances = np.full((len(lumas), 2, _SEQUENCE_WINDOW), np.inf)  # image, direction, lag
    for lag in range(1, _SEQUENCE_WINDOW + 1):
        lag_distances = np.linalg.norm(lumas[lag:] - lumas[:-lag], axis=1)
        distances[:-lag, 0, lag - 1] = distances[lag:, 1, lag - 1] = lag_distances
    second_nearest = np.sort(distances.reshape(len(lumas), -1), axis=1)[:, 1]
    is_nearest = distances[:-1, 0, 0] <= np.maximum(second_nearest[:-1], second_nearest[1:])
    return bool(is_nearest.mean() >= _MIN_SEQUENCE_FRACTION)


def _rank_names(entries: Sequence[ImageRecord]) -> list[int]:
    """Return each image's position when sorted by name, with `2.jpg` before `10.jpg`."""
    keys = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name) for entry in entries]
    return [int(rank) for rank in np.argsort(sorted(range(len(keys)), key=keys.__getitem__))]


def _share_group(first: ImageSignature, second: ImageSignature) -> bool:
    return first.group is not None and first.group == second.group


def _link_equal_keys(keys: Iterable[Hashable | None]) -> list[IndexPair]:
    """Return index pairs that connect the positions with equal keys, ignoring None."""
    first_index: dict[Hashable, int] = {}
    return [
        (first_index.setdefault(key, index), index)
        for index, key in enumerate(keys)
        if key is not None
    ]


def _find_clusters(count: int, pairs: Sequence[IndexPair]) -> list[list[int]]:
    """Return the connected components with at least two of the `count` nodes, in index order."""
    if not pairs:
        return []
    from scipy.sparse import coo_array, csgraph  # slow to import, and most sets have no pairs

    graph = coo_array((np.ones(len(pairs)), tuple(np.transpose(pairs))), shape=(count, count))
    members = defaultdict(list)
    for index, component in enumerate(csgraph.connected_components(graph, directed=False)[1]):
        members[component].append(index)
    return [indices for indices in members.values() if len(indices) > 1]
