"""A loaded and traced model, and its creation from a built module."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from depara.core.cache import Cache, compute_key
from depara.core.model_metadata import ModelMetadata, Preprocessing
from depara.core.model_spec import RANDOM_WEIGHTS, ModelSpec
from depara.core.records import Record, get_versions
from depara.errors import DeparaError, ModelError, format_truncated_list, summarize_error
from depara.models.base import CHANNEL_ORDER_BUFFER, BuiltModel
from depara.models.checkpoints import load_checkpoint
from depara.models.hooks import compute_layer_output
from depara.models.layers import describe_layers, find_cuts
from depara.models.legacy import get_build_rules
from depara.models.optimization import (
    FAST_MODULES,
    BatchNormFold,
    ModuleFactory,
    find_batch_norm_folds,
    find_fast_convolutions,
)
from depara.models.provenance import read_checkpoint_lineage
from depara.models.tracing import (
    Trace,
    is_deterministic,
    iter_float_tensors,
    make_sample_input,
    trace_module,
)

_ANALYSIS_VERSION = 2
"""Part of the cache key of an analysis. Increment it when the result of tracing changes."""
_HASH_THREAD_COUNT = 4
_MIN_ENCODER_MAC_FRACTION = 0.5  # required before an hf: model's only candidate layer
_DETERMINISM_PASS_COUNT = 4  # one pass can miss a layer with a low drop probability


@dataclass(frozen=True)
class TracedModel:
    """A private copy of a model with its metadata: CPU, float32, eval mode, gradients disabled."""

    module: nn.Module
    metadata: ModelMetadata
    batch_norm_folds: list[BatchNormFold]
    replacements: dict[str, ModuleFactory]
    channels_last: bool
    call_order: tuple[str, ...]
    """The module path of every call in a forward pass, in order of completion."""

    def compute_fingerprint(self) -> str:
        """Hash the metadata, the module structure and two outputs on a fixed input.

        The last layer's output counts too, because that of a zero-initialized head is constant.
        """
        images = make_sample_input(self.metadata.preprocessing.size)
        with torch.no_grad():
            features = compute_layer_output(
                self.module, images.clone(), self.metadata.candidates[-1]
            )
            output = self.module(images)
        parts = [
            self.metadata.model_dump_json(),
            repr(self.module),
            *map(_hash_tensor, (features, *iter_float_tensors(output))),
        ]
        return hashlib.sha256("".join(parts).encode()).hexdigest()


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators and leave inference mode in a block, then restore their state.

    Args:
        seed: The seed for the block.
        device: A CUDA or MPS device whose generator is seeded in addition to the CPU's.
    """
    with ExitStack() as stack, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        if device and device.type in ("cuda", "mps"):
            backend = getattr(torch, device.type)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                backend.manual_seed(seed)
        yield


@contextmanager
def guard_model_build(spec: ModelSpec) -> Iterator[None]:
    """Make a block that builds ``spec`` reproducible, and convert failures to :class:`ModelError`.

    The builders of thread-safe specs have a private generator. Others use the global one.
    """
    try:
        with torch.inference_mode(False) if spec.is_thread_safe else fork_seeded_rng(0):
            yield
    except DeparaError:
        raise
    except Exception as error:
        raise ModelError(f"The model cannot be loaded ({summarize_error(error)}).") from error


class _Analysis(Record):
    """The fields of a :class:`TracedModel` other than its module, in the form that is cached."""

    metadata: ModelMetadata
    batch_norm_folds: list[BatchNormFold]
    replacements: dict[str, str]
    channels_last: bool
    call_order: tuple[str, ...]


def create_traced_model(
    built: BuiltModel, spec: ModelSpec, cache: Cache | None = None, *, reads_weights: bool = True
) -> TracedModel:
    """Load the checkpoint of ``spec`` into ``built.module``, trace it and compute its metadata.

    Args:
        built: The module, which is modified in place.
        spec: The spec that it was built from.
        cache: Stores the trace and the digest of a timm or torchvision model with no checkpoint.
        reads_weights: False if the weights are placeholders. The digest is then empty.

    Raises:
        ModelError: The checkpoint does not match, the weights contain NaN, or the model is
            nondeterministic or has no usable layer.
    """
    module = _register_tensor_attributes(built.module).to("cpu", torch.float32)
    module.requires_grad_(False)
    if spec.weights:
        module.train()  # clears the eval-mode caches of a module instance that has already run
    module.eval()
    cache = cache if spec.is_thread_safe and not spec.checkpoint else None
    entry_path = cache.get_entry_path(_compute_analysis_key(built, spec)) if cache else Path()
    if cache and (stored := cache.load_entry(entry_path, ["analysis"])):
        analysis = _Analysis.model_validate_json(stored["analysis"].tobytes())
    else:
        with _forbid_calls(built.original):
            analysis = _analyze_model(built, spec, reads_weights=reads_weights)
        if cache:
            content = np.frombuffer(analysis.model_dump_json().encode(), np.uint8)
            cache.save_entry(entry_path, {"analysis": content})
    return TracedModel(
        module,
        analysis.metadata,
        analysis.batch_norm_folds,
        {name: FAST_MODULES[factory] for name, factory in analysis.replacements.items()},
        analysis.channels_last,
        analysis.call_order,
    )


