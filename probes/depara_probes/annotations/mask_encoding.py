"""Infer which mask codes are classes and which are ignored, from histograms of sampled masks."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from depara_probes.annotation_types import IGNORED, Mask
from depara_probes.annotations.mask_legends import (
    Legend,
    find_convention,
    fit_legend,
    resolve_gray_codes,
)
from depara_probes.discovery import File
from depara_probes.errors import ProbeError, format_truncated_list
from depara_probes.mask_values import (
    COLOR_FLAG,
    JPEG_NOISE,
    CodeCounts,
    Codes,
    MaskHistogram,
    are_blended,
    assign_blended_pixels,
    encode_color,
    filter_present_codes,
    find_nearest_codes,
    find_pure_codes,
    find_rare_codes,
    find_shared_palette,
    format_code,
    get_code_counts,
    sum_counts,
)

_DTYPE_MAXIMA = (255, 65535)
_VOC_BORDER = encode_color(224, 224, 192)
_VOID_NAME = re.compile(r"_*(void|ignored?|ignore.?(index|label)|don'?t.?care)_*", re.IGNORECASE)
_MIN_DISPLAY_GRAY_GAP = 16  # gray levels at least this far apart were chosen for display
MAX_CLASSES = 1000
_UNKNOWN = -2
_MIN_LINE_PIXELS = 20
_INSTANCE_MASK_NAME = re.compile(r"instance|segmentationobject", re.IGNORECASE)
_MIN_INSTANCE_CODES = 16
_MIN_CONSECUTIVE_FRACTION = 0.8


def find_void_codes(
    codes: Sequence[int],
    masks: Sequence[CodeCounts],
    legend: Legend,
    colors: dict[int, int],
    ignore_value: str | None,
    origin: str,
) -> tuple[set[int], list[str]]:
    """Return the codes to ignore, both explicit and inferred, and notes about them.

    Args:
        masks: The counts of each mask. Pass none if the masks are blended.
        colors: The color code of each palette index.
        ignore_value: The value of `--ignore-value`. "none" disables inference.
        origin: The dataset's name in messages.

    Raises:
        ProbeError: If 255 or 65535 is ambiguous and `ignore_value` is not set.
    """
    explicit_codes = _find_explicit_codes(ignore_value, colors)
    void = set(explicit_codes)
    notes = []
    if explicit_codes and not void & {*codes}:
        notes.append(f"No mask has the --ignore-value {ignore_value}.")
    if ignore_value is None or explicit_codes:
        void |= {code for code, name in legend.items() if _VOID_NAME.fullmatch(name)}
        void |= {
            code for code in codes if _VOC_BORDER in (code, colors.get(code)) and code not in legend
        }
        max_code = max(codes, default=0)
        if masks and max_code in _DTYPE_MAXIMA and max_code not in void | legend.keys():
            is_void = _is_max_code_void(max_code, codes, masks)
            if is_void is None and not explicit_codes:
                raise ProbeError(
                    f"{origin}: the masks hold the values "
                    f"{format_truncated_list(codes, 12)}, so {max_code} could "
                    f"be a class or mark pixels to ignore. Pass --ignore-value {max_code}, or "
                    "--ignore-value none."
                )
            void |= {max_code} if is_void else set()
    if ignored := [format_code(code) for code in codes if code in void]:
        notes.append(f"Pixels of the value {format_truncated_list(ignored, 16)} are ignored.")
    return void, notes


def _find_explicit_codes(ignore_value: str | None, colors: dict[int, int]) -> set[int]:
    """Return the codes of `--ignore-value`, and the palette indices of those that are colors."""
    codes = _parse_ignore_value(ignore_value or "none")
    return codes | {index for index, color in colors.items() if color in codes}


def _parse_ignore_value(text: str) -> set[int]:
    """Parse comma-separated integers or colors such as `#ff00ff`, or `none`."""
    codes = set()
    for token in [] if text.lower() == "none" else map(str.strip, text.split(",")):
        if re.fullmatch(r"#[0-9a-fA-F]{6}", token):
            codes.add(encode_color(*bytes.fromhex(token[1:])))
        elif re.fullmatch(r"-?\d{1,5}", token):
            codes.add(int(token))
        else:
            raise ProbeError(
                f"--ignore-value must be a number, a color such as #ff00ff, or none, not {text!r}."
            )
    return codes


def _is_max_code_void(
    max_code: int, codes: Sequence[int], masks: Sequence[CodeCounts]
) -> bool | None:
    """Return whether `max_code` (255 or 65535) marks ignored pixels, or None if that is ambiguous.

    It is a class if the only other code is 0, or if the gray levels are widely spaced. It is void
    if the other codes are consecutive indices; if those are only 0 and 1, its area must also be
    smaller than that of class 1.
    """
    others = [code for code in codes if code != max_code]
    gaps = [high - low for low, high in pairwise([*others, max_code])]
    if min(gaps, default=max_code) >= _MIN_DISPLAY_GRAY_GAP:
        return False
    if 1 not in gaps[:-1]:
        return None
    if len(others) > 2:
        return True
    marked = [counts for counts in masks if max_code in counts]
    is_smaller = [counts[max_code][1] < counts.get(others[-1], (0, 0))[1] for counts in marked]
    return True if 4 * sum(is_smaller) >= 3 * len(marked) else None


@dataclass(frozen=True)
class MaskEncoding:
    """The mapping from mask codes to classes: `indices[code]` is a class index or `IGNORED`."""

    classes: tuple[str, ...]
    indices: dict[int, int]
    by_color: bool
    """Whether palette masks are keyed by color rather than by palette index."""
    is_blended: bool
    default_index: int = _UNKNOWN
    notes: tuple[str, ...] = ()
    legend: str | None = None

    def find_present_classes(self, histogram: MaskHistogram) -> frozenset[int]:
        """Return the indices of the classes that occur in a mask."""
        counts = get_code_counts(histogram, by_color=self.by_color)
        if not self.is_blended:
            return frozenset(
                index for code in counts if (index := self._get_class_index(code)) >= 0
            )
        pure_codes = list(self.indices)
        codes = [
            code
            for code, (pixels, interior) in counts.items()
            if interior or pixels > _MIN_LINE_PIXELS or len(pure_codes) == 2
        ]
        positions = set(find_nearest_codes(np.array(codes, np.int32), pure_codes).tolist()) - {
            IGNORED
        }
        return frozenset(self.indices[pure_codes[position]] for position in positions) - {IGNORED}

    def apply(self, codes: Codes) -> tuple[Mask, list[str]]:
        """Convert `codes` to class indices, and list the unknown codes, which are ignored."""
        if self.is_blended:
            positions = assign_blended_pixels(codes, list(self.indices))
            unknown = np.unique(codes[positions == IGNORED])
            mask = np.array([*self.indices.values(), IGNORED])[positions]
        else:
            unique_codes, inverse = np.unique(codes, return_inverse=True)
            indices = np.array([self._get_class_index(code) for code in unique_codes.tolist()])
            mask = indices.clip(IGNORED)[inverse]
            unknown = unique_codes[indices == _UNKNOWN]
        return mask.astype(np.int16), [format_code(code) for code in unknown.tolist()]

    def _get_class_index(self, code: int) -> int:
        return self.indices.get(code, IGNORED if code < 0 else self.default_index)


def infer_mask_encoding(
    histograms: Sequence[MaskHistogram],
    legends: Sequence[tuple[File, Legend]],
    example_name: str,
    ignore_value: str | None,
    origin: str,
    *,
    is_complete: bool,
) -> MaskEncoding:
    """Infer the classes and the ignored codes of a dataset's masks.

    Args:
        histograms: One for each mask that was opened.
        legends: Candidate legend files. The first that fits the codes is used.
        example_name: The name of one mask, for messages and for public dataset conventions.
        ignore_value: The value of `--ignore-value`.
        origin: The dataset's name in messages.
        is_complete: Whether every mask was opened. If not, unobserved legend classes are kept.
    """
    colors = find_shared_palette(histograms)
    masks = [get_code_counts(histogram, by_color=colors is None) for histogram in histograms]
    is_lossy = 2 * sum(histogram.is_lossy for histogram in histograms) > len(histograms)
    codes, is_blended = _find_class_codes(
        sum_counts(masks), is_lossy, f"{origin}: files such as {example_name}"
    )
    notes = ["Soft edges and JPEG's noise go to the nearest class."] if is_blended else []
    ignored_codes = _find_explicit_codes(ignore_value, colors or {})
    # An ignored last value needs no name, unless the legend also has none for an ignored 0.
    named_codes = [code for code in codes if 0 in ignored_codes or code not in ignored_codes]
    file, legend, is_shifted = _select_legend(legends, named_codes, colors or {}, is_blended)
    notes += [f"The classes are named in {file.name}."] if file else []
    if is_shifted and 0 not in ignored_codes:
        notes.append(
            "Its first name is given to the value 1, and 0 is background. If 0 has that name, pass "
            f"--ignore-value {max(legend)}."
        )
    elif not is_shifted and 0 in legend and len(legend) in ignored_codes & set(codes):
        notes.append(f"The value 0 is {legend[0]!r}. If it is not, start the file with background.")
    if is_blended and legend:  # recover classes that are too thin to keep their pure color
        codes = sorted(
            {*codes, *filter_present_codes(sum_counts(masks), _filter_legend_codes(legend, codes))}
        )
    if convention := find_convention(example_name, codes):
        legend = convention.legend | legend
        notes.append(f"The masks are read as {convention.title}.")
    unblended_masks = [] if is_blended else masks
    void, void_notes = find_void_codes(
        codes, unblended_masks, legend, colors or {}, ignore_value, origin
    )
    has_instance_ids = not legend and _are_instance_masks(unblended_masks, void, example_name)
    if has_instance_ids:
        notes.append("The masks number their objects, which are read as one class.")
    elif not legend:
        _reject_instance_codes(unblended_masks, codes, f"{origin}: files such as {example_name}")
    class_codes = [code for code in codes if code not in void]
    if has_instance_ids or (not legend and len(class_codes) == 2 and class_codes[0] == 0):
        legend = {code: "foreground" if code else "background" for code in class_codes}
    codes = (
        codes
        if is_complete or is_blended
        else sorted({*codes, *_filter_legend_codes(legend, codes)})
    )
    names = {code: legend.get(code) or format_code(code) for code in codes if code not in void}
    classes = tuple(dict.fromkeys(names.values()))
    indices = {code: classes.index(names[code]) if code in names else IGNORED for code in codes}
    indices |= {} if is_blended else dict.fromkeys(void, IGNORED)
    default_index = len(classes) - 1 if has_instance_ids else _UNKNOWN
    path = file.path if file else None
    return MaskEncoding(
        classes, indices, colors is None, is_blended, default_index, (*notes, *void_notes), path
    )


def _find_class_codes(
    totals: CodeCounts, is_lossy: bool, description: str
) -> tuple[list[int], bool]:
    """Return the codes that are not noise, and whether the masks are blended."""
    if is_lossy and 0 < max(totals) <= 2 * JPEG_NOISE:
        raise ProbeError(
            f"{description} hold class indices that JPEG compression has corrupted. "
            "Export them as PNG."
        )
    is_blended = is_lossy or are_blended(totals)
    if is_blended:
        codes = find_pure_codes(totals, is_lossy=is_lossy)
    else:
        codes = sorted(code for code in totals.keys() - find_rare_codes(totals) if code >= 0)
    if len(codes) > MAX_CLASSES or (is_blended and not (codes and _are_mostly_uniform(totals))):
        raise ProbeError(
            f"{description} have {len(totals)} values, too many for masks of classes. "
            "Pass the mask directory as --masks."
        )
    return codes, is_blended


def _filter_legend_codes(legend: Legend, codes: Sequence[int]) -> list[int]:
    """Select the legend's color codes if `codes` has colors, and else its integer codes."""
    has_colors = max(codes, default=0) >= COLOR_FLAG
    return [code for code in legend if (code >= COLOR_FLAG) == has_colors]


