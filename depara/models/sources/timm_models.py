"""Build a timm model from its registry name, or from a directory in timm's hub format."""

import warnings
from pathlib import Path
from typing import Any, cast

import timm
from safetensors import safe_open
from timm.models import PretrainedCfg, get_pretrained_cfg, split_model_name_tag
from torch import nn

from depara.core.files import is_file
from depara.core.model_metadata import LibraryCall
from depara.core.model_spec import ModelSpec
from depara.errors import DeparaWarning, ModelError, format_suggestions
from depara.models.base import BuiltModel, get_timm_preprocessing
from depara.models.catalog import format_hub_file
from depara.models.downloads import (
    CONFIG_FILENAME,
    fetch_timm_weights,
    list_weight_files,
    read_json,
)
from depara.models.initialization import construct_module
from depara.models.legacy import get_build_rules
from depara.models.sources.adapters import merge_adapter
from depara.models.transfers import fetch_url


def build_timm_model(spec: ModelSpec) -> BuiltModel:
    """Build a timm model from its name, with or without a weight tag."""
    architecture, tag = split_model_name_tag(spec.model.lower())
    if not timm.is_model(architecture):
        if is_file(spec.model):
            raise ModelError(
                f"The model name is a file. Give its architecture too: NAME,weights={spec.model}"
            )
        raise ModelError(
            "timm has no model "
            f"'{spec.model}'.{format_suggestions(architecture, timm.list_models())} "
            "Other sources need a prefix: torchvision:, hf: or py:."
        )
    try:
        config = get_pretrained_cfg(spec.model.lower())
    except RuntimeError:
        tags = timm.list_pretrained(f"{architecture}.*")
        raise ModelError(
            f"timm has no weights '{tag}' for {architecture}.{format_suggestions(spec.model, tags)}"
        ) from None
    config = config or PretrainedCfg()
    if spec.weights is None and not config.has_weights:
        raise ModelError(f"timm has no pretrained weights for {spec.model}. Give weights=FILE.")
    if spec.weights is None:
        tag = config.tag or tag
    if tag:
        architecture = _select_native_architecture(architecture, config, spec)
    name = f"{architecture}.{tag}" if tag else architecture
    options = {"img_size": spec.size} if spec.size and config.fixed_input_size else {}
    weights_path = None if spec.weights else _fetch_weights(config, spec.revision)
    module = _create_module(name, options, weights_path, is_pretrained=not spec.weights)
    return BuiltModel(
        module,
        name,
        get_timm_preprocessing(module),
        call=LibraryCall(name=name, options=options),
        revision=weights_path.parent.name if weights_path else None,
    )


def _select_native_architecture(architecture: str, config: PretrainedCfg, spec: ModelSpec) -> str:
    """Return the QuickGELU variant for CLIP weights that were trained with it.

    timm also registers those weights under the GELU architecture, where their features are wrong.
    """
    variant = architecture.replace("_clip_", "_clip_quickgelu_")
    needs_variant = "quickgelu" in str(config.notes) and timm.is_model(variant)
    if not (needs_variant and get_build_rules(spec).uses_quick_gelu):
        return architecture
    if spec.checkpoint:
        warnings.warn(
            f"{spec.model} is built with QuickGELU, as it was pretrained. If the checkpoint was "
            f"fine-tuned with GELU, name it {architecture}, with its mean= and std=.",
            DeparaWarning,
            stacklevel=2,
        )
    return variant


def _fetch_weights(config: PretrainedCfg, revision: str | None) -> Path | None:
    """Cache the published weights, and return their path if they come from the hub."""
    if config.hf_hub_id and not (config.file or config.state_dict):
        hub_file = format_hub_file(config.hf_hub_id, config.hf_hub_filename)
        return fetch_timm_weights(hub_file, revision)
    if revision:
        raise ModelError("revision= needs weights on the Hugging Face Hub, and these are not.")
    if isinstance(config.url, str) and config.url:
        fetch_url(config.url)
    return None


