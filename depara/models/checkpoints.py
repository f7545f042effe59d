"""Find the state dict in a checkpoint that matches a model, and load it strictly."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from depara.core.model_spec import ModelSpec
from depara.errors import ModelError, format_truncated_list
from depara.models.base import Branch
from depara.models.checkpoint_reader import read_checkpoint, strip_wrapper_names
from depara.models.conversions import (
    StateDict,
    convert_tensor_shapes,
    find_common_prefix,
    iter_key_conversions,
    match_final_norm,
)
from depara.models.layers import find_cuts, list_layers_after
from depara.models.legacy import get_build_rules
from depara.models.tracing import Trace, copy_with_shared_weights, trace_module

_EMA_PREFIX_PATTERN = re.compile(r"(^|[._])ema([._]|$)", re.I)
# Keys that masked pretraining and the thop profiler add, and that inference never reads.
_UNUSED_KEY_PATTERN = re.compile(r"(^|\.)(mask_token|total_ops|total_params)$|^decoder_\w+$")


def load_checkpoint(root: nn.Module, path: Path, spec: ModelSpec, image_size: int) -> list[str]:
    """Load every weight up to the encoder's output from a checkpoint, and the head if it matches.

    User code also gets its boolean and integer buffers; a library's follow from the architecture.
    It is loaded before ``eval()``, as in a script, since that may merge or cache weights.

    Args:
        root: The module to modify in place.
        path: The checkpoint file.
        spec: Its ``key`` selects one of several matching state dicts, such as ``teacher``.
        image_size: The input size at which the model is traced to find its encoder and head.

    Returns:
        The modules after the encoder, such as the head, for which the file has no weights.

    Raises:
        ModelError: No state dict in the file matches the model, or the choice is ambiguous.
    """
    rules = get_build_rules(spec)
    saved_tensors = read_checkpoint(path)
    tensors = {strip_wrapper_names(name): tensor for name, tensor in saved_tensors.items()}
    if rules.rejects_wrapped_copies:
        _reject_wrapped_copies(saved_tensors, tensors, path)
    match_final_norm(root, tensors)
    model_trace = trace_module(copy_with_shared_weights(root), image_size)
    candidates, heads = find_cuts(model_trace)
    schema, matches = _match_encoder(model_trace, candidates[-1], heads, tensors, path)
    state = _select_state_dict(matches, spec.key, path)
    missing_modules = schema.find_missing_modules(state)
    keys = schema.get_required_keys(state)
    if spec.is_user_code and rules.loads_integer_buffers:
        keys += schema.find_integer_keys(state)
    is_training = spec.is_user_code and rules.loads_in_training_mode
    if is_training:
        root.train()
    load_weights(root, {name: state[name] for name in keys})
    has_head = all(_load_head(root, head, state) for head in heads)
    if is_training:
        root.eval()
    return missing_modules + ([] if has_head else heads)


def _reject_wrapped_copies(saved: StateDict, unwrapped: StateDict, path: Path) -> None:
    """Raise ``ModelError`` if different tensors of ``saved`` share a key of ``unwrapped``."""
    for key, tensor in saved.items():
        kept = unwrapped[strip_wrapper_names(key)]
        if kept is not tensor and not torch.equal(kept, tensor):
            raise ModelError(
                f"{path} contains several copies of '{key}', with and without a prefix such as "
                "'module.'. Save the intended model's state_dict() alone."
            )


def _match_encoder(
    model_trace: Trace, last_layer: str, heads: list[str], tensors: StateDict, path: Path
) -> tuple[_ModelSchema, list[_StateDictMatch]]:
    """Match ``tensors`` up to ``last_layer`` or, failing that, up to the model's last stage.

    timm's ``features_only=True`` discards what follows that stage, such as a final norm. So does
    replacing the ``classifier`` of a torchvision model.
    """
    root = model_trace.root
    schema = _ModelSchema(root, heads, list_layers_after(model_trace, last_layer))
    try:
        return schema, _find_matches(schema, tensors, path)
    except ModelError:
        stages = getattr(root, "feature_info", None)
        last_stage = stages[-1]["module"] if isinstance(stages, list) and stages else None
        if _is_torchvision_model(root):
            last_stage = "features"
        if any(call.name == last_stage for call in model_trace.calls):
            schema = _ModelSchema(root, heads, list_layers_after(model_trace, str(last_stage)))
            with suppress(ModelError):
                return schema, _find_matches(schema, tensors, path)
        raise


def _is_torchvision_model(root: nn.Module) -> bool:
    return type(root).__module__.startswith("torchvision.")


def load_weights(root: nn.Module, state: StateDict) -> None:
    """Load the keys that ``state`` and ``root`` share, and leave other weights unchanged."""
    merged_state = root.state_dict()  # retains the version metadata that MNASNet requires
    merged_state.update({key: state[key] for key in merged_state.keys() & state.keys()})
    root.load_state_dict(merged_state)


class _ModelSchema:
    """The keys and shapes that a model requires from a checkpoint."""

    def __init__(self, root: nn.Module, heads: Sequence[str], tail_modules: Sequence[str]) -> None:
        self.root = root
        self.heads = heads
        self.state = root.state_dict()
        self.key_by_unwrapped_key = {strip_wrapper_names(key): key for key in self.state}
        head_prefixes = tuple(f"{head}." for head in heads)
        self.backbone_keys = [
            key
            for key, tensor in self.state.items()
            if tensor.is_floating_point() and not key.startswith(head_prefixes)
        ]
        self.tail_modules = [
            name
            for name in tail_modules
            if any(key.startswith(f"{name}.") for key in self.backbone_keys)
        ]

    def find_missing_modules(self, state: StateDict) -> list[str]:
        """List the modules between the encoder's output and the head that ``state`` omits."""
        return [
            name
            for name in self.tail_modules
            if not any(key.startswith(f"{name}.") for key in state)
        ]

    def get_required_keys(self, state: StateDict) -> list[str]:
        """List the keys that must be loaded from ``state``."""
        missing_prefixes = tuple(f"{name}." for name in self.find_missing_modules(state))
        return [key for key in self.backbone_keys if not key.startswith(missing_prefixes)]

    def find_integer_keys(self, state: StateDict) -> list[str]:
        """List the model's boolean and integer tensors that ``state`` has in the same shape."""
        return [
            key
            for key, tensor in self.state.items()
            if not tensor.is_floating_point() and key in state and state[key].shape == tensor.shape
        ]

    def find_mismatches(self, state: StateDict) -> dict[str, list[str]]:
        """Describe the missing, wrongly shaped and unexpected keys of ``state``, by category."""
        required_keys = self.get_required_keys(state)
        expected = self.state
        # In another library, keys beside a missing module may be its own, under an earlier name.
        replaced_modules = (
            self.find_missing_modules(state) if _is_torchvision_model(self.root) else []
        )
        mismatches = {
            "missing": [key for key in required_keys if key not in state],
            "of another shape": [
                f"{key} is {_format_shape(state[key])} in the file "
                f"and {_format_shape(expected[key])} in the model"
                for key in required_keys
                if key in state and state[key].shape != expected[key].shape
            ],
            "not in the model": find_unexpected_keys(
                self.root, state, [*self.heads, *replaced_modules]
            ),
        }
        return {category: keys for category, keys in mismatches.items() if keys}


