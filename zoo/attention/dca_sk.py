"""Connected SK (DCANet, Ma et al., 2020)."""

import torch
from torch import Tensor, nn

from zoo.attention.base import Attended, Link, State
from zoo.attention.layers import MeanMixer
from zoo.attention.pooling import mean
from zoo.attention.sk import SK


class DCASK(SK):
    """SK in which each branch's channel means are mixed with the weighted means of the previous block's branch.

    Args:
        channels: The channel count of each branch.
        link: The relation to the previous block, or None for the first block, which has no connection.
        conv: The first branch's convolution, whose shape and stride the second copies.
        activation: The first branch's activation, which the second copies.
        reduction: The ratio of `channels` to the hidden width.
        min_hidden: The minimum hidden width.
        mobile: Follow the authors' MobileNetV2: the state is the weights alone, and projections have two layers.
    """

    connected = True

    def __init__(
        self,
        channels: int,
        link: Link | None,
        *,
        conv: nn.Module,
        activation: nn.Module,
        reduction: int = 16,
        min_hidden: int = 4,
        mobile: bool = False,
    ) -> None:
        super().__init__(channels, conv=conv, activation=activation, reduction=reduction, min_hidden=min_hidden)
        self.mobile = mobile
        if link is not None:
            arguments = (link.channels, channels, self.fc1.out_features, 2 if mobile else 1)
            self.links = nn.ModuleList(MeanMixer().add_connection(*arguments) for _ in range(2))

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        means = mixed = mean(x, (2, 3)).unflatten(1, (2, -1))
        if state:
            by_branch = [link.mix_means(means[:, index], state[0][:, index]) for index, link in enumerate(self.links)]  # type: ignore[operator]
            mixed = torch.stack(by_branch, 1)
        (features, scale, gates, _), weights = self.select_branches(x, mixed)
        return Attended(features, scale, gates, (weights if self.mobile else means * weights,))
