"""Find which of your own checkpoints transfers best to a task.

python examples/compare_checkpoints.py CLASS_DIRECTORIES ARCHITECTURE CHECKPOINT...
"""

import sys
from pathlib import Path

import depara

data, architecture, *checkpoints = sys.argv[1:]
models = [depara.model_spec(architecture, weights=path, name=path) for path in checkpoints]
report = depara.rank_models(models, target_data=data)
Path("checkpoints.html").write_text(report.to_html(), encoding="utf-8")
print(report.to_markdown())
