"""Infer groups of related images from subdirectories and file names, and hash group names.

Two rules apply, in this order. A name with a keyword, such as `patient_07/` or
`clip03_frame0001.jpg`, always gives a group. Otherwise the coarsest subdirectory level or file name
prefix is used that divides most classes into several groups, or else a later field of the name.
Images that neither rule groups are grouped if their names' times show a burst.
"""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import Literal

from depara_probes.dataset import DatasetIndex, ImageRecord
from depara_probes.errors import format_truncated_list
from depara_probes.paths import parse_split_name

type _GroupSource = Literal["directories", "names"]
type _Groups = list[str | None]

SALT_LENGTH = 8
"""The number of leading hex digits of a group hash that are its salt."""
_MAX_LEVELS = 8
_MIN_SHARED_FRACTION = 0.5  # of a class's images, in groups of at least two
_MAX_GROUP_FRACTION = 0.8  # of a class's images, in its largest group
_MIN_IDENTIFIER_GROUPS = (2, 4)  # in a class, and in the dataset
_MIN_WORD_GROUPS = (3, 6)  # higher, as a few words are usually attributes: day and night
_MIN_GROUPS_WITHOUT_CLASSES = 10
_DATE = r"(?:19|20)\d\d(?:[01]\d[0-3]\d|(?!\d))"
_DATE_PATTERN = re.compile(rf"(?<!\d){_DATE}")
_FULL_DATE_PATTERN = re.compile(
    r"(?<!\d)(?:(?:19|20)\d\d([_.-])[01]\d\1[0-3]\d|[0-3]\d([_.-])[0-3]\d\2(?:19|20)\d\d)(?!\d)"
)
_TIME_PATTERN = re.compile(
    r"(?<!\d)(20\d\d)[_.-]?(\d\d)[_.-]?(\d\d)(?:[ _T-]| at )?(\d\d)[_.-]?(\d\d)[_.-]?(\d\d)"
)
_MAX_BURST_GAP = timedelta(seconds=2)
_SUBJECT_PATTERN = re.compile(
    r"(?<![a-z])(?:(patient|subject|participant|person|donor)|case|study|specimen|lesion|slide|wsi"
    rf"|video|vid|clip|movie|sequence|seq)[ _-]?(?:id[ _-]?)?(?!{_DATE})\d++",
    re.IGNORECASE,
)
# After `patient3`: a word, as in `patient3visit1`, but not the rest of a hexadecimal id.
_DESCRIPTION_PATTERN = re.compile(r"[ _.-]+[a-z]|[a-z]*[g-z][a-z]{2}", re.IGNORECASE)
# Several images of one person differ in these. Any other prefix may name a site or a study.
_VIEW_PREFIX_PATTERN = re.compile(
    r"(?:(?:left|right|l|r|od|os|front|back|side|frontal|lateral|axial|coronal|sagittal|pre|post"
    r"|before|after|(?:visit|session|day|week|view|cam(?:era)?)[ _-]?\d+)[ _.-]+)+",
    re.IGNORECASE,
)
_PART_PATTERN = re.compile(
    r"(?<![a-z])(?:(frame)|mov|mp4|avi|tile|patch|slice|crop|x[ _=-]?\d+[ _,-]*y"
    r"|r(?:ow)?[ _=-]?\d+[ _,-]*c(?:ol)?)[ _=-]?\d",
    re.IGNORECASE,
)
# Words that cameras and export tools put in every name, and numbered partitions of a dataset.
_GENERIC_PATTERN = re.compile(
    r"(?<![a-z])(?:(?:img|image|dsc[a-z]?|pxl|photo|pic|picture|screenshot|download|whatsapp|copy"
    r"|jpe?g|png|train|test|val|valid)"
    r"|(?:images|imgs|part|batch|fold|folder|shard|chunk|set|data|aug|augmented|rot|rotated|flip"
    r"|flipped|orig|original)[ _-]?\d*)(?![a-z])"
)
_PREFIX_END_PATTERN = re.compile(
    r"(?<=[^ _.-])[ _.-]+(?=[^ _.-])|(?<=[^\W\d_])(?=\d+$)|(?<=\d)(?=[A-Za-z]$)"
)
_COUNTER_PATTERN = re.compile(r"[\W_]*[a-z]*[\W\d_]*\d\)?", re.IGNORECASE)
_ROBOFLOW_SUFFIX_PATTERN = re.compile(r"(?:_[a-z]{3,4})?\.rf\.[0-9a-z]{6,}$", re.IGNORECASE)
_FIELD_PATTERN = re.compile(r"[^ _.-]+")
_LATER_FIELD_PATTERN = re.compile(r"\d[^ _.-]*[ _.-]+[^ _.-]")
_CODE_PATTERN = re.compile(r"[a-z]+\d+", re.IGNORECASE)
_PERSON_CODE_PATTERN = re.compile(
    r"(?<=[\d*])[ _.-]*(p|pt|pat|pid|id|sub|subj|user)[_-]?(?=\d)", re.IGNORECASE
)
_VIEW_FIELD_PATTERN = re.compile(
    r"\*_(cam(era)?|view|angle|ch(annel)?|band|[vxyzw])\d", re.IGNORECASE
)
_YEAR_COUNTER_PATTERN = re.compile(r"(\D*(?:199|20[0-3])\d)[ _.-]\d{4,}(?!\d)")
# Keras writes PREFIX_SOURCE_RANDOM.
_AUGMENTED_PATTERN = re.compile(r"(.*(?<![a-z])aug[a-z]*[_-]?\d+)[_-]\d+", re.IGNORECASE)
_ZERO_PADDING_PATTERN = re.compile(r"(?<![\d.])0+(?=\d)")
_SEPARATOR_PATTERN = re.compile(r"[\W_]+")


