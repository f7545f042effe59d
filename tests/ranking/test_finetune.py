"""``rank-models --intent finetune``, through the public interface."""

import json
import shlex
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch

import depara
from depara.core.deadline import DeadlineExceededError
from depara.ranking import finetune
from depara.ranking.records import Row
from depara.tasks.classification import Classification
from depara.tasks.labels import Labels
from depara.tasks.regression import Regression
from tests.factories import (
    RESNET,
    VIT,
    dump_without_timing,
    make_classification_pairs,
    make_interrupting_callback,
    make_model_spec,
    write_classes,
)
from tests.training.test_selection import (
    compute_accuracy,
    make_blue_blind_model,
    make_blue_pairs,
    shuffle_labels,
)

DATA = make_classification_pairs(12, signal=0.25)
TEST = make_classification_pairs(10, seed=1, signal=0.25)


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setattr(
        "depara.training.recipes.choose_epochs_and_batch_size",
        lambda _: {"epochs": 3, "batch_size": 8},
    )


@pytest.fixture
def advance_clock(monkeypatch):
    """A progress callback that advances a fake clock by one second on each training step."""
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("time.time", lambda: now[0])

    def progress(title, *_):
        now[0] += "epoch" in title

    return progress


def build_dead_model(seed):
    """Build a model that cannot learn, since its first ReLU always outputs zero."""
    spec = make_model_spec(seed, name=f"dead{seed}")
    spec.module.stem.bias.data.fill_(-1e3)
    return spec


def run_finetune_ranking(models, data=DATA, **options):
    return depara.rank_models(models, target_data=data, intent="finetune", **options)


def read_manifest(directory):
    return json.loads((directory / "depara.json").read_bytes())


def test_only_the_leading_models_are_trained():
    report = run_finetune_ranking([build_dead_model(1), make_model_spec(0), make_model_spec(3)])
    assert [(row.basis, row.epochs) for row in report.ranking] == [
        ("measured", 3),
        ("measured", 3),
        ("forecast", None),
    ]
    best, _, worst = report.ranking
    assert best.accuracy > 0.7 > worst.accuracy == worst.frozen_accuracy
    assert report.race.trained + report.race.validated == report.probe.count == len(DATA)
    assert "Ranking" in report.to_html()


def test_exhaustive_trains_every_model():
    report = run_finetune_ranking([build_dead_model(1), make_model_spec(0)], exhaustive=True)
    assert [(row.model, row.epochs) for row in report.ranking] == [("net0", 3), ("dead1", 3)]


def test_training_that_helps_is_saved_and_raises_the_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr("depara.training.recipes._LR_MIDDLE_LAYER", 0.04)
    model = make_blue_blind_model()
    report = run_finetune_ranking([model], make_blue_pairs(140), out=tmp_path)
    (row,) = report.ranking
    assert report.race.kept == read_manifest(tmp_path)["kept"] == "tuned"
    assert row.frozen_accuracy < 0.7 < 0.8 < row.accuracy == report.race.out.accuracy.value
    assert compute_accuracy(tmp_path, make_blue_pairs(40, seed=1), model) > 0.85


def test_training_that_hurts_leaves_the_predictions_of_the_frozen_winner(tmp_path, monkeypatch):
    monkeypatch.setattr("depara.training.recipes._LR_MIDDLE_LAYER", 0.3)
    model = make_model_spec()
    frozen = depara.rank_models([model], target_data=DATA, out=tmp_path / "frozen")
    report = run_finetune_ranking([model], out=tmp_path / "tuned")
    assert (report.race.kept, report.ranking[0].accuracy) == ("frozen", frozen.ranking[0].accuracy)
    expected, actual = (
        [row.label for row in depara.predict(tmp_path / name, TEST, model=model).predictions]
        for name in ("frozen", "tuned")
    )
    assert actual == expected


