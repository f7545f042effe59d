"""Shared matplotlib helpers: style, label layout and embedding in HTML."""

import base64
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from depara.reports.view import escape_control_characters

BLUE = "#1f5fdb"
PALE_BLUE = "#7da3ee"
GRAY = "#8793a5"
RED = "#cf3f3f"
TEXT_COLOR = "#17202e"
MUTED_COLOR = "#5b6778"
GRID_COLOR = "#e3e7ee"
# Sizes in inches. The page scales each plot to its column.
WIDTH = 5.2
FULL_WIDTH = 11.0
HEIGHT = 3.4

_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": GRID_COLOR,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": MUTED_COLOR,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    # The browser picks the font. None of these is wider than the first, which sets the layout.
    "font.sans-serif": ["DejaVu Sans", "Segoe UI", "Helvetica Neue", "Arial"],
    "font.size": 9,
    "grid.color": GRID_COLOR,
    "image.composite_image": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "depara",
    "text.color": TEXT_COLOR,
    "text.parse_math": False,
    "xtick.color": MUTED_COLOR,
    "xtick.major.size": 0,
    "xtick.minor.size": 0,
    "ytick.color": MUTED_COLOR,
    "ytick.major.size": 0,
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply depara's matplotlib style in the block, ignoring and then restoring the caller's."""
    with style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser renders text
        yield


def create_figure(width: float = WIDTH, height: float = HEIGHT) -> tuple[Figure, Axes]:
    """Create a figure with one Axes. ``width`` and ``height`` are in inches."""
    figure = Figure((width, height))
    return figure, figure.add_subplot()


def compute_plot_height(row_count: int) -> float:
    """Return the height in inches of a plot with ``row_count`` labeled rows."""
    return max(HEIGHT, 0.8 + 0.21 * row_count)


def abbreviate_names(names: Iterable[str], limit: int = 32) -> list[str]:
    """Abbreviate names toward ``limit`` characters, keeping them distinct.

    Tokens are elided from the end, and only if every name with the same first token has them.
    """
    texts = [escape_control_characters(name) for name in names]
    tokens_by_name = {text: re.split(r"(?=[_.,/:=-])", text) for text in texts}

    def abbreviate(text: str) -> str:
        tokens = list(tokens_by_name[text])
        same_prefix = [other for other in tokens_by_name.values() if other[0] == tokens[0]]
        for index in reversed(range(1, len(tokens))):
            if len(text) > limit and all(tokens[index] in other for other in same_prefix):
                tokens[index] = "…"
                text = re.sub("…+", "…", "".join(tokens))
        return text

    abbreviations = {text: abbreviate(text) for text in tokens_by_name}
    counts = Counter(abbreviations.values())
    return [abbreviations[text] if counts[abbreviations[text]] == 1 else text for text in texts]


def compute_plot_width(names: Iterable[str], width: float = WIDTH) -> float:
    """Return ``width`` in inches, increased if the tick labels ``names`` need more space."""
    return max(width, 2.5 + 0.075 * max(map(len, names), default=0))


def plot_ranked_points(
    axes: Axes, points: Sequence[tuple[float, float]], ranks: Sequence[int], colors: Sequence[str]
) -> None:
    """Plot ``points`` as markers labeled with ``ranks``. Earlier points are drawn on top."""
    for index, (point, rank, color) in enumerate(zip(points, ranks, colors, strict=True)):
        z_order = 3 + len(points) - index
        axes.plot(*point, "o", color=color, markersize=14, markeredgecolor="white", zorder=z_order)
        axes.text(
            *point,
            str(rank),
            color="white",
            size=7,
            ha="center",
            va="center_baseline",
            zorder=z_order,
        )
    axes.margins(0.1)


def to_svg_url(figure: Figure) -> str:
    """Encode ``figure`` as an SVG data URL, without a timestamp."""
    buffer = BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return to_data_url("image/svg+xml", buffer.getvalue())


def to_data_url(media_type: str, content: bytes) -> str:
    """Encode ``content`` as a base64 data URL."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