def _select_legend(
    legends: Iterable[tuple[File, Legend]],
    codes: Sequence[int],
    colors: dict[int, int],
    is_blended: bool,
) -> tuple[File | None, Legend, bool]:
    """Find the first legend that fits `codes`, and rekey it by the masks' own codes.

    Returns:
        Its file, and the result of `fit_legend`.
    """
    for file, legend in legends:
        by_color = resolve_gray_codes(legend, colors.values())
        by_palette_index = {
            index: by_color[code] for index, code in colors.items() if code in by_color
        }
        is_by_palette = len(by_palette_index) > 1 and max(legend) >= COLOR_FLAG
        legend = by_palette_index if is_by_palette else resolve_gray_codes(legend, codes)
        if legend and is_blended and max(legend) > 2 * JPEG_NOISE:
            nearest_indices = find_nearest_codes(np.array(codes, np.int32), list(legend))
            code_by_index = dict(zip(nearest_indices.tolist(), codes, strict=True))
            legend = {
                code_by_index.get(i, code): name for i, (code, name) in enumerate(legend.items())
            }
        legend, is_shifted = fit_legend(legend, codes) if legend else ({}, False)
        if legend:
            return file, legend, is_shifted
    return None, {}, False


def _are_mostly_uniform(totals: CodeCounts) -> bool:
    """Return whether the files have large uniform regions, unlike natural images."""
    pixels, interior = map(sum, zip(*totals.values(), strict=True))
    return bool(interior > 0.15 * pixels) or len(totals) <= 2 * JPEG_NOISE


