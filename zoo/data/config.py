"""`zoo.DataSettings`: how a dataset is read, split and batched."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from zoo.data.augmentation import Augmentation, Transform
from zoo.data.samples import SourceOptions, TaskName
from zoo.utils.config_utils import check_types
from zoo.utils.errors import ZooError
from zoo.utils.signatures import document_fields


@document_fields(SourceOptions)
@dataclass(eq=False)
class DataSettings:
    """Dataset, split and data loader settings.

    Args:
        source: Class directories, a table, an archive, shards, hf:user/name, or data in memory.
        batch_size: Images per optimizer step, summed over devices and accumulation steps.
            The default is 32, rising to 128 for large datasets.
        epoch_steps: The number of optimizer steps in an epoch, which then draws from successive shuffles of the
            training images. By default, an epoch is one pass over them.
        workers: Data loader processes per device. The default depends on the number of cores.
        val_fraction: The holdout fraction of each class, if the source has no validation split.
        seed: The seed of the split, the sample order and the augmentation.
        split_seed: Overrides seed for the split, so that runs with different seeds can use one split.
        balance: Sample every class with equal probability.
        augmentation: Augmentation of the training images.
        check: Decode every image before training, to find unreadable files and near-duplicates. Creating a
            holdout always does.
        cache_mb: Cache size per device for decoded training images, in MiB. The validation cache
            takes another 25%.
        transform: Python only: a function applied to each training image before the augmentation.
            It takes a PIL image, and returns a PIL image or a uint8 tensor of any size.
        fold: The cross-validation fold: [2, 5] validates on the second of five folds of the
            training images.

    Raises:
        ZooError: If a field has the wrong type or is out of range.
    """

    source: Any = None
    batch_size: int | None = None
    workers: int | None = None
    val_fraction: float = 0.2
    seed: int = 0
    split_seed: int | None = None
    balance: bool = False
    augmentation: Augmentation = field(default_factory=Augmentation)
    label_column: str | int | None = None
    check: bool = True
    cache_mb: int = 1024
    image_root: str | None = None
    path_column: str | int | None = None
    split_column: str | int | None = None
    task: TaskName | None = None
    transform: Transform | None = None
    group_column: str | int | None = None
    fold: tuple[int, int] | None = None
    tag_separator: str | None = None
    decimal_mark: Literal[".", ","] | None = None
    missing_values: str | None = None
    epoch_steps: int | None = None

    def __post_init__(self) -> None:
        check_types(self)
        if not 0 <= self.val_fraction < 1:
            raise ZooError(f"val_fraction must be at least 0 and below 1, not {self.val_fraction}.")
        if self.fold and not (len(self.fold) == 2 and 1 <= self.fold[0] <= self.fold[1] > 1):
            raise ZooError(f"fold must be [fold number, fold count], such as [2, 5], not {self.fold}.")
        if self.epoch_steps is not None and self.epoch_steps < 1:
            raise ZooError(f"epoch_steps must be at least 1, not {self.epoch_steps}.")
        for name in ("seed", "workers", "cache_mb"):
            if (getattr(self, name) or 0) < 0:
                raise ZooError(f"{name} must be at least 0, not {getattr(self, name)}.")

    @property
    def source_options(self) -> SourceOptions:
        """The fields that control how `source` is parsed."""
        return SourceOptions(**{option.name: getattr(self, option.name) for option in fields(SourceOptions)})
