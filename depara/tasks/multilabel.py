"""Multi-label classification: its labels, loss, Platt scaling, metrics and tables.

The metric is the macro-averaged ROC AUC. Average precision would be biased upward: it grows with a
class's prevalence, and sampling favors the rare classes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.errors import DeparaError, format_truncated_list
from depara.reports.view import Plot, Table
from depara.stats.logistic import predict_logits
from depara.stats.resampling import CROSS_VALIDATION_MARGIN_FACTOR, compute_margin_of_error
from depara.stats.scaling import Scale
from depara.storage.manifests import Decoding
from depara.tasks.base import LabelArray
from depara.tasks.classification import MARGIN_TEMPERATURE, compute_wilson_interval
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
    Label,
    Metrics,
    MetricTerms,
    MultilabelMetrics,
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

# The standard deviations of the Gaussian priors. They matter only for classes with few images.
_SHARED_LOG_SLOPE_STD = 2.0
_CLASS_LOG_SLOPE_STD = 0.5
_OFFSET_STD = 3.0
_CLASS_TOLERANCE = 0.1
_MAX_CLASS_DROP = 0.25
_DECISION_TOLERANCE = 0.15  # a drop of 0.3 in recall


def compute_auc_interval(
    estimates: Floats, count: float, margin_factor: float = 1
) -> tuple[float, float]:
    """Compute the 95% interval of an AUC: the union of the jackknife and Wilson intervals.

    The jackknife interval alone has zero width if a small sample is ranked perfectly by chance.

    Args:
        estimates: The AUC on all images, and then with each fold left out.
        count: The effective number of independent observations.
        margin_factor: The multiplier of the jackknife's margin of error.
    """
    value = float(estimates[0].clip(0, 1))
    margin = margin_factor * compute_margin_of_error(estimates[1:])
    low, high = compute_wilson_interval(value, count)
    return max(0.0, min(low, value - margin)), min(1.0, max(high, value + margin))


class Multilabel(ImageLevelTask):
    """Labels are multi-hot rows, (n, classes), and the metric is the mean ROC AUC."""

    name = "multilabel"
    metric = "mean ROC AUC"
    heading = "AUC"

    @classmethod
    def from_entries(cls, entries: Sequence[ImageRecord]) -> Self:
        return cls(tuple(sorted({name for entry in entries for name in entry.classes})))

    @property
    def chance(self) -> float:
        return 0.5

    @property
    def output_count(self) -> int:
        return len(self.classes)

    def encode(self, entries: Sequence[ImageRecord]) -> LabelArray:
        """Encode the labels as multi-hot rows, ignoring classes that the task lacks."""
        class_to_index = {name: index for index, name in enumerate(self.classes)}
        values = np.zeros((len(entries), self.output_count))
        for row, entry in zip(values, entries, strict=True):
            row[[class_to_index[name] for name in entry.classes if name in class_to_index]] = 1
        return values

    def compute_strata(self, values: LabelArray) -> Integers:
        """Return each image's rarest class. Images with no class form their own stratum."""
        counts = np.where(values > 0, values.sum(axis=0), np.inf)
        return np.where(values.any(axis=1), counts.argmin(axis=1), self.output_count)

    def compute_weights(self, values: LabelArray) -> Floats:
        """Weight all classes equally, and each class's positives and negatives equally."""
        return np.asarray(_compute_label_weights(values).sum(axis=1))

    def count_groups_per_class(self, values: LabelArray, groups: Integers) -> Integers:
        """Count each class's positive groups, or its negative groups if those are fewer."""
        has_label_value = np.zeros((groups.max(initial=0) + 1, self.output_count, 2), bool)
        has_label_value[groups[:, None], np.arange(self.output_count), values.astype(int)] = True
        return np.asarray(has_label_value.sum(axis=0).min(axis=1))

    def compute_targets(self, values: LabelArray) -> Floats:
        return values

    def compute_head_targets(self, values: LabelArray) -> Floats:
        """Return targets of ±0.5, so that an output of 0 means even odds, as a logit does."""
        return values - 0.5

    def compute_affinities(self, values: LabelArray) -> Floats:
        """Return the negative Hamming distance between each pair of label rows."""
        label_counts = values.sum(axis=1)
        return np.asarray(2 * values @ values.T - label_counts - label_counts[:, None])

    def compute_image_scores(self, predictions: Floats, values: LabelArray) -> Floats:
        """Compute each image's AUC term from its rank among all images, for each class."""
        return _average_over_classes(_compute_auc_terms(predictions[:, None], values), values)[:, 0]

    def compute_ridge_scores(
        self, predictions: Floats, values: LabelArray, prior: Floats
    ) -> tuple[Floats, Floats]:
        """Return the AUC terms, and a sigmoid of the signed margin over the prior."""
        # Holding out a positive lowers the prior, which would bias the ranks, so subtract it.
        # A class within a single group cannot be both learned and tested, and scores chance.
        is_learnable = ((prior > 0) & (prior < 1)).all(axis=0)
        evidence = np.round(predictions - prior[:, None], 9) * is_learnable
        margins = (2 * values - 1)[:, None] * evidence / (evidence.std(axis=0) + 1e-12)
        smooth = (1 + np.tanh(margins / MARGIN_TEMPERATURE / 2)) / 2
        return _average_over_classes(
            _compute_auc_terms(evidence, values), values
        ), _average_over_classes(smooth, values)

    def compute_interval(self, estimates: Floats, count: float) -> tuple[float, float]:
        return compute_auc_interval(estimates, count, CROSS_VALIDATION_MARGIN_FACTOR)

    def fit_predict_linear_head(
        self, train: Floats, values: LabelArray, test: Floats, width: int
    ) -> Floats:
        """Fit one-vs-rest logistic regression, and return centered logits."""
        outputs = np.zeros((len(test), self.output_count))
        # Center on the training mean, so that outputs are comparable across folds.
        inputs = np.vstack([train.mean(axis=0), test])
        for column in np.flatnonzero(np.ptp(values, axis=0)):
            log_odds = np.diff(predict_logits(train, values[:, column].astype(int), inputs, 2))
            outputs[:, column] = log_odds[1:, 0] - log_odds[0, 0]
        return outputs

    def compute_losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        """Compute each image's mean binary cross-entropy."""
        return (outputs.logaddexp(outputs.new_zeros(())) - outputs * values).mean(dim=1)

    def create_decoder(self, decoding: Decoding) -> BaseDecoder:
        return MultilabelDecoder(decoding)

    def compute_metrics(
        self, held_out: HeldOutOutputs, decoded: Floats, answers: Sequence[Answer]
    ) -> Metrics:
        return _compute_metrics(held_out, decoded, answers)

    def iter_metric_terms(self, answers: Sequence[TestedImage]) -> Iterator[MetricTerms]:
        return _iter_metric_terms(self.classes, answers)

    @property
    def presenter(self) -> BasePresenter:
        return MultilabelPresenter()

    def describe_labels(self, source: str) -> str:
        return (
            f"{self.output_count} classes in {source} (multi-label); "
            f"chance is {self.format_metric(0.5)}"
        )

    def format_metric(self, value: float) -> str:
        return f"{value:.3f}"

    def format_estimate(self, value: float, interval: tuple[float, float]) -> str:
        return f"{value:.2f} ({interval[0]:.2f}–{interval[1]:.2f})"

    def format_difference(self, difference: float) -> str:
        return self.format_metric(difference)


