"""File transfers from the Hugging Face Hub or a URL: cache first, bounded timeouts, cancellable.

By default ``huggingface_hub`` revalidates cached files, retries for minutes, and sleeps through a
rate limit. Hooks on its HTTP client change that for the requests of this module only.
"""

import atexit
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, Self
from urllib.parse import urlsplit

from depara.core.deadline import start_daemon_task
from depara.core.files import open_atomic
from depara.errors import DownloadError, ModelError, summarize_error

MAX_TIMEOUT_SECONDS = 30
"""The maximum wait for a server's next byte, whatever the ``HF_HUB_*_TIMEOUT`` variables say."""
_CHECKSUM_PATTERN = re.compile(r"-([0-9a-f]{8,})\.")  # torch.hub's convention for filenames


@dataclass
class _Transfer:
    """The state of the downloads in one thread."""

    canceled: Event = field(default_factory=Event)
    list_partial_files: Callable[[], set[Path]] = set

    def check_not_canceled(self) -> None:
        if self.canceled.is_set():
            raise DownloadError("the download was canceled.")

    def track_partial_files(self, directory: Path, pattern: str) -> None:
        """Track new files that match ``pattern``. Existing ones belong to another process."""
        existing_paths = set(directory.glob(pattern))
        self.list_partial_files = lambda: set(directory.glob(pattern)) - existing_paths


_current_transfer: ContextVar[_Transfer | None] = ContextVar("transfer", default=None)


@contextmanager
def _use_transfer(transfer: _Transfer) -> Iterator[_Transfer]:
    token = _current_transfer.set(transfer)
    try:
        yield transfer
    finally:
        _current_transfer.reset(token)


class Download:
    """Calls ``fetch`` in a background thread. It is canceled at exit, or on leaving ``with``.

    Args:
        name: The model's name, for error messages.
        fetch: A function that calls :func:`fetch_hub_file` or :func:`fetch_url`.
    """

    def __init__(self, name: str, fetch: Callable[[], object]) -> None:
        self._name = name
        self._transfer = _Transfer()
        atexit.register(self.cancel)
        self._future = start_daemon_task(lambda: self._run(fetch))

    def _run(self, fetch: Callable[[], object]) -> None:
        try:
            with _use_transfer(self._transfer):
                fetch()
        finally:
            atexit.unregister(self.cancel)

    def wait(self, timeout: float | None = None) -> None:
        """Block until the files are cached.

        Raises:
            DownloadError: The download failed, or was canceled after ``timeout`` seconds.
        """
        if not wait([self._future], None if timeout == math.inf else timeout).done:
            self.cancel()
            raise DownloadError(f"Cannot download {self._name} within the time limit.")
        self._future.result()

    def cancel(self) -> None:
        """Stop the download, and delete its partial file. A finished download is unaffected."""
        self._transfer.canceled.set()
        if not self._future.done():
            for path in self._transfer.list_partial_files():
                with suppress(OSError):  # Windows cannot delete an open file
                    path.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


def needs_network(fetch: Callable[[], object]) -> bool:
    """Return whether ``fetch`` would send a request. It is run on the local cache alone."""
    with _use_transfer(_Transfer()) as transfer:
        transfer.canceled.set()
        try:
            fetch()
        except ModelError as error:  # the loader reports errors other than a missing file
            return isinstance(error, DownloadError)
    return False


def fetch_hub_file(
    repository: str, filenames: Sequence[str], revision: str | None, *, is_optional: bool = False
) -> Path | None:
    """Return the first of ``filenames`` that is cached, or else download the first that exists.

    Args:
        repository: The repository ID, ``owner/name``.
        filenames: Alternative files, in order of preference.
        revision: A commit, branch or tag. None means the main branch, as it was last cached.
        is_optional: Whether an uncached file counts as absent when ``HF_HUB_OFFLINE`` is set.

    Returns:
        The file's path in its snapshot directory, or None if the repository has none of the files.

    Raises:
        DownloadError: A request failed. The message gives the cause.
        ModelError: ``repository`` is malformed.
    """
    from huggingface_hub import constants, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        cached = {
            name: try_to_load_from_cache(repository, name, revision=revision) for name in filenames
        }
    except HFValidationError:
        raise ModelError(
            f"'{repository}' is neither a directory nor a repository such as owner/name."
        ) from None
    cached_paths = [Path(entry) for entry in cached.values() if isinstance(entry, str)]
    if cached_paths or (is_optional and constants.HF_HUB_OFFLINE):
        return next(iter(cached_paths), None)
    # Any other entry records that the file is absent from this commit.
    unknown_names = [name for name, entry in cached.items() if entry is None]
    downloaded_paths = (_download_hub_file(repository, name, revision) for name in unknown_names)
    return next(filter(None, downloaded_paths), None)


