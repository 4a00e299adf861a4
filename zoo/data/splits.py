"""Train, validation and test splits without leakage: built for a model, and restored from a checkpoint on resume."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from zoo.data import statistics
from zoo.data.holdout import Holdout
from zoo.data.preprocessing import Preprocessing
from zoo.data.remote.streaming import ShardStream, preload_samples, resolve_stream_limit
from zoo.data.samples import UNSPLIT, Splits
from zoo.data.scan import (
    NO_SIGNATURE,
    ImageMetadata,
    ScannedImage,
    ScannedImages,
    find_seen_images,
    get_image_keys,
    get_signatures,
    scan_splits,
)
from zoo.data.scan_cache import scan_dataset
from zoo.data.training_record import Keys, TrainingRecord, digests_to_keys
from zoo.utils.console import log
from zoo.utils.errors import ZooError, format_truncated_list


def hash_rows(rows: Iterable[object]) -> str:
    """Hash the repr of `rows` in sorted order. Checkpoints store the result, so rows must remain plain tuples."""
    return hashlib.sha256(repr(sorted(rows)).encode()).hexdigest()  # type: ignore[type-var]


@dataclass
class ValidatedSplits:
    """The usable images of each split, and the problems that validation detected.

    Attributes:
        images: The usable images, by split name.
        has_holdout: Whether the validation split was held out from the training images.
        unreadable: The error reason for each skipped file, by name.
        leaks: Groups of near-duplicates that the source puts in different splits.
        conflicts: Groups of near-duplicates with different labels.
        excluded: The validation and test images that were removed because this run or an earlier one trains on them.
    """

    images: dict[str, ScannedImages]
    has_holdout: bool = False
    unreadable: dict[str, str] = field(default_factory=dict)
    leaks: list[list[str]] = field(default_factory=list)
    conflicts: list[list[str]] = field(default_factory=list)
    excluded: dict[str, ScannedImages] = field(default_factory=dict)

    @property
    def splits(self) -> Splits:
        """The samples of `images`, by split name."""
        return {name: [image.sample for image in images] for name, images in self.images.items()}

    @property
    def holdout_digests(self) -> dict[str, str]:
        """The hexadecimal digest of each holdout image, by name. It is empty without `has_holdout`."""
        holdout = self.images["val"] if self.has_holdout else []
        return {sample.name: f"{metadata.digest:032x}" for sample, metadata in holdout}

    def compute_fingerprint(self, *splits: str) -> str:
        """Hash the image content and labels of the named `splits`, or by default of all splits.

        The default also covers the groups of near-duplicates, if there are any, because they determine the folds.
        """
        rows = [
            (split, int(key), image.sample.label)
            for split in splits or self.images
            for key, image in zip(get_image_keys(self.images[split]), self.images[split], strict=True)
        ]
        metadata = [] if splits else [image.metadata for image in self.images["train"]]
        rows += [("copy", m.digest >> 64, m.group_digest >> 64) for m in metadata if m.digest != m.group_digest]
        return hash_rows(rows)

    def extend_record(self, record: TrainingRecord, group_column: str | None) -> TrainingRecord:
        """Return `record` with a run on these splits, whose groups come from `group_column`."""
        # Excluded images are near-duplicates of training images, or belong to the same groups.
        trained = get_image_keys([*self.images["train"], *chain(*self.excluded.values())])
        held_out, signatures = get_image_keys(self.images.get("val", [])), get_signatures(self.images["train"])
        return record.add_run(
            trained, held_out, signatures=signatures[signatures[:, -1] > 0], group_column=group_column
        )

    def log_warnings(self) -> None:
        """Log a warning for each category of problem that was detected."""
        warn_unreadable(self.unreadable)
        warn_conflicts(self.conflicts)
        _warn_duplicates(self.leaks, "are in more than one split")
        for split, images in self.excluded.items():
            suffix = ", or whose groups it trains on" * any(image.sample.group for image in images)
            log.warning("Excluded %d %s images that the model trains on copies of%s.", len(images), split, suffix)
        if self.has_holdout and not self.images["val"]:
            log.warning("The holdout is empty: no image outside the model's training set is available to evaluate.")


def warn_unreadable(unreadable: dict[str, str]) -> None:
    """Log a warning that lists `unreadable`, the error reasons by file name, unless it is empty."""
    if unreadable:
        reasons = (f"{name} ({reason})" for name, reason in unreadable.items())
        log.warning("Skipped %d unreadable files: %s.", len(unreadable), format_truncated_list(reasons, 20))


def warn_partial_record() -> None:
    """Log a warning that a model's training images cannot be excluded from evaluation."""
    log.warning(
        "This model was fine-tuned, but no full record of its training images is available. If this data contains "
        "any of them, the metrics are optimistic. Use the model's run directory, or publish it again from there."
    )


