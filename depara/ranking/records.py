"""The data model of a ranking report."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, InstanceOf, model_validator

from depara.core.arrays import Floats, Integers, Pixels
from depara.core.model_metadata import Layout
from depara.core.records import Record
from depara.options.base import (
    Attribution,
    EdgeForm,
    Intent,
    LayerMode,
    NodeForm,
    Preset,
    Runtime,
)
from depara.options.common import SampleOptions
from depara.ranking.budget import Budget
from depara.reports.base import Report
from depara.reports.provenance import (
    DataInfo,
    Failure,
    ModelAtLayer,
    ModelInfo,
    ProbeInfo,
    SampleSettings,
)
from depara.tasks import TASKS, Task
from depara_probes import ResizeConfig, TaskName


class Settings(SampleSettings):
    """The settings that determine a score, besides models and images. Unused ones are null."""

    method: str
    """The score's name; ``custom`` for a user-defined score."""
    lambda_: float | None = Field(default=None, alias="lambda")
    nodes: NodeForm | None = None
    node_images: int | Literal["all"] | None = None
    attribution: Attribution | None = None
    edges: EdgeForm | None = None
    z_score: bool | None = None
    preset: Preset | None = None
    layers: LayerMode | None = None
    task: TaskName | None = None
    intent: Intent | None = None
    budget: Budget | None = None
    runtime: Runtime | None = None
    """What the latencies were measured in."""

    @classmethod
    def from_options(
        cls,
        method: str,
        score: object,
        resize_config: ResizeConfig,
        sample: SampleOptions,
        **extra_fields: object,
    ) -> Self:
        """Collect the settings of a run.

        Args:
            method: The score's name.
            score: The score. Its options are recorded unless ``method`` is ``"custom"``.
            resize_config: How the images were decoded and made square.
            sample: The sampling options.
            **extra_fields: Values of other fields, by name.
        """
        score_options = {} if method == "custom" else vars(score)
        return cls.model_validate(
            score_options
            | cls.get_sample_fields(sample, resize_config)
            | {"method": method, **extra_fields}
        )


@dataclass(frozen=True, eq=False)
class Panel:
    """A small attribution graph, of the target or of one row."""

    name: str
    layer: str
    """Empty for labels."""
    maps: Floats | None
    """Evidence maps of ``Pictures.map_indices``: (m, grid_size, grid_size). None for labels."""
    edges: Floats
    """The pairwise affinities of the displayed images: (n, n)."""
    map_layer: str = ""
    """The layer of the maps: an earlier one, if ``layer`` has no spatial positions."""


@dataclass(frozen=True, eq=False)
class Pictures:
    """A few probe images, with the graphs of the target and of the top rows."""

    images: tuple[Pixels, ...]
    captions: tuple[str, ...]
    """Each image's label, or else the name of its file."""
    map_indices: range
    """The indices of the images that have maps."""
    target: Panel
    candidates: tuple[Panel, ...]


@dataclass(frozen=True, eq=False)
class MaskPictures:
    """A few probe images, their masks or boxes, and what the top rows predict."""

    images: tuple[Pixels, ...]
    captions: tuple[str, ...]
    classes: tuple[str, ...]
    true_masks: Integers
    """Each cell's class index, or -1 for none: (m, mask_size, mask_size)."""
    predicted_masks: dict[tuple[str, str], Integers]
    """Predicted class indices at a lower resolution, keyed by model and layer."""


class TargetInfo(Record):
    """What the candidates were compared with."""

    kind: Literal["model", "reference", "labels"]
    model: str | None = None
    layer: str | None = None
    provenance: ModelInfo | None = None
    classes: tuple[str, ...] = ()
    metric: str | None = None
    """The name of the metric in the rows' ``accuracy``."""
    chance: float | None = None
    untested: tuple[str, ...] = ()
    """The classes that the metric leaves out, such as one that is a single group."""
    max_group_fraction: float = 0
    """The fraction of the labeled images that is in their largest group."""


class Estimate(Record):
    """A value of the task's metric, with its 95% interval."""

    value: float
    interval: tuple[float, float]


