import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import depara
from depara.ranking.records import find_model_rows

SCORES = {"resnet50.a1_in1k": 7.0, "vgg19": 6.0, "mine": 5.0}
FAILURE = {"model": "broken", "reason": "No such model."}


@pytest.fixture
def check_against_baseline(cli, save_report, reports):
    """Check a report against the baseline of SCORES."""
    baseline = save_report(reports.make_ranking(SCORES), "baseline.json")
    return lambda report, *arguments: cli(
        "check", save_report(report), "--baseline", baseline, *arguments
    )


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("", 0),
        ("--best resnet50.a1_in1k", 0),
        ("--best resnet50", 0),
        ("--best resnet", 3),
        ("--best vgg19", 3),
        ("--best-layer blocks.4", 0),
        ("--best-layer blocks", 3),
        ("--min-score 7", 0),
        ("--min-score 7.01", 3),
        ("--min-score 5 --model mine", 0),
        ("--min-score 6 --model mine", 3),
        ("--min-score 0 --model absent", 3),
        ("--best resnet50 --min-score 8", 3),
        ("--min-score nan", 2),
        ("--model mine", 2),
        ("--tolerance 0.1", 2),
    ],
)
def test_conditions_on_one_report(cli, save_report, reports, arguments, code):
    assert (
        cli("check", save_report(reports.make_ranking(SCORES)), *arguments.split()).exit_code
        == code
    )


@pytest.mark.parametrize(("scores", "failed"), [(SCORES, [FAILURE]), ({}, [])])
def test_a_failed_model_or_an_empty_ranking_fails(cli, save_report, reports, scores, failed):
    assert cli("check", save_report(reports.make_ranking(scores, failed=failed))).exit_code == 3


def test_noise_passes(check_against_baseline, reports):
    assert (
        check_against_baseline(reports.make_ranking(SCORES | {"vgg19": 5.9}, seed=1)).exit_code == 0
    )


def test_a_small_consistent_drop_fails_with_a_diff(check_against_baseline, reports):
    report = reports.make_ranking(SCORES | {"vgg19": 5.98})
    assert np.ptp(report.ranking[1].interval) > 10 * 0.02
    result = check_against_baseline(report)
    assert result.exit_code == 3
    assert "vgg19 6.0000 5.9800 -0.0200 dropped" in " ".join(result.stdout.split())


@pytest.mark.parametrize(("tolerance", "code"), [(0.2, 0), (0.05, 3), (-1, 2)])
def test_a_tolerance_replaces_the_paired_error(check_against_baseline, reports, tolerance, code):
    report = reports.make_ranking(SCORES | {"vgg19": 5.9}, seed=1)
    assert check_against_baseline(report, "--tolerance", tolerance).exit_code == code


@pytest.mark.parametrize(
    ("scores", "unmet"),
    [
        (SCORES, []),
        (SCORES | {"mine": 5.5, "newcomer": 1}, []),
        (SCORES | {"vgg19": 7.01}, []),
        (SCORES | {"vgg19": 8}, ["the winner has not changed"]),
        (SCORES | {"newcomer": 8}, ["the winner has not changed"]),
        ({"resnet50.a1_in1k": 7, "vgg19": 6}, ["none went missing"]),
    ],
    ids=["same", "rise", "swap within the error", "overtaken", "new winner", "missing"],
)
def test_conditions_against_a_baseline(check_against_baseline, reports, scores, unmet):
    result = check_against_baseline(reports.make_ranking(scores), "--json", "-")
    conditions = json.loads(result.stdout)["conditions"]
    assert [condition["name"] for condition in conditions if not condition["met"]] == unmet
    assert result.exit_code == (3 if unmet else 0)


def test_new_weights_under_the_same_label_are_compared(reports):
    before = reports.make_ranking(SCORES)
    models = {name: m.model_copy(update={"digest": "1"}) for name, m in before.models.items()}
    assert depara.check(reports.make_ranking(SCORES, models=models), baseline=before).passed


@pytest.mark.parametrize(
    ("field_name", "change", "expected_key"),
    [
        ("probe", {"digest": "1"}, "probe"),
        ("settings", {"seed": 1}, "setting 'seed'"),
        ("settings", {"method": "cka"}, "setting 'method'"),
        ("target", {"layer": "other"}, "target"),
    ],
)
def test_incomparable_reports_are_refused(
    check_against_baseline, reports, field_name, change, expected_key
):
    changed = getattr(reports.make_ranking(SCORES), field_name).model_copy(update=change)
    result = check_against_baseline(reports.make_ranking(SCORES, **{field_name: changed}))
    assert result.exit_code == 1
    assert f"they differ in {expected_key}." in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "Cannot read"),
        ("[]", "is not a report"),
        ('{"schema_version": 1, "command": "verify"}', "is not a report"),
        ('{"schema_version": 99}', "Upgrade depara"),
        ('{"schema_version": 1, "command": "rank-models"}', "is damaged"),
    ],
)
def test_an_unusable_file_is_refused(cli, tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    result = cli("check", tmp_path / "report.json")
    assert result.exit_code == 1
    assert message in result.stderr


def test_a_failed_check_still_writes_its_summary(check_against_baseline, reports, tmp_path):
    result = check_against_baseline(
        reports.make_ranking(SCORES | {"mine": 1}), "--markdown", tmp_path / "summary.md"
    )
    assert result.exit_code == 3
    assert "**Failed: 1 of 4 not met.**" in (tmp_path / "summary.md").read_text()


def test_help_and_check_import_neither_torch_nor_matplotlib(save_report, reports):
    path = save_report(reports.make_ranking(SCORES))
    for arguments in (["rank-models", "--help"], ["check", path, "--baseline", path]):
        command = [sys.executable, "-X", "importtime", "-m", "depara_cli", *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
        assert "click" in imported
        assert not imported & {"torch", "matplotlib"}


def test_a_bare_name_matches_only_if_unambiguous():
    rows = [Mock(model=x) for x in ("resnet18.a1,size=64", "vit,size=64", "vit,size=96")]
    assert [find_model_rows(rows, name) for name in ("resnet18", "vit")] == [rows[:1], []]
