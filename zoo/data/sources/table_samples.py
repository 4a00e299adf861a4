"""Build labeled samples from the rows of one or more tables."""

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.data.labels import sort_labels
from zoo.data.samples import IGNORE_LABELS, SPLIT_NAMES, UNSPLIT, DatasetIndex, Origin, Sample, SourceOptions, Splits
from zoo.data.sources import columns, keywords
from zoo.data.sources.label_cells import is_boolean_column, is_missing_label, parse_boolean
from zoo.data.sources.label_parser import LabelColumns, parse_labels
from zoo.data.sources.table_parser import Table
from zoo.utils.errors import ZooError, format_truncated_list


@dataclass
class ResolvedTable:
    """A table whose images are located and whose columns have roles.

    Attributes:
        table: The parsed table.
        path_column: The index of the image column.
        split_column: The index of the split column, or None.
        splits: Each row's split.
        group_column: The index of the group column, or None.
        names: Each row's sample name, or None for an excluded row.
        origins: Each row's image path or loader, or "" if no image matches the row.
        label_columns: The indices of the label columns, or [] if there are none or they are not yet selected.
        unlabeled_rows: The rows that the source itself marks as having no label.
    """

    table: Table
    path_column: int
    split_column: int | None
    splits: list[str]
    group_column: int | None
    names: Sequence[str | None]
    origins: Sequence[Origin]
    label_columns: list[int]
    unlabeled_rows: Collection[int] = ()

    @property
    def other_columns(self) -> list[int]:
        """The indices of all columns except the path, split and group columns."""
        assigned = (self.path_column, self.split_column, self.group_column)
        return [column for column in range(len(self.table.column_names)) if column not in assigned]

    @property
    def label_titles(self) -> list[str]:
        """The titles of `label_columns`, in Unicode normal form C."""
        return [unicodedata.normalize("NFC", self.table.get_title(column)) for column in self.label_columns]

    def select_labels(self, options: SourceOptions) -> None:
        """Set `label_columns`. Raise ZooError if there are none."""
        if options.label_column == IGNORE_LABELS:
            return
        self.label_columns = columns.select_label_columns(self.table, options.label_column, self.other_columns, True)
        if not self.label_columns:
            raise ZooError(
                f"{self.table.source} has no recognizable label column; it has {columns.format_titles(self.table)}. "
                "Select one with --label-column, or pass --label-column folder to use each image's directory name."
            )


def read_splits_and_groups(
    table: Table, path_column: int, options: SourceOptions
) -> tuple[int | None, list[str], int | None]:
    """Return the `split_column`, `splits` and `group_column` fields of a `ResolvedTable`."""
    labels = [] if options.label_column is None else columns.find_columns(table, options.label_column)
    groups = [] if options.group_column is None else columns.find_columns(table, options.group_column)
    candidates = [c for c in range(len(table.column_names)) if c not in (path_column, *labels, *groups)]
    column = None if options.pools_splits else columns.select_split_column(table, options.split_column, candidates)
    splits = [UNSPLIT] * len(table.row_ids)
    if column is not None:
        splits = columns.parse_splits(table, column, options.split_column is not None)
    return column, splits, next(iter(groups), None)


def read_split_tables(source: Any, read: Callable[[Any, str], ResolvedTable], notes: list[str]) -> list[ResolvedTable]:
    """Read one dataset, or each dataset in a mapping whose keys are split names.

    Args:
        source: The dataset or the mapping.
        read: Called with a dataset and its key, which is "" if there is only one dataset.
        notes: Receives a note about keys that are not split names.

    Returns:
        One table for each labeled split.

    Raises:
        ZooError: The mapping has no labeled train, val or test split.
    """
    if not isinstance(source, Mapping) or len(source) == 1:
        return [read(next(iter(source.values())) if isinstance(source, Mapping) else source, "")]
    splits = keywords.infer_splits(map(str, source))
    exact = {split for key, split in splits.items() if key.lower() in SPLIT_NAMES}
    splits = {key: split for key, split in splits.items() if key.lower() in SPLIT_NAMES or split not in exact}
    parts = []
    for key, dataset in source.items():
        if str(key) in splits and (part := read(dataset, str(key))).label_columns:
            part.splits = [splits[str(key)]] * len(part.splits)
            parts.append(part)
    if not parts:
        raise ZooError(
            f"The data has no labeled train, val or test split; it has {format_truncated_list(source) or 'none'}. "
            "Pass a single dataset, or a dict with those keys."
        )
    if other_keys := [key for key in source if str(key) not in splits]:
        notes.append(f"Excluded splits that are not train, val or test: {format_truncated_list(other_keys)}.")
    return parts


