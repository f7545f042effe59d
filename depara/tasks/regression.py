"""Scalar regression: its targets, loss, conformal prediction intervals, metrics and tables."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.errors import DeparaError
from depara.reports.view import Plot, Table
from depara.stats.resampling import CROSS_VALIDATION_MARGIN_FACTOR, compute_margin_of_error
from depara.stats.scaling import MAX_ASINH_VALUE, Scale
from depara.storage.manifests import Decoding
from depara.tasks.base import LabelArray, Task
from depara.tasks.image_level import ImageLevelTask
from depara.tasks.labels import Labels
from depara.tasks.metrics import (
    MAX_MISTAKES,
    MAX_TABLE_ROWS,
    Answer,
    Band,
    BaseDecoder,
    BasePresenter,
    HeldOutOutputs,
    Metrics,
    MetricTerms,
    Prediction,
    RegressionMetrics,
    TestedImage,
    create_uncalibrated_decoding,
)
from depara_probes import ImageRecord

if TYPE_CHECKING:
    from torch import Tensor

COVERAGE = 0.9
_MAX_SCATTER_POINTS = 500
# With a factor of 1, the interval covers the true R² of log-normal targets about 90% of the time.
# Cross-validated predictions also share training data, which adds variance.
_HELD_OUT_LOG_MARGIN_FACTOR = 1.2
_CROSS_VALIDATED_LOG_MARGIN_FACTOR = 1.4
_MAX_ERROR_QUARTILES = 3  # times the upper quartile of absolute errors: 3.5 σ if they are normal
_EPSILON = 1e-12


@dataclass(frozen=True)
class Regression(ImageLevelTask):
    """Labels are standardized regression targets, (n, outputs), and the metric is R²."""

    scale: Scale | None = None
    """The training targets' scale. If None, each set of targets is standardized by itself."""

    name = "regression"
    metric = "R²"
    heading = "R²"

    def fit_encoding(self, entries: Sequence[ImageRecord]) -> Self:
        return replace(self, scale=Scale.fit_auto(_require_nonconstant(_collect_targets(entries))))

    @property
    def chance(self) -> float:
        return 0.0

    @property
    def output_count(self) -> int:
        return 1

    def encode(self, entries: Sequence[ImageRecord]) -> LabelArray:
        targets = _collect_targets(entries)
        return (self.scale or Scale.fit_linear(_require_nonconstant(targets))).encode(targets)

    def compute_strata(self, values: LabelArray) -> Integers:
        return np.zeros(len(values), int)

    def compute_targets(self, values: LabelArray) -> Floats:
        return values

    def compute_affinities(self, values: LabelArray) -> Floats:
        """Return the negative squared difference between each pair of targets."""
        return np.asarray(-((values - values.T) ** 2))

    def compute_image_scores(self, predictions: Floats, values: LabelArray) -> Floats:
        """Compute the terms of R² in the original units, even if the head learns logarithms."""
        if self.scale:
            predictions = self.scale.decode(predictions)
            values = self.scale.decode(values)
            _require_distinct_test_targets(values)
        return _compute_r2_terms(((predictions - values) ** 2).mean(axis=1)[:, None], values)[:, 0]

    def compute_ridge_scores(
        self, predictions: Floats, values: LabelArray, prior: Floats
    ) -> tuple[Floats, Floats]:
        """Return the terms of R², and 1 − error² as the smooth surrogate."""
        errors = ((predictions - values[:, None]) ** 2).mean(axis=2)
        return _compute_r2_terms(errors, values), 1 - errors

    def compute_interval(self, estimates: Floats, count: float) -> tuple[float, float]:
        """Compute the jackknife interval, widened for cross-validation."""
        value = float(estimates[0])
        margin = CROSS_VALIDATION_MARGIN_FACTOR * compute_margin_of_error(estimates[1:])
        return value - margin, min(1.0, value + margin)

    def fit_predict_linear_head(
        self, train: Floats, values: LabelArray, test: Floats, width: int
    ) -> Floats:
        """Fit ridge regression with a cross-validated penalty, and return its predictions."""
        from sklearn.linear_model import RidgeCV

        head = RidgeCV(alphas=width * np.logspace(-3, 2, 11)).fit(train, values[:, 0])
        return np.asarray(head.predict(test)[:, None])

    def compute_losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        """Compute each image's squared error."""
        return (outputs - values).square().mean(dim=1)

    def create_decoder(self, decoding: Decoding) -> BaseDecoder:
        return RegressionDecoder(decoding)

    def compute_metrics(
        self, held_out: HeldOutOutputs, decoded: Floats, answers: Sequence[Answer]
    ) -> Metrics:
        return _compute_metrics(held_out, decoded, answers)

    def iter_metric_terms(self, answers: Sequence[TestedImage]) -> Iterator[MetricTerms]:
        return _iter_metric_terms(answers)

    @property
    def presenter(self) -> BasePresenter:
        return RegressionPresenter()

    def describe_labels(self, source: str) -> str:
        return f"the regression targets in {source}"

    def format_metric(self, value: float) -> str:
        return f"{value:.3f}"

    def format_estimate(self, value: float, interval: tuple[float, float]) -> str:
        return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"

    def format_difference(self, difference: float) -> str:
        return self.format_metric(difference)