def _compute_label_weights(values: LabelArray) -> Floats:
    """Weight each label: (n, classes). A constant class has no AUC, and weight 0."""
    positive_counts = values.sum(axis=0)
    is_mixed = (positive_counts > 0) & (positive_counts < len(values))
    same_label_counts = np.where(values > 0, positive_counts, len(values) - positive_counts)
    return np.asarray((is_mixed | ~is_mixed.any()) / same_label_counts)


def _average_over_classes(terms: Floats, values: LabelArray) -> Floats:
    """Compute the weighted mean over the classes: (n, heads, classes) → (n, heads)."""
    weights = _compute_label_weights(values)
    return np.asarray(np.einsum("nhc,nc->nh", terms, weights) / weights.sum(axis=1)[:, None])


def _compute_auc_terms(outputs: Floats, values: LabelArray) -> Floats:
    """Compute terms whose class-balanced mean is the AUC: (n, heads, classes).

    With ranks u from −½ to ½, AUC = ½ + mean(u of positives) − mean(u of negatives). A term uses no
    other image's label, so model selection on the other labels cannot inflate it.
    """
    columns = outputs.reshape(len(outputs), -1).T
    ranks = [
        np.searchsorted(sorted_column, column)
        + np.searchsorted(sorted_column, column, side="right")
        for column, sorted_column in zip(columns, np.sort(columns), strict=True)
    ]
    centered_ranks = np.transpose(ranks).reshape(outputs.shape) / len(outputs) - 1
    return np.asarray(0.5 + (2 * values - 1)[:, None] * centered_ranks)


