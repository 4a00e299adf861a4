"""Shared by the classification tasks: AUROC, average precision, precision/recall, calibration error and plots."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from zoo.tasks.base import Columns, Plot, Task, import_torchmetrics

DEFAULT_THRESHOLD = 0.5
_CALIBRATION_BINS, _MAX_CURVES = 15, 8


class Prediction(NamedTuple):
    """One predicted class or tag.

    Attributes:
        label: The name of the class or tag.
        probability: Its probability, from 0 to 1.
    """

    label: str
    probability: float


class Ranking(NamedTuple):
    """The one-vs-rest probabilities of one label.

    Attributes:
        label: The label's name.
        probabilities: The label's probability for each ranked image.
        targets: Whether each ranked image has the label.
        unranked: The counts of further (positive, negative) images, which tie below all ranked images.
    """

    label: str
    probabilities: Tensor
    targets: Tensor
    unranked: tuple[int, int] = (0, 0)

    @property
    def counts(self) -> tuple[int, int]:
        """The total numbers of (positive, negative) images."""
        positives = int(self.targets.sum())
        return positives + self.unranked[0], len(self.targets) - positives + self.unranked[1]

    def compute_auroc(self) -> float:
        """Return the AUROC in percent, or NaN without both positives and negatives."""
        (positives, negatives), (tied_positives, tied_negatives) = self.counts, self.unranked
        ranked_pairs = (positives - tied_positives) * (negatives - tied_negatives)
        ranked_auroc = ranked_pairs and compute_binary_metric("auroc", self.probabilities, self.targets)
        concordant_pairs = float(ranked_auroc) * ranked_pairs + (positives - tied_positives / 2) * tied_negatives
        return 100 * concordant_pairs / (positives * negatives) if positives and negatives else math.nan

    def compute_average_precision(self) -> float:
        """Return the average precision in percent, or NaN without positives."""
        (positives, negatives), tied = self.counts, self.unranked[0]
        ranked_ap = positives > tied and compute_binary_metric("average_precision", self.probabilities, self.targets)
        total = float(ranked_ap) * (positives - tied) + tied * positives / (positives + negatives)
        return 100 * total / positives if positives else math.nan


def compute_binary_metric(name: str, *arguments: Any) -> Any:
    """Call the torchmetrics function `binary_<name>` with `arguments`, without input validation."""
    return getattr(import_torchmetrics().classification, f"binary_{name}")(*arguments, validate_args=False)


def compute_precision_recall(true_positives: int, predicted_count: int, support: int) -> dict[str, float]:
    """Return one label's precision, recall and F1 in percent, and its `support` as "samples"."""
    return {
        "precision": round(100 * true_positives / max(predicted_count, 1), 2),
        "recall": round(100 * true_positives / max(support, 1), 2),
        "f1": round(200 * true_positives / max(predicted_count + support, 1), 2),
        "samples": support,
    }


def compute_macro_average(values: Iterable[float]) -> float:
    """Return the mean of the per-label `values` that are not NaN, or NaN if there are none."""
    return fmean([value for value in values if not math.isnan(value)] or [math.nan])


