"""The schema of ``depara.json``, a saved classifier's manifest. Field names are stored keys."""

import math
from typing import Annotated, Final, Literal, Self

from pydantic import Field, model_validator

from depara.core.model_metadata import Lineage, Preprocessing
from depara.core.records import Record
from depara.options.base import Criterion, HeadTask, Precision, Schedule, Scion, Units
from depara.stats.scaling import Scale
from depara_probes import ResizeConfig

# The step schedule of the grafting paper's baseline: × 0.1 every 60 of 200 epochs.
_STEP_INTERVAL_FRACTION = 0.3
_STEP_FACTOR = 0.1
FORMAT_VERSION: Final = 4
"""Each version adds fields. Their defaults, or else a migration, describe earlier versions."""
TRAINING_STATE_PREFIX = "training."
"""The key prefix of tensors needed only to resume. Other keys belong to the first network."""
MULTI_LAYER_PREFIX = "multi_layer."
"""The key prefix of the tensors of a training run's multi-layer head."""
type CandidateName = Literal["frozen", "tuned", "student"]
type Pooling = Literal["mean", "statistics"]
"""``statistics`` appends each channel's standard deviation and central mean to its mean."""


class Decoding(Record):
    """Parameters that convert head outputs to predictions. Unused fields keep their defaults."""

    task: HeadTask = "classification"
    classes: tuple[str, ...]
    temperature: float = Field(default=1, gt=0)
    """For classification, calibrated probabilities are softmax(outputs / temperature)."""
    slopes: tuple[float, ...] = ()
    offsets: tuple[float, ...] = ()
    """For multi-label tasks, calibrated probabilities are sigmoid(outputs · slopes + offsets)."""
    scale: Scale | None = None
    """For regression, the scale of the training targets."""
    shift: float = 0
    """The offset added to a log-scale output, so that it predicts the mean and not the median."""
    margin: float | None = Field(default=None, ge=0)
    """The 90th percentile of the held-out absolute errors, on ``scale``."""

    @property
    def output_count(self) -> int:
        """The number of head outputs."""
        return len(self.classes) or 1

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if bool(self.classes) == bool(self.scale):
            raise ValueError("exactly one of classes and scale must be set")
        if (len(self.slopes), len(self.offsets)) not in (
            (0, 0),
            (self.output_count, self.output_count),
        ):
            raise ValueError("slopes and offsets must both be empty, or have one value per class")
        return self


class Recipe(Record):
    """The hyperparameters of a training run."""

    optimiser: Literal["adamw", "sgd"]
    epochs: int = Field(ge=1)
    batch_size: int = Field(ge=2)
    lr: float = Field(gt=0)
    head_lr: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    schedule: Schedule
    flip: bool
    seed: int = Field(ge=0)
    fitted_head: bool = False
    """Whether the head is initialized by ridge regression on frozen features, or randomly."""
    frozen_batch_norm: bool = False
    """Whether batch norm keeps its initial running statistics."""
    scaled_rates: bool = False
    """Whether learning rates are proportional to weight RMS. The median layer has ``lr``."""
    layer_decay: float = Field(default=1, gt=0)
    """The ratio of the first layer's learning rate to the last's. The middle layer has ``lr``."""

    def compute_lr_factor(self, epoch: float) -> float:
        """Compute the learning rate at a fractional ``epoch``, as a fraction of its peak."""
        warmup_factor = min(1.0, epoch / min(1.0, self.epochs / 10))
        if self.schedule == "step":
            return warmup_factor * _STEP_FACTOR ** int(
                epoch / self.epochs / _STEP_INTERVAL_FRACTION
            )
        return warmup_factor * (1 + math.cos(math.pi * epoch / self.epochs)) / 2


class TrainSettings(Record):
    """The recipe, freezing and grafting settings of a run. A field with no effect is null."""

    recipe: Recipe
    freeze_to: str | None = None
    graft: int = Field(default=1, ge=1)
    """The number of networks in the ring."""
    scion: Scion | None = None
    criterion: Criterion | None = None
    threshold: float | None = Field(default=None, gt=0)
    """The l1 norm below which a filter is invalid."""
    keep: Literal["best", "tuned"] = "tuned"
    """``best`` compares candidates on validation images. ``tuned`` keeps the trained network."""
    teacher: str | None = None
    """A hash of the teacher's weights and of the unlabeled images."""

    def with_recipe(self, **fields: object) -> TrainSettings:
        """Return a copy whose recipe has the values of ``fields``."""
        return self.model_copy(update={"recipe": self.recipe.model_copy(update=fields)})


