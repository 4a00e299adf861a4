"""Planning for `max_time`: estimates a run's length, and selects its epoch length, validation and regularization."""

import math
import time
from typing import Any, NamedTuple

import torch

from zoo.data.datamodule import ImageData
from zoo.training.config import Config
from zoo.training.linear_probe import FeatureExtractor
from zoo.training.ood_fitting import count_fit_images
from zoo.utils import distributed
from zoo.utils.console import log
from zoo.utils.durations import parse_duration

_TARGET_FRACTION = 0.97
_STEP_COST = 3.3
"""The time of a training step, in forward passes."""
_CACHED_STEP_SECONDS, _SAVE_SECONDS = 0.005, 3.0
_MIN_EPOCH_COUNT, _MIN_EPOCH_STEPS, _MIN_EPOCH_SECONDS, _SHORT_EPOCH_SECONDS = 10, 4, 8, 60
_MAX_VALIDATION_FRACTION = 0.1
_MIXING_LENGTH, _MIXUP_ALPHA, _CUTMIX_ALPHA, _CUTMIX_MIN_CROP = 3, 0.2, 1.0, 0.35


class TimePlan(NamedTuple):
    """The estimates that a timed run starts from, which its checkpoints store.

    Attributes:
        overrides: The selected settings, by dotted name.
        step_count: The estimated number of optimizer steps.
        reserved_seconds: The estimated time from the last step to the end of the run.
    """

    overrides: dict[str, Any]
    step_count: int
    reserved_seconds: float


def get_target_seconds(config: Config) -> float:
    """Return the duration to aim for, which leaves a margin below `config.max_time`."""
    return _TARGET_FRACTION * parse_duration(config.max_time or 0, "max_time")


def compute_run_seconds(config: Config, start_time: float) -> float:
    """Return the share of the remaining time of each cross-validation fold, and of the main run."""
    return max(start_time + get_target_seconds(config) - time.monotonic(), 1e-3) / (1 + (config.folds or 0))


def count_default_steps(config: Config, pass_steps: int) -> int:
    """Return the steps of a run of automatic length, whose pass over the training images takes `pass_steps`."""
    return max(config.auto_epochs * pass_steps, config.auto_steps)


def plan_run(extractor: FeatureExtractor, data: ImageData, config: Config, start_time: float) -> TimePlan:
    """Plan a run of `config.max_time` from the speed of the network's forward pass. Only rank zero calls this.

    The estimate need only be within a small factor, because `TimedSchedule` corrects it during the run.
    """
    images = data.validated.images
    batch_size = min(config.data.batch_size or 1, len(data.training_samples))
    pass_steps = len(data.training_samples) // batch_size
    image_seconds = measure_image_seconds(extractor, batch_size)
    shapes = [data.augmentation.get_shape(data.preprocessing, index) for index in range(len(data.augmentation.sizes))]
    # Each size gets about the same number of steps.
    relative_area = sum(map(math.prod, shapes)) / len(shapes) / math.prod(data.preprocessing.shape)
    step_seconds = batch_size * image_seconds * relative_area * (1 if config.recipe.mode == "head" else _STEP_COST)
    val_seconds, test_seconds = (len(images.get(split, ())) * image_seconds for split in ("val", "test"))
    reserved_seconds = val_seconds + test_seconds + _SAVE_SECONDS
    if data.cached_features:
        step_seconds, val_seconds = _CACHED_STEP_SECONDS, 0
    elif not config.data.fold:  # The out-of-distribution detector's fit.
        reserved_seconds += min(count_fit_images(len(data.labels)), len(images["train"])) * image_seconds
    seconds = compute_run_seconds(config, start_time) - reserved_seconds
    if seconds < step_seconds:
        log.warning("max_time=%s leaves no time after preparation and evaluation. Training one step.", config.max_time)

    limits = (config.trainer["max_steps"], (config.trainer["max_epochs"] or -1) * pass_steps)
    max_steps = min((limit for limit in limits if limit > 0), default=-1)
    seconds = max(min(seconds, max_steps * step_seconds) if max_steps > 0 else seconds, step_seconds)
    # Enough epochs for progressive resizing, but none so short that its checkpoint takes much of its time.
    epoch_seconds = min(seconds / _MIN_EPOCH_COUNT, max(pass_steps * step_seconds, _SHORT_EPOCH_SECONDS))
    epoch_steps = max(round(max(epoch_seconds, _MIN_EPOCH_SECONDS) / step_seconds), _MIN_EPOCH_STEPS)
    if data.split_manager.build_shard_stream():  # Every epoch downloads every shard.
        epoch_steps = max(epoch_steps, pass_steps)
    overrides: dict[str, Any] = {"data.epoch_steps": config.data.epoch_steps or epoch_steps}
    overrides |= {"trainer.max_epochs": None, "trainer.max_steps": max_steps, "length_dependent": ()}

    validation_period = val_seconds / _MAX_VALIDATION_FRACTION
    if config.trainer["limit_val_batches"] != 0:
        if 2 * validation_period > seconds and not config.patience:
            overrides["trainer.limit_val_batches"] = 0
        else:
            interval = math.ceil(validation_period / (overrides["data.epoch_steps"] * step_seconds))
            overrides["trainer.check_val_every_n_epoch"] = max(interval, config.trainer["check_val_every_n_epoch"] or 1)
            reserved_seconds += val_seconds
    step_count = round(seconds / step_seconds)
    relative_length = step_count / count_default_steps(config, pass_steps)
    overrides |= _adapt_recipe(config, relative_length, can_mix=not data.cached_features)
    return TimePlan(overrides, step_count, reserved_seconds)


def _adapt_recipe(config: Config, relative_length: float, can_mix: bool) -> dict[str, Any]:
    """Return the `config.length_dependent` settings for a run of `relative_length` times the recipe's usual steps."""
    # The weights drift from the pretrained ones as a random walk does, so this rate keeps the distance constant.
    values = {"lr": config.recipe.lr / math.sqrt(max(relative_length, 1))}
    if can_mix and relative_length >= _MIXING_LENGTH:
        values["mixup"] = _MIXUP_ALPHA
        if float(config.data.augmentation.min_crop) <= _CUTMIX_MIN_CROP:  # A part of an image shows its label.
            values["cutmix"] = _CUTMIX_ALPHA
    return {f"recipe.{name}": value for name, value in values.items() if name in config.length_dependent}


def measure_image_seconds(extractor: FeatureExtractor, batch_size: int) -> float:
    """Return the time per image of a forward pass at the model's input size, if all ranks share each batch."""
    preprocessing, world_size = extractor.model.transform, distributed.get_world_size()
    batch_size = min(math.ceil(batch_size / world_size), 8 if extractor.device.type == "cpu" else 64)
    pixels = torch.zeros((batch_size, len(preprocessing.mean), *preprocessing.shape), dtype=torch.uint8)
    durations = []
    with extractor.inference_context():
        for _ in range(3):  # The first passes also select kernels.
            start_time = time.monotonic()
            extractor.extract_features([pixels])
            durations.append(time.monotonic() - start_time)
    return min(durations) / batch_size / world_size
