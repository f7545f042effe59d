"""Resolve named zoos, TOML zoo files and name patterns to model specs."""

import logging
import sys
import tomllib
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from depara.core.cache import Cache, compute_key
from depara.core.files import is_file
from depara.core.model_metadata import deduplicate_specs
from depara.core.model_spec import ModelSpec, apply_spec_keys, parse_spec
from depara.core.records import get_versions
from depara.errors import DeparaError, UsageError, format_suggestions
from depara.models.catalog import (
    Catalog,
    PretrainedModel,
    find_catalog_entry,
    format_catalog_csv,
    get_architecture,
    get_catalog_path,
    load_bundled_catalog,
    parse_catalog_csv,
)
from depara.models.downloads import describe_downloads
from depara.options.ranking import ModelsOptions

REFERENCE_ENCODER = "vit_small_patch14_dinov2.lvd142m,size=224"
ZOOS = {
    # At most 16M parameters and 2.5G MACs.
    "edge": (
        "mobilenetv4_conv_small.e2400_r224_in1k",
        "mobilenetv4_conv_medium.e250_r384_in12k_ft_in1k,size=224",
        "mobilenetv4_hybrid_medium.e200_r256_in12k_ft_in1k",
        "mobilenetv3_small_100.lamb_in1k",
        "mobilenetv3_large_100.miil_in21k_ft_in1k",
        "efficientnet_b0.ra4_e3600_r224_in1k",
        "hgnetv2_b0.ssld_stage2_ft_in1k",
        "hgnetv2_b2.ssld_stage2_ft_in1k",
        "convnext_atto.d2_in1k",
        "convnext_nano.in12k_ft_in1k",
        "tiny_vit_5m_224.dist_in22k_ft_in1k",
        "tiny_vit_11m_224.dist_in22k_ft_in1k",
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "eva02_tiny_patch14_336.mim_in22k_ft_in1k,size=224",
        "vit_pe_core_tiny_patch16_384.fb,size=224",
    ),
    "default": (
        "mobilenetv3_small_100.lamb_in1k",
        "mobilenetv3_large_100.ra_in1k",
        "efficientnet_b0.ra_in1k",
        "convnext_tiny.in12k_ft_in1k",
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "vit_base_patch32_clip_224.datacompxl",
        REFERENCE_ENCODER,
    ),
    # Encoders with large-scale pretraining of every kind, most of them in base and large sizes.
    "large": (
        "vit_base_patch14_reg4_dinov2.lvd142m,size=224",
        "vit_large_patch14_reg4_dinov2.lvd142m,size=224",
        "vit_small_patch16_dinov3.lvd1689m",
        "vit_base_patch16_dinov3.lvd1689m",
        "vit_large_patch16_dinov3.lvd1689m",
        "convnext_base.dinov3_lvd1689m",
        "convnext_base.clip_laion2b_augreg_ft_in12k_in1k",
        "vit_base_patch16_siglip_224.v2_webli",
        "vit_large_patch16_siglip_256.v2_webli",
        "vit_pe_core_base_patch16_224.fb",
        "vit_pe_core_large_patch14_336.fb,size=224",
        "vit_base_patch16_clip_224.laion2b_ft_in12k_in1k",
        "vit_large_patch14_clip_224.openai_ft_in12k_in1k",
        "eva02_base_patch14_448.mim_in22k_ft_in22k_in1k,size=224",
        "eva02_large_patch14_448.mim_m38m_ft_in22k_in1k,size=224",
    ),
}
DEFAULT_ZOO = ZOOS["default"]
MAX_PATTERN_MATCHES = 50
"""The maximum number of models that patterns may match in a run without a time limit."""
_ZOO_FORMAT_HINT = 'Write each model as a [[models]] table with model = "NAME" and any other keys.'


def load_installed_catalog() -> Catalog:
    """Load the catalog of the installed timm release.

    This is the bundled catalog if the versions match. Otherwise timm's registry is read once, and
    the result is cached.
    """
    cache = Cache.from_environment()
    entry = cache.get_entry_path(compute_key("catalogue", get_versions()))
    is_bundled = get_catalog_path(get_versions()["timm"]).exists()
    cached = None if is_bundled else cache.load_entry(entry, ["table"])
    known_models = (
        parse_catalog_csv(cached["table"].tobytes().decode()) if cached else load_bundled_catalog()
    )
    # Importing timm takes seconds. A caller that has imported it may have registered more models.
    timm = sys.modules.get("timm")
    if (is_bundled or cached) and (not timm or known_models.keys() == set(timm.list_pretrained())):
        return known_models

    logging.getLogger(__name__).info("Reading the models of timm %s.", get_versions()["timm"])
    from depara.models.catalog_builder import iter_registry_models

    models = {model.name: model for model in iter_registry_models(known_models)}
    if not is_bundled:
        cache.save_entry(
            entry, {"table": np.frombuffer(format_catalog_csv(models.values()).encode(), np.uint8)}
        )
    return models


def is_pattern(name: str) -> bool:
    """Return whether ``name`` contains a shell wildcard."""
    return not set("*?[").isdisjoint(name)


