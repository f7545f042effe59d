"""``depara.extract_features``: a model's pooled features of any number of images."""

from dataclasses import replace

import numpy as np

from depara.core.arrays import Floats
from depara.core.model_spec import model_spec
from depara.engine.pipeline import open_engine
from depara.engine.predictor import list_input_images
from depara.engine.requests import ImageBatch, Job, ModelHandle, Pooled
from depara.engine.resize_config import resolve_resize_config
from depara.errors import DeparaError, format_truncated_list
from depara.options.commands import ExtractFeaturesOptions
from depara.reports.provenance import ModelAtLayer
from depara_probes import stream_images


def extract_features(options: ExtractFeaturesOptions) -> Floats:
    """Extract the features chunk by chunk. Implements :func:`depara.extract_features`."""
    spec = model_spec(options.model, layer=options.layer)
    dataset = list_input_images(options.images)
    resize_config = resolve_resize_config([spec], options, dataset)
    if isinstance(options.model, ModelAtLayer) and (ranked := options.model.get_resize_config()):
        resize_config = replace(
            ranked,
            fit=options.fit or ranked.fit,
            pixel_range=options.parsed_pixel_range or ranked.pixel_range,
        )
    chunks: list[Floats] = []
    model = ModelHandle()
    with open_engine(options, cache=options.cache) as engine:
        for sample in stream_images(dataset, resize_config):
            if sample.skipped:  # skipping would misalign the rows with the caller's labels
                causes = [f"{image.path} ({image.reason})" for image in sample.skipped]
                raise DeparaError(f"Cannot read {format_truncated_list(causes)}. Remove them.")
            request = Pooled(ImageBatch.from_sample(sample))
            result = engine.extract_required(Job(spec, "last", (request,), model=model))
            chunks.append(result.values[request][result.layers[0]])
    return np.concatenate(chunks)
