"""Intensity scaling of high-bit-depth and floating-point pixels to uint8, by a dataset's range or an image's own."""

from collections.abc import Callable
from functools import partial

import numpy as np

from zoo.data.images.rasters import Raster, iter_strips

IntensityRange = tuple[tuple[float, float], ...]
"""The (black level, white level) of all channels, or one such pair per channel."""
Uint8Converter = Callable[[np.ndarray], np.ndarray]

WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_MAX_PEAK_RATIO = 64


def scale_to_uint8(values: np.ndarray, scale: IntensityRange) -> np.ndarray:
    """Map channels-last `values` linearly from `scale` to 0..255, with clipping. NaN becomes 0."""
    black, white = np.array(scale).T
    with np.errstate(over="ignore", invalid="ignore"):
        levels = values - black
        levels *= 255 / (white - black)
    np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)
    return levels.round(out=levels).astype(np.uint8)


def is_same_magnitude(peak: float, other_peak: float) -> bool:
    """Return whether two maximum values are plausibly in the same unit. For example, 1.0 and 4095 are not."""
    return max(peak, other_peak) <= _MAX_PEAK_RATIO * min(peak, other_peak)


def compute_value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of the finite `values`, extended to include zero."""
    low = high = 0.0
    for rows in iter_strips(len(values), values[0].size):
        strip = _to_finite_float32(values[rows]) if values.dtype.kind == "f" else values[rows]
        low, high = min(low, float(strip.min())), max(high, float(strip.max()))
    return low, high


def build_image_converter(raster: Raster) -> Uint8Converter:
    """Build a converter that scales by the smallest standard range that holds every value of `raster`.

    Do not change the arithmetic: saved models without an intensity range were trained with it.
    """
    low, high = (float(np.float32(value)) for value in compute_value_range(raster.values))
    span = high - low
    if low < 0 or (raster.values.dtype.kind == "f" and span > 1):
        # Floats slightly above 1 are common after filtering, and do not imply a range of 0 to 255.
        full_scale = span
    else:
        full_scale = 1 if raster.values.dtype.kind == "f" else _find_white_level(span)
    if raster.has_extra_samples and raster.values.dtype == np.uint16 and full_scale == WHITE_LEVELS[-1]:
        return _take_high_byte
    return lambda values: ((_to_finite_float32(values) - low) * (255 / full_scale)).round().astype(np.uint8)


def build_fallback_converter(raster: Raster) -> Uint8Converter:
    """Build the converter for a model without an intensity range: 16-bit alpha in `raster` implies 16-bit color."""
    alpha = raster.alpha if raster.has_extra_samples and raster.values.dtype == np.uint16 else None
    if alpha is not None and build_alpha_converter(alpha) is _take_high_byte:
        return _take_high_byte
    return build_image_converter(raster)


def build_alpha_converter(alpha: np.ndarray) -> Uint8Converter:
    """Build a converter for `alpha`, inferring its opaque value: a 12-bit camera writes 4095 in a 16-bit file."""
    if alpha.dtype == np.uint8:
        return np.asarray
    if alpha.dtype.kind == "f":
        return partial(scale_to_uint8, scale=((0.0, 1.0),))
    opaque = min(_find_white_level(float(alpha.max())), np.iinfo(alpha.dtype).max)
    return _take_high_byte if opaque == WHITE_LEVELS[-1] else partial(scale_to_uint8, scale=((0.0, opaque),))


def _find_white_level(high: float) -> float:
    return next((white for white in WHITE_LEVELS if high <= white), high)


def _take_high_byte(values: np.ndarray) -> np.ndarray:
    return (values >> 8).astype(np.uint8)


def _to_finite_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32)
    if values.dtype.kind == "f":
        np.nan_to_num(floats, copy=False, nan=0, posinf=0, neginf=0)
    return floats
