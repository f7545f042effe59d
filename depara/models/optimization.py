"""Inference optimizations for frozen models: batch-norm folding and faster CPU kernels."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from depara.models.tracing import ModuleCall, Trace
from depara.models.winograd import WinogradConv2d, is_winograd_faster

# Exact types only: a subclass may change the computation, as weight standardization does. They are
# given by name, so that a model from another library does not import timm.
_CONVOLUTION_TYPES = ("torch.nn.modules.conv.Conv2d", "timm.layers.conv2d_same.Conv2dSame")
_BATCH_NORM_TYPES = (
    "torch.nn.modules.batchnorm.BatchNorm2d",
    "timm.layers.norm_act.BatchNormAct2d",
)
_DEFAULT_EPSILON = 1e-5  # DETR's frozen batch norm has this value in its code, not as an attribute
type ModuleFactory = Callable[[nn.Module], nn.Module]
"""Builds the replacement for a module."""
# Below these, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 128
_MIN_WINOGRAD_GRID_SIZE = 12
_MIN_POINTWISE_TOKENS = 32
_MIN_ONEDNN_WEIGHTS = 2**14


@dataclass(frozen=True)
class BatchNormFold:
    """A convolution whose output only one batch norm reads."""

    convolution: str
    norm: str
    changed_layers: frozenset[str]
    """The modules whose output changes when the pair is folded."""


def find_batch_norm_folds(trace: Trace) -> list[BatchNormFold]:
    """Find every convolution and batch norm that can be folded without changing later outputs."""
    calls = trace.get_single_calls()
    replaceable_calls = trace.get_replaceable_calls()
    consumer_counts = Counter(node for inputs in trace.operations.values() for node in inputs)
    convolutions = {
        call.output_node: call.name
        for call in replaceable_calls
        if _get_type_name(call.module) in _CONVOLUTION_TYPES
        and call.output_node
        and consumer_counts[call.output_node] == 1
    }
    return [
        BatchNormFold(
            convolutions[norm.input_node],
            norm.name,
            frozenset(call.name for call in calls if call.output_node is norm.input_node),
        )
        for norm in replaceable_calls
        if _is_batch_norm(norm.module) and norm.input_node in convolutions
    ]


def fold_batch_norms(
    root: nn.Module, folds: list[BatchNormFold], *, preserved_layers: Collection[str]
) -> None:
    """Apply ``folds`` in place, except those that change the output of ``preserved_layers``."""
    for pair in folds:
        if not pair.changed_layers.isdisjoint(preserved_layers):
            continue
        convolution = root.get_submodule(pair.convolution)
        norm = root.get_submodule(pair.norm)
        weights = convolution.state_dict()
        statistics = norm.state_dict()
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            weights["weight"],
            weights.get("bias"),
            statistics["running_mean"],
            statistics["running_var"],
            getattr(norm, "eps", _DEFAULT_EPSILON),
            statistics.get("weight"),
            statistics.get("bias"),
        )
        convolution.requires_grad_(False)
        # timm keeps the activation inside the norm, as a child.
        root.set_submodule(pair.norm, nn.Sequential(OrderedDict(norm.named_children())).eval())


def _get_type_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _is_batch_norm(module: nn.Module) -> bool:
    type_name = _get_type_name(module)
    is_supported = type_name in _BATCH_NORM_TYPES or type_name.endswith("FrozenBatchNorm2d")
    return is_supported and getattr(module, "running_mean", None) is not None


class FastLinear(nn.Linear):
    """A linear layer that shares the weights of the module that it replaces.

    With AVX2, float32 inference uses oneDNN's product. On AMD processors it is faster than MKL's,
    most of all for few rows.
    """

    def __init__(self, original: nn.Module) -> None:
        tensors = original.state_dict()
        if "bias" in tensors:
            tensors["bias"] = tensors["bias"].contiguous()  # oneDNN ignores its stride
        matrix = tensors["weight"].flatten(1)
        super().__init__(matrix.shape[1], len(matrix), "bias" in tensors, device="meta")
        self.requires_grad_(False).load_state_dict({**tensors, "weight": matrix}, assign=True)

    def reset_parameters(self) -> None:
        """Skip the initialization, whose meta kernels take 0.4 s to import."""

    def forward(self, input: Tensor) -> Tensor:
        """(n, ..., in) → (n, ..., out)."""
        is_float32 = input.dtype == self.weight.dtype == torch.float32
        if (
            input.requires_grad
            or torch.is_autocast_enabled("cpu")
            or not (is_float32 and _has_avx2())
        ):
            return super().forward(input)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            input, self.weight, self.bias, "none", [], ""
        )
        return outputs


def _has_avx2() -> bool:
    """Return whether AVX2 is this CPU's widest instruction set, and torch has oneDNN."""
    backends: Any = torch.backends
    return bool(backends.cpu.get_cpu_capability() == "AVX2" and backends.mkldnn.is_available())