def infer_groups(dataset: DatasetIndex, group_column: str | None = None) -> DatasetIndex:
    """Return `dataset` with `group_source` set and, if it has no groups, with inferred ones.

    Args:
        group_column: The user's option. `none` disables inference.
    """
    if group_column is not None and group_column.lower() == "none":
        return replace(dataset, group_source="none")
    entries = dataset.entries
    if any(entry.group is not None for entry in entries):
        return replace(dataset, entries=_unify_group_spellings(entries), group_source="column")
    groups, source = _find_keyword_groups(dataset)
    remaining = [index for index, group in enumerate(groups) if group is None]
    # Augmented images may be a minority, in only the rarest classes.
    augmented = [i for i in remaining if _AUGMENTED_PATTERN.fullmatch(_get_stem(entries[i]))]
    for indices in (augmented, remaining):
        if shared := _find_shared_groups([entries[index] for index in indices], dataset.task):
            source = shared[1]
            for index, group in zip(indices, shared[0], strict=True):
                groups[index] = group or groups[index]
    has_other_groups = any(groups)
    for index, burst in _iter_bursts(entries, [i for i, group in enumerate(groups) if not group]):
        groups[index] = burst
    names = sorted(set(filter(None, groups)))
    if not names:
        return dataset
    description = "subdirectories" if source == "directories" else "file name prefixes"
    description = "file names" if names[0].startswith("*") else description
    description = description if has_other_groups else "capture times"
    example = format_truncated_list([re.sub(r"\d", "#", names[0])])  # names may identify patients
    note = (
        f"Took {len(names)} groups from {description} like {example}, and no group is split. "
        "If the images are independent, give --group-column none."
    )
    return replace(
        dataset,
        entries=[replace(entry, group=group) for entry, group in zip(entries, groups, strict=True)],
        group_source=source,
        notes=(*dataset.notes, note),
    )


