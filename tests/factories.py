"""Factories for the small networks and synthetic images that the tests share."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from depara import model_spec

SIZE = 32
NEEDS_ONNX = pytest.mark.needs("onnxruntime")
RESNET = "test_resnet,weights=random,size=32"
VIT = "test_vit,weights=random,size=32"
EFFICIENTNET = "test_efficientnet,weights=random,size=32"


class ResidualBlock(nn.Module):
    """A residual block with in-place operations and a reused ReLU, which complicate tracing."""

    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.bn2 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


def make_network(seed=0, classes=5, width=12):
    """Build a stem, two blocks and a head, with non-identity batch-norm statistics."""
    torch.manual_seed(seed)
    modules = {
        "stem": nn.Conv2d(3, width, 3, stride=2, padding=1),
        "act": nn.ReLU(inplace=True),
        "blocks": nn.Sequential(ResidualBlock(width), ResidualBlock(width)),
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(width, classes),
    }
    net = nn.Sequential(OrderedDict(modules))
    for norm in (module for module in net.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
            tensor.add_(0.3 * torch.rand_like(tensor))
    return net.eval()


def make_model_spec(seed=0, **options):
    return model_spec(make_network(seed), **{"size": SIZE, "name": f"net{seed}", **options})


def make_images(count, seed=0, size=SIZE):
    """Generate smooth random images: (count, size, size, 3), uint8."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), dtype=np.uint8)
    return np.stack([np.asarray(Image.fromarray(c).resize((size, size))) for c in coarse])


def to_input_tensor(images):
    """Convert images to an exported model's input: (n, 3, height, width), from 0 to 1."""
    return torch.tensor(np.asarray(images)).permute(0, 3, 1, 2) / 255


def make_classification_pairs(per_class, classes=3, seed=0, signal=0.5):
    """Generate (image, class name) pairs. The class is a tint of strength ``signal``."""
    tints = np.resize(np.eye(3), (classes, 3))
    images = make_images(per_class * classes, seed)
    return [
        (
            (image * (1 - signal) + 255 * signal * tints[i % classes]).astype(np.uint8),
            f"c{i % classes}",
        )
        for i, image in enumerate(images)
    ]


def write_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index:03}.png")
    return directory


def write_classes(directory, pairs):
    for name in {label for _, label in pairs}:
        write_images(directory / name, [image for image, label in pairs if label == name])
    return directory


def get_row_scores(report):
    return {(row.model, row.layer): row.score for row in report.ranking}


def dump_without_timing(report):
    """Return the fields of a report that must be equal across runs on the same inputs."""
    return report.model_dump(exclude={"timing"})


def make_regression_pairs(count, seed=0, signal=0.6):
    """Generate (image, target) pairs. The target is log-normal, and its log sets the brightness."""
    logs = np.random.default_rng(seed).normal(size=count).clip(-2.5, 2.5)
    return [
        ((image * (1 - signal) + signal * (128 + 50 * log)).astype(np.uint8), 1e5 * np.exp(log))
        for image, log in zip(make_images(count, seed), logs, strict=True)
    ]


def make_multilabel_pairs(count, seed=0, signal=0.5):
    """Generate (image, labels) pairs. The labels are the tints applied; blue is rare."""
    tints = np.random.default_rng(seed).random((count, 3)) < [0.5, 0.3, 0.15]
    names = np.array(["red", "green", "blue"])
    return [
        ((image * (1 - signal) + 255 * signal * tint).astype(np.uint8), tuple(names[tint].tolist()))
        for image, tint in zip(make_images(count, seed), tints, strict=True)
    ]


def open_onnx_session(path):
    import onnxruntime

    return onnxruntime.InferenceSession(path)


def make_interrupting_callback(step):
    """Return a progress callback that raises KeyboardInterrupt at the first title with `step`."""

    def progress(title, *_):
        if step in title:
            raise KeyboardInterrupt

    return progress
