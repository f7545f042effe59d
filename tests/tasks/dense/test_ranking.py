"""Ranking on masks and boxes."""

import shlex

import pytest
import torch

import depara
from tests.factories import EFFICIENTNET, RESNET, VIT, dump_without_timing, make_model_spec
from tests.tasks.dense.factories import write_dense_dataset


def test_a_fine_grid_outscores_a_coarse_grid(data, task):
    report = depara.select_layer(RESNET, target_data=data)
    best = report.ranking[0]
    worst = report.ranking[-1]
    assert report.settings.task == task
    assert best.stride <= 4 < worst.stride
    assert best.accuracy_interval[0] > max(0.6, report.target.chance, worst.accuracy_interval[1])
    for choice in report.strides:
        assert choice.layer == next(r.layer for r in report.ranking if r.stride == choice.stride)
    assert [x.stride for x in report.strides] == sorted({row.stride for row in report.ranking})
    assert ", ".join(x.layer for x in report.strides) in report.build_view().conclusion


def test_shuffled_labels_are_at_chance(task, tmp_path):
    margins = []
    for seed in range(4):
        data = write_dense_dataset(tmp_path / str(seed), task, 40, shuffled=True, seed=seed)
        report = depara.rank_models([RESNET, VIT], target_data=data)
        assert report.build_view().conclusion.startswith("Inconclusive: no candidate")
        margins.append(report.linear_accuracy.value - report.target.chance)
    assert max(margins) < 0.02


def test_a_second_run_extracts_nothing_and_passes_the_check(data, computed_requests):
    first = depara.rank_models([VIT, make_model_spec()], target_data=data)
    assert computed_requests == ["AtPoints"] * 2
    second = depara.rank_models([VIT, make_model_spec()], target_data=data)
    assert (len(computed_requests), dump_without_timing(first)) == (2, dump_without_timing(second))
    assert depara.check(second, baseline=first).passed


@pytest.mark.sweep
def test_early_rounds_and_budgets_change_no_score(masks):
    options = {"target_data": masks, "cache": False}
    full_report = depara.rank_models([RESNET, EFFICIENTNET], layers="all", **options)
    scores = {(row.model, row.layer): row.score for row in full_report.ranking}
    limit = sorted(row.macs for row in full_report.ranking)[len(scores) // 2]
    for limits in {"time_limit": "1h"}, {"max_macs": limit}:
        rows = depara.rank_models([RESNET, EFFICIENTNET], **limits, **options).ranking
        assert [r.score for r in rows] == pytest.approx(
            [scores[r.model, r.layer] for r in rows], abs=1e-3
        )


def test_the_last_layer_is_the_last_that_has_a_grid(masks):
    (row,) = depara.rank_models([RESNET], target_data=masks, layers="last").ranking
    assert row.shape[1:] == (2, 2)
    report = depara.select_layer(RESNET, target_data=masks, layers=["layer4"])
    assert "has no grid" in report.failed[0].reason


@pytest.mark.sweep
def test_the_next_commands_run_and_the_page_shows_masks(cli, data, tmp_path):
    options = "--target-data", data, "--pictures", "--html", "page.html", "--json", "a.json"
    cli("rank-models", RESNET, VIT, *options)
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/jpeg") == 6 * (2 + 2)
    report = depara.read_ranking("a.json")
    arguments = shlex.split(report.build_view().next_command)
    assert arguments[1] == "select-layer"
    cli(*arguments[1:], "--json", "b.json")
    cli(*shlex.split(depara.read_ranking("b.json").build_view().next_command)[1:])
    (exported,) = tmp_path.glob("*.pt2")
    assert torch.export.load(exported).module()(torch.rand(2, 3, 32, 32)).ndim == 4


def test_visualized_masks_match_the_ground_truth(data):
    pictures = depara.select_layer(make_model_spec(), target_data=data, pictures=True).pictures
    predicted = next(iter(pictures.predicted_masks.values()))
    assert (predicted == pictures.true_masks[:, 1::3, 1::3]).mean() > 0.9


@pytest.mark.parametrize(
    "command",
    [
        f"rank-models {RESNET} --method knn --target-data",
        f"rank-models {RESNET} --method depara --target-data",
        f"rank-models {RESNET} {VIT} --intent finetune --target-data",
        f"select-layer --model {RESNET} --intent freeze --target-data",
    ],
)
def test_methods_that_require_image_labels_raise(cli, data, command):
    assert "needs a label for each whole image" in cli(*command.split(), data, code=2).stderr


@pytest.mark.parametrize("command", ["few-shot", "train"])
def test_training_commands_reject_dense_labels(cli, data, command, tmp_path):
    result = cli(command, "--model", RESNET, "--data", data, "--out", "out", code=1)
    assert "train it in a library for that task" in result.stderr
    assert not (tmp_path / "out").exists()
