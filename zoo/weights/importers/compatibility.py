"""Rejection of checkpoints that have the keys of a zoo architecture but compute different outputs."""

import re
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.layers import DropBlock2d, DropPath
from torch import nn

from zoo.networks.architectures import Architecture, find_architecture
from zoo.utils import private_api
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.global_state import suppress_logs
from zoo.weights.importers import key_mapping
from zoo.weights.importers.architecture_detection import count_mismatches
from zoo.weights.importers.metadata import CheckpointMetadata
from zoo.weights.spec import DROP_RATE_OPTIONS
from zoo.weights.state_dict import Weights

_WEIGHTLESS_ARGS = ("output_stride", "global_pool", "act_layer", "norm_layer", "aa_layer")
"""timm arguments that can change a network's outputs without changing its keys."""
_IGNORED_ARGS = (
    *DROP_RATE_OPTIONS,
    *("zero_init_last", "bn_momentum", "num_classes", "in_chans", "attention_args", "cardinality", "base_width"),
    *("stem_width", "stem_type", "avg_down", "replace_stem_pool", "down_kernel_size", "block_reduce_first"),
)
"""Arguments that affect only training, or whose effect is visible in the keys and shapes."""
_ARCHITECTURE_HINT = "pass its name with --architecture, such as resnet50"
_STANDARD_LAYERS = re.compile(
    r"(^|\.)(relu\w*|act(ive?|ivation)?\d*|aa|drop\w*|(max|avg|global|final)?_?pool|gap|flatten|criterion|loss\w*)$"
    r"|^features\.((0|18)(\.conv)?|\d+\.conv\.[01])\.2$|^classifier\.0$"
    r"|^features(2\.\d+\.(conv\.[01]|layer1)|[13](\.0)?)\.2$|(^layers1?|\.layers)\.[25]$|^layers(\.16|3\.2)$"
)
"""Other libraries' names for the weightless layers of a plain network, and their activation and dropout indices."""
_VARIANT_WORDS = re.compile(
    r"(?<![a-z0-9])(ge(?:theta)?|simam|blur_?pool|lpf\d|anti_?alias(?:ed)?|dilat(?:ed|ion)"
    r"|leaky_?relu|g?elu|silu|mish|h(?:ard)?_?(?:swish|sigmoid)|swish)(?![a-z])"
)
"""Names of weightless layers and settings that change the outputs of a ResNet or a MobileNetV2."""
_GE_BLOCKS = ("ge", "dca_ge")
_PLAIN_NAME_WORDS = re.compile(
    r"res_?ne[tx]t?|mobile_?net_?v?2?|mnasnet|\d+(x\d+d|[bd])?|imagenet|torchvision|old|[\W_]"
)


def check_compatibility(
    state_dict: Weights, architecture: Architecture, metadata: list[CheckpointMetadata]
) -> dict[str, Any]:
    """Verify that `architecture` has the same layers as the network that `metadata` describes.

    Args:
        state_dict: The checkpoint's state dict, under its original keys.
        architecture: The architecture detected from the keys and shapes.
        metadata: The result of `collect_metadata`.

    Returns:
        The constructor options (`output_stride`, `stride_on_conv1`) that make the two networks equal.

    Raises:
        ZooError: The networks differ, or `metadata` names an unknown model or an unsupported argument.
    """
    _check_saved_modules(state_dict, architecture)
    for item in metadata:
        _check_named_block(item, architecture)
        if not item.is_authoritative:
            _check_hint(item, architecture)
    if key_mapping.is_pytorchcv_layout(state_dict):
        return _infer_pytorchcv_options(state_dict, metadata)
    strides = (item.arguments.get("output_stride") for item in metadata if item.is_authoritative)
    stride = next((stride for stride in strides if stride in (8, 16)), None)
    options = {"output_stride": stride} if stride else {}
    zoo_net = replace(architecture, block=None).build_on_meta(**options)
    known = [item for item in metadata if _is_known_model(item.name)]
    if (last := metadata[-1]).is_authoritative and last not in known:
        raise ZooError(f"{last.source} names {last.name!r}, unknown to timm and the zoo: {_ARCHITECTURE_HINT}.")
    for item in metadata:
        if item in known:
            _compare_layers(item, zoo_net, architecture, options)
        elif item.is_authoritative:  # --architecture has corrected its name, but its arguments still apply.
            _compare_layers(replace(item, name=last.name), zoo_net, architecture, options)
    return options


