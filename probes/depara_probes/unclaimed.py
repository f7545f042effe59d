"""Account for the files that a reading does not use, and find those that could change it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path, PurePosixPath

from depara_probes.dataset import DENSE_TASKS, DatasetIndex, UnclaimedFile
from depara_probes.discovery import File, Inventory, list_files
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.paths import (
    DOCUMENTATION_FILE_PATTERN,
    UNSUPPORTED_IMAGE_PATTERN,
    parse_list_split,
    parse_split_name,
)
from depara_probes.split_files import ReferenceResolver
from depara_probes.tables import UNSUPPORTED_LABEL_SUFFIXES, is_output_file, read_file_start

MASK_REASON = "masks"
"""The reason of an unclaimed image that is the mask of another."""
_STRUCTURED_SUFFIXES = (".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".flist", ".dat", *_STRUCTURED_SUFFIXES)
_BINARY_SUFFIXES = (
    *UNSUPPORTED_LABEL_SUFFIXES,
    *(".parquet", ".npz", ".pt", ".csv.gz", ".txt.gz", ".json.gz"),
)
_MODEL_FILE_PATTERN = re.compile(r"model|weights|checkpoint|epoch|classifier|encoder|history")
_SPLIT_WORDS = r"split|partition|setid|(?<![a-z])(k?folds?|eval|dev)(?![a-z])|hold.?out|held.?out"
_LABEL_WORDS = r"label|class|categor|annot|anno[s_]|truth|target|(?<![a-z])(tags?|gt)(?![a-z])"
_SUBSET_NAME_PATTERN = re.compile(
    r"quer(y|ies)|gallery|retrieval|database|support|unseen|novel|public|private|leaderboard"
    r"|benchmark|reserved|(?<![a-z])(ood|te|ts|tst|va|vld)(?![a-z])"
)
_MEDIA_FILE_PATTERN = re.compile(
    r"\.(mp4|m4v|avi|mov|mkv|webm|mpe?g|wmv|flv|mts|wav|mp3|flac|np[yz]|mat|h5|hdf5|pt|pkl|pdf|eps"
    r"|raw|bin|ply|obj)$"
)
_AUXILIARY_DIRECTORY_PATTERN = re.compile(
    r"(?<![a-z])(doc(umentation)?|paper|report|demo|asset|media|video|fig(ure)?|plot|feat(ure)?"
    r"|embedding|cache|model|weight|checkpoint|ckpt|output|out|result|run|log|te?mp|meta(data)?"
    r"|annotation|label|mask|split|stat|script|code|src|util|tool|notebook|v?env|bin)s?(?![a-z])",
    re.IGNORECASE,
)
_GEOMETRY_PATTERN = re.compile(r"bbox|bndbox|polygon|segmentation|xmin|xtl|rectangle")
_TOKEN_PATTERN = re.compile(r"""[^\s,;|"'<>\[\]{}()=:]+""")
_CLASS_LIST_PATTERN = re.compile(r"(.*[_-])?(class(es|ind)?|names|categories|.*map(ping)?)")
_MIN_REFERENCE_COUNT = 2
_MIN_INDIRECT_FRACTION = 1 / 3  # of the distinct tokens of a split file
_MIN_PARTITION_SIZE = 500  # only the start of each list is read
_LABEL_REASON = "files that could hold labels or splits"
_REMEDIES = {
    _LABEL_REASON: "Convert them to a CSV with the columns path, label and split, and pass it",
    "classes in an unsupported image format": "Convert the images to PNG",
}


def list_explained_paths(dataset: DatasetIndex) -> set[str]:
    """Return the normalized paths of the images of `dataset` and of the files that it claims."""
    images = (entry.source for entry in dataset.entries if isinstance(entry.source, str))
    return set(map(os.path.normpath, (*images, *dataset.claimed, *dataset.documents)))


def record_unclaimed_files(
    dataset: DatasetIndex, inventory: Inventory, *, has_explicit_task: bool
) -> DatasetIndex:
    """Return `dataset` with every file of `inventory` that it does not use in `unclaimed`.

    Args:
        has_explicit_task: Whether the user chose the task type, which makes the labels of other
            task types irrelevant.
    """
    explained = list_explained_paths(dataset)
    reasons = {
        os.path.normpath(path): reason
        for reason, paths in dataset.excluded.items()
        for path in paths
    }
    remaining = [file for file in inventory.files if os.path.normpath(file.path) not in explained]
    if not remaining:
        return dataset
    images = set(list_files(inventory.images))
    non_mask_images = set(inventory.non_mask_images)
    documents = [
        file
        for file in remaining
        if file not in images and os.path.normpath(file.path) not in reasons
    ]
    blocking = dict(_iter_blocking_files(documents, dataset, inventory, has_explicit_task))

    def get_reason(file: File) -> str:
        if reason := blocking.get(file) or reasons.get(os.path.normpath(file.path)):
            return reason
        if file in images:
            return "images with no label" if file in non_mask_images else MASK_REASON
        is_image = UNSUPPORTED_IMAGE_PATTERN.search(file.basename)
        return "images in an unsupported format" if is_image else "other files"

    unclaimed = (UnclaimedFile(file.name, get_reason(file), file in blocking) for file in remaining)
    return replace(dataset, unclaimed=tuple(unclaimed))


