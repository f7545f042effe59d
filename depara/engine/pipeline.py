"""The extraction pipeline: read a job's cached rows, and compute the rest on an executor."""

import gc
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from depara.core.cache import Cache, compute_key
from depara.core.model_metadata import ModelMetadata
from depara.core.model_spec import ModelSpec
from depara.core.records import get_versions
from depara.engine.cache import (
    COMPUTATION_VERSION,
    ModelCache,
    PartialResult,
    compute_model_key,
)
from depara.engine.executors import Executor, ModelPrefetcher, open_executor
from depara.engine.hardware import Hardware
from depara.engine.requests import ExtractionResult, Job, ModelHandle, Request
from depara.errors import ModelError, prefix_model_errors
from depara.options.base import PrecisionChoice
from depara.options.common import ClusterOptions
from depara.storage.directories import find_manifest, warn_if_unfinished

if TYPE_CHECKING:
    from depara.models.traced_model import TracedModel


class Engine:
    """The entry point through which every command extracts features and maps, and trains."""

    def __init__(self, options: ClusterOptions, executor: Executor, cache: Cache | None) -> None:
        self.executor = executor
        self.cache = cache
        self.device = str(options.device)
        self.progress = options.progress
        self.precision = options.precision
        machine = options.ray, platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")
        self._device_key = compute_key(self.device, machine, get_versions())
        self._validated: dict[ModelSpec, ModelHandle] = {}
        self.prefetcher = ModelPrefetcher(partial(_load_model, cache=cache))

    @cached_property
    def hardware(self) -> Hardware:
        """The capabilities of :attr:`device`, as resolved where the executor runs tasks."""
        self.prefetcher.wait_for_imports()
        from depara.engine.devices import inspect_hardware

        hardware = self.executor.start(inspect_hardware, self.device)()
        if self.cache:
            hardware_json = np.array(hardware.model_dump_json())
            self.cache.save_entry(
                self.cache.get_entry_path(self._device_key), {"hardware": hardware_json}
            )
        return hardware

    def validate_job(self, job: Job) -> ModelMetadata:
        """Validate the job's model and layers, and return the model's metadata.

        A model that this loads is reused when the job runs.

        Raises:
            ModelError: If the model or one of the selected layers is unusable.
        """
        with prefix_model_errors(str(job.spec.strip_layer_and_name())):
            handle = self._resolve_model(job.spec, ModelHandle())
            metadata = handle.store.load_metadata() if handle.store else None
            metadata = metadata or self._ensure_loaded(job.spec, handle).metadata
            job.resolve_layers(metadata)
            self._validated[job.spec] = handle
            return metadata

    def infer_metadata(self, spec: ModelSpec) -> ModelMetadata:
        """Return a model's layers and costs, without downloading its weights.

        The result is cached for the architectures of timm and torchvision.
        """
        store = None
        if spec.source in ("timm", "torchvision"):
            architecture = replace(spec, revision=None)  # resolving it would download the weights
            store = self._open_store(
                lambda: compute_key("inferred", compute_model_key(architecture))
            )
        metadata = store.load_metadata() if store else None
        if metadata is None:
            from depara.models.loading import infer_metadata

            metadata = infer_metadata(spec)
            if store:
                store.save_metadata(metadata)
        return metadata

    def prefetch(self, spec: ModelSpec) -> None:
        """Load the model ``spec``, which is needed next, in a background thread.

        If the cache knows the model, loading waits until some job has missed the cache, so that a
        fully cached run never imports torch.
        """
        if self.executor.is_remote or not spec.is_thread_safe:
            return
        store = self._open_store(partial(compute_model_key, spec))
        self.prefetcher.schedule(spec, is_required=not (store and store.load_metadata()))

    def extract_all(self, jobs: Iterable[Job]) -> Iterator[ExtractionResult | ModelError]:
        """Lazily yield each job's result, or its model's error, in the order of ``jobs``."""
        started: deque[Callable[[], ExtractionResult] | ModelError] = deque()
        for job in jobs:
            try:
                started.append(self._start_job(job))
            except ModelError as error:
                started.append(error)
            if len(started) > self.executor.lookahead:
                yield _wait_for_outcome(started.popleft())
        while started:
            yield _wait_for_outcome(started.popleft())

    def extract(self, job: Job) -> ExtractionResult:
        """Run one job, computing only the rows that are not cached."""
        return self._start_job(job)()

    def extract_required(self, job: Job, role: str = "") -> ExtractionResult:
        """Run a job whose failure ends the command.

        Args:
            job: The model, layers and requests.
            role: A prefix for the model's name in error messages, such as ``"The target "``.
        """
        with prefix_model_errors(f"{role}{job.spec.strip_layer_and_name()}"):
            return self.extract(job)

    def _start_job(self, job: Job) -> Callable[[], ExtractionResult]:
        """Start computing the job's uncached rows, and return a function that waits for them."""
        handle = job.model or ModelHandle()
        store = self._resolve_model(job.spec, handle).store
        partial_results = {r: PartialResult(r) for r in job.requests}
        precision = self.precision
        metadata = store.load_metadata() if store else None
        if store and metadata:
            layers = job.resolve_layers(metadata)
            hardware = self._get_last_hardware()
            if not (layers and job.requests):
                return lambda: ExtractionResult(metadata, hardware.device, layers, {})
            partial_results, precision = self._load_cached_rows(job, store, metadata, hardware)
            if precision != "auto" and not any(
                partial_result.missing_rows for partial_result in partial_results.values()
            ):
                cached = ExtractionResult(metadata, hardware.device, layers, {}, precision)
                return lambda: _merge_results(cached, partial_results)
            if hardware != self.hardware:
                partial_results, precision = self._load_cached_rows(
                    job, store, metadata, self.hardware
                )

        job.deadline.check()
        # A worker loads published weights by name, but may not see this file system.
        if job.spec.checkpoint or job.spec.local_directory or not self.executor.is_remote:
            self._ensure_loaded(job.spec, handle)
        self.prefetcher.activate()
        from depara.engine.extraction import ExtractionTask, run_extraction

        for earlier_request, values in job.precomputed.items():
            for request in (r for r in partial_results if r.key == earlier_request.key):
                partial_results[request].fill_matching_rows(earlier_request.row_keys, values)
        pending: dict[Request, PartialResult] = {}
        for request, partial_result in partial_results.items():
            if not partial_result.values:  # selecting all rows would copy and hash its arrays again
                pending[request] = partial_result
            elif partial_result.missing_rows:
                pending[request.select_rows(partial_result.missing_rows)] = partial_result
        job = replace(
            job,
            spec=replace(job.spec, module=None),
            requests=tuple(pending),
            precomputed={},
            model=None,
        )
        dependencies = {
            r.dependency: partial_results[r.dependency] for r in pending if r.dependency
        }
        hardware = self.hardware
        wait_for_result = self.executor.start(
            run_extraction, ExtractionTask(job, self.device, precision, handle, dependencies)
        )

        def finish_job() -> ExtractionResult:
            computed = wait_for_result()
            if store:
                if precision == "auto" and computed.precision:
                    store.save_auto_precision(hardware, computed.precision)
                store.save_features(computed)
            for request, values in computed.values.items():
                pending[request].fill_rows(pending[request].missing_rows, values)
            return _merge_results(computed, partial_results)

        return finish_job

    def _load_cached_rows(
        self, job: Job, store: ModelCache, metadata: ModelMetadata, hardware: Hardware
    ) -> tuple[dict[Request, PartialResult], PrecisionChoice]:
        """Return the cached rows of each request, and the precision to compute the others in."""
        precision = hardware.resolve_inference_precision(self.precision, metadata)
        layers = job.resolve_layers(metadata)
        if precision == "auto":
            precision = store.load_auto_precision(hardware)
        partial_results = {
            r: store.load_features(r, layers, hardware.device, precision) for r in job.requests
        }
        return partial_results, precision

    def _get_last_hardware(self) -> Hardware:
        """Return the hardware of this machine's latest extraction, which avoids importing torch."""
        arrays = self.cache and self.cache.load_entry(
            self.cache.get_entry_path(self._device_key), ["hardware"]
        )
        return Hardware.model_validate_json(str(arrays["hardware"])) if arrays else self.hardware

    def _resolve_model(self, spec: ModelSpec, handle: ModelHandle) -> ModelHandle:
        """Look up the model's cache for ``handle``. User code is loaded, to compute its key."""
        if handle.is_resolved:
            return handle
        self.progress(f"{spec.name or spec.model}: loading", 0, 0)
        if spec in self._validated:
            validated = self._validated.pop(spec)
            handle.store = validated.store
            handle.model = validated.model
        elif spec.is_user_code:
            handle.model = self.prefetcher.get_model(spec)
            handle.store = self._open_store(handle.model.compute_fingerprint)
        else:
            handle.store = self._open_store(partial(compute_model_key, spec))
        if directory := spec.run_directory:  # a fully cached job does not load it
            warn_if_unfinished(directory, find_manifest(directory))
        handle.is_resolved = True
        return handle

    def _ensure_loaded(self, spec: ModelSpec, handle: ModelHandle) -> TracedModel:
        """Return the model of ``handle``, loading it if necessary."""
        if handle.model is None:
            handle.model = self.prefetcher.get_model(spec)
            if handle.store != self._open_store(partial(compute_model_key, spec)):
                raise ModelError("The model's files changed during loading. Run the command again.")
        return handle.model

    def _open_store(self, get_model_key: Callable[[], str]) -> ModelCache | None:
        if self.cache is None:
            return None
        return ModelCache(
            self.cache, compute_key(COMPUTATION_VERSION, get_versions(), get_model_key())
        )


