"""``evaluate``, and the same metrics in the reports of ``few-shot`` and ``train``."""

import json
import re
import shlex
from base64 import b64decode
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from unittest.mock import Mock

import jsonschema
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import depara
from depara.commands.mistakes import compute_occlusion_map
from depara.engine import extraction
from depara.fewshot.saved import build_predictor, load_saved_classifier
from depara.schema import SCHEMA_FILE
from depara.storage.manifests import Decoding
from depara.tasks import Classification, evaluation
from depara.tasks.evaluation import get_presenter
from depara.tasks.metrics import Answer, HeldOutOutputs
from depara_probes import ImageRecord, Sample
from tests.factories import RESNET, make_classification_pairs, write_classes, write_images

DATA = make_classification_pairs(10, signal=0.15)
TEST = make_classification_pairs(12, seed=1, signal=0.15)[:-4]


def fit_classifier(command, data, directory, **options):
    training_options = {"epochs": 2} if command == "train" else {}
    return getattr(depara, command)(RESNET, data, directory, **training_options, **options)


def make_held_out_outputs(labels, outputs):
    entries = tuple(ImageRecord(str(i), "", label=str(label)) for i, label in enumerate(labels))
    task = Classification(tuple(map(str, range(outputs.shape[1]))))
    return HeldOutOutputs(
        task, Sample(entries, (), tuple(entry.name for entry in entries)), outputs
    )


def measure_at_temperature(held_out, temperature):
    return evaluation.compute_metrics(
        held_out, Decoding(classes=held_out.task.classes, temperature=temperature)
    )


@pytest.mark.parametrize("command", ["few_shot", "train"])
def test_metrics_match_predict_and_the_training_report(command, tmp_path):
    fitted = fit_classifier(command, DATA, tmp_path, test=TEST)
    report = depara.evaluate(tmp_path, TEST)
    true_labels = [label for _, label in TEST]
    rows = depara.predict(tmp_path, TEST).predictions
    predicted = [row.label for row in rows]
    assert report.accuracy == pytest.approx(metrics.balanced_accuracy_score(true_labels, predicted))
    assert np.array_equal(report.confusion, metrics.confusion_matrix(true_labels, predicted))
    assert [row.precision or 0 for row in report.per_class] == pytest.approx(
        metrics.precision_score(true_labels, predicted, average=None, zero_division=0)
    )
    error_probabilities = [
        row.probability for row, label in zip(rows, true_labels, strict=True) if row.label != label
    ]
    assert error_probabilities
    assert [row.probability for row in report.mistakes] == pytest.approx(
        sorted(error_probabilities)[::-1]
    )
    assert (fitted.confusion, fitted.accuracy_interval) == (
        report.confusion,
        report.accuracy_interval,
    )
    assert "Learning curve" in fitted.to_html()
    for result in (fitted, report):
        jsonschema.validate(json.loads(result.to_json()), json.loads(SCHEMA_FILE.read_bytes()))


@pytest.mark.parametrize("command", ["few_shot", "train"])
def test_training_images_and_near_duplicates_are_excluded(command, tmp_path):
    noise = make_classification_pairs(10, signal=0)
    unseen = make_classification_pairs(20, seed=1, signal=0)
    fit_classifier(command, noise, tmp_path, test=unseen[:6])
    near_duplicates = [((image[:, ::-1] * 0.9).astype(np.uint8), label) for image, label in noise]
    report = depara.evaluate(tmp_path, noise + near_duplicates + unseen)
    assert report.left_out["exact copy"] == len(noise)
    assert report.left_out["near-copy"] >= 0.9 * len(near_duplicates)
    assert report.accuracy_interval[0] < 1 / 3 < report.accuracy_interval[1]
    assert "training images (30)" in str(report)
    assert not report.skipped


def test_the_learning_curve_of_shuffled_labels_stays_at_chance(tmp_path):
    curve = depara.few_shot(
        RESNET, make_classification_pairs(40, signal=0), tmp_path
    ).learning_curve
    assert [point.images for point in curve] == [15, 30, 60, 120]
    assert np.mean([point.accuracy for point in curve]) == pytest.approx(1 / 3, abs=0.08)


def test_images_in_training_groups_are_excluded(cli):
    write_images(Path("images"), [image for image, _ in TEST])
    rows = [f"images/{i:03}.png,{label},p{i % 15}\n" for i, (_, label) in enumerate(TEST[:30])]
    for name, count in [("some.csv", 9), ("all.csv", 30)]:
        Path(name).write_text("path,label,group\n" + "".join(rows[:count]))
    depara.few_shot(RESNET, "some.csv", "run")
    report = depara.evaluate("run", "all.csv")
    assert (report.left_out, report.tested) == ({"exact copy": 9, "same group": 9}, 12)
    assert "p14" not in report.to_json()


def test_a_second_evaluation_reads_cached_features(tmp_path, monkeypatch):
    depara.few_shot(RESNET, DATA, tmp_path / "run")
    fit_classifier("train", DATA, tmp_path / "other")
    expected = depara.evaluate(tmp_path / "run", TEST, cache=False).results
    depara.evaluate(tmp_path / "run", TEST[:20])
    compute_request = Mock(wraps=extraction.compute_request)
    monkeypatch.setattr(extraction, "compute_request", compute_request)

    def count_extracted_images(directory):
        compute_request.reset_mock()
        results = depara.evaluate(tmp_path / directory, TEST).results
        counts = [len(call.args[1].images.pixels) for call in compute_request.mock_calls]
        return sum(counts[1:]), results  # the first is the image that identifies the model

    assert count_extracted_images("run")[0] == len(TEST) - 20
    count, results = count_extracted_images("run")
    assert count == 0
    assert [row.probability for row in results] == pytest.approx(
        [row.probability for row in expected], abs=1e-4
    )
    assert count_extracted_images("other")[0] == len(TEST)


