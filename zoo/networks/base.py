"""Base classes for backbone families, and the mixins that add attention to timm's blocks and networks."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import timm
import torch
from timm.layers import DropPath
from timm.models import FeatureListNet, PretrainedCfg
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zoo.attention import Attention, Link, State, ops, state_of, with_state
from zoo.attention.base import Position
from zoo.attention.ops import OpsBackend
from zoo.attention.ops.normalized_map import NormalizedMap
from zoo.attention.ops.reference import Axes
from zoo.attention.sk import SK
from zoo.attention.state import Stage, StatefulModule
from zoo.networks.fusion import apply_layers, defer_norm, is_unmodified
from zoo.utils.errors import ZooError
from zoo.utils.private_api import BatchNorm, has_hooks


class Family(ABC):
    """A group of timm networks that share a block structure, and the rules for adding attention to them.

    Attributes:
        name: The family's name in messages and model cards.
        modules: The timm modules that define the family's networks.
        head: The attribute name of the final Linear layer.
        attention_classes: Maps each timm network class and block class to its subclass with attention.
        skipped_blocks: Block classes that get no attention. They may occur only before the first block with attention
            or after the last.
    """

    name: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    head: ClassVar[str]
    attention_classes: ClassVar[dict[type, type]]
    skipped_blocks: ClassVar[tuple[type, ...]] = ()

    @cached_property
    def parents(self) -> dict[str, str]:
        """Maps the name of each parent network to the timm architecture that it is built from."""
        return {name: name for name in timm.list_models(module=list(self.modules))}

    def get_parent_cfg(self, parent: str) -> PretrainedCfg:
        """Return timm's default config for `parent`, which has its preprocessing and its stem's name."""
        return timm.get_pretrained_cfg(self.parents[parent]) or PretrainedCfg()

    def build_parent(self, parent: str, **options: Any) -> Any:
        """Build the randomly initialized network `parent`, passing `options` to `timm.create_model`."""
        return timm.create_model(self.parents[parent], **options)

    @abstractmethod
    def get_stage_names(self, net: Any) -> list[str]:
        """Return the submodule names of the containers of blocks in `net`."""

    @abstractmethod
    def shrink_stem(self, net: Any) -> int:
        """Remove the downsampling from the stem of `net` in place, and return the factor removed."""

    def convert_blocks(self, net: Any, parent: str) -> None:
        """Change the classes of a network and its blocks, in place, to those in `attention_classes`.

        Args:
            net: A network from `build_parent`. The caller then assigns each block's `attention`.
            parent: The network's name, for the error message.

        Raises:
            ZooError: If a block's class is not in `attention_classes`, or its branch does not end in a norm layer.
        """
        for path in self.get_stage_names(net):
            for block in (blocks := net.get_submodule(path)):
                if isinstance(block, self.skipped_blocks):
                    continue
                block_class: Any = self.attention_classes.get(type(block))
                if block_class is None or not block_class.is_norm_last(block):
                    raise ZooError(
                        f"{parent} does not support attention: its {type(block).__name__} blocks lack the residual "
                        f"branch structure of the {self.name} family."
                    )
                block.__class__ = block_class
            net.set_submodule(path, Stage(*blocks))
        net.__class__ = self.attention_classes[type(net)]


def iter_conv_norm_pairs(net: nn.Module, through_attention: bool = False) -> Iterator[tuple[Any, Any]]:
    """Yield each convolution in `net` that a BatchNorm follows, with that norm. Attention modules are skipped.

    A pair with attention between its layers cannot be folded, and is omitted unless `through_attention` is true.
    """
    layers = (layer for name, layer in net.named_modules() if ".attention" not in name)
    blocks = () if through_attention else iter_attention_blocks(net)
    attention_inputs = {getattr(block, block.site.after) for _, block in blocks if block.site and block.site.after}
    for conv, norm in pairwise(layers):
        is_pair = isinstance(conv, nn.Conv2d) and isinstance(norm, BatchNorm) and conv.out_channels == norm.num_features
        if is_pair and conv not in attention_inputs:
            yield conv, norm


class Site(NamedTuple):
    """The layers around an attention module inside a residual branch, by attribute name.

    Attributes:
        after: The layer whose output the attention module takes. Empty for the end of the branch.
        norm: A norm layer with that output's channel count.
        consumers: The linear layers that read the attention module's output. A graft rescales their weights.
        conv: The spatial convolution, of which SK builds a second branch.
    """

    after: str = ""
    norm: str = ""
    consumers: tuple[str, ...] = ()
    conv: str = ""


BRANCH_END = Site()


class AttentionBlockMixin(StatefulModule):
    """Adds attention to the residual branch of a timm block.

    timm's own attention slot can neither pass state between blocks nor fuse the gate with the shortcut addition.

    Attributes:
        branch_layers: The attribute names of the residual branch's layers, in order. An absent layer's value is None.
        last_norm: The name of the norm layer that ends the branch. A graft rescales it.
        norm_consumers: The weights of the parent's built-in attention that read the output of `last_norm`. A graft
            applies the inverse scale to them.
        inner_sites: The site of each `Position` that is not the end of the branch. None leaves the block without
            attention of that position.
        site: The site of `attention`, or None if this block has no attention.
        attention_args: The family's default arguments, for the attention classes that accept them.
        grad_checkpointing: Whether to recompute the block's activations in the backward pass.
    """

    attention: Attention
    drop_path: nn.Module | None
    branch_layers: ClassVar[tuple[str, ...]]
    last_norm: ClassVar[str]
    norm_consumers: ClassVar[tuple[str, ...]] = ()
    inner_sites: ClassVar[dict[Position, Site | None]] = {}
    site: Site | None = BRANCH_END
    attention_args: ClassVar[dict[str, Any]] = {}
    grad_checkpointing = False

    @classmethod
    def is_norm_last(cls, block: nn.Module) -> bool:
        """Return whether the residual branch of the timm `block` ends in `last_norm`, with no activation after it."""
        return True

    @property
    def downsamples(self) -> bool:
        """Whether any layer of the residual branch has stride 2."""
        layers = (getattr(self, name) for name in self.branch_layers)
        modules = (module for layer in layers if layer is not None for module in layer.modules())
        return any(getattr(module, "stride", 1) in (2, (2, 2)) for module in modules)

    def get_site(self, position: Position) -> Site | None:
        """Return the site for attention at `position`, or None if this block gets none."""
        return self.inner_sites.get(position, BRANCH_END)

    def get_fusing_backend(self, x: Tensor) -> OpsBackend | None:
        """Return the backend that fuses this block's normalization for the input `x`, or None to call every layer."""
        return ops.get_fusing_backend(x, self.training)

    def forward_branch(self, x: Tensor, state: State) -> tuple[Tensor | NormalizedMap, State]:
        """Apply `branch_layers` to `x`, and `attention` if its site is among them. Return the result and the state.

        The result is a `NormalizedMap` if it goes from `last_norm` to an attention module that accepts one.
        """
        backend, names = self.get_fusing_backend(x), self.branch_layers

        def get_layers(names: tuple[str, ...]) -> list[nn.Module]:
            return [layer for name in names if (layer := getattr(self, name)) is not None]

        if self.site is not None and self.site.after:
            start, end = names.index(self.site.conv) if self.site.conv else 0, names.index(self.site.after) + 1
            conv_input = apply_layers(backend, get_layers(names[:start]), x)
            x = apply_layers(backend, get_layers(names[start:end]), conv_input)
            x = self.attention.append_branch(x, conv_input) if isinstance(self.attention, SK) else x
            x = self.attention(with_state(x, state))
            return apply_layers(backend, get_layers(names[end:]), x), state_of(x)
        layers, pooled_axes = get_layers(names), None if backend is None else self._get_deferred_axes()
        if backend is None or pooled_axes is None or not backend.should_defer_norm(x, pooled_axes):
            return apply_layers(backend, layers, x), state
        return defer_norm(backend, layers[-1], apply_layers(backend, layers[:-1], x), pooled_axes), state

    def _get_deferred_axes(self) -> tuple[Axes, ...] | None:
        """Return the `pooled_axes` of `attention`, or None if it or `drop_path` must receive a tensor."""
        if self.site is None or not is_unmodified(self.attention, type(self.attention)):
            return None
        is_per_image = self.drop_path is None or is_unmodified(self.drop_path, DropPath, nn.Identity)
        return self.attention.pooled_axes if is_per_image else None

    @abstractmethod
    def forward_residual(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Return the output and next state for `x` and `state`, from `forward_branch` and `add_gated_branch`."""

    def forward_with_state(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        if not (self.grad_checkpointing and torch.is_grad_enabled()):
            return self.forward_residual(x, state)
        function = self.forward_residual
        if not torch.compiler.is_compiling():  # The backward pass may run outside the caller's `use_backend`.
            function = ops.use_backend(ops.get_backend(x))(function)
        # timm's checkpointing may be reentrant, which drops the gradients of the state.
        return checkpoint(function, x, state, use_reentrant=False)

    def add_gated_branch(
        self, shortcut: Tensor | None, branch: Any, state: State, activation: nn.Module | None = None
    ) -> tuple[Tensor, State]:
        """Apply attention at the end of `branch`, add `shortcut`, apply `activation`, and return the result and state.

        `shortcut` and `activation` may be None. The steps are fused, except where a hook must receive their results.
        """
        if self.site is None or self.site.after:
            output = branch if shortcut is None else shortcut + self._apply_drop_path(branch)
            state = state if self.site else ()
        elif isinstance(branch, NormalizedMap):
            features: Any
            features, scale, _, state = self.attention.compute_factors(branch, state)  # type: ignore[arg-type]
            if shortcut is not None and self.drop_path is not None:
                features = features * self.drop_path(shortcut.new_ones(len(shortcut), 1, 1, 1))
            has_relu = is_unmodified(activation, nn.ReLU)
            output, activation = features.compute_output(scale, shortcut, has_relu), None if has_relu else activation
        elif shortcut is None or has_hooks(self.attention):
            gated = self.attention(with_state(branch, state))
            output, state = gated if shortcut is None else shortcut + self._apply_drop_path(gated), state_of(gated)
        else:
            features, scale, _, state = self.attention.compute_factors(branch, state)
            output = ops.get_backend(branch).apply_gate(self._apply_drop_path(features), scale, shortcut)
        return output if activation is None else activation(output), state

    def _apply_drop_path(self, x: Tensor) -> Tensor:
        return x if self.drop_path is None else self.drop_path(x)


def get_default_attention_args(block: type[Attention], backbone_block: AttentionBlockMixin) -> dict[str, Any]:
    """Return the items of `backbone_block.attention_args` that the attention class `block` accepts."""
    parameters = inspect.signature(block).parameters if block.uses_family_defaults else ()
    return {name: value for name, value in backbone_block.attention_args.items() if name in parameters}


def iter_converted_blocks(net: nn.Module) -> Iterator[tuple[str, AttentionBlockMixin]]:
    """Iterate in order over the name and module of each backbone block in `net` that supports attention."""
    return ((name, module) for name, module in net.named_modules() if isinstance(module, AttentionBlockMixin))


def iter_attention_blocks(net: nn.Module) -> Iterator[tuple[str, AttentionBlockMixin]]:
    """Iterate in order over the name and module of each backbone block in `net` that has attention."""
    return ((name, block) for name, block in iter_converted_blocks(net) if block.site is not None)


def build_attention_modules(net: nn.Module, block: type[Attention], arguments: dict[str, Any]) -> dict[str, Attention]:
    """Build a newly initialized attention module for each backbone block that gets one, without attaching it.

    A connected block has no predecessor if the backbone block before it has no attention.

    Args:
        net: A network that `Family.convert_blocks` has converted.
        block: The attention class.
        arguments: Constructor arguments, which override the family's defaults.

    Returns:
        The attention modules, by the name of their backbone block.
    """
    modules, previous_channels = {}, 0
    for name, backbone_block in iter_converted_blocks(net):
        if backbone_block.site is None or (site := backbone_block.get_site(block.position)) is None:
            previous_channels = 0
            continue
        channels = len(getattr(backbone_block, site.norm or backbone_block.last_norm).weight)
        link = Link(previous_channels, backbone_block.downsamples) if previous_channels else None
        args = (channels, link) if block.connected else (channels,)
        kwargs = get_default_attention_args(block, backbone_block) | arguments
        if isinstance(block, type) and issubclass(block, SK):
            activation = getattr(backbone_block, site.after)  # In a MobileNet, the norm contains it.
            kwargs |= {"conv": getattr(backbone_block, site.conv), "activation": getattr(activation, "act", activation)}
        modules[name] = block(*args, **kwargs)
        modules[name].has_predecessor = block.connected and link is not None
        previous_channels = channels
    return modules


class GradCheckpointingMixin(nn.Module):
    """Overrides timm's gradient checkpointing with one that preserves the attention state."""

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Turn gradient checkpointing on or off, according to `enable`, in every converted block."""
        for _, backbone_block in iter_converted_blocks(self):
            backbone_block.grad_checkpointing = enable


class FeatureExtractor(GradCheckpointingMixin, FeatureListNet):
    """The module that `timm.create_model(..., features_only=True)` returns: one feature map for each stage."""

    def __init__(self, net: Any, **options: Any) -> None:
        options["flatten_sequential"] = any("." in stage["module"] for stage in net.feature_info)
        if options.get("out_indices") is None:  # timm's default is five, which a CIFAR ResNet does not have.
            options["out_indices"] = tuple(range(len(net.feature_info)))[:5]
        super().__init__(net, **options)
