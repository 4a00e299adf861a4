"""The dataset scan, which reads each image once to compute its digest, signature and metadata."""

import hashlib
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import batched, chain, islice
from typing import NamedTuple

import numpy as np
import torch

from zoo.data.image_signature import MIN_DECODED_SIDE, SIGNATURE_SIZE, Signatures, compute_signatures, make_thumbnail
from zoo.data.images import ImageInfo, decode_image
from zoo.data.near_duplicates import group_near_duplicates
from zoo.data.samples import Sample, Splits, UnreadableImage
from zoo.data.training_record import Keys, TrainingRecord, digests_to_keys
from zoo.utils import concurrency, distributed
from zoo.utils.console import track_progress

MIN_IMAGES_TO_FORK = 10_000
NO_SIGNATURE = bytes(SIGNATURE_SIZE)
_CHUNK_SIZE, _MAX_PIXELS_TO_FORK, _MAX_PROCESSES = 32, 128 * 128, 4
_worker_chunks: list[list[Sample]] = []
"""Set only in a forked worker, which inherits the samples so that no origin is pickled."""


class ImageMetadata(NamedTuple):
    """The result of scanning one image.

    Attributes:
        digest: The digest of the file's bytes, or 0 if they cannot be read.
        info: The image's size and pixel format, if it was decoded.
        unreadable: The error reason, if the image is unreadable.
        signature: The bytes of the image's perceptual signature. They are zeros if it was not decoded.
        duplicate_group: The ID that `mark_duplicates` gives to the image and all its near-duplicates.
        thumbnail: The bytes of a grayscale thumbnail, from decoding until `mark_duplicates` has used them.
    """

    digest: int
    info: ImageInfo | None = None
    unreadable: str | None = None
    signature: bytes = NO_SIGNATURE
    duplicate_group: int | None = None
    thumbnail: bytes = b""

    @property
    def group_digest(self) -> int:
        """The digest that represents the image and its near-duplicates: `duplicate_group`, or else its own."""
        return self.digest if self.duplicate_group is None else self.duplicate_group


class ScannedImage(NamedTuple):
    """A sample and its metadata."""

    sample: Sample
    metadata: ImageMetadata


ScannedImages = list[ScannedImage]


def get_image_keys(images: ScannedImages) -> Keys:
    """Return the 64-bit content key of each of `images`."""
    return digests_to_keys(image.metadata.digest for image in images)


def get_signatures(images: ScannedImages) -> Signatures:
    """Return the signature of each of `images`."""
    return np.frombuffer(b"".join(image.metadata.signature for image in images), np.int8).reshape(-1, SIGNATURE_SIZE)


def get_grouped_samples(images: ScannedImages) -> list[Sample]:
    """Return the samples of `images`. Each that has no `group` gets one that it shares with its near-duplicates."""
    return [sample._replace(group=sample.group or f"#{metadata.group_digest:x}") for sample, metadata in images]


def find_seen_images(images: ScannedImages, record: TrainingRecord) -> np.ndarray:
    """Return a boolean mask of the `images`, all from one split, that `record` has, or has a near-duplicate of."""
    return record.is_seen(get_image_keys(images), get_signatures(images))


