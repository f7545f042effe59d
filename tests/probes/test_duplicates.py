"""Near-duplicates share a group, and distinct images do not."""

import io
import re
from collections import Counter, defaultdict
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from depara_probes import (
    DatasetIndex,
    DuplicateIndex,
    ImageRecord,
    ProbeError,
    ResizeConfig,
    Sample,
    compute_fingerprints,
    format_probe_file,
    group_duplicates,
    list_images,
    list_labeled_images,
    sample_images,
    stream_images,
)
from depara_probes.duplicates.similarity import NeighborIndex
from tests.probes.look_alikes import make_digits, make_forms, make_parts

PHOTOS = [
    ImageOps.fit(Image.open(io.BytesIO(file.read_bytes())).convert("RGB"), (128, 96))
    for file in sorted((files("depara_probes") / "photos").iterdir(), key=str)
    if file.name.endswith(".jpg")
][::17]


def reencode_jpeg(image, quality=70):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


ALIGNED_TRANSFORMS = {
    "re-encoded": reencode_jpeg,
    "resized": lambda image: image.resize((80, 80)),
    "mirrored": ImageOps.mirror,
    "rotated 90": lambda image: image.rotate(90, expand=True),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.75),
}
GEOMETRIC_TRANSFORMS = {
    "shifted": lambda image: image.rotate(0, translate=(5, -4)),
    "rotated": lambda image: image.rotate(8, Image.Resampling.BILINEAR),
    "combined": lambda image: reencode_jpeg(
        ImageOps.mirror(image).rotate(-6, translate=(3, 3)).point(lambda value: value * 1.1)
    ),
}


def make_dataset(images, *, names=None, labels=None, groups=None):
    none = [None] * len(images)
    rows = zip(images, names or range(len(images)), labels or none, groups or none, strict=True)
    entries = [
        ImageRecord(str(name), image.copy, label, group) for image, name, label, group in rows
    ]
    return DatasetIndex(entries, "test", "classification" if labels else None)


def load_sample(images, **options):
    return sum(stream_images(images, ResizeConfig(), **options), Sample((), (), ()))


def get_group_members(sample):
    members = defaultdict(list)
    for entry in sample.entries:
        members[entry.group].append(entry.name)
    return sorted(sorted(names) for group, names in members.items() if group)


def make_discs(count):
    """Return images of discs that differ only in position and radius."""
    images = []
    for x, y, radius in np.random.default_rng(0).uniform((29, 29, 14), (35, 35, 18), (count, 3)):
        images.append(Image.new("RGB", (64, 64), "white"))
        ImageDraw.Draw(images[-1]).ellipse([x - radius, y - radius, x + radius, y + radius], "red")
    return images


@pytest.mark.parametrize("transform", [*ALIGNED_TRANSFORMS, *GEOMETRIC_TRANSFORMS])
def test_each_duplicate_is_grouped_only_with_its_original(transform):
    duplicates = map((ALIGNED_TRANSFORMS | GEOMETRIC_TRANSFORMS)[transform], PHOTOS)
    names = [f"{index:02}{kind}" for kind in "ab" for index in range(12)]
    sample = sample_images(make_dataset([*PHOTOS, *duplicates], names=names), 100)
    assert get_group_members(sample) == [[f"{index:02}a", f"{index:02}b"] for index in range(12)]
    assert sample.near_duplicate_count == 24


@pytest.mark.parametrize("shape", [(4, 4, 3), (4, 4), (1, 1, 3), (1, 2), (8, 8)])
def test_smooth_and_uniform_images_are_not_grouped(shape):
    coarse = np.random.default_rng(0).integers(0, 256, (200, *shape), dtype=np.uint8)
    images = make_dataset([Image.fromarray(values).resize((32, 32)) for values in coarse])
    sample = sample_images(images, 200)
    assert (sample.near_duplicate_count, get_group_members(sample)) == (0, [])
    stored = DuplicateIndex.from_samples(
        fingerprints=compute_fingerprints(sample.select_rows(range(50)))
    )
    assert not any(stored.mark_duplicates(sample.select_rows(range(50, len(sample)))))


def test_a_class_of_similar_shapes_is_neither_merged_nor_excluded():
    discs = make_discs(80)
    labels = ["disc"] * 60 + ["photo"] * 13
    train = sample_images(
        make_dataset([*discs[:60], *PHOTOS, reencode_jpeg(PHOTOS[0])], labels=labels), 100
    )
    assert ["60", "72"] in get_group_members(train)
    assert max(map(len, get_group_members(train))) <= 4
    for duplicate_index in (
        DuplicateIndex.from_samples(train),
        DuplicateIndex.from_samples(fingerprints=compute_fingerprints(train)),
    ):
        # Once rasterized, 6 of the 20 equal a training disc or its mirror image.
        assert len(load_sample(make_dataset(discs[60:]), trained_on=duplicate_index)) >= 14


