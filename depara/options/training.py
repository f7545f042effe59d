"""The options of ``few-shot``, ``train`` and a training run."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from depara.options.base import (
    Criterion,
    FewShotMethod,
    HeadTask,
    Options,
    PrecisionChoice,
    Schedule,
    Scion,
    Units,
    get_declared_options,
    option,
)
from depara.options.common import (
    IMAGE_LIMITS,
    MAX_IMAGES,
    ClusterOptions,
    LabelOptions,
    ModelOption,
    OverwriteOption,
    ResizeOptions,
    RuntimeOptions,
    SampleOptions,
    SeedOption,
)

if TYPE_CHECKING:
    from depara_probes import Source


FINE_TUNING_DEFAULTS = {"epochs": 10, "batch_size": 32}
SCRATCH_DEFAULTS = {"epochs": 60, "batch_size": 64}


class ClassifierOptions(ModelOption, LabelOptions, OverwriteOption, ResizeOptions):
    """The training data, the test data and the output directory."""

    data: "Source" = option(
        "Labeled training images: class directories, or a table.", kw_only=False, metavar="PATH"
    )
    out: "str | Path" = option("The output directory.", kw_only=False, metavar="DIR")
    test: "Source | None" = option(
        "Labeled test images.",
        default=None,
        default_help="a held-out part of the data",
        metavar="PATH",
    )
    task: HeadTask | None = option(
        "The task type: one class per image, a regression target, or several classes.",
        default=None,
        default_help="inferred from the files; numeric labels are classes",
        group="images",
    )


class FitOptions(LabelOptions, SampleOptions, RuntimeOptions):
    """How a classifier is fitted."""

    method: FewShotMethod = option(
        "How the classifier is fitted.",
        default="ridge",
        choice_help={
            "ridge": "Kernel ridge regression on a weighted set of layers.",
            "capm": "Li and others' class-aware portfolios, at 17 passes for each image.",
        },
    )
    units: Units | None = option(
        "What --method capm takes as features: the mean of each channel (pooled), or every point "
        "of the layer's output (unpooled).",
        default="pooled",
    )
    precision: PrecisionChoice = option(
        "The precision of feature extraction, for fitting and for inference. bfloat16 is slow "
        "on hardware without native support.",
        default="float32",
        group="runtime",
    )
    images: int = option(
        "The maximum number of training images.",
        default=MAX_IMAGES,
        limits=IMAGE_LIMITS,
        group="images",
    )


class FewShotOptions(ClassifierOptions, FitOptions):
    """The fit options, with the data and the output directory."""


def _describe_recipe_default(key: str, adjustment: str) -> str:
    return (
        f"{FINE_TUNING_DEFAULTS[key]}, or {adjustment} for few images; "
        f"from scratch, {SCRATCH_DEFAULTS[key]}"
    )


class EpochsOption(Options):
    """The length of a run."""

    epochs: int | None = option(
        "The number of passes over the training images.",
        default=None,
        default_help=_describe_recipe_default("epochs", "more"),
        limits={"ge": 1, "le": 100_000},
        group="training",
    )


class RecipeOptions(EpochsOption, SeedOption):
    """The recipe fields that a user can override."""

    batch_size: int | None = option(
        "The number of images in a training step.",
        default=None,
        default_help=_describe_recipe_default("batch_size", "less"),
        limits={"ge": 2},
        group="training",
    )
    lr: float | None = option(
        "The peak learning rate. When fine-tuning, that of the middle layer.",
        default=None,
        default_help="by model",
        limits={"gt": 0},
        group="training",
    )
    schedule: Schedule = option(
        "The learning rate schedule: cosine decay, or tenfold drops.",
        default="cosine",
        group="training",
    )
    flip: bool | None = option(
        "Flip training images horizontally at random.",
        default=None,
        default_help="unless that changes their class",
        group="training",
    )

    def get_recipe_overrides(self) -> dict[str, object]:
        """Return the recipe options whose value is not None."""
        values = {key: getattr(self, key) for key in get_declared_options(RecipeOptions)}
        return {key: value for key, value in values.items() if value is not None}


class GraftingOptions(Options):
    """Filter grafting, which is off by default."""

    graft: int = option(
        "Train this many networks, and mix their weights after each epoch. The first is kept.",
        default=1,
        metavar="K",
        limits={"ge": 1, "le": 64},
        group="grafting",
    )
    scion: Scion | None = option(
        "Where grafted weights come from: the other networks (external), this network's largest "
        "filters (internal), or noise.",
        default=None,
        default_help="external with --graft",
        group="grafting",
    )
    criterion: Criterion = option(
        "How grafting measures a layer's information. Needs --graft.",
        default="entropy",
        group="grafting",
    )
    threshold: float = option(
        "A filter whose l1 norm is below this counts as dead, and is grafted. Needs --scion "
        "internal or noise.",
        default=0.1,
        limits={"gt": 0},
        group="grafting",
    )


class TrainOptions(ClassifierOptions, RecipeOptions, GraftingOptions, ClusterOptions):
    """The options of ``train``."""

    precision: PrecisionChoice = option(
        "The floating-point precision of training. auto is bfloat16 where that is faster.",
        default="auto",
        group="runtime",
    )
    freeze_to: str | None = option(
        "Freeze the model up to this layer, and train only what follows.",
        default=None,
        metavar="LAYER",
    )
    keep: Literal["best", "tuned"] = option(
        "Which classifier is saved.",
        default="best",
        choice_help={
            "best": "The frozen one, unless a trained one is better on validation images.",
            "tuned": "The trained network with its linear head, whatever its accuracy.",
        },
        group="training",
    )
    teacher: "str | Path | None" = option(
        "A saved classifier to distill into the model.", default=None, metavar="DIR"
    )
    probe: "Source | None" = option(
        "Unlabeled images that --teacher labels for the model.", default=None, metavar="PATH"
    )
