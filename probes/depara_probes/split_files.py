"""Assign splits from the files that list them, such as `train.txt` and `splits.json`."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from depara_probes.dataset import HOLDOUT_ORDER, DatasetIndex, Split, TaskName
from depara_probes.discovery import File
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.paths import (
    count_common_parts,
    is_image_name,
    parse_list_split,
    parse_split_name,
)
from depara_probes.tables import (
    DELIMITERS,
    is_output_file,
    read_file_start,
    read_text,
    split_path_line,
)

_LIST_SUFFIXES = ("", ".txt", ".csv", ".tsv", ".lst", ".list", ".flist", ".dat", ".json", ".jsonl")
_SPLIT_WORD_PATTERN = re.compile(r"(?<![\w/\\-])(test|val|valid|validation)(?![\w/\\-])", re.I)
_SAMPLED_LINE_COUNT = 200
_MAX_OVERLAP_FRACTION = 0.1
_SPLIT_KEYS = ("split", "subset", "set")
type _Listing = list[tuple[list[File], Split]]
"""For each item of a split file, the images that it could refer to, and its split."""


class ReferenceResolver:
    """Resolves the paths, file names and ids in a document to `images`, without file access."""

    def __init__(self, images: Iterable[File]) -> None:
        self._images_by_name: dict[str, list[File]] = defaultdict(list)
        self._directory_names: set[str] = set()
        for image in images:
            basename = os.path.basename(image.path).lower()  # noqa: PTH119 (pathlib is slow)
            self._images_by_name[basename].append(image)
            if (stem := basename.rpartition(".")[0]) not in ("", basename):
                self._images_by_name[stem].append(image)
            self._directory_names.update(image.name.lower().split("/")[-2:-1])

    def is_image_name(self, name: str) -> bool:
        """Return whether the last component of `name` is an image's file name or stem."""
        return re.split(r"[/\\]", name.lower())[-1] in self._images_by_name

    def resolve(self, reference: str, split: Split | None = None) -> list[File]:
        """Return the images whose paths share the longest suffix with `reference`.

        Args:
            split: Breaks ties in favor of the images in a directory of this split.
        """
        target = File(reference.strip("\"' ").replace("\\", "/").removeprefix("./").lower(), "")
        images = self._images_by_name.get(target.basename, [])
        if not images and is_image_name(target.basename):  # converted since the list was written
            images = self._images_by_name.get(target.stem, [])
        if images and (directories := target.directory_parts[::-1]):
            images = [
                image
                for image in images
                if None in (target.split, image.split) or target.split == image.split
            ]
            lengths = [
                count_common_parts([directories, re.split(r"[/\\]", image.path.lower())[-2::-1]])
                for image in images
            ]
            # cat/1.png never refers to dog/1.png, but a path of another machine may.
            min_length = max([directories[0] in self._directory_names, *lengths])
            images = [x for x, length in zip(images, lengths, strict=True) if length >= min_length]
        elif split == "test" and target.stem.isdecimal():  # each split may number its files from 0
            images = [image for image in images if image.split != "train"]
        if len(images) > 1:
            images = [image for image in images if image.split == split] or images
        return images


