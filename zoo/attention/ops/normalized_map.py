"""`NormalizedMap`: the output of a BatchNorm as (input, scale, bias), which is never stored."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from zoo.attention.ops.reference import Axes, OpsBackend, PlaneGates, Scale, Statistics, apply_affine, upcast


@dataclass(frozen=True)
class NormalizedMap:
    """The feature map `statistics.x * scale + bias`. It supports pooling, and multiplication by a channel gate.

    Attributes:
        backend: The backend that computed `statistics`.
        statistics: The BatchNorm's input and its reductions.
        scale: The (B, C) factors, in at least float32.
        bias: The (B, C) offsets.
    """

    backend: OpsBackend
    statistics: Statistics
    scale: Tensor
    bias: Tensor

    @classmethod
    def from_norm(cls, backend: OpsBackend, norm: Any, x: Tensor, pooled_axes: tuple[Axes, ...]) -> Self:
        """Represent `norm(x)` with its Z-pools over `pooled_axes`, and update the running statistics of `norm`."""
        sign = norm.weight.detach().sign() if pooled_axes else None
        statistics = backend.compute_statistics(x, sign, pooled_axes, norm.training)
        mean, variance = norm.running_mean, norm.running_var
        if statistics.variance is not None:
            mean, variance = statistics.means.mean(0), statistics.variance
            update_running_statistics(norm, mean, variance, x.numel() // x.shape[1])
        scale, bias = compute_scale_and_bias(norm, mean, variance)
        return cls(backend, statistics, scale.expand(x.shape[:2]), bias.expand(x.shape[:2]))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the feature map."""
        return self.statistics.x.dtype

    def __mul__(self, gate: Tensor) -> Self:
        """Multiply by a non-negative `gate` that is shaped (B, C, 1, 1) or (B, 1, 1, 1)."""
        gate = gate.flatten(1)
        return replace(self, scale=self.scale * gate, bias=self.bias * gate)

    def reduce_mean(self) -> Tensor:
        """Return the (B, C) mean over the rows and columns."""
        return torch.addcmul(self.bias, self.statistics.means, self.scale).to(self.dtype)

    def compute_zpool(self, axes: Axes) -> Tensor:
        """Return the Z-pool over `axes`: one of the `pooled_axes` of `from_norm` or, at most once, the channel axis."""
        if axes == (1,):
            planes = self.backend.pool_channels(self.statistics, self.scale, self.bias)
            # With zero weights, all channels tie for the max. They then share its gradient, as in `amax`.
            return torch.where(planes[:, :1] == planes[:, 1:], planes[:, 1:], planes).to(self.dtype)
        pooled = self.statistics.pools[axes]
        shape = (len(pooled), *[1] * (pooled.ndim - 2), -1)
        return torch.addcmul(self.bias.view(shape), pooled, self.scale.view(shape)).to(self.dtype)

    def compute_output(self, gate: Scale | None, shortcut: Tensor | None, relu: bool) -> Tensor:
        """Return `self * gate + shortcut`, after a ReLU if `relu` is true.

        `gate` is a channel gate, a (B, 1, H, W) gate, or the terms of Triplet's gate in the order cw, hc, hw.
        """
        features, gates = self, PlaneGates()
        if isinstance(gate, tuple):
            gates = PlaneGates(gate[0][:, :, 0].mT, gate[1][..., 0].mT, *(term[:, 0] for term in gate[2:]))
        elif gate is not None and gate.shape[2:] == (1, 1):
            features = self * gate
        elif gate is not None:
            gates = PlaneGates(hw=gate[:, 0])
        return self.backend.compute_output(self.statistics, features.scale, features.bias, gates, shortcut, relu)


def get_factors(x: Tensor | NormalizedMap) -> tuple[Tensor, ...]:
    """Return the tensors from which `materialize` computes the feature map `x`."""
    return (x.statistics.x, x.scale, x.bias) if isinstance(x, NormalizedMap) else (x,)


def materialize(x: Tensor, *scale_and_bias: Tensor) -> Tensor:
    """Return the feature map whose `get_factors` are the arguments."""
    return apply_affine(x, *scale_and_bias).to(x.dtype) if scale_and_bias else x


def compute_scale_and_bias(norm: Any, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (C,) scale and bias, in at least float32, that `norm` applies with `mean` and `variance`."""
    scale = norm.weight * (upcast(variance) + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale


@torch.no_grad()
def update_running_statistics(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    """Update the buffers of `norm` with the `mean` and the biased `variance` of `count` values."""
    norm.num_batches_tracked += 1
    for buffer, value in ((norm.running_mean, mean), (norm.running_var, variance * (count / (count - 1)))):
        momentum = 1 / norm.num_batches_tracked.to(buffer.dtype) if norm.momentum is None else norm.momentum
        # Like BatchNorm's kernels, `data` keeps the version counter, which a pending backward pass checks.
        buffer.data.lerp_(value.to(buffer.dtype), momentum)
