"""Class names for mask codes, from legend files and from the conventions of public datasets."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from depara_probes.annotation_types import IGNORED
from depara_probes.annotations.common import read_json
from depara_probes.annotations.shapes import IGNORE_LABEL
from depara_probes.discovery import File, Inventory
from depara_probes.errors import ProbeError
from depara_probes.label_values import is_fraction, is_number
from depara_probes.mask_values import COLOR_FLAG, MaskSource, MaskValues, encode_color, format_code
from depara_probes.tables import DELIMITERS, CsvRow, iter_csv_rows, normalize_title, read_text

type Legend = dict[int, str]
"""The class name of each mask code."""
_LEGEND_FILE = re.compile(
    r"_?(.*(class|label|colou?r).*(dict|map|names?|colou?rs?|list|seg)|(id2)?labels?|label2id"
    r"|classes|codes|palette|legend|objectinfo150)\.(csv|tsv|txt|json)|dataset\.json"
)
_HEX = re.compile(r"#([0-9a-f]{6})", re.IGNORECASE)
_INTEGER = re.compile(r"\d{1,5}")
_RGB = re.compile(r"[\[(]?(\d{1,3})[, ]+(\d{1,3})[, ]+(\d{1,3})[\])]?")
_MAX_LEGEND_BYTES = 300_000
_GRAY_CODES = range(COLOR_FLAG, COLOR_FLAG + 0x1000000, 0x010101)
"""The flagged code of each gray level, in a legend that has indices too. Masks have the level."""
_CITYSCAPES = (
    "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegetation,terrain,sky,"
    "person,rider,car,truck,bus,train,motorcycle,bicycle"
)
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_CAMVID = "sky,building,pole,road,pavement,tree,sign,fence,car,pedestrian,bicyclist,void"


def read_legends(inventory: Inventory) -> Iterator[tuple[File, Legend]]:
    """Yield every candidate legend file with its parsed inventory. `fit_legend` validates them."""
    for file in inventory.find_nearby(_LEGEND_FILE.fullmatch):
        if Path(file.path).stat().st_size <= _MAX_LEGEND_BYTES:
            try:
                rows = (
                    _convert_json_to_rows(read_json(file))
                    if file.basename.endswith("json")
                    else _read_legend_rows(file)
                )
            except ProbeError:
                continue
            if legend := _parse_legend(rows):
                yield file, legend


def unify_legends(
    legends: Sequence[tuple[File, Legend]], masks: Sequence[MaskSource]
) -> tuple[list[tuple[File, Legend]], list[dict[int, int] | None]]:
    """Merge the legends that several directories have under one file name, as LabelMe writes them.

    Returns:
        The legends, one per file name. For each of `masks`, the mapping from its codes to those of
        the merged legend, or None if the directories agree on all codes.

    Raises:
        ProbeError: If the legends differ, and a mask is below none of them.
    """
    by_name = defaultdict(list)
    for file, legend in legends:
        by_name[file.basename].append((file, legend))
    merged = []
    for variants in by_name.values():
        is_local = [not file.name.startswith("../") for file, _ in variants]
        variants = [
            item for item, flag in zip(variants, is_local, strict=True) if flag
        ] or variants[:1]
        union = {code: name for _, legend in variants for code, name in legend.items()}
        if all(legend.items() <= union.items() for _, legend in variants):
            merged.append((variants[0][0], union))
            continue
        names = list(dict.fromkeys(name for _, legend in variants for name in legend.values()))
        names[1:] = sorted(names[1:])
        return [(variants[0][0], dict(enumerate(names)))], _build_code_maps(variants, names, masks)
    return merged, [None] * len(masks)


def _build_code_maps(
    legends: Sequence[tuple[File, Legend]], names: Sequence[str], masks: Sequence[MaskSource]
) -> list[dict[int, int] | None]:
    """Map each mask's codes to indices into `names`, by the nearest legend above the mask."""
    first_file, first_legend = legends[0]
    other_file = next(file for file, legend in legends if legend != first_legend)
    message = f"The class lists {first_file.name} and {other_file.name} differ"
    # A plain list may omit the background, which shifts all its codes.
    if len({legend.get(0) for _, legend in legends}) > 1:
        raise ProbeError(
            f"{message}, even in the class of the value 0. Start each with background."
        )
    indices = {name: index for index, name in enumerate(names)}
    maps = {
        Path(file.path).parent: {code: indices[name] for code, name in legend.items()}
        for file, legend in legends
    }
    code_maps: list[dict[int, int] | None] = []
    for mask in masks:
        directory = next((parent for parent in Path(str(mask)).parents if parent in maps), None)
        if directory is None:
            raise ProbeError(
                f"{message}, and the mask {Path(str(mask)).name} is below neither. Exclude the "
                "wrong one with --ignore-files."
            )
        code_maps.append(maps[directory])
    return code_maps


