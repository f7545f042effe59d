"""Mask and box annotations: lazy references in a dataset index, and arrays once decoded."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from depara_probes.resizing import Box, ResizeGeometry

IGNORED = -1
"""The mask value of a pixel that has no class: padding, void or a crowd."""

type Mask = NDArray[np.int16]
"""The class index of each pixel, or `IGNORED`: (image_size, image_size)."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """The k boxes of an image: left, top, right and bottom, normalized to the resized square."""

    corners: NDArray[np.float32]
    """(k, 4)"""
    classes: NDArray[np.int64]
    """Indices into the classes: (k,)."""
    crowd: NDArray[np.bool_]
    """Crowds and difficult objects, which are neither true nor false positives: (k,)."""
    region: Box = (0.0, 0.0, 1.0, 1.0)
    """The region of the resized image that is not padding."""


@dataclass(frozen=True)
class ImageTransform:
    """The orientation and resize that were applied to a decoded image."""

    size: tuple[int, int]
    """The original width and height, after the EXIF orientation is applied."""
    orientation: int
    """The EXIF orientation that was applied. 1 is the identity."""
    geometry: ResizeGeometry


@dataclass(frozen=True, eq=False, slots=True)
class Annotation(ABC):
    """A lazy reference to an image's mask or boxes, hashed and compared by identity."""

    classes: tuple[str, ...] = field(repr=False)
    """The class names of the dataset, as in `DatasetIndex.classes`."""
    present_classes: frozenset[int] | None
    """The class indices in this image, or None if indexing did not open its annotation file."""

    @abstractmethod
    def read(self, transform: ImageTransform, notes: list[str]) -> Mask | Boxes:
        """Load the annotation and apply the image's transform to it.

        Args:
            transform: The orientation and resize that were applied to the image.
            notes: Output list, which receives a message for each label that is dropped or adjusted.

        Raises:
            ProbeError: If the annotation is invalid.
            OSError: If its file cannot be read.
        """


def serialize_annotation(annotation: Mask | Boxes) -> bytes:
    """Serialize a mask or boxes, so that equal annotations give equal bytes."""
    if isinstance(annotation, Boxes):
        return (
            annotation.corners.tobytes() + annotation.classes.tobytes() + annotation.crowd.tobytes()
        )
    return annotation.tobytes()
