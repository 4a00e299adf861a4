"""Connected GE (DCANet, Ma et al., 2020)."""

from torch import Tensor

from zoo.attention.base import Attended, Link, State
from zoo.attention.ge import GE
from zoo.attention.layers import MeanMixer
from zoo.attention.pooling import mean


class DCAGE(GE, MeanMixer):
    """GE whose channel means are mixed with the previous block's gated means.

    Args:
        channels: The channel count of the input.
        link: The relation to the previous block, or None for the first block, which has no connection.
        reduction: The ratio of `channels` to the hidden width of a two-layer projection.
        min_hidden: The minimum of that width.
        projection_layers: The depth of the projection from `link.channels` to `channels`: 1 or 2.
    """

    connected = True
    pooled_axes = ()

    def __init__(
        self, channels: int, link: Link | None, reduction: int = 16, min_hidden: int = 4, projection_layers: int = 1
    ) -> None:
        super().__init__(channels)
        if link is not None:
            self.add_connection(link.channels, channels, max(channels // reduction, min_hidden), projection_layers)

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        means = mean(x, (2, 3))
        gate = (self.mix_means(means, state[0]) if state else means).sigmoid()
        scale = gate[..., None, None]
        return Attended(x, self.blend(scale), {"channel": scale}, (means * gate,))
