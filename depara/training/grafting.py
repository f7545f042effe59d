"""Filter grafting (Meng et al., 2020): reactivate dead filters by mixing in other weights."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from depara.errors import UsageError
from depara.models.traced_model import fork_seeded_rng
from depara.options.base import Criterion
from depara.storage.manifests import Recipe, TrainSettings

AMPLITUDE = 0.4
STEEPNESS = 500
NOISE_DECAY = 0.9
_HISTOGRAM_BINS = 10
_MAX_EXACT_COUNT = 2**24  # histc counts in float32, which cannot add 1 to this


def compute_weight_entropy(weight: Tensor) -> float:
    """Compute the entropy in nats of a 10-bin histogram over the range of ``weight``."""
    values = weight.detach().float().flatten()
    lowest, highest = map(float, values.aminmax())
    histograms = [
        torch.histc(chunk, _HISTOGRAM_BINS, lowest, highest)
        for chunk in torch.split(values, _MAX_EXACT_COUNT)
    ]
    counts = torch.stack(histograms).cpu().double().sum(dim=0)
    return float(torch.special.entr(counts / len(values)).sum())


def compute_filter_norms(weight: Tensor) -> Tensor:
    """Compute each filter's l1 norm: (filters, ...) → (filters,)."""
    return weight.detach().abs().flatten(1).sum(dim=1)


@torch.no_grad()
def graft(networks: Sequence[nn.Module], *, criterion: Criterion = "entropy") -> None:
    """Apply one round of external grafting, in place. Call it after each epoch.

    W_k ← α W_k + (1 − α) W_(k−1) around the ring, with α = (A/π) arctan(c (H_k − H_(k−1))) + ½,
    from the weights before this round. Each convolution has its own α, and so has each linear
    layer but the last. Any other tensor takes the α of the layer before it.

    Args:
        networks: Two or more networks of one architecture, which are being trained side by side.
        criterion: What H is: the entropy of a layer's weights, or their l1 norm.

    Example:
        >>> networks = [torch.nn.Conv2d(3, 8, 3) for _ in range(2)]
        >>> depara.graft(networks)
    """
    states = [
        {key: value for key, value in network.state_dict().items() if isinstance(value, Tensor)}
        for network in networks
    ]
    shapes = [{key: tensor.shape for key, tensor in state.items()} for state in states]
    if len(states) < 2 or any(other != shapes[0] for other in shapes):
        raise UsageError("Grafting needs at least 2 networks of the same architecture.")
    if criterion not in ("entropy", "l1"):
        raise UsageError(f"criterion must be 'entropy' or 'l1', but got {criterion!r}.")
    layers = _find_layer_weights(networks[0], shapes[0])
    if not all(state[key].isfinite().all() for state in states for key in layers):
        raise UsageError("Cannot graft weights that are not finite. Reduce the learning rate.")
    alphas = [0.5] * len(states)
    mixed_pointers = set()
    for key in states[0]:
        tensors = [state[key] for state in states]
        if not tensors[0].is_floating_point() or tensors[0].data_ptr() in mixed_pointers:
            continue  # an integer buffer, or an alias of a tied weight
        mixed_pointers.add(tensors[0].data_ptr())
        if key in layers:
            information = [
                compute_weight_entropy(tensor)
                if criterion == "entropy"
                else float(tensor.abs().sum())
                for tensor in tensors
            ]
            alphas = [
                AMPLITUDE / math.pi * math.atan(STEEPNESS * (information[k] - information[k - 1]))
                + 0.5
                for k in range(len(information))
            ]
        scions = [tensors[k - 1].to(tensors[k], copy=True) for k in range(len(tensors))]
        for tensor, scion, alpha in zip(tensors, scions, alphas, strict=True):
            tensor.lerp_(scion, 1 - alpha)


def _find_layer_weights(network: nn.Module, shapes: dict[str, torch.Size]) -> set[str]:
    """Return the state-dict keys of the weights that have their own α."""
    convolutions = {
        f"{name}.weight".removeprefix(".")
        for name, module in network.named_modules()
        if isinstance(module, nn.modules.conv._ConvNd)
    }
    weights = [key for key, shape in shapes.items() if len(shape) in (2, 4) or key in convolutions]
    return {key for key in weights if key != weights[-1] or len(shapes[key]) > 2}


@torch.no_grad()
def graft_noise(network: nn.Module, epoch: int, threshold: float) -> None:
    """Add Gaussian noise with σ = NOISE_DECAY^epoch to filters of l1 norm below ``threshold``."""
    for weight in _iter_trainable_conv_weights(network):
        is_invalid = compute_filter_norms(weight) < threshold
        weight[is_invalid] += NOISE_DECAY**epoch * torch.randn(weight[is_invalid].shape).to(weight)


@torch.no_grad()
def graft_internal(network: nn.Module, threshold: float) -> None:
    """Add each layer's i-th largest filter to its i-th smallest, if that is below ``threshold``.

    Filters are compared by l1 norm.
    """
    for weight in _iter_trainable_conv_weights(network):
        norms = compute_filter_norms(weight)
        order = norms.argsort(stable=True)
        invalid_count = int((norms < threshold).sum())
        weight[order[:invalid_count]] += weight[order.flip(0)[:invalid_count]]


def _iter_trainable_conv_weights(network: nn.Module) -> Iterator[Tensor]:
    convolutions = (module for module in network.modules() if isinstance(module, nn.Conv2d))
    return (module.weight for module in convolutions if module.weight.requires_grad)


def scale_ring_recipe(recipe: Recipe, ring_index: int, ring_size: int) -> Recipe:
    """Return the recipe of network j of K: its peak learning rate is lr · (1 + cos(πj / K)) / 2."""
    factor = (1 + math.cos(math.pi * ring_index / ring_size)) / 2
    return recipe.model_copy(update={"lr": recipe.lr * factor, "head_lr": recipe.head_lr * factor})


def apply_grafting(networks: Sequence[nn.Module], settings: TrainSettings, epoch: int) -> None:
    """Apply the grafting step that follows ``epoch``, in place, if ``settings`` enables one."""
    if settings.criterion:
        graft(networks, criterion=settings.criterion)
    # Internal and noise scions perturb the network, so they are skipped after the last epoch.
    elif settings.threshold and epoch < settings.recipe.epochs:
        if settings.scion == "internal":
            graft_internal(networks[0], settings.threshold)
        else:
            with fork_seeded_rng(settings.recipe.seed + epoch):
                graft_noise(networks[0], epoch, settings.threshold)
