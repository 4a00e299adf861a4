"""Interpret the labels that come from directory names or file name prefixes as classes, tags or regression targets."""

import posixpath
from collections import defaultdict
from dataclasses import replace

from zoo.data.labels import is_numeral, sort_labels
from zoo.data.samples import DatasetIndex, Sample, SourceOptions
from zoo.data.scan import scan_chunk
from zoo.data.sources import label_parser
from zoo.data.sources.class_directories import LABEL_FROM_DIRECTORY, LABEL_FROM_PREFIX, ClassDirectoryReader
from zoo.data.sources.path_resolver import sample_cells
from zoo.utils.errors import ZooError, format_truncated_list

_MIN_COPY_COUNT, _MIN_COPY_FRACTION = 5, 0.1
"""Fewer images than this in several class directories are label errors, not evidence of tags."""


def apply_task(index: DatasetIndex, reader: ClassDirectoryReader, options: SourceOptions) -> DatasetIndex:
    """Convert the labels of `index` for a regression task. Without a task, raise `ZooError` unless they are classes."""
    names = sort_labels(sample.label for samples in index.splits.values() for sample in samples)
    title = LABEL_FROM_PREFIX if reader.label_mode == LABEL_FROM_PREFIX else LABEL_FROM_DIRECTORY
    if options.task == "regression":
        raw = label_parser.LabelColumns([title], [names], lambda _: str(reader.tree.root), [])
        targets = dict(zip(names, label_parser.parse_labels(raw, options).values, strict=True))
        if missing := [name for name in names if targets[name] is None]:
            index.notes.append(f"Excluded the images with a missing value: {format_truncated_list(missing)}.")
        splits = {
            split: [sample._replace(label=targets[sample.label]) for sample in samples if targets[sample.label]]
            for split, samples in index.splits.items()
        }
        return replace(index, splits=splits, labels=[title], task="regression")
    if options.task is None and title == LABEL_FROM_PREFIX and len(names) > 2 and all(map(is_numeral, names)):
        raise ZooError(
            f"The file name prefixes {format_truncated_list(names)} could be classes or regression targets. "
            "Pass --task single or --task regression."
        )
    for samples in index.splits.values() if options.task is None else ():
        _reject_tag_directories(samples)
    return index


def _group_copies(samples: list[Sample]) -> list[list[Sample]]:
    """Group the `samples` whose files are identical. An unreadable file has no digest, and forms its own group."""
    groups = defaultdict(list)
    for sample, metadata in zip(samples, scan_chunk(False, samples), strict=True):
        groups[metadata.digest or sample.name].append(sample)
    return list(groups.values())


def _reject_tag_directories(samples: list[Sample]) -> None:
    """Raise `ZooError` if a sample of the file names shows that many images are copied into several directories."""
    by_file_name = defaultdict[str, dict[str, Sample]](dict)
    for sample in samples:
        by_file_name[posixpath.basename(sample.name)][sample.label] = sample
    pairs = [list(by_file_name[name].values())[:2] for name in sample_cells(list(by_file_name))]
    copies = [pair for pair in pairs if len(pair) == 2 and len(_group_copies(pair)) == 1]
    if len(copies) >= max(_MIN_COPY_COUNT, _MIN_COPY_FRACTION * len(pairs)):
        raise ZooError(
            f"Many images are in several class directories, such as {copies[0][0].name} and {copies[0][1].name}. "
            "Pass --task multi if the directories are tags, or --task single if the copies are label errors."
        )


def convert_to_tags(index: DatasetIndex) -> DatasetIndex:
    """Make each class a tag. Identical files with different classes in a split become one sample with all of them."""
    splits = {}
    for split, samples in index.splits.items():
        tags: dict[str, tuple[str, ...]] = {}
        for group in _group_copies(samples):
            labels = tuple(sort_labels(sample.label for sample in group))
            tags |= {sample.name: labels for sample in (group[:1] if len(labels) > 1 else group)}
        splits[split] = [sample._replace(label=tags[sample.name]) for sample in samples if sample.name in tags]
    return replace(index, splits=splits, task="multi")