def test_repeated_ranking_reads_its_training_from_the_cache():
    expected = dump_without_timing(run_finetune_ranking([make_model_spec()]))
    repeated = run_finetune_ranking(
        [make_model_spec()], progress=make_interrupting_callback("epoch")
    )
    assert dump_without_timing(repeated) == expected


def test_accuracy_is_at_chance_on_shuffled_labels():
    models = [make_model_spec(seed) for seed in range(2)]
    reports = [
        run_finetune_ranking(models, shuffle_labels(make_classification_pairs(20, seed=seed), seed))
        for seed in range(5)
    ]
    assert np.mean([report.ranking[0].accuracy for report in reports]) < 1 / 3 + 0.08
    assert sum(not report.is_at_chance for report in reports) <= 1


def test_time_limit_shortens_the_schedule(advance_clock, tmp_path):
    report = run_finetune_ranking(
        [make_model_spec(0), make_model_spec(1)],
        time_limit=11,
        out=tmp_path,
        progress=advance_clock,
    )
    output = report.race.out
    assert report.timing.seconds <= 11
    assert (output.is_finished, output.epochs, output.usual_epochs) == (True, 2, 3)


def test_frozen_winner_is_saved_if_no_epoch_fits_and_the_command_resumes(advance_clock, tmp_path):
    model = make_model_spec()
    report = run_finetune_ranking([model], time_limit=3, out=tmp_path, progress=advance_clock)
    assert (report.race.out.is_finished, report.race.out.epochs) == (False, 0)
    assert report.ranking[0].basis == "forecast"
    with pytest.warns(depara.DeparaWarning, match="unfinished"):
        assert compute_accuracy(tmp_path, TEST, model) > 0.7
    with pytest.raises(depara.DeparaError, match="already holds"):
        run_finetune_ranking([model], TEST, out=tmp_path)
    assert run_finetune_ranking([model], out=tmp_path).race.out.is_finished
    with pytest.raises(depara.DeparaError, match="already holds"):
        run_finetune_ranking([model], out=tmp_path)


@pytest.mark.parametrize(("step", "first_epoch"), [("reading images", "1/3"), ("epoch 3/", "3/3")])
def test_interrupted_command_resumes(tmp_path, step, first_epoch):
    model = make_model_spec()
    with pytest.raises(KeyboardInterrupt):
        run_finetune_ranking([model], out=tmp_path, progress=make_interrupting_callback(step))
    assert read_manifest(tmp_path)["layers"]
    titles = []
    report = run_finetune_ranking([model], out=tmp_path, progress=lambda x, *_: titles.append(x))
    assert report.race.out.is_finished
    assert next(title for title in titles if "epoch" in title).endswith(first_epoch)


def test_resumed_run_regains_the_epochs_that_a_time_limit_removed(advance_clock, tmp_path):
    interrupt = make_interrupting_callback("tuned features")

    def progress(*arguments):
        advance_clock(*arguments)
        interrupt(*arguments)

    with pytest.raises(KeyboardInterrupt):
        run_finetune_ranking([make_model_spec()], time_limit=11, out=tmp_path, progress=progress)
    assert read_manifest(tmp_path)["settings"]["recipe"]["epochs"] == 2
    assert run_finetune_ranking([make_model_spec()], out=tmp_path).race.out.epochs == 3


def test_unfinished_run_does_not_stay_in_place_of_a_winner_under_a_budget(tmp_path):
    for step, budget in ("epoch 2/", {}), ("reading images", {"max_params": "1M"}):
        progress = make_interrupting_callback(step)
        with pytest.raises(KeyboardInterrupt):
            run_finetune_ranking([make_model_spec()], out=tmp_path, progress=progress, **budget)
    assert read_manifest(tmp_path)["is_linear"]


def test_missing_probe_fails_before_any_model_runs(tmp_path, computed_requests):
    with pytest.raises(depara.DeparaError, match="missing"):
        run_finetune_ranking([make_model_spec()], max_params="1M", probe=tmp_path / "missing")
    assert computed_requests == []


