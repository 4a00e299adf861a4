"""The Global Context block (Cao et al., ICCV Workshops 2019)."""

from torch import Tensor, nn

from zoo.attention.base import Attended, Attention, Gate, Gates, State


def build_transform(in_channels: int, channels: int, reduction: int) -> nn.Sequential:
    """Build Linear, LayerNorm, ReLU, Linear from `in_channels` to `channels`, with at least 4 hidden units."""
    hidden_channels = max(channels // reduction, 4)
    return nn.Sequential(
        nn.Linear(in_channels, hidden_channels),
        nn.LayerNorm(hidden_channels),
        nn.ReLU(),
        nn.Linear(hidden_channels, channels),
    )


class GC(Attention, Gate):
    """Adds to every pixel a transform of the context, which is a softmax-weighted mean of all pixels.

    Args:
        channels: The channel count of the input.
        reduction: The ratio of `channels` to the transform's hidden width.
    """

    neutral_scale = 1.0

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.mask = nn.Conv2d(channels, 1, 1)
        self.transform = build_transform(channels, channels, reduction)
        for parameter in self.last_parameters():  # Close to the identity, but distinguishable from a graft.
            nn.init.normal_(parameter, std=1e-3)

    def pool_context(self, x: Tensor) -> tuple[Tensor, Gates]:
        """Return the (B, C) context of `x`, and as its gate the pixels' weights relative to the largest."""
        logits = self.mask(x)
        context = (x.flatten(2) @ logits.flatten(1).softmax(1)[..., None])[..., 0]
        return context, {"context": (logits - logits.amax((2, 3), keepdim=True)).exp()}

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        context, gates = self.pool_context(x)
        return Attended(x + self.transform(context)[..., None, None], x.new_ones(()), gates)

    def last_parameters(self) -> list[Tensor]:
        return list(self.transform[-1].parameters())
