"""The LightningModule: forward pass, loss, training and validation steps, metric logging and checkpoint hooks."""

import math
import multiprocessing
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities import apply_to_collection
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zoo.attention.ops import fuse_in_eval_mode
from zoo.classifier.freezing import Freezer
from zoo.classifier.lr_scheduler import RecipeScheduler
from zoo.classifier.muon import select_muon_dtype
from zoo.classifier.optimizer import build_optimizer
from zoo.classifier.recipe import Recipe
from zoo.classifier.target_scaling import ScalerEstimator, check_output_range
from zoo.classifier.unfreezing import UnfreezingTracker, detach_trackers
from zoo.data.dataloader import Loader, count_unique_rows
from zoo.data.datamodule import ImageData
from zoo.data.training_record import TrainingRecord
from zoo.networks.architectures import get_first_parameter
from zoo.tasks.metric_accumulator import MetricAccumulator
from zoo.utils import concurrency, distributed
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.private_api import BatchNorm, get_data_sources, has_sync_batchnorm
from zoo.weights import migrations
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import strip_compile_prefix

_IMAGE_KEYS = ("image", "images", "pixel_values", "img", "input", "inputs", "x")
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")
_SHORT_RUN_STEPS, _PROGRESS_INTERVAL_STEPS = 2000, 10
_INTENSITY_FIELDS = ("mean", "std", "integer_scale", "float_scale", "stacked")
"""The preprocessing fields that a fit can compute from the data."""
_OUTPUT_FIELDS = ("task_name", "units", "unscales_in_forward", "calibration", "thresholds")
"""The spec fields that define how the outputs are interpreted."""


