"""The default recipe for fine-tuning."""

import pytest
import safetensors.torch
import timm
import torch

import depara
from depara.models.heads import Classifier
from depara.models.loading import load_model
from depara.options.training import RecipeOptions
from depara.training.recipes import build_default_recipe, compute_lr_multipliers
from tests.factories import (
    make_classification_pairs,
    make_model_spec,
    make_network,
    make_regression_pairs,
)

DATA = make_classification_pairs(10, signal=0.3)
TEST = make_classification_pairs(10, seed=1, signal=0.3)


def build_recipe(spec, images, pretrained=True, **options):
    network = load_model(spec)
    return build_default_recipe(network, RecipeOptions(**options), images, pretrained=pretrained)


def test_head_is_ridge_initialized_and_batch_norm_is_frozen(tmp_path):
    report = depara.train(
        make_model_spec(), DATA, tmp_path, test=TEST, epochs=1, lr=1e-9, keep="tuned"
    )
    assert report.accuracy > 0.9
    saved_weights = safetensors.torch.load_file(next(tmp_path.glob("*.safetensors")))
    key = "blocks.1.bn2.running_mean"
    assert torch.equal(saved_weights[f"backbone.{key}"], make_network().state_dict()[key])


def test_learning_rate_scales_the_recipe_without_changing_it():
    default = build_recipe(make_model_spec(), 100)
    scaled = build_recipe(make_model_spec(), 100, lr=100 * default.lr)
    assert scaled.head_lr == pytest.approx(100 * default.head_lr)
    assert scaled.model_copy(update={"lr": default.lr, "head_lr": default.head_lr}) == default


@pytest.mark.parametrize("cut", ["blocks.0", "blocks.1"])
def test_learning_rates_increase_with_depth(cut):
    classifier = Classifier(load_model(make_model_spec()), cut, 3)
    multipliers = compute_lr_multipliers(classifier, build_recipe(make_model_spec(), 100))
    assert (multipliers["stem.bias"], multipliers[f"{cut}.bn2.bias"]) == (1 / 4, 4)
    assert multipliers["blocks.0.bn1.bias"] <= multipliers["blocks.0.conv2.bias"]


@pytest.mark.parametrize(
    ("images", "expected"), [(20, (20, 8)), (50, (16, 8)), (160, (10, 16)), (5000, (10, 32))]
)
def test_small_datasets_get_minimum_step_count(images, expected):
    actual = build_recipe(make_model_spec(), images)
    assert (actual.epochs, actual.batch_size) == expected


def test_explicit_options_override_defaults():
    actual = build_recipe(make_model_spec(), 20, epochs=3, batch_size=64, lr=1e-5)
    assert (actual.epochs, actual.batch_size, actual.lr) == (3, 64, 1e-5)


@pytest.mark.parametrize("pretrained", [True, False])
def test_recipe_is_independent_of_memory_layout(pretrained):
    actual = []
    for conv_mlp in (True, False):
        torch.manual_seed(0)
        module = timm.create_model("convnext_atto", conv_mlp=conv_mlp, depths=(1, 1, 1, 1))
        actual.append(build_recipe(depara.model_spec(module.eval(), size=32), 100, pretrained))
    assert actual[0] == actual[1]


def test_head_initialization_covers_all_targets_of_sorted_table(tmp_path, monkeypatch):
    monkeypatch.setattr("depara.training.runs._HEAD_FIT_IMAGE_COUNT", 40)
    pairs = make_regression_pairs(150)
    options = {"task": "regression", "epochs": 1, "flip": False, "keep": "tuned"}
    unsorted, ordered = (
        depara.train(make_model_spec(), data, tmp_path / name, **options).accuracy
        for name, data in (("a", pairs), ("b", sorted(pairs, key=lambda pair: pair[1])))
    )
    assert (
        min(unsorted, ordered) > 0.65
    )  # subsampling in file order gives 0.23 for the sorted table
