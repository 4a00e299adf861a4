"""Triton kernels for a channels-last (B, H, W, C) map x, whose normalized form is z = x * scale[b, c] + bias[b, c].

A tile is one row of one image, (BLOCK_W, BLOCK_C). An absent operand is None, which Triton resolves when it compiles.
A Z-pool is (B, 2, ...), the max and then the mean. The image index is 64-bit, and so is every offset computed from it.
"""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202
# Triton reads a parameter's annotation as its type in the compiled kernel.

import triton
import triton.language as tl


@triton.jit
def _load(pointer, mask):
    return tl.load(pointer, mask, 0).to(tl.float32)


@triton.jit
def _get_tile(W, C, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr):
    """Return the column indices, the channel indices and the mask of this program's tile."""
    w = tl.arange(0, BLOCK_W)[:, None]
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    return w, c, (w < W) & (c < C)


@triton.jit
def _load_gate_sum(cw, hc, hw, b, h, w, c, H, W, C):
    total = tl.full((1, 1), 1.0, tl.float32)
    if cw is not None:
        total = _load(cw + (b * W + w) * C + c, (w < W) & (c < C)) + _load(hc + (b * H + h) * C + c, c < C)
        if hw is not None:
            total += _load(hw + (b * H + h) * W + w, w < W)
    elif hw is not None:
        total = _load(hw + (b * H + h) * W + w, w < W)
    return total


@triton.jit
def _store_pool(pool, indices, b, offset, size, mask, sign, signed_max, mean, index):
    """Store at `offset` in image `b` of a Z-pool that has `size` values in each plane."""
    tl.store(pool + 2 * b * size + offset, tl.where(sign == 0, mean, signed_max * sign), mask)
    tl.store(pool + (2 * b + 1) * size + offset, mean, mask)
    tl.store(indices + b * size + offset, index, mask)


@triton.jit
def _load_pool_gradient(grad, indices, b, offset, size, mask, index, count):
    """Return the gradient that a Z-pool sends to element `index` of the `count` that it reduced."""
    is_max = tl.load(indices + b * size + offset, mask, -1) == index
    max_grad = tl.where(is_max, _load(grad + 2 * b * size + offset, mask), 0.0)
    return max_grad + _load(grad + (2 * b + 1) * size + offset, mask) / count


