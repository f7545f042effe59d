"""Record one forward pass: its module calls, their costs, and the autograd graph.

Tracing uses hooks and the autograd graph, which work on the many models where FX tracing fails.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass
from functools import partial
from graphlib import TopologicalSorter
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from depara.errors import ModelError, summarize_error

TRACE_BATCH_SIZE = 2
"""More than 1, to detect outputs whose first axis is not the batch axis."""
aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One completed module call that returned a tensor."""

    name: str
    module: nn.Module
    shape: tuple[int, ...]
    is_last_axis_contiguous: bool
    input_node: Node | None
    """The operation that produced the input."""
    output_node: Node | None
    """The operation that produced the output; None if it does not depend on the image."""
    parameters: int
    macs: int


@dataclass(frozen=True)
class Trace:
    """The module calls in order of completion, and the autograd graph from image to output."""

    root: nn.Module
    calls: list[ModuleCall]
    operations: dict[Node, list[Node]]
    """Each operation's inputs, in topological order."""
    memory_format: torch.memory_format
    """Channels-last, unless the model fails with it."""
    outputs: list[Tensor]

    def get_single_calls(self) -> list[ModuleCall]:
        """Return the calls of modules that ran exactly once."""
        call_counts = Counter(call.name for call in self.calls)
        return [call for call in self.calls if call_counts[call.name] == 1]

    def get_replaceable_calls(self) -> list[ModuleCall]:
        """Return the single calls of modules that can be replaced safely.

        A second parent would still call the original module, and a hook can change its output.
        """
        parent_counts = Counter(
            child for module in self.root.modules() for child in module.children()
        )
        return [
            call
            for call in self.get_single_calls()
            if parent_counts[call.module] == 1 and not _has_custom_forward(call.module)
        ]


