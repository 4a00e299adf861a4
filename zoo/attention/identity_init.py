"""`IdentityInit`, for inserting a drop-in attention layer into a trained network."""

from torch import Tensor, nn

from zoo.attention.base import Attention


class IdentityInit(nn.Module):
    """Wraps an attention layer so that it returns its input until it is trained.

    The gates are reset to neutral, and the output is divided by the constant that neutral gates multiply it by.

    Args:
        layer: A new layer, such as `SE(channels)`. Its gates are reset in place.
    """

    def __init__(self, layer: Attention) -> None:
        super().__init__()
        self.layer = layer
        layer.neutralize_gates()

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) / self.layer.neutral_scale
