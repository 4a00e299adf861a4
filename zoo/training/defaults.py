"""Defaults that depend on the data and hardware: label order, batch size, epochs, compilation and monitored metric."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from zoo.data.augmentation import AUTO
from zoo.data.config import DataSettings
from zoo.data.datamodule import ImageData
from zoo.data.labels import find_label_indices, get_imagenet_labels
from zoo.data.remote.transport import is_url
from zoo.data.sources.shard_patterns import is_url_or_pattern
from zoo.tasks import TASKS, Task
from zoo.training import strategies
from zoo.training.config import Config
from zoo.utils.config_utils import apply_overrides
from zoo.utils.durations import parse_duration
from zoo.utils.errors import ZooError

_MAX_AUTO_EPOCHS = 40
_COMPILE_BREAK_EVEN_IMAGES, _GPU_IMAGES_PER_SECOND = 2_000_000, 1000


def order_labels(data: ImageData, model_labels: Sequence[str] = ()) -> list[str]:
    """Return the labels of `data`. Those among a fine-tuned model's `model_labels` come first, in the model's order."""
    imagenet = get_imagenet_labels()
    if len(data.labels) == len(imagenet) == len(set(find_label_indices(data.labels, imagenet).values())):
        return list(imagenet)  # Human-readable names, in the standard order.
    indices = {} if tuple(model_labels) == imagenet else find_label_indices(data.labels, model_labels)
    return sorted(data.labels, key=lambda label: indices.get(label, len(model_labels)))


def resolve_defaults(config: Config, trainer: Trainer, data: ImageData) -> Config:
    """Return `config` with the batch size, epochs and `compile` resolved for `trainer` and `data`, and absolute paths.

    If the task's targets depend on scale, `auto` cropping is disabled and training ends at full size.
    """
    batch_size = data.resolve_batch_size(trainer.world_size, trainer.accumulate_grad_batches)
    epochs, use_compile = trainer.max_epochs, config.compile
    if epochs is None and trainer.max_steps == -1 and not config.max_time:
        required_epochs = math.ceil(config.auto_steps / max(data.training_count // batch_size, 1))
        epochs = max(config.auto_epochs, min(required_epochs, _MAX_AUTO_EPOCHS))
    if use_compile is None:
        image_count = max((epochs or 0) * data.training_count, trainer.max_steps * batch_size)
        if config.max_time and image_count <= 0:
            image_count = int(parse_duration(config.max_time, "max_time") * _GPU_IMAGES_PER_SECOND * trainer.world_size)
        # On a CPU, compiled training measured no faster than eager. Each image size triggers a recompilation.
        is_supported = trainer.strategy.root_device.type == "cuda" and find_spec("triton")
        break_even = _COMPILE_BREAK_EVEN_IMAGES * len(set(data.augmentation.sizes)) * trainer.world_size
        use_compile = bool(is_supported and not strategies.is_sharded(config) and image_count > break_even)
    augmentation = config.data.augmentation
    if not TASKS[data.index.task].is_scale_invariant:
        sizes = augmentation.sizes if augmentation.sizes[-1] >= 1 else (1.0,)
        min_crop = 1.0 if augmentation.min_crop == AUTO else augmentation.min_crop
        augmentation = replace(augmentation, sizes=sizes, min_crop=min_crop)
    overrides = {
        "model": _resolve_model_reference(config.model),
        "teacher": _resolve_model_reference(config.teacher),
        "unlabeled": _make_absolute(config.unlabeled),
        "compile": use_compile,
        "data.source": _make_absolute(config.data.source),
        "data.image_root": _resolve_image_root(config.data),
        "data.batch_size": batch_size,
        "data.augmentation": augmentation,
        "trainer.max_epochs": epochs,
    }
    return apply_overrides(config, overrides)


def resolve_step_plan(config: Config) -> Config:
    """Return `config` without a recorded `step_plan` that `max_time` replaces. Raise `ZooError` if it is invalid."""
    if not (plan := config.step_plan):
        return config
    is_recorded_limit = config.trainer["max_steps"] in plan[-1][1:]
    if config.max_time:
        limit = -1 if is_recorded_limit else config.trainer["max_steps"]
        return apply_overrides(config, {"step_plan": (), "trainer.max_steps": limit, "data.epoch_steps": None})
    is_valid = all(len(pair) == 2 and pair[0] < pair[1] for pair in plan) and plan[0][0] == 0
    if not (is_valid and all(a[0] < b[0] < a[1] for a, b in pairwise(plan))):
        raise ZooError(f"step_plan must be increasing steps from 0, each with a larger total step count, not {plan}.")
    if not is_recorded_limit or config.trainer["max_epochs"] is not None or not config.data.epoch_steps:
        raise ZooError(
            f"step_plan repeats a run of {plan[-1][1]} steps, so it needs that run's trainer.max_steps, "
            "trainer.max_epochs and data.epoch_steps. For another length, set max_time, or set step_plan to []."
        )
    return config


def resolve_monitor(config: Config, task: Task, data: ImageData) -> str:
    """Return the metric named by `config.monitor`, or the task's default. Raise `ZooError` if `task` lacks it."""
    valid_names = (*task.metric_names, "loss")
    name = config.monitor and config.monitor.lower().removeprefix("val_")
    if name not in (None, *valid_names):
        raise ZooError(f"For {task.noun}, monitor is one of {', '.join(valid_names)}; not {name!r}.")
    return name or task.choose_monitor([sample.label for sample in data.validated.splits["train"]])


def _resolve_model_reference(model: Any) -> Any:
    return model if isinstance(model, str) and "/" not in model else _make_absolute(model)


def _make_absolute(location: Any) -> Any:
    """Make a local path absolute, so that config.yaml works from any directory. Return other values unchanged."""
    if not isinstance(location, str | os.PathLike) or is_url(str(location)):
        return location
    path = Path(location).expanduser()
    return str(path.absolute()) if path.exists() or is_url_or_pattern(location) else location


def _resolve_image_root(data: DataSettings) -> str | None:
    """Keep `image_root` relative if it exists in the source's directory; otherwise make it absolute."""
    if data.image_root and isinstance(data.source, str | os.PathLike):
        source = Path(data.source).expanduser()
        if ((source if source.is_dir() else source.parent) / data.image_root).exists():
            return data.image_root
    return _make_absolute(data.image_root)
