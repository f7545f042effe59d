"""Plots of evaluation metrics. This module imports matplotlib, so import it only to plot."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from depara.reports.plotting import (
    BLUE,
    GRAY,
    MUTED_COLOR,
    PALE_BLUE,
    TEXT_COLOR,
    abbreviate_names,
    compute_plot_height,
    compute_plot_width,
    create_figure,
    to_svg_url,
)
from depara.reports.view import Plot
from depara.tasks.metrics import Calibration, Metrics

_MAX_LABELED_CLASSES = 30
_MAX_ANNOTATED_CLASSES = 15


def plot_learning_curve(
    accuracies: Mapping[int, float], metrics: Metrics, *, unit: str, caption: str
) -> Plot:
    """Plot the held-out metric against the epoch or the training set size.

    Args:
        accuracies: The metric at each x value.
        metrics: The final metrics, which give the task and the chance level.
        unit: The label of the x axis.
        caption: The text below the plot.
    """
    figure, axes = create_figure()
    task = metrics.task_definition
    chance = metrics.chance
    axes.plot(
        list(accuracies), list(accuracies.values()), "o-", color=BLUE, markersize=4, clip_on=False
    )
    axes.axhline(chance, color=MUTED_COLOR, linestyle="--", linewidth=1)
    axes.annotate(
        "chance", (1, chance), xycoords=("axes fraction", "data"), ha="right", va="bottom"
    )
    y_min = min([0, *accuracies.values()])
    axes.set(xlabel=unit, ylabel=f"held-out {task.metric}", xlim=(0, None), ylim=(y_min, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(lambda value, _: task.format_metric(value))
    return Plot("Learning curve", caption, to_svg_url(figure))


def _plot_per_class(
    rows: Sequence[tuple[str, float, float, float]], x_label: str, tick_format: str
) -> str:
    """Plot each class's value and interval, lowest first, and return an SVG data URL.

    Args:
        rows: Each class's name, value, lower bound and upper bound.
        x_label: The label of the x axis.
        tick_format: The format string of the x ticks.
    """
    rows = sorted(rows, key=lambda row: row[1])[:_MAX_LABELED_CLASSES]
    names = abbreviate_names((row[0] for row in rows), 24)
    figure, axes = create_figure(compute_plot_width(names), compute_plot_height(len(rows)))
    positions = np.arange(len(rows))
    values, low, high = np.array([row[1:] for row in rows]).T
    axes.hlines(positions, low, high, color=PALE_BLUE, linewidth=3)
    axes.plot(values, positions, "o", color=BLUE, clip_on=False)
    axes.set_yticks(positions, names)
    axes.set(xlabel=x_label, xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(tick_format)
    return to_svg_url(figure)


def _plot_reliability(calibration: Calibration, x_label: str) -> Plot:
    """Plot a reliability diagram: accuracy against predicted probability."""
    figure, axes = create_figure()
    axes.plot([0, 1], [0, 1], color=GRAY, linestyle="--", linewidth=1)
    counts = np.array([confidence_bin.images for confidence_bin in calibration.bins])
    axes.scatter(
        [confidence_bin.confidence for confidence_bin in calibration.bins],
        [confidence_bin.accuracy for confidence_bin in calibration.bins],
        s=10 + 200 * counts / counts.max(),
        color=BLUE,
        zorder=3,
    )
    axes.set(xlabel=x_label, ylabel="accuracy")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    caption = "Dots below the line are overconfident. The larger a dot, the more images it holds."
    return Plot("Calibration", caption, to_svg_url(figure))


def plot_classification_metrics(metrics: Metrics) -> Iterator[Plot]:
    """Plot each class's recall, the confusion matrix, and the reliability diagram."""
    rows = [
        (row.name, row.recall or 0, *row.recall_interval)
        for row in metrics.per_class
        if row.recall_interval
    ]
    caption = "The recall of each class, with its 95% interval, lowest first."
    yield Plot("Recall", caption, _plot_per_class(rows, "recall", "{x:.0%}"))
    yield _plot_confusion_matrix(metrics)
    if metrics.calibration:
        yield _plot_reliability(metrics.calibration, "probability of the predicted class")


def _plot_confusion_matrix(metrics: Metrics) -> Plot:
    counts = np.array(metrics.confusion)
    class_count = len(metrics.classes)
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    names = abbreviate_names(metrics.classes, 24) if class_count <= _MAX_LABELED_CLASSES else []
    figure, axes = create_figure(
        compute_plot_width(names), compute_plot_height(min(class_count, _MAX_LABELED_CLASSES))
    )
    extent = (0.5, class_count + 0.5, class_count + 0.5, 0.5)
    axes.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="none"
    )
    axes.grid(visible=False)
    axes.set(xlabel="predicted class")
    axes.xaxis.set_major_locator(MaxNLocator(_MAX_ANNOTATED_CLASSES, integer=True))
    if names:
        positions = range(1, class_count + 1)
        axes.set_yticks(positions, [f"{names[position - 1]}  {position}" for position in positions])
    if class_count <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(counts).tolist():
            color = "white" if fractions[row, column] > 0.55 else TEXT_COLOR
            axes.text(
                column + 1,
                row + 1,
                counts[row, column],
                color=color,
                size=8,
                ha="center",
                va="center",
            )
    caption = "A row for each true class. The darker a cell, the larger its share of the row."
    return Plot("Confusion", caption, to_svg_url(figure))


def plot_multilabel_metrics(metrics: Metrics) -> Iterator[Plot]:
    """Plot each class's AUC, and the reliability diagram."""
    rows = [
        (row.name, row.auc or 0, *row.auc_interval) for row in metrics.per_class if row.auc_interval
    ]
    caption = (
        "How often an image with the class gets a higher probability than one without, with its "
        "95% interval, weakest first. Chance is 0.5."
    )
    yield Plot("ROC AUC", caption, _plot_per_class(rows, "ROC AUC", "{x:.1f}"))
    if metrics.calibration:
        yield _plot_reliability(metrics.calibration, "probability of the decision")


def plot_regression_metrics(metrics: Metrics) -> Iterator[Plot]:
    """Plot the predictions against the targets."""
    assert metrics.regression
    points = np.array(metrics.regression.points)
    figure, axes = create_figure()
    limits = points.min(), points.max()
    axes.plot(limits, limits, color=GRAY, linestyle="--", linewidth=1)
    axes.scatter(points[:, 0], points[:, 1], s=12, color=BLUE, alpha=0.6, linewidths=0, zorder=3)
    axes.set(xlabel="label", ylabel="prediction")
    if metrics.regression.is_logarithmic and limits[0] > 0:
        axes.loglog()
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,.10g}")
            axis.set_minor_formatter("")
    caption = "A dot for each image. Those on the line are predicted exactly."
    yield Plot("Predictions", caption, to_svg_url(figure))
