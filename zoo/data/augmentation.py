"""Data augmentation settings. `zoo.data.transforms` applies them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from PIL import Image

from zoo.data.preprocessing import Preprocessing
from zoo.utils.config_utils import check_types
from zoo.utils.errors import ZooError

DEFAULT_MIN_SIDE, _MAX_SIDE_MULTIPLE = 128, 16
_POLICY_PATTERN = re.compile(r"rand(-(m|n|p|mstd|mmax|inc)\d+(\.\d+)?|-t\w+)*")

Transform = Callable[[Image.Image], Any]
Auto = Literal["auto"]
AUTO: Auto = "auto"


@dataclass(frozen=True)
class Augmentation:
    """Augmentation of the training images. A run resolves each auto field from the data.

    Args:
        min_crop: The minimum fraction of an image's area that a random crop keeps.
        flip: Whether to flip horizontally, with probability 0.5.
        randaugment: A timm RandAugment policy, such as rand-m7-mstd0.5-inc1.
        sizes: Progressive resizing: multiples of the model's input size, spread evenly over the
            epochs. They never shrink an image below min_side.
        upside_down: Whether to flip vertically, with probability 0.5.
        turn: Whether to rotate by a random multiple of 90 degrees.
        shift: The maximum translation in each direction, as a fraction of the image's side.
        min_side: The side in pixels of the smallest square to whose area sizes shrinks an image.

    Raises:
        ZooError: If a field has the wrong type or is out of range.
    """

    min_crop: float | Auto = 0.35
    flip: bool | Auto = True
    randaugment: str | None = None
    sizes: tuple[float, ...] = (1.0,)
    upside_down: bool | Auto = False
    turn: bool | Auto = False
    shift: float = 0.0
    min_side: int = DEFAULT_MIN_SIDE

    def __post_init__(self) -> None:
        check_types(self)
        if self.min_crop != AUTO and not 0 < self.min_crop <= 1:
            raise ZooError(f"min_crop must be above 0 and at most 1, not {self.min_crop}.")
        if not 0 <= self.shift <= 0.5:
            raise ZooError(f"shift must be a fraction of the image's side from 0 to 0.5, not {self.shift}.")
        if not self.sizes or not all(0 < scale <= 2 for scale in self.sizes):
            raise ZooError(f"sizes must be multiples of the input size, above 0 and at most 2, not {self.sizes}.")
        if self.min_side < 8:
            raise ZooError(f"min_side must be 8 or more, not {self.min_side}.")
        if self.randaugment and not _POLICY_PATTERN.fullmatch(self.randaugment):
            raise ZooError(f"randaugment must be a policy such as rand-m7-mstd0.5-inc1, not {self.randaugment!r}.")

    def get_shape(self, preprocessing: Preprocessing, size_index: int) -> tuple[int, int]:
        """Get the shape of the training images at one stage of progressive resizing.

        Args:
            preprocessing: The model's preprocessing, which has its input size.
            size_index: An index into `sizes`.

        Returns:
            The height and width in pixels.
        """
        multiple = min(self.min_side // 8, _MAX_SIDE_MULTIPLE)
        return scale_shape(preprocessing.shape, self.sizes[size_index], self.min_side, multiple)

    @property
    def auto_fields(self) -> list[str]:
        """The names of the fields whose value is "auto"."""
        return [name for name, value in vars(self).items() if value == AUTO]


def scale_shape(
    shape: tuple[int, int], scale: float, min_side: int, multiple: int = _MAX_SIDE_MULTIPLE
) -> tuple[int, int]:
    """Multiply `shape` by `scale`, without shrinking its area below `min_side` squared.

    Unless the scale is 1, each side is rounded to a multiple of `multiple`, and is at least twice that.
    """
    scale = max(scale, min(min_side / math.sqrt(math.prod(shape)), 1))
    height, width = (side if scale == 1 else multiple * max(round(scale * side / multiple), 2) for side in shape)
    return height, width
