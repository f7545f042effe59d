"""``depara layers``: list the layers at which a model can be cut."""

import time
from typing import Literal

from depara.core.model_metadata import Layer, get_model_label
from depara.core.model_spec import model_spec
from depara.engine.requests import Job
from depara.errors import prefix_model_errors
from depara.options.commands import LayersOptions
from depara.reports.base import Report, get_run_info
from depara.reports.provenance import ModelInfo
from depara.reports.view import Table, View, format_count


class LayersReport(Report):
    """The selectable layers of a model, in execution order."""

    command: Literal["layers"] = "layers"
    model: str
    layers: list[Layer]
    provenance: ModelInfo

    dataframe_field = "layers"

    def build_view(self) -> View:
        layers = self.layers
        columns = {
            "#": [str(number) for number in range(1, len(layers) + 1)],
            "layer": [layer.label for layer in layers],
            "output": [" × ".join(map(str, layer.shape)) for layer in layers],
            "params": [format_count(layer.parameters) for layer in layers],
            "MACs": [format_count(layer.macs) for layer in layers],
        }
        return View(
            title=f"Layers of {self.model} at {self.provenance.preprocessing.size} px",
            tables=[Table(columns, left_aligned=("layer", "output"))],
            notes=[
                "Parameters and multiply-accumulates are counted up to and including the layer.",
                *self.provenance.describe_assumptions(self.model),
            ],
        )


def list_layers(options: LayersOptions) -> LayersReport:
    """Load ``options.model`` and report its layers. Implements :func:`depara.list_layers`."""
    from depara.models.loading import load_model  # imports torch, which reports do not need

    start_time = time.perf_counter()
    spec = model_spec(options.model)
    with prefix_model_errors(str(spec.strip_layer_and_name())):
        metadata = load_model(spec).metadata
        candidates = Job(spec, "candidates").resolve_layers(metadata)
    return LayersReport(
        model=get_model_label(spec, metadata),
        layers=[
            metadata.layers[name] for name in (metadata.layers if options.every else candidates)
        ],
        provenance=ModelInfo.from_metadata(spec, metadata, "cpu", "float32"),
        **get_run_info(start_time),
    )
