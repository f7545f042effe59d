"""bfloat16 inference and training, independent of the CPU's support for it."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import depara
from depara.engine import hardware, precision
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    VIT,
    dump_without_timing,
    get_row_scores,
    make_classification_pairs,
    make_network,
)


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    """Mock a CPU with bfloat16, on which even the small test models count as faster."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(hardware, "_MIN_MACS", 0)
    monkeypatch.setattr(hardware, "_MIN_MACS_PER_ACTIVATION", 0)


def rank_layers(model=VIT, **options):
    options = {"target": RESNET, "images": 12, "device": "cpu", **options}
    return depara.select_layer(model, **options)


def get_precision(report):
    (info,) = report.models.values()
    return info.precision


@pytest.mark.parametrize("options", [{}, {"preset": "paper"}])
def test_bfloat16_moves_scores_a_little_and_has_its_own_cache_entries(options):
    exact, rounded = (rank_layers(precision=p, **options) for p in ("float32", "bfloat16"))
    assert (get_precision(exact), get_precision(rounded)) == ("float32", "bfloat16")
    assert rounded.target.provenance.precision == "bfloat16"
    assert get_row_scores(rounded) != get_row_scores(exact)
    for row in exact.ranking:
        shift = get_row_scores(rounded)[row.model, row.layer] - row.score
        assert abs(shift) < np.ptp(row.interval) / 4


@pytest.mark.usefixtures("bfloat16_cpu")
def test_auto_precision_is_resolved_once_and_cached(computed_requests, monkeypatch):
    cold = rank_layers()
    assert get_precision(cold) == "bfloat16"
    assert dump_without_timing(cold) == dump_without_timing(rank_layers(cache=False))
    monkeypatch.setattr(precision, "sample_images", None)
    computed_requests.clear()
    assert (dump_without_timing(rank_layers()), computed_requests) == (
        dump_without_timing(cold),
        [],
    )
    assert get_precision(rank_layers(images=14)) == "bfloat16"


@pytest.mark.usefixtures("bfloat16_cpu")
def test_the_paper_preset_is_float32():
    assert get_precision(rank_layers(preset="paper")) == "float32"


@pytest.mark.usefixtures("bfloat16_cpu")
def test_auto_precision_is_cached_per_machine(monkeypatch):
    assert get_precision(rank_layers()) == "bfloat16"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr("platform.node", lambda: "another")
    assert dump_without_timing(rank_layers()) == dump_without_timing(
        rank_layers(precision="float32")
    )


@pytest.mark.parametrize(
    ("name", "expected"), [("resnet18", "auto"), ("mobilenetv3_large_100", "float32")]
)
def test_auto_tries_bfloat16_only_for_compute_bound_models(name, expected):
    from depara.models.loading import load_model

    metadata = load_model(depara.model_spec(name, weights="random", size=96)).metadata
    cpu = hardware.Hardware(device="cpu", has_bfloat16=True)
    assert cpu.resolve_inference_precision("auto", metadata) == expected


@pytest.mark.parametrize(
    ("name", "inference", "training"),
    [
        ("mobilenetv3_large_100", "float32", "float32"),
        ("resnet18", "float32", "bfloat16"),
        ("vit_base_patch16_224", "auto", "bfloat16"),
    ],
)
def test_a_gpu_tries_bfloat16_for_inference_only_on_large_models(name, inference, training):
    from depara.models.loading import infer_metadata

    metadata = infer_metadata(depara.model_spec(name))
    gpu = hardware.Hardware(device="cuda", has_bfloat16=True)
    assert gpu.resolve_inference_precision("auto", metadata) == inference
    assert gpu.resolve_training_precision("auto", metadata) == training


class Offset(nn.Module):
    """Cancels all significant digits in bfloat16."""

    def forward(self, x):
        return x + 1000 - 1000


class Float32Only(nn.Module):
    def forward(self, x):
        return torch.fft.fft2(x).real


@pytest.mark.usefixtures("bfloat16_cpu")
@pytest.mark.parametrize("module_class", [Offset, Float32Only])
def test_model_incompatible_with_bfloat16_stays_in_float32(module_class, monkeypatch):
    network = make_network()
    network.act = nn.Sequential(nn.ReLU(), module_class())
    if module_class is Float32Only:  # autocast would widen its input
        network.act[1].forward = torch.autocast("cpu", enabled=False)(network.act[1].forward)
    options = {"target": None, "target_data": make_classification_pairs(4), "cache": False}
    spec = depara.model_spec(network, size=32)
    assert dump_without_timing(rank_layers(spec, **options)) == dump_without_timing(
        rank_layers(spec, precision="float32", **options)
    )


def test_check_tolerates_only_bfloat16_rounding_error():
    exact = rank_layers(precision="float32")

    def passes_check(precision_name, fraction):
        shifted = json.loads(exact.to_json())
        next(iter(shifted["models"].values()))["precision"] = precision_name
        for row in shifted["ranking"]:
            drop = fraction * np.ptp(row["interval"])
            row |= {
                "score": row["score"] - drop,
                "replicates": [x - drop for x in row["replicates"]],
            }
        return depara.check(type(exact).model_validate(shifted), baseline=exact).passed

    assert [
        passes_check("bfloat16", 0.09),
        passes_check("bfloat16", 0.5),
        passes_check("float32", 0.09),
    ] == [
        True,
        False,
        False,
    ]
    assert depara.check(rank_layers(precision="bfloat16"), baseline=exact).passed


@pytest.mark.usefixtures("bfloat16_cpu")
@pytest.mark.parametrize(("requested", "expected"), [(None, "float32"), ("auto", "bfloat16")])
def test_a_classifier_predicts_in_the_precision_of_its_fit(
    tmp_path, monkeypatch, requested, expected
):
    from depara.engine import extraction

    data = make_classification_pairs(5)
    assert (
        depara.few_shot(VIT, data, tmp_path, precision=requested, device="cpu").provenance.precision
        == expected
    )
    precisions = []
    compute = extraction.compute_request
    monkeypatch.setattr(
        extraction, "compute_request", lambda *a: precisions.append(a[0].precision) or compute(*a)
    )
    depara.predict(tmp_path, [image for image, _ in data], device="cpu")
    assert precisions == [expected]


@pytest.mark.usefixtures("bfloat16_cpu")
def test_training_on_a_cpu_takes_bfloat16_where_it_is_faster(tmp_path):
    exact, rounded = (
        depara.train(
            EFFICIENTNET,
            make_classification_pairs(5),
            tmp_path / p,
            epochs=2,
            precision=p,
            device="cpu",
        )
        for p in ("float32", "auto")
    )
    assert (exact.provenance.precision, rounded.provenance.precision) == ("float32", "bfloat16")
    assert rounded.history[-1].loss != exact.history[-1].loss
    assert rounded.history[-1].loss == pytest.approx(exact.history[-1].loss, rel=0.1)


@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.eye(5)}]
)
def test_unfused_attention_matches_fused(options):
    inputs = torch.randn(3, 2, 4, 5, 8).unbind()
    with precision.UnfusedAttention():
        actual = nn.functional.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(
        actual, nn.functional.scaled_dot_product_attention(*inputs, **options)
    )
