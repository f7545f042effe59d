"""Execute a training plan: fit the frozen classifier, train with checkpoints, and keep the best."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from depara.core.arrays import Arrays, Floats
from depara.core.deadline import Deadline
from depara.engine.pipeline import Engine
from depara.errors import DeparaError
from depara.storage.directories import ClassifierWriter, read_tensors
from depara.storage.manifests import CandidateName, EpochResult, TrainManifest
from depara.tasks.evaluation import calibrate_decoding, compute_held_out_metric
from depara.training.candidates import Candidate, CandidateBuilder, select_candidate
from depara.training.data import TrainingData
from depara.training.flip_invariance import is_invariant_under_flips
from depara.training.learner import DivergedError
from depara.training.plan import TrainingPlan
from depara.training.runs import TrainingRun, initialize_head
from depara.training.trainer import format_network_prefix, to_arrays

_MIN_INTERVAL_SECONDS = 10  # an epoch on a GPU can be much shorter than a write

_REFIT_TIME_FACTOR = 1.5  # the time reserved for refitting and saving, relative to the frozen fit's
_STUDENT_TIME_FRACTION = 0.65  # the remainder trains the model without a teacher


class CheckpointWriter:
    """Writes the latest checkpoint while training continues, and on leaving its ``with`` block.

    So an exception, such as Ctrl-C or an expired deadline, loses no completed epoch.

    Args:
        writer: The output directory, or None to discard the checkpoints.
    """

    def __init__(self, writer: ClassifierWriter | None) -> None:
        self._writer = writer
        self._pool = ThreadPoolExecutor(1)
        self._pending: tuple[TrainManifest, Callable[[], Arrays]] | None = None
        self._active_write: Future[None] | None = None
        self._start_time = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._pool:
            self._start_write()
            self._wait_for_write()

    def submit(
        self, manifest: TrainManifest, get_arrays: Callable[[], Arrays], *, is_urgent: bool
    ) -> None:
        """Replace the pending checkpoint, and start writing it if one is due.

        Args:
            manifest: The manifest to write.
            get_arrays: Copies a snapshot of the tensors to the host. It is called in this thread,
                and only if the checkpoint is written.
            is_urgent: Whether to write it even if the previous write was recent.
        """
        self._pending = manifest, get_arrays
        is_idle = not self._active_write or self._active_write.done()
        if is_urgent or (is_idle and time.monotonic() - self._start_time >= _MIN_INTERVAL_SECONDS):
            self._start_write()

    def _start_write(self) -> None:
        pending, self._pending = self._pending, None
        if pending and self._writer:
            manifest, get_arrays = pending
            self._wait_for_write()
            self._start_time = time.monotonic()
            self._active_write = self._pool.submit(self._writer.write, manifest, get_arrays())

    def _wait_for_write(self) -> None:
        """Wait for the active write, and raise its error if it failed."""
        write, self._active_write = self._active_write, None
        if write:
            write.result()


@dataclass(frozen=True)
class TrainingResult:
    """A finished run's candidates, and the one to keep."""

    data: TrainingData
    candidates: list[Candidate]
    """In the order frozen, tuned, student."""
    kept: Candidate
    manifest: TrainManifest
    """Describes ``kept``."""

    def with_candidate(self, name: CandidateName) -> TrainingResult:
        """Return the result that keeps the candidate ``name``."""
        kept = next(candidate for candidate in self.candidates if candidate.name == name)
        return replace(self, kept=kept, manifest=kept.update_manifest(self.manifest))

    def save(self, writer: ClassifierWriter) -> None:
        """Replace the checkpoint with the kept classifier."""
        writer.write(self.manifest, self.kept.to_arrays())


