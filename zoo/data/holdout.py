"""Stratified, grouped and k-fold holdout selection, by image content and independent of file names and sources."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from zoo.data.scan import ScannedImages, find_seen_images, get_image_keys
from zoo.data.training_record import Keys, TrainingRecord
from zoo.utils.connected_components import find_components
from zoo.utils.errors import ZooError

_Group = list[int]
"""The indices of images that must be in the same split."""


@dataclass(frozen=True)
class Holdout:
    """The rule that selects validation images from the training images. It is false if it selects none.

    Attributes:
        fraction: The fraction of each stratum to hold out.
        seed: The seed of the selection.
        get_strata: Maps the samples' labels to one stratum per sample.
        fold: The fold number, from 1, and the fold count. It overrides `fraction`.
    """

    fraction: float
    seed: int
    get_strata: Callable[[Sequence[Any]], Sequence[Hashable]]
    fold: tuple[int, int] | None = None

    def __bool__(self) -> bool:
        return bool(self.fraction or self.fold)

    def select_keys(self, images: ScannedImages, record: TrainingRecord) -> Keys:
        """Select a stratified holdout. Near-duplicates and groups are never divided.

        Args:
            images: The candidates.
            record: The model's training record. No image that it has trained on is selected.

        Returns:
            The keys of the selected images.

        Raises:
            ZooError: If there are too few groups for a holdout or for the fold count.
        """
        strata = self.get_strata([image.sample.label for image in images])
        if self.fold or any(image.sample.group for image in images):
            return get_image_keys([images[i] for group in self._select_groups(images, strata, record) for i in group])
        labels_by_digest: dict[int, set[Any]] = defaultdict(set)
        for sample, metadata in images:
            labels_by_digest[metadata.digest].add(sample.label)
        keys, group_digests = get_image_keys(images), [image.metadata.group_digest for image in images]
        seen = set(compress(group_digests, find_seen_images(images, record)))
        previous_holdout = set(compress(group_digests, np.isin(keys, record.held_out)))
        # A file with conflicting labels cannot be evaluated.
        conflicting = {metadata.group_digest for _, metadata in images if len(labels_by_digest[metadata.digest]) > 1}
        digests_by_stratum: dict[Hashable, set[int]] = defaultdict(set)
        # A group of near-duplicates belongs to the stratum of its smallest digest.
        representatives = {m.group_digest: m.digest for m in sorted((m for _, m in images), key=lambda m: -m.digest)}
        for (_, metadata), stratum in zip(images, strata, strict=True):
            if metadata.group_digest not in conflicting and metadata.digest == representatives[metadata.group_digest]:
                digests_by_stratum[stratum].add(metadata.group_digest)
        selected = set()
        for digests in digests_by_stratum.values():
            count = min(max(round(self.fraction * len(digests)), 1), len(digests) - 1)
            ranking = sorted(digests - seen, key=lambda d: (d not in previous_holdout, self._hash_digest(d)))
            selected.update(ranking[:count])
        return keys[[digest in selected for digest in group_digests]]

    def _hash_digest(self, digest: int) -> bytes:
        """Compute a seeded sort key. Changing the hashed string changes every holdout."""
        return hashlib.sha256(repr((self.seed, digest.to_bytes(16))).encode()).digest()

    def _select_groups(self, images: ScannedImages, strata: Sequence[Hashable], record: TrainingRecord) -> list[_Group]:
        groups, is_seen = _build_groups(images), find_seen_images(images, record)
        groups.sort(key=lambda group: min(self._hash_digest(images[i].metadata.digest) for i in group))
        unseen = [group for group in groups if not is_seen[group].any()]
        if self.fold:
            fold_number, fold_count = self.fold
            if len(unseen) < fold_count:
                raise ZooError(
                    f"folds={fold_count} exceeds the {len(unseen)} images or groups outside the model's training set."
                )
            return _partition_groups(unseen, strata, [1 / fold_count] * fold_count)[fold_number - 1]
        totals = Counter(strata)

        def is_removable(group: _Group) -> bool:
            return all(count < totals[stratum] for stratum, count in Counter(strata[i] for i in group).items())

        if is_seen.any():  # Only earlier holdouts and new images are available.
            fraction = min(self.fraction * len(images) / max(sum(map(len, unseen)), 1), 1)
            selected = unseen if fraction > 0.75 else _partition_groups(unseen, strata, [1 - fraction, fraction])[1]
        else:
            selected = _partition_groups(unseen, strata, [1 - self.fraction, self.fraction])[1]
        selected = selected or sorted(filter(is_removable, unseen), key=len)[:1]
        if unseen and not selected:
            raise ZooError(
                "No group can be held out: there is only one group, or each contains an entire class. "
                "Pass another --group-column, or none, or provide a validation split."
            )
        return selected


def _build_groups(images: ScannedImages) -> list[_Group]:
    """Find the connected components of images that are near-duplicates or have the same group ID."""
    components = find_components((metadata.group_digest, sample.group or None) for sample, metadata in images)
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[components[image.metadata.group_digest]].append(index)
    return list(groups.values())


def _partition_groups(groups: list[_Group], strata: Sequence[Hashable], fractions: list[float]) -> list[list[_Group]]:
    """Greedily assign each group to the partition that is furthest below its fraction of the group's strata."""
    totals = Counter(strata)
    partitions: list[list[_Group]] = [[] for _ in fractions]
    partition_counts = [Counter[Hashable]() for _ in fractions]
    for group in groups:
        group_counts = Counter(strata[i] for i in group)
        loads = [
            sum(n * (counts[stratum] + n / 2) / totals[stratum] for stratum, n in group_counts.items()) / fraction
            for counts, fraction in zip(partition_counts, fractions, strict=True)
        ]
        _, _, index = min(zip(loads, map(len, partitions), range(len(partitions)), strict=True))
        partitions[index].append(group)
        partition_counts[index].update(group_counts)
    return partitions
