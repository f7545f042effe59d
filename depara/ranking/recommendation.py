"""What a ranking recommends: its conclusion and the next command."""

import re
from dataclasses import replace
from typing import get_args

from depara.core.arguments import format_command_line
from depara.core.files import find_unused_path
from depara.core.model_spec import parse_spec
from depara.errors import format_truncated_list
from depara.options.base import HeadTask, format_flags, get_declared_options
from depara.options.common import MAX_IMAGES, ResizeOptions, RuntimeOptions, SampleOptions
from depara.ranking.budget import Budget
from depara.ranking.finetune_view import build_finetune_conclusion, describe_trained_directory
from depara.ranking.records import Ranking, Row, Settings
from depara.ranking.zoo import DEFAULT_ZOO
from depara.reports.next_steps import format_classifier_name
from depara.scores import SCORES
from depara.scores.registry import create_score, get_score_parameters
from depara.scores.ridge import compute_freeze_penalty
from depara.tasks import Task
from depara_probes import (
    BUILT_IN,
    BUILT_IN_IMAGE_COUNT,
    format_pixel_range,
)

_MIN_MARGINS_ABOVE_BASELINE = 2.5
"""The margins of error by which the best row must exceed an unrelated model. It is above 1 because
that row is the maximum over many layers, and a margin omits the error of fitting the readout."""
_TIEBREAK_IMAGE_FACTOR = 4  # halves the width of the intervals
_MAX_NAMED_TIES = 4
_MAX_COMMAND_MODELS = 8  # keeps a suggested command readable


def is_unrelated(report: Ranking) -> bool:
    """Return whether the best row fails to score significantly above chance."""
    best = report.ranking[0]
    settings = report.settings
    if report.task:
        return report.is_at_chance
    description = SCORES.get(settings.method)
    if not (description and description.is_zero_if_unrelated):
        return False
    # Any two maps of absolute values correlate, so that node term is not evidence.
    baseline = (best.node or 0) if settings.nodes == "abs" else 0
    if settings.method == "depara" and settings.edges == "aligned":
        baseline /= 1 + (settings.lambda_ or 0)
    return best.score - baseline <= _MIN_MARGINS_ABOVE_BASELINE * (best.interval[1] - best.score)


def is_mostly_tied(report: Ranking) -> bool:
    """Return whether more than half of the other candidates tie with the best.

    Dropped models count as not tied, since pruning leaves only the close ones in the ranking.
    """
    others = report.ranking[1:]
    return 2 * sum(row.tied for row in others) > len(others) + len(report.dropped)


def has_more_images(report: Ranking) -> bool:
    """Return whether a larger ``--images`` may sample more images."""
    probe = report.probe
    limit = BUILT_IN_IMAGE_COUNT if probe.source == BUILT_IN else MAX_IMAGES
    return report.settings.images <= probe.count < limit


def build_conclusion(report: Ranking) -> str:
    """Return the recommendation or, if the ranking is inconclusive, how to resolve it."""
    if not report.ranking:
        return "Nothing was ranked."
    race = report.race
    task = report.task
    if race and task:
        advice = (
            _build_recommendation(report)
            if is_unrelated(report)
            else build_finetune_conclusion(report, race, task)
        )
        return f"{advice} {describe_trained_directory(report, race, task)}".strip()
    if report.ranks_classifiers and task:
        advice = (
            _build_recommendation(report)
            if is_unrelated(report)
            else _describe_winner(report, task)
        )
        return f"{advice} {_describe_saved_classifier(report)}".strip()
    return f"{_build_recommendation(report)} {_describe_alternative_layer(report)}".strip()


def _describe_winner(report: Ranking, task: Task) -> str:
    """Name the best classifier with its accuracy and interval, and the models that tie with it."""
    best, *others = report.ranking
    low, high = map(task.format_metric, best.accuracy_interval or (0, 0))
    sentence = (
        f"Best: {best.model}, with {report.target.metric} {task.format_metric(best.accuracy or 0)} "
        f"(95% interval {low} to {high})."
    )
    # Under a budget the table is the Pareto front, which omits tied rows that cost more.
    front_models = {point.model for point in report.front}
    tied = [
        row.model for row in others if row.tied and (not front_models or row.model in front_models)
    ]
    if tied:
        sentence += f" It ties with {format_truncated_list(tied, _MAX_NAMED_TIES)}."
    return sentence


