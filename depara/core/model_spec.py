"""Parse and format model specs: ``[SOURCE:]NAME[,key=value]...``."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from depara.core.files import exists, expand_user, is_directory, is_file
from depara.errors import UsageError, format_suggestions

if TYPE_CHECKING:
    from torch import nn

type ModelSource = str
"""One of ``SOURCES``, ``module`` for an ``nn.Module`` instance, or ``run`` for a training run."""
type Channels = tuple[float, float, float]

RANDOM_WEIGHTS = "random"
MANIFEST_FILENAME = "depara.json"
MIN_SIZE = 8
MAX_SIZE = 2048
SPEC_KEYS = ("weights", "key", "revision", "size", "mean", "std", "layer", "name")
SOURCES: tuple[ModelSource, ...] = ("timm", "torchvision", "hf", "py")
"""The spec prefixes. ``depara.models.sources.build_model`` has a builder for each."""
_SOURCE_BY_PREFIX = {source: source for source in SOURCES} | {"hf-hub": "hf"}


@dataclass(frozen=True)
class ModelSpec:
    """A model's source, weights and preprocessing overrides, before it is loaded."""

    source: ModelSource
    model: str
    weights: str | None = None
    key: str | None = None
    """Selects one of several state dicts in the checkpoint, such as ``teacher``."""
    size: int | None = None
    mean: Channels | None = None
    std: Channels | None = None
    layer: str | None = None
    name: str | None = None
    module: nn.Module | None = field(default=None, repr=False)
    revision: str | None = None
    """The commit, branch or tag of a hub repository. None means the cached main branch."""
    built_as: int = 6
    """The version of the build rules, which a saved classifier records. ``str`` omits it."""

    def __str__(self) -> str:
        """Format the spec in the syntax of :func:`parse_spec`."""
        prefix = "" if self.source in ("timm", "module", "run") else f"{self.source}:"
        values = {key: getattr(self, key) for key in SPEC_KEYS}
        options = [f"{key}={_format_value(value)}" for key, value in values.items() if value]
        return ",".join([prefix + self.model, *options])

    @property
    def checkpoint(self) -> Path | None:
        """The path in ``weights=``; None for pretrained, random or training-run weights."""
        path = self._weights_path
        return None if path is None or self.run_directory else path

    @property
    def run_directory(self) -> Path | None:
        """The ``train`` output directory, from ``model`` or, for user code, from ``weights=``."""
        if self.source == "run":
            return expand_user(self.model)
        path = self._weights_path
        return path if path and self.is_user_code and is_directory(path) else None

    @property
    def _weights_path(self) -> Path | None:
        return None if self.weights in (None, RANDOM_WEIGHTS) else expand_user(str(self.weights))

    @property
    def local_directory(self) -> Path | None:
        """The local directory that an ``hf`` or ``run`` spec names, if it exists."""
        path = expand_user(self.model)
        return path if self.source in ("hf", "run") and is_directory(path) else None

    def map_paths(self, transform: Callable[[str], str]) -> ModelSpec:
        """Return a copy with ``transform`` applied to each local path in the spec."""
        spec = replace(self, weights=transform(str(self.weights))) if self._weights_path else self
        if self.source == "py" and ".py:" in self.model:
            script_path, _, function_name = self.model.rpartition(":")
            return replace(spec, model=f"{transform(script_path)}:{function_name}")
        is_local = self.source == "hf" and (
            self.local_directory or is_directory(transform(self.model))
        )
        return (
            replace(spec, model=transform(self.model)) if is_local or self.source == "run" else spec
        )

    def resolve_paths(self, base_directory: Path) -> ModelSpec:
        """Return a copy whose relative paths are joined to ``base_directory``."""
        return self.map_paths(
            lambda path: (
                path if path[0] == "~" else (base_directory / path.replace("\\", "/")).as_posix()
            )
        )

    @property
    def is_user_code(self) -> bool:
        """Whether user code defines the model, so that the spec does not identify its contents."""
        return self.source in ("py", "module")

    @property
    def is_thread_safe(self) -> bool:
        """Whether loading touches no process-wide state, and so may overlap another model's run.

        User code may use the global generator or ``sys.path``, and transformers sets global flags.
        """
        return self.source in ("timm", "torchvision")

    @property
    def has_custom_weights(self) -> bool:
        """Whether the user supplies the weights, so that their normalization is unknown."""
        return bool(self.checkpoint) or (self.is_user_code and not self.weights)

    def strip_layer_and_name(self) -> ModelSpec:
        """Return a copy without ``layer`` and ``name``, which do not affect the loaded model."""
        return replace(self, layer=None, name=None)


