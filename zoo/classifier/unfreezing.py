"""The callback that keeps the optimizer, DDP and checkpoints consistent with `requires_grad` during a fit."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from zoo.classifier.freezing import Freezer
from zoo.classifier.lr_scheduler import RecipeScheduler
from zoo.classifier.optimizer import build_parameter_groups
from zoo.data.datamodule import ImageData
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.private_api import BatchNorm
from zoo.weights.state_dict import strip_compile_prefix

_CHECKPOINT_KEY = "unfreezing"


class UnfreezingTracker(Callback):
    """Detect parameters that are frozen or unfrozen during one fit. `ClassifierModule.setup` attaches it.

    Lightning builds the optimizer and the DDP wrapper once, from the parameters that are trainable at the start, and
    does not store `requires_grad` in checkpoints. A fit that changes neither stores nothing in its checkpoints.

    Args:
        model: The classifier, with the parameters frozen that the fit starts with.
        freezer: The freezer of this fit.
        data: The training data, if it is an `ImageData`.
    """

    def __init__(self, model: nn.Module, freezer: Freezer, data: ImageData | None) -> None:
        self._freezer, self._data = freezer, data
        self._frozen_names = _get_frozen_names(_get_named_parameters(model))
        self._parameters: dict[str, nn.Parameter] = {}
        self._group_count = 0
        self._has_changed = False
        self._saved_state: dict[str, Any] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Restore the parameter groups of a checkpoint, whose optimizer state Lightning loads next."""
        self._parameters, self._group_count = _get_named_parameters(pl_module), len(_get_groups(trainer))
        if not (state := self._saved_state):
            return
        frozen_names, untracked_norms = set(state["frozen"]), set(state["untracked_norms"])
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(name not in frozen_names)
        for name, norm in _get_named_norms(pl_module).items():
            norm.track_running_stats = name not in untracked_norms
        for optimizer, groups in zip(trainer.optimizers, state["groups"], strict=True):
            optimizer.param_groups = [{"params": [self._parameters[name] for name in names]} for names in groups]
        # These differ from the above if the checkpoint was written between a change and the next batch.
        self._frozen_names, self._group_count = state["frozen_at_last_batch"], state["group_count_at_last_batch"]
        self._has_changed = True
        _rebuild_ddp(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_state = checkpoint.get(_CHECKPOINT_KEY)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if _is_sharded(trainer) or not self._parameters or not (self._has_changed or self._is_outdated(trainer)):
            return
        names = {parameter: name for name, parameter in self._parameters.items()}
        checkpoint[_CHECKPOINT_KEY] = {
            "frozen": _get_frozen_names(self._parameters),
            "untracked_norms": [name for name, n in _get_named_norms(pl_module).items() if not n.track_running_stats],
            "groups": [[[names[p] for p in group["params"]] for group in o.param_groups] for o in trainer.optimizers],
            "frozen_at_last_batch": self._frozen_names,
            "group_count_at_last_batch": self._group_count,
        }

    def _is_outdated(self, trainer: Trainer) -> bool:
        has_new_groups = len(_get_groups(trainer)) != self._group_count
        return has_new_groups or _get_frozen_names(self._parameters) != self._frozen_names

    def _get_unfrozen_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name in self._frozen_names if (p := self._parameters[name]).requires_grad}

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not self._is_outdated(trainer):
            return
        if unfrozen := self._get_unfrozen_parameters():
            self._check_unfreezing(trainer, format_truncated_list(unfrozen))
            self._extend_optimizer(trainer, pl_module, unfrozen)
            self._freezer.freeze_norms(pl_module, pl_module.recipe)
        if scheduler := _get_recipe_scheduler(trainer):
            scheduler.register_new_groups()
        self._frozen_names, self._group_count = _get_frozen_names(self._parameters), len(_get_groups(trainer))
        self._has_changed = True
        _rebuild_ddp(trainer)

    def on_after_backward(self, trainer: Trainer, pl_module: Any) -> None:
        """Average the gradients of parameters unfrozen within this batch, which DDP reduces only from the next."""
        if isinstance(trainer.strategy, DDPStrategy):
            for parameter in self._get_unfrozen_parameters().values():
                if parameter.grad is not None:
                    torch.distributed.all_reduce(parameter.grad.div_(trainer.world_size))

    def _check_unfreezing(self, trainer: Trainer, names: str) -> None:
        if _is_sharded(trainer):
            raise ZooError(f"A sharded model cannot unfreeze {names} during a fit. Set trainer.strategy to ddp.")
        if self._data and self._data.cached_features:
            raise ZooError(f"Cannot unfreeze {names}: mode=head has cached the features. Set data.cache_mb to 0.")

    def _extend_optimizer(self, trainer: Trainer, model: Any, unfrozen: dict[str, nn.Parameter]) -> None:
        """Add each of the `unfrozen` parameters that no optimizer has to a parameter group."""
        groups = _get_groups(trainer)
        optimized = {parameter for group in groups for parameter in group["params"]}
        missing = {name: parameter for name, parameter in unfrozen.items() if parameter not in optimized}
        if not missing:
            return
        if len(trainer.optimizers) == 1 and len(groups) > self._group_count:
            # `BaseFinetuning` omits each parameter whose value equals that of an optimized one, such as a zero bias.
            # With `train_bn=False` it omits all BatchNorm parameters, which then must not train.
            norm_parameters = {p for norm in _get_named_norms(model).values() for p in norm.parameters()}
            trains_norms = not norm_parameters.isdisjoint(groups[-1]["params"])
            groups[-1]["params"] += [p for p in missing.values() if trains_norms or p not in norm_parameters]
        elif scheduler := _get_recipe_scheduler(trainer):
            for group in build_parameter_groups(model, model.recipe, set(missing.values())):
                scheduler.optimizer.add_param_group(group | {"initial_lr": group.get("lr", model.recipe.lr)})
        elif len(groups) == 1:
            groups[0]["params"] += missing.values()
        else:
            raise ZooError(
                f"{format_truncated_list(missing)} were unfrozen, but are in none of the {len(groups)} parameter "
                "groups. Include them in `configure_optimizers`, or call `optimizer.add_param_group`."
            )

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        detach_trackers(trainer)


def detach_trackers(trainer: Any) -> None:
    """Remove every `UnfreezingTracker` from the callbacks of `trainer`."""
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, UnfreezingTracker)]


def _get_named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {strip_compile_prefix(name): parameter for name, parameter in model.named_parameters()}


def _get_named_norms(model: nn.Module) -> dict[str, BatchNorm]:
    return {strip_compile_prefix(name): norm for name, norm in model.named_modules() if isinstance(norm, BatchNorm)}


def _get_frozen_names(parameters: dict[str, nn.Parameter]) -> list[str]:
    return [name for name, parameter in parameters.items() if not parameter.requires_grad]


def _get_groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def _get_recipe_scheduler(trainer: Trainer) -> RecipeScheduler | None:
    return next((c.scheduler for c in trainer.lr_scheduler_configs if isinstance(c.scheduler, RecipeScheduler)), None)


def _is_sharded(trainer: Trainer) -> bool:
    return not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)


def _rebuild_ddp(trainer: Trainer) -> None:
    """Wrap the model in a new `DistributedDataParallel`, which reduces the gradients of the trainable parameters."""
    if isinstance(strategy := trainer.strategy, DDPStrategy):
        strategy.model = trainer.lightning_module
        strategy.configure_ddp()
