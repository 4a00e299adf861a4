"""Callback that trains a student's features to predict its teacher's."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.nn import functional

from zoo.classifier.model import Classifier
from zoo.utils.private_api import unwrap_compiled

_FEATURE_WEIGHT, _PROJECTION_LR = 4.0, 3e-3


class FeatureMatching(Callback):
    """Add the cosine distance between the teacher's features and a linear projection of the student's to the loss.

    The projection has its own optimizer, so that neither the model's strategy nor its saved weights include it.

    Args:
        student: The model to train.
        feature_count: The number of the teacher's features.
        seed: The seed of the projection's initial weights.
    """

    state_key = "FeatureMatching"

    def __init__(self, student: Classifier, feature_count: int, seed: int) -> None:
        torch.manual_seed(seed)
        self.projection = nn.Linear(_get_head(student).weight.shape[1], feature_count)
        self.optimizer = torch.optim.AdamW(self.projection.parameters(), _PROJECTION_LR)
        self._cleanups: list[Callable[[], None]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"projection": self.projection.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.projection.load_state_dict(state_dict["projection"])
        self.optimizer.load_state_dict(state_dict["optimizer"])

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.projection.to(pl_module.device)
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # Moves a resumed state to the device.
        self._world_size, pl_module.feature_loss = trainer.world_size, self.compute_loss
        hook = _get_head(pl_module).register_forward_pre_hook(self._record_features)
        self._cleanups = [hook.remove, lambda: setattr(pl_module, "feature_loss", None)]

    def on_train_end(self, *_: Any) -> None:  # type: ignore[override]
        while self._cleanups:
            self._cleanups.pop()()

    on_exception = on_train_end  # type: ignore[assignment]

    def _record_features(self, head: nn.Module, inputs: tuple[Tensor]) -> None:
        self._features = inputs[0]

    def compute_loss(self, teacher_features: Tensor) -> Tensor:
        """Update the projection, and return the feature loss of the student's latest forward pass."""
        features, teacher_features = self._features.flatten(1).float(), teacher_features.float()
        with torch.autocast(features.device.type, enabled=False):
            # A step that overflows in float16, which the gradient scaler skips, must not reach the projection.
            _compute_distance(self.projection(features.detach().nan_to_num(0, 0, 0)), teacher_features).backward()
            for parameter in self.projection.parameters() if self._world_size > 1 else ():
                assert parameter.grad is not None
                torch.distributed.all_reduce(parameter.grad)  # Adam does not depend on the sum's scale.
            self.optimizer.step()
            self.optimizer.zero_grad()
            projected = functional.linear(features, self.projection.weight.detach(), self.projection.bias.detach())
            return _FEATURE_WEIGHT * _compute_distance(projected, teacher_features)


def _get_head(model: Classifier) -> Any:
    return unwrap_compiled(model.net).get_submodule(model.spec.family.head)


def _compute_distance(actual: Tensor, expected: Tensor) -> Tensor:
    return 1 - functional.cosine_similarity(actual, expected).mean()
