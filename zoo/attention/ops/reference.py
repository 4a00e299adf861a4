"""`OpsBackend`: the reference implementation of pooling, convolution, normalization and gating."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Axes = tuple[int, ...]
"""Axes of a (B, C, H, W) feature map: (1,), (2,), (3,) or (2, 3). In a reduction's result, channels are last."""
Scale = Tensor | tuple[Tensor, ...]
"""A factor that broadcasts against a feature map. A tuple represents its sum, which may be as large as the map."""


class PlaneGates(NamedTuple):
    """Gates whose sum scales a feature map: (B, W, C) `cw` together with (B, H, C) `hc`, and (B, H, W) `hw`."""

    cw: Tensor | None = None
    hc: Tensor | None = None
    hw: Tensor | None = None


class Statistics(NamedTuple):
    """A BatchNorm's input and its reductions, which are in at least float32.

    Attributes:
        x: The (B, C, H, W) input.
        means: Its (B, C) means.
        variance: Its biased (C,) variance over the batch, if that was requested.
        pools: Its Z-pools by their axes. In place of the max is the value that the BatchNorm maps to the max.
        context: What the backend passes to its later operations on `x`.
    """

    x: Tensor
    means: Any = None
    variance: Tensor | None = None
    pools: Any = None
    context: Any = None


def upcast(x: Tensor) -> Tensor:
    """Return `x` in float32 if it is 16-bit, and otherwise unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def apply_affine(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Return `x * scale + bias` for a (B, C, H, W) map and a (B, C) `scale` and `bias`."""
    return (x * scale[..., None, None]).add_(bias[..., None, None])


def squeeze_axes(reduced: Tensor, axes: Axes) -> Tensor:
    """Remove the size-1 `axes` from `reduced`, and move the channel axis, if it remains, to the end."""
    if axes == (2, 3):
        return reduced.flatten(1)
    return reduced.squeeze(1) if axes == (1,) else reduced.squeeze(axes[0]).transpose(1, 2)


class OpsBackend:
    """Implements each operation directly from its definition. A subclass's overrides must give the same results.

    Attributes:
        fuses_norms: Whether a block in training mode folds its frozen BatchNorms into their convolutions, and passes
            the output of its last one to attention as a `NormalizedMap`.
    """

    fuses_norms = False

    def reduce_mean(self, x: Tensor, axes: Axes) -> Tensor:
        """Return the mean of the feature map `x` over `axes`."""
        return squeeze_axes(x.mean(axes, keepdim=True), axes)

    def reduce_max(self, x: Tensor, axes: Axes) -> Tensor:
        """Return the max of the feature map `x` over `axes`."""
        return squeeze_axes(x.amax(axes, keepdim=True), axes)

    def compute_zpool(self, x: Tensor, axes: Axes) -> Tensor:
        """Return the max and the mean of `x` over `axes`, stacked on axis 1."""
        return torch.stack((self.reduce_max(x, axes), self.reduce_mean(x, axes)), dim=1)

    def compute_zpools(self, x: Tensor, axes_list: Sequence[Axes]) -> list[Tensor]:
        """Return the Z-pool of `x` for each item of `axes_list`."""
        return [self.compute_zpool(x, axes) for axes in axes_list]

    def convolve_planes(self, planes: Tensor, kernel: Tensor) -> Tensor:
        """Convolve (B, 2, rows, columns) `planes` with a (1, 2, k, k) `kernel`, using "same" padding."""
        return functional.conv2d(planes, kernel, padding=int(kernel.shape[-1]) // 2)

    def normalize_plane(self, norm: nn.Module, plane: Tensor) -> Tensor:
        """Apply `norm`, a single-channel BatchNorm, to `plane`."""
        return norm(plane)

    def apply_gate(self, features: Tensor, scale: Scale, shortcut: Tensor | None = None) -> Tensor:
        """Return `features * scale`, plus `shortcut` unless it is None."""
        total_scale = sum(scale[1:], start=scale[0]) if isinstance(scale, tuple) else scale
        total_scale = total_scale.to(features.dtype)
        return features * total_scale if shortcut is None else torch.addcmul(shortcut, features, total_scale)

    def convolve_map(self, conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply `conv`, an `nn.Conv2d` with zero padding, to `x`, with `weight` and `bias` in place of its own."""
        return functional.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)

    def should_defer_norm(self, x: Tensor, pooled_axes: Sequence[Axes]) -> bool:
        """Return whether a block with the input `x` should use a `NormalizedMap` with Z-pools over `pooled_axes`."""
        return True

    def can_defer_norm(self, x: Tensor) -> bool:
        """Return whether a `NormalizedMap` can have the input `x`."""
        return x.is_contiguous(memory_format=torch.channels_last) and x.numel() > x.shape[1]

    def compute_statistics(self, x: Tensor, sign: Any, axes_list: Sequence[Axes], has_variance: bool) -> Statistics:
        """Reduce `x` for a BatchNorm whose weights have the (C,) `sign`, with a Z-pool for each item of `axes_list`.

        A negative weight maps the min to the max. With a zero weight all values tie, and their mean stands for them.
        """
        values, pools = upcast(x), {}
        for axes in axes_list:
            maxima, means = self.reduce_max(values * sign[:, None, None], axes), self.reduce_mean(values, axes)
            pools[axes] = torch.stack((torch.where(sign == 0, means, maxima * sign), means), 1)
        variance = values.var((0, 2, 3), correction=0) if has_variance else None
        return Statistics(x, self.reduce_mean(values, (2, 3)), variance, pools)

    def pool_channels(self, statistics: Statistics, scale: Tensor, bias: Tensor) -> Tensor:
        """Return the Z-pool over the channels of `statistics.x * scale + bias`."""
        return self.compute_zpool(apply_affine(statistics.x, scale, bias), (1,))

    def compute_output(
        self,
        statistics: Statistics,
        scale: Tensor,
        bias: Tensor,
        gates: PlaneGates,
        shortcut: Tensor | None,
        relu: bool,
    ) -> Tensor:
        """Return `(statistics.x * scale + bias) * sum(gates) + shortcut`, after a ReLU if `relu` is true."""
        output = apply_affine(statistics.x, scale, bias)
        if terms := [
            gate.unsqueeze(axis).permute(0, 3, 1, 2) for axis, gate in enumerate(gates, 1) if gate is not None
        ]:
            output = output * sum(terms[1:], start=terms[0])
        output = output if shortcut is None else output + shortcut
        return (output.relu() if relu else output).to(statistics.x.dtype)


class ReferenceBackend(OpsBackend):
    """`OpsBackend` with fused normalization, all of whose gradients come from autograd."""

    fuses_norms = True
