"""Identify directories that look like classes, but hold copies, counterparts or test images."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from statistics import median

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from depara_probes.dataset import DatasetIndex
from depara_probes.decoding import suppress_decoder_warnings
from depara_probes.discovery import File
from depara_probes.mask_detection import strip_shared_suffix

_UNION_NAME_PATTERN = re.compile(
    r"(all|everything|combined|merged|mixed|full|total)([ _-]?(images|imgs|data|classes))?",
    re.IGNORECASE,
)
_ROLE_NAME_PATTERN = re.compile(
    r"(rgb|colou?r|photo|depth|disparity|n?ir|infrared|thermal|visible|sar|optical|[lh]r"
    r"|normal|albedo|flow|edge|input|output|source|target|gt|ground.?truth)s?"
    r"([ _-]?(images?|maps?))?",
    re.IGNORECASE,
)
# Beside one of these, `test` and `valid` are ordinary words.
_TRIAL_NAME_PATTERN = re.compile(
    r"control|placebo|reference|baseline|standard|treat(ed|ment)|sample|blank|target|input|depth"
    r"|exam|quiz|homework|essay|lecture|worksheet|prod(uction)?|invalid|expired|fake",
    re.IGNORECASE,
)
_HELD_OUT_NAME_PATTERN = re.compile(r"(test(ing)?|val(id|idation)?|holdout)\d*", re.IGNORECASE)
_MIN_MATCHED_FRACTION = 0.8
_SAMPLE_SIZE = 8
_MAX_COMPARED_FILES = 500
_MAX_PAIRED_DIRECTORIES = 4
_MIN_PAIR_COUNT = 4
_MIN_PAIR_CORRELATION = 0.5
_MIN_VOCABULARY_SIZE = 10  # of so many classes, one may be named `test` by chance
_THUMBNAIL_SIZE = (16, 16)


def _select_evenly[T](items: Sequence[T]) -> Sequence[T]:
    return items[:: -(-len(items) // _SAMPLE_SIZE)]


def is_union_directory(name: str, files: Sequence[File], class_files: Sequence[File]) -> bool:
    """Return whether the `files` of the directory `name` repeat the `class_files` beside it.

    The evidence is equal bytes or, under a name such as `all`, equal and distinctive file names.
    """
    if _UNION_NAME_PATTERN.fullmatch(name):
        shared_stems = {file.stem for file in files} & {file.stem for file in class_files}
        if len(shared_stems) >= _MIN_MATCHED_FRACTION * len(class_files):
            return True
    with suppress(OSError):
        files_by_size = defaultdict(list)
        for file in files:
            files_by_size[os.path.getsize(file.path)].append(file)  # noqa: PTH202 (pathlib is slow)

        def has_copy(file: File) -> bool:
            size = os.path.getsize(file.path)  # noqa: PTH202
            candidates = sorted(files_by_size[size], key=lambda x: x.basename != file.basename)
            return size > 0 and any(
                filecmp.cmp(file.path, candidate.path, shallow=False)
                for candidate in candidates[:_MAX_COMPARED_FILES]
            )

        sample = _select_evenly(class_files)
        return sum(map(has_copy, sample)) >= _MIN_MATCHED_FRACTION * len(sample)
    return False


def find_possible_split(images_by_name: Mapping[str, Sequence[tuple[str, str]]]) -> str | None:
    """Return the name of a directory such as `test` that nothing shows to be one of the classes.

    Args:
        images_by_name: The (name, path) of the images in each of the sibling directories.
    """
    name = next(filter(_HELD_OUT_NAME_PATTERN.fullmatch, images_by_name), None)
    if name is None or len(images_by_name) < 3:
        return None
    samples = {
        label: [File(*image).stem for image in _select_evenly(images)]
        for label, images in images_by_name.items()
    }
    if any(
        re.search(rf"(?<![a-z]){re.escape(label.lower())}(?![a-z])", stem)
        for label in samples.keys() - {name}
        for stem in samples[name]
        if label.isalpha() and len(label) > 2
    ):
        return name
    counts = [len(images) for images in images_by_name.values()]
    is_class = (
        any(map(_TRIAL_NAME_PATTERN.fullmatch, samples))
        or all(label.lower() in stem for label, stems in samples.items() for stem in stems)
        or (
            len(counts) >= _MIN_VOCABULARY_SIZE
            and 2 / 3 <= len(images_by_name[name]) / median(counts) <= 3 / 2
        )
    )
    return None if is_class else name


def find_paired_classes(dataset: DatasetIndex) -> tuple[str, str] | None:
    """Return two class directories that hold versions of the same images, or None.

    Equal stems are not enough, as each class may number its files from 1. The images of a stem must
    show the same scene, or the directories be named after roles, like `rgb` and `depth`: all of
    them if the stems are counters, and otherwise one.
    """
    are_roles = all(map(_ROLE_NAME_PATTERN.fullmatch, dataset.classes))
    if len(dataset.classes) > _MAX_PAIRED_DIRECTORIES and not are_roles:
        return None
    files: dict[object, list[File]] = defaultdict(list)
    for entry in dataset.entries:
        files[entry.label].append(File(entry.name, str(entry.source)))
    for first, second in combinations(dataset.classes, 2):
        has_role = any(map(_ROLE_NAME_PATTERN.fullmatch, (first, second)))
        pairs = _pair_files(files[first], files[second], strip_shared_suffix) if has_role else []
        if pairs and (are_roles or not _are_counters([file.stem for file, _ in pairs])):
            return first, second
        pairs = _pair_files(files[first], files[second], _strip_shared_tokens)
        if len(pairs) >= _MIN_PAIR_COUNT and _are_pairs_correlated(_select_evenly(pairs)):
            return first, second
    return None


def _are_counters(stems: Sequence[str]) -> bool:
    """Return whether `stems` could count up from 0 or 1, or are too few to tell."""
    numbers = [re.findall(r"\d+", stem) for stem in stems]
    return len(stems) < _MIN_PAIR_COUNT or all(x and int(x[-1]) <= 2 * len(stems) for x in numbers)


def _strip_shared_tokens(stems: Sequence[str]) -> list[str]:
    """Remove the words and numbers that all `stems` have, as in `hazy_07` and `07x4`."""
    tokens = [re.findall(r"\d+|[^\W\d_]+", stem) for stem in stems]
    shared = set(tokens[0]).intersection(*tokens)
    return ["_".join(token for token in row if token not in shared) for row in tokens]


def _pair_files(
    first: Sequence[File], second: Sequence[File], get_keys: Callable[[list[str]], list[str]]
) -> list[tuple[File, File]]:
    """Pair files by split and by `get_keys` of each side's stems. Return [] unless most pair up."""
    indexes = []
    for files in (first, second):
        keys = get_keys([file.stem for file in files])
        indexes.append({(file.split, key): file for file, key in zip(files, keys, strict=True)})
    pairs = [(file, indexes[1][key]) for key, file in indexes[0].items() if key in indexes[1]]
    return pairs if len(pairs) >= _MIN_MATCHED_FRACTION * max(map(len, indexes)) else []