def _describe_saved_classifier(report: Ranking) -> str:
    saved = report.out
    if not saved:
        return ""
    subject = "the classifier"
    if report.pair and report.task and len(saved.models) > 1:
        estimate = report.task.format_estimate(report.pair.accuracy, report.pair.accuracy_interval)
        subject = f"the pair instead, with {estimate}"
    sentence = f"{saved.directory} holds {subject}, fitted on {saved.images} images."
    if saved.latency_ms:
        sentence += f" It takes {saved.latency_ms:.3g} ms."
    return sentence


def _build_recommendation(report: Ranking) -> str:
    best = report.ranking[0]
    image_count = report.probe.count
    if is_unrelated(report):
        if report.task:
            return (
                "Inconclusive: no candidate is clearly better than chance. "
                f"Check the labels. If they are right, {_describe_remedy(report)}."
            )
        return (
            f"Inconclusive: on these {image_count} images, no candidate is clearly better than a "
            "model unrelated to the target. Check the models' weights. If they are right, "
            f"{_describe_remedy(report)}."
        )
    tied = [row for row in report.ranking if row.tied]
    cheapest = min(tied, key=lambda row: row.macs, default=best)
    if is_mostly_tied(report):
        return (
            f"Inconclusive: {len(tied)} of the {len(report.ranking)} rows tie on these "
            f"{image_count} images. To settle it, {_describe_remedy(report)}. "
            "The cheapest of those "
            f"that tie is {_format_row_name(report, cheapest)}."
        )
    if report.settings.intent == "freeze":
        return f"Freeze up to {_format_row_name(report, best)}, and train the rest."
    sentence = _describe_best_row(report, best)
    if cheapest.macs < best.macs / 1.5:
        cost_fraction = cheapest.macs / best.macs
        sentence += (
            f" {_format_row_name(report, cheapest)} ties with it "
            f"at {cost_fraction:.0%} of the cost."
        )
    if len(report.strides) > 1:
        layers = ", ".join(choice.layer for choice in report.strides)
        sentence += f" For a U-Net or an FPN, take {layers}."
    return sentence


def _describe_alternative_layer(report: Ranking) -> str:
    """Name the best layer for the other intent: a linear head's often differs from freezing's."""
    settings = report.settings
    rows = report.ranking
    if report.command != "select-layer" or settings.method != "ridge" or report.strides:
        return ""
    if is_unrelated(report):
        return ""
    total_macs = max(row.macs for row in rows)
    sign = 1 if settings.intent == "freeze" else -1
    layer = format_layer_name(
        max(rows, key=lambda row: row.score + sign * compute_freeze_penalty(row.macs, total_macs))
    )
    if settings.intent == "freeze":
        return f"For a linear head on the frozen model, take {layer} instead."
    return f"To train the later layers instead, freeze up to {layer}."


def _describe_best_row(report: Ranking, best: Row) -> str:
    name = _format_row_name(report, best)
    if report.task:
        expected = f"{report.target.metric} near {report.task.format_metric(best.accuracy or 0)}"
        return f"Start from {name}: expect a {expected} with the model frozen."
    if report.target.kind == "reference":
        return f"Start from {name}, the candidate closest to the reference on these images."
    return f"{name} is most like the target, so it is the likeliest to transfer."


def _describe_remedy(report: Ranking) -> str:
    if has_more_images(report):
        return "rank on more images"
    if report.probe.source == BUILT_IN:
        return "give more images, of your own, with --probe"
    return "add images" if report.probe.count < MAX_IMAGES else "rank other candidates"


def _format_row_name(report: Ranking, row: Row) -> str:
    layer = format_layer_name(row)
    return layer if report.command == "select-layer" else f"{row.model} at {layer}"


def format_layer_name(row: Row) -> str:
    """Format a row's module path, followed by its conventional name if it has one."""
    return f"{row.layer} ({row.alias})" if row.alias else row.layer


def format_model_argument(report: Ranking, row: Row) -> str:
    """Format a row's model spec with its ``name=`` or ``layer=``; "" for an in-memory module."""
    spec_text = report.models[row.model].spec
    if not spec_text:
        return ""
    spec = parse_spec(spec_text)
    if row.model == spec_text or row.model.startswith(f"{spec_text},layer="):
        return row.model
    is_truncated = report.settings.layers == "best" and len(row.layers) == 1
    is_truncated = is_truncated or (report.ranks_classifiers and row.model != spec_text)
    if report.race and row is report.ranking[0]:
        spec = replace(spec, layer=report.race.layer)
    elif is_truncated:
        spec = replace(spec, layer=row.layer)
    return str(spec if set(row.model) & set(",=") else replace(spec, name=row.model))


