"""The columns, notes and conclusion of a ranking with ``--intent finetune``."""

from collections.abc import Iterator, Sequence

from depara.errors import format_truncated_list
from depara.ranking.records import RaceInfo, Ranking, Row
from depara.tasks import Task


def build_finetune_columns(rows: Sequence[Row], task: Task) -> dict[str, Sequence[str]]:
    """Build the columns of the accuracy after training, the epochs, and the frozen accuracy."""
    return {
        task.heading: [
            task.format_estimate(row.accuracy or 0, row.accuracy_interval)
            if row.accuracy_interval
            else task.format_metric(row.accuracy or 0)
            for row in rows
        ],
        "trained": [_format_epochs(row.epochs) if row.epochs else "no" for row in rows],
        "frozen": [task.format_metric(row.frozen_accuracy or 0) for row in rows],
    }


def build_finetune_notes(report: Ranking, race: RaceInfo, task: Task) -> Iterator[str]:
    """Yield the notes on the columns of :func:`build_finetune_columns`, and on the teacher."""
    if report.front:
        yield "The table has the trained models, and the best frozen one at each cost."
    if report.settings.budget and not report.unconstrained:
        yield "There was no teacher: no model was scored in full without the budget."
    if race.accuracy and race.validated:
        yield (
            f"A trained model's {task.metric} is its frozen one, plus the gain from training on "
            f"{race.trained} images, measured on {race.validated} others and shrunk by its error."
        )


def build_finetune_conclusion(report: Ranking, race: RaceInfo, task: Task) -> str:
    """Return which model to use, whether training improved it, and its expected accuracy."""
    best, *others = report.ranking
    name = f"{best.model} cut at {race.layer}" if race.layer else best.model
    metric = f"{task.metric} is {task.format_metric(best.accuracy or 0)}"
    if not best.epochs:
        sentence = f"No training finished. The best frozen model is {name}, whose {metric}."
    elif race.kept == "frozen":
        sentence = f"Use {name} frozen: training did not improve on it. Its {metric}."
    else:
        verb = "Distill into" if race.kept == "student" else "Fine-tune"
        frozen = task.format_metric(best.frozen_accuracy or 0)
        sentence = f"{verb} {name}. Its {metric}; frozen, {frozen}."
    seen_count = report.models[best.model].seen
    if seen_count:
        sentence += f" That is inflated: it was trained on {seen_count} of these images."
    tied = [row.model for row in others if row.tied]
    if tied:
        sentence += f" Frozen, it ties with {format_truncated_list(tied)}."
    return sentence


def describe_trained_directory(report: Ranking, race: RaceInfo, task: Task) -> str:
    """Describe the state of the ``--out`` directory, or return "" if there is none."""
    output = race.out
    if not output:
        return ""
    if not output.is_finished:
        progress = f"after {_format_epochs(output.epochs)}" if output.epochs else "in epoch 1"
        remedy = "once the failure is fixed" if report.failed else "with a longer --time-limit"
        return (
            f"{output.folder} holds the frozen classifier, because training stopped {progress}. "
            f"To resume it, repeat the command {remedy}."
        )
    sentences = [f"Saved in {output.folder}."]
    if output.accuracy and output.accuracy != race.accuracy:
        accuracy = task.format_estimate(output.accuracy.value, output.accuracy.interval)
        sentences += [f"On the held-out split, its {task.metric} is {accuracy}.", output.verdict]
    if output.usual_epochs:
        sentences.append(f"Without the time limit it would train for {output.usual_epochs} epochs.")
    return " ".join(sentences)


def _format_epochs(count: int) -> str:
    return f"{count} epochs" if count > 1 else f"{count} epoch"
