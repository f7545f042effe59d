"""Convert the known differences between a checkpoint's keys and shapes and those of a model."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

type StateDict = dict[str, Tensor]
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # the RGB-to-grayscale weights of Pillow and torchvision
_MAX_ASPECT_RATIO = 8


def iter_key_conversions(
    root: nn.Module, backbone_keys: Collection[str]
) -> Iterator[Callable[[StateDict], StateDict]]:
    """Yield functions that map a checkpoint's keys to the keys of ``root``, simplest first."""
    yield dict
    for convert in _iter_timm_filters(root):
        yield partial(_apply_timm_filter, root, convert)
    yield partial(_restore_child_names, root)
    yield partial(_restore_flattened_names, root)
    transformers = sys.modules.get("transformers.modeling_utils")  # imported if it built the model
    if transformers and isinstance(root, transformers.PreTrainedModel):
        yield partial(_rename_transformers_keys, root)
    common_prefix = find_common_prefix([key.split(".")[:-1] for key in backbone_keys])
    for depth in range(len(common_prefix)):  # such as `model.features` saved alone
        yield partial(_add_key_prefix, ".".join(common_prefix[: depth + 1]))


def find_common_prefix(paths: list[list[str]]) -> list[str]:
    """Return the leading components that all ``paths`` share."""
    columns = zip(*paths, strict=False)
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)]


def _add_key_prefix(prefix: str, state: StateDict) -> StateDict:
    return {f"{prefix}.{key}": tensor for key, tensor in state.items()}


def _restore_child_names(root: nn.Module, state: StateDict) -> StateDict:
    """Undo ``nn.Sequential(*model.children())``, which replaces child names with indices."""
    names = {str(index): name for index, (name, _) in enumerate(root.named_children())}
    split_items = ((key.partition("."), tensor) for key, tensor in state.items())
    return {
        names.get(first, first) + dot + rest: tensor for (first, dot, rest), tensor in split_items
    }


def _restore_flattened_names(root: nn.Module, state: StateDict) -> StateDict:
    """Undo timm's ``features_only=True``, which renames ``stages.0`` to ``stages_0``."""
    paths = {
        name.replace(".", "_"): name for name, _ in root.named_modules() if name.count(".") < 2
    }
    split_items = ((key.partition("."), tensor) for key, tensor in state.items())
    return {
        paths.get(first, first) + dot + rest: tensor for (first, dot, rest), tensor in split_items
    }


def _rename_transformers_keys(model: nn.Module, state: StateDict) -> StateDict:
    return {rename_saved_key(model, key): tensor for key, tensor in state.items()}


