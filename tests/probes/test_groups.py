"""Groups are inferred from the paths of related images, and never from ordinary file names."""

import itertools
import random
import shutil

import pytest

from depara_probes import (
    DatasetIndex,
    DuplicateIndex,
    ImageRecord,
    list_labeled_images,
    sample_images,
)
from depara_probes.groups import hash_groups, infer_groups


def make_dataset(names, task="classification", group_column=None):
    """Index `names`, whose first directory is the class."""
    entries = [
        ImageRecord(
            name, f"/data/train/{name}", name.split("/")[0] if task != "regression" else 1.5
        )
        for name in names
    ]
    return infer_groups(DatasetIndex(entries, "data", task), group_column)


def format_names(template, sources=range(8), count=6):
    """Format `count` names for each source. Even sources are cats, and odd ones dogs."""
    words = ["anna", "ben", "carl", "dora", "emil", "finn", "gina", "hugo"]
    rng = random.Random(0)
    return [
        f"{label}/"
        + template.format(
            source=source,
            word=words[source % 8],
            index=index,
            label=label,
            serial=source * count + index,
            random=rng.randrange(10**6),
            hex=f"{rng.getrandbits(40):010x}",
        )
        for source, index in itertools.product(sources, range(count))
        for label in [("cat", "dog")[source % 2]]
    ]


RELATED_NAMES = [
    "patient_{source:02}/{index}.jpg",
    "P{source:03}/scan_{index}/0.jpg",
    "images/{word}/{index}.jpg",
    "2024/{source}/{index}.jpg",
    "slide{source:02}_x{index}_y64.jpg",
    "clip{source:02}_frame{index:04}.jpg",
    "{word}-frame-{index}.png",
    "VID_20240102_1200{source}_frame{index}.png",
    "IMG_84{source}_MOV-{index}_jpg.rf.{hex}.jpg",
    "person{source}_{label}_{serial}.jpeg",
    "TCGA-{source}A_{index}.png",
    "{label}_{source}_{index}.jpg",
    "IMG_{source}_{index}.jpg",
    "{source:05}_{index:05}.ppm",
    "{word} ({index}).jpg",
    "{word}{index:03}.jpg",
    "s{source}_{index}_jpg.rf.{hex}.jpg",
    "frame{index:04}_clip{source}.jpg",
    "x{index}_y0_slide{source}_rgb.jpg",
    "{index:04}_patient{source}.jpg",
    "A{source}_slide{index}.jpg",
    "patient{source}_visit{index}/0.jpg",
    "visit{index}_patient{source}/0.jpg",
    "day{index}_patient{source}.jpg",
    "patient_1a{source}f/{index}.jpg",
    "{word}_r{index}_c0.jpg",
    "2024-03-1{source}_{index}.jpg",
    "img{serial}_p{source:02}.jpg",
    "img{index}_p{source:02}.jpg",
    "img{serial}p{source:02}.jpg",
    "img{serial}_sub-{source:02}.jpg",
    "ISIC_{serial:07}_K{source}_left.jpg",
    "{serial}_{word}.jpg",
    "aug_{source}_{random}.jpg",
    "{label}_augmented_{source}_{random}.jpg",
    "aug_{index}_10{source}.jpg",
    "200{source}_{index}.jpg",
    "2007_00003{source}_{index}.jpg",
    "img{source}_v{index}.jpg",
]
INDEPENDENT_NAMES = [
    "{serial:03}.jpg",
    "{label}.{serial}.jpg",
    "{label}_{serial}.jpg",
    "{label}{serial}.jpg",
    "IMG_{serial:04}.JPG",
    "image ({serial}).jpg",
    "n0144{label}76_{serial}.JPEG",
    "ISIC_{serial:07}.jpg",
    "{serial}_{hex}_n.jpg",
    "{hex}.jpg",
    "tile_{serial}.png",
    "patient_{serial}.png",
    "scene_x{serial}_y0.png",
    "{word}-sitting-on-a-sofa-{hex}z.jpg",
    "images_part_{source}/{serial}.jpg",
    "batch{source}_{index}.jpg",
    "IMG_{serial}_jpg.rf.{hex}.jpg",
    "20{index:02}_{serial:06}.jpg",
    "20{index:02}_{source:06}.jpg",
    "img{serial}_cam{index}.jpg",
    "img{serial}_{label}.jpg",
    "{serial}_{index}.jpg",
    "aug_0_{random}.jpg",
]


