"""Convert scored models to ranked rows, with accuracies that are free of selection bias."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from depara.core.arrays import Floats, Mask
from depara.fewshot.classifier import estimate_accuracy
from depara.ranking.budget import Budget
from depara.ranking.records import Estimate, FrontPoint, Row, StrideChoice
from depara.ranking.scoring import Candidate, ScoredModel, get_sort_key
from depara.scores.accuracy import NestedFit, estimate_metric, select_nested_scores
from depara.scores.base import Probe, ScoreResult
from depara.stats.resampling import compute_margin_of_error, is_significantly_greater

MAX_TIED_MODELS = 3
_PRIOR_POINTS_PER_ERROR = 8.0
"""An advantage of this many points of prior accuracy adds one standard error to a model's score."""
_MAX_PRIOR_ERRORS = 2.0
_ERRORS_PER_MARGIN = 2.0


def compute_paired_error(models: Sequence[ScoredModel]) -> float:
    """Compute the median standard error of the models' paired score differences from the best."""
    best, *others = sorted(models, key=lambda model: get_sort_key(model.best))
    margins = [compute_margin_of_error((best.estimates - other.estimates)[1:]) for other in others]
    return float(np.median(margins)) / _ERRORS_PER_MARGIN if others else 0.0


def compute_prior_terms(models: Sequence[ScoredModel]) -> Floats:
    """Compute the term that shrinks each model's score toward its prior: (models,).

    The term is proportional to the standard error, so it reorders only scores that the images
    cannot separate. A model without a prior gets the term of the models that score like it, so it
    is neither favored nor penalized.
    """
    priors = np.array([model.prior for model in models])
    scores = np.array([model.estimates[0] for model in models])
    known = np.flatnonzero(np.isfinite(priors))
    if len(known) < 2:
        return np.zeros(len(models))
    known = known[np.argsort(scores[known])]
    offsets = (priors[known] - priors[known].mean()) / _PRIOR_POINTS_PER_ERROR
    known_terms = compute_paired_error(models) * offsets.clip(-_MAX_PRIOR_ERRORS, _MAX_PRIOR_ERRORS)
    terms: Floats = np.interp(scores, scores[known], known_terms)
    terms[known] = known_terms
    return terms


def compute_posterior_scores(models: Sequence[ScoredModel]) -> Floats:
    """Compute each model's score plus its prior term, in each comparison: (models, 1 + folds)."""
    scores = np.array([model.comparison_scores for model in models])
    return np.asarray(scores + compute_prior_terms(models)[:, None])


def select_finalists(
    models: Sequence[ScoredModel], min_count: int, max_count: int = MAX_TIED_MODELS
) -> list[tuple[ScoredModel, Mask]]:
    """Select the models that tie with the best in some comparison, best first.

    Args:
        models: Models that were scored on the same images.
        min_count: The number of models that each comparison keeps, even if they do not tie.
        max_count: The most that each comparison keeps.

    Returns:
        Each selected model, with the mask of the comparisons that keep it.
    """
    scores = compute_posterior_scores(models)
    ranks = np.argsort(np.argsort(-scores, axis=0, kind="stable"), axis=0)
    is_tied = scores >= scores.max(axis=0) - _ERRORS_PER_MARGIN * compute_paired_error(models)
    is_kept = (ranks < min_count) | (is_tied & (ranks < max_count))
    return [
        (models[index], is_kept[index] & models[index].active)
        for index in np.argsort(ranks[:, 0])
        if is_kept[index].any()
    ]


def select_distinct_weights(models: Sequence[ScoredModel]) -> list[ScoredModel]:
    """Keep the best input size of each set of weights."""
    worst_first = sorted(models, key=lambda model: model.estimates[0])
    return list({model.metadata.digest: model for model in worst_first}.values())


@dataclass(frozen=True)
class ClassifierRanking:
    """Models under the multi-layer head, best first."""

    models: list[ScoredModel]
    rows: list[Row]
    """The row of each of ``models``."""
    image_scores: Floats
    """Each image's score under the model that is selected without its outer fold: (n,)."""
    accuracy: Estimate
    """The metric of ``image_scores``."""

    @property
    def probe(self) -> Probe:
        """The images that the winner was scored on."""
        return self.models[0].probe


