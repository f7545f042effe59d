"""How backbones were built for classifiers of earlier releases.

Their heads were fitted to those features, so the features must not change.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from depara.core.model_spec import ModelSpec

_IMAGE_PARTS = ("vision_model", "backbone.model", "backbone.conv_encoder.model")


@dataclass(frozen=True)
class BuildRules:
    """The build steps that differ between versions. The defaults are the current ones."""

    uses_quick_gelu: bool = True
    """Whether CLIP weights get the activation that they were trained with."""
    reads_prefix_tokens: bool = True
    """Whether the model's own count of prefix tokens takes precedence over the inferred one."""
    transforms_input: bool = True
    """Whether a transformers model gets its processor's channel order and scale."""
    loads_integer_buffers: bool = True
    """Whether user code gets a checkpoint's boolean and integer buffers."""
    renames_adapter_patterns: bool = True
    """Whether an adapter's ranks and scales follow its modules to their current paths."""
    unwraps_distributed: bool = True
    """Whether ``DistributedDataParallel`` is removed from a user's module."""
    loads_in_training_mode: bool = True
    """Whether user code gets its checkpoint before ``eval()``, which may merge or cache weights."""
    rejects_wrapped_copies: bool = True
    """Whether keys that differ only in ``module.`` are an error. Otherwise the last one counts."""
    select_transformers_class: Callable[[Any], Any] | None = None
    prepare_transformers_encoder: Callable[[Any], str] | None = None
    finish_checkpoint: Callable[[nn.Module], None] | None = None
    """Called on a module that has loaded a checkpoint, after its first forward pass."""


def get_build_rules(spec: ModelSpec) -> BuildRules:
    """Return the rules of the version ``spec.built_as``. Up to 4, it is the format version."""
    rules = BuildRules()
    if spec.built_as < 6:
        rules = replace(rules, loads_in_training_mode=False, rejects_wrapped_copies=False)
    if spec.built_as < 5:
        rules = replace(
            rules,
            loads_integer_buffers=False,
            renames_adapter_patterns=False,
            unwraps_distributed=False,
        )
    if spec.built_as < 4:
        rules = replace(rules, uses_quick_gelu=False, reads_prefix_tokens=False)
    if spec.built_as < 2:
        rules = replace(
            rules,
            transforms_input=False,
            select_transformers_class=_select_v1_transformers_class,
            prepare_transformers_encoder=_prepare_v1_encoder,
            finish_checkpoint=_reset_attention_bias_caches,
        )
    return rules


def _select_v1_transformers_class(config: Any) -> Any:
    """Return the image classification class for ``config``, or else the base model class."""
    import transformers

    is_classifier = any("ForImageClassification" in name for name in config.architectures or ())
    mapping = (
        transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        if is_classifier
        else transformers.MODEL_MAPPING
    )
    entry: Any = mapping[type(config)]
    classes = entry if isinstance(entry, tuple | list) else [entry]
    return next(
        (
            model_class
            for model_class in classes
            if model_class.__name__ in (config.architectures or ())
        ),
        classes[0],
    )


def _prepare_v1_encoder(model: Any) -> str:
    """Remove the pooler, and return the path of CLIP's image tower, DETR's backbone or the root."""
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None
    modules = dict(model.named_modules())
    return next((path for path in _IMAGE_PARTS if path in modules), "")


def _reset_attention_bias_caches(root: nn.Module) -> None:
    """Zero the attention bias caches of LeViT-style models.

    Version 1 filled these caches with the initial zeros before it loaded the checkpoint.
    """
    for module in root.modules():
        for biases in getattr(module, "attention_bias_cache", {}).values():
            biases.zero_()
