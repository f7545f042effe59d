"""Read mask pixels as integer codes, count them, and undo blending by anti-aliasing or JPEG."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from depara_probes import image_io
from depara_probes.annotation_types import IGNORED
from depara_probes.decoding import describe_decode_error
from depara_probes.errors import ProbeError
from depara_probes.image_io import MAX_PIXELS, TOO_LARGE_REASON, is_tiff, read_tiff_bands

type Codes = NDArray[np.int32]
"""One integer per pixel: a gray level or index unchanged, or `COLOR_FLAG | 0xRRGGBB`."""
type MaskSource = str | Callable[[], object]
COLOR_FLAG = 1 << 24
type CodeCounts = dict[int, tuple[int, int]]
"""For each code: its pixel count, and the count of its interior pixels (with equal neighbors)."""
_JPEG_NEIGHBOR_TOLERANCE = 4  # between adjacent pixels in a uniform region
_MAX_HISTOGRAM_ROWS = 1024
JPEG_NOISE = 16
"""The maximum JPEG error per channel, away from edges."""
_MIN_INTERIOR_FRACTION = 0.25  # of a code's pixels, the fraction in uniform regions
_MIN_INTERIOR_PIXELS = 12
_MAX_CLUSTERS = 300
_MAX_STRAY_FRACTION = 1e-4
_FEW_GRAY_LEVELS = 8
_MAX_EDGE_WIDTH = 6
_MAX_LINE_CODES = 16  # with more, thin codes are taken for blends of any colors


@dataclass(frozen=True)
class MaskValues:
    """A decoded, upright mask. If `palette` is set, `codes` are indices into it."""

    codes: Codes
    palette: Codes | None = None
    is_lossy: bool = False
    has_exif_orientation: bool = False
    """Whether the mask file had its own EXIF orientation, which has been applied."""


def read_mask_values(source: MaskSource) -> MaskValues:
    """Read a mask from an image or `.npy` file, or from a function that returns an image or array.

    Raises:
        ProbeError: If it cannot be decoded, or its values cannot be codes.
    """
    try:
        decoded = _decode_mask(source)
    except Exception as error:  # decoders and user datasets raise errors of every type
        raise ProbeError(describe_decode_error(error)) from error
    if isinstance(decoded, Image.Image):
        return _convert_pillow_mask(decoded)
    return MaskValues(_encode_pixels(decoded))


def _decode_mask(source: MaskSource) -> Image.Image | NDArray[Any]:
    """Return a loaded Pillow image, or (height, width, channels) values."""
    item = source if isinstance(source, str) else source()
    if isinstance(item, Image.Image):
        item.load()
        return item
    if not isinstance(item, str):
        return np.asarray(image_io.convert_array(item))
    if item.lower().endswith(".npy"):
        return _read_array_file(item)
    if is_tiff(item) and (bands := read_tiff_bands(item)) is not None:
        return bands
    with Image.open(item, formats=image_io.FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(TOO_LARGE_REASON)
        image.load()
        image.getexif()  # needs the open file
        return image


def _read_array_file(path: str) -> NDArray[Any]:
    """Read class indices, RGB colors, or one binary channel per class, numbered from 1."""
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.size > MAX_PIXELS:
        raise ValueError(TOO_LARGE_REASON)
    values = np.array(array).squeeze()
    if values.ndim != 3 or values.max() > 1:
        return np.asarray(image_io.convert_array(values))
    channel_axis = 0 if values.shape[0] < values.shape[2] else 2
    channels = np.moveaxis(values, channel_axis, -1)
    if not np.isin(channels, (0, 1)).all():
        raise ValueError("it holds fractional values, not class indices")
    active_counts = channels.sum(axis=2)
    if active_counts.max() > 1:
        raise ValueError("its channels overlap, but each pixel can have only one class")
    return np.atleast_3d(np.where(active_counts, channels.argmax(axis=2) + 1, 0))


def encode_color(red: int, green: int, blue: int) -> int:
    """Encode a color. A gray is encoded as its level, so black is 0 in every image mode."""
    return red if red == green == blue else COLOR_FLAG | red << 16 | green << 8 | blue


def decode_channels(codes: NDArray[Any]) -> NDArray[np.int32]:
    """Decode codes to RGB: (...) → (3, ...). A gray has its level in all three channels."""
    is_color = codes >= COLOR_FLAG
    return np.stack([np.where(is_color, codes >> shift & 255, codes) for shift in (16, 8, 0)])


def format_code(code: int) -> str:
    """Format a code as an integer, or as a hex color such as `#804080`."""
    return f"#{code - COLOR_FLAG:06x}" if code >= COLOR_FLAG else str(code)


def _convert_pillow_mask(image: Image.Image) -> MaskValues:
    is_lossy = image.format in ("JPEG", "MPO")
    orientation = image_io.get_exif_orientation(image)
    upright = image_io.apply_orientation(image, orientation)
    palette = None
    if upright.mode == "P":
        colors = np.zeros((256, 1, 3), np.uint8)
        palette_entries = np.reshape(upright.getpalette() or [], (-1, 1, 3))
        colors[: len(palette_entries)] = palette_entries
        palette = _encode_pixels(colors)[:, 0]
    elif upright.mode in ("CMYK", "YCbCr", "PA"):
        upright = upright.convert("RGBA")
    return MaskValues(
        _encode_pixels(np.atleast_3d(np.asarray(upright))), palette, is_lossy, orientation != 1
    )


def _encode_pixels(values: NDArray[Any]) -> Codes:
    """Encode pixels as codes: (height, width, channels) → (height, width)."""
    if values.dtype.kind == "b":
        values = values.astype(np.uint8).clip(0, 1) * np.uint8(255)
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=-1, posinf=-1, neginf=-1).clip(-1, COLOR_FLAG - 1)
        if (values != values.round()).any():
            raise ProbeError("it holds fractional values, not class indices")
    if values.shape[2] in (2, 4):
        values, alpha = values[..., :-1], values[..., -1:]
        if alpha.min() < alpha.max() or not alpha.any():
            # Either the alpha channel is the mask, or the classes lie on a transparent background.
            is_black = not values[alpha[..., 0] > 0].any()
            values = alpha if is_black else values * (alpha > alpha.max() // 2)
    codes = values[..., 0].astype(np.int32)
    if values.shape[2] == 1:
        return codes
    green = values[..., 1].astype(np.int32)
    blue = values[..., 2].astype(np.int32)
    is_gray = (codes == green) & (green == blue)
    if is_gray.all():
        return codes
    if values.max() > 255:
        raise ProbeError("it has colors of more than 8 bits per channel")
    return np.where(is_gray, codes, COLOR_FLAG | codes << 16 | green << 8 | blue)


@dataclass(frozen=True)
class MaskHistogram:
    """The code counts of one mask."""

    counts: CodeCounts
    palette: Codes | None
    is_lossy: bool


def compute_histogram(values: MaskValues) -> MaskHistogram:
    """Count the codes of a mask by run lengths. The rows of a large mask are subsampled."""
    codes = values.codes
    step = 1 + len(values.codes) // (_MAX_HISTOGRAM_ROWS + 1)
    rows = codes[::step]
    below = codes[1::step, 1:-1]
    upper = rows[: len(below)]
    is_interior = np.zeros(rows.shape, bool)
    center = upper[:, 1:-1]
    are_equal = _are_nearly_equal if values.is_lossy else np.equal
    matches_sides = are_equal(center, upper[:, :-2]) & are_equal(center, upper[:, 2:])
    is_interior[: len(below), 1:-1] = matches_sides & are_equal(center, below)
    flat = rows.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    unique_codes, inverse = np.unique(flat[starts], return_inverse=True)
    pixels = np.bincount(inverse, np.diff(starts, append=len(flat))).astype(int)
    interior = np.bincount(inverse, np.add.reduceat(is_interior.ravel(), starts, dtype=np.int32))
    counts = zip(pixels.tolist(), interior.astype(int).tolist(), strict=True)
    return MaskHistogram(
        dict(zip(unique_codes.tolist(), counts, strict=True)), values.palette, values.is_lossy
    )


def find_shared_palette(histograms: Sequence[MaskHistogram]) -> dict[int, int] | None:
    """Map each used palette index to its color.

    Returns:
        None if the palettes conflict, if some masks hold RGB colors, or if the palette has only
        distinct grays.
    """
    colors: dict[int, int] = {}
    direct_codes: set[int] = set()
    for histogram in histograms:
        if histogram.palette is None:
            direct_codes.update(histogram.counts)
            continue
        for index in histogram.counts:
            if colors.setdefault(index, int(histogram.palette[index])) != histogram.palette[index]:
                return None
    is_gray = max(colors.values(), default=0) < COLOR_FLAG
    if max(direct_codes, default=0) >= COLOR_FLAG or (
        is_gray and len({*colors.values()}) == len(colors)
    ):
        return None
    return colors


def get_code_counts(histogram: MaskHistogram, *, by_color: bool) -> CodeCounts:
    """Return a mask's counts, keyed by palette color if `by_color`, and else by raw code."""
    if histogram.palette is None or not by_color:
        return histogram.counts
    return sum_counts(
        {int(histogram.palette[index]): counts} for index, counts in histogram.counts.items()
    )


