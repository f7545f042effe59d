"""Order models by a prior and by the remaining time, and download their weights ahead."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from depara.core.deadline import Deadline
from depara.core.model_metadata import Layer, get_model_label
from depara.core.model_spec import ModelSpec
from depara.errors import DownloadError
from depara.models.catalog import Catalog, PretrainedModel, find_catalog_entry
from depara.models.downloads import (
    Download,
    find_missing_weights,
    is_download_needed,
    start_download,
)
from depara.ranking.budget import Budget, BudgetFilter, Trial

# Work is counted in MACs. These are the MAC equivalents of loading and of per-image overhead.
_WORK_PER_MODEL = 3e10
_WORK_PER_PARAMETER = 2e3
_WORK_PER_IMAGE = 5e8
_INITIAL_WORK_RATE = 6e10  # MACs per second
type ModelCost = PretrainedModel | Layer
# All in points of ImageNet accuracy.
_ACCURACY_AT_ONE_GMAC = 78.0
_GAIN_PER_DOUBLED_MACS = 1.5
_MAX_IMPUTED_ACCURACY = 86.0
_EXTRA_DATA_BONUS = 4.0
_DINO_BONUS = 3.0
_GAIN_PER_DOUBLED_LARGE_SIZE = 1.4  # the median over the models that timm publishes at two sizes
_PENALTY_PER_HALVED_SIZE = 6.0
_PENALTY_PER_HALVED_MODEL = 5.0
_REFERENCE_IMAGE_SIZE = 224
_MAX_TIME_FRACTION = 1 / 3  # of the remaining time for one model, if faster ones remain
_MAX_DOWNLOAD_FRACTION = 1 / 2  # of the remaining time for one download, if cached models remain
_DOWNLOAD_RATE = 2e7  # assumed, in bytes per second


@dataclass
class Throughput:
    """This machine's speed, estimated from the models that it has run."""

    _observed_rates: list[float] = field(default_factory=lambda: [_INITIAL_WORK_RATE])

    @property
    def work_rate(self) -> float:
        """MACs per second, as :func:`estimate_work` counts them."""
        return statistics.median(self._observed_rates)

    def estimate_seconds(self, model: ModelCost | None, image_count: int) -> float:
        """Estimate the seconds to load ``model`` and run it on ``image_count`` images."""
        return estimate_work(model, image_count) / self.work_rate

    def record_duration(self, model: ModelCost | None, image_count: int, seconds: float) -> None:
        """Update :attr:`work_rate` with the measured duration of loading and running ``model``."""
        if model:
            self._observed_rates.append(estimate_work(model, image_count) / max(seconds, 1e-3))


def estimate_work(model: ModelCost | None, image_count: float) -> float:
    """Estimate the cost, in MACs, of loading ``model`` and running it on ``image_count`` images."""
    parameters = model.parameters if model else 0
    macs = model.macs if model else 0
    return (
        _WORK_PER_MODEL + _WORK_PER_PARAMETER * parameters + image_count * (_WORK_PER_IMAGE + macs)
    )


def estimate_prior_accuracy(
    spec: ModelSpec, model: PretrainedModel | None, budget: Budget
) -> float:
    """Estimate how well a model transfers, in points of ImageNet accuracy.

    The base is its ImageNet accuracy or, if that is unknown, the typical accuracy at its MACs.
    Pretraining on more than ImageNet-1k adds a bonus, as does being DINOv2 or v3, which are
    designed to be used frozen. Each halving of the input size, or of the model by the budget,
    subtracts a penalty.

    Args:
        spec: The model and its input size.
        model: Its catalog entry, if it has one.
        budget: The limits at which it will be truncated.

    Returns:
        The estimate; infinity for a user's own model or checkpoint, so that it is scored first.
    """
    if model is None or spec.weights:
        return math.inf
    imputed_accuracy = _ACCURACY_AT_ONE_GMAC + _GAIN_PER_DOUBLED_MACS * math.log2(
        model.scale_to_size(_REFERENCE_IMAGE_SIZE).macs / 1e9
    )
    accuracy = model.imagenet_top1 or min(imputed_accuracy, _MAX_IMPUTED_ACCURACY)
    has_more_data = model.pretraining not in (None, "in1k")
    resized_model = model.scale_to_size(spec.size)
    if model.imagenet_top1:  # it was published at the model's own size, which may be larger
        published_ratio = model.size / max(resized_model.size, _REFERENCE_IMAGE_SIZE)
        accuracy -= _GAIN_PER_DOUBLED_LARGE_SIZE * math.log2(max(1, published_ratio))
    downscale_factor = min(model.size, _REFERENCE_IMAGE_SIZE) / min(
        resized_model.size, _REFERENCE_IMAGE_SIZE
    )
    costs = (resized_model.parameters, budget.parameters), (resized_model.macs, budget.macs)
    budget_ratio = max(1, *(cost / (limit or cost) for cost, limit in costs))
    return (
        accuracy
        + _EXTRA_DATA_BONUS * has_more_data
        + _DINO_BONUS * ("dinov" in model.name)
        - _PENALTY_PER_HALVED_SIZE * math.log2(max(1, downscale_factor))
        - _PENALTY_PER_HALVED_MODEL * math.log2(budget_ratio)
    )