def build_rerun_flags(report: Ranking, image_count: int) -> list[str] | None:
    """Build the flags that reproduce the report's target, images, score and budget.

    Args:
        report: The ranking to reproduce.
        image_count: The value of ``--images``.

    Returns:
        The arguments, or None if an input exists only in memory.
    """
    settings = report.settings
    target = report.target
    source = report.probe.source
    if source == "in memory" or settings.method not in SCORES:
        return None
    arguments = (
        [] if source == BUILT_IN else ["--target-data" if report.task else "--probe", source]
    )
    if target.kind == "model":
        if not (target.provenance and target.provenance.spec):
            return None
        arguments += [
            "--target",
            str(replace(parse_spec(target.provenance.spec), layer=target.layer)),
        ]
    default_score = create_score(
        settings.method, {"preset": settings.preset} if settings.preset else {}
    )
    score_options: dict[str, object] = {
        name: getattr(settings, name)
        for name in get_score_parameters(settings.method)
        if name != "intent"
    }
    if all(value in (None, getattr(default_score, name)) for name, value in score_options.items()):
        score_options = {"preset": settings.preset}
    defaults = {
        "method": "ridge" if report.task else "depara",
        "task": None if report.is_task_explicit else "classification",
    }
    defaults |= {
        name: declaration[1]
        for name, declaration in (
            get_declared_options(SampleOptions) | get_declared_options(RuntimeOptions)
        ).items()
    }
    other_options = {
        name: value
        for name, value in (vars(settings) | {"images": image_count}).items()
        if name in defaults.keys() - get_declared_options(ResizeOptions).keys()
        and value != defaults[name]
    }
    if settings.intent in ("few-shot", "finetune"):
        other_options["images"] = None if image_count == MAX_IMAGES else image_count
    if settings.intent in ("freeze", "finetune"):
        other_options["intent"] = settings.intent
    z_score = score_options.pop("z_score", None)
    if z_score is not None:
        arguments.append("--z-score" if z_score else "--no-z-score")
    return [
        *arguments,
        *format_flags(**other_options, **score_options),
        *build_dataset_flags(report),
        *_build_budget_flags(settings),
    ]


def build_dataset_flags(report: Ranking) -> list[str]:
    """Build the flags that read the images as this run did, including how they are resized."""
    resize_flags = build_resize_flags(
        report, None if report.is_fit_explicit else report.settings.fit
    )
    return [*format_flags(**report.data.options if report.data else {}), *resize_flags]


def build_resize_flags(report: Ranking, default_fit: str | None) -> list[str]:
    """Build ``--fit``, unless it is ``default_fit``, and ``--pixel-range``, if it was set."""
    fit = report.settings.fit
    pixel_range = report.settings.pixel_range
    return format_flags(
        fit=None if fit == default_fit else fit,
        pixel_range=format_pixel_range(pixel_range) if pixel_range else None,
    )


def build_next_command(report: Ranking) -> str:
    """Build the command that breaks a tie, ranks the best model's layers, or adapts that model.

    Returns:
        The command; "" if the ranking is at chance, or an input exists only in memory.
    """
    if not report.ranking or is_unrelated(report):
        return ""
    best = report.ranking[0]
    settings = report.settings
    if report.ranks_classifiers or report.race:
        return _build_classifier_command(report)
    if is_mostly_tied(report):
        return _build_tiebreak_command(report)
    model = report.models[best.model].spec
    if not model:
        return ""
    truncated_spec = replace(parse_spec(model), layer=best.layer)
    stem = re.sub(r"\W+", "-", f"{_get_architecture(model)}-{best.layer}").strip("-")
    output_directory = find_unused_path(stem, "")
    is_trainable = settings.task in get_args(HeadTask) and report.probe.source != "in memory"
    is_default_task = settings.task == "classification" and not report.is_task_explicit
    task = None if is_default_task else settings.task
    data_flags = (
        *format_flags(data=report.probe.source, task=task, out=output_directory),
        *build_dataset_flags(report),
    )
    if settings.intent == "freeze":
        train_command = _format_command(
            "train", "--model", model, "--freeze-to", best.layer, *data_flags
        )
        return train_command if is_trainable else ""
    hides_strides = report.strides and settings.layers == "best" and not settings.budget
    hides_layers = settings.layers == "last" or hides_strides
    rerun_flags = build_rerun_flags(report, settings.images) if hides_layers else None
    if rerun_flags is not None:
        return _format_command("select-layer", "--model", model, *rerun_flags)
    if is_trainable:
        return _format_command("few-shot", "--model", str(truncated_spec), *data_flags)
    resize_flags = build_resize_flags(report, None if truncated_spec.run_directory else "crop")
    return _format_command(
        "export",
        *format_flags(model=truncated_spec, out=find_unused_path(stem, ".pt2")),
        *resize_flags,
    )


