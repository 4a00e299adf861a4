"""Index the images of any source, without reading or requiring labels."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from zoo.data.samples import IGNORE_LABELS, Sample, SourceOptions
from zoo.data.sources import directories, huggingface, in_memory, table_files, webdataset
from zoo.data.sources.file_tree import open_tree
from zoo.data.sources.groups import NO_GROUPS, read_groups
from zoo.data.sources.keywords import has_image_suffix
from zoo.data.sources.shard_patterns import find_tar_files, is_url_or_pattern
from zoo.data.sources.table_samples import ResolvedTable
from zoo.utils.errors import ZooError

_OPTIONS = SourceOptions(label_column=IGNORE_LABELS, split_column="none")


def index_unlabeled(source: Any, image_root: str | None = None, group_column: str | None = None) -> list[Sample]:
    """Return a sample for each image of `source`, in all its splits, with the label None.

    Args:
        source: A source that `index_source` reads, a glob pattern, a batch of images, or a list or dict of these.
        image_root: The directory or archive in which to search for a table's images, if they are not beside it.
        group_column: The `group_column` of the labeled data, which is read if `source` has it too.

    Raises:
        ZooError: If `source` is missing or malformed, or has no image.
    """
    if not (samples := _list_samples(source, image_root, None if group_column == NO_GROUPS else group_column)):
        raise ZooError(f"unlabeled={source if _is_path(source) else type(source).__name__} has no images.")
    return samples


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _list_samples(source: Any, image_root: str | None, group_column: str | None) -> list[Sample]:
    if _is_path(source):
        is_remote = is_url_or_pattern(source) or str(source).startswith(huggingface.HUB_PREFIX)
        source = os.fspath(source) if is_remote else Path(source).expanduser()
    is_source_list = isinstance(source, list | tuple) and all(map(_is_path, source))
    if isinstance(source, Mapping) or (is_source_list and not all(has_image_suffix(str(x)) for x in source)):
        items = source.values() if isinstance(source, Mapping) else source
        return [sample for item in items for sample in _list_samples(item, image_root, group_column)]
    tables = _read_tables(source, image_root)
    if tables:
        rows = (row for table in tables for row in zip(table.names, table.origins, strict=True))
        samples = [Sample(name, None, origin) for name, origin in rows if name and origin]
    else:
        samples = _list_files(source) if isinstance(source, Path) else _list_items(source)
    groups = read_groups(samples, tables, group_column) if group_column and (tables or _is_path(source)) else {}
    return [sample._replace(group=groups.get(sample.name)) for sample in samples]


def _read_tables(source: Any, image_root: str | None) -> list[ResolvedTable]:
    """Return the tables of shards, a Hugging Face dataset, a table file or a DataFrame, and otherwise []."""
    if isinstance(source, Path) and not source.exists():
        return []
    if webdataset.can_read(source) or (isinstance(source, Path) and _has_only_shards(source)):
        return webdataset.read_tables(source, _OPTIONS)
    if huggingface.can_read(source):
        tables = huggingface.read_tables(source, _OPTIONS)
        return [replace(t, names=[f"{i} row {row}" for row in range(len(t.origins))]) for i, t in enumerate(tables)]
    if not (table_files.can_read(source) or hasattr(source, "iloc")):
        return []
    read_tables = table_files.read_tables if isinstance(source, Path) else in_memory.read_tables
    try:
        return read_tables(source, _OPTIONS)
    except ZooError:
        if image_root is None:
            raise
        return read_tables(source, replace(_OPTIONS, image_root=image_root))


def _has_only_shards(path: Path) -> bool:
    return path.is_dir() and bool(find_tar_files(path)) and not getattr(open_tree(path), "image_names", None)


def _list_files(path: Path) -> list[Sample]:
    if tree := open_tree(path):
        return [Sample(name, None, tree.get_origin(name)) for name in tree.image_names]
    paths = list(directories.expand_image_paths([path]))
    if not Path(paths[0]).exists():
        raise ZooError(f"unlabeled={path} is not a directory or a file, and matches no image.")
    return [Sample(name, None, str(Path(name).absolute())) for name in paths]


def _list_items(source: Any) -> list[Sample]:
    origins = in_memory.iter_origins([source] if isinstance(source, Image.Image | bytes) else source, "unlabeled")
    return [
        Sample(origin if isinstance(origin, str) else f"unlabeled item {row}", None, origin)
        for row, origin in enumerate(origins)
    ]