def test_pictures_show_the_region_that_causes_a_mistake(tmp_path):
    depara.few_shot(f"{RESNET},layer=conv1", make_classification_pairs(10), tmp_path)
    test = make_classification_pairs(4, seed=1)
    test[0] = test[0][0], "c1"
    report = depara.evaluate(tmp_path, test, pictures=True)
    tiles = re.findall(r'data:image/jpeg;base64,([^"]+)', report.to_html())
    assert len(tiles) == 2 * len(report.mistakes) > 0
    assert {Image.open(BytesIO(b64decode(tile))).size for tile in tiles} == {(192, 192)}
    assert "image/jpeg" not in depara.evaluate(tmp_path, test).to_html() + report.to_json()

    pixels = np.full((32, 32, 3), 128, np.uint8)
    pixels[:9, -9:] = 255, 0, 0
    answer = Answer(path="", label="c1", predicted="c0")
    evidence = compute_occlusion_map(
        pixels, answer, build_predictor(load_saved_classifier(tmp_path))
    )
    row, column = np.unravel_index(evidence.argmax(), evidence.shape)
    assert row < 2 < 4 < column


def test_invalid_data_gives_a_clear_error(cli):
    write_classes(Path("data"), DATA)
    write_classes(Path("more"), make_classification_pairs(2, classes=4, seed=3))
    depara.few_shot(RESNET, "data", "run")
    assert "Test on other images" in cli("evaluate", "run", "--data", "data", code=1).stderr
    assert "lacks: c3" in cli("evaluate", "run", "--data", "more", code=1).stderr
    assert "no saved classifier" in cli("evaluate", "data", "--data", "data", code=1).stderr


def test_format_1_classifier_warns_of_possible_data_leakage():
    samples = Path(__file__).parents[1] / "stored" / "1"
    backbone = f"py:tests.factories:make_network,size=32,weights={samples}/backbone.safetensors"
    assert not depara.evaluate(samples / "ridge", TEST, model=backbone).knows_its_images


def test_one_image_of_a_class_widens_the_interval():
    labels = [0] * 200 + [1]
    actual = measure_at_temperature(make_held_out_outputs(labels, np.eye(3)[labels]), temperature=1)
    assert (actual.accuracy, actual.untested) == (pytest.approx(1), ("2",))
    assert actual.accuracy_interval[0] < 0.55


def test_the_interval_covers_the_true_accuracy():
    rng = np.random.default_rng(0)
    recalls = np.array([0.95, 0.8, 0.6])
    labels = np.repeat([0, 1, 2], [60, 15, 5])
    covered = []
    for _ in range(200):
        predicted = np.where(rng.random(80) < recalls[labels], labels, (labels + 1) % 3)
        low, high = measure_at_temperature(
            make_held_out_outputs(labels, np.eye(3)[predicted]), 1
        ).accuracy_interval
        covered.append(low <= recalls.mean() <= high)
    assert np.mean(covered) >= 0.92


def test_calibration_error_detects_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(3000, 3))
    held_out = make_held_out_outputs(
        (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), logits
    )
    well_calibrated, overconfident = (
        measure_at_temperature(held_out, temperature).calibration for temperature in (1, 0.25)
    )
    assert well_calibrated.error < 0.03 < 0.15 < overconfident.error
    assert well_calibrated.log_loss < overconfident.log_loss


def test_tables_are_truncated_for_many_classes():
    rng = np.random.default_rng(0)
    actual = measure_at_temperature(
        make_held_out_outputs(np.arange(400) % 100, rng.normal(size=(400, 100))), 1
    )
    presenter = get_presenter(actual.task)
    assert [
        len(table.rows)
        for table in (presenter.build_summary_table(actual), *presenter.build_error_tables(actual))
    ] == [
        30,
        10,
        10,
    ]


@pytest.mark.sweep
def test_next_commands_chain_from_ranking_to_export(cli, tmp_path):
    write_classes(tmp_path / "my data/train", make_classification_pairs(15, signal=0.7))
    write_classes(tmp_path / "my data/test", make_classification_pairs(5, seed=1, signal=0.7))
    arguments = ["rank-models", RESNET, "--target-data", tmp_path / "my data"]
    commands = []
    while arguments:
        commands.append(arguments[0])
        assert len(commands) < 8
        html_flags = (
            ["--html", "page.html"] if arguments[0] in ("few-shot", "train", "evaluate") else []
        )
        epoch_flags = ["--epochs", 2] if arguments[0] == "train" else []
        stdout = cli(*arguments, *html_flags, *epoch_flags).stdout
        arguments = shlex.split(stdout.partition("Next: ")[2])[1:]
        assert not html_flags or str(tmp_path) not in Path("page.html").read_text()
    assert commands[-1] == "export"
    assert "evaluate" in commands
    assert Path("model.onnx" if find_spec("onnxruntime") else "model.pt2").exists()


def test_a_classifier_at_chance_gets_no_next_command(tmp_path):
    noise, test = (make_classification_pairs(12, seed=seed, signal=0) for seed in (0, 1))
    write_classes(tmp_path / "train", noise)
    fitted = depara.few_shot(RESNET, tmp_path / "train", tmp_path / "run")
    evaluation = depara.evaluate(tmp_path / "run", test)
    assert [report.build_view().next_command for report in (fitted, evaluation)] == ["", ""]
