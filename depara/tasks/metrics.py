"""What the evaluation of every task type shares: metric records, calibration and presentation."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from depara.core.arrays import Floats, Integers, Mask
from depara.core.records import Record
from depara.errors import format_truncated_list
from depara.options.base import HeadTask
from depara.reports.view import Plot, Table
from depara.stats.resampling import Jackknife
from depara.stats.scaling import Scale
from depara.storage.manifests import Decoding
from depara.tasks.base import TASKS, Task
from depara.tasks.labels import Labels
from depara.tasks.splits import assign_folds
from depara_probes import Sample

if TYPE_CHECKING:
    from torch import Tensor


MIN_TESTED_IMAGES = 10
"""The fewest images on which a metric may approve a model."""
type Label = str | float | tuple[str, ...]
"""A class, a regression target, or the classes of a multi-label image."""
MAX_MISTAKES = 100
_BIN_COUNT = 10
_CALIBRATION_FOLDS = 5

MAX_TABLE_CLASSES = 30
MAX_TABLE_ROWS = 10


class Prediction(Record):
    """A model's prediction for one image."""

    path: str
    label: Label
    """The most probable class, the predicted value, or each class with probability above 0.5."""
    probability: float | None = None
    """The predicted class's probability, in single-label classification."""
    probabilities: list[float]
    """Every class's probability, in the order of the report's ``classes``."""
    interval: tuple[float, float] | None = None
    """The 90% prediction interval, in regression."""


class Answer(Record):
    """A model's prediction for one image, with the true label."""

    path: str
    label: Label
    predicted: Label
    probability: float | None = None
    """The predicted class's probability; if multi-label, the most confident wrong decision's."""
    probabilities: tuple[float, ...] = ()
    """Every class's probability, in multi-label classification."""


class TestedImage(Answer):
    """One image's result, with the fields that ``check`` needs to pair it with a baseline's."""

    digest: str
    """The hash of the resized pixels."""
    group: int
    """The group index, which dependent images such as near-duplicates share."""
    outputs: tuple[float, ...] = ()
    """The head's outputs, if ``probabilities`` are calibrated by fold and so have another order."""


class ClassResult(Record):
    """One class's metrics. Undefined values are null; AUC and AP are multi-label only."""

    name: str
    images: int
    precision: float | None
    recall: float | None
    recall_interval: tuple[float, float] | None
    auc: float | None = None
    auc_interval: tuple[float, float] | None = None
    average_precision: float | None = None


class ConfidenceBin(Record):
    """The decisions whose probability falls in one bin of width 0.1."""

    images: int
    confidence: float
    accuracy: float


class Calibration(Record):
    """How well predicted probabilities match observed accuracy. Classes have equal weight."""

    confidence: float
    """The mean probability of a decision, which should be close to the accuracy."""
    error: float
    """The expected calibration error: the bins' mean gap between confidence and accuracy."""
    log_loss: float
    bins: list[ConfidenceBin]


class MultilabelMetrics(Record):
    """Multi-label metrics, averaged over the classes with both positive and negative images."""

    mean_average_precision: float
    chance_average_precision: float
    """The expected mean average precision of a random ranking of these images."""
    macro_f1: float
    exact_match: float
    """The fraction of images for which every class is predicted correctly."""


class Band(Record):
    """The images whose regression targets fall in one quartile."""

    low: float
    high: float
    images: int
    mean_label: float
    mean_prediction: float
    mean_absolute_error: float


class RegressionMetrics(Record):
    """Regression metrics. Errors are in the targets' original units."""

    mean_absolute_error: float
    chance_absolute_error: float
    """The mean absolute error of the best constant prediction, the test targets' median."""
    median_absolute_error: float
    root_mean_squared_error: float
    spearman: float | None
    coverage: float | None
    """The fraction of targets inside their 90% prediction intervals."""
    is_logarithmic: bool
    """Whether the head was trained on the logarithm of the targets."""
    bands: tuple[Band, ...]
    points: tuple[tuple[float, float], ...]
    """Pairs of target and prediction, for up to 500 images."""


