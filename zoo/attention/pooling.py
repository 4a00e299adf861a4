"""Pooling functions for attention blocks. The reductions dispatch to the `OpsBackend` for the input's device."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from zoo.attention.ops import get_backend
from zoo.attention.ops.normalized_map import NormalizedMap
from zoo.attention.ops.reference import Axes


def mean(x: Tensor | NormalizedMap, axes: Axes) -> Tensor:
    """Average a feature map over `axes`.

    Args:
        x: The feature map, shaped (B, C, H, W).
        axes: (1,), (2,), (3,) or (2, 3). A `NormalizedMap` supports only the last.

    Returns:
        The mean, shaped (B, H, W), (B, W, C), (B, H, C) or (B, C) respectively.
    """
    return x.reduce_mean() if isinstance(x, NormalizedMap) else get_backend(x).reduce_mean(x, axes)


def zpool(x: Tensor | NormalizedMap, axes: Axes) -> Tensor:
    """Compute the Z-pool of `x`: the max and the mean over `axes`, each shaped as by `mean`, stacked on axis 1."""
    return x.compute_zpool(axes) if isinstance(x, NormalizedMap) else get_backend(x).compute_zpool(x, axes)


def compute_zpools(x: Tensor | NormalizedMap, axes_list: Sequence[Axes]) -> list[Tensor]:
    """Return `zpool(x, axes)` for each item of `axes_list`. The backend may share passes over `x` between them."""
    if isinstance(x, NormalizedMap):
        return [x.compute_zpool(axes) for axes in axes_list]
    return get_backend(x).compute_zpools(x, axes_list)


def downsample_map(x: Tensor, window: tuple[int, int] = (2, 2)) -> Tensor:
    """Average-pool `x` with `window`. Odd sizes round up, to match the output of a stride-2 convolution."""
    return functional.avg_pool2d(x, window, ceil_mode=True, count_include_pad=False)
