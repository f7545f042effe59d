"""A ranking's conclusion follows from its scores, and its next command runs as printed."""

import json
import shlex

import numpy as np
import pytest
import torch
from torch import nn

import depara
from depara.ranking.zoo import REFERENCE_ENCODER
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    SIZE,
    make_classification_pairs,
    make_images,
    make_model_spec,
    make_network,
    write_classes,
    write_images,
)

NET = "py:tests.factories:make_network,size=32"


class Scramble(nn.Module):
    """A deterministic function of the image whose outputs are uninformative."""

    def forward(self, features):
        return (1e4 * features).sin()


def parse_next_command(output):
    (line,) = (line for line in output.splitlines() if line.startswith("Next: depara "))
    return shlex.split(line)[2:]


def test_an_unrelated_target_gives_no_winner():
    target = make_network(9)
    target.fc = nn.Sequential(target.fc, Scramble())
    spec = depara.model_spec(target, size=SIZE, layer="fc")
    scores = []
    for seed in range(5):
        report = depara.rank_models(
            [RESNET, make_model_spec()], target=spec, probe=make_images(60, seed)
        )
        assert (
            "no candidate is clearly better than a model unrelated"
            in report.build_view().conclusion
        )
        assert not report.build_view().next_command
        scores.append(report.ranking[0].score)
    assert np.mean(scores) < 0.2


def test_related_target_gives_a_winner():
    single_channel_model = make_model_spec(1)
    single_channel_model.module.stem.weight.data[:, 1:] = 0
    report = depara.rank_models(
        [make_model_spec(0), single_channel_model],
        target=make_model_spec(9),
        probe=make_images(100),
    )
    assert report.build_view().conclusion.startswith("net0 at ")
    assert "(node + 10 × edge) / 11: 1 is the target itself, and 0 is unrelated" in str(report)
    assert "--method" not in str(report)
    assert {"params", "MACs"} <= set(report.build_view().tables[0].columns)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--method", "edges-only", "--edges", "pooled", "--no-z-score", "--seed", 3],
        ["--preset", "paper", "--lambda", 9, "--nodes", "aligned", "--fit", "pad"],
    ],
)
def test_tie_is_inconclusive_and_suggests_a_rerun_with_more_images(cli, tmp_path, options):
    write_images(tmp_path / "my photos", make_images(70))
    for number, change in enumerate((0, 0, 1)):
        net = make_network()
        net.fc.bias.data += number  # which no score reads
        net.stem.bias.data += 0.001 * change
        torch.save(net.state_dict(), tmp_path / f"{number}.pt")
    models = f"{NET},weights=0.pt,name=first", f"{NET},weights=1.pt,layer=blocks.1"
    shared_flags = (
        "--target",
        f"{NET},weights=2.pt,layer=blocks.1",
        "--probe",
        "my photos",
        *options,
    )
    output = cli(
        "rank-models",
        *models,
        "--layers",
        "last",
        *shared_flags,
        "--images",
        60,
        "--json",
        "before.json",
    ).stdout
    assert "Inconclusive: 2 of the 2 rows tie on these 60 images" in output

    output = cli(*parse_next_command(output), "--json", "after.json").stdout
    before, after = (json.loads((tmp_path / f"{x}.json").read_text()) for x in ("before", "after"))
    assert after["settings"] == before["settings"] | {"images": 240}
    assert (after["models"], after["target"]) == (before["models"], before["target"])
    assert after["probe"]["count"] == 70
    assert "To settle it, add images" in output
    assert "Next:" not in output


def test_next_command_uses_a_new_output_directory(cli, tmp_path):
    write_classes(tmp_path / "data", make_classification_pairs(8))
    ranking = "select-layer", "--model", RESNET, "--layer", "layer1", "--target-data", "data"
    for _ in range(2):
        output = cli(*ranking).stdout
        cli(*parse_next_command(output))
    assert len(list(tmp_path.glob("test_resnet-layer1*/depara.json"))) == 2
    assert "This ranking is for a frozen model" in output


def test_last_layer_ranking_suggests_select_layer(cli, tmp_path):
    write_classes(tmp_path / "data", make_classification_pairs(8))
    ranking = "rank-models", RESNET, "--layers", "last", "--target-data", "data", "--method", "knn"
    output = cli(*parse_next_command(cli(*ranking, "--images", 18).stdout)).stdout
    assert f"Layers of {RESNET}, ranked by knn on 18 images" in output


def test_report_states_when_built_in_images_are_used(cli, tmp_path):
    ranking = "rank-models", RESNET, "--target", EFFICIENTNET, "--images", 8
    write_images(tmp_path / "photos", make_images(8))
    assert "built-in photographs" in cli(*ranking).stdout
    assert "built-in" not in cli(*ranking, "--probe", "photos").stdout


def test_conclusion_and_next_command_name_the_same_model_without_a_target(fake_models):
    fake_models.signal = {REFERENCE_ENCODER.partition(",")[0]: 300, "close": 300, "far": 0}
    report = depara.rank_models([REFERENCE_ENCODER, "far", "close"], method="readout", images=100)
    view = report.build_view()
    arguments = shlex.split(view.next_command)
    exported = depara.model_spec(arguments[arguments.index("--model") + 1]).model
    assert [name for name in fake_models.signal if f" {name}" in view.conclusion] == [exported]


def test_vgg_layers_are_shown_and_selected_by_their_usual_names():
    report = depara.select_layer(
        "vgg11,weights=random,size=32", target_data=make_classification_pairs(2), layers=["relu2_1"]
    )
    assert [(row.layer, row.alias) for row in report.ranking] == [("features.4", "relu2_1")]
    assert report.build_view().tables[0].columns["layer"] == ["features.4 (relu2_1)"]
