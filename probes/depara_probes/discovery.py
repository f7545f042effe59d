"""The inventory of a directory's files, and the resolution of paths that label files list."""

import os
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from itertools import accumulate
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Self
from urllib.parse import unquote

from depara_probes.dataset import Split
from depara_probes.errors import ProbeError
from depara_probes.mask_detection import exclude_masks
from depara_probes.paths import (
    FileTree,
    find_split_in_name,
    is_image_name,
    normalize_name,
    parse_split_name,
)

_IGNORED_NAMES = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
)
_EXTENSION_PATTERN = re.compile(r".*\.[a-z][a-z\d]{0,10}~?", re.IGNORECASE)
_IMAGE_MAGIC_PATTERN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0{4}|....ftypavi", re.DOTALL
)
_MAX_PARENT_LEVELS = 2
METADATA_DIRECTORY_PATTERN = re.compile(
    r"meta(data)?|lists?|labels?|annot(ation)?s?|imagesets"
    r"|((train|val|test|data|official)[ _-]?)*splits?([ _-]?(lists?|files))?",
    re.IGNORECASE,
)
"""Matches a directory that holds a dataset's label files or split files."""
_MAX_DOCUMENTS_PER_TYPE = 200  # more files of one type in a directory describe single images
_URL_PATTERN = re.compile(r"/data/local-files/\?d=|/data/upload/|[a-z\d]+://", re.IGNORECASE)
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[\da-f]{8}-")  # Label Studio adds it to an uploaded file


def find_images(root: Path) -> FileTree:
    """Return the images below `root`, grouped by directory."""
    return scan_directory(root)[0]


def scan_directory(
    root: Path, should_enter: Callable[[str], object] = bool
) -> tuple[FileTree, FileTree]:
    """Return (images, other files) below `root`, excluding hidden and system files.

    Symbolic links are followed last and no directory is visited twice, so real names take
    precedence and cycles terminate. A link to a parent of `root` counts as a cycle.

    Args:
        should_enter: Selects, by name, the direct subdirectories of `root` to scan.
    """
    tree: FileTree = {}
    documents: FileTree = {}
    visited = set(root.resolve().parents)
    pending: deque[tuple[Path, tuple[str, ...]]] = deque([(root, ())])
    while pending:
        directory, parts = pending.popleft()
        resolved = directory.resolve()
        if resolved in visited:
            continue
        visited.add(resolved)
        prefix = "".join(f"{part}/" for part in parts)
        for child in _list_children(directory):
            name = normalize_name(child.name)
            if not (parts or should_enter(name)) and child.is_dir():
                continue
            if child.is_symlink() and Path(child).is_dir():
                pending.append((Path(child), (*parts, name)))
            elif child.is_dir(follow_symlinks=False):
                pending.appendleft((Path(child), (*parts, name)))
            elif (child.is_symlink() or child.is_file()) and _is_image_file(child):
                tree.setdefault(parts, []).append((prefix + name, child.path))
            elif Path(child).is_file() if child.is_symlink() else child.is_file():
                documents.setdefault(parts, []).append((prefix + name, child.path))
    return dict(sorted(tree.items())), dict(sorted(documents.items()))


def list_nearby_documents(directory: Path) -> list[File]:
    """List the documents in `directory` and in its metadata directories, such as `meta/`."""
    with suppress(OSError):
        _, documents = scan_directory(directory, METADATA_DIRECTORY_PATTERN.fullmatch)
        return _select_dataset_documents(list_files(documents), set())
    return []


def _select_dataset_documents(documents: list[File], image_names: set[str]) -> list[File]:
    """Remove the sidecar files, which are named after one of `image_names` or are numerous."""
    documents = [
        file for file in documents if file.stem not in image_names or parse_split_name(file.stem)
    ]
    types = [(file.directory_parts, file.basename.rpartition(".")[2]) for file in documents]
    counts = Counter(types)
    return [
        file
        for file, file_type in zip(documents, types, strict=True)
        if counts[file_type] <= _MAX_DOCUMENTS_PER_TYPE or file_type[1] in ("parquet", "arrow")
    ]


def is_ignored(name: str, patterns: tuple[str, ...]) -> bool:
    """Return whether a glob pattern matches the path `name`, a parent, or one of its components."""
    if not patterns:
        return False
    parts = name.split("/")
    prefixes = accumulate(parts, "{}/{}".format)
    return any(fnmatch(path, pattern) for path in {*parts, *prefixes} for pattern in patterns)


def _is_image_file(file: os.DirEntry[str]) -> bool:
    """Identify an image by its extension or, if it has none, by its magic bytes."""
    if is_image_name(file.name):
        return True
    if _EXTENSION_PATTERN.fullmatch(file.name) or not Path(file).is_file():
        return False
    with suppress(OSError), Path(file).open("rb") as stream:
        return bool(_IMAGE_MAGIC_PATTERN.match(stream.read(12)))
    return False


