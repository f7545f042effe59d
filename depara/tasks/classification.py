"""Single-label classification: its labels, loss, temperature scaling, metrics and tables."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.reports.view import Plot, Table
from depara.stats.logistic import predict_logits
from depara.stats.scaling import Scale
from depara.storage.manifests import Decoding
from depara.tasks.base import LabelArray
from depara.tasks.image_level import ImageLevelTask
from depara.tasks.labels import Labels
from depara.tasks.metrics import (
    MAX_MISTAKES,
    MAX_TABLE_ROWS,
    Answer,
    BaseDecoder,
    BasePresenter,
    ClassResult,
    HeldOutOutputs,
    Metrics,
    MetricTerms,
    Prediction,
    TestedImage,
    compute_calibration,
    format_percent,
    iter_rare_class_notes,
    select_weakest_classes,
)
from depara_probes import ImageRecord, escape_cell

if TYPE_CHECKING:
    from torch import Tensor

MARGIN_TEMPERATURE = 0.5
"""The margin, in standard deviations of the predictions, whose smooth score is about 0.73."""
_Z_95 = 1.96
# Cross-validated predictions share training data and model selection. On shuffled labels that
# nearly doubles the variance, and small samples give the estimate heavy tails.
_VARIANCE_INFLATION = 2.5
_CLASS_TOLERANCE = 0.3  # the approximate variation of a class's recall between random seeds
_MAX_CLASS_DROP = 0.5
_MAX_MATRIX_CLASSES = 12


def compute_wilson_interval(value: float, count: float) -> tuple[float, float]:
    """Compute the 95% Wilson score interval of a proportion.

    Args:
        value: The observed proportion.
        count: The effective number of independent observations.
    """
    correction = _Z_95**2 / count
    center = (value + correction / 2) / (1 + correction)
    margin = float(np.sqrt(correction * value * (1 - value) + correction**2 / 4)) / (1 + correction)
    return max(0.0, min(value, center - margin)), min(1.0, max(value, center + margin))


class Classification(ImageLevelTask):
    """Labels are class indices, (n,), and the metric is balanced accuracy."""

    name = "classification"
    metric = "balanced accuracy"
    heading = "accuracy"
    is_exclusive = True

    @classmethod
    def from_entries(cls, entries: Sequence[ImageRecord]) -> Self:
        return cls(tuple(sorted({str(entry.label) for entry in entries})))

    @property
    def chance(self) -> float:
        return 1 / len(self.classes)

    def compute_chance(self, untested_count: int) -> float:
        """A constant prediction gets one of the tested classes right."""
        return 1 / (len(self.classes) - untested_count or len(self.classes))

    @property
    def output_count(self) -> int:
        return len(self.classes)

    def encode(self, entries: Sequence[ImageRecord]) -> LabelArray:
        class_to_index = {name: index for index, name in enumerate(self.classes)}
        return np.array([class_to_index[str(entry.label)] for entry in entries], dtype=np.int64)

    def compute_strata(self, values: LabelArray) -> Integers:
        return values

    def compute_targets(self, values: LabelArray) -> Floats:
        """Return one-hot targets: (n, classes)."""
        return np.asarray(values[:, None] == np.arange(self.output_count), dtype=float)

    def compute_head_targets(self, values: LabelArray) -> Floats:
        """Return (one_hot − prior) / √prior, which equalizes the classes' noise."""
        targets = self.compute_targets(values)
        prior = targets.mean(axis=0)
        return np.asarray((targets - prior) / np.sqrt(prior))

    def drop_absent_classes(self, values: LabelArray) -> tuple[Self, LabelArray]:
        present, class_indices = np.unique(values, return_inverse=True)
        return type(self)(tuple(self.classes[index] for index in present)), class_indices

    def compute_affinities(self, values: LabelArray) -> Floats:
        """Return 1 for each pair of images of the same class, and 0 otherwise."""
        return np.asarray(values[:, None] == values, dtype=float)

    def compute_image_scores(self, predictions: Floats, values: LabelArray) -> Floats:
        """Return 1 for each correctly classified image, and 0 otherwise."""
        return np.asarray(predictions.argmax(axis=1) == values, dtype=float)

    def compute_ridge_scores(
        self, predictions: Floats, values: LabelArray, prior: Floats
    ) -> tuple[Floats, Floats]:
        """Return a step function and a sigmoid of the true class's margin over the runner-up."""
        prior = prior[:, None]
        # Subtract the prior and equalize the noise, to remove class-size and held-out bias.
        evidence = np.round(predictions - prior, 9) / np.sqrt(prior.clip(min=1e-6))
        evidence /= evidence.std(axis=(0, 2), keepdims=True) + 1e-12
        rows = np.arange(len(values))
        true_evidence = evidence[rows, :, values]
        evidence[rows, :, values] = -np.inf
        margins = true_evidence - evidence.max(axis=2)
        return (margins > 0).astype(float), (1 + np.tanh(margins / MARGIN_TEMPERATURE / 2)) / 2

    def compute_interval(self, estimates: Floats, count: float) -> tuple[float, float]:
        """Compute the Wilson interval, widened for cross-validation."""
        return compute_wilson_interval(min(1.0, float(estimates[0])), count / _VARIANCE_INFLATION)

    def fit_predict_linear_head(
        self, train: Floats, values: LabelArray, test: Floats, width: int
    ) -> Floats:
        """Fit class-balanced logistic regression, and return one-hot predictions."""
        logits = predict_logits(train, values.astype(int), test, self.output_count)
        return self.compute_targets(logits.argmax(axis=1))

    def compute_losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        """Compute each image's cross-entropy. ``values`` holds class indices or probabilities."""
        log_probabilities = outputs.log_softmax(dim=1)
        if values.ndim == 2:
            return -(log_probabilities * values).sum(dim=1)
        return -log_probabilities.gather(1, values[:, None])[:, 0]

    def create_decoder(self, decoding: Decoding) -> BaseDecoder:
        return ClassificationDecoder(decoding)

    def compute_metrics(
        self, held_out: HeldOutOutputs, decoded: Floats, answers: Sequence[Answer]
    ) -> Metrics:
        return _compute_metrics(held_out, decoded, answers)

    def iter_metric_terms(self, answers: Sequence[TestedImage]) -> Iterator[MetricTerms]:
        return _iter_metric_terms(answers)

    @property
    def presenter(self) -> BasePresenter:
        return ClassificationPresenter()

    def describe_labels(self, source: str) -> str:
        return f"{self.output_count} classes in {source}"


