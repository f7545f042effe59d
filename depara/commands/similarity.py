"""``depara similarity``: score all pairs of models, and compare with known transfer results."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from depara.commands.retrieval import Retrieval, count_relevant
from depara.core.arrays import Floats
from depara.core.model_spec import ModelSpec, model_spec
from depara.core.records import Record
from depara.engine.pipeline import open_engine
from depara.engine.requests import ExtractionResult, Job
from depara.engine.resize_config import resolve_resize_config
from depara.errors import DeparaError, UsageError, format_truncated_list
from depara.options.commands import BuildGraphOptions, ComparisonOptions, SimilarityOptions
from depara.ranking.comparison import (
    list_unlabeled_images,
    process_models,
    resolve_score,
    sample_probe,
)
from depara.ranking.records import Settings
from depara.ranking.zoo import resolve_models
from depara.reports.base import Report, get_run_info
from depara.reports.provenance import Failure, ModelInfo, ProbeInfo
from depara.reports.view import Plot, Table, View
from depara.scores.base import Probe
from depara.scores.graph import Graph, GraphScore
from depara_probes import read_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_MODELS_NARROW = 12
_MAX_MODELS_ANNOTATED = 6
_MAX_MATRIX_COLUMNS = 8  # of the matrix in one table, to fit 80 characters
_MAX_LISTED_SOURCES = 3


class Merge(Record):
    """One step of the tree, as in SciPy's linkage: leaves come first, then earlier merges."""

    left: int
    right: int
    score: float
    """The mean score between the two clusters."""


def build_tree(matrix: Floats) -> list[Merge]:
    """Cluster a similarity ``matrix`` by average linkage, with distance = max score - score."""
    from scipy.cluster.hierarchy import linkage

    max_score = matrix.max()
    merges = linkage(max_score - matrix[np.triu_indices(len(matrix), k=1)], "average")
    return [
        Merge(left=int(a), right=int(b), score=max_score - distance) for a, b, distance, _ in merges
    ]


def format_tree(tree: Sequence[Merge], labels: Sequence[str]) -> list[str]:
    """Render the dendrogram as lines of text, with the mean score at each merge."""

    def format_subtree(node: int, prefix: str, indent: str) -> Iterator[str]:
        if node < len(labels):
            yield prefix + labels[node]
            return
        merge = tree[node - len(labels)]
        yield f"{prefix}{merge.score:.3f}"
        yield from format_subtree(merge.left, indent + "├─ ", indent + "│  ")
        yield from format_subtree(merge.right, indent + "└─ ", indent + "   ")

    return list(format_subtree(len(labels) + len(tree) - 1, "", ""))


def plot_similarity(
    labels: Sequence[str], matrix: list[list[float]], tree: Sequence[Merge], method: str
) -> Iterator[Plot]:
    """Yield the heat map of ``matrix`` and the dendrogram ``tree``, in the same model order."""
    from depara.reports.plotting import (
        FULL_WIDTH,
        WIDTH,
        abbreviate_names,
        compute_plot_width,
        to_svg_url,
    )

    order = _get_leaf_order(tree)
    labels = abbreviate_names(labels)
    is_wide = len(order) > _MAX_MODELS_NARROW
    width = compute_plot_width(labels, FULL_WIDTH if is_wide else WIDTH)
    yield Plot(
        "Every pair",
        "Darker is more similar. Models are in the order of the tree.",
        to_svg_url(_plot_heat_map(labels, matrix, order, width)),
        is_wide,
    )
    yield Plot(
        "Tree",
        "Each merge is at the mean score between its two clusters.",
        to_svg_url(_plot_dendrogram(labels, tree, method, order, width)),
        is_wide,
    )


def _get_leaf_order(tree: Sequence[Merge]) -> list[int]:
    leaves_by_node = [[leaf] for leaf in range(len(tree) + 1)]
    for merge in tree:
        leaves_by_node.append(leaves_by_node[merge.left] + leaves_by_node[merge.right])
    return leaves_by_node[-1]