def _build_classifier_command(report: Ranking) -> str:
    """Build the command that saves the winner or, once it is saved, tests or exports it."""
    best = report.ranking[0]
    model = report.models[best.model].spec
    trained = report.race.out if report.race else None
    if not model or (trained and not trained.is_finished):
        return ""
    directory = trained.folder if trained else report.out and report.out.directory
    if not directory:  # a directory with the architecture's own name would shadow that model
        stem = f"{_get_architecture(model)}-classifier"
        return _build_saving_command(report, find_unused_path(stem, ""))
    directory = f"./{directory}" if directory.startswith("-") else directory
    spec = parse_spec(model)
    backbone = spec if spec.is_user_code else None
    data = report.data
    has_held_out_split = data and not {"test", "val"}.isdisjoint(data.splits)
    if data and has_held_out_split and report.probe.source != "in memory":
        flags = format_flags(data=report.probe.source, **data.options, model=backbone)
        return _format_command("evaluate", directory, *flags)
    output_path = find_unused_path(directory.rstrip("/\\"), ".onnx")
    name = format_classifier_name(directory, backbone, is_trained=bool(report.race))
    flags = format_flags(model=name, out=output_path)
    return _format_command("export", *flags)


def _build_saving_command(report: Ranking, output_directory: str) -> str:
    """Build the command that saves the winner. A student needs its teacher and its probe again."""
    unlabeled_source = report.race.unlabeled_source if report.race else None
    rerun_flags = build_rerun_flags(report, report.settings.images)
    models = _list_saving_candidates(report)
    if rerun_flags is None or not all(models) or unlabeled_source == "in memory":
        return ""
    output_flags = format_flags(probe=unlabeled_source, out=output_directory)
    return _format_command("rank-models", *filter(None, models), *rerun_flags, *output_flags)


def _list_saving_candidates(report: Ranking) -> list[str | None]:
    """List the model arguments of the command that saves the winner; none for the default zoo.

    A frozen winner is ranked with its competitors again, whose features are cached. Ranked alone,
    its estimate would have selection bias.
    """
    if report.race:
        winner = format_model_argument(report, report.ranking[0])
        return list(dict.fromkeys([winner, *report.race.teachers]))
    labels = {x.model for x in report.ranking} | {x.model for x in report.dropped}
    if labels | {x.model for x in report.skipped} == set(DEFAULT_ZOO):
        return []
    arguments = (format_model_argument(report, row) for row in report.ranking[:_MAX_COMMAND_MODELS])
    return list(filter(None, arguments))


def _build_budget_flags(settings: Settings) -> list[str]:
    budget = settings.budget or Budget()
    return format_flags(
        max_params=budget.parameters and _format_limit(budget.parameters),
        max_macs=budget.macs and _format_limit(budget.macs),
        max_latency=budget.latency_ms and f"{budget.latency_ms:g}ms",
        runtime="torch" if settings.runtime == "torch" else None,
    )


def _format_limit(count: float) -> str:
    return f"{count / 1e6:.12g}M"


def _build_tiebreak_command(report: Ranking) -> str:
    """Build the command that ranks the tied rows again on more images, or "" if there is none."""
    limit = BUILT_IN_IMAGE_COUNT if report.probe.source == BUILT_IN else MAX_IMAGES
    rerun_flags = build_rerun_flags(report, min(limit, _TIEBREAK_IMAGE_FACTOR * report.probe.count))
    tied = [row for row in report.ranking if row.tied]
    models = dict.fromkeys(format_model_argument(report, row) for row in tied)
    if (
        rerun_flags is None
        or "" in models
        or len(models) > _MAX_COMMAND_MODELS
        or not has_more_images(report)
    ):
        return ""
    if report.command == "select-layer":
        return _format_command("select-layer", "--model", *models, *rerun_flags)
    layers = None if report.settings.layers == "best" else report.settings.layers
    is_linear = report.settings.intent == "linear" and not (layers or report.strides)
    flags = format_flags(layers=layers, intent="linear" if is_linear else None)
    return _format_command("rank-models", *models, *flags, *rerun_flags)


def _get_architecture(model: str) -> str:
    """Return the architecture's name in the spec ``model``, as a file name."""
    name = parse_spec(model).model.rstrip("/").rpartition("/")[2].partition(".")[0]
    return re.sub(r"\W+", "-", name).strip("-") or "model"


def _format_command(*arguments: str) -> str:
    return format_command_line(["depara", *arguments])