def _select_rows(part: ResolvedTable, notes: list[str], is_only_table: bool) -> list[int]:
    """Return the rows that have an image and a split, except for a test split with placeholder labels."""
    references = zip(part.table.columns[part.path_column], part.origins, strict=True)
    if missing := [cell for cell, origin in references if origin == ""]:
        note = f"Excluded {len(missing)} rows of {part.table.source} with no image (see --image-root)"
        notes.append(f"{note}: {format_truncated_list(missing)}.")
    test_rows = [row for row, split in enumerate(part.splits) if split == "test"]
    test_labels = {tuple(part.table.columns[column][row] for column in part.label_columns) for row in test_rows}
    is_constant = not is_only_table and len(test_labels) == 1 and len(part.splits) == len(test_rows) > 2
    excluded = {columns.EXCLUDED_SPLIT: "are not in train, val or test"}
    if is_constant or all(is_missing_label(cell) for cells in test_labels for cell in cells):
        excluded["test"] = "are test images with missing or placeholder labels"
    for split, count in Counter(part.splits).items():
        if split in excluded:
            notes.append(f"Excluded {count} rows of {part.table.source} that {excluded[split]}.")
    rows = (row for row, name in enumerate(part.names) if name is not None and row not in part.unlabeled_rows)
    return [row for row in rows if part.splits[row] not in excluded]


def _list_unlabeled_samples(entries: list[tuple[ResolvedTable, int]]) -> list[Sample]:
    """Return the samples of the (table, row) `entries`, except those of a validation or test split."""
    rows = ((part.names[row], part.splits[row], part.origins[row]) for part, row in entries)
    return [
        Sample(name, None, origin)
        for name, split, origin in rows
        if name and {split, keywords.infer_path_split(posixpath.dirname(name))}.isdisjoint(("val", "test"))
    ]


def _concatenate_labels(
    parts: list[tuple[ResolvedTable, list[int]]], entries: list[tuple[ResolvedTable, int]]
) -> LabelColumns:
    """Concatenate the label columns of all tables, so that one task and one spelling apply to all."""
    first, has_one_column = parts[0][0], all(len(part.label_columns) == 1 for part, _ in parts)
    titles = [(first if has_one_column else part).label_titles for part, _ in parts]
    merged: dict[str, list[str]] = {title: [] for part_titles in titles for title in part_titles}
    for (part, rows), part_titles in zip(parts, titles, strict=True):
        by_title = {title: part.table.columns[c] for title, c in zip(part_titles, part.label_columns, strict=True)}
        if len(by_title) < len(part_titles):
            raise ZooError(f"{part.table.source} has two label columns with the same name. Rename one.")
        if len(by_title) < len(merged) and not all(map(is_boolean_column, by_title.values())):
            sources = format_truncated_list(part.table.source for part, _ in parts)
            raise ZooError(f"{sources} have different label columns. Pass one table's path, or set --label-column.")
        for title, cells in merged.items():
            cells += [by_title[title][row] if title in by_title else "0" for row in rows]
    declared = [part.table.classes.get(part.label_columns[0], []) for part, _ in parts]
    classes = list(dict.fromkeys(name for names in declared for name in names)) if all(declared) else []
    names = [part.names[row] for part, row in entries]
    return LabelColumns(
        list(merged),
        list(merged.values()),
        lambda index: entries[index][0].table.format_location(entries[index][1]),
        classes,
        first.table.delimiter,
        has_row_per_tag=len(set(zip(names, merged[titles[0][0]], strict=True))) > len(set(names)),
    )


