"""An ONNX graph that reproduces `Preprocessing.pixels`: Pillow's compositing and resampling, and timm's crop.

Runtimes disagree on ONNX's `Resize` with antialiasing, and TensorRT has neither that, float64 nor uint8 intermediates.
So each axis is resampled by a matrix product, with weights computed from the image's size. All coordinates are
non-negative integers, or differences of them, and stay exact in a runtime that lowers the floating-point precision.
"""

import math
from typing import Any

import numpy as np

from zoo.data.preprocessing import MAX_ASPECT, Preprocessing
from zoo.utils.errors import import_optional

_CONSTANTS = {
    **{f"i{value}": [value] for value in range(5)},
    **{f"f{value}": float(value) for value in (0, 1, 2, 3, 255)},
    **{"zero": 0, "one": 1, "swap": [1, 0], "rgb": [0, 1, 2], "spatial_axes": [1, 2], "cell_axes": [2, 4]},
    **{"zeros": [0] * 4, "max_aspect": [MAX_ASPECT], "fixed_point": [2**24], "fixed_point_step": 2.0**-24},
    **{"pi": math.pi, "tiny": 1e-6, "three_halves": 1.5, "inverse_255": 1 / 255},
    "luma": [[[19595 / 2**16]], [[38470 / 2**16]], [[7471 / 2**16]]],
    # Pillow rounds halves up. The excess makes every runtime do so, whatever its order of summation.
    "half": 0.5002,
}

_COMPOSITE_OPS = """
    colors = Gather(stored, rgb)
    channel_count = Shape <end = 1> (stored)
    last_index = Sub(channel_count, i1)
    last_channel = Gather(stored, last_index)
    alpha_count = Sub(channel_count, i3)
    has_alpha = Cast <to = 1> (alpha_count)
    alpha_weight = Mul(has_alpha, inverse_255)
    inverse_alpha = Sub(f255, last_channel)
    transparency = Mul(inverse_alpha, alpha_weight)
    darkness = Sub(f255, colors)
    lightening = Mul(darkness, transparency)
    blended = Add(colors, lightening)
    blended_up = Add(blended, half)
    opaque = Floor(blended_up)
"""
"""Composites `stored` over white if it has a fourth channel."""

_REDUCE_OPS = """
    stored_sides = Shape <start = 1> (stored)
    quotients = Div(stored_sides, min_side)
    quotient = ReduceMin(quotients)
    factor = Max(quotient, i1)
    factor_minus_1 = Sub(factor, i1)
    extended_sides = Add(stored_sides, factor_minus_1)
    reduced_sides = Div(extended_sides, factor)
    padded_sides = Mul(reduced_sides, factor)
    padding = Sub(padded_sides, stored_sides)
    pads = Concat <axis = 0> (zeros, padding)
    padded = Pad(opaque, pads)
    {cell_sizes}
    cells_shape = Concat <axis = 0> (input_channels, y_cell_count, factor, x_cell_count, factor)
    cells = Reshape(padded, cells_shape)
    sums = ReduceSum <keepdims = 0> (cells, cell_axes)
    cell_heights = Unsqueeze(y_cell_sizes, i1)
    areas = Mul(cell_heights, x_cell_sizes)
    integer_halves = Div(areas, i2)
    half_areas = Cast <to = 1> (integer_halves)
    integer_multipliers = Div(fixed_point, areas)
    multipliers = Cast <to = 1> (integer_multipliers)
    reciprocals = Mul(multipliers, fixed_point_step)
    sums_up = Add(sums, half_areas)
    means = Mul(sums_up, reciprocals)
    reduced = Floor(means)
"""
"""`Image.reduce`: the mean of each cell of `factor`² pixels, in Pillow's 24-bit fixed point. Edge cells are smaller.

`Div` must precede `ReduceMin`: OpenVINO fuses a division into the reduction before it, and then rounds to nearest.
"""
_CELL_SIZE_OPS = """
    @cell_count = Gather(reduced_sides, {index})
    @cell_limit = Squeeze(@cell_count, i0)
    @cells = Range(zero, @cell_limit, one)
    @cell_starts = Mul(@cells, factor)
    @stored_side = Gather(stored_sides, {index})
    @remainders = Sub(@stored_side, @cell_starts)
    @cell_sizes = Min(@remainders, factor)
"""
_GRAY_OPS = """
    weighted = Mul(reduced, luma)
    gray = ReduceSum(weighted, i0)
    gray_up = Add(gray, half)
    converted = Floor(gray_up)
"""

