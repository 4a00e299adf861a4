"""Fitting of the out-of-distribution detector, from features of training images and scores of held-out ones."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from zoo.attention.ops import fuse_in_eval_mode
from zoo.classifier.model import Classifier
from zoo.data.datamodule import ImageData
from zoo.data.remote.streaming import order_by_shard
from zoo.networks.ood import OODDetector, ScoredNetwork, normalize_features
from zoo.training.linear_probe import PROBE_BATCH_SIZE, iter_eval_batches, sample_stratified
from zoo.utils import distributed
from zoo.utils.console import log, track_progress
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights

FLAGGED_FRACTION = 0.05
_MIN_HOLDOUT_COUNT = 19
"""A new image exceeds the largest of n scores with a probability of 1 / (n + 1), which must not exceed 5%."""
_MIN_SAMPLES, _MAX_SAMPLES, _SAMPLES_PER_CLASS = 256, 8192, 16
_MAX_RANK, _SAMPLES_PER_DIRECTION, _FOLD_COUNT = 128, 4, 5
_MIN_THRESHOLD = 1e-3
"""Smaller distances are rounding errors."""


def count_fit_images(label_count: int) -> int:
    """Return the maximum number of training images whose features are computed for the fit."""
    return min(max(_SAMPLES_PER_CLASS * label_count, _MIN_SAMPLES), _MAX_SAMPLES)


def fit_detector(features: Tensor, strata: Sequence[Hashable]) -> OODDetector:
    """Fit a detector whose scores are unscaled distances to (N, D) `features`, with one mean for each of `strata`."""
    ids: dict[Hashable, int] = {}
    classes = torch.tensor([ids.setdefault(stratum, len(ids)) for stratum in strata])
    features = normalize_features(features)
    means = torch.zeros(len(ids), features.shape[1]).index_add(0, classes, features) / classes.bincount()[:, None]
    _, singular_values, directions = torch.linalg.svd(features - means[classes], full_matrices=False)
    variances = singular_values.square()
    # Far fewer directions than images, so that they do not span any one image's features.
    rank = min(max(len(features) // _SAMPLES_PER_DIRECTION, 1), _MAX_RANK, len(variances))
    ridge = variances.sum() / features.shape[1] + 1e-12  # The mean variance.
    basis = directions[:rank].T * (variances[:rank] / (variances[:rank] + ridge)).sqrt()
    return OODDetector(center := features.mean(0), means - center, basis, torch.tensor(1.0))


def compute_threshold(distances: Tensor) -> Tensor:
    """Return the distance that `FLAGGED_FRACTION` of new images exceed on average, given those of held-out images."""
    quantile = np.quantile(distances.numpy(), 1 - FLAGGED_FRACTION, method="weibull")
    return torch.tensor(max(float(quantile), _MIN_THRESHOLD))


def _cross_fit_distances(features: Tensor, strata: Sequence[Hashable]) -> Tensor:
    """Return the distance of each row of `features` for a detector that was fitted on other rows."""
    order = sorted(range(len(strata)), key=lambda row: str(strata[row]))
    distances = []
    for fold in range(min(_FOLD_COUNT, len(order))):
        rows = [row for position, row in enumerate(order) if position % _FOLD_COUNT != fold]
        detector = fit_detector(features[rows], [strata[row] for row in rows])
        distances.append(detector(features[order[fold::_FOLD_COUNT]]))
    return torch.cat(distances)


class DetectorFitter:
    """Fits the detector of a trained model. Every rank must construct it and call `gather_distances`.

    The held-out images cost no additional pass: evaluation calls `compute_outputs`, which records their distances.

    Args:
        model: The trained model, on its device and in eval mode. It must not override `forward`.
        data: The run's data module.
    """

    def __init__(self, model: Classifier, data: ImageData) -> None:
        self._model, self._distances = model, [torch.zeros(0)]
        self._features, self._strata = self._sample_features(data)
        self._detector = distributed.run_on_rank_zero(self._fit_finite_features)
        self._network = self._detector and ScoredNetwork(model.net, self._detector)

    def _fit_finite_features(self) -> OODDetector | None:
        is_usable = len(self._features) > 1 and self._features.square().sum(1).isfinite().all()
        return fit_detector(self._features, self._strata) if is_usable else None

    @torch.no_grad()
    @fuse_in_eval_mode()
    def _sample_features(self, data: ImageData) -> tuple[Tensor, list[Hashable]]:
        """Return the features and strata of a stratified sample of the training images."""
        model, images, cached = self._model, data.validated.images["train"], data.cached_features.get("train")
        count = count_fit_images(len(model.labels)) if cached is None else _MAX_SAMPLES
        indices = sample_stratified(model.spec.task, images, count)
        indices = [indices[position] for position in order_by_shard([images[index].sample for index in indices])]
        samples = [images[index].sample for index in indices]
        strata = list(model.spec.task.get_strata([sample.label for sample in samples]))
        if cached is not None:
            return cached[indices], strata
        shard = distributed.get_rank_shard(samples)
        description, batch_count = "Fitting the out-of-distribution detector", -(-len(shard) // PROBE_BATCH_SIZE)
        batches = track_progress(iter_eval_batches(shard, model.transform), description, batch_count)
        features = [model.compute_features(pixels).cpu() for pixels in batches]
        return torch.cat([batch for part in distributed.all_gather_object(features) for batch in part]), strata

    def compute_outputs(self, images: Tensor) -> Tensor:
        """Return the model's outputs for a normalized batch of held-out `images`, and record their distances."""
        if self._network is None:
            return self._model.compute_logits(images)
        logits, distances = self._network(images)
        self._distances.append(distances.cpu())
        return self._model.spec.units.unscale_outputs(logits)

    def gather_distances(self) -> None:
        """Collect the distances that all ranks have recorded."""
        self._distances = distributed.all_gather_object(torch.cat(self._distances))

    def bind_detector(self, spec: ModelSpec, weights: Weights) -> ModelSpec:
        """Fit the threshold, and return `spec` with the detector. A model that has diverged gets none."""
        distances = torch.cat(self._distances)
        if self._detector is None or not distances.isfinite().all():
            return spec
        if len(distances) < _MIN_HOLDOUT_COUNT:
            log.info(
                f"With {len(distances)} validation images, the threshold of is_ood comes from training images, "
                f"and may flag more than {FLAGGED_FRACTION:.0%} of new ones."
            )
            distances = torch.cat([distances, _cross_fit_distances(self._features, self._strata)])
        self._detector.threshold = compute_threshold(distances)
        return spec.bind_detector(self._detector, weights)
