import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

import depara
from depara.commands.verify_report import compute_agreement
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    make_classification_pairs,
    make_model_spec,
    make_multilabel_pairs,
    make_network,
    write_classes,
    write_images,
)

DATA = make_classification_pairs(20)
MODELS = [make_model_spec(0), make_model_spec(1)]


@pytest.fixture
def ranking():
    return depara.rank_models(MODELS, target_data=DATA, images=12, layers="all")


def test_agreement_matches_known_values():
    result = compute_agreement(np.array([4.0, 3, 2, 1]), np.array([0.8, 0.9, 0.6, 0.5]))
    assert (result.spearman, result.regret) == pytest.approx((0.8, 0.1))
    assert (result.retrieval.precision, result.retrieval.recall) == (
        [0, 0.5, 1 / 3, 0.25],
        [0, 1, 1, 1],
    )
    assert compute_agreement(np.arange(3.0), np.ones(3)).spearman is None


@pytest.mark.parametrize(
    "mode", ["few-shot", "linear", "freeze", pytest.param("finetune", marks=pytest.mark.sweep)]
)
def test_every_mode_transfers_on_images_that_the_score_did_not_see(ranking, mode):
    epochs = None if mode in ("few-shot", "linear") else 25
    report = depara.verify(ranking, DATA, mode=mode, epochs=epochs, models=MODELS)
    seen, used = ({image.digest for image in r.probe.images} for r in (ranking, report))
    assert (len(used), seen & used) == (48, set())
    assert len(report.rows) == 6
    assert min(row.accuracy for row in report.rows) > 0.8
    assert report.scratch_accuracy > report.chance == pytest.approx(1 / 3)


def write_split_dataset(directory, train_pairs, test_pairs):
    write_classes(directory / "train", train_pairs)
    write_classes(directory / "test", test_pairs)
    return directory


def test_a_default_ranking_of_all_training_images_is_tested_on_the_held_out_split(tmp_path):
    data = write_split_dataset(tmp_path, DATA, make_classification_pairs(4, seed=1))
    ranking = depara.rank_models(MODELS, target_data=data)
    report = depara.verify(ranking, data, models=MODELS)
    assert (report.settings.mode, report.trained, report.tested) == ("few-shot", 60, 12)
    tested = {image.digest for image in report.probe.images[report.trained :]}
    assert tested.isdisjoint(image.digest for image in ranking.probe.images)
    assert min(row.accuracy for row in report.rows) > 0.8


def test_few_shot_mode_is_at_chance_on_shuffled_labels():
    images, labels = zip(*make_classification_pairs(40), strict=True)
    data = list(zip(images, np.random.default_rng(0).permutation(labels).tolist(), strict=True))
    ranking = depara.rank_models(MODELS, target_data=data, images=15)
    report = depara.verify(ranking, data, models=MODELS)
    assert all(row.accuracy_interval[0] < 1 / 3 for row in report.rows)


def test_few_shot_mode_verifies_a_regression():
    images = [image for image, _ in DATA]
    data = [(image, 1000 + 10 * float(np.asarray(image)[..., 0].mean())) for image in images]
    ranking = depara.rank_models(MODELS, target_data=data, task="regression", images=20)
    assert min(row.accuracy for row in depara.verify(ranking, data, models=MODELS).rows) > 0.5


def test_a_second_run_resumes_rather_than_trains(ranking, monkeypatch):
    options = {"mode": "finetune", "epochs": 1, "models": MODELS}
    first = depara.verify(ranking, DATA, **options)
    monkeypatch.setattr("depara.training.trainer.Trainer.start_epoch", None)
    assert depara.verify(ranking, DATA, **options).rows == first.rows


def test_too_few_unused_images_raises_with_a_remedy():
    ranking = depara.rank_models(MODELS, target_data=DATA, images=56)
    with pytest.raises(depara.DeparaError, match="smaller images="):
        depara.verify(ranking, DATA, models=MODELS)


def test_a_report_cannot_run_code_or_be_verified_with_other_weights(ranking):
    with pytest.raises(depara.UsageError, match="built by code"):
        depara.verify(ranking, DATA)
    report = depara.verify(
        ranking, DATA, models=[make_model_spec(0), make_model_spec(5, name="net1")]
    )
    assert "differ from the ranked weights" in report.failed[0].reason


def test_the_command_tests_on_the_test_split(cli, tmp_path):
    write_split_dataset(tmp_path / "data", DATA, make_classification_pairs(3, seed=1))
    cli("rank-models", RESNET, EFFICIENTNET, "--target-data", "data", "--images", 9, "--json", "r")
    output = cli("verify", "r", "--data", "data", "--json", "v.json").stdout
    assert "from scratch" in output
    assert json.loads((tmp_path / "v.json").read_text())["tested"] == 9


