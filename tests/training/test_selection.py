"""The choice between the frozen and the fine-tuned classifier."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

import depara
from depara.storage.directories import read_manifest
from depara.tasks.classification import Classification
from depara.tasks.labels import Labels
from depara.training.candidates import compute_label_correlation, select_best_indices
from tests.factories import (
    RESNET,
    make_classification_pairs,
    make_images,
    make_interrupting_callback,
    make_model_spec,
    make_multilabel_pairs,
    make_network,
    make_regression_pairs,
)

DATA = make_classification_pairs(14, signal=0.3)
TEST = make_classification_pairs(10, seed=1, signal=0.3)


def make_blue_pairs(count, seed=0):
    """Generate images whose class shows only in the blue channel."""
    images = make_images(count, seed)
    images[..., 2] //= 2
    images[::2, ..., 2] += 128
    return [(image, "ab"[index % 2]) for index, image in enumerate(images)]


def make_blue_blind_model():
    """Build a model that ignores the blue channel until it is trained."""
    spec = make_model_spec()
    spec.module.stem.weight.data[:, 2] = 0
    return spec


def shuffle_labels(pairs, seed=0):
    images, labels = zip(*pairs, strict=True)
    return list(zip(images, np.random.default_rng(seed).permutation(labels), strict=True))


def read_weights(directory):
    return safetensors.torch.load_file(next(directory.glob("*.safetensors")))


def compute_accuracy(directory, pairs, model):
    predictions = depara.predict(directory, pairs, model=model).predictions
    return np.mean([row.label == label for row, (_, label) in zip(predictions, pairs, strict=True)])


def test_frozen_classifier_is_kept_if_training_destroys_the_features(tmp_path):
    model = make_model_spec()
    report = depara.train(model, DATA, tmp_path / "a", test=TEST, epochs=2, lr=0.05)
    few_shot = depara.few_shot(model, DATA, tmp_path / "b", test=TEST)
    assert (report.kept, report.frozen.gain) == ("frozen", 0)
    assert report.accuracy == pytest.approx(few_shot.accuracy, abs=0.04)
    assert report.accuracy == pytest.approx(compute_accuracy(tmp_path / "a", TEST, model))
    assert torch.equal(
        read_weights(tmp_path / "a")["backbone.stem.weight"], make_network().stem.weight
    )
    assert "Kept the frozen classifier" in report.build_view().conclusion


def test_tuned_classifier_is_kept_if_it_is_better(tmp_path):
    model = make_blue_blind_model()
    test = make_blue_pairs(40, seed=1)
    report = depara.train(model, make_blue_pairs(70), tmp_path, test=test, epochs=6, lr=0.004)
    assert (report.kept, report.validated) == ("tuned", 10)
    assert report.frozen.accuracy < 0.7 < 0.9 < report.accuracy
    assert report.frozen.gain == pytest.approx(report.accuracy - report.frozen.accuracy)
    assert report.accuracy == pytest.approx(compute_accuracy(tmp_path, test, model))
    assert json.loads((tmp_path / "depara.json").read_bytes())["layers"]


def test_test_labels_do_not_affect_the_saved_classifier(tmp_path):
    for name, test in ("a", TEST), ("b", shuffle_labels(TEST)):
        depara.train(make_model_spec(), DATA, tmp_path / name, test=test, epochs=2)
    first, second = (json.loads((tmp_path / name / "depara.json").read_bytes()) for name in "ab")
    assert first["linear"].pop("accuracy") > second["linear"].pop("accuracy")
    assert first == second


def test_reported_accuracies_are_at_chance_on_shuffled_labels(tmp_path):
    reports = [
        depara.train(
            make_model_spec(),
            shuffle_labels(make_classification_pairs(50, seed=seed), seed),
            tmp_path / str(seed),
            epochs=2,
            lr=0.004,
            flip=False,
        )
        for seed in range(5)
    ]
    assert np.mean([x.accuracy for x in reports]) == pytest.approx(1 / 3, abs=0.09)
    assert np.mean([x.frozen.accuracy for x in reports]) == pytest.approx(1 / 3, abs=0.09)
    assert not any(report.frozen.is_clear for report in reports)


def test_interrupted_run_predicts_with_the_frozen_classifier(tmp_path):
    interrupt = make_interrupting_callback("epoch 2/")
    model = make_model_spec()
    options = {"test": TEST, "epochs": 2, "lr": 0.05}
    with pytest.raises(KeyboardInterrupt):
        depara.train(model, DATA, tmp_path, progress=interrupt, **options)
    with pytest.warns(depara.DeparaWarning, match="unfinished"):
        accuracy = compute_accuracy(tmp_path, TEST, model)
    assert depara.train(model, DATA, tmp_path, **options).frozen.accuracy == pytest.approx(accuracy)


def test_keep_tuned_saves_the_trained_network_with_its_linear_head(tmp_path):
    model = make_model_spec()
    report = depara.train(model, DATA, tmp_path, test=TEST, epochs=2, lr=0.05, keep="tuned")
    assert report.kept == "tuned"
    assert report.accuracy < report.frozen.accuracy
    assert report.accuracy == pytest.approx(compute_accuracy(tmp_path, TEST, model))


@pytest.mark.parametrize(
    ("task", "make_pairs"),
    [("regression", make_regression_pairs), ("multilabel", make_multilabel_pairs)],
)
def test_reported_metric_is_that_of_the_saved_classifier(tmp_path, task, make_pairs):
    model = make_model_spec()
    test = make_pairs(30, seed=1)
    report = depara.train(model, make_pairs(70), tmp_path, test=test, task=task, epochs=2)
    assert [candidate.name for candidate in report.candidates] == ["frozen", "tuned"]
    evaluation = depara.evaluate(tmp_path, test, model=model)
    assert 0.7 < report.accuracy == pytest.approx(evaluation.accuracy, abs=1e-3)


def test_frozen_classifier_is_independent_of_row_order(tmp_path, monkeypatch):
    monkeypatch.setattr("depara.training.candidates.MAX_IMAGES", 40)
    pairs = make_regression_pairs(100)
    options = {"task": "regression", "epochs": 1, "flip": False}
    unsorted, ordered = (
        depara.train(make_model_spec(), data, tmp_path / name, **options).frozen
        for name, data in (("a", pairs), ("b", sorted(pairs, key=lambda pair: pair[1])))
    )
    assert 0.5 < ordered.accuracy == pytest.approx(unsorted.accuracy, abs=1e-3)


@pytest.mark.parametrize(("image_count", "expected_index"), [(30, 1), (300, 0)])
def test_few_validation_images_select_by_correlation_and_many_by_accuracy(
    image_count, expected_index
):
    labels = Labels(Classification(("a", "b")), np.arange(image_count) % 2, np.arange(image_count))
    signs = 2 * labels.targets - 1
    position = np.arange(image_count)[:, None] % 30
    barely_right = signs * np.where(position < 2, -1, np.where(position < 10, 1, 0.01))
    clearly_right = signs * np.where(position < 3, -0.01, 1)
    assert labels.compute_metric(barely_right) > labels.compute_metric(clearly_right)
    assert select_best_indices([barely_right, clearly_right], labels)[0] == expected_index
    assert compute_label_correlation(3 * signs + 1, labels) == pytest.approx(1)


def test_a_class_of_two_images_does_not_cost_the_frozen_candidate(tmp_path):
    pairs = [*DATA, *((image, "rare") for image in make_images(2, seed=9))]
    report = depara.train(make_model_spec(), pairs, tmp_path, epochs=1)
    assert (report.candidates[0].name, report.untested) == ("frozen", ("rare",))


def test_a_trained_backbone_is_not_calibrated_on_its_training_images(tmp_path):
    options = {"test": make_regression_pairs(10, seed=1), "task": "regression", "epochs": 1}
    pairs = make_regression_pairs(30)
    depara.train(RESNET, pairs, tmp_path / "first", **options)
    with pytest.warns(depara.DeparaWarning, match="stays frozen"):
        report = depara.train(tmp_path / "first", pairs, tmp_path / "second", **options)
    assert (report.kept, report.regression.coverage) == ("frozen", None)


def test_a_resumed_run_records_the_near_duplicates_among_new_test_images(tmp_path):
    interrupt = make_interrupting_callback("epoch 2/")
    with pytest.raises(KeyboardInterrupt):
        depara.train(RESNET, DATA, tmp_path, test=TEST, epochs=2, progress=interrupt)
    fingerprints = read_manifest(tmp_path).lineage.fingerprints
    image, label = DATA[0]
    depara.train(RESNET, DATA, tmp_path, test=[*TEST, (image ^ 1, label)], epochs=2)
    assert len(read_manifest(tmp_path).lineage.fingerprints) == len(fingerprints) + 1
