"""Resize an image to a square (crop, pad or stretch), and parse its pixel range."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from PIL import Image

from depara_probes.errors import ProbeError

type PixelRange = float | tuple[float, float]
"""The white value, or (black, white). Only a pair allows negative pixels, clipped at black."""
Fit = Literal["crop", "pad", "stretch"]
type Box = tuple[float, float, float, float]
"""Left, top, right and bottom, with the origin at the top left corner."""
DEFAULT_SIDE = 512
"""The side at which decoded images are kept, unless a model takes a larger input."""
BACKGROUND = (128, 128, 128)
"""The color of padding and transparent pixels. Gray keeps black and white content visible."""


def parse_pixel_range(value: Any) -> PixelRange:
    """Parse `"LOW:HIGH"`, `"HIGH"`, a number or a pair, or raise `ProbeError`."""
    parts = value.split(":") if isinstance(value, str) else value
    try:
        bounds = [float(part) for part in (parts if isinstance(parts, tuple | list) else [parts])]
    except TypeError, ValueError, OverflowError:
        bounds = []
    match bounds:
        case [white] if 0 < white < math.inf:
            return white
        case [black, white] if 0 < white - black < math.inf:
            return black, white
    raise ProbeError(
        f"--pixel-range must be a positive number, or LOW:HIGH with LOW below HIGH, not {value!r}."
    )


def format_pixel_range(pixel_range: PixelRange) -> str:
    """Format `pixel_range` as text that `parse_pixel_range` accepts."""
    bounds = pixel_range if isinstance(pixel_range, tuple) else (pixel_range,)
    return ":".join(str(float(bound)).removesuffix(".0") for bound in bounds)


def get_range_bounds(pixel_range: PixelRange) -> tuple[float, float]:
    """Return the (black, white) values of `pixel_range`."""
    return pixel_range if isinstance(pixel_range, tuple) else (0, pixel_range)


@dataclass(frozen=True)
class ResizeGeometry:
    """Maps the box `source` of an oriented image onto the box `target` of a square of `side`."""

    source: tuple[int, int, int, int]
    target: tuple[int, int, int, int]
    side: int

    def map_box(self, box: Box) -> Box:
        """Transform `box` from image coordinates to the square's, clipped to the cropped region."""
        left, top, right, bottom = (
            self._map_coordinate(value, i % 2) for i, value in enumerate(box)
        )
        return left, top, right, bottom

    def resize_mask(self, mask: Image.Image, fill: int) -> Image.Image:
        """Resize an image-sized `mask` with nearest-neighbor sampling, and pad it with `fill`."""
        return self._resize(mask, Image.Resampling.NEAREST, fill)

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Resize an RGB `image` with bicubic sampling, and pad it with `BACKGROUND`."""
        return self._resize(image, Image.Resampling.BICUBIC, BACKGROUND)

    def _map_coordinate(self, value: float, axis: int) -> float:
        start, end = self.source[axis::2]
        new_start, new_end = self.target[axis::2]
        return new_start + (min(max(value, start), end) - start) * (new_end - new_start) / (
            end - start
        )

    def _resize(
        self, image: Image.Image, resampling: Image.Resampling, fill: int | tuple[int, ...]
    ) -> Image.Image:
        left, top, right, bottom = self.target
        resized = image if self.source == (0, 0, *image.size) else image.crop(self.source)
        resized = resized.resize((right - left, bottom - top), resampling)
        if resized.size == (self.side, self.side):
            return resized
        canvas = Image.new(image.mode, (self.side, self.side), fill)
        canvas.paste(resized, (left, top))
        return canvas


@dataclass(frozen=True)
class ResizeConfig:
    """How an image is converted to a square of 8-bit pixels.

    Attributes:
        fit: Whether to center-crop, pad or stretch.
        pixel_range: The values that map to black and white, or None for the dtype's range.
        side: The maximum side length of the square, in pixels.
    """

    fit: Fit = "crop"
    pixel_range: PixelRange | None = None
    side: int = DEFAULT_SIDE

    def __post_init__(self) -> None:
        if self.fit not in get_args(Fit):
            raise ProbeError(f"--fit must be crop, pad or stretch, not {self.fit!r}.")
        if self.pixel_range is not None:
            object.__setattr__(self, "pixel_range", parse_pixel_range(self.pixel_range))
        if self.side < 1:
            raise ProbeError(f"The side of an image must be at least 1 pixel, not {self.side}.")

    def with_min_side(self, side: int) -> Self:
        """Return a configuration that keeps the full resolution of a model input of `side`."""
        return replace(self, side=max(self.side, side))

    def compute_geometry(self, size: tuple[int, int]) -> ResizeGeometry:
        """Compute the transform for an oriented image of `size` (width, height).

        The square's side is the longer side of the source region, capped at `side`.
        """
        source_size = (min(size), min(size)) if self.fit == "crop" else size
        side = min(max(source_size), self.side)
        width, height = (max(1, round(length * side / max(source_size))) for length in source_size)
        target_size = (width, height) if self.fit == "pad" else (side, side)
        return ResizeGeometry(
            _center_box(source_size, size), _center_box(target_size, (side, side)), side
        )


def resize_to_square(image: Image.Image, resize_config: ResizeConfig) -> Image.Image:
    """Resize an oriented RGB `image` to a square."""
    return resize_config.compute_geometry(image.size).resize_image(image)


def _center_box(inner: tuple[int, int], outer: tuple[int, int]) -> tuple[int, int, int, int]:
    left = (outer[0] - inner[0]) // 2
    top = (outer[1] - inner[1]) // 2
    return left, top, left + inner[0], top + inner[1]
