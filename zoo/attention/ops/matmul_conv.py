"""Convolutions and their gradients as matrix products, for AVX2 CPUs.

There, oneDNN has no Winograd algorithm, and its weight gradient takes up to twice as long as the forward pass, which
has the same multiply-adds.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo.attention.ops.fused import needs_reference_backward

_WINOGRAD_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)
_WEIGHT_TRANSFORM_COST = 100
"""The time to transform the weights and their gradient, in units of the time for one tile."""
_CHUNK_ROWS = 256
"""The number of tiles or pixels in one matrix product, for each thread."""
_MIN_FORWARD_CHANNELS, _MIN_FORWARD_PIXELS = 128, 1024
"""With fewer channels, or fewer pixels in the batch, Winograd's transforms cost more than a forward pass saves."""


class MatmulConv(torch.autograd.Function):
    """`conv2d(x, weight, bias, stride, padding)` for a channels-last `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        ctx.uses_winograd = (*weight.shape[2:], *stride, *padding) == (3, 3, 1, 1, 1, 1)
        is_large = min(weight.shape[:2]) >= _MIN_FORWARD_CHANNELS and x[:, 0].numel() >= _MIN_FORWARD_PIXELS
        if not (ctx.uses_winograd and is_large):
            return functional.conv2d(x, weight, bias, stride, padding)
        shape = (len(x), len(weight), *x.shape[2:])
        output = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        _convolve_winograd(x.permute(0, 2, 3, 1), weight.permute(2, 3, 1, 0), output.permute(0, 2, 3, 1))
        return output if bias is None else output.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_input, _, needs_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        arguments = (grad, x, weight, [len(weight)], ctx.stride, ctx.padding, (1, 1), False, (0, 0), 1)
        if needs_reference_backward(grad):
            return *torch.ops.aten.convolution_backward(*arguments, ctx.needs_input_grad[:3]), None, None
        inputs, grads = (value.permute(0, 2, 3, 1).contiguous() for value in (x, grad))
        with torch.autocast("cpu", enabled=False):
            if ctx.uses_winograd:
                x_grad, weight_grad = torch.empty_like(x), torch.empty_like(weight)
                kernel, kernel_grad = (value.permute(2, 3, 0, 1) for value in (weight, weight_grad))
                _convolve_winograd(grads, kernel, x_grad.permute(0, 2, 3, 1), (inputs, kernel_grad))
            else:
                x_grad = torch.ops.aten.convolution_backward(*arguments, (needs_input, False, False))[0]
                weight_grad = _compute_weight_gradient(inputs, weight, grads, ctx.stride, ctx.padding)
        return x_grad, weight_grad, grads.sum((0, 1, 2)) if needs_bias else None, None, None


def _extract_windows(x: Tensor, size: Any, stride: Any, padding: tuple[int, ...]) -> Tensor:
    """Return the windows of a (B, H, W, C) map as (B, rows, columns, *size, C). `padding` is in `pad`'s order."""
    padded = functional.pad(x, (0, 0, *padding)) if any(padding) else x
    return padded.unfold(1, size[0], stride[0]).unfold(2, size[1], stride[1]).permute(0, 1, 2, 4, 5, 3)


def _compute_weight_gradient(x: Tensor, weight: Tensor, grad: Tensor, stride: Any, padding: Any) -> Tensor:
    """Multiply the (B, H, W, C) output gradient `grad` with the windows of the input `x`."""
    windows = _extract_windows(x, weight.shape[2:], stride, (padding[1], padding[1], padding[0], padding[0]))
    image_count = math.ceil(4 * _CHUNK_ROWS * torch.get_num_threads() / grad.shape[1:3].numel())
    total = weight.new_empty(len(weight), weight.shape[1:].numel())
    for index, (inputs, grads) in enumerate(zip(windows.split(image_count), grad.split(image_count), strict=True)):
        total.addmm_(grads.flatten(0, 2).T, inputs.reshape(-1, total.shape[1]), beta=min(index, 1))
    return total.view(len(weight), *windows.shape[3:]).permute(0, 3, 1, 2)