@pytest.mark.parametrize("template", RELATED_NAMES)
def test_each_source_is_one_group(template):
    dataset = make_dataset(format_names(template))
    groups = [
        {entry.group for entry in batch}
        for batch in itertools.batched(dataset.entries, 6, strict=True)
    ]
    assert [len(names - {None}) for names in groups] == [1] * 8
    assert dataset.summary.groups == 8
    assert "--group-column none" in dataset.notes[0]
    assert make_dataset(format_names(template), group_column="none").summary.groups == 0


@pytest.mark.parametrize("template", INDEPENDENT_NAMES)
def test_ordinary_names_give_no_groups(template):
    dataset = make_dataset(format_names(template))
    assert (dataset.summary.groups, dataset.notes) == (0, ())


@pytest.mark.parametrize(
    "prefixes", [("IMG", "DSC", "PXL"), ("front", "left", "top"), ("cam1", "cam2")]
)
def test_a_few_prefixes_in_every_class_are_no_groups(prefixes):
    names = [name for prefix in prefixes for name in format_names(prefix + "_{serial}.jpg")]
    assert make_dataset(names).summary.groups == 0


def test_a_few_words_after_the_class_name_are_no_groups():
    templates = [f"{{label}}_{view}_{{serial}}.jpg" for view in ("front", "left", "top")]
    assert make_dataset([x for t in templates for x in format_names(t)]).summary.groups == 0


@pytest.mark.parametrize("template", ["2024-0{month}-{day:02}.jpg", "0{month}.{day:02}.2024.jpg"])
def test_part_of_a_date_is_no_group(template):
    dates = itertools.product(range(1, 9), range(1, 9), ("cat", "dog"))
    names = [f"{label}/" + template.format(month=month, day=day) for month, day, label in dates]
    assert make_dataset(names).summary.groups == 0


def test_augmented_images_of_one_class_are_grouped_by_their_source():
    augmented = [f"cat/aug_{index % 4}_{1000 + 7 * index}.jpg" for index in range(12)]
    dataset = make_dataset([*format_names("IMG_{serial}.jpg"), *augmented])
    expected = [None] * 48 + [f"aug_{index % 4}" for index in range(12)]
    assert [entry.group for entry in dataset.entries] == expected


def test_a_person_code_is_a_group_even_if_it_occurs_in_every_class():
    names = [f"{x}/img{i}_p{j}.jpg" for x in ("cat", "dog") for i in range(5) for j in range(6)]
    assert [entry.group for entry in make_dataset(names).entries] == [
        f"*_p{index}" for index in range(6)
    ] * 10


def test_a_final_letter_enumerates_a_group():
    names = [
        f"{name}{letter}.jpg" for name in format_names("p{source}", count=1) for letter in "ab"
    ]
    assert make_dataset(names).summary.groups == 8


@pytest.mark.parametrize(
    ("name", "expected_groups"),
    [("v9_{}.jpg", {"v9"}), ("frame{}.jpg", {"train/owl"}), ("x_{}.jpg", {None})],
)
def test_an_undivided_class_is_one_group_only_if_it_is_named_like_a_video(name, expected_groups):
    names = format_names("v{source}_{index}.jpg") + [f"owl/{name.format(i)}" for i in range(9)]
    assert {entry.group for entry in make_dataset(names).entries[-9:]} == expected_groups


def test_a_class_with_one_subdirectory_is_one_group_if_the_others_have_several():
    names = format_names("{word}/{index}.jpg") + [f"owl/ivy/{index}.jpg" for index in range(9)]
    assert {entry.group for entry in make_dataset(names).entries[-9:]} == {"ivy"}


@pytest.mark.parametrize(("source_count", "expected_count"), [(8, 0), (12, 12)])
def test_regression_needs_more_unnamed_groups(source_count, expected_count):
    names = format_names("{source}_{index}.jpg", range(source_count))
    assert make_dataset(names, "regression").summary.groups == expected_count


def index_groups(dataset):
    return DuplicateIndex.from_samples(
        groups=hash_groups({entry.group for entry in dataset.entries}, "0123abcd")
    )