@contextmanager
def _forbid_calls(original: nn.Module | None) -> Iterator[None]:
    """Raise :class:`ModelError` before a layer of ``original`` runs in place of its copy's."""

    def raise_error(*_: object) -> None:
        raise ModelError(
            "A copy of the module still runs the original's layers, through a lambda or a wrapped "
            "forward. Make that function a method, or pass the module without the wrapper."
        )

    with ExitStack() as stack:
        for module in original.modules() if original is not None else ():
            has_state = module._parameters or module._buffers
            if has_state and not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                stack.enter_context(module.register_forward_pre_hook(raise_error))
        yield


def _compute_analysis_key(built: BuiltModel, spec: ModelSpec) -> str:
    """Identify published weights without reading them, by their name and their commit's hash."""
    identity = str(spec.strip_layer_and_name()), spec.built_as, built.name, built.revision
    capability = torch.backends.cpu.get_cpu_capability()  # it decides the replacements
    return compute_key(_ANALYSIS_VERSION, get_versions(), identity, capability)


def _analyze_model(built: BuiltModel, spec: ModelSpec, *, reads_weights: bool) -> _Analysis:
    module = built.module
    rules = get_build_rules(spec)
    preprocessing = _apply_preprocessing_keys(built.preprocessing, spec)
    checkpoint = spec.checkpoint or built.checkpoint
    missing_modules = (
        load_checkpoint(module, checkpoint, spec, preprocessing.size) if checkpoint else []
    )
    model_trace = _trace_deterministic_module(module, preprocessing.size, spec)
    if checkpoint and rules.finish_checkpoint:
        rules.finish_checkpoint(module)
    _register_tensor_attributes(module)  # the traced pass may have cached more tensors

    call_order = tuple(call.name for call in model_trace.calls)
    candidates, heads = find_cuts(model_trace)
    layers, untappable = describe_layers(
        model_trace, candidates, reads_prefix_tokens=rules.reads_prefix_tokens
    )
    encoder_macs = layers[candidates[-1]].macs
    ends_early = encoder_macs < _MIN_ENCODER_MAC_FRACTION * model_trace.calls[-1].macs
    if spec.source == "hf" and len(candidates) == 1 and ends_early:
        raise ModelError(
            f"Outputs after layer '{candidates[-1]}' cannot be captured: the encoder's blocks do "
            "not return one tensor per image. Wrap it in a py: factory that returns its features."
        )
    missing_prefixes = tuple(f"{name}." for name in missing_modules)
    loaded_modules = set(takewhile(lambda x: not f"{x}.".startswith(missing_prefixes), call_order))
    for name in [name for name in layers if name not in loaded_modules]:
        del layers[name]
        untappable[name] = "the checkpoint has no weights for it or for an earlier layer"

    has_head = bool(heads) and spec.weights != RANDOM_WEIGHTS and not missing_modules
    unused_modules = [*missing_modules, *(() if has_head else heads)]
    metadata = ModelMetadata(
        model=built.name,
        digest=_compute_weight_digest(module, unused_modules) if reads_weights else "",
        first_weights=_get_first_weights(module) if reads_weights else (),
        preprocessing=preprocessing,
        layers=layers,
        untappable=untappable,
        candidates=tuple(name for name in candidates if name in layers),
        head=heads[0] if has_head else None,
        is_multilabel=built.is_multilabel,
        lineage=read_checkpoint_lineage(checkpoint) if checkpoint else built.lineage,
        assumed_normalisation=spec.has_custom_weights and not (spec.mean and spec.std),
        call=None if spec.weights else built.call,
        revision=built.revision,
    )
    channels_last = model_trace.memory_format == torch.channels_last
    replacements = find_fast_convolutions(model_trace) if channels_last else {}
    return _Analysis(
        metadata=metadata,
        batch_norm_folds=find_batch_norm_folds(model_trace),
        replacements={name: factory.__name__ for name, factory in replacements.items()},
        channels_last=channels_last,
        call_order=call_order,
    )


def _apply_preprocessing_keys(preprocessing: Preprocessing, spec: ModelSpec) -> Preprocessing:
    values = {key: getattr(spec, key) for key in ("size", "mean", "std")}
    return preprocessing.model_copy(update={key: value for key, value in values.items() if value})


