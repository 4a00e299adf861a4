"""Accumulates metrics over batches and ranks, for both validation and `evaluate`."""

import torch
from torch import Tensor

from zoo.tasks.base import Columns, Task, concat_columns, select_rows
from zoo.utils import distributed


class MetricAccumulator:
    """Collects the columns of `task` for each image, and keeps them on the device until they are gathered.

    Each column is one buffer that grows geometrically. With a list of per-batch tensors, the small
    tensors would fragment the heap and keep the memory of the freed large ones in use.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self._columns: Columns = {}
        self._row_count = 0
        self._metrics: dict[str, float] | None = None

    def add_batch(self, outputs: Tensor, targets: Tensor, **extra_columns: Tensor) -> None:
        """Append a batch of network `outputs` and `targets`, with any per-image `extra_columns`."""
        outputs, self._metrics = outputs.detach().float(), None
        start, self._row_count = self._row_count, self._row_count + len(outputs)
        for name, rows in (self.task.extract_columns(outputs, targets.to(outputs.device)) | extra_columns).items():
            column = self._columns.get(name, rows[:0])
            if len(column) < self._row_count:
                column = torch.cat((column, rows.new_empty(self._row_count, *rows.shape[1:])))
            column[start : self._row_count] = rows
            self._columns[name] = column

    def compute_metrics(self) -> dict[str, float]:
        """Return the loss and metrics over all ranks, or {} without images. Every rank must call it."""
        if self._metrics is None:
            self._metrics = self.task.compute_metrics(columns) if (columns := self.gather_columns()) else {}
        return dict(self._metrics)

    def gather_columns(self) -> Columns:
        """Return the rows of all ranks without padding, or {} if there are none. Every rank must call it."""
        local_columns = {name: column[: self._row_count].cpu() for name, column in self._columns.items()}
        columns = concat_columns(list(filter(None, distributed.all_gather_object(local_columns))))
        if not columns or not (is_valid := columns.pop("is_valid")).any():
            return {}
        return select_rows(columns, is_valid)
