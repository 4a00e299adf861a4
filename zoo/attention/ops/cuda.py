"""The ops backend for eager PyTorch on CUDA. Its implementations were selected by operation count, not timed."""

from typing import Any

import torch
from torch import Tensor

from zoo.attention.ops.argmax_pool import ArgmaxPoolBackend
from zoo.attention.ops.banded_conv import convolve_banded
from zoo.attention.ops.normalized_map import update_running_statistics


class CudaBackend(ArgmaxPoolBackend):
    """Avoids two slow cases of a single-channel plane.

    cuDNN has no fast convolution kernel for one output channel, and BatchNorm uses one thread block per channel.
    """

    def convolve_planes(self, planes: Tensor, kernel: Tensor) -> Tensor:
        return convolve_banded(planes, kernel)

    def normalize_plane(self, norm: Any, plane: Tensor) -> Tensor:
        is_supported = type(norm) is torch.nn.BatchNorm2d and norm.momentum and plane.numel() > 1
        if not (norm.training and is_supported):
            return norm(plane)
        upcast_plane = plane.to(norm.weight.dtype)
        variance, mean = torch.var_mean(upcast_plane, correction=0)
        update_running_statistics(norm, mean, variance, plane.numel())
        scale = norm.weight * (variance + norm.eps).rsqrt()
        return torch.addcmul(norm.bias, upcast_plane - mean, scale).to(plane.dtype)
