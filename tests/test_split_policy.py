"""Related images never land on both sides of a split, in any command."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import depara
from tests.factories import (
    RESNET,
    make_classification_pairs,
    make_images,
    make_model_spec,
    write_classes,
)
from tests.probes.look_alikes import make_parts

MODEL = make_model_spec(0)
MODELS = [MODEL, make_model_spec(1)]
LAYOUTS = ["patient_{source:02}/{index}.png", "s{source:02}_{index}.png"]
COMMANDS = {
    "few-shot": lambda data, **options: depara.few_shot(MODEL, data, "run", **options),
    "train": lambda data, **options: depara.train(MODEL, data, "run", epochs=1, **options),
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_sources(root, sources, indices=range(4), layout=LAYOUTS[0], label=None):
    """Write images that share their source's color, and nothing else.

    The label alternates between sources, so the true accuracy on a new source is 0.5.
    """
    rows = []
    for source in sources:
        color = np.random.default_rng(source).integers(0, 220, 3)
        name = label or "ab"[source % 2]
        for index in indices:
            path = Path(root, name, layout.format(source=source, index=index))
            path.parent.mkdir(parents=True, exist_ok=True)
            texture = make_images(1, seed=1000 * source + index)[0] // 8
            Image.fromarray((color + texture).astype(np.uint8)).save(path)
            rows.append(f"{path.as_posix()},{name},id-{source}")
    return rows


def list_sampled_paths(report):
    return [image.path for image in report.probe.images]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inferred_groups_keep_cross_validation_at_chance(layout):
    write_sources("data", range(30), layout=layout)
    report = depara.few_shot(MODEL, "data", "run")
    assert (report.data.groups, "--group-column none" in str(report)) == (30, True)
    assert report.accuracy < 0.7
    assert depara.rank_models(MODELS, target_data="data").ranking[0].accuracy < 0.7
    leaked = depara.few_shot(MODEL, "data", "leaked", group_column="none")
    assert (leaked.data.groups, leaked.accuracy > 0.8) == (0, True)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("test_set", ["split", "directory", "table"])
def test_training_groups_are_left_out_of_every_test_set(command, test_set):
    layout = "{source}x{index}z.png" if test_set == "table" else LAYOUTS[0]
    train_rows = write_sources("data/train", range(12), layout=layout)
    test_rows = write_sources("data/test", range(8, 16), range(4, 6), layout)
    for name, rows in (("train.csv", train_rows), ("test.csv", test_rows)):
        Path(name).write_text("\n".join(["path,label,patient_id", *rows]))
    data, test = {
        "split": ("data", None),
        "directory": ("data/train", "data/test"),
        "table": ("train.csv", "test.csv"),
    }[test_set]
    assert COMMANDS[command](data, test=test).tested == 8
    evaluation = depara.evaluate("run", test or data, model=MODEL)
    assert (evaluation.tested, evaluation.left_out) == (8, {"same group": 8})
    assert depara.evaluate("run", test or data, model=MODEL, group_column="none").tested == 16
    lineage = json.loads(Path("run/depara.json").read_text())["lineage"]
    assert len(lineage["groups"]) == 12
    assert not any(word in json.dumps(lineage) for word in ("patient", "id-"))


@pytest.mark.parametrize("patient", [3, 20])
def test_a_test_table_of_one_patient_keeps_its_group(patient):
    layout = "{source}{index}.png"
    for name, rows in (
        ("train", write_sources("train", range(12), layout=layout)),
        ("test", write_sources("test", [patient], range(4, 10), layout=layout)),
    ):
        Path(f"{name}.csv").write_text("\n".join(["path,label,patient", *rows]))
    depara.few_shot(MODEL, "train.csv", "run")
    if patient < 12:
        with pytest.raises(depara.DeparaError, match="group_column"):
            depara.evaluate("run", "test.csv", model=MODEL)
    else:
        evaluation = depara.evaluate("run", "test.csv", model=MODEL)
        assert (evaluation.tested, evaluation.data.groups) == (6, 1)


def test_a_test_set_of_only_training_groups_is_an_error():
    write_sources("train", range(8))
    write_sources("test", range(2), [9])
    with pytest.raises(depara.DeparaError, match="group_column"):
        depara.few_shot(MODEL, "train", "run", test="test")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_class_that_is_one_video_is_fitted_but_has_no_accuracy(command):
    layout = "clip{source}_frame{index}.png"
    write_sources("data", range(12), layout=layout)
    write_sources("data", [99], range(10), layout, label="single")
    report = COMMANDS[command]("data")
    assert (report.classes, report.untested) == (("a", "b", "single"), ("single",))
    assert all("single" not in result.path for result in report.results)


def test_a_ranking_does_not_count_a_class_that_is_one_video():
    layout = "clip{source}_frame{index}.png"
    write_sources("data", range(20), layout=layout)
    for source in range(90, 96):
        write_sources("data", [source], range(6), layout, label=f"single{source}")
    report = depara.rank_models(MODELS, target_data="data")
    assert report.ranking[0].accuracy < 0.7
    assert (report.target.chance, len(report.target.untested)) == (0.5, 6)


def test_the_recall_of_the_only_tested_class_is_no_recommendation():
    layout = "clip{source}_frame{index}.png"
    write_sources("data", range(20), layout=layout, label="well")
    write_sources("data", [99], range(20), layout, label="sick")
    report = depara.rank_models(MODELS, target_data="data")
    assert (report.target.chance, report.target.untested) == (1, ("sick",))
    assert report.build_view().conclusion.startswith("Inconclusive")


def test_one_video_for_each_class_gives_no_accuracy():
    write_sources("data", range(2), range(12), "frame{index}.png")
    for run in (*COMMANDS.values(), lambda data: depara.rank_models(MODELS, target_data=data)):
        with pytest.raises(depara.DeparaError, match="single group"):
            run("data")


@pytest.mark.parametrize("command", COMMANDS)
def test_two_groups_for_each_class_are_enough(command):
    write_sources("data", range(4), range(6))
    assert COMMANDS[command]("data").untested == ()


@pytest.mark.parametrize(("splits", "held_out"), [(("val",), "val"), (("val", "test"), "test")])
def test_a_ranking_never_samples_the_split_that_evaluate_uses(splits, held_out):
    for seed, split in enumerate(("train", *splits)):
        write_classes(Path("data", split), make_classification_pairs(4, seed=seed))
    ranking = depara.rank_models(MODELS, target_data="data")
    sampled_splits = {Path(path).parts[0] for path in list_sampled_paths(ranking)}
    depara.few_shot(MODEL, "data", "run")
    assert depara.evaluate("run", "data", model=MODEL).split == held_out
    assert sampled_splits == {"train", *splits} - {held_out}


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_ranking_samples_around_a_candidates_training_groups(is_exported):
    write_sources("source/train", range(8), range(3))
    write_sources("source/val", range(20, 22))
    write_sources("target", range(16))
    depara.train(RESNET, "source", "run", epochs=1)
    model = "./run"
    if is_exported:
        depara.export("./run", "tuned.safetensors")
        model = "test_resnet,weights=tuned.safetensors,size=32"
    ranking = depara.rank_models([model, MODEL], target_data="target")
    patients = {Path(path).parent.name for path in list_sampled_paths(ranking)}
    assert (patients, ranking.failed) == ({f"patient_{n:02}" for n in range(8, 16)}, [])
    with pytest.raises(depara.DeparaError, match="training images"):
        depara.rank_models([model, MODEL], target_data="source")


@pytest.mark.parametrize("command", COMMANDS)
def test_images_under_two_labels_are_left_out_and_listed(command):
    pairs = make_classification_pairs(8)
    conflicts = [(image, "c2") for image, _ in pairs[:2]]
    report = COMMANDS[command](pairs + conflicts)
    assert len(report.skipped) == 4
    assert len(report.data.conflicts) == 2


def test_look_alike_images_are_all_evaluated():
    pairs = make_parts(120)
    assert depara.few_shot(MODEL, pairs[:80], "run", test=pairs[80:]).tested == 40
    assert depara.evaluate("run", pairs[80:], model=MODEL).left_out == {}


def test_exact_duplicates_option_keeps_near_duplicates():
    pairs = [(make_images(1, seed, 64)[0], f"c{seed % 2}") for seed in range(12)]
    test = [pairs[0], *((image[:, ::-1], label) for image, label in pairs[1:5])]
    test += [(image, "c0") for image in make_images(2, 99, 64)]
    for duplicates, tested in (("auto", 2), ("exact", 6)):
        report = depara.few_shot(MODEL, pairs, duplicates, test=test, duplicates=duplicates)
        evaluation = depara.evaluate("auto", test, model=MODEL, duplicates=duplicates)
        assert (report.tested, evaluation.tested) == (tested, tested)


def test_a_model_receives_the_full_resolution_of_its_size():
    stripes = np.tile(np.uint8([0, 90]), (640, 320))
    pairs = [
        (image[..., 0] // 2 + (stripes.T if index % 2 else stripes), f"c{index % 2}")
        for index, image in enumerate(make_images(8, size=640))
    ]
    depara.few_shot(make_model_spec(size=640), pairs, "run")
    assert json.loads(Path("run/depara.json").read_text())["framing"]["side"] == 640


def test_a_subject_at_the_edge_of_a_wide_image_is_kept():
    pairs = [
        (np.hstack([image[:, :12], make_images(1, seed=index + 9)[0], image[:, :12]]), label)
        for index, (image, label) in enumerate(make_classification_pairs(10, signal=0.8))
    ]
    whole, cropped = (depara.few_shot(MODEL, pairs, str(fit), fit=fit) for fit in (None, "crop"))
    assert whole.accuracy > 0.85 > 0.6 > cropped.accuracy
