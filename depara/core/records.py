"""The base class of JSON records, and the library versions that they store."""

from functools import cache
from importlib import metadata

from pydantic import BaseModel, ConfigDict

_LIBRARIES = ("depara", "torch", "torchvision", "timm", "transformers", "captum")


class Record(BaseModel):
    """A frozen, validated record that holds no NaN or infinity."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


@cache
def get_versions() -> dict[str, str]:
    """Return the version of each installed library that affects results, without importing it."""
    distributions = {
        name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES
    }
    return {name: library.version for name, library in distributions.items() if library}
