"""Regression and multi-label models, from training to export."""

import csv
import json
import shlex
from functools import partial
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import timm
import torch
from scipy.special import expit
from sklearn import metrics

import depara
from depara.schema import SCHEMA_FILE
from depara.stats.scaling import Scale
from depara.tasks import Regression
from depara.tasks.evaluation import calibrate_decoding, compute_metrics
from depara.tasks.labels import Labels
from depara.tasks.metrics import HeldOutOutputs, create_uncalibrated_decoding
from depara_probes import ImageRecord, Sample
from tests.factories import (
    NEEDS_ONNX,
    RESNET,
    make_classification_pairs,
    make_multilabel_pairs,
    make_regression_pairs,
    open_onnx_session,
    to_input_tensor,
    write_images,
)

DATA_FACTORIES = {"regression": make_regression_pairs, "multilabel": make_multilabel_pairs}
CLASSES = ("blue", "green", "red")


def fit_classifier(command, task, data, directory, model=RESNET, **options):
    training_options = {"epochs": 2, "flip": False} if command == "train" else {}
    return getattr(depara, command)(
        model, data, directory, task=task, **training_options, **options
    )


def map_labels(pairs, transform):
    return [(image, transform(label)) for image, label in pairs]


def shuffle_labels(pairs, seed=0):
    order = np.random.default_rng(seed).permutation(len(pairs))
    return [(image, pairs[row][1]) for (image, _), row in zip(pairs, order, strict=True)]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """Save a checkpoint. Fine-tuning one needs far fewer epochs than training from scratch."""
    path = tmp_path_factory.mktemp("weights") / "backbone.pt"
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet").state_dict(), path)
    return f"test_resnet,weights={path},size=32"


@pytest.fixture(scope="module")
def get_trained_run(tmp_path_factory, backbone):
    """Return a cached function from (command, task) to the output directory and report."""
    runs = {}

    def get_run(command, task):
        if (command, task) not in runs:
            directory = tmp_path_factory.mktemp("run")
            make_data = DATA_FACTORIES[task]
            runs[command, task] = (
                directory,
                fit_classifier(
                    command, task, make_data(100), directory, backbone, test=make_data(60, 1)
                ),
            )
        return runs[command, task]

    return get_run


parametrize_command = pytest.mark.parametrize("command", ["few_shot", "train"])
parametrize_task = pytest.mark.parametrize("task", DATA_FACTORIES)


@parametrize_command
@parametrize_task
def test_metrics_match_sklearn_on_the_predictions(get_trained_run, command, task):
    directory, training_report = get_trained_run(command, task)
    test = DATA_FACTORIES[task](60, 1)
    report = depara.evaluate(directory, test)
    rows = depara.predict(directory, test).predictions
    if task == "regression":
        targets_and_predictions = [label for _, label in test], [row.label for row in rows]
        expected = (
            metrics.r2_score(*targets_and_predictions),
            metrics.mean_absolute_error(*targets_and_predictions),
        )
        actual = report.accuracy, report.regression.mean_absolute_error
    else:
        true_labels = [[name in label for name in CLASSES] for _, label in test]
        scores = np.array([row.probabilities for row in rows])
        expected = (
            metrics.roc_auc_score(true_labels, scores),
            metrics.average_precision_score(true_labels, scores),
        )
        actual = report.accuracy, report.multilabel.mean_average_precision
        predicted = [[name in row.label for name in CLASSES] for row in rows]
        assert report.multilabel.macro_f1 == pytest.approx(
            metrics.f1_score(true_labels, predicted, average="macro")
        )
    assert actual == pytest.approx(expected, rel=1e-4)
    assert training_report.accuracy == pytest.approx(report.accuracy, abs=1e-4)
    assert report.accuracy_interval[0] > report.task_definition.chance
    for result in (training_report, report):
        jsonschema.validate(json.loads(result.to_json()), json.loads(SCHEMA_FILE.read_bytes()))
    assert "Learning curve" in training_report.to_html()


@parametrize_command
@parametrize_task
def test_shuffled_labels_stay_at_chance(command, task, tmp_path):
    report = fit_classifier(command, task, shuffle_labels(DATA_FACTORIES[task](100)), tmp_path)
    chance = report.task_definition.chance
    assert report.accuracy_interval[0] < chance
    assert report.accuracy < chance + (0.05 if task == "regression" else 0.2)
    evaluation = depara.evaluate(tmp_path, shuffle_labels(DATA_FACTORIES[task](60, 1)))
    assert evaluation.accuracy_interval[0] < chance


def test_test_images_are_scored_on_the_training_scale(get_trained_run):
    directory, _ = get_trained_run("few_shot", "regression")
    scaled_report = depara.evaluate(
        directory, map_labels(make_regression_pairs(60, 1), lambda price: 10 * price)
    )
    assert scaled_report.accuracy < 0
    assert scaled_report.regression.coverage < 0.1
    negative_report = depara.evaluate(
        directory, map_labels(make_regression_pairs(60, 1), lambda price: price - 1e5)
    )
    assert min(row.label for row in negative_report.results) < 0


