"""Result types of the decoders: image properties, and pixel arrays at their stored bit depth."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

PixelType = Literal["bytes", "integers", "floats"]
DISPLAY_CHANNEL_COUNTS = (1, 3)
_STRIP_VALUES = 2**21


class ImageInfo(NamedTuple):
    """The properties of an image file.

    Attributes:
        width: The width after EXIF transposition.
        height: The height after EXIF transposition.
        stored_channels: The number of channels in the file, including alpha. A palette counts as one.
        bits: The bits per value.
        num_channels: The number of network input channels: 1 for grayscale, 3 for any color space. It excludes alpha.
        pixel_type: "bytes" for uint8. Any other type needs intensity scaling.
        has_rgb: Whether a multichannel file declares its first three channels to be red, green and blue.
        is_stack: Whether each channel is a TIFF page.
        unused_pages: The number of TIFF pages that are not part of the image.
        has_continuous_alpha: Whether a TIFF's last sample is tagged as alpha but varies like a measurement, as when
            tifffile saves an array of four channels.
    """

    width: int
    height: int
    stored_channels: int
    bits: int
    num_channels: int = 3
    pixel_type: PixelType = "bytes"
    has_rgb: bool = False
    is_stack: bool = False
    unused_pages: int = 0
    has_continuous_alpha: bool = False


class Raster(NamedTuple):
    """An EXIF-transposed image that Pillow's 8-bit modes cannot represent.

    Attributes:
        values: The pixels, of shape (height, width, channels), without alpha.
        alpha: The alpha channel, of shape (height, width).
        premultiplied: Whether `values` are premultiplied by `alpha`.
        has_extra_samples: Whether the file stores samples beyond the grayscale or color channels.
        no_data: The value that marks a missing measurement.
        white_is_zero: Whether the pixels must be inverted after they are scaled to 8 bits.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    premultiplied: bool = False
    has_extra_samples: bool = False
    no_data: float | None = None
    white_is_zero: bool = False


class DecodedImage(NamedTuple):
    """The output of a decoder.

    Attributes:
        info: The file's properties.
        image: The pixels.
        orientation: The EXIF orientation that has yet to be applied, if `image` is a PIL image.
        icc_profile: The embedded color profile, which has yet to be applied.
    """

    info: ImageInfo
    image: Image.Image | Raster
    orientation: int = 1
    icc_profile: bytes | None = None


def get_pixel_type(dtype: np.dtype) -> PixelType:
    """Return the `PixelType` of `dtype`."""
    return "bytes" if dtype == np.uint8 else "floats" if dtype.kind == "f" else "integers"


def get_display_slice(num_channels: int) -> slice:
    """Return the channels to display out of `num_channels`: the first three, or the first if there are fewer."""
    return slice(3 if num_channels >= 3 else 1)


def iter_strips(height: int, values_per_row: int, multiple: int = 1) -> Iterator[slice]:
    """Return row slices for processing a large image without full-size copies.

    Each strip has about `_STRIP_VALUES` values, and all but the last have a height divisible by `multiple`.
    """
    step = multiple * max(_STRIP_VALUES // (values_per_row * multiple), 1)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))
