"""Arrow and Parquet files with the schemas that the `datasets` library writes."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from depara_probes import ProbeError, list_labeled_images, sample_images

CLASS_LABEL = {"names": ["zebra", "ant"], "_type": "ClassLabel"}
BOX = [1, 1, 9, 9]


def encode_image(array):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def make_table(title, values, feature, seed=0):
    arrays = np.random.default_rng(seed).integers(0, 256, (len(values), 16, 16, 3), np.uint8)
    metadata = {"huggingface": json.dumps({"info": {"features": {title: feature}}})}
    return pa.table({"image": list(map(encode_image, arrays)), title: values}, metadata=metadata)


def test_the_output_of_save_to_disk_is_read_without_its_cache_files(tmp_path):
    names = ["train/data-00000-of-00001", "train/cache-1f", "test/data-00000-of-00001"]
    for seed, name in enumerate(names):
        table = make_table("label", [0, 0, 1], CLASS_LABEL, seed)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with pa.ipc.new_stream(str(tmp_path / f"{name}.arrow"), table.schema) as writer:
            writer.write_table(table)
    dataset = list_labeled_images(tmp_path)
    assert dataset.summary.classes == {"ant": 2, "zebra": 4}
    assert dataset.summary.splits == {"train": 3, "test": 3}
    assert len(sample_images(dataset, 9)) == 6


@pytest.mark.parametrize(
    ("objects", "feature"),
    [
        ({"bbox": [BOX], "category": [1]}, {"category": {"feature": CLASS_LABEL}}),
        ([{"bbox": BOX, "category": 1}], {"feature": {"category": CLASS_LABEL}}),
    ],
)
def test_objects_have_their_class_names(tmp_path, objects, feature):
    pq.write_table(make_table("objects", [objects] * 3, feature), tmp_path / "a.parquet")
    summary = list_labeled_images(tmp_path).summary
    assert (summary.task, summary.classes) == ("detection", {"ant": 3})


def test_encoded_masks_are_segmentation_labels(tmp_path):
    masks = [encode_image(np.uint8(np.mgrid[:16, :16][0] > row)) for row in range(4, 7)]
    pq.write_table(make_table("annotation", masks, {"_type": "Image"}), tmp_path / "a.parquet")
    assert list_labeled_images(tmp_path).task == "segmentation"


class StreamingDataset:
    features = {"image": type("Image", (), {})(), "label": CLASS_LABEL}  # noqa: RUF012
    column_names = ("image", "label")


class Dataset(StreamingDataset):
    """Like `datasets.Dataset`, it decodes a row's image on access. The first one is damaged."""

    def __init__(self, column_names=("image", "label"), format_type=None):
        self.column_names = column_names
        self.format = {"type": format_type}

    def with_format(self, format_type):
        return Dataset(self.column_names, format_type)

    def remove_columns(self, titles):
        return Dataset([title for title in self.column_names if title not in titles])

    def __len__(self):
        return 6

    def __getitem__(self, key):
        assert self.format["type"] is None
        if key == "label":
            return [0, 1] * 3
        if "image" not in self.column_names:
            return {"label": key % 2}
        if key == 0:
            raise OSError("cannot identify image file")
        return {"image": Image.new("L", (8, 8), 40 * key), "label": key % 2}


@pytest.mark.parametrize("format_type", [None, "pandas"])
def test_a_damaged_first_image_is_skipped_in_any_format(format_type):
    dataset = list_labeled_images(Dataset(format_type=format_type))
    assert dataset.summary.classes == {"ant": 3, "zebra": 3}
    assert len(sample_images(dataset, 6)) == 5


def test_a_streaming_dataset_is_rejected():
    with pytest.raises(ProbeError, match="streaming=False"):
        list_labeled_images(StreamingDataset())
