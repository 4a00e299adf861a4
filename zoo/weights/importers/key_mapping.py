"""Mapping of third-party state dict keys (timm, torchvision, pytorchcv, the papers' code) to the zoo's."""

import re

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.weights.state_dict import Weights

_WRAPPER_PREFIXES = r"^((module\.(1\.)?)|(_orig_mod|model|net)\.)+"
_BLOCK_PREFIX = r"^((?:layer\d|blocks\.\d)\.\d+)\."

_PYTORCHCV_RULES = (
    (r"^features\.init_block\.(?:conv\.)?(conv|bn)\.", r"\g<1>1."),
    (r"^features\.stage(\d)\.unit(\d+)\.", lambda m: f"layer{m[1]}.{int(m[2]) - 1}."),
    (r"\.body\.conv(\d)\.(conv|bn)\.", r".\2\1."),
    (r"\.identity_conv\.conv\.", ".downsample.0."),
    (r"\.identity_conv\.bn\.", ".downsample.1."),
    (r"^output\.", "fc."),
)

# timm's `stage.index` of each MobileNetV2 block. torchvision numbers the blocks consecutively from 1.
_MOBILE_BLOCKS = [f"{s}.{n}" for s, count in enumerate((1, 2, 3, 4, 3, 3, 1)) for n in range(count)]
_SEPARABLE_LAYERS = {"0.0": "conv_dw", "0.1": "bn1", "1": "conv_pw", "2": "bn2"}
_INVERTED_LAYERS = {"0.0": "conv_pw", "0.1": "bn1", "1.0": "conv_dw", "1.1": "bn2", "2": "conv_pwl", "3": "bn3"}
_TORCHVISION_MOBILENET_RULES = (
    # The papers' variants, first mapped to torchvision's keys. ECANet and Triplet append their gates to `conv`.
    (r"^(features\.\d+)\.conv\.[34]\.(?=conv\.weight)", r"\1.eca."),
    (r"^(features\.\d+)\.conv\.[34]\.(?=ChannelGate|SpatialGate|cw\.|hc\.|hw\.)", r"\1.triplet."),
    (r"^features1\.(0\.(?=\d))?", "features.0."),
    (r"^features2\.(\d+)\.", lambda m: f"features.{int(m[1]) + 1}."),
    (r"^features3\.(0\.(?=\d))?", "features.18."),
    (r"^(features\.\d+)\.layer1\.", r"\1.conv.0."),
    (r"^(features\.(\d+))\.layer3\.([01])\.", lambda m: f"{m[1]}.conv.{int(m[3]) + 1 + (m[2] != '1')}."),
    (r"^(features\.\d+)\.(?:layersk|conv\.[01])\.(?=conv[35_]|bn[35_]|att_)", r"\1.sk."),
    (r"^(features\.(\d+))\.sk\.(conv|bn)3\.", lambda m: f"{m[1]}.conv.{int(m[2] != '1')}.{int(m[3] == 'bn')}."),
    (r"^features\.0\.(conv\.)?0\.(?=weight)", "conv_stem."),
    (r"^features\.0\.(conv\.)?1\.", "bn1."),
    (r"^features\.18\.(conv\.)?0\.", "conv_head."),
    (r"^features\.18\.(conv\.)?1\.", "bn2."),
    (r"^classifier\.1\.", "classifier."),
    (r"^(features\.1)\.conv\.(0\.[01]|[12])\.", lambda m: f"{m[1]}.{_SEPARABLE_LAYERS[m[2]]}."),
    (r"^(features\.\d+)\.conv\.([01]\.[01]|[23])\.", lambda m: f"{m[1]}.{_INVERTED_LAYERS[m[2]]}."),
    (r"^features\.([1-9]|1[0-7])\.(?=\D)", lambda m: f"blocks.{_MOBILE_BLOCKS[int(m[1]) - 1]}."),
)

_MNASNET_STEM = {"0": "conv_stem", "1": "bn1"} | {
    index: f"blocks.0.0.{name}" for index, name in zip("3467", _SEPARABLE_LAYERS.values(), strict=True)
}
_MNASNET_LAYERS = dict(zip("013467", _INVERTED_LAYERS.values(), strict=True))
_TORCHVISION_MNASNET_RULES = (
    # DCANet's connected variants split `layers` in three.
    (r"^layers([123])\.(\d+)\.", lambda m: f"layers.{int(m[2]) + (0, 8, 14)[int(m[1]) - 1]}."),
    (r"^layers\.([013467])\.(?=\w+$)", lambda m: f"{_MNASNET_STEM[m[1]]}."),
    (r"^layers\.(8|9|1[0-3])\.(?=\d)", lambda m: f"blocks.{int(m[1]) - 7}."),
    (_BLOCK_PREFIX + r"layers\.([013467])\.", lambda m: f"{m[1]}.{_MNASNET_LAYERS[m[2]]}."),
    (r"^layers\.14\.", "conv_head."),
    (r"^layers\.15\.", "bn2."),
)

