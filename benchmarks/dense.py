"""How well a ranking on masks or boxes predicts the decoders that ``verify`` trains.

    python -m benchmarks.dense DATA [DATASET]... [--results FILE]

DATA holds segmentation/ and detection/. Each dataset appends a line to the results file, and is not
repeated.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import rankdata, spearmanr

import depara
from benchmarks.common import WORK, print_table

type Result = dict[str, Any]

HELD_OUT_DATASETS = ("oiltea-leaf", "kvasir", "magnetic-tile", "coco-mini")
TUNING_DATASETS = ("bccd", "camvid", "wbc", "pets", "aquarium")
"""The score was designed on these, so they favor it."""
LAYERS = {
    "mobilenetv3_small_100.lamb_in1k,size=128": ("blocks.0", "blocks.1", "blocks.3", "blocks.5"),
    "resnet18.a1_in1k,size=128": ("layer1", "layer2", "layer3", "layer4"),
    "vit_small_patch14_dinov2.lvd142m,size=126": ("blocks.2", "blocks.5", "blocks.8", "blocks.11"),
}
"""The last layer at each stride from 4 to 32, or every third transformer block."""
CANDIDATES = [f"{model},layer={layer}" for model, layers in LAYERS.items() for layer in layers]
LAST_LAYER_INDICES = [3, 7, 11]
RANKED_IMAGE_COUNT = 50
VERIFIED_IMAGE_COUNT = 160


def measure_dataset(directory: Path) -> Result:
    """Return each candidate's score, and the metric of its decoder on images not used to rank."""
    specs = [f"{spec},name=c{index}" for index, spec in enumerate(CANDIDATES)]
    ranking = depara.rank_models(specs, target_data=directory, images=RANKED_IMAGE_COUNT)
    report = depara.verify(ranking, directory, images=VERIFIED_IMAGE_COUNT)
    if report.failed or len(report.rows) < len(specs):
        raise RuntimeError(f"{directory.name}: {[*ranking.failed, *report.failed]}")
    rows = sorted(report.rows, key=lambda row: int(row.model[1:]))
    return {
        "dataset": directory.name,
        "task": directory.parent.name,
        "trained": report.trained,
        "tested": report.tested,
        "scores": [row.score for row in rows],
        "metrics": [row.accuracy for row in rows],
    }


def format_agreement(scores: Any, metrics: Any) -> str:
    """Format Spearman's correlation, and the regret of the highest score in points."""
    regret = 100 * (max(metrics) - metrics[np.argmax(scores)])
    return f"{spearmanr(scores, metrics).statistic:.2f} / {regret:.1f}"


def print_results(results: list[Result]) -> None:
    """Compare the ranking with a fixed order, which is the mean rank on the other datasets."""
    rows: list[list[object]] = []
    for result in results:
        metrics = np.array(result["metrics"])
        other_ranks = [rankdata(other["metrics"]) for other in results if other is not result]
        rows.append(
            [
                result["dataset"] + (" (tuning)" if result["dataset"] in TUNING_DATASETS else ""),
                result["task"],
                f"{result['trained']} / {result['tested']}",
                f"{100 * metrics.max():.1f}",
                format_agreement(result["scores"], metrics),
                format_agreement(np.mean(other_ranks, axis=0), metrics) if other_ranks else "",
                f"{100 * (metrics.max() - metrics[LAST_LAYER_INDICES].max()):.1f}",
            ]
        )
    header = ["dataset", "task", "train / test images", "best mIoU or mAP50"]
    header += ["depara", "fixed order", "regret of the best last layer"]
    print_table("Masks and boxes: Spearman / regret in points", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("datasets", nargs="*", default=(*HELD_OUT_DATASETS, *TUNING_DATASETS))
    parser.add_argument("--results", type=Path, default=WORK / "dense.jsonl")
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.touch()
    results = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    for name in arguments.datasets:
        if all(result["dataset"] != name for result in results):
            (directory,) = arguments.data.glob(f"*/{name}")
            results.append(measure_dataset(directory))
            with arguments.results.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    print_results(results)


if __name__ == "__main__":
    main()
