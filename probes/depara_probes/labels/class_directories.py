"""Find the directory level that names the classes, below any splits, folds and wrappers."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from depara_probes.dataset import Split
from depara_probes.discovery import File
from depara_probes.errors import (
    AmbiguousLayoutError,
    NoLabelsError,
    ProbeError,
    format_truncated_list,
)
from depara_probes.groups import is_subject_name
from depara_probes.label_values import LabeledImage, LabelReading
from depara_probes.labels.class_evidence import find_possible_split, is_union_directory
from depara_probes.name_splits import find_abbreviated_splits
from depara_probes.paths import (
    WRAPPER_DIRECTORY_PATTERN,
    FileTree,
    find_split_in_name,
    parse_split_name,
    partition_split_name,
)

DIRECTORY_LABEL_COLUMN = "folder"
"""The `--label-column` value that selects the class directories."""
SUBDIRECTORY_LABEL_COLUMN = "subfolder"
"""The `--label-column` value that selects the level below them, as in `DOMAIN/CLASS/`."""
_DATASET_WORD_PATTERN = re.compile(r"set|data|images", re.IGNORECASE)
_SHARD_PATTERN = re.compile(
    r"(.*[ _-])?(part|batch|shard|chunk|fold|split|images?|imgs?)[ _-]?\d+", re.IGNORECASE
)
_UNLABELED_PATTERN = re.compile(
    r"_*((no|without)[ _-]?labels?|unsup(ervised)?|to[ _-]?(be[ _-]?)?"
    r"(do|label(l?ed)?|annotated?|sort(ed)?|predict(ed)?|classif(y|ied)|review(ed)?)"
    r"|(un|not[ _-]?)(labell?ed|annotated|sorted|categori[sz]ed)([ _-].*|data|images|set)?)",
    re.IGNORECASE,
)
# These are classes beside their opposites, or with `--label-column folder`.
_UNASSIGNED_PATTERN = re.compile(
    r"_*(?:un|not[ _-]?)(classified|assigned|tagged|reviewed|identified)(?:[ _-]?(?:data|images))?",
    re.IGNORECASE,
)
_DOCUMENTATION_PATTERN = re.compile(
    r"docs?|assets|fig(ure)?s|images?|imgs?|static|screenshots|readme.*|examples?|demo|media",
    re.IGNORECASE,
)
_NUMBERED_CLASS_PATTERN = re.compile(
    r"(class|label|category|grade|level|type)[ _-]?\d+|n\d{8}|\d+[ ._-][a-z].{2,}", re.IGNORECASE
)
_SERIAL_NAME_PATTERN = re.compile(r".*(\d.*|[ _-][a-z])", re.IGNORECASE)
_MAX_STRAY_FRACTION = 0.1
_MAX_STRAY_COUNT = 10
_MIN_UNION_FRACTION = 0.8  # of the images of the other directories


@dataclass
class _Directory:
    """A directory that has images at some depth. `image_count` includes its subdirectories."""

    parts: tuple[str, ...]
    images: list[tuple[str, str]] = field(default_factory=list)
    children: list[_Directory] = field(default_factory=list)
    image_count: int = 0

    @property
    def name(self) -> str:
        return self.parts[-1].strip() if self.parts else ""

    @property
    def path(self) -> str:
        return "".join(f"{part}/" for part in self.parts)

    @property
    def child_names(self) -> set[str]:
        return {child.name.lower() for child in self.children}

    def list_images(self) -> list[tuple[str, str]]:
        """Return the images at any depth."""
        return [image for directory in self.walk() for image in directory.images]

    def walk(self) -> Iterator[_Directory]:
        """Yield this directory and all directories below it."""
        yield self
        for child in self.children:
            yield from child.walk()


def read_class_directories(tree: FileTree, origin: str, label_column: str | None) -> LabelReading:
    """Label each image of `tree` by its class directory.

    A few images outside the class directories, such as a README's figures, stay unclaimed.

    Args:
        origin: The dataset's display name in error messages.
        label_column: The value of `--label-column`, which may select a directory level.

    Raises:
        AmbiguousLayoutError: Several directory levels could name the classes.
        ProbeError: Many images outside the test split have no class directory.
    """
    reader = _ClassDirectoryReader(origin, label_column)
    reader.read_directory(_build_directory_tree(tree), None)
    strays = reader.unlabeled_images
    labeled_count = len(reader.reading.images)
    max_stray_count = max(_MAX_STRAY_COUNT, _MAX_STRAY_FRACTION * labeled_count)
    if reader.has_unlabeled_split or len(strays) > max_stray_count:
        names = format_truncated_list([name for name, _ in strays])
        raise (ProbeError if labeled_count else NoLabelsError)(
            f"{origin}: images that are not in a class directory have no label ({len(strays)}): "
            f"{names}. Move them into one, pass a CSV with the columns path and label, pass "
            "their masks with --masks, or exclude them with --ignore-files."
        )
    return reader.reading


def _build_directory_tree(tree: FileTree) -> _Directory:
    directories: dict[tuple[str, ...], _Directory] = {(): _Directory(())}
    for parts, images in tree.items():
        for depth in range(len(parts) + 1):
            prefix = parts[:depth]
            if prefix not in directories:
                directories[prefix] = _Directory(prefix)
                directories[prefix[:-1]].children.append(directories[prefix])
            directories[prefix].image_count += len(images)
        directories[parts].images = images
    return directories[()]


class _ClassDirectoryReader:
    """Descends from the root to the class directories, and collects their images in `reading`."""

    def __init__(self, origin: str, label_column: str | None) -> None:
        self.reading = LabelReading()
        self.unlabeled_images: list[tuple[str, str]] = []
        self.has_unlabeled_split = False
        self._origin = origin
        self._label_column = label_column

    def read_directory(self, directory: _Directory, split: Split | None) -> None:
        """Read a directory at or above the parent of the classes, whose images have no label."""
        children = self._drop_unlabeled(directory.children, split)
        if split == "test":  # competitions publish their test images without labels
            self.reading.exclude("test images with no label", directory.images)
        else:
            self.has_unlabeled_split |= bool(directory.images and not children)
            self.unlabeled_images += directory.images
        splits = self._find_splits(children, split)
        for child in children:
            if child.name in splits:
                self.read_directory(child, "test" if split == "test" else splits[child.name])
        others = [child for child in children if child.name not in splits]
        if set(splits.values()) - {"test"}:
            self._check_split_siblings(others, [c for c in children if c.name in splits])
        elif others:
            self._read_level(others, split)

    def _drop_unlabeled(self, children: list[_Directory], split: Split | None) -> list[_Directory]:
        """Exclude the directories that annotation tools use for images without a label."""
        labeled = []
        flat_names = {child.name.lower() for child in children if not child.children}
        is_explicit = self._label_column == DIRECTORY_LABEL_COLUMN
        for child in children:
            is_placeholder = split == "test" and len(children) == 1 and child.name == "unknown"
            negation = _UNASSIGNED_PATTERN.fullmatch(child.name)
            is_unassigned = negation and not (is_explicit or negation[1].lower() in flat_names)
            if is_placeholder or is_unassigned or _UNLABELED_PATTERN.fullmatch(child.name):
                self.reading.exclude(f"the unlabeled images in {child.path}", child.list_images())
            else:
                labeled.append(child)
        return labeled

    def _find_splits(self, children: list[_Directory], split: Split | None) -> dict[str, Split]:
        """Return the split of each of `children` that is one, by name. `split` is the parent's."""
        nested = [child.name for child in children if child.children]
        abbreviated = find_abbreviated_splits(child.name for child in children)
        has_one_family = len({rest for _, rest in abbreviated.values()}) == 1
        if has_one_family and not split and abbreviated.keys() & nested:
            return {name: found for name, (found, _) in abbreviated.items()}
        # Names such as seg_train and seg_test are splits only together: blood_test is a class.
        affixed = {find_split_in_name(child.name) for child in children}
        if None in affixed or not nested:
            affixed = set(map(find_split_in_name, nested))
        has_affixes = len(affixed - {None}) > 1
        parse_split = find_split_in_name if has_affixes else parse_split_name
        splits = {child.name: found for child in children if (found := parse_split(child.name))}
        others = [child for child in children if child.name not in splits]
        if split:
            return splits if len(splits) == len(nested) == len(children) > 1 else {}
        if not others:
            return splits
        if set(splits.values()) == {"test"}:
            return {
                child.name: "test"
                for child in children
                if child.name in splits and _is_test_split(child, others)
            }
        # A lone train/ beside bus/, or valid/ beside invalid/, is a class.
        return splits if len(splits) > 1 or splits.keys() & nested else {}

    def _check_split_siblings(self, others: list[_Directory], splits: list[_Directory]) -> None:
        """Raise if one of the directories beside the `splits` could be a split or a class."""
        classes = {image.label.lower() for image in self.reading.images} if others else set()
        split_image_count = sum(split.image_count for split in splits)
        for other in others:
            has_classes = any(directory.name.lower() in classes for directory in other.walk())
            is_large = other.image_count > _MAX_STRAY_FRACTION * split_image_count
            is_documentation = _DOCUMENTATION_PATTERN.fullmatch(other.name)
            if has_classes or (is_large and len(splits) == 1 and not is_documentation):
                raise AmbiguousLayoutError(
                    f"{self._origin}: {splits[0].path} looks like a split, but {other.path} "
                    f"beside it does not. Pass --ignore-files {other.path}, pass one split's "
                    "directory, or pass a CSV with the columns path and label."
                )

    def _read_level(self, siblings: list[_Directory], split: Split | None) -> None:
        """Read `siblings`, which are not splits, as wrappers, shards or classes."""
        siblings = self._drop_union(_drop_documentation(siblings))
        is_explicit = self._label_column == DIRECTORY_LABEL_COLUMN
        are_shards = all(_SHARD_PATTERN.fullmatch(sibling.name) for sibling in siblings)
        if are_shards and (not is_explicit or all(sibling.children for sibling in siblings)):
            self._read_shards(siblings, split)
        elif wrapper := _find_wrapper(siblings, split):
            self.read_directory(wrapper, split)
        elif self._label_column == SUBDIRECTORY_LABEL_COLUMN:
            for sibling in siblings:
                self._read_subdirectory_classes(sibling, split)
        elif not is_explicit and (affixes := _partition_split_affixes(siblings)):
            for sibling, (affix, label) in zip(siblings, affixes, strict=True):
                self._read_class(sibling, "test" if split == "test" else affix, None, label)
        else:
            if not is_explicit:
                self._reject_nested_copy(siblings)
                self._reject_crossed_levels(siblings)
                if not split:
                    self._reject_possible_splits(siblings)
            for sibling in siblings:
                self._read_class(sibling, split, None)

    def _drop_union(self, siblings: list[_Directory]) -> list[_Directory]:
        """Exclude a directory such as `all/` that holds copies of the classes beside it."""
        largest = max(siblings, key=lambda sibling: sibling.image_count)
        others = [sibling for sibling in siblings if sibling is not largest]
        other_count = sum(other.image_count for other in others)
        if len(others) < 2 or len(largest.images) < _MIN_UNION_FRACTION * other_count:
            return siblings
        class_files = [File(*image) for other in others for image in other.list_images()]
        if not is_union_directory(largest.name, [File(*x) for x in largest.images], class_files):
            return siblings
        self.reading.exclude(f"the copies in {largest.path}", largest.list_images())
        return others

    def _reject_possible_splits(self, siblings: list[_Directory]) -> None:
        """Raise if one of `siblings` could hold test images rather than a class."""
        name = find_possible_split({sibling.name: sibling.list_images() for sibling in siblings})
        is_retrieval = {"query", "gallery"} <= {sibling.name.lower() for sibling in siblings}
        for sibling in siblings:
            if sibling.name == name or (is_retrieval and sibling.name.lower() == "query"):
                raise AmbiguousLayoutError(
                    f"{self._origin}: {sibling.path} could be a class, or hold test images. Pass "
                    f"--label-column {DIRECTORY_LABEL_COLUMN} if it is a class, or else "
                    f"--ignore-files '{sibling.path}'."
                )

    def _read_shards(self, shards: list[_Directory], split: Split | None) -> None:
        """Merge folds or parts, each of which has its own class directories."""
        names = format_truncated_list([shard.path for shard in shards])
        if not any(shard.children for shard in shards) and split != "test":
            raise NoLabelsError(
                f"{self._origin}: {names} look like parts of the dataset, and their images have "
                "no labels. Pass a CSV with the columns path and label or, if they are classes, "
                f"--label-column {DIRECTORY_LABEL_COLUMN}."
            )
        are_folds = len(shards) > 1 and re.search("fold|split", shards[0].name, re.IGNORECASE)
        if are_folds and len(self._find_splits(shards[0].children, None)) > 1:
            raise AmbiguousLayoutError(
                f"{self._origin}: each of {names} has its own splits, so the test images of one "
                "are training images of another. Pass one of them."
            )
        self.reading.notes.append(f"Merged {names}, whose subdirectories are the classes.")
        for shard in shards:
            self.read_directory(shard, split)

    def _reject_nested_copy(self, siblings: list[_Directory]) -> None:
        """Raise if one of `siblings` has all the others as its subdirectories."""
        names = {sibling.name.lower() for sibling in siblings}
        for sibling in siblings:
            if len(names) > 2 and names <= sibling.child_names | {sibling.name.lower()}:
                raise AmbiguousLayoutError(
                    f"{self._origin}: {sibling.path} repeats the class directories beside it. "
                    f"Pass it alone, or pass --ignore-files '{sibling.path}*'."
                )

    def _reject_crossed_levels(self, siblings: list[_Directory]) -> None:
        """Raise if `siblings` share subdirectory names that could be the classes instead."""
        subdirectories = [list(_iter_named_subdirectories(sibling)) for sibling in siblings]
        children = [child for directories in subdirectories for child in directories]
        counts = Counter(name for group in subdirectories for name in {x.name for x in group})
        shared = sorted(name for name, count in counts.items() if count > 1)
        shared_image_count = sum(child.image_count for child in children if counts[child.name] > 1)
        if len(shared) < 2 or 2 * shared_image_count < sum(s.image_count for s in siblings):
            return
        has_serial_children = all(map(_is_serial_name, shared)) and shared != ["0", "1"]
        has_serial_siblings = all(_is_serial_name(sibling.name) for sibling in siblings)
        # If both levels are numbered, the groups have a keyword, or outnumber the classes.
        could_be_classes = not is_subject_name(shared[0]) and (
            shared[0].isdecimal()
            or len(shared) <= len(siblings)
            or is_subject_name(siblings[0].name)
        )
        if has_serial_children and not (has_serial_siblings and could_be_classes):
            return  # such as CLASS/patient_07/
        raise AmbiguousLayoutError(
            f"{self._origin}: the classes could be "
            f"{format_truncated_list([sibling.name for sibling in siblings])} "
            f"(--label-column {DIRECTORY_LABEL_COLUMN}), or their subdirectories "
            f"{format_truncated_list(shared)} (--label-column {SUBDIRECTORY_LABEL_COLUMN})."
        )

    def _read_subdirectory_classes(self, directory: _Directory, split: Split | None) -> None:
        """Read `directory` as a domain or, if its name is numbered, as a group."""
        self.unlabeled_images += directory.images
        group = directory.name if _is_serial_name(directory.name) else None
        for child in self._drop_unlabeled(list(_iter_named_subdirectories(directory)), None):
            inner_splits = map(parse_split_name, child.parts[len(directory.parts) : -1])
            self._read_class(child, split or next(filter(None, inner_splits), None), group)

    def _read_class(
        self, directory: _Directory, split: Split | None, group: str | None, label: str = ""
    ) -> None:
        """Label all images below `directory` with `label`, which defaults to its name."""
        label = label or directory.name
        for descendant in directory.walk():
            parts = descendant.parts[len(directory.parts) :]
            inner_splits = (_parse_class_split(part, label) for part in parts)
            image_split = split or next(filter(None, inner_splits), None)
            location = f"{self._origin}, directory {descendant.path}"
            self.reading.images += [
                LabeledImage(name, path, label, location, group, image_split)
                for name, path in descendant.images
            ]


