"""``depara check``: test a ranking or an evaluation against thresholds and a baseline report."""

import time
from pathlib import Path

from depara.commands.check_evaluation import Evaluation, check_evaluation
from depara.commands.check_ranking import check_ranking
from depara.commands.check_report import CheckReport
from depara.commands.evaluate import EvaluationReport
from depara.errors import DeparaError, UsageError
from depara.fewshot.report import FewShotReport
from depara.options.base import to_flag
from depara.options.deployment import CheckOptions
from depara.ranking.report import RankingReport
from depara.reports.base import Report, get_run_info, read_report
from depara.training.report import TrainReport

__all__ = ["CheckReport", "run_check"]
_REPORT_TYPES = (RankingReport, EvaluationReport, FewShotReport, TrainReport)


def run_check(options: CheckOptions) -> CheckReport:
    """Implement :func:`depara.check`."""
    start_time = time.perf_counter()
    if options.tolerance is not None and options.baseline is None:
        raise UsageError("--tolerance has no effect without --baseline.")
    if options.model is not None and options.min_score is None:
        raise UsageError("--model has no effect without --min-score.")
    if empty_keys := [key for key in ("best", "model") if getattr(options, key) == ""]:
        raise UsageError(f"{to_flag(empty_keys[0])} is empty. Give a model's name.")
    current = _load_report(options.report)
    baseline = None if options.baseline is None else _load_report(options.baseline)
    if isinstance(current, RankingReport) and isinstance(baseline, RankingReport | None):
        _reject_options(options, {"min_accuracy"}, "a ranking. Give it a report of evaluate")
        conditions, changes = check_ranking(current, baseline, options)
        task = None
    elif isinstance(current, RankingReport) or isinstance(baseline, RankingReport):
        raise DeparaError("The reports cannot be compared: only one of them is an evaluation.")
    else:
        _reject_options(options, {"best", "best_layer", "min_score"}, "an evaluation")
        conditions, changes = check_evaluation(current, baseline, options)
        task = current.task
    passed = all(condition.met for condition in conditions)
    return CheckReport(
        subject="evaluation" if task else "ranking",
        task=task,
        passed=passed,
        conditions=conditions,
        changes=changes,
        next_command=current.export_command()
        if passed and isinstance(current, EvaluationReport)
        else "",
        **get_run_info(start_time),
    )


def _load_report(report: Report | str | Path) -> RankingReport | Evaluation:
    if not isinstance(report, Report):
        report = read_report(report, *_REPORT_TYPES)
    if not isinstance(report, _REPORT_TYPES):
        raise UsageError(
            f"check takes a ranking or an evaluation, not a report of {report.command}."
        )
    return report


def _reject_options(options: CheckOptions, keys: set[str], subject: str) -> None:
    inapplicable = options.explicit_options & keys
    if inapplicable:
        raise UsageError(f"{to_flag(min(inapplicable))} has no effect on {subject}.")
