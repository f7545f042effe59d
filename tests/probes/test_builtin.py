"""The built-in probe and its credits."""

import csv
from collections import Counter
from importlib.resources import files

from depara_probes import BUILT_IN_IMAGE_COUNT, list_images, sample_images

PHOTO_DIRECTORY = files("depara_probes") / "photos"


def test_built_in_probe_has_200_ungrouped_images():
    sample = sample_images(list_images(None), 1000)
    assert len(sample) == BUILT_IN_IMAGE_COUNT == 200
    assert not sample.skipped
    assert {entry.group for entry in sample.entries} == {None}


def test_seed_determines_built_in_sample():
    first, repeated, other = (
        sample_images(list_images(None), 12, seed=seed).digest for seed in (0, 0, 1)
    )
    assert first == repeated != other


def test_every_image_has_author_source_and_license_link():
    rows = list(
        csv.DictReader((PHOTO_DIRECTORY / "credits.csv").read_text(encoding="utf-8").splitlines())
    )
    assert [row["file"] for row in rows] == [entry.name for entry in list_images(None).entries]
    assert all(row["author"] and row["source"] for row in rows)
    credit_lines = (PHOTO_DIRECTORY / "CREDITS.md").read_text(encoding="utf-8").splitlines()
    for license_name, count in Counter(row["licence"] for row in rows).items():
        (line,) = (line for line in credit_lines if f"[{license_name}](https://" in line)
        assert line.endswith(f"| {count} |")


def test_built_in_images_total_under_2_5_mb():
    assert sum(len(file.read_bytes()) for file in PHOTO_DIRECTORY.iterdir()) < 2_500_000
