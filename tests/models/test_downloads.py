"""Downloads from a mock of the Hugging Face Hub on the loopback interface."""

import hashlib
import json
import shutil
import sys
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants

import depara
from depara.models import transfers
from depara.models.catalog import load_bundled_catalog
from depara.models.downloads import is_download_needed, start_download
from depara.models.loading import load_model
from tests.factories import make_classification_pairs, make_images, make_model_spec

MODEL = "test_resnet.r160_in1k"
REPOSITORY = f"timm/{MODEL}"
CATALOG = load_bundled_catalog()
FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40


@dataclass
class Hub:
    directory: object
    url: str = ""
    commits: dict = field(default_factory=dict)
    """The files of each commit, by filename. The last commit is the main branch."""
    requests: list = field(default_factory=list)
    errors: dict = field(default_factory=dict)
    """The status and the headers of the response to each HTTP method that fails."""
    is_mirror: bool = False
    """Whether a missing file gets a plain 404."""
    stalled_method: str = ""
    stall_started: Event = field(default_factory=Event)
    closed: Event = field(default_factory=Event)

    def list_partial_files(self):
        return [*self.directory.rglob("*.incomplete"), *self.directory.rglob("*.partial")]


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.command, self.path))
        if self.command == hub.stalled_method:
            hub.stall_started.set()
            hub.closed.wait(10)
            return
        revision, _, filename = self.path.partition("/resolve/")[2].partition("/")
        commit = list(hub.commits)[-1] if revision == "main" else revision
        content = hub.commits.get(commit, {}).get(filename, b"")
        status, headers = 200, {"ETag": hashlib.sha256(content).hexdigest()}
        if self.command in hub.errors:
            status, headers = hub.errors[self.command]
        elif commit not in hub.commits:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not content:
            status, headers = 404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound"}
        self.send_response_only(status)
        for name, value in (headers | {"X-Repo-Commit": commit}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(content) if status == 200 else 0))
        self.end_headers()
        if self.command == "GET" and status == 200:
            self.wfile.write(content)

    do_HEAD = do_GET  # noqa: N815


def serialize_weights(seed):
    torch.manual_seed(seed)
    return safetensors.torch.save(timm.create_model(MODEL).state_dict())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    url = f"http://127.0.0.1:{server.server_port}"
    server.hub = Hub(tmp_path, url, {FIRST_COMMIT: {"model.safetensors": serialize_weights(0)}})
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)  # overflows select()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    yield server.hub
    server.hub.closed.set()
    server.shutdown()
    server.server_close()


def load_metadata(name):
    return load_model(depara.model_spec(name, size=32)).metadata


