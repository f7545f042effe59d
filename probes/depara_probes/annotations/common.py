"""Shared code of the annotation readers: requests, file parsers, image lookup and EXIF handling."""

import json
import math
import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from depara_probes.annotation_types import ImageTransform
from depara_probes.dataset import ColumnTitles, Split, TaskName, compute_digest
from depara_probes.discovery import File
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.image_io import get_oriented_size, read_size_and_orientation
from depara_probes.paths import (
    count_common_parts,
    find_split_in_name,
    is_image_name,
    normalize_name,
    parse_split_name,
)
from depara_probes.tables import read_text

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_HEADER_BYTES = 4096
_MAX_YAML_BYTES = 1_000_000
_CONTENT_WORDS = re.compile(
    r"(jpeg|png)?(images?|imgs?)|leftimg8bit|masks?|annot(ation)?s?|labels?|xmls?|trimaps?"
    r"|gt(fine|coarse)|ground.?truth|segmentation(class|object)?"
)
type Size = tuple[int, int]
_MAX_ORIENTATION_SAMPLES = 300
type ExcludedFiles = dict[str, tuple[str, ...]]
"""The absolute paths of the files that a reader leaves out, by reason."""
CSV_ALTERNATIVE = (
    "Convert the labels to a CSV file with the columns image,class,xmin,ymin,xmax,ymax for boxes, "
    "or image,mask for PNG masks."
)


@dataclass(frozen=True)
class AnnotationRequest:
    """The user's options for reading masks or boxes."""

    task: TaskName | None = None
    masks: Path | None = None
    ignore_value: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    image_root: Path | None = None
    for_training: bool = True
    column_titles: ColumnTitles = field(default_factory=dict)


class AnnotatedImage(NamedTuple):
    """An annotated image, with the group and split that its annotation assigns."""

    name: str
    source: str | Callable[[], object]
    group: str | None = None
    split: Split | None = None


def order_by_name_hash(names: Sequence[str]) -> list[int]:
    """Return indices in a pseudo-random order that depends only on the base names in `names`."""
    keys = [compute_digest(name.rpartition("/")[2].encode()) for name in names]
    return sorted(range(len(names)), key=keys.__getitem__)


def format_skipped_note(names: Sequence[object], description: str) -> list[str]:
    """Format a note that lists the skipped `names`. Return an empty list if there are none.

    Args:
        description: A plural noun phrase, such as "empty boxes".
    """
    return (
        [f"Left out {description} ({len(names)}): {format_truncated_list(names)}."] if names else []
    )


def format_partial_scan_note(opened_count: int, total_count: int, description: str) -> list[str]:
    """Format a note that class counts come from a subset of the files, if they do.

    Args:
        description: A plural noun for the files, such as "masks".
    """
    subset = f"{opened_count} of the {total_count} {description}"
    note = f"The classes and their counts are those of {subset}."
    return [note] if opened_count < total_count else []