def apply_split_files(
    dataset: DatasetIndex, documents: Sequence[File], images: Sequence[File]
) -> DatasetIndex:
    """Return `dataset` with the splits that `documents` list, and with those files claimed.

    An image that is in several splits gets the most held-out one. A document that could refer to
    several images with one name is not applied, and stays unclaimed.

    Args:
        documents: The unclaimed files that may list splits.
        images: All images that the documents may refer to, including those with no label.

    Raises:
        ProbeError: The files describe alternative splits, such as cross-validation folds.
    """
    candidates, alternatives = _select_candidates(documents, dataset.task)
    if not candidates:
        return dataset
    resolver = ReferenceResolver(images)
    listings = {file: _read_listing(file, resolver) for file in candidates}
    listings = {
        file: listing
        for file, listing in listings.items()
        if listing and all(len(matches) == 1 for matches, _ in listing)
    }
    _reject_overlapping_lists(listings, dataset.origin)
    splits: dict[str, Split | None] = defaultdict(lambda: None)
    for listing in listings.values():
        for (image,), split in listing:
            path = os.path.normpath(image.path)
            splits[path] = max(splits[path], split, key=HOLDOUT_ORDER.index)
    entries = [
        replace(entry, split=max(entry.split, listed, key=HOLDOUT_ORDER.index))
        if isinstance(entry.source, str) and (listed := splits.get(os.path.normpath(entry.source)))
        else entry
        for entry in dataset.entries
    ]
    notes = dataset.notes
    if entries != list(dataset.entries):
        notes += (f"Splits from {format_truncated_list([file.name for file in listings])}.",)
    claimed = dataset.claimed | {file.path for file in (*listings, *alternatives)}
    documents_read = (*dataset.documents, *(file.path for file in listings))
    return replace(dataset, entries=entries, claimed=claimed, documents=documents_read, notes=notes)


def _select_candidates(
    documents: Sequence[File], task: TaskName | None
) -> tuple[list[File], list[File]]:
    """Return the possible split files, and the lists that Pascal VOC has for other tasks."""
    lists = [file for file in documents if Path(file.basename).suffix in _LIST_SUFFIXES]
    image_sets = [file for file in lists if "imagesets" in map(str.lower, file.directory_parts)]
    plain_sets = [file for file in image_sets if parse_split_name(file.stem)] or image_sets
    task_directory = "segmentation" if task == "segmentation" else "main"
    task_sets = [file for file in plain_sets if file.directory_parts[-1].lower() == task_directory]
    alternatives = set(image_sets) - set(task_sets or plain_sets)
    candidates = [
        file
        for file in lists
        if file not in alternatives
        and not is_output_file(Path(file.path))
        and (
            _get_name_split(file)
            or re.search("split|partition", file.stem)
            or _SPLIT_WORD_PATTERN.search(read_file_start(Path(file.path)))
        )
    ]
    return candidates, list(alternatives)


def _get_name_split(file: File) -> Split | None:
    """Return the split in the name of `file`, or else that of its directory: `test/list.txt`."""
    directory = file.directory_parts[-1] if file.directory_parts else ""
    return parse_list_split(file.stem) or parse_split_name(directory)


def _read_listing(file: File, resolver: ReferenceResolver) -> _Listing:
    """Read the images that `file` assigns to splits. The result is empty if it assigns none."""
    name_split = _get_name_split(file)
    try:
        text = read_text(Path(file.path), file.name)
        if file.basename == "train_test_split.txt" and (rows := _read_cub_rows(file)):
            return _resolve_rows(rows, resolver)
        if file.basename.endswith((".json", ".jsonl")):
            lines = text.split("\n") if file.basename.endswith("l") else [text]
            content = [json.loads(line) for line in lines if line.strip()]
            references = _iter_json_references(content, name_split)
            listing = _resolve_rows((([name], split) for name, split in references), resolver)
        else:
            listing = _resolve_rows(_iter_text_rows(text, name_split, resolver), resolver)
    except ProbeError, ValueError, RecursionError:
        return []
    is_split_file = name_split or "split" in file.stem or len({split for _, split in listing}) > 1
    return listing if is_split_file else []


def _resolve_rows(rows: Iterable[tuple[list[str], Split]], resolver: ReferenceResolver) -> _Listing:
    """Resolve the first cell of each row. The other cells may name the image's directory."""
    listing = []
    for (reference, *cells), split in rows:
        images = resolver.resolve(reference, split)
        if len(images) > 1:
            images = [image for image in images if {*image.directory_parts} & {*cells}] or images
        if images:
            listing.append((images, split))
    return listing


