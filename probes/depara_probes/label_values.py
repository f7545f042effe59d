"""Parse label text as classes or regression targets, and escape it for spreadsheets."""

import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from depara_probes.dataset import ImageRecord, Split, TableColumns, TaskName
from depara_probes.errors import ProbeError

_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_AMBIGUOUS_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_AMOUNT_PATTERN = re.compile(r"[$€£¥]? ?[+-]?\d[\d.,' ]*[$€£¥%]?")
_ZERO_DECIMALS_PATTERN = re.compile(r"([+-]?\d+)(\.0+|,00?)")
_CASE_INSENSITIVE_SHORT_LABELS = ("no", "ok", "ng")
_MIN_CONTINUOUS_VALUES = 8
MAX_REGRESSION_TARGET = 1e30  # float32 ends near 3e38
FORMULA_PREFIXES = ("=", "+", "-", "@")
BOOLEAN_CELLS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", ""), False),
    # Excel saves booleans in the language of its interface.
    **dict.fromkeys(("wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), True),
    **dict.fromkeys(("falsch", "faux", "falso", "onwaar"), False),
}
"""The value of each lowercase cell of a boolean column."""
_MISSING_VALUE_PATTERN = re.compile(
    r"|NA|\?|(?i:n/a|nan|null|<na>|#(n/a|nv|na|name\?|(div/0|ref|value|num|null|spill)!))"
)


class LabeledImage(NamedTuple):
    """An image with an unparsed label. `location` names the label's line or directory."""

    name: str
    source: str | Callable[[], object]
    label: str
    location: str
    group: str | None = None
    split: Split | None = None


@dataclass
class LabelReading:
    """The result of an image-level reader. The fields other than `images` are `DatasetIndex`'s."""

    images: list[LabeledImage] = field(default_factory=list)
    tables: list[TableColumns] = field(default_factory=list)
    claimed: set[str] = field(default_factory=set)
    excluded: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def exclude(self, reason: str, images: Iterable[tuple[str, str]]) -> None:
        """Record that `images`, given as (name, path), are left out for `reason`."""
        for _, path in images:
            self.excluded.setdefault(reason, []).append(path)


def get_source_key(source: str | Callable[[], object]) -> object:
    """Return a key that is equal for all spellings of an image's path."""
    return os.path.normpath(source) if isinstance(source, str) else source


def build_labeled_entries(images: Sequence[LabeledImage], task: TaskName) -> list[ImageRecord]:
    """Parse the labels of `images` as the classes or regression targets of `task`."""
    labels: Sequence[str | float] = [image.label for image in images]
    if task == "regression":
        labels = _parse_regression_targets(images)
    return [
        ImageRecord(image.name, image.source, label, image.group, image.split)
        for image, label in zip(images, labels, strict=True)
    ]


def reject_fractional_labels(images: Sequence[LabeledImage]) -> None:
    """Raise `ProbeError` if class labels are mostly numeric and some are not integers."""
    numeric = [image for image in images if _NUMBER_PATTERN.fullmatch(image.label)]
    fraction = next((image for image in numeric if is_fraction(image.label)), None)
    if fraction and 2 * len(numeric) > len(images):
        raise ProbeError(
            f"{fraction.location}: labels such as {fraction.label} are fractions, not classes. "
            "Add --task regression to read them as regression targets."
        )


def reject_continuous_labels(entries: Sequence[ImageRecord], origin: str) -> None:
    """Raise `ProbeError` if class labels are all numeric and many occur only once."""
    counts = Counter(str(entry.label) for entry in entries)
    singleton_count = sum(count == 1 for count in counts.values())
    is_continuous = len(counts) >= _MIN_CONTINUOUS_VALUES and singleton_count >= max(
        3, len(counts) / 10
    )
    if is_continuous and all(map(_AMOUNT_PATTERN.fullmatch, counts)):
        raise ProbeError(
            f"{origin}: labels such as {entries[0].label} look like amounts, not "
            f"classes: {singleton_count} of the {len(counts)} values occur only once. Add "
            "--task regression to read them as regression targets. If they are classes, each "
            "needs at least 2 images."
        )


def normalize_label_spellings(images: Sequence[LabeledImage]) -> list[LabeledImage]:
    """Map variants such as `daisy` and `Daisy` to the most frequent one, and `1.0` to `1`."""
    counts = Counter(image.label for image in images)
    has_fractions = any(map(is_fraction, counts))
    canonical = {}
    spellings = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        canonical[label] = label if has_fractions else strip_zero_decimals(label)
        spellings[get_spelling_key(canonical[label])].append(label)
    conflicts = [labels for labels in spellings.values() if len({*map(canonical.get, labels)}) > 1]
    # Case can be significant in short codes, as in an alphabet or the genotype Aa.
    short_codes = [
        variants
        for variants in conflicts
        if len(variants[0]) < 3 and variants[0].casefold() not in _CASE_INSENSITIVE_SHORT_LABELS
    ]
    if 0 < len(short_codes) < 3:
        first, second, *_ = short_codes[0]
        location = next(image.location for image in images if image.label == second)
        raise ProbeError(
            f"{location}: {first!r} and {second!r} could be one class or two. Use one spelling, "
            "or names that differ in more than case."
        )
    canonical |= {
        label: canonical[variants[0]]
        for variants in conflicts
        if variants not in short_codes
        for label in variants
    }
    return [
        image
        if canonical[image.label] == image.label
        else image._replace(label=canonical[image.label])
        for image in images
    ]


def get_spelling_key(name: str) -> str:
    """Normalize case, width, separators and a final period: `Sea_lion.` equals `sea lion`."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold().removesuffix("."))


def strip_thousands_separators(images: Sequence[LabeledImage]) -> list[LabeledImage]:
    """Remove a thousands separator if some label, such as `1,250.5`, identifies it as one."""
    labels = [image.label for image in images]
    for separator, decimal in ((",", "[.]"), ("[.]", ","), (r"[\s']", "[.,]")):
        grouped_pattern = re.compile(rf"[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+({decimal}\d+)?")
        if any(
            grouped_pattern.fullmatch(label) and not _NUMBER_PATTERN.fullmatch(label)
            for label in labels
        ):
            labels = [
                re.sub(separator, "", label) if grouped_pattern.fullmatch(label) else label
                for label in labels
            ]
    return [image._replace(label=label) for image, label in zip(images, labels, strict=True)]


def strip_zero_decimals(text: str) -> str:
    """Convert the `12.0` that pandas writes to `12`, and leave other text unchanged."""
    match = _ZERO_DECIMALS_PATTERN.fullmatch(text)
    return match[1] if match else text


def reject_ambiguous_separator(images: Sequence[LabeledImage], separator: str) -> None:
    """Raise `ProbeError` if `separator`, "," or ".", could denote decimals or thousands."""
    with_separator = [image for image in images if separator in image.label]
    other_separator = "." if separator == "," else ","
    if with_separator and (
        any(other_separator in image.label for image in images)
        or all(_AMBIGUOUS_THOUSANDS_PATTERN.fullmatch(image.label) for image in with_separator)
    ):
        raise ProbeError(
            f"{with_separator[0].location}: the {separator!r} in {with_separator[0].label} "
            "could mark decimals or thousands. Write all numbers like 1234.5, in a "
            "comma-delimited file."
        )


def is_number(text: str) -> bool:
    """Return whether `text` is a finite decimal number."""
    return math.isfinite(_parse_number(text))


def is_fraction(text: str) -> bool:
    """Return whether `text` is a finite number that is not an integer."""
    number = _parse_number(text)
    return math.isfinite(number) and not number.is_integer()


def _parse_number(text: str) -> float:
    """Parse `text` with a decimal point or comma, or return NaN."""
    return float(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else math.nan


def _parse_regression_targets(images: Sequence[LabeledImage]) -> list[float]:
    targets = [_parse_number(image.label) for image in images]
    for image, target in zip(images, targets, strict=True):
        if not math.isfinite(target):
            raise ProbeError(
                f"{image.location}: the label {image.label!r} is not a plain finite number, which "
                "--task regression needs. Write it like 1234.5, or remove the image."
            )
        if abs(target) > MAX_REGRESSION_TARGET:
            raise ProbeError(
                f"{image.location}: the label {image.label} is beyond ±{MAX_REGRESSION_TARGET:g}. "
                "Rescale the labels."
            )
    reject_ambiguous_separator(images, ",")
    return targets


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker of Excel, pandas, R or SQL."""
    return bool(_MISSING_VALUE_PATTERN.fullmatch(cell))


def escape_cell(text: str) -> str:
    """Prefix an apostrophe to `text` if it would be read as a formula or a regression target."""
    return f"'{text}" if _needs_escape(text) else text


def escape_label(text: str) -> str:
    """Escape `text` as `escape_cell` does, and also if it would be read as a missing value."""
    return f"'{text}" if is_missing(text.lstrip("'")) else escape_cell(text)


def unescape_label(cell: str) -> str:
    """Invert `escape_label`."""
    return cell.removeprefix("'") if escape_label(cell) != cell else cell


def _needs_escape(text: str) -> bool:
    unescaped = text.lstrip("'")
    return unescaped.startswith(FORMULA_PREFIXES) or is_fraction(unescaped)
