"""The public functions. Their docstrings are also the help of the commands.

Each imports its implementation on first call, so that ``--help`` does not import torch.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from depara.options.base import Progress, ignore_progress
from depara.options.commands import (
    BuildGraphOptions,
    ExtractFeaturesOptions,
    FiltersOptions,
    InspectOptions,
    LayersOptions,
    ListModelsOptions,
    SimilarityOptions,
    VerifyOptions,
)
from depara.options.decorators import convert_error_flags, document_options, expand_options
from depara.options.deployment import (
    CheckOptions,
    EncoderOptions,
    EvaluateOptions,
    ExportOptions,
    PredictOptions,
)
from depara.options.ranking import RankModelsOptions, SelectLayerOptions
from depara.options.training import FewShotOptions, TrainOptions

if TYPE_CHECKING:
    import torch

    from depara.commands.check import CheckReport
    from depara.commands.evaluate import EvaluationReport
    from depara.commands.filters import FiltersReport
    from depara.commands.inspect_data import InspectReport
    from depara.commands.layers import LayersReport
    from depara.commands.models import ModelsReport
    from depara.commands.predict import PredictReport
    from depara.commands.similarity import SimilarityReport
    from depara.commands.verify_report import VerifyReport
    from depara.core.arrays import Floats
    from depara.core.model_spec import ModelLike
    from depara.exporting.encoder import Encoder
    from depara.exporting.report import ExportReport
    from depara.fewshot.report import FewShotReport
    from depara.ranking.report import RankingReport
    from depara.scores.graph import Graph
    from depara.training.report import TrainReport
    from depara_probes import PixelRange, Source


@expand_options(InspectOptions)
def inspect_data(options: InspectOptions) -> InspectReport:
    """How would depara read this data, and what is wrong with it?

    Shows the task, classes, splits, groups and image sizes, and lists duplicates, label conflicts,
    unreadable images and unclaimed files. It decodes every image, and loads no model.

    Example:
        >>> depara.inspect_data("birds/").data.classes
        {'robin': 7, 'wren': 7}
    """
    from depara.commands.inspect_data import inspect_data

    return inspect_data(options)


@expand_options(ListModelsOptions)
def list_models(options: ListModelsOptions) -> ModelsReport:
    """Which pretrained models are there, and at what cost?

    Lists timm's models with their size, accuracy and license. Nothing is downloaded.

    Example:
        >>> depara.list_models(["resnet*"], max_params="6M").models[0].name
        'resnet10t.c3_in1k'
    """
    from depara.commands.models import list_models

    return list_models(options)


@expand_options(RankModelsOptions)
def rank_models(options: RankModelsOptions) -> RankingReport:
    """Which model should I start from?

    Ranks pretrained models by the accuracy of the classifier that each gives on your labeled
    images (--target-data), and saves the best with --out. Without labels, it compares them with a
    model that does your task (--target), or else with DINOv2.

    Example:
        >>> report = depara.rank_models(["resnet18", "efficientnet_b0"], target_data="birds/")
        >>> table = report.to_pandas()
    """
    from depara.ranking.rank import rank_models

    return rank_models(options)


@expand_options(SelectLayerOptions)
def select_layer(options: SelectLayerOptions) -> RankingReport:
    """Which layer of this model should I use?

    Ranks the layers at which one model can be cut. Describe your task by labeled images
    (--target-data), or by a model that already does it (--target). With neither, the layers are
    compared with DINOv2, a general-purpose encoder.

    Example:
        >>> report = depara.select_layer("resnet18", target_data="birds/")
        >>> best = report.ranking[0].layer
    """
    from depara.ranking.rank import select_layer

    return select_layer(options)


@expand_options(LayersOptions)
def list_layers(options: LayersOptions) -> LayersReport:
    """Which layers can be chosen, with what shapes?

    Example:
        >>> depara.list_layers("resnet18").layers[-1].shape
        (512, 7, 7)
    """
    from depara.commands.layers import list_layers

    return list_layers(options)


@expand_options(SimilarityOptions)
def similarity(options: SimilarityOptions) -> SimilarityReport:
    """How do these models relate to each other?

    Scores every pair of models on the same images, and clusters them into a dendrogram.

    Example:
        >>> report = depara.similarity(["resnet18", "efficientnet_b0"], probe="birds/")
        >>> report.to_pandas().shape
        (2, 2)
    """
    from depara.commands.similarity import compute_similarity

    return compute_similarity(options)


@expand_options(BuildGraphOptions)
def build_graph(options: BuildGraphOptions) -> Graph:
    """Build a model's attribution graph on probe images, at its ``layer=`` or its encoder's output.

    Example:
        >>> depara.build_graph("resnet18,layer=layer3", probe="birds/", images=8).edges.shape
        (8, 8)
    """
    from depara.commands.similarity import build_graph

    return build_graph(options)


@expand_options(VerifyOptions)
def verify(options: VerifyOptions) -> VerifyReport:
    """Did the ranking match real transfer accuracy?

    Trains and tests each candidate of a ranking, on images that the ranking did not see. Repeat
    the call to resume a run that was stopped.

    Example:
        >>> ranking = depara.select_layer("resnet18", target_data="birds/", images=6)
        >>> regret = depara.verify(ranking, "birds/").agreement.regret
    """
    from depara.commands.verify import run_verification

    return run_verification(options)


@expand_options(CheckOptions)
def check(options: CheckOptions) -> CheckReport:
    """Should this CI job fail?

    Tests a classifier's evaluation, or a ranking, against conditions. The command exits with 3 if
    one is not met. A ranking in which a model failed never passes.

    Example:
        >>> ranking = depara.select_layer("resnet18", target_data="birds/")
        >>> depara.check(ranking, min_score=0.5).passed
        True
    """
    from depara.commands.check import run_check

    return run_check(options)


@expand_options(EncoderOptions)
def load_encoder(options: EncoderOptions) -> Encoder:
    """Load a model truncated at a layer, with its preprocessing, as a plain ``nn.Module``.

    It is a copy, on the CPU, in eval mode and frozen. It takes float RGB images of any size,
    from 0 to 1 or to ``pixel_range``.

    Example:
        >>> encoder = depara.load_encoder("resnet18", "layer3")
        >>> encoder(torch.rand(2, 3, 480, 640)).shape
        torch.Size([2, 256, 14, 14])
    """
    from depara.exporting.export import load_encoder

    return load_encoder(options)


@expand_options(ExtractFeaturesOptions)
def extract_features(options: ExtractFeaturesOptions) -> Floats:
    """Compute a layer's pooled features, as a ranking scores them, with a row for each image.

    Images are decoded and run in batches. An unreadable image raises an error.

    Example:
        >>> depara.extract_features("resnet18,layer=layer3", "birds/").shape
        (14, 256)
    """
    from depara.commands.features import extract_features

    return extract_features(options)


@expand_options(ExportOptions)
def export(options: ExportOptions) -> ExportReport:
    """Give me a file to deploy.

    Writes a saved classifier, or a model cut at its layer=, with its preprocessing.

    Example:
        >>> depara.export("resnet18,layer=layer1", "encoder.pt2").layer.shape
        (64, 56, 56)
    """
    from depara.exporting.export import export

    return export(options)


@expand_options(FewShotOptions)
def few_shot(options: FewShotOptions) -> FewShotReport:
    """Give me a classifier from a few images, without training.

    Fits a head on the frozen model, measures it on held-out images, and saves it in a directory.
    It also supports regression and multi-label classification.

    Example:
        >>> accuracy = depara.few_shot("resnet18", "birds/", "runs/quick").accuracy
    """
    from depara.fewshot.fit import run_few_shot

    return run_few_shot(options)


@expand_options(TrainOptions)
def train(options: TrainOptions) -> TrainReport:
    """Fine-tune a model on my images.

    Fits the frozen classifier, trains the model, and saves whichever is better on validation
    images. With weights=random it trains from scratch, and with --teacher it distills a saved
    classifier. Repeat the call to resume a run that was stopped.

    Example:
        >>> report = depara.train("resnet18", "birds/", "runs/tuned", freeze_to="layer3", epochs=2)
        >>> len(report.history)
        2
    """
    from depara.training.train import run_training

    return run_training(options)


@expand_options(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluationReport:
    """How good is this classifier, and where does it go wrong?

    Tests a saved classifier. Its training images and their near-duplicates are excluded.

    Example:
        >>> _ = depara.train("resnet18,size=64", "birds/", "runs/birds", epochs=1)
        >>> depara.evaluate("runs/birds", "birds/").classes
        ('robin', 'wren')
    """
    from depara.commands.evaluate import evaluate

    return evaluate(options)


@document_options(FiltersOptions)
def filters(*models: ModelLike) -> FiltersReport:
    """How many of a model's filters are dead?

    Gives each convolution's entropy and its fraction of filters that are nearly zero.

    Example:
        >>> depara.filters("resnet18").models[0].filters
        4800
    """
    from depara.commands.filters import inspect_filters

    return inspect_filters(FiltersOptions(models))


@document_options(PredictOptions)
def predict(
    folder: str | Path,
    *images: Source,
    model: ModelLike | None = None,
    pixel_range: PixelRange | str | None = None,
    device: str | torch.device = PredictOptions.device,
    progress: Progress = ignore_progress,
) -> PredictReport:
    """Label new images with my classifier.

    Applies a saved classifier, and gives calibrated probabilities or, for
    regression, intervals. A file that cannot be read is named and skipped.

    Example:
        >>> _ = depara.few_shot("resnet18", "birds/", "runs/birds")
        >>> depara.predict("runs/birds", "birds/wren/").predictions[0].label
        'wren'
    """
    from depara.commands.predict import merge_reports

    batch_reports = predict_in_parts(
        folder, *images, model=model, pixel_range=pixel_range, device=device, progress=progress
    )
    return merge_reports(list(batch_reports))


@document_options(PredictOptions)
def predict_in_parts(
    folder: str | Path,
    *images: Source,
    model: ModelLike | None = None,
    pixel_range: PixelRange | str | None = None,
    device: str | torch.device = PredictOptions.device,
    progress: Progress = ignore_progress,
) -> Iterator[PredictReport]:
    """Predict like ``predict``, but yield one report per batch of a few hundred images.

    Example:
        >>> _ = depara.few_shot("resnet18", "birds/", "runs/birds")
        >>> for part in depara.predict_in_parts("runs/birds", "birds/"):
        ...     table = part.to_pandas()
    """
    from depara.commands.predict import predict_in_parts

    with convert_error_flags(PredictOptions):
        yield from predict_in_parts(
            PredictOptions(
                folder,
                images,
                model=model,
                pixel_range=pixel_range,
                device=device,
                progress=progress,
            )
        )
