"""The fast load path against timm's own, the trace cache, thread safety, and truncation."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn

import depara
from depara.core.cache import Cache
from depara.models import traced_model
from depara.models.hooks import compute_layer_output
from depara.models.initialization import construct_module
from depara.models.layers import describe_layers, find_cuts
from depara.models.loading import infer_metadata, load_model
from depara.models.traced_model import truncate_model
from depara.models.tracing import make_sample_input, trace_module
from tests.models.test_families import CI_MODELS, SWEEP_MODELS

TIMM_MODELS = [
    "test_vit,size=32",
    "test_efficientnet,size=32",
    "test_convnext,size=32",
    *(
        pytest.param(name, marks=pytest.mark.sweep)
        for name in (*CI_MODELS, *SWEEP_MODELS.split())
        if ":" not in name
    ),
]


def create_timm_model(spec, **options):
    if spec.size and timm.get_pretrained_cfg(spec.model).fixed_input_size:
        options["img_size"] = spec.size
    return timm.create_model(spec.model, **options).eval().requires_grad_(False)


def assert_same_state(actual, expected):
    for get_tensors in (nn.Module.named_parameters, nn.Module.named_buffers):
        torch.testing.assert_close(
            dict(get_tensors(actual)), dict(get_tensors(expected)), rtol=0, atol=0
        )


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_fast_load_equals_timms_own(name, tmp_path):
    spec = depara.model_spec(name, weights="random")
    torch.manual_seed(0)
    expected = create_timm_model(spec)
    safetensors.torch.save_model(expected, tmp_path / "model.safetensors")
    rng_state = torch.get_rng_state()

    model = load_model(spec)
    overlay = {"file": str(tmp_path / "model.safetensors")}
    calls = []

    def create_pretrained():
        calls.append(None)
        return create_timm_model(spec, pretrained=True, pretrained_cfg_overlay=overlay)

    assigned = construct_module(create_pretrained, is_pretrained=True)
    assert len(calls) == 1
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert_same_state(assigned, expected)
    torch.testing.assert_close(model.module.state_dict(), expected.state_dict(), rtol=0, atol=0)

    full_trace = trace_module(expected, model.metadata.preprocessing.size)
    candidates, _ = find_cuts(full_trace)
    layers, _ = describe_layers(full_trace, candidates, reads_prefix_tokens=True)
    for metadata in (model.metadata, infer_metadata(spec)):
        assert (metadata.candidates, metadata.layers) == (tuple(candidates), layers)
    assert model.channels_last == (full_trace.memory_format == torch.channels_last)


@pytest.mark.parametrize(
    "name",
    [
        "shufflenet_v2_x0_5",
        *(
            pytest.param(name, marks=pytest.mark.sweep)
            for name in ("swin_t", "convnext_tiny", "efficientnet_b0", "vit_b_32", "mnasnet0_5")
        ),
    ],
)
def test_random_torchvision_weights_are_those_of_seed_0(name):
    torch.manual_seed(0)
    expected = torchvision.models.get_model(name).state_dict()
    actual = load_model(depara.model_spec(f"torchvision:{name},weights=random")).module.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_weights_that_a_file_omits_are_initialized():
    def create():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model.load_state_dict({"0.weight": torch.eye(4)}, strict=False)
        return model

    model = construct_module(create, is_pretrained=True)
    assert torch.equal(model[0].weight, torch.eye(4))
    assert model[1].weight.std() > 0


def test_assigned_weights_never_share_memory():
    def create():
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2)))
        model.load_state_dict(dict.fromkeys(["0.weight", "1.weight"], torch.eye(4)))
        return model

    model = construct_module(create, is_pretrained=True)
    model[0].weight.data.zero_()
    assert torch.equal(model[1].weight, torch.eye(4))


def test_cached_trace_is_reused_for_the_same_spec_only(monkeypatch):
    cache = Cache.from_environment()
    spec = depara.model_spec("test_resnet,weights=random,size=32")
    first = load_model(spec, cache)
    monkeypatch.setattr(traced_model, "trace_module", None)
    second = load_model(spec, cache)
    assert vars(second) | {"module": None} == vars(first) | {"module": None}
    with pytest.raises(depara.ModelError):
        load_model(depara.model_spec(spec, size=48), cache)


def test_concurrent_loads_equal_serial_loads():
    names = ("test_vit", "test_resnet", "torchvision:squeezenet1_1") * 2
    specs = [depara.model_spec(name, weights="random", size=32) for name in names]
    assert all(spec.is_thread_safe for spec in specs)
    expected = [load_model(spec).metadata for spec in specs[:3]] * 2
    rng_state = torch.get_rng_state()
    with ThreadPoolExecutor(len(specs)) as executor:
        assert [model.metadata for model in executor.map(load_model, specs)] == expected
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.sweep
def test_command_line_loads_a_model_without_the_compiler():
    code = (
        "import sys; from depara_cli.main import main\n"
        "main(['layers', '--model', 'test_vit,weights=random'], standalone_mode=False)\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "import torch._dynamo.utils, torch.nn.attention.flex_attention"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_truncated_model_keeps_its_output_and_loses_later_weights(name):
    model = load_model(depara.model_spec(name, weights="random"))
    layer = model.metadata.layers[model.metadata.candidates[1]]
    images = make_sample_input(model.metadata.preprocessing.size)
    expected = compute_layer_output(model.module, images, layer.name)
    truncated = truncate_model(model, layer.name).module
    assert torch.equal(compute_layer_output(truncated, images, layer.name), expected)
    assert sum(weight.numel() for weight in truncated.parameters()) == layer.parameters


def test_model_that_reads_a_later_module_is_not_truncated():
    class Network(nn.Sequential):
        def forward(self, images):
            return super().forward(images.to(self[2].weight.dtype))

    network = Network(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
    truncated = truncate_model(load_model(depara.model_spec(network, size=8)), "1")
    assert compute_layer_output(truncated.module, make_sample_input(8), "1").shape == (2, 4, 8, 8)
