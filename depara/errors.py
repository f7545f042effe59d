"""The library's exception types, and helpers that format their messages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from textwrap import shorten

from depara_probes import DeparaError as DeparaError


class UsageError(DeparaError):
    """The arguments are malformed or contradict each other."""


class ModelError(DeparaError):
    """One model failed to load or score. Other models in the same run are unaffected."""


class DownloadError(ModelError):
    """The files of a model could not be downloaded."""


class DeparaWarning(UserWarning):
    """A permitted condition that reduces the reliability of a result."""


@contextmanager
def prefix_model_errors(model: str) -> Iterator[None]:
    """Prefix any :class:`ModelError` raised in the block with the model name ``model``."""
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{model}: {error}") from error


def format_suggestions(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with up to 3 ``choices`` close to ``word``, or "" if none is."""
    matches = get_close_matches(word.lower(), list(choices), n=3)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def format_truncated_list(names: Sequence[str], limit: int = 4) -> str:
    """Join the first ``limit`` names with commas, followed by the count of omitted names."""
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def summarize_error(error: BaseException, width: int = 300) -> str:
    """Format a third-party exception as one line, without the directories of absolute paths.

    Args:
        error: The exception.
        width: The maximum length of the message, in characters.
    """
    line = re.sub(r"(?<![\w:/.])/(?:[^\s/]+/)+", "", str(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {shorten(line, width, placeholder='…')}"
