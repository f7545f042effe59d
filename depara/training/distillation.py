"""Knowledge distillation: label a student's images with a teacher that has seen no test image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from depara.core.arrays import Floats, Pixels
from depara.core.cache import compute_key
from depara.core.model_metadata import Lineage
from depara.engine.predictor import Predictor
from depara.engine.preprocessing import resize_to_array
from depara.engine.requests import ImageBatch
from depara.errors import DeparaError, UsageError, format_truncated_list
from depara.fewshot.cross_validation import Features, fit_weighted_layers, score_layers
from depara.options.common import MAX_IMAGES
from depara.storage.manifests import FewShotManifest
from depara.tasks import Task
from depara.tasks.evaluation import calibrate_decoding
from depara.tasks.labels import Labels
from depara.tasks.metrics import create_uncalibrated_decoding
from depara.tasks.splits import (
    DataSplit,
    build_duplicate_index,
    extend_lineage,
    find_unseen_rows,
    select_stratified_indices,
)
from depara.training.data import ImageReader, TrainingData, allocate_pixels
from depara.training.datasets import ImageDataset
from depara_probes import (
    LEAKAGE_REASONS,
    DatasetIndex,
    DuplicateIndex,
    Sample,
    infer_unlabeled_groups,
)

_LABEL_WEIGHT = 0.5  # of a labeled image's target; the remainder is the teacher's output


@dataclass(frozen=True)
class Distillation:
    """A student's training set: the labeled training images, then the unlabeled ones."""

    examples: ImageDataset
    unlabeled_count: int
    lineage: Lineage
    """The images that reach the student through the teacher, and the unlabeled ones."""
    digest: str
    """Identifies the teacher and the unlabeled images."""


def prepare_distillation(
    teacher: Predictor,
    unlabeled_index: DatasetIndex | None,
    split: DataSplit,
    data: TrainingData,
    reader: ImageReader,
) -> tuple[TrainingData, Distillation]:
    """Compute the teacher's outputs once, for the training images and the unlabeled ones.

    Args:
        teacher: A saved classifier of the same classes.
        unlabeled_index: The unlabeled images. Those related to a held-out image are skipped.
        split: The labeled data.
        data: Its subsets.
        reader: Decodes the images, and resizes them for the student.

    Returns:
        ``data`` without the test images that the teacher has seen, and the student's training set.
    """
    _check_compatibility(teacher, split.task, reader)
    data, needs_refit = _separate_from_held_out(teacher, data)
    train = data.train
    outputs: list[Floats] = []
    if needs_refit:
        teacher, outputs = _refit_teacher(teacher, train.sample, split, reader)
    if sum(map(len, outputs)) < len(train.sample):
        batches = _iter_batches(train.sample, split.train, reader)
        outputs = [teacher.head(teacher.extract_features(images)) for images in batches]
    capacity = len(train.sample) + (len(unlabeled_index.entries) if unlabeled_index else 0)
    pixels = allocate_pixels(capacity, reader.image_size)
    pixels[: len(train.sample)] = train.examples.pixels
    unlabeled = Sample((), (), ())
    if unlabeled_index:
        unlabeled_index = infer_unlabeled_groups(unlabeled_index, split.data)
        unlabeled = _label_probe(teacher, unlabeled_index, data, reader, pixels, outputs)
    sample = train.sample + unlabeled
    labels, soft_targets = _build_targets(teacher, np.concatenate(outputs), sample, train.labels)
    full_sample = replace(data.full_sample, skipped=data.full_sample.skipped + unlabeled.skipped)
    return replace(data, full_sample=full_sample), Distillation(
        ImageDataset(pixels[: len(sample)], labels, sample.digests, soft_targets),
        len(unlabeled),
        extend_lineage(teacher.manifest.lineage.model_copy(update={"ancestors": ()}), unlabeled),
        compute_key(teacher.manifest.weights, unlabeled.digests),
    )


def _check_compatibility(teacher: Predictor, task: Task, reader: ImageReader) -> None:
    manifest = teacher.manifest
    if manifest.task != task.name:
        raise UsageError(f"--teacher is a {manifest.task} model, but the task is {task.name}.")
    different_classes = sorted(set(manifest.classes) ^ set(task.classes))
    if different_classes:
        raise UsageError(
            "--teacher must have the classes of the training images, but only one of the two has "
            f"{format_truncated_list(different_classes)}."
        )
    if manifest.framing != reader.resize_config:  # its training images could not be recognized
        raise UsageError(
            "--teacher was fitted on images that were decoded differently. Omit --fit and "
            f"--pixel-range, and give the model a size= of at most {manifest.framing.side}."
        )


def _separate_from_held_out(teacher: Predictor, data: TrainingData) -> tuple[TrainingData, bool]:
    """Ensure that the teacher has seen none of the images that measure the reported metric.

    A frozen teacher that was fitted on this data set must be refitted on the training images alone,
    which also keeps the validation labels from favoring its student. So must one that does not
    record its images. For any other teacher, the test set loses the images that it has seen.

    Returns:
        The remaining data, and whether the teacher must be refitted.
    """
    lineage = teacher.manifest.lineage
    subsets = [subset for subset in (data.validation, data.test) if subset]
    unseen_rows = [find_unseen_rows(x.sample, lineage, allow_empty=True) for x in subsets]
    is_unseen = sum(map(len, unseen_rows)) == sum(len(subset.sample) for subset in subsets)
    if not subsets or (is_unseen and lineage.seen):
        return data, False
    is_refittable = (
        isinstance(teacher.manifest, FewShotManifest)
        and not (teacher.manifest.units or lineage.ancestors)
        and {*lineage.seen} <= {*data.full_sample.digests, *subsets[-1].sample.digests}
    )
    if is_refittable:
        return data, True
    if not lineage.seen:
        raise DeparaError(
            "--teacher does not record its training images, so they cannot be excluded from the "
            "test set. Fit it again with this version."
        )
    if not len(unseen_rows[-1]):
        raise DeparaError(
            "The teacher was trained on every held-out image, so testing its student on them would "
            "be data leakage. Pass other images with --test."
        )
    unseen = subsets[-1].select_rows(unseen_rows[-1])
    return replace(data, test=unseen) if data.test else replace(data, validation=unseen), False


