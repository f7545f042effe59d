"""Pair images with their mask files, by file name or by table."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import numpy as np

from depara_probes.annotations.common import (
    AnnotatedImage,
    ExcludedFiles,
    ImageFinder,
    format_skipped_note,
    infer_file_split,
)
from depara_probes.annotations.masks import MaskPair
from depara_probes.annotations.tables import AnnotationTable
from depara_probes.dataset import Split
from depara_probes.discovery import File, ImageLocator, Inventory, list_files
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.mask_detection import (
    LABEL_HINT_PATTERN,
    make_thumbnail,
    strip_shared_suffix,
    strip_stem_affixes,
)
from depara_probes.mask_values import read_mask_values

# Mask variants in order of preference: class indices come before visualizations and instances.
_MASK_VARIANTS = tuple(
    re.compile(variant)
    for variant in (
        "labeltrainids",
        "labelids|segmentationclass(?!visual)(?!aug)|machine|semantic",
        "(?!)",
        "2nd|manual2",
        "colou?r|rgb|human|visual|overlay",
        "instance|object|panoptic|parts_",
    )
)
_DEFAULT_VARIANT = 2
_NUMBER_SUFFIX = re.compile(r"[ _-]\d{1,2}$")
_CHECKED_MASK_COUNT = 4
_MIN_FIELD_OF_VIEW_OVERLAP = 0.9
type _MasksByImage = dict[File, list[File]]


@dataclass(frozen=True)
class MaskPairing:
    """The image-mask pairs of a dataset, the mask files that they omit, and notes."""

    pairs: Sequence[MaskPair] = ()
    excluded: ExcludedFiles = field(default_factory=dict)
    notes: Sequence[str] = ()


def pair_masks_by_name(inventory: Inventory, directory: Path | None) -> MaskPairing:
    """Pair images with masks by file name.

    Args:
        directory: The value of `--masks`. If None, masks are searched among the images.

    Raises:
        ProbeError: If no mask matches an image, or an image has several equally likely masks.
    """
    image_files, mask_files = _split_images_and_masks(inventory, directory)
    if not mask_files:
        return MaskPairing()
    matches = _match_masks(image_files, mask_files)
    if not matches and (directory or inventory.without_masks[1]):
        mask_names, image_names = (
            format_truncated_list([file.name for file in group], 2)
            for group in (mask_files, image_files)
        )
        raise ProbeError(
            f"{inventory.origin}: no mask has the name of an image. Masks: {mask_names}. "
            f"Images: {image_names or 'none'}. Use matching file names, or pair them in a CSV file "
            "with the columns image,mask."
        )
    masks_by_image = _drop_fields_of_view(_select_variant(matches))
    pairs = []
    for image, parts in sorted(masks_by_image.items()):
        _require_numbered_parts(image, parts)
        pairs.append(MaskPair(AnnotatedImage(*image), parts[0].name, tuple(p.path for p in parts)))
    used = {part for parts in masks_by_image.values() for part in parts}
    unmatched_masks = [mask for mask in mask_files if mask not in matches and inventory.is_complete]
    excluded = {
        "masks with no image": tuple(mask.path for mask in unmatched_masks),
        "other masks of the same images": tuple(mask.path for mask in matches if mask not in used),
    }
    return MaskPairing(pairs, excluded)


def _match_masks(images: Sequence[File], masks: Sequence[File]) -> dict[File, File]:
    """Return the image of each mask that has one.

    A directory in which no name matches is tried again without the suffix that its files share, and
    without that of the images: `21_manual1` then matches `21_training`.
    """
    finder = ImageFinder(images, strip_stem_affixes)
    matches = {}
    for mask in masks:
        candidates = (finder.find_for_sidecar(mask, stem) for stem in _iter_stems(mask.stem))
        if image := next(filter(None, candidates), None):
            matches[mask] = image
    matched_directories = {mask.directory_parts for mask in matches}
    unmatched = [mask for mask in masks if mask.directory_parts not in matched_directories]
    if unmatched:
        original_images = _strip_directory_suffixes(images)
        finder = ImageFinder(original_images)
        for renamed, mask in _strip_directory_suffixes(unmatched).items():
            if image := finder.find_for_sidecar(renamed):
                matches[mask] = original_images[image]
    return matches


def _strip_directory_suffixes(files: Sequence[File]) -> dict[File, File]:
    """Rename each file without its directory's shared stem suffix, and map it to the original."""
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[file.directory_parts].append(file)
    originals = {}
    for parts, members in files_by_directory.items():
        stems = strip_shared_suffix([strip_stem_affixes(file.stem) for file in members])
        for file, stem in zip(members, stems, strict=True):
            name = "/".join([*parts, stem + Path(file.name).suffix])
            originals[file._replace(name=name)] = file
    return originals


