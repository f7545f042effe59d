"""``check`` on evaluations, and on rankings of damaged weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import depara
from depara.commands.check_evaluation import is_significant_drop
from depara.reports.provenance import SkippedImage
from depara.tasks.metrics import TestedImage as Result
from tests.factories import (
    make_classification_pairs,
    make_model_spec,
    make_multilabel_pairs,
    make_network,
)

TEST = make_classification_pairs(15, seed=1)


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("good")
    depara.few_shot(make_model_spec(), make_classification_pairs(8), directory, cache=False)
    return depara.evaluate(directory, TEST, model=make_model_spec())


def with_results(report, is_right, *, classes=10, group_size=1):
    """Copy ``report`` with synthetic results. Consecutive groups cycle through the classes."""
    results = [
        Result(
            path=f"{i}.png",
            digest=str(i),
            group=i // group_size,
            label=(label := f"c{i // group_size % classes}"),
            predicted=label if right else "other",
            probability=0.9,
        )
        for i, right in enumerate(is_right)
    ]
    return report.model_copy(update={"results": results})


def get_unmet_conditions(report, baseline, **options):
    conditions = depara.check(report, baseline=baseline, **options).conditions
    return [condition.name for condition in conditions if not condition.met]


def test_swapped_labels_fail_and_a_new_sample_passes(evaluation, cli):
    Path("baseline.json").write_text(evaluation.to_json())
    swap = {"c0": "c1", "c1": "c0", "c2": "c2"}
    swapped = [(image, swap[label]) for image, label in make_classification_pairs(8)]
    for name, data, code in [
        ("swapped", swapped, 3),
        ("resampled", make_classification_pairs(8, seed=2), 0),
    ]:
        depara.few_shot(make_model_spec(), data, name)
        Path("now.json").write_text(depara.evaluate(name, TEST, model=make_model_spec()).to_json())
        cli("check", "now.json", "--min-accuracy", 0.8, code=code)
        output = cli("check", "now.json", "--baseline", "baseline.json", code=code).stdout
        assert ("c0, c1" in output) == bool(code)


def test_one_class_regression_fails_despite_higher_overall_accuracy(evaluation):
    index = np.arange(400)
    before = index // 10 % 8 > 0
    after = index % 10 > 0
    assert after.mean() > before.mean()
    assert get_unmet_conditions(
        with_results(evaluation, after), with_results(evaluation, before)
    ) == ["no class's recall clearly dropped"]


def test_small_recall_drops_fail_only_with_zero_tolerance(evaluation):
    index = np.arange(1000)
    before, after = (
        with_results(evaluation, (index % 10 != boundary) | (index >= 200)) for boundary in (0, 1)
    )
    assert get_unmet_conditions(after, before) == []
    assert get_unmet_conditions(after, before, tolerance=0) == ["no class's recall clearly dropped"]


def test_a_small_steady_drop_fails_unless_it_is_tolerated(evaluation):
    before, after = (with_results(evaluation, np.arange(1000) >= boundary) for boundary in (0, 10))
    assert get_unmet_conditions(after, before) == ["the accuracy has not clearly dropped"]
    assert get_unmet_conditions(after, before, tolerance=0.02) == []
    assert get_unmet_conditions(before, after) == []


def test_the_images_of_a_group_count_once(evaluation):
    for group_size, fails in [(1, True), (20, False)]:
        before, after = (
            with_results(evaluation, np.arange(400) >= boundary, group_size=group_size)
            for boundary in (0, 20)
        )
        assert bool(get_unmet_conditions(after, before)) == fails


@pytest.mark.parametrize("sizes", [[1], [1, 2, 3]], ids=["exact", "resampled"])
def test_paired_test_false_alarm_rate_matches_its_level(sizes):
    rng = np.random.default_rng(0)
    weights = np.resize(sizes, 12)
    groups = np.arange(12)
    alarms = [
        is_significant_drop(rng.choice([-1, 1], 12) * weights, groups, 0.1) for _ in range(300)
    ]
    assert 0.03 < np.mean(alarms) < 0.13


@pytest.mark.parametrize("group_count", [1, 3, 6, 8])
def test_a_large_drop_fails_with_few_groups(evaluation, group_count):
    index = np.arange(120)
    before, slightly_worse, ruined = (
        with_results(evaluation, index % 20 >= errors, classes=1, group_size=120 // group_count)
        for errors in (4, 5, 12)
    )
    assert not depara.check(ruined, baseline=before).passed
    assert depara.check(ruined, baseline=before, tolerance=0.5).passed
    assert depara.check(slightly_worse, baseline=before).passed
    is_tolerated = depara.check(slightly_worse, baseline=before, tolerance=0.01).passed
    assert is_tolerated == (group_count > 6)


def test_the_collapse_of_a_rare_class_fails(evaluation):
    index = np.arange(60)
    before, after = (
        with_results(evaluation, index % 20 >= lost_classes, classes=20) for lost_classes in (0, 1)
    )
    changes = depara.check(after, baseline=before).changes
    assert [change.candidate for change in changes if change.verdict == "dropped"] == ["c0"]


@pytest.mark.parametrize(
    ("fields", "passed"),
    [
        ({}, True),
        ({"untested": ("c2",)}, False),
        ({"tested": 3}, False),
        ({"finished": False}, False),
        ({"skipped": [SkippedImage(path="a.png", reason="it is damaged")] * 20}, False),
        ({"skipped": [SkippedImage(path="a.png", reason="duplicate of b.png")] * 20}, True),
        ({"left_out": {"near-copy": 100}}, False),
        ({"left_out": {"exact copy": 200}}, True),
    ],
)
def test_min_accuracy_fails_on_an_incomplete_evaluation(evaluation, fields, passed):
    assert depara.check(evaluation.model_copy(update=fields), min_accuracy=0.5).passed == passed


def test_reports_of_few_shot_and_train_are_checked(evaluation, tmp_path):
    data = make_classification_pairs(8)
    rotated = [(image, f"c{(int(label[1]) + 1) % 3}") for image, label in data]
    good = depara.few_shot(make_model_spec(), data, tmp_path / "good", test=TEST)
    bad = depara.train(make_model_spec(), rotated, tmp_path / "bad", test=TEST, epochs=1)
    for report, passed in [(good, True), (bad, False)]:
        path = tmp_path / "report.json"
        path.write_text(report.to_json())
        assert depara.check(path, min_accuracy=0.8).passed == passed
        assert depara.check(path, baseline=evaluation).passed == passed


def test_a_missing_class_fails(evaluation):
    before = with_results(evaluation, [True] * 100)
    rest = [image for image in before.results if image.label != "c3"]
    assert get_unmet_conditions(before.model_copy(update={"results": rest}), before) == [
        "no class went missing"
    ]


def test_other_images_or_labels_are_refused(evaluation):
    before = with_results(evaluation, [True] * 100)
    with pytest.raises(depara.DeparaError, match="only 50 of"):
        depara.check(with_results(evaluation, [True] * 50), baseline=before)
    with pytest.raises(depara.DeparaError, match="differently"):
        depara.check(with_results(evaluation, [True] * 100, classes=5), baseline=before)


def test_options_of_the_other_kind_of_report_are_refused(evaluation, cli):
    Path("evaluation.json").write_text(evaluation.to_json())
    Path("ranking.json").write_text(
        depara.rank_models([make_model_spec()], target_data=TEST).to_json()
    )
    for arguments, code in [
        ("evaluation.json", 2),
        ("evaluation.json --min-score 0.5", 2),
        ("evaluation.json --min-accuracy 90", 2),
        ("ranking.json --min-accuracy 0.5", 2),
        ("ranking.json --baseline evaluation.json", 1),
    ]:
        assert not cli("check", *arguments.split(), code=code).stdout


@pytest.mark.parametrize("intent", ["linear", "few-shot"])
def test_a_ranking_fails_on_a_dead_last_layer_and_passes_half_precision(intent):
    def rank_network(net):
        model = depara.model_spec(net, size=32, name="ours")
        data = make_classification_pairs(20, signal=0.2)
        return depara.rank_models([model], target_data=data, intent=intent)

    baseline = rank_network(make_network())
    dead = make_network()
    with torch.no_grad():
        dead.blocks[1].bn2.bias.fill_(-1e3)
    verdicts = depara.check(rank_network(dead), baseline=baseline).changes
    assert {change.candidate: change.verdict for change in verdicts}[
        "ours at blocks.1"
    ] == "dropped"
    assert depara.check(rank_network(make_network().half()), baseline=baseline).passed


def test_a_multilabel_classifier_that_lacks_a_test_class_fails(tmp_path):
    def drop_blue(pairs):
        return [(image, [x for x in labels if x != "blue"]) for image, labels in pairs]

    depara.few_shot(make_model_spec(), drop_blue(make_multilabel_pairs(40)), tmp_path)
    with pytest.warns(UserWarning, match="blue"):
        report = depara.evaluate(tmp_path, make_multilabel_pairs(40, 1), model=make_model_spec())
    assert get_unmet_conditions(report, None, min_accuracy=0.5) == [
        "the classifier has every class"
    ]


@pytest.mark.parametrize("options", [{"best": ""}, {"model": "", "min_score": 0}])
def test_an_empty_model_name_is_refused(evaluation, options):
    with pytest.raises(depara.UsageError, match="is empty"):
        depara.check(evaluation, **options)


def test_the_suggested_export_names_a_new_file_and_no_hidden_path(evaluation, cli):
    report = evaluation.model_copy(update={"model": "run"})
    Path(report.export_command().split()[-1]).touch()
    assert "model_2." in report.export_command()
    assert not evaluation.model_copy(update={"model": "…7acb/run"}).export_command()


def test_a_multilabel_class_that_is_no_longer_predicted_fails_at_the_same_auc(tmp_path):
    depara.few_shot(make_model_spec(), make_multilabel_pairs(40), tmp_path)
    before = depara.evaluate(tmp_path, make_multilabel_pairs(60, 1), model=make_model_spec())
    results = [
        row.model_copy(update={"predicted": tuple(x for x in row.predicted if x != "red")})
        for row in before.results
    ]
    assert get_unmet_conditions(before, before) == []
    assert get_unmet_conditions(before.model_copy(update={"results": results}), before) == [
        "no class's AUC or thresholded accuracy clearly dropped"
    ]


def test_images_are_matched_by_path_only_if_the_resizing_differs(evaluation):
    before = with_results(evaluation, [True] * 100)
    results = [
        row.model_copy(update={"digest": f"x{row.digest}", "path": f"test/{row.path}"})
        for row in before.results
    ]
    after = before.model_copy(update={"results": results})
    with pytest.raises(depara.DeparaError, match="only 0 of"):
        depara.check(after, baseline=before)
    after = after.model_copy(update={"framing": replace(before.framing, fit="pad")})
    assert get_unmet_conditions(after, before) == []


def test_a_change_of_fit_compares_the_images_that_it_changed_too(evaluation):
    before = with_results(evaluation, [True] * 100)
    after = with_results(evaluation, [True] * 85 + [False] * 15)
    results = [
        *after.results[:85],
        *(x.model_copy(update={"digest": ""}) for x in after.results[85:]),
    ]
    update = {"results": results, "framing": replace(before.framing, fit="pad")}
    assert get_unmet_conditions(after.model_copy(update=update), before)
