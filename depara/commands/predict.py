"""``depara predict``: apply a saved classifier to images, and report the predictions."""

import csv
import io
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from posixpath import dirname, join
from typing import ClassVar, Literal

from depara.core.files import expand_user, is_directory
from depara.engine.predictor import list_input_images
from depara.errors import DeparaError, UsageError
from depara.options.base import HeadTask
from depara.options.deployment import PredictOptions
from depara.reports.base import Report, get_run_info
from depara.reports.provenance import SkippedImage, to_skipped_records
from depara.reports.view import View
from depara.tasks.evaluation import get_presenter
from depara.tasks.metrics import Prediction
from depara_probes import DatasetIndex, Skipped, Source, escape_cell, is_image_name
from depara_probes.label_values import unescape_label


class PredictReport(Report):
    """Predicted classes with calibrated probabilities, or values with prediction intervals."""

    command: Literal["predict"] = "predict"
    task: HeadTask = "classification"
    classes: tuple[str, ...]
    predictions: list[Prediction]
    skipped: list[SkippedImage]

    dataframe_field = "predictions"
    keeps_absolute_paths: ClassVar[bool] = True

    def build_view(self) -> View:
        table = get_presenter(self.task).build_prediction_table(self.predictions)
        return View(title=f"Predictions for {len(self.predictions)} images", tables=[table])

    def to_csv(self) -> str:
        """Return the text that ``--csv`` writes, escaped against formula injection."""
        return format_csv_chunk(self, is_first=True)

    def to_json(self) -> str:
        """Return the text that ``--json`` writes."""
        return format_json_chunk(self, is_first=True) + format_json_footer(self)


def merge_reports(chunks: Sequence[PredictReport]) -> PredictReport:
    """Merge the per-chunk reports of one run into a single report."""
    predictions = [row for chunk in chunks for row in chunk.predictions]
    skipped = [image for chunk in chunks for image in chunk.skipped]
    return chunks[-1].model_copy(update={"predictions": predictions, "skipped": skipped})


def format_csv_chunk(chunk: PredictReport, *, is_first: bool) -> str:
    """Format a chunk's predictions as CSV rows, after the header if ``is_first``."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    presenter = get_presenter(chunk.task)
    if is_first:
        writer.writerow(["path", *presenter.get_csv_header(chunk.classes)])
    writer.writerows(
        [escape_cell(row.path), *presenter.get_csv_cells(row)] for row in chunk.predictions
    )
    return buffer.getvalue()


def has_edited_labels(path: Path) -> bool:
    """Return whether a label in a CSV of predictions contradicts its row, as a correction does."""

    def is_prediction(row: dict[str, str]) -> bool:
        label = unescape_label(row["label"])
        if "low" in row:
            return not row["low"] or float(row["low"]) <= float(label) <= float(row["high"])
        if "probability" in row:
            return row[f"p({label})"] == row["probability"]
        probabilities = {x[2:-1]: float(row[x]) for x in row if x.startswith("p(")}
        # A probability just above the threshold is rounded to it.
        names = (
            name for name, x in probabilities.items() if x > 0.5 or (x == 0.5 and name in label)
        )
        return label == "; ".join(names)

    with (
        suppress(ValueError, LookupError, TypeError, AttributeError, csv.Error),
        path.open(encoding="utf-8", newline="") as file,
    ):
        return not all(map(is_prediction, csv.DictReader(file)))
    return True


def format_json_chunk(chunk: PredictReport, *, is_first: bool) -> str:
    """Format a chunk's predictions as JSON, after the document's opening if ``is_first``.

    The predictions are the document's first field, so that they can be streamed.
    """
    rows = "".join(f",\n    {row.model_dump_json()}" for row in chunk.predictions)
    return '{\n  "predictions": [' + rows.removeprefix(",") if is_first else rows


def format_json_footer(report: PredictReport) -> str:
    """Format the rest of the JSON document, which follows the last chunk's predictions."""
    other_fields = report.model_dump_json(indent=2, exclude={"predictions"}).removeprefix("{")
    return f"\n  ],{other_fields}\n"


def predict_in_parts(options: PredictOptions) -> Iterator[PredictReport]:
    """Yield a report for each chunk of images. See :func:`depara.predict_in_parts`."""
    from depara.fewshot.saved import build_predictor, load_saved_classifier  # imports torch

    start_time = time.perf_counter()
    images = options.images
    if not images:
        raise UsageError("No images were given. Pass them after the classifier's directory.")
    datasets = [list_input_images(source) for source in images]
    predictor = build_predictor(
        load_saved_classifier(expand_user(options.folder), options.model),
        pixel_range=options.parsed_pixel_range,
        device=options.device,
        progress=options.progress,
    )
    decoder = predictor.decoder
    manifest = predictor.manifest
    skipped: list[Skipped] = []
    has_predictions = False
    for source, dataset in zip(images, datasets, strict=True):
        prefix = _get_path_prefix(source, dataset) if len(images) > 1 else ""
        for sample, outputs in predictor.iter_outputs(dataset):
            skipped += [replace(x, path=join(prefix, x.path)) for x in sample.skipped]
            paths = [join(prefix, entry.name) for entry in sample.entries]
            predictions = decoder.build_predictions(paths, decoder.decode(outputs))
            has_predictions = has_predictions or bool(predictions)
            if has_predictions:  # yield nothing before an error for wholly unreadable input
                yield PredictReport(
                    task=manifest.task,
                    classes=manifest.classes,
                    predictions=predictions,
                    skipped=to_skipped_records(skipped),
                    **get_run_info(start_time),
                )
                skipped = []
    if not has_predictions:
        raise DeparaError(f"No image can be read. One is {skipped[0].path}: {skipped[0].reason}.")


def _get_path_prefix(source: Source, dataset: DatasetIndex) -> str:
    """Return the directory that the names in ``dataset`` are relative to, as it was typed."""
    if not isinstance(source, str | os.PathLike):
        return ""
    if is_directory(expand_user(os.fspath(source))):
        return dataset.origin
    return "" if is_image_name(dataset.origin) else dirname(dataset.origin)
