"""Ridge readouts g that predict a target's outputs T: the ``readout`` score and alignment.

Two models' features lie in different spaces, and their maps attribute different quantities. The
graph of g(F(x)) lies in the target's space. For each image, g is fitted without that image's group.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.engine.requests import LayerOutput, Pooled
from depara.scores.accuracy import fit_ridge
from depara.scores.base import Probe, Score, Scorer, ScoreResult, Target
from depara.stats.kernels import (
    compute_centered_components,
    compute_principal_components,
    standardize_columns,
)
from depara.stats.ridge import (
    compute_fit_residuals,
    compute_out_of_group_means,
    predict_leave_one_group_out,
)
from depara.tasks.labels import Labels
from depara.tasks.regression import Regression

ALIGNMENT_PENALTY = 2.0
"""Relative to a kernel whose diagonal has mean 1.

It is fixed, so that no image influences it. It is high, because a readout that can copy a weak
target's errors favors models of the target's own architecture.
"""


class Readout(Score):
    """The held-out R² of a ridge head that predicts the target's outputs."""

    required_target = "model"

    def make_scorer(self, target: Target) -> Scorer:
        probe = target.probe
        source = target.source
        assert isinstance(source, LayerOutput)
        labels = make_pseudo_labels(source, probe.pooled, probe.groups)

        def evaluate(layer: LayerOutput) -> ScoreResult:
            return ScoreResult(
                fit_ridge(
                    compute_principal_components(layer[probe.pooled]), labels, probe.jackknife
                ).estimates
            )

        return Scorer((probe.pooled,), evaluate)


def make_pseudo_labels(layer: LayerOutput, pooled: Pooled, groups: Integers) -> Labels:
    """Create regression targets from a head's class probabilities, or from standardized features.

    They are centered and have unit overall variance, so that the ridge score equals their R².

    Args:
        layer: The target model's layer.
        pooled: The request that indexes its pooled output.
        groups: Each image's group index, (n,).
    """
    values = layer[pooled].astype(float)
    if layer.name == layer.metadata.head and values.shape[1] > 1:
        if layer.metadata.is_multilabel:
            values = (1 + np.tanh(values / 2)) / 2  # the sigmoid, without overflow
        else:
            values = np.exp(values - values.max(axis=1, keepdims=True))
            values /= values.sum(axis=1, keepdims=True)
        values -= values.mean(axis=0)
    else:
        values = standardize_columns(values)
    return Labels(Regression(), values / (values.std() or 1), groups)


@dataclass(frozen=True, eq=False)
class Alignment:
    """A ridge readout from any layer's pooled features to one target, on one probe."""

    features: Pooled
    groups: Integers
    values: Floats | None
    """The target's labels or pseudo-labels: (n, k). None makes each layer its own target."""

    @classmethod
    def from_target(cls, source: Labels | LayerOutput | None, probe: Probe) -> Alignment:
        """Create the alignment to labels, to a model's layer or, for None, of a layer to itself."""
        if isinstance(source, LayerOutput):
            source = make_pseudo_labels(source, probe.pooled, probe.groups)
        return cls(probe.pooled, probe.groups, source.targets if source else None)

    @cached_property
    def digest(self) -> str:
        """A hash of the readout's inputs, other than the layer."""
        arrays = (x.tobytes().hex() for x in (self.groups, self.values) if x is not None)
        return hashlib.sha256(
            repr((ALIGNMENT_PENALTY, self.features.row_keys, *arrays)).encode()
        ).hexdigest()

    @cached_property
    def outputs(self) -> Floats:
        """T: the principal components of ``values``, each scaled to the square root of its norm.

        This keeps a frequent class, or one high-variance direction of an encoder, from dominating.
        """
        assert self.values is not None
        principal = compute_centered_components(self.values)
        norms = np.linalg.norm(principal, axis=0)
        is_significant = norms > 1e-6 * norms.max()  # the others are rounding error
        return np.asarray(principal[:, is_significant] / np.sqrt(norms[is_significant]))

    @property
    def target_edges(self) -> Floats:
        """The target's inner products ⟨T_p, T_q⟩: (n, n)."""
        return np.asarray(self.outputs @ self.outputs.T)

    def compute_edges(self, layer: LayerOutput) -> Floats:
        """Compute the mean of ⟨g_p, T_q⟩ and ⟨g_q, T_p⟩: (n, n).

        g is centered on the mean of its training targets. Otherwise an uninformative layer would
        predict the other images' mean, which is anticorrelated with T_p.
        """
        predictions = self._predict_held_out(compute_principal_components(layer[self.features]))
        centered_predictions = np.round(
            predictions - compute_out_of_group_means(self.outputs, self.groups), 12
        )
        products = centered_predictions @ self.outputs.T
        return np.asarray((products + products.T) / 2)

    def compute_weights(self, layer: LayerOutput, rows: Sequence[int]) -> Floats:
        """Compute w with ⟨T_p, g(F)⟩ ∝ w · F + constant for each image p in ``rows``: (rows, d).

        A fit without a group equals the fit on all images once that group's targets are replaced by
        their held-out predictions, so one decomposition serves every image.
        """
        if self.values is None:
            own_targets = make_pseudo_labels(layer, self.features, self.groups).targets
            return Alignment(self.features, self.groups, own_targets).compute_weights(layer, rows)
        features = layer[self.features].astype(float)
        principal = compute_principal_components(features)
        directions = self.outputs[list(rows)].T
        is_held_out = self.groups[:, None] == self.groups[list(rows)]
        targets = np.where(
            is_held_out, self._predict_held_out(principal) @ directions, self.outputs @ directions
        )
        residuals = compute_fit_residuals(principal, targets, ALIGNMENT_PENALTY)
        std = features.std(axis=0)
        return np.asarray(residuals.T @ standardize_columns(features) / np.where(std, std, 1))

    def _predict_held_out(self, principal: Floats) -> Floats:
        return predict_leave_one_group_out(
            principal, self.outputs, self.groups, np.array([ALIGNMENT_PENALTY])
        )[:, 0]
