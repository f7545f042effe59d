"""The catalog of pretrained models, patterns, and the named zoos."""

import json
import subprocess
import sys

import huggingface_hub
import pytest
import timm

import depara
from depara.core.model_spec import parse_spec
from depara.models.catalog import find_catalog_entry, load_bundled_catalog
from depara.models.loading import infer_metadata
from depara.ranking.zoo import ZOOS
from tests.factories import make_classification_pairs, write_classes


def list_by_name(*patterns, **options):
    return {model.name: model for model in depara.list_models(patterns, **options).models}


def test_listing_does_not_import_torch_once_catalog_is_cached():
    assert list_by_name().keys() == set(timm.list_pretrained())
    code = "import depara, sys; depara.list_models(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_catalog_values_match_the_models(cli):
    models = json.loads(cli("models", "resnet50.a1*", "--json", "-").stdout)["models"]
    assert (models[0]["name"], models[0]["parameters"]) == ("resnet50.a1_in1k", 25_557_032)
    assert (round(models[0]["macs"], -8), models[0]["size"]) == (4.1e9, 224)
    assert (round(models[0]["imagenet_top1"]), models[0]["license"]) == (80, "apache-2.0")
    dino = list_by_name(zoo="default")["vit_small_patch14_dinov2.lvd142m"]
    metadata = infer_metadata(parse_spec(f"{dino.name},size=224"))
    assert (dino.size, dino.imagenet_top1, dino.pretraining) == (224, None, "lvd142m")
    assert dino.macs == pytest.approx(metadata.layers[metadata.candidates[-1]].macs, rel=0.01)


@pytest.mark.parametrize("pattern", ["convnext*", "*_tiny", "resnet50", "*.in12k_ft_in1k"])
def test_patterns_match_as_timms_do(pattern):
    assert list_by_name(pattern).keys() == set(timm.list_pretrained(pattern))


def test_a_pattern_takes_its_keys_and_source():
    assert not list_by_name("resnet18.a1_in1k,size=448", max_macs="2G")
    assert list_by_name("resnet18.a1*,size=448")["resnet18.a1_in1k"].size == 448
    report = depara.list_models(["torchvision:resnet18"])
    assert (report.models, report.unlisted) == ([], ["torchvision:resnet18"])


def test_budgets_filter_the_listing():
    all_models = list_by_name("mobilenetv4*").values()
    expected_names = {m.name for m in all_models if m.parameters <= 10e6 and m.macs <= 1e9}
    assert (
        set()
        < list_by_name("mobilenetv4*", max_params="10M", max_macs=1e9).keys()
        == expected_names
    )


def test_another_release_of_timm_is_read_once(monkeypatch):
    old_catalog = dict(load_bundled_catalog())
    new_model = old_catalog.pop("test_vit.r160_in1k")
    old_catalog["gone.in1k"] = new_model.model_copy(update={"name": "gone.in1k"})
    monkeypatch.setattr("depara.ranking.zoo.load_bundled_catalog", lambda: old_catalog)
    monkeypatch.setattr("depara.ranking.zoo.get_versions", lambda: {"timm": "99"})
    models = list_by_name()
    assert "gone.in1k" not in models
    assert models[new_model.name] == new_model.model_copy(update={"imagenet_top1": None})
    monkeypatch.delattr("depara.models.catalog_builder.iter_registry_models")
    assert list_by_name() == models


@pytest.mark.parametrize("zoo", ZOOS)
def test_a_named_zoo_is_pretrained_and_allows_commercial_use(zoo):
    report = depara.list_models(zoo=zoo)
    assert (len(report.models), report.unlisted) == (len(ZOOS[zoo]), [])
    assert "†" not in str(report)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*ZOOS["edge"], *ZOOS["large"]])
def test_a_named_zoos_models_can_be_ranked(name):
    report = depara.select_layer(
        f"{name},weights=random", target_data=make_classification_pairs(2, classes=2)
    )
    assert len(report.ranking) > 5


def test_zoo_file_takes_precedence_over_zoo_name(cli, tmp_path):
    (tmp_path / "edge").write_text('models = ["resnet18", "hf:me/mine"]')
    report = json.loads(cli("models", "--zoo", "edge", "--json", "-").stdout)
    assert [model["name"] for model in report["models"]] == ["resnet18.a1_in1k"]
    assert report["unlisted"] == ["hf:me/mine"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models", "convnxt_tiny*"], "Did you mean convnext_tiny"),
        (["rank-models", "nothing*"], "No pretrained timm model matches"),
        (["rank-models", "--zoo", "huge"], "edge, default, large"),
        (["rank-models", "convnext*"], "GB to download, and the limit is 50 models"),
        (["similarity", "*"], "the limit is 50 models"),
    ],
)
def test_invalid_names_are_usage_errors(cli, arguments, message):
    assert message in cli(*arguments, code=2).stderr


def test_ranking_reports_downloads_and_marks_licenses(cli, tmp_path, fake_models, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    data = write_classes(tmp_path / "data", make_classification_pairs(4))
    result = cli("rank-models", "convnextv2_base.fcmae*", "resnet18.a1*", "--target-data", data)
    assert "5 models, with about 1.5 GB to download." in result.stderr
    marked = [line for line in result.stdout.splitlines() if "†" in line]
    assert len([line for line in marked if not line.startswith("†")]) == 4
    assert all("convnextv2" in line for line in marked)


def test_a_name_without_a_tag_has_timms_default_weights():
    for name in ("resnet50", "vit_base_patch16_224", "convnext_tiny"):
        tag = timm.models.get_pretrained_cfg(name).tag
        assert find_catalog_entry(parse_spec(name), load_bundled_catalog()).name == f"{name}.{tag}"
