"""Layers shared by the attention blocks. `factory_kwargs` are PyTorch's `device` and `dtype` arguments."""

from itertools import pairwise
from typing import Any, Self

import torch
from timm.layers import LayerType, create_act_layer
from torch import Tensor, nn

from zoo.attention.base import Gate
from zoo.attention.ops import get_backend


@torch.no_grad()
def pair_opposite_units(layer: nn.Linear) -> None:
    """Arrange the units of `layer`, which feeds a ReLU, in pairs of opposite sign, in place.

    Pooled features vary little, so a few randomly initialized ReLU units can all be dead from the start and never
    learn. One unit of each pair is active for any input.
    """
    pair_count = layer.out_features // 2
    for parameter in layer.parameters():
        parameter[pair_count : 2 * pair_count] = -parameter[:pair_count]
    if layer.bias is not None:
        layer.bias[2 * pair_count :] = 1


class ChannelMLP(Gate):
    """Linear, ReLU, Linear: maps pooled features to one logit for each channel.

    Args:
        channels: The input and output width.
        reduction: The ratio of `channels` to the hidden width.
        min_hidden: The minimum hidden width, which keeps narrow layers trainable. No ResNet stage falls below 4.
        rd_ratio: timm's ratio of the hidden width to `channels`. Overrides `reduction`.
        rd_channels: timm's exact hidden width. Overrides `reduction`, `min_hidden` and `rd_ratio`.
        act_layer: timm's activation, in place of ReLU.
    """

    def __init__(
        self,
        channels: int,
        reduction: int,
        min_hidden: int = 4,
        rd_ratio: float | None = None,
        rd_channels: int | None = None,
        act_layer: LayerType | None = None,
        **factory_kwargs: Any,
    ) -> None:
        super().__init__()
        reduced_channels = round(channels * rd_ratio) if rd_ratio else channels // reduction
        hidden_channels = rd_channels or max(reduced_channels, min_hidden)
        self.fc1 = nn.Linear(channels, hidden_channels, **factory_kwargs)
        self.act = create_act_layer(act_layer or nn.ReLU)
        self.fc2 = nn.Linear(hidden_channels, channels, **factory_kwargs)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(pooled)))

    def last_parameters(self) -> list[Tensor]:
        return [self.fc2.weight, self.fc2.bias]

    def reset_to_neutral(self) -> None:
        """Zero `fc2`, and keep a unit of `fc1` active for any input."""
        super().reset_to_neutral()
        pair_opposite_units(self.fc1)


class PlaneGate(Gate):
    """Convolution from two planes to one, BatchNorm, sigmoid.

    Args:
        kernel_size: The size of the square convolution kernel.
        transposed: Whether the input has its rows and columns swapped. The kernel is then transposed to match.

    Raises:
        ValueError: If `kernel_size` is not odd and positive.
    """

    def __init__(self, kernel_size: int, transposed: bool = False, **factory_kwargs: Any) -> None:
        super().__init__()
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd and positive, not {kernel_size}")
        self.transposed = transposed
        self.conv = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False, **factory_kwargs)
        self.bn = nn.BatchNorm2d(1, momentum=0.01, **factory_kwargs)

    def forward(self, planes: Tensor) -> Tensor:
        kernel = self.conv.weight.transpose(2, 3) if self.transposed else self.conv.weight
        backend = get_backend(planes)
        return backend.normalize_plane(self.bn, backend.convolve_planes(planes, kernel)).sigmoid()

    def last_parameters(self) -> list[Tensor]:
        return [self.bn.weight, self.bn.bias]


class Mix(nn.Module):
    """The connection between two blocks: α·current + β·previous, with learned scalars. α is initialized to 1.

    Args:
        beta: The initial value of β.
        bias: Whether to add a learned scalar bias.
    """

    def __init__(self, beta: float, bias: bool = False) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1))
        self.beta = nn.Parameter(torch.full((1,), beta))
        self.bias = nn.Parameter(torch.zeros(1)) if bias else None

    def forward(self, current: Tensor, previous: Tensor) -> Tensor:
        # Zero-dimensional factors do not promote 16-bit inputs to float32.
        mixed = self.alpha[0] * current + self.beta[0] * previous
        return mixed if self.bias is None else mixed + self.bias


class MeanMixer(nn.Module):
    """DCANet's connection of channel means: ReLU(LayerNorm(α·current + β·project(previous) + b))."""

    def add_connection(
        self, previous_channels: int, channels: int, hidden_channels: int, layer_count: int, bias: bool = True
    ) -> Self:
        """Create the connection's layers, and return self.

        Args:
            previous_channels: The previous block's channel count. If it equals `channels`, there is no projection.
            channels: This block's channel count.
            hidden_channels: The width between the layers of a two-layer projection.
            layer_count: The number of (Linear, LayerNorm, ReLU) groups in the projection: 1 or 2.
            bias: Whether the mix has the bias b.

        Raises:
            ValueError: If `layer_count` is not 1 or 2.
        """
        if layer_count not in (1, 2):
            raise ValueError(f"projection_layers must be 1 or 2, not {layer_count!r}")
        widths = (previous_channels, *[hidden_channels] * (layer_count - 1), channels)
        self.project = nn.Sequential()
        for in_features, out_features in pairwise(widths) if previous_channels != channels else ():
            self.project.extend([nn.Linear(in_features, out_features), nn.LayerNorm(out_features), nn.ReLU()])
        self.mix = Mix(beta=1.0, bias=bias)
        self.norm = nn.LayerNorm(channels)
        return self

    def mix_means(self, current: Tensor, previous: Tensor) -> Tensor:
        """Mix the (B, C) means `current` with `previous`, the previous block's state."""
        return self.norm(self.mix(current, self.project(previous))).relu()


class Blend(Gate):
    """Makes a block graftable that no parameter values neutralize: w·output + (1 − w)·input.

    Attributes:
        enabled: Whether w is `weight`. Only a graft sets it. Otherwise w is 1, which leaves the block as defined.
        weight: The learned w of a graft, initialized to 0.
    """

    enabled: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.register_buffer("enabled", torch.tensor(False))

    def forward(self, output: Tensor, original: Tensor | float = 1.0) -> Tensor:
        """Blend a block's `output` with its input `original`, or by default a gate with 1."""
        weight = torch.where(self.enabled, self.weight[0], 1.0)
        return weight * output + (1 - weight) * original

    def last_parameters(self) -> list[Tensor]:
        return [self.weight]

    def reset_to_neutral(self) -> None:
        super().reset_to_neutral()
        self.enabled.fill_(True)

    def is_neutral(self) -> bool:
        return bool(self.enabled) and super().is_neutral()
