"""Connected CBAM (DCANet, Ma et al., 2020)."""

from torch import Tensor, nn

from zoo.attention.base import Attended, Link, State
from zoo.attention.cbam import CBAM
from zoo.attention.layers import Mix
from zoo.attention.ops.normalized_map import get_factors, materialize
from zoo.attention.pooling import downsample_map, zpool


class DCACBAM(CBAM):
    """CBAM whose channel and spatial statistics are each mixed with the previous block's.

    Gates are positive, so they commute with pooling. Within a stage, a block therefore reads only the pooled tensors
    of the state. Only the first block of a stage reads the full gated feature map.

    Args:
        channels: The channel count of the input.
        link: The relation to the previous block, or None for the first block, which has no connection.
        reduction: The ratio of `channels` to the MLP's hidden width.
        kernel_size: The size of the spatial gate's convolution kernel.
        min_hidden: The minimum hidden width.
        link_bias: Whether the 1×1 projection from `link.channels` to `channels` has a bias.
    """

    connected = True
    pooled_axes = ((2, 3),)

    def __init__(
        self,
        channels: int,
        link: Link | None,
        reduction: int = 16,
        kernel_size: int = 7,
        min_hidden: int = 4,
        link_bias: bool = True,
    ) -> None:
        super().__init__(channels, reduction, kernel_size, min_hidden)
        if link is None:
            return
        self.downsampled = link.downsampled
        self.project: nn.Module | None = None
        if link.channels != channels:
            self.project = nn.Sequential(
                nn.Conv2d(link.channels, channels, 1, bias=link_bias), nn.BatchNorm2d(channels), nn.ReLU(True)
            )
        self.mix = Mix(beta=1.0)
        self.norm = nn.LayerNorm(channels)
        self.spatial_mix = Mix(beta=0.0)
        self.spatial_norm = nn.BatchNorm2d(2)

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        pooled = mixed = zpool(x, (2, 3))
        if state:
            previous_pooled, previous_planes = self._resize_state(*state)
            mixed = self.norm(self.mix(pooled, previous_pooled)).relu()
        channel = self.compute_channel_gate(mixed).to(x.dtype)
        gated = x * channel
        planes = mixed = zpool(gated, (1,))
        if state:
            mixed = self.spatial_norm(self.spatial_mix(planes, previous_planes)).relu()
        spatial = self.spatial(mixed)
        state = (pooled * channel.flatten(1)[:, None], planes * spatial, spatial, *get_factors(gated))
        return Attended(gated, spatial, {"channel": channel, "spatial": spatial}, state)

    def _resize_state(self, pooled: Tensor, planes: Tensor, spatial: Tensor, *factors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the previous block's channel and spatial statistics at this block's channel count and resolution."""
        if self.project is None and not self.downsampled:
            return pooled, planes
        gated = materialize(*factors)
        if self.project is not None:
            pooled = zpool(self.project(gated), (2, 3))
        if self.downsampled:
            planes = zpool(downsample_map(gated * spatial), (1,))
        return pooled, planes
