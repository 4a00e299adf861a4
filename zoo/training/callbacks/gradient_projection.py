"""Callback that prevents divergence when a backbone trains with frozen BatchNorm, which no longer corrects drift."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from zoo.classifier.model import Classifier
from zoo.classifier.muon import flatten_to_matrix
from zoo.networks.architectures import get_architecture
from zoo.networks.base import iter_conv_norm_pairs
from zoo.training.linear_probe import FeatureExtractor
from zoo.utils.private_api import unwrap_compiled

_LOW_STD_RATIO = 0.5
"""A layer's updates are scaled if any channel's running std is below this fraction of the layer's median."""


def compute_mean_inputs(extractor: FeatureExtractor, pixels: Tensor) -> dict[str, Tensor]:
    """Compute the mean input direction of each layer that mixes channels.

    The head is excluded, and so is the stem, whose input is already centered.

    Args:
        extractor: Runs the network.
        pixels: A batch of training images.

    Returns:
        By layer name, a unit vector with the shape of one row of the layer's weight.
    """
    mean_inputs, architecture = {}, get_architecture(extractor.model.spec.architecture)
    convs = dict(iter_conv_norm_pairs(extractor.net, through_attention=True))

    def record_mean(name: str, layer: Any, inputs: tuple[Tensor]) -> None:
        x = inputs[0].float()
        mean = x.mean((0, 2, 3))[:, None, None] if x.ndim == 4 == layer.weight.ndim else x.flatten(0, -2).mean(0)
        row = mean.expand(layer.weight.shape[1:])
        mean_inputs[name] = (row / row.norm().clamp(min=1e-12)).cpu()

    with ExitStack() as hooks, extractor.inference_context():
        for name, layer in extractor.net.named_modules():
            mixes_channels = (layer in convs and layer.groups == 1) or isinstance(layer, nn.Linear)
            if mixes_channels and name not in (*architecture.stems, *architecture.heads):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_mean, name)))
        extractor.extract_features([pixels])
    return mean_inputs


class GradientProjection(Callback):
    """Stabilize training with frozen BatchNorm by constraining the two types of update that make it diverge.

    - The mean input direction is projected out of each weight gradient. An update along it shifts the layer's mean
      output; on similar images the shift is the same for all of them, and it accumulates over the layers.
    - Updates to channels with low `running_var` are scaled down, because BatchNorm divides them by a value near zero.

    Both also apply to a layer that is unfrozen during the fit.

    Args:
        model: The model to train.
        mean_inputs: The result of `compute_mean_inputs`.
    """

    state_key = "Steadying"  # Stored in checkpoints, as is the key of `state_dict`.

    def __init__(self, model: Classifier, mean_inputs: dict[str, Tensor]) -> None:
        self.mean_inputs, self._previous_weights = mean_inputs, dict[Any, Tensor]()
        net = unwrap_compiled(model.net)
        names = {layer: name for name, layer in net.named_modules()}
        self._damping = {}
        """By layer name, the fraction of each output channel's update that is reverted."""
        for conv, norm in iter_conv_norm_pairs(net, through_attention=True):
            std = (norm.running_var + norm.eps).sqrt()
            if (std_ratio := (std / std.median()).clamp(max=1)).min() < _LOW_STD_RATIO:
                self._damping[names[conv]] = 1 - std_ratio[:, None, None, None]

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.mean_inputs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.mean_inputs = state_dict["means"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        net, device = unwrap_compiled(pl_module.net), pl_module.device
        layers = dict(net.named_modules())
        self._directions = {
            layers[name]: flatten_to_matrix(row[None], layers[name].weight)[0].to(device)
            for name, row in self.mean_inputs.items()
        }
        self._device_damping = {
            layers[name]: _shard_like(damping.to(device), layers[name].weight)
            for name, damping in self._damping.items()
        }

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        for layer, direction in self._directions.items():
            if (grad := layer.weight.grad) is not None:
                rows = flatten_to_matrix(grad.to_local() if isinstance(grad, DTensor) else grad, layer.weight)
                rows.addr_(rows @ (direction := direction.to(rows.dtype)), direction, alpha=-1)
        # Scale the update and not the gradient, because Muon and Adam normalize the gradient's magnitude.
        convs = (conv for conv in self._device_damping if conv.weight.grad is not None)
        self._previous_weights = {conv: conv.weight.detach().clone() for conv in convs}

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:  # type: ignore[override]
        while self._previous_weights:
            conv, previous = self._previous_weights.popitem()
            conv.weight.lerp_(previous, self._device_damping[conv].to(previous.dtype))


def _shard_like(rows: Tensor, weight: Tensor) -> Tensor:
    return distribute_tensor(rows, weight.device_mesh, weight.placements) if isinstance(weight, DTensor) else rows
