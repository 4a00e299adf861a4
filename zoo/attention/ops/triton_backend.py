"""The opt-in CUDA backend, which launches the Triton kernels. No launch synchronizes with the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.attention.ops import triton_kernels
from zoo.attention.ops.cuda import CudaBackend
from zoo.attention.ops.fused import FusedBackend, FusedKernels, GradientTerms
from zoo.attention.ops.reference import Axes, PlaneGates

_TILE_SIZE, _MAX_WIDTH = 2048, 256
_POOLED_AXES: tuple[Axes, ...] = ((2, 3), (2,), (3,))
"""The order of the Z-pools in the kernels' parameters."""


def _get_tile_shape(x: Tensor) -> tuple[int, int]:
    """Return BLOCK_W and BLOCK_C, which are powers of two."""
    channels, width = (1 << (size - 1).bit_length() for size in (x.shape[1], x.shape[3]))
    return width, max(min(_TILE_SIZE // width, channels, 128), 16)


def _count_channel_blocks(x: Tensor) -> int:
    return -(-x.shape[1] // _get_tile_shape(x)[1])


def _allocate(x: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialized tensor with `shape` for each image of `x`."""
    return x.new_empty((len(x), *shape), dtype=dtype)


def _allocate_pool(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """Return uninitialized tensors for the Z-pool of `x` over `axes` and its argmax."""
    shape = [x.shape[axis] for axis in (2, 3, 1) if axis not in axes]
    return _allocate(x, 2, *shape), _allocate(x, *shape, dtype=torch.int32)


def _flatten_pools(pools: dict[Axes, tuple[Tensor, Tensor]]) -> list[Tensor | None]:
    return [tensor for axes in _POOLED_AXES for tensor in pools.get(axes, (None, None))]


class TritonKernels(FusedKernels):
    """Allocates the outputs of each kernel, and launches it."""

    def launch_kernel(self, kernel: Any, grid: tuple[int, ...], x: Tensor, *tensors: Any, **constants: Any) -> None:
        """Launch `kernel` on the current stream of the device of `x`, with its sizes and its tile shape."""
        (_, channels, height, width), (block_w, block_c) = x.shape, _get_tile_shape(x)
        with torch.cuda.device_of(x):
            kernel[grid](x, *tensors, height, width, channels, BLOCK_W=block_w, BLOCK_C=block_c, **constants)

    def compute_statistics(self, x: Tensor, sign: Tensor | None, axes_list: Sequence[Axes], has_variance: bool) -> Any:
        means, pools = _allocate(x, x.shape[1]), {axes: _allocate_pool(x, axes) for axes in axes_list}
        variances, grid = torch.empty_like(means) if has_variance else None, (len(x), _count_channel_blocks(x))
        self.launch_kernel(triton_kernels.compute_statistics, grid, x, sign, means, variances, *_flatten_pools(pools))
        variance = None if variances is None else variances.mean(0) + means.var(0, correction=0)
        return means, variance, [pool for pool, _ in pools.values()], [index for _, index in pools.values()]

    def pool_channels(self, x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        outputs = _allocate_pool(x, (1,))
        self.launch_kernel(triton_kernels.pool_channels, (len(x) * x.shape[2],), x, scale, bias, *outputs)
        return outputs

    def reduce_pool_gradient(self, x: Tensor, grad: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        outputs, grid = (_allocate(x, x.shape[1]), _allocate(x, x.shape[1])), (len(x), _count_channel_blocks(x))
        self.launch_kernel(triton_kernels.reduce_pool_gradient, grid, x, grad, index, *outputs)
        return outputs

    def compute_output(
        self, x: Tensor, scale: Tensor, bias: Tensor, gates: PlaneGates, shortcut: Tensor | None, relu: bool
    ) -> Tensor:
        output, grid = torch.empty_like(x), (len(x) * x.shape[2], _count_channel_blocks(x))
        self.launch_kernel(triton_kernels.compute_output, grid, x, scale, bias, *gates, shortcut, output, HAS_RELU=relu)
        return output

    def reduce_output_gradient(
        self, x: Tensor, scale: Tensor, bias: Tensor, gates: PlaneGates, output: Tensor | None, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, PlaneGates]:
        grads = (grad if output is None else torch.empty_like(x), torch.empty_like(scale), torch.empty_like(bias))
        cw_grad, hc_grad = (None if gate is None else torch.empty_like(gate) for gate in gates[:2])
        grid = (len(x), _count_channel_blocks(x))
        hw_grads = None if gates.hw is None else _allocate(x, grid[1], *x.shape[2:])
        arguments = (scale, bias, *gates, output, grad, *grads, cw_grad, hc_grad, hw_grads)
        self.launch_kernel(triton_kernels.reduce_output_gradient, grid, x, *arguments)
        return *grads, PlaneGates(cw_grad, hc_grad, None if hw_grads is None else hw_grads.sum(1))

    def compute_input_gradient(self, x: Tensor, terms: GradientTerms) -> Tensor:
        x_grad, grid = torch.empty_like(x), (len(x) * x.shape[2], _count_channel_blocks(x))
        sum_grad, scale, gates = terms.output or (None, None, PlaneGates())
        arguments = (terms.offset, terms.factor, sum_grad, scale, *gates, *(terms.channel_pool or [None] * 3))
        self.launch_kernel(
            triton_kernels.compute_input_gradient, grid, x, x_grad, *arguments, *_flatten_pools(terms.pools)
        )
        return x_grad


class TritonBackend(FusedBackend, CudaBackend):
    """`CudaBackend` with fused normalization."""

    fuses_norms, kernels = True, TritonKernels()

    def can_defer_norm(self, x: Tensor) -> bool:
        """The kernels compute in float32, and hold a row of the map in registers."""
        return x.dtype != torch.float64 and x.shape[3] <= _MAX_WIDTH and super().can_defer_norm(x)
