"""The multi-layer head and its nested estimate, on generated features."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from depara.core.deadline import Deadline, DeadlineExceededError
from depara.fewshot import cross_validation
from depara.fewshot.classifier import estimate_accuracy, predict_baseline
from depara.fewshot.cross_validation import (
    SELECTION_IMAGE_LIMIT,
    fit_multi_layer_ridge,
    score_head,
    score_layers,
    select_rows,
    select_scoring_subset,
)
from depara.fewshot.kernel_ridge import MultiLayerRidge
from depara.stats.scaling import Scale
from depara.tasks import Classification, Multilabel, Regression
from depara.tasks.labels import Labels

TASK_NAMES = ["classification", "regression", "multilabel"]


def make_class_labels(values, groups=None):
    task = Classification(tuple(f"{index:04}" for index in range(values.max() + 1)))
    return Labels(task, values, np.arange(len(values)) if groups is None else groups)


def make_labels(task_name, count, seed=0):
    rng = np.random.default_rng(seed)
    groups = np.arange(count)
    if task_name == "classification":
        return make_class_labels(rng.permutation(groups % 3))
    if task_name == "regression":
        task = Regression(scale=Scale(mean=0, deviation=1))
        return Labels(task, rng.normal(size=(count, 1)), groups)
    return Labels(Multilabel(("a", "b", "c")), 1.0 * (rng.random((count, 3)) < 0.3), groups)


def make_features(labels, signals, width=30, seed=1):
    """Generate a layer for each of ``signals``: a projection of the targets, plus unit noise."""
    rng = np.random.default_rng(seed)
    features = {}
    for index, signal in enumerate(signals):
        means = labels.targets @ rng.normal(size=(labels.targets.shape[1], width))
        features[f"layer{index}"] = (signal * means + rng.normal(size=means.shape)).astype("f")
    return features


def cross_validate(labels, *backbones, is_linear=False):
    jackknife = labels.build_jackknife()
    return score_head([score_layers(x, labels, jackknife) for x in backbones], is_linear)


@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_estimate_matches_the_saved_head_on_new_images(task_name, is_linear):
    labels = make_labels(task_name, 1200)
    features = make_features(labels, [0, 0.3, 0.3, 0])
    training, test = np.split(np.arange(1200), [300])
    training_features = select_rows(features, training)
    score = cross_validate(labels.select_rows(training), training_features, is_linear=is_linear)
    head, _ = fit_multi_layer_ridge(
        training_features, labels.select_rows(training), is_linear=is_linear
    )
    actual = labels.select_rows(test).compute_metric(head(select_rows(features, test)))

    assert actual > labels.task.chance + 0.3
    assert score.estimates[0] == pytest.approx(actual, abs=0.06)
    assert score.layer_weights == head.layer_weights
    assert score.last_layers == ("layer2",)
    assert score.cost.parameters == sum(x.size for x in head.to_tensors().values())


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_uninformative_features_give_chance(task_name):
    estimates = []
    for seed in range(8):
        labels = make_labels(task_name, 60, seed)
        features = make_features(labels, [0] * 15, width=8, seed=seed + 100)
        estimates.append(cross_validate(labels, features).estimates[0])
    max_deficit = 0.25 if task_name == "regression" else 0.06  # a fit to noise has a negative R²
    assert -max_deficit < np.mean(estimates) - labels.task.chance < 0.05


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_constant_layer_gives_chance_and_has_no_weight(task_name):
    labels = make_labels(task_name, 60)
    constant = {"constant": np.full((60, 4), 0.3, np.float32)}
    estimate = cross_validate(labels, constant).estimates[0]
    assert estimate == pytest.approx(labels.task.chance, abs=0.05)
    score = cross_validate(labels, constant | make_features(labels, [1]))
    assert score.layer_weights == ({"layer0": 1},)


def test_no_label_affects_the_outputs_of_its_own_group():
    groups = np.arange(60) // 2
    labels = make_class_labels(groups % 3, groups)
    features = make_features(labels, [0.1, 0.2, 0.1, 0.2])
    jackknife = labels.build_jackknife()
    relabeled = replace(labels, values=np.r_[2, 2, labels.values[2:]])
    original, changed = (
        score_head([score_layers(features, x, jackknife)]).outputs for x in (labels, relabeled)
    )
    np.testing.assert_allclose(changed[:2], original[:2], atol=1e-4)
    assert abs(changed[2:] - original[2:]).max() > 0.05


def test_held_out_outputs_equal_those_of_a_refit():
    labels = make_class_labels(np.repeat([0, 1, 2], [5, 40, 155]))
    features = make_features(labels, [1], width=200)
    _, outputs = fit_multi_layer_ridge(features, labels)
    others = np.arange(1, 200)
    head, _ = fit_multi_layer_ridge(select_rows(features, others), labels.select_rows(others))
    # The two fits standardize the features on slightly different images.
    np.testing.assert_allclose(head(features)[0], outputs[0], rtol=0.03, atol=0.02)


def test_estimate_with_100_classes_of_4_images():
    labels = make_class_labels(np.arange(2400) % 100)
    features = make_features(labels, [0.35, 0.35], width=60)
    training, test = np.split(np.arange(2400), [400])
    training_labels = labels.select_rows(training)
    score = cross_validate(training_labels, select_rows(features, training))
    head, _ = fit_multi_layer_ridge(select_rows(features, training), training_labels)
    actual = labels.select_rows(test).compute_metric(head(select_rows(features, test)))
    value, (low, high) = estimate_accuracy(
        score.image_scores, training_labels, training_labels.build_jackknife()
    )
    assert score.estimates[0] < value
    assert 0.2 < low < actual < high


def test_extrapolation_raises_accuracy_only_above_chance():
    labels = make_class_labels(np.arange(200) % 4)
    jackknife = labels.build_jackknife()
    at_chance, above_chance = (1.0 * (np.arange(200) < count) for count in (48, 140))
    assert estimate_accuracy(at_chance, labels, jackknife, 5000)[0] == pytest.approx(0.24)
    sample, whole = (estimate_accuracy(above_chance, labels, jackknife, n)[0] for n in (200, 800))
    assert 0.7 < sample < 0.71 < whole < 0.85


def test_pair_combines_complementary_backbones():
    labels = make_class_labels(np.arange(120) % 4)
    first = make_features(make_class_labels(labels.values % 2), [1])
    second = make_features(make_class_labels(labels.values // 2), [1], seed=2)
    assert cross_validate(labels, first).estimates[0] < 0.7
    assert cross_validate(labels, first, second).estimates[0] > 0.95


def test_cut_equals_scoring_only_the_earlier_layers():
    labels = make_labels("classification", 45)
    features = make_features(labels, [0.2, 0.2, 1])
    cut = score_layers(features, labels, labels.build_jackknife()).truncate_at("layer1")
    expected = cross_validate(labels, dict(list(features.items())[:2]))
    np.testing.assert_allclose(score_head([cut]).outputs, expected.outputs, atol=1e-4)


def test_given_layer_weights_are_kept():
    labels = make_labels("classification", 30)
    weights = {"layer0": 0.25, "layer2": 0.75}
    head, _ = fit_multi_layer_ridge(make_features(labels, [0, 1, 0]), labels, weights)
    assert head.layer_weights == (weights,)


@pytest.mark.parametrize("is_linear", [False, True])
def test_torch_tensors_give_the_numpy_results(monkeypatch, is_linear):
    groups = np.arange(48) // 2
    labels = make_class_labels(groups % 3, groups)
    features = make_features(labels, [0.3, 0.3])
    expected_outputs = cross_validate(labels, features, is_linear=is_linear).outputs
    expected_head, _ = fit_multi_layer_ridge(features, labels, is_linear=is_linear)

    monkeypatch.setattr(cross_validation, "_move_to_device", convert_to_tensor)
    with torch.autocast("cpu"):  # as a caller may have enabled it
        outputs = cross_validate(labels, features, is_linear=is_linear).outputs
        head, _ = fit_multi_layer_ridge(features, labels, is_linear=is_linear)
    tensors, feature_tensors = (
        {key: torch.tensor(value) for key, value in arrays.items()}
        for arrays in (head.to_tensors(), features)
    )
    torch_head = MultiLayerRidge.from_tensors(head.layer_weights, tensors)
    np.testing.assert_allclose(outputs, expected_outputs, atol=1e-3)
    np.testing.assert_allclose(torch_head(feature_tensors), expected_head(features), atol=1e-3)


def convert_to_tensor(values, _device):
    return torch.tensor(values, dtype=torch.float64)


def test_a_pair_can_be_scored_partly_before_the_gpu_is_initialized(monkeypatch):
    labels = make_class_labels(np.arange(12) % 2, np.arange(12))
    first, second = (
        cross_validation.score_layers({"layer": features}, labels, labels.build_jackknife())
        for features in np.random.default_rng(0).standard_normal((2, 12, 200), np.float32)
    )
    expected = cross_validation.score_head([first, replace(second)]).outputs

    monkeypatch.setattr(cross_validation, "_move_to_device", convert_to_tensor)
    outputs = cross_validation.score_head([first, second]).outputs

    np.testing.assert_allclose(outputs, expected, atol=1e-3)


@pytest.mark.parametrize("groups", [np.arange(4), np.array([0, 1, 0, 1])])
def test_two_images_a_class_suffice(groups):
    labels = make_class_labels(np.array([0, 0, 1, 1]), groups)
    assert cross_validate(labels, make_features(labels, [5, 5])).estimates[0] == 1


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_baseline_is_out_of_fold(task_name):
    labels = make_labels(task_name, 90)
    noise, informative = (
        labels.compute_metric(predict_baseline(x, labels, labels.build_jackknife().folds))
        for x in make_features(labels, [0, 1], width=100).values()
    )
    assert noise < labels.task.chance + 0.15
    assert informative > 0.9


def test_expired_deadline_stops_scoring():
    labels = make_labels("classification", 30)
    with pytest.raises(DeadlineExceededError):
        score_layers(
            make_features(labels, [1]), labels, labels.build_jackknife(), "cpu", Deadline(0)
        )


@pytest.mark.parametrize("sizes", [[5] * 1000, [4] * 190, [3, 2000, 2000], [20] * 10])
def test_scoring_subset_is_bounded_for_any_class_distribution(sizes):
    values = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows, subset = select_scoring_subset(make_class_labels(values))
    assert len(rows) == min(SELECTION_IMAGE_LIMIT, len(values))
    assert [int(subset.task.classes[value]) for value in subset.values] == values[rows].tolist()
    assert np.bincount(subset.values).min() >= min(4, *sizes)
