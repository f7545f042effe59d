"""Records of the dataset, sample and models that a report was computed from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import PrivateAttr

from depara.core.model_metadata import LibraryCall, ModelMetadata, Preprocessing
from depara.core.model_spec import ModelSpec
from depara.core.records import Record
from depara.errors import UsageError, format_truncated_list
from depara.options.base import Precision
from depara.options.common import LabelOptions, SampleOptions
from depara_probes import (
    DatasetIndex,
    DuplicateIndex,
    Fit,
    PixelRange,
    ResizeConfig,
    Sample,
    Skipped,
    TaskName,
    assign_group_ids,
    compute_fingerprints,
)

_MAX_LISTED_NAMES = 8
_MAX_LISTED_CLASSES = 4
_MAX_NOTES = 3
_LABEL_DESCRIPTIONS: dict[TaskName | None, str] = {
    "multilabel": "any number of labels each",
    "segmentation": "masks",
    "detection": "boxes",
}


class SkippedImage(Record):
    """A sampled image that could not be used."""

    path: str
    reason: str


def to_skipped_records(skipped: Iterable[Skipped]) -> list[SkippedImage]:
    """Convert skipped images to report records."""
    return [SkippedImage(path=image.path, reason=image.reason) for image in skipped]


class ProbeImage(Record):
    """An image of the sample."""

    path: str
    digest: str
    """The hash of the decoded pixels."""
    label: str | float | tuple[str, ...] | None = None
    """For a mask or boxes, a digest of them."""
    group: str | None = None
    """Only in version 1. Later versions omit group names, which often identify patients."""
    fingerprint: str | None = None
    """A perceptual hash, which ``verify`` uses to exclude the image's near-duplicates."""


class ProbeInfo(Record):
    """The images that a result was computed from."""

    source: str
    count: int
    digest: str
    """The hash of all images' pixels, independent of file names."""
    skipped: list[SkippedImage]
    images: list[ProbeImage]
    groups: list[int] | None = None
    """Each image's group, numbered from 0."""

    @classmethod
    def from_sample(cls, sample: Sample, origin: str) -> Self:
        """Describe ``sample``, which was read from the source named ``origin``."""
        images = [
            ProbeImage(path=entry.name, digest=digest, label=label, fingerprint=fingerprint)
            for entry, digest, label, fingerprint in zip(
                sample.entries,
                sample.digests,
                sample.labels,
                compute_fingerprints(sample),
                strict=True,
            )
        ]
        skipped = to_skipped_records(sample.skipped)
        return cls(
            source=origin,
            count=len(sample),
            digest=sample.digest,
            skipped=skipped,
            images=images,
            groups=assign_group_ids(entry.group for entry in sample.entries),
        )

    @property
    def group_indices(self) -> list[int]:
        """Each image's group index, for a report of any schema version."""
        return self.groups or assign_group_ids(image.group for image in self.images)


class ModelInfo(Record):
    """Where a model came from, and how it was run."""

    spec: str | None
    """The name that loads it again; null for a live module."""
    digest: str
    """The hash of the weights."""
    preprocessing: Preprocessing
    device: str
    precision: Precision | None = "float32"
    """Null for a model that was not run, because it is the target."""
    seen: int = 0
    """How many of the probe's images it is known to have been trained on."""
    assumed_normalisation: bool = False
    """Whether the weights are user-supplied, and mean and std were not specified."""
    call: LibraryCall | None = None
    """How timm or transformers loads it by itself, where one of them can."""
    revision: str | None = None
    """The commit of the hub repository."""

    @classmethod
    def from_metadata(
        cls,
        spec: ModelSpec,
        metadata: ModelMetadata,
        device: str,
        precision: Precision | None,
        probe: Sample | None = None,
    ) -> Self:
        """Record how to reload a model, and how many ``probe`` images it was trained on."""
        lineage = metadata.lineage
        overlap_count = 0
        if probe and lineage.seen:
            overlap_count = sum(
                DuplicateIndex.from_samples(
                    digests=lineage.seen, fingerprints=lineage.fingerprints, groups=lineage.groups
                ).mark_duplicates(probe)
            )
        return cls(
            spec=None
            if spec.source == "module"
            else str(replace(spec.strip_layer_and_name(), model=metadata.model)),
            digest=metadata.digest,
            preprocessing=metadata.preprocessing,
            device=device,
            precision=precision,
            seen=overlap_count,
            assumed_normalisation=metadata.assumed_normalisation,
            call=metadata.call,
            revision=metadata.revision,
        )

    def describe_assumptions(self, label: str) -> list[str]:
        """Return a note if the normalization of the model named ``label`` was assumed."""
        mean, std = (
            "/".join(f"{x:g}" for x in values)
            for values in (self.preprocessing.mean, self.preprocessing.std)
        )
        note = f"For {label}, mean={mean} and std={std} were assumed. Give others if need be."
        return [note] if self.assumed_normalisation else []


class Failure(Record):
    """A model that could not be used."""

    model: str
    reason: str


class SampleSettings(Record):
    """The sample size, seed and decoding settings."""

    images: int
    seed: int
    fit: Fit
    pixel_range: PixelRange | None
    side: int = 512
    """The side in pixels to which images were decoded."""

    @staticmethod
    def get_sample_fields(options: SampleOptions, resize_config: ResizeConfig) -> dict[str, Any]:
        """Return this record's field values for a run."""
        return {
            "images": options.images,
            "seed": options.seed,
            "fit": resize_config.fit,
            "pixel_range": resize_config.pixel_range,
            "side": resize_config.side,
        }

    @property
    def resize_config(self) -> ResizeConfig:
        """The resize configuration that the images were decoded with."""
        return ResizeConfig(self.fit, self.pixel_range, self.side)


