"""Reader for a directory or archive of images, labeled by its annotation files or by its class directories."""

import glob
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from zoo.data.samples import DatasetIndex, SourceOptions, Splits
from zoo.data.sources import annotation_files, class_directories, path_labels
from zoo.data.sources.class_directories import CLASS_DIRECTORY_HINT, ClassDirectoryReader
from zoo.data.sources.file_tree import FileTree, get_walk_order, is_archive, open_image_root, open_tree, walk_files
from zoo.data.sources.keywords import has_image_suffix, is_ignored
from zoo.data.sources.table_parser import is_table_file
from zoo.data.sources.table_samples import ResolvedTable
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.files import PathLike
from zoo.utils.overwrite_check import find_generated_files


def expand_image_paths(paths: Iterable[PathLike]) -> Iterator[str]:
    """Lazily expand `paths` (files, directories and glob patterns) to image paths, in order.

    A path that matches no image is yielded unchanged, so that the error from reading it shows that path.
    """
    for path in map(os.path.expanduser, paths):
        matches: Iterator[str]
        if Path(path).is_dir():
            matches = filter(has_image_suffix, walk_files(path))
        else:
            matches = iter([path]) if Path(path).exists() else _glob_images(path)
        yield next(matches, path)
        yield from matches


def _glob_images(pattern: str) -> Iterator[str]:
    @cache
    def list_generated_files(directory: Path) -> set[str]:
        return find_generated_files(directory, {path.name for path in directory.iterdir()})

    for match in sorted(glob.iglob(pattern, recursive=True)):  # noqa: PTH207
        path = Path(match)
        is_image = has_image_suffix(match) and "__MACOSX" not in path.parts
        if is_image and not is_ignored(path.name) and path.name not in list_generated_files(path.parent):
            yield match


def can_read(source: object) -> bool:
    """Return whether `source` is the path of a directory or an archive."""
    return isinstance(source, Path) and (source.is_dir() or is_archive(source.name))


def build_index(source: Path, options: SourceOptions) -> tuple[DatasetIndex, list[ResolvedTable]]:
    """Index the images in `source`. Labels come from its tables if they have any, and otherwise from the paths."""
    tree = open_tree(source)
    assert tree is not None
    images = open_image_root(options.image_root, tree) if options.image_root else tree
    _reject_unsupported_content(images)
    label_mode = str(options.label_column) if options.label_column in class_directories.LABEL_MODES else None
    candidates = [] if label_mode else annotation_files.find_annotation_files(tree)
    try:
        tables = list(annotation_files.iter_tables(tree, images, candidates, options))
    except ZooError as error:
        raise ZooError(f"{error} To ignore the tables, pass --label-column folder.") from error
    options = replace(options, label_column=None) if label_mode else options
    _reject_unused_options(tree, tables, options)

    reader, layout_error, directory_splits = ClassDirectoryReader(images, label_mode), None, Splits()
    try:
        directory_splits = reader.read_splits()
    except ZooError as error:
        layout_error = error
    classes = {sample.label for samples in directory_splits.values() for sample in samples}
    # A single directory of images gives no classes to compare a table's labels with.
    reference_splits = directory_splits if len(classes) > 1 else Splits()
    annotation_files.assign_label_columns(tables, reference_splits, options)
    split_lists = [table for table in tables if not table.label_columns]
    has_label_table = len(split_lists) < len(tables)
    parsed = {resolved.table.source.removesuffix(f" [{resolved.table.sheet}]") for resolved in tables}
    unparsed = annotation_files.find_unparsed_files(tree, [name for name in candidates if name not in parsed])
    archives = list(filter(is_archive, tree.file_names))
    if len(classes) == 1 and not label_mode and (unparsed or archives):
        layout_error = ZooError(
            f"{images.root} has only one class directory, {min(classes)}, so the dataset may be in "
            f"{format_truncated_list([*unparsed, *archives])}. Pass that file's path. {CLASS_DIRECTORY_HINT}"
        )
    if has_label_table:
        index = annotation_files.merge_tables(tables, reference_splits, options)
    elif layout_error or not directory_splits:
        cause = layout_error or f"{images.root} has no labeled images. Try another --label-column."
        searched = format_truncated_list([*parsed, *unparsed])
        raise ZooError(f"{cause} No labels were found in {searched}." if searched else str(cause))
    else:
        for name, preview in unparsed.items():
            if annotation_files.has_other_labels(name, preview, classes):
                raise ZooError(
                    f"{name} in {tree.root} has labels, but matches none of the images. Pass its path, "
                    f"with --image-root or --path-column. {annotation_files.DIRECTORY_LABELS_HINT}"
                )
        index = _build_directory_index(reader, directory_splits, options)
    index = annotation_files.apply_split_lists(index, split_lists, may_move=not has_label_table)
    if has_label_table:
        _record_unlabeled_images(images, index)
    if unparsed:
        index.notes.append(
            "Ignored files that are not tables of these images (pass a CSV file's path to use its labels or splits): "
            f"{format_truncated_list(unparsed)}."
        )
    if archives:
        index.notes.append(f"Ignored archives (pass one as the source to read it): {format_truncated_list(archives)}.")
    index.notes.extend(dict.fromkeys(tree.notes + images.notes))
    for samples in index.splits.values():  # Make the order independent of any table's row order.
        samples.sort(key=lambda sample: get_walk_order(sample.name))
    return index, tables