_ASPECT_OPS = """
    short = ReduceMin(reduced_sides)
    max_side = Mul(short, max_aspect)
    sides = Min(reduced_sides, max_side)
"""
_ASPECT_CROP_OPS = """
    excess = Sub(reduced_sides, sides)
    starts = Div(excess, i2)
    ends = Add(starts, sides)
    source = Slice(converted, starts, ends, spatial_axes)
"""
_KEEP_RATIO_OPS = """
    other_sides = Gather(sides, swap)
    other_target = Gather(target, swap)
    products = Mul(sides, other_target)
    {rounding}
    resized_sides = {selection}(scaled_sides, target)
"""
"""Scales each side by the ratio that takes the other to its target. `selection` is Max to crop, and Min to pad."""
_ROUND_SIDES_OPS = """
    half_divisors = Div(other_sides, i2)
    products_up = Add(products, half_divisors)
    rounded_up = Div(products_up, other_sides)
    is_equal = Equal(sides, round_down_sides)
    equalities = Cast <to = 7> (is_equal)
    matches = ReduceMin <keepdims = 0> (equalities, i2)
    corrections = ReduceMax <keepdims = 0> (matches, i1)
    rounded = Sub(rounded_up, corrections)
    scaled_sides = Max(rounded, i1)
"""

