"""The ResNet family: timm's `ResNet` with attention on each residual branch. Backbone keys keep timm's names."""

import re
from functools import cached_property
from typing import Any, ClassVar

from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from zoo.attention import State
from zoo.attention.base import Position
from zoo.networks.base import AttentionBlockMixin, Family, GradCheckpointingMixin, Site
from zoo.networks.fusion import apply_layers

_BACKBONE_NAME_RULES = ((r"(?:se|eca)(res(?!.*pruned).*|net154)", r"\1"), (r"resnetrs", "resnet_rs"))
"""(pattern, replacement) pairs that map a timm network with built-in attention to the name of its plain backbone."""


class _ResidualBlockMixin(AttentionBlockMixin):
    downsample: nn.Module | None
    activation: ClassVar[str]
    norm_consumers = ("se.fc1.weight", "se.conv.weight")

    def forward_residual(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        shortcut = x if self.downsample is None else apply_layers(self.get_fusing_backend(x), [self.downsample], x)
        return self.add_gated_branch(shortcut, *self.forward_branch(x, state), getattr(self, self.activation))


class AttentionBasicBlock(_ResidualBlockMixin, BasicBlock):  # type: ignore[misc]
    """timm's `BasicBlock` with attention."""

    branch_layers = ("conv1", "bn1", "drop_block", "act1", "aa", "conv2", "bn2", "se")
    last_norm, activation = "bn2", "act2"
    inner_sites: ClassVar[dict[Position, Site | None]] = {
        "conv": Site("conv2", "bn2"),
        "activation": Site("act1", "bn1", consumers=("conv2",), conv="conv1"),
    }


class AttentionBottleneck(_ResidualBlockMixin, Bottleneck):  # type: ignore[misc]
    """timm's `Bottleneck` with attention."""

    branch_layers = (*("conv1", "bn1", "act1"), *("conv2", "bn2", "drop_block", "act2", "aa"), *("conv3", "bn3", "se"))
    last_norm, activation = "bn3", "act3"
    inner_sites: ClassVar[dict[Position, Site | None]] = {
        "conv": Site("conv2", "bn2"),
        "activation": Site("act2", "bn2", consumers=("conv3",), conv="conv2"),
    }


class AttentionResNet(GradCheckpointingMixin, ResNet):
    """timm's `ResNet` with attention."""


def get_backbone_name(name: str) -> str:
    """Return the parent name of the timm network `name` without built-in attention: "seresnet50" gives "resnet50"."""
    for pattern, replacement in _BACKBONE_NAME_RULES:
        name = re.sub(f"^{pattern}", replacement, name)
    return name


def _move_strides_to_conv1(net: nn.Module) -> None:
    """Downsample in the first 1×1 convolution of each bottleneck of `net`, as the original ResNet does."""
    blocks = [module for module in net.modules() if isinstance(module, Bottleneck)]
    if not blocks or not all(isinstance(block.aa, nn.Identity) for block in blocks):
        raise ValueError("stride_on_conv1=True requires bottleneck blocks without anti-aliasing.")
    for block in blocks:
        block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride


class ResNetFamily(Family):
    """The networks of timm's `resnet` module, including ResNeXt and Wide ResNet."""

    name, modules, head = "resnet", ("resnet",), "fc"
    attention_classes: ClassVar[dict[type, type]] = {
        ResNet: AttentionResNet,
        BasicBlock: AttentionBasicBlock,
        Bottleneck: AttentionBottleneck,
    }

    @cached_property
    def parents(self) -> dict[str, str]:
        """The family's timm networks, plus the backbones that timm defines only with built-in attention."""
        timm_parents = super().parents
        return {get_backbone_name(name): name for name in timm_parents} | timm_parents

    def build_parent(self, parent: str, **options: Any) -> Any:
        defaults: Any = {} if self.parents[parent] == parent else {"block_args": {}}
        stride_on_conv1 = options.pop("stride_on_conv1", False)
        net = super().build_parent(parent, **defaults | options)
        if stride_on_conv1:
            _move_strides_to_conv1(net)
        return net

    def get_stage_names(self, net: Any) -> list[str]:
        return [stage["module"] for stage in net.feature_info[1:]]

    def shrink_stem(self, net: Any) -> int:
        if isinstance(stem := net.conv1, nn.Conv2d):
            factory_kwargs: Any = {"device": stem.weight.device, "dtype": stem.weight.dtype}
            net.conv1 = nn.Conv2d(stem.in_channels, stem.out_channels, 3, 1, 1, bias=False, **factory_kwargs)
            nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
        else:
            stem[0].stride = (1, 1)
        net.maxpool = nn.Identity()
        return 4
