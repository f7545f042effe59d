"""Reading boxes and outlines in each supported format."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from torchvision.transforms.v2 import ConvertBoundingBoxFormat
from torchvision.tv_tensors import BoundingBoxes

from depara_probes import (
    ProbeError,
    ResizeConfig,
    format_probe_file,
    list_labeled_images,
    sample_images,
    stream_images,
)
from depara_probes.annotations import shape_index
from tests.probes.scenes import (
    HEIGHT,
    IMAGE_COUNT,
    WIDTH,
    assert_boxes,
    assert_masks,
    list_unused_files,
    load_dataset,
    make_boxes,
    make_coco,
    make_image,
    make_mask,
    make_voc,
    make_yolo,
    write_file,
    write_files,
)

NAMES = "names: [cat, dog]\n"


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path, "images/{}.jpg", make_image)


@pytest.mark.parametrize(
    ("image", "file", "file_name_pattern", "sources"),
    [
        (
            "val2017/{}.jpg",
            "annotations/instances_val2017.json",
            "{}.jpg",
            ["val2017", "annotations"],
        ),
        ("train/{}.jpg", "train/_annotations.coco.json", "{}.jpg", ["train"]),
        ("images/default/{}.jpg", "annotations/instances_default.json", "{}.jpg", ["images"]),
        ("images/{}.JPG", "result.JSON", "../../media/upload/1/{}.jpg", ["images"]),
        ("photos/{}.png", "labels.json", "C:\\data\\photos\\{}.jpg", []),
    ],
)
def test_coco(tmp_path, image, file, file_name_pattern, sources):
    write_files(tmp_path, image, make_image)
    write_file(tmp_path / file, make_coco(name=file_name_pattern))
    write_file(tmp_path / "annotations/captions_val2017.json", {"images": [], "annotations": [{}]})
    write_file(tmp_path / "notes.json", "{ not JSON")
    for source in (".", file, *sources):
        dataset, sample = load_dataset(tmp_path / source)
        assert_boxes(dataset, sample)
        assert dataset.summary.classes == {"cat": 6, "dog": 3}
        assert "Left out classes that no image has (1): animals." in dataset.notes
    dataset, sample = load_dataset(tmp_path, "segmentation")
    assert dataset.classes == ("background", "cat", "dog")
    assert_masks(sample)


def test_coco_splits_with_identical_file_names(tmp_path):
    for split, first in {"train": 0, "val": 3}.items():
        data = make_coco(range(first, first + 3))
        for index, image in enumerate(data["images"]):
            image["file_name"] = f"{index}.jpg"
            write_file(tmp_path / f"{split}/{index}.jpg", make_image(first + index))
        write_file(tmp_path / f"annotations/{split}.json", data)
    dataset, sample = load_dataset(tmp_path)
    assert_boxes(dataset, sample)
    assert dataset.summary.splits == {"train": 3, "val": 3}
    assert_boxes(*load_dataset(tmp_path / "train"), range(3))
    for source in ("val", "annotations/val.json"):
        assert_boxes(*load_dataset(tmp_path / source), range(3, 6))


@pytest.mark.parametrize("is_compressed", [True, False])
def test_run_lengths_and_crowds(root, is_compressed):
    data = make_coco()
    for item in data["annotations"]:
        is_dog = item["category_id"] == 17
        mask = make_mask(item["image_id"] - 100) == 1 + is_dog
        edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
        counts = np.diff([0, *edges, mask.size]).tolist()
        if is_compressed:
            counts = coco_masks.encode(np.asfortranarray(mask))["counts"].decode()
        item.update(segmentation={"counts": counts, "size": [HEIGHT, WIDTH]}, bbox=[])
        item["iscrowd"] = int(is_dog and item["image_id"] == 101)
    write_file(root / "a.json", data)
    dataset, sample = load_dataset(root, "detection")
    assert_boxes(dataset, sample)
    assert [annotation.crowd.tolist() for annotation in sample.annotations[1:4:2]] == [
        [0, 1],
        [0, 0],
    ]
    assert_masks(
        load_dataset(root)[1], lambda n: np.array([0, 1, -1 if n == 1 else 2])[make_mask(n)]
    )


@pytest.mark.parametrize("counts", [[5, 99999], [5, -3], "oooo1oooo1", "5", "\x7f~"])
def test_malformed_run_lengths_skip_the_image(root, counts):
    data = make_coco()
    data["annotations"][0]["segmentation"] = {"counts": counts, "size": [HEIGHT, WIDTH]}
    write_file(root / "a.json", data)
    (skipped,) = load_dataset(root, "segmentation")[1].skipped
    assert skipped.path == "images/0.jpg"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2]}, "a.json cannot be read"),
        ({"bbox": [1, 2, float("nan"), 4]}, "nan is not a finite number"),
        ({"bbox": [9, 9, 4, 4, 30]}, "must have the 4 values"),
        ({"bbox_mode": 4}, "bbox_mode is 4"),
        ({"category_id": 5}, "category_id 5 is not among its categories"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "a.json cannot be read"),
    ],
)
def test_malformed_coco_raises(root, change, message):
    data = make_coco()
    data["annotations"][0] |= change
    write_file(root / "a.json", data)
    with pytest.raises(ProbeError, match=message):
        list_labeled_images(root)


def test_conflicting_exports_and_missing_images(root):
    write_file(root / "a.json", make_coco(range(7)))
    assert "Left out labels whose image is missing (1): 6.jpg." in list_labeled_images(root).notes
    write_file(root / "b.json", make_coco(name="x{}.jpg"))
    with pytest.raises(ProbeError, match=r"none of the images.*--image-root"):
        list_labeled_images(root / "b.json")
    assert_boxes(
        *load_dataset(write_file(root / "x/y/z/c.json", make_coco()), image_root=root / "images")
    )
    with pytest.raises(ProbeError, match=r"Both a\.json and x/y/z/c\.json"):
        list_labeled_images(root)


@pytest.mark.parametrize("label", ["Annotations/{}.xml", "images/{}.XML", "xml/{}.jpg.xml"])
def test_voc(root, label):
    assert_boxes(*load_dataset(write_files(root, label, make_voc)))
    write_file(root / label.format(0), make_voc(0).replace("cat", "CAT"))
    assert_boxes(*load_dataset(root / "images"))


def test_invalid_boxes_are_reported(root):
    write_files(root, "Annotations/{}.xml", make_voc, range(5))
    invalid_boxes = [("cat", 5, 5, 5, 9), ("elk", 70, 5, 80, 9), ("dog", 80, 24, 32, 0)]
    write_file(root / "Annotations/0.xml", make_voc(0, invalid_boxes))
    write_file(
        root / "Annotations/1.xml",
        make_voc(1).replace("<name>", "<difficult>1</difficult><name>", 1),
    )
    write_file(
        root / "Annotations/2.xml",
        make_voc(2, invalid_boxes[1:], size=(0, 0)).replace("elk", "cat"),
    )
    write_file(
        root / "Annotations/3.xml",
        make_voc(3, size=(64, 20)).replace("43", "19").replace("25", "9"),
    )
    dataset, sample = load_dataset(root)
    assert {*dataset.notes} >= {
        "Left out empty boxes (1): Annotations/0.xml.",
        "Left out boxes that lie outside their image (1): Annotations/0.xml.",
        "Clipped boxes that reach beyond their image: Annotations/0.xml.",
    }
    assert list(list_unused_files(dataset)) == ["images/5.jpg"]
    assert sample.annotations[0].corners.tolist() == [[0.5, 0.125, 1, 0.5]]
    assert sample.annotations[1].crowd.tolist() == [True, False]
    assert "Annotations/2.xml has a box that lies outside its image." in sample.notes
    assert "3.xml is for 64×20 pixels" in sample.skipped[0].reason


def test_xml_entities_and_yaml_tags_are_not_evaluated(root):
    secret = write_file(root / "secret", "hidden")
    entity = f'<!DOCTYPE annotation [<!ENTITY x SYSTEM "{secret.as_uri()}">]>'
    write_files(root, "images/{}.xml", lambda n: entity + make_voc(n).replace("cat", "&x;"))
    with pytest.raises(ProbeError, match="declares entities"):
        list_labeled_images(root)
    write_files(root, "labels/{}.txt", make_yolo)
    file = write_file(root / "data.yaml", f"{NAMES}x: !!python/object/apply:os.remove ['{secret}']")
    assert_boxes(*load_dataset(file))
    assert secret.exists()


def test_tables_of_boxes_and_of_run_lengths(root):
    rows = [
        f"{n}.jpg,64,48,{','.join(map(str, box))}"
        for n in range(IMAGE_COUNT)
        for box in make_boxes(n)
    ]
    header = "filename,width,height,class,xmin,ymin,xmax,ymax"
    file = write_file(root / "_annotations.csv", "\n".join([header, *rows]))
    assert_boxes(*load_dataset(file))
    assert_boxes(*load_dataset(root))
    rows = [
        f"{n}.jpg,{name},"
        + " ".join(f"{x * HEIGHT + top + 1} {bottom - top}" for x in range(left, right))
        for n in range(IMAGE_COUNT)
        for name, left, top, right, bottom in make_boxes(n)
    ]
    assert_masks(
        load_dataset(write_file(file, "\n".join(["ImageId,ClassId,EncodedPixels", *rows])))[1]
    )


def test_boxes_in_memory():
    def make_target(index):
        return {
            "boxes": np.array([b[1:] for b in make_boxes(index)]),
            "labels": [b[0] for b in make_boxes(index)],
        }

    assert_boxes(*load_dataset([(make_image(n), make_target(n)) for n in range(IMAGE_COUNT)]))


def test_class_labels_take_precedence_over_boxes(tmp_path):
    for directory, indices in {"cat": (0, 2, 4), "dog": (1, 3, 5)}.items():
        write_files(tmp_path, directory + "/{}.jpg", make_image, indices)
        write_files(tmp_path, directory + "/{}.xml", make_voc, indices)
    assert list_labeled_images(tmp_path).task == "classification"
    assert_boxes(*load_dataset(tmp_path, "detection"), (0, 2, 4, 1, 3, 5))
    rows = [f"{'dog' if n % 2 else 'cat'}/{n}.jpg,{n % 2},1,1,9,9" for n in range(IMAGE_COUNT)]
    file = write_file(tmp_path / "a.csv", "\n".join(["image,label,xmin,ymin,xmax,ymax", *rows]))
    assert list_labeled_images(file).task == "classification"


def test_dataset_with_masks_and_boxes(root):
    write_files(root, "Annotations/{}.xml", make_voc)
    write_files(root, "masks/{}.png", make_mask)
    assert "--task detection" in list_labeled_images(root).notes[-1]
    assert_boxes(*load_dataset(root, "detection"))
    with pytest.raises(ProbeError, match="is a segmentation set"):
        list_labeled_images(root, "classification")


def test_cropping_clips_boxes_and_outlines(root):
    write_file(root / "a.json", make_coco())
    (sample,) = stream_images(list_labeled_images(root), ResizeConfig("crop"))
    np.testing.assert_allclose(
        sample.annotations[1].corners * 48, [[0, 4, 17, 20], [28, 24, 48, 41]]
    )
    (sample,) = stream_images(list_labeled_images(root, "segmentation"), ResizeConfig("crop"))
    assert (sample.annotations[1] == make_mask(1)[:, 8:56]).all()


def test_indexing_opens_a_bounded_number_of_files(root, monkeypatch):
    monkeypatch.setattr(shape_index, "_MAX_SCANNED_FILES", 1)
    write_file(root / "data.yaml", NAMES)
    dataset, sample = load_dataset(write_files(root, "labels/{}.txt", make_yolo))
    assert sum(entry.label.present_classes is not None for entry in dataset.entries) == 1
    assert_boxes(dataset, sample)


def test_a_saved_sample_has_the_same_boxes(root):
    dataset = list_labeled_images(write_file(root / "a.json", make_coco()))
    sample = sample_images(dataset, 4)
    file = root / "probe.csv"
    write_file(file, format_probe_file(sample, file, dataset))
    assert sample_images(list_labeled_images(file), 4).labels == sample.labels
    assert len(list_labeled_images(root).entries) == IMAGE_COUNT


def to_fractions(item):
    return {"bbox": np.divide(item["bbox"], [WIDTH, HEIGHT] * 2).tolist()}


def to_corners(item):
    x, y, width, height = item["bbox"]
    return {"bbox": [x, y, x + width, y + height]}


def to_rotated(item):
    x, y, width, height = item["bbox"]
    box = [x + (width - height) / 2, y + (height - width) / 2, height, width]
    return {"bbox": box, "attributes": {"rotation": 90}}


def write_coco(root, convert):
    data = make_coco()
    for item in data["annotations"]:
        item |= convert(item)
    return write_file(root / "a.json", data)


@pytest.mark.parametrize(
    "convert", [to_fractions, to_rotated, lambda item: to_corners(item) | {"bbox_mode": 0}]
)
def test_coco_box_conventions(root, convert):
    assert_boxes(*load_dataset(write_coco(root, convert)))


def test_boxes_in_another_convention_raise(root):
    for box, message in (([30, 20, 60, 40], "order"), ([0.8, 0.5, 0.3, 0.2], "order|center")):
        with pytest.raises(ProbeError, match=message):
            list_labeled_images(write_coco(root, lambda item, box=box: {"bbox": box}))


@pytest.mark.parametrize(
    ("names", "supercategories", "expected"),
    [
        (("crane", "crane"), ("bird", "machine"), ("crane (bird)", "crane (machine)")),
        (("crane", "crane"), ("bird", "bird"), ("crane",)),
        ((None, " "), ("a", "a"), ("class_3", "class_17")),
        (("pets", "dog"), ("pets", "pets"), ("pets", "dog")),
    ],
)
def test_coco_category_names(root, names, supercategories, expected):
    data = make_coco()
    data["categories"][0] |= {"name": "pets", "supercategory": "none"}
    for category, name, parent in zip(data["categories"][1:], names, supercategories, strict=True):
        category |= {"name": name, "supercategory": parent}
    assert list_labeled_images(write_file(root / "a.json", data)).classes == expected


def test_coco_with_absolute_paths(tmp_path):
    write_files(tmp_path, "storage/{}.jpg", make_image)
    data = make_coco(name=f"{tmp_path}/storage/{{}}.jpg")
    file = write_file(tmp_path / "a/b/c/coco.json", data)
    write_file(file.with_name("0.jpg"), make_image(9).resize((8, 8)))
    dataset, sample = load_dataset(file)
    assert_boxes(dataset, sample)
    assert [entry.name for entry in dataset.entries] == [f"{n}.jpg" for n in range(IMAGE_COUNT)]


def test_a_test_export_keeps_its_split(root):
    write_file(root / "instances_test.json", make_coco())
    dataset = list_labeled_images(root, for_training=False)
    assert dataset.summary.splits == {"test": IMAGE_COUNT}


def test_the_format_that_labels_most_images_wins(root):
    write_file(root / "a.json", make_coco(range(2)))
    dataset, sample = load_dataset(write_files(root, "Annotations/{}.xml", make_voc))
    assert_boxes(dataset, sample)
    assert list(list_unused_files(dataset)) == ["a.json"]
    (root / "Annotations/0.xml").unlink()
    with pytest.raises(ProbeError, match=r"VOC.*COCO.*images/0.jpg.*--ignore-files"):
        list_labeled_images(root)


def list_sized_boxes(index):
    return [[x1, y1, x2 - x1, y2 - y1] for _, x1, y1, x2, y2 in make_boxes(index)]


@pytest.mark.parametrize(
    "make_fields",
    [
        lambda boxes, names: {"objects": {"bbox": boxes, "categories": names, "note": None}},
        lambda boxes, names: {"bboxes": boxes, "labels": names},
        lambda boxes, names: {
            "objects": [{"bbox": b, "category": n} for b, n in zip(boxes, names, strict=True)]
        },
    ],
)
def test_hugging_face_objects(root, make_fields):
    rows = [
        {"file_name": f"{n}.jpg", **make_fields(list_sized_boxes(n), [b[0] for b in make_boxes(n)])}
        for n in range(IMAGE_COUNT)
    ]
    write_file(root / "images/metadata.jsonl", "\n".join(map(json.dumps, rows)))
    assert_boxes(*load_dataset(root))


def write_box_table(root, header, format_row):
    rows = [
        f"images/{n}.jpg,{box[0]},{format_row(*sized_box)}"
        for n in range(IMAGE_COUNT)
        for box, sized_box in zip(make_boxes(n), list_sized_boxes(n), strict=True)
    ]
    return write_file(root / "boxes.csv", "\n".join([header, *rows]))


@pytest.mark.parametrize(
    ("titles", "format_row"),
    [
        ("bbox", lambda *box: f'"{list(box)}"'),
        ("x,y,w,h", lambda x, y, w, h: f"{x / WIDTH},{y / HEIGHT},{w / WIDTH},{h / HEIGHT}"),
        ("x_center,y_center,width,height", lambda x, y, w, h: f"{x + w / 2},{y + h / 2},{w},{h}"),
    ],
)
def test_box_table_conventions(root, titles, format_row):
    assert_boxes(*load_dataset(write_box_table(root, f"image,class,{titles}", format_row)))


def test_an_empty_class_column_raises(root):
    file = write_box_table(root, "image,note,class,x,y,w,h", ",{},{},{},{}".format)
    with pytest.raises(ProbeError, match=r"line 2.*no class name"):
        list_labeled_images(file, "detection")


def test_unknown_table_columns_are_not_dropped(root):
    file = write_box_table(root, "image,species,x,y,w,h,iscrowd", "{},{},{},{},0".format)
    with pytest.raises(ProbeError, match=r"'species'.*--label-column"):
        list_labeled_images(file, "detection")
    assert_boxes(*load_dataset(file, "detection", label_column="species"))
    assert list_labeled_images(file, "detection", label_column="none").classes == ("object",)
    write_box_table(root, "image,class,x,y,w,h,angle", "{},{},{},{},30".format)
    with pytest.raises(ProbeError, match="'angle'"):
        list_labeled_images(file, "detection")


def test_cvat_brush_masks_are_objects_and_only_crowds_are_refused(root):
    document = make_coco()
    for item in document["annotations"]:
        item |= {"iscrowd": 1, "segmentation": {"counts": [9, 3063], "size": [HEIGHT, WIDTH]}}
    write_file(root / "labels.json", document)
    with pytest.raises(ProbeError, match="marked as a crowd"):
        list_labeled_images(root)

    for item in document["annotations"]:
        item["attributes"] = {"occluded": False}
    write_file(root / "labels.json", document)
    dataset, sample = load_dataset(root)
    assert_boxes(dataset, sample)
    assert not any(boxes.crowd.any() for boxes in sample.annotations)


def format_box_table(rows, extra_titles=""):
    lines = [",".join(map(str, row)) for row in rows]
    return "\n".join([f"image,class,xmin,ymin,xmax,ymax{extra_titles}", *lines])


@pytest.mark.parametrize(("file", "path"), [("images/{}.jpg", "{}.jpg"), ("train/{}.jpg",) * 2])
def test_tables_that_were_split_by_row_keep_every_box(tmp_path, file, path):
    root = write_files(tmp_path, file, make_image)
    rows = [(path.format(n), *box) for n in range(IMAGE_COUNT) for box in make_boxes(n)]
    write_file(root / "test_labels.csv", format_box_table(row for row in rows if row[1] == "cat"))
    write_file(root / "train_labels.csv", format_box_table(row for row in rows if row[1] == "dog"))
    assert_boxes(*load_dataset(root, for_training=False))


def test_size_columns_may_describe_the_box(root):
    rows = [
        (f"{n}.jpg", name, left, top, right, bottom, right - left, bottom - top)
        for n in range(IMAGE_COUNT)
        for name, left, top, right, bottom in make_boxes(n)
    ]
    write_file(root / "labels.csv", format_box_table(rows, ",width,height"))
    assert_boxes(*load_dataset(root))


def test_labelme_holes_and_ignored_regions_are_drawn_inside_objects(root):
    boxes = {
        "ring": (8, 8, 56, 40),
        "_background_": (16, 16, 24, 24),
        "__ignore__": (32, 16, 40, 24),
    }
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
        for name, box in boxes.items()
    ]
    write_files(root, "images/{}.json", lambda _: {"shapes": shapes})
    expected = np.zeros((HEIGHT, WIDTH))
    for index, (left, top, right, bottom) in zip((1, 0, -1), boxes.values(), strict=True):
        expected[top:bottom, left:right] = index

    dataset, sample = load_dataset(root, "segmentation")
    assert dataset.classes == ("background", "ring")
    assert_masks(sample, lambda _: expected)
    assert list_labeled_images(root, "detection").classes == ("ring",)


def test_minimal_label_studio_export_uses_one_annotation_of_each_task(root):
    records = [
        {
            "id": n,
            "annotation_id": 2 * n + annotator,
            "image": f"/data/upload/1/{n}.jpg",
            "label": [{"x": x, "y": 0, "width": 25, "height": 50, "rectanglelabels": ["cat"]}],
        }
        for n in range(IMAGE_COUNT)
        for annotator, x in enumerate((10, 50))
    ]
    write_file(root / "export.json", records)
    _, sample = load_dataset(root)
    assert [boxes.corners[:, 0].tolist() for boxes in sample.annotations] == [[0.5]] * IMAGE_COUNT


@pytest.mark.parametrize("box_format", ["XYXY", "XYWH", "CXCYWH"])
def test_torchvision_boxes_are_read_in_their_format(box_format):
    def make_target(index):
        names, *corners = zip(*make_boxes(index), strict=True)
        boxes = BoundingBoxes(
            np.array(corners, float).T, format="XYXY", canvas_size=(HEIGHT, WIDTH)
        )
        return {"boxes": ConvertBoundingBoxFormat(box_format)(boxes), "labels": names}

    assert_boxes(*load_dataset([(make_image(n), make_target(n)) for n in range(IMAGE_COUNT)]))


def test_a_first_image_without_objects_does_not_decide_the_task():
    objects = [{"bbox": [4, 4, 20, 16], "category": "cat"}]
    pairs = [(make_image(n), objects if n else []) for n in range(IMAGE_COUNT)]
    dataset = list_labeled_images(pairs)
    assert (dataset.task, dataset.classes) == ("detection", ("cat",))


@pytest.mark.parametrize(
    ("directories", "name"), [(("train", "val"), "{}.jpg"), (("cam0", "cam1"), "cam0/{}.jpg")]
)
def test_a_missing_image_is_not_replaced_by_one_of_the_same_number(tmp_path, directories, name):
    for directory in directories:
        write_files(tmp_path, directory + "/{}.jpg", make_image)
    (tmp_path / directories[0] / "2.jpg").unlink()
    file = write_file(tmp_path / f"instances_{directories[0]}.json", make_coco(name=name))
    dataset = list_labeled_images(file)
    assert [x.name for x in dataset.entries] == [
        f"{directories[0]}/{n}.jpg" for n in (0, 1, 3, 4, 5)
    ]
    assert any("2.jpg" in note for note in dataset.notes)


def test_a_directory_that_only_starts_with_a_class_name_is_no_class(tmp_path):
    coco = make_coco()
    for index, image in enumerate(coco["images"]):
        image["file_name"] = f"catwalk{index % 2}/{index}.jpg"
        write_file(tmp_path / "images" / image["file_name"], make_image(index))
    write_file(tmp_path / "instances.json", coco)
    assert list_labeled_images(tmp_path).task == "detection"
