"""Predictions are written one chunk at a time."""

import csv
import json
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest

import depara
from depara.engine import extraction
from tests.factories import (
    RESNET,
    make_classification_pairs,
    make_images,
    make_multilabel_pairs,
    make_network,
    make_regression_pairs,
    write_images,
)


@pytest.fixture
def predict_arguments(tmp_path, monkeypatch):
    """Return a classifier and images in chunks of 2. The first and third chunks are unreadable."""
    monkeypatch.setattr("depara_probes.sampling._CHUNK", 2)
    depara.few_shot(RESNET, make_classification_pairs(3), tmp_path / "run")
    image_directory = write_images(tmp_path / "photos", make_images(9))
    for index in (0, 1, 4, 5):
        (image_directory / f"00{index}.png").write_text("no image")
    return tmp_path / "run", image_directory


def test_streamed_files_match_full_report(cli, tmp_path, predict_arguments):
    full_report = depara.predict(*predict_arguments)
    assert (len(full_report.predictions), len(full_report.skipped)) == (5, 4)
    result = cli("predict", *predict_arguments, "--csv", "a.csv", "--json", "a.json")
    assert (tmp_path / "a.csv").read_bytes().decode() == full_report.to_csv()
    piped = cli("predict", *predict_arguments, "--json", "-").stdout
    for text in ((tmp_path / "a.json").read_text(), piped, full_report.to_json()):
        assert json.loads(text) | {"timing": 0} == full_report.model_dump(mode="json") | {
            "timing": 0
        }
    assert (result.stdout.count(".png"), result.stderr.count("Skipped")) == (0, 4)


def test_chunk_is_yielded_before_later_images_are_read(predict_arguments):
    parts = depara.predict_in_parts(*predict_arguments)
    assert [row.path for row in next(parts).predictions] == ["002.png", "003.png"]
    (predict_arguments[1] / "008.png").unlink()
    assert [image.path for part in parts for image in part.skipped][-1] == "008.png"


def test_failure_mid_stream_preserves_existing_file(cli, tmp_path, predict_arguments, monkeypatch):
    outcomes = [DEFAULT, depara.ModelError("It ran out of memory.")]
    monkeypatch.setattr(
        extraction, "compute_request", Mock(wraps=extraction.compute_request, side_effect=outcomes)
    )
    (tmp_path / "a.csv").write_text("earlier")
    cli("predict", *predict_arguments, "--csv", "a.csv", code=1)
    assert [path.read_text() for path in tmp_path.glob("a.csv*")] == ["earlier"]


def test_no_output_when_no_image_is_readable(cli, predict_arguments):
    result = cli(
        "predict", predict_arguments[0], predict_arguments[1] / "000.png", "--json", "-", code=1
    )
    assert (result.stdout, "No image can be read" in result.stderr) == ("", True)


def test_paths_distinguish_multiple_directories(tmp_path, predict_arguments):
    other = write_images(tmp_path / "cafe\u0301", make_images(1))
    report = depara.predict(*predict_arguments, other)
    assert report.predictions[-1].path.endswith("/caf\u00e9/000.png")
    assert report.skipped[0].path.endswith("/photos/000.png")


def test_other_bit_depth_requires_pixel_range(predict_arguments):
    images = make_images(3)
    with pytest.raises(depara.DeparaError, match="pixel_range=1023"):
        depara.predict(predict_arguments[0], images.astype(np.uint16) * 4)
    report = depara.predict(predict_arguments[0], images.astype(np.uint16) * 4, pixel_range=1020)
    assert report.predictions == depara.predict(predict_arguments[0], images).predictions


def test_image_with_nan_output_is_skipped(tmp_path):
    net = make_network()
    net.register_forward_pre_hook(lambda _, x: x[0] / x[0][:, :1].std((2, 3), keepdim=True))
    model = depara.model_spec(net, size=32, mean=0, std=1)
    depara.few_shot(model, make_classification_pairs(3), tmp_path)
    report = depara.predict(tmp_path, [0 * make_images(1)[0], *make_images(2)], model=model)
    assert [row.path for row in report.predictions] == ["item 1", "item 2"]
    assert "NaN" in report.skipped[0].reason


def test_predictions_of_several_sources_have_distinct_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    depara.few_shot(RESNET, make_classification_pairs(3), "head")
    for name in "ab":
        write_images(tmp_path / name, make_images(1))
        (tmp_path / name / "list.txt").write_text("000.png")
    rows = depara.predict("head", "a/list.txt", "b/list.txt", "a/", "b/000.png").predictions
    assert [row.path for row in rows] == ["a/000.png", "b/000.png"] * 2


def test_images_that_are_left_out_as_masks_are_named(tmp_path):
    for seed, name in enumerate(["images", "masks"]):
        write_images(tmp_path / "data" / name, make_images(6, seed))
    with pytest.warns(depara.DeparaWarning, match="Left out 6 masks"):
        assert len(depara.extract_features(RESNET, tmp_path / "data")) == 6
    assert len(depara.extract_features(RESNET, tmp_path / "data/masks")) == 6


@pytest.mark.parametrize(
    ("make_pairs", "task", "correction"),
    [
        (lambda _: make_classification_pairs(3), "classification", "other"),
        (make_multilabel_pairs, "multilabel", "other"),
        (make_regression_pairs, "regression", "1e12"),
    ],
)
def test_a_csv_with_a_corrected_label_is_not_replaced(cli, tmp_path, make_pairs, task, correction):
    depara.few_shot(RESNET, make_pairs(30), "run", task=task)
    command = "predict", "run", write_images(tmp_path / "new", make_images(5)), "--csv", "a.csv"
    cli(*command)
    cli(*command)
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    rows[3][1] = correction
    (tmp_path / "a.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    assert "--overwrite" in cli(*command, code=1).stderr
    assert correction in (tmp_path / "a.csv").read_text()
    cli(*command, "--overwrite")


def test_a_list_may_have_an_escaped_path_and_a_missing_file(tmp_path, predict_arguments):
    names = [path.name for path in write_images(tmp_path / "-1", make_images(9)).iterdir()]
    (tmp_path / "list.txt").write_text("".join(f"'-1/{name}\n" for name in names) + "gone.png")
    report = depara.predict(predict_arguments[0], tmp_path / "list.txt")
    assert (len(report.predictions), [x.path for x in report.skipped]) == (9, ["gone.png"])
