"""Resuming from a checkpoint: restores the run's settings and split, and rejects a config that differs from them."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from zoo.classifier.recipe import Recipe
from zoo.data.augmentation import DEFAULT_MIN_SIDE
from zoo.data.datamodule import ImageData
from zoo.training import config_file
from zoo.training.callbacks.timed_schedule import TimedSchedule
from zoo.training.config import Config
from zoo.training.run_directory import CHECKPOINT_FILE, RUN_CONFIG_FILE, STAGING_DIRECTORY, get_output_directory
from zoo.training.time_budget import TimePlan
from zoo.utils.config_utils import apply_overrides
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.weights.importers.safe_load import load_checkpoint
from zoo.weights.migrations import upgrade_checkpoint
from zoo.weights.spec import ModelSpec

SETTINGS_KEY, DISTILLATION_KEY = "run_settings", "Distillation"


def get_fixed_settings(config: Config) -> dict[str, Any]:
    """Return the settings that determine each step and cannot change on resume, as stored under `SETTINGS_KEY`."""
    recipe, data = asdict(config.recipe), config.data
    del recipe["head_lr_ratio"], recipe["conv_lr_ratio"]
    augmentation = asdict(data.augmentation)
    if data.augmentation.min_side == DEFAULT_MIN_SIDE:  # Stored checkpoints and fold hashes lack this key.
        del augmentation["min_side"]
    return (
        recipe
        | {"head_lr": config.recipe.resolved_head_lr, "relative_conv_lr": config.recipe.resolved_conv_lr}
        | {"seed": config.seed, "ema": config.ema, "warm_start": config.warm_start}
        | {"transform": data.transform is not None, **augmentation}
        | {name: getattr(data, name) for name in ("batch_size", "balance", "val_fraction")}
        | {"split_seed": config.seed if data.split_seed is None else data.split_seed}
        | ({"epoch_steps": data.epoch_steps} if data.epoch_steps else {})
    )


def restore_run(
    path: Path, config: Config, spec: ModelSpec, labels: list[str], data: ImageData
) -> tuple[Config, ModelSpec, TimePlan | None]:
    """Check that a checkpoint belongs to this run, and restore its `auto` values and its data split.

    Args:
        path: The checkpoint file.
        config: The requested config.
        spec: The spec of the model that `config` names.
        labels: The data's labels.
        data: The data module, which receives the checkpoint's split.

    Returns:
        `config` with its `auto` fields set from the checkpoint, the checkpoint's model spec, and its plan for
        `config.max_time`.

    Raises:
        ZooError: If the labels, task, model, fixed settings or images differ from the checkpoint's.
    """
    checkpoint = load_checkpoint(path, mmap=True)
    saved_spec = _read_spec(checkpoint, path)
    if mismatches := sorted(set(saved_spec.labels) ^ set(labels)):
        raise ZooError(f"Cannot resume: the checkpoint has other classes ({format_truncated_list(mismatches)}).")
    if saved_spec.task_name != data.index.task:
        raise ZooError(f"Cannot resume: the checkpoint's task is {saved_spec.task_name}, not {data.index.task}.")
    if (has_teacher := DISTILLATION_KEY in checkpoint["callbacks"]) != (config.teacher is not None):
        raise ZooError(f"Cannot resume: the run was started with{'' if has_teacher else 'out'} teacher or unlabeled.")
    saved = _get_model_settings(saved_spec) | (checkpoint.get(SETTINGS_KEY) or _read_format_1(path, checkpoint, config))
    config = config.resolve_auto_fields({name: saved[name.rpartition(".")[2]] for name in config.auto_fields})
    plan = _read_time_plan(checkpoint, config)
    if plan:  # A recipe setting that is now explicit must equal the checkpoint's.
        fixed = {f"recipe.{name}" for name in asdict(config.recipe) if name not in config.length_dependent}
        config = apply_overrides(config, {name: value for name, value in plan.overrides.items() if name not in fixed})
    spec = replace(spec, preprocessing=config.override_preprocessing(spec.preprocessing))
    requested = _get_model_settings(spec) | get_fixed_settings(config)
    for name in ("crop_pct", "interpolation") if SETTINGS_KEY in checkpoint else ():  # Format 1 had neither setting.
        saved[name], requested[name] = getattr(saved_spec.preprocessing, name), getattr(spec.preprocessing, name)
    for settings in (saved, requested):
        settings.setdefault("epoch_steps", None)
        settings.setdefault("min_side", DEFAULT_MIN_SIDE)
    for name, value in saved.items():
        are_floats = isinstance(value, float) and isinstance(requested[name], float)
        if not (math.isclose(value, requested[name]) if are_floats else value == requested[name]):
            hint = f"To change it, start a new run with --model {config.out}."
            if path.parent.name == STAGING_DIRECTORY:
                hint += f" To discard the unfinished run in {path.parent}, delete that directory."
            raise ZooError(f"Cannot resume: the checkpoint's {name} is {value}, not {requested[name]}. {hint}")
    data.split_manager.adapt_to_model(spec.trained_on, saved_spec.preprocessing)
    data.split_manager.load_state_dict(checkpoint[ImageData.__qualname__])
    return config, saved_spec, plan


def _read_time_plan(checkpoint: dict[str, Any], config: Config) -> TimePlan | None:
    """Return the plan that `checkpoint` stores. Raise `ZooError` if the run's length is set otherwise in `config`."""
    state = checkpoint["callbacks"].get(TimedSchedule.state_key, {})
    if config.step_plan and config.step_plan == tuple(map(tuple, state.get("revisions", ()))):
        return None
    if config.step_plan or bool(state) != bool(config.max_time) or (state and not state["plan"]):
        setting = "max_time" if state.get("plan") else "its step_plan" if state else "neither max_time nor step_plan"
        raise ZooError(f"Cannot resume: the run was started with {setting}, and must be resumed likewise.")
    is_finished = state and checkpoint["global_step"] >= state["revisions"][-1][1]
    if is_finished and config.max_time != state["max_time"] and not config.data.fold:  # A fold's share varies.
        raise ZooError(
            f"Cannot resume: the run has finished its schedule for max_time={state['max_time']}. To train further, "
            f"start a new run with --model {config.out}."
        )
    return TimePlan(*state["plan"]) if state else None


