"""``depara inspect`` and ``depara.extract_features``."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import depara
from tests.factories import make_classification_pairs, make_model_spec, write_classes


def write_image(path, seed, size=(48, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).save(path)


@pytest.fixture
def root(tmp_path):
    for seed in range(12):
        split = "test" if seed < 4 else "train"
        write_image(tmp_path / f"set/{split}/{'ab'[seed % 2]}/{seed}.png", seed)
    return tmp_path / "set"


def test_a_clean_dataset_has_no_findings(root):
    report = depara.inspect_data(root)
    assert (report.data.task, report.data.splits) == ("classification", {"train": 8, "test": 4})
    assert report.class_splits == {name: {"test": 2, "train": 4} for name in "ab"}
    assert [(size.width, size.height, size.images) for size in report.sizes] == [(48, 32, 12)]
    assert report.conflicts == report.duplicates == report.near_duplicates == report.leaked == []
    assert report.unreadable == report.unclaimed == report.problems == []


def test_every_problem_is_reported_in_one_pass(root):
    for name in ("4.png", "6.png"):
        shutil.copy(root / "train/a" / name, root / "train/b" / name)
    shutil.copy(root / "train/b/5.png", root / "test/b/copy.png")
    write_image(root / "test/b/large.png", 7, size=(96, 64))
    write_image(root / "figure.png", 99)
    (root / "train/a/<b>.png").write_text("damaged")
    (root / "setid.mat").write_text("MATLAB")
    report = depara.inspect_data(root)
    assert [sorted(conflict.labels) for conflict in report.conflicts] == [["a", "b"]] * 2
    assert report.duplicates == [["test/b/copy.png", "train/b/5.png"]]
    assert report.near_duplicates == [["test/b/large.png", "train/b/7.png"]]
    assert report.leaked == ["test/b/copy.png", "test/b/large.png"]
    assert [image.path for image in report.unreadable] == ["train/a/<b>.png"]
    unclaimed = [(file.path, file.blocking) for file in report.unclaimed]
    assert unclaimed == [("setid.mat", True), ("figure.png", False)]
    assert (len(report.problems), report.next_command) == (1, "")
    assert "&lt;b&gt;.png" in report.to_html()


def test_unlabeled_images_are_inspected_too(root):
    (root / "list.txt").write_text("train/a/4.png\ntrain/a/6.png\n")
    for source, count in ((root / "train/a", 4), (root / "list.txt", 2)):
        data = depara.inspect_data(source).data
        assert (data.task, data.images) == (None, count)


def test_the_command_does_not_import_torch(root):
    code = (
        "import sys; from depara_cli.main import main; "
        "main(sys.argv[1:], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    arguments = [sys.executable, "-c", code, "inspect", root, "--json", "-"]
    output = subprocess.run(arguments, capture_output=True, check=True).stdout
    assert json.loads(output)["data"]["classes"] == {"a": 6, "b": 6}


def test_extracted_features_are_those_that_a_ranking_scored():
    pairs = [(image[:20], label) for image, label in make_classification_pairs(4)]
    scored = []

    def record_features(features, _):
        scored.append(features)
        return float(features.shape[1])

    report = depara.rank_models(
        [make_model_spec(0)], target_data=pairs, method=record_features, layers="last", fit="pad"
    )
    rows = [int(image.path.removeprefix("item ")) for image in report.probe.images]
    features = depara.extract_features(report.ranking[0], [image for image, _ in pairs])
    assert features[rows] == pytest.approx(max(scored, key=len), abs=1e-5)


def test_features_keep_a_row_for_each_image_across_chunks(root):
    paths = sorted(root.glob("*/*/*.png"))
    features = depara.extract_features(make_model_spec(0), paths * 22)
    assert features.shape[0] == 264
    assert features[-12:] == pytest.approx(features[:12], abs=1e-5)
    paths[3].write_text("damaged")
    with pytest.raises(depara.DeparaError, match=paths[3].name):
        depara.extract_features(make_model_spec(0), paths)


def test_mostly_unreadable_images_are_a_problem(tmp_path):
    write_classes(tmp_path, make_classification_pairs(3))
    paths = sorted(tmp_path.rglob("*.png"))
    for count, has_problem in ((4, False), (5, True)):
        for path in paths[:count]:
            path.write_bytes(b"damaged")
        assert bool(depara.inspect_data(tmp_path).problems) == has_problem
