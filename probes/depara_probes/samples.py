"""A sample of decoded images, with the signatures used for duplicate detection."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from depara_probes.annotation_types import Annotation, Boxes, Mask, serialize_annotation
from depara_probes.dataset import ColumnTitles, Conflict, GroupSource, ImageRecord, compute_digest

NEAR_DUPLICATE_THRESHOLD = 0.85
"""The minimum similarity at which two images are near-duplicates."""
DETAIL_THRESHOLD = 0.8
"""The minimum correlation at which a higher resolution confirms that they are."""
LeakageCause = Literal["exact copy", "near-copy", "same group"]
"""A test image's relation to the training images. Reports store these values."""
SkipCause = Literal["unreadable", "duplicate", "conflict", LeakageCause]


@dataclass(frozen=True)
class Skipped:
    """An image that was excluded.

    Attributes:
        reason: The cause as a phrase, for reports.
        digest: The pixel digest, if the image was decoded.
    """

    path: str
    reason: str
    cause: SkipCause = "unreadable"
    entry: ImageRecord | None = field(default=None, compare=False, repr=False)
    digest: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, eq=False, slots=True)
class ImageSignature:
    """The data that near-duplicate detection compares for one image.

    Attributes:
        luma: The luminance thumbnail, (32, 32).
        chroma: The chrominance thumbnail, (2, 8, 8).
        detail: The luminance at a higher resolution, (64, 64).
        size: The full image's (width, height); for a file, as stored.
        group: The group that the dataset assigns.
        original: A digest shared with the image's near-duplicates; set by duplicate grouping.
        min_similarity: The thumbnail similarity that makes another image its near-duplicate.
        min_detail: The correlation of `detail` that does so too. Duplicate grouping raises both
            where distinct images resemble each other; infinity disables either.
    """

    luma: NDArray[np.uint8] = field(repr=False)
    chroma: NDArray[np.uint8] = field(repr=False)
    detail: NDArray[np.uint8] = field(repr=False)
    size: tuple[int, int]
    group: str | None
    original: str | None = None
    min_similarity: float = NEAR_DUPLICATE_THRESHOLD
    min_detail: float = DETAIL_THRESHOLD

    @property
    def is_matchable(self) -> bool:
        """Whether an image with other pixels can count as a duplicate of this one."""
        return math.isfinite(self.min_detail)


@dataclass(frozen=True, eq=False)
class Sample:
    """Distinct decoded images. Entries, pixels, digests, signatures and annotations are parallel.

    `pixels` may be empty to save memory. `annotations` is empty except for masks and boxes.
    """

    entries: tuple[ImageRecord, ...] = field(repr=False)
    pixels: tuple[NDArray[np.uint8], ...] = field(repr=False)
    digests: tuple[str, ...] = field(repr=False)
    skipped: tuple[Skipped, ...] = ()
    signatures: tuple[ImageSignature, ...] = field(default=(), repr=False)
    annotations: tuple[Mask | Boxes, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    """Messages on annotations that were dropped, each naming its file."""
    group_source: GroupSource | None = None
    """Where the dataset's groups came from."""
    column_titles: ColumnTitles = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.entries)

    def __add__(self, other: Sample) -> Sample:
        return Sample(
            self.entries + other.entries,
            self.pixels + other.pixels,
            self.digests + other.digests,
            self.skipped + other.skipped,
            self.signatures + other.signatures,
            self.annotations + other.annotations,
            self.notes + other.notes,
            self.group_source or other.group_source,
            self.column_titles or other.column_titles,
        )

    @property
    def digest(self) -> str:
        """A hash of the images' pixels and order, independent of file names."""
        return compute_digest("".join(self.digests).encode())

    @property
    def near_duplicate_count(self) -> int:
        """The number of images with a near-duplicate in this sample. A cluster of 3 counts as 3."""
        sizes = Counter(signature.original for signature in self.signatures if signature.original)
        return sum(size for size in sizes.values() if size > 1)

    @property
    def conflicts(self) -> tuple[Conflict, ...]:
        """The images that were skipped because they occur under several labels."""
        copies: dict[str | None, list[ImageRecord]] = defaultdict(list)
        for image in self.skipped:
            if image.cause == "conflict" and image.entry:
                copies[image.digest].append(image.entry)
        return tuple(
            Conflict(tuple(entry.name for entry in entries), tuple(map(format_label, entries)))
            for entries in copies.values()
        )

    @property
    def labels(self) -> list[str | float | tuple[str, ...] | None]:
        """Each image's label as stored in reports; masks and boxes are replaced by a digest."""
        if self.annotations:
            return [compute_digest(serialize_annotation(labels)) for labels in self.annotations]
        return [None if isinstance(e.label, Annotation) else e.label for e in self.entries]

    def select_rows(self, indices: Iterable[int]) -> Self:
        """Return the images at `indices`, in that order."""
        positions = list(indices)
        return replace(
            self,
            entries=tuple(self.entries[i] for i in positions),
            pixels=tuple(self.pixels[i] for i in positions if self.pixels),
            digests=tuple(self.digests[i] for i in positions),
            signatures=tuple(self.signatures[i] for i in positions if self.signatures),
            annotations=tuple(self.annotations[i] for i in positions if self.annotations),
        )


def format_label(entry: ImageRecord) -> str:
    """Format an image-level label for a message. Several classes are joined by commas."""
    return ", ".join(entry.label) if isinstance(entry.label, tuple) else str(entry.label)
