"""The format-independent content of a report, and its Markdown renderer."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_CONTROL_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_OVERRIDES = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
MARKDOWN_SIGNATURE = "<!-- depara -->"
"""The last line of every Markdown report, which lets a later run overwrite the file."""


@dataclass(frozen=True)
class Table:
    """Text columns by heading. Those in ``left_aligned`` are aligned left, the others right."""

    columns: Mapping[str, Sequence[str]]
    left_aligned: tuple[str, ...] = ()
    title: str = ""
    wrap_after: str = ""
    """The column after which a row continues on a second line, if the table is too wide."""

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The cells in row-major order."""
        return list(zip(*self.columns.values(), strict=True))


@dataclass(frozen=True, kw_only=True)
class View:
    """The content of a report, in display order."""

    title: str
    context: Sequence[str] = ()
    tables: Sequence[Table] = ()
    drawing: Sequence[str] = ()
    """Lines that need a fixed-width font."""
    notes: Sequence[str] = ()
    conclusion: str = ""
    next_command: str = ""
    code: str = ""
    """Python code that reproduces the features without depara. Only the HTML page shows it."""


@dataclass(frozen=True)
class Plot:
    """A rendered figure with its title and caption. ``source`` is a data URL."""

    title: str
    caption: str
    source: str
    is_wide: bool = False


def escape_control_characters(text: str) -> str:
    """Replace control characters and bidirectional overrides with backslash escapes."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in _CONTROL_CATEGORIES or char in _DIRECTION_OVERRIDES
        else char
        for char in text
    )


def format_count(count: int) -> str:
    """Format ``count`` with an SI suffix, such as 11.2M or 4.1G."""
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count)


def render_markdown(view: View) -> str:
    """Render ``view`` as GitHub-flavored Markdown, with the conclusion first."""
    blocks = [
        f"## {_escape_markdown(view.title)}",
        view.conclusion and f"**{_escape_markdown(view.conclusion)}**",
        *map(_escape_markdown, view.context),
        *map(_render_table, view.tables),
        _render_code_block(view.drawing),
        *map(_escape_markdown, view.notes),
        view.next_command and "Next:\n\n" + _render_code_block([view.next_command]),
        MARKDOWN_SIGNATURE,
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape_markdown(text: str) -> str:
    """Escape Markdown syntax, and GitHub's autolinks, mentions and math."""
    escaped = re.sub(
        r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )",
        r"\\\g<0>",
        escape_control_characters(text).strip(),
    )
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _render_table(table: Table) -> str:
    alignment_row = ["---" if heading in table.left_aligned else "--:" for heading in table.columns]
    lines = [
        map(_escape_markdown, table.columns),
        alignment_row,
        *(map(_escape_markdown, row) for row in table.rows),
    ]
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"{_escape_markdown(table.title)}\n\n{body}" if table.title else body


def _render_code_block(lines: Sequence[str]) -> str:
    # Unlike a fenced block, an indented block cannot be terminated by its content.
    return "\n".join(f"    {escape_control_characters(line)}" for line in lines)
