"""Regression: one or more numeric targets per image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zoo.tasks.base import Columns, Plot, Task, import_torchmetrics
from zoo.tasks.metrics import METRIC_SPECS
from zoo.tasks.significance import center_columns
from zoo.tasks.target_scaler import TargetScaler
from zoo.utils.errors import ZooError, format_truncated_list

Values = tuple[float, ...]
_MAX_STRATA, _MIN_STRATUM_SIZE, _MAX_PLOTS, _MAX_POINTS = 8, 10, 6, 2000
_LABEL_ERROR_RATIO = 6  # Times the median absolute error: four standard deviations for Gaussian errors.


class RegressionPrediction(NamedTuple):
    """One predicted regression target.

    Attributes:
        column: The name of the target column.
        value: The predicted value, in the data's units.
    """

    column: str
    value: float


class Regression(Task):
    """Predicts numeric targets, with a Huber loss on their standardized values."""

    name, noun = "regression", "regression targets"
    metric_names = ("r2", "mae", "rmse")
    padding_target, prediction_type = math.nan, RegressionPrediction
    is_scale_invariant, strong_effect = False, ("r2", 0.25)

    @staticmethod
    def get_strata(labels: Sequence[Values]) -> Sequence[int]:
        """Return each sample's quantile bin of the first target column."""
        first_column = [values[0] for values in labels]
        bin_count = min(len(first_column) // _MIN_STRATUM_SIZE, _MAX_STRATA)
        edges: Any = np.quantile(first_column, np.arange(1, bin_count) / bin_count) if bin_count > 1 else []
        return np.searchsorted(edges, first_column).tolist()

    @staticmethod
    def get_label_names(labels: Sequence[Values], dataset_names: Sequence[str]) -> Sequence[str]:
        return dataset_names

    def encode_labels(self, labels: Sequence[Values], output_indices: Mapping[str, int]) -> Tensor:
        if missing := [name for index, name in enumerate(self.labels) if index not in output_indices.values()]:
            raise ZooError(f"The model also predicts {format_truncated_list(missing)}. Add them to --label-column.")
        targets = torch.tensor(labels, dtype=torch.float32).view(len(labels), len(output_indices))
        if not targets.isfinite().all():
            raise ZooError("Some regression targets overflow float32. Convert them to larger units.")
        return targets[:, torch.tensor(list(output_indices.values())).argsort()]

    def fit_scaler(self, targets: Tensor) -> TargetScaler:
        return TargetScaler.from_targets(targets)

    def compute_loss(self, outputs: Tensor, targets: Tensor, loss_name: str, smoothing: float) -> Tensor:
        """Return the Huber loss, which is linear beyond one standard deviation and so robust to label errors."""
        return functional.huber_loss(self.units.scale_targets(outputs), self.units.scale_targets(targets))

    def compute_head_affine(self, ridge_outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        gain = (ridge_outputs * targets).sum(0) / ridge_outputs.square().sum(0).clamp(min=1e-12)
        return gain.clamp(0, 4), targets.mean(0)

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return outputs

    def build_predictions(self, values: Tensor, top_k: int) -> list[RegressionPrediction]:
        return list(map(RegressionPrediction, self.labels, values.tolist()))

    def format_value(self, value: float, decimals: int = 0) -> str:
        """Format `value` with a precision that follows the targets' standard deviation, not their magnitude."""
        std = min(self.units.scale, default=1)
        return f"{value:.{max(2 + decimals - math.floor(math.log10(std)), 0)}f}"

    def compute_disagreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        difference = (self.units.scale_targets(actual) - self.units.scale_targets(expected)).abs().amax(1)
        return difference * (difference > 0.1)

    def extract_columns(self, outputs: Tensor, targets: Tensor) -> Columns:
        return {"is_valid": ~targets.isnan().any(1), "outputs": outputs, "target": targets}

    def compute_sample_losses(self, columns: Columns) -> Tensor:
        outputs, targets = (self.units.scale_targets(columns[name]) for name in ("outputs", "target"))
        return functional.huber_loss(outputs, targets, reduction="none").mean(1)

    def _compute_per_target(self, columns: Columns) -> dict[str, Tensor]:
        outputs, targets, torchmetrics = columns["outputs"].double(), columns["target"].double(), import_torchmetrics()
        # Standardize, because torchmetrics treats any sum of squares below 1e-4 as zero.
        std, mean = torch.std_mean(targets, 0, correction=0)
        standardized = (outputs - mean) / std, (targets - mean) / std
        r2 = torchmetrics.r2_score(*standardized, multioutput="raw_values") if len(outputs) > 1 else std
        metrics = {
            "r2": r2.where(std > 0, math.nan),
            "mae": torchmetrics.mean_absolute_error(outputs, targets, num_outputs=len(self.labels)),
            "rmse": torchmetrics.mean_squared_error(outputs, targets, squared=False, num_outputs=len(self.labels)),
        }
        return {name: values.reshape(-1) for name, values in metrics.items()}

    def compute_primary_metric(self, columns: Columns) -> float:
        return float(self._compute_per_target(columns)["r2"].nanmean())

    def compute_secondary_metrics(self, columns: Columns) -> dict[str, float]:
        return {name: float(values.nanmean()) for name, values in self._compute_per_target(columns).items()}

    def detect_failure(self, columns: Columns, metrics: dict[str, float]) -> str | None:
        return "it is no better than predicting the mean" if metrics.get("r2", 1) <= 0 else None

    def compute_covariance_terms(self, columns: Columns) -> Tensor:
        outputs, targets = center_columns(columns["outputs"]), center_columns(columns["target"])
        return (outputs * targets / targets.square().mean(0)).nansum(1)

    def compute_details(self, columns: Columns, image_names: Sequence[str]) -> dict[str, Any]:
        metrics = self._compute_per_target(columns)

        def round_metrics(index: int) -> dict[str, float | None]:
            return {name: METRIC_SPECS[name].round_value(float(values[index])) for name, values in metrics.items()}

        return {"per_column": {label: round_metrics(index) for index, label in enumerate(self.labels)}}

    def compute_errors(self, columns: Columns) -> Tensor:
        errors = (columns["outputs"] - columns["target"]).abs().nan_to_num(0)
        return (errors / (_LABEL_ERROR_RATIO * errors.median(0).values).clamp(min=1e-30)).amax(1)

    def describe_samples(self, columns: Columns) -> list[tuple[str, str]]:
        def format_row(row: Tensor) -> str:
            return ", ".join(f"{name} {self.format_value(value)}" for name, value in self.build_predictions(row, 0))

        return list(zip(map(format_row, columns["outputs"]), map(format_row, columns["target"]), strict=True))

    def build_plots(self, columns: Columns) -> list[Plot]:
        stride = math.ceil(len(columns["target"]) / _MAX_POINTS)
        targets, outputs = (columns[name][::stride].T for name in ("target", "outputs"))
        return [
            Plot(label, "Target", "Prediction", {"": (targets[index], outputs[index])}, ".", diagonal=True)
            for index, label in enumerate(self.labels[:_MAX_PLOTS])
        ]
