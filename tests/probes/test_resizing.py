"""Pixel range parsing, the choice of fit, and the resize geometry."""

import numpy as np
import pytest
from PIL import Image

from depara_probes import (
    ProbeError,
    ResizeConfig,
    choose_fit,
    format_pixel_range,
    list_images,
    parse_pixel_range,
    sample_images,
)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("4095", 4095), (0.5, 0.5), ("-1024:3071", (-1024, 3071)), ([0, 1e-7], (0, 1e-7))],
)
def test_pixel_range_round_trips(value, expected):
    assert parse_pixel_range(value) == ResizeConfig(pixel_range=value).pixel_range == expected
    assert parse_pixel_range(format_pixel_range(expected)) == expected


@pytest.mark.parametrize("value", ["", "5:", "5:5", "9:1", "1:2:3", "0:inf", "a", -1, (), None])
def test_invalid_pixel_range_is_rejected(value):
    with pytest.raises(ProbeError, match="--pixel-range must be"):
        parse_pixel_range(value)


@pytest.mark.parametrize(
    ("fit", "box"),
    [("crop", (0, 8, 20, 24)), ("pad", (10, 17, 20, 21)), ("stretch", (10, 8, 20, 24))],
)
def test_box_and_mask_are_transformed_with_the_image(fit, box):
    mask = np.zeros((40, 160), np.uint8)
    mask[8:24, 40:80] = 200
    resize_config = ResizeConfig(fit, side=40)
    geometry = resize_config.compute_geometry((160, 40))
    assert geometry.map_box((40, 8, 80, 24)) == box
    resized = np.asarray(geometry.resize_mask(Image.fromarray(mask), fill=7))
    assert Image.fromarray(resized == 200).getbbox() == box
    assert set(resized.ravel()) == ({0, 7, 200} if fit == "pad" else {0, 200})
    (pixels,) = sample_images(list_images([mask]), 1, resize_config=resize_config).pixels
    assert ((pixels[..., 0] > 140) == (resized == 200)).all()


@pytest.mark.parametrize(
    ("sizes", "fit"),
    [
        ([(40, 40), (16, 16), (200, 199)], "crop"),
        ([(40, 40), (40, 40), (40, 30)], "stretch"),
        ([(16, 9), (9, 16), (30, 30)], "stretch"),
    ],
)
def test_only_square_images_are_cropped_by_default(tmp_path, sizes, fit):
    images = [Image.new("RGB", size) for size in sizes]
    for image, suffix in zip(images, ["png", "jpg", "tif"], strict=True):
        image.save(tmp_path / f"{suffix}.{suffix}")
    (tmp_path / "broken.png").touch()
    arrays = [np.asarray(image).transpose(2, 0, 1) for image in images]
    assert [choose_fit(list_images(source)) for source in (tmp_path, images, arrays)] == [fit] * 3
