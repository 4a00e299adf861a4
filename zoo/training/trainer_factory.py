"""Builds a run's Lightning Trainer, and attaches its callbacks and loggers once the directory and data are known."""

from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.plugins.io import CheckpointIO

from zoo.tasks.metrics import METRIC_SPECS
from zoo.training import config_file, resume, strategies
from zoo.training.callbacks import checkpoint, ema, seeding
from zoo.training.callbacks.final_evaluation import FinalEvaluation
from zoo.training.callbacks.hyperparameters import HyperparameterLogging
from zoo.training.config import Config
from zoo.training.cuda_graphs.callback import CudaGraphs
from zoo.training.run_directory import LOG_DIRECTORY, RunDirectory
from zoo.utils import cluster, private_api
from zoo.utils.errors import ZooError, import_optional

_DEFAULT_LOGGER = (None, True)
"""The values of `trainer.logger` for which a run logs to CSV in its own directory."""


def _ensure_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def build_trainer(config: Config, device: torch.device) -> Trainer:
    """Build a Trainer for `device` from `config.trainer`, with only the user's callbacks and loggers.

    Raises:
        ZooError: If Lightning rejects the settings, or `config.tensorboard` is set and TensorBoard is missing.
    """
    if config.tensorboard:
        import_optional("tensorboard", "tensorboard")
    args = config_file.build_trainer_arguments(config)
    callbacks, plugins = _ensure_list(args["callbacks"]), _ensure_list(args["plugins"])
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(checkpoint.AtomicCheckpointIO())
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins += [] if getattr(args["strategy"], "cluster_environment", None) else cluster.select_environments()
    overrides = {
        "accelerator": device.type if args["accelerator"] == "auto" else args["accelerator"],
        "callbacks": callbacks,
        "logger": False if config.trainer["logger"] in _DEFAULT_LOGGER else args["logger"],
        "plugins": plugins,
        "strategy": strategies.build_strategy(config, device, args["strategy"]),
        "default_root_dir": args["default_root_dir"] or config.out,
        # `PreemptionCheckpoint` is attached later; without this, Lightning would also add a `ModelCheckpoint`.
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        # Lightning's progress bars and model summary write to stdout, which is reserved for results.
        "enable_progress_bar": args["enable_progress_bar"] or any(isinstance(c, ProgressBar) for c in callbacks),
        "enable_model_summary": bool(args["enable_model_summary"]),
    }
    try:
        return Trainer(**args | overrides)
    except (MisconfigurationException, ValueError) as error:
        raise ZooError(f"Invalid trainer settings: {error}") from error


def attach_callbacks(
    trainer: Trainer, config: Config, directory: RunDirectory, evaluation: FinalEvaluation, step_hooks: list[Callback]
) -> None:
    """Add the run's callbacks, loggers and resume checkpoint to `trainer`.

    Args:
        trainer: The result of `build_trainer`.
        config: The resolved config.
        directory: The run directory.
        evaluation: The callback that runs last, and that holds the `BestModelCallback`.
        step_hooks: Callbacks that modify the optimizer step, and so run before any callback that reads the weights.
    """
    leading: list[Callback] = [*step_hooks, seeding.StepSeeding(config.seed), evaluation.best_model]
    if config.ema:
        leading.append(ema.WarmupEMA(config.ema))
    if config.patience and evaluation.data.validated.images.get("val"):
        monitor = evaluation.best_model.monitor
        options: Any = {"mode": "max" if METRIC_SPECS[monitor].sign > 0 else "min", "strict": False}
        leading.append(EarlyStopping(f"val_{monitor}", 0, config.patience, check_on_train_epoch_end=False, **options))
    settings = resume.get_fixed_settings(config)
    trailing: list[Callback] = [checkpoint.PreemptionCheckpoint(directory, config.checkpoint_minutes, settings)]
    if not config.trainer["fast_dev_run"]:
        trailing += [HyperparameterLogging(config), evaluation]
        trainer.fit_loop.max_epochs = -1 if config.max_time else config.trainer["max_epochs"]
    if config.cuda_graphs:
        trailing.append(CudaGraphs())
    trainer.callbacks = [*leading, *trainer.callbacks, *trailing]  # type: ignore[attr-defined]
    if config.trainer["logger"] in _DEFAULT_LOGGER:
        trainer.loggers = [CSVLogger(directory.out, LOG_DIRECTORY)]
    if config.tensorboard:
        trainer.loggers = [*trainer.loggers, TensorBoardLogger(directory.out, "tensorboard")]
    private_api.set_resume_checkpoint(trainer, directory.checkpoint)
