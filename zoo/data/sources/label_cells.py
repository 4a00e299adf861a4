"""The syntax of a single label cell: numbers with units, booleans, lists, boxes and missing-value markers."""

import json
import math
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from zoo.data.sources import keywords

_BOOLEANS: dict[object, bool] = dict.fromkeys((1, "true", "yes", "y", "t"), True)
_BOOLEANS |= dict.fromkeys((0, -1, "false", "no", "n", "f"), False)
_QUANTITY_PATTERNS = {
    mark: re.compile(
        rf"([$€£¥]?) ?([-+]?(?:[1-9]\d{{0,2}}(?:[{separator}\s'’]\d{{3}})+|\d+|(?=[{mark}]\d))(?:[{mark}]\d*)?"
        r"(?:[eE][-+]?\d+)?)\s*((?:[%°$€£¥]|[^\W\d_])\D*[23]?|)"
    )
    for mark, separator in (".,", ",.")
}
"""By decimal mark: a currency, a number with optional thousands separators, and a unit."""
_MISSING_MARKER = re.compile(r"#(N/A|NA|[A-Z/0]+[!?])|<?NA>?|(?i:n/a|n\.a\.|nan|null)|\\N|\?+|[-–—]+")
_BOXES = re.compile(r"(?:[^\W\d]\S*(?: -?[0-9.]+){4}(?: |$))+")
_LIST = re.compile(r"""\[.*\]|\((?:['"].*|[\d, ]*)\)|\{['"][^:]*\}|\{"choices": ?(\[.*\])\}""", re.S)

LabelsByCell = dict[str, tuple[str, ...]]
"""The labels that each distinct cell contains."""


def parse_quantity(cell: str, marks: Iterable[str] = ".,") -> tuple[float, str] | None:
    """Return the finite value and the unit of `cell` under the first of the decimal `marks` that fits, or None."""
    for mark in marks:
        if match := _QUANTITY_PATTERNS[mark].fullmatch(cell.replace("−", "-")):
            value = float(re.sub(rf"[^-+\deE{mark}]", "", match[2]).replace(",", "."))
            return (value, match[1] + match[3]) if math.isfinite(value) else None
    return None


def parse_number(cell: str) -> float | None:
    """Return `cell` as a finite float, with either decimal mark and without its unit, or None."""
    return quantity[0] if (quantity := parse_quantity(cell)) else None


@lru_cache(64)
def parse_boolean(cell: str) -> bool | None:
    """Return `cell` as a boolean, or None. -1 is False."""
    value, unit = parse_quantity(cell) or (cell.lower(), "")
    return None if unit else _BOOLEANS.get(value)


def is_boolean_column(cells: Collection[str]) -> bool:
    """Return whether all `cells` are booleans. With both 0 and -1 they are not, as -1 then means "uncertain"."""
    values = set(cells)
    return all(parse_boolean(cell) is not None for cell in values) and not {0, -1} <= set(map(parse_number, values))


def is_mostly_boolean(cells: Collection[str]) -> bool:
    """Return whether `cells` are booleans or blank, apart from a few typos, which parsing then reports by line."""
    invalid = [cell for cell in cells if cell and parse_boolean(cell) is None]
    return len(invalid) <= sum(map(bool, cells)) / 5 and len(set(invalid)) <= 3


def is_missing_label(cell: str) -> bool:
    """Return whether `cell` could be a placeholder for a missing or withheld label."""
    return cell.lower() in {"", "-1", "none", *keywords.UNLABELED_WORDS} or bool(_MISSING_MARKER.fullmatch(cell))


def parse_boxes(cells: Collection[str]) -> LabelsByCell | None:
    """Return each cell's class names if all `cells` have the form "name x1 y1 x2 y2 ...", and otherwise None."""
    return {cell: tuple(cell.split()[::5]) for cell in cells} if all(map(_BOXES.fullmatch, cells)) else None


def parse_list(cell: str) -> tuple[str, ...] | None:
    """Parse a JSON list, Label Studio's choices, or a printed Python collection or NumPy array; or return None."""
    if not (match := _LIST.fullmatch(cell)):
        return None
    try:
        return tuple(filter(None, map(str, json.loads(match[1] or cell))))
    except (ValueError, RecursionError):
        quoted = re.findall(r"""'([^']*)'|"([^"]*)\"""", cell)
        return (
            tuple(filter(None, map("".join, quoted))) if quoted else split_cell(cell[1:-1], "," if "," in cell else " ")
        )


def split_cell(cell: str, *separators: str) -> tuple[str, ...]:
    """Return the non-blank parts of `cell` between any of `separators`."""
    parts = re.split("|".join(map(re.escape, separators)), cell) if separators else [cell]
    return tuple(filter(None, map(str.strip, parts)))


def find_missing_markers(cells: Collection[str], numbers: dict[str, float | None]) -> list[str]:
    """Return the distinct `cells` of a column that may mark a missing value: NA, -1, -999, and among numbers None."""
    values = {value for cell in cells if (value := numbers[cell]) is not None}
    words = [cell for cell in cells if cell and numbers[cell] is None]
    if len(values) < 2 or not all(map(is_missing_label, words)):
        words = [cell for cell in words if _MISSING_MARKER.fullmatch(cell) and not (cell == "-" and "+" in cells)]
    sentinels = {value for value in values if re.fullmatch(r"-1|-9|-?99+(\.9+)?", f"{value:.15g}")}
    low, high = min(values - sentinels, default=0), max(values - sentinels, default=0)
    sentinels = {value for value in sentinels if value < 0 <= low or not 2 * low - high <= value <= 2 * high - low}
    if low < 0 or all(numbers[cell] in (-1, 1) or is_missing_label(cell) for cell in numbers):
        sentinels -= {-1, -9}
    return words + [cell for cell in cells if numbers[cell] in sentinels]