class Metrics(Record):
    """A model's metrics on held-out images."""

    task: HeadTask = "classification"
    classes: tuple[str, ...]
    accuracy: float
    """Balanced accuracy, R² or mean ROC AUC, by the task."""
    accuracy_interval: tuple[float, float] = (0, 1)
    """The 95% confidence interval of ``accuracy``."""
    tested: int
    untested: tuple[str, ...]
    """The classes that the held-out images cannot test, which ``accuracy`` excludes."""
    confusion: tuple[tuple[int, ...], ...] = ()
    """A row for each true class, and a column for each predicted one."""
    per_class: tuple[ClassResult, ...] = ()
    calibration: Calibration | None = None
    mistakes: tuple[Answer, ...] = ()
    """The most confident errors or, in regression, the largest, in descending order."""
    regression: RegressionMetrics | None = None
    multilabel: MultilabelMetrics | None = None
    results: list[TestedImage] = Field(default=[])
    """Each image's result. Reports of ``few-shot`` and ``train`` before 0.5.0 have none."""

    @property
    def chance(self) -> float:
        """The ``accuracy`` of a model that ignores its input."""
        return self.task_definition.compute_chance(len(self.untested))

    @property
    def is_at_chance(self) -> bool:
        """Whether the interval's lower bound is within a point of chance, or below it."""
        return self.accuracy_interval[0] < self.chance + 0.01

    @property
    def task_definition(self) -> Task:
        """The task that defines the metric in ``accuracy``."""
        return TASKS[self.task](self.classes)


