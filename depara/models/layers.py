"""Derive a model's layers, cuts and head from its trace.

A *cut* is a module output through which every path from the image to the model's output passes.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise

from torch import nn
from torch.autograd.graph import Node

from depara.core.model_metadata import Layer, Layout
from depara.errors import ModelError
from depara.models.tracing import TRACE_BATCH_SIZE, ModuleCall, Trace

MAX_CANDIDATES = 24
_MAX_GAP_FRACTION = 0.6  # of the model's MACs
# Attention that no fused kernel supports decomposes into SafeSoftmax.
_NONLINEAR_OP_PATTERN = re.compile(
    "elu|silu|mish|swish|sigmoid|tanh|erf|softplus|clamp|attention|safesoftmax", re.I
)


def find_cuts(trace: Trace) -> tuple[list[str], list[str]]:
    """Find the candidate layers and the head of a traced model.

    The candidates are the cuts that follow a nonlinearity, except those inside a repeated block.

    Returns:
        At most ``MAX_CANDIDATES`` layer names in execution order, and the head's layer names.
    """
    calls = [call for call in trace.get_single_calls() if call.shape[:1] == (TRACE_BATCH_SIZE,)]
    heads = _find_head_calls(trace, calls)
    bottlenecks = _find_bottlenecks(trace)
    backbone_calls = calls[: calls.index(heads[0])] if heads else calls
    cuts = [call for call in backbone_calls if call.output_node in bottlenecks]
    attention_pools = [call for call in cuts if _is_attention_pool(call)]
    block_prefixes = (
        *_find_block_prefixes(trace, bottlenecks),
        *(f"{call.name}." for call in attention_pools),
    )
    cuts = [call for call in cuts if not call.name.startswith(block_prefixes)]
    selected = _select_cuts_after_nonlinearity(trace, cuts) or cuts[-1:]
    pooled_nodes = {call.output_node for call in attention_pools}
    blocks = [call for call in selected if call.output_node not in pooled_nodes]
    selected += _find_final_norm(cuts, blocks[-1]) if blocks else []
    selected.sort(key=cuts.index)
    names = {_choose_layer_name(call, cuts, selected) for call in selected} | _find_layers_in_gap(
        backbone_calls, selected, trace
    )
    if not names:
        raise ModelError("The model has no submodule whose output depends on the image.")
    ordered_names = [call.name for call in backbone_calls if call.name in names]
    return _subsample_layers(ordered_names), [call.name for call in heads]


def _is_attention_pool(call: ModuleCall) -> bool:
    """Return whether the call pools tokens to one vector by attention, as in SigLIP and PE."""
    return len(call.shape) == 2 and "AttentionPool" in type(call.module).__name__


def list_layers_after(trace: Trace, layer: str) -> list[str]:
    """List the modules that run only after ``layer``, and that are leaves or own parameters."""
    names = [call.name for call in trace.calls]
    earlier_names = set(names[: names.index(layer) + 1])
    earlier_modules = {call.module for call in trace.calls if call.name in earlier_names}
    return [
        call.name
        for call in trace.calls
        if earlier_modules.isdisjoint(call.module.modules())
        and (not list(call.module.children()) or list(call.module.parameters(recurse=False)))
    ]


def _find_bottlenecks(trace: Trace) -> set[Node]:
    """Find the operations that no edge of the autograd graph bypasses."""
    node_indices = {node: index for index, node in enumerate(trace.operations)}
    bottlenecks = set()
    min_input_index = len(node_indices)
    for node, inputs in reversed(trace.operations.items()):
        if min_input_index >= node_indices[node]:
            bottlenecks.add(node)
        min_input_index = min([min_input_index, *(node_indices[earlier] for earlier in inputs)])
    return bottlenecks


def _find_head_calls(trace: Trace, calls: list[ModuleCall]) -> list[ModuleCall]:
    """Find the final linear maps to one vector per image that no hidden activation follows."""
    leaves = (call for call in calls if not list(call.module.children()))
    weighted_calls = [call for call in leaves if list(call.module.parameters())]
    node_indices = {node: index for index, node in enumerate(trace.operations)}
    # A final sigmoid or softmax belongs to a head; a final ReLU makes the layer a hidden one.
    activations = (
        index
        for node, index in node_indices.items()
        if _NONLINEAR_OP_PATTERN.search(node.name()) and not node.name().startswith("Sigmoid")
    )
    last_activation = max(activations, default=-1)
    for last in weighted_calls[-1:]:
        if isinstance(last.module, nn.Conv2d) and "classifier" in last.name:
            return [last]  # SqueezeNet's head precedes a ReLU and the pooling
    heads: list[ModuleCall] = []
    for call in reversed(weighted_calls):
        is_linear_map = isinstance(call.module, nn.Linear | nn.Conv2d) and set(call.shape[2:]) <= {
            1
        }
        if not (
            is_linear_map
            and call.output_node
            and node_indices.get(call.output_node, -1) > last_activation
        ):
            break
        if heads and call.shape != heads[0].shape:
            break
        heads.insert(0, call)
    return heads


def _find_block_prefixes(trace: Trace, bottlenecks: set[Node]) -> tuple[str, ...]:
    """Find the name prefixes of modules inside repeated blocks.

    Blocks are modules whose names differ only in their digits, where at least one has a skip
    connection around a child. An inverted residual block is thus never split, even without one.
    """
    bypassed = {
        call.name.rpartition(".")[0]
        for call in trace.calls
        if call.output_node in trace.operations and call.output_node not in bottlenecks
    }
    calls_by_pattern = defaultdict(list)
    for call in trace.get_single_calls():
        calls_by_pattern[re.sub(r"\d+", "#", call.name)].append(call)
    return tuple(
        f"{call.name}."
        for calls in calls_by_pattern.values()
        if len(calls) > 1
        and any(c.name in bypassed and c.output_node in bottlenecks for c in calls)
        for call in calls
    )


def _select_cuts_after_nonlinearity(trace: Trace, cuts: list[ModuleCall]) -> list[ModuleCall]:
    """Select the first cut after each nonlinear operation."""
    by_node = {call.output_node: call for call in cuts}
    selected = []
    follows_nonlinearity = False
    for node in trace.operations:
        follows_nonlinearity = follows_nonlinearity or bool(
            _NONLINEAR_OP_PATTERN.search(node.name())
        )
        if follows_nonlinearity and node in by_node:
            selected.append(by_node[node])
            follows_nonlinearity = False
    return selected


def _find_layers_in_gap(
    backbone_calls: list[ModuleCall], selected: list[ModuleCall], trace: Trace
) -> set[str]:
    """Find the outermost modules under a skip connection across most of a model, as in a U-Net."""
    boundaries = [-1, *map(backbone_calls.index, selected), len(backbone_calls)]
    for start, stop in pairwise(boundaries):
        gap_calls = [
            call
            for call in backbone_calls[start + 1 : stop]
            if call.output_node in trace.operations
        ]
        start_macs = backbone_calls[start].macs if start >= 0 else 0
        if (
            gap_calls
            and gap_calls[-1].macs - start_macs > _MAX_GAP_FRACTION * backbone_calls[-1].macs
        ):
            weighted_names = [call.name for call in gap_calls if list(call.module.parameters())]
            for depth in sorted({name.count(".") for name in weighted_names}):
                names_at_depth = {name for name in weighted_names if name.count(".") == depth}
                if len(names_at_depth) > 2:
                    return names_at_depth
    return set()


def _find_final_norm(cuts: list[ModuleCall], last_cut: ModuleCall) -> list[ModuleCall]:
    """Find the normalization after the last block, as in a vision transformer (0 or 1 calls)."""
    later_cuts = cuts[cuts.index(last_cut) + 1 :]
    return [
        call
        for call in later_cuts
        if call.shape == last_cut.shape and "norm" in type(call.module).__name__.lower()
    ][:1]


def _choose_layer_name(call: ModuleCall, cuts: list[ModuleCall], selected: list[ModuleCall]) -> str:
    """Name the outermost module with the output of ``call`` that has at most half of ``selected``.

    This gives ``layer3`` for ``layer3.5.act3``, but ``blocks.11`` rather than ``blocks``.
    """
    aliases = [other.name for other in cuts if other.output_node is call.output_node]
    name = aliases[0]
    for outer in aliases[1:]:
        inner_nodes = {other.output_node for other in cuts if other.name.startswith(f"{outer}.")}
        fraction = sum(other.output_node in inner_nodes for other in selected) / len(selected)
        if name.startswith(f"{outer}.") and fraction <= 0.5:
            name = outer
    return name


def _subsample_layers(names: list[str]) -> list[str]:
    """Select at most ``MAX_CANDIDATES`` evenly spaced layers, including the last."""
    step = max(1, len(names) / MAX_CANDIDATES)
    count = min(len(names), MAX_CANDIDATES)
    return [names[round((index + 1) * step) - 1] for index in range(count)]


def describe_layers(
    trace: Trace, candidates: Collection[str], *, reads_prefix_tokens: bool
) -> tuple[dict[str, Layer], dict[str, str]]:
    """Describe every module of the traced model, by module path.

    Args:
        trace: The model's trace.
        candidates: The candidate layers. Each shares the alias of a module with the same output.
        reads_prefix_tokens: Whether to record the count of prefix tokens that the model declares.

    Returns:
        The layers whose output can be captured, and for every other module the reason that it
            cannot.
    """
    single_calls = {call.name: call for call in trace.get_single_calls()}
    called_names = {call.name for call in trace.calls}
    has_channels_last = any(
        len(call.shape) == 4
        and call.shape[1] == call.shape[2] != call.shape[3]
        and call.is_last_axis_contiguous
        for call in trace.calls
    )
    aliases = dict(_iter_vgg_aliases(trace))
    alias_by_node = {
        call.output_node: aliases[name] for name, call in single_calls.items() if name in aliases
    }
    layers = {}
    conv_channels = 0
    for name, call in single_calls.items():
        if isinstance(call.module, nn.Conv1d | nn.Conv2d | nn.Linear):
            conv_channels = getattr(call.module, "out_channels", 0)
        if call.output_node is not None and call.shape[:1] == (TRACE_BATCH_SIZE,):
            layout = _infer_layout(call, has_channels_last, conv_channels)
            has_prefix = reads_prefix_tokens and layout == "tokens"
            layers[name] = Layer(
                name=name,
                shape=call.shape[1:],
                layout=layout,
                parameters=call.parameters,
                macs=call.macs,
                prefix_tokens=_read_prefix_token_count(trace.root, call) if has_prefix else None,
                alias=alias_by_node.get(call.output_node)
                if name in candidates
                else aliases.get(name),
            )

    def get_reason(name: str) -> str:
        if name in single_calls:
            return "its output is not one tensor for each image"
        if name in called_names:
            return "the module runs more than once in a forward pass"
        return "the module is never called in a forward pass"

    names = (name for name, _ in trace.root.named_modules() if name and name not in layers)
    return layers, {name: get_reason(name) for name in names}


def _read_prefix_token_count(root: nn.Module, call: ModuleCall) -> int | None:
    """Read ``num_prefix_tokens`` from the call's nearest ancestor, if a square grid remains.

    The count cannot be inferred: 5 prefix tokens and 2 × 2 patches look like 3 × 3 patches.
    """
    parts = call.name.split(".")
    if any(part.startswith("patch_embed") for part in parts):  # it precedes the prefix tokens
        return None
    for depth in reversed(range(len(parts))):
        count = getattr(root.get_submodule(".".join(parts[:depth])), "num_prefix_tokens", None)
        if isinstance(count, int):
            patch_count = call.shape[1] - count
            is_grid = patch_count > 0 and math.isqrt(patch_count) ** 2 == patch_count
            return count if is_grid else None
    return None


def _iter_vgg_aliases(trace: Trace) -> Iterator[tuple[str, str]]:
    """Yield (module path, name) for VGG's layers: ``conv1_1``, ``relu1_1``, ``pool1``, ``fc6``."""
    prefixes = tuple(
        f"{name}." if name else ""
        for name, module in trace.root.named_modules()
        if type(module).__name__ == "VGG"
    )
    stage = 1
    depth = 0
    for call in trace.calls:
        if not call.name.startswith(prefixes):
            continue
        is_dense = "features." not in call.name  # timm's fc6 and fc7 are convolutions
        if isinstance(call.module, nn.Conv2d | nn.Linear):
            depth += 1
        suffix = f"{stage + depth - 1}" if is_dense else f"{stage}_{depth}"
        if isinstance(call.module, nn.Conv2d | nn.Linear):
            yield call.name, ("fc" if is_dense else "conv") + suffix
        elif isinstance(call.module, nn.ReLU):
            yield call.name, f"relu{suffix}"
        elif isinstance(call.module, nn.MaxPool2d):
            yield call.name, f"pool{stage}"
            stage += 1
            depth = 0


def _infer_layout(call: ModuleCall, model_has_channels_last: bool, conv_channels: int) -> Layout:
    """Infer the layout of a call's output. The input is square, so two equal axes are spatial.

    Args:
        call: The traced call.
        model_has_channels_last: Whether any output in the model is unambiguously channels-last.
        conv_channels: The output channels of the latest weighted layer if it was a convolution,
            else 0.
    """
    match call.shape[1:]:
        case () | (_,):
            return "vector"
        case (first, *_, last) if first == conv_channels != last:
            return "channels-first"
        case (_, _):
            return "tokens"
        case (first, second, third) if first == second == third:
            is_channels_last = model_has_channels_last and call.is_last_axis_contiguous
            return "channels-last" if is_channels_last else "channels-first"
        case (_, height, width) if height == width:
            return "channels-first"
    return "channels-last"
