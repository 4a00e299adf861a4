"""Logging and progress bars. Both write to standard error, so that standard output holds only results."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from zoo.utils.distributed import get_rank

_LOG_INTERVAL_SECONDS = 10


def escape_unprintable(text: object) -> str:
    """Escape the control characters in `text`, so that names from files or the Hub are safe to print to a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up on each call, because a progress bar replaces it to print messages above the bar.
        print(escape_unprintable(record.getMessage()), file=sys.stderr, flush=True)


log = logging.getLogger("zoo")
log.addHandler(_StderrHandler())
log.setLevel(log.level or logging.INFO)
log.addFilter(lambda record: record.levelno >= logging.ERROR or get_rank() == 0)
log.propagate = False


class ProgressReporter:
    """Show a progress bar in a terminal or notebook, or else print a line every 10 seconds, on rank zero only.

    Args:
        title: The label of the bar.
        total: The number of steps, or None if unknown.
        completed: The number of steps that are already complete.
    """

    def __init__(self, title: str, total: int | None, completed: int = 0) -> None:
        self.title, self.total, self.completed = title, total, completed
        self._last_log_time = time.monotonic()
        is_visible = get_rank() == 0 and log.isEnabledFor(logging.INFO)
        self._console = Console(stderr=True, quiet=not is_visible)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        self._bar = Progress(
            *columns, console=self._console, transient=True, redirect_stdout=False, refresh_per_second=4
        )
        self._task = self._bar.add_task(title, total=total, completed=completed)
        if self._console.is_terminal or self._console.is_jupyter:
            self._bar.start()

    def advance(self, steps: int = 1) -> None:
        """Record `steps` more completed steps."""
        self.completed += steps
        if self._bar.live.is_started:
            self._bar.update(self._task, completed=self.completed)
        elif time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            self._console.out(f"{self.title}: {self.completed}/{self.total or '?'}")

    def close(self) -> None:
        """Remove the progress bar."""
        self._bar.live.stop()


def track_progress[T](items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, and report progress towards `total` under the label `title`."""
    reporter = ProgressReporter(title, total)
    try:
        for item in items:
            yield item
            reporter.advance()
    finally:
        reporter.close()