def rename_saved_key(model: Any, key: str) -> str:
    """Map a key as earlier releases of transformers saved it to the key in ``model``."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    return str(rename_source_key(key, renamings, [])[0])


def _iter_timm_filters(root: nn.Module) -> Iterator[Callable[..., StateDict]]:
    """Yield timm's checkpoint filters, which convert this model family's original releases."""
    architecture = (getattr(root, "pretrained_cfg", None) or {}).get("architecture", "")
    timm = sys.modules.get("timm")  # already imported if it built the model
    if not (timm and timm.is_model(architecture)):
        return
    family = sys.modules[timm.models.model_entrypoint(architecture).__module__]
    for name, function in inspect.getmembers(family, inspect.isfunction):
        if "filter" in name:
            parameters = inspect.signature(function).parameters
            options: dict[str, Any] = {"model": root, "adapt_layer_scale": True}
            yield partial(function, **{key: options[key] for key in options if key in parameters})


def _apply_timm_filter(
    root: nn.Module, convert: Callable[..., StateDict], state: StateDict
) -> StateDict:
    # DINOv2's training groups the blocks into chunks, which its released files do not have.
    unchunked = {
        re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", key): tensor for key, tensor in state.items()
    }
    try:
        converted = convert(dict(unchunked))
    except Exception:  # a filter can fail in any way on a format that it was not written for
        return {}
    # Filters can copy the model's random weights or resample patch kernels. Discard both results.
    model_pointers = {tensor.data_ptr() for tensor in root.state_dict().values()}
    kernels = {
        key: tensor
        for key, tensor in unchunked.items()
        if key.endswith(".weight") and tensor.ndim == 4
    }
    return {
        key: kernels[key] if key in kernels and kernels[key].shape[2:] > (1, 1) else tensor
        for key, tensor in converted.items()
        if isinstance(tensor, Tensor) and tensor.data_ptr() not in model_pointers
    }


def match_final_norm(root: nn.Module, keys: Collection[str]) -> None:
    """Move a timm transformer's final norm before or after pooling, as in the file's ``keys``."""
    slots = {name: getattr(root, name, None) for name in ("norm", "fc_norm")}
    identity_slots = [name for name, module in slots.items() if isinstance(module, nn.Identity)]
    if None in slots.values() or len(identity_slots) != 1:
        return
    anchor_key = "blocks.0.norm1.weight"
    prefixes = [key.removesuffix(anchor_key) for key in keys if key.endswith(anchor_key)]
    if {name for name in slots for prefix in prefixes if f"{prefix}{name}.weight" in keys} == {
        *identity_slots
    }:
        pooling = "avg" if identity_slots == ["fc_norm"] else "token"
        for name, value in zip(slots, reversed(slots.values()), strict=True):
            setattr(root, name, value)
        if getattr(root, "cls_token", None) is not None:
            vars(root)["global_pool"] = pooling


def convert_tensor_shapes(root: nn.Module, state: StateDict) -> StateDict:
    """Expand a grayscale stem in ``state`` to RGB, and resample its position embedding."""
    state = dict(state)
    for name, module in root.named_modules():
        if isinstance(module, nn.Conv2d) and module.weight.shape[1] == module.in_channels == 3:
            stem = state.get(f"{name}.weight")
            if stem is not None and stem.ndim == 4 and stem.shape[1] == 1:
                state[f"{name}.weight"] = stem.float() * torch.tensor(_LUMA_WEIGHTS).view(3, 1, 1)
    saved_positions = state.get("pos_embed")
    model_positions = getattr(root, "pos_embed", None)
    if (
        saved_positions is None
        or not isinstance(model_positions, Tensor)
        or not saved_positions.ndim == model_positions.ndim == 3
    ):
        return state
    prefix_count = (
        0 if getattr(root, "no_embed_class", False) else getattr(root, "num_prefix_tokens", 0)
    )
    if saved_positions.shape[1] != model_positions.shape[1] and (
        grid := _infer_position_grid(saved_positions[0, prefix_count:].float())
    ):
        from timm.layers.pos_embed import resample_abs_pos_embed  # slow to import

        grid_size = math.isqrt(model_positions.shape[1] - prefix_count)
        state["pos_embed"] = resample_abs_pos_embed(
            saved_positions.float(),
            new_size=[grid_size, grid_size],
            old_size=grid,
            num_prefix_tokens=prefix_count,
        )
    return state


def _infer_position_grid(positions: Tensor) -> list[int] | None:
    """Infer [rows, columns] of flattened position embeddings, (n, d). No checkpoint stores it.

    Vertically adjacent embeddings are similar, so similarity peaks at a lag of one row. Without a
    significant peak, return the most nearly square grid with rows >= columns.
    """
    count = len(positions)
    normalized = functional.normalize(positions - positions.mean(dim=0), dim=1)

    def compute_similarity(lag: int) -> float:
        return float((normalized[lag:] * normalized[: count - lag]).sum(dim=1).mean())

    peaks = {
        width: compute_similarity(width)
        - (compute_similarity(width - 1) + compute_similarity(width + 1)) / 2
        for width in range(2, count // 2 + 1)
        if count % width == 0 and 1 / _MAX_ASPECT_RATIO <= count / width**2 <= _MAX_ASPECT_RATIO
    }
    if not peaks:
        return None
    default_width = max(width for width in peaks if width**2 <= count)
    peak_widths = [width for width in peaks if peaks[width] > 5 / math.sqrt(positions.numel())]
    width = max(peak_widths, key=compute_similarity, default=default_width)
    return [count // width, width]