def test_test_images_in_the_probe_are_not_distilled_on_without_out(tmp_path, monkeypatch):
    monkeypatch.setattr("depara.training.recipes._MIN_STUDENT_STEPS", 1)
    write_classes(tmp_path / "train", DATA)
    write_classes(tmp_path / "test", TEST)
    write_classes(tmp_path / "other", make_classification_pairs(2, seed=2))
    probe = [*tmp_path.glob("test/*/*"), *tmp_path.glob("other/*/*")]
    options = {"max_params": "1M", "probe": probe, "ignore_files": "other"}
    with patch.object(finetune, "FineTuning", wraps=finetune.FineTuning) as fine_tuning:
        run_finetune_ranking([make_model_spec()], tmp_path, **options)
    assert fine_tuning.call_args.args[0].distillation.unlabeled_count == len(probe) - len(TEST)


@pytest.mark.parametrize(("keys", "budget"), [(",layer=head", {}), ("", {"max_params": "1M"})])
def test_a_trained_candidate_is_fine_tuned_and_passes_on_its_lineage(
    tmp_path, monkeypatch, keys, budget
):
    monkeypatch.setattr("depara.training.recipes._MIN_STUDENT_STEPS", 1)
    depara.train(RESNET, TEST, tmp_path / "trained", epochs=1, flip=False)
    report = run_finetune_ranking([f"{tmp_path}/trained{keys}"], out=tmp_path / "out", **budget)
    assert (report.failed, report.race.out.is_finished) == ([], True)
    earlier, later = (read_manifest(tmp_path / x)["lineage"]["seen"] for x in ("trained", "out"))
    assert set(earlier) < set(later)


@pytest.mark.sweep
def test_a_trained_candidate_resumes_under_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("depara.training.recipes._MIN_STUDENT_STEPS", 1)
    depara.train(RESNET, TEST, tmp_path / "trained", epochs=1, flip=False)
    rank = partial(
        run_finetune_ranking, [tmp_path / "trained"], max_params="1M", out=tmp_path / "out"
    )
    with pytest.raises(KeyboardInterrupt):
        rank(progress=make_interrupting_callback("epoch 3/"))
    titles = []
    rank(progress=lambda title, *_: titles.append(title))
    assert next(title for title in titles if "epoch" in title).endswith("3/3")


@pytest.mark.sweep
def test_a_competitor_does_not_remove_its_images_from_the_winners_test_set(tmp_path):
    write_classes(tmp_path / "data/train", DATA)
    write_classes(tmp_path / "data/test", TEST)
    depara.train(RESNET, shuffle_labels(TEST[:15]), tmp_path / "trained", epochs=1, flip=False)
    options = {"exhaustive": True, "out": tmp_path / "out"}
    with patch.object(finetune, "FineTuning", wraps=finetune.FineTuning) as fine_tuning:
        run_finetune_ranking([VIT, tmp_path / "trained"], tmp_path / "data", **options)
    plans = [call.args[0] for call in fine_tuning.call_args_list]
    counts = {bool(plan.spec.run_directory): len(plan.data.test.sample) for plan in plans}
    assert counts[False] == len(TEST) > counts[True]


def test_gain_of_equally_good_candidates_is_nearly_zero():
    generator = np.random.default_rng(0)
    values = np.arange(28) % 4
    labels = Labels(Classification(tuple("abcd")), values, np.arange(28))
    row = Row.model_construct(accuracy=0.8, accuracy_interval=(0.7, 0.9))
    gains = []
    for _ in range(100):
        shared = labels.targets + generator.normal(0, 0.42, (28, 4))
        names = "frozen", "tuned", "student"
        outputs = {name: shared + generator.normal(0, 0.25, (28, 4)) for name in names}
        model = finetune._TrainedModel("a", 1, 1, 1, labels, outputs, "frozen")
        gains.append(finetune._add_gain(row, row, [model]).accuracy - row.accuracy)
    assert abs(np.mean(gains)) < 0.008