def add_timm_config(hub):
    config = {"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.5] * 3}}
    hub.commits[FIRST_COMMIT]["config.json"] = json.dumps(config | {"num_classes": 1000}).encode()


@pytest.mark.parametrize("name", [MODEL, f"hf:{REPOSITORY}"])
def test_cached_model_loads_without_a_request(hub, name):
    add_timm_config(hub)
    spec = depara.model_spec(name)
    assert is_download_needed(spec, CATALOG)
    assert not hub.requests
    start_download(spec, CATALOG).wait()
    hub.requests.clear()
    assert start_download(spec, CATALOG) is None
    assert load_metadata(name).revision == FIRST_COMMIT
    assert not hub.requests


@pytest.mark.parametrize("name", ["resnet18,weights=random", "py:mine.py:build", "no_such_model"])
def test_local_model_needs_no_download(hub, name):
    assert start_download(depara.model_spec(name), CATALOG) is None


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_the_models_own_files_are_downloaded(hub, is_mirror):
    hub.is_mirror = is_mirror
    add_timm_config(hub)
    for name in ("model.fp16.safetensors", "model_ema.safetensors", "pytorch_model.bin"):
        hub.commits[FIRST_COMMIT][name] = b"unused"
    load_metadata(f"hf:{REPOSITORY}")
    downloaded = [path.rpartition("/")[2] for method, path in hub.requests if method == "GET"]
    assert downloaded == ["config.json", "model.safetensors"]


def test_revision_selects_the_commit(hub):
    hub.commits[SECOND_COMMIT] = {"model.safetensors": serialize_weights(1)}
    latest = load_metadata(MODEL)
    pinned = load_metadata(f"{MODEL},revision={FIRST_COMMIT}")
    assert (latest.revision, pinned.revision) == (SECOND_COMMIT, FIRST_COMMIT)
    assert latest.digest != pinned.digest
    with pytest.raises(depara.DownloadError, match="revision="):
        load_metadata(f"{MODEL},revision=v9")


def test_saved_classifier_survives_an_upstream_update(hub, tmp_path):
    images = list(make_images(2))
    depara.few_shot(f"{MODEL},size=32", make_classification_pairs(4), tmp_path / "saved")
    expected = depara.predict(tmp_path / "saved", images).predictions
    hub.commits[SECOND_COMMIT] = {"model.safetensors": serialize_weights(1)}
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert depara.predict(tmp_path / "saved", images).predictions == expected


@pytest.mark.parametrize(
    ("method", "status", "headers", "cause"),
    [
        ("HEAD", 429, {"RateLimit": '"resolvers";r=0;t=240'}, "429"),
        ("GET", 429, {"Retry-After": "240"}, "429"),
        ("HEAD", 403, {"X-Error-Code": "GatedRepo"}, "terms"),
        ("HEAD", 401, {"X-Error-Code": "RepoNotFound"}, "private"),
        ("HEAD", 503, {}, "503"),
    ],
)
def test_failure_names_its_cause_and_is_not_retried(hub, method, status, headers, cause):
    hub.errors[method] = status, headers
    with pytest.raises(depara.DownloadError, match=cause):
        depara.list_layers(MODEL)
    assert [request[0] for request in hub.requests].count(method) == 1
    assert not hub.list_partial_files()


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(depara.DownloadError, match="HF_HUB_OFFLINE"):
        depara.list_layers(MODEL)


def test_stalled_server_times_out(hub, monkeypatch):
    hub.stalled_method = "HEAD"
    monkeypatch.setattr(transfers, "MAX_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(depara.DownloadError, match="Timeout"):
        depara.list_layers("hf:owner/model")


def test_download_past_its_deadline_leaves_no_partial_file(hub):
    hub.stalled_method = "GET"
    download = start_download(depara.model_spec(MODEL), CATALOG)
    assert hub.stall_started.wait(10)
    assert hub.list_partial_files()
    with pytest.raises(depara.DownloadError, match="time limit"):
        download.wait(0)
    assert not hub.list_partial_files()


def test_failed_download_fails_one_model_and_not_the_ranking(hub):
    hub.errors["HEAD"] = 403, {}
    report = depara.rank_models(
        [MODEL, make_model_spec(2)], target=make_model_spec(1), probe=make_images(6)
    )
    assert (len(report.ranking), [failure.model for failure in report.failed]) == (1, [MODEL])


def test_cached_torchvision_weights_are_found_again_without_torchvision(hub, monkeypatch):
    spec = depara.model_spec("torchvision:resnet18")
    assert is_download_needed(spec, CATALOG)
    path = hub.directory / "torch/hub/checkpoints/resnet18-f37072fd.pth"
    path.parent.mkdir(parents=True)
    path.touch()
    assert not is_download_needed(spec, CATALOG)
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    assert not is_download_needed(spec, CATALOG)


def test_weights_outside_the_hub_are_downloaded_from_their_url(hub):
    content = b"weights"
    filename = f"model-{hashlib.sha256(content).hexdigest()[:8]}.pth"
    hub.commits[FIRST_COMMIT] = {filename: content, "model-00000000.pth": content}
    url = f"{hub.url}/resolve/main/{filename}"
    entry = CATALOG["legacy_seresnet18.in1k"]
    assert entry.url.startswith("https://")
    catalog = {entry.name: entry.model_copy(update={"url": url})}
    start_download(depara.model_spec(entry.name), catalog).wait()
    assert transfers.fetch_url(url, verify_checksum=True).read_bytes() == content
    assert hub.requests == [("GET", f"/resolve/main/{filename}")]
    with pytest.raises(depara.DownloadError, match="checksum"):
        transfers.fetch_url(f"{hub.url}/resolve/main/model-00000000.pth", verify_checksum=True)
    assert [path.name for path in hub.directory.rglob("*.pth*")] == [filename]