class DenseConv2d(FastLinear):
    """Replaces a convolution whose kernel covers its input, such as VGG's hidden layers.

    The CPU convolution kernel would reorder all its weights for every batch.
    """

    def forward(self, input: Tensor) -> Tensor:
        """(n, in, h, w) → (n, out, 1, 1)."""
        return super().forward(input.flatten(1))[..., None, None]


class SinglePixelConv2d(nn.Module):
    """Replaces a depthwise convolution of a 1 × 1 input, which only its central weight reaches.

    The CPU convolution kernel is 30 times slower for that input than for a 2 × 2 one.
    """

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        tensors = original.state_dict()
        center = tensors["weight"].shape[-1] // 2
        self.scale: Tensor = tensors["weight"][:, :, center, center, None].clone()
        self.offset: Tensor = tensors.get("bias", self.scale.new_zeros(1))[:, None, None]

    def forward(self, images: Tensor) -> Tensor:
        """(n, channels, 1, 1) → (n, channels, 1, 1)."""
        return images * self.scale + self.offset


class PointwiseLinear(FastLinear):
    """Replaces a linear layer on many tokens with a 1 × 1 convolution.

    PyTorch's convolutions use AVX-512 on any processor that has it; its matrix products do so only
    on Intel processors.
    """

    def forward(self, input: Tensor) -> Tensor:
        """(n, ..., in) → (n, ..., out)."""
        tokens = input.contiguous().view(len(input), -1, 1, self.in_features).permute(0, 3, 1, 2)
        outputs = functional.conv2d(tokens, self.weight[..., None, None], self.bias)
        return outputs.permute(0, 2, 3, 1).contiguous().view(*input.shape[:-1], -1)


FAST_MODULES: dict[str, ModuleFactory] = {
    factory.__name__: factory
    for factory in (DenseConv2d, FastLinear, PointwiseLinear, SinglePixelConv2d, WinogradConv2d)
}


def find_fast_convolutions(trace: Trace) -> dict[str, ModuleFactory]:
    """Map the path of each module that has a faster equivalent to that equivalent's factory."""
    factories = {call.name: _choose_replacement(call) for call in trace.get_replaceable_calls()}
    return {name: factory for name, factory in factories.items() if factory}


def replace_convolutions(root: nn.Module, replacements: Mapping[str, ModuleFactory]) -> None:
    """Apply ``replacements`` to ``root`` in place. The result supports only frozen CPU weights."""
    for name, factory in replacements.items():
        root.set_submodule(name, factory(root.get_submodule(name)))


def _has_extra_state(linear: nn.Module) -> bool:
    """Return whether the model has added anything to ``linear``, which a replacement would lack."""
    names = [*vars(linear), *linear._parameters, *linear._buffers, *linear._modules]
    own_names = {"training", "in_features", "out_features", "weight", "bias"}
    return any(not name.startswith("_") and name not in own_names for name in names)


def _choose_replacement(call: ModuleCall) -> ModuleFactory | None:
    module = call.module
    if type(module) is nn.Linear and not _has_extra_state(module):
        has_tokens = math.prod(call.shape[1:-1]) >= _MIN_POINTWISE_TOKENS
        if has_tokens and not is_winograd_faster():
            return PointwiseLinear
        return FastLinear if _has_avx2() and module.weight.numel() >= _MIN_ONEDNN_WEIGHTS else None
    if type(module) is not nn.Conv2d:
        return None
    if (module.stride, module.dilation, module.padding_mode) != ((1, 1), (1, 1), "zeros"):
        return None
    if module.groups > 1:
        is_depthwise = module.groups == module.in_channels == module.out_channels
        radius = module.kernel_size[0] // 2
        keeps_size = (module.kernel_size, module.padding) == ((2 * radius + 1,) * 2, (radius,) * 2)
        has_one_pixel = keeps_size and call.shape[2:] == (1, 1)
        return SinglePixelConv2d if is_depthwise and has_one_pixel else None
    if module.padding == (0, 0) and call.shape[2:] == (1, 1):
        return DenseConv2d
    is_3x3 = (module.kernel_size, module.padding) == ((3, 3), (1, 1))
    is_wide = min(module.in_channels, module.out_channels) >= _MIN_WINOGRAD_CHANNELS
    is_eligible = is_3x3 and is_wide and min(call.shape[2:]) >= _MIN_WINOGRAD_GRID_SIZE
    return WinogradConv2d if is_eligible and is_winograd_faster() else None
