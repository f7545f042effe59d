"""Choose where to cut a model, and check the choice on images that the score did not see.

python examples/choose_layer.py CLASS_DIRECTORIES MODEL IMAGES
"""

import sys

import depara

data, model, images = sys.argv[1:]
ranking = depara.select_layer(model, target_data=data, images=int(images))
truth = depara.verify(ranking, data)
print(f"Cut at {ranking.ranking[0].layer}, which loses {truth.agreement.regret:.1%} to the best.")