def _has_custom_forward(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def iter_float_tensors(output: object) -> Iterator[Tensor]:
    """Yield the floating-point tensors in a tensor, tuple, list, dict or dataclass."""
    if isinstance(output, Tensor):
        if output.is_floating_point():
            yield output
    elif is_dataclass(output) and not isinstance(output, Mapping):
        yield from iter_float_tensors(vars(output))
    elif isinstance(output, Mapping | tuple | list):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from iter_float_tensors(item)


def make_sample_input(image_size: int) -> Tensor:
    """Make a fixed batch of noise images without advancing the global generator."""
    return torch.randn(
        TRACE_BATCH_SIZE, 3, image_size, image_size, generator=torch.Generator().manual_seed(0)
    )


def copy_with_shared_weights(module: nn.Module) -> nn.Module:
    """Copy ``module`` with shared weights, so that running it caches nothing in the original."""
    return copy.deepcopy(module, {id(x): x for x in (*module.parameters(), *module.buffers())})


class _MacCounter(TorchDispatchMode):
    """Counts multiply-accumulates in this thread. ``FlopCounterMode`` hooks every thread's modules.

    Args:
        shapes_only: Whether convolutions and matrix products of the image return zeros at no cost.
    """

    def __init__(self, *, shapes_only: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.macs = 0
        self._shapes_only = shapes_only

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports the compiler

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator = getattr(func, "overloadpacket", None)
        output = _make_zero_output(operator, args) if self._shapes_only else None
        if output is None:
            output = func(*args, **(kwargs or {}))
        self.macs += _count_macs(operator, args, output)
        return output


def _count_macs(operator: object, args: Any, output: Any) -> int:
    """Count the multiply-accumulates of one call of an ATen ``operator``."""
    if operator in (aten.convolution, aten._convolution):
        images, weight, *_ = args
        is_transposed = args[6]
        return int((images if is_transposed else output).numel() * prod(weight.shape[1:]))
    if operator in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        right_operand = args[2 if operator in (aten.addmm, aten.baddbmm) else 1]
        return int(output.numel() * right_operand.shape[-2])
    if operator is aten._scaled_dot_product_flash_attention_for_cpu:
        query, key, value = (tensor.shape for tensor in args[:3])
        return int(prod(query[:-1]) * key[-2] * (key[-1] + value[-1]))
    return 0


def _make_zero_output(operator: object, args: Any) -> Tensor | tuple[Tensor, Tensor] | None:
    """Make zeros in the shape and layout of a convolution, product or attention of the image.

    Returns:
        None for any other operation. A product of weights alone is computed, since the model may
            cache it.
    """
    if operator is aten.convolution and args[0].requires_grad:
        images = args[0]
        shape = aten.convolution.default(images[:0], *args[1:]).shape[1:]
        is_channels_last = images.ndim == 4 and images.stride(1) < images.stride(3)
        memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
        return torch.empty(len(images), *shape, memory_format=memory_format).zero_()
    if operator in (aten.mm, aten.addmm):
        left, right = args[1:3] if operator is aten.addmm else args[:2]
        if left.requires_grad and left.shape[1] == right.shape[0]:
            return torch.zeros(len(left), right.shape[1])
    if operator is aten._scaled_dot_product_flash_attention_for_cpu and args[0].requires_grad:
        query, _, value = args[:3]
        if query.shape[-1] == value.shape[-1]:
            return torch.zeros_like(query), torch.zeros(query.shape[:-1])
    return None


def trace_module(module: nn.Module, image_size: int, *, shapes_only: bool = False) -> Trace:
    """Record one forward pass of ``module``, which must be in eval mode with frozen weights.

    Args:
        module: The model, on the CPU.
        image_size: The height and width of the input.
        shapes_only: Whether to skip most arithmetic. ``Trace.outputs`` is then meaningless, so this
            suits only models whose control flow is known not to depend on values.

    Raises:
        ModelError: The model fails at ``image_size``, or its output is not differentiable.
    """
    try:
        return _record_forward_pass(module, image_size, torch.channels_last, shapes_only)
    except Exception:  # `x.view(len(x), -1)` is common, and needs the default memory format
        try:
            return _record_forward_pass(module, image_size, torch.contiguous_format, shapes_only)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"The model fails on RGB images of {image_size} × {image_size} pixels "
                f"({summarize_error(error)}). "
                "It must take 3 channels; if it expects another size, give size=."
            ) from error


def is_deterministic(model_trace: Trace, image_size: int) -> bool:
    """Return whether another pass reproduces the traced outputs, to a relative error of 1e-3."""
    with torch.enable_grad():
        outputs = list(
            iter_float_tensors(
                model_trace.root(_make_trace_input(image_size, model_trace.memory_format))
            )
        )
    return [x.shape for x in outputs] == [x.shape for x in model_trace.outputs] and not any(
        (actual - expected).norm() > 1e-3 * expected.norm()
        for actual, expected in zip(outputs, model_trace.outputs, strict=True)
    )


def _make_trace_input(image_size: int, memory_format: torch.memory_format) -> Tensor:
    return make_sample_input(image_size).requires_grad_().clone(memory_format=memory_format)


def _record_forward_pass(
    root: nn.Module, image_size: int, memory_format: torch.memory_format, shapes_only: bool
) -> Trace:
    calls: list[ModuleCall] = []
    input_nodes: dict[str, Node | None] = {}
    parameter_sizes: dict[int, int] = {}
    counter = _MacCounter(shapes_only=shapes_only)

    def on_enter(name: str, module: nn.Module, inputs: object) -> None:
        input_nodes[name] = next((tensor.grad_fn for tensor in iter_float_tensors(inputs)), None)
        parameter_sizes.update((id(p), p.numel()) for p in module.parameters(recurse=False))

    def on_exit(name: str, module: nn.Module, _: object, output: object) -> None:
        parameter_sizes.update((id(p), p.numel()) for p in module.parameters())
        if name and (tensor := next(iter_float_tensors(output), None)) is not None:
            calls.append(
                ModuleCall(
                    name,
                    module,
                    shape=tuple(tensor.shape),
                    is_last_axis_contiguous=tensor.stride()[-1:] == (1,),
                    input_node=input_nodes[name],
                    output_node=tensor.grad_fn,
                    parameters=sum(parameter_sizes.values()),
                    macs=counter.macs // TRACE_BATCH_SIZE,
                )
            )

    with ExitStack() as stack, torch.enable_grad():
        for name, module in root.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(on_enter, name)))
            stack.enter_context(module.register_forward_hook(partial(on_exit, name)))
        if shapes_only:  # only the graph's structure is read, so it need not keep activations
            stack.enter_context(saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
        images = _make_trace_input(image_size, memory_format)
        with counter:
            output = root(images)
    outputs = [tensor.detach().clone() for tensor in iter_float_tensors(output)]
    graphs = [
        _collect_autograd_graph(tensor.grad_fn)
        for tensor in iter_float_tensors(output)
        if tensor.grad_fn
    ]
    if not graphs:
        raise ModelError(
            "The model's output is not a differentiable function of the image. "
            "Remove no_grad() and detach() from its forward method."
        )
    return Trace(root, calls, max(graphs, key=len), memory_format, outputs)


def _collect_autograd_graph(output: Node) -> dict[Node, list[Node]]:
    """Map each ancestor of ``output`` in the autograd graph to its inputs, in topological order."""
    inputs: dict[Node, list[Node]] = {}
    pending = [output]
    while pending:
        node = pending.pop()
        if node not in inputs:
            inputs[node] = [earlier for earlier, _ in node.next_functions if earlier is not None]
            pending += inputs[node]
    return {node: inputs[node] for node in TopologicalSorter(inputs).static_order()}
