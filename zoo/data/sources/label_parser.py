"""Parse label columns: list the readings that fit every cell, and continue only if there is one."""

import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import chain, compress, zip_longest
from typing import Any, NamedTuple

from zoo.data.labels import find_similar_labels, find_spelling_variants, sort_labels
from zoo.data.samples import BlankLabelError, SourceOptions
from zoo.data.sources import keywords
from zoo.data.sources.label_cells import (
    LabelsByCell,
    find_missing_markers,
    is_mostly_boolean,
    parse_boolean,
    parse_boxes,
    parse_list,
    parse_number,
    parse_quantity,
    split_cell,
)
from zoo.utils.errors import ZooError

_MAX_UNNAMED_CLASSES = 10
"""The number of distinct integers up to which a column may hold classes, whatever its name."""
_MAX_SIZE_CLASSES = 25
"""The same for numbers with a unit, which may name the sizes of a product."""
_SCALAR_READINGS = {
    "single": ("one class", "--task single"),
    "multi": ("one tag", "--tag-separator=none"),
    "regression": ("a regression target", "--task regression"),
}


class LabelColumns(NamedTuple):
    """The unparsed label columns of one or more tables.

    Attributes:
        column_names: The title of each column.
        columns: The cells of each column.
        format_location: Formats a row index for messages.
        classes: The ordered classes that the source declares, or [].
        delimiter: The text between the table's cells, or "".
        has_row_per_tag: Whether an image has several rows with different cells.
    """

    column_names: list[str]
    columns: list[list[str]]
    format_location: Callable[[int], str]
    classes: list[str]
    delimiter: str = ""
    has_row_per_tag: bool = False

    def get_distinct_cells(self) -> list[str]:
        """Return the distinct cells of all columns, in order of first occurrence."""
        return list(dict.fromkeys(chain.from_iterable(self.columns)))

    def describe_cell(self, cell: str) -> str:
        """Describe the first occurrence of `cell`, as in "a.csv, line 3: age is '?'"."""
        name, column = next(pair for pair in zip(self.column_names, self.columns, strict=True) if cell in pair[1])
        return f"{self.format_location(column.index(cell))}: {name} is {cell!r}"


class ParsedLabels(NamedTuple):
    """The task, the ordered label names ([] if the source defines no order) and each row's label or None."""

    task: str
    labels: list[str]
    values: list[Any]


class Reading[T](NamedTuple):
    """An interpretation that fits every cell, and the command-line option that selects it."""

    value: T
    description: str
    option: str


def _select_reading[T](subject: str, readings: list[Reading[T]]) -> T:
    """Return the value that all `readings` agree on, or raise a ZooError that lists them after `subject`."""
    if all(reading.value == readings[0].value for reading in readings):
        return readings[0].value
    raise _build_reading_error(subject, readings)


def _build_reading_error[T](subject: str, readings: list[Reading[T]]) -> ZooError:
    choices = ", or ".join(f"{reading.description} (pass {reading.option})" for reading in readings)
    return ZooError(f"{subject}, which could be {choices}.")


def parse_labels(raw: LabelColumns, options: SourceOptions) -> ParsedLabels:
    """Parse `raw`. Raise ZooError if a label is invalid, or if `options` leave several readings."""
    raw = raw._replace(columns=[[unicodedata.normalize("NFC", cell) for cell in column] for column in raw.columns])
    missing = _find_missing_values(raw, options)
    is_labeled = [missing.isdisjoint(cells) for cells in zip(*raw.columns, strict=True)]
    if not (rows := list(compress(range(len(is_labeled)), is_labeled))):
        raise ZooError(f"{raw.describe_cell(min(missing))}, and no other row has a label. See --missing-values.")
    columns = [list(compress(column, is_labeled)) for column in raw.columns]
    labeled = raw._replace(columns=columns, format_location=lambda index: raw.format_location(rows[index]))
    parsed = _parse_columns(_expand_vectors(labeled, options.task), options)
    values = iter(parsed.values)
    return parsed._replace(values=[next(values) if has_label else None for has_label in is_labeled])


