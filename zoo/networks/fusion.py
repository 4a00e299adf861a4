"""Runs a block's layers without storing what their BatchNorms output, where no hook or subclass could observe it."""

import math
from collections.abc import Iterable
from typing import Any

from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from zoo.attention.ops import OpsBackend
from zoo.attention.ops.normalized_map import NormalizedMap, compute_scale_and_bias
from zoo.attention.ops.reference import Axes
from zoo.utils.private_api import has_hooks


def is_unmodified(module: Any, *classes: type) -> bool:
    """Return whether calling `module` runs only the `forward` of one of `classes`, so that the call can be replaced."""
    return type(module) in classes and not has_hooks(module) and "forward" not in vars(module)


def _is_standard_norm(norm: Any) -> bool:
    if not is_unmodified(norm, nn.BatchNorm2d, BatchNormAct2d):
        return False
    return norm.track_running_stats and all(value is not None for value in (norm.weight, norm.bias, norm.running_var))


def _is_standard_conv(conv: Any) -> bool:
    return is_unmodified(conv, nn.Conv2d) and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def _should_fold(conv: Any, norm: Any, x: Tensor) -> bool:
    """Return whether `norm` is frozen, and the weights of `conv` are fewer than its outputs, so cheaper to scale."""
    pixel_count = x.numel() // (conv.in_channels * math.prod(conv.stride))
    return _is_standard_norm(norm) and not norm.training and conv.weight.shape[1:].numel() < pixel_count


def _convolve_folded(backend: OpsBackend, conv: Any, norm: Any, x: Tensor) -> Tensor:
    """Return `norm(conv(x))` from one convolution. Autograd differentiates the folded weights to both layers'."""
    mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
    scale, bias = (value.to(conv.weight.dtype) for value in compute_scale_and_bias(norm, mean, norm.running_var))
    x = backend.convolve_map(conv, x, conv.weight * scale[:, None, None, None], bias)
    for layer in norm.children():  # The dropout and the activation of a `BatchNormAct2d`.
        x = layer(x)
    return x


def apply_layers(backend: OpsBackend | None, layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    """Apply `layers` to `x` in order, with each frozen BatchNorm folded into the convolution before it.

    If `backend` is None, every layer is called.
    """
    remaining: list[Any] = list(layers)
    while remaining:
        layer = remaining.pop(0)
        if backend is not None and is_unmodified(layer, nn.Sequential):
            remaining[:0] = layer
        elif backend is None or not _is_standard_conv(layer):
            x = layer(x)
        elif remaining and _should_fold(layer, remaining[0], x):
            x = _convolve_folded(backend, layer, remaining.pop(0), x)
        else:
            x = backend.convolve_map(layer, x, layer.weight, layer.bias)
    return x


def defer_norm(backend: OpsBackend, norm: nn.Module, x: Tensor, pooled_axes: tuple[Axes, ...]) -> Any:
    """Return `norm(x)` as a `NormalizedMap` with Z-pools over `pooled_axes` if possible, and otherwise as a tensor."""
    is_affine = _is_standard_norm(norm) and all(is_unmodified(layer, nn.Identity) for layer in norm.children())
    if is_affine and backend.can_defer_norm(x):
        return NormalizedMap.from_norm(backend, norm, x, pooled_axes)
    return norm(x)
