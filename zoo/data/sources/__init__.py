"""Dataset readers, one module per source format. Each indexes samples and provides access to their encoded bytes."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from zoo.data import labels
from zoo.data.samples import UNSPLIT, DatasetIndex, Sample, SourceOptions, Splits
from zoo.data.sources import directories, huggingface, in_memory, table_files, webdataset
from zoo.data.sources.groups import assign_groups
from zoo.data.sources.path_labels import convert_to_tags
from zoo.data.sources.table_samples import ResolvedTable
from zoo.utils.console import log
from zoo.utils.errors import ZooError, format_truncated_list


class SourceReader(Protocol):
    """The interface of a reader module. A local `source` is passed as a `Path` that exists."""

    def can_read(self, source: Any) -> bool:
        """Return whether `source` has this reader's format."""

    def build_index(self, source: Any, options: SourceOptions) -> tuple[DatasetIndex, list[ResolvedTable]]:
        """Return the index of `source` and its tables. The `labels` are in the source's declared order, or empty."""


SOURCE_READERS: tuple[SourceReader, ...] = (webdataset, huggingface, table_files, directories, in_memory)
"""In priority order: the first reader whose `can_read` accepts a source indexes it."""


def index_source(source: Any, options: SourceOptions, default_group_column: str | None = None) -> DatasetIndex:
    """Index the samples of `source` without decoding any image, and log the index's notes as warnings.

    Args:
        source: A path, URL, shard pattern, `hf:` name or in-memory dataset. A `DatasetIndex` is returned unchanged.
        options: The user's overrides of what is inferred from the source.
        default_group_column: The `group_column` to use if `options` has none and the source has this one.

    Returns:
        The samples by split, with label spellings unified across splits.

    Raises:
        ZooError: If the source is missing, unsupported or malformed, or its labels are ambiguous.
    """
    if isinstance(source, DatasetIndex):
        return source
    if isinstance(source, str | os.PathLike):
        if webdataset.is_url_or_pattern(source) or str(source).startswith(huggingface.HUB_PREFIX):
            source = os.fspath(source)
        elif not (source := Path(source).expanduser()).exists():
            raise ZooError(f"There is no directory or file {source}.")
    reader = next((reader for reader in SOURCE_READERS if reader.can_read(source)), None)
    if reader is None:
        raise ZooError(
            f"{source} is not a directory, a zip or tar archive, or a CSV, TSV, JSON, Excel, OpenDocument or "
            "Parquet table. Extract other archive formats, and convert other tables to CSV."
        )
    is_group_explicit = options.group_column is not None
    options = options if is_group_explicit else replace(options, group_column=default_group_column)
    index, tables = reader.build_index(source, options)
    if options.pools_splits:
        pooled = {sample.name: sample for samples in index.splits.values() for sample in samples}
        index = replace(index, splits={UNSPLIT: list(pooled.values())})
    if index.task == "single":
        index = replace(index, splits=_align_class_names(index))
        if options.task == "multi":
            index = convert_to_tags(index)
    if index.task != "regression":
        used = {sample.label for samples in index.splits.values() for sample in samples}
        used = set().union(*used) if index.task == "multi" else used
        declared = [label for label in index.labels if label in used]
        index = replace(index, labels=declared + labels.sort_labels(used.difference(declared)))
    index = assign_groups(index, tables, options.group_column, is_required=is_group_explicit)
    for note in index.notes:
        log.warning("%s", note)
    return index


def _get_classes(samples: list[Sample]) -> set[str]:
    return {sample.label for sample in samples}


def _map_to_wordnet_ids(samples: list[Sample]) -> list[Sample]:
    """Replace ImageNet's class indices, which follow the order of the WordNet IDs. Other samples are unchanged."""
    if _get_classes(samples) != set(map(str, range(labels.IMAGENET_CLASSES))):
        return samples
    wordnet_ids = labels.get_wordnet_ids()
    mapped = [sample._replace(label=wordnet_ids[int(sample.label)]) for sample in samples]
    is_imagenet = all("ILSVRC2012_val_" in sample.name or sample.label in sample.name for sample in mapped)
    return mapped if is_imagenet else samples


def _align_class_names(index: DatasetIndex) -> Splits:
    """Rename spelling variants to the training split's class names: val/Cat to train/cat, and 01 to 1."""
    splits = {split: _map_to_wordnet_ids(samples) for split, samples in index.splits.items()}
    if any(map(labels.is_numeral, _get_classes(splits.get("train", [])))):
        splits = dict(index.splits)
    train_classes = _get_classes(splits.get("train") or splits.get(UNSPLIT, []))
    renames = {} if index.labels else labels.find_spelling_variants(train_classes)
    canonical = sorted(train_classes - renames.keys())
    unseen = set().union(*map(_get_classes, splits.values())) - train_classes if train_classes else set()
    if unseen:
        renames |= {name: canonical[i] for name, i in labels.find_label_indices(unseen, canonical).items()}
    if renames:
        for split, samples in splits.items():
            splits[split] = [sample._replace(label=renames.get(sample.label, sample.label)) for sample in samples]
    if unmatched := sorted(unseen - renames.keys()):
        _check_class_overlap(splits, canonical)
        index.notes.append(f"These classes have no training images: {format_truncated_list(unmatched)}.")
    return splits


def _check_class_overlap(splits: Splits, train_classes: list[str]) -> None:
    for split, samples in splits.items():
        classes = _get_classes(samples)
        if len(classes) > 1 and (len(train_classes) == 1 or classes.isdisjoint(train_classes)):
            raise ZooError(
                f"The training classes ({format_truncated_list(train_classes)}) do not cover those of the {split} "
                f"split ({format_truncated_list(labels.sort_labels(classes))}). Use the same class names in every "
                "split, pass one split's directory or table, or pool the splits with --split-column none."
            )
