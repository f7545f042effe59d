"""Fine-tuning, distillation and grafting against the frozen classifier, through the public API.

    python -m benchmarks.finetune DATA [PART]... [--models NAME,...] [--tasks NAME,...] [--size PX]

DATA holds TASK/train/CLASS and TASK/test/CLASS. Each run appends a line to the results file, and is
not repeated. The PART `tables` only prints the results so far.
"""

import argparse
import json
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.stats import sem, t
from sklearn.metrics import balanced_accuracy_score

import depara
from benchmarks.common import get_results_directory, print_table

type Result = dict[str, Any]
type Examples = list[tuple[Path, str]]

MODELS = {
    "mobilenet": "mobilenetv3_large_100.ra_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "resnet": "resnet18.a1_in1k",
    "convnext": "convnext_atto.d2_in1k",
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
}
HELD_OUT_TASKS = ("brain-mri", "cifar100", "leaves", "solar-cells")
TUNING_TASKS = ("aerial", "birds", "sketches", "waste")
"""The default recipes were chosen on the training images of these tasks."""
BUDGETS = {
    "100M MACs": {"max_macs": "100M"},
    "5M parameters, 10 ms": {"max_params": "5M", "max_latency": "10ms"},
}
FEW_IMAGES = 100
LABELED_IMAGES = 200
MIN_IMAGES_PER_CLASS = 3
LOSS_THRESHOLD = 0.02


@dataclass(frozen=True)
class Case:
    """One measurement. Its fields identify its line in the results file."""

    part: str
    task: str
    models: str
    """Comma-separated keys of ``MODELS``."""
    size: int
    setting: str = ""

    @property
    def specs(self) -> list[str]:
        return [f"{MODELS[name]},size={self.size}" for name in self.models.split(",")]


def split_examples(task: Path, count: int | None) -> tuple[Examples, list[Path]]:
    """Select ``count`` training images in the classes' proportions, and return the others too."""
    generator = np.random.default_rng(0)
    by_class = [sorted(path.iterdir()) for path in sorted((task / "train").iterdir())]
    ranked = sorted(
        (rank >= MIN_IMAGES_PER_CLASS, rank / len(paths), path)
        for paths in by_class
        for rank, path in zip(generator.permutation(len(paths)), paths, strict=True)
    )
    paths = [path for *_, path in ranked]
    count = count or len(paths)
    return [(path, path.parent.name) for path in paths[:count]], paths[count:]


def summarize_run(report: Any) -> Result:
    """Return a training report's choice, and the test accuracy of each of its candidates."""
    accuracies = {candidate.name: candidate.accuracy for candidate in report.candidates}
    return {"kept": report.kept, "accuracy": report.accuracy, **accuracies}


def count_steps_per_epoch(report: Any) -> int:
    return round((report.images + report.unlabeled) / report.settings.recipe.batch_size)


def measure_training(case: Case, task: Path, directory: Path) -> Result:
    (model,) = case.specs
    examples, _ = split_examples(task, None if case.setting == "all" else int(case.setting))
    few_shot = depara.few_shot(model, examples, directory / "frozen", test=task / "test")
    report = depara.train(model, examples, directory / "tuned", test=task / "test")
    return {"few-shot": few_shot.accuracy, **summarize_run(report)}


def measure_distillation(case: Case, task: Path, directory: Path) -> Result:
    """Distill DINOv2-S into the model, and fine-tune that for as many steps without a teacher."""
    (model,) = case.specs
    examples, unlabeled = split_examples(task, LABELED_IMAGES)
    teacher = directory / "teacher"
    depara.few_shot(f"{MODELS['dinov2']},size={case.size}", examples, teacher)
    options = {"data": examples, "test": task / "test"}
    report = depara.train(model, out=directory / "a", teacher=teacher, probe=unlabeled, **options)
    batch_size = report.settings.recipe.batch_size
    step_count = count_steps_per_epoch(report) * report.settings.recipe.epochs
    epochs = round(step_count / round(report.images / batch_size))
    control = depara.train(
        model, out=directory / "b", epochs=epochs, batch_size=batch_size, **options
    )
    return {"equal steps": control.accuracy, **summarize_run(report)}