def warn_conflicts(groups: list[list[str]]) -> None:
    """Log a warning that lists the `groups` of near-duplicates with different labels, if there are any."""
    _warn_duplicates(groups, "have conflicting labels")


def _warn_duplicates(groups: list[list[str]], problem: str) -> None:
    if groups:
        log.warning("%d images %s: %s.", len(groups), problem, format_truncated_list(map(" = ".join, groups)))


def find_conflicting_copies(pairs: Iterable[tuple[ScannedImage, object]]) -> list[list[str]]:
    """List the names in each group of near-duplicates whose values differ, given (image, value) `pairs`."""
    first_values: dict[int, object] = {}
    rows = [(sample.name, meta.group_digest, value) for (sample, meta), value in pairs if not meta.unreadable]
    conflicting = {digest for _, digest, value in rows if first_values.setdefault(digest, value) != value}
    groups = defaultdict(list)
    for name, digest, _ in rows:
        if digest in conflicting:
            groups[digest].append(name)
    return list(groups.values())


def _build_splits(
    scanned: dict[str, ScannedImages], holdout: Holdout, record: TrainingRecord, holdout_keys: Keys | None = None
) -> ValidatedSplits:
    """Remove unreadable and leaked images, and create the holdout. A resumed run passes its `holdout_keys`."""
    pairs = [(image, split) for split, images in scanned.items() for image in images]
    unreadable = {sample.name: metadata.unreadable for (sample, metadata), _ in pairs if metadata.unreadable}
    usable = {
        "train" if split == UNSPLIT else split: [image for image in images if not image.metadata.unreadable]
        for split, images in scanned.items()
    }
    result = ValidatedSplits(usable, unreadable=dict(sorted(unreadable.items())), leaks=find_conflicting_copies(pairs))
    result.conflicts = find_conflicting_copies((image, image.sample.label) for image, _ in pairs)
    _exclude_seen_images(result, "val", record)
    if not usable.get("val") and holdout and "train" in usable:
        images = usable["train"]
        keys = holdout.select_keys(images, record) if holdout_keys is None else holdout_keys
        is_held_out = np.isin(get_image_keys(images), keys)
        usable["train"], usable["val"] = list(compress(images, ~is_held_out)), list(compress(images, is_held_out))
        result.has_holdout = True
    _exclude_seen_images(result, "test", record)
    return result


def is_in_groups(images: ScannedImages, reference: ScannedImages) -> np.ndarray:
    """Return a boolean mask of the `images` that have a near-duplicate, or their group ID, in `reference`."""
    groups = {key for sample, metadata in reference for key in (sample.group, metadata.group_digest)} - {None}
    return np.array([sample.group in groups or metadata.group_digest in groups for sample, metadata in images], bool)


def _exclude_seen_images(result: ValidatedSplits, split: str, record: TrainingRecord) -> None:
    images, train_images = result.images.get(split, []), result.images.get("train", [])
    is_seen = find_seen_images(images, record) | is_in_groups(images, train_images)
    is_seen |= is_in_groups(images, list(compress(images, is_seen)))
    if is_seen.any():
        result.images[split] = list(compress(images, ~is_seen))
        result.excluded[split] = list(compress(images, is_seen))