_WEIGHT_OPS = """
    @size = Gather(source_sides, {index})
    @resized = Gather(resized_sides, {index})
    @difference = Sub(@resized, @output_size)
    @excess = Max(@difference, i0)
    @lack = Sub(@excess, @difference)
    @padding = Div(@lack, i2)
    @half_excess = Div(@excess, i2)
    @quarter_excess = Div(@excess, i4)
    @even_excess = Mul(@half_excess, i2)
    @even_half = Mul(@quarter_excess, i2)
    @is_tie = Sub(@excess, @even_excess)
    @is_odd = Sub(@half_excess, @even_half)
    @to_even = Mul(@is_tie, @is_odd)
    @crop_start = Add(@half_excess, @to_even)
    @offset = Sub(@crop_start, @padding)
    @unclamped = Add(@output_indices, @offset)
    @last = Sub(@resized, i1)
    @nonnegative = Max(@unclamped, i0)
    @targets = Min(@nonnegative, @last)
    @is_inside = Equal(@targets, @unclamped)

    @limit = Squeeze(@size, i0)
    @sources = Range(zero, @limit, one)
    @source_edges = Mul(@sources, @resized)
    @target_edges = Mul(@targets, @size)
    @edge_distances = Sub(@source_edges, @target_edges)
    @doubled = Mul(@edge_distances, i2)
    @center_shift = Sub(@resized, @size)
    @distances = Add(@doubled, @center_shift)
    {kernel}
    @totals = ReduceSum(@kernel, i1)
    @weights = Div(@kernel, @totals)
"""
"""Computes the (output size, source size) weights of one axis, with the center crop or the padding included.

`crop_start` is half of the excess, rounded to even. `distances` are between pixel centers, in units where a source
pixel is `2 * resized` wide and a target pixel `2 * size`.
"""
_ARGUMENT_OPS = """
    @larger = Max(@size, @resized)
    @integer_scale = Mul(@larger, i2)
    @scale = Cast <to = 1> (@integer_scale)
    @signed = Cast <to = 1> (@distances)
    @absolute = Abs(@signed)
    @x = Div(@absolute, @scale)
"""
_KERNEL_OPS = {
    "nearest": """
        @start_distances = Add(@distances, @resized)
        @has_started = Greater(@start_distances, i0)
        @has_not_ended = LessOrEqual(@distances, @resized)
        @is_nearest = And(@has_started, @has_not_ended)
        @kernel = Cast <to = 1> (@is_nearest)""",
    "bilinear": f"""{_ARGUMENT_OPS}
        @line = Sub(f1, @x)
        @kernel = Relu(@line)""",
    # (1 - x)(1 + x - 1.5x²) below 1, and 0.5(1 - x)(2 - x)² from 1 to 2.
    "bicubic": f"""{_ARGUMENT_OPS}
        @clamped = Min(@x, f2)
        @square = Mul(@clamped, @clamped)
        @quadratic = Mul(@square, three_halves)
        @linear = Add(@clamped, f1)
        @inner = Sub(@linear, @quadratic)
        @to_edge = Sub(f2, @clamped)
        @edge_square = Mul(@to_edge, @to_edge)
        @outer = Div(@edge_square, f2)
        @is_inner = Less(@clamped, f1)
        @cofactor = Where(@is_inner, @inner, @outer)
        @line = Sub(f1, @clamped)
        @kernel = Mul(@line, @cofactor)""",
    # sinc(x) sinc(x / 3) below 3.
    "lanczos": f"""{_ARGUMENT_OPS}
        @clamped = Clip(@x, tiny, f3)
        @angle = Mul(@clamped, pi)
        @window_angle = Div(@angle, f3)
        @sine = Sin(@angle)
        @window_sine = Sin(@window_angle)
        @sinc = Div(@sine, @angle)
        @window = Div(@window_sine, @window_angle)
        @kernel = Mul(@sinc, @window)""",
}
_PASS_OPS = """
    @exact = MatMul({}, {})
    @exact_up = Add(@exact, half)
    @levels = Floor(@exact_up)
    @pixels = Clip(@levels, f0, f255)
"""
"""Resamples one axis, and rounds to 8 bits."""
_PASSES = {
    "x": ("source", "x_columns"),
    "xy": ("y_weights", "x_pixels"),
    "y": ("y_weights", "source"),
    "yx": ("y_pixels", "x_columns"),
}
_FRAME_OPS = """
    y_shrinkage = Sub(y_size, y_resized)
    x_shrinkage = Sub(x_size, x_resized)
    doubled_shrinkage = Mul(x_shrinkage, i2)
    shrinkage_threshold = Max(doubled_shrinkage, i0)
    is_y_first = Greater(y_shrinkage, shrinkage_threshold)
    pixels = Where(is_y_first, yx_pixels, xy_pixels)
    row_mask = Cast <to = 1> (y_is_inside)
    transposed_column_mask = Cast <to = 1> (x_is_inside)
    column_mask = Transpose(transposed_column_mask)
    mask = Mul(row_mask, column_mask)
    above_fill = Sub(pixels, fill)
    masked = Mul(above_fill, mask)
    filled = Add(masked, fill)
    framed = Unsqueeze(filled, i0)
"""
"""Selects the order of the axes by Pillow's rule, which affects the rounding, and fills the padding."""


