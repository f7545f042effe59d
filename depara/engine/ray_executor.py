"""An executor that runs tasks on a Ray cluster."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import ray

from depara.allocator import keep_freed_memory
from depara.errors import DeparaError, ModelError, UsageError, summarize_error
from depara.options.base import Progress, ignore_progress

_CORES_PER_TASK = 4
_MAX_RETRIES = 3


@dataclass(frozen=True)
class RayExecutor:
    """An executor that gives each task a few cores, and a GPU if the cluster has any."""

    remote: Any
    lookahead: int
    is_remote = True

    @classmethod
    def from_cluster(cls, device: str) -> RayExecutor:
        """Create an executor for ``device`` that is sized to the connected cluster."""
        if device.startswith("cuda:") and device != "cuda:0":
            raise UsageError(
                f"--device {device} cannot be used with --ray, which assigns one GPU to each task. "
                "Use --device cuda, and select GPUs with CUDA_VISIBLE_DEVICES."
            )
        ray_api: Any = ray
        nodes = [node["Resources"] for node in ray_api.nodes() if node["Alive"]]
        options, concurrency = compute_task_resources(nodes, device)
        remote = ray_api.remote(max_retries=_MAX_RETRIES, **options)(_run_on_worker)
        return cls(remote, lookahead=2 * concurrency)

    def start[Argument, Result](
        self, function: Callable[[Argument, Progress], Result], argument: Argument
    ) -> Callable[[], Result]:
        """Submit a task, and return a function that waits for it. Ray retries if a worker dies."""
        object_ref = self.remote.remote(function, argument)

        def wait_for_result() -> Result:
            try:
                outcome: Result | DeparaError = ray.get(object_ref)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                raise ModelError(f"The Ray task failed ({summarize_error(cause)}).") from error
            if isinstance(outcome, DeparaError):
                raise outcome
            return outcome

        return wait_for_result

    def share[Value](self, value: Value) -> Callable[[], Value]:
        """Put ``value`` in the object store once, and return a function that fetches it."""
        ray_api: Any = ray
        return partial(ray_api.get, ray_api.put(value))


def compute_task_resources(
    nodes: Sequence[Mapping[str, float]], device: str
) -> tuple[dict[str, int], int]:
    """Compute each task's Ray resource options, and the number of concurrent tasks.

    A task gets one thread for each of its cores.

    Args:
        nodes: The resources of each live node, as Ray reports them.
        device: The ``--device`` value. ``cpu`` ignores the GPUs.
    """
    gpu_nodes = [node for node in nodes if node.get("GPU", 0) >= 1 and device != "cpu"]
    if gpu_nodes:
        cores_per_task = min(int(node.get("CPU", 0) // node["GPU"]) for node in gpu_nodes)
        # max_calls=0 keeps a GPU worker alive between tasks, instead of importing torch for each.
        options = {"num_gpus": 1, "num_cpus": min(_CORES_PER_TASK, cores_per_task), "max_calls": 0}
        return options, sum(int(node["GPU"]) for node in gpu_nodes)
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    cores_per_task = min(_CORES_PER_TASK, *cores)
    return {"num_cpus": cores_per_task}, sum(cores) // cores_per_task


def _run_on_worker[Argument, Result](
    function: Callable[[Argument, Progress], Result], argument: Argument
) -> Result | DeparaError:
    keep_freed_memory()
    try:
        return function(argument, ignore_progress)
    except DeparaError as error:
        return error  # if raised, Ray would add a traceback to its message


@contextmanager
def patch_ray_to_loopback() -> Iterator[None]:
    """Patch Ray so that a cluster started in this context uses only the loopback interface.

    Ray binds to loopback only if multi-node clusters are disabled. Even with the dashboard and
    usage statistics off, it starts an API server that probes cloud metadata addresses, and it has
    no option to disable that.
    """
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def connect_to_ray(address: str, device: str) -> Iterator[RayExecutor]:
    """Connect to the cluster at ``address``, or start one for ``local``, and yield its executor.

    If Ray is already initialized, that connection is used and left open.
    """
    with ExitStack() as stack:
        if not ray.is_initialized():
            options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            if address == "local":
                stack.enter_context(patch_ray_to_loopback())
                options["include_dashboard"] = False
            stack.callback(ray.shutdown)
            try:
                ray.init(address, **options)
            except (OSError, RuntimeError, ValueError) as error:
                raise DeparaError(
                    f"Cannot connect to Ray at '{address}' ({summarize_error(error)}). "
                    "Set --ray to the head node's HOST:PORT, or 'local'."
                ) from error
        yield RayExecutor.from_cluster(device)
