"""The CIFAR ResNets (He et al., CVPR 2016, section 4.2), which timm lacks, with projection shortcuts."""

from functools import cached_property
from typing import Any, ClassVar

from timm.models import PretrainedCfg
from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn

from zoo.networks.base import GradCheckpointingMixin
from zoo.networks.resnet import AttentionBasicBlock, ResNetFamily

_BLOCKS_PER_STAGE = {"resnet20": 3, "resnet56": 9}
_STEM_STRIDE_REMOVED = 4


class CifarResNet(ResNet):
    """timm's `ResNet` with a 3×3 stem of stride 1, and three stages of 16, 32 and 64 channels.

    Args:
        block_count: The number of basic blocks in each stage.
        **options: Arguments of timm's `ResNet`.
    """

    conv1: Any
    maxpool: Any
    feature_info: Any

    def __init__(self, block_count: int, **options: Any) -> None:
        # Only a deep stem can be narrower than 64 channels. One convolution then replaces it.
        arguments: Any = {"channels": (16, 32, 64), "stem_type": "deep", "stem_width": 8} | options
        super().__init__(BasicBlock, (block_count,) * 3, **arguments)  # type: ignore[arg-type]
        factory_kwargs: Any = {"device": self.bn1.weight.device, "dtype": self.bn1.weight.dtype}
        self.conv1 = nn.Conv2d(self.in_chans, 16, 3, padding=1, bias=False, **factory_kwargs)
        nn.init.kaiming_normal_(self.conv1.weight, mode="fan_out", nonlinearity="relu")
        self.maxpool, self.layer4 = nn.Identity(), nn.Sequential()
        for stage in self.feature_info:
            stage["reduction"] = max(stage["reduction"] // _STEM_STRIDE_REMOVED, 1)

    def forward_intermediates(self, x: Tensor, indices: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Call timm's method, with `indices` relative to this network's four feature maps instead of timm's five."""
        return super().forward_intermediates(x, self._resolve_indices(indices), *args, **kwargs)

    def prune_intermediate_layers(self, indices: Any = 1, *args: Any, **kwargs: Any) -> list[int]:
        """Call timm's method, with `indices` as in `forward_intermediates`."""
        return super().prune_intermediate_layers(self._resolve_indices(indices), *args, **kwargs)

    def _resolve_indices(self, indices: int | list[int] | None) -> list[int]:
        """Return non-negative indices for `indices`: None for all, a count of last feature maps, or a list."""
        available = range(len(self.feature_info))
        if indices is None:
            return list(available)
        return [available[index] for index in (range(-indices, 0) if isinstance(indices, int) else indices)]


class AttentionCifarResNet(GradCheckpointingMixin, CifarResNet):
    """`CifarResNet` with attention."""


class CifarResNetFamily(ResNetFamily):
    """`resnet20` and `resnet56`, for images of about 32 px."""

    name = "cifar-resnet"
    attention_classes: ClassVar[dict[type, type]] = {CifarResNet: AttentionCifarResNet, BasicBlock: AttentionBasicBlock}

    @cached_property
    def parents(self) -> dict[str, str]:
        return {name: name for name in _BLOCKS_PER_STAGE}

    def get_parent_cfg(self, parent: str) -> PretrainedCfg:
        """Return a config for CIFAR-100, with the mean and standard deviation of its training images."""
        return PretrainedCfg(
            input_size=(3, 32, 32),
            pool_size=(8, 8),
            crop_pct=1.0,
            crop_mode="squash",
            mean=(0.5071, 0.4865, 0.4409),
            std=(0.2673, 0.2564, 0.2762),
            num_classes=100,
            first_conv="conv1",
            classifier=self.head,
        )

    def build_parent(self, parent: str, **options: Any) -> Any:
        options = {name: value for name, value in options.items() if value is not None}  # As `timm.create_model` does.
        return CifarResNet(_BLOCKS_PER_STAGE[parent], **{"num_classes": 100} | options)

    def shrink_stem(self, net: Any) -> int:
        return 1
