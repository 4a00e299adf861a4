"""Decision threshold selection, for the best F1 or for a requested recall."""

import math

from torch import Tensor

from zoo.tasks.classification import DEFAULT_THRESHOLD

MIN_IMAGES_FOR_THRESHOLD = 5
_MAX_EXTRAPOLATED_RECALL = 0.99  # The bound for a recall of 1 would be a threshold of 0.


def choose_f1_threshold(probabilities: Tensor, targets: Tensor, frequency: float) -> float:
    """Return the threshold with the best F1 on data in which a fraction `frequency` of the images is positive.

    The result is halfway to the next lower probability, so that no image lies exactly on it. With too
    few positive or negative `targets`, it is `DEFAULT_THRESHOLD`.
    """
    if min(int(targets.sum()), int((~targets).sum())) < MIN_IMAGES_FOR_THRESHOLD:
        return DEFAULT_THRESHOLD
    cutoffs, indices = probabilities.unique(return_inverse=True)
    recall, false_positive_rate = (
        indices.bincount(mask.double()).flip(0).cumsum(0).flip(0) / mask.sum() for mask in (targets, ~targets)
    )
    index = int((recall / (frequency * (1 + recall) + (1 - frequency) * false_positive_rate)).argmax())
    return float(cutoffs[index] + (cutoffs[index - 1] if index else 0)) / 2


def choose_recall_threshold(probabilities: Tensor, targets: Tensor, recall: float) -> float:
    """Return a threshold whose expected recall on new images is at least `recall`.

    A new positive falls below the k-th lowest of n positives with probability k / (n + 1), which determines k. If
    even k = 1 exceeds 1 - `recall`, the threshold is extrapolated with a Student's t prediction bound on the logits.
    """
    positives, negatives = probabilities[targets].sort().values, probabilities[~targets]
    if not (count := len(positives)):
        return DEFAULT_THRESHOLD
    rank = math.floor(round((count + 1) * (1 - recall), 6))
    # The threshold is lowered as far as it adds no false positive.
    lower_negatives = negatives[negatives < positives[max(rank - 1, 0)]]
    lower_bound = float(lower_negatives.max()) if len(lower_negatives) else -1.0
    threshold = (max(lower_bound, 0) + float(positives[positives > lower_bound][0])) / 2
    if rank:
        return threshold
    if count < MIN_IMAGES_FOR_THRESHOLD:
        return min(threshold, DEFAULT_THRESHOLD)
    from scipy.special import stdtrit  # Deferred, because `zoo predict` imports this module.

    logits, quantile = positives.logit(eps=1e-12), float(stdtrit(count - 1, min(recall, _MAX_EXTRAPOLATED_RECALL)))
    return min(threshold, float((logits.mean() - quantile * logits.std() * math.sqrt(1 + 1 / count)).sigmoid()))
