"""A cache of decoded images in one uint8 tensor on the training device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from zoo.data.samples import Sample, UnreadableImage
from zoo.data.shared_images import SharedImages
from zoo.utils import concurrency, hardware


class DecodedPixels(NamedTuple):
    """A decoded image that fits in a padded buffer.

    Attributes:
        pixels: uint8, (H, W, C).
        aspect: The image's width divided by its height, before it was resized to fit the buffer.
    """

    pixels: Tensor
    aspect: float = 1.0


class FetchedBatch(NamedTuple):
    """A batch as a worker sends it, with pixels only for the cache misses.

    Attributes:
        indices: The dataset index of each image.
        sizes: (N, 3): each image's height and width in its buffer, and its aspect ratio.
        positions: The batch positions of the cache misses.
        pixels: The padded buffers of the cache misses.
    """

    indices: Tensor
    sizes: Tensor
    positions: Tensor
    pixels: Tensor


def pad_images(images: Sequence[DecodedPixels], buffer_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Zero-pad `images` at the bottom and right. Return (N, *buffer_shape) pixels, and sizes as in `FetchedBatch`."""
    buffers = torch.zeros(len(images), *buffer_shape, dtype=torch.uint8)
    for buffer, (pixels, _) in zip(buffers, images, strict=True):
        buffer[: pixels.shape[0], : pixels.shape[1]] = pixels
    sizes = [(*pixels.shape[:2], aspect) for pixels, aspect in images]
    return buffers, torch.tensor(sizes, dtype=torch.float32).view(-1, 3)


class ImageCache:
    """Caches the first `capacity` samples on first use. The others are decoded on every use.

    Workers read the shared size table to detect cache hits, and decode the misses in `fetch_batch`.
    The training process holds the pixels, and completes each batch in `assemble_batch`.

    Args:
        samples: The dataset's samples.
        decode: Decodes one sample, or raises `UnreadableImage`.
        buffer_shape: The (H, W, C) shape that every image is padded to.
        max_bytes: The memory limit of the cached pixels.
        shared_images: A cache in host memory that the machine's ranks share, which replaces this one.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        decode: Callable[[Sample], DecodedPixels],
        buffer_shape: tuple[int, int, int],
        max_bytes: float,
        shared_images: SharedImages | None = None,
    ) -> None:
        self.samples, self.decode, self.buffer_shape = samples, decode, buffer_shape
        self.shared_images = shared_images
        self.capacity = 0 if shared_images else int(min(len(samples), max_bytes // torch.Size(buffer_shape).numel()))
        self._sizes = torch.zeros(self.capacity, 3)
        self._pixels: Tensor | None = None
        self._is_shared = False

    def share_memory(self, include_pixels: bool) -> None:
        """Share the cache with workers, before they start. With `include_pixels`, they can call `assemble_batch`."""
        self._sizes.share_memory_()
        if include_pixels:
            self._pixels = torch.empty(self.capacity, *self.buffer_shape, dtype=torch.uint8).share_memory_()
        self._is_shared = include_pixels

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({} if self._is_shared else {"_pixels": None})

    def fetch_batch(self, indices: Sequence[int]) -> tuple[FetchedBatch, dict[int, UnreadableImage]]:
        """Decode the cache misses among `indices`.

        Returns:
            The batch, and the errors by batch position. An unreadable image is blank and has size 0.
        """
        rows, sizes = torch.tensor(indices), torch.zeros(len(indices), 3)
        is_cacheable = (rows >= 0) & (rows < self.capacity)
        sizes[is_cacheable] = self._sizes[rows[is_cacheable]]
        # Any zero means a miss, because another process may have written only part of the row.
        misses = (sizes == 0).any(1).nonzero()[:, 0]
        results = self._load_images(rows[misses].tolist())
        errors = {i: x for i, x in zip(misses.tolist(), results, strict=True) if isinstance(x, UnreadableImage)}
        blank = DecodedPixels(torch.empty(0, 0, self.buffer_shape[2]))
        images = [result if isinstance(result, DecodedPixels) else blank for result in results]
        pixels, sizes[misses] = pad_images(images, self.buffer_shape)
        return FetchedBatch(rows, sizes, misses, pixels), errors

    def _load_images(self, indices: list[int]) -> list[DecodedPixels | UnreadableImage]:
        if get_worker_info():  # The worker processes already occupy the cores.
            return list(map(self._load_image, indices))
        return list(concurrency.map_in_threads(self._load_image, indices))

    def _load_image(self, index: int) -> DecodedPixels | UnreadableImage:
        if self.shared_images and (stored := self.shared_images.read_image(index)):
            return DecodedPixels(torch.from_numpy(stored[0]), stored[1])
        try:
            image = self.decode(self.samples[index])
        except UnreadableImage as error:
            return error
        if self.shared_images:
            self.shared_images.write_image(index, image.pixels.numpy(), image.aspect)
        return image

    def assemble_batch(self, fetched: FetchedBatch, device: torch.device) -> Tensor:
        """Cache the new images of `fetched` and return (N, *buffer_shape) pixels, without synchronizing `device`."""
        to_device = partial(hardware.move_to_device, device=device)
        indices, sizes, misses, decoded = fetched
        if self._pixels is None:
            self._pixels = torch.empty(self.capacity, *self.buffer_shape, dtype=torch.uint8, device=device)
        if not len(misses):
            return self._pixels.index_select(0, to_device(indices))
        decoded, rows = to_device(decoded), indices[misses]
        if len(cacheable := ((rows >= 0) & (rows < self.capacity) & (sizes[misses, 0] > 0)).nonzero()[:, 0]):
            self._pixels.index_copy_(0, to_device(rows[cacheable]), decoded.index_select(0, to_device(cacheable)))
            self._sizes[rows[cacheable]] = sizes[misses[cacheable]]
        if len(misses) == len(indices):
            return decoded
        batch = self._pixels.index_select(0, to_device(indices.clamp(0, self.capacity - 1)))
        return batch.index_copy_(0, to_device(misses), decoded)
