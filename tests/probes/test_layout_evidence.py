"""Names alone do not decide whether a directory is a class, a split or a copy."""

import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image

from depara_probes import ProbeError, list_labeled_images

PETS = ("cat", "dog")


def format_names(directories, template="{index}.png", count=4):
    return [
        f"{directory}/{template.format(index=index, directory=directory)}"
        for directory, index in product(directories, range(count))
    ]


@pytest.mark.parametrize(
    ("template", "train", "test"),
    [
        ("DUTS-{split}/{label}/{index}.png", "TR", "TE"),
        ("{split}/{label}/{index}.png", "trn", "tst"),
        ("{label}/{split}/{index}.png", "tr", "te"),
        ("{label}_{split}/{index}.png", "tr", "te"),
        ("{label}/{split}_{index}.png", "train", "test"),
        ("{label}/{label}_{index}_{split}.png", "Training", "Testing"),
        ("{label}/{split}-gl_{index}.png", "Tr", "Te"),
        ("{label}/{split}{index}.png", "", "test_"),
    ],
)
def test_splits_are_read_from_abbreviations_and_file_names(write_images, template, train, test):
    expected = {
        template.format(split=word, label=label, index=index): (label, word == test)
        for word, label, index in product((train, test), PETS, range(3))
    }
    dataset = list_labeled_images(write_images(*expected))
    assert {e.name: (e.label, e.split == "test") for e in dataset.entries} == expected


def test_abbreviated_splits_apply_to_masks(write_images):
    for split, index in product(("TR", "TE"), range(3)):
        root = write_images(f"DUTS-{split}/DUTS-{split}-Image/{split}{index}.png")
        mask = root / f"DUTS-{split}/DUTS-{split}-Mask/{split}{index}.png"
        mask.parent.mkdir(exist_ok=True)
        Image.fromarray(np.uint8(np.mgrid[:8, :8][0] > index) * 255).save(mask)
    dataset = list_labeled_images(root)
    assert dataset.task == "segmentation"
    assert {(e.name[:7], e.split) for e in dataset.entries} == {
        ("DUTS-TR", "train"),
        ("DUTS-TE", "test"),
    }


@pytest.mark.parametrize(
    "names",
    [
        format_names(["plate_tr", "plate_te"]),
        format_names(["lang_tr/a1", "lang_te/a2", "lang_en/a3"]),
        format_names(["train", "bus", "car"], "{directory}_{index}.png"),
        format_names(["test", "cat", "dog"], "{directory}_{index}.png"),
        format_names(PETS, "blood_test_{index}.png"),
        [*format_names(PETS), "cat/test_tube.png", "dog/test_drive.png", "dog/steam_train.png"],
        format_names(["target", "input", "test", "depth"]),
        format_names(["target", "decoy"]),
        format_names(["input", "target"], "{directory}_{index}.png"),
        format_names(["classified", "unclassified"]),
        [*format_names(["all"], count=8), *format_names(["aml", "cml"])],
    ],
    ids=lambda names: names[-1],
)
def test_ordinary_classes_are_kept(write_images, names):
    dataset = list_labeled_images(write_images(*names))
    actual = {entry.name: (entry.label, entry.split) for entry in dataset.entries}
    assert actual == {name: (name.split("/")[0], None) for name in names}


def test_file_names_do_not_override_split_directories(write_images):
    directories = [f"{split}/{label}" for split in ("train", "test") for label in PETS]
    root = write_images(*(f"{x}/{name}_1.png" for x in directories for name in ("train", "test")))
    assert all(e.name.startswith(e.split) for e in list_labeled_images(root).entries)
    assert list_labeled_images(root / "train").summary.splits == {}


@pytest.mark.parametrize(
    "names",
    [
        format_names(["rgb", "depth"]),
        format_names(["train/input", "train/target", "test/input", "test/target"]),
        format_names(["photo", "sketch"], "{index}70{index}.png"),
        format_names([*PETS, "test"]),
        format_names([*PETS, "val"]),
        [*format_names(["control", "tumor"]), "test/tumor_1.png"],
        format_names(["query", "gallery"]),
    ],
    ids=lambda names: names[-1],
)
def test_directories_that_may_not_be_classes_need_an_option(write_images, names):
    root = write_images(*names)
    with pytest.raises(ProbeError, match="--label-column folder"):
        list_labeled_images(root)
    expected = tuple(sorted({name.split("/")[-2] for name in names}))
    assert list_labeled_images(root, label_column="folder").classes == expected


def test_directories_of_the_same_scenes_need_an_option(write_images):
    root = write_images(*format_names(["clear", "hazy"], count=6))
    assert list_labeled_images(root).classes == ("clear", "hazy")
    shutil.rmtree(root / "hazy")
    (root / "hazy").mkdir()
    for path in (root / "clear").iterdir():
        with Image.open(path) as image:
            image.point(lambda value: 100 + value // 2).save(root / f"hazy/{path.stem}x4.png")
    with pytest.raises(ProbeError, match="clear/ and hazy/"):
        list_labeled_images(root)


@pytest.mark.parametrize("name", ["unclassified", "not_assigned", "to_be_classified"])
def test_unclassified_images_are_left_out(write_images, name):
    dataset = list_labeled_images(write_images(*format_names([*PETS, name])))
    assert (dataset.classes, len(dataset.unclaimed)) == (PETS, 4)


@pytest.mark.parametrize("directory", ["all", "pool"])
def test_a_directory_of_copies_is_left_out(write_images, directory):
    names = format_names(PETS)
    root = write_images(*names)
    (root / directory).mkdir()
    for index, name in enumerate(names):
        shutil.copy(root / name, root / directory / f"x{index}.png")
    dataset = list_labeled_images(root)
    assert ([entry.name for entry in dataset.entries], len(dataset.unclaimed)) == (names, 8)


def test_a_directory_of_converted_copies_is_left_out(write_images):
    names = format_names(PETS, "{directory}{index}.png")
    root = write_images(*names, *(f"all/{name[4:-4]}.jpg" for name in names))
    assert list_labeled_images(root).classes == PETS


@pytest.mark.parametrize("name", ["owl/1.mp4", "owl/1.npy", "owl/nest1/1.avi", "owl/a/1.dcm"])
def test_a_class_without_images_stops_the_run(write_images, name):
    root = write_images(*format_names(PETS))
    for other in ("features/1.npy", "videos/demo.mp4", "best/model.pt", "cat/9.mp4", name):
        assert list_labeled_images(root).classes == PETS
        (root / other).parent.mkdir(parents=True, exist_ok=True)
        (root / other).write_text("binary")
    with pytest.raises(ProbeError, match=f"--ignore-files '{name}'"):
        list_labeled_images(root)


@pytest.mark.parametrize(
    "lists",
    [
        {"query.txt": slice(2)},
        {"query.txt": slice(2), "gallery.txt": slice(2, 4)},
        {"train.txt": slice(4, None), "set_b.txt": slice(2)},
    ],
    ids=" ".join,
)
def test_a_list_of_possibly_held_out_images_stops_the_run(write_images, lists):
    names = format_names(PETS, "{directory}{index}.png", count=6)
    root = write_images(*names)
    for name, rows in lists.items():
        (root / name).write_text("\n".join(names[rows]))
    with pytest.raises(ProbeError, match=[*lists][-1]):
        list_labeled_images(root)
