"""Confidence intervals for metrics: over images, over cross-validation folds, and over seeds and images."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import betaincinv, stdtrit

from zoo.tasks.base import Columns, Task, select_rows
from zoo.tasks.metrics import METRIC_SPECS

_MAX_BLOCKS = 20


class Estimate(NamedTuple):
    """A mean, with the `low` and `high` bounds of its confidence interval."""

    mean: float
    low: float
    high: float

    def clip_to_range(self, metric: str) -> "Estimate":
        """Clip the interval to the range of the primary `metric`: 0 to 100 for a percentage, at most 1 for R²."""
        min_value, max_value = (0, 100) if METRIC_SPECS[metric].unit else (-math.inf, 1)
        return Estimate(self.mean, max(self.low, min_value), min(self.high, max_value))

    def widen_for_unseen(self, metric: str, count: int, confidence: float = 0.95) -> "Estimate":
        """Widen the interval of a percentage by the share of images that a sample of `count` may miss entirely.

        The sample variance is 0 if every image is correct, or if two models agree on every image.
        """
        if not (metric == "top1" or (METRIC_SPECS[metric].unit and self.low == self.high)):
            return self
        half_width = 100 * (1 - ((1 - confidence) / 2) ** (1 / count))
        return Estimate(self.mean, min(self.low, self.mean - half_width), max(self.high, self.mean + half_width))


def estimate_proportion(correct: int, count: int) -> Estimate:
    """Return `correct / count` in percent with its 95% Jeffreys interval, which is also valid at 0 and 100."""
    low, high = 100 * betaincinv(correct + 0.5, count - correct + 0.5, [0.025, 0.975])
    return Estimate(100 * correct / count, float(low), float(high))


def compute_jackknife_values(task: Task, columns: Columns, groups: Sequence[Hashable]) -> list[float] | None:
    """Return block jackknife pseudo-values, whose mean is the primary metric and whose variance is that of a block.

    `groups` has one entry per image, and each group stays in one block. The result is None with
    fewer than two groups, or if the metric is undefined.
    """
    group_ids: dict[Hashable, int] = {}
    blocks = torch.tensor([group_ids.setdefault(group, len(group_ids)) % _MAX_BLOCKS for group in groups])
    if (count := min(len(group_ids), _MAX_BLOCKS)) < 2:
        return None
    leave_one_out = np.array([task.compute_primary_metric(select_rows(columns, blocks != i)) for i in range(count)])
    values = task.compute_primary_metric(columns) + (count - 1) * (leave_one_out.mean() - leave_one_out)
    return values.round(5).tolist() if np.isfinite(values).all() else None


def estimate_fold_mean(values: Sequence[float]) -> Estimate:
    """Return the mean of per-fold `values`, with a 95% interval.

    The variance is corrected for the folds' overlapping training sets (Nadeau and Bengio, 2003).
    """
    count, mean = len(values), float(np.mean(values))
    variance = np.var(values, ddof=1) * (1 / count + 1 / (count - 1))
    half_width = float(stdtrit(count - 1, 0.975) * math.sqrt(variance))
    return Estimate(mean, mean - half_width, mean + half_width)


def estimate_mean(
    values: np.ndarray, confidence: float = 0.95, seed_variance: tuple[float, int] | None = None
) -> Estimate:
    """Return the mean of (seeds, images) `values`, with a `confidence` interval over both seeds and images.

    The two variances are added, with Welch's degrees of freedom. The seed-image interaction counts
    in both, so the interval is conservative. For one row of `values`, `seed_variance` can supply the variance of its
    mean between seeds, and the degrees of freedom of that estimate.
    """
    axis_means = [means for means in (values.mean(1), values.mean(0)) if len(means) > 1]
    components = [(float(means.var(ddof=1)) / len(means), len(means) - 1) for means in axis_means]
    components += [seed_variance] if seed_variance else []
    mean, variance = float(values.mean()), sum(component for component, _ in components)
    if variance == 0:
        return Estimate(mean, mean, mean)
    degrees_of_freedom = variance**2 / sum(component**2 / degrees for component, degrees in components)
    half_width = float(stdtrit(degrees_of_freedom, (1 + confidence) / 2)) * math.sqrt(variance)
    return Estimate(mean, mean - half_width, mean + half_width)


def pool_variances(samples: Sequence[np.ndarray]) -> tuple[float, int]:
    """Return the pooled variance within the one-dimensional `samples`, and its degrees of freedom."""
    degrees_of_freedom = sum(len(sample) - 1 for sample in samples)
    return sum(float(sample.var()) * len(sample) for sample in samples) / degrees_of_freedom, degrees_of_freedom
