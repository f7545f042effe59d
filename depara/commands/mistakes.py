"""The images and occlusion maps that ``evaluate --pictures`` adds to the HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from depara.core.arrays import Floats, Pixels
from depara.engine.predictor import Predictor
from depara.engine.requests import ImageBatch
from depara.ranking.gallery import blend_heatmap, encode_tile
from depara.tasks.labels import Labels
from depara.tasks.metrics import Answer, Label
from depara_probes import DatasetIndex, ImageRecord
from depara_probes.dataset import compute_digest
from depara_probes.decoding import decode_image, suppress_decoder_warnings

_MAX_MISTAKES = 6
_GRID_SIZE = 7
_PATCH_MARGIN = 0.25  # how far a patch extends beyond its cell, in cells


@dataclass(frozen=True)
class MistakeTile:
    """One mistake. It holds arrays, because the redaction of paths would alter a data URL."""

    path: str
    label: str
    predicted: str
    pixels: Pixels
    evidence: Floats

    @property
    def image_url(self) -> str:
        """The image, as a data URL."""
        return encode_tile(self.pixels)

    @property
    def evidence_url(self) -> str:
        """The evidence map over the image, as a data URL."""
        return encode_tile(blend_heatmap(self.pixels, self.evidence))


@dataclass(frozen=True)
class MistakeGallery:
    """The context of the template ``mistakes.html``."""

    count: int
    tiles: list[MistakeTile]
    template = "mistakes.html"


def build_mistake_gallery(
    mistakes: Sequence[Answer], test_images: DatasetIndex, predictor: Predictor
) -> MistakeGallery:
    """Render the first of ``mistakes``, which are images of ``test_images``."""
    answers = mistakes[:_MAX_MISTAKES]
    entries = {entry.name: entry for entry in test_images.entries}
    tiles: list[MistakeTile] = []
    for answer in answers:
        predictor.progress("evidence maps", len(tiles), len(answers))
        # Decoded alone, because a few dark images would fail the check of a dataset's pixel range.
        with suppress_decoder_warnings():
            pixels = decode_image(entries[answer.path], predictor.manifest.framing).pixels
        confidence = f" ({answer.probability:.0%})" if answer.probability else ""
        tiles.append(
            MistakeTile(
                path=answer.path,
                label=_format_label(answer.label),
                predicted=_format_label(answer.predicted) + confidence,
                pixels=pixels,
                evidence=compute_occlusion_map(pixels, answer, predictor),
            )
        )
    return MistakeGallery(len(tiles), tiles)


def compute_occlusion_map(pixels: Pixels, answer: Answer, predictor: Predictor) -> Floats:
    """Compute how far covering each cell of an image moves the outputs toward its label.

    Occlusion needs only the classifier's outputs, so it applies to every head and task type.

    Returns:
        The evidence for the prediction and against the label: (grid_size, grid_size).
    """
    cell_size = len(pixels) / _GRID_SIZE
    starts = ((np.arange(_GRID_SIZE) - _PATCH_MARGIN) * cell_size).clip(min=0).astype(int)
    stops = np.ceil((np.arange(_GRID_SIZE) + 1 + _PATCH_MARGIN) * cell_size).astype(int)
    spans = [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]
    fill_color = pixels.mean(axis=(0, 1))
    variants = [pixels]
    for rows, columns in product(spans, repeat=2):
        variants.append(pixels.copy())
        variants[-1][rows, columns] = fill_color
    digests = tuple(compute_digest(variant.tobytes()) for variant in variants)
    outputs = predictor.head(predictor.extract_features(ImageBatch(tuple(variants), digests)))
    records = [ImageRecord(answer.path, "", label) for label in (answer.predicted, answer.label)]
    predicted_target, true_target = Labels.from_entries(records, predictor.decoder.task).targets
    evidence = np.nan_to_num((outputs[0] - outputs[1:]) @ (predicted_target - true_target))
    return np.asarray(evidence.reshape(_GRID_SIZE, _GRID_SIZE))


def _format_label(label: Label) -> str:
    if isinstance(label, tuple):
        return "; ".join(label) or "(none)"
    return label if isinstance(label, str) else f"{label:.4g}"
