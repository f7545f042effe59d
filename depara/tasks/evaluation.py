"""Calibrate and measure a head's held-out outputs, for any image-level task type."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from pydantic import Field

from depara.core.arrays import Floats
from depara.reports.base import Report
from depara.reports.provenance import DataInfo, ModelInfo, SkippedImage
from depara.reports.view import Plot
from depara.storage.manifests import Decoding
from depara.tasks.base import TASKS
from depara.tasks.image_level import ImageLevelTask
from depara.tasks.labels import Labels
from depara.tasks.metrics import (
    BaseDecoder,
    BasePresenter,
    HeldOutOutputs,
    Metrics,
    MetricTerms,
    TestedImage,
    create_uncalibrated_decoding,
)


def _create_task(name: str, classes: tuple[str, ...] = ()) -> ImageLevelTask:
    task = TASKS[name](classes)
    assert isinstance(task, ImageLevelTask)
    return task


def create_decoder(decoding: Decoding) -> BaseDecoder:
    """Create the decoder of ``decoding.task``."""
    return _create_task(decoding.task).create_decoder(decoding)


def calibrate_decoding[DecodingType: Decoding](
    decoding: DecodingType, outputs: Floats, labels: Labels
) -> DecodingType:
    """Return a copy of ``decoding`` that is calibrated on held-out ``outputs``: (n, outputs)."""
    return decoding.model_copy(update=create_decoder(decoding).fit_calibration(outputs, labels))


def decode_out_of_fold(outputs: Floats, labels: Labels) -> Floats:
    """Decode each image's outputs with a calibration that is fitted on the other folds."""
    return create_decoder(create_uncalibrated_decoding(labels.task)).decode_out_of_fold(
        outputs, labels
    )


def apply_bias_correction(
    outputs: Floats, labels: Labels, decoding: Decoding | None = None
) -> Floats:
    """Apply the part of the calibration that changes the task's metric, if there is one.

    Args:
        outputs: The head's held-out outputs: (n, outputs).
        labels: The labels of the same images.
        decoding: A decoding that was calibrated on other images, or None to cross-validate.
    """
    decoder = create_decoder(decoding or create_uncalibrated_decoding(labels.task))
    return decoder.apply_bias_correction(outputs, labels, is_calibrated=decoding is not None)


def compute_held_out_metric(
    outputs: Floats, labels: Labels, decoding: Decoding | None = None
) -> float:
    """Compute the task's metric as a report gives it, after :func:`apply_bias_correction`."""
    return labels.compute_metric(apply_bias_correction(outputs, labels, decoding))


def compute_metrics(held_out: HeldOutOutputs, decoding: Decoding | None) -> Metrics:
    """Compute all of a report's metrics.

    Args:
        held_out: The model's outputs on held-out images.
        decoding: A decoding that was calibrated on other images. Pass None if it was calibrated on
            these, which would be data leakage; the calibration is then cross-validated.
    """
    held_out.labels.require_testable_images()
    held_out = held_out.select_rows(held_out.labels.testable_rows)
    decoder = create_decoder(decoding or create_uncalibrated_decoding(held_out.task))
    outputs = held_out.outputs
    decoded = decoder.decode(outputs) if decoding else decode_out_of_fold(outputs, held_out.labels)
    predictions = decoder.build_predictions(
        [entry.name for entry in held_out.sample.entries], decoded
    )
    answers = held_out.pair_with_labels(predictions)
    columns = answers, held_out.sample.digests, held_out.labels.groups, outputs
    results = [
        TestedImage(
            **dict(answer),
            digest=digest,
            group=group,
            outputs=row.tolist() if answer.probabilities and not decoding else (),
        )
        for answer, digest, group, row in zip(*columns, strict=True)
    ]
    metrics = _create_task(held_out.task.name).compute_metrics(held_out, decoded, answers)
    return metrics.model_copy(update={"results": results})


def compute_metric_terms(evaluation: Metrics, results: Sequence[TestedImage]) -> list[MetricTerms]:
    """Compute the per-image terms of the task's metric, and then of each testable class's."""
    return list(_create_task(evaluation.task, evaluation.classes).iter_metric_terms(results))


def get_presenter(task: str) -> BasePresenter:
    """Return the presenter of the task type named ``task``."""
    return _create_task(task).presenter


class HeldOutReport(Metrics, Report):
    """A fitted model and its metrics on held-out images."""

    model: str
    provenance: ModelInfo | None = None
    """The provenance of the backbone."""
    data: DataInfo | None = None
    images: int
    skipped: list[SkippedImage]

    next_command: str = Field(default="", exclude=True)
    """Excluded from JSON, because it contains local paths."""

    def build_plots(self) -> Iterator[Plot]:
        yield self._plot_learning_curve()
        yield from get_presenter(self.task).plot_metrics(self)

    @abstractmethod
    def _plot_learning_curve(self) -> Plot: ...

    def _describe_training_set(self) -> str:
        classes = f" of {len(self.classes)} classes" if self.classes else ""
        return f"{self.images} images{classes}"

    def _format_data_lines(self) -> list[str]:
        assumptions = self.provenance.describe_assumptions(self.model) if self.provenance else []
        return [*(self.data.format_lines() if self.data else ()), *assumptions]
