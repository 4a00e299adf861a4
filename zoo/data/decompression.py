"""Decompression of gzip, bzip2 and xz files, with a limit against decompression bombs."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zoo.utils.errors import ZooError

MAX_EXPANSION, EXPANSION_EXEMPT_BYTES = 100, 2**28
CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
"""By the first three bytes of the file."""


def check_expansion(name: object, stored_bytes: int, expanded_bytes: int) -> None:
    """Reject the archive `name` if it is a decompression bomb."""
    if expanded_bytes > max(EXPANSION_EXEMPT_BYTES, MAX_EXPANSION * stored_bytes):
        raise ZooError(f"{name} expands to over {MAX_EXPANSION} times its size. If you trust it, extract it.")


def decompress_file(source: Path, target: Path, name: object) -> bool:
    """Decompress `source`, called `name` in messages, to `target`. Return False if it is not compressed."""
    with source.open("rb") as file:
        if not (decompress := DECOMPRESSORS.get(file.read(3))):
            return False
    stored_bytes = source.stat().st_size
    with decompress(source) as stream, target.open("wb") as output:
        try:
            while block := stream.read(2**20):
                check_expansion(name, stored_bytes, output.tell() + len(block))
                output.write(block)
        except OSError as error:  # Without an errno, it is how gzip and bz2 report corrupt data.
            raise error if error.errno else tarfile.ReadError(error) from None
    return True