def infer_unlabeled_groups(dataset: DatasetIndex, labeled: DatasetIndex) -> DatasetIndex:
    """Give unlabeled images their keyword groups, or groups numbered like those of `labeled`.

    Without labels, the other rules of `infer_groups` could take class directories for groups.
    """
    if dataset.group_source in ("column", "none"):
        return dataset
    identifiers = filter(is_identifier, {entry.group or "" for entry in labeled.entries})
    patterns = set(map(_get_name_pattern, identifiers))

    def find_group(entry: ImageRecord) -> str | None:
        if keyword_group := _find_keyword_group(entry):
            return keyword_group[0]
        names = (name for name in list_group_names(entry) if _get_name_pattern(name) in patterns)
        return min(names, default=None)

    return replace(dataset, entries=[replace(x, group=find_group(x)) for x in dataset.entries])


def list_group_names(entry: ImageRecord) -> set[str]:
    """Return every group that `infer_groups` could assign to `entry` in some dataset.

    A test set may have too few groups for inference, and still share one with the training set.
    """
    keyword_group = _find_keyword_group(entry)
    names = {*_list_directory_levels(entry), *_list_prefix_levels(entry), *_list_fields(entry)}
    if keyword_group:
        names.add(keyword_group[0])
    elif is_subject_name(stem := _get_stem(entry)):
        names.add(stem)
    return names - {""}


def normalize_group(group: str) -> str:
    """Normalize letter case, width and zero padding, as spreadsheets vary: `P07` gives `p7`."""
    return _ZERO_PADDING_PATTERN.sub("", unicodedata.normalize("NFKC", group).casefold())


def is_identifier(group: str) -> bool:
    """Return whether `group` is numbered like `p07`, as opposed to a word or a date."""
    return any(map(str.isdigit, group)) and not _DATE_PATTERN.search(group)


def is_subject_name(name: str) -> bool:
    """Return whether `name` has a keyword with a number, as `patient_07` and `clip3` do."""
    return bool(_SUBJECT_PATTERN.search(name))


def hash_groups(groups: Iterable[str], salt: str) -> list[str]:
    """Hash each group name, as `salt` (`SALT_LENGTH` hex digits) followed by 16 hex digits."""
    return [
        salt + hashlib.blake2b(group.encode(), digest_size=8, salt=salt.encode()).hexdigest()
        for group in groups
    ]


def _iter_bursts(
    entries: Sequence[ImageRecord], indices: Iterable[int]
) -> Iterator[tuple[int, str]]:
    """Yield each of `indices` whose file name's time is within seconds of another in its class.

    Each comes with its burst's first time. A burst of most of a class is only a fixed frame rate.
    """
    shots_by_class = defaultdict(list)
    for index in indices:
        if match := _TIME_PATTERN.search(_get_stem(entries[index])):
            with suppress(ValueError):  # a serial number
                time = datetime.strptime("".join(match.groups()), "%Y%m%d%H%M%S")
                shots_by_class[entries[index].class_name].append((time, index))
    for shots in map(sorted, shots_by_class.values()):
        gaps = (i + 1 for i, (a, b) in enumerate(pairwise(shots)) if b[0] - a[0] > _MAX_BURST_GAP)
        for start, stop in pairwise([0, *gaps, len(shots)]):
            if 1 < stop - start <= len(shots) / 2:
                name = f"{shots[start][0]:%Y%m%d_%H%M%S}"
                yield from ((index, name) for _, index in shots[start:stop])


def _unify_group_spellings(entries: Sequence[ImageRecord]) -> Sequence[ImageRecord]:
    """Give the groups that `normalize_group` does not distinguish a single spelling."""
    groups = sorted({entry.group for entry in entries if entry.group})
    spellings = {normalize_group(group): group for group in groups}
    if len(spellings) == len(groups):
        return entries
    return [replace(x, group=x.group and spellings[normalize_group(x.group)]) for x in entries]


