"""The options of ``evaluate``, ``predict``, ``export``, ``load_encoder`` and ``check``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from depara.options.base import HeadTask, Options, option
from depara.options.common import (
    CacheOption,
    DeviceOptions,
    LabelOptions,
    ModelOption,
    OverwriteOption,
    PixelRangeOption,
    ResizeOptions,
)

if TYPE_CHECKING:
    from depara.core.model_spec import ModelLike
    from depara.reports.base import Report
    from depara.reports.provenance import ModelAtLayer
    from depara_probes import Source


class CheckOptions(Options):
    """The conditions that an evaluation or a ranking must meet."""

    report: "Report | str | Path" = option(
        "A report of evaluate, few-shot, train, rank-models or select-layer, or its JSON file.",
        kw_only=False,
        is_argument=True,
    )
    min_accuracy: float | None = option(
        "Fail if an evaluation's balanced accuracy, R² or mean AUC is below this, such as 0.9.",
        default=None,
        limits={"ge": 0, "le": 1},
    )
    best: str | None = option(
        "Fail unless this model is first in the ranking.", default=None, metavar="MODEL"
    )
    best_layer: str | None = option(
        "Fail unless this layer is first in the ranking.", default=None, metavar="NAME"
    )
    min_score: float | None = option(
        "Fail if the ranking's best score is below this.", default=None
    )
    model: str | None = option(
        "Apply --min-score to this model's best row instead.", default=None, metavar="MODEL"
    )
    baseline: "Report | str | Path | None" = option(
        "An earlier report. Fail if a score or an accuracy has dropped since, or if a ranking has "
        "a new winner.",
        default=None,
        metavar="REPORT",
    )
    tolerance: float | None = option(
        "How far a score or an accuracy may drop below the baseline's.",
        default=None,
        default_help="what sampling error explains",
        limits={"ge": 0},
    )


class SavedClassifierOptions(PixelRangeOption, DeviceOptions):
    """A saved classifier, and the device that runs it."""

    folder: "str | Path" = option(
        "The classifier's directory, from rank-models --out, few-shot or train.",
        kw_only=False,
        is_argument=True,
        metavar="DIR",
    )
    model: "ModelLike | None" = option(
        "The classifier's backbone. Name it only if its checkpoint has moved, or if it is a py: "
        "model.",
        default=None,
        metavar="MODEL",
    )


class PredictOptions(SavedClassifierOptions):
    """A saved classifier, and the images to label."""

    images: "Sequence[Source]" = option(
        "Image files, directories of them, or files that list them.",
        kw_only=False,
        is_argument=True,
        is_repeated=True,
    )


class EvaluateOptions(LabelOptions, CacheOption, SavedClassifierOptions):
    """A saved classifier, and the images to evaluate it on."""

    data: "Source" = option(
        "Labeled images: class directories, or a CSV. If they have splits, the test split is used, "
        "or else the validation split.",
        kw_only=False,
        metavar="PATH",
    )
    task: HeadTask | None = option(
        "The task type. It must be the classifier's own.",
        default=None,
        default_help="the model's",
        group="images",
    )
    pictures: bool = option(
        "Show the most confident mistakes in the HTML page, with their evidence maps.",
        default=False,
        group="reports",
    )


class EncoderOptions(ResizeOptions):
    """A model, and the layer to truncate it at."""

    model: "ModelLike | ModelAtLayer" = option(
        "The model, or a row of a ranking, which also gives the layer and the fit.",
        kw_only=False,
    )
    layer: str | None = option(
        "The last layer to run.",
        default=None,
        kw_only=False,
        default_help="the model's layer=, or else its encoder's output",
    )


class ExportOptions(ModelOption, OverwriteOption, ResizeOptions, LabelOptions):
    """A model, and the file to write it to."""

    out: "str | Path" = option(
        "The file to write. Its extension is its format: .onnx, .pt2 or .safetensors.",
        kw_only=False,
        is_output=True,
        metavar="FILE",
    )
    fixed_size: bool = option(
        "Take only images of the model's own size, with no resize in the file.", default=False
    )
    quantize: Literal["int8"] | None = option(
        "Quantize an ONNX classifier. It fails if that loses more than a point on --data.",
        default=None,
    )
    data: "Source | None" = option(
        "Labeled images for --quantize: training images to calibrate on, and held-out images.",
        default=None,
        metavar="PATH",
    )
