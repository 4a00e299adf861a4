"""State dict utilities: key conversion, strict validation, gathering to the CPU and loading into a meta network."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.private_api import COMPILED_ATTRIBUTE

Weights = dict[str, Tensor]

ADDED_PREFIX = "added."
"""The key prefix of the layers that a `Classifier` subclass adds outside `net`."""


def split_added_weights(weights: Weights) -> tuple[Weights, Weights]:
    """Split `weights` into those of the network and those of the added layers, with `ADDED_PREFIX` removed."""
    added = {k.removeprefix(ADDED_PREFIX): v for k, v in weights.items() if k.startswith(ADDED_PREFIX)}
    return {k: v for k, v in weights.items() if not k.startswith(ADDED_PREFIX)}, added


def to_saved_keys(state_dict: Weights) -> Weights:
    """Convert a classifier's `state_dict` to the saved keys: strip `net.`, and prefix other keys with `added.`."""
    items = ((strip_compile_prefix(key), value) for key, value in state_dict.items())
    return {key.removeprefix("net.") if key.startswith("net.") else ADDED_PREFIX + key: value for key, value in items}


def to_classifier_keys(weights: Weights) -> Weights:
    """Convert `weights` from the saved keys to those of a classifier's state dict."""
    net_weights, added = split_added_weights(weights)
    return {f"net.{key}": value for key, value in net_weights.items()} | added


def strip_compile_prefix(key: str) -> str:
    """Remove from `key` the wrapper attribute that `torch.compile` inserts."""
    return key.replace(f"{COMPILED_ATTRIBUTE}.", "")


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether `tensors` hold no NaN or infinity. For a DTensor, only the local shard is checked."""
    shards = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    sums = [tensor.detach().sum(dtype=torch.float32) for tensor in shards]
    return bool(torch.stack(sums).isfinite().all())


def check_state_dict(weights: Weights, net: nn.Module, adaptable: tuple[str, ...] = ()) -> None:
    """Raise `ZooError` if `weights` and `net` differ in a key or shape, ignoring the key prefixes in `adaptable`."""
    expected = net.state_dict()
    mismatches = {
        "missing": [key for key in expected if key not in weights],
        "unexpected": sorted(key for key in weights if key not in expected),
        "with mismatched shape": [
            key for key in expected if key in weights and weights[key].shape != expected[key].shape
        ],
    }
    problems = [
        f"{problem}: {format_truncated_list(keys)}"
        for problem, mismatched in mismatches.items()
        if (keys := [key for key in mismatched if not key.startswith(adaptable)])
    ]
    if problems:
        raise ZooError(f"The weights do not match the network. Keys {'; '.join(problems)}.")


def copy_to_cpu(tensor: Tensor) -> Tensor:
    """Return an unsharded, contiguous CPU copy of `tensor`, in float32 if it is floating-point."""
    if hasattr(tensor, "full_tensor"):  # A DTensor: this is a collective, which every rank must call.
        tensor = tensor.full_tensor()
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def gather_weights(classifier: nn.Module) -> Weights:
    """Copy the weights of `classifier` under the saved keys, undoing compilation, sharding, casting and layout."""
    return {key: copy_to_cpu(value) for key, value in to_saved_keys(classifier.state_dict()).items()}


def assign_weights(meta_net: nn.Module, weights: Weights) -> None:
    """Load copies of `weights` strictly into `meta_net`, and initialize its non-persistent buffers."""
    check_state_dict(weights, meta_net)
    meta_net.load_state_dict({key: copy_to_cpu(value) for key, value in weights.items()}, assign=True)
    for module in meta_net.modules():
        if meta_buffers := {name: buffer for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta}:
            for name, buffer in meta_buffers.items():
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            module.init_non_persistent_buffers()  # type: ignore[operator]