def _build_winograd_transforms(size: int, dtype: torch.dtype) -> list[Tensor]:
    """Return the matrices that transform a flattened tile of `size` pixels a side, a 3×3 kernel and a padded tile.

    The first two evaluate a polynomial at `size` + 1 points and at infinity. The third is the transposed interpolation.
    """
    points = torch.tensor(_WINOGRAD_POINTS[: size + 1], dtype=torch.float64, device="cpu")
    tile, kernel, padded = (
        torch.cat((torch.linalg.vander(points, N=count), points.new_tensor([[0] * (count - 1) + [1]])))
        for count in (size, 3, size + 2)
    )
    return [torch.kron(matrix, matrix).to(dtype) for matrix in (tile, kernel, padded.inverse().T.contiguous())]


def _convolve_winograd(
    x: Tensor, kernel: Tensor, output: Tensor, backward: tuple[Tensor, Tensor] | None = None
) -> None:
    """Write the convolution of a (B, H, W, C) map `x` with a (3, 3, C, D) `kernel` to the (B, H, W, D) `output`.

    Winograd's algorithm (Lavin and Gray, CVPR 2016) needs (size + 2)² products for a tile, instead of 9·size².

    In a backward pass, `x` and `output` are the gradients of the layer's output and input. `backward` is then the
    layer's input, and the tensor that receives the gradient of `kernel`, which reuses the transformed tiles of `x`.
    """
    (batch_size, height, width, channels), out_channels = x.shape, output.shape[3]

    def estimate_cost(size: int) -> int:
        tile_count = batch_size * math.ceil(height / size) * math.ceil(width / size)
        return (size + 2) ** 2 * (tile_count + _WEIGHT_TRANSFORM_COST)

    size = min((2, 3, 4), key=estimate_cost)
    rows, columns, bottom, right = math.ceil(height / size), math.ceil(width / size), -height % size, -width % size
    tile_matrix, kernel_matrix, padded_matrix = _build_winograd_transforms(size, x.dtype)
    if backward:  # The input's gradient is a convolution with the flipped kernel.
        kernel_matrix = kernel_matrix.flip(1)

    def transform_tiles(matrix: Tensor, values: Tensor, margin: int) -> Tensor:
        padding = (margin, margin + right, margin, margin + bottom)
        tiles = _extract_windows(values, [size + 2 * margin] * 2, (size, size), padding).permute(3, 4, 0, 1, 2, 5)
        return (matrix @ tiles.reshape(matrix.shape[1], -1)).view(len(matrix), -1, values.shape[3])

    kernels = (kernel_matrix @ kernel.reshape(9, -1)).view(-1, channels, out_channels)
    chunk_count = math.ceil(batch_size * rows * columns / (_CHUNK_ROWS * torch.get_num_threads()))
    kernels_grad, chunk_size = torch.empty_like(kernels), math.ceil(batch_size / chunk_count)
    for start in range(0, batch_size, chunk_size):
        chunk = slice(start, start + chunk_size)
        x_tiles = transform_tiles(padded_matrix, x[chunk], 1)
        if backward:
            kernels_grad.baddbmm_(x_tiles.mT, transform_tiles(tile_matrix, backward[0][chunk], 0), beta=min(start, 1))
        tiles = (tile_matrix.T @ (x_tiles @ kernels).flatten(1)).view(size, size, -1, rows, columns, out_channels)
        tiles = tiles.permute(2, 3, 0, 4, 1, 5)
        if bottom or right:
            output[chunk] = tiles.reshape(-1, rows * size, columns * size, out_channels)[:, :height, :width]
        else:
            output[chunk].view(tiles.shape).copy_(tiles)
    if backward:
        backward[1].copy_((kernel_matrix.T @ kernels_grad.flatten(1)).view(kernel.shape))
