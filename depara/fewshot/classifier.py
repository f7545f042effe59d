"""Fit, calibrate, save and apply a few-shot classifier on one or two backbones, without torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.core.deadline import Deadline
from depara.core.model_metadata import Layer, ModelMetadata, merge_lineages
from depara.core.model_spec import ModelSpec
from depara.engine.pipeline import Engine
from depara.engine.predictor import Predictor
from depara.engine.requests import (
    ImageBatch,
    Job,
    ModelHandle,
    Modulated,
    Pooled,
    PooledStatistics,
    Request,
)
from depara.fewshot.capm import Capm
from depara.fewshot.cross_validation import (
    Features,
    HeadScore,
    ScoredLayers,
    fit_weighted_layers,
    score_head,
)
from depara.fewshot.kernel_ridge import MultiLayerRidge
from depara.models.catalog import get_licenses, load_bundled_catalog
from depara.options.base import Precision, Units
from depara.scores.accuracy import estimate_metric, get_outer_folds
from depara.stats.kernels import compute_principal_components
from depara.stats.resampling import Jackknife
from depara.stats.ridge import Array
from depara.storage.directories import ClassifierWriter, format_stored_model_name
from depara.storage.manifests import Backbone, FewShotManifest, Pooling
from depara.tasks.evaluation import calibrate_decoding
from depara.tasks.labels import Labels
from depara.tasks.metrics import create_uncalibrated_decoding
from depara.tasks.splits import extend_lineage
from depara_probes import ResizeConfig, Sample

# The log odds ratio of the accuracy to chance grows as these powers of the training images.
_HELD_OUT_EXPONENT = 0.2
_LEARNING_CURVE_EXPONENT = 0.11
_MAX_BASELINE_SIZE = 50_000  # images × outputs, above which the baseline uses fewer folds

type FeatureClassifier = MultiLayerRidge | Capm
"""Maps each backbone's features by layer name to the outputs, (n, outputs)."""


def estimate_accuracy(
    image_scores: Floats, labels: Labels, jackknife: Jackknife, training_count: int | None = None
) -> tuple[float, tuple[float, float]]:
    """Estimate the task's metric for the classifier on all training images.

    A held-out image's class has one group fewer than it has in the saved classifier, which matters
    if classes are small. Balanced accuracy is therefore extrapolated along a fixed learning curve,
    which leaves chance unchanged. Other metrics are not extrapolated.

    Args:
        image_scores: Each image's leave-one-group-out term of the metric: (n,).
        labels: The labels of the n images.
        jackknife: The folds for the interval.
        training_count: The classifier's image count, if the n images are only a sample of them.

    Returns:
        The estimate and its 95% interval.
    """
    value, (low, high) = estimate_metric(image_scores, labels, jackknife)
    if not labels.task.is_exclusive:
        return value, (low, high)
    group_counts = np.maximum(labels.group_counts, 2)
    image_ratio = max(1, (training_count or 0) / len(image_scores))
    exponent = float(np.mean((group_counts / (group_counts - 1)) ** _HELD_OUT_EXPONENT))
    exponent *= image_ratio**_LEARNING_CURVE_EXPONENT
    chance = labels.chance

    def extrapolate(accuracy: float) -> float:
        if accuracy <= chance:
            return accuracy
        inverse_odds_ratio = (1 - accuracy) / accuracy * chance / (1 - chance)
        return float(chance / (chance + (1 - chance) * inverse_odds_ratio**exponent))

    return extrapolate(value), (extrapolate(low), extrapolate(high))


def select_baseline_folds(labels: Labels, jackknife: Jackknife) -> Integers:
    """Select each image's fold for :func:`predict_baseline`. A large problem gets fewer folds."""
    is_large = labels.targets.size > _MAX_BASELINE_SIZE
    return get_outer_folds(jackknife) if is_large else jackknife.folds


def predict_baseline(
    features: Floats,
    labels: Labels,
    folds: Integers,
    deadline: Deadline = Deadline(),  # noqa: B008 (it is frozen)
) -> Floats:
    """Predict each image out of fold by logistic regression, or ridge for regression targets.

    Args:
        features: One layer's pooled features, which are standardized here: (n, d).
        labels: The labels of the n images.
        folds: Each image's fold index: (n,).
        deadline: Checked between folds.

    Returns:
        The predictions, for ``labels.task.compute_image_scores``: (n, outputs).
    """
    components = compute_principal_components(features).astype(np.float32)
    predictions = np.zeros(labels.targets.shape)
    for fold in np.unique(folds):
        deadline.check()
        is_training = folds != fold
        predictions[~is_training] = labels.image_task.fit_predict_linear_head(
            components[is_training],
            labels.values[is_training],
            components[~is_training],
            features.shape[1],
        )
    return predictions


def build_feature_request(
    images: ImageBatch, pooling: Pooling = "statistics", units: Units | None = None
) -> Request:
    """Build the extraction request for a head's features. The defaults are those of a new head.

    Args:
        images: The images to extract features from.
        pooling: The multi-layer head's pooling.
        units: CAPM's unit type, or None for ridge. CAPM needs further modulations only to fit.
    """
    if units:
        return Modulated(images, 1, pooled=units == "pooled")
    return PooledStatistics(images) if pooling == "statistics" else Pooled(images)


def select_head_layers(metadata: ModelMetadata, last_layer: str | None) -> tuple[str, ...]:
    """Select the candidate layers that precede ``last_layer``, and that layer. None selects all."""
    if last_layer is None:
        return metadata.candidates
    last_layer = metadata.find_layer(last_layer)
    layers = metadata.select_layers([*metadata.candidates, last_layer])
    return layers[: layers.index(last_layer) + 1]


