"""The overwrite policy for output files.

A non-empty file is replaced only if it is depara's own output in the same format, or with
``--overwrite``. An input is never replaced, whether it is named directly or by another input.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from PIL import Image

from depara.core.files import is_directory, is_file, is_stream, resolve_path
from depara.core.model_spec import MANIFEST_FILENAME, ModelSpec
from depara.errors import DeparaError, UsageError
from depara.options.base import to_flag

type SignatureCheck = Callable[[bytes], bool]
"""Tests, from a file's first and last bytes, whether depara wrote it in the expected format."""

_SIGNATURE_BYTES = 1 << 16
# Non-image files that are read from an input directory.
_CLASSIFIER_FILE_PATTERN = re.compile(r"depara\.json|weights-\w+\.safetensors")
_HUB_MODEL_FILE_PATTERN = re.compile(r".*(config\.json|\.index\.json|\.safetensors|\.bin)")

_RESERVED_OUTPUTS: ContextVar[tuple[tuple[str, str | Path], ...]] = ContextVar(
    "reserved_outputs", default=()
)


@contextmanager
def reserve_outputs(
    outputs: Mapping[str, str | Path], options: Mapping[str, object]
) -> Iterator[None]:
    """Reserve output paths for the block, for :func:`check_inputs_not_overwritten` to check.

    Args:
        outputs: Output paths by option name.
        options: All option values. Those not in ``outputs`` are treated as inputs.

    Raises:
        UsageError: If two outputs are the same file, or an output is also an input.
    """
    names: dict[Path, str] = {}
    for name, path in outputs.items():
        if (other := names.setdefault(resolve_path(path), name)) != name:
            raise _make_conflict_error(name, to_flag(other), path)
    token = _RESERVED_OUTPUTS.set((*_RESERVED_OUTPUTS.get(), *outputs.items()))
    try:
        check_inputs_not_overwritten(value for key, value in options.items() if key not in outputs)
        yield
    finally:
        _RESERVED_OUTPUTS.reset(token)


def check_inputs_not_overwritten(inputs: Iterable[object]) -> None:
    """Raise ``UsageError`` if a reserved output path would replace one of ``inputs``.

    Args:
        inputs: Paths, model specs, or lists of them. Other values are ignored.
    """
    outputs = [(name, path) for name, path in _RESERVED_OUTPUTS.get() if _has_content(path)]
    paths = {resolve_path(text) for text in _iter_path_candidates(inputs)} if outputs else ()
    for name, path in outputs:
        file = resolve_path(path)
        if _is_image(file) or any(_is_read_from(file, source) for source in paths):
            raise _make_conflict_error(name, "an input", path)


def require_replaceable(
    path: str | Path, is_own: SignatureCheck | None = None, *, overwrite: bool
) -> None:
    """Raise ``DeparaError`` if writing to ``path`` would destroy a user's file.

    Args:
        path: The output path.
        is_own: Recognizes earlier output of the same format, which may be replaced.
        overwrite: Whether any existing file may be replaced.
    """
    if overwrite or not _has_content(path):
        return
    with suppress(OSError), resolve_path(path).open("rb") as file:
        start = file.read(_SIGNATURE_BYTES)
        file.seek(max(len(start), file.seek(0, 2) - _SIGNATURE_BYTES))
        if is_own and is_own(start + file.read()):
            return
    raise DeparaError(f"{path} exists, and would be lost. Name another file, or give --overwrite.")


def _has_content(path: str | Path) -> bool:
    file = resolve_path(path)
    return is_file(file) and not is_stream(path) and file.stat().st_size > 0


def _iter_path_candidates(values: Iterable[object]) -> Iterator[str]:
    """Yield each substring that could be a path, such as both FILEs in py:FILE:f,weights=FILE."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _iter_path_candidates(value)
        elif isinstance(value, str | Path | ModelSpec):
            for candidate in filter(None, [str(value), *re.split(r",\s*\w+\s*=", str(value))]):
                yield from (candidate, re.sub(r"^[\w-]{2,}:|:\w+$", "", candidate))


def _is_read_from(file: Path, source: Path) -> bool:
    if not (is_directory(source) and file.is_relative_to(source)):
        return is_file(source) and file.samefile(source)
    patterns_by_marker = {
        MANIFEST_FILENAME: _CLASSIFIER_FILE_PATTERN,
        "config.json": _HUB_MODEL_FILE_PATTERN,
    }
    return any(
        is_file(source / marker) and pattern.fullmatch(file.name)
        for marker, pattern in patterns_by_marker.items()
    )


def _is_image(file: Path) -> bool:
    """Return whether ``file`` is an image. depara writes none, so any image counts as an input."""
    try:
        Image.open(file).close()
    except Image.DecompressionBombError:
        return True
    except OSError:
        return False
    return True


def _make_conflict_error(name: str, other: str, path: str | Path) -> UsageError:
    return UsageError(f"{to_flag(name)} and {other} are both '{path}'. Give each its own file.")
