"""Fitting of the channel count, intensity scales and normalization statistics to a dataset's training images."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from zoo.data.images import decode_image
from zoo.data.images.intensity import WHITE_LEVELS, IntensityRange, is_same_magnitude, scale_to_uint8
from zoo.data.images.rasters import DISPLAY_CHANNEL_COUNTS, DecodedImage, ImageInfo, PixelType, Raster
from zoo.data.preprocessing import Preprocessing
from zoo.data.remote.streaming import preload_samples
from zoo.data.samples import Sample, UnreadableImage
from zoo.utils import concurrency

MAX_SAMPLED_IMAGES = 256
"""The maximum number of images that are read for each pixel type."""
_MAX_GRID_SIDE = 1024
_SAMPLED_VALUES_PER_IMAGE = 2**14
_OUTLIER_FRACTION = 0.1
_NO_DATA_THRESHOLD = 1e30
_MIN_STD = 0.02


class _ImageStats(NamedTuple):
    """The statistics of one image. The ranges of a channel without valid values are NaN.

    Attributes:
        pixel_type: The type of the image's values.
        trimmed_range: (2, C): the minimum and maximum of each channel, without a few outlier pixels.
        full_range: (2, C): the minimum and maximum of each channel.
        pixels: (N, C): a random sample of the pixels.
    """

    pixel_type: PixelType
    trimmed_range: np.ndarray
    full_range: np.ndarray
    pixels: np.ndarray


def fit_preprocessing(
    initial: Preprocessing, samples: Sequence[Sample], infos: Sequence[ImageInfo], digests: Sequence[int] | None = None
) -> Preprocessing:
    """Fit a preprocessing to training images, independently of their order.

    Args:
        initial: The model's current preprocessing.
        samples: The training images.
        infos: The metadata of each sample.
        digests: The content digests, which select the subset of a large dataset to read. By default the names do.

    Returns:
        `initial`, with only the changes that the images require. A model that was trained on the same channels and
        intensity scales keeps its mean and std.
    """
    if not infos:
        return initial
    result = _fit_channels(initial, infos)
    keys: Sequence[int | str] = digests or [sample.name for sample in samples]
    candidates: dict[PixelType, list[tuple[bytes, Sample]]] = {}
    for sample, info, key in zip(samples, infos, keys, strict=True):
        if (info.pixel_type != "bytes" or result.num_channels != 3) and not result.describe_mismatch(info):
            candidates.setdefault(info.pixel_type, []).append((hashlib.sha256(ascii(key).encode()).digest(), sample))
    ranked = (sorted(pairs, key=lambda pair: pair[0]) for pairs in candidates.values())
    subset = preload_samples([sample for pairs in ranked for _, sample in pairs[:MAX_SAMPLED_IMAGES]])
    stats = list(filter(None, concurrency.map_in_threads(partial(_load_image_stats, result), subset)))
    if not stats:
        return result
    has_uint8_images = sum(info.pixel_type == "bytes" for info in infos) > _OUTLIER_FRACTION * len(infos)
    result = _fit_scales(result, stats, has_uint8_images)
    is_already_fitted = result == initial and len({*result.mean}) + len({*result.std}) > 2
    return result if result.num_channels == 3 or is_already_fitted else _fit_mean_and_std(result, stats)


def _fit_channels(preprocessing: Preprocessing, infos: Sequence[ImageInfo]) -> Preprocessing:
    # A run from before color management must resume with the channels that it started with.
    if preprocessing.color_managed or preprocessing.num_channels != 3:
        infos = [
            i._replace(num_channels=i.stored_channels, has_rgb=True) if i.has_continuous_alpha else i for i in infos
        ]
    counts = Counter(3 if info.num_channels in DISPLAY_CHANNEL_COUNTS else info.num_channels for info in infos)
    channels = max(counts, key=lambda channel_count: (counts[channel_count], -channel_count))
    if counts[3] > _OUTLIER_FRACTION * len(infos) and all(i.has_rgb for i in infos if i.num_channels == channels):
        channels = 3  # RGB is the subset that these images have in common.
    if channels != preprocessing.num_channels:
        preprocessing = replace(preprocessing.override_format(channels=channels), stacked=False)
        if channels == 3:
            preprocessing = replace(preprocessing, mean=Preprocessing.mean, std=Preprocessing.std)
    if channels == 3 and any(info.is_stack and info.num_channels == 3 for info in infos):
        return replace(preprocessing, stacked=True)
    return preprocessing


def _load_image_stats(preprocessing: Preprocessing, sample: Sample) -> _ImageStats | None:
    try:
        return decode_image(sample, partial(_compute_image_stats, preprocessing))
    except UnreadableImage:
        return None


def _compute_image_stats(preprocessing: Preprocessing, decoded: DecodedImage) -> _ImageStats | None:
    decoded, channels = preprocessing.select_channels(decoded), preprocessing.num_channels
    if not isinstance(raster := decoded.image, Raster):
        return None
    stride = math.ceil(math.sqrt(raster.values[..., 0].size) / _MAX_GRID_SIDE)
    grid = raster.values[::stride, ::stride]
    is_visible = True if raster.alpha is None else raster.alpha[::stride, ::stride] > 0
    bounds = np.full((4, grid.shape[2]), np.nan)
    for channel in range(grid.shape[2]):
        plane = grid[..., channel]
        is_valid = is_visible & (np.abs(plane, dtype=float) < _NO_DATA_THRESHOLD)
        if raster.no_data is not None and abs(raster.no_data) < _NO_DATA_THRESHOLD:
            is_valid &= plane != raster.no_data
        if count := len(values := np.sort(plane[is_valid])):
            trim_count = min(math.ceil(math.sqrt(count) / 4), (count - 1) // 2)
            bounds[:, channel] = values[[trim_count, -1 - trim_count, 0, -1]]
    # Sample at random, because a regular grid could alias with a periodic pattern.
    rows, columns = np.random.default_rng(0).integers(grid.shape[:2], size=(_SAMPLED_VALUES_PER_IMAGE // channels, 2)).T
    bounds = np.broadcast_to(bounds, (4, channels))
    return _ImageStats(decoded.info.pixel_type, bounds[:2], bounds[2:], grid[rows, columns])


def _fit_scales(initial: Preprocessing, stats: list[_ImageStats], has_uint8_images: bool) -> Preprocessing:
    integers, floats = ([x for x in stats if x.pixel_type == pixel_type] for pixel_type in ("integers", "floats"))
    if integers and floats:
        peaks = (np.nan_to_num(np.abs(_compute_dataset_range(group))).max() for group in (integers, floats))
        if is_same_magnitude(*peaks):
            integers = floats = integers + floats

    def fit_scale(group: list[_ImageStats], current: IntensityRange) -> IntensityRange:
        if not group:
            return ()
        bounds = _compute_dataset_range(group)
        fitted = _compute_scale(bounds, any(x.pixel_type == "integers" for x in group), has_uint8_images)
        return current if current and _is_scale_reusable(current, bounds, fitted) else fitted

    integer_scale, float_scale = fit_scale(integers, initial.integer_scale), fit_scale(floats, initial.float_scale)
    if integer_scale in ((), initial.integer_scale) and float_scale in ((), initial.float_scale):
        return initial
    return replace(initial, integer_scale=integer_scale, float_scale=float_scale)


def _compute_dataset_range(stats: list[_ImageStats]) -> np.ndarray:
    """Compute the (2, C) value range of each channel, without the darkest and brightest 1% of the images."""

    def merge_ranges(ranges: list[np.ndarray]) -> np.ndarray:
        # Negate the minima so that both extremes sort last. NaN sorts after every number.
        ranked = np.sort(np.array(ranges) * [[-1], [1]], axis=0)
        counts = np.isfinite(ranked).sum(axis=0, keepdims=True)
        return np.take_along_axis(ranked, counts - 1 - counts // 100, axis=0)[0] * [[-1], [1]]

    trimmed, full = merge_ranges([x.trimmed_range for x in stats]), merge_ranges([x.full_range for x in stats])
    # On a zero background, the few nonzero pixels are the signal and not outliers.
    return np.where((trimmed == 0).all(axis=0), full, trimmed)


def _compute_scale(bounds: np.ndarray, is_integer: bool, has_uint8_images: bool) -> IntensityRange:
    """Compute a (black, white) pair per channel.

    Three channels use one pair, which preserves color, unless it leaves a channel less than 1/16 of the levels.
    """
    pairs = [_choose_levels(low, high, is_integer, has_uint8_images) for low, high in bounds.T]
    if len(pairs) != 3:
        return tuple(pairs)
    black, white = _choose_levels(np.fmin.reduce(bounds[0]), np.fmax.reduce(bounds[1]), is_integer, has_uint8_images)
    spans = [high - low for (low, high), channel_bounds in zip(pairs, bounds.T, strict=True) if np.ptp(channel_bounds)]
    return ((black, white),) if all(16 * span >= white - black for span in spans) else tuple(pairs)


def _choose_levels(low: float, high: float, is_integer: bool, has_uint8_images: bool) -> tuple[float, float]:
    """Choose the black and white levels for values from `low` to `high`."""
    if not (low < high or high > 0):  # The channel is constant or has no valid values.
        black = 0.0 if math.isnan(low) else low
        return black, black + max(abs(black), 1)
    if low < -0.05 * high:
        return low, high
    # The sensor's full range gives the same pixels as an 8-bit export, so it is consistent with 8-bit files.
    sensor_max = next((white for white in (1,) * (not is_integer) + WHITE_LEVELS if high <= 1.05 * white), high)
    if has_uint8_images:
        return 0, sensor_max
    if low > 0.75 * high and low < high:  # The values have a large offset, such as temperatures in kelvin.
        return low, high
    return 0, sensor_max if 2 * high > sensor_max else high


def _is_scale_reusable(current: IntensityRange, bounds: np.ndarray, fitted: IntensityRange) -> bool:
    """Return whether `bounds` exceed `current` by at most 10% of its span, which is at most 4 times `fitted`'s."""
    (black, white), (low, high) = np.array(current).T, bounds
    span = white - black
    is_clipped = (low < black - 0.1 * span) | (high > white + 0.1 * span)
    return not is_clipped.any() and bool((4 * np.ptp(fitted, axis=1) >= span).all())


def _fit_mean_and_std(preprocessing: Preprocessing, stats: list[_ImageStats]) -> Preprocessing:
    scales = {"integers": preprocessing.integer_scale, "floats": preprocessing.float_scale}
    pixels = np.concatenate(
        [x.pixels if x.pixel_type == "bytes" else scale_to_uint8(x.pixels, scales[x.pixel_type]) for x in stats]
    )
    # Integer sums are exact, so the result is identical on every machine.
    mean = pixels.sum(axis=0, dtype=np.int64) / len(pixels)
    mean_square = np.square(pixels, dtype=np.uint16).sum(axis=0, dtype=np.int64) / len(pixels)
    std = np.maximum(np.sqrt(np.maximum(mean_square - mean**2, 0)) / 255, _MIN_STD)
    return replace(preprocessing, mean=tuple((mean / 255).round(4)), std=tuple(std.round(4)))
