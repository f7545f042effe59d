"""A search's rounds: their targets and growing subsets of the images, and the pruning rule."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from depara.core.arrays import Floats, Integers, Mask
from depara.core.model_metadata import get_model_label
from depara.core.model_spec import ModelSpec, parse_spec
from depara.engine.pipeline import Engine
from depara.engine.requests import Job
from depara.ranking.budget import BudgetFilter
from depara.ranking.plan import RankingPlan
from depara.ranking.records import TargetInfo
from depara.ranking.scoring import ClassifierScorer, LayerScorer, ModelScorer, ScoredModel
from depara.ranking.zoo import REFERENCE_ENCODER
from depara.reports.provenance import ModelInfo
from depara.scores.accuracy import get_outer_folds
from depara.scores.base import Probe, Score, Target
from depara.scores.graph import NodesOnly
from depara.scores.readout import Readout
from depara.scores.ridge import Ridge, create_head
from depara.tasks.labels import Labels
from depara.tasks.splits import compute_stratum_ranks

_EARLY_FRACTIONS = 1 / 8, 1 / 4, 1 / 2
_MIN_EARLY_IMAGES = 24
_MIN_EARLY_IMAGES_PER_STRATUM = 2
_MIN_FIRST_ROUND_IMAGES_PER_CLASS = 5
_MAX_FIRST_ROUND_FRACTION = 0.8  # a larger subset saves less time than a second round takes
_SCORE_TOLERANCE = 1e-3  # scoring a model again may round differently

_BASELINE_MODELS = (parse_spec(REFERENCE_ENCODER).model, "facebook/dinov2-small")


def build_first_probe(probe: Probe, image_count: int) -> Probe:
    """Return the stratified subset that every classifier is scored on, or else ``probe`` itself.

    It has about ``image_count`` images, or 5 of each class if that is more, and covers every fold.
    """
    assert probe.labels
    class_count = len(probe.labels.task.classes)
    image_count = max(image_count, _MIN_FIRST_ROUND_IMAGES_PER_CLASS * class_count)
    if image_count > _MAX_FIRST_ROUND_FRACTION * len(probe.sample):
        return probe
    order = _order_by_stratum_rank(probe)
    _, first_in_fold = np.unique(probe.jackknife.folds[order], return_index=True)
    subset = probe.select_rows(np.union1d(order[:image_count], order[first_in_fold]))
    return probe if _has_constant_labels(subset) else subset


def build_early_probes(probe: Probe) -> list[Probe]:
    """Return nested, stratified subsets of ``probe``, smallest first. Each covers every fold."""
    image_count = len(probe.sample)
    order = _order_by_stratum_rank(probe)
    min_count = _MIN_EARLY_IMAGES
    if probe.labels:
        ranks = compute_stratum_ranks(probe.labels.strata)
        min_count = max(min_count, int((ranks < _MIN_EARLY_IMAGES_PER_STRATUM).sum()))
    subsets = (
        probe.select_rows(order[: int(fraction * image_count)])
        for fraction in _EARLY_FRACTIONS
        if fraction * image_count >= min_count
    )
    return [
        subset
        for subset in subsets
        if set(_get_comparison_folds(subset)) == set(_get_comparison_folds(probe))
        and not _has_constant_labels(subset)
    ]


def _has_constant_labels(probe: Probe) -> bool:
    return probe.labels is not None and not probe.labels.has_distinct_values


def _order_by_stratum_rank(probe: Probe) -> Integers:
    """Order the images so that each prefix is balanced, and spans as many groups as it can."""
    image_count = len(probe.sample)
    if not probe.labels:
        return np.arange(image_count)
    # Shuffled, since the first images of a class lie in the same few folds.
    order = np.random.default_rng(0).permutation(image_count)
    for keys in (probe.labels.groups, probe.labels.strata):
        order = order[np.argsort(compute_stratum_ranks(keys[order]), kind="stable")]
    return order


def create_comparison_mask(probe: Probe) -> Mask:
    """Return an all-true mask over the comparisons of a ``ScoredModel``: (1 + fold_count,)."""
    return np.ones(2 + _get_comparison_folds(probe).max(), bool)


def _get_comparison_folds(probe: Probe) -> Integers:
    return get_outer_folds(probe.jackknife) if probe.labels else probe.jackknife.folds


@dataclass
class Pruner:
    """Tracks the best model so far in each comparison, to prune the models that trail it.

    A model is scored in full if it stays active in any comparison. Pruning uses the labels, so a
    model can be selected for a fold only if it stayed active in the comparison without that fold.
    """

    margin: float = 0
    """How far a model's score may trail the best without being pruned."""
    best_label: str = ""
    """The best model on all the images."""
    _scores: dict[int, Floats] = field(default_factory=dict)
    """By comparison: the best model's score in each early round, then on the full probe."""

    def compare_with_best(self, scores: Floats, round_index: int) -> Mask:
        """Return the mask of comparisons in which a model is within :attr:`margin` of the best.

        Args:
            scores: The model's score in each comparison: (1 + fold_count,).
            round_index: The early round that the scores are from.
        """
        best_scores = [by_round[round_index] for by_round in self._scores.values()] or -np.inf
        return np.asarray(scores >= np.array(best_scores) - self.margin)

    def has_lost_best(self, models: Iterable[ScoredModel]) -> bool:
        """Return whether none of ``models`` still has the score that others were pruned by."""
        best_scores = self._scores.get(0)
        return best_scores is not None and all(
            model.estimates[0] < best_scores[-1] - _SCORE_TOLERANCE for model in models
        )

    def update_best(self, label: str, scores_by_round: Sequence[Floats], active: Mask) -> None:
        """Make a fully scored model the best in each comparison where it has the highest score.

        Args:
            label: The model's name in the report.
            scores_by_round: Its comparison scores in each early round, then on the full probe.
            active: The comparisons in which it was not pruned.
        """
        for comparison, scores in enumerate(np.transpose(scores_by_round)):
            best_scores = self._scores.get(comparison)
            if best_scores is None or (
                (active[comparison] or comparison == 0) and scores[-1] > best_scores[-1]
            ):
                self._scores[comparison] = scores
                self.best_label = self.best_label if comparison else label