class ClassificationDecoder(BaseDecoder):
    """Decodes outputs to class probabilities that sum to 1."""

    def fit_calibration(self, outputs: Floats, labels: Labels) -> dict[str, Any]:
        """Fit the temperature T that minimizes the cross-entropy of softmax(outputs / T).

        Label smoothing adds one pseudo-error. Otherwise a sample with no errors would give
        probabilities of 1.
        """
        from scipy.optimize import minimize_scalar
        from scipy.special import log_softmax

        smoothing = 1 / (len(outputs) + 2)
        targets = labels.targets * (1 - smoothing) + smoothing / labels.targets.shape[1]
        scale = float(outputs.std()) or 1.0

        def compute_loss(log_temperature: float) -> float:
            log_probabilities = log_softmax(outputs / (scale * np.exp(log_temperature)), axis=1)
            return float(-labels.weights @ (targets * log_probabilities).sum(axis=1))

        log_temperature_estimate = minimize_scalar(compute_loss, bounds=(-5, 5), method="bounded").x
        return {"temperature": scale * float(np.exp(log_temperature_estimate))}

    def decode(self, outputs: Floats) -> Floats:
        from scipy.special import softmax

        return np.asarray(softmax(outputs.astype(float) / self.decoding.temperature, axis=1))

    def build_predictions(self, paths: Sequence[str], decoded: Floats) -> list[Prediction]:
        return [
            Prediction(
                path=path,
                label=self.decoding.classes[row.argmax()],
                probability=row.max().round(6),
                probabilities=row.round(6).tolist(),
            )
            for path, row in zip(paths, decoded, strict=True)
        ]

    def build_onnx_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        probabilities = (outputs / self.decoding.temperature).softmax(dim=1)
        return {"probabilities": probabilities, "logits": outputs}


