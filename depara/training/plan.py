"""Plan a training run: load its model and images, and resolve its settings or resume them."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from depara.core.deadline import Deadline
from depara.core.files import expand_user
from depara.core.model_metadata import Layer, Lineage, merge_lineages
from depara.core.model_spec import RANDOM_WEIGHTS, ModelSpec, model_spec
from depara.engine.predictor import Predictor
from depara.engine.resize_config import resolve_resize_config
from depara.errors import DeparaError, DeparaWarning, UsageError, prefix_model_errors
from depara.fewshot.classifier import select_head_layers
from depara.models.catalog import get_licenses, load_bundled_catalog
from depara.models.heads import get_default_layer
from depara.models.loading import (
    build_untrained_classifier,
    load_classifier,
    load_model,
    open_training_run,
)
from depara.models.traced_model import TracedModel
from depara.options.base import to_flag
from depara.options.training import TrainOptions
from depara.storage.directories import format_stored_model_name
from depara.storage.manifests import Recipe, TrainManifest, TrainSettings
from depara.tasks.labels import Labels
from depara.tasks.metrics import create_uncalibrated_decoding
from depara.tasks.splits import DataSplit, extend_lineage, record_near_duplicates
from depara.training.data import (
    MIN_GROUPS_FOR_FROZEN_HEAD,
    ImageReader,
    TrainingData,
    hash_inputs,
    load_training_data,
)
from depara.training.distillation import Distillation, prepare_distillation
from depara.training.recipes import build_default_recipe, build_student_recipe
from depara_probes import DatasetIndex, ResizeConfig

_HEAD_LAYERS = "standardise", "head"
BACKBONE_PREFIX = "backbone."
"""Starts the names of the backbone's layers in a trained classifier."""


@dataclass(frozen=True)
class BaseNetwork:
    """The backbone that a run starts from, and the provenance that its manifest records."""

    network: TracedModel
    architecture: ModelSpec
    lineage: Lineage
    """The last ancestor is this model itself."""
    default_layer: str
    """The layer for a new linear head."""
    licenses: dict[str, str]
    """The license of the pretrained weights, by model name, if it is known."""
    prefix: str = ""
    """The prefix of the backbone's layer names in reports on a trained classifier."""

    def resolve_layer(self, layer: str) -> str:
        """Resolve a layer name of the backbone, given with or without ``prefix``.

        The layers of a trained classifier's head, which is replaced, resolve to its input.
        """
        if self.prefix and layer in _HEAD_LAYERS:
            return self.default_layer
        return self.network.metadata.find_layer(layer.removeprefix(self.prefix))

    def resolve_layer_weights(self, layer_weights: dict[str, float]) -> dict[str, float]:
        """Resolve the keys of ``layer_weights``, and add the weights of those that coincide."""
        resolved: dict[str, float] = defaultdict(float)
        for layer, weight in layer_weights.items():
            resolved[self.resolve_layer(layer)] += weight
        return dict(resolved)


def load_base_network(spec: ModelSpec) -> BaseNetwork:
    """Load the model ``spec``. For a classifier that ``train`` saved, load only its backbone."""
    network = load_model(spec)
    metadata = network.metadata
    ancestors = (*metadata.lineage.ancestors, metadata.digest)
    lineage = metadata.lineage.model_copy(update={"ancestors": ancestors})
    if not spec.run_directory:
        architecture = replace(spec, model=metadata.model, weights=RANDOM_WEIGHTS, key=None)
        licenses = get_licenses({metadata.model: spec}, load_bundled_catalog())
        return BaseNetwork(network, architecture, lineage, get_default_layer(network), licenses)
    directory, manifest, architecture = open_training_run(spec)
    if spec.weights == RANDOM_WEIGHTS:
        classifier, network = build_untrained_classifier(manifest, architecture)
    else:
        classifier, network = load_classifier(directory, manifest, architecture)
    classifier.requires_grad_(False)
    layers = {name: network.metadata.layers[name] for name in classifier.order}
    candidates = tuple(name for name in network.metadata.candidates if name in layers)
    metadata = network.metadata.model_copy(
        update={"layers": layers, "candidates": candidates or (manifest.layer,)}
    )
    architecture = replace(architecture, weights=RANDOM_WEIGHTS, key=None)
    network = replace(network, metadata=metadata)
    return BaseNetwork(
        network, architecture, lineage, manifest.layer, manifest.licenses, prefix=BACKBONE_PREFIX
    )


