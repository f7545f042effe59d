"""Compute the attribution maps, affinity graphs and predicted masks for ``--pictures``."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.core.model_metadata import ModelMetadata
from depara.core.model_spec import ModelSpec, parse_spec
from depara.engine.pipeline import Engine
from depara.engine.requests import AtPoints, Job, Positions
from depara.errors import ModelError
from depara.ranking.records import MaskPictures, Panel, Pictures, Row, TargetInfo
from depara.scores.base import Probe
from depara.scores.readout import Alignment
from depara.scores.ridge import PointHead, create_head
from depara.tasks.dense import make_grid_coordinates
from depara.tasks.splits import compute_stratum_ranks

_MAX_MASK_IMAGES = 6
_MAX_MASK_ROWS = 3
_PREDICTED_MASK_SIZE = 64
_TRUE_MASK_SIZE = 192
_MAX_GRAPH_IMAGES = 12
_MAX_MAPS = 6
_MAX_CLASSES = 4
_MAX_GRAPH_ROWS = 3


def predict_masks(
    rows: Sequence[Row], specs: Mapping[str, ModelSpec], head: PointHead, engine: Engine
) -> MaskPictures:
    """Predict out-of-fold masks of a few images with the heads of the top ``rows``.

    The images are the first of each stratum, so the choice does not depend on their accuracy.
    """
    strata = head.labels.strata
    task = head.task
    rank_in_stratum = compute_stratum_ranks(strata)
    display_indices = np.argsort(rank_in_stratum, kind="stable")[:_MAX_MASK_IMAGES].tolist()
    points = np.tile(make_grid_coordinates(_PREDICTED_MASK_SIZE), (len(display_indices), 1, 1))
    grid_request = AtPoints(head.probe.images.select_rows(display_indices), points)

    top_rows = rows[:_MAX_MASK_ROWS]
    layers = {
        row.model: tuple(other.layer for other in top_rows if other.model == row.model)
        for row in top_rows
    }
    extractions = {
        model: engine.extract(
            Job(replace(specs[model], layer=None), names, (head.request, grid_request))
        )
        for model, names in layers.items()
    }

    def predict_row_masks(row: Row) -> Integers:
        layer = extractions[row.model].get_layer(row.layer)
        ridge = head.fit_point_ridge(layer[head.request])
        predictions = []
        held_out = ridge.predict_held_out()
        for features, fold in zip(layer[grid_request], head.folds[display_indices], strict=True):
            predictions.append(
                task.select_display_classes(
                    *head.predict_classes(ridge.predict(features, fold), held_out, fold)
                )
            )
        return np.reshape(predictions, (-1, _PREDICTED_MASK_SIZE, _PREDICTED_MASK_SIZE))

    sample = head.probe.sample.select_rows(display_indices)
    return MaskPictures(
        images=sample.pixels,
        captions=tuple(PurePath(entry.name).name for entry in sample.entries),
        classes=task.classes,
        true_masks=task.rasterize_labels(head.labels.values[display_indices], _TRUE_MASK_SIZE),
        predicted_masks={(row.model, row.layer): predict_row_masks(row) for row in top_rows},
    )


def compute_visualizations(
    rows: Sequence[Row],
    specs: Mapping[str, ModelSpec],
    target: TargetInfo,
    target_spec: ModelSpec | None,
    probe: Probe,
    engine: Engine,
) -> Pictures | MaskPictures:
    """Compute predicted masks for a dense task, else aligned graphs of the target and top rows.

    The graphs do not depend on the ranking's method.

    Args:
        rows: The ranking, best first.
        specs: Each row's model, by label.
        target: The report's description of the target.
        target_spec: The target model, or None for labels or the reference encoder.
        probe: The images of the ranking, of which a few are displayed.
        engine: Extracts the features.
    """
    head = create_head(probe, probe.labels) if probe.labels else None
    if isinstance(head, PointHead):
        return predict_masks(rows, specs, head, engine)
    display_indices = _select_display_indices(probe)
    map_indices = range(0, len(display_indices), max(1, len(display_indices) // _MAX_MAPS))[
        :_MAX_MAPS
    ]
    pairs = np.ix_(display_indices, display_indices)

    def build_panel(label: str, layer_name: str, spec: ModelSpec) -> Panel:
        spec = replace(spec, layer=None)
        layer = engine.extract(Job(spec, (layer_name,), (probe.pooled,))).get_layer(layer_name)
        panel = Panel(label, layer_name, None, alignment.compute_edges(layer)[pairs])
        maps = None
        spatial_layer = _find_last_spatial_layer(layer.metadata, layer_name)
        if spatial_layer:
            with suppress(ModelError):  # an unsupported layout must not fail the ranking
                maps = compute_evidence_maps(
                    spec,
                    spatial_layer,
                    alignment,
                    [display_indices[i] for i in map_indices],
                    engine,
                )
        return replace(panel, maps=maps, map_layer=spatial_layer)

    labels = probe.labels
    if labels:
        alignment = Alignment.from_target(labels, probe)
        target_panel = Panel(
            "the labels",
            "",
            None,
            labels.image_task.compute_affinities(labels.values[display_indices]),
        )
    else:
        label = str(target.model)
        layer_name = str(target.layer)
        spec = target_spec or parse_spec(label)
        source = engine.extract(Job(spec, (layer_name,), (probe.pooled,))).get_layer(layer_name)
        alignment = Alignment.from_target(source, probe)
        target_panel = replace(
            build_panel(label, layer_name, spec), edges=alignment.target_edges[pairs]
        )
    sample = probe.sample.select_rows(display_indices)
    return Pictures(
        images=sample.pixels,
        captions=tuple(
            PurePath(entry.name).name if entry.label is None else str(entry.label)
            for entry in sample.entries
        ),
        map_indices=map_indices,
        target=target_panel,
        candidates=tuple(
            build_panel(row.model, row.layer, specs[row.model]) for row in rows[:_MAX_GRAPH_ROWS]
        ),
    )


def compute_evidence_maps(
    spec: ModelSpec, layer_name: str, alignment: Alignment, indices: Sequence[int], engine: Engine
) -> Floats:
    """Compute gradient × activation of the readout at each spatial position of a layer.

    A value is positive where the layer has more evidence for the image's own target than in an
    average image. A map over the input would be dark wherever a pixel is near the mean color.

    Args:
        spec: The model.
        layer_name: A layer with spatial positions.
        alignment: The readout from the layer to the target.
        indices: The probe images to compute maps for.
        engine: Extracts the features.

    Returns:
        The maps: (len(indices), grid_size, grid_size).
    """
    pooled = alignment.features
    positions = Positions(pooled.images.select_rows(indices))
    layer = engine.extract(Job(spec, (layer_name,), (pooled, positions))).get_layer(layer_name)
    width = layer[positions].shape[-1]  # a class token comes first, and has no position
    centered = layer[positions] - layer[pooled].mean(axis=0)[-width:]
    return np.asarray(
        np.einsum("nyxc,nc->nyx", centered, alignment.compute_weights(layer, indices)[:, -width:])
    )


def _find_last_spatial_layer(metadata: ModelMetadata, layer_name: str) -> str:
    """Return ``layer_name`` if it is spatial, else the last earlier candidate that is, or ""."""
    earlier = list(metadata.layers)[: list(metadata.layers).index(layer_name)]
    names = [*(other for other in earlier if other in metadata.candidates), layer_name]
    return next((other for other in reversed(names) if metadata.layers[other].grid_size), "")


def _select_display_indices(probe: Probe) -> list[int]:
    """Select the first images of the sample, from at most a few strata, sorted by label."""
    labels = probe.labels
    if not labels:
        return list(range(min(_MAX_GRAPH_IMAGES, len(probe.sample))))
    members = [
        np.flatnonzero(labels.strata == stratum)
        for stratum in np.unique(labels.strata)[:_MAX_CLASSES]
    ]
    selected = [int(i) for member in members for i in member[: _MAX_GRAPH_IMAGES // len(members)]]
    return sorted(selected, key=lambda i: labels.values[i].tolist())
