"""Inference of column roles, and resolution of the paths in a table."""

import json

import pytest

from depara_probes import (
    DatasetSummary,
    ProbeError,
    TableColumns,
    list_images,
    list_labeled_images,
    sample_images,
)

LABELS = ["cat", "cat", "cat", "dog", "dog", "dog"]
FILES = [f"{number}.png" for number in range(6)]
GROUPS = ["a", "a", "b", "b", "c", "c"]
SPLITS = ["train", "train", "test", "train", "val", "test"]


def write_csv(file, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    file.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return file


def get_field(dataset, name):
    return [getattr(entry, name) for entry in dataset.entries]


@pytest.fixture
def write_table(write_images):
    """Return a function that writes a six-image table with the given extra columns."""
    root = write_images(*FILES)
    return lambda **columns: write_csv(root / "labels.csv", path=FILES, **columns)


def test_ham10000_needs_only_its_label_column(write_images):
    root = write_images(*(f"images_part_{i % 2 + 1}/ISIC_{i}.jpg" for i in range(6)))
    file = write_csv(
        root / "HAM10000_metadata.csv",
        lesion_id=GROUPS,
        image_id=[f"ISIC_{i}" for i in range(6)],
        dx=LABELS,
        dx_type=["histo", "follow_up"] * 3,
        age=[80.0, 75.0] * 3,
    )
    used = {"path": ("image_id",), "label": ("dx",), "group": ("lesion_id",)}
    for source in (file, root):
        with pytest.raises(ProbeError, match=r"'dx', 'dx_type', 'age'.*--label-column"):
            list_labeled_images(source)
        dataset = list_labeled_images(source, label_column="dx")
        assert get_field(dataset, "name")[:2] == [
            "images_part_1/ISIC_0.jpg",
            "images_part_2/ISIC_1.jpg",
        ]
        columns = TableColumns(str(file), used, ("dx_type", "age"))
        assert dataset.summary == DatasetSummary(
            6, {"cat": 3, "dog": 3}, {}, 3, (columns,), "classification"
        )


@pytest.mark.parametrize("title", ["patient_id", "Video ID", "lesionId", "patient", "plant_id"])
def test_group_column_is_inferred_from_title(write_table, title):
    dataset = list_labeled_images(write_table(id=range(6), species=LABELS, **{title: GROUPS}))
    assert (get_field(dataset, "label"), get_field(dataset, "group")) == (LABELS, GROUPS)


def test_class_and_row_ids_are_not_groups(write_table):
    dataset = list_labeled_images(
        write_table(label=LABELS, class_id="111222", row_id=range(6), grid=GROUPS)
    )
    assert get_field(dataset, "group") == [None] * 6
    assert dataset.summary.tables[0].unused == ("class_id", "row_id", "grid")


def test_outermost_or_explicit_group_column_is_used(write_table):
    nested = write_table(label=LABELS, lesion_id=[1, 2, 3, 3, "", ""], patient_id=GROUPS)
    assert get_field(list_labeled_images(nested), "group") == GROUPS
    crossed = write_table(label=LABELS, video_id="121212", patient_id=GROUPS)
    with pytest.raises(ProbeError, match=r"'video_id', 'patient_id'.*--group-column"):
        list_labeled_images(crossed)
    assert get_field(list_labeled_images(crossed, group_column="Video ID"), "group") == list(
        "121212"
    )
    assert get_field(list_labeled_images(crossed, group_column="none"), "group") == [None] * 6
    with pytest.raises(ProbeError, match=r"no column 'site' for --group-column.*'video_id'"):
        list_labeled_images(crossed, group_column="site")


@pytest.mark.parametrize(
    ("columns", "splits"),
    [
        *(({title: SPLITS}, SPLITS) for title in ["set", "Subset", "partition", "usage"]),
        ({"is_valid": [False, True] * 3}, ["train", "val"] * 3),
        ({"is_training_image": [1, 0] * 3}, ["train", "test"] * 3),
        ({"is_train": [1, 0] * 3, "is_test": [0, 1] * 3}, ["train", "test"] * 3),
    ],
)
def test_split_column_is_inferred(write_table, columns, splits):
    dataset = list_labeled_images(write_table(species=LABELS, **columns))
    assert (get_field(dataset, "label"), get_field(dataset, "split")) == (LABELS, splits)
    assert dataset.summary.splits == {split: splits.count(split) for split in splits}


def test_numeric_split_codes_are_rejected(write_table):
    with pytest.raises(ProbeError, match=r"line 2: the split '0'.*'partition'"):
        list_labeled_images(write_table(label=LABELS, partition=[0, 1, 2] * 2))


@pytest.mark.parametrize(
    ("directories", "labels", "splits"),
    [
        (["train", "train", "val"], "aba", ["train", "train", "val"]),
        (["a/train", "b/train", "a/test"], "aba", ["train", "train", "test"]),
        (["control", "placebo", "test"], "012", [None] * 3),
        (["all", "test", "test"], "aab", [None, "test", "test"]),
        (["train", "bus", "test"], ["train", "bus", "test"], [None] * 3),
    ],
)
def test_splits_are_inferred_from_paths(write_images, directories, labels, splits):
    paths = [f"{directory}/{number}.png" for number, directory in enumerate(directories)]
    root = write_images(*paths)
    for references in (paths, FILES[:3]):
        file = write_csv(root / "all.csv", path=references, label=labels)
        assert get_field(list_labeled_images(file, for_training=False), "split") == splits


@pytest.mark.parametrize("names", [("a", "b", "c"), ("target", "b", "c"), ("bus", "train", "car")])
@pytest.mark.parametrize("others", [{}, {"id": range(6), "is_valid": [0, 0, 0, 1, 0, 0]}])
def test_one_hot_columns_are_classes(write_table, names, others):
    columns = {name: [float(i % 3 == k) for i in range(6)] for k, name in enumerate(names)}
    assert get_field(list_labeled_images(write_table(**columns, **others)), "label") == [
        *names,
        *names,
    ]


def test_boolean_columns_that_are_not_one_hot(write_table):
    odd = [0, 1] * 3
    even = [1, 0] * 3
    late = [0, 0, 0, 1, 1, 1]
    assert get_field(
        list_labeled_images(write_table(target=late, male=odd, female=even)), "label"
    ) == list("000111")
    file = write_table(dx=LABELS, male=odd, female=even)
    with pytest.raises(ProbeError, match="--label-column"):
        list_labeled_images(file)
    assert (
        get_field(list_labeled_images(file, label_column="male,female"), "label")
        == ["female", "male"] * 3
    )
    with pytest.raises(ProbeError, match=r"--label-column.*--task multilabel"):
        list_labeled_images(write_table(rust=odd, miner=late), "classification")
    with pytest.raises(ProbeError, match=r"line 7: .*several labels, 'target', 'c'"):
        list_labeled_images(write_table(target="100101", b="010010", c="001001"))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["daisy", "Daisy", "daisy", "a b", "a_b", "a  b"], {"daisy": 3, "a  b": 3}),
        (["1", "1.0", "2.00", "2", "01", "10"], {"1": 2, "2": 2, "01": 1, "10": 1}),
        (["cat", "cat", "cat.", "\uff43at", "dog", "dog"], {"cat": 4, "dog": 2}),
        ("aAbBcC", dict.fromkeys("aAbBcC", 1)),
    ],
)
def test_class_spelling_variants_are_merged(write_table, labels, classes):
    assert list_labeled_images(write_table(label=labels)).summary.classes == classes


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        *(([*LABELS[:5], x], f"line 7: .*no label, only '{x}'") for x in ["#N/A", "#REF!", "NaN"]),
        ([1, 1, 2, 2, 2, "NA"], "line 7: .*no label"),
        ("mmMfff", "'m' and 'M' could be one class or two"),
    ],
)
def test_missing_or_ambiguous_labels_are_rejected(write_table, labels, message):
    with pytest.raises(ProbeError, match=message):
        list_labeled_images(write_table(label=labels))


