import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.factories import RESNET, make_classification_pairs, write_classes


@pytest.mark.sweep
@pytest.mark.needs("ray")
@pytest.mark.xdist_group("ray")
def test_grafting_on_ray_matches_serial_weights(cli, tmp_path):
    write_classes(tmp_path / "data", make_classification_pairs(10))
    command = "train", "--model", RESNET, "--data", "data", "--epochs", "2", "--graft", "2", "--out"
    cli(*command, "serial")
    subprocess.run(
        [sys.executable, "-m", "depara_cli", *command, "ray", "--ray", "local"], check=True
    )
    serial, parallel = (
        load_file(next(tmp_path.glob(f"{n}/*.safetensors"))) for n in ("serial", "ray")
    )
    torch.testing.assert_close(parallel, serial, atol=1e-4, rtol=1e-3)
