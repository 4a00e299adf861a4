"""Discover annotation tables in a directory or archive, and merge them with the class directories."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from zoo.data.images import IMAGE_SUFFIXES
from zoo.data.labels import is_numeral
from zoo.data.samples import UNSPLIT, DatasetIndex, SourceOptions, Splits
from zoo.data.sources import columns, keywords, label_cells, tables
from zoo.data.sources.file_tree import FileTree
from zoo.data.sources.groups import has_group_name
from zoo.data.sources.keywords import get_stem, has_image_suffix, has_keyword, infer_split
from zoo.data.sources.path_resolver import PathResolver, sample_cells
from zoo.data.sources.spreadsheets import is_spreadsheet
from zoo.data.sources.table_parser import PREVIEW_BYTES, ImagePredicate, Table, TableFile, is_table_file
from zoo.data.sources.table_samples import ResolvedTable, build_table_index
from zoo.utils.errors import ZooError, format_truncated_list

DIRECTORY_LABELS_HINT = "To use the directory names as classes, pass --label-column folder."
_IMAGE_SUFFIX = re.compile("|".join(map(re.escape, IMAGE_SUFFIXES)), re.I)
_JSON_RECORDS = re.compile(rf'\W*\[\s*\{{|\W*\{{\s*"[^"]*({_IMAGE_SUFFIX.pattern})"', re.I)
_UNSUPPORTED_SUFFIXES = (".mat", ".parquet", ".pkl", ".npy", ".xml")


def _is_label_file_name(name: str) -> bool:
    return has_keyword(get_stem(name), keywords.LABEL_FILE_WORDS) or infer_split(get_stem(name)) is not None


def find_annotation_files(tree: FileTree) -> list[str]:
    """Return the files in `tree` that could hold labels, except sidecar files that are named after an image."""
    names = [name for name in tree.file_names if is_table_file(name) or name.lower().endswith(_UNSUPPORTED_SUFFIXES)]
    image_stems = set(map(get_stem, tree.image_names)) if names else set()
    return [
        name
        for name in names
        if (get_stem(name) not in image_stems or name.endswith(".csv") or _is_label_file_name(name))
        and not has_keyword(get_stem(name), keywords.NON_LABEL_FILE_WORDS)
        and not keywords.normalize_name(get_stem(name)).endswith("submission")
    ]


def _infer_file_splits(names: list[str]) -> dict[str, str]:
    """Map each table to the split that its file name indicates, or else its directory."""
    by_stem = keywords.infer_splits(map(get_stem, names))
    by_path = {name: keywords.infer_path_split(posixpath.dirname(name)) for name in names}
    if len(set(by_path.values())) == 1:  # A common parent such as train is a split, but test_project is not.
        generic = (part for part in names[0].split("/")[:-1] if not keywords.get_specific_words(part))
        by_path = dict.fromkeys(names, keywords.infer_path_split("/".join(generic)))
    by_path = {name: split for name, split in by_path.items() if not infer_split(get_stem(name))}
    return {name: by_stem.get(get_stem(name)) or by_path.get(name) or UNSPLIT for name in names}


def _read_tables(tree: FileTree, name: str, is_image: ImagePredicate) -> list[Table]:
    """Parse the file `name`.

    A malformed or non-UTF-8 file raises ZooError if it refers to images or its name indicates labels. Any other
    such file is unrelated to the dataset, and is skipped.
    """
    try:
        file = TableFile(tree, name)
        return [] if name.lower().endswith(".json") and not _JSON_RECORDS.match(file.preview) else file.parse(is_image)
    except ZooError:
        prefix = tree.read_file(name, PREVIEW_BYTES).replace(b"\0", b"")  # UTF-16 pads ASCII with null bytes.
        tokens = [t for t in re.split(r'[\s,;|"]+', prefix.decode(errors="replace"))[:1000] if not is_numeral(t)]
        has_images = any(map(has_image_suffix, tokens)) or any(map(is_image, tokens))
        if has_images or (_is_label_file_name(name) and not name.lower().endswith(".txt")):
            raise
        return []


def _find_path_column(table: Table, name: str, is_image: ImagePredicate, options: SourceOptions) -> int | None:
    """Return the image column of `table`, from the file `name`, or None if it is not a table of the images."""
    lacks_column = options.path_column is not None and not columns.find_columns(table, options.path_column)
    if lacks_column or tables.is_model_output(table):
        return None
    path_column = columns.select_path_column(table, options.path_column, is_image)
    if path_column is None or not any(map(is_image, paths := sample_cells(table.columns[path_column]))):
        return None
    if not any(table.column_names):
        if all(map(is_numeral, paths)):
            return path_column if _is_label_file_name(name) else None
        if len(table.column_names) == 2 and "partition" in keywords.split_words(get_stem(name)):
            table.column_names[path_column], table.column_names[1 - path_column] = "image", "partition"
    return path_column


def iter_tables(tree: FileTree, images: FileTree, names: list[str], options: SourceOptions) -> Iterator[ResolvedTable]:
    """Yield each of the files `names` in `tree` that is a table of `images`, with its label columns unselected."""
    resolver, parsed = PathResolver(images), []
    for name in filter(is_table_file, names):
        directory = posixpath.dirname(name) if images is tree else ""
        is_image = partial(resolver.can_resolve, directory)
        for table in _read_tables(tree, name, is_image):
            if (path_column := _find_path_column(table, name, is_image, options)) is not None:
                parsed.append((name, table, path_column, directory))
    file_splits = _infer_file_splits([name for name, *_ in parsed])
    sheet_splits = keywords.infer_splits(table.sheet for _, table, *_ in parsed) if len(parsed) > 1 else {}
    for name, table, path_column, directory in parsed:
        split = sheet_splits.get(table.sheet, UNSPLIT) if file_splits[name] == UNSPLIT else file_splits[name]
        lacks_column = options.split_column is not None and not columns.find_columns(table, options.split_column)
        table_options = replace(options, split_column="none") if lacks_column else options
        part = tables.resolve_table(table, path_column, resolver, directory, table_options, split)
        if part.split_column is None and not options.pools_splits:
            part.splits = [split] * len(part.splits)
        yield part


def find_unparsed_files(tree: FileTree, names: list[str]) -> dict[str, str]:
    """Return the preview of each of `names`, the files that yielded no table, that appears to hold labels or splits."""
    previews = dict.fromkeys(names, "")
    for name in filter(is_table_file, names):
        with suppress(ZooError):  # `_read_tables` found the undecodable file to be unrelated.
            previews[name] = TableFile(tree, name).preview
    return {name: text for name, text in previews.items() if _is_label_file_name(name) or _IMAGE_SUFFIX.search(text)}


def has_other_labels(name: str, preview: str, classes: set[str]) -> bool:
    """Return whether the `preview` of the unparsed table `name` has a label column and none of `classes`."""
    if not (name.lower().endswith((".csv", ".tsv")) or is_spreadsheet(name)) or infer_split(get_stem(name)) == "test":
        return False
    rows = [label_cells.split_cell(line, *',;\t|"/\\') for line in preview.splitlines()]
    header, *body = [row for row in rows if len(row) > 1] or [()]  # A title has one cell.
    has_label_column = not keywords.LIKELY_LABEL_COLUMNS.isdisjoint(map(keywords.normalize_name, header))
    return has_label_column and bool(body) and all(map(classes.isdisjoint, body))


def _match_directories(part: ResolvedTable, column: int, classes: dict[str, str]) -> dict[str, str] | None:
    """Compare `column` with `classes`, the class directory of each image.

    Return {} if it repeats them, a map from its numbers to directory names if it numbers them, and otherwise None.
    """
    rows = zip(part.table.columns[column], part.names, strict=True)
    pairs = {(cell, classes.get(name, "")) for cell, name in rows if name}
    if boxes := label_cells.parse_boxes([cell for cell, _ in pairs]):
        pairs = {(label, directory) for cell, directory in pairs for label in boxes[cell]}
    if all(cell == directory for cell, directory in pairs):
        return {}
    by_number = {cell: directory for cell, directory in pairs if directory and is_numeral(cell)}
    if len(pairs) != len(by_number) or len(pairs) != len(set(by_number.values())):
        return None
    is_consistent = all(float(cell) == float(directory) for cell, directory in pairs if is_numeral(directory))
    return by_number if is_consistent and (len(pairs) > 1 or is_numeral(min(by_number.values()))) else None


def assign_label_columns(parts: list[ResolvedTable], directory_splits: Splits, options: SourceOptions) -> None:
    """Set each table's `label_columns`, leaving them empty if the table adds nothing to the class directories.

    Args:
        parts: The discovered tables, which are modified in place.
        directory_splits: The samples as the class directories label them.
        options: Supplies the label column and the task.

    Raises:
        ZooError: The labels are ambiguous, or no table has the requested column.
    """
    if options.label_column is not None:
        for part in parts:
            part.label_columns = columns.find_columns(part.table, options.label_column)
        if not any(part.label_columns for part in parts):
            columns.require_columns(parts[0].table, options.label_column, "--label-column")
        return
    classes = {sample.name: sample.label for samples in directory_splits.values() for sample in samples}
    ambiguous, class_names = [], dict[str, str]()
    for part in parts:
        candidates = part.other_columns
        if classes or len(parts) > 1:  # A table of patient IDs beside the labels supplies only the groups.
            candidates = [column for column in candidates if not _has_group_ids(part.table, column)]
        try:
            part.label_columns = columns.select_label_columns(part.table, None, candidates, is_explicit=False)
        except columns.AmbiguousLabelsError as error:
            # Any column of unique numbers would match directories that hold one image each.
            non_unique = (c for c in part.other_columns if len(set(part.table.columns[c])) < len(part.names))
            if all(_match_directories(part, column, classes) is None for column in non_unique):
                ambiguous.append((part, error))
        if len(part.label_columns) == 1 and options.task in (None, "single"):
            if (by_number := _match_directories(part, part.label_columns[0], classes)) is not None:
                part.label_columns, class_names = [], class_names | by_number
            elif any(name in classes for name in part.names):
                _reject_ambiguous_column(part)
    labeled_names = {None, *(name for part in parts if part.label_columns for name in part.names)}
    for part, cause in ambiguous:
        if not labeled_names.issuperset(part.names):
            raise ZooError(f"{cause} {DIRECTORY_LABELS_HINT}" if classes else str(cause))
    for part in (part for part in parts if class_names and len(part.label_columns) == 1):
        cells = part.table.columns[part.label_columns[0]]
        cells[:] = [class_names.get(cell, cell) for cell in cells]


def _has_group_ids(table: Table, column: int) -> bool:
    """Return whether `column` has a group name. "subject" may also name the labels, such as portrait or landscape."""
    return has_group_name(name := table.column_names[column]) and keywords.normalize_name(name) != "subject"


def _reject_ambiguous_column(part: ResolvedTable) -> None:
    (column,), table = part.label_columns, part.table
    has_label_name = columns.has_label_name(table, column) or _is_label_file_name(table.source)
    is_group = has_group_name(name := table.column_names[column])
    if is_group or (not has_label_name and len(part.other_columns) > 1 and any(table.column_names)):
        group_hint = f" If it holds groups, pass --group-column {name}." * is_group
        raise ZooError(
            f"The labels could be the class directories, or {table.get_title(column)} in {table.source}. "
            f"To use the table, pass --label-column {name}. {DIRECTORY_LABELS_HINT}{group_hint}"
        )


def merge_tables(parts: list[ResolvedTable], directory_splits: Splits, options: SourceOptions) -> DatasetIndex:
    """Build an index from the labeled tables. Class directories supply only the splits that no table covers.

    Args:
        parts: The discovered tables, after `assign_label_columns`.
        directory_splits: The samples as the class directories label them.
        options: The user's column and task options.

    Returns:
        The merged index.

    Raises:
        ZooError: The tables conflict, or list fewer than half of a split's images in class directories.
    """
    labeled = [part for part in parts if part.label_columns]
    _reject_conflicting_splits(labeled)
    index = build_table_index(labeled, options, [])
    splits = dict(index.splits)
    listed = {name for part in labeled for name in part.names}
    table_labels = {sample.label for samples in splits.values() for sample in samples}
    if list(splits) == [UNSPLIT] and options.split_column is None:  # One table may list both train/ and test/.
        by_path = defaultdict(list)
        for sample in splits[UNSPLIT]:
            by_path[keywords.infer_path_split(posixpath.dirname(sample.name)) or UNSPLIT].append(sample)
        splits = dict(by_path) if len(by_path) > 1 and UNSPLIT not in by_path else splits
    for split, samples in directory_splits.items():
        unlisted = [sample for sample in samples if sample.name not in listed]
        is_required = split in ("train", UNSPLIT) and splits.keys().isdisjoint(("train", UNSPLIT))
        is_additional = split not in (*splits, UNSPLIT) and len(unlisted) == len(samples)
        has_common_labels = not table_labels.isdisjoint(sample.label for sample in samples)
        if index.task == "single" and unlisted and (is_required or (is_additional and has_common_labels)):
            splits[split] = unlisted
            index.layout[f"labels_of_{split}"] = "directory names"
        elif len(samples) > len(unlisted) > len(samples) / 2 and options.label_column is None:
            raise ZooError(
                f"{index.layout['table']} lists only {len(samples) - len(unlisted)} of the {len(samples)} images in "
                f"class directories. To use the table, pass its path. {DIRECTORY_LABELS_HINT}"
            )
    if any(sample.name in listed for samples in directory_splits.values() for sample in samples):
        index.notes.append(f"The labels come from {index.layout['table']}. {DIRECTORY_LABELS_HINT}")
    return replace(index, splits=splits)


def _reject_conflicting_splits(parts: list[ResolvedTable]) -> None:
    """Reject alternative partitions, such as several folds. With one table per split, the splits may overlap."""
    splits_by_image, sources = defaultdict(set), defaultdict(set)
    for part in parts:
        for name, split in zip(part.names, part.splits, strict=True):
            if name and split != UNSPLIT:
                splits_by_image[name].add(split)
                sources[split].add(part.table.source)
    overlapping = {split for splits in splits_by_image.values() if len(splits) > 1 for split in splits}
    if any(len(sources[split]) > 1 for split in overlapping):
        names = sorted({source for split in overlapping for source in sources[split]})
        raise ZooError(
            f"These tables split the images in different ways: {format_truncated_list(names)}. "
            "Keep only one set of them in the directory, or pass --split-column none."
        )


def apply_split_lists(index: DatasetIndex, lists: list[ResolvedTable], may_move: bool) -> DatasetIndex:
    """Return `index` split by `lists`, the tables without labels. Unless `may_move`, existing splits are kept.

    If only some samples then have a split, the rest become the training split, or are excluded if one exists.
    """
    current_splits = {sample.name: split for split, samples in index.splits.items() for sample in samples}
    new_splits, used_lists = defaultdict(set), {}
    for part in lists:
        for name, split in zip(part.names, part.splits, strict=True):
            current = current_splits.get(name or "", split)
            if split not in (UNSPLIT, current) and (may_move or current == UNSPLIT):
                new_splits[name].add(split)
                used_lists[part.table.source] = part
    _reject_conflicting_splits(list(used_lists.values()))
    splits: Splits = dict(index.splits)
    if any(targets != {"train"} for targets in new_splits.values()):
        index.layout["split_lists"], splits = format_truncated_list(used_lists), {}
        for current, samples in index.splits.items():
            for sample in samples:
                for split in sorted(new_splits.get(sample.name, [current])):
                    splits.setdefault(split, []).append(sample)
    excluded = splits.pop(columns.EXCLUDED_SPLIT, [])
    if UNSPLIT in splits and len(splits) > 1:
        assigned = {sample.name for split in splits.keys() - {UNSPLIT} for sample in splits[split]}
        unsplit = [sample for sample in splits.pop(UNSPLIT) if sample.name not in assigned]
        if unsplit and "train" not in splits:
            splits["train"] = unsplit
        else:
            excluded += unsplit
    if names := format_truncated_list((sample.name for sample in excluded), 3):
        index.notes.append(f"Excluded {len(excluded)} images in no split (--split-column none keeps them): {names}.")
    return replace(index, splits=splits)
