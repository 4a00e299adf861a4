"""Atomic checkpoint writes, preemption (SIGTERM and SIGINT) handling, and divergence detection."""

import io
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from zoo.training.callbacks.best_model import get_step_loss
from zoo.training.resume import SETTINGS_KEY
from zoo.training.run_directory import CHECKPOINT_FILE, RunDirectory
from zoo.utils import files
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.weights.importers.safe_load import load_checkpoint
from zoo.weights.state_dict import are_finite

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_MAX_NON_FINITE_STEPS, _SYNC_INTERVAL_STEPS = 20, 10


class Interrupted(SystemExit):
    """A signal stopped the run after it saved a checkpoint. The exit code is 128 + the signal number."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Write checkpoints atomically. Lightning's writer moves files across file systems and can suppress errors."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):  # Writes to a remote store are already atomic.
            return super().save_checkpoint(checkpoint, path, storage_options)
        # Serialize in memory, because `torch.save` reports a full disk as an unrelated error.
        torch.save(checkpoint, buffer := io.BytesIO())
        with files.open_atomic(Path(path)) as file:
            file.write(buffer.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return load_checkpoint(Path(path))


def ignore_stop_signals(worker_id: int) -> None:
    """Ignore stop signals in a data loader worker, which receives them too and must outlive the final checkpoint."""
    for signum in _STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)


class PreemptionCheckpoint(Checkpoint):
    """Save a checkpoint after each epoch, on a timer, and on SIGTERM or SIGINT, which stops all ranks at one step.

    Non-finite weights, or a persistently non-finite loss, raise `ZooError` and leave the last checkpoint intact.

    Args:
        run_directory: The run whose work directory receives the checkpoint.
        minutes: The interval between checkpoints within an epoch.
        settings: The result of `get_fixed_settings`, stored in each checkpoint to validate a resume.
    """

    def __init__(self, run_directory: RunDirectory, minutes: float, settings: dict[str, Any]) -> None:
        self.run_directory, self.interval_seconds, self.settings = run_directory, 60 * minutes, settings
        self._signum = 0
        self._previous_handlers: dict[int, Any] = {}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[SETTINGS_KEY] = self.settings

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_time = time.monotonic()
        self._non_finite_steps = torch.zeros((), device=pl_module.device)
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {signum: signal.signal(signum, self._record_signal) for signum in _STOP_SIGNALS}

    def _record_signal(self, signum: int, frame: Any) -> None:
        if self._signum == signum == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C exits without saving.
        self._signum = signum

    def _restore_handlers(self, *_: Any) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    on_train_end = on_exception = _restore_handlers  # type: ignore[assignment]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = get_step_loss(outputs, pl_module)
        self._non_finite_steps = torch.where(loss.isfinite(), 0, self._non_finite_steps + 1)
        # Save only after an optimizer step, and leave the epoch's last step to `on_train_epoch_end`.
        if (batch_idx + 1) % trainer.accumulate_grad_batches or batch_idx + 1 == trainer.num_training_batches:
            return
        # Reading the counter or an all-reduce result synchronizes the host with the GPU.
        may_sync = trainer.global_step % _SYNC_INTERVAL_STEPS == 0
        if not may_sync and trainer.world_size > 1 and pl_module.device.type != "cpu":
            return
        has_diverged = may_sync and bool(self._non_finite_steps >= _MAX_NON_FINITE_STEPS)
        is_due = time.monotonic() - self._save_time > self.interval_seconds
        self._save_if_needed(trainer, pl_module, is_due, has_diverged)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save_if_needed(trainer, pl_module, is_due=True, has_diverged=False)

    def _save_if_needed(self, trainer: Trainer, model: Any, is_due: bool, has_diverged: bool) -> None:
        signum, any_due, any_diverged = _all_reduce_max(trainer, self._signum, is_due, has_diverged)
        if not (signum or any_due or any_diverged):
            return
        model.broadcast_buffers()
        if any_diverged or _all_reduce_max(trainer, not are_finite((*model.parameters(), *model.buffers())))[0]:
            raise ZooError(
                f"Training diverged: the loss or the weights are not finite at step {trainer.global_step}. Earlier "
                "checkpoints are intact. Lower the learning rate (lr), or set trainer.precision to 32-true."
            )
        trainer.save_checkpoint(self.run_directory.work_directory / CHECKPOINT_FILE, weights_only=False)
        self.run_directory.clear_start_marker()
        self._save_time = time.monotonic()
        if signum:
            log.warning("Stopped at step %d and saved a checkpoint. Continue with --resume.", trainer.global_step)
            raise Interrupted(128 + signum)


def _all_reduce_max(trainer: Trainer, *values: int) -> list[int]:
    """Return each value's maximum over the ranks, so that all ranks take the same branch."""
    if trainer.world_size == 1:
        return list(values)
    maxima = torch.tensor(values, dtype=torch.int32, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(maxima, torch.distributed.ReduceOp.MAX)
    return maxima.tolist()
