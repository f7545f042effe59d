import copy
import csv
import errno
import io
import json
import os
import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from sklearn.model_selection import cross_val_score

import depara
from depara.core.model_metadata import Layer
from depara.engine.pipeline import open_engine
from depara.engine.requests import ImageBatch, Job, Pooled
from depara.exporting.encoder import pool_head_features
from depara.fewshot import saved
from depara.fewshot.classifier import build_feature_request, get_pooled_columns
from depara.options.common import ClusterOptions
from tests.factories import (
    RESNET,
    VIT,
    make_classification_pairs,
    make_images,
    make_model_spec,
    write_classes,
    write_images,
)

TRAIN = make_classification_pairs(6)
TEST = make_classification_pairs(4, seed=1)
METHODS = [{}, {"method": "capm"}, {"method": "capm", "units": "unpooled"}]


@pytest.mark.parametrize("options", METHODS)
def test_saved_classifier_reproduces_reported_accuracy(tmp_path, options):
    test = make_classification_pairs(8, seed=1, signal=0.1)
    report = depara.few_shot(make_model_spec(), TRAIN, tmp_path, test=test, **options)
    predictions = depara.predict(tmp_path, test, model=make_model_spec()).predictions
    is_correct = [row.label == label for row, (_, label) in zip(predictions, test, strict=True)]
    assert report.accuracy == pytest.approx(np.mean(is_correct))
    assert report.accuracy > 0.4
    assert [sum(row.probabilities) for row in predictions] == pytest.approx([1] * 24, abs=1e-4)
    assert (report.capm is not None) == bool(options)


@pytest.mark.parametrize("options", METHODS[:2])
def test_random_labels_give_chance_accuracy_and_low_confidence(tmp_path, options):
    report = depara.few_shot(
        make_model_spec(), make_classification_pairs(30, signal=0), tmp_path, **options
    )
    assert (report.held_out, report.tested) == ("cross-validation", 90)
    assert report.accuracy < 0.48
    predictions = depara.predict(
        tmp_path, make_images(20, seed=3), model=make_model_spec()
    ).predictions
    assert np.mean([row.probability for row in predictions]) < 0.5


def test_training_images_are_excluded_from_test_set(tmp_path):
    report = depara.few_shot(make_model_spec(), TRAIN, tmp_path, test=TEST + TRAIN[:3])
    assert (report.tested, len(report.skipped)) == (12, 3)


@pytest.mark.parametrize(
    ("data", "test", "message"),
    [
        (TRAIN[::3], None, "only one class, 'c0'"),
        (TRAIN[:7], None, "'c1' has 2"),
        (TRAIN, [(TEST[0][0], "wren")], "training lacks: wren"),
        (TRAIN, TRAIN, "is a training image"),
    ],
)
def test_invalid_data_raises_and_writes_nothing(tmp_path, data, test, message):
    with pytest.raises(depara.DeparaError, match=message):
        depara.few_shot(make_model_spec(), data, tmp_path / "out", test=test)
    assert not (tmp_path / "out").exists()


def test_estimator_follows_scikit_learn_api(tmp_path):
    images = np.stack([image for image, _ in TRAIN])
    labels = np.array([2, 10, 33] * 6)
    classifier = depara.FewShotClassifier(RESNET)
    assert cross_val_score(classifier, images, labels, cv=2).mean() > 0.8
    classifier.fit(images, labels).save(tmp_path)
    assert classifier.classes_.tolist() == [2, 10, 33]
    assert classifier.predict(images).tolist() == labels.tolist()
    assert depara.predict(tmp_path, images[:2]).predictions[1].label == "10"


def test_estimator_loads_backbone_once_per_fit(monkeypatch):
    classifier = depara.FewShotClassifier(RESNET).fit(TRAIN)
    load_mock = Mock(wraps=saved.load_model)
    monkeypatch.setattr(saved, "load_model", load_mock)
    first = classifier.predict_proba(TEST)
    np.testing.assert_array_equal(classifier.predict_proba(TEST), first)
    assert load_mock.call_count == 1
    np.testing.assert_array_equal(copy.deepcopy(classifier).predict_proba(TEST), first)
    assert classifier.fit(make_classification_pairs(4, classes=2)).predict_proba(TEST).shape == (
        12,
        2,
    )


def test_few_shot_and_predict_commands(cli, tmp_path):
    renamed = [(image, "=1+1" if label == "c0" else label) for image, label in TRAIN]
    write_classes(tmp_path / "data", renamed)
    torch.save(timm.create_model("test_resnet").state_dict(), "own.pt")
    command = "few-shot", "--model", "test_resnet,weights=own.pt,size=32", "--data", "data"
    assert "--out runs/a-tuned\n" in cli(*command, "--out", "runs/a").stdout
    (tmp_path / "runs/a/notes.txt").write_text("mine")
    assert "--overwrite" in cli(*command, "--out", "runs/a", code=1).stderr
    assert (
        "units kept" in cli(*command, "--out", "runs/a", "--overwrite", "--method", "capm").stdout
    )
    assert len(list((tmp_path / "runs/a").iterdir())) == 3

    (tmp_path / "data/c1/broken.png").write_text("no image")
    result = cli("predict", "runs/a", "data", "--csv", "-")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert (len(rows), rows[0]["path"], rows[0]["label"]) == (18, "'=1+1/000.png", "'=1+1")
    assert "broken.png" in result.stderr

    shutil.copy("own.pt", "moved.pt")
    torch.save(timm.create_model("test_resnet").state_dict(), "own.pt")
    assert "not those that" in cli("predict", "runs/a", "data", code=1).stderr
    cli(
        "predict",
        "runs/a",
        "data/c2/000.png",
        "data/c1/broken.png",
        "--model",
        "test_resnet,weights=moved.pt",
    )