def test_gain_in_regression_is_not_inflated_by_similar_validation_targets():
    targets = np.linspace(-0.2, 0.2, 8)[:, None]
    labels = Labels(Regression(), targets, np.arange(8))
    outputs = {"frozen": targets + 0.5, "tuned": targets + 0.4}
    model = finetune._TrainedModel("a", 1, 1, 1, labels, outputs, "frozen")
    row = Row.model_construct(accuracy=0.5, accuracy_interval=(0.3, 0.7))
    assert 0.5 <= finetune._add_gain(row, row, [model]).accuracy < 0.7


def test_unfinished_run_of_a_clearly_worse_model_is_replaced(tmp_path):
    interrupt = make_interrupting_callback("epoch 2/")
    with pytest.raises(KeyboardInterrupt):
        run_finetune_ranking([build_dead_model(1)], out=tmp_path, progress=interrupt)
    report = run_finetune_ranking([build_dead_model(1), make_model_spec()], out=tmp_path)
    assert (report.failed, report.race.out.is_finished) == ([], True)
    assert compute_accuracy(tmp_path, TEST, make_model_spec()) > 0.7


def test_output_is_tested_on_the_test_split_which_nothing_else_sees(cli, tmp_path):
    write_classes(tmp_path / "data/train", DATA)
    write_classes(tmp_path / "data/test", TEST)
    command = "rank-models", f"{RESNET},layer=layer1", "--target-data", "data"
    output = cli(*command, "--intent", "finetune", "--out", "best", "--json", "race.json").stdout
    report = json.loads((tmp_path / "race.json").read_bytes())
    manifest = read_manifest(tmp_path / "best")
    assert {x["digest"] for x in report["probe"]["images"]} == {*manifest["lineage"]["seen"]}
    assert manifest["layer"] == report["race"]["layer"] == "layer1"
    arguments = shlex.split(output.partition("Next: depara ")[2].splitlines()[0])
    evaluation = json.loads(cli(*arguments, "--json", "-").stdout)
    assert evaluation["tested"] == len(TEST)
    assert evaluation["accuracy"] == pytest.approx(report["race"]["out"]["accuracy"]["value"])


def get_next_arguments(report):
    return shlex.split(report.build_view().next_command)[1:]


def test_next_command_keeps_the_layer_and_the_explicit_task(tmp_path):
    data = write_classes(tmp_path / "data", DATA)
    model = f"{RESNET},layer=layer2,name=ours"
    arguments = get_next_arguments(run_finetune_ranking([model], data, task="classification"))
    assert depara.model_spec(arguments[1]) == depara.model_spec(model)
    assert arguments[arguments.index("--task") + 1] == "classification"


