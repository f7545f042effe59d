"""Every file of a directory is used or listed, and split files are honored."""

import json
import random
from itertools import product

import pytest
from PIL import Image

from depara.tasks.splits import select_training_images
from depara_probes import ProbeError, ResizeConfig, list_labeled_images, sample_images

CLASSES = ("cat", "dog", "elk")
NAMES = [f"{name}/{name}{index}.png" for name in CLASSES for index in range(4)]
TEST_NAMES = NAMES[::4]
TRAIN_NAMES = [name for name in NAMES if name not in TEST_NAMES]


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else "\n".join(content)
        (root / name).write_text(text)
    return root


def get_test_names(dataset):
    return ["/".join(e.name.split("/")[-2:]) for e in dataset.entries if e.split == "test"]


def format_lists(file_pattern, format_line):
    return {
        file_pattern.format(split): list(map(format_line, names))
        for split, names in (("train", TRAIN_NAMES), ("test", TEST_NAMES))
    }


SPLIT_FILES = {
    "paths": format_lists("{}.txt", "images/{}".format),
    "paths and labels": format_lists("{}.txt", lambda x: f"{x} {CLASSES.index(x[:3])}"),
    "ids": format_lists("meta/{}.txt", lambda name: name.removesuffix(".png")),
    "bare names": format_lists("splits/{}list01.txt", lambda name: name[4:]),
    "another machine": format_lists("{}_files.csv", lambda x: "D:\\set\\" + x.replace("/", "\\")),
    "directories of lists": format_lists("splits/{}/list.txt", str),
    "another extension": format_lists("{}.txt", lambda name: name.replace(".png", ".jpg")),
    "flist": format_lists("{}.flist", str),
    "test list only": {"TestImages.txt": TEST_NAMES},
    "trainval": {"trainval.txt": NAMES, "test.txt": TEST_NAMES},
    "JSON lists": {"splits.json": json.dumps({"train": TRAIN_NAMES, "test": TEST_NAMES})},
    "JSON by class": {"meta/test.json": json.dumps({x[:3]: [x[:-4]] for x in TEST_NAMES})},
    "column": {"info.csv": [f"{x};{'test' if x in TEST_NAMES else 'train'}" for x in NAMES]},
    "CUB": {
        "images.txt": [f"{index} {name}" for index, name in enumerate(NAMES, 1)],
        "train_test_split.txt": [f"{i} {int(x in TRAIN_NAMES)}" for i, x in enumerate(NAMES, 1)],
        "image_class_labels.txt": [f"{i} {CLASSES.index(x[:3])}" for i, x in enumerate(NAMES, 1)],
    },
}


@pytest.mark.parametrize("layout", SPLIT_FILES)
def test_split_files_assign_the_test_images(write_images, layout):
    root = write_files(write_images(*(f"images/{name}" for name in NAMES)), SPLIT_FILES[layout])
    for source in (root, root / "images"):
        dataset = list_labeled_images(source)
        assert (dataset.classes, len(dataset.entries)) == (CLASSES, 12)
        assert get_test_names(dataset) == TEST_NAMES


def test_split_files_apply_to_a_table(write_images):
    rows = ["path,label", *(f"images/{name[4:]},{name[:3]}" for name in NAMES)]
    root = write_images(*(f"images/{name[4:]}" for name in NAMES))
    write_files(root, {"labels.csv": rows, **SPLIT_FILES["bare names"]})
    for source in (root, root / "labels.csv"):
        assert list_labeled_images(source).summary.splits == {"train": 9, "test": 3}


@pytest.mark.parametrize("name", ["metadata.csv", "patients.csv"])
def test_a_second_table_gives_the_groups(write_images, name):
    tables = {
        "labels.csv": ["path,label", *(f"{x[4:]},{x[:3]}" for x in NAMES)],
        name: ["path,patient_id,age", *(f"{x[4:]},p{x[7]},30" for x in NAMES)],
    }
    root = write_files(write_images(*(x[4:] for x in NAMES)), tables)
    summary = list_labeled_images(root).summary
    assert (summary.classes, summary.groups) == (dict.fromkeys(CLASSES, 4), 4)


def test_labeled_lists_label_a_flat_directory(write_images):
    root = write_images(*(f"jpg/{name[4:]}" for name in NAMES))
    write_files(root, format_lists("meta/{}.txt", lambda name: f"{name[4:]} {name[:3]}"))
    summary = list_labeled_images(root).summary
    assert (summary.classes, summary.splits) == (dict.fromkeys(CLASSES, 4), {"train": 9, "test": 3})


