"""The DataLoader, its distributed batch samplers, and its workers' start method.

A sampler's output depends only on the seed and the epoch, so resuming needs no stored RNG state.
"""

import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from zoo.data.remote.streaming import ShardStream

PADDING = -1
"""The sample index of a padding batch."""


class TrainingBatch(NamedTuple):
    """The sample indices of a batch, an augmentation seed for each, and the output height and width."""

    indices: list[int]
    seeds: list[int]
    shape: tuple[int, int]


class TrainingBatchSampler(DistributedSampler):
    """Divides each global batch into one micro-batch per rank and accumulation step.

    It subclasses `DistributedSampler` so that Lightning does not wrap it in another one. A dataset smaller than
    `batch_size` repeats samples until every micro-batch has the two that BatchNorm and Mixup need.

    Args:
        sample_count: The size of the dataset.
        batch_size: The global batch size.
        get_shape: Returns the image height and width for an epoch.
        seed: The seed of the sample order and of the augmentation seeds.
        sampling_weights: Weights for sampling with replacement, or None to shuffle.
        rank: The global rank of this process.
        world_size: The number of ranks.
        accumulation: The number of gradient accumulation steps.
    """

    def __init__(
        self,
        sample_count: int,
        batch_size: int,
        get_shape: Callable[[int], tuple[int, int]],
        seed: int,
        sampling_weights: np.ndarray | None,
        rank: int,
        world_size: int,
        accumulation: int,
    ) -> None:
        super().__init__(range(sample_count), world_size, rank, seed=seed)  # type: ignore[arg-type]
        self.sample_count, self.get_shape, self.sampling_weights = sample_count, get_shape, sampling_weights
        self.accumulation, self.part_count = accumulation, world_size * accumulation
        self.batch_size = min(batch_size, max(2 * math.ceil(sample_count / 2), 2 * self.part_count))
        self.epoch_steps: int | None = None
        """The number of steps in an epoch, if that is not one pass over the samples."""
        self.resume_position = (0, 0)
        """The epoch to resume, and the number of its batches to skip."""
        self.shard_stream: ShardStream | None = None
        """Reorders each epoch, if the samples are in remote shards that exceed the disk cache."""

    @property
    def steps(self) -> int:
        """The number of optimizer steps in an epoch."""
        return self.epoch_steps or max(self.sample_count // self.batch_size, 1)

    def __len__(self) -> int:
        return self.steps * self.accumulation

    def __iter__(self) -> Iterator[TrainingBatch]:
        rng, draw_count = np.random.default_rng((self.seed, self.epoch)), self.steps * self.batch_size
        if self.sampling_weights is not None:
            order = rng.choice(self.sample_count, draw_count, p=self.sampling_weights / self.sampling_weights.sum())
        elif self.epoch_steps:
            first_pass, offset = divmod(self.epoch * draw_count, self.sample_count)
            passes = range(first_pass, first_pass + math.ceil((offset + draw_count) / self.sample_count))
            shuffles = [np.random.default_rng((self.seed, index, 1)).permutation(self.sample_count) for index in passes]
            order = np.concatenate(shuffles)[offset : offset + draw_count]
        else:
            order = np.resize(rng.permutation(self.sample_count), draw_count)
        if self.shard_stream:
            order = self.shard_stream.sort_draws(order, rng)
        draws = np.stack((order, rng.integers(2**32, size=draw_count)))
        start = self.resume_position[1] if self.epoch == self.resume_position[0] else 0
        shape = self.get_shape(self.epoch)
        batches = (self._slice_batch(draws, batch_index, shape) for batch_index in range(start, len(self)))
        if self.shard_stream:
            remaining = order[start * self.batch_size // self.accumulation :]
            return self.shard_stream.prefetch_shards(batches, remaining, self.batch_size / self.accumulation)
        return batches

    def _slice_batch(self, draws: np.ndarray, batch_index: int, shape: tuple[int, int]) -> TrainingBatch:
        step, part = divmod(batch_index * self.num_replicas + self.rank, self.part_count)
        multiple = 1 if self.batch_size % 2 else 2  # Mixup needs micro-batches of even size.
        start, stop = (self.batch_size // multiple * i // self.part_count * multiple for i in (part, part + 1))
        offset = step * self.batch_size
        indices, seeds = draws[:, offset + start : offset + stop].tolist()
        return TrainingBatch(indices, seeds, shape)


class OverfitBatchSampler(TrainingBatchSampler, SequentialSampler):  # type: ignore[misc]
    """Yields the same batches in every epoch. Lightning's `overfit_batches` expects a `SequentialSampler`."""

    def set_epoch(self, epoch: int) -> None:
        pass


class EvaluationBatchSampler(DistributedSampler, SequentialSampler):  # type: ignore[misc]
    """Assigns whole batches to ranks in round-robin order, so that results do not depend on `world_size`.

    With `padded`, a rank that has no batch in the last round gets `[PADDING]`, so all ranks take equally many steps.
    """

    def __init__(self, sample_count: int, batch_size: int, rank: int, world_size: int, padded: bool = True) -> None:
        super().__init__(range(sample_count), world_size, rank, shuffle=False)  # type: ignore[arg-type]
        self.sample_count, self.batch_size = sample_count, batch_size
        stride = batch_size * world_size
        stop = math.ceil(sample_count / stride) * stride if padded else sample_count
        self.starts = range(rank * batch_size, stop, stride)

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[list[int]]:  # type: ignore[override]
        for start in self.starts:
            yield list(range(start, min(start + self.batch_size, self.sample_count))) or [PADDING]


class PredictionSampler(DistributedSampler):
    """Yields the indices of an unpadded `EvaluationBatchSampler` one at a time, for a loader to batch again.

    Lightning passes indices to a prediction writer only if the loader has a `batch_size`. A small dataset gets smaller
    batches, so that every rank that can have one does.
    """

    def __init__(self, sample_count: int, batch_size: int, rank: int, world_size: int) -> None:
        super().__init__(range(sample_count), world_size, rank, shuffle=False)  # type: ignore[arg-type]
        self.batch_size = min(batch_size, max(sample_count // world_size, 1))
        self.batches = EvaluationBatchSampler(sample_count, self.batch_size, rank, world_size, padded=False)

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self.batches for index in batch)


def count_unique_rows(loader: Any, batch_index: int, row_count: int, previous_row_count: int) -> int:
    """Count the leading rows of a batch that are not the repeated samples with which `DistributedSampler` pads a rank.

    Args:
        loader: Any iterable of batches, after Lightning has replaced its sampler.
        batch_index: The index of the batch on this rank.
        row_count: The size of the batch.
        previous_row_count: The total size of this rank's earlier batches.
    """
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
    # A subclass with another `__iter__` may partition the samples in any way.
    if getattr(type(sampler), "__iter__", None) not in (
        DistributedSampler.__iter__,
        DistributedSamplerWrapper.__iter__,
    ):
        return row_count
    unique_count = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    if unique_count >= len(sampler):
        return row_count
    if batch_sampler is None:  # Each sample is a whole batch.
        return row_count if batch_index < unique_count else 0
    return max(min(unique_count - previous_row_count, row_count), 0)


class Loader(DataLoader):
    """A DataLoader that calls its dataset's `finish_batch` on each item, in the main process.

    Its empty `state_dict` suppresses Lightning's warning about resuming mid-epoch: `ImageData` restores the position.

    Attributes:
        origin: The `ImageData` that built this loader, and the method that rebuilds it for another model.
        device: The device that `finish_batch` runs on.
    """

    origin: tuple[Any, Callable[[], DataLoader]]
    device = torch.device("cpu")

    def __iter__(self) -> Any:
        dataset: Any = self.dataset
        return (dataset.finish_batch(item, self.device) for item in self._start_iterator())

    def _start_iterator(self) -> Any:
        if not self.num_workers or get_start_method() == "fork":
            return super().__iter__()
        # A spawned worker runs the user's script again, unless `__main__` is an empty module when it starts.
        main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            return super().__iter__()
        finally:
            sys.modules["__main__"] = main_module

    def state_dict(self) -> dict[str, Any]:
        """Return an empty state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Ignore `state`."""


def get_start_method() -> str:
    """Return the multiprocessing start method for workers: Python's default, with "fork" instead of "forkserver".

    Forkserver workers import torch again, cannot receive lambdas, and outlive a killed run.
    """
    method = multiprocessing.get_start_method()
    return "fork" if method == "forkserver" else method
