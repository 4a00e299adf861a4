"""The 2-D convolution from two planes to one, computed as a 1-D convolution with a banded weight matrix."""

import torch
from torch import Tensor
from torch.nn import functional

from zoo.attention.ops.reference import OpsBackend

_MAX_ROWS = 128


def convolve_banded(planes: Tensor, kernel: Tensor) -> Tensor:
    """Compute `OpsBackend.convolve_planes(planes, kernel)` with each row of `planes` as a channel.

    The rows of `kernel` lie along the band of the weight matrix, which gives a 1-D convolution with many output
    channels. Planes with more than `_MAX_ROWS` rows use the reference implementation.
    """
    if planes.shape[2] > _MAX_ROWS:
        return OpsBackend().convolve_planes(planes, kernel)
    rows, radius = torch.arange(planes.shape[2], device=planes.device), kernel.shape[-1] // 2
    offsets = (rows - rows[:, None])[..., None]
    band = (offsets == torch.arange(-radius, radius + 1, device=planes.device)).to(kernel.dtype)
    banded_kernel = (band[:, None] @ kernel).flatten(1, 2)
    return functional.conv1d(planes.flatten(1, 2), banded_kernel, padding=radius)[:, None]
