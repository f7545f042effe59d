"""The classifiers that a run can keep, and the choice among them on validation images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from depara.core.arrays import Arrays, Floats, Integers
from depara.core.deadline import Deadline
from depara.core.model_metadata import Layer
from depara.fewshot.cross_validation import fit_multi_layer_ridge
from depara.fewshot.kernel_ridge import MultiLayerRidge
from depara.models.heads import Classifier
from depara.models.hooks import capture_outputs, pool_statistics
from depara.options.common import MAX_IMAGES
from depara.storage.manifests import (
    MULTI_LAYER_PREFIX,
    CandidateName,
    Decoding,
    LinearHead,
    TrainManifest,
)
from depara.tasks.evaluation import calibrate_decoding, compute_held_out_metric
from depara.tasks.labels import Labels
from depara.tasks.metrics import create_uncalibrated_decoding
from depara.training.data import TrainingData
from depara.training.datasets import ImageDataset
from depara.training.runs import count_head_fit_images
from depara.training.trainer import Trainer

type Features = dict[str, Floats]
_MAX_CORRELATION_IMAGES = 200  # with more, accuracy itself separates the candidates
_TEST_CHUNK_SIZE = 2048  # bounds the memory for the features of a large test set
# These keys cannot be layer names, which have no spaces.
_HEAD_INPUTS = "head inputs"
_HEAD_OUTPUTS = "head outputs"


@dataclass(frozen=True)
class Candidate:
    """A network and its head, with their outputs on the held-out images."""

    name: CandidateName
    weights: Arrays
    """The state dict of the network, with its linear head."""
    decoding: Decoding
    validation_outputs: Floats | None
    """From a head that was fitted on the training images only."""
    test_outputs: Floats | None
    head: MultiLayerRidge | None = None
    """If set, it predicts in place of the linear head."""
    linear: LinearHead | None = None
    """The linear head's calibration and metric, if ``head`` is set."""
    rejected_outputs: Floats | None = None
    """The validation outputs of the other head, if the two competed."""
    is_leave_one_out: bool = False
    """Whether ``decoding`` is calibrated on the training images' leave-one-out outputs."""

    def to_arrays(self) -> Arrays:
        """Return the tensors of a directory that holds this classifier."""
        head_arrays = self.head.to_tensors() if self.head else {}
        return {**self.weights, **{MULTI_LAYER_PREFIX + key: x for key, x in head_arrays.items()}}

    def update_manifest(self, manifest: TrainManifest) -> TrainManifest:
        """Return ``manifest`` with this classifier's head and calibration."""
        layers = self.head.layer_weights[0] if self.head else {}
        fields = {"kept": self.name, "layers": layers, "linear": self.linear}
        return manifest.model_copy(update=dict(self.decoding) | fields)


