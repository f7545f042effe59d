"""Time commands against plain loops, each as a whole process with a cold cache.

Run nothing else meanwhile. An interrupted run resumes.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.common import WORK, describe_hardware, load_or_compute, print_table
from benchmarks.speed.harness import generate_images, measure_command, measure_process, write_table
from depara import DownloadError, model_spec
from depara.models.catalog import load_bundled_catalog
from depara.models.downloads import start_download
from depara.ranking.zoo import DEFAULT_ZOO

BASELINES = Path(__file__).with_name("baselines.py")
OTHER_CANDIDATES = (
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
)
VGG = "vgg19,weights=random"
TARGET = "vit_small_patch14_dinov2,weights=random,size=224"

type Case = tuple[str, Sequence[object], Sequence[object]]
"""A name, the arguments of baselines.py, and those of the depara command."""


def is_available(model: str) -> bool:
    """Download the weights of ``model`` if necessary, and return whether that succeeded."""
    download = start_download(model_spec(model), load_bundled_catalog())
    try:
        if download:
            download.wait()
    except DownloadError as error:
        print(f"Skipped {model}: {error}")
        return False
    return True


def iter_cases(
    data_directory: Path, device: str, suffix: str, output_directory: str
) -> Iterator[Case]:
    """Yield the cases for ``device``. ``suffix`` is appended to each pretrained model's spec."""
    names = [spec.partition(",")[0] for spec in DEFAULT_ZOO if suffix or is_available(spec)]

    def make_ranking_case(name: str, sizes: list[int], image_count: int, *flags: object) -> Case:
        table = write_table(data_directory, image_count)
        specs = [f"{model},size={size}{suffix}" for model in names for size in sizes]
        command = "rank-models", *specs, "--target-data", table, *flags
        return name, ("extract_features", table, device, *specs), command

    if device == "cpu":
        for count in (200, 800):
            yield make_ranking_case(f"zoo, 32 px, {count} images", [32], count, "--images", count)
        float32 = "--precision", "float32"
        yield make_ranking_case("zoo, 224 px, 200 images", [224], 200, *float32)
        # A time limit that is never reached lets named models be eliminated early.
        names += [name for name in OTHER_CANDIDATES if suffix or is_available(name)]
        yield make_ranking_case(
            f"{3 * len(names)} candidates, with elimination",
            [112, 160, 224],
            200,
            *float32,
            "--time-limit",
            "9h",
        )
    else:
        yield make_ranking_case("zoo, 224 px, 1,000 images", [224], 1000, "--images", 1000)
    image_count = 1000 if device == "cuda" else 16
    table = write_table(data_directory, image_count)
    command = "select-layer", "--model", VGG, "--target", TARGET, "--preset", "paper"
    yield (
        f"paper's method, VGG-19, {image_count:,} images",
        ("score_layers", table, device, VGG, TARGET),
        (*command, "--probe", table, "--images", image_count),
    )
    table = write_table(data_directory, 1000)
    model = f"resnet18.a1_in1k,size={224 if device == 'cuda' else 64}{suffix}"
    epochs = 30 if device == "cuda" else 3
    command = "train", "--model", model, "--data", table, "--out", output_directory, "--overwrite"
    yield (
        f"train, ResNet-18, {epochs} epochs",
        ("train_model", table, device, model, epochs, 32),
        (*command, "--epochs", epochs, "--batch-size", 32),
    )
    yield (
        "predict, ResNet-18",
        ("predict_labels", table, device, model),
        ("predict", output_directory, table, "--csv", "-"),
    )
    if device == "cpu":
        onnx_file = f"{output_directory}.onnx"
        command = "export", "--model", f"{output_directory},layer=head", "--out", onnx_file
        yield "export, ResNet-18", ("export_model", table, device, model), (*command, "--overwrite")


def measure_case(
    baseline: Sequence[object], command: Sequence[object], device: str, repeat_count: int
) -> list[dict]:
    """Alternate the loop and the command, and return the run of median duration of each."""
    is_gpu = device == "cuda"
    device_flags = () if command[0] == "export" else ("--device", device)
    runs = [
        (
            measure_process(BASELINES, *baseline, gpu=is_gpu),
            measure_command(*command, *device_flags, gpu=is_gpu),
        )
        for _ in range(repeat_count)
    ]
    by_program = zip(*runs, strict=True)
    return [sorted(x, key=lambda run: run["seconds"])[repeat_count // 2] for x in by_program]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--data", type=Path, help="class directories with at least 1,000 JPEGs")
    parser.add_argument("--random-weights", action="store_true", help="download no model")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--repeats", type=int, default=1, help="the runs of each case")
    arguments = parser.parse_args()
    data_directory = arguments.data or generate_images(10, 100)
    suffix = ",weights=random" if arguments.random_weights else ""
    header = ["job", "plain loop, s", "depara, s", "ratio", "peak GB", "GPU busy: loop, depara"]
    rows = []
    output_directory = str(WORK / "speed-classifier")  # a resumed run predicts with it
    cases = iter_cases(data_directory, arguments.device, suffix, output_directory)
    for name, baseline, command in cases:
        if not any(part in name for part in arguments.only):
            continue
        runs = load_or_compute(
            f"speed/{arguments.device}-{data_directory.name}{suffix}-{arguments.repeats}/{name}",
            partial(measure_case, baseline, command, arguments.device, arguments.repeats),
        )
        loop_seconds, seconds = (run["seconds"] for run in runs)
        busy = ", ".join(f"{run['gpu_busy']:.0f}%" for run in runs if "gpu_busy" in run)
        figures = f"{loop_seconds:.1f}", f"{seconds:.1f}", f"{seconds / loop_seconds:.2f}"
        rows.append([name, *figures, f"{runs[1]['gigabytes']:.1f}", busy])
        print(*rows[-1], sep=" | ", flush=True)
    print_table(describe_hardware(), header, rows)


if __name__ == "__main__":
    main()
