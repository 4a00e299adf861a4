"""The evaluation loop: runs a model over labeled samples and collects an `EvaluationResult`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from zoo.classifier.inference import Network, is_partitioned
from zoo.classifier.model import Classifier
from zoo.data.dataloader import EvaluationBatchSampler
from zoo.data.datasets import EvaluationDataset
from zoo.data.samples import DatasetIndex, Sample
from zoo.data.targets import encode_targets
from zoo.deploy.exported import ExportedModel
from zoo.evaluation.intervals import Estimate, compute_jackknife_values, estimate_mean, estimate_proportion
from zoo.tasks.base import Columns
from zoo.tasks.classification import Classification
from zoo.tasks.metric_accumulator import MetricAccumulator
from zoo.tasks.metrics import METRIC_SPECS
from zoo.utils import distributed, hardware
from zoo.utils.console import track_progress
from zoo.utils.errors import ZooError
from zoo.weights.spec import ModelSpec


@dataclass
class EvaluationResult:
    """A model's outputs on one split.

    Attributes:
        spec: The spec of the evaluated model.
        samples: The samples that were evaluated.
        columns: The task's columns, with one row per sample.
        unreadable: The reason that each skipped image could not be read, keyed by name.
        excluded_count: The number of images excluded because the model was trained on them.
    """

    spec: ModelSpec
    samples: list[Sample]
    columns: Columns
    unreadable: dict[str, str]
    excluded_count: int

    @cached_property
    def group_ids(self) -> torch.Tensor:
        """Each sample's group, numbered in order of appearance. A sample without a group is a group of its own."""
        ids: dict[str | int, int] = {}
        return torch.tensor([ids.setdefault(sample.group or i, len(ids)) for i, sample in enumerate(self.samples)])

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The task's summary, with a 95% confidence interval for the primary metric."""
        task, metric = self.spec.task, self.spec.task.primary_metric
        summary = task.summarize_results(self.columns, [sample.name for sample in self.samples], self.group_ids)
        groups = self.group_ids.tolist()
        if "correct" in summary and len(set(groups)) == len(groups):
            estimate: Estimate | None = estimate_proportion(summary["correct"], len(groups))
        else:
            blocks = summary["by_block"] = compute_jackknife_values(task, self.columns, groups)
            estimate = estimate_mean(np.array([blocks])).clip_to_range(metric) if blocks else None
        interval = estimate and [METRIC_SPECS[metric].round_value(bound) for bound in (estimate.low, estimate.high)]
        return summary | {"interval": interval, "set_aside": self.excluded_count, "unreadable": self.unreadable}

    def find_errors(self, min_error: float) -> list[int]:
        """Return the rows whose `Task.compute_errors` value exceeds `min_error`, largest first."""
        errors, rows = self.spec.task.compute_errors(self.columns).sort(descending=True, stable=True)
        return rows[errors > min_error].tolist()

    def cross_fit(self, fit_names: Collection[str]) -> Self:
        """Return a result whose metrics are unbiased, though calibration and thresholds were fitted on `fit_names`."""
        task, calibration = self.spec.task, self.spec.calibration
        if not (calibration and isinstance(task, Classification) and task.is_finite(self.columns)):
            return self
        fit_mask = torch.tensor([sample.name in fit_names for sample in self.samples])
        return replace(self, columns=calibration.cross_fit(task, self.columns, fit_mask, self.group_ids))


def evaluate_samples(
    model: Classifier | ExportedModel,
    index: DatasetIndex,
    samples: list[Sample],
    excluded_count: int,
    network: Network | None = None,
) -> EvaluationResult:
    """Evaluate each sample exactly once. In a distributed run, every rank must call it.

    Args:
        model: The classifier or exported file to evaluate.
        index: The dataset that `samples` belong to.
        samples: The samples to evaluate.
        excluded_count: The number of excluded training images, to record in the result.
        network: An optimized network to run instead of `model`.

    Returns:
        The result for the readable samples, in their original order.

    Raises:
        ZooError: No sample is readable.
    """
    task, rank, world_size = model.spec.task, distributed.get_rank(), distributed.get_world_size()
    batch_size = hardware.get_inference_batch_size(model.device, model.transform.shape, is_partitioned(network))
    dataset = EvaluationDataset(samples, encode_targets(task, index, samples), model.transform, task.padding_target)
    sampler = EvaluationBatchSampler(len(samples), batch_size, rank, world_size, False)
    batches = zip(sampler, dataset.iter_batches(sampler, model.device), strict=True)
    accumulator = MetricAccumulator(task)
    with model.use_eval_mode(), torch.no_grad():
        for indices, (pixels, targets) in track_progress(batches, "Evaluating", len(sampler)):
            logits = (network or model.compute_logits)(model.normalize_images(pixels))
            accumulator.add_batch(logits, targets, index=torch.tensor(indices))
    failures = sorted(item for part in distributed.all_gather_object(dataset.unreadable) for item in part.items())
    if not (columns := accumulator.gather_columns()):
        raise ZooError(f"None of the {len(samples)} images can be read. First error: {failures[0][1]}.")
    evaluated, order = columns.pop("index").sort()
    columns = {name: column[order] for name, column in columns.items()}
    unreadable = {samples[i].name: reason for i, reason in failures}
    return EvaluationResult(model.spec, [samples[i] for i in evaluated.tolist()], columns, unreadable, excluded_count)
