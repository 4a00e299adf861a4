"""Type validation and dotted-name overrides for configuration dataclasses."""

import dataclasses
import numbers
import types
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from zoo.utils.errors import ZooError, format_suggestion

_NUMBER_TYPES = {int: numbers.Integral, float: numbers.Real}
_get_cached_hints: Any = cache(get_type_hints)


def _get_union_members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def _convert_value(hint: Any, value: Any) -> Any:
    """Convert `value` to a built-in instance of the type `hint`, or raise `TypeError`."""
    for member in _get_union_members(hint):
        origin = get_origin(member) or member
        if origin is Literal:
            if value in get_args(member):
                return value
        elif origin in _NUMBER_TYPES:  # NumPy scalars would not load from a checkpoint.
            if isinstance(value, _NUMBER_TYPES[origin]) and not isinstance(value, bool):
                return origin(value)
        elif origin is tuple and isinstance(value, list | tuple):
            return tuple(_convert_value(get_args(member)[0], item) for item in value)
        elif origin is Any or isinstance(value, origin):
            return value
    raise TypeError


def _format_type(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return ", ".join(get_args(hint))
    return "None" if hint is types.NoneType else hint.__name__


def check_types(settings: Any) -> None:
    """Validate each field of the dataclass `settings` against its annotation, or raise `ZooError`.

    Numbers and sequences are converted in place to the annotated built-in type.
    """
    for field in dataclasses.fields(settings):
        hint, value = _get_cached_hints(type(settings))[field.name], getattr(settings, field.name)
        try:
            object.__setattr__(settings, field.name, _convert_value(hint, value))
        except TypeError:
            expected = " or ".join(map(_format_type, _get_union_members(hint)))
            raise ZooError(f"{field.name} must be {expected}, not {value!r}.") from None


def should_merge(settings: Any, name: str, overrides: Mapping[str, Any]) -> bool:
    """Return whether `overrides[name]` is merged into the setting with that dotted `name`, instead of replacing it.

    Only a mapping is merged. An empty one clears a dictionary. A dictionary of arguments is replaced along with the
    field that its `arguments_of` metadata names, such as the optimizer.
    """
    if not isinstance(overrides[name], Mapping):
        return False
    if isinstance(settings, dict):
        return dataclasses.is_dataclass(settings.get(name))
    group, _, subname = name.partition(".")
    if subname:
        nested = {
            key.removeprefix(f"{group}."): value for key, value in overrides.items() if key.startswith(f"{group}.")
        }
        return should_merge(getattr(settings, group), subname, nested)
    if name == "trainer" or dataclasses.is_dataclass(getattr(settings, name)):
        return True
    field = next(field for field in dataclasses.fields(settings) if field.name == name)
    return (
        get_origin(field.type) is dict and bool(overrides[name]) and field.metadata.get("arguments_of") not in overrides
    )


def apply_overrides[T](settings: T, overrides: Mapping[str, Any], prefix: str = "") -> T:
    """Return a copy of `settings` with `overrides` applied.

    Args:
        settings: A dataclass or a dictionary.
        overrides: New values by dotted name, such as "data.augmentation.flip". A mapping is merged into a nested
            dataclass or a dictionary field.
        prefix: The dotted path of `settings` in the root configuration.

    Raises:
        ZooError: A name is not a setting.
    """
    is_dict = isinstance(settings, dict)
    values: Any = dict(settings) if is_dict else get_field_values(settings)  # type: ignore[call-overload]
    nested_overrides: dict[str, dict[str, Any]] = {}
    for key, value in overrides.items():
        name, _, subkey = key.partition(".")
        if not is_dict and name not in values:
            raise ZooError(f"There is no setting named {prefix}{name}.{format_suggestion(name, values)}")
        if subkey or should_merge(settings, name, overrides):
            nested_overrides.setdefault(name, {}).update({subkey: value} if subkey else value)
        else:
            values[name] = value
    for name, nested in nested_overrides.items():
        group = values.get(name)
        if not (isinstance(group, dict) or dataclasses.is_dataclass(group)):
            raise ZooError(f"{prefix}{name} has no nested settings.")
        values[name] = apply_overrides(group, nested, f"{prefix}{name}.")
    return values if is_dict else type(settings)(**values)


def get_field_values(settings: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `settings` by name. Unlike `asdict`, it does not copy or recurse."""
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
