"""``--intent few-shot``: the ranking of whole classifiers, and the one that ``--out`` saves."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import cross_val_predict

import depara
from depara.engine import extraction
from depara.fewshot import classifier
from depara.models import loading
from depara.ranking import classifiers, search
from depara.ranking.zoo import REFERENCE_ENCODER
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    make_classification_pairs,
    make_images,
    make_model_spec,
    make_multilabel_pairs,
    make_regression_pairs,
    write_classes,
)
from tests.ranking.fake_models import FakeModels, rank_on_shuffled_labels

PAIRS = make_classification_pairs(12, signal=0.25)
MANY_PAIRS = make_classification_pairs(100, signal=0.5)
MODELS = [RESNET, EFFICIENTNET]


def run_next_command(cli, output):
    (line,) = (line for line in output.splitlines() if line.startswith("Next: depara "))
    return cli(*shlex.split(line)[2:]).stdout


@pytest.mark.parametrize(
    ("options", "intent"),
    [
        ({}, "few-shot"),
        ({"intent": "linear"}, "linear"),
        ({"layers": "all"}, "linear"),
        ({"layers": "last"}, "linear"),
        ({"method": "ridge"}, "linear"),
        ({"method": "knn"}, None),
    ],
)
def test_few_shot_is_the_default_unless_options_select_single_layers(options, intent):
    report = depara.rank_models([make_model_spec()], target_data=PAIRS, **options)
    assert report.settings.intent == intent
    assert (report.ranking[0].head_parameters > 0) == (intent == "few-shot")


@pytest.mark.parametrize(
    "options",
    [
        {"intent": "few-shot", "layers": "all"},
        {"intent": "few-shot", "method": "knn"},
        {"intent": "linear", "out": "run"},
        {"backbones": 2},
        {"backbones": 3, "out": "run"},
        {"backbones": 2, "out": "run", "max_params": "5M"},
        {"backbones": 2, "out": "run", "intent": "finetune"},
        {"runtime": "torch"},
    ],
)
def test_conflicting_options_are_refused(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(depara.UsageError):
        depara.rank_models(MODELS, target_data=PAIRS, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "task", "field"),
    [
        (PAIRS, "classification", "probability"),
        (make_regression_pairs(40), "regression", "label"),
        (make_multilabel_pairs(40), "multilabel", "probabilities"),
    ],
)
def test_saved_winner_equals_the_classifier_of_few_shot(data, task, field, tmp_path):
    report = depara.rank_models(MODELS, target_data=data, task=task, out=tmp_path / "ranked")
    best = report.ranking[0]
    fit = depara.few_shot(best.model, data, tmp_path / "fitted", task=task)
    assert (report.out.models, report.out.images) == ((best.model,), len(data))
    assert best.layer == list(fit.layers)[-1]
    assert best.accuracy_interval[0] < fit.accuracy <= best.accuracy_interval[1]

    def predict_values(directory):
        predictions = depara.predict(tmp_path / directory, make_images(5, seed=7)).predictions
        return [getattr(prediction, field) for prediction in predictions]

    for actual, expected in zip(predict_values("ranked"), predict_values("fitted"), strict=True):
        assert actual == pytest.approx(expected, rel=0.02, abs=0.02)


def test_no_feature_is_extracted_twice_without_a_cache(monkeypatch, tmp_path):
    compute = extraction.compute_request
    image_counts = []

    def count_images(extractor, request, *arguments):
        image_counts.append(len(request.row_keys))
        return compute(extractor, request, *arguments)

    monkeypatch.setattr(extraction, "compute_request", count_images)
    options = {"cache": False, "out": tmp_path, "backbones": 2}
    report = depara.rank_models(MODELS, target_data=MANY_PAIRS, **options)
    assert image_counts == [200, 200, 100, 100]
    assert report.out.images == 300


def test_ties_go_on_to_all_the_images(fake_models):
    fake_models.signal = {"a": 5, "b": 5, "weak": 1.5, "noise": 0}
    report = depara.rank_models(list(fake_models.signal), target_data=MANY_PAIRS)
    image_counts = {"a": 300, "b": 300, "weak": 200, "noise": 200}
    assert {spec.model: count for spec, count in fake_models.images.items()} == image_counts
    assert {row.model: row.images for row in report.ranking} == image_counts
    assert [row.model for row in report.ranking[2:]] == ["weak", "noise"]
    assert [row.tied for row in report.ranking] == [True, True, False, False]
    assert (report.probe.count, report.cut_short) == (300, False)
    assert report.ranking[1].model in report.build_view().conclusion


def test_images_fixes_the_sample(fake_models):
    report = depara.rank_models(["a", "b"], target_data=MANY_PAIRS, images=60)
    assert set(fake_models.images.values()) == {report.probe.count} == {60}


def test_exhaustive_scores_every_model_on_all_the_images(fake_models):
    fake_models.signal = {"a": 5, "b": 5, "noise": 0}
    report = depara.rank_models(list(fake_models.signal), target_data=MANY_PAIRS, exhaustive=True)
    assert [row.images for row in report.ranking] == [300] * 3


def test_time_limit_keeps_the_first_round_if_the_second_cannot_finish(fake_models):
    fake_models.seconds_per_image = 0.1
    fake_models.signal = {"a": 5}
    report = depara.rank_models(["a"], target_data=MANY_PAIRS, time_limit=30)
    assert fake_models.now < 30
    assert report.has_unused_images
    assert report.ranking[0].images == report.probe.count < 300
    complete = depara.rank_models(["a"], target_data=MANY_PAIRS).ranking[0]
    assert report.ranking[0].head_parameters < complete.head_parameters * 0.8


def test_accuracy_never_increases_with_rank(fake_models):
    fake_models.signal = {f"model{index}": 3 + index / 8 for index in range(10)}
    rows = depara.rank_models(list(fake_models.signal), target_data=MANY_PAIRS).ranking
    for values in ([row.accuracy for row in rows], [row.score for row in rows]):
        assert values == sorted(values, reverse=True)
    assert all(row.accuracy_interval[0] < row.accuracy < row.accuracy_interval[1] for row in rows)


def test_result_is_independent_of_the_features_held_in_memory(fake_models, monkeypatch):
    fake_models.signal = {f"model{index}": 4 for index in range(5)}
    expected = depara.rank_models(list(fake_models.signal), target_data=PAIRS)
    monkeypatch.setattr(search, "_MODELS_IN_MEMORY", 1)
    report = depara.rank_models(list(fake_models.signal), target_data=PAIRS)
    assert (report.ranking, report.pair) == (expected.ranking, expected.pair)


def test_prior_reorders_only_close_scores(fake_models):
    weak, strong = "mobilenetv3_small_100.lamb_in1k", "convnext_tiny.in12k_ft_in1k"

    def rank_with_signal(weak_signal):
        fake_models.signal = {weak: weak_signal, strong: 4, "unknown": 0}
        report = depara.rank_models(list(fake_models.signal), target_data=MANY_PAIRS, images=100)
        return {row.model: row for row in report.ranking}

    rows = rank_with_signal(4)
    assert rows[weak].prior < 0 < rows[strong].prior
    assert rows[weak].prior <= rows["unknown"].prior <= rows[strong].prior
    assert rank_with_signal(12)[weak].rank == 1


def test_layer_in_a_model_cuts_it_and_keeps_the_earlier_layers():
    (row,) = depara.rank_models([make_model_spec(layer="blocks.0")], target_data=PAIRS).ranking
    assert list(row.layers) == ["act", "blocks.0"]


def test_pair_of_independent_models_beats_each(fake_models):
    fake_models.signal = {"a": 4, "b": 4, "noise": 0}
    report = depara.rank_models(list(fake_models.signal), target_data=MANY_PAIRS)
    assert set(report.pair.models) == {"a", "b"}
    assert report.pair.accuracy > report.ranking[0].accuracy
    assert report.pair.macs > report.ranking[0].macs
    assert depara.rank_models(["a"], target_data=PAIRS).pair is None


def test_saved_pair_is_evaluated_with_both_backbones(tmp_path):
    report = depara.rank_models(MODELS, target_data=PAIRS, out=tmp_path, backbones=2)
    assert set(report.out.models) == set(report.pair.models) == set(MODELS)
    manifest_text = (tmp_path / "depara.json").read_text()
    assert all(model.partition(",")[0] in manifest_text for model in MODELS)
    test_pairs = make_classification_pairs(20, seed=1, signal=0.25)
    assert depara.evaluate(tmp_path, test_pairs).accuracy > report.pair.accuracy_interval[0]


def test_baseline_is_logistic_regression_on_dinov2(fake_models):
    fake_models.signal = {REFERENCE_ENCODER.partition(",")[0]: 3, "a": 12, "b": 12, "c": 12}
    report = depara.rank_models([REFERENCE_ENCODER, "a", "b", "c"], target_data=MANY_PAIRS)
    labels = [image.label for image in report.probe.images]
    features = fake_models.features[depara.model_spec(REFERENCE_ENCODER)]
    predictions = cross_val_predict(LogisticRegression(), features, labels, cv=20)
    baseline = json.loads(report.to_json())["baseline"]
    assert baseline["accuracy"] == pytest.approx(
        balanced_accuracy_score(labels, predictions), abs=0.03
    )
    difference = report.ranking[0].accuracy - baseline["accuracy"]
    assert baseline["difference"] == pytest.approx(difference)
    assert 0 < baseline["difference_interval"][0] < difference < baseline["difference_interval"][1]
    assert depara.rank_models(["a"], target_data=PAIRS).baseline is None


def test_baseline_has_the_largest_input_size(fake_models):
    models = [REFERENCE_ENCODER.replace("224", size) for size in ("28", "224", "56")]
    assert depara.rank_models(models, target_data=PAIRS).baseline.model == REFERENCE_ENCODER


def test_baseline_with_fewer_folds_is_extrapolated_to_all_the_images(fake_models, monkeypatch):
    def compute_baseline_accuracy():
        return depara.rank_models([REFERENCE_ENCODER], target_data=PAIRS).baseline.accuracy

    fake_models.signal = {REFERENCE_ENCODER.partition(",")[0]: 8}
    predictions = np.eye(3)[np.arange(len(PAIRS)) % 3]
    monkeypatch.setattr(
        classifiers,
        "predict_baseline",
        lambda _, labels, *__: (
            labels.targets + 2 * predictions * (np.arange(len(PAIRS)) < 12)[:, None]
        ),
    )
    expected_minimum = compute_baseline_accuracy()
    monkeypatch.setattr(classifier, "_MAX_BASELINE_SIZE", 0)
    assert compute_baseline_accuracy() > expected_minimum


@pytest.mark.sweep
def test_difference_from_the_baseline_is_rarely_significant_on_shuffled_labels():
    reports = rank_on_shuffled_labels(runs=150, per_class=40, models=[REFERENCE_ENCODER, "a"])
    intervals = [report.baseline.difference_interval for report in reports]
    assert np.mean([low < 0 < high for low, high in intervals]) > 0.93


def test_missing_pair_is_a_warning(fake_models, tmp_path):
    with pytest.warns(depara.DeparaWarning, match="one backbone"):
        report = depara.rank_models(
            ["a,size=32", "a,size=64"], target_data=PAIRS, out=tmp_path, backbones=2
        )
    assert len(report.out.models) == 1


@pytest.mark.parametrize("index", range(4))
def test_regression_targets_that_are_mostly_zero_are_ranked(fake_models, index):
    pairs = [(image, float(row == index)) for row, (image, _) in enumerate(MANY_PAIRS)]
    report = depara.rank_models(["a", "b"], target_data=pairs, task="regression", time_limit="1h")
    assert report.probe.count == len(pairs)
    assert report.is_at_chance


def test_every_estimate_is_at_chance_on_shuffled_labels():
    models = [REFERENCE_ENCODER, *"abcdefg"]
    reports = rank_on_shuffled_labels(runs=5, per_class=130, models=models)
    assert reports[0].ranking[-1].images < reports[0].probe.count
    for accuracies in (
        [report.ranking[0].accuracy for report in reports],
        [report.pair.accuracy for report in reports],
        [report.baseline.accuracy for report in reports],
    ):
        assert np.mean(accuracies) < 0.53  # the best of 8 would get 0.55
    assert not any(report.build_view().next_command for report in reports)


def test_next_commands_save_and_then_evaluate_the_winner(cli, tmp_path):
    write_classes(tmp_path / "data/train", make_classification_pairs(8))
    write_classes(tmp_path / "data/test", make_classification_pairs(4, seed=1))
    output = cli("rank-models", *MODELS, "--target-data", "data").stdout
    assert output.splitlines()[-1].count(" --") == 2  # --target-data and --out
    (conclusion,) = (line for line in output.splitlines() if line.startswith("Best: "))
    assert all(model in output.splitlines()[-1] for model in MODELS)
    output = run_next_command(cli, output)
    assert conclusion in output  # which includes the estimate
    assert len(list(tmp_path.glob("*/depara.json"))) == 1
    assert output.splitlines()[-1].startswith("Next: depara evaluate")
    run_next_command(cli, output)


def test_next_command_names_an_output_directory_with_a_comma(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = depara.rank_models([RESNET], target_data=PAIRS, out="lr=0.1,size=32")
    arguments = shlex.split(report.build_view().next_command)
    assert arguments[:3] == ["depara", "export", "--model"]
    assert depara.model_spec(arguments[3]).run_directory.samefile("lr=0.1,size=32")


def test_existing_classifier_is_refused_before_any_model_runs(tmp_path, computed_requests):
    depara.rank_models([RESNET], target_data=PAIRS, out=tmp_path)
    computed_requests.clear()
    with pytest.raises(depara.DeparaError, match="overwrite"):
        depara.rank_models([EFFICIENTNET], target_data=PAIRS, out=tmp_path)
    assert computed_requests == []


def test_warm_run_saves_a_pair_without_importing_torch(tmp_path):
    data = write_classes(tmp_path / "data", PAIRS)
    depara.rank_models(MODELS, target_data=data)
    options = f"target_data={str(data)!r}, out={str(tmp_path / 'run')!r}, backbones=2"
    code = f"import sys, depara; str(depara.rank_models({MODELS}, {options}))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_warm_run_under_a_budget_does_not_trace_again(monkeypatch):
    options = {"target_data": PAIRS, "max_params": "1M"}
    expected = depara.rank_models([RESNET], **options).ranking
    monkeypatch.delattr(loading, "infer_metadata")
    assert depara.rank_models([RESNET], **options).ranking == expected


def test_two_sizes_of_one_model_are_paired_with_another_model(tmp_path):
    options = {"target_data": make_classification_pairs(150, classes=2), "backbones": 2}
    with FakeModels(signal={"a": 5, "b": 2}).patch_engine():
        report = depara.rank_models(["a,size=32", "a,size=48", "b"], out=tmp_path, **options)
    assert sorted(model[0] for model in report.out.models) == ["a", "b"]


def test_saving_command_names_no_model_of_the_default_zoo(cli, tmp_path, monkeypatch):
    for module in ("plan", "recommendation"):
        monkeypatch.setattr(f"depara.ranking.{module}.DEFAULT_ZOO", MODELS)
    write_classes(tmp_path / "data", make_classification_pairs(8))
    output = cli("rank-models", "--target-data", "data").stdout
    assert output.splitlines()[-1].startswith("Next: depara rank-models --target-data data --out")
