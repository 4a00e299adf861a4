"""Base classes and result types of attention blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from zoo.attention.ops import get_backend
from zoo.attention.ops.reference import Axes, Scale
from zoo.attention.state import State as State
from zoo.attention.state import StatefulModule
from zoo.utils.errors import ZooError

Gates = dict[str, Tensor]
"""A block's gates by name. Each broadcasts against the feature map. The built-in blocks' values are from 0 to 1."""

Position = Literal["branch", "conv", "activation", "projection"]
"""Where a block goes in a residual branch: at its end, between the spatial convolution and its norm, after that
convolution's activation, or before the projection of an inverted residual (in a ResNet, at the end)."""


class Attended(NamedTuple):
    """An attention block's output, factored as `features * scale`.

    The backbone fuses this product with the addition of its shortcut.

    Attributes:
        features: The (B, C, H, W) feature map to scale.
        scale: A tensor that broadcasts against `features`, or a tuple of such tensors that represents their sum.
        gates: The gates by name, as `zoo.gates` returns them.
        state: The state for the next block. Empty unless the block is connected.
    """

    features: Tensor
    scale: Scale
    gates: Gates
    state: State = ()


@dataclass(frozen=True)
class Link:
    """The shape relation between a connected block and its predecessor.

    Attributes:
        channels: The predecessor's channel count.
        downsampled: Whether this block's feature map has half the predecessor's resolution.
    """

    channels: int
    downsampled: bool


class Gate(nn.Module, ABC):
    """The last layer of an attention block. It is neutral when its output is constant, such as a sigmoid at 0.5."""

    @abstractmethod
    def last_parameters(self) -> list[Tensor]:
        """Return the parameters that make the gate neutral when they are all zero."""

    def reset_to_neutral(self) -> None:
        """Zero `last_parameters` in place."""
        for parameter in self.last_parameters():
            nn.init.zeros_(parameter)

    def is_neutral(self) -> bool:
        """Return whether all of `last_parameters` are zero."""
        return not any(parameter.any() for parameter in self.last_parameters())


class Attention(StatefulModule):
    """Base class of attention blocks, which multiply a feature map by gates computed from it.

    A subclass implements `attend`.

    Attributes:
        connected: Whether the constructor takes a `Link` and `attend` returns a state for the next block.
        position: Where the block goes in a residual branch.
        neutral_scale: The ratio of output to input when every gate is neutral. A graft compensates for it.
        uses_family_defaults: Whether a backbone family's `attention_args` replace the constructor's defaults.
        pooled_axes: The spatial axes of the Z-pools that `attend` takes, if it accepts a `NormalizedMap` in place
            of a tensor: none, (2, 3), or (2,) and (3,). Otherwise None. Subclasses do not inherit it, because they may
            use the map in other ways.
        has_predecessor: Whether this block receives a previous block's state. Set by the network that contains it.
    """

    connected: ClassVar[bool] = False
    position: ClassVar[Position] = "branch"
    neutral_scale: ClassVar[float] = 0.5
    uses_family_defaults: ClassVar[bool] = True
    pooled_axes: ClassVar[tuple[Axes, ...] | None] = None
    has_predecessor = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.pooled_axes = vars(cls).get("pooled_axes")

    @abstractmethod
    def attend(self, x: Tensor, state: State = ()) -> Attended:
        """Compute the gates for a feature map.

        Args:
            x: The feature map, shaped (B, C, H, W).
            state: The previous block's state, or an empty tuple if there is none.

        Returns:
            The two factors of the output, the gates, and the state for the next block.
        """

    def compute_factors(self, x: Tensor, state: State) -> Attended:
        """Validate `state` and call `attend`.

        Args:
            x: The feature map, shaped (B, C, H, W).
            state: The previous block's state. Ignored unless `has_predecessor` is true.

        Returns:
            The result of `attend`.

        Raises:
            ZooError: If `has_predecessor` is true and `state` is empty.
        """
        if self.has_predecessor and not state:
            raise ZooError(
                "A connected block received a feature map without the state of the previous block. If you modify a "
                "feature map between blocks, pass zoo.attention.with_state(modified, zoo.attention.state_of(original))."
            )
        return self.attend(x, state if self.has_predecessor else ())

    def compute_gates(self, x: Tensor, state: State) -> Gates:
        """Return the gates that `zoo.gates` reports for the feature map `x` and the previous block's `state`."""
        return self.compute_factors(x, state).gates

    def iter_gate_layers(self) -> Iterator[Gate]:
        """Iterate over the layers that must all be neutral for the block to be."""
        return (module for module in self.modules() if isinstance(module, Gate))

    def neutralize_gates(self) -> None:
        """Reset the parameters in place so that the output is `neutral_scale` times the input."""
        for gate in self.iter_gate_layers():
            gate.reset_to_neutral()

    def forward_with_state(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        features, scale, _, state = self.compute_factors(x, state)
        return get_backend(x).apply_gate(features, scale), state
