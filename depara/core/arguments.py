"""Parse option values with units, such as 30M or 10ms, and quote suggested shell commands."""

import math
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from depara.errors import UsageError
from depara.options.base import to_flag


@dataclass(frozen=True)
class UnitParser:
    """A parser for one kind of quantity. ``factors`` maps each unit suffix to its multiplier."""

    factors: Mapping[str, float]
    examples: str

    def parse(self, name: str, value: object) -> float | None:
        """Parse a positive number with an optional unit suffix, passing None through.

        Args:
            name: The option name, for the error message.
            value: A number, or a string such as ``"30M"``.
        """
        if value is None:
            return None
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[+-]?\d+)? ?([a-z]*)", str(value).strip().lower())
        amount = float(match[1] + (match[2] or "")) * self.factors.get(match[3], 0) if match else 0
        if not 0 < amount < math.inf:
            raise UsageError(
                f"{to_flag(name)} must be an amount above 0, such as {self.examples}, "
                f"but got {value!r}."
            )
        return amount


COUNT = UnitParser({"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9, "t": 1e12}, "500k, 30M or 2G")
MILLISECONDS = UnitParser({"": 1, "us": 1e-3, "ms": 1, "s": 1e3}, "10ms or 0.5s")
SECONDS = UnitParser({"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}, "90s, 10m or 2h")


def format_command_line(arguments: Iterable[str]) -> str:
    """Join ``arguments`` into a command line, quoted for this platform's shell."""
    return " ".join(map(_quote_for_windows if sys.platform == "win32" else shlex.quote, arguments))


def _quote_for_windows(argument: str) -> str:
    """Quote ``argument`` for cmd.exe and PowerShell.

    cmd.exe accepts only double quotes, and PowerShell parses an unquoted comma as an array.
    ``subprocess.list2cmdline`` is insufficient, because it leaves ``&`` unquoted.
    """
    if re.fullmatch(r"[\w./:\\=-]+", argument):
        return argument
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", argument).replace('"', '""')
    # cmd.exe expands %NAME% even in quotes. Outside them, a caret keeps it from finding the name.
    return re.sub(r"(\\*)%", r'\1\1"^%"', f'"{escaped}"')