@runtime_checkable
class RankedModel(Protocol):
    """A report's row, which names a model and a layer."""

    def get_origin(self) -> tuple[ModelSpec, object]:
        """Return the row's spec, and how its images were resized."""


type ModelLike = str | Path | ModelSpec | nn.Module | RankedModel


def model_spec(
    model: ModelLike,
    *,
    weights: str | Path | None = None,
    key: str | None = None,
    revision: str | None = None,
    size: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    layer: str | None = None,
    name: str | None = None,
) -> ModelSpec:
    """Create a model spec. Use this to set spec keys, such as ``size``, on an ``nn.Module``.

    Args:
        model: A model name, a ``train`` output directory, an ``nn.Module`` or a ranking's row.
        weights: A checkpoint file, or ``"random"``.
        key: The state dict to load from a checkpoint that has several, such as ``"teacher"``.
        revision: The commit, branch or tag of a timm or ``hf:`` model on the Hugging Face Hub.
        size: The height and width of the model's input, in pixels.
        mean: The mean subtracted from pixel values in 0..1: one number, or one per channel.
        std: The standard deviation that they are then divided by, in the same form.
        layer: The only layer to use.
        name: The model's label in reports.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
        >>> mine = depara.model_spec(net, size=128, mean=0.5, std=0.5, name="mine")
        >>> depara.list_layers(mine).model
        'mine'
    """
    if isinstance(model, str):
        spec = parse_spec(model)
    elif isinstance(model, Path):
        spec = ModelSpec("run", str(model))
    elif isinstance(model, ModelSpec):
        spec = model
    elif isinstance(model, RankedModel):
        spec = model.get_origin()[0]
    elif hasattr(model, "named_modules"):
        spec = ModelSpec("module", type(model).__name__, module=model)
    else:
        raise UsageError(
            "A model must be a name, the Path of a training run, a torch.nn.Module or a "
            f"ranking's row, but got {type(model).__name__}."
        )
    values = zip(SPEC_KEYS, (weights, key, revision, size, mean, std, layer, name), strict=True)
    return apply_spec_keys(
        spec, {spec_key: value for spec_key, value in values if value is not None}
    )


def parse_spec(text: str, base_directory: Path = Path()) -> ModelSpec:
    """Parse a spec such as ``resnet18,weights=best.ckpt,layer=layer3``.

    Args:
        text: The spec, as ``[SOURCE:]NAME[,key=value]...``.
        base_directory: The directory searched for a training run when NAME has no prefix.

    Raises:
        UsageError: The syntax, the source, a key or a value is invalid.
    """
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"The model's name {text!a} is not UTF-8. Rename the file or directory.")
    qualified_name, *pairs = _split_spec(text, base_directory)
    prefix, colon, model = qualified_name.partition(":")
    source = _SOURCE_BY_PREFIX.get(prefix.lower()) if colon else "timm"
    if not colon or source is None:
        model = qualified_name
        if _is_run_directory(qualified_name, base_directory):
            source = "run"
    if source is None:
        raise UsageError(
            f"Unknown model source '{prefix}:' in '{text}'. "
            f"The sources are {':, '.join(SOURCES)}:, and the default is timm."
        )
    if not model.strip() or (source in ("timm", "torchvision") and "," in model):
        raise UsageError(
            f"Cannot parse the model name '{text}'. Write [SOURCE:]NAME[,key=value]..., "
            "with spaces between models."
        )
    options: dict[str, object] = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        key = key.strip().lower()
        if key in options:
            raise UsageError(f"'{key}=' is given twice in '{text}'.")
        options[key] = value.strip()
    return apply_spec_keys(ModelSpec(source, model.strip()), options)


