"""Validate the options of ``rank-models`` and ``select-layer``, before any model is loaded."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import TIMEOUT_MAX

from depara.core.arguments import SECONDS
from depara.core.cache import compute_key
from depara.core.deadline import Deadline, start_daemon_task
from depara.core.files import expand_user
from depara.core.model_metadata import deduplicate_specs
from depara.core.model_spec import ModelSpec, model_spec, parse_spec
from depara.engine.pipeline import Engine
from depara.engine.requests import LayerSelection
from depara.engine.resize_config import resolve_resize_config
from depara.errors import DeparaError, UsageError
from depara.models.catalog import (
    Catalog,
    find_catalog_entry,
    get_architecture,
    load_bundled_catalog,
)
from depara.models.downloads import is_download_needed
from depara.options.base import Intent, LayerMode, Runtime, to_flag
from depara.options.common import MAX_IMAGES
from depara.options.ranking import RankingOptions, RankModelsOptions, SelectLayerOptions
from depara.ranking.budget import Budget
from depara.ranking.comparison import list_unlabeled_images, resolve_score, sample_probe
from depara.ranking.scheduler import estimate_prior_accuracy
from depara.ranking.zoo import (
    DEFAULT_ZOO,
    REFERENCE_ENCODER,
    ZOOS,
    load_installed_catalog,
    resolve_models,
)
from depara.scores.base import Probe, Score
from depara.storage.directories import ClassifierWriter, find_manifest
from depara.storage.manifests import Manifest, TrainManifest
from depara.tasks import TASKS
from depara.tasks.splits import read_labeled_dataset, read_unlabeled_dataset, select_training_images
from depara_probes import DatasetIndex, ResizeConfig

CLASSIFIER_INTENTS = ("few-shot", "finetune")
"""The intents that rank whole classifiers. The others rank single layers."""
MIN_LISTING_TIMEOUT_SECONDS = 28
"""What a time limit of 30 s leaves. Under a shorter one, a late result is better than none."""
_DECODING_TIME_FRACTION = 0.25
_MIN_DECODED_IMAGES = 50  # whatever the time limit


def compute_resume_key(dataset: DatasetIndex) -> str:
    """Hash the names, labels and splits of ``dataset``, which identify a command's data."""
    return compute_key(sorted(repr((x.name, x.label, x.split)) for x in dataset.entries))


def find_resumable_output(directory: Path, dataset: DatasetIndex) -> Manifest | None:
    """Return the manifest in ``directory``, if a command on ``dataset`` left it unfinished.

    It is either the frozen winner or a training run. Earlier formats do not record the command, so
    any of their unfinished runs is returned.
    """
    manifest = find_manifest(directory)
    if not manifest or manifest.is_finished:
        return None
    is_same_command = manifest.resume_key == compute_resume_key(dataset)
    return manifest if is_same_command or manifest.has_earlier_format else None


def _is_run_of_other_model(manifest: Manifest, specs: Sequence[ModelSpec]) -> bool:
    """Return whether ``manifest`` trains an architecture that ``specs`` lack, by timm's names."""
    if not (isinstance(manifest, TrainManifest) and manifest.model):
        return False
    if any(spec.source != "timm" for spec in specs):
        return False
    architecture = get_architecture(parse_spec(manifest.model).model)
    return all(get_architecture(spec.model) != architecture for spec in specs)


def open_finetune_writer(
    options: RankModelsOptions, specs: Iterable[ModelSpec], dataset: DatasetIndex
) -> ClassifierWriter:
    """Validate ``options.out`` against every candidate in ``specs``, and return its writer."""
    assert options.out is not None
    directory = expand_user(options.out)
    specs = list(specs)
    manifest = find_resumable_output(directory, dataset)
    if manifest and not options.overwrite and _is_run_of_other_model(manifest, specs):
        raise DeparaError(
            f"{options.out} holds an unfinished run of {manifest.model}, which is no candidate. "
            "Repeat its command to resume it, or give another --out, or --overwrite."
        )
    overwrite = options.overwrite or manifest is not None
    writers = [ClassifierWriter(directory, spec, overwrite=overwrite) for spec in specs]
    return writers[0]


