"""Callbacks that the distributed tests name by `class_path` in their configs."""

import os
import signal

import torch
from lightning.pytorch import Callback


class SignalInjector(Callback):
    """Signal this process at the batch given by the environment variable INJECT_SIGNAL="SIGNAL rank epoch batch"."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        name, *position = os.environ.get("INJECT_SIGNAL", "none").split()
        if list(map(int, position)) == [trainer.global_rank, trainer.current_epoch, batch_idx]:
            if name == "SIGINT":  # A terminal sends it to the whole process group.
                os.killpg(0, signal.SIGINT)
            else:
                os.kill(os.getpid(), getattr(signal, name))


class RankStateRecorder(Callback):
    """Save each rank's last batch and final weights to rankN.pt in the Trainer's root directory."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.images = batch[0]

    def on_train_end(self, trainer, pl_module):
        state = {"images": self.images, "weights": pl_module.state_dict()}
        torch.save(state, f"{trainer.default_root_dir}/rank{trainer.global_rank}.pt")
