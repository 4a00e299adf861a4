"""Selection of the calibration and holdout images for int8 quantization."""

import random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.data.preprocessing import Preprocessing
from zoo.data.samples import UnreadableImage
from zoo.data.sources.directories import expand_image_paths
from zoo.utils import concurrency
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike

MIN_IMAGES = 4
"""The minimum number of distinct images: half for calibration and half for the holdout."""
_MAX_CALIBRATION_IMAGES, _MAX_HOLDOUT_IMAGES, _MAX_CANDIDATES = 128, 256, 2048
_THUMBNAIL_SIZE = 32
"""In pixels; small enough to average out sensor noise."""
_MIN_THUMBNAIL_STD = 2.0
"""An image is uniform if its thumbnail deviates less than this from its mean color, on a scale of 0 to 255."""
_MAX_CORRELATION = 0.99
"""Two images are near-duplicates if the correlation of their thumbnails exceeds this."""


class CalibrationImages(NamedTuple):
    """Two disjoint normalized batches without duplicates: one sets the int8 ranges, the other verifies the result."""

    calibration: Tensor
    holdout: Tensor


def check_calibration_argument(precision: str, calibration: PathLike | None) -> None:
    """Raise `ZooError` unless `calibration` is set exactly when `precision` is int8."""
    if (precision == "int8") != (calibration is not None):
        raise ZooError(f"calibration (a directory) must be set for int8, and only for int8; got {precision=}.")


def load_calibration_images(directory: PathLike, preprocessing: Preprocessing) -> CalibrationImages:
    """Load a fixed random sample of images, skipping unreadable, uniform and near-duplicate ones.

    Args:
        directory: The directory of images.
        preprocessing: The model's preprocessing.

    Returns:
        The calibration batch and the holdout batch. The holdout is a third of the images and at least 2, or all
        but 128 if that is more, up to 256.

    Raises:
        ZooError: If fewer than `MIN_IMAGES` images remain.
    """
    images = _load_distinct_images(directory, preprocessing)
    holdout_count = max(len(images) // 3, MIN_IMAGES // 2, len(images) - _MAX_CALIBRATION_IMAGES)
    batch = preprocessing.normalize_pixels(torch.stack(images))
    return CalibrationImages(batch[holdout_count:], batch[:holdout_count])


def _load_distinct_images(directory: PathLike, preprocessing: Preprocessing) -> list[Tensor]:
    def decode_image(path: str) -> Tensor | None:
        try:
            return preprocessing.pixels(path)
        except UnreadableImage as error:
            log.warning("%s", error)
            return None

    paths = list(expand_image_paths([directory]))
    candidates = random.Random(0).sample(paths, min(len(paths), _MAX_CANDIDATES))
    images: list[Tensor] = []
    signatures = torch.empty(0, len(preprocessing.mean) * _THUMBNAIL_SIZE**2)
    skipped_counts = dict.fromkeys(("unreadable", "uniform", "near-duplicate"), 0)
    for pixels in concurrency.map_in_threads(decode_image, candidates):
        if pixels is None:
            skipped_counts["unreadable"] += 1
        elif (signature := _compute_signature(pixels)) is None:
            skipped_counts["uniform"] += 1
        elif (signatures @ signature > _MAX_CORRELATION).any():
            skipped_counts["near-duplicate"] += 1
        else:
            images.append(pixels)
            signatures = torch.cat((signatures, signature[None]))
        if len(images) == _MAX_CALIBRATION_IMAGES + _MAX_HOLDOUT_IMAGES:
            break
    if len(images) < MIN_IMAGES:
        reasons = "".join(f", {count} {reason}" for reason, count in skipped_counts.items() if count)
        raise ZooError(
            f"calibration={directory} has too few distinct images for int8: {len(images)} usable{reasons}. "
            f"Provide {MIN_IMAGES} or more varied images that represent the model's inputs, or use a higher precision."
        )
    return images


def _compute_signature(pixels: Tensor) -> Tensor | None:
    """Return a unit vector for `pixels` that is invariant to brightness and contrast, or None for a uniform image."""
    thumbnail = F.adaptive_avg_pool2d(pixels.float(), _THUMBNAIL_SIZE)
    centered = (thumbnail - thumbnail.mean((1, 2), keepdim=True)).flatten()
    return centered / centered.norm() if centered.std() >= _MIN_THUMBNAIL_STD else None
