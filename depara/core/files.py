"""Atomic file writes and path helpers. A reader sees the old content or the new, never a mix."""

import glob
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from depara.errors import DeparaError

_STALE_SECONDS = 600
"""The age at which a temporary file no longer belongs to a concurrent writer."""


@contextmanager
def open_atomic(
    path: Path, replace: Callable[[Path, Path], object] = Path.replace
) -> Iterator[BinaryIO]:
    """Open ``path`` for atomic binary writing, preserving its permission bits.

    Args:
        path: The destination. A stream (see :func:`is_stream`) is appended to instead.
        replace: Moves the completed temporary file (first argument) to the destination (second).
    """
    if is_stream(path):
        descriptor = _find_standard_descriptor(path)  # reopening it would lose its offset
        with (
            path.open("ab") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as stream
        ):
            yield stream
        return
    path = resolve_path(path)  # write through a symbolic link, not over it
    temporary_path = _make_temporary_path(path)
    try:
        with temporary_path.open("xb") as file:
            with suppress(OSError):  # a new file, or a file system without permission bits
                shutil.copymode(path, temporary_path)
            yield file
        replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Open ``path`` for atomic binary writing, and fsync it on exit.

    Raises:
        DeparaError: If the write fails for any reason other than a broken pipe.
    """
    _remove_stale_temporary_files(path)
    try:
        with open_atomic(path, _replace_or_keep) as file:
            yield file
            file.flush()
            if not is_stream(path):
                os.fsync(file.fileno())
    except BrokenPipeError:
        raise  # the closed pipe may belong to another output, so do not name this path
    except OSError as error:
        raise DeparaError(f"Cannot write {path}: {error.strerror}.") from error


def _remove_stale_temporary_files(path: Path) -> None:
    """Delete the temporary files for ``path`` that a killed process left behind."""
    path = resolve_path(path)
    with suppress(OSError):
        for temporary_path in path.parent.glob(
            f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"
        ):
            if time.time() - temporary_path.stat().st_mtime > _STALE_SECONDS:
                temporary_path.unlink()


def _replace_or_keep(temporary_path: Path, path: Path) -> None:
    """Move ``temporary_path`` to ``path``, or to a sibling name if ``path`` is locked.

    Windows cannot replace a file that a program such as Excel has open.
    """
    try:
        temporary_path.replace(path)
    except PermissionError as error:
        fallback_path = temporary_path.rename(path.with_stem(f"{path.stem}-{secrets.token_hex(4)}"))
        raise DeparaError(
            f"Cannot replace {path}, which another program may have open. "
            f"The new file is beside it, as {fallback_path.name}."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    """Write ``content`` to ``path`` atomically, and fsync it."""
    with open_output(path) as file:
        file.write(content)


def check_writable(name: str | Path) -> None:
    """Raise ``DeparaError`` unless a file can be written at the path ``name``."""
    path = expand_user(name)
    try:
        if path.is_dir() or str(name).endswith("/"):
            raise DeparaError(f"Cannot write {name}: it is a directory. Give a file name.")
        if not path.parent.is_dir():
            raise DeparaError(f"Cannot write {name}: there is no directory {Path(name).parent}.")
        if not (is_stream(path) and os.access(path, os.W_OK)):
            temporary_path = _make_temporary_path(resolve_path(name))
            temporary_path.touch(exist_ok=False)
            temporary_path.unlink()
    except OSError as error:
        raise DeparaError(f"Cannot write {name}: {error.strerror}.") from error


# Unlike pathlib's methods, these never raise, even on an invalid path.
exists = os.path.exists
is_file = os.path.isfile
is_directory = os.path.isdir


def resolve_path(name: str | Path) -> Path:
    """Expand ``~`` and resolve symbolic links."""
    return Path(os.path.realpath(expand_user(name)))


def expand_user(name: str | Path) -> Path:
    """Expand ``~``, leaving the path unchanged if the user is unknown."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")


def is_stream(name: str | Path) -> bool:
    """Return whether the path is a device, a pipe, stdout, stderr or GitHub's step summary."""
    path = expand_user(name)
    summary_path = os.environ.get("GITHUB_STEP_SUMMARY")
    if path.parent == Path("/dev/fd") or (
        summary_path and resolve_path(summary_path) == resolve_path(path)
    ):
        return True
    return exists(path) and (not is_file(path) or _find_standard_descriptor(path) is not None)


def _find_standard_descriptor(path: Path) -> int | None:
    """Return the descriptor of stdout or stderr if ``path`` is the same file, else None."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
    return None


def find_unused_path(stem: str, suffix: str) -> str:
    """Return ``stem + suffix``, numbered if that path exists."""
    names = (f"{stem}_{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
