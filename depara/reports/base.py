"""The ``Report`` base class, and loading, redacting and recognizing report files."""

import json
import os
import re
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Final, Literal, Self, TypedDict, get_args

from pydantic import BaseModel, ValidationError

from depara.core.files import expand_user, is_directory
from depara.core.overwrite import SignatureCheck
from depara.core.records import Record, get_versions
from depara.errors import DeparaError
from depara.reports.view import MARKDOWN_SIGNATURE, Plot, View, render_markdown
from depara_probes.dataset import compute_digest

if TYPE_CHECKING:
    from pandas import DataFrame

# A directory name may contain spaces, but not at its end or before a --flag.
_DIRECTORY_PATTERN = r"""(?:(?!\s--)[^/\\,;'"\n])*[^/\\,;'"\s][/\\]"""
_ABSOLUTE_PATH_PATTERN = re.compile(
    rf"(?<![\w/\\.~…)\]}}])((?:[A-Za-z]:)?[/\\](?:{_DIRECTORY_PATTERN})+)([\w.-]*\w)"
)
_JSON_STRING_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*"')
SCHEMA_VERSION: Final = 2
"""Version 2 only adds fields, so a report of version 1 opens as it is."""
_SIGNATURE_PATTERNS = {
    "json": rb'\A\{\s*"(schema_version|predictions)": .*"versions": \{\s*"depara": ',
    "markdown": rb"\A## .*" + re.escape(MARKDOWN_SIGNATURE.encode()) + rb"\s*\Z",
    "html": rb"\A\s*<!doctype html>.*<b>depara</b>",
    "csv": rb'\Apath,label,((probability,)?"?p\(|low,high\r?\n)',
}
REPORT_FORMATS = tuple(_SIGNATURE_PATTERNS)


def redact_absolute_paths[T](value: T) -> T:
    """Copy a record, making absolute paths relative to the working directory or eliding them.

    Files with the same name in different directories get numbered ellipses, to stay distinct.
    A class name such as ``/m/01g317`` is unchanged.
    """
    directories_by_name: dict[str, list[str]] = defaultdict(list)
    cwd = Path.cwd()
    class_parts = {
        match[0]
        for name in _iter_class_names(value)
        for match in _ABSOLUTE_PATH_PATTERN.finditer(name)
    }

    def redact_path(match: re.Match[str]) -> str:
        directory, name = match.groups()
        if match[0] in class_parts:
            return match[0]
        if cwd != cwd.parent and Path(directory).is_relative_to(cwd):
            return Path(directory, name).relative_to(cwd).as_posix()
        if directory not in directories_by_name[name]:
            directories_by_name[name].append(directory)
        return f"…{directories_by_name[name].index(directory) or ''}/{name}"

    redacted: T = _map_strings(value, lambda text: _ABSOLUTE_PATH_PATTERN.sub(redact_path, text))
    return redacted


def relativize_paths(text: str) -> str:
    """Rewrite the absolute paths of this machine in ``text``, for a report that may be shared.

    A path becomes relative to the working directory if they have a common ancestor below the
    root, so that it still resolves. Any other loses its directories. Text that names no existing
    directory, such as the class ``/m/01g317``, is unchanged.
    """

    def relativize_path(match: re.Match[str]) -> str:
        directory, name = match.groups()
        if not is_directory(directory):
            return match[0]
        if len(cwd_parts) > 1 and Path(directory, name).parts[:2] == cwd_parts[:2]:
            return Path(os.path.relpath(match[0])).as_posix()
        return f"…{compute_digest(directory.encode())[:4]}/{name}"

    cwd_parts = Path.cwd().parts
    return _ABSOLUTE_PATH_PATTERN.sub(relativize_path, text)


def _iter_class_names(value: object) -> Iterator[str]:
    """Yield the names in every ``classes`` field of a record, and of the records in its fields."""
    for name, field in value if isinstance(value, BaseModel) else ():
        yield from field if name == "classes" else _iter_class_names(field)


