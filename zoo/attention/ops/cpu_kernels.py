"""The fused passes on a CPU. Each runs several PyTorch operations on a cache-sized chunk of images."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo.attention.ops.fused import FusedKernels, GradientTerms
from zoo.attention.ops.reference import Axes, PlaneGates

_SIMD_LANES = 32
_CHUNK_SIZE = 2**19
"""The number of values in a chunk, for each thread."""


def reduce_max_with_index(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return `x.max(axis)` for a contiguous `x`, through `max_pool2d`, which unlike `max` is vectorized."""
    shape, length, inner_size = x.shape[:axis] + x.shape[axis + 1 :], x.shape[axis], math.prod(x.shape[axis + 1 :])
    if inner_size > 1:
        image = x.reshape(-1, length, 1, inner_size).permute(0, 3, 1, 2)
        maxima, indices = functional.max_pool2d(image, (length, 1), return_indices=True)
    elif length <= _SIMD_LANES and (row_count := math.gcd(shape.numel(), 16)) > 1:  # Vectorize across short rows.
        maxima, indices = reduce_max_with_index(x.reshape(-1, row_count, length).mT.contiguous(), 1)
    elif length % _SIMD_LANES or length == _SIMD_LANES:
        maxima, indices = x.max(axis)
    else:
        lane_maxima, group_indices = reduce_max_with_index(x.reshape(-1, length // _SIMD_LANES, _SIMD_LANES), 1)
        maxima, lane_indices = lane_maxima.max(1, keepdim=True)
        indices = group_indices.gather(1, lane_indices) * _SIMD_LANES + lane_indices
    return maxima.reshape(shape), indices.reshape(shape)


def _to_nhwc(x: Tensor | None) -> Any:
    return None if x is None else x.permute(0, 2, 3, 1)


def _iter_chunks(x: Tensor, *tensors: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Yield the same few images of the (B, C, H, W) map `x`, as (B, H, W, C), and of each of `tensors`."""
    image_count = max(_CHUNK_SIZE * torch.get_num_threads() // x[0].numel(), 1)
    chunks = _to_nhwc(x).split(image_count)
    others = ([None] * len(chunks) if tensor is None else tensor.split(image_count) for tensor in tensors)
    return zip(chunks, *others, strict=True)


def _concatenate_chunks(results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(chunks) for chunks in zip(*results, strict=True)]


def _repeat_over_columns(x: Tensor, *factors: Tensor) -> list[Tensor]:
    """Return each (B, C) factor as (B, 1, W, C), so that an operation's inner loop is a row of `x`, not a pixel."""
    return [factor[:, None, None].expand(-1, 1, x.shape[3], -1).contiguous() for factor in factors]


def _sum_pixels(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the (B, C) sum of (B, H, W, C) `values` over the pixels, which may have (B, H, W) `weights`."""
    return values.sum(1).sum(1) if weights is None else (weights.flatten(1)[:, None] @ values.flatten(1, 2))[:, 0]


def _compute_variance(x: Tensor) -> Tensor:
    """Return the biased variance of each channel of `x`, from those of its columns, which have shorter sums."""
    rows = _to_nhwc(x).reshape(-1, x.shape[3] * x.shape[1])
    means, variances = (value.view(x.shape[3], -1) for value in torch.batch_norm_update_stats(rows, None, None, 0.0))
    return variances.mean(0) + means.var(0, correction=0)


class CpuKernels(FusedKernels):
    """For float32 and float64 maps, with channel gates and (H, W) gates but without Triplet's pools and gates."""

    def compute_statistics(self, x: Tensor, sign: Any, axes_list: Sequence[Axes], has_variance: bool) -> Any:
        means = _sum_pixels(_to_nhwc(x)) / x.shape[2:].numel()
        variance = _compute_variance(x) if has_variance else None
        if not axes_list:
            return means, variance, [], []
        row_sign = sign.repeat(x.shape[3], 1)
        signed = (values * row_sign if (sign < 0).any() else values for (values,) in _iter_chunks(x))
        maxima, index = _concatenate_chunks([reduce_max_with_index(values.flatten(1, 2), 1) for values in signed])
        return means, variance, [torch.stack((torch.where(sign == 0, means, maxima * sign), means), 1)], [index]

    def pool_channels(self, x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        results = []
        for values, row_scale, row_bias in _iter_chunks(x, *_repeat_over_columns(x, scale, bias)):
            normalized = torch.addcmul(row_bias, values, row_scale)
            results.append((*reduce_max_with_index(normalized, 3), normalized.sum(3)))
        maxima, index, sums = _concatenate_chunks(results)
        return torch.stack((maxima, sums / x.shape[1]), 1), index

    def reduce_pool_gradient(self, x: Tensor, grad: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        max_grad, mean_grad = grad[:, 0].flatten(1), grad[:, 1] / x.shape[1]
        selected, index = _to_nhwc(x).gather(3, index[..., None]).flatten(1), index.flatten(1)
        scale_grad = _sum_pixels(_to_nhwc(x), mean_grad).scatter_add_(1, index, max_grad * selected)
        return scale_grad, mean_grad.sum((1, 2))[:, None].expand_as(scale_grad).scatter_add(1, index, max_grad)

    def compute_output(
        self, x: Tensor, scale: Tensor, bias: Tensor, gates: PlaneGates, shortcut: Tensor | None, relu: bool
    ) -> Tensor:
        output = torch.empty_like(x)
        operands = (_to_nhwc(output), _to_nhwc(shortcut), *_repeat_over_columns(x, scale, bias), gates.hw)
        for values, total, addend, row_scale, row_bias, gate in _iter_chunks(x, *operands):
            torch.addcmul(row_bias, values, row_scale, out=total)
            if gate is not None and addend is not None:
                torch.addcmul(addend, total, gate[..., None], out=total)
            elif gate is not None:
                total *= gate[..., None]
            elif addend is not None:
                total += addend
            if relu:
                total.relu_()
        return output

    def reduce_output_gradient(
        self, x: Tensor, scale: Tensor, bias: Tensor, gates: PlaneGates, output: Tensor | None, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, PlaneGates]:
        sum_grad, results = grad if output is None else torch.empty_like(x), []
        operands = (*map(_to_nhwc, (grad, output, sum_grad)), scale[:, None], bias[:, None], gates.hw)
        for values, output_grad, outputs, masked_grad, scales, biases, gate in _iter_chunks(x, *operands):
            if outputs is not None:
                torch.ops.aten.threshold_backward(output_grad, outputs, 0, grad_input=masked_grad)
            product = masked_grad * values
            results.append([_sum_pixels(product, gate), _sum_pixels(masked_grad, gate)])
            if gate is not None:
                gate_grad = (scales @ product.flatten(1, 2).mT).baddbmm_(biases, masked_grad.flatten(1, 2).mT)
                results[-1].append(gate_grad.view(gate.shape))
        scale_grad, bias_grad, *gate_grads = _concatenate_chunks(results)
        return sum_grad, scale_grad, bias_grad, PlaneGates(None, None, *gate_grads)

    def compute_input_gradient(self, x: Tensor, terms: GradientTerms) -> Tensor:
        x_grad, offset, mean_grad, pool_scale = torch.empty_like(x), terms.offset, None, None
        sum_grad, scale, gates = terms.output or (torch.zeros_like(x), torch.zeros_like(offset), PlaneGates())
        scatters = []  # For each max: its axis in (B, H·W, C), its indices and its gradient.
        for grad, index in terms.pools.values():
            offset = offset + grad[:, 1] / x.shape[2:].numel()
            scatters.append((1, index, grad[:, 0]))
        if terms.channel_pool is not None:
            grad, index, pool_scale = terms.channel_pool
            mean_grad = grad[:, 1, :, :, None] / x.shape[1]
            scatters.append((2, index.flatten(1), grad[:, 0].flatten(1) * pool_scale.gather(1, index.flatten(1))))
        row_factor = None if terms.factor is None else terms.factor.repeat(x.shape[3], 1)
        operands = (*map(_to_nhwc, (x_grad, sum_grad)), *_repeat_over_columns(x, scale, offset), gates.hw)
        chunks = _iter_chunks(x, *operands, mean_grad, pool_scale)
        for values, total, grad, row_scale, row_offset, gate, mean_grads, pool_scales in chunks:
            gated_grad = grad if gate is None else torch.mul(grad, gate[..., None], out=total)
            torch.addcmul(row_offset, gated_grad, row_scale, out=total)
            if row_factor is not None:
                total.addcmul_(values, row_factor)
            if mean_grads is not None:
                total.addcmul_(mean_grads, pool_scales[:, None, None])
        for axis, index, max_grad in scatters:
            _to_nhwc(x_grad).flatten(1, 2).scatter_add_(axis, index.unsqueeze(axis), max_grad.unsqueeze(axis))
        return x_grad
