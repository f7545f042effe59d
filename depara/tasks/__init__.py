"""Task types: how labels are encoded, learned and measured. Each is one module, imported here."""

from depara.tasks.base import TASKS, Task
from depara.tasks.classification import Classification
from depara.tasks.detection import Detection
from depara.tasks.multilabel import Multilabel
from depara.tasks.regression import Regression
from depara.tasks.segmentation import Segmentation

__all__ = [
    "TASKS",
    "Classification",
    "Detection",
    "Multilabel",
    "Regression",
    "Segmentation",
    "Task",
]
