"""Reader for Hugging Face datasets (from the Hub, from disk or in memory) and Parquet files."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from zoo.data.file_reading import read_image_file
from zoo.data.samples import DatasetIndex, SourceOptions
from zoo.data.sources import columns, keywords
from zoo.data.sources.archives import Archive, ZipArchive
from zoo.data.sources.table_parser import Table, format_cell
from zoo.data.sources.table_samples import ResolvedTable, build_table_index, read_split_tables, read_splits_and_groups
from zoo.utils.errors import ZooError, format_truncated_list, import_optional

HUB_PREFIX = "hf:"
_PARQUET_PATTERNS = ("data/*.parquet", "train*.parquet", "*/*-of-?????*.parquet")
_ZIP_URL = re.compile(r"zip://(?P<member>.*)::(?:file://)?(?P<archive>.*)")


def can_read(source: Any) -> bool:
    """Return whether `source` is a Hub name, a `datasets` object, a Parquet file or a dataset's directory."""
    if not isinstance(source, Path):
        splits = source.values() if isinstance(source, Mapping) else [source]
        return isinstance(source, str) or all(hasattr(split, "select_columns") for split in splits)
    if not source.is_dir():
        return source.suffix.lower() == ".parquet"
    return _is_saved_dataset(source) or any(any(source.glob(pattern)) for pattern in _PARQUET_PATTERNS)


def build_index(source: Any, options: SourceOptions) -> tuple[DatasetIndex, list[ResolvedTable]]:
    """Index the rows of `source`, reading only the columns that could hold labels or splits."""
    dataset, root, notes = _load_dataset(source), _get_image_root(source, options), list[str]()
    tables = read_split_tables(dataset, lambda data, split: _read_split(data, split, root, options, notes), notes)
    return build_table_index(tables, options, notes), tables


def read_tables(source: Any, options: SourceOptions) -> list[ResolvedTable]:
    """Return a table for each split of `source`, whatever its name."""
    dataset, root = _load_dataset(source), _get_image_root(source, options)
    splits = dataset.values() if isinstance(dataset, Mapping) else [dataset]
    return [_read_split(split, "", root, options, []) for split in splits]


def _get_image_root(source: Any, options: SourceOptions) -> Path:
    if options.image_root:
        return Path(options.image_root).expanduser().absolute()
    return Path(source).absolute().parent if isinstance(source, str | Path) else Path.cwd()


def _is_saved_dataset(directory: Path) -> bool:
    """Return whether `save_to_disk` wrote `directory`."""
    return any((directory / name).is_file() for name in ("dataset_dict.json", "state.json"))


def _load_dataset(source: Any) -> Any:
    datasets = import_optional("datasets", "datasets")
    if not isinstance(source, str | Path):
        return source
    try:
        if str(source).startswith(HUB_PREFIX):
            return datasets.load_dataset(str(source).removeprefix(HUB_PREFIX))
        if Path(source).is_file():
            return datasets.Dataset.from_parquet(str(source))
        if _is_saved_dataset(Path(source)):
            return datasets.load_from_disk(str(source))
        return datasets.load_dataset(str(source))
    except Exception as error:  # Arrow, the Hub client and datasets each raise their own exception types.
        raise ZooError(f"Cannot open the dataset {source}: {error.__cause__ or error}") from error


class _ImageColumn:
    """A one-column dataset of encoded images, or of image paths relative to `root`."""

    def __init__(self, column: Any, root: Path) -> None:
        self._column, self._root = column, root
        self._archives: dict[str, Archive] = {}

    def read_bytes(self, row: int) -> bytes:
        """Return the encoded image at the index `row`."""
        (cell,) = self._column[row].values()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if not isinstance(cell, str):
            return cell or b""
        if url := _ZIP_URL.fullmatch(cell):
            if url["archive"] not in self._archives:
                self._archives[url["archive"]] = ZipArchive(self._root / url["archive"]).load_index()
            return self._archives[url["archive"]].read_member(url["member"])
        return read_image_file(self._root / cell)


