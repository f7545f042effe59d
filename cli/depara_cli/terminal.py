"""Terminal output. Results go to stdout; warnings and progress go to stderr."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO

import click
from rich.console import Console
from rich.table import Column

from depara.options.base import Progress, ignore_progress
from depara.reports.provenance import SkippedImage
from depara.reports.text import UNLIMITED_WIDTH, print_to_console
from depara.reports.view import View, escape_control_characters


def print_view(view: View) -> None:
    """Print ``view`` to stdout, without wrapping when stdout is a pipe."""
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    with open_stdout():
        print_to_console(view, Console(width=None if has_width else UNLIMITED_WIDTH))


@contextmanager
def open_stdout() -> Iterator[BinaryIO]:
    """Yield binary stdout and flush it on exit, converting write errors to ``ClickException``."""
    try:
        yield sys.stdout.buffer
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # Click exits silently on a broken pipe
    except OSError as error:
        sys.stdout = io.StringIO()  # prevent a second failing flush at interpreter exit
        raise click.ClickException(f"Cannot write to standard output: {error.strerror}.") from error


def warn(message: str) -> None:
    """Print ``message`` to stderr, with control characters escaped."""
    click.echo(escape_control_characters(message), err=True)


def warn_skipped_images(images: Iterable[SkippedImage]) -> None:
    """Print the path and reason of each skipped image to stderr."""
    for image in images:
        warn(f"Skipped {image.path}: {image.reason}")


@contextmanager
def print_plain_warnings() -> Iterator[None]:
    """Print warnings and the library's log messages to stderr, without source locations."""
    logger = logging.getLogger("depara")
    handler = _StderrHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    warn_once = cache(warn)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn_once(f"Warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@contextmanager
def show_progress_bar() -> Iterator[Progress]:
    """Yield a callback that drives a transient progress bar, or a no-op if stderr is not a TTY."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich import progress as bars

    step = bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    columns = bars.SpinnerColumn(), step, bars.BarColumn(20), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda title, done, total: bar.update(
            task, description=escape_control_characters(title), completed=done, total=total or 1
        )