def _find_missing_values(raw: LabelColumns, options: SourceOptions) -> set[str]:
    """Return the cells that mean no label. Without `options.missing_values`, only "unlabeled" has that one reading."""
    numbers = {cell: parse_number(cell) for cell in raw.get_distinct_cells()}
    if options.missing_values == "none":
        return set()
    unlabeled = [cell for cell in numbers if cell.lower() in keywords.UNLABELED_CLASSES]
    if options.missing_values is not None:
        markers = [*map(str.strip, options.missing_values.split(",")), *unlabeled]
        marker_numbers = set(map(parse_number, markers)) - {None}
        return {cell for cell, number in numbers.items() if cell in markers or number in marker_numbers}
    markers = [marker for column in raw.columns for marker in find_missing_markers(Counter(column), numbers)]
    if not (markers := [cell for cell in markers if cell not in unlabeled]) or raw.classes:
        return set(unlabeled)
    option = shlex.quote(",".join(dict.fromkeys(cell.replace(",", ".") for cell in markers)))
    readings = [Reading(True, "a missing value that excludes its row", f"--missing-values={option}")]
    is_numeric = len(raw.columns) > 1 or "regression" in (options.task, *_list_scalar_tasks(raw, 0, options)[:1])
    if not is_numeric or all(numbers[cell] is not None for cell in markers):
        readings.append(Reading(False, "a valid value", "--missing-values=none"))
    raise _build_reading_error(raw.describe_cell(markers[0]), readings)


def _expand_vectors(raw: LabelColumns, task: str | None) -> LabelColumns:
    """Replace a column of multi-hot or float vectors with one column for each index."""
    cells = list(filter(None, raw.get_distinct_cells()))
    is_scalar = None not in map(parse_boolean if task == "multi" else parse_number, cells)
    if len(raw.columns) > 1 or raw.classes or is_scalar:
        return raw
    vectors = {cell: parse_list(cell) or split_cell(cell, *"|;, ") for cell in cells}
    items, min_length = set(chain.from_iterable(vectors.values())), min(map(len, vectors.values()))
    if min_length < 2 or not all(re.fullmatch(r"[-+.\de]+|True|False", item) for item in items):
        return raw
    values = {parse_boolean(item) if item.isalpha() else parse_number(item) for item in items}
    has_targets = task == "regression" or (task is None and "." in "".join(items))
    # Vectors that are longer than the number of distinct values are multi-hot with a typo, not sets of tags.
    if not (values <= {0, 1} or min_length > len(values) or (has_targets and all(map(parse_list, cells)))):
        return raw
    columns = list(map(list, zip_longest(*(vectors.get(cell, ()) for cell in raw.columns[0]), fillvalue="(missing)")))
    return raw._replace(column_names=list(map(str, range(len(columns)))), columns=columns)


def _parse_columns(raw: LabelColumns, options: SourceOptions) -> ParsedLabels:
    kinds, task = list(map(keywords.infer_column_kind, raw.column_names)), options.task
    if task == "regression":
        return _parse_regression(raw, options)
    if len(raw.columns) > 1:
        tasks = (_list_scalar_tasks(raw, index, options) for index in range(len(kinds)))
        has_quantity = ["regression"] in tasks or all(len(set(c)) > _MAX_UNNAMED_CLASSES for c in raw.columns)
        if task is None and has_quantity and "class" not in kinds and not all(map(is_mostly_boolean, raw.columns)):
            return _parse_regression(raw, options)
        return _parse_indicators(raw, options)
    if task == "multi" and kinds[0] not in ("class", "label") and is_mostly_boolean(raw.columns[0]):
        return _parse_indicators(raw, options)
    cells = raw.get_distinct_cells()
    lists = {cell: tags for cell in cells if (tags := parse_list(cell)) is not None}
    if lists and task != "multi" and all(re.fullmatch(r"\(\d+, ?\d+\)", cell) for cell in lists):
        if task is None and kinds[0] != "quantity":
            readings = [Reading("single", "an interval", "--task single"), Reading("multi", "two tags", "--task multi")]
            raise _build_reading_error(raw.describe_cell(next(iter(lists))), readings)
        return _build_labels(raw, "single", {cell: split_cell(cell) for cell in cells})
    if lists and (len(lists) == sum(map(bool, cells)) or any(re.match(r""".['"]""", cell) for cell in lists)):
        return _build_labels(raw, task or "multi", {cell: lists.get(cell, split_cell(cell)) for cell in cells})
    if raw.classes:
        return _build_labels(raw, task or "single", {cell: split_cell(cell) for cell in cells})
    if boxes := parse_boxes(cells):
        return _build_labels(raw, task or "single", boxes)
    selected_task, separators = _select_cell_format(raw, options)
    if selected_task == "regression":
        return _parse_regression(raw, options)
    labels = {cell: split_cell(cell, *separators) for cell in cells}
    if separators and options.tag_separator is None:
        _reject_mixed_separators(raw, labels)
    return _build_labels(raw, selected_task, labels)