def _compute_metrics(
    held_out: HeldOutOutputs, decoded: Floats, answers: Sequence[Answer]
) -> Metrics:
    """Compute classification metrics. ``decoded`` holds the probabilities: (n, classes)."""
    from sklearn import metrics

    labels = held_out.labels
    predicted = held_out.outputs.argmax(axis=1)
    class_indices = np.arange(labels.task.output_count)
    precisions, recalls, _, counts = metrics.precision_recall_fscore_support(
        labels.values, predicted, labels=class_indices, average=None, zero_division=np.nan
    )

    def compute_bounds(value: float, subset: Labels) -> tuple[float, float]:
        if held_out.is_cross_validated:
            return labels.task.compute_interval(np.array([value]), subset.effective_count)
        return compute_wilson_interval(value, subset.effective_count)

    def measure_class(class_index: int) -> ClassResult:
        rows = np.flatnonzero(labels.values == class_index)
        return ClassResult(
            name=labels.task.classes[class_index],
            images=counts[class_index],
            precision=None if np.isnan(precisions[class_index]) else precisions[class_index],
            recall=recalls[class_index] if len(rows) else None,
            recall_interval=compute_bounds(recalls[class_index], labels.select_rows(rows))
            if len(rows)
            else None,
        )

    accuracy = labels.compute_metric(held_out.outputs)
    per_class = tuple(map(measure_class, class_indices.tolist()))
    lower_bounds, upper_bounds = zip(
        compute_bounds(accuracy, labels), _compute_mean_recall_interval(per_class), strict=True
    )
    errors = (row for row in answers if row.predicted != row.label)
    loss = metrics.log_loss(
        labels.values, decoded, sample_weight=labels.weights, labels=class_indices
    )
    is_correct = predicted == labels.values
    return Metrics(
        classes=labels.task.classes,
        accuracy=accuracy,
        accuracy_interval=(min(lower_bounds), max(upper_bounds)),
        tested=len(predicted),
        untested=labels.absent_classes,
        confusion=metrics.confusion_matrix(labels.values, predicted, labels=class_indices).tolist(),
        per_class=per_class,
        calibration=compute_calibration(decoded.max(axis=1), is_correct, labels.weights, loss),
        mistakes=tuple(sorted(errors, key=lambda row: -(row.probability or 0))[:MAX_MISTAKES]),
    )


def _compute_mean_recall_interval(classes: Sequence[ClassResult]) -> tuple[float, float]:
    """Combine the per-class recall intervals into an interval of their mean (the MOVER method).

    The Wilson interval of the accuracy is too narrow if the small classes are the hard ones, and
    this interval is too narrow if groups span classes. The caller takes their union.
    """
    table = np.array([(row.recall, *row.recall_interval) for row in classes if row.recall_interval])
    recalls = table[:, :1]
    bounds = table[:, 1:]
    below, above = np.linalg.norm(bounds - recalls, axis=0) / len(table)
    return max(0.0, recalls.mean() - below), min(1.0, recalls.mean() + above)


def _iter_metric_terms(answers: Sequence[Answer]) -> Iterator[MetricTerms]:
    """Yield the per-image terms of balanced accuracy, and then of each class's recall."""
    classes, labels = np.unique([str(row.label) for row in answers], return_inverse=True)
    is_correct = np.array([row.predicted == row.label for row in answers], dtype=float)
    yield MetricTerms("balanced accuracy", is_correct, 1 / np.bincount(labels)[labels])
    for class_index, name in enumerate(classes.tolist()):
        weights = (labels == class_index).astype(float)
        yield MetricTerms(name, is_correct, weights, _CLASS_TOLERANCE, _MAX_CLASS_DROP)


