"""One network with its optimizer: the training step and the evaluation pass on a device."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depara.core.arrays import Floats
from depara.core.deadline import Deadline
from depara.engine.devices import is_out_of_memory, resolve_device, use_deterministic_float32
from depara.engine.preprocessing import InputNormalizer
from depara.errors import ModelError
from depara.models.heads import BATCH_NORM_TYPES, Classifier
from depara.models.traced_model import fork_seeded_rng
from depara.models.winograd import WinogradTrainingMode, is_winograd_faster
from depara.options.base import Precision, Progress
from depara.storage.manifests import Recipe
from depara.tasks import Task
from depara.training.datasets import TrainingSet

_DIVERGED_LOSS = 100  # a uniform prediction over a million classes has a loss of 14
_CUDA_EVALUATION_BATCH_FACTOR = 4  # an evaluation pass keeps no activations for backward
type OptimizerState = dict[int, dict[str, Tensor]]
type OutputFunction = Callable[[Classifier, Tensor], Mapping[str, Tensor]]
"""Maps a classifier and a normalized batch to tensors by name, with a row for each image."""


class DivergedError(ModelError):
    """The loss exceeded the divergence limit, or the weights or outputs are not finite."""


@dataclass(eq=False)
class Learner:
    """A classifier and its training state. Both stay on ``device`` between calls."""

    classifier: Classifier
    normalize: InputNormalizer
    device: str
    precision: Precision
    lr_multipliers: Mapping[str, float]
    """Multipliers of the recipe's ``lr`` by backbone parameter name. The default is 1."""
    deadline: Deadline
    """Checked before each batch."""
    ring_index: int = 0
    """The index in the grafting ring, which also seeds the sample order."""
    epochs_done: int = 0
    loss: float = math.nan
    """The mean training loss of the last epoch."""
    optimizer_state: OptimizerState = field(default_factory=dict)
    """The optimizer's moments by parameter index. It shares its tensors with the optimizer."""
    _optimizer: torch.optim.Optimizer | None = None

    def train_epoch(
        self, examples: TrainingSet, recipe: Recipe, title: str, progress: Progress
    ) -> None:
        """Train for one epoch.

        No step synchronizes with the device. The seed depends only on ``recipe.seed``, the ring
        index and the epoch number, so resumed and distributed runs see the same batches.

        Raises:
            DivergedError: If the mean loss is too large, or a weight is not finite.
        """
        labels = examples.labels
        example_count = len(labels.values)
        spans = _split_batches(example_count, recipe.batch_size)
        seeds = np.random.SeedSequence([recipe.seed, self.ring_index, self.epochs_done])
        with (
            self._enter_device(recipe.batch_size) as device,
            fork_seeded_rng(int(seeds.generate_state(1)[0]), device),
            torch.enable_grad(),
        ):
            self._set_training_mode(recipe)
            if self._optimizer is None:
                self._optimizer = self._build_optimizer(recipe)
            parameters = list(self.classifier.parameters())
            compute_gradients = partial(
                _compute_gradients,
                self.classifier,
                self.normalize,
                parameters,
                labels.task,
                self.precision,
            )
            order = torch.randperm(example_count)
            load_batch = examples.make_batch_loader(order, device, recipe)
            weights = torch.tensor(labels.weights * example_count).float()[order].to(device)
            loss_sum = torch.zeros((), device=device)
            for step, span in enumerate(spans):
                progress(title, step, len(spans))
                self.deadline.check()
                lr_factor = recipe.compute_lr_factor(self.epochs_done + (step + 0.5) / len(spans))
                for group in self._optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * lr_factor
                loss_sum += compute_gradients(*load_batch(span), weights[span])
                self._optimizer.step()
        self.optimizer_state = self._optimizer.state_dict()["state"]
        self.epochs_done += 1
        self.loss = float(loss_sum) / len(spans)
        state = self.classifier.state_dict().values()
        norms = torch._foreach_norm([tensor for tensor in state if tensor.is_floating_point()])
        if not (self.loss < _DIVERGED_LOSS and torch.stack(norms).isfinite().all()):
            raise self._create_divergence_error()

    @torch.no_grad()
    def compute_outputs(
        self,
        function: OutputFunction,
        examples: TrainingSet,
        rows: Tensor,
        batch_size: int,
        title: str,
        progress: Progress,
    ) -> dict[str, Floats]:
        """Apply ``function`` to unaugmented examples in eval mode and float32, as ``predict`` does.

        Args:
            function: Computes a batch's tensors.
            examples: The data set.
            rows: The indices of the examples to evaluate.
            batch_size: The training batch size, which is known to fit in memory.
            title: The step's name in progress updates.
            progress: The progress callback.
        """
        batches = defaultdict(list)
        with self._enter_device(batch_size) as device:
            self.classifier.eval()
            load_inputs = examples.make_input_loader(rows, device)
            factor = _CUDA_EVALUATION_BATCH_FACTOR if device.type == "cuda" else 1
            for span in _split_batches(len(rows), factor * batch_size):
                progress(title, span.start, len(rows))
                self.deadline.check()
                inputs = self.normalize(load_inputs(span))
                with _create_precision_context(device, "float32"):
                    for name, values in function(self.classifier, inputs).items():
                        batches[name].append(values)
            outputs = {name: torch.cat(batches.pop(name)).cpu() for name in list(batches)}
        if not all(values.square().sum().isfinite() for values in outputs.values()):
            raise self._create_divergence_error()
        return {name: values.numpy() for name, values in outputs.items()}

    def reset_optimizer(self, state: OptimizerState) -> None:
        """Discard the optimizer. The next epoch builds another from ``state``."""
        self.optimizer_state = state
        self._optimizer = None
        self.classifier.zero_grad()

    def move_to_cpu(self) -> None:
        """Move the state to the CPU, so that a process without the device can unpickle it."""
        self.reset_optimizer(
            {
                index: {name: moment.cpu() for name, moment in moments.items()}
                for index, moments in self.optimizer_state.items()
            }
        )
        self.classifier.cpu()
        self.normalize.cpu()

    @contextmanager
    def _enter_device(self, batch_size: int) -> Iterator[torch.device]:
        """Move the network to its device, and convert an out-of-memory error to ``ModelError``.

        Unlike extraction, training does not retry: a smaller batch size would change the result.
        """
        device = resolve_device(self.device)
        try:
            if not self._optimizer:  # which holds references to the parameters on the device
                self.normalize.move_with_module(self.classifier, device)
            with use_deterministic_float32(device):
                yield device
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise ModelError(
                f"Out of memory on {device} while training with batch_size={batch_size}. "
                "Reduce the model's size=, or run `depara train` with a smaller --batch-size."
            ) from error

    def _set_training_mode(self, recipe: Recipe) -> None:
        self.classifier.train()
        if recipe.frozen_batch_norm:
            for module in self.classifier.modules():
                if isinstance(module, BATCH_NORM_TYPES):
                    module.eval()

    def _build_optimizer(self, recipe: Recipe) -> torch.optim.Optimizer:
        parameters_by_multiplier = defaultdict(list)
        for name, parameter in self.classifier.backbone.named_parameters():
            if parameter.requires_grad:
                parameters_by_multiplier[self.lr_multipliers.get(name, 1)].append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": parameters, "peak_lr": recipe.lr * multiplier}
            for multiplier, parameters in parameters_by_multiplier.items()
        ]
        head_parameters = list(self.classifier.head.parameters())
        groups.append({"params": head_parameters, "peak_lr": recipe.head_lr})
        options: dict[str, Any] = {"weight_decay": recipe.weight_decay, "fused": True}
        optimizer = (
            torch.optim.AdamW(groups, **options)
            if recipe.optimiser == "adamw"
            else torch.optim.SGD(groups, momentum=0.9, **options)
        )
        optimizer.load_state_dict(optimizer.state_dict() | {"state": self.optimizer_state})
        # Fused kernels pair elements by memory offset, and restored moments are not channels-last.
        for weight, moments in optimizer.state.items():
            for name, moment in moments.items():
                if moment.ndim == 4:
                    moments[name] = torch.empty_like(weight).copy_(moment)
        return optimizer

    def _create_divergence_error(self) -> DivergedError:
        return DivergedError(f"Training diverged in epoch {self.epochs_done}. Reduce --lr.")


