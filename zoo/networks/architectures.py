"""The architecture registry: every combination of an attention block and a parent network, and lookup by name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import Tensor, nn

from zoo.attention import BLOCKS, Attention
from zoo.networks.base import Family, build_attention_modules, iter_converted_blocks
from zoo.networks.cifar import CifarResNetFamily
from zoo.networks.generic import GenericFamily, find_generic_family
from zoo.networks.mobilenet import MobileNetFamily
from zoo.networks.resnet import ResNetFamily
from zoo.networks.stages import normalize_stage_option, select_stages
from zoo.utils.errors import ZooError, format_suggestion

FAMILIES: tuple[Family, ...] = (ResNetFamily(), MobileNetFamily(), CifarResNetFamily())


@dataclass(frozen=True)
class Architecture:
    """A parent network with an optional attention block.

    Attributes:
        family: The parent's backbone family.
        parent: A key of `family.parents`, such as "resnet18".
        block: A key of `BLOCKS`, or None for the parent alone.
    """

    family: Family
    parent: str
    block: str | None = None

    @property
    def name(self) -> str:
        """`{block}_{parent}`, or `parent` if there is no block."""
        return f"{self.block}_{self.parent}" if self.block else self.parent

    @property
    def stem(self) -> str:
        """The submodule name of the first convolution."""
        return self.stems[0]

    @property
    def stems(self) -> tuple[str, ...]:
        """The submodule names of all layers that read the image."""
        cfg: Any = self.family.get_parent_cfg(self.parent)
        return self.family.stems if isinstance(self.family, GenericFamily) else (cfg.first_conv,)

    @property
    def heads(self) -> tuple[str, ...]:
        """The submodule names of all layers that output one value per class."""
        return self.family.heads if isinstance(self.family, GenericFamily) else (self.family.head,)

    @property
    def is_generic(self) -> bool:
        """Whether this is a timm network outside `FAMILIES`, which takes no attention."""
        return isinstance(self.family, GenericFamily)

    def get_size_arguments(self, shape: tuple[int, int]) -> dict[str, Any]:
        """Return the arguments of `build` for inputs whose height and width are `shape`."""
        return self.family.get_size_arguments(shape) if isinstance(self.family, GenericFamily) else {}

    def accepts_shape(self, shape: tuple[int, int], built_shape: tuple[int, int] | None = None) -> bool:
        """Return whether the network that is built for `built_shape`, by default `shape`, runs on inputs of `shape`."""
        if not isinstance(self.family, GenericFamily):
            return True
        return self.family.accepts_shape(shape) and (built_shape in (None, shape) or not self.family.has_fixed_size)

    def build(self, small_stem: bool = False, **options: Any) -> nn.Module:
        """Build the network with random weights.

        Args:
            small_stem: Whether to remove the stem's downsampling, for images of about 32 px.
            **options: Arguments for `timm.create_model`, `attention_args` for the attention block, and
                `attention_stages`, the numbers of the stages that get it, counted from 1.

        Returns:
            The network.

        Raises:
            ZooError: If the parent's blocks do not support attention, or `attention_stages` is invalid.
        """
        options = normalize_stage_option(options)
        stages = options.pop("attention_stages", None)
        if stages and not self.block:
            raise ZooError(f"attention_stages is {stages}, but {self.name} has no attention block. Omit it.")
        if self.is_generic and "attention_args" in options:
            raise ZooError(f"attention_args is set, but {self.name} has no attention block. Omit it.")
        attention_args = (options.pop("attention_args", None) if self.block else None) or {}
        net = self.family.build_parent(self.parent, **options)
        if small_stem:
            factor = self.family.shrink_stem(net)
            for stage in net.feature_info:
                stage["reduction"] = max(stage["reduction"] // factor, 1)
        if self.block:
            self._add_attention(net, BLOCKS[self.block], attention_args, stages)
        return net

    def _add_attention(
        self, net: nn.Module, block: type[Attention], arguments: dict[str, Any], stages: list[int] | None
    ) -> None:
        self.family.convert_blocks(net, self.parent)
        stage_names = self.family.get_stage_names(net)
        if stages:
            select_stages(net, stage_names, stages, self.name)
        modules = build_attention_modules(net, block, arguments)
        used_stages = {name.rpartition(".")[0] for name in modules}
        if empty_stages := [stage for stage in stages or () if stage_names[stage - 1] not in used_stages]:
            raise ZooError(
                f"Stages {empty_stages} of {self.name} take no {self.block}. Omit them from attention_stages."
            )
        for name, backbone_block in list(iter_converted_blocks(net)):
            backbone_block.site = backbone_block.get_site(block.position) if name in modules else None
            if name in modules:
                backbone_block.attention = modules[name].to(get_first_parameter(net))

    def build_on_meta(self, **options: Any) -> nn.Module:
        """Call `build(**options)` on the meta device, which allocates no storage and consumes no random numbers."""
        with torch.device("meta"):
            return self.build(**options)


def iter_architectures() -> Iterator[Architecture]:
    """Yield every parent network, first without attention and then with each block."""
    for block in (None, *BLOCKS):
        yield from (Architecture(family, parent, block) for family in FAMILIES for parent in family.parents)


def find_architecture(name: str) -> Architecture | None:
    """Return the architecture of `FAMILIES` called `name`, or None if there is none."""
    for block, parent in _iter_name_splits(name):
        for family in FAMILIES:
            if parent in family.parents:
                return Architecture(family, parent, block)
    return None


def find_any_architecture(name: str) -> Architecture | None:
    """Return the architecture called `name`, of `FAMILIES` or else of timm's registry, or None if there is none."""
    if architecture := find_architecture(name):
        return architecture
    return Architecture(family, name) if (family := find_generic_family(name)) else None


def _iter_name_splits(name: str) -> Iterator[tuple[str | None, str]]:
    """Yield each possible (block, parent) split of the architecture name `name`."""
    yield None, name
    yield from ((block, name.removeprefix(f"{block}_")) for block in BLOCKS if name.startswith(f"{block}_"))


def check_family_supported(name: str) -> None:
    """Raise `ZooError` if `name` refers to a timm network outside `FAMILIES`."""
    for _, parent in _iter_name_splits(name):
        if timm.is_model(parent) and not find_architecture(parent):
            family_names = ", ".join(family.name for family in FAMILIES)
            raise ZooError(f"timm's {parent} is not in a backbone family that supports attention: {family_names}.")


def get_architecture(name: str) -> Architecture:
    """Return the architecture called `name`. Raise `ZooError` if there is none."""
    if (architecture := find_any_architecture(name)) is None:
        check_family_supported(name)
        hint = format_suggestion(name, (architecture.name for architecture in iter_architectures()))
        raise ZooError(f"There is no architecture named {name!r}.{hint}")
    return architecture


def get_first_parameter(net: nn.Module) -> Tensor:
    """Return the first parameter of `net`, as a reference for its device and dtype."""
    return next(net.parameters())


def get_stage_strides(net: Any) -> dict[str, int]:
    """Return the total stride of each stage of `net` after the stem, by submodule name."""
    return {stage["module"]: stage["reduction"] for stage in net.feature_info[1:]}