def _refit_teacher(
    teacher: Predictor, sample: Sample, split: DataSplit, reader: ImageReader
) -> tuple[Predictor, list[Floats]]:
    """Fit a frozen teacher's head and calibration on at most ``MAX_IMAGES`` of ``sample``.

    Returns:
        The teacher, and its outputs for each chunk of those images.
    """
    labels = Labels.from_entries(sample.entries, split.task)
    rows = np.sort(select_stratified_indices(labels.strata, MAX_IMAGES))
    labels = labels.select_rows(rows)
    sample = sample.select_rows(rows)
    batches = _iter_batches(sample, split.train, reader)
    chunks = [teacher.extract_features(images) for images in batches]
    features = _concatenate_features(chunks)
    jackknife = labels.build_jackknife()
    weights = [score_layers(backbone, labels, jackknife).layer_weights for backbone in features]
    head, outputs = fit_weighted_layers(features, weights, labels, is_linear=False, device="cpu")
    decoding = calibrate_decoding(create_uncalibrated_decoding(split.task), outputs, labels)
    update = dict(decoding) | {"lineage": extend_lineage(Lineage(), sample)}
    manifest = teacher.manifest.model_copy(update=update)
    teacher = replace(teacher, head=lambda backbones: head(*backbones), manifest=manifest)
    return teacher, [head(*chunk) for chunk in chunks]


def _concatenate_features(chunks: Sequence[Sequence[Features]]) -> list[Features]:
    """Concatenate the rows of ``chunks``, each of which has the features of every backbone."""
    return [
        {layer: np.concatenate([chunk[layer] for chunk in backbone]) for layer in backbone[0]}
        for backbone in zip(*chunks, strict=True)
    ]


def _iter_batches(
    sample: Sample, dataset: DatasetIndex, reader: ImageReader
) -> Iterator[ImageBatch]:
    """Decode the images of ``sample`` again, since the teacher may need a larger size."""
    subset = replace(dataset, entries=list(sample.entries))
    for chunk in reader.stream(
        subset, DuplicateIndex.from_samples(), "computing teacher outputs", distinct=False
    ):
        if chunk.skipped:
            raise DeparaError(f"{chunk.skipped[0].path} changed during the run. Run it again.")
        yield ImageBatch.from_sample(chunk)


def _label_probe(
    teacher: Predictor,
    dataset: DatasetIndex,
    data: TrainingData,
    reader: ImageReader,
    pixels: Pixels,
    outputs: list[Floats],
) -> Sample:
    """Store the usable unlabeled images after the training images in ``pixels`` and ``outputs``.

    Raises:
        DeparaError: If none is usable.
    """
    held_out = [subset.sample for subset in (data.validation, data.test) if subset]
    excluded = build_duplicate_index(Lineage(), *held_out)
    digests = set(data.train.sample.digests)
    sample = Sample((), (), ())
    for chunk in reader.stream(dataset, excluded, "labeling --probe", distinct=False):
        rows = {digest: row for row, digest in enumerate(chunk.digests) if digest not in digests}
        new_images = chunk.select_rows(rows.values())
        if rows:
            start = len(digests)
            pixels[start : start + len(rows)] = resize_to_array(
                new_images.pixels, reader.image_size
            )
            features = teacher.extract_features(ImageBatch.from_sample(new_images))
            outputs.append(teacher.head(features))
        digests.update(rows)
        skipped = (x for x in chunk.skipped if x.cause not in LEAKAGE_REASONS)
        sample += replace(new_images, pixels=(), skipped=tuple(skipped))
    if not len(sample):
        raise DeparaError(
            f"{dataset.origin} has no image to add: each is unreadable, labeled, or related to a "
            "held-out image. Give other images, or omit --probe."
        )
    return sample


def _build_targets(
    teacher: Predictor, outputs: Floats, sample: Sample, train_labels: Labels
) -> tuple[Labels, Floats]:
    """Convert the teacher's ``outputs`` for ``sample``, which starts with the labeled images.

    Returns:
        The true labels followed by the teacher's, which balance the loss over the classes, and the
        soft targets: calibrated probabilities, or regression targets on the student's scale.
    """
    if not np.isfinite(outputs).all():
        raise DeparaError("The teacher gives NaN or infinity for some images. Check its weights.")
    task = train_labels.task
    labeled_count = len(train_labels.values)
    decoder = teacher.decoder
    decoded = decoder.decode(outputs)
    predictions = decoder.build_predictions([entry.name for entry in sample.entries], decoded)
    entries = [
        replace(entry, label=prediction.label)
        for entry, prediction in zip(sample.entries, predictions, strict=True)
    ]
    soft_targets = decoded if task.classes else Labels.from_entries(entries, task).values
    soft_targets = soft_targets.astype(np.float32)
    values = train_labels.targets if task.is_exclusive else train_labels.values
    soft_targets[:labeled_count] += _LABEL_WEIGHT * (values - soft_targets[:labeled_count])
    entries[:labeled_count] = sample.entries[:labeled_count]
    return Labels.from_entries(entries, task), soft_targets
