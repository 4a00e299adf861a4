"""Multi-label classification: any number of tags per image."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo.tasks.base import Columns
from zoo.tasks.classification import Classification, Ranking, compute_macro_average
from zoo.tasks.significance import center_columns

LabelSet = tuple[str, ...]
_LABEL_ERROR_ODDS = 9  # Odds against a target above which it is a suspected label error.


class Multilabel(Classification):
    """Predicts each tag independently, with a sigmoid and binary cross-entropy."""

    name, noun = "multi", "tags"
    metric_names = ("map", "macro_f1", "auroc", "ece")
    padding_target, has_thresholds, has_independent_labels = -1, True, True

    @staticmethod
    def get_strata(labels: Sequence[LabelSet]) -> Sequence[str]:
        """Return each image's least frequent tag."""
        counts = Counter(chain.from_iterable(labels))
        return [min(tags, key=lambda tag: (counts[tag], tag), default="") for tags in labels]

    @staticmethod
    def get_label_names(labels: Sequence[LabelSet], dataset_names: Sequence[str]) -> Sequence[str]:
        return sorted(set(chain.from_iterable(labels)))

    def encode_labels(self, labels: Sequence[LabelSet], output_indices: Mapping[str, int]) -> Tensor:
        targets = torch.zeros(len(labels), len(self.labels))
        rows = [row for row, tags in enumerate(labels) for _ in tags]
        targets[rows, [output_indices[tag] for tags in labels for tag in tags]] = 1
        return targets

    def compute_loss(self, outputs: Tensor, targets: Tensor, loss_name: str, smoothing: float) -> Tensor:
        smoothed = targets * (1 - smoothing) + smoothing / max(outputs.shape[1], 2)
        return functional.binary_cross_entropy_with_logits(outputs, smoothed)

    def compute_head_affine(self, ridge_outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return a gain that puts a tag's positives two logits above its negatives, and the prior logits."""
        centered = targets - targets.mean(0)
        margin = (ridge_outputs * centered).sum() / centered.square().sum().clamp(min=1e-12)
        return 2 / margin.clamp(min=0.05), self.compute_prior_logits(targets, torch.ones(len(targets))).float()

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def compute_predictions(self, columns: Columns) -> Tensor:
        return columns["outputs"].double().sigmoid()

    def decide_labels(self, values: Tensor) -> list[str]:
        return list(compress(self.labels, (values >= self.get_thresholds()).tolist()))

    def compute_disagreement(self, actual: Tensor, expected: Tensor) -> Tensor:
        actual_margin, expected_margin = (logits.sigmoid() - self.get_thresholds() for logits in (actual, expected))
        return (2 * expected_margin.abs() * (actual_margin * expected_margin < 0)).amax(1)

    def compute_prior_logits(self, targets: Tensor, weights: Tensor) -> Tensor:
        return ((weights.double() @ targets.double() + 0.5) / (weights.sum() + 1)).logit()

    def extract_columns(self, outputs: Tensor, targets: Tensor) -> Columns:
        return {"is_valid": targets[:, 0] != self.padding_target, "outputs": outputs, "target": targets >= 0.5}

    def rescale_logits(self, columns: Columns, scale: Tensor, shift: Tensor) -> Columns:
        return columns | {"outputs": columns["outputs"] * scale + shift}

    def compute_sample_losses(self, columns: Columns) -> Tensor:
        return self.compute_nll(columns).mean(1)

    def compute_nll(self, columns: Columns) -> Tensor:
        outputs, targets = columns["outputs"], columns["target"].to(columns["outputs"])
        return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")

    def compute_importance_weights(self, targets: Tensor, prior_logits: Tensor) -> Tensor:
        """A tag that all images have, or none, gets no weight: no weighting gives it its prior frequency."""
        prior, positives, negatives = prior_logits.sigmoid(), targets.sum(0), (~targets).sum(0)
        return torch.where(targets, prior / positives, (1 - prior) / negatives) * (positives * negatives > 0)

    def compute_confidence(self, columns: Columns) -> tuple[Tensor, Tensor]:
        return self.compute_predictions(columns), columns["target"]

    def iter_rankings(self, columns: Columns) -> Iterator[Ranking]:
        rankings = map(Ranking, self.labels, self.get_probabilities(columns).T, columns["target"].T)
        return (ranking for ranking in rankings if ranking.targets.any())

    def compute_primary_metric(self, columns: Columns) -> float:
        return compute_macro_average(ranking.compute_average_precision() for ranking in self.iter_rankings(columns))

    def compute_secondary_metrics(self, columns: Columns) -> dict[str, float]:
        rows = self.evaluate_thresholds(columns).values()
        return {
            "macro_f1": compute_macro_average(row["f1"] for row in rows if row["samples"]),
            "auroc": compute_macro_average(ranking.compute_auroc() for ranking in self.iter_rankings(columns)),
            "ece": self.compute_ece(columns),
        }

    def compute_covariance_terms(self, columns: Columns) -> Tensor:
        return (center_columns(self.get_probabilities(columns)) * center_columns(columns["target"])).sum(1)

    def detect_failure(self, columns: Columns, metrics: dict[str, float]) -> str | None:
        return "it ranks the images no better than chance" if metrics.get("auroc", 100) <= 50 else None

    def compute_details(self, columns: Columns, image_names: Sequence[str]) -> dict[str, Any]:
        rows = self.evaluate_thresholds(columns)
        per_class = {
            tag.label: {"average_precision": round(tag.compute_average_precision(), 2)} | rows[tag.label]
            for tag in self.iter_rankings(columns)
        }
        return {"mistakes": list(compress(image_names, self.compute_errors(columns).tolist())), "per_class": per_class}

    def compute_errors(self, columns: Columns) -> Tensor:
        logits, targets = columns["outputs"].double().nan_to_num(0), columns["target"]
        errors = torch.where(targets, -logits, logits) / math.log(_LABEL_ERROR_ODDS)
        is_incorrect = self.get_decisions(columns) != targets
        return (errors.clamp(min=1e-9) * is_incorrect).amax(1)

    def describe_samples(self, columns: Columns) -> list[tuple[str, str]]:
        def describe_sample(probabilities: Tensor, decisions: Tensor, targets: Tensor) -> tuple[str, str]:
            indices = decisions.nonzero()[:, 0].tolist()
            predicted = (f"{self.labels[i]} ({self.format_value(float(probabilities[i]))})" for i in indices)
            return ", ".join(predicted) or "no tag", ", ".join(compress(self.labels, targets.tolist())) or "no tag"

        return list(
            map(describe_sample, self.get_probabilities(columns), self.get_decisions(columns), columns["target"])
        )
