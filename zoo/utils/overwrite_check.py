"""Detection of files that the zoo generated, so that it overwrites no others and never reads its own as data."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike


class FileType(NamedTuple):
    """A type of file that the zoo writes.

    Attributes:
        description: A noun phrase for error messages.
        matches: Returns whether an existing file has this type.
    """

    description: str
    matches: Callable[[Path], bool]


def define_file_type(description: str, pattern: bytes, max_bytes: int = 1024) -> FileType:
    """Define the type of the files whose first `max_bytes` (-1 for all) match the regular expression `pattern`."""

    def has_pattern(path: Path) -> bool:
        with path.open("rb") as file:
            return re.search(pattern, file.read(max_bytes)) is not None

    return FileType(description, has_pattern)


REPORT_MARKER = b"default-src 'none'; img-src data:; style-src 'unsafe-inl"
HTML_REPORT = define_file_type("a zoo HTML report", REPORT_MARKER)
CSV_HEADER_PATTERN = r"\Apath,(label,probability|column,value|fold,given,said|feature_0)\b"
PREDICTIONS = define_file_type("a table of predictions or features", CSV_HEADER_PATTERN.encode())
FEATURES = define_file_type("a file of features", rb"(?s)\APK\x03\x04.{26}features\.npy")
MODEL_CONFIG = define_file_type("a zoo model file", rb'"zoo": \{\s*"format_version"', max_bytes=16384)

FIGURE_PATTERNS = {
    "index.html": re.compile(r"(cam|gates)(-\d+)+\.png|histograms\.png"),
    "comparison.html": re.compile(r"comparison\.png"),
}
"""File name patterns of the figures next to each report. The report is written before its figures."""


def has_file_type(file_type: FileType, path: Path) -> bool:
    """Return whether `path` is an existing file of `file_type`."""
    return path.is_file() and file_type.matches(path)


def check_overwrite(path: Path, file_type: FileType, overwrite: bool = True) -> None:
    """Raise `ZooError` if `path` exists and is not empty, unless it has `file_type` and `overwrite` is true."""
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    if not has_file_type(file_type, path):
        raise ZooError(
            f"{path} exists and is not {file_type.description}, so it is not replaced. Use another directory or name."
        )
    if not overwrite:
        raise ZooError(f"{path} exists. Choose another path, or pass --overwrite.")


def check_report_overwrite(report: Path, overwrite: bool = True) -> list[Path]:
    """Apply `check_overwrite` to an HTML `report` and its figures, and return the existing figures."""
    check_overwrite(report, HTML_REPORT, overwrite)
    figures = [path for path in report.parent.glob("*") if FIGURE_PATTERNS[report.name].fullmatch(path.name)]
    for figure in figures:
        check_overwrite(figure, FileType(f"a figure of {report.name}", lambda path: report.is_file()))
    return figures


def find_generated_files(directory: PathLike, names: Collection[str]) -> set[str]:
    """Return the `names` in `directory` that the zoo generated and that could be mistaken for images or labels."""
    generated = {name for name in names if name.endswith(".csv") and has_file_type(PREDICTIONS, Path(directory, name))}
    for report, figure in FIGURE_PATTERNS.items():
        if report in names and has_file_type(HTML_REPORT, Path(directory, report)):
            generated.update(filter(figure.fullmatch, names))
    if "config.json" in names and has_file_type(MODEL_CONFIG, Path(directory, "config.json")):
        generated.update({"config.json", "metrics.json", "split.json"}.intersection(names))
    return generated
