"""Save the best classifier for your own images, and export it.

python examples/choose_backbone.py CLASS_DIRECTORIES [MODEL]...
"""

import sys

import depara

data, *models = sys.argv[1:]
report = depara.rank_models(models, target_data=data, out="classifier")
for row in report.ranking:
    print(f"{row.model} up to {row.layer}: {row.accuracy:.0%} for {row.macs / 1e6:,.0f}M MACs")

depara.export("./classifier", "classifier.pt2")
print(f"Wrote classifier.pt2: {report.ranking[0].model}")
