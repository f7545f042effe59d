"""Metrics, points and heads for masks and boxes, against scikit-learn and PyTorch."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import jaccard_score
from torch.nn import functional

from depara.core.model_metadata import Layer
from depara.engine.features import interpolate_at_points
from depara.scores.ridge import choose_point_count
from depara.stats.ridge import POINT_RIDGE_PENALTY, PointRidge
from depara.tasks.detection import (
    CLASS_COLUMN,
    Detection,
    compute_mean_average_precision,
    match_detections,
)
from depara.tasks.labels import Labels
from depara.tasks.segmentation import MASK_SIZE, Segmentation
from depara.training.datasets import ShiftAugmentation
from depara_probes import Boxes, ImageRecord, Sample
from tests.tasks.dense.factories import make_scenes

RNG = np.random.default_rng(0)


def make_labels(task, annotations):
    entries = (ImageRecord("", ""),) * len(annotations)
    return Labels.from_sample(Sample(entries, (), (), annotations=tuple(annotations)), task)


def make_boxes(objects):
    classes, left, top, side = np.transpose(objects)
    return Boxes(
        np.c_[left, top, left + side, top + side] / 32, classes, np.zeros(len(classes), bool)
    )


def test_mean_iou_matches_scikit_learn_without_ignored_pixels_and_absent_classes():
    labels = make_labels(Segmentation(tuple("abcd")), RNG.integers(-1, 3, (4, 6, 6)))
    logits = RNG.normal(size=(4, 4, 7, 7))
    predicted = (
        functional.interpolate(torch.tensor(logits), MASK_SIZE, mode="bilinear").argmax(1).numpy()
    )
    known = labels.values >= 0
    expected = jaccard_score(
        labels.values[known], predicted[known], labels=[0, 1, 2], average="macro"
    )
    assert labels.compute_metric(logits) == pytest.approx(expected)


def test_average_precision_counts_duplicates_as_false_positives_and_ignores_crowds():
    first = [0, 0, 0.2, 0.2]
    second = [0.3, 0.3, 0.5, 0.5]
    crowd = [0.6, 0.6, 1, 1]
    ground_truth = np.array([[*first, 0, 0], [*second, 0, 0], [*crowd, 0, 1], [*second, 1, 0]])
    predicted = np.array(
        [[*first, 0], [0.7, 0.7, 0.8, 0.8, 0], [*first, 0], [*second, 0], [*first, 1]]
    )
    table = match_detections(predicted, -np.arange(5.0), ground_truth)
    (value,) = compute_mean_average_precision(table[None], np.ones((1, 1), bool))
    assert value == pytest.approx(((1 + 2 / 3) / 2 + 0) / 2)


def test_points_oversample_a_small_class_with_unbiased_area():
    mask = np.zeros((MASK_SIZE, MASK_SIZE), int)
    mask[:48] = -1
    mask[100:104, 60:64] = 1
    labels = make_labels(Segmentation(("ground", "speck")), [mask] * 50 + [0 * mask - 1])
    points = labels.task.sample_points(labels.values, 16, range(51))
    x, y = (points.coordinates[:50] * MASK_SIZE).astype(int).transpose(2, 0, 1)
    assert (mask[y, x] == points.classes[:50]).all()
    assert points.classes[:50].mean() > 0.2
    areas = np.bincount(points.classes.ravel(), points.areas.ravel()) / 50
    assert areas == pytest.approx([(mask == 0).mean(), (mask == 1).mean()], rel=0.02)


def test_points_give_the_areas_of_boxes_outside_padding_and_crowds():
    corners = np.array([[0.1, 0.3, 0.5, 0.7], [0.2, 0.4, 0.25, 0.45], [0.8, 0.25, 1, 0.75]])
    image = Boxes(corners, np.array([0, 1, 0]), np.array([0, 0, 1], bool), (0, 0.25, 1, 0.75))
    labels = make_labels(Detection(("large", "small")), [image] * 100)
    points = labels.task.sample_points(labels.values, 64, range(100))
    areas = np.bincount(points.classes.ravel(), points.areas.ravel()) / 100
    assert areas == pytest.approx([0.16 - 0.0025, 0.0025, 0.5 - 0.16 - 0.1], rel=0.05)


def test_the_points_of_all_images_take_bounded_memory():
    assert max(n * choose_point_count(n) for n in (40, 200, 2000)) <= 2**14


def test_each_head_is_a_weighted_ridge_without_two_folds():
    features = RNG.normal(size=(12, 5, 4))
    targets = RNG.normal(size=(12, 5, 2))
    weights = RNG.random((12, 5))
    folds = np.arange(12) % 4
    ridge = PointRidge(features, targets, weights, folds)
    outputs = ridge.predict_held_out()
    scored = ridge.build_inputs(features)[..., :-1].astype(float)
    assert scored[..., :4].std((0, 1)) == pytest.approx(1, abs=1e-5)
    for test_fold, excluded_fold in (1, 1), (1, 3), (2, 0):
        rows = (folds != test_fold) & (folds != excluded_fold)
        head = Ridge(POINT_RIDGE_PENALTY * weights[rows].sum())
        head.fit(np.vstack(scored[rows]), np.vstack(targets[rows]), weights[rows].ravel())
        expected = head.predict(np.vstack(scored[folds == test_fold]))
        assert np.vstack(outputs[excluded_fold, folds == test_fold]) == pytest.approx(
            expected, abs=1e-3
        )


def test_features_at_points_are_interpolated_as_torch_does():
    grid = torch.randn(2, 3, 5, 5)
    coordinates = torch.rand(2, 40, 2)
    options = {"padding_mode": "border", "align_corners": False}
    expected = functional.grid_sample(grid, 2 * coordinates[:, None] - 1, **options)[:, :, 0].mT
    torch.testing.assert_close(interpolate_at_points(grid, coordinates), expected)


def test_masks_and_boxes_follow_their_augmented_images():
    _, masks, objects = make_scenes(16)
    augmentation = ShiftAugmentation.sample(16, 32, flip=True)
    expected = augmentation(torch.tensor(np.array(masks))[:, None].float())[:, 0].numpy()
    known = None
    for labels, offset in (
        (make_labels(Segmentation(tuple("abc")), masks), 0),
        (make_labels(Detection(tuple("bc")), [*map(make_boxes, objects)]), 1),
    ):
        values = labels.task.transform_labels(
            torch.tensor(labels.values),
            augmentation.compute_relative_shifts(32),
            augmentation.is_flipped,
        )
        rasterized = labels.task.rasterize_labels(values.numpy(), 32) + offset
        known = rasterized >= 0 if known is None else known
        assert 0.75 < known.mean() < 1
        assert (rasterized == expected)[known].mean() > 0.999


@pytest.mark.parametrize(
    ("shape", "layout", "stride"),
    [
        ((64, 56, 56), "channels-first", 4),
        ((768, 12, 12), "channels-first", 16),  # unpadded convolutions lose a few cells
        ((7, 7, 768), "channels-last", 32),
        ((261, 384), "tokens", 14),
        ((4096, 1, 1), "channels-first", None),
        ((128,), "vector", None),
    ],
)
def test_layer_stride(shape, layout, stride):
    assert (
        Layer(name="", shape=shape, layout=layout, parameters=0, macs=0).compute_stride(224)
        == stride
    )


@pytest.mark.parametrize(("side", "expected"), [(4, 0.625), (8, 0.75), (16, 1)])
def test_a_box_is_resolved_once_it_spans_two_cells(side, expected):
    values = np.zeros((1, 3, 6))
    values[0, :, 2:4] = np.array([1, 1 / 2, 1 / 8])[:, None]
    values[0, 0, CLASS_COLUMN] = -1  # the image itself
    assert Detection(("a",)).compute_resolved_fraction(values, side) == pytest.approx(expected)
