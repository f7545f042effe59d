"""The plots of a ranking: scores with intervals, score against cost, and score by depth."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from depara.ranking.records import Ranking, Row
from depara.reports.plotting import (
    BLUE,
    FULL_WIDTH,
    GRAY,
    PALE_BLUE,
    TEXT_COLOR,
    abbreviate_names,
    compute_plot_height,
    compute_plot_width,
    create_figure,
    plot_ranked_points,
    to_svg_url,
)
from depara.reports.view import Plot, format_count

_MAX_ROWS = 50
_MAX_TICKS = 30


@dataclass(frozen=True)
class _Series:
    """One plotted value per row, with optional intervals and the format of its axis."""

    name: str
    values: Sequence[float]
    intervals: Sequence[tuple[float, float]] = ()
    format: Callable[[float], str] = "{:g}".format

    @property
    def ticks(self) -> FuncFormatter:
        return FuncFormatter(lambda value, _: self.format(round(value, 9)))


def build_plots(report: Ranking) -> Iterator[Plot]:
    """Yield the plots of rank and cost and, for ``select-layer``, of score by depth."""
    rows = report.ranking[:_MAX_ROWS]
    series = _get_accuracy_series(report, rows) or _get_score_series(report, rows)
    truncation_note = (
        f" The first {len(rows)} of {len(report.ranking)}." if rows != report.ranking else ""
    )
    yield Plot(
        "Ranking",
        f"The {series.name}, with its 95% interval. Pale blue marks a tie with the best."
        f"{truncation_note}",
        to_svg_url(_plot_intervals(rows, _format_row_labels(report, rows), series)),
    )
    yield Plot(
        "What it costs",
        f"Each dot is labeled with its rank. The line is the best {series.name} for its MACs.",
        to_svg_url(_plot_costs(rows, series)),
    )
    if report.command == "select-layer" and len(rows) > 1:
        yield Plot(
            "By depth",
            "From the input to the output. The dotted line marks the first row's layer.",
            to_svg_url(_plot_depths(report)),
            is_wide=True,
        )


def _get_score_series(report: Ranking, rows: Sequence[Row]) -> _Series:
    values = [row.score for row in rows]
    intervals = [row.interval for row in rows]
    return _Series(f"{report.settings.method} score", values, intervals)


def _get_accuracy_series(report: Ranking, rows: Sequence[Row]) -> _Series | None:
    values = [row.accuracy for row in rows if row.accuracy is not None]
    # A forecast has no interval.
    intervals = [
        row.accuracy_interval or (value, value) for row, value in zip(rows, values, strict=False)
    ]
    task = report.task
    return (
        _Series(task.ranked_metric, values, intervals, task.format_metric)
        if task and values
        else None
    )


def _format_row_labels(report: Ranking, rows: Sequence[Row]) -> list[str]:
    models = abbreviate_names(row.model for row in rows)
    layers = abbreviate_names(row.layer for row in rows)
    if report.command == "select-layer":
        return layers
    if report.settings.layers == "all":
        return [f"{model} {layer}" for model, layer in zip(models, layers, strict=True)]
    return models


def _get_row_color(row: Row) -> str:
    return BLUE if row.rank == 1 else PALE_BLUE if row.tied else GRAY


def _plot_intervals(rows: Sequence[Row], names: Sequence[str], series: _Series) -> Figure:
    figure, axes = create_figure(compute_plot_width(names), compute_plot_height(len(rows)))
    ranks = [row.rank for row in rows]
    colors = [_get_row_color(row) for row in rows]
    lows, highs = zip(*series.intervals, strict=True)
    axes.hlines(ranks, lows, highs, colors, linewidth=2.5, capstyle="round")
    axes.scatter(series.values, ranks, 55, colors, edgecolors="white", zorder=3)
    axes.set_yticks(ranks, [f"{name} · {rank}" for name, rank in zip(names, ranks, strict=True)])
    axes.get_yticklabels()[0].set(color=TEXT_COLOR, weight="bold")
    axes.set(xlabel=series.name, ylim=(len(rows) + 0.6, 0.4))
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter(series.ticks)
    return figure


def _plot_costs(rows: Sequence[Row], series: _Series) -> Figure:
    figure, axes = create_figure(height=compute_plot_height(len(rows)))
    macs = (max(row.macs, 1) for row in rows)  # a log scale cannot show 0
    points = list(zip(macs, series.values, strict=True))
    costs = sorted({cost for cost, _ in points})
    frontier = [max(score for cost, score in points if cost <= budget) for budget in costs]
    axes.set(xscale="log", xlabel="multiply-accumulates for one image", ylabel=series.name)
    axes.yaxis.set_major_formatter(series.ticks)
    axes.step(costs, frontier, where="post", color=PALE_BLUE, linewidth=1.2)
    plot_ranked_points(
        axes, points, [row.rank for row in rows], [_get_row_color(row) for row in rows]
    )
    axes.set_xlim(costs[0] / 1.6, costs[-1] * 1.6)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if costs[-1] < 50 * costs[0] else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda cost, _: format_count(round(cost))))
    axes.xaxis.set_minor_locator(NullLocator())
    return figure


def _plot_depths(report: Ranking) -> Figure:
    rows = sorted(report.ranking, key=lambda row: row.depth)
    depths = [row.depth for row in rows]
    all_series = list(
        filter(None, (_get_accuracy_series(report, rows), _get_score_series(report, rows)))
    )
    terms = [
        _Series("node", [row.node for row in rows if row.node is not None]),
        _Series("edge", [row.edge for row in rows if row.edge is not None]),
    ]
    if all(term.values for term in terms):
        all_series += terms
    figure = Figure((FULL_WIDTH, 2 + 1.1 * len(all_series)))
    panels = figure.subplots(len(all_series), sharex=True, squeeze=False)[:, 0]
    for axes, series in zip(panels, all_series, strict=True):
        axes.plot(
            depths, series.values, "o-", color=BLUE if series.intervals else GRAY, markersize=4
        )
        axes.axvline(report.ranking[0].depth, color=BLUE, linestyle=":", linewidth=1)
        axes.set(ylabel=series.name, ymargin=0.15)
        axes.yaxis.set_major_formatter(series.ticks)
        if series.intervals:
            lows, highs = zip(*series.intervals, strict=True)
            axes.fill_between(depths, lows, highs, color=BLUE, alpha=0.12, linewidth=0)
    step = math.ceil(len(rows) / _MAX_TICKS)
    names = abbreviate_names(row.layer for row in rows)
    panels[-1].set_xticks(depths[::step], names[::step], rotation=35, ha="right")
    figure.align_ylabels()
    return figure
