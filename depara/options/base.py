"""The ``Options`` base class and ``option()``, which declare an option once for Python and the CLI.

Only the standard library is imported until options are validated, to keep ``--help`` fast."""

from annotationlib import get_annotations
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Annotated, Any, Literal, Self, dataclass_transform, get_args, get_origin

Fit = Literal["crop", "pad", "stretch"]
Preset = Literal["paper"]
NodeForm = Literal["aligned", "abs", "signed"]
EdgeForm = Literal["aligned", "pooled", "flat"]
Attribution = Literal["gradient-input", "saliency", "integrated-gradients"]
LayerMode = Literal["best", "last", "all"]
TransferMode = Literal["few-shot", "linear", "freeze", "finetune"]
Schedule = Literal["cosine", "step"]
FewShotMethod = Literal["ridge", "capm"]
Units = Literal["pooled", "unpooled"]
Scion = Literal["external", "internal", "noise"]
Criterion = Literal["entropy", "l1"]
Precision = Literal["float32", "bfloat16"]
PrecisionChoice = Literal["auto", Precision]
HeadTask = Literal["classification", "regression", "multilabel"]
Intent = Literal["few-shot", "linear", "freeze", "finetune"]
Runtime = Literal["onnx", "torch"]
RuntimeChoice = Literal["auto", Runtime]
type Progress = Callable[[str, int, int], None]
"""A callback that receives a description, the completed steps and the total (0 if unknown)."""

HELP_GROUPS = {
    "main": "Main options",
    "candidates": "Candidates, budget and time",
    "reports": "Output",
    "images": "Reading images and labels",
    "score": "The score",
    "graph": "DEPARA's graph",
    "training": "Training",
    "grafting": "Filter grafting",
    "runtime": "Hardware and cache",
}
"""The section titles of a command's help, in display order."""


def ignore_progress(_task: str, _done: int, _total: int) -> None:
    """Discard a progress update. This is the default callback."""


@dataclass(frozen=True, kw_only=True)
class Option:
    """The metadata of an option, other than its name, type and default."""

    help: str
    group: str = "main"
    """The help section: a key of :data:`HELP_GROUPS`."""
    choice_help: Mapping[str, str] = field(default_factory=dict)
    """One line of help for each allowed value."""
    metavar: str | None = None
    flag: str | None = None
    """The CLI flag. None derives it with :func:`to_flag`; "" hides the option from the CLI."""
    is_argument: bool = False
    """Whether it is a positional argument in the CLI."""
    is_repeated: bool = False
    is_output: bool = False
    """Whether it names a file to write."""
    choices: tuple[str, ...] = ()
    default_help: str | None = None
    """The description of a default that is computed at run time."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """Numeric bounds, keyed by pydantic's constraint names (ge, gt, le, lt)."""


def option(help: str, *, default: Any = MISSING, kw_only: bool = True, **details: Any) -> Any:
    """Declare a field of an :class:`Options` subclass.

    Args:
        help: The text for ``--help`` and for the function's docstring.
        default: The default value. Omit it for a required option.
        kw_only: Whether the Python parameter is keyword-only.
        **details: The other fields of :class:`Option`.
    """
    metadata = {"option": Option(help=help, **details)}
    return field(default=default, kw_only=kw_only, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(option, field))
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)


class Options(_Frozen):
    """A validated, frozen set of options. Passing None selects an option's default.

    Each value is validated against its annotation, unless the annotation is a string.
    """

    explicit_options: frozenset[str] = field(init=False)
    """The keywords that the caller passed with a value other than None."""

    def __new__(cls, *_: Any, **values: Any) -> Self:
        self = super().__new__(cls)
        self._set(
            "explicit_options", frozenset(key for key, value in values.items() if value is not None)
        )
        return self

    def __post_init__(self) -> None:
        for name, (annotation, default, details) in get_declared_options(type(self)).items():
            value = getattr(self, name)
            if value is None and default is not MISSING:
                self._set(name, default)
            elif value is not default and not isinstance(annotation, str):
                self._set(name, validate_option(name, value, annotation, details))

    def _set(self, name: str, value: object) -> None:
        """Assign a field of the frozen instance. Use it only during construction."""
        object.__setattr__(self, name, value)


def get_declared_options(options_type: type[Options]) -> dict[str, tuple[Any, Any, Option]]:
    """Return ``(annotation, default, metadata)`` by option name, in method resolution order."""
    fields_by_name = {entry.name: entry for entry in fields(options_type) if entry.init}
    names = (name for base in options_type.__mro__ for name in get_annotations(base))
    return {
        name: (
            fields_by_name[name].type,
            fields_by_name[name].default,
            fields_by_name[name].metadata["option"],
        )
        for name in names
        if name in fields_by_name
    }


def get_output_paths(values: Mapping[str, Any], options_type: type[Options]) -> dict[str, Any]:
    """Select the entries of ``values`` that are output paths and not None."""
    names = (
        name
        for name, (*_, details) in get_declared_options(options_type).items()
        if details.is_output
    )
    return {name: values[name] for name in names if values.get(name) is not None}


def get_alternatives(annotation: Any) -> tuple[Any, ...]:
    """Return the types and literal values that ``annotation`` allows, excluding None."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    if get_origin(annotation) is Annotated:
        return get_alternatives(get_args(annotation)[0])
    members = [member for member in get_args(annotation) if member is not type(None)]
    return tuple(alternative for member in members for alternative in get_alternatives(member)) or (
        annotation,
    )


def format_flags(**values: object) -> list[str]:
    """Convert keyword arguments to ``["--flag", "value", ...]``, skipping None values."""
    return [
        word
        for key, value in values.items()
        if value is not None
        for word in (to_flag(key), str(value))
    ]


def to_flag(key: str) -> str:
    """Convert a Python keyword to its CLI flag: ``max_params`` becomes ``--max-params``."""
    return "--" + key.rstrip("_").replace("_", "-")


def validate_option(name: str, value: object, annotation: Any, details: Option) -> object:
    """Validate and coerce ``value``, raising ``UsageError`` if it violates its type or limits."""
    from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

    from depara.errors import UsageError

    if isinstance(value, str) and value.lower() in get_alternatives(annotation):
        return value.lower()
    bounds: Any = dict(details.limits, allow_inf_nan=False)
    number_adapter = TypeAdapter[float](Annotated[float, Field(**bounds)])

    def check_bounds(parsed: object) -> object:
        if isinstance(parsed, int | float):
            number_adapter.validate_python(parsed)
        return parsed

    try:
        return TypeAdapter(Annotated[annotation, AfterValidator(check_bounds)]).validate_python(
            value
        )
    except ValidationError as error:
        requirement = error.errors()[0]["msg"].removeprefix("Input ")
        raise UsageError(f"{to_flag(name)} {requirement}, but got {value!r}.") from None