def describe_unclaimed(dataset: DatasetIndex) -> list[str]:
    """Return a note that counts the unclaimed files by reason, or [] if there are none."""
    names_by_reason = defaultdict(list)
    for file in dataset.unclaimed:
        names_by_reason[file.reason].append(file.name)
    counts = [
        f"{reason} ({len(names)}): {format_truncated_list(names, 2)}"
        for reason, names in names_by_reason.items()
    ]
    return [f"Left out {'; '.join(counts)}."] if counts else []


def reject_blocking_files(dataset: DatasetIndex) -> None:
    """Raise `ProbeError` for all unclaimed files that could change the labels or the splits."""
    problems = []
    for reason, remedy in _REMEDIES.items():
        names = [file.name for file in dataset.unclaimed if file.reason == reason]
        if names:
            problems.append(
                f"It has {reason}, which were not read ({len(names)}): "
                f"{format_truncated_list(names, 5)}. {remedy}; or exclude them with "
                f"--ignore-files {_format_patterns(names)!r}."
            )
    if problems:
        raise ProbeError(f"{dataset.origin}: {' '.join(problems)}")


def _format_patterns(names: list[str]) -> str:
    """Format a value of `--ignore-files` that matches `names`."""
    if len(names) > 5:
        names = sorted({Path(name).with_stem("*").as_posix() for name in names})
    return ",".join(names if len(names) <= 5 else sorted({f"*{Path(n).suffix}" for n in names}))


def _iter_blocking_files(
    documents: list[File], dataset: DatasetIndex, inventory: Inventory, has_explicit_task: bool
) -> Iterator[tuple[File, str]]:
    """Yield the `documents` that could change `dataset`, each with a key of `_REMEDIES`."""
    if not (documents and dataset.task):
        return
    is_dense = dataset.task in DENSE_TASKS
    resolver = ReferenceResolver(inventory.non_mask_images)
    dataset_documents = set(inventory.dataset_documents)
    image_directories = {
        parts[:depth] for parts in inventory.images for depth in range(len(parts) + 1)
    }
    classes = set(dataset.classes)
    class_parents = {parts[:-1] for parts in image_directories if parts and parts[-1] in classes}
    # Masks and boxes are the labels of a dense task, so there only split files matter.
    words = re.compile(_SPLIT_WORDS if is_dense else f"{_SPLIT_WORDS}|{_LABEL_WORDS}")
    sidecar_counts = Counter(
        file.directory_parts for file in documents if resolver.is_image_name(file.stem)
    )
    missing_splits = {"val", "test"} - {str(entry.split) for entry in dataset.entries}
    list_keys = cache(lambda: _list_indirect_keys(inventory) - set(map(str.lower, classes)))
    has_training_split = any(entry.split == "train" for entry in dataset.entries)
    unassigned = {e.source for e in dataset.entries if has_training_split and e.split is None}
    lists: dict[File, set[str]] = {}
    for file in documents:
        parts = file.directory_parts
        depth = next(
            (n for n in range(len(parts)) if parts[: n + 1] not in image_directories), None
        )
        is_beside_classes = depth is not None and parts[:depth] in class_parents
        if is_beside_classes and _is_possible_class_member(file, parts[depth:], classes):
            yield file, "classes in an unsupported image format"
        elif file in dataset_documents:
            if DOCUMENTATION_FILE_PATTERN.search(file.stem) or is_output_file(Path(file.path)):
                continue
            text = _read_relevant_text(file, has_explicit_task)
            references = _find_references(file, text, resolver)
            split = parse_list_split(file.stem) or ("test" if "split" in file.stem else "")
            if (
                _may_change_labels(file, text, references, words)
                or (
                    {split, "test"} <= missing_splits
                    and _has_indirect_references(text, list_keys())
                )
                or (
                    references
                    and (
                        (_SUBSET_NAME_PATTERN.search(file.stem) and "test" in missing_splits)
                        or _has_only_unassigned_images(references, unassigned, resolver)
                    )
                )
            ):
                yield file, _LABEL_REASON
            elif references:
                lists[file] = references
        elif not (is_dense or has_explicit_task) and sidecar_counts[parts] > 1:
            directory_names = (part.lower() for part in parts if part not in classes)
            if any(map(words.search, directory_names)):
                yield file, _LABEL_REASON
    min_count = min(len(dataset.entries) / 2, _MIN_PARTITION_SIZE)
    for first, second in combinations(lists, 2):  # lists that partition the images are splits
        if lists[first].isdisjoint(lists[second]) and len(lists[first] | lists[second]) > min_count:
            yield from ((first, _LABEL_REASON), (second, _LABEL_REASON))


