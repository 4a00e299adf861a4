"""Read orders for remote shards that exceed the disk cache, where random access would download a shard per image."""

import math
import mmap
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from zoo.data.remote.disk_cache import DIRECTORY_VARIABLE, LIMIT_VARIABLE, get_cache_limit
from zoo.data.samples import Sample
from zoo.utils import distributed
from zoo.utils.console import log
from zoo.utils.errors import ZooError

_WINDOW_FRACTION, _PREFETCH_FRACTION = 0.5, 0.25
"""The shares of the cache for the shards being read and for the next ones. The rest is for workers that lag."""


def _index_shards(samples: Sequence[Sample]) -> tuple[list[Any], np.ndarray]:
    """Return the shards of `samples` and each sample's index among them. Other sources have no shards."""
    if not (samples and all(hasattr(sample.origin, "shard") for sample in samples)):
        return [], np.zeros(0, int)
    indices: dict[Any, int] = {}
    shard_indices = [indices.setdefault(sample.origin.shard, len(indices)) for sample in samples]  # type: ignore[union-attr]
    return list(indices), np.array(shard_indices)


def _count_remote_bytes(shards: list[Any]) -> int:
    return sum(shard.size for shard in shards if shard.is_remote)


def exceeds_cache(samples: Sequence[Sample]) -> bool:
    """Return whether the remote shards that hold `samples` do not fit in the cache together."""
    byte_count = _count_remote_bytes(_index_shards(samples)[0])
    return byte_count > 0 and byte_count > get_cache_limit()


def order_by_shard(samples: Sequence[Sample]) -> list[int]:
    """Return the indices of `samples`, grouped by shard if they exceed the cache, and otherwise in order."""
    if not exceeds_cache(samples):
        return list(range(len(samples)))
    return np.argsort(_index_shards(samples)[1], kind="stable").tolist()


def preload_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return `samples` in a form that this process can read in any order.

    If they exceed the cache, their images are copied shard by shard to a temporary file, which lasts as long as the
    result.
    """
    result = list(samples)
    if not exceeds_cache(samples):
        return result
    with tempfile.TemporaryFile() as file:
        file.write(b"\0")  # An empty file cannot be mapped.
        extents = {}
        for index in order_by_shard(samples):
            start = file.tell()
            extents[index] = slice(start, start + file.write(samples[index].read_bytes()))
        file.flush()
        content: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return [sample._replace(origin=partial(content.__getitem__, extents[i])) for i, sample in enumerate(result)]


def _is_sorted_by_class(samples: Sequence[Sample], shard_indices: np.ndarray) -> bool:
    """Return whether the shards have far fewer distinct labels than random samples of their mean size would."""
    labels, shard_count = [sample.label for sample in samples], shard_indices.max() + 1
    frequencies = np.array(list(Counter(labels).values())) / len(labels)
    expected_count = (1 - (1 - frequencies) ** (len(labels) / shard_count)).sum()
    return len(set(zip(shard_indices.tolist(), labels, strict=True))) / shard_count < 0.6 * expected_count


def resolve_stream_limit(samples: Sequence[Sample], saved_limit: int | None) -> int | None:
    """Return the cache size that determines the training order. For shards, all ranks must call this.

    Args:
        samples: The training split.
        saved_limit: The result when the run started, or None for a new run.

    Returns:
        The limit for `ShardStream`, 0 if the shards are shuffled globally, or None if there are no shards.

    Raises:
        ZooError: If the cache is too small to mix the classes, or to continue in the order of `saved_limit`.
    """
    shards, shard_indices = _index_shards(samples)
    if not shards:
        return None
    byte_count = _count_remote_bytes(shards)
    limit = min(distributed.all_gather_object(get_cache_limit())) if byte_count else 0
    if saved_limit is None:
        if byte_count <= limit:
            return 0
        if _is_sorted_by_class(samples, shard_indices):
            raise ZooError(
                f"The training shards are sorted by class and exceed {LIMIT_VARIABLE}={limit / 1e9:g}, so training "
                "would see only a few classes at a time and forget the others. Write the images to the shards in "
                f"random order, or set {LIMIT_VARIABLE}={math.ceil(byte_count / 1e9)}."
            )
        log.info("The training shards exceed %s=%g, so each epoch downloads them again.", LIMIT_VARIABLE, limit / 1e9)
        return limit
    if limit < (required := min(saved_limit or byte_count, byte_count)):
        raise ZooError(
            f"Cannot resume: the run's sample order needs a larger shard cache than {limit / 1e9:g} GB. Set "
            f"{LIMIT_VARIABLE}={required / 1e9:.9f} or more, and {DIRECTORY_VARIABLE} to a disk that has the space."
        )
    return saved_limit


class ShardStream:
    """Shuffles `samples` within a window that slides over their shards, for a cache of `limit` bytes.

    The shards are concatenated in random order. Each sample is drawn at a random distance after the start of its
    shard, up to the window's size. So shards enter and leave the window one at a time, and each does once per epoch.
    """

    def __init__(self, samples: Sequence[Sample], limit: int) -> None:
        self._shards, self._shard_indices = _index_shards(samples)
        self._sizes, self._limit = np.array([shard.size for shard in self._shards]), limit

    def sort_draws(self, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the sample indices `draws` of one epoch, in the order to read them."""
        permutation, starts = rng.permutation(len(self._shards)), np.zeros(len(self._shards))
        starts[permutation] = self._sizes[permutation].cumsum() - self._sizes[permutation]
        window = max(self._limit * _WINDOW_FRACTION - self._sizes.max(), 1)
        positions = starts[self._shard_indices[draws]] + window * rng.random(len(draws))
        return draws[np.argsort(positions, kind="stable")]

    def prefetch_shards[T](self, batches: Iterator[T], draws: np.ndarray, draws_per_batch: float) -> Iterator[T]:
        """Yield `batches`, which consume `draws`, while a thread downloads the shards that they need next."""
        indices, first_uses = np.unique(self._shard_indices[draws], return_index=True)
        indices, first_uses = indices[np.argsort(first_uses)], np.sort(first_uses)
        offsets, queued_count = np.r_[0, self._sizes[indices].cumsum()], 0
        with _start_prefetch_thread() as pending:
            for batch_count, batch in enumerate(batches, 1):
                used_count = np.searchsorted(first_uses, batch_count * draws_per_batch)
                stop = np.searchsorted(offsets, offsets[used_count] + self._limit * _PREFETCH_FRACTION, "right") - 1
                for index in indices[max(queued_count, used_count) : stop]:
                    pending.put(self._shards[index])
                queued_count = stop
                yield batch


@contextmanager
def _start_prefetch_thread() -> Iterator[SimpleQueue[Any]]:
    """Yield a queue of shards to download. The thread is a daemon, so that a download does not delay the exit."""
    pending, is_closed = SimpleQueue[Any](), threading.Event()

    def download_shards() -> None:
        while (shard := pending.get()) and not is_closed.is_set():
            if shard.is_remote:
                shard.file.prefetch_content()

    threading.Thread(target=download_shards, daemon=True).start()
    try:
        yield pending
    finally:
        is_closed.set()
        pending.put(None)
