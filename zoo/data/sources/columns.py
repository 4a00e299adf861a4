"""Detect which columns of a table hold the image paths, the labels and the splits."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from zoo.data.labels import is_numeral
from zoo.data.sources import keywords
from zoo.data.sources.keywords import has_image_suffix, has_keyword, infer_split, normalize_name, split_words
from zoo.data.sources.label_cells import is_boolean_column, is_mostly_boolean, parse_boolean, parse_number
from zoo.data.sources.path_resolver import sample_cells
from zoo.data.sources.table_parser import ImagePredicate, Table
from zoo.utils.errors import ZooError, format_truncated_list

ColumnOption = str | int | None
"""The value of an option such as --label-column. None selects automatic detection."""
EXCLUDED_SPLIT = ""
"""The split of rows that are marked as neither train, val nor test."""
_NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}
_NAME_COLUMNS = {f"{word}name" for word in (*keywords.CLASS_WORDS, "", "target", "common", "scientific")}
_GEOMETRY_PAIRS = ({"width", "height"}, {"w", "h"}, {"x", "y"})


class AmbiguousLabelsError(ZooError):
    """Several columns of a table could hold the labels."""


def format_titles(table: Table, columns: Collection[int] = ()) -> str:
    """List the titles of `columns`, or of all columns, for an error message."""
    return format_truncated_list(map(table.get_title, columns or range(len(table.column_names))), 12)


def _filter_by_name(table: Table, columns: Iterable[int], names: Collection[str]) -> list[int]:
    return [column for column in columns if normalize_name(table.column_names[column]) in names]


def _estimate_fraction(cells: list[str], predicate: Callable[[str], bool]) -> float:
    return sum(map(predicate, sample_cells(cells))) / max(len(sample_cells(cells)), 1)


def find_columns(table: Table, option: str | int) -> list[int]:
    """Return the column indices for a name, a 1-based position or a comma-separated list; [] if any is missing."""
    columns, text = range(len(table.column_names)), str(option).strip()
    if isinstance(option, str):
        exact, normalized = [column for column in columns if table.column_names[column] == text], normalize_name(text)
        if matches := exact or (_filter_by_name(table, columns, [normalized]) if normalized else []):
            return matches[:1]
    if "," in text:
        item_matches = [find_columns(table, item) for item in text.split(",")]
        return [column for (column,) in item_matches] if all(item_matches) else []
    return [int(text) - 1] if text.isdecimal() and 1 <= int(text) <= len(columns) else []


def require_columns(table: Table, option: str | int, flag: str) -> list[int]:
    """Return `find_columns(table, option)`, or raise a ZooError that names the command-line `flag`."""
    if matches := find_columns(table, option):
        return matches
    raise ZooError(
        f"{table.source} has no column '{option}'; it has {format_titles(table)}. "
        f"Set {flag} to one of these names, or to a position counted from 1."
    )


def select_path_column(table: Table, option: ColumnOption, is_image: ImagePredicate) -> int | None:
    """Return the index of the column of image paths or IDs, or None. Raise ZooError if it is ambiguous."""
    if option is not None:
        return require_columns(table, option, "--path-column")[0]
    columns = range(len(table.column_names))
    matches = [c for c in columns if _estimate_fraction(table.columns[c], has_image_suffix) >= 0.5]
    matches = matches or [c for c in columns if _has_image_ids(table, c, is_image)]
    if len(matches) <= 1:
        return matches[0] if matches else None
    matches = [c for c in matches if _estimate_fraction(table.columns[c], is_image)] or matches
    matches = [c for c in matches if not {"mask", "url"} & set(split_words(table.column_names[c]))] or matches
    matches = _filter_by_name(table, matches, keywords.PATH_COLUMNS) or matches
    longest = max(matches, key=lambda column: len(table.columns[column][0]))
    sampled = (sample_cells(table.columns[column]) for column in (longest, *matches))
    if all(path.endswith(name) for path, *names in zip(*sampled, strict=True) for name in names):
        return longest
    titles = format_titles(table, matches)
    raise ZooError(f"{table.source} refers to images in several columns: {titles}. Select one with --path-column.")


def _has_image_ids(table: Table, column: int, is_image: ImagePredicate) -> bool:
    cells, name, path_names = table.columns[column], table.column_names[column], keywords.PATH_COLUMNS
    if normalize_name(name) in keywords.LIKELY_LABEL_COLUMNS:
        return False
    if _estimate_fraction(cells, is_numeral) < 0.5:
        return len(set(cells)) > len(cells) / 20 and _estimate_fraction(cells, is_image) > 0
    # A small integer can match a file name by coincidence, so the name or position must also indicate IDs.
    has_id_name = has_keyword(name, keywords.ID_WORDS | path_names) or normalize_name(name) in path_names
    is_first_unnamed = column == 0 and not any(table.column_names)
    return (has_id_name or is_first_unnamed) and _estimate_fraction(cells, is_image) > 0.5


def select_split_column(table: Table, option: ColumnOption, candidates: list[int]) -> int | None:
    """Return the index of the split column among `candidates`, or None. Raise ZooError if it is ambiguous.

    It is detected by its name, by values that are split names, or as a boolean column such as is_valid.
    """
    if option is not None:
        return require_columns(table, option, "--split-column")[0]
    label_columns = _filter_by_name(table, candidates, keywords.LIKELY_LABEL_COLUMNS)

    def is_split_name(cell: str) -> bool:
        return infer_split(cell) is not None and not keywords.get_specific_words(cell)

    def has_splits(column: int) -> bool:
        cells, name = table.columns[column], table.column_names[column]
        if infer_split(name) and (split_words(name)[0] == "is" or label_columns):
            return is_boolean_column(cells)
        if len(values := set(cells)) > 10 or not any(map(is_split_name, values)):
            return False
        splits = keywords.infer_splits(values)
        return len(splits) == len(values) or (len(splits) > 1 and _estimate_fraction(cells, is_split_name) > 0.5)

    matches = _filter_by_name(table, candidates, keywords.SPLIT_COLUMNS)
    matches = matches or [c for c in candidates if c not in label_columns and has_splits(c)]
    if len(matches) > 1:
        titles = format_titles(table, matches)
        raise ZooError(f"{table.source} has several columns of splits: {titles}. Select one with --split-column.")
    return matches[0] if matches else None


def parse_splits(table: Table, column: int, is_explicit: bool) -> list[str]:
    """Return each row's split, or raise ZooError. `is_explicit` means that --split-column selected `column`."""
    cells, name = table.columns[column], table.column_names[column]
    counts, true_split = Counter(cells), infer_split(name)
    splits = keywords.infer_splits(counts)
    splits |= {cell: EXCLUDED_SPLIT for cell in counts if has_keyword(cell, keywords.UNLABELED_WORDS)}
    if true_split and is_boolean_column(cells):
        false_split = "test" if true_split == "train" else "train"
        splits = {cell: true_split if parse_boolean(cell) else false_split for cell in counts}
        if not is_explicit and sum(counts[cell] for cell in counts if splits[cell] == "val") > len(cells) / 2:
            raise ZooError(
                f"In {table.source}, {name} is mostly true, so it may not mark the validation split. "
                f"Pass --split-column {name} if it does, and --split-column none otherwise."
            )
    elif (is_explicit or normalize_name(name) == "partition") and counts.keys() == _NUMBERED_SPLITS.keys():
        splits = _NUMBERED_SPLITS if is_explicit or counts["0"] > len(cells) / 2 else {}
    for cell in (cell for cell in counts if cell not in splits):
        raise ZooError(
            f"{table.format_location(cells.index(cell))}: the split is {cell!r}; expected train, val or test. "
            "Correct it, or set --split-column to another column or to none."
        )
    return [splits[cell] for cell in cells]


