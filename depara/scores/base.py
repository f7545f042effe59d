"""The ``Score`` interface, with its inputs (probe and target) and its result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.engine.pipeline import Engine
from depara.engine.requests import ImageBatch, LayerOutput, Pooled, Request
from depara.scores.accuracy import NestedFit
from depara.stats.resampling import JACKKNIFE_FOLD_COUNT, Jackknife
from depara.tasks.labels import Labels, compute_group_indices
from depara.tasks.splits import assign_folds
from depara_probes import Sample


@dataclass(frozen=True)
class Probe:
    """A run's sampled images in random order, with any labels and the jackknife folds."""

    sample: Sample
    origin: str
    labels: Labels | None
    folds: Integers | None = None
    """The fold indices inherited from a parent probe, if this is a subset of one."""
    parent_size: int | None = None
    """The parent probe's image count."""

    def select_rows(self, rows: Integers) -> Probe:
        """Return the subset at the indices ``rows``. Each image keeps its fold."""
        labels = self.labels and self.labels.select_rows(rows)
        folds = self.jackknife.folds[rows]
        parent_size = self.parent_size or len(self.sample)
        return Probe(
            self.sample.select_rows(rows.tolist()), self.origin, labels, folds, parent_size
        )

    @cached_property
    def images(self) -> ImageBatch:
        """All images, as a batch."""
        return ImageBatch.from_sample(self.sample)

    @cached_property
    def pooled(self) -> Pooled:
        """The request for the images' pooled features."""
        return Pooled(self.images)

    @cached_property
    def groups(self) -> Integers:
        """Each image's group index."""
        return compute_group_indices(self.sample.entries)

    @cached_property
    def jackknife(self) -> Jackknife:
        """Stratified folds that keep groups intact."""
        if self.folds is not None:
            return Jackknife(self.folds)
        strata = self.labels.strata if self.labels else np.zeros_like(self.groups)
        return Jackknife(assign_folds(self.groups, strata, JACKKNIFE_FOLD_COUNT))


@dataclass(frozen=True)
class Target:
    """The reference that candidates are scored against: labels, or a model's layer on the probe."""

    probe: Probe
    source: Labels | LayerOutput
    engine: Engine

    @property
    def values(self) -> Floats:
        """The one-hot labels or regression targets, or the model's pooled outputs: (n, k)."""
        source = self.source
        return source.targets if isinstance(source, Labels) else source[self.probe.pooled]

    @property
    def labels(self) -> Labels:
        """The labels. Only for a score whose ``required_target`` is ``"labels"``."""
        assert isinstance(self.source, Labels)
        return self.source


@dataclass(frozen=True)
class ScoreResult:
    """One layer's score, with its optional terms."""

    estimates: Floats
    """The score on all the images, then without each fold of ``probe.jackknife``."""
    node: float | None = None
    edge: float | None = None
    head: NestedFit | None = None
    """The nested fit of a ridge head on the labels, if the score computed one."""


@dataclass(frozen=True)
class Scorer:
    """The requests to extract from each candidate, and the function that scores a layer."""

    requests: tuple[Request, ...]
    evaluate: Callable[[LayerOutput], ScoreResult]


class Score(ABC):
    """A measure of how well a layer transfers to a target; higher is better.

    A score with parameters is a dataclass, whose fields are named after the options that set them.
    """

    required_target: ClassVar[Literal["labels", "model"] | None] = None
    """The only target type that the score supports, or None if it supports both."""

    def make_target_requests(self, probe: Probe) -> tuple[Request, ...]:
        """Return the requests to extract from a target model."""
        return (probe.pooled,)

    @abstractmethod
    def make_scorer(self, target: Target) -> Scorer:
        """Precompute everything that depends only on ``target``, and return the scorer."""


class FeatureScore(Score):
    """A score that needs only each layer's pooled features. Pass an instance as ``method=``.

    Example:
        >>> class Spread(depara.FeatureScore):
        ...     def estimates(self, features, target):
        ...         return target.probe.jackknife.mean(features.std(axis=1))
        >>> report = depara.select_layer("resnet18", target_data="birds/", method=Spread())
    """

    def make_scorer(self, target: Target) -> Scorer:
        pooled = target.probe.pooled
        return Scorer((pooled,), lambda layer: ScoreResult(self.estimates(layer[pooled], target)))

    @abstractmethod
    def estimates(self, features: Floats, target: Target) -> Floats:
        """Compute the score of one layer.

        Args:
            features: The layer's pooled features, (n, d).
            target: The labels or target model's outputs, and the probe.

        Returns:
            The score on all images, then without each fold of ``target.probe.jackknife``.
        """


@dataclass(frozen=True)
class Custom(FeatureScore):
    """A score that calls a user's function on all images, and again without each fold."""

    function: Callable[[Floats, Floats], float]
    """Maps a layer's pooled features, (n, d), and the target's values, (n, k), to a score."""

    def estimates(self, features: Floats, target: Target) -> Floats:
        values = target.values
        subsets = target.probe.jackknife.subsets
        return np.array([self.function(features[s], values[s]) for s in subsets], dtype=float)
