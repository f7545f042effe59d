"""Results on a CUDA device match the CPU's."""

import pytest
import torch

import depara
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    VIT,
    get_row_scores,
    make_classification_pairs,
    make_images,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "options", [{}, {"preset": "paper"}, {"method": "dds"}, {"attribution": "saliency"}]
)
def test_rankings_agree_with_the_cpu(options):
    options = {"target": EFFICIENTNET, "probe": make_images(100), "layers": "all", **options}
    cpu, gpu = (depara.rank_models([RESNET, VIT], device=d, **options) for d in ("cpu", "cuda"))
    assert gpu.models[RESNET].device.startswith("cuda")
    assert get_row_scores(gpu) == pytest.approx(get_row_scores(cpu), abs=1e-3)
    assert list(get_row_scores(gpu)) == list(get_row_scores(cpu))


@pytest.mark.gpu
@needs_gpu
def test_labeled_ranking_and_few_shot_agree_with_the_cpu(tmp_path):
    data = make_classification_pairs(40, signal=0.15)
    images = [image for image, _ in make_classification_pairs(5, seed=1, signal=0.15)]
    accuracies = {}
    probabilities = {}
    for device in ("cpu", "cuda"):
        options = {"device": device, "precision": "float32"}
        ranking = depara.rank_models([RESNET, VIT], target_data=data, **options).ranking
        accuracies[device] = {row.model: row.accuracy for row in ranking}
        depara.few_shot(RESNET, data, tmp_path / device, **options)
        predictions = depara.predict(tmp_path / device, images, device=device).predictions
        probabilities[device] = [x for row in predictions for x in row.probabilities]
    assert accuracies["cuda"] == pytest.approx(accuracies["cpu"], abs=0.01)
    assert probabilities["cuda"] == pytest.approx(probabilities["cpu"], abs=0.01)


@pytest.mark.gpu
@needs_gpu
def test_default_precision_agrees_with_float32_on_the_cpu():
    models = [f"{name},weights=random,size=112" for name in ("resnet18", "vit_tiny_patch16_224")]
    data = make_classification_pairs(60, signal=0.15)
    cpu = depara.rank_models(models, target_data=data, device="cpu", precision="float32")
    gpu = depara.rank_models(models, target_data=data, device="cuda")
    expected, actual = ({row.model: row.accuracy for row in x.ranking} for x in (cpu, gpu))
    assert actual == pytest.approx(expected, abs=0.03)


@pytest.mark.gpu
@needs_gpu
def test_training_and_few_shot_learn(tmp_path):
    data = make_classification_pairs(20)
    options = {"test": make_classification_pairs(5, seed=1), "device": "cuda"}
    assert depara.few_shot(RESNET, data, tmp_path / "a", method="capm", **options).accuracy > 0.8
    trained = depara.train(
        RESNET, data, tmp_path / "b", epochs=12, batch_size=8, graft=2, **options
    )
    assert trained.accuracy > 0.8


@pytest.mark.gpu
@needs_gpu
def test_ranking_is_deterministic():
    options = {"target": EFFICIENTNET, "probe": make_images(100), "layers": "all", "cache": False}
    first, second = (depara.rank_models([RESNET, VIT], device="cuda", **options) for _ in range(2))
    assert get_row_scores(first) == get_row_scores(second)


@pytest.mark.gpu
@needs_gpu
def test_training_in_float32_agrees_with_the_cpu(tmp_path):
    options = {"test": make_classification_pairs(5, seed=1), "epochs": 2, "precision": "float32"}
    cpu, gpu = (
        depara.train(
            RESNET, make_classification_pairs(20), tmp_path / device, device=device, **options
        ).history
        for device in ("cpu", "cuda")
    )
    assert [x.loss for x in gpu] == pytest.approx([x.loss for x in cpu], rel=1e-4)


@pytest.mark.gpu
@needs_gpu
def test_a_recurrent_model_has_attribution_maps():
    options = {"target": RESNET, "probe": make_images(24), "layers": "last", "precision": "float32"}
    models = ["sequencer2d_s,weights=random,size=56"]
    cpu, gpu = (depara.rank_models(models, device=d, **options) for d in ("cpu", "cuda"))
    assert get_row_scores(gpu) == pytest.approx(get_row_scores(cpu), abs=1e-3)
