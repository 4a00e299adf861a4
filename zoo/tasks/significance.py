"""The significance test of a model's predictions against chance."""

from torch import Tensor

_CRITICAL_Z = 2.576  # One-sided p = 0.005, which is 0.05 for the best of ten independent epochs.


def center_columns(values: Tensor) -> Tensor:
    """Return `values` in float64, minus the mean of each column."""
    return values.double() - values.double().mean(0)


def is_significant(covariance_terms: Tensor, group_ids: Tensor) -> bool:
    """Return whether the sum of the per-image `covariance_terms` is significantly above 0, its mean under chance.

    This is a score test with a cluster-robust variance: images with equal `group_ids` may be correlated.
    """
    group_sums = group_ids.bincount(covariance_terms)
    return bool(group_sums.sum() > _CRITICAL_Z * group_sums.norm())
