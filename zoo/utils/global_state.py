"""Context managers that restore process-wide state: random generators, environment, loggers and torch flags."""

import logging
import os
import random
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from zoo.utils import concurrency, distributed


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the random number generators of Python, NumPy and torch on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Reading a GPU's state would initialize CUDA, after which a Trainer cannot fork.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserve_environment(**variables: str) -> Iterator[None]:
    """Set the environment `variables` inside the context, and restore the whole environment on exit.

    If the process joins a process group inside the context, only `variables` are restored: it stays in the group,
    and needs the variables that identify its rank.
    """
    original, was_single_process = dict(os.environ), distributed.get_world_size() == 1
    os.environ.update(variables)
    try:
        yield
    finally:
        has_joined_group = was_single_process and distributed.get_world_size() > 1
        for name in variables if has_joined_group else {*original, *os.environ}:
            if name not in original:
                os.environ.pop(name, None)
            elif os.environ.get(name) != original[name]:
                os.environ[name] = original[name]


@contextmanager
def suppress_logs(
    loggers: Iterable[str] = (), messages: Iterable[str] = (), level: int = logging.WARNING
) -> Iterator[None]:
    """Suppress the records of `loggers` below `level`, and warnings that match a pattern in `messages`."""
    with warnings.catch_warnings(), ExitStack() as stack:
        for message in messages:
            warnings.filterwarnings("ignore", message)
        for logger in map(logging.getLogger, loggers):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


@contextmanager
def divide_cores() -> Iterator[None]:
    """Limit torch's threads to this rank's share of the cores, once the body has started the process group.

    Lightning's launcher divides a rank's affinity by the device count, even if each rank has cores of its own.
    """
    thread_count, is_limit_set = torch.get_num_threads(), "OMP_NUM_THREADS" in os.environ
    yield
    concurrency.gather_affinities()
    if not is_limit_set:
        thread_count = min(thread_count, concurrency.count_cores())
        os.environ["OMP_NUM_THREADS"] = str(thread_count)  # Lightning then leaves the thread count alone.
        torch.set_num_threads(thread_count)


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore on exit all global state that a Trainer, a compiler or a lazy import is known to change."""
    thread_count, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        with preserve_rng_state(), preserve_environment(), warnings.catch_warnings():
            torch.set_num_threads(min(thread_count, concurrency.get_thread_limit()))  # torch ignores CPU quotas.
            yield
    finally:
        torch.set_num_threads(thread_count)
        torch.backends.cudnn.benchmark = benchmark
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
