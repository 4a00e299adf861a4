"""Connected SE (DCANet, Ma et al., 2020)."""

from torch import Tensor

from zoo.attention.base import Attended, Link, State
from zoo.attention.layers import MeanMixer
from zoo.attention.pooling import mean
from zoo.attention.se import SE


class DCASE(SE, MeanMixer):
    """SE whose channel means are mixed with the previous block's gated means.

    Args:
        channels: The channel count of the input.
        link: The relation to the previous block, or None for the first block, which has no connection.
        reduction: The ratio of `channels` to the MLP's hidden width.
        min_hidden: The minimum hidden width.
        link_bias: Whether the mix has a bias.
        projection_layers: The depth of the projection from `link.channels` to `channels`: 1, or 2 with the MLP's
            hidden width between them.
    """

    connected = True
    pooled_axes = ()

    def __init__(
        self,
        channels: int,
        link: Link | None,
        reduction: int = 16,
        min_hidden: int = 4,
        link_bias: bool = True,
        projection_layers: int = 1,
    ) -> None:
        super().__init__(channels, reduction, min_hidden)
        if link is not None:
            self.add_connection(link.channels, channels, self.mlp.fc1.out_features, projection_layers, link_bias)

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        means = mean(x, (2, 3))
        gate = self.mlp(self.mix_means(means, state[0]) if state else means).sigmoid()
        scale = gate[..., None, None]
        return Attended(x, scale, {"channel": scale}, (means * gate,))