@contextmanager
def open_engine(options: ClusterOptions, *, cache: bool) -> Iterator[Engine]:
    """Yield an engine for the device and cluster in ``options``, and trim its cache on exit.

    Args:
        options: The device, precision, Ray address and progress callback.
        cache: Whether to read and write the disk cache.
    """
    disk_cache = Cache.from_environment() if cache else None
    try:
        with open_executor(options) as executor:
            engine = Engine(options, executor, disk_cache)
            with closing(engine.prefetcher):
                yield engine
    finally:
        if disk_cache:
            disk_cache.trim_to_limit()


def _load_model(spec: ModelSpec, cache: Cache | None) -> TracedModel:
    from depara.models.loading import load_model

    return load_model(spec, cache)


def _merge_results(
    result: ExtractionResult, partial_results: dict[Request, PartialResult]
) -> ExtractionResult:
    return replace(
        result,
        values={
            request: partial_result.values for request, partial_result in partial_results.items()
        },
    )


def _wait_for_outcome(
    started: Callable[[], ExtractionResult] | ModelError,
) -> ExtractionResult | ModelError:
    return started if isinstance(started, ModelError) else capture_model_error(started)


def capture_model_error[Result](function: Callable[[], Result]) -> Result | ModelError:
    """Call ``function``, and return its result or the ``ModelError`` that it raised.

    The error has no traceback, because the frames would keep the model on its device.
    """
    try:
        return function()
    except ModelError as error:
        failure = type(error)(*error.args)
    gc.collect()  # frames and their exceptions form reference cycles
    return failure
