"""`zoo compare`: train several models on one dataset and compare their metrics."""

from functools import wraps
from pathlib import Path
from typing import Any

from zoo.cli.output import print_table
from zoo.experiments.compare import compare
from zoo.experiments.compare_report import REPORT_FILE, format_row, get_column_names
from zoo.utils import hardware


@wraps(compare)
def compare_command(*args: Any, **kwargs: Any) -> None:
    """Call `compare`, and print its table and the path of its report."""
    hardware.reuse_freed_memory()
    rows = compare(*args, **kwargs)
    print_table(get_column_names(rows), map(format_row, rows))
    print(f"\nReport, with the plot and the method: {Path(args[2], REPORT_FILE)}")
