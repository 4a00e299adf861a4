"""The Convolutional Block Attention Module (Woo et al., ECCV 2018)."""

from typing import Any

from torch import Tensor

from zoo.attention.base import Attended, Attention, State
from zoo.attention.layers import ChannelMLP, PlaneGate
from zoo.attention.pooling import zpool


class CBAM(Attention):
    """Channel attention followed by spatial attention.

    Args:
        channels: The channel count of the input.
        reduction: The ratio of `channels` to the MLP's hidden width.
        kernel_size: The size of the spatial gate's convolution kernel.
        min_hidden: The minimum hidden width.
        **timm_args: The arguments that timm passes to an attention layer: `rd_ratio`, `rd_channels`, `act_layer`,
            `device` and `dtype`.

    Raises:
        ValueError: If `kernel_size` is not odd and positive.
    """

    neutral_scale = 0.25
    pooled_axes = ((2, 3),)

    def __init__(
        self, channels: int, reduction: int = 16, kernel_size: int = 7, min_hidden: int = 4, **timm_args: Any
    ) -> None:
        super().__init__()
        self.mlp = ChannelMLP(channels, reduction, min_hidden, **timm_args)
        self.spatial = PlaneGate(kernel_size).to(self.mlp.fc1.weight)

    def compute_channel_gate(self, pooled: Tensor) -> Tensor:
        """Compute the (B, C, 1, 1) channel gate from `pooled`, the (B, 2, C) max and mean of each channel."""
        return self.mlp(pooled).sum(1).sigmoid()[..., None, None]

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        channel = self.compute_channel_gate(zpool(x, (2, 3))).to(x.dtype)
        gated = x * channel
        spatial = self.spatial(zpool(gated, (1,)))
        return Attended(gated, spatial, {"channel": channel, "spatial": spatial})