def _compute_r2_terms(errors: Floats, values: LabelArray) -> Floats:
    """Convert squared errors, (n, heads), to terms with the mean and standard error of R².

    An outlying target raises the variance as well as the error. The last term, whose mean is 0,
    accounts for that.
    """
    variance = values.var() or 1
    relative_errors = errors / variance
    relative_deviations = ((values - values.mean()) ** 2).mean(axis=1, keepdims=True) / variance
    return np.asarray(
        1
        - relative_errors
        + relative_errors.mean(axis=0).clip(max=1)
        * (relative_deviations - relative_deviations.mean())
    )


def _collect_targets(entries: Sequence[ImageRecord]) -> Floats:
    return np.array([entry.label for entry in entries], dtype=float)[:, None]


def _require_distinct_test_targets(targets: Floats) -> None:
    if np.ptp(targets) == 0:
        raise DeparaError(
            f"Every held-out target is {targets.flat[0]:g}, so R² is undefined. "
            "Use held-out images whose targets differ, in a test split or with --test."
        )


def _require_nonconstant(targets: Floats) -> Floats:
    if np.ptp(targets) == 0:
        raise DeparaError(f"Every label is {targets[0, 0]:g}, so there is nothing to learn.")
    return targets


class RegressionDecoder(BaseDecoder):
    """Decodes outputs to rows of (value, lower bound, upper bound). The bounds may be NaN."""

    @property
    def task(self) -> Task:
        return Regression(scale=self._scale)

    @property
    def _scale(self) -> Scale:
        assert self.decoding.scale
        return self.decoding.scale

    def fit_calibration(self, outputs: Floats, labels: Labels) -> dict[str, Any]:
        """Fit the split conformal margin, and Duan's smearing estimate as the shift."""
        errors = (labels.values - outputs)[:, 0]
        scale = self._scale
        rank = math.ceil(round(COVERAGE * (len(errors) + 1), 9))
        margin = float(np.sort(abs(errors))[rank - 1]) if rank <= len(errors) else None
        if not scale.unit:
            return {"margin": margin, "shift": 0.0}
        shift = _estimate_log_bias(errors * scale.deviation) / scale.deviation
        return {"margin": margin, "shift": shift if margin is None else min(shift, margin)}

    def decode(self, outputs: Floats) -> Floats:
        margin = np.nan if self.decoding.margin is None else self.decoding.margin
        values = self._scale.decode(outputs + np.array([self.decoding.shift, -margin, margin]))
        return values.clip(min=0) if self._scale.unit else values

    def build_predictions(self, paths: Sequence[str], decoded: Floats) -> list[Prediction]:
        digits = 4 - math.floor(math.log10(self._scale.unit or self._scale.deviation))
        return [
            Prediction(
                path=path,
                label=value,
                probabilities=[],
                interval=None if math.isnan(low) else (low, high),
            )
            for path, (value, low, high) in zip(paths, decoded.round(digits).tolist(), strict=True)
        ]

    def apply_bias_correction(
        self, outputs: Floats, labels: Labels, *, is_calibrated: bool
    ) -> Floats:
        decoded = (
            self.decode(outputs) if is_calibrated else self.decode_out_of_fold(outputs, labels)
        )
        return self._scale.encode(decoded[:, :1])

    def get_affine_parameters(self) -> tuple[Floats, Floats]:
        scale = self._scale
        offset = scale.mean + self.decoding.shift * scale.deviation
        return np.array([scale.deviation]), np.array([offset])

    def apply_inverse_link(self, outputs: Tensor) -> Tensor:
        unit = self._scale.unit
        return unit * outputs.clamp(0.0, MAX_ASINH_VALUE).sinh() if unit else outputs

    def encode_exported(self, exported: Floats) -> Floats:
        return self._scale.encode(exported.astype(float))

    def build_onnx_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"values": outputs}


