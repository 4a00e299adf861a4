"""The timm networks outside the attention families: their construction, input sizes and weight adaptation."""

from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import timm
import torch
from torch import Tensor, nn

from zoo.networks.base import Family
from zoo.utils.errors import ZooError

SIZE_ARGUMENTS = ("img_size", "dynamic_img_size", "dynamic_img_pad")
"""The constructor arguments that `get_size_arguments` derives. They are saved for timm, and never read back."""
AUXILIARY_HEAD = "aux_head"
"""VOLO's head for patch tokens, whose maximum is added to the main head's output."""


class GenericFamily(Family):
    """The family of the one timm architecture `parent`, which takes no attention block.

    Attributes:
        stems: The submodule names of the layers that read the image.
        heads: The submodule names of the layers that output one value per class. The network averages their outputs,
            except that of `AUXILIARY_HEAD`.
    """

    name = "timm"

    def __init__(self, parent: str) -> None:
        self.parent, self.parents = parent, {parent: parent}
        cfg: Any = self.get_parent_cfg(parent)
        self._cfg = cfg
        self.stems, self.heads = (
            (names,) if isinstance(names, str) else tuple(names) for names in (cfg.first_conv, cfg.classifier)
        )
        self.head = self.heads[0]  # type: ignore[misc]

    def get_stage_names(self, net: Any) -> list[str]:
        containers = (name for name, module in net.named_modules() if isinstance(module, nn.Sequential | nn.ModuleList))
        return [name for name in containers if name.rpartition(".")[2] == "blocks"]

    def shrink_stem(self, net: Any) -> int:
        raise ZooError(f"timm's {self.parent} does not support small_stem. Omit it.")

    def build_parent(self, parent: str, **options: Any) -> Any:
        net = super().build_parent(parent, **self._dynamic_arguments | options)
        vars(net).setdefault("drop_rate", options.get("drop_rate") or 0.0)  # For a head that trains on cached features.
        return net

    @cached_property
    def _dynamic_arguments(self) -> dict[str, Any]:
        """The arguments with which a transformer resamples its position embedding or masks for each input size."""
        if not hasattr(self._build_on_meta(), "dynamic_img_size"):
            return {}
        arguments = {"dynamic_img_size": True}
        if self._cfg.fixed_input_size:
            arguments["img_size"] = self._cfg.input_size[1:]
        with suppress(TypeError):  # Not every such constructor can pad the input to a multiple of the patch size.
            self._build_on_meta(**arguments, dynamic_img_pad=True)
            arguments["dynamic_img_pad"] = True
        return arguments

    @property
    def has_fixed_size(self) -> bool:
        """Whether the network runs only at the input size that it was built for."""
        return self._cfg.fixed_input_size and not self._dynamic_arguments

    def get_size_arguments(self, shape: tuple[int, int]) -> dict[str, Any]:
        """Return the constructor arguments for inputs whose height and width are `shape`."""
        if self.has_fixed_size:  # Some constructors take only the side of a square.
            return {"img_size": shape[0] if shape[0] == shape[1] else shape}
        return self._dynamic_arguments

    @cache  # noqa: B019 (the instances are cached too)
    def accepts_shape(self, shape: tuple[int, int]) -> bool:
        """Return whether the network can be built for, and run on, inputs whose height and width are `shape`."""
        if shape == tuple(self._cfg.input_size[1:]) or "dynamic_img_pad" in self._dynamic_arguments:
            return True
        try:
            self._build_on_meta(**self.get_size_arguments(shape)).eval()(torch.empty(1, 3, *shape, device="meta"))
        except NotImplementedError:  # An operator has no meta kernel.
            return True
        except (AssertionError, RuntimeError, TypeError, ValueError, ZeroDivisionError):
            return False
        return True

    def _build_on_meta(self, **options: Any) -> nn.Module:
        with torch.device("meta"):
            return timm.create_model(self.parent, **options)

    def load_weights(self, source_cfg: dict[str, Any], tag: str | None = None, **options: Any) -> dict[str, Tensor]:
        """Load weights through timm, which renames a publisher's keys and adapts the stem and the position tables.

        Args:
            source_cfg: Fields of a timm `PretrainedCfg` that describe the weights, with their `file` or `state_dict`.
            tag: The tag of the timm config that has the remaining fields.
            **options: The constructor arguments of the network that the weights are for.

        Returns:
            That network's state dict.
        """
        with torch.random.fork_rng(devices=[]):
            net = self.build_parent(
                self.parent, pretrained=True, pretrained_cfg=tag, pretrained_cfg_overlay=source_cfg, **options
            )
        return net.state_dict()


def find_generic_family(name: str) -> GenericFamily | None:
    """Return the family of the timm classification architecture `name`, or None if timm's registry has none."""
    cfg = timm.get_pretrained_cfg(name) if name.isidentifier() else None  # Never a tag, a path or a Hub repository.
    return _get_family(name) if cfg and cfg.first_conv and cfg.classifier else None


_get_family = cache(GenericFamily)
