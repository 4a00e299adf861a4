"""Callback that keeps an exponential moving average (EMA) of the weights."""

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from zoo.utils.private_api import copy_tensors, get_averaged_model


class WarmupEMA(WeightAveraging):
    """Keep an EMA of the parameters and buffers whose decay warms up, so that it does not lag on a short run.

    Args:
        decay: The final decay. After `n` steps, the decay is `min(decay, (1 + n) / (10 + n))`.
        device: Where the average is stored. `setup` replaces it with the rank's device.
    """

    state_key = "MovingAverage"  # Stored in checkpoints.

    def __init__(self, decay: float, device: torch.device | None = None) -> None:
        super().__init__(device)
        self.decay, self._step_index = decay, 0
        self._tensor_groups: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # The rank's device is first known here, and the model has not been moved to it yet.
        WarmupEMA.__init__(self, self.decay, trainer.strategy.root_device)
        super().setup(trainer, pl_module, stage)
        if stage == "fit":  # `AveragedModel.update_parameters` reads `n_averaged`, which synchronizes with the GPU.
            get_averaged_model(self).update_parameters = self._update_average

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        self._step_index = step_idx or 0
        return step_idx is not None

    def _update_average(self, model: LightningModule) -> None:
        decay = min(self.decay, (1 + self._step_index) / (10 + self._step_index))
        average = get_averaged_model(self)
        self._tensor_groups = self._tensor_groups or _group_tensors(average.module, model)
        for is_float, (averaged, current) in self._tensor_groups.items():
            if is_float and self._step_index:
                get_ema_multi_avg_fn(decay)(averaged, current, None)
            else:
                copy_tensors(averaged, current)
        average.n_averaged += 1


def _group_tensors(*models: nn.Module) -> dict[bool, tuple[list[Tensor], list[Tensor]]]:
    """Return two models' parameters and buffers as aligned lists, keyed by `is_floating_point()`."""
    groups: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}
    for pair in zip(*([*model.parameters(), *model.buffers()] for model in models), strict=True):
        for group, tensor in zip(groups.setdefault(pair[0].is_floating_point(), ([], [])), pair, strict=True):
            group.append(tensor)
    return groups
