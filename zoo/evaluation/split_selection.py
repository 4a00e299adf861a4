"""Selects the split to evaluate, and excludes the images that the model was trained on."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from zoo.data.samples import SPLIT_NAMES, UNSPLIT, Sample, Splits
from zoo.data.scan import (
    ScannedImages,
    find_seen_images,
    get_grouped_samples,
    get_image_keys,
    mark_duplicates,
    scan_splits,
)
from zoo.data.splits import find_conflicting_copies, is_in_groups, warn_conflicts, warn_partial_record
from zoo.data.training_record import TrainingRecord
from zoo.utils.console import log
from zoo.utils.errors import ZooError, format_truncated_list


class SplitSelection(NamedTuple):
    """The samples to evaluate.

    Attributes:
        split: The name of the split.
        samples: The selected samples.
        excluded_count: The number of images excluded because the model was trained on them.
        calibration_names: The names of the images that the model's calibration was fitted on.
    """

    split: str
    samples: list[Sample]
    excluded_count: int = 0
    calibration_names: frozenset[str] = frozenset()


def select_split(splits: Splits, requested: str | None, record: TrainingRecord | None) -> SplitSelection:
    """Select the samples to evaluate. In a distributed run, every rank must call it.

    Args:
        splits: The dataset's samples, by split.
        requested: A split name, or None for the first of val, test and the training pool that has unseen images.
        record: The record of the model's training images, or None for an exported file whose record is unavailable.

    Returns:
        The selection. It contains training images only if `requested` is train or all.

    Raises:
        ZooError: The split does not exist, the model was trained on all of its images, or `record` is None and
            the data has no val or test split.
    """
    if record is None and requested is None and not splits.keys() & {"val", "test"}:
        raise ZooError(
            "The exported file has no record of its training images, and the data has no val or test split, so the "
            "metrics could be optimistic. Export the model on this machine, or pass --split all to use every image."
        )
    selector = _SplitSelector(splits, TrainingRecord(partial=True) if record is None else record)
    selection = selector.select_samples(requested)
    if record is None and selection.split in ("val", "test") and "train" in splits:
        log.warning("The exported file has no record of its training images. They are assumed to be the train split.")
    return selection._replace(calibration_names=selector.find_calibration_names(selection.samples))


class _SplitSelector:
    """Scans each split only when it is needed. `pool` is the split that a run takes its holdout from."""

    def __init__(self, splits: Splits, record: TrainingRecord) -> None:
        self.splits, self.record = splits, record
        self.scanned: dict[str, ScannedImages] = {}
        self.seen_masks: dict[str, np.ndarray] = {}
        self.pool = "train" if "train" in splits else UNSPLIT
        self.excluded_count = 0

    def select_samples(self, requested: str | None) -> SplitSelection:
        """Implement `select_split`, except for `calibration_names`."""
        name = requested and SPLIT_NAMES.get(requested.lower(), requested.lower())
        if name == UNSPLIT:
            return SplitSelection(name, [sample for samples in self.splits.values() for sample in samples])
        if name == "train":
            selection = self._select_training()
        else:
            candidates = [name] if name else ["val", "test", self.pool]
            selection = next(filter(None, map(self._select_unseen, candidates)), None)
        if selection is None and self.excluded_count:
            raise ZooError(
                f"The model was trained on all {self.excluded_count} of these images, so the metrics would be "
                "optimistic. Use other images, or pass --split all to include them."
            )
        if selection is None:
            raise ZooError(f"The data has no '{requested}' split. It has: {format_truncated_list(self.splits)}.")
        if selection.excluded_count:
            log.warning("Excluded %d images that the model was trained on, or on copies of.", selection.excluded_count)
        elif self.record.partial and not self._has_known_training_set(selection.split):
            warn_partial_record()
        return selection

    def find_calibration_names(self, samples: list[Sample]) -> frozenset[str]:
        """Return the names of the calibration images in the splits that contain `samples`."""
        if not len(self.record.calibrating):
            return frozenset()
        names = {sample.name for sample in samples}
        splits = (split for split, members in self.splits.items() if any(sample.name in names for sample in members))
        images = [image for split in splits for image in self._scan_split(split)]
        is_calibration_image = np.isin(get_image_keys(images), self.record.calibrating)
        return frozenset(image.sample.name for image in compress(images, is_calibration_image))

    def _select_unseen(self, split: str) -> SplitSelection | None:
        """Select the unseen images of `split`. If a run took its holdout from the pool, val is that holdout."""
        source = self.pool if split == "val" and not self._has_unseen("val") else split
        if source not in self.splits or (source != split and not self._is_trained_on_pool()):
            return None
        seen = self._find_seen(source)
        self.excluded_count = max(self.excluded_count, int(seen.sum()))
        if seen.all():
            return None
        warn_conflicts(find_conflicting_copies((image, image.sample.label) for image in self._scan_split(source)))
        samples = get_grouped_samples(list(compress(self._scan_split(source), ~seen)))
        return SplitSelection(split, samples, int(seen.sum()))

    def _select_training(self) -> SplitSelection | None:
        if "val" not in self.splits and self._is_trained_on_pool():
            return SplitSelection("train", list(compress(self.splits[self.pool], self._find_seen(self.pool))))
        return SplitSelection("train", self.splits["train"]) if "train" in self.splits else None

    def _has_known_training_set(self, split: str) -> bool:
        """Return whether the record, or a training split other than `split`, identifies the training images."""
        holdout_masks = (np.isin(get_image_keys(images), self.record.held_out) for images in self.scanned.values())
        return ("train" in self.splits and split != "train") or any(map(np.any, holdout_masks))

    def _has_unseen(self, split: str) -> bool:
        if split not in self.splits:
            return False
        self.excluded_count = int((seen := self._find_seen(split)).sum())
        return not seen.all()

    def _is_trained_on_pool(self) -> bool:
        return bool(self.record and self.pool in self.splits and self._find_seen(self.pool).any())

    def _find_seen(self, split: str) -> np.ndarray:
        """Return a mask of the images in `split` that are training images, near-duplicates, or in their groups."""
        if split not in self.seen_masks:
            training_images: ScannedImages = []
            if self.record and split != self.pool and self.pool in self.splits:
                if self.record.partial and self.pool == "train":
                    training_images = self._scan_split(self.pool)
                elif any(sample.group for sample in self.splits[split]):
                    training_images = list(compress(self._scan_split(self.pool), self._find_seen(self.pool)))
            images = self._scan_split(split)
            seen = find_seen_images(images, self.record) | is_in_groups(images, training_images)
            self.seen_masks[split] = seen | is_in_groups(images, list(compress(images, seen)))
        return self.seen_masks[split]

    def _scan_split(self, split: str) -> ScannedImages:
        """Scan `split`. The pool is scanned with the other splits, as in a run, so that it has the same groups."""
        if split not in self.scanned:
            splits = self.splits if split == self.pool else {split: self.splits[split]}
            self.scanned |= mark_duplicates(scan_splits(splits, decode=bool(self.record)))
        return self.scanned[split]
