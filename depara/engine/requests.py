"""Extraction requests, jobs and results: data that can be hashed or sent to a worker."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np

from depara.core.arrays import Floats, Pixels
from depara.core.deadline import Deadline
from depara.core.model_metadata import ModelMetadata
from depara.core.model_spec import ModelSpec
from depara.options.base import Attribution, NodeForm, Precision
from depara.stats.kernels import Centering

if TYPE_CHECKING:
    from depara.engine.cache import ModelCache
    from depara.engine.features import FeatureExtractor
    from depara.models.traced_model import TracedModel
    from depara_probes import Sample

type LayerSelection = Literal["candidates", "last", "head", "grids", "last grid"] | tuple[str, ...]
MODULATION_STEP_COUNT = 16
_MODULATION_NOISE = 0.02 * np.sin(
    np.arange(MODULATION_STEP_COUNT) ** 2
)  # fixed, so that features are reproducible
MODULATION_CURVE = np.clip(
    np.sin(np.linspace(0, 0.75 * np.pi, MODULATION_STEP_COUNT)) + _MODULATION_NOISE, 0, 1
)
"""The modulation strength at each step: from 0 (unmodified) up to 1, then partly back."""


@dataclass(frozen=True)
class ImageBatch:
    """Decoded square images, and the content digest of each."""

    pixels: tuple[Pixels, ...]
    digests: tuple[str, ...]
    resize_cache: dict[int, dict[str, Pixels]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """Resized images by size and digest. Subsets share it, so it serves every model's job."""

    @classmethod
    def from_sample(cls, sample: Sample) -> ImageBatch:
        """Create a batch from a sample's pixels and digests."""
        return cls(sample.pixels, sample.digests)

    def select_rows(self, rows: Sequence[int]) -> ImageBatch:
        """Return the images at the indices ``rows``."""
        pixels = tuple(self.pixels[i] for i in rows)
        digests = tuple(self.digests[i] for i in rows)
        return ImageBatch(pixels, digests, self.resize_cache)


@dataclass(frozen=True, eq=False)
class Request:
    """An array to compute at each layer, with one row per image. Rows are cached individually.

    A subclass's name is part of its cache key.
    """

    images: ImageBatch

    @property
    def key(self) -> tuple[object, ...]:
        """The settings that all rows depend on, other than the model and layer."""
        settings = (getattr(self, request_field.name) for request_field in fields(self))
        return type(self).__name__, *(x for x in settings if isinstance(x, str | int | float))

    @property
    def row_keys(self) -> tuple[str, ...]:
        """The key of each row's own inputs."""
        return self.images.digests

    @property
    def dependency(self) -> Request | None:
        """An earlier request of the same job whose complete result this one is computed from."""
        return None

    def select_rows(self, rows: Sequence[int]) -> Self:
        """Return the request for the indices ``rows``."""
        return replace(self, images=self.images.select_rows(rows))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Request) and (self.key, self.row_keys) == (
            other.key,
            other.row_keys,
        )

    def __hash__(self) -> int:
        return hash(self.key)


class Pooled(Request):
    """Each image's pooled features: (n, d)."""


class PooledStatistics(Request):
    """Pooled features, then each channel's standard deviation and central mean: (n, d)."""


@dataclass(frozen=True, eq=False)
class Modulated(Request):
    """Each image's unit activations at the first ``steps`` modulations: (n, steps, units).

    Step 0 is the unmodified image. A unit is an element of the output or, if ``pooled``, a channel.
    """

    steps: int
    pooled: bool


@dataclass(frozen=True, eq=False)
class FlatGrams(Request):
    """The Gram matrix of the flattened output: (n, n)."""

    centering: Centering

    @property
    def key(self) -> tuple[object, ...]:
        """Includes all image digests, because every row depends on all images."""
        return *super().key, self.images.digests


class Positions(Request):
    """Each image's features on a small spatial grid: (n, size, size, channels)."""


@dataclass(frozen=True, eq=False)
class AtPoints(Request):
    """The features at and around k points of each image's grid: (n, k, d)."""

    coordinates: Floats
    """Each point's x and y, from 0 to 1: (n, k, 2)."""

    @cached_property
    def row_keys(self) -> tuple[str, ...]:
        """The digests of each image and of its coordinates."""
        return _compute_row_keys(self.images, self.coordinates)

    def select_rows(self, rows: Sequence[int]) -> Self:
        """Return the request for the indices ``rows``."""
        return replace(super().select_rows(rows), coordinates=self.coordinates[list(rows)])


