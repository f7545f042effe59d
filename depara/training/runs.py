"""Train several models side by side, with their checkpoints and results in the cache."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from depara.core.arrays import Floats
from depara.core.cache import compute_key
from depara.core.deadline import Deadline
from depara.core.records import get_versions
from depara.engine.cache import COMPUTATION_VERSION
from depara.engine.pipeline import Engine, capture_model_error
from depara.engine.preprocessing import InputNormalizer
from depara.errors import ModelError
from depara.models.heads import Classifier, DensePredictor
from depara.models.traced_model import TracedModel
from depara.storage.manifests import TrainSettings
from depara.training.datasets import ImageDataset
from depara.training.trainer import Trainer, extract_head_inputs, to_arrays

_HEAD_FIT_IMAGE_COUNT = 1000
_HEAD_FIT_IMAGES_PER_OUTPUT = 5
_CHECKPOINT_INTERVAL_SECONDS = 60
_EPOCHS_DONE_KEY = "epochs done"


@dataclass(frozen=True)
class TrainingRun:
    """A network to train with a new head on ``layer``. The run takes ownership of ``network``."""

    network: TracedModel
    layer: str
    settings: TrainSettings
    examples: ImageDataset
    held_out: ImageDataset
    title: str = ""

    def compute_cache_key(self, engine: Engine) -> str:
        """Hash everything that the held-out predictions depend on."""
        data = self.examples.digests, self.examples.labels.values.tobytes(), self.held_out.digests
        settings = self.layer, self.settings.model_dump_json(), engine.hardware, engine.precision
        fingerprint = self.network.compute_fingerprint()
        return compute_key(
            "trained", COMPUTATION_VERSION, get_versions(), fingerprint, data, settings
        )

    def create_trainer(self, engine: Engine, deadline: Deadline) -> Trainer:
        """Add a randomly initialized head to the network, and create its trainer."""
        task = self.examples.labels.task
        classifier = (
            DensePredictor(self.network, task.output_count)
            if task.is_dense
            else Classifier(self.network, self.layer, task.output_count)
        )
        if self.settings.freeze_to:
            classifier.freeze_to(self.settings.freeze_to)
        metadata = self.network.metadata
        return Trainer(
            classifier,
            InputNormalizer(self.network),
            self.settings,
            self.examples,
            engine.executor,
            device=engine.device,
            precision=engine.hardware.resolve_training_precision(engine.precision, metadata),
            deadline=deadline,
        )


def count_head_fit_images(output_count: int) -> int:
    """Return the maximum number of images on which a linear head is initialized."""
    return max(_HEAD_FIT_IMAGE_COUNT, _HEAD_FIT_IMAGES_PER_OUTPUT * output_count)


def initialize_head(trainer: Trainer, examples: ImageDataset, title: str) -> None:
    """Fit the trainer's linear head on the frozen features of a sample of ``examples``."""
    rows = examples.sample_rows(count_head_fit_images(examples.labels.task.output_count))
    title = f"{title}fitting the head"
    outputs = trainer.compute_outputs(extract_head_inputs, examples, rows, title)
    trainer.initialize_head(outputs["features"], examples.labels.select_rows(rows))


def train_all[Name](
    runs: Iterable[tuple[Name, TrainingRun]], engine: Engine
) -> Iterator[tuple[Name, Floats | ModelError]]:
    """Train the runs, interleaving as many as the executor's lookahead allows.

    Args:
        runs: Pairs of an identifier and a run. They are consumed lazily.
        engine: Executes the epochs, and caches the results.

    Returns:
        Each identifier with the run's held-out predictions or its error, in order of completion.
    """
    pending = ((name, _train_with_cache(run, engine)) for name, run in runs)
    active: deque[tuple[Name, Generator[None, None, Floats]]] = deque()
    while True:
        next_run = next(pending, None) if len(active) <= engine.executor.lookahead else None
        if next_run:
            active.appendleft(next_run)
        if not active:
            return
        name, steps = active.popleft()
        try:
            failure = capture_model_error(partial(next, steps))
        except StopIteration as stop:
            yield name, stop.value
        else:
            if failure:
                yield name, failure
            else:
                active.append((name, steps))


def _train_with_cache(run: TrainingRun, engine: Engine) -> Generator[None, None, Floats]:
    """Return the held-out predictions. Yield after submitting each epoch, so that runs interleave.

    Checkpoints are large, so they are periodic, and are deleted at the end.
    """
    cache = engine.cache
    checkpoint = None
    if cache:
        key = run.compute_cache_key(engine)
        state_entry = cache.get_entry_path(key, "state")
        result_entry = cache.get_entry_path(key, "result")
        result = cache.load_entry(result_entry, ["predictions"])
        if result:
            return result["predictions"]
        checkpoint = cache.load_entry(state_entry)
    trainer = run.create_trainer(engine, Deadline())
    if checkpoint:
        trainer.load_state(int(checkpoint[_EPOCHS_DONE_KEY]), checkpoint)
    elif run.settings.recipe.fitted_head:
        initialize_head(trainer, run.examples, run.title)
    save_time = time.monotonic()
    while not trainer.is_finished:
        finish_epoch = trainer.start_epoch(run.title)
        yield
        finish_epoch()
        if cache and time.monotonic() - save_time >= _CHECKPOINT_INTERVAL_SECONDS:
            position = {_EPOCHS_DONE_KEY: np.array(trainer.epochs_done)}
            cache.save_entry(state_entry, {**position, **to_arrays(trainer.copy_state())})
            save_time = time.monotonic()
    predictions = trainer.predict(run.held_out, f"{run.title}testing")
    if cache:
        cache.remove_entry(state_entry)
        cache.save_entry(result_entry, {"predictions": predictions})
    return predictions
