"""K-fold cross-validation: trains the folds before the main run, whose report aggregates their predictions."""

import os
import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import fields, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from zoo.classifier.model import Classifier
from zoo.data.datamodule import ImageData
from zoo.data.sources.groups import NO_GROUPS
from zoo.data.splits import hash_rows
from zoo.training.config import Config
from zoo.training.resume import get_fixed_settings
from zoo.training.run_directory import FOLDS_DIRECTORY
from zoo.utils import distributed
from zoo.utils.config_utils import apply_overrides
from zoo.utils.console import log

_HASHED_FIELDS = {
    "Preprocessing": "size crop_pct interpolation resize mean std integer_scale float_scale stacked",
    "Reading": "label_column image_root path_column split_column task group_column",
}
"""The type and field names in the fold hash. Do not edit them: `--resume` deletes folds whose hash differs."""
_FINGERPRINTED_OPTIONS = ("task", "split_column", "tag_separator", "decimal_mark", "missing_values")
"""The data's fingerprint covers their effect, so a resumed run may add them and keep its folds."""


def run_folds(config: Config, model: Classifier, data: ImageData, run: Callable[[Config, Path], object]) -> list[Path]:
    """Train each of `config.folds` folds. A resumed run reuses the finished folds if their settings are unchanged.

    Args:
        config: The main run's resolved config.
        model: The model before it was adapted to the data; even the head's ridge fit would leak holdout labels.
        data: The main run's data module.
        run: Trains one fold from its config, and saves its predictions to the path.

    Returns:
        The path of each fold's predictions.
    """
    fold_count, root = config.folds or 0, Path(str(config.out), FOLDS_DIRECTORY)
    fingerprint = data.validated.compute_fingerprint()
    choices = [
        [(f"data.{name}", value) for value in dict.fromkeys((getattr(config.data, name), None))]
        for name in _FINGERPRINTED_OPTIONS
    ]
    configs = (apply_overrides(config, dict(choice)) for choice in product(*choices))  # The first equals `config`.
    directories = [root / compute_fold_hash(c, model, fingerprint, data.index.group_column) for c in configs]
    existing = distributed.run_on_rank_zero(lambda: [path for path in directories if config.resume and path.exists()])
    directory = (existing or directories)[0]
    if not existing:
        distributed.run_on_rank_zero(partial(shutil.rmtree, root, ignore_errors=True))
    paths = [directory / f"{number}.pt" for number in range(1, fold_count + 1)]
    for number, path in enumerate(paths, 1):
        if not distributed.run_on_rank_zero(path.exists):
            log.info("Fold %d of %d", number, fold_count)
            overrides = {"model": model.copy(), "out": path.with_suffix(""), "data.fold": (number, fold_count)}
            run(apply_overrides(config, _build_fold_overrides(config, data) | overrides), path)
            distributed.run_on_rank_zero(partial(shutil.rmtree, path.with_suffix("")))
    return paths


def compute_fold_hash(config: Config, model: Classifier, data_fingerprint: str, group_column: str | None = None) -> str:
    """Return a 16-digit hash of the settings, model and data that determine the folds' results.

    `group_column` is that of the data's index. It counts only if it was inferred.
    """
    limits = [config.trainer["max_epochs"], config.trainer["max_steps"]]
    preprocessing = _format_fields("Preprocessing", config.override_preprocessing(model.transform))
    settings = f"({get_fixed_settings(config)}, {preprocessing}, {config.calibrate})"
    options = config.data.source_options
    if options.group_column in (None, NO_GROUPS):  # Folds without groups must not be mixed with folds that have them.
        options = replace(options, group_column=None if options.group_column else group_column)
    source_options = _format_fields("Reading", options)
    key = f"({config.folds}, {limits}, {settings}, {model.spec.architecture!r}, {source_options})"
    return hash_rows([key, data_fingerprint])[:16]


def _format_fields(type_name: str, value: Any) -> str:
    """Format the dataclass `value` for the hash. A field outside `_HASHED_FIELDS` is appended only if it is set."""
    names = _HASHED_FIELDS[type_name].split()
    names += [f.name for f in fields(value) if f.name not in names and getattr(value, f.name) != f.default]
    names = [name for name in names if name != "color_managed"]  # Models stored before this field have it unset.
    return f"{type_name}({', '.join(f'{name}={getattr(value, name)!r}' for name in names)})"


def _build_fold_overrides(config: Config, data: ImageData) -> dict[str, Any]:
    """A fold skips validation and keeps its last epoch, so that its holdout is not used for model selection."""
    return {
        **dict.fromkeys(("folds", "patience", "push_to_hub", "trainer.logger")),
        **{"resume": True, "overwrite": False, "pretrained": True, "model_options": {}, "tensorboard": False},
        "trainer.limit_val_batches": 0,
        "trainer.callbacks": deepcopy(config.trainer["callbacks"]),
        # An in-memory source may be an iterator, which cannot be read twice.
        "data.source": config.data.source if isinstance(config.data.source, str | os.PathLike) else data.index,
    }
