"""Multilabel tables, and sampling that covers rare classes."""

import csv
import itertools

import numpy as np
import pytest

from depara_probes import ProbeError, format_probe_file, list_labeled_images, sample_images

LABEL_SETS = [("cat",), ("cat", "dog"), ("dog",), (), ("cat", "dog", "elk"), ("elk",)]


@pytest.fixture
def write_table(write_images):
    def write(name="labels.csv", **columns):
        names = [f"{name[:-4]}_{n}.png" for n in range(len(next(iter(columns.values()))))]
        root = write_images(*names)
        rows = zip((name.rpartition("/")[2] for name in names), *columns.values(), strict=True)
        with (root / name).open("w", newline="") as stream:
            csv.writer(stream).writerows([["image", *columns], *rows])
        return root / name

    return write


def make_boolean_columns(no=0, yes=1):
    return {
        name: [yes if name in row else no for row in LABEL_SETS] for name in ("cat", "dog", "elk")
    }


def read_labels(source, *task, **options):
    return [entry.label for entry in list_labeled_images(source, *task, **options).entries]


@pytest.mark.parametrize("values", [(0, 1), (0.0, 1.0), (False, True), ("", "yes"), (-1, 1)])
def test_boolean_columns(write_table, values):
    file = write_table(**make_boolean_columns(*values), patient_id="aabbcc", is_valid="000011")
    for source in (file, file.parent):
        dataset = list_labeled_images(source)
        assert (dataset.task, [entry.label for entry in dataset.entries]) == (
            "multilabel",
            LABEL_SETS,
        )
        assert (dataset.summary.groups, dataset.summary.splits) == (3, {"train": 4, "val": 2})
        assert dataset.summary.classes == {"cat": 3, "dog": 3, "elk": 2}
    assert read_labels(file, label_column="cat,dog")[4:] == [("cat", "dog"), ()]


@pytest.mark.parametrize(
    ("test_cells", "expected"), [(["cat;dog", ""], [("cat", "dog"), ()]), (["", ""], [])]
)
def test_an_empty_test_cell_is_a_negative_unless_all_are_empty(write_table, test_cells, expected):
    file = write_table(
        label=[*map(";".join, LABEL_SETS), *test_cells], split=["train"] * 6 + ["test"] * 2
    )
    assert read_labels(file) == LABEL_SETS + expected


def test_roboflow_export(write_table):
    write_table(
        "train/_classes.csv",
        **{f" {name}": cells for name, cells in make_boolean_columns().items()},
    )
    root = write_table("valid/_classes.csv", cat="10", dog="01", elk="00").parent.parent
    assert read_labels(root) == [*LABEL_SETS, ("cat",), ("dog",)]


@pytest.mark.parametrize(
    "join",
    [
        *(separator.join for separator in (";", "|", ", ", " ", "+")),
        lambda row: str(list(row)),
        lambda row: str(np.array(row)),
    ],
)
@pytest.mark.parametrize("title", ["label", "tags", "findings"])
def test_lists_in_one_cell(write_table, join, title):
    assert read_labels(write_table(**{title: list(map(join, LABEL_SETS))})) == LABEL_SETS


def test_multi_hot_vectors_in_one_cell(write_table):
    assert read_labels(write_table(label=["[0, 1, 1]", "[1, 0, 0]", "[0, 0, 0]"])) == [
        ("1", "2"),
        ("0",),
        (),
    ]


def test_numbers_and_spellings_in_lists(write_table):
    assert read_labels(write_table(label=["1", "1 20", "20"]))[1] == ("1", "20")
    assert read_labels(write_table(label=["1", "1,2", "2", "1,2,3"]))[3] == ("1", "2", "3")
    assert read_labels(write_table(label=["sea lion", "Sea_lion;elk", "sea lion;elk"]))[1] == (
        "elk",
        "sea lion",
    )


@pytest.mark.parametrize(
    "names",
    [
        ["fox", "red fox", "grey fox", "wolf", "grey wolf", "red wolf"],
        ["tench, Tinca tinca", "crane", "crane, bird"],
        ["animal|cat", "animal|dog", "plant|oak"],
        ["C", "C++", "A+", "A"],
    ],
)
def test_multiword_class_names_are_not_split(write_table, names):
    assert read_labels(write_table(label=names * 2)) == names * 2


