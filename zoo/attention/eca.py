"""Efficient Channel Attention (Wang et al., CVPR 2020)."""

import math

from torch import Tensor, nn

from zoo.attention.base import Attended, Attention, Gate, State
from zoo.attention.pooling import mean


class ECA(Attention, Gate):
    """One gate for each channel, from a convolution across neighbouring channels' means."""

    pooled_axes = ()

    def __init__(self, channels: int, kernel_size: int | None = None) -> None:
        super().__init__()
        kernel_size = kernel_size or max(int((math.log2(channels) + 1) / 2) | 1, 3)
        self.conv = nn.Conv1d(1, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        gate = self.conv(mean(x, (2, 3))[:, None]).sigmoid()[:, 0, :, None, None]
        return Attended(x, gate, {"channel": gate})

    def last_parameters(self) -> list[Tensor]:
        return [self.conv.weight]
