"""The metadata of an exported file: the part of a model's spec that prediction and evaluation need."""

import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file

from zoo.data.preprocessing import Preprocessing
from zoo.data.training_record import TrainingRecord
from zoo.deploy import cache
from zoo.tasks.calibration import Calibration
from zoo.tasks.target_scaler import TargetScaler
from zoo.utils.errors import ZooError
from zoo.weights.spec import ModelSpec

_RECORD_FILE = "record.safetensors"


class _ExportedSpec(ModelSpec):
    """A spec whose architecture is only a name: the file runs without the network's class or the user's block."""

    def __post_init__(self) -> None:
        fields: dict[str, Any] = vars(self) | {"architecture": "resnet18"}
        ModelSpec(**fields)  # Validates the other fields.


def build_metadata(spec: ModelSpec, attention: str, precision: str) -> dict[str, str]:
    """Return the metadata for a file of `precision`. It has only a hash of the training record."""
    return {
        "architecture": spec.architecture,
        "attention": attention,
        "calibration": json.dumps(spec.calibration and asdict(spec.calibration)),
        "labels": json.dumps(spec.labels),
        "precision": precision,
        "preprocessing": json.dumps(asdict(spec.preprocessing)),
        "task": spec.task_name,
        "thresholds": json.dumps(spec.thresholds),
        "training_record": _hash_record(spec.trained_on) if spec.trained_on else "none",
        "units": json.dumps(asdict(spec.units)),
    }


def parse_metadata(metadata: dict[str, str], path: Path) -> ModelSpec:
    """Build a spec without a training record from the `metadata` of the file at `path`, or raise `ZooError`."""
    try:
        calibration = json.loads(metadata.get("calibration", "null"))
        return _ExportedSpec(
            metadata["architecture"],
            tuple(json.loads(metadata["labels"])),
            Preprocessing(**{"color_managed": False} | json.loads(metadata["preprocessing"])),
            task_name=metadata["task"],
            units=TargetScaler(**json.loads(metadata.get("units", "{}"))),
            calibration=calibration and Calibration(**calibration),
            thresholds=json.loads(metadata["thresholds"]),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ZooError(
            f"The metadata of {path} is missing or corrupt: {error!r}. Pass a file that `zoo export` wrote."
        ) from error


def _hash_record(record: TrainingRecord) -> str:
    tensors = record.to_tensors()
    return cache.compute_key({name: tensor.shape for name, tensor in tensors.items()}, tensors.values())


def cache_record(record: TrainingRecord) -> None:
    """Store `record` in the disk cache, so that evaluation of an exported file can exclude its training images."""
    with suppress(OSError):  # The cache is read-only or full. Evaluation then proceeds as on another machine.
        name = f"record-{_hash_record(record)}"
        cache.ensure_entry(name, lambda directory: save_file(record.to_tensors(), directory / _RECORD_FILE))


def find_record(metadata: dict[str, str]) -> TrainingRecord | None:
    """Return the training record of the model that `metadata` describes, or None if it is not in the disk cache."""
    key = metadata.get("training_record", "")
    if key == "none":
        return TrainingRecord()
    directory = cache.find_entry(f"record-{key}") if re.fullmatch("[0-9a-f]{32}", key) else None
    return TrainingRecord.from_tensors(load((directory / _RECORD_FILE).read_bytes())) if directory else None
