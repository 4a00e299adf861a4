"""`zoo.fpn_backbone`: a feature pyramid backbone for torchvision's object detectors."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Self

from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock, FeaturePyramidNetwork, LastLevelMaxPool

from zoo.classifier.freezing import iter_module_roles
from zoo.classifier.model import Classifier, load
from zoo.networks.architectures import get_architecture, get_first_parameter, get_stage_strides
from zoo.networks.base import FeatureExtractor
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike
from zoo.utils.private_api import BatchNorm


class PyramidBackbone(nn.Module):
    """A backbone with a feature pyramid network (FPN). It returns feature maps under the keys "0", "1" and so on.

    Attributes:
        body: The network, which returns one feature map for each selected stage.
        fpn: torchvision's `FeaturePyramidNetwork`.
        out_channels: The channel count of every output feature map.
        image_mean: The normalization mean to pass to the detector.
        image_std: The normalization standard deviation to pass to the detector.
        freeze_norm_stats: Whether the BatchNorm layers of `body` stay in eval mode. True for pretrained weights.
    """

    def __init__(
        self, model: Classifier, layers: Sequence[int], out_channels: int, extra_blocks: ExtraFPNBlock
    ) -> None:
        super().__init__()
        self.body: Any = FeatureExtractor(model.net, out_indices=tuple(layers))
        self.fpn = FeaturePyramidNetwork(self.body.feature_info.channels(), out_channels, extra_blocks)
        self.fpn.to(get_first_parameter(model.net))
        self.out_channels = out_channels
        self.image_mean, self.image_std = list(model.transform.mean), list(model.transform.std)
        self.freeze_norm_stats = model.spec.provenance == "pretrained"

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn({str(level): x for level, x in enumerate(self.body(images))})

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`, leaving BatchNorm in eval mode if `freeze_norm_stats` is true, and return self.

        The gates' BatchNorm layers are not replaced by frozen ones, because their affine parameters must still train.
        """
        super().train(mode)
        for module in self.body.modules() if self.freeze_norm_stats else ():
            if isinstance(module, BatchNorm):
                module.eval()
        return self


def fpn_backbone(
    model: PathLike | Classifier,
    pretrained: bool = True,
    trainable_layers: int = 3,
    returned_layers: Sequence[int] | None = None,
    extra_blocks: ExtraFPNBlock | None = None,
    out_channels: int = 256,
) -> PyramidBackbone:
    """Build a backbone with a feature pyramid network, for torchvision's detectors.

    Args:
        model: Any name or path that `zoo.load` accepts, or a classifier, which is copied.
        pretrained: Whether to load pretrained weights. With random weights, nothing is frozen.
        trainable_layers: The number of trainable stages, counted from the last. One more than the
            stage count, usually 5, includes the stem.
        returned_layers: The stages that feed the pyramid, from 1 (stride 4) to 4 (stride 32). By default, all.
        extra_blocks: The module that adds coarser feature maps. The default adds one by max pooling.
        out_channels: The channel count of every output feature map.

    Returns:
        The backbone, in training mode.

    Raises:
        ZooError: If `trainable_layers` or `returned_layers` is out of range, or `model` cannot be loaded or is
            not of a family that supports attention.
    """
    classifier = model.copy() if isinstance(model, Classifier) else load(model, pretrained)
    if get_architecture(name := classifier.spec.architecture).is_generic:
        raise ZooError(
            f"fpn_backbone needs the stages of a ResNet or a MobileNet, and timm's {name} is neither. "
            "For its feature maps, use timm.create_model with features_only=True."
        )
    stages = range(1, len(get_stage_strides(classifier.net)) + 1)
    returned_layers = stages if returned_layers is None else returned_layers
    if not 0 <= trainable_layers <= len(stages) + 1 or not set(stages) >= set(returned_layers) > set():
        raise ZooError(
            f"{trainable_layers=} must be 0 to {len(stages) + 1}, and {returned_layers=} a non-empty subset of 1 to "
            f"{len(stages)}."
        )
    if classifier.spec.provenance == "pretrained":
        _freeze_backbone(classifier, trainable_layers)
    extra_blocks = extra_blocks or LastLevelMaxPool()
    return PyramidBackbone(classifier, sorted(returned_layers), out_channels, extra_blocks).train()


def _freeze_backbone(model: Classifier, trainable_layers: int) -> None:
    """Freeze the backbone's BatchNorm layers, and all parameters before the last `trainable_layers` stages."""
    net = model.net
    names = {module: name for name, module in net.named_modules()}
    for role, module in list(iter_module_roles(model)):
        if role == "backbone" and isinstance(module, BatchNorm):
            net.set_submodule(names[module], freeze_batch_norm_2d(module))
    if trainable_layers < len(net.feature_info):
        *_, last_frozen = net.get_submodule(net.feature_info[-1 - trainable_layers]["module"]).modules()
        for module in (*takewhile(lambda module: module is not last_frozen, net.modules()), last_frozen):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
