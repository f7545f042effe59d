"""The ``knn`` score: held-out k-nearest-neighbor prediction by cosine similarity."""

import numpy as np

from depara.core.arrays import Floats
from depara.scores.base import FeatureScore, Target
from depara.stats.kernels import compute_cosines
from depara.stats.resampling import Jackknife
from depara.tasks.labels import Labels

NEIGHBOR_COUNT = 5


class Knn(FeatureScore):
    """The task's metric for a vote among each image's nearest neighbors."""

    required_target = "labels"

    def estimates(self, features: Floats, target: Target) -> Floats:
        return compute_knn_score(features, target.labels, target.probe.jackknife)


def compute_knn_score(features: Floats, labels: Labels, jackknife: Jackknife) -> Floats:
    """Compute the estimates of the metric, predicting each image from outside its group.

    k is reduced if a class is too small to win a vote of ``NEIGHBOR_COUNT``. Nearer neighbors break
    ties.
    """
    features = features.astype(float)
    is_own_group = labels.groups[:, None] == labels.groups
    similarities = np.where(is_own_group, -np.inf, compute_cosines(features @ features.T))
    neighbor_count = min(NEIGHBOR_COUNT, (~is_own_group).sum(axis=1).min())
    if labels.task.is_exclusive:
        neighbor_count = min(neighbor_count, np.bincount(labels.strata).min() - 1)
    nearest = np.argsort(-similarities, axis=1, kind="stable")[:, :neighbor_count]
    vote_weights = 1 + 1e-6 * 0.5 ** np.arange(neighbor_count)
    predictions = np.einsum("k,nkc->nc", vote_weights / neighbor_count, labels.targets[nearest])
    return jackknife.mean(
        labels.task.compute_image_scores(predictions, labels.values), labels.metric_weights
    )