def test_continuous_labels_suggest_regression(write_images):
    files = [f"{i}.png" for i in range(12)]
    prices = [1000 * (i % 10) + 500 for i in range(12)]
    file = write_csv(write_images(*files) / "houses.csv", image=files, town="xy" * 6, price=prices)
    with pytest.raises(ProbeError, match="--task regression"):
        list_labeled_images(file, label_column="price")
    assert get_field(list_labeled_images(file, "regression"), "label") == prices


def test_kaggle_ids_are_looked_up_in_their_own_split(write_images):
    root = write_images(*(f"{split}_images/{i}.jpg" for split in ("train", "test") for i in "0123"))
    write_csv(root / "train.csv", label=[1, 0, 1, 0], id=range(4))
    write_csv(root / "test.csv", id=range(4))
    for source in (root, root / "train.csv"):
        dataset = list_labeled_images(source)
        assert get_field(dataset, "name") == [f"train_images/{i}.jpg" for i in range(4)]
        assert get_field(dataset, "label") == list("1010")
    file = (root / "train.csv").rename(root / "labels.csv")
    with pytest.raises(ProbeError, match=r"line 2: '0' could be .*--image-root"):
        list_labeled_images(file)
    dataset = list_labeled_images(file, image_root=root / "test_images")
    assert get_field(dataset, "source")[0] == str(root / "test_images/0.jpg")