def _find_keyword_groups(dataset: DatasetIndex) -> tuple[_Groups, _GroupSource]:
    """Return each image's keyword group, or None for all if the groups permit no split."""
    matches = [_find_keyword_group(entry) for entry in dataset.entries]
    spellings = {normalize_group(x): x for x in sorted({match[0] for match in matches if match})}
    if not spellings:
        return [None] * len(matches), "names"
    # `patient03.png` names no group by itself, but joins that of `patient03_1.png`.
    groups = [
        spellings.get(normalize_group(match[0] if match else _get_stem(entry)))
        for entry, match in zip(dataset.entries, matches, strict=True)
    ]
    labels = {entry.class_name for entry, x in zip(dataset.entries, groups, strict=True) if x}
    if dataset.task in ("segmentation", "detection"):
        min_count = _MIN_GROUPS_WITHOUT_CLASSES  # a few videos, each with only some of the classes
    elif dataset.task == "classification" and len(labels) == 1:
        min_count = 1
    else:
        min_count = 2  # a single source of all labels cannot be confounded with them
    if len(set(filter(None, groups))) < min_count:
        return [None] * len(groups), "names"
    return groups, next(filter(None, matches))[1]


def _find_keyword_group(entry: ImageRecord) -> tuple[str, _GroupSource] | None:
    for directory in _list_directories(entry):
        if subject := _SUBJECT_PATTERN.search(directory):
            if subject[1] and _VIEW_PREFIX_PATTERN.fullmatch(directory, endpos=subject.start()):
                return subject[0], "directories"
            has_description = subject[1] and _DESCRIPTION_PATTERN.match(directory, subject.end())
            return directory[: subject.end() if has_description else None], "directories"
    stem = _get_stem(entry)
    subject = _SUBJECT_PATTERN.search(stem)
    if subject:
        prefix = stem[: subject.start()]
        # The counter comes first in `frame12_clip3` and `12_patient3`. In `12_slide3`, 12 may be
        # the patient.
        is_counter = subject[1] and _get_specific_text(prefix, entry.class_name).isdecimal()
        is_view = subject[1] and _VIEW_PREFIX_PATTERN.fullmatch(prefix)
        if is_counter or is_view or _PART_PATTERN.match(prefix):
            return subject[0], "names"
        if _normalize_name(stem[subject.end() :]):
            return stem[: subject.end()], "names"
    part = _PART_PATTERN.search(stem)
    if not part or _normalize_name(part[0].rstrip("0123456789")) in _normalize_name(
        entry.class_name
    ):
        return None
    prefix = stem[: part.start()].rstrip(" _.-")
    if _get_specific_text(prefix, entry.class_name):
        return prefix, "names"
    if part[1] and isinstance(entry.source, str):  # numbered frames: the directory is the video
        return "/".join(PurePath(entry.source).parts[-3:-1]), "directories"
    return None


def _find_shared_groups(
    entries: Sequence[ImageRecord], task: str | None
) -> tuple[_Groups, _GroupSource] | None:
    """Return the groups of the subdirectories, or else of the file names, if there are any."""

    def iter_accepted(
        list_levels: Callable[[ImageRecord], list[str]], source: _GroupSource
    ) -> Iterator[_Groups]:
        levels = [list_levels(entry) for entry in entries]
        for depth in range(max(map(len, levels), default=0)):
            candidates = [names[depth] or None if depth < len(names) else None for names in levels]
            if groups := _accept_groups(
                entries, candidates, source, has_classes=task == "classification"
            ):
                yield groups

    if directories := next(iter_accepted(_list_directory_levels, "directories"), None):
        return directories, "directories"
    accepted_prefixes = iter_accepted(_list_prefix_levels, "names")
    prefixes = next((x for x in accepted_prefixes if not _are_years(entries, x)), None)
    accepted_fields = iter_accepted(_list_fields, "names")
    fields = next((x for x in accepted_fields if _are_sources(entries, x, prefixes)), None)
    groups = fields or prefixes
    return (groups, "names") if groups else None


