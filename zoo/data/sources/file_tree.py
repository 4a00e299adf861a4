"""A common interface to the files of a directory and of an archive."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

from zoo.data.file_reading import open_regular_file
from zoo.data.samples import Origin
from zoo.data.sources.archives import MAX_DEPTH, Archive, open_archive
from zoo.data.sources.keywords import ARCHIVE_SUFFIXES, has_image_suffix, is_ignored
from zoo.utils.console import track_progress
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.files import PathLike
from zoo.utils.overwrite_check import FIGURE_PATTERNS, REPORT_MARKER, find_generated_files


def walk_files(
    directory: PathLike, include: Callable[[str], bool] | None = None, ancestors: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Yield the file paths under `directory` in sorted order, skipping ignored files and the zoo's own outputs.

    Args:
        directory: The directory to walk recursively. Symbolic links are followed.
        include: A filter on the names of the top-level entries.
        ancestors: The resolved parent directories of a recursive call.

    Raises:
        ZooError: If directories are nested more than `MAX_DEPTH` levels deep.
    """
    resolved = Path(directory).resolve()
    if any(ancestor.is_relative_to(resolved) for ancestor in ancestors):  # A symbolic link cycle.
        return
    if len(ancestors) > MAX_DEPTH:
        raise ZooError(f"{directory} is nested over {MAX_DEPTH} levels deep. Move the images closer to the root.")
    with os.scandir(directory) as scanner:
        entries = {entry.name: entry for entry in scanner if not is_ignored(entry.name)}
    for name in filter(include, sorted(entries.keys() - find_generated_files(directory, entries))):
        if entries[name].is_dir():
            yield from walk_files(entries[name].path, None, (*ancestors, resolved))
        else:
            yield entries[name].path


def get_walk_order(name: str) -> str:
    """Return a sort key that puts the path `name` in the order of `walk_files`."""
    return name.replace("/", "\0")


class FileTree(ABC):
    """A read-only set of files, each named by its path relative to `root`, with forward slashes.

    Attributes:
        root: The location of the tree, which may be inside an archive.
        notes: Warnings about excluded files.
    """

    root: Path
    notes: tuple[str, ...] = ()

    @cached_property
    def file_names(self) -> list[str]:
        """The names in walk order, without ignored files. The tree is listed on first access."""
        return self._list_files()

    @cached_property
    def image_names(self) -> list[str]:
        """The `file_names` that have an image suffix."""
        return list(filter(has_image_suffix, self.file_names))

    @abstractmethod
    def _list_files(self) -> list[str]: ...

    @abstractmethod
    def has_file(self, name: str) -> bool:
        """Return whether the file `name` exists."""

    @abstractmethod
    def get_origin(self, name: str) -> Origin:
        """Return the path of the file `name`, or a picklable function that reads it."""

    @abstractmethod
    def read_file(self, name: str, max_bytes: int | None = None) -> bytes:
        """Return the content of the file `name`, up to `max_bytes`."""

    @abstractmethod
    def get_subtree(self, directory: str) -> "FileTree | None":
        """Return the tree at the relative path `directory`, or None if there is none."""


class DirectoryTree(FileTree):
    """The files under the directory `root`. `include` filters the top-level entries that are listed."""

    def __init__(self, root: Path, include: Callable[[str], bool] | None = None) -> None:
        self.root, self._include = root.absolute(), include

    def _list_files(self) -> list[str]:
        prefix_length = len(str(self.root / "x")) - 1
        paths = track_progress(walk_files(self.root, self._include), "Indexing")
        names = [path[prefix_length:].replace(os.sep, "/") for path in paths]
        # A special file with an image suffix stays, and is reported as an unreadable image.
        other_names = (name for name in names if not has_image_suffix(name) and not self.has_file(name))
        if special := {name for name in other_names if (self.root / name).exists()}:
            self.notes = (f"Excluded FIFOs, sockets and devices: {format_truncated_list(sorted(special))}.",)
        return [name for name in names if name not in special]

    def has_file(self, name: str) -> bool:
        return os.path.isfile(self.get_origin(name))  # noqa: PTH113 (name may not be a valid path)

    def get_origin(self, name: str) -> str:
        return os.path.join(self.root, name)  # noqa: PTH118 (pathlib is several times slower)

    def read_file(self, name: str, max_bytes: int | None = None) -> bytes:
        with open_regular_file(self.root / name) as file:
            return file.read(-1 if max_bytes is None else max_bytes)

    def get_subtree(self, directory: str) -> FileTree | None:
        return open_tree(self.root / directory)


class ArchiveTree(FileTree):
    """The members of `archive` under `prefix`, which is empty or ends with a slash."""

    def __init__(self, archive: Archive, prefix: str = "") -> None:
        self.root, self._archive, self._prefix = archive.path / prefix, archive, prefix
        if links := format_truncated_list(archive.broken_links):
            self.notes = (f"Excluded links to files outside the archive (extract it to follow them): {links}.",)

    def _list_files(self) -> list[str]:
        names = {name.removeprefix(self._prefix) for name in self._archive.members if name.startswith(self._prefix)}
        names = {name for name in names if not any(map(is_ignored, name.split("/")))}
        return sorted((name for name in names if not self._is_report_figure(name)), key=get_walk_order)

    def _is_report_figure(self, name: str) -> bool:
        directory, file = posixpath.split(name)
        reports = [posixpath.join(directory, key) for key, figure in FIGURE_PATTERNS.items() if figure.fullmatch(file)]
        return any(self.has_file(report) and REPORT_MARKER in self.read_file(report, 1024) for report in reports)

    def has_file(self, name: str) -> bool:
        return self._prefix + name in self._archive.members

    def get_origin(self, name: str) -> Origin:
        return partial(self._archive.read_member, self._prefix + name)

    def read_file(self, name: str, max_bytes: int | None = None) -> bytes:
        return self._archive.read_member(self._prefix + name, max_bytes)

    def get_subtree(self, directory: str) -> FileTree | None:
        subtree = ArchiveTree(self._archive, f"{self._prefix}{posixpath.normpath(directory)}/")
        return subtree if subtree.file_names else None


def is_archive(name: str) -> bool:
    """Return whether `name` has a zip or tar suffix."""
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def open_tree(path: Path) -> FileTree | None:
    """Open the directory or archive at `path`. Return None if it is neither."""
    if path.is_dir():
        return DirectoryTree(path)
    return ArchiveTree(open_archive(path)) if is_archive(path.name) and path.is_file() else None


def open_image_root(image_root: str, base: FileTree) -> FileTree:
    """Open `image_root` inside `base`, or else from the working directory. Raise `ZooError` if it is in neither."""
    path = Path(image_root).expanduser()
    tree = base.get_subtree(path.as_posix()) if path.parts[:1] not in ((), ("..",)) else None
    tree = tree or open_tree(path) or base.get_subtree(path.as_posix())
    if tree is None:
        raise ZooError(f"--image-root {image_root} is not a directory or archive in the dataset or working directory.")
    return tree
