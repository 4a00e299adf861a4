"""Construction of the optimizer and its parameter groups, with per-layer learning rates and weight decay."""

import math
from collections import defaultdict
from itertools import batched, dropwhile
from statistics import median
from typing import Any

from timm.optim import Muon, create_optimizer_v2
from torch import nn
from torch.optim import Optimizer

from zoo.classifier.freezing import iter_module_roles
from zoo.classifier.muon import StackedMuon
from zoo.classifier.recipe import Recipe
from zoo.networks.architectures import get_architecture, get_first_parameter, get_stage_strides
from zoo.utils.errors import ZooError
from zoo.utils.private_api import BatchNorm
from zoo.weights.state_dict import copy_to_cpu

# Not SGD: after a step that the fp16 gradient scaler skips, fused SGD keeps uninitialized momentum buffers.
_FUSED_OPTIMIZERS = ("adam", "adamw")
_MATRIX_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Linear)
_DEPTH_GROUP_COUNT = 4
_NO_BATCHNORM_LR_FACTOR = 0.2
"""The recipe's rates are tuned for BatchNorm networks. Pretrained transformers are usually fine-tuned at lower ones."""


def build_optimizer(model: Any, recipe: Recipe, clips_gradients: bool = False) -> Optimizer:
    """Build the optimizer for all trainable parameters of a classifier.

    Args:
        model: The classifier.
        recipe: The optimizer's name, arguments and learning rates.
        clips_gradients: Whether the Trainer clips gradients.

    Raises:
        ZooError: The optimizer rejects the recipe's arguments.
    """
    groups = build_parameter_groups(model, recipe, {p for p in model.parameters() if p.requires_grad})
    is_sharded = hasattr(get_first_parameter(model.net), "full_tensor")
    # Under mixed precision, Lightning cannot clip the gradients of a fused optimizer.
    fused = recipe.optimizer in _FUSED_OPTIMIZERS and not clips_gradients and not is_sharded
    arguments: dict[str, Any] = ({"fused": True} if fused else {}) | recipe.optimizer_args
    try:
        optimizer = create_optimizer_v2(groups, recipe.optimizer, recipe.lr, recipe.weight_decay, **arguments)
    except (TypeError, ValueError) as error:
        raise ZooError(f"optimizer={recipe.optimizer!r} rejects these settings: {error}") from error
    if not isinstance(optimizer, Muon):
        return optimizer
    stacked = StackedMuon(optimizer.param_groups)
    stacked.defaults = optimizer.defaults  # For groups that are added during the fit.
    return stacked


def build_parameter_groups(model: Any, recipe: Recipe, parameters: set[nn.Parameter]) -> list[dict[str, Any]]:
    """Group `parameters` of the classifier `model` by role, with the peak learning rates of `recipe`."""
    by_role: dict[str, list[nn.Parameter]] = defaultdict(list)
    is_generic = get_architecture(model.spec.architecture).is_generic
    owners = {p: (role, module) for role, module in iter_module_roles(model) for p in module.parameters(recurse=False)}
    for parameter, (role, module) in owners.items():
        is_embedding = is_generic and role == "backbone" and not isinstance(module, _MATRIX_LAYERS)
        if parameter in parameters:
            by_role["vector" if parameter.ndim <= 1 or is_embedding else role].append(parameter)
    groups = [_build_group(role, members, recipe) for role, members in by_role.items()]
    if is_generic and model.spec.provenance == "pretrained" and recipe.relative_conv_lr == "auto":
        has_batchnorm = any(isinstance(module, BatchNorm) for module in model.net.modules())
        for group in groups:
            if group["kind"] in ("backbone", "vector") and not has_batchnorm:
                group["lr"] = group.get("lr", recipe.lr) * _NO_BATCHNORM_LR_FACTOR
    if recipe.early_lr_ratio == 1:
        return groups
    split_layers = _split_by_depth if is_generic else _split_early_layers
    return [subgroup for group in groups for subgroup in split_layers(group, model.net, recipe)]


def _build_group(role: str, parameters: list[nn.Parameter], recipe: Recipe) -> dict[str, Any]:
    """Build the parameter group for a module role, or for "vector" parameters (biases and norms).

    The backbone's learning rate is relative to the RMS of its weights: BatchNorm follows each convolution, so only
    the size of an update relative to the weights matters.
    """
    group: dict[str, Any] = {"params": parameters, "kind": role}
    if role != "backbone":
        group["use_fallback"] = True  # Muon updates this group with AdamW.
        group["lr"] = recipe.resolved_head_lr if role == "head" else recipe.lr
        group["weight_decay"] = recipe.weight_decay * (recipe.decay_norms or role != "vector")
    elif relative_lr := recipe.resolved_conv_lr:
        group["lr"] = relative_lr * median(float(copy_to_cpu(weight).square().mean().sqrt()) for weight in parameters)
    return group


def _split_by_depth(group: dict[str, Any], net: Any, recipe: Recipe) -> list[dict[str, Any]]:
    """Split the backbone's group by depth, with an `lr` factor that rises geometrically from `early_lr_ratio` to 1."""
    if group["kind"] != "backbone":
        return [group]
    parameters, members, subgroups = list(net.parameters()), set(group["params"]), []
    for depth, chunk in enumerate(batched(parameters, math.ceil(len(parameters) / _DEPTH_GROUP_COUNT))):
        lr = group.get("lr", recipe.lr) * recipe.early_lr_ratio ** (1 - depth / (_DEPTH_GROUP_COUNT - 1))
        subgroups.append(group | {"params": [parameter for parameter in chunk if parameter in members], "lr": lr})
    return [subgroup for subgroup in subgroups if subgroup["params"]]


def _split_early_layers(group: dict[str, Any], net: Any, recipe: Recipe) -> list[dict[str, Any]]:
    """Split the backbone's group after the first stage, and scale the early part's `lr` by `early_lr_ratio`."""
    if group["kind"] != "backbone":
        return [group]
    *_, last = net.get_submodule(next(iter(get_stage_strides(net)))).parameters()
    late_parameters = set(dropwhile(lambda parameter: parameter is not last, net.parameters())) - {last}
    early_lr = group.get("lr", recipe.lr) * recipe.early_lr_ratio
    early_group = group | {"params": [p for p in group["params"] if p not in late_parameters], "lr": early_lr}
    late_group = group | {"params": [p for p in group["params"] if p in late_parameters]}
    return [subgroup for subgroup in (early_group, late_group) if subgroup["params"]]
