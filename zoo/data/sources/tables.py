"""Locate the images of a parsed table."""

import re

from zoo.data.samples import UNSPLIT, SourceOptions
from zoo.data.sources import columns, keywords
from zoo.data.sources.class_directories import LABEL_FROM_DIRECTORY, LABEL_FROM_PREFIX, select_prefix_parser
from zoo.data.sources.keywords import has_image_suffix
from zoo.data.sources.path_resolver import PathResolver, sample_cells
from zoo.data.sources.table_parser import Table
from zoo.data.sources.table_samples import ResolvedTable, read_splits_and_groups
from zoo.utils.errors import ZooError
from zoo.utils.overwrite_check import CSV_HEADER_PATTERN

_FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}$")


def is_model_output(table: Table) -> bool:
    """Return whether `table` holds the zoo's predictions or a training log, whose steps resemble image IDs."""
    is_log = table.source.endswith("metrics.csv") and "step" in table.column_names
    return is_log or re.match(CSV_HEADER_PATTERN, ",".join(table.column_names)) is not None


def resolve_table(
    table: Table, path_column: int, resolver: PathResolver, directory: str, options: SourceOptions, split: str
) -> ResolvedTable:
    """Locate each row's image and read the split and group columns. The label columns are left unselected.

    Args:
        table: The parsed table.
        path_column: The index of the image column.
        resolver: Searches the image tree.
        directory: The table's directory within that tree.
        options: The user's column options.
        split: The split that the file name indicates. It guides the search if there is no split column.

    Returns:
        The table with its images.

    Raises:
        ZooError: A path is empty, ambiguous or not an image's, or a split is invalid.
    """
    paths = table.columns[path_column]
    split_column, splits, group_column = read_splits_and_groups(table, path_column, options)
    search_splits = [split] * len(paths) if split_column is None else splits
    names = resolver.resolve_column(table, path_column, directory, search_splits)
    has_suffixes = any(map(has_image_suffix, sample_cells(paths)))
    for row, cell in enumerate(paths):
        if not cell:
            raise ZooError(f"{table.format_location(row)} has no path. Fill it in or remove the row.")
        if has_suffixes and not has_image_suffix(cell) and not resolver.tree.has_file(names[row] or cell):
            if not _FILE_SUFFIX.search(cell):
                raise ZooError(f"{table.format_location(row)}: {cell!r} is not the path of an image.")
            names[row] = None  # A file of another type, such as a CT volume.
    origins = [resolver.tree.get_origin(name) if name else "" for name in names]
    return ResolvedTable(table, path_column, split_column, splits, group_column, names, origins, [])


def resolve_labeled_table(
    table: Table, path_column: int, resolver: PathResolver, options: SourceOptions, split_name: str
) -> ResolvedTable:
    """Resolve a table that the user passed directly. Raise ZooError if it has no existing image or no labels.

    `split_name`, or else the table's file name, may indicate the split in which to search for the images.
    """
    split = keywords.infer_split(split_name) or keywords.infer_split(keywords.get_stem(table.source)) or UNSPLIT
    part = resolve_table(table, path_column, resolver, "", options, split)
    if not any(name and resolver.tree.has_file(name) for name in part.names):
        first_path = resolver.tree.root / table.columns[path_column][0]
        raise ZooError(
            f"None of the images in {table.source} exist; the first resolves to {first_path}. "
            "Set --image-root to their directory or archive, or --path-column to their column."
        )
    mode = options.label_column
    if mode in (LABEL_FROM_DIRECTORY, LABEL_FROM_PREFIX) and not columns.find_columns(table, mode):
        paths = [resolver.tree.root / (name or "") for name in part.names]
        get_label = select_prefix_parser([path.name for path in paths])
        labels = [path.parent.name if mode == LABEL_FROM_DIRECTORY else get_label(path.name) for path in paths]
        table.column_names.append(str(mode))
        table.columns.append(labels)
    part.select_labels(options)
    return part
