"""Grafting: adding attention to a trained network without changing its outputs."""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.attention import Attention
from zoo.networks.base import AttentionBlockMixin, build_attention_modules, iter_attention_blocks


def _get_compensation_factors(block: AttentionBlockMixin, neutral_scale: float) -> dict[str, float]:
    """Return the factors, by the name of a parameter of `block`, that cancel its attention's `neutral_scale`."""
    if block.site and block.site.after:
        prefixes = tuple(f"{layer}." for layer in block.site.consumers)
        names = (name for name, _ in block.named_parameters() if name.startswith(prefixes))
        return {name: 1 / neutral_scale for name in names if name.endswith(".weight")}
    norm_factors = {f"{block.last_norm}.{name}": 1 / neutral_scale for name in ("weight", "bias")}
    return norm_factors | dict.fromkeys(block.norm_consumers, neutral_scale)


def graft_weights(
    parent_weights: dict[str, Tensor], net: nn.Module, block: type[Attention], attention_args: dict[str, Any]
) -> dict[str, Tensor]:
    """Build a state dict with which a network with attention computes the same function as its parent.

    Every gate is neutral, and an adjacent layer is rescaled to compensate. The other attention weights are drawn from
    the global random state, which is then restored.

    Args:
        parent_weights: The state dict of the parent network.
        net: The network with attention. Only its structure is read.
        block: The attention class that `net` was built with.
        attention_args: Its arguments.

    Returns:
        A state dict for `net`.
    """
    backbone_blocks, weights = dict(iter_attention_blocks(net)), dict(parent_weights)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        for name, attention in build_attention_modules(net, block, attention_args).items():
            attention.neutralize_gates()
            weights |= attention.state_dict(prefix=f"{name}.attention.")
            for parameter, factor in _get_compensation_factors(backbone_blocks[name], attention.neutral_scale).items():
                if (key := f"{name}.{parameter}") in parent_weights:
                    weights[key] = parent_weights[key].float() * factor
    return weights


def is_neutral(net: nn.Module) -> bool:
    """Return whether every attention block in `net` multiplies every input by a constant."""
    gates = (gate for _, block in iter_attention_blocks(net) for gate in block.attention.iter_gate_layers())
    return all(gate.is_neutral() for gate in gates)
