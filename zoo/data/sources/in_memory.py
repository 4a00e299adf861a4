"""Reader for in-memory data: a DataFrame, (image, label) pairs, a torch Dataset, or a dict of these by split.

In-memory images are encoded, so that an image has the same bytes whichever source it comes from.
"""

import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from zoo.data.file_reading import read_image_file
from zoo.data.samples import DatasetIndex, Origin, SourceOptions
from zoo.data.sources import columns, label_cells, tables
from zoo.data.sources.file_tree import DirectoryTree, FileTree, open_image_root
from zoo.data.sources.keywords import has_image_suffix
from zoo.data.sources.path_resolver import PathResolver
from zoo.data.sources.table_parser import Table, format_cell
from zoo.data.sources.table_samples import ResolvedTable, build_table_index, read_split_tables, read_splits_and_groups
from zoo.utils.console import track_progress
from zoo.utils.errors import ZooError, format_truncated_list

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_locks_by_pid: dict[int, threading.Lock] = {}
"""One lock per process, because a fork may inherit a held lock."""


def can_read(source: Any) -> bool:
    """Return whether `source` is any object but a path. This reader is the last one tried."""
    return not isinstance(source, Path)


def build_index(source: Any, options: SourceOptions) -> tuple[DatasetIndex, list[ResolvedTable]]:
    """Index `source`. Unless they come from a table of paths, samples are named by their split and row."""
    notes: list[str] = []
    parts = read_split_tables(source, partial(_read_split, options), notes)
    return build_table_index(parts, options, notes), parts


def read_tables(frame: Any, options: SourceOptions) -> list[ResolvedTable]:
    """Return the table of the DataFrame `frame`."""
    return [_read_dataframe(frame, "", options)]


def iter_origins(items: Any, location: str) -> Iterator[Origin]:
    """Yield the origin of each of `items`, which are images, with or without labels. A Dataset is read on demand."""
    if isinstance(items, Dataset) and hasattr(items, "__len__") and not isinstance(items, IterableDataset):
        if files := _get_image_folder_samples(items):
            return (_build_origin(path, location) for path, _ in files)
        if len(items) and _read_item_bytes(items, 0) != _read_item_bytes(items, 0):
            raise ZooError(f"{location} is not deterministic. Remove the random transforms: zoo augments images.")
        return (partial(_read_item_bytes, items, row) for row in range(len(items)))
    if isinstance(items, DataLoader) or not isinstance(items, Iterable):
        raise ZooError(f"{location} must be a path, a table, a dataset or a list, not {type(items).__name__}.")
    return (_build_origin(_get_item_image(item), f"{location}, item {row}") for row, item in enumerate(items))


def _get_item_image(item: Any) -> Any:
    if isinstance(item, Mapping):
        return item.get("image", item)
    return item[0] if isinstance(item, tuple | list) and item else item


def _read_split(options: SourceOptions, data: Any, split: str) -> ResolvedTable:
    return (_read_dataframe if hasattr(data, "iloc") else _read_pairs)(data, split, options)


def _open_image_tree(options: SourceOptions) -> FileTree:
    """Open `image_root`, or else the working directory, which is never walked because it may contain anything."""
    tree = DirectoryTree(Path.cwd(), lambda name: False)
    return open_image_root(options.image_root, tree) if options.image_root else tree


def _build_rows(table: Table, column: int, origins: list[Origin], split: str, options: SourceOptions) -> ResolvedTable:
    """Pair the rows of `table` with `origins`, the images of its `column`."""
    names = [f"{split} row {row}".lstrip() for row in table.row_ids]
    return ResolvedTable(table, column, *read_splits_and_groups(table, column, options), names, origins, [])


def _read_dataframe(frame: Any, split: str, options: SourceOptions) -> ResolvedTable:
    if frame.ndim != 2 or frame.empty:
        raise ZooError("The DataFrame needs at least one row, an image column and a label column.")
    if any(frame.index.names) and set(frame.index.names).isdisjoint(frame.columns):
        frame = frame.reset_index()
    resolver = PathResolver(_open_image_tree(options))
    table = Table(f"The DataFrame {split}".strip(), list(map(str, frame.columns)), [], range(len(frame)), "row")
    image_columns = [column for column, value in enumerate(frame.iloc[0]) if _is_in_memory_image(value)]
    for index in range(frame.shape[1]):
        cells = zip(frame.iloc[:, index], frame.iloc[:, index].isna(), strict=True)
        table.columns.append(["" if is_na or index in image_columns else format_cell(cell) for cell, is_na in cells])
    if options.path_column is None and len(image_columns) == 1:
        column: int | None = image_columns[0]
    else:
        column = columns.select_path_column(table, options.path_column, partial(resolver.can_resolve, ""))
    if column is None:
        raise ZooError(
            f"{table.source} has no unambiguous image column among {format_truncated_list(table.column_names, 12)}. "
            "Set path_column, and set image_root if that column holds IDs."
        )
    if column not in image_columns:
        return tables.resolve_labeled_table(table, column, resolver, options, split)
    origins = [_build_origin(image, table.format_location(row)) for row, image in enumerate(frame.iloc[:, column])]
    resolved = _build_rows(table, column, origins, split, options)
    resolved.select_labels(options)
    return resolved


