import numpy as np
import pytest
from click.testing import CliRunner
from scipy.cluster.hierarchy import linkage

from depara.commands.similarity import SimilarityReport
from depara.commands.verify_report import VerifyReport, compute_agreement
from depara.ranking.records import Panel, Pictures
from depara.ranking.report import RankingReport
from depara.stats.resampling import compute_margin_of_error
from depara_cli.main import main

RUN = {"versions": {"depara": "0.1.0"}, "timing": {"seconds": 1.0}}
PROBE = {"source": "photos", "count": 200, "digest": "0", "skipped": [], "images": []}
SETTINGS = {"method": "depara", "images": 200, "seed": 0, "fit": "crop", "pixel_range": None}
MODEL = {"spec": "resnet18", "digest": "0", "preprocessing": {}, "device": "cpu"}


class ReportFactory:
    """Synthetic reports, which need no model."""

    def make_ranking(self, scores, *, labeled=False, noise=0.02, seed=0, **fields):
        """Build a ranking from scores by name. Replicates depend only on the name and ``seed``."""
        by_layer = fields.get("command") == "select-layer"
        rows = []
        for depth, (name, score) in enumerate(scores.items(), start=1):
            rng = np.random.default_rng([seed, *name.encode()])
            replicates = score + rng.normal(0, noise, 20)
            margin = compute_margin_of_error(replicates)
            rows.append(
                {
                    "model": "net" if by_layer else name,
                    "layer": name if by_layer else "blocks.4",
                    "score": score,
                    "node": 0.5,
                    "edge": (score - 0.5) / 10,
                    "interval": (score - margin, score + margin),
                    "tied": max(scores.values()) - score <= margin,
                    "accuracy": 0.8 if labeled else None,
                    "accuracy_interval": (0.74, 0.86) if labeled else None,
                    "parameters": 11_200_000,
                    "macs": int(10 ** rng.uniform(7, 10)),
                    "depth": depth,
                    "related": False,
                    "replicates": replicates.tolist(),
                }
            )
        rows.sort(key=lambda row: -row["score"])
        target = {"kind": "model", "model": "teacher", "layer": "fc", "provenance": MODEL}
        if labeled:
            target = {"kind": "labels", "classes": ("a", "b"), "chance": 0.5}
            target["metric"] = "balanced accuracy"
        defaults = {
            "command": "rank-models",
            "target": target,
            "settings": SETTINGS
            | {
                "layers": "all" if by_layer else "best",
                "task": "classification" if labeled else None,
            },
            "ranking": [row | {"rank": rank} for rank, row in enumerate(rows, start=1)],
            "reference": [],
            "failed": [],
            "models": {row["model"]: MODEL for row in rows},
            "probe": PROBE,
        }
        return RankingReport(**defaults | fields, **RUN)

    def make_pictures(self, names):
        rng = np.random.default_rng(0)
        images = tuple(rng.integers(0, 256, (len(names), 8, 8, 3), dtype=np.uint8))
        target, *candidates = (
            Panel(name, name, rng.random((len(names), 8, 8)), rng.random((len(names),) * 2))
            for name in names[:2]
        )
        return Pictures(images, tuple(names), range(len(names)), target, tuple(candidates))

    def make_similarity(self, names):
        points = np.random.default_rng(0).normal(size=(len(names), 3))
        merges = linkage(points, "average")
        return SimilarityReport(
            settings=SETTINGS,
            labels=names,
            layers=["last"] * len(names),
            matrix=(11 - np.linalg.norm(points[:, None] - points, axis=2)).tolist(),
            sources={name: [other for other in names if other != name] for name in names},
            tree=[{"left": a, "right": b, "score": 11 - d} for a, b, d, _ in merges.tolist()],
            retrieval={"relevant": 1, "precision": [1, 0.5], "recall": [1, 1]},
            failed=[],
            models=dict.fromkeys(names, MODEL),
            probe=PROBE,
            **RUN,
        )

    def make_verification(self, names):
        scores = np.linspace(8, 4, len(names))
        accuracies = scores / 10 + np.random.default_rng(0).normal(0, 0.04, len(names))
        rows = [
            {"rank": i + 1, "model": name, "layer": "last", "score": scores[i]}
            | {"accuracy": accuracies[i], "negative_transfer": bool(accuracies[i] < 0.45)}
            for i, name in enumerate(names)
        ]
        return VerifyReport(
            method="depara",
            agreement=compute_agreement(scores, accuracies),
            rows=rows,
            scratch_model=names[0],
            scratch_accuracy=0.45,
            **RUN,
        )

    def make_report(self, kind, names):
        scores = {name: 8 - index / 10 for index, name in enumerate(names)}
        match kind:
            case "rank-models":
                return self.make_ranking(
                    scores, labeled=True, pictures=self.make_pictures(names[:6])
                )
            case "select-layer":
                return self.make_ranking(scores, command=kind)
            case "similarity":
                return self.make_similarity(names)
        return self.make_verification(names)


@pytest.fixture(scope="session")
def reports():
    return ReportFactory()


@pytest.fixture(scope="session")
def unsafe_names():
    """Names with markup or control characters, mapped to their expected rendering."""
    names = ["<script>alert(1)</script>", "[bold]", "$x^$", "a|b", "=1+1", "模型"]
    return {name: name for name in names} | {"\x1b[31mred": r"\x1b[31mred"}


@pytest.fixture(scope="session", params=["rank-models", "select-layer", "similarity", "verify"])
def unsafe_report(request, reports, unsafe_names):
    return reports.make_report(request.param, list(unsafe_names))


@pytest.fixture
def cli():
    return lambda *arguments: CliRunner().invoke(
        main, list(map(str, arguments)), catch_exceptions=False
    )


@pytest.fixture
def save_report(tmp_path):
    def write(report, name="report.json"):
        (tmp_path / name).write_text(report.to_json(), encoding="utf-8")
        return tmp_path / name

    return write
