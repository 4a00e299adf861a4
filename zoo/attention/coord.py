"""Coordinate Attention (Hou et al., CVPR 2021)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zoo.attention.base import Attended, Attention, Gate, State
from zoo.attention.pooling import mean


class Coord(Attention, Gate):
    """One gate for each row and one for each column of each channel, from the means of the rows and columns.

    Args:
        channels: The channel count of the input.
        reduction: The ratio of `channels` to the hidden width.
        min_hidden: The minimum hidden width.
    """

    position, neutral_scale, uses_family_defaults = "projection", 0.25, False

    def __init__(self, channels: int, reduction: int = 32, min_hidden: int = 8) -> None:
        super().__init__()
        hidden_channels = max(channels // reduction, min_hidden)
        self.fc1, self.bn = nn.Linear(channels, hidden_channels), nn.BatchNorm1d(hidden_channels)
        self.fc_height, self.fc_width = nn.Linear(hidden_channels, channels), nn.Linear(hidden_channels, channels)

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        means = torch.cat((mean(x, (3,)), mean(x, (2,))), 1)
        hidden = functional.hardswish(self.bn(self.fc1(means).transpose(1, 2))).transpose(1, 2)
        rows, columns = hidden.split([x.shape[2], x.shape[3]], 1)
        height = self.fc_height(rows).sigmoid().transpose(1, 2)[:, :, :, None]
        width = self.fc_width(columns).sigmoid().transpose(1, 2)[:, :, None]
        return Attended(x * height.to(x.dtype), width, {"height": height, "width": width})

    def last_parameters(self) -> list[Tensor]:
        return [*self.fc_height.parameters(), *self.fc_width.parameters()]
