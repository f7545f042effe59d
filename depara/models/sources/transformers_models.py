"""Build the image encoder of a transformers model, and match its image processor."""

import inspect
from annotationlib import Format
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.utils import logging

from depara.core.model_metadata import LibraryCall, Preprocessing
from depara.core.model_spec import Channels, ModelSpec
from depara.errors import ModelError, format_truncated_list, summarize_error
from depara.models.base import CHANNEL_ORDER_BUFFER, Branch, BuiltModel, register_input_transform
from depara.models.checkpoint_reader import read_checkpoint
from depara.models.conversions import rename_saved_key
from depara.models.downloads import (
    ADAPTER_CONFIG_FILENAME,
    CONFIG_FILENAME,
    PROCESSOR_FILENAMES,
    find_file,
    list_weight_files,
    read_json,
)
from depara.models.legacy import get_build_rules
from depara.models.sources.adapters import merge_adapter

# Black and the primaries give each channel's order, offset and scale. The others verify the fit.
_TEST_COLORS = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (200, 90, 30), (20, 130, 240)]
_PIXEL_TOLERANCE = 0.002  # on pixel values in 0..1
_DEFAULT_IMAGE_SIZE = Preprocessing().size
# The image encoder's path in CLIP, and in DETR under two releases of transformers.
_IMAGE_ENCODER_PATHS = ("vision_model", "backbone.model", "backbone.conv_encoder.model")


