"""Each task's metric and loss, against scikit-learn and PyTorch."""

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from torch.nn import functional

from depara.tasks import TASKS
from depara.tasks.labels import Labels
from depara_probes import ImageRecord

RNG = np.random.default_rng(0)
CASES = {
    "classification": (
        RNG.choice(["a", "b", "c"], 60, p=[0.7, 0.2, 0.1]).tolist(),
        lambda values, outputs: balanced_accuracy_score(values, outputs.argmax(axis=1)),
        functional.cross_entropy,
    ),
    "regression": (RNG.exponential(100, 60).tolist(), r2_score, functional.mse_loss),
    "multilabel": (
        [tuple(np.array([*"abc"])[RNG.random(3) < [0.7, 0.2, 0.05]]) for _ in range(60)],
        roc_auc_score,
        functional.binary_cross_entropy_with_logits,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_metric_loss_and_chance_level_match_references(name):
    raw_labels, metric, loss = CASES[name]
    entries = [ImageRecord("", "", label) for label in raw_labels]
    task = TASKS[name].from_entries(entries)
    labels = Labels.from_entries(entries, task)
    outputs = labels.targets + np.random.default_rng(1).normal(0, 0.6, labels.targets.shape)
    assert labels.compute_metric(outputs) == pytest.approx(metric(labels.values, outputs))
    assert labels.compute_metric(labels.targets) == pytest.approx(1)
    assert labels.compute_metric(0 * outputs + labels.targets.mean(axis=0)) == pytest.approx(
        task.chance
    )
    tensors = torch.tensor(outputs), torch.tensor(labels.values)
    torch.testing.assert_close(task.compute_losses(*tensors).mean(), loss(*tensors))