@dataclass(frozen=True, kw_only=True)
class RankingPlan:
    """The candidates, target, images and limits of a ranking."""

    options: RankingOptions
    models: Mapping[ModelSpec, bool]
    """Maps each model to whether it may be pruned."""
    zoo_members: Collection[ModelSpec]
    """The models of a built-in zoo, which are skipped if they cannot be downloaded."""
    catalog: Catalog
    layer_mode: LayerMode
    layer_choice: LayerSelection
    method: str
    score: Score
    intent: Intent | None
    """None unless the method is ridge."""
    target: ModelSpec | None
    dataset: DatasetIndex
    resize_config: ResizeConfig
    budget: Budget
    runtime: Runtime | None
    deadline: Deadline
    start_time: float
    """The value of ``time.perf_counter()`` at the start of the run."""
    is_exhaustive: bool = False
    """Whether every model is scored on all the images."""
    backbone_count: int = 1
    writer: ClassifierWriter | None = None
    """The writer of ``--out``."""
    unlabeled_index: DatasetIndex | None = None
    """The images of ``--probe`` for distillation, which a labeled ranking does not read."""

    @property
    def is_single_model(self) -> bool:
        """True for ``select-layer``: the model keeps its input size, and may be the target."""
        return isinstance(self.options, SelectLayerOptions)

    @property
    def ranks_classifiers(self) -> bool:
        """Whether each model is scored under the multi-layer head, instead of layer by layer."""
        return self.intent in CLASSIFIER_INTENTS

    @property
    def max_image_count(self) -> int:
        """The sample size. Unless ``--images`` fixes it, tied classifiers use all the images."""
        is_fixed = "images" in self.options.explicit_options or not self.ranks_classifiers
        return self.options.images if is_fixed else MAX_IMAGES

    def get_prior(self, spec: ModelSpec, budget: Budget) -> float:
        """Return the prior accuracy of ``spec`` under ``budget``; infinite if it has none."""
        return estimate_prior_accuracy(spec, find_catalog_entry(spec, self.catalog), budget)

    def prefetch_first_models(self, engine: Engine) -> None:
        """Start loading the models that are needed first, so that this overlaps with decoding."""
        specs = []
        is_ordered = not (self.budget or self.deadline.is_set or any(self.models.values()))
        if is_ordered and (self.dataset.task or self.is_single_model):
            specs.append(next(iter(self.models)))
        if not self.dataset.task:
            specs.append(self.target or parse_spec(REFERENCE_ENCODER))
        for spec in specs:
            if not is_download_needed(spec, self.catalog):
                engine.prefetch(spec)

    def sample_images(self) -> tuple[Probe, bool]:
        """Decode the images to rank on, which exclude the held-out split.

        Returns:
            The images, and whether the deadline stopped the decoding early.
        """
        deadline = self.deadline.allocate_fraction(_DECODING_TIME_FRACTION)
        probe = sample_probe(
            self.dataset,
            self.resize_config,
            self.options,
            specs=list(self.models),
            image_count=self.max_image_count,
            deadline=deadline,
            min_count=min(self.max_image_count, _MIN_DECODED_IMAGES),
        )
        sample = probe.sample
        available_count = len(select_training_images(self.dataset).entries) - len(sample.skipped)
        is_truncated = deadline.is_expired and len(sample) < min(
            self.max_image_count, available_count
        )
        if probe.labels and self.ranks_classifiers:
            # A saved regression head decodes its outputs with the scale of the training targets.
            task = probe.labels.task.fit_encoding(sample.entries)
            labels = replace(probe.labels, task=task, values=task.encode_sample(sample))
            probe = replace(probe, labels=labels)
        return probe, is_truncated


