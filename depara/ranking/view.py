"""The tables and notes of a ranking, for the terminal, Markdown and HTML."""

from collections.abc import Iterator, Sequence

from depara.errors import format_truncated_list
from depara.models.catalog import is_noncommercial
from depara.ranking.feature_code import generate_feature_code
from depara.ranking.finetune_view import build_finetune_columns, build_finetune_notes
from depara.ranking.recommendation import (
    build_conclusion,
    build_next_command,
    format_layer_name,
    is_unrelated,
)
from depara.ranking.records import Comparison, FrontPoint, Ranking, Row, Settings
from depara.reports.view import Table, View, format_count
from depara.scores import SCORES
from depara.tasks import Task
from depara_probes import BUILT_IN

_DOMINANT_GROUP_FRACTION = 1 / 3
_MAX_FRONT_ROWS = 8
_RUNTIME_DESCRIPTIONS = {
    "onnx": "in ONNX Runtime on one thread, estimated except for the winner",
    "torch": "in PyTorch",
}


def build_stride_tables(report: Ranking) -> Iterator[Table]:
    """Yield the table of strides, unless all layers have one stride, as in a plain ViT."""
    choices = report.strides
    if len(choices) > 1:
        columns = {
            "stride": [str(choice.stride) for choice in choices],
            "layer": [choice.layer for choice in choices],
            "score": [f"{choice.score:.3f}" for choice in choices],
        }
        yield Table(columns, ("layer",), f"The best layer of {choices[0].model} at each stride")


def format_model_label(report: Ranking, model: str) -> str:
    """Return a model's label, with † appended if its license forbids commercial use."""
    return f"{model} †" if is_noncommercial(report.licenses.get(model)) else model


def build_cost_columns(rows: Sequence[Row | FrontPoint]) -> dict[str, Sequence[str]]:
    """Build the columns of parameters, MACs and, if it was measured, latency."""
    columns: dict[str, Sequence[str]] = {
        "params": [format_count(row.parameters) for row in rows],
        "MACs": [format_count(row.macs) for row in rows],
    }
    if rows[0].latency_ms:
        columns["ms"] = [f"{row.latency_ms:.1f}" for row in rows]
    return columns


def _build_front_table(report: Ranking) -> Table:
    """Build the table of the Pareto front's most accurate points, best first."""
    front = report.front[::-1][:_MAX_FRONT_ROWS]
    columns: dict[str, Sequence[str]] = {
        "model": [format_model_label(report, point.model) for point in front],
        "layer": [point.layer for point in front],
    }
    if not report.ranks_classifiers:
        columns["score"] = [f"{point.score:.3f}" for point in front]
    columns |= _build_accuracy_columns(report, front) | build_cost_columns(front)
    title = f"The best at each cost, within {report.settings.budget}"
    if report.ranks_classifiers:
        title += f". {_describe_classifier_columns(report)}"
    return Table(columns, ("model", "layer"), title, wrap_after="model")


def _build_accuracy_columns(
    report: Ranking, rows: Sequence[Row | FrontPoint]
) -> dict[str, Sequence[str]]:
    task = report.task
    cells = [
        task.format_estimate(row.accuracy, row.accuracy_interval)
        for row in rows
        if task and row.accuracy is not None and row.accuracy_interval
    ]
    return {task.ranked_heading: cells} if task and cells else {}


def _has_pareto_table(report: Ranking) -> bool:
    """Return whether the Pareto front stands in for the table of all the rows."""
    has_row_per_model = report.command == "rank-models" and report.settings.layers != "all"
    return bool(report.front) and has_row_per_model and not report.race


def build_view(report: Ranking) -> View:
    """Build the view that the terminal, Markdown and HTML renderers display."""
    rows = report.ranking
    ranks_layers = report.command == "select-layer"
    subject = f"Layers of {next(iter(report.models), 'the model')}" if ranks_layers else "Models"
    is_pooled = rows and not (report.strides or report.race)
    criterion = f"by {report.settings.method}"
    if report.race or report.ranks_classifiers:
        criterion = "for fine-tuning" if report.race else "as frozen classifiers"
    build_table = _build_front_table if _has_pareto_table(report) else _build_ranking_table
    comparisons = list(_describe_comparisons(report))
    if report.ranks_classifiers:  # the table's title explains its columns
        notes = comparisons
    else:
        notes = [" ".join(_describe_columns(report)), " ".join(comparisons)]
    notes.append(" ".join(_describe_caveats(report)))
    return View(
        title=f"{subject}, ranked {criterion} on {report.probe.count} images",
        context=list(_describe_context(report)),
        tables=[build_table(report), *build_stride_tables(report)] if rows else [],
        notes=list(filter(None, notes)),
        conclusion=build_conclusion(report),
        next_command=build_next_command(report),
        code=generate_feature_code(report, rows[0])
        if is_pooled and not is_unrelated(report)
        else "",
    )


