"""The weights of a graft, verified against the logits of its parent."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zoo.attention import BLOCKS
from zoo.attention.registered import get_block_module
from zoo.networks.architectures import Architecture, get_architecture
from zoo.networks.graft import graft_weights
from zoo.utils.errors import ZooError
from zoo.weights.state_dict import Weights, assign_weights, split_added_weights

_PARENT_OPTIONS = ("output_stride", "small_stem", "stride_on_conv1")
_ATTENTION_OPTIONS = ("attention_args", "attention_stages")
_TOLERANCE = 1e-3
"""The largest accepted difference between the logits, relative to the largest logit. Rounding is far below it."""


def build_graft_weights(parent_weights: Weights, name: str, options: dict[str, Any]) -> Weights:
    """Add neutral attention to a parent's weights, and verify that the logits are unchanged.

    Args:
        parent_weights: The state dict of the parent network.
        name: The name of the architecture with attention.
        options: Its network options. Those that do not affect its structure are ignored.

    Returns:
        A state dict for the architecture, with the stem and the head of `parent_weights`.

    Raises:
        ZooError: The weights are not those of the parent, or the graft fails or computes other logits.
    """
    architecture = get_architecture(name)
    stem, head = (parent_weights.get(f"{layer}.weight") for layer in (architecture.stem, architecture.family.head))
    parent_options = {key: options[key] for key in _PARENT_OPTIONS if key in options}
    parent_options["in_chans"] = 3 if stem is None else stem.shape[1]
    parent_options["num_classes"] = 0 if head is None else len(head)
    attention_options = {key: options[key] for key in _ATTENTION_OPTIONS if key in options}
    size = _select_image_size(architecture, options)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        images = torch.randn(1, parent_options["in_chans"], size, size, generator=torch.Generator().manual_seed(0))
        parent = replace(architecture, block=None).build_on_meta(**parent_options)
        expected = _compute_logits(parent, parent_weights, images)
        net = architecture.build_on_meta(**parent_options | attention_options)
        try:
            weights = graft_weights(
                parent_weights, net, BLOCKS[str(architecture.block)], options.get("attention_args") or {}
            )
            actual = _compute_logits(net, weights, images)
        except ZooError:
            raise
        except Exception as error:
            raise ZooError(f"{name} raised {error!r} for images of shape {tuple(images.shape)}.") from error
    difference = (actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30)
    if expected.isfinite().all() and not difference <= _TOLERANCE:
        raise ZooError(
            f"{name} cannot be grafted: its logits differ from those of {architecture.parent} by {difference:.1e} of "
            "the largest. The block must return finite values, and `neutral_scale` times its input if it is an "
            "`Attention` with neutral gates. To train it from scratch, pass pretrained=False."
        )
    return weights


def _select_image_size(architecture: Architecture, options: dict[str, Any]) -> int:
    """Return 64, except for a user's block: that may need the feature map sizes of the parent's own input size."""
    if options.get("small_stem") or not get_block_module(architecture.block):
        return 64
    return min(architecture.family.get_parent_cfg(architecture.parent).input_size[-1], 224)


@torch.no_grad()
def _compute_logits(meta_net: torch.nn.Module, weights: Weights, images: Tensor) -> Tensor:
    assign_weights(meta_net, split_added_weights(weights)[0])
    return meta_net.eval()(images.float())
