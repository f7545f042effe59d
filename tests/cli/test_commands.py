"""The commands as a user types them."""

import json
import subprocess
import sys

import pytest

from tests.factories import (
    EFFICIENTNET,
    RESNET,
    VIT,
    make_classification_pairs,
    make_images,
    write_classes,
    write_images,
)

FAST_FLAGS = "--target", EFFICIENTNET, "--images", 12


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "depara_cli", "rank-models", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--target-data" in result.stdout
    assert not {"torch", "numpy", "pydantic"} & set(result.stderr.split())


@pytest.mark.download
@pytest.mark.sweep
def test_the_default_zoo_is_ranked_against_the_reference(cli):
    output = cli("rank-models", "--images", 32, "--node-images", 2, "--json", "out.json").stdout
    for expected in ("efficientnet_b0", "convnext_tiny", "vit_tiny", "mobilenetv3_small_100"):
        assert expected in output
    assert "--target-data" in output
    assert "closest to the reference on these images" in output


def test_json_on_standard_output_replaces_the_table(cli, tmp_path):
    write_images(tmp_path / "photos", make_images(6))
    (tmp_path / "photos/broken.jpg").write_bytes(b"no image")
    result = cli(
        "rank-models", RESNET, f"{VIT},name=mine", "--probe", "photos", *FAST_FLAGS, "--json", "-"
    )
    report = json.loads(result.stdout)
    assert (report["schema_version"], report["command"]) == (2, "rank-models")
    assert (report["settings"]["method"], report["settings"]["lambda"]) == ("depara", 10)
    assert {row["model"] for row in report["ranking"]} == {RESNET, "mine"}
    assert (report["probe"]["count"], report["probe"]["skipped"][0]["path"]) == (6, "broken.jpg")
    assert "broken.jpg" in result.stderr
    assert str(tmp_path) not in result.stdout


def test_one_failing_model_leaves_the_others_ranked(cli):
    result = cli("rank-models", "resnet19", RESNET, *FAST_FLAGS, "--json", "-", code=1)
    report = json.loads(result.stdout)
    assert [row["model"] for row in report["ranking"]] == [RESNET]
    assert "resnet18" in report["failed"][0]["reason"]
    assert "resnet19" in result.stderr


def test_select_layer_takes_named_layers(cli):
    layer_flags = "--layer", "layer3", "--layer", "layer1"
    report = json.loads(
        cli("select-layer", "--model", RESNET, *layer_flags, *FAST_FLAGS, "--json", "-").stdout
    )
    assert {row["layer"]: row["depth"] for row in report["ranking"]} == {"layer1": 1, "layer3": 2}


def test_layers_lists_shapes(cli):
    assert "96 × 1 × 1" in cli("layers", "--model", RESNET).stdout
    assert "layer1.0.conv1" in cli("layers", "--model", RESNET, "--all").stdout


def test_a_saved_probe_gives_the_same_sample(cli, tmp_path):
    write_images(tmp_path / "photos", make_images(20))

    def get_probe_digest(*options):
        output = cli("rank-models", RESNET, *FAST_FLAGS, *options, "--json", "-").stdout
        return json.loads(output)["probe"]["digest"]

    assert get_probe_digest("--probe", "photos", "--save-probe", "pin.txt") == get_probe_digest(
        "--probe", "pin.txt"
    )


def test_graph_options_imply_depara_and_override_the_preset(cli, tmp_path):
    write_classes(tmp_path / "data", make_classification_pairs(3))
    options = "--target-data", "data", "--preset", "paper", "--lambda", 3, "--json", "-"
    settings = json.loads(cli("rank-models", RESNET, *options).stdout)["settings"]
    values = [settings[key] for key in ("method", "lambda", "nodes", "layers")]
    assert values == ["depara", 3, "signed", "last"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target a --target-data b", "exclude each other"),
        ("--probe a --target-data b", "exclude each other"),
        ("--method rsa --lambda 2", "--lambda has no effect"),
        ("--method edges-only --nodes abs", "--nodes has no effect"),
        ("--method cka --edges aligned", "is for depara and edges-only"),
        ("--edges aligned --no-z-score", "has no effect on --edges aligned"),
        ("--method ridge", "needs labeled images"),
        ("--intent freeze", "needs --target-data"),
        ("--task regression", "--target-data"),
        ("--images 3", "--images should be greater than or equal to 4"),
        ("--images 5001", "5000"),
        ("--lambda nan", "--lambda"),
        ("--node-images 1", "--node-images"),
        ("--device tpu", "--device"),
        ("resnet18,sise=3", "Did you mean size"),
        ("resnet18,name=a resnet50,name=a", "name=a"),
        ("--json - --markdown -", "its own file"),
    ],
)
def test_usage_errors(cli, arguments, message):
    assert message in cli("rank-models", *arguments.split(), code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--probe nowhere", "no directory or file"),
        ("--probe empty", "found no images"),
        ("--probe few", "too few images"),
        ("--json nowhere/out.json", "no directory nowhere"),
        ("--json empty", "it is a directory"),
        ("--layer layer5", "Did you mean layer4"),
        ("--target resnet18,weights=none.pt", "none.pt is not a file"),
    ],
)
def test_bad_input_is_explained_before_any_work(
    cli, tmp_path, computed_requests, arguments, message
):
    (tmp_path / "empty").mkdir()
    write_images(tmp_path / "few", make_images(3))
    assert message in cli("select-layer", "--model", RESNET, *arguments.split(), code=1).stderr
    assert not computed_requests


@pytest.mark.parametrize(
    "arguments",
    [
        "--probe mine --json mine",
        "--zoo mine --save-probe ./mine",
        "resnet18,weights=mine --html mine",
    ],
)
def test_an_output_never_replaces_an_input(cli, tmp_path, arguments):
    (tmp_path / "mine").write_text("mine")
    assert "its own file" in cli("rank-models", *arguments.split(), code=2).stderr


@pytest.mark.parametrize("path", ["~nobody-here/x", "x" * 300])
@pytest.mark.parametrize(
    "form", ["resnet18,weights={}", "hf:{}", "py:{}.py:f", "resnet18 --json {}"]
)
def test_an_invalid_path_is_an_error(cli, form, path):
    assert "Error" in cli("layers", "--model", *form.format(path).split(), code=1).stderr


def test_a_failed_download_names_the_remedy(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    message = cli("layers", "--model", "vgg19", code=1).stderr
    assert "vgg19.tv_in1k" in message
    assert "weights=FILE" in message


def test_an_interrupted_run_leaves_the_old_report(cli, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("depara.engine.extraction.compute_request", raise_interrupt)
    (tmp_path / "out.json").write_text("old")
    cli("rank-models", RESNET, *FAST_FLAGS, "--json", "out.json", "--overwrite", code=1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.json": "old"}
