"""The report of ``depara verify``: agreement metrics, view and plot."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from pydantic import Field
from scipy import stats

from depara.commands.retrieval import Retrieval, count_relevant
from depara.core.arrays import Floats
from depara.core.records import Record
from depara.options.base import PrecisionChoice, TransferMode
from depara.reports.base import Report
from depara.reports.provenance import DataInfo, Failure, ProbeInfo
from depara.reports.view import Plot, Table, View
from depara.tasks import TASKS, Classification, Task
from depara_probes import TaskName

_MODE_DESCRIPTIONS = {
    "few-shot": "the multi-layer head on the frozen layers up to the row's",
    "linear": "a linear head on frozen features",
    "freeze": "freezing up to the layer and training the rest",
    "finetune": "fine-tuning the whole model",
}
_DENSE_MODE_DESCRIPTIONS = {
    "linear": "a small convolutional head on the frozen layer",
    "freeze": "freezing up to the layer, and training the rest under a small convolutional head",
    "finetune": "fine-tuning the whole model, under a small convolutional head on every stride",
}


class Outcome(Record):
    """One row of the ranking, with its transfer accuracy."""

    rank: int
    model: str
    layer: str
    score: float
    accuracy: float
    """Balanced accuracy between 0 and 1, or R² for regression."""
    accuracy_interval: tuple[float, float] | None = None
    """The 95% confidence interval. Null for a user-supplied accuracy."""
    tied: bool = False
    """Whether it is the most accurate row, or within the paired error of it."""
    negative_transfer: bool | None
    """Whether it is less accurate than the randomly initialized baseline."""


class Agreement(Record):
    """Score against accuracy. A correlation is null if either is the same for all rows."""

    spearman: float | None
    weighted_tau: float | None
    regret: float
    """The accuracy lost by taking the top pick rather than the true best."""
    retrieval: Retrieval


def compute_agreement(scores: Floats, accuracies: Floats) -> Agreement:
    """Compute rank correlations, retrieval metrics and the regret of the top-ranked row.

    Args:
        scores: (row_count,) ranking scores.
        accuracies: (row_count,) transfer accuracies.
    """
    order = np.argsort(-scores, kind="stable")
    top_count = count_relevant(len(accuracies))
    is_defined = np.ptp(scores) > 0 and np.ptp(accuracies) > 0
    return Agreement(
        spearman=float(stats.spearmanr(scores, accuracies).statistic) if is_defined else None,
        weighted_tau=float(stats.weightedtau(scores, accuracies).statistic) if is_defined else None,
        regret=float(accuracies.max() - accuracies[order[0]]),
        retrieval=Retrieval.from_relevance(
            (accuracies >= np.sort(accuracies)[-top_count])[order][None]
        ),
    )


def plot_outcomes(
    rows: Sequence[Outcome], scratch_accuracy: float | None, method: str, task: Task
) -> Plot:
    """Plot ranking score against transfer accuracy, with a line at ``scratch_accuracy``."""
    from matplotlib.ticker import FuncFormatter

    from depara.reports.plotting import (
        BLUE,
        GRAY,
        MUTED_COLOR,
        RED,
        create_figure,
        plot_ranked_points,
        to_svg_url,
    )

    figure, axes = create_figure()
    colors = [RED if row.negative_transfer else BLUE if row is rows[0] else GRAY for row in rows]
    plot_ranked_points(axes, [(r.score, r.accuracy) for r in rows], [r.rank for r in rows], colors)
    if scratch_accuracy is not None:
        axes.axhline(scratch_accuracy, color=MUTED_COLOR, linestyle="--", linewidth=1)
        axes.annotate(
            "from scratch",
            (1, scratch_accuracy),
            xycoords=("axes fraction", "data"),
            ha="right",
            va="bottom",
        )
    axes.set(xlabel=f"{method} score", ylabel=task.heading)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: task.format_metric(value)))
    note = " Red marks negative transfer." if any(row.negative_transfer for row in rows) else ""
    return Plot("Score against accuracy", f"Dots carry their rank.{note}", to_svg_url(figure))


class VerifySettings(Record):
    """How the candidates were transferred."""

    mode: TransferMode
    task: TaskName
    images: int
    epochs: int | None
    """Null for the default of each model's recipe."""
    precision: PrecisionChoice = "float32"