def _list_scalar_tasks(raw: LabelColumns, index: int, options: SourceOptions) -> list[str]:
    """List the tasks that fit the column `index` if it has one label per cell."""
    kind, counts = keywords.infer_column_kind(raw.column_names[index]), Counter(filter(None, raw.columns[index]))
    quantities = {cell: quantity for cell in counts if (quantity := parse_quantity(cell, options.decimal_mark or ".,"))}
    values, units = {value for value, _ in quantities.values()}, {unit for _, unit in quantities.values()} - {""}
    if len(quantities) <= len(counts) / 2 or len(units) > max(1, len(quantities) / 3):
        return ["single"]
    if units and "size" in keywords.split_words(raw.column_names[index]):
        kind = None
    kind = kind or ("quantity" if units == {"%"} else None)
    has_few_values, is_repeated = len(values) <= _MAX_UNNAMED_CLASSES, len(counts) <= counts.total() / 2
    if is_integer := all(value.is_integer() for value in values):
        is_dense = kind == "label" and min(values) in (0, 1) and max(values) < 1.5 * len(values)
        is_index = is_dense or (kind in ("label", "ordinal") and has_few_values)
        has_decimals = all(re.search(r"[.,]\d", cell) for cell in quantities)  # 4.0 may be a score.
        if len(values) <= 2 or (is_index and not has_decimals):
            return ["single"]
    if kind == "class":
        return ["single"] if is_integer or is_repeated else ["single", "regression"]
    could_be_names = len(values) <= (_MAX_SIZE_CLASSES if units else _MAX_UNNAMED_CLASSES)
    could_be_names |= kind in ("label", "ordinal") or (kind is None and min(counts.values()) > 1)
    could_be_indices = is_integer and (has_few_values or not (units or kind == "quantity"))
    return ["single", "regression"] if could_be_indices or (is_repeated and could_be_names) else ["regression"]


def _select_cell_format(raw: LabelColumns, options: SourceOptions) -> tuple[str, tuple[str, ...]]:
    """Return the task of a single column, and the separators between the tags in a cell."""
    if options.task == "single":
        return "single", ()
    if options.tag_separator is not None:
        return "multi", () if options.tag_separator == "none" else (options.tag_separator,)
    cells, name = raw.get_distinct_cells(), raw.column_names[0]
    present = [char for char in "|;\n, +/" if char != options.decimal_mark and any(char in cell for cell in cells)]
    strong = tuple(char for char in present if char in "|;\n") or ("," in present) * (",",)
    has_tag_name = keywords.normalize_name(name) in keywords.TAG_COLUMNS and (bool(present) or "" in cells)
    is_multi = options.task == "multi" or has_tag_name
    tasks = ["multi"] if is_multi else _list_scalar_tasks(raw, 0, options)
    readings = [Reading((task, tuple[str, ...]()), *_SCALAR_READINGS[task]) for task in tasks]
    example = max(cells, key=len)
    for separators in [strong] if strong else [(char,) for char in present]:
        parts = {cell: split_cell(cell, *separators) for cell in cells}
        can_split, can_keep = _check_separator(raw, parts, separators[0], is_multi)
        readings = [reading for reading in readings if can_keep or reading.value[1]]
        if can_split:
            example = next(cell for cell in cells if separators[0] in cell)
            option = f"--tag-separator={shlex.quote(separators[0])}"
            readings.append(Reading(("multi", separators), "several tags", option))
    return _select_reading(raw.describe_cell(example), readings)


def _reject_mixed_separators(raw: LabelColumns, labels: LabelsByCell) -> None:
    tags = set(chain.from_iterable(labels.values()))
    compounds = {tag for tag in tags if " " in tag and tags.issuperset(tag.split())}
    compounds |= {tag for tag in tags if "," in tag and not tags.isdisjoint(split_cell(tag, ","))}
    for cell, names in labels.items():
        if not compounds.isdisjoint(names) or ("|" in cell and ";" in cell):
            raise ZooError(
                f"{raw.describe_cell(cell)}, which may use a second tag separator. Use one in all rows, or set "
                "--tag-separator to the only one."
            )