def _read_cub_rows(file: File) -> list[tuple[list[str], Split]]:
    """Join CUB's `ID IS_TRAINING` lines to the `ID PATH` lines of the `images.txt` beside them."""
    id_file = Path(file.path).with_name("images.txt")
    if not id_file.is_file():
        return []
    paths, flags = (
        dict(line.split(maxsplit=1) for line in read_text(path, path.name).strip().split("\n"))
        for path in (id_file, Path(file.path))
    )
    splits: dict[str, Split] = {"1": "train", "0": "test"}
    if flags.keys() != paths.keys() or not {*map(str.strip, flags.values())} <= splits.keys():
        return []
    return [([paths[key]], splits[flag.strip()]) for key, flag in flags.items()]


def _iter_text_rows(
    text: str, name_split: Split | None, resolver: ReferenceResolver
) -> Iterator[tuple[list[str], Split]]:
    """Yield each line's reference and other cells, with the split that it or its file names."""
    lines = [line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]
    sampled_lines = lines[:: 1 + len(lines) // _SAMPLED_LINE_COUNT]
    splitters: list[Callable[[str], list[str]]] = [
        re.compile(f"[{re.escape(DELIMITERS)}]").split,
        split_path_line,
        str.split,
        lambda line: [line],
    ]
    image_counts: Counter[tuple[int, int]] = Counter()
    for splitter_index, splitter in enumerate(splitters):
        cells = {cell for line in sampled_lines for cell in enumerate(splitter(line))}
        image_counts.update(
            (splitter_index, column) for column, cell in cells if resolver.resolve(cell)
        )
    if not image_counts:
        return
    splitter_index, column = max(sorted(image_counts), key=image_counts.__getitem__)
    rows = [[cell.strip("\"' ") for cell in splitters[splitter_index](line)] for line in lines]
    split_counts = Counter(
        index for row in rows for index, cell in enumerate(row) if parse_split_name(cell)
    )
    # In a column of classes, only a minority of cells can be `train` or `test`.
    split_column = next((i for i, n in split_counts.items() if n >= 0.9 * (len(rows) - 1)), None)
    for row in rows:
        has_split = split_column is not None and split_column < len(row)
        split = (parse_split_name(row[split_column or 0]) if has_split else None) or name_split
        if split and column < len(row):
            yield [row[column], *row], split


def _iter_json_references(value: object, split: Split | None) -> Iterator[tuple[str, Split]]:
    """Yield each string in `value` that an enclosing key or a sibling field assigns to a split."""
    if isinstance(value, str) and split:
        yield value, split
    elif isinstance(value, list):
        for item in value:
            yield from _iter_json_references(item, split)
    elif isinstance(value, dict):
        fields = (parse_split_name(str(value[key])) for key in _SPLIT_KEYS if key in value)
        split = next(filter(None, fields), split)
        for key, item in value.items():
            if key_split := (parse_split_name(item) if isinstance(item, str) else None) or split:
                yield key, key_split
            yield from _iter_json_references(item, parse_list_split(key) or split)


def _reject_overlapping_lists(listings: dict[File, _Listing], origin: str) -> None:
    """Raise `ProbeError` if many training images are held out by another list."""
    images: dict[Split, set[File]] = defaultdict(set)
    train_files = set()
    for file, listing in listings.items():
        for (image,), split in listing:
            if split != "train" or not re.search("train.?val", file.stem):
                images[split].add(image)
                train_files.update([file] if split == "train" else [])
    # A single training list may include the validation images, as `trainval.txt` does.
    held_out = images["test"] | (images["val"] if len(train_files) > 1 else set())
    overlap = images["train"] & held_out
    if len(overlap) > _MAX_OVERLAP_FRACTION * len(held_out):
        raise ProbeError(
            f"{origin}: {format_truncated_list([file.name for file in listings], 6)} list "
            f"{len(overlap)} images as both training and held-out images, such as "
            f"{min(overlap).name}. Exclude all but one set of lists with --ignore-files."
        )
