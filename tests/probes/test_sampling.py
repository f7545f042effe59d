import itertools
import os
import shutil
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from depara_probes import (
    DatasetIndex,
    DuplicateIndex,
    ImageRecord,
    ProbeError,
    ResizeConfig,
    list_images,
    list_labeled_images,
    sample_images,
    scan_images,
    stream_images,
)


def make_image_names(directory, count):
    return [f"{directory}/{number}.png" for number in range(count)]


def test_sample_depends_only_on_the_seed(write_images):
    root = write_images(*make_image_names("here", 30))
    dataset = list_images(root / "here")
    digest = sample_images(dataset, 10).digest
    assert sample_images(replace(dataset, entries=dataset.entries[::-1]), 10).digest == digest
    assert sample_images(list_images(root), 10).digest == digest
    assert (
        sample_images(list_images(shutil.move(root / "here", root / "there")), 10).digest == digest
    )
    assert sample_images(list_images(root), 10, seed=1).digest != digest


def test_order_depends_on_pixels_and_not_on_names(write_images):
    root = write_images(*make_image_names(".", 12))
    before = sample_images(list_images(root), 100)
    for path in list(root.iterdir()):
        path.rename(root / f"renamed-{path.name}")
    assert len(before) == 12
    assert sample_images(list_images(root), 100).digests == before.digests


def test_only_the_sample_is_opened(write_images, monkeypatch):
    root = write_images(*make_image_names(".", 30))
    opened = []
    open_image = Image.open
    monkeypatch.setattr(Image, "open", lambda path, **kw: opened.append(path) or open_image(path))
    sample = sample_images(list_images(root), 5)
    assert set(opened) == {entry.source for entry in sample.entries}


def test_sampling_is_stratified_despite_small_classes_and_corrupt_files(write_images):
    root = write_images(
        *make_image_names("rare", 2), *make_image_names("a", 20), *make_image_names("b", 12)
    )
    for name in make_image_names("b", 6):
        (root / name).write_bytes(b"")
    sample = sample_images(list_labeled_images(root), 14)
    assert Counter(entry.label for entry in sample.entries) == {"rare": 2, "a": 6, "b": 6}


def test_corrupt_files_and_duplicates_are_recorded(write_images):
    root = write_images(*make_image_names(".", 6))
    with Image.open(root / "0.png") as image:
        image.save(root / "copy.bmp")
        image.resize((64, 64)).save(root / "cut.jpg")
    (root / "cut.jpg").write_bytes((root / "cut.jpg").read_bytes()[:-200])
    (root / "text.jpg").write_text("404 Not Found")
    (root / "dangling.png").symlink_to("gone.png")
    sample = sample_images(list_images(root), 100)
    reasons = {skipped.path: skipped.reason for skipped in sample.skipped}
    assert len(sample) == 6
    assert "truncated" in reasons["cut.jpg"]
    assert "damaged" in reasons["text.jpg"]
    assert "no such file" in reasons["dangling.png"]
    assert {"duplicate of 0.png", "duplicate of copy.bmp"} & set(reasons.values())
    assert str(root) not in repr(sample.skipped)


@pytest.mark.parametrize("corrupt_count", [3, 300])
def test_mostly_corrupt_files_abort_sampling(write_images, corrupt_count):
    root = write_images("a.png", "b.png")
    for name in make_image_names(".", corrupt_count):
        (root / name).touch()
    with pytest.raises(ProbeError, match=r"most images cannot be read \(\d+ of \d\d? tried"):
        sample_images(list_images(root), 5)


def test_images_with_several_labels_are_all_skipped_and_replaced(write_images):
    root = write_images(*make_image_names("cat", 5), *make_image_names("dog", 3))
    for source, copy in (("0", "dog/a"), ("0", "cat/a"), ("1", "dog/b")):
        shutil.copy(root / f"cat/{source}.png", root / f"{copy}.png")
    dataset = list_labeled_images(root)
    for sample in (sample_images(dataset, 11), scan_images(dataset)):
        assert Counter(entry.label for entry in sample.entries) == {"cat": 3, "dog": 3}
        assert sorted(sorted(zip(c.images, c.labels, strict=True)) for c in sample.conflicts) == [
            [("cat/0.png", "cat"), ("cat/a.png", "cat"), ("dog/a.png", "dog")],
            [("cat/1.png", "cat"), ("dog/b.png", "dog")],
        ]


def test_an_expired_deadline_ends_decoding_after_the_minimum(write_images):
    dataset = list_labeled_images(
        write_images(*make_image_names("a", 9), *make_image_names("b", 9))
    )
    sample = sample_images(dataset, 18, is_expired=lambda: True, min_count=4)
    assert Counter(entry.label for entry in sample.entries) == {"a": 2, "b": 2}
    polls = itertools.count()
    chunks = stream_images(
        dataset, ResizeConfig(), distinct=True, is_expired=lambda: next(polls) > 4
    )
    assert [len(chunk) for chunk in chunks] == [5]


def test_pixel_range_is_validated_before_deduplication():
    pairs = [(np.full((8, 8), level, np.float32), level) for level in (100, 200)]
    with pytest.raises(ProbeError, match="--pixel-range"):
        sample_images(list_labeled_images(pairs), 2)


def test_excluded_images_are_replaced_silently(write_images):
    dataset = list_images(write_images(*make_image_names(".", 10)))
    excluded = sample_images(dataset, 6)
    remainder = sample_images(
        dataset, 6, exclude=DuplicateIndex.from_samples(digests=excluded.digests)
    )
    assert (len(remainder), remainder.skipped) == (4, ())
    assert set(remainder.digests).isdisjoint(excluded.digests)


def test_take_keeps_entries_pixels_and_digests_aligned():
    sample = sample_images(list_images(None), 3)
    subset = sample.select_rows([2, 0])
    assert subset.entries == (sample.entries[2], sample.entries[0])
    assert subset.digests == (sample.digests[2], sample.digests[0])
    assert subset.pixels[0] is sample.pixels[2]
    assert subset.digest != sample.select_rows([0, 2]).digest


def test_keyboard_interrupt_cancels_decoding_without_waiting(monkeypatch):
    release = threading.Event()
    started = []
    finished = []

    def load_slowly():
        started.append(threading.current_thread())
        finished.append(release.wait(10))

    monkeypatch.setattr(Future, "result", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        sample_images(
            DatasetIndex([ImageRecord(str(number), load_slowly) for number in range(100)], "test"),
            100,
        )
    assert not finished
    release.set()
    for thread in started:
        thread.join()
    assert len(started) <= os.process_cpu_count()