def _iter_stems(stem: str) -> Iterator[str]:
    """Yield `stem`, then `stem` without up to two suffixes such as `_L` or `_1stHO`."""
    yield stem
    for _ in range(2):
        match = re.fullmatch(r"(.+)[ _.-]\d*[a-z][a-z\d]*", stem)
        if match is None:
            return
        stem = match[1]
        yield stem


def _select_variant(matches: dict[File, File]) -> _MasksByImage:
    """Select the preferred variant among those that cover half as many images as any other."""
    by_variant: dict[int, _MasksByImage] = defaultdict(lambda: defaultdict(list))
    for mask, image in matches.items():
        by_variant[_get_mask_variant(mask, image)][image].append(mask)
    max_count = max(map(len, by_variant.values()), default=0)
    variants = [variant for variant, masks in by_variant.items() if 2 * len(masks) >= max_count]
    return by_variant[min(variants, default=_DEFAULT_VARIANT)]


def _get_mask_variant(mask: File, image: File) -> int:
    """Return the index in `_MASK_VARIANTS`, by the words of `mask` that `image` does not share."""
    directories = [part for part in mask.directory_parts if part not in image.directory_parts]
    stem = mask.stem.replace(strip_stem_affixes(image.stem), "", 1)
    text = "/".join([*directories, stem]).lower()
    matches = [index for index, variant in enumerate(_MASK_VARIANTS) if variant.search(text)]
    return max(matches, default=_DEFAULT_VARIANT)


def _drop_fields_of_view(masks_by_image: _MasksByImage) -> _MasksByImage:
    """Where images have masks in several directories, drop those that only mark the valid area."""
    masks_by_directory = defaultdict(list)
    for masks in masks_by_image.values():
        if len({mask.directory_parts for mask in masks}) > 1:
            for mask in masks:
                masks_by_directory[mask.directory_parts[-1:]].append(mask)
    if len(masks_by_directory) > _CHECKED_MASK_COUNT:
        return masks_by_image
    dropped = {name for name, masks in masks_by_directory.items() if _are_fields_of_view(masks)}
    if len(dropped) == len(masks_by_directory):
        return masks_by_image
    remaining = {
        image: [mask for mask in masks if mask.directory_parts[-1:] not in dropped]
        for image, masks in masks_by_image.items()
    }
    return {image: masks for image, masks in remaining.items() if masks}


