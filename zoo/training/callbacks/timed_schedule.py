"""Callback that fits the number of steps and the learning rate schedule to `max_time`, or replays such a run."""

import math
import time
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from zoo.classifier.lr_scheduler import RecipeScheduler
from zoo.training.config import Config
from zoo.training.run_directory import RunDirectory
from zoo.training.time_budget import TimePlan, get_target_seconds
from zoo.utils import distributed
from zoo.utils.console import log

_CHECKS_PER_EPOCH, _STEP_TOLERANCE, _TIME_TOLERANCE = 8, 0.05, 0.01


class TimedSchedule(Callback):
    """Revise the run's total step count from its measured speed, and spread the rest of the schedule over those steps.

    The revisions determine every step, so config.yaml records them as `step_plan`, which repeats the run exactly.

    Args:
        config: The resolved config, with either `max_time` or `step_plan`.
        directory: The run directory, whose config.yaml receives the revisions.
        plan: The initial estimates, or None to replay `config.step_plan`.
        start_time: The `time.monotonic()` at which the run started.

    Attributes:
        revisions: Pairs of a step and the total step count in effect from that step on.
    """

    state_key = "TimedSchedule"

    def __init__(self, config: Config, directory: RunDirectory, plan: TimePlan | None, start_time: float) -> None:
        self.config, self.directory, self.plan, self.start_time = config, directory, plan, start_time
        self.epoch_steps, self.step_limit = config.data.epoch_steps or 1, config.trainer["max_steps"]
        self.revisions = [(0, plan.step_count)] if plan else [(step, total) for step, total in config.step_plan]
        self._step_seconds: float | None = None
        self._window_start: tuple[int, float] | None = None
        self._resumed_seconds: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "max_time": self.config.max_time,
            "plan": self.plan and tuple(self.plan),
            "revisions": self.revisions,
            "elapsed_seconds": time.monotonic() - self.start_time,
            "limits": (self._trainer.max_steps, self._trainer.max_epochs),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.plan:
            self.revisions, self._resumed_seconds = list(state_dict["revisions"]), state_dict["elapsed_seconds"]
        loop = self._trainer.fit_loop
        loop.epoch_loop.max_steps, loop.max_epochs = state_dict["limits"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        trainer.fit_loop.epoch_loop.max_steps = self.revisions[0][1]
        if self.plan:  # The Trainer was built before the plan.
            trainer.check_val_every_n_epoch = self.config.trainer["check_val_every_n_epoch"]
            if self.config.trainer["limit_val_batches"] == 0:
                trainer.limit_val_batches = 0
        self._update_max_epochs(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed_seconds is not None:  # Neither the interruption nor the second preparation counts.
            self.start_time = time.monotonic() - self._resumed_seconds

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        step = trainer.global_step
        for config in trainer.lr_scheduler_configs:
            if isinstance(scheduler := config.scheduler, RecipeScheduler):
                scheduler.total_steps = step / self._compute_progress(step) if step else self.revisions[0][1]
                scheduler.register_new_groups()  # Applies the new learning rates.

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        step = trainer.global_step
        if self._window_start is None:  # An epoch's first step may start workers or compile, so it is not measured.
            self._window_start = step, time.monotonic()
        elif self.plan and step < self._get_total(step) and not step % math.ceil(self.epoch_steps / _CHECKS_PER_EPOCH):
            total = distributed.run_on_rank_zero(lambda: self._estimate_total(step))
            if total != self._get_total(step):
                self.revisions.append((step, total))
        trainer.fit_loop.epoch_loop.max_steps = self._get_total(step)
        if step >= self._get_total(step):  # Validate the last step, even within an epoch.
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._window_start = None
        self._update_max_epochs(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.plan and trainer.is_global_zero:
            trainer_settings = self.config.trainer | {"max_steps": self.revisions[-1][1]}
            plan: Any = self.revisions
            recorded = replace(self.config, max_time=None, step_plan=plan, trainer=trainer_settings)
            self.directory.write_config(recorded)
            log.info("Trained for %d steps within max_time=%s.", trainer.global_step, self.config.max_time)

    def _get_total(self, step: int) -> int:
        return next(total for start, total in reversed(self.revisions) if start <= step)

    def _update_max_epochs(self, trainer: Trainer) -> None:
        """Change `max_epochs`, from which an epoch's image size follows, only between epochs."""
        trainer.fit_loop.max_epochs = math.ceil(self._get_total(trainer.global_step) / self.epoch_steps)

    def _compute_progress(self, step: int) -> float:
        """Return the fraction of the schedule that precedes `step`."""
        remaining, ends = 1.0, [start for start, _ in self.revisions[1:]] + [step]
        for (start, total), end in zip(self.revisions, ends, strict=True):
            if start < step:
                remaining *= (total - min(end, step)) / (total - start)
        return 1 - remaining

    def _estimate_total(self, step: int) -> int:
        """Return the total step count that ends the run on time, or the current one if that is close enough."""
        assert self.plan and self._window_start
        now, (start_step, start_time) = time.monotonic(), self._window_start
        measured, self._window_start = (now - start_time) / (step - start_step), (step, now)
        self._step_seconds = (measured + (self._step_seconds or measured)) / 2
        target_seconds = get_target_seconds(self.config)
        remaining_steps = (self.start_time + target_seconds - self.plan.reserved_seconds - now) / self._step_seconds
        total = step + max(round(remaining_steps), 1)
        total, current = min(total, self.step_limit) if self.step_limit > 0 else total, self._get_total(step)
        tolerance = max(_STEP_TOLERANCE * (current - step), _TIME_TOLERANCE * target_seconds / self._step_seconds)
        return total if abs(total - current) > tolerance or total == self.step_limit else current