class MultilabelDecoder(BaseDecoder):
    """Decodes outputs to an independent probability for each class."""

    def fit_calibration(self, outputs: Floats, labels: Labels) -> dict[str, Any]:
        """Fit Platt scaling, with positive slopes that are shrunk toward a shared slope.

        Images are unweighted, so that a class's probabilities reflect its prevalence.
        """
        from scipy.optimize import minimize
        from scipy.special import expit

        class_count = outputs.shape[1]
        output_std = float(outputs.std()) or 1.0
        scaled = outputs.astype(float) / output_std
        prior_stds = np.r_[
            _SHARED_LOG_SLOPE_STD, [_CLASS_LOG_SLOPE_STD] * class_count, [_OFFSET_STD] * class_count
        ]

        def unpack_parameters(parameters: Floats) -> tuple[Floats, Floats]:
            return np.exp(parameters[0] + parameters[1:-class_count]), parameters[-class_count:]

        def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
            slopes, offsets = unpack_parameters(parameters)
            logits = scaled * slopes + offsets
            errors = expit(logits) - labels.values
            slope_gradient = (errors * scaled).sum(axis=0) * slopes
            gradient = (
                np.r_[slope_gradient.sum(), slope_gradient, errors.sum(axis=0)]
                + parameters / prior_stds**2
            )
            cross_entropy = (np.logaddexp(0, logits) - logits * labels.values).sum()
            return cross_entropy + ((parameters / prior_stds) ** 2).sum() / 2, gradient

        bounds = [(-10, 10)] * (1 + class_count) + [(None, None)] * class_count
        optimum = minimize(
            compute_loss_and_gradient, 0 * prior_stds, jac=True, method="L-BFGS-B", bounds=bounds
        ).x
        slopes, offsets = unpack_parameters(optimum)
        return {"slopes": tuple((slopes / output_std).tolist()), "offsets": tuple(offsets.tolist())}

    def decode(self, outputs: Floats) -> Floats:
        from scipy.special import expit

        slopes, offsets = self.get_affine_parameters()
        return np.asarray(expit(outputs * slopes + offsets))

    def build_predictions(self, paths: Sequence[str], decoded: Floats) -> list[Prediction]:
        """Build the records with unrounded probabilities, since rounding adds ties to an AUC."""
        return [
            Prediction(
                path=path,
                label=tuple(compress(self.decoding.classes, row > 0.5)),
                probabilities=row.tolist(),
            )
            for path, row in zip(paths, decoded, strict=True)
        ]

    def build_onnx_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"probabilities": outputs.sigmoid(), "logits": outputs}


def _compute_metrics(
    held_out: HeldOutOutputs, decoded: Floats, answers: Sequence[Answer]
) -> Metrics:
    """Compute multi-label metrics, with a decision threshold of 0.5.

    ``decoded`` holds the probabilities: (n, classes).
    """
    from sklearn import metrics

    labels = held_out.labels
    targets = held_out.labels.values
    testable_classes = np.flatnonzero(labels.group_counts)
    if not len(testable_classes):
        raise DeparaError("All test images have the same classes, so ROC AUC is undefined.")
    per_class = tuple(
        _measure_class(held_out, decoded, index) for index in range(labels.task.output_count)
    )
    confidence = np.maximum(decoded, 1 - decoded)
    is_correct = (decoded > 0.5) == targets
    error_confidence = np.where(is_correct, 0, confidence).max(axis=1)
    error_rows = np.argsort(-error_confidence, kind="stable")[
        : min(MAX_MISTAKES, np.count_nonzero(error_confidence))
    ]
    loss = metrics.log_loss(targets.ravel(), decoded.ravel())
    details = MultilabelMetrics(
        mean_average_precision=fmean(
            per_class[index].average_precision or 0 for index in testable_classes
        ),
        chance_average_precision=float(
            _compute_chance_average_precision(
                targets[:, testable_classes].sum(axis=0), len(targets)
            ).mean()
        ),
        macro_f1=np.mean(
            [
                metrics.f1_score(targets[:, index], decoded[:, index] > 0.5)
                for index in testable_classes
            ]
        ),
        exact_match=is_correct.all(axis=1).mean(),
    )
    return Metrics(
        task="multilabel",
        classes=labels.task.classes,
        accuracy=labels.compute_metric(held_out.outputs),
        accuracy_interval=_compute_auc_bounds(held_out, held_out.outputs, labels),
        tested=len(targets),
        untested=labels.absent_classes,
        per_class=per_class,
        calibration=compute_calibration(
            confidence.ravel(), is_correct.ravel(), np.full(targets.size, 1 / targets.size), loss
        ),
        mistakes=tuple(
            answers[row].model_copy(update={"probability": float(error_confidence[row].round(6))})
            for row in error_rows
        ),
        multilabel=details,
    )


