"""Reader for WebDataset shards (tar files), local or behind URLs.

Each shard is scanned once, for its labels and the offsets of its images. Images are then read by random access, from
the shard or its cached copy, so that shuffling, splitting and resuming work as for any other source.
"""

import json
import os
import posixpath
import re
import sys
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from zoo.data.decompression import CORRUPTION_ERRORS
from zoo.data.remote.disk_cache import CachedFile
from zoo.data.remote.transport import InaccessibleFile, get_public_url, is_url
from zoo.data.samples import DatasetIndex, SourceOptions
from zoo.data.sources.archives import TarArchive, list_tar_names
from zoo.data.sources.groups import has_group_name
from zoo.data.sources.keywords import has_image_suffix, infer_split, is_ignored
from zoo.data.sources.shard_patterns import (
    TAR_SUFFIX,
    find_tar_files,
    group_shards_by_split,
    is_url_or_pattern,
    list_sibling_paths,
)
from zoo.data.sources.table_parser import Table, format_cell
from zoo.data.sources.table_samples import ResolvedTable, build_table_index, read_split_tables, read_splits_and_groups
from zoo.utils import concurrency
from zoo.utils.console import track_progress
from zoo.utils.errors import ZooError, format_truncated_list

_CLASS_SUFFIXES = ("cls", "cls2", "class", "label")
_TEXT_SUFFIXES = (*_CLASS_SUFFIXES, "txt", "text", "index", "id", "target", "json")
_MAX_TEXT_BYTES, _MAX_CELL_LENGTH = 2**20, 1000
_MAX_PROBED_MEMBERS = 2000


class ShardSample(NamedTuple):
    """The members of a shard that share a key. Remote shards cache these as JSON arrays, in field order.

    Attributes:
        key: The members' path without suffixes.
        images: The (offset, size) of each image, by suffix.
        cells: The content of text members by suffix, and the values of JSON members by key.
    """

    key: str
    images: dict[str, tuple[int, int]]
    cells: dict[str, str]


class Shard(TarArchive):
    """A local shard. After `list_samples`, it keeps no open file and no content in memory."""

    is_remote = False

    def list_samples(self) -> list[ShardSample]:
        """Scan the shard and return its samples, sorted by name. Raise `ZooError` if it is malformed."""
        self._texts: dict[int, bytes] = {}
        self.load_index()
        members, self.members, texts, self._texts = self.members, {}, self._texts, {}
        names = sorted(name for name in members if not any(map(is_ignored, name.split("/"))))
        try:
            return [_parse_sample(key, group, texts) for key, group in _group_members(names, members).items()]
        except (ValueError, RecursionError) as error:
            raise ZooError(f"Cannot read the shard {self.path}: {error.args[0]}") from error

    def _visit_member(self, member: tarfile.TarInfo, file: IO[bytes]) -> None:
        if self._normalize_name(member.name) in self.members:
            raise ZooError(f"{self.path} has two files named {member.name}. Give each sample a unique key.")
        if _is_text_member(member.name) and member.size <= _MAX_TEXT_BYTES:
            file.seek(member.offset_data)
            self._texts[member.offset_data] = file.read(member.size)


class RemoteShard(Shard):
    """A shard at `url`, which is read from the disk cache."""

    is_remote = True
    _download: IO[bytes] | None = None

    def __init__(self, url: str) -> None:
        super().__init__(Path(posixpath.basename(get_public_url(url))))
        self.file = CachedFile(url)

    def list_samples(self) -> list[ShardSample]:
        """Return the samples. Only the first process to see this version of the shard downloads and scans it."""

        def scan_download(file: IO[bytes]) -> list[ShardSample]:
            self._download = file
            return Shard.list_samples(self)

        rows = self.file.parse_content(scan_download)
        self._download, self.size = None, self.file.size
        return [ShardSample(*values) for values in rows]

    def _open_seekable(self) -> IO[bytes]:
        return self._download or self.file.open_content()


class ShardMember(NamedTuple):
    """The `Origin` of an image in a shard: calling it returns `size` bytes from `offset`."""

    shard: Shard
    offset: int
    size: int

    def __call__(self) -> bytes:
        return self.shard.read_at(self.offset, self.size)


def can_read(source: Any) -> bool:
    """Return whether `source` is a shard, a directory of shards, a URL, a pattern, or a list or dict of these."""
    if isinstance(source, Mapping | list | tuple):
        return bool(source) and all(map(_is_shard_source, source.values() if isinstance(source, Mapping) else source))
    if isinstance(source, Path):
        paths = find_tar_files(source)
        return any(map(_is_shard, {*paths[:1], *paths[-1:]}))  # A test split may have no labels.
    return is_url_or_pattern(source)


