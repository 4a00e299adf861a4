"""The steps of a run before its fit: they build the data, adapt the model to it and resolve the settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from zoo.classifier.model import Classifier, load
from zoo.data import inspection
from zoo.data.augmentation import AUTO
from zoo.data.datamodule import ImageData
from zoo.data.labels import find_label_indices, get_pretrained_labels, make_numbered_labels
from zoo.data.preprocessing import Preprocessing
from zoo.data.samples import BlankLabelError
from zoo.data.training_record import TrainingRecord
from zoo.training import defaults, resume, time_budget, warm_start
from zoo.training.auto_config import AutoConfigurator, restrict_sizes
from zoo.training.callbacks.checkpoint import ignore_stop_signals
from zoo.training.config import Config
from zoo.training.linear_probe import FeatureExtractor
from zoo.training.time_budget import TimePlan
from zoo.utils import distributed
from zoo.utils.config_utils import apply_overrides, get_field_values
from zoo.utils.console import log
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.pickling import materialize_iterators
from zoo.weights import resolver


def build_data(config: Config) -> ImageData:
    """Index the source of `config`. With a teacher, a blank label that has no other reading marks an unlabeled row."""
    settings = get_field_values(replace(config.data, seed=config.seed))
    if config.teacher is not None:  # The source may be read twice.
        settings["source"] = materialize_iterators(config.data.source)
    try:
        data = ImageData(**settings)
    except BlankLabelError:
        if config.teacher is None:
            raise
        markers = config.data.missing_values
        settings["missing_values"] = "" if markers in (None, "none") else f"{markers},"
        data = ImageData(**settings)
    if len(data.labels) < 1 + (data.index.task == "single"):
        raise ZooError(f"Training needs two or more classes, and the data has only {data.labels}.")
    for line in [] if data.fold else inspection.format_summary(data.index).splitlines():
        log.info("%s", line)
    data.worker_init = ignore_stop_signals
    return data


def load_model(config: Config, data: ImageData) -> Classifier:
    """Return `config.model` if it is a `Classifier`, and otherwise load it."""
    if not isinstance(config.model, Classifier):
        torch.manual_seed(config.seed)
        labels = None if config.pretrained else defaults.order_labels(data)
        # Random weights are created at the final size, because those of a fixed-size network may not be resizable.
        size = {} if config.pretrained or config.image_size in (None, AUTO) else {"image_size": config.image_size}
        return load(config.model, config.pretrained, labels=labels, **size | config.model_options)  # type: ignore[arg-type]
    if config.model_options or not config.pretrained:
        raise ZooError("model_options and pretrained=False apply only when loading, but model is already a Classifier.")
    config.model.get_checked_weights()  # Reject a model that cannot be saved before training it.
    return config.model


def prepare_model_and_data(
    model: Classifier,
    data: ImageData,
    config: Config,
    checkpoint: Path | None,
    trainer: Trainer,
    record: TrainingRecord | None,
) -> tuple[Config, list[Callback], TimePlan | None]:
    """Split the data, adapt the model to its labels, resolve `auto` fields and warm-start. All ranks must call this.

    Returns:
        The fully resolved config, the callbacks that modify each optimizer step, and the checkpoint's time plan.
    """
    labels, plan = defaults.order_labels(data, model.labels), None
    trained_on = record | model.spec.trained_on if record else model.spec.trained_on
    if checkpoint:
        spec = replace(model.spec, trained_on=trained_on)
        config, spec, plan = resume.restore_run(checkpoint, config, spec, labels, data)
        preprocessing, labels = spec.preprocessing, list(spec.labels)
    else:
        config = _inherit_preprocessing(config, model, labels)
        preprocessing = data.split_manager.fit_preprocessing(trained_on, config.override_preprocessing(model.transform))
        data.split_manager.adapt_to_model(trained_on, preprocessing)
    data.setup()
    torch.manual_seed(config.seed)
    known_indices = find_label_indices(labels, model.labels)
    if not checkpoint:
        _warn_removed_labels(model, set(known_indices.values()))
    model.spec = replace(model.spec, trained_on=trained_on)
    # Rows that keep their weights would start far ahead of new ones, so one new label refits the whole head.
    has_new_head = not model.adapt_to_data(data, labels, preprocessing) or len(known_indices) < len(labels)
    config = replace(config, monitor=defaults.resolve_monitor(config, model.spec.task, data))
    config.build_calibrator(data).validate_options(model.spec.task)
    extractor = FeatureExtractor(model, trainer.strategy.root_device, config.trainer["precision"])
    if config.auto_fields:
        values = distributed.run_on_rank_zero(lambda: _select_auto_values(extractor, data, config.auto_fields))
        config = config.resolve_auto_fields(values)
        model.transform = config.override_preprocessing(model.transform)
    data.augmentation = restrict_sizes(config.data.augmentation, model)
    fit_head, keep_images = has_new_head and not checkpoint, trainer.world_size == distributed.get_world_size()
    callbacks = warm_start.run_warm_start(extractor, data, config, fit_head, keep_images) if config.warm_start else []
    return config, callbacks, plan


def plan_time(
    model: Classifier, data: ImageData, config: Config, trainer: Trainer, plan: TimePlan | None, start_time: float
) -> tuple[Config, TimePlan]:
    """Return `config` with the settings of a resumed run's `plan`, or else of a new plan, and that plan."""
    data.configure_for_model(model.labels, model.transform, model.spec.trained_on, model.task)
    extractor = FeatureExtractor(model, trainer.strategy.root_device, config.trainer["precision"])
    plan = plan or distributed.run_on_rank_zero(lambda: time_budget.plan_run(extractor, data, config, start_time))
    data.epoch_steps = plan.overrides["data.epoch_steps"]
    return apply_overrides(config, plan.overrides), plan


def _warn_removed_labels(model: Classifier, kept_indices: set[int]) -> None:
    """Report the outputs of `model` that are not in `kept_indices`, unless its head is a stock one."""
    count = len(model.labels)
    if not model.spec.trained_on and tuple(model.labels) in (get_pretrained_labels(count), make_numbered_labels(count)):
        return
    if removed := [label for index, label in enumerate(model.labels) if index not in kept_indices]:
        log.warning(
            f"Removed {len(removed)} of the model's {count} {model.spec.task.noun}, which the data lacks: "
            f"{format_truncated_list(removed, 20)}. The new model cannot predict them. To keep them, add their "
            "images to the data."
        )


def _inherit_preprocessing(config: Config, model: Classifier, labels: list[str]) -> Config:
    """Take an `auto` size or resize mode from `model` if it was fine-tuned on `labels`, or the user customized it."""
    stock = Preprocessing(**resolver.resolve_entry(model.spec.architecture).preprocessing)
    is_continuation = model.spec.trained_on and len(find_label_indices(labels, model.labels)) == len(labels)
    is_user_model = isinstance(config.model, Classifier) and not model.spec.trained_on
    overrides = {
        setting: getattr(model.transform, name)
        for setting, name in (("image_size", "size"), ("resize", "resize"))
        if getattr(config, setting) == AUTO
        if is_continuation or (is_user_model and getattr(model.transform, name) != getattr(stock, name))
    }
    return apply_overrides(config, overrides)


def _select_auto_values(extractor: FeatureExtractor, data: ImageData, names: list[str]) -> dict[str, Any]:
    configurator = AutoConfigurator(extractor, data)
    with extractor.inference_context():
        choices = {name: configurator.select_value(name.rpartition(".")[2]) for name in names}
    log.info("Chosen from the images: %s.", ", ".join(choice.description for choice in choices.values()))
    return {name: choice.value for name, choice in choices.items()}