def _are_pairs_correlated(pairs: Sequence[tuple[File, File]]) -> bool:
    """Return whether most images correlate strongly with their partner, and with no other more."""
    try:
        first, second = (_load_unit_thumbnails(files) for files in zip(*pairs, strict=True))
    except OSError, ValueError, Image.DecompressionBombError:
        return False
    correlations = abs(first @ second.T)  # (pair_count, pair_count)
    is_nearest = correlations.argmax(axis=1) == np.arange(len(pairs))
    is_match = is_nearest & (correlations.diagonal() >= _MIN_PAIR_CORRELATION)
    return bool(is_match.mean() >= _MIN_MATCHED_FRACTION)


def _load_unit_thumbnails(files: Sequence[File]) -> NDArray[np.float64]:
    """Return gray thumbnails, (file_count, pixel_count), each with mean 0 and norm 1."""
    rows = []
    for file in files:
        with suppress_decoder_warnings(), Image.open(file.path) as image:
            image.draft("L", _THUMBNAIL_SIZE)
            thumbnail = image.convert("F").resize(_THUMBNAIL_SIZE, Image.Resampling.BOX)
        rows.append(np.asarray(thumbnail).ravel())
    centered = np.array(rows, np.float64) - np.mean(rows, axis=1, keepdims=True)
    return np.asarray(centered / (np.linalg.norm(centered, axis=1, keepdims=True) + 1e-9))
