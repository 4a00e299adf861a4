"""Print JSON and tables to standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from zoo.utils.console import escape_unprintable


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON."""
    print(json.dumps(value), flush=True)


def print_table(column_names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `column_names`, escaping unprintable characters."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in column_names:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    # A pipe has no terminal width, so do not wrap its lines.
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
