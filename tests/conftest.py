import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from depara.allocator import raise_gc_threshold
from depara_cli.main import main


def pytest_configure():
    raise_gc_threshold()
    # Some tests call timm directly, where a huge timeout overflows select().
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 60)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        pytest.importorskip(*marker.args)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """Give every test its own empty cache directory."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DEPARA_CACHE_DIR", str(directory))
    return directory


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Return a function that runs the CLI in a temporary directory and asserts its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)  # parallel workers set it, and lines would wrap

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def computed_requests(monkeypatch):
    """The type names of the requests that were computed (cache misses), in order."""
    from depara.engine import extraction

    request_types = []
    compute = extraction.compute_request

    def record_request(extractor, request, *args):
        request_types.append(type(request).__name__)
        return compute(extractor, request, *args)

    monkeypatch.setattr(extraction, "compute_request", record_request)
    return request_types
