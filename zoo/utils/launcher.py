"""Runs a function on new ranks, for a caller that cannot be run again as a script, such as a notebook.

The ranks are new interpreters. A forked rank would deadlock in its parent's OpenMP thread pool, and could not use
CUDA once its parent has.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FunctionType
from typing import IO, Any

from lightning.pytorch.plugins.environments import LightningEnvironment

from zoo.utils import cluster, hardware
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.utils.pickling import deserialize_object, serialize_object

_REQUEST_FILE, _RESULT_FILE, _ERROR_FILE = "request", "result", "error"
_POLL_SECONDS, _EXIT_TIMEOUT_SECONDS = 0.1, 10
_REMEDY = "set devices=1"


def can_rerun_script() -> bool:
    """Return whether the main module is a file that Lightning can run again for each rank."""
    is_interactive = hasattr(sys, "ps1") or sys.flags.interactive  # The same check as Lightning's.
    return not is_interactive and getattr(sys.modules["__main__"], "__file__", "<stdin>") != "<stdin>"


def run_on_new_ranks[T](function: Callable[[], T], rank_count: int, registrations: object, owner: object = None) -> T:
    """Call `function` in `rank_count` new processes, which have the environment variables that torchrun sets.

    Their output is copied to this process's. KeyboardInterrupt sends them SIGINT, and a second one kills them.

    Args:
        function: The function to call. It is pickled, with everything that it refers to.
        rank_count: The number of processes.
        registrations: Objects that are unpickled before `function`, for their side effects.
        owner: An object in `function`. Like classes and functions, it keeps its identity if the result refers to it.

    Returns:
        The result of rank zero.

    Raises:
        ZooError: `function` cannot be pickled, or a rank was killed. Other exceptions are the first that a rank raised.
    """
    references: dict[int, Any] = {}

    def record_reference(value: Any) -> None:
        if isinstance(value, type | FunctionType) or (value is owner and owner is not None):
            references[id(value)] = value

    # `references` is pickled last, when it is complete.
    request = serialize_object((registrations, function, log.level, references), record_reference, _REMEDY)
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name)).joinpath(_REQUEST_FILE).write_bytes(request)
        del request
        exit_codes = _run_processes(directory, rank_count)
        error_path = directory / _ERROR_FILE
        # A killed rank comes first, because it makes the other ranks raise connection errors.
        for rank, code in enumerate(exit_codes):
            if code and (code < 0 or not error_path.exists()):
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                raise ZooError(f"Rank {rank} {cause}. If memory ran out, lower batch_size or data.cache_mb.")
        if error_path.exists():
            raise deserialize_object(error_path.read_bytes(), references)
        return deserialize_object((directory / _RESULT_FILE).read_bytes(), references)


def _run_processes(directory: Path, rank_count: int) -> list[int | None]:
    """Run the ranks until all exit or one fails. Return their exit codes, with None for those that had to be killed."""
    environment = os.environ | {
        cluster.TORCHRUN_VARIABLE: directory.name,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(LightningEnvironment().main_port),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(rank_count)),
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path),
        "PYTHONIOENCODING": "utf-8",
    }
    command = [sys.executable, "-u", "-c", f"from {__name__} import run_rank; run_rank()", str(directory)]
    with ExitStack() as stack:
        paths = (directory / "stdout", directory / "stderr")
        stdout, stderr = (stack.enter_context(path.open("ab")) for path in paths)
        readers = [stack.enter_context(path.open(encoding="utf-8", errors="replace", newline="")) for path in paths]
        stack.callback(_copy_output, readers)
        processes = []
        for rank in range(rank_count):
            variables = environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            # In its own session, a rank does not also receive the signals that are sent to this process's group.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, env=variables, start_new_session=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        try:
            return _wait_for_processes(processes, directory, readers)
        except KeyboardInterrupt:
            for process in processes:
                process.stdin.close()  # type: ignore[union-attr]
            return _wait_for_processes(processes, directory, readers)


def _wait_for_processes(processes: list[Any], directory: Path, readers: list[Any]) -> list[int | None]:
    deadline = float("inf")
    while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if any(codes) or (directory / _ERROR_FILE).exists():  # The others may be blocked in a collective operation.
            deadline = min(deadline, time.monotonic() + _EXIT_TIMEOUT_SECONDS)
        _copy_output(readers)
        time.sleep(_POLL_SECONDS)
    return codes


def _copy_output(readers: Sequence[IO[str]]) -> None:
    for reader, stream in zip(readers, (sys.stdout, sys.stderr), strict=True):
        if text := reader.read():
            print(text, end="", file=stream, flush=True)


def run_rank() -> None:
    """Run the request in the directory that the command line names. This is the entry point of a rank."""
    directory, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    keys: dict[int, int] = {}
    references: dict[int, Any] = {}

    def serialize_outcome(value: Any) -> bytes:
        return serialize_object(value, lambda item: keys.get(id(item)), _REMEDY)

    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=_interrupt_on_eof, args=(os.dup(0),), daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _, function, log_level, references = deserialize_object((directory / _REQUEST_FILE).read_bytes(), {})
        keys = {id(value): key for key, value in references.items()}
        log.setLevel(log_level)
        hardware.reuse_freed_memory()
        result = function()
        if rank == 0:
            (directory / _RESULT_FILE).write_bytes(serialize_outcome(result))
    except BaseException as error:
        description = f"Raised on rank {rank}:\n{traceback.format_exc()}"
        if not isinstance(error, ZooError | SystemExit):
            error.add_note(description)
        try:
            deserialize_object(content := serialize_outcome(error), references)
        except Exception:  # Not every exception can be rebuilt from its `args`.
            content = serialize_outcome(RuntimeError(description))
        with suppress(OSError), (directory / _ERROR_FILE).open("xb") as file:  # Only the first error is the cause.
            file.write(content)
        sys.exit(1)


def _interrupt_on_eof(descriptor: int) -> None:
    """Raise SIGINT when the launching process closes the pipe `descriptor`, or dies."""
    os.read(descriptor, 1)
    signal.raise_signal(signal.SIGINT)