def test_ambiguous_tables_require_an_explicit_option(write_table, tmp_path):
    file = write_table(label=[";".join(row) or "none" for row in LABEL_SETS] * 2)
    assert read_labels(file, "classification")[1] == "cat;dog"
    with pytest.raises(ProbeError, match="--label-column"):
        list_labeled_images(write_table(dx="aabbcc", smoker="110010", male="100110"))
    file.write_text("image,label\nlabels_0.png,cat\nlabels_0.png,dog\nlabels_1.png,cat\n")
    with pytest.raises(ProbeError, match="--task multilabel"):
        list_labeled_images(file)
    assert read_labels(file, "multilabel") == [("cat", "dog"), ("cat",)]
    with pytest.raises(ProbeError, match=r"line 4: 'dog' must be 0 or 1, not '-1'"):
        list_labeled_images(write_table(cat="1100", dog=[1, 0, -1, 1], elk="0110"), "multilabel")
    with pytest.raises(ProbeError, match=r"line 3: 'cat' must be 0 or 1, not 'n/a'"):
        list_labeled_images(write_table(**make_boolean_columns() | {"cat": [1, "n/a", 0, 0, 1, 0]}))


def test_lists_in_memory():
    images = np.zeros((6, 8, 8, 3), np.uint8)
    assert read_labels(list(zip(images, map(list, LABEL_SETS), strict=True))) == LABEL_SETS
    vectors = np.array(list(make_boolean_columns().values())).T
    assert read_labels(list(zip(images, vectors, strict=True)), "multilabel")[1] == ("0", "1")


def test_saved_probe_preserves_labels(write_table, tmp_path):
    sample = sample_images(
        list_labeled_images(write_table(**{"a, b": "1100", "=c": "0110", "d;é": "1101"})), 4
    )
    (file := tmp_path / "probe.csv").write_text(format_probe_file(sample, file), encoding="utf-8")
    assert sample_images(list_labeled_images(file), 4).labels == sample.labels


def test_sampling_covers_rare_classes_and_preserves_the_empty_fraction(write_table):
    numbers = np.arange(300)
    dataset = list_labeled_images(
        write_table(common=1 * (numbers % 2 == 0), rare=1 * (numbers % 100 == 0))
    )
    for seed in range(3):
        sampled_labels = sample_images(dataset, 60, seed=seed).labels
        assert sampled_labels.count(("common", "rare")) == 3
        assert 20 <= sampled_labels.count(()) <= 40


def test_held_out_table_without_a_class_column_is_refused(write_table):
    write_table("train.csv", **make_boolean_columns())
    test_table = write_table("test.csv", Cat="1100", dog="0110", elk=["", "", "", ""])
    assert len(list_labeled_images(test_table.parent).select_splits("test").entries) == 4
    write_table("test.csv", Cat="1100", dog="0110")
    with pytest.raises(ProbeError, match=r"test.csv has no column for 'elk'"):
        list_labeled_images(test_table.parent)
    titles = {"label": ("cat", "dog", "elk")}
    with pytest.raises(ProbeError, match=r"test.csv has no column for 'elk'"):
        list_labeled_images(test_table, "multilabel", column_titles=titles)


@pytest.mark.parametrize("separators", [["\n"], ["\r\n"], [", ", ", ", ", ", "; "]])
def test_line_breaks_and_mixed_separators(write_table, separators):
    rows = zip(LABEL_SETS * 2, itertools.cycle(separators))
    file = write_table(labels=[separator.join(row) for row, separator in rows])
    assert read_labels(file, "multilabel") == LABEL_SETS * 2


def test_a_row_for_each_label_keeps_the_spaces_in_its_name(write_images):
    root = write_images("0.png", "1.png", "2.png")
    rows = ["0.png,traffic light", "0.png,car", "1.png,stop sign", "2.png,car"]
    (root / "labels.csv").write_text("\n".join(["path,label", *rows]))
    expected = [("car", "traffic light"), ("stop sign",), ("car",)]
    assert read_labels(root / "labels.csv", "multilabel") == expected


def test_a_missing_value_is_not_an_empty_list(write_table):
    dataset = list_labeled_images(write_table(labels=[*map(";".join, LABEL_SETS * 10), "#N/A"]))
    assert [entry.label for entry in dataset.entries] == LABEL_SETS * 10
    assert "#N/A" in dataset.notes[0]


def test_missing_values_do_not_hide_a_class_column(write_table):
    columns = make_boolean_columns()
    assert read_labels(write_table(**columns, remark=["blurry", *[""] * 5])) == LABEL_SETS
    columns["elk"][:2] = "?", "#N/A"
    with pytest.raises(ProbeError, match="'elk' must be 0 or 1"):
        read_labels(write_table(**columns), "multilabel")
