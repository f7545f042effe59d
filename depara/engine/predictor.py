"""Apply a classifier to any number of images, one chunk at a time."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from depara.core.arrays import Floats
from depara.engine.requests import ImageBatch
from depara.errors import DeparaWarning, ModelError, format_truncated_list
from depara.options.base import Progress
from depara.storage.manifests import Manifest
from depara.tasks.evaluation import create_decoder
from depara.tasks.metrics import BaseDecoder, HeldOutOutputs
from depara.tasks.splits import build_duplicate_index, finalize_test_images, resolve_test_classes
from depara_probes import (
    EMPTY_INDEX,
    DatasetIndex,
    DuplicateIndex,
    Sample,
    Skipped,
    Source,
    list_images,
    stream_images,
)
from depara_probes.unclaimed import MASK_REASON

_NON_FINITE_REASON = "the model gives NaN or infinity for it"


def list_input_images(source: Source) -> DatasetIndex:
    """Index images that each get a row of output, and warn of any that are left out as masks."""
    dataset = list_images(source)
    if masks := [file.name for file in dataset.unclaimed if file.reason == MASK_REASON]:
        warnings.warn(
            f"Left out {len(masks)} masks of other images: {format_truncated_list(masks)}. "
            "To include them, name their directory itself.",
            DeparaWarning,
            stacklevel=2,
        )
    return dataset


@dataclass(frozen=True)
class Predictor:
    """A feature extractor, and the head that maps its features to outputs."""

    extract_features: Callable[[ImageBatch], Any]
    head: Callable[[Any], Floats]
    manifest: Manifest
    progress: Progress

    def iter_outputs(
        self,
        dataset_index: DatasetIndex,
        *,
        distinct: bool = False,
        trained_on: DuplicateIndex = EMPTY_INDEX,
    ) -> Iterator[tuple[Sample, Floats]]:
        """Yield each chunk of images with its outputs. Images with non-finite outputs are skipped.

        Args:
            dataset_index: The images to predict.
            distinct: Whether to skip duplicate images.
            trained_on: Training images, which are skipped.
        """
        processed_count = 0
        for sample in stream_images(
            dataset_index, self.manifest.framing, distinct=distinct, trained_on=trained_on
        ):
            self.progress("predicting", processed_count, len(dataset_index.entries))
            processed_count += len(sample) + len(sample.skipped)
            outputs: Floats = np.empty((0, self.manifest.output_count))
            if len(sample):
                outputs = self.head(self.extract_features(ImageBatch.from_sample(sample)))
            is_finite = np.isfinite(outputs).all(axis=1)
            failed_names = (sample.entries[row].name for row in np.flatnonzero(~is_finite))
            skipped = (
                *sample.skipped,
                *(Skipped(name, _NON_FINITE_REASON) for name in failed_names),
            )
            finite_sample = sample.select_rows(np.flatnonzero(is_finite).tolist())
            yield replace(finite_sample, skipped=skipped), outputs[is_finite]

    @property
    def decoder(self) -> BaseDecoder:
        """The decoder that converts outputs to predictions."""
        return create_decoder(self.manifest)

    def predict_unseen(
        self, dataset_index: DatasetIndex, trained_on: DuplicateIndex
    ) -> HeldOutOutputs:
        """Compute the outputs for the distinct images that are not in ``trained_on``."""
        combined = Sample((), (), ())
        outputs = []
        for sample, chunk_outputs in self.iter_outputs(
            dataset_index, distinct=True, trained_on=trained_on
        ):
            combined += replace(sample, pixels=())
            outputs.append(chunk_outputs)
        if not len(combined):
            raise ModelError(f"The model gives NaN or infinity for all of {dataset_index.origin}.")
        kept, rows = finalize_test_images(combined)
        return HeldOutOutputs(self.decoder.task, kept, np.concatenate(outputs)[rows])

    def predict_held_out(self, test_images: DatasetIndex) -> HeldOutOutputs:
        """Compute the outputs for the labeled images that are unrelated to the training images.

        Raises:
            DeparaError: If ``test_images`` has a class that the classifier lacks.
        """
        message_prefix = f"{test_images.origin} has classes that the classifier lacks"
        test_images = resolve_test_classes(test_images, self.decoder.task, message_prefix)
        return self.predict_unseen(test_images, build_duplicate_index(self.manifest.lineage))