def compute_digest(content: bytes) -> int:
    """Return the first 128 bits of the SHA-256 hash of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:16])


def scan_chunk(decode: bool, chunk: list[Sample]) -> list[ImageMetadata]:
    """Scan the samples of `chunk` in this thread. Without `decode`, compute only their digests."""
    metadata: list[ImageMetadata] = []
    thumbnails = {}
    for sample in chunk:
        digest = 0
        try:
            digest = compute_digest(content := sample.read_bytes())
            info = None
            if decode:
                info, thumbnails[len(metadata)] = decode_image(
                    content, lambda decoded: (decoded.info, make_thumbnail(decoded)), MIN_DECODED_SIDE
                )
            metadata.append(ImageMetadata(digest, info))
        except UnreadableImage as error:
            metadata.append(ImageMetadata(digest, unreadable=error.reason))
    for index, signature in zip(thumbnails, compute_signatures(list(thumbnails.values())), strict=True):
        thumbnail = thumbnails[index].convert("L").tobytes()
        metadata[index] = metadata[index]._replace(signature=signature.tobytes(), thumbnail=thumbnail)
    return metadata


def _init_worker(chunks: list[list[Sample]]) -> None:
    torch.set_num_threads(1)  # A Dataset may use torch, whose thread pool does not survive a fork.
    _worker_chunks[:] = chunks


def _scan_worker_chunk(index: int) -> list[ImageMetadata]:
    return scan_chunk(True, _worker_chunks[index])


def _should_fork(first_chunk: list[ImageMetadata], sample_count: int) -> bool:
    """Return whether to use processes. Decoding small images is bound by the GIL, so threads do not speed it up."""
    pixel_counts = [entry.info.width * entry.info.height for entry in first_chunk if entry.info]
    is_small = bool(pixel_counts) and max(pixel_counts) <= _MAX_PIXELS_TO_FORK
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    has_idle_cores = distributed.get_world_size() == 1 and concurrency.count_cores() > 1
    return can_fork and has_idle_cores and is_small and sample_count >= MIN_IMAGES_TO_FORK


@contextmanager
def _start_scan(samples: Sequence[Sample], decode: bool) -> Iterator[Iterator[list[ImageMetadata]]]:
    first = scan_chunk(decode, list(samples[:_CHUNK_SIZE]))
    chunks = map(list, batched(samples[_CHUNK_SIZE:], _CHUNK_SIZE))
    if not _should_fork(first, len(samples)):
        yield chain([first], concurrency.map_in_threads(partial(scan_chunk, decode), chunks))
        return
    remaining, context = list(chunks), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(min(concurrency.count_cores(), _MAX_PROCESSES), context, _init_worker, (remaining,))
    try:
        yield chain([first], pool.map(_scan_worker_chunk, range(len(remaining)), chunksize=16))
    finally:
        pool.shutdown(cancel_futures=True)


def scan_images(samples: Sequence[Sample], decode: bool = True) -> list[ImageMetadata]:
    """Return the metadata of `samples`, in order. Without `decode`, compute only their digests.

    This is a collective operation: all ranks must call it, and each scans one shard.
    """
    shard = samples[distributed.get_rank() :: distributed.get_world_size()]
    with _start_scan(shard, decode) as chunks:
        local_metadata = list(track_progress(chain.from_iterable(chunks), "Checking images", len(shard)))
    shards = distributed.all_gather_object(local_metadata)
    return [shards[index % len(shards)][index // len(shards)] for index in range(len(samples))]


def scan_splits(splits: Splits, decode: bool, metadata: list[ImageMetadata] | None = None) -> dict[str, ScannedImages]:
    """Pair each sample of `splits` with its `metadata`. The default comes from `scan_images`, a collective call."""
    samples = [sample for split in splits.values() for sample in split]
    images = map(ScannedImage, samples, metadata or scan_images(samples, decode))
    return {name: list(islice(images, len(split))) for name, split in splits.items()}


def mark_duplicates(scanned: dict[str, ScannedImages]) -> dict[str, ScannedImages]:
    """Set each readable image's `duplicate_group` and match radius, by a search across all splits of `scanned`.

    This is a collective operation if any image was decoded.
    """
    readable = [image for images in scanned.values() for image in images if not image.metadata.unreadable]
    samples, digests = [sample for sample, _ in readable], [metadata.digest for _, metadata in readable]
    thumbnails = [metadata.thumbnail for _, metadata in readable]
    results = zip(*group_near_duplicates(samples, digests, get_signatures(readable), thumbnails), strict=True)

    def mark_image(image: ScannedImage) -> ScannedImage:
        group_id, signature = next(results)
        metadata = image.metadata._replace(signature=signature.tobytes(), duplicate_group=group_id, thumbnail=b"")
        return ScannedImage(image.sample, metadata)

    return {
        split: [image if image.metadata.unreadable else mark_image(image) for image in images]
        for split, images in scanned.items()
    }
