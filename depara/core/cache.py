"""A size-limited, content-addressed disk cache of named arrays.

Cache I/O errors never fail a run: an unreadable entry is recomputed.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from depara.core.arrays import Arrays
from depara.core.files import expand_user, open_atomic
from depara.errors import UsageError

DEFAULT_CACHE_GB = 4.0
_ENTRY_FILENAME_PATTERN = re.compile(r"[0-9a-f]{64}\.depara\.npz(\.[0-9a-f]+\.partial)?")


def compute_key(*parts: object) -> str:
    """Hash the ``repr`` of ``parts``, which must cover every input that a result depends on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@dataclass
class Cache:
    """A directory of entries, each a file of named arrays. One key can have many entries.

    Writes are atomic, and the zip checksum detects corruption. Nothing is evicted before
    :meth:`trim_to_limit`, so a run never loses an entry that it is about to read. A run stops
    writing once the entries that it has used reach ``limit``.
    """

    directory: Path
    limit: int
    """The maximum total size, in bytes."""
    _used: dict[Path, int] = field(default_factory=dict)

    @classmethod
    def from_environment(cls) -> Cache:
        """Create the cache that ``DEPARA_CACHE_DIR`` and ``DEPARA_CACHE_GB`` configure."""
        directory = Path(os.environ.get("DEPARA_CACHE_DIR") or user_cache_path("depara"))
        gigabytes = os.environ.get("DEPARA_CACHE_GB") or DEFAULT_CACHE_GB
        try:
            return cls(expand_user(directory), int(float(gigabytes) * 1e9))
        except ValueError, OverflowError:
            raise UsageError(f"DEPARA_CACHE_GB must be a number, but is '{gigabytes}'.") from None

    def get_entry_path(self, key: str, part_key: str = "") -> Path:
        """Return the path of the entry that ``part_key`` identifies among those of ``key``."""
        return self.directory / f"{key[:32]}{compute_key(part_key)[:32]}.depara.npz"

    def list_entry_paths(self, key: str) -> list[Path]:
        """List the paths of all entries of ``key``."""
        return sorted(self.directory.glob(f"{key[:32]}*.depara.npz"))

    def read_entry(self, entry_path: Path, names: Iterable[str] | None = None) -> Arrays | None:
        """Read the arrays ``names`` (default: all) of an entry, without marking it as used.

        Returns:
            The arrays, or None if the entry or one of the arrays is missing or corrupt.
        """
        try:
            with entry_path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return {name: arrays[name] for name in names or arrays}
        except Exception:  # corruption can raise almost any zipfile or NumPy error
            return None

    def load_entry(self, entry_path: Path, names: Iterable[str] | None = None) -> Arrays | None:
        """Read an entry as :meth:`read_entry` does, and mark it as recently used."""
        if (arrays := self.read_entry(entry_path, names)) is not None:
            with suppress(OSError):
                self._used[entry_path] = entry_path.stat().st_size
                os.utime(entry_path)
        return arrays

    def save_entry(self, entry_path: Path, arrays: Arrays) -> None:
        """Write an entry. Do nothing if it would exceed ``limit`` or the disk is not writable."""
        byte_count = sum(array.nbytes for array in arrays.values())
        used_bytes = sum(self._used.copy().values()) - self._used.get(entry_path, 0)
        if byte_count + used_bytes > self.limit:
            return
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            with open_atomic(entry_path) as file:
                np.savez(file, allow_pickle=False, **arrays)
            self._used[entry_path] = entry_path.stat().st_size

    def remove_entry(self, entry_path: Path) -> None:
        """Delete an entry, ignoring I/O errors."""
        self._used.pop(entry_path, None)
        with suppress(OSError):
            entry_path.unlink()

    def list_entries(self) -> dict[Path, os.stat_result]:
        """List the entry files with their ``stat`` results, most recently used first."""
        stats = {}
        for path in self.directory.glob("*.depara.npz*"):
            with suppress(OSError):  # another run may have removed it
                if _ENTRY_FILENAME_PATTERN.fullmatch(path.name):
                    stats[path] = path.stat()
        return dict(sorted(stats.items(), key=lambda item: -item[1].st_mtime_ns))

    def trim_to_limit(self) -> None:
        """Evict the least recently used entries until the total size is within ``limit``."""
        total_bytes = 0
        for path, stat in self.list_entries().items():
            total_bytes += stat.st_size
            if total_bytes > self.limit:
                self.remove_entry(path)

    def clear(self) -> None:
        """Delete all entries, and no other file in the directory."""
        for path in self.list_entries():
            path.unlink(missing_ok=True)
