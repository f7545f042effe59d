"""Normalize file names, and parse split names such as `train`, `valid` and `test_set`."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePath

from depara_probes.dataset import Split

type FileTree = dict[tuple[str, ...], list[tuple[str, str]]]
"""Maps a directory's relative path components to the (name, path) of each file in it."""
IMAGE_DIRECTORY_PATTERN = re.compile(
    r"(.*[ _-])?(images?|imgs?)|jpegimages|(train|val)\d{4}", re.IGNORECASE
)
"""Matches a generic image directory name, which is not a class name."""
WRAPPER_DIRECTORY_PATTERN = re.compile(
    r"(jpe?g|png|all|raw)?[ _-]?(images?|imgs?)|jpe?g|png|data(sets?)?|archive", re.IGNORECASE
)
"""Matches a directory that only contains a dataset's images or classes."""
UNSUPPORTED_IMAGE_PATTERN = re.compile(
    r"\.(dcm|nii|nii\.gz|dng|cr[23]|nef|arw|raf|orf|jxl|svg|psd|exr|svs"
    r"|dicom|mha|nrrd|ndpi|czi|nd2|fits|hdr|rw2|tga|pcx)$",
    re.IGNORECASE,
)
DOCUMENTATION_FILE_PATTERN = re.compile(
    r"readme|licen[sc]e|credits?|copyright|citation|attribution|changelog|checksum|(md5|sha\d*)sum"
)
"""Matches the lowercase stem of a file that may name images, but holds no labels."""
_LIST_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(train(?:ing|val)?|val(?:id|idation)?|test(?:ing)?|holdout)"
    r"(?:list|set|image|img|file|id|split|data|label)?s?(?![a-z])"
)
_SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "publictest", "privatetest"), "test"),
}
_SPLIT_NAME_PATTERN = re.compile(r"([a-z]+?)[ _-]?(?:set|data|images|\d+)?")
_WORD_BOUNDARY_PATTERN = re.compile(r"([ _-]|(?<=[a-z])(?=[A-Z]))")
# HEIC cannot be decoded. It is listed so that such files are reported as skipped.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
    *(".jp2", ".j2k", ".j2c", ".jpf", ".jpx"),
)


def parse_split_name(name: str) -> Split | None:
    """Parse a name such as `Valid`, `test_set` or `train2017` as a split, or return None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name.lower())
    return _SPLIT_ALIASES.get(match[1]) if match else None


@lru_cache(maxsize=4096)
def find_split_in_name(name: str) -> Split | None:
    """Return the split named by any word of `name`, as in `seg_train` or `trainA`, or None."""
    return partition_split_name(name)[0]


def partition_split_name(name: str) -> tuple[Split | None, str]:
    """Return the first split that a word of `name` names, or None, and `name` without that word."""
    parts = _WORD_BOUNDARY_PATTERN.split(name)  # words alternate with their separators
    for index, word in enumerate(parts):
        if split := parse_split_name(word):
            return split, "".join(parts[:index] + parts[index + 2 :]).strip(" _-")
    return None, name


def parse_list_split(stem: str) -> Split | None:
    """Return the split that a file lists, from a stem such as `trainlist01` or `labels_val`.

    `train_val_list` is a training list, and `train_test_split` is no single split's.
    """
    splits = {_SPLIT_ALIASES[word] for word in _LIST_SPLIT_PATTERN.findall(stem.lower())}
    if len(splits) > 1:
        return None if "test" in splits else "train"
    return splits.pop() if splits else parse_split_name(stem)


def is_test_split_path(path: str) -> bool:
    """Return whether `path` names a test split: `test/`, `test/images` or `instances_test.json`."""
    source = PurePath(path)
    if source.suffix:
        split = find_split_in_name(source.stem)
        return (split or parse_split_name(source.parent.name)) == "test"
    if re.fullmatch(r"images?|labels?|masks?|annotations?", source.name, re.IGNORECASE):
        source = source.parent
    return parse_split_name(re.sub(r"^(seg|images?|imgs?)[ _-]", "", source.name)) == "test"


def is_image_name(name: str) -> bool:
    """Return whether `name` has an image extension, ignoring case."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def normalize_name(name: str) -> str:
    """Return `name` as valid Unicode in NFC, so that macOS and other systems agree."""
    text = name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    return unicodedata.normalize("NFC", text)


def count_common_parts(paths: Iterable[Sequence[str]]) -> int:
    """Return the length of the common prefix of `paths`, each a sequence of path components."""
    levels = zip(*paths, strict=False)
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, levels))


def strip_common_directories(names: Iterable[str]) -> list[str]:
    """Convert `names` to forward slashes, and remove their common parent directories."""
    paths = [name.replace("\\", "/").split("/") for name in names]
    prefix_length = count_common_parts(parts[:-1] for parts in paths)
    return ["/".join(parts[prefix_length:]) for parts in paths]