class ClassifierModule(LightningModule):
    """The base class of `Classifier`, which implements the hooks that a `Trainer` calls.

    Attributes:
        spec: The architecture, labels, task and preprocessing.
        net: The bare network, with timm's interface.
        recipe: The optimization settings.
        feature_loss: During a run with a teacher, the loss for the teacher's features, which follow a batch's targets.
    """

    feature_loss: Callable[[Tensor], Tensor] | None = None

    def __init__(self, spec: ModelSpec, net: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.spec, self.recipe = spec, recipe
        self.net: Any = net
        self._freezer: Freezer | None = None
        self._scaler_estimator: ScalerEstimator | None = None
        self._is_scaler_used = False
        self._head_hook: RemovableHandle | None = None
        self._accumulators: dict[int, MetricAccumulator] = {}
        self._row_counts: Counter[tuple[int, int]] = Counter()  # Cumulative, by loader index and batch index.
        self.register_state_dict_post_hook(_add_state_metadata)
        self.register_load_state_dict_pre_hook(_restore_state_metadata)

    def forward(self, images: Tensor) -> Tensor:
        """Run the network.

        Args:
            images: An (N, C, H, W) batch, either normalized or uint8; or (N, D) features, to run only the head.

        Returns:
            (N, outputs) logits, or regression values in the data's units.
        """
        if images.ndim == 2:  # Precomputed backbone features.
            features = nn.functional.dropout(images, self.net.drop_rate, self.training)
            outputs = self.net.get_classifier()(features)
        else:
            outputs = self.net(self.normalize_images(images))
        return outputs if self._head_hook else self.unscale_outputs(outputs)

    def update_head_hook(self) -> None:
        """Make a regression head apply the target scaler, if a custom `forward` can call `net` directly."""
        if self._head_hook:
            self._head_hook.remove()
        is_needed = self._has_custom_forward() and self.spec.task_name == "regression"
        is_needed = is_needed and not self.spec.unscales_in_forward
        self._head_hook = self.net.get_classifier().register_forward_hook(self._unscale_head) if is_needed else None

    def _unscale_head(self, head: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
        return self.unscale_outputs(outputs)

    @classmethod
    def _has_custom_forward(cls) -> bool:
        return cls.forward is not ClassifierModule.forward

    def unscale_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the standardized `outputs` of an added regression head to the data's units. Logits are unchanged."""
        if self.training:
            self._is_scaler_used = True
        return self.spec.units.unscale_outputs(outputs)

    def normalize_images(self, images: Tensor) -> Tensor:
        """Normalize a uint8 batch of `images` to the network's dtype. A batch of any other dtype is returned as is."""
        if images.dtype != torch.uint8:
            return images
        return self.spec.preprocessing.normalize_pixels(images).to(get_first_parameter(self.net).dtype)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the training loss. Override it to train with another loss.

        Args:
            logits: The float32 outputs of `forward`.
            targets: The batch's targets. With Mixup or CutMix, each is a row of probabilities.

        Returns:
            The mean loss over the batch.
        """
        return self.spec.task.compute_loss(logits, targets, self.recipe.loss, self.recipe.label_smoothing)

    @property
    def lr(self) -> float:
        """The recipe's peak learning rate, under the name that Lightning's `Tuner` sets."""
        return self.recipe.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.recipe = replace(self.recipe, lr=value)
        for config in self.trainer.lr_scheduler_configs if self._freezer else ():
            if isinstance(config.scheduler, RecipeScheduler):
                config.scheduler.set_recipe(self.recipe)

    def train(self, mode: bool = True) -> Self:
        """Set train or eval mode. Frozen BatchNorm layers stay in eval mode."""
        super().train(mode)
        if self._freezer:
            self._freezer.restore_eval_mode()
        return self

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """Limit a forked rank to one thread, because its parent's OpenMP pool would deadlock. No hook runs earlier."""
        launcher = self.trainer.strategy.launcher
        if launcher and launcher.is_interactive_compatible and multiprocessing.parent_process():
            torch.set_num_threads(1)
        return []

    def setup(self, stage: str) -> None:
        """Configure each `ImageData` for this model and, for a fit, freeze what the recipe does not train."""
        _check_world_size(self.trainer)
        if self.trainer.world_size > 1:
            concurrency.gather_affinities()
        detach_trackers(self.trainer)  # An interrupted fit leaves its tracker attached.
        for source in get_data_sources(self.trainer):
            if isinstance(source.instance, ImageData):
                self._configure_data(source.instance)
            elif isinstance(source.instance, Loader | list | tuple | dict):
                source.instance = apply_to_collection(source.instance, Loader, self._rebuild_loader)
        if stage == "fit":
            has_fused_activation = any(isinstance(m, BatchNormAct2d) for m in self.modules())
            if has_fused_activation and has_sync_batchnorm(self.trainer):
                raise ZooError(f"sync_batchnorm would drop the activations in {self.spec.architecture}. Unset it.")
            self.teardown(stage)  # An interrupted fit does not call teardown.
            if not self.training:  # zoo.load returns a model in eval mode, and Trainer.fit does not change the mode.
                self.train()
            self.update_head_hook()  # A subclass may have replaced the head.
            self._freezer = Freezer(self, self.recipe)
            # A callback, because a subclass may override the model's hooks. It must run after the user's callbacks.
            trainer: Any = self.trainer
            trainer.callbacks.append(UnfreezingTracker(self, self._freezer, get_training_data(trainer)))

    def _configure_data(self, data: ImageData) -> None:
        data.trainer = self.trainer
        data.configure_for_model(self.spec.labels, self.spec.preprocessing, self.spec.trained_on, self.spec.task_name)

    def _rebuild_loader(self, loader: Loader) -> Any:
        """Rebuild a loader that was created before its `ImageData` was configured for this model."""
        data, build_loader = loader.origin
        self._configure_data(data)
        return build_loader()

    def teardown(self, stage: str) -> None:
        if self._freezer:
            self._freezer.unfreeze_parameters()
            self._freezer = None
            self.train(self.training)
        self._accumulators = {}

    def configure_optimizers(self) -> Any:
        """Return the recipe's optimizer and its per-step learning rate scheduler."""
        optimizer = build_optimizer(self, self.recipe, clips_gradients=bool(self.trainer.gradient_clip_val))
        scheduler = RecipeScheduler(optimizer, self.recipe, self._count_steps())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _count_steps(self) -> float:
        steps = self.trainer.estimated_stepping_batches
        return steps if steps > 0 else math.inf

    def on_train_start(self) -> None:
        """Freeze norms, record the training images, and discard the calibration that training invalidates."""
        select_muon_dtype(self.trainer)
        if self._freezer:
            self._freezer.freeze_norms(self, self.recipe)
        if self._count_steps() < _SHORT_RUN_STEPS:
            # With the papers' momentum of 0.01, the gates' running statistics would stay near their initial values.
            for norm in self.net.modules():
                if isinstance(norm, BatchNorm):
                    norm.momentum = norm.momentum and max(norm.momentum, 0.1)
        if data := get_training_data(self.trainer):
            record = data.validated.extend_record(self.spec.trained_on, data.index.group_column)
            self.spec = replace(self.spec, trained_on=record)
        needs_scaler = not data and self.spec.task_name == "regression" and self.global_step == 0
        self._scaler_estimator = ScalerEstimator(self.spec.units) if needs_scaler else None
        self.spec = replace(self.spec, calibration=None, thresholds={}, detector=None)

    def on_train_epoch_start(self) -> None:
        if self._freezer:
            self._freezer.restore_statistics()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        task, recipe = self.spec.task, self.recipe
        images, targets = self._get_images(batch), self._get_targets(batch)
        if recipe.mixup or recipe.cutmix:
            images, targets = task.apply_mixup(images, targets, recipe.mixup, recipe.cutmix)
        outputs = self(images).float()
        if self._scaler_estimator:
            scaler = self._scaler_estimator.update_scaler(self.spec.units, outputs, targets)
            if scaler != self.spec.units:
                self.spec = replace(self.spec, units=scaler)
                outputs = self(images).float()
        if self.global_step == 0 and self.spec.units and not self._is_scaler_used:
            check_output_range(self.spec.units, outputs, type(self).__name__)
        if self.feature_loss:
            soft_targets, teacher_features = targets.tensor_split([len(task.labels)], 1)
            loss = self.loss(outputs, soft_targets) + self.feature_loss(teacher_features)
        else:
            loss = self.loss(outputs, targets)
        self.log("train_loss", loss, batch_size=len(targets))  # prog_bar=True would sync the device at every step.
        if self.trainer.progress_bar_callback is not None and batch_idx % _PROGRESS_INTERVAL_STEPS == 0:
            self.trainer.progress_bar_metrics["train_loss"] = float(loss.detach())
        if (data := get_training_data(self.trainer)) and data.batch_sampler:
            # A global batch may not divide evenly into parts, but every image must have the same weight.
            return loss * (len(targets) * data.batch_sampler.part_count / data.batch_sampler.batch_size)
        return loss

    def _get_images(self, batch: Any) -> Tensor:
        return self.normalize_images(batch if isinstance(batch, Tensor) else _get_batch_tensor(batch, 0, _IMAGE_KEYS))

    def _get_targets(self, batch: Any) -> Tensor:
        return self.spec.task.format_targets(_get_batch_tensor(batch, 1, _TARGET_KEYS))

    def on_train_epoch_end(self) -> None:
        self.broadcast_buffers()

    def on_validation_start(self) -> None:
        self.broadcast_buffers()
        self._accumulators = {}

    def on_test_start(self) -> None:
        self._accumulators = {}

    def broadcast_buffers(self) -> None:
        """Broadcast rank zero's BatchNorm statistics, which are the ones saved, to every rank."""
        if self.trainer.world_size > 1:
            for buffer in self.buffers():
                torch.distributed.broadcast(buffer, 0)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        outputs = self(self._get_images(batch))
        if distributed.get_world_size() == 1 or not self.trainer.predicting:
            return outputs
        row_count = self._count_unique_rows(self.trainer.predict_dataloaders, dataloader_idx, batch_idx, len(outputs))
        del self.trainer.predict_loop.current_batch_indices[row_count:]  # Prediction writers receive this list.
        return outputs[:row_count]

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        accumulator = self._accumulators.setdefault(dataloader_idx, MetricAccumulator(self.spec.task))
        with fuse_in_eval_mode():
            outputs, targets = self(self._get_images(batch)), self._get_targets(batch)
        row_count = len(targets)
        if distributed.get_world_size() > 1:
            loaders = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
            row_count = self._count_unique_rows(loaders, dataloader_idx, batch_idx, row_count)
        if row_count:
            accumulator.add_batch(outputs[:row_count], targets[:row_count])

    test_step = validation_step

    def _count_unique_rows(self, loaders: Any, loader_index: int, batch_index: int, row_count: int) -> int:
        """Return how many of a batch's `row_count` rows precede the padding of a distributed sampler."""
        previous_row_count = self._row_counts[loader_index, batch_index - 1]
        self._row_counts[loader_index, batch_index] = previous_row_count + row_count
        loader = CombinedLoader(loaders).flattened[loader_index]
        return count_unique_rows(loader, batch_index, row_count, previous_row_count)

    def compute_metrics(self, dataloader_idx: int = 0) -> dict[str, float]:
        """Return the metrics of one loader's last validation or test epoch over all ranks, which must all call it."""
        return self._accumulators.get(dataloader_idx, MetricAccumulator(self.spec.task)).compute_metrics()

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def _log_metrics(self, split: str) -> None:
        for index in sorted(self._accumulators):
            metrics = {f"{split}_{name}": value for name, value in self.compute_metrics(index).items()}
            if index == 0:
                for name, value in metrics.items():
                    prog_bar = name in (f"{split}_loss", f"{split}_{self.spec.task.primary_metric}")
                    self.log(name, value, prog_bar, sync_dist=True, add_dataloader_idx=False)
            if len(self._accumulators) > 1:
                indexed = {f"{name}/dataloader_idx_{index}": v for name, v in metrics.items()}
                self.log_dict(indexed, sync_dist=True, add_dataloader_idx=False)

    def get_saved_spec(self) -> ModelSpec:
        """Return the spec to save. Its `forward_of` names the subclass, if that overrides `forward`."""
        return replace(self.spec, forward_of=type(self).__name__ if self._has_custom_forward() else None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the spec and recipe as plain values, so that `load_from_checkpoint` works with `weights_only`."""
        arguments = checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        arguments.pop("net", None)
        arguments |= {"spec": self.get_saved_spec().to_config(), "recipe": asdict(self.recipe)}
        checkpoint["trained_on"] = self.spec.trained_on.to_tensors()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Migrate an older checkpoint, and restore its training record and output settings."""
        migrations.upgrade_checkpoint(checkpoint)
        record = TrainingRecord.from_tensors(checkpoint["trained_on"])
        current = self.spec.trained_on  # Only a placeholder, if the constructor built it from this checkpoint.
        is_placeholder = not len(current.trained) and not len(current.held_out)
        self.spec = replace(self.spec, trained_on=record if is_placeholder else current | record)
        saved_config = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["spec"]
        _copy_output_fields(self, ModelSpec.from_config(saved_config, "the checkpoint"))


def _check_world_size(trainer: Trainer) -> None:
    if trainer.world_size < trainer.num_devices * trainer.num_nodes:
        raise ZooError(
            f"devices={trainer.num_devices} and num_nodes={trainer.num_nodes} request more ranks than the "
            f"{trainer.world_size} that Lightning found. In a SLURM job, start one task per device with srun, or "
            "pass plugins=LightningEnvironment() to the Trainer."
        )


def get_training_data(trainer: Trainer) -> ImageData | None:
    """Return the `ImageData` that the running fit trains on, or None if it trains on other data."""
    source = get_data_sources(trainer)[0].instance
    data = source.origin[0] if isinstance(source, Loader) else source
    return data if isinstance(data, ImageData) else None


def _get_batch_tensor(batch: Any, index: int, keys: tuple[str, ...]) -> Tensor:
    """Return the tensor at `index` of a sequence `batch`, or under the first of `keys` in a mapping."""
    value = None
    if isinstance(batch, Mapping):
        value = next((batch[key] for key in keys if key in batch), None)
    elif isinstance(batch, tuple | list) and len(batch) > index:
        value = batch[index]
    if not isinstance(value, Tensor):
        actual = f"the keys {format_truncated_list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise ZooError(
            "A batch must be (images, targets) as tensors, or a dictionary with tensors under "
            f"{'/'.join(_IMAGE_KEYS)} and {'/'.join(_TARGET_KEYS)}. Got {actual}."
        )
    return value


def _copy_output_fields(model: ClassifierModule, source: ModelSpec) -> None:
    """Copy the task, target scaler, calibration and thresholds from `source`, if it has the same labels as `model`."""
    if source.labels == model.spec.labels:
        model.spec = replace(model.spec, **{name: getattr(source, name) for name in _OUTPUT_FIELDS})
        model.update_head_hook()


def _add_state_metadata(model: ClassifierModule, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """Strip the `torch.compile` prefix from the keys of `state`, and store the spec in its `metadata`.

    The state dictionary is all that Lightning returns from the forked ranks of a notebook's run.
    """
    for key in [key for key in state if key.startswith(prefix)]:
        state[prefix + strip_compile_prefix(key.removeprefix(prefix))] = state.pop(key)
    metadata["trained_on"] = model.spec.trained_on.to_tensors()
    metadata["levels"] = {name: getattr(model.spec.preprocessing, name) for name in _INTENSITY_FIELDS}
    metadata["spec"] = model.spec.to_config()


def _restore_state_metadata(
    model: ClassifierModule, state: Any, prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Match the keys of `state` to a compiled or uncompiled `model`, and restore the spec fields in `metadata`."""
    saved_keys = {strip_compile_prefix(key): key for key in state if key.startswith(prefix)}
    for name, _tensor in (*model.named_parameters(), *model.named_buffers()):
        if (key := saved_keys.get(strip_compile_prefix(prefix + name))) is not None:
            state[prefix + name] = state.pop(key)
    if "trained_on" in metadata:
        record = model.spec.trained_on | TrainingRecord.from_tensors(metadata["trained_on"])
        preprocessing = model.spec.preprocessing
        if len(metadata["levels"]["mean"]) == len(preprocessing.mean):
            preprocessing = replace(preprocessing, **metadata["levels"])
        model.spec = replace(model.spec, trained_on=record, preprocessing=preprocessing)
    if "spec" in metadata:
        _copy_output_fields(model, ModelSpec.from_config(metadata["spec"], "the state dictionary"))