def _reject_unsupported_content(tree: FileTree) -> None:
    """Raise `ZooError` if `tree` is an extracted WebDataset shard or has no images."""
    label_stems = {name.removesuffix(".cls") for name in tree.file_names if name.endswith(".cls")}
    if not label_stems.isdisjoint(name.rpartition(".")[0] for name in tree.image_names):
        raise ZooError(
            f"{tree.root} stores each label in a .cls file, as WebDataset shards do. Pack it as a .tar file, "
            "or list the images and their labels in a CSV file."
        )
    if tree.image_names:
        return
    if archives := list(filter(is_archive, tree.file_names)):
        raise ZooError(
            f"{tree.root} has no images, only archives, which are not opened automatically: "
            f"{format_truncated_list(archives)}. Extract them, or pass one as the source or as a table's --image-root."
        )
    suffix_counts = Counter(posixpath.splitext(name)[1] or name for name in tree.file_names)
    suffixes = format_truncated_list(suffix for suffix, _ in suffix_counts.most_common(3))
    raise ZooError(
        f"{tree.root} has no class directories with images{f'; it has {suffixes} files' if suffixes else ''}. "
        "If the images are elsewhere, pass their directory as --image-root."
    )


def _reject_unused_options(tree: FileTree, tables: list[ResolvedTable], options: SourceOptions) -> None:
    unused = {} if tables else {"--label-column": options.label_column, "--path-column": options.path_column}
    if all(table.split_column is None for table in tables) and not options.pools_splits:
        unused["--split-column"] = options.split_column
    for flag, column in unused.items():
        if column is not None:
            raise ZooError(f"{tree.root} has no image table with a column '{column}'. Omit {flag}, or pass a table.")


def _build_directory_index(reader: ClassDirectoryReader, splits: Splits, options: SourceOptions) -> DatasetIndex:
    tree, notes = reader.tree, reader.notes
    if "train" not in splits and "train" in reader.unlabeled_splits.values():
        raise ZooError(
            f"The training images of {tree.root} have neither class directories nor a label table. "
            "Pass their table's path, or another split's directory."
        )
    if len({sample.label for samples in splits.values() for sample in samples}) == 1:
        notes.append("There is only one class, which is enough to evaluate but not to train. See --label-column.")
    if reader.unlabeled_splits:
        notes.append(f"Splits without labels are not evaluated: {format_truncated_list(reader.unlabeled_splits)}.")
    class_paths = {posixpath.dirname(sample.name) for samples in splits.values() for sample in samples}
    class_parents = set(map(posixpath.dirname, class_paths))
    others = [name for name in tree.file_names if not has_image_suffix(name) and not is_table_file(name)]
    if non_images := [name for name in others if "/" in name and "/".join(name.split("/")[:-2]) in class_parents]:
        notes.append(f"Excluded files without an image suffix: {format_truncated_list(non_images)}.")
    has_prefix_labels = reader.label_mode == class_directories.LABEL_FROM_PREFIX
    layout = {"labels": "file name prefixes" if has_prefix_labels else "directory names"}
    return path_labels.apply_task(DatasetIndex(splits, [], layout=layout, notes=notes), reader, options)


def _record_unlabeled_images(tree: FileTree, index: DatasetIndex) -> None:
    labeled = {sample.name for samples in index.splits.values() for sample in samples}
    if counts := Counter(posixpath.dirname(name) or "." for name in tree.image_names if name not in labeled):
        index.notes.append(f"Excluded {counts.total()} images that have no label, in: {format_truncated_list(counts)}.")
