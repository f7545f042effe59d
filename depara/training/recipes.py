"""Default hyperparameters for fine-tuning and training from scratch, and layer-wise rates."""

import math
from statistics import median

from torch import Tensor, nn

from depara.models.heads import BATCH_NORM_TYPES, Classifier
from depara.models.traced_model import TracedModel
from depara.options.training import FINE_TUNING_DEFAULTS, SCRATCH_DEFAULTS, RecipeOptions
from depara.storage.manifests import Recipe

_MAX_SCALE_MULTIPLIER = 8
# Adam's step size is independent of the weight RMS, which differs twentyfold between pretrained
# models, so each _LR_* is a multiple of that RMS. Trainable batch norm tolerates a higher value.
_LR_FROZEN_BN = 0.0015
_LR_TRAINABLE_BN = 0.012
# Early layers are generic and late layers task-specific, so learning rates increase with depth.
_LAYER_DECAY = 0.1
_LR_MIDDLE_LAYER = 0.004
_LR_MIDDLE_LAYER_WITH_LAYER_NORM = 0.002
# At a high learning rate, a ridge-initialized head would fit the data before the backbone adapts.
_FITTED_HEAD_LR = 1e-4
# A head has about 1,000 standardized inputs, and diverges at SGD's standard learning rate.
_HEAD_LR = 2e-3
_MIN_STEPS = 100
_MIN_BATCH_SIZE = 8
_MIN_STUDENT_STEPS = 250
_MAX_STUDENT_EPOCHS = 60
_DECODER_LR = 1e-2
_DECODER_SAMPLE_BUDGET = 1500
_DECODER_EPOCH_RANGE = (10, 100)
_SCRATCH_ADAM_LR = 1e-3
_LAYER_NORMS = nn.LayerNorm, nn.RMSNorm


def compute_median_weight_rms(module: nn.Module) -> float:
    """Compute the median root mean square of the parameters that have 2 or more dimensions."""
    return median(_compute_rms(x) for x in module.parameters() if x.ndim > 1 and x.numel())


def compute_lr_multipliers(classifier: Classifier, recipe: Recipe) -> dict[str, float]:
    """Compute each backbone parameter's multiplier of ``recipe.lr``, by parameter name.

    Multipliers are rounded to powers of 2, which keeps the number of parameter groups small.
    """
    if recipe.layer_decay == 1 and not recipe.scaled_rates:
        return {}
    multipliers = {
        name: recipe.layer_decay ** (0.5 - depth)
        for name, depth in _compute_parameter_depths(classifier).items()
    }
    if recipe.scaled_rates:
        median_rms = compute_median_weight_rms(classifier.backbone)
        for name, weight in classifier.backbone.named_parameters():
            rms = _compute_rms(weight) if weight.ndim > 1 else 0
            if rms:
                multipliers[name] *= min(rms / median_rms, _MAX_SCALE_MULTIPLIER)
    return {name: 2.0 ** round(math.log2(multiplier)) for name, multiplier in multipliers.items()}


def _compute_parameter_depths(classifier: Classifier) -> dict[str, float]:
    """Compute each parameter's relative depth in execution order, from 0 to 1 at the cut layer.

    A parameter outside a leaf module, such as a position embedding, takes the depth of the
    parameter declared before it.
    """
    backbone = classifier.backbone
    calls = classifier.calls
    modules = {
        name: backbone.get_submodule(name) for name in calls[: calls.index(classifier.cut.name) + 1]
    }
    layers = [
        name
        for name, module in modules.items()
        if [*module.parameters()] and not [*module.children()]
    ]
    layer_depths = {name: index / max(1, len(layers) - 1) for index, name in enumerate(layers)}
    depths = {}
    depth = 0.0
    for name, _ in backbone.named_parameters():
        depths[name] = depth = layer_depths.get(name.rpartition(".")[0], depth)
    return depths


def _compute_rms(weight: Tensor) -> float:
    return float(weight.detach().norm()) / math.sqrt(max(1, weight.numel()))  # it may be empty


def build_default_recipe(
    network: TracedModel, options: RecipeOptions, image_count: int, *, pretrained: bool
) -> Recipe:
    """Build the default recipe for a classifier, and apply the user's overrides.

    ``head_lr`` keeps its default ratio to ``lr``.

    Args:
        network: The model to train.
        options: The overrides.
        image_count: The number of training images.
        pretrained: Whether to fine-tune, as opposed to training from scratch.
    """
    defaults = (
        _choose_fine_tuning_defaults(network, image_count)
        if pretrained
        else _choose_scratch_defaults(network)
    )
    defaults["flip"] = True
    overrides = options.get_recipe_overrides()
    default, recipe = (
        Recipe.model_validate(fields) for fields in (overrides | defaults, defaults | overrides)
    )
    return recipe.model_copy(update={"head_lr": default.head_lr * (recipe.lr / default.lr)})