def _split_spec(text: str, base_directory: Path) -> list[str]:
    """Split a spec into its name and its ``key=value`` pairs.

    A comma separates only before ``key=``, and not inside an existing path such as ``lr=1,bs=32``.
    """
    segments = re.split(r",(?=\s*\w+\s*=)", text)
    parts = []
    while segments:
        joined = {count: ",".join(segments[:count]) for count in range(2, len(segments) + 1)}
        path_counts = [n for n, part in joined.items() if _is_existing_path(part, base_directory)]
        count = max(path_counts, default=1)
        parts.append(",".join(segments[:count]).strip())
        del segments[:count]
    return parts


def _is_existing_path(part: str, base_directory: Path) -> bool:
    """Return whether ``part`` is a classifier's directory, or a path after a prefix or a key."""
    match = re.fullmatch(r"(?:hf:|weights\s*=\s*)(.+)|py:(.+):\w+", part.strip(), re.IGNORECASE)
    if match:
        return exists(base_directory / expand_user(match[1] or match[2]))
    return is_file(base_directory / expand_user(part.strip()) / MANIFEST_FILENAME)


def _is_run_directory(name: str, base_directory: Path) -> bool:
    """Return whether an unprefixed ``name`` is a training run. No timm name contains a slash."""
    is_path = bool(re.fullmatch(r"([A-Za-z]:)?[^:]*[/\\][^:]*", name))
    return is_path or is_file(base_directory / name / MANIFEST_FILENAME)


def apply_spec_keys(spec: ModelSpec, options: Mapping[str, object]) -> ModelSpec:
    """Validate ``options``, a mapping from ``SPEC_KEYS`` to values, and set them on a copy."""
    for key, value in options.items():
        text = _format_value(value)
        if key not in SPEC_KEYS:
            raise UsageError(
                f"Unknown key '{key}' for {spec.model}.{format_suggestions(key, SPEC_KEYS)} "
                f"The keys are {', '.join(SPEC_KEYS)}."
            )
        if not text:
            raise UsageError(f"'{key}=' has no value for {spec.model}.")
        match key:
            case "size":
                spec = replace(spec, size=_parse_size(text))
            case "mean":
                spec = replace(spec, mean=_parse_channels(key, text))
            case "std":
                spec = replace(spec, std=_parse_channels(key, text))
            case "weights":
                spec = replace(
                    spec, weights=RANDOM_WEIGHTS if text.lower() == RANDOM_WEIGHTS else text
                )
            case "key":
                spec = replace(spec, key=text)
            case "revision":
                spec = replace(spec, revision=_parse_revision(spec, text))
            case "layer":
                spec = replace(spec, layer=text)
            case "name":
                spec = replace(spec, name=text)
    return spec


def _format_value(value: object) -> str:
    return "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _parse_revision(spec: ModelSpec, text: str) -> str:
    if spec.source not in ("timm", "hf"):
        raise UsageError(f"revision= applies to timm and hf: models, but not to {spec.model}.")
    if not re.fullmatch(r"\w[\w-]*([./][\w-]+)*", text):
        raise UsageError(f"revision= must be a commit, a branch or a tag, but got '{text}'.")
    return text


def _parse_size(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text) and MIN_SIZE <= int(text) <= MAX_SIZE):
        raise UsageError(
            f"size= must be one whole number from {MIN_SIZE} to {MAX_SIZE}, but got '{text}'."
        )
    return int(text)


def _parse_channels(key: str, text: str) -> Channels:
    """Parse one value, or three separated by slashes, for ``key`` (``mean`` or ``std``)."""
    try:
        values = [float(part) for part in text.split("/")]
        red, green, blue = values * 3 if len(values) == 1 else values
    except ValueError:
        raise UsageError(f"{key}= must be written like 0.5/0.5/0.5, but got '{text}'.") from None
    minimum = math.ulp(0) if key == "std" else 0
    if not all(minimum <= value <= 1 for value in values):
        raise UsageError(
            f"{key}= applies to pixels scaled to 0..1, so it must lie in that range"
            f"{', above 0' if minimum else ''}, but got '{text}'."
        )
    return red, green, blue
