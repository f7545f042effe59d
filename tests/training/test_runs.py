"""Checkpointing, scheduling, augmentation and loss weighting of training runs."""

import numpy as np
import pytest
import torch

import depara
from depara.models.loading import load_model
from depara.options.training import RecipeOptions
from depara.training import runs
from depara.training.datasets import ShiftAugmentation
from depara.training.recipes import build_default_recipe
from tests.factories import make_classification_pairs, make_images, make_model_spec


@pytest.mark.sweep
def test_interrupted_verify_resumes_from_last_checkpoint(monkeypatch):
    data = make_classification_pairs(20, signal=0.1)
    models = [make_model_spec(0), make_model_spec(1)]
    ranking = depara.rank_models(models, target_data=data, images=12)
    options = {"mode": "finetune", "epochs": 3, "models": models}
    expected = depara.verify(ranking, data, cache=False, **options).rows
    epochs = []

    def record_epoch(title, step, _):
        if "epoch" in title and step == 0:
            epochs.append(int(title[-3]))
            if len(epochs) == 3:
                raise KeyboardInterrupt

    monkeypatch.setattr(runs, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        depara.verify(ranking, data, progress=record_epoch, **options)
    assert depara.verify(ranking, data, progress=record_epoch, **options).rows == expected
    assert epochs == [1, 2, 3, 3, 1, 2, 3, 1, 2, 3]


def test_runs_interleave_up_to_executor_lookahead(monkeypatch):
    data = make_classification_pairs(20)
    models = [make_model_spec(0), make_model_spec(1)]
    ranking = depara.rank_models(models, target_data=data, images=12)
    titles = []

    def record_epoch(title, step, _):
        if "epoch" in title and step == 0:
            titles.append(title)

    monkeypatch.setattr("depara.engine.executors.SerialExecutor.lookahead", 1)
    depara.verify(ranking, data, mode="finetune", epochs=2, models=models, progress=record_epoch)
    assert [title[-3:] for title in titles[:4]] == ["1/2", "1/2", "2/2", "2/2"]


def test_augmentation_moves_masks_and_points_with_image():
    torch.manual_seed(0)
    mask = torch.zeros(20, 1, 32, 32)
    mask[:, :, 10, 12] = 1
    augmentation = ShiftAugmentation.sample(20, 32, flip=True)
    assert torch.equal(augmentation(mask.expand(-1, 3, -1, -1))[:, :1], augmentation(mask))
    columns = np.where(
        augmentation.is_flipped, 31 - (12 + augmentation.shift_x), 12 + augmentation.shift_x
    )
    assert augmentation(mask)[np.arange(20), 0, 10 + augmentation.shift_y, columns].all()


@pytest.mark.parametrize(
    ("schedule", "expected"), [("cosine", [0.5, 0.5, 0]), ("step", [0.5, 0.1, 0.001])]
)
def test_learning_rate_warms_up_and_decays(schedule, expected):
    recipe = build_default_recipe(
        load_model(make_model_spec()), RecipeOptions(schedule=schedule), 200, pretrained=True
    )
    assert [recipe.compute_lr_factor(epoch) for epoch in (0.5, 5, 9.99)] == pytest.approx(
        expected, abs=0.004
    )


def test_loss_weights_classes_equally(tmp_path):
    constant_model = make_model_spec()
    constant_model.module.stem.weight.data.zero_()
    data = [(image, "rare" if i < 8 else "common") for i, image in enumerate(make_images(80))]
    report = depara.train(constant_model, data, tmp_path, epochs=40, lr=0.1, freeze_to="blocks.1")
    assert report.history[-1].loss == pytest.approx(
        np.log(2), abs=0.03
    )  # the unweighted loss is 0.3


@pytest.mark.sweep
def test_training_without_flips_distinguishes_left_from_right(tmp_path):
    images = make_images(60) // 4
    images[::2, :, :16] += 190
    images[1::2, :, 16:] += 190
    data = [(image, "lr"[i % 2]) for i, image in enumerate(images)]
    unflipped_loss, flipped_loss = (
        depara.train(make_model_spec(), data, tmp_path / str(flip), epochs=20, lr=0.01, flip=flip)
        .history[-1]
        .loss
        for flip in (False, True)
    )
    assert unflipped_loss < 0.3 < 0.55 < flipped_loss