def build_student_recipe(
    network: TracedModel, options: RecipeOptions, image_count: int, *, pretrained: bool
) -> Recipe:
    """Build the recipe for distillation, whose soft targets tolerate more steps than labels do.

    The arguments are those of :func:`build_default_recipe`. ``image_count`` includes the unlabeled
    images.
    """
    recipe = build_default_recipe(network, options, image_count, pretrained=pretrained)
    required_epochs = math.ceil(_MIN_STUDENT_STEPS * recipe.batch_size / image_count)
    epochs = options.epochs or min(max(recipe.epochs, required_epochs), _MAX_STUDENT_EPOCHS)
    return recipe.model_copy(update={"epochs": epochs})


def build_decoder_recipe(options: RecipeOptions, image_count: int) -> Recipe:
    """Build the recipe for a decoder on a frozen layer. Small data sets get more epochs."""
    min_epochs, max_epochs = _DECODER_EPOCH_RANGE
    return Recipe(
        optimiser="adamw",
        epochs=options.epochs
        or min(max(min_epochs, math.ceil(_DECODER_SAMPLE_BUDGET / image_count)), max_epochs),
        batch_size=_MIN_BATCH_SIZE,
        lr=_DECODER_LR,
        head_lr=_DECODER_LR,
        weight_decay=0.05,
        schedule="cosine",
        flip=False,
        seed=options.seed,
    )


def build_dense_recipe(
    network: TracedModel, options: RecipeOptions, image_count: int, *, pretrained: bool
) -> Recipe:
    """Build the recipe for training a backbone and its decoder. Labels flip with their images."""
    relative_lr = _LR_TRAINABLE_BN if _has_module(network, BATCH_NORM_TYPES) else _LR_FROZEN_BN
    lr = relative_lr * compute_median_weight_rms(network.module) if pretrained else _SCRATCH_ADAM_LR
    return build_decoder_recipe(options, image_count).model_copy(update={"lr": lr, "flip": True})


def choose_epochs_and_batch_size(image_count: int) -> dict[str, int]:
    """Choose ``epochs`` and ``batch_size``. Small data sets get smaller batches, more epochs."""
    epochs = FINE_TUNING_DEFAULTS["epochs"]
    max_batch_size = FINE_TUNING_DEFAULTS["batch_size"]
    batch_size = min(max(image_count * epochs // _MIN_STEPS, _MIN_BATCH_SIZE), max_batch_size)
    required_epochs = math.floor(_MIN_STEPS * batch_size / image_count)
    return {"epochs": min(max(required_epochs, epochs), 2 * epochs), "batch_size": batch_size}


def _choose_fine_tuning_defaults(network: TracedModel, image_count: int) -> dict[str, object]:
    """Choose the recipe fields for fine-tuning.

    Batch norm is frozen, because updated statistics would invalidate the ridge-initialized head.
    """
    relative_lr = (
        _LR_MIDDLE_LAYER_WITH_LAYER_NORM if _has_module(network, _LAYER_NORMS) else _LR_MIDDLE_LAYER
    )
    return {
        **choose_epochs_and_batch_size(image_count),
        "optimiser": "adamw",
        "weight_decay": 0.01,
        "lr": float(f"{compute_median_weight_rms(network.module) * relative_lr:.2g}"),
        "head_lr": _FITTED_HEAD_LR,
        "fitted_head": True,
        "frozen_batch_norm": True,
        "scaled_rates": True,
        "layer_decay": _LAYER_DECAY,
    }


def _choose_scratch_defaults(network: TracedModel) -> dict[str, object]:
    if _has_module(network, _LAYER_NORMS):
        optimizer_settings = {
            "optimiser": "adamw",
            "lr": 5e-4,
            "head_lr": 5e-4,
            "weight_decay": 0.05,
        }
    else:
        optimizer_settings = {
            "optimiser": "sgd",
            "lr": 0.05,
            "head_lr": _HEAD_LR,
            "weight_decay": 5e-4,
        }
    return {**SCRATCH_DEFAULTS, **optimizer_settings}


def _has_module(network: TracedModel, module_types: tuple[type[nn.Module], ...]) -> bool:
    return any(isinstance(module, module_types) for module in network.module.modules())
