"""EXIF orientation, and removal of metadata from image files whose metadata is corrupt."""

import re
from typing import Any

import numpy as np
from PIL import ExifTags, Image

PilInfo = dict[Any, Any]
"""Metadata in the format of `PIL.Image.Image.info`."""

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xdb-\xfe])(..)", re.DOTALL)
_JPEG_METADATA_MARKERS = {0xFE, *range(0xE0, 0xF0)}
_JPEG_COLOR_SPACE = re.compile(rb"(JFIF\0|Adobe).{7}", re.DOTALL)


def parse_orientation(metadata: PilInfo) -> int:
    """Return the orientation in the EXIF or XMP entries of `metadata`, as `get_orientation` does."""
    image = Image.Image()
    image.info = metadata
    return get_orientation(image)


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 to 8. It is 1 if the metadata is missing or corrupt."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # The EXIF parser can raise almost any exception type.
        return 1
    return int(orientation) if orientation in _TRANSPOSES else 1  # type: ignore[arg-type]


def transpose_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    """Return the (width, height) after `orientation` is applied."""
    return (height, width) if orientation > 4 else (width, height)


def transpose_image(image: Image.Image, orientation: int) -> Image.Image:
    """Apply `orientation` to `image`. For orientation 1, return `image` itself."""
    if orientation == 1:
        return image
    transposed = image.transpose(_TRANSPOSES[orientation])
    # Drop the orientation, or reading the result would transpose it again.
    transposed.info = {key: value for key, value in image.info.items() if key not in _ORIENTATION_KEYS}
    return transposed


def transpose_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of the (height, width, ...) array `values` with `orientation` applied."""
    if orientation > 4:
        values = values.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return values[::row_step, ::column_step]


def strip_metadata(content: bytes) -> tuple[bytes, PilInfo]:
    """Return the file `content` without metadata, and the removed EXIF and XMP data, which may hold the orientation."""
    if content.startswith(b"\x89PNG"):
        return _strip_png(content)
    if content.startswith(b"\xff\xd8"):
        return _strip_jpeg(content)
    if content[4:8] == b"ftyp":
        # AVIF and HEIC decoders skip an item of unknown type, and the orientation is stored outside the EXIF item.
        return content.replace(b"\0\0Exif", b"\0\0skip", 1), {}
    return content, {}


def _strip_png(content: bytes) -> tuple[bytes, PilInfo]:
    view, start, metadata = memoryview(content), 8, {}
    kept = [view[:start]]
    while (chunk_type := content[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(view[start : start + 4])
        if chunk_type in _PNG_PIXEL_CHUNKS:
            kept.append(view[start:end])
        elif chunk_type == b"eXIf":
            metadata["exif"] = content[start + 8 : end - 4]
        elif content.startswith(b"XML:com.adobe.xmp", start + 8):
            metadata["xmp"] = content[start + 8 : end - 4]
        start = end
    return b"".join(kept), metadata


def _strip_jpeg(content: bytes) -> tuple[bytes, PilInfo]:
    start, kept = 2, [content[:2]]
    metadata: PilInfo = {}
    while segment := _JPEG_SEGMENT.match(content, start):
        end = segment.start(2) + int.from_bytes(segment[2])
        body = content[segment.end() : end]
        if segment[1][0] not in _JPEG_METADATA_MARKERS or _JPEG_COLOR_SPACE.match(body):
            kept.append(content[start:end])
        elif body.startswith(b"Exif\0\0"):
            metadata.setdefault("exif", body)
        elif body.startswith(b"http://ns.adobe.com/xap/"):
            metadata["xmp"] = body
        start = end
    return b"".join([*kept, content[start:]]), metadata
