"""Random access to the members of zip and tar archives, from any thread or process."""

import os
import posixpath
import re
import tarfile
import tempfile
import threading
import weakref
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, Self

from zoo.data.decompression import CORRUPTION_ERRORS, DECOMPRESSORS, check_expansion, decompress_file
from zoo.data.file_reading import open_regular_file
from zoo.utils.errors import ZooError

MAX_DEPTH = 64
MAX_MEMBER_BYTES = 2**30
MAX_HEADER_BYTES = 2**20
_ZIP_UTF8_FLAG = 1 << 11


class Archive(ABC):
    """A read-only, picklable archive. No member is ever extracted to a path derived from its name.

    Attributes:
        path: The archive file.
        members: The (offset, size) of each file, by name. In a zip, the offset is the member's index.
        broken_links: The links whose target is not a member.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.members: dict[str, tuple[int, int]] = {}
        self.broken_links: list[str] = []
        self._state_by_pid: dict[int, dict[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_state_by_pid": {}}

    def load_index(self) -> Self:
        """Fill `members` and return `self`. Raise `ZooError` if the archive is corrupt, unsafe or unsupported."""
        try:
            self._index_members()
        except (*CORRUPTION_ERRORS, OSError, NotImplementedError) as error:
            raise ZooError(f"Cannot read the archive {self.path}: {error}. Download it again.") from error
        return self

    def read_member(self, name: str, max_bytes: int | None = None) -> bytes:
        """Return the content of the member `name`, up to `max_bytes`. Raise `OSError` if it cannot be read."""
        if name not in self.members:
            raise FileNotFoundError(f"it is not in {self.path.name}")
        offset, size = self.members[name]
        return self.read_at(offset, size if max_bytes is None else min(size, max_bytes))

    def read_at(self, offset: int, size: int) -> bytes:
        """Return `size` bytes of the member at `offset`. Raise `OSError` if it is too large or corrupt."""
        if size > MAX_MEMBER_BYTES:
            raise OSError("it exceeds the limit of 1 GB for an archive member")
        try:
            return self._read_bytes(offset, size)
        except CORRUPTION_ERRORS as error:
            raise OSError(f"{self.path.name} is corrupt: {error}") from error

    @abstractmethod
    def _index_members(self) -> None: ...

    @abstractmethod
    def _read_bytes(self, offset: int, size: int) -> bytes: ...

    @contextmanager
    def _lock_state(self) -> Iterator[dict[str, Any]]:
        """Lock and yield this process's state. A fork shares file offsets, and may inherit a held lock."""
        state = self._state_by_pid.setdefault(os.getpid(), {"lock": threading.Lock()})
        with state["lock"]:
            yield state

    def _normalize_name(self, raw_name: str) -> str:
        name = posixpath.normpath(raw_name.replace("\\", "/"))
        if re.match(r"/|[A-Za-z]:/|\.\.(/|$)", name):
            raise ZooError(f"{self.path} has a member path outside the archive root, {raw_name!r}. Repack it.")
        if name.count("/") > MAX_DEPTH:
            raise ZooError(f"{self.path} nests directories over {MAX_DEPTH} levels deep. Repack it.")
        return name


class ZipArchive(Archive):
    """A zip file with UTF-8 member names, stored or compressed with Deflate."""

    @contextmanager
    def _lock_zip_file(self) -> Iterator[zipfile.ZipFile]:
        with self._lock_state() as state:
            if "zip" not in state:
                state["zip"] = zipfile.ZipFile(self.path)
            yield state["zip"]

    def _decode_name(self, member: zipfile.ZipInfo) -> str:
        """Decode a file's name as UTF-8, which macOS and Linux write without setting the UTF-8 flag.

        `metadata_encoding` would also apply to directory entries, which `shutil.make_archive` can write in cp437.
        """
        has_unicode_path_field = member.filename.encode() in member.extra
        if member.flag_bits & _ZIP_UTF8_FLAG or has_unicode_path_field:
            return member.filename
        try:
            return member.filename.encode("cp437").decode("utf-8")
        except UnicodeError as error:
            raise ZooError(f"{self.path} has file names that are not UTF-8. Extract it first.") from error

    def _index_members(self) -> None:
        with self._lock_zip_file() as archive:
            members = archive.infolist()
        check_expansion(self.path, self.path.stat().st_size, sum(member.file_size for member in members))
        for index, member in enumerate(members):
            # zipfile does not bound the decompressed size for any other method.
            if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ZooError(f"{self.path} is encrypted or uses compression other than Deflate. Extract it first.")
            if not member.filename.endswith(("/", "\\")):
                self.members[self._normalize_name(self._decode_name(member))] = index, member.file_size

    def _read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock_zip_file() as archive, archive.open(archive.infolist()[offset]) as file:
            return file.read(size)