def _compute_gradients(
    classifier: Classifier,
    normalize: InputNormalizer,
    parameters: list[torch.nn.Parameter],
    task: Task,
    precision: Precision,
    images: Tensor,
    targets: Tensor,
    weights: Tensor,
) -> Tensor:
    for parameter in parameters:
        parameter.grad = None
    with _create_precision_context(images.device, precision):
        outputs = classifier(normalize(images))
    loss = (task.compute_losses(outputs.float(), targets) * weights).mean()
    torch.autograd.backward(loss)
    return loss.detach()


def _split_batches(example_count: int, batch_size: int) -> list[slice]:
    """Split into near-equal batches, because batch norm fails on a final batch of size 1."""
    step_count = max(1, min(round(example_count / batch_size - 1e-9), example_count // 2))
    bounds = (example_count * step // step_count for step in range(step_count + 1))
    return list(starmap(slice, pairwise(bounds)))


def _create_precision_context(
    device: torch.device, precision: Precision
) -> AbstractContextManager[object]:
    """Return the context for a forward pass: autocast, or Winograd convolutions where faster."""
    if precision == "bfloat16":  # it has float32's range, so the loss needs no scaling
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    if device.type == "cpu" and is_winograd_faster():
        return WinogradTrainingMode()
    return nullcontext()
