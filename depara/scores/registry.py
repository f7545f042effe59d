"""The score class of each ``--method`` value, and its construction from options."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass

from depara.errors import UsageError
from depara.options.scoring import GraphOptions
from depara.scores.base import Score
from depara.scores.graph import Cka, Dds, Depara, EdgesOnly, NodesOnly, Rsa
from depara.scores.knn import Knn
from depara.scores.logme import LogMe
from depara.scores.readout import Readout
from depara.scores.ridge import Ridge

SCORE_CLASSES: dict[str, type[Score]] = {
    "ridge": Ridge,
    "logme": LogMe,
    "knn": Knn,
    "readout": Readout,
    "depara": Depara,
    "nodes-only": NodesOnly,
    "edges-only": EdgesOnly,
    "rsa": Rsa,
    "dds": Dds,
    "cka": Cka,
}
"""The same keys as ``depara.scores.SCORES``, which holds their help."""
_UNALIGNED_FORMS = {"nodes": "abs", "edges": "pooled"}
_LAMBDA_FOR_ABS = 40.0  # absolute maps reflect the architecture more than the weights


def get_score_parameters(method: str) -> tuple[str, ...]:
    """Return the names of the options that the score ``method`` takes."""
    score_class = SCORE_CLASSES[method]
    if not is_dataclass(score_class):
        return ()
    return tuple(field.name for field in fields(score_class))


def create_score(
    method: str, parameters: Mapping[str, object], *, has_target: bool = True
) -> Score:
    """Create a score, with the defaults that its other parameters imply.

    Args:
        method: A key of :data:`SCORE_CLASSES`.
        parameters: The explicit values of some of :func:`get_score_parameters`.
        has_target: Whether there is a target to align graphs with. ``similarity`` has none.

    Raises:
        UsageError: If the parameters conflict.
    """
    score_class = SCORE_CLASSES[method]
    names = get_score_parameters(method)
    values = dict(parameters)
    if values.get("preset"):
        preset = GraphOptions(preset="paper")
        defaults = {name: getattr(preset, name) for name in names}
        if values.get("edges") == "aligned":
            defaults.pop("z_score", None)  # it applies only to other edges
        values = defaults | values
    if not has_target:
        for name, form in _UNALIGNED_FORMS.items():
            if values.get(name) == "aligned":
                raise UsageError(f"--{name} aligned needs a target, so it is only for a ranking.")
            if getattr(score_class(), name, None) == "aligned":
                values.setdefault(name, form)
    if "lambda_" in names and values.get("nodes") == "abs":
        values.setdefault("lambda_", _LAMBDA_FOR_ABS)
    return score_class(**values)
