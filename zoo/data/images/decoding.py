"""Selection of a decoder by file signature, and decoding within the size and memory limits."""

import importlib
import io
import re
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image, ImageFile

from zoo.data.file_reading import HEADER_BYTES, NOT_AN_IMAGE, detect_image_format
from zoo.data.images import exif
from zoo.data.images.limits import UnsupportedImageError, check_image_size, run_throttled
from zoo.data.images.rasters import DecodedImage, ImageInfo, Raster, get_pixel_type
from zoo.utils.errors import import_optional

_COLOR_PNG_16_BIT = re.compile(rb"\x89PNG.{8}IHDR.{8}\x10[\2\4\6]", re.DOTALL)
# Peak memory per pixel: Pillow's 4 bytes plus one copy, and twice that for decoders with their own buffers.
_BYTES_PER_PIXEL, _BUFFERED_BYTES_PER_PIXEL = 8, 16


def decode_file[T](file: IO[bytes], process: Callable[[DecodedImage], T], min_side: int | None) -> T:
    """Decode `file` and return `process(decoded)`, as `decode_image` does. A large image uses another thread."""
    format_name = detect_image_format(header := file.read(HEADER_BYTES))
    file.seek(0)
    if format_name == "Tiff":
        from zoo.data.images.tiff import decode_tiff

        return decode_tiff(file, process)

    def decode_and_process(file: IO[bytes], metadata: exif.PilInfo) -> T:
        image = _open_with_plugin(file, format_name)
        size, pixel_count = image.size, image.width * image.height
        check_image_size(pixel_count, 1)
        if _COLOR_PNG_16_BIT.match(header):
            peak_bytes = _BUFFERED_BYTES_PER_PIXEL * pixel_count
            return run_throttled(peak_bytes, lambda: process(_decode_16_bit_png(file, image, metadata)))
        if min_side:
            image.draft(None, (min_side, min_side))
        if "progressive" not in image.info:  # A progressive JPEG is buffered at full size despite `draft`.
            pixel_count = image.width * image.height

        def process_and_close() -> T:
            result = process(decode_pil_image(image, metadata, size))
            image.close()  # Free the pixels before the next queued image is decoded.
            return result

        pixel_bytes = _BUFFERED_BYTES_PER_PIXEL if format_name in ("WebP", "Avif", "Heif") else _BYTES_PER_PIXEL
        return run_throttled(pixel_bytes * pixel_count, process_and_close)

    try:
        return decode_and_process(file, {})
    except UnsupportedImageError:
        raise
    except Exception:  # Pillow rejects a file whose metadata is corrupt, so retry without the metadata.
        file.seek(0)
        content, metadata = exif.strip_metadata(original := file.read())
        if content == original:
            raise
    return decode_and_process(io.BytesIO(content), metadata)


def _open_with_plugin(file: IO[bytes], format_name: str) -> ImageFile.ImageFile:
    """Open `file` with one Pillow plugin. `Image.open` would warn about sizes that are within `MAX_PIXELS`."""
    if format_name == "Heif":
        with suppress(SyntaxError, ValueError, RuntimeError):  # AVIF and HEIF share some `ftyp` brands.
            return _open_with_plugin(file, "Avif")
        file.seek(0)
        plugin = import_optional("pillow_heif", "heic")
    else:
        plugin = importlib.import_module(f"PIL.{format_name}ImagePlugin")
    try:
        return getattr(plugin, f"{format_name}ImageFile")(file)
    except SyntaxError as error:
        raise SyntaxError(f"{NOT_AN_IMAGE}, or its header is corrupt") from error


def decode_pil_image(image: Image.Image, metadata: exif.PilInfo, size: tuple[int, int] | None) -> DecodedImage:
    """Load the pixels of a PIL `image`.

    `metadata` is what `strip_metadata` removed from its file, and `size` is its stored size if `draft` reduced it.
    """
    image.load()
    orientation = exif.parse_orientation(image.info | metadata) if metadata else exif.get_orientation(image)
    width, height = exif.transpose_size(*(size or image.size), orientation)
    if image.mode[0] not in "IF":
        num_channels = 1 if image.mode[0] in "1L" and image.mode != "LAB" else 3
        info = ImageInfo(width, height, len(image.getbands()), 8, num_channels)
        return DecodedImage(info, image, orientation, image.info.get("icc_profile"))
    values = exif.transpose_array(np.asarray(image)[..., None], orientation)
    # Pillow decodes a 16-bit PGM file to 32 bits.
    bits = 16 if (image.format, image.mode) == ("PPM", "I") else 8 * values.itemsize
    info = ImageInfo(width, height, 1, bits, 1, get_pixel_type(values.dtype))
    return DecodedImage(info, Raster(values), icc_profile=image.info.get("icc_profile"))


def _decode_16_bit_png(file: IO[bytes], header: Image.Image, metadata: exif.PilInfo) -> DecodedImage:
    """Decode a 16-bit PNG with color or alpha. Pillow would keep only the high byte of each value."""
    import imagecodecs

    file.seek(0)
    content, removed = exif.strip_metadata(file.read())
    orientation = exif.parse_orientation(header.info | removed | metadata)
    values = exif.transpose_array(imagecodecs.png_decode(content), orientation)
    height, width, stored_channels = values.shape
    num_channels = 3 if stored_channels >= 3 else 1
    alpha = values[..., num_channels] if stored_channels > num_channels else None
    raster = Raster(values[..., :num_channels], alpha, has_extra_samples=header.mode != "RGB")
    info = ImageInfo(width, height, stored_channels, 16, num_channels, "integers")
    return DecodedImage(info, raster, icc_profile=header.info.get("icc_profile"))
