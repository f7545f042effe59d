"""Pruning and time limits in a search."""

import gc
import threading
import weakref
from unittest.mock import patch

import numpy as np
import pytest

import depara
from depara.core import deadline
from depara.engine import extraction
from depara.models import loading
from depara.ranking import plan
from depara.ranking.rounds import Pruner
from depara.ranking.zoo import DEFAULT_ZOO
from tests.factories import get_row_scores, make_classification_pairs, make_model_spec
from tests.ranking.fake_models import FakeModels, rank_on_shuffled_labels

PAIRS = make_classification_pairs(32, signal=0.5)
RESNETS = "resnet18.*"
BEST = "resnet18.tv_in1k"


@pytest.mark.parametrize("intent", ["few-shot", "linear"])
def test_pattern_search_prunes_models_and_keeps_the_best(fake_models, intent):
    fake_models.signal = {"resnet18.fb_swsl_ig1b_ft_in1k": 6, BEST: 20}
    report = depara.rank_models([RESNETS], target_data=PAIRS, intent=intent)
    all_models = {model.name for model in depara.list_models([RESNETS]).models}
    assert report.ranking[0].model == BEST
    assert sorted([*report.models, *(x.model for x in report.dropped)]) == sorted(all_models)
    assert sum(fake_models.images.values()) < 0.65 * len(all_models) * len(PAIRS)
    assert all(x.reason.startswith("It fell behind resnet18.") for x in report.dropped)

    exhaustive = depara.rank_models([RESNETS], target_data=PAIRS, intent=intent, exhaustive=True)
    assert exhaustive.dropped == []
    scores = {row.model: row.score - row.prior for row in exhaustive.ranking}
    for row in report.ranking:
        assert row.score - row.prior == pytest.approx(scores[row.model])


def test_named_models_and_the_default_zoo_are_all_scored(fake_models):
    fake_models.signal = {"convnext_tiny.in12k_ft_in1k": 20}
    for options in ({}, {"zoo": "default"}):
        assert len(depara.rank_models(target_data=PAIRS, **options).ranking) == len(DEFAULT_ZOO)
    report = depara.rank_models(
        ["convnext_tiny.in12k_ft_in1k", "resnet18", RESNETS], target_data=PAIRS
    )
    assert "resnet18" in report.models
    assert report.dropped
    assert "resnet18.a1_in1k" not in str(report)
    assert depara.rank_models(target_data=PAIRS, time_limit="1h").dropped


def test_models_run_in_prior_order_with_weights_prefetched(fake_models):
    order = ["mine", "convnext_tiny.in12k_ft_in1k", "resnet50", "resnet18"]
    depara.rank_models(order[::-1], target_data=PAIRS, time_limit="1h", exhaustive=True)
    downloads, runs = ([(event, name) for name in order] for event in ("download", "run"))
    expected = [*downloads[:2], runs[0], downloads[2], runs[1], downloads[3], *runs[2:]]
    assert list(dict.fromkeys(fake_models.events)) == expected


def test_pruned_model_is_skipped_at_smaller_sizes(fake_models):
    fake_models.signal = {"resnet50": 20}
    models = ["resnet50", "resnet18,size=112", "resnet18"]
    report = depara.rank_models(models, target_data=PAIRS, time_limit="1h")
    assert [spec.size for spec in fake_models.images] == [None, None]
    assert "224 px" in report.dropped[-1].reason


@pytest.mark.parametrize("intent", ["few-shot", "linear"])
def test_pruning_has_no_selection_bias_on_shuffled_labels(intent):
    reports = rank_on_shuffled_labels(runs=8, per_class=32, models=[RESNETS], intent=intent)
    winners = [report.ranking[0] for report in reports]
    assert np.mean([row.accuracy for row in winners]) < 0.55  # the best of 9 would get 0.6
    assert all(row.accuracy_interval[0] < 0.5 for row in winners)


def test_pruning_in_some_folds_does_not_change_row_accuracy(monkeypatch):
    models = [make_model_spec(0), make_model_spec(1)]
    options = {"target_data": make_classification_pairs(16, signal=0.15)}
    exhaustive = depara.rank_models(models, layers="all", **options)
    first_comparison_only = np.arange(6) == 0
    monkeypatch.setattr(Pruner, "compare_with_best", lambda *_: first_comparison_only)
    report = depara.rank_models(models, layers="all", time_limit="1h", **options)
    assert report.ranking == exhaustive.ranking


@pytest.mark.parametrize("intent", ["few-shot", "linear"])
@pytest.mark.parametrize("limit", [3, 20])
def test_search_returns_a_ranking_within_the_time_limit(fake_models, limit, intent):
    fake_models.seconds_per_image = 0.05
    report = depara.rank_models(["*"], target_data=PAIRS, time_limit=limit, intent=intent)
    assert 0.7 * limit < fake_models.now < 1.1 * limit
    assert report.ranking
    assert len(report.models) + len(report.dropped) == len(depara.list_models().models) > 1000
    assert "time limit" in report.dropped[-1].reason
    is_short = limit < 0.05 * len(PAIRS)
    assert report.cut_short == is_short == (report.probe.count < len(PAIRS))
    assert ("time ran out" in str(report)) == is_short