class ClassificationPresenter(BasePresenter):
    """Presents precision and recall, the confusion matrix, and the most confident errors."""

    model_noun = "classifier"
    metric_name = "accuracy"
    class_metric_name = "recall"

    def iter_notes(self, metrics: Metrics) -> Iterator[str]:
        calibration = metrics.calibration
        if calibration:
            yield (
                f"Mean confidence is {calibration.confidence:.1%}, the expected calibration error "
                f"{calibration.error:.1%}, and the log loss {calibration.log_loss:.2f}."
            )
        yield from iter_rare_class_notes(metrics)

    def build_summary_table(self, metrics: Metrics) -> Table:
        rows, title = select_weakest_classes(metrics, "recall", "recall")
        columns = {
            "#": [str(metrics.classes.index(row.name) + 1) for row in rows],
            "class": [row.name for row in rows],
            "images": [str(row.images) for row in rows],
            "precision": [format_percent(row.precision) for row in rows],
            "recall": [format_percent(row.recall) for row in rows],
            "95% interval": [
                "–".join(map(format_percent, row.recall_interval or ())) for row in rows
            ],
        }
        return Table(columns, left_aligned=("class",), title=title)

    def build_error_tables(self, metrics: Metrics) -> list[Table]:
        rows = metrics.mistakes[:MAX_TABLE_ROWS]
        columns = {
            "image": [row.path for row in rows],
            "label": [str(row.label) for row in rows],
            "predicted": [str(row.predicted) for row in rows],
            "probability": [format_percent(row.probability) for row in rows],
        }
        text_columns = "image", "label", "predicted"
        table = Table(
            columns, text_columns, title="The most confident mistakes", wrap_after="image"
        )
        return [_build_confusion_table(metrics), table] if rows else []

    def plot_metrics(self, metrics: Metrics) -> Iterator[Plot]:
        from depara.tasks.plots import plot_classification_metrics

        return plot_classification_metrics(metrics)

    def build_prediction_table(self, rows: Sequence[Prediction]) -> Table:
        columns = {
            "image": [row.path for row in rows],
            "label": [str(row.label) for row in rows],
            "probability": [f"{row.probability:.3f}" for row in rows],
        }
        return Table(columns, ("image", "label"))

    def get_csv_header(self, classes: Sequence[str]) -> list[str]:
        return ["label", "probability", *(f"p({name})" for name in classes)]

    def get_csv_cells(self, row: Prediction) -> list[object]:
        return [escape_cell(str(row.label)), row.probability, *row.probabilities]

    def describe_exported_output(
        self, file_format: str, shape: str, temperature: float | None, scale: Scale | None
    ) -> str:
        if file_format == "onnx":
            return f"calibrated probabilities {shape}, then the logits"
        return f"logits {shape}. Divide by {temperature:.4g} to calibrate them"


def _build_confusion_table(metrics: Metrics) -> Table:
    """Build the confusion matrix if it fits a terminal, or else its largest off-diagonal cells."""
    if len(metrics.classes) <= _MAX_MATRIX_CLASSES:
        columns = {
            str(number): [str(count or "·") for count in column]
            for number, column in enumerate(zip(*metrics.confusion, strict=True), start=1)
        }
        names = [f"{number} {name}" for number, name in enumerate(metrics.classes, start=1)]
        title = "Confusion, with a column for each predicted class"
        return Table({"true class": names, **columns}, left_aligned=("true class",), title=title)
    cells = sorted(
        (-count, true_class, predicted)
        for true_class, row in zip(metrics.classes, metrics.confusion, strict=True)
        for predicted, count in zip(metrics.classes, row, strict=True)
        if count and true_class != predicted
    )[:MAX_TABLE_ROWS]
    columns = {
        "true class": [true_class for _, true_class, _ in cells],
        "predicted": [predicted for _, _, predicted in cells],
        "images": [str(-count) for count, _, _ in cells],
    }
    return Table(
        columns, left_aligned=("true class", "predicted"), title="The most frequent confusions"
    )
