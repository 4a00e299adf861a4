"""Gather-Excite (Hu et al., NeurIPS 2018), in its parameter-free form GE-θ⁻ with global extent."""

from torch import Tensor

from zoo.attention.base import Attended, Attention, State
from zoo.attention.layers import Blend
from zoo.attention.pooling import mean


class GE(Attention):
    """One gate for each channel: the sigmoid of that channel's mean.

    Args:
        channels: Unused: no parameter depends on the channel count.
    """

    neutral_scale = 1.0
    pooled_axes = ()

    def __init__(self, channels: int | None = None) -> None:
        super().__init__()
        self.blend = Blend()

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        gate = mean(x, (2, 3)).sigmoid()[..., None, None]
        return Attended(x, self.blend(gate), {"channel": gate})
