import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("markers", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
def test_commands_on_a_simulated_device(markers):
    """The simulated device cannot be unregistered, so its tests run in a subprocess."""
    test_path = Path(__file__).with_name("simulated_device_checks.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-m",
        markers,
        test_path,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
