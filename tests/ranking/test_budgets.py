"""Budgets, which apply to a model up to the ranked layer."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import safetensors.numpy
import timm

import depara
from depara.core import deadline
from depara.core.model_spec import parse_spec
from depara.engine.pipeline import open_engine
from depara.models.loading import infer_metadata, load_model
from depara.options.common import ClusterOptions
from depara.ranking import latency, scheduler
from depara.ranking.budget import Budget, BudgetFilter, Trial
from depara.storage.directories import read_manifest
from tests.factories import (
    NEEDS_ONNX,
    RESNET,
    VIT,
    make_classification_pairs,
    make_model_spec,
    write_classes,
)
from tests.ranking.fake_models import FakeModels

PAIRS = make_classification_pairs(6)


@pytest.mark.parametrize(
    "name",
    [VIT, "test_convnext,weights=random", "torchvision:squeezenet1_1,weights=random,size=64"],
)
def test_an_outline_has_the_layers_and_costs_of_the_real_model(name):
    def get_costs(metadata):
        return [
            metadata.layers[name].model_dump(exclude={"layout"}) for name in metadata.candidates
        ]

    outline_metadata = infer_metadata(parse_spec(name))
    assert outline_metadata.digest == ""
    assert get_costs(outline_metadata) == get_costs(load_model(parse_spec(name)).metadata)


@pytest.mark.parametrize(("option", "cost"), [("max_params", "parameters"), ("max_macs", "macs")])
def test_only_layers_within_the_budget_are_ranked(option, cost):
    layers = depara.list_layers(RESNET).layers
    limit = {option: getattr(layers[2], cost)}
    for report in (
        depara.select_layer(RESNET, target_data=PAIRS, **limit),
        depara.rank_models([RESNET], target_data=PAIRS, layers="all", **limit),
    ):
        assert {row.layer for row in report.ranking} == {layer.name for layer in layers[:3]}
        assert all(row.latency_ms is None for row in report.ranking)


def test_next_command_of_a_layer_ranking_keeps_the_budget(tmp_path):
    options = {"target_data": write_classes(tmp_path, PAIRS), "layers": "last"}
    report = depara.rank_models([RESNET], max_params="1M", **options)
    assert report.build_view().next_command.endswith("--max-params 1M")


def test_smaller_sizes_are_tried_until_the_whole_model_fits():
    model = "test_resnet,weights=random"
    limit = depara.list_layers(f"{model},size=96").layers[-1].macs
    report = depara.rank_models([model], target_data=PAIRS, max_macs=limit, layers="all")
    assert [info.preprocessing.size for info in report.models.values()] == [160, 128, 96]
    assert max(row.macs for row in report.ranking) == limit

    costs = [point.macs for point in report.front]
    scores = [point.score for point in report.front]
    assert (costs, scores) == (sorted(set(costs)), sorted(set(scores)))
    for row in report.ranking:
        assert any(p.macs <= row.macs and p.score >= row.score for p in report.front)

    assert len(depara.rank_models([model], target_data=PAIRS, max_params="20k").models) == 1


@pytest.mark.parametrize(
    ("name", "expected_size"), [("test_resnet", 144), ("vit_small_patch32_224", 128)]
)
def test_the_whole_model_gets_an_intermediate_size_if_it_reads_every_pixel(name, expected_size):
    spec = parse_spec(f"{name},weights=random,size=144")
    metadata = infer_metadata(spec)
    budget = Budget(macs=metadata.layers[metadata.candidates[-1]].macs)
    with open_engine(ClusterOptions(), cache=False) as engine:
        budget_filter = BudgetFilter(budget, None, "last", engine, True, False)
        (trial,) = budget_filter.build_trials(replace(spec, size=None), None)
    assert trial.spec.size == expected_size


@pytest.mark.sweep
def test_a_model_that_cannot_fit_is_not_downloaded(monkeypatch):
    create = timm.create_model
    fetched = []

    def create_without_weights(name, pretrained=False, **options):
        assert not pretrained
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", create_without_weights)
    monkeypatch.setattr(scheduler, "start_download", lambda spec, _: fetched.append(spec.model))
    large_model = "vit_giant_patch14_dinov2.lvd142m"
    report = depara.rank_models([large_model, RESNET], target_data=PAIRS, max_params="5M")
    ((model, reason),) = [(x.model, x.reason) for x in report.dropped]
    assert (model, set(fetched), report.failed) == (large_model, {"test_resnet"}, [])
    assert "over the budget" in reason


def test_latency_is_counted_up_to_the_layer(monkeypatch):
    class FakeClock:
        """Advances by about a millisecond at each call, so once per layer."""

        now = 0

        def perf_counter(self):
            self.now += 2**-10
            return self.now

    monkeypatch.setattr(latency, "time", FakeClock())
    report = depara.select_layer(
        make_model_spec(), target_data=PAIRS, max_latency="2ms", runtime="torch"
    )
    first, second = (layer.name for layer in depara.list_layers(make_model_spec()).layers[:2])
    latencies_ms = {row.layer: row.latency_ms for row in report.ranking}
    assert latencies_ms == pytest.approx({first: 1, second: 2}, rel=0.03)


def count_saved_weights(directory):
    (path,) = directory.glob("*.safetensors")
    return sum(tensor.size for tensor in safetensors.numpy.load_file(path).values())


def test_parameters_include_a_head_whose_size_is_bounded(tmp_path):
    layers = {layer.name: layer for layer in depara.list_layers(RESNET).layers}
    data = make_classification_pairs(60)
    limit = layers["layer3"].parameters + 1
    report = depara.rank_models([RESNET], target_data=data, max_params=limit, out=tmp_path)
    (row,) = report.ranking
    head_weights = count_saved_weights(tmp_path)
    assert row.parameters == layers[row.layer].parameters + row.head_parameters <= limit
    assert row.head_parameters == pytest.approx(head_weights, rel=0.05)
    assert head_weights < 10 * len(data) * 3  # a kernel head stores every image's features
    assert report.pair is None


def test_model_whose_head_cannot_fit_is_over_budget():
    limit = depara.list_layers(RESNET).layers[0].parameters + 1
    with pytest.raises(depara.DeparaError, match="Nothing fits"):
        depara.rank_models([RESNET], target_data=PAIRS, max_params=limit)


def test_budget_shows_the_pareto_front_and_its_cost_in_accuracy():
    model = "test_resnet,weights=random"
    limit = depara.list_layers(f"{model},size=96").layers[-1].macs
    data = make_classification_pairs(12, signal=0.3)
    report = depara.rank_models([model], target_data=data, max_macs=limit)
    assert len({info.preprocessing.size for info in report.models.values()}) > 1
    assert max(row.macs for row in report.ranking) <= limit
    assert report.front[-1].model == report.ranking[0].model
    (table,) = report.build_view().tables
    assert table.columns["model"] == [point.model for point in report.front[::-1]]

    (expected,) = depara.rank_models([model], target_data=data).ranking
    cost = report.unconstrained
    assert (cost.model, cost.accuracy) == (expected.model, expected.accuracy)
    assert cost.difference == pytest.approx(report.ranking[0].accuracy - expected.accuracy)


@NEEDS_ONNX
@pytest.mark.parametrize(
    ("factor", "head_ms", "layer_count"), [(2, 0.1, 2), (0.5, 0.1, 7), (1, 2.2, 4)]
)
def test_measured_latency_corrects_the_estimate(
    monkeypatch, tmp_path, factor, head_ms, layer_count
):
    names = [layer.name for layer in depara.list_layers(RESNET).layers]
    estimates = {name: index + 1.0 for index, name in enumerate(names)}

    def measure(spec, layer=None):
        if layer:
            return factor * estimates[layer]
        (backbone,) = read_manifest(spec.run_directory).backbones
        return factor * estimates[list(backbone.layers)[-1]] + head_ms

    monkeypatch.setattr(latency, "estimate_onnx_latencies", lambda _: estimates)
    monkeypatch.setattr(latency, "estimate_head_latency", lambda _: 0.1)
    monkeypatch.setattr(latency, "measure_onnx_latency", measure)
    report = depara.rank_models([RESNET], target_data=PAIRS, max_latency=4.5, out=tmp_path)
    (row,) = report.ranking
    assert list(row.layers) == names[:layer_count]
    assert report.settings.runtime == "onnx"
    saved_ms = measure(depara.model_spec(tmp_path))
    assert report.out.latency_ms == row.latency_ms == pytest.approx(saved_ms)
    assert saved_ms <= 4.5


@NEEDS_ONNX
@pytest.mark.parametrize(("estimate_fraction", "expected_sizes"), [(0.9, [160, 128]), (0.5, [160])])
def test_a_marginal_latency_estimate_keeps_the_whole_model_at_a_smaller_size(
    estimate_fraction, expected_sizes
):
    spec = parse_spec("test_resnet,weights=random")
    metadata = infer_metadata(spec)
    estimate_ms = latency.estimate_onnx_latencies(metadata)[metadata.candidates[-1]]
    budget = Budget(latency_ms=estimate_ms / estimate_fraction)
    with open_engine(ClusterOptions(), cache=False) as engine:
        budget_filter = BudgetFilter(budget, "onnx", "candidates", engine, True, True)
        trials = budget_filter.build_trials(spec, None)
    assert [trial.spec.size or 160 for trial in trials] == expected_sizes
    assert all(trial.layer_choice == metadata.candidates for trial in trials)


def rank_with_slow_last_layers(signal, slow_models, **options):
    """Rank fake models whose last layer alone is informative, and too slow in ``slow_models``."""
    models = FakeModels(signal=signal)
    extract = models.extract

    def extract_two_layers(job):
        result = extract(replace(job, layer_selection="candidates"))
        ((request, values),) = result.values.items()
        layer = result.metadata.layers["out"]
        layers = {"early": layer.model_copy(update={"name": "early"}), "out": layer}
        metadata = result.metadata.model_copy(update={"layers": layers, "candidates": (*layers,)})
        features = {"early": values["out"][:, 3:], **values}
        return replace(result, metadata=metadata, layers=(*layers,), values={request: features})

    def build_trials(_self, spec, _model):
        latencies = {"early": 0.1, "out": 1.0}
        return [Trial(spec, spec, (*latencies,), latencies)]

    def measure(spec):
        manifest = read_manifest(spec.run_directory)
        return 20.0 if manifest.model in slow_models and "out" in manifest.layers else 1.0

    models.extract = extract_two_layers
    with (
        models.patch_engine(),
        patch.object(BudgetFilter, "build_trials", build_trials),
        patch.object(latency, "measure_onnx_latency", measure),
    ):
        pairs = make_classification_pairs(150, classes=2)
        return depara.rank_models(list(signal), target_data=pairs, max_latency=10, **options)


@NEEDS_ONNX
@pytest.mark.parametrize(
    ("leader_signal", "time_limit"),
    [(6.5, None), *(pytest.param(40, x, marks=pytest.mark.sweep) for x in (None, "100s"))],
)
def test_a_leader_that_timing_cuts_does_not_affect_the_next_model(leader_signal, time_limit):
    """The next model was no finalist, was one in some folds, or was pruned."""
    (expected,) = rank_with_slow_last_layers({"b": 5}, []).ranking
    report = rank_with_slow_last_layers({"a": leader_signal, "b": 5}, ["a"], time_limit=time_limit)
    assert [(row.model, row.layer) for row in report.ranking] == [("b", "out"), ("a", "early")]
    assert report.ranking[0].accuracy == pytest.approx(expected.accuracy)
    assert report.dropped == []


def test_an_expired_deadline_scores_a_layer_that_fits_with_its_head():
    *_, fitting, last, _ = depara.list_layers(RESNET).layers
    options = {"max_params": last.parameters + 10, "time_limit": "0.001s"}
    (row,) = depara.rank_models([RESNET], target_data=PAIRS, **options).ranking
    assert row.layer == fitting.name


@NEEDS_ONNX
def test_load_that_slows_the_core_does_not_change_a_measured_latency(monkeypatch):
    slowdown = 1
    monkeypatch.setattr(latency, "measure_run_time", lambda *_: 3.0 * slowdown)
    reference = latency._ReferenceProduct()
    slowdown = 2
    assert reference.measure_without_load(lambda: 7.0 * slowdown) == 7


@NEEDS_ONNX
def test_short_time_limit_allows_only_the_export_of_the_saved_winner(monkeypatch, tmp_path):
    names = [layer.name for layer in depara.list_layers(RESNET).layers]
    estimates = {name: index + 1.0 for index, name in enumerate(names)}
    clock = FakeModels()

    def measure(spec, layer=None):
        clock.now += 12
        (backbone,) = read_manifest(spec.run_directory).backbones
        return 2 * estimates[list(backbone.layers)[-1]]

    monkeypatch.setattr(deadline, "time", clock)
    monkeypatch.setattr(latency, "estimate_onnx_latencies", lambda _: estimates)
    monkeypatch.setattr(latency, "measure_onnx_latency", measure)
    options = {"max_latency": 4.5, "time_limit": 20, "out": tmp_path}
    report = depara.rank_models([RESNET], target_data=PAIRS, **options)
    assert clock.now == 12
    assert measure(depara.model_spec(tmp_path)) <= 4.5
    assert report.out.latency_ms <= 4.5


def test_cli_applies_budgets(cli, tmp_path):
    data = "--target-data", write_classes(tmp_path / "data", PAIRS)
    report = json.loads(
        cli(
            "rank-models", RESNET, *data, "--max-latency", "9s", "--runtime", "torch", "--json", "-"
        ).stdout
    )
    assert report["ranking"][0]["latency_ms"] > 0
    assert report["settings"]["budget"]["latency_ms"] == 9000
    assert "Nothing fits" in cli("rank-models", RESNET, *data, "--max-params", "5", code=1).stderr


@pytest.mark.parametrize("option", ["--max-params", "--max-macs", "--max-latency", "--time-limit"])
@pytest.mark.parametrize("value", ["0", "-3", "nan", "1e999", "fast", "3x", ""])
def test_invalid_quantities_are_rejected(cli, option, value):
    assert f"{option} must be" in cli("rank-models", f"{option}={value}", code=2).stderr


def test_the_head_is_timed_in_torch_too(monkeypatch):
    measure = latency.measure_latencies

    def measure_slow_head(task, progress):
        names = measure(task, progress)
        return {name: 7.0 if name == latency.WHOLE_MODEL else 1.0 for name in names}

    monkeypatch.setattr(latency, "measure_latencies", measure_slow_head)
    report = depara.rank_models([RESNET], target_data=PAIRS, max_latency=10, runtime="torch")
    assert report.ranking[0].latency_ms == pytest.approx(7, rel=0.1)