class Classification(Task):
    """Base class of the tasks whose outputs are logits.

    Attributes:
        has_independent_labels: Whether each logit is a separate binary prediction.
    """

    has_independent_labels: ClassVar[bool]
    prediction_type, strong_effect = Prediction, ("auroc", 75)

    @abstractmethod
    def compute_prior_logits(self, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the logits of the label frequencies in `targets`, with one of `weights` per image."""

    @property
    @abstractmethod
    def has_thresholds(self) -> bool:
        """Whether labels are decided by probability thresholds rather than by argmax."""

    @abstractmethod
    def rescale_logits(self, columns: Columns, scale: Tensor, shift: Tensor) -> Columns:
        """Return `columns` with the logits replaced by `logits * scale + shift`."""

    @abstractmethod
    def compute_nll(self, columns: Columns) -> Tensor:
        """Return the negative log-likelihood of each element of the "target" column."""

    @abstractmethod
    def compute_importance_weights(self, targets: Tensor, prior_logits: Tensor) -> Tensor:
        """Return a weight for each element of `targets`, which gives the labels the frequencies of `prior_logits`."""

    def get_probabilities(self, columns: Columns) -> Tensor:
        """Return the model's (images, labels) probabilities, not cross-fitted. It requires `has_thresholds`."""
        probabilities = columns["probability"] if "probability" in columns else self.compute_predictions(columns)
        assert probabilities is not None
        return probabilities.nan_to_num(0)

    def get_thresholds(self) -> Tensor:
        """Return the threshold of each label, or `DEFAULT_THRESHOLD` where it has none."""
        return torch.tensor([self.thresholds.get(name, DEFAULT_THRESHOLD) for name in self.labels], dtype=torch.float64)

    def get_decisions(self, columns: Columns) -> Tensor:
        """Return the (images, labels) mask of the labels that reach their thresholds, cross-fitted if available."""
        return (
            columns["decision"] if "decision" in columns else self.get_probabilities(columns) >= self.get_thresholds()
        )

    def evaluate_thresholds(self, columns: Columns) -> dict[str, dict[str, float]]:
        """Return each label's threshold, with the precision, recall and F1 of `get_decisions`."""
        decisions, targets = self.get_decisions(columns), self.densify_targets(columns["target"]).bool()
        counts = torch.stack((decisions & targets, decisions, targets), 2).sum(0).tolist()
        return {
            label: {"threshold": threshold} | compute_precision_recall(*label_counts)
            for label, threshold, label_counts in zip(self.labels, self.get_thresholds().tolist(), counts, strict=True)
        }

    @abstractmethod
    def iter_rankings(self, columns: Columns) -> Iterator[Ranking]:
        """Yield a ranking for each label that occurs in the targets, or only for the positive one of two classes."""

    @abstractmethod
    def compute_confidence(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Return the predicted probabilities that the calibration error covers, and their observed outcomes."""

    def build_predictions(self, values: Tensor, top_k: int) -> list[Prediction]:
        probabilities, indices = (part.tolist() for part in values.topk(min(top_k, len(values))))
        return [Prediction(self.labels[index], value) for index, value in zip(indices, probabilities, strict=True)]

    def format_value(self, value: float, decimals: int = 0) -> str:
        return f"{value:.{decimals}%}"

    def compute_ece(self, columns: Columns) -> float:
        """Return the expected calibration error in percent."""
        confidence, outcomes = self._get_confidence(columns)
        return 100 * float(compute_binary_metric("calibration_error", confidence, outcomes, _CALIBRATION_BINS))

    def build_plots(self, columns: Columns) -> list[Plot]:
        rankings = [ranking for ranking in self.iter_rankings(columns) if all(ranking.counts) and ranking.targets.any()]
        weakest = sorted(rankings, key=Ranking.compute_average_precision)[:_MAX_CURVES]
        suffix = f", {_MAX_CURVES} weakest {self.noun}" if len(rankings) > _MAX_CURVES else ""
        roc_curves, pr_curves = {}, {}
        for label, probabilities, targets, (tied_positives, tied_negatives) in weakest:
            tied_targets = torch.arange(tied_positives + tied_negatives) < tied_positives
            inputs = torch.cat((probabilities, torch.zeros(len(tied_targets)))), torch.cat((targets, tied_targets))
            roc_curves[label] = compute_binary_metric("roc", *inputs)[:2]
            precision, recall, _ = compute_binary_metric("precision_recall_curve", *inputs)
            pr_curves[label] = recall, precision
        plots = [
            Plot(f"ROC{suffix}", "False positive rate", "Recall", roc_curves, diagonal=True),
            Plot(f"Precision and recall{suffix}", "Recall", "Precision", pr_curves),
        ]
        return [*(plots if weakest else []), self._build_reliability_plot(columns)]

    def _build_reliability_plot(self, columns: Columns) -> Plot:
        confidence, outcomes = self._get_confidence(columns)
        bins = (confidence * _CALIBRATION_BINS).long().clamp(max=_CALIBRATION_BINS - 1)
        counts = bins.bincount()
        is_populated = counts >= min(5, int(counts.max()))
        x, y = ((bins.bincount(values.double()) / counts)[is_populated] for values in (confidence, outcomes))
        return Plot("Reliability", "Probability", "Observed frequency", {"": (x, y)}, "o-", diagonal=True)

    def _get_confidence(self, columns: Columns) -> tuple[Tensor, Tensor]:
        confidence, outcomes = self.compute_confidence(columns)
        return confidence.flatten(), outcomes.flatten()
