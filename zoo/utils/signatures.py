"""Decorators that copy a dataclass's fields into a signature and a docstring, so shared options are declared once."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from zoo.utils.errors import format_suggestion

_ARGS_SECTION = re.compile(r"^Args:\n((?: .*\n)+)", re.MULTILINE)


def document_fields[T](options_type: type) -> Callable[[T], T]:
    """Return a decorator that appends the `Args` entries of `options_type` to those of a function or class."""

    def decorate(target: T) -> T:
        entries = "".join(_ARGS_SECTION.findall(f"{inspect.getdoc(options_type)}\n"))
        target.__doc__ = _ARGS_SECTION.sub(lambda section: section[0] + entries, f"{inspect.getdoc(target)}\n")
        return target

    return decorate


def accept_fields[**P, R](options_type: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that restricts a function's `**kwargs` to the fields of the dataclass `options_type`.

    The fields become keyword-only parameters in `inspect.signature`, and so in `help()` and on the command line.
    Any other keyword raises `TypeError`.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD] + [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
            for field in dataclasses.fields(options_type)
        ]
        signature = signature.replace(parameters=parameters)

        @document_fields(options_type)
        @wraps(function)
        def check_keywords(*args: P.args, **kwargs: P.kwargs) -> R:
            for name in sorted(kwargs.keys() - signature.parameters.keys()):
                suggestion = format_suggestion(name, signature.parameters)
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument '{name}'.{suggestion}")
            return function(*args, **kwargs)

        check_keywords.__signature__ = signature  # type: ignore[attr-defined]
        return check_keywords

    return decorate
