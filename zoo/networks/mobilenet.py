"""The inverted-residual family (MobileNet, EfficientNet). Most attention goes after each block's projection."""

from typing import Any, ClassVar

from timm.models import EfficientNet, MobileNetV3
from torch import Tensor, nn

from zoo.attention import State
from zoo.attention.base import Position
from zoo.networks.base import AttentionBlockMixin, Family, GradCheckpointingMixin, Site
from zoo.utils.private_api import import_efficientnet_blocks

_blocks = import_efficientnet_blocks()
_SE_INPUT_LAYERS = ("se.conv_reduce", "se.conv_attn", "se.mlp_scale.fc1")
"""The layers that read the input of a block's built-in `se`, which is timm's `SqueezeExcite` or `GlobalContext`."""


def _define_sites(conv: str, norm: str, projection: str) -> dict[Position, Site | None]:
    """Return the sites of a block from the names of its spatial `conv`, that layer's `norm`, and its `projection`."""
    return {
        "conv": Site(conv, norm),
        "activation": Site(norm, norm, (*_SE_INPUT_LAYERS, projection), conv),
        "projection": Site("se", norm, (projection,)),
    }


class _ProjectionBlockMixin(AttentionBlockMixin):
    """A block that ends in a projection. `attention_args` match the DCANet authors' code, so their weights load."""

    has_skip: bool
    attention_args: ClassVar[dict[str, Any]] = {"reduction": 8, "min_hidden": 1, "link_bias": False, "mobile": True}

    @classmethod
    def is_norm_last(cls, block: nn.Module) -> bool:
        return isinstance(getattr(getattr(block, cls.last_norm), "act", None), nn.Identity)  # EvoNorm has none.

    def forward_residual(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self.add_gated_branch(x if self.has_skip else None, *self.forward_branch(x, state))


class AttentionSeparable(_ProjectionBlockMixin, _blocks.DepthwiseSeparableConv):  # type: ignore[name-defined]
    """timm's `DepthwiseSeparableConv` with attention."""

    branch_layers = ("conv_s2d", "bn_s2d", "conv_dw", "bn1", "aa", "se", "conv_pw", "bn2")
    last_norm = "bn2"
    # The authors of Coordinate Attention omit it from blocks without expansion.
    inner_sites = _define_sites("conv_dw", "bn1", "conv_pw") | {"projection": None}


class AttentionInverted(_ProjectionBlockMixin, _blocks.InvertedResidual):  # type: ignore[name-defined]
    """timm's `InvertedResidual` with attention."""

    branch_layers = (*("conv_s2d", "bn_s2d", "conv_pw", "bn1"), *("conv_dw", "bn2", "aa", "se"), *("conv_pwl", "bn3"))
    last_norm = "bn3"
    inner_sites = _define_sites("conv_dw", "bn2", "conv_pwl")


class AttentionFused(_ProjectionBlockMixin, _blocks.EdgeResidual):  # type: ignore[name-defined]
    """timm's `EdgeResidual` with attention."""

    branch_layers = ("conv_exp", "bn1", "aa", "se", "conv_pwl", "bn2")
    last_norm = "bn2"
    inner_sites = _define_sites("conv_exp", "bn1", "conv_pwl")


class AttentionEfficientNet(GradCheckpointingMixin, EfficientNet):
    """timm's `EfficientNet` with attention."""


class AttentionMobileNetV3(GradCheckpointingMixin, MobileNetV3):
    """timm's `MobileNetV3` with attention."""


class MobileNetFamily(Family):
    """The networks of timm's `efficientnet` and `mobilenetv3` modules."""

    name, modules, head = "inverted-residual", ("efficientnet", "mobilenetv3"), "classifier"
    attention_classes: ClassVar[dict[type, type]] = {
        EfficientNet: AttentionEfficientNet,
        MobileNetV3: AttentionMobileNetV3,
        _blocks.DepthwiseSeparableConv: AttentionSeparable,
        _blocks.InvertedResidual: AttentionInverted,
        _blocks.EdgeResidual: AttentionFused,
    }
    skipped_blocks = (_blocks.ConvBnAct,)

    def build_parent(self, parent: str, **options: Any) -> Any:
        if options.pop("zero_init_last", False):
            raise ValueError("zero_init_last=True is supported only by the ResNet family.")
        return super().build_parent(parent, **options)

    def get_stage_names(self, net: Any) -> list[str]:
        return [f"blocks.{index}" for index in range(len(net.blocks))]

    def shrink_stem(self, net: Any) -> int:
        net.conv_stem.stride = (1, 1)
        return 2
