"""Users' blocks: their validation, their entries in `BLOCKS`, and the adapter from `nn.Module` to `Attention`."""

import inspect
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.attention import BLOCKS
from zoo.attention.base import Attended, Attention, Gate, Gates, Position
from zoo.attention.layers import Blend
from zoo.attention.state import State, state_of, with_state
from zoo.utils.errors import ZooError

_PROBE_CHANNELS, _PROBE_SIZE = 64, 14


def _make_probe_batch(channels: int) -> Tensor:
    return torch.randn(2, channels, _PROBE_SIZE, _PROBE_SIZE, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _add_parameter_noise(module: nn.Module) -> None:
    for parameter in module.parameters():
        fan_in = parameter.shape[1:].numel() or 1
        parameter.add_(torch.randn_like(parameter), alpha=0.5 * fan_in**-0.5)


class BlendedBlock(Attention):
    """Adapts any shape-preserving module to `Attention`. A graft neutralizes it with a `Blend`.

    Args:
        block: The user's module.
        channels: The channel count of the input.
    """

    neutral_scale = 1.0

    def __init__(self, block: nn.Module, channels: int) -> None:
        super().__init__()
        self.block, self.blend, self.channels = block, Blend(), channels

    def run_block(self, x: Tensor, state: State = ()) -> Tensor:
        """Return the module's output for `x` and `state`. Raise `ZooError` unless it has the shape of `x`."""
        # A contiguous copy, because the module may modify its input in place, or call `view` on it.
        output = self.block(with_state(x.clone(memory_format=torch.contiguous_format), state))
        if not isinstance(output, Tensor) or output.shape != x.shape:
            actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ZooError(
                f"{type(self.block).__name__}.forward must return a tensor with the shape of its input, "
                f"{tuple(x.shape)}, but returned {actual}. If that is a gate, return its product with the input."
            )
        return output

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        output = self.run_block(x, state)
        return Attended(self.blend(output.to(x.dtype), x), x.new_ones(()), {}, state_of(output))

    def compute_gates(self, x: Tensor, state: State) -> Gates:
        """Return the module's own gates, or else "gain": output / input, with size 1 on axes where it is constant."""
        if isinstance(self.block, Attention):
            return self.block.compute_gates(x, state)
        gain = (self.run_block(x).float() / x.float()).masked_fill(x == 0, torch.nan)
        for axis in (1, 2, 3):
            if not ((gain - (mean_gain := gain.nanmean(axis, keepdim=True))).abs() > 1e-5).any():
                gain = mean_gain
        return {"gain": gain.nan_to_num(1.0)}

    def iter_gate_layers(self) -> Iterator[Gate]:
        yield self.blend

    @torch.no_grad()
    def neutralize_gates(self) -> None:
        """Zero the blend. If the module is the identity, perturb it, or neither would ever receive a gradient."""
        super().neutralize_gates()
        block, x = deepcopy(self.block).eval(), _make_probe_batch(self.channels)
        if isinstance(block, Attention):
            block.has_predecessor = False
        if (output := block(x.clone())).shape == x.shape and torch.allclose(output, x, rtol=1e-3, atol=1e-3):
            _add_parameter_noise(self.block)


def _restore_meta_buffers(initial_buffers: dict[str, Tensor], module: nn.Module, _: object) -> None:
    """Replace the buffers of `module` that a state dict left on the meta device with their `initial_buffers`."""
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, initial_buffers[name].clone())


