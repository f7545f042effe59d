"""bfloat16 inference, and the check that it preserves a model's features."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from depara.core.model_metadata import ModelMetadata
from depara.engine.features import FeatureExtractor, extract_pooled_features
from depara.options.base import PrecisionChoice
from depara_probes import list_images, sample_images

BFLOAT16_TOLERANCE = 0.08
"""The maximum relative error that bfloat16 may add to the differences between features."""
_TEST_IMAGE_COUNT = 3


def apply_precision(
    extractor: FeatureExtractor, metadata: ModelMetadata, precision: PrecisionChoice
) -> FeatureExtractor:
    """Return ``extractor`` configured for ``precision``. Weights are rounded in place.

    ``auto`` selects bfloat16 if the features stay within ``BFLOAT16_TOLERANCE``, and float32
    otherwise.
    """
    if precision == "float32":
        return extractor
    bfloat16_extractor = replace(
        extractor, module=_Autocast(extractor.module), precision="bfloat16"
    )
    if precision == "bfloat16":
        _round_weights(extractor.module)
        return bfloat16_extractor
    # Every job uses the same test images and layers, so the result depends only on the model.
    pixels = sample_images(list_images(None), _TEST_IMAGE_COUNT).pixels
    layers = {name: metadata.layers[name] for name in metadata.candidates}
    exact = extract_pooled_features(replace(extractor, layers=layers), pixels)
    originals = _round_weights(extractor.module)
    with suppress(RuntimeError, TypeError):  # the model's own code may not support bfloat16
        rounded = extract_pooled_features(replace(bfloat16_extractor, layers=layers), pixels)
        if all(
            _compute_centered_norm(rounded[name] - exact[name])
            <= BFLOAT16_TOLERANCE * _compute_centered_norm(exact[name])
            for name in layers
        ):
            return bfloat16_extractor
    for weight, original in originals.items():
        weight.data = original
    return extractor


def _round_weights(network: nn.Module) -> dict[Tensor, Tensor]:
    """Round the weights that autocast would round on every batch, and return the originals."""
    originals: dict[Tensor, Tensor] = {
        weight: weight.data
        for module in network.modules()
        if isinstance(module, nn.Linear) or type(module) is nn.Conv2d  # others may rescale theirs
        for weight in module.parameters(recurse=False)
    }
    for weight, original in originals.items():
        weight.data = original.bfloat16()
    return originals


def _compute_centered_norm(features: Tensor) -> float:
    return float((features - features.mean(dim=0)).norm())


class _Autocast(nn.Module):
    """Runs a model under bfloat16 autocast, and keeps its layer names."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> object:
        is_slow = images.is_cpu and not torch.cpu._is_amx_tile_supported()
        is_unfused = is_slow and not images.requires_grad  # it would double the error of maps
        attention = UnfusedAttention() if is_unfused else nullcontext()
        with torch.autocast(images.device.type, torch.bfloat16), attention:
            return self.network(images)

    def get_submodule(self, target: str) -> nn.Module:
        return self.network.get_submodule(target)


class UnfusedAttention(TorchFunctionMode):
    """Computes attention as two products: the fused CPU kernel is slow in bfloat16 without AMX."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention and len(args) == 3:
            options = dict(kwargs or {})
            query, key, value = args
            scale = options.pop("scale", None)
            if options.pop("attn_mask", None) is None and not any(options.values()):
                scale = query.shape[-1] ** -0.5 if scale is None else scale
                return ((query * scale) @ key.mT).softmax(dim=-1) @ value
        return func(*args, **(kwargs or {}))