def measure_grafting(case: Case, task: Path, directory: Path) -> Result:
    """Compare two grafted networks with one that trains twice as long. Neither may stay frozen."""
    (model,) = case.specs
    options = {"data": split_examples(task, FEW_IMAGES)[0], "test": task / "test"}
    grafted = depara.train(model, out=directory / "a", graft=2, **options)
    epochs = 2 * grafted.settings.recipe.epochs
    longer = depara.train(model, out=directory / "b", epochs=epochs, **options)
    return {"grafted": summarize_run(grafted)["tuned"], "longer": summarize_run(longer)["tuned"]}


def compute_balanced_accuracy(evaluation: Any, paths: set[str]) -> float:
    """Compute the balanced accuracy of an evaluation report on the images at ``paths``."""
    rows = [x for x in evaluation.results if x.path in paths]
    return balanced_accuracy_score([x.label for x in rows], [x.predicted for x in rows])


def measure_ranking(case: Case, task: Path, directory: Path) -> Result:
    """Compare ``--intent finetune --out`` with the frozen ``--out``, under any budget.

    Under a budget, the default zoo is searched at every input size.
    """
    budget = BUDGETS.get(case.setting, {})
    models = () if budget else case.specs
    examples, unlabeled = split_examples(task, LABELED_IMAGES)
    options = {"target_data": examples, **budget}
    frozen_report = depara.rank_models(models, out=directory / "frozen", **options)
    if budget:
        options["probe"] = unlabeled
    report = depara.rank_models(models, intent="finetune", out=directory / "tuned", **options)
    frozen, tuned = (depara.evaluate(directory / x, task / "test") for x in ("frozen", "tuned"))
    # Each excludes the near-duplicates of its own training images, and a student has more of those.
    paths = {x.path for x in frozen.results} & {x.path for x in tuned.results}
    return {
        "frozen": compute_balanced_accuracy(frozen, paths),
        "accuracy": compute_balanced_accuracy(tuned, paths),
        "frozen estimate": frozen_report.ranking[0].accuracy,
        "estimate": report.ranking[0].accuracy,
        "kept": report.race.kept,
        "winner": f"{report.ranking[0].model} at {report.ranking[0].layer}",
    }


def measure_time_limit(case: Case, task: Path, directory: Path) -> Result:
    options = {"intent": "finetune", "time_limit": int(case.setting), "cache": False}
    start_time = time.perf_counter()
    report = depara.rank_models(case.specs, target_data=task / "train", out=directory, **options)
    output = report.race.out
    seconds = time.perf_counter() - start_time
    return {"seconds": seconds, "epochs": output.epochs, "is_finished": output.is_finished}


PARTS: dict[str, Callable[[Case, Path, Path], Result]] = {
    "train": measure_training,
    "distill": measure_distillation,
    "rank": measure_ranking,
    "budget": measure_ranking,
    "graft": measure_grafting,
    "limit": measure_time_limit,
}


def list_cases(part: str, tasks: Sequence[str], models: Sequence[str], size: int) -> Iterator[Case]:
    """Yield the cases of ``part``. Distillation and grafting use only the first of ``models``."""
    zoo = [",".join(models)]
    model_sets, settings = {
        "train": (models, ["all", str(FEW_IMAGES)]),
        "distill": (models[:1], [""]),
        "rank": (zoo, [""]),
        "budget": (["default zoo"], list(BUDGETS)),
        "graft": (models[:1], [""]),
        "limit": (zoo, ["30", "60"]),
    }[part]
    for model_set, setting, task in product(model_sets, settings, tasks):
        yield Case(part, task, model_set, size, setting)


def run_case(case: Case, data_directory: Path) -> Result:
    with TemporaryDirectory() as directory:
        result = PARTS[case.part](case, data_directory / case.task, Path(directory))
    return {"case": asdict(case), **result}


def format_gain(results: Sequence[Result], first: str, second: str) -> str:
    """Format the mean of ``first`` − ``second`` in points, with its 95% interval over tasks."""
    by_task = defaultdict(list)
    for result in results:
        by_task[result["case"]["task"]].append(100 * (result[first] - result[second]))
    means = [np.mean(gains) for gains in by_task.values()]
    margin = f" ± {t.ppf(0.975, len(means) - 1) * sem(means):.1f}" if len(means) > 1 else ""
    return f"{np.mean(means):+.1f}{margin}"


