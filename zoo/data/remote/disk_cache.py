"""A size-limited cache of whole remote files on local disk, which all processes of a machine share.

    files/DIGEST          The decompressed content. Its modification time is the time of its last use.
    files/KEY-SIZE.partial, files/KEY-SIZE.unpacked    A download in progress.
    records/KEY.json      The file's digest, its size and what was parsed from it. It outlives the content.
    locks/KEY             Held during a download.

KEY is a hash of the file's URL, without credentials or query, and of its version.
"""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import Timeout

from zoo.data.decompression import CORRUPTION_ERRORS, decompress_file
from zoo.data.remote import transport
from zoo.utils import files
from zoo.utils.atomic_directory import hold_lock
from zoo.utils.errors import ZooError

DIRECTORY_VARIABLE, LIMIT_VARIABLE = "ZOO_SHARD_CACHE", "ZOO_SHARD_CACHE_GB"
DEFAULT_LIMIT_GB = 20
_FILE_NAME = re.compile(r"[0-9a-f]{64}(-[0-9]+\.(partial|unpacked))?")
_RECORD_VERSION = 1
"""Raise it when the output of a function passed to `CachedFile.parse_content` changes."""


def get_cache_limit() -> int:
    """Return the size limit of the cache in bytes."""
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 < (limit := float(text) * 1e9) < math.inf:
            return max(round(limit), 1)
    raise ZooError(f"{LIMIT_VARIABLE} must be a positive number of gigabytes, such as 100, not {text!r}.")


def _mark_used(path: Path) -> None:
    with suppress(OSError):  # The file was evicted, or belongs to another user.
        os.utime(path, ns=(time.time_ns(),) * 2)  # The file system's own clock is too coarse to order reads.


class CachedFile:
    """The file at `url`, which is downloaded whenever the cache lacks it. Call `parse_content` first.

    Every failure raises `ZooError`, which stops a run. An `OSError` would only mark an image as unreadable.

    Attributes:
        size: The decompressed size in bytes.
    """

    def __init__(self, url: str) -> None:
        self._url, self._info, self._limit = url, transport.fetch_info(url), get_cache_limit()
        identity = (_RECORD_VERSION, transport.get_public_url(url), self._info.size, self._info.version)
        self._key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        directory = os.environ.get(DIRECTORY_VARIABLE) or files.get_cache_directory() / "shards"
        self._root, self._digest, self.size = Path(directory).expanduser().absolute(), "", 0

    def parse_content(self, parse: Callable[[IO[bytes]], Any]) -> Any:
        """Return `parse(file)` after a JSON round trip. It is stored, and reused while the file keeps its version."""
        record = self._root / "records" / f"{self._key}.json"
        with self._lock_download():
            if not (self._info.version and record.exists()):
                with self._download() as file:
                    result = parse(file)
                files.write_atomic(record, json.dumps([self._digest, self.size, result]))
            self._digest, self.size, result = json.loads(record.read_bytes())
        return result

    def open_content(self) -> IO[bytes]:
        """Open the decompressed content, which is the same that `parse_content` saw."""
        if file := self._open_cached():
            return file
        with self._lock_download():
            return self._open_cached() or self._download()

    def prefetch_content(self) -> None:
        """Download the file unless it is cached or being downloaded. A failure is left for `open_content` to report."""
        with suppress(ZooError), self._lock_download(blocking=False):
            (self._open_cached() or self._download()).close()

    @contextmanager
    def _lock_download(self, blocking: bool = True) -> Iterator[None]:
        try:
            for name in ("files", "locks"):
                (self._root / name).mkdir(parents=True, exist_ok=True)
            with hold_lock(self._root / "locks" / self._key, blocking=blocking):
                yield
        except OSError as error:  # It includes the lock's `Timeout`.
            raise ZooError(
                f"Cannot write to the shard cache {self._root}: {error.strerror or error}. Set {DIRECTORY_VARIABLE} to "
                f"a writable directory with {self._limit / 1e9:g} GB free, or lower {LIMIT_VARIABLE}."
            ) from None

    def _open_cached(self) -> IO[bytes] | None:
        path = self._root / "files" / self._digest
        with suppress(OSError):
            if path.stat().st_size == self.size:
                _mark_used(path)
                return path.open("rb")
        return None

    def _download(self) -> IO[bytes]:
        """Download the file into the cache and open it. The caller holds the lock."""
        name, directory = transport.get_public_url(self._url), self._root / "files"
        partial = directory / f"{self._key}-{self.size or self._info.size or 0}.partial"
        unpacked = partial.with_suffix(".unpacked")
        try:
            partial.touch()
            self._evict_files()
            digest = transport.download_file(self._url, partial, self._info)
            if self._digest not in ("", digest):
                raise ZooError(f"{name} has changed since it was indexed. Restore it, or start a new run.")
            content = unpacked if decompress_file(partial, unpacked, name) else partial
            with content.open("r+b") as file:
                os.fsync(file.fileno())
            self._digest, self.size = digest, content.stat().st_size
            with self._lock_eviction():
                _mark_used(content)
                result = content.replace(directory / digest).open("rb")
        except CORRUPTION_ERRORS as error:
            raise ZooError(f"{name} is truncated or corrupt: {error}. Upload it again.") from None
        finally:
            partial.unlink(missing_ok=True)
            unpacked.unlink(missing_ok=True)
        self._evict_files(kept_count=2)
        return result

    def _lock_eviction(self) -> AbstractContextManager[None]:
        return hold_lock(self._root / "locks" / "eviction", poll_seconds=0.005)

    def _evict_files(self, kept_count: int = 1) -> None:
        """Delete abandoned downloads, and then the least recently used files until the cache is within its limit.

        The `kept_count` most recent files stay, since a batch at the end of one shard also reads from the next.
        """
        with self._lock_eviction():
            entries, excess = [], -self._limit
            for path in filter(lambda path: _FILE_NAME.fullmatch(path.name), (self._root / "files").iterdir()):
                with suppress(FileNotFoundError):
                    if not path.suffix:
                        entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
                        excess += status.st_size
                    elif self._is_downloading(path) and path.suffix == ".partial":
                        excess += int(path.stem.partition("-")[2])
            for _, size, path in sorted(entries)[:-kept_count]:
                if excess > 0:
                    with suppress(PermissionError):  # Windows cannot delete an open file.
                        path.unlink(missing_ok=True)
                        excess -= size

    def _is_downloading(self, path: Path) -> bool:
        """Return whether a process holds the lock of the temporary file `path`. If none does, delete the file."""
        if (key := path.stem.partition("-")[0]) == self._key:
            return True
        try:
            with hold_lock(self._root / "locks" / key, blocking=False):
                path.unlink()
        except Timeout:
            return True
        return False