def _measure_class(held_out: HeldOutOutputs, decoded: Floats, class_index: int) -> ClassResult:
    from sklearn import metrics

    labels = held_out.labels
    outputs = held_out.outputs[:, [class_index]]
    name = labels.task.classes[class_index]
    targets = labels.values[:, class_index]
    (precision,), (recall,), _, (positive_count,) = metrics.precision_recall_fscore_support(
        targets, decoded[:, class_index] > 0.5, labels=[1], average=None, zero_division=np.nan
    )
    positive_group_count = len(set(labels.groups[targets > 0]))
    is_mixed = 0 < positive_count < len(targets)
    class_labels = Labels(Multilabel((name,)), targets[:, None], labels.groups)
    return ClassResult(
        name=name,
        images=positive_count,
        precision=None if np.isnan(precision) else precision,
        recall=recall if positive_count else None,
        recall_interval=compute_wilson_interval(recall, positive_group_count)
        if positive_count
        else None,
        auc=metrics.roc_auc_score(targets, outputs[:, 0]) if is_mixed else None,
        auc_interval=_compute_auc_bounds(held_out, outputs, class_labels) if is_mixed else None,
        average_precision=metrics.average_precision_score(targets, outputs) if is_mixed else None,
    )


def _compute_auc_bounds(
    held_out: HeldOutOutputs, outputs: Floats, labels: Labels
) -> tuple[float, float]:
    scores = labels.task.compute_image_scores(outputs, labels.values)
    compute_bounds = (
        labels.task.compute_interval if held_out.is_cross_validated else compute_auc_interval
    )
    return compute_bounds(held_out.jackknife.mean(scores, labels.weights), labels.effective_count)


def _compute_chance_average_precision(positive_counts: Floats, image_count: int) -> Floats:
    """Compute a random ranking's expected average precision, which exceeds the prevalence."""
    harmonic = (1 / np.arange(1, image_count + 1)).sum()
    return np.asarray(
        ((positive_counts - 1) + (image_count - positive_counts) * harmonic / image_count)
        / (image_count - 1)
    )


def _iter_metric_terms(
    classes: Sequence[str], answers: Sequence[TestedImage]
) -> Iterator[MetricTerms]:
    """Yield the per-image terms of the mean AUC, each class's AUC, and each class's decisions.

    The decisions' metric is balanced accuracy at the threshold, which a calibration error lowers.
    A labeled class that is not among the model's ``classes`` scores chance.
    """
    entries = [ImageRecord(row.path, "", row.label) for row in answers]
    task = Multilabel.from_entries(entries)
    rows = [row.outputs or row.probabilities for row in answers]
    outputs_by_class = dict(zip(classes, np.transpose(rows), strict=True))
    outputs = np.transpose([outputs_by_class.get(x, np.zeros(len(rows))) for x in task.classes])
    targets = task.encode(entries)

    def build_terms(name: str, outputs: Floats, values: Floats) -> MetricTerms:
        scores = task.compute_image_scores(outputs, values)
        return MetricTerms(name, scores, task.compute_weights(values))

    yield build_terms(task.metric, outputs, targets)
    for index in np.flatnonzero(np.ptp(targets, axis=0)):
        columns = outputs[:, [index]], targets[:, [index]]
        terms = build_terms(task.classes[index], *columns)
        yield replace(terms, tolerance=_CLASS_TOLERANCE, max_drop=_MAX_CLASS_DROP)
        is_present = targets[:, index] > 0
        predictions = (row.predicted for row in answers)
        is_predicted = [isinstance(x, tuple) and task.classes[index] in x for x in predictions]
        yield MetricTerms(
            task.classes[index],
            (is_present == is_predicted).astype(float),
            np.where(is_present, 1 / is_present.sum(), 1 / (~is_present).sum()),
            _DECISION_TOLERANCE,
            max_drop=1,  # a rare class's few images may all lie near the threshold
            name_suffix=", at the threshold",
        )


