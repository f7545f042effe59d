"""Detect the duplicates and group members of previously used images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from depara_probes.dataset import DatasetIndex
from depara_probes.duplicates.fingerprints import FingerprintIndex
from depara_probes.duplicates.grouping import ensure_grouped, have_different_labels
from depara_probes.duplicates.matching import DuplicateMatcher, compute_source_key
from depara_probes.errors import ProbeError
from depara_probes.groups import (
    SALT_LENGTH,
    hash_groups,
    is_identifier,
    is_subject_name,
    list_group_names,
    normalize_group,
)
from depara_probes.samples import DETAIL_THRESHOLD, LeakageCause, Sample, SkipCause

_MAX_CATEGORY_OVERLAP = 0.9


def list_sample_groups(sample: Sample) -> set[str]:
    """Return the groups of `sample` as they are compared: normalized, if a column or keyword."""
    groups = {signature.group for signature in sample.signatures if signature.group is not None}
    is_column = sample.group_source == "column"
    return {normalize_group(x) if is_column or is_subject_name(x) else x for x in groups}


def find_leaked_groups(causes: Iterable[tuple[str | None, SkipCause | None]]) -> set[str]:
    """Return the groups that contain a training image, whatever they were called in training.

    A group named by a word may be a whole category, which one near-duplicate does not link.

    Args:
        causes: For each image, its group and its relation to the training images.
    """
    return {
        group
        for group, cause in causes
        if group is not None
        if cause == "exact copy" or (cause == "near-copy" and is_identifier(group))
    }


@dataclass(frozen=True, eq=False, repr=False)
class DuplicateIndex:
    """The digests, groups and signatures of images that must be excluded from evaluation.

    It holds no pixels. Build it with `from_samples`.
    """

    digests: frozenset[str]
    _groups: frozenset[str]
    _group_hashes: frozenset[str]
    _keys: frozenset[str]
    _known: Sample
    _fingerprints: FingerprintIndex

    @classmethod
    def from_samples(
        cls,
        *samples: Sample,
        digests: Iterable[str] = (),
        fingerprints: Iterable[str] = (),
        groups: Iterable[str] = (),
    ) -> Self:
        """Build an index.

        Args:
            *samples: Decoded images.
            digests: Pixel digests of further images, which match exact duplicates only.
            fingerprints: Results of `compute_fingerprints` for further images.
            groups: Results of `hash_groups` for the groups of further images.
        """
        known = Sample((), (), ())
        for sample in samples:
            known += replace(ensure_grouped(sample), pixels=(), annotations=())
        fingerprint_index = FingerprintIndex(fingerprints)
        return cls(
            frozenset(digests).union(known.digests),
            frozenset().union(*map(list_sample_groups, samples)),
            frozenset(groups),
            frozenset(filter(None, map(compute_source_key, known.entries)))
            | fingerprint_index.keys,
            known,
            fingerprint_index,
        )

    def mark_group_members(self, dataset: DatasetIndex) -> list[bool]:
        """Return whether each image of `dataset` is in the group of an indexed image.

        Without a group column, every group that an image's path could name is compared. Inferred
        names without an identifier are ignored if they cover nearly all of `dataset`: a split that
        puts every `beagle/` and `poodle/` on both sides treats them as categories.
        """
        if dataset.group_source == "none" or not (self._groups or self._group_hashes):
            return [False] * len(dataset.entries)
        if dataset.group_error:
            raise ProbeError(dataset.group_error)
        is_explicit = dataset.group_source == "column"
        names_by_entry = [
            set(filter(None, [entry.group])) | (set() if is_explicit else list_group_names(entry))
            for entry in dataset.entries
        ]
        normalized = {name: normalize_group(name) for name in set[str]().union(*names_by_entry)}
        names_by_entry = [{*names, *map(normalized.__getitem__, names)} for names in names_by_entry]
        names = list({*normalized, *normalized.values()})
        known = set(self._groups)
        for salt in {group_hash[:SALT_LENGTH] for group_hash in self._group_hashes}:
            hashes = zip(names, hash_groups(names, salt), strict=True)
            known.update(name for name, group_hash in hashes if group_hash in self._group_hashes)
        member_count = sum(not known.isdisjoint(names) for names in names_by_entry)
        is_inferred = dataset.group_source in ("directories", "names")
        if is_inferred and member_count >= _MAX_CATEGORY_OVERLAP * len(names_by_entry):
            known = {name for name in known if is_identifier(name) or "/" in name}
        return [not known.isdisjoint(names) for names in names_by_entry]

    def mark_related(self, sample: Sample) -> list[bool]:
        """Return whether each image duplicates an indexed image, or shares a group with one."""
        groups = [signature.group for signature in sample.signatures]
        entries = [replace(x, group=group) for x, group in zip(sample.entries, groups, strict=True)]
        is_member = self.mark_group_members(
            DatasetIndex(entries, "", group_source=sample.group_source)
        )
        causes = self.classify_duplicates(sample)
        leaked_groups = find_leaked_groups(zip(groups, causes, strict=True))
        return [
            flag or cause is not None or group in leaked_groups
            for flag, cause, group in zip(is_member, causes, groups, strict=True)
        ]

    def mark_duplicates(self, sample: Sample) -> list[bool]:
        """Return whether each image is an exact or near-duplicate of an indexed image."""
        return [relation is not None for relation in self.classify_duplicates(sample)]

    def classify_duplicates(self, sample: Sample) -> list[LeakageCause | None]:
        """Return the duplicate type of each image, or None if it is not a duplicate."""
        near_duplicates = set(self._fingerprints.find_matching(sample.signatures))
        for match in self._matcher.find_matches(sample.signatures):
            # A similar image with another label is a hard example, unless it is the same image.
            is_hard_example = match.detail < DETAIL_THRESHOLD and have_different_labels(
                sample.entries[match.query], self._known.entries[match.known]
            )
            signatures = sample.signatures[match.query], self._known.signatures[match.known]
            if match.is_duplicate(*signatures) and not is_hard_example:
                near_duplicates.add(match.query)
        causes: list[LeakageCause | None] = []
        for index, (entry, digest) in enumerate(zip(sample.entries, sample.digests, strict=True)):
            if digest in self.digests:
                causes.append("exact copy")
            elif sample.signatures[index].is_matchable and (
                index in near_duplicates
                or digest in self._fingerprints.digests
                or compute_source_key(entry) in self._keys
            ):
                causes.append("near-copy")
            else:
                causes.append(None)
        return causes

    @cached_property
    def _matcher(self) -> DuplicateMatcher:
        return DuplicateMatcher(self._known.signatures)


EMPTY_INDEX = DuplicateIndex.from_samples()
