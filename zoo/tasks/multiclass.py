"""Multiclass and binary classification: exactly one class per image."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo.tasks.base import Columns
from zoo.tasks.classification import Classification, Ranking, compute_macro_average, compute_precision_recall
from zoo.tasks.positive_class import find_positive_class

_MAX_LOGITS = 128  # Stored per image. Storing all would take memory quadratic in the class count.
IMBALANCE_RATIO = 4  # Largest to smallest class size above which the classes count as imbalanced.
_LABEL_ERROR_ODDS = 5  # Predicted to target probability ratio above which the target is a suspected label error.


class Multiclass(Classification):
    """Predicts one class, with a softmax.

    Its columns hold each image's highest logits ("outputs") and their class indices ("classes"), the
    logit of the target class ("target_logit"), and one logit that represents all remaining classes
    ("other_logit", present only with more than 128 classes).
    """

    name, noun = "single", "classes"
    metric_names = ("top1", "top5", "balanced_top1", "macro_f1", "auroc", "average_precision", "ece")
    padding_target, default_top_k, has_independent_labels = -1, 5, False

    @staticmethod
    def get_strata(labels: Sequence[str]) -> Sequence[str]:
        return labels

    @staticmethod
    def get_label_names(labels: Sequence[str], dataset_names: Sequence[str]) -> Sequence[str]:
        return sorted(set(labels))

    def encode_labels(self, labels: Sequence[str], output_indices: Mapping[str, int]) -> Tensor:
        return torch.tensor([output_indices[label] for label in labels], dtype=torch.long)

    def format_targets(self, targets: Tensor) -> Tensor:
        is_distribution = targets.ndim == 2 and targets.shape[1] > 1
        return targets.float() if is_distribution else targets.flatten().long()

    def densify_targets(self, targets: Tensor) -> Tensor:
        if targets.ndim > 1:
            return targets
        return (targets[:, None] == torch.arange(len(self.labels), device=targets.device)).float()

    def compute_loss(self, outputs: Tensor, targets: Tensor, loss_name: str, smoothing: float) -> Tensor:
        if loss_name == "ce":
            return functional.cross_entropy(outputs, targets, label_smoothing=smoothing)
        # As in "ResNet strikes back": both classes of a mixed image count as present.
        smoothed = self.densify_targets(targets) * (1 - smoothing) + smoothing / outputs.shape[1]
        return functional.binary_cross_entropy_with_logits(outputs, (smoothed > 0.2).float())

    def compute_head_affine(self, ridge_outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return a gain that leaves the head underconfident, so that the backbone still gets large gradients."""
        margin = (ridge_outputs * targets).sum(1).mean().clamp(min=0.05)
        return 0.3 * math.log(9 * len(self.labels)) / margin, torch.zeros(())

    def choose_monitor(self, labels: Sequence[str]) -> str:
        """Return top-1, or for imbalanced classes balanced top-1.

        Two imbalanced classes use AUROC: their threshold is chosen after training, so only the ranking matters.
        """
        counts = Counter(labels).values()
        imbalanced_metric = "auroc" if len(counts) == 2 else "balanced_top1"
        return imbalanced_metric if max(counts) > IMBALANCE_RATIO * min(counts) else "top1"

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    @property
    def has_thresholds(self) -> bool:
        return len(self.labels) == 2

    def decide_labels(self, values: Tensor) -> list[str]:
        for positive, threshold in self.thresholds.items():
            index = self.labels.index(positive)
            return [self.labels[index if values[index] >= threshold else 1 - index]]
        return [self.labels[int(values.argmax())]]

    def compute_disagreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        probabilities = self.apply_activation(expected)
        return probabilities.amax(1) - probabilities.gather(1, actual.argmax(1, True))[:, 0]

    def compute_prior_logits(self, targets: Tensor, weights: Tensor) -> Tensor:
        logits = (targets.bincount(weights.double(), len(self.labels)) + 0.5).log()
        return logits - logits.mean()

    def extract_columns(self, outputs: Tensor, targets: Tensor) -> Columns:
        targets = targets.argmax(1) if targets.ndim > 1 else targets
        top_logits, classes = outputs.topk(min(_MAX_LOGITS, outputs.shape[1]))
        columns = {
            "is_valid": targets != self.padding_target,
            "outputs": top_logits,
            "classes": classes.int(),
            "target": targets,
            "target_logit": outputs.gather(1, targets.clamp(min=0)[:, None])[:, 0],
        }
        if other_count := outputs.shape[1] - top_logits.shape[1]:
            columns["other_logit"] = outputs.scatter(1, classes, -math.inf).logsumexp(1) - math.log(other_count)
        return columns

    def rescale_logits(self, columns: Columns, scale: Tensor, shift: Tensor) -> Columns:
        shifts = {"outputs": shift[columns["classes"]], "target_logit": shift[columns["target"]]}
        shifts |= {"other_logit": shift.mean()} if "other_logit" in columns else {}
        return columns | {name: columns[name] * scale + offset for name, offset in shifts.items()}

    def _compute_logsumexp(self, columns: Columns) -> Tensor:
        total = columns["outputs"].double().logsumexp(1)
        if "other_logit" not in columns:
            return total
        return total.logaddexp(columns["other_logit"] + math.log(len(self.labels) - _MAX_LOGITS))

    def _compute_probabilities(self, columns: Columns) -> Tensor:
        return (columns["outputs"] - self._compute_logsumexp(columns)[:, None]).exp()

    def _predict_classes(self, columns: Columns) -> Tensor:
        return columns["classes"].gather(1, columns["outputs"].argmax(1, True))[:, 0].long()

    def _is_correct(self, columns: Columns) -> Tensor:
        return (self._predict_classes(columns) == columns["target"]) & columns["target_logit"].isfinite()

    def compute_sample_losses(self, columns: Columns) -> Tensor:
        return self._compute_logsumexp(columns) - columns["target_logit"]

    def compute_nll(self, columns: Columns) -> Tensor:
        return self.compute_sample_losses(columns)

    def compute_importance_weights(self, targets: Tensor, prior_logits: Tensor) -> Tensor:
        return prior_logits.softmax(0)[targets] / targets.bincount()[targets]

    def compute_confidence(self, columns: Columns) -> tuple[Tensor, Tensor]:
        return (columns["outputs"].amax(1) - self._compute_logsumexp(columns)).exp(), self._is_correct(columns)

    def iter_rankings(self, columns: Columns) -> Iterator[Ranking]:
        if self.has_thresholds:
            positive = next(iter(self.thresholds), None) or find_positive_class(self.labels)
            for index, label in enumerate(self.labels):
                if positive in (None, label):
                    yield Ranking(label, self.get_probabilities(columns)[:, index], columns["target"] == index)
            return
        support = columns["target"].bincount(minlength=len(self.labels)).tolist()
        indices = [index for index, count in enumerate(support) if count]
        order = columns["classes"].flatten().argsort(stable=True)
        offsets = [0, *columns["classes"].flatten().bincount(minlength=len(support)).cumsum(0).tolist()]
        probabilities = self._compute_probabilities(columns).flatten()[order]
        is_target = (columns["classes"] == columns["target"][:, None]).flatten()[order]
        for index in indices:
            span = slice(offsets[index], offsets[index + 1])
            tied_positives = support[index] - int(is_target[span].sum())
            unranked = tied_positives, len(columns["target"]) - len(is_target[span]) - tied_positives
            yield Ranking(self.labels[index], probabilities[span], is_target[span], unranked)

    @property
    def reported_metrics(self) -> tuple[str, ...]:
        return tuple(name for name in self.metric_names if name != "top5" or len(self.labels) > 5)

    def compute_primary_metric(self, columns: Columns) -> float:
        return 100 * float(self._is_correct(columns).double().mean())

    def compute_secondary_metrics(self, columns: Columns) -> dict[str, float]:
        top5 = columns["outputs"].topk(min(5, len(self.labels))).indices
        is_in_top5 = (columns["classes"].gather(1, top5) == columns["target"][:, None]).any(1)
        counts, rankings = self._count_per_class(columns).values(), list(self.iter_rankings(columns))
        return {
            "top5": 100 * float(is_in_top5.double().mean()),
            "balanced_top1": compute_macro_average(100 * tp / support for tp, _, support in counts if support),
            "macro_f1": compute_macro_average(200 * tp / (predicted + support) for tp, predicted, support in counts),
            "auroc": compute_macro_average(map(Ranking.compute_auroc, rankings)),
            "average_precision": compute_macro_average(map(Ranking.compute_average_precision, rankings)),
            "ece": self.compute_ece(columns),
        }

    def _count_per_class(self, columns: Columns) -> dict[str, tuple[int, ...]]:
        """Return (true positives, predicted count, support) for each class that occurs.

        torchmetrics is not used, because its confusion matrix is quadratic in the class count.
        """
        classes = columns["target"][self._is_correct(columns)], self._predict_classes(columns), columns["target"]
        table = torch.stack([indices.bincount(minlength=len(self.labels)) for indices in classes], 1).tolist()
        return {label: tuple(counts) for label, counts in zip(self.labels, table, strict=True) if any(counts)}

    def detect_failure(self, columns: Columns, metrics: dict[str, float]) -> str | None:
        counts, total = columns["target"].unique(return_counts=True)[1], len(columns["target"])
        majority_count = int(counts.max())
        # With unequal classes, a model can rank well and yet have a lower top-1 than the majority class.
        ranks_well = metrics.get("auroc", 0) >= self.strong_effect[1] and (
            majority_count > IMBALANCE_RATIO * counts.min() or round(metrics["balanced_top1"] * len(counts), 6) > 100
        )
        if int(self._is_correct(columns).sum()) <= majority_count < total and not ranks_well:
            return f"it is no better than predicting the majority class ({majority_count / total:.1%})"
        return None

    def compute_covariance_terms(self, columns: Columns) -> Tensor:
        """Expand the product of the centered probabilities and one-hot targets, which are too large to store."""
        probabilities, classes, targets = self._compute_probabilities(columns), columns["classes"], columns["target"]
        frequencies = targets.bincount(minlength=len(self.labels)).double() / len(targets)
        means = classes.flatten().bincount(probabilities.flatten(), len(self.labels)) / len(targets)
        centered_targets = (classes == targets[:, None]).double() - frequencies[classes]
        return (probabilities * centered_targets).sum(1) - means[targets] + means @ frequencies

    def compute_details(self, columns: Columns, image_names: Sequence[str]) -> dict[str, Any]:
        is_correct, class_counts = self._is_correct(columns).tolist(), self._count_per_class(columns)
        return {
            "correct": sum(is_correct),
            "mistakes": [name for name, correct in zip(image_names, is_correct, strict=True) if not correct],
            "per_class": {label: compute_precision_recall(*counts) for label, counts in class_counts.items()},
            "at_threshold": {label: self.evaluate_thresholds(columns)[label] for label in self.thresholds},
        }

    def compute_errors(self, columns: Columns) -> Tensor:
        margin = (columns["outputs"].amax(1) - columns["target_logit"]).nan_to_num(0)
        return (margin / math.log(_LABEL_ERROR_ODDS)).clamp(min=1e-9) * ~self._is_correct(columns)

    def describe_samples(self, columns: Columns) -> list[tuple[str, str]]:
        tensors = self._predict_classes(columns), self.compute_confidence(columns)[0], columns["target"]
        return [
            (f"{self.labels[predicted]} ({self.format_value(probability)})", self.labels[target])
            for predicted, probability, target in zip(*(tensor.tolist() for tensor in tensors), strict=True)
        ]

    def compute_predictions(self, columns: Columns) -> Tensor | None:
        probabilities = self._compute_probabilities(columns).gather(1, columns["classes"].argsort(1))
        return None if "other_logit" in columns else probabilities

    def get_confusion_pairs(self, columns: Columns) -> Tensor:
        return torch.stack((columns["target"], self._predict_classes(columns)))
