"""Recognition of third-party Gather-Excite checkpoints, whose gates have no keys in the state dict."""

import re
from collections import defaultdict

import torch

from zoo.attention import GE
from zoo.utils import private_api
from zoo.utils.errors import ZooError
from zoo.weights.importers import key_mapping
from zoo.weights.importers.metadata import CheckpointMetadata
from zoo.weights.state_dict import Weights

_DCANET_SUBMODULES = {"", ".gap", ".sigmoid"}


def build_gate_weights(state_dict: Weights, weights: Weights, metadata: list[CheckpointMetadata]) -> Weights:
    """Return the entries that the zoo's GE modules add to a checkpoint of GE or DCA-GE, or nothing for another one.

    The evidence is a key or DCANet's submodules under a block's `ge` module, or the model's name.

    Args:
        state_dict: The checkpoint's state dict, under its original keys.
        weights: The same under the zoo's keys.
        metadata: The result of `collect_metadata`.

    Raises:
        ZooError: `metadata` names GE, but the module names in `state_dict` include no `ge`.
    """
    saved_names = private_api.get_saved_module_names(state_dict)
    submodules, weighted_blocks = _group_by_block(saved_names), _group_by_block(list(state_dict))
    named = [
        item for item in metadata if (item.is_authoritative or item.is_stored_name) and item.name.startswith("ge_")
    ]
    if weighted_blocks:
        block_names = list(weighted_blocks)
    elif any(".attention." in key for key in weights):
        return {}
    elif submodules and (named or all(names == _DCANET_SUBMODULES for names in submodules.values())):
        block_names = list(submodules)
    elif not named:
        return {}
    elif saved_names:
        raise ZooError(f"{named[0].source} names {named[0].name}, but no residual block has a module named ge.")
    else:
        ungated = (None, "blocks.0.0") if key_mapping.is_mnasnet_layout(state_dict) else (None,)
        block_names = [
            str(name) for name in dict.fromkeys(map(key_mapping.get_block_name, weights)) if name not in ungated
        ]
    with torch.device("cpu"):
        return {k: v for name in block_names for k, v in GE().state_dict(prefix=f"{name}.attention.").items()}


def _group_by_block(names: list[str]) -> dict[str, set[str]]:
    """Return what follows `ge` in the module names or keys `names`, by the zoo's name of the residual block."""
    suffixes = defaultdict(set)
    for name in names:
        match = re.fullmatch(r"(.+\.)ge(\..+|)", name)
        if match and (block_name := key_mapping.get_block_name(key_mapping.map_backbone_key(f"{match[1]}ge"))):
            suffixes[block_name].add(match[2])
    return suffixes