def count_losses(results: Sequence[Result], baseline: str) -> int:
    return sum(x["accuracy"] < x[baseline] - LOSS_THRESHOLD for x in results)


def count_kept(results: Sequence[Result], name: str) -> int:
    return sum(result["kept"] == name for result in results)


def compute_mean(results: Sequence[Result], key: str) -> str:
    return f"{100 * np.mean([result[key] for result in results]):.1f}"


def compute_overrun(result: Result) -> float:
    return result["seconds"] / int(result["case"]["setting"]) - 1


RANKING_COLUMNS = {
    "frozen --out": lambda x: compute_mean(x, "frozen"),
    "gain of --intent finetune": lambda x: format_gain(x, "accuracy", "frozen"),
    "over 2 points below": lambda x: count_losses(x, "frozen"),
    "bias of its estimate": lambda x: format_gain(x, "estimate", "accuracy"),
    "bias of the frozen estimate": lambda x: format_gain(x, "frozen estimate", "frozen"),
}
COLUMNS: dict[str, dict[str, Callable[[Sequence[Result]], object]]] = {
    "train": {
        "few-shot": lambda x: compute_mean(x, "few-shot"),
        "gain of train": lambda x: format_gain(x, "accuracy", "few-shot"),
        "over 2 points below": lambda x: count_losses(x, "few-shot"),
        "tuned was kept": lambda x: count_kept(x, "tuned"),
        "gain if always tuned": lambda x: format_gain(x, "tuned", "few-shot"),
    },
    "distill": {
        "frozen": lambda x: compute_mean(x, "frozen"),
        "gain over frozen": lambda x: format_gain(x, "accuracy", "frozen"),
        "over equal steps without a teacher": lambda x: format_gain(x, "accuracy", "equal steps"),
        "student was kept": lambda x: count_kept(x, "student"),
        "gain if always the student": lambda x: format_gain(x, "student", "frozen"),
    },
    "rank": RANKING_COLUMNS,
    "budget": RANKING_COLUMNS,
    "graft": {
        "twice the epochs": lambda x: compute_mean(x, "longer"),
        "gain of --graft 2": lambda x: format_gain(x, "grafted", "longer"),
    },
    "limit": {
        "largest overrun": lambda x: f"{max(map(compute_overrun, x)):+.0%}",
        "finished": lambda x: sum(result["is_finished"] for result in x),
        "mean epochs": lambda x: f"{np.mean([result['epochs'] for result in x]):.1f}",
    },
}


def print_tables(results: Iterable[Result]) -> None:
    """Print a table for each part, with the tuning tasks apart from the held-out ones."""
    groups: dict[str, dict[tuple, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        case = Case(**result["case"])
        tasks = "tuning" if case.task in TUNING_TASKS else "held-out"
        groups[case.part][tasks, case.size, case.setting, case.models].append(result)
        if case.part == "train":
            groups[case.part][tasks, case.size, case.setting, "(all models)"].append(result)
    for part, rows in groups.items():
        columns = COLUMNS[part]
        print_table(
            part,
            ["tasks", "px", "setting", "models", "runs", *columns],
            [
                [*key, len(group), *(format_cell(group) for format_cell in columns.values())]
                for key, group in sorted(rows.items())
            ],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, "tables"])
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--tasks", default=",".join(HELD_OUT_TASKS))
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--results", type=Path, default=get_results_directory() / "finetune.jsonl")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.touch()
    results = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    finished = {Case(**result["case"]) for result in results}
    cases = [
        case
        for part in arguments.parts or PARTS
        if part != "tables"
        for case in list_cases(
            part, arguments.tasks.split(","), arguments.models.split(","), arguments.size
        )
        if case not in finished
    ]
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        for future in as_completed([pool.submit(run_case, x, arguments.data) for x in cases]):
            results.append(future.result())
            with arguments.results.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    print_tables(results)


if __name__ == "__main__":
    main()
