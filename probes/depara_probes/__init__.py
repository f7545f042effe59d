"""Image discovery, decoding and sampling.

`list_images` and `list_labeled_images` index a source without decoding it, and `sample_images`
decodes a seeded sample of the index. Invalid input raises `ProbeError`.
"""

from depara_probes.annotation_types import IGNORED, Annotation, Boxes, Mask
from depara_probes.dataset import (
    BUILT_IN,
    Conflict,
    DatasetIndex,
    DatasetSummary,
    ImageRecord,
    Split,
    TableColumns,
    TaskName,
    UnclaimedFile,
    assign_group_ids,
)
from depara_probes.decoding import check_mostly_readable
from depara_probes.duplicates.fingerprints import compute_fingerprints
from depara_probes.duplicates.grouping import group_duplicates
from depara_probes.duplicates.index import EMPTY_INDEX, DuplicateIndex
from depara_probes.errors import DeparaError, NoLabelsError, ProbeError
from depara_probes.groups import infer_unlabeled_groups
from depara_probes.image_io import MAX_PIXELS
from depara_probes.label_values import escape_cell
from depara_probes.memory import ImageSequence, to_positional
from depara_probes.paths import is_image_name, is_test_split_path, normalize_name, parse_split_name
from depara_probes.probe_files import format_probe_file
from depara_probes.resizing import (
    BACKGROUND,
    Fit,
    PixelRange,
    ResizeConfig,
    ResizeGeometry,
    format_pixel_range,
    get_range_bounds,
    parse_pixel_range,
)
from depara_probes.samples import ImageSignature, Sample, Skipped
from depara_probes.sampling import (
    LEAKAGE_REASONS,
    choose_fit,
    sample_images,
    scan_images,
    stream_images,
)
from depara_probes.sources import (
    BUILT_IN_IMAGE_COUNT,
    Source,
    list_images,
    list_labeled_images,
    require_trainable,
)
from depara_probes.tables import CsvRow, CsvTable, read_table
from depara_probes.unclaimed import reject_blocking_files

__all__ = [
    "BACKGROUND",
    "BUILT_IN",
    "BUILT_IN_IMAGE_COUNT",
    "EMPTY_INDEX",
    "IGNORED",
    "LEAKAGE_REASONS",
    "MAX_PIXELS",
    "Annotation",
    "Boxes",
    "Conflict",
    "CsvRow",
    "CsvTable",
    "DatasetIndex",
    "DatasetSummary",
    "DeparaError",
    "DuplicateIndex",
    "Fit",
    "ImageRecord",
    "ImageSequence",
    "ImageSignature",
    "Mask",
    "NoLabelsError",
    "PixelRange",
    "ProbeError",
    "ResizeConfig",
    "ResizeGeometry",
    "Sample",
    "Skipped",
    "Source",
    "Split",
    "TableColumns",
    "TaskName",
    "UnclaimedFile",
    "assign_group_ids",
    "check_mostly_readable",
    "choose_fit",
    "compute_fingerprints",
    "escape_cell",
    "format_pixel_range",
    "format_probe_file",
    "get_range_bounds",
    "group_duplicates",
    "infer_unlabeled_groups",
    "is_image_name",
    "is_test_split_path",
    "list_images",
    "list_labeled_images",
    "normalize_name",
    "parse_pixel_range",
    "parse_split_name",
    "read_table",
    "reject_blocking_files",
    "require_trainable",
    "sample_images",
    "scan_images",
    "stream_images",
    "to_positional",
]
