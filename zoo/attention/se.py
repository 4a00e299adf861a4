"""Squeeze-and-Excitation (Hu et al., CVPR 2018)."""

from typing import Any

from torch import Tensor

from zoo.attention.base import Attended, Attention, State
from zoo.attention.layers import ChannelMLP
from zoo.attention.pooling import mean


class SE(Attention):
    """Channel attention: one gate for each channel, computed from the channel means.

    Args:
        channels: The channel count of the input.
        reduction: The ratio of `channels` to the MLP's hidden width.
        min_hidden: The minimum hidden width.
        **timm_args: The arguments that timm passes to an attention layer: `rd_ratio`, `rd_channels`, `act_layer`,
            `device` and `dtype`.
    """

    pooled_axes = ()

    def __init__(self, channels: int, reduction: int = 16, min_hidden: int = 4, **timm_args: Any) -> None:
        super().__init__()
        self.mlp = ChannelMLP(channels, reduction, min_hidden, **timm_args)

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        gate = self.mlp(mean(x, (2, 3))).sigmoid()[..., None, None]
        return Attended(x, gate, {"channel": gate})