def test_missing_path_does_not_fall_back_to_name_search(write_images):
    root = write_images("1.png", "old/2.png")
    with pytest.raises(ProbeError, match=r"line 3: there is no file '2\.png'"):
        list_labeled_images(write_csv(root / "labels.csv", path=["1.png", "2.png"], label="ab"))


def test_foreign_absolute_paths_resolve_by_suffix(write_images):
    root = write_images("cat/1.png", "dog/1.png")
    file = write_csv(root / "labels.csv", path=["C:\\set\\dog\\1.png", "/in/cat/1.png"], label="ab")
    assert get_field(list_labeled_images(file), "name") == ["dog/1.png", "cat/1.png"]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a b.png 0\nc,d.png  1\n", ["0", "1"]),
        ("path label\na b.png sea lion\nc,d.png seal\n", ["sea lion", "seal"]),
        ("a b.png 0 1\nc,d.png 1 0\n", ["3", "2"]),
    ],
)
def test_lists_of_path_and_label(write_images, text, labels):
    root = write_images("images/a b.png", "images/c,d.png", "meta/unused.png")
    (file := root / "meta/list.txt").write_text(text)
    with pytest.raises(ProbeError, match="--image-root"):
        list_labeled_images(file)
    assert get_field(list_labeled_images(file, image_root=root / "images"), "label") == labels
    file.write_text(text.removeprefix("path label\n"))
    assert get_field(list_images(file, image_root=root / "images"), "name") == [
        "a b.png",
        "c,d.png",
    ]


def test_duplicate_rows_are_read_once(write_images):
    file = write_csv(write_images(*FILES) / "labels.csv", path=FILES * 500, label=LABELS * 500)
    for dataset in (list_labeled_images(file), list_images(file)):
        assert (get_field(dataset, "name"), sample_images(dataset, 200).skipped) == (FILES, ())


def test_tables_in_split_directories(write_images):
    root = write_images(*(f"{split}/{name}" for split in ("train", "test") for name in FILES))
    for split in ("train", "test"):
        rows = ({"file_name": f, "label": x} for f, x in zip(FILES, LABELS, strict=True))
        (root / split / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = list_labeled_images(root)
    assert (get_field(dataset, "label"), get_field(dataset, "name")[6]) == (
        LABELS * 2,
        "test/0.png",
    )
    assert dataset.summary.splits == {"train": 6, "test": 6}
    (root / "train/metadata.jsonl").write_text("[1]")
    with pytest.raises(ProbeError, match="line 1: this is not a JSON object"):
        list_labeled_images(root)


def test_tiny_imagenet(write_images):
    root = write_images("train/n1/images/a.png", "train/n2/images/b.png")
    write_images("val/images/c.png", "test/images/d.png")
    (root / "val/val_annotations.txt").write_text("c.png\tn2\t0\t0\t7\t7\n")
    dataset = list_labeled_images(root)
    assert get_field(dataset, "label") == ["n1", "n2", "n2"]
    assert get_field(dataset, "split") == ["train", "train", "val"]


def test_table_combined_with_class_directories(write_images):
    paths = [f"{label}/{name}" for label, name in zip(LABELS, FILES, strict=True)]
    root = write_images(*paths)
    write_csv(
        root / "metadata.csv", file_name=paths, caption="uvwxyz", patient_id=GROUPS, set=SPLITS
    )
    dataset = list_labeled_images(root)
    assert [get_field(dataset, name) for name in ("label", "group", "split")] == [
        LABELS,
        GROUPS,
        SPLITS,
    ]
    write_csv(root / "metadata.csv", file_name=paths, label="xyxyxy")
    assert get_field(list_labeled_images(root), "label") == list("xyxyxy")
    write_csv(root / "metadata.csv", file_name=paths, colour="xyxyxy")
    with pytest.raises(ProbeError, match=r"'colour'.*--label-column folder"):
        list_labeled_images(root)
    assert get_field(list_labeled_images(root, label_column="folder"), "label") == LABELS
    assert get_field(list_labeled_images(root, label_column="colour"), "label") == list("xyxyxy")


def test_two_candidate_tables_are_rejected(write_table):
    root = write_table(label=LABELS).parent
    write_csv(root / "metadata.csv", path=FILES, label=GROUPS)
    with pytest.raises(ProbeError, match=r"Both .*labels\.csv and .*metadata\.csv"):
        list_labeled_images(root)


@pytest.mark.parametrize(
    "columns",
    [
        {"PTID": GROUPS},
        {"id_patient": GROUPS},
        {"Patient Code": GROUPS},
        {"subject": "112233", "video_id": "123345"},
        {"patient_id": GROUPS, "group": "123345"},
        {"patient": GROUPS, "group": "010101", "blur": "001100"},
    ],
)
def test_a_person_is_the_group(write_images, columns):
    file = write_csv(write_images(*FILES) / "labels.csv", path=FILES, label=LABELS, **columns)
    groups = get_field(list_labeled_images(file), "group")
    assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 4, 4]