class TarArchive(Archive):
    """A tar file. A compressed one cannot seek, so it is decompressed once into a temporary file."""

    size = 0
    """The decompressed size in bytes, once the archive is indexed."""
    _seekable_path: Path | None = None

    def _visit_member(self, member: tarfile.TarInfo, file: IO[bytes]) -> None:
        """A hook that is called for each regular file during indexing."""

    def _open_seekable(self) -> IO[bytes]:
        with self._lock_state():
            # An unpickled archive can outlive the temporary file of the original.
            if not (self._seekable_path and self._seekable_path.exists()):
                with open_regular_file(self.path) as file:
                    is_compressed = file.read(3) in DECOMPRESSORS
                self._seekable_path = self._decompress_to_temp_file() if is_compressed else self.path
        return open_regular_file(self._seekable_path)

    def _decompress_to_temp_file(self) -> Path:
        descriptor, path = tempfile.mkstemp(".tar", "zoo-")
        os.close(descriptor)
        remove = weakref.finalize(self, _remove_temp_file, Path(path), os.getpid())
        try:
            decompress_file(self.path, Path(path), self.path)
        except BaseException as error:
            remove()
            if not isinstance(error, OSError):
                raise
            raise ZooError(
                f"Cannot copy {self.path} to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory with enough free space, or extract the archive first."
            ) from error
        return Path(path)

    def _index_members(self) -> None:
        links, end = {}, 0
        with self._open_seekable() as file:
            for member in _iter_tar_members(file):
                name, end = self._normalize_name(member.name), member.offset_data + member.size
                if member.type == tarfile.GNUTYPE_SPARSE or member.sparse is not None:
                    raise ZooError(f"{self.path} has sparse files. Extract it first.")
                if member.isfile():
                    self._visit_member(member, file)
                    self.members[name] = member.offset_data, member.size
                elif member.islnk() or member.issym():
                    base = posixpath.dirname(name) if member.issym() else ""
                    links[name] = posixpath.normpath(posixpath.join(base, member.linkname))
            # tarfile treats a missing or corrupt header as the end of the archive.
            file.seek(end + -end % tarfile.BLOCKSIZE)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it is truncated or corrupt")
            self.size = file.seek(0, os.SEEK_END)
        for name, target in links.items():
            if target in self.members:
                self.members[name] = self.members[target]
            else:
                self.broken_links.append(name)
        check_expansion(self.path, self.size, sum(size for _, size in self.members.values()))

    def _read_bytes(self, offset: int, size: int) -> bytes:
        with self._open_seekable() as file:
            file.seek(offset)
            return file.read(size)


class _HeaderReader:
    """A view of `file` for tarfile, which reads an extended header into memory whatever size it declares.

    Attributes:
        remaining_bytes: The number of bytes that the headers of the current member may still take.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.remaining_bytes = MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.remaining_bytes:
            raise tarfile.ReadError(f"the headers of a member exceed the limit of {MAX_HEADER_BYTES:,} bytes")
        self.remaining_bytes -= size
        return self._file.read(size)


def _iter_tar_members(file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Yield the members of the uncompressed tar `file`. Raise `TarError` for a corrupt or oversized header."""
    reader: Any = _HeaderReader(file)
    try:
        with tarfile.open(fileobj=reader, mode="r:") as archive:
            for member in archive:
                yield member
                member.pax_headers = {}  # tarfile retains every member.
                reader.remaining_bytes = MAX_HEADER_BYTES
    except (ValueError, IndexError, RecursionError) as error:  # A corrupt sparse map, or a long chain of headers.
        raise tarfile.ReadError("an extended header is corrupt") from error


def list_tar_names(path: str, max_count: int) -> list[str]:
    """Return the first `max_count` member names of a tar file, or raise `OSError` or one of `CORRUPTION_ERRORS`."""
    with open_regular_file(path) as file:
        decompress = DECOMPRESSORS.get(file.read(3))
        file.seek(0)
        members = _iter_tar_members(decompress(file) if decompress else file)
        return [member.name for member in islice(members, max_count)]


def _remove_temp_file(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        path.unlink(missing_ok=True)


def open_archive(path: Path) -> Archive:
    """Open and index the zip or tar file at `path`."""
    return (ZipArchive if path.suffix.lower() == ".zip" else TarArchive)(path.absolute()).load_index()