def create_scorers(
    plan: RankingPlan, probe: Probe, budget_filter: BudgetFilter
) -> tuple[Sequence[ModelScorer], ModelScorer]:
    """Create the scorers of the pruning rounds, and the one that scores every remaining model."""
    engine = budget_filter.engine

    def build_target(subset: Probe, score: Score) -> tuple[Target, TargetInfo]:
        if subset.labels:
            return Target(subset, subset.labels, engine), describe_labels(subset, subset.labels)
        is_paper = bool(plan.options.preset)
        return build_model_target(plan.target, subset, score, engine, is_paper=is_paper)

    scorer: ModelScorer
    early_scorer: ModelScorer
    if plan.ranks_classifiers and probe.labels:
        scorer = early_scorer = ClassifierScorer(
            probe if plan.is_exhaustive else build_first_probe(probe, plan.options.images),
            budget_filter,
            len(probe.sample),
            describe_labels(probe, probe.labels),
        )
    else:
        scorer = LayerScorer(probe, plan.score, build_target)
        early_scorer = replace(scorer, score=_choose_early_score(plan.score, probe))
    has_early_rounds = any(plan.models.values()) or plan.deadline.is_set
    subsets = build_early_probes(scorer.probe) if has_early_rounds else []
    return [replace(early_scorer, probe=subset) for subset in subsets], scorer


def _choose_early_score(score: Score, probe: Probe) -> Score:
    """Choose the score of the pruning rounds.

    With labels it is ridge, by which the folds also select. It never needs attribution maps, which
    each round would recompute.
    """
    if probe.labels:
        return score if isinstance(score, Ridge) else Ridge()
    return Readout() if isinstance(score, NodesOnly) else score


def describe_labels(probe: Probe, labels: Labels) -> TargetInfo:
    """Describe the labels of ``probe`` as a ranking's target."""
    task = labels.task
    return TargetInfo(
        kind="labels",
        classes=task.classes,
        metric=task.ranked_metric,
        chance=create_head(probe, labels).chance,
        untested=labels.absent_classes if task.is_exclusive else (),
        max_group_fraction=np.bincount(labels.groups).max() / len(labels.groups),
    )


def build_model_target(
    target_spec: ModelSpec | None, probe: Probe, score: Score, engine: Engine, *, is_paper: bool
) -> tuple[Target, TargetInfo]:
    """Extract a target model's outputs at its trained head, or its last layer if it has none.

    Args:
        target_spec: The target model, or None for the reference encoder.
        probe: The images to run it on.
        score: The score, which decides the arrays to extract.
        engine: Runs the extraction.
        is_paper: Whether to use the last layer even if there is a head, as the DEPARA paper does.
    """
    spec = target_spec or parse_spec(REFERENCE_ENCODER)
    job = Job(spec, "last" if is_paper else "head", score.make_target_requests(probe))
    extraction = engine.extract_required(
        job, "The target " if target_spec else "The reference encoder "
    )
    (layer,) = extraction.layers
    info = TargetInfo(
        kind="model" if target_spec else "reference",
        model=get_model_label(spec, extraction.metadata),
        layer=layer,
        provenance=ModelInfo.from_metadata(
            spec, extraction.metadata, extraction.device, extraction.precision, probe.sample
        ),
    )
    return Target(probe, extraction.get_layer(layer), engine), info


def is_baseline(model: ScoredModel) -> bool:
    """Return whether ``model`` is a classifier on the published DINOv2-S, whole and as listed."""
    metadata = model.metadata
    return (
        model.head is not None
        and metadata.model in _BASELINE_MODELS
        and not model.spec.weights
        and model.spec.size == model.trial.original_spec.size
        and model.extraction.layers[-1] == metadata.candidates[-1]
    )


def find_baseline(models: Iterable[ScoredModel]) -> ScoredModel | None:
    """Find the baseline with the largest input size among ``models``."""
    return max(
        filter(is_baseline, models), key=lambda x: x.metadata.preprocessing.size, default=None
    )
