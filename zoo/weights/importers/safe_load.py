"""Loading of checkpoint files without executing pickled code.

Every pickle goes through `torch.load(weights_only=True)`. A file from before PyTorch 1.6 is first repacked as a zip,
the only format that torch loads safely.
"""

import argparse
import io
import pickle
import pickletools
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from torch.serialization import MAGIC_NUMBER, StorageType

from zoo.data.sources.archives import open_archive
from zoo.utils.errors import ZooError, format_truncated_list

_LEGACY_SIGNATURE = pickle.dumps(MAGIC_NUMBER, 2)[2:]
_STORAGE_HEADER_BYTES = 8
_MAX_STUBS = 100
_PROTOCOL_4 = "a pickle of protocol 4 or later"
_UNSAFE_FORMATS = {"TorchScript": "a TorchScript program", "Unsupported operand 149": _PROTOCOL_4}
"""Format descriptions, by a substring of the error of `torch.load`. Opcode 149 is FRAME."""
_RESAVE_HINT = "If you trust it, load it yourself and save only its state_dict()."
_SAFE_GLOBALS_LOCK = threading.Lock()
"""torch's list of safe globals is process-wide, and a strict load must not see another thread's stubs."""


class _UnsafeFormatError(Exception):
    """A file format that the weights-only loader cannot read. The message describes the format."""


class _ObjectStub(list[Any]):
    """Replaces an unknown class or function. It accepts any arguments, state and items, and runs no code."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        """Discard `arguments`."""

    def __setstate__(self, state: Any) -> None:
        """Discard `state`."""


class _DictStub:
    """Constructs an `OrderedDict`, because the loader sets items only on built-in dictionary types."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _ListStub:
    """Constructs a `list`, because the loader of torch 2.11 appends only to built-in lists."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


def load_checkpoint(path: Path, mmap: bool = False) -> Any:
    """Load the checkpoint at `path`, memory-mapped if `mmap` is set.

    Raises:
        ZooError: The file is missing or corrupt, or holds anything but tensors and plain data.
    """
    with _translate_errors(path):
        return _load_weights_only(_repack_legacy_checkpoint(path), {}, mmap)


def load_with_stubs(path: Path) -> tuple[Any, list[str]]:
    """Load the checkpoint at `path`, replacing unknown classes and functions with inert stubs.

    Returns:
        The content, and the qualified names of the replaced classes and functions.

    Raises:
        ZooError: The file is missing or corrupt, or cannot be loaded safely even with stubs.
    """
    stubs: dict[str, type] = {}
    with _translate_errors(path):
        source = _repack_legacy_checkpoint(unzip_checkpoint(path))
        while True:
            try:
                # The loader reports one unknown name per attempt. With mmap, a retry reads no tensor data.
                return _load_weights_only(source, stubs, mmap=True), list(stubs)
            except Exception as error:
                name, base = _select_stub(error)
                was_tried = name in stubs and issubclass(stubs[name], (base, _DictStub, _ListStub))
                if not name or was_tried or len(stubs) > _MAX_STUBS:
                    raise
                stubs[name] = type(name, (base,), {"__module__": "builtins"})


def make_unsafe_pickle_error(path: Path, names: list[str]) -> ZooError:
    """Build the error for the file at `path` that cannot be loaded without calling the globals `names`."""
    return ZooError(f"Loading {path} would run code ({format_truncated_list(names)}). {_RESAVE_HINT}")


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Convert any exception to a `ZooError` that says why `path` cannot be loaded."""
    try:
        yield
    except ZooError:
        raise
    except Exception as error:  # A corrupt file can raise almost any exception type.
        if not path.is_file():
            raise ZooError(f"There is no file {path}.") from error
        if name := _select_stub(error)[0]:
            raise make_unsafe_pickle_error(path, [name]) from error
        description = next((text for marker, text in _UNSAFE_FORMATS.items() if marker in str(error)), None)
        if description or isinstance(error, _UnsafeFormatError):
            raise ZooError(f"{path} is {description or error}, which is unsafe to load. {_RESAVE_HINT}") from error
        raise ZooError(f"{path} is corrupt, or is not a PyTorch or safetensors file.") from error


