"""The conditions that ``check`` tests on the held-out metrics of a classifier."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import numpy as np

from depara.commands.check_report import Change, Condition
from depara.commands.evaluate import EvaluationReport
from depara.core.arrays import Floats, Integers
from depara.errors import DeparaError, UsageError, format_truncated_list
from depara.fewshot.report import FewShotReport
from depara.options.deployment import CheckOptions
from depara.tasks.evaluation import compute_metric_terms, get_presenter
from depara.tasks.metrics import MIN_TESTED_IMAGES, MetricTerms, TestedImage
from depara.training.report import TrainReport
from depara_probes.paths import is_image_name, strip_common_directories

type Evaluation = EvaluationReport | FewShotReport | TrainReport
"""A report that holds a classifier's metrics on held-out images."""

SIGNIFICANCE_LEVEL = 0.01
"""The false-alarm rate of the overall test, and the family-wise rate of the per-class tests."""
_RESAMPLE_COUNT = 10_000
_MIN_SHARED_FRACTION = 0.8  # of the baseline's images
_MAX_UNREADABLE_FRACTION = 0.1
_MAX_LEAKED_FRACTION = 0.5


def check_evaluation(
    current: Evaluation, baseline: Evaluation | None, options: CheckOptions
) -> tuple[list[Condition], list[Change]]:
    """Return the evaluated conditions, and the overall and per-class changes from ``baseline``."""
    if options.min_accuracy is None and baseline is None:
        raise UsageError("To check an evaluation, give --min-accuracy or --baseline.")
    conditions: list[Condition] = []
    changes: list[Change] = []
    if options.min_accuracy is not None:
        conditions += _check_min_accuracy(current, options.min_accuracy)
    if baseline:
        baseline_conditions, changes = _compare_with_baseline(current, baseline, options.tolerance)
        conditions += baseline_conditions
    if isinstance(current, EvaluationReport) and not current.finished:
        conditions.append(Condition.from_unfinished_run(current.model))
    return conditions, changes


def _check_min_accuracy(report: Evaluation, min_accuracy: float) -> Iterator[Condition]:
    format_metric = report.task_definition.format_metric
    metric_name = get_presenter(report.task).metric_name
    yield Condition(
        name=f"the {metric_name} is at least {format_metric(min_accuracy)}",
        met=round(report.accuracy, 9) >= min_accuracy,
        detail=f"it is {format_metric(report.accuracy)}",
    )
    if report.classes:  # the metric excludes the untested classes
        yield Condition(
            name="every class was tested",
            met=not report.untested,
            detail=f"not {format_truncated_list(report.untested)}" if report.untested else "",
        )
    label_sets = (x.label for x in report.results if isinstance(x.label, tuple))
    if unknown := sorted(set().union(*label_sets) - set(report.classes)):
        detail = f"not {format_truncated_list(unknown)}"
        yield Condition(name="the classifier has every class", met=False, detail=detail)
    yield _check_image_count(report)


def _check_image_count(report: Evaluation) -> Condition:
    """Require that the metric is from enough images, and from most of those that were given."""
    unreadable_count = 0
    leaked_count = 0
    if isinstance(report, EvaluationReport):  # the others also list skipped training images
        unreadable_count = sum(
            not image.reason.startswith("duplicate of") for image in report.skipped
        )
        # Exact copies are expected: a classifier is often evaluated on the data it was split from.
        leaked_count = sum(report.left_out.values()) - report.left_out.get("exact copy", 0)
    counts = {
        "tested": report.tested,
        "unreadable or ambiguously labeled": unreadable_count,
        "excluded as related to training images": leaked_count,
    }
    return Condition(
        name="enough images were tested",
        met=report.tested >= MIN_TESTED_IMAGES
        and unreadable_count <= _MAX_UNREADABLE_FRACTION * (report.tested + unreadable_count)
        and leaked_count <= _MAX_LEAKED_FRACTION * (report.tested + leaked_count),
        detail=", ".join(f"{count} {status}" for status, count in counts.items() if count)
        + (f"; the minimum is {MIN_TESTED_IMAGES}" if report.tested < MIN_TESTED_IMAGES else ""),
    )


def _compare_with_baseline(
    current: Evaluation, baseline: Evaluation, tolerance: float | None
) -> tuple[list[Condition], list[Change]]:
    format_metric = current.task_definition.format_metric
    presenter = get_presenter(current.task)
    baseline_results, current_results = _pair_results(baseline, current)
    groups = np.unique([image.group for image in current_results], return_inverse=True)[1]
    before = compute_metric_terms(baseline, baseline_results)
    after = compute_metric_terms(current, current_results)
    changes = list(_compute_metric_changes(before, after, groups, tolerance))
    overall, *class_changes = changes
    conditions = [
        Condition(
            name=f"the {presenter.metric_name} has not clearly dropped",
            met=overall.verdict != "dropped",
            detail=f"{format_metric(overall.before or 0)} to {format_metric(overall.after or 0)} "
            f"on {len(current_results)} images",
        )
    ]
    if current.classes:
        dropped = [change.candidate for change in class_changes if change.verdict == "dropped"]
        baseline_classes = {
            terms.name for terms in compute_metric_terms(baseline, baseline.results)[1:]
        }
        missing = sorted(baseline_classes - {terms.name for terms in after[1:]})
        conditions += [
            Condition(
                name=f"no class's {presenter.class_metric_name} clearly dropped",
                met=not dropped,
                detail=f"{format_truncated_list(dropped)} did" if dropped else "",
            ),
            Condition(
                name="no class went missing", met=not missing, detail=format_truncated_list(missing)
            ),
        ]
    return conditions, changes