@dataclass
class CandidateBuilder:
    """Turns the trainer's current network into a candidate.

    Each multi-layer head is fitted twice: on the training images for the validation outputs, and
    then with the validation images too, for the saved head.
    """

    trainer: Trainer
    data: TrainingData
    layers: Mapping[str, Layer]
    """The backbone layers that a multi-layer head may read."""
    is_linear: bool
    """Whether the multi-layer head must have a bounded size."""
    device: str
    deadline: Deadline
    layer_weights: dict[str, float]
    """Those of the saved head. If empty, the frozen fit sets them."""
    _validation_weights: dict[str, float] = field(default_factory=dict)

    def fit_frozen(self) -> Candidate:
        """Fit both heads on the untrained backbone. Training starts from the linear one."""
        train = self.data.train.examples
        rows = self._sample_head_rows()
        features = self.extract_features(train, rows, "frozen features")
        if self.trainer.settings.recipe.fitted_head:
            count = count_head_fit_images(train.labels.task.output_count)
            labels = train.labels.select_rows(rows[:count])
            self.trainer.initialize_head(features[_HEAD_INPUTS][:count], labels)
        return self._fit_heads("frozen", features, rows)

    def refit_head(self, name: CandidateName) -> Candidate:
        """Fit the multi-layer head on the trained backbone, with the frozen fit's layer weights.

        The network has memorized its training images, so they cannot weight its layers. For
        regression, multi-label data and large sets, the linear head stays if it validates better.
        """
        rows = self._sample_head_rows()
        features = self.extract_features(self.data.train.examples, rows, "tuned features")
        return self._fit_heads(name, features, rows)

    def calibrate_linear_head(self, name: CandidateName) -> Candidate:
        """Return the network under its own linear head."""
        validation_outputs, test_outputs = (
            self.trainer.predict(subset.examples) if subset else None
            for subset in (self.data.validation, self.data.test)
        )
        return self._build_linear_candidate(name, validation_outputs, test_outputs)

    def extract_features(
        self, examples: ImageDataset, rows: Integers | None, title: str
    ) -> Features:
        """Extract the features of :attr:`layers`, and the linear head's inputs and outputs."""
        function = partial(_capture_features, dict(self.layers))
        return self.trainer.compute_outputs(function, examples, rows, title)

    def select_layers(self, features: Features) -> Features:
        """Return the backbone layers among the result of :meth:`extract_features`."""
        return {name: features[name] for name in self.layers}

    def _sample_head_rows(self) -> Integers:
        validation = self.data.validation
        count = MAX_IMAGES - min(len(validation.sample) if validation else 0, MAX_IMAGES // 2)
        train = self.data.train.examples
        return train.sample_rows(max(count, 2 * train.labels.task.output_count))

    def _fit_heads(self, name: CandidateName, features: Features, rows: Integers) -> Candidate:
        validation = self.data.validation
        sample = self.data.train.sample.select_rows(rows)
        labels = self.data.train.labels.select_rows(rows)
        features = self.select_layers(features)
        validation_outputs = linear_validation_outputs = None
        if validation:
            held_out = self.extract_features(validation.examples, None, "validating")
            head, _ = self._fit_head(features, labels, self._validation_weights)
            self._validation_weights = head.layer_weights[0]
            validation_outputs = head(held_out)
            linear_validation_outputs = held_out[_HEAD_OUTPUTS]
            features = {key: np.concatenate([x, held_out[key]]) for key, x in features.items()}
            labels = Labels.from_entries((sample + validation.sample).entries, labels.task)
        head, fitted_outputs = self._fit_head(features, labels, self.layer_weights)
        self.layer_weights = head.layer_weights[0]
        test_outputs, linear_test_outputs = self._predict_test(head)
        linear = self._build_linear_candidate(name, linear_validation_outputs, linear_test_outputs)
        # The refitted head is usually the better one for classes, if it is fitted on every image.
        prefers_multi_layer = labels.task.is_exclusive and len(rows) == len(self.data.train.sample)
        rejected_outputs = None
        if name != "frozen" and validation and not prefers_multi_layer:
            outputs = [x for x in (validation_outputs, linear_validation_outputs) if x is not None]
            if select_best_indices(outputs, validation.labels)[0]:
                return replace(linear, rejected_outputs=validation_outputs)
            rejected_outputs = linear_validation_outputs
        # Leave-one-out outputs are held out only if the backbone has not learned their labels.
        is_leave_one_out = name == "frozen" and not self.data.overlaps_lineage
        decoding = (
            calibrate_decoding(create_uncalibrated_decoding(labels.task), fitted_outputs, labels)
            if is_leave_one_out
            else self._fit_calibration(validation_outputs, test_outputs)
        )
        return replace(
            linear,
            decoding=decoding,
            validation_outputs=validation_outputs,
            test_outputs=test_outputs,
            head=head,
            rejected_outputs=rejected_outputs,
            is_leave_one_out=is_leave_one_out,
            linear=LinearHead(decoding=linear.decoding, accuracy=measure_test(linear, self.data)),
        )

    def _fit_head(
        self, features: Features, labels: Labels, layer_weights: dict[str, float]
    ) -> tuple[MultiLayerRidge, Floats]:
        return fit_multi_layer_ridge(
            features, labels, layer_weights or None, self.is_linear, self.device, self.deadline
        )

    def _predict_test(self, head: MultiLayerRidge) -> tuple[Floats | None, Floats | None]:
        """Return the test outputs of ``head`` and of the linear head, from one pass."""
        if not self.data.test:
            return None, None
        examples = self.data.test.examples
        outputs = []
        linear_outputs = []
        for start in range(0, len(examples), _TEST_CHUNK_SIZE):
            rows = np.arange(start, min(start + _TEST_CHUNK_SIZE, len(examples)))
            features = self.extract_features(examples, rows, "testing")
            outputs.append(head(features))
            linear_outputs.append(features[_HEAD_OUTPUTS])
        return np.concatenate(outputs), np.concatenate(linear_outputs)

    def _build_linear_candidate(
        self, name: CandidateName, validation_outputs: Floats | None, test_outputs: Floats | None
    ) -> Candidate:
        decoding = self._fit_calibration(validation_outputs, test_outputs)
        weights = self.trainer.copy_weights()
        return Candidate(name, weights, decoding, validation_outputs, test_outputs)

    def _fit_calibration(
        self, validation_outputs: Floats | None, test_outputs: Floats | None
    ) -> Decoding:
        subset = self.data.calibration
        outputs = validation_outputs if subset is self.data.validation else test_outputs
        decoding = create_uncalibrated_decoding(self.data.train.labels.task)
        if subset is None or outputs is None:
            return decoding
        return calibrate_decoding(decoding, outputs, subset.labels)


def _capture_features(
    layers: dict[str, Layer], classifier: Classifier, images: Tensor
) -> dict[str, Tensor]:
    """Capture the layers' statistics in the same pass as the linear head's inputs and outputs.

    The inputs are standardized, which changes nothing before the head is initialized.
    """
    names = {f"backbone.{name}": name for name in layers}
    names |= {"standardise": _HEAD_INPUTS, "head": _HEAD_OUTPUTS}

    def read_output(path: str, output: Tensor) -> Tensor:
        layer = layers.get(names[path])
        return pool_statistics(output, layer) if layer else output

    outputs = capture_outputs(classifier, images, names, read_output)
    return {name: outputs[path] for path, name in names.items()}


def get_test_decoding(candidate: Candidate, data: TrainingData) -> Decoding | None:
    """Return the candidate's calibration, or None if it was fitted on the test images."""
    is_independent = candidate.is_leave_one_out or data.calibration is not data.test
    return candidate.decoding if is_independent else None


def measure_test(candidate: Candidate, data: TrainingData) -> float | None:
    """Compute the candidate's metric on the test images, if there are any."""
    if not data.test or candidate.test_outputs is None:
        return None
    decoding = get_test_decoding(candidate, data)
    return compute_held_out_metric(candidate.test_outputs, data.test.labels, decoding)


def is_selected_by_correlation(labels: Labels) -> bool:
    """Return whether the validation ``labels`` are classes, and too few to select by accuracy."""
    return labels.task.is_exclusive and len(labels.groups) <= _MAX_CORRELATION_IMAGES


def compute_label_correlation(outputs: Floats, labels: Labels) -> Floats:
    """Correlate class ``outputs``, (n, classes), with the one-hot labels. Classes weigh the same.

    Unlike accuracy, this counts how clearly each image is right or wrong, so it orders candidates
    more reliably on few images.

    Returns:
        The correlation on all images, then without each jackknife fold: (1 + folds,).
    """
    centered, targets = (x - x.mean(axis=1, keepdims=True) for x in (outputs, labels.targets))
    products = np.stack([centered * targets, centered**2, targets**2], axis=1).sum(axis=2)
    covariance, *variances = labels.build_jackknife().mean(products, labels.metric_weights).T
    return np.asarray(covariance / np.sqrt(np.prod(variances, axis=0) + 1e-24))


def select_best_indices(outputs: Sequence[Floats], labels: Labels) -> Integers:
    """Select the best of the candidates' validation ``outputs``.

    The task's metric decides, or else :func:`compute_label_correlation`. A perfect metric is never
    beaten, and a tie goes to the earliest candidate.

    Returns:
        The index that all images select, then the one without each jackknife fold: (1 + folds,).
    """
    jackknife = labels.build_jackknife()
    image_scores = (labels.task.compute_image_scores(values, labels.values) for values in outputs)
    scores = np.array([labels.compute_estimates(x, jackknife) for x in image_scores]).round(9)
    if is_selected_by_correlation(labels):
        correlations = [compute_label_correlation(values, labels) for values in outputs]
        scores = np.where(scores < 1, np.round(correlations, 9), 1)
    return np.asarray(scores.argmax(axis=0))


def select_candidate(candidates: Sequence[Candidate], data: TrainingData) -> Candidate:
    """Return the first candidate, unless a later one is better on the validation images."""
    if not data.validation:
        return candidates[0]
    outputs = [x.validation_outputs for x in candidates if x.validation_outputs is not None]
    return candidates[int(select_best_indices(outputs, data.validation.labels)[0])]