class FineTuning:
    """One model's run. From the frozen fit on, the output directory holds a usable classifier.

    Args:
        plan: The model, images and settings. The run takes ownership of the model.
        engine: Executes the epochs, and reports progress.
        writer: Receives the checkpoints. None disables them.
        title: The prefix of each epoch's progress messages.
    """

    def __init__(
        self, plan: TrainingPlan, engine: Engine, writer: ClassifierWriter | None, title: str = ""
    ) -> None:
        self._title = title
        self._plan = plan
        self._engine = engine
        self._writer = writer
        self._manifest = plan.manifest
        self._frozen: Candidate | None = None
        self._refit_seconds = 0.0
        train = plan.data.train.examples
        examples = plan.distillation.examples if plan.distillation else train
        run = TrainingRun(
            plan.network, plan.manifest.layer, plan.manifest.settings, examples, train
        )
        self._trainer = run.create_trainer(engine, plan.deadline)
        self._builder = CandidateBuilder(
            self._trainer,
            plan.data,
            plan.head_layers,
            plan.manifest.is_linear,
            engine.device,
            plan.deadline,
            plan.layer_weights,
        )

    @torch.inference_mode(False)
    def run(self) -> TrainingResult:
        """Train, or resume training. The caller saves the result.

        Raises:
            DeadlineExceededError: If the plan's deadline expires. Completed epochs are saved.
        """
        plan = self._plan
        trainer = self._trainer
        self._start_from_frozen()
        initial_weights = self._frozen.weights if self._frozen else trainer.copy_weights()
        has_control = bool(plan.distillation) and trainer.settings.keep == "best"
        with CheckpointWriter(self._writer) as checkpoints:
            fraction = _STUDENT_TIME_FRACTION if has_control else 1
            self._train_with_checkpoints(checkpoints, plan.deadline.allocate_fraction(fraction))
            trained = [self._build_candidate("student" if plan.distillation else "tuned")]
        if has_control:
            trained.insert(0, self._train_without_teacher(initial_weights))
        self._engine.progress("choosing the classifier", 0, 0)
        candidates = [self._frozen, *trained] if self._frozen else trained
        is_selecting = self._manifest.settings.keep == "best"
        kept = select_candidate(candidates, plan.data) if is_selecting else trained[-1]
        manifest = kept.update_manifest(self._manifest).model_copy(update={"is_checkpoint": False})
        return TrainingResult(plan.data, candidates, kept, manifest)

    def _start_from_frozen(self) -> None:
        """Fit the frozen classifier and the initial head, and decide on flips."""
        plan = self._plan
        builder = self._builder
        start_time = time.perf_counter()
        if plan.has_frozen:
            self._frozen = builder.fit_frozen()
        elif self._trainer.settings.recipe.fitted_head:
            initialize_head(self._trainer, plan.data.train.examples, "")
        self._refit_seconds = _REFIT_TIME_FACTOR * (time.perf_counter() - start_time)
        if plan.chooses_flip:
            flip = is_invariant_under_flips(
                plan.data.train.examples,
                lambda images: builder.select_layers(
                    builder.extract_features(images, None, "testing flips")
                ),
            )
            self._trainer.settings = self._trainer.settings.with_recipe(flip=flip)
            self._manifest = self._manifest.model_copy(update={"settings": self._trainer.settings})

    def _train_with_checkpoints(self, checkpoints: CheckpointWriter, deadline: Deadline) -> None:
        trainer = self._trainer
        history = self._manifest.history
        if history and self._writer:
            trainer.load_state(len(history), read_tensors(self._writer.directory, self._manifest))
        elif self._frozen and trainer.settings.keep == "best":
            self._submit_checkpoint(checkpoints, None)
        planned_epochs = trainer.settings.recipe.epochs
        while not trainer.is_finished:
            start_time = time.perf_counter()
            try:
                trainer.train_epoch(self._title)
                result, outputs = self._measure_epoch()
            except DivergedError as error:
                if not (self._writer and self._manifest.is_checkpoint):
                    raise
                content = self._manifest.kept == "frozen" and "the frozen classifier"
                raise DeparaError(
                    f"{error} {self._writer.directory} keeps {content or 'the previous epoch'}, "
                    "until you give --overwrite."
                ) from error
            self._fit_epochs_to_deadline(planned_epochs, start_time, deadline)
            update = {"history": (*self._manifest.history, result), "settings": trainer.settings}
            self._manifest = self._manifest.model_copy(update=update)
            self._submit_checkpoint(checkpoints, outputs)

    def _measure_epoch(self) -> tuple[EpochResult, Floats]:
        """Evaluate the linear head on the validation images, or else on the test images."""
        data = self._plan.data
        subset = data.validation or data.test or data.train
        outputs = self._trainer.predict(subset.examples, "validating")
        accuracy = compute_held_out_metric(outputs, subset.labels)
        return EpochResult(loss=self._trainer.loss, accuracy=accuracy), outputs

    def _submit_checkpoint(self, checkpoints: CheckpointWriter, outputs: Floats | None) -> None:
        """Snapshot the training state. ``outputs`` is the result of :meth:`_measure_epoch`.

        Until a choice is made, the directory predicts with the frozen classifier. Where there is no
        choice, it predicts with the network in training.
        """
        trainer = self._trainer
        manifest = self._manifest.model_copy(update={"is_checkpoint": True})
        state = trainer.copy_state() if trainer.epochs_done and self._writer else {}
        frozen_arrays: Arrays = {}
        if self._frozen and trainer.settings.keep == "best":
            manifest = self._frozen.update_manifest(manifest)
            frozen_arrays = self._frozen.to_arrays()
        else:
            state = {key.removeprefix(format_network_prefix(0)): x for key, x in state.items()}
            calibration = self._plan.data.calibration
            if calibration and outputs is not None:
                manifest = calibrate_decoding(manifest, outputs, calibration.labels)
        self._manifest = manifest
        checkpoints.submit(
            manifest, lambda: {**frozen_arrays, **to_arrays(state)}, is_urgent=trainer.is_finished
        )

    def _build_candidate(self, name: CandidateName) -> Candidate:
        """Build the trained network's candidate. It has the frozen one's head, if it competes."""
        builder = self._builder
        if not (self._frozen and self._trainer.settings.keep == "best"):
            return builder.calibrate_linear_head(name)
        return builder.refit_head(name)

    def _train_without_teacher(self, initial_weights: Arrays) -> Candidate:
        """Train the candidate that a student must beat: the same model, on the labels alone."""
        trainer = self._trainer
        recipe = self._plan.supervised_recipe
        settings = trainer.settings.with_recipe(**recipe.model_dump(exclude={"flip"}))
        trainer.restart(initial_weights, settings, self._plan.data.train.examples)
        while not trainer.is_finished:
            start_time = time.perf_counter()
            trainer.train_epoch(f"{self._title}without the teacher, ")
            self._fit_epochs_to_deadline(recipe.epochs, start_time, self._plan.deadline)
        return self._build_candidate("tuned")

    def _fit_epochs_to_deadline(
        self, planned_epochs: int, epoch_start_time: float, deadline: Deadline
    ) -> None:
        """Shorten the schedule to the epochs that fit ``deadline`` at the last epoch's speed."""
        if not deadline.is_set:
            return
        trainer = self._trainer
        epoch_seconds = time.perf_counter() - epoch_start_time
        feasible_count = (deadline.remaining_seconds - self._refit_seconds) // epoch_seconds
        remaining_count = np.clip(feasible_count, 0, planned_epochs - trainer.epochs_done)
        epochs = trainer.epochs_done + int(remaining_count)
        trainer.settings = trainer.settings.with_recipe(epochs=epochs)
