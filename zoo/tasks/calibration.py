"""Fits probability calibration (temperature scaling) and decision thresholds, and cross-fits both for evaluation."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from zoo.tasks.base import Columns, select_rows
from zoo.tasks.classification import DEFAULT_THRESHOLD, Classification
from zoo.tasks.thresholds import choose_f1_threshold, choose_recall_threshold

_CROSS_FIT_FOLDS, _MAX_FIT_IMAGES, _MIN_IMAGES_FOR_SHIFT = 5, 5000, 20
# Standard deviations of the Gaussian priors, which keep a fit on few images near its initial values.
_LOG_SCALE_STD, _PRIOR_WEIGHT_STD, _SHARED_SHIFT_STD, _LABEL_SHIFT_STD = 0.7, 0.7, 1.0, 0.5


@dataclass(frozen=True)
class Calibration:
    """The affine map `logits * scale + shift` from trained to calibrated logits, and how thresholds were fitted.

    Every fit weights its images to the label frequencies of the training images, so that those of the
    validation split have no effect. The field names are keys of config.json.

    Attributes:
        odds: The prior logits: the label frequencies of the training images.
        start: The initial shift, which corrects for weighted sampling during training.
        scale: The inverse temperature.
        shift: The shift of each logit. Defaults to `start`.
        is_applied: Whether the logits are calibrated. If not, the map is the identity and only thresholds were fitted.
        recall: The recall that the thresholds are fitted for, or None for the best F1.
        fitted_thresholds: The threshold values that were fitted, which distinguishes them from assigned ones.
    """

    odds: tuple[float, ...]
    start: tuple[float, ...]
    scale: float = 1.0
    shift: tuple[float, ...] = ()
    is_applied: bool = True
    recall: float | None = None
    fitted_thresholds: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shift", self.shift or self.start)
        for name in ("odds", "start", "shift"):
            object.__setattr__(self, name, tuple(round(x, 4) for x in getattr(self, name)))
        object.__setattr__(self, "scale", float(f"{self.scale:.5g}"))
        object.__setattr__(self, "fitted_thresholds", tuple(self.fitted_thresholds))

    @classmethod
    def from_targets(cls, task: Classification, targets: Tensor, sampling_weights: Tensor) -> Self:
        """Build the initial calibration, which only corrects for the `sampling_weights` of the training `targets`."""
        prior = task.compute_prior_logits(targets, torch.ones_like(sampling_weights))
        sampled_prior = task.compute_prior_logits(targets, sampling_weights / sampling_weights.mean())
        return cls(tuple(prior.tolist()), tuple((prior - sampled_prior).tolist()))

    def apply_to(self, task: Classification, raw: Columns) -> Columns:
        """Return the `raw` columns with calibrated logits."""
        return task.rescale_logits(raw, torch.tensor(self.scale), torch.tensor(self.shift))

    def remove_from(self, task: Classification, calibrated: Columns) -> Columns:
        """Invert `apply_to`."""
        scale = torch.tensor(1 / self.scale)
        return task.rescale_logits(calibrated, scale, -torch.tensor(self.shift) * scale)

    def fit_logits(self, task: Classification, raw: Columns) -> Self:
        """Return a copy whose `scale` and `shift` are the maximum a posteriori fit to the uncalibrated `raw` columns.

        Only tags get a fitted shift. For classes it would change the most probable class, and so the accuracy.
        """
        if not (count := len(raw["outputs"])):
            return replace(self, scale=1.0, shift=())
        with torch.inference_mode(False), torch.enable_grad():
            subset = select_rows(raw, torch.arange(0, count, math.ceil(count / _MAX_FIT_IMAGES)))
            fits_shift = task.has_independent_labels and count >= _MIN_IMAGES_FOR_SHIFT
            prior, initial_shift = (torch.tensor(x, dtype=torch.float64) for x in (self.odds, self.start))
            weights = task.compute_importance_weights(subset["target"], prior)
            # Unequal weights carry less evidence: scale their sum to Kish's effective sample size.
            weights = (weights * weights.sum(0) / weights.square().sum(0)).nan_to_num(0)
            params = torch.zeros(3 + len(prior), dtype=torch.float64, requires_grad=True)

            def compute_affine() -> tuple[Tensor, Tensor]:
                shared_shift = _PRIOR_WEIGHT_STD * params[1] * prior + _SHARED_SHIFT_STD * params[2]
                shift = (shared_shift + _LABEL_SHIFT_STD * params[3:]) * fits_shift
                return (_LOG_SCALE_STD * params[0]).exp(), initial_shift + shift

            def compute_objective() -> Tensor:
                losses = weights * task.compute_nll(task.rescale_logits(subset, *compute_affine()))
                objective = (losses.sum() + params.square().sum() / 2) / len(losses)
                (params.grad,) = torch.autograd.grad(objective, params)
                return objective.detach()

            torch.optim.LBFGS([params], max_iter=50, line_search_fn="strong_wolfe").step(compute_objective)
            scale, shift = compute_affine()
        return replace(self, scale=scale.item(), shift=tuple(shift.tolist()))

    def fit_thresholds(self, task: Classification, calibrated: Columns) -> dict[str, float]:
        """Return a threshold for each label in `task.thresholds`, fitted to the `calibrated` columns."""
        probabilities, targets = task.get_probabilities(calibrated), task.densify_targets(calibrated["target"]).bool()
        frequencies = task.apply_activation(torch.tensor([self.odds], dtype=torch.float64))[0].tolist()
        return {
            label: choose_f1_threshold(probabilities[:, index], targets[:, index], frequencies[index])
            if self.recall is None
            else choose_recall_threshold(probabilities[:, index], targets[:, index], self.recall)
            for index, label in enumerate(task.labels)
            if label in task.thresholds
        }

    def record_thresholds(self, thresholds: dict[str, float]) -> Self:
        """Return a copy that marks `thresholds`, a result of `fit_thresholds`, as fitted."""
        return replace(self, fitted_thresholds=tuple(x for x in thresholds.values() if x != DEFAULT_THRESHOLD))

    def cross_fit(self, task: Classification, calibrated: Columns, fit_mask: Tensor, group_ids: Tensor) -> Columns:
        """Return the `calibrated` columns with outputs that do not depend on each image's own label.

        The images in `fit_mask`, which this calibration was fitted on, are split into folds by `group_ids`. Each
        fold gets its logits and its "decision" from a calibration and thresholds fitted on the other folds.
        "probability" keeps the model's own values for ranking metrics, on which calibration has no effect.
        """
        raw, columns = self.remove_from(task, calibrated), dict(calibrated)
        if task.has_thresholds:
            columns |= {"probability": task.get_probabilities(calibrated), "decision": task.get_decisions(calibrated)}
        columns = {name: column.clone() for name, column in columns.items()}
        fitted_values = set(self.fitted_thresholds)
        is_fitted = torch.tensor([task.thresholds.get(label) in fitted_values for label in task.labels])
        folds = group_ids[fit_mask].unique(return_inverse=True)[1] % _CROSS_FIT_FOLDS
        fit_rows = fit_mask.nonzero()[:, 0]
        for fold in folds.unique().tolist():
            holdout, others = fit_rows[folds == fold], select_rows(raw, fit_rows[folds != fold])
            refitted = self.fit_logits(task, others) if self.is_applied else self
            outputs = refitted.apply_to(task, select_rows(raw, holdout))
            if is_fitted.any():
                fold_task = replace(task, thresholds=refitted.fit_thresholds(task, refitted.apply_to(task, others)))
                outputs["decision"] = fold_task.get_decisions(outputs).where(is_fitted, columns["decision"][holdout])
            for name, column in outputs.items():
                columns[name][holdout] = column
        return columns
