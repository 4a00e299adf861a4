"""The types that describe a dataset: `Sample`, `DatasetIndex` and `SourceOptions`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from zoo.data.file_reading import read_image_file
from zoo.utils.config_utils import check_types
from zoo.utils.errors import ZooError

TaskName = Literal["single", "multi", "regression"]
UNSPLIT = "all"
IGNORE_LABELS = "\0"
"""The `label_column` with which a table's images are located, and its labels are not read."""
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class UnreadableImage(ZooError):
    """Raised for a file that is not an image, is corrupt, or is too large.

    Args:
        name: The file's name.
        reason: Why it cannot be read.
    """

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = self.args

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}"


class BlankLabelError(ZooError):
    """Raised for a blank label cell that `missing_values=""` would read as a row without a label."""


Origin = str | Callable[[], bytes]
"""A file path, or a picklable function that returns the encoded image."""


class Sample(NamedTuple):
    """A labeled image in a dataset.

    Attributes:
        name: An identifier that is unique in the dataset and independent of the dataset's location.
        label: A class name, a tuple of names (multi-label) or a tuple of floats (regression).
        origin: The source of the encoded image.
        group: A group ID, such as a patient. A group is never divided between splits.
    """

    name: str
    label: Any
    origin: Origin
    group: str | None = None

    def read_bytes(self) -> bytes:
        """Return the encoded image, or raise `UnreadableImage` on an I/O error."""
        try:
            return read_image_file(self.origin) if isinstance(self.origin, str) else self.origin()
        except OSError as error:
            raise UnreadableImage(self.name, error.strerror or str(error)) from error


Splits = dict[str, list[Sample]]
"""Samples by split name: "train", "val" and "test", or only UNSPLIT."""


@dataclass(frozen=True)
class SourceOptions:
    """The options for parsing a source, which `inspect`, `finetune`, `evaluate` and `compare` take as keywords.

    A field that is None is inferred from the source.

    Args:
        label_column: The label column, by name or 1-based position, or several separated by commas. Without a
            table: folder, subfolder or prefix.
        image_root: The directory or archive that contains a table's images.
        path_column: The column of image paths, by name or 1-based position.
        split_column: The column of split names, or none to merge the splits.
        task: single (one class per image), multi (multi-label) or regression. By default, inferred from the labels.
        group_column: The column of group IDs, such as patients. A group is never divided between splits. By
            default, a column such as patient_id or video; none disables that. Without a table: folder, prefix, or
            folder1, folder2 and so on for a directory of the image's path.
        tag_separator: The text between the tags in a cell, or none if each cell is one tag.
        decimal_mark: The decimal mark of numeric labels. The other mark separates thousands.
        missing_values: The cell values that mean no label, separated by commas, or none.
    """

    label_column: str | int | None = None
    image_root: str | None = None
    path_column: str | int | None = None
    split_column: str | int | None = None
    task: TaskName | None = None
    group_column: str | int | None = None
    tag_separator: str | None = None
    decimal_mark: Literal[".", ","] | None = None
    missing_values: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.image_root, os.PathLike):
            object.__setattr__(self, "image_root", os.fspath(self.image_root))
        check_types(self)

    @property
    def pools_splits(self) -> bool:
        """Whether the source's splits are merged into one."""
        return self.split_column in ("none", "None")


@dataclass(frozen=True)
class DatasetIndex:
    """The result of parsing a source.

    Attributes:
        splits: The samples of each split.
        labels: The names of the classes or regression targets, in a new model's output order.
        task: single, multi or regression.
        layout: How the source was parsed, such as which table and columns were used.
        notes: Messages about what was skipped or assumed.
        group_column: The value of --group-column that reproduces the groups, or None if none were found or requested.
        unlabeled: The training rows that have no label, as samples whose label is None.
    """

    splits: Splits
    labels: list[str]
    task: str = "single"
    layout: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    group_column: str | None = None
    unlabeled: list[Sample] = field(default_factory=list)
