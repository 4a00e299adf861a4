"""A disk cache of converted networks, keyed by a hash of the conversion's inputs, with LRU eviction."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from zoo.utils.files import get_cache_directory

_MAX_BYTES = 2 * 2**30
_SUBDIRECTORY = "conversions"
"""Eviction must not reach the shards and checkpoints in the same cache directory."""


def compute_key(description: object, tensors: Iterable[Tensor]) -> str:
    """Return a cache key that hashes `repr(description)` and the bytes of `tensors`."""
    digest = hashlib.sha256(repr(description).encode())
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]


def find_entry(name: str) -> Path | None:
    """Return the directory of cache entry `name`, or None if it is missing or corrupt."""
    directory = get_cache_directory() / _SUBDIRECTORY / name
    return directory if _is_valid(directory) else None


def ensure_entry(name: str, write_entry: Callable[[Path], None]) -> Path:
    """Return the directory of cache entry `name`. If it is missing or corrupt, `write_entry(directory)` creates it."""
    root = get_cache_directory() / _SUBDIRECTORY
    if not _is_valid(root / name):
        shutil.rmtree(root / name, ignore_errors=True)
        root.mkdir(parents=True, exist_ok=True)
        _evict_entries(root)
        with tempfile.TemporaryDirectory(dir=root) as temp_directory:
            (temp_entry := Path(temp_directory, name)).mkdir()
            write_entry(temp_entry)
            (temp_entry / _hash_directory(temp_entry)).touch()
            with suppress(OSError):  # Another process has created the entry.
                temp_entry.rename(root / name)
    os.utime(root / name)
    return root / name


def _hash_directory(directory: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(directory.glob("*.*")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _is_valid(directory: Path) -> bool:
    """Return whether `directory` holds the empty marker file whose name is the hash of its other files."""
    return (directory / _hash_directory(directory)).exists()


def _evict_entries(root: Path) -> None:
    """Delete the least recently used entries in `root` until the rest fit in `_MAX_BYTES`."""
    total_bytes = 0
    with suppress(FileNotFoundError):  # Another process is evicting concurrently.
        for directory in sorted(root.iterdir(), key=lambda path: -path.stat().st_mtime):
            total_bytes += sum(file.stat().st_size for file in directory.rglob("*"))
            if total_bytes > _MAX_BYTES:
                shutil.rmtree(directory, ignore_errors=True)
