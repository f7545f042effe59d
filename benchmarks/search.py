"""The limits of a search: python -m benchmarks.search DATA [PART]...

DATA holds the transfer tasks. The parts are time_limit, latency, memory and pruning. The first two
are timings, and need an idle machine.
"""

import json
import statistics
import sys
import timeit
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime

import depara
from benchmarks.common import print_table
from benchmarks.speed.harness import measure_command
from depara.ranking.zoo import DEFAULT_ZOO

CANDIDATES = [
    f"{name.partition(',')[0]},size={size}" for name in DEFAULT_ZOO for size in (112, 160, 224)
]


def measure_time_limit(data: Path) -> Iterator[dict]:
    """Time the whole process, with a cold cache, under limits too short for all the candidates."""
    for limit in (30, 60):
        with TemporaryDirectory() as directory:
            report_path = Path(directory, "report.json")
            options = "--time-limit", limit, "--out", directory, "--json", report_path
            run = measure_command("rank-models", "--target-data", data / "waste", *options)
            report = json.loads(report_path.read_text())
        yield {
            "limit": limit,
            "seconds": f"{run['seconds']:.1f}",
            "models ranked": len(report["ranking"]),
            "training images": report["out"]["images"],
        }


def measure_latency(data: Path) -> Iterator[dict]:
    """Compare the saved winner's reported latency with a separate timing of its exported file."""
    for limit in (3, 10):
        with TemporaryDirectory() as directory:
            options = {"images": 60, "max_latency": limit, "out": directory}
            report = depara.rank_models(target_data=data / "waste", **options)
            path = Path(directory, "model.onnx")
            depara.export(Path(directory), path)
            session_options = onnxruntime.SessionOptions()
            session_options.intra_op_num_threads = 1
            session = onnxruntime.InferenceSession(path, session_options)
        winner = report.ranking[0].model
        size = report.models[winner].preprocessing.size
        inputs = {"images": np.random.default_rng(0).random((1, 3, size, size), np.float32)}
        names = {"session": session, "inputs": inputs}
        seconds = timeit.repeat("session.run(None, inputs)", number=1, repeat=100, globals=names)
        yield {
            "limit": limit,
            "winner": winner,
            "reported ms": f"{report.out.latency_ms:.2f}",
            "separate ms": f"{1000 * statistics.median(seconds):.2f}",
        }


def measure_memory(data: Path) -> Iterator[dict]:
    """Measure the peak memory of scoring copies of ResNet-18 that differ in normalization."""
    for count in (10, 40):
        models = [f"resnet18,size=64,mean={0.4 + index / 200}" for index in range(count)]
        options = "--target-data", data / "waste", "--images", 100
        run = measure_command("rank-models", *models, *options)
        yield {"candidates": count, "peak GB": f"{run['gigabytes']:.2f}"}


def measure_pruning(data: Path) -> Iterator[dict]:
    """Compare the winner of a pruned search with that of ``--exhaustive``."""
    for task in sorted(path for path in data.iterdir() if path.is_dir()):
        options = {"target_data": task, "images": 200}
        pruned = depara.rank_models(CANDIDATES, time_limit="9h", **options).ranking
        exhaustive = depara.rank_models(CANDIDATES, exhaustive=True, **options).ranking
        row = next(row for row in exhaustive if row.model == pruned[0].model)
        yield {
            "task": task.name,
            "scored in full": f"{len(pruned)} of {len(exhaustive)}",
            "the winner's exhaustive rank": row.rank,
            "points of score lost": f"{100 * (exhaustive[0].score - row.score):.2f}",
        }


PARTS = {
    "time_limit": measure_time_limit,
    "latency": measure_latency,
    "memory": measure_memory,
    "pruning": measure_pruning,
}


def main(data: str, *parts: str) -> None:
    for part in parts or PARTS:
        rows = list(PARTS[part](Path(data)))
        print_table(part, list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main(*sys.argv[1:])