def _read_pairs(data: Any, split: str, options: SourceOptions) -> ResolvedTable:
    location = f"The data {split}".strip()
    items = list(_iter_items(data, location, options))
    if not items:
        raise ZooError(f"{location} is empty.")
    labels = _build_label_columns([label for _, label in items])
    while type(data) is Subset:
        data = data.dataset
    classes = list(map(str, getattr(data, "classes", ())))
    column_names = ["label"] if len(labels) == 1 else list(map(str, range(len(labels))))
    table = Table(location, ["image", *column_names], [[""] * len(items), *labels], range(len(items)), "item")
    if len(classes) == len(labels) > 1:
        table.column_names[1:] = classes
    elif len(labels) == 1 and getattr(data, "target_transform", None) is None:
        class_by_index = {str(index): name for index, name in enumerate(classes)}
        if class_by_index.keys() >= set(labels[0]) and len(set(classes)) == len(classes):
            table.columns[1], table.classes[1] = [class_by_index[cell] for cell in labels[0]], classes
    resolved = _build_rows(table, 0, [origin for origin, _ in items], split, SourceOptions(split_column="none"))
    resolved.label_columns = resolved.other_columns
    return resolved


def _iter_items(data: Any, location: str, options: SourceOptions) -> Iterator[tuple[Origin, Any]]:
    """Yield each item's (origin, label). A Dataset is iterated once for labels, and images are fetched on demand."""
    is_dataset, is_iterable = isinstance(data, Dataset), isinstance(data, Iterable)
    if isinstance(data, str | os.PathLike):
        raise ZooError(f"{location} is the path {data}. The paths in a dict of splits must all be tables or shards.")
    if isinstance(data, DataLoader | IterableDataset) or not (is_dataset or is_iterable):
        raise ZooError(
            "The data must be a path, a DataFrame, (image, label) pairs, a map-style Dataset or a "
            f"Hugging Face dataset, not {type(data).__name__}."
        )
    if is_dataset and not hasattr(data, "__len__"):
        raise ZooError(f"{location} has no length. Define __len__.")
    files = _get_image_folder_samples(data) if is_dataset else None
    if is_dataset and files is None:
        for row in track_progress(range(len(data)), "Indexing", len(data)):
            image, label = _unpack_item(data[row], item_name := f"{location}, item {row}")
            origin = _build_origin(image, item_name)
            if row < 8 and _read_image_bytes(image, item_name) != _read_item_bytes(data, row):
                raise ZooError(f"{item_name} is not deterministic. Remove the random transforms: zoo augments images.")
            yield (origin if isinstance(origin, str) else partial(_read_item_bytes, data, row)), label
        return
    tree = _open_image_tree(options)
    for row, item in enumerate(files or data):
        image, label = _unpack_item(item, item_name := f"{location}, item {row}")
        is_in_root = options.image_root and isinstance(image, str | os.PathLike)
        if isinstance(label, str | os.PathLike) and has_image_suffix(os.fspath(label)):
            raise ZooError(f"{item_name} has the label first. Pass (image, label) pairs.")
        yield (tree.get_origin(os.fspath(image)) if is_in_root else _build_origin(image, item_name)), label