@dataclass(frozen=True)
class RunContext:
    """The inputs of a run other than its options. The defaults are those of ``train``."""

    interrupted: TrainManifest | None = None
    """The unfinished run in the output directory."""
    teacher: Predictor | None = None
    teacher_lineage: Lineage = field(default_factory=Lineage)
    """The images behind the backbones of ``teacher``, if its manifest lists only its head's."""
    unlabeled_index: DatasetIndex | None = None
    """The images of ``--probe``, which ``teacher`` labels."""
    deadline: Deadline = field(default_factory=Deadline)
    resize_config: ResizeConfig | None = None
    """Overrides the one that the options and the data would give."""
    is_linear: bool = False
    """Whether the multi-layer head must have a bounded size."""
    layer_weights: dict[str, float] = field(default_factory=dict)
    """Those of a ranking's frozen head. A ranked model always has a frozen candidate, and holds
    out no test images of its own, so that its head has all the labels that the ranking's had."""
    lineage: Lineage = field(default_factory=Lineage)
    """The training images of competing models, so that all have the same validation set."""
    resume_key: str = ""
    """See :attr:`TrainManifest.resume_key`."""


@dataclass(frozen=True)
class TrainingPlan:
    """A loaded model, its images and its settings."""

    spec: ModelSpec
    network: TracedModel
    head_layers: dict[str, Layer]
    """The layers that the multi-layer head may read."""
    layer_weights: dict[str, float]
    """Their weights, or empty if they must still be fitted."""
    has_frozen: bool
    """Whether there is a frozen candidate."""
    data: TrainingData
    manifest: TrainManifest
    """That of the unfinished run, if it is resumed."""
    supervised_recipe: Recipe
    """The recipe for training on the labels alone."""
    distillation: Distillation | None
    chooses_flip: bool
    """Whether ``flip`` must still be decided from the features."""
    deadline: Deadline


def plan_training(options: TrainOptions, split: DataSplit, context: RunContext) -> TrainingPlan:
    """Load the model and the images of a run.

    Raises:
        DeparaError: If ``context.interrupted`` is another run, and ``options.overwrite`` is off.
    """
    grafting = resolve_grafting_settings(options)
    interrupted = context.interrupted
    # A run of an earlier format keeps that version's network, resizing, split and head.
    is_old = interrupted and interrupted.has_earlier_format and not options.overwrite
    old_run = interrupted if is_old else None
    spec = model_spec(options.model)
    if interrupted and not options.overwrite:
        spec = replace(spec, built_as=interrupted.built_as)
    with prefix_model_errors(str(spec.strip_layer_and_name())):
        base = load_base_network(spec)
        metadata = base.network.metadata
        is_version_1 = old_run and old_run.format_version == 1
        default_layer = metadata.candidates[-1] if is_version_1 else base.default_layer
        cut_layer = spec.layer and base.resolve_layer(spec.layer)
        freeze_to = options.freeze_to and base.resolve_layer(options.freeze_to)
        layer_weights = {} if old_run else base.resolve_layer_weights(context.layer_weights)
    pretrained = spec.weights != RANDOM_WEIGHTS
    image_size = metadata.preprocessing.size
    resize_config = _resolve_resize_config(spec, options, split, context, old_run, image_size)
    reader = ImageReader(resize_config, image_size, options.progress, context.deadline)
    is_ranked = bool(layer_weights)
    has_frozen = pretrained or is_ranked
    is_selecting = options.keep == "best" and bool(has_frozen or context.teacher) and not old_run
    data = load_training_data(
        split,
        reader,
        merge_lineages([base.lineage, context.teacher_lineage]) if is_ranked else base.lineage,
        is_selecting=is_selecting,
        requires_test=not is_ranked,
        competitor_lineage=context.lineage if is_ranked else Lineage(),
        resumed=old_run,
    )
    lineage = extend_lineage(base.lineage, data.fitted_sample)
    distillation = None
    if context.teacher:
        data, distillation = prepare_distillation(
            context.teacher, context.unlabeled_index, split, data, reader
        )
        lineage = merge_lineages([lineage, context.teacher_lineage, distillation.lineage])
    fitted_labels = Labels.from_entries(data.fitted_sample.entries, split.task)
    has_frozen &= not fitted_labels.describe_rare_classes(MIN_GROUPS_FOR_FROZEN_HEAD)
    can_select = has_frozen or (distillation and data.validation)
    if is_selecting and has_frozen and data.overlaps_lineage and not data.validation:
        warnings.warn(
            f"{spec} has seen the images that would validate its training, so it stays frozen. "
            "Add images, or give --keep tuned.",
            DeparaWarning,
            stacklevel=1,
        )

    inputs = hash_inputs(base.lineage, data.train.sample.digests, data.train.labels)
    stored_recipe = _get_resumable_recipe(interrupted, inputs, options)
    supervised_recipe = build_default_recipe(
        base.network, options, len(data.train.sample), pretrained=pretrained
    )
    recipe = supervised_recipe
    if distillation:
        recipe = build_student_recipe(
            base.network, options, len(distillation.examples), pretrained=pretrained
        )
    manifest = TrainManifest(
        model=format_stored_model_name(base.architecture, expand_user(options.out)),
        built_as=base.architecture.built_as,
        revision=base.architecture.revision or metadata.revision,
        preprocessing=metadata.preprocessing,
        framing=resize_config,
        **dict(create_uncalibrated_decoding(split.task)),
        layer=cut_layer or default_layer,
        settings=TrainSettings(
            recipe=stored_recipe or recipe,
            freeze_to=freeze_to,
            keep="best" if is_selecting and can_select else "tuned",
            teacher=distillation.digest if distillation else None,
            **grafting,
        ),
        given=tuple(options.get_recipe_overrides()),
        inputs=inputs,
        licenses=base.licenses,
        column_titles=dict(data.full_sample.column_titles),
        is_linear=context.is_linear,
        resume_key=context.resume_key,
        lineage=record_near_duplicates(lineage, data.full_sample.skipped),
    )
    if interrupted and stored_recipe and interrupted.is_same_run(manifest):
        # Test images may have been added since, with near-duplicates that the lineage records.
        lineage = interrupted.lineage if old_run else manifest.lineage
        update = {"is_linear": context.is_linear, "lineage": lineage}
        manifest = interrupted.model_copy(update=update)
        if is_ranked:  # an earlier --time-limit may have shortened the schedule
            epochs = max(stored_recipe.epochs, recipe.epochs)
            manifest = manifest.model_copy(
                update={"settings": manifest.settings.with_recipe(epochs=epochs)}
            )
    elif interrupted and not options.overwrite:
        raise DeparaError(
            f"{options.out} holds an unfinished run with other settings, images or groups. "
            "Repeat its command to resume it, or give another --out, or --overwrite."
        )
    head_layers = layer_weights or select_head_layers(metadata, cut_layer)
    return TrainingPlan(
        spec,
        base.network,
        {name: metadata.layers[name] for name in head_layers},
        layer_weights,
        has_frozen,
        data,
        manifest,
        supervised_recipe,
        distillation,
        chooses_flip=options.flip is None and not stored_recipe,
        deadline=context.deadline,
    )


