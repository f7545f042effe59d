"""An image decodes to the same pixels in any format, bit depth and orientation."""

import itertools
import struct
import warnings
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from depara_probes import MAX_PIXELS, ProbeError, ResizeConfig, list_images, sample_images
from depara_probes.decoding import decode_image
from depara_probes.image_io import read_size_and_orientation

ROWS, COLUMNS = np.mgrid[:32, :32]
RGB_IMAGE = np.dstack([ROWS * 8, COLUMNS * 8, 255 - 4 * ROWS - 2 * COLUMNS]).astype(np.uint8)
GRAY_IMAGE = RGB_IMAGE[..., 2]
BACKGROUND = 128


def decode_pixels(source, **resize_options):
    (entry,) = list_images(source).entries
    return decode_image(entry, ResizeConfig(**resize_options)).pixels


def save_image(path, image, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(float) - np.atleast_3d(expected)).mean()


def write_16_bit_png(path, values, *, size=None, transparent=None):
    """Write the PNG chunks directly, since Pillow cannot write 16-bit color."""
    height, width, channels = values.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = [(b"IHDR", struct.pack(">IIBB3x", *(size or (width, height)), 16, color_type))]
    if transparent is not None:
        chunks.append((b"tRNS", transparent.astype(">u2").tobytes()))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(
            struct.pack(">I", len(data)) + tag + data + struct.pack(">I", zlib.crc32(tag + data))
            for tag, data in chunks
        )
    )
    return path


def write_16_bit_tiff(path, values, order, *, deflate=False, planar=False):
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: 3}
    tags |= {279: len(data), 284: 2 if planar else 1}
    path.write_bytes(
        (b"II" if order == "<" else b"MM")
        + struct.pack(f"{order}HI", 42, 8 + len(data))
        + data
        + struct.pack(f"{order}H", len(tags))
        + b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
        + bytes(4)
    )
    return path


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [
        ("a.png", "RGB", 0),
        ("a.PNG", "RGBA", 0),
        ("a.bmp", "RGB", 0),
        ("a.tif", "RGB", 0),
        ("a.tiff", "CMYK", 0),
        ("a.JPG", "RGB", 4),
        ("a.jpeg", "CMYK", 4),
        ("a.webp", "RGB", 4),
        ("a.avif", "RGB", 4),
        ("a.gif", "RGB", 6),
        ("a.jp2", "RGB", 0),
        ("a.j2k", "RGBA", 0),
    ],
)
def test_file_formats_decode_equally(tmp_path, name, mode, tolerance):
    pixels = decode_pixels(save_image(tmp_path / name, Image.fromarray(RGB_IMAGE).convert(mode)))
    assert pixels.dtype == np.uint8
    assert compute_mean_error(pixels, RGB_IMAGE) <= tolerance


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("8.png", GRAY_IMAGE),
        ("16.png", GRAY_IMAGE * np.uint16(257)),
        ("16.jp2", GRAY_IMAGE * np.uint16(257)),
        ("16.tif", GRAY_IMAGE * np.uint16(257)),
        ("big-endian.tif", (GRAY_IMAGE * np.uint16(257)).astype(">u2")),
        ("float.tif", GRAY_IMAGE / np.float32(255)),
    ],
)
def test_bit_depths_decode_equally(tmp_path, name, values):
    assert compute_mean_error(decode_pixels(save_image(tmp_path / name, values)), GRAY_IMAGE) == 0


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_12_bit_png_keeps_its_low_byte(tmp_path, channels):
    colors = RGB_IMAGE[..., : 1 if channels < 3 else 3]
    values = np.round(colors * (4095 / 255))
    if channels % 2 == 0:
        values = np.dstack([values, np.full((32, 32), 65535)])
    assert (
        compute_mean_error(
            decode_pixels(write_16_bit_png(tmp_path / "a.png", values), pixel_range=4095), colors
        )
        == 0
    )


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_12_bit_color_tiff_keeps_its_low_byte(tmp_path, order, deflate):
    path = write_16_bit_tiff(
        tmp_path / "a.tif", np.round(RGB_IMAGE * (4095 / 255)), order, deflate=deflate
    )
    assert compute_mean_error(decode_pixels(path, pixel_range=4095), RGB_IMAGE) == 0


def write_tiff(path, values, **options):
    options = {"photometric": "minisblack", "planarconfig": "contig", **options}
    if options["planarconfig"] == "separate":
        values = values.transpose(2, 0, 1)
    tifffile.imwrite(path, values, **options)
    return path


