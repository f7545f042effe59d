"""Outputs never destroy user files, and shared reports contain no private data."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import timm
import torch

import depara
from depara.storage import directories
from tests.factories import RESNET, make_classification_pairs, write_classes

RANK = "rank-models", "--target-data", "data"
CHECKPOINT_MODEL = "test_resnet,weights=best.pt,size=32"


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "data", make_classification_pairs(6))
    torch.save(timm.create_model("test_resnet").state_dict(), "best.pt")
    Path("zoo.toml").write_text(f'models = ["{CHECKPOINT_MODEL}"]')
    Path("labels.csv").write_text("path,label\nmy,work\n")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_in_shell(line):
    line = f"{sys.executable} -m depara_cli {line}"
    return subprocess.run(line, shell=True, capture_output=True, text=True)


@pytest.mark.parametrize("option", ["--json", "--html", "--markdown", "--save-probe"])
def test_a_users_file_is_replaced_only_with_overwrite_and_keeps_its_mode(cli, option):
    Path("labels.csv").chmod(0o600)
    before = read_all_files()
    assert "--overwrite" in cli(*RANK, RESNET, option, "labels.csv", code=1).stderr
    assert read_all_files() == before
    cli(*RANK, RESNET, option, "labels.csv", "--overwrite")
    assert read_all_files() != before
    assert Path("labels.csv").stat().st_mode & 0o777 == 0o600
    cli(*RANK, RESNET, option, "labels.csv")  # now it is depara's own


def test_a_report_replaces_no_other_kind_of_output(cli):
    cli("few-shot", "--model", RESNET, "--data", "data", "--out", "run", "--markdown", "a.md")
    Path("notes.md").write_text(Path("a.md").read_text() + "\nMy own thoughts.\n")
    before = read_all_files()
    for option, name in [
        ("--json", "a.md"),
        ("--json", "run/depara.json"),
        ("--markdown", "notes.md"),
    ]:
        cli(*RANK, RESNET, option, name, code=1)
    cli("predict", "run", "data", "--csv", "labels.csv", code=1)
    assert read_all_files() == before
    for _ in range(2):
        cli("predict", "run", "data", "--csv", "new.csv", "--json", "new.json")


@pytest.mark.parametrize("option", ["--json", "--save-probe"])
def test_no_input_is_replaced_even_with_overwrite(cli, option):
    depara.train(RESNET, "data", "run", epochs=1)
    rows = (f"{path.relative_to('data')},{path.parent.name}" for path in Path("data").glob("*/*"))
    Path("data/metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    weights = next(Path("run").glob("weights-*"))
    before = read_all_files()
    for model, input_path in [
        (["--zoo", "zoo.toml"], "best.pt"),
        (["--zoo", "zoo.toml"], "zoo.toml"),
        ([CHECKPOINT_MODEL], "./best.pt"),
        (["run"], weights),
        (["run"], "run/depara.json"),
        ([RESNET], "data/c0/001.png"),
        ([RESNET], "data/metadata.csv"),
    ]:
        assert (
            "its own file" in cli(*RANK, *model, option, input_path, "--overwrite", code=2).stderr
        )
    assert read_all_files() == before


def test_files_referenced_by_a_report_or_classifier_count_as_inputs(cli):
    cli(*RANK, CHECKPOINT_MODEL, RESNET, "--images", 6, "--json", "r.json")
    depara.few_shot(CHECKPOINT_MODEL, "data", "quick")
    before = read_all_files()
    cli("verify", "r.json", "--data", "data", "--json", "best.pt", "--overwrite", code=2)
    cli("predict", "quick", "data", "--csv", "best.pt", "--overwrite", code=2)
    assert read_all_files() == before


def test_python_api_has_the_same_overwrite_policy():
    before = read_all_files()
    with pytest.raises(depara.DeparaError, match="overwrite=True"):
        depara.rank_models([RESNET], target_data="data", save_probe="labels.csv")
    with pytest.raises(depara.UsageError, match="an input"):
        depara.rank_models(zoo="zoo.toml", target_data="data", save_probe="best.pt", overwrite=True)
    with pytest.raises(depara.UsageError, match="an input"):
        depara.export(CHECKPOINT_MODEL, "best.pt", overwrite=True)
    assert read_all_files() == before


@pytest.mark.skipif(os.name != "posix", reason="needs /dev")
def test_logs_are_appended_to_and_a_full_disk_is_a_plain_error(cli, monkeypatch):
    cli(*RANK, RESNET, "--json", "r.json")
    for log in ("job.log", "summary"):
        Path(log).write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(Path("summary").absolute()))
    run_in_shell("check r.json --markdown /dev/stdout >> job.log")
    run_in_shell('check r.json --markdown "$GITHUB_STEP_SUMMARY"')
    run_in_shell("check r.json --markdown /dev/stdout > new.log")
    for log, start, count in (
        ("job.log", "earlier\n", 2),
        ("summary", "earlier\n", 1),
        ("new.log", "", 2),
    ):
        assert Path(log).read_text().startswith(f"{start}## ")
        assert Path(log).read_text().count("Passed") == count
    for line in ("check r.json", "check r.json --json -") * Path("/dev/full").exists():
        result = run_in_shell(f"{line} > /dev/full")
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert "No space left" in result.stderr


def test_successful_command_writes_nothing_to_stderr():
    result = run_in_shell(f"layers --model {RESNET}")
    assert (result.returncode, result.stderr) == (0, "")


def test_only_one_concurrent_save_to_a_directory_succeeds(monkeypatch):
    classifiers = [
        depara.FewShotClassifier(RESNET).fit(make_classification_pairs(4, seed=s)) for s in range(2)
    ]
    barrier = threading.Barrier(2)
    write = directories.write_bytes
    monkeypatch.setattr(directories, "check_writable", lambda _: barrier.wait())
    monkeypatch.setattr(directories, "write_bytes", lambda *a: (write(*a), time.sleep(0.2)))
    with ThreadPoolExecutor(2) as pool:
        errors = [run.exception() for run in [pool.submit(c.save, "run") for c in classifiers]]
    assert sorted("Another run" in str(error) for error in errors) == [False, True]
    assert len(depara.predict("run", "data").predictions) == 18


def test_corrupt_reports_and_manifests_fail_without_traceback(cli):
    cli(*RANK, RESNET, CHECKPOINT_MODEL, "--json", "r.json")
    Path("r.json").write_text(json.dumps(json.loads(Path("r.json").read_text()) | {"models": {}}))
    assert "damaged" in cli("verify", "r.json", "--data", "data", code=1).stderr
    Path("data/depara.json").write_text("[" * 100_000)
    assert "damaged" in cli("predict", "data", "data", code=1).stderr


def test_reports_hold_no_group_and_pages_no_absolute_path(tmp_path, monkeypatch):
    home = tmp_path / "Jane Doe"
    for run in ("a", "b"):
        (home / run).mkdir(parents=True)
        torch.save(timm.create_model("test_resnet").state_dict(), home / run / "best.pt")
    rows = [
        f"{path},{path.parent.name},secret{i // 2}"
        for i, path in enumerate(sorted(tmp_path.glob("data/*/*")))
    ]
    (home / "table.csv").write_text("\n".join(["path,label,patient_id", *rows]))
    models = [f"test_resnet,weights={home / run}/best.pt,size=32" for run in ("a", "b", "absent")]
    monkeypatch.chdir(tmp_path / "data")
    report = depara.rank_models(models, target_data=home / "table.csv", pictures=True)
    assert max(report.probe.groups) == 8
    assert "secret" not in report.to_json() + report.to_markdown() + report.to_html()
    page = re.sub(
        r"base64,([^\"]+)",
        lambda m: str(b64decode(m[1]) * m[1].startswith("PD94")),
        report.to_html(),
    )
    assert not any(part in page for part in ("Jane Doe", "Doe/", tmp_path.name))
    assert all(f"weights={start}/best.pt" in page for start in ("…", "…1"))


def test_json_and_markdown_hold_relative_paths_that_still_resolve(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    report = depara.select_layer(RESNET, target_data=tmp_path / "data")
    assert str(tmp_path) not in report.to_json() + report.to_markdown()
    assert Path(json.loads(report.to_json())["probe"]["source"]).samefile(tmp_path / "data")


def test_a_class_name_that_looks_like_a_path_is_unchanged():
    pairs = [(image, f"/m/0{label}") for image, label in make_classification_pairs(4, classes=2)]
    report = depara.select_layer(RESNET, target_data=pairs)
    assert json.loads(report.to_json())["target"]["classes"] == ["/m/0c0", "/m/0c1"]


def test_a_write_removes_only_the_stale_temporary_files_of_its_path(cli):
    stale, recent, other = (
        Path(name) for name in ("a.json.0123abcd.partial", "a.json.4567abcd.partial", "a.partial")
    )
    for path in stale, recent, other:
        path.touch()
    for path in stale, other:
        os.utime(path, (0, 0))
    cli("cache", "info", "--json", "a.json")
    assert [path.exists() for path in (stale, recent, other)] == [False, True, True]


def test_predict_does_not_print_the_rows_that_it_writes(cli):
    depara.few_shot(RESNET, "data", "run")
    assert "001.png" in cli("predict", "run", "data").stdout
    assert "001.png" not in cli("predict", "run", "data", "--csv", "rows.csv").stdout
    assert "001.png" in Path("rows.csv").read_text()


def test_an_error_names_its_option_for_each_front_end(cli):
    with pytest.raises(depara.UsageError) as caught:
        depara.select_layer(RESNET, target_data="data", images=1)
    assert caught.value.options == ("images",)
    assert "images=" in str(caught.value)
    assert "--images" in cli(*RANK, RESNET, "--images", 1, code=2).stderr


def test_report_is_written_when_stdout_is_closed(tmp_path):
    command = sys.executable, "-m", "depara_cli", "cache", "info", "--json", "info.json"
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert json.loads((tmp_path / "info.json").read_bytes())["entries"] == 0
