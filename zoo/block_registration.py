"""`zoo.register_block`: registration of a user's attention block, with the zoo and with timm."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, overload

import timm
from torch import nn

from zoo import models
from zoo.attention import BLOCKS, registered
from zoo.networks import architectures
from zoo.utils.errors import ZooError


@overload
def register_block[T: nn.Module](name: str) -> Callable[[type[T]], type[T]]: ...
@overload
def register_block[T: nn.Module](name: str, block: type[T]) -> type[T]: ...
def register_block(name: str, block: Any = None) -> Any:
    """Register an attention block, which defines the model `{name}_{parent}` for every parent.

    Use it as a class decorator, or call it with the class. Registering a name again replaces its block.

    Args:
        name: The block's name: lowercase letters, digits and underscores, starting with a letter.
        block: An `nn.Module` class whose constructor takes the channel count, and any `attention_args` as keywords,
            and whose `forward` maps a (B, C, H, W) tensor to one of the same shape.

    Returns:
        `block` itself, or the decorator if `block` is omitted.

    Raises:
        ZooError: If `name` is invalid or taken, or `block` cannot be built or changes the shape of its input.
    """
    _check_block_name(name)
    caller: Any = inspect.currentframe().f_back.f_globals  # type: ignore[union-attr]
    module = caller.get("__name__", "__main__")
    if module in ("__main__", "__mp_main__"):  # A script can be imported by its file's name; a notebook has none.
        module = getattr(caller.get("__spec__"), "name", None) or Path(caller.get("__file__", "__main__")).stem

    def register_class(block_class: Any) -> Any:
        registered.add_block(name, block_class, module)
        models.register_architectures()
        return block_class

    return register_class if block is None else register_class(block)


def _check_block_name(name: object) -> None:
    """Raise `ZooError` unless `name` is well-formed, and is new or the name of a user's block."""
    if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise ZooError(
            f"A block's name must be lowercase letters, digits and underscores, starting with a letter, not {name!r}. "
            'For example: @zoo.register_block("rowgate").'
        )
    if registered.get_block_module(name):
        return
    if name in BLOCKS:
        raise ZooError(f"{name!r} is a built-in block. Choose another name.")
    for model in (f"{name}_{parent}" for family in architectures.FAMILIES for parent in family.parents):
        if architectures.find_architecture(model) or (timm.is_model(model) and model not in models.default_cfgs):
            raise ZooError(f"A block named {name!r} would define {model}, which already exists. Choose another name.")
