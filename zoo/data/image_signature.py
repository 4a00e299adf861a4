"""Perceptual signatures: short vectors that are close for re-encoded, resized or augmented copies of one image.

A signature is a random projection of statistics that are invariant to flips, rotations, brightness and contrast. Those
statistics have no pixel positions, so a signature is not a thumbnail. Saved models store signatures: a change to this
computation needs a new format version.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from zoo.data.images import select_display_channels, to_channel_groups
from zoo.data.images.rasters import DecodedImage

Signatures = np.ndarray
"""An int8 array of `SIGNATURE_SIZE` columns: a vector, and then the match radius, a Euclidean distance.

A row of zeros, which matches nothing, stands for an image without a signature.
"""

SIGNATURE_SIZE, THUMBNAIL_SIDE, MIN_DECODED_SIDE = 64, 32, 64
PHOTO_RADIUS, PLAIN_RADIUS = 90, 30
"""The initial match radius of a detailed image, and of one that is mostly uniform, such as a drawn shape."""
PIXEL_OFFSETS = (np.arange(THUMBNAIL_SIDE) + 0.5) * 2 / THUMBNAIL_SIDE - 1
"""The coordinates of a thumbnail's pixel centers along one axis, whose ends are -1 and 1."""

_MIN_SIDE, _MIN_VALUE_RANGE = 16, 8
_BAR_TOLERANCE, _MAX_BAR_FRACTION, _MIN_BAR_EDGE_FRACTION = 6, 0.4, 0.8
_EDGE_THRESHOLD, _MIN_EDGE_FRACTION = 0.1, 0.4
_RING_COUNT, _HARMONIC_COUNT, _FREQUENCY_COUNT = 3, 6, 32
_LAYOUT_WEIGHT, _TINT_WEIGHT, _QUANTIZATION_SCALE = 0.5, 0.5, 400
_RGB_TO_OPPONENT = np.array([[0.3, 0.59, 0.11], [0.5, -0.5, 0], [0.25, 0.25, -0.5]], np.float32)


class _Filters(NamedTuple):
    """The constant float32 matrices of the computation. Pixels are flattened."""

    center_weights: np.ndarray
    harmonics: np.ndarray
    frequencies: np.ndarray
    projection: np.ndarray


@cache
def build_blur_matrix(sigma: float) -> np.ndarray:
    """Return the float32 matrix that blurs a thumbnail's columns with a Gaussian of `sigma` pixels."""
    weights = np.exp(-0.5 * ((PIXEL_OFFSETS - PIXEL_OFFSETS[:, None]) * THUMBNAIL_SIDE / 2 / sigma) ** 2)
    weights[weights < 1e-6] = 0  # Subnormal products are slow on many processors.
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@cache
def _build_filters() -> _Filters:
    positions = (PIXEL_OFFSETS + 1j * PIXEL_OFFSETS[:, None]).ravel()
    center_weights = np.exp(-0.5 * (abs(positions) / 0.55) ** 2)
    rings = np.exp(-1.65 * (abs(positions) * _RING_COUNT / 0.9 - np.arange(_RING_COUNT)[:, None] - 0.5) ** 2)
    orders = np.arange(_HARMONIC_COUNT)[:, None, None]
    waves = (1 + orders) ** 0.75 * np.exp(1j * orders * np.angle(positions)) * rings
    waves /= np.linalg.norm(rings, axis=1, keepdims=True)
    harmonics = np.stack([waves.real, waves.imag], axis=2).reshape(-1, len(positions)).T
    generator = np.random.RandomState(0)  # Unlike that of default_rng, its stream is the same in every NumPy version.
    frequencies = generator.standard_normal((_FREQUENCY_COUNT, 4)) * (0.7, 1.4, 1.4, 1.4)
    feature_count = 2 * _FREQUENCY_COUNT + _HARMONIC_COUNT * (3 * _RING_COUNT) ** 2 + 2
    projection = generator.standard_normal((feature_count, SIGNATURE_SIZE - 1)) / np.sqrt(SIGNATURE_SIZE - 1)
    matrices = (center_weights / center_weights.sum(), harmonics, frequencies, projection)
    return _Filters(*(np.ascontiguousarray(matrix, np.float32) for matrix in matrices))


