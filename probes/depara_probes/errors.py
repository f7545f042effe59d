"""The base error types, and message formatting."""

from collections.abc import Sequence


class DeparaError(Exception):
    """A failure whose message names the cause and, where there is one, the remedy."""

    options: tuple[str, ...] = ()
    """The keywords of the options that the message names."""
    command_line_message: str | None = None
    """The message with options written as flags. `str(error)` writes them as Python keywords."""


class ProbeError(DeparaError):
    """Invalid input. The message names the cause, the location and the remedy."""


class NoLabelsError(ProbeError):
    """A source whose images have no labels at all."""


class AmbiguousLayoutError(ProbeError):
    """A directory that has several plausible readings. The message names the deciding option."""


class UnreadableImageError(ProbeError):
    """An image that cannot be decoded. Sampling skips it and records `reason`."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


def format_truncated_list(names: Sequence[object], max_count: int = 3) -> str:
    """Join the first `max_count` of `names`, and append the count of the remainder."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(map(str, names[:max_count])) + suffix