@dataclass(frozen=True)
class _StateDictMatch:
    """A matching state dict in a checkpoint, under a prefix such as ``state_dict.teacher.``."""

    prefix: str
    state: StateDict
    backbone_tensors: list[Tensor]

    def contains(self, other: _StateDictMatch) -> bool:
        """Return whether ``other`` has the same weights, under a prefix that extends this one."""
        are_equal = map(torch.equal, self.backbone_tensors, other.backbone_tensors, strict=False)
        return other.prefix.startswith(self.prefix) and all(are_equal)


def _find_matches(schema: _ModelSchema, tensors: StateDict, path: Path) -> list[_StateDictMatch]:
    """Find every prefix whose tensors match ``schema``, under the first key conversion with any.

    Raises:
        ModelError: No prefix matches. The message lists the mismatches of the closest one.
    """
    state_by_prefix = {
        prefix: {
            key.removeprefix(prefix): tensor
            for key, tensor in tensors.items()
            if key.startswith(prefix)
        }
        for prefix in _find_candidate_prefixes(tensors, schema)
    }
    closest_state: StateDict = {}
    best_counts = (0, 0)
    for convert in iter_key_conversions(schema.root, schema.backbone_keys):
        matches = []
        for prefix, raw_state in state_by_prefix.items():
            state = {
                schema.key_by_unwrapped_key.get(key, key): tensor
                for key, tensor in convert(raw_state).items()
            }
            state = convert_tensor_shapes(schema.root, state)
            shared_keys = [key for key in schema.backbone_keys if key in state]
            if not schema.find_mismatches(state):
                matches.append(_StateDictMatch(prefix, state, [state[key] for key in shared_keys]))
            same_shape_count = sum(
                state[key].shape == schema.state[key].shape for key in shared_keys
            )
            if (len(shared_keys), same_shape_count) > best_counts:
                closest_state = state
                best_counts = (len(shared_keys), same_shape_count)
        if matches:
            return matches
    if any(".lora_" in key for key in tensors):
        raise ModelError(
            f"{path} holds unmerged LoRA weights. Save the model after merge_and_unload(), or name "
            "the directory with its adapter_config.json as hf:DIRECTORY."
        )
    if not closest_state:
        raise ModelError(
            f"No weight in {path} matches this architecture. "
            f"It contains {format_truncated_list(list(tensors))}, "
            f"and the model needs {format_truncated_list(schema.backbone_keys)}."
        )
    details = "; ".join(
        f"{category}: {format_truncated_list(keys)}"
        for category, keys in schema.find_mismatches(closest_state).items()
    )
    hint = ""
    if path.with_name("config.json").exists():  # transformers renames keys when it loads them
        hint = f" If save_pretrained wrote it, use hf:{path.parent} instead."
    raise ModelError(f"{path} does not match this architecture. Weights {details}.{hint}")