def test_alternative_splits_are_rejected_until_one_remains(write_images):
    lists = {"test1.txt": TEST_NAMES, "train1.txt": TRAIN_NAMES, "test2.txt": TRAIN_NAMES}
    root = write_files(write_images(*NAMES), lists)
    with pytest.raises(ProbeError, match="--ignore-files"):
        list_labeled_images(root)
    assert get_test_names(list_labeled_images(root, ignore_files="*2.txt")) == TEST_NAMES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("setid.mat", "MATLAB"),
        ("labels.xlsx", "PK"),
        ("list_eval_partition.txt", [f"{name} {index % 3}" for index, name in enumerate(NAMES)]),
        ("second.csv", ["file,label", *(f"{x},{'ab'[i % 2]}" for i, x in enumerate(NAMES))]),
        ("export.json", json.dumps({"rows": [{"file": x, "class": "a"} for x in NAMES]})),
        ("eval_list.txt", TEST_NAMES),
        ("folds.json", json.dumps({"0": TEST_NAMES, "1": TRAIN_NAMES})),
    ],
)
def test_unclaimed_label_or_split_file_stops_the_run(write_images, name, content):
    root = write_files(write_images(*NAMES), {name: content})
    with pytest.raises(ProbeError, match=f"--ignore-files '{name}'"):
        list_labeled_images(root)
    (unclaimed,) = list_labeled_images(root, allow_unclaimed=True).unclaimed
    assert (unclaimed.name, unclaimed.is_blocking) == (name, True)
    assert len(list_labeled_images(root, ignore_files=name).entries) == 12


def test_lists_that_partition_the_images_stop_the_run(write_images):
    root = write_files(write_images(*NAMES), {"a.txt": TRAIN_NAMES, "b.txt": TEST_NAMES})
    with pytest.raises(ProbeError, match=r"a\.txt,b\.txt"):
        list_labeled_images(root)


def test_numbered_test_ids_never_match_training_images(write_images):
    rows = ["id,label", *(f"{index},{'ab'[index % 2]}" for index in range(6))]
    root = write_images(*(f"train/{index}.png" for index in range(6)))
    write_files(root, {"train.csv": rows, "test.csv": ["id", "0", "1"]})
    assert list_labeled_images(root, allow_unclaimed=True).summary.splits == {"train": 6}


def test_a_class_list_of_any_name_labels_a_flat_directory(write_images):
    root = write_images(*(f"images/{name[4:]}" for name in NAMES))
    write_files(root, {"default.txt": [f"{name[4:]} {name[:3]}" for name in NAMES]})
    assert list_labeled_images(root).classes == CLASSES


def test_ambiguous_names_in_a_split_file_stop_the_run(write_images):
    root = write_images(*(f"{name}/{index}.png" for name in CLASSES for index in range(3)))
    with pytest.raises(ProbeError, match=r"test\.txt"):
        list_labeled_images(write_files(root, {"test.txt": ["0.png", "1.png"]}))


def test_harmless_files_are_only_counted(write_images):
    documents = {
        "README.md": "Labels and splits",
        "LICENSE.txt": [f"{name} CC-BY by the class of 2020" for name in NAMES],
        "classes.txt": CLASSES,
        "probe.txt": NAMES[:5],
        "train.py": "print()",
        "train.log.txt": "epoch 1",
        "report.json": json.dumps({"schema_version": 2, "splits": {"test": NAMES}}),
        "out.csv": ["path,label,probability", *(f"{name},cat,0.5" for name in NAMES)],
        "cat/cat0.txt": "a caption",
    }
    dataset = list_labeled_images(write_files(write_images(*NAMES, "figure.png"), documents))
    assert {file.name for file in dataset.unclaimed} == {*documents, "figure.png"}
    assert (len(dataset.entries), dataset.summary.splits) == (12, {})
    assert "figure.png" in dataset.notes[0]


@pytest.mark.parametrize("outer_names", [("photo", "sketch"), ("patient1", "patient2")])
@pytest.mark.parametrize("split", ["", "train/"])
def test_crossed_directory_levels_need_an_option(write_images, outer_names, split):
    root = write_images(*(f"{outer}/{split}{name}" for outer in outer_names for name in NAMES[::2]))
    with pytest.raises(ProbeError, match="--label-column subfolder"):
        list_labeled_images(root)
    assert list_labeled_images(root, label_column="folder").classes == outer_names
    assert list_labeled_images(root, label_column="subfolder").classes == CLASSES


