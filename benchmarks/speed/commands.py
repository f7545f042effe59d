"""Time every command and function on a small input and on one ten times as large.

Usage: python -m benchmarks.speed.commands DATA, where DATA has class directories with at least
4,000 JPEGs. The models are small, so that depara's own overhead shows. Run nothing else meanwhile.
"""

import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.common import WORK, describe_hardware, load_or_compute, print_table
from benchmarks.speed.harness import measure_command, measure_process, write_table
from depara.options.base import to_flag

MODEL = "mobilenetv3_small_100.lamb_in1k,size=64"
OTHER_MODEL = "resnet18.a1_in1k,size=32"
OUTPUT_DIRECTORY = WORK / "commands"
IMAGE_COUNTS = (200, 2000)
_FUNCTION_NAMES = {"inspect": "inspect_data", "layers": "list_layers"}


@dataclass(frozen=True)
class Case:
    """One job, which runs as a command and as the Python function of the same name."""

    command: str
    arguments: tuple = ()
    options: dict = field(default_factory=dict)

    def to_command_line(self) -> list[object]:
        words = [self.command]
        for argument in self.arguments:
            words += argument if isinstance(argument, list) else [argument]
        for key, value in self.options.items():
            words += [to_flag(key)] if value is True else [to_flag(key), value]
        return words

    def to_python(self) -> str:
        name = _FUNCTION_NAMES.get(self.command, self.command.replace("-", "_"))
        return f"depara.{name}(*{self.arguments!r}, **{self.options!r})"


def build_cases(data_directory: Path, image_count: int) -> list[Case]:
    """Build the cases in execution order: later ones read the outputs of earlier ones."""
    table = str(write_table(data_directory, image_count))
    other_table = str(write_table(data_directory, image_count, offset=image_count))
    output = str(OUTPUT_DIRECTORY / str(image_count))
    models = [MODEL, OTHER_MODEL]
    fit_options = {"model": MODEL, "data": table, "overwrite": True}
    return [
        Case("inspect", (table,)),
        Case("rank-models", (models,), {"target_data": table, "out": output, "overwrite": True}),
        Case("select-layer", (), {"model": MODEL, "target_data": table, "images": image_count}),
        Case("similarity", (models,), {"probe": table, "images": image_count}),
        Case("few-shot", (), fit_options | {"out": f"{output}-few-shot"}),
        Case("train", (), fit_options | {"out": f"{output}-train", "epochs": 1}),
        Case("predict", (output, table)),
        Case("evaluate", (output,), {"data": other_table}),
        Case("export", (), {"model": output, "out": f"{output}.onnx", "overwrite": True}),
    ]


def measure_case(case: Case) -> list[dict]:
    """Time the command as a whole process, and the function once torch and timm are imported."""
    program = (
        "import time, timm, depara\nstart_time = time.perf_counter()\n"
        f"{case.to_python()}\nprint(time.perf_counter() - start_time)"
    )
    command = measure_command(*case.to_command_line())
    call = measure_process("-c", program)
    return [command, call | {"seconds": float(call["output"])}]


def main(data_directory: str) -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    rows: dict[str, list[str]] = {}
    for image_count in IMAGE_COUNTS:
        for case in build_cases(Path(data_directory), image_count):
            name = f"speed/commands/{case.command}-{image_count}"
            runs = load_or_compute(name, partial(measure_case, case))
            seconds = " / ".join(f"{run['seconds']:.1f}" for run in runs)
            peak = f"{max(run['gigabytes'] for run in runs):.1f}"
            rows.setdefault(case.command, [case.command]).extend([seconds, peak])
    header = [
        title
        for count in IMAGE_COUNTS
        for title in (f"{count:,} images: command / function, s", "peak GB")
    ]
    print_table(describe_hardware(), ["job", *header], list(rows.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