# (source pattern after the residual block's name, replacement after "attention.")
_ATTENTION_RULES = (
    # timm, pytorchcv and the ECA authors
    (r"(?:se|cbam\.ch_gate\.mlp)\.(?P<kept>fc[12])\.", r"mlp.\g<kept>."),
    (r"se\.conv(?P<kept>[12])\.", r"mlp.fc\g<kept>."),
    (r"(?:se|eca)\.conv\.weight$", "conv.weight"),
    (r"cbam\.sp_gate\.conv\.", "spatial."),
    # the CBAM and DCANet authors
    (r"(?:se\.fc\.0|cbam\.ChannelGate\.mlp\.1)\.", "mlp.fc1."),
    (r"(?:se\.fc\.2|cbam\.ChannelGate\.mlp\.3)\.", "mlp.fc2."),
    (r"(?:se|ge|rgc|cbam\.ChannelGate)\.att_fc\.", "project."),
    (r"(?:[sg]e\.conv|cbam\.ChannelGate\.alpha)\.0\.", "mix."),
    (r"(?:[sg]e\.conv|cbam\.ChannelGate\.alpha)\.1\.", "norm."),
    (r"cbam\.SpatialGate\.spatial\.", "spatial."),
    (r"cbam\.SpatialGate\.p1$", "spatial_mix.alpha"),
    (r"cbam\.SpatialGate\.p2$", "spatial_mix.beta"),
    (r"cbam\.SpatialGate\.bnrelu\.0\.", "spatial_norm."),
    # DCANet's GC and SK
    (r"r?gc\.conv_mask\.", "mask."),
    (r"r?gc\.channel_add_conv\.", "transform."),
    (r"rgc\.weight$", "beta"),
    (r"(?:sk\.)?(?P<kept>conv|bn)(?:2g|5)\.", r"\g<kept>."),
    (r"(?:sk\.)?conv_(?P<kept>fc[12])\.", r"\g<kept>."),
    (r"(?:sk\.)?bn_fc1\.", "fc_norm."),
    *((rf"(?:sk\.)?att_fc_?{index + 1}\.", f"links.{index}.project.") for index in range(2)),
    *((rf"(?:sk\.)?att_conv{index + 1}\.0\.", f"links.{index}.mix.") for index in range(2)),
    *((rf"(?:sk\.)?att_conv{index + 1}\.1\.", f"links.{index}.norm.") for index in range(2)),
    # the Triplet authors' checkpoints, and their newer module
    (r"\w+\.(?:ChannelGateH\.spatial|cw\.conv)\.", "branches.cw."),
    (r"\w+\.(?:ChannelGateW\.spatial|hc\.conv)\.", "branches.hc."),
    (r"\w+\.(?:SpatialGate\.spatial|hw\.conv)\.", "branches.hw."),
)

# DCANet's reference code creates connection parameters for the first block, which never uses them.
_CONNECTION_KEYS = re.compile(r"\.attention\.((project|mix|norm|spatial_mix|spatial_norm|links)\.|beta$)")
# Linear layers and LayerNorms of the zoo, which other code applies to feature maps of 1×1 pixels.
_POOLED_LAYERS = re.compile(r"\.attention\.(mlp|transform|fc[12])\.")


def is_pytorchcv_layout(state_dict: Weights) -> bool:
    """Return whether `state_dict` has pytorchcv's key names."""
    return any("features.init_block." in key for key in state_dict)


def is_mnasnet_layout(state_dict: Weights) -> bool:
    """Return whether `state_dict` has the key names of torchvision's or DCANet's MnasNet."""
    return any(re.search(r"(^|\.)layers(\.8|2\.0)\.0\.layers\.0\.weight$", key) for key in state_dict)


def get_block_name(key: str) -> str | None:
    """Return the name of the residual block that has the zoo's `key`, or None for a key of the stem or the head."""
    return match[1] if (match := re.match(_BLOCK_PREFIX, key)) else None


def get_wrapper_prefix(key: str) -> str:
    """Return the part of `key`, such as `module.`, that wrappers of the network added."""
    return key.removesuffix(re.sub(_WRAPPER_PREFIXES, "", key))


def map_backbone_key(key: str) -> str:
    """Strip wrapper prefixes such as `module.` from `key`, and map its backbone part to timm's naming."""
    key = key.removeprefix(get_wrapper_prefix(key))
    for pattern, replacement in (*_PYTORCHCV_RULES, *_TORCHVISION_MOBILENET_RULES, *_TORCHVISION_MNASNET_RULES):
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key


