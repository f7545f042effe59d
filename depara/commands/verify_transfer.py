"""Measure the transfer accuracy of candidates on images that the ranking did not use."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from depara.core.arrays import Floats, Integers
from depara.core.cache import compute_key
from depara.core.model_metadata import Lineage, merge_lineages
from depara.core.model_spec import RANDOM_WEIGHTS, ModelSpec
from depara.core.records import get_versions
from depara.engine.cache import COMPUTATION_VERSION
from depara.engine.pipeline import Engine
from depara.engine.requests import ImageBatch, Job, Pooled
from depara.errors import DeparaError, ModelError, UsageError
from depara.fewshot.classifier import build_feature_request, select_head_layers
from depara.fewshot.cross_validation import fit_multi_layer_ridge, select_rows
from depara.options.base import TransferMode
from depara.options.training import RecipeOptions
from depara.ranking.comparison import record_model_failure
from depara.ranking.report import RankingReport
from depara.reports.provenance import Failure
from depara.scores.accuracy import estimate_metric
from depara.stats.kernels import compute_principal_components
from depara.stats.resampling import Jackknife
from depara.storage.manifests import Recipe, TrainSettings
from depara.tasks import TASKS
from depara.tasks.labels import Labels
from depara.tasks.splits import (
    build_duplicate_index,
    finalize_training_images,
    iter_folds,
    select_held_out_images,
    select_training_images,
)
from depara_probes import DatasetIndex, Sample, sample_images, stream_images

if TYPE_CHECKING:
    from depara.models.traced_model import TracedModel
    from depara.training.datasets import ImageDataset
    from depara.training.decoders import DecoderTraining

FOLD_COUNT = 5
_MIN_IMAGES_PER_CLASS = 4
_TOO_FEW_IMAGES_HINT = (
    "The count excludes images used by the ranking or in a candidate's training, with their groups "
    "and near-duplicates. Rank with a smaller --images, or add a test split to the dataset."
)
_PendingScores = Callable[[], dict[str, Floats]]
type ImageScores = dict[tuple[str, str], Floats]
"""The (test_count,) per-image scores, by model label and layer."""


@dataclass(frozen=True)
class VerificationDataset:
    """Labeled images, with (train, test) row indices per split. The ranking used no test image."""

    sample: Sample
    labels: Labels
    splits: Sequence[tuple[Integers, Integers]]

    @cached_property
    def test_labels(self) -> Labels:
        """The labels of the test images, concatenated in split order."""
        return self.labels.select_rows(np.concatenate([test for _, test in self.splits]))

    @cached_property
    def jackknife(self) -> Jackknife:
        """The jackknife folds of the test images, for confidence intervals."""
        return self.test_labels.build_jackknife()

    def build_examples(self, size: int) -> tuple[ImageDataset, ImageDataset]:
        """Return the train and test examples of the single split, resized to ``size`` pixels."""
        from depara.engine.preprocessing import resize_to_array
        from depara.training.datasets import ImageDataset

        (split,) = self.splits
        train, test = (
            ImageDataset(
                resize_to_array(subset.pixels, size), self.labels.select_rows(rows), subset.digests
            )
            for rows in split
            for subset in [self.sample.select_rows(rows.tolist())]
        )
        return train, test


def sample_verification_dataset(
    dataset: DatasetIndex,
    report: RankingReport,
    count: int,
    lineages: Sequence[Lineage],
    *,
    single_split: bool,
) -> VerificationDataset:
    """Sample images for verification, and split them into train and test sets.

    Images that the ranking used or a candidate was trained on are excluded, with their
    near-duplicates and groups. The held-out split is the test set if it has every class; otherwise
    the sample is cross-validated.

    A ranking of whole classifiers may use every training image. With a held-out split, its images
    are therefore trained on again, as they are by the classifier that it saves.

    Args:
        dataset: The labeled dataset.
        report: The ranking to verify.
        count: The sample size. It is raised to at least 4 images per class.
        lineages: The training images of each candidate.
        single_split: Use one 50/50 split instead of cross-validation.
    """
    settings = report.settings
    train = select_training_images(dataset)
    task = TASKS[str(dataset.task)].from_entries(dataset.entries).fit_encoding(train.entries)
    if report.target.classes and set(task.classes).isdisjoint(report.target.classes):
        raise UsageError(f"{dataset.origin} has none of the classes that the report was made for.")
    task = task.with_classes(report.target.classes)
    candidate_lineage = merge_lineages(lineages)
    ranked_lineage = Lineage(
        seen=tuple(image.digest for image in report.probe.images),
        fingerprints=tuple(filter(None, (image.fingerprint for image in report.probe.images))),
    )
    used_lineage = merge_lineages([candidate_lineage, ranked_lineage])
    ranked = _find_ranked_images(dataset, report)

    def sample_subset(subset: DatasetIndex, lineage: Lineage, *others: Sample) -> Sample:
        return sample_images(
            subset,
            max(count, _MIN_IMAGES_PER_CLASS * len(task.classes)),
            seed=settings.seed,
            resize_config=settings.resize_config,
            exclude=build_duplicate_index(lineage, *others),
        )

    def sample_training_subset(lineage: Lineage, *others: Sample) -> Sample:
        sample = sample_subset(train, lineage, *others)
        if len(sample) < _MIN_IMAGES_PER_CLASS:
            raise DeparaError(
                f"{dataset.origin} has only {len(sample)} usable images. {_TOO_FEW_IMAGES_HINT}"
            )
        Labels.from_sample(sample, task).require_min_groups(2, _TOO_FEW_IMAGES_HINT)
        return finalize_training_images(sample)[0]

    if len(train.entries) < len(dataset.entries):
        sample = sample_training_subset(candidate_lineage)
        held_out = sample_subset(select_held_out_images(dataset)[0], used_lineage, ranked, sample)
        if len(held_out) > 1 and not Labels.from_sample(held_out, task).absent_classes:
            rows = np.arange(len(sample) + len(held_out))
            splits = [(rows[: len(sample)], rows[len(sample) :])]
            sample += held_out
            return VerificationDataset(sample, Labels.from_sample(sample, task), splits)
    sample = sample_training_subset(used_lineage, ranked)
    labels = Labels.from_sample(sample, task)
    labels.require_testable_images()
    folds: list[tuple[Integers, Integers]] = [
        (train_rows, np.intersect1d(test_rows, labels.testable_rows))
        for train_rows, test_rows in iter_folds(labels, 2 if single_split else FOLD_COUNT)
    ]
    return VerificationDataset(sample, labels, folds[-1:] if single_split else folds)


def _find_ranked_images(dataset: DatasetIndex, report: RankingReport) -> Sample:
    """Find the ranking's images in ``dataset``, by path or file name and then by digest."""
    images = report.probe.images
    names = {entry.name for entry in dataset.entries}
    paths = {image.path for image in images}
    digests = {image.digest for image in images}
    moved_names = {PureWindowsPath(path).name for path in paths - names}  # accepts / and \
    candidate_entries = [
        entry
        for entry in dataset.entries
        if entry.name in paths or (moved_names and PureWindowsPath(entry.name).name in moved_names)
    ]
    matches = Sample((), (), ())
    for subset in stream_images(
        replace(dataset, entries=candidate_entries), report.settings.resize_config
    ):
        rows = (row for row, digest in enumerate(subset.digests) if digest in digests)
        matches += replace(subset.select_rows(rows), pixels=(), annotations=())
    return matches