def test_unskewed_targets_are_not_log_transformed(tmp_path):
    data, test = (
        map_labels(make_regression_pairs(50, seed), lambda x: -1e-6 * np.log(x)) for seed in (0, 1)
    )
    report = fit_classifier("few_shot", "regression", data, tmp_path)
    actual = [row.label for row in depara.predict(tmp_path, test).predictions]
    assert not report.regression.is_logarithmic
    assert metrics.r2_score([label for _, label in test], actual) > 0.7


@parametrize_task
def test_check_passes_the_same_model_and_fails_a_degraded_one(get_trained_run, task, tmp_path):
    test = DATA_FACTORIES[task](60, 1)
    baseline = depara.evaluate(get_trained_run("few_shot", task)[0], test)
    (tmp_path / "baseline.json").write_text(baseline.to_json())
    unchanged = depara.check(baseline, baseline=tmp_path / "baseline.json", min_accuracy=0.6)
    assert unchanged.passed
    assert unchanged.changes[0].before == pytest.approx(baseline.accuracy, abs=1e-4)
    fit_classifier("few_shot", task, shuffle_labels(DATA_FACTORIES[task](40)), tmp_path / "ruined")
    degraded = depara.evaluate(tmp_path / "ruined", test)
    assert not depara.check(degraded, baseline=baseline).passed
    assert not depara.check(degraded, min_accuracy=0.7).passed


def test_check_names_a_class_missing_from_the_model(get_trained_run, tmp_path):
    test = make_multilabel_pairs(60, 1)
    data_without_green = map_labels(
        make_multilabel_pairs(60), lambda names: tuple(set(names) - {"green"})
    )
    fit_classifier("few_shot", "multilabel", data_without_green, tmp_path)
    with pytest.warns(depara.DeparaWarning, match="lacks: green"):
        current = depara.evaluate(tmp_path, test)
    result = depara.check(
        current, baseline=depara.evaluate(get_trained_run("few_shot", "multilabel")[0], test)
    )
    assert [x.candidate for x in result.changes[1:] if x.verdict == "dropped"] == [
        "green",
        "green, at the threshold",
    ]


@parametrize_command
def test_multilabel_training_accepts_a_class_with_one_image(command, tmp_path):
    (image, names), *others = make_multilabel_pairs(40)
    report = fit_classifier(command, "multilabel", [(image, (*names, "zebra")), *others], tmp_path)
    assert report.classes == (*CLASSES, "zebra")
    assert not any(
        "zebra" in x.label
        for x in depara.predict(tmp_path, make_multilabel_pairs(9, 1)).predictions
    )


@pytest.mark.parametrize(
    ("command", "task", "suffix"),
    [
        pytest.param("train", "regression", "onnx", marks=[NEEDS_ONNX, pytest.mark.sweep]),
        pytest.param("few_shot", "regression", "pt2", marks=pytest.mark.sweep),
        pytest.param("few_shot", "multilabel", "onnx", marks=NEEDS_ONNX),
    ],
)
def test_exported_file_matches_predict(get_trained_run, command, task, suffix, tmp_path):
    directory, _ = get_trained_run(command, task)
    path = tmp_path / f"model.{suffix}"
    depara.export(f"{directory},layer=head", path)
    images = [image for image, _ in DATA_FACTORIES[task](8, 2)]
    batch = to_input_tensor(images)
    activation = expit if task == "multilabel" else np.asarray
    if suffix == "onnx":
        session = open_onnx_session(path)
        assert json.loads(session.get_modelmeta().custom_metadata_map["task"]) == task
        actual = session.run(None, {"images": batch.numpy()})[0]
    else:
        actual = activation(torch.export.load(path).module()(batch).detach().numpy())
    expected = [x.probabilities or [x.label] for x in depara.predict(directory, images).predictions]
    np.testing.assert_allclose(actual, expected, rtol=5e-3, atol=2e-3)


@parametrize_task
def test_safetensors_file_has_the_reported_metric(get_trained_run, task, tmp_path):
    directory, training_report = get_trained_run("train", task)
    path = tmp_path / "model.safetensors"
    report = depara.export(directory, path)
    images, labels = zip(*DATA_FACTORIES[task](60, 1), strict=True)
    model = timm.create_model(report.timm.name, **report.timm.options, checkpoint_path=path).eval()
    batch = depara.load_encoder(directory).preprocess(to_input_tensor(images))
    outputs = model(batch).detach().numpy()
    if task == "regression":
        actual = metrics.r2_score(labels, report.scale.unit * np.sinh(outputs.clip(min=0)))
    else:
        actual = metrics.roc_auc_score([[name in x for name in CLASSES] for x in labels], outputs)
    expected = report.accuracy if report.replaces_head else training_report.accuracy
    assert actual == pytest.approx(expected, abs=1e-3)


