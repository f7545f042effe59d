"""The index of a dataset: its image records, labels, groups and splits."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

from depara_probes.annotation_types import Annotation

TaskName = Literal["classification", "regression", "multilabel", "segmentation", "detection"]
MULTI_CLASS_PER_IMAGE_TASKS: tuple[TaskName, ...] = ("multilabel", "segmentation", "detection")
"""The task types in which an image may contain any number of classes, at any position."""
DENSE_TASKS: tuple[TaskName, ...] = ("segmentation", "detection")
Split = Literal["train", "val", "test"]
HOLDOUT_ORDER: tuple[Split | None, ...] = (None, "train", "val", "test")
"""An image that is listed in several splits belongs to the last of them."""
GroupSource = Literal["column", "directories", "names", "none"]


BUILT_IN = "built-in"
"""The `DatasetIndex.origin` of the built-in probe."""


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """A reference to an image that has not been decoded.

    Attributes:
        name: The display name used in reports.
        source: An absolute path, or a function that returns the image.
        label: A class, a regression target, a tuple of classes, or a mask or box reference.
        group: Identifies correlated images, such as those of one patient.
        split: The split that the dataset assigns, if any.
        is_testable: False if its class is a single group, so that no metric may count it.
    """

    name: str
    source: str | Callable[[], object] = field(repr=False)
    label: str | float | tuple[str, ...] | Annotation | None = None
    group: str | None = None
    split: Split | None = None
    is_testable: bool = True

    @property
    def class_name(self) -> str:
        """The label if it is a single class, and otherwise an empty string."""
        return self.label if isinstance(self.label, str) else ""

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes known to occur in the image."""
        label = self.label
        if isinstance(label, Annotation):
            return tuple(label.classes[index] for index in sorted(label.present_classes or ()))
        return label if isinstance(label, tuple) else (label,) if isinstance(label, str) else ()


type ColumnTitles = Mapping[str, tuple[str, ...]]
"""The titles of a training table's `label` and `group` columns, which held-out tables share."""


@dataclass(frozen=True)
class TableColumns:
    """The column titles of the table in `file`.

    Attributes:
        used: Titles by role: path, label, group or split.
        unused: The remaining titles.
    """

    file: str
    used: Mapping[str, tuple[str, ...]]
    unused: tuple[str, ...]


def get_column_titles(tables: Sequence[TableColumns]) -> ColumnTitles:
    """Return the label and group titles of the first of `tables`, which has training images."""
    used = tables[0].used if tables else {}
    return {role: used[role] for role in ("label", "group") if role in used}


@dataclass(frozen=True)
class Conflict:
    """One image under several labels. `images` and `labels` are parallel, one item per copy."""

    images: tuple[str, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True)
class UnclaimedFile:
    """A file of the dataset's directory that the chosen reading does not use.

    Attributes:
        name: The path relative to that directory.
        reason: A plural noun phrase for files of its type, such as "images with no label".
        is_blocking: Whether it could change the labels or the splits.
    """

    name: str
    reason: str
    is_blocking: bool = False


@dataclass(frozen=True)
class DatasetSummary:
    """The counts of a `DatasetIndex`. `splits` and `groups` omit images that have none."""

    images: int
    classes: Mapping[str, int]
    """The image count of each class."""
    splits: Mapping[Split, int]
    groups: int
    tables: tuple[TableColumns, ...]
    task: TaskName | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class DatasetIndex:
    """Every image of a source. `origin` is its display name; `task` is None if unlabeled."""

    entries: Sequence[ImageRecord] = field(repr=False)
    origin: str
    task: TaskName | None = None
    tables: tuple[TableColumns, ...] = ()
    classes: tuple[str, ...] = ()
    """All classes of the source, kept by `select_splits`. Masks and boxes index into them."""
    notes: tuple[str, ...] = ()
    """Messages on how the labels were parsed and what was excluded."""
    documents: tuple[str, ...] = ()
    """The dataset-wide annotation and class-name files that were read, excluding tables."""
    read_options: Mapping[str, str] = field(default_factory=dict)
    """For masks and boxes, the arguments of `list_labeled_images` that reproduce this index."""
    duplicates: str = "auto"
    """`exact` if only identical pixels count as duplicates."""
    group_source: GroupSource | None = None
    """Where the groups came from; `none` if the user disabled them."""
    group_error: str | None = None
    """Why the groups of unlabeled images could not be read. Raised only if they are compared."""
    claimed: frozenset[str] = field(default=frozenset(), repr=False)
    """The absolute paths of the files that this reading explains, other than its own images."""
    excluded: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    """The absolute paths of the files that it leaves out, by reason (a plural noun phrase)."""
    conflicts: tuple[Conflict, ...] = ()
    """The images that were left out because the label files give them several labels."""
    unclaimed: tuple[UnclaimedFile, ...] = field(default=(), repr=False)
    """The files of the directory that are neither images of the dataset nor `claimed`."""

    @property
    def summary(self) -> DatasetSummary:
        """The image, class, split and group counts, and the table columns that were read."""
        classes = Counter(name for entry in self.entries for name in entry.classes)
        splits = Counter(entry.split for entry in self.entries)
        return DatasetSummary(
            len(self.entries),
            {name: classes[name] for name in self.classes or sorted(classes) if classes[name]},
            {split: splits[split] for split in get_args(Split) if splits[split]},
            len({entry.group for entry in self.entries} - {None}),
            self.tables,
            self.task,
            self.notes,
        )

    def select_splits(self, *splits: Split | None) -> Self:
        """Return the index restricted to `splits`; None selects entries without a split."""
        return replace(self, entries=[entry for entry in self.entries if entry.split in splits])


def compute_digest(data: bytes) -> str:
    """Return the first 16 hex digits of the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()[:16]


def assign_group_ids(groups: Iterable[str | None]) -> list[int]:
    """Encode `groups` as integers from 0. Each None becomes a singleton group."""
    group_ids: dict[object, int] = {}
    keys = (index if group is None else group for index, group in enumerate(groups))
    return [group_ids.setdefault(key, len(group_ids)) for key in keys]
