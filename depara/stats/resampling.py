"""Sampling error over images, by the delete-one-fold jackknife.

An *estimates* array holds a statistic on all images, followed by its replicates, each of which
excludes one fold.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from depara.core.arrays import Floats, Integers, Mask

JACKKNIFE_FOLD_COUNT = 20
CROSS_VALIDATION_MARGIN_FACTOR = 1.5
"""Cross-validated predictions share training images, which about doubles the variance."""
# Student's t at 97.5% for 1 to 19 degrees of freedom. SciPy would double a cached run's time.
_T_QUANTILES = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228]
_T_QUANTILES += [2.201, 2.179, 2.160, 2.145, 2.131, 2.120, 2.110, 2.101, 2.093]


@dataclass(frozen=True)
class Jackknife:
    """A fold assignment that all candidates of a run share, so that their differences are paired.

    Attributes:
        folds: Each image's fold index, (n,).
    """

    folds: Integers

    @cached_property
    def subsets(self) -> Mask:
        """A mask of the images in each estimate: (1 + fold_count, n)."""
        subsets: Mask = self.folds != np.arange(-1, self.folds.max() + 1)[:, None]
        return subsets

    def mean(self, values: Floats, weights: Floats | None = None) -> Floats:
        """Compute the weighted mean of ``values`` on all images, then without each fold.

        Args:
            values: One row for each of the first m images, (m, ...).
            weights: Each of those images' weight, (m,). None weights them equally.

        Returns:
            The estimates, (1 + fold_count, ...).
        """
        subset_weights = self.subsets[:, : len(values)] * (1.0 if weights is None else weights)
        subset_weights[subset_weights.sum(axis=1) == 0] = subset_weights[0]
        estimates: Floats = (
            subset_weights
            @ values
            / subset_weights.sum(axis=1).reshape(-1, *[1] * (values.ndim - 1))
        )
        return estimates


def compute_margin_of_error(replicates: Floats) -> float:
    """Compute the half-width of the 95% interval from jackknife ``replicates``, (fold_count,)."""
    fold_count = len(replicates)
    return _T_QUANTILES[fold_count - 2] * float(np.sqrt((fold_count - 1) * replicates.var()))


def is_significantly_greater(first: Floats, second: Floats, min_difference: float = 0) -> bool:
    """Return whether one statistic exceeds another by more than their paired margin of error.

    Args:
        first: The estimates of the first statistic, (1 + fold_count,).
        second: The estimates of the second, on the same folds.
        min_difference: An amount that is added to the margin of error.
    """
    difference = first - second
    return bool(difference[0] > min_difference + compute_margin_of_error(difference[1:]))
