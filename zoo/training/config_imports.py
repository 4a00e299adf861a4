"""The check that a config file names no Python code other than Lightning's classes and the user's trusted modules.

jsonargparse imports a dotted name as soon as it parses one, whether it is a `class_path` or the value of a callable
argument. It also parses a string as YAML again, and loads a group of options from another file. So the check runs on
the file's content before the parser does, and covers every string that could become an import path.
"""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from zoo.utils.errors import ZooError

TRUST_VARIABLE = "ZOO_TRUSTED_MODULES"
_LIGHTNING_MODULES = tuple(
    f"lightning.{package}.{module}."
    for package in ("pytorch", "fabric")
    for module in ("accelerators", "callbacks", "loggers", "plugins", "profilers", "strategies")
)
_IMPORTING_OPTION = re.compile(r"\btrainer\.(?!default_root_dir$)|class_path")
GROUPS = ("trainer", "recipe", "data", "data.augmentation")
"""The options whose value jsonargparse loads from a file."""


def check_imports(content: str, load: Callable[[str], Any], group: str = "") -> None:
    """Raise `ZooError` if parsing the config `content` could import or call untrusted code.

    Args:
        content: The text of a config file.
        load: The function that the parser loads files and values with.
        group: The one of `GROUPS` whose options the file holds, if it is not a whole config.
    """
    try:
        document = load(content.removeprefix("\ufeff"))
    except Exception as error:  # The type depends on the loader.
        raise ZooError(f"The config is not valid YAML: {error}") from None
    if not isinstance(document, dict | None):
        raise ZooError("A config must be a mapping of settings.")
    for name, text in _iter_strings(document, group, load):
        if name in GROUPS or name.endswith(".trainer"):
            raise ZooError(f"{name} in a config must be a mapping, not {text!r}. Pass another file with --config.")
        if _IMPORTING_OPTION.search(name) and _is_import_path(text) and not _is_trusted(text):
            raise ZooError(
                f"{name} in the config names {text}, which is not one of Lightning's classes, and importing it would "
                f"run its code. If you trust it, set {TRUST_VARIABLE}={text.rpartition('.')[0]}."
            )


def _iter_strings(value: Any, name: str, load: Callable[[str], Any]) -> Iterator[tuple[str, str]]:
    """Yield the dotted name and text of each string in `value`, including those in strings that are YAML."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_strings(item, f"{name}.{key}".lstrip("."), load)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _iter_strings(item, name, load)
    elif isinstance(value, str):
        yield name, value
        parsed = value
        with suppress(Exception):  # The parser then also keeps the text.
            parsed = load(value)
        if parsed != value:
            yield from _iter_strings(parsed, name, load)


def _is_import_path(text: str) -> bool:
    """Return whether `text` is a dotted name in an installed package, without importing the package."""
    package, *attributes = parts = text.split(".")
    return bool(attributes and all(map(str.isidentifier, parts)) and (package in sys.modules or find_spec(package)))


def _is_trusted(path: str) -> bool:
    modules = [name.strip() for name in os.environ.get(TRUST_VARIABLE, "").split(",")]
    if any(f"{path}.".startswith(f"{module}.") for module in modules):
        return True
    if not path.startswith(_LIGHTNING_MODULES):
        return False
    try:
        value = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise ZooError(f"The config names {path}, which Lightning does not have.") from None
    # A module's attributes include whatever it imports.
    return isinstance(value, type) and value.__module__.startswith(_LIGHTNING_MODULES)
