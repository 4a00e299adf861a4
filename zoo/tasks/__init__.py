"""Tasks (multiclass, multi-label, regression) and their losses, metrics and calibration."""

from zoo.tasks.base import Task
from zoo.tasks.multiclass import Multiclass
from zoo.tasks.multilabel import Multilabel
from zoo.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {task.name: task for task in (Multiclass, Multilabel, Regression)}
