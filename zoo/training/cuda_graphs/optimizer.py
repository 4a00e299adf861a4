"""Replay of an optimizer's update, with the learning rates as tensors."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from zoo.classifier.muon import StackedMuon
from zoo.training.cuda_graphs.recorder import GraphRecorder, Replay
from zoo.utils import private_api

CAPTURABLE_OPTIMIZERS = (Adam, AdamW, SGD, StackedMuon)


class GraphedStep:
    """A replacement for `optimizer.step` that replays the update.

    A copy of the optimizer computes the update. It shares the weights and the state, and has its own gradient buffers
    and learning rate tensors, so schedulers, callbacks and checkpoints see an ordinary optimizer. After any other
    setting changes, the copy runs once without a graph. It runs the same kernels either way, so a resume is exact.

    Args:
        optimizer: An instance of one of `CAPTURABLE_OPTIMIZERS`.
        device: The device of its parameters.
    """

    def __init__(self, optimizer: Any, device: torch.device) -> None:
        self._optimizer, self._device, self.original_step = optimizer, device, optimizer.step
        self._key: list[Any] | None = None
        self._replay: Replay | None = None

    def run_step(self, closure: Any = None) -> Any:
        """Call `closure`, update the parameters that have gradients, and return the closure's loss."""
        # The gradient scaler sets `found_inf` on a fused optimizer, as a new tensor at each step.
        if private_api.has_step_hooks(self._optimizer) or hasattr(self._optimizer, "found_inf"):
            return self.original_step(closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self._optimizer.param_groups
        weights = [[weight for weight in group["params"] if weight.grad is not None] for group in groups]
        if (key := self._get_key(weights)) is None:
            self.original_step()
            return loss
        if is_new := key != self._key:
            self._key, self._replay = key, None
            self._copy_optimizer(weights)
        for group, copied_group in zip(groups, self._copy.param_groups, strict=True):
            copied_group["lr"].fill_(group["lr"])
        private_api.copy_tensors(self._gradients, [weight.grad for members in weights for weight in members])
        if is_new:
            self._copy.step()
            return loss
        if self._replay is None:
            for group in self._copy.param_groups:
                group["capturable"] = True  # Adam requires it during a capture, and warns about it otherwise.
            self._replay, _ = GraphRecorder(self._device).capture(self._copy.step)
        self._replay()
        return loss

    def _get_key(self, weights: list[list[Any]]) -> list[Any] | None:
        """Return everything that a graph fixes, or None if the original step must run, as it must to create state."""
        key: list[Any] = []
        for group, members in zip(self._optimizer.param_groups, weights, strict=True):
            key.append({name: value for name, value in group.items() if name not in ("params", "lr", "initial_lr")})
            is_stateless = type(self._optimizer) is SGD and not group["momentum"]
            for weight in members:
                state = self._optimizer.state.get(weight, {})
                if weight.grad.is_sparse or not (state or is_stateless):
                    return None
                if "step" in state:  # The fused kernels read it on the device.
                    state["step"] = state["step"].to(self._device)
                key += [tensor.data_ptr() for tensor in (weight, *state.values()) if isinstance(tensor, Tensor)]
        return key if any(weights) else None

    def _copy_optimizer(self, weights: list[list[Any]]) -> None:
        optimizer, self._copy = self._optimizer, copy.copy(self._optimizer)
        self._copy.param_groups, self._copy.state, self._gradients = [], defaultdict(dict), []
        for group, members in zip(optimizer.param_groups, weights, strict=True):
            aliases = [weight.detach() for weight in members]
            for weight, alias in zip(members, aliases, strict=True):
                alias.grad, self._copy.state[alias] = torch.empty_like(weight), optimizer.state.get(weight, {})
                self._gradients.append(alias.grad)
            lr = torch.zeros((), dtype=torch.float32, device=self._device)
            # Only the fused kernels take a tensor as `lr` without reading it on the host.
            self._copy.param_groups.append(group | {"params": aliases, "lr": lr, "fused": True, "foreach": False})
