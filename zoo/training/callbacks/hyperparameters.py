"""Callback that sends the run's settings to every logger."""

from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer

from zoo.training.config import Config
from zoo.training.config_file import dump_config
from zoo.utils.console import log


class HyperparameterLogging(Callback):
    """Log the model's architecture and the content of config.yaml, which holds only plain values and no credentials.

    Args:
        config: The resolved config.
    """

    def __init__(self, config: Config) -> None:
        self.settings = yaml.safe_load(dump_config(config))

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        for logger in trainer.loggers if trainer.is_global_zero and trainer.enable_autolog_hparams else ():
            try:
                logger.log_hyperparams({"architecture": pl_module.spec.architecture, **self.settings})
            except Exception as error:  # MLflow rejects a changed value, such as max_epochs of a run that is extended.
                log.warning("%s did not accept the run's settings: %s", type(logger).__name__, error)