def rank_classifiers(
    first_round: Sequence[ScoredModel], final_round: Sequence[ScoredModel]
) -> ClassifierRanking:
    """Rank models by their score plus their prior term.

    A model that is only in the first round keeps its paired difference from that round's best.

    Args:
        first_round: All the models, scored on the first images.
        final_round: Those that were scored on all the images.
    """
    entries = _add_prior_terms(final_round)
    best_estimates = entries[0].estimates
    first_entries = _add_prior_terms(first_round)
    offset = best_estimates - first_entries[0].estimates
    finalists = {model.label for model in final_round}
    entries += [
        replace(entry, estimates=entry.estimates + offset)
        for entry in first_entries
        if entry.model.label not in finalists
    ]
    entries[1:] = sorted(entries[1:], key=lambda entry: -entry.estimates[0])

    probe = entries[0].model.probe
    fits = [
        NestedFit(scores[1:], model.head_score.image_scores)
        for model, scores in zip(final_round, compute_posterior_scores(final_round), strict=True)
    ]
    image_scores = select_nested_scores(fits, probe.jackknife)
    nested = estimate_probe_accuracy(image_scores, probe)
    own_accuracies = [
        estimate_probe_accuracy(x.model.head_score.image_scores, x.model.probe, len(probe.sample))
        for x in entries
    ]
    upper_bound = min(nested, own_accuracies[0], key=lambda accuracy: accuracy.value)
    best_metric = entries[0].model.head_score.estimates
    # The deadline may have left the winner fewer images than were planned.
    layers = [entry.model.add_head_cost(len(probe.sample)) for entry in entries]
    rows = [
        build_row(
            replace(entry.model.best, layer=layer, score=ScoreResult(entry.estimates)),
            rank,
            best_estimates,
            accuracy,
            ties_in_metric=entry.model.probe is probe
            and not is_significantly_greater(best_metric, entry.model.head_score.estimates),
            images=len(entry.model.probe.sample),
            prior=entry.prior_term,
            head_parameters=layer.parameters - entry.model.cut_layer.parameters,
            layers=entry.model.layer_estimates,
        )
        for rank, (entry, layer, accuracy) in enumerate(
            zip(entries, layers, _make_monotone(own_accuracies, upper_bound), strict=True), start=1
        )
    ]
    return ClassifierRanking([entry.model for entry in entries], rows, image_scores, nested)


def estimate_probe_accuracy(
    image_scores: Floats, probe: Probe, training_count: int | None = None
) -> Estimate:
    """Estimate the metric of a head fitted on ``training_count`` images (default: ``probe``)."""
    assert probe.labels
    value, interval = estimate_accuracy(image_scores, probe.labels, probe.jackknife, training_count)
    return Estimate(value=value, interval=interval)


@dataclass(frozen=True)
class _Entry:
    model: ScoredModel
    estimates: Floats
    """The estimates of the score, with the prior term."""
    prior_term: float


def _add_prior_terms(models: Sequence[ScoredModel]) -> list[_Entry]:
    entries = [
        _Entry(model, model.estimates + term, float(term))
        for model, term in zip(models, compute_prior_terms(models), strict=True)
    ]
    return sorted(entries, key=lambda entry: (-entry.estimates[0], entry.model.best.layer.macs))


def _make_monotone(accuracies: Sequence[Estimate], upper_bound: Estimate) -> list[Estimate]:
    """Adjust ``accuracies``, which are in rank order, so that they never increase.

    The score that orders the rows has less variance than the metric, so an inversion is sampling
    error. This is isotonic regression under the maximum norm, capped at ``upper_bound``.
    """
    values = np.array([accuracy.value for accuracy in accuracies])
    fitted = (np.minimum.accumulate(values) + np.maximum.accumulate(values[::-1])[::-1]) / 2
    adjusted = []
    for accuracy, value in zip(accuracies, fitted.clip(max=upper_bound.value), strict=True):
        low, high = np.add(accuracy.interval, value - accuracy.value)
        minimum = 0 if accuracy.interval[0] >= 0 else -math.inf  # only R² can be negative
        adjusted.append(
            Estimate(value=value, interval=(min(value, max(low, minimum)), min(high, 1)))
        )
    if fitted[0] >= upper_bound.value:
        adjusted[0] = upper_bound
    return adjusted


def rank_layers(
    candidates_by_model: Sequence[Sequence[Candidate]],
    probe: Probe,
    *,
    every_layer: bool,
    is_linear: bool,
) -> list[Row]:
    """Build the rows of a ranking of single layers, best first. Equal scores are ordered by cost.

    Args:
        candidates_by_model: Each model's scored layers.
        probe: The images on which they were scored.
        every_layer: Whether to give each layer a row, instead of each model's best layer.
        is_linear: Whether the ranking is for a linear head. Only then do rows have accuracies.
    """
    ranked = sorted(
        (
            candidate
            for layers in candidates_by_model
            for candidate in (layers if every_layer else [min(layers, key=get_sort_key)])
        ),
        key=get_sort_key,
    )
    layers_by_label = {layers[0].model: layers for layers in candidates_by_model}
    upper_bound = estimate_best_accuracy(candidates_by_model, probe) if is_linear else None
    rows = []
    for rank, candidate in enumerate(ranked, start=1):
        alternatives = layers_by_label[candidate.model] if rank > 1 else ()
        accuracy = upper_bound and _estimate_row_accuracy(
            candidate, alternatives, upper_bound, probe
        )
        layers = {} if every_layer else _get_layer_estimates(layers_by_label[candidate.model])
        rows.append(build_row(candidate, rank, ranked[0].score.estimates, accuracy, layers=layers))
    return rows


