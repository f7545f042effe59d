"""Masks and boxes follow the image's EXIF orientation, whether annotated upright or as stored."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from depara_probes import ResizeConfig, list_labeled_images, stream_images
from tests.probes.scenes import (
    assert_boxes,
    assert_masks,
    load_dataset,
    make_boxes,
    make_coco,
    make_image,
    make_mask,
    make_polygon,
    write_file,
)

_INVERSE = {6: 8, 8: 6}


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def undo_orientation(image, orientation):
    """Return the pixels that a camera stores for the upright `image` with this EXIF orientation."""
    image = image.copy()
    image.info["exif"] = make_exif(_INVERSE.get(orientation, orientation)).tobytes()
    return Image.fromarray(np.asarray(ImageOps.exif_transpose(image)))


def list_orientations(orientation):
    return enumerate(
        [6, orientation, orientation, 1, orientation, 8]
    )  # 90° rotations disambiguate the others


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mask_frame", ["upright", "stored", "tagged"])
def test_masks(tmp_path, orientation, mask_frame):
    for index, image_orientation in list_orientations(orientation):
        write_file(
            tmp_path / f"images/{index}.jpg",
            undo_orientation(make_image(index), image_orientation),
            exif=make_exif(image_orientation),
        )
        mask = undo_orientation(
            Image.fromarray(make_mask(index)), 1 if mask_frame == "upright" else image_orientation
        )
        write_file(
            tmp_path / f"masks/{index}.png",
            mask,
            exif=make_exif(image_orientation) if mask_frame == "tagged" else b"",
        )
    assert_masks(load_dataset(tmp_path)[1])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("is_upright", [True, False])
def test_boxes_and_polygons(tmp_path, orientation, is_upright):
    data = make_coco()
    objects = iter(data["annotations"])
    for index, image_orientation in list_orientations(orientation):
        write_file(
            tmp_path / f"{index}.jpg",
            undo_orientation(make_image(index), image_orientation),
            exif=make_exif(image_orientation),
        )
        for box_index in range(len(make_boxes(index))):
            mask = undo_orientation(
                Image.fromarray(make_mask(index) == box_index + 1),
                1 if is_upright else image_orientation,
            )
            left, top, right, bottom = mask.getbbox()
            data["images"][index].update(width=mask.width, height=mask.height)
            next(objects).update(
                bbox=[left, top, right - left, bottom - top],
                segmentation=[make_polygon(left, top, right, bottom)],
            )
    write_file(tmp_path / "a.json", data)
    assert_boxes(*load_dataset(tmp_path))
    assert_masks(load_dataset(tmp_path, "segmentation")[1])


def test_ambiguous_180_degree_rotation_is_reported(tmp_path):
    write_file(tmp_path / "images/1.jpg", undo_orientation(make_image(1), 3), exif=make_exif(3))
    write_file(tmp_path / "masks/1.png", make_mask(1))
    _, sample = load_dataset(tmp_path)
    assert_masks(sample, indices=[1])
    assert "masks/1.png is assumed to refer to its image after EXIF" in sample.notes[0]


def test_a_jpeg_decoded_at_reduced_size_keeps_its_mask(tmp_path):
    write_file(tmp_path / "images/1.jpg", make_image(1).resize((1024, 768)))
    write_file(tmp_path / "masks/1.png", make_mask(1).repeat(16, 0).repeat(16, 1))
    (sample,) = stream_images(list_labeled_images(tmp_path), ResizeConfig("pad", side=64))
    assert_masks(sample, indices=[1])


@pytest.mark.parametrize("orientation", [3, 6])
def test_labels_of_a_pillow_image_refer_to_its_own_pixels(orientation):
    pairs = [(make_image(index), make_mask(index)) for index in range(6)]
    expected = load_dataset([(image.copy(), mask) for image, mask in pairs])[1]
    for image, _ in pairs:
        image.info["exif"] = make_exif(orientation).tobytes()
    sample = load_dataset(pairs)[1]
    assert sample.digests == expected.digests
    assert_masks(sample)
    assert pairs[0][0].getexif()[0x0112] == orientation


def test_a_pillow_image_is_rotated_if_only_that_fits_its_mask():
    images = [undo_orientation(make_image(index), 6) for index in range(6)]
    for image in images:
        image.info["exif"] = make_exif(6).tobytes()
    assert_masks(load_dataset([(image, make_mask(n)) for n, image in enumerate(images)])[1])
