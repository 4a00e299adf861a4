"""Wrappers for every private API of torch, Lightning and timm that the zoo uses.

ruff forbids private access in the other modules. tests/utils/test_private_api.py says where each wrapper is tested.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm
"""The base class of every BatchNorm, including `SyncBatchNorm`."""

COMPILED_ATTRIBUTE = "_orig_mod"
"""The attribute in which `torch.compile` stores the wrapped module."""


def unwrap_compiled(module: nn.Module) -> Any:
    """Return the module that `torch.compile` wrapped, or `module` itself if it is not compiled."""
    return getattr(module, COMPILED_ATTRIBUTE, module)


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling `module` would run a hook."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks or modules._global_forward_hooks or modules._global_forward_pre_hooks)


def is_functorch_active() -> bool:
    """Return whether a `torch.func` transform, such as vmap or grad, is running."""
    return torch._C._are_functorch_transforms_active()


def enable_amx() -> bool:
    """Request the AMX registers from the operating system, and return whether it granted them."""
    return torch.cpu._init_amx()


def has_cpu_vnni() -> bool:
    """Return whether the CPU has the AVX512-VNNI instructions for int8."""
    return torch.cpu._is_vnni_supported()


def allow_size_one() -> AbstractContextManager[None]:
    """Let dynamic dimensions be 1 during export, which otherwise rejects small images."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def enable_inductor_freezing(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `compiled` so that Inductor treats its weights as constants.

    The `freezing` option of `torch.compile` applies too late: the weights are already graph inputs by then.
    """
    from torch._inductor import config

    return config.patch(freezing=True)(lambda *inputs: compiled(*inputs))


def get_averaged_model(callback: Any) -> Any:
    """Return the `AveragedModel` of Lightning's `WeightAveraging` callback."""
    return callback._average_model


@torch.no_grad()
def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` into its target, with one foreach kernel."""
    torch._foreach_copy_(targets, sources)


@torch.no_grad()
def lerp_tensors(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Interpolate each of `tensors` in place towards its end by `weight`, with one foreach kernel."""
    torch._foreach_lerp_(tensors, ends, weight)


@torch.no_grad()
def clone_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Return a copy of each floating-point tensor in `tensors`, with one foreach kernel."""
    return list(torch._foreach_mul(tensors, 1))


@torch.no_grad()
def apply_updates(weights: list[Tensor], decay: Tensor | float, updates: list[Tensor], lr: Tensor | float) -> None:
    """Set each weight to `weight * (1 - decay) - lr * update` in place, with foreach kernels."""
    torch._foreach_mul_(weights, 1 - decay)
    if isinstance(lr, Tensor):  # As `alpha`, it would be read on the host.
        torch._foreach_sub_(weights, torch._foreach_mul(updates, lr))
    else:
        torch._foreach_add_(weights, updates, alpha=-lr)


def has_step_hooks(optimizer: Any) -> bool:
    """Return whether `optimizer.step` would run a hook."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def import_efficientnet_blocks() -> Any:
    """Return the timm module that defines the blocks of inverted-residual networks."""
    from timm.models import _efficientnet_blocks

    return _efficientnet_blocks


def has_sync_batchnorm(trainer: Any) -> bool:
    """Return whether `trainer` converts BatchNorm layers to `SyncBatchNorm`."""
    from lightning.pytorch.plugins import TorchSyncBatchNorm

    return isinstance(trainer._accelerator_connector._layer_sync, TorchSyncBatchNorm)


def is_muon_compatible(parameter: Tensor) -> bool:
    """Return whether timm's Muon would orthogonalize the updates of `parameter`, judging by its shape."""
    from timm.optim import muon

    return bool(muon._is_suitable_for_muon(parameter))


def resolve_muon_coefficients(setting: Any) -> Any:
    """Resolve Muon's `ns_coefficients` setting to a list of (a, b, c) Newton-Schulz coefficients."""
    from timm.optim import muon

    return muon.resolve_ns_coefficients(setting, muon._COEFFICIENTS)


def get_data_sources(trainer: Any) -> list[Any]:
    """Return the data sources of the running Trainer call. The `instance` of each is its loaders or data module."""
    loops = {
        "fit": (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop),
        "validate": (trainer.validate_loop,),
        "test": (trainer.test_loop,),
        "predict": (trainer.predict_loop,),
    }
    return [loop._data_source for loop in loops[trainer.state.fn]]


def reset_train_loader(trainer: Any) -> None:
    """Discard the cached training loader, so that the running fit requests it again."""
    trainer.fit_loop._combined_loader = None


def get_script_launcher(trainer: Any) -> Any:
    """Return the Trainer's launcher if it reruns the script for each rank, and None otherwise."""
    from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

    launcher = trainer.strategy.launcher
    return launcher if isinstance(launcher, _SubprocessScriptLauncher) else None


def set_resume_checkpoint(trainer: Any, checkpoint: Any) -> None:
    """Make `trainer` resume only from `checkpoint`. Under SLURM, None would otherwise select any hpc_ckpt_*.ckpt."""
    trainer.ckpt_path = checkpoint
    trainer._checkpoint_connector._user_managed = True


def get_saved_module_names(state: dict[str, Any]) -> list[str]:
    """Return the module names in the metadata of a state dictionary, including modules that have no weights."""
    return [name for name in getattr(state, "_metadata", None) or () if isinstance(name, str)]


def is_forward_ad_active() -> bool:
    """Return whether a `torch.autograd.forward_ad.dual_level` is open."""
    return torch.autograd.forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """Return whether `tensor` is vectorized by `torch.vmap`, or by `is_grads_batched` of `torch.autograd.grad`."""
    return torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor)
