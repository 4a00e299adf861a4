"""Migrations of configs and checkpoints from earlier format versions to `FORMAT_VERSION`."""

import json
from pathlib import Path
from typing import Any

from zoo.data.training_record import TrainingRecord, digests_to_keys
from zoo.utils.errors import ZooError

FORMAT_VERSION = 4


def upgrade_config(section: dict[str, Any], source: str) -> dict[str, Any]:
    """Upgrade the `zoo` section of a config.json. Raise a `ZooError` that names `source` if its format is newer."""
    if (version := section["format_version"]) > FORMAT_VERSION:
        raise ZooError(f"{source} has format version {version}, above {FORMAT_VERSION}. Upgrade attention-zoo.")
    if version < 2:
        section = section | {
            # In format 1, only pretrained weights had a license, and only training runs stored metrics.
            "provenance": "pretrained" if section["license"] else "scratch",
            "fine_tuned": bool(section["metrics"]),
            "task": "single",
            "preprocessing": {},
            "forward_of": None,
            "added_sha256": None,
        }
    if version < 3:
        section = section | {"units": {}, "calibration": None, "thresholds": {}}
    if version < 4:
        section = section | {
            "record_sha256": None,
            "unscales_in_forward": section["forward_of"] is not None,
            "preprocessing": {"color_managed": False} | section["preprocessing"],
        }
    return section


def is_format_1(config: dict[str, Any]) -> bool:
    """Return whether the parsed config.json `config` has format version 1."""
    return config["zoo"]["format_version"] == 1


def read_split_record(path: Path) -> TrainingRecord:
    """Build a partial training record from the validation digests in the format 1 split.json at `path`."""
    try:
        digests = json.loads(path.read_bytes())["val"].values()
        return TrainingRecord(held_out=digests_to_keys(int(digest, 16) for digest in digests), partial=True)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ZooError(f"{path} is corrupt: {error!r}. Restore or remove it.") from error


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Upgrade `checkpoint` in place. Format 1 has a top-level recipe, and no scheduler state or training record."""
    if "recipe" in checkpoint:
        checkpoint["hyper_parameters"]["recipe"] = checkpoint.pop("recipe")
        checkpoint["trained_on"] = TrainingRecord(partial=True).to_tensors()
        if checkpoint.get("lr_schedulers") == []:
            checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]


def upgrade_freeze_norm(setting: str, architecture: str) -> str:
    """Resolve format 1's `freeze_norm="auto"`, which froze BatchNorm only if `architecture` is a ResNet-18."""
    if setting != "auto":
        return setting
    return "backbone" if architecture.endswith("resnet18") else "none"
