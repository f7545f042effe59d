"""Logistic regression against scikit-learn's."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from depara.stats.logistic import predict_logits


@pytest.mark.parametrize("class_sizes", [(50, 8), (40, 10, 3), (9, 0, 20), (6,) * 12])
@pytest.mark.parametrize("width", [4, 100])
def test_probabilities_equal_those_of_scikit_learn(class_sizes, width):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    centers = rng.normal(0, 0.5, (len(class_sizes), width))
    train, test = rng.normal(centers[labels], 1, (2, len(labels), width)).astype(np.float32)
    reference = LogisticRegression(class_weight="balanced", tol=1e-8, max_iter=1000)
    expected = np.zeros((len(test), len(class_sizes)))
    expected[:, np.unique(labels)] = reference.fit(train.astype(float), labels).predict_proba(test)

    probabilities = softmax(predict_logits(train, labels, test, len(class_sizes)), axis=1)

    np.testing.assert_allclose(probabilities, expected, atol=0.03)


def test_the_only_training_class_is_always_predicted():
    features = np.eye(3, dtype=np.float32)

    logits = predict_logits(features, np.array([1, 1, 1]), features, 2)

    assert logits.argmax(axis=1).tolist() == [1, 1, 1]
