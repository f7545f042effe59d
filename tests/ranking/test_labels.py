"""Ranking against labeled images."""

import numpy as np
import pytest

import depara
from tests.factories import make_classification_pairs, make_images, make_model_spec, write_classes


def rank_small_models(data, count=2, **options):
    return depara.rank_models(
        [make_model_spec(seed) for seed in range(count)], target_data=data, **options
    )


@pytest.mark.parametrize(
    "method", ["ridge", "logme", "knn", "depara", "edges-only", "rsa", "dds", "cka"]
)
def test_every_method_scores_true_labels_above_random_labels(method):
    true, noise = (
        rank_small_models(make_classification_pairs(10, signal=s), 1, method=method).ranking[0]
        for s in (0.5, 0)
    )
    assert true.score > noise.score
    assert true.accuracy_interval[0] < true.accuracy == pytest.approx(1)
    assert true.parameters > 0


def test_freeze_penalty_is_proportional_to_frozen_macs():
    linear, frozen = (
        rank_small_models(make_classification_pairs(8), 1, layers="all", intent=i)
        for i in (None, "freeze")
    )
    total_macs = max(row.macs for row in linear.ranking)
    expected = {row.layer: row.score - 0.5 * row.macs / total_macs for row in linear.ranking}
    assert {row.layer: row.score for row in frozen.ranking} == pytest.approx(expected)
    assert frozen.ranking[0].accuracy is None
    assert "Freeze up to" in frozen.to_html()


def test_sample_grows_to_two_images_per_class():
    assert rank_small_models(make_classification_pairs(2, classes=2)).ranking[0].accuracy > 0.5
    report = rank_small_models(make_classification_pairs(3, classes=5), images=4)
    assert report.probe.count == 10
    assert "raised to 10" in report.to_markdown()


def test_error_names_a_class_with_one_image():
    with pytest.raises(depara.DeparaError, match="'odd' has 1"):
        rank_small_models([*make_classification_pairs(4), (make_images(1, seed=5)[0], "odd")])


@pytest.mark.parametrize("intent", ["linear", pytest.param("freeze", marks=pytest.mark.sweep)])
def test_random_labels_give_chance_accuracy_and_no_recommendation(intent):
    reports = [
        rank_small_models(make_classification_pairs(10, 2, seed, signal=0), 4, intent=intent)
        for seed in range(16)
    ]
    assert np.mean([report.linear_accuracy.value for report in reports]) < 0.58
    assert all((r.ranking[0].accuracy or 0) <= r.linear_accuracy.value for r in reports)
    assert sum(not report.is_at_chance for report in reports) <= 2


def test_unbalanced_classes_give_balanced_accuracy():
    images = make_images(66)
    report = rank_small_models(
        [(image, "rare" if i < 6 else "common") for i, image in enumerate(images)]
    )
    assert report.target.chance == 0.5
    assert report.ranking[0].accuracy < 0.8  # always saying "common" is right 91% of the time


def test_ranking_excludes_the_test_split(tmp_path):
    write_classes(tmp_path / "train", make_classification_pairs(4))
    write_classes(tmp_path / "test", make_classification_pairs(4, seed=1))
    assert {image.path.split("/")[0] for image in rank_small_models(tmp_path).probe.images} == {
        "train"
    }


@pytest.mark.parametrize("method", ["ridge", "logme", "knn", "depara"])
def test_regression_reports_r_squared(method):
    data = [(image, float(image[..., 0].mean())) for image in make_images(40)]
    report = rank_small_models(data, task="regression", method=method)
    assert (report.target.metric, report.target.chance) == ("R²", 0)
    assert 0.8 < report.ranking[0].accuracy <= 1
