"""The accuracy of the classifier that ``rank-models --out`` saves, against plain baselines.

    python -m benchmarks.transfer DATA [PART]... [--tasks NAME,...] [--results FILE] [--workers N]

DATA holds TASK/train/CLASS and TASK/test/CLASS. Each run appends a line to the results file, and is
not repeated. The saved classifiers are made and tested through the public API. The per-model
accuracies behind the regret, and the baselines, are fitted on the same features directly.
"""

import argparse
import json
import multiprocessing
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.stats import sem, t
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import depara
from benchmarks.common import get_results_directory, load_or_compute, print_table
from depara.engine.pipeline import open_engine
from depara.engine.requests import ImageBatch, Job
from depara.errors import DownloadError
from depara.fewshot.classifier import build_feature_request, get_pooled_columns
from depara.fewshot.cross_validation import fit_multi_layer_ridge
from depara.models.loading import infer_metadata
from depara.options.common import ClusterOptions
from depara.ranking.budget import Budget
from depara.ranking.latency import measure_onnx_latency
from depara.ranking.zoo import DEFAULT_ZOO, REFERENCE_ENCODER
from depara.tasks.classification import Classification
from depara.tasks.labels import Labels
from depara_probes import Sample, list_labeled_images, sample_images

type Result = dict[str, Any]
type Examples = list[tuple[Path, str]]

DINOV2 = REFERENCE_ENCODER.partition(",")[0]
ZOO = [name.partition(",")[0] for name in DEFAULT_ZOO]
MAX_PAIR_SIZE = 112
PRIOR_FACTORS = (0, 0.5, 1, 2, 4)
BUDGETS = {
    "100M MACs": {"max_macs": "100M"},
    "5M parameters, 10 ms": {"max_params": "5M", "max_latency": "10ms"},
}
SMALL_MODELS = (
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "efficientnet_b0.ra_in1k",
)
"""The fixed baselines: whole models, each at the largest of ``FIXED_SIZES`` that fits a budget."""
FIXED_SIZES = range(64, 289, 32)


def select_examples(task: Path, count: Callable[[int, int], int]) -> Examples:
    """Select ``count(image_count, class_count)`` training images, in the classes' proportions."""
    generator = np.random.default_rng(0)
    by_class = [sorted(path.iterdir()) for path in sorted((task / "train").iterdir())]
    ranked = [
        (rank >= 4, rank / len(paths), path)  # every class has at least 4
        for paths in by_class
        for rank, path in zip(generator.permutation(len(paths)), paths, strict=True)
    ]
    selected = sorted(ranked)[: count(len(ranked), len(by_class))]
    return [(path, path.parent.name) for *_, path in selected]


def count_half(image_count: int, _: int) -> int:
    return image_count // 2


def count_few(_: int, class_count: int) -> int:
    return max(60, 4 * class_count)


def select_other_examples(task: Path, examples: Examples, sample_index: int) -> Examples:
    """Select the next images of each class within half of ``train/``, wrapping around at its end.

    Sample 0 is ``examples`` itself, and each further one has the same class sizes.
    """
    if not sample_index:
        return examples
    half = select_examples(task, count_half)
    selected = []
    for label, count in Counter(label for _, label in examples).items():
        members = [example for example in half if example[1] == label]
        selected += [members[(sample_index * count + i) % len(members)] for i in range(count)]
    return selected


@lru_cache(maxsize=1)
def decode_test_images(task: Path) -> Sample:
    return sample_images(list_labeled_images(task / "test"), 5000)


@dataclass(frozen=True)
class Oracle:
    """Fits heads on a run's training images, and tests them on those that ``evaluate`` used."""

    train: Sample
    test: Sample

    @classmethod
    def from_evaluation(cls, task: Path, examples: Examples, evaluation: Any) -> Oracle:
        tested = {result.path for result in evaluation.results}
        test = decode_test_images(task)
        rows = [index for index, entry in enumerate(test.entries) if entry.name in tested]
        assert len(rows) > 0.95 * len(tested)
        return cls(
            sample_images(list_labeled_images(examples), len(examples)), test.select_rows(rows)
        )

    def measure_head(self, model: str) -> float:
        """Return the balanced accuracy of the multi-layer head on ``model``."""
        train, test, _ = self._extract_features(model)
        task = Classification.from_entries(self.train.entries)
        head, _ = fit_multi_layer_ridge(train, Labels.from_entries(self.train.entries, task))
        return self._compute_accuracy(np.array(task.classes)[head(test).argmax(axis=1)])

    def measure_logistic_regression(self, model: str) -> float:
        """Return the balanced accuracy of logistic regression on the model's usual embedding."""
        train, test, layer = self._extract_features(model)
        width = layer.shape[-1] if layer.layout == "tokens" else None  # the class token
        train, test = (get_pooled_columns(x[layer.name], layer)[:, :width] for x in (train, test))
        head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        head.fit(train, [entry.label for entry in self.train.entries])
        return self._compute_accuracy(head.predict(test))

    def _compute_accuracy(self, predictions: Sequence[str]) -> float:
        return balanced_accuracy_score([entry.label for entry in self.test.entries], predictions)

    def _extract_features(self, model: str) -> tuple[dict, dict, Any]:
        requests = tuple(
            build_feature_request(ImageBatch.from_sample(x)) for x in (self.train, self.test)
        )
        with open_engine(ClusterOptions(), cache=True) as engine:
            result = engine.extract_required(Job(depara.model_spec(model), "candidates", requests))
        return *map(result.values.get, requests), result.metadata.layers[result.layers[-1]]


