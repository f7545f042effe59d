import pytest
import torch
from torch import nn

import depara
from depara.models.loading import load_model
from depara.models.optimization import (
    DenseConv2d,
    FastLinear,
    PointwiseLinear,
    SinglePixelConv2d,
    replace_convolutions,
)
from depara.models.winograd import WinogradConv2d, WinogradTrainingMode


@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 14, 14), (2, 13, 7), (90, 16, 16)])
@pytest.mark.parametrize("bias", [True, False])
def test_winograd_matches_direct_outputs_and_gradients(shape, bias):
    torch.manual_seed(0)
    direct = nn.Conv2d(5, 6, 3, padding=1, bias=bias).requires_grad_(False)
    images = torch.randn(shape[0], 5, *shape[1:], requires_grad=True)
    actual = WinogradConv2d(direct)(images).tanh_()
    expected = direct(images).tanh()
    gradients = (torch.autograd.grad(y.square().sum(), images)[0] for y in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "shape", "uses_winograd"),
    [
        ({}, (24, 7, 7), True),
        ({"bias": False}, (70, 13, 16), True),
        ({}, (2, 7, 7), False),
        ({"stride": 2}, (24, 7, 7), False),
        ({"padding_mode": "reflect"}, (24, 7, 7), False),
    ],
)
def test_winograd_training_matches_direct_gradients(options, shape, uses_winograd):
    torch.manual_seed(0)
    direct = nn.Conv2d(64, 72, 3, padding=1, **options)
    images = torch.randn(shape[0], 64, *shape[1:]).to(memory_format=torch.channels_last)
    inputs = images.requires_grad_(), *direct.parameters()
    with WinogradTrainingMode():
        fast = direct(images)
    assert ("TrainableConvolution" in fast.grad_fn.name()) == uses_winograd
    actual, expected = (
        [y, *torch.autograd.grad(y.tanh_().square().sum(), inputs)] for y in (fast, direct(images))
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() < 1e-4 * expected_tensor.norm()


@pytest.mark.parametrize("shape", [(1, 50), (17, 7, 5)])
@pytest.mark.parametrize("bias", [True, False])
def test_pointwise_linear_matches_linear(shape, bias):
    direct = nn.Linear(8, 6, bias=bias).requires_grad_(False)
    tokens = torch.randn(shape[0], 8, *shape[1:], requires_grad=True)
    actual, expected = (f(tokens.movedim(1, -1)).tanh_() for f in (PointwiseLinear(direct), direct))
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), tokens) for y in (actual, expected)))


def test_winograd_falls_back_to_direct_convolution_in_bfloat16():
    direct = nn.Conv2d(5, 6, 3, padding=1).requires_grad_(False)
    images = torch.randn(2, 5, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(WinogradConv2d(direct)(images), direct(images))


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_only_plain_convolutions_are_replaced(capability, monkeypatch):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: capability)
    variants = [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {}]
    layers = (nn.Conv2d(128, 128, 3, padding=1, **options) for options in variants)
    net = nn.Sequential(nn.Conv2d(3, 128, 3, padding=1), *layers, nn.Conv2d(128, 2, 14))
    model = load_model(depara.model_spec(net, size=32))
    images = torch.randn(2, 3, 32, 32)
    assert model.replacements == {"6": DenseConv2d} | (
        {"5": WinogradConv2d} if capability == "AVX2" else {}
    )
    replace_convolutions(model.module, model.replacements)
    torch.testing.assert_close(model.module(images), net(images))


@pytest.mark.parametrize("bias", [True, False])
def test_only_depthwise_convolutions_of_one_pixel_become_a_product(bias):
    def make_convolution(kernel_size, padding, groups=4):
        return nn.Conv2d(4, 4, kernel_size, padding=padding, groups=groups, bias=bias)

    net = nn.Sequential(
        nn.Conv2d(3, 4, 11, stride=10),
        make_convolution(5, padding=2),
        make_convolution(5, padding=1),  # 3 × 3 → 1 × 1
        make_convolution(5, padding=2, groups=2),
        make_convolution(5, padding=2),
    )
    model = load_model(depara.model_spec(net, size=32))
    assert model.replacements == {"4": SinglePixelConv2d}
    replace_convolutions(model.module, model.replacements)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.module(images), net(images))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(16,), (3, 16), (2, 5, 4, 16)])
def test_fast_linear_equals_linear_with_and_without_gradients(shape, bias, monkeypatch):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    direct = nn.Linear(16, 8, bias).requires_grad_(False)
    fast = FastLinear(direct)
    inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    torch.testing.assert_close(fast(inputs), direct(inputs))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fast(inputs), direct(inputs))
    inputs.requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(inputs).sum(), inputs) for f in (fast, direct))
    )


def test_a_linear_layer_with_added_state_is_not_replaced(monkeypatch):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    net = nn.Sequential(nn.Conv2d(3, 128, 32), nn.Flatten(), *(nn.Linear(128, 128) for _ in "abc"))
    net[2].gain = 2.0
    net[3].mask = nn.Buffer(torch.ones(128))
    replacements = load_model(depara.model_spec(net, size=32)).replacements
    assert replacements == {"0": DenseConv2d, "4": FastLinear}
