"""Callback that reseeds the random number generators before each training batch."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class StepSeeding(Callback):
    """Seed NumPy and torch from `seed`, rank, epoch and batch index, so that a resume repeats Mixup and drop path."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        entropy = (self.seed, trainer.global_rank, trainer.current_epoch, batch_idx)
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)