@pytest.mark.parametrize("template", RELATED_NAMES)
def test_a_training_group_is_found_in_a_test_set_too_small_for_inference(template):
    index = index_groups(make_dataset(format_names(template, range(6))))
    names = format_names(template, [0, 7], count=1)
    assert index.mark_group_members(make_dataset(names)) == [True, False]
    assert index.mark_group_members(make_dataset(names, group_column="none")) == [False, False]


@pytest.mark.parametrize(
    ("template", "is_leaked"), [("{word}_{index}.jpg", False), ("p{source}_{index}.jpg", True)]
)
def test_words_on_both_sides_of_a_whole_split_are_categories(template, is_leaked):
    dataset = make_dataset(format_names(template))
    assert set(index_groups(dataset).mark_group_members(dataset)) == {is_leaked}


@pytest.mark.parametrize(
    ("training", "test", "is_shared"),
    [
        ("patient{}_visit1/1.png", "patient{}_visit2/1.png", True),
        ("patient{}visit1/1.png", "patient{}visit2/1.png", True),
        ("patient{}abc/1.png", "patient{}abd/1.png", False),
        ("patient{}_1.png", "patient{}.png", True),
        ("left_patient{}_1.png", "right_patient{}_1.png", True),
        ("left_patient{}.png", "right_patient{}.png", True),
        ("Patient0{}/1.png", "patient{}/2.png", True),
        ("rome_patient{}_1.png", "oslo_patient{}_1.png", False),
        ("patient{}.png", "patient{}.png", False),  # each set numbers its files
    ],
)
def test_a_person_is_recognized_under_another_name(write_images, training, test, is_shared):
    def list_names(template, sources):
        return [f"{('cat', 'dog')[source % 2]}/{template.format(source)}" for source in sources]

    training_names = list_names(training, range(4))
    root = write_images(*training_names)
    index = DuplicateIndex.from_samples(sample_images(list_labeled_images(root), 4))
    test_names = list_names(test, range(8))
    assert index.mark_group_members(make_dataset(test_names)) == [is_shared] * 4 + [False] * 4
    groups = [entry.group for entry in make_dataset(training_names + test_names).entries]
    assert (groups[0] is not None and groups[:4] == groups[4:8]) == is_shared


def write_patients(write_images, directory, patients):
    names = [
        f"{directory}/{('cat', 'dog')[patient % 2]}/patient{patient}/{index}.png"
        for patient in patients
        for index in range(3)
    ]
    return write_images(*names) / directory


@pytest.mark.parametrize(("copies", "group_count"), [([2], 7), ([2, 4, 6], 8)])
def test_an_exact_duplicate_links_groups_unless_it_is_in_many(write_images, copies, group_count):
    root = write_patients(write_images, "data", range(8))
    for patient in copies:
        shutil.copy(root / "cat/patient0/0.png", root / f"cat/patient{patient}/0.png")
    sample = sample_images(list_labeled_images(root), 24)
    assert len({entry.group for entry in sample.entries}) == group_count


def test_a_renamed_training_group_is_excluded_from_a_sample(write_images):
    old = write_patients(write_images, "old", range(4))
    new = write_patients(write_images, "new", range(10, 14))
    shutil.copy(old / "cat/patient0/0.png", new / "cat/patient10/0.png")
    index = DuplicateIndex.from_samples(sample_images(list_labeled_images(old), 12))
    dataset = list_labeled_images(new)
    groups = [entry.group for entry in sample_images(dataset, 12, exclude=index).entries]
    assert sorted(groups) == sorted(["patient11", "patient12", "patient13"] * 3)
    sample = sample_images(dataset, 12)
    assert index.mark_related(sample) == [entry.group == "patient10" for entry in sample.entries]


@pytest.mark.parametrize(
    ("seconds", "group_count"),
    [
        ([300 * (n // 4) + n % 4 for n in range(24)], 6),
        ([3 * n for n in range(24)], 0),
        (range(24), 0),
    ],
    ids=["bursts", "single shots", "one frame rate"],
)
def test_bursts_are_groups(seconds, group_count):
    names = [f"cat/IMG_20240501_09{x // 60:02}{x % 60:02}.jpg" for x in seconds]
    groups = [entry.group for entry in make_dataset(names).entries]
    assert len(set(filter(None, groups))) == group_count
    assert groups == [group for group in groups[::4] for _ in range(4)]