def recode_mask(values: MaskValues, code_map: dict[int, int]) -> MaskValues:
    """Apply a mapping from `unify_legends`. An unlisted 255 or negative code is ignored."""
    codes = values.codes
    if values.palette is not None and max(code_map) >= COLOR_FLAG:
        codes = values.palette[codes]
    unique_codes, inverse = np.unique(codes, return_inverse=True)
    code_map = resolve_gray_codes(code_map, unique_codes.tolist())
    for code in unique_codes.tolist():
        if code not in code_map and code != 255 and code >= 0:
            raise ProbeError(f"its directory's class list lacks the value {format_code(code)}")
    mapped = np.array([code_map.get(code, IGNORED) for code in unique_codes.tolist()], np.int32)
    return replace(values, codes=mapped[inverse], palette=None)


def resolve_gray_codes[Value](legend: dict[int, Value], codes: Collection[int]) -> dict[int, Value]:
    """Key a legend's flagged grays by their level, or drop them if `codes` are its indices."""
    grays = {_GRAY_CODES.index(code): x for code, x in legend.items() if code in _GRAY_CODES}
    others = {code: x for code, x in legend.items() if code not in _GRAY_CODES}
    has_colors = max(codes, default=0) >= COLOR_FLAG
    has_grays = len(grays.keys() & codes) > len(others.keys() & codes)
    return others | grays if has_colors or has_grays else others


def fit_legend(legend: Legend, codes: Collection[int]) -> tuple[Legend, bool]:
    """Fit `legend` to `codes`. A plain list that omits the background is shifted by one.

    Returns:
        The legend, or an empty one if it names under two thirds of `codes`; and whether it was
        shifted.
    """
    is_shifted = False
    if list(legend) == list(range(len(legend))):
        if len(legend) == 2 and {*codes} == {0, 255}:
            return {0: legend[0], 255: legend[1]}, False
        is_shifted = len(legend) in codes and "background" not in legend[0].lower()
        if is_shifted:
            legend = {0: "background"} | {code + 1: name for code, name in legend.items()}
    fits_codes = 3 * sum(code in legend for code in codes) >= 2 * len(codes)
    return (legend if fits_codes else {}), is_shifted


def _parse_legend(rows: list[list[str]]) -> Legend:
    """Parse rows of a name with a color, an index or both. Names alone are indexed from 0."""
    rows = [
        list(map(_normalize_integer, row))
        for row in _reorder_rgb_columns(rows)
        if row[0] != IGNORE_LABEL
    ]
    legend: Legend = {}
    for row in rows:
        codes = _parse_row_codes(row)
        if len(codes) == 2 and codes[1] < COLOR_FLAG:  # a gray's code could be another row's index
            codes[1] = _GRAY_CODES[codes[1]]
        names = [cell for cell in row if cell and not (_parse_row_codes([cell]) or is_number(cell))]
        legend |= dict.fromkeys(codes, names[0]) if names else {}
    return legend or {code: row[0] for code, row in enumerate(rows) if len(row) == 1}


def _reorder_rgb_columns(rows: list[list[str]]) -> list[list[str]]:
    """Move the red, green and blue columns to the end, if a header row names them."""
    for row in rows:
        names = [normalize_title(cell) for cell in row]
        for titles in (("r", "g", "b"), ("red", "green", "blue")):
            if {*titles} <= {*names}:
                rgb_columns = list(map(names.index, titles))
                order = [
                    column for column in range(len(row)) if column not in rgb_columns
                ] + rgb_columns
                return [[CsvRow(0, cells).get_cell(column) for column in order] for cells in rows]
    return rows


def _normalize_integer(cell: str) -> str:
    """Normalize `12.0` and `1.2e1` to `12`. Other cells are unchanged."""
    is_integer = is_number(cell) and "," not in cell and not is_fraction(cell)
    return str(int(float(cell))) if is_integer else cell


