"""Callback that reports progress, records the learning curves and saves the best validation epoch."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from zoo.tasks.metrics import METRIC_SPECS
from zoo.utils.console import ProgressReporter, log
from zoo.weights.serialization import save_model
from zoo.weights.state_dict import gather_weights


class BestModelCallback(Callback):
    """Report progress, record per-epoch metrics, and save the model whenever validation improves.

    Args:
        output_directory: Where the best model is saved.
        main_metric: The task's primary metric, which ranks epochs when `monitor` is undefined.
        monitor: The validation metric that ranks epochs.
        show_progress: Whether to report progress within each epoch.

    Attributes:
        history: One row per epoch, with `epoch` (from 1), `train_loss` and the `val_*` metrics.
        best: The epoch number and validation metrics of the saved model.
        early_stop_max_epochs: `trainer.max_epochs` if the run stopped early. A resume with that limit takes no step.
    """

    state_key = "Tracker"  # Stored in checkpoints, as are the keys of `state_dict`.

    def __init__(self, output_directory: Path, main_metric: str, monitor: str, show_progress: bool) -> None:
        self.output_directory, self.show_progress = output_directory, show_progress
        self.main_metric, self.monitor = main_metric, monitor
        self.history: list[dict[str, float]] = []
        self.best: dict[str, float] | None = None
        self.early_stop_max_epochs: int | None = None
        self._val_row: dict[str, float] = {}
        self._losses: list[Tensor] = []
        self._progress: ProgressReporter | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.best, "stopped_early_of": self.early_stop_max_epochs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.best = state_dict["history"], state_dict["best"]
        self.early_stop_max_epochs = state_dict["stopped_early_of"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.early_stop_max_epochs is not None and self.early_stop_max_epochs == trainer.max_epochs:
            trainer.should_stop = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Not in `on_train_epoch_start`, which a mid-epoch resume skips.
        if not self._losses:
            self._start_time = time.monotonic()
            if self.show_progress:
                self._progress = ProgressReporter(_format_epoch(trainer), int(trainer.num_training_batches), batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._losses.append(get_step_loss(outputs, pl_module) * trainer.accumulate_grad_batches)
        if self._progress:
            self._progress.advance()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        metrics = pl_module.compute_metrics()
        if trainer.sanity_checking or not math.isfinite(metrics.get("loss", math.nan)):
            return
        task = pl_module.spec.task
        omitted = set(task.metric_names) - {*task.reported_metrics, self.monitor}
        self._val_row = {"epoch": trainer.current_epoch + 1}
        self._val_row |= {f"val_{name}": value for name, value in metrics.items() if name not in omitted}
        if self.best is None or self._is_better(self._val_row, self.best):
            # With EMA these are the averaged weights: `WarmupEMA` runs later and swaps them out only then.
            weights = gather_weights(pl_module)
            if trainer.is_global_zero:
                save_model(self.output_directory, pl_module.get_saved_spec(), weights)
            self.best = self._val_row

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_progress()
        self.early_stop_max_epochs = trainer.max_epochs if trainer.should_stop else None
        if not self._losses:
            return
        loss = float(trainer.strategy.reduce(torch.stack(self._losses).nanmean()))
        self.history.append({"epoch": trainer.current_epoch + 1, "train_loss": loss} | self._val_row)
        val_summary = "".join(
            f", validation {METRIC_SPECS[name].title} {METRIC_SPECS[name].format_with_unit(value)}"
            for name in dict.fromkeys((self.main_metric, self.monitor))
            if (value := self._val_row.get(f"val_{name}")) is not None
        )
        seconds = time.monotonic() - self._start_time
        log.info("%s: loss %.3f%s (%.0f s)", _format_epoch(trainer), loss, val_summary, seconds)
        self._losses, self._val_row = [], {}

    def _is_better(self, new: dict[str, float], old: dict[str, float]) -> bool:
        """Compare by the first of `monitor`, `main_metric` and loss that both rows have. The loss breaks ties."""
        name = next(name for name in (self.monitor, self.main_metric, "loss") if f"val_{name}" in new.keys() & old)
        new_rank, old_rank = ((METRIC_SPECS[name].sign * row[f"val_{name}"], -row["val_loss"]) for row in (new, old))
        return new_rank > old_rank

    def _close_progress(self, *_: Any) -> None:
        if self._progress:
            self._progress.close()
        self._progress = None

    on_exception = _close_progress  # type: ignore[assignment]


def get_step_loss(outputs: Any, model: LightningModule) -> Tensor:
    """Return the detached loss in a step's `outputs`, or 0 if a subclass skipped the batch or optimized manually."""
    return outputs["loss"].detach() if outputs else torch.zeros((), device=model.device)


def _format_epoch(trainer: Trainer) -> str:
    total = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
    return f"Epoch {trainer.current_epoch + 1}{total}"
