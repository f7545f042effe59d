"""Fail a CI job when new weights transfer worse than those before. The first run is the baseline.

python examples/gate_ci.py CLASS_DIRECTORIES ARCHITECTURE CHECKPOINT
"""

import sys
from pathlib import Path

import depara

data, architecture, checkpoint = sys.argv[1:]
model = depara.model_spec(architecture, weights=checkpoint, name="ours")
report = depara.rank_models([model], target_data=data)

baseline = Path("baseline.json")
if not baseline.exists():
    baseline.write_text(report.to_json(), encoding="utf-8")
verdict = depara.check(report, baseline=baseline)
print(verdict.to_markdown())
sys.exit(0 if verdict.passed else 3)
