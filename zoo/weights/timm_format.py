"""Conversion of a saved model to the architecture name, arguments and keys of timm, which then loads it alone."""

from typing import Any, NamedTuple

import timm
import torch
from timm.layers import EcaModule, SEModule
from torch import nn

from zoo.networks import architectures
from zoo.networks.base import iter_attention_blocks
from zoo.networks.resnet import ResNetFamily
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights

_SUBCLASS_ARCHITECTURE = "attention_zoo_subclass"
"""No entrypoint has this name, so timm does not run the network without the subclass's `forward`."""
_TIMM_BLOCKS = {"se": SEModule, "eca": EcaModule}
_SIZE_ARGS = {"reduction", "min_hidden", "rd_ratio", "rd_channels", "kernel_size"}
"""The `attention_args` that change only the shapes of the parameters."""
_ZOO_OPTIONS = ("attention_stages", "small_stem", "stride_on_conv1")
_PARAMETERS = {
    "mlp.fc1.weight": "fc1.weight",
    "mlp.fc1.bias": "fc1.bias",
    "mlp.fc2.weight": "fc2.weight",
    "mlp.fc2.bias": "fc2.bias",
    "conv.weight": "conv.weight",
}
"""Maps the parameter names of the zoo's SE and ECA to timm's."""


class TimmModel(NamedTuple):
    """A model in timm's terms: an entrypoint's name, its keyword arguments, and the state dict."""

    architecture: str
    model_args: dict[str, Any]
    weights: Weights


def convert_to_timm(spec: ModelSpec, weights: Weights) -> TimmModel | None:
    """Return the network of timm that computes the same outputs as `spec` with `weights`, or None if there is none."""
    architecture, model_args = architectures.get_architecture(spec.architecture), spec.net_args
    name = architecture.family.parents.get(architecture.parent, architecture.parent)
    attention_args = model_args.pop("attention_args", None) or {}
    zoo_options = [model_args.pop(option, None) for option in _ZOO_OPTIONS]
    is_timm_parent = timm.is_model(name) and timm.model_entrypoint(name).__module__.startswith("timm.")
    if spec.forward_of or any(zoo_options) or not is_timm_parent:
        return None
    model_args.pop("zero_init_last", None)  # It affects only the initialization, and few networks accept it.
    if not architecture.block:
        return TimmModel(name, model_args | ({} if name == architecture.parent else {"block_args": {}}), weights)
    is_resnet = isinstance(architecture.family, ResNetFamily)
    if not is_resnet or architecture.block not in _TIMM_BLOCKS or attention_args.keys() - _SIZE_ARGS:
        return None
    # If timm's default block is too narrow, the entrypoint's own may fit, as in ResNet-RS.
    for arguments in (model_args | {"block_args": {"attn_layer": architecture.block}}, model_args):
        with torch.device("meta"):
            net = timm.create_model(name, num_classes=len(spec.labels), **arguments)
        if converted := _convert_weights(weights, net, _TIMM_BLOCKS[architecture.block]):
            return TimmModel(name, arguments, converted)
    return None


def format_timm_config(spec: ModelSpec, timm_model: TimmModel | None) -> dict[str, Any]:
    """Return the content of config.json. Where timm must read another network, the zoo's is under `zoo.network`."""
    config = spec.to_config()
    network = {name: config[name] for name in ("architecture", "model_args")}
    if timm_model:
        config |= {"architecture": timm_model.architecture, "model_args": timm_model.model_args}
    elif spec.forward_of:
        config["architecture"] = _SUBCLASS_ARCHITECTURE
    if any(config[name] != value for name, value in network.items()):
        config["zoo"]["network"] = network
    return config


def _convert_weights(weights: Weights, net: nn.Module, block_class: type[nn.Module]) -> Weights | None:
    """Return `weights` with the keys and shapes of timm's `net`, or None if they do not fit.

    timm rounds SE's hidden width up to a multiple of 8, and a hidden unit with zero weights changes no output.
    """
    converted, expected = dict(weights), net.state_dict()
    blocks = [name.removesuffix(".se") for name, module in net.named_modules() if type(module) is block_class]
    for source, target in _list_key_pairs(blocks):
        if source not in weights or target not in expected or target in weights:
            continue
        value, shape = converted.pop(source), expected[target].shape
        if any(size > limit for size, limit in zip(value.shape, shape, strict=False)):
            return None
        padded = value.new_zeros(shape[: value.ndim])
        padded[_get_unpadded_index(value.shape, shape)] = value
        converted[target] = padded.reshape(shape)
    return converted if converted.keys() == expected.keys() else None


def _list_key_pairs(blocks: list[str]) -> list[tuple[str, str]]:
    """Return the zoo's and timm's key of each parameter that SE or ECA would have in the residual `blocks`."""
    pairs = _PARAMETERS.items()
    return [(f"{block}.attention.{name}", f"{block}.se.{timm_name}") for block in blocks for name, timm_name in pairs]


def _get_unpadded_index(shape: torch.Size, padded_shape: torch.Size) -> tuple[slice, ...]:
    """Return the position of a tensor in its padded form: centered for ECA's kernel, and otherwise at the start."""
    starts = (0, 0, (padded_shape[2] - shape[2]) // 2) if len(shape) == 3 else (0,) * len(shape)
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def convert_from_timm(weights: Weights, net: nn.Module) -> Weights:
    """Invert `convert_to_timm` for the zoo's `net`. Any other entries of `weights` are returned unchanged."""
    converted, expected = dict(weights), net.state_dict()
    for target, source in _list_key_pairs([name for name, _ in iter_attention_blocks(net)]):
        if source in weights and source not in expected and target in expected:
            padded, shape = weights[source], expected[target].shape
            padded = padded.flatten(1) if padded.ndim == 4 else padded
            if padded.ndim == len(shape):
                value = padded[_get_unpadded_index(shape, padded.shape)]
                # If the padding is not zero, validation reports the key.
                if value.shape == padded.shape or value.count_nonzero() == padded.count_nonzero():
                    converted[target] = value.contiguous()
                    del converted[source]
    return converted
