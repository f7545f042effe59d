"""Construct modules without the global generator, and without initializing weights that are loaded.

Both are torch function modes, which affect only the thread that enters them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_RANDOM_FILLS = frozenset(
    {"uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "orthogonal_"}
)
_RANDOM_FUNCTIONS = _RANDOM_FILLS | {"rand", "randn", "randint", "randperm", "normal", "bernoulli_"}
_AUGMENTED_ASSIGNMENTS = frozenset({"__setitem__", "__imul__", "__idiv__", "__itruediv__"})


class PrivateGeneratorMode(TorchFunctionMode):
    """Draws random values from a private generator, as the global one would after seed 0."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


class DeferredInitializationMode(PrivateGeneratorMode):
    """Gives parameters no memory until ``load_state_dict`` assigns the file's tensors to them.

    A parameter that would be filled randomly becomes a view of a single NaN instead. Unlike the
    meta device, this still computes the buffers that no file holds, such as rotary embeddings, and
    lets each library's own loader convert the keys.
    """

    def __init__(self) -> None:
        super().__init__()
        self._placeholder = torch.tensor(math.nan)
        self._assigned_pointers: set[int] = set()

    def is_placeholder(self, tensor: Tensor) -> bool:
        """Return whether ``tensor`` is an unassigned parameter, or a view of one."""
        return tensor.data_ptr() == self._placeholder.data_ptr()

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        target = args[0] if args else (kwargs or {}).get("tensor")
        is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
        if isinstance(target, Tensor) and (is_in_place or name in _AUGMENTED_ASSIGNMENTS):
            is_parameter = isinstance(target, nn.Parameter)
            if is_parameter and name == "copy_" and args[1].shape == target.shape:
                target.data = self._share_or_copy(args[1].detach().to(target.dtype))
                return target
            if is_parameter and name in _RANDOM_FILLS:
                target.data = self._placeholder.expand(target.shape)
            if self.is_placeholder(target):
                return target
        return super().__torch_function__(func, types, args, kwargs)

    def _share_or_copy(self, source: Tensor) -> Tensor:
        """Return ``source``, or a copy if it is unaligned or could share memory with another."""
        if self.is_placeholder(source):
            return source
        is_exclusive = (
            source.is_contiguous()
            and source.data_ptr() % source.itemsize == 0  # older safetensors files are unaligned
            and source.nbytes == source.untyped_storage().nbytes()
            and source.data_ptr() not in self._assigned_pointers
        )
        self._assigned_pointers.add(source.data_ptr())
        return source if is_exclusive else source.clone(memory_format=torch.contiguous_format)


def construct_module(create: Callable[[], nn.Module], *, is_pretrained: bool) -> nn.Module:
    """Call ``create`` with reproducible random weights.

    Args:
        create: Constructs the module.
        is_pretrained: Whether ``create`` also loads weights, from a file that never changes. They
            are then assigned as the file's memory map, with no initialization and no copy.
    """
    if is_pretrained:
        with DeferredInitializationMode() as mode:
            module = create()
        if not any(map(mode.is_placeholder, module.parameters())):
            return module
    with PrivateGeneratorMode():  # also for the few files that omit some weights
        return create()