def _register_tensor_attributes(root: nn.Module) -> nn.Module:
    """Register plain tensor attributes as non-persistent buffers, so that ``to`` moves them."""
    for module in root.modules():
        for name, value in list(vars(module).items()):
            # Skip activations, and names for which a class attribute would shadow the buffer.
            if isinstance(value, Tensor) and not (
                value.requires_grad or hasattr(type(module), name)
            ):
                module.register_buffer(name, vars(module).pop(name), persistent=False)
    return root


def _trace_deterministic_module(module: nn.Module, image_size: int, spec: ModelSpec) -> Trace:
    """Trace ``module``, and raise :class:`ModelError` if it is nondeterministic.

    timm's and torchvision's models are deterministic, so only their shapes are traced. Any other
    library model that does not advance torch's generator needs no second pass. User code may have
    its own generator, so it always gets one.
    """
    if spec.source in ("timm", "torchvision"):
        return trace_module(module, image_size, shapes_only=True)
    rng_state = torch.get_rng_state()
    model_trace = trace_module(module, image_size)
    has_drawn = not torch.equal(rng_state, torch.get_rng_state())
    pass_count = _DETERMINISM_PASS_COUNT if has_drawn else int(spec.is_user_code)
    if not all(is_deterministic(model_trace, image_size) for _ in range(pass_count)):
        raise ModelError(
            "The model is nondeterministic: in eval mode, the same image gives different outputs. "
            "Disable its masking, sampling or dropout in a py: factory."
        )
    return model_trace


def _hash_tensor(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().contiguous().numpy().data).hexdigest()


def _compute_weight_digest(module: nn.Module, unused_modules: Sequence[str]) -> str:
    """Hash the weights outside ``unused_modules``. Raises :class:`ModelError` if one has NaN."""
    unused_prefixes = tuple(f"{name}." for name in unused_modules)
    weights = {
        key: tensor
        for key, tensor in module.state_dict().items()
        if (tensor.is_floating_point() or key == CHANNEL_ORDER_BUFFER)
        and not key.startswith(unused_prefixes)
    }
    nan_keys = [key for key, tensor in weights.items() if tensor.sum().isnan()]
    if nan_keys:
        raise ModelError(
            "The weights contain NaN; training may have diverged: "
            f"{format_truncated_list(nan_keys)}."
        )
    weights.pop("pos_embed", None)  # `size=` resamples it
    with ThreadPoolExecutor(_HASH_THREAD_COUNT) as executor:
        parts = sorted(executor.map(_hash_tensor, weights.values()))
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:32]


def _get_first_weights(root: nn.Module) -> tuple[float, ...]:
    first_layer = next((m for m in root.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    return () if first_layer is None else tuple(first_layer.weight.flatten()[:1024].tolist())


class _RemovedModule(nn.Module):
    """A placeholder with no weights. Some models change their control flow on ``nn.Identity``."""


def truncate_model(model: TracedModel, layer: str) -> TracedModel:
    """Replace the modules that run only after ``layer`` with empty placeholders, in place.

    Module paths and metadata do not change. The result must be run with
    :func:`depara.models.hooks.capture_outputs`, which ends the forward pass at ``layer``. A model
    that reads a later module's attributes before ``layer`` is left whole.
    """
    root = model.module
    call_count = model.call_order.index(layer) + 1
    modules: dict[str, nn.Module] = dict(root.named_modules())
    earlier = {modules[name] for name in model.call_order[:call_count] if name in modules}
    later = {modules[name] for name in model.call_order[call_count:] if name in modules}
    removed = dict(_iter_later_modules(root, "", earlier, later))
    for name in removed:
        root.set_submodule(name, _RemovedModule().eval())
    device = next(root.parameters(), torch.empty(0)).device
    images = make_sample_input(model.metadata.preprocessing.size).to(device)
    try:
        with torch.no_grad():
            compute_layer_output(root, images, layer)
    except Exception:  # the model's own code reads a removed module
        for name, module in removed.items():
            root.set_submodule(name, module)
        return model
    names = set(model.call_order[:call_count])
    return replace(
        model,
        batch_norm_folds=[fold for fold in model.batch_norm_folds if fold.norm in names],
        replacements={
            name: factory for name, factory in model.replacements.items() if name in names
        },
    )


def _iter_later_modules(
    parent: nn.Module, prefix: str, earlier: set[nn.Module], later: set[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost modules that contain a call in ``later``, and none in ``earlier``.

    A module that is never called stays, since its parent may read its weights.
    """
    for name, child in parent.named_children():
        if child in earlier:
            continue
        descendants = set(child.modules())
        if descendants & earlier:
            yield from _iter_later_modules(child, f"{prefix}{name}.", earlier, later)
        elif descendants & later:
            yield prefix + name, child