def match_image_processor(
    module: nn.Module, spec: ModelSpec, directory: Path, config: Any, *, is_backbone: bool
) -> Preprocessing:
    """Derive the size, mean and std from a model's image processor.

    Args:
        module: Receives an input transform for any step that the mean and std cannot express.
        spec: Supplies the mean and std if the model has no processor config.
        directory: The model's directory.
        config: The transformers config of the image encoder.
        is_backbone: Limit the size to the default, since a detector's 800 pixels only serve its
            boxes.
    """
    processor_config = _read_processor_config(directory)
    mean = spec.mean
    std = spec.std
    if processor_config:
        mean, std = _measure_normalization(_load_processor(directory, processor_config), module)
    if mean is None or std is None:
        raise ModelError(
            "The model has no preprocessor_config.json with its normalization, and a wrong "
            "normalization reduces accuracy. Give mean= and std=."
        )
    size = processor_config.get("crop_size" if processor_config.get("do_center_crop") else "size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    size = size or getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
    size = size if isinstance(size, int) else min(size)
    if "detr" in str(processor_config.get("image_processor_type")).lower():
        size = _DEFAULT_IMAGE_SIZE
    return Preprocessing(
        size=min(size, _DEFAULT_IMAGE_SIZE) if is_backbone else size, mean=mean, std=std
    )


def _read_processor_config(directory: Path) -> dict[str, Any]:
    path = find_file(directory, PROCESSOR_FILENAMES)
    if path is None:
        return {}
    content = read_json(path)
    return content if path.name == PROCESSOR_FILENAMES[0] else content.get("image_processor", {})


def _load_processor(directory: Path, processor_config: dict[str, Any]) -> Any:
    auto: Any = transformers.AutoImageProcessor
    try:
        processor = auto.from_pretrained(directory, trust_remote_code=False)
    except (ValueError, ImportError) as error:
        if (
            not {"image_processor_type", "feature_extractor_type", "auto_map"}
            & processor_config.keys()
        ):
            return transformers.ViTImageProcessor(
                **processor_config
            )  # resize, rescale and normalize
        raise ModelError(
            "The image processor cannot be loaded "
            f"({summarize_error(error, 120)}), and depara never "
            "runs a repository's own code. Build the model in a py: factory instead."
        ) from error
    if getattr(processor, "do_pad", False):
        processor.do_pad = False
    return processor


def _measure_normalization(processor: Any, module: nn.Module) -> tuple[Channels, Channels]:
    """Fit ``(pixels[order] − mean) / std`` to ``processor``, or raise :class:`ModelError`."""
    outputs = torch.stack([_process_solid_color(processor, color) for color in _TEST_COLORS])
    gains = outputs[1:4] - outputs[0]  # from each of red, green and blue to each output channel
    order = gains.abs().argmax(dim=0)
    std = 1 / gains[order, range(3)]
    mean = -outputs[0] * std
    error = outputs * std + mean - torch.tensor(_TEST_COLORS)[:, order] / 255
    if sorted(order.tolist()) != [0, 1, 2] or not error.abs().max() < _PIXEL_TOLERANCE:
        raise _make_processor_error(processor)
    # A spec can express a mean and std only in RGB order, and only in 0..1.
    spec_mean = mean.clamp(0, 1)
    spec_std = std.abs().clamp(max=1)
    scale = spec_std / std
    shift = (spec_mean - mean) / std
    if order.tolist() != [0, 1, 2] or max((scale - 1).abs().max(), shift.abs().max()) > 1e-4:
        register_input_transform(module, order, scale.float(), shift.float())
    rgb = order.argsort()
    return (
        _round_channels(spec_mean[rgb], getattr(processor, "image_mean", None)),
        _round_channels(spec_std[rgb], getattr(processor, "image_std", None)),
    )


def _process_solid_color(processor: Any, color: tuple[int, int, int]) -> Tensor:
    """Process an image of one ``color``, and return its center pixel: (3,)."""
    output = processor(images=Image.new("RGB", (64, 64), color), return_tensors="pt")
    pixels = output.get("pixel_values")
    if not isinstance(pixels, Tensor) or pixels.ndim < 4 or pixels.shape[-3] != 3:
        raise _make_processor_error(processor)
    return pixels.flatten(0, -4)[0, :, pixels.shape[-2] // 2, pixels.shape[-1] // 2].double()


def _make_processor_error(processor: object) -> ModelError:
    return ModelError(
        f"{type(processor).__name__} does more than resize, reorder and normalize RGB, so depara "
        "cannot reproduce the model's input. Wrap the processor and the model in a py: factory."
    )


def _round_channels(measured: Tensor, declared: object) -> Channels:
    """Return the ``declared`` values if they match ``measured``, else round to 5 digits."""
    values = [float(f"{value:.5g}") + 0.0 for value in measured.tolist()]
    if isinstance(declared, list | tuple) and len(declared) == 3:
        is_used = (measured - torch.tensor(declared)).abs().max() < 1e-5
        values = list(declared) if is_used else values
    red, green, blue = values
    return red, green, blue


def build_transformers_model(
    spec: ModelSpec, base_directory: Path, directory: Path, adapter_directory: Path | None
) -> BuiltModel:
    """Build a saved classifier or image encoder.

    Args:
        spec: The ``hf:`` spec.
        base_directory: Holds ``config.json`` and the weights.
        directory: The directory that ``spec`` names. Its image processor takes precedence.
        adapter_directory: Holds a PEFT adapter to merge into the weights, if there is one.
    """
    rules = get_build_rules(spec)
    with _disable_logging():
        model, unloaded_keys = _create_model(spec, base_directory)
        if adapter_directory:
            merge_adapter(model, adapter_directory, rules, partial(rename_saved_key, model))
        part = (rules.prepare_transformers_encoder or _prepare_encoder)(model)
        module = _select_branch(model, part)
        encoder = model.get_submodule(part)
        missing_keys = sorted(key for key in unloaded_keys if key in module.state_dict())
        if missing_keys:
            raise ModelError(
                f"The weights file lacks {format_truncated_list(missing_keys)} "
                "in config.json's shapes."
            )
        config = getattr(encoder, "config", None)
        is_backbone = "backbone" in part or _is_backbone(encoder)
        transform_target = module if rules.transforms_input else nn.Identity()
        if not find_file(directory, PROCESSOR_FILENAMES):
            directory = base_directory
        preprocessing = match_image_processor(
            transform_target, spec, directory, config, is_backbone=is_backbone
        )
    is_resized = bool(spec.size) and "interpolate_pos_encoding" in _list_forward_parameters(encoder)
    call = LibraryCall(
        name=str(spec.local_directory or spec.model),
        model_class=type(model).__name__,
        part=part,
        interpolates_positions=is_resized,
    )
    is_altered = hasattr(module, CHANNEL_ORDER_BUFFER)
    if is_resized:
        encoder.register_forward_pre_hook(_interpolate_positions, with_kwargs=True)
    for submodule in module.modules():
        if type(submodule).__name__ == "ViTMAEEmbeddings":
            vars(submodule)["random_masking"] = _skip_patch_masking
            is_altered = True
        if register_count := getattr(getattr(submodule, "config", None), "num_register_tokens", 0):
            vars(submodule).setdefault("num_prefix_tokens", 1 + register_count)
        if hasattr(submodule, "is_mae"):  # Hiera's masking
            is_altered |= bool(submodule.is_mae)
            vars(submodule)["is_mae"] = False
    return BuiltModel(module, spec.model, preprocessing, call=None if is_altered else call)


def _create_model(spec: ModelSpec, directory: Path) -> tuple[Any, list[str]]:
    """Create the model, and return it with the keys whose weights could not be loaded."""
    model_type = read_json(directory / CONFIG_FILENAME).get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers does not know the model type '{model_type}', and depara never runs a "
            "repository's own code. Build the model in a py: factory instead."
        )
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    model_class = (get_build_rules(spec).select_transformers_class or _select_model_class)(config)
    if spec.weights:
        model = model_class._from_config(config, dtype=torch.float32)
        unloaded_keys = []
    else:
        # Given the directory, transformers would load its adapter too, and check only those keys.
        state = None
        if (directory / ADAPTER_CONFIG_FILENAME).exists():
            shards = map(read_checkpoint, list_weight_files(directory))
            state = {key: tensor for shard in shards for key, tensor in shard.items()}
        model, info = model_class.from_pretrained(
            None if state else directory,
            state_dict=state,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
        unloaded_keys = [*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]
    return model, unloaded_keys


def _select_model_class(config: Any) -> Any:
    """Select the base model class if the saved weights cover its encoder, else the saved class.

    A classifier always keeps its class. A segmentation model's encoder may lack the base model's
    final norm, and some have no base model. Only ``config`` decides, so that a training run gets
    the same layers without a download.
    """
    saved_class: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if not (
        isinstance(saved_class, type) and issubclass(saved_class, transformers.PreTrainedModel)
    ):
        saved_class = None
    mapping = transformers.MODEL_MAPPING
    if _is_classifier(config):
        mapping = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if type(config) not in mapping or (saved_class and _is_classifier(config)):
        if saved_class is None:
            raise ModelError(f"config.json names no model class for '{config.model_type}'.")
        return saved_class
    base_class: Any = mapping[type(config)]
    base_class = base_class[0] if isinstance(base_class, tuple | list) else base_class
    if saved_class in (None, base_class):
        return base_class
    with torch.device("meta"):
        base_model, saved_model = (
            model_class._from_config(deepcopy(config)) for model_class in (base_class, saved_class)
        )
    saved_keys = {*saved_model.state_dict(), *saved_model.base_model.state_dict()}
    try:
        required_state = _select_branch(base_model, _prepare_encoder(base_model)).state_dict()
    except ModelError:
        return saved_class
    is_equivalent = (
        saved_class.__name__ != "SwinBackbone"
    )  # it shifts its last windows, unlike SwinModel
    return base_class if is_equivalent and saved_keys.issuperset(required_state) else saved_class


def _prepare_encoder(model: Any) -> str:
    """Remove the encoder's pooler, and return the encoder's path (empty for a classifier)."""
    path = "" if _is_classifier(model.config) else _find_encoder_path(model)
    encoder = model.get_submodule(path)
    if path not in _IMAGE_ENCODER_PATHS and hasattr(getattr(encoder, "pooler", None), "dense"):
        encoder.pooler = None  # most checkpoints lack its weights, which leaves it random
    return path


def _select_branch(model: nn.Module, path: str) -> nn.Module:
    return Branch(model, path) if path else model


def _is_classifier(config: Any) -> bool:
    return any("ForImageClassification" in name for name in config.architectures or ())


def _find_encoder_path(model: nn.Module) -> str:
    """Find the path of the image encoder: the first nested model that takes ``pixel_values``."""
    modules: dict[str, nn.Module] = dict(model.named_modules())
    # In DINOv3, `model` is only the stack of blocks, which takes hidden states.
    known_paths = [path for path in modules if path.endswith(_IMAGE_ENCODER_PATHS)]
    known_paths = [
        path
        for path in known_paths
        if _list_forward_parameters(modules[path])[:1] != ["hidden_states"]
    ]
    if known_paths:
        return min(known_paths, key=lambda path: path.count("."))
    best_path = ""
    for path, module in modules.items():
        if _is_backbone(modules[best_path]):
            break
        is_model = isinstance(module, transformers.PreTrainedModel)
        # A hybrid's convolutional stem is a model too, but only the start of the encoder.
        if (
            is_model
            and "pixel_values" in _list_forward_parameters(module)
            and "embeddings" not in path
        ):
            best_path = path if not best_path or path.startswith(f"{best_path}.") else best_path
    if "pixel_values" not in _list_forward_parameters(modules[best_path]):
        raise ModelError(f"{type(model).__name__} is not an image model.")
    return best_path


def _is_backbone(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Backbone")


def _list_forward_parameters(module: nn.Module) -> list[str]:
    # transformers' annotations can name types that it imports only for type checkers.
    return list(inspect.signature(module.forward, annotation_format=Format.STRING).parameters)


def _skip_patch_masking(patches: Tensor, noise: object = None) -> tuple[Tensor, Tensor, Tensor]:
    """Replace MAE's ``random_masking``: return all patches, an empty mask and their order."""
    order = torch.arange(patches.shape[1], device=patches.device).expand(patches.shape[:2])
    return patches, torch.zeros_like(order), order


def _interpolate_positions(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, kwargs | {"interpolate_pos_encoding": True}


@contextmanager
def _disable_logging() -> Iterator[None]:
    """Disable transformers' warnings about unused keys, and its progress bars, in a block."""
    library: Any = logging
    verbosity = library.get_verbosity()
    has_progress_bars = library.is_progress_bar_enabled()
    library.set_verbosity_error()
    library.disable_progress_bar()
    try:
        yield
    finally:
        library.set_verbosity(verbosity)
        if has_progress_bars:
            library.enable_progress_bar()
