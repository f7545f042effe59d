"""Metadata of a loaded model (preprocessing, layers, lineage) and its label in reports.

This module does not import torch."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from depara.core.model_spec import Channels, ModelLike, ModelSpec, RankedModel, model_spec
from depara.core.overwrite import check_inputs_not_overwritten
from depara.core.records import Record
from depara.errors import ModelError, UsageError, format_suggestions, format_truncated_list

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_MAX_PREFIX_TOKENS = 8
Identifier = Annotated[str, Field(pattern=r"^\w+$")]
Layout = Literal["vector", "channels-first", "channels-last", "tokens"]


class Lineage(Record):
    """The weights and images that a model was trained from, for data leakage checks."""

    ancestors: tuple[str, ...] = ()
    """Digests of the weights that training started from."""
    seen: tuple[str, ...] = ()
    """Digests of the training images."""
    fingerprints: tuple[str, ...] = ()
    """Perceptual hashes of the training images, for near-duplicate detection."""
    groups: tuple[str, ...] = ()
    """Salted hashes of the training groups, whose names often identify patients."""


def merge_lineages(lineages: Iterable[Lineage]) -> Lineage:
    """Return the lineage of a model that depends on all of ``lineages``, without repetitions."""
    values: dict[str, dict[str, None]] = {name: {} for name in Lineage.model_fields}
    for lineage in lineages:
        for name, items in lineage:
            values[name] |= dict.fromkeys(items)
    return Lineage(**{name: tuple(items) for name, items in values.items()})


class Preprocessing(Record):
    """A model's input: ``size`` × ``size`` pixels in 0..1, normalized by ``mean`` and ``std``."""

    size: int = 224
    mean: Channels = IMAGENET_MEAN
    std: Channels = IMAGENET_STD


class Layer(Record):
    """A module whose output can be captured."""

    name: str
    shape: tuple[int, ...]
    """The output shape for one image."""
    layout: Layout
    parameters: int
    """The parameter count up to and including this layer."""
    macs: int
    """The multiply-accumulates for one image, up to and including this layer."""
    prefix_tokens: int | None = None
    """The class and register tokens before the patch tokens, if the model declares their count."""
    alias: str | None = None
    """The layer's name in the literature, such as VGG's ``relu4_4``."""

    @property
    def label(self) -> str:
        """The module path, followed by the alias if there is one."""
        return f"{self.name} ({self.alias})" if self.alias else self.name

    @property
    def prefix_token_count(self) -> int:
        """The declared or else the inferred count of prefix tokens; 0 for other layouts."""
        if self.layout != "tokens":
            return 0
        if self.prefix_tokens is None:
            return count_prefix_tokens(self.shape[0])
        return self.prefix_tokens

    @property
    def grid_size(self) -> int | None:
        """The height and width of a square output grid (or grid of patch tokens), else None."""
        if self.layout == "tokens":
            patch_count = self.shape[0] - self.prefix_token_count
            height = math.isqrt(patch_count)
            return height if height > 1 and height**2 == patch_count else None
        if len(self.shape) != 3:
            return None
        height, width = self.shape[1:] if self.layout == "channels-first" else self.shape[:2]
        return height if height == width > 1 else None

    def require_grid(self) -> None:
        """Raise :class:`ModelError` unless the layer's output is a square grid."""
        if not self.grid_size:
            raise ModelError(f"The layer '{self.name}' has no grid, which masks and boxes need.")

    def compute_stride(self, image_size: int) -> int | None:
        """Compute the input pixels per grid cell, or None if the layer has no grid.

        A convolutional layer's stride is rounded to a power of 2.
        """
        if not self.grid_size:
            return None
        is_patches = self.layout == "tokens"
        return (
            image_size // self.grid_size
            if is_patches
            else 2 ** max(0, round(math.log2(image_size / self.grid_size)))
        )


def count_prefix_tokens(token_count: int) -> int:
    """Infer how many class and register tokens precede a square grid of patch tokens."""
    prefix_count = token_count - math.isqrt(token_count) ** 2
    return prefix_count if prefix_count <= _MAX_PREFIX_TOKENS else 0


class LibraryCall(Record):
    """The timm or transformers call that loads and runs a model without depara."""

    name: str
    """The model name to pass to the library."""
    model_class: Identifier | None = None
    """The class in transformers. It is null for timm."""
    options: dict[Identifier, int] = Field(default={})
    part: str = ""
    """The path of the submodule that takes the images."""
    interpolates_positions: bool = False

    @property
    def arguments(self) -> str:
        """``name`` and ``options``, formatted as Python call arguments."""
        return repr(self.name) + "".join(f", {key}={value}" for key, value in self.options.items())


