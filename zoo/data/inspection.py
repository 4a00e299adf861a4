"""`zoo.inspect`: a dataset's layout, class counts, image statistics, unreadable files and duplicates."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median_low
from typing import Any

from zoo.data.samples import UNSPLIT, DatasetIndex, SourceOptions, Splits
from zoo.data.scan import ScannedImages, mark_duplicates, scan_splits
from zoo.data.sources import index_source
from zoo.utils.console import escape_unprintable
from zoo.utils.errors import format_truncated_list
from zoo.utils.files import PathLike
from zoo.utils.overwrite_check import HTML_REPORT, check_overwrite
from zoo.utils.signatures import accept_fields

DUPLICATE_TITLES = {
    "across_splits": "with copies in more than one split",
    "across_classes": "with conflicting labels",
    "within_classes": "duplicated with the same label",
}
_TASK_NOUNS = {"single": "classes", "multi": "tags", "regression": "regression targets"}
_MAX_LISTED_LABELS = 20


@accept_fields(SourceOptions)
def inspect(data: Any, report: PathLike | None = None, **source_options: Any) -> dict[str, Any]:
    """Show how a dataset is parsed: its task, classes, splits, images, unreadable files and duplicates.

    Args:
        data: A directory, an archive, a table, or any other source that `zoo.ImageData` accepts.
        report: An HTML file to write, with example images of each class.

    Returns:
        A JSON-serializable dict with `task`, `labels`, `splits` (image counts), `classes` (counts per split, or each
        regression target's range), `layout`, `notes`, `images` (sizes, channels and bit depths), `unreadable`
        (reasons by file name) and `duplicates` (groups of identical files and near-duplicates).

    Raises:
        ZooError: If `data` cannot be parsed, or `report` is an existing file that is not a report.
    """
    report_path = None if report is None else Path(report).expanduser()
    if report_path:
        check_overwrite(report_path, HTML_REPORT)
    index = index_source(data, SourceOptions(**source_options))
    splits = _sort_splits(index)
    samples = [sample for split in splits.values() for sample in split]
    scanned = mark_duplicates(scan_splits(splits, decode=True))
    metadata = [image.metadata for images in scanned.values() for image in images]
    infos = [entry.info for entry in metadata if entry.info]
    result: dict[str, Any] = {
        "task": index.task,
        "labels": index.labels,
        "splits": {name: len(split) for name, split in splits.items()},
        "classes": _compute_label_stats(index),
        "layout": index.layout,
        "notes": index.notes,
        "images": {
            "width": _summarize_values([info.width for info in infos]),
            "height": _summarize_values([info.height for info in infos]),
            "channels": _count_values(info.stored_channels for info in infos),
            "bits": _count_values(info.bits for info in infos),
        },
        "unreadable": {s.name: entry.unreadable for s, entry in zip(samples, metadata, strict=True) if not entry.info},
        "duplicates": _find_duplicates(scanned),
    }
    if report_path:
        from zoo.data.inspection_report import write_report  # Deferred, because it imports matplotlib.

        overview = format_overview(result["splits"], index.layout) + format_image_stats(result["images"])
        write_report(report_path, result, samples, overview, build_class_table(result), DUPLICATE_TITLES)
    return result


def format_summary(index: DatasetIndex) -> str:
    """Format the splits, layout and labels of `index`, escaped for a terminal, to reveal a misparse before training."""
    lines = format_overview({name: len(samples) for name, samples in _sort_splits(index).items()}, index.layout)
    labels = format_truncated_list(index.labels, _MAX_LISTED_LABELS)
    lines.append(f"{_TASK_NOUNS[index.task].capitalize()} ({len(index.labels):,}): {labels}")
    return "\n".join(map(escape_unprintable, lines))


def format_overview(split_sizes: dict[str, int], layout: dict[str, str]) -> list[str]:
    """Format one line for `split_sizes` and, unless it is empty, one for `layout`."""
    split_text = ", ".join(f"{name} {size:,}" for name, size in split_sizes.items())
    layout_text = "; ".join(f"{key.replace('_', ' ')}: {value}" for key, value in layout.items())
    count_text = f"{split_sizes[UNSPLIT]:,}, not split" if UNSPLIT in split_sizes else split_text
    return [f"Images: {count_text}", *([layout_text[0].upper() + layout_text[1:]] if layout_text else [])]


def format_image_stats(stats: dict[str, Any]) -> list[str]:
    """Format `stats`, the `images` entry of an `inspect` result, as lines. There are none if no image is readable."""
    if not stats["bits"]:
        return []

    def format_range(key: str) -> str:
        template = "{} {min}" if stats[key]["min"] == stats[key]["max"] else "{} {min} to {max} (median {median})"
        return template.format(key, **stats[key])

    def format_counts(key: str) -> str:
        return f"{key.capitalize()}: " + ", ".join(f"{value} ({n:,} images)" for value, n in stats[key].items())

    return [f"Pixels: {format_range('width')}, {format_range('height')}", *map(format_counts, ("channels", "bits"))]


def build_class_table(result: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return column names and rows for an `inspect` result: class counts per split, or regression target ranges."""
    keys, spec = (["min", "mean", "max"], ".6g") if result["task"] == "regression" else (list(result["splits"]), ",")
    rows = [[label, *(format(stats[key], spec) for key in keys)] for label, stats in result["classes"].items()]
    return [_TASK_NOUNS[result["task"]].capitalize(), *keys], rows


def _sort_splits(index: DatasetIndex) -> Splits:
    return {name: index.splits[name] for name in ("train", "val", "test", UNSPLIT) if name in index.splits}


def _compute_label_stats(index: DatasetIndex) -> dict[str, dict[str, Any]]:
    splits = _sort_splits(index)
    if index.task == "regression":
        columns = zip(*(sample.label for samples in splits.values() for sample in samples), strict=True)
        return {
            label: {"min": min(values), "mean": fmean(values), "max": max(values)}
            for label, values in zip(index.labels, columns, strict=True)
        }
    counts = Counter(
        (label, split)
        for split, samples in splits.items()
        for sample in samples
        for label in (sample.label if index.task == "multi" else [sample.label])
    )
    return {label: {split: counts[label, split] for split in splits} for label in index.labels}


def _summarize_values(values: list[int]) -> dict[str, int]:
    return {"min": min(values), "median": median_low(values), "max": max(values)} if values else {}


def _count_values(values: Iterable[int]) -> dict[str, int]:
    return {str(value): count for value, count in Counter(values).most_common()}


def _find_duplicates(scanned: dict[str, ScannedImages]) -> dict[str, Any]:
    """List the groups of near-duplicates by category. A group can be both across splits and across classes."""
    groups = defaultdict(list)
    for split, images in scanned.items():
        for sample, metadata in images:
            if metadata.info:
                groups[metadata.group_digest].append((split, sample))
    duplicates: dict[str, list[list[str]]] = {category: [] for category in DUPLICATE_TITLES}
    for group in filter(lambda group: len(group) > 1, groups.values()):
        categories = ["across_splits"] if len({split for split, _ in group}) > 1 else []
        categories += ["across_classes"] if len({sample.label for _, sample in group}) > 1 else []
        for category in categories or ["within_classes"]:
            duplicates[category].append([sample.name for _, sample in group])
    return duplicates
