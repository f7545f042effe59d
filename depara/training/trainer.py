"""The trainer, which owns a run's networks, optimizers and training set."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from depara.core.arrays import Arrays, Floats, Integers
from depara.core.deadline import Deadline
from depara.engine.executors import Executor
from depara.engine.preprocessing import InputNormalizer
from depara.models.checkpoints import load_weights
from depara.models.heads import Classifier
from depara.options.base import Precision, Progress
from depara.storage.manifests import TRAINING_STATE_PREFIX, Recipe, TrainSettings
from depara.tasks.labels import Labels
from depara.training.datasets import TrainingSet
from depara.training.grafting import apply_grafting, scale_ring_recipe
from depara.training.learner import Learner, OptimizerState, OutputFunction
from depara.training.recipes import compute_lr_multipliers

type Tensors = dict[str, Tensor]
_STD_FLOOR = 0.1  # fraction of the mean std, so that near-constant units are not amplified
# Relative to the number of features. A head that fits its images closely leaves no gradient.
_RIDGE_PENALTIES = np.logspace(-1, 1, 5)


class Trainer:
    """Trains a classifier one epoch at a time, in this process or on workers.

    With ``settings.graft`` = K, it trains K copies, and grafts them at the end of each epoch. All
    methods other than training refer to the first.

    Args:
        classifier: The network, which the trainer takes ownership of.
        normalize: Normalizes the inputs.
        settings: The recipe, and any grafting. ``epochs`` and ``flip`` may be replaced before the
            first epoch.
        examples: The training set.
        executor: Runs each epoch and each evaluation pass.
        device: The name of the device, as resolved where ``executor`` runs tasks.
        precision: The precision of the training steps.
        deadline: Checked before each batch.
    """

    def __init__(
        self,
        classifier: Classifier,
        normalize: InputNormalizer,
        settings: TrainSettings,
        examples: TrainingSet,
        executor: Executor,
        *,
        device: str,
        precision: Precision,
        deadline: Deadline = Deadline(),  # noqa: B008 (it is frozen)
    ) -> None:
        self.settings = settings
        self.examples = examples
        self._executor = executor
        self._shared_sets: dict[int, tuple[TrainingSet, Callable[[], TrainingSet]]] = {}
        multipliers = compute_lr_multipliers(classifier, settings.recipe)
        self._learners = [Learner(classifier, normalize, device, precision, multipliers, deadline)]

    @property
    def classifier(self) -> Classifier:
        """The first network."""
        return self._learners[0].classifier

    @property
    def epochs_done(self) -> int:
        """The number of completed epochs."""
        return self._learners[0].epochs_done

    @property
    def loss(self) -> float:
        """The first network's mean training loss in the last epoch."""
        return self._learners[0].loss

    @property
    def is_finished(self) -> bool:
        """Whether every epoch is done."""
        return self.epochs_done == self.settings.recipe.epochs

    def train_epoch(self, title: str = "") -> None:
        """Train for one epoch. ``title`` prefixes the progress messages."""
        self.start_epoch(title)()

    def start_epoch(self, title: str = "") -> Callable[[], None]:
        """Submit the next epoch to the executor, and return a function that completes it."""
        self._fill_ring()
        recipe = self.settings.recipe
        title = f"{title}epoch {self.epochs_done + 1}/{recipe.epochs}"
        waits = [
            self._executor.start(
                _run_epoch,
                _EpochTask(
                    learner,
                    self._share_dataset(self.examples),
                    scale_ring_recipe(recipe, learner.ring_index, self.settings.graft),
                    title,
                    self._executor.is_remote,
                ),
            )
            for learner in self._learners
        ]

        def finish_epoch() -> None:
            self._learners = [wait() for wait in waits]
            networks = [learner.classifier for learner in self._learners]
            apply_grafting(networks, self.settings, self.epochs_done)

        return finish_epoch

    def predict(self, examples: TrainingSet, title: str = "testing") -> Floats:
        """Compute the classifier's outputs for ``examples``: (n, outputs)."""
        return self.compute_outputs(_compute_head_outputs, examples, None, title)["outputs"]

    def compute_outputs(
        self, function: OutputFunction, examples: TrainingSet, rows: Integers | None, title: str
    ) -> dict[str, Floats]:
        """Apply ``function`` to ``examples`` in eval mode, and concatenate its results by name.

        Args:
            function: Computes a batch's tensors. It must be picklable.
            examples: The data set.
            rows: The indices of the examples to evaluate, or None for all.
            title: The step's name in progress updates.
        """
        indices = torch.arange(len(examples.labels.values)) if rows is None else torch.tensor(rows)
        task = _EvaluationTask(
            self._learners[0],
            function,
            self._share_dataset(examples),
            indices,
            self.settings.recipe.batch_size,
            title,
        )
        return self._executor.start(_run_evaluation, task)()

    @torch.no_grad()
    def initialize_head(self, features: Floats, labels: Labels) -> None:
        """Fit the linear head and its standardization by ridge regression.

        Args:
            features: The head's inputs for some training images: (n, d).
            labels: The labels of those images.
        """
        from sklearn.linear_model import RidgeCV  # slow to import, and unused from scratch

        features = features.astype(float)
        center = features.mean(axis=0)
        std = features.std(axis=0)
        std += _STD_FLOOR * std.mean() or 1
        ridge = RidgeCV(alphas=_RIDGE_PENALTIES * features.shape[1]).fit(
            (features - center) / std,
            labels.image_task.compute_head_targets(labels.values),
            sample_weight=labels.weights * len(features),
        )
        values = {
            "standardise.running_mean": center,
            "standardise.running_var": std**2,
            "head.weight": ridge.coef_,
            "head.bias": ridge.intercept_,
        }
        state = self.classifier.state_dict()
        for key, array in values.items():
            state[key].copy_(torch.tensor(array, dtype=torch.float32).view_as(state[key]))

    def copy_weights(self) -> Arrays:
        """Copy the first network's state dict to the host."""
        state = self.classifier.state_dict()
        return {key: tensor.to("cpu", copy=True).numpy() for key, tensor in state.items()}

    def copy_state(self) -> Tensors:
        """Copy the tensors that :meth:`load_state` needs, on the device that holds them.

        After the last epoch, that is only the first network. Every key starts with
        ``TRAINING_STATE_PREFIX``.
        """
        tensors: Tensors = {}
        for learner in self._learners[:1] if self.is_finished else self._learners:
            prefix = format_network_prefix(learner.ring_index)
            tensors |= {prefix + key: x for key, x in learner.classifier.state_dict().items()}
            if not self.is_finished:
                for index, moments in learner.optimizer_state.items():
                    prefix = f"{_format_optimizer_prefix(learner.ring_index)}{index}."
                    tensors |= {prefix + name: moment for name, moment in moments.items()}
        return {key: tensor.clone() for key, tensor in tensors.items()}

    def load_state(self, epochs_done: int, arrays: Arrays) -> None:
        """Restore the state after ``epochs_done`` epochs from the result of :meth:`copy_state`.

        The first network's keys may lack their prefix, as in a directory that predicts with it.
        """
        self._fill_ring()
        for learner in self._learners:
            weights = _select_by_prefix(arrays, format_network_prefix(learner.ring_index))
            load_weights(learner.classifier, weights or _select_by_prefix(arrays, ""))
            learner.classifier.train()  # clears eval-mode caches of the previous weights
            state: OptimizerState = defaultdict(dict)
            moments = _select_by_prefix(arrays, _format_optimizer_prefix(learner.ring_index))
            for key, moment in moments.items():
                index, _, name = key.partition(".")
                state[int(index)][name] = moment
            learner.reset_optimizer(dict(state))
            learner.epochs_done = epochs_done

    def restart(self, weights: Arrays, settings: TrainSettings, examples: TrainingSet) -> None:
        """Begin another run of the same architecture, from ``weights``."""
        learner = self._learners[0]
        load_weights(learner.classifier, _select_by_prefix(weights, ""))
        learner.classifier.train()  # clears eval-mode caches of the previous weights
        learner.reset_optimizer({})
        multipliers = compute_lr_multipliers(learner.classifier, settings.recipe)
        self._learners = [replace(learner, lr_multipliers=multipliers, epochs_done=0)]
        self.settings = settings
        self.examples = examples

    def _fill_ring(self) -> None:
        first = self._learners[0]
        for ring_index in range(len(self._learners), self.settings.graft):
            network = copy.deepcopy(first.classifier)
            self._learners.append(replace(first, classifier=network, ring_index=ring_index))

    def _share_dataset(self, examples: TrainingSet) -> Callable[[], TrainingSet]:
        """Return a handle of ``examples``, which reach a cluster's object store only once."""
        if id(examples) not in self._shared_sets:  # the reference keeps the id from being reused
            self._shared_sets[id(examples)] = examples, self._executor.share(examples)
        return self._shared_sets[id(examples)][1]


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """Convert tensors on any device to NumPy arrays."""
    return {key: tensor.cpu().numpy() for key, tensor in tensors.items()}