def has_label_name(table: Table, column: int) -> bool:
    """Return whether `column` declares classes or has a name that indicates labels."""
    return column in table.classes or normalize_name(table.column_names[column]) in keywords.LIKELY_LABEL_COLUMNS


def select_label_columns(table: Table, option: ColumnOption, candidates: list[int], is_explicit: bool) -> list[int]:
    """Select the columns that hold the labels.

    Args:
        table: The parsed table.
        option: The value of --label-column.
        candidates: The indices of the columns that have no other role.
        is_explicit: Whether the user passed this table. If so, a sole candidate may have a metadata name.

    Returns:
        The column indices, or [] if the table only lists images.

    Raises:
        AmbiguousLabelsError: Several columns could hold the labels.
        ZooError: `option` matches no column.
    """
    if option is not None:
        return require_columns(table, option, "--label-column")
    names = table.column_names
    candidates = [c for c in candidates if any(table.columns[c]) or has_label_name(table, c)]
    candidates = [c for c in candidates if names[c] or not any(names)]
    synonyms = [c for c in candidates if has_label_name(table, c)]
    matches = _filter_by_name(table, candidates, keywords.LABEL_COLUMNS) or [c for c in synonyms if c in table.classes]
    if matches := matches or synonyms:
        return _select_class_column(table, matches, synonyms + _filter_by_name(table, candidates, _NAME_COLUMNS))
    boolean = [c for c in candidates if is_mostly_boolean(sample_cells(table.columns[c]))]
    if len(boolean) < 4 and _has_trailing_box(table, candidates):
        candidates = candidates[:-4]
    matches = [c for c in candidates if not _is_identifier_column(table, c)]
    if len(candidates) > 1 or not is_explicit:
        multi_hot = boolean if len(boolean) > 1 else []
        metadata = [c for c in matches if c not in multi_hot and has_keyword(names[c], keywords.METADATA_WORDS)]
        words = {word for name in names for word in split_words(name)}
        if len(metadata) < len(matches) and not any(words >= pair for pair in _GEOMETRY_PAIRS):
            # A height without a width is not the image's, so it may be the label.
            numeric = [c for c in metadata if keywords.infer_column_kind(names[c]) not in (None, "class")]
            metadata = [c for c in metadata if c not in numeric or len(set(table.columns[c])) == 1]
        matches = [c for c in matches if c not in metadata]
    non_boolean = [c for c in matches if c not in boolean and split_words(names[c])[-1:] != ("id",)]
    boolean = [c for c in matches if c in boolean]
    if len(boolean) > 1 and not non_boolean and (any(names) or len(boolean) > 2):
        return boolean
    return _select_class_column(table, matches, matches)


