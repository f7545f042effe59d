"""Identify the images of a directory tree that are masks, by name and by content."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from depara_probes.decoding import suppress_decoder_warnings
from depara_probes.errors import ProbeError
from depara_probes.mask_values import (
    MaskValues,
    are_blended,
    compute_histogram,
    decode_channels,
    read_mask_values,
)
from depara_probes.paths import IMAGE_DIRECTORY_PATTERN, FileTree, count_common_parts, is_image_name

_MASK_WORDS = r"masks?|annot(ation)?s?|ann|labels?|gt(fine|coarse)?|ground.?truth"
_NOT_NEGATED = r"(?<!no[ _-])(?<!not[ _-])(?<!no)(?<!un)"  # no_label/ and unlabeled/ hold images
MASK_DIRECTORY_PATTERN = re.compile(
    rf"(.*[ _-])?{_NOT_NEGATED}({_MASK_WORDS})|segmentation.*", re.IGNORECASE
)
SPLIT_MASK_DIRECTORY_PATTERN = re.compile(
    rf"((?:train|val|test).*?)[ _-]?({_MASK_WORDS})", re.IGNORECASE
)
LABEL_HINT_PATTERN = re.compile(
    rf"{_NOT_NEGATED}(mask|annot|label)|truth|trimap|(^|[ _/-])(gt|seg|ann)", re.IGNORECASE
)
"""Matches part of the name of a directory that may contain labels."""
_AFFIX_WORDS = rf"{_MASK_WORDS}|seg(mentation)?s?|trimaps?"
_MASK_AFFIX_PATTERN = re.compile(
    rf"[ _.-]({_AFFIX_WORDS})([ _-]\w+)?$|^({_AFFIX_WORDS})([ _-]|(?=\d)|$)", re.IGNORECASE
)
_IMAGE_AFFIX_PATTERN = re.compile(
    r"[ _.-](image|img|rgb|sat|leftimg8bit)$|^(image|img)([ _-]|(?=\d)|$)", re.IGNORECASE
)
_SOURCE_DIRECTORY_PATTERN = re.compile(
    r"(.*[ _-])?(images?|imgs?|rgb|photos?|frames?|inputs?|raw|originals?|scans?|sources?|data|x)"
    r"([ _-].*|\d+|t[rs]|va)?",
    re.IGNORECASE,
)
_TARGET_DIRECTORY_PATTERN = re.compile(
    r"semantic|instance|panoptic|manual|target|(^|[ _-])(class(es)?|maps?|y)($|[ _-])",
    re.IGNORECASE,
)
_NNUNET_MASK_DIRECTORY_PATTERN = re.compile(r"labels(tr|ts|va)", re.IGNORECASE)
_WORD_SUFFIX_PATTERN = re.compile(r"(.+)[ _.-](\d*[a-z][a-z\d]*)", re.IGNORECASE)
_LAST_TOKEN_PATTERN = re.compile(r"(?<=.)[ _.-][^ _.-]+$")
_PAIRS_CHECKED_PER_PATTERN = 3
_MAX_SIBLING_DIRECTORIES = 12
_MIN_PAIRED_FRACTION = 0.8
_MIN_FLAT_FRACTION = 0.7
_FEW_VALUES = 32
_MAX_CLASS_VALUES = 256
_THUMBNAIL_SIZE = (32, 32)
type _NameAndPath = tuple[str, str]
type _MaskImagePair = tuple[_NameAndPath, _NameAndPath]


def is_mask_file_name(name: str) -> bool:
    """Return whether `name` has an extension that a mask may have."""
    return is_image_name(name) or name.lower().endswith(".npy")


def exclude_masks(tree: FileTree) -> tuple[FileTree, str | None]:
    """Return `tree` without masks and, if many images have one, a description of the evidence."""
    evidence = []
    masks: set[_NameAndPath] = set()
    for directory, image_directory in _iter_mask_directories(tree):
        evidence.append(f"{'/'.join(directory)}/ lies beside {'/'.join(image_directory)}/")
        contained = (
            images for parts, images in tree.items() if parts[: len(directory)] == directory
        )
        masks.update(image for images in contained for image in images)
    named_pairs = _find_named_candidates(tree, masks)
    paired = [pair for pairs in named_pairs if _are_masks(pairs, is_strict=False) for pair in pairs]
    known_masks = masks | {mask for mask, _ in paired}
    remaining = _remove_files(tree, known_masks)
    for pairs in (*_find_parallel_candidates(remaining), *_find_suffixed_candidates(remaining)):
        paired += pairs if _are_masks(pairs, is_strict=True) else []
    if paired and 10 * len(paired) > sum(map(len, tree.values())):
        evidence.append(f"{paired[0][0][0]} is the mask of {paired[0][1][0]}")
    masks.update(mask for mask, _ in paired)
    return _remove_files(tree, masks), min(evidence, default=None)


def _remove_files(tree: FileTree, removed: set[_NameAndPath]) -> FileTree:
    if not removed:
        return tree
    remaining = {parts: [i for i in files if i not in removed] for parts, files in tree.items()}
    return {parts: files for parts, files in remaining.items() if files}


def strip_stem_affixes(stem: str) -> str:
    """Return the stem that an image and its mask share: `7` for `img_7` and `7_mask`."""
    return _IMAGE_AFFIX_PATTERN.sub("", _MASK_AFFIX_PATTERN.sub("", stem)).lower()


def strip_shared_suffix(stems: Sequence[str]) -> list[str]:
    """Remove the trailing tokens that all `stems` share, such as `_0000` or `_manual1`."""
    stripped = list(stems)
    while len(stripped) > 1 and (match := _LAST_TOKEN_PATTERN.search(stripped[0])):
        suffix = match[0]
        if not all(stem.endswith(suffix) and stem != suffix for stem in stripped):
            break
        stripped = [stem.removesuffix(suffix) for stem in stripped]
    return stripped


def _get_stem(file: _NameAndPath) -> str:
    basename = file[0].rpartition("/")[2].lower()
    return basename.rpartition(".")[0] or basename


def _is_lossless(file: _NameAndPath) -> bool:
    return ".jp" not in file[0][-5:].lower()


def _iter_mask_directories(tree: FileTree) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Yield (mask directory, image directory) by name: `masks/` and `images/`, for example.

    `trainannot/` beside `train/` and nnU-Net's `labelsTr/` beside `imagesTr/` also match.
    """
    directories = {parts[: depth + 1] for parts in tree for depth in range(len(parts))}
    image_directories = {
        directory[:-1]: directory
        for directory in sorted(directories)
        if IMAGE_DIRECTORY_PATTERN.fullmatch(directory[-1])
    }
    for directory in sorted(directories):
        if MASK_DIRECTORY_PATTERN.fullmatch(directory[-1]) and directory[:-1] in image_directories:
            yield directory, image_directories[directory[:-1]]
        elif (match := SPLIT_MASK_DIRECTORY_PATTERN.fullmatch(directory[-1])) and (
            *directory[:-1],
            match[1],
        ) in directories:
            yield directory, (*directory[:-1], match[1])
        elif (match := _NNUNET_MASK_DIRECTORY_PATTERN.fullmatch(directory[-1])) and (
            image_directory := (*directory[:-1], f"images{match[1]}")
        ) in directories:
            yield directory, image_directory