def _are_instance_masks(masks: Sequence[CodeCounts], void: set[int], example_name: str) -> bool:
    """Return whether the masks have the codes 0 to k, and k varies widely or the name says so.

    Deleting an object or cropping a tile leaves a gap in a mask's ids. So does a missing class, if
    classes are numbered by frequency, which is why gaps need more values of k.
    """
    used_codes = [codes for counts in masks if (codes := counts.keys() - void - {0})]
    instance_counts = [len(codes) for codes in used_codes if max(codes) == len(codes)]
    if _INSTANCE_MASK_NAME.search(example_name):
        min_variety = 1
    else:
        min_variety = 5 if len(instance_counts) == len(used_codes) else 9
    is_consecutive = len(instance_counts) >= _MIN_CONSECUTIVE_FRACTION * len(used_codes)
    has_background = all(0 in counts for counts in masks)
    return is_consecutive and has_background and len(set(instance_counts)) >= min_variety


def _reject_instance_codes(
    masks: Sequence[CodeCounts], codes: Sequence[int], description: str
) -> None:
    """Raise `ProbeError` if colors or 16-bit codes identify objects, so that few of them recur."""
    mask_counts = Counter(code for counts in masks for code in counts)
    large_codes = [code for code in codes if code > 255]
    unique_count = sum(mask_counts[code] == 1 for code in large_codes)
    is_unique = len(masks) >= 5 and unique_count >= max(_MIN_INSTANCE_CODES, 0.8 * len(large_codes))
    is_named = len(large_codes) > 2 and _INSTANCE_MASK_NAME.search(description.rpartition(":")[2])
    if is_unique or is_named:
        raise ProbeError(
            f"{description} appear to hold instance ids, not classes: {unique_count} of their "
            f"{len(codes)} values occur in only one mask. Pass the class masks as --masks, or name "
            "the values in class_dict.csv."
        )