def test_the_reading_that_explains_more_files_wins(write_images):
    names = [
        f"{directory}/{directory}{index}" for directory in ("day", "night") for index in "0123"
    ]
    root = write_images(*(f"{name}.png" for name in names))
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    voc = f"<annotation><object><name>car</name>{box}</object></annotation>"
    write_files(root, {f"{name}.xml": voc for name in names[:2]})
    with pytest.raises(ProbeError, match="--task classification or --task detection"):
        list_labeled_images(root)
    write_files(root, {f"{name}.xml": voc for name in names})
    assert list_labeled_images(root).task == "detection"
    assert list_labeled_images(root, "classification").classes == ("day", "night")


def test_a_few_invalid_rows_are_left_out_and_many_are_reported_together(write_images):
    names = [f"{index}.png" for index in range(30)]
    rows = ["path,label", *(f"{name},{'ab'[index % 2]}" for index, name in enumerate(names))]
    root = write_images(*names, "blank.png")
    write_files(root, {"labels.csv": [*rows, "0.png,b", "1.png,a", "gone.png,a", "blank.png,"]})
    dataset = list_labeled_images(root)
    assert len(dataset.entries) == 28
    assert [conflict.labels for conflict in dataset.conflicts] == [("a", "b"), ("b", "a")]
    assert {file.name for file in dataset.unclaimed} == {"0.png", "1.png", "blank.png"}
    assert any("gone.png" in note for note in dataset.notes)
    write_files(root, {"labels.csv": [*rows[:3], "gone.png,a", "blank.png,"]})
    with pytest.raises(ProbeError, match=r"2 of 4 rows .*line 4.*line 5"):
        list_labeled_images(root)


def test_a_file_in_two_splits_is_only_a_test_image(write_images):
    root = write_images(*(name[4:] for name in NAMES))
    for split, names in (("train", NAMES), ("test", TEST_NAMES)):
        write_files(root, {f"{split}.csv": ["path,label", *(f"{x[4:]},{x[:3]}" for x in names)]})
    assert list_labeled_images(root).summary.splits == {"train": 9, "test": 3}


def generate_layout(generator):
    """Return the files of a random dataset by name, and each labeled image's (class, is_test)."""
    choose = generator.choice
    wrapper = choose(["", "images/", "data/", "My Set/"])
    label_source = choose(["directories", "folds", "table"])
    split_source = choose(["none", "directories", "lists", "json"])
    split_names = choose([("train", "test"), ("Training", "Testing"), ("train_set", "test_set")])
    truth = {}
    for index, (label, position) in enumerate(product(CLASSES, range(generator.randint(4, 7)))):
        is_test = split_source != "none" and (position == 0 or (position > 2 and choose([0, 1])))
        directory = wrapper + (f"{split_names[is_test]}/" if split_source == "directories" else "")
        directory += f"fold_{position % 2}/" if label_source == "folds" else ""
        directory += f"{label}/" if label_source != "table" else ""
        truth[f"{directory}{choose(['', 'im', 'a b'])}{index}.png"] = label, bool(is_test)
    files = dict.fromkeys(truth)
    if label_source == "table":
        delimiter = choose(",;\t")
        rows = [("path", "label"), *((name, label) for name, (label, _) in truth.items())]
        files[choose(["labels.csv", "meta/index.csv"])] = list(map(delimiter.join, rows))
    format_name = choose([str, lambda x: x[:-4], lambda x: x.rpartition("/")[2], "/mnt/{}".format])
    lists = {
        split: [format_name(name) for name in truth if truth[name][1] == (split == "test")]
        for split in ("train", "test")
    }
    if split_source == "lists":
        pattern = choose(["{}.txt", "meta/{}.txt", "{}_list.txt", "splits/{}.csv"])
        files |= {pattern.format(split): names for split, names in lists.items()}
    elif split_source == "json":
        files["splits.json"] = json.dumps(lists)
    clutter = ["README.md", "notes.txt", "figure.png", "docs/plot.png", "no_label/x.png", "a.zip"]
    for name in generator.sample(clutter, generator.randint(0, 4)):
        files[name] = None if name.endswith(".png") else "text"
    return files, truth


@pytest.mark.parametrize("seed", range(60))
def test_generated_layouts_account_for_every_file_and_hold_out_the_test_images(tmp_path, seed):
    generator = random.Random(seed)
    files, truth = generate_layout(generator)
    write_files(tmp_path, {name: content or "" for name, content in files.items()})
    for name in (name for name, content in files.items() if content is None):
        Image.frombytes("L", (4, 4), generator.randbytes(16)).save(tmp_path / name)
    dataset = list_labeled_images(tmp_path)
    used = [str(entry.source) for entry in dataset.entries]
    listed = [str(tmp_path / file.name) for file in dataset.unclaimed]
    assert sorted([*used, *dataset.claimed, *listed]) == sorted(str(tmp_path / x) for x in files)
    actual = {entry.source: (entry.label, entry.split == "test") for entry in dataset.entries}
    assert actual == {str(tmp_path / name): expected for name, expected in truth.items()}
    sample = sample_images(select_training_images(dataset), 99, resize_config=ResizeConfig(side=32))
    sampled = sorted(entry.source for entry in sample.entries)
    assert sampled == sorted(str(tmp_path / x) for x, (_, is_test) in truth.items() if not is_test)


