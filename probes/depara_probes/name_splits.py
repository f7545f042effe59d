"""Infer splits from file names, and from abbreviations in directory names such as `DUTS-TE`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from depara_probes.dataset import DatasetIndex, ImageRecord, Split
from depara_probes.paths import parse_split_name

_ABBREVIATIONS: dict[str, Split] = {
    **dict.fromkeys(("tr", "trn"), "train"),
    **dict.fromkeys(("va", "vl", "vld"), "val"),
    **dict.fromkeys(("te", "ts", "tst"), "test"),
}
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MIN_NAMED_FRACTION = 0.9


def _parse_word(word: str) -> Split | None:
    return _ABBREVIATIONS.get(word.lower()) or parse_split_name(word)


def find_abbreviated_splits(names: Iterable[str]) -> dict[str, tuple[Split, str]]:
    """Return (split, rest of the name) for the directory `names` that differ only in a split word.

    An abbreviation needs a counterpart, so `DUTS-TE` is a split only beside `DUTS-TR`. It is none
    if another name has another word in its position, as in `lang_tr`, `lang_te` and `lang_en`.
    """
    families: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in names:
        for word in _WORD_PATTERN.finditer(name):
            families[name[: word.start()], name[word.end() :]][name] = word[0].lower()
    splits_by_name: dict[str, tuple[Split, str]] = {}
    for (prefix, suffix), words in families.items():
        splits = {name: split for name, word in words.items() if (split := _parse_word(word))}
        has_other_code = any(len(words[name]) <= 3 for name in words.keys() - splits.keys())
        has_abbreviation = not _ABBREVIATIONS.keys().isdisjoint(words.values())
        if has_abbreviation and {*splits.values()} > {"train"} and not has_other_code:
            rest = (prefix + suffix).strip(" _-")
            splits_by_name |= {name: (split, rest) for name, split in splits.items()}
    return splits_by_name


def infer_name_splits(dataset: DatasetIndex) -> DatasetIndex:
    """Return `dataset` with the splits that its paths name, unless it holds out images already."""
    entries = dataset.entries
    is_one_split = parse_split_name(PurePath(dataset.origin).stem)
    if is_one_split or any(entry.split in ("val", "test") for entry in entries):
        return dataset
    source = "directory"
    splits = _read_directory_splits(entries)
    if not any(splits) and not any(entry.split for entry in entries):
        source = "file"
        splits = _read_file_splits(entries)
    if not _divides_classes(entries, splits):
        return dataset
    return replace(
        dataset,
        entries=[
            replace(entry, split=split or entry.split)
            for entry, split in zip(entries, splits, strict=True)
        ],
        notes=(*dataset.notes, f"Splits from {source} names."),
    )


def _read_directory_splits(entries: Sequence[ImageRecord]) -> list[Split | None]:
    """Return each entry's split from its directories other than its class directory."""
    keys = [(entry.name.rpartition("/")[0], entry.class_name) for entry in entries]
    names = {key: [name for name in key[0].split("/") if name != key[1]] for key in set(keys)}
    abbreviations = find_abbreviated_splits(set[str]().union(*names.values()))
    splits = {
        key: next((abbreviations[x][0] for x in names[key] if x in abbreviations), None)
        for key in names
    }
    return [splits[key] for key in keys]


def _read_file_splits(entries: Sequence[ImageRecord]) -> list[Split | None]:
    """Return each entry's split from a word of its file name.

    Unless nearly all names have a split word, only a numbered `test_7` counts. Other words are
    more likely descriptions, as in `steam_train` and `test_tube`.
    """
    keys = [
        (tuple(_WORD_PATTERN.findall(name, name.rfind("/") + 1, name.rfind("."))), label)
        for name, label in ((entry.name, entry.class_name) for entry in entries)
    ]
    splits: dict[tuple[tuple[str, ...], str], Split | None] = {}
    numbered_splits = {}
    for key in set(keys):
        generic_words = {"img", "image", *re.split(r"[ _-]", key[1].lower())}
        words = [word for word in key[0] if word.lower() not in generic_words]
        splits[key] = next(filter(None, map(_parse_word, (*words, *key[0]))), None)
        numbered_splits[key] = parse_split_name(words[0]) if len(words) == 1 else None
    if sum(bool(splits[key]) for key in keys) >= _MIN_NAMED_FRACTION * len(keys):
        return [splits[key] for key in keys]
    held_out_count = sum(numbered_splits[key] in ("val", "test") for key in keys)
    is_sporadic = held_out_count < max(2, len(keys) / 50)
    return [None if is_sporadic else numbered_splits[key] for key in keys]


def _divides_classes(entries: Sequence[ImageRecord], splits: Sequence[Split | None]) -> bool:
    """Return whether at least half of the classes have both training and held-out images."""
    pairs = {(e.class_name, x in ("val", "test")) for e, x in zip(entries, splits, strict=True)}
    class_count = len({label for label, _ in pairs})
    return 2 * (len(pairs) - class_count) >= class_count
