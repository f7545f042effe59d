import numpy as np
import pytest

import depara
from depara.commands.similarity import compute_retrieval
from tests.factories import EFFICIENTNET, RESNET, SIZE, make_images, make_model_spec, make_network

IMAGES = make_images(16)


def make_models():
    sibling = make_network(0)
    sibling.stem.bias.data += 0.01
    return [
        make_model_spec(0),
        make_model_spec(1),
        depara.model_spec(sibling, size=SIZE, name="sibling"),
    ]


def test_the_matrix_holds_the_ranking_scores_and_each_graph_is_built_once(computed_requests):
    report = depara.similarity(make_models(), probe=IMAGES, cache=False)
    assert computed_requests == ["Pooled", "Maps"] * 3
    matrix = np.array(report.matrix)
    assert matrix.diagonal() == pytest.approx(41)
    target = make_model_spec(1, layer="blocks.1")
    options = {"layers": "last", "nodes": "abs", "edges": "pooled"}
    ranked = depara.rank_models([make_model_spec(0)], target=target, probe=IMAGES, **options)
    assert matrix[0, 1] == matrix[1, 0] == pytest.approx(ranked.ranking[0].score, abs=1e-5)
    assert report.sources["net0"] == ["sibling", "net1"]
    assert (report.tree[0].left, report.tree[0].right) == (0, 2)


def test_an_aligned_graph_needs_a_target():
    with pytest.raises(depara.UsageError, match="needs a target"):
        depara.similarity(make_models(), probe=IMAGES, edges="aligned")
    with pytest.raises(depara.UsageError, match="needs a target"):
        depara.build_graph(make_model_spec(), probe=IMAGES, nodes="aligned")


def test_truth_table_accepts_spreadsheet_formatting(tmp_path):
    truth = tmp_path / "truth.csv"
    truth.write_text("\ufeffOrder\r\n\r\nTarget;Source 1;Source 2\r\nnet0;sibling;net1\r\n")
    retrieval = depara.similarity(make_models(), probe=IMAGES, truth=truth).retrieval
    assert (retrieval.precision, retrieval.recall) == ([1, 0.5], [1, 1])


def test_the_best_5_of_19_are_relevant_as_in_the_paper():
    names = [f"task{i}" for i in range(20)]
    ranked = {name: [other for other in names if other != name] for name in names}
    truth = {"task0": names[3:] + names[1:3], "task1": ranked["task1"]}
    retrieval = compute_retrieval(truth, ranked)
    assert (retrieval.relevant, retrieval.precision[0], retrieval.precision[4]) == (5, 0.5, 0.8)


def test_a_label_missing_from_the_truth_table_is_reported():
    with pytest.raises(depara.DeparaError, match="does not mention c"):
        compute_retrieval({"a": ["b"]}, {"a": ["c"], "c": ["a"]})


def test_the_command_draws_the_tree(cli):
    assert f"└─ {EFFICIENTNET}" in cli("similarity", RESNET, EFFICIENTNET, "--images", 12).stdout
    assert "at least 2" in cli("similarity", RESNET, code=2).stderr
