"""What ``--help`` shows."""

import re

import click
import pytest

import depara
from depara.scores import SCORES
from depara_cli.main import main
from tests.factories import make_classification_pairs, make_model_spec

COMMANDS = [name for name, command in main.commands.items() if not isinstance(command, click.Group)]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_is_shown_once_with_a_sentence(cli, name):
    command = main.commands[name]
    entries = [
        x for section in command.get_sections(click.Context(command)).values() for x in section
    ]
    assert len(entries) == len(command.params)
    help_text = cli(name, "--help-all").stdout
    for term, text, _ in entries:
        assert len(re.findall(rf"^  {re.escape(term)}(?: |$)", help_text, re.MULTILINE)) == 1
        assert len(text.split()) >= 4, term


@pytest.mark.parametrize("name", COMMANDS)
def test_choice_help_covers_every_choice(name):
    command = main.commands[name]
    for parameter in command.params:
        if choice_help := command.details[parameter.name].choice_help:
            assert set(choice_help) == set(parameter.type.choices)


def test_the_common_options_come_first(cli):
    flags = re.findall(r"^  (--[\w-]+)", cli("rank-models", "--help-all").stdout, re.MULTILINE)
    assert flags[0] == "--target-data"
    expected_order = ["--probe", "--zoo", "--json", "--lambda", "--device"]
    assert sorted(expected_order, key=flags.index) == expected_order


def test_brief_help_has_examples_and_only_the_main_options(cli):
    help_text = cli("rank-models", "--help").stdout
    flags = re.findall(r"^  (--[\w-]+)", help_text, re.MULTILINE)
    assert {"--target-data", "--out", "--max-latency", "--json"} <= set(flags)
    assert "--lambda" not in flags
    assert len(help_text.splitlines()) <= 60


@pytest.mark.parametrize("name", COMMANDS)
def test_examples_use_existing_options(cli, name):
    command = main.commands[name]
    for line in re.findall(rf"^  depara {name} (.*)", cli(name, "--help").stdout, re.MULTILINE):
        assert any(command.make_context(name, line.split()).params.values())


def test_each_method_has_its_line_in_the_command_and_in_python(cli):
    help_text = " ".join(cli("select-layer", "--help-all").stdout.split()).replace("- ", "-")
    for name, score in SCORES.items():
        assert f"{name} {score.summary}" in help_text
        assert f"'{name}': {score.summary}" in depara.select_layer.__doc__


def test_ranking_describes_its_score():
    report = depara.select_layer(
        make_model_spec(), target_data=make_classification_pairs(4), method="knn"
    )
    assert SCORES["knn"].summary[1:].partition(".")[0] in str(report)