def build_index(source: Any, options: SourceOptions) -> tuple[DatasetIndex, list[ResolvedTable]]:
    """Index the shards of `source`. Splits come from its dict keys, the shards' names or a field of the samples."""
    if options.image_root:
        raise ZooError("WebDataset shards contain their images. Omit --image-root.")
    splits, notes = group_shards_by_split(source, options), list[str]()
    tables = read_split_tables(splits, lambda shards, split: _read_split(shards, split, options, notes), notes)
    if len(splits) == 1 and tables[0].split_column is None and (split := infer_split(min(splits))):
        tables[0].splits = [split] * len(tables[0].splits)
    _apply_class_names(tables, source, [location for shards in splits.values() for location in shards.values()])
    index = build_table_index(tables, options, notes)
    layout = {key: value for key, value in index.layout.items() if key != "path_column"}
    return replace(index, layout={"shards": layout.pop("table")} | layout), tables


def read_tables(source: Any, options: SourceOptions) -> list[ResolvedTable]:
    """Return a table for each split of the shards in `source`, whatever its name."""
    return [_read_split(shards, "", options, []) for shards in group_shards_by_split(source, options).values()]


def _is_text_member(name: str) -> bool:
    """Return whether the member `name` could hold a label. Pickles and tensors are never opened."""
    return name.rpartition(".")[2].lower() in _TEXT_SUFFIXES


def _group_members(names: list[str], members: dict[str, tuple[int, int]]) -> dict[str, dict[str, tuple[int, int]]]:
    """Return the (offset, size) of the members `names`, by sample key and suffix.

    A key ends at the first dot of the file name, as in WebDataset. If nothing has that key and a plain suffix, the
    key of an image that has a text member with the same stem ends at the last dot: a.rf.1.jpg and a.rf.1.cls.
    """
    stems = {name: name.rpartition(".")[0] for name in names if "." in posixpath.basename(name)}
    labeled = {stem for name, stem in stems.items() if _is_text_member(name)}
    dotted_keys, all_stems = labeled & {stem for n, stem in stems.items() if has_image_suffix(n)}, set(stems.values())
    groups = defaultdict[str, dict[str, tuple[int, int]]](dict)
    for name, stem in stems.items():
        key = _get_sample_key(name)
        key = stem if stem in dotted_keys and key not in all_stems else key
        if (suffix := name[len(key) + 1 :].lower()) in groups[key]:
            raise ValueError(f"{name} differs from another member only in the case of its suffix")
        groups[key][suffix] = members[name]
    return groups


def _parse_sample(key: str, group: dict[str, tuple[int, int]], texts: dict[int, bytes]) -> ShardSample:
    """Build a sample from `group`, which maps suffixes to (offset, size), and the text members by offset."""
    sample = ShardSample(key, {}, {})
    for suffix, extent in group.items():
        if has_image_suffix(f".{suffix}"):
            sample.images[suffix] = extent
        elif extent[0] in texts:
            try:
                sample.cells.update(_parse_cells(suffix, texts[extent[0]].decode("utf-8-sig")))
            except ValueError as error:
                raise ValueError(f"{sample.key}.{suffix}: {error}") from error
    return sample


def _parse_cells(suffix: str, text: str) -> Iterator[tuple[str, str]]:
    value = json.loads(text) if suffix.endswith("json") else text.strip()
    for name, cell in value.items() if isinstance(value, dict) else [(suffix, value)]:
        if not isinstance(cell, dict) and len(cell := format_cell(cell)) <= _MAX_CELL_LENGTH:
            yield name, cell


def _is_shard_source(item: Any) -> bool:
    if not isinstance(item, str | os.PathLike):
        return isinstance(item, list | tuple) and can_read(item)
    return is_url_or_pattern(item) or bool(TAR_SUFFIX.search(str(item))) or can_read(Path(item).expanduser())


def _is_shard(path: str) -> bool:
    """Return whether an image in the tar file `path` has a label member with the same key.

    Ordinary archives also have text files next to images, so those count only if the file name is numbered.
    """
    try:
        names = list_tar_names(path, _MAX_PROBED_MEMBERS)
    except (*CORRUPTION_ERRORS, OSError):
        return False
    is_numbered = re.search(r"(^|[-_.])[0-9]+$|[0-9]{3}$", TAR_SUFFIX.sub("", Path(path).name))
    labels = [name for name in names if name.endswith(_CLASS_SUFFIXES) or (is_numbered and _is_text_member(name))]
    image_keys = {_get_sample_key(name) for name in names if has_image_suffix(name)}
    return not image_keys.isdisjoint(map(_get_sample_key, labels))


