"""The cache never changes a result, even when it is corrupt, full or shared."""

import errno
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import depara
from depara.engine import extraction
from depara.engine.cache import Cache, compute_key, compute_model_key
from depara.engine.hardware import Hardware
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    VIT,
    dump_without_timing,
    get_row_scores,
    make_classification_pairs,
    make_images,
    make_model_spec,
    write_images,
)

COMMAND = "rank-models", RESNET, VIT, "--target", EFFICIENTNET, "--images", "12", "--json", "-"


def rank(*models, **options):
    return depara.rank_models(
        models or [RESNET], **{"target": EFFICIENTNET, "images": 12, **options}
    )


def run_in_subprocess(prelude=""):
    script = f"{prelude}\nfrom depara_cli.main import main\nmain()"
    return subprocess.run([sys.executable, "-c", script, *COMMAND], capture_output=True, text=True)


def test_cold_warm_and_disabled_agree(computed_requests, cache_directory):
    disabled = dump_without_timing(rank(cache=False))
    assert not list(cache_directory.iterdir())
    assert dump_without_timing(rank()) == disabled
    computed_requests.clear()
    assert (dump_without_timing(rank()), computed_requests) == (disabled, [])


@pytest.mark.parametrize(
    ("models", "options", "computed"),
    [
        ([RESNET], {"lambda_": 2}, []),
        ([RESNET], {"method": "edges-only", "layers": "last"}, []),
        ([f"{RESNET},name=other"], {}, []),
        ([RESNET, VIT], {}, ["Pooled", "MapCosines"]),
        ([RESNET], {"target": VIT}, ["Pooled", "Maps", "MapCosines"]),
        ([RESNET], {"attribution": "saliency"}, ["Maps", "MapCosines"]),
        ([f"{RESNET},mean=0.1"], {}, ["Pooled", "MapCosines"]),
    ],
)
def test_only_what_changed_is_computed(computed_requests, models, options, computed):
    rank()
    computed_requests.clear()
    rank(*models, **options)
    assert computed_requests == computed


def test_a_warm_run_imports_no_torch():
    expected = rank(RESNET, VIT).ranking[0].score
    warm = run_in_subprocess("import sys; sys.modules['torch'] = sys.modules['scipy'] = None")
    assert json.loads(warm.stdout)["ranking"][0]["score"] == expected


def test_overwritten_files_invalidate_the_cache(tmp_path):
    directory = write_images(tmp_path / "photos", make_images(8))
    weights = tmp_path / "best.pt"

    def save(seed):
        torch.manual_seed(seed)
        torch.save(timm.create_model("test_resnet").state_dict(), weights)
        os.utime(weights, (1, 1))

    def run(**options):
        return get_row_scores(
            rank(f"test_resnet,weights={weights},size=32", probe=directory, **options)
        )

    save(1)
    first = run()
    save(2)
    assert first != run() == run(cache=False)
    second = run()
    Image.fromarray(make_images(1, seed=5)[0]).save(directory / "000.png")
    assert pytest.approx(second) != run() == pytest.approx(run(cache=False), abs=1e-5)


