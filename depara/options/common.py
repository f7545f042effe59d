"""Options shared by several commands: model, seed, resizing, labels, device and cache."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from depara.options.base import (
    Fit,
    Options,
    PrecisionChoice,
    Progress,
    get_declared_options,
    ignore_progress,
    option,
)

if TYPE_CHECKING:
    import torch

    from depara.core.model_spec import ModelLike
    from depara_probes import PixelRange

MIN_IMAGES = 4
MAX_IMAGES = 5000
"""The bounds on the sample size. A graph's edge count is quadratic in it."""
IMAGE_LIMITS = {"ge": MIN_IMAGES, "le": MAX_IMAGES}


class ModelOption(Options):
    """The model of a single-model command."""

    model: "ModelLike" = option(
        "The model, such as resnet50 or hf:facebook/dinov2-small.", kw_only=False, metavar="MODEL"
    )


class SeedOption(Options):
    """The random seed."""

    seed: int = option(
        "The seed that decides which images are sampled, and in what order.",
        default=0,
        limits={"ge": 0, "lt": 2**32},
        group="images",
    )


class PixelRangeOption(Options):
    """The range of input pixel values."""

    pixel_range: "PixelRange | str | None" = option(
        "The pixel value that counts as white, such as 4095 for 12-bit images. For signed images, "
        "give black and white, such as -1000:1000.",
        default=None,
        default_help="by bit depth",
        metavar="[LOW:]HIGH",
        group="images",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.parsed_pixel_range

    @property
    def parsed_pixel_range(self) -> PixelRange | None:
        """``pixel_range`` parsed into its black and white values."""
        from depara.errors import DeparaError, UsageError
        from depara_probes import parse_pixel_range

        try:
            return None if self.pixel_range is None else parse_pixel_range(self.pixel_range)
        except DeparaError as error:
            raise UsageError(str(error)) from None


class ResizeOptions(PixelRangeOption):
    """How images are converted to square 8-bit arrays."""

    fit: Fit | None = option(
        "How images become square: crop keeps the center, pad adds gray bars, stretch distorts.",
        default=None,
        default_help="a saved classifier's own; else stretch, or crop if the images are square",
        group="images",
    )


class LabelOptions(Options):
    """Overrides for label parsing, for datasets whose layout is ambiguous."""

    label_column: str | None = option(
        "The table column of the labels; folder or subfolder selects a directory level.",
        default=None,
        metavar="NAME",
        group="images",
    )
    group_column: str | None = option(
        "The table column that identifies related images, such as a patient's. A group is never "
        "split between training and testing. none treats all images as independent.",
        default=None,
        default_help="a column found by name, else subdirectories or file name prefixes",
        metavar="NAME",
        group="images",
    )
    image_root: "str | Path | None" = option(
        "The base directory of the paths in a table or list.",
        default=None,
        default_help="the directory of that file",
        metavar="DIR",
        group="images",
    )
    masks: "str | Path | None" = option(
        "The directory of the segmentation masks, if it is not found automatically.",
        default=None,
        metavar="DIR",
        group="images",
    )
    ignore_value: "int | str | None" = option(
        "The value in the masks that marks unlabeled pixels, such as 255. Give none if every "
        "value is a class.",
        default=None,
        default_help="inferred from the masks",
        metavar="N",
        group="images",
    )
    ignore_files: str | None = option(
        "Files or directories of the dataset to ignore: comma-separated glob patterns, relative "
        "to it.",
        default=None,
        metavar="GLOB",
        group="images",
    )
    duplicates: Literal["auto", "exact"] | None = option(
        "Which images count as duplicates. auto includes re-encoded, resized, flipped and shifted "
        "copies; exact takes only identical pixels.",
        default=None,
        default_help="auto",
        group="images",
    )

    def get_label_options(self) -> dict[str, Any]:
        """Return the label options that are not None, as strings."""
        values = {key: getattr(self, key) for key in get_declared_options(LabelOptions)}
        return {key: str(value) for key, value in values.items() if value is not None}


class OverwriteOption(Options):
    """Whether existing output may be replaced."""

    overwrite: bool = option(
        "Replace existing output, even a file that depara did not write; but never an input.",
        default=False,
    )


class DeviceOptions(Options):
    """The compute device and the progress callback."""

    device: "str | torch.device" = option(
        "Where models run: cpu, cuda, cuda:N or mps. auto takes a GPU if one works.",
        default="auto",
        metavar="NAME",
        group="runtime",
    )
    progress: "Progress" = option(
        "A callback that receives the current stage, and its completed and total counts.",
        default=ignore_progress,
        flag="",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|mps(:0)?|cuda(:(0|[1-9][0-9]?))?", str(self.device)):
            from depara.errors import UsageError

            raise UsageError(
                f"--device must be auto, cpu, mps, cuda or cuda:N, but got '{self.device}'."
            )


class ClusterOptions(DeviceOptions):
    """Device options, plus the numeric precision and the Ray cluster."""

    precision: PrecisionChoice = option(
        "The numeric format that models run in. auto takes bfloat16 where that is faster and "
        "barely changes the features.",
        default="auto",
        group="runtime",
    )
    ray: str | None = option(
        "Run on the Ray cluster at this address. local starts one on this machine.",
        default=None,
        metavar="ADDRESS|local",
        group="runtime",
    )


class CacheOption(Options):
    """Whether features are cached."""

    cache: bool = option(
        "Keep features in a cache on disk, and reuse those of earlier runs.",
        default=True,
        group="runtime",
    )


class RuntimeOptions(CacheOption, ClusterOptions):
    """Cluster options, plus the feature cache."""


class SampleOptions(SeedOption, ResizeOptions):
    """The sample size, seed and decoding options."""

    images: int = option(
        "How many images to sample.", default=200, limits=IMAGE_LIMITS, group="images"
    )