@dataclass(frozen=True)
class DecoderEvaluator:
    """Trains and tests small decoders on frozen layers, for segmentation and detection."""

    dataset: VerificationDataset
    options: RecipeOptions
    engine: Engine

    def compute_image_scores(
        self, models: Mapping[str, tuple[ModelSpec, Sequence[str]]], failed: list[Failure]
    ) -> Iterator[tuple[tuple[str, str], Floats]]:
        """Yield per-image scores by (model label, layer). On a cluster, models run in parallel.

        Args:
            models: The spec and the layers to test, by model label.
            failed: Receives a record for each model that fails.
        """
        pending = deque[tuple[str, _PendingScores]]()
        for position, (label, (spec, layers)) in enumerate(models.items(), start=1):
            with record_model_failure(label, failed):
                pending.append((label, self._start_training(label, spec, layers)))
            while len(pending) > (self.engine.executor.lookahead if position < len(models) else 0):
                name, wait = pending.popleft()
                with record_model_failure(name, failed):
                    yield from (((name, layer), scores) for layer, scores in wait().items())

    def compute_blind_scores(self) -> Floats:
        """Return the per-image scores of a decoder that has no access to the image content."""
        from depara.training.decoders import train_chance_decoder

        return self.engine.executor.start(train_chance_decoder, self._build_training(size=1))()

    def _build_training(self, size: int) -> DecoderTraining:
        from depara.training.decoders import DecoderTraining
        from depara.training.recipes import build_decoder_recipe

        train, test = self.dataset.build_examples(size)
        recipe = build_decoder_recipe(self.options, len(train.pixels))
        return DecoderTraining(train, test, recipe, self.engine.device, self.engine.precision)

    def _start_training(self, label: str, spec: ModelSpec, layers: Sequence[str]) -> _PendingScores:
        from depara.models.loading import load_model
        from depara.training.decoders import FrozenLayersTask, train_decoders

        network = load_model(spec)
        cache = self.engine.cache
        training = self._build_training(network.metadata.preprocessing.size)
        data_key = self.dataset.sample.digests, self.dataset.labels.values.tobytes()
        training_key = (
            training.held_out.digests,
            training.recipe,
            self.engine.hardware,
            training.precision,
        )
        key = compute_key(
            "decoded",
            COMPUTATION_VERSION,
            get_versions(),
            network.compute_fingerprint(),
            data_key,
            training_key,
        )
        cached_scores = {
            layer: arrays["scores"]
            for layer in layers
            if cache and (arrays := cache.load_entry(cache.get_entry_path(key, layer), ["scores"]))
        }
        missing_layers = [layer for layer in layers if layer not in cached_scores]
        if not missing_layers:
            return lambda: cached_scores
        task = FrozenLayersTask(network, missing_layers, training, f"{label}: ")
        wait = self.engine.executor.start(train_decoders, task)

        def collect_scores() -> dict[str, Floats]:
            new_scores = wait()
            for layer, scores in new_scores.items():
                if cache:
                    cache.save_entry(cache.get_entry_path(key, layer), {"scores": scores})
            return cached_scores | new_scores

        return collect_scores


