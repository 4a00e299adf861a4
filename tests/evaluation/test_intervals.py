"""Confidence intervals, against simulation and closed-form values."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from zoo.evaluation.intervals import compute_jackknife_values, estimate_fold_mean, estimate_mean
from zoo.tasks import TASKS


def test_interval_covers_zero_without_an_effect_and_excludes_it_with_one():
    rng = np.random.default_rng(0)

    def estimate_difference(effect):
        correct = (rng.random((3, 400)) < 0.7 + gain + rng.normal(0, 0.01, (3, 1)) for gain in (effect, 0))
        return estimate_mean(np.subtract(*(mask.astype(float) for mask in correct)))

    assert sum(estimate.low < 0 < estimate.high for estimate in map(estimate_difference, [0] * 200)) >= 190
    assert sum(estimate.low > 0 for estimate in map(estimate_difference, [0.15] * 50)) >= 45


def test_fold_interval_is_corrected_for_overlapping_training_sets():
    half_width = stats.t.ppf(0.975, df=2) * math.sqrt(100 * (1 / 3 + 1 / 2))  # The sample variance is 100.
    torch.testing.assert_close(tuple(estimate_fold_mean([70, 80, 90])), (80.0, 80 - half_width, 80 + half_width))


def test_jackknife_values_of_top1_are_the_accuracies_of_the_groups():
    task, predicted = TASKS["single"](("a", "b")), torch.tensor([0, 0, 0, 1, 1, 1])
    columns = task.extract_columns(task.densify_targets(predicted), torch.zeros(6, dtype=torch.long))
    assert compute_jackknife_values(task, columns, "xxyyzz") == pytest.approx([100, 50, 0], abs=1e-5)  # 5 decimals.
    assert compute_jackknife_values(task, columns, "xxxxxx") is None
