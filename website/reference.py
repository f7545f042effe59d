"""The references of the commands and of the Python API, as Markdown made from the code."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from textwrap import dedent

import click

import depara
from depara_cli.commands import GroupedCommand
from depara_cli.main import main


def render_command_reference() -> str:
    """What ``--help`` says of every command."""
    return "\n\n".join(_render_command(click.Context(main, info_name="depara")))


def render_api_reference() -> str:
    """What ``help()`` says of every public name, the functions first."""
    names = sorted(depara.__all__, key=lambda name: not name.islower())
    return "\n\n".join(part for name in names for part in _render_public_name(name))


def _render_command(context: click.Context) -> Iterator[str]:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield f"## {context.command_path}\n\n```text\n{usage}\n```"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        is_verbatim = paragraph.startswith("\b")
        yield f"```text{paragraph[1:]}\n```" if is_verbatim else _escape_text(paragraph)
    if isinstance(command, GroupedCommand):
        for title, entries in command.get_sections(context).items():
            yield _render_table(
                title,
                ((x.term, _escape_text(x.text) + _format_choices(x.choice_help)) for x in entries),
            )
    elif isinstance(command, click.Group):
        for name, each in command.commands.items():
            yield from _render_command(click.Context(each, context, name))
    else:
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        yield _render_table("Options", ((term, _escape_text(text)) for term, text in records))


def _render_public_name(name: str) -> Iterator[str]:
    public = getattr(depara, name)
    rest, _, example = inspect.cleandoc(public.__doc__).partition("Example:\n")
    summary, _, arguments = rest.partition("Args:\n")
    yield f"## depara.{name}"
    if arguments:
        yield f"```python\n{name}{_format_signature(public)}\n```"
    yield _convert_docstring(summary)
    if arguments:
        found = re.findall(r"^(\w+): (.*(?:\n .*)*)", dedent(arguments), flags=re.MULTILINE)
        rows = (
            (key, _escape_text(_convert_docstring(text)).replace("\n    '", "<br>'"))
            for key, text in found
        )
        yield _render_table("Parameter", rows)
    if inspect.isclass(public) and (members := list(_iter_members(public))):
        yield _render_table("Member", members)
    if example:
        yield f"```pycon\n{dedent(example).strip()}\n```"


def _iter_members(kind: type) -> Iterator[tuple[str, str]]:
    """The public methods and properties that depara itself gives a class, with their summaries."""
    for name, member in inspect.getmembers(kind):
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isfunction(function) and function.__module__.startswith("depara")
        if is_ours and not name.startswith("_") and (text := inspect.getdoc(member)):
            yield name + "()" * (function is member), _convert_docstring(text.partition("\n\n")[0])


def _format_signature(public: object) -> str:
    """The parameters that go by position. The table has the keywords, and every default."""
    assert callable(public)
    signature = inspect.signature(public)
    parameters = signature.parameters.values()
    names = [
        "*" * (each.kind == each.VAR_POSITIONAL) + each.name
        for each in parameters
        if each.kind != each.KEYWORD_ONLY
    ]
    names += ["..."] * (len(names) < len(parameters))
    returned = signature.return_annotation
    if inspect.isclass(public) or returned is signature.empty:
        return f"({', '.join(names)})"
    return f"({', '.join(names)}) -> {getattr(returned, '__name__', returned)}"


def _render_table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = (
        f"| <code>{_escape_text(term)}</code> | {' '.join(text.split())} |" for term, text in rows
    )
    return "\n".join([f"| {title} | |", "|---|---|", *lines])


def _format_choices(choice_help: Mapping[str, str]) -> str:
    return "".join(
        f"<br>`{value}`: {_escape_text(meaning)}" for value, meaning in choice_help.items()
    )


def _convert_docstring(docstring: str) -> str:
    """A docstring's markup is Markdown's, but for roles such as ``:meth:``."""
    return re.sub(r":\w+:`", "`", docstring)


def _escape_text(plain: str) -> str:
    """Help is plain text, in which * and | are themselves."""
    return re.sub(r"[*|\[\]]", lambda mark: f"&#{ord(mark[0])};", escape(plain, quote=False))