def _find_negative_rows(part: ResolvedTable, notes: list[str]) -> set[int]:
    """Return the rows that state the absence of their tag, such as those with a Confidence of 0 in Open Images."""
    for column in set(part.other_columns).difference(part.label_columns):
        cells, title = part.table.columns[column], part.table.get_title(column)
        if keywords.normalize_name(title) in keywords.PRESENCE_COLUMNS and is_boolean_column(cells):
            rows = {row for row, cell in enumerate(cells) if not parse_boolean(cell)}
            notes += [f"{title} marks the tag as absent in {len(rows)} rows of {part.table.source}."] * bool(rows)
            return rows
    return set()


def build_table_index(parts: list[ResolvedTable], options: SourceOptions, notes: list[str]) -> DatasetIndex:
    """Build a dataset index in row order. An image that is listed twice in a split becomes one sample.

    Args:
        parts: The tables, with their label columns selected.
        options: Supplies the task and the format of the label cells.
        notes: The notes so far. Notes about excluded rows are appended.

    Returns:
        The samples by split.

    Raises:
        ZooError: No row has a label, a label is invalid, or an image has conflicting labels.
    """
    selected = [(part, rows) for part in parts if (rows := _select_rows(part, notes, len(parts) == 1))]
    if not selected:
        raise ZooError(f"{parts[0].table.source} has no labeled images.")
    entries = [(part, row) for part, rows in selected for row in rows]
    raw = _concatenate_labels(selected, entries)
    parsed = parse_labels(raw, options)
    negative_rows = {id(part): _find_negative_rows(part, notes) for part, _ in selected if options.task == "multi"}
    first_positions: dict[str, int] = {}
    labels: dict[str, Any] = {}
    origins: dict[str, dict[str, Origin]] = {}
    for position, ((part, row), label) in enumerate(zip(entries, parsed.values, strict=True)):
        if label is None:
            continue
        name, label = str(part.names[row]), () if row in negative_rows.get(id(part), ()) else label
        first_position, previous = first_positions.setdefault(name, position), labels.get(name, label)
        if previous != label:
            is_same_table = entries[first_position][0] is part
            if options.task != "multi" or not is_same_table:
                hint = "Remove one row, or pass --task multi." if is_same_table else "Pass one table's path."
                raise ZooError(
                    f"{raw.format_location(position)}: {name} is both {previous!r} and {label!r}; "
                    f"see {raw.format_location(first_position)}. {hint}"
                )
            label = tuple(sort_labels(previous + label))
        labels[name] = label
        origins.setdefault(part.splits[row], {})[name] = part.origins[row]
    if unlabeled_count := parsed.values.count(None):
        location = raw.format_location(parsed.values.index(None))
        notes.append(f"Excluded {unlabeled_count} rows that have no label; the first is {location}.")
    splits: Splits = {
        split: [Sample(name, labels[name], origin) for name, origin in images.items()]
        for split, images in origins.items()
    }
    first = selected[0][0]
    layout = {
        "table": format_truncated_list(part.table.source for part, _ in selected),
        "path_column": first.table.get_title(first.path_column),
        "label_column": format_truncated_list(raw.column_names),
    }
    if first.split_column is not None:
        layout["split_column"] = first.table.get_title(first.split_column)
    unlabeled = [entry for entry, label in zip(entries, parsed.values, strict=True) if label is None]
    unlabeled += [(part, row) for part in parts for row in sorted(part.unlabeled_rows)]
    return DatasetIndex(splits, parsed.labels, parsed.task, layout, notes, unlabeled=_list_unlabeled_samples(unlabeled))
