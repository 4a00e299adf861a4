"""Probability calibration against known posteriors, and the independence of cross-fitted outputs from their labels."""

from dataclasses import replace

import pytest
import torch
from support import make_random_tensor

from zoo.tasks import TASKS
from zoo.tasks.calibration import Calibration


@pytest.mark.parametrize("frequencies", [(0.69, 0.31), (0.6, 0.3, 0.08, 0.02)])
def test_calibration_corrects_label_smoothing_and_balanced_sampling(frequencies):
    torch.manual_seed(0)
    task, frequencies = TASKS["single"](tuple("abcd"[: len(frequencies)])), torch.tensor(frequencies)
    targets = frequencies.multinomial(3000, replacement=True)
    log_likelihood = 2 * (make_random_tensor(3000, len(frequencies)) + 2 * task.densify_targets(targets))
    raw = task.extract_columns(0.6 * log_likelihood, targets)
    calibration = Calibration.from_targets(task, targets, 1 / frequencies[targets]).fit_logits(task, raw)
    posterior = (log_likelihood + frequencies.log()).softmax(1)
    probabilities = task.compute_predictions(calibration.apply_to(task, raw))
    # These bounds are for the sampling error of 3000 images.
    assert (task.compute_predictions(raw).mean(0) - frequencies).abs().max() > 0.04
    assert (probabilities.mean(0) - frequencies).abs().max() < 0.015
    assert (probabilities - posterior).abs().mean() < 0.01


@pytest.mark.parametrize("val_counts", [(2, 2, 2, 2, 50), (50, 2, 2, 2, 2), (3, 60)])
def test_skewed_validation_split_does_not_change_test_accuracy(val_counts):
    task = TASKS["single"](tuple("abcde"[: len(val_counts)]))

    def make_columns(counts, seed):
        targets = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        logits = make_random_tensor(len(targets), len(counts), seed=seed) + 1.5 * task.densify_targets(targets)
        return task.extract_columns(logits, targets)

    train, test = make_columns((40, 20, 20, 20, 10)[: len(val_counts)], 0), make_columns([300] * len(val_counts), 1)
    initial = Calibration.from_targets(task, train["target"], torch.ones(len(train["target"])))
    calibration = initial.fit_logits(task, make_columns(val_counts, 2))
    assert calibration.scale != 1
    assert task.compute_primary_metric(calibration.apply_to(task, test)) == task.compute_primary_metric(test)


def test_tag_probabilities_and_thresholds_follow_the_training_frequency():
    """The logits are the exact posterior for a frequency of 0.1, and 80% of the validation images have the tag."""
    task, targets = TASKS["multi"](("a",), thresholds={"a": 0.5}), torch.arange(5000)[:, None] % 10
    prior_logit = float(torch.tensor(0.1).logit())

    def make_columns(is_positive, seed):
        logits = 2 * (make_random_tensor(5000, 1, seed=seed) + 2 * is_positive) - 2 + prior_logit
        return task.extract_columns(logits, is_positive.float())

    val, test = make_columns(targets < 8, 0), make_columns(targets < 1, 1)
    calibration = Calibration((prior_logit,), (0,)).fit_logits(task, val)
    calibrated = calibration.apply_to(task, test)
    fitted_task = replace(task, thresholds=calibration.fit_thresholds(task, calibration.apply_to(task, val)))
    assert float(task.compute_predictions(calibrated).mean()) == pytest.approx(0.1, abs=0.015)
    # The optimal F1 is 62.9%, and its standard error for 500 positives is under 2.
    assert fitted_task.compute_metrics(calibrated)["macro_f1"] > 58


@pytest.mark.parametrize("recall", [None, 0.8])
@pytest.mark.parametrize("task_name", ["single", "multi"])
def test_cross_fitted_outputs_are_independent_of_the_labels_of_their_group(task_name, recall):
    task, targets = TASKS[task_name](("a", "b"), thresholds={"b": 0.5}), torch.arange(60) % 2
    logits, group_ids = make_random_tensor(60, 2) + 2 * torch.eye(2)[targets], torch.arange(60) // 20

    def compute_outputs(labels):
        raw = task.extract_columns(logits, labels if task_name == "single" else torch.eye(2)[labels])
        calibration = Calibration((0, 0), (0, 0), recall=recall).fit_logits(task, raw)
        calibrated = calibration.apply_to(task, raw)
        fitted_task = replace(task, thresholds=calibration.fit_thresholds(task, calibrated))
        calibration = calibration.record_thresholds(fitted_task.thresholds)
        cross_fitted = calibration.cross_fit(fitted_task, calibrated, torch.ones(60, dtype=torch.bool), group_ids)
        assert fitted_task.compute_metrics(cross_fitted)["auroc"] == pytest.approx(task.compute_metrics(raw)["auroc"])
        return [(c["outputs"][:20], fitted_task.get_decisions(c)[:20, 1]) for c in (calibrated, cross_fitted)]

    in_sample, cross_fitted = compute_outputs(targets)
    other_in_sample, other_cross_fitted = compute_outputs(torch.where(group_ids == 0, 1 - targets, targets))
    assert not any(map(torch.equal, in_sample, other_in_sample))
    torch.testing.assert_close(cross_fitted, other_cross_fitted, atol=1e-3, rtol=0)  # Shifts have 4 decimals.


def test_assigned_threshold_is_not_cross_fitted():
    task, targets = TASKS["multi"](("a",), thresholds={"a": 0.0}), torch.arange(40)[:, None] % 2
    columns = task.extract_columns(make_random_tensor(40, 1) + 2 * targets, targets.float())
    calibration = Calibration((0,), (0,)).record_thresholds({"a": 0.7})
    assert calibration.cross_fit(task, columns, torch.ones(40, dtype=torch.bool), torch.arange(40))["decision"].all()
