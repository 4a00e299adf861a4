"""Limits on image size, and on the number of large images that are decoded concurrently."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

MAX_PIXELS = 150_000_000
MAX_CHANNELS = 512
MAX_VALUES = 4 * MAX_PIXELS
TOO_MANY_PIXELS = f"it has more pixels than the limit of {MAX_PIXELS:,}"
# (peak bytes above which a decode uses the pool, threads in the pool)
_THREAD_LIMITS = ((384 * 2**20, 1), (96 * 2**20, 3))
# Keyed by process ID and threshold, because a forked child does not inherit its parent's threads.
_executors: dict[tuple[int, int], ThreadPoolExecutor] = {}


class UnsupportedImageError(Exception):
    """A file that cannot be used, so decoding is not retried. The message is the reason."""


def check_image_size(pixel_count: int, num_channels: int) -> None:
    """Raise `UnsupportedImageError` if `pixel_count`, `num_channels` or their product exceeds its limit."""
    if pixel_count > MAX_PIXELS:
        raise UnsupportedImageError(TOO_MANY_PIXELS)
    if num_channels > MAX_CHANNELS:
        raise UnsupportedImageError(f"it has {num_channels:,} channels, and the limit is {MAX_CHANNELS}")
    if pixel_count * num_channels > MAX_VALUES:
        raise UnsupportedImageError(f"its pixels times channels exceed the limit of {MAX_VALUES:,} values")


def run_throttled[T](peak_bytes: int, function: Callable[[], T]) -> T:
    """Return `function()`, limiting the number of concurrent calls with a large `peak_bytes`.

    Large calls run in small dedicated thread pools. A semaphore would not bound the memory, because the allocator keeps
    freed memory in the arena of the thread that freed it.
    """
    for min_bytes, thread_count in _THREAD_LIMITS:
        if peak_bytes > min_bytes:
            executor = _executors.setdefault((os.getpid(), min_bytes), ThreadPoolExecutor(thread_count))
            return executor.submit(function).result()
    return function()