def _describe_context(report: Ranking) -> Iterator[str]:
    yield _describe_target(report)
    yield from report.data.format_lines() if report.data else ()
    if report.probe.source == BUILT_IN:
        yield "The images are the built-in photographs; to use your own, add --probe DIR."


def _describe_target(report: Ranking) -> str:
    target = report.target
    if target.kind == "reference":
        return (
            f"No target given, so the reference encoder {target.model} is the target; "
            "to rank for your own task, add --target-data DIR or --target MODEL."
        )
    if not report.task:
        return f"Target: {target.model} at {target.layer}."
    source = "memory" if report.probe.source == "in memory" else report.probe.source
    task = report.task
    description = task.describe_labels(source)
    if task.is_exclusive:
        description += f"; chance is {task.format_metric(target.chance or task.chance)}"
    return f"Target: {description}."


def _select_table_rows(report: Ranking) -> Sequence[Row]:
    """Return every row or, after training under a budget, the trained ones and the front's best."""
    if not (report.race and report.front):
        return report.ranking
    front_models = {point.model for point in report.front[-_MAX_FRONT_ROWS:]}
    return [row for row in report.ranking if row.epochs or row.model in front_models]


def _build_ranking_table(report: Ranking) -> Table:
    rows = _select_table_rows(report)
    columns: dict[str, Sequence[str]] = {
        "#": [f"={row.rank}" if row.tied and row.rank > 1 else str(row.rank) for row in rows]
    }
    if report.command == "rank-models":
        columns["model"] = [
            format_model_label(report, row.model) + (" *" if row.related else "") for row in rows
        ]
    columns["layer"] = [format_layer_name(row) for row in rows]
    if report.strides:
        columns["stride"] = [str(row.stride) for row in rows]
    if not report.ranks_classifiers:
        columns["score"] = [f"{row.score:.3f} ±{row.interval[1] - row.score:.3f}" for row in rows]
    if report.settings.method == "depara":
        columns["node"] = [f"{row.node:.3f}" for row in rows]
        columns["edge"] = [f"{row.edge:.3f}" for row in rows]
    task = report.task
    if task and report.race:
        columns |= build_finetune_columns(rows, task)
        if not (report.settings.budget or report.race.layer):
            del columns["layer"]
    else:
        columns |= _build_accuracy_columns(report, rows)
    if report.ranks_classifiers and len({row.images for row in rows}) > 1:
        columns["images"] = [str(row.images) for row in rows]
    columns |= build_cost_columns(rows)
    if report.command == "rank-models" and report.target.kind == "reference":
        reference_row = {
            "model": report.target.model,
            "layer": report.target.layer,
            "score": "reference",
        }
        columns = {name: [reference_row.get(name) or "", *cells] for name, cells in columns.items()}
    title = _describe_classifier_columns(report) if report.ranks_classifiers else ""
    return Table(columns, ("model", "layer"), title, wrap_after="model")


def _describe_classifier_columns(report: Ranking) -> str:
    description = f"Cross-validated {report.target.metric}, with its 95% interval"
    if report.settings.runtime:
        description += f"; ms {_RUNTIME_DESCRIPTIONS[report.settings.runtime]}"
    if not _has_pareto_table(report) and any(row.tied for row in report.ranking[1:]):
        description += "; = marks a tie with the best"
    return description


def _describe_score_scale(settings: Settings) -> str:
    weight = settings.lambda_ or 0
    formula = f"node + {weight:g} × edge"
    if "aligned" not in (settings.nodes, settings.edges):
        return f"The score is {formula}; the target's own graph scores {1 + weight:g}."
    return f"The score is ({formula}) / {1 + weight:g}: 1 is the target itself, and 0 is unrelated."


def _describe_columns(report: Ranking) -> Iterator[str]:
    """Yield the sentences that explain a table of single layers, or of trained models."""
    rows = report.ranking
    settings = report.settings
    task = report.task
    if not rows:
        return
    if report.race and task:
        yield from build_finetune_notes(report, report.race, task)
    else:
        yield from _describe_layer_score(report)
    if not _has_pareto_table(report):
        if any(row.tied for row in rows[1:]):
            yield "= marks a tie with the best."
        if report.command == "rank-models" and any(row.related for row in rows):
            yield "* is a relative of the target, which favors it."
        if settings.budget:
            yield f"Only layers within the budget of {settings.budget} are ranked."
    if settings.runtime:
        yield f"ms is the latency {_RUNTIME_DESCRIPTIONS[settings.runtime]}."


