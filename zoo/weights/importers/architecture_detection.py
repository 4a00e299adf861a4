"""Detection of the architecture and attention block of a state dict from its keys and shapes."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from zoo.attention import BLOCKS, Attention
from zoo.networks.architectures import Architecture, find_architecture, get_architecture
from zoo.networks.base import build_attention_modules, get_default_attention_args, iter_attention_blocks
from zoo.networks.resnet import get_backbone_name
from zoo.networks.stages import select_stages
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.weights import manifest
from zoo.weights.state_dict import Weights, check_state_dict

_ATTENTION_INFIX = ".attention."


def detect_architecture(
    weights: Weights, names: list[str], trusted_names: list[str]
) -> tuple[Architecture, dict[str, Any]]:
    """Find the architecture whose keys and shapes match `weights` exactly.

    Args:
        weights: A state dict under the zoo's keys.
        names: Architecture or block names that break a tie between blocks with identical keys.
        trusted_names: Model names whose parents are candidates, in addition to the parents in the manifest.

    Returns:
        The architecture and its constructor options.

    Raises:
        ZooError: No architecture matches, or several do.
    """
    backbone = {key: value for key, value in weights.items() if _ATTENTION_INFIX not in key}
    attention = {key: value for key, value in weights.items() if _ATTENTION_INFIX in key}
    named = [find_architecture(get_backbone_name(name.partition(".")[0])) for name in reversed(trusted_names)]
    entries = manifest.load_entries().values()
    listed = [get_architecture(e.architecture) for e in entries if e.attention == "none" or e.source == "publisher"]
    parents = dict.fromkeys(replace(parent, block=None) for parent in (*named, *listed) if parent)
    distances = {parent: count_mismatches(backbone, _get_meta_network(parent).state_dict()) for parent in parents}
    parent = min(distances, key=lambda other: (f"{other.stem}.weight" not in weights, distances[other]))
    _check_structure(weights, parent)
    options: dict[str, Any] = _infer_stage_option(attention, parent)
    blocks = _find_closest_blocks(attention, parent, options.get("attention_stages")) if attention else {}
    candidates = [replace(parent, block=block) for block in blocks] or [parent]
    matches = [candidate for candidate in candidates if candidate.name in names or candidate.block in names]
    architecture = (matches or candidates)[0]
    options |= {"attention_args": args} if architecture.block and (args := blocks[architecture.block]) else {}
    try:
        check_state_dict(weights, architecture.build_on_meta(**infer_io_sizes(weights, architecture), **options))
    except ZooError as error:
        raise ZooError(f"it does not match {architecture.name}, the closest architecture. {error}") from error
    if len(candidates) > 1 and not matches:
        choices = format_truncated_list(candidate.name for candidate in candidates)
        raise ZooError(f"its keys match all of {choices}. Select one with --architecture.")
    return architecture, options


def infer_io_sizes(weights: Weights, architecture: Architecture) -> dict[str, int]:
    """Return `in_chans` and `num_classes`, from the shapes of the stem and head of `architecture` in `weights`."""
    stem, head = (weights[f"{name}.weight"] for name in (architecture.stem, architecture.family.head))
    return {"in_chans": stem.shape[1], "num_classes": len(head)}


def count_mismatches(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> int:
    """Count the keys that are in only one of `actual` and `expected`, or that differ in shape."""
    shared = actual.keys() & expected.keys()
    return len(actual.keys() ^ expected.keys()) + sum(actual[key].shape != expected[key].shape for key in shared)


@cache
def _get_meta_network(architecture: Architecture) -> nn.Module:
    return architecture.build_on_meta()


def _check_structure(weights: Weights, architecture: Architecture) -> None:
    """Report a different stem, head or stage depth explicitly: a list of mismatched keys would obscure it."""
    net = _get_meta_network(architecture)
    stem = net.get_parameter(f"{architecture.stem}.weight")
    for key, ndim, description in (
        (f"{architecture.stem}.weight", 4, f"{stem.shape[2]}×{stem.shape[3]} stem"),
        (f"{architecture.family.head}.weight", 2, "linear classifier"),
    ):
        if key not in weights or weights[key].ndim != ndim or not weights[key].numel():
            keys = format_truncated_list(weights)
            raise ZooError(f"it lacks the {architecture.family.name} family's {description}. Its keys are {keys}.")

    def count_blocks(state_dict: Mapping[str, Tensor], prefix: str) -> int:
        return len({key.removeprefix(prefix).split(".")[0] for key in state_dict if key.startswith(prefix)})

    actual, expected = (
        tuple(count_blocks(state_dict, f"{stage}.") for stage in architecture.family.get_stage_names(net))
        for state_dict in (weights, net.state_dict())
    )
    if actual != expected:
        raise ZooError(f"it has stages of {actual} blocks, but the closest match, {architecture.name}, has {expected}.")


def _infer_stage_option(attention: Weights, parent: Architecture) -> dict[str, list[int]]:
    """Return the option `attention_stages` if only some stages of `parent` have keys in `attention`."""
    names = parent.family.get_stage_names(_get_meta_network(parent))
    stages = [number for number, name in enumerate(names, 1) if any(key.startswith(f"{name}.") for key in attention)]
    return {"attention_stages": stages} if 0 < len(stages) < len(names) else {}


def _find_closest_blocks(
    attention: Weights, parent: Architecture, stages: list[int] | None
) -> dict[str, dict[str, Any]]:
    """Return the arguments, by block name, of the blocks with the fewest mismatches to `attention`.

    The backbone is built once, and only the attention modules are built for each block.
    """
    distances, arguments, net = {}, {}, parent.build_on_meta()
    parent.family.convert_blocks(net, parent.parent)
    if stages:
        select_stages(net, parent.family.get_stage_names(net), stages, parent.name)
    _, first_block = next(iter_attention_blocks(net))
    with torch.device("meta"):
        for name, block in BLOCKS.items():
            arguments[name] = _infer_block_args(block, attention, get_default_attention_args(block, first_block))
            expected: Weights = {}
            with suppress(ZooError):  # A user's block may reject this parent's channel counts.
                for module_name, module in build_attention_modules(net, block, arguments[name]).items():
                    expected |= module.state_dict(prefix=module_name + _ATTENTION_INFIX)
                distances[name] = count_mismatches(attention, expected)
    return {name: arguments[name] for name in distances if distances[name] == min(distances.values())}


def _infer_block_args(block: type[Attention], attention: Weights, defaults: dict[str, Any]) -> dict[str, Any]:
    """Infer the arguments of `block` from the shapes of the common layers, omitting those equal to the default."""

    def get_shapes(layer: str, ndim: int) -> list[torch.Size]:
        tensors = (value for key, value in attention.items() if key.endswith(f".{layer}.weight"))
        return sorted(value.shape for value in tensors if value.ndim == ndim and value.numel())

    parameters = inspect.signature(block).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()} | defaults
    inferred: dict[str, Any] = {}
    if (kernels := get_shapes("conv", 4)) and kernels[0][-1] % 2:
        inferred["kernel_size"] = kernels[0][-1]
    if len(set(kernels := get_shapes("conv", 3))) == 1 and kernels[0][-1] % 2:
        inferred["kernel_size"] = kernels[0][-1]
    if get_shapes("cw.conv", 4):
        inferred["spatial"] = bool(get_shapes("hw.conv", 4))
    if get_shapes("project.0", 2):
        inferred["projection_layers"] = 2 if get_shapes("project.3", 2) else 1
        inferred["mobile"] = inferred["projection_layers"] == 2
    if get_shapes("project.0", 2) or get_shapes("project.0", 4):
        layer = "project.0" if get_shapes("project.0", 4) else "mix"  # Which one has `link_bias`: DCA-CBAM or DCA-SE.
        inferred["link_bias"] = any(key.endswith(f".attention.{layer}.bias") for key in attention)
    # The (hidden, channels) of the block's bottleneck. DCA-GE has one only in a two-layer projection.
    expansions = sorted(torch.Size(shape[::-1]) for shape in get_shapes("project.3", 2))
    if mlps := get_shapes("fc1", 2) or get_shapes("transform.0", 2) or expansions:
        (min_hidden, min_channels), (hidden, channels) = mlps[0], mlps[-1]
        inferred["reduction"] = max(channels // hidden, 1)
        if min_hidden != max(min_channels // inferred["reduction"], defaults.get("min_hidden", 0)):
            inferred["min_hidden"] = min_hidden
    return {name: value for name, value in inferred.items() if value != defaults.get(name, value)}
