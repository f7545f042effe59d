"""Read a YOLO dataset: its class lists, and its `data.yaml` as Ultralytics defines it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path

from depara_probes.annotations.common import (
    AnnotatedImage,
    ImageFinder,
    read_file_header,
)
from depara_probes.annotations.shapes import ImageShapes, ShapeDataset, ShapeSource, match_sidecars
from depara_probes.annotations.yolo_config import (
    CLASS_LIST_PATTERN,
    ConfigResolver,
    YoloConfig,
    select_split_images,
)
from depara_probes.annotations.yolo_rows import (
    ClassList,
    RowFormat,
    infer_row_format,
    read_label_file,
    split_row,
)
from depara_probes.dataset import Split, TaskName
from depara_probes.discovery import File, Inventory
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.label_values import is_number

_MAX_SAMPLED_FILES = 200


def read_yolo(
    inventory: Inventory,
    images: Sequence[File],
    explicit_file: File | None,
    task: TaskName | None,
) -> ShapeDataset | None:
    """Read a YOLO dataset, or return None if there are no YOLO label files.

    Args:
        images: The images to find labels for.
        explicit_file: The YAML file that the user passed, if any.
        task: The user's task type, which decides between poses and polygons.
    """
    finder = ImageFinder(inventory.non_mask_images)
    files = [
        file
        for file in inventory.find_by_suffix(".txt")
        if not CLASS_LIST_PATTERN.fullmatch(file.basename)
    ]
    sidecars = (
        file for file in files if finder.has_image_for(file) and Path(file.path).stat().st_size
    )
    if not any(map(_has_label_row, islice(sidecars, _MAX_SAMPLED_FILES))):
        return None
    label_files, unmatched = match_sidecars(files, finder)
    resolver = ConfigResolver(inventory, explicit_file)
    find_config = cache(resolver.find_config)
    find_class_list = cache(resolver.find_class_list)
    configs = {}
    images_by_config: dict[File | None, dict[File, ClassList | None]] = defaultdict(dict)
    for image in images:
        directory = Path(image.path).parent
        config = find_config(directory)
        key = config.file if config else None
        configs[key] = config
        label_file = label_files.get(image)
        images_by_config[key][image] = (
            find_class_list(directory, Path(label_file.path).parent) if label_file else None
        )
    dataset = _YoloDataset(label_files, inventory.root, task)
    for key, class_lists in images_by_config.items():
        dataset.add_images(configs[key], class_lists)
    label_directories = {file.directory_parts for file in label_files.values()} - {()}
    unmatched_labels = [file for file in unmatched if file.directory_parts in label_directories]
    unused_configs = [config.file for config in (*resolver.yaml_configs, *resolver.class_lists)]
    return dataset.build(unmatched_labels, unused_configs)


def _has_label_row(file: File) -> bool:
    """Return whether one of the first lines of `file` is a class index and at least 4 numbers."""
    lines = read_file_header(file).decode("ascii", "ignore").splitlines()
    rows = islice(filter(None, map(split_row, lines)), 5)
    return any(len(row) > 4 and all(map(is_number, row[:12])) for row in rows)


@dataclass
class _YoloDataset:
    """Collects the images of one or more YAML files, or of none.

    Attributes:
        label_files: The label file of each image that has one.
        root: The inventory's directory.
    """

    label_files: Mapping[File, File]
    root: Path
    task: TaskName | None
    sources: list[ShapeSource] = field(default_factory=list)
    class_lists: dict[File, ClassList] = field(default_factory=dict)
    list_files: list[str] = field(default_factory=list)
    background_images: list[File] = field(default_factory=list)
    excluded: dict[str, tuple[str, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_images(
        self, config: YoloConfig | None, images: Mapping[File, ClassList | None]
    ) -> None:
        """Add the `images` that `config` selects, each with the class list of its label file.

        An image without a label file has no objects, if others of its split have one. Without
        splits in `config`, its split is that of its directory; without either, its directory.
        """
        splits = self._assign_splits(config, list(images)) if config else {}
        selected = [image for image in images if not splits or image.path in splits]
        label_files = [self.label_files[image] for image in selected if image in self.label_files]
        if config and config.keypoint_value_count:
            row_format = RowFormat(config.keypoint_value_count)
        else:
            step = 1 + len(label_files) // _MAX_SAMPLED_FILES
            row_format = infer_row_format(label_files[::step], self.task)

        def get_scope(image: File) -> object:
            is_under_images = "images" in image.directory_parts
            return (
                splits.get(image.path) or (is_under_images and image.split) or image.directory_parts
            )

        labeled_scopes = {get_scope(image) for image in selected if image in self.label_files}
        for image in selected:
            image_info = AnnotatedImage(*image, split=splits.get(image.path))
            if label_file := self.label_files.get(image):
                class_list = images[image]
                read = partial(read_label_file, label_file, class_list, row_format)
                self.sources.append(ShapeSource(image_info, label_file.name, read))
                if class_list:
                    self.class_lists[class_list.file] = class_list
            elif get_scope(image) in labeled_scopes:
                self.sources.append(
                    ShapeSource(image_info, image.name, ImageShapes((), None, True))
                )
                self.background_images.append(image)
        if config:
            self.class_lists.setdefault(config.file, config.class_list._replace(names={}))

    def _assign_splits(self, config: YoloConfig, images: Sequence[File]) -> dict[str, Split]:
        """Return the split of each image that `config` lists. If it lists none, all are used."""
        selection = select_split_images(config, images, self.root)
        self.list_files += selection.list_files
        unlisted = [image for image in images if image.path not in selection.splits]
        name = config.file.name
        missing = format_truncated_list(selection.missing)
        labeled = next((image for image in unlisted if image in self.label_files), None)
        if selection.splits and missing and labeled:
            raise ProbeError(
                f"{name} has a path that does not exist ({missing}), and does not list "
                f"{labeled.name}. Correct the path, or exclude those images with --ignore-files."
            )
        if missing:
            self.notes.append(f"{name} has paths that do not exist: {missing}.")
        if selection.splits and unlisted:
            self.excluded[f"images that {name} does not list"] = tuple(i.path for i in unlisted)
        return selection.splits

    def build(self, unmatched_labels: Sequence[File], config_files: Iterable[File]) -> ShapeDataset:
        """Return the dataset.

        Args:
            unmatched_labels: The label files that match no image.
            config_files: All YAML files and class lists, including those that were not used.
        """
        notes = list(self.notes)
        if self.background_images:
            examples = format_truncated_list([image.name for image in self.background_images])
            count = len(self.background_images)
            notes.append(f"Images with no label file count as empty ({count}): {examples}.")
        used_names = format_truncated_list([file.name for file in self.class_lists])
        names = (name for item in self.class_lists.values() for name in item.names.values())
        claimed = (*self.label_files.values(), *unmatched_labels, *config_files)
        return ShapeDataset(
            "YOLO's text files" + (f" and {used_names}" if used_names else ""),
            sorted(self.sources, key=lambda source: source.image_info.name),
            list(dict.fromkeys(names)),
            [file.name for file in unmatched_labels],
            [*(file.path for file in self.class_lists), *self.list_files],
            notes=notes,
            claimed=[file.path for file in claimed],
            excluded=self.excluded,
            assumed_empty=frozenset(image.path for image in self.background_images),
        )