@triton.jit
def compute_statistics(
    x, sign, means, variances, c_pool, c_index, cw_pool, cw_index, hc_pool, hc_index,
    H, W, C, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Reduce each image in one read. The variance is Welford's. Grid: (B, C / BLOCK_C)."""
    b = tl.program_id(0).to(tl.int64)
    w, c, mask = _get_tile(W, C, BLOCK_W, BLOCK_C)
    column_mean = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    column_squares = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    column_max = tl.full((BLOCK_W, BLOCK_C), float("-inf"), tl.float32)
    column_index = tl.zeros((BLOCK_W, BLOCK_C), tl.int32)
    if sign is not None:
        signs = _load(sign + c, c < C)
    for h in range(H):
        values = _load(x + ((b * H + h) * W + w) * C + c, mask)
        deviation = values - column_mean
        column_mean += deviation * (1.0 / (h + 1))
        column_squares += deviation * (values - column_mean)
        if sign is not None:
            signed = tl.where(mask, values * signs, float("-inf"))
            column_index = tl.where(signed > column_max, h, column_index)
            column_max = tl.maximum(column_max, signed)
            if hc_pool is not None:
                row_max = tl.max(signed, 0)[None, :]
                row_mean = tl.sum(values, 0)[None, :] / W
                row_index = tl.min(tl.where(signed == row_max, w, W), 0)[None, :]
                _store_pool(hc_pool, hc_index, b, h * C + c, H * C, c < C, signs, row_max, row_mean, row_index)
    mean = tl.sum(column_mean, 0)[None, :] / W
    tl.store(means + b * C + c, mean, c < C)
    if variances is not None:
        spread = tl.where(mask, column_mean - mean, 0.0)
        tl.store(variances + b * C + c, tl.sum(column_squares / H + spread * spread, 0)[None, :] / W, c < C)
    if cw_pool is not None:
        _store_pool(cw_pool, cw_index, b, w * C + c, W * C, mask, signs, column_max, column_mean, column_index)
    if c_pool is not None:
        image_max = tl.max(column_max, 0)[None, :]
        pixel = tl.min(tl.where(column_max == image_max, column_index * W + w, H * W), 0)[None, :]
        _store_pool(c_pool, c_index, b, c, C, c < C, signs, image_max, mean, pixel)


@triton.jit
def pool_channels(x, scale, bias, hw_pool, hw_index, H, W, C, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr):
    """Z-pool z over its channels. Grid: (B * H,)."""
    b, h = tl.program_id(0).to(tl.int64) // H, tl.program_id(0) % H
    w = tl.arange(0, BLOCK_W)[:, None]
    total = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    largest = tl.full((BLOCK_W, BLOCK_C), float("-inf"), tl.float32)
    index = tl.zeros((BLOCK_W, BLOCK_C), tl.int32)
    for start in range(0, C, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)[None, :]
        values = _load(x + ((b * H + h) * W + w) * C + c, (w < W) & (c < C))
        z = values * _load(scale + b * C + c, c < C) + _load(bias + b * C + c, c < C)
        total += z
        z = tl.where(c < C, z, float("-inf"))
        index = tl.where(z > largest, c, index)
        largest = tl.maximum(largest, z)
    pixel_max = tl.max(largest, 1)[:, None]
    channel = tl.min(tl.where(largest == pixel_max, index, C), 1)[:, None]
    sign = tl.full((1, 1), 1.0, tl.float32)
    _store_pool(hw_pool, hw_index, b, h * W + w, H * W, w < W, sign, pixel_max, tl.sum(total, 1)[:, None] / C, channel)


@triton.jit
def reduce_pool_gradient(
    x, hw_pool_grad, hw_index, scale_grad, bias_grad, H, W, C, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr
):
    """Compute the gradients of the scale and the bias in `pool_channels`. Grid: (B, C / BLOCK_C)."""
    b = tl.program_id(0).to(tl.int64)
    w, c, mask = _get_tile(W, C, BLOCK_W, BLOCK_C)
    scale_sum = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    bias_sum = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    for h in range(H):
        z_grad = _load_pool_gradient(hw_pool_grad, hw_index, b, h * W + w, H * W, w < W, c, C)
        scale_sum += z_grad * _load(x + ((b * H + h) * W + w) * C + c, mask)
        bias_sum += z_grad
    tl.store(scale_grad + b * C + c, tl.sum(scale_sum, 0)[None, :], c < C)
    tl.store(bias_grad + b * C + c, tl.sum(bias_sum, 0)[None, :], c < C)


@triton.jit
def compute_output(
    x, scale, bias, cw, hc, hw, shortcut, output,
    H, W, C, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr, HAS_RELU: tl.constexpr,
):  # fmt: skip
    """Write relu(z * (cw + hc + hw) + shortcut). Grid: (B * H, C / BLOCK_C)."""
    b, h = tl.program_id(0).to(tl.int64) // H, tl.program_id(0) % H
    w, c, mask = _get_tile(W, C, BLOCK_W, BLOCK_C)
    offset = ((b * H + h) * W + w) * C + c
    z = _load(x + offset, mask) * _load(scale + b * C + c, c < C) + _load(bias + b * C + c, c < C)
    total = z * _load_gate_sum(cw, hc, hw, b, h, w, c, H, W, C)
    if shortcut is not None:
        total += _load(shortcut + offset, mask)
    if HAS_RELU:
        total = tl.where(total < 0, 0.0, total)  # Unlike `tl.maximum`, this propagates NaN.
    tl.store(output + offset, total, mask)


@triton.jit
def reduce_output_gradient(
    x, scale, bias, cw, hc, hw, output, output_grad, sum_grad, scale_grad, bias_grad, cw_grad, hc_grad, hw_grad,
    H, W, C, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Compute the gradients of `compute_output`, except that of x. Grid: (B, C / BLOCK_C).

    `hw_grad` is (B, C / BLOCK_C, H, W), with one partial sum for each block of channels.
    """
    b = tl.program_id(0).to(tl.int64)
    w, c, mask = _get_tile(W, C, BLOCK_W, BLOCK_C)
    scales, biases = _load(scale + b * C + c, c < C), _load(bias + b * C + c, c < C)
    scale_sum = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    bias_sum = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    column_sum = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    for h in range(H):
        offset = ((b * H + h) * W + w) * C + c
        values, grad = _load(x + offset, mask), _load(output_grad + offset, mask)
        if output is not None:
            grad = tl.where(_load(output + offset, mask) <= 0, 0.0, grad)
            tl.store(sum_grad + offset, grad, mask)
        z_grad = grad * _load_gate_sum(cw, hc, hw, b, h, w, c, H, W, C)
        scale_sum += z_grad * values
        bias_sum += z_grad
        gate_grad = grad * (values * scales + biases)
        if hw is not None:
            part = b * tl.num_programs(1) + tl.program_id(1)
            tl.store(hw_grad + (part * H + h) * W + w, tl.sum(gate_grad, 1)[:, None], w < W)
        if cw is not None:
            column_sum += gate_grad
            tl.store(hc_grad + (b * H + h) * C + c, tl.sum(gate_grad, 0)[None, :], c < C)
    if cw is not None:
        tl.store(cw_grad + (b * W + w) * C + c, column_sum, mask)
    tl.store(scale_grad + b * C + c, tl.sum(scale_sum, 0)[None, :], c < C)
    tl.store(bias_grad + b * C + c, tl.sum(bias_sum, 0)[None, :], c < C)


@triton.jit
def compute_input_gradient(
    x, x_grad, offset, factor, sum_grad, scale, cw, hc, hw, hw_pool_grad, hw_index, pool_scale,
    c_pool_grad, c_index, cw_pool_grad, cw_index, hc_pool_grad, hc_index,
    H, W, C, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Write the sum of the `GradientTerms`. Grid: (B * H, C / BLOCK_C)."""
    b, h = tl.program_id(0).to(tl.int64) // H, tl.program_id(0) % H
    w, c, mask = _get_tile(W, C, BLOCK_W, BLOCK_C)
    element = ((b * H + h) * W + w) * C + c
    grad = tl.zeros((BLOCK_W, BLOCK_C), tl.float32) + _load(offset + b * C + c, c < C)
    if factor is not None:
        grad += _load(x + element, mask) * _load(factor + c, c < C)
    if sum_grad is not None:
        gates = _load_gate_sum(cw, hc, hw, b, h, w, c, H, W, C)
        grad += _load(sum_grad + element, mask) * gates * _load(scale + b * C + c, c < C)
    if hw_pool_grad is not None:
        z_grad = _load_pool_gradient(hw_pool_grad, hw_index, b, h * W + w, H * W, w < W, c, C)
        grad += z_grad * _load(pool_scale + b * C + c, c < C)
    if c_pool_grad is not None:
        grad += _load_pool_gradient(c_pool_grad, c_index, b, c, C, c < C, h * W + w, H * W)
    if cw_pool_grad is not None:
        grad += _load_pool_gradient(cw_pool_grad, cw_index, b, w * C + c, W * C, mask, h, H)
    if hc_pool_grad is not None:
        grad += _load_pool_gradient(hc_pool_grad, hc_index, b, h * C + c, H * C, c < C, w, W)
    tl.store(x_grad + element, grad, mask)
