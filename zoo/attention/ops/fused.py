"""Autograd for backends that compute the operations of a `NormalizedMap` with hand-written forward and backward passes.

The BatchNorm's input x receives gradients from its statistics, from the pooling over channels and from the output.
The last two only record their operands, and the statistics' backward pass writes the sum once. Each takes an empty
token from the statistics, which makes autograd run it first.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zoo.attention.ops.reference import Axes, OpsBackend, PlaneGates, Statistics
from zoo.utils import private_api

_REFERENCE = OpsBackend()


@dataclass
class GradientTerms:
    """The operands of the gradient of x, which is the sum of these terms.

    Attributes:
        offset: A (B, C) constant.
        factor: The (C,) factor of x, from the variance.
        pools: The gradient and the argmax of each Z-pool of x, by its axes.
        output: The gradient before the output's ReLU, and the scale and gates that multiply it.
        channel_pool: The gradient and the argmax of the Z-pool over channels, and the scale that multiplies it.
    """

    offset: Any = None
    factor: Tensor | None = None
    pools: dict[Axes, tuple[Tensor, Tensor]] = field(default_factory=dict)
    output: tuple[Tensor, Tensor, PlaneGates] | None = None
    channel_pool: tuple[Tensor, Tensor, Tensor] | None = None


class FusedKernels(ABC):
    """The passes over a channels-last map `x`, without autograd. Other tensors are contiguous and at least float32."""

    @abstractmethod
    def compute_statistics(
        self, x: Tensor, sign: Tensor | None, axes_list: Sequence[Axes], has_variance: bool
    ) -> tuple[Tensor, Tensor | None, list[Tensor], list[Tensor]]:
        """Return the means, variance and pools of `OpsBackend.compute_statistics`, and the argmax of each pool."""

    @abstractmethod
    def pool_channels(self, x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result of `OpsBackend.pool_channels`, and its (B, H, W) argmax."""

    @abstractmethod
    def reduce_pool_gradient(self, x: Tensor, grad: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the scale and the bias, for the `grad` and the argmax `index` of `pool_channels`."""

    @abstractmethod
    def compute_output(
        self, x: Tensor, scale: Tensor, bias: Tensor, gates: PlaneGates, shortcut: Tensor | None, relu: bool
    ) -> Tensor:
        """Return the result of `OpsBackend.compute_output`."""

    @abstractmethod
    def reduce_output_gradient(
        self, x: Tensor, scale: Tensor, bias: Tensor, gates: PlaneGates, output: Tensor | None, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, PlaneGates]:
        """Return the gradients of the shortcut, `scale`, `bias` and `gates`. `output` is None without a ReLU."""

    @abstractmethod
    def compute_input_gradient(self, x: Tensor, terms: GradientTerms) -> Tensor:
        """Return the gradient of `x`."""


class FusedBackend(OpsBackend):
    """Computes the operations of a `NormalizedMap` with `kernels`."""

    kernels: FusedKernels

    def compute_statistics(self, x: Tensor, sign: Tensor | None, axes_list: Sequence[Axes], has_variance: bool) -> Any:
        terms = GradientTerms()
        outputs = _StatisticsFunction.apply(x, sign, axes_list, has_variance, self.kernels, terms)
        output_token, pool_token, means, variance, *pools = outputs
        return Statistics(
            x, means, variance, dict(zip(axes_list, pools, strict=True)), (output_token, pool_token, terms)
        )

    def pool_channels(self, statistics: Statistics, scale: Tensor, bias: Tensor) -> Tensor:
        _, token, terms = statistics.context
        return _ChannelPoolFunction.apply(
            statistics.x, scale.contiguous(), bias.contiguous(), token, self.kernels, terms
        )

    def compute_output(
        self,
        statistics: Statistics,
        scale: Tensor,
        bias: Tensor,
        gates: PlaneGates,
        shortcut: Tensor | None,
        relu: bool,
    ) -> Tensor:
        x, (token, _, terms) = statistics.x, statistics.context
        factors = (None if value is None else value.to(scale.dtype).contiguous() for value in (scale, bias, *gates))
        if shortcut is not None:
            shortcut = shortcut.to(x.dtype).expand_as(x).contiguous(memory_format=torch.channels_last)
        return _OutputFunction.apply(x, *factors, shortcut, token, relu, self.kernels, terms)


class _StatisticsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, sign: Any, axes_list: Any, has_variance: bool, kernels: FusedKernels, terms: GradientTerms
    ) -> tuple[Tensor | None, ...]:
        with torch.autocast(x.device.type, enabled=False):
            means, variance, pools, indices = kernels.compute_statistics(x, sign, axes_list, has_variance)
        ctx.save_for_backward(x, sign, means, *indices)
        ctx.set_materialize_grads(False)
        ctx.axes_list, ctx.has_variance, ctx.kernels, ctx.terms = axes_list, has_variance, kernels, terms
        return x.new_empty(0), x.new_empty(0), means, variance, *pools

    @staticmethod
    def backward(ctx: Any, output_token: Any, pool_token: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (x, sign, means, *indices), (means_grad, variance_grad, *pool_grads) = ctx.saved_tensors, grads
        if needs_reference_backward(*grads):

            def compute_outputs(x: Tensor) -> list[Tensor | None]:
                statistics = _REFERENCE.compute_statistics(x, sign, ctx.axes_list, ctx.has_variance)
                return [statistics.means, statistics.variance, *statistics.pools.values()]

            return *_differentiate(compute_outputs, [x], grads), *[None] * 5
        terms, pixel_count = GradientTerms(), x.shape[2] * x.shape[3]
        # A token has no gradient if this backward pass did not reach the function that took it.
        terms.output = None if output_token is None else ctx.terms.output
        terms.channel_pool = None if pool_token is None else ctx.terms.channel_pool
        ctx.terms.output = ctx.terms.channel_pool = None
        terms.offset = torch.zeros_like(means) if means_grad is None else (means_grad / pixel_count).contiguous()
        if variance_grad is not None:
            terms.factor = variance_grad * (2 / (len(x) * pixel_count))
            terms.offset -= terms.factor * means.mean(0)
        pools = zip(ctx.axes_list, pool_grads, indices, strict=True)
        terms.pools = {axes: (grad.contiguous(), index) for axes, grad, index in pools if grad is not None}
        with torch.autocast(x.device.type, enabled=False):
            return ctx.kernels.compute_input_gradient(x, terms), *[None] * 5


class _ChannelPoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, bias: Tensor, token: Tensor, kernels: FusedKernels, terms: GradientTerms
    ) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            planes, index = kernels.pool_channels(x, scale, bias)
        ctx.save_for_backward(x, scale, bias, index)
        ctx.kernels, ctx.terms = kernels, terms
        return planes

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, bias, index = ctx.saved_tensors
        if needs_reference_backward(grad):

            def compute_outputs(x: Any, scale: Tensor, bias: Tensor) -> list[Tensor]:
                return [_REFERENCE.pool_channels(Statistics(x), scale, bias)]

            return *_differentiate(compute_outputs, [x, scale, bias], [grad]), None, None, None
        grad = grad.contiguous()
        if ctx.needs_input_grad[0]:
            ctx.terms.channel_pool = (grad, index, scale.detach())
        with torch.autocast(x.device.type, enabled=False):
            return None, *ctx.kernels.reduce_pool_gradient(x, grad, index), x.new_empty(0), None, None


class _OutputFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, bias: Tensor, *arguments: Any) -> Tensor:
        *gates, shortcut, _, relu, ctx.kernels, ctx.terms = arguments
        with torch.autocast(x.device.type, enabled=False):
            output = ctx.kernels.compute_output(x, scale, bias, PlaneGates(*gates), shortcut, relu)
        ctx.save_for_backward(output if relu else None, x, scale, bias, *gates)
        ctx.has_shortcut = shortcut is not None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, *inputs = ctx.saved_tensors
        if needs_reference_backward(grad):

            def compute_outputs(x: Tensor, scale: Tensor, bias: Tensor, *gates: Tensor) -> list[Tensor]:
                return [_REFERENCE.compute_output(Statistics(x), scale, bias, PlaneGates(*gates), None, False)]

            sum_grad = grad if output is None else grad * (output > 0)
            return (
                *_differentiate(compute_outputs, inputs, [sum_grad]),
                sum_grad if ctx.has_shortcut else None,
                *[None] * 4,
            )
        # Detached, because `ctx.terms` would otherwise form a reference cycle with the graph.
        x, scale, bias, *gates = (None if value is None else value.detach() for value in inputs)
        grad = grad.contiguous(memory_format=torch.channels_last)
        with torch.autocast(grad.device.type, enabled=False):
            sum_grad, *grads, gate_grads = ctx.kernels.reduce_output_gradient(
                x, scale, bias, PlaneGates(*gates), output, grad
            )
        if ctx.needs_input_grad[0]:  # This reference also stops autograd from accumulating into `sum_grad` in place.
            ctx.terms.output = (sum_grad, scale, PlaneGates(*gates))
        return None, *grads, *gate_grads, sum_grad if ctx.has_shortcut else None, grad.new_empty(0), None, None, None


def needs_reference_backward(*grads: Tensor | None) -> bool:
    """Return whether the running backward pass is itself differentiated, or is vectorized over `grads`."""
    return torch.is_grad_enabled() or any(grad is not None and private_api.is_batched(grad) for grad in grads)


def _differentiate(function: Callable[..., Any], inputs: Sequence[Any], grads: Sequence[Any]) -> list[Tensor | None]:
    """Return the gradient of each of `inputs` by recomputing `function`, whose outputs have the gradients `grads`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        # The views make the derivatives partial: the other inputs are functions of the first.
        views = [value.view_as(value) if value is not None and value.requires_grad else value for value in inputs]
        pairs = [pair for pair in zip(function(*views), grads, strict=True) if pair[1] is not None]
        variables = {index: view for index, view in enumerate(views) if view is not None and view.requires_grad}
        if not pairs or not variables:
            return [None] * len(inputs)
        outputs, output_grads = zip(*pairs, strict=True)
        results = torch.autograd.grad(outputs, [*variables.values()], output_grads, create_graph=create_graph)
    return [dict(zip(variables, results, strict=True)).get(index) for index in range(len(inputs))]
