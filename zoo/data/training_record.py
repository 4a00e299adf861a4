"""The record of the images that a model has trained on, by content hash and perceptual signature.

It has no file names, labels or pixels, so it is published with the model.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from zoo.data.image_signature import SIGNATURE_SIZE, Signatures
from zoo.data.near_duplicates import match_signatures

Keys = np.ndarray
"""An int64 array with the top 64 bits of each image's digest, which are enough to distinguish millions of images."""


def digests_to_keys(digests: Iterable[int] = ()) -> Keys:
    """Truncate 128-bit `digests` to 64-bit keys."""
    return np.fromiter((digest >> 64 for digest in digests), np.uint64).view(np.int64)


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The images that a model's training runs used. The field names are keys in saved models.

    Attributes:
        trained: The keys of the training images.
        held_out: The keys of earlier runs' validation images, which later holdouts select first.
        partial: Whether the model also trained on images that are not in `trained`. This is true of models that were
            published before format 4, and of format 1 models, which record only `held_out`.
        calibrating: The keys of the images that the calibration was fitted on.
        signatures: The signatures of the training images. Runs before format 4 recorded none.
        group_column: The `--group-column` of the latest run that had one.
    """

    trained: Keys = field(default_factory=digests_to_keys)
    held_out: Keys = field(default_factory=digests_to_keys)
    partial: bool = False
    calibrating: Keys = field(default_factory=digests_to_keys)
    signatures: Signatures = field(default_factory=lambda: np.zeros((0, SIGNATURE_SIZE), np.int8))
    group_column: str | None = None

    def __bool__(self) -> bool:
        return bool(len(self.trained) or self.partial)

    def is_seen(self, keys: Keys, signatures: Signatures) -> np.ndarray:
        """Return a boolean mask of the images, all from one split, that the model may have trained on a copy of."""
        is_trained = np.isin(keys, self.trained)
        is_trained[~is_trained] = match_signatures(signatures[~is_trained], self.signatures)
        if self.partial and (is_held_out := np.isin(keys, self.held_out)).any():
            return is_trained | ~is_held_out  # The holdout came from this split, so the rest of it was trained on.
        return is_trained

    def add_run(self, trained: Keys, held_out: Keys, **fields: Any) -> Self:
        """Return a record that also has a new run's `trained` and `held_out` keys, and its other `fields`.

        A partial record ignores `held_out`: `is_seen` infers the unrecorded training images from the original
        holdout, which is valid only for the original run's dataset.
        """
        return self | type(self)(trained, held_out[:0] if self.partial else held_out, **fields)

    def __or__(self, other: Self) -> Self:
        rows = np.concatenate([self.signatures, other.signatures]).view(f"V{SIGNATURE_SIZE}")
        return type(self)(
            np.union1d(self.trained, other.trained),
            np.union1d(self.held_out, other.held_out),
            self.partial or other.partial,
            other.calibrating if len(other.calibrating) else self.calibrating,
            np.unique(rows).view(np.int8).reshape(-1, SIGNATURE_SIZE),
            other.group_column or self.group_column,
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Return each field as a tensor, by name. `group_column` is encoded as UTF-8."""
        encoded = np.frombuffer(bytearray(self.group_column or "", "utf-8"), np.uint8)
        # Copied, because unpickled empty arrays share one buffer, which `torch.save` rejects.
        return {name: torch.tensor(value) for name, value in (vars(self) | {"group_column": encoded}).items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Build a record from `tensors`, a result of `to_tensors` in any format version."""
        arrays: Any = {name: value.cpu().numpy().copy() for name, value in tensors.items()}
        group_column = bytes(arrays.get("group_column", b"")).decode() or None
        return cls(**arrays | {"partial": bool(tensors["partial"]), "group_column": group_column})
