"""``depara evaluate``: test a saved classifier on held-out images, and report its metrics."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from depara.core.arguments import format_command_line
from depara.core.cache import Cache
from depara.core.files import expand_user, find_unused_path
from depara.core.model_spec import model_spec
from depara.errors import UsageError
from depara.exporting.onnx_runtime import can_write_onnx
from depara.options.deployment import EvaluateOptions
from depara.reports.base import Report, get_run_info
from depara.reports.next_steps import format_classifier_name
from depara.reports.provenance import DataInfo, SkippedImage, to_skipped_records
from depara.reports.view import Plot, View
from depara.storage.directories import read_manifest
from depara.storage.manifests import TrainManifest
from depara.tasks.evaluation import compute_metrics, get_presenter
from depara.tasks.metrics import Metrics, TestedImage
from depara.tasks.splits import count_leaked_images, read_labeled_dataset, select_held_out_images
from depara_probes import LEAKAGE_REASONS, ResizeConfig


class EvaluationReport(Metrics, Report):
    """A saved classifier's metrics on labeled images."""

    command: Literal["evaluate"] = "evaluate"
    model: str
    """The classifier's model spec, as ``export`` takes it."""
    source: str
    split: str | None
    """The split of the source that was evaluated, if it has splits."""
    data: DataInfo
    framing: ResizeConfig
    knows_its_images: bool
    """False for format version 1, which stored no fingerprints of the training images."""
    left_out: dict[str, int]
    """The number of images excluded as data leakage, by their relation to the training images."""
    skipped: list[SkippedImage]
    results: list[TestedImage] = Field(min_length=1)
    finished: bool = True
    """False if the classifier's training run was stopped before its end."""

    file: str | None = Field(default=None, exclude=True)
    """The path that the JSON was written to."""
    gallery: SkipJsonSchema[object] = Field(default=None, exclude=True, repr=False)
    """The HTML page's images of the mistakes, with ``--pictures``."""

    def _build_gallery(self) -> object:
        return self.gallery

    def _to_records(self) -> list[dict[str, Any]]:
        return [row.model_dump() for row in self.per_class or self.results]

    def with_json_path(self, file: str) -> Self:
        return self.model_copy(update={"file": file})

    def build_view(self) -> View:
        split_prefix = f"the {self.split} split of " if self.split else ""
        presenter = get_presenter(self.task)
        return View(
            title=f"Evaluation of {self.model.removesuffix(',layer=head')}",
            context=[
                *self.data.format_lines(),
                f"Tested on {split_prefix}{self.source}.",
                *self._iter_exclusion_lines(),
            ],
            tables=[presenter.build_summary_table(self), *presenter.build_error_tables(self)],
            notes=list(presenter.iter_notes(self)),
            conclusion=presenter.format_conclusion(self, "images"),
            next_command=self._format_next_command(),
        )

    def build_plots(self) -> Iterable[Plot]:
        return get_presenter(self.task).plot_metrics(self)

    def export_command(self) -> str:
        """Format the command that exports this classifier; none if the report hides its path."""
        if "…" in self.model:
            return ""
        output_name = find_unused_path("model", ".onnx" if can_write_onnx() else ".pt2")
        return format_command_line(
            ["depara", "export", "--model", self.model, "--out", output_name]
        )

    def _format_next_command(self) -> str:
        """Suggest ``check`` at the interval's lower bound, or ``export`` without a JSON file."""
        if not self.finished or self.is_at_chance:
            return ""
        if not self.file:
            return self.export_command()
        min_accuracy = math.floor(100 * self.accuracy_interval[0]) / 100
        return format_command_line(
            ["depara", "check", str(self.file), "--min-accuracy", str(min_accuracy)]
        )

    def _iter_exclusion_lines(self) -> Iterator[str]:
        phrases = {
            "exact copy": "training images",
            "near-copy": "near-duplicates of training images",
            "same group": "images in a training group",
        }
        counts = [f"{phrases[relation]} ({count})" for relation, count in self.left_out.items()]
        if counts:
            yield f"Excluded as data leakage: {', '.join(counts)}."
        if not self.knows_its_images:
            yield (
                "The classifier's format is too old to identify every copy of its training images, "
                "so data leakage may raise this result."
            )
        if not self.finished:
            yield "The classifier's training is unfinished. Repeat its command to resume it."


def evaluate(options: EvaluateOptions) -> EvaluationReport:
    """Evaluate a saved classifier on held-out images. See :func:`depara.evaluate`."""
    from depara.fewshot.saved import build_predictor, load_saved_classifier  # imports torch

    start_time = time.perf_counter()
    directory = expand_user(options.folder)
    stored = read_manifest(directory)
    task = stored.task
    if options.task not in (None, task):
        raise UsageError(
            f"{options.folder} holds a {task} model, but --task is {options.task}. Omit --task."
        )
    dataset = read_labeled_dataset(
        options.data, options, task, to_learn=False, column_titles=stored.column_titles
    )
    test_images, split = select_held_out_images(dataset)
    cache = Cache.from_environment() if options.cache else None
    predictor = build_predictor(
        load_saved_classifier(directory, options.model),
        pixel_range=options.parsed_pixel_range,
        device=options.device,
        progress=options.progress,
        cache=cache,
    )
    manifest = predictor.manifest
    held_out = predictor.predict_held_out(test_images)
    metrics = compute_metrics(held_out, manifest)
    gallery = None
    if options.pictures and metrics.mistakes:
        from depara.commands.mistakes import build_mistake_gallery  # imports matplotlib

        gallery = build_mistake_gallery(metrics.mistakes, test_images, predictor)
    if cache:
        cache.trim_to_limit()
    skipped = held_out.sample.skipped
    backbone = model_spec(options.model) if options.model else None
    is_trained = isinstance(manifest, TrainManifest)
    return EvaluationReport(
        **dict(metrics),
        model=format_classifier_name(options.folder, backbone, is_trained=is_trained),
        source=test_images.origin,
        split=split,
        data=DataInfo.from_dataset(dataset, held_out.sample, manifest.framing.fit, options),
        framing=manifest.framing,
        knows_its_images=bool(manifest.lineage.fingerprints),
        left_out=count_leaked_images(skipped),
        skipped=to_skipped_records(
            image for image in skipped if image.cause not in LEAKAGE_REASONS
        ),
        gallery=gallery,
        finished=manifest.is_finished,
        **get_run_info(start_time),
    )