def _download_hub_file(repository: str, filename: str, revision: str | None) -> Path | None:
    """Download one file to the hub's cache, or return None if the repository lacks it."""
    with _open_transfer(repository) as transfer:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
        from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
        from huggingface_hub.file_download import repo_folder_name
        from huggingface_hub.utils.tqdm import tqdm

        class CancellableProgressBar(tqdm):
            def update(self, byte_count: float | None = 1) -> None:
                _check_not_canceled()
                super().update(byte_count)

        try:
            # Unlike hf_hub_download, this request fails at once, and with the original error.
            metadata = get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision))
        except RemoteEntryNotFoundError:
            pass
        except HfHubHTTPError as error:
            if type(error) is HfHubHTTPError and error.response.status_code == 404:
                return None  # a mirror need not send the hub's error codes
            raise
        else:
            cache_name = repo_folder_name(repo_id=repository, repo_type="model")
            blob_directory = Path(constants.HF_HUB_CACHE, cache_name, "blobs")
            transfer.track_partial_files(blob_directory, f"{metadata.etag}*.incomplete")
        with suppress(RemoteEntryNotFoundError):  # the hub's cache records the absence
            return Path(
                hf_hub_download(
                    repository, filename, revision=revision, tqdm_class=CancellableProgressBar
                )
            )
    return None


def fetch_url(url: str, *, verify_checksum: bool = False) -> Path:
    """Return the file at ``url`` from torch's cache, where timm and torchvision look for it.

    Args:
        url: The file's address.
        verify_checksum: Whether the filename ends in a prefix of the file's SHA-256 hash.

    Raises:
        DownloadError: The file is not cached, and cannot be downloaded.
    """
    from huggingface_hub import get_session
    from torch.hub import get_dir

    path = Path(get_dir(), "checkpoints", Path(urlsplit(url).path).name)
    if path.exists():
        return path
    with _open_transfer(url) as transfer:
        path.parent.mkdir(parents=True, exist_ok=True)
        transfer.track_partial_files(path.parent, f"{path.name}.*.partial")
        checksum = hashlib.sha256()
        with get_session().stream("GET", url) as response, open_atomic(path) as file:
            for chunk in response.raise_for_status().iter_bytes():
                transfer.check_not_canceled()
                checksum.update(chunk)
                file.write(chunk)
            expected = _CHECKSUM_PATTERN.search(path.name) if verify_checksum else None
            if expected and not checksum.hexdigest().startswith(expected[1]):
                raise DownloadError("the content does not match the checksum in the filename.")
    return path


@contextmanager
def _open_transfer(source: str) -> Iterator[_Transfer]:
    """Apply the hooks to this thread's requests, and convert failures to ``DownloadError``."""
    with _use_transfer(_current_transfer.get() or _Transfer()) as transfer:
        try:
            transfer.check_not_canceled()
            from huggingface_hub import get_session

            hooks = get_session().event_hooks
            if _limit_timeouts not in hooks["request"]:
                hooks["request"].append(_limit_timeouts)
                hooks["response"].append(_reject_rate_limit)
            yield transfer
        except Exception as error:  # an invalid proxy setting alone can raise three unrelated types
            raise DownloadError(f"Cannot download {source}: {_describe_failure(error)}") from error


def _check_not_canceled() -> None:
    if transfer := _current_transfer.get():
        transfer.check_not_canceled()


def _limit_timeouts(request: Any) -> None:
    if _current_transfer.get():
        _check_not_canceled()
        request.extensions["timeout"] = {
            phase: min(seconds or math.inf, MAX_TIMEOUT_SECONDS)
            for phase, seconds in request.extensions["timeout"].items()
        }


def _reject_rate_limit(response: Any) -> None:
    if _current_transfer.get() and response.status_code == 429:
        raise DownloadError(
            "the server's rate limit is reached (HTTP 429). Try again in a few minutes, or set "
            "HF_TOKEN for a higher limit."
        )


def _describe_failure(error: BaseException) -> str:
    """Describe the cause of a failed download and its remedy, as the end of a sentence."""
    from huggingface_hub import errors

    match error:
        case DownloadError():
            return str(error)
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _describe_failure(cause)
        case errors.OfflineModeIsEnabled():
            return "it is not cached, and HF_HUB_OFFLINE is set. Unset it, or give weights=FILE."
        case errors.GatedRepoError():
            return "the repository is gated. Accept its terms on its page, and set HF_TOKEN."
        case errors.RepositoryNotFoundError():
            return "the repository does not exist or is private. Check the name and HF_TOKEN."
        case errors.RevisionNotFoundError():
            return "the repository has no such revision. Check revision=."
    response = getattr(error, "response", None)
    reason = (
        summarize_error(error)
        if response is None
        else f"HTTP {response.status_code} {response.reason_phrase}"
    )
    return (
        f"{reason.rstrip('.')}. Check the connection, any proxy and HF_TOKEN, or give a local "
        "checkpoint with weights=FILE."
    )