def _find_candidate_prefixes(keys: Collection[str], schema: _ModelSchema) -> list[str]:
    """List prefixes with the most matching keys, or with at least half the backbone's key count."""
    key_counts: Counter[str] = Counter()
    match_counts: Counter[str] = Counter()
    for key in keys:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            key_counts[key[:start]] += 1
            match_counts[key[:start]] += key[start:] in schema.key_by_unwrapped_key
    max_matches = max(1, *match_counts.values())
    return [
        prefix
        for prefix, count in key_counts.items()
        if count >= len(schema.backbone_keys) / 2 or match_counts[prefix] == max_matches
    ]


def _select_state_dict(matches: list[_StateDictMatch], key: str | None, path: Path) -> StateDict:
    """Select the match that ``key`` names or, without one, the only match that is not an EMA."""
    choices = list(_shorten_prefixes([match.prefix for match in matches]))
    if key:
        requested = strip_wrapper_names(key).strip(".")
        selected = [
            match
            for match, name in zip(matches, choices, strict=True)
            if name.strip(".") == requested
        ]
        selected = selected or [
            match for match in matches if f".{requested}." in f".{match.prefix}"
        ]
    else:
        selected = [
            match for match in matches if not _EMA_PREFIX_PATTERN.search(match.prefix)
        ] or matches
    options_text = " or ".join(f"key={choice}" for choice in choices)
    if not selected:
        raise ModelError(
            f"{path} contains no copy of this model under '{key}'. Give {options_text}."
        )
    if not all(selected[0].contains(other) for other in selected[1:]):
        raise ModelError(
            f"{path} contains several copies of this model. Choose one with {options_text}."
        )
    return selected[0].state


def _shorten_prefixes(prefixes: list[str]) -> Iterator[str]:
    """Shorten ``prefixes`` by removing the leading and trailing components that all share."""
    paths = [prefix.split(".")[:-1] for prefix in prefixes]
    start = len(find_common_prefix(paths))
    end = len(find_common_prefix([path[::-1] for path in paths]))
    short_paths = [path[start : len(path) - end] for path in paths]
    return (".".join(path) or "." for path in (short_paths if all(short_paths) else paths))


def find_unexpected_keys(root: nn.Module, state: StateDict, heads: Sequence[str] = ()) -> list[str]:
    """List the extra keys in ``state`` that indicate a different backbone architecture.

    Extra keys of a head or a loss are ignored. ``heads`` lists the module paths of the model's
    head.
    """
    model_keys = {*root.state_dict(), *dict(root.named_buffers())}
    head_parameter_ids = {
        id(weight) for head in heads for weight in root.get_submodule(head).parameters()
    }
    return [
        key
        for key, tensor in state.items()
        if key not in model_keys
        and tensor.is_floating_point()
        and not _UNUSED_KEY_PATTERN.search(key)
        and _is_backbone_key(root, key, head_parameter_ids)
    ]


def _is_backbone_key(root: nn.Module, key: str, head_parameter_ids: set[int]) -> bool:
    *path, _ = key.split(".")
    module = root
    for part in path:
        child = dict(module.named_children()).get(part)
        if child is None:
            # An extra block in a numbered series indicates a deeper architecture.
            name_patterns = {re.sub(r"\d+", "#", name) for name, _ in module.named_children()}
            is_nested = module is not root and not isinstance(module, Branch)
            return is_nested or re.sub(r"\d+", "#", part) in name_patterns
        if set() < {id(weight) for weight in child.parameters()} <= head_parameter_ids:
            return False
        module = child
    return True


def _format_shape(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape)) or "a scalar"


def _load_head(root: nn.Module, name: str, state: StateDict) -> bool:
    """Load the head ``name`` from ``state`` with any output count. Return False on a mismatch."""
    head = root.get_submodule(name)
    parameters = dict(head.named_parameters())
    tensors = {key: state.get(f"{name}.{key}") for key in parameters}
    compatible = {
        key: tensor
        for key, tensor in tensors.items()
        if tensor is not None and tensor.shape[1:] == parameters[key].shape[1:]
    }
    if len(compatible) < len(parameters):
        return False
    for key, tensor in compatible.items():
        setattr(head, key, nn.Parameter(tensor.float(), requires_grad=False))
    return True
