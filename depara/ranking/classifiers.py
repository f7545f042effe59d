"""The frozen classifiers of a completed search: the winner, the best pair, and the baseline."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from depara.core.arrays import Floats
from depara.core.deadline import Deadline, DeadlineExceededError
from depara.errors import DeparaWarning
from depara.fewshot.classifier import (
    FittedClassifier,
    get_pooled_columns,
    predict_baseline,
    select_baseline_folds,
)
from depara.fewshot.cross_validation import HeadScore, score_head
from depara.ranking.budget import Budget
from depara.ranking.plan import RankingPlan
from depara.ranking.records import Comparison, Pair, Row, SavedClassifier
from depara.ranking.rounds import find_baseline
from depara.ranking.rows import (
    ClassifierRanking,
    compute_prior_terms,
    estimate_probe_accuracy,
    select_distinct_weights,
    select_finalists,
)
from depara.ranking.scheduler import Throughput
from depara.ranking.scoring import ScoredModel, fit_scored_models
from depara.ranking.search import Search
from depara.scores.accuracy import NestedFit, select_nested_scores
from depara.scores.base import Probe
from depara.stats.resampling import CROSS_VALIDATION_MARGIN_FACTOR, compute_margin_of_error
from depara.storage.directories import ClassifierWriter
from depara_probes import DatasetIndex, ResizeConfig

# The fractions of the remaining time for pairs and the baseline, before saving or before training.
_COMPARISON_TIME_FRACTION = 0.5
_PRE_TRAINING_TIME_FRACTION = 0.1


@dataclass(frozen=True)
class ScoredPair:
    """The best two backbones under one head."""

    models: tuple[ScoredModel, ScoredModel]
    head: HeadScore
    record: Pair


@dataclass(frozen=True)
class FrozenRanking:
    """The result of ranking frozen classifiers, with the features needed to fit them."""

    plan: RankingPlan
    ranking: ClassifierRanking
    pair: ScoredPair | None
    baseline: Comparison | None
    unconstrained: ClassifierRanking | None
    """Under a budget, the ranking without it, on the same images."""
    throughput: Throughput

    @classmethod
    def from_search(cls, search: Search) -> FrozenRanking:
        """Rank the models of ``search``, and compare the winner with a pair and the baseline."""
        plan = search.plan
        ranking = search.results.rank()
        finalists = search.results.final_round
        unconstrained = None
        if search.unconstrained.first_round:
            unconstrained = search.unconstrained.rank()
        pair = None
        baseline = None
        time_fraction = _COMPARISON_TIME_FRACTION if plan.writer else 1
        if plan.intent == "finetune":
            time_fraction = _PRE_TRAINING_TIME_FRACTION
        deadline = plan.deadline.allocate_fraction(time_fraction)
        if not plan.budget:
            search.engine.progress("scoring pairs", 0, 0)
            with suppress(DeadlineExceededError):
                pair = score_best_pair(finalists, deadline)
        with suppress(DeadlineExceededError):
            baseline = compare_with_baseline(ranking, finalists, deadline)
        is_comparable = unconstrained and unconstrained.probe is ranking.probe
        return cls(
            plan,
            ranking,
            pair,
            baseline,
            unconstrained if is_comparable else None,
            search.scheduler.throughput,
        )

    @property
    def models(self) -> list[ScoredModel]:
        """The models, best first. Finalists have ``scored_layers`` for all of :attr:`probe`."""
        return self.ranking.models

    @property
    def rows(self) -> list[Row]:
        """The row of each of :attr:`models`."""
        return self.ranking.rows

    @property
    def probe(self) -> Probe:
        """The training images."""
        return self.ranking.probe

    @property
    def dataset(self) -> DatasetIndex:
        """The whole dataset, with its splits."""
        return self.plan.dataset

    @property
    def resize_config(self) -> ResizeConfig:
        """How the images were decoded."""
        return self.plan.resize_config

    @property
    def budget(self) -> Budget:
        """The limits that every one of :attr:`models` keeps to."""
        return self.plan.budget

    @property
    def writer(self) -> ClassifierWriter | None:
        """The writer of ``--out``."""
        return self.plan.writer

    @cached_property
    def budget_cost(self) -> Comparison | None:
        """The comparison of the winner with the best classifier without the budget."""
        best = self.unconstrained
        if not best:
            return None
        accuracy = best.rows[0].accuracy or 0
        return _compare_with_winner(self.ranking, best.rows[0].model, accuracy, best.image_scores)

    @property
    def requested_pair(self) -> ScoredPair | None:
        """The best pair, if ``--backbones 2`` asks to save it."""
        return self.pair if self.plan.backbone_count == 2 else None

    def fit_winner(self) -> FittedClassifier:
        """Fit the best classifier on all of :attr:`probe`, from the features that were scored."""
        pair = self.requested_pair
        if pair:
            return fit_scored_models(self.plan, pair.models, pair.head, is_linear=False)
        winner = self.models[0]
        return fit_scored_models(
            self.plan, [winner], winner.head_score, is_linear=bool(self.budget)
        )

    def fit_teacher(self) -> FittedClassifier | None:
        """Under a budget, fit the best model or pair without it. Otherwise return None."""
        if not self.unconstrained:
            return None
        best = self.unconstrained.models[0]
        finalists = [model for model in self.unconstrained.models if model.probe is self.probe]
        has_code = any(model.spec.is_user_code for model in finalists)
        pair = None
        if not has_code:
            with suppress(DeadlineExceededError):
                deadline = self.plan.deadline.allocate_fraction(_PRE_TRAINING_TIME_FRACTION)
                pair = score_best_pair(finalists, deadline)
        if pair and pair.head.smooth_estimates[0] > best.estimates[0]:
            return fit_scored_models(self.plan, pair.models, pair.head, is_linear=False)
        return fit_scored_models(self.plan, [best], best.head_score, is_linear=False)

    def save_winner(self, writer: ClassifierWriter, directory: str) -> SavedClassifier:
        """Fit the winner, and save it. ``directory`` is ``--out`` as it was given."""
        self.plan.options.progress("saving", 0, 0)
        self.fit_winner().save(writer)
        pair = self.requested_pair
        if self.plan.backbone_count == 2 and not pair:
            warnings.warn(
                f"{directory} holds one backbone, not two. --backbones 2 needs two models with "
                "different weights that are both scored on all the images within any --time-limit.",
                DeparaWarning,
                stacklevel=1,
            )
        return SavedClassifier(
            directory=directory,
            models=pair.record.models if pair else (self.rows[0].model,),
            images=len(self.probe.sample),
            latency_ms=self.rows[0].latency_ms,
        )


def score_best_pair(finalists: Sequence[ScoredModel], deadline: Deadline) -> ScoredPair | None:
    """Score the pairs of the best models, and select one. Return None if there is no pair.

    Each outer fold is tested on the pair that was selected without it, among the models that tie
    without it. The accuracy is therefore free of both selection biases.
    """
    models = [model for model in finalists if model.scored_layers]
    if len(models) < 2:
        return None
    labels = (model.label for model in models)
    prior_terms = dict(zip(labels, compute_prior_terms(models), strict=True))
    pairs: list[tuple[tuple[ScoredModel, ScoredModel], HeadScore]] = []
    scores = []
    for (first, first_active), (second, second_active) in combinations(
        select_finalists(select_distinct_weights(models), min_count=2), 2
    ):
        is_eligible = first_active & second_active
        if is_eligible.any() or not pairs:
            head = score_head([first.head_input, second.head_input], deadline=deadline)
            prior_term = (prior_terms[first.label] + prior_terms[second.label]) / 2
            pair_scores = np.r_[head.smooth_estimates[0], head.nested.inner_scores] + prior_term
            pairs.append(((first, second), head))
            scores.append(np.where(is_eligible, pair_scores, -np.inf))
    if not pairs:
        return None
    (first, second), head = pairs[np.argmax(scores, axis=0)[0]]
    fits = [NestedFit(x[1:], pair[1].image_scores) for x, pair in zip(scores, pairs, strict=True)]
    probe = first.probe
    accuracy = min(
        estimate_probe_accuracy(select_nested_scores(fits, probe.jackknife), probe),
        estimate_probe_accuracy(head.image_scores, probe),
        key=lambda estimate: estimate.value,
    )
    first_layer = first.metadata.layers[head.last_layers[0]]
    second_layer = second.metadata.layers[head.last_layers[1]]
    record = Pair(
        models=(first.label, second.label),
        layers=(first_layer.name, second_layer.name),
        accuracy=accuracy.value,
        accuracy_interval=accuracy.interval,
        parameters=first_layer.parameters + second_layer.parameters + head.cost.parameters,
        macs=first_layer.macs + second_layer.macs + head.cost.macs,
    )
    return ScoredPair((first, second), head, record)


def compare_with_baseline(
    ranking: ClassifierRanking, finalists: Sequence[ScoredModel], deadline: Deadline
) -> Comparison | None:
    """Compare the winner with logistic regression on DINOv2-S's embedding, its class token."""
    model = find_baseline(x for x in finalists if x.extraction.values)
    if model is None:
        return None
    probe = ranking.probe
    labels = probe.labels
    assert labels
    layer = model.metadata.layers[model.extraction.layers[-1]]
    (features,) = model.extraction.values.values()
    class_token = get_pooled_columns(features[layer.name], layer)[:, : layer.shape[-1]]
    folds = select_baseline_folds(labels, probe.jackknife)
    outputs = predict_baseline(class_token, labels, folds, deadline)
    image_scores = labels.task.compute_image_scores(outputs, labels.values)
    # Each of its fits lacks a whole fold, where the winner's lacks only one group.
    training_fraction = 1 - 1 / len(np.unique(folds))
    accuracy = estimate_probe_accuracy(
        image_scores, probe, round(len(folds) / training_fraction)
    ).value
    return _compare_with_winner(ranking, model.label, accuracy, image_scores)


def _compare_with_winner(
    ranking: ClassifierRanking, label: str, accuracy: float, image_scores: Floats
) -> Comparison:
    probe = ranking.probe
    assert probe.labels
    winner_estimates = probe.labels.compute_estimates(ranking.image_scores, probe.jackknife)
    other_estimates = probe.labels.compute_estimates(image_scores, probe.jackknife)
    differences = winner_estimates - other_estimates
    margin = CROSS_VALIDATION_MARGIN_FACTOR * compute_margin_of_error(differences[1:])
    difference = (ranking.rows[0].accuracy or 0) - accuracy
    return Comparison(
        model=label,
        accuracy=accuracy,
        difference=difference,
        difference_interval=(difference - margin, difference + margin),
    )
