"""Ranks and collective operations of a distributed run. All of them also work in a single process."""

import sys
from collections.abc import Callable
from typing import Any


def _get_distributed() -> Any:
    """Return `torch.distributed` if a process group is initialized. Never import it: `zoo list` runs without torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def get_rank() -> int:
    """Return this process's global rank, or 0 without a process group."""
    return dist.get_rank() if (dist := _get_distributed()) else 0


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group."""
    return dist.get_world_size() if (dist := _get_distributed()) else 1


def get_rank_shard[T](items: list[T]) -> list[T]:
    """Return this rank's contiguous part of `items`. The parts of all ranks, in rank order, make up `items`."""
    shard_size = -(-len(items) // get_world_size())
    return items[shard_size * get_rank() :][:shard_size]


def all_gather_object[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order. All ranks must call it."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    _get_distributed().all_gather_object(values, value)
    return values


def wait_for_ranks() -> None:
    """Block until all ranks have called this barrier."""
    all_gather_object(None)


def run_on_rank_zero[T](action: Callable[[], T]) -> T:
    """Call `action` on rank zero only, and return its result or raise its exception on every rank."""
    result = local_error = None
    try:
        result = action() if get_rank() == 0 else None
    except Exception as error:
        local_error = error
    root_result, root_error = all_gather_object((result, local_error))[0]
    if root_error:
        raise local_error or root_error
    return root_result  # type: ignore[return-value]
