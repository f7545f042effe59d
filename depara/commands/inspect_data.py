"""``depara inspect``: show how a dataset is read, and list its problems. It does not load torch."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from depara.core.arguments import format_command_line
from depara.core.overwrite import check_inputs_not_overwritten
from depara.core.records import Record
from depara.errors import DeparaError, format_truncated_list
from depara.options.base import format_flags
from depara.options.commands import InspectOptions
from depara.reports.base import Report, get_run_info
from depara.reports.provenance import ConflictInfo, DataInfo, SkippedImage, to_skipped_records
from depara.reports.view import Table, View
from depara_probes import (
    DatasetIndex,
    NoLabelsError,
    ResizeConfig,
    Sample,
    Skipped,
    check_mostly_readable,
    choose_fit,
    list_images,
    list_labeled_images,
    reject_blocking_files,
    require_trainable,
    scan_images,
)

_MAX_TERMINAL_ROWS = 12
_MAX_PAGE_ROWS = 500
_SCAN_SIDE = 128  # enough for the duplicate signatures, and lets large JPEGs decode downscaled


class ImageSize(Record):
    """The number of distinct images of one size, in pixels."""

    width: int
    height: int
    images: int


class UnclaimedInfo(Record):
    """A file of the dataset's directory that is not used."""

    path: str
    reason: str
    blocking: bool
    """Whether it could change the labels or splits, so that other commands stop."""


class InspectReport(Report):
    """How a dataset is read, and its problems."""

    command: Literal["inspect"] = "inspect"
    source: str
    data: DataInfo
    class_splits: dict[str, dict[str, int]]
    """The image count of each class in each split."""
    sizes: list[ImageSize]
    """The most frequent first."""
    duplicates: list[list[str]]
    """The sets of images that have identical pixels and one label."""
    near_duplicates: list[list[str]]
    leaked: list[str]
    """The held-out images that have a duplicate, or a group, in the training images."""
    conflicts: list[ConflictInfo]
    """The images that occur under several labels. Commands leave them out."""
    unreadable: list[SkippedImage]
    unclaimed: list[UnclaimedInfo]
    problems: list[str]
    """The errors with which ranking and training would stop."""
    next_command: str

    dataframe_field = "unclaimed"
    _max_rows: int = _MAX_TERMINAL_ROWS

    def to_html(self) -> str:
        report = self.model_copy()
        report._max_rows = _MAX_PAGE_ROWS
        return Report.to_html(report)

    def build_view(self) -> View:
        findings = {
            "images under several labels": [
                " = ".join(map("{} ({})".format, item.images, item.labels))  # noqa: B912
                for item in self.conflicts
            ],
            "unreadable images": [f"{image.path}: {image.reason}" for image in self.unreadable],
            "held-out images related to training images": self.leaked,
            "sets of duplicates": [" = ".join(names) for names in self.duplicates],
            "sets of near-duplicates": list(map(format_truncated_list, self.near_duplicates)),
            "unclaimed files": [f"{file.path} ({file.reason})" for file in self.unclaimed],
        }
        findings = {title: rows for title, rows in findings.items() if rows}
        tables = [
            self._truncate_table(Table({title: rows}, left_aligned=(title,)))
            for title, rows in findings.items()
        ]
        counts = "; ".join(f"{title}: {len(rows)}" for title, rows in findings.items())
        task = f"labels for {self.data.task}" if self.data.task else "no labels"
        verdict = "Ranking and training would stop" if self.problems else "The data can be used"
        return View(
            title=f"Contents of {self.source}",
            context=[*self.data.format_lines(), *self._describe_sizes()],
            tables=[*self._build_class_tables(), *tables],
            notes=self.problems,
            conclusion=f"{verdict}: {self.data.images} images with {task}. "
            + (f"Found {counts}." if counts else "No duplicates, conflicts or unclaimed files."),
            next_command=self.next_command,
        )

    def _build_class_tables(self) -> Iterator[Table]:
        classes = self.data.classes
        columns = {"class": list(classes), "images": list(map(str, classes.values()))}
        for split in self.data.splits:
            columns[split] = [str(self.class_splits[name].get(split, 0)) for name in classes]
        if classes:
            yield self._truncate_table(Table(columns, left_aligned=("class",)))

    def _truncate_table(self, table: Table) -> Table:
        omitted_count = len(table.rows) - self._max_rows
        if omitted_count <= 1:
            return table
        last_row = [f"and {omitted_count} more (see --json)", *[""] * (len(table.columns) - 1)]
        columns = {
            heading: [*cells[: self._max_rows], last_cell]
            for (heading, cells), last_cell in zip(table.columns.items(), last_row, strict=True)
        }
        return replace(table, columns=columns)

    def _describe_sizes(self) -> Iterator[str]:
        if len(self.sizes) == 1:
            yield f"All images are {self.sizes[0].width}×{self.sizes[0].height} px."
        elif self.sizes:
            by_area = sorted(self.sizes, key=lambda size: size.width * size.height)
            smallest, largest, mode = (
                f"{size.width}×{size.height}" for size in (by_area[0], by_area[-1], self.sizes[0])
            )
            yield f"Image sizes range from {smallest} to {largest} px; the mode is {mode}."


