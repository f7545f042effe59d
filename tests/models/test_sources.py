"""torchvision, Hugging Face, and the user's own factories."""

import json

import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers as hf

import depara
from depara.models.loading import load_model
from depara.models.traced_model import TracedModel
from tests.factories import make_images, make_model_spec

TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
VISION = TINY | {"image_size": 32, "patch_size": 8}
PROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"height": 32, "width": 32}}


def load_by_name(name) -> TracedModel:
    return load_model(depara.model_spec(name))


def save_hub_directory(directory, model):
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return f"hf:{directory}"


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("torch.hub.download_url_to_file", None)


def test_a_torchvision_classifier_equals_timms_with_the_same_weights(tmp_path, offline):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "r.pt")
    models = [
        f"{source}resnet18,weights={tmp_path}/r.pt,size=32" for source in ("", "torchvision:")
    ]
    first, second = depara.rank_models(
        models, target=make_model_spec(), probe=make_images(8), layers="last"
    ).ranking
    assert first.score == pytest.approx(second.score, abs=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "last", "std"),
    [
        ("lraspp_mobilenet_v3_large", "backbone.16", 0.229),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", "backbone.body.16", 0.229),
        ("ssdlite320_mobilenet_v3_large", "backbone.extra.3", 0.5),
    ],
)
def test_segmentation_and_detection_backbones_load(tmp_path, offline, name, last, std):
    full_model = torchvision.models.get_model(name, weights=None, weights_backbone=None)
    torch.save(full_model.state_dict(), tmp_path / "whole.pt")
    network = load_by_name(f"torchvision:{name},weights={tmp_path}/whole.pt,size=64")
    assert (network.metadata.candidates[-1], network.metadata.preprocessing.std[0]) == (last, std)
    for key, value in network.module.state_dict().items():
        assert torch.equal(value, full_model.state_dict()[key])


@pytest.mark.parametrize(
    ("build", "has_head"),
    [
        (lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)).half(), True),
        (lambda: hf.ViTModel(hf.ViTConfig(**VISION), add_pooling_layer=False), False),
        (lambda: hf.Dinov2Model(hf.Dinov2Config(**VISION)), False),
        (lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TINY, vision_config=VISION)), False),
        (lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**VISION)), False),
    ],
)
@pytest.mark.parametrize("size", ["", ",size=48"])
def test_transformers_directories_load(tmp_path, build, has_head, size):
    name = save_hub_directory(tmp_path, build()) + size
    metadata = load_by_name(name).metadata
    assert (metadata.head is not None, metadata.preprocessing.std[0]) == (has_head, 0.25)
    assert metadata.layers[metadata.candidates[-1]].shape == (37 if size else 17, 16)
    assert (
        len(depara.select_layer(name, target=make_model_spec(), probe=make_images(6)).ranking) >= 2
    )


def test_directory_without_weights_or_normalization_is_rejected(tmp_path):
    name = save_hub_directory(tmp_path, hf.Dinov2Model(hf.Dinov2Config(**VISION)))
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(depara.ModelError, match="Give mean= and std="):
        load_by_name(name)
    assert load_by_name(f"{name},mean=0.5,std=0.5").metadata.preprocessing.size == 32
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["layernorm.bias"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(depara.ModelError, match=r"lacks layernorm\.bias"):
        load_by_name(name)


def test_a_repositorys_own_code_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(depara.ModelError, match="never runs"):
        load_by_name(f"hf:{tmp_path},mean=0.5,std=0.5")
    assert not (tmp_path / "ran").exists()


def test_without_transformers_the_message_gives_the_install_command(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    monkeypatch.setattr("depara.models.sources.find_spec", lambda _: None)
    with pytest.raises(depara.ModelError, match="pip install transformers"):
        load_by_name(f"hf:{tmp_path}")


def test_timm_directory_loads(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    assert load_by_name(f"hf:{tmp_path}").metadata.digest == load_by_name(model).metadata.digest


@pytest.mark.download
@pytest.mark.sweep
def test_the_same_weights_from_two_libraries_get_the_same_score():
    models = ["hf:microsoft/resnet-50,size=64", "resnet50.a1_in1k,size=64"]
    report = depara.rank_models(models, target=make_model_spec(), images=12, node_images=2)
    assert report.ranking[0].score == pytest.approx(report.ranking[1].score, abs=1e-3)
    assert len({info.digest for info in report.models.values()}) == 1


@pytest.mark.download
def test_detr_loads_as_its_backbone():
    metadata = load_by_name("hf:facebook/detr-resnet-50").metadata
    assert metadata.layers[metadata.candidates[-1]].shape == (2048, 7, 7)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("build", None),
        ("biuld", "Did you mean build"),
        ("text", "must return"),
        ("fail", "no data"),
        ("leave", "exits when"),
    ],
)
def test_factory_loads_or_reports_its_error(tmp_path, function, message):
    (tmp_path / "widths_beside.py").write_text("WIDTH = 6")
    (tmp_path / "nets.py").write_text(
        "from torch import nn\nfrom widths_beside import WIDTH\n"
        "def build(): return nn.Sequential(nn.Conv2d(3, WIDTH, 3), nn.ReLU())\n"
        "def text(): return 'a model'\n"
        "def leave(): raise SystemExit(0)\n"
        "def fail(): raise ValueError('no data')\n"
    )
    name = f"py:{tmp_path}/nets.py:{function}"
    if message is None:
        assert load_by_name(name).metadata.layers["1"].shape == (6, 222, 222)
    else:
        with pytest.raises(depara.ModelError, match=message):
            load_by_name(name)


def test_factories_do_not_share_sibling_modules_or_write_to_stdout(tmp_path, capsys):
    for width in (4, 9):
        directory = tmp_path / f"v{width}"
        directory.mkdir()
        (directory / "widths.py").write_text(f"WIDTH = {width}; print('chatter')")
        (directory / "nets.py").write_text(
            "from torch import nn; from widths import WIDTH\n"
            "def build(): return nn.Sequential(nn.Conv2d(3, WIDTH, 3))"
        )
        assert load_by_name(f"py:{directory}/nets.py:build").metadata.layers["0"].shape[0] == width
    assert capsys.readouterr().out == ""