def _plot_heat_map(
    labels: Sequence[str], matrix: list[list[float]], order: Sequence[int], width: float
) -> Figure:
    from depara.reports.plotting import TEXT_COLOR, compute_plot_height, create_figure

    model_count = len(order)
    figure, axes = create_figure(width, compute_plot_height(model_count))
    scores = np.array(matrix)[np.ix_(order, order)]
    np.fill_diagonal(scores, np.nan)  # self-similarity would dominate the color range
    low = float(np.nanmin(scores))
    high = float(np.nanmax(scores))
    white = low - (high - low or 1) / 5  # below every score, so that only the diagonal is blank
    mesh = axes.pcolormesh(scores, cmap="Blues", vmin=white, edgecolors="white", linewidth=0.5)
    centers = np.arange(model_count) + 0.5
    axes.set_xticks(centers, [str(leaf + 1) for leaf in order], size=8)
    axes.set_yticks(centers, [f"{labels[leaf]} · {leaf + 1}" for leaf in order])
    axes.set(ylim=(model_count, 0), frame_on=False)
    axes.grid(visible=False)
    if model_count > _MAX_MODELS_ANNOTATED:
        figure.colorbar(mesh, aspect=40, pad=0.02).outline.set_visible(False)
        return figure
    for row, column in permutations(range(model_count), 2):
        score = float(scores[row, column])
        color = "white" if score >= (low + high) / 2 else TEXT_COLOR
        position = column + 0.5, row + 0.5
        axes.text(*position, f"{score:.2f}", color=color, size=8, ha="center", va="center")
    return figure


