"""Triplet Attention (Misra et al., WACV 2021)."""

from typing import Any

from torch import Tensor, nn

from zoo.attention.base import Attended, Attention, Gates, State
from zoo.attention.layers import PlaneGate
from zoo.attention.pooling import compute_zpools

POOLED_AXIS = {"cw": (2,), "hc": (3,), "hw": (1,)}
"""The axis of a (B, C, H, W) feature map that each branch reduces."""


def align_gate(name: str, gate: Tensor) -> Tensor:
    """Return a view of branch `name`'s (B, 1, rows, columns) `gate` that broadcasts against (B, C, H, W)."""
    if name == "hw":
        return gate
    return gate.permute(0, 3, 1, 2) if name == "cw" else gate.permute(0, 3, 2, 1)


def split_gate_mean(gates: Gates) -> tuple[Tensor, ...]:
    """Return terms that sum to the mean of `gates`. Dividing before broadcasting saves a pass over the feature map."""
    return tuple(gate / len(gates) for gate in gates.values())


class Triplet(Attention):
    """The mean of three gates, over the (C, W), (H, C) and (H, W) planes of the feature map.

    Args:
        channels: Unused: no parameter depends on the channel count.
        kernel_size: The size of each gate's convolution kernel.
        spatial: Whether to include the (H, W) gate.
        act_layer: Unused: timm passes it to attention layers, but this block has no hidden layer.
        **factory_kwargs: The `device` and `dtype` of the parameters.

    Raises:
        ValueError: If `kernel_size` is not odd and positive.
    """

    pooled_axes = ((2,), (3,))

    def __init__(
        self,
        channels: int | None = None,
        kernel_size: int = 7,
        spatial: bool = True,
        act_layer: object = None,
        **factory_kwargs: Any,
    ) -> None:
        super().__init__()
        names = [name for name in POOLED_AXIS if spatial or name != "hw"]
        self.branches = nn.ModuleDict(
            {name: PlaneGate(kernel_size, transposed=name == "cw", **factory_kwargs) for name in names}
        )

    def pool_planes(self, x: Tensor) -> dict[str, Tensor]:
        """Return the (B, 2, rows, columns) max and mean planes of the feature map `x`, by branch name."""
        pooled = compute_zpools(x, [POOLED_AXIS[name] for name in self.branches])
        return dict(zip(self.branches, pooled, strict=True))

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        gates = {name: align_gate(name, self.branches[name](planes)) for name, planes in self.pool_planes(x).items()}
        return Attended(x, split_gate_mean(gates), gates)