@dataclass
class _Origin:
    spec: ModelSpec | None = field(default=None, compare=False)
    resize_config: ResizeConfig | None = field(default=None, compare=False)


class ModelAtLayer(Record):
    """A row of a report that every function accepts as a model."""

    model: str
    layer: str
    _origin: _Origin = PrivateAttr(default_factory=_Origin)

    def set_origin(self, spec: ModelSpec | None, resize_config: ResizeConfig) -> None:
        """Store the model spec, and the resize configuration with which the row was scored."""
        self._origin = _Origin(spec, resize_config)

    def get_resize_config(self) -> ResizeConfig | None:
        """Return the resize configuration with which the row was scored."""
        return self._origin.resize_config

    def get_origin(self) -> tuple[ModelSpec, Fit | None]:
        """Return the model spec at this row's layer, and the resize mode.

        Raises:
            UsageError: If the model is built by code. A report read from a file never runs code.
        """
        if self._origin.spec is None:
            raise UsageError(
                f"'{self.model}' is built by code, which a report cannot run. "
                "Give the model itself, with the row's layer."
            )
        resize_config = self._origin.resize_config
        return replace(
            self._origin.spec, layer=self.layer
        ), resize_config.fit if resize_config else None


class TableInfo(Record):
    """The columns of a label file."""

    file: str
    used: dict[str, tuple[str, ...]]
    """By role: path, label, group or split."""
    unused: tuple[str, ...]


class ConflictInfo(Record):
    """One image under several labels. The lists are parallel, with an item for each copy."""

    images: tuple[str, ...]
    labels: tuple[str, ...]


class DataInfo(Record):
    """A summary of the whole dataset, of which a command may have used a sample."""

    images: int
    classes: dict[str, int]
    splits: dict[str, int]
    groups: int
    tables: tuple[TableInfo, ...]
    options: dict[str, str]
    """The explicit label options."""
    fit: Fit
    copies: int
    """The number of sampled images that are near-duplicates of another sampled image."""
    task: TaskName | None = None
    notes: tuple[str, ...] = ()
    """How the files were read, and what was excluded."""
    conflicts: tuple[ConflictInfo, ...] = ()
    """The images that were left out because they occur under several labels."""

    @classmethod
    def from_dataset(
        cls, dataset: DatasetIndex, sample: Sample, fit: Fit, options: LabelOptions
    ) -> Self:
        """Summarize the dataset index ``dataset`` and the ``sample`` taken from it."""
        summary: dict[str, Any] = vars(dataset.summary) | {
            "tables": [vars(table) for table in dataset.tables],
            "notes": (*dataset.notes, *_truncate_notes(sample.notes)),
            "conflicts": [vars(conflict) for conflict in (*dataset.conflicts, *sample.conflicts)],
        }
        return cls(
            **summary,
            options=options.get_label_options(),
            fit=fit,
            copies=sample.near_duplicate_count,
        )

    def format_lines(self) -> Iterator[str]:
        """Yield the summary as sentences. For unlabeled data, yield only the unusual facts."""
        label_description = _LABEL_DESCRIPTIONS.get(self.task)
        if label_description:
            yield (
                f"Task: {self.task}. Read {self.images} images with {label_description}, "
                f"of {_describe_classes(self.classes)}."
            )
        elif self.classes:
            yield f"Read {self.images} images of {_describe_classes(self.classes)}."
        if self.conflicts:
            names = format_truncated_list([conflict.images[0] for conflict in self.conflicts])
            yield (
                f"Left out images that occur under several labels ({len(self.conflicts)}): "
                f"{names}. `depara inspect` lists all of them."
            )
        yield from self.notes
        if self.splits:
            yield f"Splits: {_format_counts(self.splits)}."
        for table in self.tables:
            used = (
                f"{role} from {format_truncated_list(names)}"
                for role, names in table.used.items()
                if names
            )
            unused = (
                f" Not used: {format_truncated_list(table.unused, _MAX_LISTED_NAMES)}."
                if table.unused
                else ""
            )
            yield f"Columns of {table.file}: {'; '.join(used)}.{unused}"
        if self.groups and self.tables:
            noun = "group" if self.groups == 1 else "groups"
            yield f"The images are in {self.groups} {noun}, and no group is split."
        if self.copies:
            yield f"{self.copies} images are near-duplicates of others, and are kept with them."
        if self.fit == "crop" and label_description:
            yield "Images are cropped to a square, and labels outside it are lost."


def _truncate_notes(notes: tuple[str, ...]) -> list[str]:
    distinct = list(dict.fromkeys(notes))
    omitted_count = len(distinct) - _MAX_NOTES
    if omitted_count <= 0:
        return distinct
    return [*distinct[:_MAX_NOTES], f"There are {omitted_count} more such cases."]


def _describe_classes(counts: dict[str, int]) -> str:
    """Give the class count and the first classes, each with its image count."""
    classes = [f"{name} ({count})" for name, count in counts.items()]
    noun = "class" if len(classes) == 1 else "classes"
    return f"{len(classes)} {noun}: {format_truncated_list(classes, _MAX_LISTED_CLASSES)}"


def _format_counts(counts: dict[str, int]) -> str:
    return format_truncated_list(
        [f"{name} ({count})" for name, count in counts.items()], _MAX_LISTED_NAMES
    )
