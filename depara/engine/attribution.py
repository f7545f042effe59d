"""Attribution maps of ‖F(x)‖₂ or of a readout of F(x) for each layer F, and their cosines."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from depara.core.arrays import Floats
from depara.engine.devices import enable_recurrent_gradients
from depara.engine.features import FeatureExtractor
from depara.engine.requests import Maps
from depara.models.hooks import capture_outputs, compute_layer_output, pool_features
from depara.options.base import Attribution, NodeForm

ALIGNED_MAP_SIZE = 112
"""Higher-resolution maps have smaller cosines, so all common input sizes share this one."""
INTEGRATION_STEPS = 32
type ReadoutWeights = Mapping[str, Floats] | None
"""Each image's weights on the pooled features, (n, d), by layer name."""
type Objective = Callable[[str, Tensor], Tensor]
"""Maps a layer's name and output to the scalar that is attributed for each image."""


def to_nodes(attributions: Tensor, form: NodeForm) -> Tensor:
    """Convert attributions (n, 3, size, size) to graph nodes (n, channels, size, size)."""
    if form == "signed":
        return attributions
    if form == "abs":
        return attributions.abs().mean(dim=1, keepdim=True)
    summed = _downsample_maps(attributions.sum(dim=1, keepdim=True), ALIGNED_MAP_SIZE)
    return summed - summed.mean(dim=(2, 3), keepdim=True)


def compute_node_cosines(first: Tensor, second: Tensor) -> Tensor:
    """Compute each image's cosine between two maps at the smaller size; 0 for an all-zero map."""
    map_size = min(first.shape[-1], second.shape[-1])
    return (_to_unit_vectors(first, map_size) * _to_unit_vectors(second, map_size)).sum(dim=1)


def _downsample_maps(maps: Tensor, max_size: int) -> Tensor:
    if maps.shape[-1] <= max_size:
        return maps
    return functional.interpolate(maps, (max_size, max_size), mode="bilinear", antialias=True)


def _to_unit_vectors(maps: Tensor, map_size: int) -> Tensor:
    vectors = _downsample_maps(maps, map_size).flatten(1)
    # Small values, as after a LayerNorm, would underflow when squared.
    vectors = vectors / vectors.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo().tiny)
    return functional.normalize(vectors, dim=1)


def compute_attribution_maps(
    extractor: FeatureExtractor,
    request: Maps,
    weights: ReadoutWeights,
    postprocess: Callable[[slice, Tensor], Tensor],
) -> dict[str, Tensor]:
    """Compute attribution maps at each of the extractor's layers.

    Args:
        extractor: The prepared model.
        request: The images, attribution method and node form.
        weights: The readout to attribute. None attributes the norm of the layer's output.
        postprocess: Maps a batch's row slice and nodes to the values to return. Only its results
            stay in memory.
    """

    def process_batch(rows: slice, images: Tensor) -> dict[str, Tensor]:
        inputs = (images - extractor.baseline).requires_grad_()

        def objective(name: str, output: Tensor) -> Tensor:
            if weights is None:
                return _compute_output_norms(output)
            pooled = pool_features(output, extractor.layers[name]).float()
            return (pooled * pooled.new_tensor(weights[name][rows])).sum(dim=1)

        def reduce_maps(attributions: Tensor) -> Tensor:
            return postprocess(rows, to_nodes(attributions.detach(), request.form))

        if request.attribution == "gradient-input":
            return _compute_gradient_times_input(extractor, inputs, objective, reduce_maps)
        return {
            name: reduce_maps(
                _compute_captum_maps(extractor, inputs, name, objective, request.attribution)
            )
            for name in extractor.layers
        }

    with torch.enable_grad(), enable_recurrent_gradients(extractor.module):
        return extractor.collect_batches("attribution maps", request.images.pixels, process_batch)


def _compute_output_norms(output: Tensor) -> Tensor:
    """Compute each image's ‖F(x)‖₂. Unlike ``sqrt(sum(x²))``, it has a gradient at zero."""
    output = output[:, None] if output.ndim == 1 else output
    norms: Tensor = torch.linalg.vector_norm(output, dim=tuple(range(1, output.ndim)))
    return norms


def _compute_gradient_times_input(
    extractor: FeatureExtractor,
    inputs: Tensor,
    objective: Objective,
    reduce_maps: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """Compute x ⊙ gradient for all layers in one forward pass, with a backward pass at each."""

    def read_output(name: str, output: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(objective(name, output).sum(), inputs, retain_graph=True)
        return reduce_maps(gradient * inputs.detach())

    return capture_outputs(
        extractor.module,
        extractor.normalize(inputs + extractor.baseline),
        extractor.layers,
        read_output,
    )


def _compute_captum_maps(
    extractor: FeatureExtractor,
    inputs: Tensor,
    layer: str,
    objective: Objective,
    attribution: Attribution,
) -> Tensor:
    from captum.attr import IntegratedGradients, Saliency  # lazy: it imports pyplot

    def forward(batch: Tensor) -> Tensor:
        output = compute_layer_output(
            extractor.module, extractor.normalize(batch + extractor.baseline), layer
        )
        return objective(layer, output)

    maps: Tensor
    if attribution == "saliency":
        maps = Saliency(forward).attribute(inputs, abs=False)
    else:
        maps = IntegratedGradients(forward).attribute(
            inputs, n_steps=INTEGRATION_STEPS, internal_batch_size=len(inputs)
        )
    return maps
