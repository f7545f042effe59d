"""PEFT adapters, and timm models that were saved grayscale, headless or as feature extractors."""

import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers as hf

import depara
from depara.models.loading import load_model
from tests.factories import make_classification_pairs
from tests.models.round_trip import assert_relatively_close, capture_module_output

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}


def load_by_name(name):
    return load_model(depara.model_spec(name))


def save_adapted_vit(base_directory, adapter_directory, config, *, headless_base=False):
    """Save a base model and its adapter, and return the adapted model."""
    model = hf.ViTForImageClassification(hf.ViTConfig(**VIT, image_size=32, patch_size=8))
    (model.vit if headless_base else model).save_pretrained(base_directory)
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(base_directory)
    model = hf.ViTForImageClassification.from_pretrained(
        base_directory, num_labels=3, ignore_mismatched_sizes=True
    )
    return save_adapter(model, config, adapter_directory)


def save_adapter(model, config, directory):
    model = peft.get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.3)
    model.save_pretrained(directory)
    return model


def make_lora_config(**options):
    return peft.LoraConfig(
        r=2, target_modules=["v_proj"], modules_to_save=["classifier"], **options
    )


@pytest.mark.parametrize(
    ("adapter_name", "config"),
    [
        ("base", make_lora_config()),
        ("adapter", make_lora_config(use_dora=True, bias="all")),
        ("adapter", peft.LoHaConfig(target_modules=["v_proj"], modules_to_save=["classifier"])),
    ],
    ids=["beside its base", "DoRA with biases", "LoHa"],
)
def test_adapter_is_merged(tmp_path, adapter_name, config):
    expected = save_adapted_vit(tmp_path / "base", tmp_path / adapter_name, config)
    model = load_by_name(f"hf:{tmp_path / adapter_name}")
    assert_relatively_close(model.module(IMAGES).logits, expected(IMAGES).logits)
    assert not any("lora" in name or "hada" in name for name in model.metadata.layers)
    assert model.metadata.call is None


def rename_adapter_keys(directory, replacements):
    state = safetensors.torch.load_file(directory / "adapter_model.safetensors")
    for old, new in replacements.items():
        state = {key.replace(old, new): tensor.clone() for key, tensor in state.items()}
    safetensors.torch.save_file(state, directory / "adapter_model.safetensors")


@pytest.mark.parametrize("headless_base", [False, True])
def test_adapter_with_the_keys_of_transformers_4_is_merged(tmp_path, headless_base):
    expected = save_adapted_vit(
        tmp_path / "base", tmp_path / "lora", make_lora_config(), headless_base=headless_base
    )
    rename_adapter_keys(
        tmp_path / "lora", {".layers.": ".encoder.layer.", "v_proj": "attention.value"}
    )
    output = load_by_name(f"hf:{tmp_path}/lora").module.base_model(IMAGES)
    assert_relatively_close(output.last_hidden_state, expected.vit(IMAGES).last_hidden_state)


def test_ranks_and_scales_follow_an_adapter_to_its_current_paths(tmp_path):
    config = make_lora_config(
        rank_pattern={"vit.layers.0.attention.v_proj": 4},
        alpha_pattern={"vit.layers.1.attention.v_proj": 32},
    )
    expected = save_adapted_vit(tmp_path / "base", tmp_path / "lora", config, headless_base=True)
    output = load_by_name(f"hf:{tmp_path}/lora").module.base_model(IMAGES)
    assert_relatively_close(output.last_hidden_state, expected.vit(IMAGES).last_hidden_state)


def test_adapter_of_another_model_is_rejected(tmp_path):
    save_adapted_vit(tmp_path / "base", tmp_path / "lora", make_lora_config())
    rename_adapter_keys(tmp_path / "lora", {"layers.1": "layers.7"})
    with pytest.raises(depara.ModelError, match=r"layers\.7"):
        load_by_name(f"hf:{tmp_path}/lora")
    with pytest.raises(depara.ModelError, match="unmerged LoRA"):
        load_by_name(f"test_vit,weights={tmp_path}/lora/adapter_model.safetensors")


def test_adapter_of_a_timm_model_is_merged(tmp_path):
    model = timm.create_model("test_vit", img_size=32)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    expected = save_adapter(model, peft.LoraConfig(target_modules=["qkv"]), tmp_path)
    assert_relatively_close(load_by_name(f"hf:{tmp_path}").module(IMAGES), expected(IMAGES))


def save_timm_model(directory, name, channel_count):
    model = timm.create_model(name, num_classes=3, in_chans=channel_count).eval()
    model.pretrained_cfg |= {
        "input_size": (channel_count, 32, 32),
        "mean": (0.5,) * channel_count,
        "std": (0.25,) * channel_count,
    }
    timm.models.save_for_hf(model, directory, safe_serialization=True)
    return model