@pytest.mark.sweep
def test_next_command_saves_the_same_student(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("depara.training.recipes._MIN_STUDENT_STEPS", 1)
    data = write_classes(tmp_path / "data", DATA)
    probe = write_classes(tmp_path / "probe", TEST)
    report = run_finetune_ranking([RESNET, VIT], data, max_params="100k", probe=probe)
    rerun = json.loads(cli(*get_next_arguments(report), "--json", "-").stdout)
    assert rerun["ranking"][0]["model"] == report.ranking[0].model
    assert rerun["settings"]["budget"]["parameters"] == 100_000
    assert rerun["race"]["teachers"] == list(report.race.teachers) != []
    assert rerun["race"]["unlabeled_source"].endswith("probe")


def test_check_fails_if_training_did_not_start(tmp_path, monkeypatch):
    def expire(*_):
        raise DeadlineExceededError

    monkeypatch.setattr(finetune._FinetuneRunner, "train_models", expire)
    ranking = run_finetune_ranking([RESNET], out=tmp_path)
    evaluation = depara.evaluate(tmp_path, TEST)
    for result in depara.check(ranking, min_score=0), depara.check(evaluation, min_accuracy=0):
        assert [x.name for x in result.conditions if not x.met] == ["training has finished"]


def test_budget_distills_the_best_model_into_one_that_fits(
    tmp_path, monkeypatch, computed_requests
):
    monkeypatch.setattr("depara.training.recipes._MIN_STUDENT_STEPS", 1)
    torch.save(timm.create_model("test_efficientnet").state_dict(), tmp_path / "large.pt")
    large = f"test_efficientnet,size=32,weights={tmp_path}/large.pt,layer=blocks.4"
    unlabeled = [image for image, _ in make_blue_pairs(20, seed=2)]
    options = {"time_limit": "1h", "max_params": 8000, "probe": unlabeled, "out": tmp_path / "out"}
    options["progress"] = lambda title, *_: "reading images" in title and computed_requests.clear()
    report = run_finetune_ranking([make_blue_blind_model(), large], make_blue_pairs(40), **options)
    manifest = read_manifest(tmp_path / "out")
    assert (report.failed, manifest["is_linear"]) == ([], True)
    assert manifest["settings"]["teacher"]
    assert len(computed_requests) == 1  # the ranking has cached the labeled images' features
    assert len(manifest["lineage"]["seen"]) >= 40 + len(unlabeled)

    winner = report.ranking[0]
    dominated = winner.model_copy(update={"model": "dominated", "epochs": None})
    (table,) = report.model_copy(update={"ranking": [winner, dominated]}).build_view().tables
    assert table.columns["model"] == [winner.model]


@pytest.mark.sweep
def test_verify_trains_the_models_of_a_finetune_ranking(tmp_path):
    data = write_classes(tmp_path / "data", DATA)
    report = run_finetune_ranking([f"{RESNET},layer=layer1", VIT], data, images=15)
    assert len(depara.verify(report, data=data, epochs=1).rows) == 2


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_regression_and_multilabel(task, tmp_path):
    def get_label(image, name):
        return float(image[..., 0].mean()) if task == "regression" else (name,)

    pairs = [(image, get_label(image, name)) for image, name in make_classification_pairs(20)]
    report = run_finetune_ranking(
        [build_dead_model(1), make_model_spec(0)], pairs, task=task, out=tmp_path
    )
    assert (report.ranking[0].model, report.failed) == ("net0", [])
    assert report.race.out.accuracy.value > 0.7


@pytest.mark.parametrize(("seconds", "image_count"), [(1, len(DATA)), (1e9, 24)])
def test_output_trains_on_all_images_only_if_time_allows(
    tmp_path, monkeypatch, seconds, image_count
):
    monkeypatch.setattr(
        "depara.ranking.scheduler.Throughput.estimate_seconds",
        lambda _, model, pass_count: seconds if pass_count > len(DATA) else 0,
    )
    race = run_finetune_ranking([make_model_spec()], images=24, time_limit="1h", out=tmp_path).race
    assert race.trained + race.validated == image_count


def test_saved_classifier_is_the_reported_one_if_a_runner_up_wins(tmp_path, monkeypatch):
    def select_last(outputs, labels):
        return np.full(len(labels.build_jackknife().subsets), len(outputs) - 1)

    monkeypatch.setattr("depara.ranking.finetune.select_best_indices", select_last)
    report = run_finetune_ranking(
        [make_model_spec(0), build_dead_model(1)], exhaustive=True, out=tmp_path
    )
    assert report.ranking[0].model == "dead1"
    assert report.race.kept == read_manifest(tmp_path)["kept"] == "tuned"


def test_an_unfinished_run_is_not_replaced_by_a_ranking_without_its_model(tmp_path):
    options = {"target_data": DATA, "intent": "finetune", "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        depara.rank_models([RESNET], progress=make_interrupting_callback("epoch 2/"), **options)
    manifest = (tmp_path / "depara.json").read_bytes()
    with pytest.raises(depara.DeparaError, match="no candidate"):
        depara.rank_models([VIT], **options)
    assert (tmp_path / "depara.json").read_bytes() == manifest