@pytest.mark.parametrize(
    "template",
    [
        "{label}_{split}",
        "{split}-{label}",
        "{label}/{label}_{split}",
        "pets{title}/{label}",
    ],
)
def test_a_split_is_read_from_part_of_a_directory_name(write_images, template):
    expected = list(product(CLASSES, ("test", "train")))
    directories = [template.format(label=x, split=y, title=y.title()) for x, y in expected]
    dataset = list_labeled_images(write_images(*(f"{name}/1.png" for name in directories)))
    assert sorted((entry.label, entry.split) for entry in dataset.entries) == expected


@pytest.mark.parametrize(
    "directory", ["uncategorized", "to_predict", "without_labels", "UnlabeledData", "examples"]
)
def test_unlabeled_and_documentation_directories_are_not_classes(write_images, directory):
    names = [f"{label}/{index}.png" for label in CLASSES for index in range(12)]
    dataset = list_labeled_images(write_images(*names, f"{directory}/a.png"))
    assert dataset.classes == CLASSES
    assert [file.name for file in dataset.unclaimed] == [f"{directory}/a.png"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*NAMES, *(f"pets/{name}" for name in NAMES)], "pets/ repeats"),
        ([f"subject{i}/c{j}/1.png" for i in range(2) for j in range(3)], "subfolder"),
        ([f"s{i}/c{j}/1.png" for i in range(4) for j in range(2)], "subfolder"),
        ([*NAMES, "fox/1.tga"], "unsupported image format"),
    ],
)
def test_directories_with_uncertain_classes_are_rejected(write_images, names, message):
    with pytest.raises(ProbeError, match=message):
        list_labeled_images(write_images(*names))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test_patients.txt", "p0\np1"),
        ("split.csv", "patient,split\np0,test\np1,train\np2,train"),
        ("testlist01.txt", "cat/p0.avi\ndog/p1.avi"),
        ("split.json", '{"train": [0, 1], "test": [2, 3]}'),
        ("splits.yml", "test:\n- cat/p0_0.png\n- dog/p1_0.png"),
        ("test_indices.pt", "binary"),
        ("labels.csv.gz", "binary"),
    ],
)
def test_unread_split_files_stop_the_run(write_images, name, content):
    names = [f"{label}/p{i}_{j}.png" for i, label in enumerate(CLASSES) for j in range(2)]
    root = write_files(write_images(*names), {name: content})
    with pytest.raises(ProbeError, match=f"--ignore-files '{name}'"):
        list_labeled_images(root)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test_results.csv", "epoch,accuracy\n0,0.5\n1,0.6\n2,0.7"),
        ("test.csv", "file\nabsent1.png\nabsent2.png"),
        ("classifier.pkl", "binary"),
        ("best_val_model.pt", "binary"),
    ],
)
def test_logs_and_models_do_not_affect_the_splits(write_images, name, content):
    names = [f"{CLASSES[index % 3]}/{index}.png" for index in range(6)]
    dataset = list_labeled_images(write_files(write_images(*names), {name: content}))
    assert (len(dataset.entries), dataset.summary.splits) == (6, {})


@pytest.mark.parametrize(
    ("title", "values", "expected_count"),
    [
        ("subject", ["p1", "p2", "p3", "p4"], 4),
        ("StudyInstanceUID", ["1.1", "1.2", "1.3", "1.4"], 4),
        ("subject", ["sky", "sea", "town", "park"], 0),
    ],
)
def test_a_numbered_subject_column_holds_groups(write_images, title, values, expected_count):
    rows = [f"{name},{name[:3]},{values[index % 4]}" for index, name in enumerate(NAMES)]
    root = write_files(write_images(*NAMES), {"labels.csv": [f"path,label,{title}", *rows]})
    assert list_labeled_images(root / "labels.csv").summary.groups == expected_count


def test_a_placeholder_label_of_all_test_rows_is_not_a_class(write_images):
    rows = [f"{x},{CLASSES.index(x[:3])},train" for x in TRAIN_NAMES]
    rows += [f"{name},-1,test" for name in TEST_NAMES]
    root = write_files(write_images(*NAMES), {"labels.csv": ["path,label,split", *rows]})
    dataset = list_labeled_images(root / "labels.csv")
    assert (dataset.classes, len(dataset.entries)) == (("0", "1", "2"), len(TRAIN_NAMES))
