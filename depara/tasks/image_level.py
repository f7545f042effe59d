"""The interface of the task types that have one label for each whole image."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Self

from depara.core.arrays import Floats
from depara.storage.manifests import Decoding
from depara.tasks.base import LabelArray, Task
from depara.tasks.metrics import (
    Answer,
    BaseDecoder,
    BasePresenter,
    HeldOutOutputs,
    Metrics,
    MetricTerms,
    TestedImage,
)
from depara_probes import ImageRecord, Sample


class ImageLevelTask(Task):
    """A task with heads on pooled features, which are saved, evaluated and exported.

    Reading a report imports every subclass, so they import SciPy, scikit-learn and matplotlib only
    inside functions.
    """

    def require_image_labels(self, what: str) -> Self:
        return self

    def encode_sample(self, sample: Sample) -> LabelArray:
        return self.encode(sample.entries)

    @abstractmethod
    def encode(self, entries: Sequence[ImageRecord]) -> LabelArray:
        """Encode the labels of ``entries`` as an array: (n, ...)."""

    @abstractmethod
    def compute_targets(self, values: LabelArray) -> Floats:
        """Return the regression targets of a closed-form head: (n, outputs)."""

    def compute_head_targets(self, values: LabelArray) -> Floats:
        """Return the targets of a closed-form head that is saved and calibrated: (n, outputs)."""
        return self.compute_targets(values)

    def drop_absent_classes(self, values: LabelArray) -> tuple[Self, LabelArray]:
        """Return the task without the classes that ``values`` lacks, and the re-encoded labels."""
        return self, values

    @abstractmethod
    def compute_affinities(self, values: LabelArray) -> Floats:
        """Return the label similarity of each pair of images: (n, n)."""

    @abstractmethod
    def compute_ridge_scores(
        self, predictions: Floats, values: LabelArray, prior: Floats
    ) -> tuple[Floats, Floats]:
        """Compute the image scores of ridge heads, and a smooth surrogate to rank by.

        Args:
            predictions: Held-out predictions: (n, heads, outputs).
            values: The encoded labels.
            prior: The mean target of each prediction's training images: (n, outputs).

        Returns:
            The image scores and their smooth surrogate, each (n, heads).
        """

    @abstractmethod
    def fit_predict_linear_head(
        self, train: Floats, values: LabelArray, test: Floats, width: int
    ) -> Floats:
        """Fit the task's standard linear probe, and return its test predictions: (m, outputs).

        Args:
            train: The principal components of the training features: (n, components).
            values: The encoded training labels.
            test: The principal components of the test features: (m, components).
            width: The feature dimension before the projection, which scales the penalty.
        """

    @abstractmethod
    def create_decoder(self, decoding: Decoding) -> BaseDecoder:
        """Create the decoder that converts a head's outputs to predictions."""

    @abstractmethod
    def compute_metrics(
        self, held_out: HeldOutOutputs, decoded: Floats, answers: Sequence[Answer]
    ) -> Metrics:
        """Compute a report's metrics.

        Args:
            held_out: The head's raw outputs, with their labels.
            decoded: The result of the decoder's ``decode`` on those outputs.
            answers: Each image's prediction and label.
        """

    @abstractmethod
    def iter_metric_terms(self, answers: Sequence[TestedImage]) -> Iterator[MetricTerms]:
        """Yield what ``check`` compares: the metric's per-image terms, and then each class's."""

    @property
    @abstractmethod
    def presenter(self) -> BasePresenter:
        """The task type's text, tables and plots."""
