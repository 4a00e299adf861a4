"""Connected GC (DCANet, Ma et al., 2020)."""

import torch
from torch import Tensor, nn

from zoo.attention.base import Attended, Link, State
from zoo.attention.gc import GC, build_transform


class DCAGC(GC):
    """GC whose context also includes β times the term that the previous block added. β is initialized to 0.

    Args:
        channels: The channel count of the input.
        link: The relation to the previous block, or None for the first block, which has no connection.
        reduction: The ratio of `channels` to the hidden width of the transform and of the projection.
    """

    connected = True

    def __init__(self, channels: int, link: Link | None, reduction: int = 16) -> None:
        super().__init__(channels, reduction)
        if link is None:
            return
        is_same_width = link.channels == channels
        self.project = nn.Identity() if is_same_width else build_transform(link.channels, channels, reduction)
        self.beta = nn.Parameter(torch.zeros(1))

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        context, gates = self.pool_context(x)
        if state:
            context = context + self.beta[0] * self.project(state[0])
        term = self.transform(context)
        return Attended(x + term[..., None, None], x.new_ones(()), gates, (term,))
