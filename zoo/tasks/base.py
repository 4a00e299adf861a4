"""The abstract `Task`: target encoding, loss, predictions, metrics and report content."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from zoo.tasks.metrics import METRIC_SPECS
from zoo.tasks.significance import is_significant
from zoo.tasks.target_scaler import TargetScaler

Columns = dict[str, Tensor]  # Per-image evaluation data: each tensor has one row per image.
NON_FINITE_OUTPUTS = "its outputs are not finite numbers"


class Plot(NamedTuple):
    """The data of one plot in the evaluation report.

    Attributes:
        title: Plot title.
        x_label: Label of the x axis.
        y_label: Label of the y axis.
        lines: The (x, y) values of each line, keyed by legend entry.
        style: Matplotlib format string.
        diagonal: Whether to draw the reference line y = x.
    """

    title: str
    x_label: str
    y_label: str
    lines: dict[str, tuple[Tensor, Tensor]]
    style: str = "-"
    diagonal: bool = False


def select_rows(columns: Columns, rows: Tensor | slice) -> Columns:
    """Index every column with `rows`: a mask, an index tensor or a slice."""
    return {name: column[rows] for name, column in columns.items()}


def concat_columns(parts: Sequence[Columns]) -> Columns:
    """Concatenate the rows of the columns that all `parts` have. Return {} if `parts` is empty."""
    names = [name for name in (parts or [{}])[0] if all(name in part for part in parts)]
    return {name: torch.cat([part[name] for part in parts]) for name in names}


@dataclass(frozen=True)
class Task(ABC):
    """Defines how one model's targets are encoded and how its outputs are trained, decoded and evaluated.

    Attributes:
        labels: The name of each network output.
        units: The scaler of regression targets.
        thresholds: Decision thresholds, keyed by label.
        name: The key in `TASKS`, and the value of `--task`.
        noun: The plural noun for the labels in messages.
        metric_names: Keys of `METRIC_SPECS`. The first is the primary metric.
        strong_effect: A metric, and the value from which a model passes even if too few images make it significant.
        padding_target: The target value that marks a padding row in a batch.
        prediction_type: The named tuple type of one prediction.
        default_top_k: The default number of predictions per image, or None for all.
        is_scale_invariant: Whether a label remains valid when the image is cropped or resized.
    """

    labels: tuple[str, ...]
    units: TargetScaler = field(default_factory=TargetScaler)
    thresholds: Mapping[str, float] = field(default_factory=dict)

    name: ClassVar[str]
    noun: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]]
    strong_effect: ClassVar[tuple[str, float]]
    padding_target: ClassVar[float]
    prediction_type: ClassVar[Any]
    default_top_k: ClassVar[int | None] = None
    is_scale_invariant: ClassVar[bool] = True

    # Targets

    @staticmethod
    @abstractmethod
    def get_strata(labels: Sequence[Any]) -> Sequence[Hashable]:
        """Return the stratum of each sample label, for stratified splitting and sampling."""

    @staticmethod
    @abstractmethod
    def get_label_names(labels: Sequence[Any], dataset_names: Sequence[str]) -> Sequence[str]:
        """Return the subset of `dataset_names` that the sample `labels` use."""

    @abstractmethod
    def encode_labels(self, labels: Sequence[Any], output_indices: Mapping[str, int]) -> Tensor:
        """Encode sample `labels` as targets. `output_indices` maps each label name to a network output."""

    def format_targets(self, targets: Tensor) -> Tensor:
        """Convert `targets` from any data loader to the dtype and shape that `encode_labels` returns."""
        return targets.float().view(len(targets), -1)

    def densify_targets(self, targets: Tensor) -> Tensor:
        """Return `targets` with one value per network output, such as a one-hot encoding."""
        return targets

    def fit_scaler(self, targets: Tensor) -> TargetScaler:
        """Fit a scaler to the training `targets`. The default is the identity."""
        return TargetScaler()

    # Training

    def apply_mixup(self, images: Tensor, targets: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
        """Apply Mixup or CutMix with the alphas `mixup` and `cutmix`, and return the images and dense targets.

        A batch of odd size is returned unchanged, because timm mixes pairs.
        """
        from timm.data import Mixup  # Slow to import.

        if len(images) % 2:
            return images, targets
        # With one class per image, timm's soft targets reveal the mixing weight.
        mixer = Mixup(mixup, cutmix, label_smoothing=0, num_classes=len(images))
        images, mix_weights = mixer(images, torch.arange(len(images), device=images.device))
        dense_targets = self.densify_targets(targets)
        return images, torch.lerp(dense_targets.flip(0), dense_targets, mix_weights[0, 0])

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor, loss_name: str, smoothing: float) -> Tensor:
        """Return the mean training loss of a batch. `loss_name` and `smoothing` come from the recipe."""

    @abstractmethod
    def compute_head_affine(self, ridge_outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gain and bias that initialize a new head from a centered ridge fit to the dense `targets`."""

    def choose_monitor(self, labels: Sequence[Any]) -> str:
        """Return the metric that should select the best epoch, given the training samples' `labels`."""
        return self.primary_metric

    # Predictions

    @abstractmethod
    def apply_activation(self, outputs: Tensor) -> Tensor:
        """Convert a batch of network `outputs` to the probabilities or values that `predict` reports."""

    @abstractmethod
    def build_predictions(self, values: Tensor, top_k: int) -> list[Any]:
        """Return `prediction_type` tuples for the activated `values` of one image."""

    def decide_labels(self, values: Tensor) -> list[str]:
        """Return the labels assigned to one image, given its activated `values` and the thresholds."""
        return []

    @abstractmethod
    def format_value(self, value: float, decimals: int = 0) -> str:
        """Format one activated `value` for display, with `decimals` additional digits."""

    @abstractmethod
    def compute_disagreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Return how much each image's prediction differs between two outputs: 0 if equal, 0.2 or more if clearly."""

    # Metrics

    @property
    def primary_metric(self) -> str:
        """The name of the metric that is reported first."""
        return self.metric_names[0]

    @property
    def reported_metrics(self) -> tuple[str, ...]:
        """The `metric_names` that are informative for these labels. The others are reported as None."""
        return self.metric_names

    @property
    def summary_keys(self) -> tuple[str, ...]:
        """The keys of `summarize_results` that are saved with a model."""
        return (*self.metric_names, "samples", "failure", "inconclusive")

    @abstractmethod
    def extract_columns(self, outputs: Tensor, targets: Tensor) -> Columns:
        """Reduce a batch to the columns that the metrics need.

        They include "outputs", and "is_valid", which is False for padding rows. The other keys are
        stored in cross-validation fold files, so they must not be renamed.
        """

    @abstractmethod
    def compute_sample_losses(self, columns: Columns) -> Tensor:
        """Return the validation loss of each image."""

    @abstractmethod
    def compute_primary_metric(self, columns: Columns) -> float:
        """Return the primary metric, or NaN if it is undefined."""

    @abstractmethod
    def compute_secondary_metrics(self, columns: Columns) -> dict[str, float]:
        """Return the other metrics in `metric_names`, for finite outputs."""

    def compute_metrics(self, columns: Columns) -> dict[str, float]:
        """Return the values that each validation logs: the loss, and the metrics that are defined."""
        metrics = {self.primary_metric: self.compute_primary_metric(columns)}
        metrics |= self.compute_secondary_metrics(columns) if self.is_finite(columns) else {}
        defined = {name: value for name, value in metrics.items() if math.isfinite(value)}
        return {"loss": float(self.compute_sample_losses(columns).double().mean())} | defined

    def summarize_results(self, columns: Columns, image_names: Sequence[str], group_ids: Tensor) -> dict[str, Any]:
        """Return the rounded metrics and details that `evaluate` reports.

        "failure" is a reason, or None. "inconclusive" is whether the model has not failed, but the images are too
        few to distinguish it from chance. Images with equal `group_ids` count as one observation.
        """
        metrics = self.compute_metrics(columns)
        summary: dict[str, Any] = dict.fromkeys(self.metric_names)
        summary |= {name: METRIC_SPECS[name].round_value(metrics.get(name)) for name in self.reported_metrics}
        failure = self.detect_failure(columns, metrics) if self.is_finite(columns) else NON_FINITE_OUTPUTS
        is_unproven = not failure and not is_significant(self.compute_covariance_terms(columns), group_ids)
        if is_unproven and metrics.get(self.strong_effect[0], math.inf) < self.strong_effect[1]:
            failure = "it is not significantly better than chance"
        summary |= {"samples": len(image_names), "failure": failure, "inconclusive": is_unproven and not failure}
        return summary | self.compute_details(columns, image_names)

    def is_finite(self, columns: Columns) -> bool:
        """Return whether the outputs are free of NaN and infinity."""
        return bool(columns["outputs"].isfinite().all())

    @abstractmethod
    def detect_failure(self, columns: Columns, metrics: dict[str, float]) -> str | None:
        """Return a reason if the model is no better than a trivial baseline, and None otherwise."""

    @abstractmethod
    def compute_covariance_terms(self, columns: Columns) -> Tensor:
        """Return each image's term of the covariance between predictions and targets, summed over the labels."""

    @abstractmethod
    def compute_details(self, columns: Columns, image_names: Sequence[str]) -> dict[str, Any]:
        """Return the task-specific entries of `summarize_results`, such as per-class metrics."""

    # Reports

    @abstractmethod
    def compute_errors(self, columns: Columns) -> Tensor:
        """Return each image's error magnitude: 0 if correct, and above 1 for a suspected label error."""

    @abstractmethod
    def describe_samples(self, columns: Columns) -> list[tuple[str, str]]:
        """Return each image's (prediction, target) as display text."""

    def compute_predictions(self, columns: Columns) -> Tensor | None:
        """Return the activated outputs in label order, or None if `columns` holds only some of them."""
        return self.apply_activation(columns["outputs"])

    @abstractmethod
    def build_plots(self, columns: Columns) -> list[Plot]:
        """Return the plots for the evaluation report."""

    def get_confusion_pairs(self, columns: Columns) -> Tensor | None:
        """Return the target and predicted classes as a (2, images) tensor, or None if the task is not multiclass."""
        return None


def import_torchmetrics() -> Any:
    """Import `torchmetrics.functional` on first use: it takes over a second, and prediction does not need it."""
    from torchmetrics import functional

    return functional
