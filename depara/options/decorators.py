"""Decorators that derive a public function's signature and docstring from its ``Options`` class."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING
from functools import wraps
from textwrap import indent
from typing import Any, cast

from depara.options.base import (
    Options,
    get_alternatives,
    get_declared_options,
    get_output_paths,
    to_flag,
)

EXAMPLE_HEADING = "Example:"
"""The command's help is the part of the function's docstring before this heading."""

# The first two alternatives match quoted names and commands, which are left unchanged.
_FLAG = re.compile(r"(?<!\w)'[^']*'|`[^`]*`|(?<![\w/.-])(--[a-z][a-z-]*)(?: (-?\w[\w:.-]*\w|\w))?")


def expand_options[**Parameters, OptionsType: Options, Result](
    options: Callable[Parameters, OptionsType],
) -> Callable[[Callable[[OptionsType], Result]], Callable[Parameters, Result]]:
    """Convert a function of one ``Options`` instance into a function with a parameter per option.

    The output paths among the options are reserved during the call.

    Args:
        options: The ``Options`` subclass that the decorated function takes.
    """
    options_type = cast(Any, options)
    names = get_declared_options(options_type)
    parameters = inspect.signature(options_type.__init__).parameters
    positional = [p for p in parameters.values() if p.name in names and p.kind != p.KEYWORD_ONLY]
    keywords = [parameters[name] for name in names if parameters[name] not in positional]

    def decorate(implementation: Callable[[OptionsType], Result]) -> Callable[Parameters, Result]:
        def function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            from depara.core.overwrite import reserve_outputs

            parsed_options = options(*args, **kwargs)
            with reserve_outputs(
                get_output_paths(vars(parsed_options), options_type), vars(parsed_options)
            ):
                return implementation(parsed_options)

        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(function, name, getattr(implementation, name))
        return_annotation = implementation.__annotations__["return"]
        vars(function)["__signature__"] = inspect.Signature(
            positional + keywords, return_annotation=return_annotation
        )
        return document_options(options_type)(function)

    return decorate


def document_options[**Parameters, Result](
    options_type: type[Options],
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Add an ``Args:`` section to a function's docstring, and make its errors name keywords.

    The wrapper exposes ``options_type`` as ``options``, and the command's help as ``description``.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            from depara.errors import UsageError, format_suggestions

            unknown_keys = kwargs.keys() - get_declared_options(options_type).keys()
            if unknown_keys:
                key = min(unknown_keys)
                raise UsageError(
                    "Unknown option "
                    f"'{key}'.{format_suggestions(key, get_declared_options(options_type))}"
                )
            with convert_error_flags(options_type):
                return function(*args, **kwargs)

        text, _, example = inspect.cleandoc(str(function.__doc__)).partition(EXAMPLE_HEADING)
        names = inspect.signature(function).parameters
        lines = "\n".join(_format_argument_doc(options_type, name) for name in names)
        docstring = convert_flags_to_keywords(f"{text}Args:\n{indent(lines, '    ')}", options_type)
        wrapper.__doc__ = f"{docstring}\n\n{EXAMPLE_HEADING}{example}"
        vars(wrapper).update(options=options_type, description=text)
        return wrapper

    return decorate


def format_option_help(options_type: type[Options], name: str) -> str:
    """Return the help text of option ``name``, followed by its default."""
    _, default, details = get_declared_options(options_type)[name]
    if isinstance(default, bool):
        default = "yes" if default else None
    default_value = details.default_help or default
    has_default = default_value is not MISSING and isinstance(default_value, str | int | float)
    return f"{details.help}  [default: {default_value}]" if has_default else details.help


def _format_argument_doc(options_type: type[Options], name: str) -> str:
    descriptions = get_declared_options(options_type)[name][2].choice_help
    lines = (f"\n    {value!r}: {description}" for value, description in descriptions.items())
    return f"{name}: {format_option_help(options_type, name)}{''.join(lines)}"


@contextmanager
def convert_error_flags(options_type: type[Options]) -> Iterator[None]:
    """Make any ``DeparaError`` raised in the block name keywords instead of ``--flags``.

    The error keeps its original text in ``command_line_message``, and lists the keywords that it
    names in ``options``.
    """
    from depara.errors import DeparaError

    try:
        yield
    except DeparaError as error:
        if type(error).__str__ is Exception.__str__:
            message = error.command_line_message or str(error)
            keywords = _get_keywords_by_flag(options_type)
            flags = (match[1] for match in _FLAG.finditer(message))
            error.command_line_message = message
            error.options = tuple(dict.fromkeys(keywords[x] for x in flags if x in keywords))
            error.args = (convert_flags_to_keywords(message, options_type),)
        raise


def _get_keywords_by_flag(options_type: type[Options]) -> dict[str, str]:
    options = get_declared_options(options_type)
    return {details.flag or to_flag(name): name for name, (*_, details) in options.items()}


def convert_flags_to_keywords(text: str, options_type: type[Options]) -> str:
    """Rewrite the flags in ``text`` as Python keyword arguments.

    ``--task regression`` becomes ``task='regression'``, and ``--seed`` becomes ``seed=``.
    """
    options = get_declared_options(options_type)
    names = _get_keywords_by_flag(options_type)

    def format_keyword(match: re.Match[str]) -> str:
        flag_name, flag_value = match.groups()
        is_negated = (
            flag_name is not None and flag_name not in names and flag_name.startswith("--no-")
        )
        name = names.get(flag_name.replace("no-", "", 1) if is_negated else flag_name)
        if name is None:
            return match[0]
        annotation, _, details = options[name]
        suffix = f" {flag_value}" if flag_value else ""
        if bool in get_alternatives(annotation):
            return f"{name}={not is_negated}{suffix}"
        if flag_value and re.fullmatch(r"-?[\d.]+|[A-Z]+", flag_value):
            return f"{name}={flag_value}"
        if flag_value and (
            flag_value in (*get_alternatives(annotation), *details.choices, "none")
            or ":" in flag_value
        ):
            return f"{name}={flag_value!r}"
        return f"{name}={suffix}"

    return _FLAG.sub(format_keyword, text)
