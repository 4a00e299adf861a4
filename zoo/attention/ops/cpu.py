"""The ops backend for eager PyTorch on a CPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo.attention.ops.argmax_pool import ArgmaxPoolBackend
from zoo.attention.ops.banded_conv import convolve_banded
from zoo.attention.ops.cpu_kernels import CpuKernels, reduce_max_with_index
from zoo.attention.ops.fused import FusedBackend
from zoo.attention.ops.matmul_conv import MatmulConv
from zoo.attention.ops.reference import Axes, Scale, squeeze_axes

_MIN_MATMUL_CHANNELS = 64


class CpuBackend(FusedBackend, ArgmaxPoolBackend):
    """Replaces PyTorch's `amax` backward, bfloat16 `mean` and two-plane convolution, which are 5 to 20 times slower."""

    fuses_norms, kernels = True, CpuKernels()
    min_deferred_size = 2**20
    uses_matmul_conv = torch.backends.cpu.get_cpu_capability() == "AVX2"

    def reduce_mean(self, x: Tensor, axes: Axes) -> Tensor:
        if x.dtype == torch.float16:  # A float16 sum could overflow.
            return super().reduce_mean(x, axes)
        total = x.permute(0, 2, 3, 1).sum([(3, 1, 2)[axis - 1] for axis in axes])
        return total / math.prod(x.shape[axis] for axis in axes)

    def reduce_max(self, x: Tensor, axes: Axes) -> Tensor:
        if axes == (1,) or not x.is_contiguous(memory_format=torch.channels_last):
            return super().reduce_max(x, axes)
        return squeeze_axes(functional.max_pool2d(x, get_pool_window(x, axes)), axes)

    def should_save_argmax(self, x: Tensor) -> bool:
        return x.is_contiguous(memory_format=torch.channels_last) and super().should_save_argmax(x)

    def reduce_axis(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        means = x.mean(axis) if x.dtype == torch.float16 else x.sum(axis) / x.shape[axis]
        maxima, indices = reduce_max_with_index(x, axis)
        return maxima, means, indices

    def scatter_add(self, grad_input: Tensor, axis: int, indices: Tensor, values: Tensor) -> Tensor:
        if grad_input.itemsize != 2 or torch.is_grad_enabled():
            return super().scatter_add(grad_input, axis, indices, values)
        # Scatter as int16: for a 16-bit float, scatter converts the entire tensor to float32 and back.
        bits = grad_input.view(torch.int16)
        sums = bits.gather(axis, indices).view(grad_input.dtype).add_(values)
        bits.scatter_(axis, indices, sums.view(torch.int16))
        return grad_input

    def convolve_planes(self, planes: Tensor, kernel: Tensor) -> Tensor:
        """Use the banded convolution, because a single output channel would fill only one SIMD lane."""
        return convolve_banded(planes, kernel)

    def should_defer_norm(self, x: Tensor, pooled_axes: Sequence[Axes]) -> bool:
        """For 16-bit maps, small maps and Triplet's planes, `kernels` measured no faster than calling the layers."""
        return _is_full_precision(x) and x.numel() > self.min_deferred_size and (2,) not in pooled_axes

    def convolve_map(self, conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_dense = conv.groups == 1 and conv.dilation == (1, 1) and min(weight.shape[:2]) >= _MIN_MATMUL_CHANNELS
        is_supported = is_dense and _is_full_precision(x) and x.is_contiguous(memory_format=torch.channels_last)
        # Its backward pass always computes the weight's gradient.
        is_frozen = torch.is_grad_enabled() and not weight.requires_grad
        if self.uses_matmul_conv and is_supported and x.numel() and not is_frozen:
            return MatmulConv.apply(x, weight, bias, conv.stride, conv.padding)
        return super().convolve_map(conv, x, weight, bias)

    def apply_gate(self, features: Tensor, scale: Scale, shortcut: Tensor | None = None) -> Tensor:
        if isinstance(scale, tuple):
            # In channels-last layout, the reductions in the sum's backward pass are ten times faster.
            first, *rest = (term.permute(0, 2, 3, 1).contiguous() for term in scale)
            scale = sum(rest, start=first).permute(0, 3, 1, 2)
        return super().apply_gate(features, scale, shortcut)


def _is_full_precision(x: Tensor) -> bool:
    return x.itemsize >= 4 and not torch.is_autocast_enabled("cpu")


def get_pool_window(x: Tensor, axes: Axes) -> list[int]:
    """Return the 2-D pooling kernel size that spans `axes` of the feature map `x`."""
    return [x.shape[axis] if axis in axes else 1 for axis in (2, 3)]
