"""A ridge regression probe, whose penalty, output scale and score all come from leave-one-out predictions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.tasks import Task

_PENALTIES = (0.003, 0.03, 0.3, 1.0, 3.0, 10.0)
"""Multiples of the features' mean variance."""
_SMOOTHING = 0.02
"""The label smoothing of the output scale's fit, which would otherwise diverge on separable classes."""


class Probe(NamedTuple):
    """A linear head on frozen features.

    Attributes:
        task: The task that the probe was fitted for.
        weight: (D, outputs).
        bias: (outputs,).
        held_out_outputs: The outputs for each training image, from a fit without that image.
    """

    task: Task
    weight: Tensor
    bias: Tensor
    held_out_outputs: Tensor

    def compute_outputs(self, features: Tensor) -> Tensor:
        """Return the logits, or the regression values in the data's units, for (N, D) `features`."""
        return self.task.units.unscale_outputs(features.float() @ self.weight + self.bias)


def fit_probe(task: Task, features: Tensor, targets: Tensor) -> Probe:
    """Fit a probe for `task` to (N, D) `features` and their encoded `targets`, in time linear in N."""
    values = task.units.scale_targets(task.densify_targets(targets)).double()
    mean = features.double().mean(0)
    centered, values = features.double() - mean, values - values.mean(0)
    eigenvalues, basis = torch.linalg.eigh(centered.T @ centered)
    rotated = centered @ basis
    projected = rotated.T @ values

    def solve_ridge(penalty: float) -> tuple[Tensor, Tensor]:
        inverse = 1 / (eigenvalues + penalty * eigenvalues.mean() + 1e-12)
        coefficients = inverse[:, None] * projected
        leverages = rotated.square() @ inverse + 1 / len(values)
        return basis @ coefficients, values - (values - rotated @ coefficients) / (1 - leverages[:, None] + 1e-12)

    weight, held_out = min(map(solve_ridge, _PENALTIES), key=lambda fit: float((fit[1] - values).square().sum()))
    gain, offset = _fit_output_scale(task, held_out.float(), targets)
    bias = offset - gain * (mean @ weight).float()
    return Probe(task, gain * weight.float(), bias, task.units.unscale_outputs(gain * held_out.float() + offset))


@torch.enable_grad()
def _fit_output_scale(task: Task, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive gain, and the offset of each output, with which `outputs` minimize the task's loss."""
    log_gain, offset = torch.zeros((), requires_grad=True), torch.zeros(outputs.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS([log_gain, offset], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        solver.zero_grad()
        scaled = task.units.unscale_outputs(log_gain.clamp(-5, 7).exp() * outputs + offset)
        (loss := task.compute_loss(scaled, targets, "ce", _SMOOTHING)).backward()
        return loss

    solver.step(compute_loss)
    return log_gain.detach().clamp(-5, 7).exp(), offset.detach()


def compute_score(task: Task, metric: str, outputs: Tensor, targets: Tensor) -> float:
    """Return `metric` for `outputs` and their encoded `targets`, or NaN if it is undefined."""
    return task.compute_metrics(task.extract_columns(outputs, targets)).get(metric, math.nan)