def _check_separator(raw: LabelColumns, parts: LabelsByCell, separator: str, is_multi: bool) -> tuple[bool, bool]:
    """Return whether `separator` could divide the cells into `parts`, and whether it could be part of a label."""
    name, compounds = raw.column_names[0], [tags for tags in parts.values() if len(tags) > 1]
    if not is_multi and (not compounds or keywords.infer_column_kind(name) == "quantity"):
        return False, True
    cells_by_tag = defaultdict(list)
    for cell, tag in ((cell, tag) for cell, tags in parts.items() for tag in set(tags)):
        cells_by_tag[tag].append(cell)
    # A tag also occurs in other cells. The "golden" of "golden retriever" does not.
    is_shared = [[len(cells_by_tag[tag]) > 1 for tag in tags] for tags in compounds]
    has_shared_tags = sum(map(any, is_shared)) > len(compounds) / 2
    is_recombined = sum(map(all, is_shared)) > 2 / 3 * len(compounds)
    # A tag may occur alone or at several indices. The words of "fresh apple" and "old pear" do neither.
    indices = {(tag, index) for tags in compounds for index, tag in enumerate(dict.fromkeys(tags))}
    has_lone_tag = any(tag in parts for tag, _ in indices)
    has_free_tag = has_lone_tag or len(indices) > len(dict(indices))
    is_combinatorial = (has_lone_tag or (has_free_tag and is_recombined)) and sum(map(bool, parts)) > len(cells_by_tag)
    is_numeric = sum(parse_quantity(cell) is not None for cell in parts) > 0.9 * sum(map(bool, parts))
    if separator in "|;\n":
        is_frequent = sum(len(parts[cell]) > 1 for cell in raw.columns[0]) > len(raw.columns[0]) / 10
        return True, not (is_multi or is_combinatorial or (has_free_tag and is_frequent))
    if (all(map(str.isdecimal, cells_by_tag)) and separator in ", ") or (is_numeric and separator == ","):
        # Tags are distinct and unpadded, unlike 5,5 and 3,05.
        is_decimal = any(first == last or re.match(r"0\d", last) for first, *_, last in compounds)
        return is_multi or (has_free_tag and not is_decimal) or not is_numeric, is_numeric and not is_multi
    if raw.has_row_per_tag and not is_combinatorial:
        return False, True
    if separator == ",":
        return is_multi or is_combinatorial or has_shared_tags, not (is_combinatorial or (is_multi and has_shared_tags))
    # Words that only occur together, such as "traffic" and "light", may be one tag.
    is_separable = len(set(map(tuple, cells_by_tag.values()))) == len(cells_by_tag)
    is_separable &= separator == " " and all(map(keywords.normalize_name, cells_by_tag))
    is_plural = is_multi or keywords.normalize_name(name) in keywords.MULTILABEL_COLUMNS
    rarely_repeats = len(compounds) > max(len(raw.columns[0]) / 2, 10)
    could_be_tags = is_recombined or (has_shared_tags and rarely_repeats)
    could_be_tags &= has_free_tag or keywords.infer_column_kind(name) != "class"
    return is_multi or is_combinatorial or could_be_tags, not (is_plural and is_combinatorial and is_separable)