def _are_years(entries: Sequence[ImageRecord], prefixes: _Groups) -> bool:
    """Return whether all `prefixes` are years before a serial number, as in `2007_000032`."""
    return all(
        (match := _YEAR_COUNTER_PATTERN.match(_get_stem(entry))) and match[1] == prefix
        for entry, prefix in zip(entries, prefixes, strict=True)
        if prefix
    )


def _are_sources(entries: Sequence[ImageRecord], fields: _Groups, prefixes: _Groups | None) -> bool:
    """Return whether `fields` name the images' sources, better than the `prefixes` do, if any.

    A source usually has one class, whereas a view or a counter recurs in every class.
    """

    def has_one_class_each(groups: _Groups) -> bool:
        pairs = {(x, entry.class_name) for entry, x in zip(entries, groups, strict=True) if x}
        class_counts = Counter(group for group, _ in pairs)
        has_classes = len({label for _, label in pairs}) > 1
        return has_classes and 2 * list(class_counts.values()).count(1) > len(class_counts)

    names = set(filter(None, fields))
    if prefixes and has_one_class_each(prefixes):
        return False
    if has_one_class_each(fields):
        return True
    if all(_AUGMENTED_PATTERN.fullmatch(_get_stem(entry)) for entry in entries):
        return prefixes is None or len(names) > len(set(prefixes))  # `aug_2_123` of image 123
    if prefixes and not all(_get_specific_text(x, "").isdecimal() for x in set(prefixes) if x):
        return False
    has_many_codes = len(names) >= _MIN_WORD_GROUPS[1] and all(
        _CODE_PATTERN.fullmatch(name.strip("*_")) and not _VIEW_FIELD_PATTERN.match(name)
        for name in names
    )
    return all(map(_PERSON_CODE_PATTERN.search, names)) or (has_many_codes and not prefixes)