def _parse_class_split(name: str, label: str) -> Split | None:
    """Return the split of a subdirectory of the class `label`, such as `test/` or `cat_test/`."""
    split, remainder = partition_split_name(name)
    return split if remainder.lower() == label.lower() else parse_split_name(name)


def _partition_split_affixes(siblings: list[_Directory]) -> list[tuple[Split | None, str]]:
    """Return each (split, class) if all names join the two, as `cat_train` and `cat_test` do."""
    abbreviated = find_abbreviated_splits(sibling.name for sibling in siblings)
    affixes = [abbreviated.get(x.name) or partition_split_name(x.name) for x in siblings]
    splits, labels = zip(*affixes, strict=True)
    return affixes if all(splits) and all(labels) and 1 < len(set(labels)) < len(siblings) else []


def _iter_named_subdirectories(directory: _Directory) -> Iterator[_Directory]:
    """Yield the nearest directories below `directory` that are neither splits nor wrappers."""
    abbreviated = find_abbreviated_splits(child.name for child in directory.children)
    for child in directory.children:
        is_split = parse_split_name(child.name) or child.name in abbreviated
        if is_split or WRAPPER_DIRECTORY_PATTERN.fullmatch(child.name):
            yield from _iter_named_subdirectories(child)
        else:
            yield child


