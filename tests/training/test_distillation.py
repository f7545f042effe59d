"""``train --teacher``: the student's gain, and the images that must not reach it."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch

import depara
from depara.fewshot.cross_validation import fit_weighted_layers
from depara.training import distillation
from tests.factories import (
    make_interrupting_callback,
    make_multilabel_pairs,
    make_regression_pairs,
    write_images,
)
from tests.training.test_selection import make_blue_blind_model, make_blue_pairs, shuffle_labels

DATA = make_blue_pairs(40)
TEST = make_blue_pairs(40, seed=1)
UNLABELED = [image for image, _ in make_blue_pairs(40, seed=2)]
SHORT_RUN = {"epochs": 1, "flip": False}


@pytest.fixture
def teacher_model(tmp_path):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_efficientnet").state_dict(), tmp_path / "teacher.pt")
    return f"test_efficientnet,size=32,weights={tmp_path}/teacher.pt"


def read_seen_digests(directory):
    return set(json.loads((directory / "depara.json").read_bytes())["lineage"]["seen"])


def test_student_learns_from_the_teacher_on_unlabeled_images(tmp_path, teacher_model):
    depara.few_shot(teacher_model, make_blue_pairs(60, seed=3), tmp_path / "teacher")
    options = {"teacher": tmp_path / "teacher", "probe": UNLABELED, "epochs": 6, "lr": 0.004}
    report = depara.train(  # the labels say nothing, so only the teacher can explain a gain
        make_blue_blind_model(),
        shuffle_labels(DATA[:8]),
        tmp_path / "student",
        test=TEST,
        keep="tuned",
        **options,
    )
    assert (report.kept, report.unlabeled) == ("student", len(UNLABELED))
    assert report.frozen.accuracy < 0.7 < 0.8 < report.accuracy


def test_student_of_a_wrong_teacher_is_not_kept(tmp_path, teacher_model):
    inverted = [(image, "ba"[label == "b"]) for image, label in make_blue_pairs(60, seed=3)]
    depara.few_shot(teacher_model, inverted, tmp_path / "teacher")
    options = {"test": TEST, "epochs": 5, "lr": 0.004, "flip": False}
    model = make_blue_blind_model()
    alone = depara.train(model, DATA, tmp_path / "alone", **options)
    taught = depara.train(
        model, DATA, tmp_path / "taught", teacher=tmp_path / "teacher", probe=UNLABELED, **options
    )
    assert [candidate.name for candidate in taught.candidates] == ["frozen", "tuned", "student"]
    assert taught.candidates[:2] == alone.candidates
    assert taught.accuracy >= alone.accuracy


def test_held_out_images_and_their_near_duplicates_are_removed_from_the_probe(
    tmp_path, teacher_model
):
    depara.few_shot(teacher_model, DATA, tmp_path / "teacher")
    test_images = [image for image, _ in TEST]
    near_duplicates = [(0.95 * image).astype(np.uint8) for image in test_images[:10]]
    probe = [*UNLABELED[:5], *test_images, *near_duplicates, *(image for image, _ in DATA)]
    model = make_blue_blind_model()
    options = {"test": TEST, "teacher": tmp_path / "teacher", **SHORT_RUN}
    report = depara.train(model, DATA, tmp_path / "student", probe=probe, **options)
    assert (report.unlabeled, report.tested) == (5, len(TEST))
    evaluation = depara.evaluate(tmp_path / "student", make_blue_pairs(40, seed=2), model=model)
    assert evaluation.tested == len(UNLABELED) - 5
    with pytest.raises(depara.DeparaError, match="no image to add"):
        depara.train(model, DATA, tmp_path / "other", probe=test_images, **options)


def test_test_groups_are_removed_from_the_probe(tmp_path, teacher_model):
    images = make_blue_pairs(60)
    for index in range(12):
        split = "train" if index < 8 else "test"
        pairs = images[index % 2 :: 2][index // 2 * 3 :][:3]
        directory = tmp_path / "data" / split / pairs[0][1] / f"patient_{index:02}"
        write_images(directory, [image for image, _ in pairs])
    write_images(tmp_path / "probe/patient_11", UNLABELED[:3])
    write_images(tmp_path / "probe/patient_20", UNLABELED[3:7])
    depara.few_shot(teacher_model, tmp_path / "data", tmp_path / "teacher")
    options = {"teacher": tmp_path / "teacher", "probe": tmp_path / "probe", **SHORT_RUN}
    report = depara.train(make_blue_blind_model(), tmp_path / "data", tmp_path / "out", **options)
    assert report.unlabeled == 4


@pytest.mark.parametrize("prefix", ["patient_", "p"])
def test_evaluation_excludes_the_groups_of_the_probe(tmp_path, teacher_model, prefix):
    def write_groups(directory, pairs, group_ids):
        for index, group_id in enumerate(group_ids):
            members = pairs[index % 2 :: 2][index // 2 * 3 :][:3]
            path = tmp_path / directory / members[0][1] / f"{prefix}{group_id:02}"
            write_images(path, [image for image, _ in members])

    write_groups("data", DATA, range(12))
    write_groups("later", TEST, range(20, 24))
    write_images(tmp_path / f"probe/{prefix}20", UNLABELED[:3])
    depara.few_shot(teacher_model, tmp_path / "data", tmp_path / "teacher")
    options = {"teacher": tmp_path / "teacher", "probe": tmp_path / "probe", **SHORT_RUN}
    model = make_blue_blind_model()
    depara.train(model, tmp_path / "data", tmp_path / "out", **options)
    report = depara.evaluate(tmp_path / "out", tmp_path / "later", model=model)
    assert report.tested == 9
    assert not any(f"{prefix}20" in result.path for result in report.results)


@pytest.mark.parametrize("image_directory", ["images", "."])
def test_a_probe_list_is_relative_to_its_directory_or_to_the_image_root(
    tmp_path, teacher_model, image_directory
):
    (tmp_path / "images").mkdir()
    write_images(tmp_path / image_directory, UNLABELED[:2])
    (tmp_path / "probe.txt").write_text("000.png\n001.png")
    depara.few_shot(teacher_model, DATA, tmp_path / "teacher")
    options = {"teacher": tmp_path / "teacher", "probe": tmp_path / "probe.txt", **SHORT_RUN}
    model = make_blue_blind_model()
    report = depara.train(model, DATA, tmp_path / "out", image_root=tmp_path / "images", **options)
    assert report.unlabeled == 2


def test_the_group_column_also_applies_to_the_probe(tmp_path, teacher_model):
    images = make_blue_pairs(48)
    write_images(tmp_path / "data", [image for image, _ in images])
    write_images(tmp_path / "probe", UNLABELED[:7])
    rows = [
        f"data/{index:03}.png,{label},{'train' if index < 32 else 'test'},tray {index // 4}"
        for index, (_, label) in enumerate(images)
    ]
    (tmp_path / "data.csv").write_text("\n".join(["path,label,split,tray", *rows]))
    rows = [f"probe/{index:03}.png,tray {11 if index < 3 else 20}" for index in range(7)]
    (tmp_path / "probe.csv").write_text("\n".join(["path,tray", *rows]))
    data, teacher = tmp_path / "data.csv", tmp_path / "teacher"
    depara.few_shot(teacher_model, data, teacher, group_column="tray")
    options = {"teacher": teacher, "probe": tmp_path / "probe.csv", "group_column": "tray"}
    report = depara.train(make_blue_blind_model(), data, tmp_path / "out", **options, **SHORT_RUN)
    assert report.unlabeled == 4


def test_teacher_fitted_on_the_holdout_is_refitted_without_it(tmp_path, teacher_model):
    data = shuffle_labels(make_blue_pairs(150))
    depara.few_shot(teacher_model, data, tmp_path / "teacher")
    options = {"teacher": tmp_path / "teacher", "probe": UNLABELED, "flip": False, "epochs": 2}
    report = depara.train(make_blue_blind_model(), data, tmp_path / "student", **options)
    seen = read_seen_digests(tmp_path / "student")
    assert report.tested == len(read_seen_digests(tmp_path / "teacher") - seen) == 30
    assert [x.accuracy for x in report.candidates] == pytest.approx([0.5] * 3, abs=0.2)


@pytest.mark.parametrize("has_lineage", [True, False])
def test_validation_images_do_not_reach_a_frozen_teacher(tmp_path, teacher_model, has_lineage):
    depara.few_shot(teacher_model, DATA, tmp_path / "teacher")
    if not has_lineage:  # as in format version 1
        path = tmp_path / "teacher/depara.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"lineage": {}}))
    options = {"test": TEST, "teacher": tmp_path / "teacher", **SHORT_RUN}
    with patch.object(distillation, "fit_weighted_layers", wraps=fit_weighted_layers) as fit:
        report = depara.train(make_blue_blind_model(), DATA, tmp_path / "student", **options)
    assert len(fit.call_args.args[2].values) == report.images == len(DATA) - report.validated


def test_trained_teacher_removes_its_images_from_the_test_set(tmp_path, teacher_model):
    depara.train(teacher_model, TEST[:20], tmp_path / "teacher", test=DATA, **SHORT_RUN)
    options = {"teacher": tmp_path / "teacher", **SHORT_RUN}
    model = make_blue_blind_model()
    assert depara.train(model, DATA, tmp_path / "a", test=TEST, **options).tested == 20
    with pytest.raises(depara.DeparaError, match="data leakage"):
        depara.train(model, DATA, tmp_path / "b", test=TEST[:20], **options)


@pytest.mark.sweep
def test_interrupted_distillation_resumes_to_the_same_classifier(tmp_path, teacher_model):
    interrupt = make_interrupting_callback("epoch 2/")
    depara.few_shot(teacher_model, DATA, tmp_path / "teacher")
    model = make_blue_blind_model()
    options = {"test": TEST, "teacher": tmp_path / "teacher", "probe": UNLABELED, "epochs": 2}
    expected = depara.train(model, DATA, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        depara.train(model, DATA, tmp_path / "part", progress=interrupt, **options)
    resumed = depara.train(model, DATA, tmp_path / "part", **options)
    assert (resumed.history, resumed.candidates) == (expected.history, expected.candidates)


@pytest.mark.parametrize(
    ("task", "make_pairs"),
    [("regression", make_regression_pairs), ("multilabel", make_multilabel_pairs)],
)
def test_regression_and_multilabel_teachers(tmp_path, teacher_model, task, make_pairs):
    depara.few_shot(teacher_model, make_pairs(60, seed=3), tmp_path / "teacher", task=task)
    probe = [image for image, _ in make_pairs(30, seed=2)]
    options = {"teacher": tmp_path / "teacher", "probe": probe, "task": task, **SHORT_RUN}
    report = depara.train(make_blue_blind_model(), make_pairs(60), tmp_path / "out", **options)
    assert report.candidates[-1].name == "student"
    assert report.candidates[-1].accuracy > 0.5


def test_invalid_teachers_are_usage_errors(tmp_path, teacher_model):
    teacher = tmp_path / "teacher"
    depara.few_shot(teacher_model, [(image, label * 2) for image, label in TEST], teacher)
    model = make_blue_blind_model()
    for output_directory, options in [
        (tmp_path / "out", {"probe": UNLABELED}),
        (tmp_path / "out", {"teacher": teacher}),
        (teacher, {"teacher": teacher, "overwrite": True}),
    ]:
        with pytest.raises(depara.UsageError):
            depara.train(model, DATA, output_directory, **options)
