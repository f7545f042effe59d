"""The multi-layer head: ridge regression on a weighted concatenation of layers.

Inference follows the Array API. It runs on NumPy arrays for ``predict``, and on torch tensors, with
a dynamic batch size, when ``export`` traces it. CAPM ends in the same kernel head.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from array_api_compat import array_namespace

from depara.core.arrays import Arrays, Floats
from depara.stats.kernels import compute_moments, invert_std
from depara.stats.ridge import Array

_STD_FLOOR = 0.1
_GAMMA = 0.4  # for rows whose mean squared norm is 1; selecting it per dataset gains nothing


class HeadCost(NamedTuple):
    """A head's stored values, and its multiply-accumulates for one image."""

    parameters: int
    macs: int


@dataclass(frozen=True)
class KernelHead:
    """A fitted Gaussian kernel ridge regression, whose size grows with the training images.

    outputs = exp(−‖(x − center) · scales − support‖²) · dual_coefficients + bias
    """

    center: Array
    scales: Array
    support: Array
    """The training images' features, centered and scaled: (n, d)."""
    dual_coefficients: Array
    bias: Array

    default_penalty: ClassVar[float] = 0.1
    """Relative to a centered kernel whose diagonal has mean 1."""

    @staticmethod
    def compute_kernel(gram: Array) -> Array:
        """Compute the kernel from the Gram matrix of the scaled features: (n, n) → (n, n)."""
        xp = array_namespace(gram)
        squared_norms = xp.linalg.diagonal(gram)
        return xp.exp(_GAMMA * (2 * gram - squared_norms - squared_norms[:, None]))

    @classmethod
    def from_dual_solution(
        cls, center: Floats, scales: Floats, support: Floats, coefficients: Floats, bias: Floats
    ) -> KernelHead:
        """Create the head from a solution for :meth:`compute_kernel`'s kernel.

        Args:
            center: The mean of the training features: (d,).
            scales: The factor of each centered column: (d,).
            support: The centered and scaled training features: (n, d).
            coefficients: The dual coefficients: (n, outputs).
            bias: The intercepts: (outputs,).
        """
        return cls(center, scales * _GAMMA**0.5, support * _GAMMA**0.5, coefficients, bias)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> KernelHead:
        """Rebuild a head from the output of :meth:`to_tensors`."""
        return cls(
            center=tensors["centre"],
            scales=tensors["scales"],
            support=tensors["support"],
            dual_coefficients=tensors["duals"],
            bias=tensors["bias"],
        )

    def to_tensors(self) -> Arrays:
        """Return the arrays by storage key. The keys are part of the stored format."""
        return {
            "centre": self.center,
            "scales": self.scales,
            "support": self.support,
            "duals": self.dual_coefficients,
            "bias": self.bias,
        }

    def __call__(self, features: Array) -> Array:
        """Compute the outputs: (m, d) → (m, outputs)."""
        xp = array_namespace(features)
        scaled = (features - self.center) * self.scales
        squared_norms = xp.sum(scaled * scaled, axis=1, keepdims=True)
        support_squared_norms = xp.sum(self.support * self.support, axis=1)
        kernel = xp.exp(2 * (scaled @ self.support.T) - squared_norms - support_squared_norms)
        return kernel @ self.dual_coefficients + self.bias


@dataclass(frozen=True)
class LinearRidgeHead:
    """A fitted linear ridge regression, whose size does not depend on the training images.

    outputs = (x − center) · weight + bias
    """

    center: Array
    weight: Array
    """(d, outputs)"""
    bias: Array

    default_penalty: ClassVar[float] = 0.3
    """Relative to a centered kernel whose diagonal has mean 1."""

    @staticmethod
    def compute_kernel(gram: Array) -> Array:
        """Return ``gram``, which is the linear kernel."""
        return gram

    @classmethod
    def from_dual_solution(
        cls, center: Floats, scales: Floats, support: Floats, coefficients: Floats, bias: Floats
    ) -> LinearRidgeHead:
        """Create the head from the arguments of :meth:`KernelHead.from_dual_solution`."""
        return cls(center, scales[:, None] * (support.T @ coefficients), bias)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> LinearRidgeHead:
        """Rebuild a head from the output of :meth:`to_tensors`."""
        return cls(center=tensors["center"], weight=tensors["weight"], bias=tensors["bias"])

    def to_tensors(self) -> Arrays:
        """Return the arrays by storage key. The keys are part of the stored format."""
        return {"center": self.center, "weight": self.weight, "bias": self.bias}

    def __call__(self, features: Array) -> Array:
        """Compute the outputs: (m, d) → (m, outputs)."""
        return (features - self.center) @ self.weight + self.bias


@dataclass(frozen=True)
class MultiLayerRidge:
    """A head on the concatenated features of several layers, from one or two backbones."""

    layer_weights: tuple[dict[str, float], ...]
    """For each backbone, its layers in execution order, with weights that sum to 1."""
    head: KernelHead | LinearRidgeHead

    @classmethod
    def from_tensors(
        cls, layer_weights: Sequence[dict[str, float]], tensors: Mapping[str, Array]
    ) -> MultiLayerRidge:
        """Rebuild a classifier from its ``layer_weights`` and the output of :meth:`to_tensors`."""
        head_type = LinearRidgeHead if "weight" in tensors else KernelHead
        return cls(tuple(layer_weights), head_type.from_tensors(tensors))

    def to_tensors(self) -> Arrays:
        """Return the head's arrays by storage key."""
        return self.head.to_tensors()

    def __call__(self, *features: Mapping[str, Array]) -> Array:
        """Compute the outputs, (n, outputs), from each backbone's (n, d) features by layer name."""
        return self.head(concatenate_layers(features, self.layer_weights))


def concatenate_layers(
    features: Sequence[Mapping[str, Array]], layer_weights: Sequence[Mapping[str, float]]
) -> Array:
    """Build the head's input: the signed square roots of each backbone's weighted layers."""
    columns = [
        by_layer[layer]
        for by_layer, weights in zip(features, layer_weights, strict=True)
        for layer in weights
    ]
    return apply_signed_sqrt(array_namespace(*columns).concat(columns, axis=1))


def apply_signed_sqrt(features: Array) -> Array:
    """Compute sign(x)·√|x|, which keeps a few large activations from dominating a distance."""
    xp = array_namespace(features)
    # array-api-compat implements sign() for torch with a masked assignment, which exports poorly.
    signs = 1 - 2 * xp.astype(features < 0, features.dtype)
    return signs * xp.sqrt(abs(features))


def compute_feature_scales(features: Array) -> tuple[Array, Array]:
    """Compute the mean and the factors that standardize ``features``: (n, d) → two (d,).

    The centered and scaled rows have a mean squared norm of 1, whatever the layer's width.
    """
    mean, std = compute_moments(features)
    scales = invert_std(mean, std, _STD_FLOOR)
    return mean, scales / (((std * scales) ** 2).sum() ** 0.5 + 1e-12)


def count_head_cost(
    feature_count: int, output_count: int, image_count: int, is_linear: bool
) -> HeadCost:
    """Count the cost of a head on ``feature_count`` inputs, fitted on ``image_count`` images."""
    if is_linear:
        macs = feature_count * output_count
        return HeadCost(parameters=macs + feature_count + output_count, macs=macs)
    macs = image_count * (feature_count + output_count)
    return HeadCost(parameters=macs + 2 * feature_count + output_count, macs=macs)
