"""Find which pretrained vision model to start from, and at which layer; then adapt it."""

from typing import TYPE_CHECKING

from depara.api import (
    build_graph,
    check,
    evaluate,
    export,
    extract_features,
    few_shot,
    filters,
    inspect_data,
    list_layers,
    list_models,
    load_encoder,
    predict,
    predict_in_parts,
    rank_models,
    select_layer,
    similarity,
    train,
    verify,
)

if TYPE_CHECKING:
    from depara.core.model_spec import model_spec
    from depara.errors import DeparaError, DeparaWarning, DownloadError, ModelError, UsageError
    from depara.fewshot.estimator import FewShotClassifier
    from depara.ranking.report import RankingReport, read_ranking
    from depara.scores.base import FeatureScore
    from depara.scores.graph import Graph
    from depara.training.grafting import graft

    __version__: str

__all__ = [
    "DeparaError",
    "DeparaWarning",
    "DownloadError",
    "FeatureScore",
    "FewShotClassifier",
    "Graph",
    "ModelError",
    "RankingReport",
    "UsageError",
    "build_graph",
    "check",
    "evaluate",
    "export",
    "extract_features",
    "few_shot",
    "filters",
    "graft",
    "inspect_data",
    "list_layers",
    "list_models",
    "load_encoder",
    "model_spec",
    "predict",
    "predict_in_parts",
    "rank_models",
    "read_ranking",
    "select_layer",
    "similarity",
    "train",
    "verify",
]


def __getattr__(name: str) -> object:
    """Import a public name on first access, so that ``import depara`` loads no NumPy or torch."""
    match name:
        case "__version__":
            from depara.core.records import get_versions

            return get_versions()["depara"]
        case "DeparaError" | "DeparaWarning" | "DownloadError" | "ModelError" | "UsageError":
            import depara.errors

            return getattr(depara.errors, name)
        case "FeatureScore":
            from depara.scores.base import FeatureScore

            return FeatureScore
        case "FewShotClassifier":
            from depara.fewshot.estimator import FewShotClassifier

            return FewShotClassifier
        case "Graph":
            from depara.scores.graph import Graph

            return Graph
        case "RankingReport":
            from depara.ranking.report import RankingReport

            return RankingReport
        case "graft":
            from depara.training.grafting import graft

            return graft
        case "model_spec":
            from depara.core.model_spec import model_spec

            return model_spec
        case "read_ranking":
            from depara.ranking.report import read_ranking

            return read_ranking
    raise AttributeError(f"module 'depara' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