@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("bands", [3, 4])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255), 1 / 255])
def test_the_first_three_bands_are_red_green_and_blue(
    tmp_path, photometric, planarconfig, bands, scale
):
    extras = [0] * (bands - (3 if photometric == "rgb" else 1))
    options = {"photometric": photometric, "planarconfig": planarconfig, "extrasamples": extras}
    values = np.dstack([RGB_IMAGE, GRAY_IMAGE])[..., :bands] * scale
    assert (
        compute_mean_error(
            decode_pixels(write_tiff(tmp_path / "a.tif", values, compression="lzw", **options)),
            RGB_IMAGE,
        )
        == 0
    )


def test_12_bit_color_jpeg_2000_keeps_its_low_byte(tmp_path):
    values = np.round(RGB_IMAGE * (4095 / 255)).astype(np.uint16)
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(values, reversible=True))
    assert compute_mean_error(decode_pixels(tmp_path / "a.jp2", pixel_range=4095), RGB_IMAGE) == 0


@pytest.mark.parametrize(
    ("compression", "values"),
    [
        *itertools.product(["lerc", "jpeg2000", "jpegxl", "zstd", "png"], [RGB_IMAGE, GRAY_IMAGE]),
        ("webp", RGB_IMAGE),
    ],
)
def test_tiff_compressions_decode_equally(tmp_path, compression, values):
    tifffile.imwrite(tmp_path / "a.tif", values, compression=compression)
    assert compute_mean_error(decode_pixels(tmp_path / "a.tif"), values) < 2


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({"imagej": True}, "CYX"),
        ({"imagej": True}, "TZCYX"),
        ({"ome": True}, "CYX"),
        ({"ome": True, "compression": "zlib"}, "TCZYX"),
        ({}, "CYX"),
    ],
)
def test_channels_stored_as_pages_are_red_green_and_blue(tmp_path, options, axes, scale):
    stack = np.zeros([3 if axis == "C" else 32 if axis in "YX" else 2 for axis in axes], np.uint8)
    first_plane = tuple(slice(None) if axis in "CYX" else 0 for axis in axes)
    stack[first_plane] = RGB_IMAGE.transpose(2, 0, 1)
    path = tmp_path / "a.tif"
    tifffile.imwrite(
        path, stack * scale, photometric="minisblack", metadata={"axes": axes}, **options
    )
    assert compute_mean_error(decode_pixels(path), RGB_IMAGE) == 0


@pytest.mark.parametrize("channel_count", [2, 4, 7])
def test_every_channel_changes_the_pixels(tmp_path, channel_count):
    colors = set()
    for levels in 240 * np.eye(channel_count + 1, channel_count, dtype=np.uint8):
        stack = np.tile(levels[:, None, None], (1, 8, 8))
        tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "CYX"})
        colors.add(decode_pixels(tmp_path / "a.tif").tobytes())
    assert len(colors) == channel_count + 1


def test_a_batch_of_channels_last_arrays_gives_its_first_image(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([GRAY_IMAGE] * 5)[None])
    assert compute_mean_error(decode_pixels(tmp_path / "a.tif")[..., :1], GRAY_IMAGE) == 0


@pytest.mark.parametrize("metadata", [{}, {"axes": "YXC"}])
def test_an_array_with_its_channels_last_is_not_read_as_rows(tmp_path, metadata):
    path = tmp_path / "a.tif"
    for channel_count in (1, 5):
        tifffile.imwrite(path, np.dstack([GRAY_IMAGE] * channel_count), metadata=metadata)
        assert compute_mean_error(decode_pixels(path)[..., :1], GRAY_IMAGE) == 0
    tifffile.imwrite(path, np.dstack([GRAY_IMAGE[:20]] * 13), metadata=metadata)
    assert read_size_and_orientation(str(path)) == ((32, 20), 1)
    with pytest.raises(ProbeError, match="13 channels"):
        decode_pixels(path)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_packed_tiff_keeps_its_values(tmp_path, bits):
    path = tmp_path / "a.tif"
    white = 2**bits - 1
    tifffile.imwrite(path, np.round(GRAY_IMAGE * (white / 255)).astype("u2"), bitspersample=bits)
    assert compute_mean_error(decode_pixels(path, pixel_range=white), GRAY_IMAGE) == 0


@pytest.mark.parametrize(("max_value", "pixel_range"), [(65535, 4095), (4095, None)])
def test_12_bit_ppm_keeps_its_low_byte(tmp_path, max_value, pixel_range):
    path = tmp_path / "a.ppm"
    values = np.round(RGB_IMAGE * (4095 / 255)).astype(">u2")
    path.write_bytes(b"P6 32 32 %d\n" % max_value + values.tobytes())
    assert compute_mean_error(decode_pixels(path, pixel_range=pixel_range), RGB_IMAGE) == 0