def _get_sample_key(name: str) -> str:
    directory, file = posixpath.split(name)
    return posixpath.join(directory, file.partition(".")[0])


def _scan_shard(location: str) -> tuple[Shard, list[ShardSample]]:
    shard = RemoteShard(location) if is_url(location) else Shard(Path(location).absolute())
    return shard, shard.list_samples()


def _select_image(sample: ShardSample, options: SourceOptions, shard_name: str) -> tuple[int, int] | None:
    if options.path_column is not None:
        return sample.images.get(str(options.path_column).lstrip(".").lower())
    if len(sample.images) > 1:
        suffixes = format_truncated_list(sample.images)
        raise ZooError(
            f"{shard_name}/{sample.key} has several images: {suffixes}. Select a suffix with --path-column. "
            "If they are separate samples, rename them, because a key ends at the first dot of a file name."
        )
    return next(iter(sample.images.values()), None)


def _read_split(shards: dict[str, str], split: str, options: SourceOptions, notes: list[str]) -> ResolvedTable:
    """Scan `shards`, which maps names to locations, into a table with one row per sample."""
    names, origins, missing_counts = list[str](), list[Any](), Counter[str]()
    cells: dict[str, list[str]] = {}
    scans = zip(shards, concurrency.map_in_threads(_scan_shard, shards.values(), prefetch=4), strict=True)
    for shard_name, (shard, samples) in track_progress(scans, "Indexing shards", len(shards)):
        for sample in samples:
            if (extent := _select_image(sample, options, shard_name)) is None:
                missing_counts[shard_name] += 1
                continue
            class_fields = [suffix for suffix in _CLASS_SUFFIXES if suffix in sample.cells][:1]
            fields = [*class_fields, *filter(has_group_name, sample.cells)]
            for field in fields if class_fields and options == SourceOptions() else sample.cells:
                column = cells.setdefault(field, [])
                column += [""] * (len(names) - len(column)) + [sys.intern(sample.cells[field])]
            names.append(f"{shard_name}/{sample.key}")
            origins.append(ShardMember(shard, *extent))
    if not names:
        raise ZooError(f"The shards {format_truncated_list(shards)} have no images, or none that match --path-column.")
    if missing_count := missing_counts.total():
        notes.append(f"Excluded {missing_count} samples with no image, in {format_truncated_list(missing_counts)}.")
    columns = [column + [""] * (len(names) - len(column)) for column in cells.values()]
    description = f"{len(shards)} shards from {min(shards)}" if len(shards) > 1 else min(shards)
    table = Table(description, ["key", *cells], [names, *columns], names, "sample")
    split_options = replace(options, split_column="none") if split else options
    resolved = ResolvedTable(table, 0, *read_splits_and_groups(table, 0, split_options), names, origins, [])
    if split and not cells:
        notes.append(f"The {split} split has no labels and is not evaluated.")
        return resolved
    default_column = next((suffix for suffix in _CLASS_SUFFIXES if suffix in cells), None)
    resolved.select_labels(replace(options, label_column=options.label_column or default_column))
    return resolved


def _read_class_names(source: Any, locations: list[str]) -> list[str]:
    """Return the lines of classnames.txt in the directory `source`, or beside the shards at `locations`."""
    for path in list_sibling_paths(source, locations, "classnames.txt"):
        try:
            if is_url(path):
                return CachedFile(path).parse_content(_parse_lines)
            if Path(path).is_file():
                with Path(path).open("rb") as file:
                    return _parse_lines(file)
        except InaccessibleFile:
            continue
        except UnicodeError as error:
            raise ZooError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return []


def _parse_lines(file: IO[bytes]) -> list[str]:
    return file.read().decode("utf-8-sig").strip().splitlines()


def _apply_class_names(tables: list[ResolvedTable], source: Any, locations: list[str]) -> None:
    """Replace class indices with the lines of classnames.txt, which CLIP Benchmark's datasets include."""
    columns = [(resolved.table, resolved.label_columns[0]) for resolved in tables if len(resolved.label_columns) == 1]
    used = {cell for table, column in columns for cell in table.columns[column]}
    names = _read_class_names(source, locations) if used and all(map(str.isdecimal, used)) else []
    name_by_index = {str(index): name.strip() for index, name in enumerate(names)}
    if names and used == name_by_index.keys() and len(set(name_by_index.values())) == len(names):
        for table, column in columns:
            table.columns[column] = [name_by_index[cell] for cell in table.columns[column]]
            table.classes[column] = list(name_by_index.values())