def _exclude_mismatched_images(result: ValidatedSplits, preprocessing: Preprocessing) -> None:
    """Remove images with the wrong channels. Those that the scan did not decode are skipped when they are loaded."""
    for split, images in result.images.items():
        reasons = {s.name: reason for s, m in images if m.info and (reason := preprocessing.describe_mismatch(m.info))}
        result.images[split] = [image for image in images if image.sample.name not in reasons]
        result.unreadable |= reasons


def _require_training_images(result: ValidatedSplits) -> ScannedImages:
    if not result.images.get("train"):
        example = next((f" {name}: {reason}." for name, reason in result.unreadable.items()), "")
        raise ZooError(f"The dataset has no readable training images.{example}")
    return result.images["train"]


def _unmark_image(image: ScannedImage) -> ScannedImage:
    return ScannedImage(image.sample, image.metadata._replace(signature=NO_SIGNATURE, duplicate_group=None))


class SplitManager:
    """Scans the images once, on first use, and rebuilds the splits when the model requires it.

    Args:
        source_splits: The splits that the source defines.
        holdout: The rule for creating a validation split if the source has none.
        decode: Whether the scan decodes the images. It always does if the source needs a holdout.
    """

    def __init__(self, source_splits: Splits, holdout: Holdout, decode: bool) -> None:
        self._source_splits, self._holdout = source_splits, holdout
        self._decode = decode or ("val" not in source_splits and bool(holdout))
        self._record = TrainingRecord()
        self._preprocessing: Preprocessing | None = None
        self._is_fitted = False
        self._finds_near_duplicates = True
        self._images: dict[str, ScannedImages] = {}
        self._validated: ValidatedSplits | None = None
        self._last_logged: ValidatedSplits | None = None
        self._state: dict[str, Any] = {}
        self._stream_limit: int | None = None

    @property
    def validated(self) -> ValidatedSplits:
        """The current splits, which are built on first access."""
        return self._validated or self._set_splits(self._build_model_splits(self._record))

    def adapt_to_model(self, record: TrainingRecord, preprocessing: Preprocessing) -> None:
        """Evaluate on no image that `record` has trained on, and use none that `preprocessing` rejects.

        Splits that already satisfy this are kept, which a model that has just trained on them relies on.
        """
        if self._validated:
            eval_splits = (self._validated.images.get(name, []) for name in ("val", "test"))
            is_leaked = any(find_seen_images(images, record).any() for images in eval_splits)
            if is_leaked or not self._preprocessing or preprocessing.num_channels != self._preprocessing.num_channels:
                self._validated = None
        self._record, self._preprocessing = record, preprocessing

    def fit_preprocessing(self, record: TrainingRecord, preprocessing: Preprocessing) -> Preprocessing:
        """Return `preprocessing` with its channels and intensity scales fitted to the training split for `record`."""
        if self._validated and preprocessing == self._preprocessing and self._is_fitted:
            return preprocessing
        images = _require_training_images(_build_splits(self._scan_source(), self._holdout, record))
        if not self._decode:
            subset = heapq.nsmallest(statistics.MAX_SAMPLED_IMAGES, images, key=lambda image: image.metadata.digest)
            images = scan_splits({"": preload_samples([image.sample for image in subset])}, decode=True)[""]
        rows = [(sample, metadata.info, metadata.digest) for sample, metadata in images if metadata.info]
        self._is_fitted = True
        return statistics.fit_preprocessing(preprocessing, *zip(*rows, strict=True)) if rows else preprocessing

    def build_shard_stream(self) -> ShardStream | None:
        """Return the read order of the training split, or None to shuffle it globally. All ranks must call this."""
        samples = self.validated.splits["train"]
        self._stream_limit = resolve_stream_limit(samples, self._stream_limit)
        return ShardStream(samples, self._stream_limit) if self._stream_limit else None

    def state_dict(self) -> dict[str, Any]:
        """Return the training fingerprint and the validation keys.

        If the scan does not decode, the keys of all images are included, so that a resume need not read them again.
        """
        validated = self.validated
        if not self._state:
            val_keys = torch.as_tensor(get_image_keys(validated.images.get("val", [])))
            self._state = {"training": validated.compute_fingerprint("train"), "val": val_keys}
            self._state["near_duplicates"] = self._finds_near_duplicates
            if not self._decode:
                keys = get_image_keys([image for images in self._images.values() for image in images])
                self._state |= {"names": self._hash_names(), "keys": torch.as_tensor(keys)}
        return self._state | ({} if self._stream_limit is None else {"shard_cache_bytes": self._stream_limit})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the splits of a checkpoint's `state`.

        Raises:
            ZooError: If the training images have changed or validation images were added. Removing these is allowed.
        """
        if not state.get("near_duplicates"):  # A run that started before format 4 keeps its splits.
            self._finds_near_duplicates = False
        if "fingerprint" in state:
            validated, is_unchanged = self._restore_format_1(state["fingerprint"])
        else:
            if not self._images and not self._decode and state.get("names") == self._hash_names():
                keys = state["keys"].numpy().view("uint64").tolist()
                metadata = [ImageMetadata(key << 64, None, None if key else "it is missing") for key in keys]
                self._scan_source(metadata)
            val_keys = state["val"].numpy()
            validated = self._build_model_splits(self._record, val_keys)
            added_keys = set(get_image_keys(validated.images.get("val", []))).difference(val_keys)
            is_unchanged = validated.compute_fingerprint("train") == state["training"] and not added_keys
        if not is_unchanged:
            raise ZooError(
                "Cannot resume: the images or their split differ from the checkpoint's, so training images could leak "
                "into evaluation. Use the same data and seed, or start a new run from the saved model."
            )
        self._set_splits(validated)
        self._stream_limit = state.get("shard_cache_bytes")
        self._is_fitted = True  # Keep the checkpoint's preprocessing.

    def _restore_format_1(self, fingerprint: str) -> tuple[ValidatedSplits, bool]:
        """Rebuild a format 1 split, which is hashed by file name, includes duplicates and ignores earlier runs."""
        result = self._build_model_splits(TrainingRecord(), digests_to_keys() if "val" in self._source_splits else None)
        splits = (*result.images.items(), *result.excluded.items())
        rows = ((split, sample.name, sample.label) for split, images in splits for sample, _ in images)
        return result, hash_rows(rows) == fingerprint

    def _build_model_splits(self, record: TrainingRecord, holdout_keys: Keys | None = None) -> ValidatedSplits:
        result = _build_splits(self._scan_source(), self._holdout, record, holdout_keys)
        if self._preprocessing:  # After the holdout is selected, so that it does not depend on the model's channels.
            _exclude_mismatched_images(result, self._preprocessing)
        _require_training_images(result)
        return result

    def _scan_source(self, metadata: list[ImageMetadata] | None = None) -> dict[str, ScannedImages]:
        if not self._images:
            self._images = scan_dataset(self._source_splits, self._decode, metadata)
        if self._finds_near_duplicates:
            return self._images
        return {split: list(map(_unmark_image, images)) for split, images in self._images.items()}

    def _set_splits(self, validated: ValidatedSplits) -> ValidatedSplits:
        if validated != self._last_logged:
            validated.log_warnings()
            val_keys = get_image_keys(validated.images.get("val", []))
            if validated.has_holdout and self._record.partial and not np.isin(val_keys, self._record.held_out).any():
                warn_partial_record()
        self._validated, self._last_logged, self._state = validated, validated, {}
        return validated

    def _hash_names(self) -> str:
        splits = self._source_splits.items()
        return hash_rows((split, i, sample.name) for split, samples in splits for i, sample in enumerate(samples))