@dataclass(frozen=True)
class TransferEvaluator:
    """Trains candidates in one transfer mode, and scores them on held-out images."""

    mode: TransferMode
    dataset: VerificationDataset
    recipe: RecipeOptions
    engine: Engine
    is_truncated: bool = False
    """Whether fine-tuning truncates the model at its ranked layer, like ``--intent finetune``."""
    has_budget: bool = False
    """Whether the few-shot head is the linear one that a ranking uses under a budget."""

    def compute_image_scores(
        self, models: Mapping[str, tuple[ModelSpec, Sequence[str]]], failed: list[Failure]
    ) -> ImageScores:
        """Compute per-image test scores for each model and layer.

        Args:
            models: The spec and the layers to test, by model label.
            failed: Receives a record for each model that fails.
        """
        test_labels = self.dataset.test_labels
        if self.mode == "linear" and test_labels.task.is_dense:
            return dict(self._build_decoder_evaluator().compute_image_scores(models, failed))
        predict = {"linear": self._predict_linear, "few-shot": self._predict_few_shot}.get(
            self.mode, self._predict_trained
        )
        return {
            key: test_labels.task.compute_image_scores(predictions, test_labels.values)
            for key, predictions in predict(models, failed)
        }

    def estimate_chance(self) -> float:
        """Return the metric of a head that ignores the image.

        For dense tasks, such a head still learns a spatial prior. So it is trained, and the upper
        bound of its confidence interval is returned.
        """
        test_labels = self.dataset.test_labels
        if not test_labels.task.is_dense:
            return test_labels.chance
        return estimate_metric(
            self._build_decoder_evaluator().compute_blind_scores(),
            test_labels,
            self.dataset.jackknife,
        )[1][1]

    def _build_decoder_evaluator(self) -> DecoderEvaluator:
        return DecoderEvaluator(self.dataset, self.recipe, self.engine)

    def _predict_linear(
        self, models: Mapping[str, tuple[ModelSpec, Sequence[str]]], failed: list[Failure]
    ) -> Iterator[tuple[tuple[str, str], Floats]]:
        pooled = Pooled(ImageBatch.from_sample(self.dataset.sample))
        jobs = (Job(spec, tuple(layers), (pooled,)) for spec, layers in models.values())
        for label, extraction in zip(models, self.engine.extract_all(jobs), strict=True):
            with record_model_failure(label, failed):
                if isinstance(extraction, ModelError):
                    raise extraction
                for index, layer in enumerate(extraction.layers):
                    self.engine.progress(f"{label}: linear heads", index, len(extraction.layers))
                    yield (
                        (label, layer),
                        _fit_predict_linear(extraction.get_layer(layer)[pooled], self.dataset),
                    )

    def _predict_few_shot(
        self, models: Mapping[str, tuple[ModelSpec, Sequence[str]]], failed: list[Failure]
    ) -> Iterator[tuple[tuple[str, str], Floats]]:
        """Yield the test predictions of the multi-layer head on the layers up to each row's."""
        request = build_feature_request(ImageBatch.from_sample(self.dataset.sample))
        for label, (spec, cut_layers) in models.items():
            with record_model_failure(label, failed):
                metadata = self.engine.extract(Job(spec, "last")).metadata
                head_layers = {cut: select_head_layers(metadata, cut) for cut in cut_layers}
                layers = metadata.select_layers([*{*chain(*head_layers.values())}])
                features = self.engine.extract(Job(spec, layers, (request,))).values[request]
                for index, (cut, names) in enumerate(head_layers.items()):
                    self.engine.progress(f"{label}: few-shot heads", index, len(head_layers))
                    cut_features = {name: features[name] for name in names}
                    yield (label, cut), self._fit_predict_few_shot(cut_features)

    def _fit_predict_few_shot(self, features: Mapping[str, Floats]) -> Floats:
        """Fit the multi-layer head on each split, and concatenate its test predictions."""
        predictions = []
        for train_rows, test_rows in self.dataset.splits:
            head, _ = fit_multi_layer_ridge(
                select_rows(features, train_rows),
                self.dataset.labels.select_rows(train_rows),
                is_linear=self.has_budget,
            )
            predictions.append(head(select_rows(features, test_rows)))
        return np.concatenate(predictions)

    def _predict_trained(
        self, models: Mapping[str, tuple[ModelSpec, Sequence[str]]], failed: list[Failure]
    ) -> Iterator[tuple[tuple[str, str], Floats]]:
        """Yield test predictions after training. In finetune mode, one run serves all layers."""
        from depara.models.heads import get_default_layer
        from depara.models.loading import load_model
        from depara.training.runs import TrainingRun, train_all

        def iter_runs() -> Iterator[tuple[tuple[str, Sequence[str]], TrainingRun]]:
            for label, (spec, layers) in models.items():
                with record_model_failure(label, failed):
                    network = load_model(spec)
                    output_layer = layers[0] if self.is_truncated else get_default_layer(network)
                    train, test = self.dataset.build_examples(network.metadata.preprocessing.size)
                    recipe = self._build_recipe(spec, network, train)
                    for freeze_to in layers if self.mode == "freeze" else [None]:
                        settings = TrainSettings(recipe=recipe, freeze_to=freeze_to)
                        title = f"{label}, frozen to {freeze_to}: " if freeze_to else f"{label}: "
                        run = TrainingRun(
                            copy.deepcopy(network), output_layer, settings, train, test, title
                        )
                        yield (label, [freeze_to] if freeze_to else layers), run

        for (label, layers), outcome in train_all(iter_runs(), self.engine):
            with record_model_failure(label, failed):
                if isinstance(outcome, ModelError):
                    raise outcome
                yield from (((label, layer), outcome) for layer in layers)

    def _build_recipe(self, spec: ModelSpec, network: TracedModel, train: ImageDataset) -> Recipe:
        from depara.training.flip_invariance import is_flip_invariant
        from depara.training.recipes import build_default_recipe, build_dense_recipe

        image_count = len(train.digests)
        pretrained = spec.weights != RANDOM_WEIGHTS
        if train.labels.task.is_dense:
            return build_dense_recipe(network, self.recipe, image_count, pretrained=pretrained)
        options = replace(self.recipe, flip=is_flip_invariant(spec, train, self.engine))
        return build_default_recipe(network, options, image_count, pretrained=pretrained)


def _fit_predict_linear(features: Floats, dataset: VerificationDataset) -> Floats:
    """Fit the task's linear head on each split, and concatenate its test predictions."""
    # An L2-penalized head is rotation-invariant, and this rotation leaves at most n columns.
    rotated = compute_principal_components(features)
    labels = dataset.labels
    width = features.shape[1]
    with threadpool_limits(1):  # threading is slower on matrices this small
        return np.concatenate(
            [
                labels.image_task.fit_predict_linear_head(
                    rotated[train], labels.values[train], rotated[test], width
                )
                for train, test in dataset.splits
            ]
        )
