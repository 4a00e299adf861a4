"""Each task's metrics, against torchmetrics and closed-form references."""

import pytest
import torch
from support import make_random_tensor
from torchmetrics.functional import classification as reference

from zoo.tasks import TASKS

EPS = torch.finfo(torch.float32).eps
PERCENT_TOLERANCE = 100 * 512 * EPS  # The references are float32 sums over up to 1000 images.
TIED_LOGITS_TOLERANCE = 0.3  # An approximation error: above 128 classes, the lowest logits count as tied.


def make_task(name, label_count):
    return TASKS[name](tuple(map(str, range(label_count))))


@pytest.mark.parametrize(
    ("class_count", "tolerance"), [(3, PERCENT_TOLERANCE), (40, PERCENT_TOLERANCE), (200, TIED_LOGITS_TOLERANCE)]
)
def test_multiclass_metrics_match_torchmetrics(class_count, tolerance):
    task, targets = make_task("single", class_count), torch.arange(1000) ** 2 // 7 % class_count
    targets[:class_count] = torch.arange(class_count)
    logits = make_random_tensor(1000, class_count) + 2 * task.densify_targets(targets)
    actual = task.compute_metrics(task.extract_columns(logits, targets))
    inputs = logits.softmax(1), targets, class_count
    expected = {
        "balanced_top1": reference.multiclass_accuracy(*inputs),
        "macro_f1": reference.multiclass_f1_score(*inputs),
        "auroc": reference.multiclass_auroc(*inputs),
        "average_precision": reference.multiclass_average_precision(*inputs),
        "ece": reference.multiclass_calibration_error(*inputs),
    }
    for name, value in expected.items():
        assert actual[name] == pytest.approx(100 * float(value), abs=tolerance), name
    expected_loss = torch.nn.functional.cross_entropy(logits.double(), targets)
    assert actual["loss"] == pytest.approx(float(expected_loss), rel=8 * EPS)


def test_multilabel_metrics_match_torchmetrics():
    task, targets = make_task("multi", 4), make_random_tensor(300, 4, seed=1) > 0.7
    logits = make_random_tensor(300, 4) + 2 * targets - 1
    actual = task.compute_metrics(task.extract_columns(logits, targets.float()))
    inputs = logits, targets.long(), 4
    assert actual["map"] == pytest.approx(
        100 * float(reference.multilabel_average_precision(*inputs)), abs=PERCENT_TOLERANCE
    )
    assert actual["auroc"] == pytest.approx(100 * float(reference.multilabel_auroc(*inputs)), abs=PERCENT_TOLERANCE)
    # Each tag's F1 is rounded to two decimals.
    assert actual["macro_f1"] == pytest.approx(100 * float(reference.multilabel_f1_score(*inputs)), abs=0.01)


@pytest.mark.parametrize("offset", [0, -300, 5000])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_regression_metrics_are_invariant_to_units(scale, offset):
    task, targets = make_task("regression", 2), make_random_tensor(50, 2)
    outputs = targets + 0.3 * make_random_tensor(50, 2, seed=1)
    expected_r2 = 1 - (outputs - targets).square().mean(0) / targets.var(0, correction=0)
    actual = task.compute_metrics(task.extract_columns((outputs + offset) * scale, (targets + offset) * scale))
    tolerance = (abs(offset) + 16) * EPS  # The float32 resolution of the shifted values.
    assert actual["r2"] == pytest.approx(float(expected_r2.mean()), abs=tolerance)
    assert actual["mae"] / scale == pytest.approx(float((outputs - targets).abs().mean()), abs=tolerance)
