"""Z-pooling with a custom backward pass that uses saved argmax indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.attention.ops.reference import Axes, OpsBackend
from zoo.utils import private_api

_NHWC_AXIS: dict[Axes, int] = {(1,): 3, (2,): 1, (3,): 2}
"""The position of each NCHW axis in an NHWC tensor."""
_TIE_ULPS = 16
"""The rounding error allowed in the mean of equal values, in units of the last place."""


class ArgmaxPoolBackend(OpsBackend):
    """Saves the argmax of each Z-pool, so the backward pass counts no ties and writes one full-size gradient."""

    def should_save_argmax(self, x: Tensor) -> bool:
        """Return whether to use the custom autograd function for `x`. It does not support `torch.func` transforms."""
        return x.requires_grad and not private_api.is_functorch_active()

    def compute_zpool(self, x: Tensor, axes: Axes) -> Tensor:
        if axes == (2, 3) and self.should_save_argmax(x):
            return _ZPoolFunction.apply(x.permute(0, 2, 3, 1).flatten(1, 2), (1,), self)[0]
        return self.compute_zpools(x, [axes])[0]

    def compute_zpools(self, x: Tensor, axes_list: Sequence[Axes]) -> list[Tensor]:
        if not self.should_save_argmax(x):
            return [OpsBackend.compute_zpool(self, x, axes) for axes in axes_list]
        return list(_ZPoolFunction.apply(x.permute(0, 2, 3, 1), tuple(_NHWC_AXIS[axes] for axes in axes_list), self))

    def reduce_axis(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the max, the mean and the argmax of the channels-last tensor `x` along `axis`."""
        maxima, indices = x.max(axis)
        return maxima, x.mean(axis), indices.int()

    def scatter_add(self, grad_input: Tensor, axis: int, indices: Tensor, values: Tensor) -> Tensor:
        """Return `grad_input` with `values` added at `indices` along `axis`. May modify `grad_input` in place."""
        return grad_input.scatter_add_(axis, indices.long(), values)


class _ZPoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: Axes, backend: ArgmaxPoolBackend) -> tuple[Tensor, ...]:
        maxima, means, indices = zip(*(backend.reduce_axis(x, axis) for axis in axes), strict=True)
        # Where a zero BatchNorm weight makes all values equal, they share the max's gradient, as in `amax`.
        tolerance = _TIE_ULPS * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        ties = (largest <= mean.add(mean.abs(), alpha=tolerance) for largest, mean in zip(maxima, means, strict=True))
        ctx.save_for_backward(*indices, *ties)
        ctx.shape, ctx.axes, ctx.backend = x.shape, axes, backend
        return tuple(torch.stack(pair, 1) for pair in zip(maxima, means, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        saved, mean_grads, max_grads = ctx.saved_tensors, [], []
        for axis, is_tied, grad in zip(ctx.axes, saved[len(grads) :], grads, strict=True):
            shared_grad = grad[:, 0] * is_tied
            mean_grads.append((grad[:, 1] + shared_grad).unsqueeze(axis) / ctx.shape[axis])
            max_grads.append((grad[:, 0] - shared_grad).unsqueeze(axis))
        grad_input = sum(mean_grads[1:2], start=mean_grads[0]).expand(ctx.shape).contiguous()
        for mean_grad in mean_grads[2:]:
            grad_input += mean_grad
        for axis, indices, max_grad in zip(ctx.axes, saved[: len(grads)], max_grads, strict=True):
            grad_input = ctx.backend.scatter_add(grad_input, axis, indices.unsqueeze(axis), max_grad)
        return grad_input, None, None