@pytest.mark.parametrize(
    "text",
    [
        "model,layer,accuracy\nnet0,act,0.5\nnet1,act,0.755\n",
        "My results\n\nModel;Layer;Note;Accuracy (%)\nnet0;act;;50\n;;;\nnet1;act;x;75,5\n",
        "layer\tmodel\taccuracy\nact\tnet0\t50%\nact\tnet1\t75.5%\n",
    ],
)
def test_user_supplied_accuracies(ranking, tmp_path, text):
    (tmp_path / "known.csv").write_text(text)
    rows = depara.verify(ranking, accuracies=tmp_path / "known.csv").rows
    assert {row.model: row.accuracy for row in rows} == {"net0": 0.5, "net1": 0.755}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("net0,act,high", "line 2: the accuracy must be"),
        ("net7,act,0.5", "line 2: 'net7 act' is not in the report"),
        ("net0,,0.5", "several rows"),
        ("net0,act,0.5\nnet0,act,0.6", "second accuracy"),
        ("net0,act,0.5\nnet1,act,60", "mixes percentages"),
    ],
)
def test_bad_accuracies(ranking, tmp_path, rows, message):
    (tmp_path / "known.csv").write_text(f"model,layer,accuracy\n{rows}\n")
    with pytest.raises(depara.DeparaError, match=message):
        depara.verify(ranking, accuracies=tmp_path / "known.csv")


def test_freezing_fixes_weights_and_statistics_up_to_the_layer():
    from depara.models.heads import Classifier
    from depara.models.loading import load_model

    classifier = Classifier(load_model(make_model_spec()), "blocks.1", 3)
    classifier.freeze_to("blocks.0")
    classifier.train()(torch.rand(4, 3, 32, 32)).square().sum().backward()
    before = make_network().state_dict()
    after = classifier.backbone.state_dict()
    changed_blocks = {
        key.rsplit(".", 2)[0] for key in after if not torch.equal(before[key], after[key])
    }
    trainable_blocks = {
        name[:8] for name, p in classifier.backbone.named_parameters() if p.grad is not None
    }
    assert changed_blocks == trainable_blocks == {"blocks.1"}


def test_conclusion_recommends_a_model_with_intervals():
    blind = make_model_spec(2, name="blind")
    blind.module.stem.weight.data.zero_()
    models = [blind, make_model_spec(0)]
    ranking = depara.rank_models(
        models, target_data=DATA, images=12, method=lambda x, y: -x.std(0).sum()
    )
    report = depara.verify(ranking, DATA, models=models)
    assert [(row.model, row.tied) for row in report.rows] == [("blind", False), ("net0", True)]
    assert all(r.accuracy_interval[0] < r.accuracy <= r.accuracy_interval[1] for r in report.rows)
    assert report.build_view().conclusion.startswith("Take net0 at ")
    assert f"trained on {report.trained} images and tested on 48" in str(report)


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_saved_ranking_supplies_its_group_column_and_checkpoint(tmp_path, monkeypatch, is_moved):
    directory = tmp_path / "data"
    write_images(directory, [image for image, _ in DATA])
    paths = sorted(directory.iterdir())
    rows = (f"{path.name},{DATA[n][1]},{n // 2}\n" for n, path in enumerate(paths))
    (directory / "labels.csv").write_text("path,label,farm\n" + "".join(rows))
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "best.pt")
    models = [f"test_resnet,size=32,weights={tmp_path / 'best.pt'}", EFFICIENTNET]
    monkeypatch.chdir(tmp_path.anchor)  # so that the report hides the directories
    table = directory / "labels.csv"
    ranking = depara.rank_models(models, target_data=table, group_column="farm", images=12)
    (tmp_path / "ranking.json").write_text(ranking.to_json(), encoding="utf-8")
    if is_moved:
        table = directory.rename(tmp_path / "moved") / table.name

    report = depara.verify(tmp_path / "ranking.json", table, models=models[:1])

    farms = {path.name: n // 2 for n, path in enumerate(paths)}
    ranked, tested = ({farms[x.path] for x in r.probe.images} for r in (ranking, report))
    assert ranked.isdisjoint(tested)
    assert len(report.rows) == 2

    table.write_text(table.read_text().replace("farm", "note"))  # now it is another dataset
    assert not depara.verify(tmp_path / "ranking.json", table, models=models[:1]).data.options


def test_the_task_is_inferred_after_a_ranking_without_labels():
    ranking = depara.rank_models(MODELS, target=EFFICIENTNET, images=12)
    report = depara.verify(ranking, make_multilabel_pairs(40), models=MODELS)
    assert report.settings.task == "multilabel"


def test_a_ranking_of_layers_on_all_training_images_is_tested_on_the_held_out_split(tmp_path):
    data = write_split_dataset(tmp_path, DATA, make_classification_pairs(4, seed=1))
    report = depara.verify(depara.select_layer(MODELS[0], target_data=data), data, models=MODELS)
    assert (report.trained, report.tested) == (60, 12)


def test_a_model_with_other_preprocessing_fails_and_its_rank_is_not_passed_on():
    specs = [*MODELS, make_model_spec(2)]
    ranking = depara.rank_models(specs, target_data=DATA, images=12, layers="last")
    winner = ranking.ranking[0].model
    resized = [replace(spec, size=48) if spec.name == winner else spec for spec in specs]
    report = depara.verify(ranking, DATA, models=resized)
    assert [failure.model for failure in report.failed] == [winner]
    assert "top pick was not measured. Its row 2 " in report.build_view().conclusion
