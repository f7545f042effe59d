"""Unlabeled images have the groups of their table."""

import pytest

from depara_probes import (
    DuplicateIndex,
    ProbeError,
    ResizeConfig,
    list_images,
    list_labeled_images,
    sample_images,
    stream_images,
)

NAMES = [f"probe/{index}.png" for index in range(3)]


@pytest.fixture
def root(write_images):
    root = write_images("a.png", "b.png", *NAMES)
    (root / "held.csv").write_text("path,label,patient_id\na.png,x,1\nb.png,y,2")
    return root


def write_table(root, header, cells):
    rows = (f"{index}.png,{cell}" for index, cell in enumerate(cells))
    (root / "probe/metadata.csv").write_text("\n".join([f"path,{header}", *rows]))
    return root / "probe/metadata.csv"


def list_unrelated_names(root, dataset):
    held_out = DuplicateIndex.from_samples(sample_images(list_labeled_images(root / "held.csv"), 2))
    chunks = stream_images(dataset, ResizeConfig(side=32), trained_on=held_out)
    return [entry.name for chunk in chunks for entry in chunk.entries]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("patient_id", ["1.0", "3", ""], ["1.png", "2.png"]),
        ("patient_id", "222", []),
        ("subject", "123", ["2.png"]),
        ("age", "123", ["0.png", "1.png", "2.png"]),
    ],
)
def test_images_of_a_held_out_group_are_excluded(root, header, cells, expected):
    table = write_table(root, header, cells)
    for source in (table, table.parent):
        assert list_unrelated_names(root, list_images(source)) == expected
    assert len(list_unrelated_names(root, list_images(table, group_column="none"))) == 3


def test_rows_in_memory_have_groups(root):
    rows = [{"image": (root / x).read_bytes(), "patient": i} for i, x in enumerate(NAMES, 1)]
    assert list_unrelated_names(root, list_images(rows)) == ["item 2"]


def test_ambiguous_groups_raise_only_when_compared(root):
    table = write_table(root, "patient_id,video_id", ["1,7", "1,8", "3,7"])
    dataset = list_images(table)
    assert len(sample_images(dataset, 3)) == 3
    with pytest.raises(ProbeError, match="--group-column"):
        list_unrelated_names(root, dataset)
    assert list_unrelated_names(root, list_images(table, group_column="patient_id")) == ["2.png"]