def make_thumbnail(decoded: DecodedImage) -> Image.Image:
    """Resize `decoded`, without its letterbox bars, to an RGB square. A very small image gives a black one."""
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    (image,) = to_channel_groups(select_display_channels(decoded), MIN_DECODED_SIDE)
    if min(decoded.info.width, decoded.info.height) < _MIN_SIDE:
        return Image.new("RGB", size)
    gray = np.asarray(image.convert("L"))
    left, top, right, bottom = map(_count_bar_rows, (gray.T, gray, gray.T[::-1], gray[::-1]))
    return image.crop((left, top, image.width - right, image.height - bottom)).resize(size, Image.Resampling.BILINEAR)


def _count_bar_rows(gray: np.ndarray) -> int:
    """Count the rows of a uniform bar at the top of `gray`. Unlike a plain background, it ends in a straight edge."""
    if np.ptp(gray[0]) > 2 * _BAR_TOLERANCE:
        return 0
    is_content = abs(gray.astype(np.int16) - gray[0, gray.shape[1] // 2]) > _BAR_TOLERANCE
    start = int((is_content.mean(1) > 0.02).argmax())
    has_edge = is_content[start : start + 3].any(0).mean() > _MIN_BAR_EDGE_FRACTION
    return start + 1 if has_edge and 1 < start < _MAX_BAR_FRACTION * len(gray) else 0  # Row `start` is partly bar.


def compute_signatures(thumbnails: Sequence[Image.Image]) -> Signatures:
    """Compute the signature of each of `thumbnails`. One of a single color has none."""
    filters, blur = _build_filters(), build_blur_matrix(2)
    rgb = np.array(thumbnails, np.float32).reshape(-1, THUMBNAIL_SIDE**2, 3).transpose(0, 2, 1).copy()
    planes = _RGB_TO_OPPONENT @ rgb
    means = (planes @ filters.center_weights)[..., None]
    luminance, chroma = _normalize_planes(planes[:, :1] - means[:, :1]), _normalize_planes(planes[:, 1:])
    square = luminance.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    detail = (square - blur @ square @ blur.T).reshape(luminance.shape)
    features = (
        _describe_distribution(np.concatenate([luminance, chroma, detail], axis=1)),
        _LAYOUT_WEIGHT * _describe_layout(planes - means),
        _TINT_WEIGHT * means[:, 1:, 0] / (means[:, 0] + 20),
    )
    vectors = (_QUANTIZATION_SCALE * np.hstack(features) @ filters.projection).round().clip(-127, 127)
    edge_fractions = (np.hypot(*np.gradient(square, axis=(1, 2))) > _EDGE_THRESHOLD).mean((1, 2))
    radii = np.where(edge_fractions > _MIN_EDGE_FRACTION, PHOTO_RADIUS, PLAIN_RADIUS)
    has_content = np.ptp(rgb, axis=2).max(1) >= _MIN_VALUE_RANGE
    return (np.column_stack([vectors, radii]) * has_content[:, None]).astype(np.int8)


def _normalize_planes(planes: np.ndarray) -> np.ndarray:
    """Scale each image's `planes` to unit power. The offset keeps compression noise from being amplified."""
    power = (planes**2).sum(1) @ _build_filters().center_weights
    return planes / np.sqrt(power + 64)[:, None, None]


def _describe_distribution(planes: np.ndarray) -> np.ndarray:
    """Sample the characteristic function of the pixel values, which a small crop or shift barely changes."""
    filters = _build_filters()
    phases = filters.frequencies @ planes
    return np.hstack([wave(phases) @ filters.center_weights for wave in (np.cos, np.sin)]) / _FREQUENCY_COUNT**0.5


def _describe_layout(planes: np.ndarray) -> np.ndarray:
    """Return a unit vector of the Gram matrices of each angular harmonic, over the channels and concentric rings."""
    coefficients = (planes * np.array([[1], [2], [2]], np.float32)) @ _build_filters().harmonics
    by_harmonic = coefficients.reshape(-1, 3, _HARMONIC_COUNT, _RING_COUNT, 2).swapaxes(1, 2)
    rows = by_harmonic.reshape(-1, _HARMONIC_COUNT, 3 * _RING_COUNT, 2)
    grams = rows @ rows.swapaxes(2, 3) / (np.linalg.norm(rows, axis=(2, 3), keepdims=True) + 1e-3)
    flattened = grams.reshape(-1, _HARMONIC_COUNT * (3 * _RING_COUNT) ** 2)
    return flattened / (np.linalg.norm(flattened, axis=1, keepdims=True) + 1e-3)
