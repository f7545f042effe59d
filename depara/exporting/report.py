"""The report of ``export``, which is also stored inside the exported file."""

import json
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from depara.core.model_metadata import Layer, LibraryCall, Preprocessing
from depara.core.records import Record
from depara.errors import format_truncated_list
from depara.models.catalog import is_noncommercial
from depara.options.base import HeadTask
from depara.reports.base import Report
from depara.reports.view import Table, View, format_count
from depara.stats.scaling import Scale
from depara.tasks import TASKS
from depara.tasks.evaluation import get_presenter
from depara_probes import Fit, PixelRange, format_pixel_range, get_range_bounds

ExportFormat = Literal["onnx", "pt2", "safetensors"]
METADATA_KEY = "depara.json"
"""The metadata key under which an exported file stores its report."""


class FloatFile(Record):
    """The measurements of the float file that a quantized file was made from."""

    bytes: int
    latency_ms: float | None
    accuracy: float


class ExportReport(Report):
    """An exported file's inputs and outputs. The copy inside the file omits the measurements."""

    command: Literal["export"] = "export"
    model: str
    digest: str
    layer: Layer
    preprocessing: Preprocessing
    """The model's preprocessing. ONNX and pt2 files apply it; safetensors files do not."""
    fit: Fit
    black: float = 0
    white: float
    """The input values that count as black and as white."""
    format: ExportFormat = "pt2"
    fixed_size: int | None = None
    """The only height and width that the file takes. Null if it resizes its input."""
    task: HeadTask | None = None
    """The head's task type, if the file has a head."""
    classes: tuple[str, ...] = ()
    """A classifier's classes, in the order of its outputs."""
    temperature: float | None = None
    """In single-label classification, probabilities are softmax(logits / temperature)."""
    scale: Scale | None = None
    """A regressor's target scale. The file inverts it, except unit · sinh(x) in safetensors."""
    pixel_range: PixelRange | None = None
    """The images' pixel range, if ``--pixel-range`` or the saved classifier specifies one."""
    timm: LibraryCall | None = None
    """The call that builds the model for a safetensors file."""
    licenses: dict[str, str] = Field(default={})
    """The license of each backbone's pretrained weights, where it is known."""
    quantization: Literal["int8"] | None = None
    replaces_head: bool = False
    """Whether the file has a linear head in place of the classifier's multi-layer head."""
    accuracy: float | None = None
    """The file's own held-out metric, if it is quantized or ``replaces_head``."""
    tested: int | None = None
    """The number of held-out images that a quantized file was tested on."""
    float_file: FloatFile | None = None
    bytes: int | None = None
    difference: float | None = None
    """The file's maximum absolute error, relative to the model's largest output."""
    latency_ms: float | None = None
    """For ONNX, the latency for one image of the model's input size, on one CPU thread."""
    latency_1080p_ms: float | None = None
    """The latency for one image of 1920 × 1080 pixels, unless the size is fixed."""
    input_size: int | None = Field(default=None, exclude=True)
    """The image size of ``latency_ms``. For a pair, it is the larger backbone's."""
    file: str = Field(default="FILE", exclude=True)
    omits_head: bool = Field(default=False, exclude=True)
    """Whether a training run was exported as its backbone, because no layer was named."""

    def to_metadata(self) -> dict[str, str]:
        """Return the string-valued metadata that ONNX and safetensors files store."""
        classifier = {"task": self.task, "classes": self.classes, "temperature": self.temperature}
        return {key: json.dumps(value) for key, value in classifier.items() if value} | {
            METADATA_KEY: self.to_json()
        }

    def build_view(self) -> View:
        subject = (
            f"the {get_presenter(self.task).model_noun} {self.model}"
            if self.task
            else f"{self.model} up to {self.layer.name}"
        )
        return View(
            title=f"Exported {subject}",
            context=[
                *self._describe_input(),
                *self._describe_output(),
                *self._describe_measurements(),
            ],
            tables=list(self._iter_quantization_table()),
            notes=list(self._iter_notes()),
            conclusion=f"Load it with {self._format_loading_call()}.",
        )

    def _describe_input(self) -> Iterator[str]:
        if self.timm:
            size, mean, std = dict(self.preprocessing).values()
            yield (
                f"Input: RGB images (n, 3, {size}, {size}), made square by {self.fit}, scaled "
                f"to 0..1, and normalized with mean={mean} and std={std}."
            )
        else:
            shape = "(n, 3, height, width)"
            if self.fixed_size:
                shape = f"(n, 3, {self.fixed_size}, {self.fixed_size}), made square by {self.fit}"
            yield f"Input: float32 RGB images {shape}, from {self.black:g} to {self.white:g}."
        if self.timm and self.pixel_range and get_range_bounds(self.pixel_range) != (0, 1):
            pixel_range = format_pixel_range(self.pixel_range)
            yield f"Scale the images to 0..1 from --pixel-range {pixel_range}."

    def _describe_output(self) -> Iterator[str]:
        shape = f"(n, {', '.join(map(str, self.layer.shape))})"
        if self.task:
            shape = get_presenter(self.task).describe_exported_output(
                self.format, shape, self.temperature, self.scale
            )
        yield f"Output: {shape}."
        if self.classes:
            yield f"Its metadata lists the classes: {format_truncated_list(self.classes)}."

    def _describe_measurements(self) -> Iterator[str]:
        if self.bytes and self.difference is not None:
            error_text = (
                f", with a relative error of {self.difference:.0e}" if self.difference else ""
            )
            size = format_count(self.bytes)
            yield f"The file is {size}B. Its outputs match PyTorch's{error_text}."
        if self.latency_ms:
            image_size = self.input_size or self.fixed_size or self.preprocessing.size
            full_hd = self.latency_1080p_ms
            yield (
                f"On one thread of this CPU, ONNX Runtime takes {self.latency_ms:.1f} ms for one "
                f"image of {image_size} px"
                + (f", and {full_hd:.1f} ms for a 1080p frame." if full_hd else ".")
            )

    def _iter_quantization_table(self) -> Iterator[Table]:
        if self.float_file and self.task:
            task = TASKS[self.task]()
            files = self.float_file, self
            columns = {
                "file": ["float32", "int8"],
                "size": [f"{format_count(file.bytes or 0)}B" for file in files],
                "ms": [f"{file.latency_ms:.1f}" for file in files],
                task.heading: [task.format_metric(file.accuracy or 0) for file in files],
            }
            yield Table(columns, ("file",), title=f"On {self.tested} held-out images")

    def _iter_notes(self) -> Iterator[str]:
        if self.omits_head:
            yield "The file outputs features. For the classifier, add ,layer=head to --model."
        if self.replaces_head and self.task:
            task = TASKS[self.task]()
            accuracy = "unknown" if self.accuracy is None else task.format_metric(self.accuracy)
            yield (
                "timm cannot hold the classifier's multi-layer head, so the file has a linear "
                f"head, whose held-out {task.metric} is {accuracy}. A .onnx or .pt2 file has the "
                "whole classifier."
            )
        restricted = [
            f"{model} ({name})" for model, name in self.licenses.items() if is_noncommercial(name)
        ]
        if restricted:
            yield f"The license forbids commercial use: {', '.join(restricted)}."

    def _format_loading_call(self) -> str:
        if self.timm:
            return f"timm.create_model({self.timm.arguments}, checkpoint_path={self.file!r})"
        if self.format == "onnx":
            return f"onnxruntime.InferenceSession({self.file!r})"
        return f"torch.export.load({self.file!r}).module()"