@pytest.mark.parametrize(
    ("columns", "test_count"),
    [
        ({"phase": ["test", "", "", "test", "", ""]}, 2),
        ({"is_test": ["WAHR", "FALSCH", "FALSCH"] * 2}, 2),
        ({"is_test": "100100", "remark": ["", "test", "", "", "", ""]}, 2),
        ({"status": ["valid"] * 5 + ["invalid"]}, 0),
        ({"usage": [*SPLITS[:5], "NA"]}, None),
        ({"is_test": "TFFTFF"}, None),
    ],
)
def test_an_imperfect_split_column_is_read_or_refused(write_images, columns, test_count):
    file = write_csv(write_images(*FILES) / "labels.csv", path=FILES, label=LABELS, **columns)
    if test_count is None:
        with pytest.raises(ProbeError, match=next(iter(columns))):
            list_labeled_images(file)
    else:
        assert get_field(list_labeled_images(file), "split").count("test") == test_count


@pytest.mark.parametrize(("labels", "test_count"), [(LABELS, 6), (["cat"] * 6, 0)])
def test_a_test_table_labels_the_images_beside_class_directories(write_images, labels, test_count):
    training = [f"train/{label}/t{name}" for label, name in zip(LABELS, FILES, strict=True)]
    root = write_images(*training, *(f"test/{name}" for name in FILES))
    write_csv(root / "test.csv", path=FILES, label=labels)
    write_csv(root / "metadata.csv", path=training, label=LABELS, patient_id=GROUPS)
    dataset = list_labeled_images(root)
    assert get_field(dataset, "split").count("test") == test_count
    assert dataset.summary.groups == 3


def test_a_table_whose_group_columns_cross_is_not_ignored(write_images):
    paths = [f"{label}/{name}" for label, name in zip(LABELS, FILES, strict=True)]
    root = write_images(*paths)
    write_csv(root / "patients.csv", path=paths, patient_id=GROUPS, scene_id="121212")
    with pytest.raises(ProbeError, match="--group-column"):
        list_labeled_images(root)


def test_tab_delimited_thousands_are_not_read_as_decimals(write_images):
    values = ["944", "981", "1.018", "1.055", "870", "2.300"]
    file = write_csv(write_images(*FILES) / "labels.tsv", path=FILES, label=values)
    file.write_text(file.read_text().replace(",", "\t"))
    with pytest.raises(ProbeError, match="thousands"):
        list_labeled_images(file, "regression")


def test_a_table_takes_its_groups_from_the_tables_beside_it(write_table):
    file = write_table(label=LABELS)
    (file.parent / "prices.csv").write_text("item,shop_id\nnut,1\nbolt,1\n")
    write_csv(file.parent / "probe.csv", path=FILES, label=LABELS, group=GROUPS)
    write_csv(file.parent / "audit.csv", path=FILES, annotator_id=GROUPS)
    write_csv(file.parent / "test.csv", path=FILES, patient_id=GROUPS)
    assert get_field(list_labeled_images(file), "group") == [None] * 6
    (file.parent / "test.csv").unlink()
    write_csv(file.parent / "patients.csv", path=FILES[::-1], patient_id=GROUPS[::-1])
    assert get_field(list_labeled_images(file), "group") == GROUPS
    for options in ({"group_column": "none"}, {"ignore_files": "patients.csv"}):
        assert get_field(list_labeled_images(file, **options), "group") == [None] * 6
    own_groups = ["x", "y", "z"] * 2
    file = write_table(label=LABELS, group=own_groups)
    assert get_field(list_labeled_images(file), "group") == own_groups


