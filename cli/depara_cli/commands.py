"""Click commands built from the library's option declarations, and their grouped ``--help``."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING
from typing import Any, NamedTuple

import click

from depara.options.base import (
    HELP_GROUPS,
    Option,
    Options,
    get_alternatives,
    get_declared_options,
    to_flag,
)
from depara.options.common import OverwriteOption
from depara.options.decorators import format_option_help

type CommandRunner = Callable[[Callable[..., Any], Mapping[str, Any]], object]
"""Calls a library function with the parsed arguments, and outputs its report."""
_METAVARS = {int: "N", float: "X"}
_HELP_ALL_KEY = "depara.help_all"
_MAX_BRIEF_PARAMETERS = 10
"""``--help`` shows every option of a command that has no more than this many."""
_BRIEF_OPTIONS = ("json", "html", "csv", "zoo", "max_params", "max_latency", "time_limit", "epochs")
"""The options that ``--help`` shows beside those of the main group."""
_LEADING_OPTIONS = ("target_data",)
"""The optional options that are listed first, with the required ones."""
_EXAMPLES = {
    "inspect": ("birds/",),
    "rank-models": (
        "--target-data birds/ --out runs/best",
        "--target-data birds/ --max-latency 10ms --out runs/edge",
        "--target-data birds/ --intent finetune --time-limit 10m --out runs/tuned",
        "--probe coco/",
    ),
    "select-layer": ("--model vgg19", "--model resnet50 --target-data birds/"),
    "similarity": ("resnet18 resnet50 convnext_tiny --probe coco/",),
    "verify": ("ranking.json --data birds/",),
    "few-shot": ("--model convnext_tiny --data birds/ --out runs/quick",),
    "train": (
        "--model resnet18 --data birds/ --out runs/tuned",
        "--model mobilenetv3_large_100 --data birds/ --teacher runs/best --out runs/student",
    ),
    "evaluate": ("runs/best --data birds-test/ --json evaluation.json",),
    "check": ("evaluation.json --min-accuracy 0.8", "evaluation.json --baseline main.json"),
    "export": ("--model runs/best --out birds.onnx",),
    "predict": ("runs/best new-photos/ --csv predictions.csv",),
}


class HelpEntry(NamedTuple):
    """The help text of one argument or option."""

    term: str
    text: str
    choice_help: Mapping[str, str]


class GroupedCommand(click.Command):
    """A command whose ``--help`` groups options by the ``group`` in their declarations."""

    def __init__(self, *args: Any, details: Mapping[str, Option], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.details = details

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), _HELP_ALL_OPTION]

    def get_sections(
        self, ctx: click.Context, *, is_brief: bool = False
    ) -> dict[str, list[HelpEntry]]:
        """Return the help entries by section title, without empty sections.

        The CLI reference in the manual is generated from them too.

        Args:
            ctx: The command's context.
            is_brief: Whether to list only the main options, in one section.
        """
        entries_by_title: dict[str, list[HelpEntry]] = {
            title: [] for title in ("Arguments", *HELP_GROUPS.values())
        }
        for title, entry in self._iter_entries(ctx, is_brief=is_brief):
            entries_by_title[title].append(entry)
        return {title: entries for title, entries in entries_by_title.items() if entries}

    def _iter_entries(
        self, ctx: click.Context, *, is_brief: bool
    ) -> Iterator[tuple[str, HelpEntry]]:
        def get_sort_key(parameter: click.Parameter) -> tuple[bool, bool]:
            is_first = parameter.required or parameter.name in _LEADING_OPTIONS
            return not is_first, self.details[str(parameter.name)].group != "main"

        for parameter in sorted(self.params, key=get_sort_key):
            details = self.details[str(parameter.name)]
            if details.is_argument:
                name = parameter.human_readable_name.strip("[].")
                yield "Arguments", HelpEntry(name, details.help, details.choice_help)
                continue
            record = parameter.get_help_record(ctx)
            if record and not is_brief:
                yield HELP_GROUPS[details.group], HelpEntry(*record, details.choice_help)
            elif record and (details.group == "main" or parameter.name in _BRIEF_OPTIONS):
                yield HELP_GROUPS["main"], HelpEntry(*record, details.choice_help)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        examples = _EXAMPLES.get(str(self.name))
        if examples:
            with formatter.section("Examples"):
                for example in examples:
                    formatter.write(f"  depara {self.name} {example}\n")
        is_brief = not ctx.meta.get(_HELP_ALL_KEY) and len(self.params) > _MAX_BRIEF_PARAMETERS
        for title, entries in self.get_sections(ctx, is_brief=is_brief).items():
            rows = []
            for term, text, descriptions in entries:
                rows += [
                    (term, text),
                    *((f"    {key}", line) for key, line in descriptions.items()),
                ]
            with formatter.section(title):
                formatter.write_dl(rows, col_max=26)
        if is_brief:
            formatter.write(f"\nRun `depara {self.name} --help-all` for every option.\n")


def _show_full_help(ctx: click.Context, _: click.Parameter, is_requested: bool) -> None:
    if is_requested:
        ctx.meta[_HELP_ALL_KEY] = True
        click.echo(ctx.get_help())
        ctx.exit()


_HELP_ALL_OPTION = click.Option(
    ["--help-all"], is_flag=True, is_eager=True, expose_value=False, callback=_show_full_help
)


def build_command(
    name: str, function: Any, formats: Sequence[str], run: CommandRunner
) -> click.Command:
    """Build the Click command for a public library function.

    Args:
        name: The command name.
        function: A function decorated with ``expand_options`` or ``document_options``.
        formats: The supported report formats, such as ``"JSON"``.
        run: Calls the function and outputs its report.
    """
    options_type = function.options
    signature = inspect.signature(function)
    names = [
        key for key in signature.parameters if get_declared_options(options_type)[key][2].flag != ""
    ]
    names = [key for key in names if key != "overwrite"]  # added with the report options

    def call(**arguments_by_name: Any) -> Any:
        bound = signature.bind_partial()
        bound.arguments.update(
            {
                key: arguments_by_name[key]
                for key in signature.parameters
                if key in arguments_by_name
            }
        )
        return function(*bound.args, **bound.kwargs)

    output_options = build_report_options(formats)
    details = {
        str(parameter.name): Option(help="", group="reports") for parameter in output_options
    }
    return GroupedCommand(
        name,
        details=details | {key: get_declared_options(options_type)[key][2] for key in names},
        callback=lambda **arguments: run(call, arguments),
        params=[*output_options, *(_build_parameter(options_type, key) for key in names)],
        help=function.description,
    )


def build_report_options(formats: Sequence[str]) -> list[click.Parameter]:
    """Build one output option for each of ``formats``, and ``--overwrite``."""
    text = "Write the report as {}. Give - to print it instead of the table."
    files = [
        click.Option([to_flag(f.lower())], metavar="FILE", help=text.format(f)) for f in formats
    ]
    return [*files, _build_parameter(OverwriteOption, "overwrite")]


def _build_parameter(options_type: type[Options], name: str) -> click.Parameter:
    """Build the Click parameter for option ``name``.

    Values stay strings, which the library converts, and are None when omitted.
    """
    annotation, default, details = get_declared_options(options_type)[name]
    is_required = default is MISSING
    if details.is_argument:
        argument_count = -1 if details.is_repeated else 1
        return click.Argument(
            [name], required=is_required, nargs=argument_count, metavar=details.metavar
        )
    flag_name = details.flag or to_flag(name)
    text = format_option_help(options_type, name)
    allowed = get_alternatives(annotation)
    if bool in allowed:
        negated_flag = "" if default is False else f"/--no-{flag_name.removeprefix('--')}"
        return click.Option([flag_name + negated_flag, name], is_flag=True, default=None, help=text)
    is_literal = not isinstance(annotation, str) and all(isinstance(x, str) for x in allowed)
    choices = details.choices or (allowed if is_literal else ())
    return click.Option(
        [flag_name, name],
        type=click.Choice(choices, case_sensitive=False) if choices else str,
        required=is_required,
        multiple=details.is_repeated,
        metavar=details.metavar or ("NAME" if details.choice_help else _METAVARS.get(allowed[0])),
        help=text,
    )
