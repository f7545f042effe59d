"""``depara cache``: report the cache's size, or clear it."""

import time
from typing import Literal

from depara.core.cache import Cache
from depara.errors import DeparaError
from depara.reports.base import Report, get_run_info
from depara.reports.view import View


class CacheReport(Report):
    """The cache as it is now."""

    keeps_absolute_paths = True

    command: Literal["cache"] = "cache"
    folder: str
    entries: int
    bytes: int
    limit: int

    def build_view(self) -> View:
        usage = f"{self.bytes / 1e6:,.1f} MB of at most {self.limit / 1e6:,.0f} MB"
        return View(title=f"Cache in {self.folder}", context=[f"{self.entries} entries, {usage}."])


def get_cache_info() -> CacheReport:
    """Report the cache's directory, entry count, size and limit."""
    start_time = time.perf_counter()
    cache = Cache.from_environment()
    sizes = [stat.st_size for stat in cache.list_entries().values()]
    return CacheReport(
        folder=str(cache.directory),
        entries=len(sizes),
        bytes=sum(sizes),
        limit=cache.limit,
        **get_run_info(start_time),
    )


def clear_cache() -> CacheReport:
    """Delete all cache entries, and report the resulting state."""
    try:
        Cache.from_environment().clear()
    except OSError as error:
        raise DeparaError(f"Cannot remove {error.filename}: {error.strerror}.") from error
    return get_cache_info()
