"""Real Ray clusters, on loopback."""

import ipaddress
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.factories import EFFICIENTNET, RESNET

# Two clusters at once would compete for ports.
pytestmark = [pytest.mark.needs("ray"), pytest.mark.xdist_group("ray")]
ROOT = Path(__file__).parents[2]


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.sweep
def test_two_nodes_match_serial_results_after_a_worker_is_killed(tmp_path):
    command = [sys.executable, "-m", "tests.engine.two_node_cluster", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["nodes"], (tmp_path / "killed").exists()) == (2, True)
    assert results["cluster"]["failed"] == results["serial"]["failed"] != []
    assert len(results["cluster"]["ranking"]) == 3
    for distributed, serial in zip(
        results["cluster"]["ranking"], results["serial"]["ranking"], strict=True
    ):
        assert (distributed["model"], distributed["layer"]) == (serial["model"], serial["layer"])
        assert distributed["score"] == pytest.approx(serial["score"], abs=1e-3)
    distributed, serial = results["masks"]
    assert distributed == {
        layer: pytest.approx(metrics, abs=0.01) for layer, metrics in serial.items()
    }
    assert results["hosts"]
    assert all(map(is_loopback, results["hosts"])), results["hosts"]
    assert "dashboard/dashboard.py" not in results["programs"]


@pytest.mark.sweep
def test_ray_local_prints_only_the_report():
    arguments = RESNET, "--target", EFFICIENTNET, "--images", "12", "--ray", "local", "--json", "-"
    command = [sys.executable, "-m", "depara_cli", "rank-models", *arguments]
    result = subprocess.run(command, capture_output=True, check=True, timeout=300)
    assert json.loads(result.stdout)["ranking"][0]["model"] == RESNET


def test_without_ray_the_message_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setattr("depara.engine.executors.find_spec", lambda _: None)
    assert "pip install ray" in cli("rank-models", "--ray", "local", code=1).stderr
