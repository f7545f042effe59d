import json
import os
import sys

import numpy as np
import pytest
from PIL import Image

from depara_probes import ProbeError, list_images, list_labeled_images, sample_images


def get_sorted_names(dataset):
    return sorted(entry.name for entry in dataset.entries)


def test_hidden_and_system_files_are_ignored(write_images):
    expected = ["cat/a.JPG", "cat/deep/er/b.png", "犬/写真.Png"]
    ignored = ["cat/._a.jpg", "cat/Thumbs.db", ".DS_Store", "__MACOSX/cat/a.jpg", "notes.txt"]
    root = write_images(*expected, *ignored, ".ipynb_checkpoints/a.png")
    assert get_sorted_names(list_images(root)) == expected
    assert {entry.label for entry in list_labeled_images(root).entries} == {"cat", "犬"}


def test_symlinks_are_followed_and_cycles_terminate(write_images):
    root = write_images("data/real/a.png", "elsewhere/b.png", "unrelated/c.png")
    links = {"alias": "real", "loop": ".", "up": "..", "self": "self", "out": "../elsewhere"}
    for name, target in links.items():
        (root / "data" / name).symlink_to(target)
    assert get_sorted_names(list_images(root / "data")) == ["out/b.png", "real/a.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_can_be_read_and_reported(write_images):
    sample = sample_images(list_images(write_images(os.fsdecode(b"caf\xe9.png"))), 1)
    assert json.dumps(sample.entries[0].name, ensure_ascii=False).encode() == rb'"caf\\xe9.png"'


def test_unlabeled_index_excludes_masks(write_images):
    root = write_images("train2017/1.jpg", "val2017/2.jpg", "annotations/panoptic/1.png")
    assert get_sorted_names(list_images(root)) == ["train2017/1.jpg", "val2017/2.jpg"]


@pytest.mark.parametrize(
    "layout",
    [
        {"01": ("01", None), "1": ("1", None), "NA": ("NA", None)},
        {"Train/a": ("a", "train"), "VALID/b": ("b", "val"), "test_set/a": ("a", "test")},
        {"seg_train/a": ("a", "train"), "seg_train/b": ("b", "train"), "seg_test/a": ("a", "test")},
        {"a/train": ("a", "train"), "a/test": ("a", "test"), "b/validation": ("b", "val")},
        {"train/train": ("train", "train"), "train/bus": ("bus", "train")},
        {"train": ("train", None), "bus": ("bus", None)},
        {"valid": ("valid", None), "invalid": ("invalid", None)},
        {"blood_test/2024": ("blood_test", None), "scan/2024": ("scan", None)},
        {"a": ("a", None), "b": ("b", None), "test/a": ("a", "test")},
        {"train/a": ("a", "train"), "train/b": ("b", "train"), "test": None},
        {"train/a/images": ("a", "train"), "train/b/images": ("b", "train"), "test/images": None},
        {"train/images/a": ("a", "train"), "train/images/b": ("b", "train")},
        {"control": ("control", None), "placebo": ("placebo", None), "test": ("test", None)},
        {"control/p1": ("control", None), "test/p2": ("test", None)},
        {"a": ("a", None), "b": ("b", None), "test_images": None},
        {"a": ("a", None), "b": ("b", None), "no_label": None, "_unlabeled": None},
        {"fold_0/a": ("a", None), "fold_0/b": ("b", None), "fold_1/a": ("a", None)},
        {"fold_0/a": ("a", None), "fold_1/b": ("b", None), "test/a": ("a", "test")},
        {"train/part1/a": ("a", "train"), "train/part2/b": ("b", "train"), "val/a": ("a", "val")},
        {"x_train_y/a": ("a", "train"), "x_train_y/b": ("b", "train"), "x_test_y": None},
        {"PetImages/cat": ("cat", None), "PetImages/dog": ("dog", None)},
        {"x/y/train/a": ("a", "train"), "x/y/train/b": ("b", "train"), "x/y/val/a": ("a", "val")},
        {"train/train/a": ("a", "train"), "train/train/b": ("b", "train"), "test/test": None},
        {"train/a": ("a", "train"), "train/b": ("b", "train"), "test/unknown": None, "docs": None},
        {"a/p1": ("a", None), "a/p2": ("a", None), "b/p1": ("b", None), "b/p2": ("b", None)},
        {"train/rose": ("rose", "train"), "train/b": ("b", "train"), "val/rose ": ("rose", "val")},
    ],
    ids=" ".join,
)
def test_labels_and_splits_are_inferred_from_directories(write_images, layout):
    dataset = list_labeled_images(write_images(*(f"{directory}/1.png" for directory in layout)))
    actual = {e.name.removesuffix("/1.png"): (e.label, e.split) for e in dataset.entries}
    assert actual == {
        directory: label_and_split
        for directory, label_and_split in layout.items()
        if label_and_split
    }


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("{}.jpg", "{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}_sat.jpg", "{}_mask.jpg"),
        ("img_{}.png", "mask_{}.png"),
        ("frames/{}.png", "truth/{}.png"),
        ("test/bent/{}.png", "ground_truth/bent/{}_mask.png"),
        ("train/{}.jpg", "trainannot/{}.png"),
    ],
)
def test_masks_are_neither_images_nor_classes(write_images, image_pattern, mask_pattern):
    stems = [(directory, number) for directory in "ab" for number in range(3)]
    image_names = [f"{directory}/{image_pattern.format(number)}" for directory, number in stems]
    root = write_images(*image_names)
    for directory, number in stems:
        (path := root / directory / mask_pattern.format(number)).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(np.uint8(np.mgrid[:8, :8][0] > number) * 255).save(path)
    assert get_sorted_names(list_images(root)) == image_names
    dataset = list_labeled_images(root, for_training=False)
    assert (dataset.task, get_sorted_names(dataset)) == ("segmentation", image_names)
    assert list_labeled_images(root, "classification", for_training=False).summary.classes == {
        "a": 3,
        "b": 3,
    }