def sum_counts(masks: Iterable[CodeCounts]) -> CodeCounts:
    """Sum the counts of several masks."""
    totals: CodeCounts = {}
    for counts in masks:
        for code, (pixels, interior) in counts.items():
            previous = totals.get(code, (0, 0))
            totals[code] = (previous[0] + pixels, previous[1] + interior)
    return totals


def _are_nearly_equal(first: Codes, second: Codes) -> NDArray[np.bool_]:
    is_near = first == second
    differ = ~is_near
    is_near[differ] = (
        abs(decode_channels(first[differ]) - decode_channels(second[differ])).max(axis=0)
        <= _JPEG_NEIGHBOR_TOLERANCE
    )
    return np.asarray(is_near)


def is_solid(pixels: int, interior: int) -> bool:
    """Return whether a code with these pixel counts fills regions, rather than only edges."""
    return interior >= max(_MIN_INTERIOR_PIXELS, _MIN_INTERIOR_FRACTION * pixels)


def are_blended(totals: CodeCounts) -> bool:
    """Return whether the codes that occur only at edges are mixtures or noise, and not classes.

    Small codes always count as class indices.
    """
    thin_codes = [
        code
        for code, (pixels, interior) in totals.items()
        if interior < _MIN_INTERIOR_FRACTION * pixels
    ]
    solid_codes = list(totals.keys() - thin_codes)
    if set(solid_codes) == {0, 255} and any(255 - JPEG_NOISE <= x < 255 for x in thin_codes):
        return True  # a JPEG of high quality has few noise values
    if max(totals) <= 2 * JPEG_NOISE or len(thin_codes) <= max(2, len(totals) / 2):
        return False
    return len(totals) > _MAX_LINE_CODES or _are_mixtures(thin_codes, solid_codes)