def test_a_class_id_column_does_not_lose_to_an_attribute(write_table):
    species = [3, 3, 3, 7, 7, 7]
    with pytest.raises(ProbeError, match=r"'species_id', 'camera'.*--label-column"):
        list_labeled_images(write_table(species_id=species, camera=["north", "south"] * 3))
    dataset = list_labeled_images(write_table(species_id=species, animal=LABELS))
    assert get_field(dataset, "label") == LABELS


def test_merged_group_cells_are_an_error_and_missing_groups_are_counted(write_table):
    with pytest.raises(ProbeError, match="merged cells"):
        list_labeled_images(write_table(label=LABELS, patient=["a", "", "b", "", "c", ""]))
    dataset = list_labeled_images(write_table(label=LABELS, patient=["a", "a", "b", "", "c", ""]))
    assert "Images with no group count as independent (2)." in dataset.notes


def test_an_id_may_precede_its_noun(write_table):
    dataset = list_labeled_images(write_table(label=LABELS, id_animal=list("112233")))
    assert get_field(dataset, "group") == list("112233")


def test_group_may_be_the_label_beside_an_attribute(write_table):
    with pytest.raises(ProbeError, match="several columns could hold the labels"):
        list_labeled_images(write_table(Group=LABELS, Sex=list("FMFMFM")))


@pytest.mark.parametrize("directory", ["patient_{}", "town{}"])
def test_a_table_of_any_name_may_contradict_the_directories(write_images, directory):
    root = write_images(*(f"{directory.format(n % 2)}/{name}" for n, name in enumerate(FILES)))
    write_csv(root / "Survey - Sheet1.csv", Photo=FILES, Diagnosis=LABELS)
    with pytest.raises(ProbeError, match="could be the directory names, or in 'Diagnosis'"):
        list_labeled_images(root)
    assert len(list_labeled_images(root, label_column="folder").classes) == 2


def test_the_word_test_in_a_title_is_no_split(write_images):
    root = write_images(*(f"photos/{name}" for name in FILES))
    write_csv(root / "Field test 2024.csv", Photo=FILES, Label=LABELS)
    assert get_field(list_labeled_images(root), "label") == LABELS


def test_roboflow_unlabeled_column_is_no_class(write_images):
    names = [f"{n}.png" for n in range(12)]
    columns = {
        "Unlabeled": [1] + [0] * 11,
        "cat": [0] + [1] * 5 + [0] * 6,
        "dog": [0] * 6 + [1] * 6,
    }
    file = write_csv(write_images(*names) / "_classes.csv", filename=names, **columns)
    assert list_labeled_images(file).summary.classes == {"cat": 5, "dog": 6}


@pytest.mark.parametrize(("word", "encoding"), [("картон", "cp1251"), ("纸板", "gbk")])
def test_another_code_page_is_not_read_as_windows_1252(write_table, word, encoding):
    file = write_table(label=LABELS)
    text = file.read_text()
    file.write_bytes(text.replace("cat", word).encode(encoding))
    with pytest.raises(ProbeError, match="CSV UTF-8"):
        list_labeled_images(file)
    file.write_bytes(text.replace("cat", "créée").encode("cp1252"))
    assert list_labeled_images(file).classes == ("créée", "dog")


def test_a_table_beside_another_does_not_replace_the_groups_in_file_names(write_images):
    names = [f"patient{n // 2}_{n}.png" for n in range(6)]
    file = write_csv(write_images(*names) / "labels.csv", path=names, label=LABELS)
    write_csv(file.parent / "slides.csv", path=names, slide_id=range(6))
    assert get_field(list_labeled_images(file), "group") == [name[:8] for name in names]


def test_an_annotator_id_is_no_label(write_table):
    dataset = list_labeled_images(write_table(species=LABELS, labeler_id=[0, 1] * 3))
    assert get_field(dataset, "label") == LABELS
