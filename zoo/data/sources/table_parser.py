"""Parse CSV, TSV, JSON, whitespace-separated text and workbooks into columns, detecting the delimiter and header."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any, NamedTuple

from zoo.data.images import IMAGE_SUFFIXES
from zoo.data.sources import keywords, spreadsheets
from zoo.data.sources.file_tree import FileTree
from zoo.data.sources.keywords import has_image_suffix, normalize_name, split_words
from zoo.utils.errors import ZooError

_DELIMITERS = ",\t;|"
_PATH_THEN_WHITESPACE, _WHITESPACE = "path", " "
_SNIFF_ROWS = 60
PREVIEW_BYTES = 2**17
_LEADING_PATH = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(\s.*|$)", re.I)
_HEADER_NAMES = keywords.LIKELY_LABEL_COLUMNS | keywords.PATH_COLUMNS

_Row = tuple[int, list[str]]
ImagePredicate = Callable[[str], bool]
"""Return whether a cell refers to an image."""


@dataclass
class Table:
    """Columns of text, independent of the source format.

    Attributes:
        source: The file or object that holds the table, for messages.
        column_names: The header. Every name is empty if the table has no header.
        columns: The cells of each column.
        row_ids: Each row's line number or key, for messages.
        row_unit: What `row_ids` identifies, such as "line" or "record".
        classes: The ordered class names by column index, for columns that declare them.
        sheet: The sheet's name, if the table is in a workbook.
        delimiter: The text between cells, or "" if the source is not delimited text.
    """

    source: str
    column_names: list[str]
    columns: list[list[str]]
    row_ids: Sequence[int | str]
    row_unit: str = "line"
    classes: dict[int, list[str]] = field(default_factory=dict)
    sheet: str = ""
    delimiter: str = ""

    def format_location(self, row: int) -> str:
        """Return the location of row index `row`, such as "labels.csv, line 3"."""
        return f"{self.source}, {self.row_unit} {self.row_ids[row]}"

    def get_title(self, column: int) -> str:
        """Return the name of `column`, or its 1-based position if it has no name."""
        return self.column_names[column] or f"column {column + 1}"


def format_cell(value: Any) -> str:
    """Convert a JSON or Python value to cell text. A collection becomes a JSON list, and None is empty."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(format_cell, value))
        return json.dumps(items if isinstance(value, list | tuple) else sorted(items))
    return "" if value is None else str(value)


class _Dialect(NamedTuple):
    delimiter: str
    header: list[str]
    header_line: int
    """Without a header, the line before the first data row."""
    column_count: int
    image_count: int