def _are_mixtures(thin_codes: Sequence[int], solid_codes: Sequence[int]) -> bool:
    """Return whether most `thin_codes` lie between the `solid_codes`, in every channel."""
    if not solid_codes:
        return True
    thin, solid = (decode_channels(np.array(x, np.int32)) for x in (thin_codes, solid_codes))
    if len(solid_codes) == 1:  # the farthest code may be a line that is blended with it
        solid = np.column_stack([solid, thin[:, abs(thin - solid).sum(axis=0).argmax()]])
    low, high = solid.min(axis=1, keepdims=True), solid.max(axis=1, keepdims=True)
    is_between = (abs(thin - thin.clip(low, high)) <= JPEG_NOISE).all(axis=0)
    return bool(is_between.mean() > 1 / 2)


def find_pure_codes(totals: CodeCounts, *, is_lossy: bool) -> list[int]:
    """Find the codes before blending: the most frequent one of each solid color cluster."""
    codes = np.array(list(totals), np.int32)
    (pixels, interior) = np.array([*totals.values()]).T
    pure_codes = []
    is_unassigned = np.ones(len(codes), bool)
    for _ in range(_MAX_CLUSTERS):
        index = np.argmax(interior * is_unassigned)
        if interior[index] * is_unassigned[index] == 0:
            break
        distances = _compute_color_distances(codes, [int(codes[index])])[:, 0]
        cluster = is_unassigned & (distances <= JPEG_NOISE / 2)
        is_unassigned &= ~cluster
        if is_solid(pixels[cluster].sum(), interior[cluster].sum()):
            pure_codes.append(int(codes[index]))
            is_unassigned &= distances > (2 if is_lossy else 1) * JPEG_NOISE
    if codes.max() < COLOR_FLAG:  # lines such as cracks or vessels fill no area
        darkest = min(totals)
        brightest = max(totals)
        middle = (darkest + brightest) / 2
        if all(code > middle for code in pure_codes):
            pure_codes.append(darkest)
        if all(code < middle for code in pure_codes) and brightest > JPEG_NOISE:
            pure_codes.append(brightest)
    return sorted(pure_codes)


