"""The report of ``train``."""

from typing import Literal

from pydantic import Field

from depara.core.records import Record
from depara.models.catalog import is_noncommercial
from depara.reports.view import Plot, Table, View
from depara.storage.manifests import CandidateName, EpochResult, TrainSettings
from depara.tasks import Task
from depara.tasks.evaluation import HeldOutReport, get_presenter

_DISPLAYED_EPOCH_COUNT = 10
_DESCRIPTIONS: dict[CandidateName, str] = {
    "frozen": "the frozen classifier",
    "tuned": "the fine-tuned classifier",
    "student": "the distilled student",
}


class FrozenComparison(Record):
    """A ``few-shot`` classifier on the frozen backbone, tested on the same images."""

    accuracy: float
    gain: float
    """The kept classifier's metric minus the frozen one's. It is 0 if the frozen one was kept."""
    is_clear: bool
    """Whether that gain exceeds the paired error."""
    images: int
    """The number of images that it was fitted on."""

    def format_comparison(self, task: Task) -> str:
        """Compare a trained classifier with the frozen one, in the metric of ``task``."""
        if not self.gain:
            return "The frozen classifier gets the same."
        direction = "less" if self.gain > 0 else "more"
        qualifier = ", which is within the error" if self.gain > 0 and not self.is_clear else ""
        return (
            f"The frozen classifier gets {task.format_metric(self.accuracy)}: "
            f"{task.format_difference(abs(self.gain))} {direction}{qualifier}."
        )


class CandidateResult(Record):
    """A classifier that the run could keep."""

    name: CandidateName
    """``frozen`` has the initial backbone, ``tuned`` learned from the labels, and ``student`` also
    from the teacher."""
    validation_accuracy: float | None
    validation_correlation: float | None = None
    """The correlation of the outputs with the labels, where that decides instead of accuracy."""
    accuracy: float | None
    """On the test images, which take no part in the choice."""


def describe_choice(kept: CandidateName, validation_count: int) -> str:
    """State which candidate the validation images chose."""
    if not validation_count:
        return f"Kept {_DESCRIPTIONS[kept]}: there are too few images to validate another."
    reason = "training did not improve on it" if kept == "frozen" else "it is the best"
    return f"Kept {_DESCRIPTIONS[kept]}: {reason} on {validation_count} validation images."


class TrainReport(HeldOutReport):
    """A finished training run, and the held-out metrics of the classifier that it kept."""

    command: Literal["train"] = "train"
    settings: TrainSettings
    history: tuple[EpochResult, ...]
    """Each epoch's loss, and its linear head's metric on the validation or else the test images."""
    validated: int = 0
    """The number of validation images, which choose and calibrate the classifier."""
    withheld: int = 0
    """Without a held-out split, the number of images that were set aside to test on."""
    unlabeled: int = 0
    """The number of ``--probe`` images that the teacher labeled."""
    kept: CandidateName = "tuned"
    candidates: tuple[CandidateResult, ...] = ()
    frozen: FrozenComparison | None = None
    """Null for training from scratch, and with too few images."""
    licenses: dict[str, str] = Field(default_factory=dict)
    """The license of the backbone's pretrained weights, by model name, where it is known."""

    dataframe_field = "history"

    def build_view(self) -> View:
        settings = self.settings
        presenter = get_presenter(self.task)
        context = self._describe_training_set()
        if settings.teacher:
            context += f" and {self.unlabeled} unlabeled images, with a teacher"
        if settings.freeze_to:
            context += f", frozen up to {settings.freeze_to}"
        if not settings.recipe.flip:
            context += ", without flips"
        if settings.scion:
            context += f", with {settings.scion} grafting"
        sentences = [presenter.format_conclusion(self, "held-out images")]
        if settings.keep == "best":
            sentences.insert(0, describe_choice(self.kept, self.validated))
        if self.frozen and self.kept != "frozen":
            sentences.append(self.frozen.format_comparison(self.task_definition))
        license_lines = [
            f"The license of {model}, {license}, forbids commercial use."
            for model, license in self.licenses.items()
            if is_noncommercial(license)
        ]
        notes = list(presenter.iter_notes(self))
        if self.withheld:
            notes.append(
                f"{self.withheld} images were set aside to test on. To fit on them too, give "
                "--test, or run `depara rank-models MODEL --intent finetune` with --out."
            )
        return View(
            title=f"Training of {self.model}",
            context=[*self._format_data_lines(), f"Trained on {context}.", *license_lines],
            tables=[self._build_training_table(), presenter.build_summary_table(self)],
            notes=notes,
            next_command=self.next_command,
            conclusion=" ".join(sentences),
        )

    def _build_training_table(self) -> Table:
        """Tabulate the candidates or, where there was no choice, a sample of the epochs."""
        task = self.task_definition
        if self.settings.keep == "best" and self.validated:
            columns: dict[str, list[str]] = {
                "classifier": [candidate.name for candidate in self.candidates],
                f"validation {task.heading}": [
                    task.format_metric(candidate.validation_accuracy or 0)
                    for candidate in self.candidates
                ],
            }
            correlations = [candidate.validation_correlation for candidate in self.candidates]
            if None not in correlations:
                columns["correlation with labels"] = [f"{value:.3f}" for value in correlations]
            columns["kept"] = ["yes" if x.name == self.kept else "" for x in self.candidates]
            return Table(columns, left_aligned=("classifier",))
        epoch_count = len(self.history)
        epochs = range(epoch_count, 0, -max(1, epoch_count // _DISPLAYED_EPOCH_COUNT))[::-1]
        results = [self.history[epoch - 1] for epoch in epochs]
        subset = "validation" if self.validated else "held-out"
        return Table(
            {
                "epoch": [str(epoch) for epoch in epochs],
                "loss": [f"{result.loss:.3f}" for result in results],
                f"{subset} {task.heading}": [task.format_metric(x.accuracy) for x in results],
            }
        )

    def _plot_learning_curve(self) -> Plot:
        from depara.tasks.plots import plot_learning_curve

        return plot_learning_curve(
            {epoch: result.accuracy for epoch, result in enumerate(self.history, start=1)},
            self,
            unit="epoch",
            caption="The linear head after each epoch. Only the last epoch is a candidate.",
        )