def _estimate_log_bias(log_errors: Floats) -> float:
    """Compute log mean exp(e − mean e), which turns a prediction of the median into the mean.

    The errors are winsorized, because one mistyped target would dominate the exponentials.
    """
    deviations = log_errors - np.median(log_errors)
    limit = _MAX_ERROR_QUARTILES * np.quantile(abs(deviations), 0.75)
    deviations = deviations.clip(-limit, limit)
    return float(np.logaddexp.reduce(deviations - deviations.mean()) - np.log(len(deviations)))


def _compute_metrics(
    held_out: HeldOutOutputs, decoded: Floats, answers: Sequence[Answer]
) -> Metrics:
    """Compute regression metrics. ``decoded`` holds the values and their bounds: (n, 3)."""
    from scipy.stats import spearmanr
    from sklearn import metrics

    targets = np.array([row.label for row in answers], float)
    predicted, low, high = decoded.T
    _require_distinct_test_targets(targets)
    errors = abs(predicted - targets)
    scale = create_uncalibrated_decoding(held_out.task).scale
    plotted_rows = np.argsort(held_out.sample.digests)[:_MAX_SCATTER_POINTS]
    details = RegressionMetrics(
        mean_absolute_error=metrics.mean_absolute_error(targets, predicted),
        chance_absolute_error=abs(targets - np.median(targets)).mean(),
        median_absolute_error=metrics.median_absolute_error(targets, predicted),
        root_mean_squared_error=metrics.mean_squared_error(targets, predicted) ** 0.5,
        spearman=spearmanr(targets, predicted).statistic if np.ptp(predicted) else None,
        coverage=None if np.isnan(low).any() else ((low <= targets) & (targets <= high)).mean(),
        is_logarithmic=bool(scale and scale.unit),
        bands=tuple(_iter_quartile_bands(targets, predicted)),
        points=[(answers[row].label, answers[row].predicted) for row in map(int, plotted_rows)],  # type: ignore[arg-type]
    )
    return Metrics(
        task="regression",
        classes=(),
        accuracy=metrics.r2_score(targets, predicted),
        accuracy_interval=_compute_r2_interval(targets, predicted, held_out),
        tested=len(targets),
        untested=(),
        mistakes=tuple(answers[row] for row in np.argsort(-errors)[:MAX_MISTAKES]),
        regression=details,
    )


def _compute_r2_interval(
    targets: Floats, predicted: Floats, held_out: HeldOutOutputs
) -> tuple[float, float]:
    """Compute the 95% interval of R² by a jackknife of log(1 − R²).

    A few skewed targets dominate both the error and the variance, so a jackknife of R² itself would
    be too narrow.
    """
    variances = np.array([targets[subset].var() for subset in held_out.jackknife.subsets])
    errors = held_out.jackknife.mean((predicted - targets) ** 2)
    log_ratios = np.log((errors / variances.clip(min=_EPSILON * variances[0])).clip(min=_EPSILON))
    margin = compute_margin_of_error(log_ratios[1:]) * (
        _CROSS_VALIDATED_LOG_MARGIN_FACTOR
        if held_out.is_cross_validated
        else _HELD_OUT_LOG_MARGIN_FACTOR
    )
    low, high = 1 - np.exp(
        (log_ratios[0] + np.array([margin, -margin])).clip(max=max(10, log_ratios[0]))
    )
    return float(low), float(high)


def _iter_quartile_bands(targets: Floats, predicted: Floats) -> Iterator[Band]:
    quartiles = np.searchsorted(np.quantile(targets, [0.25, 0.5, 0.75]), targets)
    for rows in (quartiles == quartile for quartile in np.unique(quartiles)):
        yield Band(
            low=float(targets[rows].min()),
            high=float(targets[rows].max()),
            images=int(rows.sum()),
            mean_label=float(targets[rows].mean()),
            mean_prediction=float(predicted[rows].mean()),
            mean_absolute_error=float(abs(predicted - targets)[rows].mean()),
        )


