"""The result type of every model source, and the module adapters that sources share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from depara.core.model_metadata import LibraryCall, Lineage, Preprocessing

CHANNEL_ORDER_BUFFER = "input_channel_order"
"""The name of the persistent buffer that marks a module with an input transform."""


@dataclass(frozen=True)
class BuiltModel:
    """A module that takes normalized images, with its resolved name and its preprocessing."""

    module: nn.Module
    name: str
    preprocessing: Preprocessing
    lineage: Lineage = field(default_factory=Lineage)
    call: LibraryCall | None = None
    revision: str | None = None
    """The commit of the hub repository that the files came from."""
    checkpoint: Path | None = None
    """A weights file that is still to be loaded, with the conversions of ``weights=``."""
    original: nn.Module | None = None
    """The user's own module, if ``module`` is a copy of it."""
    is_multilabel: bool = False


def get_timm_preprocessing(module: nn.Module) -> Preprocessing:
    """Return the preprocessing in a timm model's config, or ImageNet's for any other module."""
    config = getattr(module, "pretrained_cfg", None)
    if not config:
        return Preprocessing()
    # The configuration still gives the pretraining size after `img_size=`.
    image_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    size = image_size[-1] if isinstance(image_size, tuple) else config["input_size"][-1]
    mean, std = (tuple(config[key]) * (3 // len(config[key])) for key in ("mean", "std"))
    return Preprocessing(size=size, mean=mean, std=std)


class Branch(nn.Module):
    """The submodule of ``model`` at ``path``, with its module paths and state-dict keys intact."""

    def __init__(self, model: nn.Module, path: str) -> None:
        super().__init__()
        child_name, _, remaining_path = path.partition(".")
        child = model.get_submodule(child_name)
        self.add_module(child_name, Branch(child, remaining_path) if remaining_path else child)

    def forward(self, images: Tensor) -> object:
        """Call only the selected submodule."""
        return next(self.children())(images)


def register_input_transform(
    module: nn.Module, order: Tensor, scale: Tensor, shift: Tensor
) -> None:
    """Make ``module`` apply ``images[:, order] * scale + shift`` to its input.

    The transform is a forward pre-hook rather than a wrapper, so module paths do not change.

    Args:
        module: The module to modify in place.
        order: The input channel index for each output channel, (3,).
        scale: The factor for each channel, (3,).
        shift: The offset for each channel, (3,).
    """
    module.register_buffer(CHANNEL_ORDER_BUFFER, order)
    module.register_buffer("input_scale", scale.view(3, 1, 1), persistent=False)
    module.register_buffer("input_shift", shift.view(3, 1, 1), persistent=False)
    module.register_forward_pre_hook(_apply_input_transform)


def _apply_input_transform(module: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    order = getattr(module, CHANNEL_ORDER_BUFFER)
    images: Tensor = inputs[0].index_select(1, order) * module.input_scale + module.input_shift
    return images
