"""Merge a PEFT adapter, such as LoRA, into the weights of its base model."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from depara.errors import ModelError, format_truncated_list
from depara.models.checkpoint_reader import read_checkpoint
from depara.models.downloads import ADAPTER_FILENAMES, find_file
from depara.models.legacy import BuildRules

_PEFT_PREFIX = "base_model.model."


def merge_adapter(
    model: nn.Module, directory: Path, rules: BuildRules, rename_key: Callable[[str], str] = str
) -> None:
    """Merge the adapter in ``directory`` into ``model``, and load the modules saved whole with it.

    peft only warns about weights that match no module, so the keys are resolved here.

    Args:
        model: The base model, which is modified in place and keeps its module paths.
        directory: Holds ``adapter_config.json`` and the adapter's weights.
        rules: The version of the build rules.
        rename_key: Maps a key of the library's earlier releases to the current key.

    Raises:
        ModelError: The adapter has no weights, cannot be merged, or does not match ``model``.
    """
    if find_spec("peft") is None:
        raise ModelError("The adapter requires the peft library: pip install peft")
    import peft  # slow to import

    weights_path = find_file(directory, ADAPTER_FILENAMES)
    if weights_path is None:
        raise ModelError(f"The adapter has no weights file, {ADAPTER_FILENAMES[0]}.")
    config: Any = peft.PeftConfig.from_pretrained(str(directory))
    tuner_prefix = peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING.get(config.peft_type)
    if config.is_prompt_learning or not tuner_prefix:
        raise ModelError(f"A {config.peft_type} adapter cannot be merged into the model's weights.")
    adapter_state: dict[str, Tensor] = {}
    saved_paths: dict[str, str] = {}
    unmatched_keys = []
    for key, tensor in read_checkpoint(weights_path).items():
        if ".modules_to_save." in key or ".original_module." in key:
            continue  # bias="all" also saves the biases of a replaced head under peft's own keys
        key = key.removeprefix(_PEFT_PREFIX)
        saved_path, separator, name = key.partition(f".{tuner_prefix}")
        if not separator:
            saved_path, _, name = key.replace(".base_layer.", ".").rpartition(".")
        path = _find_module_path(model, saved_path, rename_key)
        if path is None:
            if separator or "." in saved_path:  # a head that the base model lacks is not needed
                unmatched_keys.append(key)
        elif separator:
            saved_paths[path] = saved_path
            adapter_state[f"{_PEFT_PREFIX}{path}{separator}{name}"] = tensor
        else:
            _replace_tensor(model.get_submodule(path), name, tensor)
    if unmatched_keys or not saved_paths:
        raise ModelError(
            "The adapter does not match its base model, which has no module for "
            f"{format_truncated_list(unmatched_keys) or 'any of its weights'}."
        )
    config.target_modules = set(saved_paths)
    if rules.renames_adapter_patterns and config.peft_type != "ADALORA":  # its keys name tensors
        for field in {"rank_pattern", "alpha_pattern"} & vars(config).keys():
            setattr(config, field, _rename_patterns(getattr(config, field) or {}, saved_paths))
    config.modules_to_save = None
    config.layers_to_transform = None
    peft_model: Any = peft.PeftModel(model, config)
    result = peft.set_peft_model_state_dict(peft_model, adapter_state)
    missing_keys = [key for key in result.missing_keys if tuner_prefix in key]
    if missing_keys or result.unexpected_keys:
        raise ModelError(
            "The adapter's weights do not match its config: "
            f"{format_truncated_list([*missing_keys, *result.unexpected_keys])}."
        )
    peft_model.merge_and_unload()


def _rename_patterns(values: dict[str, Any], saved_paths: dict[str, str]) -> dict[str, Any]:
    """Rekey ``values`` from patterns of saved module paths to the current paths.

    Args:
        values: A value for each pattern.
        saved_paths: The saved path of each current path.
    """
    from peft.utils.other import get_pattern_key

    keys = {path: get_pattern_key(list(values), saved) for path, saved in saved_paths.items()}
    return {path: values[key] for path, key in keys.items() if key in values}


def _find_module_path(model: nn.Module, path: str, rename_key: Callable[[str], str]) -> str | None:
    """Find the module that was at ``path``, in a model with or without a task head around it."""
    prefix = f"{getattr(model, 'base_model_prefix', 'timm_model')}."
    variants = [path, path.removeprefix(prefix), prefix + path]
    variants += [rename_key(f"{variant}.weight").removesuffix(".weight") for variant in variants]
    modules = dict(model.named_modules())
    return next((variant for variant in variants if variant in modules), None)


def _replace_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a weight or a buffer. A fine-tuned head may have another output count."""
    if isinstance(getattr(module, name), nn.Parameter):
        tensor = nn.Parameter(tensor.float())
    setattr(module, name, tensor)
