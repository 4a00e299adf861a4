"""`zoo.train`: the pipeline from a `Config` to a trained model and its run directory."""

import gc
import logging
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

from zoo.attention.ops import check_backend, use_backend
from zoo.attention.registered import get_registered_blocks
from zoo.classifier.model import Classifier
from zoo.data.datamodule import ImageData
from zoo.data.scan_cache import reuse_scans
from zoo.data.training_record import TrainingRecord
from zoo.training import config_file, defaults, preparation, strategies, time_budget
from zoo.training.callbacks.final_evaluation import FinalEvaluation, restore_weights
from zoo.training.callbacks.timed_schedule import TimedSchedule
from zoo.training.config import Config
from zoo.training.cross_validation import run_folds
from zoo.training.distillation.distiller import Distiller
from zoo.training.precision import synchronize_precision
from zoo.training.run_directory import RunDirectory, lock_run_directory
from zoo.training.trainer_factory import attach_callbacks, build_trainer
from zoo.utils import cluster, distributed, launcher
from zoo.utils.config_utils import apply_overrides
from zoo.utils.console import log
from zoo.utils.durations import count_time_from, pop_start_time
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike
from zoo.utils.global_state import preserve_global_state, suppress_logs
from zoo.utils.pickling import materialize_iterators
from zoo.weights import hub_upload
from zoo.weights.serialization import read_model

_IGNORED_WARNINGS = (
    ".*smaller than the logging interval",
    ".*Experiment logs directory .* exists",
    ".*Grad strides do not match bucket view strides",
    ".*LeafSpec",
    ".*does not have many workers",
    "Total length of .* across ranks is zero",
    "GPU available but not used",
    cluster.SRUN_WARNING,
)


def train(config: Config | PathLike | None = None, overrides: Mapping[str, Any] | None = None) -> Classifier:
    """Train a model from a config, and write the model, checkpoint, metrics and report to its run directory.

    Args:
        config: A `zoo.Config`, a YAML file, or the name of a recipe in configs/.
        overrides: Settings by dotted name, such as {"trainer.devices": 4}.

    Returns:
        The model of the best validation epoch (without validation, the last epoch), on the CPU in eval mode. Its
        `run_folder` is the run directory.

    Raises:
        ZooError: If a setting or the data is invalid, `out` already holds a run, the checkpoint to resume does not
            match the config, a batch does not fit in device memory, or training diverges.
        SystemExit: After SIGTERM or SIGINT, once a checkpoint is saved. The code is 128 + the signal number.
    """
    start_time = pop_start_time()
    with preserve_global_state(), suppress_logs(["lightning.pytorch", "lightning.fabric"], _IGNORED_WARNINGS):
        if not isinstance(config, Config):
            config = Config() if config is None else config_file.read_config(config)
        with reuse_scans():
            return _run_and_release(apply_overrides(config, overrides or {}), start_time=start_time)


def _run_and_release(
    config: Config,
    fold_output_path: Path | None = None,
    start_time: float | None = None,
    record: TrainingRecord | None = None,
) -> Classifier:
    """Run `config`. The images that `record` has trained on are kept out of validation, as the model's own are."""
    with ExitStack() as stack:
        model = _run_training(config, stack, fold_output_path, start_time or time.monotonic(), record)
    gc.collect()  # The Trainer's reference cycles hold the optimizer state and the image cache.
    return model


