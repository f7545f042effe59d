"""Transferability scores. They use only NumPy, so that a cached run does not import torch."""

from typing import NamedTuple


class ScoreDescription(NamedTuple):
    """What ``--help`` shows of a score, without importing its class and NumPy."""

    summary: str
    """The ``--help`` text. Its first sentence is also shown below a ranking's table."""
    is_zero_if_unrelated: bool = False
    """Whether an unrelated model scores 0, so that a ranking near 0 is called inconclusive."""


SCORES = {
    "ridge": ScoreDescription(
        "How well a linear model on the layer predicts held-out labels. Needs labels.",
    ),
    "logme": ScoreDescription(
        "How probable the labels are under a Bayesian linear model (LogME). Needs labels.",
    ),
    "knn": ScoreDescription(
        "How well each image's nearest neighbors predict its label. Needs labels.",
    ),
    "readout": ScoreDescription(
        "How well a linear model on the layer predicts the target model's outputs.",
        is_zero_if_unrelated=True,
    ),
    "depara": ScoreDescription(
        "Whether the layer relies on the same pixels as the target (nodes), and finds the same "
        "images alike (edges).",
        is_zero_if_unrelated=True,
    ),
    "nodes-only": ScoreDescription("The node term of depara alone.", is_zero_if_unrelated=True),
    "edges-only": ScoreDescription("The edge term of depara alone.", is_zero_if_unrelated=True),
    "rsa": ScoreDescription(
        "Representational similarity analysis: whether the layer and the target put pairs of "
        "images in the same order of likeness.",
        is_zero_if_unrelated=True,
    ),
    "dds": ScoreDescription(
        "Duality diagram similarity: like rsa, but on standardized features, and by value.",
        is_zero_if_unrelated=True,
    ),
    "cka": ScoreDescription(
        "Linear centered kernel alignment with the target, debiased.", is_zero_if_unrelated=True
    ),
}
"""The ``--method`` values. ``registry.SCORE_CLASSES`` maps the same keys to their classes."""
