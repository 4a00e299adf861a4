"""The CPU cores that a process or rank may use, and an ordered `map` over a thread pool."""

import math
import os
import socket
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from itertools import chain, product
from pathlib import Path

from zoo.utils import distributed

CGROUP, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
"""The files of a CPU quota by controller directory, for cgroup v2 and v1."""
_local_affinities: list[set[int]] = []
"""The CPU affinity of each rank on this machine."""


def _get_affinity() -> set[int]:
    return set(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def gather_affinities() -> None:
    """Record the CPU affinities of this machine's ranks, among which `count_cores` divides. All ranks must call it."""
    gathered = distributed.all_gather_object((hostname := socket.gethostname(), _get_affinity()))
    _local_affinities[:] = [affinity for name, affinity in gathered if name == hostname]


def count_local_ranks() -> int:
    """Count the ranks on this machine, as of the last `gather_affinities`."""
    return max(min(len(_local_affinities), distributed.get_world_size()), 1)


def count_cores() -> int:
    """Count this process's share of the cores that its CPU affinity, cgroup quota and SLURM allocation allow.

    Each core is divided among the ranks whose affinity includes it, so a rank with cores of its own keeps them all.
    """
    rank_count = count_local_ranks()
    ranks_per_core = Counter(chain(*_local_affinities) if rank_count > 1 else ())
    limits = [int(sum(Fraction(1, ranks_per_core[core] or 1) for core in _get_affinity()))]
    limits += [quota // rank_count for quota in _iter_quotas()]
    # SLURM enforces its allocation only if the cluster has a task plugin.
    if node_cores := os.environ.get("SLURM_CPUS_ON_NODE"):
        limits.append(int(node_cores) // rank_count)
    if "SLURM_STEP_ID" in os.environ and (task_cores := os.environ.get("SLURM_CPUS_PER_TASK")):
        limits.append(int(task_cores))
    return max(min(limits), 1)


def _iter_quotas() -> Iterator[int]:
    """Yield the CPU quota, in whole cores, of this process's cgroups and of their ancestors."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    entries = (line.split(":", 2) for line in lines)
    groups = [
        Path(path.lstrip("/")) for _, controllers, path in entries if _QUOTA_FILES.keys() & controllers.split(",")
    ]
    ancestors = {Path(), *groups, *chain(*(group.parents for group in groups))}
    for group, (controller, names) in product(ancestors, _QUOTA_FILES.items()):
        with suppress(OSError, ValueError):  # The files belong to the other cgroup version, or the quota is "max".
            quota, period = map(int, " ".join((CGROUP / controller / group / n).read_text() for n in names).split())
            if quota > 0:
                yield math.ceil(quota / period)


def get_thread_limit() -> int:
    """Return the maximum number of torch threads: OMP_NUM_THREADS if it is set, and otherwise `count_cores`."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return (requested.isdecimal() and int(requested)) or count_cores()


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], prefetch: int = 64) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, computed in a thread pool.

    Args:
        function: It should release the GIL, as Pillow's decoders do.
        items: The inputs, which are consumed lazily.
        prefetch: The maximum number of results computed ahead of the consumer.
    """
    with ThreadPoolExecutor(min(count_cores(), 16)) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
