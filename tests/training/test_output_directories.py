"""Output directories, and the settings that later runs inherit from them."""

import shutil

import pytest
import safetensors.torch
import timm
import torch

import depara
from tests.factories import (
    RESNET,
    make_classification_pairs,
    make_interrupting_callback,
    write_classes,
)

DATA = make_classification_pairs(5)
WIDE = [(image[:20], label) for image, label in DATA]


@pytest.fixture(autouse=True)
def use_temporary_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def test_later_runs_inherit_resize_config_and_recognize_training_images():
    held_out_count = depara.train(RESNET, WIDE, "runs/pad", fit="pad", epochs=1).tested
    assert depara.few_shot("runs/pad", WIDE, "head").tested == held_out_count
    assert depara.FewShotClassifier("runs/pad").fit(WIDE).report_.tested == held_out_count
    assert depara.select_layer(RESNET, target="runs/pad", probe=WIDE).target.provenance.seen == 12
    assert depara.train("runs/pad", WIDE, "again", epochs=1).tested == held_out_count
    with pytest.warns(depara.DeparaWarning, match="another --fit"):
        assert depara.few_shot("runs/pad", WIDE, "cropped", fit="crop").tested == held_out_count


def test_overwrite_check_expands_tilde(tmp_path):
    depara.train(RESNET, DATA, "~/run", epochs=1)
    depara.export("~/run", "~/net.pt2")
    with pytest.raises(depara.DeparaError, match="overwrite=True"):
        depara.few_shot(RESNET, DATA, "~/run")
    with pytest.raises(depara.DeparaError, match="overwrite=True"):
        depara.export(RESNET, "~/net.pt2")
    assert len(depara.predict("~/run", DATA).predictions) == len(DATA)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_random_weights_reset_a_trained_directory(tmp_path):
    depara.train(RESNET, DATA, "runs/a", epochs=2)
    with torch.inference_mode():
        report = depara.train("runs/a,weights=random", DATA, "runs/b", epochs=2)
    first, second = (
        safetensors.torch.load_file(next((tmp_path / "runs" / name).glob("*.safetensors")))
        for name in "ab"
    )
    assert report.tested == 3
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize(("run", "out"), [("runs/a", "runs/a/quick"), ("runs/T10:00", "runs/b")])
def test_few_shot_classifier_resolves_its_backbone_directory(run, out):
    depara.train(RESNET, make_classification_pairs(3, seed=1), run, epochs=1)
    depara.few_shot(run, DATA, out)
    assert len(depara.predict(out, DATA).predictions) == len(DATA)


def test_directory_may_share_its_model_name():
    depara.few_shot(RESNET, DATA, "test_resnet")
    assert len(depara.predict("test_resnet", DATA).predictions) == len(DATA)


def test_output_directory_may_contain_initial_checkpoint(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), "start.pt")
    for _ in range(2):
        depara.few_shot("test_resnet,size=32,weights=start.pt", DATA, ".", overwrite=True)
    assert (tmp_path / "start.pt").exists()


def test_weights_of_a_run_survive_as_a_copy_or_behind_a_link(tmp_path):
    held_out_count = depara.train(RESNET, DATA, "run", epochs=1).tested
    (weights,) = (tmp_path / "run").glob("*.safetensors")
    (tmp_path / "best.safetensors").symlink_to(weights)
    linked_model = "test_resnet,size=32,weights=best.safetensors"
    with pytest.raises(depara.UsageError, match="holds the model"):
        depara.few_shot(linked_model, DATA, "run", overwrite=True)
    assert depara.few_shot(linked_model, DATA, "head").tested == held_out_count < len(DATA)
    weights.symlink_to(weights.rename("blob").absolute())  # as DVC stores it
    model = f"test_resnet,size=32,weights={weights}"
    assert depara.few_shot(model, DATA, "head", overwrite=True).tested == held_out_count
    with pytest.raises(depara.UsageError, match="holds the model"):
        depara.few_shot(model, DATA, "run", overwrite=True)
    (tmp_path / "copy").mkdir()
    copy = shutil.copy(weights, "copy")
    depara.few_shot(f"test_resnet,size=32,weights={copy}", DATA, "copy")
    assert len(depara.predict("copy", DATA).predictions) == len(DATA)


def test_checkpoint_may_link_to_a_file_without_an_extension(tmp_path):
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), "blob")
    (tmp_path / "model.safetensors").symlink_to("blob")
    depara.few_shot("test_resnet,size=32,weights=model.safetensors", DATA, "head")
    assert len(depara.predict("head", DATA).predictions) == len(DATA)


def test_second_checkpoint_of_a_pair_may_move(tmp_path):
    for name in "ab":
        torch.save(timm.create_model("test_resnet").state_dict(), f"{name}.pt")
    models = [f"test_resnet,size=32,weights={name}.pt" for name in "ab"]
    depara.rank_models(models, target_data=DATA, out="pair", backbones=2)
    expected = depara.predict("pair", DATA).predictions
    for name in "ab":
        moved = (tmp_path / f"{name}.pt").rename("moved.pt")
        model = "test_resnet,weights=moved.pt"
        assert depara.predict("pair", DATA, model=model).predictions == expected
        assert depara.load_encoder("pair,weights=moved.pt").other_encoders
        moved.rename(f"{name}.pt")


def test_unfinished_backbone_warns_also_from_the_cache():
    interrupt = make_interrupting_callback("epoch 2/")
    with pytest.raises(KeyboardInterrupt):
        depara.train(RESNET, DATA, "run", epochs=2, progress=interrupt)
    for _ in range(2):
        with pytest.warns(depara.DeparaWarning, match="unfinished"):
            depara.few_shot("run", DATA, "head", overwrite=True)


def test_estimator_is_not_saved_with_another_model():
    classifier = depara.FewShotClassifier(RESNET).fit(DATA)
    classifier.save("head")
    with pytest.raises(depara.ModelError, match="fitted on"):
        classifier.set_params(model="test_vit,weights=random").save("head", overwrite=True)
    assert len(depara.predict("head", DATA).predictions) == len(DATA)


def test_report_may_be_in_output_directory_but_not_replace_manifest(cli, tmp_path):
    write_classes(tmp_path / "data", DATA)
    command = "few-shot", "--model", RESNET, "--data", "data", "--out"
    cli(*command, "new", "--json", "new/report.json")
    cli(*command, "other", "--json", "other/depara.json", code=2)
    cli("predict", "new", "data", "--json", "new/depara.json", code=2)
    assert "Cannot write into" in cli(*command, "x" * 300, code=1).stderr
    assert "not UTF-8" in cli("layers", "--model", "resnet18,weights=caf\udce9.pt", code=2).stderr
