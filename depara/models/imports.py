"""Import timm and torchvision without PyTorch's compiler, which is a third of their import time."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from threading import Event, Lock
from types import ModuleType
from typing import Any

_DYNAMO_UTILS = "torch._dynamo.utils"
# timm treats these as optional. Neither has a CPU backward pass, which depara's tracing needs.
_ATTENTION_BACKENDS = ("torch.nn.attention.varlen", "torch.nn.attention.flex_attention")
_omits_compiler = Event()
_import_lock = Lock()


class _DeferredDynamoUtils(ModuleType):
    """Replaces ``torch._dynamo.utils`` while torchvision is imported.

    ``torchvision.ops.roi_align`` imports one function from it, and calls that only in deterministic
    mode. Any other attribute imports the real module.
    """

    def is_compile_supported(self, device_type: str) -> bool:
        return bool(self._import_real_module().is_compile_supported(device_type))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._import_real_module(), name)

    def _import_real_module(self) -> ModuleType:
        if sys.modules.get(_DYNAMO_UTILS) is self:
            del sys.modules[_DYNAMO_UTILS]
        return import_module(_DYNAMO_UTILS)


def omit_compiler_imports() -> None:
    """Make :func:`import_timm` leave ``torch._dynamo`` to be imported when it is first used.

    This disables timm's ``varlen`` and ``flex`` attention backends in the whole process, so the
    command line calls it and the library does not.
    """
    _omits_compiler.set()


def import_timm() -> None:
    """Import torch, torchvision and timm. Call it before importing either of the last two."""
    with _import_lock:
        is_avoidable = not {"timm", "torch._dynamo"} & sys.modules.keys()
        with _defer_compiler() if is_avoidable and _omits_compiler.is_set() else nullcontext():
            import timm  # noqa: F401


@contextmanager
def _defer_compiler() -> Iterator[None]:
    """Replace the parts of torch through which timm and torchvision import the compiler."""
    import torch

    substitutes: dict[str, Any] = dict.fromkeys(_ATTENTION_BACKENDS)  # None makes an import fail
    substitutes[_DYNAMO_UTILS] = _DeferredDynamoUtils(_DYNAMO_UTILS)
    for name, substitute in substitutes.items():
        sys.modules.setdefault(name, substitute)
    eager_disable = torch.compiler.disable
    vars(torch.compiler)["disable"] = vars(torch)["_disable_dynamo"]  # its lazy form
    try:
        yield
    finally:
        torch.compiler.disable = eager_disable
        for name, substitute in substitutes.items():
            if name in sys.modules and sys.modules[name] is substitute:
                del sys.modules[name]