def _is_serial_name(name: str) -> bool:
    """Return whether `name` enumerates a group, as `patient_07`, `2024` and `sample_a` do."""
    return bool(_SERIAL_NAME_PATTERN.fullmatch(name)) and not _NUMBERED_CLASS_PATTERN.fullmatch(
        name
    )


def _is_test_split(directory: _Directory, others: list[_Directory]) -> bool:
    """Return whether `test/` beside `others` is a split, unlike in `control/ placebo/ test/`."""
    names = {other.name.lower() for other in others}
    for other in others:
        if _SHARD_PATTERN.fullmatch(other.name) or WRAPPER_DIRECTORY_PATTERN.fullmatch(other.name):
            return True
    return bool(
        directory.child_names & names
        or _DATASET_WORD_PATTERN.search(directory.name)
        or any(map(WRAPPER_DIRECTORY_PATTERN.fullmatch, directory.child_names))
    )


def _drop_documentation(siblings: list[_Directory]) -> list[_Directory]:
    """Remove directories such as `docs/` that are much smaller than the others."""
    counts = [s.image_count for s in siblings if not _DOCUMENTATION_PATTERN.fullmatch(s.name)]
    min_count = min(_MAX_STRAY_COUNT * 2, median(counts) / 2) if counts else 0
    return [
        sibling
        for sibling in siblings
        if sibling.image_count > min_count or not _DOCUMENTATION_PATTERN.fullmatch(sibling.name)
    ]


def _find_wrapper(siblings: list[_Directory], split: Split | None) -> _Directory | None:
    """Return the one of `siblings` that contains the dataset, such as `images/`, or None."""
    largest = max(siblings, key=lambda sibling: sibling.image_count)
    other_count = sum(sibling.image_count for sibling in siblings) - largest.image_count
    if other_count > _MAX_STRAY_FRACTION * largest.image_count:
        return None
    if WRAPPER_DIRECTORY_PATTERN.fullmatch(largest.name):
        return largest if largest.children or not other_count else None
    if split:  # archives often repeat the split's name, as in seg_train/seg_train/
        is_repeated = find_split_in_name(largest.name) == split and not other_count
        return largest if is_repeated and (largest.children or split == "test") else None
    child_splits = [child for child in largest.children if find_split_in_name(child.name)]
    if child_splits:
        is_split_by_class = any(
            find_split_in_name(child.name)
            for sibling in siblings
            if sibling is not largest
            for child in sibling.children
        )
        has_classes = any(child.children for child in child_splits)
        return largest if has_classes and not is_split_by_class else None
    are_groups = all(
        _is_serial_name(child.name) and not _SHARD_PATTERN.fullmatch(child.name)
        for child in largest.children
    )
    return None if other_count or are_groups else largest