def _parse_row_codes(row: list[str]) -> list[int]:
    """Return the row's index and color code, omitting whichever is missing."""
    numbers = [int(cell) for cell in row if _INTEGER.fullmatch(cell)]
    colors = [[*bytes.fromhex(match[1])] for match in map(_HEX.fullmatch, row) if match]
    colors += [[*map(int, match.groups())] for match in map(_RGB.fullmatch, row) if match]
    if len(numbers) > 2 and not colors:
        numbers, colors = numbers[:-3], [numbers[-3:]]
    return [*numbers[:1], *(encode_color(*color) for color in colors[:1] if max(color) < 256)]


def _read_legend_rows(file: File) -> list[list[str]]:
    text = read_text(Path(file.path), file.name)
    lines = [line.strip() for line in text.split("\n") if line.strip() and line[:2] != "# "]
    for delimiter in (":", "\t", *DELIMITERS):
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            rows = [
                list(row.cells) for row in iter_csv_rows("\n".join(lines), delimiter, file.name)
            ]
            if rows and normalize_title(rows[0][0]) == "idx":  # ADE20K's, with counts in between
                return [[row[0], row[-1].partition(",")[0]] for row in rows]
            return rows
    spaced = [re.fullmatch(r"((?:\d+ +)*)(.*?)((?: +\d+){3})?", line) for line in lines]
    return [[*match[1].split(), match[2], *(match[3] or "").split()] for match in spaced if match]


def _convert_json_to_rows(data: Any) -> list[list[str]]:
    """Convert `{"0": "sky"}`, `{"sky": [0, 0, 255]}`, `["sky"]` or a list of records to rows."""
    if isinstance(data, dict):
        inner = next((data[key] for key in ("classes", "labels", "id2label") if key in data), None)
        if isinstance(inner, dict | list):
            return _convert_json_to_rows(inner)
        return [[str(key), str(value)] for key, value in data.items()]
    keys = ("name", "title", "id", "color")
    rows = [
        [str(item[key]) for key in keys if key in item] if isinstance(item, dict) else [str(item)]
        for item in (data if isinstance(data, list) else ())
    ]
    return [row for row in rows if row]


class DatasetConvention(NamedTuple):
    """The legend of a public dataset, whose void code is stated only in its documentation."""

    title: str
    name_pattern: str
    legend: Legend
    is_exhaustive: bool = True
    """Whether `legend` has every code of the dataset."""


_CONVENTIONS = (
    DatasetConvention(
        "Cityscapes' label ids",
        r".*_gt(fine|coarse)_labelids\.png",
        dict.fromkeys((*range(34), 255), "void")
        | dict(zip(_CITYSCAPES_IDS, _CITYSCAPES.split(","), strict=True)),
    ),
    DatasetConvention(
        "Cityscapes' training ids",
        r".*_gt(fine|coarse)_labeltrainids\.png",
        {**dict(enumerate(_CITYSCAPES.split(","))), 255: "void"},
    ),
    DatasetConvention(
        "CamVid's 11 classes",
        r"(.*/)?(0001tp|0006r0|0016e5|seq05vd)_\w+\.png",
        dict(enumerate(_CAMVID.split(","))),
    ),
    DatasetConvention(
        "ADE20K's 150 classes",
        r"(.*/)?ade_(train|val)_\d+\.png",
        {code: str(code) if code else "void" for code in range(151)},
    ),
    DatasetConvention(
        "ADE20K's classes, without the instance channel",
        r"(.*/)?ade_\w+_seg\.png",
        {0: "void"},
        is_exhaustive=False,
    ),
    DatasetConvention("trimaps", r".*trimap.*", {1: "foreground", 2: "background", 3: "void"}),
    DatasetConvention("trimaps", r".*trimap.*", {0: "background", 128: "void", 255: "foreground"}),
)


def find_convention(mask_name: str, codes: Collection[int]) -> DatasetConvention | None:
    """Find the convention whose pattern matches `mask_name` and whose legend covers `codes`."""
    for convention in _CONVENTIONS:
        is_covered = not convention.is_exhaustive or convention.legend.keys() >= {*codes}
        if is_covered and re.fullmatch(convention.name_pattern, mask_name.lower()):
            return convention
    return None
