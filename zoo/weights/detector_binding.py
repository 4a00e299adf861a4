"""Binding of an out-of-distribution detector to the backbone and the input that it is valid for."""

from typing import NamedTuple

import torch
from torch import Tensor

from zoo.networks.ood import OODDetector
from zoo.weights.state_dict import ADDED_PREFIX, Weights

_VALUES_PER_TENSOR = 4


class DetectorBinding(NamedTuple):
    """A detector, and what its features depend on.

    Attributes:
        detector: The fitted detector.
        settings: The architecture, its options and the preprocessing.
        weight_sample: A result of `sample_backbone_weights`.
    """

    detector: OODDetector
    settings: tuple[object, ...]
    weight_sample: Tensor

    def is_valid(self, settings: tuple[object, ...], weight_sample: Tensor) -> bool:
        """Return whether a model has the bound `settings` and `weight_sample`, possibly rounded to 16 bits."""
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        return settings == self.settings and any(self.weight_sample.to(d).float().equal(weight_sample) for d in dtypes)


def sample_backbone_weights(weights: Weights, heads: tuple[str, ...]) -> Tensor:
    """Return a few values of each tensor outside `heads`. Any training changes them, and they are quick to read."""
    prefixes = (ADDED_PREFIX, *(f"{head}." for head in heads))
    tensors = (weights[key].detach() for key in sorted(weights) if not key.startswith(prefixes))
    rows = [t[(-1,) * (t.ndim - 1)][-_VALUES_PER_TENSOR:] for t in tensors if t.is_floating_point() and t.ndim]
    return torch.cat(rows).to("cpu", torch.float32)