def _select_class_column(table: Table, columns: list[int], name_columns: list[int]) -> list[int]:
    """Return the one of `name_columns` that names the class indices in `columns`, and record its order.

    Without one, return `columns`, or raise `AmbiguousLabelsError` if there are several.
    """
    numeric = [c for c in columns if all(is_numeral(cell) and cell[0] != "-" for cell in set(table.columns[c]))]
    for column in name_columns if len(numeric) == 1 else ():
        pairs = set(zip(table.columns[numeric[0]], cells := table.columns[column], strict=True))
        is_text = all(name and parse_boolean(name) is None and not is_numeral(name) for _, name in pairs)
        is_bijection = 1 < len(pairs) == len(dict(pairs)) == len(set(cells))
        is_repeated = column in columns or len(pairs) < len(cells)  # Any two unique columns are a bijection.
        if is_text and is_bijection and is_repeated and set(columns) <= {*numeric, column}:
            table.classes[column] = [name for _, name in sorted(pairs, key=lambda pair: float(pair[0]))]
            return [column]
    if len(columns) > 1:
        raise AmbiguousLabelsError(
            f"{table.source} has several columns that could be the labels: {format_titles(table, columns)}. "
            "Set --label-column to a name, a position or a comma-separated list."
        )
    return columns


def _has_trailing_box(table: Table, candidates: list[int]) -> bool:
    """Return whether a table without a header ends in four bounding box coordinates."""
    coordinates = (cell for column in candidates[-4:] for cell in sample_cells(table.columns[column]))
    return not any(table.column_names) and len(candidates) in (4, 5) and all(map(is_numeral, coordinates))


def _is_identifier_column(table: Table, column: int) -> bool:
    """Return whether `column` holds IDs, row numbers or the paths of other images."""
    cells = table.columns[column]
    if _estimate_fraction(cells, has_image_suffix) > 0.5:
        return True
    if len(set(cells)) < len(cells) or len(cells) < 2:
        return False
    if has_keyword(table.column_names[column], keywords.ID_WORDS - {"name"}):
        return True
    if has_keyword(table.column_names[column], keywords.REGRESSION_WORDS):
        return False
    if _estimate_fraction(cells, lambda cell: parse_number(cell) is None) > 0.5:
        return len(cells) > 10
    return len(cells) > 3 and all(cell == str(number) for number, cell in enumerate(cells, cells[0] == "1"))
