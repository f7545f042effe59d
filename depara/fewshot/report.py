"""The report of ``few-shot``."""

from typing import Literal

from pydantic import Field

from depara.core.records import Record
from depara.models.catalog import is_noncommercial
from depara.options.base import FewShotMethod, Units
from depara.reports.provenance import SampleSettings
from depara.reports.view import Plot, Table, View
from depara.tasks.evaluation import HeldOutReport, get_presenter

_MAX_NOTES = 3


class FewShotSettings(SampleSettings):
    """How the classifier was fitted."""

    method: FewShotMethod
    units: Units | None


class CapmSummary(Record):
    """CAPM's statistics, in class order."""

    kept: list[float]
    """The fraction of units that each class retains."""
    gain: list[float]
    """How much its portfolios raise the mean Sharpe ratio of its returns."""
    overlap: list[list[float]]
    """The intersection over union of the retained units, for each pair of classes."""


class CurvePoint(Record):
    """The held-out metric of a fit on a subset of the training images."""

    images: int
    accuracy: float


class FewShotReport(HeldOutReport):
    """A fitted few-shot classifier and its held-out metrics."""

    command: Literal["few-shot"] = "few-shot"
    settings: FewShotSettings
    layers: dict[str, float]
    """The weight of each layer that the head reads."""
    licenses: dict[str, str] = Field(default_factory=dict)
    """The license of the backbone's pretrained weights, by model name, where it is known."""
    held_out: Literal["test", "cross-validation"]
    capm: CapmSummary | None
    learning_curve: tuple[CurvePoint, ...] = ()

    def build_view(self) -> View:
        last_layer = list(self.layers)[-1]
        layer_description = (
            f"{len(self.layers)} layers up to {last_layer}" if len(self.layers) > 1 else last_layer
        )
        test_description = (
            "test images" if self.held_out == "test" else "images, by cross-validation"
        )
        presenter = get_presenter(self.task)
        capm_tables = [_build_capm_table(self.classes, self.capm)] if self.capm else []
        notes = [
            f"The license of {model}, {license}, forbids commercial use."
            for model, license in self.licenses.items()
            if is_noncommercial(license)
        ]
        notes += [*presenter.iter_notes(self), *self._format_curve_lines()]
        return View(
            title=f"A {self.settings.method} {presenter.model_noun} on {self.model}",
            context=[
                *self._format_data_lines(),
                f"Fitted on {self._describe_training_set()}, at {layer_description}.",
            ],
            tables=[*capm_tables, presenter.build_summary_table(self)],
            notes=notes[:_MAX_NOTES],
            next_command=self.next_command,
            conclusion=presenter.format_conclusion(self, test_description),
        )

    def _format_curve_lines(self) -> list[str]:
        format_metric = self.task_definition.format_metric
        metric_name = get_presenter(self.task).metric_name
        points = [
            f"{format_metric(point.accuracy)} from {point.images}" for point in self.learning_curve
        ]
        heading = metric_name[0].upper() + metric_name[1:]
        line = f"{heading} by the number of images: {', '.join(points)}."
        return [line] if len(points) > 1 else []

    def _plot_learning_curve(self) -> Plot:
        from depara.tasks.plots import plot_learning_curve

        return plot_learning_curve(
            {point.images: point.accuracy for point in self.learning_curve},
            self,
            unit="images fitted on",
            caption="Each fit is tested on the other training images. While the curve still "
            "rises, more labels would help.",
        )


def _build_capm_table(classes: tuple[str, ...], capm: CapmSummary) -> Table:
    nearest = [
        max((fraction, j) for j, fraction in enumerate(row) if j != i)
        for i, row in enumerate(capm.overlap)
    ]
    columns = {
        "class": classes,
        "units kept": [f"{fraction:.0%}" for fraction in capm.kept],
        "Sharpe gain": [f"{gain:+.2f}" for gain in capm.gain],
        "most like": [classes[j] for _, j in nearest],
        "overlap": [f"{fraction:.0%}" for fraction, _ in nearest],
    }
    return Table(columns, left_aligned=("class", "most like"))