class MultilabelPresenter(BasePresenter):
    """Presents each class's ranking metrics (AUC, AP) and thresholded precision and recall."""

    model_noun = "multi-label classifier"
    metric_name = "AUC"
    class_metric_name = "AUC or thresholded accuracy"

    def format_conclusion(self, metrics: Metrics, images: str) -> str:
        """Also name the classes with recall below 0.5, which a high AUC can hide."""
        missed = [
            row.name for row in metrics.per_class if row.recall is not None and row.recall < 0.5
        ]
        warning = f" It misses most images of {format_truncated_list(missed)}." if missed else ""
        return super().format_conclusion(metrics, images) + warning

    def iter_notes(self, metrics: Metrics) -> Iterator[str]:
        details = metrics.multilabel
        if details:
            yield (
                f"Mean average precision is {details.mean_average_precision:.1%}, where chance is "
                f"{details.chance_average_precision:.1%}. At a threshold of 0.5, macro F1 is "
                f"{details.macro_f1:.1%}, and the exact match ratio {details.exact_match:.1%}."
            )
        calibration = metrics.calibration
        if calibration:
            yield (
                f"The expected calibration error is {calibration.error:.1%}, and the log loss "
                f"{calibration.log_loss:.2f}."
            )
        yield from iter_rare_class_notes(metrics)

    def build_summary_table(self, metrics: Metrics) -> Table:
        rows, title = select_weakest_classes(metrics, "auc", "AUC")
        columns = {
            "class": [row.name for row in rows],
            "images": [str(row.images) for row in rows],
            "AUC": [
                metrics.task_definition.format_estimate(row.auc or 0, row.auc_interval)
                if row.auc_interval
                else ""
                for row in rows
            ],
            "average precision": [format_percent(row.average_precision) for row in rows],
            "precision": [format_percent(row.precision) for row in rows],
            "recall": [format_percent(row.recall) for row in rows],
        }
        return Table(columns, left_aligned=("class",), title=title)

    def build_error_tables(self, metrics: Metrics) -> list[Table]:
        rows = metrics.mistakes[:MAX_TABLE_ROWS]
        columns = {
            "image": [row.path for row in rows],
            "missed": [_join_classes(row.label, without=row.predicted) for row in rows],
            "wrongly added": [_join_classes(row.predicted, without=row.label) for row in rows],
            "confidence": [format_percent(row.probability) for row in rows],
        }
        text_columns = "image", "missed", "wrongly added"
        table = Table(
            columns, text_columns, title="The most confident mistakes", wrap_after="image"
        )
        return [table] if rows else []

    def plot_metrics(self, metrics: Metrics) -> Iterator[Plot]:
        from depara.tasks.plots import plot_multilabel_metrics

        return plot_multilabel_metrics(metrics)

    def build_prediction_table(self, rows: Sequence[Prediction]) -> Table:
        columns = {
            "image": [row.path for row in rows],
            "label": [_join_classes(row.label) or "(none)" for row in rows],
        }
        return Table(columns, ("image", "label"))

    def get_csv_header(self, classes: Sequence[str]) -> list[str]:
        return ["label", *(f"p({name})" for name in classes)]

    def get_csv_cells(self, row: Prediction) -> list[object]:
        return [
            escape_cell(_join_classes(row.label)),
            *(round(probability, 6) for probability in row.probabilities),
        ]

    def describe_exported_output(
        self, file_format: str, shape: str, temperature: float | None, scale: Scale | None
    ) -> str:
        if file_format == "onnx":
            return f"each class's calibrated probability {shape}, then the logits"
        return f"logits {shape}. Their sigmoid is each class's calibrated probability"


def _join_classes(names: Label, without: Label = ()) -> str:
    assert isinstance(names, tuple) and isinstance(without, tuple)  # noqa: PT018
    return "; ".join(name for name in names if name not in without)
