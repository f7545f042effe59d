"""The invertible transform between regression targets and a head's outputs."""

from typing import Self

import numpy as np
from pydantic import Field

from depara.core.arrays import Floats
from depara.core.records import Record

_SKEWNESS_THRESHOLD = 1.0
MAX_ASINH_VALUE = 80.0  # sinh of this value still fits in float32


class Scale(Record):
    """A head learns (number − mean) / deviation or, with a unit, that of asinh(number / unit).

    asinh is the logarithm for numbers well above the unit, and is also defined at zero and below.
    """

    mean: float
    deviation: float = Field(gt=0)
    unit: float | None = Field(default=None, gt=0)

    @classmethod
    def fit_linear(cls, targets: Floats) -> Self:
        """Fit the transform that standardizes ``targets``."""
        return cls(mean=float(targets.mean()), deviation=float(targets.std()))

    @classmethod
    def fit_auto(cls, targets: Floats) -> Self:
        """Fit an asinh transform to skewed, non-negative ``targets``, and a linear one otherwise.

        Without it, the largest prices or counts would dominate the loss.
        """
        if targets.min() >= 0 and _compute_skewness(targets) > _SKEWNESS_THRESHOLD:
            unit = float(np.quantile(targets[targets > 0], 0.05))
            log_targets = np.arcsinh(targets / unit)
            if abs(_compute_skewness(log_targets)) < _compute_skewness(targets) / 2:
                return cls(
                    mean=float(log_targets.mean()), deviation=float(log_targets.std()), unit=unit
                )
        return cls.fit_linear(targets)

    def encode(self, targets: Floats) -> Floats:
        """Transform regression ``targets`` to the values that a head is trained to output."""
        transformed = np.arcsinh(targets / self.unit) if self.unit else targets
        return np.asarray((transformed - self.mean) / self.deviation)

    def decode(self, values: Floats) -> Floats:
        """Transform a head's output ``values`` back to the units of the regression targets."""
        transformed = values.astype(float) * self.deviation + self.mean
        if self.unit:
            transformed = self.unit * np.sinh(transformed.clip(-MAX_ASINH_VALUE, MAX_ASINH_VALUE))
        return np.asarray(transformed)


def _compute_skewness(targets: Floats) -> float:
    return float((((targets - targets.mean()) / targets.std()) ** 3).mean())