def _pair_results(
    baseline: Evaluation, current: Evaluation
) -> tuple[list[TestedImage], list[TestedImage]]:
    """Pair the two reports' images by pixel digest, or by path if the resize settings differ."""
    if baseline.task != current.task:
        raise DeparaError(
            f"The evaluations cannot be compared: the baseline is of {baseline.task}, "
            f"and the other of {current.task}."
        )
    for report in (baseline, current):
        if not report.results:
            raise DeparaError(
                f"This {report.command} report has no per-image results, which --baseline needs. "
                "Run depara evaluate on its classifier, and check that report."
            )
    if _has_same_resizing(baseline, current):
        shared = _match_images(baseline.results, current.results, attrgetter("digest"))
    else:
        old, new = (_strip_directories(report.results) for report in (baseline, current))
        shared = _match_images(old, new, attrgetter("path"))
    if len(shared) < _MIN_SHARED_FRACTION * len(baseline.results):
        raise DeparaError(
            f"The evaluations cannot be compared: only {len(shared)} of the baseline's "
            f"{len(baseline.results)} images are in both. Evaluate both classifiers on the same "
            "images, which neither was trained on."
        )
    relabeled_paths = [new.path for old, new in shared if old.label != new.label]
    if relabeled_paths:
        raise DeparaError(
            "The evaluations cannot be compared: "
            f"they label {format_truncated_list(relabeled_paths)} differently. "
            "If the new labels are right, evaluate the baseline's classifier on them."
        )
    return [old for old, _ in shared], [new for _, new in shared]


def _match_images(
    first: Sequence[TestedImage], second: Sequence[TestedImage], key: Callable[[TestedImage], str]
) -> list[tuple[TestedImage, TestedImage]]:
    by_key = {key(image): image for image in second}
    return [(image, by_key[key(image)]) for image in first if key(image) in by_key]


def _strip_directories(images: Sequence[TestedImage]) -> list[TestedImage]:
    """Remove the directories that all paths share, such as ``test/``."""
    paths = strip_common_directories(image.path for image in images)
    return [x.model_copy(update={"path": path}) for x, path in zip(images, paths, strict=True)]


def _has_same_resizing(first: Evaluation, second: Evaluation) -> bool:
    """Return whether equal images have equal digests. Only ``evaluate`` records every setting."""
    if isinstance(first, EvaluationReport) and isinstance(second, EvaluationReport):
        return first.framing == second.framing
    # Files that share no digest were probably decoded at another size or pixel range.
    are_files = is_image_name(first.results[0].path)
    is_disjoint = {x.digest for x in first.results}.isdisjoint(x.digest for x in second.results)
    has_same_fit = first.data and second.data and first.data.fit == second.data.fit
    return bool(has_same_fit) and not (are_files and is_disjoint)


def _compute_metric_changes(
    before: Sequence[MetricTerms],
    after: Sequence[MetricTerms],
    groups: Integers,
    tolerance: float | None,
) -> Iterator[Change]:
    """Yield the change of the overall metric, then each class's with Bonferroni correction.

    A drop counts if it exceeds the tolerance and is significant. With few groups or a rare class
    the significance test has no power, so a drop above ``MetricTerms.max_drop`` counts regardless.

    Args:
        before: The baseline's per-image scores: overall, then for each class.
        after: The current scores, in the same order.
        groups: (image_count,) group indices.
        tolerance: The largest acceptable drop. None uses the metric's default.
    """
    # The smallest p-value of a sign-flip test on k groups is 2^-k.
    has_power = 0.5 ** (groups.max() + 1) <= SIGNIFICANCE_LEVEL

    def compute_change(old: MetricTerms, new: MetricTerms, level: float, max_drop: float) -> Change:
        weights = old.weights / old.weights.sum()
        gains = weights * (new.scores - old.scores)
        baseline_score = float(weights @ old.scores)
        min_drop = (
            min(old.tolerance, max(0, baseline_score / 2)) if tolerance is None else tolerance
        )

        def is_drop(values: Floats) -> bool:
            drop = float(-values.sum().round(9))
            return drop > min_drop and (
                drop > max_drop or is_significant_drop(values, groups, level)
            )

        return Change(
            candidate=old.name + old.name_suffix,
            before=baseline_score,
            after=float(weights @ new.scores),
            verdict="dropped" if is_drop(gains) else "rose" if is_drop(-gains) else "same",
        )

    overall_max_drop = before[0].max_drop if has_power or tolerance is None else tolerance
    yield compute_change(before[0], after[0], SIGNIFICANCE_LEVEL, overall_max_drop)
    for old, new in zip(before[1:], after[1:], strict=True):
        yield compute_change(old, new, SIGNIFICANCE_LEVEL / (len(before) - 1), old.max_drop)


def is_significant_drop(changes: Floats, groups: Integers, level: float) -> bool:
    """Test whether the sum of paired score changes is significantly negative.

    This is a sign-flip permutation test on group sums. If all sums have the same magnitude, it is
    McNemar's exact test.

    Args:
        changes: (image_count,) current score minus baseline score.
        groups: (image_count,) group indices.
        level: The one-sided significance level.
    """
    from scipy import stats  # slow to import, and not needed to check a ranking

    group_sums = np.bincount(groups, changes).round(12)
    group_sums = group_sums[group_sums != 0]
    if group_sums.sum() >= 0:
        return False
    if len(set(abs(group_sums))) == 1:
        return bool(stats.binom.cdf((group_sums > 0).sum(), len(group_sums), 0.5) <= level)
    test = stats.permutation_test(
        (group_sums,),
        np.sum,
        permutation_type="samples",
        alternative="less",
        n_resamples=max(_RESAMPLE_COUNT, round(10 / level)),
        batch=1000,
        random_state=0,
    )
    return bool(test.pvalue <= level)