def plan_model_ranking(options: RankModelsOptions) -> RankingPlan:
    """Resolve the candidates of ``rank-models``, index its images, and validate ``--out``.

    Raises:
        UsageError: If options conflict.
    """
    start_time = time.perf_counter()
    deadline = Deadline.from_time_limit(SECONDS.parse("time_limit", options.time_limit))
    is_named_by_spec = resolve_models(options, has_time_limit=deadline.is_set)
    zoo_members = ZOOS.get(str(options.zoo), ()) if is_named_by_spec else DEFAULT_ZOO
    is_named_by_spec = is_named_by_spec or dict.fromkeys(deduplicate_specs(DEFAULT_ZOO), True)
    prunes_named_models = deadline.is_set and options.intent != "finetune"
    models = {
        spec: not options.exhaustive and (prunes_named_models or not is_named)
        for spec, is_named in is_named_by_spec.items()
    }
    layer_mode = options.layers or ("last" if options.preset else "best")
    layer_choice: LayerSelection = "last" if layer_mode == "last" else "candidates"
    plan = _plan_ranking(options, models, layer_mode, layer_choice, deadline, start_time)
    _check_output_options(options, plan)
    unlabeled_index = None
    if options.target_data is not None and options.probe is not None:
        unlabeled_index = _build_index_with_timeout(
            partial(read_unlabeled_dataset, options.probe, options), deadline
        )
    return replace(
        plan,
        zoo_members={parse_spec(name) for name in zoo_members},
        catalog=plan.catalog if all(is_named_by_spec.values()) else load_installed_catalog(),
        is_exhaustive=options.exhaustive,
        backbone_count=options.backbones,
        writer=_open_writer(options, plan),
        unlabeled_index=unlabeled_index,
    )


def plan_layer_ranking(options: SelectLayerOptions) -> RankingPlan:
    """Resolve the layers of ``select-layer``, and index its images.

    Raises:
        UsageError: If options conflict.
    """
    start_time = time.perf_counter()
    spec = model_spec(options.model)
    layers = options.layers
    if layers and spec.layer:
        raise UsageError("Name layers with --layer or with layer= in the model, not with both.")
    if options.intent in CLASSIFIER_INTENTS:
        raise UsageError(
            f"--intent {options.intent} compares whole models, with `depara rank-models`. "
            "For the layer to freeze up to, give --intent freeze."
        )
    layer_names = (layers,) if isinstance(layers, str) else tuple(layers)
    layer_choice: LayerSelection = layer_names or "candidates"
    return _plan_ranking(options, {spec: False}, "all", layer_choice, Deadline(), start_time)


def _plan_ranking(
    options: RankingOptions,
    models: Mapping[ModelSpec, bool],
    layer_mode: LayerMode,
    layer_choice: LayerSelection,
    deadline: Deadline,
    start_time: float,
) -> RankingPlan:
    """Validate the options that both commands share, and index the images."""
    budget = Budget.from_options(options, options.max_latency)
    method, score = resolve_score(options, has_labels=options.target_data is not None)
    _check_target_options(options, method, score, budget)
    if options.intent in CLASSIFIER_INTENTS and layer_mode != "best":
        raise UsageError(
            f"--intent {options.intent} ranks whole models, so it takes no --layers {layer_mode}."
        )
    runtime = _resolve_runtime(options, budget)
    target = None if options.target is None else model_spec(options.target)
    dataset = _build_index_with_timeout(
        partial(list_unlabeled_images, options)
        if options.target_data is None
        else partial(read_labeled_dataset, options.target_data, options, options.task),
        deadline,
    )
    intent = _resolve_intent(options, dataset, layer_mode) if method == "ridge" else None
    if dataset.task and intent != "linear":
        option = f"--intent {intent}" if intent else f"--method {method}"
        TASKS[dataset.task]().require_image_labels(option)
    return RankingPlan(
        options=options,
        models=models,
        zoo_members=(),
        catalog=load_bundled_catalog(),
        layer_mode=layer_mode,
        layer_choice=layer_choice,
        method=method,
        score=score,
        intent=intent,
        target=target,
        dataset=dataset,
        resize_config=resolve_resize_config(filter(None, [target, *models]), options, dataset),
        budget=budget,
        runtime=runtime,
        deadline=deadline,
        start_time=start_time,
    )