def _build_labels(raw: LabelColumns, task: str, labels: LabelsByCell) -> ParsedLabels:
    """Validate each cell's `labels`, and unify the spellings of integers."""
    has_labels = any(labels.values())
    for cell, names in labels.items():
        if not names and (task == "single" or not has_labels):
            location = raw.format_location(raw.columns[0].index(cell))
            raise BlankLabelError(
                f"{location} has no label. Fill it in, or exclude such rows with --missing-values='', or with a comma "
                "after its other values. With --teacher, training uses them as unlabeled images."
            )
        if len(set(names)) > 1 and task == "single":
            raise ZooError(f"{raw.describe_cell(cell)}, which has several classes. Pass --task multi.")
        if any(name.startswith(("{'", '{"')) for name in names):
            raise ZooError(f"{raw.describe_cell(cell)}, which is a nested record. Pass another --label-column.")
        if re.search(r"[\x00-\x08\x0e-\x1f\x7f]", cell):
            raise ZooError(f"{raw.describe_cell(cell)}, which has a control character. Remove it.")
    all_names = [] if raw.classes else list(chain.from_iterable(labels.values()))
    if pair := find_similar_labels(all_names):
        cell = next(cell for cell, names in labels.items() if pair[1] in names)
        raise ZooError(
            f"{raw.describe_cell(cell)}, but {pair[1]!r} and the earlier {pair[0]!r} differ only in case or spacing. "
            "Use one spelling if they are one class, and distinct names otherwise."
        )
    canonical = find_spelling_variants(all_names)
    labels = {cell: tuple(sort_labels(canonical.get(name, name) for name in names)) for cell, names in labels.items()}
    values = [labels[cell] if task == "multi" else labels[cell][0] for cell in raw.columns[0]]
    return ParsedLabels(task, [unicodedata.normalize("NFC", name) for name in raw.classes], values)


def _parse_regression(raw: LabelColumns, options: SourceOptions) -> ParsedLabels:
    """Parse numbers with one decimal mark in all columns, and one unit in each."""
    cells, marks = raw.get_distinct_cells(), options.decimal_mark or ".,"
    by_mark = {mark: {cell: value for cell in cells if (value := parse_quantity(cell, mark))} for mark in marks}
    quantities = max(by_mark.values(), key=len)
    for column in raw.columns:
        units = Counter(quantities[cell][1] for cell in column if cell in quantities)
        unit = max(units, key=units.__getitem__, default="")
        for cell in (cell for cell in column if cell not in quantities or quantities[cell][1] != unit):
            raise (ZooError if cell else BlankLabelError)(
                f"{raw.describe_cell(cell)}; expected a number with the other rows' decimal mark and unit. Correct it, "
                "list it in --missing-values to exclude such rows, or pass --task single for classes."
            )
    readings = [(mark, parsed) for mark, parsed in by_mark.items() if len(parsed) == len(cells)]
    if raw.delimiter != ";" and all("." in cell for cell in cells):  # The format "%.3f".
        readings = readings[:1]
    cell = next((cell for cell in cells if readings[0][1][cell] != readings[-1][1][cell]), cells[0])
    quantities = _select_reading(
        raw.describe_cell(cell),
        [Reading(parsed, f"{parsed[cell][0]:.15g}", f"--decimal-mark={mark}") for mark, parsed in readings],
    )
    values = [tuple(quantities[cell][0] for cell in row) for row in zip(*raw.columns, strict=True)]
    return ParsedLabels("regression", raw.column_names, values)


def _parse_indicators(raw: LabelColumns, options: SourceOptions) -> ParsedLabels:
    """Parse one-hot or multi-hot columns."""
    cells, task = raw.get_distinct_cells(), options.task
    for cell in (cell for cell in cells if cell and parse_boolean(cell) is None):
        raise ZooError(
            f"{raw.describe_cell(cell)}; expected 0 or 1. Correct it, list it in --missing-values "
            "to exclude such rows, or pass --task regression if the columns are regression targets."
        )
    if "" in cells and task is None and False in map(parse_boolean, cells):
        readings = [Reading("", "a missing value", "--missing-values=''"), Reading("0", "absent", "--task multi")]
        raise _build_reading_error(raw.describe_cell(""), readings)
    rows = (tuple(compress(raw.column_names, map(parse_boolean, row))) for row in zip(*raw.columns, strict=True))
    values = [None if len(tags) == 1 and tags[0].lower() in keywords.UNLABELED_CLASSES else tags for tags in rows]
    multi_hot_row = next((row for row, tags in enumerate(values) if tags and len(tags) > 1), None)
    if task == "single" and multi_hot_row is not None:
        raise ZooError(f"{raw.format_location(multi_hot_row)} is not one-hot. Correct it, or pass --task multi.")
    if task is None and multi_hot_row is None and () in values:
        tasks = [Reading("single", "a row to exclude", "--task single"), Reading("multi", "no tags", "--task multi")]
        raise _build_reading_error(f"{raw.format_location(values.index(()))} has no class", tasks)
    if task == "multi" or multi_hot_row is not None:
        return ParsedLabels("multi", raw.column_names, values)
    return ParsedLabels("single", raw.column_names, [tags[0] if tags else None for tags in values])