def _relativize_json_string(match: re.Match[str]) -> str:
    if "/" not in match[0] and "\\" not in match[0]:
        return match[0]
    return json.dumps(relativize_paths(json.loads(match[0])), ensure_ascii=False)


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Copy a nested structure, applying ``transform`` to every string in it."""
    match value:
        case str():
            return transform(value)
        case list() | tuple():
            return type(value)(_map_strings(item, transform) for item in value)
        case dict():
            return {
                _map_strings(key, transform): _map_strings(item, transform)
                for key, item in value.items()
            }
        case BaseModel():
            return value.model_copy(
                update={key: _map_strings(item, transform) for key, item in value}
            )
        case _ if is_dataclass(value) and not isinstance(value, type):
            return replace(
                value,
                **{f.name: _map_strings(getattr(value, f.name), transform) for f in fields(value)},
            )
    return value


class Timing(Record):
    """The run time: the only part of a report that differs between runs on the same inputs."""

    seconds: float


class Report(Record):
    """The result of a command."""

    schema_version: Literal[1, 2] = SCHEMA_VERSION
    command: str
    versions: dict[str, str]
    timing: Timing

    dataframe_field: ClassVar[str | None] = None
    """The name of the list field whose items become the rows of :meth:`to_pandas`."""
    keeps_absolute_paths: ClassVar[bool] = False
    """Whether paths are the report's data, which :meth:`to_json` must not make relative."""

    @abstractmethod
    def build_view(self) -> View:
        """Build the content that the terminal, Markdown and HTML renderers share."""

    def build_plots(self) -> Iterable[Plot]:
        """Build the plots of the HTML page."""
        return ()

    def with_json_path(self, file: str) -> Self:
        """Return the report with its suggested next command referring to the JSON path ``file``."""
        return self

    def to_json(self) -> str:
        """Serialize the report as ``--json`` does."""
        text = self.model_dump_json(indent=2) + "\n"
        if self.keeps_absolute_paths:
            return text
        return _JSON_STRING_PATTERN.sub(_relativize_json_string, text)

    def to_markdown(self) -> str:
        """Render the report as ``--markdown`` does."""
        return render_markdown(_map_strings(self.build_view(), relativize_paths))

    def to_html(self) -> str:
        """Render the self-contained page that ``--html`` writes, with absolute paths redacted."""
        from depara.reports.html import render_page

        redacted = redact_absolute_paths(self)
        return render_page(
            redacted.build_view(), redacted.build_plots, self.versions, redacted._build_gallery()
        )

    def _build_gallery(self) -> object:
        """Build the image gallery of the HTML page. Only ranking reports have one."""
        return None

    def to_pandas(self) -> DataFrame:
        """Return the report's main table, with its JSON fields as columns."""
        if find_spec("pandas") is None:
            raise DeparaError("to_pandas needs the pandas library: pip install pandas")
        from pandas import DataFrame

        return DataFrame(self._to_records())

    def _to_records(self) -> list[dict[str, Any]] | dict[str, Any]:
        return [row.model_dump() for row in getattr(self, self.dataframe_field or "", [self])]

    def __repr__(self) -> str:
        from depara.reports.text import render_text

        return render_text(self.build_view())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        """Render the report for a Jupyter notebook."""
        from depara.reports.html import render_fragment

        return render_fragment(self.build_view())


class RunInfo(TypedDict):
    """The fields of :class:`Report` that describe the run."""

    versions: dict[str, str]
    timing: Timing


def get_run_info(start_time: float) -> RunInfo:
    """Return the library versions and the time since ``start_time``, a ``perf_counter`` value."""
    return RunInfo(
        versions=get_versions(), timing=Timing(seconds=round(time.perf_counter() - start_time, 3))
    )


def read_report[ReportType: Report](
    path: str | Path, *report_types: type[ReportType]
) -> ReportType:
    """Load the JSON report at ``path`` as the one of ``report_types`` that matches its command.

    Raises:
        DeparaError: If the file is unreadable, invalid, too new, or from another command.
    """
    by_command = {
        command: report_type
        for report_type in report_types
        for command in get_args(report_type.model_fields["command"].annotation)
    }
    try:
        content = json.loads(expand_user(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DeparaError(f"Cannot read the report {path}: {error}") from error
    version = content.get("schema_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise DeparaError(f"{path} has schema version {version}. Upgrade depara to read it.")
    if version is None or str(content.get("command")) not in by_command:
        raise DeparaError(f"{path} is not a report of {' or '.join(by_command)}.")
    try:
        return by_command[content["command"]].model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the top"
        raise DeparaError(
            f"The report {path} is damaged at {location}: {first_error['msg']}."
        ) from None


def make_signature_check(report_format: str) -> SignatureCheck:
    """Return a predicate that recognizes a depara report in ``report_format``, such as "json"."""
    return lambda content: bool(re.match(_SIGNATURE_PATTERNS[report_format], content, re.DOTALL))
