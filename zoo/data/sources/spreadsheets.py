"""Read the sheets of an Excel or OpenDocument workbook as rows of text."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from zoo.utils.errors import ZooError

MAX_WORKBOOK_BYTES, MAX_SHEET_CELLS = 2**29, 20_000_000
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def is_spreadsheet(name: str) -> bool:
    """Return whether `name` has a workbook suffix, and is not the lock file of a workbook that is open in Excel."""
    return name.lower().endswith(SPREADSHEET_SUFFIXES) and not name.rpartition("/")[2].startswith("~$")


def iter_sheets(content: bytes, source: str) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield the name and the rows, from cell A1, of each visible worksheet.

    Args:
        content: The workbook file, which may be truncated after `MAX_WORKBOOK_BYTES` + 1 bytes.
        source: The file's name.

    Raises:
        ZooError: The workbook is corrupt or encrypted, or exceeds `MAX_WORKBOOK_BYTES` or `MAX_SHEET_CELLS`.
    """
    try:
        members = zipfile.ZipFile(io.BytesIO(content)).infolist() if zipfile.is_zipfile(io.BytesIO(content)) else []
        if max(len(content), sum(member.file_size for member in members)) > MAX_WORKBOOK_BYTES:
            raise CalamineError(f"its uncompressed size exceeds {MAX_WORKBOOK_BYTES:,} bytes")
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            for sheet in workbook.sheets_metadata:
                if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
                    yield sheet.name, _read_rows(workbook, sheet.name, not source.lower().endswith(".ods"))
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise ZooError(f'Cannot read the workbook {source}: {error}. Save its table as "CSV UTF-8".') from error


def _read_rows(workbook: CalamineWorkbook, name: str, has_merged_ranges: bool) -> list[list[str]]:
    """Read the sheet `name`. A cell that is merged across several rows applies to each of them."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_ranges)
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > MAX_SHEET_CELLS:
        raise CalamineError(f"the sheet {name} spans over {MAX_SHEET_CELLS:,} cells")
    rows = [list(map(_format_value, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_ranges else ():
        for row in rows[top + 1 : bottom + 1] if left <= last_column else ():
            row[left] = rows[top][left] if any(row) else ""
    return rows


def _format_value(value: Any) -> str:
    """Format a cell. Workbooks store integers as floats, and errors such as #N/A as objects."""
    is_integer = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_integer else getattr(value, "value", value)).strip()
