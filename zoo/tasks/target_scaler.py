"""Standardization of regression targets."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from zoo.utils import hardware

_MAX_DRIFT = 4


@dataclass(frozen=True)
class TargetScaler:
    """Maps network outputs to targets as `output * scale + shift`. An empty scaler is the identity, and falsy.

    The field names are keys of config.json.

    Attributes:
        scale: The approximate standard deviation of each target column.
        shift: The mean of each target column.
    """

    scale: tuple[float, ...] = ()
    shift: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name in ("scale", "shift"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))

    def __bool__(self) -> bool:
        return len(self.scale) > 0

    @classmethod
    def from_targets(cls, targets: Tensor) -> Self:
        """Fit a scaler to `targets`. Each scale is a power of two, so that rescaling head weights is exact."""
        std, mean = torch.std_mean(targets.double(), 0, correction=0)
        scale = torch.where(std > 0, std.log2().round().exp2(), 1)
        return cls(tuple(scale.tolist()), tuple(mean.float().tolist()))

    def unscale_outputs(self, outputs: Tensor) -> Tensor:
        """Convert network `outputs` to the data's units, in float32: bfloat16 cannot separate 1000 from 1002."""
        if not self.scale:
            return outputs
        scale, shift = self._to_tensor(outputs.device)
        return outputs.float() * scale + shift

    def scale_targets(self, targets: Tensor) -> Tensor:
        """Standardize `targets`, which are in the data's units."""
        if not self.scale:
            return targets
        scale, shift = self._to_tensor(targets.device)
        return (targets - shift) / scale

    def is_compatible(self, other: Self) -> bool:
        """Return whether a head trained with this scaler is a good initialization for data that needs `other`."""
        current = zip(self.scale, self.shift, strict=True) if self else [(1, 0)] * len(other.scale)
        return all(
            max(scale / new_scale, new_scale / scale, abs(shift - new_shift) / scale) <= _MAX_DRIFT
            for (scale, shift), new_scale, new_shift in zip(current, other.scale, other.shift, strict=False)
        )

    def select_outputs(self, indices: list[int]) -> Self:
        """Return the scaler for the outputs at `indices`."""
        parameters = (self.scale, self.shift) if self else ()
        return type(self)(*(tuple(values[index] for index in indices) for values in parameters))

    def _to_tensor(self, device: torch.device) -> Tensor:
        return hardware.move_to_device(torch.tensor((self.scale, self.shift), device="cpu"), device)