def _load_weights_only(source: Path | io.BytesIO, stubs: dict[str, type], mmap: bool) -> Any:
    if isinstance(source, io.BytesIO):
        source.seek(0)
        mmap = False
    elif source.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(source)
    allowed = stubs | {"argparse.Namespace": argparse.Namespace}  # timm's train.py stores its arguments as one.
    with _SAFE_GLOBALS_LOCK, torch.serialization.safe_globals([(cls, name) for name, cls in allowed.items()]):
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


def _select_stub(error: Exception) -> tuple[str, type]:
    """Return the name of the global that the loader's `error` rejects (empty if none), and its stub's base class."""
    if match := re.search(r"Can only SETITEM.*<class '(\S+)'>", str(error)):
        return match[1], _DictStub
    if match := re.search(r"Can only (?:extend|append to) lists.*<class '(\S+)'>", str(error)):
        return match[1], _ListStub
    if match := re.search(r"GLOBAL (\S+)", str(error)):
        return match[1] if "." in match[1] else f"builtins.{match[1]}", _ObjectStub
    return "", _ObjectStub


def unzip_checkpoint(path: Path) -> Path | io.BytesIO:
    """Return the only file in the archive `path`, such as a .pth.zip. PyTorch's own zip format has several."""
    if path.suffix.lower() != ".zip":
        return path
    archive = open_archive(path)
    names = [name for name in archive.members if not name.startswith("__MACOSX/")]
    return io.BytesIO(archive.read_member(names[0])) if len(names) == 1 else path


def _repack_legacy_checkpoint(source: Path | io.BytesIO) -> Path | io.BytesIO:
    """Rewrite a checkpoint from before PyTorch 1.6 as an in-memory zip. Return `source` for any other file.

    The legacy format is five consecutive pickles followed by the storages. The pickles are parsed, never executed.
    """
    with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
        file_size = file.seek(0, io.SEEK_END)
        file.seek(0)
        header = file.read(2048)
        if b"sys_info\0" in header and header[257:262] == b"ustar":
            raise _UnsafeFormatError("in PyTorch's original tar format")
        if _LEGACY_SIGNATURE not in header[:32]:
            return source
        file.seek(0)
        for _ in ("signature", "protocol", "system"):
            _read_opcodes(file)
        content, sizes = _convert_legacy_pickle(file)
        keys = [value for _, value, _ in _read_opcodes(file) if isinstance(value, str)]
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("checkpoint/data.pkl", content)
            archive.writestr("checkpoint/version", "3\n")
            for key in keys:
                file.seek(_STORAGE_HEADER_BYTES, io.SEEK_CUR)
                if not 0 <= sizes[key] <= file_size - file.tell():
                    raise EOFError(key)
                archive.writestr(f"checkpoint/data/{key}", file.read(sizes.pop(key)))
    return buffer


def _read_opcodes(file: IO[bytes]) -> list[tuple[str, Any, Any]]:
    """Return (name, argument, file offset) for each opcode of the next pickle, with memo references resolved."""
    opcodes: list[tuple[str, Any, Any]] = []
    memo = {}
    for opcode, value, offset in pickletools.genops(file):
        if opcode.name in ("FRAME", "MEMOIZE"):
            raise _UnsafeFormatError(_PROTOCOL_4)
        if opcode.name.endswith("PUT"):
            memo[value] = opcodes[-1][1]
        else:
            opcodes.append((opcode.name, memo[value] if opcode.name.endswith("GET") else value, offset))
    return opcodes


def _convert_legacy_pickle(file: IO[bytes]) -> tuple[bytes, dict[str, int]]:
    """Return the next pickle with the zip format's storage references, and the size in bytes of each storage."""
    start, opcodes = file.tell(), _read_opcodes(file)
    length, sizes, view_offsets = file.tell() - start, {}, []
    for end in (index for index, (name, *_) in enumerate(opcodes) if name == "BINPERSID"):
        *fields, (view_opcode, _, offset), _ = opcodes[end - 7 : end]
        marker, storage_type, key, _device, count = (value for _, value, _ in fields)
        if (marker, view_opcode) != ("storage", "NONE"):
            raise _UnsafeFormatError("a pickled nn.Module or a checkpoint with storage views")
        sizes[key] = count * StorageType(storage_type.rpartition(" ")[2]).dtype.itemsize
        view_offsets.append(offset - start)
    file.seek(start)
    # The zip format's storage references have no view field, which takes one byte.
    return np.delete(np.frombuffer(file.read(length), np.uint8), view_offsets).tobytes(), sizes
