import base64
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from depara.ranking.gallery import select_strongest_edges
from depara.ranking.records import TargetInfo
from depara.reports.base import redact_absolute_paths, relativize_paths

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


@pytest.fixture(scope="module")
def page(unsafe_report):
    return unsafe_report.to_html()


def extract_plot_text(page):
    plots = re.findall(r"data:image/svg\+xml;base64,([^\"]+)", page)
    roots = [ElementTree.fromstring(base64.b64decode(plot)) for plot in plots]
    return "\n".join(text.text for root in roots for text in root.findall(".//{*}text"))


def test_names_are_escaped_in_the_page_and_the_fragment(unsafe_report, page, unsafe_names):
    for markup in (page, unsafe_report._repr_html_()):
        assert "<script" not in markup
        assert "\x1b" not in markup
        cells = {html.unescape(cell) for cell in re.findall(r">([^<]*)</td>", markup)}
        assert cells >= set(unsafe_names.values())


def test_names_are_escaped_in_plots(unsafe_report, page, unsafe_names):
    if unsafe_report.command == "verify":  # its dots carry ranks, not names
        assert "from scratch" in extract_plot_text(page)
    else:
        assert all(name in extract_plot_text(page) for name in unsafe_names.values())


def test_the_page_has_no_external_resources(page):
    urls = re.findall(r"\b(?:src|href)=\"([^\"]*)", page)
    assert len(urls) > 2
    assert all(url.startswith("data:") for url in urls)
    assert not re.search(r"url\(|@import|https?://", page)


def test_the_page_says_whether_it_embeds_probe_images(unsafe_report, page):
    has_pictures = unsafe_report.command == "rank-models"
    assert ("embeds 6 images" in page) == ("image/jpeg" in page) == has_pictures


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_a_browser_logs_no_error_and_requests_nothing(reports, unsafe_names, tmp_path):
    file = tmp_path / "page.html"
    log = tmp_path / "net.json"
    file.write_text(reports.make_report("rank-models", list(unsafe_names)).to_html(), "utf-8")
    options = [f"--user-data-dir={tmp_path / 'profile'}", f"--log-net-log={log}"]
    process = subprocess.run(
        [CHROMIUM, *FLAGS, *options, "--enable-logging=stderr", "--dump-dom", file.as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=60,
        check=True,
    )
    assert "<h1>Start from &lt;script&gt;alert(1)&lt;/script&gt;" in process.stdout
    assert "CONSOLE" not in process.stderr  # where a request that the page's policy stops shows too
    events = json.loads(log.read_text())["events"]
    initiators = {event.get("params", {}).get("initiator") for event in events}
    assert initiators <= {None, "not an origin"}  # the browser's own requests have none


def test_the_page_is_isolated_from_matplotlib_rcparams(reports):
    report = reports.make_ranking({"a": 2, "b": 1})
    first = report.to_html()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        assert report.to_html() == first
        assert matplotlib.rcParams.copy() == before


def test_layers_are_plotted_by_depth(reports):
    page = reports.make_ranking({"stem": 1, "block": 2}, command="select-layer").to_html()
    assert {"depara score", "node", "edge"} <= set(extract_plot_text(page).splitlines())


def test_the_table_comes_first_and_accuracy_is_plotted_where_there_is_one(reports):
    page = reports.make_ranking({"a": 2, "b": 1}, labeled=True).to_html()
    assert page.index("<table") < page.index("<img")
    assert {"balanced accuracy", "80.0%"} <= set(extract_plot_text(page).splitlines())


@pytest.mark.filterwarnings("error")
def test_abbreviated_names_stay_distinct(reports):
    names = [
        f"resnet18,weights=data/team/experiments/{run}/checkpoints/last.pt,size=64"
        for run in ("warm", "cold")
    ]
    names += [f"{'x' * 40}{middle}{'x' * 40}" for middle in "12"]
    for kind in ("rank-models", "similarity"):
        texts = extract_plot_text(reports.make_report(kind, names).to_html())
        assert all(word in texts for word in ("warm", "cold", "x1x", "x2x"))
        assert "checkpoints" not in texts


def test_an_empty_ranking_has_a_page(reports):
    page = reports.make_ranking({}, failed=[{"model": "a", "reason": "No such model."}]).to_html()
    assert "<h1>Nothing was ranked." in page
    assert "No such model." in page


@pytest.mark.filterwarnings("error")
def test_the_smallest_reports_are_drawn_without_warnings(reports):
    assert reports.make_ranking({"a": 1}, noise=0).to_html()
    assert reports.make_similarity(["a", "b"]).to_html()


def test_the_strongest_edges_of_classes_never_join_two_classes():
    classes = np.array([0, 0, 1, 1])
    assert select_strongest_edges(1.0 * (classes[:, None] == classes), 4) == {(0, 1), (2, 3)}


@pytest.mark.parametrize(
    "name", ["/m/01g317", "/Apparel/Shoes/Boots", "Plastic /PET/HDPE", "batch (1)/usr/010.png"]
)
def test_names_that_only_resemble_absolute_paths_are_kept(name):
    target = TargetInfo(kind="labels", classes=(name,), model="/Users/alice/run")
    redacted = redact_absolute_paths(target)
    assert (redacted.classes, redacted.model) == ((name,), "…/run")
    assert relativize_paths(name) == name