@dataclass
class Scheduler:
    """Yields trials that fit the budget, with their weights downloaded, until the deadline."""

    catalog: Catalog
    budget_filter: BudgetFilter
    deadline: Deadline
    image_count: int
    record_errors: Callable[[ModelSpec], AbstractContextManager[None]]
    """Suppresses and records a ``ModelError`` of the given model."""
    has_result: Callable[[], bool]
    """Whether a model has been scored. Until then, the deadline does not end the search."""
    throughput: Throughput = field(default_factory=Throughput)
    pending: dict[ModelSpec, None] = field(default_factory=dict)
    """The models without an outcome yet. After the search, those that the time limit excluded."""

    def get_catalog_entry(self, spec: ModelSpec) -> PretrainedModel | None:
        """Return the catalog entry of ``spec``, with the costs at its input size."""
        model = find_catalog_entry(spec, self.catalog)
        return model and model.scale_to_size(spec.size)

    def iter_trials(self, specs: Sequence[ModelSpec]) -> Iterator[Trial]:
        """Yield trials in the order of ``specs``, while the next one downloads or loads."""
        self.pending = dict.fromkeys(specs)
        trials = self._filter_by_budget(
            self._order_by_deadline(specs) if self.deadline.is_set else specs
        )
        trial = next(trials, None)
        download = self._start_download(trial)
        try:
            while trial:
                is_ready = not download or self._wait_for_download(trial.spec, download)
                next_trial = next(trials, None)
                download = self._start_download(next_trial)
                if is_ready and self._can_load(trial.spec):
                    if next_trial and not download:
                        self.budget_filter.engine.prefetch(next_trial.spec)
                    yield trial
                trial = next_trial
        finally:
            if download:
                download.cancel()

    def _can_load(self, spec: ModelSpec) -> bool:
        """Return whether loading, which cannot be interrupted, may start before the deadline."""
        seconds = self.throughput.estimate_seconds(self.get_catalog_entry(spec), 0)
        return seconds < self.deadline.remaining_seconds or not self.has_result()

    def _wait_for_download(self, spec: ModelSpec, download: Download) -> bool:
        """Wait for as long as the deadline allows, and return whether ``download`` succeeded."""
        deadline = self.deadline
        if deadline.is_set:
            if not all(is_download_needed(other, self.catalog) for other in self.pending):
                deadline = deadline.allocate_fraction(_MAX_DOWNLOAD_FRACTION)
            elif not self.has_result():
                deadline = Deadline()
        self.budget_filter.engine.progress(f"{get_model_label(spec)}: downloading", 0, 0)
        with self.record_errors(spec):
            try:
                download.wait(deadline.remaining_seconds)
            except DownloadError:
                if deadline.is_expired:
                    return False
                raise
            return True
        return False

    def _order_by_deadline(self, specs: Sequence[ModelSpec]) -> Iterator[ModelSpec]:
        """Repeatedly yield the next model that fits the remaining time.

        It is the first that leaves time for others, else the first that can finish, else the
        fastest.
        """
        queue = {
            spec: (self.get_catalog_entry(spec), self._estimate_download_seconds(spec))
            for spec in specs
        }
        while queue:
            work_rate = self.throughput.work_rate
            seconds = {
                spec: download_seconds + estimate_work(model, self.image_count) / work_rate
                for spec, (model, download_seconds) in queue.items()
            }
            remaining = self.deadline.remaining_seconds
            feasible = (
                spec
                for max_seconds in (_MAX_TIME_FRACTION * remaining, remaining)
                for spec in queue
                if seconds[spec] <= max_seconds
            )
            selected = next(feasible, None) or min(queue, key=seconds.__getitem__)
            if not self._can_load(selected):
                return
            del queue[selected]
            yield selected

    def _filter_by_budget(self, specs: Iterable[ModelSpec]) -> Iterator[Trial]:
        for spec in specs:
            trials: list[Trial] = []
            with self.record_errors(spec):
                trials = self.budget_filter.build_trials(spec, self.get_catalog_entry(spec))
            if self.deadline.is_set:  # a whole model at a small size usually beats a shallow cut
                trials.sort(key=lambda trial: -len(trial.layer_choice))
            self.pending.pop(spec, None)
            self.pending |= dict.fromkeys(trial.spec for trial in trials)
            yield from trials

    def _estimate_download_seconds(self, spec: ModelSpec) -> float:
        model = find_missing_weights(spec, self.catalog)
        return model.download_bytes / _DOWNLOAD_RATE if model else 0

    def _start_download(self, trial: Trial | None) -> Download | None:
        # Remote workers download their own weights.
        is_remote = self.budget_filter.engine.executor.is_remote
        return start_download(trial.spec, self.catalog) if trial and not is_remote else None
