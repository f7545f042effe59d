"""Ridge heads on labels, and nested accuracy estimates that are free of selection bias.

For each outer fold, the penalty and the candidate are selected by a leave-one-group-out fit that
excludes the fold, and the fold's images are scored with that selection. Only dropping the fold from
a mean would leak, because the other images' held-out predictions are fitted on its labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.stats.kernels import compute_centered_components
from depara.stats.resampling import Jackknife
from depara.stats.ridge import (
    RIDGE_PENALTIES,
    compute_out_of_group_means,
    predict_leave_one_group_out,
)
from depara.tasks.labels import Labels

OUTER_FOLD_COUNT = 5
# More images barely improve the selection, whose cost is cubic in the image count.
_INNER_IMAGE_LIMIT = 800
_INNER_IMAGES_PER_OUTPUT = 6


@dataclass(frozen=True)
class RidgeFit:
    """The held-out performance of a ridge head."""

    estimates: Floats
    """The score's estimates: a smooth surrogate of balanced accuracy, or R² for regression."""
    penalty: float
    image_scores: Floats
    """Each image's held-out score at each penalty: (n, penalties)."""
    components: Floats
    """The principal components that the head was fitted on."""


def score_leave_one_group_out(components: Floats, labels: Labels) -> tuple[Floats, Floats]:
    """Compute each image's held-out score and its smooth surrogate: two (n, penalties) arrays."""
    predictions = predict_leave_one_group_out(components, labels.targets, labels.groups)
    priors = compute_out_of_group_means(labels.targets, labels.groups)
    return labels.image_task.compute_ridge_scores(predictions, labels.values, priors)


def fit_ridge(components: Floats, labels: Labels, jackknife: Jackknife) -> RidgeFit:
    """Score centered principal ``components`` at the penalty with the best held-out score."""
    image_scores, smooth_scores = score_leave_one_group_out(components, labels)
    estimates = jackknife.mean(smooth_scores, labels.weights)
    return RidgeFit(
        estimates.max(axis=1), RIDGE_PENALTIES[estimates[0].argmax()], image_scores, components
    )


@dataclass(frozen=True)
class NestedFit:
    """A ridge head on one layer, with the penalty selected separately for each outer fold."""

    inner_scores: Floats
    """The layer's ridge score without each outer fold: (fold_count,)."""
    image_scores: Floats
    """Each image's held-out score, at the penalty selected without its fold: (n,)."""


def get_outer_folds(jackknife: Jackknife) -> Integers:
    """Return each image's outer fold, (n,). The folds are stratified and keep groups intact."""
    return jackknife.folds % OUTER_FOLD_COUNT


def fit_nested(fit: RidgeFit, labels: Labels, jackknife: Jackknife) -> NestedFit:
    """Repeat the penalty selection of ``fit`` without each outer fold."""
    folds = get_outer_folds(jackknife)
    max_images = max(_INNER_IMAGE_LIMIT, _INNER_IMAGES_PER_OUTPUT * labels.task.output_count)
    inner_scores = np.zeros((folds.max() + 1, len(RIDGE_PENALTIES)))
    for fold, by_penalty in enumerate(inner_scores):
        rows = np.flatnonzero(folds != fold)[:max_images]
        inner_labels = labels.select_rows(rows)
        if inner_labels.groups.max() > 0:  # with one group, nothing can be held out
            by_penalty[:] = (
                inner_labels.weights
                @ score_leave_one_group_out(
                    compute_centered_components(fit.components[rows]), inner_labels
                )[1]
            )
    selected = inner_scores.argmax(axis=1)[folds]
    return NestedFit(inner_scores.max(axis=1), fit.image_scores[np.arange(len(folds)), selected])


def select_nested_scores(fits: Sequence[NestedFit], jackknife: Jackknife) -> Floats:
    """Return each image's score under the candidate that is best without its outer fold.

    Args:
        fits: One nested fit per candidate.
        jackknife: The folds that all candidates share.
    """
    selected = np.argmax([fit.inner_scores for fit in fits], axis=0)[get_outer_folds(jackknife)]
    return np.array(
        [fits[fit_index].image_scores[image] for image, fit_index in enumerate(selected)]
    )


def estimate_metric(
    image_scores: Floats, labels: Labels, jackknife: Jackknife
) -> tuple[float, tuple[float, float]]:
    """Compute the task's metric and its 95% interval from per-image scores."""
    estimates = labels.compute_estimates(image_scores, jackknife)
    return min(1.0, float(estimates[0])), labels.task.compute_interval(
        estimates, labels.effective_count
    )