def _find_named_candidates(
    tree: FileTree, known_masks: set[_NameAndPath]
) -> list[list[_MaskImagePair]]:
    """Pair each file that is named like a mask with its image, grouped by naming pattern."""
    images_by_stem: dict[str, dict[tuple[str, ...], _NameAndPath]] = defaultdict(dict)
    candidates = []
    prefix_length = count_common_parts(tree)
    for parts, images in tree.items():
        has_label_hint = bool(LABEL_HINT_PATTERN.search("/".join(parts[prefix_length:])))
        # Of x.jpg and x.png, only the lossless file can be the mask.
        for image in sorted(set(images) - known_masks, key=lambda file: (_is_lossless(file), file)):
            stem, _, suffix = image[0].rpartition("/")[2].rpartition(".")
            base_stem = strip_stem_affixes(stem or suffix)
            has_mask_affix = bool(_MASK_AFFIX_PATTERN.search(stem))
            if has_label_hint or has_mask_affix or parts in images_by_stem[base_stem]:
                candidates.append((parts, (suffix, has_mask_affix), base_stem, image))
            else:
                images_by_stem[base_stem][parts] = image
    pairs_by_pattern = defaultdict(list)
    for parts, pattern, stem, image in candidates:
        if same_stem := images_by_stem[stem]:
            directories = [parts] if parts in same_stem else same_stem
            nearest = max(directories, key=lambda other: len({*other} & {*parts}) - len(other) / 9)
            # Per-case directories that each contain a mask form a single pattern.
            relative_parts = parts[count_common_parts([parts, nearest]) :]
            pairs_by_pattern[relative_parts, *pattern].append((image, same_stem[nearest]))
    return list(pairs_by_pattern.values())


