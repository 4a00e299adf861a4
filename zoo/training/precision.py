"""The default precision of a run: the one that it started with, or the fastest one for all of its ranks."""

from typing import Any

import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision

from zoo.training.config import Config
from zoo.training.run_directory import CHECKPOINT_FILE, RUN_CONFIG_FILE, STAGING_DIRECTORY, get_output_directory
from zoo.utils import distributed, hardware
from zoo.utils.config_utils import apply_overrides
from zoo.utils.console import log
from zoo.utils.errors import ZooError

FP16_PRECISIONS = ("16", "16-mixed")


def select_precision(config: Config, device: torch.device) -> Any:
    """Return the precision of the run that `config` resumes, or else the fastest one on `device`."""
    fastest = hardware.get_training_precision(device)
    saved = _read_saved_precision(config) if config.resume else None
    if saved is None or (str(saved) in FP16_PRECISIONS and device.type == "cpu"):
        return fastest
    if str(saved).startswith("bf16") and not hardware.has_bf16(device):
        log.warning("Resuming in %s, which is slow here. To change it, set trainer.precision to %s.", saved, fastest)
    return saved


def _read_saved_precision(config: Config) -> Any:
    """Return the precision in the config.yaml beside the checkpoint in `config.out`, or None if there is none."""
    out = get_output_directory(config)
    for directory in (out / STAGING_DIRECTORY, out):
        if (directory / CHECKPOINT_FILE).exists() and (path := directory / RUN_CONFIG_FILE).exists():
            try:
                return yaml.safe_load(path.read_bytes())["trainer"]["precision"]
            except (yaml.YAMLError, KeyError, TypeError) as error:
                raise ZooError(f"Cannot resume: {path} has no trainer.precision. Give it as a setting.") from error
    return None


def synchronize_precision(config: Config, trainer: Trainer) -> Config:
    """If only some ranks selected bf16, make all use the others' precision. All ranks must call this."""
    if trainer.world_size == 1:
        return config
    choices = set(distributed.all_gather_object(config.trainer["precision"]))
    if len(choices) == 1:
        return config
    if "16-mixed" in choices:
        trainer.strategy.precision_plugin = MixedPrecision("16-mixed", trainer.strategy.root_device.type)
    else:
        trainer.strategy.precision_plugin = Precision()
    return apply_overrides(config, {"trainer.precision": trainer.precision})
