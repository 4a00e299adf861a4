"""TIFF decoding: tifffile reads raw samples of any depth, and Pillow reads palette, fax, JPEG and non-RGB color."""

import io
import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from zoo.data.images.exif import parse_orientation, transpose_array, transpose_size
from zoo.data.images.limits import UnsupportedImageError, check_image_size, run_throttled
from zoo.data.images.rasters import DecodedImage, ImageInfo, Raster, get_pixel_type
from zoo.data.images.tiff_integrity import READ_BYTES, capture_log_errors, check_segment_tags, verify_segments

_GRAYSCALE = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# The tags that define the pixel encoding. Orientation (274) is omitted, because the caller applies it.
_PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320}
_PIXEL_TAGS |= {*range(322, 326), 332, 338, 339, 347, *range(512, 533)}
# Keeps tifffile from acting on these vendors' unvalidated metadata when it opens a file.
_NO_VENDOR_FORMATS = dict.fromkeys(("is_lsm", "is_ndpi", "is_scanimage"), False)
_MAX_TYPICAL_CHANNELS = 16
_ALPHA_GRID_SIDE = 64


def decode_tiff[T](file: IO[bytes], process: Callable[[DecodedImage], T]) -> T:
    """Decode the first image in `file`, and return `process(decoded)`."""
    with capture_log_errors(), TiffFile(file, name="image.tif", **_NO_VENDOR_FORMATS) as tiff:  # type: ignore[arg-type]
        if not tiff.pages or 0 in tiff.pages.first.shaped:
            raise UnsupportedImageError("it is a TIFF with no image in it, or is truncated")
        page = tiff.pages.first
        page_count, channels_last = _get_page_layout(tiff)
        pixel_count = page.imagedepth * page.imagelength * (page_count if channels_last else page.imagewidth)
        num_channels = page.imagewidth if channels_last else page_count * page.samplesperpixel
        check_image_size(pixel_count, num_channels)
        # A tile is decoded in full, even if it is larger than the image.
        check_image_size(page.tiledepth * page.tilelength * page.tilewidth, page.shaped[-1])
        needs_pillow = page_count == 1 and _needs_pillow(page)
        if not needs_pillow and (page.dtype is None or page.dtype.kind not in "uif"):
            raise UnsupportedImageError("its sample type is neither integer nor floating-point")
        is_stack, unused_pages = page_count > 1 and not channels_last, len(tiff.pages) - page_count

        def decode_and_process() -> T:
            check_segment_tags(tiff, page_count)
            if needs_pillow:
                decoded = _decode_with_pillow(file, page)
            else:
                with verify_segments(tiff, page_count):
                    decoded = _interpret_samples(page, _read_samples(tiff, page_count, channels_last))
            info = decoded.info._replace(is_stack=is_stack, unused_pages=unused_pages)
            return process(decoded._replace(info=info, icc_profile=None if is_stack else _read_icc_profile(page)))

        size = 4 * pixel_count if needs_pillow else pixel_count * num_channels * np.dtype(page.dtype).itemsize
        # An image stored as one compressed strip is in memory twice during decoding.
        return run_throttled(2 * size + tiff.filehandle.size, decode_and_process)


def _needs_pillow(page: TiffPage) -> bool:
    """Return whether `page` has a palette, fax or JPEG encoding, or a color space other than RGB."""
    if page.photometric not in (*_GRAYSCALE, PHOTOMETRIC.RGB):
        is_planar_cmyk = page.photometric == PHOTOMETRIC.SEPARATED and page.shaped[0] > 1
        return not is_planar_cmyk and page.photometric not in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
    if page.dtype not in (np.uint8, np.bool_) or page.samplesperpixel > _count_color_channels(page):
        return False
    return (
        page.bitspersample in (1, 2, 4)
        or page.photometric == PHOTOMETRIC.MINISWHITE
        or page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    )


def _count_color_channels(page: TiffPage) -> int:
    return {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.SEPARATED: 4}.get(page.photometric, 1)  # type: ignore[call-overload]


def _decode_with_pillow(file: IO[bytes], page: TiffPage) -> DecodedImage:
    image = TiffImagePlugin.TiffImageFile(_strip_metadata_tags(file, page))
    check_image_size(image.width * image.height, 1)
    image.load()
    orientation = _read_orientation(page)
    size = transpose_size(*image.size, orientation)
    num_channels = 1 if page.photometric in _GRAYSCALE else 3
    return DecodedImage(ImageInfo(*size, len(image.getbands()), 8, num_channels), image, orientation)


def _strip_metadata_tags(file: IO[bytes], page: TiffPage) -> IO[bytes]:
    """Return a copy of `file` with only the pixel tags of `page`. Pillow fails if any tag is corrupt."""
    file.seek(0)
    content, tiff_format = file.read(), page.parent.tiff
    offsets = sorted(tag.offset for tag in page.tags.values() if tag.code in _PIXEL_TAGS)
    copy = io.BytesIO(content)
    copy.seek(page.offset)
    copy.write(struct.pack(tiff_format.tagnoformat, len(offsets)))
    copy.writelines(content[offset : offset + tiff_format.tagsize] for offset in offsets)
    copy.write(bytes(tiff_format.offsetsize))  # No next page.
    copy.seek(0)
    return copy


