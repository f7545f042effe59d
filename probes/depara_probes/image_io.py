"""Read image files, Pillow images and arrays at full bit depth, with EXIF orientation applied."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPageSeries

MAX_PIXELS = 160_000_000
"""The pixel limit per image, checked from its header. Medium-format cameras reach 150 million."""
TOO_LARGE_REASON = f"it has more than {MAX_PIXELS:,} pixels; shrink it or cut it into tiles"
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PHOTOMETRIC_GRAY = 1
_PHOTOMETRIC_RGB = 2
# None, three of CCITT, LZW, two of JPEG, Deflate, PackBits and the older Deflate.
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)
_PILLOW_BIT_DEPTHS = (1, 2, 4, 8, 12, 16, 32)
_MAX_BANDS = 16
# ImageJ's default colors for channels: red, green, blue, gray, cyan, magenta and yellow.
_CHANNEL_COLORS = np.array(
    [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1), (0, 1, 1), (1, 0, 1), (1, 1, 0)], np.float32
)
_EXTRA_SAMPLE_UNSPECIFIED = 0
_EXTRA_SAMPLE_PREMULTIPLIED = 1
_TIFF_ORIENTATION_TAG = 274
# By EXIF orientation code: the counterclockwise quarter rotations, and whether mirroring follows.
_ORIENTATIONS = {
    1: (0, False),
    2: (0, True),
    3: (2, False),
    4: (2, True),
    5: (3, True),
    6: (3, False),
    7: (1, True),
    8: (1, False),
}
_MAX_ALPHA_REVERSALS_PER_ROW = 4
type Raster = Image.Image | NDArray[Any]
"""An 8-bit Pillow image, or values of any depth as (height, width, channels)."""
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000")
_MIN_DRAFT_SCALE = 4  # times the target side; below that, a JPEG is decoded exactly


def is_tiff(path: str) -> bool:
    """Return whether the file starts with a TIFF signature."""
    with open(path, "rb") as file:  # noqa: PTH123
        return file.read(4) in _TIFF_MAGIC


def _read_tiff_header(path: str) -> tuple[tuple[int, int], int]:
    """Return the stored (width, height) of a TIFF file, and its orientation code."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        size = page.imagewidth, page.imagelength
        if axes := _find_channel_axes(file):
            shape = file.series[0].shape
            size = shape[axes.index("X")], shape[axes.index("Y")]
        return size, page.tags.valueof(_TIFF_ORIENTATION_TAG, 1)


def _find_channel_axes(file: TiffFile) -> str | None:
    """Return the axes of the first series, such as `ZCYX`, if its pages hold several channels."""
    has_metadata = file.is_imagej or file.is_ome or file.is_shaped or file.is_lsm
    if not has_metadata or file.pages.first.samplesperpixel > 1:
        return None
    series = file.series[0]
    # tifffile writes an array of (height, width, channels) as one narrow page for each row.
    is_unnamed = series.axes.endswith("QYX") and not series.axes[:-2].strip("Q")
    if is_unnamed and series.shape[-1] <= _MAX_BANDS < min(series.shape[-3:-1]):
        return series.axes[:-3] + "YXC"
    return series.axes if {*"CYX"} <= {*series.axes} else None


