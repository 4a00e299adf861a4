"""SimAM, the parameter-free attention module (Yang et al., ICML 2021)."""

import torch
from torch import Tensor

from zoo.attention.base import Attended, Attention, State
from zoo.attention.layers import Blend


class SimAM(Attention):
    """One gate for each value, from its squared deviation from its channel's mean, relative to the variance.

    Args:
        channels: Unused: no parameter depends on the channel count.
        regularization: The λ that is added to the variance. The authors use 0.1 on ImageNet.

    Raises:
        ValueError: If `regularization` is not positive.
    """

    position, neutral_scale = "conv", 1.0

    def __init__(self, channels: int | None = None, regularization: float = 1e-4) -> None:
        super().__init__()
        if not regularization > 0:
            raise ValueError(f"regularization must be positive, not {regularization}")
        self.regularization, self.blend = regularization, Blend()

    def attend(self, x: Tensor, state: State = ()) -> Attended:
        values = x.float() if x.dtype == torch.float16 else x  # A float16 square could overflow.
        squares = (values - values.mean((2, 3), keepdim=True)).square()
        # H·W − 1, as a tensor so that a traced graph suits any size. The variance of a 1×1 map is 0.
        degrees_of_freedom = (torch.ones_like(x[0, 0], dtype=torch.float32).sum() - 1).clamp(min=1)
        variance = squares.sum((2, 3), keepdim=True) / degrees_of_freedom
        gate = (squares / (4 * (variance + self.regularization)) + 0.5).sigmoid()
        return Attended(x, self.blend(gate), {"value": gate})
