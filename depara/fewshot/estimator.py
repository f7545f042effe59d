"""The few-shot classifier as a scikit-learn estimator."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from depara.core.arrays import Floats
from depara.core.model_spec import ModelLike, ModelSpec, model_spec
from depara.engine.predictor import Predictor, list_input_images
from depara.errors import DeparaError, UsageError
from depara.fewshot.fit import fit_few_shot
from depara.fewshot.saved import build_predictor, load_few_shot_classifier
from depara.options.base import FewShotMethod, Units
from depara.options.common import DeviceOptions, OverwriteOption
from depara.options.decorators import convert_error_flags
from depara.options.training import FitOptions
from depara.storage.directories import ClassifierWriter
from depara.tasks.splits import read_labeled_dataset, split_dataset
from depara_probes import Fit, PixelRange, Source, normalize_name
from depara_probes.label_values import strip_zero_decimals
from depara_probes.memory import LabeledSequence, is_null


class FewShotClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier of images on a frozen model.

    After :meth:`fit`, ``classes_`` holds the labels, and ``report_`` the held-out accuracy.

    Args:
        model: The frozen model.
        method: As for :func:`depara.few_shot`.
        units: As for :func:`depara.few_shot`.
        square: How images are made square: the ``fit`` option of :func:`depara.few_shot`.
        pixel_range: The pixel value that maps to white.
        device: Where the model runs.
        cache: Whether to read and write features in the disk cache.

    Example:
        >>> classifier = depara.FewShotClassifier("resnet18").fit("birds/")
        >>> str(classifier.predict("birds/wren/")[0])
        'wren'
    """

    def __init__(
        self,
        model: ModelLike = "resnet18",
        *,
        method: FewShotMethod = FitOptions.method,
        units: Units | None = None,
        square: Fit | None = None,
        pixel_range: PixelRange | str | None = None,
        device: str | torch.device = FitOptions.device,
        cache: bool = FitOptions.cache,
    ) -> None:
        self.model = model
        self.method = method
        self.units = units
        self.square = square
        self.pixel_range = pixel_range
        self.device = device
        self.cache = cache

    def fit(self, images: Any, labels: Sequence[Any] | None = None) -> Self:
        """Fit the classifier.

        Args:
            images: The images. Without ``labels``: class directories, a CSV, or (image, label)
                pairs. The classes are then strings.
            labels: One label for each image.
        """
        if labels is not None:
            if len(images) != len(labels):
                raise UsageError(f"There are {len(images)} images but {len(labels)} labels.")
            if hasattr(images, "columns"):
                raise UsageError("With labels, give a table's column of images, not the table.")
            values = column_or_1d(labels).tolist()
            texts = [None if is_null(x) else strip_zero_decimals(str(x)) for x in values]
            labels_by_name = {
                normalize_name(x or ""): y for x, y in zip(texts, values, strict=True)
            }
            images = LabeledSequence(list(images), texts)
        with convert_error_flags(FitOptions):
            options = FitOptions(
                method=self.method,
                fit=self.square,
                pixel_range=self.pixel_range,
                device=self.device,
                cache=self.cache,
                units=self.units,
            )
            dataset = read_labeled_dataset(images, options)
            if labels is not None:  # the caller chose the rows, whatever their file names say
                dataset = replace(
                    dataset, entries=[replace(x, split=None) for x in dataset.entries]
                )
            split = split_dataset(dataset)
            self._fitted, self.report_ = fit_few_shot(model_spec(self.model), split, options)
        self._loaded: dict[tuple[ModelSpec, str], Predictor] = {}
        names = np.array(
            [name if labels is None else labels_by_name[name] for name in split.task.classes]
        )
        # scikit-learn sorts by label value (2 before 10), whereas the task sorts strings.
        self._order = np.argsort(names)
        self.classes_ = names[self._order]
        return self

    def predict_proba(self, images: Source) -> Floats:
        """Return calibrated probabilities, in the order of ``classes_``: (n, classes)."""
        check_is_fitted(self)
        predictor = self._get_predictor()
        probabilities = []
        with convert_error_flags(FitOptions):
            for sample, outputs in predictor.iter_outputs(list_input_images(images)):
                if sample.skipped:
                    image = sample.skipped[0]
                    raise DeparaError(f"Cannot label {image.path}: {image.reason}.")
                probabilities.append(predictor.decoder.decode(outputs))
        return np.concatenate(probabilities)[:, self._order]

    def predict(self, images: Source) -> NDArray[Any]:
        """Return the most probable label of each image."""
        class_indices = self.predict_proba(images).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Save the classifier for :func:`depara.predict` and ``depara predict``.

        Args:
            folder: The output directory.
            overwrite: Whether to replace a classifier that the directory already holds.
        """
        check_is_fitted(self)
        spec = model_spec(self.model)
        with convert_error_flags(OverwriteOption):
            writer = ClassifierWriter(folder, spec, overwrite=overwrite)
        self._get_predictor()  # verifies that ``model`` still names the fitted weights
        replace(self._fitted, specs=(spec,)).save(writer)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached predictor, so that a copy loads its own backbone."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_loaded": {}} if "_loaded" in state else state

    def _get_predictor(self) -> Predictor:
        """Return the cached predictor. Loading the backbone would dominate a short call."""
        spec = replace(model_spec(self.model), built_as=self._fitted.manifest.built_as)
        options = DeviceOptions(device=self.device)
        key = spec.resolve_paths(Path.cwd()), str(self.device)
        if key not in self._loaded:
            fitted = self._fitted
            loaded = load_few_shot_classifier(
                fitted.manifest, [spec], fitted.classifier.to_tensors()
            )
            self._loaded = {key: build_predictor(loaded, device=options.device)}
        return self._loaded[key]
