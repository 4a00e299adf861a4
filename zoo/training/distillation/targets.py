"""The student's training set: selects the unlabeled images that resemble the labeled ones, and computes the targets."""

import math
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional

from zoo.data.datamodule import ImageData
from zoo.data.scan import ScannedImages, get_grouped_samples
from zoo.tasks import Task
from zoo.training.distillation.teacher import Teacher, TeacherOutputs
from zoo.utils.console import log

_NEIGHBOR_COUNT, _MAX_REFERENCE_COUNT, _CHUNK_SIZE = 3, 4096, 1024
_SIMILARITY_QUANTILE, _SIMILARITY_MARGIN = 0.05, 0.9
_LABEL_WEIGHT = 0.5


def find_relevant_images(labeled: ScannedImages, labeled_features: Tensor, pool_features: Tensor) -> Tensor:
    """Return a boolean mask of the pool's images that are about as near to the labeled ones as those are to each other.

    A teacher assigns a class to an image of any domain, and the student would spend its steps on learning that.
    """
    stride, group_ids = math.ceil(len(labeled) / _MAX_REFERENCE_COUNT), dict[str | None, int]()
    reference = functional.normalize(labeled_features[::stride].float())
    groups = torch.tensor(
        [group_ids.setdefault(s.group, len(group_ids)) for s in get_grouped_samples(labeled[::stride])]
    )
    count = min(_NEIGHBOR_COUNT, len(reference))
    # Neighbors from an image's own group would set the threshold above the similarity of any new image.
    similarities = (reference @ reference.T).masked_fill(groups[:, None] == groups, -1)
    threshold = _SIMILARITY_MARGIN * similarities.topk(count).values.mean(1).quantile(_SIMILARITY_QUANTILE)
    chunks = (functional.normalize(chunk.float()) @ reference.T for chunk in pool_features.split(_CHUNK_SIZE))
    return torch.cat([chunk.topk(count).values.mean(1) >= threshold for chunk in chunks])


def select_images(
    teacher: Teacher, labeled: ScannedImages, results: TeacherOutputs, pool: ScannedImages
) -> tuple[ScannedImages, TeacherOutputs]:
    """Append the relevant images of `pool` to `labeled`, and the teacher's outputs for them to `results`."""
    if not pool:
        return labeled, results
    pool_results = teacher.run_on_samples([image.sample for image in pool])
    is_relevant = find_relevant_images(labeled, results.features, pool_results.features)
    if count := int((~is_relevant).sum()):
        log.info("Excluded %d of %d unlabeled images, which resemble no labeled image.", count, len(pool))
    columns = (torch.cat((first, second[is_relevant])) for first, second in zip(results, pool_results, strict=True))
    return [*labeled, *compress(pool, is_relevant)], TeacherOutputs(*columns)


def compute_targets(
    teacher: Teacher, task: Task, data: ImageData, images: ScannedImages, results: TeacherOutputs, view_count: int
) -> tuple[Tensor, Tensor]:
    """Return the `targets` and `features` of `TeacherTargets`. All ranks must call this.

    Args:
        teacher: The fitted teacher.
        task: The student's task.
        data: The run's data module.
        images: The labeled training images, followed by the unlabeled ones.
        results: The teacher's outputs for the whole `images`.
        view_count: The number of views of each image, including the whole image.
    """
    samples = [image.sample for image in images]
    views = [results, *(teacher.run_on_view(data, samples, view) for view in range(1, view_count))]
    targets = torch.stack([task.apply_activation(teacher.predict_outputs(view)) for view in views], 1)
    labels = task.densify_targets(data.encode_targets(task))
    targets[: len(labels)].lerp_(labels[:, None], _LABEL_WEIGHT)
    # The images of one dataset share a large component, which would dominate the cosine distance.
    mean = results.features.mean(0, dtype=torch.float32).half()
    return targets, torch.stack([view.features - mean for view in views], 1)
