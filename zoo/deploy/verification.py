"""Verification of a converted network's outputs against the original model."""

from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from zoo.data.preprocessing import Preprocessing
from zoo.data.training_record import TrainingRecord
from zoo.networks.ood import OODDetector
from zoo.tasks import TASKS, Task
from zoo.tasks.target_scaler import TargetScaler
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.weights.spec import ModelSpec

if TYPE_CHECKING:  # `zoo predict` avoids Lightning, which takes seconds to import.
    from zoo.classifier.model import Classifier

TOLERANCES = {"fp32": 2e-3, "fp16": 0.03, "bf16": 0.1, "int8": 0.5}
"""The maximum relative error of the logits, by precision. An incorrect conversion has an error of about 1."""
_NEAR_TIE_MARGIN = 0.2
"""The probability margin, or change in standardized regression targets, that int8 rounding can account for."""
_MAX_CHANGED_FRACTION = 0.1
"""Good calibration changes about 1% of confident predictions; calibration on one gray image changes 20 to 30%."""
_MAX_ACCURACY_LOSS = 0.02
"""The limit on the expected loss of top-1 accuracy, as a fraction."""


def get_sample_photo() -> str:
    """Return the path of the public-domain photo of Grace Hopper that ships with matplotlib."""
    from matplotlib import cbook

    return str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


class FrozenModel(NamedTuple):
    """An inference-only copy of a model, which the caller may modify.

    Attributes:
        net: The network, in float32 on the CPU.
        target_scaler: The scaler whose `unscale_outputs` must still be applied to the outputs of `net`.
        spec: The model's specification.
        detector: The model's out-of-distribution detector, or None.
    """

    net: nn.Module
    target_scaler: TargetScaler
    spec: ModelSpec
    detector: OODDetector | None = None


def make_frozen_copy(model: "Classifier") -> FrozenModel:
    """Copy `model` for inference. If a subclass overrides `forward`, the copy's `net` is the entire classifier."""
    copy = model.copy().cpu().float().eval().requires_grad_(False)
    copy.spec = replace(copy.spec, trained_on=TrainingRecord())  # The training record is never exported.
    if copy.get_saved_spec().forward_of:
        return FrozenModel(copy, TargetScaler(), copy.spec)
    return FrozenModel(copy.net, copy.spec.units, copy.spec, copy.spec.get_detector(copy.net))


def make_probe_batch(channels: int, height: int, width: int, count: int = 2) -> Tensor:
    """Build a normalized (count, channels, height, width) batch from rotations of the sample photo.

    Random noise would produce activations outside the range that natural images do.
    """
    photo = Preprocessing()(get_sample_photo())[torch.arange(channels) % 3]
    batch = torch.stack([photo.rot90(rotation, (1, 2)) for rotation in range(count)])
    return torch.nn.functional.interpolate(batch, (height, width), mode="bilinear")


def check_outputs(
    task: Task, precision: str, description: str, actual: Tensor, expected: Tensor
) -> tuple[float, float | None]:
    """Return the results of `check_relative_error` and, for int8 with a head, of `check_agreement`.

    Regression outputs in `actual` and `expected` are in the data's units.
    """
    agreement = check_agreement(task, actual, expected) if precision == "int8" and task.labels else None
    actual, expected = task.units.scale_targets(actual), task.units.scale_targets(expected)
    return check_relative_error(actual, expected, precision, description), agreement


def log_agreement(agreement: float | None, image_count: int) -> None:
    """Log the `agreement` of an int8 network on `image_count` holdout images, unless it is None."""
    if agreement is not None:
        message = "int8 matches the float model's prediction on %.0f%% of %d holdout images."
        log.info(message, 100 * agreement, image_count)


def rescale_detector(detector: OODDetector, actual: Tensor, expected: Tensor) -> OODDetector:
    """Return a copy of `detector` whose scores for the int8 features `actual` best match its own for `expected`.

    Rounding noise increases every distance, so the original threshold would flag more images than it was fitted to.
    """
    actual_scores, expected_scores, rescaled = detector(actual), detector(expected), deepcopy(detector)
    # The prior of one image at the threshold keeps the ratio near 1 for training images whose scores are near 0.
    ratio = (actual_scores @ expected_scores + 1) / (expected_scores @ expected_scores + 1)
    rescaled.threshold = detector.threshold * ratio
    return rescaled


def check_relative_error(actual: Tensor, expected: Tensor, precision: str, description: str) -> float:
    """Check that a converted network's outputs are within the tolerance for its precision.

    Args:
        actual: The converted network's outputs.
        expected: The original model's outputs.
        precision: A key of `TOLERANCES`.
        description: The subject of the error message, such as "The openvino network".

    Returns:
        The relative L2 error.

    Raises:
        ZooError: If the error exceeds the tolerance or is NaN.
    """
    actual, expected = actual.float().cpu(), expected.float().cpu()
    # The lower bound keeps rounding errors from dominating when all logits are near zero.
    expected_norm = expected.norm().clamp(min=0.1 * expected.numel() ** 0.5)
    error = float((actual - expected).norm() / expected_norm)
    if not error <= TOLERANCES[precision]:
        raise ZooError(
            f"{description} differs from the original model by a relative error of {error:.2g}; the {precision} "
            f"tolerance is {TOLERANCES[precision]}. Use a higher precision or the original model."
        )
    return error


def check_agreement(task: Task, actual: Tensor, expected: Tensor) -> float:
    """Check that int8 quantization changes few confident predictions, and costs little accuracy.

    The relative error misses such changes when the logits share a large offset, as ImageNet logits do.

    Args:
        task: The model's task, which defines when two predictions disagree.
        actual: The quantized network's outputs on the holdout images.
        expected: The original model's outputs on the same images.

    Returns:
        The fraction of images whose prediction is unchanged.

    Raises:
        ZooError: If more confident predictions change than one, which is allowed for chance at any holdout size, plus
            `_MAX_CHANGED_FRACTION` of the images; or if a multiclass model is expected to lose more correct
            predictions than one plus `_MAX_ACCURACY_LOSS` of the images.
    """
    margins = task.compute_disagreement(actual, expected)
    changed_count = int((margins > _NEAR_TIE_MARGIN).sum())
    if changed_count > 1 + _MAX_CHANGED_FRACTION * len(margins):
        raise ZooError(
            f"int8 changes a confident prediction for {changed_count} of the {len(margins)} holdout images. "
            "Use a larger and more varied calibration set, or a higher precision."
        )
    # A multiclass margin is the drop in the predicted class's probability, which estimates the loss without labels.
    if isinstance(task, TASKS["single"]) and margins.sum() > 1 + _MAX_ACCURACY_LOSS * len(margins):
        raise ZooError(
            f"int8 is expected to lose {100 * margins.mean():.1f} points of top-1 accuracy, from the probabilities "
            f"of {len(margins)} holdout images. Use a larger and more varied calibration set, or a higher precision."
        )
    return float((margins == 0).float().mean())
