"""Aggregates cross-validation folds: out-of-fold predictions, metrics and suspected label errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch

from zoo.data.samples import Sample
from zoo.evaluation.inference import EvaluationResult
from zoo.evaluation.intervals import estimate_fold_mean
from zoo.tasks.base import concat_columns
from zoo.tasks.metrics import METRIC_SPECS
from zoo.utils import files
from zoo.weights.importers.safe_load import load_checkpoint
from zoo.weights.spec import ModelSpec


def save_fold(path: Path, result: EvaluationResult) -> None:
    """Write one fold's holdout `result` to `path`."""
    with files.open_atomic(path) as file:
        torch.save({"names": [sample.name for sample in result.samples], "columns": result.columns}, file)


@dataclass
class CrossValidation:
    """The results of all folds.

    Attributes:
        result: The out-of-fold result: each image is evaluated by the fold that did not train on it.
        by_fold: The primary metric of each fold.
    """

    result: EvaluationResult
    by_fold: list[float]

    @classmethod
    def from_files(cls, paths: Sequence[Path], spec: ModelSpec, samples: list[Sample]) -> Self:
        """Load the `save_fold` files at `paths`, and look up their images by name in `samples`."""
        folds, samples_by_name = list(map(load_checkpoint, paths)), {sample.name: sample for sample in samples}
        parts = [fold["columns"] | {"fold": torch.full((len(fold["names"]),), i)} for i, fold in enumerate(folds, 1)]
        evaluated = [samples_by_name[name] for fold in folds for name in fold["names"]]
        result = EvaluationResult(spec, evaluated, concat_columns(parts), unreadable={}, excluded_count=0)
        return cls(result, list(map(spec.task.compute_primary_metric, parts)))

    @cached_property
    def suspected_label_errors(self) -> list[int]:
        """The rows whose labels are probably wrong, most probable first."""
        return self.result.find_errors(min_error=1)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The "folds" entry of metrics.json."""
        task = self.result.spec.task
        round_value = METRIC_SPECS[task.primary_metric].round_value
        mean, low, high = map(round_value, estimate_fold_mean(self.by_fold).clip_to_range(task.primary_metric))
        return {
            "score": task.primary_metric,
            "mean": mean,
            "interval": None if mean is None else [low, high],
            "by_fold": list(map(round_value, self.by_fold)),
            "out_of_fold": {name: self.result.metrics[name] for name in task.summary_keys},
            "likely_mislabelled": [self.result.samples[row].name for row in self.suspected_label_errors],
        }

    def write_csv(self, path: Path) -> None:
        """Write each image's fold, target, prediction and output values to `path`."""
        task, columns, suspected = self.result.spec.task, self.result.columns, set(self.suspected_label_errors)
        values = task.compute_predictions(columns)
        header = ["path", "fold", "given", "said", "likely_mislabelled", *([] if values is None else task.labels)]
        records = zip(self.result.samples, columns["fold"].tolist(), task.describe_samples(columns), strict=True)
        rows = (
            [sample.name, fold, target, predicted, int(i in suspected), *([] if values is None else values[i].tolist())]
            for i, (sample, fold, (predicted, target)) in enumerate(records)
        )
        files.write_csv(path, chain([header], rows))
