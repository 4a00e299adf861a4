"""Directory locks, and atomic updates of several files in a directory.

A writer stages its files in a subdirectory and commits by renaming it. The files are then moved to the parent.
If the process is killed during the move, readers check both locations and the next writer completes the move.
"""

import errno
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from zoo.utils.errors import ZooError

LOCK_FILE, _COMMIT_DIRECTORY, _REMOVAL_SUFFIX = ".zoo-lock", ".zoo-committed", ".removed"
LEASE_SECONDS = 30.0
_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # 524 is Linux's internal ENOTSUPP.


@contextmanager
def hold_lock(
    path: Path, blocking: bool = True, awaits_expiry: bool = False, poll_seconds: float = 0.05
) -> Iterator[None]:
    """Hold the exclusive lock `path`, which a killed process does not keep.

    A file system without `flock`, such as some Lustre and NFS mounts, gets a lease instead. Its holder renews it, and
    a process on any node takes it over after observing no renewal for `LEASE_SECONDS`.

    Args:
        path: The lock file.
        blocking: Whether to wait until the lock is free.
        awaits_expiry: Without `blocking`, whether to wait long enough for a killed holder's lease to expire.
        poll_seconds: The interval between attempts.

    Raises:
        filelock.Timeout: Another process holds the lock, and `blocking` is False.
    """
    lock: BaseFileLock = FileLock(path, blocking=blocking, fallback_to_soft=False, poll_interval=poll_seconds)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRNOS:
            raise
        timeout = -1 if blocking else 1.25 * LEASE_SECONDS if awaits_expiry else 0
        lock = SoftFileLease(f"{path}-lease", lease_duration=LEASE_SECONDS, timeout=timeout, poll_interval=poll_seconds)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_directory(directory: Path, is_new: bool = False) -> Iterator[None]:
    """Create `directory` and hold its exclusive write lock.

    Args:
        directory: The directory to lock. If this call creates it and it stays empty, it is removed on exit.
        is_new: Treat an existing directory as if this call had created it.

    Raises:
        ZooError: `directory` is a file, or another writer holds the lock.
    """
    if directory.is_file():
        raise ZooError(f"{directory} is a file, but a directory is required. Choose another path.")
    is_new = is_new or not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(directory / LOCK_FILE, blocking=False, awaits_expiry=True))
        except Timeout:
            raise ZooError(f"A run is writing to {directory}. Wait for it, or choose another directory.") from None
        try:
            finish_commit(directory)
            yield
        finally:
            with suppress(OSError):  # On Windows, releasing the lock removes it.
                (directory / LOCK_FILE).unlink()
            stack.close()
            if is_new:
                with suppress(OSError):  # Succeeds only if the directory is empty.
                    directory.rmdir()


def reset_directory(staging: Path) -> Path:
    """Recreate `staging` as an empty directory, and return it."""
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def commit_files(staging: Path, remove: Iterable[str] = ()) -> None:
    """Atomically delete the files named in `remove` from the parent of `staging`, and move the staged files there."""
    for name in remove:
        (staging / f"{name}{_REMOVAL_SUFFIX}").touch()
    staging.replace(staging.with_name(_COMMIT_DIRECTORY))
    finish_commit(staging.parent)


def finish_commit(directory: Path) -> None:
    """Apply the pending deletions and moves of a commit in `directory`, if there is one."""
    if not (committed := directory / _COMMIT_DIRECTORY).is_dir():
        return
    for marker in committed.glob(f"*{_REMOVAL_SUFFIX}"):
        (directory / marker.stem).unlink(missing_ok=True)
        marker.unlink()
    for file in sorted(committed.iterdir()):
        file.replace(directory / file.name)
    committed.rmdir()


def get_committed_path(directory: Path, name: str) -> Path:
    """Return the path of the last committed version of `name`. It does not exist if the commit deleted the file."""
    pending = directory / _COMMIT_DIRECTORY / name
    return pending if pending.exists() or pending.with_name(name + _REMOVAL_SUFFIX).exists() else directory / name
