"""YOLO datasets: rows of each type, class lists, and the splits of `data.yaml`."""

import itertools

import numpy as np
import pytest

from depara_probes import ProbeError, list_labeled_images
from tests.probes.scenes import (
    HEIGHT,
    WIDTH,
    assert_boxes,
    assert_masks,
    list_unused_files,
    load_dataset,
    make_boxes,
    make_image,
    make_polygon,
    make_yolo,
    write_file,
    write_files,
)

NAMES = "names: [cat, dog]\n"


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path, "images/{}.jpg", make_image)


@pytest.mark.parametrize(
    ("image", "label", "names", "text"),
    [
        (
            "train/images/{}.jpg",
            "train/labels/{}.txt",
            "data.yaml",
            f"train: ../train/images\n{NAMES}",
        ),
        ("images/train/{}.jpg", "labels/train/{}.txt", "pets.yml", "names:\n  0: cat\n  1: dog"),
        ("obj_train_data/{}.PNG", "obj_train_data/{}.TXT", "obj.names", "cat\r\ndog\r\n"),
        ("images/{}.jpg", "labels/{}.txt", "labels/classes.txt", "cat\ndog"),
    ],
)
def test_yolo(tmp_path, image, label, names, text):
    write_files(tmp_path, image, make_image)
    write_files(tmp_path, label, make_yolo)
    write_file(tmp_path / names, text)
    for source in (".", image.rpartition("/")[0], names if ".y" in names else "."):
        assert_boxes(*load_dataset(tmp_path / source))


def test_yolo_splits_come_from_the_config(tmp_path):
    for directory, indices in {"a": range(4), "b": (4, 5)}.items():
        write_files(tmp_path, directory + "/images/{}.jpg", make_image, indices)
        write_files(tmp_path, directory + "/labels/{}.txt", make_yolo, indices)
    write_file(tmp_path / "held.txt", "./a/images/3.jpg\n")
    text = "train: /home/x/a/images\nval: held.txt\ntest: [b/images]\nnames: [no, 1.0]"
    dataset = list_labeled_images(write_file(tmp_path / "data.yaml", text))
    assert dataset.summary.splits == {"train": 3, "val": 1, "test": 2}
    assert dataset.classes == ("no", "1.0")
    assert list_labeled_images(tmp_path).summary.splits == dataset.summary.splits


@pytest.mark.parametrize(
    "text",
    [
        "path: ../sets/pets\ntrain: images",
        "train: sets/pets/images/train",
        "train: {}/images/train",
    ],
)
def test_yolo_config_outside_the_dataset_root(tmp_path, text):
    write_files(tmp_path, "sets/pets/images/train/{}.jpg", make_image)
    write_files(tmp_path, "sets/pets/labels/train/{}.txt", make_yolo)
    assert_boxes(
        *load_dataset(
            write_file(tmp_path / "run/a.yaml", NAMES + text.format(tmp_path / "sets/pets"))
        )
    )


def test_yolo_polygons_and_keypoints(root):
    def make_polygon_lines(index):
        points = (
            np.divide(make_polygon(*box[1:]), [WIDTH, HEIGHT] * 4) for box in make_boxes(index)
        )
        return "\n".join(f"{i} {' '.join(map(str, xy))}" for i, xy in enumerate(points))

    write_file(root / "data.yaml", NAMES)
    assert_masks(load_dataset(write_files(root, "labels/{}.txt", make_polygon_lines))[1])
    assert_boxes(*load_dataset(root, "detection"))
    write_file(root / "data.yaml", NAMES + "kpt_shape: [2, 2]")
    assert_boxes(
        *load_dataset(
            write_files(root, "labels/{}.txt", lambda n: make_yolo(n).replace("\n", " 0 0 1 1\n"))
        )
    )
    with pytest.raises(ProbeError, match="boxes, but no outlines"):
        list_labeled_images(root, "segmentation")


