"""Exports of annotation tools, Parquet and `.npz` files, and the containers of a notebook."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from depara_probes import ProbeError, ResizeConfig, list_images, list_labeled_images, stream_images

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
IMAGES = [Image.fromarray(pixels) for pixels in PIXELS]
FILES = [f"scan {index}.png" for index in range(6)]
LABELS = ["cat", "dog", "dog", "cat", "cat", "dog"]
INDICES = [int(label == "dog") for label in LABELS]
GROUPS = list("aabbcc")
UPLOADS = [f"/data/upload/3/0a1b2c3{index}-scan%20{index}.png" for index in range(6)]


def encode_png(image):
    image.save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def get_field(dataset, name):
    return [getattr(entry, name) for entry in dataset.entries]


def decode_pixels(dataset):
    (sample,) = stream_images(dataset, ResizeConfig("stretch", side=8))
    return np.stack(sample.pixels)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for name, image in zip(FILES, IMAGES, strict=True):
        image.save(tmp_path / "images" / name)
    return tmp_path


def make_task(url, *choices, **fields):
    result = {"from_name": "animal", "type": "choices", "value": {"choices": list(choices)}}
    return {"data": {"image": url}, "annotations": [{"result": [result], **fields}]}


def format_cvat_image(index):
    return (
        f'<image name="{FILES[index]}" width="8" height="8"><tag label="{LABELS[index]}"/></image>'
    )


EXPORTS = {
    "label-studio.json": json.dumps(
        [make_task(*pair) for pair in zip(UPLOADS, LABELS, strict=True)]
    ),
    "local-files.json": json.dumps(
        [make_task(f"/data/local-files/?d=x/{a}", b) for a, b in zip(FILES, LABELS, strict=True)]
    ),
    "min.json": json.dumps(
        [
            {"image": url, "id": 1, "animal": x, "annotator": 1, "annotation_id": 1, "lead_time": 2}
            for url, x in zip(UPLOADS, LABELS, strict=True)
        ]
    ),
    "label-studio.csv": "annotation_id,annotator,animal,id,image,lead_time\n"
    + "".join(f"{i},1,{LABELS[i]},{i},{UPLOADS[i]},{i}.5\n" for i in range(6)),
    "cvat.xml": "<annotations>" + "".join(map(format_cvat_image, range(6))) + "</annotations>",
    "mapping.json": json.dumps(dict(zip(FILES, LABELS, strict=True))),
    "fiftyone.json": json.dumps(
        {"classes": ["cat", "dog"], "labels": {f"scan {i}": INDICES[i] for i in range(6)}}
    ),
    "datumaro.json": json.dumps(
        {
            "categories": {"label": {"labels": [{"name": "cat"}, {"name": "dog"}]}},
            "items": [
                {"id": f"scan {i}", "annotations": [{"type": "label", "label_id": INDICES[i]}]}
                for i in range(6)
            ],
        }
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_classification_exports_are_read(root, name):
    (root / name).write_text(EXPORTS[name])
    for source in (root / name, root):
        dataset = list_labeled_images(source)
        assert get_field(dataset, "label") == LABELS
        assert get_field(dataset, "name") == [f"images/{file}" for file in FILES]


def test_label_studio_multiple_choices_and_skipped_tasks(root):
    tasks = [
        make_task(UPLOADS[0], "cat", "dog"),
        make_task(UPLOADS[1], "dog"),
        make_task(UPLOADS[2], "cat", was_cancelled=True),
        {"data": {"image": UPLOADS[3]}, "annotations": []},
    ]
    (root / "export.json").write_text(json.dumps(tasks))
    assert get_field(list_labeled_images(root), "label") == [("cat", "dog"), ("dog",)]


@pytest.mark.parametrize("title", ["Confidence", "present"])
def test_negative_rows_are_not_labels(root, title):
    rows = [f"scan {i},{x},{int(x == LABELS[i])}" for i in range(5) for x in ("cat", "dog")]
    rows.append("scan 5,cat,0")
    (file := root / "labels.csv").write_text("\n".join([f"ImageID,LabelName,{title}", *rows]))
    assert get_field(list_labeled_images(file), "label") == [*((x,) for x in LABELS[:5]), ()]
    assert get_field(list_labeled_images(file, "classification"), "label") == LABELS[:5]
    file.write_text("\n".join(["ImageID,LabelName,checked", *rows]))
    with pytest.raises(ProbeError, match="'checked'"):
        list_labeled_images(file, "multilabel")


@pytest.mark.parametrize(
    ("header", "pattern"),
    [("", "{}  {:.1f}  sea {}"), ("", "{} {:.1f} {}"), ("path grade type\n", "{} g{} {}")],
)
def test_space_aligned_columns_stay_separate(root, header, pattern):
    rows = (pattern.format(FILES[i], i % 2, LABELS[i]) for i in range(6))
    (file := root / "labels.txt").write_text(header + "\n".join(rows))
    labels = get_field(list_labeled_images(file, label_column="3"), "label")
    assert [label.removeprefix("sea ") for label in labels] == LABELS


def write_parquet(path, rows):
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    table = pa.table(
        {
            "image": [{"bytes": encode_png(IMAGES[row]), "path": None} for row in rows],
            "label": [INDICES[row] for row in rows],
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table, path, row_group_size=2)


def test_hugging_face_parquet_shards(tmp_path):
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [0])
    write_parquet(tmp_path / "data/train-00000-of-00002.parquet", [1, 2, 3])
    write_parquet(tmp_path / "data/train-00001-of-00002.parquet", [4, 5])
    IMAGES[0].save(tmp_path / "figure.png")
    dataset = list_labeled_images(tmp_path)
    assert (get_field(dataset, "label"), dataset.summary.splits) == (
        LABELS,
        {"train": 5, "test": 1},
    )
    assert [file.name for file in dataset.unclaimed] == ["figure.png"]
    assert np.array_equal(decode_pixels(dataset), PIXELS)
    shard = list_images(tmp_path / "data/train-00000-of-00002.parquet")
    assert np.array_equal(decode_pixels(shard), PIXELS[1:4])


def test_parquet_of_paths(root):
    pq.write_table(pa.table({"file": FILES, "label": LABELS}), root / "labels.parquet")
    for source in (root, root / "labels.parquet"):
        assert get_field(list_labeled_images(source), "label") == LABELS


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array(INDICES)[:, None], list(map(str, INDICES))),
        (np.eye(2)[INDICES], list(map(str, INDICES))),
        (np.array([[1, 1], [0, 1], [0, 0]] * 2), [("0", "1"), ("1",), ()] * 2),
    ],
)
def test_medmnist_arrays(tmp_path, labels, expected):
    arrays = {"train_images": PIXELS[:4], "train_labels": labels[:4]}
    np.savez_compressed(
        tmp_path / "a.npz", **arrays, test_images=PIXELS[4:], test_labels=labels[4:]
    )
    for source in (tmp_path, tmp_path / "a.npz"):
        dataset = list_labeled_images(source)
        assert get_field(dataset, "label") == expected
        assert get_field(dataset, "split") == ["train"] * 4 + ["test"] * 2
        assert np.array_equal(decode_pixels(dataset), PIXELS)


def test_arrays_of_masks_keep_their_splits(tmp_path):
    masks = np.uint8(PIXELS[..., 0] > 128)
    np.savez(tmp_path / "a.npz", x_train=PIXELS[:4], y_train=masks[:4], x_test=PIXELS, y_test=masks)
    dataset = list_labeled_images(tmp_path / "a.npz")
    assert (dataset.task, dataset.summary.splits) == ("segmentation", {"train": 4, "test": 6})


@pytest.mark.parametrize("name", ["labels.mat", "data.h5", "x.npy", "bad.npz", "bad.parquet"])
def test_unreadable_format_error_names_the_file(root, name):
    (root / name).write_bytes(b"\0binary")
    for source in (root / name, root) if name == "labels.mat" else [root / name]:
        with pytest.raises(ProbeError, match=name):
            list_labeled_images(source)


class HuggingFaceDataset:
    """The interface of `datasets.Dataset` that depara uses."""

    column_names = ("image", "label", "patient_id")

    def __init__(self):
        self.features = dict.fromkeys(self.column_names)
        self.features["label"] = SimpleNamespace(names=["cat", "dog"])
        self.columns = dict(zip(self.column_names, (IMAGES, INDICES, GROUPS), strict=True))

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, key):
        if isinstance(key, str):
            return self.columns[key]
        return {name: column[key] for name, column in self.columns.items()}


def make_frame(images):
    columns = {"image": images, "label": LABELS, "patient_id": GROUPS}
    return pd.DataFrame(columns, index=[5, 3, 4, 0, 2, 1])


CONTAINERS = {
    "frame of paths": make_frame,
    "frame of bytes": lambda _: make_frame(list(map(encode_png, IMAGES))),
    "series": lambda paths: tuple(column for _, column in make_frame(paths).items()),
    "arrays": lambda _: (PIXELS, np.array(LABELS), np.array(GROUPS)),
    "array of paths": lambda paths: (np.array(paths), LABELS, GROUPS),
    "triples": lambda _: list(zip(map(encode_png, IMAGES), LABELS, GROUPS, strict=True)),
    "rows": lambda _: make_frame(IMAGES).to_dict("records"),
    "columns": lambda _: make_frame(IMAGES).to_dict("list"),
    "dataset": lambda _: HuggingFaceDataset(),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_notebook_containers_are_read_by_position(root, container):
    source = CONTAINERS[container]([str(root / "images" / name) for name in FILES])
    dataset = list_labeled_images(source)
    assert (get_field(dataset, "label"), get_field(dataset, "group")) == (LABELS, GROUPS)
    assert np.array_equal(decode_pixels(dataset), PIXELS)
    assert np.array_equal(decode_pixels(list_images(source)), PIXELS)


def test_dataset_dict_gives_splits():
    dataset = list_labeled_images({"train": HuggingFaceDataset(), "test": HuggingFaceDataset()})
    assert dataset.summary.splits == {"train": 6, "test": 6}


def test_two_items_are_not_parallel_sequences():
    assert len(list_images((PIXELS[0], PIXELS[1])).entries) == 2
    pairs = ((IMAGES[0], "cat"), (IMAGES[1], "dog"))
    assert get_field(list_labeled_images(pairs), "label") == ["cat", "dog"]
    with pytest.raises(ProbeError, match=r"\[6, 5\]"):
        list_labeled_images((PIXELS, LABELS[:5]))
