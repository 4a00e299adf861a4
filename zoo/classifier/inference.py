"""Batched inference over a stream of images, with decoding in background threads."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data.images import ImageSource
from zoo.data.preprocessing import stack_images
from zoo.data.samples import UnreadableImage
from zoo.networks.ood import OOD_THRESHOLD
from zoo.tasks.base import NON_FINITE_OUTPUTS, Task
from zoo.utils import concurrency, hardware
from zoo.utils.errors import ZooError
from zoo.weights.spec import ModelSpec

Network = Callable[[Tensor], Tensor]


class Predictions(list[Any]):
    """One image's (label, probability) pairs by descending probability, or its (column, value) pairs for regression.

    Attributes:
        path: The image's file path, or None if it did not come from a file.
        decision: The predicted class, or for multi-label tasks the labels that reach their thresholds.
        ood_score: The image's distance from the training images, scaled so that 5% of held-out images exceed 1.
            None if the model has no out-of-distribution detector.
        is_ood: Whether `ood_score` exceeds 1, or None if that is None.
    """

    path: str | None
    decision: list[str]
    ood_score: float | None
    is_ood: bool | None


_mode_lock = threading.Lock()
_entry_counts: Counter[nn.Module] = Counter()
_training_modules: dict[nn.Module, list[nn.Module]] = {}


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode. The first thread to enter sets it, and the last to exit restores each module's mode."""
    with _mode_lock:
        if not _entry_counts[model]:
            _training_modules[model] = [module for module in model.modules() if module.training]
            model.eval()
        _entry_counts[model] += 1
    try:
        yield
    finally:
        with _mode_lock:
            _entry_counts[model] -= 1
            if not _entry_counts[model]:
                del _entry_counts[model]
                for module in _training_modules.pop(model):
                    module.training = True


def is_partitioned(network: Network | None) -> bool:
    """Return whether the backend partitions a batch's images among the cores, which then idle at each batch's end."""
    return getattr(network, "backend", None) == "openvino"


def iter_outputs(
    network: Network, spec: ModelSpec, device: torch.device, sources: Iterable[ImageSource]
) -> Iterator[tuple[ImageSource, Tensor | UnreadableImage]]:
    """Run `network` over images in batches.

    Args:
        network: A function of a normalized batch.
        spec: The source of the preprocessing.
        device: The device for the batches.
        sources: The images, which are read lazily.

    Yields:
        Each source, in order, with its float32 output on the CPU or with its decoding error.

    Raises:
        ZooError: An output is not finite.
    """
    preprocessing = spec.preprocessing

    def decode_image(source: ImageSource) -> tuple[ImageSource, Tensor | UnreadableImage]:
        try:
            return source, preprocessing.pixels(source)
        except UnreadableImage as error:
            return source, error

    batch_size = hardware.get_inference_batch_size(device, preprocessing.shape, is_partitioned(network))
    for batch in batched(concurrency.map_in_threads(decode_image, sources, prefetch=2 * batch_size), batch_size):
        rows: Iterator[Tensor] = iter(())
        if readable := [pixels for _, pixels in batch if isinstance(pixels, Tensor)]:
            with torch.no_grad():
                outputs = network(preprocessing.normalize_pixels(stack_images(readable).to(device))).float().cpu()
            if not outputs.isfinite().all():
                raise ZooError(f"This model has failed: {NON_FINITE_OUTPUTS}.")
            rows = iter(outputs)
        for source, pixels in batch:
            yield source, next(rows) if isinstance(pixels, Tensor) else pixels


def resolve_top_k(task: Task, top_k: int | None) -> int:
    """Validate `top_k`, and return the number of predictions per image for `task`. None selects the task's default."""
    if not task.labels:
        raise ZooError("This model has no head, so it cannot predict. Use embed, or fine-tune it.")
    if top_k is not None and top_k < 1:
        raise ZooError(f"top_k must be 1 or more, not {top_k}.")
    return len(task.build_predictions(torch.zeros(len(task.labels)), top_k or task.default_top_k or sys.maxsize))


def build_predictions(task: Task, source: ImageSource, row: Tensor, top_k: int) -> Predictions:
    """Return the `top_k` predictions for the image `source` from `row`: its logits, and optionally its `ood_score`."""
    scores = task.apply_activation(row[None, : len(task.labels)])[0]
    predictions = Predictions(task.build_predictions(scores, top_k))
    predictions.path = source if isinstance(source, str) else None
    predictions.decision = task.decide_labels(scores)
    predictions.ood_score = ood_score = float(row[-1]) if len(row) > len(task.labels) else None
    predictions.is_ood = None if ood_score is None else ood_score > OOD_THRESHOLD
    return predictions