def test_yolo_empty_images_and_invalid_lines(root):
    write_files(root, "labels/{}.txt", make_yolo, range(4))
    write_file(root / "labels/4.txt", "")
    dataset, sample = load_dataset(root)
    assert [len(annotation.classes) for annotation in sample.annotations] == [1, 2, 1, 2, 0, 0]
    assert "Images with no label file count as empty (1): images/5.jpg." in dataset.notes
    write_file(root / "data.yaml", "names: [cat]")
    with pytest.raises(ProbeError, match=r"labels/1.txt, line 2.*no class 1 in data.yaml"):
        list_labeled_images(root)
    with pytest.raises(ProbeError, match=r"most boxes.*in pixels"):
        list_labeled_images(write_files(root, "labels/{}.txt", lambda n: "0 30 20 10 10"))


def write_directory(root, directory, indices):
    """Write `images/DIRECTORY` and `labels/DIRECTORY`, with file names that restart at 0."""
    for name, index in enumerate(indices):
        write_file(root / f"images/{directory}/{name}.jpg", make_image(index))
        write_file(root / f"labels/{directory}/{name}.txt", make_yolo(index))


def write_rows(root, format_row):
    """Write label files whose rows are `format_row(class_index, x, y, width, height)`."""

    def make_rows(index):
        rows = (map(float, line.split()) for line in make_yolo(index).splitlines())
        return "\n".join(" ".join(f"{value:g}" for value in format_row(*row)) for row in rows)

    write_file(root / "classes.txt", "cat\ndog")
    return write_files(root, "labels/{}.txt", make_rows)


@pytest.mark.parametrize(
    "format_row",
    [
        lambda *row: (*row, 0.9),
        lambda *row: (*row, 1 + row[0]),
        lambda *row: (*row, 0.9, 1),
        lambda *row: (*row, 0.9, 7) if row[0] else (*row, 0.9),
        lambda c, x, y, w, h: (c, x, y, w, h, x, y, 2, 0, 0, 0),
        # The corners of a rhombus whose vertices are the midpoints of the box's edges.
        lambda c, x, y, w, h: (c, x, y - h / 2, x + w / 2, y, x, y + h / 2, x - w / 2, y),
    ],
    ids=["confidence", "track", "both", "mixed", "pose", "oriented"],
)
def test_rows_with_extra_values_are_boxes(root, format_row):
    assert_boxes(*load_dataset(write_rows(root, format_row)))


def test_poses_without_visibility_need_a_task(root):
    write_rows(root, lambda c, x, y, w, h: (c, x, y, w, h, x, y, x + w / 4, y, x, y + h / 4))
    with pytest.raises(ProbeError, match="3 keypoints"):
        list_labeled_images(root)
    assert_boxes(*load_dataset(root, "detection"))


def test_triangles_are_polygons(root):
    write_rows(root, lambda c, x, y, w, h: (c, x - w / 2, y, x + w / 2, y, x, y + h / 2))
    assert list_labeled_images(root).task == "segmentation"


def test_an_unknown_trailing_value_raises(root):
    with pytest.raises(ProbeError, match=r"labels/0.txt, line 1.*5 numbers"):
        list_labeled_images(write_rows(root, lambda *row: (*row, -1.57)))


@pytest.mark.parametrize(
    ("values", "could_be_trailing"),
    [
        ((0, 0.52, 0.03, 0.78), True),
        ((0, 30, 45, 90), True),
        ((12, 170, 95, 33), True),
        ((45,), True),
        ((0.3, 1.2, 0.7, 0.9), False),
    ],
)
def test_a_sixth_column_that_could_be_an_angle_raises(root, values, could_be_trailing):
    angles = itertools.cycle(values)
    write_rows(root, lambda *row: (*row, next(angles)))
    with pytest.raises(ProbeError, match="angle"):
        list_labeled_images(root)
    if could_be_trailing:
        assert_boxes(*load_dataset(root, "detection"))
    else:
        with pytest.raises(ProbeError, match="angle"):
            list_labeled_images(root, "detection")


