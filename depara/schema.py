"""The JSON Schema of all reports. ``python -m depara.schema`` rewrites the shipped copy."""

import json
from pathlib import Path

from pydantic.json_schema import models_json_schema

from depara.commands.cache import CacheReport
from depara.commands.check import CheckReport
from depara.commands.evaluate import EvaluationReport
from depara.commands.filters import FiltersReport
from depara.commands.inspect_data import InspectReport
from depara.commands.layers import LayersReport
from depara.commands.models import ModelsReport
from depara.commands.predict import PredictReport
from depara.commands.similarity import SimilarityReport
from depara.commands.verify_report import VerifyReport
from depara.exporting.report import ExportReport
from depara.fewshot.report import FewShotReport
from depara.ranking.report import RankingReport
from depara.training.report import TrainReport

SCHEMA_FILE = Path(__file__).parent / "reports" / "schema.json"
REPORT_TYPES = (
    CacheReport,
    CheckReport,
    EvaluationReport,
    ExportReport,
    FewShotReport,
    FiltersReport,
    InspectReport,
    LayersReport,
    ModelsReport,
    PredictReport,
    RankingReport,
    SimilarityReport,
    TrainReport,
    VerifyReport,
)


def generate_schema() -> str:
    """Generate the content of ``SCHEMA_FILE`` from ``REPORT_TYPES``."""
    references, definitions = models_json_schema(
        [(report_type, "serialization") for report_type in REPORT_TYPES]
    )
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A depara report",
        "type": "object",
        "required": ["schema_version", "command"],
        "oneOf": list(references.values()),
        **definitions,
    }
    return json.dumps(schema, indent=2, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    SCHEMA_FILE.write_text(generate_schema(), encoding="utf-8")
