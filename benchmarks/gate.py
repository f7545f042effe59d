"""How often `check` fails on harmless and harmful changes: python -m benchmarks.gate DATA [TASK]...

DATA has TASK/train and TASK/test, with a directory for each class. Each classifier is fine-tuned on
25 images per class, and is evaluated and ranked on 35 test images per class. Each ordered pair of
seeds is one check.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np

import depara
from benchmarks.common import describe_hardware, load_or_compute, print_table, use_benchmark_cache
from depara.storage.directories import ClassifierWriter, read_manifest, read_tensors

type Pairs = list[tuple[Path, str]]

MODEL = "mobilenetv3_small_100.lamb_in1k,size=96"
LAST_LAYER_PREFIX = "backbone.conv_head."
TASKS = ("birds", "sketches", "leaves")  # the tolerances were chosen on waste and aerial
SEED_COUNT = 4
TRAIN_IMAGES_PER_CLASS = 25
TEST_IMAGES_PER_CLASS = 35
FEW_GROUP_COUNT = 5
GATES = ("evaluation", f"evaluation in {FEW_GROUP_COUNT} groups", "ranking")


def sample_pairs(directory: Path, images_per_class: int) -> Pairs:
    """Sample (path, label) pairs from the class directories in ``directory``."""
    pairs = []
    for class_directory in sorted(directory.iterdir()):
        paths = sorted(class_directory.iterdir())
        indices = np.random.default_rng(0).permutation(len(paths))[:images_per_class]
        pairs += [(paths[index], class_directory.name) for index in indices]
    return pairs


def swap_two_labels(pairs: Pairs) -> Pairs:
    """Swap the labels of the first two classes."""
    first, second, *_ = sorted({label for _, label in pairs})
    return [(path, {first: second, second: first}.get(label, label)) for path, label in pairs]


def copy_with_weights(directory: Path, transform: Callable[[str, np.ndarray], np.ndarray]) -> Path:
    """Copy the classifier in ``directory``, applying ``transform(key, tensor)`` to its tensors."""
    manifest = read_manifest(directory)
    copy = directory.with_name(f"{directory.name}-{transform.__name__}")
    tensors = {key: transform(key, x) for key, x in read_tensors(directory, manifest).items()}
    ClassifierWriter(copy, depara.model_spec(MODEL), overwrite=False).write(manifest, tensors)
    return copy


def round_to_half(_: str, weights: np.ndarray) -> np.ndarray:
    """Round float32 weights to half precision."""
    is_float = weights.dtype == np.float32
    return weights.astype(np.float16).astype(np.float32) if is_float else weights


def zero_last_layer(key: str, weights: np.ndarray) -> np.ndarray:
    """Set the weights of the backbone's last layer to zero."""
    return np.zeros_like(weights) if key.startswith(LAST_LAYER_PREFIX) else weights


def build_reports(directory: Path, test: Pairs) -> list:
    """Build the report of each of ``GATES`` for the classifier in ``directory``."""
    evaluation = depara.evaluate(directory, test)
    grouped_results = [
        result.model_copy(update={"group": index % FEW_GROUP_COUNT})
        for index, result in enumerate(evaluation.results)
    ]
    return [
        evaluation,
        evaluation.model_copy(update={"results": grouped_results}),
        depara.rank_models([depara.model_spec(directory, name="ours")], target_data=test),
    ]


def run_checks(data: Path, work_directory: Path) -> dict[str, list[list[bool]]]:
    """Return, for each type of change, whether each of its checks failed at each gate."""
    train = sample_pairs(data / "train", TRAIN_IMAGES_PER_CLASS)
    test = sample_pairs(data / "test", TEST_IMAGES_PER_CLASS)
    failures = defaultdict(list)

    def train_classifier(name: str, pairs: Pairs, seed: int) -> Path:
        directory = work_directory / f"{name}-{seed}"
        depara.train(MODEL, pairs, directory, seed=seed, flip=True, keep="tuned")
        return directory

    def record_checks(change: str, reports: list, baselines: list) -> None:
        pairs = zip(reports, baselines, strict=True)
        failures[change].append([not depara.check(new, baseline=old).passed for new, old in pairs])

    directories = [train_classifier("plain", train, seed) for seed in range(SEED_COUNT)]
    baselines = [build_reports(directory, test) for directory in directories]
    for reports, baseline in permutations(baselines, 2):
        record_checks("a new seed", reports, baseline)
    for directory, baseline in list(zip(directories, baselines, strict=True))[::2]:
        for change, transform in [
            ("weights rounded to half precision", round_to_half),
            ("the last layer zeroed", zero_last_layer),
        ]:
            reports = build_reports(copy_with_weights(directory, transform), test)
            record_checks(change, reports, baseline)
    reports = build_reports(train_classifier("swapped", swap_two_labels(train), 0), test)
    for baseline in baselines:
        record_checks("two labels swapped", reports, baseline)
    return failures


def main(data: str, *tasks: str) -> None:
    """Run the checks on ``tasks``, and print the number that failed."""
    print(describe_hardware())
    use_benchmark_cache()
    totals = defaultdict(list)
    for task in tasks or TASKS:
        with tempfile.TemporaryDirectory() as directory:
            run_task = partial(run_checks, Path(data, task), Path(directory))
            for change, failures in load_or_compute(f"gate/{task}", run_task).items():
                print(task, change, np.sum(failures, axis=0), flush=True)
                totals[change] += failures
    rows = [
        [change, *(f"{count} of {len(failures)}" for count in np.sum(failures, axis=0))]
        for change, failures in totals.items()
    ]
    print_table("Checks that failed", ["change", *GATES], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