def test_manifest_with_code_corruption_or_newer_version_is_rejected(tmp_path):
    depara.few_shot(RESNET, TRAIN, tmp_path)
    manifest = json.loads((tmp_path / "depara.json").read_text())
    for change, message in [
        ({"model": "py:os:abort"}, "built by code"),
        ({"weights": "../other.safetensors"}, "damaged"),
        ({"format_version": 99}, "Upgrade"),
    ]:
        (tmp_path / "depara.json").write_text(json.dumps(manifest | change))
        with pytest.raises(depara.DeparaError, match=message):
            depara.predict(tmp_path, make_images(1))


def test_group_in_both_splits_is_rejected(tmp_path):
    write_images(tmp_path, make_images(8))
    rows = (f"{i:03}.png,c{i % 2},g{i % 3},{'test' if i > 5 else 'train'}" for i in range(8))
    (tmp_path / "data.csv").write_text("\n".join(["path,label,group,split", *rows]))
    with pytest.raises(depara.DeparaError, match="in a training group"):
        depara.few_shot(RESNET, tmp_path / "data.csv", tmp_path / "out")


def test_layer_key_cuts_the_model(tmp_path):
    report = depara.few_shot(make_model_spec(layer="blocks.0"), TRAIN, tmp_path)
    assert len(report.layers) > 1
    assert list(report.layers)[-1] == "blocks.0"
    assert len(depara.predict(tmp_path, TEST, model=make_model_spec()).predictions) == len(TEST)


@pytest.mark.parametrize("model", [RESNET, VIT])
def test_feature_counts_match_the_extraction(model):
    images = ImageBatch(tuple(make_images(2)), ("a", "b"))
    job = Job(
        depara.model_spec(model), "candidates", (build_feature_request(images), Pooled(images))
    )
    with open_engine(ClusterOptions(), cache=False) as engine:
        extraction = engine.extract(job)
    layers = extraction.metadata.layers
    statistics, pooled = extraction.values.values()
    for name, features in statistics.items():
        layer = layers[name]
        channel_count = layer.shape[0 if layer.layout == "channels-first" else -1]
        statistic_count = 2 * channel_count if layer.grid_size else 0
        assert features.shape[1] == pooled[name].shape[1] + statistic_count
        np.testing.assert_allclose(
            get_pooled_columns(features, layers[name]), pooled[name], atol=1e-5
        )


def test_statistics_are_mean_deviation_and_central_mean():
    layer = Layer(name="x", shape=(1, 4, 4), layout="channels-first", parameters=0, macs=0)
    output = torch.zeros(1, 1, 4, 4)
    output[..., 1:3, 1:3] = 4
    assert pool_head_features(output, layer)[0].tolist() == pytest.approx([1, 3**0.5, 4])


def test_estimator_indexes_pandas_columns_by_position():
    frame = pd.DataFrame(TRAIN, columns=["image", "label"]).sample(frac=1, random_state=0)
    classifier = depara.FewShotClassifier(RESNET).fit(frame.image, frame.label)
    assert classifier.predict(frame.image).tolist() == frame.label.tolist()
    float_labels = frame.label.str[1].astype(float)
    assert classifier.fit(frame.image, float_labels).classes_.tolist() == [0.0, 1.0, 2.0]
    with pytest.raises(depara.UsageError, match="column of images"):
        classifier.fit(frame, frame.label)


def test_classifier_is_saved_without_flock_and_chmod(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    monkeypatch.setattr(os, "chmod", Mock(side_effect=OSError(errno.EPERM, "Not permitted")))
    depara.few_shot(RESNET, TEST, tmp_path / "out")
    depara.few_shot(RESNET, TRAIN, tmp_path / "out", overwrite=True)
    assert len(list((tmp_path / "out").iterdir())) == 2
    assert len(depara.predict(tmp_path / "out", TEST).predictions) == len(TEST)


def test_noncommercial_license_is_reported_and_stored(tmp_path, monkeypatch):
    licenses = {"test_resnet": "cc-by-nc-4.0"}
    monkeypatch.setattr("depara.fewshot.classifier.get_licenses", lambda *_: licenses)
    report = depara.few_shot(RESNET, TRAIN, tmp_path)
    assert "cc-by-nc-4.0" in str(report)
    assert json.loads((tmp_path / "depara.json").read_text())["licenses"] == licenses


def test_estimator_returns_original_labels():
    pairs = make_classification_pairs(5)
    labels = np.array(["cafe\u0301", "b", "c"] * 5)
    images = [image for image, _ in pairs]
    classifier = depara.FewShotClassifier(RESNET).fit(images, labels[:, None])
    assert classifier.predict(images).tolist() == labels.tolist()


def test_estimator_fits_every_row_and_rejects_a_missing_label(tmp_path):
    paths = [tmp_path / f"{'train' if n % 5 else 'test'}_{n}.png" for n in range(len(TRAIN))]
    for path, (image, _) in zip(paths, TRAIN, strict=True):
        Image.fromarray(image).save(path)
    labels = [label for _, label in TRAIN]
    classifier = depara.FewShotClassifier(RESNET)
    assert classifier.fit(paths, labels).report_.images == len(TRAIN)
    assert classifier.fit(TRAIN, labels).report_.images == len(TRAIN)
    with pytest.raises(depara.DeparaError, match="Item 1 has no label"):
        classifier.fit(paths, [labels[0], None, *labels[2:]])
