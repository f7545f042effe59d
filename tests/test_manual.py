"""Every command that the manual shows is one that depara would accept."""

import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import depara
from depara.options.base import get_declared_options, validate_option
from depara_cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FUNCTION_NAMES = {"inspect": "inspect_data", "layers": "list_layers", "models": "list_models"}


def iter_commands(page):
    """Yield the depara commands in shell blocks, and in inline code that has options."""
    for block in MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text("utf-8")):
        is_shell = block.info in ("sh", "console")
        lines = block.content.replace("\\\n", "").splitlines() if is_shell else []
        spans = (x.content for x in block.children or () if x.type == "code_inline")
        for line in [*lines, *(span for span in spans if " --" in span)]:
            if line.removeprefix("$ ").startswith("depara "):
                yield shlex.split(line.removeprefix("$ "), comments=True)[1:]


def validate_values(command, values):
    """Validate each option's value against its declared type, as the library would."""
    function_name = FUNCTION_NAMES.get(command.name, command.name.replace("-", "_"))
    function = getattr(depara, function_name, None)
    declared_options = get_declared_options(function.options) if function else {}
    for name, value in values.items():
        if value not in (None, ()) and name in declared_options:
            annotation, _, details = declared_options[name]
            if not isinstance(annotation, str):
                validate_option(name, value, annotation, details)


def test_an_invalid_value_is_detected():
    with pytest.raises(depara.UsageError):
        validate_values(main.commands["rank-models"], {"images": "banana"})


def test_the_manuals_commands_have_real_options_and_values(monkeypatch):
    documented_commands = [
        (page.name, arguments) for page in PAGES for arguments in iter_commands(page)
    ]
    assert len(documented_commands) > 50
    for page, (name, *arguments) in documented_commands:
        if name.startswith("--") or "--help" in arguments:  # the score is called depara too
            continue
        command = main.commands[name]
        for parameter in command.params:  # running text may show only the options that matter
            monkeypatch.setattr(parameter, "required", False)
        try:
            validate_values(command, command.make_context(name, arguments).params)
        except Exception as error:
            pytest.fail(f"{page}: depara {name}: {error}")