def _iter_rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Yield the line number and cells of each non-empty row."""
    lines = io.StringIO(text, newline="")
    if delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows: Iterable[_Row] = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    else:
        rows = enumerate((_split_whitespace(line.strip(), delimiter) for line in lines), 1)
    return (row for row in rows if any(row[1]))


def _split_whitespace(line: str, delimiter: str) -> list[str]:
    match = _LEADING_PATH.fullmatch(line) if delimiter == _PATH_THEN_WHITESPACE else None
    return [match[1].strip('"'), *match[2].split()] if match else [cell.strip('"') for cell in line.split()]


def _is_header(cells: list[str]) -> bool:
    return any(normalize_name(cell) in _HEADER_NAMES or split_words(cell)[-1:] == ("id",) for cell in cells)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(map(has_image_suffix, cells))


def _sniff_dialect(all_rows: Iterable[_Row], delimiter: str, is_image: ImagePredicate) -> _Dialect | None:
    """Find the first row that refers to an image, and search the rows above it for a header."""
    rows, is_whitespace = list(islice(all_rows, _SNIFF_ROWS)), delimiter not in _DELIMITERS
    rows = rows if is_whitespace else [row for row in rows if len(row[1]) > 1]
    data = [row for row in rows if any(map(has_image_suffix, row[1]))]
    if has_ids := len(data) < len(rows) / 10:
        body = rows[1:] if rows and _is_header(rows[0][1]) else rows
        data = [row for row in body if not _is_comment(row[1]) and any(map(is_image, row[1]))]
    if not (image_count := sum(any(map(is_image, cells)) for _, cells in data)):
        return None
    line, first_row = data[0]
    preamble = [row for row in rows if row[0] < line and sum(map(bool, row[1])) > 1 - is_whitespace]
    if is_whitespace:  # The header may omit the image column.
        preamble = [row for row in preamble if len(first_row) - len(row[1]) in (0, len(row[1]) > 1)]
    headers = [row for row in preamble if _is_header(row[1])]
    non_comments = [row for row in preamble if not _is_comment(row[1])]
    complete_headers = [row for row in headers if len(row[1]) >= len(first_row)]
    candidates = complete_headers or headers or (non_comments[:1] if has_ids else non_comments)
    header_line, header = candidates[-1] if candidates else (line - 1, [])
    if is_whitespace and header and len(header) < len(first_row):
        header = ["image", *header]
    return _Dialect(delimiter, header, header_line, len(header or first_row), image_count)


def _build_table(all_rows: Iterable[_Row], dialect: _Dialect, source: str, **fields: Any) -> Table:
    delimiter, header, header_line, width, _ = dialect
    body = (row for row in all_rows if row[0] > header_line)
    rows = [(line, cells) for line, cells in body if cells != header and not _is_comment(cells)]
    if delimiter not in _DELIMITERS and width <= 2 + len(rows[0][1]) * (not header):
        is_ragged = len({len(cells) for _, cells in rows if len(cells) > 1}) > 1
        if is_ragged or len(header) == 2:  # The rest of each line is a single label cell.
            rows, width = [(line, [cells[0], " ".join(cells[1:])]) for line, cells in rows], 2
    for line, cells in rows:
        if any(cells[width:]):
            raise ZooError(f"{source}, line {line} has too many cells. Quote values that contain the delimiter.")
        for cell in (cell for cell in cells if "\n" in cell or "\r" in cell):
            if any(map(has_image_suffix, re.split(r"[\s,;|]", cell))) or cell.count("\n") > 20:
                raise ZooError(f"{source}, line {line}: a quote is never closed, so one cell spans several rows.")
        cells += [""] * (width - len(cells))
    columns = [[cells[column] for _, cells in rows] for column in range(width)]
    return Table(source, header or [""] * width, columns, [line for line, _ in rows], **fields)


def _parse_sheet(name: str, cells: list[list[str]], source: str, is_image: ImagePredicate) -> Table | None:
    """Parse the rows `cells` of the sheet `name`, without its empty columns."""
    used_columns = [any(column) for column in zip(*cells, strict=True)]
    rows = [(number, list(compress(row, used_columns))) for number, row in enumerate(cells, 1) if any(row)]
    dialect = _sniff_dialect(rows, _WHITESPACE if sum(used_columns) == 1 else ",", is_image)
    return _build_table(rows, dialect, f"{source} [{name}]", row_unit="row", sheet=name) if dialect else None


def _load_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ZooError(f"{location} is not JSON: {error}.") from error


def _parse_json(text: str, source: str, is_image: ImagePredicate) -> Table | None:
    """Parse JSON Lines, a list of records, or an object that maps image names to labels."""
    if is_jsonl := not source.lower().endswith(".json"):
        lines = enumerate(text.split("\n"), 1)
        records = {number: _load_json(line, f"{source}, line {number}") for number, line in lines if line.strip()}
    else:
        if isinstance(document := _load_json(text, source), dict):
            fields = {name: value if isinstance(value, dict) else {"label": value} for name, value in document.items()}
            document = [{"image": name} | fields[name] for name in filter(has_image_suffix, fields)]
        records = dict(enumerate(document, 1)) if isinstance(document, list) else {}
    if not all(isinstance(record, dict) for record in records.values()):
        return None
    keys = list(dict.fromkeys(key for record in islice(records.values(), 1000) for key in record))
    columns = [[format_cell(record.get(key)).strip() for record in records.values()] for key in keys]
    has_images = any(is_image(cell) for column in columns for cell in column[:_SNIFF_ROWS])
    return Table(source, keys, columns, list(records), "line" if is_jsonl else "record") if has_images else None


def is_table_file(name: str) -> bool:
    """Return whether `name` has the suffix of a text table or a workbook."""
    return name.lower().endswith(keywords.TABLE_SUFFIXES) or spreadsheets.is_spreadsheet(name)


class TableFile:
    """A UTF-8 text table or a workbook. Delimited text is read in full only if its preview refers to images.

    Args:
        tree: The directory or archive that holds the file.
        name: The file's name in `tree`. Its suffix selects the format.
        source: The file's name for messages. The default is `name`.

    Attributes:
        preview: The first `PREVIEW_BYTES` of the text, or the first rows of each sheet as tab-separated text.

    Raises:
        ZooError: The file cannot be decoded.
    """

    def __init__(self, tree: FileTree, name: str, source: str = "") -> None:
        self._tree, self._name, self._source = tree, name, source or name
        if spreadsheets.is_spreadsheet(name):
            content = tree.read_file(name, spreadsheets.MAX_WORKBOOK_BYTES + 1)
            self._sheets = dict(spreadsheets.iter_sheets(content, self._source))
            self.preview = "\n".join("\t".join(row) for rows in self._sheets.values() for row in rows[:1000])
        else:
            self.preview = self._read_text(PREVIEW_BYTES)

    def _read_text(self, max_bytes: int | None = None) -> str:
        decoder = codecs.getincrementaldecoder("utf-8-sig")()  # `max_bytes` may end inside a character.
        try:
            return decoder.decode(self._tree.read_file(self._name, max_bytes), final=max_bytes is None)
        except UnicodeDecodeError as error:
            raise ZooError(f'{self._source} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from error

    def _parse_delimited(self, is_image: ImagePredicate) -> Table | None:
        delimiters = (*_DELIMITERS, _PATH_THEN_WHITESPACE, _WHITESPACE)
        try:
            dialects = [_sniff_dialect(_iter_rows(self.preview, d), d, is_image) for d in delimiters]
            if not any(dialects):
                return None
            # A CSV line can also end in .jpg, so whitespace is selected only if it finds more images.
            best = max(
                filter(None, dialects), key=lambda d: (d.image_count, d.delimiter in _DELIMITERS, len(d.header) > 1)
            )
            rows = _iter_rows(self._read_text(), best.delimiter)
            return _build_table(rows, best, self._source, delimiter=best.delimiter)
        except csv.Error as error:
            raise ZooError(f"{self._source} is not a CSV or TSV file: {error}.") from error

    def parse(self, is_image: ImagePredicate) -> list[Table]:
        """Return the tables whose first rows refer to images. Raise ZooError if one is malformed."""
        if spreadsheets.is_spreadsheet(self._name):
            tables = [_parse_sheet(name, rows, self._source, is_image) for name, rows in self._sheets.items()]
        elif self._name.lower().endswith((".json", ".jsonl", ".ndjson")):
            tables = [_parse_json(self._read_text(), self._source, is_image)]
        else:
            tables = [self._parse_delimited(is_image)]
        return list(filter(None, tables))
