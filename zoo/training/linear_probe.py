"""Linear probing: stratified sampling, frozen-network feature extraction, and leave-one-out ridge regression."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.attention.ops import fuse_in_eval_mode
from zoo.classifier.model import Classifier
from zoo.data.datasets import EvaluationDataset
from zoo.data.images import ChannelGroups
from zoo.data.preprocessing import Preprocessing
from zoo.data.samples import Sample, UnreadableImage
from zoo.data.scan import ScannedImages
from zoo.networks.architectures import get_architecture
from zoo.networks.generic import AUXILIARY_HEAD
from zoo.tasks import Task
from zoo.utils import concurrency, hardware
from zoo.utils.private_api import unwrap_compiled

PROBE_BATCH_SIZE = 32
_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_DECODE_BATCH_SIZE, _MAX_DECODED_IMAGES = 256, 768

DecodedImages = dict[int, ChannelGroups]
View = Callable[[DecodedImages], Tensor]
"""Transforms decoded images, given by index, into a uint8 batch."""


def sample_stratified(task: Task, images: ScannedImages, count: int) -> list[int]:
    """Return the indices of up to `count` distinct `images`, taken round-robin from the task's strata.

    The selection depends on the images' content digests, not on their names or order.
    """
    indices = {image.metadata.digest: index for index, image in enumerate(images)}
    strata = dict(zip(indices, task.get_strata([images[i].sample.label for i in indices.values()]), strict=True))
    counts: Counter[Any] = Counter()

    def assign_round(digest: int) -> int:
        counts[strata[digest]] += 1
        return counts[strata[digest]]

    return [indices[digest] for digest in sorted(sorted(indices), key=assign_round)[:count]]


class Features(NamedTuple):
    """Float32 features on the CPU, one row per image.

    Attributes:
        stages: The channel means of the last three stages, which retain more texture and layout than `pre_logits`.
        pre_logits: The input of the classification head, or the concatenated inputs of `FeatureExtractor.heads`.
    """

    stages: Tensor
    pre_logits: Tensor


class FeatureExtractor:
    """Run the network of `model` without training it, on the run's `device` and in its Lightning `precision`."""

    def __init__(self, model: Classifier, device: torch.device, precision: str) -> None:
        self.model, self.net, self.device = model, unwrap_compiled(model.net), device
        self._dtype, self._memory_format = _AUTOCAST_DTYPES.get(precision), hardware.get_memory_format(device)

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        """Move the network to the device, in eval mode with autocast and no gradients. Move it back on exit."""
        original_device = self.model.device
        self.net.to(self.device, memory_format=self._memory_format)
        try:
            autocast = torch.autocast(self.device.type, self._dtype, enabled=self._dtype is not None)
            with self.model.use_eval_mode(), torch.no_grad(), autocast, fuse_in_eval_mode():
                yield
        finally:
            self.net.to(original_device, memory_format=torch.contiguous_format)

    def extract_features(self, batches: Iterable[Tensor]) -> Features:
        """Return the features of uint8 image `batches`. Call this inside `inference_context`."""
        stages, pre_logits = [], []
        for pixels in batches:
            inputs = self.model.normalize_images(pixels.to(self.device)).contiguous(memory_format=self._memory_format)
            output, feature_maps = self.net.forward_intermediates(inputs, indices=min(len(self.net.feature_info), 3))
            stages.append(torch.cat([x.mean((2, 3), dtype=torch.float32) for x in feature_maps], 1).cpu())
            pre_logits.append(self._compute_head_inputs(output).float().cpu())
        return Features(torch.cat(stages), torch.cat(pre_logits))

    @property
    def heads(self) -> list[Any]:
        """The layers whose averaged outputs are the logits. Empty for a model without labels."""
        names = get_architecture(self.model.spec.architecture).heads if self.model.spec.labels else ()
        return [self.net.get_submodule(name) for name in names if name != AUXILIARY_HEAD]

    def _compute_head_inputs(self, output: Any) -> Tensor:
        """Capture what each head reads. In some timm networks, a norm or an MLP follows their own pre-logits."""
        if not (get_architecture(self.model.spec.architecture).is_generic and self.heads):
            return self.net.forward_head(output, pre_logits=True)
        inputs: dict[Any, Tensor] = {}
        with ExitStack() as hooks:
            for head in self.heads:
                hooks.enter_context(head.register_forward_pre_hook(lambda layer, x: inputs.update({layer: x[0]})))
            self.net.forward_head(output)
        return torch.cat([inputs[head].flatten(1) for head in self.heads], 1)


class FeatureCache:
    """Compute the `Features.stages` of views of `samples` on demand, once for each view and image."""

    def __init__(self, extractor: FeatureExtractor, preprocessing: Preprocessing, samples: Sequence[Sample]) -> None:
        self._extractor, self._preprocessing, self._samples = extractor, preprocessing, samples
        self._decoded: DecodedImages = {}
        self._features: defaultdict[View, dict[int, Tensor]] = defaultdict(dict)

    def load_features(self, view: View, indices: Sequence[int]) -> dict[int, Tensor]:
        """Return the features of `view` for the readable images among `indices`, by index and in that order."""
        features = self._features[view]
        missing = [index for index in dict.fromkeys(indices) if index not in features]
        for batch in batched(missing, _DECODE_BATCH_SIZE):
            decoded = zip(batch, concurrency.map_in_threads(self._decode_image, batch), strict=True)
            if images := {index: groups for index, groups in decoded if groups}:
                stages = self._extractor.extract_features(view(images).split(PROBE_BATCH_SIZE)).stages
                features.update(zip(images, stages, strict=True))
                if len(self._decoded) < _MAX_DECODED_IMAGES:
                    self._decoded |= images
        return {index: features[index] for index in indices if index in features}

    def _decode_image(self, index: int) -> ChannelGroups | None:
        if index in self._decoded:
            return self._decoded[index]
        side = 2 * max(self._preprocessing.shape)
        try:
            groups = self._preprocessing.load_channel_groups(self._samples[index], side)
        except UnreadableImage:
            return None
        factor = max(max(groups[0].size) // side, 1)
        return tuple(group.reduce(factor) for group in groups)


def iter_eval_batches(samples: list[Sample], preprocessing: Preprocessing) -> Iterator[Tensor]:
    """Yield `samples` as uint8 batches with evaluation `preprocessing`. An unreadable image is blank."""
    dataset = EvaluationDataset(samples, torch.zeros(len(samples)), preprocessing, padding=0)
    index_batches = map(list, batched(range(len(samples)), PROBE_BATCH_SIZE))
    return (pixels for pixels, _ in dataset.iter_batches(index_batches, torch.device("cpu")))


def predict_leave_one_out(kernel: Tensor, targets: Tensor, ridge: float, query_kernel: Tensor) -> Tensor:
    """Predict with kernel ridge regression, leaving training image `i` out of the fit for query `i`.

    Args:
        kernel: The (n, n) inner products of the training images' features.
        targets: The (n, k) regression targets.
        ridge: The L2 penalty.
        query_kernel: The (m, n) inner products of views of the first m training images with all of them.

    Returns:
        The (m, k) predictions.
    """
    inverse = torch.linalg.inv(kernel + ridge * torch.eye(len(kernel), dtype=kernel.dtype))
    weights, query_count = inverse @ targets, len(query_kernel)
    self_influence = (query_kernel * inverse[:query_count]).sum(1) / inverse.diag()[:query_count]
    return query_kernel @ weights - self_influence[:, None] * weights[:query_count]
