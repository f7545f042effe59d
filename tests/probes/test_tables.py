"""List files and CSV dialects, and `--save-probe` round trips."""

import csv
import io
import os
import unicodedata
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from depara_probes import (
    ImageRecord,
    ProbeError,
    Sample,
    format_probe_file,
    list_images,
    list_labeled_images,
    sample_images,
)

deterministic = settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
FILES = [f"img/{letter}.png" for letter in "abcd"]


def generate_cell_text(alphabet):
    cells = st.text(alphabet, min_size=1, max_size=6)
    return cells.map(lambda text: unicodedata.normalize("NFC", text).strip()).filter(bool)


def generate_distinct_labels(labels):
    return st.lists(labels, min_size=2, max_size=len(FILES)).filter(lambda xs: len(set(xs)) > 1)


@pytest.fixture
def root(write_images):
    return write_images(*FILES)


@pytest.fixture
def read_entries(root):
    def parse_text(text, task="classification"):
        (root / "labels.csv").write_bytes(text.encode())
        return list_labeled_images(root / "labels.csv", task).entries

    return parse_text


def format_saved_probe(root, labels, groups):
    records = tuple(
        ImageRecord(name, str(root / name), label, group)
        for name, label, group in zip(FILES, labels, groups, strict=False)
    )
    return format_probe_file(Sample(records, (), ()), root / "labels.csv")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/a.png,01\nimg/b.png,NA",
        "img/a.png,01\nimg/b.png,NA\n",
        "sep=;\r\nFile Name;CLASS;;\r\nimg\\a.png;01;;\r\n;;;\r\nimg\\b.png;NA;;\r\n",
        "Birds, spring,2024\n\nid,path,notes,label\n1,img/a.png,,01\n2,img/b.png,x,NA\n",
        ",photo,species\n0, img/a.png , 01\n1, img/b.png , NA\n",
        "thumbnail,image_path,label\nsmall/a.png,img/a.png,01\nsmall/b.png,img/b.png,NA\n",
        "path,label,split\nimg/a.png,01,\nimg/b.png,NA,\nimg/c.png,,test\n",
    ],
)
def test_equivalent_table_formats(root, read_entries, text):
    actual = [(entry.source, entry.label) for entry in read_entries(text)]
    assert actual == [(str(root / "img/a.png"), "01"), (str(root / "img/b.png"), "NA")]


@deterministic
@given(
    labels=generate_distinct_labels(
        st.sampled_from(["01", "1", "NA", "None"]) | generate_cell_text('ab é猫,;|"\t\n')
    ),
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    columns=st.permutations(["path", "label", "notes"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    bom=st.sampled_from(["", "\ufeff"]),
    title=st.sampled_from([[], [["My labels"], []], [["Exported", "today"]]]),
)
def test_labels_round_trip_in_any_csv_dialect(
    read_entries, labels, delimiter, newline, quoting, columns, case, bom, title
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([*title, map(case, columns)])
    for path, label in zip(FILES, labels, strict=False):
        row = {"path": path, "label": label, "notes": "a, b; c"}
        writer.writerows([[row[column] for column in columns], [""] * 3])
    assert [entry.label for entry in read_entries(bom + text.getvalue())] == labels


@deterministic
@given(
    generate_distinct_labels(generate_cell_text("='+-@15.,\"é \n")),
    st.lists(st.none() | generate_cell_text("='a1"), min_size=4),
)
def test_saved_classes_and_groups_round_trip_without_formulas(root, read_entries, labels, groups):
    text = format_saved_probe(root, labels, groups)
    cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)
    assert [(e.label, e.group) for e in read_entries(text)] == list(
        zip(labels, groups, strict=False)
    )


@deterministic
@given(generate_distinct_labels(st.floats(-1e30, 1e30)))
def test_saved_regression_targets_round_trip(root, read_entries, labels):
    text = format_saved_probe(root, labels, [None] * len(labels))
    assert [entry.label for entry in read_entries(text, "regression")] == labels


@deterministic
@given(
    st.lists(st.sampled_from([*FILES, "path", "label", "split", *',,;\t\n\n\r"\0 1.', "1e999"])),
    st.sampled_from(["classification", "regression"]),
)
def test_arbitrary_text_raises_only_probe_error(read_entries, tokens, task):
    with suppress(ProbeError):
        read_entries("".join(tokens), task)


def test_group_and_split_columns(read_entries):
    records = read_entries("path,label,Group,Split\nimg/a.png,x,p1,Training\nimg/b.png,y,,valid\n")
    assert [(entry.group, entry.split) for entry in records] == [("p1", "train"), (None, "val")]


def test_paths_in_a_test_directory_are_the_test_split(write_images, read_entries):
    write_images("data/train/a.png", "data/train/b.png", "data/test/c.png")
    records = read_entries("data/train/a.png,x\ndata/train/b.png,y\ndata/test/c.png,x\n")
    assert [entry.split for entry in records] == ["train", "train", "test"]


@pytest.mark.parametrize(
    "numbers", [("1,250.5", "2,000"), ("1.250,5", "2.000"), ("1\xa0250,5", "2 000")]
)
def test_unambiguous_thousands_separators_are_removed(read_entries, numbers):
    records = read_entries("img/a.png;{}\nimg/b.png;{}\n".format(*numbers), "regression")
    assert [entry.label for entry in records] == [1250.5, 2000]


def test_numeric_group_ids_are_normalized(read_entries):
    records = read_entries("path,label,group\nimg/a.png,x,7\nimg/b.png,y,7.0\nimg/c.png,y,NaN")
    assert [entry.group for entry in records] == ["7", "7", None]


def test_decimal_commas(read_entries):
    records = read_entries("path;age\nimg/a.png;1,250\nimg/b.png;-0,5\n", "regression")
    assert [entry.label for entry in records] == [1.25, -0.5]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "no column of image files"),
        ("img/a.png,x\nimg/b.png,x", "only one class, 'x'"),
        ("img/a.png,x\n\nimg/b.png,", "line 4: 'img/b.png' has no label"),
        ("img/a.png,x\n,y", "line 3: the path is empty"),
        ("img/a.png,x\nimg/gone.png,y", "line 3: there is no file 'img/gone.png'"),
        ("img/a.png,x\n./img/a.png,y", "line 3: .*'y', but 'x' in .*line 2"),
        ("img/a.png,x\nimg/b.png,y,z", "line 3: this row has more cells"),
        ('img/a.png,"x\nimg/b.png,y', "line 2: .*quotation marks"),
        ("img/a.png,1\nimg/b.png,0.25", "line 3: .*--task regression"),
        ("img/a.png,img/c.png\nimg/b.png,img/d.png", "too many for masks"),
    ],
)
def test_invalid_rows_are_rejected(read_entries, rows, message):
    with pytest.raises(ProbeError, match=message):
        read_entries(f"path,label\n{rows}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path\nimg/a.png", "there are no labels"),
        ("path,colour,shape\nimg/a.png,red,round", "several columns could hold the labels"),
        ("path,class,category\nimg/a.png,x,y", "both 'class' and 'category'"),
        ("path,label,split\nimg/a.png,x,fold1", "line 2: the split 'fold1'"),
    ],
)
def test_invalid_columns_are_rejected(read_entries, text, message):
    with pytest.raises(ProbeError, match=message):
        read_entries(text)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("1", "NA", "line 2: the label 'NA' is not a plain finite number"),
        ("1", "1e999", "line 2: the label '1e999' is not a plain finite number"),
        ("1", "1e200", "line 2: the label 1e200 is beyond"),
        ("950", "1,250", "line 2: .*decimals or thousands"),
        ("950", "1.250", "line 2: .*decimals or thousands"),
        ("1,5", "2.5", "decimals or thousands"),
        ("2", "2.0", "only one value"),
    ],
)
def test_invalid_regression_targets_are_rejected(read_entries, first, second, message):
    with pytest.raises(ProbeError, match=message):
        read_entries(f"img/a.png;{first}\nimg/b.png;{second}\n", "regression")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8", "utf-8-sig"])
