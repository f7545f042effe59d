"""The deadline that ``--time-limit`` sets, which every stage of a run checks."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread
from typing import Self

from depara.errors import DeparaError

# Time reserved for the current batch, the report, and process startup and shutdown.
_RESERVED_SECONDS = 2
_MAX_RESERVED_FRACTION = 0.12


class DeadlineExceededError(DeparaError):
    """Interrupts a stage at its deadline. The caller that set the deadline catches it."""


@dataclass(frozen=True)
class Deadline:
    """The time at which a stage must stop. The default never expires."""

    end_time: float = math.inf
    """A value of ``time.time()``, which is also valid in a worker process."""

    @classmethod
    def from_time_limit(cls, seconds: float | None) -> Self:
        """Create the deadline of a run that starts now, and must end within ``seconds``."""
        if seconds is None:
            return cls()
        return cls(time.time() + seconds - min(_RESERVED_SECONDS, _MAX_RESERVED_FRACTION * seconds))

    @property
    def is_set(self) -> bool:
        """Whether the deadline is finite."""
        return self.end_time < math.inf

    @property
    def remaining_seconds(self) -> float:
        """The seconds until the deadline: 0 once it has expired, and infinite if it is not set."""
        return max(0.0, self.end_time - time.time())

    @property
    def is_expired(self) -> bool:
        """Whether no time remains."""
        return not self.remaining_seconds

    def check(self) -> None:
        """Raise ``DeadlineExceededError`` if the deadline has expired."""
        if self.is_expired:
            raise DeadlineExceededError("The --time-limit was reached.")

    def reserve_seconds(self, seconds: float) -> Self:
        """Return the deadline that leaves ``seconds``, or at most half of the remaining time."""
        return type(self)(self.end_time - min(seconds, self.remaining_seconds / 2))

    def allocate_fraction(self, fraction: float) -> Self:
        """Return the deadline of a stage that may use ``fraction`` of the remaining time."""
        if not self.is_set:
            return self
        return type(self)(self.end_time - (1 - fraction) * self.remaining_seconds)


def start_daemon_task[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call ``function`` in a daemon thread, so that its caller can stop waiting at a deadline.

    An executor would join its thread at exit, and so wait for a stalled server or disk.
    """
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    return future
