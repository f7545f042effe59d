"""Near-duplicate detection: false matches by set, recall by transform, and time by set size.

Usage: python -m benchmarks.duplicates DATA, where DATA holds the sets named below.
"""

import io
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from random import Random

from PIL import Image, ImageEnhance, ImageOps

from benchmarks.common import describe_hardware, load_or_compute, print_table
from depara_probes import (
    DatasetIndex,
    DuplicateIndex,
    ImageRecord,
    Sample,
    compute_fingerprints,
    group_duplicates,
    list_images,
    list_labeled_images,
    scan_images,
)

TUNING_SETS = ("flowers", "waste", "textures", "cifar10/test", "sketches")
HELD_OUT_SETS = ("aerial", "warblers", "cifar100", "coco", "detection/bccd")
COPY_COUNT = 60  # for each set and transform
SCAN_SIZES = (2_500, 10_000)

type Transform = Callable[[Image.Image, Random], Image.Image]
type Row = list[object]


def resize_image(image: Image.Image, random: Random) -> Image.Image:
    return image.resize([round(side * random.uniform(0.6, 1.4)) for side in image.size])


def scale_brightness(image: Image.Image, random: Random) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(random.uniform(0.75, 1.25))


def shift_image(image: Image.Image, random: Random) -> Image.Image:
    offsets = [round(side * random.uniform(-0.05, 0.05)) for side in image.size]
    return image.rotate(0, translate=offsets)


def rotate_image(image: Image.Image, random: Random) -> Image.Image:
    return image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)


def crop_image(image: Image.Image, random: Random) -> Image.Image:
    left, top, right, bottom = (random.uniform(0, 0.1) * side for side in image.size * 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def combine_transforms(image: Image.Image, random: Random) -> Image.Image:
    image = ImageOps.mirror(image)
    for transform in (scale_brightness, rotate_image, shift_image, resize_image):
        image = transform(image, random)
    return image


TRANSFORMS: dict[str, Transform] = {
    "re-encoded": lambda image, random: image,
    "resized by up to 40%": resize_image,
    "mirrored": lambda image, random: ImageOps.mirror(image),
    "brightness ±25%": scale_brightness,
    "shifted up to 5%": shift_image,
    "rotated up to 10°": rotate_image,
    "cropped up to 10% a side": crop_image,
    "mirror, brightness, rotation, shift and size": combine_transforms,
}


def make_copy(path: str, transform: Transform, seed: int) -> Image.Image:
    """Transform the image at ``path``, and encode it as a JPEG of quality 70."""
    file = io.BytesIO()
    with Image.open(path) as image:
        transform(image.convert("RGB"), Random(seed)).save(file, "JPEG", quality=70)
    return Image.open(file)


@cache
def load_set(directory: Path) -> Sample:
    """Scan a set, with its labels if it has class directories."""
    has_classes = directory.name not in ("coco", "bccd")
    return scan_images(list_labeled_images(directory) if has_classes else list_images(directory))


def measure_recall(originals: Sample, transform: Transform) -> tuple[float, float]:
    """Return the fractions of transformed copies that thumbnails and fingerprints find."""
    entries = Random(0).sample(originals.entries, COPY_COUNT)
    records = [
        ImageRecord(str(seed), partial(make_copy, str(entry.source), transform, seed), entry.label)
        for seed, entry in enumerate(entries)
    ]
    return count_excluded(originals, scan_images(DatasetIndex(records, "copies")))


def count_excluded(train: Sample, test: Sample) -> tuple[float, float]:
    """Return the fractions of ``test`` that thumbnails and fingerprints of ``train`` match."""
    train = group_duplicates(train)
    by_thumbnails = DuplicateIndex.from_samples(train)
    by_fingerprints = DuplicateIndex.from_samples(fingerprints=compute_fingerprints(train))
    return (
        sum(by_thumbnails.mark_duplicates(test)) / len(test),
        sum(by_fingerprints.mark_duplicates(test)) / len(test),
    )


def measure_recall_row(data: Path, name: str) -> Row:
    tuning, held_out = (
        [measure_recall(load_set(data / set_name), TRANSFORMS[name]) for set_name in names]
        for names in (TUNING_SETS, HELD_OUT_SETS)
    )
    columns = [x[0] for x in tuning], [x[0] for x in held_out], [x[1] for x in held_out]
    return [name, *(f"{sum(column) / len(column):.0%}" for column in columns)]


def measure_exclusion_row(directory: Path) -> Row:
    """Count the matches between a set's own training and test splits."""
    train, test = (scan_images(list_labeled_images(directory / x)) for x in ("train", "test"))
    fractions = count_excluded(train, test)
    return [directory.name, len(test), *(f"{fraction:.1%}" for fraction in fractions)]


def measure_scan_row(data: Path, image_count: int) -> Row:
    """Time listing, decoding and grouping on distinct 32 px files."""
    paths = sorted([*(data / "cifar10").rglob("*.jpg"), *(data / "cifar100").rglob("*.png")])
    with tempfile.TemporaryDirectory() as directory:
        for index, path in enumerate(Random(0).sample(paths, image_count)):
            Path(directory, f"{index}{path.suffix}").write_bytes(path.read_bytes())
        start_time = time.process_time()
        scan_images(list_images(directory))
        return [f"{image_count:,}", f"{time.process_time() - start_time:.1f}"]


def main(data: Path) -> None:
    print_table(
        "Test images that match a training image",
        ["set", "test images", "by thumbnails", "by fingerprints"],
        [
            load_or_compute(
                f"duplicates-{directory.name}", partial(measure_exclusion_row, directory)
            )
            for directory in sorted((data / "transfer").iterdir())
        ],
    )
    print_table(
        "Copies found",
        ["transform", "tuning sets", "other sets", "other sets, by fingerprints"],
        [
            load_or_compute(f"duplicates-recall-{index}", partial(measure_recall_row, data, name))
            for index, name in enumerate(TRANSFORMS)
        ],
    )
    print_table(
        f"Scanning ({describe_hardware()})",
        ["images", "CPU seconds"],
        [
            load_or_compute(f"duplicates-scan-{count}", partial(measure_scan_row, data, count))
            for count in SCAN_SIZES
        ],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