def _find_parallel_candidates(tree: FileTree) -> list[list[_MaskImagePair]]:
    """Pair the files of two directories whose paths differ in one component, by their stems.

    One of the two names must suggest its role, as in `image_2/` or `semantic/`: class directories
    often repeat each other's file names too.
    """
    pairs_by_pattern: dict[tuple[str, str], list[_MaskImagePair]] = defaultdict(list)
    for depth, directories in _iter_sibling_directories(tree):
        for mask_directory, image_directory in permutations(directories, 2):
            mask_name = mask_directory[depth]
            image_name = image_directory[depth]
            is_suggestive = _TARGET_DIRECTORY_PATTERN.search(
                mask_name
            ) or _SOURCE_DIRECTORY_PATTERN.fullmatch(image_name)
            candidates = tree[mask_directory]
            if is_suggestive and _is_lossless(candidates[0]):
                pairs = _pair_by_stem(candidates, tree[image_directory])
                if len(pairs) >= _MIN_PAIRED_FRACTION * len(candidates):
                    pairs_by_pattern[mask_name, image_name] += pairs
    return list(pairs_by_pattern.values())


def find_possible_mask_directory(tree: FileTree) -> tuple[str, str] | None:
    """Return (mask directory, image directory) if only content suggests that they are such a pair.

    That is so if a tree has only two directory names at some depth, their files have the same
    stems and sizes, and those of one are black and white or nearly black.
    """
    pairs_by_pattern: dict[tuple[str, str], list[_MaskImagePair]] = defaultdict(list)
    for depth, directories in _iter_sibling_directories(tree):
        for mask_directory, image_directory in permutations(directories, 2):
            names = mask_directory[depth], image_directory[depth]
            masks = tree[mask_directory]
            if len(directories) == 2 and len(masks) == len(tree[image_directory]):
                pairs = _pair_by_stem(masks, tree[image_directory])
                pairs_by_pattern[names] += pairs if len(pairs) == len(masks) else []
    with suppress_decoder_warnings():
        for names, pairs in pairs_by_pattern.items():
            if pairs and all(_is_possible_mask(*pair) for pair in _select_checked_pairs(pairs)):
                return names
    return None


def _is_possible_mask(mask_file: _NameAndPath, image_file: _NameAndPath) -> bool:
    mask = _try_read_values(mask_file)
    if mask is None or not _is_flat(mask) or mask.codes.min() == mask.codes.max():
        return False
    is_extreme = (mask.codes <= _FEW_VALUES) | (abs(mask.codes - 255) <= _FEW_VALUES)
    image = _try_read_values(image_file) if is_extreme.mean() > 0.95 else None
    return image is not None and image.codes.shape == mask.codes.shape and not _is_flat(image)


def _iter_sibling_directories(tree: FileTree) -> Iterator[tuple[int, list[tuple[str, ...]]]]:
    """Yield the small sets of directories whose paths differ in one component, with its index."""
    siblings = defaultdict(list)
    for parts in tree:
        for depth in range(len(parts)):
            siblings[parts[:depth], parts[depth + 1 :]].append(parts)
    for (parent, _), directories in siblings.items():
        if len(directories) <= _MAX_SIBLING_DIRECTORIES:
            yield len(parent), directories


