"""Threshold selection, against exhaustive search and the known recall of Gaussian scores."""

import math

import pytest
import torch
from support import make_random_tensor
from torchmetrics.functional.classification import binary_f1_score

from zoo.tasks.thresholds import choose_f1_threshold, choose_recall_threshold


def test_f1_threshold_matches_exhaustive_search():
    targets = torch.arange(60) % 4 == 0
    for seed in range(25):
        probabilities = (make_random_tensor(60, seed=seed) + targets).round(decimals=1).double().sigmoid()
        expected = max(binary_f1_score(probabilities >= cutoff, targets) for cutoff in probabilities.unique())
        threshold = choose_f1_threshold(probabilities, targets, frequency=0.25)
        assert binary_f1_score(probabilities >= threshold, targets) == pytest.approx(expected), seed


@pytest.mark.parametrize(("recall", "positive_count"), [(0.95, 6), (0.95, 12), (0.95, 30), (0.9, 100), (0.5, 20)])
def test_expected_recall_on_new_images_reaches_the_requested_one(recall, positive_count):
    targets, recalls = torch.arange(positive_count + 50) < positive_count, torch.empty(400)
    for seed in range(400):
        probabilities = (make_random_tensor(len(targets), seed=seed) + 2 * targets).double().sigmoid()
        threshold = choose_recall_threshold(probabilities, targets, recall)
        assert (probabilities[targets] >= threshold).double().mean() >= recall
        recalls[seed] = torch.special.ndtr(2 - torch.tensor(threshold).logit())
    assert recalls.mean() > recall - 3 * recalls.std() / math.sqrt(400)
    assert recalls.mean() < (1 + recall) / 2


def test_recall_threshold_of_separable_classes_lies_between_them():
    probabilities = torch.cat((torch.linspace(0.01, 0.1, 50), torch.linspace(0.9, 0.99, 50)))
    assert choose_recall_threshold(probabilities, probabilities > 0.5, 0.8) == pytest.approx(0.5)