def filter_present_codes(totals: CodeCounts, candidates: Sequence[int]) -> list[int]:
    """Select the `candidates` that are within `JPEG_NOISE` of a significant fraction of pixels."""
    pixels = np.array([count for count, _ in totals.values()])
    is_near = (
        _compute_color_distances(np.array(list(totals), np.int32), [0, *candidates])[:, 1:]
        <= JPEG_NOISE
    )
    return list(compress(candidates, pixels @ is_near > _MAX_STRAY_FRACTION * pixels.sum()))


def find_rare_codes(totals: CodeCounts) -> set[int]:
    """Find the codes of isolated noise pixels, in masks with colors or few gray levels."""
    min_pixels = _MAX_STRAY_FRACTION * sum(pixels for pixels, _ in totals.values())
    is_color_coded = max(totals) >= COLOR_FLAG or len(totals) < _FEW_GRAY_LEVELS
    rare = {
        code for code, counts in totals.items() if counts[0] < min_pixels and not is_solid(*counts)
    }
    return {code for code in rare if is_color_coded and code > 2 * JPEG_NOISE and code != 255}


def find_nearest_codes(codes: NDArray[np.int32], pure_codes: Sequence[int]) -> NDArray[np.intp]:
    """Return the index of the nearest of `pure_codes` for each code.

    A code farther than `JPEG_NOISE` gives `IGNORED`, unless `pure_codes` are two gray levels.
    """
    distances = _compute_color_distances(codes, pure_codes)
    is_known = (distances.min(axis=1) <= JPEG_NOISE) | (
        len(pure_codes) == 2 and max(pure_codes) < COLOR_FLAG
    )
    return np.where(is_known, distances.argmin(axis=1), IGNORED)


def assign_blended_pixels(codes: Codes, pure_codes: Sequence[int]) -> NDArray[np.intp]:
    """Map a mask to indices into `pure_codes`. Blended edge pixels take the adjacent class."""
    unique_codes, inverse = np.unique(codes, return_inverse=True)
    indices = find_nearest_codes(unique_codes, pure_codes)[inverse]
    is_mixed = indices == IGNORED
    if is_mixed.any() and not is_mixed.all():
        from scipy.ndimage import distance_transform_edt

        gaps, (rows, columns) = distance_transform_edt(is_mixed, return_indices=True)
        indices = np.where(gaps <= _MAX_EDGE_WIDTH, indices[rows, columns], IGNORED)
    return indices


def _compute_color_distances(
    codes: NDArray[np.int32], pure_codes: Sequence[int]
) -> NDArray[np.int32]:
    colors = decode_channels(codes)
    distances = [
        abs(colors - color[:, None]).max(axis=0)
        for color in decode_channels(np.array(pure_codes)).T
    ]
    return np.stack(distances, axis=1)