def _iter_metric_terms(answers: Sequence[Answer]) -> Iterator[MetricTerms]:
    """Yield the per-image terms of R²."""
    targets, predicted = np.array([(row.label, row.predicted) for row in answers], float).T[
        :, :, None
    ]
    yield MetricTerms(
        Regression.metric,
        Regression().compute_image_scores(predicted, targets),
        np.ones(len(targets)),
    )


class RegressionPresenter(BasePresenter):
    """Presents errors in the targets' units, overall and per quartile."""

    model_noun = "regressor"
    metric_name = "R²"

    def iter_notes(self, metrics: Metrics) -> Iterator[str]:
        details, format_value = _get_details_and_formatter(metrics)
        yield (
            f"The mean absolute error is {format_value(details.mean_absolute_error)}, against "
            f"{format_value(details.chance_absolute_error)} for always answering the median. "
            f"The median error is {format_value(details.median_absolute_error)}, "
            f"and the root mean squared error {format_value(details.root_mean_squared_error)}."
        )
        if details.spearman is not None:
            yield f"Spearman's correlation with the labels is {details.spearman:.2f}."
        if details.coverage is not None:
            yield f"The 90% intervals hold {details.coverage:.0%} of the labels."
        if details.is_logarithmic:
            yield (
                "The targets are skewed, so the head was fitted to their logarithm. "
                "All metrics are in the original units."
            )

    def build_summary_table(self, metrics: Metrics) -> Table:
        details, format_value = _get_details_and_formatter(metrics)
        bands = details.bands
        columns = {
            "labels": [f"{format_value(band.low)} to {format_value(band.high)}" for band in bands],
            "images": [str(band.images) for band in bands],
            "mean label": [format_value(band.mean_label) for band in bands],
            "mean prediction": [format_value(band.mean_prediction) for band in bands],
            "mean error": [format_value(band.mean_absolute_error) for band in bands],
        }
        return Table(columns, left_aligned=("labels",))

    def build_error_tables(self, metrics: Metrics) -> list[Table]:
        rows = metrics.mistakes[:MAX_TABLE_ROWS]
        _, format_value = _get_details_and_formatter(metrics)
        columns = {
            "image": [row.path for row in rows],
            "label": [format_value(row.label) for row in rows],
            "predicted": [format_value(row.predicted) for row in rows],
        }
        return [Table(columns, ("image",), title="The largest errors", wrap_after="image")]

    def plot_metrics(self, metrics: Metrics) -> Iterator[Plot]:
        from depara.tasks.plots import plot_regression_metrics

        return plot_regression_metrics(metrics)

    def build_prediction_table(self, rows: Sequence[Prediction]) -> Table:
        intervals = [row.interval for row in rows if row.interval]
        format_value = _make_formatter(
            [high - low for low, high in intervals] or [row.label for row in rows]
        )
        columns = {
            "image": [row.path for row in rows],
            "label": [format_value(row.label) for row in rows],
        }
        if intervals:
            columns["90% interval"] = [
                " to ".join(map(format_value, bounds)) for bounds in intervals
            ]
        return Table(columns, ("image",))

    def get_csv_header(self, classes: Sequence[str]) -> list[str]:
        return ["label", "low", "high"]

    def get_csv_cells(self, row: Prediction) -> list[object]:
        return [row.label, *(row.interval or ("", ""))]

    def describe_exported_output(
        self, file_format: str, shape: str, temperature: float | None, scale: Scale | None
    ) -> str:
        if file_format == "safetensors" and scale and scale.unit:
            return f"x {shape}. The value is {scale.unit:.7g} · sinh(max(x, 0))"
        return f"values {shape}, in the units of the labels"


def _get_details_and_formatter(metrics: Metrics) -> tuple[RegressionMetrics, Callable[[Any], str]]:
    assert metrics.regression
    return metrics.regression, _make_formatter([metrics.regression.chance_absolute_error])


def _make_formatter(magnitudes: Iterable[Any]) -> Callable[[Any], str]:
    """Make a fixed-point formatter that shows three digits of the largest of ``magnitudes``."""
    decimals = max(0, 2 - math.floor(math.log10(max(map(abs, magnitudes)) or 1)))
    return f"{{:,.{decimals}f}}".format
