"""The process's entry point, and the command group that converts errors to exit codes."""

import atexit
import os
import sys
from contextlib import suppress
from typing import Any

import click

import depara
from depara.allocator import (
    keep_freed_memory,
    raise_gc_threshold,
    shorten_blas_spin_wait,
    shorten_gil_switch_interval,
)
from depara.models.imports import omit_compiler_imports
from depara_cli.commands import build_command, build_report_options
from depara_cli.output import run_command, stream_predictions


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # workflow order instead of alphabetical order

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit, click.Abort:
            raise
        except Exception as error:
            from depara.errors import DeparaError, UsageError
            from depara.reports.view import escape_control_characters

            if not isinstance(error, DeparaError):
                raise
            error_type = click.UsageError if isinstance(error, UsageError) else click.ClickException
            message = error.command_line_message or str(error)
            raise error_type(escape_control_characters(message)) from error


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="depara")
def main() -> None:
    """Find which pretrained vision model to start from, and at which layer; then adapt it.

    \b
    Start with your labeled images, in a directory for each class:
      depara inspect birds/
      depara rank-models --target-data birds/ --out runs/birds

    \b
    A model is named [SOURCE:]NAME[,key=value]..., for example:
      resnet50    torchvision:fcn_resnet50    hf:facebook/dinov2-small
      py:my_models.py:build    resnet18,weights=best.ckpt,layer=layer3,name=mine
      resnet50,weights=dino.pth,key=teacher

    Exit codes: 0 done, 1 failed, 2 wrong usage, 3 a check was not met.
    """
    shorten_blas_spin_wait()
    keep_freed_memory()
    raise_gc_threshold()
    shorten_gil_switch_interval()
    omit_compiler_imports()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they corrupt our progress bar


@click.group()
def cache() -> None:
    """Show or clear the cache of features."""


@cache.command(params=build_report_options(["JSON"]))
def info(**arguments: str | None) -> None:
    """Show where the cache is, and how full."""
    from depara.commands.cache import get_cache_info

    run_command(lambda **_: get_cache_info(), arguments)


@cache.command(params=build_report_options(["JSON"]))
def clear(**arguments: str | None) -> None:
    """Remove everything that depara has cached, and nothing else."""
    from depara.commands.cache import clear_cache

    run_command(lambda **_: clear_cache(), arguments)


_TEXT_FORMATS = "JSON", "Markdown"
_ALL_FORMATS = *_TEXT_FORMATS, "HTML"
for _command in (
    build_command("inspect", depara.inspect_data, _ALL_FORMATS, run_command),
    build_command("models", depara.list_models, _TEXT_FORMATS, run_command),
    build_command("rank-models", depara.rank_models, _ALL_FORMATS, run_command),
    build_command("select-layer", depara.select_layer, _ALL_FORMATS, run_command),
    build_command("layers", depara.list_layers, ["JSON"], run_command),
    build_command("similarity", depara.similarity, _ALL_FORMATS, run_command),
    build_command("verify", depara.verify, _ALL_FORMATS, run_command),
    build_command("few-shot", depara.few_shot, _ALL_FORMATS, run_command),
    build_command("train", depara.train, _ALL_FORMATS, run_command),
    build_command("evaluate", depara.evaluate, _ALL_FORMATS, run_command),
    build_command("check", depara.check, _TEXT_FORMATS, run_command),
    build_command("export", depara.export, ["JSON"], run_command),
    build_command("filters", depara.filters, _TEXT_FORMATS, run_command),
    build_command("predict", depara.predict, ["JSON", "CSV"], stream_predictions),
    cache,
):
    main.add_command(_command)


def run_process() -> None:
    """Run the command, then exit without tearing down the interpreter.

    Destroying torch's objects takes about a second. Threads are still joined, and every other exit
    handler still runs, because the handler that is registered first runs last.
    """
    exit_code: int | None = None

    def exit_immediately() -> None:
        if exit_code is not None:
            with suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(exit_code)

    atexit.register(exit_immediately)
    try:
        main()
    except SystemExit as system_exit:
        exit_code = system_exit.code if isinstance(system_exit.code, int) else None
        raise
