"""The out-of-distribution detector, which scores an image by the distance of its features from the training images'."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

OOD_THRESHOLD = 1.0
"""An image is out of distribution if its score exceeds this. The scale of each detector's scores is fitted to it."""


def normalize_features(features: Tensor) -> Tensor:
    """Scale each row of `features` to unit length, in float32."""
    features = features.float()
    return features / ((features * features).sum(1, keepdim=True) + 1e-12).sqrt()


class OODDetector(nn.Module):
    """A relative Mahalanobis distance of normalized features: `to_nearest_class_mean / sqrt(to_center)`.

    The denominator raises the score of an image that lies between the classes, as one of a similar class does.
    The inverse covariance is `I - basis @ basis.T`, up to a factor, so the size is linear in the feature count.

    Args:
        center: The (D,) mean of the normalized training features.
        means: The (K, D) class means, relative to `center`.
        basis: The (D, R) main directions of the variance within classes, each scaled to a length below 1.
        threshold: The relative distance that gets the score `OOD_THRESHOLD`.
    """

    center: Tensor
    means: Tensor
    basis: Tensor
    threshold: Tensor
    weighted_means: Tensor
    mean_norms: Tensor

    def __init__(self, center: Tensor, means: Tensor, basis: Tensor, threshold: Tensor) -> None:
        super().__init__()
        if not (means.ndim == basis.ndim == 2 and center.shape == means.shape[1:] == basis.shape[:1]):
            raise ValueError(f"The shapes {center.shape}, {means.shape} and {basis.shape} do not match.")
        for name, value in {"center": center, "means": means, "basis": basis, "threshold": threshold}.items():
            self.register_buffer(name, value.float().contiguous())
        weighted_means = self.means - self.means @ self.basis @ self.basis.T
        self.register_buffer("weighted_means", weighted_means, persistent=False)
        self.register_buffer("mean_norms", (self.means * weighted_means).sum(1), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """Return the (N,) float32 scores of the head's (N, D) input `features`, through squared distances."""
        centered, basis = normalize_features(features) - self.center.float(), self.basis.float()
        weighted_means = self.weighted_means.float()
        projected = centered @ basis
        to_center = (centered * centered).sum(1) - (projected * projected).sum(1)
        to_nearest = to_center + (self.mean_norms.float() - 2 * centered @ weighted_means.T).amin(1)
        return (to_nearest.relu() / (to_center.relu() + 1e-8).sqrt()).sqrt() / self.threshold.float()


def compute_logits_and_features(net: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `net(images)` and the input of the head, from one pass through the backbone."""
    feature_map = net.forward_features(images)
    return net.forward_head(feature_map), net.forward_head(feature_map, pre_logits=True)


class ScoredNetwork(nn.Module):
    """A network and a copy of its `detector`. It maps a normalized batch to the logits and the scores."""

    def __init__(self, net: nn.Module, detector: OODDetector) -> None:
        super().__init__()
        self.net, self.detector = net, deepcopy(detector).to(next(net.parameters()).device)
        self.training = net.training

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = compute_logits_and_features(self.net, images)
        with torch.autocast(images.device.type, enabled=False):
            return logits, self.detector(features)
