"""The HTML report of `zoo inspect --report`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from zoo.data.images import read_image
from zoo.data.remote.streaming import preload_samples
from zoo.data.samples import Sample
from zoo.utils import concurrency
from zoo.utils.html_report import encode_data_url, write_html

_IMAGES_PER_LABEL, _MAX_IMAGES, _MAX_LISTED, _THUMBNAIL_SIDE = 6, 1200, 200, 192


def _group_by_label(result: dict[str, Any], samples: list[Sample]) -> dict[str, list[tuple[Sample, str]]]:
    """List the (sample, caption) pairs of each label. Those of a regression target are in ascending order."""
    groups = defaultdict(list)
    if result["task"] == "regression":
        for index, label in enumerate(result["labels"]):
            sorted_samples = sorted(samples, key=lambda sample: sample.label[index])
            groups[label] = [(sample, f"{sample.label[index]:.6g}") for sample in sorted_samples]
    else:
        is_multilabel = result["task"] == "multi"
        for sample in samples:
            for label in sample.label if is_multilabel else [sample.label]:
                groups[label].append((sample, ", ".join(sample.label) if is_multilabel else ""))
    return {label: groups[label] for label in result["labels"][:_MAX_IMAGES]}


def _select_evenly_spaced(items: list[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[step * (len(items) - 1) // max(count - 1, 1)] for step in range(count)]


def _build_figure(entry: tuple[Sample, str]) -> dict[str, str]:
    sample, caption = entry
    image = read_image(sample, min_side=_THUMBNAIL_SIDE)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return {"url": encode_data_url(image), "name": sample.name, "caption": caption}


def write_report(
    path: Path, result: dict[str, Any], samples: list[Sample], overview: list[str], table: Any, titles: dict[str, str]
) -> None:
    """Write the report, with thumbnails for each label.

    Args:
        path: The HTML file to write.
        result: The result of `zoo.inspect`.
        samples: All samples of the dataset.
        overview: The lines of text at the top of the report.
        table: The column names and rows of the class table.
        titles: The title of each category of duplicates.
    """
    groups = _group_by_label(result, [sample for sample in samples if sample.name not in result["unreadable"]])
    count = min(_IMAGES_PER_LABEL, _MAX_IMAGES // max(len(groups), 1))
    groups = {label: _select_evenly_spaced(group, count) for label, group in groups.items()}
    entries = [entry for group in groups.values() for entry in group]
    shown = preload_samples([sample for sample, _ in entries])
    figures = concurrency.map_in_threads(_build_figure, zip(shown, (caption for _, caption in entries), strict=True))
    galleries = {label: [next(figures) for _ in group] for label, group in groups.items()}
    context = {"result": result, "overview": overview, "table": table, "titles": titles, "galleries": galleries}
    write_html(path, "data/inspection_report.html", max_listed=_MAX_LISTED, **context)
