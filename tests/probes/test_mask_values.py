"""Inference of classes and ignored pixels from mask values."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_dilation, gaussian_filter

from depara_probes import ProbeError, list_labeled_images
from tests.probes.scenes import (
    IMAGE_COUNT,
    assert_masks,
    load_dataset,
    make_image,
    make_mask,
    write_file,
    write_files,
)

COLORS = np.uint8([[0, 0, 0], [128, 0, 0], [200, 200, 0]])
NAMES = ("background", "cat", "dog")


@pytest.fixture
def write_masks(tmp_path):
    write_files(tmp_path, "images/{}.jpg", make_image)
    return lambda make, suffix="png": write_files(tmp_path, "masks/{}." + suffix, make)


def make_mask_encoder(*values, dtype=np.uint8):
    return lambda index: np.array(values, dtype)[make_mask(index)]


def make_palette_image(indices, colors=COLORS):
    image = Image.fromarray(indices)
    image.putpalette(colors.tobytes())
    return image


def add_void_border(mask):
    return np.where(binary_dilation(mask > 0) & (mask == 0), 255, mask).astype(np.uint8)


def blur_edges(values):
    return np.uint8(gaussian_filter(values.astype(float), 0.6, axes=(0, 1)).round())


@pytest.mark.parametrize(
    ("make", "suffix", "classes"),
    [
        (make_mask_encoder(0, 128, 255), "png", "0 128 255"),
        (make_mask_encoder(0, 300, 1000, dtype=np.uint16), "png", "0 300 1000"),
        (make_mask_encoder(0, 1, 2, dtype=np.uint16), "tif", "0 1 2"),
        (make_mask_encoder(0, 1, 2, dtype=np.float32), "tif", "0 1 2"),
        (make_mask_encoder([0] * 3, [1] * 3, [2] * 3), "png", "0 1 2"),
        (make_mask_encoder([0, 0, 0], [1, 0, 0], [2, 0, 0]), "png", "0 #010000 #020000"),
        (make_mask_encoder(*COLORS), "png", "0 #800000 #c8c800"),
        (
            make_mask_encoder([9, 9, 9, 0], [128, 0, 0, 255], [200, 200, 0, 255]),
            "png",
            "0 #800000 #c8c800",
        ),
        (lambda n: make_palette_image(make_mask(n)), "png", "0 1 2"),
        # A PNG optimizer has given each file a different palette.
        (
            lambda n: make_palette_image((make_mask(n) + n) % 3, np.roll(COLORS, n, 0)),
            "png",
            "0 #800000 #c8c800",
        ),
    ],
)
def test_exact_values(write_masks, make, suffix, classes):
    dataset, sample = load_dataset(write_masks(make, suffix))
    assert dataset.classes == tuple(classes.split())
    assert_masks(sample)


@pytest.mark.parametrize(
    ("make", "suffix"),
    [
        (lambda n: make_mask(n) > 0, "png"),
        (lambda n: make_mask(n) > 0, "tif"),
        (make_mask_encoder(0, 1, 1), "png"),
        (make_mask_encoder(0, 255, 255), "gif"),
        (make_mask_encoder(0, 255, 255), "jpg"),
        (make_mask_encoder(0, 65535, 65535, dtype=np.uint16), "png"),
        (make_mask_encoder([0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 255]), "png"),
        (lambda n: blur_edges(make_mask_encoder(0, 255, 255)(n)), "png"),
    ],
)
def test_binary_masks(write_masks, make, suffix):
    dataset, sample = load_dataset(write_masks(make, suffix))
    assert dataset.classes == ("background", "foreground")
    assert_masks(sample, lambda n: make_mask(n) > 0)


@pytest.mark.parametrize("values", [(0, 128, 255), COLORS])
@pytest.mark.parametrize(("blur", "suffix"), [(blur_edges, "png"), (np.asarray, "jpg")])
def test_blended_values_are_not_classes(write_masks, values, blur, suffix):
    dataset, sample = load_dataset(
        write_masks(lambda n: blur(make_mask_encoder(*values)(n)), suffix)
    )
    assert list(dataset.summary.classes.values()) == [6, 6, 3]
    assert_masks(sample, max_error_rate=0.04)


def test_a_legend_recovers_a_blurred_thin_class(write_masks):
    def make_thin_line_mask(index):
        mask = make_mask(index).clip(0, 1)
        mask[:, 40:43] = 2
        return mask

    root = write_masks(lambda n: blur_edges(COLORS[make_thin_line_mask(n)]))
    write_file(root / "class_dict.csv", "name,r,g,b\nbackground,0,0,0\ncat,128,0,0\ndog,200,200,0")
    dataset, sample = load_dataset(root)
    assert (dataset.classes, dataset.summary.classes["dog"]) == (NAMES, 6)
    assert_masks(sample, make_thin_line_mask, max_error_rate=0.01)


def test_thin_lines_and_many_classes_are_not_soft_edges(write_masks):
    lines = np.zeros((48, 64), np.uint8)
    lines[:, 1:60:3] = np.arange(1, 21)
    assert len(list_labeled_images(write_masks(lambda n: lines)).classes) == 21
    blocks = np.arange(192, dtype=np.uint8).reshape(12, 16).repeat(4, 0).repeat(4, 1)
    assert len(list_labeled_images(write_masks(lambda n: blocks)).classes) == 192


def test_isolated_noise_colors_are_not_classes(write_masks):
    def make_noisy_mask(index):
        colors = COLORS[make_mask(index)]
        colors[0, 0] = (3, 90, 7) if index == 0 else 0
        return colors

    dataset, sample = load_dataset(write_masks(make_noisy_mask))
    assert len(dataset.classes) == 3
    assert_masks(sample, max_error_rate=0.001)


def test_class_indices_in_a_jpeg_raise(write_masks):
    with pytest.raises(ProbeError, match="JPEG compression has corrupted"):
        list_labeled_images(write_masks(make_mask, "jpg"))


@pytest.mark.parametrize("max_class", [1, 2])
def test_255_around_numbered_classes_is_ignored(write_masks, max_class):
    root = write_masks(lambda n: add_void_border(make_mask(n).clip(0, max_class)))
    dataset, sample = load_dataset(root)
    assert "Pixels of the value 255 are ignored." in dataset.notes
    assert_masks(sample, lambda n: add_void_border(make_mask(n).clip(0, max_class)).astype(np.int8))
    assert list_labeled_images(root, ignore_value="none").classes[-1] == "255"


def test_voc_border_is_ignored_by_color(write_masks):
    colors = np.zeros((256, 3), np.uint8)
    colors[[15, 20, 255]] = (*COLORS[1:], (224, 224, 192))
    for mode in ("P", "RGB"):
        root = write_masks(
            lambda n, m=mode: make_palette_image(
                add_void_border(make_mask_encoder(0, 15, 20)(n)), colors
            ).convert(m)
        )
        assert_masks(load_dataset(root)[1], lambda n: add_void_border(make_mask(n)).astype(np.int8))


@pytest.mark.parametrize("values", [(0, 1, 255), (0, 255, 1), (0, 10, 255)])
def test_ambiguous_255_requires_ignore_value(write_masks, values):
    root = write_masks(make_mask_encoder(*values))
    with pytest.raises(ProbeError, match="--ignore-value 255, or --ignore-value none"):
        list_labeled_images(root)
    assert len(list_labeled_images(root, ignore_value=255).classes) == 2
    assert len(list_labeled_images(root, ignore_value="none").classes) == 3


def test_any_value_or_color_can_be_ignored(write_masks):
    root = write_masks(make_mask_encoder(*COLORS))
    assert_masks(
        load_dataset(root, ignore_value="#800000")[1], make_mask_encoder(0, -1, 1, dtype=int)
    )
    assert "No mask has the --ignore-value 7" in " ".join(
        list_labeled_images(root, ignore_value=7).notes
    )
    with pytest.raises(ProbeError, match="at least two classes"):
        list_labeled_images(root, ignore_value="0,#800000")
    with pytest.raises(ProbeError, match="must be a number"):
        list_labeled_images(root, ignore_value="red")


def test_trimaps_and_camvid_have_their_own_void(tmp_path):
    write_files(tmp_path, "pets/images/{}.jpg", make_image)
    write_files(tmp_path, "pets/trimaps/{}.png", make_mask_encoder(2, 1, 3))
    assert_masks(load_dataset(tmp_path / "pets")[1], make_mask_encoder(1, 0, -1, dtype=int))
    write_files(tmp_path, "cv/train/0001TP_{}.jpg", make_image)
    write_files(tmp_path, "cv/trainannot/0001TP_{}.png", make_mask_encoder(3, 8, 11))
    assert list_labeled_images(tmp_path / "cv").classes == ("road", "car")


def test_instance_masks_have_one_foreground_class(write_masks):
    def make_instance_mask(index):
        mask = np.zeros((48, 64), np.uint8)
        mask[8:30, : 8 * (index + 1)] = 1 + np.arange(8 * (index + 1)) // 8
        return mask

    dataset, sample = load_dataset(write_masks(make_instance_mask))
    assert "number their objects" in dataset.notes[0]
    assert_masks(sample, lambda n: make_instance_mask(n) > 0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "class_dict.csv",
            "name, r, g, b\nbackground,0,0,0\ncat, 128,0,0\ndog,200,200,0\nelk,1,2,3",
        ),
        ("class_dict.csv", "Classes\n\nR;G;B;Name\n0;0;0;background\n128;0;0;cat\n200;200;0;dog"),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:128,0,0::\ndog:200,200,0::",
        ),
        ("label_colors.txt", "0 0 0\tbackground\n128 0 0\t\tcat\n200 200 0\tdog"),
        ("class_dict.csv", "b,g,name,r\n0,0,background,0\n0,0,cat,128.0\n0,2e2,dog,200"),
        ("label_colors.txt", "0 0 0 background\n128 0 0 cat\n200 200 0 dog"),
        ("classes.json", {"background": [0, 0, 0], "cat": "#800000", "dog": [200, 200, 0]}),
    ],
)
@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_a_legend_names_colors(write_masks, name, text, mode):
    root = write_masks(lambda n: make_palette_image(make_mask(n)).convert(mode))
    write_file(root / name, text)
    dataset, sample = load_dataset(root)
    assert dataset.classes == NAMES
    assert_masks(sample)


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog", NAMES),
        ("id2label.json", {"0": "background", "1": "cat", "2": "dog"}, NAMES),
        ("class_names.txt", "__ignore__\nbackground\ncat\ndog\n", NAMES),
        ("classes.txt", "cat\ndog\n", NAMES),
        ("codes.txt", "Void\ncat\ndog\n", NAMES[1:]),
        ("labels.txt", "0: background\n1: pet\n2: pet\n", ("background", "pet")),
        ("classes.csv", "id,name\n7,elk\n8,emu", ("0", "1", "2")),
    ],
)
def test_a_legend_names_indices(write_masks, name, text, classes):
    root = write_masks(make_mask)
    write_file(root / name, text)
    assert list_labeled_images(root).classes == classes


def test_each_directory_has_its_own_legend(tmp_path):
    for index in range(IMAGE_COUNT):
        names = ["_background_", "cat", "dog"] if index < 3 else ["_background_", "dog", "cat"]
        codes = np.uint8([0, names.index("cat"), names.index("dog")])
        write_file(tmp_path / f"{index}_json/img.png", make_image(index))
        write_file(
            tmp_path / f"{index}_json/label.png", make_palette_image(codes[make_mask(index)])
        )
        write_file(tmp_path / f"{index}_json/label_names.txt", "\n".join(names))
    dataset, sample = load_dataset(tmp_path)
    assert dataset.summary.classes == {"_background_": 6, "cat": 6, "dog": 3}
    assert_masks(sample)
    (tmp_path / "1_json/label_names.txt").unlink()
    with pytest.raises(ProbeError, match=r"0_json/label_names.txt and 3_json/\S+ differ"):
        list_labeled_images(tmp_path)


def make_instance_colors(index):
    return np.uint8([[0, 0, 0], [10, 20, 40 + index], [30, 120, 150 + index]])[make_mask(index)]


def test_ade20k_instance_channel_is_not_a_class(tmp_path):
    write_files(tmp_path, "ADE_train_{}.jpg", make_image)
    write_files(tmp_path, "ADE_train_{}_seg.png", make_instance_colors)
    dataset, sample = load_dataset(tmp_path)
    assert dataset.classes == (str(256 + 20), str(3 * 256 + 120))
    assert_masks(sample, lambda n: make_mask(n).astype(int) - 1)


def test_a_color_per_instance_raises(tmp_path):
    write_files(tmp_path, "images/{}.jpg", make_image, range(12))
    write_files(tmp_path, "masks/{}.png", make_instance_colors, range(12))
    with pytest.raises(ProbeError, match="instance ids"):
        list_labeled_images(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        make_mask,
        make_mask_encoder((128, 64, 128), (1, 1, 1), (0, 0, 0)),
        lambda n: make_palette_image(
            2 - make_mask(n), np.uint8([[0] * 3, [1] * 3, [128, 64, 128]])
        ),
    ],
)
def test_gray_colors_of_a_legend_are_not_its_indices(write_masks, make):
    root = write_masks(make)
    legend = "id,name,r,g,b\n0,road,128,64,128\n2,tree,0,0,0\n1,car,1,1,1\n"
    write_file(root / "class_dict.csv", legend)
    dataset, sample = load_dataset(root)
    indices = np.array([dataset.classes.index(name) for name in ("road", "car", "tree")])
    assert_masks(sample, lambda n: indices[make_mask(n)])


def test_an_ignored_value_does_not_shift_a_legend(write_masks):
    root = write_masks(make_mask)
    write_file(root / "id2label.json", {"0": "road", "1": "car"})
    dataset = list_labeled_images(root)
    assert dataset.classes == ("background", "road", "car")
    assert any("--ignore-value 2" in note for note in dataset.notes)
    assert list_labeled_images(root, ignore_value=2).classes == ("road", "car")
    write_masks(lambda n: make_mask(n) + 3 * (np.arange(64) > 61).astype(np.uint8))
    write_file(root / "id2label.json", {"0": "road", "1": "car", "2": "tree"})
    assert list_labeled_images(root, ignore_value="0,3").classes == ("road", "car")


@pytest.mark.parametrize(
    ("variety", "expected"), [(12, ("background", "foreground")), (5, tuple("012345"))]
)
def test_a_gap_in_the_values_is_a_deleted_object_only_among_many_maxima(
    tmp_path, variety, expected
):
    def make_numbered_mask(index):
        mask = np.zeros((48, 64), np.uint8)
        mask[8:16, : 5 * (index % variety + 1)] = np.arange(1, index % variety + 2).repeat(5)
        return np.where((mask == 2) & (index == 3), 0, mask)

    write_files(tmp_path, "images/{}.jpg", make_image, range(12))
    write_files(tmp_path, "masks/{}.png", make_numbered_mask, range(12))
    assert list_labeled_images(tmp_path).classes == expected


def test_slight_noise_in_a_binary_mask_is_no_class(write_masks):
    def make_noisy_mask(index):
        mask = np.where(make_mask(index), 255, 0).astype(np.uint8)
        mask[::7, ::5] ^= 1
        return mask

    dataset, sample = load_dataset(write_masks(make_noisy_mask))
    assert dataset.classes == ("background", "foreground")
    assert_masks(sample, lambda n: make_mask(n) > 0)


@pytest.mark.parametrize(
    "values",
    [(0, 60, 120, 180, 240), ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0))],
)
def test_exact_classes_of_thin_lines_are_kept(write_masks, values):
    def make_line_mask(index):
        mask = make_mask(index).clip(0, 1)
        mask[:, 26:34] = [2, 2, 0, 3, 3, 0, 4, 4]
        return np.array(values, np.uint8)[mask]

    assert len(list_labeled_images(write_masks(make_line_mask)).classes) == 5


def test_similar_solid_grays_stay_distinct_beside_soft_edges(write_masks):
    root = write_masks(lambda n: blur_edges(make_mask_encoder(0, 29, 150)(n)))
    assert list_labeled_images(root).classes == ("0", "29", "150")
