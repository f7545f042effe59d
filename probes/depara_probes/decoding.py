"""Decode image records to squares of 8-bit RGB pixels, in batches on all cores."""

import logging
import math
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from depara_probes import image_io
from depara_probes.annotation_types import Annotation, Boxes, ImageTransform, Mask
from depara_probes.bit_depth import (
    ValueRange,
    check_negative_values,
    check_unit_floats,
    check_value_range,
    should_rescale_8_bit,
    to_8_bit,
    to_rgb,
)
from depara_probes.dataset import DatasetIndex, ImageRecord, compute_digest, get_column_titles
from depara_probes.duplicates.similarity import make_thumbnails
from depara_probes.errors import ProbeError, UnreadableImageError
from depara_probes.image_io import TOO_LARGE_REASON
from depara_probes.resizing import ResizeConfig, resize_to_square
from depara_probes.samples import ImageSignature, Sample, Skipped

_LARGE_IMAGE_PIXELS = 70_000_000  # above the resolution of ordinary cameras
_LARGE_IMAGE_LOCK = threading.Lock()
_PILLOW_WARNING_FILTER = ("ignore", None, Warning, re.compile(r"PIL\."), 0)


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image.

    Attributes:
        pixels: (side, side, 3).
        digest: The hash of `pixels`.
        value_range: The range of the raw values, or None if they were not rescaled.
        annotation: The mask or boxes, resized with the image.
        notes: Messages on annotations that were dropped.
    """

    pixels: NDArray[np.uint8]
    digest: str
    signature: ImageSignature
    value_range: ValueRange | None
    annotation: Mask | Boxes | None = None
    notes: tuple[str, ...] = ()


type PendingBatch = Sequence[tuple[ImageRecord, Future[DecodedImage]]]


class BatchDecoder:
    """Decodes batches, and validates the pixel range and failure rate of all images so far."""

    def __init__(
        self, dataset: DatasetIndex, resize_config: ResizeConfig, executor: Executor
    ) -> None:
        self._dataset = dataset
        self._resize_config = resize_config
        self._executor = executor
        self._failures: list[Skipped] = []
        self._attempt_count = 0
        self._value_ranges: list[ValueRange] = []

    def submit(self, entries: Iterable[ImageRecord]) -> PendingBatch:
        """Start decoding `entries` in the background."""
        return [
            (entry, self._executor.submit(decode_image, entry, self._resize_config))
            for entry in entries
        ]

    def collect(
        self, batch: PendingBatch, is_expired: Callable[[], bool], min_count: int = 0
    ) -> Sample:
        """Wait for `batch`, and record its unreadable entries in `Sample.skipped`.

        Args:
            is_expired: Once it returns True, the rest of the batch is abandoned.
            min_count: The number of images to wait for regardless of `is_expired`.
        """
        entries = []
        images: list[DecodedImage] = []
        skipped = []
        for entry, future in batch:
            if len(images) >= min_count and is_expired():
                break
            try:
                images.append(future.result())
                entries.append(entry)
            except UnreadableImageError as error:
                skipped.append(Skipped(error.name, error.reason, entry=entry))
        self._failures += skipped
        self._attempt_count += len(images) + len(skipped)
        self._value_ranges += filter(None, (image.value_range for image in images))
        # Validate before deduplication: a wrong pixel range makes distinct images identical.
        origin = self._dataset.origin
        check_negative_values(self._value_ranges, origin)
        if self._resize_config.pixel_range is None:
            check_value_range(self._value_ranges, self._attempt_count - len(self._failures), origin)
        else:
            check_unit_floats(self._value_ranges, self._resize_config.pixel_range, origin)
        signatures = tuple(image.signature for image in images)
        if self._dataset.duplicates == "exact":
            signatures = tuple(
                replace(signature, min_similarity=math.inf, min_detail=math.inf)
                for signature in signatures
            )
        return Sample(
            tuple(entries),
            tuple(image.pixels for image in images),
            tuple(image.digest for image in images),
            tuple(skipped),
            signatures,
            tuple(image.annotation for image in images if image.annotation is not None),
            tuple(note for image in images for note in image.notes),
            self._dataset.group_source,
            get_column_titles(self._dataset.tables),
        )

    def check_failure_rate(self, min_attempts: int = 1) -> None:
        """Raise `ProbeError` if over half of at least `min_attempts` decodes failed."""
        if self._attempt_count >= min_attempts:
            check_mostly_readable(self._dataset.origin, self._failures, self._attempt_count)


def check_mostly_readable(origin: str, failures: Sequence[Skipped], attempt_count: int) -> None:
    """Raise `ProbeError` if `failures` are over half of the `attempt_count` decodes of `origin`."""
    if 2 * len(failures) > attempt_count:
        raise ProbeError(
            f"{origin}: most images cannot be read ({len(failures)} of {attempt_count} tried). "
            f"Repair or remove them. The first is {failures[0].path}: {failures[0].reason}."
        )


@contextmanager
def open_batch_decoder(
    dataset: DatasetIndex, resize_config: ResizeConfig
) -> Iterator[BatchDecoder]:
    """Yield a decoder with a thread for each core. On exit, its pending work is canceled."""
    pool = ThreadPoolExecutor(os.process_cpu_count())
    try:
        with suppress_decoder_warnings():
            yield BatchDecoder(dataset, resize_config, pool)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def decode_image(entry: ImageRecord, resize_config: ResizeConfig) -> DecodedImage:
    """Decode one image, or raise `UnreadableImageError`.

    Very large files are decoded under a lock, to bound peak memory.
    """
    size = read_image_size(entry) if isinstance(entry.source, str) else None
    with _LARGE_IMAGE_LOCK if size and math.prod(size) > _LARGE_IMAGE_PIXELS else nullcontext():
        return _decode_unlocked(entry, resize_config, size)


def _decode_unlocked(
    entry: ImageRecord, resize_config: ResizeConfig, size: tuple[int, int] | None
) -> DecodedImage:
    try:
        item = _fetch_source(entry)
        image = _load_raster(item, resize_config.side)
        value_range = None
        if isinstance(image, Image.Image) and should_rescale_8_bit(resize_config.pixel_range):
            image = np.asarray(image.convert("RGBA"))
        if not isinstance(image, Image.Image):
            image, value_range = to_8_bit(image, resize_config.pixel_range)
        image = to_rgb(image)
        pixels = np.array(resize_to_square(image, resize_config))
        is_annotated = isinstance(entry.label, Annotation)
        transform = _compute_transform(item, image.size, resize_config) if is_annotated else None
    except Exception as error:  # decoders and user datasets raise arbitrary exceptions
        raise UnreadableImageError(entry.name, describe_decode_error(error)) from error
    signature = ImageSignature(*make_thumbnails(image), size or image.size, entry.group)
    decoded = DecodedImage(pixels, compute_digest(pixels.tobytes()), signature, value_range)
    if not (transform and isinstance(entry.label, Annotation)):
        return decoded
    notes: list[str] = []
    try:
        annotation = entry.label.read(transform, notes)
    except (OSError, ProbeError) as error:
        raise UnreadableImageError(entry.name, describe_decode_error(error)) from error
    return replace(decoded, annotation=annotation, notes=tuple(notes))


def _compute_transform(
    item: object, decoded_size: tuple[int, int], resize_config: ResizeConfig
) -> ImageTransform:
    """Map full-resolution annotations onto the square; a large JPEG is decoded downscaled."""
    size, orientation = (
        image_io.read_size_and_orientation(os.fspath(item))
        if isinstance(item, str | os.PathLike)
        else (decoded_size, 1)
    )
    geometry = replace(
        resize_config.compute_geometry(decoded_size),
        source=resize_config.compute_geometry(size).source,
    )
    return ImageTransform(size, orientation, geometry)


def read_image_size(entry: ImageRecord) -> tuple[int, int] | None:
    """Return an image's two side lengths, in either order, or None if it is unreadable.

    For a file, only the header is read.
    """
    try:
        item = _fetch_source(entry)
        if isinstance(item, str | os.PathLike):
            return image_io.read_stored_size(os.fspath(item))
        if isinstance(item, Image.Image):
            return item.size
        height, width = np.asarray(image_io.convert_array(item)).shape[:2]
        return width, height
    except Exception:  # `decode_image` reports the error
        return None


@contextmanager
def suppress_decoder_warnings() -> Iterator[None]:
    """Suppress Pillow's warnings and tifffile's log output.

    `warnings.catch_warnings` would also undo the filters that other threads add meanwhile, such as
    one that is importing torch.
    """
    logger = logging.getLogger("tifffile")
    null_handler = logging.NullHandler()
    logger.addHandler(null_handler)
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _PILLOW_WARNING_FILTER)
    try:
        yield
    finally:
        with suppress(ValueError):  # the caller has reset the filters
            filters.remove(_PILLOW_WARNING_FILTER)
        logger.removeHandler(null_handler)


def _fetch_source(entry: ImageRecord) -> object:
    return entry.source if isinstance(entry.source, str) else entry.source()


def _load_raster(item: object, image_side: int) -> image_io.Raster:
    if isinstance(item, str | os.PathLike):
        return image_io.read_raster(os.fspath(item), image_side)
    if isinstance(item, Image.Image):
        return image_io.convert_pillow_image(item)
    return image_io.convert_array(item)


def describe_decode_error(error: Exception) -> str:
    """Describe a decoding `error`, omitting the absolute path that it may contain."""
    if isinstance(error, Image.DecompressionBombError):
        return TOO_LARGE_REASON
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged, or in a format that is not read (such as HEIC)"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return str(error) or type(error).__name__
