"""The output of `zoo.compare`: its table, plot, HTML report and JSON file."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from zoo.tasks.metrics import METRIC_SPECS
from zoo.utils import files
from zoo.utils.html_report import encode_data_url, render_png, write_html
from zoo.utils.overwrite_check import check_overwrite, check_report_overwrite, define_file_type

REPORT_FILE, _JSON_FILE = "comparison.html", "comparison.json"


def get_column_names(rows: list[dict[str, Any]]) -> tuple[str, ...]:
    """Return the table header for the result `rows`."""
    heading = METRIC_SPECS[rows[0]["score"]].heading
    return ("Model", "Mode", heading, "Difference", "Verdict", "Seeds", "Params", "Mult-adds", "ms")


def format_row(row: dict[str, Any]) -> tuple[str, ...]:
    """Format one result `row` as table cells."""
    difference, digits = row["difference"], 1 if METRIC_SPECS[row["score"]].unit else 3
    template = "{mean:{0}} ({low:{0}} to {high:{0}})"
    return (
        row["model"],
        row["mode"],
        template.format(f".{digits}f", **row[row["score"]]),
        template.format(f"+.{digits}f", **difference) if difference else "",
        row["verdict"],
        str(len(row["by_seed"])),
        *(f"{row[name] / 1e6:,.{3 if row[name] < 1e6 else 2}f}M" for name in ("parameters", "multiply_adds")),
        f"{row['milliseconds']:.1f}",
    )


def _draw_intervals(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(10, 1.2 + 0.32 * len(rows)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for y, row in enumerate(rows):
        color = "black" if row["difference"] is None else "C0"
        left.plot(row["by_seed"], [y] * len(row["by_seed"]), "|", color="grey")
        for axes, estimate in ((left, row[row["score"]]), (right, row["difference"])):
            if estimate:
                axes.plot([estimate["low"], estimate["high"]], [y] * 2, color=color)
                axes.plot(estimate["mean"], y, "o", color=color)
    left.set_yticks(range(len(rows)), [f"{row['model']} ({row['mode']})" for row in rows], parse_math=False)
    left.set(xlabel=f"{get_column_names(rows)[2]} (ticks are seeds)", ylim=(len(rows) - 0.5, -0.5))
    right.set_xlabel("Difference from the baseline")
    right.axvline(0, color="black", linewidth=0.8)
    return figure


def check_comparison_overwrite(out: Path) -> None:
    """Raise `ZooError` if writing the comparison to `out` would replace an unrelated file."""
    check_report_overwrite(out / REPORT_FILE)
    check_overwrite(out / _JSON_FILE, define_file_type("a comparison's table", rb'"by_seed": '))


def write_comparison_report(out: Path, rows: list[dict[str, Any]]) -> None:
    """Write the result `rows` to comparison.html, comparison.png and comparison.json in `out`."""
    plot, table = render_png(_draw_intervals(rows)), [format_row(row) for row in rows]
    values = {"header": get_column_names(rows), "table": table, "first_row": rows[0], "plot": encode_data_url(plot)}
    write_html(out / REPORT_FILE, "experiments/compare_report.html", **values)
    files.write_atomic(out / "comparison.png", plot)
    files.write_atomic(out / _JSON_FILE, files.format_json(rows))
