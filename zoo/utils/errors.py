"""The `ZooError` exception, helpers for error messages, and imports of optional dependencies."""

import importlib
from collections.abc import Iterable
from difflib import get_close_matches
from types import ModuleType

from zoo.utils.redaction import redact_urls


class ZooError(Exception):
    """An error in the user's input or environment. The message states the cause and how to fix it."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_urls(arg) if isinstance(arg, str) else arg for arg in args))


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and append the count of omitted items."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the `candidates` most similar to `word`, or "" if none is similar."""
    matches = get_close_matches(word, list(candidates), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional `module`, or raise `ZooError` with the command that installs its `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ZooError(
            f"{module} is required, from the '{extra}' extra. In the zoo checkout, run: pip install \".[{extra}]\""
        ) from error
