"""The `--import` flag, with which any command first imports a user's module, such as one that registers a block."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from zoo.utils.errors import ZooError

_FLAG = "--import"
USAGE = f"`{_FLAG} MODULE` or `{_FLAG} FILE.py` first runs your own code, such as a call of zoo.register_block."


def apply_import_flags(arguments: Sequence[str]) -> list[str]:
    """Import the module of each `--import` flag in `arguments`, and return the other arguments.

    Raises:
        ZooError: If a flag has no value, or its module does not exist.
    """
    other_arguments, remaining = [], iter(arguments)
    for argument in remaining:
        flag, separator, value = argument.partition("=")
        if flag == _FLAG:
            _import_user_module(value if separator else next(remaining, ""))
        else:
            other_arguments.append(argument)
    return other_arguments


def _import_user_module(target: str) -> None:
    """Import `target`: the path of a .py file, or a module that is installed or in the working directory."""
    if not target or target.startswith("-"):
        raise ZooError(f"{_FLAG} needs a module name or a .py file, such as `{_FLAG} my_blocks.py`.")
    path = Path(target).expanduser().resolve() if target.endswith(".py") else None
    name, directory = (path.stem, path.parent) if path else (target, Path.cwd())
    if (path and not path.is_file()) or not all(name.split(".")) or (path and "." in name):
        raise ZooError(f"{_FLAG} {target}: there is no importable file or module of that name.")
    sys.path.append(str(directory))  # Last, so that the user's files shadow no library.
    if path and (spec := find_spec(name)) and Path(spec.origin or "").resolve() != path:
        raise ZooError(f"{_FLAG} {target}: another module is already named {name!r}. Rename the file.")
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        raise ZooError(f"{_FLAG} {target}: {error}. Install it, or pass the path of a .py file.") from error