def read_tiff_bands(path: str) -> NDArray[Any] | None:
    """Return oriented (height, width, channels) values, or None if Pillow should read the file."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        band_count = page.samplesperpixel
        extra_samples = page.extrasamples
        orientation = page.tags.valueof(_TIFF_ORIENTATION_TAG, 1)
        if axes := _find_channel_axes(file):
            return _orient_array(_read_channel_composite(file.series[0], axes), orientation)
        has_pillow_layout = (
            band_count == 1 and page.dtype in ("?", "u1", "u2", "i2", "i4", "f4")
        ) or (
            page.dtype == "u1" and band_count == (3 if page.photometric == _PHOTOMETRIC_RGB else 2)
        )
        is_pillow_readable = (
            has_pillow_layout
            and page.compression in _PILLOW_COMPRESSIONS
            and page.bitspersample in _PILLOW_BIT_DEPTHS
        )
        if is_pillow_readable or page.photometric not in (_PHOTOMETRIC_GRAY, _PHOTOMETRIC_RGB):
            return None
        if page.imagewidth * page.imagelength * page.imagedepth > MAX_PIXELS:
            raise ValueError(TOO_LARGE_REASON)
        color_count = 3 if band_count >= 3 else 1
        has_alpha = band_count > color_count and not (
            extra_samples and extra_samples[-1] == _EXTRA_SAMPLE_UNSPECIFIED
        )
        if band_count > _MAX_BANDS or (
            page.photometric == _PHOTOMETRIC_GRAY and band_count - has_alpha not in (1, 3, 4)
        ):
            raise ValueError(
                f"it has {band_count} bands, and does not say which are red, green and blue; "
                "save one band, or those three"
            )
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    values = _orient_array(np.concatenate(planes, axis=2), orientation)
    color = values[..., :color_count]
    alpha = values[..., -1:]
    if not has_alpha or _is_image_band(alpha[..., 0], color):
        return color
    if extra_samples and extra_samples[-1] == _EXTRA_SAMPLE_PREMULTIPLIED:
        opaque_value = _get_opaque_value(alpha)
        color = (color * float(opaque_value) / np.where(alpha, alpha, opaque_value)).clip(
            None, opaque_value
        )
    return np.dstack([color.astype(alpha.dtype), alpha])


def _read_channel_composite(series: TiffPageSeries, axes: str) -> NDArray[Any]:
    """Mix the channels of the first time point and slice into RGB: (height, width, 3).

    Each color is the mean of the channels that `_CHANNEL_COLORS` assigns to it, so that up to
    three channels keep their values, and further ones are not lost.
    """
    sizes = dict(zip(axes, series.shape, strict=True))
    channel_count = sizes["C"]
    if channel_count > len(_CHANNEL_COLORS):
        raise ValueError(
            f"it has {channel_count} channels, and at most {len(_CHANNEL_COLORS)} can be mixed "
            "into RGB; save the channels that matter"
        )
    is_channel_last = axes.endswith("YXC")  # such a series is read whole
    if (series.size // channel_count if is_channel_last else sizes["Y"] * sizes["X"]) > MAX_PIXELS:
        raise ValueError(TOO_LARGE_REASON)
    if is_channel_last:
        values = series.asarray(maxworkers=1).reshape(-1, *series.shape[-3:])
        channels = values[0].transpose(2, 0, 1)
    else:
        stride = math.prod(series.shape[axes.index("C") + 1 : axes.index("Y")])
        pages = range(0, channel_count * stride, stride)
        channels = series.asarray(key=pages, maxworkers=1).reshape(-1, sizes["Y"], sizes["X"])
    colors = _CHANNEL_COLORS[:channel_count]
    composite = np.tensordot(channels, colors / colors.sum(axis=0).clip(1), (0, 0))
    return (composite if channels.dtype.kind == "f" else composite.round()).astype(channels.dtype)


def _orient_array(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    rotation_count, is_mirrored = _ORIENTATIONS.get(orientation, _ORIENTATIONS[1])
    values = np.rot90(values, rotation_count)
    return values[:, ::-1] if is_mirrored else values


def _is_image_band(band: NDArray[Any], color: NDArray[Any]) -> bool:
    """Return whether a `band` tagged as alpha is image data, such as near infrared.

    A true alpha channel is mostly binary or smooth; image data is neither.
    """
    partial_count = np.count_nonzero((band > 0) & (band < _get_opaque_value(band)))
    if 2 * partial_count <= np.count_nonzero(color.any(axis=2) | (band > 0)):
        return False
    rows = band[:: max(1, len(band) // 64)]
    gradient_signs = np.sign(np.diff(rows.ravel().astype(float)))
    return bool(
        np.count_nonzero(np.diff(gradient_signs[gradient_signs != 0]))
        > _MAX_ALPHA_REVERSALS_PER_ROW * len(rows)
    )


def _get_opaque_value(alpha: NDArray[Any]) -> int:
    return int(np.iinfo(alpha.dtype).max) if alpha.dtype.kind in "iu" else 1


def read_raster(path: str, side: int) -> Raster:
    """Read the first frame of a file. A JPEG much larger than `side` pixels is downscaled."""
    if is_tiff(path) and (bands := read_tiff_bands(path)) is not None:
        return bands
    with Image.open(path, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(TOO_LARGE_REASON)
        if image.format == "PNG" and len(image.getbands()) > 1 and ";16" in _get_raw_mode(image):
            return _read_16_bit_png(path, image)
        if image.format == "PPM" and (values := _read_deep_ppm(path, image)) is not None:
            return values
        if image.format == "JPEG2000" and image.mode != "CMYK":
            import imagecodecs

            # Pillow would reduce deeper color images to their high 8 bits.
            return np.atleast_3d(imagecodecs.jpeg2k_decode(Path(path).read_bytes()))
        if min(image.size) >= _MIN_DRAFT_SCALE * side:
            image.draft(None, (side, side))
        return convert_pillow_image(image)


def read_stored_size(path: str) -> tuple[int, int]:
    """Return (width, height) from the file's header, before EXIF orientation."""
    if is_tiff(path):
        return _read_tiff_header(path)[0]
    with Image.open(path, formats=FORMATS) as image:
        return image.size