class Row(ModelAtLayer):
    """One model at one layer."""

    rank: int
    score: float
    node: float | None
    edge: float | None
    interval: tuple[float, float]
    """The score's 95% interval over images."""
    tied: bool
    """Whether its paired difference from the best row is within the margin of error."""
    accuracy: float | None
    """With labels, the held-out metric of the classifier that the intent describes.

    With ``--intent few-shot``, that is the classifier that ``--out`` would save.
    """
    accuracy_interval: tuple[float, float] | None
    basis: Literal["measured", "forecast"] | None = None
    """With ``--intent finetune``, whether the model was trained, or has its frozen figures."""
    epochs: int | None = None
    """With ``--intent finetune``, the number of epochs in the model's last round."""
    frozen_accuracy: float | None = None
    """With ``--intent finetune``, the metric of the frozen classifier."""
    images: int | None = None
    """With ``--intent few-shot``, the number of images that the model was scored on."""
    prior: float = 0
    """The term of ``score`` that shrinks it toward the prior. It depends on the other rows."""
    parameters: int
    """Up to this layer. With ``--intent few-shot``, all three costs include the head."""
    macs: int
    """Multiply-accumulates for one image."""
    latency_ms: float | None = None
    """For one image. Null without ``--max-latency``."""
    head_parameters: int = 0
    """The head's part of ``parameters``."""
    depth: int
    """The layer's 1-based index among this model's scored layers."""
    related: bool
    """Whether the model shares pretrained weights with the target, which inflates its score."""
    replicates: list[float] = Field(min_length=2, max_length=20)
    """Jackknife replicates: the score with each fold excluded. All rows use the same folds."""
    layers: dict[str, Annotated[list[float], Field(min_length=3, max_length=21)]] = Field(
        default={}
    )
    """If the row represents a model: each layer's score followed by its replicates, by depth."""
    shape: tuple[int, ...] = ()
    """The shape of the layer's output for one image."""
    layout: Layout | None = None
    prefix_tokens: int | None = None
    """For tokens, the number of class and register tokens. Null in reports before version 0.5."""
    alias: str | None = None
    """The layer's conventional name, such as VGG's ``relu4_4``."""
    stride: int | None = None
    """The distance between adjacent cells of the layer's grid, in input pixels. Null if no grid."""


class StrideChoice(Record):
    """A model's best layer at one stride. Its fields are those of a row."""

    stride: int
    model: str
    layer: str
    score: float


class FrontPoint(Record):
    """A layer on the Pareto front of score against cost. Its fields are those of a row."""

    model: str
    layer: str
    score: float
    accuracy: float | None
    accuracy_interval: tuple[float, float] | None
    parameters: int
    macs: int
    latency_ms: float | None


class Dropped(Record):
    """A model that was excluded by the budget or the time limit, or was pruned."""

    model: str
    reason: str


class Comparison(Record):
    """A classifier that the winner is compared with, on the same images and folds."""

    model: str
    accuracy: float
    difference: float
    """The winner's accuracy minus this one."""
    difference_interval: tuple[float, float]
    """The 95% interval of the paired difference."""


class Pair(Record):
    """The best two backbones under one head. The costs include both, and the head."""

    models: tuple[str, str]
    layers: tuple[str, str]
    """The deepest layer that the head reads in each backbone."""
    accuracy: float
    accuracy_interval: tuple[float, float]
    parameters: int
    macs: int


class SavedClassifier(Record):
    """The frozen classifier that ``--out`` saved."""

    directory: str
    models: tuple[str, ...]
    images: int
    """The number of training images."""
    latency_ms: float | None = None
    """Under ``--max-latency``, the measured latency of the whole classifier."""


class TrainedDirectory(Record):
    """The ``--out`` directory of ``--intent finetune``."""

    folder: str
    epochs: int
    """0 if no epoch finished."""
    usual_epochs: int | None = None
    """The default number of epochs of ``train``, if the time limit allowed fewer."""
    is_finished: bool
    """False if the time limit or a failure stopped training, and left the frozen classifier."""
    accuracy: Estimate | None
    """The metric on the held-out split, or else the winner's estimate. Null if it is unfinished."""
    verdict: str
    """Which classifier was kept."""


