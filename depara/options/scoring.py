"""The hyperparameters of the transferability scores."""

from typing import Literal

from depara.options.base import Attribution, EdgeForm, NodeForm, Options, Preset, option

_PAPER_PRESET = {
    "nodes": "signed",
    "node_images": "all",
    "edges": "flat",
    "z_score": False,
    "lambda_": 1.0,
    "precision": "float32",
}


class GraphOptions(Options):
    """The options of the DEPARA score, some of which other scores share."""

    preset: Preset | None = option(
        "paper sets the defaults of the other options to the DEPARA paper's equations as printed.",
        default=None,
        group="score",
    )
    nodes: NodeForm = option(
        "Which attribution maps are compared. A map shows the pixels that an output depends on.",
        default="aligned",
        default_help="aligned; abs for similarity",
        group="graph",
        choice_help={
            "aligned": "Maps of the layer's prediction of the target.",
            "abs": "Maps of the layer's own output, without their signs.",
            "signed": "Maps of the layer's own output, as in the paper.",
        },
    )
    node_images: int | Literal["all"] = option(
        "How many of the images get attribution maps, which are the slow part.",
        default=4,
        metavar="N|all",
        limits={"ge": 2},
        group="graph",
    )
    attribution: Attribution = option(
        "The method that computes the attribution maps.", default="gradient-input", group="graph"
    )
    edges: EdgeForm = option(
        "What decides how alike two images are.",
        default="aligned",
        default_help="aligned; pooled for similarity; flat for rsa, dds and cka",
        group="graph",
        choice_help={
            "aligned": "The layer's prediction of the target.",
            "pooled": "The layer's features, averaged over positions.",
            "flat": "The layer's whole output, as in the paper.",
        },
    )
    z_score: bool | None = option(
        "Standardize each feature. It applies to --edges pooled and --edges flat.",
        default=None,
        default_help="yes",
        group="graph",
    )
    lambda_: float = option(
        "The weight of the edge term, where the node term has 1.",
        default=10.0,
        default_help="10; 40 with --nodes abs",
        limits={"ge": 0, "le": 1e6},
        group="graph",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset:
            for name in _PAPER_PRESET.keys() & vars(self).keys() - self.explicit_options:
                self._set(name, _PAPER_PRESET[name])
