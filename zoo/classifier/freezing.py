"""Module roles (backbone, attention, head), and the freezing of parameters and BatchNorm statistics."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from timm.layers import RmsNorm, RmsNorm2d
from torch import Tensor, nn

from zoo.attention import Attention
from zoo.classifier.recipe import Recipe
from zoo.networks.architectures import get_architecture
from zoo.utils.private_api import BatchNorm, unwrap_compiled
from zoo.weights.migrations import upgrade_freeze_norm

Role = Literal["backbone", "attention", "head", "added"]
_GENERIC_NORMS = (BatchNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, RmsNorm, RmsNorm2d)


def iter_module_roles(model: Any) -> Iterator[tuple[Role, nn.Module]]:
    """Yield (role, module) for each module of the classifier `model`. Modules outside `model.net` are "added"."""
    roles: dict[nn.Module, Role] = dict.fromkeys(model.net.modules(), "backbone")
    for module in model.net.modules():
        if isinstance(module, Attention):
            roles |= dict.fromkeys(module.modules(), "attention")
    architecture = get_architecture(model.spec.architecture)
    named_heads = (module for name, module in unwrap_compiled(model.net).named_modules() if name in architecture.heads)
    for head in named_heads if architecture.is_generic else [model.net.get_classifier()]:
        roles |= dict.fromkeys(head.modules(), "head")
    return ((roles.get(module, "added"), module) for module in model.modules())


class Freezer:
    """Freeze parameters and BatchNorm statistics for one fit.

    The constructor freezes the parameters of the classifier `model` that `recipe.mode` does not train.
    """

    def __init__(self, model: Any, recipe: Recipe) -> None:
        norm_types = _GENERIC_NORMS if get_architecture(model.spec.architecture).is_generic else (BatchNorm,)
        self._parameters = [
            parameter
            for role, module in iter_module_roles(model)
            if not _is_trainable(role, isinstance(module, norm_types), recipe)
            for parameter in module.parameters(recurse=False)
            if parameter.requires_grad
        ]
        for parameter in self._parameters:
            parameter.requires_grad_(False)
        self._statistics: dict[nn.Module, dict[str, Tensor]] = {}

    def freeze_norms(self, model: Any, recipe: Recipe) -> None:
        """Put frozen norms in eval mode and save their statistics. Call it after the weights are restored and moved.

        A norm that only mode="head" freezes is released once its parameters are trainable.
        """
        frozen_roles = get_frozen_norm_roles(model, recipe)
        requested_roles = get_frozen_norm_roles(model, replace(recipe, mode="full"))
        for norm in self._statistics:
            norm.train()
        self._statistics = {
            module.eval(): {name: value.clone() for name, value in module.named_buffers()}
            for role, module in iter_module_roles(model)
            if role in frozen_roles and isinstance(module, BatchNorm)
            if role in requested_roles or not any(parameter.requires_grad for parameter in module.parameters())
        }

    def restore_eval_mode(self) -> None:
        """Put the frozen norms back in eval mode after `model.train()`."""
        for norm in self._statistics:
            norm.eval()

    def restore_statistics(self) -> None:
        """Restore the frozen norms' statistics, which weight averaging resets and which they cannot relearn."""
        for norm, statistics in self._statistics.items():
            for name, value in norm.named_buffers():
                value.copy_(statistics[name])

    def unfreeze_parameters(self) -> None:
        """Make the parameters that the constructor froze trainable again."""
        for parameter in self._parameters:
            parameter.requires_grad_(True)


def _is_trainable(role: Role, is_norm: bool, recipe: Recipe) -> bool:
    if recipe.mode == "full" or role in ("head", "added"):
        return True
    return recipe.mode == "attention" and (role == "attention" or is_norm)


def get_frozen_norm_roles(model: Any, recipe: Recipe) -> tuple[Role, ...]:
    """Return the roles in `model` whose BatchNorm statistics `recipe` freezes."""
    if recipe.freeze_norm == "all" or recipe.mode == "head":
        return ("backbone", "attention")
    is_requested = upgrade_freeze_norm(recipe.freeze_norm, model.spec.architecture) == "backbone"
    return ("backbone",) if is_requested and model.spec.provenance == "pretrained" else ()
