"""Convert any bit depth and color mode to 8-bit RGB, on one fixed intensity scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from depara_probes.errors import ProbeError
from depara_probes.resizing import BACKGROUND, PixelRange, format_pixel_range, get_range_bounds

_WHITE_8_BIT = 255
_WHITE_16_BIT = 65535
_WHITE_14_BIT = 16383
_MAX_OVERSHOOT = 0.25  # resampling overshoots the range by up to this fraction
_MAX_MEAN_UNDERSHOOT = 0.01  # and by at most this fraction on average
_MIN_RANGE_CHECK_IMAGES = 3


@dataclass(frozen=True)
class ValueRange:
    """An image's minimum and maximum raw values, and the nominal white value of its dtype."""

    low: float
    high: float
    white: int
    is_clipped: bool
    """Whether negative values are clipped without an explicit black value."""


def should_rescale_8_bit(pixel_range: PixelRange | None) -> bool:
    """Return whether `pixel_range` rescales 8-bit images. A range for deeper images does not."""
    black, white = get_range_bounds(pixel_range or 255)
    return black >= 0 and white <= 255 and white - black < 255


def to_8_bit(
    values: NDArray[Any], pixel_range: PixelRange | None
) -> tuple[Image.Image, ValueRange]:
    """Scale `values` to an 8-bit image, and return it with their raw range.

    Args:
        values: (height, width, channels): gray or RGB, optionally followed by alpha.
        pixel_range: The values that map to black and white, or None for the dtype's range.
    """
    nominal_white = _get_nominal_white(values.dtype)
    color_count = 1 if values.shape[2] < 3 else 3
    low = float(values[..., :color_count].min())
    high = float(values[..., :color_count].max())
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinite values")
    if nominal_white == 255 and not should_rescale_8_bit(pixel_range):
        is_signed_range = values.dtype.kind == "i" and isinstance(pixel_range, tuple)
        pixel_range = pixel_range if is_signed_range else None
    bounds = get_range_bounds(pixel_range or nominal_white)
    is_clipped = low < 0 and not isinstance(pixel_range, tuple)
    if (
        is_clipped
        and values.dtype.kind == "f"
        and low >= -_MAX_OVERSHOOT * min(bounds[1], max(high, 1))
    ):
        is_clipped = -np.minimum(values, 0).mean(dtype=float) > _MAX_MEAN_UNDERSHOOT * bounds[1]
    channels = [
        _scale_channel(
            values[..., channel], *(bounds if channel < color_count else (0, nominal_white))
        )
        for channel in range(values.shape[2])
    ]
    mode = ("L", "LA", "RGB", "RGBA")[len(channels) - 1]
    return Image.merge(mode, channels), ValueRange(low, high, nominal_white, is_clipped)


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert an 8-bit `image` to RGB, compositing any transparency over `BACKGROUND`."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    canvas = Image.new("RGB", image.size, BACKGROUND)
    canvas.paste(image, mask=image)
    return canvas


def check_negative_values(value_ranges: Sequence[ValueRange], origin: str) -> None:
    """Raise `ProbeError` for the dataset `origin` if negative values would be clipped to black."""
    clipped = next((value_range for value_range in value_ranges if value_range.is_clipped), None)
    if clipped:
        same_depth = [
            value_range for value_range in value_ranges if value_range.white == clipped.white
        ]
        low = min(e.low for e in same_depth)
        high = max(e.high for e in same_depth)
        bounds = (
            _round_significant(low, ROUND_FLOOR),
            _round_significant(high, ROUND_CEILING) if high > low else 0,
        )
        hint = "Or give images without mean and std normalisation."
        if clipped.white > 1:
            hint = "A narrower range, such as a CT window, gives more contrast."
        raise ProbeError(
            f"{origin}: the images hold negative values, and run from {low:g} to {high:g}. Give "
            f"the values of black and white, such as --pixel-range {format_pixel_range(bounds)}. "
            f"{hint}"
        )


def check_value_range(value_ranges: Sequence[ValueRange], image_count: int, origin: str) -> None:
    """Raise `ProbeError` if the pixel values clearly do not fit their dtype's nominal range.

    Args:
        value_ranges: The raw ranges of the images that were rescaled.
        image_count: The number of decoded images, rescaled or not.
        origin: The dataset's display name in error messages.
    """
    for white, dtype_name in ((1, "floating-point"), (_WHITE_16_BIT, "16-bit")):
        maxima = [value_range.high for value_range in value_ranges if value_range.white == white]
        if maxima and max(maxima) > white * (1 + _MAX_OVERSHOOT):
            raise ProbeError(
                f"{origin}: the {dtype_name} images reach {max(maxima):g}, but {white} is white. "
                f"Give the value of white, such as --pixel-range {_infer_white(max(maxima))}."
            )
    # A minimum count and a quantile make this robust to dark frames and hot pixels.
    maxima = [
        value_range.high for value_range in value_ranges if value_range.white == _WHITE_16_BIT
    ]
    if len(maxima) >= min(_MIN_RANGE_CHECK_IMAGES, image_count) > 0:
        typical_maximum = float(np.quantile(maxima, 0.9, method="higher"))
        if typical_maximum <= _WHITE_14_BIT:
            raise ProbeError(
                f"{origin}: the 16-bit images reach only about {typical_maximum:g} of "
                f"{_WHITE_16_BIT}. Give the value of white, such as "
                f"--pixel-range {_infer_white(typical_maximum)}, "
                f"or --pixel-range {_WHITE_16_BIT} if they really are this dark."
            )


def check_unit_floats(
    value_ranges: Sequence[ValueRange], pixel_range: PixelRange, origin: str
) -> None:
    """Raise `ProbeError` if the images are floats up to 1, which `pixel_range` would make black."""
    maxima = [x.high for x in value_ranges if x.white == 1]
    high = max(maxima, default=0)
    white = get_range_bounds(pixel_range)[1]
    may_be_dark = white != _WHITE_8_BIT and len(maxima) < _MIN_RANGE_CHECK_IMAGES  # sensor frames
    if 0 < high <= 1 and white >= _WHITE_8_BIT and not may_be_dark:
        raise ProbeError(
            f"{origin}: the floating-point images reach only {high:g}, but the pixel range is "
            f"{format_pixel_range(pixel_range)}. If 1 is white, give --pixel-range 1."
        )


def _get_nominal_white(dtype: np.dtype[Any]) -> int:
    if dtype.kind in "fb":
        return 1
    return 255 if dtype.itemsize == 1 else _WHITE_16_BIT


def _scale_channel(values: NDArray[Any], black: float, white: float) -> Image.Image:
    values = np.subtract(values, black, dtype=float) if black else values
    scaled = np.multiply(values, 255 / (white - black), dtype=np.float32)
    return Image.fromarray(scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8))


def _round_significant(value: float, rounding: str) -> float:
    """Round `value` to two significant digits, in a `decimal` rounding mode."""
    return float(Context(2, rounding).create_decimal(f"{value:g}"))


def _infer_white(value: float) -> int:
    """Return the maximum of the smallest even bit depth, from 8, that can represent `value`."""
    bits = max(8, int(value).bit_length())
    return (1 << (bits + bits % 2)) - 1
