"""Steps shared by commands that compare models: score choice, sampling, per-model results."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from depara.core.deadline import Deadline
from depara.core.files import check_writable, is_file, resolve_path, write_bytes
from depara.core.model_metadata import Lineage, get_model_label, merge_lineages
from depara.core.model_spec import RANDOM_WEIGHTS, ModelSpec
from depara.core.overwrite import require_replaceable
from depara.engine.pipeline import Engine
from depara.engine.requests import ExtractionResult, Job
from depara.errors import (
    DeparaError,
    DeparaWarning,
    ModelError,
    UsageError,
    format_suggestions,
    format_truncated_list,
)
from depara.models.provenance import read_checkpoint_lineage
from depara.options.base import get_declared_options, to_flag
from depara.options.common import MAX_IMAGES, MIN_IMAGES
from depara.options.ranking import MethodOptions, ProbeOptions
from depara.options.scoring import GraphOptions
from depara.reports.provenance import Failure, ModelInfo
from depara.scores import SCORES
from depara.scores.base import Custom, Probe, Score
from depara.scores.registry import create_score, get_score_parameters
from depara.storage.directories import read_manifest
from depara.tasks.base import TASKS
from depara.tasks.labels import Labels
from depara.tasks.splits import sample_training_images, select_training_images
from depara_probes import (
    DatasetIndex,
    ResizeConfig,
    format_probe_file,
    list_images,
)
from depara_probes.paths import is_test_split_path
from depara_probes.sampling import LEAKAGE_REMEDY

MIN_IMAGES_PER_CLASS = 2


def resolve_score(
    options: MethodOptions, *, has_labels: bool, has_target: bool = True
) -> tuple[str, Score]:
    """Return the name and an instance of the score that ``options`` select.

    Args:
        options: ``method`` and the options passed to the score.
        has_labels: Whether the images are labeled, which decides the default method.
        has_target: Whether there is a target to align graphs with.

    Raises:
        UsageError: If the method is unknown, or an explicit option has no effect on it.
    """
    graph_options = get_declared_options(GraphOptions)
    method = options.method
    explicit_options = options.explicit_options & {*graph_options, "intent"}
    if method is None:
        method = "ridge" if has_labels and explicit_options.isdisjoint(graph_options) else "depara"
    if isinstance(method, str):
        name = method.lower()
        if name not in SCORES:
            raise UsageError(
                f"There is no --method '{method}'.{format_suggestions(method, SCORES)}"
            )
        used_options = explicit_options.intersection(get_score_parameters(name))
        parameters = {key: getattr(options, key) for key in used_options}
        score = create_score(name, parameters, has_target=has_target)
    else:
        name = "custom"
        used_options = frozenset()
        score = method if isinstance(method, Score) else Custom(function=method)
    unused_options = explicit_options - used_options
    if unused_options:
        key = min(unused_options)
        remedy = "It needs --target-data and ridge" if key == "intent" else "Leave one of them out"
        raise UsageError(f"{to_flag(key)} has no effect on --method {name}. {remedy}.")
    return name, score


def list_unlabeled_images(options: ProbeOptions) -> DatasetIndex:
    """List the images of ``--probe``, or the built-in images if it is unset."""
    label_options = options.explicit_options & {
        "label_column",
        "group_column",
        "masks",
        "ignore_value",
    }
    if label_options:
        raise UsageError(f"{to_flag(min(label_options))} has no effect without labeled images.")
    dataset = list_images(
        options.probe, image_root=options.image_root, ignore_files=options.ignore_files
    )
    return replace(dataset, duplicates=options.duplicates or "auto")


def read_lineage(spec: ModelSpec) -> Lineage:
    """Read what depara trained the model ``spec`` on, without loading the model."""
    with suppress(DeparaError):  # loading the model reports the error
        if spec.run_directory and spec.weights != RANDOM_WEIGHTS:
            return read_manifest(spec.run_directory).lineage
    return read_checkpoint_lineage(spec.checkpoint) if spec.checkpoint else Lineage()


def sample_probe(
    dataset: DatasetIndex,
    resize_config: ResizeConfig,
    options: ProbeOptions,
    *,
    specs: Iterable[ModelSpec] = (),
    image_count: int | None = None,
    deadline: Deadline = Deadline(),  # noqa: B008 (it is frozen)
    min_count: int = 0,
) -> Probe:
    """Sample training images that no candidate was trained on, with at least two of each class.

    Args:
        dataset: The images to sample from. Its held-out split is never used.
        resize_config: How the sampled images are decoded and made square.
        options: The sample size and seed. If ``save_probe`` is set, the image list is written
            there.
        specs: The candidates. With labels, their training images and groups are not sampled.
        image_count: The sample size, in place of ``options.images``.
        deadline: Ends the sample early, once it has ``min_count`` images and two of each class.
        min_count: See ``deadline``.

    Raises:
        DeparaError: If there are too many classes, or too few images or groups.
    """
    output_path = options.save_probe
    if output_path is not None:
        check_writable(output_path)
    if dataset.task and is_test_split_path(dataset.origin):
        message = f"{dataset.origin} looks like a test split. Ranking on it biases test results."
        warnings.warn(message, DeparaWarning, stacklevel=2)
    dataset = select_training_images(dataset)
    task = TASKS[dataset.task].from_entries(dataset.entries) if dataset.task else None
    classes = task.classes if task and not task.is_dense else ()
    min_count = max(min_count, MIN_IMAGES, MIN_IMAGES_PER_CLASS * len(classes))
    image_count = max(image_count or options.images, MIN_IMAGES_PER_CLASS * len(classes))
    if image_count > MAX_IMAGES:
        raise DeparaError(
            f"{dataset.origin} has {len(classes)} classes, and the limit is "
            f"{MAX_IMAGES // MIN_IMAGES_PER_CLASS}. Rank on a subset of them."
        )
    lineages = {get_model_label(spec): read_lineage(spec) for spec in specs if task}
    trained_models = [label for label, lineage in lineages.items() if lineage.seen]
    sample = sample_training_images(
        dataset,
        image_count,
        seed=options.seed,
        resize_config=resize_config,
        exclude=merge_lineages(lineages.values()),
        deadline=deadline,
        min_count=min_count,
    )
    remedy = (
        f"The training images and groups of {format_truncated_list(trained_models)} are not "
        "counted. Rank on other images, or remove that candidate."
        if trained_models
        else "Add images, raise --images, or remove the class."
    )
    if len(sample) < MIN_IMAGES:
        raise DeparaError(
            f"{dataset.origin} has too few images: {len(sample)} distinct and readable, where at "
            f"least {MIN_IMAGES} are needed. "
            f"{remedy if trained_models else 'About 200 give a stable ranking.'}"
        )
    labels = Labels.from_sample(sample, task) if task else None
    if labels:
        labels.require_testable_images()
        labels.require_min_groups(MIN_IMAGES_PER_CLASS, remedy)
    probe = Probe(sample, dataset.origin, labels)
    if probe.jackknife.folds.max() == 0:
        raise DeparaError(
            f"{dataset.origin}: all images are in one group, so none can be held out. "
            f"{LEAKAGE_REMEDY}"
        )
    if output_path:
        # An image list has no marker of its origin, so only identical content is safe to replace.
        content = format_probe_file(sample, Path(output_path), dataset).encode()
        is_unchanged = (
            is_file(resolve_path(output_path)) and resolve_path(output_path).read_bytes() == content
        )
        require_replaceable(output_path, overwrite=options.overwrite or is_unchanged)
        write_bytes(Path(output_path), content)
    return probe


@dataclass
class ModelResults[Result]:
    """Each model's result and provenance, keyed by label, and the failures."""

    results: dict[str, Result] = field(default_factory=dict)
    specs: dict[str, ModelSpec] = field(default_factory=dict)
    models: dict[str, ModelInfo] = field(default_factory=dict)
    lineages: dict[str, Lineage] = field(default_factory=dict)
    failed: list[Failure] = field(default_factory=list)

    def add(
        self,
        spec: ModelSpec,
        extraction: ExtractionResult,
        probe: Probe,
        process: Callable[[str, ExtractionResult], Result],
    ) -> Result:
        """Store and return ``process(label, extraction)``, with the model's provenance.

        Raises:
            ModelError: If a different model already has the same label.
        """
        label = get_model_label(spec, extraction.metadata)
        info = ModelInfo.from_metadata(
            spec, extraction.metadata, extraction.device, extraction.precision, probe.sample
        )
        if self.models.get(label, info) != info:
            raise ModelError(f"Another model has the label '{label}'. Set a unique name=.")
        result = process(label, extraction)
        self.results[label] = result
        self.specs[label] = spec
        self.models[label] = info
        self.lineages[label] = extraction.metadata.lineage
        return result


@contextmanager
def record_model_failure(label: str, failed: list[Failure]) -> Iterator[None]:
    """Suppress a ``ModelError``, and append it to ``failed`` under the model's ``label``."""
    try:
        yield
    except ModelError as error:
        failed.append(Failure(model=label, reason=str(error)))


def process_models[Result](
    jobs: Sequence[Job],
    probe: Probe,
    engine: Engine,
    process: Callable[[str, ExtractionResult], Result],
) -> ModelResults[Result]:
    """Run ``jobs`` and apply ``process(label, extraction)`` to each result.

    Only one model's features are held in memory at a time.
    """
    model_results = ModelResults[Result]()
    for job, extraction in zip(jobs, engine.extract_all(jobs), strict=True):
        with record_model_failure(get_model_label(job.spec), model_results.failed):
            if isinstance(extraction, ModelError):
                raise extraction
            model_results.add(job.spec, extraction, probe, process)
    return model_results