def _unpack_item(item: Any, location: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
        return item["image"], item["label"]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ZooError(f"{location} must be an (image, label) pair, not {type(item).__name__}.")
    return item[0], item[1]


def _read_item_bytes(dataset: Any, row: int) -> bytes:
    # Datasets are written for worker processes, not threads, and may share one open file among their items.
    with _locks_by_pid.setdefault(os.getpid(), threading.Lock()):
        return _read_image_bytes(_get_item_image(dataset[row]), f"Item {row}")


def _get_image_folder_samples(dataset: Any) -> list[tuple[str, int]] | None:
    """Return the (path, class index) pairs of an ImageFolder without transforms, to avoid re-encoding its files."""
    from torchvision.datasets import ImageFolder  # Slow to import, and rarely needed.

    if type(dataset) is Subset:
        samples = _get_image_folder_samples(dataset.dataset)
        return samples and [samples[row] for row in dataset.indices]
    is_untransformed = type(dataset) is ImageFolder and dataset.transform is None and dataset.target_transform is None
    return dataset.samples if is_untransformed else None


def _build_label_columns(labels: list[Any]) -> list[list[str]]:
    """Give boolean and float vectors one column per element. Other labels, multi-label lists too, get one column."""
    values = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
    if all(isinstance(value, list | tuple) and len(value) == len(values[0]) > 0 for value in values):
        cells = [list(map(format_cell, column)) for column in zip(*values, strict=True)]
        is_numeric = all(isinstance(item, int | float) for item in values[0])
        is_float = all(isinstance(item, float) for item in values[0])
        if is_float or (is_numeric and (len(cells) == 1 or all(map(label_cells.is_boolean_column, cells)))):
            return cells
    return [list(map(format_cell, values))]


def _is_in_memory_image(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | Image.Image) or getattr(value, "ndim", 0) in (2, 3)


def _build_origin(image: Any, location: str) -> Origin:
    """Return the path of `image` if it is an unmodified file, and otherwise a function that encodes it losslessly."""
    if isinstance(image, str | os.PathLike):
        return str(Path(image).expanduser().absolute())
    if isinstance(image, bytes | bytearray):
        return partial(bytes, image)
    if isinstance(image, Image.Image):
        return _find_source_file(image) or partial(_encode_pil_image, image.copy())
    if _is_in_memory_image(image):
        return partial(_encode_array, _convert_to_hwc(image, location))
    raise ZooError(f"{location}: the image must be a path, bytes, a PIL image or an array, not {type(image).__name__}.")


def _read_image_bytes(image: Any, location: str) -> bytes:
    origin = _build_origin(image, location)
    return read_image_file(origin) if isinstance(origin, str) else origin()


def _find_source_file(image: Any) -> str | None:
    """Return the file of a PIL `image` if their pixels match. `thumbnail`, `paste` and drawing keep `filename`."""
    path = Path(os.fsdecode(getattr(image, "filename", "")))
    if not path.is_file():
        return None
    with Image.open(path) as file:
        if (file.size, file.mode, file.tell()) != (image.size, image.mode, image.tell()):
            return None
        is_undecoded = bool(image.tile)
        is_unmodified = is_undecoded or (file.tobytes(), file.getpalette()) == (image.tobytes(), image.getpalette())
    return str(path.absolute()) if is_unmodified else None


def _convert_to_hwc(image: Any, location: str) -> np.ndarray:
    """Convert an array or tensor to shape (H, W, C), or (H, W) for one channel. Floats must be in [0, 1]."""
    if is_tensor := hasattr(image, "detach"):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[2] > 4 and (is_tensor or array.shape[0] <= 4):
        array = array.transpose(1, 2, 0)
    if array.dtype.kind == "f" and not (array.min() >= -1e-3 and array.max() <= 1 + 1e-3):
        raise ZooError(
            f"{location}: the image has float values outside [0, 1], so it may be normalized. Remove the transform, "
            "since zoo resizes and normalizes images, or pass PIL images, paths or uint8 arrays."
        )
    return array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array


def _encode_pil_image(image: Image.Image) -> bytes:
    file_format, buffer = "PNG" if image.mode in _PNG_MODES else "TIFF", io.BytesIO()
    # Save a copy, because `save` mutates the image, which threads share.
    image.copy().save(buffer, file_format, compress_level=1, exif=image.info.get("exif", b""))
    return buffer.getvalue()


def _encode_array(array: np.ndarray) -> bytes:
    scaled = array * 255 if array.dtype.kind in "fb" else array
    fits_uint8 = array.dtype.kind == "u" and array.itemsize == 1
    if array.dtype.kind != "u" and scaled.min() >= 0 and scaled.max() <= 255:
        fits_uint8 = np.allclose(scaled, scaled.round(), rtol=0, atol=1e-3)
    if fits_uint8 and (array.ndim == 2 or array.shape[2] <= 4):
        return _encode_pil_image(Image.fromarray(scaled.round().astype(np.uint8)))
    return encode_tiff(scaled.round().astype(np.uint8) if fits_uint8 else array)


def encode_tiff(array: np.ndarray) -> bytes:
    """Encode `array`, of shape (H, W) or (H, W, C) and any numeric dtype, as a TIFF file."""
    import tifffile  # Slow to import, and rarely needed.

    channel_count, buffer = array.shape[2] if array.ndim == 3 else 1, io.BytesIO()
    photometric = "rgb" if channel_count == 3 else "minisblack"
    tifffile.imwrite(buffer, array, photometric=photometric, planarconfig="contig" if channel_count > 1 else None)
    return buffer.getvalue()
