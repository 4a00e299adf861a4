"""Entry points for `torch.hub`: `load`, and one for each name in `zoo.list_models()`."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import zoo

dependencies = ["lightning", "timm", "torch"]
load = zoo.load


def _make_entrypoint(name: str) -> _Callable[..., zoo.Classifier]:
    def load_model(pretrained: bool = True, tag: str | None = None, **options: _Any) -> zoo.Classifier:
        return load(f"{name}.{tag}" if tag else name, pretrained, **options)

    load_model.__doc__ = f"Return `zoo.load('{name}', pretrained, **options)`. `tag` selects other weights."
    return load_model


globals().update({name: _make_entrypoint(name) for name in zoo.list_models()})