def match_pattern(pattern: str, catalog: Catalog) -> list[PretrainedModel]:
    """List the models whose name, with or without its tag, matches the shell-style ``pattern``.

    Raises:
        UsageError: No model matches.
    """
    lowercase_pattern = pattern.lower()
    matches = [
        model
        for name, model in catalog.items()
        if fnmatchcase(name, lowercase_pattern)
        or fnmatchcase(get_architecture(name), lowercase_pattern)
    ]
    if not matches:
        suggestion = format_suggestions(
            lowercase_pattern.strip("*"), set(map(get_architecture, catalog))
        )
        raise UsageError(f"No pretrained timm model matches '{pattern}'.{suggestion}")
    return matches


def resolve_models(
    options: ModelsOptions, *, has_time_limit: bool = False
) -> dict[ModelSpec, bool]:
    """Resolve ``options.models``, then ``options.zoo``, to unique specs with patterns expanded.

    Returns:
        For each spec, whether it was chosen by name. It is false for a model from a pattern, or
            from a named zoo other than the default one.

    Raises:
        UsageError: Patterns match more than ``MAX_PATTERN_MATCHES`` models, and ``has_time_limit``
            is false.
    """
    explicit_specs = deduplicate_specs(options.models)
    zoo_entries = load_zoo(options.zoo)
    unexpanded_specs = deduplicate_specs(explicit_specs, zoo_entries)
    is_searched = options.zoo != "default" and _is_named_zoo(options.zoo)
    named_specs = set(explicit_specs if is_searched else unexpanded_specs)
    matches = {spec: _expand_pattern(spec) for spec in unexpanded_specs if _is_pattern_spec(spec)}
    matched = deduplicate_specs(spec for match in matches.values() for spec in match)
    if len(matched) > MAX_PATTERN_MATCHES and not has_time_limit:
        raise UsageError(
            f"The patterns match {describe_downloads(matched, load_installed_catalog())}, "
            "and the limit is "
            f"{MAX_PATTERN_MATCHES} models. Narrow the patterns, or set a time limit, as in "
            "`depara rank-models PATTERN --time-limit 10m`."
        )
    spec_by_tagged_spec = {
        _add_default_tag(spec): spec for spec in unexpanded_specs if matches and spec not in matches
    }
    specs = (
        spec_by_tagged_spec.get(match, match)
        for spec in unexpanded_specs
        for match in matches.get(spec, [spec])
    )
    return {spec: spec in named_specs for spec in deduplicate_specs(specs)}


def load_zoo(zoo: str | Path | None) -> list[ModelSpec]:
    """Load the specs of a named zoo or a zoo file, without expanding patterns."""
    if zoo is None:
        return []
    if _is_named_zoo(zoo):
        return [parse_spec(name) for name in ZOOS[str(zoo)]]
    if isinstance(zoo, str) and zoo.isalpha() and not is_file(zoo):
        raise UsageError(f"--zoo must be a file or one of {', '.join(ZOOS)}, but got '{zoo}'.")
    return read_zoo_file(zoo)


def _is_named_zoo(zoo: str | Path | None) -> bool:
    return zoo in ZOOS and not is_file(str(zoo))


def _is_pattern_spec(spec: ModelSpec) -> bool:
    return spec.source == "timm" and is_pattern(spec.model)


def _add_default_tag(spec: ModelSpec) -> ModelSpec:
    """Return ``spec`` with its full catalog name, so that it equals a pattern's match."""
    model = find_catalog_entry(spec, load_installed_catalog())
    return replace(spec, model=model.name) if model else spec


def _expand_pattern(pattern: ModelSpec) -> list[ModelSpec]:
    return [
        replace(pattern, model=model.name)
        for model in match_pattern(pattern.model, load_installed_catalog())
    ]


def read_zoo_file(path: str | Path) -> list[ModelSpec]:
    """Read the specs in a TOML zoo file. Relative paths are resolved from the file's directory."""
    path = Path(path)
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, RecursionError, ValueError) as error:
        raise DeparaError(f"Cannot read the zoo file {path}: {error}") from error
    entries = document.pop("models", None)
    if document or not isinstance(entries, list):
        problem = f"has the unknown key '{next(iter(document))}'" if document else "lists no models"
        raise DeparaError(f"The zoo file {path} {problem}. {_ZOO_FORMAT_HINT}")
    specs = []
    for number, entry in enumerate(entries, start=1):
        try:
            specs.append(_parse_zoo_entry(entry, path.parent).resolve_paths(path.parent))
        except UsageError as error:
            raise DeparaError(f"{path}, model {number}: {error}") from error
    return specs


def _parse_zoo_entry(entry: object, base_directory: Path) -> ModelSpec:
    table = entry if isinstance(entry, dict) else {"model": entry}
    options = {key.lower(): value for key, value in table.items()}
    model = options.pop("model", None)
    if not isinstance(model, str):
        raise UsageError(_ZOO_FORMAT_HINT)
    return apply_spec_keys(parse_spec(model, base_directory), options)
