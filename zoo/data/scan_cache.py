"""Reuse of a dataset's scan and near-duplicate search by the runs of one call: folds, baselines and comparisons."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain

from zoo.data.samples import Splits
from zoo.data.scan import ImageMetadata, ScannedImages, mark_duplicates, scan_images, scan_splits

_cache: ContextVar[ScannedImages | None] = ContextVar("scan_cache", default=None)
"""The images of the last scan that decoded them, or None outside `reuse_scans`."""


@contextmanager
def reuse_scans() -> Iterator[None]:
    """Make `scan_dataset` reuse its last result inside the outermost of these contexts, in the current thread."""
    cached = _cache.get()
    token = _cache.set([] if cached is None else cached)
    try:
        yield
    finally:
        _cache.reset(token)


def scan_dataset(splits: Splits, decode: bool, metadata: list[ImageMetadata] | None = None) -> dict[str, ScannedImages]:
    """Call `scan_splits` with these arguments, and mark the near-duplicates. All ranks must call this.

    A cached scan is reused only if every image has the same name, label and bytes. Nothing is decoded then.
    """
    if (cached := _cache.get()) is None or not decode:
        return mark_duplicates(scan_splits(splits, decode, metadata))
    samples = list(chain(*splits.values()))
    if [(sample.name, sample.label) for sample in samples] == [(sample.name, sample.label) for sample, _ in cached]:
        digests = [entry.digest for entry in scan_images(samples, decode=False)]
        if digests == [image.metadata.digest for image in cached]:
            return scan_splits(splits, decode, [image.metadata for image in cached])
    scanned = mark_duplicates(scan_splits(splits, decode, metadata))
    cached[:] = chain(*scanned.values())
    return scanned
