"""The report of ``rank-models`` and ``select-layer``."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from depara.core.model_spec import ModelSpec, parse_spec
from depara.errors import UsageError
from depara.ranking.feature_code import generate_feature_code
from depara.ranking.records import MaskPictures, Ranking, Row
from depara.ranking.view import build_view
from depara.reports.base import read_report
from depara.reports.view import Plot, View


class RankingReport(Ranking):
    """Models or layers, best first."""

    dataframe_field = "ranking"

    def with_specs(self, specs: Mapping[str, ModelSpec]) -> Self:
        """Attach each row's model from ``specs`` (by label), for ``load_encoder``."""
        for row in self.ranking:
            row.set_origin(specs.get(row.model), self.settings.resize_config)
        return self

    def to_code(self, row: Row | None = None) -> str:
        """Generate timm or transformers code that computes the pooled features of a row's layer.

        Args:
            row: A row of this report. The default is the first.

        Raises:
            UsageError: If neither library loads the model unmodified, with its published weights.
        """
        row = row or next(iter(self.ranking), None)
        code = row and generate_feature_code(self, row)
        if code:
            return code
        raise UsageError(
            "There is plain code only for a model that timm or transformers loads as it is, with "
            "its published weights. Use load_encoder or export for any other."
        )

    def build_view(self) -> View:
        return build_view(self)

    def build_plots(self) -> Iterable[Plot]:
        from depara.ranking.plots import build_plots

        return build_plots(self) if self.ranking else ()

    def _build_gallery(self) -> object:
        from depara.ranking.gallery import render_gallery, render_mask_gallery

        if isinstance(self.pictures, MaskPictures):
            return render_mask_gallery(self.pictures)
        return self.pictures and render_gallery(self.pictures)


def read_ranking(report: RankingReport | str | Path) -> RankingReport:
    """Read a report of ``rank-models`` or ``select-layer`` from its JSON file.

    Args:
        report: The file's path, or a report, which is returned as it is.

    Example:
        >>> report = depara.select_layer("resnet18", target_data="birds/")
        >>> _ = Path("layers.json").write_text(report.to_json())
        >>> depara.read_ranking("layers.json").ranking == report.ranking
        True
    """
    if isinstance(report, RankingReport):
        return report
    ranking = read_report(report, RankingReport)
    specs = {label: parse_spec(info.spec) for label, info in ranking.models.items() if info.spec}
    return ranking.with_specs(
        {label: spec for label, spec in specs.items() if not spec.is_user_code}
    )
