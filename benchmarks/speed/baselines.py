"""Plain PyTorch loops that do a command's job without depara, as a competent user writes them.

Images are decoded once in threads and stay on the device. A GPU runs large batches in bfloat16.
Usage: python baselines.py JOB TABLE DEVICE ARGUMENT...
"""

import csv
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch.nn import functional

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class EarlyExitError(Exception):
    """Carries a layer's output out of the forward pass."""


def load_images(table, size, device):
    """Decode the images of a path,label table: uint8 (n, 3, size, size), and class indices."""
    with open(table, newline="") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))

    def decode_image(row):
        return np.asarray(ImageOps.fit(Image.open(row["path"]).convert("RGB"), (size, size)))

    with ThreadPoolExecutor() as pool:
        pixels = np.stack(list(pool.map(decode_image, rows)))
    labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    return torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2), torch.tensor(labels).to(device)


@cache
def get_normalization(device):
    return torch.tensor([MEAN, STD], device=device)[:, :, None, None]


def normalize_images(images):
    mean, std = get_normalization(images.device)
    return (images / 255 - mean) / std


def create_model(spec, device, class_count=0):
    """Return the timm model and input size of a spec such as ``resnet18,size=32``."""
    name, *pairs = spec.split(",")
    keys = dict(pair.split("=") for pair in pairs)
    size = int(keys.get("size", 224))
    options = {"img_size": size} if name.startswith("vit_") else {}
    is_pretrained = keys.get("weights") != "random"
    model = timm.create_model(name, is_pretrained, num_classes=class_count, **options)
    return model.eval().to(device, memory_format=torch.channels_last), size


def use_autocast(device):
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


@torch.inference_mode()
def run_inference(model, images, device):
    with use_autocast(device):
        batches = images.split(256 if device == "cuda" else 32)
        return torch.cat([model(normalize_images(batch)) for batch in batches])


def extract_features(table, device, *specs):
    """Extract each model's last features: the cost of any ranking before it scores anything."""
    images_by_size = {}
    for spec in specs:
        model, size = create_model(spec, device)
        if size not in images_by_size:
            images_by_size[size], _ = load_images(table, size, device)
        print(spec, run_inference(model, images_by_size[size], device).cpu().shape)


def compute_graph(model, layer, images, device):
    """Compute the unit attribution maps of ``layer``'s norm, and its standardized edge ranks."""
    from captum.attr import InputXGradient

    features = []

    def stop_forward(_module, _inputs, output):
        raise EarlyExitError(output)

    def compute_norm(inputs):
        try:
            with use_autocast(device):
                model(inputs)
        except EarlyExitError as early_exit:
            output = early_exit.args[0].flatten(1)
        norms = output.norm(dim=1)
        features.append((output / norms[:, None]).detach())
        return norms

    with layer.register_forward_hook(stop_forward):
        maps = [
            InputXGradient(compute_norm)
            .attribute(normalize_images(batch).requires_grad_())
            .detach()
            for batch in images.split(128 if device == "cuda" else 4)
        ]
    unit_features = torch.cat(features)
    rows, columns = torch.triu_indices(len(images), len(images), 1, device=device)
    ranks = (unit_features @ unit_features.T)[rows, columns].argsort().argsort().float()
    nodes = functional.normalize(torch.cat(maps).flatten(1))
    return nodes, functional.normalize(ranks - ranks.mean(), dim=0)


def score_layers(table, device, spec, target_spec):
    """Do the work of ``select-layer --preset paper`` with captum, one layer at a time."""
    model, size = create_model(spec, device)
    target, _ = create_model(target_spec, device)
    images, _ = load_images(table, size, device)
    target_nodes, target_edges = compute_graph(
        target.requires_grad_(False), target.norm, images, device
    )
    for layer in model.requires_grad_(False).modules():
        if isinstance(layer, torch.nn.ReLU):
            nodes, edges = compute_graph(model, layer, images, device)
            print(float((nodes * target_nodes).sum(dim=1).mean() + edges @ target_edges))


def train_model(table, device, spec, epochs, batch_size):
    """Fine-tune on four fifths of the images with shifts and flips, testing after each epoch."""
    model, size = create_model(spec, device)
    images, labels = load_images(table, size, device)
    model.reset_classifier(int(labels.max()) + 1)
    model.to(device)
    is_test = torch.arange(len(images), device=device) % 5 == 0
    train_rows = (~is_test).nonzero()[:, 0]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for _ in range(int(epochs)):
        model.train()
        for rows in train_rows[torch.randperm(len(train_rows))].split(int(batch_size)):
            shifts = torch.randint(-size // 8, size // 8, (2,)).tolist()
            batch = images[rows].roll(shifts, (2, 3))
            is_flipped = torch.rand(len(rows), 1, 1, 1, device=device) < 0.5
            with use_autocast(device):
                outputs = model(normalize_images(torch.where(is_flipped, batch.flip(3), batch)))
                loss = functional.cross_entropy(outputs, labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        predictions = run_inference(model.eval(), images[is_test], device).argmax(dim=1)
        print(float((predictions == labels[is_test]).float().mean()))
    with tempfile.TemporaryFile() as file:
        torch.save(model.state_dict(), file)


def predict_labels(table, device, spec):
    """Print each image's most probable class."""
    model, size = create_model(spec, device, class_count=10)
    images, _ = load_images(table, size, device)
    print(*run_inference(model, images, device).argmax(dim=1).tolist(), sep="\n")


def export_model(_table, device, spec):
    """Write an ONNX file with a dynamic batch size, without preprocessing, checks or timing."""
    model, size = create_model(spec, device, class_count=10)
    images = torch.zeros(2, 3, size, size, device=device)
    with tempfile.TemporaryDirectory() as directory:
        torch.onnx.export(model, images, f"{directory}/model.onnx", dynamic_shapes=({0: "batch"},))


if __name__ == "__main__":
    functions = extract_features, score_layers, train_model, predict_labels, export_model
    jobs = {function.__name__: function for function in functions}
    jobs[sys.argv[1]](*sys.argv[2:])
