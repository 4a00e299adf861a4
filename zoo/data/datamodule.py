"""`zoo.ImageData`, the Lightning data module."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler, default_convert

from zoo.data import dataloader
from zoo.data.augmentation import Augmentation, Transform
from zoo.data.config import DataSettings
from zoo.data.dataloader import EvaluationBatchSampler, OverfitBatchSampler, PredictionSampler, TrainingBatchSampler
from zoo.data.datasets import EvaluationDataset, FeatureDataset, TrainingDataset
from zoo.data.holdout import Holdout
from zoo.data.preprocessing import Preprocessing
from zoo.data.samples import UNSPLIT, Sample
from zoo.data.shared_images import SharedImages, create_shared_images
from zoo.data.sources import index_source
from zoo.data.splits import SplitManager, ValidatedSplits
from zoo.data.targets import encode_targets, map_labels_to_outputs
from zoo.data.teacher_targets import DistillationDataset, TeacherTargets
from zoo.data.training_record import TrainingRecord
from zoo.data.transforms import Augmenter
from zoo.tasks import TASKS, Task
from zoo.utils import concurrency, distributed, hardware, private_api
from zoo.utils.errors import ZooError

_LONG_EPOCH_STEPS, _VAL_CACHE_FRACTION = 1000, 0.25


@dataclass(eq=False, repr=False)
class ImageData(DataSettings, LightningDataModule):
    """A LightningDataModule that loads labeled images as batches of (uint8 images, targets).

    It takes the arguments of `DataSettings`. By default it does not augment, since a flip or a crop can change a label
    and only a run tests that. Lightning uses the class name as its checkpoint key.

    Attributes:
        index: The parsed source.
        labels: The names of the classes or regression targets.
        source_splits: The samples of each split, before validation and the holdout.
        preprocessing: The preprocessing of the model that the data is configured for.
        worker_init: The `worker_init_fn` of the data loaders.
        batch_sampler: The sampler of the latest training loader.
        cached_features: Precomputed features by split name, which the loaders yield instead of images.
        teacher_targets: The images and targets that replace the training split in a run with a teacher.
        split_manager: Scans the images and builds the splits.

    Raises:
        ZooError: If a setting is invalid or the source cannot be parsed.
    """

    augmentation: Augmentation = field(default_factory=lambda: Augmentation(min_crop=1.0, flip=False))

    def __post_init__(self) -> None:
        super().__post_init__()
        LightningDataModule.__init__(self)
        self.allow_zero_length_dataloader_with_multiple_devices = True  # For prediction on fewer images than ranks.
        self.index = index_source(self.source, self.source_options)
        self.source_splits, self.labels = self.index.splits, self.index.labels
        if self.fold:
            self.source_splits = {UNSPLIT: self.source_splits.get("train") or self.source_splits.get(UNSPLIT, [])}
        if self.balance and self.index.task == "regression":
            raise ZooError("balance is for classification, and these labels are regression targets.")
        self.preprocessing = Preprocessing()
        self.worker_init: Callable[[int], None] | None = None
        self.batch_sampler: TrainingBatchSampler | None = None
        self.cached_features: dict[str, Tensor] = {}
        self.teacher_targets: TeacherTargets | None = None
        split_seed = self.seed if self.split_seed is None else self.split_seed
        self._task = TASKS[self.index.task](tuple(self.labels))
        holdout = Holdout(self.val_fraction, split_seed, self._task.get_strata, self.fold)
        self.split_manager = SplitManager(self.source_splits, holdout, self.check)
        self._resume_state: dict[str, Any] | None = None
        self._preview_dataset: TrainingDataset | None = None
        self._shared_images: tuple[Any, SharedImages | None] = (None, None)

    def configure_for_model(
        self,
        model_labels: Sequence[str],
        preprocessing: Preprocessing,
        trained_on: TrainingRecord | None = None,
        task_name: str | None = None,
    ) -> None:
        """Adapt the target indices, preprocessing and splits to a model. `Classifier` calls this.

        Args:
            model_labels: The model's labels, in output order.
            preprocessing: The model's preprocessing.
            trained_on: The images that the model has trained on, which are excluded from evaluation.
            task_name: The model's task. The default is the dataset's.

        Raises:
            ZooError: If the dataset's task or labels do not match the model's.
        """
        task = TASKS[task_name or self.index.task](tuple(model_labels))
        map_labels_to_outputs(task, self.index, self.labels)
        self._task, self.preprocessing = task, preprocessing
        self.split_manager.adapt_to_model(trained_on or TrainingRecord(), preprocessing)

    @property
    def validated(self) -> ValidatedSplits:
        """The splits without unreadable images. The first access is a collective operation of all ranks."""
        return self.split_manager.validated

    @property
    def training_samples(self) -> list[Sample]:
        """The images that training draws from: the training split, and with a teacher, the unlabeled images."""
        return self.teacher_targets.samples if self.teacher_targets else self.validated.splits["train"]

    @property
    def training_count(self) -> int:
        """An estimate of the number of training images, which reads no image."""
        count = len(self.source_splits.get("train") or self.source_splits.get(UNSPLIT, []))
        holdout_fraction = 1 / self.fold[1] if self.fold else self.val_fraction
        return count if "val" in self.source_splits else round(count * (1 - holdout_fraction))

    def encode_targets(self, task: Task, samples: Sequence[Sample] | None = None) -> Tensor:
        """Encode labels as a model's targets.

        Args:
            task: The model's task.
            samples: The samples whose labels to encode. The default is the training split.

        Returns:
            One row per sample.

        Raises:
            ZooError: If the labels do not match those of `task`.
        """
        return encode_targets(task, self.index, self.validated.splits["train"] if samples is None else samples)

    def compute_sampling_weights(self) -> np.ndarray:
        """Compute the relative sampling probability of each training image.

        Returns:
            Inverse stratum sizes with `balance`, and otherwise ones.
        """
        strata = self._task.get_strata([sample.label for sample in self.validated.splits["train"]])
        counts = Counter(strata)
        return np.array([1 / counts[stratum] if self.balance else 1.0 for stratum in strata])

    def setup(self, stage: str | None = None) -> None:
        """Build the splits, unless a Trainer is attached: then `configure_for_model` has to run first."""
        if self.trainer is None:
            _ = self.validated
        elif self.trainer.world_size > 1:
            concurrency.gather_affinities()

    def teardown(self, stage: str) -> None:
        """Release the decoded images that the ranks share."""
        self._shared_images = (None, None)

    def resolve_batch_size(self, world_size: int, accumulation: int) -> int:
        """Resolve the global batch size.

        Args:
            world_size: The number of ranks.
            accumulation: The number of gradient accumulation steps.

        Returns:
            `batch_size`, or if that is None, a default for the size of the dataset.

        Raises:
            ZooError: If a micro-batch would have fewer than 2 images.
        """
        min_size = 2 * world_size * accumulation
        default_size = next((size for size in (32, 64) if self.training_count <= _LONG_EPOCH_STEPS * size), 128)
        batch_size = max(default_size, min_size) if self.batch_size is None else self.batch_size
        if batch_size < min_size:
            raise ZooError(
                f"batch_size={batch_size} is too small for {world_size} devices and {accumulation} accumulation steps. "
                f"Each micro-batch needs 2 images, so use {min_size} or more."
            )
        return batch_size

    def train_dataloader(self) -> DataLoader:
        """Build the loader of augmented training batches, starting at a loaded checkpoint's position.

        Raises:
            ZooError: If the batch size is too small, or differs from that of a mid-epoch checkpoint.
        """
        samples, world_size = self.training_samples, distributed.get_world_size()
        accumulation = self.trainer.accumulate_grad_batches if self.trainer else 1
        # Lightning's batch size finder starts from this attribute.
        self.batch_size = self.resolve_batch_size(world_size, accumulation)
        targets = self.encode_targets(self._task)
        weights = (self.teacher_targets or self).compute_sampling_weights() if self.balance else None
        rank = distributed.get_rank()
        sampler_class = OverfitBatchSampler if getattr(self.trainer, "overfit_batches", 0) else TrainingBatchSampler
        self.batch_sampler = sampler = sampler_class(
            len(samples), self.batch_size, self._get_epoch_shape, self.seed, weights, rank, world_size, accumulation
        )
        sampler.epoch_steps = self.epoch_steps
        self._restore_position(sampler)
        if "train" in self.cached_features:
            features = FeatureDataset(self.cached_features["train"], targets)
            return self._build_loader(features, sampler, 0, self.train_dataloader)
        sampler.shard_stream = None if self.teacher_targets else self.split_manager.build_shard_stream()
        augmenter = self.build_augmenter(self.transform)
        workers = self._count_workers(sampler.batch_size // sampler.part_count * math.prod(augmenter.buffer_shape))
        cache_bytes = float(self.cache_mb * 2**20)
        if is_shared := bool(workers and augmenter.needs_pillow):
            cache_bytes = min(cache_bytes, hardware.get_free_shared_memory() / (4 * concurrency.count_local_ranks()))
        is_training = self.trainer is not None and self.trainer.state.fn == "fit" and not self.trainer.state.stopped
        shared_images = self._get_shared_images(augmenter) if is_training else None
        dataset = (
            DistillationDataset(self.teacher_targets, augmenter, cache_bytes, shared_images)
            if self.teacher_targets
            else TrainingDataset(samples, targets, augmenter, cache_bytes, shared_images)
        )
        dataset.reuse_cache(self._preview_dataset)
        self._preview_dataset = None
        if workers:
            dataset.cache.share_memory(include_pixels=is_shared)
        return self._build_loader(dataset, sampler, workers, self.train_dataloader)

    def _get_shared_images(self, augmenter: Augmenter) -> SharedImages | None:
        """Return the cache that this machine's ranks share. The first call for a split and decoding is collective."""
        samples = self.training_samples
        key = (samples, augmenter.buffer_shape, augmenter.preprocessing, bool(augmenter.transform))
        if key != self._shared_images[0]:
            self._shared_images = key, create_shared_images(len(samples), augmenter.buffer_shape, self.cache_mb * 2**20)
        return self._shared_images[1]

    def build_augmenter(self, transform: Transform | None, preprocessing: Preprocessing | None = None) -> Augmenter:
        """Build the augmenter of the training images.

        Args:
            transform: The user's transform to apply first, or None.
            preprocessing: The preprocessing of another model than the one that the data is configured for.

        Returns:
            An augmenter whose buffers fit the training split's images.
        """
        infos = [image.metadata.info for image in self.validated.images["train"] if image.metadata.info]
        return Augmenter(preprocessing or self.preprocessing, self.augmentation, transform, infos)

    def build_preview_dataset(self, keep: bool) -> TrainingDataset:
        """Build a dataset for reading the training images before `Trainer.fit`.

        Args:
            keep: Whether to cache the decoded images, for the next training loader to reuse. All ranks must agree.

        Returns:
            The training split, without the user's `transform`.
        """
        samples, cache_bytes = self.validated.splits["train"], keep * self.cache_mb * 2**20
        augmenter = self.build_augmenter(None)
        shared_images = self._get_shared_images(augmenter) if keep else None
        dataset = TrainingDataset(samples, self.encode_targets(self._task), augmenter, cache_bytes, shared_images)
        self._preview_dataset = dataset if keep else None
        return dataset

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        """Build the validation loader, or return an empty list if there are no validation images."""
        return self._build_eval_loader("val", self.val_dataloader) if self.validated.images.get("val") else []

    def test_dataloader(self) -> DataLoader:
        """Build the test loader.

        Raises:
            ZooError: If there are no test images.
        """
        if not self.validated.images.get("test"):
            raise ZooError("The dataset has no test split.")
        return self._build_eval_loader("test", self.test_dataloader)

    def predict_dataloader(self) -> DataLoader:
        """Build a loader for the first non-empty split of `validated.splits` among test, val and train."""
        split = next(name for name in ("test", "val", "train") if self.validated.images.get(name))
        return self._build_eval_loader(split, self.predict_dataloader, padded=False)

    def _build_eval_loader(self, split: str, rebuild: Any, padded: bool = True) -> DataLoader:
        samples, rank = self.validated.splits[split], distributed.get_rank()
        batch_size = hardware.get_inference_batch_size(self._get_device(), self.preprocessing.shape)
        sampler_class = EvaluationBatchSampler if padded else PredictionSampler
        sampler = sampler_class(len(samples), batch_size, rank, distributed.get_world_size())
        padding = self._task.padding_target if padded else None
        targets = self.encode_targets(self._task, samples)
        if (features := self.cached_features.get(split)) is not None:
            return self._build_loader(FeatureDataset(features, targets, padding), sampler, 0, rebuild)
        is_reused = self.trainer is not None and self.trainer.state.fn == "fit"
        cache_bytes = is_reused * self.cache_mb * 2**20 * _VAL_CACHE_FRACTION
        dataset = EvaluationDataset(samples, targets, self.preprocessing, padding, cache_bytes)
        if workers := self._count_workers(batch_size * math.prod(dataset.cache.buffer_shape)):
            dataset.cache.share_memory(include_pixels=False)
        return self._build_loader(dataset, sampler, workers, rebuild)

    def _get_epoch_shape(self, epoch: int) -> tuple[int, int]:
        """Index `augmentation.sizes` from the end, so that even a one-epoch run finishes at the last size."""
        epochs = max((self.trainer.max_epochs or 1) if self.trainer else 1, 1)
        size_index = -1 - max(epochs - 1 - epoch, 0) * len(self.augmentation.sizes) // epochs
        return self.augmentation.get_shape(self.preprocessing, size_index)

    def _get_device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else hardware.select_device()

    def _count_workers(self, batch_bytes: int) -> int:
        return hardware.count_workers(self.workers, self._get_device(), batch_bytes)

    def _build_loader(self, dataset: Dataset, sampler: Sampler, workers: int, rebuild: Any) -> DataLoader:
        loader = dataloader.Loader(
            dataset,
            batch_size=sampler.batch_size if isinstance(sampler, PredictionSampler) else None,
            collate_fn=default_convert,  # The datasets return whole batches.
            sampler=sampler,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context=dataloader.get_start_method() if workers else None,
            pin_memory=self._get_device().type == "cuda",
            worker_init_fn=self.worker_init,
            generator=torch.Generator(),  # Otherwise the workers' seed is drawn from the global RNG.
        )
        if self.trainer:
            loader.device = self._get_device()
        loader.origin = (self, rebuild)
        return loader

    def state_dict(self) -> dict[str, Any]:
        """Get the state for a checkpoint.

        Returns:
            The state of `split_manager`, with the `epoch` to resume, its number of `done` batches, and the batch size
            and accumulation steps as `shape`. It is empty before training starts.
        """
        if self.trainer is None or self.batch_sampler is None:
            return {}
        loop: Any = self.trainer.fit_loop
        epochs, batch_count = loop.epoch_progress.current, loop.epoch_loop.batch_progress.current.processed
        is_epoch_complete = batch_count >= self.trainer.num_training_batches
        return self.split_manager.state_dict() | {
            "epoch": epochs.started if is_epoch_complete else epochs.processed,
            "done": 0 if is_epoch_complete else batch_count,
            "shape": (self.batch_sampler.batch_size, self.batch_sampler.accumulation),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the split and the position in the epoch. Outside `Trainer.fit`, do nothing.

        Args:
            state_dict: A result of `state_dict`.

        Raises:
            ZooError: If the images or the split differ from the checkpoint's.
        """
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self.split_manager.load_state_dict(state_dict)
            self._resume_state = state_dict
            # FSDP restores the checkpoint after a loader has been built to count the LR scheduler's steps.
            private_api.reset_train_loader(self.trainer)

    def _restore_position(self, sampler: TrainingBatchSampler) -> None:
        if self._resume_state is None:
            return
        state, self._resume_state = self._resume_state, None
        if state["done"] and state["shape"] != (sampler.batch_size, sampler.accumulation):
            raise ZooError(
                "Cannot resume mid-epoch with a different batch size or accumulation. "
                "The checkpoint has batch_size={} and accumulate_grad_batches={}.".format(*state["shape"])
            )
        sampler.resume_position = (state["epoch"], state["done"])
        sampler.set_epoch(state["epoch"])  # Lightning starts the workers before it calls set_epoch.
