"""Train a decoder on each layer of a frozen network, extracting the feature grids only once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from depara.core.arrays import Floats, Pixels
from depara.core.model_metadata import Layer
from depara.engine.devices import copy_to_device, inspect_hardware, resolve_device
from depara.engine.executors import SerialExecutor
from depara.engine.extraction import enter_model_context
from depara.engine.features import FeatureExtractor
from depara.engine.precision import apply_precision
from depara.engine.preprocessing import InputNormalizer
from depara.models.heads import MIN_DECODER_GRID_SIZE, Classifier, Decoder, to_decoder_grid
from depara.models.hooks import capture_outputs
from depara.models.traced_model import TracedModel, fork_seeded_rng
from depara.options.base import PrecisionChoice, Progress
from depara.storage.manifests import Recipe, TrainSettings
from depara.tasks.dense import compute_position_features, make_grid_coordinates
from depara.tasks.labels import Labels
from depara.training.datasets import BatchLoader, ImageDataset, gather_targets
from depara.training.trainer import Trainer

_NOISE_CHANNELS = 16
_MAX_GRID_BYTES = 1.5e9  # for the layers that share one forward pass


@dataclass(frozen=True)
class DecoderTraining:
    """The data and settings for training and testing decoders."""

    examples: ImageDataset
    held_out: ImageDataset
    recipe: Recipe
    device: str
    precision: PrecisionChoice
    """The frozen network's precision. A decoder is small, so "auto" means float32 for it."""

    def train_and_score(
        self, layer: Layer, grids: Tensor, title: str, progress: Progress
    ) -> Floats:
        """Train a decoder, and return each held-out image's score.

        Args:
            layer: The layer that ``grids`` was extracted from.
            grids: Feature maps of the training images, then of the held-out images: (n, size, size,
                channels).
            title: The prefix of progress titles.
            progress: The progress callback.
        """
        labels = self.examples.labels
        test_labels = self.held_out.labels
        train = _GridDataset(grids[: len(labels.values)], labels)
        test = _GridDataset(grids[len(labels.values) :], test_labels)
        trainer = Trainer(
            _DecoderOnlyClassifier(layer, labels.task.output_count),
            _IdentityNormalize(),
            TrainSettings(recipe=self.recipe),
            train,
            SerialExecutor(progress),
            device=self.device,
            precision="float32" if self.precision == "auto" else self.precision,
        )
        while not trainer.is_finished:
            trainer.train_epoch(title)
        outputs = trainer.predict(test, f"{title}testing")
        return test_labels.task.compute_image_scores(outputs, test_labels.values)


@dataclass(frozen=True)
class FrozenLayersTask:
    """The layers to train decoders on. The task takes ownership of ``network``."""

    network: TracedModel
    layers: Sequence[str]
    training: DecoderTraining
    title: str = ""


def train_decoders(task: FrozenLayersTask, progress: Progress) -> dict[str, Floats]:
    """Train a decoder on each layer, and return the held-out images' scores by layer name."""
    training = task.training
    metadata = task.network.metadata
    scores = {}
    for name in task.layers:
        metadata.layers[name].require_grid()
    device = resolve_device(training.device)
    pixels = [*training.examples.pixels]
    pixels += [*training.held_out.pixels]
    precision = inspect_hardware(device).resolve_inference_precision(training.precision, metadata)
    with enter_model_context(device):
        extractor = FeatureExtractor.from_model(task.network, task.layers, device, progress)
        extractor = apply_precision(extractor, metadata, precision)
    for layers in _group_layers_by_memory(extractor.layers, len(pixels)):
        with enter_model_context(device):  # excludes training: autocast would cache stale weights
            grids = _extract_grids(replace(extractor, layers=layers), pixels, f"{task.title}grids")
        for name, layer in layers.items():
            title = f"{task.title}decoder on {name}, "
            scores[name] = training.train_and_score(layer, grids.pop(name), title, progress)
    return scores


def train_chance_decoder(training: DecoderTraining, progress: Progress) -> Floats:
    """Score the chance baseline: a decoder whose inputs are only cell positions and noise.

    Without noise it would make the same prediction for every image, so its variance would not
    average out.
    """
    cells = torch.tensor(
        compute_position_features(make_grid_coordinates(MIN_DECODER_GRID_SIZE))
    ).view(MIN_DECODER_GRID_SIZE, MIN_DECODER_GRID_SIZE, -1)
    image_count = len(training.examples.pixels) + len(training.held_out.pixels)
    with fork_seeded_rng(0):
        noise = torch.randn(
            image_count, MIN_DECODER_GRID_SIZE, MIN_DECODER_GRID_SIZE, _NOISE_CHANNELS
        )
    grids = torch.cat([cells.expand(image_count, -1, -1, -1), noise], dim=-1)
    layer = Layer(name="", shape=grids.shape[1:], layout="channels-last", parameters=0, macs=0)
    return training.train_and_score(layer, grids, "chance: ", progress)


def _group_layers_by_memory(
    layers: dict[str, Layer], image_count: int
) -> Iterator[dict[str, Layer]]:
    """Group the layers into forward passes whose bfloat16 grids fit in ``_MAX_GRID_BYTES``."""
    group: dict[str, Layer] = {}
    for name, layer in layers.items():
        value_count = sum(np.prod(member.shape) for member in (*group.values(), layer))
        if group and 2 * image_count * value_count > _MAX_GRID_BYTES:
            yield group
            group = {}
        group[name] = layer
    yield group


@torch.no_grad()
def _extract_grids(
    extractor: FeatureExtractor, pixels: Sequence[Pixels], title: str
) -> dict[str, Tensor]:
    def read_grid(name: str, output: Tensor) -> Tensor:
        return to_decoder_grid(output, extractor.layers[name]).permute(0, 2, 3, 1).bfloat16()

    def extract_batch(_: slice, images: Tensor) -> dict[str, Tensor]:
        return capture_outputs(
            extractor.module, extractor.normalize(images), extractor.layers, read_grid
        )

    return extractor.collect_batches(title, pixels, extract_batch)


@dataclass(frozen=True)
class _GridDataset:
    """Precomputed feature grids. They are not flip-equivariant, so they are not augmented."""

    grids: Tensor
    labels: Labels

    def make_input_loader(self, order: Tensor, device: torch.device) -> Callable[[slice], Tensor]:
        return lambda span: (
            copy_to_device(self.grids[order[span]], device).float().permute(0, 3, 1, 2)
        )

    def make_batch_loader(self, order: Tensor, device: torch.device, recipe: Recipe) -> BatchLoader:
        load_inputs = self.make_input_loader(order, device)
        targets = gather_targets(self.labels, order, device)
        return lambda span: (load_inputs(span), targets[span])


class _DecoderOnlyClassifier(Classifier):
    def __init__(self, layer: Layer, outputs: int) -> None:
        nn.Module.__init__(self)
        self.backbone = nn.Identity()
        self.frozen = []
        with fork_seeded_rng(0):
            self.add_module("head", Decoder([layer], outputs))

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.head(images)
        return outputs


class _IdentityNormalize(InputNormalizer):
    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.channels_last = True

    def forward(self, images: Tensor) -> Tensor:
        return self._apply_memory_format(images)