def _deduplicate_names(names: list[str]) -> list[str]:
    """Number repeated class names: a second "crane" becomes "crane2"."""
    counts, unique_names = Counter[str](), []
    for name in names:
        counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name}{counts[name]}")
    return unique_names


def _decode_label(value: Any, class_names: list[str]) -> Any:
    if isinstance(value, list):
        return [_decode_label(item, class_names) for item in value]
    return None if value is None or value < 0 else class_names[value]


def _build_table(dataset: Any, location: str, options: SourceOptions) -> Table:
    """Read the columns that could hold labels or splits. The other columns are left blank."""
    blank = [""] * len(dataset)
    table = Table(location, dataset.column_names, [], range(len(dataset)), "row")
    requested = [] if options.label_column is None else columns.find_columns(table, options.label_column)
    for column, name in enumerate(table.column_names):
        feature = dataset.features[name]
        element = getattr(feature, "feature", feature)
        is_value = type(element).__name__ == "Value" and "binary" not in element.dtype
        if class_names := getattr(element, "names", None):
            table.classes[column] = class_names = _deduplicate_names(class_names)
            table.columns.append([format_cell(_decode_label(value, class_names)) for value in dataset[name][:]])
        elif is_value and (element is feature or column in requested or columns.has_label_name(table, column)):
            table.columns.append(list(map(format_cell, dataset[name][:])))
        else:
            table.columns.append(blank)
    return table


def _select_image_column(dataset: Any, table: Table, options: SourceOptions) -> int:
    if options.path_column is not None:
        return columns.require_columns(table, options.path_column, "--path-column")[0]
    image_feature = import_optional("datasets", "datasets").Image
    names = [name for name in table.column_names if isinstance(dataset.features[name], image_feature)]
    names = names or [name for name in table.column_names if keywords.normalize_name(name) in keywords.PATH_COLUMNS]
    names = [name for name in names if keywords.normalize_name(name) in ("image", "img", "path")] or names
    if len(names) != 1:
        raise ZooError(
            f"{table.source} has {'several image columns' if names else 'no image column'}; its columns are "
            f"{format_truncated_list(table.column_names, 12)}. Select one with --path-column."
        )
    return table.column_names.index(names[0])


def _read_split(dataset: Any, split: str, root: Path, options: SourceOptions, notes: list[str]) -> ResolvedTable:
    """Read one `datasets.Dataset`. `split` is its key in a `DatasetDict`, or "" if it stands alone."""
    if not hasattr(dataset, "__len__"):
        raise ZooError("A streaming dataset cannot be indexed. Load it without streaming=True.")
    datasets, dataset = import_optional("datasets", "datasets"), dataset.with_format(None)
    table = _build_table(dataset, f"The dataset's {split}" if split else "The dataset", options)
    column = _select_image_column(dataset, table, options)
    encoded = dataset.select_columns([name := table.column_names[column]])
    if isinstance(dataset.features[name], datasets.Image):  # Leave decoding to zoo.data.images.
        encoded = encoded.cast_column(name, datasets.Image(decode=False))
    images = _ImageColumn(encoded, root)
    origins = [partial(images.read_bytes, row) for row in range(len(dataset))]
    split_options = replace(options, split_column="none") if split else options
    resolved = ResolvedTable(table, column, *read_splits_and_groups(table, column, split_options), [], origins, [])
    if split and not any(any(table.columns[other]) for other in resolved.other_columns):
        notes.append(f"The {split} split has no labels and is not evaluated.")
        return resolved
    resolved.select_labels(options)
    is_labeled = [all(cells) for cells in zip(*(table.columns[c] for c in resolved.label_columns), strict=True)]
    resolved.names = [f"{split} row {row}".lstrip() for row in range(len(dataset))]
    resolved.unlabeled_rows = {row for row, has_label in enumerate(is_labeled) if not has_label}
    if unlabeled_count := len(resolved.unlabeled_rows):
        notes.append(f"Excluded {unlabeled_count} rows of {split or 'the dataset'} that have no label.")
    return resolved