def test_each_directory_has_its_own_class_list(tmp_path):
    def swap_classes(index):
        return "".join(f"{1 - int(row[0])}{row[1:]}\n" for row in make_yolo(index).splitlines())

    for name, make, indices in (("a", make_yolo, range(3)), ("b", swap_classes, range(3, 6))):
        write_files(tmp_path, name + "/{}.jpg", make_image, indices)
        write_files(tmp_path, name + "/{}.txt", make, indices)
    write_file(tmp_path / "a/classes.txt", "cat\ndog")
    write_file(tmp_path / "b/classes.txt", "dog\ncat")
    assert_boxes(*load_dataset(tmp_path, "detection"))
    write_file(tmp_path / "data.yaml", NAMES)
    with pytest.raises(ProbeError, match=r"data.yaml and b/classes.txt"):
        list_labeled_images(tmp_path, "detection")


def test_nested_datasets_keep_their_own_configs(tmp_path):
    for name, classes in {"a": "[cat, dog]", "b": "[elk, cat]"}.items():
        write_directory(tmp_path / name, "x", (0, 1))
        write_file(tmp_path / name / "data.yaml", f"train: images/x\nnames: {classes}")
    assert list_labeled_images(tmp_path).summary.classes == {"cat": 3, "dog": 1, "elk": 2}


def test_the_config_selects_images_and_adds_backgrounds(tmp_path):
    for directory, indices in {"day1/a": (0, 1), "day2": (2, 3), "rejected": (4, 5)}.items():
        write_directory(tmp_path, directory, indices)
    write_file(tmp_path / "images/day1/empty/9.jpg", make_image(9))
    write_file(tmp_path / "data.yaml", "train: images/day1\ntest: images/day2\nnc: 2")
    dataset = list_labeled_images(tmp_path)
    assert dataset.summary.splits == {"train": 3, "test": 2}
    assert dataset.summary.classes == {"class_0": 4, "class_1": 2}
    assert list(list_unused_files(dataset)) == [f"images/rejected/{n}.jpg" for n in (0, 1)]


def test_list_files_are_resolved_as_whole_paths(tmp_path):
    for split, indices in {"train": (0, 1), "val": (2, 3), "test": (4, 5)}.items():
        write_directory(tmp_path / f"{split[::-1]}", "x", indices)
        lines = (f"/old/{split[::-1]}/images/x/{n}.jpg" for n in range(3))
        write_file(tmp_path / f"{split}.txt", "\n".join(lines))
    write_file(
        tmp_path / "data.yaml", f"{NAMES}train: train.txt\nvalidation: val.txt\ntest: test.txt"
    )
    splits = {(e.name[:3], e.split) for e in list_labeled_images(tmp_path).entries}
    assert splits == {("nia", "train"), ("lav", "val"), ("tse", "test")}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train: images/a\nval: images/a\ntest: images/b", {"train": 2, "test": 2}),
        ("train: images/a\nval: images/b\ntest: images/b", {"train": 2, "test": 2}),
        ("train: images\ntest: images/b", {"train": 2, "test": 2}),
        ("train: images/a\nval: images/b\ntest: ../test/images", {"train": 2, "val": 2}),
    ],
)
def test_overlapping_and_missing_splits(tmp_path, text, expected):
    write_directory(tmp_path, "a", (0, 1))
    write_directory(tmp_path, "b", (2, 3))
    write_file(tmp_path / "data.yaml", NAMES + text)
    assert list_labeled_images(tmp_path).summary.splits == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("nc: 3", "'nc' is 3"), ("train: images/c\nval: images/a", "train: images/c")],
)
def test_an_inconsistent_config_raises(tmp_path, text, message):
    write_directory(tmp_path, "a", (0, 1))
    write_directory(tmp_path, "b", (2, 3))
    with pytest.raises(ProbeError, match=message):
        list_labeled_images(write_file(tmp_path / "data.yaml", NAMES + text))
