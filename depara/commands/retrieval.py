"""Precision and recall at K, for the ``similarity`` and ``verify`` reports."""

from typing import Self

import numpy as np

from depara.core.arrays import Mask
from depara.core.records import Record
from depara.reports.view import Plot, Table

_PAPER_RELEVANT = 5
_PAPER_SOURCES = 19
_MAX_TABLE_K = 10


def count_relevant(candidate_count: int) -> int:
    """Return how many candidates are relevant, at the DEPARA paper's ratio of 5 in 19."""
    return max(1, round(candidate_count * _PAPER_RELEVANT / _PAPER_SOURCES))


class Retrieval(Record):
    """The precision-recall curve. Entry K − 1 of each list is P@K or R@K."""

    relevant: int
    """The number of top ground-truth candidates that count as relevant."""
    precision: list[float]
    recall: list[float]

    @classmethod
    def from_relevance(cls, is_relevant: Mask) -> Self:
        """Average the curves over targets.

        Args:
            is_relevant: (target_count, candidate_count), with candidates in ranked order.
        """
        hits = is_relevant.cumsum(axis=1)
        return cls(
            relevant=int(hits[:, -1].max()),
            precision=(hits / np.arange(1, hits.shape[1] + 1)).mean(axis=0).tolist(),
            recall=(hits / hits[:, -1:]).mean(axis=0).tolist(),
        )

    def build_table(self) -> Table:
        """Tabulate P@K and R@K for the first values of K. The JSON report has the full curve."""
        points = list(zip(self.precision, self.recall, strict=True))[:_MAX_TABLE_K]
        columns = {f"K={k}": [f"{p:.2f}", f"{r:.2f}"] for k, (p, r) in enumerate(points, start=1)}
        title = f"Finding the true best {self.relevant}:"
        return Table({"": ["P@K", "R@K"], **columns}, left_aligned=("",), title=title)

    def build_plot(self) -> Plot:
        """Plot P@K against R@K for every K."""
        from depara.reports.plotting import BLUE, create_figure, to_svg_url

        figure, axes = create_figure()
        axes.plot(self.recall, self.precision, "o-", color=BLUE, markersize=4)
        axes.set(xlabel="recall", ylabel="precision", xlim=(-0.03, 1.05), ylim=(-0.03, 1.12))
        start = self.recall[0], self.precision[0]
        axes.annotate("K=1", start, (0, 7), textcoords="offset points", ha="center")
        return Plot(
            "Precision and recall",
            f"How well the first K of the ranking find the true best {self.relevant}.",
            to_svg_url(figure),
        )