def test_scoring_stops_at_the_deadline_with_the_deepest_layers():
    def score_slowly(features, _):
        clock.now += 1
        return float(features.std())

    clock = FakeModels()
    with patch.object(deadline, "time", clock):
        report = depara.rank_models(
            [make_model_spec(0), make_model_spec(1)],
            target_data=PAIRS[:24],
            method=score_slowly,
            layers="all",
            time_limit=10,
        )
    assert [row.layer for row in report.ranking] == ["blocks.1"]
    assert report.cut_short
    assert [entry.model for entry in report.dropped] == ["net1"]


def test_stalled_listing_stops_at_the_deadline(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(plan, "MIN_LISTING_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(plan, "read_labeled_dataset", lambda *_: released.wait())
    with pytest.raises(depara.DeparaError, match="Listing the images did not finish"):
        depara.rank_models([make_model_spec()], target_data=PAIRS, time_limit=0.01)
    released.set()


def test_listing_error_is_raised_under_a_time_limit(tmp_path):
    with pytest.raises(depara.DeparaError, match="missing"):
        depara.rank_models([make_model_spec()], target_data=tmp_path / "missing", time_limit=60)


def test_stalled_download_leaves_time_for_a_cached_model(fake_models):
    fake_models.download_seconds = {"resnet50": 240}
    report = depara.rank_models(["resnet50", "resnet18"], target_data=PAIRS, time_limit=20)
    assert fake_models.now < 20
    assert (list(report.models), report.cut_short) == (["resnet18"], False)
    assert [entry.model for entry in report.dropped] == ["resnet50"]


def test_only_model_is_downloaded_despite_the_time_limit(fake_models):
    fake_models.download_seconds = {"resnet50": 240}
    assert depara.rank_models(["resnet50"], target_data=PAIRS, time_limit=20).ranking


def test_failed_download_skips_a_zoo_member_and_fails_a_named_model(fake_models):
    name = DEFAULT_ZOO[0]
    fake_models.download_seconds = {name: None}
    report = depara.rank_models(target_data=PAIRS)
    assert ([entry.model for entry in report.skipped], report.failed) == ([name], [])
    assert len(report.ranking) == len(DEFAULT_ZOO) - 1

    report = depara.rank_models(DEFAULT_ZOO[:2], target_data=PAIRS)
    assert ([entry.model for entry in report.failed], report.skipped) == ([name], [])


def test_next_model_gets_all_the_images_if_every_finalist_fails(fake_models, monkeypatch):
    fake_models.signal = {"resnet50": 20, "resnet34": 10}
    pairs = make_classification_pairs(90, signal=0.5)
    extract = fake_models.extract

    def fail_on_all_images(job):
        if job.spec.model != "resnet18" and len(job.requests[0].row_keys) == len(pairs):
            raise depara.ModelError("Out of memory.")
        return extract(job)

    monkeypatch.setattr(fake_models, "extract", fail_on_all_images)
    report = depara.rank_models(["resnet18", "resnet34", "resnet50"], target_data=pairs)
    assert {failure.model for failure in report.failed} == {"resnet34", "resnet50"}
    assert [(row.model, row.images) for row in report.ranking] == [("resnet18", len(pairs))]
    assert not report.has_unused_images
    assert len(fake_models.features[depara.model_spec("resnet50")]) == 200  # the first round


def test_ranking_fails_if_no_zoo_member_can_be_downloaded(fake_models):
    fake_models.download_seconds = {name.partition(",")[0]: None for name in DEFAULT_ZOO}
    report = depara.rank_models(target_data=PAIRS)
    assert (report.ranking, len(report.failed)) == ([], len(DEFAULT_ZOO))


@pytest.mark.parametrize("cache", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_each_model_is_loaded_once_run_once_per_image_and_released(monkeypatch, cache):
    load = loading.load_model
    compute = extraction.compute_request
    loaded = []
    images = []

    def record_load(*arguments):
        network = load(*arguments)
        loaded.append(weakref.ref(network.module))
        return network

    def count_images(extractor, request, *arguments):
        if len(request.row_keys) == len(PAIRS) // 2:  # a model's last round
            gc.collect()
            assert sum(module() is not None for module in loaded) <= 2  # with the next one
        images.append(len(request.row_keys))
        return compute(extractor, request, *arguments)

    monkeypatch.setattr(loading, "load_model", record_load)
    monkeypatch.setattr(extraction, "compute_request", count_images)
    monkeypatch.setattr(Pruner, "compare_with_best", lambda *_: True)
    models = ["test_*net.*,weights=random,size=32"]
    options = {"target_data": PAIRS}
    report = depara.rank_models(models, cache=cache, **options)
    assert len(loaded) == len(report.ranking) > 1
    assert sum(images) == len(PAIRS) * len(loaded) < len(PAIRS) * len(images)
    monkeypatch.undo()
    exhaustive = depara.rank_models(models, cache=False, exhaustive=True, **options)
    assert get_row_scores(report) == pytest.approx(get_row_scores(exhaustive), abs=1e-4)


def test_search_without_labels_matches_exhaustive_search():
    models = ["test_*net.*,weights=random,size=32"]
    target = "test_resnet,weights=random,size=32"
    probe = [image for image, _ in PAIRS[:50]]
    report = depara.rank_models(models, target=target, probe=probe)
    exhaustive = depara.rank_models(models, target=target, probe=probe, exhaustive=True)
    assert report.reference == exhaustive.reference != []
    assert report.ranking[0].model == exhaustive.ranking[0].model
    assert report.target == exhaustive.target