def build_row(
    candidate: Candidate,
    rank: int,
    best_estimates: Floats,
    accuracy: Estimate | None = None,
    *,
    ties_in_metric: bool = False,
    **extra_fields: Any,
) -> Row:
    """Build a candidate's row.

    Args:
        candidate: The layer and its score.
        rank: The row's rank, from 1.
        best_estimates: The estimates of the top row's score.
        accuracy: The row's accuracy, if it has one.
        ties_in_metric: Whether the row ties in the task's metric, whatever its score.
        **extra_fields: Values of other fields, by name.
    """
    estimates = candidate.score.estimates
    layer = candidate.layer
    margin = compute_margin_of_error(estimates[1:])
    return Row(
        rank=rank,
        model=candidate.model,
        layer=layer.name,
        score=estimates[0],
        node=candidate.score.node,
        edge=candidate.score.edge,
        interval=(estimates[0] - margin, estimates[0] + margin),
        tied=ties_in_metric or not is_significantly_greater(best_estimates, estimates),
        accuracy=accuracy.value if accuracy else None,
        accuracy_interval=accuracy.interval if accuracy else None,
        parameters=layer.parameters,
        macs=layer.macs,
        latency_ms=candidate.latency_ms,
        depth=candidate.depth,
        related=candidate.is_related,
        replicates=estimates[1:].tolist(),
        shape=layer.shape,
        layout=layer.layout,
        prefix_tokens=layer.prefix_token_count if layer.layout == "tokens" else None,
        alias=layer.alias,
        stride=candidate.stride,
        **extra_fields,
    )


def estimate_best_accuracy(
    candidates_by_model: Sequence[Sequence[Candidate]], probe: Probe
) -> Estimate | None:
    """Estimate the held-out accuracy of selecting the best candidate for a linear head.

    Returns:
        The nested cross-validation estimate, or None without labels.
    """
    heads = [
        candidate.head for layers in candidates_by_model for candidate in layers if candidate.head
    ]
    if not (heads and probe.labels):
        return None
    value, interval = estimate_metric(
        select_nested_scores(heads, probe.jackknife), probe.labels, probe.jackknife
    )
    return Estimate(value=value, interval=interval)


def _get_layer_estimates(candidates: Sequence[Candidate]) -> dict[str, list[float]]:
    return {candidate.layer.name: candidate.score.estimates.tolist() for candidate in candidates}


def _estimate_row_accuracy(
    candidate: Candidate, alternatives: Sequence[Candidate], upper_bound: Estimate, probe: Probe
) -> Estimate:
    """Estimate a row's accuracy, capped to remove the selection bias of its rank.

    Args:
        candidate: The row's layer.
        alternatives: The layers from which it was selected. Their nested estimate is one cap.
        upper_bound: The nested estimate over all candidates, which is the other cap.
        probe: The labeled images.
    """
    own_accuracy = estimate_best_accuracy([[candidate]], probe)
    selection_accuracy = estimate_best_accuracy([alternatives], probe)
    return min(
        filter(None, (own_accuracy, selection_accuracy, upper_bound)),
        key=lambda accuracy: accuracy.value,
    )


def compute_pareto_front(rows: Sequence[Row], budget: Budget) -> list[FrontPoint]:
    """Return the rows that score higher than every cheaper row, in order of increasing cost.

    The cost is the one that ``budget`` limits: latency, else MACs, else parameters.
    """

    def get_cost(row: Row) -> float:
        return row.latency_ms or (row.macs if budget.macs else row.parameters)

    points = []
    best_score = -math.inf
    for row in sorted(rows, key=lambda row: (get_cost(row), -row.score)):
        if row.score > best_score:
            points.append(FrontPoint.model_validate(row.model_dump()))
            best_score = row.score
    return points


def select_best_per_stride(
    candidates_by_model: Sequence[Sequence[Candidate]],
) -> list[StrideChoice]:
    """Select the best model's best layer at each stride, smallest stride first."""
    ranked = sorted((layer for layers in candidates_by_model for layer in layers), key=get_sort_key)
    best_by_stride = {
        candidate.stride: candidate
        for candidate in reversed(ranked)
        if candidate.stride and candidate.model == ranked[0].model
    }
    return [
        StrideChoice(
            stride=stride,
            model=candidate.model,
            layer=candidate.layer.name,
            score=candidate.score.estimates[0],
        )
        for stride, candidate in sorted(best_by_stride.items())
    ]