class ModelMetadata(Record):
    """A model's identity, preprocessing and layers."""

    model: str
    """The resolved name, such as ``resnet50.a1_in1k``."""
    digest: str
    """A digest of the weight values, independent of state-dict keys and file format."""
    first_weights: tuple[float, ...]
    """The first values of the first weight matrix, which fine-tuning changes little."""
    preprocessing: Preprocessing
    layers: dict[str, Layer]
    """Every module whose output can be captured, in execution order."""
    untappable: dict[str, str]
    """For every other module, the reason that its output cannot be captured."""
    candidates: tuple[str, ...]
    """The layers where the model can be cut. The last is the encoder's output."""
    head: str | None
    """The task head, if the model has a trained one."""
    is_multilabel: bool = False
    """Whether the head's outputs are known to be independent logits."""
    lineage: Lineage = Lineage()
    assumed_normalisation: bool = False
    """Whether the user supplied the weights without both ``mean`` and ``std``."""
    call: LibraryCall | None = None
    """Null unless a plain library call reproduces the model, with pretrained weights."""
    revision: str | None = None
    """The commit of the hub repository that the files came from."""

    @property
    def activation_count(self) -> int:
        """An upper bound on the number of activation values for one image."""
        return sum(math.prod(layer.shape) for layer in self.layers.values())

    @property
    def grid_layers(self) -> tuple[str, ...]:
        """The candidate layers with a spatial grid. Raises :class:`ModelError` if there is none."""
        names = tuple(name for name in self.candidates if self.layers[name].grid_size)
        if not names:
            raise ModelError("No candidate layer has a spatial grid, which masks and boxes need.")
        return names

    def select_layers(self, names: Sequence[str]) -> tuple[str, ...]:
        """Resolve ``names`` with :meth:`find_layer`, and return the paths in execution order."""
        paths = {self.find_layer(name) for name in names}
        return tuple(name for name in self.layers if name in paths)

    def find_layer(self, name: str) -> str:
        """Resolve ``name``, a module path, a unique suffix of one or an alias, to the full path.

        Raises:
            ModelError: The name is unknown or ambiguous, or the output cannot be captured.
        """
        suffix_matches = [path for path in self.layers if path.endswith(f".{name}")]
        if name in self.layers:
            return name
        for path in (*self.candidates, *self.layers):
            if self.layers[path].alias == name.lower():
                return path
        if name in self.untappable:
            problem = f"The layer '{name}' cannot be used: {self.untappable[name]}."
        elif len(suffix_matches) == 1:
            return suffix_matches[0]
        else:
            suggestion = (
                f" Did you mean {format_truncated_list(suffix_matches)}?" if suffix_matches else ""
            )
            problem = (
                f"There is no layer '{name}'.{suggestion or format_suggestions(name, self.layers)}"
            )
        raise ModelError(f"{problem} `depara layers --model MODEL` lists the layers.")

    def is_related_to(self, other: ModelMetadata) -> bool:
        """Return whether one model was trained from the other, or both from a third.

        This holds if a lineage records it, or if the cosine similarity of ``first_weights`` exceeds
        0.9.
        """
        if self.digest in other.lineage.ancestors or other.digest in self.lineage.ancestors:
            return True
        weights = self.first_weights
        other_weights = other.first_weights
        if len(weights) != len(other_weights):
            return False
        dot_product = sum(a * b for a, b in zip(weights, other_weights, strict=True))
        return dot_product > 0.9 * math.hypot(*weights) * math.hypot(*other_weights)


def deduplicate_specs(
    models: Iterable[ModelLike], extra_specs: Iterable[ModelSpec] = ()
) -> list[ModelSpec]:
    """Convert ``models`` and ``extra_specs`` to unique specs with unique labels, in order.

    Unnamed modules of the same class are numbered, as in ``Sequential #2``.

    Raises:
        UsageError: ``models`` is a single model, or different models have the same ``name=``.
    """
    if isinstance(models, str | Path | ModelSpec | RankedModel) or hasattr(models, "forward"):
        raise UsageError("Give a list of models, such as ['resnet18'], even if there is only one.")
    specs = list(dict.fromkeys(model_spec(model) for model in (*models, *extra_specs)))
    check_inputs_not_overwritten(specs)
    name_counts = Counter(spec.name for spec in specs if spec.name)
    duplicates = [name for name, count in name_counts.items() if count > 1]
    if duplicates:
        raise UsageError(f"Different models have name={duplicates[0]}. Give each a unique name.")
    class_counts: Counter[str] = Counter()
    for index, spec in enumerate(specs):
        if spec.source == "module" and not spec.name:
            class_counts[spec.model] += 1
            if class_counts[spec.model] > 1:
                specs[index] = replace(spec, name=f"{spec.model} #{class_counts[spec.model]}")
    return specs


def get_model_label(spec: ModelSpec, metadata: ModelMetadata | None = None) -> str:
    """Return ``spec.name`` if set, else the spec's text with the resolved name in ``metadata``."""
    return spec.name or str(replace(spec, model=metadata.model if metadata else spec.model))
