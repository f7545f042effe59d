"""Where tasks run: in this process or on a Ray cluster, with the next model loading in a thread.

This module does not import torch.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol

from depara.core.model_spec import ModelSpec
from depara.errors import DeparaError
from depara.options.base import Progress
from depara.options.common import ClusterOptions

if TYPE_CHECKING:
    from depara.models.traced_model import TracedModel


_MAX_PREFETCHED_MODELS = 2  # the model that is about to run, and the next


class ModelPrefetcher:
    """Loads models in one background thread, while the caller decodes images or runs a model.

    Args:
        load_model: Loads a model. It must be thread-safe for the scheduled specs.
    """

    def __init__(self, load_model: Callable[[ModelSpec], TracedModel]) -> None:
        self._load_model = load_model
        self._pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix="depara-prefetch")
        self._imports: Future[None] | None = None
        self._loads: dict[ModelSpec, Future[TracedModel]] = {}
        self._deferred_spec: ModelSpec | None = None
        self._is_active = False

    def schedule(self, spec: ModelSpec, *, is_required: bool) -> None:
        """Start loading ``spec`` if ``is_required``, and otherwise after :meth:`activate`."""
        spec = replace(spec, layer=None)  # every layer has the same model
        if not (is_required or self._is_active):
            self._deferred_spec = spec
            return
        self._imports = self._imports or self._pool.submit(_import_libraries)
        if spec not in self._loads:
            self._loads[spec] = self._pool.submit(self._load_model, spec)
        for stale_spec in list(self._loads)[:-_MAX_PREFETCHED_MODELS]:
            self._loads.pop(stale_spec).cancel()

    def activate(self) -> None:
        """Load every scheduled model from now on, because a job has missed the cache."""
        self._is_active = True
        if self._deferred_spec:
            self.schedule(self._deferred_spec, is_required=True)
            self._deferred_spec = None

    def wait_for_imports(self) -> None:
        """Wait for the background imports, which must not race with another thread's."""
        if self._imports:
            self._imports.result()

    def get_model(self, spec: ModelSpec) -> TracedModel:
        """Return the prefetched model ``spec``, or load it in this thread."""
        self.wait_for_imports()
        spec = replace(spec, layer=None)
        if spec == self._deferred_spec:
            self._deferred_spec = None
        return self._loads.pop(spec).result() if spec in self._loads else self._load_model(spec)

    def close(self) -> None:
        """Cancel the pending loads, without waiting for one that has started."""
        self._loads.clear()
        self._pool.shutdown(wait=False, cancel_futures=True)


def _import_libraries() -> None:
    import depara.models.loading  # noqa: F401


class Executor(Protocol):
    """Runs ``function(argument, progress)``, locally or remotely."""

    @property
    def lookahead(self) -> int:
        """The number of additional tasks to start before waiting for the first result."""

    @property
    def is_remote(self) -> bool:
        """Whether tasks run in other processes, whose devices this process may lack."""

    def start[Argument, Result](
        self, function: Callable[[Argument, Progress], Result], argument: Argument
    ) -> Callable[[], Result]:
        """Start ``function(argument, progress)``, and return a function that waits for it."""

    def share[Value](self, value: Value) -> Callable[[], Value]:
        """Return a getter for ``value`` that tasks can take without copying it each time."""


@dataclass(frozen=True)
class SerialExecutor:
    """Runs each task in this process, when its result is requested."""

    progress: Progress
    lookahead = 0
    is_remote = False

    def start[Argument, Result](
        self, function: Callable[[Argument, Progress], Result], argument: Argument
    ) -> Callable[[], Result]:
        """Return a function that runs ``function(argument, progress)``."""
        return partial(function, argument, self.progress)

    def share[Value](self, value: Value) -> Callable[[], Value]:
        """Return a function that returns ``value``."""
        return lambda: value


@contextmanager
def open_executor(options: ClusterOptions) -> Iterator[Executor]:
    """Yield a Ray executor if ``options.ray`` is set, and a serial executor otherwise."""
    if options.ray is None:
        yield SerialExecutor(options.progress)
        return
    if find_spec("ray") is None:
        raise DeparaError(
            "--ray needs the ray library: pip install ray\n"
            "If your Python has no build of it yet, use Python 3.14."
        )
    from depara.engine.ray_executor import connect_to_ray

    with connect_to_ray(options.ray, str(options.device)) as executor:
        yield executor
