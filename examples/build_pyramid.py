"""Choose a timm backbone and its layers on your masks or boxes, and give them to torchvision.

python examples/build_pyramid.py MASKS_OR_BOXES MODEL...
"""

import sys

import timm
import torch
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork

import depara


class Pyramid(torch.nn.Module):
    """A backbone under an FPN. It takes normalized images, and gives a grid at each stride."""

    out_channels = 128

    def __init__(self, body, rows):
        super().__init__()
        self.body = body
        self.layouts = {row.layer: row.layout for row in rows}
        widths = [row.shape[0 if row.layout == "channels-first" else -1] for row in rows]
        self.fpn = FeaturePyramidNetwork(widths, self.out_channels)
        self.grid_sizes = {row.layer: int(row.shape[0] ** 0.5) for row in rows}

    def forward(self, images):
        grids = {}

        def register_hook(name):
            def store_output(_module, _inputs, output):
                grids[name] = self.to_grid(name, output).clone()  # later layers may work in place

            return self.body.get_submodule(name).register_forward_hook(store_output)

        hooks = [register_hook(name) for name in self.layouts]
        try:
            self.body(images)
        finally:
            for hook in hooks:
                hook.remove()
        return self.fpn({name: grids[name] for name in self.layouts})

    def to_grid(self, name, output):
        if self.layouts[name] == "tokens":  # the patches come after any class tokens
            grid_size = self.grid_sizes[name]
            output = output[:, -(grid_size**2) :].unflatten(1, (grid_size, grid_size))
        return output if self.layouts[name] == "channels-first" else output.permute(0, 3, 1, 2)


data, *models = sys.argv[1:]
report = depara.rank_models(models, target_data=data, layers="all")
selected = {(choice.model, choice.layer) for choice in report.strides if choice.stride >= 4}
rows = sorted((r for r in report.ranking if (r.model, r.layer) in selected), key=lambda r: r.stride)
info = report.models[rows[0].model]
size, mean, std = info.preprocessing.size, info.preprocessing.mean, info.preprocessing.std

# For a model with weights of your own, or with none, load those into `body`.
name, options = (info.call.name, info.call.options) if info.call else (info.spec.split(",")[0], {})
body = timm.create_model(name, pretrained=info.call is not None, **options)
pyramid = Pyramid(body, rows)
class_count = len(report.target.classes)
images = torch.rand(2, 3, size, size)

# From here on, it is ordinary PyTorch. One step on random labels shows that it trains.
if report.settings.task == "detection":
    anchors = AnchorGenerator([(8 * row.stride,) for row in rows], [(1.0,)] * len(rows))
    model = FCOS(pyramid, class_count, size, size, mean, std, anchors, size_divisible=1)
    box = {"boxes": torch.tensor([[0.2, 0.2, 0.7, 0.7]]) * size, "labels": torch.tensor([0])}
    loss = sum(model(list(images), [box, box]).values())
else:
    head = torch.nn.Conv2d(pyramid.out_channels, class_count, 1)
    normalized = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    finest = next(iter(pyramid(normalized).values()))
    logits = torch.nn.functional.interpolate(head(finest), size, mode="bilinear")
    loss = torch.nn.functional.cross_entropy(logits, torch.randint(class_count, (2, size, size)))
loss.backward()
layers = ", ".join(f"{row.layer} at stride {row.stride}" for row in rows)
print(f"{rows[0].model}: {layers}. The first loss is {loss.item():.2f}.")
