import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import depara
from depara_probes import ResizeConfig, list_images, sample_images
from tests import oracle
from tests.factories import RESNET, VIT, make_images, make_model_spec, make_network, to_input_tensor


@pytest.mark.sweep
def test_program_matches_features_without_depara_or_unused_weights(tmp_path):
    depara.export(make_model_spec(layer="blocks.0"), tmp_path / "cut.pt2")
    torch.save(to_input_tensor(make_images(5)), tmp_path / "in.pt")
    script = (
        "import sys, torch; sys.modules['depara'] = sys.modules['timm'] = None;"
        "program = torch.export.load('cut.pt2'); print(*program.state_dict);"
        "torch.save([program.module()(torch.load('in.pt')[:n]) for n in (1, 5)], 'out.pt')"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "blocks.0.conv2" in process.stdout, process.stderr
    assert "blocks.1" not in process.stdout
    assert "fc" not in process.stdout
    expected = oracle.compute_layer_output(
        make_network(), "blocks.0", oracle.center_images(make_images(5))
    )
    for output in torch.load(tmp_path / "out.pt"):
        torch.testing.assert_close(output, expected[: len(output)], atol=1e-4, rtol=1e-4)
    assert sys.prefix.encode() not in (tmp_path / "cut.pt2").read_bytes()


@pytest.mark.parametrize(
    "fit", ["crop", *(pytest.param(fit, marks=pytest.mark.sweep) for fit in ("pad", "stretch"))]
)
def test_program_applies_fit_and_pixel_range(fit, tmp_path):
    depara.export(make_model_spec(layer="act"), tmp_path / "cut.pt2", fit=fit, pixel_range=4095)
    program = torch.export.load(tmp_path / "cut.pt2").module()
    for shape in [(64, 40), (41, 64), (32, 32)]:
        image = np.asarray(Image.fromarray(make_images(1)[0]).resize(shape))
        square = sample_images(list_images([image]), 1, resize_config=ResizeConfig(fit)).pixels
        expected = depara.load_encoder(make_model_spec(), "act")(to_input_tensor(square))
        torch.testing.assert_close(
            program(to_input_tensor([image]) * 4095), expected, atol=0.03, rtol=0
        )


@pytest.mark.sweep
def test_cli_exports_a_transformer_and_does_not_overwrite(cli, tmp_path):
    command = "export", "--model", f"{VIT},layer=blocks.1", "--out", "cut.pt2"
    cli(*command)
    output = torch.export.load(tmp_path / "cut.pt2").module()(torch.rand(3, 3, 32, 32))
    assert output.shape == (3, 5, 64)
    assert "--overwrite" in cli(*command, code=1).stderr


class ViewMutatingModel(nn.Module):
    """Writes through a view, and holds tensors that are neither parameters nor buffers."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.later = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        self.gain = torch.rand(3, 1, 1)

    def forward(self, images):
        x = self.first(images).relu() * self.gain.to(images.device)
        x[:, 0] += torch.linspace(0, 1, x.shape[-1], device=x.device)
        return self.later(self.second(x).relu_())


@pytest.mark.sweep
def test_program_preserves_view_mutation_and_uses_the_input_device(tmp_path):
    model = depara.model_spec(ViewMutatingModel(), size=16, layer="second")
    depara.export(model, tmp_path / "cut.pt2")
    program = torch.export.load(tmp_path / "cut.pt2")
    images = torch.rand(3, 3, 20, 30)
    torch.testing.assert_close(program.module()(images), depara.load_encoder(model)(images))
    assert not any("later" in key for key in program.state_dict)
    assert program.module().to("meta")(images.to("meta")).shape == (3, 3, 16, 16)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_program_moves_to_a_gpu(tmp_path):
    depara.export(VIT, tmp_path / "cut.pt2")
    program = torch.export.load(tmp_path / "cut.pt2").module()
    images = torch.rand(3, 3, 40, 50)
    expected = program(images)
    actual = program.cuda()(images.cuda()).cpu()
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.sweep
def test_integer_images_are_rejected(tmp_path):
    depara.export(make_model_spec(layer="act"), tmp_path / "cut.pt2")
    images = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="dtype"):
        torch.export.load(tmp_path / "cut.pt2").module()(images)
    with pytest.raises(depara.UsageError, match="floats from 0 to 1"):
        depara.load_encoder(make_model_spec())(images)


def test_output_path_is_in_the_report_but_not_in_the_file(tmp_path):
    path = tmp_path / "cut.pt2"
    assert (
        f"load({str(path)!r})"
        in depara.export(make_model_spec(layer="act"), path).build_view().conclusion
    )
    assert bytes(tmp_path) not in path.read_bytes()


def test_targets_that_float32_cannot_resolve_are_not_exported(tmp_path):
    pairs = [(image, 1.7e9 + image.mean()) for image in make_images(20)]
    depara.few_shot(RESNET, pairs, tmp_path / "run", task="regression")
    with pytest.raises(depara.ModelError, match="Subtract a constant"):
        depara.export(str(tmp_path / "run"), tmp_path / "model.pt2")
