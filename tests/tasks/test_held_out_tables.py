"""A held-out table is read like the training table, wherever it is given."""

import pytest

import depara
from depara.options.common import LabelOptions
from depara.tasks.splits import split_data
from tests.factories import RESNET, make_images, write_images

CLASSES = "cat", "dog"
LABEL_LISTS = "cat;dog", "cat", "dog", "sea lion", "sea lion;cat", ""


@pytest.fixture
def write_tables(tmp_path):
    """Write train.csv of 24 images and test.csv of 8, each from a header and a row function."""

    def write(train, test):
        write_images(tmp_path / "data/images", make_images(32))
        tables = {"train": (*train, range(24)), "test": (*test, range(24, 32))}
        for name, (header, format_row, indices) in tables.items():
            rows = [f"images/{index:03}.png,{format_row(index)}" for index in indices]
            (tmp_path / f"data/{name}.csv").write_text("\n".join([f"path,{header}", *rows]))
        return tmp_path / "data"

    return write


def read_test_labels(directory, is_separate, task=None):
    sources = (
        (directory / "train.csv", directory / "test.csv") if is_separate else (directory, None)
    )
    return [entry.label for entry in split_data(*sources, LabelOptions(), task).test.entries]


@pytest.mark.parametrize(
    ("header", "train_format", "test_format"),
    [
        ("animal_id", "A{0}", "A{0}"),  # no value repeats in the test table
        ("patient_id", "{0:03}", "{0}"),
        ("patient_id", "p{0}", "P{0:02}"),
        ("lesion_id,patient_id", "L{1},P{0}", "L{1},P{0}"),  # in the test table, both are unique
    ],
)
def test_training_groups_are_not_tested(write_tables, tmp_path, header, train_format, test_format):
    data = write_tables(
        (f"label,{header}", lambda i: f"{CLASSES[i % 2]},{train_format.format(i // 4, i // 2)}"),
        (f"label,{header}", lambda i: f"{CLASSES[i % 2]},{test_format.format(i - 22, i)}"),
    )
    reports = [
        depara.few_shot(RESNET, data, tmp_path / "a"),
        depara.few_shot(RESNET, data / "train.csv", tmp_path / "b", test=data / "test.csv"),
        depara.evaluate(tmp_path / "a", data / "test.csv"),
    ]
    assert [report.tested for report in reports] == [4, 4, 4]


@pytest.mark.parametrize("is_separate", [False, True])
@pytest.mark.parametrize(
    ("header", "suffix"), [("Species", ""), ("class", ""), ("species,target", ",1")]
)
def test_the_label_column_is_that_of_training(write_tables, header, suffix, is_separate):
    data = write_tables(
        ("species", lambda i: CLASSES[i % 2]), (header, lambda i: CLASSES[i % 2] + suffix)
    )
    assert read_test_labels(data, is_separate) == [*CLASSES] * 4


def test_another_flag_of_an_unlabeled_test_table_is_no_label(write_tables):
    data = write_tables(("label", lambda i: i % 2), ("sex", lambda i: i % 2))
    assert split_data(data, None, LabelOptions(), None).test is None


def test_a_separate_test_table_gets_the_spellings_of_training(write_tables):
    data = write_tables(
        ("labels", lambda i: LABEL_LISTS[i % 6]),
        ("labels", lambda i: ("Cat", "sea lion")[i % 2]),
    )
    assert read_test_labels(data, is_separate=True) == [("cat",), ("sea lion",)] * 4
