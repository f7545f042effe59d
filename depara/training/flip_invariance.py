"""Test on frozen features whether horizontal flips preserve the labels."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from scipy.special import bdtrc

from depara.core.arrays import Floats, Mask
from depara.core.model_spec import ModelSpec
from depara.engine.pipeline import Engine
from depara.engine.requests import ImageBatch, Job, Pooled
from depara.fewshot.cross_validation import fit_multi_layer_ridge, select_best_layer
from depara.tasks.labels import Labels
from depara.tasks.splits import assign_folds
from depara.training.datasets import ImageDataset

type FeatureFunction = Callable[[ImageDataset], Mapping[str, Floats]]
_MIN_IMAGES = 100
_IMAGES_PER_STRATUM = 14
_MAX_IMAGES = 1000
_FOLD_COUNT = 5
_THUMBNAIL_SIZE = 12  # pooling discards position, so raw thumbnails are a candidate too
_MAX_SCORE_DROP = 0.25
_SIGNIFICANCE = 0.01


def is_flip_invariant(spec: ModelSpec, examples: ImageDataset, engine: Engine) -> bool:
    """Apply :func:`is_invariant_under_flips` to a model that ``engine`` loads and caches."""

    def extract_features(images: ImageDataset) -> Mapping[str, Floats]:
        request = Pooled(ImageBatch(tuple(images.pixels), images.digests))
        return engine.extract(Job(spec, "candidates", (request,))).values[request]

    return is_invariant_under_flips(examples, extract_features)


def is_invariant_under_flips(examples: ImageDataset, extract_features: FeatureFunction) -> bool:
    """Test whether a ridge head fitted on the original images scores as well on flipped ones.

    Args:
        examples: The training images, of which a sample is used.
        extract_features: Computes a frozen model's features by layer name.
    """
    strata = examples.labels.strata
    image_count = np.clip(_IMAGES_PER_STRATUM * (strata.max() + 1), _MIN_IMAGES, _MAX_IMAGES)
    rows = examples.sample_rows(image_count)
    labels = examples.labels.select_rows(rows)
    if labels.groups.max() < 2:
        return True
    originals = examples.pixels[rows]
    pixels = np.concatenate([originals, originals[:, :, ::-1]])
    digests = tuple(examples.digests[row] + suffix for suffix in ("", " mirrored") for row in rows)
    paired_labels = examples.labels.select_rows(np.tile(rows, 2))
    features = dict(extract_features(ImageDataset(pixels, paired_labels, digests)))
    stride = max(1, pixels.shape[1] // _THUMBNAIL_SIZE)
    features["raw thumbnails"] = pixels[:, ::stride, ::stride].reshape(len(pixels), -1) / 255
    original_scores, flipped_scores = _score_out_of_fold(features, labels)
    masks = list(_iter_subset_masks(labels))
    return not any(
        _is_significant_drop(original_scores[mask] - flipped_scores[mask], len(masks))
        for mask in masks
    )


def _score_out_of_fold(features: Mapping[str, Floats], labels: Labels) -> tuple[Floats, Floats]:
    """Score the original and flipped images out of fold, by a head on the best layer.

    Args:
        features: Each layer's (2n, d) features: the n originals, then their flips.
        labels: The labels of the n originals.
    """
    image_count = len(labels.groups)
    layer = select_best_layer({name: x[:image_count] for name, x in features.items()}, labels)
    folds = assign_folds(labels.groups, labels.strata, _FOLD_COUNT)
    predictions = np.zeros((2 * image_count, labels.task.output_count))
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds != fold)
        subset = labels.select_rows(rows)
        if not subset.describe_rare_classes(1):
            head, _ = fit_multi_layer_ridge(
                {layer: features[layer][rows]}, subset, {layer: 1}, is_linear=True
            )
            is_held_out = np.tile(folds == fold, 2)
            predictions[is_held_out] = head({layer: features[layer][is_held_out]})
    original_scores, flipped_scores = (
        labels.task.compute_image_scores(half, labels.values) for half in np.split(predictions, 2)
    )
    return original_scores, flipped_scores


def _iter_subset_masks(labels: Labels) -> Iterator[Mask]:
    """Yield a mask of all images, then one for each class: flips may affect only some classes."""
    yield np.ones(len(labels.strata), bool)
    yield from (labels.strata == stratum for stratum in np.unique(labels.strata))


def _is_significant_drop(score_drops: Floats, test_count: int) -> bool:
    """Test whether the mean drop is large, and significant in a sign test.

    Args:
        score_drops: Each image's original score minus its flipped score.
        test_count: The number of tests, for the Bonferroni correction.
    """
    worse_count = int((score_drops > 0).sum())
    changed_count = int((score_drops != 0).sum())
    return bool(
        score_drops.mean() > _MAX_SCORE_DROP
        and bdtrc(worse_count - 1, changed_count, 0.5) < _SIGNIFICANCE / test_count
    )
