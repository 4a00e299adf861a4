"""`zoo inspect`: print a dataset's layout, class counts, unreadable files and duplicates."""

from typing import Any

from zoo.cli.output import print_json, print_table
from zoo.cli.parser import add_json_flag
from zoo.data import inspection
from zoo.utils.console import escape_unprintable
from zoo.utils.errors import format_truncated_list

_MAX_ROWS = 200


@add_json_flag(inspection.inspect)
def inspect_command(data: str, report: str | None, *, json: bool, **source_options: Any) -> None:
    """Call `inspect`, and print its summary as text or as JSON."""
    summary = inspection.inspect(data, report, **source_options)
    if json:
        print_json(summary)
        return
    lines = [f"Task: {summary['task']}", *inspection.format_overview(summary["splits"], summary["layout"])]
    print(*map(escape_unprintable, lines + inspection.format_image_stats(summary["images"])), "", sep="\n")
    column_names, rows = inspection.build_class_table(summary)
    print_table(column_names, rows[:_MAX_ROWS])
    if len(rows) > _MAX_ROWS:
        print(f"and {len(rows) - _MAX_ROWS:,} more, which --json lists")
    print("", *map(escape_unprintable, _format_problems(summary)), sep="\n")
    if report:
        print(f"Report: {escape_unprintable(report)}")


def _format_problems(summary: dict[str, Any]) -> list[str]:
    reasons = [f"{name} ({reason})" for name, reason in summary["unreadable"].items()]
    lines = [f"Unreadable files ({len(reasons):,}): {format_truncated_list(reasons)}"] if reasons else []
    for category, groups in summary["duplicates"].items():
        if groups:
            examples = format_truncated_list((" = ".join(group[:3]) for group in groups), 3)
            lines.append(f"Images {inspection.DUPLICATE_TITLES[category]} ({len(groups):,}): {examples}")
    return lines or ["No unreadable files and no duplicates."]
