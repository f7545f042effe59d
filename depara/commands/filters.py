"""``depara filters``: report each convolution's weight entropy and fraction of dead filters."""

import time
from typing import Any, Literal

from torch import nn

from depara.core.model_metadata import deduplicate_specs, get_model_label
from depara.core.model_spec import ModelSpec
from depara.core.records import Record
from depara.errors import ModelError, UsageError, prefix_model_errors
from depara.models.loading import load_model
from depara.options.commands import FiltersOptions
from depara.reports.base import Report, get_run_info
from depara.reports.view import Table, View
from depara.training.grafting import compute_filter_norms, compute_weight_entropy

THRESHOLDS = (0.1, 0.01, 0.001)


class LayerFilters(Record):
    """The statistics of one convolution."""

    layer: str
    filters: int
    entropy: float
    """The entropy in nats of a 10-bin histogram of the weights."""
    invalid: list[float]
    """The fraction of filters whose l1 norm is below each threshold."""


class ModelFilters(Record):
    """One model's convolutions, and their totals."""

    model: str
    filters: int
    invalid: list[float]
    layers: list[LayerFilters]


class FiltersReport(Report):
    """The filter statistics of one or two models."""

    command: Literal["filters"] = "filters"
    thresholds: tuple[float, ...] = THRESHOLDS
    models: list[ModelFilters]

    def build_view(self) -> View:
        names = list(dict.fromkeys(layer.layer for model in self.models for layer in model.layers))
        prefixes = ["A ", "B "] if len(self.models) > 1 else [""]
        columns = {"layer": names}
        totals = []
        for prefix, model in zip(prefixes, self.models, strict=True):
            by_name = {layer.layer: layer for layer in model.layers}
            layers = [by_name.get(name) for name in names]
            columns[f"{prefix}H"] = [f"{layer.entropy:.2f}" if layer else "" for layer in layers]
            for index, threshold in enumerate(self.thresholds):
                columns[f"{prefix}<{threshold}"] = [
                    f"{layer.invalid[index]:.0%}" if layer else "" for layer in layers
                ]
            totals.append(
                f"{prefix and f'{prefix.strip()}: '}{model.invalid[0]:.1%} of the {model.filters} "
                f"filters of {model.model} have an l1 norm below {self.thresholds[0]}."
            )
        return View(
            title="Filters",
            tables=[Table(columns, left_aligned=("layer",))],
            notes=["H is the entropy in nats. The percentages are of filters below each l1 norm."],
            conclusion=" ".join(totals),
        )

    def _to_records(self) -> list[dict[str, Any]]:
        return [
            {"model": model.model, **layer.model_dump()}
            for model in self.models
            for layer in model.layers
        ]


def inspect_filters(options: FiltersOptions) -> FiltersReport:
    """Compute each convolution's entropy and fraction of invalid filters, for 1 or 2 models."""
    start_time = time.perf_counter()
    specs = deduplicate_specs(options.models)
    if not 1 <= len(specs) <= 2:
        raise UsageError(f"filters takes 1 or 2 models, but got {len(specs)}.")
    return FiltersReport(
        models=[_inspect_model(spec) for spec in specs], **get_run_info(start_time)
    )


def _inspect_model(spec: ModelSpec) -> ModelFilters:
    with prefix_model_errors(str(spec.strip_layer_and_name())):
        network = load_model(spec)
        # Omit a trained classifier's "backbone." prefix, so that its rows match its base model's.
        root = network.module.get_submodule("backbone" if spec.run_directory else "")
        weights = {
            name: module.weight
            for name, module in root.named_modules()
            if isinstance(module, nn.Conv2d)
        }
        if not weights:
            raise ModelError("The model has no Conv2d modules, so it has no filters to inspect.")
    layers = [
        LayerFilters(
            layer=name,
            filters=len(weight),
            entropy=compute_weight_entropy(weight),
            invalid=[
                float((compute_filter_norms(weight) < threshold).double().mean())
                for threshold in THRESHOLDS
            ],
        )
        for name, weight in weights.items()
    ]
    filter_count = sum(layer.filters for layer in layers)
    invalid = [
        sum(layer.invalid[i] * layer.filters for layer in layers) / filter_count
        for i in range(len(THRESHOLDS))
    ]
    return ModelFilters(
        model=get_model_label(spec, network.metadata),
        filters=filter_count,
        invalid=invalid,
        layers=layers,
    )
