"""Read YOLO's `data.yaml` and class lists, and resolve the images of each split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from depara_probes.annotations.common import (
    ImageFinder,
    parse_class_name,
    parse_number,
    read_yaml,
    wrap_parse_errors,
)
from depara_probes.annotations.yolo_rows import (
    ClassList,
)
from depara_probes.dataset import Split
from depara_probes.discovery import File, Inventory
from depara_probes.errors import ProbeError
from depara_probes.image_lists import read_listed_paths
from depara_probes.paths import normalize_name, parse_split_name
from depara_probes.tables import read_text

YAML_SUFFIXES = (".yaml", ".yml")
CLASS_LIST_PATTERN = re.compile(r".*\.names|_?(classes|labels|darknet)\.(txt|labels)")
_NUMBERED_NAME = re.compile(r"(\d+)\s*[\s:,;]\s*(\S.*)")
_NULL_SCALARS = ("", "null", "Null", "NULL", "~")
_MAX_CLASS_COUNT = 100_000
_MAX_PATH_DEPTH = 16  # of a path below the dataset root


@dataclass(frozen=True)
class YoloConfig:
    """A `data.yaml`, or a plain class list, which has only `class_list`.

    Attributes:
        class_list: The class names. Those that the file omits are `class_0` and so on.
        has_names: False if the file only gives the class count, `nc`.
        root: The value of `path`.
        split_paths: The image directories and list files of each split, as written.
    """

    class_list: ClassList
    has_names: bool = True
    root: str = ""
    split_paths: Mapping[Split, Sequence[str]] = field(default_factory=dict)
    keypoint_value_count: int = 0

    @property
    def file(self) -> File:
        return self.class_list.file

    @property
    def directory(self) -> Path:
        return Path(self.file.path).parent


def _read_yaml_config(file: File) -> YoloConfig | None:
    """Read a dataset's YAML file, or return None for other YAML, such as a model's."""
    if not re.search(r"\b(names|nc|train)\W*:", read_text(Path(file.path), file.name), re.I):
        return None
    content = read_yaml(file)
    if not isinstance(content, dict):
        return None
    content = {str(key).strip().lower(): value for key, value in content.items()}
    split_paths: dict[Split, list[str]] = defaultdict(list)
    for key, value in content.items():
        if split := parse_split_name(key):
            paths = value if isinstance(value, list) else [value]
            split_paths[split] += [
                path for path in paths if isinstance(path, str) and path not in _NULL_SCALARS
            ]
    if "names" not in content and not ("nc" in content and split_paths):
        return None
    with wrap_parse_errors(file, "a YOLO dataset file"):
        keypoint_count, dimension_count = map(parse_number, content.get("kpt_shape") or (0, 0))
        return YoloConfig(
            ClassList(file, _parse_yaml_names(content)),
            "names" in content,
            str(content.get("path") or ""),
            {split: paths for split, paths in split_paths.items() if paths},
            int(keypoint_count * dimension_count),
        )


def _parse_yaml_names(content: Mapping[str, Any]) -> dict[int, str]:
    class_count = int(parse_number(content["nc"])) if content.get("nc") else None
    names = content.get("names", [""] * min(class_count or 0, _MAX_CLASS_COUNT))
    if not isinstance(names, list | dict):
        raise ValueError("'names' must list the classes, as in [cat, dog]")
    if class_count not in (None, len(names)):
        raise ValueError(f"'nc' is {class_count}, but 'names' has {len(names)} classes")
    pairs = enumerate(names) if isinstance(names, list) else names.items()
    return {
        int(index): f"class_{index}" if name.strip() in _NULL_SCALARS else parse_class_name(name)
        for index, name in pairs
    }


def _read_class_list(file: File) -> YoloConfig:
    """Read one name per line, or lines such as `0 cat` whose numbers are consecutive."""
    lines = [line.strip() for line in read_text(Path(file.path), file.name).split("\n")]
    names = [parse_class_name(line) for line in lines if line]
    matches = list(filter(None, map(_NUMBERED_NAME.fullmatch, names)))
    if names and [int(match[1]) for match in matches] == list(range(len(names))):
        names = [match[2] for match in matches]
    return YoloConfig(ClassList(file, dict(enumerate(names))))


class ConfigResolver:
    """Finds the YAML file and the class list that apply to a directory: the nearest above it.

    Args:
        explicit_file: The YAML file that the user passed, which applies to all directories.
    """

    def __init__(self, inventory: Inventory, explicit_file: File | None) -> None:
        yaml_files = (
            [explicit_file]
            if explicit_file
            else inventory.find_nearby(lambda name: name.endswith(YAML_SUFFIXES))
        )
        self.yaml_configs = list(filter(None, map(_read_yaml_config, yaml_files)))
        class_lists = map(_read_class_list, inventory.find_nearby(CLASS_LIST_PATTERN.fullmatch))
        self.class_lists = [config for config in class_lists if config.class_list.names]
        self._root = inventory.root
        self._is_explicit = explicit_file is not None
        # A file in a directory without images, such as cfg/, is not that of a nested dataset.
        image_roots = {
            parts[:depth] for parts in inventory.images for depth in range(len(parts) + 1)
        }
        self._shared_configs = [
            config
            for config in self.yaml_configs
            if self._is_explicit
            or not (_is_above(config) or config.file.directory_parts in image_roots)
        ]

    def find_config(self, image_directory: Path) -> YoloConfig | None:
        """Return the YAML file that applies to `image_directory`, if any."""
        config = _find_nearest(self.yaml_configs, [image_directory])
        if config and _is_above(config) and not self._overlaps_root(config):
            config = None  # that of another dataset, or one that only names the classes
        return config or _select_config(self._shared_configs, self._root.name)

    def find_class_list(self, image_directory: Path, label_directory: Path) -> ClassList | None:
        """Return the class names of the label files in `label_directory`, if there are any."""
        config = self.find_config(image_directory)
        plain = _find_nearest(self.class_lists, [image_directory, label_directory])
        if config and config.has_names:
            if plain and not self._is_explicit:
                _require_same_order(config.class_list, plain.class_list)
            return config.class_list
        selected = (
            plain or config or _select_config(self.class_lists) or _select_config(self.yaml_configs)
        )
        return selected.class_list if selected else None

    def _overlaps_root(self, config: YoloConfig) -> bool:
        """Return whether a split of `config` may have images in the inventory's directory."""
        paths = _iter_split_paths(config, self._root)
        return any(path.is_file() or _are_nested(path, self._root) for path in paths)