def test_too_many_channels_are_rejected(tmp_path):
    stack = np.ones((8, 8, 8), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(ProbeError, match="8 channels"):
        decode_pixels(tmp_path / "a.tif")


@pytest.mark.parametrize("bands", [2, 13])
def test_unsupported_band_count_is_rejected(tmp_path, bands):
    path = write_tiff(
        tmp_path / "a.tif", np.ones((8, 8, bands), np.uint16), extrasamples=[0] * (bands - 1)
    )
    with pytest.raises(ProbeError, match=f"{bands} bands"):
        decode_pixels(path)


@pytest.mark.parametrize("tag", ["assocalpha", "unassalpha"])
def test_infrared_that_is_tagged_as_alpha_is_dropped_and_real_alpha_is_not(tmp_path, tag):
    def write_with_band(band):
        values = np.dstack([RGB_IMAGE // 2, band]).astype(np.uint8)
        return write_tiff(tmp_path / "a.tif", values, photometric="rgb", extrasamples=[tag])

    infrared = np.random.default_rng(0).integers(20, 200, (32, 32))
    assert compute_mean_error(decode_pixels(write_with_band(infrared)), RGB_IMAGE // 2) == 0
    for alpha in (255 * (ROWS > 9), 130 + 3 * COLUMNS, 200 + 0 * ROWS):
        with Image.open(path := write_with_band(alpha)) as image:
            assert (
                compute_mean_error(decode_pixels(path), decode_pixels([image]))
                == 0
                < compute_mean_error(decode_pixels(path), RGB_IMAGE // 2)
            )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_color_tiff_orientation_is_applied(tmp_path, orientation):
    options = {"photometric": "rgb", "extratags": [(274, "H", 1, orientation)]}
    path_8_bit = write_tiff(tmp_path / "8.tif", RGB_IMAGE[:24], **options)
    deep = write_tiff(tmp_path / "16.tif", RGB_IMAGE[:24] * np.uint16(257), **options)
    assert (
        compute_mean_error(decode_pixels(deep, fit="pad"), decode_pixels(path_8_bit, fit="pad"))
        == 0
    )


@pytest.mark.parametrize(
    ("dtype", "low", "step", "suggested_range"),
    [
        ("int16", -1000, 10, "-1000:1600"),
        ("int16", -200, 100, "-200:26000"),
        ("int32", -2, 1, "-2:260"),
        ("int8", -128, 1, "-130:130"),
        ("float32", -0.2, 0.4 / 255, "-0.2:0.2"),
        ("float64", -1000, 1, "-1000:-740"),
    ],
)
def test_signed_images_require_an_explicit_range(tmp_path, dtype, low, step, suggested_range):
    levels = np.arange(256).reshape(16, 16)
    path = write_tiff(tmp_path / "a.tif", (low + step * levels).astype(dtype), planarconfig=None)
    for white in (None, 255 * step):
        with pytest.raises(ProbeError, match=f"negative values.*--pixel-range {suggested_range}"):
            sample_images(list_images(path), 1, resize_config=ResizeConfig(pixel_range=white))
    sample = sample_images(
        list_images(path), 1, resize_config=ResizeConfig(pixel_range=(low, low + 255 * step))
    )
    assert compute_mean_error(sample.pixels[0], levels) == 0


def test_ringing_and_values_outside_an_explicit_range_are_clipped():
    values = GRAY_IMAGE / 255
    values[0, 0] = -0.1
    assert (
        compute_mean_error(sample_images(list_images([values]), 1).pixels[0][1:], GRAY_IMAGE[1:])
        == 0
    )
    signed = [np.array([[-500, 0], [51, 999]], np.int16)]
    sample = sample_images(list_images(signed), 1, resize_config=ResizeConfig(pixel_range=(0, 255)))
    assert sample.pixels[0][..., 0].tolist() == [[0, 0], [51, 255]]


def test_signed_range_does_not_rescale_8_bit_images():
    assert compute_mean_error(decode_pixels([GRAY_IMAGE], pixel_range=(-160, 240)), GRAY_IMAGE) == 0
    assert (
        compute_mean_error(
            decode_pixels([Image.fromarray(GRAY_IMAGE // 5 + 9)], pixel_range=(9, 60)),
            GRAY_IMAGE // 5 * 5,
        )
        == 0
    )


def test_pixel_range_changes_8_bit_images_only_when_it_is_below_255(tmp_path):
    path = save_image(tmp_path / "a.png", GRAY_IMAGE // 5)
    assert compute_mean_error(decode_pixels(path, pixel_range=4095), GRAY_IMAGE // 5) == 0
    assert compute_mean_error(decode_pixels(path, pixel_range=51), GRAY_IMAGE // 5 * 5) == 0


@pytest.mark.parametrize(
    ("dtype", "white"), [("uint16", 255), ("uint16", 4095), ("uint16", 16383), ("float32", 255)]
)
def test_dtype_range_mismatch_suggests_pixel_range(tmp_path, dtype, white):
    for rotation_count in range(4):
        save_image(
            tmp_path / f"{rotation_count}.tif",
            (np.rot90(GRAY_IMAGE, rotation_count) * (white / 255)).astype(dtype),
        )
    with pytest.raises(ProbeError, match=f"--pixel-range {white}"):
        sample_images(list_images(tmp_path), 4)
    sample = sample_images(list_images(tmp_path), 4, resize_config=ResizeConfig(pixel_range=white))
    assert [pixels.max() for pixels in sample.pixels] == [255] * 4


def test_a_dark_image_among_bright_ones_stays_dark(tmp_path):
    for level in (3, 100, 200, 255):
        save_image(tmp_path / f"{level}.png", np.full((4, 4), level * 257, np.uint16))
    sample = sample_images(list_images(tmp_path), 4)
    assert sorted(pixels.max() for pixels in sample.pixels) == [3, 100, 200, 255]


def test_transparent_pixels_become_background(tmp_path):
    palette = Image.fromarray(RGB_IMAGE).quantize(1)
    deep = np.full((4, 4, 3), 1000)
    for path in (
        save_image(tmp_path / "alpha.png", np.dstack([RGB_IMAGE, 0 * GRAY_IMAGE])),
        save_image(tmp_path / "palette.png", palette, transparency=0),
        write_16_bit_png(tmp_path / "colour.png", deep, transparent=deep[0, 0]),
        write_16_bit_png(tmp_path / "grey.png", deep[..., :1], transparent=deep[0, 0, :1]),
    ):
        assert (decode_pixels(path) == BACKGROUND).all(), path.name


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = save_image(tmp_path / f"a.{suffix}", RGB_IMAGE[:24], exif=exif)
    with Image.open(path) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    assert (
        compute_mean_error(decode_pixels(path, fit="pad"), decode_pixels([upright], fit="pad")) == 0
    )


def test_pad_and_stretch_preserve_the_cropped_region():
    wide = np.zeros((10, 40), np.uint8)
    wide[:, :5] = 255
    assert decode_pixels([wide], fit="crop").max() == 0
    assert (decode_pixels([wide], fit="stretch")[:, :5] == 255).all()
    padded = decode_pixels([wide], fit="pad")
    assert compute_mean_error(padded[15:25], wide) == 0
    assert (padded[:15] == BACKGROUND).all()


@pytest.mark.parametrize(
    ("size", "fit", "side"),
    [((1, 1), "crop", 1), ((1, 1), "pad", 1), ((5000, 2), "crop", 2), ((5000, 2), "pad", 64)],
)
def test_extreme_shapes(size, fit, side):
    assert decode_pixels([Image.new("RGB", size)], fit=fit, side=64).shape == (side, side, 3)


def test_downscaling_is_antialiased():
    checkerboard = ((ROWS + COLUMNS) % 2 * 255).astype(np.uint8)
    assert compute_mean_error(decode_pixels([checkerboard], side=5), 127.5) < 3


@pytest.mark.parametrize(("side", "tolerance"), [(32, 1), (100, 0)])
def test_only_much_larger_jpegs_are_decoded_approximately(tmp_path, side, tolerance):
    path = save_image(tmp_path / "a.jpg", Image.fromarray(RGB_IMAGE).resize((400, 304)))
    with Image.open(path) as image:
        assert (
            compute_mean_error(decode_pixels(path, side=side), decode_pixels([image], side=side))
            <= tolerance
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("height", [MAX_PIXELS // 10_000 + 1, 1_000_000])
def test_oversized_image_is_rejected_from_its_header_without_warning(tmp_path, height):
    write_16_bit_png(tmp_path / "huge.png", RGB_IMAGE, size=(10_000, height))
    with pytest.raises(ProbeError, match=f"huge.png: it has more than {MAX_PIXELS:,} pixels"):
        sample_images(list_images(tmp_path), 1)


def test_decoding_keeps_warning_filters_that_are_added_meanwhile():
    def add_filter():
        warnings.filterwarnings("ignore", "added during decoding")
        return False

    original_filters = list(warnings.filters)
    sample_images(list_images(None), 1, is_expired=add_filter)
    assert warnings.filters[0][1].pattern == "added during decoding"
    assert warnings.filters[1:] == original_filters


@pytest.mark.parametrize(
    "options", [{"fit": "zoom"}, {"pixel_range": 0}, {"pixel_range": np.nan}, {"side": 0}]
)
def test_resize_config_validates_its_fields(options):
    with pytest.raises(ProbeError, match="must be"):
        ResizeConfig(**options)
