"""Atomic file writes, CSV and JSON output, and the paths of bundled files and of the cache."""

import csv
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]


def get_bundled_path(name: str) -> Path:
    """Return the path of the top-level project file `name`: inside the package in a wheel, next to it in a checkout."""
    package = Path(__file__).parents[1]
    wheel_path = package / "_bundled" / name
    return wheel_path if wheel_path.exists() else package.parent / name


def get_cache_directory() -> Path:
    """Return the zoo's directory under `XDG_CACHE_HOME`, or under `~/.cache`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "attention-zoo")


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary binary file that atomically replaces `path` once it is flushed to disk.

    The file is in the same directory, because a rename is atomic only within one file system.
    Temporary files that a killed process left for `path` are deleted.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = "." + path.name.translate(str.maketrans("*?[", "___"))  # Without glob metacharacters.
    for stale_file in path.parent.glob(f"{prefix}.*.partial"):
        stale_file.unlink(missing_ok=True)
    partial = path.with_name(f"{prefix}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes) -> None:
    """Atomically write `content` to `path`. Text is encoded as UTF-8."""
    with open_atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Atomically write `rows` to `path` as UTF-8 CSV that is safe to open in a spreadsheet."""
    with open_atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        csv.writer(text).writerows(map(_format_csv_cell, row) for row in rows)
        text.detach()


def _format_csv_cell(cell: object) -> object:
    """Round a float, and prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return f"{cell:.7g}" if isinstance(cell, float) else cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] in ("\t", "\r")
    return f"'{cell}" if is_formula else cell


def format_json(value: Any) -> str:
    """Serialize `value` as indented JSON with a trailing newline."""
    return json.dumps(value, indent=2) + "\n"