def _plot_dendrogram(
    labels: Sequence[str], tree: Sequence[Merge], method: str, order: Sequence[int], width: float
) -> Figure:
    from depara.reports.plotting import BLUE, compute_plot_height, create_figure

    figure, axes = create_figure(width, compute_plot_height(len(order)))
    max_score = tree[0].score
    root_score = tree[-1].score
    leaf_x = max_score + (max_score - root_score or 1) / 10
    positions = [(leaf_x, float(order.index(leaf))) for leaf in range(len(order))]
    for merge in tree:
        (x1, y1) = positions[merge.left]
        (x2, y2) = positions[merge.right]
        axes.plot([x1, merge.score, merge.score, x2], [y1, y1, y2, y2], color=BLUE, linewidth=1.4)
        positions.append((merge.score, (y1 + y2) / 2))
    axes.set_yticks(range(len(order)), [f"{i + 1} · {labels[i]}" for i in order])
    axes.set_xlim(right=leaf_x)
    axes.set(xlabel=f"{method} score", ylim=(len(order) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=5)
    axes.yaxis.tick_right()
    axes.yaxis.grid(visible=False)
    axes.spines["left"].set_visible(False)
    return figure


class SimilarityReport(Report):
    """The pairwise similarity of models."""

    command: Literal["similarity"] = "similarity"
    settings: Settings
    labels: list[str]
    layers: list[str]
    matrix: list[list[float]]
    """The scores, with rows and columns in the order of ``labels``."""
    sources: dict[str, list[str]]
    """For each model, the others, best first."""
    tree: list[Merge]
    retrieval: Retrieval | None
    """Against ``--truth``, if it was given."""
    failed: list[Failure]
    models: dict[str, ModelInfo]
    probe: ProbeInfo

    def build_view(self) -> View:
        labels = self.labels
        numbers = [str(number) for number in range(1, len(labels) + 1)]
        best = {
            "#": numbers,
            "model": labels,
            "best sources": [
                ", ".join(self.sources[label][:_MAX_LISTED_SOURCES]) for label in labels
            ],
        }
        tables = [Table(best, left_aligned=("model", "best sources"))]
        scores = [
            (number, [f"{score:.3f}" for score in column])
            for number, column in zip(numbers, self.matrix, strict=True)
        ]
        for start in range(0, len(labels), _MAX_MATRIX_COLUMNS):
            tables.append(
                Table({"#": numbers, **dict(scores[start : start + _MAX_MATRIX_COLUMNS])})
            )
        if self.retrieval:
            tables.append(self.retrieval.build_table())
        closest = self.tree[0]
        reasons = " ".join(f"{failure.model}: {failure.reason}" for failure in self.failed)
        return View(
            title=f"Similarity by {self.settings.method} on {self.probe.count} images",
            tables=tables,
            drawing=format_tree(self.tree, labels),
            notes=[
                f"Higher is more similar. A model scores {self.matrix[0][0]:.3g} against itself.",
                *([f"Failed: {reasons}"] if reasons else []),
            ],
            conclusion=f"The most similar are {labels[closest.left]} and {labels[closest.right]}.",
        )

    def build_plots(self) -> Iterator[Plot]:
        yield from plot_similarity(self.labels, self.matrix, self.tree, self.settings.method)
        if self.retrieval:
            yield self.retrieval.build_plot()

    def _to_records(self) -> dict[str, Any]:
        columns = zip(self.labels, self.matrix, strict=True)
        return {label: dict(zip(self.labels, column, strict=True)) for label, column in columns}


def read_source_order(path: Path) -> dict[str, list[str]]:
    """Read each target's sources, best first, from the CSV columns target, source_1, source_2..."""
    table = read_table(path, "target")
    source_columns = {
        int(number): column
        for column, name in enumerate(table.header)
        if name.startswith("source") and (number := name.removeprefix("source")).isdecimal()
    }
    if not source_columns:
        raise DeparaError(f"{path} needs the columns target, source_1, source_2 and so on.")
    order: dict[str, list[str]] = {}
    for row in table.rows:
        target = row.get_cell(table.key_column)
        sources = [
            name
            for number in sorted(source_columns)
            if (name := row.get_cell(source_columns[number]))
        ]
        if not target:
            raise DeparaError(f"{table.format_location(row)}: the target is empty.")
        if target in order or len({target, *sources}) <= len(sources):
            raise DeparaError(
                f"{table.format_location(row)}: a target or a source is listed twice."
            )
        order[target] = sources
    return order


def compute_retrieval(
    truth: Mapping[str, Sequence[str]], ranked: Mapping[str, Sequence[str]]
) -> Retrieval:
    """Compute the paper's P@K and R@K over the models in both ``truth`` and ``ranked``.

    Args:
        truth: The known sources of each target, best first.
        ranked: The predicted sources of each target, best first.
    """
    truth_names = {*truth, *(source for sources in truth.values() for source in sources)}
    unknown = [label for label in ranked if label not in truth_names]
    if unknown:
        raise DeparaError(
            f"The truth table does not mention {format_truncated_list(unknown)}. "
            "Label each model with name= as the table does."
        )
    _reject_misspellings(truth, ranked.keys())
    count = count_relevant(len(ranked) - 1)
    rows = []
    for target, sources in ranked.items():
        best = [source for source in truth.get(target, ()) if source in ranked][:count]
        if best:
            rows.append([source in best for source in sources])
    if not rows:
        raise DeparaError("No model of this run is a target in the truth table.")
    return Retrieval.from_relevance(np.array(rows))


def _reject_misspellings(truth: Mapping[str, Sequence[str]], labels: Collection[str]) -> None:
    """Raise ``DeparaError`` if a name in ``truth`` looks like a misspelling of one of ``labels``.

    The table may name models that are not in this run. A name counts as a misspelling if it is
    close to a label, and no row contains both.
    """
    rows = [{target, *sources} for target, sources in truth.items()]
    for name in sorted(set().union(*rows).difference(labels)):
        cooccurring = set().union(*(row for row in rows if name in row))
        missing = {label.casefold(): label for label in labels if label not in cooccurring}
        for close_match in get_close_matches(name.casefold(), missing, n=1):
            if (
                name in truth and missing[close_match] in truth
            ):  # each has a row, so they are two models
                continue
            raise DeparaError(
                f"The truth table has '{name}' where it lacks '{missing[close_match]}'. "
                "Spell them alike, or list every model in each row."
            )


def build_graph(options: BuildGraphOptions) -> Graph:
    """Implement :func:`depara.build_graph`."""
    spec = model_spec(options.model)
    score, probe, _ = _prepare_comparison([spec], options)
    with open_engine(options, cache=options.cache) as engine:
        extraction = engine.extract_required(Job(spec, "last", score.make_target_requests(probe)))
    return score.build_graph(extraction.get_layer(extraction.layers[0]), probe)


def compute_similarity(options: SimilarityOptions) -> SimilarityReport:
    """Implement :func:`depara.similarity`."""
    start_time = time.perf_counter()
    specs = list(resolve_models(options))
    if len(specs) < 2:
        raise UsageError("similarity needs at least 2 different models.")
    true_order = None if options.truth is None else read_source_order(Path(options.truth))
    score, probe, settings = _prepare_comparison(specs, options)

    def extract_graph(_: str, extraction: ExtractionResult) -> tuple[str, Graph]:
        return extraction.layers[0], score.build_graph(
            extraction.get_layer(extraction.layers[0]), probe
        )

    with open_engine(options, cache=options.cache) as engine:
        jobs = [Job(spec, "last", score.make_target_requests(probe)) for spec in specs]
        outcomes = process_models(jobs, probe, engine, extract_graph)
    if len(outcomes.results) < 2:
        reasons = "".join(f" {failure.model}: {failure.reason}" for failure in outcomes.failed)
        raise DeparaError(f"Fewer than 2 different models are left to compare.{reasons}")
    labels = list(outcomes.results)
    matrix = _compute_similarity_matrix(
        [graph for _, graph in outcomes.results.values()], score, probe
    )
    sources = {
        label: [labels[j] for j in np.argsort(-matrix[i], kind="stable") if j != i]
        for i, label in enumerate(labels)
    }
    return SimilarityReport(
        settings=settings,
        labels=labels,
        layers=[layer for layer, _ in outcomes.results.values()],
        matrix=matrix.tolist(),
        sources=sources,
        tree=build_tree(matrix),
        retrieval=None if true_order is None else compute_retrieval(true_order, sources),
        failed=outcomes.failed,
        models=outcomes.models,
        probe=ProbeInfo.from_sample(probe.sample, probe.origin),
        **get_run_info(start_time),
    )


def _prepare_comparison(
    specs: Sequence[ModelSpec], options: ComparisonOptions
) -> tuple[GraphScore, Probe, Settings]:
    method, score = resolve_score(options, has_labels=False, has_target=False)
    if not isinstance(score, GraphScore):
        raise UsageError("That --method does not compare graphs. Use depara, rsa, dds or cka.")
    dataset = list_unlabeled_images(options)
    resize_config = resolve_resize_config(specs, options, dataset)
    probe = sample_probe(dataset, resize_config, options)
    return score, probe, Settings.from_options(method, score, resize_config, options)


def _compute_similarity_matrix(graphs: Sequence[Graph], score: GraphScore, probe: Probe) -> Floats:
    """Return the symmetric (model_count, model_count) matrix of graph similarities."""
    full_subset = probe.jackknife.subsets[:1]
    matrix = np.empty((len(graphs), len(graphs)))
    for i, first in enumerate(graphs):
        compare = None if first.edges is None else score.make_comparison(first.edges, full_subset)
        for j, second in enumerate(graphs[: i + 1]):
            edge = compare(second.edges) if compare and second.edges is not None else None
            matrix[i, j] = matrix[j, i] = score.combine_terms(
                _compute_node_term(first, second), edge
            ).estimates[0]
    return matrix


def _compute_node_term(first: Graph, second: Graph) -> Floats | None:
    if first.nodes is None or second.nodes is None:
        return None
    import torch

    from depara.engine.attribution import compute_node_cosines

    cosines = compute_node_cosines(torch.tensor(first.nodes), torch.tensor(second.nodes))
    return cosines.mean(dim=0, keepdim=True).numpy()