def _check_named_block(item: CheckpointMetadata, architecture: Architecture) -> None:
    """Reject a model name whose block is not the detected one. A file name is too weak to contradict the keys."""
    named = find_architecture(item.name.partition(".")[0])
    if (item.is_authoritative or item.is_stored_name) and named and named.block not in (None, architecture.block):
        remedy = "Check the file and the name" if item.is_authoritative else f"If that is wrong, {_ARCHITECTURE_HINT}"
        raise ZooError(f"{item.source} names {named.name}, but its keys are those of {architecture.name}. {remedy}.")


def _check_hint(item: CheckpointMetadata, architecture: Architecture) -> None:
    """Reject a hint that names a weightless variant, or a stored model name that the keys do not explain."""
    name = item.name.lower()
    unexplained = [match[0] for text in item.descriptions for match in _VARIANT_WORDS.finditer(text.lower())]
    if architecture.block in (*_GE_BLOCKS, "simam"):
        unexplained = [word for word in unexplained if word.removesuffix("theta") not in architecture.block]
    if item.is_stored_name and not _is_known_model(item.name):
        block_words = (architecture.block or "").replace("_", "|")
        unexplained += re.sub(block_words, "", _PLAIN_NAME_WORDS.sub(" ", name)).split()
    if unexplained:
        raise ZooError(
            f"{item.source} mentions {unexplained[0]!r}, which the zoo's {architecture.name} does not compute. "
            f"If that does not change the network, {_ARCHITECTURE_HINT}."
        )


def _is_known_model(name: str) -> bool:
    return bool(find_architecture(name.partition(".")[0])) or timm.is_model(name)


def _infer_pytorchcv_options(state_dict: Weights, metadata: list[CheckpointMetadata]) -> dict[str, Any]:
    """Return `stride_on_conv1` for pytorchcv's bottlenecks, except for its CBAM networks and b variants."""
    if not any(".body.conv3." in key for key in state_dict) or any(".cbam." in key for key in state_dict):
        return {}
    matches = (re.fullmatch(r"(?:se)?resnet\d+(b?)", item.name) for item in metadata)
    suffixes = {match[1] for match in matches if match}
    if suffixes == {"b"}:
        return {}
    if suffixes == {""} and metadata[-1].is_authoritative:  # A file of either variant may be called resnet50.pth.
        return {"stride_on_conv1": True}
    raise ZooError(
        "pytorchcv's bottleneck ResNets have their stride on conv1, and its b variants on conv2. The keys are "
        "identical, so pass pytorchcv's name with --architecture, such as seresnet50 or seresnet50b."
    )


def _compare_layers(
    item: CheckpointMetadata, zoo_net: nn.Module, architecture: Architecture, options: dict[str, Any]
) -> None:
    if not item.is_authoritative and not _has_same_keys(zoo_net, item):
        return  # A hint, such as a file name, may be unrelated to the weights.
    actual = describe_layers(_build_described_network(item, options), architecture)
    expected = describe_layers(zoo_net, architecture)
    if names := [name for name in actual | expected if actual.get(name) != expected.get(name)]:
        first = next((name for name in names if name in actual), names[0])
        arguments = "".join(f", {k}={v!r}" for k, v in _filter_arguments(item).items() if v != "avg")
        hint = "" if item.is_authoritative else f" If that is wrong, {_ARCHITECTURE_HINT}."
        raise ZooError(
            f"{item.source} specifies {item.name}{arguments}, whose {first} is {actual.get(first, 'absent')}. "
            f"In the zoo's {architecture.name} it is {expected.get(first, 'absent')}, so the logits would differ.{hint}"
        )


