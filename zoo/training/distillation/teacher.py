"""The teacher: loading, adaptation to the student's images, and its outputs and features for batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.classifier.model import Classifier, load
from zoo.data.dataloader import TrainingBatch
from zoo.data.datamodule import ImageData
from zoo.data.datasets import TrainingDataset
from zoo.data.labels import find_label_indices, get_pretrained_labels
from zoo.data.preprocessing import Preprocessing
from zoo.data.remote.streaming import order_by_shard
from zoo.data.samples import Sample
from zoo.data.teacher_targets import get_view_seed
from zoo.data.training_record import TrainingRecord, digests_to_keys
from zoo.networks.architectures import get_architecture
from zoo.training.config import Config
from zoo.training.distillation.probe import Probe
from zoo.training.linear_probe import PROBE_BATCH_SIZE, FeatureExtractor, iter_eval_batches
from zoo.utils import distributed
from zoo.utils.console import track_progress
from zoo.utils.errors import ZooError

_MIN_SIDE = 168
"""A foundation model loses much of its accuracy on smaller inputs, even if the images are upscaled."""


class TeacherOutputs(NamedTuple):
    """One row per image, on the CPU.

    Attributes:
        outputs: The float32 outputs of the model's own head, or no column if it has none.
        features: The float16 input of the head.
    """

    outputs: Tensor
    features: Tensor


def load_teacher(config: Config) -> Classifier:
    """Load `config.teacher`, or copy it if it is a `Classifier`. Raise `ZooError` if it cannot teach."""
    assert config.teacher is not None
    model = config.teacher.copy().float() if isinstance(config.teacher, Classifier) else load(config.teacher)
    if name := model.get_saved_spec().forward_of:
        raise ZooError(f"teacher is a {name}, which overrides `forward`. Pass a plain Classifier.")
    return model


def get_holdout_record(teacher: Classifier) -> TrainingRecord:
    """Return the images that `teacher` has trained on and held out, from which the student's holdout is selected."""
    return replace(teacher.spec.trained_on, calibrating=digests_to_keys(), group_column=None)


def find_output_indices(teacher: Classifier, student: Classifier) -> list[int] | None:
    """Return the output of `teacher` for each label of `student`, or None if it was not trained for all of them."""
    indices = find_label_indices(student.labels, teacher.labels)
    is_complete = teacher.task == student.task and len(set(indices.values())) == len(student.labels)
    is_complete &= teacher.transform.num_channels == student.transform.num_channels
    # A stock head's "crane" need not be the user's, and an untrained head has only the names.
    is_trained = teacher.spec.trained_on or tuple(teacher.labels) == get_pretrained_labels(len(indices))
    return [indices[label] for label in student.labels] if is_complete and is_trained else None


def adapt_preprocessing(teacher: Classifier, student: Preprocessing) -> Preprocessing:
    """Return the `student` preprocessing, with a size and a normalization that suit `teacher`."""
    own, side = teacher.transform, math.sqrt(math.prod(student.shape))
    scale = min(max(side, _MIN_SIDE), math.sqrt(math.prod(own.shape))) / side
    multiple = getattr(getattr(teacher.net, "patch_embed", None), "patch_size", (8,))[0]
    height, width = (multiple * max(round(x * scale / multiple), math.ceil(32 / multiple)) for x in student.shape)
    is_supported = get_architecture(teacher.spec.architecture).accepts_shape((height, width), own.shape)
    result = replace(student, size=(height, width) if is_supported else own.size)
    has_fitted_levels = student.integer_scale or student.float_scale or student.num_channels != own.num_channels
    return result if has_fitted_levels else replace(result, mean=own.mean, std=own.std)


class Teacher(FeatureExtractor):
    """Runs a frozen model. Every rank must call each `run_` method, and computes one shard.

    Attributes:
        head: The probe that replaces the model's head, or the model's output for each of the student's labels.
    """

    head: Probe | Sequence[int] = ()

    def predict_outputs(self, results: TeacherOutputs) -> Tensor:
        """Return the logits or regression values of `results`, for the student's labels."""
        if isinstance(self.head, Probe):
            return self.head.compute_outputs(results.features)
        return results.outputs[:, list(self.head)]

    def run_on_samples(self, samples: Sequence[Sample]) -> TeacherOutputs:
        """Run the model on `samples`, with its evaluation preprocessing."""
        preprocessing = self.model.transform
        return self._run_shards(samples, lambda shard: iter_eval_batches([samples[i] for i in shard], preprocessing))

    def run_on_view(self, data: ImageData, samples: Sequence[Sample], view: int) -> TeacherOutputs:
        """Run the model on the augmented view number `view` of each of `samples`, as the student will see it."""
        preprocessing = self.model.transform
        augmenter = data.build_augmenter(data.transform, preprocessing)
        dataset = TrainingDataset(samples, torch.zeros(len(samples)), augmenter, 0)

        def iter_batches(shard: list[int]) -> Iterator[Tensor]:
            for start in range(0, len(shard), PROBE_BATCH_SIZE):
                indices = shard[start : start + PROBE_BATCH_SIZE]
                batch = TrainingBatch(
                    indices, [get_view_seed(data.seed, i, view) for i in indices], preprocessing.shape
                )
                yield dataset.finish_batch(dataset[batch], self.device)[0]

        return self._run_shards(samples, iter_batches)

    def _run_shards(
        self, samples: Sequence[Sample], iter_batches: Callable[[list[int]], Iterator[Tensor]]
    ) -> TeacherOutputs:
        order = order_by_shard(samples)
        shard = distributed.get_rank_shard(order)
        with self.inference_context():
            batches = track_progress(iter_batches(shard), "Running the teacher", -(-len(shard) // PROBE_BATCH_SIZE))
            local_results = list(map(self._run_batch, batches))
        results = [result for part in distributed.all_gather_object(local_results) for result in part]
        outputs, features = (torch.cat(column)[torch.tensor(order).argsort()] for column in zip(*results, strict=True))
        if not (outputs.isfinite().all() and features.isfinite().all()):
            raise ZooError(
                f"The outputs of teacher={self.model.spec.architecture} are not finite. Use another teacher."
            )
        return TeacherOutputs(outputs, features)

    def _run_batch(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.model.normalize_images(pixels.to(self.device)).contiguous(memory_format=self._memory_format)
        hidden = self.net.forward_features(inputs)
        features = self.net.forward_head(hidden, pre_logits=True).flatten(1)
        has_own_head = self.head and not isinstance(self.head, Probe)
        outputs = self.model.unscale_outputs(self.net.forward_head(hidden)) if has_own_head else features[:, :0]
        return outputs.float().cpu(), features.half().cpu()
