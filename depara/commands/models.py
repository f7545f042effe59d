"""``depara models``: list timm's pretrained models and their costs."""

import time
from typing import Literal

from depara.core.model_spec import ModelSpec, parse_spec
from depara.errors import format_truncated_list
from depara.models.catalog import Catalog, PretrainedModel, find_catalog_entry, is_noncommercial
from depara.options.commands import ListModelsOptions
from depara.ranking.budget import Budget
from depara.ranking.zoo import is_pattern, load_installed_catalog, load_zoo, match_pattern
from depara.reports.base import Report, get_run_info
from depara.reports.view import Table, View, format_count


def _format_license(license: str | None) -> str:
    return f"{license} †" if is_noncommercial(license) else license or "–"


class ModelsReport(Report):
    """Pretrained models of timm."""

    command: Literal["models"] = "models"
    models: list[PretrainedModel]
    unlisted: list[str]
    """The named models that are not among timm's pretrained ones."""

    dataframe_field = "models"

    def build_view(self) -> View:
        models = self.models
        columns = {
            "model": [model.name for model in models],
            "params": [format_count(model.parameters) for model in models],
            "MACs": [format_count(model.macs) for model in models],
            "size": [str(model.size) for model in models],
            "top-1": [f"{m.imagenet_top1:.1f}" if m.imagenet_top1 else "–" for m in models],
            "MB": [f"{model.download_bytes / 1e6:.0f}" for model in models],
            "pretraining": [model.pretraining or "–" for model in models],
            "license": [_format_license(model.license) for model in models],
        }
        notes = ["Costs are those of the whole model. top-1 is on ImageNet, as timm publishes it."]
        if any(is_noncommercial(model.license) for model in models):
            notes.append("† forbids commercial use.")
        if self.unlisted:
            notes.append(f"Not pretrained models of timm: {format_truncated_list(self.unlisted)}.")
        table = Table(columns, left_aligned=("model", "pretraining", "license"), wrap_after="model")
        return View(
            title=f"Pretrained models: {len(models)}",
            tables=[table] if models else [],
            notes=notes,
        )


def list_models(options: ListModelsOptions) -> ModelsReport:
    """Report the catalog entries that match ``options``. Implements :func:`depara.list_models`."""
    start_time = time.perf_counter()
    catalog = load_installed_catalog()
    budget = Budget.from_options(options)
    patterns = [options.patterns] if isinstance(options.patterns, str) else list(options.patterns)
    zoo = load_zoo(options.zoo)
    specs = [parse_spec(pattern) for pattern in patterns or ([] if zoo else ["*"])]
    entries_by_spec = {spec: _find_entries(spec, catalog, all_tags=True) for spec in specs}
    entries_by_spec |= {
        spec: _find_entries(spec, catalog, all_tags=False) for spec in zoo if spec not in specs
    }
    matches = [model for entries in entries_by_spec.values() for model in entries]
    return ModelsReport(
        models=[
            model
            for model in dict.fromkeys(matches)
            if not budget.describe_excess(model.parameters, model.macs)
        ],
        unlisted=[
            spec.name or str(spec) for spec, entries in entries_by_spec.items() if not entries
        ],
        **get_run_info(start_time),
    )


def _find_entries(spec: ModelSpec, catalog: Catalog, *, all_tags: bool) -> list[PretrainedModel]:
    """Find the entries for ``spec`` at its ``size=``, if it uses timm's pretrained weights."""
    if spec.source != "timm" or spec.weights:
        return []
    exact_matches = filter(None, [find_catalog_entry(spec, catalog)])
    entries = (
        match_pattern(spec.model, catalog) if all_tags or is_pattern(spec.model) else exact_matches
    )
    return [model.scale_to_size(spec.size) for model in entries]