def test_the_encodings_of_excel_are_read(root, encoding):
    (root / "labels.csv").write_text("img/a.png\tcafé\nimg/b.png\tñu €", encoding=encoding)
    assert list_labeled_images(root / "labels.csv").summary.classes == {"café": 1, "ñu €": 1}


def test_archives_and_binary_files_are_rejected(root):
    with zipfile.ZipFile(root / "set.zip", "w") as archive:
        archive.write(root / FILES[0], "a.png")
    (root / "set.tar").write_bytes(b"a.png" + bytes(500))
    for list_source in (list_images, list_labeled_images):
        with pytest.raises(ProbeError, match="zip archive"):
            list_source(root / "set.zip")
        with pytest.raises(ProbeError, match="not a text file"):
            list_source(root / "set.tar")


def test_list_paths_are_relative_to_the_list_file(root):
    (root / "img/list.txt").write_bytes(b'\xef\xbb\xbf# pinned\r\na.png \r\n\r\n"..\\img\\b.png"')
    sample = sample_images(list_images(root / "img/list.txt"), 2)
    assert sorted(entry.name for entry in sample.entries) == ["..\\img\\b.png", "a.png"]


def test_missing_file_error_has_the_line_number(root):
    (root / "list.txt").write_text("img/a.png\n\ngone.png\n")
    with pytest.raises(ProbeError, match=r"line 3: there is no file 'gone\.png'"):
        list_images(root / "list.txt")


@pytest.mark.parametrize("name", ["data/pin.txt", "pins/pin.txt", "link/pin.txt", "data/pin.csv"])
def test_saved_probe_reproduces_the_sample(write_images, name):
    root = write_images(*(f"data/{start}{i}.png" for start in ["#", " ", "=", "é,"] for i in "123"))
    (root / "pins/deep").mkdir(parents=True)
    (root / "link").symlink_to("pins/deep")
    sample = sample_images(list_images(root / "data"), 10, seed=3)
    text = format_probe_file(sample, root / name)
    (root / name).write_text(text, encoding="utf-8")
    assert str(root) not in text
    assert sample_images(list_images(root / name), 200, seed=3).digests == sample.digests


def test_probe_destination_expands_the_home_directory(root, monkeypatch):
    (root / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(root / "home"))
    sample = sample_images(list_images(root / "img/a.png"), 1)
    assert format_probe_file(sample, Path("~/pin.txt")) == "../img/a.png\n"


def test_probe_on_another_drive_has_absolute_paths(root, monkeypatch):
    sample = sample_images(list_images(root / "img/a.png"), 1)
    monkeypatch.setattr(os.path, "relpath", Mock(side_effect=ValueError("path is on mount 'D:'")))
    assert format_probe_file(sample, root / "pin.txt") == f"{(root / 'img/a.png').as_posix()}\n"


def test_classes_named_like_missing_values_round_trip(root, read_entries):
    labels = ["nan", "null", "#N/A", "?"]
    assert [
        entry.label for entry in read_entries(format_saved_probe(root, labels, [None] * 4))
    ] == labels


def test_probe_of_non_file_images_cannot_be_saved(tmp_path):
    with pytest.raises(ProbeError, match="no files to list"):
        format_probe_file(sample_images(list_images(None), 1), tmp_path / "pin.txt")
