"""Standardization of regression targets that come from the user's own loader or pass through a custom `forward`."""

import torch
from torch import Tensor

from zoo.tasks.target_scaler import TargetScaler
from zoo.utils import distributed
from zoo.utils.errors import ZooError

_MAX_ROW_COUNT, _MIN_ROW_COUNT_TO_REPLACE = 256, 32
_MAX_STANDARDIZED_OUTPUT = 10


class ScalerEstimator:
    """Estimate a target scaler from the first training batches, without an additional pass over the loader.

    Args:
        scaler: The model's scaler at the start of the fit.
    """

    def __init__(self, scaler: TargetScaler) -> None:
        self._min_row_count = _MIN_ROW_COUNT_TO_REPLACE if scaler else 1
        self._targets: list[Tensor] = []
        self._is_complete = False

    def update_scaler(self, scaler: TargetScaler, outputs: Tensor, targets: Tensor) -> TargetScaler:
        """Add a batch, and return `scaler` if it suits the targets so far, or a new one. All ranks must call it."""
        if self._is_complete:
            return scaler
        batches = distributed.all_gather_object((outputs.detach().cpu(), targets.cpu()))
        outputs, targets = (torch.cat(column) for column in zip(*batches, strict=True))
        # A head that already predicts in the data's units must keep the identity scaler.
        if not self._targets and not scaler and _get_magnitude(outputs) > _MAX_STANDARDIZED_OUTPUT:
            self._is_complete = True
            return scaler
        self._targets.append(targets)
        targets = torch.cat(self._targets)
        self._is_complete = len(targets) >= _MAX_ROW_COUNT
        estimate = TargetScaler.from_targets(targets)
        return scaler if len(targets) < self._min_row_count or scaler.is_compatible(estimate) else estimate


def check_output_range(scaler: TargetScaler, outputs: Tensor, class_name: str) -> None:
    """Raise `ZooError` if the initial `outputs` of a custom `forward` are too far from the targets to converge."""
    if (distance := _get_magnitude(scaler.scale_targets(outputs.detach()))) > _MAX_STANDARDIZED_OUTPUT:
        raise ZooError(
            f"{class_name}.forward returns values that are {distance:.0f} standard deviations from the targets' mean. "
            "`self.net` and `super().forward` return the data's units. Pass the outputs of a head that you added "
            "through `self.unscale_outputs`."
        )


def _get_magnitude(values: Tensor) -> float:
    """Return the largest mean absolute value of any column."""
    return float(values.abs().mean(0).max())