def save_and_evaluate(task: Path, examples: Examples, models: Sequence[str], **options: Any) -> Any:
    """Run ``rank-models --out`` and ``evaluate``, and return both reports."""
    with TemporaryDirectory() as directory:
        report = depara.rank_models(models, target_data=examples, out=directory, **options)
        return report, depara.evaluate(directory, task / "test")


def measure_ranking(
    task: Path, size: int, count: Callable[[int, int], int], sample_index: int = 0
) -> Result:
    """Measure the winner, and the best pair if ``size`` is small enough for that to be quick."""
    examples = select_other_examples(task, select_examples(task, count), sample_index)
    report, evaluation = save_and_evaluate(task, examples, [f"{x},size={size}" for x in ZOO])
    pair_accuracy = None
    if size <= MAX_PAIR_SIZE:
        pair_accuracy = save_and_evaluate(task, examples, report.pair.models, backbones=2)[
            1
        ].accuracy
    oracle = Oracle.from_evaluation(task, examples, evaluation)
    best = report.ranking[0]
    return {
        "images": report.out.images,
        "winner": best.model,
        "estimate": best.accuracy,
        "interval": best.accuracy_interval,
        "accuracy": evaluation.accuracy,
        "pair_estimate": report.pair.accuracy,
        "pair_accuracy": pair_accuracy,
        "baseline_estimate": report.baseline.accuracy,
        "baseline": oracle.measure_logistic_regression(f"{DINOV2},size={size}"),
        "dinov2_head": oracle.measure_head(f"{DINOV2},size={size}"),
        "finalists": {
            row.model: (row.score - row.prior, row.prior)
            for row in report.ranking
            if row.images == best.images
        },
    }


def measure_heads(task: Path, size: int, count: Callable[[int, int], int]) -> Result:
    """Measure the test accuracy of every model, which needs its features of every test image."""
    examples = select_examples(task, count)
    _, evaluation = save_and_evaluate(task, examples, [f"{DINOV2},size={size}"])
    oracle = Oracle.from_evaluation(task, examples, evaluation)
    heads = {}
    for model in (f"{name},size={size}" for name in ZOO):
        with suppress(DownloadError):
            heads[model] = oracle.measure_head(model)
    return heads


def measure_shuffled(task: Path) -> Result:
    paths, labels = zip(*select_examples(task, count_half), strict=True)
    shuffled = list(zip(paths, np.random.default_rng(0).permutation(labels).tolist(), strict=True))
    report, evaluation = save_and_evaluate(task, shuffled, [f"{x},size=112" for x in ZOO])
    figures = {
        "estimate": report.ranking[0].accuracy,
        "pair estimate": report.pair.accuracy,
        "baseline estimate": report.baseline.accuracy,
        "test accuracy": evaluation.accuracy,
    }
    return {name: value - report.target.chance for name, value in figures.items()}


def measure_unlabeled(task: Path) -> Result:
    paths = [path for path, _ in select_examples(task, count_half)]
    rank = partial(depara.rank_models, [f"{x},size=112" for x in ZOO])
    return {
        "the task's images": rank(probe=paths).ranking[0].model,
        "the built-in photographs": rank().ranking[0].model,
    }


def find_largest_size(model: str, budget: Budget) -> int:
    """Find the largest of ``FIXED_SIZES`` at which all of ``model`` fits, without a head."""

    def is_over_budget(size: int) -> bool:
        spec = depara.model_spec(f"{model},size={size}")
        metadata = infer_metadata(spec)
        layer = metadata.layers[metadata.candidates[-1]]
        latency_ms = measure_onnx_latency(spec) if budget.latency_ms else 0
        return bool(budget.describe_excess(layer.parameters, layer.macs, latency_ms))

    return FIXED_SIZES[bisect(FIXED_SIZES, False, lo=1, key=is_over_budget) - 1]