def _select_checked_pairs(pairs: Sequence[_MaskImagePair]) -> Sequence[_MaskImagePair]:
    return pairs[:: -(-len(pairs) // _PAIRS_CHECKED_PER_PATTERN)]


def _pair_by_stem(
    masks: Sequence[_NameAndPath], images: Sequence[_NameAndPath]
) -> list[_MaskImagePair]:
    mask_keys, image_keys = (
        strip_shared_suffix([strip_stem_affixes(_get_stem(file)) for file in files])
        for files in (masks, images)
    )
    images_by_key = dict(zip(image_keys, images, strict=True))
    return [
        (mask, images_by_key[key])
        for mask, key in zip(masks, mask_keys, strict=True)
        if key in images_by_key
    ]


def _find_suffixed_candidates(tree: FileTree) -> list[list[_MaskImagePair]]:
    """Pair files such as `7_vessels.png` with the `7.jpg` beside them, grouped by that suffix."""
    pairs_by_suffix = defaultdict(list)
    for files in tree.values():
        files_by_stem = {_get_stem(file): file for file in files}
        for stem, file in files_by_stem.items():
            match = _WORD_SUFFIX_PATTERN.fullmatch(stem) if _is_lossless(file) else None
            if match and match[1] in files_by_stem:
                pairs_by_suffix[match[2]].append((file, files_by_stem[match[1]]))
    return [pairs for pairs in pairs_by_suffix.values() if len(pairs) >= _PAIRS_CHECKED_PER_PATTERN]


def _are_masks(pairs: Sequence[_MaskImagePair], *, is_strict: bool) -> bool:
    """Return whether most of a few evenly spaced `pairs` are (mask, image) pairs.

    Args:
        is_strict: Whether the names give no evidence, so that the values must be exact codes.
    """
    checked_pairs = _select_checked_pairs(pairs)
    with suppress_decoder_warnings():
        mask_count = sum(_is_mask(*pair, is_strict=is_strict) for pair in checked_pairs)
    return 2 * mask_count > len(checked_pairs)


def _is_mask(mask_file: _NameAndPath, image_file: _NameAndPath, *, is_strict: bool) -> bool:
    """Return whether a file has few values or flat regions, and is not a copy of its image."""
    mask = _try_read_values(mask_file)
    if mask is None or not (_has_class_codes(mask) if is_strict else _is_flat(mask)):
        return False
    image = _try_read_values(image_file)
    if image is None:  # fractional values or deep color, which no mask is a copy of
        return True
    if is_strict and (_has_class_codes(image) or image.codes.shape != mask.codes.shape):
        return False
    return bool(abs(make_thumbnail(mask) - make_thumbnail(image)).mean() > 4)


def _try_read_values(file: _NameAndPath) -> MaskValues | None:
    try:
        return read_mask_values(file[1])
    except ProbeError:
        return None


def _compute_flat_fraction(values: MaskValues) -> float:
    codes = values.codes
    return float(np.mean(codes[:, 1:] == codes[:, :-1])) if codes.shape[1] > 1 else 0.0


def _is_flat(values: MaskValues) -> bool:
    is_flat = _compute_flat_fraction(values) > _MIN_FLAT_FRACTION
    return is_flat or len(np.unique(values.codes)) <= _FEW_VALUES


def _has_class_codes(values: MaskValues) -> bool:
    if values.is_lossy or _compute_flat_fraction(values) <= _MIN_FLAT_FRACTION:
        return False
    counts = compute_histogram(values).counts
    return len(counts) <= _MAX_CLASS_VALUES and not are_blended(counts)


def make_thumbnail(values: MaskValues) -> NDArray[np.float32]:
    """Return the mean of the color channels, reduced to (32, 32)."""
    step = 1 + min(values.codes.shape) // 512
    codes = values.codes[::step, ::step]
    colors = codes if values.palette is None else values.palette[codes]
    gray = Image.fromarray(decode_channels(colors).mean(axis=0, dtype=np.float32))
    return np.asarray(gray.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX))
