"""Choose how a run decodes its images, from its options, its models and its data."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

from depara.core.model_spec import ModelSpec
from depara.errors import DeparaWarning
from depara.models.catalog import find_catalog_entry, load_bundled_catalog
from depara.options.common import ResizeOptions
from depara.storage.directories import find_manifest
from depara_probes import DatasetIndex, ResizeConfig, choose_fit


def resolve_resize_config(
    specs: Iterable[ModelSpec], options: ResizeOptions, dataset: DatasetIndex
) -> ResizeConfig:
    """Resolve the resize configuration from ``options``, a trained model in ``specs``, or the data.

    That is the order of precedence. A trained model expects its stored configuration, so a mismatch
    emits a warning. The images keep enough resolution for the largest input among ``specs``.
    """
    specs = list(specs)
    stored_configs = {
        spec.run_directory: manifest.framing
        for spec in specs
        if spec.run_directory and (manifest := find_manifest(spec.run_directory))
    }
    default = next(iter(stored_configs.values()), None) or ResizeConfig(
        options.fit or choose_fit(dataset)
    )
    resolved = replace(
        default,
        fit=options.fit or default.fit,
        pixel_range=options.parsed_pixel_range or default.pixel_range,
    )
    for directory, stored_config in stored_configs.items():
        if replace(stored_config, side=resolved.side) != resolved:
            message = (
                f"{directory} was trained with another --fit or --pixel-range, so it sees other "
                "pixels here, and some of its training images may not be recognized."
            )
            warnings.warn(message, DeparaWarning, stacklevel=2)
    sides = [*map(_get_input_size, specs), *(config.side for config in stored_configs.values())]
    return resolved.with_min_side(max(sides, default=0))


def _get_input_size(spec: ModelSpec) -> int:
    """Return the model's input size if it is known without loading the model, or else 0."""
    if spec.size:
        return spec.size
    entry = find_catalog_entry(spec, load_bundled_catalog())
    return entry.size if entry else 0
