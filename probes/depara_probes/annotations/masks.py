"""Index images with their masks, and convert the masks to class indices."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from depara_probes import image_io
from depara_probes.annotation_types import IGNORED, Annotation, ImageTransform, Mask
from depara_probes.annotations.common import (
    AnnotatedImage,
    OrientationResolver,
    Size,
    format_partial_scan_note,
    format_skipped_note,
    order_by_name_hash,
)
from depara_probes.annotations.mask_encoding import MaskEncoding, infer_mask_encoding
from depara_probes.annotations.mask_legends import Legend, recode_mask, unify_legends
from depara_probes.dataset import DatasetIndex, ImageRecord
from depara_probes.decoding import suppress_decoder_warnings
from depara_probes.discovery import File
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.mask_values import (
    MaskHistogram,
    MaskSource,
    MaskValues,
    compute_histogram,
    decode_channels,
    read_mask_values,
)

_MAX_SCANNED_MASKS = 1000
_MAX_SCANNED_PIXELS = 200_000_000
_MAX_SCANNED_CODES = 1_000_000  # color JPEGs have thousands each
_MIN_SCANNED_MASKS = 10
_ADE20K_MASK_NAME = re.compile(r"(.*/)?ade_\w+_seg\.png", re.IGNORECASE)


class MaskPair(NamedTuple):
    """An image and its mask. Several `parts` are merged by their per-pixel maximum."""

    image_info: AnnotatedImage
    name: str
    parts: tuple[MaskSource, ...]
    code_map: dict[int, int] | None = None
    """The dataset-wide code of each code, if the mask's directory has a legend of its own."""

    def load_values(self) -> MaskValues:
        """Read and merge the mask's parts.

        Raises:
            ProbeError: If a part cannot be read.
        """
        try:
            values, *others = map(read_mask_values, self.parts)
            for other in others:
                if other.codes.shape != values.codes.shape:
                    raise ProbeError("its parts differ in size")
                values = replace(values, codes=np.maximum(values.codes, other.codes))
            if self.code_map is not None:
                values = recode_mask(values, self.code_map)
        except ProbeError as error:
            raise ProbeError(f"its mask {self.name} cannot be read: {error}") from error
        if _ADE20K_MASK_NAME.fullmatch(self.name) and values.palette is None:
            red, green, _ = decode_channels(values.codes)  # blue numbers the instances
            values = replace(values, codes=red // 10 * 256 + green)
        return values


@dataclass(frozen=True, eq=False, slots=True)
class MaskAnnotation(Annotation):
    """A segmentation annotation that is stored as an image."""

    pair: MaskPair
    encoding: MaskEncoding = field(repr=False)
    orientation_resolver: OrientationResolver = field(repr=False)

    def read(self, transform: ImageTransform, notes: list[str]) -> Mask:
        """See `Annotation.read`."""
        values = self.pair.load_values()
        name = f"The mask {self.pair.name}"
        image = Image.fromarray(values.codes)
        label_transform = (
            replace(transform, orientation=1) if values.has_exif_orientation else transform
        )
        image = image_io.apply_orientation(
            image, self.orientation_resolver.resolve(image.size, label_transform, name, notes)
        )
        image = image.resize(transform.size, Image.Resampling.NEAREST)
        codes = np.asarray(transform.geometry.resize_mask(image, 0))
        left, top, right, bottom = transform.geometry.target
        mask = np.full(codes.shape, IGNORED, np.int16)
        codes = codes[top:bottom, left:right]
        if self.encoding.by_color and values.palette is not None:
            codes = values.palette[codes]
        mask[top:bottom, left:right], unknown = self.encoding.apply(codes)
        if unknown:
            notes.append(
                f"{name} has values of no known class, now ignored: "
                f"{format_truncated_list(unknown)}."
            )
        return mask


def index_masks(
    masks: Sequence[MaskPair],
    legends: Sequence[tuple[File, Legend]],
    ignore_value: str | None,
    origin: str,
) -> DatasetIndex:
    """Infer the mask encoding from a bounded sample of `masks`, and index the images.

    Args:
        legends: Candidate legend files, in order of preference.
        ignore_value: The value of `--ignore-value`.
        origin: The dataset's name in messages.

    Raises:
        ProbeError: If most sampled masks are unreadable, or their codes are ambiguous.
    """
    legend_files = [file.path for file, _ in legends]
    legends, code_maps = unify_legends(legends, [pair.parts[0] for pair in masks])
    masks = [pair._replace(code_map=item) for pair, item in zip(masks, code_maps, strict=True)]
    histograms, errors = _scan_masks(masks)
    if 2 * len(errors) > len(errors) + len(histograms):
        index, reason = min(errors.items())
        raise ProbeError(
            f"{origin}: most masks are unreadable. For {masks[index][0].name}, {reason}."
        )
    opened_count = len(histograms) + len(errors)
    example_name = masks[min(histograms)].name
    is_complete = opened_count == len(masks)
    encoding = infer_mask_encoding(
        [*histograms.values()], legends, example_name, ignore_value, origin, is_complete=is_complete
    )
    present = {
        index: encoding.find_present_classes(histogram) for index, histogram in histograms.items()
    }
    test_classes = [
        classes
        for index, classes in present.items()
        if "test" in File(masks[index].name, "").directory_parts
    ]
    has_hidden_test_labels = bool(test_classes) and not any(
        test_classes
    )  # Cityscapes' test masks are all void
    orientation_resolver = OrientationResolver(
        [(str(pair.image_info.source), partial(_read_mask_size, pair)) for pair in masks]
    )
    entries = []
    all_void_names = []
    for index, pair in enumerate(masks):
        name, source, group, split = pair.image_info
        if present.get(index) == frozenset() or (
            has_hidden_test_labels and "test" in File(name, "").directory_parts
        ):
            all_void_names.append(pair.name)
        elif index not in errors:
            label = MaskAnnotation(
                encoding.classes, present.get(index), pair, encoding, orientation_resolver
            )
            entries.append(ImageRecord(name, source, label, group, split))
    notes = (
        *encoding.notes,
        *format_partial_scan_note(opened_count, len(masks), "masks"),
        *format_skipped_note(
            [masks[index].name for index in sorted(errors)], "masks that cannot be read"
        ),
        *format_skipped_note(all_void_names, "masks in which every pixel is ignored"),
    )
    documents = (encoding.legend,) if encoding.legend else ()
    mask_files = [part for pair in masks for part in pair.parts if isinstance(part, str)]
    unused_legends = () if encoding.legend else tuple(legend_files)
    return DatasetIndex(
        entries,
        origin,
        "segmentation",
        (),
        encoding.classes,
        notes,
        documents,
        claimed=frozenset([*mask_files, *(legend_files if encoding.legend else ())]),
        excluded={"class lists that do not match the mask values": unused_legends},
    )


def _scan_masks(masks: Sequence[MaskPair]) -> tuple[dict[int, MaskHistogram], dict[int, str]]:
    """Open a bounded sample of `masks`. Return the histograms and the read errors, by index."""
    histograms: dict[int, MaskHistogram] = {}
    errors = {}
    pixel_count = 0
    code_count = 0
    with suppress_decoder_warnings():
        for index in order_by_name_hash([pair.name for pair in masks])[:_MAX_SCANNED_MASKS]:
            if len(histograms) >= _MIN_SCANNED_MASKS and (
                pixel_count > _MAX_SCANNED_PIXELS or code_count > _MAX_SCANNED_CODES
            ):
                break
            try:
                mask_values = masks[index].load_values()
            except ProbeError as error:
                errors[index] = str(error)
                continue
            histograms[index] = compute_histogram(mask_values)
            pixel_count = pixel_count + mask_values.codes.size
            code_count = code_count + len(histograms[index].counts)
    return histograms, errors


def _read_mask_size(pair: MaskPair) -> Size | None:
    return image_io.read_stored_size(pair.parts[0]) if isinstance(pair.parts[0], str) else None
