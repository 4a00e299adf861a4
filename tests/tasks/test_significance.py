"""The error rates of failure detection, on synthetic outputs."""

import pytest
import torch
from support import make_random_tensor

from zoo.tasks import TASKS

TRIAL_COUNT = 200
TASK_SIZES = [("single", 2), ("single", 5), ("multi", 3), ("regression", 1)]


def summarize_trial(task_name, label_count, image_count, signal, seed, copy_count=1):
    """Summarize outputs that are `signal` times the targets plus unit noise, with `copy_count` copies of each image."""
    task = TASKS[task_name](tuple(map(str, range(label_count))))
    noise, values = make_random_tensor(2, image_count, label_count, seed=seed)
    targets = {"single": torch.arange(image_count) % label_count, "multi": (values > 0).float()}.get(task_name, values)
    outputs = noise + signal * task.densify_targets(targets)
    if task_name == "regression":
        outputs = outputs * max(signal, 0.1) / (1 + signal**2)  # The posterior mean.
    rows = torch.arange(image_count).repeat(copy_count)
    return task.summarize_results(task.extract_columns(outputs[rows], targets[rows]), [""] * len(rows), rows)


def count_failures(*arguments, **options):
    return sum(bool(summarize_trial(*arguments, seed, **options)["failure"]) for seed in range(TRIAL_COUNT))


@pytest.mark.parametrize("copy_count", [1, 10])
@pytest.mark.parametrize(("task_name", "label_count"), TASK_SIZES)
def test_random_outputs_fail(task_name, label_count, copy_count):
    # One pass is expected at p = 0.005, and more than five have a probability of 0.0006.
    assert count_failures(task_name, label_count, 40, 0, copy_count=copy_count) >= TRIAL_COUNT - 5


@pytest.mark.parametrize(("task_name", "label_count"), TASK_SIZES)
def test_good_model_passes_on_ten_images(task_name, label_count):
    assert count_failures(task_name, label_count, 10, 2.5) <= 0.05 * TRIAL_COUNT


@pytest.mark.parametrize(("task_name", "label_count"), [*TASK_SIZES, ("single", 200)])
def test_verdict_depends_on_the_image_count(task_name, label_count):
    weak_model = summarize_trial(task_name, label_count, 4000, 0.4, seed=0)
    assert weak_model["failure"] is None and not weak_model["inconclusive"]
    few_images = summarize_trial(task_name, label_count, 5, 10, seed=0)
    assert few_images["failure"] is None and few_images["inconclusive"]


def test_multiclass_covariance_terms_match_the_dense_product():
    task, targets = TASKS["single"](tuple("abcd")), torch.arange(30) ** 2 % 7 % 4
    probabilities, one_hot = (logits := make_random_tensor(30, 4)).softmax(1), task.densify_targets(targets)
    expected = ((probabilities - probabilities.mean(0)) * (one_hot - one_hot.mean(0))).sum(1)
    torch.testing.assert_close(task.compute_covariance_terms(task.extract_columns(logits, targets)).float(), expected)
