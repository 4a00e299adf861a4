"""Selective Kernel (Li et al., CVPR 2019), with two branches, as in the DCANet authors' code."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from zoo.attention.base import Attended, Attention, Gate, State
from zoo.attention.layers import pair_opposite_units
from zoo.attention.pooling import mean


def _build_dilated_conv(conv: nn.Module) -> nn.Module:
    """Return a newly initialized copy of `conv`, a convolution or a container of them, with twice the dilation."""
    dilated = deepcopy(conv)
    layer: Any
    for layer in (module for module in dilated.modules() if isinstance(module, nn.Conv2d)):
        layer.dilation, layer.padding = (tuple(2 * size for size in pair) for pair in (layer.dilation, layer.padding))
        layer.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(layer.weight.shape), mode="fan_out"))
    return dilated


class SK(Attention, Gate):
    """Weights, for each channel, the backbone's spatial convolution against a second one with twice its dilation.

    The backbone keeps the first branch. The input of `attend` is the result of `append_branch`.

    Args:
        channels: The channel count of each branch.
        conv: The first branch's convolution, whose shape and stride the second copies.
        activation: The first branch's activation, which the second copies.
        reduction: The ratio of `channels` to the hidden width.
        min_hidden: The minimum hidden width.
    """

    position = "activation"

    def __init__(
        self, channels: int, *, conv: nn.Module, activation: nn.Module, reduction: int = 16, min_hidden: int = 4
    ) -> None:
        super().__init__()
        hidden_channels = max(channels // reduction, min_hidden)
        self.conv, self.bn = _build_dilated_conv(conv), nn.BatchNorm2d(channels)
        self.act = deepcopy(activation)
        self.act.inplace = False  # type: ignore[assignment]
        self.fc1 = nn.Linear(channels, hidden_channels, bias=False)
        self.fc_norm = nn.BatchNorm1d(hidden_channels)
        self.fc2 = nn.Linear(hidden_channels, 2 * channels, bias=False)

    def append_branch(self, first: Tensor, conv_input: Tensor) -> Tensor:
        """Concatenate the first branch's output `first` and the second branch's for `conv_input`, along channels."""
        normalized = self.bn(self.conv(conv_input))
        second = self.act(normalized)
        if normalized.requires_grad:  # A graft's second branch is exactly 0, where ReLU would pass no gradient.
            second = torch.where(normalized == 0, normalized, second)
        return torch.cat((first, second), 1)

    def select_branches(self, x: Tensor, means: Tensor) -> tuple[Attended, Tensor]:
        """Return the weighted sum of the branches in `x`, and the (B, 2, C) weights from their (B, 2, C) `means`."""
        weights = self.fc2(self.fc_norm(self.fc1(means.sum(1))).relu()).unflatten(1, (2, -1)).softmax(1)
        first, second = x.chunk(2, 1)
        gate = weights[:, 0, :, None, None].to(x.dtype)
        return Attended(gate * first + (1 - gate) * second, x.new_ones(()), {"kernel": gate}), weights

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        return self.select_branches(x, mean(x, (2, 3)).unflatten(1, (2, -1)))[0]

    def last_parameters(self) -> list[Tensor]:
        return [self.fc2.weight, self.bn.weight, self.bn.bias]

    def reset_to_neutral(self) -> None:
        """Zero the second branch and weight both equally, so that the output is half of the first branch."""
        super().reset_to_neutral()
        pair_opposite_units(self.fc1)
