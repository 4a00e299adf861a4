"""The learning rate scheduler. `Recipe.compute_lr_factor` defines its warmup and its linear, cosine or step decay."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zoo.classifier.recipe import Recipe


class RecipeScheduler(LRScheduler):
    """Scale each parameter group's peak learning rate by the recipe's schedule.

    Only the step is saved, so a run that resumes with more epochs follows the longer schedule.

    Args:
        optimizer: The optimizer, with the peak learning rates in its groups.
        recipe: The source of `schedule` and `warmup`.
        total_steps: The number of optimizer steps in the run, or infinity if unknown.
    """

    def __init__(self, optimizer: Optimizer, recipe: Recipe, total_steps: float) -> None:
        self.recipe, self.total_steps = recipe, total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = self.recipe.compute_lr_factor(self.last_epoch, self.total_steps)
        # Not `base_lrs`: the peak rates depend on the initial weights, and a resume restores only the groups.
        return [group["initial_lr"] * factor for group in self.optimizer.param_groups]

    def step(self, epoch: int | None = None) -> None:
        if any("initial_lr" not in group for group in self.optimizer.param_groups):
            self.register_new_groups()
        super().step(epoch)

    def register_new_groups(self) -> None:
        """Schedule the parameter groups that were added during the run, from their current learning rates.

        During the warmup, a rate above the first group's is the peak, because the warmup would multiply it.
        """
        factor = self.recipe.compute_lr_factor(self.last_epoch, self.total_steps)
        groups, is_warmup = self.optimizer.param_groups, self.last_epoch < self.recipe.warmup * self.total_steps
        for group in groups:
            is_peak = not factor or (is_warmup and group["lr"] > groups[0]["lr"])
            group.setdefault("initial_lr", group["lr"] if is_peak else group["lr"] / factor)
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr

    def set_recipe(self, recipe: Recipe) -> None:
        """Rescale the peak learning rates to those of `recipe` during a run, as `LearningRateFinder` requires."""
        old, new = ({"head": r.resolved_head_lr, "backbone": r.resolved_conv_lr or r.lr} for r in (self.recipe, recipe))
        for group in self.optimizer.param_groups:
            role = group.get("kind", "")
            group["initial_lr"] *= new.get(role, recipe.lr) / old.get(role, self.recipe.lr)
        self.recipe = recipe

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self.register_new_groups()
