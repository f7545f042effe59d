"""The conditions that ``check`` tests on a ranking."""

from collections.abc import Iterator

import numpy as np

from depara.commands.check_report import Change, Condition
from depara.core.arrays import Floats
from depara.errors import DeparaError, format_truncated_list
from depara.options.deployment import CheckOptions
from depara.ranking.records import Row, find_model_rows
from depara.ranking.report import RankingReport
from depara.stats.resampling import compute_margin_of_error, is_significantly_greater

_DEVICE_TOLERANCE = 1e-3  # the score difference allowed between devices
_PRECISION_TOLERANCE_FRACTION = 0.1  # between precisions, as a fraction of the interval's width


def check_ranking(
    current: RankingReport, baseline: RankingReport | None, options: CheckOptions
) -> tuple[list[Condition], list[Change]]:
    """Return the evaluated conditions, and each candidate's score change from ``baseline``."""
    conditions = list(_check_thresholds(current, options))
    changes = []
    if baseline:
        _require_comparable(baseline, current)
        changes = _compute_score_changes(baseline, current, options.tolerance)
        conditions += _check_against_baseline(baseline, current, changes)
    return conditions, changes


def _check_thresholds(report: RankingReport, options: CheckOptions) -> Iterator[Condition]:
    best = options.best
    best_layer = options.best_layer
    min_score = options.min_score
    model = options.model
    rows = report.ranking
    failures = "; ".join(f"{failure.model}: {failure.reason}" for failure in report.failed)
    yield Condition(
        name="every model was ranked",
        met=bool(rows) and not failures,
        detail=failures or f"{len(rows)} ranked",
    )
    saved = report.race.out if report.race else None
    if saved and not saved.is_finished:
        yield Condition.from_unfinished_run(saved.folder)
    if not rows:
        return
    top_row = rows[0]
    if best is not None:
        met = top_row in find_model_rows(rows, best)
        yield Condition(name=f"the best model is {best}", met=met, detail=f"it is {top_row.model}")
    if best_layer is not None:
        met = top_row.layer == best_layer
        yield Condition(
            name=f"the best layer is {best_layer}", met=met, detail=f"it is {top_row.layer}"
        )
    if min_score is not None:
        row = next(iter(find_model_rows(rows, model)), None)
        yield Condition(
            name=f"{model or 'the best'} scores at least {min_score:g}",
            met=row is not None and row.score >= min_score,
            detail=f"it scores {row.score:.4f}" if row else "it is not in the ranking",
        )


def _require_comparable(before: RankingReport, after: RankingReport) -> None:
    def get_comparable_fields(report: RankingReport) -> dict[str, object]:
        target = report.target
        images = report.probe.images
        return {
            "command": report.command,
            **{f"setting '{key}'": value for key, value in report.settings.model_dump().items()},
            "model": report.command == "select-layer" and sorted(report.models),
            "probe": report.probe.digest,
            "labels or groups": ([image.label for image in images], report.probe.group_indices),
            "target": target.provenance
            and (target.provenance.digest, target.provenance.preprocessing, target.layer),
        }

    old = get_comparable_fields(before)
    new = get_comparable_fields(after)
    differing_keys = [key for key in old if old[key] != new[key]]
    if differing_keys:
        remedy = "Make both with the same options and name=, and pin the probe with --save-probe."
        if before.schema_version < after.schema_version:
            remedy = (
                f"The baseline is from depara {before.versions.get('depara')}, whose default score "
                "and built-in images were different. Make it again: with this version and the "
                f"baseline's models, run the same {before.command} command, and keep its --json."
            )
        raise DeparaError(
            "The reports cannot be compared: they differ in "
            f"{format_truncated_list(differing_keys)}. {remedy}"
        )


def _index_by_candidate(report: RankingReport) -> dict[str, Row]:
    """Index rows by candidate name. With one row per model, the layer is not part of the name."""
    if report.settings.layers != "all":
        return {row.model: row for row in report.ranking}
    if report.command == "select-layer":
        return {row.layer: row for row in report.ranking}
    return {f"{row.model} at {row.layer}": row for row in report.ranking}


