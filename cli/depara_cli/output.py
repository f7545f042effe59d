"""Run a command: validate its output paths, call the library, then print or write the report.

Imports are deferred to keep ``--help`` fast."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from depara.reports.base import Report

CONDITION_NOT_MET = 3


def run_command(function: Callable[..., Report], arguments: Mapping[str, Any]) -> None:
    """Validate the output paths, call ``function``, then print or write its report.

    Args:
        function: The library function.
        arguments: Click's parsed parameters; None means omitted.

    Raises:
        click.exceptions.Exit: With code 1 if a model failed, or 3 if a check did not pass.
    """
    from depara.core.files import write_bytes
    from depara_cli import terminal

    with (
        reserve_report_paths(arguments) as (explicit_options, outputs),
        terminal.print_plain_warnings(),
        terminal.show_progress_bar() as progress,
    ):
        report = function(**explicit_options, progress=progress)

    if outputs.get("json", "-") != "-":
        report = report.with_json_path(outputs["json"])
    terminal.warn_skipped_images(getattr(getattr(report, "probe", report), "skipped", ()))
    failed = getattr(report, "failed", ())
    for failure in failed:
        terminal.warn(f"{failure.model} failed: {failure.reason}")
    content_by_path = {
        path: getattr(report, f"to_{name}")().encode() for name, path in outputs.items()
    }
    stdout_content = content_by_path.pop("-", None)
    # Write files first, because stdout may be a closed pipe. Print even if a write fails.
    try:
        for path, content in content_by_path.items():
            write_bytes(Path(path), content)
    finally:
        if stdout_content is None:
            terminal.print_view(report.build_view())
        else:
            with terminal.open_stdout() as stream:
                stream.write(stdout_content)
    if failed:
        raise click.exceptions.Exit(1)
    if not getattr(report, "passed", True):
        raise click.exceptions.Exit(CONDITION_NOT_MET)


@contextmanager
def reserve_report_paths(
    arguments: Mapping[str, Any],
) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """Validate the report paths, and reserve them for the duration of the command.

    Each path must be writable, distinct from other outputs, and safe to replace.

    Yields:
        The explicit library options, and the output path for each requested report format.
    """
    from depara.core.files import check_writable, exists, resolve_path
    from depara.core.model_spec import MANIFEST_FILENAME
    from depara.core.overwrite import require_replaceable, reserve_outputs
    from depara.reports.base import REPORT_FORMATS

    explicit_options = {key: value for key, value in arguments.items() if value is not None}
    report_paths = {
        name: explicit_options.pop(name) for name in REPORT_FORMATS if name in explicit_options
    }
    if explicit_options.get("pictures") and "html" not in report_paths:
        raise click.UsageError("--pictures has no effect without --html.")
    output_directory = resolve_path(explicit_options["out"]) if "out" in explicit_options else None
    other_outputs = [
        explicit_options.get("save_probe"),
        output_directory,
        output_directory and output_directory / MANIFEST_FILENAME,
    ]
    for name, path in report_paths.items():
        if resolve_path(path) in map(resolve_path, filter(None, other_outputs)):
            raise click.UsageError(
                f"--{name} and another output are both '{path}'. Give each its own file."
            )
    with reserve_outputs(report_paths, explicit_options):
        for name, path in report_paths.items():
            is_in_new_directory = resolve_path(path).parent == output_directory and not exists(
                output_directory
            )
            if path != "-" and not is_in_new_directory:
                check_writable(path)
                require_replaceable(
                    path,
                    _make_output_check(name, path),
                    overwrite=bool(explicit_options.get("overwrite")),
                )
        yield explicit_options, report_paths


def _make_output_check(report_format: str, path: str) -> Callable[[bytes], bool]:
    """Return a predicate that recognizes depara's own, unedited output at ``path``."""
    from depara.core.files import resolve_path
    from depara.reports.base import make_signature_check

    has_signature = make_signature_check(report_format)
    if report_format != "csv":
        return has_signature
    from depara.commands.predict import has_edited_labels

    return lambda content: has_signature(content) and not has_edited_labels(resolve_path(path))


def stream_predictions(_: Callable[..., object], arguments: Mapping[str, Any]) -> None:
    """Run ``predict``, writing each batch as it completes to bound memory use."""
    from depara.commands.predict import (
        format_csv_chunk,
        format_json_chunk,
        format_json_footer,
        merge_reports,
        predict_in_parts,
    )
    from depara.core.files import open_output
    from depara.options.deployment import PredictOptions
    from depara.reports.view import View
    from depara_cli import terminal

    writers = {"csv": format_csv_chunk, "json": format_json_chunk}
    batch_reports: list[Any] = []
    prediction_count = 0
    with reserve_report_paths(arguments) as (explicit_options, outputs), ExitStack() as stack:
        explicit_options.pop("overwrite", None)
        is_piped = "-" in outputs.values()
        files = {
            name: stack.enter_context(
                terminal.open_stdout() if path == "-" else open_output(Path(path))
            )
            for name, path in outputs.items()
        }
        stack.enter_context(terminal.print_plain_warnings())
        if not (is_piped and sys.stdout.isatty()):  # rows would corrupt the progress bar
            explicit_options["progress"] = stack.enter_context(terminal.show_progress_bar())
        for batch in predict_in_parts(PredictOptions(**explicit_options)):
            for name, file in files.items():
                file.write(writers[name](batch, is_first=not batch_reports).encode())
            prediction_count += len(batch.predictions)
            rows = () if outputs else batch.predictions
            stripped_rows = [row.model_copy(update={"probabilities": []}) for row in rows]
            batch_reports.append(batch.model_copy(update={"predictions": stripped_rows}))
        report = merge_reports(batch_reports)
        if "json" in files:
            files["json"].write(format_json_footer(report).encode())
    terminal.warn_skipped_images(report.skipped)
    if not outputs:
        terminal.print_view(report.build_view())
    elif not is_piped:
        paths = " and ".join(outputs.values())
        terminal.print_view(View(title=f"Wrote {prediction_count} predictions to {paths}."))