def test_images_with_the_same_stem_are_not_masks(write_images):
    files = ["face/1.jpg", "face/1.png", "face/2.png", "face_mask/1.jpg", "face_mask/2.png"]
    root = write_images(*files)
    for suffix in ("jpg", "png"):
        Image.new("L", (8, 8), 200).save(root / f"face/1.{suffix}")
    assert list_labeled_images(root).summary.classes == {"face": 3, "face_mask": 2}


def test_images_without_an_extension_are_found_by_their_content(write_images):
    root = write_images("cat/1.png", "dog/a1", "dog/scan.001")
    (root / "dog/README").write_text("Dogs.")
    assert get_sorted_names(list_labeled_images(root)) == ["cat/1.png", "dog/a1", "dog/scan.001"]


def test_select_splits_filters_entries(write_images):
    dataset = list_labeled_images(write_images("train/a/1.png", "val/b/1.png", "test/a/1.png"))
    assert get_sorted_names(dataset.select_splits("train", "val", None)) == [
        "train/a/1.png",
        "val/b/1.png",
    ]
    with pytest.raises(ProbeError):
        sample_images(dataset.select_splits(None), 1)


def test_directory_names_can_be_regression_targets(write_images):
    dataset = list_labeled_images(write_images("0.5/a.png", "20/a.png"), "regression")
    assert [entry.label for entry in dataset.entries] == [0.5, 20]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no labeled images"),
        (["cat/1.png"], "only one class, 'cat'"),
        (["a/1.png", "b/1.png", *(f"{n}.png" for n in range(11))], r"no label \(11\): 0.png"),
        (["test/a/1.png", "test/b/1.png"], "all 2 labeled images are in the test split"),
        (["train/good/1.png", "test/bad/2.png"], "'good' outside the test split"),
        (["part_0/1.png", "part_1/2.png"], "--label-column folder"),
        (["imagesTr/1.png", "extras/2.png"], "--masks"),
        ([f"fold{k}/{s}/a/1.png" for k in "01" for s in ("train", "val")], "its own splits"),
        (["train/1.png", "test/1.png"], "no label.*train/1.png"),
        (["train/a/1.png", "extra/a/1.png"], "train/ looks like a split, but extra/"),
        (["train/a/1.png", "train/b/1.png", "val/images/1.png"], "no label.*val/images/1.png"),
        (
            ["train/1.png", "trainannot/1.png"],
            "trainannot/1.png have 64 values, too many for masks",
        ),
        (["images/1.png", "masks/1.png"], "too many for masks"),
        (["train/Images/1.png", "train/Labels/1.png"], "too many for masks"),
    ],
)
def test_invalid_class_layouts_are_rejected(write_images, files, message):
    with pytest.raises(ProbeError, match=message):
        list_labeled_images(write_images(*files))


@pytest.mark.parametrize("list_source", [list_images, list_labeled_images])
@pytest.mark.parametrize("source", ["no/such/folder", ""])
def test_missing_source_error_quotes_the_argument(list_source, source):
    with pytest.raises(ProbeError, match=f"no directory or file '{source}'"):
        list_source(source)


def test_class_with_only_unsupported_formats_is_rejected(write_images):
    root = write_images("train/cat/1.png", "train/dog/1.png", "train/notes/1.txt")
    assert len(list_labeled_images(root).entries) == 2
    write_images("train/bird/1.DCM")
    with pytest.raises(ProbeError, match=r"unsupported image format.*train/bird/1\.DCM"):
        list_labeled_images(root)
