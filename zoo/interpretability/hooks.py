"""Forward hooks that capture the activations of a network's modules."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.classifier.model import Classifier
from zoo.utils.private_api import unwrap_compiled


@contextmanager
def capture_activations(
    model: Classifier, names: Iterable[str], callback: Callable[[str, Any, Tensor, Tensor], None]
) -> Iterator[None]:
    """Call `callback` after each forward pass of the named modules, in the current thread, inside the context.

    Args:
        model: The classifier to observe.
        names: The names of submodules of `model.net`.
        callback: Receives the module's name, the module, its input and its output.
    """
    thread_id, net = threading.get_ident(), unwrap_compiled(model.net)

    def run_callback(name: str, module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        if threading.get_ident() == thread_id:  # Other threads may be using the model too.
            callback(name, module, inputs[0], output)

    with ExitStack() as hooks:
        if net is not model.net:  # A compiled graph ignores hooks registered after compilation.
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
        for name in names:
            hooks.enter_context(net.get_submodule(name).register_forward_hook(partial(run_callback, name)))
        yield