def _are_fields_of_view(masks: Sequence[File]) -> bool:
    """Return whether a few of `masks` are binary, and cover nearly the same large area."""
    areas = []
    for mask in masks[:: 1 + len(masks) // (_CHECKED_MASK_COUNT + 1)]:
        values = read_mask_values(mask.path)
        if len(np.unique(values.codes)) > 2:
            return False
        thumbnail = make_thumbnail(values)
        areas.append(thumbnail > thumbnail.max() / 2)
    return len(areas) > 1 and all(
        first.mean() > 0.5
        and (first & second).sum() > _MIN_FIELD_OF_VIEW_OVERLAP * (first | second).sum()
        for first, second in combinations(areas, 2)
    )


def _require_numbered_parts(image: File, masks: Sequence[File]) -> None:
    """Raise `ProbeError` unless `masks` are parts of one mask, as `7_mask` and `7_mask_1` are."""
    first, *others = masks
    for other in others:
        is_same_directory = other.directory_parts == first.directory_parts
        if not (is_same_directory and _NUMBER_SUFFIX.sub("", other.stem) == first.stem):
            raise ProbeError(
                f"Both {first.name} and {other.name} could be the mask of {image.name}. Pass a "
                "directory with one mask per image as --masks, or exclude the other masks with "
                "--ignore-files."
            )


def pair_masks_by_table(
    inventory: Inventory, tables: Sequence[AnnotationTable], directory: Path | None
) -> MaskPairing:
    """Pair images with masks as the rows of `tables` specify.

    Args:
        directory: The value of `--masks`. If None, masks are searched among the images.
    """
    image_files, mask_files = _split_images_and_masks(inventory, directory)
    image_finder = ImageFinder(image_files)
    mask_finder = ImageFinder(mask_files or image_files)
    pairs: dict[File, MaskPair] = {}
    unmatched = []
    for table in tables:
        locator = ImageLocator(Path(table.file.path).parent)
        csv_table = table.table
        for row, group, row_split in table.iter_rows():
            raw_path = row.get_cell(csv_table.key_column)
            split = row_split or infer_file_split(table.file)
            image = _locate_file(raw_path, locator, image_finder, table.file, split)
            mask_path = row.get_cell(table.roles.label[0])
            mask = _locate_file(mask_path, locator, mask_finder, table.file, split)
            if not (image and mask and image.path != mask.path):
                unmatched.append(f"{raw_path} ({csv_table.format_location(row)})")
            elif image in pairs and pairs[image].parts != (mask.path,):
                raise ProbeError(
                    f"{csv_table.format_location(row)}: {raw_path} has the two masks "
                    f"{pairs[image].name} and {mask.name}. Merge them, or keep one row per image."
                )
            else:
                image_info = AnnotatedImage(*image, group, split)
                pairs[image] = MaskPair(image_info, mask.name, (mask.path,))
    if not pairs:
        raise ProbeError(
            f"There is no image or no mask for {format_truncated_list(unmatched)}. Paths are "
            "relative to the table's directory. Pass the image directory as --image-root, or the "
            "mask directory as --masks."
        )
    notes = format_skipped_note(unmatched, "rows whose image or mask is missing")
    return MaskPairing(list(pairs.values()), notes=notes)


def _split_images_and_masks(
    inventory: Inventory, directory: Path | None
) -> tuple[list[File], list[File]]:
    """Return the image files and the mask files."""
    images = inventory.non_mask_images
    if directory is None or directory.samefile(inventory.root):
        masks = {*list_files(inventory.images)} - {*images}
        return images, sorted([*masks, *_find_array_masks(inventory)])
    mask_inventory = Inventory.from_directory(directory, inventory.origin)
    mask_files = [*list_files(mask_inventory.images), *mask_inventory.find_by_suffix(".npy")]
    if not mask_files:
        raise ProbeError(f"There are no images or .npy files in --masks {directory}.")
    mask_paths = {os.path.realpath(mask.path) for mask in mask_files}
    images = [file for file in images if os.path.realpath(file.path) not in mask_paths]
    is_inside = directory.is_relative_to(inventory.root)
    prefix = directory.relative_to(inventory.root).as_posix() if is_inside else directory.name
    return images, [File(f"{prefix}/{mask.name}", mask.path) for mask in mask_files]


def _find_array_masks(inventory: Inventory) -> list[File]:
    """Return the `.npy` files that are masks, as opposed to embeddings or depth maps."""
    arrays = inventory.find_by_suffix(".npy")
    if not arrays:
        return []
    stems = {strip_stem_affixes(image.stem) for image in inventory.non_mask_images}
    arrays_by_directory = defaultdict(list)
    for file in arrays:
        arrays_by_directory[file.directory_parts].append(file)
    masks = []
    for files in arrays_by_directory.values():
        matches = [file for file in files if strip_stem_affixes(file.stem) in stems]
        if matches and (LABEL_HINT_PATTERN.search(matches[0].name) or _is_mask_array(matches[0])):
            masks += files
    return masks


def _is_mask_array(file: File) -> bool:
    try:
        codes = read_mask_values(file.path).codes
    except ProbeError:
        return False
    return bool(np.mean(codes[:, 1:] == codes[:, :-1]) > 0.5)


def _locate_file(
    raw_path: str, locator: ImageLocator, finder: ImageFinder, table: File, split: Split | None
) -> File | None:
    for file in locator.find_exact(raw_path):
        return File("/".join((*table.directory_parts, file.name.replace("\\", "/"))), file.path)
    return finder.find_by_path(raw_path, table, split) if raw_path else None
