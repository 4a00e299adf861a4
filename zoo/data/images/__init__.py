"""Image reading for training and inference: decoding, EXIF orientation, color, alpha and bit depth."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from zoo.data.file_reading import check_file_size, get_regular_file_size
from zoo.data.images.color import build_srgb_transform
from zoo.data.images.decoding import decode_file, decode_pil_image
from zoo.data.images.exif import transpose_image
from zoo.data.images.intensity import Uint8Converter, build_alpha_converter, build_image_converter
from zoo.data.images.limits import TOO_MANY_PIXELS
from zoo.data.images.rasters import DISPLAY_CHANNEL_COUNTS, DecodedImage, Raster, get_display_slice, iter_strips
from zoo.data.images.rasters import ImageInfo as ImageInfo
from zoo.data.samples import Sample, UnreadableImage
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
    | {".heic", ".heif", ".avif", ".ppm", ".pgm"}
)

ImageSource = PathLike | bytes | Image.Image | Sample
ChannelGroups = tuple[Image.Image, ...]
"""An EXIF-transposed 8-bit image: one RGB PIL image, or one grayscale PIL image per channel of a multichannel image."""


def read_image(source: ImageSource, min_side: int | None = None) -> Image.Image:
    """Read an image as 8-bit sRGB, with EXIF orientation applied and transparency composited over white.

    A high-bit-depth image is scaled by its own value range. Of a multichannel image, the first three channels are used.

    Args:
        source: A path, the bytes of an image file, or a PIL image.
        min_side: If set, a much larger image is downscaled during decoding, which is several times faster. Its shorter
            side stays at least `min_side` pixels.

    Returns:
        A new PIL image in RGB mode.

    Raises:
        ZooError: `source` has another type, or is missing, corrupt, in an unsupported format or over the size limits.
    """
    return decode_image(source, lambda image: to_channel_groups(select_display_channels(image), min_side), min_side)[0]


def decode_image[T](source: ImageSource, process: Callable[[DecodedImage], T], min_side: int | None = None) -> T:
    """Decode `source` at its stored bit depth and channel count, and return `process(decoded)`.

    `process` runs within the memory throttle, so it must not retain the full-size image. `min_side` is as in
    `read_image`.

    Raises:
        UnreadableImage: Decoding or `process` fails.
    """
    encoded: object = source
    if isinstance(source, Sample):
        # Stream from a path if there is one: reading a large uncompressed file first would double the peak memory.
        encoded = source.origin if isinstance(source.origin, str) else source.read_bytes()
    if not isinstance(encoded, str | os.PathLike | bytes | Image.Image):
        raise ZooError(f"An image must be a path, bytes or a PIL image, not {type(source).__name__}.")
    try:
        if isinstance(encoded, Image.Image):
            return process(decode_pil_image(encoded, {}, None))
        with io.BytesIO(encoded) if isinstance(encoded, bytes) else _open_path(Path(encoded)) as file:
            return decode_file(file, process, min_side)
    except Exception as error:  # Decoders raise almost any exception type for a corrupt file.
        reason = _format_reason(error)
    name = str(source) if isinstance(source, str | os.PathLike) else "an image"
    # Raised outside the handler: callers store these errors, and a chained traceback would retain the pixels.
    raise UnreadableImage(source.name if isinstance(source, Sample) else name, reason)


def _open_path(path: Path) -> IO[bytes]:
    """Open `path` as a seekable file.

    A pipe such as /dev/stdin is read into memory. One with an image suffix is rejected: it may come from a directory
    listing, and have no writer.
    """
    if path.suffix.lower() in IMAGE_SUFFIXES or not path.is_fifo():
        check_file_size(get_regular_file_size(path))
        return path.open("rb")
    buffer = io.BytesIO()
    with path.open("rb") as pipe:
        while block := pipe.read(2**20):
            buffer.write(block)
            check_file_size(buffer.tell())
    buffer.seek(0)
    return buffer


def _format_reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return TOO_MANY_PIXELS
    if isinstance(error, IsADirectoryError):
        return "it is a directory with no images in it"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def select_display_channels(decoded: DecodedImage) -> DecodedImage:
    """Keep only the channels of `decoded` that are displayed as grayscale or RGB; for a TIFF stack, the first page."""
    if not isinstance(raster := decoded.image, Raster):
        return decoded
    channels = get_display_slice(1 if decoded.info.is_stack else decoded.info.num_channels)
    return decoded._replace(image=raster._replace(values=raster.values[..., channels]))


def drop_color_metadata(decoded: DecodedImage) -> DecodedImage:
    """Remove the color profile of `decoded`, and the white-is-zero flag of a high-bit-depth image."""
    image = decoded.image._replace(white_is_zero=False) if isinstance(decoded.image, Raster) else decoded.image
    return decoded._replace(image=image, icc_profile=None)


def convert_alpha_to_channel(decoded: DecodedImage) -> DecodedImage:
    """Append the alpha of `decoded`, which must be a `Raster` with alpha, to its channels."""
    raster = decoded.image
    assert isinstance(raster, Raster) and raster.alpha is not None
    return decoded._replace(image=raster._replace(values=np.dstack((raster.values, raster.alpha)), alpha=None))


def to_channel_groups(
    decoded: DecodedImage, min_side: int | None, to_uint8: Uint8Converter | None = None
) -> ChannelGroups:
    """Convert `decoded` to 8-bit PIL images, downscaled by an integer factor to no less than `min_side`.

    High-bit-depth values are converted by `to_uint8`, or by default by the image's own value range. The color profile
    is applied last, to the fewest pixels.
    """
    image, info, profile = decoded.image, decoded.info, decoded.icc_profile
    if isinstance(image, Image.Image) and image.mode == "CMYK" and (transform := build_srgb_transform(profile, "CMYK")):
        image = transpose_image(image, decoded.orientation)
        return (transform.apply(image.reduce(_compute_reduction(image.size, min_side))),)
    groups, is_gray = _reduce_to_uint8(decoded, min_side, to_uint8), info.num_channels == 1
    if len(groups) == 1 and (transform := build_srgb_transform(profile, "L" if is_gray else "RGB")):
        return (transform.apply(groups[0].getchannel(0) if is_gray else groups[0]),)
    return groups


def _reduce_to_uint8(decoded: DecodedImage, min_side: int | None, to_uint8: Uint8Converter | None) -> ChannelGroups:
    if isinstance(raster := decoded.image, Raster):
        if decoded.info.pixel_type == "bytes":
            to_uint8 = np.asarray
        height, width, num_channels = raster.values.shape
        convert_strip = _build_strip_converter(raster, to_uint8 or build_image_converter(raster))
        return _reduce_in_strips(convert_strip, width, height, max(num_channels, 3), min_side)
    image = transpose_image(raster, decoded.orientation)
    if image.mode == "RGB" and not image.has_transparency_data:
        factor = _compute_reduction(image.size, min_side)
        # Always return a new image: a decoder's keeps its file open, and a caller's must not be aliased.
        return (image.reduce(factor) if factor > 1 or image is raster else image,)

    def crop_to_rgb(rows: slice) -> ChannelGroups:
        return (_to_rgb(image.crop((0, rows.start, image.width, rows.stop))),)

    return _reduce_in_strips(crop_to_rgb, *image.size, 3, min_side)


def _compute_reduction(size: tuple[int, int], min_side: int | None) -> int:
    return max(min(size) // min_side, 1) if min_side else 1


def _reduce_in_strips(
    convert_strip: Callable[[slice], ChannelGroups], width: int, height: int, num_channels: int, min_side: int | None
) -> ChannelGroups:
    """Convert and downscale by strips. Their height is a multiple of the factor, so the result equals one `reduce`."""
    factor, outputs = _compute_reduction((width, height), min_side), list[Image.Image]()
    for rows in iter_strips(height, width * num_channels, factor):
        parts = tuple(part.reduce(factor) if factor > 1 else part for part in convert_strip(rows))
        if rows == slice(0, height):
            return parts
        outputs = outputs or [Image.new(part.mode, (part.width, -(-height // factor))) for part in parts]
        for output, part in zip(outputs, parts, strict=True):
            output.paste(part, (0, rows.start // factor))
    return tuple(outputs)


def _build_strip_converter(raster: Raster, to_uint8: Uint8Converter) -> Callable[[slice], ChannelGroups]:
    alpha = raster.alpha
    alpha_to_uint8 = np.asarray if alpha is None else build_alpha_converter(alpha)

    def composite_over_white(pixels: np.ndarray, rows: slice) -> Image.Image:
        image = _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        if alpha is None:
            return image
        planes = (*image.split(), Image.fromarray(alpha_to_uint8(alpha[rows])))
        return _to_rgb(Image.merge("RGBa" if raster.premultiplied else "RGBA", planes))

    def convert_strip(rows: slice) -> ChannelGroups:
        pixels = to_uint8(raster.values[rows])
        if raster.white_is_zero:
            pixels = np.invert(pixels)
        if pixels.shape[2] in DISPLAY_CHANNEL_COUNTS:
            return (composite_over_white(pixels, rows),)
        planes = np.moveaxis(pixels, 2, 0)
        if alpha is None:
            return tuple(map(Image.fromarray, np.ascontiguousarray(planes)))
        return tuple(composite_over_white(plane[..., None], rows).getchannel(0) for plane in planes)

    return convert_strip


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, straight.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