def _remap_entry(key: str, value: Tensor) -> Weights:
    """Map one entry to one or two entries. The zoo's own attention keys are unchanged."""
    key = backbone_key = map_backbone_key(key)
    for pattern, replacement in _ATTENTION_RULES:
        key = re.sub(_BLOCK_PREFIX + pattern, r"\1.attention." + replacement, key)
    if key == backbone_key:
        return {key: value}
    if key.endswith(".mix.weight") and value.numel() == 2:
        alpha, beta = value.reshape(2, 1)
        return {key.replace("weight", "alpha"): alpha, key.replace("weight", "beta"): beta}
    is_pooled = _POOLED_LAYERS.search(key) or ".rgc.att_fc." in backbone_key
    return {key: value.flatten(value.ndim - 3) if is_pooled and value.ndim in (3, 4) else value}


def is_backbone_entry(key: str, value: Tensor) -> bool:
    """Return whether the third-party entry belongs to the backbone or the head, and not to an attention module."""
    return any(".attention." not in mapped_key for mapped_key in _remap_entry(key, value))


def _pad_eca_kernels(weights: Weights) -> Weights:
    """Return the ECA kernels of `weights`, zero-padded to one size. The authors chose a size for each stage."""
    kernels = {
        key: value for key, value in weights.items() if key.endswith(".attention.conv.weight") and value.ndim == 3
    }
    size = max((kernel.shape[2] for kernel in kernels.values()), default=0)
    # An even kernel cannot be centered, so it is left to fail the shape check.
    return {key: F.pad(k, ((size - k.shape[2]) // 2,) * 2) for key, k in kernels.items() if k.shape[2] % 2}


def _pad_hidden_units(weights: Weights) -> Weights:
    """Return the channel MLPs of `weights`, with zero units appended so that all have the smallest reduction.

    DCANet's `r8` MnasNets have a reduction of 8 in the first block of each stage, and of 16 in the others.
    """
    shapes = {key: value.shape for key, value in weights.items() if key.endswith(".mlp.fc1.weight") and value.ndim == 2}
    reduction = min((channels // hidden for hidden, channels in shapes.values() if 0 < hidden <= channels), default=1)
    padded = {}
    for key, (hidden, channels) in shapes.items():
        prefix, count = key.removesuffix("fc1.weight"), max(channels // reduction - hidden, 0)
        for name, padding in (("fc1.weight", (0, 0, 0, count)), ("fc1.bias", (0, count)), ("fc2.weight", (0, count))):
            if prefix + name in weights:
                padded[prefix + name] = F.pad(weights[prefix + name], padding)
    return padded


def _drop_unused_connection(weights: Weights, state_dict: Weights) -> Weights:
    """Return `weights` without the connection parameters that DCANet's code gives to its first attention module."""
    if any(".attention." in key for key in state_dict):
        return weights
    first_block = min((str(get_block_name(key)) for key in weights if ".attention." in key), default=None)
    return {k: v for k, v in weights.items() if not (_CONNECTION_KEYS.search(k) and get_block_name(k) == first_block)}


def _build_zero_biases(weights: Weights) -> Weights:
    """Return a zero bias for each layer of the channel MLPs in `weights`, or nothing if any of them has a bias."""
    layers = {key: value for key, value in weights.items() if ".attention.mlp." in key}
    if any(key.endswith(".bias") for key in layers):
        return {}
    return {key.removesuffix("weight") + "bias": torch.zeros(value.shape[:1]) for key, value in layers.items()}


def remap_state_dict(state_dict: Weights) -> Weights:
    """Return `state_dict` under the zoo's keys. Unrecognized keys pass through unchanged."""
    weights: Weights = {}
    for source_key, source_value in state_dict.items():
        for key, value in _remap_entry(source_key, source_value).items():
            # A file with two networks has colliding keys. Keep the duplicate, so that validation reports it.
            weights[f"{source_key} (duplicate of {key})" if key in weights else key] = value
    weights = _drop_unused_connection(weights, state_dict)
    # Files from before PyTorch 0.4.1 lack these counters.
    for key in [key for key in weights if key.endswith(".running_mean")]:
        weights.setdefault(key.replace("running_mean", "num_batches_tracked"), torch.tensor(0))
    if any(".eca." in map_backbone_key(key) for key in state_dict):
        weights |= _pad_eca_kernels(weights)
    if is_mnasnet_layout(state_dict):
        weights |= _pad_hidden_units(weights)
    return weights | _build_zero_biases(weights)
