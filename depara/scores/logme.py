"""LogME (You et al., 2021): the log evidence of Bayesian linear regression, per image."""

import numpy as np

from depara.core.arrays import Floats
from depara.scores.base import FeatureScore, Target
from depara.stats.resampling import Jackknife
from depara.tasks.labels import Labels

_LOG_RATIOS = np.linspace(-18, 18, 721)


class LogMe(FeatureScore):
    """The marginal likelihood of the labels under a linear model of the features."""

    required_target = "labels"

    def estimates(self, features: Floats, target: Target) -> Floats:
        return compute_logme(features, target.labels, target.probe.jackknife)


def compute_logme(features: Floats, labels: Labels, jackknife: Jackknife) -> Floats:
    """Compute the estimates of max over α, β of log N(y; 0, K/α + I/β) / n.

    The result is averaged over the label columns y. This dual form also holds for n < d. For a
    fixed ratio r = β/α the optimal β has a closed form, which leaves a search over r. Replicates
    reuse the full sample's precisions.
    """
    features = features.astype(float)
    spectrum, basis = np.linalg.eigh(features @ features.T)
    spectrum = np.maximum(spectrum, 0) / (spectrum.mean() or 1)
    projected = basis.T @ labels.targets[:, labels.targets.any(axis=0)]
    covariance_spectra = 1 + np.exp(_LOG_RATIOS)[:, None] * spectrum
    noise = (1 / covariance_spectra) @ projected**2 / len(features)
    evidence = (
        -(np.log(2 * np.pi * noise) + 1 + np.log(covariance_spectra).mean(axis=1)[:, None]) / 2
    )
    best = evidence.argmax(axis=0)
    precisions = 1 / (covariance_spectra[best] * noise[best, np.arange(len(best))][:, None])

    total = evidence.max(axis=0).mean() * len(features)
    duals = basis @ (precisions.T * projected)
    estimates = [total / len(features)]
    for subset in jackknife.subsets[1:]:
        estimates.append(
            (total - _compute_conditional_likelihood(basis[~subset], precisions, duals[~subset]))
            / subset.sum()
        )
    return np.array(estimates)


def _compute_conditional_likelihood(basis: Floats, precisions: Floats, duals: Floats) -> float:
    """Compute log p(a fold's labels | the other labels), averaged over the columns."""
    terms = []
    for precision, dual in zip(precisions, duals.T, strict=True):
        block = (basis * precision) @ basis.T
        terms.append(
            np.linalg.slogdet(block / (2 * np.pi))[1] - dual @ np.linalg.solve(block, dual)
        )
    return float(np.mean(terms)) / 2