def inspect_data(options: InspectOptions) -> InspectReport:
    """Index and decode a whole dataset. Implements :func:`depara.inspect_data`."""
    start_time = time.perf_counter()
    dataset = _read_dataset(options)
    check_inputs_not_overwritten([*(table.file for table in dataset.tables), *dataset.documents])
    options.progress("reading images", 0, 0)
    sample = scan_images(dataset, ResizeConfig("stretch", options.parsed_pixel_range, _SCAN_SIDE))
    data = DataInfo.from_dataset(dataset, sample, choose_fit(dataset), options)
    class_splits: dict[str, Counter[str]] = {name: Counter() for name in data.classes}
    for entry in dataset.entries:
        for name in entry.classes if entry.split else ():
            class_splits[name][str(entry.split)] += 1
    sizes = Counter(signature.size for signature in sample.signatures)
    names = [entry.name for entry in sample.entries]
    duplicates = [image for image in sample.skipped if image.cause == "duplicate"]
    unreadable = [image for image in sample.skipped if image.cause == "unreadable"]
    problems = list(_iter_problems(dataset, unreadable))
    return InspectReport(
        source=dataset.origin,
        data=data,
        class_splits={name: dict(counts) for name, counts in class_splits.items()},
        sizes=[ImageSize(width=w, height=h, images=count) for (w, h), count in sizes.most_common()],
        duplicates=_find_clusters(
            [*names, *(image.path for image in duplicates)],
            [*sample.digests, *(image.digest for image in duplicates)],
        ),
        near_duplicates=_find_clusters(names, [x.original for x in sample.signatures]),
        leaked=_find_leaked_images(sample),
        conflicts=list(data.conflicts),
        unreadable=to_skipped_records(unreadable),
        unclaimed=[
            UnclaimedInfo(path=file.name, reason=file.reason, blocking=file.is_blocking)
            for file in sorted(dataset.unclaimed, key=lambda file: not file.is_blocking)
        ],
        problems=problems,
        next_command="" if problems else _format_next_command(dataset, options),
        **get_run_info(start_time),
    )


def _read_dataset(options: InspectOptions) -> DatasetIndex:
    """Index the labeled images or, if there are no labels at all, the unlabeled ones."""
    try:
        return list_labeled_images(
            options.data,
            options.task,
            for_training=False,
            allow_unclaimed=True,
            **options.get_label_options(),
        )
    except NoLabelsError:
        if options.task or options.label_column:
            raise
    dataset = list_images(
        options.data, image_root=options.image_root, ignore_files=options.ignore_files
    )
    return replace(dataset, duplicates=options.duplicates or dataset.duplicates)


def _iter_problems(dataset: DatasetIndex, unreadable: Sequence[Skipped]) -> Iterator[str]:
    def check_readable(dataset: DatasetIndex) -> None:
        check_mostly_readable(dataset.origin, unreadable, len(dataset.entries))

    label_checks = (reject_blocking_files, require_trainable) if dataset.task else ()
    for check in (*label_checks, check_readable):
        try:
            check(dataset)
        except DeparaError as error:
            yield str(error)


def _find_clusters(names: Sequence[str], keys: Iterable[str | None]) -> list[list[str]]:
    """Return the sets of at least two ``names`` that share a key other than None."""
    names_by_key = defaultdict(list)
    for name, key in zip(names, keys, strict=True):
        names_by_key[key].append(name)
    return [cluster for key, cluster in names_by_key.items() if key and len(cluster) > 1]


def _find_leaked_images(sample: Sample) -> list[str]:
    """Return the held-out images whose pixels or whose group a training image has too.

    The groups of ``sample`` include its near-duplicates.
    """
    images = list(zip(sample.entries, sample.digests, strict=True))
    images += [
        (image.entry, str(image.digest))
        for image in sample.skipped
        if image.entry and image.cause == "duplicate"
    ]
    held_out = "test" if any(entry.split == "test" for entry, _ in images) else "val"
    training_keys = {
        key for entry, digest in images if entry.split != held_out for key in (digest, entry.group)
    } - {None}
    return [
        entry.name
        for entry, digest in images
        if entry.split == held_out and not training_keys.isdisjoint((digest, entry.group))
    ]


def _format_next_command(dataset: DatasetIndex, options: InspectOptions) -> str:
    if not isinstance(options.data, str | os.PathLike):
        return ""
    flags = format_flags(
        **{"target_data" if dataset.task else "probe": os.fspath(options.data)},
        task=options.task,
        pixel_range=options.pixel_range if isinstance(options.pixel_range, str) else None,
        **options.get_label_options(),
    )
    return format_command_line(["depara", "rank-models", *flags])