def test_module_key_depends_on_weights_and_code(computed_requests):
    spec = make_model_spec()
    first = get_row_scores(rank(spec))
    computed_requests.clear()
    assert (get_row_scores(rank(make_model_spec())), computed_requests) == (first, [])
    spec.module.act.forward = torch.nn.functional.gelu
    assert get_row_scores(rank(spec)) != first


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[: (at := len(data) // 2)] + bytes([data[at] ^ 1]) + data[at + 1 :],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_corrupt_entries_are_recomputed(cache_directory, corrupt):
    expected = dump_without_timing(rank())
    for path in sorted(cache_directory.iterdir(), key=lambda path: path.stat().st_size)[:-2]:
        path.write_bytes(corrupt(path.read_bytes()))
    assert dump_without_timing(rank()) == expected


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_full_or_read_only_disk_does_not_fail_the_run(cache_directory, monkeypatch, code):
    def fail(file, **_):
        file.write(b"the start")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(np, "savez", fail)
    assert dump_without_timing(rank()) == dump_without_timing(rank(cache=False))
    assert not list(cache_directory.iterdir())


def test_invalid_cache_directory_does_not_fail_the_run(monkeypatch):
    monkeypatch.setenv("DEPARA_CACHE_DIR", f"{os.devnull}/cache")
    assert dump_without_timing(rank()) == dump_without_timing(rank(cache=False))


@pytest.mark.sweep
def test_a_run_killed_in_mid_write_resumes(computed_requests):
    prelude = (
        "import numpy, os, signal\n"
        "save, cards = numpy.savez, []\n"
        "def dying(file, allow_pickle, **entry):\n"
        "    if len(cards) == 2:\n"
        "        file.write(b'PK'); file.flush(); os.kill(os.getpid(), signal.SIGKILL)\n"
        "    cards.extend(name for name in entry if name == 'card')\n"
        "    save(file, **entry)\n"
        "numpy.savez = dying"
    )
    assert run_in_subprocess(prelude).returncode == -signal.SIGKILL
    resumed = dump_without_timing(rank(RESNET, VIT))
    assert computed_requests == ["Pooled", "MapCosines"]  # the target and the first model were done
    assert resumed == dump_without_timing(rank(RESNET, VIT, cache=False))


@pytest.mark.sweep
def test_concurrent_runs_agree():
    with ThreadPoolExecutor(2) as pool:
        first, second = (json.loads(run.stdout) for run in pool.map(run_in_subprocess, ["", ""]))
    assert first["ranking"] == second["ranking"]
    assert first["ranking"][0]["score"] == rank(RESNET, VIT).ranking[0].score


def test_least_recently_used_entries_are_evicted_first(tmp_path):
    earlier = Cache(tmp_path, limit=10**6)
    cache = Cache(tmp_path, limit=20_000)
    entries = [cache.get_entry_path(compute_key(age)) for age in range(3)]
    for age, entry in enumerate(entries):
        earlier.save_entry(entry, {"x": np.zeros(1000)})
        os.utime(entry, (age, age))
    cache.load_entry(entries[0])
    cache.trim_to_limit()
    assert [entry.exists() for entry in entries] == [True, False, True]


def test_a_larger_sample_computes_only_its_new_images(monkeypatch):
    data = make_classification_pairs(20)
    counts = []
    compute = extraction.compute_request
    expected = get_row_scores(depara.select_layer(RESNET, target_data=data, images=60, cache=False))
    monkeypatch.setattr(
        extraction, "compute_request", lambda *a: counts.append(len(a[1].row_keys)) or compute(*a)
    )
    for images in (15, 60, 30):
        actual = get_row_scores(depara.select_layer(RESNET, target_data=data, images=images))
        assert images != 60 or actual == pytest.approx(expected, abs=1e-4)
    assert counts == [15, 45]


def test_a_zoo_a_little_larger_than_the_cache_is_mostly_served_from_it(
    computed_requests, monkeypatch, cache_directory
):
    models = [f"{RESNET},mean=0.{i}" for i in range(1, 7)]
    data = make_classification_pairs(30)
    depara.rank_models(models, target_data=data)
    limit = 0.9 * sum(path.stat().st_size for path in cache_directory.iterdir())
    monkeypatch.setenv("DEPARA_CACHE_GB", str(limit / 1e9))
    for _ in range(3):
        computed_requests.clear()
        depara.rank_models(models, target_data=data)
        assert len(computed_requests) <= 2
        assert sum(path.stat().st_size for path in cache_directory.iterdir()) <= limit


def test_key_includes_the_resolved_device(computed_requests, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    rank(device="auto")
    computed_requests.clear()
    rank(device=torch.device("cpu"))
    assert computed_requests == []
    other = Hardware(device="another device", has_bfloat16=False)
    monkeypatch.setattr("depara.engine.devices.inspect_hardware", lambda *_: other)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    rank(device="auto")
    assert "Pooled" in computed_requests


def test_clear_removes_only_what_depara_wrote(cli, cache_directory):
    rank()
    foreign = {Path(cache_directory, name) for name in ("notes.txt", "mine.depara.npz")}
    for path in foreign:
        path.touch()
    assert json.loads(cli("cache", "info", "--json", "-").stdout)["entries"] > 0
    cli("cache", "clear")
    assert set(cache_directory.iterdir()) == foreign


def test_the_key_of_an_adapter_changes_with_its_base_model(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    base.mkdir()
    adapter.mkdir()
    (base / "config.json").write_text("{}")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    keys = set()
    for content in "old", "retrained":
        (base / "model.safetensors").write_text(content)
        keys.add(compute_model_key(depara.model_spec(f"hf:{adapter}")))
    assert len(keys) == 2


def test_the_key_of_a_checkpoint_changes_with_its_lineage(tmp_path):
    depara.train(RESNET, make_classification_pairs(4), tmp_path, epochs=1)
    (weights,) = tmp_path.glob("*.safetensors")
    copy = weights.copy(tmp_path / "best.safetensors")
    specs = [depara.model_spec("test_resnet", weights=str(path)) for path in (weights, copy)]
    assert len(set(map(compute_model_key, specs))) == 2


def test_the_key_of_a_timm_model_changes_with_the_commit_of_its_branch(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--timm--test_resnet.r160_in1k"
    (repository / "refs").mkdir(parents=True)
    keys = set()
    for commit in ("1" * 40, "2" * 40):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "model.safetensors").touch()
        (repository / "refs" / "dev").write_text(commit)
        keys.add(compute_model_key(depara.model_spec("test_resnet.r160_in1k,revision=dev")))
    assert len(keys) == 2