def build_resize_graph(transform: Preprocessing) -> Any:
    """Build the ONNX graph that resizes and then center-crops or pads an image as `transform` does.

    Args:
        transform: The model's preprocessing.

    Returns:
        A graph from "image", uint8 of shape (H, W, C), to "framed", float32 of shape (1, channels, *transform.shape)
        with values from 0 to 255. If C is 3, the image may have alpha as a fourth channel.
    """
    onnx, is_color = import_optional("onnx", "onnx"), transform.num_channels == 3
    target = [math.floor(side / transform.crop_pct) for side in transform.shape]
    constants = _CONSTANTS | {
        "input_channels": [transform.num_channels],
        "min_side": [2 * max(transform.shape)],
        "target": target,
        "fill": [[[float(round(255 * mean) * (transform.resize == "pad"))]] for mean in transform.mean],
    }
    for axis, side in zip("yx", transform.shape, strict=True):
        constants |= {f"{axis}_output_size": [side], f"{axis}_output_indices": np.arange(side)[:, None]}
    if transform.resize == "squash":
        size_ops = "resized_sides = Identity(target)"
    elif transform.resize == "crop" and target[0] == target[1]:  # torchvision's Resize, which rounds down.
        size_ops = _KEEP_RATIO_OPS.format(rounding="scaled_sides = Div(products, other_sides)", selection="Max")
    else:
        selection = "Max" if transform.resize == "crop" else "Min"
        size_ops = _KEEP_RATIO_OPS.format(rounding=_ROUND_SIDES_OPS, selection=selection)
        constants["round_down_sides"] = _list_round_down_sides(target, 4 * max(transform.shape))
    operations = (
        "values = Cast <to = 1> (image)",
        "stored = Transpose <perm = [2, 0, 1]> (values)",
        _COMPOSITE_OPS if is_color else "opaque = Identity(stored)",
        _REDUCE_OPS.format(cell_sizes=_repeat_for_axes(_CELL_SIZE_OPS)),
        _GRAY_OPS if len(transform.mean) == 1 else "converted = Identity(reduced)",
        _ASPECT_OPS,
        _ASPECT_CROP_OPS if transform.resize == "crop" else "source = Identity(converted)",
        f"source_sides = Identity({'sides' if transform.resize == 'crop' else 'reduced_sides'})",
        size_ops,
        _repeat_for_axes(_WEIGHT_OPS.replace("{kernel}", _KERNEL_OPS[transform.interpolation])),
        "x_columns = Transpose(x_weights)",
        *(_PASS_OPS.replace("@", f"{name}_").format(*operands) for name, operands in _PASSES.items()),
        _FRAME_OPS,
    )
    graph = onnx.parser.parse_graph(
        "framing (uint8[height, width, {}] image) => (float[1, {}, {}, {}] framed) {{{}}}".format(
            "channels" if is_color else transform.num_channels,
            len(transform.mean),
            *transform.shape,
            "\n".join(operations),
        )
    )
    for name in sorted(constants.keys() & {name for node in graph.node for name in node.input}):
        values = np.asarray(constants[name])
        graph.initializer.append(
            onnx.numpy_helper.from_array(values.astype(np.float32 if values.dtype.kind == "f" else np.int64), name)
        )
    return onnx.compose.add_prefix_graph(graph, "framing.", rename_inputs=False, rename_outputs=False)


def _repeat_for_axes(operations: str) -> str:
    """Instantiate `operations` for the height and the width: `@` becomes a name prefix, and `{index}` the axis."""
    return "".join(operations.replace("@", f"{axis}_").format(index=f"i{index}") for index, axis in enumerate("yx"))


def _list_round_down_sides(target: list[int], short_limit: int) -> np.ndarray:
    """List the image sizes at which timm rounds a scaled side that ends in exactly one half down.

    The direction depends on the float64 rounding error of timm's two divisions, which the graph cannot compute.

    Args:
        target: The height and width to resize to.
        short_limit: An upper bound on the image's shorter side.

    Returns:
        An array of shape (2, N, 2) with the N (height, width) pairs for each axis, padded with zeros.
    """
    sizes: tuple[list[tuple[int, int]], ...] = ([(0, 0)], [(0, 0)])
    for axis, other_target in enumerate(reversed(target)):
        for other_side in range(2, MAX_ASPECT * short_limit, 2):
            # side * other_target / other_side ends in one half only for the odd multiples of `step`.
            divisor = math.gcd(other_side, 2 * other_target)
            if 2 * other_target // divisor % 2:
                step = other_side // divisor
                limit = short_limit if other_side >= short_limit else MAX_ASPECT * other_side + 1
                sizes[axis].extend(
                    (other_side, side) if axis else (side, other_side)
                    for side in range(step, limit, 2 * step)
                    if round(side / (other_side / other_target)) == side * other_target // other_side
                )
    count = max(map(len, sizes))
    return np.array([pairs + [(0, 0)] * (count - len(pairs)) for pairs in sizes])
