"""Read the tensors in a checkpoint file without running any code from it.

``torch.load(weights_only=True)`` rejects many harmless objects, such as a deque or a random
generator. This unpickler never imports or calls what the pickle names: tensors are rebuilt as views
of the file's bytes, and every other object becomes a placeholder.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from depara.errors import ModelError

_WRAPPER_NAMES = ("module", "_orig_mod")  # from DataParallel and torch.compile
_SAFETENSORS_JSON_OFFSET = 8
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Read every tensor in a safetensors or PyTorch file, keyed by its dotted path in the file.

    Raises:
        ModelError: The file is corrupt, is a TorchScript archive, or contains no state dict.
    """
    try:
        with path.open("rb") as file:
            # The target of a link into the Hugging Face cache has no extension.
            header = file.read(_SAFETENSORS_JSON_OFFSET + 1)
            if header[_SAFETENSORS_JSON_OFFSET:] == b"{":
                return safetensors.torch.load_file(path)
            is_zip = header.startswith(b"PK")
            file.seek(0)
            tensors = dict(_iter_named_tensors(_read_zip(file) if is_zip else _read_legacy(file)))
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"{path} is damaged or is not a supported checkpoint "
            f"({type(error).__name__}). Save the model's state_dict(), with torch.save or as "
            "safetensors."
        ) from error
    if not tensors:
        raise ModelError(
            f"{path} contains no state dict. A pickled model cannot be loaded without running "
            "its code; save model.state_dict() instead."
        )
    return tensors


def strip_wrapper_names(key: str) -> str:
    """Remove the components that DataParallel and ``torch.compile`` add to a state-dict key."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


class _Placeholder(dict[object, object]):
    """An inert substitute for any class, function or object. It retains only mapping items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    __init__ = __setstate__ = append = extend = add = _ignore

    def __call__(self, *_: object) -> Any:
        return _Placeholder()


def _rebuild_tensor(
    storage: tuple[Tensor, torch.dtype], offset: int, size: list[int], stride: list[int], *_: object
) -> Tensor:
    content, dtype = storage
    return content.view(dtype).as_strided(size, stride, offset)


def _rebuild_parameter(tensor: Tensor, *_: object) -> Tensor:
    return tensor


_BUILDERS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    # How a nested class is stored. Creating its instance needs a type.
    **dict.fromkeys(("builtins.getattr", "__builtin__.getattr"), lambda *_: _Placeholder),
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": _rebuild_parameter,
    # A subclass of Tensor, whose `build` can only be another value of this table or a placeholder.
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    "torch._utils._rebuild_tensor_v3": lambda storage, offset, size, stride, _, __, dtype, *___: (
        _rebuild_tensor((storage[0], dtype), offset, size, stride)
    ),
}


class _SafeUnpickler(pickle.Unpickler):
    """Rebuilds containers and tensors. The caller then fills the byte buffers in ``storages``."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if name == "UntypedStorage":
            return torch.uint8
        if module in ("torch", "torch.cuda") and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype  # type: ignore[no-untyped-call]
        return _BUILDERS.get(f"{module}.{name}", _Placeholder)

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] != "storage":
            return _Placeholder
        _, dtype, key, _, element_count, *view_metadata = persistent_id
        if any(view_metadata):
            raise pickle.UnpicklingError("a view of a storage, from before PyTorch 0.4")
        if key not in self.storages:
            self.storages[key] = torch.empty(element_count * dtype.itemsize, dtype=torch.uint8)
        return self.storages[key], dtype


def _read_zip(file: BinaryIO) -> object:
    archive: Any = torch.PyTorchFileReader(file)
    if archive.has_record("constants.pkl"):
        raise ModelError(
            f"{file.name} is a TorchScript archive, which contains code. If you trust it, use the "
            "PyTorch release that wrote it to save torch.jit.load(FILE).state_dict() with "
            "torch.save, and pass that file as weights=."
        )
    unpickler = _SafeUnpickler(BytesIO(archive.get_record("data.pkl")))
    content = unpickler.load()
    for key, storage in unpickler.storages.items():
        _fill_storage(storage, BytesIO(archive.get_record(f"data/{key}")))
    return content


def _read_legacy(file: BinaryIO) -> object:
    """Read the pre-1.6 PyTorch format: five pickles, then each storage after its 8-byte length."""
    magic, _version, _system = (_SafeUnpickler(file).load() for _ in range(3))
    if magic != _LEGACY_MAGIC:
        raise pickle.UnpicklingError("not written by torch.save")
    unpickler = _SafeUnpickler(file)
    content = unpickler.load()
    for key in _SafeUnpickler(file).load():
        file.read(8)
        _fill_storage(unpickler.storages.pop(key), file)
    if unpickler.storages:
        raise EOFError
    return content


def _fill_storage(storage: Tensor, source: Any) -> None:
    if source.readinto(storage.numpy()) != len(storage):
        raise EOFError


def _iter_named_tensors(
    content: object, path: str = "", ancestor_ids: tuple[int, ...] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Yield (dotted path, tensor) from nested containers. ``ancestor_ids`` breaks cycles."""
    if isinstance(content, Tensor):
        yield path, content
    elif isinstance(content, Mapping | list | tuple) and id(content) not in ancestor_ids:
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            child_path = f"{path}.{key}" if path else str(key)
            yield from _iter_named_tensors(value, child_path, (*ancestor_ids, id(content)))
