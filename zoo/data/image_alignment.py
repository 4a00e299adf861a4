"""Finds pairs of grayscale thumbnails that are equal after an affine warp, such as a crop, a flip or a rotation.

Each image's windows, at several positions and scales, are searched for among the whole images by a rotation-invariant
descriptor. The best matches are then aligned and compared pixel by pixel. Coordinates range from -1 to 1, and a warp is
a 2x3 matrix that maps those of a template to those of the image that contains it.
"""

from functools import cache
from itertools import product

import numpy as np
import torch
from torch.nn import functional as F

from zoo.data.image_signature import PIXEL_OFFSETS, THUMBNAIL_SIDE, build_blur_matrix
from zoo.data.neighbor_search import ProjectionForest
from zoo.utils import distributed

_MAX_SHIFTS_BY_SCALE, _SHIFT_STEP, _ASPECT_RATIOS = {1: 2, 0.9: 1, 0.8: 2, 0.7: 2}, 0.11, (0.75, 0.6)
_WINDOW_RADIUS, _RADIAL_FREQUENCIES, _HARMONIC_COUNT = 0.9, (4, 7, 10), 6
_LEAF_SIZE, _TREE_COUNT, _MIN_BATCH_SIZE, _MAX_BATCH_COUNT, _ALIGNMENT_BATCH_SIZE = 128, 4, 256, 128, 64
_CANDIDATE_COUNT, _ITERATION_COUNT = 3, 6
_FINE_SIGMA, _COARSE_SIGMA = 0.8, 2.5

_PIXELS = np.array([(x, y, 1) for y, x in product(PIXEL_OFFSETS, repeat=2)], np.float32).T
_IS_COMPARED = np.hypot(*_PIXELS[:2]) < 0.95  # A rotation fills the corners with a constant.
_FITTED_PIXELS = np.flatnonzero(np.hypot(*_PIXELS[:2]) < 0.85)[::3]
_ANGLES = np.linspace(0, 2 * np.pi, 36, endpoint=False)
_ORIENTATIONS = np.array(
    [[[np.cos(a), -flip * np.sin(a)], [np.sin(a), flip * np.cos(a)]] for flip in (1, -1) for a in _ANGLES], np.float32
)


