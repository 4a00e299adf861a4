"""PyTorch datasets that are indexed by batch and produce uint8 tensors in two stages.

`__getitem__` does the CPU work, possibly in a worker. `finish_batch` does the rest, on the training device.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data.cache import DecodedPixels, ImageCache
from zoo.data.dataloader import PADDING, TrainingBatch
from zoo.data.preprocessing import Preprocessing
from zoo.data.samples import Sample, UnreadableImage
from zoo.data.shared_images import SharedImages
from zoo.data.transforms import Augmenter
from zoo.utils import concurrency
from zoo.utils.console import log
from zoo.utils.pickling import deserialize_object, serialize_object

Batch = tuple[Tensor, Tensor]


class _ImageDataset(Dataset):
    """Pickles the user's classes and functions by value, because a spawned worker does not run the user's script."""

    def __getstate__(self) -> tuple[bytes, dict[int, Tensor]]:
        tensors: dict[int, Tensor] = {}

        def extract_tensor(value: Any) -> int | None:  # The pickler of multiprocessing moves these to shared memory.
            return id(tensors.setdefault(id(value), value)) if type(value) is Tensor and value.is_leaf else None

        return serialize_object(vars(self), extract_tensor, "set data.workers=0"), tensors

    def __setstate__(self, state: tuple[bytes, dict[int, Tensor]]) -> None:
        vars(self).update(deserialize_object(*state))


class TrainingDataset(_ImageDataset):
    """Augmented `samples` and their `targets`, with up to `cache_bytes` of decoded images, or `shared_images`.

    An image that has become unreadable since the scan is replaced with another image of its batch.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        targets: Tensor,
        augmenter: Augmenter,
        cache_bytes: float,
        shared_images: SharedImages | None = None,
    ) -> None:
        self.targets, self.augmenter = targets, augmenter
        self.cache = ImageCache(samples, augmenter.decode_sample, augmenter.buffer_shape, cache_bytes, shared_images)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, batch: TrainingBatch) -> Any:
        indices = batch.indices
        fetched, errors = self.cache.fetch_batch(indices)
        while errors:
            for error in errors.values():
                log.warning("%s. The image is skipped.", error)
            if not (readable := [index for position, index in enumerate(indices) if position not in errors]):
                raise UnreadableImage("any image of a training batch", "the dataset may have been moved or deleted")
            indices = [readable[0] if position in errors else index for position, index in enumerate(indices)]
            fetched, errors = self.cache.fetch_batch(indices)
        targets, view_args = self.targets[indices], (fetched.sizes, batch.seeds, batch.shape)
        if self.augmenter.needs_pillow:
            pixels = self.cache.assemble_batch(fetched, torch.device("cpu"))
            return self.augmenter.augment_batch(pixels, *view_args), targets
        return (fetched, self.augmenter.sample_views(*view_args), batch.shape), targets

    def finish_batch(self, item: Any, device: torch.device) -> Batch:
        """Convert an `item` from `__getitem__` to (images, targets), augmenting on `device` unless Pillow did."""
        images, targets = item
        if not isinstance(images, Tensor):
            fetched, views, shape = images
            images = self.augmenter.warp_batch(self.cache.assemble_batch(fetched, device), views, shape)
        return images, targets

    def reuse_cache(self, other: "TrainingDataset | None") -> None:
        """Use the cache of `other` if it decodes the same samples in the same way."""
        if other and not self.augmenter.needs_pillow:
            key, other_key = ((x.cache.samples, x.cache.buffer_shape, x.augmenter.preprocessing) for x in (self, other))
            self.cache = other.cache if key == other_key else self.cache

    def load_center_crops(self, indices: list[int], shape: Sequence[int], device: torch.device) -> Tensor:
        """Load the images at `indices` without augmentation, as (N, C, *shape). Unreadable images are blank."""
        fetched, _ = self.cache.fetch_batch(indices)
        views = self.augmenter.get_center_views(fetched.sizes)
        return self.augmenter.warp_batch(self.cache.assemble_batch(fetched, device), views, shape)


def _preprocess_sample(preprocessing: Preprocessing, sample: Sample) -> DecodedPixels:
    return DecodedPixels(preprocessing.pixels(sample).permute(1, 2, 0))


class EvaluationDataset(_ImageDataset):
    """Resized and cropped images and their targets, without augmentation.

    Args:
        samples: The images.
        targets: One row per sample.
        preprocessing: The model's preprocessing.
        padding: The target of padding rows and unreadable images. With None, these raise `UnreadableImage`.
        cache_bytes: The memory limit of the image cache.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        targets: Tensor,
        preprocessing: Preprocessing,
        padding: float | None,
        cache_bytes: float = 0,
    ) -> None:
        self.targets, self.padding = targets, padding
        buffer_shape = (*preprocessing.shape, len(preprocessing.mean))
        self.cache = ImageCache(samples, partial(_preprocess_sample, preprocessing), buffer_shape, cache_bytes)
        self.unreadable: dict[int, str] = {}
        """The error reason for each sample index that this process failed to read."""

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, indices: list[int]) -> Any:
        (fetched, errors), targets = self.cache.fetch_batch(indices), self.targets[indices]
        for position, index in enumerate(indices):
            if index == PADDING or position in errors:
                if self.padding is None:
                    raise errors[position]
                if index != PADDING:
                    self.unreadable[index] = errors[position].reason
                targets[position] = self.padding
        return fetched, targets

    __getitems__ = __getitem__  # A loader with a `batch_size` calls this.

    def finish_batch(self, item: Any, device: torch.device) -> Batch:
        """Convert an `item` from `__getitem__` to (images on `device`, targets)."""
        fetched, targets = item
        return self.cache.assemble_batch(fetched, device).permute(0, 3, 1, 2), targets

    def iter_batches(self, batch_sampler: Iterable[list[int]], device: torch.device) -> Iterator[Batch]:
        """Yield the batches of `batch_sampler` on `device` without a DataLoader. Threads prefetch one batch."""
        items = concurrency.map_in_threads(self.__getitem__, batch_sampler, prefetch=1)
        return (self.finish_batch(item, device) for item in items)


class FeatureDataset(Dataset):
    """Replaces either image dataset with precomputed `features`. `padding` is the target of a padding batch."""

    def __init__(self, features: Tensor, targets: Tensor, padding: float | None = None) -> None:
        self.features, self.targets, self.padding = features, targets, padding

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, batch: TrainingBatch | list[int]) -> Batch:
        indices = batch.indices if isinstance(batch, TrainingBatch) else batch
        targets = self.targets[indices]
        if indices == [PADDING] and self.padding is not None:
            targets[:] = self.padding
        return self.features[indices], targets

    __getitems__ = __getitem__

    def finish_batch(self, item: Any, device: torch.device) -> Batch:
        """Return `item` as a (features, targets) tuple."""
        features, targets = item
        return features, targets