def _build_index_with_timeout(
    build_index: Callable[[], DatasetIndex], deadline: Deadline
) -> DatasetIndex:
    """Call ``build_index`` under ``deadline``.

    Raises:
        DeparaError: If ``deadline`` expires first. A partial index could lack classes, or misread
            the splits and groups, so it is never used.
    """
    if not deadline.is_set:
        return build_index()
    timeout = max(deadline.remaining_seconds, MIN_LISTING_TIMEOUT_SECONDS)
    task = start_daemon_task(build_index)
    if not wait([task], min(timeout, TIMEOUT_MAX)).done:
        raise DeparaError(
            f"Listing the images did not finish in {timeout:.0f} s. "
            "Increase --time-limit, or give a CSV that lists fewer images."
        )
    return task.result()


def _resolve_intent(
    options: RankingOptions, dataset: DatasetIndex, layer_mode: LayerMode
) -> Intent:
    """Return ``options.intent``, else few-shot unless the options ask for single layers."""
    if options.intent:
        return options.intent
    is_dense = bool(dataset.task and TASKS[dataset.task].is_dense)
    selects_layer_score = options.method is not None and "out" not in options.explicit_options
    return "linear" if is_dense or selects_layer_score or layer_mode != "best" else "few-shot"


def _resolve_runtime(options: RankingOptions, budget: Budget) -> Runtime | None:
    if budget.latency_ms:
        from depara.ranking.latency import resolve_runtime

        return resolve_runtime(options.runtime)
    if options.runtime != "auto":
        raise UsageError("--runtime has no effect without --max-latency.")
    return None


def _check_target_options(
    options: RankingOptions, method: str, score: Score, budget: Budget
) -> None:
    """Raise ``UsageError`` if targets conflict, or ``score`` does not support the target."""
    if options.target_data is not None:
        distills = options.intent == "finetune" and budget  # on the unlabeled images of --probe
        conflicts = options.explicit_options & ({"target"} if distills else {"target", "probe"})
        if conflicts == {"probe"} and options.intent == "finetune":
            raise UsageError(
                "With --target-data, --probe gives unlabeled images to a teacher, which needs a "
                "budget: --max-params, --max-macs or --max-latency."
            )
        if conflicts:
            raise UsageError(
                f"--target-data and {to_flag(min(conflicts))} exclude each other: "
                "the labeled images are both the target and the probe."
            )
        if score.required_target == "model":
            raise UsageError(f"--method {method} reads a target model. With labels, use ridge.")
    elif score.required_target == "labels":
        raise UsageError(f"--method {method} needs labeled images. Give --target-data.")
    elif options.task:
        raise UsageError("--task says how to read the labels of --target-data, which is not given.")


def _check_output_options(options: RankModelsOptions, plan: RankingPlan) -> None:
    """Raise ``UsageError`` if the ranking cannot give what ``--out`` or ``--backbones`` needs."""
    if options.out is not None and not plan.ranks_classifiers:
        raise UsageError(
            "--out saves a classifier, so it needs --target-data with image-level labels, "
            "and --intent few-shot or finetune."
        )
    if options.backbones == 1:
        return
    if options.out is None or plan.intent != "few-shot":
        raise UsageError("--backbones 2 saves a frozen pair: it needs --out and --intent few-shot.")
    if plan.budget:
        raise UsageError("--backbones 2 takes no budget. Under a budget, one backbone is saved.")
    if len(plan.models) < 2:
        raise UsageError("--backbones 2 needs at least 2 models, but 1 was given.")
    if any(spec.is_user_code for spec in plan.models):
        raise UsageError("--backbones 2 takes no py: models or modules, as a pair loads by name.")


def _open_writer(options: RankModelsOptions, plan: RankingPlan) -> ClassifierWriter | None:
    """Validate ``--out`` against every candidate, since any of them may win."""
    if options.out is None:
        return None
    if plan.intent == "finetune":
        return open_finetune_writer(options, list(plan.models), plan.dataset)
    writers = [ClassifierWriter(options.out, x, overwrite=options.overwrite) for x in plan.models]
    return writers[0]
