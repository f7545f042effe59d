import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomCrop

from depara_probes import ProbeError, ResizeConfig, list_images, list_labeled_images, sample_images

BATCH = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), dtype=np.uint8)


class Dataset:
    """A torchvision-style dataset that records the indices fetched from it."""

    classes = ("cat", "dog")
    targets = (0, 1) * 3

    def __init__(self):
        self.fetched = []

    def __len__(self):
        return len(BATCH)

    def __getitem__(self, index):
        self.fetched.append(index)
        return BATCH[index], self.targets[index]


@pytest.mark.parametrize(
    "images",
    [
        list(BATCH),
        BATCH.transpose(0, 3, 1, 2),
        BATCH / 255,
        (BATCH / 255).astype(np.float16),
        BATCH * np.uint16(257),
        [Image.fromarray(image) for image in BATCH],
        Dataset(),
    ],
    ids=["list", "channels first", "float", "half", "16-bit", "Pillow", "data set"],
)
def test_container_types_give_the_same_sample(images):
    assert (
        sample_images(list_images(images), 4).digest == sample_images(list_images(BATCH), 4).digest
    )


def test_paths_in_a_list_are_read_as_files(write_images):
    root = write_images("a.png", "b.png", "c.png")
    assert (
        sample_images(list_images(list(root.iterdir())), 2).digest
        == sample_images(list_images(root), 2).digest
    )


def test_only_sampled_dataset_items_are_fetched():
    dataset = Dataset()
    index = list_labeled_images(dataset)
    assert len(dataset.fetched) <= 24  # three times for each of at most 8 checked items
    dataset.fetched.clear()
    sample = sample_images(index, 2)
    assert sorted(entry.label for entry in sample.entries) == ["cat", "dog"]
    assert len(dataset.fetched) == 2


def test_pair_labels_are_parsed_by_task_type():
    pairs = list(zip(BATCH, [np.int64(1), np.array([2]), 3], strict=False))
    assert [entry.label for entry in list_labeled_images(pairs).entries] == ["1", "2", "3"]
    assert [entry.label for entry in list_labeled_images(pairs, "regression").entries] == [1, 2, 3]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (None, "Item 1 has no label"),
        (np.nan, "Item 1 has no label"),
        (pd.NA, "Item 1 has no label"),
        (np.eye(3)[0], "Item 1 has 3 values"),
        (0.25, "item 1: .*--task regression"),
    ],
)
def test_invalid_labels_are_rejected(label, message):
    with pytest.raises(ProbeError, match=message):
        list_labeled_images([(BATCH[0], 1), (BATCH[1], label)])


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "no images"),
        (iter(BATCH), "has a length"),
        (BATCH[0], "is one image"),
        (BATCH[0, ..., [0, 1, 2, 2]].transpose(1, 2, 0), "is one image"),
        (BATCH / 127.5 - 1, "negative values.*normalisation"),
        (BATCH * np.nan, "NaN"),
        (BATCH.astype(float), "--pixel-range 255"),
        ([np.zeros((8, 8, 8))], r"shape is \(8, 8, 8\)"),
        ([{1.5}], "it is a set"),
    ],
)
def test_invalid_images_are_rejected(images, message):
    with pytest.raises(ProbeError, match=message):
        sample_images(list_images(images), 6)


@pytest.fixture
def image_folder(write_images):
    names = [
        f"{('cat', 'dog')[n % 2]}/patient{n}_{view}.png" for n in range(6) for view in range(2)
    ]
    return ImageFolder(write_images(*names))


def list_records(source):
    return [(entry.label, entry.group) for entry in list_labeled_images(source).entries]


def test_an_image_folder_has_the_groups_of_its_directory_also_through_wrappers(image_folder):
    expected = list_records(image_folder.root)
    groups = [group for _, group in expected]
    assert len(set(groups)) == 6
    assert list_records(image_folder) == expected
    halves = [Subset(image_folder, range(6, 12)), Subset(image_folder, range(6))]
    assert [group for _, group in list_records(ConcatDataset(halves))] == groups[6:] + groups[:6]
    image_folder.samples.reverse()  # leaves `targets` as it was
    assert list_records(image_folder) == expected[::-1]


def test_class_directories_are_no_groups_under_other_labels(write_images):
    root = write_images(*(f"person{n}/{view}.png" for n in range(6) for view in range(2)))
    records = list_records(ImageFolder(root, target_transform=lambda target: target % 2))
    assert set(records) == {("0", None), ("1", None)}


def test_labels_are_those_that_the_items_have():
    class Relabeled(Dataset):
        def __getitem__(self, index):
            return BATCH[index], index // 3

    class OneBased(Dataset):
        classes = (1, 2, 3)
        targets = (1, 2, 3) * 2

    assert [label for label, _ in list_records(Relabeled())] == list("000111")
    assert [label for label, _ in list_records(OneBased())] == list("123123")


def test_a_dataset_with_random_transforms_is_rejected(image_folder):
    image_folder.transform = RandomCrop(4)
    with pytest.raises(ProbeError, match="random transforms"):
        list_labeled_images(image_folder)


def test_an_empty_cell_of_multi_hot_labels_is_no_class():
    labels = pd.DataFrame({"rust": [1, 0, np.nan] * 2, "miner": [0, 1, 1] * 2})
    patients = pd.DataFrame({"patient": list("aabbcc")})
    summary = list_labeled_images((BATCH, labels, patients), "multilabel").summary
    assert (summary.classes, summary.groups) == ({"miner": 4, "rust": 2}, 3)


def test_floats_up_to_1_are_not_read_as_black():
    with pytest.raises(ProbeError, match="--pixel-range 1"):
        sample_images(list_images(BATCH / 255), 6, resize_config=ResizeConfig(pixel_range=255))
