"""Capture layer outputs with forward hooks, and convert them to pooled features or grids."""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from depara.core.model_metadata import Layer
from depara.errors import ModelError
from depara.models.tracing import iter_float_tensors


def pool_features(output: Tensor, layer: Layer) -> Tensor:
    """Average over spatial positions, and prepend any class token: (n, ...) → (n, d)."""
    if layer.layout == "vector":
        return output.reshape(output.shape[0], -1)  # len() would fix an export's batch size
    if layer.layout == "channels-first":
        return output.mean(dim=tuple(range(2, output.ndim)))
    tokens = output.flatten(1, -2)
    if prefix_count := layer.prefix_token_count:
        return torch.cat([tokens[:, 0], tokens[:, prefix_count:].mean(dim=1)], dim=1)
    return tokens.mean(dim=1)


def to_feature_grid(output: Tensor, layer: Layer) -> Tensor:
    """Convert an output to a grid without prefix tokens: (n, ...) → (n, channels, size, size)."""
    if layer.layout == "channels-first":
        return output
    if layer.layout == "tokens":
        grid_size = math.isqrt(output.shape[1] - layer.prefix_token_count)
        output = output[:, -(grid_size**2) :].reshape(output.shape[0], grid_size, grid_size, -1)
    return output.permute(0, 3, 1, 2)


class _StopForward(BaseException):
    """Ends a forward pass early. A BaseException, so a model's ``except Exception`` misses it."""


def capture_outputs[Result](
    root: nn.Module,
    inputs: Tensor,
    layers: Collection[str],
    transform: Callable[[str, Tensor], Result],
) -> dict[str, Result]:
    """Run ``root`` until all ``layers`` have run, and transform each layer's output.

    Args:
        root: The model.
        inputs: The input batch.
        layers: Module paths in ``root``.
        transform: Called with (layer name, output) before any later in-place operation can change
            the output. With several layers, it must therefore reduce or copy what it returns. It
            runs in float32, even under autocast.

    Returns:
        The result of ``transform`` for each layer.

    Raises:
        ModelError: A layer did not run on this batch.
    """
    results: dict[str, Result] = {}

    def capture_output(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        tensor = next(iter_float_tensors(output))
        if torch.is_autocast_enabled(tensor.device.type):
            with torch.autocast(tensor.device.type, enabled=False):
                results[name] = transform(name, tensor.float())
        else:
            results[name] = transform(name, tensor)
        if len(results) == len(layers):
            raise _StopForward(results)

    with ExitStack() as stack:
        if torch.compiler.is_exporting():
            stack.callback(_make_tracer_unwinder())
        for name in layers:
            stack.enter_context(
                root.get_submodule(name).register_forward_hook(partial(capture_output, name))
            )
        try:
            root(inputs)
        except _StopForward as signal:
            if signal.args[0] is not results:  # raised for an enclosing capture
                raise
    if skipped_layers := set(layers) - set(results):
        raise ModelError(f"The layer '{min(skipped_layers)}' does not run on every batch.")
    return results


def _make_tracer_unwinder() -> Callable[[], None]:
    """Return a callback that pops early-exited modules from the ``torch.export`` tracer's stack."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    module_stack = mode.tracer.module_stack if mode else {}
    depth = len(module_stack)

    def unwind() -> None:
        while len(module_stack) > depth:
            module_stack.popitem()

    return unwind


def compute_layer_output(root: nn.Module, inputs: Tensor, layer: str) -> Tensor:
    """Run ``root`` on ``inputs`` up to ``layer``, and return that layer's output."""
    return capture_outputs(root, inputs, [layer], lambda _, output: output)[layer]


def pool_statistics(output: Tensor, layer: Layer) -> Tensor:
    """Concatenate the pooled features with two more statistics of each channel: (n, ...) → (n, d).

    They are the standard deviation over positions, and the mean over the central half of the height
    and width. A layer without a square grid has only its pooled features.
    """
    pooled = pool_features(output, layer)
    if not layer.grid_size:
        return pooled.clone()
    grid = to_feature_grid(output, layer)
    mean = pooled[:, -grid.shape[1] :, None, None]
    std = (grid - mean).square().mean(dim=(2, 3)).sqrt()
    margin = (layer.grid_size + 1) // 4
    center = slice(margin, layer.grid_size - margin)
    return torch.cat([pooled, std, grid[:, :, center, center].mean(dim=(2, 3))], dim=1)