def read_json(file: File, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse a JSON file.

    Args:
        object_hook: Converts each object during parsing, to reduce the memory use of large files.
    """
    with wrap_parse_errors(file, "JSON"):
        return json.loads(read_text(Path(file.path), file.name), object_hook=object_hook)


def read_xml(file: File) -> Element:
    """Parse an XML file and return its root element.

    Entity declarations are rejected: they can fetch other files or expand without bound.
    """
    from lxml import etree

    parser = etree.XMLParser(resolve_entities=False, no_network=True, encoding="utf-8")
    with wrap_parse_errors(file, "XML", etree.LxmlError):
        text = read_text(Path(file.path), file.name).strip()
        if "<!ENTITY" in text:
            raise ValueError("it declares entities, which are not read")
        return etree.fromstring(text.encode(), parser)


def read_yaml(file: File) -> Any:
    """Parse a YAML file as plain data. Scalars stay strings, so a class named `no` is not False."""
    import yaml

    with wrap_parse_errors(file, "YAML", yaml.YAMLError):
        if Path(file.path).stat().st_size > _MAX_YAML_BYTES:
            raise ValueError("the file is larger than 1 MB")
        return yaml.load(read_text(Path(file.path), file.name), yaml.BaseLoader)


def read_file_header(file: File) -> bytes:
    """Read the first bytes of `file` for format detection, without NULs so that UTF-16 matches."""
    with Path(file.path).open("rb") as stream:
        return stream.read(_HEADER_BYTES).replace(b"\0", b"")


@contextmanager
def wrap_parse_errors(file: File, format_name: str, *errors: type[Exception]) -> Iterator[None]:
    """Convert parsing errors in the block to a `ProbeError` that names `file`.

    Args:
        format_name: The expected format, for the message.
        *errors: Additional exception types to convert.
    """
    parse_errors = (
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
    )
    caught: tuple[type[Exception], ...] = (*parse_errors, *errors)
    try:
        yield
    except caught as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ProbeError(
            f"{file.name} cannot be read as {format_name}: {' '.join(cause.split())[:200]}. "
            "Correct the file, or export it again."
        ) from error


def parse_number(value: Any) -> float:
    """Parse a finite float, which may have a decimal comma."""
    if value is None:
        raise ValueError("a coordinate is missing")
    parsed = float(value.replace(",", ".") if isinstance(value, str) else value)
    if not math.isfinite(parsed):
        raise ValueError(f"{value} is not a finite number")
    return parsed


def parse_class_name(value: Any) -> str:
    """Return `value` as a class name, or raise `ValueError` if it is null, empty or nested."""
    name = " ".join(str(value).split()) if isinstance(value, str | int | float) else ""
    if not name:
        raise ValueError("an object has no class name")
    return name


class ImageFinder:
    """A case-insensitive index of image files, for lookups from annotation files.

    Args:
        images: The image files to index.
        key: Normalizes a file stem before comparison.
        allow_external: Whether a path may resolve to an existing image that is not in `images`.
    """

    def __init__(
        self,
        images: Iterable[File],
        key: Callable[[str], str] = str,
        *,
        allow_external: bool = False,
    ) -> None:
        self._key = key
        self._allow_external = allow_external
        self._by_stem: dict[str, list[File]] = defaultdict(list)
        self._by_directory: dict[tuple[str, ...], dict[str, list[File]]] = defaultdict(dict)
        self._by_path: dict[str, File] = {}
        for file in images:
            stem = key(file.stem)
            self._by_stem[stem].append(file)
            self._by_directory[_normalize_directory(file.directory_parts)].setdefault(
                stem, []
            ).append(file)
            self._by_path[os.path.normpath(file.path)] = file

    def has_image_for(self, label_file: File) -> bool:
        """Return whether `label_file` is named after an image, as `1.xml` and `1.jpg.xml` are."""
        return label_file.stem in self._by_stem or File(label_file.stem, "").stem in self._by_stem

    def find_for_sidecar(self, label_file: File, stem: str | None = None) -> File | None:
        """Find the image with the stem of `label_file`, in the corresponding image directory.

        A mask in `val/masks/` never matches an image of the same name in `train/images/`.

        Args:
            stem: The stem to look up instead of that of `label_file`.
        """
        stem = self._key(label_file.stem if stem is None else stem)
        if (
            files_by_stem := self._by_directory.get(
                _normalize_directory(label_file.directory_parts)
            )
        ) is not None:
            files = files_by_stem.get(stem, [])
        else:
            split = label_file.split
            files = self._by_stem.get(stem, [])
            files = [file for file in files if not split or file.split in (split, None)]
        return _select_best_match(files, label_file, (), label_file.split)

    def find_by_path(
        self, raw_path: str, document: File, split: Split | None = None
    ) -> File | None:
        """Find the image that an annotation file references.

        Args:
            raw_path: The path as written in `document`, possibly from another machine.
            document: The annotation file, against which relative paths are resolved.
            split: The preferred split among images with the same name.
        """
        path = normalize_name(raw_path).replace("\\", "/")
        resolved_path = os.path.normpath(os.path.join(document.path, "..", path))  # noqa: PTH118 (faster)
        if exact_match := self._by_path.get(resolved_path):
            return exact_match
        reference = File(path, path)
        files = self._by_stem.get(reference.basename) or self._by_stem.get(reference.stem, [])
        files = [file for file in files if file.basename == reference.basename] or files
        if self._allow_external and is_image_name(path) and os.path.isfile(resolved_path):  # noqa: PTH113
            # A dataset that was copied still has the paths of its original.
            byte_count = Path(resolved_path).stat().st_size
            files = [file for file in files if Path(file.path).stat().st_size == byte_count]
            files = files or [File(path, resolved_path)]
        if len(files) == 1 and self._is_other_image(files[0], reference, split):
            return None
        return _select_best_match(files, document, reference.directory_parts, split)

    def _is_other_image(self, file: File, reference: File, split: Split | None) -> bool:
        """Return whether `file` only shares its name with the missing image at `reference`.

        That is so if it lies in another split or directory, and each of those numbers its files.
        """
        parent = reference.directory_parts[-1:]
        is_named_directory = bool(parent) and file.directory_parts[-1:] == parent
        if is_named_directory or file.directory_parts not in self._numbered_directories:
            return False
        is_other_split = file.split not in (split, None) and split in self._numbered_splits
        sibling = (*file.directory_parts[:-1], *parent)
        return is_other_split or (bool(parent) and sibling in self._numbered_directories)

    @cached_property
    def _numbered_directories(self) -> set[tuple[str, ...]]:
        """The directories in which at least two file names also occur in another directory."""
        counts = Counter(
            file.directory_parts
            for files in self._by_stem.values()
            if len({file.directory_parts for file in files}) > 1
            for file in files
        )
        return {parts for parts, count in counts.items() if count > 1}

    @cached_property
    def _numbered_splits(self) -> set[Split]:
        names = {name for parts in self._numbered_directories for name in parts}
        return set(filter(None, map(find_split_in_name, names)))

    def contains(self, image: File) -> bool:
        """Return whether `image` is one of the indexed files, rather than an external one."""
        return os.path.normpath(image.path) in self._by_path


def infer_file_split(document: File) -> Split | None:
    """Infer the split from a file name such as `instances_val2017.json`, or from its directory."""
    return find_split_in_name(document.stem.replace(".", "_")) or document.split


@lru_cache(maxsize=4096)
def _normalize_directory(directory: tuple[str, ...]) -> tuple[str, ...]:
    """Remove content words from a directory path, so that `images/val` equals `val_labels`."""
    words = (_CONTENT_WORDS.sub("", component.lower()).strip(" _-") for component in directory)
    return tuple(parse_split_name(word) or word for word in words if word)


def _select_best_match(
    files: Sequence[File], label_file: File, raw_directory: tuple[str, ...], split: Split | None
) -> File | None:
    """Select the file whose directory best matches `raw_directory`, then `split` and `label_file`.

    Raises:
        ProbeError: If the two best candidates tie.
    """

    def compute_match_key(file: File) -> tuple[object, ...]:
        common_suffix_length = count_common_parts([file.directory_parts[::-1], raw_directory[::-1]])
        common_components = {*file.directory_parts} & {*label_file.directory_parts}
        is_same_directory = _normalize_directory(file.directory_parts) == _normalize_directory(
            label_file.directory_parts
        )
        return (
            common_suffix_length,
            file.split == split,
            is_same_directory,
            len(common_components),
            file.stem == label_file.stem,
        )

    if len(files) < 2:
        return files[0] if files else None
    first, second, *_ = sorted(files, key=compute_match_key, reverse=True)
    if compute_match_key(first) == compute_match_key(second):
        raise ProbeError(
            f"{label_file.name} could refer to {first.name} or {second.name}. Remove one, or pass "
            "the image directory as --image-root."
        )
    return first


class OrientationResolver:
    """Infers from label sizes whether labels refer to stored or to EXIF-rotated images.

    Args:
        sizes: For each image, its path and a function that returns the size of its labels.
    """

    def __init__(self, sizes: Sequence[tuple[str, Callable[[], Size | None]]] = ()) -> None:
        self._sizes = sizes
        self._votes: Counter[bool] | None = None
        self._lock = threading.Lock()

    def resolve(self, size: Size, transform: ImageTransform, name: str, notes: list[str]) -> int:
        """Return the EXIF orientation to apply to labels of width and height `size`.

        A 180° rotation, a flip or a square image is ambiguous, and is resolved by a majority vote
        of the other images.

        Args:
            name: The annotation's name in messages.
            notes: Output list, which receives a message for each rescale or assumption.

        Raises:
            ProbeError: If the aspect ratio matches the image in neither orientation.
        """
        orientation = transform.orientation
        stored_size = get_oriented_size(transform.size, transform.orientation)
        is_upright = _has_same_aspect_ratio(size, transform.size)
        is_stored = _has_same_aspect_ratio(size, stored_size)
        mismatch = (
            f"{name} is for {size[0]}×{size[1]} pixels, "
            f"but the image has {transform.size[0]}×{transform.size[1]}"
        )
        if not (is_upright or is_stored):
            raise ProbeError(mismatch)
        if size not in (transform.size, stored_size):
            notes.append(f"{mismatch}, so it was scaled.")
        if orientation == 1 or is_upright != is_stored:
            return 1 if is_upright else orientation
        if not (votes := self._count_votes()):
            notes.append(f"{name} is assumed to refer to its image after EXIF rotation.")
        return orientation if votes[True] > votes[False] else 1

    def _count_votes(self) -> Counter[bool]:
        """Count the unambiguous images whose labels have the stored (True) or upright size."""
        with self._lock:
            if self._votes is None:
                self._votes = Counter()
                for path, get_label_size in self._sizes[
                    :: 1 + len(self._sizes) // _MAX_ORIENTATION_SAMPLES
                ]:
                    with suppress(Exception):  # decoding reports the error later
                        upright_size, orientation = read_size_and_orientation(path)
                        stored_size = get_oriented_size(upright_size, orientation)
                        if stored_size != upright_size and (size := get_label_size()) in (
                            stored_size,
                            upright_size,
                        ):
                            self._votes[size == stored_size] += 1
            return self._votes


def _has_same_aspect_ratio(size: Size, image_size: Size) -> bool:
    """Return whether two sizes have the same aspect ratio, up to rounding of the smaller one."""
    (width, height), (large_width, large_height) = sorted((size, image_size))
    return abs(width * large_height - height * large_width) <= max(large_width, large_height)
