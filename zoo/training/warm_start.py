"""Warm start before the first step: feature caching, ridge initialization of the head, and gradient projection."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor

from zoo.classifier.freezing import get_frozen_norm_roles
from zoo.classifier.model import Classifier
from zoo.data.augmentation import Augmentation
from zoo.data.datamodule import ImageData
from zoo.data.remote.streaming import order_by_shard
from zoo.networks.architectures import get_architecture
from zoo.tasks import Task
from zoo.training.callbacks.gradient_projection import GradientProjection, compute_mean_inputs
from zoo.training.config import Config
from zoo.training.linear_probe import PROBE_BATCH_SIZE, FeatureExtractor, iter_eval_batches, sample_stratified
from zoo.utils import distributed
from zoo.utils.console import track_progress

_MIN_SAMPLES, _MAX_SAMPLES, _SAMPLES_PER_CLASS = 512, 8192, 16
_RIDGE, _REGRESSION_HEAD_LR_FACTOR = 3.0, 0.1


def run_warm_start(
    extractor: FeatureExtractor, data: ImageData, config: Config, fit_head: bool, keep_images: bool
) -> list[Callback]:
    """Prepare the model and the data from the frozen network's features. All ranks must call this.

    Args:
        extractor: Holds the model and runs its network.
        data: The data module, which receives cached features if only the head trains.
        config: The resolved config.
        fit_head: Whether to initialize the head by ridge regression.
        keep_images: Whether to keep the images decoded here for training, which must then run in this process.

    Returns:
        The callbacks to train with: `GradientProjection` if the backbone can train with frozen BatchNorm, and one that
        lowers the learning rate of a fitted regression head.
    """
    model, task = extractor.model, extractor.model.spec.task
    data.configure_for_model(model.labels, model.transform, model.spec.trained_on, model.task)
    if _can_cache_features(model, data, config):
        load = partial(iter_eval_batches, preprocessing=model.transform)
        splits = {name: samples for name in ("train", "val") if (samples := data.validated.splits.get(name))}
        data.cached_features = {name: _gather_features(extractor, samples, load) for name, samples in splits.items()}
    dataset = data.build_preview_dataset(keep=keep_images and not data.cached_features)
    images, first_epoch_shape = data.validated.images["train"], data.augmentation.get_shape(model.transform, 0)

    def sample_indices(count: int) -> list[int]:
        indices = sample_stratified(task, images, count)
        return [indices[position] for position in order_by_shard([images[index].sample for index in indices])]

    def iter_center_crops(indices: list[int]) -> Iterator[Tensor]:
        for batch in batched(indices, PROBE_BATCH_SIZE):
            yield dataset.load_center_crops(list(batch), first_epoch_shape, extractor.device)

    callbacks: list[Callback] = []
    if fit_head and task.name == "regression" and config.recipe.head_lr is None:
        callbacks.append(LambdaCallback(on_train_start=_lower_head_lr))
    if fit_head:
        features, targets = data.cached_features.get("train"), dataset.targets
        if features is None:
            count = min(max(_SAMPLES_PER_CLASS * len(model.labels), _MIN_SAMPLES), _MAX_SAMPLES)
            indices = sample_indices(count)
            features, targets = _gather_features(extractor, indices, iter_center_crops), targets[indices]
        head_inputs = features.split([head.weight.shape[1] for head in extractor.heads], 1)
        states = distributed.run_on_rank_zero(lambda: [_fit_ridge_head(x, task, targets) for x in head_inputs])
        for head, state in zip(extractor.heads, states, strict=True):
            head.load_state_dict(state | {"weight": state["weight"].reshape(head.weight.shape)})
    # With mode=head, a callback may still unfreeze the backbone, unless its features are cached.
    if data.cached_features or "backbone" not in get_frozen_norm_roles(model, replace(config.recipe, mode="full")):
        return callbacks
    batches = iter_center_crops(sample_indices(PROBE_BATCH_SIZE))
    mean_inputs = distributed.run_on_rank_zero(lambda: compute_mean_inputs(extractor, next(batches)))
    return [*callbacks, GradientProjection(model, mean_inputs)]


def _lower_head_lr(trainer: Trainer, model: Classifier) -> None:
    """Scale the head's peak learning rate, which a checkpoint then stores.

    A ridge fit is already near the optimum of a regression loss, and at the recipe's rate one Adam step moves the
    outputs by several standard deviations of the targets.
    """
    for group in trainer.optimizers[0].param_groups if trainer.optimizers else ():
        if group.get("kind") == "head":
            group.update({key: group[key] * _REGRESSION_HEAD_LR_FACTOR for key in ("lr", "initial_lr") if key in group})


def _can_cache_features(model: Classifier, data: ImageData, config: Config) -> bool:
    """Return whether every epoch would compute the same features, and they fit in `data.cache_mb`."""
    recipe, identity = config.recipe, Augmentation(min_crop=1, flip=False)
    is_augmented = data.augmentation != identity or data.transform or recipe.mixup or recipe.cutmix
    byte_count = 4 * model.net.head_hidden_size * sum(map(len, data.validated.images.values()))
    head = model.net.get_classifier()  # `Classifier.forward` applies it to the cached features.
    is_linear_probe = type(model) is Classifier and recipe.mode == "head" and isinstance(head, torch.nn.Linear)
    is_linear_probe = is_linear_probe and len(get_architecture(model.spec.architecture).heads) == 1
    return is_linear_probe and not is_augmented and byte_count <= data.cache_mb * 2**20


def _gather_features(extractor: FeatureExtractor, items: list[Any], load: Callable[[Any], Iterator[Tensor]]) -> Tensor:
    """Compute the pre-logits of one contiguous shard of `items` per rank, and return those of all ranks in order."""
    shard = distributed.get_rank_shard(items)
    with extractor.inference_context():
        batches = track_progress(load(shard), "Computing features")
        local_features = [extractor.extract_features([pixels]).pre_logits for pixels in batches]
    return torch.cat([batch for features in distributed.all_gather_object(local_features) for batch in features])


def _fit_ridge_head(features: Tensor, task: Task, targets: Tensor) -> dict[str, Tensor]:
    """Return the state dict of a linear head fitted by ridge regression and rescaled for the task's loss."""
    targets, mean = task.units.scale_targets(task.densify_targets(targets)), features.mean(0)
    centered = features - mean
    covariance = centered.T @ centered / len(centered)
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-12)
    weight = torch.linalg.solve(covariance, centered.T @ (targets - targets.mean(0)) / len(centered))
    gain, offset = task.compute_head_affine(centered @ weight, targets)
    weight *= gain
    return {"weight": weight.T, "bias": offset - mean @ weight}
