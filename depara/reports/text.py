"""Render a view for a terminal. Strings are wrapped in ``Text``, so none is parsed as markup."""

import io
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.segment import Segment, Segments
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from depara.reports.view import Table, View, escape_control_characters

UNLIMITED_WIDTH = 10_000
"""The console width for a pipe, where wrapped cells would break grep."""


def render_text(view: View) -> str:
    """Render ``view`` as plain text, with one line per table row."""
    text = io.StringIO()
    print_to_console(
        view, Console(file=text, width=UNLIMITED_WIDTH, color_system=None, force_jupyter=False)
    )
    return text.getvalue().rstrip()


def print_to_console(view: View, console: Console) -> None:
    """Print ``view`` to ``console``."""
    console.print(_to_text([view.title], "bold"))
    for line in view.context:
        console.print(_to_text([line]))
    for table in view.tables:
        console.print()
        if table.title:
            console.print(_to_text([table.title]))
        console.print(_fit_table(table, console), crop=False)
    for lines, style in ((view.drawing, ""), (view.notes, "dim"), ([view.conclusion], "bold")):
        if any(lines):
            console.print()
            for line in lines:  # a hard-wrapped command cannot be pasted
                console.print(_to_text([line], style), soft_wrap=": depara " in line)
    if view.next_command:
        console.print(_to_text([f"Next: {view.next_command}"]), soft_wrap=True)


def _to_text(lines: Sequence[str], style: str = "") -> Text:
    return Text("\n".join(map(escape_control_characters, lines)), style)


def _fit_table(table: Table, console: Console) -> RichTable | Segments:
    """Lay out ``table`` for the console width, with two lines per row if it is too wide.

    This avoids wrapping model names, which could then not be copied.
    """
    unwrapped = _build_unwrapped_table(table, table.columns)
    wide_options = console.options.update(width=UNLIMITED_WIDTH)
    if (
        console.width >= UNLIMITED_WIDTH
        or Measurement.get(console, wide_options, unwrapped).maximum <= console.width
    ):
        return unwrapped
    if table.wrap_after not in table.columns:
        wrapped = _build_empty_table(table, table.columns)
        for row in table.rows:
            wrapped.add_row(*(_to_text([cell]) for cell in row))
        return wrapped
    columns = list(table.columns.items())
    split_index = list(table.columns).index(table.wrap_after) + 1
    upper, lower = (
        console.render_lines(
            _build_unwrapped_table(table, dict(subset)), wide_options, pad=False, new_lines=True
        )
        for subset in (columns[:split_index], columns[split_index:])
    )
    indent = Segment("    ")
    pairs = [[*first, indent, *second] for first, second in zip(upper, lower, strict=True)]
    pairs[1] = [indent, *lower[1]]  # one rule under the headings
    return Segments(segment for pair in pairs for segment in pair)


def _build_unwrapped_table(table: Table, columns: Mapping[str, Sequence[str]]) -> RichTable:
    """Build a table with one multi-line cell per column, which Rich lays out much faster."""
    rich_table = _build_empty_table(table, columns)
    rich_table.add_row(*map(_to_text, columns.values()))
    return rich_table


def _build_empty_table(table: Table, headings: Mapping[str, object]) -> RichTable:
    columns = (
        Column(_to_text([heading]), overflow="fold")
        if heading in table.left_aligned
        else Column(_to_text([heading]), justify="right", no_wrap=True)
        for heading in headings
    )
    return RichTable(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False
    )
