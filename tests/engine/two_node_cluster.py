"""Rank on a two-node loopback cluster while a worker is killed, and write ``results.json``."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import ray
import torch
from ray.cluster_utils import Cluster

import depara
from depara.engine.ray_executor import patch_ray_to_loopback
from tests.factories import EFFICIENTNET, RESNET, VIT, make_network
from tests.tasks.dense.factories import write_dense_dataset

directory = Path(sys.argv[1])
driver_pid = os.getpid()


class WorkerKiller(torch.nn.Module):
    """Kills the first worker that runs it."""

    def forward(self, x):
        if os.getpid() != driver_pid and not (directory / "killed").exists():
            (directory / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x


def rank(**options):
    crashing_model = make_network()
    crashing_model.act = torch.nn.Sequential(WorkerKiller(), crashing_model.act)
    # The path is relative to a directory that the workers were not started in.
    models = [
        RESNET,
        depara.model_spec(crashing_model, size=32),
        "test_vit,weights=vit.pt,size=32",
        "nothing",
    ]
    report = depara.rank_models(models, target=EFFICIENTNET, images=12, cache=False, **options)
    return report.model_dump(mode="json", include={"ranking", "failed"})


def verify_masks(**options):
    data = directory / "set"
    ranking = depara.select_layer(RESNET, target_data=data, images=8, cache=False, **options)
    rows = depara.verify(ranking, data, epochs=1, cache=False, **options).rows
    return {row.layer: [row.score, row.accuracy] for row in rows}


write_dense_dataset(directory / "set", "segmentation", 20)
with patch_ray_to_loopback():
    node = {"num_cpus": 1, "object_store_memory": 10**8}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        os.chdir(directory)
        torch.save(depara.load_encoder(VIT).model.state_dict(), "vit.pt")
        ray.init(cluster.address, log_to_driver=False)
        results = {
            "nodes": len(ray.nodes()),
            "cluster": rank(ray=cluster.address),
            "serial": rank(),
        }
        results["masks"] = [verify_masks(ray=cluster.address), verify_masks()]
        sockets = [s for p in psutil.Process().children(True) for s in p.net_connections("tcp")]
        results["hosts"] = sorted({end.ip for s in sockets for end in (s.laddr, s.raddr) if end})
        results["programs"] = " ".join(
            a for p in psutil.Process().children(True) for a in p.cmdline()
        )
        (directory / "results.json").write_text(json.dumps(results))
    finally:
        ray.shutdown()
        cluster.shutdown()
