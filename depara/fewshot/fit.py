"""``depara few-shot``: fit a classifier on frozen features, and measure it on held-out images."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from depara.core.arrays import Floats, Integers
from depara.core.model_metadata import get_model_label
from depara.core.model_spec import ModelSpec, model_spec
from depara.engine.pipeline import Engine, open_engine
from depara.engine.requests import (
    MODULATION_STEP_COUNT,
    ExtractionResult,
    ImageBatch,
    Job,
    LayerSelection,
    Modulated,
    Pooled,
)
from depara.engine.resize_config import resolve_resize_config
from depara.errors import DeparaError, UsageError
from depara.fewshot.capm import (
    FOLD_COUNT,
    Capm,
    cross_validate_capm,
    fit_capm,
    select_contending_layers,
)
from depara.fewshot.classifier import (
    BackboneFeatures,
    ExtractedBackbone,
    FeatureClassifier,
    FittedClassifier,
    build_engine_predictor,
    build_feature_request,
    calibrate_classifier,
    fit_classifier,
    select_head_layers,
)
from depara.fewshot.cross_validation import (
    Features,
    fit_multi_layer_ridge,
    score_layers,
    select_rows,
)
from depara.fewshot.report import CapmSummary, CurvePoint, FewShotReport, FewShotSettings
from depara.options.base import FewShotMethod, Units
from depara.options.training import FewShotOptions, FitOptions
from depara.reports.base import get_run_info
from depara.reports.next_steps import format_evaluate_command, format_train_command
from depara.reports.provenance import DataInfo, ModelInfo, to_skipped_records
from depara.storage.directories import ClassifierWriter
from depara.tasks.evaluation import compute_held_out_metric, compute_metrics
from depara.tasks.labels import Labels, require_trainable_labels
from depara.tasks.metrics import HeldOutOutputs
from depara.tasks.splits import (
    DataSplit,
    assign_folds,
    build_duplicate_index,
    find_unseen_rows,
    record_near_duplicates,
    sample_training_images,
    split_data,
)
from depara_probes import DatasetIndex, DuplicateIndex

_CURVE_DIVISORS = (8, 4, 2)
_MIN_CURVE_GROUPS = 4
MIN_IMAGES_PER_CLASS = 3  # each fold must retain the 2 that the head's inner validation needs
_MAX_MODULATED_VALUES = 1.5e9  # each takes 4 bytes, and is copied once


def run_few_shot(options: FewShotOptions) -> FewShotReport:
    """Fit and save a few-shot classifier. See :func:`depara.few_shot`."""
    spec = model_spec(options.model)
    split = split_data(options.data, options.test, options, options.task)
    writer = ClassifierWriter(options.out, spec, overwrite=options.overwrite)
    fitted, report = fit_few_shot(spec, split, options)
    fitted.save(writer)
    # Without a test set, every image was used for fitting, so none remains for evaluate.
    command = format_evaluate_command(options) if split.test else format_train_command(options)
    return report.model_copy(update={"next_command": "" if report.is_at_chance else command})


def fit_few_shot(
    spec: ModelSpec, split: DataSplit, options: FitOptions
) -> tuple[FittedClassifier, FewShotReport]:
    """Fit a classifier on ``split.train``, and test it on ``split.test`` or by cross-validation."""
    start_time = time.perf_counter()
    if options.method != "capm" and "units" in options.explicit_options:
        raise UsageError("--units has no effect on --method ridge.")
    if options.method == "capm" and not split.task.is_exclusive:
        raise UsageError("--method capm needs one class for each image. Use --method ridge.")
    units = options.units if options.method == "capm" else None
    resize_config = resolve_resize_config([spec], options, split.train)
    sample = sample_training_images(
        split.train, options.images, seed=options.seed, resize_config=resize_config
    )
    labels = Labels.from_entries(sample.entries, split.task)
    require_trainable_labels(
        labels, MIN_IMAGES_PER_CLASS, "Add images, raise --images, or remove the class."
    )
    if not split.test:
        labels.require_testable_images()

    images = ImageBatch.from_sample(sample)
    with open_engine(options, cache=options.cache) as engine:
        extraction = (
            _extract_modulated_units(spec, images, labels, units, engine)
            if units
            else _extract_head_features(spec, images, engine)
        )
    metadata = extraction.metadata
    precision = extraction.precision or "float32"
    (features,) = extraction.values.values()
    unseen_rows = find_unseen_rows(sample, metadata.lineage, allow_empty=bool(split.test))

    options.progress("fitting", 0, 0)
    if units:
        outputs = cross_validate_capm(features, labels, options.progress)
        backbones = [ExtractedBackbone(spec, metadata, precision)]
        capm = fit_capm(features, labels)
        fitted = calibrate_classifier(
            capm, outputs, backbones, labels, sample, resize_config, units=units
        )
    else:
        scored = score_layers(features, labels, labels.build_jackknife(), str(options.device))
        backbone = BackboneFeatures(spec, metadata, precision, scored)
        fitted = fit_classifier([backbone], labels, sample, resize_config)

    if split.test:
        trained_on = build_duplicate_index(metadata.lineage, sample)
        fitted, held_out = _test_classifier(fitted, split.test, trained_on, options)
        metrics = compute_metrics(held_out, fitted.manifest)
        skipped = sample.skipped + held_out.sample.skipped
    else:
        held_out = HeldOutOutputs(split.task, sample, fitted.outputs, is_cross_validated=True)
        metrics = compute_metrics(held_out.select_rows(unseen_rows), None)
        skipped = sample.skipped
    curve = compute_learning_curve(options.method, features, labels, fitted.outputs, unseen_rows)
    report = FewShotReport(
        **dict(metrics),
        model=get_model_label(spec, metadata),
        settings=FewShotSettings(
            method=options.method,
            units=units,
            **FewShotSettings.get_sample_fields(options, resize_config),
        ),
        images=len(sample),
        provenance=ModelInfo.from_metadata(spec, metadata, extraction.device, extraction.precision),
        data=DataInfo.from_dataset(split.data, sample, resize_config.fit, options),
        layers=fitted.manifest.layers,
        licenses=fitted.manifest.licenses,
        held_out="test" if split.test else "cross-validation",
        learning_curve=tuple(curve),
        capm=_summarize_capm(capm) if units else None,
        skipped=to_skipped_records(skipped),
        **get_run_info(start_time),
    )
    return fitted, report


def compute_learning_curve(
    method: FewShotMethod,
    features: Features,
    labels: Labels,
    out_of_fold_outputs: Floats,
    unseen_rows: Integers,
) -> Iterator[CurvePoint]:
    """Fit on 1/8, 1/4 and 1/2 of the images, and measure the metric on the remainder.

    Args:
        method: The method to fit.
        features: Features by layer name, with a row for each image.
        labels: The labels of all images.
        out_of_fold_outputs: The cross-validated outputs, which give the last point.
        unseen_rows: The indices of images that the backbone was not trained on.
    """
    testable_rows = np.intersect1d(unseen_rows, labels.testable_rows)

    def has_several_labels(rows: Integers) -> bool:
        return len(np.unique(labels.values[rows], axis=0)) > 1

    for divisor in _CURVE_DIVISORS:
        is_training = assign_folds(labels.groups, labels.strata, divisor, restart=True) == 0
        rows = np.flatnonzero(is_training)
        held_out = testable_rows[~is_training[testable_rows]]
        subset = labels.select_rows(rows)
        if (
            has_several_labels(held_out)
            and not subset.describe_rare_classes(2)
            and subset.groups.max() + 1 >= _MIN_CURVE_GROUPS
        ):
            classifier = _fit_method(method, select_rows(features, rows), subset)
            outputs = classifier(select_rows(features, held_out))
            accuracy = compute_held_out_metric(outputs, labels.select_rows(held_out))
            yield CurvePoint(images=len(rows), accuracy=accuracy)
    if has_several_labels(testable_rows):
        image_count = len(out_of_fold_outputs)
        if method == "capm":
            image_count = image_count * (FOLD_COUNT - 1) // FOLD_COUNT
        outputs = out_of_fold_outputs[testable_rows]
        accuracy = compute_held_out_metric(outputs, labels.select_rows(testable_rows))
        yield CurvePoint(images=image_count, accuracy=accuracy)


def _fit_method(method: FewShotMethod, features: Features, labels: Labels) -> FeatureClassifier:
    if method == "capm":
        return fit_capm(features, labels)
    return fit_multi_layer_ridge(features, labels)[0]


def _test_classifier(
    fitted: FittedClassifier, test: DatasetIndex, trained_on: DuplicateIndex, options: FitOptions
) -> tuple[FittedClassifier, HeldOutOutputs]:
    """Predict the ``test`` images that are not in ``trained_on``.

    Returns:
        The classifier, whose lineage now includes the test images that are near-duplicates of
        training images, and the outputs.
    """
    manifest = fitted.manifest
    with open_engine(options, cache=False) as engine:
        if engine.executor.is_remote:  # the driver may have no GPU
            predictor = build_engine_predictor(fitted.classifier, manifest, fitted.specs, engine)
        else:
            from depara.fewshot.saved import (  # imports torch
                build_predictor,
                load_few_shot_classifier,
            )

            loaded = load_few_shot_classifier(
                manifest, fitted.specs, fitted.classifier.to_tensors()
            )
            predictor = build_predictor(loaded, device=options.device, progress=options.progress)
        held_out = predictor.predict_unseen(test, trained_on)
    lineage = record_near_duplicates(manifest.lineage, held_out.sample.skipped)
    return replace(fitted, manifest=manifest.model_copy(update={"lineage": lineage})), held_out


def _extract_head_features(spec: ModelSpec, images: ImageBatch, engine: Engine) -> ExtractionResult:
    """Extract the multi-layer head's features at the candidate layers, up to ``spec.layer``."""
    uncut_spec = replace(spec, layer=None)
    layers: LayerSelection = "candidates"
    if spec.layer:
        metadata = engine.validate_job(Job(uncut_spec, (spec.layer,)))
        layers = select_head_layers(metadata, spec.layer)
    return engine.extract_required(Job(uncut_spec, layers, (build_feature_request(images),)))