class EpochResult(Record):
    """The first network's training loss and held-out metric after an epoch."""

    loss: float
    accuracy: float


class LinearHead(Record):
    """The calibration and held-out metric of a linear head that a multi-layer head replaces."""

    decoding: Decoding
    accuracy: float | None


class StoredModel(Record):
    """The fields that rebuild a saved classifier's backbone."""

    model: str | None = None
    """The backbone's name, with paths relative to this directory; null for an in-memory module."""
    revision: str | None = None
    """The Hugging Face hub commit that the backbone was loaded from."""
    built_as: int = 1
    """The version of the rules by which the backbone was first built; see ``models/legacy.py``."""
    preprocessing: Preprocessing


class Backbone(StoredModel):
    """A frozen backbone, whose weights are not stored, and the layers that a head reads."""

    digest: str
    """The digest of the backbone's weights."""
    layers: dict[str, float]
    """The weight of each layer that the head reads, in execution order."""
    precision: Precision = "float32"
    """The precision of feature extraction, for both fitting and inference."""


class _Manifest(StoredModel, Decoding):
    format_version: Literal[1, 2, 3, 4] = FORMAT_VERSION
    weights: str = Field(default="", pattern=r"^(weights-[0-9a-f]{16}\.safetensors)?$")
    """The filename of the tensors, which contains a hash of their content."""
    framing: ResizeConfig
    lineage: Lineage = Lineage()
    """The ancestor models and the training images."""
    licenses: dict[str, str] = Field(default_factory=dict)
    """The license of each backbone's pretrained weights, by model name, where it is known."""
    column_titles: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The titles of the training table's ``label`` and ``group`` columns."""
    pooling: Pooling = "statistics"
    """How the multi-layer head pools each layer's output."""
    is_linear: bool = False
    """Whether the multi-layer head is linear, so that its size is bounded, or has a kernel."""
    resume_key: str = ""
    """If ``--intent finetune`` wrote this directory, a hash of its training data."""

    @property
    def has_earlier_format(self) -> bool:
        """Whether an earlier format version wrote it. An unfinished run then keeps its behavior."""
        return self.format_version < FORMAT_VERSION


class FewShotManifest(_Manifest, Backbone):
    """A head on one or two frozen backbones. The top-level fields describe the first."""

    kind: Literal["few-shot"] = "few-shot"
    units: Units | None
    """CAPM's unit type; null for ridge."""
    second_backbone: Backbone | None = None

    @property
    def backbones(self) -> tuple[Backbone, ...]:
        """The backbones, in the order of the head's inputs."""
        return (self, self.second_backbone) if self.second_backbone else (self,)

    @property
    def is_finished(self) -> bool:
        """False for the frozen winner that ``--intent finetune`` saves before it trains."""
        return not self.resume_key


class TrainManifest(_Manifest):
    """A network whose weights are all stored. ``model`` names only its architecture."""

    kind: Literal["train"] = "train"
    layer: str
    """The backbone layer that feeds the head."""
    settings: TrainSettings
    inputs: str
    """A digest of the starting weights, and of the training images with their labels."""
    given: tuple[str, ...] | None = None
    """The recipe fields that options set. Version 1 did not record them."""
    history: tuple[EpochResult, ...] = ()
    kept: CandidateName | None = None
    """The candidate that the main tensors hold. Versions 1 to 3 always hold the tuned network."""
    layers: dict[str, float] = Field(default_factory=dict)
    """Each backbone layer's weight in the multi-layer head. If empty, the linear head predicts."""
    linear: LinearHead | None = None
    """Set if ``layers`` is."""
    is_checkpoint: bool = False
    """Whether work remains after the epochs in ``history``, such as choosing a candidate."""

    def is_same_run(self, other: TrainManifest) -> bool:
        """Return whether ``other`` has the same inputs and settings, regardless of progress."""
        keys = {"inputs", "preprocessing", "framing", "layer", "settings"}
        keys |= {"task", "classes", "scale"}
        return self.model_dump(include=keys) == other.model_dump(include=keys)

    @property
    def is_finished(self) -> bool:
        """Whether every epoch, and any work after the last, is done."""
        return not self.is_checkpoint and len(self.history) == self.settings.recipe.epochs


type Manifest = Annotated[FewShotManifest | TrainManifest, Field(discriminator="kind")]