def measure_budget(task: Path, name: str) -> Result:
    examples = select_examples(task, lambda *_: 200)
    report, evaluation = save_and_evaluate(task, examples, (), **BUDGETS[name])
    oracle = Oracle.from_evaluation(task, examples, evaluation)
    best = report.ranking[0]
    budget = report.settings.budget
    sizes = load_or_compute(
        f"transfer/sizes, {name}", lambda: {x: find_largest_size(x, budget) for x in SMALL_MODELS}
    )
    costs = best.parameters, best.macs, report.out.latency_ms or 0
    return {
        "winner": f"{best.model} at {best.layer}",
        "accuracy": evaluation.accuracy,
        "costs": costs,
        "is_within_budget": not budget.describe_excess(*costs),
        "sizes": sizes,
        "fixed": {
            model: oracle.measure_logistic_regression(f"{model},size={size}")
            for model, size in sizes.items()
        },
    }


RANKING_PARTS = {
    "half": (112, count_half),
    "few": (112, count_few),
    "all": (112, lambda image_count, _: image_count),
    "half-224": (224, count_half),
}
PARTS: dict[str, Callable[[Path], Result]] = {
    **{
        name: partial(measure_ranking, size=size, count=count)
        for name, (size, count) in RANKING_PARTS.items()
    },
    "few-2": partial(measure_ranking, size=112, count=count_few, sample_index=1),
    "few-3": partial(measure_ranking, size=112, count=count_few, sample_index=2),
    **{
        f"{name}-regret": partial(measure_heads, size=size, count=count)
        for name, (size, count) in RANKING_PARTS.items()
    },
    "macs": partial(measure_budget, name="100M MACs"),
    "shuffled": measure_shuffled,
    "unlabeled": measure_unlabeled,
    "latency": partial(measure_budget, name="5M parameters, 10 ms"),
}


def run_part(part: str, task: Path) -> Result:
    return {"part": part, "task": task.name, "result": PARTS[part](task)}


def format_points(values: Iterable[float]) -> str:
    """Format the mean over tasks, in points, with its 95% interval."""
    points = 100 * np.array(list(values))
    margin = t.ppf(0.975, len(points) - 1) * sem(points) if len(points) > 1 else np.nan
    return f"{points.mean():+.1f} ± {margin:.1f}"


def compute_regret(run: Result, prior_factor: float) -> float:
    """Compute the regret of the pick with the prior term scaled by ``prior_factor``."""
    scores = {name: x + prior_factor * prior for name, (x, prior) in run["finalists"].items()}
    return max(run["heads"].values()) - run["heads"][max(scores, key=scores.get)]


def select_without_task[Choice](
    runs: Sequence[Result], choices: Iterable[Choice], loss: Callable[[Result, Choice], float]
) -> list[float]:
    """Return each run's loss under the choice that is best on the other runs."""
    losses = np.array([[loss(run, choice) for run in runs] for choice in choices])
    selected = (losses.sum(axis=1, keepdims=True) - losses).argmin(axis=0)
    return losses[selected, np.arange(len(runs))].tolist()


def summarize_ranking(samples: Sequence[dict[str, Result]]) -> dict[str, object]:
    """Summarize one or more training samples, each with its results by task."""
    runs = [run for by_task in samples for run in by_task.values()]

    def compute_differences(first: str, second: str) -> list[float]:
        """Return each task's mean difference over its samples."""
        differences = defaultdict(list)
        for by_task in samples:
            for task, run in by_task.items():
                differences[task].append(run[first] - run[second])
        return [np.mean(values) for values in differences.values()]

    gains = compute_differences("accuracy", "baseline")
    errors = [run["estimate"] - run["accuracy"] for run in runs]
    covered = sum(run["interval"][0] <= run["accuracy"] <= run["interval"][1] for run in runs)
    return {
        "tasks": len(gains),
        "runs": len(runs),
        "training images": round(np.mean([run["images"] for run in runs])),
        "DINOv2-S with logistic regression": f"{np.mean([run['baseline'] for run in runs]):.1%}",
        "gain of one backbone": format_points(gains),
        "gain of two backbones": format_points(compute_differences("pair_accuracy", "baseline"))
        if all(run["pair_accuracy"] for run in runs)
        else "",
        "gain on the worst task": f"{100 * min(gains):+.1f}",
        "gain over the same head on DINOv2-S": format_points(
            compute_differences("accuracy", "dinov2_head")
        ),
        "bias of the estimate": format_points(compute_differences("estimate", "accuracy")),
        "absolute error of the estimate": f"{100 * np.mean(np.abs(errors)):.1f}",
        "intervals that cover the test accuracy": f"{covered} of {len(runs)}",
    }