def _has_same_keys(zoo_net: nn.Module, item: CheckpointMetadata) -> bool:
    try:
        state_dict = _build_described_network(replace(item, arguments={}), {}).state_dict()
    except ZooError:
        return False
    backbone = {key: value for key, value in state_dict.items() if ".se." not in key}
    return count_mismatches(backbone, zoo_net.state_dict()) <= 2  # The head's weight and bias may differ in shape.


def _filter_arguments(item: CheckpointMetadata) -> dict[str, Any]:
    """Return the arguments to pass to timm: known names with plain values. Others could open files or download."""
    arguments = {k: v for k, v in item.arguments.items() if v is not None and k not in _IGNORED_ARGS}
    if arguments.get("block_args") in ({}, {"attn_layer": "se"}):
        del arguments["block_args"]
    if arguments.get("global_pool") in ("fast", "fastavg"):
        arguments["global_pool"] = "avg"
    if unsupported := [k for k, v in arguments.items() if k not in _WEIGHTLESS_ARGS or not isinstance(v, str | int)]:
        raise ZooError(f"{item.source} sets {format_truncated_list(unsupported)}, which the zoo does not support.")
    return arguments


def _build_described_network(item: CheckpointMetadata, options: dict[str, Any]) -> nn.Module:
    name, kwargs = item.name.partition(".")[0], options | _filter_arguments(item)
    try:
        if architecture := find_architecture(name):
            return replace(architecture, block=None).build_on_meta(**kwargs)
        with torch.device("meta"), suppress_logs(messages=["Mapping deprecated model name"]):
            return timm.create_model(name, **kwargs)
    except Exception as error:  # timm's constructors raise many exception types for invalid arguments.
        raise ZooError(f"timm cannot build {name} with {kwargs} (from {item.source}): {error!r}") from error


def describe_layers(net: nn.Module, architecture: Architecture) -> dict[str, str]:
    """Return the `repr` of each backbone leaf module of `net` that affects inference, by module name."""
    return {
        name: re.sub(r" momentum=[^,]*,", "", repr(layer))
        for name, layer in net.named_modules()
        if not list(layer.children()) and not isinstance(layer, nn.Identity | DropPath | DropBlock2d)
        if ".se." not in name and name != architecture.family.head
    }


def _check_saved_modules(state_dict: Weights, architecture: Architecture) -> None:
    """Reject a weightless layer, such as a GE gate or a blur, whose name is in the state dict's metadata."""
    zoo_net = replace(architecture, block=None).build_on_meta()
    zoo_names = {name for name, _ in zoo_net.named_modules()}
    weighted = {name for key in state_dict for name in _list_ancestors(key)}
    backbone_keys = (key for key, value in state_dict.items() if key_mapping.is_backbone_entry(key, value))
    attention_names = weighted - {name for key in backbone_keys for name in _list_ancestors(key)}
    prefix = key_mapping.get_wrapper_prefix(next(iter(state_dict)))
    for saved_name in private_api.get_saved_module_names(state_dict):
        if not saved_name or saved_name in weighted or not saved_name.startswith(prefix):
            continue
        name = saved_name.removeprefix(prefix)
        if architecture.block in _GE_BLOCKS and re.search(r"\d\.ge(\.|$)", name):
            is_supported = not _VARIANT_WORDS.search(name.rpartition(".ge")[2].lower())
        elif attention_names.isdisjoint(_list_ancestors(saved_name)):
            is_supported = name in zoo_names or bool(_STANDARD_LAYERS.search(name))
        else:
            is_supported = not _VARIANT_WORDS.search(name.lower())
        if not is_supported:
            raise ZooError(
                f"it has a weightless layer, {name}, that the zoo's {architecture.name} lacks, as SimAM and "
                "anti-aliased networks do. If the layer does not change the logits, save dict(state_dict) instead. "
                "For GE with global extent, in modules named ge, pass its name with --architecture: ge_resnet50."
            )


def _list_ancestors(name: str) -> list[str]:
    return [name[: match.start()] for match in re.finditer(r"\.", name)]
