"""Build a command's argument parser from its function's signature and docstring."""

import inspect
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from docstring_parser import parse
from jsonargparse import ActionYesNo, ArgumentParser

from zoo.utils.errors import ZooError


class CommandParser(ArgumentParser):
    """An argument parser that raises ZooError instead of exiting."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ZooError(f"{message}\nSee `{self.prog} --help`.")


def normalize_option_names(arguments: Sequence[str], separator: str) -> list[str]:
    """Replace - and _ with `separator` in the option names in `arguments`, so that both spellings work."""
    return [
        re.sub(r"(?<=^--)[\w.-]+", lambda name: re.sub("[-_]", separator, name[0]), argument) for argument in arguments
    ]


def add_json_flag(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator that gives a command the signature and docstring of `function`, plus a --json flag."""

    def decorate_command(command: Any) -> Any:
        signature = inspect.signature(function)
        flag = inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool)
        command.__signature__ = signature.replace(parameters=[*signature.parameters.values(), flag])
        docstring = inspect.getdoc(function) or ""
        command.__doc__ = docstring.replace("\nArgs:\n", "\nArgs:\n    json: Print one JSON object.\n", 1)
        return command

    return decorate_command


def _parse_size(text: Any) -> int | tuple[int, ...]:
    """Parse an image size such as 224 or 96x384. jsonargparse also passes values that are already parsed."""
    if not isinstance(text, str):
        return text
    sides = tuple(map(int, re.split("[xX×,]", text)))
    return sides if len(sides) > 1 else sides[0]


def _get_argument_options(annotation: Any) -> dict[str, Any]:
    """Return the `add_argument` options for a type. Paths and model names stay strings, even if they look numeric."""
    is_union = get_origin(annotation) in (Union, types.UnionType)
    base_type = get_args(annotation)[0] if is_union else annotation
    if base_type is bool:
        return {"action": ActionYesNo(no_prefix="no-") if is_union else "store_true"}
    if tuple[int, int] in get_args(annotation):
        return {"type": _parse_size}
    if get_origin(base_type) is Literal:
        return {"choices": get_args(base_type)}
    if get_origin(base_type) in (list, Sequence):
        return _get_argument_options(get_args(base_type)[0]) | {"nargs": "+"}
    if get_origin(base_type) is dict:
        return {"type": dict[str, Any]}
    return {"type": base_type if base_type in (int, float) else str}


def _accepts_callable(annotation: Any) -> bool:
    return any(get_origin(option) is Callable for option in get_args(annotation))


def call_command(name: str, command: Callable[..., None], arguments: Sequence[str]) -> None:
    """Parse `arguments` according to the signature of `command`, and call it.

    Positional-only parameters and a required first parameter are positional arguments, and the rest are options.
    Parameters that accept a callable are omitted. A command whose only parameter is `arguments` parses them itself.

    Args:
        name: The subcommand's name, for messages.
        command: The function to call.
        arguments: The command-line arguments after `name`.

    Raises:
        ZooError: The arguments are invalid.
    """
    parameters = list(inspect.signature(command).parameters.values())
    if [parameter.name for parameter in parameters] == ["arguments"]:
        return command(arguments)
    parameters = [p for p in parameters if not _accepts_callable(p.annotation)]
    docstring = parse(inspect.getdoc(command) or "")
    help_texts = {entry.arg_name: (entry.description or "").replace("%", "%%") for entry in docstring.params}
    parser = CommandParser(prog=f"zoo {name}", description=docstring.short_description, allow_abbrev=False)
    for position, parameter in enumerate(parameters):
        options: dict[str, Any] = _get_argument_options(parameter.annotation) | {"help": help_texts.get(parameter.name)}
        is_required = parameter.default is parameter.empty
        default = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        is_positional = parameter.kind is parameter.POSITIONAL_ONLY or (position == 0 and is_required)
        if is_positional and not is_required:
            options |= {"nargs": "?", "default": default}
        elif not is_positional:
            options |= {"required": True} if is_required else {"default": default}
        flag = parameter.name if is_positional else "--" + parameter.name.replace("_", "-")
        parser.add_argument(flag, **options)
    parsed = parser.parse_args(normalize_option_names(arguments, "-"))
    values = {parameter.name: parsed[parameter.name] for parameter in parameters}
    positional_values = [values.pop(p.name) for p in parameters if p.kind is not p.KEYWORD_ONLY]
    return command(*positional_values, **values)
