"""Model sources: one builder for each prefix in ``depara.core.model_spec.SOURCES``.

A training run is not a source. It adds weights and a head to a model from one of them.
"""

from dataclasses import replace
from importlib.util import find_spec

from depara.core.model_spec import ModelSpec
from depara.errors import ModelError
from depara.models.base import BuiltModel
from depara.models.downloads import (
    ADAPTER_CONFIG_FILENAME,
    CONFIG_FILENAME,
    is_timm_config,
    read_json,
    resolve_base_directory,
    resolve_hub_directory,
)
from depara.models.imports import import_timm
from depara.models.sources.user_models import build_user_model


def build_model(spec: ModelSpec) -> BuiltModel:
    """Build the architecture, with its pretrained weights unless ``spec.weights`` is set."""
    if spec.is_user_code:
        return build_user_model(spec)
    import_timm()
    if spec.source == "hf":
        return _build_hub_model(spec)
    if spec.source == "torchvision":
        from depara.models.sources.torchvision_models import build_torchvision_model

        return build_torchvision_model(spec)
    from depara.models.sources.timm_models import build_timm_model

    return build_timm_model(spec)


def _build_hub_model(spec: ModelSpec) -> BuiltModel:
    """Build the model in a Hugging Face repository or directory, without running code from it."""
    directory = resolve_hub_directory(spec)
    base_directory = resolve_base_directory(spec, directory)
    has_adapter = (directory / ADAPTER_CONFIG_FILENAME).exists() and not spec.weights
    adapter_directory = directory if has_adapter else None
    if is_timm_config(read_json(base_directory / CONFIG_FILENAME)):
        from depara.models.sources.timm_models import build_timm_directory_model

        built = build_timm_directory_model(spec, base_directory, adapter_directory)
    elif find_spec("transformers") is None:
        raise ModelError("The model requires the transformers library: pip install transformers")
    else:
        from depara.models.sources.transformers_models import build_transformers_model

        built = build_transformers_model(spec, base_directory, directory, adapter_directory)
    return replace(
        built,
        call=None if has_adapter else built.call,
        revision=None if spec.local_directory else directory.name,
    )
