"""Decoded images in memory that all the ranks and loader workers of a machine share."""

import ctypes
import math
import mmap
import os
import sys
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from zoo.utils import distributed

_MFD_CLOEXEC = 1
_HEADER_DTYPE = np.dtype((np.float32, 3))
"""An image's height, width and aspect ratio."""


class SharedImages:
    """A table of decoded images by sample index, in a Linux memfd that other processes open through /proc.

    Unlike a file in /dev/shm, it is not limited by a container's --shm-size, and a killed job leaves nothing behind.

    Args:
        path: The /proc path of the memfd.
        capacity: The number of rows. Later samples are not stored.
        buffer_shape: The maximum (H, W, C) of an image.
    """

    def __init__(self, path: str, capacity: int, buffer_shape: tuple[int, int, int]) -> None:
        self.capacity, self.buffer_shape = capacity, buffer_shape
        self._descriptor = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, capacity * (_HEADER_DTYPE.itemsize + math.prod(buffer_shape)))
        memory = mmap.mmap(self._descriptor, 0)
        self._headers = np.frombuffer(memory, _HEADER_DTYPE, capacity)
        self._pixels = np.frombuffer(memory, np.uint8, offset=self._headers.nbytes).reshape(capacity, *buffer_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedImages, (_get_proc_path(self._descriptor), self.capacity, self.buffer_shape)

    def read_image(self, index: int) -> tuple[np.ndarray, float] | None:
        """Return the (H, W, C) pixels and the aspect ratio of sample `index`, or None if it is not stored."""
        # Any zero means a miss, because another process may have written only part of the header.
        if index >= self.capacity or not all(header := self._headers[index].tolist()):
            return None
        height, width, aspect = header
        return self._pixels[index, : int(height), : int(width)], aspect

    def write_image(self, index: int, pixels: np.ndarray, aspect: float) -> None:
        """Store sample `index` if it is within `capacity`. Concurrent writers of a row write the same bytes."""
        if index < self.capacity:
            height, width, _ = pixels.shape
            self._pixels[index, :height, :width] = pixels
            self._headers[index] = height, width, aspect


def _get_proc_path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def create_shared_images(sample_count: int, buffer_shape: tuple[int, int, int], max_bytes: int) -> SharedImages | None:
    """Create one table for each machine. All ranks must call this.

    Args:
        sample_count: The size of the dataset.
        buffer_shape: The maximum (H, W, C) of an image.
        max_bytes: What each rank adds to its machine's memory limit.

    Returns:
        The table, or None if this rank has no other to share with, or the system is not Linux.
    """
    if distributed.get_world_size() == 1 or sys.platform != "linux":
        return None
    name = f"zoo-images-{uuid.uuid4().hex}"
    # A Python that was built against an old glibc has no `os.memfd_create`.
    with os.fdopen(ctypes.CDLL(None).memfd_create(name.encode(), _MFD_CLOEXEC)) as file:
        candidates, local_paths = distributed.all_gather_object((_get_proc_path(file.fileno()), name)), []
        for path, expected_name in candidates:
            # On another machine or in another container, the path is missing or is an unrelated file.
            with suppress(OSError):
                local_paths += [path] * (expected_name in str(Path(path).readlink()))
        capacity = min(sample_count, len(local_paths) * max_bytes // math.prod(buffer_shape))
        table = SharedImages(local_paths[0], capacity, buffer_shape) if capacity and len(local_paths) > 1 else None
        distributed.wait_for_ranks()  # Every rank must open the memfd before its creator closes this descriptor.
    return table