LOOK_ALIKE_SETS = {"parts": make_parts, "forms": make_forms, "digits": make_digits}


@pytest.mark.parametrize("name", LOOK_ALIKE_SETS)
def test_look_alike_images_are_kept_and_their_copies_are_still_found(name):
    images, labels = zip(*LOOK_ALIKE_SETS[name](300), strict=True)
    train = sample_images(make_dataset(images[:200], labels=labels[:200]), 200)
    assert train.near_duplicate_count <= 4
    test = load_sample(make_dataset(images[200:], labels=labels[200:]))
    by_pixels = DuplicateIndex.from_samples(train)
    by_fingerprint = DuplicateIndex.from_samples(fingerprints=compute_fingerprints(train))
    assert sum(by_pixels.mark_duplicates(test)) < 2
    assert sum(by_fingerprint.mark_duplicates(test)) < 2
    copies = [reencode_jpeg(ImageOps.mirror(image), quality=90) for image in images[:20]]
    assert all(by_pixels.mark_duplicates(load_sample(make_dataset(copies, labels=labels[:20]))))


def test_fingerprints_recognize_look_alike_images_under_another_resize_setting():
    images, labels = zip(*make_parts(40), strict=True)
    dataset = make_dataset(images, labels=labels)
    train = sample_images(dataset, 30, resize_config=ResizeConfig("pad", side=64))
    index = DuplicateIndex.from_samples(fingerprints=compute_fingerprints(train))
    assert len(load_sample(dataset, trained_on=index)) == 10


def test_exact_mode_matches_only_identical_pixels():
    images = [*PHOTOS[:3], reencode_jpeg(PHOTOS[0]), PHOTOS[1]]
    dataset = replace(make_dataset(images), duplicates="exact")
    sample = sample_images(dataset, 5)
    assert (len(sample), get_group_members(sample)) == (4, [])
    train = sample_images(make_dataset(PHOTOS[:2]), 2)
    index = DuplicateIndex.from_samples(train, fingerprints=compute_fingerprints(train))
    assert index.mark_duplicates(load_sample(dataset)) == [True, True, False, False, True]


def test_a_class_that_is_one_video_is_one_group():
    scene = PHOTOS[0].resize((256, 192))
    frames = [scene.crop((3 * t, 30, 3 * t + 150, 160)) for t in range(20)]
    sample = sample_images(make_dataset([*frames, *PHOTOS[1:]], labels=[*"v" * 20, *"p" * 11]), 31)
    assert get_group_members(sample) == [sorted(map(str, range(20)))]


def test_the_frames_of_a_panning_video_form_one_group():
    large = [photo.resize((256, 192)) for photo in PHOTOS[:3]]
    frames = [photo.crop((3 * t, 30, 3 * t + 150, 160)) for photo in large for t in range(30)]
    sample = group_duplicates(load_sample(make_dataset(frames)))
    assert [len({entry.group for entry in sample.entries[i : i + 30]}) for i in (0, 30, 60)] == [
        1
    ] * 3
    assert len(get_group_members(sample)) == 3


def test_roboflow_names_identify_duplicates_within_a_class():
    names = [f"1_jpg.rf.{letter * 32}.jpg" for letter in "abc"] + [f"2_jpg.rf.{'d' * 32}.jpg"]
    labeled = sample_images(
        make_dataset(PHOTOS[:4], names=names, labels=["cat", "cat", "dog", "cat"]), 4
    )
    assert get_group_members(labeled) == [names[:2]]
    paths = [f"{directory}/{name}" for directory, name in zip("ccdc", names, strict=True)]
    assert get_group_members(sample_images(make_dataset(PHOTOS[:4], names=paths), 4)) == [paths[:2]]
    first = load_sample(make_dataset(PHOTOS[:1], names=paths[:1]))
    rest = make_dataset(PHOTOS[1:4], names=paths[1:])
    for duplicate_index in (
        DuplicateIndex.from_samples(first),
        DuplicateIndex.from_samples(fingerprints=compute_fingerprints(first)),
    ):
        assert duplicate_index.mark_duplicates(load_sample(rest)) == [True, False, False]