def find_aligned_pairs(thumbnails: np.ndarray, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Align each of `thumbnails` with the most similar ones that have other `group_ids`.

    This is a collective operation: all ranks must call it, and each aligns one shard.

    Returns:
        The index pairs, as rows, and their ascending residuals: 0 for equal images, and about 0.5 for unrelated ones.
    """
    if len(thumbnails) < 2:
        return np.zeros((0, 2), int), np.zeros(0)
    windows, filters = _build_windows()
    batch_count = min(len(thumbnails) // _MIN_BATCH_SIZE + 1, _MAX_BATCH_COUNT)
    batches = np.array_split(np.arange(len(thumbnails)), batch_count)
    templates = np.dstack([_compute_coefficients(thumbnails[rows], filters[..., :1, :]) for rows in batches])
    forest, results = ProjectionForest(_compute_descriptors(templates), _LEAF_SIZE, _TREE_COUNT), []
    for rows in batches[distributed.get_rank() :: distributed.get_world_size()]:
        coefficients = _compute_coefficients(thumbnails[rows], filters)
        nearest = forest.find_nearest(_compute_descriptors(coefficients), np.tile(rows, len(windows)), group_ids)
        correlations = _correlate_orientations(coefficients, templates[..., nearest])
        scores, orientations, nearest = (
            array.reshape(len(windows), -1) for array in (correlations.max(1), correlations.argmax(1), nearest)
        )
        for _ in range(_CANDIDATE_COUNT):
            best = scores.argmax(0), np.arange(len(rows))
            pairs, warps = np.column_stack([nearest[best], rows]), windows[best[0]]
            warps[..., :2] = warps[..., :2] @ _ORIENTATIONS[orientations[best]]
            for start in range(0, len(rows), _ALIGNMENT_BATCH_SIZE):
                part = slice(start, start + _ALIGNMENT_BATCH_SIZE)
                first, second = thumbnails[pairs[part].T]
                results.append((pairs[part], _compute_residuals(first, second, warps[part])))
            scores[nearest == nearest[best]] = -np.inf
    gathered = [result for shard in distributed.all_gather_object(results) for result in shard]
    pairs, residuals = map(np.concatenate, zip(*gathered, strict=True))
    order = np.lexsort([*pairs.T, residuals])
    return pairs[order], residuals[order]


@cache
def _build_windows() -> tuple[np.ndarray, np.ndarray]:
    """Return the warp of each window, of which the first is the whole image, and its Fourier-Bessel filters.

    The filters' axes are the real and imaginary part, the harmonic, the radial frequency, the window and the pixel.
    """
    from scipy.special import jv  # Deferred, because `zoo predict` imports this module.

    boxes = [
        (scale, scale, _SHIFT_STEP * x, _SHIFT_STEP * y)
        for scale, max_shift in _MAX_SHIFTS_BY_SCALE.items()
        for x, y in product(sorted(range(-max_shift, max_shift + 1), key=abs), repeat=2)
    ] + [box for ratio in _ASPECT_RATIOS for box in ((1, ratio, 0, 0), (ratio, 1, 0, 0))]
    width, height, x, y = np.array(boxes).T[..., None]
    positions = ((_PIXELS[0] - x) / width + 1j * (_PIXELS[1] - y) / height) / _WINDOW_RADIUS
    radii, radius_indices = np.unique(abs(positions).round(2), return_inverse=True)
    orders, frequencies = np.arange(_HARMONIC_COUNT)[:, None, None], np.array(_RADIAL_FREQUENCIES)[:, None]
    profiles = jv(orders, frequencies * radii) * frequencies * np.where(orders, 2**0.5, 1)
    waves = profiles[..., radius_indices] * np.exp(1j * orders * np.angle(positions))[:, None]
    taper = (1 - abs(positions) ** 2).clip(0) ** 0.25
    waves = taper * (waves - (taper * waves).sum(-1, keepdims=True) / taper.sum(-1, keepdims=True))
    warps = [[[width, 0, x], [0, height, y]] for width, height, x, y in boxes]
    return np.array(warps, np.float32), np.array([waves.real, waves.imag], np.float32, order="C")


def _compute_coefficients(thumbnails: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Return complex coefficients of unit norm. The axes are the harmonic, the frequency, and the window and image."""
    pixels = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    parts = (filters.reshape(-1, pixels.shape[1]) @ pixels.T).reshape(*filters.shape[:3], -1)
    real, imaginary = parts / np.sqrt((parts**2).sum((0, 1, 2)) + 1)
    return real + 1j * imaginary


def _compute_descriptors(coefficients: np.ndarray) -> np.ndarray:
    """Return rows with each harmonic's Gram matrix, which is invariant to rotations and flips."""
    first, second = np.triu_indices(coefficients.shape[1])
    grams = (coefficients[:, first] * coefficients[:, second].conj()).real
    norms = np.sqrt(grams[:, first == second].sum(1, keepdims=True) + 1e-9)
    weights = np.where(first == second, 1, 2**0.5).astype(np.float32)[:, None]
    return np.ascontiguousarray((weights * grams / norms).reshape(-1, coefficients.shape[2]).T)


def _correlate_orientations(windows: np.ndarray, templates: np.ndarray) -> np.ndarray:
    """Return the correlation of each window's coefficients with its template's, under each of `_ORIENTATIONS`."""
    phases = np.exp(-1j * np.arange(_HARMONIC_COUNT)[:, None] * _ANGLES).astype(np.complex64)
    return np.hstack([((windows * other).sum(1).T @ phases).real for other in (templates.conj(), templates)])


def _compute_residuals(templates: np.ndarray, images: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Return 1 minus the correlation of the local contrast of `templates` and of the aligned `images`."""
    images, expected = images.astype(np.float32), _normalize_contrast(templates.astype(np.float32))
    warps = _refine_warps(expected, _normalize_contrast(images), warps)
    warped, is_inside = _sample_pixels(images, warps @ _PIXELS, "bicubic")
    actual = _normalize_contrast(warped.reshape(images.shape))
    first, second = (contrast.reshape(warped.shape) * (is_inside & _IS_COMPARED) for contrast in (expected, actual))
    residuals = 1 - np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second) + 1e-6)
    return np.where(is_inside.mean(1) > 0.5, residuals, 1)


def _normalize_contrast(images: np.ndarray) -> np.ndarray:
    """Band-pass filter `images` and divide them by their local amplitude, so that every region has a similar weight."""
    fine, coarse = build_blur_matrix(_FINE_SIGMA), build_blur_matrix(_COARSE_SIGMA)
    detail = fine @ images @ fine.T - coarse @ images @ coarse.T
    power = coarse @ detail**2 @ coarse.T
    return detail / np.sqrt(power + 0.1 * power.mean((1, 2), keepdims=True) + 0.1)


def _refine_warps(templates: np.ndarray, images: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Improve `warps` by inverse compositional Lucas-Kanade iterations."""
    planes = (templates, *np.gradient(templates, 2 / THUMBNAIL_SIDE, axis=(1, 2)))
    values, y_gradients, x_gradients = (plane.reshape(len(plane), -1)[:, _FITTED_PIXELS] for plane in planes)
    points = _PIXELS[:, _FITTED_PIXELS]
    jacobians = np.hstack([x_gradients[:, None] * points, y_gradients[:, None] * points])
    solvers = np.linalg.inv(jacobians @ jacobians.mT + np.eye(6, dtype=np.float32)) @ jacobians
    for _ in range(_ITERATION_COUNT):
        warped, is_inside = _sample_pixels(images, warps @ points, "bilinear")
        steps = solvers @ ((warped - values) * is_inside)[..., None]
        warps = warps - warps[..., :2] @ steps.reshape(-1, 2, 3)
    return warps


def _sample_pixels(images: np.ndarray, points: np.ndarray, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate each image at its 2xN `points`, and return also a mask of the points that are inside it."""
    inputs, grid = torch.from_numpy(images)[:, None], torch.from_numpy(points.mT.copy())[:, None]
    values = F.grid_sample(inputs, grid, mode, "border", align_corners=False)
    return values[:, 0, 0].numpy(), abs(points).max(1) <= PIXEL_OFFSETS[-1]