def read_size_and_orientation(path: str) -> tuple[tuple[int, int], int]:
    """Return the file's oriented (width, height) and its EXIF orientation code."""
    if is_tiff(path):  # every reader of a TIFF orients it, so annotations do not depend on the code
        return get_oriented_size(*_read_tiff_header(path)), 1
    with Image.open(path, formats=FORMATS) as image:
        orientation = get_exif_orientation(image)
        return get_oriented_size(image.size, orientation), orientation


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation code of `image`, from 1 (identity) to 8."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in _ORIENTATIONS else 1


def get_oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Swap (width, height) if the EXIF `orientation` transposes the axes. It is its own inverse."""
    return (size[1], size[0]) if orientation > 4 else size


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Rotate or flip `image` as the EXIF `orientation` code specifies."""
    rotation_count, is_mirrored = _ORIENTATIONS[orientation]
    image = image.rotate(90 * rotation_count, expand=True) if rotation_count else image
    return ImageOps.mirror(image) if is_mirrored else image


def convert_pillow_image(image: Image.Image) -> Raster:
    """Apply EXIF orientation, and return deep modes as an array, since `convert` clips them."""
    oriented = _load_oriented(image)
    if not oriented.mode.startswith(("I", "F")):
        return oriented
    values = np.atleast_3d(np.asarray(oriented))
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 and values.dtype.kind == "u":
        values = ~values  # zero is white, which Pillow inverts only up to 8 bits
    return _apply_color_key(values, image)


def convert_array(array: Any) -> Raster:
    """Convert an H×W, H×W×C or C×H×W array or tensor to (height, width, channels)."""
    values = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    if values.dtype.kind not in "buif":
        raise ValueError(f"it is a {type(array).__name__}, not an image, a path or an array")
    if values.ndim == 2 or (values.ndim == 3 and values.shape[2] <= 4):
        return np.atleast_3d(values)
    if values.ndim == 3 and values.shape[0] <= 4:
        return values.transpose(1, 2, 0)
    raise ValueError(f"its shape is {values.shape}, not H×W, or H×W×C or C×H×W with C up to 4")


def _load_oriented(image: Image.Image) -> Image.Image:
    """Apply EXIF orientation. `exif_transpose` also rewrites metadata, which fails on bad tags."""
    image.load()  # orients a TIFF, and removes its orientation tag
    return apply_orientation(image, get_exif_orientation(image))


def _read_16_bit_png(path: str, image: ImageFile.ImageFile) -> NDArray[Any]:
    """Read both bytes: Pillow keeps the high byte, and the opposite byte order gives the low."""
    mode = _get_raw_mode(image)
    if mode == "LA;16B":  # has no other byte order, but its four bytes fit in RGBA
        return np.ascontiguousarray(_read_with_raw_mode(path, "RGBA")).view(">u2")
    high = _read_with_raw_mode(path, mode)
    low = _read_with_raw_mode(path, mode.replace(";16B", ";16L"))
    return _apply_color_key(high.astype(np.uint16) << 8 | low, image)


def _read_deep_ppm(path: str, image: ImageFile.ImageFile) -> NDArray[np.uint16] | None:
    """Read a binary color PPM of over 8 bits, which Pillow reduces to 8; None for any other.

    Its maximum value becomes 65,535, as Pillow scales that of a gray file.
    """
    tile = image.tile[0]
    if (image.mode, tile.codec_name) != ("RGB", "ppm") or not isinstance(tile.args, tuple):
        return None
    max_value = tile.args[-1]
    if max_value <= 255:
        return None
    shape = image.height, image.width, 3
    values = np.fromfile(path, ">u2", math.prod(shape), offset=tile.offset).reshape(shape)
    scaled: NDArray[np.uint16] = (values * np.float32(65535 / max_value)).round().astype(np.uint16)
    return scaled


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    return str(image.tile[0].args)


def _read_with_raw_mode(path: str, raw_mode: str) -> NDArray[np.uint8]:
    with Image.open(path, formats=FORMATS) as image:
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        return np.asarray(_load_oriented(image))


def _apply_color_key(values: NDArray[Any], image: Image.Image) -> NDArray[Any]:
    """Append an alpha channel to `values` if `image` declares a transparent color."""
    if "transparency" not in image.info:
        return values
    is_opaque = (values != image.info["transparency"]).any(axis=2)
    return np.dstack([values, is_opaque * np.uint16(65535)])
