"""The stages' lengths in a run with a teacher: the student's epochs, the cached views, and shares of `max_time`."""

import math
from typing import Any

from lightning.pytorch import Trainer

from zoo.data.datamodule import ImageData
from zoo.training.config import Config
from zoo.training.distillation.selection import MIN_VAL_COUNT
from zoo.training.distillation.teacher import Teacher
from zoo.training.linear_probe import PROBE_BATCH_SIZE
from zoo.training.time_budget import compute_run_seconds, count_default_steps, measure_image_seconds
from zoo.utils import distributed

_MAX_AUTO_EPOCHS, _NEVER = 100, 10**9
_USES_PER_VIEW, _MAX_VIEWS, _MAX_CACHED_ROWS = 8, 16, 100_000
_PROBE_SHARE, _BASELINE_SHARE, _FINETUNE_SHARE, _TARGETS_SHARE = 0.3, 0.15, 0.3, 0.25
"""The share of the remaining `max_time` that each stage may take."""
_FINETUNE_COST = 2.0
"""The time of a training step at the progressive sizes, in forward passes at the full size."""


def _has_auto_length(config: Config, trainer: Trainer) -> bool:
    return trainer.max_epochs is None and trainer.max_steps == -1 and not config.max_time


def _count_pass_steps(config: Config, image_count: int) -> int:
    return max(image_count // (config.data.batch_size or 1), 1)


def _count_epochs(config: Config, trainer: Trainer, image_count: int) -> int:
    pass_steps = _count_pass_steps(config, image_count)
    if trainer.max_steps > 0:
        return math.ceil(trainer.max_steps / pass_steps)
    auto_epochs = max(config.auto_epochs, min(math.ceil(config.distillation_steps / pass_steps), _MAX_AUTO_EPOCHS))
    return trainer.max_epochs or auto_epochs


def _plan_validation(config: Config, epochs: int, min_interval: float) -> dict[str, Any]:
    """Return the override that validates every `min_interval` or more of `epochs`, and after the last one.

    Early stopping, the user's callbacks and the user's own interval keep every validation.
    """
    settings = config.trainer
    has_interval = settings["check_val_every_n_epoch"] != 1 or settings["val_check_interval"] is not None
    if config.patience or settings["callbacks"] or has_interval or epochs < 1:
        return {}
    intervals = range(max(math.ceil(min(min_interval, epochs)), 1), epochs)
    return {"trainer.check_val_every_n_epoch": next((x for x in intervals if not epochs % x), epochs)}


def plan_student(config: Config, trainer: Trainer, data: ImageData, image_count: int) -> dict[str, Any]:
    """Return the overrides of the schedule for a student that trains on `image_count` images."""
    val_count = len(data.validated.images.get("val", ()))
    # Among epochs, a small validation split would select noise. A large one would take much of the time.
    min_interval = math.inf if val_count < MIN_VAL_COUNT else 4 * val_count / image_count
    if config.max_time:  # A timed run always validates its last step.
        overrides = _plan_validation(config, _NEVER, min_interval) if min_interval == math.inf else {}
        return overrides | {"auto_steps": config.distillation_steps}
    if trainer.max_steps != -1:
        return {}
    epochs = _count_epochs(config, trainer, image_count)
    return {"trainer.max_epochs": epochs} | _plan_validation(config, epochs, min_interval)


def count_views(config: Config, trainer: Trainer, image_count: int, passes: int | None) -> int:
    """Return the number of views of each of `image_count` images, within `passes` forward passes of the teacher."""
    count = _count_epochs(config, trainer, image_count) // _USES_PER_VIEW if passes is None else passes // image_count
    return max(min(count, _MAX_VIEWS, _MAX_CACHED_ROWS // image_count), 1)


class TeacherBudget:
    """Divides `config.max_time` among the stages before the student's fit. Without one, every stage fits.

    Args:
        config: The resolved config.
        data: The run's data module.
        teacher: The teacher, whose speed is measured.
        start_time: The `time.monotonic()` from which `config.max_time` is counted.
    """

    def __init__(self, config: Config, data: ImageData, teacher: Teacher, start_time: float) -> None:
        self.config, self.start_time = config, start_time
        self.train_count, self.val_count = (len(data.validated.images.get(name, ())) for name in ("train", "val"))
        self.default_steps = count_default_steps(config, _count_pass_steps(config, self.train_count))
        self.image_seconds = 0.0
        if config.max_time:
            self.image_seconds = max(distributed.all_gather_object(measure_image_seconds(teacher, PROBE_BATCH_SIZE)))

    def _get_seconds(self, share: float) -> float:
        if not self.config.max_time:
            return math.inf
        return share * distributed.run_on_rank_zero(lambda: compute_run_seconds(self.config, self.start_time))

    def can_probe(self) -> bool:
        """Return whether there is time to run the teacher on the labeled images."""
        return (self.train_count + self.val_count) * self.image_seconds <= self._get_seconds(_PROBE_SHARE)

    def can_finetune(self) -> bool:
        """Return whether there is time to fine-tune and evaluate the teacher."""
        passes = _FINETUNE_COST * self.default_steps * min(self.config.data.batch_size or 1, self.train_count)
        passes += 2 * self.train_count + self.val_count
        return passes * self.image_seconds <= self._get_seconds(_FINETUNE_SHARE)

    def plan_baseline(self, trainer: Trainer) -> dict[str, Any]:
        """Return the overrides for the student's run without a teacher."""
        config = self.config
        if config.max_time or config.step_plan:
            return {
                "max_time": config.max_time and self._get_seconds(_BASELINE_SHARE),
                "trainer.max_steps": self.default_steps,
                "trainer.check_val_every_n_epoch": 1,
                "trainer.limit_val_batches": 0,
                "data.epoch_steps": None,
                "patience": None,
            }
        if not _has_auto_length(config, trainer):
            return {}
        return _plan_validation(config, config.trainer["max_epochs"], self.val_count / self.train_count)

    def count_passes(self) -> int | None:
        """Return the limit on the teacher's forward passes for the targets, or None if there is none."""
        if self.config.teacher_passes is not None or not self.config.max_time:
            return self.config.teacher_passes
        return self.train_count + int(self._get_seconds(_TARGETS_SHARE) / self.image_seconds)
