"""Build user-defined models: an ``nn.Module`` instance, or ``py:FILE.py:FUNCTION``."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from runpy import run_path

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from depara.core.files import expand_user, is_file
from depara.core.model_spec import RANDOM_WEIGHTS, ModelSpec
from depara.errors import ModelError, format_suggestions
from depara.models.base import BuiltModel, get_timm_preprocessing
from depara.models.legacy import get_build_rules


def build_user_model(spec: ModelSpec) -> BuiltModel:
    """Return a deep copy of ``spec.module``, or of the module that the spec's factory returns."""
    module = _call_factory(spec.model) if spec.module is None else spec.module
    wrapper_types: tuple[type, ...] = (nn.DataParallel,)
    if get_build_rules(spec).unwraps_distributed:
        wrapper_types += (nn.parallel.DistributedDataParallel,)
    while isinstance(module, wrapper_types) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    # Pruning, weight norm and stored losses leave computed tensors, which deepcopy rejects.
    attributes = (value for submodule in module.modules() for value in tree_leaves(vars(submodule)))
    computed_tensors = {
        id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf
    }
    copied = copy.deepcopy(module, computed_tensors)
    if spec.weights == RANDOM_WEIGHTS:
        copied.apply(_reset_parameters)
    return BuiltModel(copied, spec.model, get_timm_preprocessing(copied), original=module)


def _reset_parameters(module: nn.Module) -> None:
    if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
        reset()
        # Pruning and weight norm would recompute the weight from these.
        for name, source in module.named_parameters(recurse=False):
            if name in ("weight_orig", "weight_v"):
                source.data.copy_(vars(module)["weight"])
    else:
        for weight in module.parameters(recurse=False):
            nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.02)


def _call_factory(factory_name: str) -> nn.Module:
    """Call a factory named as ``FILE.py:FUNCTION`` or ``package.module:FUNCTION``."""
    location, _, function_name = factory_name.rpartition(":")
    if not location or not function_name.isidentifier():
        raise ModelError("Name a factory as py:FILE.py:FUNCTION or py:package.module:FUNCTION.")
    path = expand_user(location)
    is_script = path.suffix == ".py"
    if is_script and not is_file(path):
        raise ModelError(f"There is no file {location}.")
    with _enter_script_context(path.parent if is_script else Path.cwd()):
        namespace = run_path(str(path)) if is_script else vars(import_module(location))
        if not callable(namespace.get(function_name)):
            suggestion = format_suggestions(function_name, namespace)
            raise ModelError(f"{location} has no function '{function_name}'.{suggestion}")
        module = namespace[function_name]()
    if not isinstance(module, nn.Module):
        raise ModelError(
            f"{function_name}() must return a torch.nn.Module, not {type(module).__name__}."
        )
    return module


@contextmanager
def _enter_script_context(directory: Path) -> Iterator[None]:
    """Make ``directory`` and the working directory importable, and send stdout to stderr.

    On exit, restore ``sys.path`` and unload the modules that were imported from those directories.
    """
    search_paths = [str(directory.absolute()), str(Path.cwd())]
    loaded_modules = set(sys.modules)
    sys.path[:0] = search_paths
    try:
        with redirect_stdout(sys.stderr):
            yield
    except SystemExit:
        raise ModelError(
            "The factory's file exits when it is imported. Put script code, such as parsing "
            "arguments, under `if __name__ == '__main__':`."
        ) from None
    finally:
        for entry in search_paths:
            sys.path.remove(entry)
        # The next factory may have a different sibling module with the same name.
        for name in set(sys.modules) - loaded_modules:
            package = name.partition(".")[0]
            is_sibling = any(
                Path(path, package + suffix).exists()
                for path in search_paths
                for suffix in ("", ".py")
            )
            if is_sibling and package not in loaded_modules:
                del sys.modules[name]
