"""Every vision family of transformers, shrunk. CI runs a few; `make sweep` runs the rest."""

import inspect
from contextlib import suppress

import pytest
import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import depara
from tests.models.round_trip import (
    assert_relatively_close,
    assert_training_round_trip,
    calibrate_batch_norms,
    capture_module_output,
    make_image_batch,
)

TASKS = """
    IMAGE IMAGE_CLASSIFICATION MASKED_IMAGE_MODELING ZERO_SHOT_IMAGE_CLASSIFICATION BACKBONE
    SEMANTIC_SEGMENTATION INSTANCE_SEGMENTATION UNIVERSAL_SEGMENTATION OBJECT_DETECTION
    ZERO_SHOT_OBJECT_DETECTION DEPTH_ESTIMATION MASK_GENERATION
"""
CLASSES = sorted(
    {
        name
        for task in TASKS.split()
        for names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()
        for name in ([names] if isinstance(names, str) else names)
    }
    | {"ViTMAEForPreTraining", "CLIPVisionModelWithProjection"}
)
CI_MODELS = [
    "LevitForImageClassification",
    "SiglipForImageClassification",
    "ViTMAEForPreTraining",
]
CONFIG_OVERRIDES = {
    name: {"out_indices": [1, 2, 3, 4]}
    for name in ("BeitForSemanticSegmentation", "Data2VecVisionForSemanticSegmentation")
}
CONFIG_OVERRIDES["SiglipModel"] = {"text_config": {"projection_size": 32}}
CONFIG_OVERRIDES["AlignModel"] = {"projection_dim": 160}
CONFIG_OVERRIDES["SamModel"] = {
    "vision_config": {"mlp_dim": 64, "global_attn_indexes": [1]},
    "prompt_encoder_config": {"image_size": 64},
}
EXPECTED_ERRORS = {
    "ImageGPTModel": "not an image model",
    "ImageGPTForImageClassification": "Clusters",
}
EXPECTED_ERRORS |= {name: "cannot be captured" for name in CLASSES if name.startswith("RfDetr")}
MAX_CONFIG_VALUES = {
    "num_hidden_layers": 4,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "decoder_num_hidden_layers": 1,
    "num_queries": 4,
    "window_size": 2,
    "depth_coefficient": 0.3,
    "width_coefficient": 0.5,
}


def shrink_config(config, narrow, size):
    """Make a default configuration shallow and perhaps narrow, for images of a size."""
    values = dict(vars(config))
    changes = {
        k: min(v, values[k]) for k, v in MAX_CONFIG_VALUES.items() if type(values.get(k)) is type(v)
    }
    if not size:
        changes.pop("window_size", None)
    if "width_coefficient" in changes:
        changes["hidden_dim"] = 640
    if size and isinstance(values.get("image_size"), int):
        changes["image_size"] = size
    if "depths" in values:
        changes["depths"] = type(config.depths)(min(depth, 2) for depth in config.depths)
    elif "num_hidden_layers" in changes:
        changes |= {k: [0, 1, 2, 3] for k in ("backbone_out_indices",) if values.get(k)}
        changes |= {k: [1, 2, 3] for k in ("extract_layers",) if k in values}
        if count := len(values.get("_out_indices") or ()):
            indices = [1, 2, 3, 4][-count:]
            changes |= {"stage_names": config.stage_names[:5], "_out_indices": indices}
            changes["_out_features"] = [config.stage_names[index] for index in indices]
        if narrow and isinstance(values.get("num_attention_heads"), int):
            changes |= {"num_attention_heads": 2, "hidden_size": 32}
            changes |= {"intermediate_size": 64} if "intermediate_size" in values else {}
    for key, value in changes.items():
        setattr(config, key, value)
    for value in values.values():
        if isinstance(value, hf.PreTrainedConfig):
            shrink_config(value, narrow, size)
    return config


def build_small_model(name):
    """Build the smallest variant that runs, and return it with its input size."""
    model_class = getattr(hf, name)
    for narrow, size in [(True, 64), (False, 64), (True, None), (False, None)]:
        try:
            config = shrink_config(
                model_class.config_class(**CONFIG_OVERRIDES.get(name, {})), narrow, size
            )
            config = model_class.config_class.from_dict(config.to_dict())
            with torch.device("meta"):
                assert model_class(config).num_parameters() < 80e6, "too large"
            model = model_class(config).eval()
            with torch.no_grad():
                run_model(model, make_image_batch(size or 224)[1])
            return model, size or 224
        except Exception as error:
            reason = repr(error)
    assert name not in CI_MODELS, reason
    return pytest.skip(f"{name} has no small configuration that runs on images: {reason:.90}")


def create_processor(config):
    with suppress(Exception):
        processor_classes = hf.IMAGE_PROCESSOR_MAPPING[type(config)]
        return (
            processor_classes["torchvision"]
            if isinstance(processor_classes, dict)
            else processor_classes[0]
        )()
    return hf.ViTImageProcessor()


def run_model(model, pixels):
    """Run the model's own forward pass, with dummy text inputs where it requires them."""
    parameters = inspect.signature(model.forward).parameters
    inputs = {"pixel_values": pixels}
    if "input_ids" in parameters:
        inputs["input_ids"] = torch.ones(len(pixels), 4, dtype=torch.long)
    if "task_inputs" in parameters:
        inputs["task_inputs"] = torch.ones(len(pixels), model.config.task_seq_len)
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
        inputs["noise"] = torch.arange((pixels.shape[-1] // model.config.patch_size) ** 2).expand(
            2, -1
        )
    return model(**inputs)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in CI_MODELS else pytest.mark.sweep) for n in CLASSES]
)
def test_a_family_matches_its_own_forward_pass_and_survives_training(name, tmp_path):
    torch.manual_seed(0)
    model, size = build_small_model(name)
    arrays, batch = make_image_batch(size)
    processor = create_processor(model.config)
    processor.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    spec = f"hf:{tmp_path},size={size}"
    if name in EXPECTED_ERRORS:
        with pytest.raises(depara.ModelError, match=EXPECTED_ERRORS[name]):
            depara.load_encoder(spec)
        return
    processor.do_resize = processor.do_center_crop = processor.do_pad = False
    if name.startswith("Owlv2"):  # whose processor fails without resizing
        processor = type(processor)(size={"height": size, "width": size})
    pixels = processor(images=arrays, return_tensors="pt")["pixel_values"]
    calibrate_batch_norms(model, lambda: run_model(model, pixels))
    model.save_pretrained(tmp_path)

    encoder = depara.load_encoder(spec)
    assert len(encoder.metadata.candidates) >= 4
    assert not any("decoder" in layer for layer in encoder.metadata.candidates)
    assert encoder.metadata.head or "ForImageClassification" not in name
    modules = dict(model.named_modules())
    layer = modules[min((p for p in modules if f".{p}".endswith(f".{encoder.layer}")), key=len)]
    assert_relatively_close(
        encoder(batch), capture_module_output(layer, lambda: run_model(model, pixels))
    )
    assert_training_round_trip(spec, tmp_path / "run")
