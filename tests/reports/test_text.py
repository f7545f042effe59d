import html
import re
import sys

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from depara_cli import terminal

LONG_NAMES = ["mobilenetv3_small_100.lamb_in1k,size=64", "vit_small_patch14_dinov2.lvd142m"]


@pytest.fixture
def capture_report(capsys, monkeypatch):
    """Return a function that captures a printed report, in a pipe or in an 80-column terminal."""
    for name in ("COLUMNS", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def show(report, *, is_terminal=False):
        if is_terminal:
            monkeypatch.setenv("COLUMNS", "80")
            monkeypatch.setenv("TERM", "xterm-256color")
            monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        terminal.print_view(report.build_view())
        return capsys.readouterr().out

    return show


def strip_styles(text):
    return re.sub(r"\x1b\[[012]m", "", text)


def test_names_are_escaped_in_a_pipe(capture_report, unsafe_report, unsafe_names):
    text = capture_report(unsafe_report)
    assert "\x1b" not in text
    assert all(name in text for name in unsafe_names.values())


def test_no_color_leaves_only_bold_and_dim(capture_report, unsafe_report, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in strip_styles(capture_report(unsafe_report, is_terminal=True))


def test_a_terminal_of_80_columns_is_enough(capture_report, unsafe_report):
    lines = strip_styles(capture_report(unsafe_report, is_terminal=True)).splitlines()
    assert all(cell_len(line) <= 80 for line in lines if not line.startswith("Next: "))


def test_a_narrow_terminal_breaks_no_name_or_number(capture_report, reports):
    report = reports.make_report("rank-models", LONG_NAMES)
    text = strip_styles(capture_report(report, is_terminal=True))
    assert all(re.search(rf"  {name} *\n", text) for name in LONG_NAMES)
    assert len(re.findall(r"blocks\.4 .* 80% \(74–86\) +11\.2M +\S+\n", text)) == 2


def test_a_pipe_keeps_each_row_on_one_line(capture_report, reports):
    text = capture_report(reports.make_report("rank-models", LONG_NAMES))
    assert all(re.search(rf"{name} .* 11\.2M", text) for name in LONG_NAMES)


def test_names_are_escaped_in_markdown(unsafe_report, unsafe_names):
    markup = MarkdownIt("commonmark").enable("table").render(unsafe_report.to_markdown())
    assert "<script" not in markup
    cells = {html.unescape(cell) for cell in re.findall(r">([^<]*)</td>", markup)}
    assert cells >= set(unsafe_names.values())


def test_the_reference_encoder_is_listed_first_and_unranked(reports):
    target = {"kind": "reference", "model": "encoder", "layer": "norm"}
    view = reports.make_ranking({"a": 0.7, "b": 0.3}, noise=0.001, target=target).build_view()
    assert view.tables[0].rows[0][:4] == ("", "encoder", "norm", "reference")
    assert view.conclusion.startswith("Start from a at blocks.4")
    assert ",layer=blocks.4 " in view.next_command


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ((0.70, 0.69, 0.69, 0.3), "Inconclusive: 3 of the 4 rows tie"),
        ((0.70, 0.69, 0.4, 0.3), "a at blocks.4 is most like the target"),
        ((-0.03, -0.3, -0.4, -0.5), "no candidate is clearly better than a model unrelated"),
    ],
)
def test_the_conclusion_depends_on_the_scores(reports, scores, verdict):
    view = reports.make_ranking(dict(zip("abcd", scores, strict=True)), noise=0.005).build_view()
    assert verdict in view.conclusion
    assert ("export" in view.next_command) == ("most like" in verdict)