def _is_possible_class_member(file: File, directories: tuple[str, ...], classes: set[str]) -> bool:
    """Return whether `file` could be a sample of a class without images, such as a video.

    Args:
        directories: The directories of `file`, from the one that lies beside the `classes`.
    """
    if not classes.isdisjoint(directories):
        return False
    if len(directories) == 1 and UNSUPPORTED_IMAGE_PATTERN.search(file.basename):
        return True
    return (
        any(x.search(file.basename) for x in (UNSUPPORTED_IMAGE_PATTERN, _MEDIA_FILE_PATTERN))
        and not _AUXILIARY_DIRECTORY_PATTERN.search(directories[0])
        and not _MODEL_FILE_PATTERN.search(file.stem)
    )


def _has_only_unassigned_images(
    references: set[str], unassigned: Set[object], resolver: ReferenceResolver
) -> bool:
    """Return whether all `references` name `unassigned` images, which a training list omits."""
    return all(
        any(image.path in unassigned for image in resolver.resolve(reference))
        for reference in references
    )


def _read_relevant_text(file: File, has_explicit_task: bool) -> str:
    """Return the lowercase start of a text file, or "" if it is binary or for another task."""
    if not file.basename.endswith(_TEXT_SUFFIXES):
        return ""
    text = read_file_start(Path(file.path)).lower()
    return "" if has_explicit_task and _GEOMETRY_PATTERN.search(text) else text


def _find_references(file: File, text: str, resolver: ReferenceResolver) -> set[str]:
    """Return the tokens of `text` that name images, or an empty set if there are too few."""
    # A bare number in a document is rarely an image id, unless it starts a line.
    line_starts = set(re.findall(r"(?m)^\d+(?=[\s,;]|$)", text))
    references = {
        token
        for token in _TOKEN_PATTERN.findall(text)
        if resolver.is_image_name(token) and (not token.isdecimal() or token in line_starts)
    }
    # A class list such as `0 cat` has one line for each class, not for each image.
    is_class_list = all(map(str.isdecimal, references)) and _CLASS_LIST_PATTERN.fullmatch(file.stem)
    return set() if len(references) < _MIN_REFERENCE_COUNT or is_class_list else references


def _list_indirect_keys(inventory: Inventory) -> set[str]:
    """Return the directory names, stems and stem prefixes of the images and masks."""
    keys = {part.lower() for parts in inventory.images for part in parts}
    for image in list_files(inventory.images):
        keys.update(image.stem[: end.start()] for end in re.finditer(r"[ _.-]|$", image.stem))
    return keys


def _has_indirect_references(text: str, keys: set[str]) -> bool:
    """Return whether `text` lists indices, or many of `keys`, as a list of patients does."""
    tokens = {PurePosixPath(token).stem for token in _TOKEN_PATTERN.findall(text)}
    tokens = {token for token in tokens if not parse_split_name(token)}
    if len(tokens) >= _MIN_REFERENCE_COUNT and all(map(str.isdecimal, tokens)):
        return True
    return len(tokens & keys) > _MIN_INDIRECT_FRACTION * len(tokens)


def _may_change_labels(file: File, text: str, references: set[str], words: re.Pattern[str]) -> bool:
    """Return whether `file` may refer to the images, and has `words` in its name or its header."""
    has_suggestive_name = bool(words.search(file.stem) or parse_list_split(file.stem))
    if file.basename.endswith(_BINARY_SUFFIXES):
        return has_suggestive_name and not _MODEL_FILE_PATTERN.search(file.stem)
    if not references:
        return False
    is_structured = file.basename.endswith(_STRUCTURED_SUFFIXES)
    first_lines = (line for line in text.split("\n")[:3] if not line.startswith("#"))
    header = _TOKEN_PATTERN.findall(text if is_structured else " ".join(first_lines))
    names = [*map(str.lower, file.directory_parts[-1:]), *(set(header) - references)]
    return has_suggestive_name or bool(words.search(" ".join(names)))
