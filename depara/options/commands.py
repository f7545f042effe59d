"""The options of the commands that describe data or models, and of ``verify``."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from depara.options.base import Options, Progress, TransferMode, ignore_progress, option
from depara.options.common import (
    IMAGE_LIMITS,
    LabelOptions,
    ModelOption,
    PixelRangeOption,
    ResizeOptions,
    RuntimeOptions,
)
from depara.options.ranking import (
    CountBudgetOptions,
    MethodOptions,
    ModelsOptions,
    ProbeOptions,
    ReportArgument,
    TaskOption,
    ZooOption,
)
from depara.options.training import EpochsOption

if TYPE_CHECKING:
    from depara.core.model_spec import ModelLike
    from depara_probes import Source


class VerifyOptions(TaskOption, LabelOptions, EpochsOption, RuntimeOptions, ReportArgument):
    """The transfer mode and the dataset with which a ranking is verified."""

    data: "Source | None" = option(
        "Labeled images of the task. Those that the ranking used are never tested on.",
        default=None,
        kw_only=False,
        metavar="PATH",
    )
    accuracies: "str | Path | None" = option(
        "A table of accuracies that you already have, in place of --data.",
        default=None,
        metavar="CSV",
    )
    mode: TransferMode | None = option(
        "How each candidate is trained.",
        default=None,
        default_help="what the ranking was for",
        choice_help={
            "few-shot": "Fit the multi-layer head on the frozen layers up to the layer.",
            "linear": "Fit a linear classifier on the frozen layer.",
            "freeze": "Freeze the model up to the layer, and train the rest.",
            "finetune": "Train the whole model.",
        },
    )
    images: int = option(
        "The maximum number of images to sample, from each split if the data has a held-out one.",
        default=500,
        limits=IMAGE_LIMITS,
        group="images",
    )
    models: "Iterable[ModelLike]" = option(
        "Name a ranked py: model again, to let its code run. A report never runs code by itself. "
        "Repeat it for several.",
        default=(),
        flag="--model",
        is_repeated=True,
        metavar="MODEL",
    )


class ComparisonOptions(ProbeOptions, MethodOptions, RuntimeOptions):
    """The probe images and the method with which graphs are built."""


class BuildGraphOptions(ModelOption, ComparisonOptions):
    """The options of ``build_graph``."""


class SimilarityOptions(ModelsOptions, ComparisonOptions):
    """The options of ``similarity``."""

    truth: "str | Path | None" = option(
        "A table of known results to test the similarities against. Each row has a target model, "
        "then the models that transfer best to it, in order.",
        default=None,
        metavar="CSV",
    )


class LayersOptions(ModelOption):
    """The options of ``depara layers``."""

    every: bool = option(
        "List every module that layer= can name, not only the usual places to cut.",
        default=False,
        flag="--all",
    )


class ListModelsOptions(ZooOption, CountBudgetOptions):
    """The options of ``depara models``."""

    patterns: "Sequence[str]" = option(
        "Names, in which * stands for any text. With none and no zoo, all models are listed.",
        default=(),
        kw_only=False,
        is_argument=True,
        is_repeated=True,
        metavar="[PATTERN]...",
    )


class FiltersOptions(Options):
    """The models to inspect."""

    models: "Sequence[ModelLike]" = option(
        "The model to inspect. Give it twice to compare two.",
        kw_only=False,
        flag="--model",
        is_repeated=True,
        metavar="MODEL",
    )


class InspectOptions(TaskOption, LabelOptions, PixelRangeOption):
    """The dataset to inspect."""

    data: "Source" = option(
        "A directory, a label file, or a list of images.",
        kw_only=False,
        is_argument=True,
        metavar="PATH",
    )
    progress: "Progress" = option(
        "A function that is called with the current step, its parts done, and its parts in all.",
        default=ignore_progress,
        flag="",
    )


class ExtractFeaturesOptions(ResizeOptions, RuntimeOptions):
    """The options of ``extract_features``."""

    model: "ModelLike" = option(
        "The model, or a row of a ranking, which also gives the layer and the resizing.",
        kw_only=False,
    )
    images: "Source" = option(
        "The images: a sequence, a DataFrame, a list file, or a directory (in sorted order).",
        kw_only=False,
    )
    layer: str | None = option(
        "The layer whose output is pooled.",
        default=None,
        default_help="the model's layer=, or else its encoder's output",
    )