class RaceInfo(Record):
    """The fine-tuning runs of ``--intent finetune``."""

    trained: int
    """The number of images on which the models were trained."""
    validated: int
    """The number of validation images."""
    accuracy: Estimate | None
    """The winner's metric, corrected for selection bias. Null if no training finished."""
    layer: str | None = None
    """The layer at which a budget or ``layer=`` truncates the winner. Null for the whole model."""
    kept: Literal["frozen", "tuned", "student"] = "tuned"
    """The classifier that the validation images chose for the winner."""
    out: TrainedDirectory | None = None
    teachers: tuple[str | None, ...] = ()
    """The specs of the teacher's backbones. That of a live module is null."""
    unlabeled_source: str | None = None
    """The ``--probe`` that the teacher labeled."""


def find_model_rows(rows: Sequence[Row], model: str | None) -> list[Row]:
    """Return the rows that match the name ``model``, or all rows if it is None or empty.

    A name may omit the weights tag: ``resnet50`` matches ``resnet50.a1_in1k``. It may also omit
    options such as ``size=``, if only one model then matches.
    """
    exact = [row for row in rows if not model or row.model == model]
    untagged = {row.model: re.sub(r"\.\w+(?=,|$)", "", row.model, count=1) for row in rows}
    untagged_matches = [row for row in rows if untagged[row.model] == model]
    optionless_matches = {
        label
        for label, untagged_label in untagged.items()
        if model in (label.split(",")[0], untagged_label.split(",")[0])
    }
    return exact or untagged_matches or [row for row in rows if {row.model} == optionless_matches]


class Ranking(Report):
    """Models or layers, best first."""

    command: Literal["rank-models", "select-layer"]
    target: TargetInfo
    data: DataInfo | None = None
    settings: Settings
    ranking: list[Row]
    linear_accuracy: Estimate | None = None
    """With labels, the nested cross-validation metric of selecting the best frozen candidate."""
    baseline: Comparison | None = None
    """DINOv2-S under plain logistic regression (ridge, for regression), if it was a candidate."""
    pair: Pair | None = None
    unconstrained: Comparison | None = None
    """Under a budget, the best classifier without it."""
    out: SavedClassifier | None = None
    race: RaceInfo | None = None
    reference: list[str]
    """The candidates that have the target's own weights, and so are not ranked."""
    dropped: list[Dropped] = Field(default_factory=list)
    front: list[FrontPoint] = Field(default_factory=list)
    """Under a budget, the Pareto front of score against cost, cheapest first."""
    strides: list[StrideChoice] = Field(default_factory=list)
    """For masks and boxes, the best model's best layer at each stride, smallest stride first."""
    licenses: dict[str, str] = Field(default_factory=dict)
    """By model, for timm's published weights."""
    is_fit_explicit: bool = True
    """Whether ``--fit`` was given, as opposed to chosen from the images."""
    is_task_explicit: bool = False
    """Whether ``--task`` was given, as opposed to inferred from the labels."""
    cut_short: bool = False
    """Whether the time limit was reached before any model was scored in full."""
    has_unused_images: bool = False
    """Whether the time limit kept the winner from some of the training images."""
    failed: list[Failure]
    skipped: list[Failure] = Field(default_factory=list)
    """The members of a built-in zoo that could not be downloaded."""
    models: dict[str, ModelInfo]
    probe: ProbeInfo
    pictures: InstanceOf[Pictures] | InstanceOf[MaskPictures] | None = Field(
        default=None, exclude=True, repr=False
    )
    """The data of the HTML report's images, with ``--pictures``."""

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        unknown = {row.model for row in self.ranking} - self.models.keys()
        if unknown:
            raise ValueError(f"'models' lacks {min(unknown)}")
        return self

    @property
    def task(self) -> Task | None:
        """The task of the labels, or None if the target is a model."""
        return TASKS[self.settings.task](self.target.classes) if self.settings.task else None

    @property
    def ranks_classifiers(self) -> bool:
        """Whether the rows are frozen models under the multi-layer head."""
        return self.settings.intent == "few-shot"

    @property
    def is_at_chance(self) -> bool:
        """Whether there are labels, and the top accuracy is not significantly above chance."""
        intervals = [row.accuracy_interval for row in self.ranking[:1]]
        intervals += [self.linear_accuracy.interval] if self.linear_accuracy else []
        includes_chance = (
            interval[0] <= (self.target.chance or 0) for interval in intervals if interval
        )
        # After training, the two intervals come from different images, so either one is evidence.
        return all(includes_chance) if self.race else any(includes_chance)