def _run_training(
    config: Config, stack: ExitStack, fold_output_path: Path | None, start_time: float, record: TrainingRecord | None
) -> Classifier:
    if config.model is None or config.data.source is None:
        raise ZooError("Training requires both model and data.source.")
    if config.push_to_hub:
        hub_upload.check_push(config.push_to_hub)
    config = defaults.resolve_step_plan(config_file.fill_trainer_defaults(config))
    device = strategies.resolve_device(config)
    check_backend(config.backend, device)
    config = strategies.resolve_hardware_settings(config, device)
    if strategies.needs_new_ranks(config, device):
        return _train_on_new_ranks(config, strategies.count_node_processes(config, device), start_time)
    trainer = build_trainer(config, device)
    if config.trainer["fast_dev_run"]:
        config = replace(config, out=stack.enter_context(tempfile.TemporaryDirectory()), folds=None)
        config = replace(config, max_time=None, step_plan=())
    lock_directory = partial(stack.enter_context, lock_run_directory(config))
    # Ranks that are already running would wait for rank zero if it failed before the process group starts.
    locked_directory = lock_directory() if trainer.is_global_zero and not cluster.detect_launch() else None
    with suppress_logs([] if trainer.is_global_zero else ["zoo"], level=logging.ERROR):
        data = preparation.build_data(config)
        model = preparation.load_model(config, data)
        distiller = None if config.teacher is None else Distiller(config, data, model)
    config = defaults.resolve_defaults(config, trainer, data)
    data.batch_size = config.data.batch_size

    strategies.start_process_group(trainer, model)
    config = synchronize_precision(config, trainer)
    directory: Any = distributed.run_on_rank_zero(lambda: locked_directory or lock_directory())
    config = replace(config, out=directory.out)
    initial_model = model.copy() if config.folds else None
    record = distiller.holdout_record if distiller else record
    config, step_callbacks, plan = preparation.prepare_model_and_data(
        model, data, config, directory.checkpoint, trainer, record
    )
    if distiller:
        run_nested = partial(_run_and_release, record=model.spec.trained_on)
        config, callbacks = distiller.prepare_run(model, config, directory, trainer, run_nested, start_time)
        step_callbacks += callbacks
    if config.max_time:
        config, plan = preparation.plan_time(model, data, config, trainer, plan, start_time)
    if plan or config.step_plan:
        step_callbacks.append(TimedSchedule(config, directory, plan, start_time))
    distributed.run_on_rank_zero(lambda: directory.begin_run(config, data.validated.holdout_digests))
    if distiller:
        directory = distributed.run_on_rank_zero(partial(distiller.adopt_baseline, config, directory))
    fold_config = replace(config, max_time=config.max_time and time_budget.compute_run_seconds(config, start_time))
    fold_paths = run_folds(fold_config, initial_model, data, _run_and_release) if initial_model else []
    devices = device.type if trainer.world_size == 1 else f"{trainer.world_size} {device.type} ranks"
    log.info(
        f"Training {model.spec.architecture} on {len(data.training_samples)} images with {len(data.labels)} "
        f"{model.spec.task.noun} ({devices}, {config.trainer['precision']}, batch {data.batch_size}), "
        f"in {directory.out}."
    )
    unsharded = model.copy() if strategies.is_sharded(config) else model
    evaluation = FinalEvaluation(unsharded, data, config, directory.work_directory, fold_paths, fold_output_path)
    attach_callbacks(trainer, config, directory, evaluation, step_callbacks)
    _fit_model(trainer, model, data, config)
    if config.trainer["fast_dev_run"]:
        return unsharded
    if distiller:
        distributed.run_on_rank_zero(lambda: distiller.finish_run(config, directory, trainer.global_step))
    return _finish_run(unsharded, config, directory)


def _train_on_new_ranks(config: Config, rank_count: int, start_time: float) -> Classifier:
    """Run `train` in new processes, and update `config.model` in place if it is a `Classifier`."""
    sources = {"data.source": config.data.source, "unlabeled": config.unlabeled}
    config = apply_overrides(config, materialize_iterators(sources))
    instance = config.model.cpu() if isinstance(config.model, Classifier) else None
    model, attributes = launcher.run_on_new_ranks(
        partial(_train_rank, config, start_time), rank_count, get_registered_blocks(), instance
    )
    vars(model).update(attributes)
    return model


def _train_rank(config: Config, start_time: float) -> tuple[Classifier, dict[str, Any]]:
    with count_time_from(start_time):
        model = train(config)
    return model, model.__getstate__()


def _fit_model(trainer: Trainer, model: Classifier, data: ImageData, config: Config) -> None:
    original_recipe, model.recipe = model.recipe, config.recipe
    strategies.configure_execution(model, config, trainer.strategy.root_device)
    try:
        with use_backend(config.backend):
            trainer.fit(model, datamodule=data, weights_only=True)
    except torch.OutOfMemoryError as error:
        raise ZooError(
            f"batch_size={data.batch_size} does not fit in device memory. Lower it, or raise "
            "trainer.accumulate_grad_batches, which keeps the effective batch size."
        ) from error
    except MisconfigurationException as error:
        raise ZooError(f"Invalid trainer settings: {error}") from error
    finally:
        model.teardown("fit")
        model.recipe, model.trainer = original_recipe, None


def _finish_run(model: Classifier, config: Config, directory: RunDirectory) -> Classifier:
    restore_weights(model, *read_model(directory.work_directory))
    distributed.wait_for_ranks()  # Every rank must read the work directory before rank 0 moves its files.
    distributed.run_on_rank_zero(directory.commit_run)
    model.run_folder = directory.out
    if failure := model.spec.failure:
        push_note = f" It was not pushed to {config.push_to_hub}." if config.push_to_hub else ""
        log.warning("This model has failed: %s.%s", failure, push_note)
    elif config.push_to_hub:
        model.push_to_hub(config.push_to_hub)
    return model
