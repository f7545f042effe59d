"""Build a torchvision classifier, or the backbone of a segmentation or detection model."""

import inspect
from typing import Any

from torch import nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from depara.core.model_metadata import Preprocessing
from depara.core.model_spec import ModelSpec
from depara.errors import ModelError, format_suggestions
from depara.models.base import Branch, BuiltModel
from depara.models.initialization import construct_module
from depara.models.transfers import fetch_url

# With pretrained weights these rescale their input, and so do models fine-tuned from them.
_INCEPTION_MODELS = ("googlenet", "inception_v3")
# With pretrained weights these have frozen batch norms. The first four had no epsilon on COCO.
_ZERO_EPSILON_MODELS = tuple(
    f"{name}_resnet50_fpn" for name in ("fasterrcnn", "keypointrcnn", "maskrcnn", "retinanet")
)
_FROZEN_BATCH_NORM_MODELS = (
    *_ZERO_EPSILON_MODELS,
    "fcos_resnet50_fpn",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
)


def build_torchvision_model(spec: ModelSpec) -> BuiltModel:
    """Build a torchvision classifier, or the backbone of a segmentation or detection model.

    The name may have a weight tag, as in ``resnet50.IMAGENET1K_V1``.
    """
    architecture, _, tag = spec.model.lower().partition(".")
    families = (models, models.segmentation, models.detection)
    model_names = [name for family in families for name in models.list_models(family)]
    if architecture not in model_names:
        suggestion = format_suggestions(architecture, model_names)
        raise ModelError(f"torchvision has no image model '{architecture}'.{suggestion}")
    weights_by_tag = models.get_model_weights(architecture).__members__
    weights = weights_by_tag.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise ModelError(
            f"The weights of {architecture} are {', '.join(weights_by_tag)}, not '{tag}'."
        )

    builder = models.get_model_builder(architecture)
    options: dict[str, Any] = {"weights": None if spec.weights else weights, "progress": False}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # otherwise backbone weights are still downloaded
    if spec.weights and architecture in _INCEPTION_MODELS:
        options |= {"transform_input": True, "aux_logits": False, "init_weights": False}
    if spec.weights and architecture.startswith("vit_"):
        options["image_size"] = spec.size or weights.transforms().crop_size[0]
    if not spec.weights:
        fetch_url(weights.url, verify_checksum=True)
    module: Any = construct_module(lambda: builder(**options), is_pretrained=not spec.weights)
    if spec.weights and tag and architecture in _FROZEN_BATCH_NORM_MODELS:
        has_zero_epsilon = architecture in _ZERO_EPSILON_MODELS and weights.name == "COCO_V1"
        _freeze_batch_norms(module, 0.0 if has_zero_epsilon else 1e-5)
    if getattr(module, "AuxLogits", None):
        # Training would run this head, which fails below 299 pixels. The digest counts its weights.
        module.auxiliary = module.AuxLogits
        module.AuxLogits = None
        module.aux_logits = False

    name = architecture if spec.weights and not tag else f"{architecture}.{weights.name}"
    if hasattr(module, "transform"):  # a detector normalizes its input, outside the backbone
        path = "backbone.body" if hasattr(module.backbone, "body") else "backbone"
        mean = module.transform.image_mean
        std = module.transform.image_std
        return BuiltModel(Branch(module, path), name, Preprocessing(mean=mean, std=std))
    transform = weights.transforms()
    if hasattr(module, "backbone"):
        preprocessing = Preprocessing(mean=transform.mean, std=transform.std)
        return BuiltModel(Branch(module, "backbone"), name, preprocessing)
    size = transform.crop_size[0]
    return BuiltModel(
        module, name, Preprocessing(size=size, mean=transform.mean, std=transform.std)
    )


def _freeze_batch_norms(root: nn.Module, epsilon: float) -> None:
    for name, module in list(root.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            root.set_submodule(name, FrozenBatchNorm2d(module.num_features, eps=epsilon))
