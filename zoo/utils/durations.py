"""Durations such as 00:10:00 and 10m, and the time from which a command's `max_time` is counted."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from zoo.utils.errors import ZooError

Duration = str | float | timedelta
_NUMBER = r"(\d+(?:\.\d*)?)"
_UNITS = ("d(?:ays?)?", "h(?:ours?|rs?)?", "m(?:in(?:ute)?s?)?", "s(?:ec(?:ond)?s?)?")
_PATTERNS = (
    rf"(?:(\d+)[-:])?(\d+):(\d+):{_NUMBER}",  # With days as SLURM and Lightning write them.
    "".join(rf"(?:{_NUMBER} *{unit} *)?" for unit in _UNITS),
    rf"()()(){_NUMBER}",
)
"""Each has four groups: days, hours, minutes and seconds."""
_START_TIME: ContextVar[float | None] = ContextVar("start_time", default=None)


@contextmanager
def count_time_from(start_time: float | None) -> Iterator[None]:
    """Make the first run inside this context count its `max_time` from `start_time`, a `time.monotonic()` value."""
    token = _START_TIME.set(start_time)
    try:
        yield
    finally:
        _START_TIME.reset(token)


def pop_start_time() -> float:
    """Return the start time that `count_time_from` has set, once, and otherwise the current time."""
    start_time = _START_TIME.get()
    _START_TIME.set(None)
    return start_time or time.monotonic()


def parse_duration(value: Duration, name: str) -> float:
    """Return `value` in seconds. Raise `ZooError`, naming the setting `name`, unless it is a positive duration."""
    if isinstance(value, str):
        match = next(filter(None, (re.fullmatch(pattern, value.strip().lower()) for pattern in _PATTERNS)), None)
        parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True) if match else ()
        seconds = sum(float(number or 0) * factor for number, factor in parts)
    else:
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not 0 < seconds < math.inf:
        raise ZooError(
            f"{name} must be a positive duration: hours:minutes:seconds such as 00:10:00, a number with units such as "
            f"10m or 1h30m, or a number of seconds. Got {value!r}."
        )
    return seconds