def _is_above(config: YoloConfig) -> bool:
    return config.file.name.startswith("../")


def _find_nearest(configs: Sequence[YoloConfig], directories: Iterable[Path]) -> YoloConfig | None:
    ancestors = {parent for directory in directories for parent in (directory, *directory.parents)}
    above = [config for config in configs if config.directory in ancestors]
    depth = max((len(config.directory.parts) for config in above), default=0)
    nearest = [config for config in above if len(config.directory.parts) == depth]
    return _select_config(nearest, nearest[0].directory.name) if nearest else None


def _select_config(configs: Sequence[YoloConfig], preferred_stem: str = "") -> YoloConfig | None:
    """Select among equally near `configs`, or raise `ProbeError` if they differ."""
    for stem in ("data", preferred_stem.lower(), "dataset"):
        configs = [config for config in configs if config.file.stem == stem] or configs
    for other in configs[1:]:
        first = configs[0]
        if (other.class_list.names, other.split_paths) != (
            first.class_list.names,
            first.split_paths,
        ):
            raise ProbeError(
                f"{first.file.name} and {other.file.name} differ, and either could define the "
                "classes. Put a class list in each label directory, pass the intended YAML file "
                "instead of the directory, or exclude one with --ignore-files."
            )
    return configs[0] if configs else None


def _require_same_order(first: ClassList, second: ClassList) -> None:
    """Raise `ProbeError` if a class name has different indices in the two lists."""
    first_names = {*first.names.values()}
    for index, name in second.names.items():
        if name in first_names and first.names.get(index) != name:
            raise ProbeError(
                f"{first.file.name} and {second.file.name} give the class {name!r} different "
                "indices. Exclude the one that the labels do not use with --ignore-files."
            )