class VerifyReport(Report):
    """Ranking scores and transfer accuracies. Transfer fields are null for user-supplied ones."""

    command: Literal["verify"] = "verify"
    method: str
    agreement: Agreement
    rows: list[Outcome]
    scratch_model: str | None
    """The model whose architecture was also transferred with random weights."""
    scratch_accuracy: float | None
    chance: float | None = None
    failed: list[Failure] = Field(default_factory=list)
    settings: VerifySettings | None = None
    data: DataInfo | None = None
    trained: int | None = None
    """The number of training images of each head or network."""
    tested: int | None = None
    """The number of held-out images behind each accuracy."""
    probe: ProbeInfo | None = None

    dataframe_field = "rows"

    @property
    def task(self) -> Task:
        """The task that defines the accuracy metric."""
        return TASKS[self.settings.task]() if self.settings else Classification()

    def build_plots(self) -> Iterator[Plot]:
        yield plot_outcomes(self.rows, self.scratch_accuracy, self.method, self.task)
        yield self.agreement.retrieval.build_plot()

    def build_view(self) -> View:
        settings = self.settings
        agreement = self.agreement
        format_value = self.task.format_metric
        rows = [
            (
                str(r.rank),
                r.model,
                r.layer,
                f"{r.score:.3f}",
                self._format_accuracy(r),
                "!" if r.negative_transfer else "",
            )
            for r in self.rows
        ]
        if self.scratch_accuracy is not None:
            rows.append(
                (
                    "",
                    str(self.scratch_model),
                    "from scratch",
                    "",
                    format_value(self.scratch_accuracy),
                    "",
                )
            )
        headings = "#", "model", "layer", "score", self.task.heading, ""
        columns = dict(zip(headings, zip(*rows, strict=True), strict=True))
        context = "The accuracies are those that you gave."
        if settings and self.chance is not None:
            modes = _DENSE_MODE_DESCRIPTIONS if self.task.is_dense else _MODE_DESCRIPTIONS
            context = (
                f"Transfer by {modes[settings.mode]}, trained on {self.trained} images and "
                f"tested on {self.tested} that the ranking did not use. "
                f"Chance is {format_value(self.chance)}."
            )
        notes = []
        if any(row.negative_transfer for row in self.rows):
            notes.append("! marks negative transfer: it is less accurate than random weights.")
        if settings:
            notes.append("Brackets hold the 95% interval. Rows within the paired error are tied.")
        if self.failed:
            reasons = " ".join(f"{failure.model}: {failure.reason}" for failure in self.failed)
            notes.append(f"Failed: {reasons}")
        correlation = "Scores or accuracies are all equal, so there is no correlation."
        if agreement.spearman is not None:
            correlation = (
                f"Spearman {agreement.spearman:.3f}, weighted τ {agreement.weighted_tau:.3f}."
            )
        regret = self.task.format_difference(agreement.regret)
        verdict = (
            f"loses {regret} to the most accurate row"
            if agreement.regret
            else "was the most accurate"
        )
        recommendation = self._format_recommendation()
        first_rank = self.rows[0].rank
        subject = (
            "The ranking's top pick"
            if first_rank == 1
            else f"The ranking's top pick was not measured. Its row {first_rank}"
        )
        return View(
            title=f"The {self.method} ranking against real transfer",
            context=[context, *(self.data.format_lines() if self.data else ())],
            tables=[
                Table(columns, left_aligned=("model", "layer"), wrap_after="model"),
                agreement.retrieval.build_table(),
            ],
            notes=notes,
            conclusion=f"{recommendation} {subject} {verdict}. {correlation}",
        )

    def _format_accuracy(self, row: Outcome) -> str:
        interval = row.accuracy_interval
        return (
            self.task.format_estimate(row.accuracy, interval)
            if interval
            else self.task.format_metric(row.accuracy)
        )

    def _format_recommendation(self) -> str:
        """Recommend the best-ranked row that is statistically tied with the most accurate one."""
        recommended = next((row for row in self.rows if row.tied), self.rows[0])
        if recommended.accuracy_interval and recommended.accuracy_interval[0] <= (self.chance or 0):
            return "No candidate is clearly better than chance."
        is_finetuned = self.settings and self.settings.mode == "finetune"
        layer_suffix = "" if is_finetuned else f" at {recommended.layer}"
        accuracy = self._format_accuracy(recommended)
        return f"Take {recommended.model}{layer_suffix}: its {self.task.metric} is {accuracy}."