@dataclass(eq=False)
class RegisteredBlock:
    """The entry of a user's block in `BLOCKS`, which is called like a built-in block's class.

    Every module that it builds refers to it, and unpickling registers it, so spawned ranks have the block too.

    Attributes:
        name: The key in `BLOCKS`.
        block_class: The user's class.
        module: The name of the Python module that registered it.
        needs_blend: False only for an `Attention` subclass whose gates were verified to neutralize it.
    """

    name: str
    block_class: Any
    module: str
    needs_blend: bool = True
    uses_family_defaults = False

    @property
    def connected(self) -> bool:
        """The class's `Attention.connected`, or False for an ordinary module."""
        return issubclass(self.block_class, Attention) and self.block_class.connected

    @property
    def position(self) -> Position:
        """The class's `Attention.position`, or the end of the branch for an ordinary module."""
        return self.block_class.position if issubclass(self.block_class, Attention) else "branch"

    def __call__(self, channels: int, *link: Any, **arguments: Any) -> Attention:
        # Build on the CPU, because a constructor may compute with tensors that no state dict will restore.
        is_meta = torch.empty(0).is_meta
        with torch.random.fork_rng(devices=[], enabled=is_meta), torch.device("cpu"):
            try:
                block = self.block_class(channels, *link, **arguments)
            except Exception as error:
                call = ", ".join([str(channels), *(f"{key}={value!r}" for key, value in arguments.items())])
                raise ZooError(
                    f"Block {self.name!r} cannot be built: {self.block_class.__name__}({call}) raised {error!r}. Its "
                    "constructor must take the channel count first, and have a default for every other parameter."
                ) from error
            if self.connected:
                block.has_predecessor = link != (None,)
            attention = BlendedBlock(block, channels) if self.needs_blend else block
        attention.registration = self  # type: ignore[assignment]
        initial_buffers = dict(attention.named_buffers(remove_duplicate=False))
        attention.register_load_state_dict_post_hook(partial(_restore_meta_buffers, initial_buffers))
        return attention

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        BLOCKS.setdefault(self.name, self)  # type: ignore[arg-type]


def get_registered_blocks() -> list[RegisteredBlock]:
    """Return the entries of the users' blocks. Unpickling them in another process registers them there."""
    blocks: list[object] = list(BLOCKS.values())
    return [block for block in blocks if isinstance(block, RegisteredBlock)]


def add_block(name: str, block_class: type[nn.Module], module: str) -> None:
    """Validate `block_class` on a probe batch, and add it to `BLOCKS` as `name`, registered by the module `module`.

    Raises:
        ZooError: If `block_class` is not an `nn.Module` class that takes a channel count and preserves shapes.
    """
    if not (inspect.isclass(block_class) and issubclass(block_class, nn.Module)):
        actual = f"an instance of {type(block_class).__name__}" if isinstance(block_class, nn.Module) else block_class
        raise ZooError(f"Block {name!r} must be a subclass of torch.nn.Module, not {actual}.")
    entry = RegisteredBlock(name, block_class, module)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        probe: Any = entry(_PROBE_CHANNELS, *[None] * entry.connected).eval()
        if any(map(nn.parameter.is_lazy, probe.parameters())):
            raise ZooError(f"Block {name!r} has lazy layers. Create them from the constructor's channel count instead.")
        x = _make_probe_batch(_PROBE_CHANNELS)
        try:
            probe.run_block(x)
        except ZooError:
            raise
        except Exception as error:
            raise ZooError(f"Block {name!r} raised {error!r} for a CPU input of shape {tuple(x.shape)}.") from error
        entry.needs_blend = not _is_neutralizable(probe.block, x)
    BLOCKS[name] = entry  # type: ignore[assignment]


def _is_neutralizable(block: nn.Module, x: Tensor) -> bool:
    """Return whether neutral gates make `block` map `x` to `neutral_scale * x`, whatever its other parameters are."""
    if not isinstance(block, Attention) or not list(block.iter_gate_layers()) or not block.neutral_scale:
        return False
    _add_parameter_noise(block)
    block.neutralize_gates()
    outputs = (block.train(mode)(x.clone()) for mode in (False, True))
    return all(torch.allclose(output, block.neutral_scale * x, rtol=1e-6, atol=1e-7) for output in outputs)


def get_block_module(name: str | None) -> str | None:
    """Return the name of the Python module that registered the block `name`, or None if it is not a user's block."""
    return next((block.module for block in get_registered_blocks() if block.name == name), None)


def check_block_module(module: object, architecture: str, source: str) -> None:
    """Raise `ZooError` if `module` is set: the saved model `source` then has an unknown `architecture` for its lack.

    `module` comes from a file, so it is only ever quoted in the message.
    """
    if not isinstance(module, str):
        return
    remedy = "Run the code that calls zoo.register_block for it first, or pass its file with --import FILE.py."
    if re.fullmatch(r"[\w.-]{1,200}", module) and not module.endswith("__main__"):
        remedy = f"If you trust the module {module!r}, which registers it, first run `import {module}`"
        remedy += f", or pass --import {module} on the command line."
    raise ZooError(f"{source} is a {architecture!r}, whose attention block is not registered. {remedy}")
