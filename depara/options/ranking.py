"""Options of ``rank-models`` and ``select-layer``, some shared with other commands."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from depara.options.base import Intent, LayerMode, Options, RuntimeChoice, option
from depara.options.common import (
    IMAGE_LIMITS,
    MAX_IMAGES,
    LabelOptions,
    ModelOption,
    OverwriteOption,
    RuntimeOptions,
    SampleOptions,
)
from depara.options.scoring import GraphOptions
from depara.scores import SCORES

if TYPE_CHECKING:
    from depara.core.model_spec import ModelLike
    from depara.ranking.report import RankingReport
    from depara.scores.base import Score
    from depara_probes import Source, TaskName

DEFAULT_IMAGES = SampleOptions.images
TASK_NAMES = ("classification", "regression", "multilabel", "segmentation", "detection")


class ZooOption(Options):
    """A predefined or user-defined list of models."""

    zoo: "str | Path | None" = option(
        "Use a list of models: edge (small ones), default, large, or your own TOML file.",
        default=None,
        metavar="NAME|FILE",
        group="candidates",
    )


class ModelsOptions(ZooOption):
    """The models of a run."""

    models: "Iterable[ModelLike]" = option(
        "The models to compare. A pattern such as 'convnext*' stands for every pretrained timm "
        "model that matches.",
        default=(),
        kw_only=False,
        is_argument=True,
        is_repeated=True,
        metavar="[MODEL]...",
    )


class CountBudgetOptions(Options):
    """Limits on the costs that can be counted without running a model."""

    max_params: "str | float | None" = option(
        "Leave out candidates with more parameters than this, such as 30M.",
        default=None,
        metavar="N",
        group="candidates",
    )
    max_macs: "str | float | None" = option(
        "Leave out candidates that need more multiply-accumulates for one image than this, such "
        "as 2G.",
        default=None,
        metavar="N",
        group="candidates",
    )


class TaskOption(Options):
    """The task type, which decides how labels are parsed."""

    task: "TaskName | None" = option(
        "The task type. Give it for regression, or if depara infers another from your files.",
        default=None,
        choices=TASK_NAMES,
        default_help="inferred from the files; numeric labels are classes",
        group="images",
    )


class ProbeOptions(SampleOptions, LabelOptions, OverwriteOption):
    """The images on which models are compared."""

    probe: "Source | None" = option(
        "Unlabeled images to compare the models on: a directory, or a file that lists them.",
        default=None,
        default_help="built-in photographs",
        metavar="PATH",
    )
    save_probe: "str | Path | None" = option(
        "Write the list of sampled images to this file, to draw the same ones later.",
        default=None,
        is_output=True,
        metavar="FILE",
        group="images",
    )


class MethodOptions(GraphOptions):
    """The scoring method and its options."""

    method: "str | Score | Callable[[Any, Any], float] | None" = option(
        "How each layer is scored.",
        default=None,
        choices=tuple(SCORES),
        default_help="ridge with labels, else depara",
        group="score",
        choice_help={name: score.summary for name, score in SCORES.items()},
    )


class RankingOptions(TaskOption, CountBudgetOptions, ProbeOptions, MethodOptions, RuntimeOptions):
    """The target, images, budget and scoring method of a ranking."""

    target_data: "Source | None" = option(
        "Labeled images of your task: class directories, a CSV, or images with masks or boxes.",
        default=None,
        metavar="PATH",
    )
    target: "ModelLike | None" = option(
        "A model that already does your task, for when you have no labels. Candidates are "
        "compared with it on the images of --probe.",
        default=None,
        metavar="MODEL",
    )
    intent: Intent | None = option(
        "With labels, what you will do with the model.",
        default=None,
        default_help="few-shot for rank-models with image-level labels; else linear",
        choice_help={
            "few-shot": "Keep it frozen, under few-shot's head on its layers together.",
            "linear": "Keep it frozen, under a linear head on one layer.",
            "freeze": "Freeze it up to the layer, and train the rest.",
            "finetune": "Fine-tune the best frozen models, and keep the better result.",
        },
    )
    max_latency: "str | float | None" = option(
        "Leave out candidates that take longer for one image on this machine, such as 10ms. In a "
        "ranking, each budget counts the model up to the layer, and the classifier's head.",
        default=None,
        metavar="TIME",
        group="candidates",
    )
    runtime: RuntimeChoice = option(
        "What --max-latency times.",
        default="auto",
        group="candidates",
        choice_help={
            "auto": "onnx if ONNX Runtime is installed, else torch.",
            "onnx": "The exported file in ONNX Runtime, on one CPU thread.",
            "torch": "The model in PyTorch, on --device.",
        },
    )
    pictures: bool = option(
        "Put up to 12 of your images in the HTML page, to show what the best layers look at.",
        default=False,
        group="reports",
    )


class RankModelsOptions(ModelsOptions, RankingOptions):
    """The options of ``rank-models``."""

    images: int = option(
        "How many images to sample.",
        default=DEFAULT_IMAGES,
        default_help=f"{DEFAULT_IMAGES}; with --intent few-shot, ties go on to up to {MAX_IMAGES}",
        limits=IMAGE_LIMITS,
        group="images",
    )
    layers: LayerMode | None = option(
        "best gives each model one row. last and all rank single layers: each model's last layer, "
        "or every layer.",
        default=None,
        default_help="best",
        group="candidates",
    )
    time_limit: "str | float | None" = option(
        "Stop after this time, such as 90s, 10m or 2h, with the best answer so far.",
        default=None,
        metavar="TIME",
        group="candidates",
    )
    out: "str | Path | None" = option(
        "Save the best classifier, fitted on all the training images, in this directory.",
        default=None,
        metavar="DIR",
    )
    backbones: int = option(
        "With --out, 2 saves the best pair of models under one head.",
        default=1,
        limits={"ge": 1, "le": 2},
        metavar="1|2",
        group="candidates",
    )
    exhaustive: bool = option(
        "Score every model on all the images, without pruning those that fall behind.",
        default=False,
        group="candidates",
    )


class SelectLayerOptions(ModelOption, RankingOptions):
    """The options of ``select-layer``."""

    layers: "Sequence[str]" = option(
        "Rank only the layer of this name. Repeat it for several.",
        default=(),
        flag="--layer",
        is_repeated=True,
        metavar="NAME",
        group="candidates",
    )


class ReportArgument(Options):
    """The ranking report that a command takes as input."""

    report: "RankingReport | str | Path" = option(
        "A report of rank-models or select-layer, or its JSON file.",
        kw_only=False,
        is_argument=True,
    )