class LinearReadout(Protocol):
    """A linear function of a layer's pooled features for each image, fitted on other images."""

    @property
    def features(self) -> Pooled:
        """The request for the features that the readout is fitted on."""

    @property
    def digest(self) -> str:
        """A hash of the readout's inputs, other than the layer."""

    def compute_weights(self, layer: LayerOutput, rows: Sequence[int]) -> Floats:
        """Compute the weights for the indices ``rows`` of :attr:`features`: (len(rows), d)."""


@dataclass(frozen=True, eq=False)
class Maps(Request):
    """Each image's attribution map: (n, channels, size, size)."""

    attribution: Attribution
    form: NodeForm
    readout: LinearReadout | None = field(default=None, kw_only=True)
    """The function to attribute. None attributes the norm of the layer's output."""

    @property
    def key(self) -> tuple[object, ...]:
        """Includes the readout's digest."""
        return *super().key, self.readout and self.readout.digest

    @property
    def dependency(self) -> Request | None:
        """The features that the readout is fitted on."""
        return self.readout.features if self.readout else None


@dataclass(frozen=True, eq=False)
class MapCosines(Maps):
    """Each map's cosine with the map in ``target``, so that maps need not be stored: (n,)."""

    target: Floats

    @cached_property
    def row_keys(self) -> tuple[str, ...]:
        """The digests of each image and of its target map."""
        return _compute_row_keys(self.images, self.target)

    def select_rows(self, rows: Sequence[int]) -> Self:
        """Return the request for the indices ``rows``."""
        return replace(super().select_rows(rows), target=self.target[list(rows)])


def _compute_row_keys(images: ImageBatch, rows: Floats) -> tuple[str, ...]:
    pairs = zip(images.digests, np.ascontiguousarray(rows), strict=True)
    return tuple(digest + hashlib.sha256(row).hexdigest() for digest, row in pairs)


@dataclass(eq=False)
class ModelHandle:
    """Owns a loaded model, so that several jobs on the same layers load and prepare it once.

    The engine fills in the fields as it needs them. A fully cached job loads nothing.
    """

    is_resolved: bool = False
    """Whether :attr:`store` has been looked up."""
    store: ModelCache | None = None
    model: TracedModel | None = None
    extractor: FeatureExtractor | None = None

    def release(self) -> None:
        """Free the model's memory. A later job loads it again."""
        self.is_resolved = False
        self.model = None
        self.extractor = None


@dataclass(frozen=True)
class Job:
    """The requests to compute at the selected layers of one model."""

    spec: ModelSpec
    layer_selection: LayerSelection
    requests: tuple[Request, ...] = ()
    reference: str | None = None
    """The digest of the target model's weights. A model with the same weights is skipped."""
    precomputed: Mapping[Request, Mapping[str, Floats]] = field(default_factory=dict, compare=False)
    """An earlier job's values on some of the images, which are not computed again."""
    deadline: Deadline = field(default=Deadline(), compare=False)
    """Checked before each batch. Cached rows are returned even after it has expired."""
    model: ModelHandle | None = field(default=None, compare=False, repr=False)
    """If not None, keeps the loaded model for other jobs with the same handle."""

    def resolve_layers(self, metadata: ModelMetadata) -> tuple[str, ...]:
        """Return the names of the layers to extract. The spec's ``layer=`` takes precedence."""
        if metadata.digest == self.reference:
            return ()
        match self.layer_selection if self.spec.layer is None else (self.spec.layer,):
            case "candidates":
                return metadata.candidates
            case "grids":
                return metadata.grid_layers
            case "last grid":
                return metadata.grid_layers[-1:]
            case "head" if metadata.head:
                return (metadata.head,)
            case tuple(names):
                return metadata.select_layers(names)
        return metadata.candidates[-1:]


@dataclass(frozen=True)
class ExtractionResult:
    """The result of a job."""

    metadata: ModelMetadata
    device: str
    layers: tuple[str, ...]
    values: dict[Request, dict[str, Floats]]
    """The arrays by request, then by layer name."""
    precision: Precision | None = None
    """None if there was nothing to compute."""

    def get_layer(self, layer: str) -> LayerOutput:
        """Return the results of all requests at ``layer``."""
        return LayerOutput(
            self.metadata, layer, {r: by_layer[layer] for r, by_layer in self.values.items()}
        )


@dataclass(frozen=True)
class LayerOutput:
    """The extracted arrays of one layer, indexed by request."""

    metadata: ModelMetadata
    name: str
    values: dict[Request, Floats]

    def __getitem__(self, request: Request) -> Floats:
        return self.values[request]