def _list_children(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as children:
        return sorted(
            (c for c in children if not c.name.startswith(".") and c.name not in _IGNORED_NAMES),
            key=lambda child: child.name,
        )


class File(NamedTuple):
    """A file's display name and absolute path."""

    name: str
    path: str

    @property
    def directory_parts(self) -> tuple[str, ...]:
        """The directory components of `name`."""
        return tuple(self.name.split("/")[:-1])

    @property
    def basename(self) -> str:
        """The lowercase file name, without directories."""
        return self.name.rpartition("/")[2].lower()

    @property
    def stem(self) -> str:
        """The lowercase file name, without directories or extension."""
        return self.basename.rpartition(".")[0] or self.basename

    @property
    def split(self) -> Split | None:
        """The split named by its directories, if any."""
        return next(filter(None, map(find_split_in_name, self.directory_parts)), None)


class ImageLocator:
    """Resolves paths relative to `root`, and bare names or ids anywhere below it.

    Args:
        split: The split of the listing file. Names in `train.csv` do not match files in `test/`.
        list_images: Returns the images below `root`, named relative to it. By default, `root` is
            scanned on the first search.
    """

    def __init__(
        self,
        root: Path,
        split: Split | None = None,
        list_images: Callable[[], list[File]] | None = None,
    ) -> None:
        self._list_images = list_images or (lambda: list_files(exclude_masks(find_images(root))[0]))
        self._root = root
        self._split = split
        self._is_search_enabled = True
        self._cache: dict[str, list[File]] = {}

    def configure_search(self, examples: Iterable[str]) -> None:
        """Disable the search by name if any of `examples` is an exact path.

        This prevents a missing file from resolving to another file of the same name.
        """
        self._is_search_enabled = not any(map(self.find_exact, examples))

    def find(self, reference: str) -> list[File]:
        """Return all files that match `reference`, a path, file name or id."""
        if reference not in self._cache:
            self._cache[reference] = (
                self.find_exact(reference)
                or self._search_by_suffix(reference)
                or self._search_by_url(reference)
                or (self.find_exact(reference[1:]) if reference.startswith("'") else [])  # escaped
            )
        return self._cache[reference]

    def locate(
        self, reference: str, location: str, label: str = "", split: Split | None = None
    ) -> File:
        """Resolve `reference`, a path, file name or id, to exactly one file.

        Args:
            location: The file and line of `reference`, for error messages.
            label: Breaks ties in favor of a file in a directory of this name.
            split: Breaks ties in favor of a file in this split; applied before `label`.

        Raises:
            ProbeError: `reference` is empty, matches no file, or is ambiguous.
        """
        if not reference:
            raise ProbeError(f"{location}: the path is empty. Fill it in, or remove the line.")
        files = self.find(reference)
        if not files:
            raise ProbeError(
                f"{location}: there is no file '{reference}'. Correct or remove the line. Relative "
                "paths are resolved against this file's directory, or --image-root."
            )
        if len(files) > 1:
            files = [file for file in files if split and file.split == split] or files
            files = [file for file in files if label in file.name.split("/")[:-1]] or files
        if len(files) > 1:
            raise ProbeError(
                f"{location}: '{reference}' could be {files[0].name} or {files[1].name}. Pass the "
                "image directory as --image-root, or write full paths."
            )
        return files[0]

    def find_exact(self, reference: str) -> list[File]:
        """Return the file at exactly this POSIX or Windows path, as a list of length 0 or 1."""
        posix = reference.replace("\\", "/")
        for variant in (
            reference,
            *(unicodedata.normalize(form, posix) for form in ("NFC", "NFD")),
        ):
            path = os.path.join(self._root, variant)  # noqa: PTH118 (pathlib is slow)
            if os.path.isfile(path):  # noqa: PTH113
                return [File(normalize_name(reference), path)]
        return []

    def _search_by_suffix(self, reference: str) -> list[File]:
        """Return the files whose path ends with `reference`, or ends an absolute `reference`."""
        if not self._is_search_enabled:
            return []
        path = normalize_name(reference).replace("\\", "/").removeprefix("./").lower()
        matches = self._suffix_index.find(f"/{path}")
        parts = path.split("/")
        is_absolute = bool(PureWindowsPath(reference).root)
        for index in range(1, len(parts)):
            if is_absolute or parts[index - 1] == self._root.name.lower():
                suffix = "/".join(parts[index:])
                matches += self._suffix_index.find(f"//{suffix}")
        return list(dict.fromkeys(matches))

    def _search_by_url(self, reference: str) -> list[File]:
        """Return the local copies of a URL, or of a path on a Label Studio server."""
        if not (match := _URL_PATTERN.match(reference)):
            return []
        path = unquote(reference[match.end() :].partition("?")[0])
        name = path.rpartition("/")[2]
        variants = (f"/{path}", name, _UPLOAD_PREFIX_PATTERN.sub("", name))
        return next(filter(None, map(self._search_by_suffix, variants)), [])

    @cached_property
    def _suffix_index(self) -> _SuffixIndex:
        files = self._list_images()
        if self._split and any(file.split == self._split for file in files):
            files = [file for file in files if file.split in (self._split, None)]
        return _SuffixIndex(files)


class _SuffixIndex:
    """Finds files by the end of `//NAME` in lowercase, with or without the extension."""

    def __init__(self, files: Iterable[File]) -> None:
        self._entries = sorted(
            (f"//{name}".lower()[::-1], file)
            for file in files
            for name in (file.name, file.name.rpartition(".")[0])
            if name == file.name or is_image_name(file.name)
        )

    def find(self, suffix: str) -> list[File]:
        """Return the files whose key ends with `suffix`."""
        prefix = suffix[::-1]
        start, stop = (
            bisect(self._entries, prefix, key=lambda entry: entry[0][: len(prefix)])
            for bisect in (bisect_left, bisect_right)
        )
        return sorted(file for _, file in self._entries[start:stop])


@dataclass(frozen=True)
class Inventory:
    """Every file below `root`: the `images`, and all other files (`documents`)."""

    root: Path
    origin: str
    images: FileTree
    documents: FileTree
    is_complete: bool = True
    """False if the scan skipped some subdirectories."""
    ignore_patterns: tuple[str, ...] = ()
    """The glob patterns of the files that were removed from the inventory."""

    @classmethod
    def from_directory(
        cls, root: Path, origin: str, should_enter: Callable[[str], object] = bool
    ) -> Self:
        """Scan `root`.

        Args:
            origin: The directory's display name in error messages.
            should_enter: Selects, by name, the direct subdirectories of `root` to scan.
        """
        return cls(root, origin, *scan_directory(root, should_enter))

    def remove_files(self, patterns: tuple[str, ...]) -> Self:
        """Return the inventory without the files that match the glob `patterns`."""
        if not patterns:
            return self

        def filter_tree(tree: FileTree) -> FileTree:
            remaining = {
                parts: [file for file in files if not is_ignored(file[0], patterns)]
                for parts, files in tree.items()
            }
            return {parts: files for parts, files in remaining.items() if files}

        return replace(
            self,
            images=filter_tree(self.images),
            documents=filter_tree(self.documents),
            ignore_patterns=patterns,
        )

    @cached_property
    def dataset_documents(self) -> list[File]:
        """The documents that may describe many images, as opposed to sidecar files."""
        documents = list_files(self.documents)
        images = list_files(self.images) if documents else []
        names = {name for image in images for name in (image.stem, image.basename)}
        return _select_dataset_documents(documents, names)

    @cached_property
    def without_masks(self) -> tuple[FileTree, str | None]:
        """The images other than masks, and a description of the evidence for masks, if any."""
        return exclude_masks(self.images)

    @cached_property
    def non_mask_images(self) -> list[File]:
        """The images that are not masks."""
        return list_files(self.without_masks[0])

    @cached_property
    def files(self) -> list[File]:
        """The images, followed by the documents."""
        return [*list_files(self.images), *list_files(self.documents)]

    def find_by_suffix(self, *suffixes: str) -> list[File]:
        """Return the documents that have one of the lowercase `suffixes`, ignoring case."""
        return [file for file in list_files(self.documents) if file.basename.endswith(suffixes)]

    def find_nearby(self, predicate: Callable[[str], object]) -> list[File]:
        """Return the documents whose lowercase name satisfies `predicate`.

        Those below `root` come first, by depth, followed by those in its two nearest parents.
        """
        files_below = [file for file in list_files(self.documents) if predicate(file.basename)]
        files_above = (
            File("../" * level + normalize_name(path.name), str(path))
            for level, directory in enumerate(self.root.parents[:_MAX_PARENT_LEVELS], start=1)
            for path in sorted(directory.glob("[!.]*.*"))
            if predicate(path.name.lower())
            and path.is_file()
            and not is_ignored(path.name, self.ignore_patterns)
        )
        return [*sorted(files_below, key=lambda file: len(file.directory_parts)), *files_above]


def select_subtree(tree: FileTree, prefix: tuple[str, ...]) -> FileTree:
    """Return the files below the directory `prefix`, named relative to it."""
    prefix_length = sum(len(part) + 1 for part in prefix)
    return {
        parts[len(prefix) :]: [(name[prefix_length:], path) for name, path in files]
        for parts, files in tree.items()
        if parts[: len(prefix)] == prefix
    }


def list_files(tree: FileTree) -> list[File]:
    """Flatten `tree` into a list of files, in order."""
    return [File(*file) for files in tree.values() for file in files]
