"""Encoding of a dataset's labels as a model's target tensors."""

import re
from collections.abc import Sequence

from torch import Tensor

from zoo.data.labels import match_labels
from zoo.data.samples import DatasetIndex, Sample
from zoo.tasks import TASKS, Task
from zoo.utils.errors import ZooError

_PLACEHOLDER_NAME = re.compile(r"label|folder|column \d+|class_0")


def map_labels_to_outputs(task: Task, index: DatasetIndex, names: Sequence[str]) -> dict[str, int]:
    """Map the label `names` of the dataset `index` to output indices of the model's `task`.

    A single regression target matches the model's only output if either has a placeholder name.

    Raises:
        ZooError: If the tasks differ, or a name does not match exactly one of the model's labels.
    """
    if index.task != task.name:
        raise ZooError(
            f"The model's task is {task.name}, but the dataset was parsed as task {index.task}. "
            f"Pass --task {task.name}, or another --label-column."
        )
    all_names = (*names, *task.labels)
    if task.name == "regression" and len(all_names) == 2 and any(map(_PLACEHOLDER_NAME.fullmatch, all_names)):
        return {names[0]: 0}
    return match_labels(names, task.labels)


def encode_targets(task: Task, index: DatasetIndex, samples: Sequence[Sample]) -> Tensor:
    """Encode the labels of `samples`, from the dataset `index`, as targets for the model's `task`."""
    labels = [sample.label for sample in samples]
    names = TASKS[index.task].get_label_names(labels, index.labels)
    return task.encode_labels(labels, map_labels_to_outputs(task, index, names))