def _read_samples(tiff: TiffFile, page_count: int, channels_last: bool) -> np.ndarray:
    """Read an array of shape (height, width, samples). Of a volume, only the first slice is read."""
    options: dict[str, Any] = {"maxworkers": 1, "buffersize": READ_BYTES}
    if page_count > 1:
        values = tiff.asarray(range(page_count), **options).reshape(page_count, *tiff.pages.first.shaped[2:4])
        return values if channels_last else np.moveaxis(values, 0, -1)
    values = tiff.pages.first.asarray(squeeze=False, **options)[:, 0]
    return values[0] if len(values) == 1 else np.moveaxis(values[..., 0], 0, -1)


def _interpret_samples(page: TiffPage, values: np.ndarray) -> DecodedImage:
    """Apply the orientation, photometric interpretation and alpha tags of `page` to `values`."""
    values = transpose_array(values, _read_orientation(page))
    height, width, stored_channels = values.shape
    color_count = _count_color_channels(page)
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8 * values.itemsize
    if bits < 8:
        values = np.linspace(0, 255, 2**bits).round().astype(np.uint8)[values]
    if page.photometric == PHOTOMETRIC.SEPARATED:
        cmyk = (values[..., :color_count] >> max(bits - 8, 0)).astype(np.uint8)
        image = Image.frombytes("CMYK", (width, height), cmyk.tobytes())
        return DecodedImage(ImageInfo(width, height, stored_channels, 8), image)
    extras = page.extrasamples[: page.samplesperpixel - color_count]
    if not extras and (color_count, stored_channels) == (3, 4):
        extras = (EXTRASAMPLE.UNASSALPHA,)  # Writers that omit the ExtraSamples tag mean straight alpha.
    alpha_indices = [index for index, sample_type in enumerate(extras, color_count) if sample_type]
    raster = Raster(values, has_extra_samples=color_count == 3 < stored_channels, no_data=_read_no_data_value(page))
    is_last = alpha_indices == [stored_channels - 1]
    if alpha_indices:
        raster = raster._replace(
            values=values[..., :-1] if is_last else np.delete(values, alpha_indices, axis=2),
            alpha=values[..., alpha_indices[0]],
            premultiplied=extras[alpha_indices[0] - color_count] == EXTRASAMPLE.ASSOCALPHA,
        )
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype == np.uint8:
            np.invert(raster.values, out=raster.values)
    num_channels, pixel_type = raster.values.shape[2], get_pixel_type(values.dtype)
    # tifffile reports MINISWHITE for a missing tag too.
    if page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE and pixel_type != "bytes":
        raster = raster._replace(white_is_zero=num_channels == 1)
    info = ImageInfo(width, height, stored_channels, bits, num_channels, pixel_type, color_count == 3 < num_channels)
    has_continuous_alpha = (
        is_last and num_channels == 3 and not raster.premultiplied and _is_continuous(values[..., -1])
    )
    return DecodedImage(info._replace(has_continuous_alpha=has_continuous_alpha), raster)


def _is_continuous(plane: np.ndarray) -> bool:
    """Return whether under a tenth of the positive values of `plane` are its maximum. A mask is mostly opaque."""
    row_step, column_step = (math.ceil(side / _ALPHA_GRID_SIDE) for side in plane.shape)
    grid = plane[::row_step, ::column_step]
    values = grid[grid > 0]
    return bool(10 * np.count_nonzero(values == values.max(initial=0)) < len(values))


def _read_icc_profile(page: TiffPage) -> bytes | None:
    with suppress(Exception):
        if isinstance(profile := page.tags.valueof("InterColorProfile"), bytes):
            return profile
    return None


def _read_orientation(page: TiffPage) -> int:
    with suppress(Exception):
        if (value := page.tags.valueof("Orientation")) is not None:
            return int(value) if value in range(1, 9) else 1
        if xmp := page.tags.valueof("XMP"):
            return parse_orientation({"xmp": xmp})
    return 1


def _read_no_data_value(page: TiffPage) -> float | None:
    with suppress(TypeError, ValueError):
        return float(page.tags.valueof("GDAL_NODATA"))
    return None


def _get_page_layout(tiff: TiffFile) -> tuple[int, bool]:
    """Return the first image's page count, and whether the pages are rows (channels last) rather than channels."""
    page = tiff.pages.first
    if len(tiff.pages) > 1 and page.samplesperpixel == 1 and page.bitspersample >= 8:
        with suppress(Exception):  # If the description is corrupt, use only the first page.
            count, channels_last = _parse_page_layout(tiff)
            same_shape = (tiff.pages.get(index).aspage().shaped == page.shaped for index in range(count))
            if count > 1 and all(same_shape):
                return count, channels_last
    return 1, False


def _parse_page_layout(tiff: TiffFile) -> tuple[int, bool]:
    """Read the page layout from the ImageJ, OME or tifffile description."""
    count = len(tiff.pages)
    if tiff.imagej_metadata:
        return int(tiff.imagej_metadata.get("channels", 1)), False
    if ome := tiff.ome_metadata:
        channels = int(re.findall(r'SizeC="(\d+)"', ome)[0])
        return channels if channels == count or 'DimensionOrder="XYC' in ome else 1, False
    if not tiff.shaped_metadata:
        return 1, False
    # tifffile saves an array with one page per index of its first axis, which may be channels, rows or neither.
    description = tiff.shaped_metadata[0]
    first, middle, last = (side for side in description["shape"] if side > 1)
    if axes := description.get("axes"):
        return first if "C" in axes or "S" in axes else 1, axes[-1] in "CS"
    if (first <= _MAX_TYPICAL_CHANNELS) != (last <= _MAX_TYPICAL_CHANNELS):
        return first, last <= _MAX_TYPICAL_CHANNELS
    return first, abs(math.log(first / middle)) < abs(math.log(last / middle))
