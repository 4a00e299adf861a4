"""Fusion of an affine output transform (calibration, target scaling) into the head, so every runtime applies it."""

from collections.abc import Sequence

import torch

from zoo.networks.architectures import get_architecture
from zoo.networks.generic import AUXILIARY_HEAD
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights


def rescale_head(spec: ModelSpec, weights: Weights, scale: Sequence[float], shift: Sequence[float]) -> Weights:
    """Return `weights` with the head of `spec` changed to output `outputs * scale + shift`."""
    gain, offset = (torch.tensor(values, dtype=torch.float64) for values in (scale, shift))
    weights = dict(weights)
    for head in get_architecture(spec.architecture).heads:
        weight, bias = weights[f"{head}.weight"], weights[f"{head}.bias"]
        weights[f"{head}.weight"] = (weight * gain.view(-1, *[1] * (weight.ndim - 1))).float()
        weights[f"{head}.bias"] = (bias * gain + offset * (head != AUXILIARY_HEAD)).float()
    return weights


def fuse_target_scaler(spec: ModelSpec, weights: Weights) -> Weights:
    """Return the weights to save, whose head predicts in the targets' units, also when timm loads it."""
    return rescale_head(spec, weights, spec.units.scale, spec.units.shift) if spec.units else weights


def unfuse_target_scaler(spec: ModelSpec, weights: Weights) -> Weights:
    """Invert `fuse_target_scaler`: standardized outputs train better and are accurate in 16-bit precision."""
    if not spec.units:
        return weights
    scale = [1 / factor for factor in spec.units.scale]
    shift = [-offset * factor for offset, factor in zip(spec.units.shift, scale, strict=True)]
    return rescale_head(spec, weights, scale, shift)