def compute_calibration(
    confidence: Floats, is_correct: Mask, weights: Floats, log_loss: float
) -> Calibration:
    """Compute the expected calibration error and the bins of a reliability diagram.

    Args:
        confidence: The predicted probability of each decision: (n,).
        is_correct: Whether each decision is correct: (n,).
        weights: Each decision's weight. They sum to 1.
        log_loss: The log loss, which is stored in the result.
    """
    deciles = np.minimum(confidence * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    _, bin_indices, counts = np.unique(deciles, return_inverse=True, return_counts=True)
    bin_weights, confidence_sums, accuracy_sums = (
        np.bincount(bin_indices, weights * values) for values in (1, confidence, is_correct)
    )
    return Calibration(
        confidence=confidence_sums.sum(),
        error=abs(confidence_sums - accuracy_sums).sum(),
        log_loss=log_loss,
        bins=[
            ConfidenceBin(images=int(count), confidence=mean_confidence, accuracy=accuracy)
            for count, mean_confidence, accuracy in zip(
                counts, confidence_sums / bin_weights, accuracy_sums / bin_weights, strict=True
            )
        ],
    )


@dataclass(frozen=True)
class HeldOutOutputs:
    """A model's outputs on images that it was not trained on."""

    task: Task
    sample: Sample
    """The images. Pixels are not needed, and near-duplicates share a group."""
    outputs: Floats
    """(n, outputs)"""
    is_cross_validated: bool = False
    """Whether the outputs come from cross-validation, which raises the metric's variance."""

    @cached_property
    def labels(self) -> Labels:
        """The encoded labels of ``sample``."""
        return Labels.from_entries(self.sample.entries, self.task)

    @cached_property
    def jackknife(self) -> Jackknife:
        """The folds for the metrics' standard errors."""
        return self.labels.build_jackknife()

    def pair_with_labels(self, predictions: Sequence[Prediction]) -> list[Answer]:
        """Pair each prediction with its image's label.

        In single-label classification, only the predicted class's probability is kept.
        """
        return [
            Answer(
                path=row.path,
                label=label,
                predicted=row.label,
                probability=row.probability,
                probabilities=() if self.task.is_exclusive else tuple(row.probabilities),
            )
            for row, label in zip(predictions, self.sample.labels, strict=True)
            if label is not None
        ]

    def select_rows(self, rows: Integers) -> Self:
        """Return the images and outputs at the indices ``rows``."""
        return replace(self, sample=self.sample.select_rows(rows), outputs=self.outputs[rows])


@dataclass(frozen=True)
class BaseDecoder(ABC):
    """One task type's conversion of a head's outputs, (n, outputs), to predictions."""

    decoding: Decoding

    @property
    def task(self) -> Task:
        """The task that the head was trained on."""
        return TASKS[self.decoding.task](self.decoding.classes)

    @abstractmethod
    def fit_calibration(self, outputs: Floats, labels: Labels) -> dict[str, Any]:
        """Fit the calibration on held-out ``outputs``, and return the decoding's new fields."""

    @abstractmethod
    def decode(self, outputs: Floats) -> Floats:
        """Apply the calibration to ``outputs``, and return one row per image."""

    @abstractmethod
    def build_predictions(self, paths: Sequence[str], decoded: Floats) -> list[Prediction]:
        """Build a record for each path from its row of :meth:`decode`'s result."""

    def decode_out_of_fold(self, outputs: Floats, labels: Labels) -> Floats:
        """Decode each image's outputs with a calibration that is fitted on the other folds."""
        folds = assign_folds(labels.groups, labels.strata, _CALIBRATION_FOLDS)
        baseline = replace(self, decoding=create_uncalibrated_decoding(labels.task))
        decoded = baseline.decode(outputs)
        for fold in np.unique(folds):
            rows = np.flatnonzero(folds != fold)
            if len(rows):
                fields = baseline.fit_calibration(outputs[rows], labels.select_rows(rows))
                decoder = replace(self, decoding=baseline.decoding.model_copy(update=fields))
                decoded[folds == fold] = decoder.decode(outputs[folds == fold])
        return decoded

    def apply_bias_correction(
        self, outputs: Floats, labels: Labels, *, is_calibrated: bool
    ) -> Floats:
        """Apply the part of the calibration that changes the task's metric, if there is one.

        Args:
            outputs: The head's held-out outputs: (n, outputs).
            labels: The labels of the same images.
            is_calibrated: Whether this decoder was calibrated on other images. If not, the
                calibration is cross-validated.
        """
        return outputs

    def get_affine_parameters(self) -> tuple[Floats, Floats]:
        """Return the slopes and offsets that an exported head applies: (outputs,) each."""
        decoding = self.decoding
        ones = np.ones(self.decoding.output_count)
        return np.array(decoding.slopes or ones), np.array(decoding.offsets or 0 * ones)

    def apply_inverse_link(self, outputs: Tensor) -> Tensor:
        """Apply the nonlinearity that follows an exported head's affine transform."""
        return outputs

    def encode_exported(self, exported: Floats) -> Floats:
        """Convert an exported head's outputs to the encoding that the task's metric takes."""
        return exported

    @abstractmethod
    def build_onnx_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        """Map an ONNX file's output names to tensors. The last tensor is ``outputs`` itself."""


def create_uncalibrated_decoding(task: Task) -> Decoding:
    """Create the decoding of a new head for ``task``, with the identity calibration."""
    return Decoding.model_validate({"task": task.name, **vars(task)})


@dataclass(frozen=True)
class MetricTerms:
    """A metric as the weighted mean of per-image scores. The weights depend only on the labels."""

    name: str
    scores: Floats
    weights: Floats
    tolerance: float = 0
    """The metric's approximate variation between random seeds."""
    max_drop: float = 0.1
    """The drop above which ``check`` fails, even if too few images make it significant."""
    name_suffix: str = ""
    """Distinguishes a class's second metric in the report."""


class BasePresenter(ABC):
    """One task type's text, tables and plots."""

    model_noun: ClassVar[str]
    """The name of such a model, such as "classifier"."""
    metric_name: ClassVar[str]
    """The short name of the metric."""
    class_metric_name: ClassVar[str] = ""
    """The short name of the per-class metric."""

    def format_conclusion(self, metrics: Metrics, images: str) -> str:
        """State the metric with its confidence interval and chance level.

        Args:
            metrics: The metrics to summarize.
            images: The noun phrase that follows the image count, such as "test images".
        """
        task = metrics.task_definition
        low, high = metrics.accuracy_interval
        return (
            f"{task.metric[0].upper()}{task.metric[1:]} is "
            f"{task.format_metric(metrics.accuracy)} on "
            f"{metrics.tested} {images}. Its 95% interval is {task.format_metric(low)} to "
            f"{task.format_metric(high)}, and chance is {task.format_metric(metrics.chance)}."
        )

    @abstractmethod
    def iter_notes(self, metrics: Metrics) -> Iterator[str]:
        """Yield sentences on the secondary metrics, and on the main metric's limits."""

    @abstractmethod
    def build_summary_table(self, metrics: Metrics) -> Table:
        """Build the table of metrics per class or, in regression, per quartile."""

    @abstractmethod
    def build_error_tables(self, metrics: Metrics) -> list[Table]:
        """Build the tables of the worst errors, which often reveal wrong labels."""

    @abstractmethod
    def plot_metrics(self, metrics: Metrics) -> Iterable[Plot]:
        """Plot the metrics for the HTML report. Overrides import matplotlib lazily."""

    @abstractmethod
    def build_prediction_table(self, rows: Sequence[Prediction]) -> Table:
        """Build the table that ``predict`` prints."""

    @abstractmethod
    def get_csv_header(self, classes: Sequence[str]) -> list[str]:
        """Return the CSV columns that ``predict`` writes after the path."""

    @abstractmethod
    def get_csv_cells(self, row: Prediction) -> list[object]:
        """Return one image's CSV cells, escaped against spreadsheet formula injection."""

    @abstractmethod
    def describe_exported_output(
        self, file_format: str, shape: str, temperature: float | None, scale: Scale | None
    ) -> str:
        """Describe the output of an exported file.

        Args:
            file_format: "onnx", "pt2" or "safetensors".
            shape: The formatted output shape, such as "(n, 3)".
            temperature: A single-label classifier's calibration temperature.
            scale: A regressor's target scale.
        """


def iter_rare_class_notes(metrics: Metrics) -> Iterator[str]:
    """Yield notes on the classes that have few or no test images."""
    universal = [x.name for x in metrics.per_class if x.images and x.name in metrics.untested]
    if absent := [name for name in metrics.untested if name not in universal]:
        yield f"Classes with no test images: {format_truncated_list(absent)}."
    if universal:
        yield f"Classes in every test image, which have no AUC: {format_truncated_list(universal)}."
    rare_classes = [row.name for row in metrics.per_class if 0 < row.images < 5]
    if rare_classes:
        yield f"Classes with fewer than 5 test images: {format_truncated_list(rare_classes)}."


def select_weakest_classes(
    metrics: Metrics, field: str, metric_name: str
) -> tuple[list[ClassResult], str]:
    """Select the classes for a table: all of them, or the lowest-scoring if there are many.

    Args:
        metrics: The metrics that hold the per-class results.
        field: The ``ClassResult`` field to sort by.
        metric_name: The name of that field in the title.

    Returns:
        The rows, and a title that is empty unless classes were omitted.
    """
    if len(metrics.per_class) <= MAX_TABLE_CLASSES:
        return list(metrics.per_class), ""
    tested = (row for row in metrics.per_class if getattr(row, field) is not None)
    rows = sorted(tested, key=lambda row: getattr(row, field))[:MAX_TABLE_CLASSES]
    return rows, f"The {len(rows)} classes of the lowest {metric_name}"


def format_percent(fraction: float | None) -> str:
    """Format ``fraction`` as in ``85%``, or return an empty string for None."""
    return "" if fraction is None else f"{fraction:.0%}"
