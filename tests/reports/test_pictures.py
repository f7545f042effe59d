import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import depara
from depara.ranking.gallery import blend_heatmap
from tests.factories import make_model_spec

FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 8, 3, 2), nn.ReLU())
"""


class ForwardOnly(nn.Module):
    def forward(self, images):
        output = images.clone()
        if output.requires_grad:
            output.register_hook(self.refuse)
        return output

    @staticmethod
    def refuse(_):
        raise NotImplementedError("no backward pass")


def make_tiny_model(seed, *first):
    torch.manual_seed(seed)
    net = nn.Sequential(*first, nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 8, 3, 2))
    return depara.model_spec(net, size=32)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    rng = np.random.default_rng(0)
    lines = ["path,label"]
    for index in range(15):
        name = f"{'abc'[index % 3]}/{index}.png"
        (directory / name).parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(directory / name)
        lines.append(f"{directory / name},{index / 2}")
    regression_csv = tmp_path_factory.mktemp("numbers") / "numbers.csv"
    regression_csv.write_text("\n".join(lines))
    return {"classification": directory, "regression": regression_csv}


@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "paper"}, {"method": "cka"}, {"method": lambda ours, _: ours.std()}],
    ids=["depara", "paper", "cka", "custom"],
)
def test_the_target_and_the_top_rows_have_panels(options):
    report = depara.rank_models(
        [make_tiny_model(1), make_tiny_model(2)],
        target=make_tiny_model(0),
        images=8,
        cache=False,
        pictures=True,
        **options,
    )
    pictures = report.pictures
    panel_keys = [(panel.name, panel.layer) for panel in pictures.candidates]
    assert panel_keys == [(row.model, row.layer) for row in report.ranking]
    for panel in (pictures.target, *pictures.candidates):
        assert len(panel.maps) == 6
        assert panel.edges.shape == (8, 8)
    assert not any(np.array_equal(pictures.target.maps, p.maps) for p in pictures.candidates)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_labels_have_edges_and_no_maps(data, task):
    report = depara.select_layer(
        make_tiny_model(1), target_data=data[task], task=task, cache=False, pictures=True
    )
    assert report.pictures.target.maps is None
    edges = report.pictures.target.edges
    assert edges[0, 1] > edges[0, -1]  # images are sorted by label
    assert "Where they look" in report.to_html()


def test_pictures_are_optional_and_do_not_change_the_json():
    def run(**options):
        return depara.select_layer(
            make_tiny_model(1), target=make_tiny_model(0), images=8, cache=False, **options
        )

    plain = run()
    pictured = run(pictures=True)
    assert plain.pictures is None
    untimed = [json.loads(report.to_json()) | {"timing": None} for report in (plain, pictured)]
    assert untimed[0] == untimed[1]
    assert "pictures" not in untimed[0]


def test_a_model_without_gradients_has_maps(data):
    report = depara.rank_models(
        [make_tiny_model(1), make_tiny_model(2, ForwardOnly())],
        target_data=data["classification"],
        cache=False,
        pictures=True,
    )
    assert [len(panel.maps) for panel in report.pictures.candidates] == [6, 6]


def make_spot_images():
    """Generate red or green squares of near-mean color on a bright background, with their masks."""
    rng = np.random.default_rng(0)
    pairs = []
    masks = {}
    for index in range(40):
        image = rng.integers(235, 256, (32, 32, 3), np.uint8)
        mask = np.zeros((32, 32), bool)
        top, left = rng.integers(0, 22, 2)
        mask[top : top + 10, left : left + 10] = True
        image[mask] = [(150, 100, 104), (100, 140, 104)][index % 2]
        pairs.append((image, f"c{index % 2}"))
        masks[image.tobytes()] = mask
    return pairs, masks


@pytest.mark.parametrize(("layer", "map_layer"), [("act", "act"), ("flatten", "blocks.1")])
def test_overlay_highlights_the_object_not_the_background(layer, map_layer):
    pairs, masks = make_spot_images()
    pictures = depara.rank_models(
        [make_model_spec(layer=layer)], target_data=pairs, pictures=True
    ).pictures
    (panel,) = pictures.candidates
    assert panel.map_layer == map_layer
    for position, evidence in zip(pictures.map_indices, panel.maps, strict=True):
        image = pictures.images[position]
        overlaid = np.asarray(
            Image.fromarray(blend_heatmap(image, evidence)).resize((32, 32)), float
        )
        redness = overlaid[..., 0] - overlaid[..., 2]
        mask = masks[image.tobytes()]
        assert redness[mask].mean() > 2 * redness[~mask].mean()


def test_a_transformers_maps_leave_out_its_class_token():
    model = "test_vit,weights=random,size=64"
    report = depara.select_layer(model, target=make_tiny_model(0), images=8, pictures=True)
    assert report.pictures.candidates[0].maps.shape == (6, 4, 4)


@pytest.mark.parametrize("flags", [[], ["--pictures"]])
def test_the_command_embeds_images_only_when_asked(cli, data, tmp_path, flags):
    (tmp_path / "nets.py").write_text(FACTORY)
    model = f"py:{tmp_path / 'nets.py'}:build,size=32"
    data_flags = ["--target-data", data["classification"]]
    result = cli("rank-models", model, *data_flags, "--no-cache", "--html", "-", *flags)
    assert result.exit_code == 0
    assert result.stdout.startswith("<!doctype html>")
    assert ("image/jpeg" in result.stdout) == (flags == ["--pictures"])


def test_pictures_need_html(cli):
    result = cli("rank-models", "--pictures")
    assert result.exit_code == 2
    assert "no effect without --html" in result.stderr