@parametrize_task
def test_next_commands_chain_from_ranking_to_export(cli, task, backbone):
    images, labels = zip(*DATA_FACTORIES[task](60, signal=0.8), strict=True)
    write_images(Path("images"), images)
    cells = [";".join(label) if task == "multilabel" else label for label in labels]
    rows = "".join(f"images/{i:03}.png,{cell}\n" for i, cell in enumerate(cells))
    Path("data.csv").write_text(f"path,label\n{rows}")
    argv = ["rank-models", backbone, "--target-data", "data.csv", "--task", task]
    commands = []
    while argv and argv[0] != "export":
        commands.append(argv[0])
        assert len(commands) < 8
        epoch_flags = ["--epochs", 3] if argv[0] == "train" else []
        stdout = cli(*argv, *epoch_flags).stdout
        argv = shlex.split(stdout.partition("Next: ")[2])[1:]
    assert argv[0] == "export"
    for _ in range(2):  # the second run replaces its own file
        cli("predict", argv[2].removesuffix(",layer=head"), "images", "--csv", "out.csv")
    header, *csv_rows = csv.reader(Path("out.csv").read_text().splitlines())
    extra_columns = ["low", "high"] if task == "regression" else [f"p({name})" for name in CLASSES]
    assert (header, len(csv_rows)) == (["path", "label", *extra_columns], 60)


def test_invalid_input_gives_a_clear_error(get_trained_run, tmp_path):
    def assert_raises(match, call, *arguments, **options):
        with pytest.raises(depara.DeparaError, match=match):
            call(*arguments, **options)

    fit_regressor = partial(fit_classifier, "few_shot", "regression")
    directory = get_trained_run("few_shot", "regression")[0]
    assert_raises("At least 10 distinct images", fit_regressor, make_regression_pairs(9), tmp_path)
    assert_raises(
        "only one value",
        fit_regressor,
        map_labels(make_regression_pairs(12), lambda _: 3),
        tmp_path,
    )
    assert_raises(
        "needs one class", fit_regressor, make_regression_pairs(12), tmp_path, method="capm"
    )
    assert_raises("R² is undefined", depara.evaluate, directory, make_regression_pairs(1, 5))
    assert_raises(
        "holds a regression model",
        depara.evaluate,
        directory,
        make_classification_pairs(2),
        task="classification",
    )
    multilabel_directory = get_trained_run("few_shot", "multilabel")[0]
    assert_raises(
        "same classes",
        depara.evaluate,
        multilabel_directory,
        map_labels(make_multilabel_pairs(4, 5), lambda _: ("red",)),
    )
    reports = (
        depara.evaluate(directory, make_regression_pairs(9, 5)),
        depara.evaluate(multilabel_directory, make_multilabel_pairs(9, 5)),
    )
    assert_raises("baseline is of multilabel", depara.check, reports[0], baseline=reports[1])


def test_the_interval_of_skewed_labels_covers_the_true_r2():
    rng = np.random.default_rng(0)
    covered = []
    true_r2 = (np.exp(0.5) - 1) / (np.e - 1)  # the signal is half of the log-variance
    for _ in range(100):
        signal, noise = rng.normal(0, 0.5**0.5, (2, 80))
        entries = tuple(ImageRecord(str(i), "", x) for i, x in enumerate(np.exp(signal + noise)))
        task = Regression(scale=Scale(mean=0, deviation=1))
        sample = Sample(entries, (), tuple(entry.name for entry in entries))
        held_out = HeldOutOutputs(task, sample, np.exp(signal + 0.25)[:, None])
        low, high = compute_metrics(held_out, create_uncalibrated_decoding(task)).accuracy_interval
        covered.append(low <= true_r2 <= high)
    assert np.mean(covered) >= 0.9


def test_conclusion_names_classes_with_low_recall(tmp_path):
    report = depara.few_shot(RESNET, DATA_FACTORIES["multilabel"](60, signal=0), tmp_path / "out")
    assert {row.name: row.recall for row in report.per_class}["blue"] < 0.5
    assert "blue" in report.build_view().conclusion.partition("It misses most images of")[2]


def test_one_mistyped_target_does_not_inflate_the_predictions():
    errors = np.random.default_rng(0).normal(0, 0.3, (120, 1))
    errors[0] += np.log(1000)
    task = Regression(scale=Scale(mean=10, deviation=1, unit=1))
    labels = Labels(task, errors, np.arange(120))
    decoding = calibrate_decoding(create_uncalibrated_decoding(task), 0 * errors, labels)
    assert decoding.shift == pytest.approx(0.3**2 / 2, abs=0.015)


def test_check_reproduces_a_cross_validated_auc(tmp_path):
    report = depara.few_shot(RESNET, make_multilabel_pairs(40, signal=0.1), tmp_path)
    overall = depara.check(report, baseline=report).changes[0]
    assert overall.before == overall.after == pytest.approx(report.accuracy)


def test_chance_counts_only_the_tested_classes(tmp_path):
    depara.few_shot(RESNET, make_classification_pairs(5), tmp_path)
    pairs = [pair for pair in make_classification_pairs(5, seed=1) if pair[1] != "c2"]
    report = depara.evaluate(tmp_path, pairs)
    assert report.chance == 0.5
    assert report.model_copy(update={"accuracy_interval": (0.4, 0.6)}).is_at_chance
