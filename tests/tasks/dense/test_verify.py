"""Training decoders and detection heads on images that the ranking did not see."""

import pytest

import depara
from tests.factories import RESNET, VIT, make_model_spec
from tests.tasks.dense.factories import write_dense_dataset


def run_verify(data, **options):
    models = [make_model_spec(), RESNET]
    ranking = depara.rank_models(models, target_data=data, images=12, layers="last")
    return depara.verify(ranking, data, models=models[:1], **options)


@pytest.mark.parametrize("mode", ["linear", pytest.param("finetune", marks=pytest.mark.sweep)])
def test_a_trained_head_learns_the_labels(data, mode):
    report = run_verify(data, mode=mode, epochs=12)
    assert not report.failed
    assert report.rows[0].accuracy_interval[0] > max(0.6, report.chance)


def test_shuffled_labels_are_at_chance(task, tmp_path):
    report = run_verify(write_dense_dataset(tmp_path, task, shuffled=True), epochs=8)
    assert all(row.accuracy_interval[0] <= report.chance for row in report.rows)
    assert "No candidate is clearly better than chance" in report.build_view().conclusion


@pytest.mark.sweep
def test_a_decoder_learns_in_bfloat16_too(masks):
    assert run_verify(masks, epochs=8, precision="bfloat16").rows[0].accuracy > 0.6


@pytest.mark.sweep
def test_a_second_run_trains_only_the_chance_baseline(masks):
    ranking = depara.select_layer(VIT, target_data=masks, images=12)
    first = depara.verify(ranking, masks, epochs=1)
    titles = []
    second = depara.verify(ranking, masks, epochs=1, progress=lambda text, *_: titles.append(text))
    assert second.rows == first.rows
    assert {title for title in titles if "epoch" in title} == {"chance: epoch 1/1"}
    assert not depara.verify(ranking, masks, epochs=1, mode="freeze").failed