def test_grayscale_directory_sees_the_luma(tmp_path):
    model = save_timm_model(tmp_path, "test_resnet", 1)
    luma = (IMAGES * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(dim=1, keepdim=True)
    encoder = depara.load_encoder(f"hf:{tmp_path},size=32", "fc")
    assert_relatively_close(encoder(IMAGES), model((luma - 0.5) / 0.25))


def test_multispectral_directory_is_rejected(tmp_path):
    save_timm_model(tmp_path, "test_resnet", 4)
    with pytest.raises(depara.ModelError, match="4 channels"):
        load_by_name(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    "wrapper", [hf.TimmWrapperModel, hf.TimmWrapperForImageClassification], ids=["headless", "head"]
)
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_timm_wrapper_directory_loads(tmp_path, wrapper, name):
    original = save_timm_model(tmp_path, name, 3)
    wrapper.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    model = load_by_name(f"hf:{tmp_path}/saved,size=32")
    assert (model.metadata.head is None) == (wrapper is hf.TimmWrapperModel)
    assert model.metadata.preprocessing.std == (0.25,) * 3
    assert_relatively_close(
        model.module.forward_features(IMAGES), original.forward_features(IMAGES)
    )


@pytest.mark.parametrize(
    ("name", "last_layer", "options"),
    [
        ("test_convnext", "stages.3", {}),
        ("test_efficientnet", "blocks.4", {}),
        ("test_resnet", "layer4", {}),
        ("test_vit", "blocks.5", {"img_size": 32}),
        ("mobilenetv3_small_050", "blocks.5", {}),
        pytest.param(
            "swin_tiny_patch4_window7_224", "layers.3", {"img_size": 32}, marks=pytest.mark.sweep
        ),
        pytest.param("densenet121", "features.norm5", {}, marks=pytest.mark.sweep),
    ],
)
def test_features_only_checkpoint_loads_up_to_its_last_stage(tmp_path, name, last_layer, options):
    encoder = timm.create_model(name, features_only=True, **options).eval()
    state = {f"encoder.model.{key}": tensor for key, tensor in encoder.state_dict().items()}
    torch.save(state | {"segmentation_head.0.weight": torch.zeros(2, 4, 3, 3)}, tmp_path / "a.pt")
    model = load_by_name(f"{name},weights={tmp_path}/a.pt,size=32")
    assert model.metadata.candidates[-1].startswith(last_layer)
    actual = capture_module_output(
        model.module.get_submodule(last_layer), lambda: model.module(IMAGES)
    )
    if actual.ndim == 3:
        actual = actual[:, 1:].transpose(1, 2).unflatten(2, (2, 2))
    assert_relatively_close(actual, encoder(IMAGES)[-1])


def test_export_carries_its_lineage(tmp_path):
    name = "test_resnet,size=32"
    depara.train(f"{name},weights=random", make_classification_pairs(4), tmp_path / "run", epochs=1)
    depara.export(tmp_path / "run", tmp_path / "export.safetensors")
    expected = load_by_name(tmp_path / "run").metadata.lineage
    assert expected.seen
    assert (
        load_by_name(f"{name},weights={tmp_path}/export.safetensors").metadata.lineage == expected
    )


def test_timm_wrapper_that_was_built_from_its_config_loads(tmp_path):
    save_timm_model(tmp_path, "test_resnet", 3)
    wrapper = hf.TimmWrapperForImageClassification(hf.AutoConfig.from_pretrained(tmp_path)).eval()
    wrapper.save_pretrained(tmp_path / "saved")
    module = load_by_name(f"hf:{tmp_path}/saved,size=32").module
    assert_relatively_close(module(IMAGES), wrapper(IMAGES).logits)


def test_checkpoint_with_the_keys_of_transformers_4_loads(tmp_path):
    config = hf.ViTConfig(**VIT, image_size=32, patch_size=8)
    base, tuned = (hf.ViTForImageClassification(config).eval() for _ in range(2))
    base.save_pretrained(tmp_path / "base")
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned")
    state = safetensors.torch.load_file(tmp_path / "tuned/model.safetensors")
    assert state.keys() != tuned.state_dict().keys()
    torch.save({"state_dict": {f"net.{key}": x for key, x in state.items()}}, tmp_path / "a.ckpt")
    module = load_by_name(f"hf:{tmp_path}/base,weights={tmp_path}/a.ckpt").module
    assert_relatively_close(module(IMAGES).logits, tuned(IMAGES).logits)