def summarize_regret(rankings: dict[str, Result], heads: dict[str, Result]) -> dict[str, object]:
    runs = [rankings[task] | {"heads": heads[task]} for task in rankings.keys() & heads.keys()]
    regrets = select_without_task(runs, PRIOR_FACTORS, compute_regret)
    return {
        "tasks": len(runs),
        "with the prior": format_points(compute_regret(run, 1) for run in runs),
        "without it": format_points(compute_regret(run, 0) for run in runs),
        "with its weight chosen on the other tasks": format_points(regrets),
    }


def summarize_budget(runs: Sequence[Result]) -> dict[str, object]:
    fixed = max(SMALL_MODELS, key=lambda model: sum(run["fixed"][model] for run in runs))
    return {
        "tasks": len(runs),
        "best fixed model, in hindsight": fixed,
        "with logistic regression": f"{np.mean([x['fixed'][fixed] for x in runs]):.1%}",
        "gain": format_points(run["accuracy"] - run["fixed"][fixed] for run in runs),
        "saved classifiers within the budget": sum(run["is_within_budget"] for run in runs),
    }


def summarize_unlabeled(picks: dict[str, Result], half: dict[str, Result]) -> dict[str, object]:
    """Compare the first pick with the candidate that is best on the other tasks."""
    tasks = sorted(picks.keys() & half.keys())
    heads = [half[task] for task in tasks]
    reference = next(name for name in heads[0] if DINOV2 in name)
    candidates = [name for name in heads[0] if name != reference]
    fixed = np.negative(select_without_task(heads, candidates, lambda x, name: -x[name]))
    accuracies = {
        f"first pick on {probe}": [half[task][picks[task][probe]] for task in tasks]
        for probe in picks[tasks[0]]
    }
    accuracies["the reference encoder"] = [x[reference] for x in heads]
    return {name: format_points(values - fixed) for name, values in accuracies.items()}


def print_tables(results: dict[str, dict[str, Result]]) -> None:
    def print_columns(title: str, columns: dict[str, dict[str, object]]) -> None:
        if columns:
            names = next(iter(columns.values()))
            rows = [[name, *(column[name] for column in columns.values())] for name in names]
            print_table(title, ["", *columns], rows)

    runs = {part: list(by_task.values()) for part, by_task in results.items()}
    print_columns(
        "Points of balanced accuracy on test/, mean over tasks",
        {
            part: summarize_ranking(
                [results[name] for name in (part, f"{part}-2", f"{part}-3") if name in results]
            )
            for part in RANKING_PARTS
            if part in results
        },
    )
    print_columns(
        "Regret against the best model on test/, in points",
        {
            part: summarize_regret(results[part], results[f"{part}-regret"])
            for part in RANKING_PARTS
            if results.keys() >= {part, f"{part}-regret"}
        },
    )
    print_columns(
        "Under a budget, on 200 images",
        {part: summarize_budget(runs[part]) for part in ("macs", "latency") if part in runs},
    )
    if "shuffled" in runs:
        shuffled = runs["shuffled"]
        summary = {name: format_points(run[name] for run in shuffled) for name in shuffled[0]}
        print_columns("Shuffled labels", {"points above chance": summary})
    if results.keys() >= {"unlabeled", "half-regret"}:
        summary = summarize_unlabeled(results["unlabeled"], results["half-regret"])
        print_columns("Without labels", {"points over the best fixed candidate": summary})


def read_results(path: Path) -> dict[str, dict[str, Result]]:
    """Read the results, by part and then by task."""
    results: dict[str, dict[str, Result]] = defaultdict(dict)
    for line in map(json.loads, path.read_text().splitlines()):
        results[line["part"]][line["task"]] = line["result"]
    return dict(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--tasks", help="comma-separated; the default is all")
    parser.add_argument("--results", type=Path, default=get_results_directory() / "transfer.jsonl")
    parser.add_argument("--print-only", action="store_true", help="run nothing")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.touch()
    results = read_results(arguments.results)
    tasks = sorted(path for path in arguments.data.iterdir() if path.is_dir())
    if arguments.tasks:
        tasks = [arguments.data / name for name in arguments.tasks.split(",")]
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        futures = {
            pool.submit(run_part, part, task): f"{part} on {task.name}"
            for part in arguments.parts or PARTS
            for task in tasks
            if task.name not in results.get(part, {}) and not arguments.print_only
        }
        for future in as_completed(futures):
            if future.exception():
                print(f"Failed: {futures[future]}: {future.exception()!r}", flush=True)
                continue
            with arguments.results.open("a") as file:
                print(json.dumps(future.result()), file=file)
    print_tables(read_results(arguments.results))


if __name__ == "__main__":
    main()