def _are_nested(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def _list_base_directories(config: YoloConfig, inventory_root: Path) -> list[Path]:
    """List the directories to which the paths of `config` may be relative, best first."""
    root = Path(os.path.normpath(config.directory / config.root.replace("\\", "/")))
    bases = sorted([root, config.directory], key=lambda base: not _are_nested(base, inventory_root))
    if not inventory_root.is_relative_to(config.directory):
        bases.append(inventory_root)
    return list(dict.fromkeys(bases))


def _iter_path_candidates(text: str, bases: Sequence[Path]) -> Iterator[str]:
    """Yield the paths that `text` may mean, since it may be from another machine.

    Leading directories are removed one by one, but never one that names a split: if `test/images`
    is missing, `images` is not the test split.
    """
    posix = normalize_name(text.strip()).replace("\\", "/")
    is_absolute = bool(PureWindowsPath(posix).root)
    if not is_absolute:
        yield from (os.path.normpath(f"{base}/{posix}") for base in bases)
    parts = [part for part in posix.split("/") if part not in ("", ".", "..")][-_MAX_PATH_DEPTH:]
    split_indices = [
        i for i, part in enumerate(parts) if i >= len(parts) - 3 and parse_split_name(part)
    ]
    for start in range(1 + max(split_indices, default=len(parts) - 1)):
        yield from ("/".join([str(base), *parts[start:]]) for base in bases)
    if is_absolute:
        yield os.path.normpath(posix)


def _resolve_path(text: str, bases: Sequence[Path]) -> Path | None:
    return next(filter(Path.exists, map(Path, _iter_path_candidates(text, bases))), None)


def _iter_split_paths(config: YoloConfig, inventory_root: Path) -> Iterator[Path]:
    """Yield the directories and list files of `config` that exist."""
    bases = _list_base_directories(config, inventory_root)
    for texts in config.split_paths.values():
        yield from filter(None, (_resolve_path(text, bases) for text in texts))


def find_yolo_root(file: File) -> Path | None:
    """Return the dataset root that a YAML `file` refers to, if it is outside its directory."""
    config = _read_yaml_config(file)
    if config is None:
        return None
    # Relative paths may also start at the project directory, from which training is run.
    project_config = replace(config, root=str(config.directory.parent / config.root))
    paths = [*_iter_split_paths(config, config.directory)]
    roots = []
    for path in paths or _iter_split_paths(project_config, config.directory):
        # labels/ is beside the last images/ of the path.
        images = next((item for item in (path, *path.parents[:2]) if item.name == "images"), None)
        roots.append(images.parent if images else path if path.is_dir() else path.parent)
    root = Path(os.path.commonpath(roots) if roots else config.directory / config.root).resolve()
    is_local = root.is_relative_to(config.directory.resolve())
    return root if not is_local and root.is_dir() and root != root.parent else None


@dataclass
class _SplitSelection:
    """The images that a YAML file lists, by path, and the list files and notes of reading it."""

    splits: dict[str, Split] = field(default_factory=dict)
    list_files: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


def select_split_images(config: YoloConfig, images: Sequence[File], root: Path) -> _SplitSelection:
    """Resolve the splits of `config` to `images`. An image in several has the most held-out one."""
    bases = _list_base_directories(config, root)
    resolve_directory = cache(os.path.realpath)

    def get_key(path: str) -> str:
        directory, name = os.path.split(path)
        return normalize_name(f"{resolve_directory(directory)}/{name}")

    paths_by_key = {get_key(image.path): image.path for image in images}
    selection = _SplitSelection()
    members: dict[Split, set[str]] = {"train": set(), "val": set(), "test": set()}
    finder = ImageFinder(images)
    for split, texts in config.split_paths.items():
        for text in texts:
            path = _resolve_path(text, bases)
            if path is None:
                selection.missing.append(f"{split}: {PureWindowsPath(text).as_posix()[-60:]}")
            elif path.is_dir():
                prefix = normalize_name(f"{path.resolve()}/")
                members[split] |= {
                    image_path
                    for key, image_path in paths_by_key.items()
                    if key.startswith(prefix) or image_path.startswith(f"{path}{os.sep}")
                }
            else:
                selection.list_files.append(str(path))
                for line in read_listed_paths(path, path.name):
                    keys = map(get_key, _iter_path_candidates(line, [path.parent, *bases]))
                    image_path = next(filter(None, map(paths_by_key.get, keys)), None)
                    if image_path is None and PureWindowsPath(line).name == line:
                        image = finder.find_by_path(line, File(path.name, str(path)), split)
                        image_path = image.path if image else None
                    members[split] |= {image_path} if image_path else set()
    train = members["train"]
    for split, paths in members.items():
        # Ultralytics requires `val`, so small datasets repeat the training images there.
        is_repeated = split != "train" and train <= paths
        selection.splits |= dict.fromkeys(paths - train if is_repeated else paths, split)
    return selection
