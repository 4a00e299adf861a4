"""Connected Triplet Attention. No paper defines it: it is this project's extension of DCANet."""

from torch import Tensor, nn

from zoo.attention.base import Attended, Link, State
from zoo.attention.layers import Mix
from zoo.attention.pooling import downsample_map
from zoo.attention.triplet import Triplet, align_gate, split_gate_mean


class DCATriplet(Triplet):
    """Triplet whose pooled planes are each mixed with the previous block's gated planes.

    Args:
        channels: The channel count of the input.
        link: The relation to the previous block, or None for the first block, which has no connection.
        kernel_size: The size of each gate's convolution kernel.
        spatial: Whether to include the (H, W) gate.
    """

    connected = True
    pooled_axes = ((2,), (3,))

    def __init__(self, channels: int, link: Link | None, kernel_size: int = 7, spatial: bool = True) -> None:
        super().__init__(channels, kernel_size, spatial)
        if link is None:
            return
        self.downsampled = link.downsampled
        self.project = nn.Linear(link.channels, channels) if link.channels != channels else nn.Identity()
        self.mix = nn.ModuleDict({name: Mix(beta=0.0) for name in self.branches})

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        gates, next_state = {}, []
        for index, (name, planes) in enumerate(self.pool_planes(x).items()):
            mixed = planes
            if state:
                mixed = self.mix[name](planes, self._resize_state(name, state[index]))
            gate = self.branches[name](mixed)
            gates[name] = align_gate(name, gate)
            next_state.append(planes * gate)
        return Attended(x, split_gate_mean(gates), gates, tuple(next_state))

    def _resize_state(self, name: str, planes: Tensor) -> Tensor:
        """Resize the previous block's `planes` for branch `name` to this block's resolution and channel count."""
        if name == "hw":
            return downsample_map(planes) if self.downsampled else planes
        return self.project(downsample_map(planes, (2, 1)) if self.downsampled else planes)