def _pair_estimates(
    before: RankingReport, after: RankingReport
) -> Iterator[tuple[str, Floats | None, Floats | None]]:
    """Yield each candidate's name with its estimates before and after; None where it is absent.

    Damage to late layers only shifts a model's best layer, so each model is also compared at the
    baseline's best layer and at its last layer.
    """
    old = _index_by_candidate(before)
    new = _index_by_candidate(after)
    for name in new | old:
        previous = old.get(name)
        latest = new.get(name)
        yield (
            name,
            _get_estimates(previous) if previous else None,
            _get_estimates(latest) if latest else None,
        )
        if previous and latest and latest.layers:
            baseline_layers = {previous.layer: _get_estimates(previous)} | {
                layer: np.array(estimates) for layer, estimates in previous.layers.items()
            }
            for layer in dict.fromkeys([previous.layer, *list(previous.layers)[-1:]]):
                if not layer == previous.layer == latest.layer:
                    latest_estimates = (
                        np.array(latest.layers[layer]) if layer in latest.layers else None
                    )
                    yield f"{name} at {layer}", baseline_layers[layer], latest_estimates


def _compute_score_changes(
    before: RankingReport, after: RankingReport, tolerance: float | None
) -> list[Change]:
    candidates = _index_by_candidate(before).keys()

    def is_above(name: str, first: Floats, second: Floats) -> bool:
        margin = _get_precision_tolerance(before, after, first)
        if tolerance is not None:
            return bool(first[0] - second[0] > tolerance + margin)
        if len(first) != len(second):
            raise DeparaError("The reports cannot be compared: their replicates differ in number.")
        if name not in candidates:  # a fixed layer varies more across seeds than the best layer
            margin += compute_margin_of_error(first[1:])
        return is_significantly_greater(first, second, min_difference=_DEVICE_TOLERANCE + margin)

    def compute_change(name: str, old: Floats | None, new: Floats | None) -> Change:
        return Change(
            candidate=name,
            before=None if old is None else old[0],
            after=None if new is None else new[0],
            verdict="new" if old is None
            else "missing" if new is None
            else "dropped" if is_above(name, old, new)
            else "rose" if is_above(name, new, old)
            else "same",
        )  # fmt: skip

    return [compute_change(*comparison) for comparison in _pair_estimates(before, after)]


def _check_against_baseline(
    before: RankingReport, after: RankingReport, changes: list[Change]
) -> Iterator[Condition]:
    for name, verdict in (("none went missing", "missing"), ("no score dropped", "dropped")):
        failing_candidates = [change.candidate for change in changes if change.verdict == verdict]
        yield Condition(
            name=name, met=not failing_candidates, detail=format_truncated_list(failing_candidates)
        )
    old = _index_by_candidate(before)
    new = _index_by_candidate(after)
    if old and new:
        previous = next(iter(old))
        latest = next(iter(new))
        # A swap between statistically tied candidates is not a change of winner.
        is_unchanged = previous in new and not is_significantly_greater(
            _get_estimates(new[latest]),
            _get_estimates(new[previous]),
            _DEVICE_TOLERANCE
            + 2 * _get_precision_tolerance(before, after, _get_estimates(new[latest])),
        )
        detail = (
            f"it is still {latest}" if previous == latest else f"it was {previous}, and is {latest}"
        )
        tie = ", within the error" if is_unchanged and previous != latest else ""
        yield Condition(name="the winner has not changed", met=is_unchanged, detail=detail + tie)


def _get_precision_tolerance(
    before: RankingReport, after: RankingReport, estimates: Floats
) -> float:
    """Return the extra tolerance for reports whose models or target ran in different precisions."""
    pairs = [
        (before.models[label], after.models[label]) for label in before.models.keys() & after.models
    ]
    targets = before.target.provenance, after.target.provenance
    differs = any(old and new and old.precision != new.precision for old, new in [*pairs, targets])
    return (
        _PRECISION_TOLERANCE_FRACTION * 2 * compute_margin_of_error(estimates[1:])
        if differs
        else 0.0
    )


def _get_estimates(row: Row) -> Floats:
    """Return the score and its replicates, less the prior term, which depends on other rows."""
    return np.asarray(np.subtract([row.score, *row.replicates], row.prior))
