"""Model specs and zoo files."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from depara import DeparaError, UsageError, model_spec
from depara.core.model_spec import ModelSpec, parse_spec
from depara.ranking.zoo import read_zoo_file

deterministic_settings = settings(max_examples=150, derandomize=True, deadline=None)
words = st.from_regex(r"[a-zé_][\w./\\-]{0,12}", fullmatch=True)
channels = st.tuples(*[st.floats(0.01, 1)] * 3)


@deterministic_settings
@given(
    st.builds(
        ModelSpec,
        source=st.sampled_from(["timm", "torchvision", "hf", "py"]),
        model=st.from_regex(r"[a-zé_][\w.-]{0,12}", fullmatch=True),
        weights=st.none() | words.map(lambda word: f"C:\\runs, old\\{word}"),
        key=st.none() | words,
        size=st.none() | st.integers(8, 2048),
        mean=st.none() | channels,
        std=st.none() | channels,
        layer=st.none() | words,
        name=st.none() | words,
        module=st.none(),
        revision=st.none(),
    )
)
def test_spec_round_trips_through_text(spec):
    assert parse_spec(str(spec)) == spec


@deterministic_settings
@given(st.lists(st.sampled_from([*",=:/ ²", "size", "std", "hf", "9"]) | st.text(max_size=3)))
def test_any_text_is_a_spec_or_a_usage_error(parts):
    with suppress(UsageError):
        assert parse_spec("".join(parts)).model


def test_path_object_is_always_a_training_run(tmp_path):
    directory = tmp_path / "lr,size=3"
    assert model_spec(directory, layer="head").run_directory == directory


@pytest.mark.parametrize("path", [r"C:\models\best.pt", r"C:\runs\birds", "d:/runs", r"runs\birds"])
def test_windows_path_parses_as_training_run(path):
    assert parse_spec(f"{path},layer=head") == ModelSpec("run", path, layer="head")


def test_commas_in_an_existing_path_do_not_start_keys(tmp_path):
    directory = tmp_path / "lr=0.1,bs=32,size=64"
    directory.mkdir()
    (directory / "depara.json").touch()
    for spec in (
        ModelSpec("run", directory.name, layer="head"),
        ModelSpec("hf", str(directory), size=32),
        ModelSpec("timm", "resnet18", weights=f"{directory}/depara.json", size=32),
    ):
        assert parse_spec(str(spec), tmp_path) == spec


def test_whitespace_and_letter_case_are_ignored():
    expected = ModelSpec("hf", "a/B", weights="random", size=64, mean=(0.5, 0.5, 0.5))
    assert parse_spec(" HF:a/B, Weights = Random , size=64,mean=0.5") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tf:resnet", "Unknown model source"),
        ("resnet18,resnet50", "spaces between models"),
        ("resnet18,size=big", "whole number"),
        ("resnet18,size=99999", "8 to 2048"),
        ("resnet18,mean=124/116/104", "0..1"),
        ("resnet18,std=0", "above 0"),
        ("resnet18,mean=0.5/0.5", "written like"),
        ("resnet18,layer=", "no value"),
        ("resnet18,revision=../main", "a commit"),
        ("torchvision:resnet18,revision=main", "timm and hf"),
        ("resnet18,size=8,size=9", "twice"),
    ],
)
def test_malformed_specs_are_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        parse_spec(text)


def test_zoo_paths_are_relative_to_the_zoo_file(tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "zoo.toml").write_text(
        "\ufeff[[models]]\nmodel = 'resnet18'\nweights = 'runs\\a.pt'\nmean = [0.1, 0.2, 0.3]\n"
        "[[models]]\nmodel = 'py:nets.py:build'\nsize = 64\n"
        "[[models]]\nmodel = 'hf:saved'\n[[models]]\nmodel = 'hf:owner/repo,weights=random'\n"
    )
    assert [str(spec) for spec in read_zoo_file(tmp_path / "zoo.toml")] == [
        f"resnet18,weights={tmp_path}/runs/a.pt,mean=0.1/0.2/0.3",
        f"py:{tmp_path}/nets.py:build,size=64",
        f"hf:{tmp_path}/saved",
        "hf:owner/repo,weights=random",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no models"),
        ("models = [", "Cannot read"),
        pytest.param("models = " + "[" * 5000, "Cannot read", id="deeply nested"),
        ("[[model]]\nmodel = 'a'", "unknown key 'model'"),
        ("modles = ['a']", "unknown key 'modles'"),
        ("[[models]]\nname = 'a'", "model 1"),
        ("models = ['a', {model = 'b', weight = 'c'}]", "model 2.*Did you mean weights"),
    ],
)
def test_invalid_zoo_files_are_rejected(tmp_path, text, message):
    (tmp_path / "zoo.toml").write_text(text)
    with pytest.raises(DeparaError, match=message):
        read_zoo_file(tmp_path / "zoo.toml")