def _accept_groups(
    entries: Sequence[ImageRecord], candidates: _Groups, source: _GroupSource, *, has_classes: bool
) -> _Groups | None:
    """Return the groups to assign, or None unless `candidates` divide at least half the classes.

    A class that they do not divide keeps a prefix only if it has the form of the others'
    identifiers, so that `v07_001.jpg` is a single video and `DSC_001.jpg` is not.
    """
    members: dict[str, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        members[entry.class_name].append(index)
    names = set(filter(None, candidates))
    are_identifiers = 2 * sum(map(is_identifier, names)) > len(names)
    min_per_class, min_total = _MIN_IDENTIFIER_GROUPS if are_identifiers else _MIN_WORD_GROUPS
    divided: dict[str, set[str]] = {}
    for label, indices in members.items():
        # Counted within a split, since each split may number its files from 1.
        sizes = Counter((entries[i].split, candidates[i]) for i in indices if candidates[i])
        shared = {key: size for key, size in sizes.items() if size > 1}
        shared_names = {str(name) for _, name in shared}
        if (
            len(shared_names) >= min_per_class
            and sum(shared.values()) >= _MIN_SHARED_FRACTION * len(indices)
            and max(shared.values()) <= _MAX_GROUP_FRACTION * len(indices)
        ):
            divided[label] = shared_names
    names = set[str]().union(*divided.values())
    min_total = min_total if has_classes else _MIN_GROUPS_WITHOUT_CLASSES
    # `cat_front` and `dog_front` are one word.
    words = {
        _normalize_name(name).replace(_normalize_name(label), "")
        for label, shared_names in divided.items()
        for name in shared_names
    }
    if 2 * len(divided) < len(members) or len(names if are_identifiers else words) < min_total:
        return None
    if source == "directories":
        return candidates
    forms = {_get_name_pattern(name) for name in names if is_identifier(name)}
    return [
        name if name and (entry.class_name in divided or _get_name_pattern(name) in forms) else None
        for entry, name in zip(entries, candidates, strict=True)
    ]


def _list_directories(entry: ImageRecord) -> list[str]:
    """Return the directories of `entry.name` that are no class, split or generic name."""
    path = entry.name.replace("\\", "/").rpartition("/")[0]
    return _list_specific_directories(path, entry.class_name)


@lru_cache(maxsize=4096)
def _list_specific_directories(path: str, label: str) -> list[str]:
    return [
        directory
        for directory in path.split("/")
        if _get_specific_text(directory, label) and not parse_split_name(directory)
    ]


def _list_directory_levels(entry: ImageRecord) -> list[str]:
    return _list_directories(entry)[-_MAX_LEVELS:]


def _list_prefix_levels(entry: ImageRecord) -> list[str]:
    """Return the file name's prefixes that could name a group, shortest first.

    A prefix without a digit must be followed by a counter, as in `alice_012`. Otherwise it is
    more likely the first word of a description. No prefix ends inside a date.
    """
    stem = _get_stem(entry)
    if stem[-1:].isascii() and stem[-1:].isdigit() and not _FULL_DATE_PATTERN.search(stem):
        stem = stem.rstrip("0123456789") + "0"  # no prefix has the counter, so share the result
    return _list_stem_prefixes(stem, entry.class_name)


@lru_cache(maxsize=4096)
def _list_stem_prefixes(stem: str, label: str) -> list[str]:
    prefixes: dict[str, str] = {}
    date = _FULL_DATE_PATTERN.search(stem)
    for boundary in _PREFIX_END_PATTERN.finditer(stem):
        if date and date.start() < boundary.start() < date.end():
            continue
        prefix = stem[: boundary.start()]
        text = _get_specific_text(prefix, label)
        if any(map(str.isdigit, text)) or _COUNTER_PATTERN.fullmatch(stem, boundary.end()):
            prefixes.setdefault(text, prefix)
    prefixes.pop("", None)
    if augmented := _AUGMENTED_PATTERN.fullmatch(stem):
        prefixes.setdefault("", augmented[1])
    return list(prefixes.values())[:_MAX_LEVELS]


def _list_fields(entry: ImageRecord) -> list[str]:
    """Return the file name's fields from the last, as `*_p07`, or "" where one names no group.

    A code such as `p07` must follow a number. A word or a number must follow only a counter.
    """
    stem = _PERSON_CODE_PATTERN.sub(r"_\1", _get_stem(entry))  # `12p07` and `12_p_07`
    if not _LATER_FIELD_PATTERN.search(stem):
        return []
    label = entry.class_name
    names = []
    for depth, field in enumerate(list(_FIELD_PATTERN.finditer(stem))[:0:-1][:_MAX_LEVELS]):
        prefix = stem[: field.start()]
        if _CODE_PATTERN.fullmatch(field[0]):
            is_candidate = any(map(str.isdigit, prefix))
        else:
            is_counter = _get_specific_text(prefix, label).isdecimal()
            is_augmented = _AUGMENTED_PATTERN.fullmatch(stem, endpos=field.end())
            is_candidate = bool(is_augmented) or (is_counter and not _DATE_PATTERN.search(prefix))
        is_specific = is_candidate and _get_specific_text(field[0], label)
        names.append("_".join(["*", field[0], *["*"] * depth]) if is_specific else "")
    return names


@lru_cache(maxsize=4096)
def _get_specific_text(name: str, label: str) -> str:
    """Normalize `name`, without generic words. Return "" if the rest is part of class `label`."""
    text = _normalize_name(_GENERIC_PATTERN.sub("", name.lower()))
    class_text = _normalize_name(label)
    is_class = text == class_text or (text.isalpha() and len(text) > 2 and text in class_text)
    return "" if is_class or _normalize_name(name) == class_text else text


def _get_stem(entry: ImageRecord) -> str:
    name = entry.name.replace("\\", "/").rpartition("/")[2]
    stem = name.rpartition(".")[0]
    return _ROBOFLOW_SUFFIX_PATTERN.sub("", stem) if "." in stem else stem


def _get_name_pattern(group: str) -> str:
    return re.sub(r"\d+", "#", group)


def _normalize_name(text: str) -> str:
    return _SEPARATOR_PATTERN.sub("", text.lower())
