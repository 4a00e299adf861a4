"""Reading of dataset files, without blocking on a special file or loading an oversized one."""

import errno
import os
import re
import stat
from typing import IO

from zoo.utils.files import PathLike

MAX_FILE_BYTES = 2_500_000_000
"""Enough for an uncompressed float32 image with the maximum number of values."""
# An allowlist, because some of Pillow's other plugins start external programs. Group names are plugin names.
_SIGNATURES = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG)|(?P<WebP>RIFF....WEBP)|(?P<Bmp>BM)|(?P<Gif>GIF8)"
    rb"|(?P<Tiff>II[*+]\0|MM\0[*+])|(?P<Ppm>P[1-6f]\s)|(?P<Avif>....ftypavi[fs])"
    rb"|(?P<Heif>....ftyp(?:hei[cxms]|hevc|mif1|msf1))",
    re.DOTALL,
)
HEADER_BYTES = 32
NOT_AN_IMAGE = "it is not an image in a supported format"
_MAX_UNCHECKED_BYTES = 2**26


def detect_image_format(header: bytes) -> str:
    """Return the name of Pillow's plugin for the first `HEADER_BYTES` of a file. Raise `OSError` if there is none."""
    if not (signature := _SIGNATURES.match(header)):
        raise OSError(NOT_AN_IMAGE)
    return str(signature.lastgroup)


def check_file_size(byte_count: int) -> None:
    """Raise `OSError` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise OSError(f"its size exceeds the limit of {MAX_FILE_BYTES:,} bytes")


def get_regular_file_size(path: PathLike) -> int:
    """Return the size of `path` in bytes. Raise `OSError` for a special file, which `open` or `read` may block on."""
    status = os.stat(path)  # noqa: PTH116 (twice as fast as pathlib)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is a FIFO, a socket or a device, not a regular file")
    return status.st_size


def open_regular_file(path: PathLike) -> IO[bytes]:
    """Open `path` for buffered binary reading. Raise `OSError` if it is not a regular file."""
    get_regular_file_size(path)
    return open(path, "rb")  # noqa: PTH123


def read_image_file(path: PathLike) -> bytes:
    """Return the content of the image file at `path`.

    Raises:
        OSError: It is not a regular file, exceeds `MAX_FILE_BYTES` or the memory, or is large and not an image.
    """
    check_file_size(byte_count := get_regular_file_size(path))
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        if byte_count > _MAX_UNCHECKED_BYTES:
            detect_image_format(file.read(HEADER_BYTES))
            file.seek(0)
        try:
            return file.read()
        except MemoryError:
            raise OSError(f"its {byte_count:,} bytes do not fit in memory") from None