def _resolve_resize_config(
    spec: ModelSpec,
    options: TrainOptions,
    split: DataSplit,
    context: RunContext,
    old_run: TrainManifest | None,
    image_size: int,
) -> ResizeConfig:
    """Resolve how images are decoded. Explicit options override a stored configuration."""
    stored = old_run or (context.teacher and context.teacher.manifest)
    if context.resize_config and not old_run:
        return context.resize_config.with_min_side(image_size)
    if not stored:
        return resolve_resize_config([spec], options, split.train).with_min_side(image_size)
    resize_config = replace(
        stored.framing,
        fit=options.fit or stored.framing.fit,
        pixel_range=options.parsed_pixel_range or stored.framing.pixel_range,
    )
    return resize_config if old_run else resize_config.with_min_side(image_size)


def _get_resumable_recipe(
    interrupted: TrainManifest | None, inputs_digest: str, options: TrainOptions
) -> Recipe | None:
    """Return the recipe of an interrupted run with the same inputs and explicit options.

    A resumed run keeps its recipe even if the defaults have changed.
    """
    overrides = options.get_recipe_overrides()
    if not (interrupted and interrupted.inputs == inputs_digest):
        return None
    has_same_keys = (
        not options.overwrite if interrupted.given is None else {*interrupted.given} == {*overrides}
    )
    recipe = interrupted.settings.recipe
    return recipe if has_same_keys and overrides.items() <= dict(recipe).items() else None


def resolve_grafting_settings(options: TrainOptions) -> dict[str, Any]:
    """Resolve the grafting fields of :class:`TrainSettings`.

    Raises:
        UsageError: If options conflict, or an explicit option would have no effect.
    """
    is_ring = options.graft > 1
    scion = options.scion or ("external" if is_ring else None)
    if is_ring != (scion == "external"):
        raise UsageError("--scion external needs --graft 2 or more, and the other scions only 1.")
    active_option = "criterion" if is_ring else "threshold" if scion else None
    unused_options = options.explicit_options & {"criterion", "threshold"} - {active_option}
    if unused_options:
        condition = f"on --scion {scion}" if scion else "without grafting"
        raise UsageError(f"{to_flag(min(unused_options))} has no effect {condition}.")
    settings: dict[str, Any] = {"graft": options.graft, "scion": scion}
    if active_option:
        settings[active_option] = getattr(options, active_option)
    return settings
