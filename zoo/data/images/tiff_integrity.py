"""Detection of missing and short TIFF segments (strips and tiles), which the decoders pad without raising."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, TiffFile, TiffFrame, TiffPage

from zoo.data.images.limits import UnsupportedImageError

READ_BYTES = 2**24
_TRUNCATED = "it is truncated: a strip or tile has missing data"
_JPEG_END_MARKER = b"\xff\xd9"
_FAX_END = 2 * "000000000001"
_FAX_SUFFIXES = (bytes(64), b"\xff" * 64, bytes(range(37, 256, 3)))
_captured_errors: ContextVar[list[logging.LogRecord] | None] = ContextVar("captured_errors", default=None)


def _filter_record(record: logging.LogRecord) -> bool:
    if (errors := _captured_errors.get()) is not None and record.levelno >= logging.ERROR:
        errors.append(record)
    return errors is None


# Installed once, because removing a filter races with other threads. It passes every record outside a capture.
tifffile.logger().addFilter(_filter_record)


@contextmanager
def capture_log_errors() -> Iterator[list[logging.LogRecord]]:
    """Suppress this thread's tifffile log, which names no file, and yield the list of its errors."""
    errors: list[logging.LogRecord] = []
    token = _captured_errors.set(errors)
    try:
        yield errors
    finally:
        _captured_errors.reset(token)


def check_segment_tags(tiff: TiffFile, page_count: int) -> None:
    """Raise `UnsupportedImageError` if the offsets and byte counts of the first `page_count` pages omit pixels."""
    first = tiff.pages.first
    if first.is_contiguous and page_count == 1:  # The byte count is unused, and a short read raises.
        return
    for page in map(tiff.pages.get, range(page_count)):
        # A segment with neither an offset nor a size is valid: GDAL omits empty tiles.
        segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))
        if len(segments) < math.prod(first.chunked) or any(bool(offset) != bool(size) for offset, size in segments):
            raise UnsupportedImageError(_TRUNCATED)
        if first.compression in (COMPRESSION.JPEG, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4):
            stored: Any = tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts, buffersize=READ_BYTES)
            is_complete = all(_is_complete_stream(first, data, index) for data, index in stored if data is not None)
        elif first.compression == COMPRESSION.NONE and not first.is_subsampled and isinstance(first.bitspersample, int):
            is_complete = len(segments) == 1 or _has_full_raw_segments(first, [size for _, size in segments])
        else:
            is_complete = True
        if not is_complete:
            raise UnsupportedImageError(_TRUNCATED)


def _is_complete_stream(page: TiffPage, data: bytes, index: int) -> bool:
    """Return whether the JPEG or fax segment `data` is complete. These codecs fill in missing rows themselves."""
    if page.compression == COMPRESSION.JPEG:
        return data.rfind(_JPEG_END_MARKER) >= 0
    if page.compression == COMPRESSION.CCITTFAX4 and f"{int.from_bytes(data[-4:]):032b}".rstrip("0").endswith(_FAX_END):
        return True
    # Without an end marker, a stream is complete if the bytes after it do not change its rows.
    first, *others = (np.asarray(page.decode(data + suffix, index)[0]) for suffix in _FAX_SUFFIXES)
    return all(np.array_equal(first, other) for other in others)


def _has_full_raw_segments(page: TiffPage, sizes: list[int]) -> bool:
    """Return whether each uncompressed segment has the bytes for its part of the image. Pillow ignores the counts."""
    *_, height, width, samples = page.shaped
    rows, columns = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
    expected_sizes = [
        min(rows, height - top) * math.ceil(min(columns, width - left) * samples * page.bitspersample / 8)
        for top in range(0, height, rows)
        for left in range(0, width, columns)
    ]
    return all(not size or size >= expected_sizes[index % len(expected_sizes)] for index, size in enumerate(sizes))


@contextmanager
def verify_segments(tiff: TiffFile, page_count: int) -> Iterator[None]:
    """Raise `UnsupportedImageError` on exit if tifffile padded a segment of the first `page_count` pages.

    tifffile logs an error when it pads, so the slow check runs only after one, or if its log is disabled.
    """
    with capture_log_errors() as errors:
        yield
        is_suspect = errors or not tifffile.logger().isEnabledFor(logging.ERROR)
        if is_suspect and any(_has_padded_segment(tiff.pages.get(index)) for index in range(page_count)):
            raise UnsupportedImageError(_TRUNCATED)


def _has_padded_segment(page: TiffPage | TiffFrame) -> bool:
    """Return whether any pixel of a stored segment depends on the fill value."""
    _, _, height, width, _ = (page.keyframe or page).shaped
    passes = (page.segments(maxworkers=1, buffersize=READ_BYTES, fillvalue=value) for value in (0, 1))
    for (first, (_, _, top, left, _), _), (second, _, _) in zip(*passes, strict=True):
        visible = np.s_[:, : height - top, : width - left]
        if first is not None and second is not None and first[visible].tobytes() != second[visible].tobytes():
            return True
    return False