def _describe_layer_score(report: Ranking) -> Iterator[str]:
    settings = report.settings
    task = report.task
    if settings.method == "depara":
        yield _describe_score_scale(settings)
    elif settings.intent == "freeze":
        yield "Score: how well the layer predicts the labels, minus a penalty for what is frozen."
    elif settings.method in SCORES:
        summary = SCORES[settings.method].summary.partition(".")[0]
        yield f"Score: {summary[0].lower()}{summary[1:]}."
    if not _has_pareto_table(report):
        yield "± is the 95% interval over images."
    if task and report.ranking[0].accuracy is not None:
        yield task.estimate_note
        if task.is_dense:
            chance = task.format_metric(report.target.chance or 0)
            yield f"Chance is up to {chance}, by a head that knows only where in the image it is."
        yield "This ranking is for a frozen model."


def _describe_comparisons(report: Ranking) -> Iterator[str]:
    """Yield the sentences on the baseline, the best pair, and the cost of the budget."""
    task = report.task
    if not (task and report.ranking) or is_unrelated(report):
        return
    subject = "The best frozen classifier" if report.race else "The winner"
    if report.baseline:
        head = "ridge" if report.settings.task == "regression" else "logistic"
        size = report.models[report.baseline.model].preprocessing.size
        yield (
            f"Baseline: DINOv2-S at {size} px with {head} regression gets "
            f"{task.format_metric(report.baseline.accuracy)}. "
            f"{subject} {_describe_difference(report.baseline, task)}."
        )
    if report.unconstrained:
        yield (
            f"Without the budget, {report.unconstrained.model} gets "
            f"{task.format_metric(report.unconstrained.accuracy)}. "
            f"{subject} {_describe_difference(report.unconstrained, task)}."
        )
    pair = report.pair
    if pair and not report.race:
        is_saved = report.out and len(report.out.models) > 1
        is_better = pair.accuracy > (report.ranking[0].accuracy or 0)
        yield (
            f"Pair: {' + '.join(pair.models)} gets "
            f"{task.format_estimate(pair.accuracy, pair.accuracy_interval)} for "
            f"{format_count(pair.macs)} MACs"
            f"{'; --backbones 2 saves it' if is_better and not is_saved else ''}."
        )


def _describe_difference(comparison: Comparison, task: Task) -> str:
    """Describe the winner's paired difference from ``comparison``, as a predicate."""
    low, high = comparison.difference_interval
    difference = task.format_difference(abs(comparison.difference))
    margin = task.format_difference((high - low) / 2)
    if low > 0:
        return f"beats it by {difference} (± {margin})"
    if high < 0:
        return f"loses to it by {difference} (± {margin})"
    direction = "ahead" if comparison.difference > 0 else "behind"
    if not comparison.difference:
        return f"ties with it (± {margin})"
    return f"is {difference} {direction}, which is within the error (± {margin})"


def _describe_caveats(report: Ranking) -> Iterator[str]:
    """Yield the sentences on the models that were left out, and on what limits the result."""
    for failure in report.failed:
        yield f"Failed: {failure.model}: {failure.reason}"
    if report.skipped:
        names = format_truncated_list([failure.model for failure in report.skipped])
        yield f"Skipped, as the download failed: {names}."
    if report.dropped:
        yield f"Pruned, over the budget or out of time: {len(report.dropped)}, listed by --json."
    if report.target.untested:
        yield (
            f"Not tested: {format_truncated_list(report.target.untested)}. A class that is one "
            "group is fitted, but no figure counts it. Add a second group of it."
        )
    elif report.target.max_group_fraction > _DOMINANT_GROUP_FRACTION:
        yield (
            f"One group has {report.target.max_group_fraction:.0%} of the images, and counts as "
            "one observation in the intervals. Add other groups, or keep fewer of its images."
        )
    if report.cut_short:
        yield "The time ran out before one model was scored in full. Raise --time-limit."
    elif report.has_unused_images:
        yield "The time ran out before the winner could use all the images. Raise --time-limit."
    for model, license in report.licenses.items():
        if is_noncommercial(license):
            yield f"† The license of {model}, {license}, forbids commercial use."
    for label, info in report.models.items():
        yield from info.describe_assumptions(label)
        if info.seen:
            yield f"{label} was trained on {info.seen} of these images, which inflates its score."
    if report.reference:
        yield (
            f"Reference, not ranked: {format_truncated_list(report.reference)} "
            "(the target's own weights)."
        )
    if report.probe.count > report.settings.images:
        yield f"The sample was raised to {report.probe.count} images, to have 2 of each class."
