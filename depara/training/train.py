"""``depara train``: fine-tune a model or train it from scratch, in a resumable output directory."""

import time
from pathlib import Path

import torch

from depara.core.files import expand_user, resolve_path
from depara.core.model_metadata import get_model_label
from depara.core.model_spec import model_spec
from depara.engine.pipeline import open_engine
from depara.engine.predictor import Predictor
from depara.errors import UsageError
from depara.fewshot.saved import build_predictor, load_saved_classifier
from depara.options.common import MAX_IMAGES
from depara.options.training import TrainOptions
from depara.reports.base import get_run_info
from depara.reports.next_steps import format_evaluate_command
from depara.reports.provenance import DataInfo, ModelInfo, to_skipped_records
from depara.stats.resampling import is_significantly_greater
from depara.storage.directories import ClassifierWriter, find_manifest
from depara.storage.manifests import TrainManifest
from depara.tasks.evaluation import apply_bias_correction, compute_metrics
from depara.tasks.metrics import HeldOutOutputs, Metrics
from depara.tasks.splits import read_unlabeled_dataset, split_data
from depara.training.candidates import (
    compute_label_correlation,
    get_test_decoding,
    is_selected_by_correlation,
    measure_test,
)
from depara.training.finetuning import FineTuning, TrainingResult
from depara.training.plan import RunContext, plan_training
from depara.training.report import CandidateResult, FrozenComparison, TrainReport


@torch.inference_mode(False)
def run_training(options: TrainOptions) -> TrainReport:
    """Train a model, or resume its interrupted run. See :func:`depara.train`."""
    start_time = time.perf_counter()
    output_directory = expand_user(options.out)
    split = split_data(options.data, options.test, options, options.task)
    stored = find_manifest(output_directory)
    interrupted = stored if isinstance(stored, TrainManifest) and not stored.is_finished else None
    writer = ClassifierWriter(
        output_directory,
        model_spec(options.model),
        overwrite=options.overwrite or interrupted is not None,
    )
    teacher = _load_teacher(options, output_directory)
    unlabeled_index = None
    if options.probe is not None:
        unlabeled_index = read_unlabeled_dataset(options.probe, options)
    context = RunContext(interrupted, teacher, unlabeled_index=unlabeled_index)
    plan = plan_training(options, split, context)
    with open_engine(options, cache=False) as engine:
        result = FineTuning(plan, engine, writer).run()
        hardware = engine.hardware
    data = plan.data
    metadata = plan.network.metadata
    precision = hardware.resolve_training_precision(options.precision, metadata)
    report = TrainReport(
        **dict(compute_test_metrics(result)),
        model=get_model_label(plan.spec, None if plan.spec.run_directory else metadata),
        settings=result.manifest.settings,
        images=len(data.train.sample),
        validated=len(data.validation.sample) if data.validation else 0,
        withheld=len(data.test.sample) if data.test and not split.test else 0,
        unlabeled=plan.distillation.unlabeled_count if plan.distillation else 0,
        provenance=ModelInfo.from_metadata(plan.spec, metadata, hardware.device, precision),
        data=DataInfo.from_dataset(
            split.data, data.full_sample, plan.manifest.framing.fit, options
        ),
        history=result.manifest.history,
        kept=result.kept.name,
        licenses=result.manifest.licenses,
        candidates=summarize_candidates(result),
        frozen=compare_with_frozen(result),
        skipped=to_skipped_records(data.full_sample.skipped),
        next_command=format_evaluate_command(options),
        **get_run_info(start_time),
    )
    result.save(writer)  # last, so that the same command resumes after any earlier interruption
    return report


def _load_teacher(options: TrainOptions, output_directory: Path) -> Predictor | None:
    if options.teacher is None:
        if options.probe is not None:
            raise UsageError("--probe gives unlabeled images to a teacher, so it needs --teacher.")
        return None
    directory = expand_user(options.teacher)
    if resolve_path(directory) == resolve_path(output_directory):
        raise UsageError("--out would replace --teacher. Give another directory.")
    saved = load_saved_classifier(directory)
    return build_predictor(saved, device=options.device, progress=options.progress)


def compute_test_metrics(result: TrainingResult) -> Metrics:
    """Compute the kept classifier's metrics on the test images."""
    test = result.data.test
    outputs = result.kept.test_outputs
    assert test and outputs is not None  # noqa: PT018
    return compute_metrics(
        HeldOutOutputs(test.labels.task, test.sample, outputs),
        get_test_decoding(result.kept, result.data),
    )


def summarize_candidates(result: TrainingResult) -> tuple[CandidateResult, ...]:
    """Compute each candidate's metric on the validation and the test images."""
    validation = result.data.validation
    summaries = []
    for candidate in result.candidates:
        outputs = candidate.validation_outputs
        validation_accuracy = None
        correlation = None
        if validation and outputs is not None:
            validation_accuracy = validation.labels.compute_metric(outputs)
            if is_selected_by_correlation(validation.labels):
                correlation = compute_label_correlation(outputs, validation.labels)[0]
        summaries.append(
            CandidateResult(
                name=candidate.name,
                validation_accuracy=validation_accuracy,
                validation_correlation=correlation,
                accuracy=measure_test(candidate, result.data),
            )
        )
    return tuple(summaries)


def compare_with_frozen(result: TrainingResult) -> FrozenComparison | None:
    """Compare the kept classifier with the frozen one, if there is one, on the test images."""
    data = result.data
    frozen = result.candidates[0]
    if frozen.name != "frozen" or not data.test or not data.test.labels.groups.any():
        return None
    labels = data.test.labels
    estimates = []
    for candidate in frozen, result.kept:
        assert candidate.test_outputs is not None
        decoding = get_test_decoding(candidate, data)
        outputs = apply_bias_correction(candidate.test_outputs, labels, decoding)
        image_scores = labels.task.compute_image_scores(outputs, labels.values)
        estimates.append(labels.compute_estimates(image_scores, labels.build_jackknife()))
    frozen_estimates, kept_estimates = estimates
    return FrozenComparison(
        accuracy=min(1.0, frozen_estimates[0]),
        gain=round(kept_estimates[0] - frozen_estimates[0], 9),
        is_clear=is_significantly_greater(kept_estimates, frozen_estimates),
        images=min(len(data.fitted_sample), MAX_IMAGES),
    )
