"""A teacher's cached outputs for fixed views of the training images, and the dataset that yields them as targets."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.data.dataloader import TrainingBatch
from zoo.data.datasets import TrainingDataset
from zoo.data.samples import Sample
from zoo.data.shared_images import SharedImages
from zoo.data.transforms import Augmenter


def get_view_seed(seed: int, index: int, view: int) -> int:
    """Return the augmentation seed of view number `view` of the image `index`, in a run with `seed`."""
    return int(np.random.SeedSequence((seed, index, view)).generate_state(1)[0])


class TeacherTargets(NamedTuple):
    """The images that a student trains on, and its targets for them.

    View 0 is the whole image, whose targets serve any augmentation. Each other view is one fixed augmentation.

    Attributes:
        samples: The labeled training images, followed by the unlabeled ones.
        targets: (images, views, outputs): probabilities, or regression values.
        features: (images, views, D): the teacher's centered features.
        seed: The seed of the views.
    """

    samples: list[Sample]
    targets: Tensor
    features: Tensor
    seed: int

    def compute_sampling_weights(self) -> np.ndarray:
        """Return the weight of each image that balances the images' most probable labels."""
        strata = self.targets[:, 0].argmax(1).numpy()
        return 1 / np.bincount(strata)[strata]


class DistillationDataset(TrainingDataset):
    """Yields each image with a row of `teacher`'s targets followed by its features."""

    def __init__(
        self, teacher: TeacherTargets, augmenter: Augmenter, cache_bytes: float, shared_images: SharedImages | None
    ) -> None:
        # With the indices as targets, a batch shows which image has replaced an unreadable one.
        super().__init__(teacher.samples, torch.arange(len(teacher.samples)), augmenter, cache_bytes, shared_images)
        self.teacher = teacher

    def __getitem__(self, batch: TrainingBatch) -> Any:
        fixed_count = self.teacher.targets.shape[1] - 1
        # Half of the images get a new augmentation, because the student would memorize a few fixed ones.
        views = [1 + seed // 2 % fixed_count if fixed_count and seed % 2 else 0 for seed in batch.seeds]
        rows = zip(batch.indices, views, batch.seeds, strict=True)
        seeds = [get_view_seed(self.teacher.seed, index, view) if view else seed for index, view, seed in rows]
        images, indices = super().__getitem__(batch._replace(seeds=seeds))
        return images, torch.cat((self.teacher.targets[indices, views], self.teacher.features[indices, views]), 1)