def _extract_modulated_units(
    spec: ModelSpec, images: ImageBatch, labels: Labels, units: Units, engine: Engine
) -> ExtractionResult:
    """Extract CAPM's modulated units, at ``spec.layer`` or at the layers that it could select.

    Args:
        spec: The backbone.
        images: The training images.
        labels: Their labels, which select the layers to modulate.
        units: The unit type. Unpooled units come from the last layer, as in the paper.
        engine: Runs and caches the extraction.
    """
    layers: LayerSelection = "last"
    if units == "pooled":
        extraction = engine.extract_required(Job(spec, "candidates", (Pooled(images),)))
        layers = select_contending_layers(extraction.values[Pooled(images)], labels)
    job = Job(spec, layers, (Modulated(images, MODULATION_STEP_COUNT, pooled=units == "pooled"),))
    metadata = engine.validate_job(job)
    unit_count = math.prod(metadata.layers[job.resolve_layers(metadata)[0]].shape)
    value_count = len(images.pixels) * MODULATION_STEP_COUNT * unit_count
    if units == "unpooled" and value_count > _MAX_MODULATED_VALUES:
        raise DeparaError(
            f"{len(images.pixels)} images of {unit_count} units each are too many for "
            "--units unpooled. Reduce --images or size=, or use --units pooled."
        )
    return engine.extract_required(job)


def _summarize_capm(classifier: Capm) -> CapmSummary:
    unit_mask = classifier.fusion.unit_mask.astype(np.float32)
    intersection = unit_mask @ unit_mask.T
    union = intersection.diagonal() + intersection.diagonal()[:, None] - intersection
    return CapmSummary(
        kept=unit_mask.mean(axis=1).tolist(),
        gain=classifier.sharpe_gains.tolist(),
        overlap=(intersection / union).astype(float).round(4).tolist(),
    )