def _read_spec(checkpoint: dict[str, Any], path: Path) -> ModelSpec:
    """Upgrade `checkpoint`, the content of `path`, in place, and return its model spec."""
    upgrade_checkpoint(checkpoint)
    return ModelSpec.from_config(checkpoint["hyper_parameters"]["spec"], str(path))


def _get_model_settings(spec: ModelSpec) -> dict[str, Any]:
    return {
        "architecture": spec.architecture,
        "base_model": spec.base_model,
        # `zero_init_last` affects only the initial weights, which the checkpoint replaces.
        "options": {name: value for name, value in spec.options.items() if name != "zero_init_last"},
        "image_size": spec.preprocessing.size,
        "resize": spec.preprocessing.resize,
    }


def _read_format_1(path: Path, checkpoint: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return the fixed settings of a format 1 run, whose checkpoint holds the recipe and config.yaml the rest."""
    config_path = path.with_name(RUN_CONFIG_FILE)
    saved_config = config_file.read_format_1_config(config_path) if config_path.exists() else config
    ema = (saved_config.ema or math.nan) if "averaging_state" in checkpoint else None
    recipe = Recipe(**checkpoint["hyper_parameters"]["recipe"])
    return get_fixed_settings(replace(saved_config, recipe=recipe)) | {"ema": ema}


def restore_run_defaults(config: Config) -> Config:
    """Return `config` with the `zoo finetune` defaults that the run in `config.out` started with, if there is one."""
    directory = get_output_directory(config)
    if not ((directory / CHECKPOINT_FILE).exists() and (directory / RUN_CONFIG_FILE).exists()):
        return config
    if (directory / STAGING_DIRECTORY / CHECKPOINT_FILE).exists():
        directory /= STAGING_DIRECTORY
    checkpoint = load_checkpoint(directory / CHECKPOINT_FILE, mmap=True)
    if _read_spec(checkpoint, directory / CHECKPOINT_FILE).task_name == "single":
        config = apply_overrides(config, {"data.task": "single"})  # Earlier versions read more columns as classes.
    if (content := (directory / RUN_CONFIG_FILE).read_bytes()).startswith(config_file.STAMP.encode()):
        sizes = yaml.safe_load(content)["data"]["augmentation"]["sizes"]
        return apply_overrides(config, {"data.augmentation.sizes": sizes})
    saved_config = config_file.read_format_1_config(directory / RUN_CONFIG_FILE)  # It had a different default recipe.
    overrides = {name: getattr(saved_config, name) for name in ("recipe", "warm_start", "auto_epochs", "auto_steps")}
    return apply_overrides(config, overrides | {"data.augmentation": saved_config.data.augmentation})