def test_duplicates_merge_their_explicit_groups():
    images = [PHOTOS[0], PHOTOS[1], ImageOps.mirror(PHOTOS[1]), *PHOTOS[2:5]]
    sample = sample_images(make_dataset(images, groups=["p", "p", "q", "q", "r", None]), 6)
    assert get_group_members(sample) == [["0", "1", "2", "3"], ["4"]]
    assert sample.near_duplicate_count == 2
    others = make_dataset(PHOTOS[5:9], groups=["q", "r", "s", None])
    assert sorted(
        e.name
        for e in sample_images(others, 4, exclude=DuplicateIndex.from_samples(sample)).entries
    ) == ["2", "3"]
    assert len(load_sample(others, trained_on=DuplicateIndex.from_samples(sample))) == 2


def test_a_sample_is_grouped_without_its_pixels_and_counts_follow_take():
    full_sample = load_sample(
        make_dataset([*PHOTOS[:3], reencode_jpeg(PHOTOS[0]), ImageOps.flip(PHOTOS[0])])
    )
    sample = group_duplicates(
        replace(full_sample.select_rows([0, 1]), pixels=())
        + replace(full_sample, pixels=()).select_rows([2, 3, 4])
    )
    assert (get_group_members(sample), sample.digests) == ([["0", "3", "4"]], full_sample.digests)
    assert [
        sample.select_rows(rows).near_duplicate_count for rows in (range(5), [4, 0], [0, 1])
    ] == [
        3,
        2,
        0,
    ]
    assert group_duplicates(sample).entries == sample.entries


def test_duplicates_of_training_images_are_skipped_with_a_reason():
    duplicate_index = DuplicateIndex.from_samples(sample_images(make_dataset(PHOTOS[:4]), 4))
    test = make_dataset([PHOTOS[0], GEOMETRIC_TRANSFORMS["combined"](PHOTOS[1]), PHOTOS[4]])
    assert [
        (skipped.path, skipped.reason)
        for skipped in load_sample(test, trained_on=duplicate_index).skipped
    ] == [
        ("0", "it is also a training image"),
        ("1", "it is a near-duplicate of a training image"),
    ]
    assert [entry.name for entry in sample_images(test, 3, exclude=duplicate_index).entries] == [
        "2"
    ]
    with pytest.raises(ProbeError, match=r"Every test image .* near-duplicate"):
        load_sample(
            make_dataset([reencode_jpeg(PHOTOS[0])]), trained_on=duplicate_index, distinct=True
        )


@pytest.mark.parametrize("transform", ALIGNED_TRANSFORMS)
def test_fingerprints_match_duplicates_without_the_images(transform):
    stored_fingerprints = compute_fingerprints(sample_images(make_dataset(PHOTOS[:6]), 6))
    assert all(re.fullmatch("[0-9a-f]{32}", text) for text in stored_fingerprints)
    test = load_sample(make_dataset([ALIGNED_TRANSFORMS[transform](photo) for photo in PHOTOS]))
    assert (
        DuplicateIndex.from_samples(fingerprints=stored_fingerprints).mark_duplicates(test)
        == [True] * 6 + [False] * 6
    )


def test_a_malformed_fingerprint_raises():
    with pytest.raises(ProbeError, match="'xyz' is no image's fingerprint"):
        DuplicateIndex.from_samples(fingerprints=["xyz"])


def test_a_saved_sample_reproduces_explicit_and_duplicate_groups(tmp_path):
    for index, image in enumerate([*PHOTOS[:3], *map(ImageOps.mirror, PHOTOS[:2])]):
        image.save(tmp_path / f"{index}.png")
    table = tmp_path / "all.csv"
    table.write_text("path,label,group\n0.png,a,p\n1.png,b,\n2.png,b,\n3.png,a,q\n4.png,b,\n")
    sample = sample_images(list_labeled_images(table), 5)
    text = format_probe_file(sample, tmp_path / "pin.csv")
    assert Counter(text.split()) == Counter(table.read_text().split())
    (tmp_path / "pin.csv").write_text(text)
    assert sample_images(list_labeled_images(tmp_path / "pin.csv"), 5).entries == sample.entries
    assert get_group_members(sample) == [["0.png", "3.png"], ["1.png", "4.png"]]


def test_the_built_in_images_have_no_duplicates():
    assert group_duplicates(sample_images(list_images(None), 200)).near_duplicate_count == 0


def test_a_large_index_finds_neighbors_without_exhaustive_search():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(10_000, 32)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    near = vectors[:500] + 0.03 * rng.normal(size=(500, 32)).astype(np.float32)
    far = rng.normal(size=(500, 32)).astype(np.float32)
    index = NeighborIndex(vectors)

    def compute_recall(queries):
        best = (queries @ vectors.T).argmax(axis=1)
        return (index.search(queries, 8)[0] == best[:, None]).any(axis=1).mean()

    assert compute_recall(near) > 0.99
    assert compute_recall(far) < 0.95
