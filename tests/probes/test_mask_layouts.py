"""Directory layouts of mask datasets, and the handling of mismatched masks."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from depara_probes import (
    ProbeError,
    choose_fit,
    format_probe_file,
    list_labeled_images,
    mask_values,
    sample_images,
)
from depara_probes.annotations import masks as masks_module
from tests.probes.scenes import (
    HEIGHT,
    IMAGE_COUNT,
    WIDTH,
    assert_masks,
    list_unused_files,
    load_dataset,
    make_image,
    make_mask,
    make_voc,
    write_file,
    write_files,
)

RED = np.uint8([100, 0, 0])


def write_pairs(root, image="images/{}.jpg", mask="masks/{}.png", indices=range(IMAGE_COUNT)):
    write_files(root, image, make_image, indices)
    return write_files(root, mask, make_mask, indices)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("IMAGES/{}.JPG", "Masks/{}.PNG"),
        ("{}.jpg", "{}.png"),
        ("case/{}.tif", "case/{}_mask.tif"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("images/image{}.png", "labels/label{}.png"),
        ("train/{}.png", "train_labels/{}_L.png"),
        ("train/{}.jpg", "train_masks/{}_mask.gif"),
        ("images/{}.jpg", "annotations/trimaps/{}.png"),
        ("img_dir/train/{}.jpg", "ann_dir/train/{}.png"),
        ("PNGImages/a{}.png", "PedMasks/a{}_mask.png"),
        ("Original/{}.png", "Ground Truth/{}.bmp"),
        ("Lung Segmentation/CXR/{}.png", "Lung Segmentation/masks/{}.png"),
        ("Input/ISIC_{}.jpg", "GroundTruth/ISIC_{}_segmentation.png"),
        ("train/a{}_jpg.rf.0123abc.jpg", "train/a{}_jpg.rf.0123abc_mask.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("{0}/images/{0}.png", "{0}/masks/{0}.png"),
        ("{}/image.png", "{}/label.png"),
        ("imagesTr/case_{}_0000.png", "labelsTr/case_{}.png"),
        ("image_2/{}_10.png", "semantic/{}_10.png"),
        ("rgb/train/{}.jpg", "drawn/train/{}.png"),
        ("fundus/{}_training.tif", "manual/{}_manual1.gif"),
        ("scan{}.jpg", "scan{}_vessels.png"),
    ],
)
def test_masks_are_found_by_name(tmp_path, image, mask):
    dataset, sample = load_dataset(write_pairs(tmp_path, image, mask))
    assert (dataset.task, dataset.classes) == ("segmentation", ("0", "1", "2"))
    assert dataset.summary.classes == {"0": 6, "1": 6, "2": 3}
    assert choose_fit(dataset) != "crop"
    assert_masks(sample)


@pytest.mark.parametrize("subdirectory", ["images", "images/train", "masks"])
def test_a_subdirectory_resolves_to_the_dataset(tmp_path, subdirectory):
    write_pairs(tmp_path, "images/train/{}.jpg", "masks/train/{}.png")
    assert_masks(load_dataset(tmp_path / subdirectory)[1])


def test_masks_outside_the_dataset_require_the_masks_option(tmp_path):
    write_pairs(tmp_path, "set/a/{}.jpg", "drawn/{}.png")
    with pytest.raises(ProbeError, match=r"no labels for segmentation.*--masks"):
        list_labeled_images(tmp_path / "set", "segmentation")
    for source in ("set", "."):
        assert_masks(load_dataset(tmp_path / source, masks=tmp_path / "drawn")[1])
    listed = write_file(tmp_path / "some.txt", "set/a/1.jpg\nset/a/2.jpg\n")
    assert_masks(load_dataset(listed, masks=tmp_path / "drawn")[1], indices=(1, 2))
    with pytest.raises(ProbeError, match="no effect on regression"):
        list_labeled_images(tmp_path, "regression", masks=tmp_path / "drawn")


def test_masks_never_match_images_of_another_split(tmp_path):
    write_pairs(tmp_path, "train/images/{}.jpg", "train/masks/{}.png")
    for name, index in enumerate((7, 8)):
        write_pairs(tmp_path, f"test/images/{name}.jpg", f"test/masks/{name}.png", [index])
    (tmp_path / "test/images/0.jpg").unlink()
    (tmp_path / "train/masks/0.png").unlink()
    dataset, sample = load_dataset(tmp_path)
    assert_masks(sample, indices=(8, 1, 2, 3, 4, 5))
    assert dataset.summary.splits == {"train": 5, "test": 1}
    unused = list_unused_files(dataset)
    assert unused.keys() == {"test/masks/0.png", "train/images/0.jpg"}
    assert unused["test/masks/0.png"] == "masks with no image"


def test_voc_has_classes_objects_and_lists(tmp_path):
    write_pairs(tmp_path, "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    write_files(tmp_path, "SegmentationObject/{}.png", lambda n: make_mask(n) * 3)
    for name, text in {"train": "0\n1\n2", "val": "3\n4", "trainval": "0\n1\n2\n3\n4"}.items():
        write_file(tmp_path / f"ImageSets/Segmentation/{name}.txt", text)
    write_file(tmp_path / "ImageSets/Main/test.txt", "0\n1")
    for source in (tmp_path, tmp_path / "JPEGImages"):
        dataset, sample = load_dataset(source)
        assert_masks(sample)
        assert [e.split for e in dataset.entries] == [*["train"] * 3, "val", "val", None]


def test_cityscapes(tmp_path):
    for split, indices in {"train": range(4), "val": (4, 5), "test": (6,)}.items():
        name = f"{split}/ulm/ulm_{{}}"
        ids = np.uint8([1, 1, 1] if split == "test" else [4, 7, 26])
        write_files(tmp_path, f"leftImg8bit/{name}_leftImg8bit.png", make_image, indices)
        for kind in ("labelIds", "instanceIds", "color"):
            values = ids if kind == "labelIds" else ids + 50
            write_files(
                tmp_path,
                f"gtFine/{name}_gtFine_{kind}.png",
                lambda n, v=values: v[make_mask(n)],
                indices,
            )
        write_files(
            tmp_path, f"gtFine/{name}_gtFine_polygons.json", lambda n: {"objects": []}, indices
        )
    dataset, sample = load_dataset(tmp_path)
    assert (dataset.classes, dataset.summary.splits) == (("road", "car"), {"train": 4, "val": 2})
    assert_masks(sample, lambda n: make_mask(n).astype(int) - 1)


def test_ade20k(tmp_path):
    write_pairs(
        tmp_path, "images/training/ADE_train_{}.jpg", "annotations/training/ADE_train_{}.png"
    )
    rows = (
        "Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t116\t11\twall\n2\t0.1\t60\t6\tbuilding, edifice\n"
    )
    write_file(tmp_path / "objectInfo150.txt", rows)
    dataset, sample = load_dataset(tmp_path)
    assert dataset.classes == ("wall", "building")
    assert_masks(sample, lambda n: make_mask(n).astype(int) - 1)


def test_numbered_mask_parts_are_merged_and_ambiguous_masks_raise(tmp_path):
    write_files(tmp_path, "a ({}).png", make_image)
    write_files(tmp_path, "a ({})_mask.png", lambda n: make_mask(n) == 1)
    write_files(tmp_path, "a ({})_mask_1.png", lambda n: make_mask(n) == 2, (1, 3, 5))
    assert_masks(load_dataset(tmp_path)[1], lambda n: make_mask(n) > 0)
    write_files(tmp_path, "a ({})_gt.png", make_mask)
    with pytest.raises(ProbeError, match=r"Both .* could be the mask of a \(0\).png.*--masks"):
        list_labeled_images(tmp_path)


@pytest.mark.parametrize("header", ["image,mask", "Mask Path;Image Path", "a,b"])
def test_a_table_names_the_masks(tmp_path, header):
    write_pairs(tmp_path, "x/p{}.jpg", "y/q{}.png")
    row = "y/q{0}.png;x\\p{0}.jpg" if ";" in header else "x/p{0}.jpg,/old/y/q{0}.png"
    file = write_file(tmp_path / "pairs.csv", "\n".join([header, *map(row.format, range(7))]))
    for source, task in ((file, None), (tmp_path, "segmentation")):
        dataset, sample = load_dataset(source, task)
        assert_masks(sample)
        assert "line 8" in dataset.notes[-1]


def test_a_table_sets_groups_and_splits_and_class_labels_take_precedence(tmp_path):
    write_pairs(tmp_path)
    rows = [
        f"images/{n}.jpg,masks/{n}.png,p{n // 2},{'val' if n > 3 else 'train'}" for n in range(6)
    ]
    file = write_file(tmp_path / "a.csv", "\n".join(["image,mask,patient_id,split", *rows]))
    summary = list_labeled_images(file).summary
    assert (summary.groups, summary.splits) == (3, {"train": 4, "val": 2})
    rows = [f"{row},{n % 2}" for n, row in enumerate(rows)]
    write_file(file, "\n".join(["image,mask,patient_id,split,label", *rows]))
    assert list_labeled_images(file).task == "classification"
    assert_masks(load_dataset(file, "segmentation")[1])


def test_mismatched_and_unreadable_masks_are_reported(tmp_path):
    write_pairs(tmp_path)
    write_file(tmp_path / "masks/0.png", make_mask(0)[:30])
    write_file(tmp_path / "masks/1.png", make_mask(1).repeat(2, 0).repeat(2, 1))
    write_file(tmp_path / "masks/2.png", "broken")
    dataset, sample = load_dataset(tmp_path)
    assert_masks(sample, indices=(1, 3, 4, 5))
    assert "masks/0.png is for 64×30 pixels, but the image has 64×48" in sample.skipped[0].reason
    assert "masks/1.png is for 128×96 pixels" in sample.notes[0]
    assert "Left out masks that cannot be read (1): masks/2.png." in dataset.notes


def test_mask_scan_is_bounded_and_unknown_codes_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(masks_module, "_MAX_SCANNED_MASKS", 4)
    dataset = list_labeled_images(write_pairs(tmp_path))
    assert "those of 4 of the 6 masks" in dataset.notes[0]
    unscanned = next(
        n for n, entry in enumerate(dataset.entries) if entry.label.present_classes is None
    )
    write_file(tmp_path / f"masks/{unscanned}.png", np.uint8([0, 9, 2])[make_mask(unscanned)])
    dataset, sample = load_dataset(tmp_path)
    assert_masks(sample, lambda n: np.array([0, -1 if n == unscanned else 1, 2])[make_mask(n)])
    assert f"masks/{unscanned}.png has values of no known class, now ignored: 9" in sample.notes[0]


def test_a_saved_sample_has_the_same_masks(tmp_path):
    write_pairs(tmp_path, "set/a/{}.jpg", "drawn/{}.png")
    dataset = list_labeled_images(tmp_path / "set", masks=tmp_path / "drawn", ignore_value=0)
    sample = sample_images(dataset, 3)
    file = tmp_path / "out/probe.txt"
    write_file(file, format_probe_file(sample, file, dataset))
    reloaded = list_labeled_images(file)
    assert (reloaded.classes, len(reloaded.entries)) == (("1", "2"), 3)
    assert (sample_images(reloaded, 3).digest, sample_images(reloaded, 3).labels) == (
        sample.digest,
        sample.labels,
    )
    (tmp_path / "set" / sample.entries[0].name).unlink()
    with pytest.raises(ProbeError, match="can no longer be found"):
        list_labeled_images(file)


@pytest.mark.parametrize("convert", [np.asarray, Image.fromarray])
def test_masks_in_memory(convert):
    assert_masks(
        load_dataset([(make_image(n), convert(make_mask(n))) for n in range(IMAGE_COUNT)])[1]
    )


def test_class_directories_with_the_same_file_names_are_not_masks(tmp_path):
    write_files(tmp_path, "texture/{}.png", make_image)
    write_files(tmp_path, "geometric/{}.png", lambda n: make_mask(5 - n)[..., None] * RED + 20)
    assert list_labeled_images(tmp_path).classes == ("geometric", "texture")


@pytest.mark.parametrize(("suffix", "value"), [("png", 1), ("png", 255), ("jpg", 255)])
def test_a_directory_that_could_be_a_class_or_masks_raises(tmp_path, suffix, value):
    write_files(tmp_path, "cells/{}.png", make_image)
    write_files(tmp_path, "nuclei/{}." + suffix, lambda n: np.uint8(make_mask(n) > 0) * value)
    with pytest.raises(ProbeError, match=r"nuclei/ could be a class.*--masks"):
        list_labeled_images(tmp_path)
    assert list_labeled_images(tmp_path, "classification").classes == ("cells", "nuclei")
    assert_masks(load_dataset(tmp_path, masks=tmp_path / "nuclei")[1], lambda n: make_mask(n) > 0)


def test_a_photograph_directory_is_not_a_mask_directory(tmp_path):
    write_files(tmp_path, "original/{}.png", make_image)
    write_files(tmp_path, "target/{}.png", lambda n: make_image(n + 10))
    assert list_labeled_images(tmp_path).task == "classification"


def test_nnunet_names_classes_and_splits(tmp_path):
    write_pairs(tmp_path, "imagesTr/c_{}_0000.png", "labelsTr/c_{}.png", range(4))
    write_pairs(tmp_path, "imagesTs/c_{}_0000.png", "labelsTs/c_{}.png", (4, 5))
    write_file(tmp_path / "dataset.json", {"labels": {"background": 0, "cat": 1, "dog": 2}})
    dataset = list_labeled_images(tmp_path)
    assert dataset.classes == ("background", "cat", "dog")
    assert dataset.summary.splits == {"train": 4, "test": 2}
    assert not dataset.unclaimed


def test_class_masks_are_preferred_to_color_and_instance_masks(tmp_path):
    write_pairs(tmp_path, "image_2/human_{}.png", "semantic/human_{}.png")
    write_files(tmp_path, "semantic_rgb/human_{}.png", lambda n: make_mask(n)[..., None] * RED)
    write_files(tmp_path, "instance/human_{}.png", lambda n: make_mask(n) * np.uint16(257))
    dataset, sample = load_dataset(tmp_path)
    assert_masks(sample)
    assert len(dataset.unclaimed) == 2 * IMAGE_COUNT


def test_a_field_of_view_is_not_the_target(tmp_path):
    field_of_view = Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(field_of_view).ellipse((1, 1, WIDTH - 1, HEIGHT - 1), fill=255)
    write_pairs(tmp_path, "images/{}_a.tif", "expert/{}_b.gif")
    write_files(tmp_path, "mask/{}_a_mask.gif", lambda n: field_of_view)
    dataset, sample = load_dataset(tmp_path)
    assert_masks(sample)
    assert "mask/0_a_mask.gif" in list_unused_files(dataset)
    write_files(tmp_path, "mask/{}_a_mask.gif", lambda n: make_mask(n) == 1)
    with pytest.raises(ProbeError, match=r"mask/0_a_mask.gif and expert/0_b.gif.*--masks"):
        list_labeled_images(tmp_path)


@pytest.mark.parametrize("pattern", ["masks/{}.npy", "images/{}.npy"])
@pytest.mark.parametrize(
    "encode",
    [
        np.int64,
        np.float32,
        lambda mask: mask[None],
        lambda mask: mask[..., None] == [1, 2],
        lambda mask: np.uint8([mask == 1, mask == 2]),
    ],
)
def test_masks_in_npy_files(tmp_path, pattern, encode):
    write_files(tmp_path, "images/{}.jpg", make_image)
    write_files(tmp_path, pattern, lambda n: encode(make_mask(n)))
    assert_masks(load_dataset(tmp_path)[1])


def test_embeddings_beside_images_are_not_masks(tmp_path):
    for name, indices in {"cat": (0, 2, 4), "dog": (1, 3, 5)}.items():
        write_files(tmp_path, name + "/{}.jpg", make_image, indices)
        write_files(tmp_path, name + "/{}.npy", lambda n: np.linspace(0, 1, 32), indices)
    assert list_labeled_images(tmp_path).task == "classification"


@pytest.mark.parametrize(
    ("pattern", "content"),
    [
        ("groundTruth/{}.mat", "MATLAB 5.0"),
        ("masks/{}.nii.gz", "volume"),
        ("label_2/{}.txt", "Car 0.00 0 -1.58 5.0 4.0 24.0 20.0 1.6 1.6 3.6 -0.6 1.7 46.7 -1.59"),
    ],
)
@pytest.mark.parametrize("task", [None, "detection"])
def test_unsupported_label_formats_are_named(tmp_path, pattern, content, task):
    write_files(tmp_path, "images/{}.jpg", make_image)
    write_files(tmp_path, pattern, lambda n: content)
    with pytest.raises(ProbeError, match=rf"{pattern.format(0)}.*image,class,xmin"):
        list_labeled_images(tmp_path, task)


def test_every_file_of_a_dataset_with_masks_and_boxes_is_accounted_for(tmp_path):
    write_files(write_pairs(tmp_path), "Annotations/{}.xml", make_voc)
    for task, directory in {"segmentation": "Annotations", "detection": "masks"}.items():
        unused = list_labeled_images(tmp_path, task).unclaimed
        assert [file.name.partition("/")[0] for file in unused] == [directory] * IMAGE_COUNT


def test_a_bug_in_a_reader_is_not_a_skipped_image(tmp_path, monkeypatch):
    dataset = list_labeled_images(write_pairs(tmp_path))
    monkeypatch.setattr(mask_values, "_encode_pixels", lambda values: values.reshape(7))
    with pytest.raises(ValueError, match="reshape"):
        sample_images(dataset, 3)
