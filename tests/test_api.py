"""The Python API as it is used from a notebook."""

import doctest
import inspect
from pathlib import Path

import pytest
import torch

import depara
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    make_classification_pairs,
    make_images,
    make_model_spec,
    write_classes,
)

FUNCTIONS = [name for name in depara.__all__ if name.islower()] + ["FewShotClassifier"]
SLOW_EXAMPLES = ("train", "verify", "similarity", "predict_in_parts", "evaluate", "export", "check")


def test_every_public_name_loads():
    assert [getattr(depara, name).__name__ for name in depara.__all__] == depara.__all__
    assert (
        f'version = "{depara.__version__}"'
        in (Path(__file__).parents[1] / "pyproject.toml").read_text()
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_is_explicit_and_documented(name):
    function = getattr(depara, name)
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert f"    {parameter.name}: " in inspect.getdoc(function)
        assert f" --{parameter.name.replace('_', '-')} " not in function.__doc__


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.sweep] if name in SLOW_EXAMPLES else [])
        for name in (*FUNCTIONS, "FeatureScore")
    ],
)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"c0": "wren", "c1": "robin"}
    write_classes(
        tmp_path / "birds",
        [(x, names[label]) for x, label in make_classification_pairs(7, 2, signal=0.8)],
    )
    namespace = {"depara": depara, "torch": torch, "Path": Path}
    example = doctest.DocTestParser().get_doctest(
        getattr(depara, name).__doc__, namespace, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_none_selects_defaults_and_device_and_path_objects_are_accepted(tmp_path):
    options = {"target_data": make_classification_pairs(4, seed=1), "device": torch.device("cpu")}
    none_options = dict.fromkeys(
        inspect.signature(depara.rank_models).parameters.keys() - {"models"}
    )
    depara.train(
        RESNET, make_classification_pairs(4), tmp_path / "run", epochs=1, device=None, seed=None
    )
    default_report = depara.rank_models([tmp_path / "run"], **options)
    assert (
        depara.rank_models([tmp_path / "run"], **none_options | options).ranking
        == default_report.ranking
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": 3}, "images= should be greater than or equal to 4, but got 3"),
        ({"method": "rsa", "lambda_": 2}, "lambda_= has no effect on method='rsa'"),
        ({"method": "knn"}, "Give target_data="),
        ({"method": "rigde"}, "Did you mean ridge"),
        ({"imges": 8}, "Did you mean images"),
        ({"probe": "--seed"}, "no directory or file '--seed'"),
    ],
)
def test_errors_name_the_keyword(options, message):
    with pytest.raises(depara.DeparaError, match=message):
        depara.rank_models([RESNET], **options)


def test_a_report_prints_as_its_table_and_converts_to_pandas():
    report = depara.rank_models([RESNET, EFFICIENTNET], target_data=make_classification_pairs(20))
    assert str(report) == repr(report)
    assert RESNET in repr(report)
    assert len(repr(report)) < 1500
    assert report.to_pandas()["score"].tolist() == [row.score for row in report.ranking]


def test_an_encoder_is_loaded_from_a_row(tmp_path):
    models = [f"{RESNET},name=named", make_model_spec(0)]
    report = depara.rank_models(
        models, target_data=make_classification_pairs(4), fit="pad", layers="last"
    )
    (tmp_path / "report.json").write_text(report.to_json())
    saved = {row.model: row for row in depara.read_ranking(tmp_path / "report.json").ranking}
    in_memory = {row.model: row for row in report.ranking}
    images = torch.tensor(make_images(2)).permute(0, 3, 1, 2)[:, :, :20] / 255
    for row, model in (
        (in_memory["named"], RESNET),
        (saved["named"], RESNET),
        (in_memory["net0"], make_model_spec(0)),
    ):
        expected = depara.load_encoder(model, row.layer, fit="pad")(images)
        assert torch.equal(depara.load_encoder(row)(images), expected)
    with pytest.raises(depara.UsageError, match="built by code"):
        depara.load_encoder(saved["net0"])


def test_a_row_is_accepted_as_a_model(tmp_path):
    pairs = make_classification_pairs(4)
    row = depara.select_layer(make_model_spec(0), target_data=pairs).ranking[0]
    assert [layer.name for layer in depara.list_layers(row).layers] == [row.layer]
    assert (
        depara.rank_models([row], target_data=pairs, intent="linear").ranking[0].layer == row.layer
    )
    assert depara.export(row, tmp_path / "encoder.pt2").layer.name == row.layer
    images, labels = map(list, zip(*pairs, strict=True))
    assert len(depara.FewShotClassifier(row).fit(images, labels).predict(images)) == len(pairs)
