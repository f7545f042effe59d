"""How far bfloat16 shifts scores: python -m benchmarks.speed.precision DATA [PRECISION]

It times nothing. PRECISION is auto or bfloat16, and is compared with float32.
"""

import sys

import numpy as np

import depara
from benchmarks.common import describe_hardware, print_table, use_benchmark_cache
from depara.allocator import keep_freed_memory
from depara.ranking.zoo import DEFAULT_ZOO
from depara_probes import list_labeled_images, sample_images


def measure_score_shifts(precision: str, **target: object) -> dict[str, tuple[str, float]]:
    """Return each model's precision, and its largest score change in interval widths."""
    exact, rounded = (
        depara.rank_models(DEFAULT_ZOO, layers="all", precision=name, **target)
        for name in ("float32", precision)
    )
    scores = {(row.model, row.layer): row.score for row in rounded.ranking}
    shifts: dict[str, list[float]] = {}
    for row in exact.ranking:
        shift = abs(scores[row.model, row.layer] - row.score) / np.ptp(row.interval)
        shifts.setdefault(row.model, []).append(shift)
    return {model: (rounded.models[model].precision, max(shifts[model])) for model in shifts}


def main(data: str, precision: str = "auto") -> None:
    print(describe_hardware())
    use_benchmark_cache()
    keep_freed_memory()
    sample = sample_images(
        list_labeled_images(data), 200
    )  # one sample for both, so that they share features
    pairs = [(image, e.label) for image, e in zip(sample.pixels, sample.entries, strict=True)]
    labeled = measure_score_shifts(precision, target_data=pairs)
    unlabeled = measure_score_shifts(precision, probe=sample.pixels)
    rows = [
        [model, used, f"{shift:.3f}", f"{unlabeled[model][1]:.3f}" if model in unlabeled else "–"]
        for model, (used, shift) in sorted(labeled.items())
    ]
    print_table("Precision", ["model", "precision", "with labels", "without"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
