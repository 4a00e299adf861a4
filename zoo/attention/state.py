"""State passing between connected attention blocks, through modules that take and return plain tensors.

The state is an attribute of the feature map tensor, so no module stores anything between calls.
"""

from abc import ABC, abstractmethod

from torch import Tensor, nn

State = tuple[Tensor, ...]
"""The tensors that a connected block passes to the next one. Empty for other blocks."""


def state_of(x: Tensor) -> State:
    """Get the attention state attached to a feature map.

    Args:
        x: The output of a block or stage.

    Returns:
        The state, or an empty tuple if `x` has none.
    """
    return getattr(x, "attention_state", ())


def with_state(x: Tensor, state: State) -> Tensor:
    """Attach an attention state to a feature map, in place.

    Args:
        x: The input for the next block or stage.
        state: A result of `state_of`. An empty state leaves `x` unchanged.

    Returns:
        `x` itself.
    """
    if state:
        x.attention_state = state  # type: ignore[attr-defined]
    return x


class StateHolder:
    """A mutable reference that passes the state around a module's hooks. Not a dataclass, which FSDP would copy."""

    def __init__(self, state: State) -> None:
        self.state = state


class StatefulModule(nn.Module, ABC):
    """A module that preserves the state even if a hook replaces its input or output, as Captum's hooks do."""

    @abstractmethod
    def forward_with_state(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Return the output and the next state, for the feature map `x` and the previous block's `state`."""

    def __call__(self, x: Tensor) -> Tensor:
        holder = StateHolder(state_of(x))
        return with_state(super().__call__(x, holder=holder), holder.state)

    def forward(self, x: Tensor, holder: StateHolder | None = None) -> Tensor:
        """Return the output for `x` with the next state attached. `holder`, from `__call__`, is updated in place."""
        holder = holder or StateHolder(state_of(x))
        output, holder.state = self.forward_with_state(x, holder.state)
        return with_state(output, holder.state)


class Stage(StatefulModule, nn.Sequential):  # type: ignore[misc]
    """An `nn.Sequential` of blocks that preserves the attention state."""

    def forward_with_state(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        x = with_state(x, state)
        for block in self:
            x = block(x)
        return x, state_of(x)