def _create_module(
    name: str, options: dict[str, Any], weights_path: Path | None, *, is_pretrained: bool
) -> nn.Module:
    """Call ``timm.create_model``. With ``weights_path``, timm sends no request to the hub."""
    overlay = {"file": str(weights_path)} if weights_path else None
    module: Any = construct_module(
        lambda: timm.create_model(name, is_pretrained, pretrained_cfg_overlay=overlay, **options),
        is_pretrained=weights_path is not None,
    )
    if overlay:
        module.pretrained_cfg.pop("file")  # a local path, which must not reach an export
    return cast(nn.Module, module)


def build_timm_directory_model(
    spec: ModelSpec, directory: Path, adapter_directory: Path | None
) -> BuiltModel:
    """Build the model that ``save_for_hf`` or transformers' timm wrapper saved in ``directory``.

    Args:
        spec: The ``hf:`` spec.
        directory: Holds ``config.json`` and the weights.
        adapter_directory: Holds a PEFT adapter to merge into the weights, if there is one.
    """
    config = read_json(directory / CONFIG_FILENAME)
    pretrained_config = config.get("pretrained_cfg", config)
    model_arguments = config.get("model_args") or {}
    channel_count = model_arguments.get("in_chans") or pretrained_config.get("input_size", [3])[0]
    if channel_count not in (1, 3):
        raise ModelError(f"The model takes {channel_count} channels, but depara reads RGB images.")
    options = (
        {"img_size": spec.size} if spec.size and pretrained_config.get("fixed_input_size") else {}
    )
    name = f"local-dir:{spec.local_directory}" if spec.local_directory else f"hf-hub:{spec.model}"
    call = LibraryCall(name=name + (f"@{spec.revision}" if spec.revision else ""), options=options)
    overrides = _find_architecture_overrides(spec, config, channel_count)
    # timm's loader rejects weights without a head, and converts a grayscale stem differently.
    weight_files = [] if spec.weights else list_weight_files(directory)
    needs_conversion = bool(overrides.keys() & {"in_chans", "num_classes", "features_only"})
    needs_conversion = needs_conversion or any(map(_has_wrapper_prefix, weight_files))
    if needs_conversion and not spec.weights and (len(weight_files) != 1 or adapter_directory):
        raise ModelError(
            "A grayscale or headless timm model needs one model.safetensors or pytorch_model.bin, "
            "with any adapter merged into it."
        )
    module = _create_module(
        f"local-dir:{directory}",
        options | overrides,
        None,
        is_pretrained=not (spec.weights or needs_conversion),
    )
    if adapter_directory:
        merge_adapter(module, adapter_directory, get_build_rules(spec))
    return BuiltModel(
        module,
        spec.model,
        get_timm_preprocessing(module),
        call=None if overrides or needs_conversion else call,
        checkpoint=weight_files[0] if needs_conversion and weight_files else None,
    )


def _has_wrapper_prefix(path: Path) -> bool:
    """Return whether a weights file has the keys of transformers' wrapper, which timm rejects."""
    if path.suffix != ".safetensors":
        return False
    with safe_open(path, "pt") as file:
        return any(key.startswith("timm_model.") for key in file.keys())  # noqa: SIM118


def _find_architecture_overrides(
    spec: ModelSpec, config: dict[str, Any], channel_count: int
) -> dict[str, Any]:
    """Find the ``timm.create_model`` arguments in which the model must differ from ``config``."""
    overrides: dict[str, Any] = {}
    if channel_count == 1:
        overrides["in_chans"] = 3
    if config.get("architectures") == ["TimmWrapperModel"]:
        overrides["num_classes"] = 0
    if (config.get("model_args") or {}).get("features_only"):
        overrides["features_only"] = False
    # A user's repository keeps the tag after fine-tuning with GELU, so only timm's own is changed.
    owner, _, published_name = spec.model.partition("/")
    if owner == "timm" and not spec.local_directory and timm.is_model_pretrained(published_name):
        architecture = config["architecture"]
        registry_config = get_pretrained_cfg(published_name) or PretrainedCfg()
        if _select_native_architecture(architecture, registry_config, spec) != architecture:
            overrides["act_layer"] = "quick_gelu"
    return overrides