def get_pooled_columns(features: Floats, layer: Layer) -> Floats:
    """Return the plain pooled features, which are the first columns of a head's ``features``."""
    return features[:, : _count_channels(layer) * (2 if layer.prefix_token_count else 1)]


def _count_channels(layer: Layer) -> int:
    if layer.layout == "vector":
        return math.prod(layer.shape)
    return layer.shape[0 if layer.layout == "channels-first" else -1]


@dataclass(frozen=True)
class ExtractedBackbone:
    """A backbone that features were extracted from."""

    spec: ModelSpec
    metadata: ModelMetadata
    precision: Precision


@dataclass(frozen=True)
class BackboneFeatures(ExtractedBackbone):
    """A backbone, with the scored result of :func:`build_feature_request`."""

    scored: ScoredLayers


@dataclass(frozen=True)
class FittedClassifier:
    """A fitted and calibrated classifier that has not been saved."""

    classifier: FeatureClassifier
    manifest: FewShotManifest
    outputs: Floats
    """The training images' out-of-fold outputs, before calibration: (n, outputs)."""
    specs: tuple[ModelSpec, ...]
    """The backbones, in the order of ``manifest.backbones``."""

    def save(self, writer: ClassifierWriter) -> None:
        """Write the tensors, and the manifest with the backbones' names."""
        names = [format_stored_model_name(spec, writer.directory) for spec in self.specs]
        second_backbone = self.manifest.second_backbone
        if second_backbone:
            second_backbone = second_backbone.model_copy(update={"model": names[1]})
        manifest = self.manifest.model_copy(
            update={"model": names[0], "second_backbone": second_backbone}
        )
        writer.write(manifest, self.classifier.to_tensors())


def fit_classifier(
    backbones: Sequence[BackboneFeatures],
    labels: Labels,
    sample: Sample,
    resize_config: ResizeConfig,
    is_linear: bool = False,
    score: HeadScore | None = None,
) -> FittedClassifier:
    """Fit the multi-layer head on extracted features, and calibrate it on its nested outputs.

    Args:
        backbones: One or two backbones, with features for all of ``sample``.
        labels: The labels of ``sample``. A regression task must have its scale.
        sample: The training images.
        resize_config: How they were decoded.
        is_linear: Whether to fit the linear head, whose size is bounded, or the kernel head.
        score: The result of :func:`score_head` for the same arguments, if it is known.
    """
    scored = [backbone.scored for backbone in backbones]
    score = score or score_head(scored, is_linear)
    classifier, _ = fit_weighted_layers(
        [layers.features for layers in scored],
        score.layer_weights,
        labels,
        is_linear,
        scored[0].device,
    )
    return calibrate_classifier(
        classifier, score.outputs, backbones, labels, sample, resize_config, is_linear=is_linear
    )


def calibrate_classifier(
    classifier: FeatureClassifier,
    outputs: Floats,
    backbones: Sequence[ExtractedBackbone],
    labels: Labels,
    sample: Sample,
    resize_config: ResizeConfig,
    *,
    is_linear: bool = False,
    units: Units | None = None,
) -> FittedClassifier:
    """Calibrate ``classifier`` on its out-of-fold ``outputs``, and build its manifest.

    ``units`` is CAPM's unit type. The other arguments are those of :func:`fit_classifier`.
    """
    records = [
        Backbone(
            revision=backbone.metadata.revision,
            built_as=backbone.spec.built_as,
            digest=backbone.metadata.digest,
            preprocessing=backbone.metadata.preprocessing,
            layers=weights,
            precision=backbone.precision,
        )
        for backbone, weights in zip(backbones, classifier.layer_weights, strict=True)
    ]
    decoding = calibrate_decoding(create_uncalibrated_decoding(labels.task), outputs, labels)
    lineage = merge_lineages(backbone.metadata.lineage for backbone in backbones)
    specs_by_name = {backbone.metadata.model: backbone.spec for backbone in backbones}
    manifest = FewShotManifest(
        **dict(decoding),
        **dict(records[0]),
        second_backbone=records[1] if len(records) > 1 else None,
        framing=resize_config,
        lineage=extend_lineage(lineage, sample),
        licenses=get_licenses(specs_by_name, load_bundled_catalog()),
        column_titles=dict(sample.column_titles),
        is_linear=is_linear,
        units=units,
    )
    return FittedClassifier(classifier, manifest, outputs, tuple(x.spec for x in backbones))


def build_classifier(manifest: FewShotManifest, tensors: Mapping[str, Array]) -> FeatureClassifier:
    """Build a saved classifier's head on its ``tensors``, which are NumPy arrays or torch's."""
    if manifest.units:
        (layer,) = manifest.layers
        return Capm.from_tensors(layer, tensors)
    return MultiLayerRidge.from_tensors([x.layers for x in manifest.backbones], tensors)


def build_engine_predictor(
    classifier: FeatureClassifier,
    manifest: FewShotManifest,
    specs: Sequence[ModelSpec],
    engine: Engine,
    deadline: Deadline = Deadline(),  # noqa: B008 (it is frozen)
) -> Predictor:
    """Build a predictor that extracts features through ``engine``, with its workers and cache."""

    def extract_features(job: Job, images: ImageBatch) -> Features:
        request = build_feature_request(images, manifest.pooling, manifest.units)
        return engine.extract_required(replace(job, requests=(request,))).values[request]

    jobs = [
        Job(
            spec.strip_layer_and_name(),
            tuple(backbone.layers),
            deadline=deadline,
            model=ModelHandle(),
        )
        for backbone, spec in zip(manifest.backbones, specs, strict=True)
    ]
    return Predictor(
        lambda images: [extract_features(job, images) for job in jobs],
        lambda features: classifier(*features),
        manifest,
        engine.progress,
    )
