"""Source reader for a table file that the user names, or for a mapping of split names to table files."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from zoo.data.samples import UNSPLIT, DatasetIndex, SourceOptions
from zoo.data.sources import annotation_files, columns, keywords, tables
from zoo.data.sources.file_tree import DirectoryTree, FileTree, open_image_root
from zoo.data.sources.keywords import get_stem, has_image_suffix, infer_split
from zoo.data.sources.path_resolver import PathResolver
from zoo.data.sources.table_parser import ImagePredicate, TableFile, is_table_file
from zoo.data.sources.table_samples import ResolvedTable, build_table_index, read_split_tables
from zoo.utils.errors import ZooError

_MAX_PARENT_LEVELS = 3
_SPLIT_LIST_WORDS = frozenset({"split", "splits", "partition"})


def can_read(source: Any) -> bool:
    """Return whether `source` is the path of a table file, or a mapping whose values all are."""
    paths = list(source.values()) if isinstance(source, Mapping) else [source]
    is_table = (isinstance(path, str | os.PathLike) and is_table_file(os.fspath(path)) for path in paths)
    return bool(paths) and all(is_table) and not (isinstance(source, Path) and source.is_dir())


def build_index(source: Any, options: SourceOptions) -> tuple[DatasetIndex, list[ResolvedTable]]:
    """Index the images that the tables list, sorted by name so that the row order does not affect training.

    Raises:
        ZooError: A table is not UTF-8, is malformed or ambiguous, lists no image, or is a model's output.
    """
    notes: list[str] = []
    if isinstance(source, Mapping):
        parts = _read_split_files(source, options, notes)
    else:
        parts, images = _read_file(source, options, notes)
    index = build_table_index(parts, options, notes)
    is_unsplit = list(index.splits) == [UNSPLIT] and not options.pools_splits
    has_lists = is_unsplit and isinstance(source, Path) and not infer_split(source.stem)
    index = annotation_files.apply_split_lists(index, _read_sibling_lists(source, images) if has_lists else [], False)
    for samples in index.splits.values():
        samples.sort(key=lambda sample: sample.name)
    return index, parts


def read_tables(source: Path, options: SourceOptions) -> list[ResolvedTable]:
    """Return the tables in the file `source`, one for each sheet."""
    return _read_file(source, options, [])[0]


def _read_file(
    path: Path, options: SourceOptions, notes: list[str], split: str = ""
) -> tuple[list[ResolvedTable], FileTree]:
    """Return the labeled tables in the file `path`, one for each sheet of a workbook, and the tree of their images."""
    if not path.is_file():
        raise ZooError(f"There is no file {path}.")
    file = TableFile(DirectoryTree(path.parent), path.name, str(path))
    for resolver, is_image in _iter_resolvers(path, file.preview, options):
        parsed = [(t, columns.select_path_column(t, options.path_column, is_image)) for t in file.parse(is_image)]
        if not (sheets := [(table, column) for table, column in parsed if column is not None]):
            continue
        if options.label_column is None and any(tables.is_model_output(table) for table, _ in sheets):
            raise ZooError(f"{path} holds a model's output, not labels. To use it anyway, pass --label-column.")
        if (option := options.label_column) is not None:
            sheets = [sheet for sheet in sheets if columns.find_columns(sheet[0], option)] or sheets
        splits = keywords.infer_splits(table.sheet for table, _ in sheets) if len(sheets) > 1 else {}
        parts = []
        for table, column in sheets:
            parts.append(part := tables.resolve_labeled_table(table, column, resolver, options, split or table.sheet))
            if part.split_column is None and not options.pools_splits:
                part.splits = [splits.get(table.sheet, UNSPLIT)] * len(part.splits)
        notes += resolver.tree.notes
        return parts, resolver.tree
    raise ZooError(
        f"{path} has no row with an image path (such as cats/1.jpg) or ID. If the images are elsewhere, "
        "set --image-root to their directory and --path-column to their column."
    )


def _read_split_files(paths: Mapping[Any, Any], options: SourceOptions, notes: list[str]) -> list[ResolvedTable]:
    """Read one table for each split. Sample names become relative to a common root, so that they are unique."""
    roots: list[tuple[ResolvedTable, Path]] = []

    def read_split(path: Any, split: str) -> ResolvedTable:
        (part, *other_sheets), images = _read_file(Path(path).expanduser(), options, notes, split)
        if other_sheets:
            raise ZooError(f"{path} has several sheets of images. Pass its path alone, or one table for each split.")
        roots.append((part, images.root))
        return part

    parts = read_split_tables(paths, read_split, notes)
    common_root = os.path.commonpath([root for _, root in roots])
    for part, root in roots:
        part.names = [name and (root.relative_to(common_root) / name).as_posix() for name in part.names]
    return parts


def _read_sibling_lists(path: Path, images: FileTree) -> list[ResolvedTable]:
    """Read the split lists beside the table `path`, such as test_list.txt or splits/val.txt."""

    def is_split_list(name: str) -> bool:
        stem = get_stem(name) if is_table_file(name) else ""
        has_split_name = infer_split(stem) or keywords.has_keyword(stem, _SPLIT_LIST_WORDS)
        return name != path.name and bool(has_split_name or name.lower() in _SPLIT_LIST_WORDS)

    siblings = DirectoryTree(path.parent, is_split_list)
    try:
        names = annotation_files.find_annotation_files(siblings)
        return list(annotation_files.iter_tables(siblings, images, names, SourceOptions()))
    except ZooError as error:
        raise ZooError(f"{error} To ignore the split lists beside {path.name}, pass --split-column none.") from error


def _iter_resolvers(file: Path, text: str, options: SourceOptions) -> Iterator[tuple[PathResolver, ImagePredicate]]:
    """Yield the strategies for finding the images of the table `file`, cheapest first."""
    tree = DirectoryTree(file.parent)
    resolver = PathResolver(open_image_root(options.image_root, tree) if options.image_root else tree)
    yield resolver, lambda cell: has_image_suffix(cell) and resolver.has_relative_path("", cell)
    yield resolver, partial(resolver.can_resolve, "")
    referenced = set(re.findall(r"([^\s,;|\"/\\]+)[/\\]", text))

    def is_image_directory(name: str) -> bool:
        return name in referenced or (keywords.is_generic(name) and not keywords.is_auxiliary(name))

    for parent in [] if options.image_root else tree.root.parents[:_MAX_PARENT_LEVELS]:
        # Siblings belong to the same dataset only if the table is in a directory such as annotations/ or meta/.
        search_siblings = parent == tree.root.parent and keywords.is_generic(tree.root.name)
        other = PathResolver(DirectoryTree(parent, is_image_directory if search_siblings else lambda _: False))
        yield other, partial(other.can_resolve, "")
    yield resolver, has_image_suffix