def format_network_prefix(ring_index: int) -> str:
    """Format the key prefix of a network in a saved training state."""
    return f"{TRAINING_STATE_PREFIX}network{ring_index}."


def _format_optimizer_prefix(ring_index: int) -> str:
    """Format the key prefix of an optimizer's state. Its spelling is part of the stored format."""
    return f"{TRAINING_STATE_PREFIX}optimiser{ring_index}."


def _select_by_prefix(arrays: Arrays, prefix: str) -> Tensors:
    keys = (key for key in arrays if key.startswith(prefix))
    return {key.removeprefix(prefix): torch.from_numpy(arrays[key]) for key in keys}


@dataclass(frozen=True)
class _EpochTask:
    learner: Learner
    get_examples: Callable[[], TrainingSet]
    recipe: Recipe
    title: str
    is_remote: bool


@dataclass(frozen=True)
class _EvaluationTask:
    learner: Learner
    function: OutputFunction
    get_examples: Callable[[], TrainingSet]
    rows: Tensor
    batch_size: int
    title: str


def _run_epoch(task: _EpochTask, progress: Progress) -> Learner:
    task.learner.train_epoch(task.get_examples(), task.recipe, task.title, progress)
    if task.is_remote:
        task.learner.move_to_cpu()
    return task.learner


def _run_evaluation(task: _EvaluationTask, progress: Progress) -> dict[str, Floats]:
    return task.learner.compute_outputs(
        task.function, task.get_examples(), task.rows, task.batch_size, task.title, progress
    )


def _compute_head_outputs(classifier: Classifier, images: Tensor) -> Tensors:
    return {"outputs": classifier(images)}


def extract_head_inputs(classifier: Classifier, images: Tensor) -> Tensors:
    """An :data:`OutputFunction` that returns the linear head's inputs, as ``"features"``."""
    return {"features": classifier.extract_features(images).clone()}
